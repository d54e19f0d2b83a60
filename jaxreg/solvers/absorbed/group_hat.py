"""Each group's diagonal block of the hat matrix of a fit with absorbed effects, as an operator.

The hat matrix is a sum of three orthogonal parts: that of the primary effect, that of the
secondary effects given it, and that of the slopes given all effects. Each has a sparse factor, with
columns for each group. No block is formed, so a group may have any number of rows.
"""

from functools import cached_property
from typing import cast

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxreg.data.columns import factorize_codes
from jaxreg.data.groupings import is_nested
from jaxreg.numerics.stacks import divide, make_slices, sum_squares
from jaxreg.solvers.absorbed.lanczos import InflatedValues, inflate_values
from jaxreg.solvers.absorbed.projection import Projection
from jaxreg.solvers.absorbed.sparse import build_indicator_matrix

# Beyond either, the secondary effects enter only through their average leverage.
_MAX_ENTRIES = 3e7
_MAX_OPERATIONS = 2e10
_BLOCK_VALUES = 2**22
_MAX_DENSE_RATIO = 8
_TOLERANCE = 4e-9
# With more rows, Lanczos iterations dominate the time of a fit, so they use the next tolerances.
_MAX_PRECISE_ROWS = 2**17
RESIDUAL_TOLERANCE = 1e-6
DF_TOLERANCE = 1e-3


