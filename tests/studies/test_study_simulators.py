"""NumPy simulators, randomness from the wrong source, and lazy imports."""

import itertools
import pickle
import random
import subprocess
import sys
import types
from concurrent.futures import Future
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear
from jaxreg.data.pickling import pickle_by_value
from jaxreg.studies.identity import compute_identity
from tests.studies.helpers import assert_same_rows, execute_script, run_script

ROW_COUNT = 12
SEEDS = itertools.count(2)  # The first seeds give equal Bernoulli draws.
GENERATOR = np.random.default_rng(0)
CONFIG = types.SimpleNamespace(generator=np.random.RandomState(0))
run_study = partial(jaxreg.study, methods={"ols": Linear()}, truth={"x": 2}, seed=0)


def simulate_line(rng, scenario):
    x, noise = rng.normal(size=(2, ROW_COUNT))
    return x, 1 + 2 * x + noise


def test_a_numpy_simulator_is_fitted_in_stacks_and_matches_theory(monkeypatch):
    stack_sizes = []

    def fit_many(model, x, y):
        stack_sizes.append(len(y))
        return jaxreg.fit_many(model, x, y)

    monkeypatch.setattr("jaxreg.studies.datasets.fit_many", fit_many)
    result = run_study(simulate_line, n_datasets=2000)
    assert sum(stack_sizes) == 2000 and len(stack_sizes) <= 10
    assert abs(result.summary()["coverage"].item() - 0.95) < 4 * np.sqrt(0.95 * 0.05 / 2000)
    rows = result.rows()
    assert rows["estimate"].is_unique
    expected = scipy.stats.linregress(**result.dataset(1234))
    assert_allclose(rows.loc[1234, ["estimate", "stderr"]].tolist(), [expected[0], expected[4]])


@given(st.integers(1, 20), st.integers(1, 9), st.permutations([1, 2, 3]))
def test_a_replication_depends_only_on_seed_scenario_and_number(count, block_size, values):
    expected = run_study(simulate_line, n_datasets=20, scenarios=[{"a": 1}]).rows()
    rows = run_study(
        simulate_line, n_datasets=count, block_size=block_size, scenarios={"a": values}
    ).rows()
    assert_allclose(rows.query("a == 1")["estimate"], expected["estimate"][:count], rtol=1e-12)
    assert rows["estimate"].is_unique


BUFFER = types.SimpleNamespace(y=np.zeros(ROW_COUNT))


def write_to_buffer(x, y):
    BUFFER.y[:] = y
    return x, BUFFER.y


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x[y > 0].tolist() + [0, 1, 2], y[y > 0].tolist() + [0, 1, 5]),  # noqa: RUF005
        lambda x, y: (pd.Series(x), pd.Series(y)),
        lambda x, y: (pd.DataFrame({"x": x}), y),
        lambda x, y: {"x": "x", "y": "y", "data": pd.DataFrame({"x": x, "y": y, "text": "a"})},
        lambda x, y: {"x": "x", "y": "y", "data": pl.DataFrame({"x": x, "y": y})},
        lambda x, y: {"x": x, "y": y, "weights": 2.0},
        write_to_buffer,
    ],
    ids=["ragged", "series", "frame", "pandas data", "polars data", "weights", "buffer"],
)
def test_a_numpy_simulator_may_return_anything_that_fit_takes(convert, tmp_path):
    def make_simulator(factor):
        def simulate(rng, scenario):
            x, y = simulate_line(rng, scenario)
            return convert(x, factor * y)

        return simulate

    run_study(make_simulator(1), n_datasets=3, store=tmp_path)
    result = run_study(make_simulator(1), n_datasets=5, store=tmp_path)
    for number, estimate in enumerate(result.rows()["estimate"]):
        data = result.dataset(number)
        columns = data.get("data", data)
        assert_allclose(estimate, np.polyfit(np.ravel(columns["x"]), columns["y"], 1)[0])
    assert result.rows()["estimate"].is_unique
    with pytest.raises(ValueError, match="made other data"):
        run_study(make_simulator(1.001), n_datasets=5, store=tmp_path)


def test_series_with_different_indices_are_not_stacked_by_position():
    def simulate(rng, scenario):
        x, y = simulate_line(rng, scenario)
        return pd.Series(x), pd.Series(y)[::-1]

    with pytest.raises(ValueError, match="failed on each"):
        run_study(simulate, n_datasets=2)


EXTERNAL_DRAWS = {
    "np.random": lambda: np.random.normal(size=ROW_COUNT),
    "generator": lambda: GENERATOR.normal(size=ROW_COUNT),
    "unseeded": lambda: np.random.default_rng().normal(size=ROW_COUNT),
    "random": lambda: random.gauss(0, 1),
    "scipy": lambda: scipy.stats.t.rvs(3, size=ROW_COUNT),
}


@pytest.mark.parametrize(
    "draw_noise",
    [
        *EXTERNAL_DRAWS.values(),
        lambda: float(CONFIG.generator.random() < 1e-9),
        lambda: float(np.random.default_rng(next(SEEDS)).integers(2)),
        jax.jit(EXTERNAL_DRAWS["unseeded"]),
        lambda: jax.pure_callback(
            lambda: np.float32(random.random()), jax.ShapeDtypeStruct((), "float32")
        ),
    ],
    ids=[*EXTERNAL_DRAWS, "rare event", "bernoulli", "jit", "callback"],
)
def test_randomness_that_does_not_come_from_key_raises(draw_noise):
    def simulate(key, scenario):
        x = jax.random.uniform(key, (ROW_COUNT,))
        return x, 2 * x + draw_noise()

    with pytest.raises(ValueError, match=r"not come from `key`.*`simulate\(rng, scenario\)`"):
        run_study(simulate, n_datasets=2)


