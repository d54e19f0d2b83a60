"""Optima at which a bound removes a term, as a height of 0 does a peak.

The term's other parameters then have no effect. The result has `Status.RAN_AWAY`, and its
`divergence` is NaN for those and finite for the rest. So a bootstrap counts only those as unknown.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.stacks import select_datasets
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.status import Status

type PinnedSearch = Callable[[np.ndarray, np.ndarray, np.ndarray], SolverResult]
"""Repeats the searches at some indices from new starts, with the flagged parameters held."""


def search_vanished_terms(
    curve: TracedCurve, problem: IterativeProblem, results: SolverResult, search_from: PinnedSearch
) -> None:
    """Overwrite the failures in `results` that converge once a vanished term is held."""
    is_at_lower = results.params == problem.lower
    is_at_bound = is_at_lower | (results.params == problem.upper)
    is_candidate = (results.status != Status.SUCCESS) & np.isfinite(results.params).all(axis=-1)
    indices = np.flatnonzero(is_candidate & is_at_bound.any(axis=-1))
    if not len(indices):
        return
    problem = select_datasets(problem, indices)
    params = results.params[indices]
    steps = np.maximum(np.abs(problem.start - params), 1e-3 * np.abs(params))
    steps = np.minimum(np.where(steps > 0, steps, 1), (problem.upper - problem.lower) / 2)
    inside = params + np.where(is_at_lower[indices], steps, -steps) * is_at_bound[indices]
    jacobians = curve.evaluate_stack(
        problem.x, np.stack([params, inside], axis=1), problem.fixed[0], differentiates=True
    )
    has_effect = (np.abs(jacobians) * problem.sqrt_weights[:, None, None] > 0).any(axis=-1)
    is_vanished = has_effect[:, 1] & ~has_effect[:, 0]
    if not (has_vanished := is_vanished.any(axis=-1)).any():
        return
    indices = indices[has_vanished]
    is_vanished = is_vanished[has_vanished]
    held = search_from(indices, params[has_vanished], is_vanished)
    is_optimum = held.status == Status.SUCCESS
    is_optimum &= ((held.params == params[has_vanished]) & is_at_bound[indices]).any(axis=-1)
    held = held._replace(
        status=np.full_like(held.status, Status.RAN_AWAY),
        divergence=np.where(is_vanished, np.nan, held.params),
    )
    results.overwrite_members(indices[is_optimum], held, is_optimum)


def accept_vanished_terms(status: np.ndarray, divergence: np.ndarray) -> np.ndarray:
    """Return `status` with these optima as successes. Parameters are on axis 1 of `divergence`."""
    if not (status == Status.RAN_AWAY).any():
        return status
    is_vanished = np.isnan(divergence).any(axis=1) & ~np.isinf(divergence).any(axis=1)
    return np.where(is_vanished & (status == Status.RAN_AWAY), np.int8(Status.SUCCESS), status)
