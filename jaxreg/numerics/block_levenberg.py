"""Levenberg-Marquardt for levels that share some parameters, in time linear in the levels.

Each step eliminates every level's local parameters, and solves the Schur complement for the shared
ones. While those are held the levels are independent, so each accepts its own step and sets its own
damping. The search takes such a step after each joint one that fails, so that one difficult level
does not slow the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.numerics.factor import EPS
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.numerics.levenberg import (
    Inexactness,
    LMSettings,
    accept_stall,
    is_contracting,
    make_initial_state,
    minimize_objective,
)
from jaxreg.numerics.small_systems import solve_positive_definite

_MAX_STALLED_STEPS = 40
_MAX_STEPS = 1000
_MIN_DAMPING = 1e-14


class LevelModels(NamedTuple):
    """The fields of `QuadraticModel` for each level, as terms that add over rows."""

    gram: Float[Array, "levels m+1 m+1"]
    squared_data_norm: Float[Array, " levels"]
    squared_tolerance_scale: Float[Array, " levels"]
    loss_roundoff: Float[Array, " levels"]

    @property
    def losses(self) -> Float[Array, " levels"]:
        """The loss of each level."""
        return self.gram[:, -1, -1]


class BlockObjective(NamedTuple):
    """A sum of the levels' losses, to minimize between the bounds `lower` and `upper`."""

    build_models: Callable[[Float[Array, "levels m"]], LevelModels]
    layout: LevelLayout
    lower: Float[Array, " p"]
    upper: Float[Array, " p"]
    inexactness: Inexactness | None = None


class BlockIterate(NamedTuple):
    """The counterpart of `Iterate`, whose members have the same meanings."""

    params: Float[Array, " p"]
    models: LevelModels
    gram: Float[Array, "1 1"]
    """Only the loss."""
    column_norms: Float[Array, " p"]
    is_free: Array
    reducible_norm: Array
    residual_roundoff: Array
    tolerance_scale: Array
    loss_roundoffs: Float[Array, " levels"]
    inverse_norms: Float[Array, " p"]
    """An estimate of the norm of each row of the inverse of the scaled Gram matrix."""
    step: Float[Array, " p"]

    @property
    def loss(self) -> Array:
        """The value that is minimized."""
        return self.gram[-1, -1]

    @property
    def inverse_norm_estimate(self) -> Array:
        """The largest of `inverse_norms`."""
        return self.inverse_norms.max()

    def is_converged(self, tolerance: float) -> Array:
        """Return whether this is a minimum, to within `tolerance` and roundoff."""
        return self.reducible_norm <= tolerance * self.tolerance_scale + self.residual_roundoff


class BlockState(NamedTuple):
    """The counterpart of `LMState`."""

    point: BlockIterate
    scale: Float[Array, " p"]
    local_damping: Float[Array, " levels"]
    shared_damping: Array
    holds_shared: Array
    min_reducible_norm: Array
    stalled_count: Array
    step_count: Array

    def get_final_params(self, lower: Array, upper: Array) -> Array:
        """Return the parameters plus the last Gauss-Newton step, clipped to the bounds."""
        point = self.point
        # Away from the minimum that step is no improvement.
        step = jnp.where(point.is_converged(1e-4), point.step, 0)
        return jnp.clip(point.params + step, lower, upper)


def solve_blocks(
    layout: LevelLayout,
    gram: Float[Array, "levels m m"],
    diagonal: Float[Array, "levels m"],
    rhs: Float[Array, "levels m r"],
) -> Float[Array, "levels m r"]:
    """Solve the system whose matrix and right sides are the sums of the levels' own.

    `diagonal` is added to the matrix. Its shared entries count once, and not for each level.
    """
    shared = layout.shared
    local = layout.local
    shared_count = layout.shared_count
    blocks = gram[:, local, local] + diagonal[:, local, None] * jnp.eye(layout.local_count)[None]
    coupling = gram[:, local, shared]
    eliminated = solve_systems(blocks, jnp.concatenate([coupling, rhs[:, local]], axis=2))
    reduced = jnp.concatenate([gram[:, shared, shared], rhs[:, shared]], axis=2)
    reduced = (reduced - (coupling[..., None] * eliminated[:, :, None]).sum(axis=1)).sum(axis=0)
    complement = reduced[:, :shared_count] + jnp.diag(diagonal[0, shared])
    shared_solution = solve_systems(complement[None], reduced[None, :, shared_count:])
    correction = (eliminated[:, :, :shared_count, None] * shared_solution[:, None]).sum(axis=2)
    shared_solution = jnp.broadcast_to(shared_solution, (len(gram), *shared_solution.shape[1:]))
    return jnp.concatenate([shared_solution, eliminated[..., shared_count:] - correction], axis=1)


