"""Samplers of replicates on the device. Each is a pytree of stacks, and a `ReplicateSampler`.

A replicate of n units has `compute_padded_size(n)` values. The padding is finite, and affects no
result.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxreg.engine.padding import compute_padded_size, pad_indices, pad_rows
from jaxreg.engine.random import (
    IntegerLayout,
    Key,
    derive_key,
    draw_chi_square,
    draw_integers,
    draw_multinomial,
    draw_normals,
    draw_uniforms,
    scatter_add,
)
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.tuning import get_tuning

type _Leaf = np.ndarray | Array
"""A stack on the host, and one data set's traced array inside `draw`."""


@register_dataclass
@dataclass(frozen=True)
class IndexSampler:
    """Indices below each data set's entry of `limits`, with replacement."""

    layout: IntegerLayout
    limits: _Leaf

    @classmethod
    def from_count(cls, count: int, limit: int | None = None) -> "IndexSampler":
        """Make a sampler of `count` indices below `limit`, which defaults to `count`."""
        return cls(IntegerLayout.from_count(count, limit), np.array([limit or count], np.int32))

    def draw(self, key: Key, number: Array) -> Array:
        return draw_integers(key, self.layout, self.limits)


class ReplaySampler(NamedTuple):
    """User-supplied indices, with one row of `table` for each replicate."""

    table: _Leaf

    @classmethod
    def from_indices(cls, indices: np.ndarray) -> "ReplaySampler":
        """Make a sampler from a stack of tables. Padding indices select a padding unit."""
        return cls(
            pad_rows(pad_rows(indices, compute_padded_size(indices.shape[-1]) - 1), 0, axis=1)
        )

    def draw(self, key: Key, number: Array) -> Array:
        return lax.dynamic_index_in_dim(self.table, number % len(self.table), keepdims=False)


@register_dataclass
@dataclass(frozen=True)
class StratifiedIndexSampler:
    """An index for each unit, drawn from the units of the same stratum."""

    layout: IntegerLayout
    order: _Leaf
    """The unit indices, sorted by stratum."""
    stratum_starts: _Leaf
    stratum_sizes: _Leaf

    @classmethod
    def from_strata(cls, strata: np.ndarray) -> "StratifiedIndexSampler":
        """Make a sampler from a stack of stratum codes."""
        unit_count = strata.shape[1]
        order = np.argsort(strata, axis=-1, kind="stable")
        sorted_strata = np.take_along_axis(strata, order, axis=-1)
        is_start = np.diff(sorted_strata, axis=-1, prepend=sorted_strata[:, :1] - 1) != 0
        flat_starts = np.flatnonzero(is_start)
        sizes = np.diff(flat_starts, append=is_start.size)
        stratum_starts = np.repeat(flat_starts % unit_count, sizes).reshape(order.shape)
        stratum_sizes = np.repeat(sizes, sizes).reshape(order.shape)
        return cls(
            layout=IntegerLayout.from_count(unit_count),
            order=pad_indices(order),
            stratum_starts=pad_indices(stratum_starts),
            stratum_sizes=pad_rows(stratum_sizes.astype(np.int32), 1),
        )

    def draw(self, key: Key, number: Array) -> Array:
        return self.order[self.stratum_starts + draw_integers(key, self.layout, self.stratum_sizes)]


@register_dataclass
@dataclass(frozen=True)
class BlockIndexSampler:
    """The stationary bootstrap (Politis and Romano 1994) of the first `row_count` of `order`."""

    layout: IntegerLayout
    order: _Leaf
    row_count: _Leaf
    block_length: np.ndarray

    def draw(self, key: Key, number: Array) -> Array:
        padded_length = len(self.order)
        positions = jnp.arange(padded_length, dtype=jnp.int32)
        is_start = (draw_uniforms(key, padded_length) * self.block_length < 1) | (positions == 0)
        starts = jnp.where(is_start, draw_integers(key, self.layout, self.row_count), -1)
        indices = lax.platform_dependent(
            starts, self.row_count, cpu=fill_blocks_scan, default=fill_blocks_cummax
        )
        return self.order[jnp.where(positions < self.row_count, indices, positions)]


def fill_blocks_scan(starts: Array, size: Array) -> Array:
    """Replace each -1 in `starts` by the previous index plus 1, modulo `size`."""

    def compute_next_index(previous: Array, start: Array) -> tuple[Array, Array]:
        index = jnp.where(start < 0, jnp.where(previous + 1 < size, previous + 1, 0), start)
        return index, index

    return lax.scan(compute_next_index, jnp.int32(0), starts)[1]


def fill_blocks_cummax(starts: Array, size: Array) -> Array:
    """Compute `fill_blocks_scan` with no loop. That suits a GPU, and is 4 times slower on a CPU."""
    positions = jnp.arange(len(starts), dtype=jnp.int32)
    start_positions = lax.cummax(jnp.where(starts < 0, 0, positions))
    return (starts[start_positions] + positions - start_positions) % size


