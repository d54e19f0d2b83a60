"""Weighted least squares on the indicators D of some effects, for a stack of weights.

With N the primary levels' total weights, C the table of weights by primary and secondary level, and
E = N^(-1/2) C, eliminating the primary effect leaves the Schur complement S = RᵀWR - EᵀE on the
secondary indicators R. Subclasses differ in how they store E and solve S.
"""

__lazy_modules__ = ["scipy.linalg.lapack"]

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg.lapack import dpstrf, dtrtri  # pyrefly: ignore[missing-module-attribute]

from jaxreg.numerics.stacks import apply_weights, compute_norm, sum_squares
from jaxreg.solvers.absorbed.levels import EffectLevels, sum_by_index

# On the scale on which RᵀWR has a unit diagonal, a smaller pivot of S is a rounding error.
_MIN_PIVOT = 1e-11
# Up to this size, NumPy's batched eigenvalues are faster than a loop of Cholesky factorisations.
_MAX_EIGEN_SIZE = 12
# A single matrix up to this size is not worth importing SciPy's LAPACK.
_MAX_SINGLE_EIGEN_SIZE = 200
_MAX_ROUNDOFF_GROWTH = 1e4
_PROBE_COUNT = 2
_PROBE_TOLERANCE = 1e-4
_MAX_EXACT_LEVERAGE = 1 - 1e-8


