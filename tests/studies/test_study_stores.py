"""Stores: which changes prevent a resume, which do not, and reading one with `load`."""

import argparse
import dataclasses
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
from jaxreg import Linear, curves, kernels
from jaxreg.storage import files
from jaxreg.studies import Analytic, Bayesian, Bootstrapped, rules
from jaxreg.studies.identity import compare_identities, compute_identity
from tests.studies.helpers import assert_same_rows, execute_script, read_files, run_script

SCRIPT = """
import argparse, os
import jaxreg, numpy as np

args = argparse.Namespace(trim=1, limit=np.inf, n_datasets=40, token="hunter2")
counter = {"calls": 0}

def simulate(rng, scenario):
    x = rng.uniform(1, 2, 10)
    return x, scenario["slope"] * x + rng.normal(size=10)

def estimate_slope(x, y):
    counter["calls"] += 1
    ratios = np.sort(y / x)[args.trim : -1]
    if ratios[1] > args.limit:
        return {"x": (0, -1, 1)}
    shift = float(os.environ.get("STUDY_SHIFT", 0))
    return {"x": (ratios.mean() + shift, ratios[0], ratios[-1])}

settings = dict(
    simulate=simulate, methods={"ols": jaxreg.Linear(), "own": estimate_slope},
    truth=lambda scenario: {"x": scenario["slope"]}, scenarios={"slope": [3, 2]},
    n_datasets=40, block_size=16, seed=5,
)
"""
REFORMATTED = (
    SCRIPT.replace(
        '    counter["calls"] += 1', '    """Text."""\n\n    counter[\'calls\'] += 1  # Hi'
    )
    .replace("np.sort(y / x)", "np.sort(\n        y\n        / x,\n    )")
    .replace("estimate_slope", "renamed")
    .replace("n_datasets=40, token", "n_datasets=99, token")
)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=["file", "exec"])
def script_path(request, tmp_path):
    return tmp_path / "script.py" if request.param == "file" else None


def assert_rejected(namespace, store, message, **changes):
    before = read_files(store)
    with pytest.raises(ValueError, match=f"different study: .*{message}"):
        run_script(namespace, store=store, **changes)
    assert read_files(store) == before
    assert jaxreg.load(store).n_datasets > 0


def test_comments_formatting_and_counters_do_not_prevent_a_resume(store, script_path):
    expected = run_script(execute_script(SCRIPT, script_path), store=store)
    namespace = execute_script(REFORMATTED, script_path)
    for _ in range(2):  # The second time, the counter starts from another value.
        previous_count = namespace["counter"]["calls"]
        assert_same_rows(run_script(namespace, store=store), expected)
        assert 4 <= namespace["counter"]["calls"] - previous_count <= 80 // 5


def test_a_change_of_code_is_rejected_even_if_no_stored_result_shows_it(store, script_path):
    run_script(execute_script(SCRIPT, script_path), store=store)
    namespace = execute_script(SCRIPT.replace("(0, -1, 1)", "(0, -2, 1)"), script_path)
    assert_rejected(namespace, store, "'own' has other source code")


def test_source_that_was_edited_after_import_is_not_recorded(store, tmp_path):
    path = tmp_path / "script.py"
    edited = SCRIPT.replace("(0, -1, 1)", "(0, -2, 1)")
    namespace = execute_script(SCRIPT, path)
    path.write_text(edited)
    run_script(namespace, store=store)
    assert_rejected(execute_script(edited, path), store, "other source code")


def test_lambdas_on_one_line_have_their_own_source(tmp_path):
    source = "pair = [lambda x, y: {{'x': 1}}, lambda x, y: (lambda: {{'x': {}}})()]"
    first, second = (
        [compute_identity(f)["code"][0]["source"] for f in execute_script(text, path)["pair"]]
        for text, path in [(source.format(k), tmp_path / f"{k}.py") for k in (2, 3)]
    )
    assert first[0] == second[0] and len({*first, *second} - {None}) == 3


def test_a_changed_namespace_is_rejected_even_if_one_replication_shows_it(store):
    namespace = execute_script(SCRIPT)
    result = run_script(namespace, store=store)
    namespace["args"].trim = 2
    assert_rejected(namespace, store, "'own'")
    assert_rejected(namespace, store, "'own'", scenarios={"slope": [7]})
    namespace["args"].trim = 1
    datasets = [result.dataset(number, {"slope": 3}) for number in range(40)]
    tested_values = sorted(np.sort(data["y"] / data["x"])[2] for data in datasets)
    namespace["args"].limit = tested_values[-2]
    assert_rejected(namespace, store, "'own'", scenarios={"slope": [2]})
    # A value that changes no result is accepted, once every replication has confirmed that.
    namespace["args"].limit = 1e9
    namespace["counter"]["calls"] = 0
    assert_same_rows(run_script(namespace, store=store), result)
    assert namespace["counter"]["calls"] >= 80


