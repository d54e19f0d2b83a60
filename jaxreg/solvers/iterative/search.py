"""Choosing the search that a replicate's family requires."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.families.base import DeviceRows, Family, LikelihoodFamily
from jaxreg.families.quantile import Quantile
from jaxreg.families.robust import RobustFamily
from jaxreg.numerics.levenberg import LMSettings, LMState, make_initial_state, minimize_objective
from jaxreg.solvers.iterative.interior_point import search_by_interior_point
from jaxreg.solvers.iterative.linear_programs import search_by_linear_programs
from jaxreg.solvers.iterative.problem import CONVERGENCE_TOLERANCE, SearchResult
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem
from jaxreg.solvers.iterative.robust_scale import search_with_scale

_MAX_NUISANCE_STEPS = 100


def search_optimum(
    replicate: ResampledProblem,
    start: Array,
    settings: LMSettings,
    holds_nuisance: bool,
    is_cold: bool,
) -> SearchResult:
    """Minimise the loss of `replicate` from `start`, which is near the optimum unless `is_cold`.

    With `holds_nuisance`, the scale and the nuisance parameters keep the problem's values.
    """
    family = replicate.family
    problem = replicate.problem
    if isinstance(family, Quantile):
        state = search_by_linear_programs(replicate, family.q, start, settings, is_cold)
        return SearchResult(state, problem.scale, None)
    if isinstance(family, RobustFamily):
        if not holds_nuisance:
            return search_with_scale(replicate, family, start, settings, is_cold)
        replicate = replicate.clip_outliers(start, 1e3 * problem.scale)
    if family.nuisance_affects_fit and not holds_nuisance:
        return _alternate_with_nuisance(replicate, start, settings, is_cold)
    return finish_search(replicate, _minimize_loss(replicate, start, settings), holds_nuisance)


def is_single_loop(family: Family, holds_nuisance: bool) -> bool:
    """Return whether `search_optimum` is one `minimize_objective`, followed by `finish_search`."""
    is_nested = family.nuisance_affects_fit and not holds_nuisance
    return not (
        isinstance(family, Quantile | RobustFamily) or is_nested or family.max_predictor < math.inf
    )


def finish_search(
    replicate: ResampledProblem, state: LMState, holds_nuisance: bool
) -> SearchResult:
    """Estimate, at the final `state`, any nuisance parameters that do not affect the fit."""
    problem = replicate.problem
    if holds_nuisance or not replicate.family.nuisance_names:
        return SearchResult(state, problem.scale, problem.nuisance)
    return SearchResult(state, problem.scale, _update_nuisance(replicate, state))


def _minimize_loss(replicate: ResampledProblem, start: Array, settings: LMSettings) -> LMState:
    if replicate.mean_function.is_linear and replicate.family.max_predictor < math.inf:
        return search_by_interior_point(replicate, start, settings)
    return minimize_objective(replicate.build_objective(replicate.problem.scale), start, settings)


def _build_final_rows(replicate: ResampledProblem, state: LMState) -> DeviceRows:
    problem = replicate.problem
    params = state.get_final_params(problem.lower, problem.upper)
    return replicate.build_rows(replicate.compute_predictor(params), problem.scale)


def _update_nuisance(replicate: ResampledProblem, state: LMState) -> Array:
    assert replicate.problem.fitted_df is not None
    df = replicate.counts.sum() - replicate.problem.fitted_df
    return replicate.family.update_nuisance(
        _build_final_rows(replicate, state), replicate.counts, df
    )


class _Alternation(NamedTuple):
    state: LMState
    params: Array
    nuisance: Array
    is_settled: Array
    step_count: Array


def _alternate_with_nuisance(
    replicate: ResampledProblem, start: Array, settings: LMSettings, is_cold: bool
) -> SearchResult:
    """Update the parameters and the nuisance parameters in turn.

    A dispersion is orthogonal to the mean, so each round gains about two digits.
    """
    problem = replicate.problem
    family = replicate.family
    tolerance = jnp.maximum(settings.tolerance * (1e-3 if is_cold else 10), 1e-10)

    def run_round(previous: _Alternation) -> _Alternation:
        current = replicate.with_nuisance(previous.nuisance)
        state = _minimize_loss(current, previous.params, settings)
        nuisance = _update_nuisance(current, state)
        is_settled = (jnp.abs(nuisance - previous.nuisance) <= tolerance * nuisance + 1e-14).all()
        params = state.get_final_params(problem.lower, problem.upper)
        return _Alternation(state, params, nuisance, is_settled, previous.step_count + 1)

    def is_unfinished(current: _Alternation) -> Array:
        is_active = ~current.is_settled & current.state.point.is_converged(CONVERGENCE_TOLERANCE)
        return (current.step_count == 0) | (is_active & (current.step_count < _MAX_NUISANCE_STEPS))

    blank = make_initial_state(replicate.build_objective(problem.scale), start, settings)
    initial = _Alternation(
        blank, start, jnp.asarray(problem.nuisance), jnp.bool_(False), jnp.int32(0)
    )
    final = lax.while_loop(is_unfinished, run_round, initial)
    point = final.state.point
    point = point._replace(
        reducible_norm=jnp.where(final.is_settled, point.reducible_norm, jnp.inf)
    )
    if is_cold and isinstance(family, LikelihoodFamily):
        # Restarts compare losses, and only the whole likelihood is comparable across dispersions.
        rows = _build_final_rows(replicate.with_nuisance(final.nuisance), final.state)
        saturated = replicate.counts @ replicate.mask_unused(
            family.compute_saturated_log_prob(rows)
        )
        point = point._replace(gram=point.gram.at[-1, -1].add(-2 * saturated))
    return SearchResult(final.state._replace(point=point), problem.scale, final.nuisance)
