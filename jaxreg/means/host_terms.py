"""A composite of which only the terms that JAX cannot trace run on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.means.composite import CompositeFunction, MaskedFunction
from jaxreg.means.host import CALL_BY_HANDLE

type HostInputs = tuple[Float[np.ndarray, "d n"], Float[np.ndarray, " q"]]
"""The x and the other arguments of one call of a host function."""


def get_composite(f: CompositeFunction | MaskedFunction) -> CompositeFunction:
    """Return the composite that `f` evaluates."""
    return f.composite if isinstance(f, MaskedFunction) else f


@dataclass(frozen=True, eq=False)
class HostTerms:
    """Takes the arguments of `f`, and then a handle for each of its terms at `indices`."""

    f: CompositeFunction | MaskedFunction
    indices: tuple[int, ...]

    def __call__(self, x: Array, *arguments: Array) -> Any:
        count = len(arguments) - len(self.indices)
        functions = [partial(_call_term, handle) for handle in arguments[count:]]
        return self._replace_functions(functions)(x, *arguments[:count])

    def list_host_inputs(
        self, x: Float[np.ndarray, "d n"], arguments: np.ndarray
    ) -> list[HostInputs]:
        """Return what each term at `indices` gets when `f` is called with these."""
        composite = get_composite(self.f)
        count = len(composite.argument_names)
        with jax.enable_x64(True), np.errstate(all="ignore"):
            values = composite.bind_arguments(list(arguments[:count]), {})
            terms = (replace(composite.terms[index], f=_collect_inputs) for index in self.indices)
            return [term.evaluate(cast("Array", x), values) for term in terms]

    def list_host_bounds(self, bounds: Float[np.ndarray, "2 q"]) -> list[np.ndarray]:
        """Return the bounds of those terms' arguments, given the `bounds` of the composite's."""
        composite = get_composite(self.f)
        pairs = dict(zip(composite.argument_names, bounds.T, strict=False))
        terms = (composite.terms[index] for index in self.indices)
        return [
            np.reshape(
                [pairs.get(term.prefix + name, (-np.inf, np.inf)) for name in term.local_names],
                (-1, 2),
            ).T
            for term in terms
        ]

    def _replace_functions(self, functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        terms = list(get_composite(self.f).terms)
        for index, function in zip(self.indices, functions, strict=True):
            terms[index] = replace(terms[index], f=function)
        composite = replace(get_composite(self.f), terms=tuple(terms))
        if isinstance(self.f, MaskedFunction):
            return replace(self.f, composite=composite)
        return composite


def _call_term(handle: Array, x: Array, *arguments: Any) -> Array:
    return CALL_BY_HANDLE(x, *arguments, jax.lax.stop_gradient(handle))


def _collect_inputs(x: np.ndarray, *arguments: Any) -> HostInputs:
    return x, np.array(arguments, float)
