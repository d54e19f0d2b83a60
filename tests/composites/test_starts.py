"""The starts that curves take from the data lead to the optimum."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxreg
from benchmarks.ready_problems import DESIGNS, draw_problems
from benchmarks.ready_starts import search_stack
from jaxreg import Curve, curves, families
from tests.composites.helpers import (
    TRUTH,
    X,
    compute_gaussian,
    compute_spectrum,
    fit_with_scipy,
    make_model,
    make_spectrum,
)

pytestmark = pytest.mark.extended


def assert_reaches_optimum(model, f, x, truth, noise_sd, seed=0):
    y = f(x, *truth) + np.random.default_rng(seed).normal(0, noise_sd, len(x))
    fit = jaxreg.fit(model, x, y)
    assert_allclose(fit.params, fit_with_scipy(f, x, y, truth, x_scale="jac")[0], rtol=2e-6)
    return fit


def test_a_faint_narrow_peak_is_found_among_thousands_of_points():
    def compute_peak(x, height, center, width, offset):
        return compute_gaussian(x, height, center, width) + offset

    x = np.arange(4000.0)
    for seed in range(15):
        truth = [3 * (-1) ** seed, 100 + 251.3 * seed, 4, 10]
        assert_reaches_optimum(curves.gaussian_peak(), compute_peak, x, truth, 1, seed)


@pytest.mark.parametrize("signs", [(1, 1), (-1, -1), (1, -1)])
def test_peaks_and_dips_are_found_in_any_units_and_order_of_rows(rng, signs):
    truth = TRUTH * [signs[0], 1, 1, signs[1], 1, 1, 1, 1]
    fit = assert_reaches_optimum(make_model(), compute_spectrum, X, truth, 0.05)
    order = rng.permutation(len(X))
    y = fit.fitted + fit.residuals
    other = jaxreg.fit(make_model(), 3e-5 * (X[order] + 1e4), 7e9 * y[order])
    assert_allclose(other.fitted, 7e9 * fit.fitted[order], atol=7e9 * 1e-7)
    assert_allclose(other["a_center"], 3e-5 * (fit["a_center"] + 1e4))


def test_each_data_set_of_a_stack_gets_its_own_fit(rng):
    y = make_spectrum(shape=(12,), noise_sd=0.15)
    y[::2, rng.integers(0, len(X), 6)] = np.nan
    y[5] = np.nan
    centers = np.linspace(3.3, 3.7, 12)
    fits = jaxreg.fit_many(make_model(), X, y, missing="drop")
    started = jaxreg.fit_many(make_model({"start": {"center": centers}}), X, y, missing="drop")
    assert np.flatnonzero(fits.status).tolist() == [5]
    assert_allclose(started.params, fits.params, rtol=1e-6)
    assert started[3].model.start.values["a_center"] == centers[3]
    for index in (0, 1, 2):
        single = jaxreg.fit(make_model(), X, y[index], missing="drop")
        assert_allclose(fits.params[index], single.params, rtol=1e-6)
        assert_allclose(fits.peaks().stderr[index], single.peaks().stderr, rtol=1e-5)
        assert_allclose(fits.components(X)["b"].sd[index], single.components(X)["b"].sd, 1e-4)


def test_a_given_center_chooses_the_peak():
    y = make_spectrum(truth=[10, 2, 0.3, 1.5, 7.3, 0.25, 0, 0])
    for center in (7, 7.3, 7.7):
        fit = jaxreg.fit(curves.gaussian_peak(start={"center": center}), X, y)
        assert_allclose(fit["center"], 7.3, atol=0.03)
    for first, second in [
        ({"center": 7.2}, {}),
        ({"center": 7.5}, {"center": 1.8}),
        ({}, {"height": 9, "center": 2.2}),
    ]:
        fit = jaxreg.fit(make_model({"start": first}, {"start": second}), X, y)
        assert_allclose([fit["a_center"], fit["b_center"]], [7.3, 2], atol=0.03)


def test_a_voigt_peak_on_lorentzian_data_rests_on_its_bound_and_can_be_bootstrapped():
    def compute_lorentzian(x, height, center, width, offset):
        return height / (1 + ((x - center) / width) ** 2) + offset

    # These tails are heavier than a Lorentzian's.
    y = make_spectrum(truth=[0, 0, 1, 0, 0], noise_sd=0.01) + (1 + 4 * (X - 4) ** 2) ** -0.9
    fit = jaxreg.fit(curves.voigt_peak(), X, y)
    expected = fit_with_scipy(compute_lorentzian, X, y, [1, 4, 0.5, 0])[0]
    assert_allclose(np.delete(fit.params, 3), expected, rtol=1e-6)
    assert fit["fraction"] == 1 and fit["sigma"] == 0 and np.isfinite(fit.peaks().stderr).all()
    boot = pickle.loads(pickle.dumps(jaxreg.bootstrap(fit, 99, scheme="residual", seed=0)))
    assert not boot.n_failed and np.isfinite(boot.peaks().interval(method="percentile")).all()


def test_a_peak_is_found_on_a_decay():
    def compute_sum(x, height, center, width, amplitude, rate, offset):
        return compute_gaussian(x, height, center, width) + amplitude * np.exp(-rate * x) + offset

    model = curves.gaussian_peak() + curves.exponential_decay()
    for seed, truth in enumerate([[0.4, 2, 0.2, 9, 0.6, 1], [9, 6, 0.8, 1, 0.4, -2]]):
        assert_reaches_optimum(model, compute_sum, X, truth, 0.03, seed)


def test_a_product_of_ready_curves_is_started():
    def compute_product(x, amplitude, frequency, phase, offset, km):
        return (amplitude * np.sin(2 * np.pi * frequency * x + phase) + offset) * x / (km + x)

    model = curves.damped_sine(fixed={"rate": 0}) * curves.michaelis_menten(fixed={"vmax": 1})
    assert_reaches_optimum(model, compute_product, X, [2e-6, 1.3, 1, 5e-6, 2], 2e-7)


def test_ready_peaks_are_found_beside_a_rough_start_of_the_users_baseline():
    def compute_sum(x, height, center, width, level, swing):
        return compute_gaussian(x, height, center, width) + level + swing * np.cos(x / 2)

    baseline = Curve(lambda x, level, swing: level + swing * jnp.cos(x / 2), [0, 1])
    model = curves.gaussian_peak() + baseline
    assert_reaches_optimum(model, compute_sum, X, [0.5, 6, 0.3, 100, -8], 0.05)


def test_counts_of_a_peak_on_a_faint_sloping_background_reach_the_maximum_likelihood(rng):
    truth = np.array([60, 4, 0.4, 3, -0.25])
    y = rng.poisson(compute_spectrum(X, *truth))
    model = Curve(curves.gaussian_peak() + curves.polynomial(1), family=families.Poisson())

    def compute_loss(params):
        mean = np.maximum(compute_spectrum(X, *params), 1e-300)
        return (mean - y * np.log(mean)).sum()

    expected = minimize(
        compute_loss, truth, method="Nelder-Mead", tol=1e-9, options={"maxfev": 9999}
    )
    assert_allclose(jaxreg.fit(model, X, y).params, expected.x, rtol=1e-5)


def test_a_robust_fit_does_not_start_at_an_outlier():
    y = make_spectrum(truth=[1, 6, 0.5, 2, 0])
    y[[10, 95]] += 50
    fit = jaxreg.fit(curves.gaussian_peak(family=families.Huber()), X, y)
    assert_allclose(fit.params, [1, 6, 0.5, 2], atol=0.04)


def test_faint_sums_reach_the_loss_of_a_search_from_the_truth():
    design = DESIGNS["5 Gaussians"]
    # The first optimum converges slowly. In the second, dips can imitate the gaps between peaks.
    problems = [
        [values[index] for values in draw_problems(design, "low", seed, index + 1)]
        for seed, index in ((0, 195), (2, 31))
    ]
    x, y, truth = map(np.array, zip(*problems, strict=True))
    rss = (jaxreg.fit_many(design.model, x, y).residuals ** 2).sum(axis=-1)
    assert (rss <= search_stack(design, x, y, truth) * (1 + 1e-6)).all()
