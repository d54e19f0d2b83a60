"""Special functions that keep their accuracy, and their derivatives, where their argument is 0.

They use only elementary operations, so JAX can differentiate them repeatedly at little cost.
"""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

# The Bernoulli numbers B(2k) over 2k(2k - 1), from k = 7 down to 1.
_STIRLING_COEFFICIENTS = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
# From this argument on, the series errs by under 10⁻¹⁵.
_STIRLING_SHIFT = 8
_MAX_SERIES_ARGUMENT = 0.01


def compute_log1p_ratio[Values: (np.ndarray, Array)](
    t: Values, one_plus_t: Values, xp: ModuleType = jnp
) -> Values:
    """Return ``log1p(t) / t``, which is 1 at ``t = 0``. `xp` is `numpy` or `jax.numpy`.

    The caller computes `one_plus_t` without the addition, which cancels for `t` near -1.
    """
    is_small = xp.abs(t) < _MAX_SERIES_ARGUMENT
    small = xp.where(is_small, t, 0)
    series = 0.0
    for power in range(9, 0, -1):
        series = 1 / power - small * series
    return xp.where(is_small, series, xp.log(one_plus_t) / xp.where(is_small, 1, t))


def compute_stirling_remainder(inverse: Array) -> Array:
    """Return ``lgamma(x) - (x - 1/2) log(x) + x - log(2π) / 2``, for ``x = 1 / inverse``."""
    is_large = inverse * _STIRLING_SHIFT <= 1
    x = 1 / jnp.where(is_large, 1, inverse)
    shifted = x + _STIRLING_SHIFT
    argument = jnp.where(is_large, inverse, 1 / shifted)
    series = jnp.zeros_like(argument)
    for coefficient in _STIRLING_COEFFICIENTS:
        series = coefficient + argument**2 * series
    # Γ(x + m) = x (x + 1) ... (x + m - 1) Γ(x) moves a small x into the range of the series.
    product = jnp.ones_like(x)
    for offset in range(_STIRLING_SHIFT):
        product *= x + offset
    shift_term = (x - 0.5) * jnp.log(shifted / x) - jnp.log(product / shifted**_STIRLING_SHIFT)
    shift_term -= _STIRLING_SHIFT
    return argument * series + jnp.where(is_large, 0, shift_term)
