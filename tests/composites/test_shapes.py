"""The formulas of the ready curves, against SciPy, quadrature and 40-digit arithmetic."""

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import voigt_profile

from jaxreg import curves
from jaxreg.numerics.voigt import compute_voigt_terms

FRACTIONS = [0, 1e-9, 0.02, 0.5, 0.97, 0.996, 1 - 1e-9, 1]


def compute_voigt(u, fraction):
    sigma = np.sqrt((1 - fraction) / (2 * np.log(2)))
    return voigt_profile(u, sigma, fraction) / voigt_profile(0, sigma, fraction)


@jax.enable_x64(True)
def test_voigt_peak_matches_scipy_from_a_gaussian_to_a_lorentzian():
    u = np.append(np.linspace(-14, 14, 561), np.geomspace(14, 1e7, 30))
    for fraction in FRACTIONS:
        actual = curves.voigt_peak().f(3 + 2 * u, 1.0, 3.0, 2.0, fraction, 0.0)
        assert_allclose(actual, compute_voigt(u, fraction), rtol=1e-12, atol=5e-15)


@pytest.mark.parametrize("fraction", FRACTIONS)
def test_voigt_derivatives_match_extended_precision(fraction):
    def compute_exact(u, fraction):
        root = mpmath.sqrt((1 - fraction) / mpmath.log(2))
        z = mpmath.mpc(fraction, -u) / root
        return (mpmath.sqrt(mpmath.pi) / root * mpmath.exp(z**2) * mpmath.erfc(z)).real

    with mpmath.workdps(80):
        step = mpmath.mpf(10) ** -20
        for u in map(mpmath.mpf, (0, 0.7, 3, 9, 10, 40)):
            below = mpmath.mpf(fraction) - step
            value = compute_exact(u, below)
            differences = [compute_exact(u + step, below), compute_exact(u, below - step)]
            expected = [(differences[0] - value) / step, (value - differences[1]) / step]
            actual = compute_voigt_terms(float(u), fraction)[1:]
            assert_allclose(actual, np.array(expected, float), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "compute_profile"),
    [
        ("gaussian_peak", lambda u, _: np.exp(-0.5 * u**2)),
        ("lorentzian_peak", lambda u, _: 1 / (1 + u**2)),
        ("pseudo_voigt_peak", lambda u, f: f / (1 + u**2) + (1 - f) * 2.0 ** -(u**2)),
        ("voigt_peak", compute_voigt),
    ],
)
def test_area_and_fwhm_match_quadrature_and_root_finding(name, compute_profile):
    implied = getattr(curves, name)().build_implied_values()
    for fraction in (0, 0.4, 1):
        params = {"height": -3, "center": 1, "width": 2, "fraction": fraction, "offset": 5}
        actual = implied.compute_values(("area", "fwhm"), params)
        area = quad(compute_profile, -np.inf, np.inf, (fraction,), epsrel=1e-12)[0]
        root = brentq(lambda u, f: compute_profile(u, f) - 0.5, 0, 2, (fraction,), xtol=1e-15)
        assert_allclose([actual["area"], actual["fwhm"]], [-6 * area, 4 * root], rtol=1e-10)


@jax.enable_x64(True)
def test_hill_curve_has_exact_derivatives_at_a_dose_of_zero():
    for slope in (0.3, 1.0, 4.0):
        value, gradient = jax.value_and_grad(lambda p: curves.hill().f(0.0, *p))(
            np.array([2, 9, 1e-7, slope])
        )
        assert value == 2 and gradient.tolist() == [1, 0, 0, 0]
