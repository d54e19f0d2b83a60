"""The joint search for a robust family's parameters and scale."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.families.robust import RobustFamily
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.levenberg import LMSettings, LMState, make_initial_state, minimize_objective
from jaxreg.numerics.median import compute_weighted_median
from jaxreg.solvers.iterative.problem import CONVERGENCE_TOLERANCE, SearchResult
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem

_MAX_SCALE_STEPS = 80


def find_collapsed_params(state: LMState, fraction: float) -> Array:
    """Flag the free parameters whose Jacobian column fell below `fraction` of its largest norm."""
    return state.point.is_free & (state.point.column_norms < fraction * state.scale)


def compute_typical_residual(replicate: ResampledProblem, params: Array) -> Array:
    """Return the median absolute residual, or the mean if that is 0."""
    counts = replicate.counts
    magnitudes = jnp.abs(replicate.compute_residuals(params))
    median = compute_weighted_median(magnitudes, counts)
    return jnp.where(median > 0, median, counts @ magnitudes / counts.sum())


def compute_residual_floor(replicate: ResampledProblem, params: Array) -> Array:
    """Return the size of a residual that is only rounding error."""
    predictor = jnp.abs(replicate.compute_predictor(params)) * replicate.problem.sqrt_weights
    total = 64 * EPS * replicate.counts @ replicate.mask_unused(predictor)
    return jnp.maximum(total / replicate.counts.sum(), 1e-100)


class _ScaleSearch(NamedTuple):
    state: LMState
    scale: Array
    scale_change: Array
    """What `RobustFamily.update_scale` adds to `scale`, given the residuals of `state`."""
    next_scale: Array
    next_start: Array
    lower: Array
    upper: Array
    is_settled: Array
    step_count: Array


def search_with_scale(
    replicate: ResampledProblem,
    family: RobustFamily,
    start: Array,
    settings: LMSettings,
    is_cold: bool,
) -> SearchResult:
    """Find the fixed point of `family.update_scale`, by the secant method within a bracket."""
    problem = replicate.problem
    counts = replicate.counts
    start_floor = compute_residual_floor(replicate, start)
    if is_cold:
        first_scale = 1.5 * jnp.maximum(compute_typical_residual(replicate, start), start_floor)
    else:
        first_scale = (
            counts @ jnp.abs(replicate.compute_residuals(start)) / counts.sum() + start_floor
        )
    first_scale = jnp.where(problem.scale > 0, problem.scale, first_scale)

    def take_step(old: _ScaleSearch) -> _ScaleSearch:
        scale = old.next_scale
        has_history = old.step_count > 0
        objective = replicate.clip_outliers(old.next_start, scale).build_objective(scale)
        state = minimize_objective(objective, old.next_start, settings)
        params = state.get_final_params(problem.lower, problem.upper)
        change = family.update_scale(replicate.compute_residuals(params), counts, scale) - scale
        lower = jnp.where(change > 0, scale, old.lower)
        upper = jnp.where(change > 0, old.upper, scale)
        floor = jnp.maximum(compute_residual_floor(replicate, params), 1e-30 * first_scale)

        secant = scale - change * (scale - old.scale) / (change - old.scale_change)
        secant = jnp.clip(secant, scale / 1000, scale * 1000)
        expanded = scale * jnp.clip((1 + change / scale) ** 2.0**old.step_count, 1e-3, 1e3)
        is_bracketed = (lower > 0) & jnp.isfinite(upper)
        forces_bisection = is_bracketed & (old.step_count % 5 == 4)
        uses_secant = has_history & (lower < secant) & (secant < upper) & ~forces_bisection
        fallback = jnp.where(is_bracketed, jnp.sqrt(lower * upper), expanded)
        next_scale = jnp.maximum(jnp.where(uses_secant, secant, fallback), floor / 2)
        # Near the solution, the optimal parameters are linear in the scale.
        ratio = jnp.where(has_history, (next_scale - scale) / (scale - old.scale), 0)
        params_change = params - old.state.get_final_params(problem.lower, problem.upper)
        next_start = params + jnp.clip(ratio, -1, 1) * params_change

        error = jnp.minimum(jnp.abs(change), upper - lower)
        is_settled = error <= 10 * settings.tolerance * scale + floor
        return _ScaleSearch(
            state=state,
            scale=scale,
            # A scale that is only rounding error is reported as 0.
            scale_change=jnp.where(is_settled & (scale + change <= 4 * floor), -scale, change),
            next_scale=next_scale,
            next_start=jnp.clip(next_start, problem.lower, problem.upper),
            lower=lower,
            upper=upper,
            is_settled=is_settled,
            step_count=old.step_count + 1,
        )

    def is_unfinished(search: _ScaleSearch) -> Array:
        is_valid = search.state.point.is_converged(CONVERGENCE_TOLERANCE)
        is_valid &= ~find_collapsed_params(search.state, 1e-4).any()
        is_active = ~search.is_settled & is_valid & (search.step_count < _MAX_SCALE_STEPS)
        return (search.step_count == 0) | is_active

    zero = jnp.zeros(())
    initial = _ScaleSearch(
        state=make_initial_state(replicate.build_objective(first_scale), start, settings),
        scale=zero,
        scale_change=zero,
        next_scale=first_scale,
        next_start=start,
        lower=zero,
        upper=zero + jnp.inf,
        is_settled=jnp.bool_(False),
        step_count=jnp.int32(0),
    )
    final = lax.while_loop(is_unfinished, take_step, initial)
    point = final.state.point
    point = point._replace(
        reducible_norm=jnp.where(final.is_settled, point.reducible_norm, jnp.inf)
    )
    return SearchResult(final.state._replace(point=point), final.scale + final.scale_change, None)
