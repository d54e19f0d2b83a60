import pickle

import mpmath
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxreg
from jaxreg import Linear, Polynomial
from tests.helpers import assert_coverage, fit_least_squares, make_design, make_regression_data

SEEDS = st.integers(0, 2**32 - 1)


@given(SEEDS, st.integers(8, 60), st.integers(1, 4), st.booleans())
def test_weighted_fit_matches_statsmodels(seed, n, d, intercept):
    x, y = make_regression_data(n, d, seed)
    weights = np.random.default_rng(seed).uniform(0.2, 5, n)
    fit = jaxreg.fit(Linear(intercept=intercept), x, y, weights=weights, covariance="classical")
    expected = sm.WLS(y, make_design(x) if intercept else x, weights).fit()
    assert_allclose(fit.params, expected.params, atol=1e-11)
    assert_allclose(fit.residuals, expected.resid, atol=1e-11)
    assert_allclose(fit.interval(0.9), expected.conf_int(0.1), atol=1e-10)
    assert_allclose([1 - fit.r2, fit.log_likelihood], [1 - expected.rsquared, expected.llf], 1e-10)
    for kind in ("HC0", "HC1", "HC2", "HC3"):
        assert_allclose(fit.covariance(kind), getattr(expected, f"cov_{kind}"), atol=1e-11)
    expected_prediction = expected.get_prediction(
        make_design(x) if intercept else x, weights=weights
    )
    prediction = fit.predict(x, weights=weights)
    assert_allclose(prediction.confidence_band(), expected_prediction.conf_int(), atol=1e-9)
    assert_allclose(prediction.prediction_band(), expected_prediction.conf_int(obs=True), atol=1e-9)


def test_groups_change_stderr_but_not_params(rng):
    x, y = make_regression_data(60)
    groups = rng.integers(9, size=60)
    fit = jaxreg.fit(Linear(), x, y, groups=[f"site {g}" for g in groups], covariance="cluster")
    expected = sm.OLS(y, make_design(x)).fit(
        cov_type="cluster", cov_kwds={"groups": groups}, use_t=True
    )
    assert_allclose(fit.params, fit_least_squares(x, y))
    assert_allclose(fit.interval(), expected.conf_int())


@pytest.mark.parametrize(("n", "d"), [(40, 3), (10, 25)])
def test_ridge_matches_scikit_learn_on_standardized_columns(n, d):
    x, y = make_regression_data(n, d)
    x *= np.logspace(-3, 3, d)
    fit = jaxreg.fit(Linear(ridge=2.5), x, y, covariance="classical")
    expected = Ridge(2.5).fit(x / x.std(axis=0), y)
    assert_allclose(fit.params, [expected.intercept_, *expected.coef_ / x.std(axis=0)], rtol=1e-9)

    smoother = np.column_stack(
        [fit_least_squares(x, unit, penalty=2.5 * x.var(axis=0)) for unit in np.eye(n)]
    )
    residual_matrix = np.eye(n) - make_design(x) @ smoother
    variance = np.sum((residual_matrix @ y) ** 2) / np.sum(residual_matrix**2)
    assert_allclose(fit.stderr, np.sqrt(variance * np.sum(smoother**2, axis=1)), rtol=1e-8)
    assert "penalised" in repr(fit)


def test_polynomial_ridge_penalizes_powers_of_centered_x(rng):
    x = rng.uniform(0, 3, 30)
    y = rng.normal(size=30)
    powers = (x - x.mean())[:, None] ** [1, 2, 3]
    expected = make_design(powers) @ fit_least_squares(powers, y, penalty=4 * powers.var(axis=0))
    assert_allclose(jaxreg.fit(Polynomial(3, ridge=4), x + 100, y).fitted, expected, atol=1e-11)


