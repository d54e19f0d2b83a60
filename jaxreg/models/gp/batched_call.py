"""A function of one data set, wrapped as a hashable kernel that the engine maps over a batch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from jaxtyping import PyTree

from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import CompileMode, ElementBatch, ElementCost
from jaxreg.engine.groups import map_as_batch
from jaxreg.engine.resident import ResidentStacks
from jaxreg.engine.run import map_batched
from jaxreg.models.gp.layout import CovarianceFunction

# Thresholds on one element's working memory: below the first a call is mostly overhead, and from
# the second an element uses several cores.
_SMALL_ELEMENT_BYTES = 2**20
_MULTICORE_ELEMENT_BYTES = 2**22
_VECTOR_GROUP_SIZE = 8
_VECTOR_GROUPS_PER_CALL = 16
_SMALL_ELEMENTS_PER_CALL = 32
_MAX_CALL_BYTES = 2**25


@dataclass(frozen=True)
class BatchedCall:
    """``function(covariance, theta, operand, *inputs, *static_args)``, mapped over a batch.

    An element is ``(theta, *inputs)``. Equal instances share compiled code.
    """

    function: Callable[..., PyTree]
    covariance: CovarianceFunction
    static_args: tuple[Hashable, ...] = ()
    is_vectorized: bool = False
    """Whether `function` handles the batch axis itself."""
    group_size: int | None = None
    """For a `function` that calls no LAPACK, how many elements a CPU runs under `jax.vmap`."""

    def __call__(self, operand: PyTree, element: tuple[PyTree, ...]) -> PyTree:
        def call_function(*args: PyTree) -> PyTree:
            return self.function(self.covariance, *args, *self.static_args)

        theta, *inputs = element
        function = map_as_batch(call_function) if self.is_vectorized else call_function
        return function(theta, operand, *inputs)

    def estimate_cost(self, element_bytes: int) -> ElementCost:
        """Return how to run elements that each need `element_bytes` of memory."""
        if self.is_vectorized:
            return ElementCost(
                element_bytes, _VECTOR_GROUP_SIZE, _VECTOR_GROUPS_PER_CALL, "small arrays"
            )
        if self.group_size is not None:
            group_count = _MAX_CALL_BYTES // (self.group_size * element_bytes)
            group_count = min(max(group_count, 1), _VECTOR_GROUPS_PER_CALL)
            return ElementCost(element_bytes, self.group_size, group_count, "small arrays")
        if element_bytes < _SMALL_ELEMENT_BYTES:
            return ElementCost(element_bytes, 1, _SMALL_ELEMENTS_PER_CALL, "small arrays")
        mode: CompileMode = "one core" if element_bytes < _MULTICORE_ELEMENT_BYTES else "all cores"
        return ElementCost(element_bytes, mode=mode)

    def run_batch(
        self,
        operand: ResidentStacks,
        datasets: np.ndarray,
        elements: tuple[np.ndarray, ...] | Callable[[np.ndarray], tuple[np.ndarray, ...]],
        element_bytes: int,
    ) -> PyTree:
        """Return the result in NumPy for each of `elements`, with its entry of `datasets`."""
        cost = self.estimate_cost(element_bytes)
        batch = ElementBatch(operand, elements, cost, datasets, count=len(datasets))
        return fetch_arrays(map_batched(self, batch))
