"""The shortcuts by which the automatic rules stay cheap for fits of many rows or parameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear
from jaxreg.bootstrapping import failure_rates
from jaxreg.families import Gaussian, Poisson
from jaxreg.fitting.result import get_estimate
from jaxreg.models.least_squares import refit
from jaxreg.resampling.schemes import get_scheme
from tests.helpers import make_regression_data

SIMULATION_COUNT = 20_000


def fit_levels(sizes, y, family=None):
    levels = np.repeat(np.arange(len(sizes)), sizes)
    table = pd.DataFrame({"level": levels, "y": y})
    return jaxreg.fit(Linear("y ~ C(level)", family=family or Gaussian()), data=table), levels


def assert_failure_rate(fit, scheme, has_failed):
    rates = failure_rates.compute_category_failure_rates(get_estimate(fit), get_scheme(scheme))
    expected = has_failed.mean()
    assert 0.01 < expected < 0.5
    assert_allclose(rates, expected, atol=4 * np.sqrt(expected / len(has_failed)))


@pytest.mark.parametrize("sizes", [(3, 17, 20), (20, 4, 16), (4, 4, 32)])
def test_probability_of_omitting_a_level_matches_a_simulation(rng, sizes):
    fit, levels = fit_levels(sizes, rng.normal(size=40))
    counts = rng.multinomial(40, np.full(40, 1 / 40), SIMULATION_COUNT)
    assert_failure_rate(fit, "pairs", (counts @ np.eye(3)[levels] == 0).any(axis=1))


def test_probability_of_a_level_of_only_zeros_matches_a_simulation(rng):
    y = np.concatenate([[1, 3], np.zeros(10), rng.poisson(5, 28)])
    fit, levels = fit_levels((12, 14, 14), y, Poisson())
    resamples = {
        "pairs": y * rng.multinomial(40, np.full(40, 1 / 40), SIMULATION_COUNT),
        "parametric": rng.poisson(fit.fitted, (SIMULATION_COUNT, 40)),
    }
    for scheme, responses in resamples.items():
        assert_failure_rate(fit, scheme, (responses @ np.eye(3)[levels] == 0).any(axis=1))


@pytest.mark.parametrize(("sizes", "pilot_counts"), [((4, 4, 32), []), ((10, 10, 20), [50])])
def test_an_expensive_pilot_is_shortened_or_skipped(rng, monkeypatch, sizes, pilot_counts):
    run_bootstrap_job = failure_rates.run_bootstrap_job
    counts = []

    def record_pilot(job, uses_fallback):
        counts.append(job.settings.n_resamples)
        return run_bootstrap_job(job, uses_fallback)

    monkeypatch.setattr(failure_rates, "run_bootstrap_job", record_pilot)
    monkeypatch.setattr(failure_rates, "_MAX_PILOT_OPERATIONS", 1)
    estimate = get_estimate(fit_levels(sizes, rng.normal(size=40))[0])
    rates = failure_rates.estimate_failure_rates(estimate, get_scheme("pairs"), None)
    assert counts == pilot_counts
    assert (rates[0] <= failure_rates.MAX_FAILURE_RATE) == bool(pilot_counts)


@pytest.mark.parametrize(("scheme", "ridge"), [("wild_pooled", 0), ("wild_cluster", 3)])
def test_errors_from_loadings_equal_those_from_covariances(monkeypatch, scheme, ridge):
    x, y = make_regression_data()
    if scheme == "wild_pooled":
        x[:, 1] = np.arange(40) == 5
    groups = np.minimum(np.arange(40) ** 2 // 100, 12) if scheme == "wild_cluster" else None
    fit = jaxreg.fit(Linear(ridge=ridge), x, y, groups=groups)

    def compute_limits():
        boot = jaxreg.bootstrap(fit, 199, scheme=scheme, seed=0)
        return boot.interval(method="studentized")

    expected = compute_limits()
    monkeypatch.setattr(refit, "_MIN_COORDINATES_FOR_LOADINGS", 0)
    assert_allclose(compute_limits(), expected, rtol=1e-9)