@pytest.mark.parametrize("intercept", [True, False])
def test_polynomial_in_years_matches_200_digit_arithmetic(rng, intercept):
    x = np.arange(1990.0, 2021)
    y = rng.normal(size=31)
    fit = jaxreg.fit(Polynomial(8, intercept=intercept), x, y)
    min_power = 0 if intercept else 1
    with mpmath.workdps(200):
        design = mpmath.matrix([[mpmath.mpf(v) ** k for k in range(min_power, 9)] for v in x])
        exact = mpmath.lu_solve(design.T * design, design.T * mpmath.matrix(y.tolist()))
        fitted = [float(v) for v in design * exact]
    assert_allclose(fit.params, [float(v) for v in exact], rtol=1e-12)
    assert_allclose(fit.predict(x).mean, fitted, atol=1e-12)


@pytest.mark.parametrize("x", [np.arange(2000, 2021), 1_700_000_000 + np.arange(100)])
def test_large_offset_in_x_preserves_precision(x):
    assert_allclose(jaxreg.fit(Linear(), x, 0.5 * x + 3).params, [3, 0.5], rtol=1e-12)


def test_known_sigma_determines_covariance_and_likelihood(rng):
    x, y = make_regression_data()
    sigma = rng.uniform(0.5, 2, 40)
    fit = jaxreg.fit(Linear(), x, y, sigma=sigma)
    whitened = make_design(x) / sigma[:, None]
    assert_allclose(fit.covariance(), np.linalg.inv(whitened.T @ whitened))
    assert_allclose(np.diff(fit.interval()).ravel(), 2 * scipy.stats.norm.ppf(0.975) * fit.stderr)
    assert_allclose(fit.log_likelihood, scipy.stats.norm.logpdf(y, fit.fitted, sigma).sum())
    assert_allclose(fit.aic, 6 - 2 * fit.log_likelihood)
    assert_allclose(fit.reduced_chi2, np.sum((fit.residuals / sigma) ** 2) / 37)
    assert_allclose(jaxreg.fit(Linear(), x, y, sigma=10 * sigma).stderr, 10 * fit.stderr)


def test_fit_is_invariant_to_the_scale_of_weights(rng):
    x, y = make_regression_data()
    weights = rng.uniform(0.5, 2, 40)
    first, second = (jaxreg.fit(Linear(ridge=1), x, y, weights=k * weights) for k in (1, 100))
    for name in ("params", "stderr", "noise_sd", "log_likelihood", "r2"):
        assert_allclose(getattr(first, name), getattr(second, name), rtol=1e-12)


def test_zero_weight_equals_dropping_the_row():
    x, y = make_regression_data()
    y[:5] = 1e9
    actual = jaxreg.fit(Linear(), x, y, weights=y < 1e9)
    expected = jaxreg.fit(Linear(), x[5:], y[5:])
    for name in ("params", "stderr", "noise_sd", "bic", "r2"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-10)
    assert_allclose(actual.fitted, make_design(x) @ expected.params)


def test_prediction_band_requires_sigma_at_new_points(rng):
    x, y = make_regression_data()
    fit = jaxreg.fit(Linear(), x, y, sigma=rng.uniform(1, 2, 40))
    assert np.isfinite(fit.predict(x).confidence_band()).all()
    with pytest.raises(ValueError, match=r"predict\(x, sigma="):
        fit.predict(x).prediction_band()
    prediction = fit.predict(x, sigma=3)
    assert_allclose(prediction.observed_sd**2, prediction.sd**2 + 9)


def test_summary_reports_underestimated_sigma():
    text = " ".join(repr(jaxreg.fit(Linear(), *make_regression_data(), sigma=0.01)).split())
    assert all(phrase in text for phrase in ("reduced_chi2", "rest on the error bars", "disagree"))


def test_simultaneous_band_has_nominal_joint_coverage():
    x, y, _ = jaxreg.datasets.noisy_line(12, n_datasets=4000, seed=0)
    grid = np.sinh(np.linspace(-7, 7, 400)) + 5
    band = jaxreg.fit_many(Linear(), x, y).predict(grid).confidence_band(simultaneous=True)
    deviations = band - (1 + 2 * grid)[:, None]
    assert_coverage(np.column_stack([deviations[..., 0].max(1), deviations[..., 1].min(1)]), 0)