@pytest.mark.parametrize("limit", ["counter['limit']", "float(os.getenv('STUDY_LIMIT'))"])
def test_a_setting_beside_a_counter_or_in_the_environment_is_compared(store, monkeypatch, limit):
    namespace = execute_script(SCRIPT.replace("args.limit", limit))

    def set_limit(value):
        namespace["counter"]["limit"] = value
        monkeypatch.setenv("STUDY_LIMIT", str(value))

    set_limit(np.inf)
    result = run_script(namespace, store=store)
    datasets = [result.dataset(number, {"slope": 3}) for number in range(40)]
    set_limit(sorted(np.sort(data["y"] / data["x"])[2] for data in datasets)[-2])
    assert_rejected(namespace, store, "reads another value", scenarios={"slope": [2]})


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("import study_package.helper", "return study_package.helper.clip(y)"),
        ("", "import study_package.helper; return study_package.helper.clip(y)"),
        ("", "from study_package import helper; return helper.clip(y)"),
        ("", "from study_package.helper import clip; import numpy; return clip(y)"),
        pytest.param(
            "lazy import study_package.helper",
            "return study_package.helper.clip(y)",
            marks=pytest.mark.skipif(sys.version_info < (3, 15), reason="No `lazy import`."),
        ),
    ],
)
def test_a_helper_is_compared_however_it_is_imported(tmp_path, monkeypatch, header, body):
    def compute_helper_identity(limit):
        package = tmp_path / str(limit) / "study_package"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "helper.py").write_text(f"def clip(y): return min(y, {limit})")
        monkeypatch.syspath_prepend(package.parent)
        try:
            method = execute_script(f"{header}\ndef method(y): {body}")["method"]
            identity = compute_identity(method)
            assert method(100) == limit and compute_identity(method) == identity
            return identity
        finally:
            sys.modules.pop("study_package", None)
            sys.modules.pop("study_package.helper", None)

    difference = compare_identities(compute_helper_identity(1), compute_helper_identity(2))
    assert difference == ("has other source code", True)


def test_a_cache_of_inner_functions_does_not_prevent_a_resume(store):
    cache = {}

    def estimate_slope(x, y):
        return {"x": cache.setdefault(len(x), lambda x, y: y.sum() / x.sum())(x, y)}

    namespace = execute_script(SCRIPT)
    first, second = (
        run_script(namespace, store=store, methods={"m": estimate_slope}) for _ in range(2)
    )
    assert_same_rows(first, second)


def test_an_iterative_bootstrap_is_verified_in_short_stacks(store, monkeypatch):
    stack_sizes = []

    def fit_many(model, x, y):
        stack_sizes.append(len(y))
        return jaxreg.fit_many(model, x, y)

    # A line substitutes for a curve, whose two stack lengths would take long to compile.
    for module in ("methods", "sizing"):
        monkeypatch.setattr(f"jaxreg.studies.{module}.is_iterative_model", lambda model: True)
    monkeypatch.setattr("jaxreg.studies.datasets.fit_many", fit_many)
    method = Bootstrapped(Linear(), 999, scheme="pairs", method="percentile")
    settings = {"store": store, "methods": {"m": method}, "n_datasets": 10}
    namespace = execute_script(SCRIPT)
    expected = run_script(namespace, **settings)
    assert min(stack_sizes) > 10
    stack_sizes.clear()
    assert_same_rows(run_script(namespace, **settings), expected)
    assert stack_sizes == [2, 2]


def test_state_outside_the_program_is_found_by_running_again(store, monkeypatch):
    namespace = execute_script(SCRIPT)
    run_script(namespace, store=store)
    monkeypatch.setenv("STUDY_SHIFT", "0.0001")
    assert_rejected(namespace, store, "'own' now gives another result on replication 0")
    with ThreadPoolExecutor(1) as pool:
        assert_rejected(namespace, store, "'own'", scenarios={"slope": [7]}, executor=pool)
    # The error's remedy works.
    run_script(namespace, store=store, methods={"shifted": namespace["estimate_slope"]})
    estimates = jaxreg.load(store).summary()["bias"].xs(2, level="slope")
    assert estimates["shifted", "x"] - estimates["own", "x"] == pytest.approx(0.0001)


