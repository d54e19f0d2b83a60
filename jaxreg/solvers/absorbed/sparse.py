"""Projections whose table of primary by secondary levels is sparse, as for workers and firms."""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array, csgraph, csr_array, diags_array
from scipy.sparse.linalg import splu

from jaxreg.numerics.stacks import divide, make_slices
from jaxreg.solvers.absorbed.levels import EffectLevels
from jaxreg.solvers.absorbed.projection import FactorizedProjection, Projection, invert_positive

_TOLERANCE = 1e-11
# Well-connected levels need fewer iterations than this, with only a diagonal preconditioner.
_DIAGONAL_ITERATIONS = 200
_MAX_ITERATIONS = 20_000
_MAX_FACTOR_ENTRIES = 5e7
# It makes DᵀWD definite. The factor is only a preconditioner, so no solution depends on this.
_DIAGONAL_SHIFT = 1e-10
_MAX_APPROXIMATE_FRACTION = 0.8


def build_indicator_matrix(
    values: Float[np.ndarray, "k n"], columns: Int[np.ndarray, "k n"], column_count: int
) -> csr_array:
    """Return the matrix that has k `values` in each of n rows, at these `columns`."""
    entry_count, row_count = columns.shape
    entries = np.broadcast_to(values, columns.shape).T.ravel()
    offsets = entry_count * np.arange(row_count + 1)
    return csr_array((entries, columns.T.ravel(), offsets), shape=(row_count, column_count))


