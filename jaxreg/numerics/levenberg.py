"""Levenberg-Marquardt within bounds, for one problem.

Damping is scaled by the running maximum of each Jacobian column's norm, so the steps do not depend
on the parameters' units (Moré 1978). One loop serves two linear solvers: normal equations, which
are fast under `vmap`, and QR with geodesic acceleration (Transtrum and Sethna 2012), which is for
difficult problems.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.row_sums import materialize
from jaxreg.numerics.small_systems import (
    get_diagonal,
    solve_positive_definite,
    solve_with_inverse_norm,
)
from jaxreg.numerics.stacks import PyTree

Vector = Float[Array, " p"]

# For an inexact loss, relative to the norm of the noise. The second is `curve_fit`'s tolerance.
_NEAR_TOLERANCE = 1e-2
_STALL_TOLERANCE = 1e-4


class QuadraticModel(NamedTuple):
    """The Gauss-Newton approximation of a loss at a parameter vector."""

    gram: Float[Array, "p+1 p+1"]
    """The Gram matrix of `columns`, but with the loss itself as the last entry."""
    columns: Float[Array, "p+1 n"] | None
    """The residuals' derivatives, followed by the residuals. Only QR steps need them."""
    data_norm: Array
    """The norm of the data, which sets the roundoff of the residuals."""
    tolerance_scale: Array
    """The norm of the noise, which the tolerance is relative to."""
    sqrt_weights: Array | float = 1.0
    """The factors from a change in the objective's `mean_function` to one in the residuals."""
    loss_roundoff: Array | float = 0.0
    """The roundoff of the loss, in addition to that from the residuals."""


class Inexactness(NamedTuple):
    """For a loss with jumps or an approximate gradient, as an adaptive solver's has."""

    max_error: Array | float
    """A bound on the norm of the solver's error in the residuals."""
    skips_nan: bool
    """Whether NaN parameters cost nothing, so that a finished member of a batch passes them."""


class Objective(NamedTuple):
    """A loss to minimize between the bounds `lower` and `upper`."""

    build_model: Callable[[Vector, bool], QuadraticModel]
    """Takes the parameters and `use_qr`."""
    mean_function: Callable[[Vector], Float[Array, " n"]] | None
    """None disables geodesic acceleration."""
    lower: Vector
    upper: Vector
    inexactness: Inexactness | None = None


def compute_column_products(columns: Float[Array, "k n"], use_qr: bool) -> Float[Array, "k k"]:
    """Return the Gram matrix of `columns`, optimized for a batch unless `use_qr` is true."""
    return columns @ columns.T if use_qr else compute_gram(columns)


class LMSettings(NamedTuple):
    """Solver settings. `tolerance` is on the Gauss-Newton step, relative to `tolerance_scale`."""

    use_qr: bool
    tolerance: float
    max_steps: int
    damping: float


class Iterate(NamedTuple):
    """A parameter vector, with the quadratic model and the convergence measures at it."""

    params: Vector
    gram: Float[Array, "p+1 p+1"]
    is_free: Array
    """False for a parameter whose bound is active."""
    reducible_norm: Array
    """The norm of the component of the residuals that a full Gauss-Newton step would remove."""
    residual_roundoff: Array
    tolerance_scale: Array
    loss_roundoff: Array
    inverse_norm_estimate: Array
    """An estimate of the norm of the inverse of the scaled Gram matrix."""
    qr_terms: tuple[Array, Array, Array] | None
    """R, the Jacobian and the model's `sqrt_weights`. None unless `use_qr`."""
    step: PyTree = None
    """The Gauss-Newton step, a `Vector` that the normal equations also give. None if `use_qr`."""

    @property
    def loss(self) -> Array:
        """The value that is minimized."""
        return self.gram[-1, -1]

    @property
    def column_norms(self) -> Vector:
        """The norm of each column of the Jacobian."""
        return jnp.sqrt(get_diagonal(self.gram)[:-1])

    def is_converged(self, tolerance: float) -> Array:
        """Return whether this is a minimum, to within `tolerance` and roundoff."""
        return self.reducible_norm <= tolerance * self.tolerance_scale + self.residual_roundoff