def test_code_without_source_is_run_again_in_full_under_another_python(store, monkeypatch):
    expected = run_script(execute_script(SCRIPT), store=store)
    monkeypatch.setattr("jaxreg.studies.identity.PYTHON_VERSION", "3.99")
    namespace = execute_script(SCRIPT)
    assert_same_rows(run_script(namespace, store=store), expected)
    assert namespace["counter"]["calls"] >= 80


def test_a_store_holds_no_values_paths_or_code(store, tmp_path):
    source = SCRIPT.replace("args.trim :", "args.trim * bool(args.token) :")
    run_script(execute_script(source, tmp_path / "script.py"), store=store)
    content = b"".join(read_files(store).values())
    assert not any(text.encode() in content for text in ("hunter2", "script.py", "ratios"))


def test_a_changed_default_or_rule_is_rejected(store, monkeypatch):
    namespace = execute_script(SCRIPT)
    run_script(namespace, store=store, methods={"ols": Linear()})
    explicit = {"hc3": Analytic(Linear(), covariance="hc3")}
    run_script(namespace, store=store, methods=explicit)
    with monkeypatch.context() as patch:
        patch.setitem(Linear.__init__.__kwdefaults__, "ridge", 1e-12)
        assert_rejected(namespace, store, "ridge=0, and now has 1e-12", methods={"ols": Linear()})
    monkeypatch.setitem(rules.RULE_VERSIONS, "covariance", 99)
    assert_rejected(namespace, store, "rule for `covariance`", methods={"ols": Linear()})
    run_script(namespace, store=store, methods=explicit)


def simulate_sine(rng, scenario):
    x = np.linspace(0, 100, 300)
    # One data set in ten is out of the reach of a local search from the start.
    frequency = 1.759 if rng.random() < 0.1 else 1.5
    return x, np.sin(frequency * x) + rng.normal(0, 0.1, len(x))


@pytest.mark.extended
def test_rows_that_the_wide_search_would_change_prevent_a_resume(store, monkeypatch):
    model = jaxreg.Curve(lambda x, frequency: jnp.sin(frequency * x), [1.5])
    settings = {
        "simulate": simulate_sine,
        "methods": {"sine": Analytic(model, covariance="classical")},
        "truth": {"frequency": 1.5},
        "n_datasets": 30,
        "seed": 0,
    }
    with monkeypatch.context() as patch:
        patch.setitem(rules.RULE_VERSIONS, "wide_search", 1)
        patch.setattr("jaxreg.solvers.iterative.fits.find_best_starts", lambda *arguments: None)
        stored = jaxreg.study(**settings, store=store)
    estimates = [result.rows()["estimate"] for result in (stored, jaxreg.study(**settings))]
    is_changed = ~np.isclose(*estimates, rtol=1e-5)
    assert is_changed.any()
    # The sample of replications that every resume verifies need not include a changed one.
    sample = np.flatnonzero(~is_changed)[:2].tolist()
    monkeypatch.setattr("jaxreg.studies.store.select_sample", lambda *arguments: sample)
    message = f"`wide_search`.*another result on replication {is_changed.argmax()}"
    assert_rejected({"settings": settings}, store, message, n_datasets=40)
    assert_same_rows(jaxreg.load(store), stored)


def test_a_changed_fallback_rule_is_inconclusive_and_masks_no_other_change():
    stored, current = (
        compute_identity(Analytic(jaxreg.Curve(f, [1.0]), covariance="classical"))
        for f in (
            lambda x, slope: slope * x,
            lambda x, slope: slope * x**2,
        )
    )
    released = stored | {"rules": {}}
    assert not compare_identities(released, stored).is_conclusive
    assert compare_identities(released, current) == ("has other source code", True)


def test_a_change_inside_jaxreg_is_found_by_running_again(store, monkeypatch):
    namespace = execute_script(SCRIPT)
    run_script(namespace, store=store)
    interval = jaxreg.Fit.interval
    monkeypatch.setattr(jaxreg.Fit, "interval", lambda fit, _, **kwargs: interval(fit, 0.9501))
    assert_rejected(namespace, store, "'ols' now gives another result")


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (Bootstrapped(Linear()), {"scheme", "interval"}),
        (Bootstrapped(Linear(), scheme="block", method="basic"), {"block_length"}),
        (Bayesian(curves.power_law()), {"priors", "sampler", "curve_start", "wide_search"}),
        (Bayesian(curves.power_law(start=[1, 1]), priors="flat"), {"sampler", "wide_search"}),
        (Analytic(jaxreg.GP()), {"covariance", "gp_search"}),
        (
            Analytic(jaxreg.GP(jaxreg.kernels.Periodic())),
            {"covariance", "gp_search", "period_search"},
        ),
        (lambda x, y: jaxreg.fit(Linear(), x, y), {"covariance"}),
        (lambda x, y, model: model.fit(x, y), set()),
    ],
)
def test_a_method_records_the_rules_that_it_uses(method, expected):
    assert set(compute_identity(method)["rules"]) == expected


