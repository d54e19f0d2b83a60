"""Fits with a noise model maximise the exact likelihood, and refuse what has no meaning."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import families
from jaxreg.noise import AR, Extra, LogLinear, Power
from jaxreg.numerics import autoregression
from tests.noise.reference import (
    X,
    build_correlation,
    compute_log_likelihood,
    get_values,
    make_series,
    maximize,
)

MEAN = 2 + 3 * X
Y = MEAN * (1 + 0.1 * make_series([0.6]))
TIMES = np.arange(len(X))
BOTH = jaxreg.Linear(noise=[Power(), AR()])


def compute_joint_likelihood(intercept, slope, noise_sd, power, coefficient):
    mean = intercept + slope * X
    correlation = build_correlation([coefficient], TIMES)
    return compute_log_likelihood(Y, mean, abs(noise_sd) * abs(mean) ** power, correlation)


def test_public_module_shows_only_the_models():
    assert dir(jaxreg.noise) == ["AR", "Extra", "LogLinear", "Power"]


@given(st.lists(st.floats(-0.8, 0.8), min_size=1, max_size=3))
def test_partial_autocorrelations_give_the_autoregression_s_correlations(partials):
    coefficients = autoregression.compute_coefficients(np.array(partials))
    assert_allclose(autoregression.compute_partials(coefficients), partials, atol=1e-12)
    # The last coefficient of each order's Yule-Walker solution is that partial autocorrelation.
    correlation = build_correlation(coefficients, np.arange(len(partials) + 1))
    for order, partial in enumerate(partials, 1):
        solution = np.linalg.solve(correlation[:order, :order], correlation[0, 1 : order + 1])
        assert solution[-1] == pytest.approx(partial, abs=1e-4)


@pytest.mark.extended
def test_power_with_ar_matches_a_direct_maximization():
    fit = jaxreg.fit(BOTH, X, Y)
    expected, log_likelihood = maximize(compute_joint_likelihood, [2, 3, 0.1, 1, 0.5])
    assert fit.names == ("intercept", "x")
    assert list(fit.summary().index) == [*fit.names, "noise_sd", "noise_power", "ar1"]
    assert_allclose([fit[name] for name in fit.summary().index], expected, rtol=1e-5)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-8)
    assert fit.aic == pytest.approx(2 * 5 - 2 * log_likelihood)
    assert fit.bic == pytest.approx(np.log(40) * 5 - 2 * log_likelihood)


@settings(max_examples=8)
@given(st.floats(-20, 20), st.floats(-20, 20), st.floats(-100, 100))
def test_results_follow_the_units(y_exponent, x_exponent, shift):
    y_unit = 10**y_exponent
    x_unit = 10**x_exponent
    base = jaxreg.fit(BOTH, X, Y)
    fit = jaxreg.fit(BOTH, (X + shift) * x_unit, -Y * y_unit)
    assert_allclose(fit.stderr[1] * x_unit / y_unit, base.stderr[1], rtol=1e-6)
    for name in ("noise_power", "ar1"):
        assert_allclose(fit.summary().loc[name], base.summary().loc[name], rtol=1e-6)
    band = fit.predict((X + shift) * x_unit).prediction_band()[:, ::-1] / -y_unit
    assert_allclose(band, base.predict(X).prediction_band(), rtol=1e-6)


def test_new_rows_have_the_model_s_noise():
    fit = jaxreg.fit(BOTH, X, Y)
    prediction = fit.predict([1, 5, 10], covariance="reml")
    noise_sd = np.sqrt(prediction.observed_sd**2 - prediction.sd**2)
    ratios = noise_sd / (fit["noise_sd"] * prediction.mean ** fit["noise_power"])
    # The correction for bias raises a small sample's variance.
    assert ((ratios > 1) & (ratios < 1.4)).all()
    stated = fit.predict([1, 10], sigma=2)
    assert_allclose(stated.observed_sd, np.hypot(stated.sd, 2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Power("1"), "`power` must be a finite number"),
        (lambda: AR(0), "`order` must be a whole number"),
        (lambda: LogLinear(["x"]), "`formula` must be a string"),
        (lambda: jaxreg.Linear(noise=Power), "got the class Power"),
        (lambda: jaxreg.Linear(noise=[Power(), Extra()]), "at most one variance model"),
        (lambda: jaxreg.Linear(noise=AR(), ridge=1), "`ridge`"),
        (lambda: jaxreg.Linear(noise=AR(), family=families.Poisson()), "follows from its mean"),
        (lambda: jaxreg.Polynomial(2, noise=AR(), family=families.Huber()), "Gaussian likelihood"),
        (lambda: jaxreg.curves.power_law(noise=Power(), family=families.Gamma()), "its mean"),
        (lambda: jaxreg.fit(jaxreg.Linear(noise=Extra()), X, Y), "needs `sigma`"),
        (lambda: jaxreg.fit(BOTH, X, Y, sigma=1), "`sigma` states the noise sd"),
        (lambda: jaxreg.fit(BOTH, X, Y, cov=np.eye(40)), "`cov` states the errors"),
        (lambda: jaxreg.fit(BOTH, X, Y, sigma=1, sigma_x=1), "`sigma_x` states the errors"),
        (lambda: jaxreg.fit(BOTH, {"ar1": X}, Y), "'ar1' would name both"),
        (lambda: jaxreg.fit(BOTH, X, MEAN), "fits `y` exactly"),
        (lambda: jaxreg.fit(BOTH, X, np.r_[Y[:4], [np.nan] * 36], missing="drop"), "too few rows"),
        (lambda: jaxreg.fit(jaxreg.Linear(), X, Y, covariance="reml"), "`noise=`"),
        (lambda: jaxreg.bootstrap(jaxreg.fit(BOTH, X, Y), scheme="pairs"), "break the series"),
        (
            lambda: jaxreg.bootstrap(
                jaxreg.fit(BOTH, X, Y), truth={"intercept": 1, "x": 1, "ar1": 1}
            ),
            "stationary",
        ),
    ],
)
def test_meaningless_settings_name_their_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "nothing before its `~`"),
        ("~ 1", "at least one term"),
        ("~ x - 1", "its intercept"),
        ("~ y", "reads the response"),
        ("~ depth", "depth"),
        ("~ x + I(2 * x)", "collinear"),
        ("~ log(x - 1)", "not finite at row 0"),
        ("~ sparse", "missing or infinite"),
    ],
)
def test_invalid_noise_formula_names_its_cause(formula, message):
    table = {"x": X, "y": Y, "sparse": np.where(X > 9, np.nan, X)}
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(jaxreg.Linear("y ~ x", noise=LogLinear(formula)), data=table)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:Passing several requirements:DeprecationWarning")
def test_ar_matches_statsmodels_with_missing_rows():
    from statsmodels.tsa.arima.model import ARIMA

    y = MEAN + make_series([0.9, -0.4], seed=1)
    y[[0, 7, 8, 20, 22]] = np.nan
    fit = jaxreg.fit(jaxreg.Linear(noise=AR(2)), X, y, missing="drop")
    peer = ARIMA(y, X, order=(2, 0, 0))
    expected = peer.fit(method_kwargs={"maxiter": 500})
    assert_allclose([*fit.params, fit["ar1"], fit["ar2"]], expected.params[:4], atol=2e-3)
    correlations = build_correlation([fit["ar1"], fit["ar2"]], np.arange(3))[0, 1:]
    innovation_variance = fit["noise_sd"] ** 2 * (1 - correlations @ get_values(fit)[-2:])
    values = [*fit.params, fit["ar1"], fit["ar2"], innovation_variance]
    assert fit.log_likelihood == pytest.approx(peer.loglike(np.array(values)), abs=1e-7)
    assert fit.log_likelihood >= expected.llf - 1e-7


@pytest.mark.extended
def test_log_linear_with_ar_in_interleaved_groups_matches_a_direct_maximization():
    rng = np.random.default_rng(2)
    groups = rng.integers(3, size=40)
    times = pd.Series(groups).groupby(groups).cumcount().to_numpy()
    site = rng.choice(["a", "b"], 40).astype(object)
    weights = rng.uniform(1, 2, 40)
    correlation = build_correlation([0.5, 0.2], times, groups)
    y = MEAN + np.where(site == "b", 3, 1) * (np.linalg.cholesky(correlation) @ rng.normal(size=40))
    is_kept = ~np.isin(TIMES, [5, 17])
    table = pd.DataFrame({"x": X, "y": y, "site": np.where(is_kept, site, None), "g": groups})
    model = jaxreg.Linear("y ~ x", noise=[AR(2), LogLinear("~ site")])
    fit = jaxreg.fit(model, data=table, groups="g", weights=weights, missing="drop")
    is_b = (site == "b")[is_kept]
    relative_weights = weights[is_kept] / weights[is_kept].mean()

    def compute_likelihood(intercept, slope, noise_sd, log_ratio, *coefficients):
        sd = noise_sd * np.exp(log_ratio * (is_b - is_b.mean())) / np.sqrt(relative_weights)
        correlation = build_correlation(coefficients, times[is_kept], groups[is_kept])
        return compute_log_likelihood(y[is_kept], intercept + slope * X[is_kept], sd, correlation)

    expected, log_likelihood = maximize(compute_likelihood, [2, 3, 2, 1, 0.4, 0.1])
    assert fit.n_dropped == 2
    assert_allclose(get_values(fit), expected, rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-8)
    prediction = fit.predict({"x": [5, 5], "site": ["a", "b"]}, weights=1, covariance="reml")
    noise_sd = np.sqrt(prediction.observed_sd**2 - prediction.sd**2)
    assert np.log(noise_sd[1] / noise_sd[0]) == pytest.approx(fit["log_sd[site[T.b]]"], abs=0.1)
    with pytest.raises(ValueError, match="has the columns site"):
        fit.predict([5], weights=1).prediction_band()


@pytest.mark.extended
def test_extra_matches_a_direct_maximization_and_can_be_zero():
    sigma = 0.2 + X / 5
    noise = np.random.default_rng(3).normal(size=40)
    model = jaxreg.Linear(noise=Extra())
    y = MEAN + np.hypot(sigma, 1.5) * noise
    fit = jaxreg.fit(model, X, y, sigma=sigma)
    expected, log_likelihood = maximize(
        lambda a, b, extra: compute_log_likelihood(y, a + b * X, np.hypot(sigma, extra)), [2, 3, 1]
    )
    assert_allclose(get_values(fit), expected, rtol=1e-5)
    assert fit.aic == pytest.approx(2 * 3 - 2 * log_likelihood)
    assert "noise_sd" not in fit

    y = MEAN + sigma * noise / 2
    fit = jaxreg.fit(model, X, y, sigma=sigma)
    plain = jaxreg.fit(jaxreg.Linear(), X, y, sigma=sigma)
    assert fit["extra_sd"] == 0 < fit.summary().loc["extra_sd", "upper"]
    assert_allclose([*fit.params, *fit.stderr], [*plain.params, *plain.stderr])


@pytest.mark.extended
def test_curve_with_proportional_noise_over_six_decades_matches_a_direct_maximization():
    x = X[:37]  # The device pads these rows.
    y = 1e3 * np.exp(-1.5 * x) * (1 + 0.1 * np.random.default_rng(4).normal(size=37))
    model = jaxreg.curves.exponential_decay(noise=Power(1))
    fit = jaxreg.fit(model, x, y)

    def compute_likelihood(amplitude, rate, offset, noise_sd):
        mean = 1e3 * amplitude * np.exp(-rate * x) + 1e-4 * offset
        return compute_log_likelihood(y, mean, noise_sd * abs(mean))

    expected, log_likelihood = maximize(compute_likelihood, [1, 1.5, 0.01, 0.1])
    assert_allclose(get_values(fit), expected * [1e3, 1, 1e-4, 1], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-8)


@pytest.mark.extended
def test_constant_variance_gets_the_textbook_interval():
    y = MEAN + np.random.default_rng(5).normal(size=40)
    fit = jaxreg.fit(jaxreg.Linear(noise=Power(0)), X, y, covariance="reml")
    plain = jaxreg.fit(jaxreg.Linear(), X, y, covariance="classical")
    assert_allclose(fit.interval(), plain.interval())
    assert_allclose(fit.predict(X).prediction_band(), plain.predict(X).prediction_band())
    with pytest.raises(ValueError, match="The mean is 0 at row 0"):
        jaxreg.fit(jaxreg.Linear(intercept=False, noise=Power(1)), X - 1, y)


@pytest.mark.extended
def test_ar_of_a_global_fit_has_one_series_in_each_level():
    levels = np.arange(len(X)) % 2
    curve = jaxreg.Curve(lambda x, a, b: a + b * x, [1, 1], noise=AR())
    fit = jaxreg.fit(curve, X, Y, by=levels, shared=["b"])
    correlation = build_correlation([fit["ar1"]], TIMES // 2) * (levels == levels[:, None])
    sd = np.full(len(X), fit["noise_sd"])
    assert fit.log_likelihood == pytest.approx(
        compute_log_likelihood(Y, fit.fitted, sd, correlation)
    )
