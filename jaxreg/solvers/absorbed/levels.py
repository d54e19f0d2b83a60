"""The indicator matrix D of some effects, held as one code for each row and effect.

One effect is *primary*: its block of DᵀWD is diagonal, so it is eliminated exactly. The others are
*secondary*. A vector of coefficients has the primary levels first.
"""

__lazy_modules__ = ["scipy.sparse"]

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array, csgraph

# With fewer rows, one Python call for each array costs more than offsetting the indices.
_MIN_LOOPED_ROWS = 1000


def sum_by_index(
    values: Float[np.ndarray, "... n"], indices: Int[np.ndarray, " n"], size: int
) -> Float[np.ndarray, "... size"]:
    """Add each entry of the last axis of `values` to the total at its index."""
    shape = values.shape[:-1]
    count = math.prod(shape)
    rows = values.reshape(count, len(indices))
    if count == 1:
        return np.bincount(indices, rows[0], size).reshape(*shape, size)
    if len(indices) < _MIN_LOOPED_ROWS:
        keys = size * np.arange(count)[:, None] + indices
        return np.bincount(keys.ravel(), rows.ravel(), count * size).reshape(*shape, size)
    sums = np.empty((count, size))
    for output, row in zip(sums, rows, strict=True):
        output[:] = np.bincount(indices, row, size)
    return sums.reshape(*shape, size)


class EffectLevels:
    """Its effects are in the order of elimination; `order` has their indices in the formula."""

    def __init__(
        self, codes: Float[np.ndarray, "effects n"], counts: Sequence[int], primary: int
    ) -> None:
        """Read `codes` in the order of the formula. A NaN, in an unused row, becomes 0."""
        self.order = [primary, *(index for index in range(len(counts)) if index != primary)]
        self.counts = [counts[index] for index in self.order]
        self.codes = self.read_codes(codes)
        offsets = np.cumsum([0, *self.counts]).tolist()
        self.slices = [slice(start, stop) for start, stop in pairwise(offsets)]
        """Each effect's entries in a vector of coefficients."""
        self.size: int = offsets[-1]
        self.primary_count = self.counts[0]
        self.secondary_count = self.size - self.primary_count
        self.row_count: int = codes.shape[-1]

    def read_codes(self, codes: Float[np.ndarray, "effects m"]) -> Int[np.ndarray, "effects m"]:
        """Convert the `codes` of any points from the order of the formula."""
        converted = np.empty(codes.shape, np.intp)
        for output, index in zip(converted, self.order, strict=True):
            row = codes[index]
            output[:] = np.nan_to_num(row) if np.isnan(row.sum()) else row
        return converted

    def locate_secondary(self, codes: Int[np.ndarray, "effects m"]) -> Int[np.ndarray, "others m"]:
        """Return the index of each point's levels among all the secondary levels."""
        starts = [block.start - self.primary_count for block in self.slices[1:]]
        return codes[1:] + np.array(starts, np.intp)[:, None] if any(starts) else codes[1:]

    @cached_property
    def secondary_indices(self) -> Int[np.ndarray, "others n"]:
        """`locate_secondary` of the rows."""
        return self.locate_secondary(self.codes)

    def select_effects(self, effects: Sequence[int]) -> "EffectLevels":
        """Return only the `effects` at these positions of `codes`."""
        counts = [self.counts[effect] for effect in effects]
        return EffectLevels(self.codes[list(effects)], counts, int(np.argmax(counts)))

    def sum_rows(self, values: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "... levels"]:
        """Multiply by Dᵀ."""
        pairs = zip(self.codes, self.counts, strict=True)
        return np.concatenate([sum_by_index(values, *pair) for pair in pairs], axis=-1)

    def expand_coefficients(
        self, coefficients: Float[np.ndarray, "... levels"], codes: np.ndarray | None = None
    ) -> Float[np.ndarray, "... m"]:
        """Multiply by D; or by the indicators of the points that have these `codes`."""
        first, *others = self.codes if codes is None else codes
        values = coefficients[..., self.slices[0]].take(first, axis=-1)
        for block, effect_codes in zip(self.slices[1:], others, strict=True):
            values += coefficients[..., block].take(effect_codes, axis=-1)
        return values

    def build_indicators(
        self, codes: Int[np.ndarray, "effects m"]
    ) -> Float[np.ndarray, "m levels"]:
        """Return the rows of D for a few points."""
        indicators = np.zeros((codes.shape[1], self.size))
        for block, effect_codes in zip(self.slices, codes, strict=True):
            indicators[np.arange(len(indicators)), block.start + effect_codes] = 1
        return indicators

    def find_singletons(self, is_used: Bool[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Flag the rows that are alone in a level, at first or once other such rows are removed."""
        is_singleton = np.zeros(self.row_count, bool)
        counts = self.sum_rows(is_used)
        if not (pending := np.flatnonzero(counts == 1)).size:
            return is_singleton
        # For a level of one row, the sum of its rows' indices is the index of that row.
        index_sums = self.sum_rows(is_used * np.arange(self.row_count))
        starts = np.array([block.start for block in self.slices])[:, None]
        while pending.size:
            rows = np.unique(index_sums[pending]).astype(np.intp)
            is_singleton[rows] = True
            touched = (self.codes[:, rows] + starts).ravel()
            np.subtract.at(counts, touched, 1.0)
            np.subtract.at(index_sums, touched, np.tile(rows.astype(float), len(starts)))
            pending = touched[counts[touched] == 1]
        return is_singleton

    def label_components(
        self, first: int, second: int, is_used: Bool[np.ndarray, " n"]
    ) -> tuple[Int[np.ndarray, " levels"], Int[np.ndarray, " levels"]]:
        """Return the connected component of each level of two effects. Rows are the edges."""
        first_count = self.counts[first]
        size = first_count + self.counts[second]
        edges = self.codes[first, is_used], first_count + self.codes[second, is_used]
        graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(size, size))
        labels = csgraph.connected_components(graph, directed=False)[1]
        return labels[:first_count], labels[first_count:]
