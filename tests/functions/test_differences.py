"""Finite differences against exact derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.numerics.differences import StepRule, differentiate_centrally, differentiate_forward

AXES = np.arange(4)
INFINITE = np.full(4, np.inf)


@pytest.mark.parametrize("seed", range(40))
def test_derivatives_are_accurate_in_any_units_and_at_any_origin(seed):
    rng = np.random.default_rng(seed)
    x_unit, y_unit = 10.0 ** rng.uniform(-12, 12, 2)
    center = x_unit * rng.choice([0, 1e-17, 1e-9, 1, 3e3, 2e6])
    x = center + x_unit * np.linspace(-3, 3, 21)
    point = np.array([y_unit, center, x_unit, y_unit * rng.choice([0, 1e-6, 1, 1e3])])

    def evaluate_peaks(members, points):
        height, location, width, offset = points.T[..., None]
        return height * np.exp(-(((x - location) / width) ** 2) / 2) + offset

    z = (x - center) / x_unit
    expected = np.stack([z**0, z, z**2, np.exp(z**2 / 2)]) * np.exp(-(z**2) / 2)
    units = np.array([1, y_unit / x_unit, y_unit / x_unit, 1])[:, None]
    with np.errstate(all="ignore"):
        rule = StepRule.from_bounds(-INFINITE, INFINITE).calibrate(evaluate_peaks, point, AXES)
        central = differentiate_centrally(evaluate_peaks, point[None], AXES, rule, False)
        forward = differentiate_forward(evaluate_peaks, point[None], AXES, rule)
    assert_allclose(central[0, 1:] / units, expected, atol=1e-7)
    assert_allclose(forward[0, 1:] / units, expected, atol=1e-4)


def test_steps_avoid_bounds_undefined_regions_and_jumps():
    def evaluate_terms(members, points):
        assert (points[:, 0] >= 1).all()
        assert (points[:, 1] <= 1).all()
        values = points**3
        values[points[:, 2] > 1] = np.nan
        values[:, 3] += 1e-3 * (points[:, 3] > 1 + 1e-6)
        return values

    rule = StepRule.from_bounds(np.r_[1, -INFINITE[1:]], np.r_[np.inf, 1, INFINITE[2:]])
    with np.errstate(all="ignore"):
        jets = differentiate_centrally(evaluate_terms, np.ones((1, 4)), AXES, rule, False)
    assert_allclose(jets[0, 1:], 3 * np.eye(4), atol=1e-6)
