"""The search for one limit of a profile interval, as a loop on the device.

The *excess* at a value of the held parameter is the root of the loss's rise over the required rise,
less 1. It is nearly linear, so its zero is bracketed by doubling and found by regula falsi.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.solvers.iterative.individual import IndividualKernel, SearchInputs

# The first trial is a quarter of the Wald half-width from the optimum.
_FIRST_DOUBLING = -2
_MIN_FLAT_DOUBLINGS = 10
_MAX_DOUBLINGS = 400
_MAX_STEPS = 1000
_TOLERANCE = 1e-10
# Beyond this excess, as where the model is undefined, a secant is no guide.
_MAX_SECANT_EXCESS = 10.0


class ProfileInputs(NamedTuple):
    """One limit to find. The search in `inputs` starts at the optimum."""

    inputs: SearchInputs
    is_held: Any
    step: Any
    """The signed half-width of the Wald interval."""
    loss_rise: Any


class _Point(NamedTuple):
    value: Array
    excess: Array


class _ProfileState(NamedTuple):
    trial: Array
    """The next value to evaluate, or at the end the limit."""
    start: Array
    """The last optimum inside the interval, which keeps each search in the same basin."""
    min_loss: Array
    inner: _Point
    outer: _Point
    """Its excess is NaN until the limit is bracketed."""
    was_inside: Array
    step_count: Array
    is_done: Array


@dataclass(frozen=True)
class ProfileSolver:
    """A `Solver` whose every step is one search, with the parameter held at the trial value."""

    fallback: IndividualKernel

    def initialize(self, operand: None, task: ProfileInputs) -> _ProfileState:
        start = jnp.asarray(task.inputs.problem.start)
        optimum = _get_held_entry(start, task)
        inner = _Point(optimum, jnp.float64(-1))
        outer = _Point(optimum, jnp.float64(jnp.nan))
        return _ProfileState(
            optimum,
            start,
            jnp.float64(0),
            inner,
            outer,
            jnp.bool_(True),
            jnp.int32(0),
            jnp.bool_(False),
        )

    def advance(self, operand: None, task: ProfileInputs, state: _ProfileState) -> _ProfileState:
        start = jnp.where(task.is_held, state.trial, state.start)
        result = self.fallback(None, task.inputs.pin_params(start, task.is_held))
        min_loss = jnp.where(state.step_count == 0, result.loss, state.min_loss)
        rise = jnp.nan_to_num(result.loss - min_loss, nan=1e300, posinf=1e300)
        point = _Point(state.trial, jnp.sqrt(jnp.maximum(rise, 0)) / jnp.sqrt(task.loss_rise) - 1)
        is_inside = point.excess < 0

        # The Illinois rule: an end that is kept twice in a row has its excess halved.
        factor = jnp.where(is_inside == state.was_inside, 0.5, 1)
        inner = _select_point(
            is_inside, point, state.inner._replace(excess=state.inner.excess * factor)
        )
        outer = _select_point(
            is_inside, state.outer._replace(excess=state.outer.excess * factor), point
        )
        is_bracketed = ~jnp.isnan(outer.excess)
        bracketed_trial, is_converged = _narrow_bracket(inner, outer, point)
        expanded_trial, is_unbounded = _expand_bracket(task, state, point)
        return _ProfileState(
            trial=jnp.where(is_bracketed, bracketed_trial, expanded_trial),
            start=jnp.where(is_inside, result.params, state.start),
            min_loss=min_loss,
            inner=inner,
            outer=outer,
            was_inside=is_inside,
            step_count=state.step_count + 1,
            is_done=jnp.where(is_bracketed, is_converged, is_unbounded)
            | (state.step_count >= _MAX_STEPS),
        )

    def is_done(self, state: _ProfileState) -> Array:
        return state.is_done

    def finalize(self, operand: None, task: ProfileInputs, state: _ProfileState) -> Array:
        return state.trial


def _get_held_entry(values: Array, task: ProfileInputs) -> Array:
    return jnp.where(task.is_held, values, 0).sum()


def _select_point(condition: Array, first: _Point, second: _Point) -> _Point:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _narrow_bracket(inner: _Point, outer: _Point, last: _Point) -> tuple[Array, Array]:
    """Return the next trial between `inner` and `outer`, and whether it is the limit."""
    width = outer.value - inner.value
    fraction = jnp.where(
        outer.excess < _MAX_SECANT_EXCESS, inner.excess / (inner.excess - outer.excess), 0.5
    )
    is_root = jnp.abs(last.excess) < _TOLERANCE
    trial = jnp.where(is_root, last.value, inner.value + fraction * width)
    return trial, is_root | (trial == inner.value) | (trial == outer.value)


def _expand_bracket(task: ProfileInputs, state: _ProfileState, last: _Point) -> tuple[Array, Array]:
    """Return the next trial beyond `last`; or the bound and true, if no limit precedes it."""
    problem = task.inputs.problem
    lower, upper, optimum = (
        _get_held_entry(values, task) for values in (problem.lower, problem.upper, problem.start)
    )
    bound = jnp.where(task.step > 0, upper, lower)
    doubling_count = state.step_count + _FIRST_DOUBLING
    # Once the profile is flat, it will never reach the limit.
    is_flat = (doubling_count > _MIN_FLAT_DOUBLINGS + 1) & (
        jnp.abs(last.excess - state.inner.excess) < 1e-7
    )
    is_unbounded = (last.value == bound) | is_flat | (doubling_count >= _MAX_DOUBLINGS)
    trial = jnp.clip(optimum + task.step * 2.0 ** doubling_count.astype(float), lower, upper)
    return jnp.where(is_unbounded, bound, trial), is_unbounded
