"""The free motion of a damped oscillator, in NumPy or in a compiled function.

One power series covers the underdamped, critical and overdamped cases, so the result and its
derivatives are smooth at a quality of 1/2. It also vectorizes, which XLA's float64 sine does not.
"""

import math

import jax
import numpy as np
from jax import Array

from jaxreg.numerics.stacks import get_namespace

# Enough terms for full precision at arguments up to (π/2)².
_TERM_COUNT = 11
_COSINE_SERIES = tuple((-1) ** k / math.factorial(2 * k) for k in range(_TERM_COUNT))
_SINC_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(_TERM_COUNT + 1))
_SINC_DERIVATIVE_SERIES = tuple(k * term for k, term in enumerate(_SINC_SERIES))[1:]


def compute_oscillation[A: (np.ndarray, Array)](gaps: A, period: A, quality: A) -> tuple[A, A, A]:
    """Return ``e cos(η r)``, ``e sin(η r) / η`` and ζ times the latter, for `gaps` of 0 or more.

    Here ``r = 2π gaps / period``, ``ζ = 1 / (2 quality)``, ``η² = 1 - ζ²`` and ``e = exp(-ζ r)``.
    """
    xp = get_namespace(gaps)
    phase = gaps * (2 * np.pi / period)
    damping = 0.5 / quality
    discriminant = (1 - damping) * (1 + damping)
    root = xp.sqrt(xp.maximum(abs(discriminant), 1e-30))
    half_turns = xp.round(phase * (root / np.pi))
    is_short = half_turns == 0
    is_overdamped = (discriminant < 0) & ~is_short

    angle = xp.where(is_overdamped, 0, phase * root - np.pi * half_turns)
    evaluate_series = _evaluate_series if xp is np else _evaluate_differentiable_series
    cosine, sinc = evaluate_series(xp.where(is_short, discriminant * phase**2, angle**2))
    sine = sinc * xp.where(is_short, phase, angle * (1 / root))
    sign = 1 - 2 * (half_turns - 2 * xp.floor(half_turns / 2))

    # The slow rate is ζ - root, written without cancellation.
    decay = xp.exp(-phase * xp.where(is_overdamped, 1 / (damping + root), damping))
    fast_decay = xp.exp(-phase * (damping + root))
    cosine = xp.where(is_overdamped, (decay + fast_decay) / 2, sign * decay * cosine)
    sine = xp.where(is_overdamped, (decay - fast_decay) * (0.5 / root), sign * decay * sine)
    return cosine, sine, damping * sine


def _evaluate_polynomial[A: (np.ndarray, Array)](coefficients: tuple[float, ...], z: A) -> A:
    total = coefficients[-1] * z
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * z
    return total + coefficients[0]


def _evaluate_series[A: (np.ndarray, Array)](z: A) -> tuple[A, A]:
    """Return cos √z and sin √z / √z, for `z` of either sign up to (π/2)²."""
    return _evaluate_polynomial(_COSINE_SERIES, z), _evaluate_polynomial(_SINC_SERIES, z)


@jax.custom_jvp
def _evaluate_differentiable_series(z: Array) -> tuple[Array, Array]:
    return _evaluate_series(z)


@_evaluate_differentiable_series.defjvp
def _compute_series_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    cosine, sinc = _evaluate_differentiable_series(*primals)
    sinc_derivative = _evaluate_polynomial(_SINC_DERIVATIVE_SERIES, *primals)
    return (cosine, sinc), (-sinc / 2 * tangents[0], sinc_derivative * tangents[0])
