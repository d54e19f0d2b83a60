"""Hypothesis tests of fits with absorbed effects, against the same tests with indicator columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.families import Poisson
from tests.panels.reference import fit_panel, make_panel

TWO_WAY = "y ~ x + z | firm + year"
INDICATORS = "y ~ x + z + C(firm) + C(year)"


def fit_both(groups=None, **arguments):
    panel = make_panel(kept_share=0.95)
    return [fit_panel(text, panel, groups=groups, **arguments) for text in (TWO_WAY, INDICATORS)]


@pytest.mark.parametrize(("groups", "kind"), [(None, "classical"), (None, "hc3"), ("firm", "cr2")])
def test_wald_test_matches_the_indicator_model(groups, kind):
    test, expected = (fit.wald_test("x = 1, z = -0.5", covariance=kind) for fit in fit_both(groups))
    assert_allclose(
        [test.statistic, *test.df, test.p_value],
        [expected.statistic, *expected.df, expected.p_value],
        rtol=1e-7,
    )


@pytest.mark.extended
@pytest.mark.parametrize("hypothesis", ["x = 1.1", "x = 1.1, z = -0.5"])
@pytest.mark.parametrize(
    ("groups", "scheme"),
    [("firm", "auto"), ("site", "auto"), (None, "wild"), (None, "residual"), (None, "parametric")],
)
def test_bootstrap_test_matches_the_indicator_model(groups, scheme, hypothesis):
    count = 9999 if scheme == "parametric" else 499
    test, expected = (
        jaxreg.bootstrap_test(fit, hypothesis, count, scheme=scheme, seed=0)
        for fit in fit_both(groups, weights="w")
    )
    # A parametric resample has one normal number for each coordinate, so its draws differ.
    assert_allclose(test.p_value, expected.p_value, atol=0.025 if scheme == "parametric" else 1e-12)
    if "," not in hypothesis and scheme != "parametric":
        assert_allclose(test.interval(), expected.interval(), rtol=1e-6)


def test_bootstrap_test_of_counts_perturbs_only_scores():
    fit = fit_panel("count ~ x + z | firm + year", make_panel(), Poisson())
    with pytest.raises(ValueError, match=r"needs a fit under the restrictions.*Use 'wild'"):
        jaxreg.bootstrap_test(fit, "x = 0", scheme="parametric")


@pytest.mark.parametrize(("response", "family"), [("y", None), ("count", Poisson())])
@pytest.mark.parametrize("reduced", ["x | firm + year", "x + z | firm"])
def test_likelihood_ratio_is_the_change_in_deviance(response, family, reduced):
    panel = make_panel()
    fits = [
        fit_panel(f"{response} ~ {terms}", panel, family)
        for terms in (reduced, "x + z | firm + year")
    ]
    test = jaxreg.likelihood_ratio_test(*fits, covariance="classical")
    count = fits[0].df_residual - fits[1].df_residual
    if family is None:
        rss = [np.sum(fit.residuals**2) for fit in fits]
        expected = (rss[0] - rss[1]) / count / (rss[1] / fits[1].df_residual)
    else:
        expected = fits[0].deviance - fits[1].deviance
    assert_allclose(test.statistic, expected, rtol=1e-9)
    assert np.ravel(test.df)[0] == count


def test_clustered_likelihood_ratio_is_the_wald_test_of_the_omitted_slope():
    panel = make_panel()
    reduced, full = (
        fit_panel(text, panel, groups="firm") for text in ("y ~ x | firm + year", TWO_WAY)
    )
    test = jaxreg.likelihood_ratio_test(reduced, full)
    assert_allclose(test.p_value, full.wald_test("z = 0").p_value, rtol=1e-7)
    with pytest.raises(ValueError, match="in their absorbed effects"):
        jaxreg.likelihood_ratio_test(fit_panel("y ~ x + z | firm", panel, groups="firm"), full)
    with pytest.raises(ValueError, match="not nested"):
        jaxreg.likelihood_ratio_test(fit_panel("y ~ x | site", panel, groups="firm"), full)
