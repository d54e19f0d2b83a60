"""Rewriting the jaxpr of an ODE solve, so that it suits a batch of searches.

`jax.experimental.ode.odeint` and diffrax's default adjoint define only reverse-mode derivatives,
by which a Jacobian costs one solve for each point. Their loops can be differentiated forward, once
the custom rule is removed. A solve that fails is made to return NaN, and not to raise or hang.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params, primitives

MAX_ODEINT_STEPS = 100_000
"""Between two points. `odeint` has no limit by default, and a trial step may make an ODE stiff."""
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
# The state of `odeint`'s loop.
_STEP_COUNT, _Y, _SLOPE, _TIME, _STEP_SIZE, _LAST_TIME, _COEFFICIENTS = range(7)


class _Scope(Enum):
    USER = auto()
    ODEINT = auto()
    DIFFRAX = auto()
    ERROR_CHECK = auto()


_SCOPES_BY_JIT_NAME = {
    "_odeint_wrapper": _Scope.ODEINT,
    "diffeqsolve": _Scope.DIFFRAX,
    "branched_error_if_impl": _Scope.ERROR_CHECK,
}


def iterate_primitive_names(jaxpr: Any) -> Iterator[str]:
    """Yield the name of each operation that differentiation meets, outside any custom rule."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if equation.primitive.name not in _CUSTOM_RULES:
            for nested in jaxprs_in_params(equation.params):
                yield from iterate_primitive_names(nested)


def rewrite_solvers(jaxpr: Any, scope: _Scope = _Scope.USER) -> Any:
    """Return `jaxpr` with each solve forward-differentiable, and NaN where it fails."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    rewritten = inner.replace(eqns=[_rewrite_equation(item, scope) for item in inner.eqns])
    return rewritten if inner is jaxpr else jaxpr.replace(jaxpr=rewritten)


def _rewrite_equation(equation: Any, scope: _Scope) -> Any:
    name = equation.primitive.name
    if scope is _Scope.ERROR_CHECK and name == "unvmap_any":
        return _replace_by_call(equation, lambda flags: [jnp.any(flags)])
    if scope is _Scope.ERROR_CHECK and name == "custom_jvp_call":
        start = equation.params["num_consts"]
        stop = start + len(equation.outvars)
        return _replace_by_call(
            equation, lambda *inputs: _mask_failure(inputs[start:stop], inputs[stop])
        )
    is_solver = scope in (_Scope.ODEINT, _Scope.DIFFRAX)
    if name == "custom_jvp_call" or (name == "custom_vjp_call" and not is_solver):
        return equation
    if name == "jit":
        scope = _SCOPES_BY_JIT_NAME.get(equation.params["name"], scope)
    params = {key: _rewrite_param(value, scope) for key, value in equation.params.items()}
    if name == "custom_vjp_call":
        params = {"call_jaxpr": params["call_jaxpr"]}
        return equation.replace(primitive=primitives.closed_call_p, params=params)
    equation = equation.replace(params=params)
    if scope is _Scope.ODEINT and name == "while" and _is_odeint_loop(equation):
        return _replace_by_call(equation, partial(_run_odeint_loop, params))
    return equation


def _rewrite_param(value: Any, scope: _Scope) -> Any:
    if type(value) is tuple:
        return tuple(_rewrite_param(item, scope) for item in value)
    return rewrite_solvers(value, scope) if hasattr(value, "eqns") else value


def _replace_by_call(equation: Any, function: Callable[..., Sequence[Array]]) -> Any:
    shapes = (
        jax.ShapeDtypeStruct(item.aval.shape, item.aval.dtype, weak_type=item.aval.weak_type)
        for item in equation.invars
    )
    with jax.enable_x64(True):
        params = {"call_jaxpr": jax.make_jaxpr(function)(*shapes)}
    return equation.replace(primitive=primitives.closed_call_p, params=params)


def _mask_failure(values: Sequence[Array], has_failed: Array) -> list[Array]:
    return [
        jnp.where(has_failed, jnp.nan, value) if jnp.issubdtype(value.dtype, jnp.inexact) else value
        for value in values
    ]


def _is_odeint_loop(equation: Any) -> bool:
    """Return whether `equation` is the solver's loop, and not one in the user's derivative."""
    ranks = [item.aval.ndim for item in equation.outvars]
    return equation.params["cond_nconsts"] == 1 and ranks == [0, 1, 1, 0, 0, 0, 2]


def _run_odeint_loop(params: dict[str, Any], target: Array, *inputs: Array) -> list[Array]:
    """Advance to the time `target`, with step sizes that are constants to differentiation.

    Near the limit of stability the controller is chaotic, so its own derivative is unbounded.
    """
    constants = inputs[: params["body_nconsts"]]

    def hold_step_size(state: Sequence[Array]) -> list[Array]:
        held = list(state)
        held[_STEP_SIZE] = lax.stop_gradient(held[_STEP_SIZE])
        return held

    def is_unfinished(state: list[Array]) -> Array:
        (is_active,) = jaxpr_as_fun(params["cond_jaxpr"])(target, *state)
        return is_active & (state[_STEP_COUNT] < MAX_ODEINT_STEPS)

    def take_step(state: list[Array]) -> list[Array]:
        return hold_step_size(jaxpr_as_fun(params["body_jaxpr"])(*constants, *state))

    state = lax.while_loop(is_unfinished, take_step, hold_step_size(inputs[len(constants) :]))
    time = state[_TIME]
    # `odeint` would extrapolate silently: backward for unsorted times, or after its last step.
    has_failed = ~((state[_LAST_TIME] <= target) & (target <= time))
    # Before the first step, its interpolation would divide 0 by 0.
    is_initial = state[_LAST_TIME] == time
    gap = lax.stop_gradient(1e-15 * jnp.abs(time) + 1e-100)
    state[_LAST_TIME] = jnp.where(is_initial, time - gap, state[_LAST_TIME])
    constant = jnp.zeros_like(state[_COEFFICIENTS]).at[-1].set(state[_Y])
    state[_COEFFICIENTS] = jnp.where(is_initial, constant, state[_COEFFICIENTS])
    return _mask_failure(state, has_failed)
