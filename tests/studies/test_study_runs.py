"""Studies that are stored, interrupted, and distributed over workers."""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxreg
from jaxreg import Curve, Linear
from jaxreg.studies import Analytic, Bayesian, Bootstrapped
from jaxreg.studies.blocks import Block
from jaxreg.studies.identity import compare_identities, compute_identity
from tests.studies.helpers import assert_same_rows, execute_script, read_files, run_script

# A notebook's cell, or a script. It is executed again for each study, as a user would run it.
CELL = """
import os, signal
import jax, jaxreg, numpy as np

SCALE, OPTIONS, LOG = 1.0, {"trim": 1}, []

def make(slope):
    def simulate(key, scenario):
        x, noise = jax.random.uniform(key, (2, 10))
        return x, slope * x + SCALE * (noise - 0.5)
    return simulate

def trimmed(x, y, seed):
    LOG.append(seed)
    if os.environ.get("STOP_AT") == str(seed):
        os.kill(os.getpid(), signal.SIGKILL)
    ratios = np.sort(y / x)[OPTIONS["trim"] : -1]
    return {"x": (ratios.mean() + 0, ratios[0], ratios[-1])}

settings = dict(
    simulate=make(2), methods={"ols": jaxreg.Linear(), "own": trimmed}, truth={"x": 2},
    scenarios={"name": ["../a", "b"]}, n_datasets=12, seed=5, block_size=4,
)
"""


def run_cell(cell=CELL, **changes):
    return run_script(execute_script(cell), **changes)


@pytest.fixture
def executed_blocks(monkeypatch):
    """The replications of each block that this process runs."""
    blocks = []
    original = Block.run_methods
    monkeypatch.setattr(
        Block, "run_methods", lambda self: blocks.append(self.replications) or original(self)
    )
    return blocks


def test_a_killed_run_resumes_to_the_same_results(tmp_path, executed_blocks):
    expected = run_cell()
    kill_seed = expected.rows().query("name == 'b' and replication == 6")["seed"].iloc[0]
    script = CELL + f"jaxreg.study(**settings, store={str(tmp_path)!r})"
    root = str(Path(jaxreg.__file__).parents[1])
    variables = os.environ | {"STOP_AT": str(kill_seed), "PYTHONPATH": root}
    killed = subprocess.run([sys.executable, "-c", script], env=variables, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    executed_blocks.clear()
    assert_same_rows(run_cell(store=tmp_path, seed=None), expected)
    assert executed_blocks == [range(4, 8), range(8, 12)]


def test_a_store_grows_and_runs_nothing_twice(tmp_path, executed_blocks):
    directory = tmp_path / "new" / "directory"
    run_cell(store=directory, n_datasets=6, scenarios=[{"name": "b"}])
    before = read_files(directory)
    executed_blocks.clear()
    extended = run_cell(
        CELL.replace("def trimmed", "# A remark.\ndef trimmed"), store=directory, block_size=9
    )
    assert executed_blocks == [range(9), range(9, 12), range(6, 12)]
    assert before.items() < read_files(directory).items()
    truncated = run_cell(store=directory, n_datasets=5)
    assert len(executed_blocks) == 3
    assert_same_rows(extended, run_cell())
    assert_same_rows(truncated, run_cell(n_datasets=5))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("make(2)", "make(2.001)", "simulator"),
        ("LOG = 1.0", "LOG = 1.1", "simulator"),
        (
            "return x, slope * x + SCALE * (noise - 0.5)",
            "return x, noise[scenario['k']] * x",
            "fails",
        ),
        ('{"x": 2}', '{"x": 3}', "truth"),
        ('{"trim": 1}', '{"trim": 2}', "'own'"),
        ("mean() + 0", "mean() - 0", "'own'"),
        ("Linear()", "Linear(ridge=1)", "'ols'"),
        ('"ols"', '"OLS"', "methods"),
        ("seed=5", "seed=6", "seed"),
        ("seed=5", "seed=5, level=0.9", "level"),
    ],
)
def test_the_store_of_a_different_study_is_rejected_and_unchanged(tmp_path, old, new, reason):
    run_cell(store=tmp_path, n_datasets=4)
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=f"different study: .*{reason}"):
        run_cell(CELL.replace(old, new), store=tmp_path, scenarios={"k": [0]})
    assert read_files(tmp_path) == before


def test_a_simulator_that_differs_in_one_late_data_set_is_rejected(tmp_path):
    result = run_cell(store=tmp_path)
    target_value = result.dataset(10, {"name": "b"})["x"][3]
    cell = CELL.replace("return x, ", f"return x + 1e-4 * (x == {float(target_value)!r}), ")
    with pytest.raises(ValueError, match=r"other data in the scenario \(name=b\)"):
        run_cell(cell, store=tmp_path)


