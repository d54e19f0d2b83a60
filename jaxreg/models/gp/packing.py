"""A pytree of small arrays as one float64 vector.

The engine gathers and scatters each array of a solver separately, and each of those operations
adds to the compile time.
"""

import math
from itertools import accumulate
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import Float, PyTree


class Packing(NamedTuple):
    """The structure of one element, with the shape and dtype of each leaf. It is hashable."""

    treedef: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def from_stacks(cls, stacks: PyTree) -> Self:
        """Return the packing of one element of `stacks`."""
        leaves, treedef = jax.tree.flatten(stacks)
        shapes = tuple(leaf.shape[1:] for leaf in leaves)
        return cls(treedef, shapes, tuple(leaf.dtype for leaf in leaves))

    @property
    def size(self) -> int:
        """The length of a packed vector."""
        return sum(map(math.prod, self.shapes))

    def pack_stacks(self, stacks: PyTree) -> Float[np.ndarray, "batch size"]:
        """Return a vector for each element of `stacks`, in which a length of 1 is shared."""
        leaves = jax.tree.leaves(stacks)
        vectors = np.empty((max(map(len, leaves)), self.size))
        for leaf, columns in zip(leaves, self._make_slices(), strict=True):
            vectors[:, columns] = leaf.reshape(len(leaf), -1)
        return vectors

    def pack_element(self, element: PyTree) -> Float[Array, " size"]:
        """Return the vector of one traced `element`."""
        return jnp.concatenate(list(map(jnp.ravel, jax.tree.leaves(element))), dtype=float)

    def unpack_vectors(self, vectors: np.ndarray | Array) -> PyTree:
        """Return the pytree in the last axis of `vectors`, with its other axes in each leaf."""
        return self.treedef.unflatten(
            vectors[..., columns].reshape(vectors.shape[:-1] + shape).astype(dtype)
            for columns, shape, dtype in zip(
                self._make_slices(), self.shapes, self.dtypes, strict=True
            )
        )

    def _make_slices(self) -> list[slice]:
        stops = list(accumulate(map(math.prod, self.shapes)))
        return list(map(slice, [0, *stops], stops))
