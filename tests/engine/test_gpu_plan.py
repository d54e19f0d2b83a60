"""A GPU's plan, run on a CPU device: each verb's results, dispatches and transfers.

Within a chunk, dispatches do not grow with the number of data sets. Data go up once, and what comes
down is at most twice the result. `MAX_PADDING` allows for the padding of rows and of chunks.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear
from jaxreg.engine.compiled import Compiled
from jaxreg.models.iterative import stacks as iterative_stacks
from jaxreg.models.least_squares import stacks as linear_stacks
from jaxreg.models.least_squares.refit import LeastSquaresRefit
from jaxreg.studies import Bootstrapped
from tests.engine.helpers import use_gpu_plan

N = 32
MAX_PADDING = 1.5
DECAY = jaxreg.Curve(lambda x, a, rate: a * jnp.exp(-rate * x), [2, 2])
GRID = np.linspace(0.1, 3, N)


@dataclass
class Traffic:
    dispatch_count: int = 0
    upload_bytes: int = 0
    download_bytes: int = 0


def count_host_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))


def measure_traffic(call):
    """Return the result of `call` under a GPU's plan, and its `Traffic`."""
    traffic = Traffic()
    call_compiled = Compiled.__call__
    device_put = jax.device_put
    device_get = jax.device_get

    def record_dispatch(compiled, *arguments):
        traffic.dispatch_count += 1
        traffic.upload_bytes += count_host_bytes(arguments)
        return call_compiled(compiled, *arguments)

    def record_upload(tree, *arguments):
        traffic.upload_bytes += count_host_bytes(tree)
        return device_put(tree, *arguments)

    def record_download(tree):
        host_tree = device_get(tree)
        traffic.download_bytes += count_host_bytes(host_tree)
        return host_tree

    with pytest.MonkeyPatch.context() as patch:
        use_gpu_plan(patch)
        patch.setattr(Compiled, "__call__", record_dispatch)
        patch.setattr(jax, "device_put", record_upload)
        patch.setattr(jax, "device_get", record_download)
        return call(), traffic


def make_lines(count):
    x, noise = np.random.default_rng(0).normal(size=(2, count, N))
    return x, 1 + 2 * x + noise


def make_decays(count):
    return GRID, 3 * np.exp(-GRID) + np.random.default_rng(0).normal(0, 0.1, (count, N))


@pytest.mark.parametrize(("model", "make_data"), [(Linear(), make_lines), (DECAY, make_decays)])
def test_fit_many_returns_only_estimates_and_their_errors(monkeypatch, model, make_data):
    x, y = make_data(64)
    expected = jaxreg.fit_many(model, x, y, covariance="classical")
    expected_default = jaxreg.fit_many(model, x, y)
    for module in (iterative_stacks, linear_stacks):
        monkeypatch.setattr(module, "MIN_DEFERRED_DATASETS", 2)
    monkeypatch.setattr(linear_stacks, "MIN_DEVICE_VALUES", 0)

    def fit_stack(count):
        fits = jaxreg.fit_many(
            model, x if x.ndim == 1 else x[:count], y[:count], covariance="classical"
        )
        return fits.params, fits.covariance(), fits.noise_sd

    result, traffic = measure_traffic(lambda: fit_stack(64))
    assert_allclose(result[0], expected.params, rtol=1e-9)
    assert_allclose(result[1], expected.covariance(), rtol=1e-7)
    assert traffic.dispatch_count <= measure_traffic(lambda: fit_stack(40))[1].dispatch_count
    assert traffic.upload_bytes <= MAX_PADDING * count_host_bytes([x, y])
    assert traffic.download_bytes <= 2 * count_host_bytes(result)

    # The default adds a robust covariance and 7 statistics at most, and still no row.
    # A first call also uploads one small batch, to compile the next kernel ahead.
    measure_traffic(lambda: jaxreg.fit_many(model, x, y))
    fits, default_traffic = measure_traffic(lambda: jaxreg.fit_many(model, x, y))
    added_bytes = default_traffic.download_bytes - traffic.download_bytes
    assert added_bytes <= result[1].nbytes + 7 * result[2].nbytes
    assert default_traffic.upload_bytes == traffic.upload_bytes
    assert_allclose(fits.covariance(), expected_default.covariance(), rtol=1e-7)


