"""A primal-dual interior-point search, for a linear predictor that has an upper bound.

Each row has a slack, which is its predictor's distance below the bound. The loss is evaluated at
the slacks, so the start may be infeasible. A row of infinite loss at the bound needs no barrier.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.numerics.gram import compute_weighted_gram
from jaxreg.numerics.levenberg import LMSettings, LMState, evaluate_iterate
from jaxreg.numerics.small_systems import solve_positive_definite
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem

_INITIAL_BARRIER = 0.1
# An active constraint ends about this far inside the bound.
_MIN_BARRIER = 1e-10
_MAX_STEPS = 200


class _InteriorState(NamedTuple):
    params: Array
    slack: Array
    multipliers: Array
    barrier: Array
    step: Array
    is_done: Array
    step_count: Array


def search_by_interior_point(
    replicate: ResampledProblem, start: Array, settings: LMSettings
) -> LMState:
    """Minimise a convex loss subject to ``predictor <= family.max_predictor`` in every used row."""
    problem = replicate.problem
    family = replicate.family
    counts = replicate.counts
    columns = problem.x
    is_used = counts > 0
    is_constrained = is_used & (problem.y >= family.mean_bounds[1] * (1 - 1e-15))
    barrier_weights = jnp.where(is_constrained, counts * problem.sqrt_weights**2, 0)
    # A profile holds one parameter, by equal bounds.
    is_free = problem.lower < problem.upper
    penalty = jnp.zeros((len(start), len(start)))
    if problem.ridge is not None:
        penalty = problem.ridge.T @ problem.ridge
    tolerance = settings.tolerance * jnp.sqrt(counts.sum())

    def compute_slack(params: Array) -> Array:
        return jnp.where(is_used, family.max_predictor - params @ columns, 1)

    def compute_scores(slack: Array) -> Array:
        rows = replicate.build_rows(family.max_predictor - slack, problem.scale)
        return replicate.mask_unused(counts * family.compute_loss_terms(rows).score)

    def take_step(old: _InteriorState) -> _InteriorState:
        # The family's weight may be Fisher's information, which is infinite at the bound.
        scores, loss_curvature = jax.jvp(compute_scores, (old.slack,), (jnp.ones_like(old.slack),))
        infeasibility = old.slack - compute_slack(old.params)
        barrier_force = old.barrier * barrier_weights / old.slack
        curvature = loss_curvature + old.multipliers / old.slack
        gradient = barrier_force - scores
        rhs = -columns @ (gradient + curvature * infeasibility) - penalty @ old.params
        hessian = compute_weighted_gram(columns, curvature) + penalty
        hessian = jnp.where(is_free[:, None] & is_free[None], hessian, 0)
        hessian += jnp.diag(jnp.where(is_free, 1e-14 * jnp.diagonal(hessian) + 1e-300, 1))
        rhs = jnp.where(is_free, rhs, 0)
        step = solve_positive_definite(hessian, rhs[:, None])[:, 0]
        slack_step = replicate.mask_unused(-infeasibility - step @ columns)
        multiplier_step = barrier_force - old.multipliers * (1 + slack_step / old.slack)

        # The loss flattens as a slack grows, so Newton's step is also limited in that direction.
        max_decrease = jnp.where(is_constrained, 0.99, 0.9) * old.slack
        primal = _limit_step(
            jnp.abs(slack_step), jnp.where(slack_step < 0, max_decrease, 2 + old.slack)
        )
        dual = _limit_step(-multiplier_step, 0.99 * old.multipliers)
        is_full = (primal == 1) & (dual == 1)
        is_done = (old.barrier <= _MIN_BARRIER) | ~is_constrained.any()
        is_done &= (primal == 1) & (jnp.abs(infeasibility).max() < 1e-10)
        is_done &= jnp.abs(step @ rhs) <= tolerance**2
        reduction = jnp.where(is_full, 0.03, jnp.where(primal > 0.3, 0.5, 1))
        return _InteriorState(
            params=old.params + primal * step,
            slack=old.slack + primal * slack_step,
            multipliers=old.multipliers + dual * multiplier_step,
            barrier=jnp.maximum(old.barrier * reduction, _MIN_BARRIER),
            step=step,
            is_done=is_done,
            step_count=jnp.where(jnp.isfinite(step).all(), old.step_count + 1, _MAX_STEPS),
        )

    slack = jnp.maximum(compute_slack(start), _INITIAL_BARRIER)
    initial = _InteriorState(
        params=start,
        slack=slack,
        multipliers=_INITIAL_BARRIER * barrier_weights / slack,
        barrier=jnp.float64(_INITIAL_BARRIER),
        step=jnp.zeros_like(start),
        is_done=jnp.bool_(False),
        step_count=jnp.int32(0),
    )
    final = lax.while_loop(
        lambda state: ~state.is_done & (state.step_count < _MAX_STEPS), take_step, initial
    )
    point = evaluate_iterate(replicate.build_objective(problem.scale), final.params, False)
    # A step that is still long after convergence is the direction of a separation.
    is_long = jnp.abs(replicate.mask_unused(final.step @ columns)).max() > 0.1
    point = point._replace(
        reducible_norm=jnp.where(final.is_done, 0, jnp.inf), step=jnp.where(is_long, final.step, 0)
    )
    return LMState(point, point.column_norms, jnp.zeros(()), final.step_count)


def _limit_step(change: Array, max_change: Array) -> Array:
    """Return the largest fraction, up to 1, of `change` that exceeds `max_change` in no row."""
    return jnp.where(change > max_change, max_change / change, 1).min()
