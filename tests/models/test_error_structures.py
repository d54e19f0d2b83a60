"""Errors in x, and correlated errors."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxreg
from jaxreg import Linear
from tests.helpers import (
    SINGLE_BOOTSTRAP_METHODS,
    assert_coverage,
    make_design,
    make_regression_data,
)

ROW_COUNT = 30
TIMES = np.linspace(0, 4, ROW_COUNT)
SIGMA = np.linspace(0.05, 0.15, ROW_COUNT)
LAGS = np.abs(np.subtract.outer(np.arange(ROW_COUNT), np.arange(ROW_COUNT)))
COV = np.outer(SIGMA, SIGMA) * 0.7**LAGS
DECAY = jaxreg.Curve(lambda x, a, b: a * jnp.exp(-b * x), [1, 1])


def evaluate_decay(x, a, b):
    return a * np.exp(-b * x)


def make_data_with_x_errors(*stack_shape):
    rng = np.random.default_rng(3)
    shape = (*stack_shape, ROW_COUNT)
    x = TIMES + rng.normal(0, 0.1, shape)
    y = evaluate_decay(TIMES, 3, 0.7) + SIGMA * rng.normal(size=shape)
    return x, y


def fit_orthogonal(f, start, x, y, sigma_x, sigma):
    """Fit `f` by orthogonal distance regression, with each true `x` as an extra parameter."""
    param_count = len(start)

    def compute_residuals(z):
        shifts = z[param_count:].reshape(x.shape)
        return np.append((f(x + shifts * sigma_x, *z[:param_count]) - y) / sigma, shifts)

    optimum = optimize.least_squares(
        compute_residuals,
        np.append(start, np.zeros(x.size)),
        "3-point",
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
    )
    return (
        optimum.x[:param_count],
        np.linalg.inv(optimum.jac.T @ optimum.jac)[:param_count, :param_count],
        2 * optimum.cost,
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "f"),
    [(DECAY, evaluate_decay), (jaxreg.Polynomial(2), lambda x, a, b, c: a + b * x + c * x**2)],
    ids=["Curve", "Polynomial"],
)
def test_orthogonal_fits_and_their_refits_match_brute_force(model, f, rng):
    x, y = make_data_with_x_errors()
    fit = jaxreg.fit(model, x, y, sigma=SIGMA, sigma_x=0.1)
    params, covariance, chi2 = fit_orthogonal(f, fit.params * 1.1, x, y, 0.1, SIGMA)
    assert_allclose(fit.params, params, rtol=1e-7)
    assert_allclose(fit.covariance(), covariance, rtol=1e-6)
    assert_allclose(fit.reduced_chi2 * fit.df_residual, chi2, rtol=1e-10)
    assert_allclose(fit.residuals, y - f(x, *params), atol=1e-6)

    indices = rng.integers(ROW_COUNT, size=(3, ROW_COUNT))
    expected = [fit_orthogonal(f, params, x[k], y[k], 0.1, SIGMA[k])[0] for k in indices]
    assert_allclose(jaxreg.bootstrap(fit, indices=indices).draws, expected, rtol=1e-5)

    # Fixing the first parameter at a limit of its profile interval increases chi-square by 1.96².
    limit = fit.interval(method="profile")[0, 0]
    profile_chi2 = fit_orthogonal(
        lambda x, *free_params: f(x, limit, *free_params), params[1:], x, y, 0.1, SIGMA
    )[2]
    assert_allclose(profile_chi2 - chi2, stats.chi2.ppf(0.95, 1), rtol=1e-6)


def test_sigma_x_is_accepted_by_name_or_by_position():
    x, y = make_regression_data()
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y, "error": 0.3})
    expected = fit_orthogonal(lambda x, *p: make_design(x) @ p, np.ones(3), x, y, [0, 0.3], 1)[0]
    for sigma_x in ({"b": 0.3}, {"b": "error"}, [0, 0.3], [0, "error"], np.tile([0, 0.3], (40, 1))):
        fit = jaxreg.fit(Linear(), ["a", "b"], "y", data=table, sigma=1, sigma_x=sigma_x)
        assert_allclose(fit.params, expected, rtol=1e-7)


def test_deming_regression_with_a_large_offset_matches_the_closed_form():
    x, y = make_regression_data(200_000, d=1)
    (xx, xy), (_, yy) = np.cov(x[:, 0], y)
    slope = (yy - 4 * xx + np.hypot(yy - 4 * xx, 4 * xy)) / (2 * xy)
    fit = jaxreg.fit(Linear(), x + 1e6, y, sigma=1, sigma_x=0.5)
    assert_allclose(fit.params[1], slope, rtol=1e-8)


@pytest.mark.extended
def test_the_parametric_bootstrap_perturbs_x_and_y():
    fits = jaxreg.fit_many(DECAY, *make_data_with_x_errors(2000), sigma=SIGMA, sigma_x=0.1)
    assert_coverage(fits.interval(), [3, 0.7])
    fit = jaxreg.fit(DECAY, TIMES, evaluate_decay(TIMES, 3, 0.7), sigma=SIGMA, sigma_x=0.1)
    boot = jaxreg.bootstrap(fit, 2000, seed=0)
    assert boot.scheme == "parametric"
    # Each sd has a Monte Carlo error of 1.6%.
    assert_allclose(boot.stderr, fits.params.std(axis=0), rtol=0.09)
    for method in SINGLE_BOOTSTRAP_METHODS:
        assert (0.5 * fit.stderr > np.abs(boot.interval(method=method) - fit.interval()).T).all()
    with pytest.raises(ValueError, match="errors in x"):
        jaxreg.bootstrap(fit, scheme="wild")


def make_correlated_response(*stack_shape):
    noise = np.random.default_rng(4).multivariate_normal(np.zeros(ROW_COUNT), COV, stack_shape)
    return evaluate_decay(TIMES, 3, 0.7) + noise


def test_generalized_least_squares_matches_statsmodels():
    y = make_correlated_response()
    fit = jaxreg.fit(jaxreg.Polynomial(2), TIMES, y, cov=COV)
    expected = sm.GLS(y, np.vander(TIMES, 3, increasing=True), COV).fit()
    assert_allclose(fit.params, expected.params, rtol=1e-10)
    assert_allclose(fit.covariance(), expected.normalized_cov_params, rtol=1e-10)
    assert_allclose(
        [fit.reduced_chi2, *fit.residuals], [expected.scale, *expected.resid], rtol=1e-8
    )
    assert_allclose(fit.log_likelihood, stats.multivariate_normal(fit.fitted, COV).logpdf(y))
    diagonal, independent = (
        jaxreg.fit(Linear(), TIMES, y, **options)
        for options in ({"cov": np.diag(SIGMA**2)}, {"sigma": SIGMA})
    )
    assert_allclose(diagonal.summary(), independent.summary(), rtol=1e-9)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "f"),
    [(DECAY, evaluate_decay), (Linear(), lambda x, a, b: a + b * x)],
    ids=["Curve", "Linear"],
)
def test_correlated_fits_and_their_splits_match_curve_fit(model, f):
    y = make_correlated_response()

    def fit_with_scipy(rows):
        options = {"absolute_sigma": True, "xtol": 1e-14, "ftol": 1e-14}
        return optimize.curve_fit(f, TIMES[rows], y[rows], sigma=COV[np.ix_(rows, rows)], **options)

    fit = jaxreg.fit(model, TIMES, y, cov=COV)
    assert_allclose(fit.params, fit_with_scipy(np.arange(ROW_COUNT))[0], rtol=1e-7)
    assert_allclose(fit.covariance(), fit_with_scipy(np.arange(ROW_COUNT))[1], rtol=1e-5)
    expected = np.array(
        [fit_with_scipy(np.delete(np.arange(ROW_COUNT), row))[0] for row in range(ROW_COUNT)]
    )
    assert_allclose(jaxreg.loo(fit).predictions, f(TIMES, *expected.T), atol=1e-5)
    splits = [(np.arange(12), [20, 21]), (np.arange(5, ROW_COUNT), [0])]
    expected = [fit_with_scipy(train)[0] for train, _ in splits]
    assert_allclose(jaxreg.cross_validate(fit, splits).params, expected, rtol=1e-5)

    ragged_stack = np.array([y, np.where(np.arange(ROW_COUNT) % 3, y, np.nan)])
    expected = fit_with_scipy(np.flatnonzero(np.arange(ROW_COUNT) % 3))[0]
    assert_allclose(
        jaxreg.fit(model, TIMES, ragged_stack[1], cov=COV, missing="drop").params, expected, 1e-7
    )
    assert_allclose(
        jaxreg.fit_many(model, TIMES, ragged_stack, cov=COV, missing="drop").params[1],
        expected,
        1e-7,
    )

    boot = jaxreg.bootstrap(fit, 2000, seed=0)
    assert boot.scheme == "parametric"
    assert_allclose(boot.stderr, fit.stderr, rtol=0.07)
    with pytest.raises(ValueError, match="undo the correlations"):
        jaxreg.bootstrap(fit, scheme="pairs")


INVALID_ERROR_STRUCTURES = {
    "needs `sigma` as well": {"sigma_x": 0.1},
    "`sigma_x` must be 0 or above": {"sigma": 1, "sigma_x": -1},
    "`sigma_x` names z": {"sigma": 1, "sigma_x": {"z": 1}},
    "`sigma_x` has missing": {"sigma": 1, "sigma_x": SIGMA * np.nan},
    "not positive definite": {"cov": np.ones((ROW_COUNT, ROW_COUNT))},
    "symmetric": {"cov": np.triu(COV)},
    "pass their sds as `sigma`": {"cov": SIGMA},
    "leave out `groups`": {"cov": COV, "groups": np.arange(ROW_COUNT) // 3},
    "not both": {"cov": COV, "sigma": 1},
}


@pytest.mark.parametrize("message", INVALID_ERROR_STRUCTURES)
def test_invalid_error_structures_are_rejected(message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(Linear(), TIMES, make_correlated_response(), **INVALID_ERROR_STRUCTURES[message])


def test_york_regression_finds_the_lower_of_two_minima(rng):
    x, y = rng.normal(size=(2, 300, 6))
    sigma_x, sigma = rng.lognormal(-1, 1.5, (2, 300, 6))
    fits = jaxreg.fit_many(Linear(), x, y, sigma=sigma, sigma_x=sigma_x)
    slopes = np.tan(np.linspace(-1.57, 1.57, 2000))[:, None, None]
    weights = 1 / (sigma**2 + (slopes * sigma_x) ** 2)
    residuals = y - slopes * x
    residuals -= np.average(residuals, -1, weights, keepdims=True)
    min_chi2 = (weights * residuals**2).sum(axis=-1).min(axis=0)
    assert np.mean(fits.reduced_chi2 * 4 <= min_chi2 * (1 + 1e-9)) > 0.98


@pytest.mark.extended
@pytest.mark.optimized
def test_errors_in_x_fit_converges_on_peaks_and_on_timestamps(rng):
    x = np.linspace(1, 10, 25)
    x_observed = x + rng.normal(0, 0.3, (200, 25))
    noise = rng.normal(0, 0.1, (200, 25))
    peak = 10 * np.exp(-((x - 5) ** 2) / 2)
    uncertainties = {"sigma": 0.1, "sigma_x": 0.3}
    assert not jaxreg.fit_many(
        jaxreg.curves.gaussian_peak(), x_observed, peak + noise, **uncertainties
    ).status.any()
    baseline, shifted = (
        jaxreg.fit_many(Linear(), x_observed + offset, x + noise, **uncertainties)
        for offset in (0, 1.7e9)
    )
    assert_allclose(shifted.params[:, 1], baseline.params[:, 1], rtol=1e-5)
