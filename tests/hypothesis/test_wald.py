"""`Fit.wald_test`."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import families
from tests.hypothesis.helpers import DECAY, build_design, make_decay, make_table

TABLE = make_table()
FORMULA = "y ~ x * z + C(g)"
HYPOTHESIS = "x = z, C(g)[T.b] = 0.1, x:z = 0"


@pytest.mark.parametrize("kind", ["classical", "hc0", "hc1", "hc2", "hc3", "cluster"])
def test_statistic_matches_statsmodels(kind):
    groups = "firm" if kind == "cluster" else None
    fit = jaxreg.fit(jaxreg.Linear(FORMULA), data=TABLE, groups=groups)
    settings = {"cov_type": kind.replace("classical", "nonrobust"), "use_t": True}
    if groups:
        settings["cov_kwds"] = {"groups": TABLE["firm"]}
    expected = smf.ols(FORMULA, TABLE).fit(**settings).f_test(HYPOTHESIS)
    test = fit.wald_test(HYPOTHESIS, covariance=kind)
    assert_allclose([test.statistic, test.p_value], [expected.fvalue, expected.pvalue], rtol=1e-10)
    assert test.df == (expected.df_num, expected.df_denom) and test.method == kind


@pytest.mark.extended
def test_poisson_statistic_is_the_chi_square_of_statsmodels():
    model = jaxreg.Linear("count ~ x + z", family=families.Poisson())
    test = jaxreg.fit(model, data=TABLE, covariance="classical").wald_test("x = 0.1, z = 0")
    reference = smf.glm("count ~ x + z", TABLE, family=sm.families.Poisson()).fit(tol=1e-14)
    expected = reference.wald_test("x = 0.1, z = 0", scalar=True)
    assert_allclose([test.statistic, test.p_value], [expected.statistic, expected.pvalue], 1e-8)
    assert test.df == 2


def make_fit(name):
    rng = np.random.default_rng(1)
    table = TABLE.assign(uneven=TABLE["y"] * np.exp(TABLE["x"]), t=np.arange(60.0))
    table["series"] = rng.normal(size=60).cumsum()
    if name == "curve":
        return jaxreg.fit(DECAY, *make_decay())
    model, settings = {
        "hc3": (jaxreg.Linear("uneven ~ x + z"), {}),
        "hac": (jaxreg.Linear("series ~ t + z"), {}),
        "cr2": (jaxreg.Linear("y ~ x + z"), {"groups": "firm"}),
        "sigma": (jaxreg.Linear("y ~ x + z"), {"sigma": 1.0}),
        "reml": (jaxreg.Linear("series ~ t + z", noise=jaxreg.noise.AR()), {}),
        "huber": (jaxreg.Linear("uneven ~ x + z", family=families.Huber()), {}),
        "sparsity": (jaxreg.Linear("y ~ x + z", family=families.Quantile(0.5)), {}),
    }[name]
    return jaxreg.fit(model, data=table, **settings)


SEARCHED = [
    pytest.param(name, marks=pytest.mark.extended)
    for name in ("curve", "reml", "huber", "sparsity")
]


@pytest.mark.parametrize("name", ["hc3", "hac", "cr2", "sigma", *SEARCHED])
def test_default_test_repeats_summary_and_ignores_how_restrictions_are_written(name):
    fit = make_fit(name)
    p_values = [fit.wald_test([parameter]).p_value for parameter in fit.names]
    assert_allclose(p_values, fit.summary()["p_value"].iloc[:3], rtol=1e-9)
    _, a, b = fit.names
    test = fit.wald_test([a, b])
    rewritten = fit.wald_test(f"{a} + 3 * {b} = 0, 1000 * {a} = {b}")
    assert_allclose([rewritten.statistic, rewritten.p_value], [test.statistic, test.p_value], 1e-7)
    assert test.method == fit.covariance_kind


@pytest.mark.parametrize("group_count", [12, 4])
def test_several_restrictions_under_cr2_get_the_htz_test(group_count):
    table = make_table(group_count=group_count)
    design = build_design(table, "x", "z", "count")
    inverse = np.linalg.pinv(design)
    annihilator = np.eye(60) - design @ inverse
    # Each group's score for the two standardised estimates, as a linear function of y.
    standardized = np.linalg.inv(scipy.linalg.sqrtm(inverse[1:3] @ inverse[1:3].T)) @ inverse[1:3]
    maps = []
    for rows in table.groupby("firm").indices.values():
        adjustment = np.linalg.inv(scipy.linalg.sqrtm(annihilator[np.ix_(rows, rows)]))
        maps.append(standardized[:, rows] @ adjustment @ annihilator[rows])
    variance = 0
    for s, t in itertools.product(range(2), repeat=2):
        form = sum(np.outer(block[s], block[t]) for block in maps)
        variance += np.sum((form + form.T) ** 2) / 2
    eta = 6 / variance
    scores = np.array(maps) @ table["y"].to_numpy()
    estimates = standardized @ table["y"].to_numpy()
    statistic = estimates @ np.linalg.solve(scores.T @ scores, estimates) * (eta - 1) / (2 * eta)

    fit = jaxreg.fit(jaxreg.Linear("y ~ x + z + count"), data=table, groups="firm")
    test = fit.wald_test(["x", "z"])
    expected = [statistic, eta - 1, scipy.stats.f.sf(statistic, 2, eta - 1)]
    assert_allclose([test.statistic, test.df[1], test.p_value], expected, rtol=1e-9)


def test_each_data_set_of_a_stack_gets_its_own_test():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(6, 40, 2))
    y = rng.normal(size=(6, 40)) * np.exp(np.arange(6)[:, None] % 2 * x[..., 0])
    y[1, :5] = np.nan
    x[4] = 0
    fits = jaxreg.fit_many(jaxreg.Linear(), x, y, missing="drop")
    test = fits.wald_test(fits.names[1:])
    assert np.isnan(test.p_value[4]) and "no test: 1" in repr(test)
    assert {"classical", "hc3"} <= set(test.method)
    for index in (0, 1, 2, 3, 5):
        alone = jaxreg.fit(jaxreg.Linear(), x[index], y[index], missing="drop")
        assert_allclose(test.p_value[index], alone.wald_test(fits.names[1:]).p_value, rtol=1e-7)


def test_p_value_does_not_depend_on_units():
    x = np.random.default_rng(3).uniform(size=60)
    y = TABLE["y"].to_numpy() * x**2
    original, rescaled = (
        jaxreg.fit(jaxreg.Polynomial(3), *data).wald_test(["x^2", "x^3"])
        for data in ((x, y), (2000 + 20 * x, 1e-20 * y))
    )
    assert original.method == "hc3"
    assert_allclose(rescaled.p_value, original.p_value, rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "hypothesis", "settings", "message"),
    [
        (jaxreg.Linear("y ~ x", ridge=1), "x = 0", {}, "no valid p-value"),
        (jaxreg.RadialBasis(2.0), "intercept = 0", {"x": "x", "y": "y"}, "do not determine"),
        (jaxreg.Linear("y ~ x + z + count"), "x, z, count", {"groups": "g"}, "at most 2"),
        (jaxreg.Linear("y ~ x + C(g)"), "C(g)", {"groups": "g"}, "one group alone"),
    ],
)
def test_meaningless_test_raises(model, hypothesis, settings, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(model, data=TABLE, **settings).wald_test(hypothesis)


def test_names_stay_text_in_html():
    fit = jaxreg.fit(jaxreg.Linear(), {"<b>": TABLE["x"]}, TABLE["y"])
    assert "&lt;b&gt; = 0" in fit.wald_test("<b> = 0")._repr_html_()


def test_long_hypothesis_names_a_term_once():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=30), "site": np.tile(list("abcdef"), 5)}
    test = jaxreg.fit(jaxreg.Linear("y ~ site"), data=data).wald_test("site")
    assert list(test.summary().index) == ["site = 0 (5 levels)"]
