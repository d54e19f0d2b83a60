"""The full fits of a stack. For a large one, only a summary leaves the device at first."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.observations import Observations
from jaxreg.data.subsets import select_stack
from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.lookahead import compile_ahead
from jaxreg.engine.run import iterate_batched
from jaxreg.models.iterative.parameterization import Parameterization
from jaxreg.models.iterative.solution import (
    IterativeSolution,
    compile_linearization,
    linearize_solution,
)
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.levenberg import LMState
from jaxreg.numerics.row_sums import materialize, vectorize_sums
from jaxreg.numerics.small_systems import combine_rows, get_diagonal
from jaxreg.numerics.stacks import PyTree, select_datasets
from jaxreg.solvers.iterative.fits import (
    fit_datasets,
    get_starts,
    make_search_batch,
)
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.solvers.summary import (
    MIN_DEFERRED_DATASETS,
    Datasets,
    Deferred,
    FitSummary,
    compute_whitener,
    needs_screen,
    screen_fit,
    transform_covariance,
)
from jaxreg.status import Status


class IterativeFits(NamedTuple):
    """A summary of the fits, and their solution on demand."""

    summary: FitSummary
    parameterization: Parameterization
    coordinates: Float[np.ndarray, "datasets p"]
    nuisance: Float[np.ndarray, "datasets k"] | None
    bounds: Float[np.ndarray, "datasets p 2"]
    solution: Deferred[IterativeSolution]

    @classmethod
    def from_solution(cls, solution: IterativeSolution) -> Self:
        """Describe a `solution` that has been computed in full."""
        problem = solution.problem
        summary = FitSummary.from_solution(solution.linearized, solution.status, solution.known_sd)
        deferred = Deferred.from_value(solution)
        return cls(
            summary,
            solution.parameterization,
            problem.start,
            problem.nuisance,
            _get_bounds(problem),
            deferred,
        )


def fit_stack(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    data: Observations,
    parameterization: Parameterization,
    restarts: int = 0,
    is_rank_deficient: np.ndarray | bool = False,
) -> tuple[IterativeFits, SolverResult]:
    """Fit every data set, and return where each search ended. Many are linearised on demand."""
    family = kernel.family
    # The errors of the others depend on more than a Gram matrix and a sum of squares.
    has_summary = kernel.is_resumable and not family.nuisance_names and problem.ridge is None
    is_deferred = has_summary and data.errors.has_exact_x and len(data.y) >= MIN_DEFERRED_DATASETS
    # A linear model's problem holds its basis, and not the x that a test of uneven noise reads.
    screens_residuals = needs_screen(data) and (
        family.states_variance or not kernel.mean_function.is_linear
    )

    def compile_next_kernel(_: PyTree) -> None:
        if needs_screen(data) or not is_deferred:
            compile_linearization(kernel, select_datasets(problem, slice(MIN_DEFERRED_DATASETS)))

    first_results = None
    statistics = None
    with compile_ahead(compile_next_kernel):
        if is_deferred:
            device_kernel, batch = make_search_batch(kernel, problem, get_starts(problem))
            solver = _SummarizingSolver(device_kernel, screens_residuals, not data.used.all())
            outputs = iterate_batched(solver, batch, None)
            first_results, statistics = jax.tree.map(fetch_writable, outputs)
            statistics = first_results.params.copy(), *statistics
        result = fit_datasets(kernel, problem, restarts, first_results)
    result.status[is_rank_deficient] = Status.RANK_DEFICIENT
    compute_solution = partial(_linearize_subset, kernel, problem, result, data, parameterization)
    if statistics is None:
        return IterativeFits.from_solution(
            linearize_solution(kernel, problem, result, data, parameterization)
        ), result

    first_params, rss, working_sd, inverse, is_accurate, screen, robust = statistics
    is_accurate &= (result.params == first_params).all(axis=-1)
    convert_changes = parameterization.convert_changes
    covariance, robust = jax.tree.map(
        lambda matrices: convert_changes(convert_changes(matrices).mT),
        (inverse, robust),
    )
    coordinates = result.params.copy()
    params = parameterization.compute_params(coordinates[:, None])[:, 0].copy()
    known_sd = working_sd if data.unit_sigma is not None or not family.is_least_squares else None
    summary = FitSummary(params, result.status.copy(), rss, known_sd, covariance, screen, robust)
    if (inaccurate := np.flatnonzero(~is_accurate | (result.status != Status.SUCCESS))).size:
        exact = IterativeFits.from_solution(compute_solution(inaccurate))
        summary.overwrite_datasets(inaccurate, exact.summary, exact.solution.value.linearized)
        coordinates[inaccurate] = exact.coordinates
    bounds = _get_bounds(problem)
    return IterativeFits(
        summary, parameterization, coordinates, None, bounds, Deferred(compute_solution)
    ), result


def _linearize_subset(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    result: SolverResult,
    data: Observations,
    parameterization: Parameterization,
    datasets: Datasets,
) -> IterativeSolution:
    problem, result, parameterization = select_datasets(
        (problem, result, parameterization), datasets
    )
    return linearize_solution(
        kernel, problem, result, select_stack(data, datasets), parameterization
    )


def _get_bounds(problem: IterativeProblem) -> np.ndarray:
    return np.stack([problem.lower, problem.upper], axis=-1)


@dataclass(frozen=True)
class _SummarizingSolver:
    """Adds a fit's RSS, working sd and inverse Gram matrix, and whether those are accurate.

    With `screens_residuals`, it also adds the outputs of `screen_fit`.
    """

    kernel: IterativeKernel
    screens_residuals: bool
    has_gaps: bool

    def initialize(self, problem: IterativeProblem, start: Array) -> LMState:
        return self.kernel.initialize(problem, start)

    @vectorize_sums()
    def advance(self, problem: IterativeProblem, start: Array, state: LMState) -> LMState:
        return self.kernel.advance(problem, start, state)

    def is_done(self, state: LMState) -> Array:
        return self.kernel.is_done(state)

    @vectorize_sums()
    def finalize(
        self, problem: IterativeProblem, start: Array, state: LMState
    ) -> tuple[SolverResult, PyTree]:
        result = self.kernel.finalize(problem, start, state)
        coordinates = materialize(result.params)
        replicate = self.kernel.build_replicate(problem, coordinates)
        jacobian, working = replicate.linearize_loss(coordinates, problem.scale)
        columns = materialize(jnp.concatenate([jacobian, working.residuals[None]]))
        moments = materialize(compute_gram(columns))
        whitener, is_accurate = compute_whitener(moments[:-1, :-1])
        norms = jnp.sqrt(get_diagonal(moments))
        # Whether a fit is exact, to rounding, is decided on the host.
        data_norm = jnp.linalg.norm(problem.y * problem.sqrt_weights)
        is_accurate &= norms[-1] > 4 * EPS * (data_norm + (norms[:-1] * jnp.abs(coordinates)).sum())
        screen = None
        hc3 = None
        # Other losses have a sandwich whose bread is not the inverse of this Gram matrix.
        if self.screens_residuals and working.relative_curvature is None:
            q = materialize(combine_rows(whitener, columns[:-1]))
            predictor = materialize(replicate.compute_predictor(coordinates))
            screen, meat = screen_fit(
                q, columns[-1], problem.sqrt_weights > 0, problem.x, predictor, self.has_gaps
            )
            hc3 = transform_covariance(whitener.T, meat)
        inverse = combine_rows(whitener.T, whitener)
        return result, (moments[-1, -1], working.sd, inverse, is_accurate, screen, hc3)
