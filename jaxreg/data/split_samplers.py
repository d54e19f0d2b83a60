"""`ReplicateSampler`s that build the weights of the split at index `number` on the device.

They ignore their key, since a splitter has made its random choices on the host.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.engine.random import Key
from jaxreg.engine.replicates import ReplicateSampler

type _Leaf = np.ndarray | Array
"""A stack on the host, and one data set's traced array inside `draw`."""


@register_dataclass
@dataclass(frozen=True)
class HeldOutSampler:
    """Weights of 1, except at the split's entries of `positions`, which start at its offset."""

    positions: _Leaf
    offsets: _Leaf
    max_entry_count: int = field(metadata={"static": True})
    length: int = field(metadata={"static": True})

    @classmethod
    def from_entries(cls, positions: np.ndarray, offsets: np.ndarray, position_count: int) -> Self:
        """Pad the held-out `positions` of all splits, and the `offsets` that delimit the splits."""
        length = compute_padded_size(position_count)
        max_entry_count = compute_padded_size(int(np.diff(offsets).max()))
        # The padding also keeps the last split's slice within the array.
        size = compute_padded_size(len(positions) + max_entry_count)
        return cls(
            pad_rows(positions[None].astype(np.min_scalar_type(length)), size=size),
            pad_rows(offsets[None].astype(np.int32), None),
            max_entry_count,
            length,
        )

    def draw(self, key: Key, number: Array) -> Array:
        offsets = jnp.asarray(self.offsets)
        positions = lax.dynamic_slice_in_dim(self.positions, offsets[number], self.max_entry_count)
        is_entry = jnp.arange(self.max_entry_count) < offsets[number + 1] - offsets[number]
        indices = jnp.where(is_entry, positions.astype(jnp.int32), self.length)
        return jnp.ones(self.length, jnp.uint8).at[indices].set(0, mode="drop")


class TableSampler(NamedTuple):
    """One row of `table` for each split."""

    table: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        return jnp.asarray(self.table)[number]


@register_dataclass
@dataclass(frozen=True)
class RangeSampler:
    """Weights of 1 from the split's entry of `starts` up to that of `stops`."""

    starts: _Leaf
    stops: _Leaf
    length: int = field(metadata={"static": True})

    def draw(self, key: Key, number: Array) -> Array:
        positions = jnp.arange(self.length)
        is_training = positions >= jnp.asarray(self.starts)[number]
        is_training &= positions < jnp.asarray(self.stops)[number]
        return is_training.astype(jnp.uint8)


class PermutedSampler(NamedTuple):
    """The weights of `sampler` at each unit's entry of `unit_positions`."""

    sampler: ReplicateSampler
    unit_positions: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        return self.sampler.draw(key, number)[self.unit_positions]


class SplitSubsetSampler(NamedTuple):
    """Only the `splits` of `sampler`, which may differ between data sets."""

    sampler: ReplicateSampler
    splits: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        return self.sampler.draw(key, jnp.asarray(self.splits)[number])


@register_dataclass
@dataclass(frozen=True)
class OmittedRowSampler:
    """The indices below `row_count` to which `sampler` gives no weight, padded with -1."""

    sampler: ReplicateSampler
    row_count: _Leaf
    length: int = field(metadata={"static": True})

    def draw(self, key: Key, number: Array) -> Array:
        weights = self.sampler.draw(key, number)
        is_omitted = (weights == 0) & (jnp.arange(len(weights)) < self.row_count)
        return jnp.flatnonzero(is_omitted, size=self.length, fill_value=-1)