def solve_systems(
    matrices: Float[Array, "count k k"], rhs: Float[Array, "count k r"]
) -> Float[Array, "count k r"]:
    """Solve a batch of positive definite systems, which may have a size of 0."""
    if matrices.shape[-1] <= 1:
        return rhs / matrices if matrices.size else rhs
    return jax.vmap(solve_positive_definite)(matrices, rhs)


@make_initial_state.register(BlockObjective)
def _make_block_state(objective: BlockObjective, start: Array, settings: LMSettings) -> BlockState:
    layout = objective.layout
    shapes = jax.eval_shape(
        lambda: _measure_point(
            objective, start, objective.build_models(layout.expand_vector(start))
        )
    )
    point = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    damping = jnp.asarray(settings.damping, start.dtype)
    return BlockState(
        point=point._replace(params=jnp.asarray(start)),
        scale=jnp.zeros_like(start),
        local_damping=jnp.full(layout.level_count, damping),
        shared_damping=damping,
        holds_shared=jnp.bool_(False),
        min_reducible_norm=jnp.asarray(jnp.inf, start.dtype),
        stalled_count=jnp.int32(0),
        step_count=jnp.int32(0),
    )


@minimize_objective.register(BlockObjective)
def _minimize_blocks(objective: BlockObjective, start: Array, settings: LMSettings) -> BlockState:
    def should_continue(state: BlockState) -> Array:
        is_active = ~state.point.is_converged(settings.tolerance) & jnp.isfinite(state.point.loss)
        is_active &= state.step_count <= jnp.minimum(settings.max_steps, _MAX_STEPS)
        return (state.step_count == 0) | (is_active & (state.stalled_count < _MAX_STALLED_STEPS))

    return lax.while_loop(
        should_continue,
        lambda state: _run_iteration(objective, state, settings.use_qr),
        _make_block_state(objective, start, settings),
    )


def _run_iteration(objective: BlockObjective, state: BlockState, is_fallback: bool) -> BlockState:
    """Try one step. The first only evaluates the start, so that the objective is compiled once."""
    layout = objective.layout
    old = state.point
    is_first = state.step_count == 0
    is_shared = np.arange(len(layout.is_shared))[None] < layout.shared_count
    is_free = layout.expand_vector(old.is_free)
    holds_shared = state.holds_shared | ~is_free[0, layout.shared].any()
    damping = jnp.where(is_shared, state.shared_damping, state.local_damping[:, None])
    scale = layout.expand_vector(jnp.where(state.scale > 0, state.scale, 1))
    is_moving = is_free & ~(is_shared & holds_shared)
    step = _solve_scaled(layout, old.models.gram, scale, is_moving, damping)[..., 0] / scale
    old_table = layout.expand_vector(old.params)
    lower, upper = map(layout.expand_vector, (objective.lower, objective.upper))
    table = jnp.where(is_first | ~is_moving, old_table, jnp.clip(old_table + step, lower, upper))
    models = objective.build_models(table)

    is_finite = jnp.isfinite(models.gram).all(axis=(1, 2))
    rises = jnp.where(is_finite, models.losses - old.models.losses, jnp.inf)
    roundoff = old.loss_roundoffs
    is_accepted = jnp.where(holds_shared, rises <= roundoff, rises.sum() <= roundoff.sum())
    is_accepted |= is_first
    # A step that holds the shared parameters for a moment shows nothing about the optimum.
    is_full_step = ~is_first & ~state.holds_shared
    stall_roundoff = old.residual_roundoff
    if (inexactness := objective.inexactness) is not None:
        trial = _measure_point(objective, layout.flatten_table(table), models)
        is_accepted |= is_full_step & is_contracting(
            old, trial, state.min_reducible_norm, inexactness
        )
        min_damping = jnp.where(holds_shared, state.local_damping.min(), state.shared_damping)
        stall_roundoff = accept_stall(old, trial, min_damping, inexactness).residual_roundoff
    table, models = jax.tree.map(
        lambda new, previous: jnp.where(
            is_accepted.reshape(-1, *[1] * (new.ndim - 1)), new, previous
        ),
        (table, models),
        (old_table, old.models),
    )
    point = _measure_point(objective, layout.flatten_table(table), models)

    # Near the minimum, roundoff dominates changes in the loss, but not the gradient.
    is_lower = point.loss < old.loss - roundoff.sum()
    is_better = is_first | is_lower | (point.reducible_norm < old.reducible_norm)
    is_progress = is_first | is_lower | (point.reducible_norm < 0.9 * state.min_reducible_norm)

    if inexactness is not None:
        is_stalled = is_full_step & ~is_better
        point = point._replace(
            residual_roundoff=jnp.where(is_stalled, stall_roundoff, point.residual_roundoff)
        )

    def update_damping(value: Array, decreases: Array) -> Array:
        if is_fallback:
            return jnp.where(decreases, jnp.maximum(value / 4, _MIN_DAMPING), value * 8)
        return jnp.where(decreases, value / 10, jnp.maximum(value * 10, 1e-3))

    is_local_better = is_accepted & (is_better | (rises < -roundoff))
    return BlockState(
        point=point,
        scale=jnp.maximum(state.scale, point.column_norms),
        local_damping=jnp.where(
            holds_shared | is_better,
            update_damping(state.local_damping, is_local_better),
            state.local_damping,
        ),
        shared_damping=jnp.where(
            holds_shared, state.shared_damping, update_damping(state.shared_damping, is_better)
        ),
        holds_shared=~holds_shared & ~is_better,
        min_reducible_norm=jnp.where(is_progress, point.reducible_norm, state.min_reducible_norm),
        stalled_count=jnp.where(is_progress, 0, state.stalled_count + 1),
        step_count=state.step_count + 1,
    )