def test_identities_distinguish_all_settings_and_captured_values():
    def generate_methods():
        def make_scaled_line(factor):
            return lambda x, a: a * x * factor

        yield from (
            Analytic(Curve(make_scaled_line(k), [1])) for k in (1, 2, np.ones(3), np.arange(3))
        )
        yield from (Analytic(Curve(jax.jit(make_scaled_line(k)), [1])) for k in (3, 4))
        yield from (Analytic(Curve(make_scaled_line(1), [k])) for k in (2, 3))
        yield from (Analytic(Curve(lambda x, a, f=f: f(a * x), [1, 1])) for f in (jnp.exp, jnp.sin))
        yield from (Analytic(jaxreg.GP(jaxreg.kernels.RBF(k))) for k in (1, 2))
        yield from (Analytic(Linear(family=jaxreg.families.Quantile(q))) for q in (0.4, 0.6))
        yield from (Bayesian(Linear(), priors={"x": dist.Normal(0, k)}) for k in (1, 2))
        yield from (Bootstrapped(Linear(), k) for k in (99, 199))
        yield from (partial(np.quantile, q=q) for q in (0.1, 0.2))

    def is_same(stored, current):
        return compare_identities(stored, current) is None

    first, second = (list(map(compute_identity, generate_methods())) for _ in range(2))
    assert [[is_same(a, b) for a in first] for b in second] == np.eye(len(first)).tolist()
    code = [digests | {"bytecode": "other"} for digests in first[0]["code"]]
    other_python = first[0] | {"python": "3.99", "code": code}
    assert is_same(other_python, first[0]) and not is_same(other_python, first[1])


def test_a_path_that_is_not_a_store_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"other files \(notes.txt\)"):
        run_cell(store=tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        run_cell(store=tmp_path / "notes.txt")
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


def test_invalid_arguments_create_no_store(tmp_path):
    with pytest.raises(ValueError, match="slope"):
        run_cell(store=tmp_path / "study", truth={"slope": 2})
    assert not any(tmp_path.iterdir())


def test_a_full_disk_or_a_truncated_file_loses_no_other_block(
    tmp_path, monkeypatch, executed_blocks
):
    def fail_fsync(descriptor):
        if len(executed_blocks) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fail_fsync)
        run_cell(store=tmp_path)
    assert len(read_files(tmp_path)) == 4
    (truncated_path,) = tmp_path.glob("*-4-8.*")
    truncated_path.write_bytes(truncated_path.read_bytes()[:500])
    (tmp_path / ".jaxreg-0123.tmp").write_bytes(b"PK")
    executed_blocks.clear()
    resumed = run_cell(store=tmp_path)
    assert executed_blocks == [range(4, 8), range(4), range(4, 8), range(8, 12)]
    assert_same_rows(resumed, run_cell())


@pytest.mark.parametrize("seeds", [(5, 5), (5, 6)])
def test_two_runs_can_create_a_store_concurrently(tmp_path, monkeypatch, seeds):
    barrier = threading.Barrier(2, timeout=60)
    original = Block.run_methods

    def run_after_barrier(block):
        if block.scenario["name"] != "b" and block.replications.start == 0:
            barrier.wait()
        return original(block)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(Block, "run_methods", run_after_barrier)
        futures = [
            pool.submit(run_cell, store=tmp_path, seed=seed, block_size=size)
            for seed, size in zip(seeds, (4, 5), strict=True)
        ]
    results = [future.result() for future in futures if future.exception() is None]
    assert len(results) == (2 if seeds[0] == seeds[1] else 1)
    assert_same_rows(run_cell(store=tmp_path, seed=None), run_cell(seed=results[0].seed))


def test_a_saved_study_keeps_its_tables(tmp_path):
    result = run_cell(scenarios=[{"shape": (1, 2), "df": np.inf}], n_datasets=5)
    jaxreg.save(result, tmp_path / "study.npz")
    loaded = jaxreg.load(tmp_path / "study.npz")
    assert_same_rows(loaded, result)
    assert repr(loaded) == repr(result) and loaded.scenarios == result.scenarios
    with pytest.raises(ValueError, match="seed=5"):
        loaded.replay(0, "ols")


def test_any_executor_gives_the_same_results_with_few_blocks_in_flight(tmp_path):
    class SynchronousExecutor:
        in_flight_counts = ()

        def submit(self, function, *arguments):
            self.in_flight_counts += (
                len(self.in_flight_counts) - len(list(tmp_path.glob("*-*-*"))),
            )
            future = Future()
            future.set_result(function(*arguments))
            return future

    expected = run_cell()
    executor = SynchronousExecutor()
    assert_same_rows(run_cell(executor=executor, store=tmp_path, block_size=1), expected)
    assert len(executor.in_flight_counts) == 24 and max(executor.in_flight_counts) < 16
    with ThreadPoolExecutor(2) as pool:
        assert_same_rows(run_cell(executor=pool), expected)
        with pytest.raises(ValueError, match="slope"):
            run_cell(executor=pool, truth={"slope": 2})
    forking = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with forking, pytest.raises(ValueError, match="spawn"):
        run_cell(executor=forking)


@pytest.mark.extended
def test_a_dask_cluster_gives_the_same_results_though_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    parent_pid = os.getpid()
    marker = tmp_path / "killed"
    pid_directory = tmp_path / "seen"
    pid_directory.mkdir()

    def record_worker(x, y, seed):
        if os.getpid() != parent_pid:
            (pid_directory / str(os.getpid())).touch()
            if seed == kill_seed and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return {"x": y.sum() / x.sum()}

    boot = Bootstrapped(Linear(), 99, scheme="parametric", method="percentile")
    methods = {"ols": Linear(), "boot": boot, "record_worker": record_worker}
    expected = run_cell(methods=methods)
    kill_seed = int(expected.rows().query("name == 'b' and replication == 6")["seed"].iloc[0])
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=tmp_path / "dask",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        result = run_cell(methods=methods, executor=client)
    assert marker.exists() and len(list(pid_directory.iterdir())) >= 2
    assert_same_rows(result, expected)
