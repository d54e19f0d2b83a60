"""Restarts from the neighbors of a search's best optimum: its harmonics, and its other scales."""

import numpy as np

from jaxreg.models.gp.candidates import (
    LARGE_DATA_TOLERANCE,
    MAX_CANDIDATE_GAP,
    TOLERANCE,
    evaluate_candidates,
    optimize_candidates,
)
from jaxreg.models.gp.local_optimizer import LocalOptima
from jaxreg.models.gp.periods import (
    CandidatePeriods,
    is_same_peak,
    propose_fundamental,
    propose_period_moves,
)
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.starts import clip_to_limits, propose_ridge_moves, reset_degenerate_params

_MAX_RIDGE_GAP = 3.0
# A series that spans this many length scales determines them too well for a flat ridge.
_MAX_RIDGE_SPAN = 30


def refine_optima(
    problem: GPProblem, optima: LocalOptima, periods: CandidatePeriods, is_large: bool
) -> LocalOptima:
    """Return `optima` and those that are near the best of them, with the chosen one first."""
    optima = _search_harmonics(problem, optima, periods, is_large)
    optima = _search_ridges(problem, optima, is_large)
    for index, peaks in periods.items():
        if problem.specs[index].kind == "period":
            optima = _prefer_fundamental(problem, optima, index, peaks[:, 0], is_large)
    return optima


def _prefer_fundamental(
    problem: GPProblem, optima: LocalOptima, index: int, peak: np.ndarray, is_large: bool
) -> LocalOptima:
    """Choose the optimum at `peak` over a suspect one, unless that one's likelihood is much higher.

    It must be higher by a factor of n, and by the factor by which its own peak is narrower, since
    there are that many more such peaks to fit by chance.
    """
    theta, is_suspect = propose_fundamental(problem, optima.theta[:, 0], index, peak)
    is_suspect &= np.isfinite(optima.loss[:, 0])
    if not is_suspect.any():
        return optima
    tolerance = LARGE_DATA_TOLERANCE if is_large else TOLERANCE
    starts = reset_degenerate_params(problem, theta[:, None])
    fundamental = optimize_candidates(problem, starts, is_suspect[:, None], tolerance)
    length_index = problem.specs[index].group_indices[-1] + 1
    lengths, alternative_lengths = (
        np.minimum(item.theta[:, 0, length_index], 1) for item in (fundamental, optima)
    )
    narrowing = np.maximum(lengths / alternative_lengths, 1) * np.maximum(
        peak / optima.theta[:, 0, index], 1
    )
    is_preferred = fundamental.loss[:, 0] < optima.loss[:, 0] + np.log(problem.n_used * narrowing)
    is_preferred &= fundamental.status[:, 0] == 0
    is_preferred &= is_same_peak(
        fundamental.theta[:, 0, index], peak, problem.typical_sizes[:, index]
    )
    merged = LocalOptima(*map(np.hstack, zip(optima, fundamental, strict=True)))
    columns = np.arange(merged.loss.shape[1])
    order = np.where(is_preferred[:, None], np.roll(columns, 1), columns)
    return merged.get_entries((np.arange(len(order))[:, None], order))


def _search_harmonics(
    problem: GPProblem, optima: LocalOptima, periods: CandidatePeriods, is_large: bool
) -> LocalOptima:
    """Restart from the harmonics and the other peaks of each period of the best of `optima`."""
    best_theta = reset_degenerate_params(problem, optima.theta[:, :1])[:, 0]
    theta, mask = propose_period_moves(problem, best_theta, periods)
    mask &= np.isfinite(optima.loss[:, :1])
    if not mask.any():
        return optima
    theta, losses = evaluate_candidates(problem, clip_to_limits(problem, theta), mask)
    is_selected = losses < optima.loss[:, :1] + (1 if is_large else 2) * MAX_CANDIDATE_GAP
    tolerance = LARGE_DATA_TOLERANCE if is_large else TOLERANCE
    return optimize_candidates(problem, theta, is_selected, tolerance, previous=optima)


def _search_ridges(problem: GPProblem, optima: LocalOptima, is_large: bool) -> LocalOptima:
    """Restart from shorter and longer length scales than those of the best of `optima`.

    A smooth curve often has two optima on one flat ridge of the likelihood.
    """
    is_cheap = not (is_large or problem.is_large_stack)
    theta = propose_ridge_moves(problem, optima.theta[:, 0], include_distant=is_cheap)
    mask = np.isfinite(optima.loss[:, :1]).repeat(theta.shape[1], axis=1)
    if is_large and problem.uses_state_space:
        is_moved = (theta != optima.theta[:, :1]) & (problem.kinds == "length")
        is_long = problem.typical_sizes[:, None] < _MAX_RIDGE_SPAN * optima.theta[:, :1]
        mask &= (is_moved & is_long).any(axis=-1)
    if not mask.any():
        return optima
    theta, losses = evaluate_candidates(problem, theta, mask)
    max_gap = 2 * MAX_CANDIDATE_GAP if is_cheap else _MAX_RIDGE_GAP
    is_selected = losses < optima.loss[:, :1] + max_gap
    tolerance = LARGE_DATA_TOLERANCE if is_large else TOLERANCE
    return optimize_candidates(problem, theta, is_selected, tolerance, previous=optima)