def _solve_scaled(
    layout: LevelLayout,
    gram: Float[Array, "levels m+1 m+1"],
    scale: Float[Array, "levels m"],
    is_free: Array,
    damping: Array | float,
    probe: Float[np.ndarray, "levels m"] | None = None,
) -> Float[Array, "levels m r"]:
    """Return the damped step in units of `scale`, and then the solution for any `probe`."""
    factor = jnp.where(is_free, 1 / scale, 0)
    rhs = [-gram[:, :-1, -1] * factor, *([] if probe is None else [probe * is_free])]
    scaled = gram[:, :-1, :-1] * factor[:, :, None] * factor[:, None]
    return solve_blocks(layout, scaled, jnp.where(is_free, damping, 1), jnp.stack(rhs, axis=-1))


def _measure_point(objective: BlockObjective, params: Array, models: LevelModels) -> BlockIterate:
    """Measure the Gauss-Newton step at `params`, as `evaluate_iterate` does."""
    layout = objective.layout
    squares = jnp.diagonal(models.gram, axis1=1, axis2=2)[:, :-1]
    column_norms = jnp.sqrt(layout.sum_table(squares))
    gradient = layout.sum_table(models.gram[:, :-1, -1])
    is_at_lower = (params <= objective.lower) & (gradient >= 0)
    is_at_upper = (params >= objective.upper) & (gradient <= 0)
    is_free = ~(is_at_lower | is_at_upper)
    magnitudes = (jnp.sqrt(squares) * jnp.abs(layout.expand_vector(params))).sum(axis=-1)
    roundoffs = 2 * EPS * (jnp.sqrt(models.squared_data_norm) + magnitudes)
    scale = jnp.where(column_norms > 0, column_norms, 1)
    # No dependence between real columns is orthogonal to the probe, bar coincidence.
    probe = np.cos(np.arange(1, len(layout.is_shared) + 1) ** 2)[None]
    probe[:, layout.shared] /= layout.level_count
    solutions = _solve_scaled(
        layout,
        models.gram,
        layout.expand_vector(scale),
        layout.expand_vector(is_free),
        _MIN_DAMPING,
        probe,
    )
    step = layout.flatten_table(solutions[..., 0]) / scale
    loss = jnp.where(jnp.isfinite(models.gram).all(), models.losses.sum(), jnp.nan)
    return BlockIterate(
        params=params,
        models=models,
        gram=loss.reshape(1, 1),
        column_norms=column_norms,
        is_free=is_free,
        reducible_norm=jnp.sqrt(jnp.abs((step * gradient).sum())),
        residual_roundoff=jnp.linalg.norm(roundoffs),
        tolerance_scale=jnp.sqrt(models.squared_tolerance_scale.sum()),
        loss_roundoffs=4 * roundoffs * jnp.sqrt(jnp.abs(models.losses)) + models.loss_roundoff,
        inverse_norms=jnp.abs(layout.flatten_table(solutions[..., 1])),
        step=step,
    )
