"""The scaler, the residual checks and the scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.stats.stattools import durbin_watson

import jaxreg
from jaxreg import Linear, Polynomial, RadialBasis
from jaxreg.families import Binomial, Poisson
from jaxreg.sklearn import Regressor
from tests.helpers import make_design, make_regression_data


@pytest.mark.parametrize(
    ("model", "d"),
    [
        (Linear(ridge=1), 3),
        (Polynomial(3), 1),
        (Linear(intercept=False), 2),
        (Polynomial(2, intercept=False), 1),
    ],
)
def test_scaled_draws_map_to_those_of_the_original_units_and_back(rng, model, d):
    x, y = make_regression_data(d=d)
    sigma = rng.uniform(1, 2, 40)
    x = 7 * x + 20
    y = 100 * y - 3
    scaler = jaxreg.Scaler(x, y, center=model.intercept)
    assert_allclose(scaler.x.scale(x), StandardScaler(with_mean=model.intercept).fit_transform(x))
    scaled = jaxreg.fit(model, scaler.x.scale(x), scaler.y.scale(y), sigma=scaler.y.scale_sd(sigma))
    original = jaxreg.fit(model, x, y, sigma=sigma)
    scaled_draws, original_draws = (
        jaxreg.bootstrap(fit, 50, seed=0).draws for fit in (scaled, original)
    )
    assert_allclose(scaler.unscale_params(scaled_draws, model), original_draws, rtol=1e-8)
    assert_allclose(scaler.scale_params(original_draws, model), scaled_draws, rtol=1e-8)
    assert_allclose(scaler.y.unscale(scaled.fitted), original.fitted)


def test_scaler_matches_columns_by_name_and_rejects_invalid_input():
    x, y = make_regression_data()
    table = pd.DataFrame(x, columns=["a", "b"])
    scaler = jaxreg.Scaler(table, y)
    assert_allclose(scaler.x.scale(table[["b", "a"]]), scaler.x.scale(x))
    with pytest.raises(ValueError, match="center=False"):
        scaler.scale_params([1, 2], Linear(intercept=False))
    with pytest.raises(ValueError, match="'x' is constant"):
        jaxreg.Scaler(np.ones(40), y)


def test_residual_checks_match_statsmodels_and_scipy():
    x, y = make_regression_data()
    reference = sm.OLS(y, make_design(x)).fit()
    checks = jaxreg.check_residuals(jaxreg.fit(Linear(), x, y))
    influence = reference.get_influence()
    actual = checks[["statistic", "p_value"]].to_numpy()
    assert_allclose(actual[0], scipy.stats.shapiro(influence.resid_studentized_internal))
    assert_allclose(actual[1], het_breuschpagan(reference.resid, make_design(x))[:2])
    assert_allclose(actual[2, 0], durbin_watson(reference.resid))
    outliers = reference.outlier_test()
    assert_allclose(actual[3], [np.abs(outliers[:, 0]).max(), outliers[:, 2].min()])
    assert_allclose(actual[4, 0], influence.cooks_distance[0].max())


def test_residual_checks_have_nominal_size_and_detect_each_violation(rng):
    x = np.linspace(0, 1, 60)
    noise = rng.normal(size=(1000, 60))
    flagged = jaxreg.check_residuals(jaxreg.fit_many(Polynomial(2), x, noise))["flagged"]
    assert_allclose(flagged.to_numpy().reshape(-1, 5).mean(axis=0)[:4], 0.05, atol=4 * 0.007)
    violations = {
        "normality": np.exp(noise[0]),
        "constant variance": noise[0] * x**2,
        "independence": noise[0].cumsum(),
    }
    violations |= {
        "outliers": noise[0] + np.where(x == x[30], 9, 0),
        "influence": noise[0] + np.where(x == 1, 40, 0),
    }
    for check, y in violations.items():
        assert jaxreg.check_residuals(jaxreg.fit(Linear(), x, y)).loc[check, "flagged"]


@parametrize_with_checks(
    [Regressor(), Regressor(Linear(ridge=1)), Regressor(RadialBasis(3, ridge=0.1))]
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_estimator_in_a_search_agrees_with_select():
    x, y = make_regression_data(d=1)
    grid = {"model__degree": [0, 1, 4]}
    search = GridSearchCV(
        Regressor(Polynomial(1)), grid, cv=KFold(4), scoring="neg_mean_absolute_error"
    ).fit(x, y)
    selection = jaxreg.select(
        search.best_estimator_.fit_, degree=[0, 1, 4], splits=KFold(4), score="mae"
    )
    assert_allclose(-search.cv_results_["mean_test_score"], selection.summary()["mae"])


def test_estimator_takes_a_formula_with_categories():
    table = pd.DataFrame({"site": list("pq") * 3})
    y = np.array([1, 5, 2, 6, 3, 7])
    assert_allclose(Regressor(Linear("site")).fit(table, y).predict(table[:2]), [2, 6])


def test_pandas_labels_are_never_paired_by_position(rng):
    table = pd.DataFrame(rng.uniform(1, 2, (9, 3)), columns=list("aby"))
    with pytest.raises(ValueError, match="different pandas indexes"):
        Regressor().fit(table[["a"]], table["y"], weights=table["b"][::-1])
    scaler = jaxreg.Scaler(["a", "b"], "y", data=table)
    assert_allclose(scaler.x.scale(table[["b", "a"]].iloc[0]), scaler.x.scale(table)[0])
    with pytest.raises(ValueError, match="several columns"):
        jaxreg.metrics.rmse(table[["a", "b"]], table[["b", "a"]])


@pytest.mark.extended
def test_the_regressor_takes_trials_and_exposure():
    x = np.array([[0.0], [0], [1], [1]])
    y = [1, 5, 4, 8]
    sizes = np.array([10, 20, 5, 15])
    for family in (Poisson(), Binomial()):
        size_arguments = {family.size_name: sizes}
        regressor = Regressor(Linear(family=family)).fit(x, y, **size_arguments)
        # With a parameter for each level, the fit is each level's pooled rate.
        expected = sizes * [0.2, 0.2, 0.6, 0.6]
        assert_allclose(regressor.predict(x, **size_arguments), expected)
        assert_allclose(
            regressor.score(x, y, **size_arguments), 1 - np.var(y - expected) / np.var(y)
        )


def test_coef_exists_only_with_one_coefficient_for_each_feature():
    x, y = make_regression_data(d=1)
    regressor = Regressor(Polynomial(1))
    assert not hasattr(regressor, "coef_")
    regressor.fit(x, y)
    assert_allclose([*regressor.coef_, regressor.intercept_], np.polyfit(x[:, 0], y, 1))
    assert not hasattr(regressor.set_params(model__degree=2).fit(x, y), "intercept_")
    with pytest.raises(AttributeError, match=r"fit_\.params"):
        _ = regressor.coef_
    table = pd.DataFrame(make_regression_data()[0], columns=["b", "a"])
    regressor = Regressor(Linear("a + b")).fit(table, y)
    assert_allclose(table @ regressor.coef_ + regressor.intercept_, regressor.predict(table))
