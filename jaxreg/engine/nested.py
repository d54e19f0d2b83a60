"""The resamples of a double bootstrap that reweights units, drawn on the device.

An outer resample is a list of unit indices, and an inner one has a weight for each position in that
list. So an inner resample is itself a weighting of the original units.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.engine.random import Key, derive_key, scatter_add
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import BlockIndexSampler, IndexSampler, StratifiedIndexSampler
from jaxreg.tuning import get_tuning


class SamplerPair(NamedTuple):
    """Samplers of unit indices, and of weights for the positions of those indices."""

    outer: ReplicateSampler
    inner: ReplicateSampler | None = None
    """None counts positions that are drawn as `outer` draws units."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NestedSampler:
    """Draws inner resample ``number % inner_count`` of outer resample ``number // inner_count``.

    All outer resamples share their inner weights. Those fall on other units in each, and so act as
    if independent.
    """

    samplers: SamplerPair
    outer_key: np.ndarray
    inner_key: np.ndarray
    inner_count: int = field(metadata={"static": True})
    outer_count: int = field(metadata={"static": True})

    def draw_resamples(self, outer_numbers: Array, inner_numbers: Array) -> tuple[Array, Array]:
        """Return the unit indices of these outer resamples, and the weights of these inner ones."""
        outer, inner = self.samplers
        outer_keys = jnp.broadcast_to(self.outer_key, (len(outer_numbers), 2))
        inner_keys = jnp.broadcast_to(self.inner_key, (len(inner_numbers), 2))
        if inner is not None:
            indices = _draw_replicates(outer, outer_keys, outer_numbers)
            return indices, _draw_replicates(inner, inner_keys, inner_numbers)
        assert isinstance(outer, IndexSampler | StratifiedIndexSampler | BlockIndexSampler)
        # Both levels draw positions, so one copy of the sampler is compiled.
        positions = jnp.arange(outer.layout.padded_length, dtype=jnp.int32)
        has_order = not isinstance(outer, IndexSampler)
        draws = _draw_replicates(
            replace(outer, order=positions) if has_order else outer,
            jnp.concatenate([outer_keys, inner_keys]),
            jnp.concatenate([outer_numbers, inner_numbers]),
        )
        indices, inner_indices = jnp.split(draws, [len(outer_numbers)])
        is_unpadded = (positions < outer.layout.count).astype(get_tuning().count_dtype)
        weights = jax.vmap(weigh_units, (0, None))(inner_indices, is_unpadded)
        return outer.order[indices] if has_order else indices, weights

    def draw(self, key: Key, number: Array) -> Array:
        indices, weights = self.draw_resamples(*jnp.divmod(number[None], self.inner_count))
        return weigh_units(indices[0], weights[0])


def _draw_replicates(sampler: ReplicateSampler, keys: Array, numbers: Array) -> Array:
    return jax.vmap(lambda key, number: sampler.draw(derive_key(key, 0, number), number))(
        keys, numbers
    )


def weigh_units(indices: Array, weights: Array) -> Array:
    """Return each unit's total of the `weights` of the positions at which `indices` lists it."""
    return scatter_add(jnp.zeros(len(indices), weights.dtype), indices, weights)
