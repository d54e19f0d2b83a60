"""Single fits with each family, against statsmodels, SciPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import jaxreg
from jaxreg import Linear, Status
from jaxreg.families import Binomial, Huber, Poisson, Quantile, StudentT
from jaxreg.numerics.median import compute_weighted_median
from tests.helpers import (
    fit_quantile_by_simplex,
    make_count_data,
    make_design,
    make_heavy_tailed_data,
    make_regression_data,
)

LINKS = sm.families.links
ROBUST_FAMILIES = [Huber(), StudentT(), Quantile(0.5)]


def evaluate_decay(x, a, b):
    return a * jnp.exp(-b * x)


@pytest.mark.parametrize(
    ("link", "statsmodels_link"),
    [("logit", LINKS.Logit), ("probit", LINKS.Probit), ("cloglog", LINKS.CLogLog)],
)
def test_binomial_with_trials_matches_statsmodels(link, statsmodels_link):
    x, y, trials = make_count_data(Binomial())
    fit = jaxreg.fit(Linear(family=Binomial(link)), x, y, trials=trials)
    family = sm.families.Binomial(statsmodels_link())
    expected = sm.GLM(np.column_stack([y, trials - y]), make_design(x), family).fit(tol=1e-14)
    assert_allclose(fit.params, expected.params, rtol=1e-6)
    assert_allclose(fit.stderr, expected.bse, rtol=1e-6)
    assert_allclose(
        [fit.deviance, fit.log_likelihood], [expected.deviance, expected.llf], rtol=1e-9
    )
    assert_allclose(fit.fitted, expected.mu * trials, rtol=1e-6)
    band = expected.get_prediction(make_design(x[:5])).conf_int()
    assert_allclose(fit.predict(x[:5]).confidence_band(), band, rtol=1e-5)
    assert fit.noise_sd is None


def test_poisson_with_exposure_matches_statsmodels_for_linear_and_curve():
    x, y, exposure = make_count_data(Poisson())
    expected = sm.GLM(y, make_design(x), sm.families.Poisson(), exposure=exposure).fit(tol=1e-14)
    rate_curve = jaxreg.Curve(
        lambda x, a, b, c: jnp.exp(a + b * x[:, 0] + c * x[:, 1]), [0, 0, 0], family=Poisson()
    )
    for model in (Linear(family=Poisson()), rate_curve):
        fit = jaxreg.fit(model, x, y, exposure=exposure)
        assert_allclose(fit.params, expected.params, rtol=1e-9)
        assert_allclose(fit.stderr, expected.bse, rtol=1e-8)
        assert_allclose([fit.deviance, fit.aic], [expected.deviance, expected.aic], rtol=1e-9)
        assert_allclose(fit.predict(x, exposure=exposure).mean, expected.mu, rtol=1e-9)
        hc0_covariance = expected.model.fit(cov_type="HC0", tol=1e-14).cov_params()
        assert_allclose(fit.covariance("hc0"), hc0_covariance, rtol=1e-7)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_logistic_ridge_matches_scikit_learn_on_standardized_columns():
    x, y = make_regression_data()
    expected = LogisticRegression(C=1 / 3, solver="newton-cholesky", tol=1e-13)
    expected.fit(x / x.std(axis=0), y > 1)
    fit = jaxreg.fit(Linear(family=Binomial(), ridge=3), x, y > 1)
    assert_allclose(
        fit.params, [*expected.intercept_, *expected.coef_[0] / x.std(axis=0)], rtol=1e-8
    )


def test_student_t_fit_maximizes_the_scipy_likelihood():
    x, y = make_heavy_tailed_data()
    fit = jaxreg.fit(Linear(family=StudentT(3)), x, y)

    def compute_loss(p):
        return -stats.t.logpdf(y, 3, make_design(x) @ p[:3], np.exp(p[3])).sum()

    optimum = optimize.minimize(compute_loss, np.zeros(4), method="BFGS", jac="3-point", tol=1e-9)
    assert_allclose([*fit.params, np.log(fit.noise_sd)], optimum.x, atol=1e-6)
    assert_allclose(fit.log_likelihood, -optimum.fun, rtol=1e-11)


def test_huber_curve_with_known_sigma_matches_scipy():
    x = np.linspace(0, 4, 40)
    rng = np.random.default_rng(0)
    y = 3 * np.exp(-0.7 * x) + 0.1 * rng.standard_t(2, 40)
    fit = jaxreg.fit(jaxreg.Curve(evaluate_decay, [1, 1], family=Huber()), x, y, sigma=0.1)
    expected = optimize.least_squares(
        lambda p: p[0] * np.exp(-p[1] * x) - y,
        [1, 1],
        loss="huber",
        f_scale=0.1345,
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
    )
    assert_allclose(fit.params, expected.x, rtol=1e-7)


def test_huber_sandwich_covariance_uses_per_row_curvature():
    x, y = make_heavy_tailed_data()
    fit = jaxreg.fit(Linear(family=Huber()), x, y)
    z = fit.residuals / fit.noise_sd
    design = make_design(x)
    is_inlier = np.abs(z) <= 1.345
    bread = np.linalg.inv(design[is_inlier].T @ design[is_inlier])
    scores = design * (fit.noise_sd * z.clip(-1.345, 1.345))[:, None]
    correction = 1 + 3 / 40 * is_inlier.var(ddof=1) / is_inlier.mean() ** 2
    assert_allclose(fit.covariance("hc0"), correction**2 * bread @ scores.T @ scores @ bread, 1e-9)


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.5, 0.8]), st.booleans())
def test_quantile_loss_matches_the_simplex_minimum_with_and_without_ties(seed, q, has_ties):
    x, y = make_heavy_tailed_data(seed=seed)
    x, y = (x.round(), y.round()) if has_ties else (x, y)
    fit = jaxreg.fit(Linear(family=Quantile(q)), x, y)
    losses = [
        r @ (q - (r < 0))
        for r in (fit.residuals, y - make_design(x) @ fit_quantile_by_simplex(x, y, q))
    ]
    assert_allclose(*losses, rtol=1e-9)


@pytest.mark.parametrize("bounds", [None, {"b": (0.9, None)}])
@pytest.mark.extended
def test_nelder_mead_does_not_improve_a_quantile_curve_fit(bounds):
    x = np.linspace(0, 4, 40)
    rng = np.random.default_rng(0)
    y = 3 * np.exp(-0.7 * x) + 0.2 * rng.standard_t(2, (30, 40))
    fits = jaxreg.fit_many(
        jaxreg.Curve(evaluate_decay, [1, 1], bounds=bounds, family=Quantile(0.7)), x, y
    )
    assert not fits.status.any() and fits.at_bound.any() == bool(bounds)
    for params, response in zip(fits.params, y, strict=True):

        def compute_loss(p, response=response):
            residuals = response - p[0] * np.exp(-p[1] * x)
            return residuals @ (0.7 - (residuals < 0))

        scipy_bounds = [(None, None), (0.9 if bounds else None, None)]
        optimum = optimize.minimize(
            compute_loss, params, method="Nelder-Mead", bounds=scipy_bounds, tol=1e-10
        )
        assert compute_loss(params) <= optimum.fun * (1 + 1e-8)


@pytest.mark.parametrize("family", ROBUST_FAMILIES, ids=repr)
@given(st.floats(-12, 12), st.floats(-12, 12), st.floats(-1e3, 1e3))
def test_robust_fits_do_not_depend_on_units(family, log_x, log_y, shift):
    x, y = make_heavy_tailed_data()
    x_scale = 10**log_x
    y_scale = 10**log_y
    baseline = jaxreg.fit(Linear(family=family), x, y)
    transformed = jaxreg.fit(Linear(family=family), (x + shift) * x_scale, (y + shift) * y_scale)
    assert_allclose(transformed.params[1:] * x_scale / y_scale, baseline.params[1:], rtol=1e-8)
    assert_allclose(transformed.stderr[1:] * x_scale / y_scale, baseline.stderr[1:], rtol=1e-7)


@pytest.mark.parametrize("family", ROBUST_FAMILIES, ids=repr)
def test_robust_fit_does_not_depend_on_outlier_magnitude(family):
    x, y = make_heavy_tailed_data()
    moderate, extreme = (
        jaxreg.fit(Linear(family=family), x, [outlier, *y[1:]]) for outlier in (1e7, 9.97e36)
    )
    assert_allclose(extreme.params, moderate.params, rtol=1e-6)
    assert_allclose(extreme.stderr, moderate.stderr, rtol=1e-5)


@pytest.mark.parametrize("family", ROBUST_FAMILIES, ids=repr)
@pytest.mark.parametrize("outlier", [0, 50])
def test_robust_fit_recovers_an_exact_line_with_or_without_an_outlier(family, outlier):
    x = make_regression_data()[0]
    fit = jaxreg.fit(
        Linear(family=family), x, 1 + x @ [2, 3] + np.where(np.arange(40) == 7, outlier, 0)
    )
    assert_allclose(fit.params, [1, 2, 3], rtol=1e-10)
    assert not fit.noise_sd and not np.isnan(fit.interval()).any()
    assert_allclose(jaxreg.bootstrap(fit, 99, seed=0).interval().T, [[1, 2, 3]] * 2, rtol=1e-6)


@pytest.mark.parametrize("family", ROBUST_FAMILIES[:2], ids=repr)
def test_robust_stderr_scales_with_sigma_but_not_with_weights(family):
    x, y = make_heavy_tailed_data()
    weights = np.linspace(1, 5, 40)
    first, second = (jaxreg.fit(Linear(family=family), x, y, sigma=s) for s in (1, 10))
    assert_allclose(second.stderr, 10 * first.stderr)
    weighted = jaxreg.fit(Linear(family=family), x, y, weights=100 * weights)
    sqrt_weights = np.sqrt(weights)
    rescaled = jaxreg.fit(
        Linear(family=family, intercept=False),
        make_design(x) * sqrt_weights[:, None],
        y * sqrt_weights,
    )
    assert_allclose(weighted.summary(), rescaled.summary(), rtol=1e-7)


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 3)), min_size=9, max_size=9))
def test_weighted_median_equals_the_median_of_repeated_values(pairs):
    values, repeats = np.array([*pairs, (1, 1)]).T
    values = values * 7.0**values
    with jax.enable_x64(True):
        actual = jax.jit(compute_weighted_median)(values, repeats.astype(float))
    assert_allclose(actual, np.median(np.repeat(values, repeats)), rtol=1e-14)


def test_separation_error_names_the_diverging_parameters():
    x, y = make_regression_data()
    with pytest.raises(ValueError, match="separation"):
        jaxreg.fit(Linear(family=Binomial()), x, x[:, 0] > 0)
    x_with_rare_level = np.column_stack([x[:, 0], np.arange(40) < 3])
    with pytest.raises(ValueError, match=r"separation.* as 'x1' goes to infinity"):
        jaxreg.fit(
            Linear(family=Binomial()), x_with_rare_level, (y > 1) | (x_with_rare_level[:, 1] > 0)
        )
    for rate in (3, 1e9):
        events = np.random.default_rng(0).poisson(rate * (1 - x_with_rare_level[:, 1]))
        with pytest.raises(ValueError, match=r"separation.* as 'x1' goes to infinity"):
            jaxreg.fit(Linear(family=Poisson()), x_with_rare_level, events)
    with pytest.raises(ValueError, match="separation: 'intercept' is infinite"):
        jaxreg.fit(Linear(family=Binomial(), ridge=1), x, np.ones(40))
    curve = jaxreg.Curve(lambda x, a, b: jax.nn.sigmoid(a + b * x), [0, 1], family=Binomial())
    with pytest.raises(ValueError, match="separation"):
        jaxreg.fit(curve, x[:, 0], x[:, 0] > 0.3)


def test_separation_detection_matches_a_linear_program():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 14, 2))
    x[::2] = x[::2].round()
    y = rng.random((300, 14)) < special.expit(x @ [2, 1])
    status = jaxreg.fit_many(Linear(family=Binomial()), x, y).status

    def is_separable(x, y):
        signed_design = make_design(x) * (2 * y - 1)[:, None]
        return (
            optimize.linprog(
                -signed_design.sum(axis=0), -signed_design, np.zeros(14), bounds=(-1, 1)
            ).fun
            < -1e-7
        )

    expected = np.array([is_separable(*pair) for pair in zip(x, y, strict=True)])
    assert 0.1 < expected.mean() < 0.9
    assert (status == np.where(expected, Status.RAN_AWAY, 0)).all()


def test_correctly_classified_extreme_point_is_not_separation():
    x, y = make_regression_data()
    x_with_outlier = np.vstack([[1e6, 1e6], x[1:]])
    fit = jaxreg.fit(Linear(family=Binomial()), x_with_outlier, [True, *(y[1:] > 1)])
    assert_allclose(
        fit.params, sm.Logit(y[1:] > 1, make_design(x[1:])).fit(disp=0).params, rtol=1e-5
    )


@pytest.mark.extended
def test_builtin_curve_fits_sparse_counts():
    x = np.linspace(0, 10, 60)
    mean = 8 * np.exp(-0.5 * ((x - 4) / 0.6) ** 2) + 0.05
    y = np.random.default_rng(0).poisson(mean, (200, 60))
    fits = jaxreg.fit_many(jaxreg.curves.gaussian_peak(family=Poisson()), x, y)
    assert not fits.status.any()
    assert (fits.log_likelihood >= stats.poisson.logpmf(y, mean).sum(axis=1)).all()
    # With a free height and offset, maximum likelihood preserves the total count.
    assert_allclose(fits.fitted.sum(axis=1), y.sum(axis=1), rtol=1e-5)


def test_summary_reports_overdispersion():
    x, y, exposure = make_count_data(Poisson())
    fits = [jaxreg.fit(Linear(family=Poisson()), x, y * k, exposure=exposure) for k in (1, 9)]
    summaries = (str(fit.summary(covariance="classical")) for fit in fits)
    assert ["too narrow" in " ".join(text.split()) for text in summaries] == [False, True]
    assert "overdispersion" in str(fits[1]) and "narrow" not in str(fits[1])


X, Y = make_regression_data()
INVALID_DATA_CASES = {
    "whole numbers, 0 or more": (Poisson(), Y, {}),
    "to `trials`": (Binomial(), np.arange(40), {"trials": 5}),
    "For a share or a rate": (Binomial(), np.full(40, 0.5), {"trials": 4}),
    "`trials` must be whole": (Binomial(), Y > 1, {"trials": 1.5}),
    "`exposure` must be above 0": (Poisson(), Y > 1, {"exposure": 0}),
    "takes no `weights`": (Poisson(), Y > 1, {"weights": np.ones(40)}),
    "no noise sd": (Quantile(), Y, {"sigma": 1}),
    r"families.Binomial\(\)": (Poisson(), Y > 1, {"trials": 3}),
    r"families.Poisson\(\)": (Huber(), Y, {"exposure": 3}),
    "describe Gaussian errors": (Huber(), Y, {"cov": np.eye(40)}),
    "missing or infinite": (Poisson(), Y > 1, {"exposure": np.where(Y > 3, np.nan, 1)}),
}


@pytest.mark.parametrize("message", INVALID_DATA_CASES)
def test_data_invalid_for_the_family_are_rejected(message):
    family, y, arguments = INVALID_DATA_CASES[message]
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(Linear(family=family), X, y, **arguments)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Quantile(50), "between 0 and 1"),
        (lambda: StudentT(0), "`df`"),
        (lambda: Binomial("cauchit"), "`link`"),
        (lambda: Linear(family=Huber), "the class Huber"),
        (lambda: Linear(family="poisson"), "must be a family"),
        (lambda: Linear(family=Quantile(), ridge=1), "units"),
        (lambda: Linear(family=Poisson("identity")), "`Curve`"),
    ],
)
def test_invalid_family_settings_are_rejected(construct, message):
    with pytest.raises((ValueError, TypeError), match=message):
        construct()


def test_inestimable_stderr_raises_or_is_nan():
    with pytest.raises(ValueError, match="sees no noise"):
        jaxreg.fit(Linear(family=Huber()), [0, 1, 2], [1, 3, 2])
    extreme = jaxreg.fit(Linear(family=Quantile(0.02)), X, Y)
    assert np.isnan(extreme.stderr).all()
    with pytest.raises(ValueError, match="too few rows"):
        jaxreg.bootstrap(extreme, scheme="pairs")


def test_large_counts_have_gaussian_profiles_and_bands():
    y = np.random.default_rng(0).poisson(1e12 * np.exp(X @ [0.1, 0.2]))
    fit = jaxreg.fit(Linear(family=Poisson()), X, y)
    assert (1e-2 * fit.stderr > np.abs(fit.interval(method="profile") - fit.interval()).T).all()
    prediction = fit.predict(X[:1])
    assert_allclose(
        np.diff(prediction.prediction_band())[0], 2 * 1.96 * prediction.observed_sd, rtol=1e-4
    )


def test_an_empty_cell_of_an_interaction_is_named_as_the_cause_of_collinearity():
    table = {"a": list("uuvvuu"), "b": list("stttst"), "y": [1, 2, 3, 4, 5, 6]}
    with pytest.raises(ValueError, match="a row in every combination"):
        jaxreg.fit(jaxreg.Linear("y ~ a * b", family=jaxreg.families.Poisson()), data=table)
