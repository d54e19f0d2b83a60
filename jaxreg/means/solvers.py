"""A traced function that has a solver's loop, or a derivative in only one mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Float

from jaxreg.data.pickling import choose_picklable
from jaxreg.means.jaxprs import compute_fingerprint
from jaxreg.means.jets import JetAxes, JetFunction
from jaxreg.means.solver_jaxprs import iterate_primitive_names, rewrite_solvers
from jaxreg.means.traced import CHANGED_MESSAGE, trace_function


class SolverFunction(JetFunction):
    """Makes ``f(x, *arguments)`` differentiable in both modes, and sorts x for it if asked."""

    def __init__(
        self,
        original: Callable[..., Any],
        f: Callable[..., Any],
        shape: tuple[int, ...],
        fingerprint: bytes,
        sorts_points: bool,
        jaxpr: Any = None,
    ) -> None:
        """`f` is the snapshot of `original`. Its `jaxpr`, for x of `shape`, has `fingerprint`."""
        self._original = original
        self._f = f
        self._shape = shape
        self._fingerprint = fingerprint
        self._sorts_points = sorts_points
        self._jaxprs = {} if jaxpr is None else {shape: rewrite_solvers(jaxpr)}
        # A kernel traces the curve several times, and a solver is slow to trace.
        self._jitted = jax.jit(self._compute_jet, static_argnums=0)

    def __reduce__(self) -> tuple[Any, ...]:
        f = choose_picklable(self._original, self._f)
        return SolverFunction, (f, f, self._shape, self._fingerprint, self._sorts_points)

    def compute_jet(self, axes: JetAxes, x: Array, arguments: tuple[Array, ...]) -> Array:
        return self._jitted(axes, x, arguments)

    def _get_jaxpr(self, shape: tuple[int, ...], argument_count: int) -> Any:
        if shape not in self._jaxprs:
            jaxpr = trace_function(self._f, self._shape, argument_count)
            if compute_fingerprint(jaxpr, str(jaxpr)) != self._fingerprint:
                raise ValueError(CHANGED_MESSAGE)
            if shape != self._shape:
                jaxpr = trace_function(self._f, shape, argument_count)
            self._jaxprs[shape] = rewrite_solvers(jaxpr)
        return self._jaxprs[shape]

    def _compute_jet(self, axes: JetAxes, x: Array, arguments: tuple[Array, ...]) -> Array:
        if not self._sorts_points:
            return self._compute_unsorted_jet(axes, x, arguments)
        order = jnp.argsort(x[0])
        return self._compute_unsorted_jet(axes, x[:, order], arguments)[..., jnp.argsort(order)]

    def _compute_unsorted_jet(self, axes: JetAxes, x: Array, arguments: tuple[Array, ...]) -> Array:
        count = len(arguments)
        d, n = x.shape
        jaxpr = self._get_jaxpr((n,) if d == 1 else (n, d), count)
        moves_x = any(axis >= count for level in axes for axis in level)

        def evaluate_curve(values: list[Array]) -> Array:
            points = x + jnp.stack(values[count:])[:, None] if moves_x else x
            (outputs,) = jaxpr_as_fun(jaxpr)(points[0] if d == 1 else points.T, *values[:count])
            return jnp.broadcast_to(outputs, (n,))

        is_reverse = "custom_vjp_call" in iterate_primitive_names(jaxpr)
        function = evaluate_curve
        for level in axes:
            function = partial(_differentiate_along, function, level, is_reverse)
        return function([*arguments, *jnp.zeros(d)])


def _differentiate_along(
    function: Callable[[list[Array]], Array],
    level: tuple[int, ...],
    is_reverse: bool,
    values: list[Array],
) -> Array:
    def evaluate_at(point: Array) -> Array:
        moved = dict(zip(level, point, strict=True))
        return function([moved.get(axis, value) for axis, value in enumerate(values)])

    point = jnp.array([values[axis] for axis in level], float)
    if is_reverse:
        outputs = evaluate_at(point)
        derivatives = jnp.moveaxis(jax.jacrev(evaluate_at)(point), -1, 0)
    else:
        outputs, derivatives = compute_forward_jacobian(evaluate_at, point, repairs=True)
    return jnp.concatenate([outputs[None], derivatives])


def compute_forward_jacobian(
    function: Callable[[Array], Array], point: Float[Array, " k"], repairs: bool
) -> tuple[Array, Array]:
    """Return `function` at `point`, and its derivatives on a first axis, all from one call.

    If `repairs`, non-finite derivatives of finite values are replaced by finite differences.
    """

    def differentiate_at(center: Array) -> tuple[Array, Array]:
        return jax.vmap(lambda tangent: jax.jvp(function, (center,), (tangent,)), 0, (None, 0))(
            jnp.eye(len(point))
        )

    if not repairs:
        return differentiate_at(point)
    differentiate_jitted = jax.jit(differentiate_at)
    count = len(point)
    steps = jnp.where(point == 0, 1e-12, 1e-7 * point)
    indices = jnp.arange(count, dtype=jnp.int32)

    def run_iteration(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Evaluate `point` if `index` is -1, and otherwise a step along that axis."""
        index, values, derivatives = state
        is_stepped = indices == index
        step = jnp.where(is_stepped, steps, 0)
        new_values, new_derivatives = differentiate_jitted(point + step)
        is_repaired = jnp.expand_dims(is_stepped, range(1, derivatives.ndim))
        is_repaired &= ~jnp.isfinite(derivatives)
        differences = (new_values - values) / jnp.where(index < 0, 1, step.sum())
        repaired = jnp.where(is_repaired, differences[None], derivatives)
        values = jnp.where(index < 0, new_values, values)
        derivatives = jnp.where(index < 0, new_derivatives, repaired)
        is_invalid = jnp.isfinite(values)[None] & ~jnp.isfinite(derivatives)
        needs_repair = is_invalid.any(axis=tuple(range(1, derivatives.ndim))) & (indices > index)
        return jnp.min(indices, where=needs_repair, initial=count), values, derivatives

    # One loop serves the point and its steps, so that a solver is compiled only once.
    shapes = differentiate_jitted.eval_shape(point)
    values, derivatives = (jnp.zeros(shape.shape, shape.dtype) for shape in shapes)
    initial = jnp.int32(-1), values, derivatives
    return lax.while_loop(lambda state: state[0] < count, run_iteration, initial)[1:]
