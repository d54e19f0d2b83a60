"""Least squares for a large stack of designs, by normal equations in NumPy or on the device."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.observations import Observations
from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.host_blocks import map_host_blocks
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.run import map_batched
from jaxreg.means.bases import Basis
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.row_sums import materialize, sum_products, vectorize_sums
from jaxreg.numerics.small_systems import combine_rows
from jaxreg.numerics.stacks import PyTree, get_namespace, interleave_datasets, select_datasets
from jaxreg.solvers.least_squares import (
    LeastSquaresProblem,
    LeastSquaresSolution,
    build_least_squares_problem,
    solve_least_squares,
)
from jaxreg.solvers.summary import (
    MIN_DEFERRED_DATASETS,
    FitSummary,
    compute_whitener,
    needs_screen,
    screen_fit,
    transform_covariance,
)
from jaxreg.status import Status

# NumPy fits a stack of fewer values in much less time than the kernel takes to compile.
MIN_DEVICE_VALUES = 2**24
# In NumPy, normal equations of more parameters are slower than the full solution by LAPACK.
_MAX_NUMPY_PARAMS = 10
# A fit whose rounding could exceed this fraction of its standard errors is redone by QR.
_MAX_RELATIVE_ROUNDOFF = 1e-8


class _Design(NamedTuple):
    """One data set on the device, or a stack on the host."""

    columns: Float[Any, "... p n"]
    x: Float[Any, "... d n"]
    y: Float[Any, "... n"]
    sqrt_weights: Float[Any, "... n"] | None
    matrix: Float[Any, "... p p"]
    centering_magnitudes: Float[Any, "... p"]


def is_large_stack(basis: Basis, data: Observations, ridge: float) -> bool:
    """Return whether `summarize_stack` applies. A shared design is one matrix product in NumPy."""
    has_many_designs = len(data.x.values) > 1 or len(data.used) > 1
    # The columns of a basis that is refinable use only arithmetic operators, so JAX can trace them.
    if ridge or not (has_many_designs and basis.refinable and data.errors.is_independent):
        return False
    param_count = _count_params(basis)
    is_large = param_count <= _MAX_NUMPY_PARAMS or data.y.size * param_count >= MIN_DEVICE_VALUES
    return is_large and len(data.y) >= MIN_DEFERRED_DATASETS


def summarize_stack(basis: Basis, data: Observations) -> FitSummary:
    """Fit every data set, with no result that has an axis of rows."""
    problem = build_least_squares_problem(basis, data, 0)
    kernel = _NormalEquationsKernel(needs_screen(data), not data.used.all())
    param_count = _count_params(basis)
    row_count = data.y.shape[1]
    if data.y.size * param_count < MIN_DEVICE_VALUES:
        outputs = map_host_blocks(kernel.solve_on_host, problem)
    else:
        cost = ElementCost.from_vector_work(8 * row_count * (param_count + 4))
        elements = partial(_gather_padded_problems, problem)
        batch = ElementBatch(np.array([row_count]), elements, cost, count=len(data.y))
        outputs = map_batched(kernel, batch, None)
    params, rss, covariance, is_accurate, *screened = jax.tree.map(fetch_writable, outputs)
    status = np.zeros(len(params), np.int8)
    summary = FitSummary(params, status, rss, data.unit_sigma, covariance, *screened)
    if (inaccurate := np.flatnonzero(~is_accurate)).size:
        solution = solve_least_squares(select_datasets(problem, inaccurate))
        exact = summarize_solution(solution, select_datasets(data.unit_sigma, inaccurate))
        summary._replace(known_sd=None).overwrite_datasets(inaccurate, exact, solution)
    return summary


def summarize_solution(solution: LeastSquaresSolution, known_sd: np.ndarray | None) -> FitSummary:
    """Summarise a least-squares `solution` that has been computed in full."""
    status = np.where(solution.failed, np.int8(Status.RANK_DEFICIENT), np.int8(Status.SUCCESS))
    return FitSummary.from_solution(solution, status, known_sd)


def _count_params(basis: Basis) -> int:
    return select_datasets(basis, [0]).removed().shape[-1]


def _gather_padded_problems(problem: LeastSquaresProblem, datasets: np.ndarray) -> PyTree:
    """Select and pad the `datasets` of one chunk, which saves a copy of the whole stack."""
    is_range = datasets[-1] - datasets[0] + 1 == len(datasets)
    problem = select_datasets(
        problem, slice(datasets[0], datasets[-1] + 1) if is_range else datasets
    )
    basis, x, y, weights, _ = problem
    padded = problem._replace(x=pad_rows(x, None), y=pad_rows(y), weights=pad_rows(weights))
    return padded, basis.matrix(), basis.removed()


@dataclass(frozen=True)
class _NormalEquationsKernel:
    """Returns the parameters, RSS and unit covariance, and whether rounding left them accurate.

    With `screens_residuals`, the screen and the HC3 covariance of the parameters follow.
    """

    screens_residuals: bool
    has_gaps: bool

    @vectorize_sums()
    def __call__(self, row_count: Array, element: PyTree) -> PyTree:
        (basis, x, y, weights, _), matrix, magnitudes = element
        weights = jnp.where(jnp.arange(len(y)) < row_count, 1.0 if weights is None else weights, 0)
        columns = jax.tree.map(lambda leaf: leaf[None], basis).columns(x[None])[0]
        return self._solve(_Design(columns, x, y, jnp.sqrt(weights), matrix, magnitudes))

    @np.errstate(all="ignore")
    def solve_on_host(self, problem: LeastSquaresProblem) -> PyTree:
        """Run on the stack `problem` in NumPy."""
        basis, x, y, weights, _ = problem
        sqrt_weights = None if weights is None else np.sqrt(weights)
        design = _Design(basis.columns(x), x, y, sqrt_weights, basis.matrix(), basis.removed())
        return self._solve(interleave_datasets(design))

    def _solve(self, design: _Design) -> PyTree:
        columns, x, y, sqrt_weights, matrix, magnitudes = design
        xp = get_namespace(y)
        is_used = xp.ones((1, y.shape[-1]), bool)
        weighted_y = y
        if sqrt_weights is not None:
            is_used = sqrt_weights > 0
            columns = columns * sqrt_weights[..., None, :]
            weighted_y = y * sqrt_weights
        columns = materialize(columns)
        gram = compute_gram(columns)
        whitener, is_accurate = compute_whitener(gram)
        q = materialize(combine_rows(whitener, columns))
        # Weights average 1 over the used rows.
        row_count = is_used.sum(axis=-1, dtype=float)
        residuals = weighted_y[..., None, :]
        coordinates = xp.zeros_like(gram[..., 0])
        # The second pass restores the digits that normal equations lose.
        for _ in range(2):
            (step,) = sum_products((q, residuals))
            residuals = materialize(residuals - combine_rows(step[..., None, :], q))
            coordinates = coordinates + step
        theta = combine_rows(whitener.mT, coordinates[..., None])
        (rss,) = sum_products((residuals, residuals))
        to_params = combine_rows(matrix, whitener.mT)
        covariance = combine_rows(to_params, to_params.mT)

        column_norms = xp.sqrt(gram.diagonal(axis1=-2, axis2=-1))
        uncentered_norms = column_norms + magnitudes * xp.sqrt(row_count)[..., None]
        tolerance = _MAX_RELATIVE_ROUNDOFF / EPS * xp.sqrt(rss / row_count[..., None])
        y_norm = xp.sqrt(rss + (coordinates**2).sum(axis=-1, keepdims=True))
        fit_roundoff = y_norm + (uncentered_norms * abs(theta[..., 0])).sum(axis=-1, keepdims=True)
        param_roundoff = combine_rows(abs(matrix), abs(theta))[..., 0]
        is_accurate &= (
            (fit_roundoff < tolerance)
            & (param_roundoff < tolerance * xp.sqrt(covariance.diagonal(axis1=-2, axis2=-1)))
            & (EPS * uncentered_norms < _MAX_RELATIVE_ROUNDOFF * column_norms)
        ).all(axis=-1)
        outputs = combine_rows(matrix, theta)[..., 0], rss[..., 0], covariance, is_accurate
        if not self.screens_residuals:
            return outputs
        residuals = residuals[..., 0, :]
        errors = (
            residuals if sqrt_weights is None else residuals / xp.where(is_used, sqrt_weights, 1)
        )
        screen, meat = screen_fit(q, residuals, is_used, x, y - errors, self.has_gaps)
        return *outputs, screen, transform_covariance(to_params, meat)