def test_a_bootstrap_downloads_its_draws_only_when_asked():
    fit = jaxreg.fit(Linear(), *(values[0] for values in make_lines(1)))
    expected = jaxreg.bootstrap(fit, 999, scheme="pairs", seed=0)
    boot, traffic = measure_traffic(lambda: jaxreg.bootstrap(fit, 999, scheme="pairs", seed=0))
    assert traffic.upload_bytes <= MAX_PADDING * 8 * N * 3
    assert traffic.download_bytes <= 1
    for method in ("percentile", "normal", "bca", "studentized", "calibrated"):
        limits, traffic = measure_traffic(lambda method=method: boot.interval(method=method))
        assert_allclose(limits, expected.interval(method=method), rtol=1e-9)
        # Each limit comes with its Monte Carlo error, and some methods need moments or counts too.
        assert traffic.download_bytes <= 5 * limits.nbytes, method
    draws, traffic = measure_traffic(lambda: boot.draws)
    assert_allclose(draws, expected.draws, rtol=1e-9)
    assert traffic.download_bytes == draws.nbytes


def test_the_bands_of_a_curve_are_reduced_on_the_device():
    x, y = make_decays(1)
    fit = jaxreg.fit(DECAY, x, y[0])

    def compute_bands():
        boot = jaxreg.bootstrap(fit, 999, scheme="residual", seed=0)
        prediction = boot.predict(GRID, method="percentile")
        bands = prediction.confidence_band(), prediction.confidence_band(simultaneous=True)
        return np.array([*bands, prediction.prediction_band()])

    bands, traffic = measure_traffic(compute_bands)
    assert_allclose(bands, compute_bands(), rtol=1e-6)
    assert traffic.download_bytes <= 4 * bands.nbytes


def test_a_study_studentizes_in_the_pass_that_refits(monkeypatch):
    methods = {"t": Bootstrapped(Linear(), 199, scheme="pairs", method="studentized")}
    with monkeypatch.context() as patch:
        patch.delattr(LeastSquaresRefit, "make_covariance_job")
        study = jaxreg.study(simulate_line, methods, truth={"x": 2}, n_datasets=4, seed=0)
    boot = study.replay(3, "t")
    two_pass = jaxreg.bootstrap(boot.fit, 199, scheme="pairs", seed=boot.seed)
    limits = study.rows()[["lower", "upper"]].to_numpy()[3]
    assert_allclose(limits, two_pass.interval(method="studentized")[1], rtol=1e-9)


def test_folds_are_built_on_the_device():
    x, y = make_decays(1)
    fit = jaxreg.fit(DECAY, x, y[0])
    splits = jaxreg.splits.KFold(8, repeats=32)

    def fit_splits():
        return jaxreg.cross_validate(fit, splits, seed=0).params

    params, traffic = measure_traffic(fit_splits)
    assert_allclose(params, fit_splits(), rtol=1e-6)
    # A table of weights would have a value for each row of each split.
    assert traffic.upload_bytes < N * len(params)
    assert traffic.download_bytes <= 2 * params.nbytes


def simulate_line(key, scenario):
    x, noise = jax.random.normal(key, (2, N))
    return x, 1 + 2 * x + noise


@pytest.mark.extended
def test_a_study_of_default_intervals_downloads_no_draws():
    def run_study(count):
        methods = {"default": Bootstrapped(Linear(), 999, scheme="pairs")}
        study = jaxreg.study(simulate_line, methods, truth={"x": 2}, n_datasets=count, seed=0)
        return study.rows()[["estimate", "stderr", "lower", "upper"]].to_numpy()

    rows, traffic = measure_traffic(lambda: run_study(4))
    assert_allclose(rows, run_study(4), rtol=1e-9)
    assert traffic.dispatch_count <= measure_traffic(lambda: run_study(3))[1].dispatch_count
    # The simulated data come down to be checked and factorised.
    assert traffic.download_bytes <= 2 * (rows.nbytes + 4 * 2 * N * 8)
