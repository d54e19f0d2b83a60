"""The search for periods, in unevenly sampled series of known period."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import GP, kernels
from jaxreg.models.gp.periodogram import Series, find_candidate_periods

UNBOUNDED = (-np.inf, np.inf)


def find_periods(x, y, bounds=UNBOUNDED, is_damped=False):
    return find_candidate_periods(Series.from_rows(x, y, np.ones(len(x))), bounds, is_damped)


def make_cycle(seed, period, noise_sd=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 100, 40)
    return x, np.sin(2 * np.pi * x / period) + rng.normal(0, noise_sd, 40)


@pytest.mark.parametrize("period", [0.15, 0.7, 3.3, 25])
def test_the_first_candidate_is_the_period_in_95_percent_of_series(period):
    first = np.array([find_periods(*make_cycle(seed, period))[0] for seed in range(20)])
    assert np.count_nonzero(abs(100 / first - 100 / period) < 0.1) >= 19


def test_the_candidates_do_not_depend_on_units():
    x, y = make_cycle(0, 0.7)
    assert_allclose(find_periods(1e3 * x + 1e6, 1e-9 * y), 1e3 * find_periods(x, y), rtol=1e-6)


@pytest.mark.parametrize("is_damped", [False, True])
@pytest.mark.parametrize("jitter", [0, 1e-3, 1e-2])
def test_a_nearly_even_grid_does_not_give_a_faster_alias(jitter, is_damped):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.choice(500, 400, replace=False) + rng.normal(0, jitter, 400)
        y = np.sin(2 * np.pi * x / 7.3) + rng.normal(0, 0.5, 400)
        assert abs(500 / find_periods(x, y, is_damped=is_damped)[0] - 500 / 7.3) < 0.25


def test_a_strong_second_harmonic_gives_the_fundamental():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, 60)
    phase = 2 * np.pi * x / 1.7
    y = 0.4 * np.sin(phase) + np.cos(2 * phase) + rng.normal(0, 0.1, 60)
    assert_allclose(find_periods(x, y)[0], 1.7, rtol=1e-3)


def test_a_lower_bound_extends_the_search():
    x, y = make_cycle(0, 0.02)
    assert_allclose(find_periods(x, y, (0.01, np.inf))[0], 0.02, rtol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize(("period", "noise_sd"), [(3.3, 0.1), (0.6, 0.5)])
def test_a_default_fit_finds_the_period_and_not_a_multiple(period, noise_sd):
    for seed in range(10):
        fit = jaxreg.fit(GP(kernels.Periodic()), *make_cycle(seed, period, noise_sd))
        assert abs(100 / fit["period"] - 100 / period) < 0.25
