"""Global optimization of the hyperparameters.

Many candidates are screened by their likelihood alone, and the best are optimized locally as one
batch. Large data sets get their candidates from pilot searches on small subsets of their rows.
"""

from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.models.gp.candidates import (
    LARGE_DATA_TOLERANCE,
    MAX_CANDIDATE_GAP,
    PILOT_TOLERANCE,
    TOLERANCE,
    evaluate_candidates,
    optimize_candidates,
)
from jaxreg.models.gp.inducing import choose_inducing_points
from jaxreg.models.gp.kernel import PERIOD_KINDS
from jaxreg.models.gp.local_optimizer import (
    LocalOptima,
    estimate_preconditioner,
    optimize_locally,
)
from jaxreg.models.gp.periods import CandidatePeriods, find_periods
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.refinement import refine_optima
from jaxreg.models.gp.starts import (
    CandidateStarts,
    propose_starts,
    reset_degenerate_params,
)
from jaxreg.models.gp.subsets import (
    choose_neighborhood_rows,
    choose_random_rows,
    choose_series_rows,
    select_rows,
)
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.status import Status

# The tolerances and gaps are differences of log likelihood.
_REFIT_TOLERANCE = 1e-6
_NEAR_BEST_GAP = 2.0
_MIN_SIGNAL_GAP = 10.0

_PILOT_ROWS = 100
_MAX_PILOT_ROWS = 500
_SERIES_PILOT_ROWS = 2048
_MIN_ROWS_FOR_SERIES_PILOT = 32_768
_MAX_RESTARTS = 12
_OPTIMA_PER_PILOT = 3
_MIN_ROWS_PER_HYPERPARAMETER = 8


class TuningResult(NamedTuple):
    """The optimal θ of each data set; NaN where the optimization failed."""

    theta: Float[np.ndarray, "datasets theta"]
    coefficients: Float[np.ndarray, "datasets q"]
    """The mean's coefficients on the standardized basis, minus those of the trend."""
    loss: Float[np.ndarray, " datasets"]
    status: Int[np.ndarray, " datasets"]
    secondary_optimum: LocalOptima
    """The best local optimum that is distinct from `theta`."""


