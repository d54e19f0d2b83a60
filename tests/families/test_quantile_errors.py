"""A quantile's default errors, against asymptotic theory and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from benchmarks.coverage.quantiles import Design
from benchmarks.coverage.simulation import measure_coverage
from jaxreg import Linear
from jaxreg.families import Quantile
from tests.helpers import make_regression_data

X, Y = make_regression_data()
ROWS = np.arange(40)
MEDIAN = Linear(family=Quantile())
RESPONSES = {
    "continuous": Y,
    "two thirds tied": np.where(ROWS % 3, 3.0, ROWS % 5),
    "tied at 0": np.where(ROWS % 5, 0, Y),
    "three untied": np.where(ROWS < 3, Y, 3.0),
    "all tied": np.zeros(40),
}


@pytest.mark.parametrize("y", RESPONSES.values(), ids=RESPONSES)
def test_errors_do_not_depend_on_the_magnitude_of_an_outlier(y):
    moderate, *others = (jaxreg.fit(MEDIAN, X, [value, *y[1:]]) for value in (99, 1e6, 1e12))
    assert np.isfinite(moderate.stderr).all()
    for fit in others:
        assert_allclose(fit.stderr, moderate.stderr, rtol=1e-4)
        assert_allclose(fit.covariance("classical"), moderate.covariance("classical"), rtol=1e-4)


def test_tied_responses_have_positive_errors_if_enough_are_untied():
    assert (jaxreg.fit(MEDIAN, X, RESPONSES["two thirds tied"]).stderr > 0).all()


@pytest.mark.parametrize("groups", [None, ROWS // 4])
@pytest.mark.parametrize("y", [Y, np.round(Y)], ids=["continuous", "rounded"])
def test_intervals_are_equivariant_under_units_and_reflection(y, groups):
    fit = jaxreg.fit(Linear(family=Quantile(0.31)), X, y, groups=groups)
    mapped = jaxreg.fit(
        Linear(family=Quantile(0.69)), 1e-6 * (X + 50), 7e9 - 1e9 * y, groups=groups
    )
    assert fit.covariance_kind == "sparsity"
    assert_allclose(mapped.interval()[1:, ::-1] * -1e-15, fit.interval()[1:], rtol=1e-5)


@pytest.mark.extended
def test_a_data_set_of_a_stack_gets_the_errors_of_its_own_rows():
    stack = np.stack([Y, np.where(ROWS % 9, Y**2, np.nan), Y * np.nan])
    fits = jaxreg.fit_many(Linear(family=Quantile(0.31)), X[None], stack, missing="drop")
    for index in (0, 1):
        alone = jaxreg.fit(fits.model, X, stack[index], missing="drop")
        assert_allclose(fits.interval()[index], alone.interval(), rtol=1e-6)
        assert_allclose(fits[index].interval(), alone.interval(), rtol=1e-6)
    assert np.isnan(fits.interval()[2]).all()


def test_the_band_at_the_origin_is_the_interval_of_the_intercept():
    fit = jaxreg.fit(MEDIAN, X, Y)
    assert_allclose(fit.predict([[0, 0]]).confidence_band()[0], fit.interval()[0])


@pytest.mark.extended
def test_the_bootstrap_holds_the_analytic_interval_if_few_rows_lie_beyond_the_quantile():
    for q, is_analytic in ((0.1, True), (0.5, False)):
        fit = jaxreg.fit(Linear(family=Quantile(q)), X, Y)
        boot = jaxreg.bootstrap(fit, 99, scheme="pairs", seed=0)
        lower, upper = boot.interval(method="percentile")[1]
        if is_analytic:
            lower = min(lower, fit.interval()[1, 0])
            upper = max(upper, fit.interval()[1, 1])
        assert_allclose(boot.interval()[1], [lower, upper])
        assert ("too few groups or rows" in " ".join(repr(boot).split())) == is_analytic


def test_the_sparsity_kind_is_refused_for_other_families():
    with pytest.raises(ValueError, match="for a `Quantile` fit"):
        jaxreg.fit(Linear(), X, Y).interval(covariance="sparsity")


@pytest.mark.extended
@pytest.mark.parametrize(
    "design",
    [
        Design(0.5, "exponential"),
        Design(0.02, "t(3)"),
        Design(0.02, scale="0.2 + x", x="lognormal"),
        Design(0.1, group_count=25),
    ],
    ids=lambda design: design.name,
)
def test_default_intervals_cover(design):
    coverage = measure_coverage(design.simulate_fits(1000).interval(), 0)
    assert ((coverage >= 92) & (coverage <= 97.5)).all(), coverage


@pytest.mark.extended
def test_errors_at_an_extreme_quantile_match_the_asymptotic_value():
    fits = Design(0.02, "t(3)").simulate_fits(1000)
    expected = np.sqrt(0.02 * 0.98 / 500) / stats.t.pdf(stats.t.ppf(0.02, 3), 3)
    assert_allclose(np.median(fits.stderr, axis=0), expected, rtol=0.2)
