"""Tests of fits with absorbed effects, against the same fits with indicator columns."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import bootstrap_test, families, likelihood_ratio_test
from jaxreg.hypothesis import panels
from tests.hypothesis.helpers import build_design, compute_restricted_mean, make_table

extended = pytest.mark.extended
TABLE = make_table(96).assign(
    firm=np.arange(96) // 12, year=np.arange(96) % 12, worker=np.arange(96) * 7 % 19
)


def fit_both(effects, terms="x + z", response="y", family=families.Gaussian(), **settings):  # noqa: B008
    formulas = (
        f"{terms} | {' + '.join(effects)}",
        " + ".join([terms, *(f"C({e})" for e in effects)]),
    )
    models = (jaxreg.Linear(f"{response} ~ {formula}", family=family) for formula in formulas)
    return [jaxreg.fit(model, data=TABLE, **settings) for model in models]


@pytest.mark.parametrize("hypothesis", ["x = 0", pytest.param("x = 0, z = 0", marks=extended)])
@pytest.mark.parametrize(
    "effects",
    [
        ["worker"],
        *(
            pytest.param(e, marks=extended)
            for e in (["firm"], ["firm", "year"], ["firm", "worker"])
        ),
    ],
    ids="+".join,
)
def test_wild_cluster_test_equals_that_with_indicators(effects, hypothesis):
    absorbed, explicit = (
        bootstrap_test(fit, hypothesis) for fit in fit_both(effects, groups="firm")
    )
    assert absorbed.p_value == explicit.p_value
    if absorbed.n_restrictions == 1:
        assert_allclose(absorbed.interval(), explicit.interval(), rtol=1e-7)


@extended
@pytest.mark.parametrize("scheme", ["wild", "residual"])
def test_test_of_rows_equals_that_with_indicators(scheme, monkeypatch):
    fits = fit_both(["worker", "year"])
    absorbed, explicit = (bootstrap_test(fit, "x = 0.1", scheme=scheme, seed=0) for fit in fits)
    assert absorbed.p_value == explicit.p_value
    monkeypatch.setattr(panels, "_MAX_COLUMN_VALUES", 0)
    approximate = bootstrap_test(fits[0], "x = 0.1", scheme=scheme, seed=0)
    assert_allclose(approximate.interval(), explicit.interval(), atol=0.1 * fits[0].stderr[0])


@pytest.mark.parametrize("settings", [{"groups": "firm"}, {"covariance": "classical"}])
def test_wald_and_likelihood_ratio_tests_equal_those_with_indicators(settings):
    effects = ["firm", "year"]
    reduced_fits = fit_both(effects, "x", **settings)
    fits = fit_both(effects, "x + z + count", **settings)
    p_values = [fit.wald_test("z, count").p_value for fit in fits]
    p_values += [
        likelihood_ratio_test(*pair).p_value for pair in zip(reduced_fits, fits, strict=True)
    ]
    assert_allclose(p_values, p_values[1], rtol=1e-8)


def test_absorbed_effects_have_an_f_test():
    pooled = jaxreg.fit(jaxreg.Linear("y ~ x + z"), data=TABLE)
    absorbed, explicit = fit_both(["firm"], covariance="classical")
    test = likelihood_ratio_test(pooled, absorbed)
    expected = explicit.wald_test(["C(firm)"])
    assert_allclose([test.statistic, *test.df], [expected.statistic, *expected.df], rtol=1e-9)
    with pytest.raises(ValueError, match="not nested"):
        likelihood_ratio_test(absorbed, fit_both(["worker"])[0])


@extended
def test_poisson_tests_with_absorbed_effects():
    settings = {"response": "count", "family": families.Poisson(), "groups": "firm"}
    reduced_fits = fit_both(["worker"], "z", **settings)
    fits = fit_both(["worker"], **settings)
    tests = [likelihood_ratio_test(*pair) for pair in zip(reduced_fits, fits, strict=True)]
    assert_allclose(*([test.statistic, test.p_value] for test in tests), rtol=1e-5)
    intervals = [bootstrap_test(fit, "x = 0").interval() for fit in fits]
    assert_allclose(*intervals, atol=0.1 * fits[0].stderr[0])


@extended
def test_two_way_test_matches_refitting():
    rng = np.random.default_rng(1)
    effects = rng.normal(size=(2, 8))[:, TABLE["firm"]] + rng.normal(size=(2, 12))[:, TABLE["year"]]
    table = TABLE.assign(x=TABLE["x"] + effects[0], y=TABLE["y"] + effects[1])
    design, y = build_design(table, "x"), table["y"].to_numpy()
    mean = compute_restricted_mean(design, y, np.array([[0.0, 1]]), [0.1])
    signs = np.array(list(itertools.product([1, -1], repeat=8)))
    responses = mean + (y - mean) * signs[:, table["firm"]]
    inverse = np.linalg.pinv(design)
    scores = (responses - responses @ inverse.T @ design.T) * inverse[1]
    variances = 0
    for sign, labels in ((1, table["firm"]), (1, table["year"]), (-1, np.arange(96))):
        sums = scores @ pd.get_dummies(labels).to_numpy()
        variances += sign * (sums**2).sum(axis=1) * sums.shape[1] / (sums.shape[1] - 1)
    statistics = (responses @ inverse[1] - 0.1) ** 2 / np.abs(variances)

    fit = jaxreg.fit(jaxreg.Linear("y ~ x"), data=table, groups=["year", "firm"])
    test = bootstrap_test(fit, "x = 0.1")
    assert test.p_value == np.mean(statistics >= statistics[0] * (1 - 1e-9))
    assert_allclose(fit.wald_test(["x"]).p_value, fit.summary().loc["x", "p_value"])
    assert fit.wald_test(["intercept", "x"]).df[1] < 7
