"""BFGS with a backtracking line search, as a pure update after each evaluation of the loss.

A rejected step is shortened for the next evaluation, so that under `jax.vmap` no search waits for
another's line search. The inverse Hessian is dense: with few parameters that is faster than a
limited memory, and the two-loop recursion of L-BFGS takes several times longer to compile.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxreg.status import Status

_ARMIJO_COEFFICIENT = 1e-4
_MAX_BACKTRACKS = 12
_SHRINK_RANGE = (0.1, 0.5)
_CONCAVE_STEP_GROWTH = 4
_MAX_FINAL_STEP_LENGTH = 1e-3


class BFGSState[A: (np.ndarray, Array)](NamedTuple):
    """One search, or a stack of them. The next evaluation is at `trial_position`."""

    position: Float[A, "*batch p"]
    value: Float[A, " *batch"]
    """The loss at `position`, which is infinite before the first evaluation."""
    gradient: Float[A, "*batch p"]
    tolerance: Float[A, " *batch"]
    """The search converges when `predicted_decrease` is below this."""
    inverse_hessian: Float[A, "*batch p p"]
    step: Float[A, "*batch p"]
    step_multiplier: Float[A, " *batch"]
    backtrack_count: Int[A, " *batch"]
    predicted_decrease: Float[A, " *batch"]
    """The decrease in loss that the quadratic model predicts for a full step."""
    status: Int[A, " *batch"]
    """`Status.NOT_CONVERGED` while the search is running."""

    @property
    def trial_position(self) -> A:
        """The point at which to evaluate the loss for `update_bfgs`."""
        return self.position + self.step


def initialize_bfgs(position: np.ndarray, inverse_hessian: np.ndarray) -> BFGSState[np.ndarray]:
    """Return a stack of searches. A parameter whose row of `inverse_hessian` is 0 stays fixed."""
    count = len(position)
    return BFGSState(
        position=position,
        value=np.full(count, np.inf),
        gradient=np.zeros_like(position),
        tolerance=np.zeros(count),
        inverse_hessian=inverse_hessian,
        step=np.zeros_like(position),
        step_multiplier=np.ones(count),
        backtrack_count=np.zeros(count, np.int32),
        predicted_decrease=np.full(count, np.inf),
        status=np.full(count, Status.NOT_CONVERGED, np.int32),
    )


def update_bfgs(
    state: BFGSState[Array], value: Array, gradient: Array, tolerance: Array, max_step: Array
) -> tuple[BFGSState[Array], Array]:
    """Return the state after an evaluation at its `trial_position`, and whether that is accepted.

    `tolerance` includes the rounding error of `value`. `max_step` limits each entry of a step.
    """
    derivative = (state.gradient * state.step).sum()
    trial_derivative = (gradient * state.step).sum()
    # The sum is NaN if any entry of `gradient` is not finite, even where the step is 0.
    is_finite = jnp.isfinite(value + trial_derivative)
    change = value - state.value
    is_accepted = is_finite & (change <= _ARMIJO_COEFFICIENT * derivative)
    accepted = _accept_step(
        state, value, gradient, tolerance, max_step, curvature=trial_derivative - derivative
    )
    rejected = _shorten_step(state, derivative, change, is_finite)
    fields = (jnp.where(is_accepted, *pair) for pair in zip(accepted, rejected, strict=True))
    return BFGSState(*fields), is_accepted


def _accept_step(
    state: BFGSState[Array],
    value: Array,
    gradient: Array,
    tolerance: Array,
    max_step: Array,
    curvature: Array,
) -> BFGSState[Array]:
    """Move to the trial position, update the inverse Hessian and choose the next step.

    `curvature` is the product of the step and the change in the gradient.
    """
    s = state.step
    y = gradient - state.gradient
    # Equation 6.17 of Nocedal and Wright (2006), skipped unless the curvature is positive.
    rho = jnp.where(curvature > 0, 1 / curvature, 0)
    hy = rho * (state.inverse_hessian * y[None]).sum(axis=1)
    u = rho * (1 + (y * hy).sum()) / 2 * s - hy
    inverse_hessian = state.inverse_hessian + s[:, None] * u[None] + u[:, None] * s[None]
    direction = -(inverse_hessian * gradient[None]).sum(axis=1)

    # Negative curvature gives no step length, so each consecutive such step is longer.
    is_concave = (curvature <= 0) & jnp.isfinite(state.value)
    multiplier = jnp.where(is_concave, _CONCAVE_STEP_GROWTH * state.step_multiplier, 1)
    decrease = jnp.where(is_concave, np.inf, -(direction * gradient).sum() / 2)
    length = multiplier * (jnp.abs(direction) / max_step).max()
    step = multiplier / jnp.maximum(length, 1) * direction
    is_converged = decrease < tolerance
    # A short final step still improves the accuracy, and needs no evaluation.
    final_step = jnp.where(is_converged & (length < _MAX_FINAL_STEP_LENGTH), step, 0)
    return BFGSState(
        position=state.trial_position + final_step,
        value=value,
        gradient=gradient,
        tolerance=tolerance,
        inverse_hessian=inverse_hessian,
        step=step,
        step_multiplier=multiplier,
        backtrack_count=jnp.zeros_like(state.backtrack_count),
        predicted_decrease=decrease,
        status=jnp.where(is_converged, int(Status.SUCCESS), state.status),
    )


def _shorten_step(
    state: BFGSState[Array], derivative: Array, change: Array, is_finite: Array
) -> BFGSState[Array]:
    """Shorten the step to the minimum of the parabola with that `derivative` and `change`."""
    min_factor, max_factor = _SHRINK_RANGE
    factor = derivative / (2 * (derivative - change))
    factor = jnp.where(factor > min_factor, jnp.minimum(factor, max_factor), min_factor)
    # The search also ends if its first evaluation fails, since its step is then 0.
    is_stalled = -derivative * factor <= state.tolerance
    is_stalled |= state.backtrack_count >= _MAX_BACKTRACKS
    final_status = jnp.where(is_finite, int(Status.SUCCESS), int(Status.NOT_FINITE))
    return state._replace(
        step=factor * state.step,
        step_multiplier=jnp.ones_like(state.step_multiplier),
        backtrack_count=state.backtrack_count + 1,
        status=jnp.where(is_stalled, final_status, state.status),
    )
