"""The full fit of a linear predictor with absorbed effects, by least squares or Poisson's loss."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.numerics.factor import EPS, QRFactors, factorize_qr
from jaxreg.numerics.stacks import (
    apply_matrices,
    apply_weights,
    compute_norm,
    compute_weighted_mean,
    sum_squares,
)
from jaxreg.solvers.absorbed.levels import EffectLevels
from jaxreg.solvers.absorbed.projection import Projection, invert_positive
from jaxreg.solvers.absorbed.selection import build_projection
from jaxreg.solvers.absorbed.steps import find_positive_rows, maximize_poisson
from jaxreg.solvers.least_squares import (
    LeastSquaresProblem,
    LeastSquaresSolution,
    make_identity_basis,
)
from jaxreg.status import Status

_POISSON_TOLERANCE = 1e-6
# How many rounding errors of a value's own size remain once the effects are subtracted from it.
_ROUNDOFF_COUNT = 4


class WithinValues(NamedTuple):
    """Values ``(datasets, m, n)``, split into a fit by the effects and what remains."""

    residuals: Float[np.ndarray, "datasets m n"]
    effects: Float[np.ndarray, "datasets m levels"]
    magnitudes: Float[np.ndarray, "datasets m"]
    """The weighted norms of the values, which set the size of the residuals' rounding errors."""


class AbsorbedFits(NamedTuple):
    """Fits whose `solution` is that of the slopes, once the effects are removed from x and y."""

    solution: LeastSquaresSolution
    projection: Projection
    x_effects: Float[np.ndarray, "datasets p levels"]
    effects: Float[np.ndarray, "datasets levels"]
    is_active: Bool[np.ndarray, "datasets n"]
    """Which rows have any weight in `projection`."""
    status: Int[np.ndarray, " datasets"]


def fit_least_squares(
    levels: EffectLevels, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> AbsorbedFits:
    """Fit finite `x` ``(datasets, p, n)`` and `y`, by the Frisch-Waugh-Lovell theorem."""
    projection = build_projection(levels, weights)
    within_x = _split_values(projection, x)
    within_y = _split_values(projection, y[:, None])
    factors = _factorize_within(projection, within_x)
    sqrt_weights = None if weights is None else np.sqrt(weights)
    target = apply_weights(within_y.residuals[:, 0], sqrt_weights)
    coordinates = apply_matrices(factors.q, target)
    params = apply_matrices(factors.inverse, coordinates)
    residuals = target - apply_matrices(factors.q.mT, coordinates)
    failed = np.broadcast_to(~factors.full_rank, len(params))
    # Residuals no larger than the rounding of y and x are not noise: the fit is exact.
    magnitudes = within_y.magnitudes[:, 0] + np.vecdot(within_x.magnitudes, np.abs(params))
    residuals[(compute_norm(residuals) <= _ROUNDOFF_COUNT * EPS * magnitudes) | failed] = 0
    effects = within_y.effects[:, 0] - apply_matrices(within_x.effects.mT, params)
    status = np.where(failed, np.int8(Status.RANK_DEFICIENT), np.int8(Status.SUCCESS))
    problem = LeastSquaresProblem(
        make_identity_basis(x.shape[1]), within_x.residuals, within_y.residuals[:, 0], weights, None
    )
    predictor = y - within_y.residuals[:, 0] + apply_matrices(within_x.residuals.mT, params)
    solution = _build_solution(problem, factors, params, residuals, predictor, failed)
    is_active = projection.row_weights > 0
    return AbsorbedFits(solution, projection, within_x.effects, effects, is_active, status)


def fit_poisson(
    levels: EffectLevels, x: np.ndarray, y: np.ndarray, sizes: np.ndarray, is_used: np.ndarray
) -> AbsorbedFits:
    """Fit a log link to finite `x` and `y`, whose means are rates times `sizes`."""
    # Under these weights, with y in units of its mean, the first Gram matrix is near the identity.
    scale = compute_weighted_mean(y, is_used)
    scale = np.where(scale > 0, scale, 1)
    is_positive = find_positive_rows(levels, y, is_used)
    initial = build_projection(levels, None if is_positive.all() else is_positive.astype(float))
    initial_x = _split_values(initial, x)
    factors = _factorize_within(initial, initial_x)
    columns = factors.inverse.mT @ initial_x.residuals
    offset = np.log(sizes)
    optimum = maximize_poisson(levels, columns, y / scale, is_used, offset, _POISSON_TOLERANCE)
    params = apply_matrices(factors.inverse, np.nan_to_num(optimum.slopes))
    effects = np.nan_to_num(optimum.effects) - apply_matrices(initial_x.effects.mT, params)
    effects[:, levels.slices[0]] += np.log(scale)
    is_active = optimum.is_active
    means = is_active * scale * np.exp(optimum.predictor)
    predictor = np.where(is_active, optimum.predictor - offset + np.log(scale), 0)
    return _linearize_poisson(levels, x, y, means, predictor, params, effects, optimum.status)


def _linearize_poisson(
    levels: EffectLevels,
    x: np.ndarray,
    y: np.ndarray,
    means: np.ndarray,
    predictor: np.ndarray,
    params: np.ndarray,
    effects: np.ndarray,
    status: np.ndarray,
) -> AbsorbedFits:
    """Return the least-squares problem of a Poisson fit at its `means`, which are its weights."""
    projection = build_projection(levels, means)
    within = _split_values(projection, x)
    factors = _factorize_within(projection, within)
    is_dependent = (status == Status.SUCCESS) & ~factors.full_rank
    status = np.where(is_dependent, np.int8(Status.RANK_DEFICIENT), status)
    failed = status != Status.SUCCESS
    working = np.where(failed[:, None], 0, (y - means) * invert_positive(means))
    problem = LeastSquaresProblem(
        make_identity_basis(x.shape[1]),
        within.residuals,
        working + apply_matrices(within.residuals.mT, params),
        means,
        None,
    )
    solution = _build_solution(
        problem, factors, params, working * np.sqrt(means), predictor, failed
    )
    return AbsorbedFits(solution, projection, within.effects, effects, means > 0, status)


def _split_values(projection: Projection, values: np.ndarray) -> WithinValues:
    weights = None if projection.weights is None else projection.weights[:, None]
    center = compute_weighted_mean(values, weights)
    residuals, effects = projection.remove_effects(values - center)
    effects[..., projection.levels.slices[0]] += center
    return WithinValues(residuals, effects, projection.compute_norms(values))


def _factorize_within(projection: Projection, within: WithinValues) -> QRFactors:
    columns = within.residuals
    if projection.weights is not None:
        columns = columns * np.sqrt(projection.weights)[:, None]
    solver_errors = projection.relative_error * np.sqrt(sum_squares(columns))
    return factorize_qr(columns, _ROUNDOFF_COUNT * within.magnitudes + solver_errors / (8 * EPS))


def _build_solution(
    problem: LeastSquaresProblem,
    factors: QRFactors,
    params: np.ndarray,
    residuals: np.ndarray,
    predictor: np.ndarray,
    failed: np.ndarray,
) -> LeastSquaresSolution:
    return LeastSquaresSolution(
        problem=problem,
        theta=params,
        params=np.where(failed[:, None], np.nan, params),
        residuals=residuals,
        q=factors.q,
        penalty=None,
        r=factors.r,
        to_theta=factors.inverse,
        to_params=factors.inverse,
        is_dependent=factors.dependent,
        predictor=predictor,
    )
