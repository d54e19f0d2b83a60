"""Covariances of a least-squares solution in its orthonormal coordinates.

There the bread of the sandwich estimator is the identity, and only the meat is left.
"""

from functools import reduce

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.numerics.stacks import make_slices, sum_by_group, sum_squares
from jaxreg.solvers.least_squares import LeastSquaresSolution

_MIN_BLOCK_ROWS = 2048
FULL_LEVERAGE = 1 - 1e-10
"""Above this, a row alone determines a parameter, and its residual says nothing of its noise."""


def compute_unidentified_projector(
    solution: LeastSquaresSolution, leverage: np.ndarray, groups: np.ndarray
) -> Float[np.ndarray, "datasets p p"] | None:
    """Return the projector on the directions of δ that one group alone determines, if any.

    No residual varies along them, so an error made from the groups' residuals would be 0.
    """
    q = solution.q
    projector = None
    for dataset, group in np.argwhere(sum_by_group(leverage, groups) > FULL_LEVERAGE):
        directions, values, _ = np.linalg.svd(q[dataset][:, groups == group], full_matrices=False)
        unidentified = directions[:, values**2 > FULL_LEVERAGE]
        if unidentified.size:
            if projector is None:
                projector = np.zeros((len(q), q.shape[1], q.shape[1]))
            projector[dataset] += unidentified @ unidentified.T
    return projector


def compute_leverage(solution: LeastSquaresSolution) -> Float[np.ndarray, "datasets n"]:
    """Return the diagonal of the hat matrix."""
    leverage = sum_squares(solution.compact_q.mT)
    return np.minimum(leverage, 1, out=leverage)


def estimate_row_variances[Values: (np.ndarray, Array)](
    residuals: Values, leverage: Values, power: int, pooled_variance: Values
) -> Values:
    """Return ``residuals**2 / (1 - leverage)**power``, or `pooled_variance` at leverage 1."""
    where = residuals.__array_namespace__().where
    has_residual = leverage < FULL_LEVERAGE
    if isinstance(has_residual, np.ndarray) and has_residual.all():
        return residuals**2 / (1 - leverage) ** power
    variances = residuals**2 / where(has_residual, 1 - leverage, 1) ** power
    return where(has_residual, variances, pooled_variance)


def compute_meat(
    solution: LeastSquaresSolution,
    kind: str,
    noise_sd: np.ndarray,
    groups: np.ndarray | None,
    leverage: np.ndarray | None,
) -> Float[np.ndarray, "datasets p p"]:
    """Return the covariance of δ of this `kind`, before any correction for degrees of freedom.

    Only "hc2" and "hc3" read `leverage`.
    """
    q = solution.q
    residuals = solution.residuals
    if kind == "classical":
        gram = np.eye(q.shape[1]) - (0 if solution.penalty is None else solution.penalty)
        return noise_sd[:, None, None] ** 2 * gram
    if kind == "cluster":
        scores = sum_by_group(q * residuals[:, None], groups)
        return compute_score_covariance(scores, solution.bread)
    if kind != "hc0":
        assert leverage is not None
        power = {"hc2": 1, "hc3": 2}[kind]
        variances = estimate_row_variances(residuals, leverage, power, noise_sd[:, None] ** 2)
        residuals = np.sqrt(variances)
    # Blocks of rows stay in a core's cache.
    blocks = make_slices(q.shape[2], 1, max(2**16 // q.shape[1], _MIN_BLOCK_ROWS))
    covariances = (
        compute_score_covariance(q[..., rows] * residuals[:, None, rows], solution.bread)
        for rows in blocks
    )
    return reduce(np.add, covariances)


def compute_score_covariance(
    scores: Float[np.ndarray, "datasets p units"], bread: np.ndarray | None
) -> Float[np.ndarray, "datasets p p"]:
    """Return the covariance of δ from the `scores` of independent units."""
    meat = scores @ scores.mT
    return meat if bread is None else bread @ meat @ bread.mT
