"""Clustering by two groupings."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

import jaxreg
from tests.panels.reference import SLOPES, fit_panel, make_panel

GROUPS = ["firm", "year"]


def test_errors_match_petersens(reference):
    expected = reference("classics/petersen.json")["cluster_se"]["firm_and_year"]
    fit = fit_panel("y ~ x", reference("classics/petersen.csv"), groups=GROUPS)
    assert fit.covariance_kind == "cluster"
    assert_allclose(fit.stderr, expected, rtol=1e-10)
    half_widths = np.diff(fit.interval(covariance="cluster"))[:, 0] / 2
    assert_allclose(half_widths, stats.t.ppf(0.975, 9) * np.array(expected), rtol=1e-10)


def test_covariance_matches_statsmodels_in_either_order():
    panel = make_panel(40, 12)
    results = sm.OLS(panel["y"].to_numpy(), sm.add_constant(panel[SLOPES].to_numpy())).fit()
    expected = cov_cluster_2groups(results, panel["region"].to_numpy(), panel["year"].to_numpy())[0]
    assert np.linalg.eigvalsh(expected).min() > 0
    for groups in (["region", "year"], ("year", "region")):
        fit = jaxreg.fit(jaxreg.Linear(), SLOPES, "y", data=panel, groups=groups)
        assert_allclose(fit.covariance("cluster"), expected, rtol=1e-9)


def test_indefinite_covariance_is_repaired_in_any_units():
    negative_count = 0
    for seed in range(20):
        panel = make_panel(5, 4, seed, kept_share=1)
        panel["y"] = np.random.default_rng(seed).normal(size=20)
        results = sm.OLS(panel["y"].to_numpy(), sm.add_constant(panel[SLOPES].to_numpy())).fit()
        raw = cov_cluster_2groups(results, panel["firm"].to_numpy(), panel["year"].to_numpy())[0]
        negative_count += np.linalg.eigvalsh(raw).min() < 0
        fit = fit_panel("y ~ x + z", panel, groups=GROUPS)
        assert np.linalg.eigvalsh(fit.covariance("cluster")).min() > 0
        assert np.linalg.eigvalsh(fit.covariance() - results.cov_HC1).min() > -1e-12
        rescaled = fit_panel("y ~ I(1000 * x + 7) + z", panel, groups=GROUPS)
        for kind in ("auto", "cluster"):
            expected = np.diag(fit.covariance(kind))[1:] / [1e6, 1]
            assert_allclose(np.diag(rescaled.covariance(kind))[1:], expected, rtol=1e-8)
    assert negative_count >= 5


def test_nested_groupings_are_the_coarser_one():
    panel = make_panel()
    expected = fit_panel("y ~ x", panel, groups="region")
    for groups in (["firm", "region"], ["region", "firm"], ["region"]):
        assert_allclose(fit_panel("y ~ x", panel, groups=groups).interval(), expected.interval())


def test_missing_label_drops_the_row_and_stacks_agree():
    panel = make_panel().astype({"year": float})
    panel.loc[0, "year"] = np.nan
    with pytest.raises(ValueError, match=r"`groups` \(column 'year'\) has missing"):
        fit_panel("y ~ x", panel, groups=GROUPS)
    expected = fit_panel("y ~ x", panel[1:], groups=GROUPS).interval()
    assert_allclose(fit_panel("y ~ x", panel, groups=GROUPS, missing="drop").interval(), expected)
    model = jaxreg.Linear("count + y ~ x")
    fits = jaxreg.fit_many(model, data=panel, groups=GROUPS, missing="drop")
    assert_allclose(fits.interval()[1], expected)
    assert_allclose(fits[1].interval(), expected)
    assert fit_panel("y ~ .", panel[1:][["y", "x", *GROUPS]], groups=GROUPS).names[1:] == ("x",)


@pytest.mark.parametrize(
    "verb",
    [
        jaxreg.bootstrap,
        jaxreg.loo,
        jaxreg.cross_validate,
        jaxreg.posterior,
        jaxreg.check_coverage,
        lambda fit: jaxreg.select(fit, ridge=[0, 1]),
    ],
)
def test_verb_that_needs_independent_groups_names_the_alternative(verb):
    with pytest.raises(ValueError, match="names two columns"):
        verb(fit_panel("y ~ x", make_panel(), groups=GROUPS))


def test_unsupported_clustering_is_refused():
    panel = make_panel()
    with pytest.raises(ValueError, match="names 3 columns"):
        fit_panel("y ~ x", panel, groups=[*GROUPS, "shift"])
    with pytest.raises(ValueError, match="needs the column 'yaer'"):
        fit_panel("y ~ x", panel, groups=["firm", "yaer"])
    with pytest.raises(ValueError, match="names two columns"):
        fit_panel("y ~ x", panel, jaxreg.families.Quantile(0.5), groups=GROUPS)


def test_simulator_may_name_two_groupings():
    panel = make_panel()

    def simulate_data(rng, scenario):
        return {"data": panel, "groups": ["firm", "year"]}

    model = jaxreg.Linear("y ~ x")
    result = jaxreg.study(simulate_data, {"model": model}, truth={"x": 1}, n_datasets=2, seed=0)
    expected = jaxreg.fit(model, data=panel, groups=["firm", "year"]).interval()[1]
    assert_allclose(result.rows()[["lower", "upper"]].iloc[0], expected)