def test_an_identity_does_not_depend_on_private_names(monkeypatch):
    kernel = kernels.RBF() + kernels.Constant()
    peak = curves.gaussian_peak()
    methods = [Analytic(jaxreg.GP(kernel)), Analytic(peak)]
    expected = list(map(compute_identity, methods))
    monkeypatch.setattr(peak.f, "__name__", "renamed")
    renamed_sum = type("Renamed", (type(kernel),), {"__module__": type(kernel).__module__})
    methods[0] = Analytic(jaxreg.GP(renamed_sum(kernel.parts)))
    assert list(map(compute_identity, methods)) == expected
    assert compute_identity(Analytic(curves.lorentzian_peak())) != expected[1]


def test_priors_that_differ_only_in_a_transform_have_different_identities():
    def compute_prior_identity(scale):
        transform = dist.transforms.AffineTransform(0, scale)
        prior = dist.TransformedDistribution(dist.Normal(), transform)
        return compute_identity(Bayesian(Linear(), priors={"x": prior}))

    assert compute_prior_identity(1) == compute_prior_identity(1) != compute_prior_identity(1.1)


@dataclasses.dataclass
class SchemeOptions:
    used: float
    unused: float


@given(
    st.sampled_from([argparse.Namespace, SchemeOptions]), st.lists(st.integers(0, 2), min_size=4)
)
def test_only_the_attributes_that_code_reads_are_compared(options_type, values):
    def make_method(options):
        return lambda x, y: {"x": options.used}

    stored, current = (
        compute_identity(make_method(options_type(used=used, unused=unused)))
        for used, unused in (values[:2], values[2:4])
    )
    assert (compare_identities(stored, current) is None) == (values[0] == values[2])


@pytest.mark.parametrize("kind", ["unseeded", "chaotic", "discrete"])
def test_a_nondeterministic_method_is_compared_within_its_error(store, kind):
    # A thread's attributes represent a device and a data file, which no identity includes.
    def get_setting(name):
        return getattr(threading.current_thread(), name, 0)

    generator = np.random.default_rng(0)

    def estimate_mean(x, y):
        rng = generator
        if kind == "chaotic":
            rng = np.random.default_rng(int(y.sum().view(np.uint64)) + get_setting("rounding"))
        means = rng.choice(y, (100, len(y))).mean(axis=1)
        estimate = means.mean() + get_setting("shift")
        return {"x": estimate.round(1) if kind == "discrete" else estimate}

    def resume_study(**settings):
        with ThreadPoolExecutor(1, initializer=lambda: configure_thread(settings)) as pool:
            return run_script(namespace, store=store, methods={"m": estimate_mean}, executor=pool)

    def configure_thread(settings):
        vars(threading.current_thread()).update(settings)

    namespace = execute_script(SCRIPT)
    expected = resume_study()
    for rounding in range(1, 4):
        assert_same_rows(resume_study(rounding=rounding), expected)
    # The Monte Carlo error of an estimate is about 0.04, and its standard error 0.4.
    with pytest.raises(ValueError, match="'m' now gives another result"):
        resume_study(shift=0.2)


