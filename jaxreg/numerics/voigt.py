"""The Voigt profile, in real arithmetic, from a pure Gaussian to a pure Lorentzian.

With ζ = γ - iu, the profile of a Gaussian of variance s and a Lorentzian of half width γ is the
real part of G(ζ, s) = ∫ exp(-ζk - sk²/2) dk over k > 0, divided by π. G is smooth at s = 0, where
the usual argument of the Faddeeva function, iζ / √(2s), is infinite.
"""

import math
from types import ModuleType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type Values = Array | np.ndarray | float

UNIT_VARIANCE = 1 / (2 * math.log(2))
"""The variance of a Gaussian whose half width at half maximum is 1."""

_TERM_COUNT = 36
_WEIDEMAN_SCALE = math.sqrt(_TERM_COUNT / math.sqrt(2))
# Beyond this |ζ|² / s, the asymptotic series gives G to 15 digits and its derivatives to 11.
_MIN_SERIES_RATIO = 128
_SERIES_COEFFICIENTS = tuple(
    float((-1) ** k * math.prod(range(1, 2 * k + 2, 2)) * (2 * k + 2)) for k in range(13)
)


def _compute_weideman_coefficients() -> tuple[float, ...]:
    """Return the coefficients of Weideman's (1994) polynomial, from the lowest power."""
    angles = np.arange(1 - 2 * _TERM_COUNT, 2 * _TERM_COUNT) * np.pi / (2 * _TERM_COUNT)
    squares = (_WEIDEMAN_SCALE * np.tan(angles / 2)) ** 2
    samples = np.exp(-np.minimum(squares, 200)) * (_WEIDEMAN_SCALE**2 + squares)
    terms = np.cos(np.outer(np.arange(1, _TERM_COUNT + 1), angles)) * samples
    return tuple((terms.sum(axis=1) / (4 * _TERM_COUNT)).tolist())


_WEIDEMAN_COEFFICIENTS = _compute_weideman_coefficients()


class _Complex(NamedTuple):
    """A complex number as two real arrays, since XLA does not vectorise complex ones on a CPU."""

    real: Values
    imag: Values

    def add(self, other: Self) -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def shift(self, offset: Values) -> "_Complex":
        return _Complex(self.real + offset, self.imag)

    def scale(self, factor: Values) -> "_Complex":
        return _Complex(self.real * factor, self.imag * factor)

    def multiply(self, other: Self) -> "_Complex":
        return _Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def invert(self) -> "_Complex":
        return _Complex(self.real, -self.imag).scale(1 / (self.real**2 + self.imag**2))


def _evaluate_polynomial(coefficients: tuple[float, ...], z: _Complex) -> _Complex:
    """Evaluate real `coefficients`, lowest power first, by Goertzel's real recurrence."""
    trace = 2 * z.real
    determinant = z.real**2 + z.imag**2
    current = coefficients[-1]
    following = coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        current, following = following + trace * current, coefficient - determinant * current
    return z.scale(current).shift(following)


def _compute_near_terms(zeta: _Complex, variance: Values) -> tuple[_Complex, ...]:
    """Return G and its first two derivatives in ζ, by Weideman's rational approximation."""
    # A traced square root would mark the curve as one with singular derivatives.
    inverse_root = jax.lax.rsqrt(variance) if isinstance(variance, Array) else variance**-0.5
    root = math.sqrt(2) * variance * inverse_root
    inverse = zeta.shift(_WEIDEMAN_SCALE * root).invert()
    z = inverse.scale(2 * _WEIDEMAN_SCALE * root).shift(-1)
    series = _evaluate_polynomial(_WEIDEMAN_COEFFICIENTS, z).scale(2 * math.sqrt(math.pi) * root)
    value = inverse.multiply(series.multiply(inverse).shift(1))
    first = zeta.multiply(value).shift(-1).scale(1 / variance)
    return value, first, zeta.multiply(first).add(value).scale(1 / variance)


def _compute_far_terms(zeta: _Complex, variance: Values) -> tuple[_Complex, ...]:
    """As `_compute_near_terms`, by the asymptotic series of the second derivative."""
    inverse = zeta.invert()
    inverse_square = inverse.multiply(inverse)
    series = _evaluate_polynomial(_SERIES_COEFFICIENTS, inverse_square.scale(variance))
    second = series.multiply(inverse_square).multiply(inverse)
    # These solve s G' = ζG - 1 and s G'' = G + ζG', and do not cancel.
    denominator = zeta.multiply(zeta).shift(variance)
    value = second.scale(variance**2).add(zeta).multiply(denominator.invert())
    return value, second.scale(variance).add(value.scale(-1)).multiply(inverse), second


def compute_voigt_terms(
    u: Values, fraction: Values, xp: ModuleType = np
) -> tuple[Values, Values, Values]:
    """Return π times the Voigt density at `u`, and its derivatives in `u` and in `fraction`.

    The Lorentzian's half width is `fraction`, and the Gaussian's squared half width is
    ``1 - fraction``, so the profile's own is within 1.3% of 1. `xp` is `numpy` or `jax.numpy`.
    """
    variance = UNIT_VARIANCE * (1 - fraction)
    is_far = u**2 + fraction**2 > _MIN_SERIES_RATIO * variance
    near = _compute_near_terms(_Complex(fraction, -u), xp.where(variance > 0, variance, 1))
    far = _compute_far_terms(_Complex(fraction, xp.where(is_far, -u, 100)), variance)

    def extract_terms(value: _Complex, first: _Complex, second: _Complex) -> tuple[Values, ...]:
        return value.real, first.imag, first.real + UNIT_VARIANCE / 2 * second.real

    pairs = zip(extract_terms(*far), extract_terms(*near), strict=True)
    value, u_slope, fraction_slope = (xp.where(is_far, *pair) for pair in pairs)
    return value, u_slope, fraction_slope


@jax.jit
def _compute_traced_terms(u: Array, fraction: Array) -> tuple[Values, Values, Values]:
    # Under `jit`, these few hundred operations are traced once for all the parameters and peaks.
    return compute_voigt_terms(u, fraction, jnp)


@jax.custom_jvp
def compute_voigt(u: Array, fraction: Array) -> Values:
    """Return the first of `compute_voigt_terms`, with analytic derivatives."""
    return _compute_traced_terms(u, fraction)[0]


@compute_voigt.defjvp
def _differentiate_voigt(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Values, Values]:
    value, u_slope, fraction_slope = _compute_traced_terms(*primals)
    return value, u_slope * tangents[0] + fraction_slope * tangents[1]


def solve_voigt_half_width(fraction: Values) -> Values:
    """Return the `u` at which the profile is half its maximum, by Newton's method."""
    half_maximum = compute_voigt_terms(0.0, fraction)[0] / 2
    u = 1.0
    for _ in range(4):
        value, slope, _ = compute_voigt_terms(u, fraction)
        u = u - (value - half_maximum) / slope
    return u