def test_saturated_fit_has_no_intervals():
    fit = jaxreg.fit(Linear(), [0, 1], [1, 3])
    assert_allclose(fit.params, [1, 2])
    assert np.isnan(fit.stderr).all()
    for call in (fit.interval, fit.predict([2]).confidence_band, lambda: jaxreg.bootstrap(fit)):
        with pytest.raises(ValueError, match="as many parameters as rows"):
            call()


@pytest.mark.parametrize(
    "model", [Linear(), Linear(ridge=1), Polynomial(2), Polynomial(2, ridge=1)]
)
@pytest.mark.parametrize("has_shared_x", [True, False])
@pytest.mark.parametrize("variant", [None, "sigma", "weights", "groups", "ragged"])
def test_stack_equals_separate_fits(rng, model, has_shared_x, variant):
    x = rng.normal(size=(1 if has_shared_x else 4, 20))
    y = rng.normal(size=(4, 20))
    row_values = rng.uniform(1, 2, (4, 20))
    shared_options = {"groups": np.arange(20) // 3} if variant in ("groups", "ragged") else {}
    per_dataset_options = {variant: row_values} if variant in ("sigma", "weights") else {}
    if variant == "ragged":
        y[1, 14:] = np.nan
        y[2, :4] = np.nan
    stack = jaxreg.fit_many(model, x, y, missing="drop", **shared_options, **per_dataset_options)
    for k in range(4):
        options = shared_options | dict.fromkeys(per_dataset_options, row_values[k])
        single_fit = jaxreg.fit(model, x[k % len(x)], y[k], missing="drop", **options)
        for name in ("params", "stderr", "noise_sd", "aic", "r2", "n_dropped"):
            assert_allclose(
                getattr(stack, name)[k], getattr(single_fit, name), rtol=1e-9, err_msg=name
            )
        assert_allclose(
            stack.predict([0, 1]).confidence_band()[k], single_fit.predict([0, 1]).confidence_band()
        )
        assert_allclose(jaxreg.loo(stack).stderr[k], jaxreg.loo(single_fit).stderr)
        assert_allclose(jaxreg.loo(stack).scores().loc[k], jaxreg.loo(single_fit).scores())


def test_failed_dataset_keeps_its_index_and_does_not_affect_others(rng):
    x = rng.normal(size=(4, 20))
    y = rng.normal(size=(4, 20))
    x[1] = 2.0
    y[3] = np.nan
    stack = jaxreg.fit_many(Linear(), x, y, missing="drop")
    assert stack.status.tolist() == [0, jaxreg.Status.RANK_DEFICIENT] * 2
    assert_allclose(stack.params[2], fit_least_squares(x[2], y[2]))
    boot = jaxreg.bootstrap(stack, 199, seed=0)
    loo = jaxreg.loo(stack)
    for values in (stack.interval(), stack.fitted, boot.interval(), boot.stderr, loo.predictions):
        assert np.isnan(values[1::2]).all() and np.isfinite(values[::2]).all()
    assert "2 rank deficient" in repr(stack) and "398 rank deficient" in repr(boot)
    assert "Undefined" in repr(loo)


def test_results_are_independent_of_their_inputs_and_can_be_pickled():
    x, y = make_regression_data()
    fit = jaxreg.fit(Linear(), x, y)
    expected = y.copy()
    x[:] = 0
    y[:] = 0
    assert_allclose(fit.fitted + fit.residuals, expected)
    with pytest.raises(ValueError, match="read-only"):
        fit.params[0] = 0
    for result in (fit, fit.summary(), jaxreg.loo(fit), jaxreg.bootstrap(fit, 99, seed=0)):
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_stderr_of_a_parameter_determined_by_one_group_is_nan(rng):
    groups = np.arange(60) // 5
    y = rng.normal(size=60)
    x = np.column_stack([rng.normal(size=60), groups == 0])
    fit = jaxreg.fit(Linear(), x, y, groups=groups)
    boot = jaxreg.bootstrap(fit, 199, seed=0)
    for values in (fit.stderr, fit.interval()[:, 0], boot.stderr, boot.interval()[:, 0]):
        assert np.isnan(values).tolist() == [False, False, True]
    assert "one group alone" in repr(fit)
    assert np.isnan(jaxreg.loo(fit).predictions).tolist() == (groups == 0).tolist()