class GroupHat:
    """The blocks of one data set. It applies to whitened vectors that are orthogonal to D."""

    def __init__(
        self, projection: Projection, q: Float[np.ndarray, "p n"], groups: Int[np.ndarray, " n"]
    ) -> None:
        levels = projection.levels
        self._projection = projection
        self._groups = groups
        self._group_count = int(groups.max()) + 1
        self._sqrt_weights = np.sqrt(projection.row_weights)
        p = len(q)
        self._slopes = build_indicator_matrix(
            q, groups * p + np.arange(p)[:, None], self._group_count * p
        )
        primary = levels.codes[0]
        self._is_nested = is_nested(primary, groups)
        self._primary_entries = self._sqrt_weights * projection.primary_scale.take(primary, axis=-1)
        cells = primary
        self._cell_keys = np.arange(levels.primary_count)
        if not self._is_nested:
            cells, self._cell_keys = factorize_codes(groups * levels.primary_count + primary)
        self._primary = build_indicator_matrix(
            self._primary_entries, cells[None], len(self._cell_keys)
        )
        self._secondary = self._build_secondary()
        self.is_exact = self._secondary is not None or not levels.secondary_count

    def inflate_values(
        self, values: np.ndarray, power: float, tolerance: float, returns_unidentified: bool = False
    ) -> InflatedValues:
        """Return each group's `values` ``(m, n)`` times ``(I - H)**-power``.

        The relative `tolerance` applies only above `_MAX_PRECISE_ROWS` rows.
        """
        row_count = values.shape[1]
        tolerance = tolerance if row_count > _MAX_PRECISE_ROWS else _TOLERANCE
        blocks = [
            inflate_values(
                self._multiply_blocks, values[block], power, tolerance, returns_unidentified
            )
            for block in make_slices(len(values), row_count, _BLOCK_VALUES)
        ]
        inflated, unidentified = zip(*blocks, strict=True)
        inflated = np.concatenate(inflated)
        if not self.is_exact:
            inflated *= self._omitted_variance_ratio**power
        return InflatedValues(
            inflated, np.concatenate(unidentified) if returns_unidentified else None
        )

    def compute_df(self, loadings: Float[np.ndarray, " n"]) -> float:
        """Return Bell and McCaffrey's degrees of freedom, given a function's inflated `loadings`.

        They are tr(Ω)²/tr(Ω²), where Ω pairs the groups' loadings through I - H.
        """
        group_count = self._group_count
        squares = np.bincount(self._groups, loadings**2, group_count)
        features = (self._slopes.T @ loadings).reshape(group_count, -1)
        if self._secondary is not None:
            sums = (self._secondary.T @ loadings).reshape(group_count, -1)
            features = np.hstack([features, sums @ self._inverse_factor])
        explained = sum_squares(features)
        gram = features.T @ features if group_count > features.shape[1] else features @ features.T
        squared_norm = np.vdot(gram, gram)
        if not self._is_nested:
            level_count = self._projection.levels.primary_count
            entries = self._primary.T @ loadings
            groups, levels = np.divmod(self._cell_keys, level_count)
            cells = csr_array((entries, (groups, levels)), shape=(group_count, level_count))
            explained += np.bincount(groups, entries**2, group_count)
            squared_norm += _compute_gram_norm(cells) + 2 * sum_squares(cells.T @ features).sum()
        squared_norm += squares @ (squares - 2 * explained)
        return float(divide((squares - explained).sum() ** 2, squared_norm))

    @cached_property
    def _inverse_factor(self) -> np.ndarray:
        factor = self._projection.inverse_factor
        assert factor is not None
        return factor[0]

    @cached_property
    def _inverse(self) -> np.ndarray:
        return self._inverse_factor @ self._inverse_factor.T

    @cached_property
    def _omitted_variance_ratio(self) -> float:
        """The factor by which the secondary effects that cross groups shrink the residuals."""
        projection = self._projection
        levels = projection.levels
        crossing_count = sum(
            np.count_nonzero(projection.totals[0, block])
            for block, codes in zip(levels.slices[1:], levels.codes[1:], strict=True)
            if not is_nested(codes, self._groups)
        )
        df = np.count_nonzero(self._sqrt_weights) - projection.rank[0]
        return 1 + min(crossing_count, projection.secondary_rank[0]) / max(df, 1)

    def _build_secondary(self) -> csr_array | None:
        """Return the secondary indicators, with a set of columns for each group."""
        levels = self._projection.levels
        size = levels.secondary_count
        column_count = self._group_count * size
        if (
            not 0 < column_count <= _MAX_ENTRIES
            or column_count * size > _MAX_OPERATIONS
            or self._projection.inverse_factor is None
        ):
            return None
        indices = levels.secondary_indices
        if self._is_nested:
            # Their primary part is removed from each product, which is cheaper than storing it.
            return build_indicator_matrix(
                self._sqrt_weights, self._groups * size + indices, column_count
            )
        indicators = build_indicator_matrix(self._sqrt_weights, indices, size)
        primary = build_indicator_matrix(
            self._primary_entries, levels.codes[:1], levels.primary_count
        )
        table = csr_array(primary.T @ indicators)
        if np.diff(table.indptr)[levels.codes[0]].sum() > _MAX_ENTRIES:
            return None
        centered = csr_array(indicators - primary @ table)
        columns = centered.indices + np.repeat(self._groups * size, np.diff(centered.indptr))
        # Its products are limited by memory bandwidth, which narrow indices save.
        structure = columns.astype(np.int32), centered.indptr.astype(np.int32)
        return csr_array((centered.data, *structure), shape=(levels.row_count, column_count))

    def _multiply_blocks(self, values: np.ndarray) -> np.ndarray:
        columns = np.ascontiguousarray(values.T)
        image = self._slopes @ (self._slopes.T @ columns)
        if not self._is_nested:
            image += self._primary @ (self._primary.T @ columns)
        if self._secondary is not None:
            sums = (self._secondary.T @ columns).T.reshape(-1, len(self._inverse))
            secondary = self._secondary @ (sums @ self._inverse).reshape(len(values), -1).T
            if self._is_nested:
                secondary -= self._primary @ (self._primary.T @ secondary)
            image += secondary
        return np.ascontiguousarray(image.T)


def _compute_gram_norm(matrix: csr_array) -> float:
    """Return the sum of the squared entries of ``matrix @ matrix.T``, by the cheapest product."""
    row_count, column_count = cast("tuple[int, int]", matrix.shape)
    if row_count * column_count <= _MAX_DENSE_RATIO * matrix.nnz:
        dense = matrix.toarray()
        entries = (dense @ dense.T if row_count < column_count else dense.T @ dense).ravel()
    else:
        row_cost = sum_squares(np.diff(matrix.indptr).astype(float))
        column_cost = sum_squares(np.bincount(matrix.indices).astype(float))
        entries = (matrix.T @ matrix if row_cost < column_cost else matrix @ matrix.T).data
    return float(entries @ entries)
