"""The parameters of a global fit, as a vector and as a table with a row for each level."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True)
class LevelLayout:
    """The vector has the curve's parameters in order, with each *local* one once for every level.

    A row of a table has the shared parameters first, and then that level's local ones.
    """

    is_shared: tuple[bool, ...]
    level_count: int

    @property
    def shared_count(self) -> int:
        """The number of shared parameters."""
        return sum(self.is_shared)

    @property
    def local_count(self) -> int:
        """The number of parameters that each level has for itself."""
        return len(self.is_shared) - self.shared_count

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.shared_count + self.level_count * self.local_count

    @property
    def shared(self) -> slice:
        """The shared columns of a table."""
        return slice(0, self.shared_count)

    @property
    def local(self) -> slice:
        """The local columns of a table."""
        return slice(self.shared_count, len(self.is_shared))

    @property
    def order(self) -> Int[np.ndarray, " m"]:
        """For each column of a table, its index among the curve's parameters."""
        return np.argsort(np.logical_not(self.is_shared), kind="stable")

    @cached_property
    def indices(self) -> Int[np.ndarray, "levels m"]:
        """The index in the vector of each entry of a table."""
        return self.expand_vector(np.arange(self.size))

    def expand_vector(self, vector: Float[Any, "... p"]) -> Float[Any, "... levels m"]:
        """Return the table of `vector`, in NumPy or JAX."""
        xp = vector.__array_namespace__()
        stops = np.cumsum(np.where(self.is_shared, 1, self.level_count)).tolist()
        starts = [0, *stops]
        shape = (*vector.shape[:-1], self.level_count)
        columns = [xp.broadcast_to(vector[..., starts[j] : stops[j]], shape) for j in self.order]
        return xp.stack(columns, axis=-1)

    def join_parts(
        self, shared: Float[Any, "... s"], local: Float[Any, "... levels k"]
    ) -> Float[Any, "... p"]:
        """Return the vector that has these `shared` and `local` entries."""
        parts = [shared[..., j : j + 1] for j in range(self.shared_count)]
        parts += [local[..., j] for j in range(self.local_count)]
        return local.__array_namespace__().concat(
            [parts[column] for column in np.argsort(self.order)], axis=-1
        )

    def flatten_table(self, table: Float[Any, "... levels m"]) -> Float[Any, "... p"]:
        """Invert `expand_vector`."""
        return self.join_parts(table[..., 0, self.shared], table[..., self.local])

    def sum_table(self, table: Float[Any, "... levels m"]) -> Float[Any, "... p"]:
        """Return the vector whose shared entries are sums over the levels, as a gradient's are."""
        return self.join_parts(table[..., self.shared].sum(axis=-2), table[..., self.local])

    def scatter_columns(
        self, columns: Float[np.ndarray, "... m n"], codes: Int[np.ndarray, " n"]
    ) -> Float[np.ndarray, "... p n"]:
        """Return the full matrix of `columns`, in which each point has only its level's entries."""
        dense = np.zeros((*columns.shape[:-2], self.size, len(codes)))
        dense[..., self.indices[codes].T, np.arange(len(codes))] = columns
        return dense