class LMState(NamedTuple):
    """The state of the loop, and its result."""

    point: Iterate
    scale: Vector
    """The running maximum of `point.column_norms`."""
    damping: Array
    step_count: Array
    min_reducible_norm: Array | None = None
    """For an inexact loss, the minimum over the iterates so far."""

    def get_final_params(self, lower: Vector, upper: Vector) -> Vector:
        """Return the parameters plus any `point.step`, clipped to `lower` and `upper`."""
        if self.point.step is None:
            return self.point.params
        return jnp.clip(self.point.params + self.point.step, lower, upper)


def is_search_finished(state: LMState, settings: LMSettings) -> Array:
    """Return whether `state` has converged, cannot lower its loss, or has used `max_steps`."""
    is_active = ~state.point.is_converged(settings.tolerance) & (state.damping < 1e12)
    return (state.step_count > 0) & ~(is_active & (state.step_count <= settings.max_steps))


@singledispatch
def minimize_objective(objective: Any, start: Vector, settings: LMSettings) -> Any:
    """Iterate from `start` until the search is finished. `BlockObjective` registers its own."""
    return advance_search(objective, settings, make_initial_state(objective, start, settings))


def advance_search(
    objective: Objective,
    settings: LMSettings,
    initial_state: LMState,
    step_count: Array | int | None = None,
) -> LMState:
    """Continue from `initial_state` to the end of the search, or for `step_count` steps."""

    def should_continue(state: LMState) -> Array:
        is_active = ~is_search_finished(state, settings)
        return (
            is_active
            if step_count is None
            else is_active & (state.step_count < initial_state.step_count + step_count)
        )

    def run_iteration(state: LMState) -> LMState:
        # The first iteration only evaluates the start, so that the objective is compiled once.
        old = state.point
        is_first = state.step_count == 0
        scale = jnp.where(state.scale > 0, state.scale, 1)
        if settings.use_qr:
            step = _compute_qr_step(objective, state, scale)
        else:
            step = _compute_normal_equations_step(state, scale)
        clipped = jnp.clip(old.params + step, objective.lower, objective.upper)
        trial = jnp.where(is_first, old.params, clipped)
        inexactness = objective.inexactness
        if inexactness is not None and inexactness.skips_nan:
            trial = jnp.where(should_continue(state), trial, jnp.nan)
        new = evaluate_iterate(objective, trial, settings.use_qr)
        # Near the minimum, roundoff dominates changes in the loss, but not the gradient.
        is_not_higher = new.loss <= old.loss + old.loss_roundoff
        is_lower = new.loss < old.loss - old.loss_roundoff
        is_better = is_lower | (is_not_higher & (new.reducible_norm < old.reducible_norm))
        decrease_factor = 3 if settings.use_qr else 10
        increase_factor = 2 if settings.use_qr else 10
        if inexactness is not None:
            is_better = is_lower | is_contracting(old, new, state.min_reducible_norm, inexactness)
            # Each step is slow, so a search near a minimum or at a kink raises its damping fast.
            is_stalling = old.is_converged(_NEAR_TOLERANCE) | (state.damping > 1)
            increase_factor = jnp.where(is_stalling, 10, increase_factor)
            old = accept_stall(old, new, state.damping, inexactness)
        is_accepted = materialize(is_first | (is_better & jnp.isfinite(new.gram).all()))
        increased = jnp.maximum(state.damping * increase_factor, 0 if settings.use_qr else 1e-3)
        decreased = jnp.maximum(state.damping / decrease_factor, 1e-300)
        damping = jnp.where(is_accepted, decreased, increased)
        if settings.use_qr and inexactness is None:
            damping = jnp.where(~is_first & _has_overshot(old, new), increased, damping)
        point = jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), new, old)
        damping = jnp.where(jnp.isfinite(point.gram).all(), damping, jnp.inf)
        max_norms = jnp.maximum(state.scale, point.column_norms)
        min_norm = state.min_reducible_norm
        if min_norm is not None:
            min_norm = jnp.minimum(min_norm, point.reducible_norm)
        return LMState(point, max_norms, damping, state.step_count + 1, min_norm)

    return lax.while_loop(should_continue, run_iteration, initial_state)


