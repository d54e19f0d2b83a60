"""The mean function of a global fit: one curve, with each level's own parameters.

Rows are gathered into *tiles* of equal width, each of one level, so that the curve is evaluated
once for each tile. A curve that is not pointwise has each level as one tile, and so a set of tiles
for each distinct length, unless it `allows_padding`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxreg.data.long_tables import build_row_table, fill_row_table, partition_levels
from jaxreg.engine.padding import compute_padded_size
from jaxreg.means.base import MeanFunction, WrapperMean
from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.numerics.stacks import PyTree, batch_groups_by_size

# What a tile costs beside its rows, in rows.
_TILE_OVERHEAD = 8
_WIDTH_QUANTILES = (0.1, 0.5, 0.9, 1)


class Tiles(NamedTuple):
    """Tiles of one width. Padding repeats a level's last row."""

    rows: Int[Any, "tiles width"]
    is_real: Bool[Any, "tiles width"]
    levels: Int[Any, " tiles"]


class LevelRows(NamedTuple):
    """The tiles of some rows, in NumPy or JAX."""

    tile_sets: tuple[Tiles, ...]
    positions: Int[Any, " n"]
    """The index of each row among the entries of all the tiles."""
    codes: Int[Any, " n"]
    """The level of each row."""

    @classmethod
    def from_codes(cls, codes: np.ndarray, curve: MeanFunction) -> "LevelRows":
        """Arrange the rows that have these level `codes`. A level may have none."""
        levels, dense_codes = np.unique(codes, return_inverse=True)
        if curve.is_pointwise:
            tile_sets = [_cut_tiles(dense_codes)]
        elif curve.allows_padding:
            tile_sets = [
                _pad_levels(dense_codes, indices)
                for indices in partition_levels(np.bincount(dense_codes))
            ]
        else:
            tile_sets = [
                Tiles(rows, np.ones(rows.shape, bool), indices)
                for indices, rows in batch_groups_by_size(dense_codes)
            ]
        rows = np.concatenate([tiles.rows.ravel() for tiles in tile_sets])
        is_real = np.concatenate([tiles.is_real.ravel() for tiles in tile_sets])
        positions = np.empty(len(codes), np.int32)
        positions[rows[is_real]] = np.flatnonzero(is_real)
        tile_sets = tuple(
            Tiles(tiles.rows.astype(np.int32), tiles.is_real, levels[tiles.levels].astype(np.int32))
            for tiles in tile_sets
        )
        return cls(tile_sets, positions, codes.astype(np.int32))

    def gather_rows(self, blocks: list[Float[Any, "... tiles width"]]) -> Float[Any, "... n"]:
        """Return the values of each set of tiles, in the order of the rows."""
        flat = [block.reshape(*block.shape[:-2], -1) for block in blocks]
        return blocks[0].__array_namespace__().concat(flat, axis=-1)[..., self.positions]

    def sum_by_level(self, blocks: list[PyTree], level_count: int) -> PyTree:
        """Add the tiles' values within levels, on the device. Every level must have a row."""
        levels = jnp.concatenate([tiles.levels for tiles in self.tile_sets])
        if len(blocks) == 1 and len(levels) == level_count:
            return blocks[0]
        return jax.tree.map(
            lambda *leaves: jax.ops.segment_sum(jnp.concatenate(leaves), levels, level_count),
            *blocks,
        )

    def compute_grams(
        self, columns: Float[Array, "m n"], level_count: int
    ) -> Float[Array, "levels m m"]:
        """Return the Gram matrix of each level's part of `columns`, on the device."""
        blocks = [
            jax.vmap(compute_gram, 1)(jnp.where(tiles.is_real[None], columns[:, tiles.rows], 0))
            for tiles in self.tile_sets
        ]
        return self.sum_by_level(blocks, level_count)


def _pad_levels(codes: np.ndarray, levels: np.ndarray) -> Tiles:
    """Return one tile for each of `levels`, as wide as the longest."""
    table = build_row_table(codes, levels)[0]
    return Tiles(fill_row_table(table), table >= 0, levels)


def _cut_tiles(codes: np.ndarray) -> Tiles:
    """Cut each level's rows into tiles of the width that costs least."""
    sizes = np.bincount(codes)
    widths = [int(size) for size in np.quantile(sizes, _WIDTH_QUANTILES, method="higher")]
    # Long levels are padded as rows are, so that nearby sizes share their code.
    widths = [width if len(sizes) > 16 else compute_padded_size(width) for width in widths]
    widths += [4 * max(min(widths), 4) * 4**power for power in range(3)]
    width = min(widths, key=lambda width: (-(-sizes // width)).sum() * (width + _TILE_OVERHEAD))
    tile_counts = -(-sizes // width)
    levels = np.arange(len(sizes)).repeat(tile_counts)
    first_offsets = width * (np.arange(len(levels)) - (tile_counts.cumsum() - tile_counts)[levels])
    offsets = first_offsets[:, None] + np.arange(width)
    indices = (sizes.cumsum() - sizes)[levels, None] + np.minimum(offsets, sizes[levels, None] - 1)
    return Tiles(np.argsort(codes, kind="stable")[indices], offsets < sizes[levels, None], levels)


class LevelConstants(NamedTuple):
    """The argument `fixed` of `LevelCurves`."""

    fixed: Any
    """That of the curve."""
    rows: LevelRows


@dataclass(frozen=True)
class LevelCurves(WrapperMean):
    """It is evaluated only at the rows of its `LevelConstants`, and ignores the last row of x."""

    curve: TracedCurve
    layout: LevelLayout
    is_compact: bool = False
    """Whether a Jacobian has only the entries of each row's own level, in the order of a table."""

    @property
    def is_pointwise(self) -> bool:
        return False

    @property
    def wrapped(self) -> TracedCurve:
        return self.curve

    def compute_predictor(self, x: Array, params: Array, fixed: LevelConstants) -> Array:
        return self._map_tiles(
            lambda tile_x, values: self.curve.compute_predictor(tile_x, values, fixed.fixed),
            x,
            params,
            fixed.rows,
        )

    def compute_jacobian(
        self, x: Array, params: Array, fixed: LevelConstants, repairs_jacobian: bool
    ) -> tuple[Array, Array]:
        predictor, jacobian = self._map_tiles(
            lambda tile_x, values: self.curve.compute_jacobian(
                tile_x, values, fixed.fixed, repairs_jacobian
            ),
            x,
            params,
            fixed.rows,
        )
        layout = self.layout
        if self.is_compact:
            return predictor, jacobian[layout.order]
        is_member = fixed.rows.codes[None] == jnp.arange(layout.level_count)[:, None]
        columns = [
            column[None] if is_shared else jnp.where(is_member, column[None], 0)
            for column, is_shared in zip(jacobian, layout.is_shared, strict=True)
        ]
        return predictor, jnp.concatenate(columns)

    def _map_tiles(
        self, function: Callable[[Array, Array], PyTree], x: Array, params: Array, rows: LevelRows
    ) -> PyTree:
        """Apply `function` to each tile's x and parameters. Each output ends with the rows."""
        table = self.layout.expand_vector(jnp.asarray(params))[:, np.argsort(self.layout.order)]
        blocks = [
            jax.vmap(function, (1, 0), -2)(jnp.asarray(x)[:-1, tiles.rows], table[tiles.levels])
            for tiles in rows.tile_sets
        ]
        return jax.tree.map(lambda *leaves: rows.gather_rows(list(leaves)), *blocks)
