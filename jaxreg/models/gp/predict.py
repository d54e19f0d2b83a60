"""The prior or posterior of a Gaussian process, or of one additive term, at new points."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.resident import ResidentStacks
from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.padding import compute_padded_order
from jaxreg.models.gp.rows import (
    PosteriorFactors,
    compute_cholesky,
    compute_cross_covariance,
    whiten_columns,
)
from jaxreg.models.gp.solution import GPSolution
from jaxreg.numerics.stacks import make_even_slices, make_slices, select_datasets

_MIN_COVARIANCE_POINTS = 64
# The limit on the matrix elements of all the factorizations that are in memory at once.
_MAX_FACTOR_ELEMENTS = 2**24


def evaluate_zero_kernel(theta: Array, a: Array, b: Array) -> Array:
    """Return 0, the covariance of a process that consists only of its mean function."""
    return jnp.zeros(jnp.broadcast_shapes(a.shape, b.shape)[1:])


def _predict_mean(
    term: CovarianceFunction, theta: Array, factors: PosteriorFactors[Array], x: Array, basis: Array
) -> Array:
    """Return the posterior mean of `term` at `x`, minus the trend."""
    cross_covariance = compute_cross_covariance(term, theta, factors.support, x)
    weights = jnp.where(factors.used, factors.weights, 0)
    return weights @ cross_covariance + factors.coefficients @ basis


def _predict_variance(
    term: CovarianceFunction,
    theta: Array,
    factors: PosteriorFactors[Array] | None,
    x: Array,
    basis: Array,
    full_covariance: bool,
) -> Array:
    """Return the variances or the `full_covariance` at `x`: the prior's if `factors` is None."""

    def compute_gram(columns: Array) -> Array:
        return columns.T @ columns if full_covariance else (columns**2).sum(axis=0)

    variance = compute_cross_covariance(term, theta, x, x) if full_covariance else term(theta, x, x)
    if factors is None:
        return variance
    assert factors.upper_factor is not None
    cross_covariance = compute_cross_covariance(term, theta, factors.support, x)
    cross_covariance = jnp.where(factors.used[:, None], cross_covariance, 0)
    whitened = whiten_columns(factors.upper_factor.T, cross_covariance)
    variance -= compute_gram(whitened)
    if factors.inner_factor is not None:
        variance += compute_gram(whiten_columns(factors.inner_factor, whitened))
    if len(basis):
        # Add the variance of the mean's estimated coefficients.
        mean_factor = compute_cholesky(factors.information)
        variance += compute_gram(whiten_columns(mean_factor, basis - factors.basis.T @ whitened))
    return variance


def _compute_support_covariance(
    term: CovarianceFunction, theta: Array, factors: PosteriorFactors[Array], x: Array, basis: Array
) -> Float[Array, "points m"]:
    cross_covariance = compute_cross_covariance(term, theta, factors.support, x)
    return jnp.where(factors.used[:, None], cross_covariance, 0).T


def _compute_support_weights(
    term: CovarianceFunction, theta: Array, factors: PosteriorFactors[Array], x: Array, basis: Array
) -> Float[Array, "points m+q"]:
    """Return each support point's weight in the mean at `x`, then each coefficient's."""
    assert factors.upper_factor is not None
    cross_covariance = _compute_support_covariance(term, theta, factors, x, basis).T
    whitened = whiten_columns(factors.upper_factor.T, cross_covariance)
    coefficient_weights = basis - factors.basis.T @ whitened
    if (inner := factors.inner_factor) is not None:
        whitened = whiten_columns(inner, whiten_columns(inner, whitened), transpose=True)
    weights = whiten_columns(factors.upper_factor.T, whitened, transpose=True)
    return jnp.concatenate([weights, coefficient_weights]).T