def invert_positive(values: np.ndarray) -> np.ndarray:
    """Return the reciprocals of `values`, with 0 where one is not positive."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)


class Projection(ABC):
    """Values are ``(datasets, m, n)``. One set of weights may serve any number of data sets."""

    relative_error: float = 1e-10
    """A bound on the error in the result of `remove_effects`, over its norm."""

    def __init__(
        self, levels: EffectLevels, weights: Float[np.ndarray, "datasets n"] | None
    ) -> None:
        self.levels = levels
        self.weights = weights
        self.row_weights = np.ones((1, levels.row_count)) if weights is None else weights
        self.totals: Float[np.ndarray, "datasets levels"] = levels.sum_rows(self.row_weights)
        self.primary_scale = np.sqrt(invert_positive(self.totals[:, : levels.primary_count]))
        """N^(-1/2), with 0 for a level that has no weight."""

    @abstractmethod
    def multiply_table(self, values: Float[np.ndarray, "datasets m secondary"]) -> np.ndarray:
        """Multiply by E."""

    @abstractmethod
    def multiply_transposed(self, values: Float[np.ndarray, "datasets m primary"]) -> np.ndarray:
        """Multiply by Eᵀ."""

    @abstractmethod
    def solve_reduced(
        self,
        sums: Float[np.ndarray, "datasets m secondary"],
        norms: Float[np.ndarray, "datasets m"],
    ) -> np.ndarray:
        """Solve S. `norms` are the weighted norms of the values that gave `sums`."""

    @abstractmethod
    def compute_secondary_variances(
        self, codes: Int[np.ndarray, "effects m"] | None
    ) -> Float[np.ndarray, "datasets m"]:
        """Return the part of `compute_variances` that the secondary effects add."""

    @property
    @abstractmethod
    def secondary_rank(self) -> Int[np.ndarray, " datasets"]:
        """The rank of S."""

    @property
    def inverse_factor(self) -> Float[np.ndarray, "datasets secondary secondary"] | None:
        """F, for which FFᵀ is a generalised inverse of S; None if S is too large to factorise."""
        return None

    @cached_property
    def rank(self) -> Int[np.ndarray, " datasets"]:
        """The number of independent effects."""
        return np.count_nonzero(self.primary_scale, axis=-1) + self.secondary_rank

    def solve_sums(
        self, sums: Float[np.ndarray, "datasets m levels"], norms: Float[np.ndarray, "datasets m"]
    ) -> Float[np.ndarray, "datasets m levels"]:
        """Solve DᵀWD, with 0 for a level that has no weight. `norms` are as in `solve_reduced`."""
        count = self.levels.primary_count
        scale = self.primary_scale[:, None]
        primary = sums[..., :count] * scale
        if not self.levels.secondary_count:
            return primary * scale
        secondary = self.solve_reduced(sums[..., count:] - self.multiply_transposed(primary), norms)
        primary -= self.multiply_table(secondary)
        return np.concatenate([primary * scale, secondary], axis=-1)

    def compute_norms(self, values: np.ndarray) -> Float[np.ndarray, "datasets m"]:
        """Return the weighted norms of `values`."""
        if self.weights is None:
            return compute_norm(values)
        return np.sqrt(np.einsum("dmn,dmn,dn->dm", values, values, self.weights))

    def fit_effects(self, values: np.ndarray) -> Float[np.ndarray, "datasets m levels"]:
        """Return coefficients of D that fit the finite `values` best."""
        weighted = values if self.weights is None else values * self.weights[:, None]
        norms = np.sqrt(np.einsum("dmn,dmn->dm", weighted, values))
        return self.solve_sums(self.levels.sum_rows(weighted), norms)

    def subtract_effects(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` less their best fit by the effects, and that fit's coefficients."""
        coefficients = self.fit_effects(values)
        fitted = self.levels.expand_coefficients(coefficients)
        return np.subtract(values, fitted, out=fitted), coefficients

    @property
    def max_shrinkage(self) -> float:
        """The factor by which a norm may fall before the residuals are projected a second time."""
        return 100

    def remove_effects(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `subtract_effects`, but accurate even where the effects explain nearly everything."""
        residuals, coefficients = self.subtract_effects(values)
        if (self.compute_norms(values) > self.max_shrinkage * self.compute_norms(residuals)).any():
            residuals, correction = self.subtract_effects(residuals)
            coefficients += correction
        return residuals, coefficients

    def compute_variances(self, codes: np.ndarray | None) -> Float[np.ndarray, "datasets m"]:
        """Return dᵀ(DᵀWD)⁻d for the indicators d of points with `codes`, or else of the rows."""
        primary = (self.levels.codes if codes is None else codes)[0]
        variances = (self.primary_scale**2).take(primary, axis=-1)
        if self.levels.secondary_count:
            variances += np.maximum(self.compute_secondary_variances(codes), 0)
        return variances

    @cached_property
    def leverage(self) -> Float[np.ndarray, "datasets n"]:
        """The diagonal of the effects' hat matrix."""
        leverage = apply_weights(self.compute_variances(None), self.weights)
        leverage[leverage > _MAX_EXACT_LEVERAGE] = 1
        return leverage

    def find_estimable(self, codes: np.ndarray | None) -> Bool[np.ndarray, "datasets m"]:
        """Flag the points with `codes`, or else the rows, whose effects have a determined sum."""
        null_values = self.levels.expand_coefficients(self._null_probes, codes)
        return (np.abs(null_values) < _PROBE_TOLERANCE).all(axis=1)

    @cached_property
    def _null_probes(self) -> Float[np.ndarray, "datasets probes levels"]:
        """Random coefficients less their own fit, which leaves vectors of the null space."""
        probes = np.random.default_rng(0).standard_normal((1, _PROBE_COUNT, self.levels.size))
        return probes - self.remove_effects(self.levels.expand_coefficients(probes))[1]


class FactorizedProjection(Projection):
    """S is small enough to factorise, so that solutions, ranks and leverages are exact."""

    @abstractmethod
    def compute_table_gram(self) -> Float[np.ndarray, "datasets secondary secondary"]:
        """Return EᵀE."""

    @abstractmethod
    def sample_product(
        self,
        matrix: Float[np.ndarray, "datasets secondary secondary"],
        primary: Int[np.ndarray, " m"],
        secondary: Int[np.ndarray, "others m"],
    ) -> Float[np.ndarray, "datasets m"]:
        """Return each point's sum of the entries of ``E @ matrix`` at its pairs of levels."""

    @cached_property
    def inverse_factor(self) -> np.ndarray:
        levels = self.levels
        size = levels.secondary_count
        totals = self.totals[:, levels.primary_count :]
        reduced = -self.compute_table_gram()
        reduced[:, np.arange(size), np.arange(size)] += totals
        for index, first in enumerate(levels.secondary_indices):
            for second in levels.secondary_indices[:index]:
                block = sum_by_index(self.row_weights, first * size + second, size * size)
                block = block.reshape(-1, size, size)
                reduced += block + block.mT
        scale = np.sqrt(invert_positive(totals))[..., None]
        reduced *= scale
        reduced *= scale.mT
        return scale * _factorize_inverse(reduced)

    @property
    def max_shrinkage(self) -> float:
        totals = self.totals[:, self.levels.primary_count :]
        condition = (sum_squares(self.inverse_factor) * totals).max(initial=1)
        return _MAX_ROUNDOFF_GROWTH / float(condition)

    @property
    def secondary_rank(self) -> np.ndarray:
        return self.inverse_factor.any(axis=1).sum(axis=-1)

    def solve_reduced(self, sums: np.ndarray, norms: np.ndarray) -> np.ndarray:
        return sums @ self.inverse_factor @ self.inverse_factor.mT

    def compute_secondary_variances(self, codes: np.ndarray | None) -> np.ndarray:
        # With r a point's secondary indicators and c their mean in its primary level, this is
        # (r - c)ᵀ S⁻ (r - c).
        levels = self.levels
        inverse = self.inverse_factor @ self.inverse_factor.mT

        def compute_cross_terms(codes: np.ndarray) -> np.ndarray:
            products = self.sample_product(inverse, codes[0], levels.locate_secondary(codes))
            products *= self.primary_scale.take(codes[0], axis=-1)
            return products

        cross_terms = compute_cross_terms(levels.codes)
        weighted = apply_weights(cross_terms, self.weights)
        mean_terms = sum_by_index(weighted, levels.codes[0], levels.primary_count)
        mean_terms *= self.primary_scale**2
        if codes is None:
            codes = levels.codes
        else:
            cross_terms = compute_cross_terms(codes)
        variances = mean_terms.take(codes[0], axis=-1)
        cross_terms *= 2
        variances -= cross_terms
        secondary = levels.locate_secondary(codes)
        for index, first in enumerate(secondary):
            variances += np.diagonal(inverse, 0, 1, 2).take(first, axis=-1)
            for second in secondary[:index]:
                variances += 2 * inverse[:, first, second]
        return variances


class DenseProjection(FactorizedProjection):
    """E is a dense array, which suits a panel with a row for many of its pairs of levels."""

    def __init__(self, levels: EffectLevels, weights: np.ndarray | None) -> None:
        super().__init__(levels, weights)
        shape = len(self.totals), levels.primary_count, levels.secondary_count
        self._table = np.zeros(shape)
        if levels.secondary_count:
            entries = apply_weights(self.primary_scale.take(levels.codes[0], axis=-1), weights)
            keys = levels.codes[0] * shape[2] + levels.secondary_indices
            entries = entries if len(keys) == 1 else np.tile(entries, len(keys))
            self._table = sum_by_index(entries, keys.ravel(), shape[1] * shape[2]).reshape(shape)

    def multiply_table(self, values: np.ndarray) -> np.ndarray:
        return values @ self._table.mT

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        return values @ self._table

    def compute_table_gram(self) -> np.ndarray:
        return self._table.mT @ self._table

    def sample_product(
        self, matrix: np.ndarray, primary: np.ndarray, secondary: np.ndarray
    ) -> np.ndarray:
        product = (self._table @ matrix).reshape(len(matrix), -1)
        return product.take(primary * matrix.shape[-1] + secondary, axis=-1).sum(axis=1)


def _factorize_inverse(matrices: np.ndarray) -> np.ndarray:
    """Return F such that FFᵀ is a generalised inverse. It has a zero column for each lost rank."""
    count, size, _ = matrices.shape
    if size <= (_MAX_SINGLE_EIGEN_SIZE if count == 1 else _MAX_EIGEN_SIZE):
        values, vectors = np.linalg.eigh(matrices)
        return vectors * np.sqrt(invert_positive(values * (values > _MIN_PIVOT)))[:, None]
    factors = np.zeros(matrices.shape)
    for factor, matrix in zip(factors, matrices, strict=True):
        # LAPACK does not apply the tolerance to the first pivot.
        if matrix.diagonal().max() > _MIN_PIVOT:
            triangle, pivots, rank, _ = dpstrf(matrix, _MIN_PIVOT)
            factor[pivots[:rank] - 1, :rank] = np.triu(dtrtri(triangle[:rank, :rank])[0])
    return factors