def tune_hyperparameters(
    problem: GPProblem, restarts: int | None, inducing_count: int | None = None
) -> tuple[GPProblem, TuningResult]:
    """Maximize each data set's likelihood. Also return `problem`, with any inducing points."""
    n = int(problem.n_used.max())
    is_sparse = inducing_count is not None or problem.rows.inducing is not None
    pilot_size = min(max(_PILOT_ROWS * problem.layout.leaf_count, n // 8), _MAX_PILOT_ROWS)
    is_sequential = problem.uses_state_space and not is_sparse
    with configure_numerics(0 if is_sparse or is_sequential else n):
        if not len(problem.free_indices):
            theta = problem.specified_theta
            if inducing_count is not None:
                problem = problem.with_inducing(
                    choose_inducing_points(problem, theta, inducing_count)
                )
            return problem, finalize_result(problem, theta, np.zeros(len(problem), np.int8))
        periods = find_periods(problem)
        is_large = is_sparse or n >= 4 * pilot_size
        if is_sequential and n >= _MIN_ROWS_FOR_SERIES_PILOT:
            subsets = [choose_series_rows(problem, _SERIES_PILOT_ROWS)]
            problem, optima = _search_with_pilots(problem, periods, restarts, subsets, None)
        elif is_large and not is_sequential:
            subsets = [choose_random_rows(problem, min(pilot_size, n))]
            if pilot_size < n and restarts != 0:
                subsets.append(choose_neighborhood_rows(problem, pilot_size))
            problem, optima = _search_with_pilots(
                problem, periods, restarts, subsets, inducing_count
            )
        elif restarts is None:
            optima = _search_adaptively(problem, periods)
        else:
            starts, is_selected = _screen_starts(problem, periods, restarts)
            optima = optimize_candidates(problem, starts, is_selected, TOLERANCE)
        if restarts is None:
            optima = refine_optima(problem, optima, periods, is_large)
        result = finalize_result(problem, optima.theta[:, 0], optima.status[:, 0])
        is_distinct = _is_distinct(problem, optima.theta, optima.theta[:, 0])
        losses = np.where(is_distinct, optima.loss, np.inf)
        secondary_index = np.arange(len(problem)), losses.argmin(axis=-1)
        secondary_optimum = optima._replace(loss=losses).get_entries(secondary_index)
        return problem, result._replace(secondary_optimum=secondary_optimum)


def tune_from_start(
    problem: GPProblem, start: Float[np.ndarray, "1 theta"], reference: GPProblem
) -> TuningResult:
    """Optimize every data set of `problem` locally, from the same `start`.

    They must resemble the single data set of `reference`, which supplies the preconditioner.
    """
    theta = start.repeat(len(problem), axis=0)
    status = np.zeros(len(problem), np.int8)
    with configure_numerics(0):
        if len(problem.free_indices):
            first_dataset = np.zeros(1, int)
            start = reset_degenerate_params(reference, start[:, None])[:, 0]
            preconditioner = estimate_preconditioner(
                reference, first_dataset, start, reference, first_dataset
            )
            starts = start.repeat(len(problem), axis=0)
            theta, _, status = optimize_locally(
                problem, np.arange(len(problem)), starts, _REFIT_TOLERANCE, preconditioner
            )
        return finalize_result(problem, theta, status)


@contextmanager
def configure_numerics(matrix_order: int) -> Generator[None]:
    """Limit BLAS threads unless `matrix_order` is large, and ignore floating-point errors."""
    import scipy.linalg  # noqa: F401  JAX uses its BLAS, which must be loaded to be limited.

    with limit_blas_threads(2**13 + 24 * matrix_order**2), np.errstate(all="ignore"):
        yield


def finalize_result(problem: GPProblem, theta: np.ndarray, status: np.ndarray) -> TuningResult:
    """Snap free entries of `theta` to nearby bounds, and compute the mean and the loss there."""
    status = np.where(problem.is_determined, status, Status.RANK_DEFICIENT).astype(np.int8)
    bounds = problem.bounds
    for bound in bounds:
        tolerance = 1e-5 * np.minimum(np.ptp(bounds, axis=0), np.abs(bound))
        is_on_bound = np.isfinite(bound) & (bound != 0) & (np.abs(theta - bound) <= tolerance)
        theta = np.where(is_on_bound & problem.free_mask, bound, theta)
    evaluation = problem.evaluate_loss(np.arange(len(problem)), theta, gradient=False)
    status[~np.isfinite(evaluation.loss) & (status == 0)] = Status.NOT_FINITE
    is_failed = status != 0
    theta = np.where(is_failed[:, None], np.nan, problem.rescale_theta(theta, evaluation.scale))
    return TuningResult(
        theta=theta,
        coefficients=np.where(is_failed[:, None], np.nan, evaluation.coefficients),
        loss=np.where(is_failed, np.nan, evaluation.loss),
        status=status,
        secondary_optimum=LocalOptima.make_unsolved(theta),
    )


def _has_user_start(problem: GPProblem) -> bool:
    return not np.isnan(problem.specified_theta[:, problem.free_indices]).all()


def _screen_starts(
    problem: GPProblem, periods: CandidatePeriods, restarts: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return candidate starts for each data set, and the mask of those to optimize."""
    candidates = propose_starts(problem, periods, min_count=2 * (restarts or 0), wide_range=False)
    mask = np.ones(candidates.theta.shape[:2], bool)
    theta, losses = evaluate_candidates(problem, candidates.theta, mask)
    return theta, _select_starts(candidates, losses, restarts, _has_user_start(problem))


def _select_starts(
    candidates: CandidateStarts, losses: np.ndarray, restarts: int | None, has_user_start: bool
) -> np.ndarray:
    """Return the mask of `candidates` to optimize.

    The user's start ranks first, then the local minima of `losses` among neighbors, then the other
    eligible candidates.
    """
    gaps = losses - np.nan_to_num(losses.min(axis=-1, keepdims=True), posinf=0)
    neighborhood_minima = [losses[:, mask].min(axis=-1) for mask in candidates.is_neighbor]
    is_local_minimum = np.column_stack(neighborhood_minima) >= losses
    is_eligible = np.isfinite(losses)
    if restarts is None and candidates.axis_count <= 2:
        is_eligible = (gaps < _NEAR_BEST_GAP) | (is_local_minimum & (gaps < MAX_CANDIDATE_GAP))
    priority = np.where(is_eligible, np.where(is_local_minimum, 1, 2), 3)
    if has_user_start:
        priority[:, 0] = 0
    ranks = np.lexsort((losses, priority)).argsort(axis=-1)
    max_rank = min(candidates.axis_count + 1, _MAX_RESTARTS) if restarts is None else restarts
    return (ranks <= max_rank) & ((priority < 3) | (ranks == 0))


def _has_weak_signal(problem: GPProblem, loss: np.ndarray) -> np.ndarray:
    """Return whether each `loss` is close to that of noise alone, as a degenerate fit's is."""
    return ~(loss < problem.noise_only_loss - _MIN_SIGNAL_GAP - 2 * len(problem.free_indices))


def _search_adaptively(problem: GPProblem, periods: CandidatePeriods) -> LocalOptima:
    """Optimize the screened starts, and many more where few rows or a weak signal add optima."""
    theta, is_selected = _screen_starts(problem, periods, restarts=None)
    has_few_rows = problem.n_used < _MIN_ROWS_PER_HYPERPARAMETER * len(problem.free_indices)
    if not problem.is_large_stack:
        # In a small stack the extra starts share their batches with the first, and cost little.
        has_few_rows |= problem.n_used <= _PILOT_ROWS
    extra_starts = propose_starts(
        problem, periods, min_count=2 * _MAX_RESTARTS, wide_range=True
    ).theta

    def expand_mask(dataset_mask: np.ndarray) -> np.ndarray:
        return (dataset_mask & problem.is_determined)[:, None].repeat(extra_starts.shape[1], axis=1)

    starts = np.hstack([theta, extra_starts])
    mask = np.hstack([is_selected, expand_mask(has_few_rows)])
    optima = optimize_candidates(problem, starts, mask, TOLERANCE)
    needs_extra_starts = _has_weak_signal(problem, optima.loss[:, 0]) & ~has_few_rows
    return optimize_candidates(
        problem, extra_starts, expand_mask(needs_extra_starts), TOLERANCE, previous=optima
    )


def _search_with_pilots(
    problem: GPProblem,
    periods: CandidatePeriods,
    restarts: int | None,
    subsets: list[np.ndarray],
    inducing_count: int | None,
) -> tuple[GPProblem, LocalOptima]:
    """Optimize on the rows of each of `subsets`, then on all rows from the best of those optima.

    Also return `problem`, with `inducing_count` inducing points unless that is None.
    """
    dataset_count = len(problem)
    pilot_size = subsets[0].shape[1]
    subset_count = len(subsets)
    parent_datasets = np.tile(np.arange(dataset_count), subset_count)
    row_indices = np.concatenate(
        [np.broadcast_to(subset, (dataset_count, pilot_size)) for subset in subsets]
    )
    pilots = select_rows(problem.select_datasets(parent_datasets), row_indices)
    pilot_periods = {index: peaks[parent_datasets] for index, peaks in periods.items()}
    pilot_starts, pilot_mask = _screen_starts(pilots, pilot_periods, restarts)
    pilot_optima = optimize_candidates(pilots, pilot_starts, pilot_mask, PILOT_TOLERANCE)
    pilot_optima = pilot_optima.get_entries(np.s_[:, :_OPTIMA_PER_PILOT])
    pilot_losses = np.minimum(pilot_optima.loss, 1e300)
    has_distinct_loss = np.diff(pilot_losses, prepend=-np.inf) > 0.5
    is_eligible = has_distinct_loss & (pilot_losses <= pilot_losses[:, :1] + MAX_CANDIDATE_GAP)
    starts = np.concatenate(np.split(pilot_optima.theta, subset_count), axis=1)
    starts = reset_degenerate_params(problem, starts)
    if inducing_count is not None:
        problem = problem.with_inducing(
            choose_inducing_points(problem, starts[:, 0], inducing_count)
        )

    # If the signal is too weak to detect in a subset, screen the default starts on all the rows.
    is_weak = _has_weak_signal(pilots, pilot_losses[:, 0])[:dataset_count] & (restarts != 0)
    default_starts = propose_starts(problem, periods, min_count=0, wide_range=False).theta
    default_mask = is_weak[:, None].repeat(default_starts.shape[1], axis=1)
    default_mask[:, 0] |= _has_user_start(problem)
    mask = np.hstack([*np.split(is_eligible, subset_count), default_mask])
    theta = np.concatenate([starts, default_starts], axis=1)
    losses = np.where(mask, 0, np.inf)
    if mask.sum(axis=-1).max() > 1:
        theta, losses = evaluate_candidates(problem, theta, mask)
    ranks = losses.argsort(axis=-1).argsort(axis=-1)
    is_within_gap = losses < losses.min(axis=-1, keepdims=True) + MAX_CANDIDATE_GAP
    best_theta = theta[np.arange(dataset_count), losses.argmin(axis=-1)]
    is_alternative = is_weak[:, None] | (is_within_gap & _is_distinct(problem, theta, best_theta))
    is_selected = (ranks == 0) | (is_alternative & (ranks <= _OPTIMA_PER_PILOT))

    # A start from the neighborhood subset is preconditioned on it; any other, on the random subset.
    datasets, candidate_indices = np.nonzero(is_selected)
    is_from_neighborhoods = (candidate_indices // _OPTIMA_PER_PILOT == 1) & (subset_count == 2)
    pilot_datasets = np.where(is_from_neighborhoods, datasets + dataset_count, datasets)
    preconditioner = estimate_preconditioner(
        problem, datasets, theta[is_selected], pilots, pilot_datasets
    )
    return problem, optimize_candidates(
        problem, theta, is_selected, LARGE_DATA_TOLERANCE, preconditioner
    )


def _is_distinct(problem: GPProblem, theta: np.ndarray, best_theta: np.ndarray) -> np.ndarray:
    """Return whether any length or period of each candidate `theta` is far from `best_theta`."""
    kinds = problem.kinds
    is_compared = np.isin(kinds, ("length", *PERIOD_KINDS))
    log_values, best_log_values = (
        np.log(np.minimum(values / problem.typical_sizes[:, None], 1)[..., is_compared])
        for values in (theta, best_theta[:, None])
    )
    distances = np.abs(log_values - best_log_values)
    cycles = problem.count_coherent_cycles(np.arange(len(problem)), best_theta)[
        :, None, is_compared
    ]
    thresholds = np.where(kinds[is_compared] == "length", 0.7, 1 / np.maximum(2 * cycles, 100))
    return (distances > thresholds).any(axis=-1)
