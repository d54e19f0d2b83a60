"""The wider search that follows a curve's search if that fails, or explains nothing."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.stacks import compute_norm, select_datasets
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.like_terms import order_like_terms
from jaxreg.solvers.iterative.poor_fits import compute_significant_gain
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.solvers.iterative.wide_starts import find_linear_params, propose_starts
from jaxreg.status import Status

type SearchRunner = Callable[[IterativeProblem, np.ndarray, np.ndarray], SolverResult]
"""Searches a problem from each row of some starts, for the data sets at these indices."""

_MAX_ROUNDS = 8
_MIN_ROUND_GAIN = 1e-3
# Aliases of a frequency, and a width of either sign, have equal losses.
_TIE_TOLERANCE = 1e-7


def find_best_starts(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    first: SolverResult,
    run_searches: SearchRunner,
) -> Float[np.ndarray, "datasets p"] | None:
    """Return the best point found for each data set, or None if the loss has only one minimum.

    The first round scans around `problem.start`, and later ones around the best point so far,
    which may be where the `first` search ended. Random scans come last. Interchangeable terms
    keep the order that they have in `problem.start`.
    """
    curve = kernel.mean_function
    assert isinstance(curve, TracedCurve)
    link = kernel.family.link_function
    is_linear = find_linear_params(curve, problem)
    if is_linear.all() and (link.is_identity or (first.status == Status.SUCCESS).all()):
        return None
    is_linear &= link.is_identity
    origin = np.clip(np.nan_to_num(problem.start), problem.lower, problem.upper)
    origin = np.broadcast_to(origin, first.params.shape)
    scores = _score_results(kernel, problem, first, np.arange(len(origin)))
    best = np.where(np.isfinite(scores)[:, None], first.params, origin)
    has_success = np.zeros(len(origin), bool)
    active = np.arange(len(origin))
    for round_index in range(_MAX_ROUNDS):
        centers = (best if round_index else origin)[active]
        subset = select_datasets(problem, active)
        starts = propose_starts(curve, link, subset, centers, is_linear, round_index >= 2)
        datasets = active.repeat(starts.shape[1])
        results = run_searches(problem, starts.reshape(len(datasets), -1), datasets)
        new_scores = _score_results(kernel, problem, results, datasets).reshape(len(active), -1)
        new_scores = np.column_stack([scores[active], new_scores])
        params = np.hstack([best[active, None], results.params.reshape(starts.shape)])
        indices = _select_nearest_best(curve, subset, new_scores, params, origin[active])
        chosen = np.arange(len(active)), indices
        scores[active] = new_scores[chosen]
        best[active] = params[chosen]
        is_success = results.status.reshape(len(active), -1) == Status.SUCCESS
        has_success[active] |= is_success.any(axis=-1)
        if round_index:
            margin = _MIN_ROUND_GAIN * np.abs(np.nan_to_num(scores[active]))
            is_improved = scores[active] + margin < new_scores[:, 0]
            active = active[is_improved | (~has_success[active] & (round_index == 1))]
        if not len(active):
            break
    # An entry that is still the end of the `first` search must remain equal to it.
    moved = np.flatnonzero((best != first.params).any(axis=-1) & np.isfinite(scores))
    if moved.size:
        subset = select_datasets(problem._replace(start=origin), moved)
        best[moved] = order_like_terms(curve, subset, best[moved], is_linear)
    return best


def _score_results(
    kernel: IterativeKernel, problem: IterativeProblem, results: SolverResult, datasets: np.ndarray
) -> np.ndarray:
    """Return the criterion, by which a failure must be significantly better to be preferred."""
    criterion = kernel.get_criterion(results)
    penalty = select_datasets(compute_significant_gain(problem), datasets) * np.abs(criterion)
    scores = np.where(results.status == Status.SUCCESS, criterion, criterion + penalty)
    return np.where(np.isfinite(scores) & np.isfinite(results.params).all(axis=-1), scores, np.inf)


@np.errstate(all="ignore")
def _select_nearest_best(
    curve: TracedCurve,
    problem: IterativeProblem,
    scores: Float[np.ndarray, "datasets k"],
    params: Float[np.ndarray, "datasets k p"],
    origin: Float[np.ndarray, "datasets p"],
) -> Int[np.ndarray, " datasets"]:
    """Return the index of the least of `scores`; among equal ones, of that nearest to `origin`."""
    min_scores = scores.min(axis=-1, keepdims=True)
    # Exact fits differ only by rounding, which is tiny beside the loss of the other minima.
    typical = np.where(np.isfinite(scores), scores, 0).max(axis=-1, keepdims=True)
    is_tied = scores <= min_scores + _TIE_TOLERANCE * np.abs(min_scores) + 1e-14 * typical
    # Each parameter counts by its effect on the curve, and twice if its sign changes.
    points = np.take_along_axis(params, scores.argmin(axis=-1)[:, None, None], 1)
    jacobian = curve.evaluate_stack(problem.x, points, problem.fixed[0], differentiates=True)
    changes = np.abs(params - origin[:, None]) * np.where(params * origin[:, None] < 0, 2, 1)
    distances = np.nan_to_num(changes * compute_norm(jacobian), posinf=1e300).sum(axis=-1)
    return np.where(is_tied, distances, np.inf).argmin(axis=-1)
