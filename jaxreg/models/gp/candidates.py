"""Evaluating and optimizing a table of candidate θ, with axes over data sets and candidates."""

import numpy as np

from jaxreg.models.gp.local_optimizer import LocalOptima, optimize_locally, replace_nan_with_inf
from jaxreg.models.gp.problem import GPProblem

# The tolerances and the gap are differences of log likelihood.
TOLERANCE = 1e-8
LARGE_DATA_TOLERANCE = 1e-5
PILOT_TOLERANCE = 1e-3
MAX_CANDIDATE_GAP = 15.0


def evaluate_candidates(
    problem: GPProblem, theta: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates `theta` at their optimal scale, and their losses.

    Those outside `mask` are unchanged, and have an infinite loss.
    """
    datasets, candidate_indices = np.nonzero(mask)
    theta = theta.copy()
    losses = np.full(mask.shape, np.inf)
    evaluation = problem.evaluate_loss(datasets, theta[datasets, candidate_indices], gradient=False)
    losses[mask] = replace_nan_with_inf(evaluation.loss)
    theta[mask] = problem.rescale_theta(theta[mask], np.nan_to_num(evaluation.scale, nan=1))
    return theta, losses


def optimize_candidates(
    problem: GPProblem,
    theta: np.ndarray,
    mask: np.ndarray,
    tolerance: float,
    preconditioner: np.ndarray | None = None,
    previous: LocalOptima | None = None,
) -> LocalOptima:
    """Optimize the candidates `theta` in `mask`, and merge them with any `previous` optima.

    The result has the axes ``(datasets, optima)``, sorted by loss.
    """
    optima = LocalOptima.make_unsolved(theta)
    if mask.any():
        incumbents = None if previous is None else previous.get_entries(np.s_[:, 0])
        new_optima = optimize_locally(
            problem, np.nonzero(mask)[0], theta[mask], tolerance, preconditioner, incumbents
        )
        optima.set_entries(mask, new_optima)
    sort_keys = optima.loss
    if previous is not None:
        optima = LocalOptima(*map(np.hstack, zip(previous, optima, strict=True)))
        # The previous best stays first unless another optimum improves on it by this margin.
        sort_keys = optima.loss.copy()
        sort_keys[:, 0] -= PILOT_TOLERANCE
    order = sort_keys.argsort(axis=-1, kind="stable")
    return optima.get_entries((np.arange(len(order))[:, None], order))
