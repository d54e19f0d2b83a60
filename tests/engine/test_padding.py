"""Nearby sizes and settings share compiled code, and padding changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxreg
from jaxreg import Curve, Linear, RadialBasis
from jaxreg.engine import compiled
from jaxreg.engine.padding import compute_padded_size
from jaxreg.families import Quantile
from jaxreg.means.traced import TracedCurve
from jaxreg.solvers.iterative.kernel import IterativeKernel
from tests.helpers import SCHEMES, fit_quantile_by_simplex, make_groups, make_regression_data


@pytest.fixture
def compilations(monkeypatch):
    """Return a list that gains an entry whenever anything in the process is compiled."""
    monkeypatch.setattr(compiled, "MAX_KERNELS", 10**6)
    events = []

    def record_compilation(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@given(st.integers(1, 10**7))
def test_padding_is_small_and_twenty_consecutive_sizes_give_at_most_four_lengths(n):
    assert n <= compute_padded_size(n) <= max(n + 15, n * (1.25 if n <= 1024 else 1.0625))
    assert len({compute_padded_size(n + k) for k in range(20)}) <= 4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_new_seeds_counts_and_nearby_sizes_compile_nothing(compilations, scheme):
    for seed, (n, count) in enumerate([(40, 100), (33, 2001), (38, 777)]):
        fit = jaxreg.fit(
            Linear(), *make_regression_data(n, seed=seed), groups=make_groups(scheme, n)
        )
        before = len(compilations)
        repr(jaxreg.bootstrap(fit, count, scheme=scheme, seed=seed))
        assert seed == 0 or len(compilations) == before


def test_nearby_numbers_of_indices_and_rbf_widths_compile_nothing(compilations, rng):
    for iteration, (n, width) in enumerate([(40, 1.0), (35, 1.4)]):
        x, y = make_regression_data(n, 1)
        before = len(compilations)
        jaxreg.bootstrap(
            jaxreg.fit(Linear(), x, y), indices=rng.integers(n, size=(60 + iteration, n))
        )
        jaxreg.bootstrap(jaxreg.fit(RadialBasis(width), x, y), 50, scheme="parametric")
        assert iteration == 0 or len(compilations) == before


def make_decay_data(n, seed=0):
    x = np.linspace(0.1, 4, n)
    return x, 3 * np.exp(-x) + 0.05 * np.random.default_rng(seed).normal(size=n)


@pytest.mark.extended
def test_every_kind_of_reweighting_of_a_curve_shares_one_compiled_solver(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_KERNELS", 10**6)
    model = Curve(lambda x, a, k: a * jnp.exp(-k * x), [2, 2])
    fit = jaxreg.fit(model, *make_decay_data(17))
    jaxreg.bootstrap(fit, 50, scheme="pairs")
    # Tracing any search again would now raise. Each kind of split still compiles its own sampler.
    monkeypatch.delattr(IterativeKernel, "solve_replicate")
    for n in (20, 24):
        fit = jaxreg.fit(model, *make_decay_data(n))
        jaxreg.bootstrap(fit, 300, scheme="pairs")
        assert jaxreg.loo(fit).params.shape == (n, 2)
        assert not jaxreg.cross_validate(fit, jaxreg.splits.KFold(n // 4)).status.any()


def test_every_quantile_shares_one_compiled_solver_and_matches_simplex(compilations):
    x, y = make_regression_data(37)
    for iteration, q in enumerate([0.5, 0.2, 0.9]):
        before = len(compilations)
        fit = jaxreg.fit(Linear(family=Quantile(q)), x, y)
        assert_allclose(fit.params, fit_quantile_by_simplex(x, y, q), atol=1e-7)
        assert iteration == 0 or len(compilations) == before


WINDOW = np.linspace(1, 2, 21)
NOT_POINTWISE = {
    "first point": lambda x, a: a * (x - x[0]),
    "mean": lambda x, a: a * (x - x.mean()),
    "length": lambda x, a: a * x / len(x),
    "branch on length": lambda x, a: a * x if len(x) < 22 else a + x,
    "branch on short length": lambda x, a: a * x if len(x) > 5 else a + x,
    "running sum": lambda x, a: a * jnp.cumsum(x),
    "reversal": lambda x, a: a * x[::-1],
    "index": lambda x, a: a * jnp.arange(len(x)) + 0 * x,
    "captured array": lambda x, a: a * x * WINDOW,
    "sort inside a call": lambda x, a: a * jax.jit(jnp.sort)(x),
    "all pairs": lambda x, a: a * (x[:, None] * x[None]).max(axis=0),
}
POINTWISE = {
    "switch": (lambda x, a: jnp.where(x > a, jnp.sin(x) ** 2, 0), 1),
    "sigmoid": (lambda x, a: jax.nn.sigmoid(a * x), 1),
    "constant": (lambda x, a: a, 1),
    "columns": (lambda x, a: a * x[:, 0] + x[:, 1], 2),
    "rows unpacked": (lambda x, a: a * sum(x.T), 2),
    "product": (lambda x, a: x @ jnp.array([a, 1.0]), 2),
}


@pytest.mark.parametrize("name", NOT_POINTWISE)
def test_a_curve_that_is_not_pointwise_is_never_padded(name):
    assert not TracedCurve.from_function(NOT_POINTWISE[name], (True,), 1, 21).is_pointwise


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_curve_is_the_same_for_any_number_of_points(name):
    f, d = POINTWISE[name]
    first, second = (TracedCurve.from_function(f, (True,), d, n) for n in (21, 300))
    assert first.is_pointwise and first == second


def test_an_unpadded_curve_is_fitted_and_refitted_as_scipy_does(rng):
    def compute_curve(x, a, k, xp=jnp):
        return a * xp.exp(-k * (x - x.mean()))

    x, y = make_decay_data(21)
    indices = rng.integers(21, size=(2, 21))
    fit = jaxreg.fit(Curve(lambda x, a, k: compute_curve(x, a, k), [1, 1]), x, y)
    estimates = [fit.params, *jaxreg.bootstrap(fit, indices=indices).draws]
    for actual, rows in zip(estimates, [np.arange(21), *indices], strict=True):
        expected = curve_fit(
            lambda x, a, k, rows=rows: compute_curve(x, a, k, np)[rows], x, y[rows], [1, 1]
        )[0]
        assert_allclose(actual, expected, rtol=1e-5)
