"""Gamma and Poisson variates on the device, for parameters that differ in every replicate.

Each attempt of a rejection method has its own key, and each row its own position in that stream.
So a row's value does not depend on the other rows, or on the padding.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxreg.engine.random import Key, derive_key, draw_uniforms
from jaxreg.numerics.special import compute_stirling_remainder

_GAMMA_STREAM = 4
_POISSON_STREAM = 5
# Hörmann's method needs at least this mean.
_MIN_REJECTION_MEAN = 10
_MAX_INVERSION_STEPS = 100
# Below this variance a gamma variate is 1 to within the rounding of its acceptance test.
_MIN_GAMMA_VARIANCE = 1e-12


def draw_unit_gamma(key: Key, variance: Float[Array, " n"]) -> Float[Array, " n"]:
    """Draw gamma variates of mean 1 and this `variance` (Marsaglia and Tsang 2000)."""
    is_gaussian = ~(variance > _MIN_GAMMA_VARIANCE)
    shape = 1 / jnp.where(is_gaussian, 1, variance)
    # The method needs a shape of at least 1, so this draws ``shape + 1`` and scales the result.
    d = shape + 2 / 3

    def propose_log(u: Array, v: Array) -> tuple[Array, Array]:
        z = math.sqrt(2) * lax.erf_inv(2 * u - 1)
        cube = (1 + z / jnp.sqrt(9 * d)) ** 3
        log_cube = jnp.log(cube)
        # Given acceptance, `v` over the acceptance probability is uniform, and sets the scaling.
        log_ratio = jnp.log(v) - z**2 / 2 - d * (1 - cube + log_cube)
        log_value = jnp.log(d / shape) + log_cube + log_ratio / shape
        log_value = jnp.where(is_gaussian, jnp.sqrt(variance) * z, log_value)
        return log_value, is_gaussian | (log_ratio < 0)

    log_values = _draw_by_rejection(key, _GAMMA_STREAM, propose_log, jnp.ones_like(is_gaussian))
    return jnp.maximum(jnp.exp(log_values), 1e-150)


def draw_poisson(key: Key, mean: Float[Array, " n"]) -> Float[Array, " n"]:
    """Draw Poisson counts: by inversion for a small `mean`, or else by Hörmann's (1993) PTRS."""
    is_large = (mean >= _MIN_REJECTION_MEAN) & jnp.isfinite(mean)
    rate = jnp.where(is_large, mean, _MIN_REJECTION_MEAN)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    hat_scale = 1.1239 + 1.1328 / (b - 3.4)

    def propose_count(level: Array, v: Array) -> tuple[Array, Array]:
        u = level - 0.5
        margin = 0.5 - jnp.abs(u)
        k = jnp.floor((2 * a / margin + b) * u + rate + 0.43)
        log_hat = jnp.log(v * hat_scale / (a / margin**2 + b))
        return k, (k >= 0) & (log_hat <= _compute_poisson_log_prob(k, rate))

    large = _draw_by_rejection(key, _POISSON_STREAM, propose_count, is_large)
    levels = draw_uniforms(key, len(mean))
    small = _invert_poisson_cdf(jnp.where(mean < _MIN_REJECTION_MEAN, mean, 0), levels)
    return jnp.where(is_large, large, small)


def _draw_by_rejection(
    key: Key,
    stream: int,
    propose: Callable[[Array, Array], tuple[Array, Array]],
    is_required: Bool[Array, " n"],
) -> Array:
    """Return each row's first accepted proposal where it `is_required`, and 0 elsewhere.

    `propose` maps two uniform numbers for each row to proposals, and flags the accepted ones.
    """

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, is_pending, attempt_index = state
        levels = draw_uniforms(derive_key(key, stream, attempt_index), 2 * len(values)).reshape(
            -1, 2
        )
        proposals, is_accepted = propose(levels[:, 0], levels[:, 1])
        values = jnp.where(is_pending & is_accepted, proposals, values)
        return values, is_pending & ~is_accepted, attempt_index + 1

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        # The limit is reached only for parameters that are not finite.
        return state[1].any() & (state[2] < 200)

    initial = jnp.zeros(is_required.shape), is_required, jnp.uint32(0)
    return lax.while_loop(is_unfinished, attempt, initial)[0]


def _compute_poisson_log_prob(k: Array, rate: Array) -> Array:
    """Evaluate Stirling's form, which does not cancel for a huge `rate`."""
    positive = jnp.maximum(k, 1)
    half_deviance = positive * jnp.log1p((positive - rate) / rate) - (positive - rate)
    log_normalizer = jnp.log(2 * math.pi * positive) / 2 + compute_stirling_remainder(1 / positive)
    return jnp.where(k > 0, -half_deviance - log_normalizer, -rate)


def _invert_poisson_cdf(mean: Array, levels: Array) -> Array:
    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        counts, probability, remaining, k = state
        probability *= mean / k
        return jnp.where(remaining > 0, k, counts), probability, remaining - probability, k + 1

    def is_unfinished(state: tuple[Array, Array, Array, Array]) -> Array:
        return (state[2] > 0).any() & (state[3] < _MAX_INVERSION_STEPS)

    zero_probability = jnp.exp(-mean)
    initial = jnp.zeros_like(mean), zero_probability, levels - zero_probability, jnp.ones(())
    return lax.while_loop(is_unfinished, advance, initial)[0]
