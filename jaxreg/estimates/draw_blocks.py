"""Passing the data of a `BayesianModel` to JAX, for one data set or for blocks of draws."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.run import map_batched

# An upper estimate of the memory that a draw needs for each value of the data.
_BYTES_PER_VALUE = 800
_BLOCK_BYTES = 2**27
_MAX_BLOCK_SIZE = 256


def copy_first_dataset[Tree](tree: Tree) -> Tree:
    """Copy one data set's arrays to JAX, which cannot take one array at two precisions."""
    return jax.tree.map(lambda leaf: jnp.asarray(np.array(leaf[0])), tree)


def map_draws(
    function: Callable[..., Array], likelihood: Hashable, data: Any, *draws: Any
) -> np.ndarray:
    """Apply ``function(likelihood, data, *draw)`` to every data set's `draws`."""
    dataset_count, draw_count = draws[0].shape[:2]
    memory_bytes = _BYTES_PER_VALUE * count_values(data)
    # An element is a block of draws, so that they share one copy of their data set.
    block_size = 2 ** int(np.log2(np.clip(_BLOCK_BYTES // memory_bytes, 1, _MAX_BLOCK_SIZE)))
    block_count = -(-draw_count // block_size)
    rows = np.minimum(np.arange(block_count * block_size), draw_count - 1)
    blocks = jax.tree.map(
        lambda leaf: leaf[:, rows].reshape(-1, block_size, *leaf.shape[2:]), draws
    )
    datasets = np.repeat(np.arange(dataset_count), block_count)
    batch = ElementBatch(data, blocks, ElementCost(block_size * memory_bytes), datasets)
    outputs = np.asarray(map_batched(_DrawBlockKernel(function, likelihood), batch))
    return outputs.reshape(dataset_count, len(rows), -1)[:, :draw_count]


@dataclass(frozen=True)
class _DrawBlockKernel:
    function: Callable[..., Array]
    likelihood: Hashable

    def __call__(self, data: Any, draws: Any) -> Array:
        return jax.vmap(partial(self.function, self.likelihood, data))(*draws)


def count_values(stacks: Any) -> int:
    """Return the number of values that one data set has in `stacks`."""
    return sum(leaf[0].size for leaf in jax.tree.leaves(stacks))
