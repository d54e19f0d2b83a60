"""Arrays whose first axis runs over data sets.

Inside jaxreg a single fit is a stack of one. A first axis of length 1 in a longer stack
means that all the data sets share that array.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.numerics.stack_axes import StackAxes, Stacking

type PyTree = Any
"""Nested containers of arrays, as `jax.tree` traverses them. No static type describes these."""
type _Operand = np.ndarray | jax.Array | np.number | float

# With fewer, one Python call for each array costs more than sorting the rows once.
_MIN_BINCOUNT_ROWS = 1000
_MIN_INTERLEAVED_DATASETS = 128


def select_datasets[Tree](
    tree: Tree, datasets: slice | Sequence[int | np.integer] | np.ndarray
) -> Tree:
    """Index the first axis of every array of `tree` by `datasets`, except where it is shared."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[datasets], tree)


def get_dataset[Tree](tree: Tree, index: int | np.integer | np.ndarray | jax.Array) -> Tree:
    """Return the arrays of the data set at `index`, whether or not they are shared."""
    return jax.tree.map(lambda leaf: leaf[index % len(leaf)], tree)


def get_namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` is traced, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def apply_matrices(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply `vectors` ``(datasets, ..., k)`` by their data set's matrix ``(j, k)``."""
    if len(matrices) == 1:
        # One large product is many times faster than a small one for each data set.
        product = vectors.reshape(-1, vectors.shape[-1]) @ matrices[0].T
        return product.reshape(*vectors.shape[:-1], matrices.shape[1])
    product = vectors.reshape(len(vectors), -1, vectors.shape[-1]) @ matrices.mT
    return product.reshape(len(matrices), *vectors.shape[1:-1], matrices.shape[1])


def prefers_interleaving(shape: tuple[int, ...]) -> bool:
    """Return whether NumPy's inner loops should run over the data sets of a stack of `shape`."""
    return shape[0] > max(shape[-1], _MIN_INTERLEAVED_DATASETS)


def interleave_datasets[Tree](tree: Tree) -> Tree:
    """Copy each stack of `tree` that `prefers_interleaving` to Fortran order."""
    return jax.tree.map(
        lambda leaf: np.asfortranarray(leaf) if prefers_interleaving(leaf.shape) else leaf, tree
    )


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return ``left @ right``, which keeps the layout of `interleave_datasets`."""
    if any(
        stack.strides[0] == stack.itemsize and prefers_interleaving(stack.shape)
        for stack in (left, right)
    ):
        return np.einsum("...ij,...jk->...ik", left, right, order="F")
    return left @ right


def sum_squares(values: np.ndarray) -> np.ndarray:
    """Sum the squares along the last axis without allocating a temporary array."""
    return np.einsum("...i,...i->...", values, values)


def compute_norm(values: np.ndarray) -> np.ndarray:
    """Return Euclidean norms along the last axis."""
    return np.sqrt(sum_squares(values))


def compute_diagonal_roots(matrices: np.ndarray) -> np.ndarray:
    """Return the square roots of the diagonals of covariance or Gram `matrices`."""
    # A variance of 0, as for a category with constant y, has rounding error of either sign.
    return np.sqrt(np.abs(np.einsum("...ii->...i", matrices)))


def compute_binary_scale(values: np.ndarray) -> np.ndarray:
    """Return a power of 2 near the largest magnitude along the last axis, which divides exactly."""
    return np.ldexp(1.0, np.frexp(np.abs(values).max(axis=-1))[1])


def divide(numerator: _Operand, denominator: _Operand) -> np.ndarray:
    """Divide with no warning, where infinity or NaN is correct for a `denominator` of 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.divide(numerator, denominator)


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Average along the last axis, and keep that axis. Entries of weight 0 may be NaN."""
    if weights is None:
        return np.einsum("...i->...", values)[..., None] / values.shape[-1]
    total_weight = weights.sum(axis=-1, keepdims=True)
    total = apply_weights(values, weights).sum(axis=-1, keepdims=True)
    return total / np.where(total_weight > 0, total_weight, 1)


def apply_weights(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Multiply `values` by `weights`, so that a weight of 0 gives 0 even for a NaN value."""
    if weights is None:
        return values
    return values * weights if weights.all() else np.where(weights > 0, values, 0) * weights


def sum_by_group(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Sum the last axis within `groups`, numbered from 0 with no gaps. None is one group a row."""
    if groups is None:
        return values.astype(float, copy=False)
    if len(groups) >= _MIN_BINCOUNT_ROWS and values.size:
        sums = [np.bincount(groups, row) for row in values.reshape(-1, len(groups))]
        return np.reshape(sums, (*values.shape[:-1], -1))
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    return np.add.reduceat(np.take(values, order, axis=-1), starts, axis=-1, dtype=float)


def batch_groups_by_size(groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each group size, yield the indices of those groups and a table of their row indices."""
    sizes = np.bincount(groups)
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(groups.astype(np.min_scalar_type(len(sizes))), kind="stable")
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        group_indices = np.flatnonzero(sizes == size)
        yield group_indices, order[starts[group_indices, None] + np.arange(size)]


def make_slices(length: int, item_cost: int, budget: int = 2**22) -> list[slice]:
    """Split ``range(length)`` into slices of about ``budget / item_cost`` items."""
    step = max(1, budget // max(item_cost, 1))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def make_even_slices(length: int, max_size: int) -> list[slice]:
    """Split ``range(length)`` into the fewest slices of at most `max_size`, of about one size."""
    slice_count = -(-length // max(max_size, 1))
    return make_slices(length, 1, -(-length // slice_count))


def to_public_array(stack: np.ndarray, stacked: Stacking) -> Any:
    """Return a read-only view of `stack`. Unless `stacked`, drop the first axis.

    The result is a Python scalar where no axis remains.
    """
    view = stack.view()
    view.flags.writeable = False
    if isinstance(stacked, StackAxes):
        return stacked.expand_stack(view)
    if stacked:
        return view
    return view[0] if view.ndim > 1 else view[0].item()


def compress_rows[Tree](tree: Tree, is_kept: np.ndarray) -> Tree:
    """Keep the entries of each array's last axis at which `is_kept` is true."""
    if is_kept.all():
        return tree
    return jax.tree.map(lambda leaf: np.compress(is_kept, leaf, axis=-1), tree)


def copy_dataset[Tree](tree: Tree, index: int) -> Tree:
    """Copy data set `index` from each stacked array, as a stack of one. Other leaves are kept."""
    return jax.tree.map(
        lambda leaf: leaf[[index % len(leaf)], ...] if np.ndim(leaf) else leaf, tree
    )


def concatenate_stacks(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Join stacks along their last axis, although one may be shared by all data sets."""
    dataset_count = max(len(left), len(right))
    stacks = [np.broadcast_to(stack, (dataset_count, *stack.shape[1:])) for stack in (left, right)]
    return np.concatenate(stacks, axis=-1)


def build_block_diagonal(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return `count` block diagonal matrices, with blocks from the stacks `first` and `second`."""
    row_count, column_count = first.shape[1:]
    result = np.zeros((count, row_count + second.shape[1], column_count + second.shape[2]))
    result[:, :row_count, :column_count] = first
    result[:, row_count:, column_count:] = second
    return result


def propagate_errors(gradients: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the sd of each linear function ``(datasets, k, p)`` of a vector of this covariance."""
    variances = np.einsum("...j,...j->...", gradients @ covariance, gradients)
    return np.sqrt(np.maximum(variances, 0))
