"""On a GPU, each entry point and model gives the CPU's draws, and its results to rounding.

These skip without a GPU. With one, run ``pytest tests/test_gpu.py``.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import GP, Linear
from jaxreg.engine.outputs import OutputCollector
from jaxreg.families import Binomial, Huber, Poisson, Quantile, StudentT
from jaxreg.splits import KFold
from tests.engine.helpers import run_small_study
from tests.helpers import METHODS, SCHEMES, make_groups, make_regression_data

pytestmark = pytest.mark.gpu

N = 60
X = np.linspace(0.2, 4, N)
STACK = 3 * np.exp(-X) + np.random.default_rng(0).normal(0, 0.1, (5, N))
COUNTS = np.random.default_rng(0).poisson(5 * np.exp(-X / 2), (5, N))
DECAY = jaxreg.Curve(lambda x, a, rate: a * jnp.exp(-rate * x), [2, 2])
# Each model, its data, its options and its tolerance, which is larger for iterative solvers.
MODELS = {
    "polynomial": (jaxreg.Polynomial(3, ridge=0.1), STACK, {}, 1e-10),
    "radial basis": (jaxreg.RadialBasis(1, ridge=0.1), STACK, {}, 1e-9),
    "curve": (DECAY, STACK, {}, 1e-7),
    "errors in x": (DECAY, STACK, {"sigma": 0.1, "sigma_x": 0.02}, 1e-6),
    "Huber": (Linear(family=Huber()), STACK, {}, 1e-5),
    "StudentT": (Linear(family=StudentT()), STACK, {}, 1e-5),
    "Quantile": (Linear(family=Quantile(0.7)), STACK, {}, 1e-5),
    "Binomial": (Linear(family=Binomial()), COUNTS, {"trials": 20}, 1e-7),
    "Poisson": (Linear(family=Poisson()), COUNTS, {}, 1e-7),
    "GP": (GP(), STACK, {}, 1e-3),
    "sparse GP": (GP(inducing=np.linspace(0.2, 4, 6)), STACK, {}, 1e-3),
}


@pytest.fixture
def assert_gpu_matches_cpu(monkeypatch):
    """Return a function that asserts that `compute_arrays` matches on the GPU and the CPU."""
    add_outputs = OutputCollector.add_outputs
    used_devices = set()

    def record_devices(collector, chunks, outputs):
        used_devices.update(jax.tree.leaves(outputs)[0].devices())
        add_outputs(collector, chunks, outputs)

    def run_on_device(device, compute_arrays):
        used_devices.clear()
        with jax.default_device(device):
            arrays = compute_arrays()
        assert device in used_devices
        return arrays

    def assert_arrays_match(compute_arrays, tolerance):
        gpu = jax.devices()[0]
        cpu = jax.devices("cpu")[-1]
        assert gpu != cpu
        gpu_arrays = run_on_device(gpu, compute_arrays)
        cpu_arrays = run_on_device(cpu, compute_arrays)
        for actual, expected in zip(gpu_arrays, cpu_arrays, strict=True):
            assert np.isfinite(expected).all()
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)

    monkeypatch.setattr(OutputCollector, "add_outputs", record_devices)
    return assert_arrays_match


def test_only_large_jobs_run_on_the_gpu_by_default():
    fit = jaxreg.fit(Linear(), X, STACK[0])
    assert jaxreg.bootstrap(fit, 99).device == "cpu"
    assert jaxreg.bootstrap(fit, 10**6).device == jax.devices()[0].device_kind


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_draws_the_same_resamples(assert_gpu_matches_cpu, scheme):
    def compute_arrays():
        fit = jaxreg.fit(Linear(), *make_regression_data(N), groups=make_groups(scheme, N))
        boot = jaxreg.bootstrap(fit, 999, scheme=scheme, seed=0)
        return boot.draws, boot["noise_sd"], boot.interval(method="studentized")

    assert_gpu_matches_cpu(compute_arrays, 1e-10)


def test_intervals_derived_quantities_and_bands(assert_gpu_matches_cpu):
    def compute_arrays():
        boot = jaxreg.bootstrap(jaxreg.fit(Linear(), X, STACK[0]), 999, scheme="pairs", seed=0)
        root = boot.derive(lambda p: jnp.divide(-p["intercept"], p["x"]))
        intervals = (boot.interval(method=method) for method in METHODS)
        return *intervals, root.draws, boot.predict(X).confidence_band()

    assert_gpu_matches_cpu(compute_arrays, 1e-10)


@pytest.mark.parametrize(("n", "d", "count"), [(N, 2, 250_001), (5001, 30, 99), (400, 140, 99)])
def test_many_chunks_and_large_designs(assert_gpu_matches_cpu, n, d, count):
    fit = jaxreg.fit(Linear(), *make_regression_data(n, d))
    assert_gpu_matches_cpu(
        lambda: [jaxreg.bootstrap(fit, count, scheme="pairs", seed=0).draws], 1e-10
    )


@pytest.mark.parametrize("scheme", ["pairs", "wild"])
def test_float32_keeps_more_digits_than_tf32_would(scheme):
    fit = jaxreg.fit(Linear(), *make_regression_data(1024, 15))
    single, double = (
        jaxreg.bootstrap(fit, 999, scheme=scheme, seed=0, precision=precision).draws
        for precision in ("float32", "float64")
    )
    # TF32 has 10 bits, and would err by about a thousandth of a standard error.
    assert 0 < (np.abs(single - double) / fit.stderr).max() < 5e-5


@pytest.mark.parametrize("name", MODELS)
def test_each_model_with_each_entry_point(assert_gpu_matches_cpu, name):
    model, y, options, tolerance = MODELS[name]
    schemes = ["wild" if name == "Quantile" else "parametric"]
    if not isinstance(model, GP | jaxreg.RadialBasis):
        schemes.append("pairs")

    def compute_arrays():
        fit = jaxreg.fit(model, X, y[0], **options)
        resample = partial(jaxreg.bootstrap, fit, 50, seed=0)
        draws = [resample(scheme=scheme).draws for scheme in schemes]
        folds = jaxreg.cross_validate(fit, KFold(5), seed=0)
        held_out = jaxreg.loo(fit).predictions, folds.predictions
        return fit.params, fit.predict(X).sd, *draws, *held_out

    assert_gpu_matches_cpu(compute_arrays, tolerance)


@pytest.mark.parametrize("name", ["polynomial", "curve", "Poisson", "GP"])
def test_stacks(assert_gpu_matches_cpu, name):
    model, y, options, tolerance = MODELS[name]

    def compute_arrays():
        fits = jaxreg.fit_many(model, X, y, **options)
        return fits.params, jaxreg.bootstrap(fits, 20, scheme="parametric", seed=0).draws

    assert_gpu_matches_cpu(compute_arrays, tolerance)


def test_a_gp_too_large_for_the_small_kernel(assert_gpu_matches_cpu):
    def compute_arrays():
        x, y = make_regression_data(300, 2)
        fit = jaxreg.fit(GP(restarts=0), x, np.sin(x).sum(axis=1) + y / 20)
        return fit.log_likelihood, fit.fitted

    assert_gpu_matches_cpu(compute_arrays, 1e-3)


def test_a_study(assert_gpu_matches_cpu):
    assert_gpu_matches_cpu(lambda: [run_small_study()], 1e-10)


@pytest.mark.parametrize("model", [Linear(), jaxreg.Curve(lambda x, a, b: a + b * x, [1, 1])])
def test_the_posterior_matches_the_analytic_posterior(model):
    # Chains amplify rounding, so only their distribution can match the CPU's.
    fit = jaxreg.fit(model, X, STACK[0], sigma=0.5)
    post = jaxreg.posterior(fit, priors="flat", seed=0)
    assert (np.abs(post.mean - fit.params) < 0.1 * fit.stderr).all()
    assert_allclose(post.sd, fit.stderr, rtol=0.08)
