"""Sigmoids whose best fit is an infinitely steep step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import curves
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.families import Gaussian
from jaxreg.means.traced import TracedCurve
from jaxreg.models.ready import formulas
from jaxreg.solvers.iterative.discontinuities import detect_discontinuities
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem

pytestmark = pytest.mark.extended

X = np.repeat(np.arange(1.0, 9), 3)


def simulate_step(transition=None):
    """Return a step between x = 4 and 5, whose neighbours lie beyond their levels."""
    y = np.random.default_rng(0).normal(np.where(X > 4, 3, 1), 0.1)
    y[X == 4] -= 0.2
    y[X == 5] += 0.2
    if transition is not None:
        y[X == 5] += transition - 3.2
        y[X == 6] += 0.2
    return y


def test_hill_step_has_the_means_of_its_two_sides_and_an_unbounded_slope():
    y = simulate_step()
    fit = jaxreg.fit(curves.hill(), X, y, covariance="classical")
    sides = y.reshape(2, -1)
    assert_allclose(fit.params[:2], sides.mean(axis=1), rtol=1e-7)
    assert 4 < fit["ec50"] < 5
    noise_sd = np.sqrt(12 * sides.var(axis=1).sum() / (len(X) - 4))
    assert_allclose(fit.stderr, np.array([1, 1, np.nan, np.nan]) * noise_sd / np.sqrt(12), 1e-6)
    assert "infinitely steep step" in " ".join(repr(fit).split())
    assert np.isfinite(fit.predict([1, 3, 6, 8]).confidence_band()).all()

    held_out = (sides.sum(axis=1, keepdims=True) - sides) / 11
    assert_allclose(jaxreg.loo(fit).predictions, held_out.ravel(), rtol=1e-5)
    limits = jaxreg.bootstrap(fit, 199, scheme="residual", seed=0).interval()
    assert_allclose(limits[:2], fit.interval()[:2], atol=noise_sd / np.sqrt(12))
    assert 4 < limits[2, 0] < limits[2, 1] < 5
    assert 10 < limits[3, 0] < 100
    assert limits[3, 1] == np.inf


def test_stack_of_logistic_steps_fits_one_x_between_the_levels_exactly():
    y = np.stack([simulate_step(), simulate_step(2.4)])
    stack = jaxreg.fit_many(curves.logistic4(), X, y, covariance="classical")
    parts = [y[1, mask] for mask in (X < 5, X == 5, X > 5)]
    expected = np.concatenate([np.full(len(part), part.mean()) for part in parts])
    assert_allclose(stack.fitted[1], expected, rtol=1e-6)
    noise_sd = np.sqrt(((y[1] - expected) ** 2).sum() / (len(X) - 4))
    assert_allclose(stack.stderr[1], noise_sd / np.sqrt([12, 9, np.nan, np.nan]), rtol=1e-5)
    assert_allclose(stack.params[0, :2], y[0].reshape(2, -1).mean(axis=1), rtol=1e-7)


def test_sigmoid_written_with_numpy_is_a_step_too():
    def sigmoid(x, low, high, midpoint, rate):
        return low + (high - low) / (1 + np.exp(-rate * (x - midpoint)))

    y = simulate_step()
    fit = jaxreg.fit(jaxreg.Curve(sigmoid, [0, 2, 4, 1]), X, y)
    assert_allclose(fit.params[:2], y.reshape(2, -1).mean(axis=1), rtol=1e-6)
    assert np.isnan(fit.stderr[2:]).all()


def test_spike_on_one_x_is_no_discontinuity():
    curve = TracedCurve.from_function(formulas.gaussian_peak, (True,) * 4, 1, len(X))
    params = np.array([[5, 4.01, 0.02, 1]])
    upper = np.full((1, 4), np.inf)
    problem = IterativeProblem(
        X[None, None],
        X[None],
        np.ones((1, len(X))),
        IndependentErrors(None),
        params,
        -upper,
        upper,
        None,
        fixed=np.zeros((1, 0)),
    )
    kernel = IterativeKernel(curve, Gaussian(), holds_nuisance=False, repairs_jacobian=False)
    assert not detect_discontinuities(kernel, problem, params).exponents.any()