def test_a_constant_array_from_another_generator_raises_unless_it_is_seeded():
    def simulate(key, scenario):
        x = np.random.default_rng(scenario["seed_of_x"]).normal(size=ROW_COUNT)
        return x, jax.random.uniform(key, (ROW_COUNT,))

    result = run_study(simulate, n_datasets=2, scenarios={"seed_of_x": [1]})
    assert_array_equal(result.dataset(0)["x"], result.dataset(1)["x"])
    with pytest.raises(ValueError, match="not come from `key`"):
        run_study(simulate, n_datasets=2, scenarios={"seed_of_x": [1, None]})


@pytest.mark.parametrize(
    ("name", "probability"),
    [*((name, 1) for name in EXTERNAL_DRAWS), ("np.random", 0.02), ("generator", 0.02)],
)
def test_randomness_that_does_not_come_from_rng_raises(name, probability):
    draw_noise = EXTERNAL_DRAWS[name]

    def simulate(rng, scenario):
        x, y = simulate_line(rng, scenario)
        return x, y + draw_noise() if rng.random() < probability else y

    with pytest.raises(ValueError, match="not come from `rng`"):
        run_study(simulate, n_datasets=200)


@pytest.mark.parametrize(
    "simulate",
    [
        lambda key, scenario: (
            x := jax.random.uniform(key, (ROW_COUNT,)),
            2 * x + np.random.default_rng(0).normal(size=ROW_COUNT),
        ),
        lambda rng, scenario: (
            x := rng.normal(size=ROW_COUNT),
            np.exp(x) + abs(x) * scipy.stats.t.rvs(3, size=ROW_COUNT, random_state=1),
        ),
        lambda rng, scenario: simulate_line(np.random.default_rng(0), scenario),
    ],
    ids=["key", "rng", "unused rng"],
)
def test_noise_from_a_fixed_seed_raises(simulate):
    with pytest.raises(ValueError, match=r"the same noise.*`simulate\(rng, scenario\)`"):
        run_study(simulate, n_datasets=2)


def test_seeded_row_effects_and_noise_that_is_drawn_outside_are_accepted():
    noise = np.random.default_rng(0).normal(size=ROW_COUNT)

    def simulate_effects(rng, scenario):
        x, y = simulate_line(rng, scenario)
        return x, y + 30 * np.random.default_rng(0).normal(size=ROW_COUNT)

    def simulate_assignment(rng, scenario):
        x = rng.permutation(ROW_COUNT) % 2
        return x, 2 * x + noise

    for simulate in (simulate_effects, simulate_assignment):
        assert run_study(simulate, n_datasets=3).rows()["estimate"].is_unique


def test_a_global_generator_may_be_seeded_from_rng():
    def simulate(rng, scenario):
        random.seed(int(rng.integers(2**32)))
        return np.arange(3), [random.random() for _ in range(3)]

    assert_same_rows(run_study(simulate, n_datasets=4), run_study(simulate, n_datasets=4))


@pytest.mark.parametrize(
    ("simulate", "note"),
    [
        (lambda rng, scenario: jax.random.normal(rng, (2, 5)), "name it `key`"),
        (lambda generator, scenario: generator.normal(size=(2, 5)), "parameter named `rng`"),
    ],
)
def test_the_wrong_name_for_the_first_parameter_is_explained(simulate, note):
    with pytest.raises((TypeError, AttributeError), match=note):
        run_study(simulate, n_datasets=2)


LAZY_SCRIPT = """
import jaxreg
lazy import numpy as np
lazy import package_that_is_not_installed
lazy import wsgiref.util
lazy from statistics import median

def simulate(rng, scenario):
    x = np.arange(1, 6)
    return x, 2 * x + rng.normal(size=5)

def estimate_slope(x, y):
    if len(x) > 5:
        return package_that_is_not_installed.fit(x, y)
    return {"x": median(b / a for a, b in zip(x, y)) + wsgiref.util.is_hop_by_hop("no")}

settings = dict(
    simulate=simulate, methods={"median": estimate_slope}, truth={"x": 2}, n_datasets=20, seed=0
)
"""
needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="No `lazy import`.")


@needs_lazy_imports
def test_functions_with_lazy_imports_resume_and_run_on_executors(tmp_path):
    class PicklingExecutor:
        def submit(self, function, *arguments):
            future = Future()
            future.set_result(function(*pickle.loads(pickle.dumps(arguments))))
            return future

    expected = run_script(execute_script(LAZY_SCRIPT))
    assert_same_rows(run_script(execute_script(LAZY_SCRIPT), executor=PicklingExecutor()), expected)
    namespace = execute_script(LAZY_SCRIPT)
    unresolved = compute_identity(namespace["estimate_slope"])
    run_script(namespace, store=tmp_path, n_datasets=10)
    assert compute_identity(namespace["estimate_slope"]) == unresolved
    assert_same_rows(run_script(namespace, store=tmp_path), expected)


@needs_lazy_imports
def test_a_pickled_function_imports_lazy_submodules_in_a_new_process():
    source = LAZY_SCRIPT.replace("lazy import package_that_is_not_installed", "")
    payload = pickle_by_value(execute_script(source)["estimate_slope"])
    worker = "import pickle, sys; print(pickle.load(sys.stdin.buffer)([1], [3]))"
    command = [sys.executable, "-c", worker]
    output = subprocess.run(command, input=payload, capture_output=True, check=True, timeout=120)
    assert output.stdout.strip() == b"{'x': 3.0}"
