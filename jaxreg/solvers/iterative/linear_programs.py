"""Quantile regression as a sequence of linear programs."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.families.gaussian import Gaussian
from jaxreg.numerics.check_loss import compute_check_loss, minimize_check_loss
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.gram import compute_gram, compute_weighted_gram
from jaxreg.numerics.levenberg import LMSettings, LMState, evaluate_iterate
from jaxreg.solvers.iterative.problem import CONVERGENCE_TOLERANCE
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem
from jaxreg.solvers.iterative.robust_scale import compute_residual_floor, compute_typical_residual

_MAX_PROGRAMS = 300


class _ProgramState(NamedTuple):
    params: Array
    column_scales: Array
    """The largest mean absolute value that each column of the Jacobian has had."""
    trust_radius: Array
    is_done: Array
    step_count: Array


def search_by_linear_programs(
    replicate: ResampledProblem, q: float, start: Array, settings: LMSettings, is_cold: bool
) -> LMState:
    """Minimise the linearised check loss at quantile `q`, within a box-shaped trust region."""
    problem = replicate.problem
    counts = replicate.counts
    p = len(start)
    is_linear = replicate.mean_function.is_linear
    row_count = counts.sum()

    def take_step(old: _ProgramState) -> _ProgramState:
        floor = compute_residual_floor(replicate, old.params)
        typical = compute_typical_residual(replicate, old.params) if is_cold else problem.scale
        typical = jnp.maximum(typical, floor)
        clipped = replicate.clip_outliers(old.params, typical)
        residuals = clipped.compute_residuals(old.params)
        tolerance = (settings.tolerance / 100 * typical + floor / 1000) * row_count
        column_scales = old.column_scales
        radius = old.trust_radius
        trust_region = None
        if is_linear:
            columns = problem.x * problem.sqrt_weights[None]
            step, duality_gap = minimize_check_loss(
                columns,
                residuals,
                counts,
                q,
                typical,
                tolerance,
                partial(compute_weighted_gram, columns),
            )
        else:
            jacobian = replicate.compute_jacobian(old.params)[1]
            columns = replicate.mask_unused(jacobian * problem.sqrt_weights[None])
            column_scales = jnp.maximum(column_scales, jnp.abs(columns) @ counts / row_count)
            units = jnp.where(column_scales > 0, column_scales, 1)
            radius = jnp.where(old.step_count == 0, 10 * typical, radius)
            # The distances to two bounds sum to a constant between them, and to more outside.
            lower = jnp.maximum((problem.lower - old.params) * units, -radius)
            upper = jnp.minimum((problem.upper - old.params) * units, radius)
            bound_columns = 2 * row_count * jnp.eye(p)
            augmented = jnp.hstack([columns / units[:, None], bound_columns, bound_columns])
            step, duality_gap = minimize_check_loss(
                augmented,
                jnp.concatenate([residuals, 2 * row_count * lower, 2 * row_count * upper]),
                jnp.append(counts, jnp.ones(2 * p)),
                jnp.append(jnp.full(len(counts), q), jnp.full(2 * p, 0.5)),
                typical,
                tolerance,
                lambda weights: compute_gram(augmented * jnp.sqrt(weights)[None]),
            )
            trust_region = units, jnp.abs(step).max()
            step = step / units
        is_solved = duality_gap <= (CONVERGENCE_TOLERANCE * typical + floor) * row_count
        trial = jnp.clip(old.params + step, problem.lower, problem.upper)
        if is_linear and not is_cold:
            return _ProgramState(
                trial, column_scales, radius, is_solved, old.step_count + _MAX_PROGRAMS
            )

        def compute_decrease(new_residuals: Array) -> Array:
            # Summed row by row, and without the residual itself where its sign is unchanged.
            keeps_sign = (new_residuals < 0) == (residuals < 0)
            linear_decrease = (residuals - new_residuals) * jnp.where(new_residuals < 0, q - 1, q)
            decrease = compute_check_loss(residuals, q) - compute_check_loss(new_residuals, q)
            return counts @ jnp.where(keeps_sign, linear_decrease, decrease)

        loss_roundoff = 4 * tolerance + 4 * EPS * counts @ jnp.abs(residuals)
        predicted = compute_decrease(residuals - step @ columns)
        actual = compute_decrease(clipped.compute_residuals(trial))
        if trust_region is not None:
            units, step_length = trust_region
            for bound in (problem.lower, problem.upper):
                trial = jnp.where(jnp.abs(trial - bound) * units < 1e-8 * typical, bound, trial)
            grown = jnp.where(
                actual > 0.75 * predicted, jnp.maximum(radius, 3 * step_length), radius
            )
            radius = jnp.where(actual > 0.25 * predicted, grown, step_length / 4)
        return _ProgramState(
            params=jnp.where(actual > -loss_roundoff, trial, old.params),
            column_scales=column_scales,
            trust_radius=radius,
            is_done=is_solved & (predicted <= loss_roundoff),
            step_count=jnp.where(jnp.isfinite(predicted), old.step_count + 1, _MAX_PROGRAMS),
        )

    max_steps = jnp.minimum(settings.max_steps // (1 if settings.use_qr else 4), _MAX_PROGRAMS)
    initial = _ProgramState(start, jnp.zeros(p), jnp.zeros(()), jnp.bool_(False), jnp.int32(0))
    final = lax.while_loop(
        lambda state: ~state.is_done & (state.step_count < max_steps), take_step, initial
    )

    # The least-squares Jacobian shows whether the parameters are determined, or diverged.
    squares = replicate._replace(family=Gaussian()).build_objective(jnp.ones(()))
    point = evaluate_iterate(squares, final.params, settings.use_qr)
    loss = counts @ compute_check_loss(replicate.compute_residuals(final.params), q)
    point = point._replace(
        gram=point.gram.at[-1, -1].set(loss),
        is_free=(final.params > problem.lower) & (final.params < problem.upper),
        reducible_norm=jnp.where(final.is_done, 0, jnp.inf),
        tolerance_scale=loss / jnp.sqrt(row_count),
        step=jax.tree.map(jnp.zeros_like, point.step),
    )
    column_norms = final.column_scales * jnp.sqrt(row_count)
    return LMState(point, column_norms, jnp.zeros(()), final.step_count)
