"""Binomial and Poisson counts on the device, by inverting their distribution functions.

Every replicate has the same means, so the costly special functions are evaluated once, on the host.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.engine.padding import pad_rows
from jaxreg.engine.random import Key, draw_uniforms
from jaxreg.numerics.stacks import divide

# Above this variance, a Cornish-Fisher expansion errs by under 10⁻⁶ in any probability.
_MAX_INVERSION_VARIANCE = 400

type _SearchState = tuple[Array, Array, Array]
"""Each row's count, the probability of that count, and the probability left to pass."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InversionSampler:
    """Counts whose probabilities obey ``P(k) = P(k - 1) * (b / k - a)``, as both kinds do."""

    mean: np.ndarray | Array
    max_count: np.ndarray | Array
    start: np.ndarray | Array
    """A count near the mean, from which the search begins."""
    start_probability: np.ndarray | Array
    start_cdf: np.ndarray | Array
    has_large_variance: bool = field(metadata={"static": True})

    @classmethod
    def from_distribution(cls, distribution: Any, mean: np.ndarray, max_count: np.ndarray) -> Self:
        """Prepare stacks of counts from SciPy's `distribution`, of this `mean` and `max_count`."""
        mean, max_count = np.broadcast_arrays(
            np.nan_to_num(mean), np.where(np.isnan(max_count), 1, max_count)
        )
        variance = mean * (1 - divide(mean, max_count))
        if distribution.dist.name not in ("binom", "poisson"):
            raise TypeError(
                "The inherited `make_sampler` draws only binomial and Poisson counts; got the "
                f"distribution {distribution.dist.name!r}. Subclass `DistributionFamily` instead."
            )
        start = np.round(mean)
        probability = np.nan_to_num(distribution.pmf(start), nan=1)
        cdf = np.nan_to_num(distribution.cdf(start), nan=1)
        mean, max_count, start, probability, cdf = (
            pad_rows(values, None) for values in (mean, max_count, start, probability, cdf)
        )
        has_large_variance = bool((variance > _MAX_INVERSION_VARIANCE).any())
        return cls(mean, max_count, start, probability, cdf, has_large_variance)

    def draw(self, key: Key, number: Array) -> Array:
        levels = draw_uniforms(key, len(self.mean))
        fraction = self.mean / self.max_count
        variance = self.mean * (1 - fraction)
        a = fraction / (1 - fraction)
        b = self.mean / (1 - fraction) + a
        is_rising = levels > self.start_cdf

        def find_active(state: _SearchState) -> Array:
            count, probability, remaining = state
            is_inside = jnp.where(is_rising, count < self.max_count, count > 0)
            is_inverted = variance <= _MAX_INVERSION_VARIANCE
            return (remaining > 0) & is_inside & (probability > 0) & is_inverted

        def advance(state: _SearchState) -> _SearchState:
            count, probability, remaining = state
            is_active = find_active(state)
            ratio = b / jnp.where(is_rising, count + 1, count) - a
            probability = jnp.where(is_rising, probability * ratio, probability / ratio)
            probability = jnp.where(is_active, probability, 0)
            step = jnp.where(is_active, jnp.where(is_rising, 1, -1), 0)
            return count + step, probability, remaining - probability

        remaining = jnp.where(
            is_rising, levels - self.start_cdf, self.start_cdf - self.start_probability - levels
        )
        initial = jnp.asarray(self.start), jnp.asarray(self.start_probability), remaining
        counts = lax.while_loop(lambda state: find_active(state).any(), advance, initial)[0]
        if not self.has_large_variance:
            return counts
        z = jax.scipy.special.ndtri(levels)
        sd = jnp.sqrt(variance)
        skew = 1 - 2 * fraction
        kurtosis = 1 - 6 * fraction * (1 - fraction)
        second_order = (kurtosis * (z**3 - 3 * z) - z) / 24 - skew**2 * (2 * z**3 - 5 * z) / 36
        expansion = jnp.round(self.mean + sd * z + skew * (z**2 - 1) / 6 + second_order / sd)
        return jnp.where(variance > _MAX_INVERSION_VARIANCE, expansion, counts)