@dataclass(frozen=True, eq=False)
class GPMarginal:
    """The distribution of a stack of processes at the points `x`.

    Points are evaluated in blocks, so memory does not grow with the rows times the points.
    """

    solution: GPSolution
    x: Float[np.ndarray, "datasets d points"]
    term: CovarianceFunction | None = None
    """One additive term, `evaluate_zero_kernel` for the mean function, or None for their sum."""
    prior: bool = False

    def compute_mean(self) -> Float[np.ndarray, "datasets points"]:
        """Return the mean at each point."""
        trend = self.solution.problem.trend.compute_values(self.x) if self._includes_mean else 0
        if self.prior:
            return trend + np.vecmat(self.solution.coefficients, self.basis)
        return trend + self.compute_detrended_mean()

    def compute_detrended_mean(self) -> Float[np.ndarray, "datasets points"]:
        """Return the posterior mean at each point, less the problem's trend."""
        return self._evaluate_pointwise(_predict_mean)

    def compute_variance(self) -> Float[np.ndarray, "datasets points"]:
        """Return the variance at each point, clipped at 0 against rounding errors."""
        return np.maximum(self._evaluate_pointwise(_predict_variance, False), 0)

    def compute_covariance(self) -> Float[np.ndarray, "datasets points points"]:
        """Return the covariance between the points."""
        point_count = self.x.shape[-1]
        if not point_count:
            return np.empty((len(self.solution.theta), 0, 0))
        block_size = max(_MIN_COVARIANCE_POINTS, compute_padded_order(point_count))
        matrix = self._evaluate_blocks(_predict_variance, (True,), block_size)
        matrix = matrix[:, :point_count, :point_count]
        is_missing = self.is_missing
        matrix = (matrix + matrix.mT) / 2
        return np.where(is_missing[:, None] | is_missing[..., None], np.nan, matrix)

    def compute_support_covariance(self) -> Float[np.ndarray, "datasets points m"]:
        """Return the prior covariance of the points with the padded rows or inducing points."""
        return self._evaluate_vectors(_compute_support_covariance)

    def compute_row_weights(self, rows: np.ndarray) -> Float[np.ndarray, "datasets points rows"]:
        """Return the derivative of the mean at each point in the y of each of these `rows`."""
        problem = self.solution.problem
        precisions = self.solution.precisions
        m = problem.padded_rows.support_size
        support, coefficients = np.split(self._evaluate_vectors(_compute_support_weights), [m], -1)
        mean_covariance = np.linalg.pinv(np.nan_to_num(precisions.information), hermitian=True)
        weights = coefficients @ mean_covariance @ precisions.basis[..., rows]
        if problem.rows.inducing is None:
            return weights + support[..., rows]
        for block in make_slices(len(rows), len(weights) * m):
            at_rows = replace(self, x=problem.rows.x[..., rows[block]])
            covariance = at_rows.compute_support_covariance()
            weights[..., block] += support @ covariance.mT / precisions.noise[:, None, rows[block]]
        return weights

    @cached_property
    def basis(self) -> np.ndarray:
        """The columns of the mean function at `x`, or zeros if `term` is a kernel term."""
        if self._includes_mean:
            return self.solution.problem.trend.compute_basis(self.x)
        return np.zeros((1, self.solution.coefficients.shape[1], self.x.shape[-1]))

    @property
    def _includes_mean(self) -> bool:
        return self.term in (None, evaluate_zero_kernel)

    @property
    def is_missing(self) -> np.ndarray:
        """The mask of points with a NaN coordinate, as in a ragged stack."""
        return np.isnan(self.x).any(axis=1)

    @cached_property
    def filled_x(self) -> np.ndarray:
        """The points with no NaN, which would propagate to the others in its block."""
        if not self.is_missing.any():
            return self.x
        return np.where(np.isnan(self.x), self.solution.problem.trend.center[..., None], self.x)

    @property
    def has_linear_paths(self) -> bool:
        """Whether it has `draw_deviations`, which needs no covariance matrix."""
        return False

    def draw_deviations(self, count: int, *key: int) -> Float[np.ndarray, "datasets count points"]:
        """Draw `count` paths about the mean, if it `has_linear_paths`."""
        raise NotImplementedError

    def _evaluate_pointwise(self, function: Callable[..., Array], *static_args: bool) -> np.ndarray:
        """Return the value of `function` at each point, with NaN at a missing point."""
        if not self.x.shape[-1]:
            return np.empty((len(self.solution.theta), 0))
        return np.where(
            self.is_missing, np.nan, self._evaluate_vectors(function, *static_args)[..., 0]
        )

    def _evaluate_vectors(
        self, function: Callable[..., Array], *static_args: bool
    ) -> Float[np.ndarray, "datasets points k"]:
        """Return the values of `function` at each of at least one point."""
        point_count = self.x.shape[-1]
        # Blocks have a few fixed sizes, so that other numbers of points need no compilation.
        sizes = DeviceGroup.get_local().tuning.gp_prediction_sizes
        block_size = next((size for size in sizes if size >= point_count), sizes[-1])
        values = self._evaluate_blocks(function, static_args, block_size)
        padded_count = -(-point_count // block_size) * block_size
        return values.reshape(len(self.solution.theta), padded_count, -1)[:, :point_count]

    def _evaluate_blocks(
        self, function: Callable[..., Array], static_args: tuple[bool, ...], block_size: int
    ) -> np.ndarray:
        """Return the result of `function` for each data set and block of `block_size` points."""
        solution = self.solution
        m = 1 if self.prior else solution.problem.padded_rows.support_size
        dataset_count = len(solution.theta)
        block_count = -(-self.x.shape[-1] // block_size)
        call = BatchedCall(function, self.term or solution.problem.layout.covariance, static_args)
        element_count = m * block_size if function is _predict_mean else m * (m + 3 * block_size)
        is_full_covariance = any(static_args)
        if is_full_covariance:
            element_count += 3 * block_size**2
        blocked_inputs = [
            pad_rows(array, None, size=block_count * block_size).reshape(
                *array.shape[:2], block_count, block_size
            )
            for array in (self.filled_x, self.basis)
        ]

        def evaluate_datasets(dataset_slice: slice) -> np.ndarray:
            subset = solution
            if dataset_slice.stop - dataset_slice.start != dataset_count:
                subset = solution.select_datasets(dataset_slice)
            factors = None if self.prior else subset.factors
            if factors is not None and function is _predict_mean:
                factors = factors._replace(upper_factor=None, inner_factor=None)

            def gather_inputs(batch_indices: np.ndarray) -> tuple[np.ndarray, ...]:
                datasets, block_indices = np.divmod(batch_indices, block_count)
                block_inputs = (
                    array[datasets % len(array), :, block_indices]
                    for array in select_datasets(blocked_inputs, dataset_slice)
                )
                return subset.theta[datasets], *block_inputs

            datasets = np.arange(len(subset.theta)).repeat(block_count)
            return call.run_batch(
                ResidentStacks(factors), datasets, gather_inputs, 8 * element_count
            )

        dataset_slices = make_even_slices(dataset_count, _MAX_FACTOR_ELEMENTS // m**2)
        return np.concatenate(list(map(evaluate_datasets, dataset_slices)))
