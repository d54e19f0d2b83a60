"""The search that follows a failed or worthless fit, and optima at which a term vanishes."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares

import jaxreg
from jaxreg.means.traced import TracedCurve
from jaxreg.solvers.iterative import fits
from jaxreg.solvers.iterative.like_terms import order_like_terms
from jaxreg.solvers.iterative.problem import IterativeProblem

X = np.linspace(0, 100, 300)
NOISE = np.random.default_rng(0).normal(0, 0.1, len(X))


def sine(x, frequency):
    return jnp.sin(frequency * x)


def wave(x, amplitude, frequency, phase, offset, *, xp=jnp):
    return amplitude * xp.sin(frequency * x + phase) + offset


def peak(x, height, center, width, offset, *, xp=jnp):
    return height * xp.exp(-0.5 * ((x - center) / width) ** 2) + offset


def three_peaks(x, h1, c1, w1, h2, c2, w2, h3, c3, w3, *, xp=jnp):
    terms = (h1, c1, w1), (h2, c2, w2), (h3, c3, w3)
    return sum(peak(x, *term, 0, xp=xp) for term in terms)


def fit_from_truth(f, x, y, truth):
    tolerances = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
    return least_squares(lambda p: f(x, *p, xp=np) - y, truth, x_scale="jac", **tolerances).x


def test_sine_started_on_a_side_lobe_finds_its_frequency_and_not_an_alias():
    y = np.sin(1.759 * X) + NOISE
    expected = least_squares(lambda p: np.sin(p * X) - y, [1.759], xtol=1e-14).x
    assert_allclose(jaxreg.fit(jaxreg.Curve(sine, [1.5]), X, y).params, expected, rtol=1e-8)


@pytest.mark.extended
def test_stack_of_waves_reaches_the_optimum_near_each_truth_in_any_units():
    rng = np.random.default_rng(1)
    truths = rng.uniform([0.5, 0.3, -3, -1], [2, 8, 3, 1], (5, 4))
    y = np.array([wave(X, *truth, xp=np) for truth in truths]) + NOISE
    expected = [
        wave(X, *fit_from_truth(wave, X, row, truth), xp=np)
        for row, truth in zip(y, truths, strict=True)
    ]
    for unit in (1, 1e-6):
        model = jaxreg.Curve(wave, [1, 0.05 / unit, 0, 0])
        stack = jaxreg.fit_many(model, X * unit, y)
        assert_allclose(stack.fitted, expected, atol=1e-5)
        assert_allclose(stack["frequency"] * unit, truths[:, 1], atol=0.002)


@pytest.mark.extended
@pytest.mark.parametrize("start", [(1, 500, 1, 0), (0, 10, 0.01, 0), (1, -3000, 0.1, 5)])
def test_peak_is_found_from_a_start_that_no_row_sees(start):
    y = peak(X, 2, 61, 3, 1, xp=np) + NOISE
    fit = jaxreg.fit(jaxreg.Curve(peak, start), X, y)
    assert_allclose(fit.params, fit_from_truth(peak, X, y, [2, 61, 3, 1]), rtol=1e-6)


def test_small_peak_that_the_start_chose_is_kept_without_a_wider_search(monkeypatch):
    monkeypatch.setattr(fits, "find_best_starts", None)
    y = peak(X, 1.2, 20, 2, 0, xp=np) + peak(X, 6, 70, 2, 0, xp=np) + NOISE
    fit = jaxreg.fit(jaxreg.Curve(peak, [1, 21, 2, 0]), X, y)
    assert fit.r2 < 0.03
    assert abs(fit["center"] - 20) < 0.2


def test_line_through_the_origin_keeps_its_negative_r2():
    y = 5 - 0.01 * X + NOISE
    fit = jaxreg.fit(jaxreg.Curve(lambda x, slope: slope * x, [1]), X, y)
    assert fit.r2 < 0
    assert_allclose(fit.params, X @ y / (X @ X), rtol=1e-10)


@pytest.mark.extended
def test_peak_whose_height_reaches_zero_is_moved_to_the_missing_one():
    truth = [1, 30, 4, 0.6, 42, 3, 0.3, 80, 2]
    y = three_peaks(X, *truth, xp=np) + NOISE / 5 - 0.02 * (abs(X - 60) < 8)
    bounds = dict.fromkeys(("h1", "h2", "h3", "w1", "w2", "w3"), (0, None))
    model = jaxreg.Curve(three_peaks, [1, 29, 4, 0.5, 43, 3, 0.01, 60, 1], bounds=bounds)
    expected = fit_from_truth(three_peaks, X, y, truth)
    assert_allclose(jaxreg.fit(model, X, y).params, expected, rtol=1e-6)


@pytest.mark.extended
def test_height_of_zero_is_a_fit_whose_center_and_width_have_no_errors():
    y = peak(X, -0.05, 50, 10, 1, xp=np) + NOISE
    bounds = {"height": (0, None), "center": (48, 52), "width": (6, 12)}
    model = jaxreg.Curve(peak, [1, 50, 8, 0], bounds=bounds)
    fit = jaxreg.fit(model, X, y, covariance="classical")
    assert fit["height"] == 0
    assert fit.at_bound[0]
    assert_allclose(fit["offset"], y.mean(), rtol=1e-10)
    columns = np.stack([peak(X, 1, fit["center"], fit["width"], 0, xp=np), np.ones(len(X))])
    variances = np.diag(np.linalg.inv(columns @ columns.T)) * len(X) * y.var() / (len(X) - 4)
    assert_allclose(fit.stderr, np.sqrt([variances[0], np.nan, np.nan, variances[1]]), rtol=1e-8)
    assert "removes the term that holds center" in " ".join(repr(fit).split())
    assert np.isfinite(fit.predict(X).confidence_band()).all()
    assert np.isnan(fit.derive(lambda p: 2 * p["width"]).stderr).all()

    held_out = (y.sum() - y) / (len(y) - 1)
    assert_allclose(jaxreg.loo(fit).predictions, held_out, rtol=1e-7)
    limits = jaxreg.bootstrap(fit, 199, seed=0).interval()
    assert_allclose(limits[1:3], [bounds["center"], bounds["width"]])
    assert limits[0, 0] == 0
    assert y.mean() - 0.03 < limits[3, 0] < y.mean() < limits[3, 1] < y.mean() + 0.03


@pytest.mark.parametrize("layout", [[0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]])
def test_like_peaks_take_the_order_of_their_starts(layout):
    def two_peaks(x, *params):
        h1, c1, w1, h2, c2, w2 = (params[layout.index(index)] for index in range(6))
        return peak(x, h1, c1, w1, 0) + peak(x, h2, c2, w2, 0)

    curve = TracedCurve.from_function(two_peaks, (True,) * 6, 1, len(X))
    # Both starts are left of both peaks, and their heights suggest the opposite order.
    start = np.array([[2.0, 5, 3, 1, 10, 3]])[:, layout]
    ordered = np.array([1.0, 30, 4, 2, 70, 2])
    upper = np.full((1, 6), np.inf)
    problem = IterativeProblem(
        X[None, None], None, None, None, start, -upper, upper, None, fixed=np.zeros((1, 0))
    )
    params = np.stack([ordered, np.roll(ordered, 3)])[:, layout]
    actual = order_like_terms(curve, problem, params, np.isin(layout, [0, 3]))
    assert_array_equal(actual, params[[0, 0]])


@pytest.mark.extended
def test_wider_search_keeps_peaks_in_the_order_of_their_starts():
    y = three_peaks(X, 0.6, 25, 2, 2, 50, 2, 1, 75, 2, xp=np) + NOISE / 5
    fit = jaxreg.fit(jaxreg.Curve(three_peaks, [1, 400, 2, 1, 300, 2, 1, 500, 2]), X, y)
    assert_allclose(fit.params[1::3], [50, 25, 75], atol=0.2)
