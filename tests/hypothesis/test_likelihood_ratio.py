"""`likelihood_ratio_test`."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import families, likelihood_ratio_test, noise
from tests.hypothesis.helpers import DECAY, make_decay, make_table

TABLE = make_table().eval("w = 1 + z**2").eval("uneven = y * exp(x)")


def fit_formula(formula, table=TABLE, family=families.Gaussian(), noise=None, **settings):  # noqa: B008
    return jaxreg.fit(jaxreg.Linear(formula, family=family, noise=noise), data=table, **settings)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ I(x + z)", "y ~ 1"])
def test_f_test_matches_statsmodels(formula):
    fits = [fit_formula(text, weights="w") for text in (formula, "y ~ x * z")]
    reduced, full = (
        smf.wls(text, TABLE, weights=TABLE["w"]).fit() for text in (formula, "y ~ x * z")
    )
    statistic, p_value, count = full.compare_f_test(reduced)
    test = likelihood_ratio_test(*fits, covariance="classical")
    assert_allclose([test.statistic, test.p_value], [statistic, p_value], rtol=1e-10)
    assert test.df == (count, 56)


def test_known_error_bars_give_the_difference_in_chi_square():
    fits = [fit_formula(formula, sigma=2.0) for formula in ("y ~ 1", "y ~ x + z")]
    expected = (smf.ols("y ~ x + z", TABLE).fit().ess / 4, 2)
    test = likelihood_ratio_test(*fits)
    assert_allclose([test.statistic, test.df], expected, rtol=1e-10)
    assert_allclose(test.p_value, scipy.stats.chi2.sf(*expected), rtol=1e-10)


@pytest.mark.parametrize(("response", "settings"), [("uneven", {}), ("y", {"groups": "firm"})])
def test_default_p_value_allows_for_the_diagnosis(response, settings):
    reduced, full = (fit_formula(f"{response} ~ {terms}", **settings) for terms in ("z", "x * z"))
    test = likelihood_ratio_test(reduced, full)
    classical = likelihood_ratio_test(reduced, full, covariance="classical")
    assert_allclose(test.p_value, full.wald_test(["x", "x:z"]).p_value, rtol=1e-7)
    assert test.method == full.covariance_kind and test.statistic == classical.statistic
    assert test.summary()["classical_p_value"].item() == classical.p_value


def test_each_data_set_of_a_stack_gets_its_own_test():
    x = TABLE["x"].to_numpy()
    y = np.array(TABLE[["y", "uneven", "z", "z"]].T)
    y[2, :7] = y[3] = np.nan
    models = jaxreg.Polynomial(0), jaxreg.Polynomial(2)
    test = likelihood_ratio_test(*(jaxreg.fit_many(m, x, y, missing="drop") for m in models))
    expected = [
        likelihood_ratio_test(*(jaxreg.fit(m, x, row, missing="drop") for m in models)).p_value
        for row in y[:3]
    ]
    assert_allclose(test.p_value, [*expected, np.nan], rtol=1e-7)


@pytest.mark.parametrize(
    ("reduced", "full", "message"),
    [
        ({"formula": "y ~ count"}, {}, "not nested"),
        ({"formula": "y ~ x * z"}, {}, "smaller model first"),
        ({"formula": "y ~ x + count"}, {}, "more parameters"),
        ({"formula": "uneven ~ x"}, {}, "their `y` differ"),
        ({"table": TABLE[1:]}, {}, "the same data"),
        ({"table": TABLE.assign(x=TABLE["x"] ** 3)}, {}, "not nested"),
        ({"weights": "w"}, {}, "`weights` or `cov` differ"),
        ({"sigma": 1.0}, {"sigma": 2.0}, "`weights` or `cov` differ"),
        ({}, {"groups": "firm"}, "`groups` differ"),
    ],
)
def test_models_that_are_not_nested_in_the_same_data_raise(reduced, full, message):
    fits = fit_formula(**{"formula": "y ~ x"} | reduced), fit_formula("y ~ x + z", **full)
    with pytest.raises(ValueError, match=message):
        likelihood_ratio_test(*fits)


def test_ridge_and_other_types_raise():
    penalized = jaxreg.fit(jaxreg.Linear("y ~ x + z", ridge=1), data=TABLE)
    with pytest.raises(ValueError, match="ridge"):
        likelihood_ratio_test(fit_formula("y ~ x"), penalized)
    with pytest.raises(TypeError, match="`reduced` must be"):
        likelihood_ratio_test(jaxreg.Linear(), penalized)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["Poisson", "Gamma"])
def test_glm_statistic_is_the_scaled_difference_in_deviance(name):
    table = TABLE.assign(count=TABLE["count"] + 1)
    formulas = "count ~ 1", "count ~ x + z"
    family = getattr(sm.families, name)(sm.families.links.Log())
    reduced, full = (smf.glm(formula, table, family=family).fit(tol=1e-14) for formula in formulas)
    fits = [fit_formula(formula, table, getattr(families, name)()) for formula in formulas]
    test = likelihood_ratio_test(*fits, covariance="classical")
    statistic = (reduced.deviance - full.deviance) / full.scale
    expected = scipy.stats.chi2.sf(statistic, 2)
    if name == "Gamma":
        expected = scipy.stats.f.sf(statistic / 2, 2, 57)
    assert_allclose(test.p_value, expected, rtol=1e-7)


@pytest.mark.extended
def test_poisson_against_negative_binomial_is_a_test_on_the_boundary():
    table = TABLE.assign(count=np.random.default_rng(0).negative_binomial(5, 0.5, 60))
    poisson, negative_binomial = (
        fit_formula("count ~ x + z", table, family)
        for family in (families.Poisson(), families.NegativeBinomial())
    )
    references = [
        model("count ~ x + z", table).fit(method="bfgs", gtol=1e-9, disp=0, warn_convergence=False)
        for model in (smf.poisson, smf.negativebinomial)
    ]
    expected = scipy.stats.chi2.sf(2 * (references[1].llf - references[0].llf), 1) / 2
    assert_allclose(likelihood_ratio_test(poisson, negative_binomial).p_value, expected, rtol=1e-6)
    with pytest.raises(ValueError, match="not nested"):
        likelihood_ratio_test(negative_binomial, poisson)


@pytest.mark.extended
def test_noise_model_is_tested_against_constant_noise():
    constant, serial = (fit_formula("y ~ x + z", noise=model) for model in (None, noise.AR()))
    exog = sm.add_constant(TABLE[["x", "z"]])

    def compute_deviance(rho):
        return -2 * sm.GLS(TABLE["y"], exog, scipy.linalg.toeplitz(rho ** np.arange(60))).fit().llf

    best = scipy.optimize.minimize_scalar(compute_deviance, bounds=(-0.9, 0.9))
    expected = compute_deviance(0.0) - best.fun
    test = likelihood_ratio_test(constant, serial)
    assert_allclose([test.statistic, test.df], [expected, 1], atol=1e-5)


@pytest.mark.extended
def test_curves_get_the_extra_sum_of_squares_test_if_they_are_nested():
    t, y = make_decay()
    functions = (lambda t, a, k: a * np.exp(-k * t), lambda t, a, k, c: a * np.exp(-k * t) + c)
    rss = [np.sum((y - f(t, *scipy.optimize.curve_fit(f, t, y)[0])) ** 2) for f in functions]
    full = jaxreg.fit(DECAY, t, y, covariance="classical")
    reduced = jaxreg.fit(replace(DECAY, fixed={"c": 0}), t, y)
    test = likelihood_ratio_test(reduced, full)
    assert_allclose(test.statistic, (rss[0] - rss[1]) / (rss[1] / 27), rtol=1e-6)
    assert test.df == (1, 27) and not test.summary().attrs["notes"]
    hyperbola = jaxreg.Curve(lambda t, a, k: a / (1 + jnp.abs(k) * t), [3, 1])
    with pytest.raises(ValueError, match="not nested"):
        likelihood_ratio_test(jaxreg.fit(hyperbola, t, y), full)


@pytest.mark.extended
def test_search_for_a_peak_is_allowed_for():
    t = np.linspace(0, 100, 200)
    y = np.random.default_rng(1).normal(size=(199, 200))
    constant, peak = (
        jaxreg.fit_many(model, t, y)
        for model in (jaxreg.Polynomial(0), jaxreg.curves.gaussian_peak())
    )
    classical = likelihood_ratio_test(constant, peak, covariance="classical").p_value
    indices = np.argsort(classical)[: np.count_nonzero(~np.isnan(classical))]
    # The p-value of the data set at a rank among those without a peak should be that rank.
    index = indices[len(indices) // 5]
    test = likelihood_ratio_test(constant[index], peak[index])
    assert classical[index] < 0.02 and 0.1 < test.p_value < 0.35
    assert "independent trials" in " ".join(repr(test).split())


def test_term_whose_levels_are_all_omitted_is_named_once():
    table = TABLE.assign(site=np.resize(["a", "b", "c"], len(TABLE)))
    fits = (fit_formula(formula, table) for formula in ("y ~ x + site", "y ~ x * site"))
    assert likelihood_ratio_test(*fits).summary().index.tolist() == ["without x:site"]
