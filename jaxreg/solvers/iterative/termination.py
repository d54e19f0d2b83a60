"""Classifying the end of a search into a `Status`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.numerics.gram import compute_weighted_gram
from jaxreg.numerics.levenberg import LMState
from jaxreg.numerics.small_systems import (
    get_diagonal,
    solve_positive_definite,
    solve_with_inverse_norm,
)
from jaxreg.solvers.iterative.problem import CONVERGENCE_TOLERANCE
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem
from jaxreg.solvers.iterative.robust_scale import find_collapsed_params
from jaxreg.status import Status

_MAX_BATCHED_INVERSE_NORM = 1e9
_MAX_QR_INVERSE_NORM = 1e22
# Finite differences make dependent columns differ by up to about 10⁻⁸.
_MAX_NUMERICAL_INVERSE_NORM = 1e15
_MAX_LINEAR_INVERSE_NORM = 1e11


class Termination(NamedTuple):
    """The fields of `SolverResult` that have these names."""

    status: Array
    divergence: Array


def select_status(conditions: list[Array], statuses: list[Status], default: Status) -> Array:
    """As `jax.numpy.select`, whose search for the first true condition is slow to compile."""
    result = jnp.int8(default)
    for condition, status in zip(conditions[::-1], statuses[::-1], strict=True):
        result = jnp.where(condition, jnp.int8(status), result)
    return result


def classify_batched_curve(
    replicate: ResampledProblem, state: LMState, tolerance: float
) -> Termination:
    """Accept a curve that is clearly at a minimum, and leave any other to the QR fallback."""
    point = state.point
    is_done = point.is_converged(tolerance)
    is_done &= point.inverse_norm_estimate < _MAX_BATCHED_INVERSE_NORM
    is_done &= ~_find_inactive_params(replicate, state).any()
    return Termination(jnp.where(is_done, Status.SUCCESS, Status.NOT_CONVERGED), point.params)


def classify_curve(replicate: ResampledProblem, state: LMState, start: Array) -> Termination:
    """Classify a search by QR that began at `start`."""
    point = state.point
    is_inactive = _find_inactive_params(replicate, state)
    displacement = point.params - start
    sensitivity = jnp.sqrt(point.inverse_norm_estimate) / point.column_norms
    # Rounding alone would move a parameter by this much.
    resolution = point.residual_roundoff * sensitivity
    if not replicate.family.is_least_squares:
        # Other losses flatten sooner, so a standard error of 1,000 times the value counts as well.
        noise_sd = point.tolerance_scale / jnp.sqrt(replicate.counts.sum())
        resolution += 1e-6 * noise_sd * sensitivity
    is_numerical = replicate.mean_function.runs_on_host
    max_inverse_norm = _MAX_NUMERICAL_INVERSE_NORM if is_numerical else _MAX_QR_INVERSE_NORM
    is_singular = point.inverse_norm_estimate > max_inverse_norm
    is_unresolved = ~(resolution < 1e-3 * jnp.abs(point.params)) | is_singular
    is_converged = point.is_converged(CONVERGENCE_TOLERANCE)
    has_moved = jnp.abs(displacement) * state.scale > point.tolerance_scale
    is_diverging = is_inactive & has_moved & (is_unresolved | ~is_converged)
    is_diverging &= jnp.abs(point.params) > jnp.abs(start)
    is_rank_deficient = is_singular | (is_inactive & is_unresolved).any()
    status = select_status(
        [~jnp.isfinite(point.gram).all(), is_diverging.any(), is_rank_deficient, ~is_converged],
        [Status.NOT_FINITE, Status.RAN_AWAY, Status.RANK_DEFICIENT, Status.NOT_CONVERGED],
        Status.SUCCESS,
    )
    # The other parameters have finite limits, unless they are collinear with a diverging one.
    norms = jnp.where(point.column_norms > 0, point.column_norms, 1)
    scaled_gram = point.gram[:-1, :-1] / jnp.outer(norms, norms) + 1e-12 * jnp.eye(len(start))
    is_determined = (
        get_diagonal(solve_positive_definite(scaled_gram, jnp.eye(len(start)))) < 1e7
    ) & ~is_inactive
    finite_limits = jnp.where(is_determined, point.params, jnp.nan)
    return Termination(status, jnp.where(is_diverging, displacement * jnp.inf, finite_limits))


def classify_linear(replicate: ResampledProblem, state: LMState, tolerance: float) -> Termination:
    """Classify the search of a model whose predictor is linear in its parameters."""
    problem = replicate.problem
    point = state.point
    has_link = not replicate.family.link_function.is_identity
    weights = replicate.counts if has_link else replicate.counts * problem.sqrt_weights**2
    gram = compute_weighted_gram(problem.x, weights)
    if problem.ridge is not None:
        gram += problem.ridge.T @ problem.ridge
    is_determined = solve_with_inverse_norm(gram, gram[0])[1] < _MAX_LINEAR_INVERSE_NORM
    is_converged = point.is_converged(tolerance)
    direction = jnp.zeros_like(point.params)
    is_diverging = jnp.bool_(False)
    if has_link:
        assert point.step is not None
        direction, is_diverging, max_change = _detect_separation(replicate, point.step)
        is_converged &= max_change < 0.1
    status = select_status(
        [~is_determined, is_diverging, ~is_converged],
        [Status.RANK_DEFICIENT, Status.RAN_AWAY, Status.NOT_CONVERGED],
        Status.SUCCESS,
    )
    return Termination(status, direction)


def _detect_separation(replicate: ResampledProblem, step: Array) -> tuple[Array, Array, Array]:
    """Return ±`step`, whether the likelihood rises without bound along it, and its largest effect.

    It does if the only means that change are those of responses at their minimum, which fall, and
    at their maximum, which rise (Albert and Anderson 1984). Newton's steps tend to that direction.
    """
    problem = replicate.problem
    change = replicate.mask_unused(step @ problem.x)
    is_lowest, is_highest = replicate.family.find_extreme_responses(problem.y)
    signed_changes = [
        jnp.where(is_extreme, 0, sign * change)
        for direction in (1, -1)
        for is_extreme, sign in ((is_highest, direction), (is_lowest, -direction))
    ]
    # One reduction gives all the maxima, since each would be compiled on its own.
    max_change, *violations = lax.reduce(
        [jnp.abs(change), *signed_changes],
        [-np.inf] * 5,
        lambda left, right: list(map(lax.max, left, right)),
        (0,),
    )
    tolerance = 1e-7 * max_change
    is_forward = jnp.maximum(*violations[:2]) < tolerance
    is_backward = jnp.maximum(*violations[2:]) < tolerance
    is_diverging = is_forward | is_backward
    if problem.ridge is not None:
        is_diverging &= jnp.linalg.norm(problem.ridge @ step) < tolerance * 1e-3
    return jnp.where(is_backward, -step, step), is_diverging, max_change


def _find_inactive_params(replicate: ResampledProblem, state: LMState) -> Array:
    return find_collapsed_params(state, 1e-6 if replicate.family.is_least_squares else 1e-4)