def test_adding_a_method_runs_only_that_method(store):
    namespace = execute_script(SCRIPT)
    methods = namespace["settings"]["methods"]
    truth = lambda scenario: {"x": scenario["slope"], "intercept": 0}  # noqa: E731
    run_script(namespace, store=store, truth=truth)
    before = read_files(store)
    namespace["counter"]["calls"] = 0
    # It estimates only part of `truth`, which is valid while another method has the rest.
    extended = {"ratio": lambda x, y: {"x": y.sum() / x.sum()}} | methods
    result = run_script(namespace, store=store, truth=truth, methods=extended, n_datasets=45)
    assert namespace["counter"]["calls"] <= 80 // 5 + 10
    assert before.items() < read_files(store).items()
    assert_same_rows(result, run_script(namespace, truth=truth, methods=extended, n_datasets=45))
    loaded = jaxreg.load(store)
    assert loaded.methods == ("ols", "own", "ratio")
    np.testing.assert_allclose(loaded.summary().loc[result.summary().index], result.summary())
    changed = {"ratio": lambda x, y: {"x": y.sum() // x.sum()}}
    assert_rejected(namespace, store, "'ratio'", truth=truth, methods=changed)


def test_load_reads_a_store_whether_or_not_it_is_complete(store):
    namespace = execute_script(SCRIPT)
    complete = run_script(namespace, store=store)
    assert_same_rows(jaxreg.load(store), complete)
    assert repr(jaxreg.load(store)) == repr(complete)
    for path in store.glob("*-16-32.jaxreg"):
        path.unlink()
    run_script(namespace, store=store, methods={"ridge": Linear(ridge=1)}, n_datasets=3)
    loaded = jaxreg.load(store)
    expected = complete.rows().query("not 16 <= replication < 32")
    rows = loaded.rows().query("method != 'ridge'")
    columns = ["slope", "replication", "seed", "estimate", "lower", "status"]
    np.testing.assert_array_equal(rows[columns], expected[columns])
    is_covered = (expected["lower"] <= expected["truth"]) & (expected["truth"] <= expected["upper"])
    summary = loaded.summary().query("method != 'ridge'")
    np.testing.assert_allclose(summary["coverage"], is_covered.to_numpy().reshape(4, 24).mean(1))
    assert not summary["failure_rate"].any() and "from 3 to 24 replications" in repr(loaded)
    jaxreg.plots.coverage(loaded)
    plt.close("all")
    jaxreg.save(loaded, store.parent / "study.npz")
    assert_same_rows(jaxreg.load(store.parent / "study.npz"), loaded)

    for path in store.glob("*-*-*.jaxreg"):
        path.unlink()
    assert jaxreg.load(store).rows().empty and "Incomplete" in repr(jaxreg.load(store))
    with pytest.raises(ValueError, match="Load its directory"):
        jaxreg.load(store / "study.jaxreg")
    with pytest.raises(ValueError, match="holds no study"):
        jaxreg.load(store.parent)


def flip_bit(content, index):
    flipped = bytearray(content)
    flipped[index // 8] ^= 1 << index % 8
    return bytes(flipped)


def test_a_flipped_bit_never_changes_what_is_read(tmp_path):
    path = tmp_path / "file"
    values = np.arange(3.0)
    files.write_archive(path, "table", {"a": 1}, {"x": values})
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for index in range(8 * len(content)):
            file.seek(0)
            file.write(flip_bit(content, index))
            try:
                kind, header, arrays = files.read_any(path)
            except files.FormatError as error:
                assert "damaged" in str(error)
            else:
                assert (kind, header, arrays["x"].tolist()) == ("table", {"a": 1}, [0, 1, 2])


# The signature, the JSON header, the values, and the top of the central directory's offset.
@pytest.mark.parametrize("byte_index", [0, 100, -1200, -3])
def test_a_block_with_a_flipped_bit_is_run_again(store, byte_index):
    namespace = execute_script(SCRIPT)
    expected = run_script(namespace, store=store)
    path = min(store.glob("*-16-32.jaxreg"))
    content = path.read_bytes()
    path.write_bytes(flip_bit(content, 8 * (byte_index % len(content))))
    assert f"{path.name} is damaged" in jaxreg.load(store).summary().attrs["notes"][0]
    with pytest.raises(ValueError, match="damaged"):
        jaxreg.load(path)
    assert_same_rows(run_script(namespace, store=store), expected)
    assert_same_rows(jaxreg.load(store), expected)


def test_a_block_from_another_store_is_rejected(store, tmp_path):
    namespace = execute_script(SCRIPT)
    run_script(namespace, store=store, n_datasets=16)
    run_script(namespace, store=tmp_path / "other")
    shutil.copy(min((tmp_path / "other").glob("*-16-32.jaxreg")), store)
    for read in (jaxreg.load, lambda store: run_script(namespace, store=store)):
        with pytest.raises(ValueError, match="copied from a different study"):
            read(store)


@pytest.mark.parametrize("trims", [(1, 1), (1, 2)])
def test_two_first_runs_without_a_seed_agree_on_one(store, monkeypatch, trims):
    barrier = threading.Barrier(2, timeout=60)
    run_block = jaxreg.studies.blocks.Block.run_methods

    def run_together(block):
        if block.replications[0] == 0 and block.scenario["slope"] == 3:
            barrier.wait()
        return run_block(block)

    namespaces = [execute_script(SCRIPT.replace("trim=1", f"trim={trim}")) for trim in trims]
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr("jaxreg.studies.blocks.Block.run_methods", run_together)
        futures = [
            pool.submit(run_script, namespace, store=store, seed=None) for namespace in namespaces
        ]
    results = [future.result() for future in futures if future.exception() is None]
    assert len(results) == (2 if trims[0] == trims[1] else 1)
    for result in results:
        assert_same_rows(jaxreg.load(store), result)
    assert all(name.endswith(".jaxreg") for name in read_files(store))