class _SparseTable(Projection):
    """The data sets' tables E are the diagonal blocks of one sparse matrix."""

    def __init__(self, levels: EffectLevels, weights: np.ndarray | None) -> None:
        super().__init__(levels, weights)
        entries = self.primary_scale.take(levels.codes[0], axis=-1) * self.row_weights
        self._table: Any = self.sum_pairs(
            entries, levels.codes[:1], levels.primary_count, levels.secondary_indices
        )

    def sum_pairs(
        self, values: np.ndarray, rows: np.ndarray, row_count: int, columns: np.ndarray
    ) -> csr_array:
        """Add the rows' `values` at indices that broadcast, in a block for each data set."""
        datasets = np.arange(len(values))[:, None, None]
        column_count = self.levels.secondary_count
        arrays = values[:, None], rows + row_count * datasets, columns + column_count * datasets
        entries, *indices = (array.ravel() for array in np.broadcast_arrays(*arrays))
        shape = len(values) * row_count, len(values) * column_count
        return coo_array((entries, tuple(indices)), shape=shape).tocsr()

    def apply_blocks(
        self, multiply: Callable[[np.ndarray], np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        """Apply a block-diagonal operator on columns to `values` ``(datasets, m, size)``."""
        dataset_count, m, size = values.shape
        if len(self.totals) == 1:
            return multiply(values.reshape(-1, size).T).T.reshape(dataset_count, m, -1)
        return multiply(values.mT.reshape(-1, m)).reshape(dataset_count, -1, m).mT

    def multiply_table(self, values: np.ndarray) -> np.ndarray:
        return self.apply_blocks(self._table.dot, values)

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        return self.apply_blocks(self._table.T.dot, values)


class SparseProjection(_SparseTable, FactorizedProjection):
    """E is sparse, and S is factorised."""

    def compute_table_gram(self) -> np.ndarray:
        size = self.levels.secondary_count
        entries = (self._table.T @ self._table).tocoo()
        gram = np.zeros((len(self.totals) * size, size))
        gram[entries.row, entries.col % size] = entries.data
        return gram.reshape(-1, size, size)

    def sample_product(
        self, matrix: np.ndarray, primary: np.ndarray, secondary: np.ndarray
    ) -> np.ndarray:
        dataset_count, size, _ = matrix.shape
        datasets = np.arange(dataset_count)[:, None]
        products = np.zeros((dataset_count, len(primary)))
        max_degree = int(np.diff(self._table.indptr).max())
        for points in make_slices(len(primary), dataset_count * min(max_degree, 64)):
            rows = (primary[points] + self.levels.primary_count * datasets).ravel()
            entries = self._table[rows].tocoo()
            for columns in np.tile(secondary[:, points], dataset_count):
                terms = entries.data * matrix.reshape(-1, size)[entries.col, columns[entries.row]]
                sums = np.bincount(entries.row, terms, len(rows))
                products[:, points] += sums.reshape(dataset_count, -1)
        return products


class IterativeProjection(_SparseTable):
    """S is solved by conjugate gradients. Leverages take it as diagonal, and are approximate."""

    relative_error = 1e-7

    def __init__(self, levels: EffectLevels, weights: np.ndarray | None) -> None:
        super().__init__(levels, weights)
        indices = levels.secondary_indices
        self._gram = self.sum_pairs(
            self.row_weights,
            indices.repeat(len(indices), axis=0),
            levels.secondary_count,
            np.tile(indices, (len(indices), 1)),
        )
        totals = self.totals[:, levels.primary_count :]
        diagonal = totals - self._table.power(2).sum(axis=0).reshape(totals.shape)
        self._inverse_diagonal = invert_positive(diagonal * (diagonal > _TOLERANCE * totals))
        self._inverse_totals = invert_positive(totals)[:, None]
        self._is_poorly_connected = False

    @cached_property
    def secondary_rank(self) -> np.ndarray:
        """Exact for two effects. With more it may be too high, as only pairs are examined."""
        levels = self.levels
        ranks = np.zeros(len(self.totals), int)
        for dataset, (weights, totals) in enumerate(
            zip(self.row_weights, self.totals, strict=True)
        ):
            redundant_counts = np.zeros(len(levels.counts), int)
            for first, second in combinations(range(len(levels.counts)), 2):
                labels = levels.label_components(first, second, weights > 0)[1]
                count = len(np.unique(labels[totals[levels.slices[second]] > 0]))
                redundant_counts[second] = max(redundant_counts[second], count)
            ranks[dataset] = np.count_nonzero(totals[levels.primary_count :])
            ranks[dataset] -= redundant_counts.sum()
        return ranks

    def compute_secondary_variances(self, codes: np.ndarray | None) -> np.ndarray:
        levels = self.levels
        is_leverage = codes is None
        codes = levels.codes if codes is None else codes
        datasets = np.arange(len(self.totals))[:, None]
        scale = self.primary_scale.take(codes[0], axis=-1)
        squares = self._table.power(2) @ self._inverse_diagonal.ravel()
        rows = codes[0] + levels.primary_count * datasets
        variances = squares[rows] * scale**2
        for indices in levels.locate_secondary(codes):
            columns = indices + levels.secondary_count * datasets
            means = self._table[rows.ravel(), columns.ravel()].reshape(rows.shape) * scale
            variances += (1 - 2 * means) * self._inverse_diagonal.take(indices, axis=-1)
        if not is_leverage:
            return variances
        # The approximation could exceed the bound of 1 on a leverage.
        limits = _MAX_APPROXIMATE_FRACTION * (invert_positive(self.row_weights) - scale**2)
        return np.minimum(variances, limits)

    def solve_reduced(self, sums: np.ndarray, norms: np.ndarray) -> np.ndarray:
        solution = np.zeros(sums.shape)
        residuals = sums.copy()
        limits = (_TOLERANCE * norms) ** 2

        def scale_by_diagonal(values: np.ndarray) -> np.ndarray:
            return values * self._inverse_diagonal[:, None]

        if not self._is_poorly_connected and self._iterate(
            solution, residuals, limits, scale_by_diagonal, _DIAGONAL_ITERATIONS
        ):
            return solution
        self._is_poorly_connected = True
        precondition = self._build_factorized_preconditioner() or scale_by_diagonal
        if self._iterate(solution, residuals, limits, precondition, _MAX_ITERATIONS):
            return solution
        raise ValueError(
            f"Absorbing the fixed effects did not converge in {_MAX_ITERATIONS:,} iterations, "
            "because too few rows connect their levels. Drop the levels that only a few rows "
            "link to the others, or absorb fewer effects."
        )

    def _iterate(
        self,
        solution: np.ndarray,
        residuals: np.ndarray,
        limits: np.ndarray,
        precondition: Callable[[np.ndarray], np.ndarray],
        max_iterations: int,
    ) -> bool:
        """Update `solution` and `residuals` in place, and return whether all have converged."""
        direction = np.zeros(solution.shape)
        previous_product = np.ones(limits.shape)
        for _ in range(max_iterations):
            is_active = np.vecdot(residuals * self._inverse_totals, residuals) > limits
            if not is_active.any():
                return True
            preconditioned = precondition(residuals)
            product = np.vecdot(residuals, preconditioned)
            direction *= np.where(is_active, divide(product, previous_product), 0)[..., None]
            direction += preconditioned
            image = self.apply_blocks(self._multiply_reduced, direction)
            curvature = np.vecdot(direction, image)
            steps = (is_active * product * invert_positive(curvature))[..., None]
            solution += steps * direction
            residuals -= steps * image
            previous_product = np.where(product > 0, product, np.inf)
        return False

    def _multiply_reduced(self, columns: np.ndarray) -> np.ndarray:
        return self._gram @ columns - self._table.T @ (self._table @ columns)

    def _build_factorized_preconditioner(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """Factorise S if its levels form a narrow band, as poorly connected ones do."""
        degrees = np.diff(self._table.indptr).astype(float)
        if degrees @ degrees > _MAX_FACTOR_ENTRIES:
            return None
        totals = self.totals[:, self.levels.primary_count :].ravel()
        shift = diags_array(np.where(totals > 0, _DIAGONAL_SHIFT * totals, 1))
        matrix = csr_array(self._gram - self._table.T @ self._table + shift)
        order = csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
        matrix = cast("Any", matrix)[order][:, order]
        # Elimination in this order fills in nothing before each row's first entry.
        first_columns = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
        if (np.arange(len(order)) - first_columns).sum() > _MAX_FACTOR_ENTRIES:
            return None
        factor = splu(matrix.tocsc(), "NATURAL", 0, options={"SymmetricMode": True})
        positions = np.argsort(order)

        def solve_columns(columns: np.ndarray) -> np.ndarray:
            return factor.solve(columns[order])[positions]

        return lambda values: self.apply_blocks(solve_columns, values)