@register_dataclass
@dataclass(frozen=True)
class CountSampler:
    """How many times `index_sampler` draws each unit."""

    index_sampler: ReplicateSampler

    def draw(self, key: Key, number: Array) -> Array:
        # A user's indices may repeat a unit any number of times.
        is_replayed = isinstance(self.index_sampler, ReplaySampler)
        dtype = "int32" if is_replayed else get_tuning().count_dtype
        if isinstance(self.index_sampler, IndexSampler):
            return draw_multinomial(key, self.index_sampler.layout, dtype)
        indices = self.index_sampler.draw(key, number)
        return scatter_add(jnp.zeros(len(indices), dtype), indices, jnp.ones(len(indices), dtype))


@register_dataclass
@dataclass(frozen=True)
class RademacherSampler:
    """Rademacher multipliers, from the bits of 16-bit integers."""

    layout: IntegerLayout
    padded_length: int = field(metadata={"static": True})

    @classmethod
    def from_count(cls, count: int) -> "RademacherSampler":
        """Make a sampler for `count` units."""
        padded_length = compute_padded_size(count)
        layout = IntegerLayout.from_count(-(-count // 16), 2**16, -(-padded_length // 16))
        return cls(layout, padded_length)

    def draw(self, key: Key, number: Array) -> Array:
        words = draw_integers(key, self.layout, 2**16).astype(jnp.int16)
        bits = (words[:, None] >> jnp.arange(16, dtype=jnp.int16)[None, :]) & 1
        return (2 * bits.astype(jnp.int8) - 1).reshape(-1)[: self.padded_length]


@register_dataclass
@dataclass(frozen=True)
class LookupSampler:
    """The `values` at the indices that `index_sampler` draws."""

    index_sampler: ReplicateSampler
    values: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        values = jnp.asarray(self.values).at[self.index_sampler.draw(key, number)]
        return values.get(mode="promise_in_bounds", wrap_negative_indices=False)


@register_dataclass
@dataclass(frozen=True)
class RowLookupSampler:
    """The entries of `table` at `rows`, in the columns that `index_sampler` draws."""

    index_sampler: ReplicateSampler
    rows: _Leaf
    table: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        return self.table[self.rows, self.index_sampler.draw(key, number)]


class TwoPointSampler(NamedTuple):
    """For each unit, `second` with probability `second_probability`, and otherwise `first`."""

    first: _Leaf
    second: _Leaf
    second_probability: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        is_second = draw_uniforms(key, len(self.second_probability)) < self.second_probability
        return jnp.where(is_second, self.second, self.first)


@register_dataclass
@dataclass(frozen=True)
class MaskedSampler:
    """The values of `replacement_sampler` where `mask` is true, and of `base_sampler` elsewhere."""

    base_sampler: ReplicateSampler
    replacement_sampler: ReplicateSampler
    mask: _Leaf

    def draw(self, key: Key, number: Array) -> Array:
        # The first three streams of a key are those of its integers, uniforms and chi-square.
        replacements = self.replacement_sampler.draw(derive_key(key, 3, 0), number)
        return jnp.where(self.mask, replacements, self.base_sampler.draw(key, number))


@register_dataclass
@dataclass(frozen=True)
class DirichletSampler:
    """The weights of the Bayesian bootstrap (Rubin 1981), averaging 1 over the units present."""

    base_weights: _Leaf
    """1.0 for each unit that is present, and 0.0 for the others."""

    def draw(self, key: Key, number: Array) -> Array:
        weights = -jnp.log(draw_uniforms(key, len(self.base_weights))) * self.base_weights
        return weights * (self.base_weights.sum() / weights.sum())


@register_dataclass
@dataclass(frozen=True)
class RotatedNoiseSampler:
    """Standard normal noise: `count` components, followed by the norm of the other `df`."""

    df: _Leaf
    count: int = field(metadata={"static": True})

    def draw(self, key: Key, number: Array) -> Array:
        return jnp.append(draw_normals(key, self.count), jnp.sqrt(draw_chi_square(key, self.df)))


@register_dataclass
@dataclass(frozen=True)
class NormalSampler:
    """Standard normal noise for each row: for y, and then for each predictor that has errors."""

    offsets: _Leaf
    """The index in the random stream at which each variable's noise starts."""
    padded_length: int = field(metadata={"static": True})

    @classmethod
    def from_count(cls, row_count: int, variable_count: int) -> "NormalSampler":
        """Make a sampler for `row_count` rows of `variable_count` variables."""
        offsets = row_count * np.arange(variable_count, dtype=np.uint32)[None]
        return cls(offsets, compute_padded_size(row_count))

    def draw(self, key: Key, number: Array) -> Array:
        return jax.vmap(partial(draw_normals, key, self.padded_length))(self.offsets).reshape(-1)