def _has_overshot(old: Iterate, new: Iterate) -> Array:
    """Return whether the step gained under a tenth of what the gradient at `old` predicts.

    With large residuals, such steps cross the minimum in turn, and each barely lowers the loss.
    """
    predicted_change = 2 * (new.params - old.params) @ old.gram[:-1, -1]
    return new.loss - old.loss > 0.1 * predicted_change + old.loss_roundoff


def is_contracting(old: Any, new: Any, min_norm: Any, inexactness: Inexactness) -> Array:
    """Return whether Gauss-Newton is converging, where errors in the loss can hide its decrease.

    The remaining step must be below `min_norm`, the least so far, or a search could cycle.
    """
    limit = _NEAR_TOLERANCE * old.tolerance_scale + inexactness.max_error
    max_increase = jnp.minimum(limit**2, _NEAR_TOLERANCE * jnp.abs(old.loss))
    is_shortest = new.reducible_norm < 0.7 * min_norm
    return (old.reducible_norm <= limit) & is_shortest & (new.loss <= old.loss + max_increase)


def accept_stall(old: Any, new: Any, damping: Array, inexactness: Inexactness) -> Any:
    """Return `old` as converged, if the failure of the step to `new` shows that it cannot improve.

    So it is if the remaining step is negligible, or gains less than a jump in the loss beside it.
    """
    remainder = old.reducible_norm
    tolerance = _STALL_TOLERANCE * jnp.clip(damping, 1e-3, 1)
    is_negligible = remainder <= tolerance * (old.tolerance_scale + inexactness.max_error)
    is_near = remainder <= _NEAR_TOLERANCE * old.tolerance_scale + inexactness.max_error
    is_at_jump = is_near & (damping >= 1e3) & (4 * (new.loss - old.loss) >= remainder**2)
    is_stalled = is_negligible | is_at_jump
    roundoff = jnp.maximum(old.residual_roundoff, jnp.where(is_stalled, remainder, 0))
    return old._replace(residual_roundoff=roundoff)


@singledispatch
def make_initial_state(objective: Any, start: Vector, settings: LMSettings) -> Any:
    """Return the state before the first iteration, with an iterate of zeros at `start`."""
    shapes = jax.eval_shape(lambda: evaluate_iterate(objective, start, settings.use_qr))
    point = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    point = point._replace(params=jnp.asarray(start))
    damping = jnp.asarray(settings.damping, start.dtype)
    min_norm = None if objective.inexactness is None else jnp.asarray(jnp.inf, start.dtype)
    return LMState(point, jnp.zeros_like(start), damping, jnp.int32(0), min_norm)


