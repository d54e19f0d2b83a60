"""The choice of a projection, by the numbers of levels."""

__lazy_modules__ = ["jaxreg.solvers.absorbed.sparse"]

import numpy as np

from jaxreg.numerics.stacks import select_datasets
from jaxreg.solvers.absorbed.levels import EffectLevels
from jaxreg.solvers.absorbed.projection import DenseProjection, Projection
from jaxreg.solvers.absorbed.sparse import IterativeProjection, SparseProjection

MAX_FACTORIZED_LEVELS = 2000
"""With more secondary levels, a projection is iterative, and its leverages are approximate."""
_MAX_TABLE_ENTRIES_PER_ROW = 16


def build_projection(levels: EffectLevels, weights: np.ndarray | None) -> Projection:
    """Return the fastest projection on `levels` under these `weights`."""
    if levels.secondary_count > MAX_FACTORIZED_LEVELS:
        return IterativeProjection(levels, weights)
    if _has_dense_table(levels):
        return DenseProjection(levels, weights)
    return SparseProjection(levels, weights)


def select_projection(projection: Projection, datasets: np.ndarray | list[int]) -> Projection:
    """Return the projection of only these `datasets`."""
    if len(projection.totals) == 1:
        return projection
    return build_projection(projection.levels, select_datasets(projection.weights, datasets))


def count_projection_values(levels: EffectLevels) -> int:
    """Return about how many numbers a projection stores for each set of weights."""
    count = levels.row_count * len(levels.counts)
    if levels.secondary_count > MAX_FACTORIZED_LEVELS:
        return count
    table_rows = levels.primary_count if _has_dense_table(levels) else 0
    return count + (table_rows + levels.secondary_count) * levels.secondary_count


def _has_dense_table(levels: EffectLevels) -> bool:
    entry_count = levels.primary_count * levels.secondary_count
    return entry_count <= _MAX_TABLE_ENTRIES_PER_ROW * levels.row_count
