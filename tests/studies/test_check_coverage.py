"""The coverage check of one fit: its rates, its budget and its notes."""

import numpy as np
import pytest
import scipy.signal
import scipy.stats
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear, study
from jaxreg.resampling.simulation import simulate_datasets
from jaxreg.studies import Analytic, Bootstrapped
from tests.studies.line_study import FIELDS, GROUPS, OLS, TRUTH, N, line, numbers


def test_check_coverage_matches_theoretical_coverage():
    x = np.exp(np.linspace(0, 2, N))
    weights = np.linspace(1, 9, N)
    y = (-1) ** np.arange(N) / np.sqrt(weights)
    fit = jaxreg.fit(Linear(), x, y, weights=weights)
    method = Bootstrapped(Linear(), 199, scheme="parametric", method="percentile")
    check = jaxreg.check_coverage(
        fit,
        4000,
        methods={"ols": Analytic(Linear(), covariance="classical"), "boot": method},
        seed=0,
    )
    table = check.summary()
    tolerance = 4 * np.sqrt(0.08 * 0.92 / 4000)
    assert_allclose(table.loc["ols", "truth"], [*fit.params, fit.noise_sd])
    assert_allclose(table.loc["ols", "coverage"], 0.95, atol=tolerance)
    assert_allclose(table.loc["ols", "empirical_se"][:2], fit.stderr, rtol=4 / np.sqrt(8000))
    # That percentile interval is the normal one, where Student's t is correct.
    normal_coverage = 1 - 2 * scipy.stats.t.sf(1.96, N - 2)
    assert_allclose(table.loc["boot", "coverage"][:2], normal_coverage, atol=tolerance)
    refit = jaxreg.fit(Linear(), **check.dataset(7))
    assert_allclose(
        refit.interval(covariance="classical")[1], numbers(check, "ols")[FIELDS[2:]].iloc[7]
    )


def test_check_coverage_reports_its_limitations():
    x = np.arange(N)
    grouped = jaxreg.fit(Linear(), x, np.cos(x), groups=GROUPS)
    check = jaxreg.check_coverage(grouped, 50, methods=["analytic"], seed=0)
    assert "wild cluster" in repr(check) and check.names == ("intercept", "x")
    with pytest.raises(ValueError, match="one data set"):
        jaxreg.check_coverage(jaxreg.fit_many(Linear(), x, [x, x**2]))
    with pytest.raises(ValueError, match="no true values"):
        jaxreg.check_coverage(jaxreg.fit(jaxreg.RadialBasis(1), x, np.cos(x)))


@pytest.mark.parametrize(
    ("budget", "last_method", "count"), [(2e7, "studentized", 200), (6e8, "auto", 100)]
)
def test_the_default_check_stays_within_its_budget(budget, last_method, count, monkeypatch):
    captured = {}

    def capture_arguments(source, methods, *, n_datasets, **settings):
        captured.update(methods=list(methods), count=n_datasets)
        return study(line, OLS, truth=TRUTH, n_datasets=1)

    monkeypatch.setattr("jaxreg.studies.coverage._COST_BUDGET", budget)
    monkeypatch.setattr("jaxreg.studies.coverage.run_study", capture_arguments)
    x = np.linspace(0, 1, N)
    notes = repr(jaxreg.check_coverage(jaxreg.fit(Linear(), x, np.cos(9 * x)), scheme="pairs"))
    # Pairs of so few rows are calibrated, so the two methods are both included or both excluded.
    assert captured["count"] == count and captured["methods"][-1] == last_method
    assert ("calibrated" in captured["methods"]) == (last_method == "auto") == ("slow" not in notes)


def simulate_responses(fit, count):
    return simulate_datasets(fit.record, np.arange(count)).y


def test_check_coverage_shows_that_classical_intervals_fail_on_a_series():
    noise = scipy.signal.lfilter([0.6], [1, -0.8], np.random.default_rng(3).normal(size=400))
    fit = jaxreg.fit(Linear(), np.arange(400), noise)
    check = jaxreg.check_coverage(fit, 400, methods=["classical", "analytic"], seed=0)
    coverage = check.summary()["coverage"].xs("x", level="parameter")
    # The true sd is three times the classical one, which covers 49%.
    assert 0.35 < coverage["classical"] < 0.6 and coverage["analytic"] > 0.9
    assert "serial correlation" in check.summary().attrs["notes"][0]


def test_simulated_noise_follows_an_uneven_sd(rng):
    x = rng.uniform(1, 10, 400)
    responses = simulate_responses(jaxreg.fit(Linear(), x, x * rng.normal(size=400)), 400)
    ratios = responses.std(axis=0) / x
    assert_allclose([ratios[x < 3].mean(), ratios[x > 8].mean()], 1, atol=0.2)


@pytest.mark.extended
def test_simulated_counts_are_overdispersed_and_correlated(rng):
    latent = scipy.signal.lfilter([0.6], [1, -0.8], rng.normal(size=600))
    y = rng.poisson(np.exp(1.5 + 0.5 * latent))
    fit = jaxreg.fit(Linear(family=jaxreg.families.Poisson()), np.arange(600), y)
    responses = simulate_responses(fit, 200)
    residuals = responses - fit.fitted
    assert (responses == responses.round()).all() and responses.min() == 0
    assert_allclose(residuals.var(), fit.residuals.var(), rtol=0.1)
    assert_allclose(
        (residuals[:, 1:] * residuals[:, :-1]).mean(),
        (fit.residuals[1:] * fit.residuals[:-1]).mean(),
        rtol=0.15,
    )


def test_array_changed_after_the_fit_does_not_alter_the_check():
    x = np.linspace(0.2, 4, 40)
    gain = np.ones(1)
    fit = jaxreg.fit(jaxreg.Curve(lambda x, a: a * gain[0] * x, [1]), x, 2 * x + np.cos(x**3))
    expected = jaxreg.check_coverage(fit, 20, methods="analytic", seed=0).rows()["estimate"]
    gain[0] = 5
    actual = jaxreg.check_coverage(fit, 20, methods="analytic", seed=0).rows()["estimate"]
    np.testing.assert_array_equal(actual, expected)