def evaluate_iterate(objective: Objective, params: Vector, use_qr: bool) -> Iterate:
    """Build the quadratic model of `objective` at `params`, and measure its Gauss-Newton step."""
    model = objective.build_model(params, use_qr)
    gram = model.gram
    column_norms = jnp.sqrt(get_diagonal(gram)[:-1])
    gradient = gram[:-1, -1]
    is_at_lower = (params <= objective.lower) & (gradient >= 0)
    is_at_upper = (params >= objective.upper) & (gradient <= 0)
    is_free = ~(is_at_lower | is_at_upper)
    residual_roundoff = (
        2
        * float(jnp.finfo(gram.dtype).eps)
        * (model.data_norm + (column_norms * jnp.abs(params)).sum())
    )
    scale = jnp.where(column_norms > 0, column_norms, 1)
    loss_roundoff = 4 * residual_roundoff * jnp.sqrt(jnp.abs(gram[-1, -1])) + model.loss_roundoff
    if use_qr:
        assert model.columns is not None
        r = jnp.linalg.qr(model.columns.T, mode="r")
        qr_terms = r, model.columns[:-1], jnp.asarray(model.sqrt_weights, float)
        damped_r = _compute_damped_r(r, scale, is_free, 1e-28)
        reducible_norm = jnp.linalg.norm(damped_r[:, -1])
        inverse_norm = (solve_triangular(damped_r[:, :-1], jnp.eye(len(params))) ** 2).sum()
        step = None
    else:
        qr_terms = None
        matrix, rhs = _build_normal_equations(gram, scale, is_free, 1e-14)
        scaled_step, inverse_norm = solve_with_inverse_norm(matrix, rhs)
        reducible_norm = jnp.sqrt(jnp.abs((scaled_step * rhs).sum()))
        step = scaled_step / scale
    return Iterate(
        params=params,
        gram=gram,
        is_free=is_free,
        reducible_norm=reducible_norm,
        residual_roundoff=residual_roundoff,
        tolerance_scale=model.tolerance_scale,
        loss_roundoff=loss_roundoff,
        inverse_norm_estimate=inverse_norm,
        qr_terms=qr_terms,
        step=step,
    )


def _build_normal_equations(
    gram: Array, scale: Vector, is_free: Array, damping: Array | float
) -> tuple[Array, Array]:
    factor = jnp.where(is_free, 1 / scale, 0)
    diagonal = jnp.eye(len(scale)) * jnp.where(is_free, damping, 1)[None, :]
    return gram[:-1, :-1] * factor[:, None] * factor[None, :] + diagonal, -gram[:-1, -1] * factor


def _compute_normal_equations_step(state: LMState, scale: Vector) -> Vector:
    point = state.point
    matrix, rhs = _build_normal_equations(point.gram, scale, point.is_free, state.damping)
    return solve_positive_definite(matrix, rhs[:, None])[:, 0] / scale


def _compute_damped_r(
    r: Array, scale: Vector, is_free: Array, damping: Array | float
) -> Float[Array, "p p+1"]:
    p = len(scale)
    damping_rows = jnp.eye(p, p + 1) * jnp.sqrt(jnp.where(is_free, damping, 1))[:, None]
    scaled_r = r * jnp.append(jnp.where(is_free, 1 / scale, 0), 1)[None, :]
    return jnp.linalg.qr(jnp.vstack([scaled_r, damping_rows]), "r")[:p]


def _compute_qr_step(objective: Objective, state: LMState, scale: Vector) -> Vector:
    point = state.point
    assert point.qr_terms is not None
    r, jacobian, sqrt_weights = point.qr_terms
    damped_r = _compute_damped_r(r, scale, point.is_free, state.damping)
    velocity = -solve_triangular(damped_r[:, :-1], damped_r[:, -1])
    if (mean_function := objective.mean_function) is None:
        return velocity / scale

    def compute_derivative(params: Vector) -> Array:
        return jax.jvp(mean_function, (params,), (velocity / scale,))[1]

    curvature = jax.jvp(compute_derivative, (point.params,), (velocity / scale,))[1] * sqrt_weights
    rhs = jacobian @ jnp.where(jnp.isfinite(curvature), curvature, 0) * point.is_free / scale
    acceleration = -cho_solve((damped_r[:, :-1], False), rhs)
    # With a larger acceleration the second-order expansion is unreliable, so the step is rejected.
    is_reliable = jnp.linalg.norm(acceleration) <= 0.75 * jnp.linalg.norm(velocity)
    return jnp.where(is_reliable, (velocity + acceleration / 2) / scale, jnp.nan)
