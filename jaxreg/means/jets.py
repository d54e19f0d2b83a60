"""Derivatives of any order and mode, for a curve that can only supply its own *jets*.

A jet is a value stacked with its derivatives along some axes. An axis is the index of an argument
after x; or, counting on from those, of a column of x, all of whose points move together.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

type JetAxes = tuple[tuple[int, ...], ...]
"""The axes of each level of differentiation, from the first to the last."""


class JetFunction(ABC):
    """A function ``f(x, *numbers)``, which JAX differentiates through `compute_jet`."""

    @abstractmethod
    def compute_jet(
        self, axes: JetAxes, x: Float[Array, "d n"], arguments: tuple[Array, ...]
    ) -> Array:
        """Return an array of the shape `get_jet_shape`."""

    def __call__(self, x: Array, *arguments: Any) -> Float[Array, " n"]:
        return self.evaluate_jet((), jnp.atleast_2d(jnp.asarray(x, float).T), arguments)

    def evaluate_jet(self, axes: JetAxes, x: Float[Array, "d n"], arguments: Sequence[Any]) -> Any:
        """Return `compute_jet`, as a differentiable function of `x` and `arguments`."""
        numbers = tuple(jnp.asarray(argument, float) for argument in arguments)
        return _evaluate_jet(self, axes, jnp.asarray(x), numbers)


def get_jet_shape(axes: JetAxes, point_count: int) -> tuple[int, ...]:
    """Return a shape with one dimension for each level, the last level first. Index 0 is none."""
    return (*(1 + len(level) for level in reversed(axes)), point_count)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _evaluate_jet(
    source: JetFunction, axes: JetAxes, x: Array, arguments: tuple[Array, ...]
) -> Any:
    return source.compute_jet(axes, x, arguments)


def _differentiate_jet(
    source: JetFunction, axes: JetAxes, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    x_tangent, argument_tangents = tangents
    columns = [] if isinstance(x_tangent, SymbolicZero) else list(x_tangent)
    active = {
        axis: tangent
        for axis, tangent in enumerate([*argument_tangents, *columns])
        if not isinstance(tangent, SymbolicZero)
    }
    value, *derivatives = _evaluate_jet(source, (*axes, tuple(active)), *primals)
    terms = (
        derivative * jnp.broadcast_to(tangent, value.shape)
        for derivative, tangent in zip(derivatives, active.values(), strict=True)
    )
    return value, sum(terms, jnp.zeros_like(value))


_evaluate_jet.defjvp(_differentiate_jet, symbolic_zeros=True)
