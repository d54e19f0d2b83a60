"""Weighted Gram matrices, arranged so that `vmap` turns a batch into one matrix product.

``Σᵢ wᵢ zᵢ zᵢᵀ`` is the vector of weights times the table of row-wise products ``zᵢⱼ zᵢₖ``.
That table does not depend on the weights, so a whole chunk of replicates shares it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Num

from jaxreg.numerics.row_sums import MAX_FUSED_VECTORS, sum_vectors
from jaxreg.numerics.stacks import multiply_matrices
from jaxreg.tuning import GPU_TUNING, Tuning, get_tuning

# The table is made for a block of rows at a time, to stay in cache and to bound memory.
_MIN_BLOCK_ROWS = 256
# Past this many columns the table costs more to make than its symmetry saves.
_MAX_TABLE_COLUMNS = 128
# By default a GPU multiplies float32 as TF32, which has three digits.
_matmul = partial(jnp.matmul, precision="highest")


def get_packed_indices(size: int) -> np.ndarray:
    """Return the index of each entry of a symmetric matrix in its upper triangle, row by row."""
    first_indices, second_indices = np.triu_indices(size)
    packed_indices = np.empty((size, size), np.int32)
    packed_indices[first_indices, second_indices] = np.arange(len(first_indices))
    packed_indices[second_indices, first_indices] = np.arange(len(first_indices))
    return packed_indices


def unpack_symmetric(packed: Float[Array, "pairs ..."]) -> Float[Array, "k k ..."]:
    """Expand upper triangles, stored row by row, into symmetric matrices."""
    return packed[get_packed_indices(math.isqrt(2 * len(packed)))]


def compute_product_table(columns: Float[Array, "k n"]) -> Float[Array, "pairs n"]:
    """Return each row's products of all pairs of `columns`, packed."""
    first_indices, second_indices = np.triu_indices(len(columns))
    return columns[first_indices] * columns[second_indices]


def _plan_row_blocks(n: int, width: int, tuning: Tuning | None = None) -> tuple[int, int]:
    tuning = tuning or get_tuning()
    max_rows = min(max(tuning.table_values // width, _MIN_BLOCK_ROWS), tuning.max_block_rows)
    block_count = math.ceil(n / max_rows)
    return block_count, math.ceil(n / block_count)


def count_table_bytes(k: int, n: int) -> int:
    """Bound the bytes of `compute_weighted_gram`'s table, which all weights of a design share."""
    pair_count = k * (k + 1) // 2
    return 8 * pair_count * _plan_row_blocks(n, pair_count, GPU_TUNING)[1] if uses_table(k) else 0


def _sum_over_blocks(
    multiply: Callable[[Array, Array], Array], columns: Array, weights: Array, width: int
) -> Array:
    """Add up a product of columns and weights, which stay in their narrow type until needed.

    Products have the columns' precision, and their total is float64.
    """
    n = len(weights)
    block_count, size = _plan_row_blocks(n, width)
    if block_count == 1:
        return multiply(columns, weights.astype(columns.dtype)).astype(float)

    def multiply_block(index: Array | int) -> Array:
        # The last block is shifted back to fit, and masks the rows that it overlaps.
        start = jnp.minimum(index * size, n - size)
        block = lax.dynamic_slice_in_dim(columns, start, size, 1)
        if block_count * size > n:
            block = jnp.where((start + jnp.arange(size) >= index * size)[None, :], block, 0)
        return multiply(block, lax.dynamic_slice_in_dim(weights, start, size).astype(columns.dtype))

    zero = jnp.zeros(jax.eval_shape(multiply_block, 0).shape)
    return lax.fori_loop(0, block_count, lambda index, total: total + multiply_block(index), zero)


def compute_weighted_sums(
    columns: Float[Array, "k n"], weights: Num[Array, " n"]
) -> Float[Array, " k"]:
    """Return ``columns @ weights``."""
    return _sum_over_blocks(_matmul, columns, weights, len(columns))


def compute_weighted_gram(
    columns: Float[Array, "k n"], weights: Num[Array, " n"]
) -> Float[Array, "k k"]:
    """Return ``columns @ diag(weights) @ columns.T``."""
    if not uses_table(len(columns)):
        return _compute_gram_directly(columns, weights)
    return unpack_symmetric(compute_packed_gram(columns, weights))


@jax.custom_batching.custom_vmap
def compute_packed_gram(
    columns: Float[Array, "k n"], weights: Num[Array, " n"]
) -> Float[Array, " pairs"]:
    """Return the upper triangle of `compute_weighted_gram`, row by row."""
    return _pack_direct_gram(columns, weights)


@compute_packed_gram.def_vmap
def _compute_weighted_grams(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    shares_table = size > 1 and not batched[0] and uses_table(arrays[0].shape[-2])
    axes = [0 if flag else None for flag in batched]
    kernel = _compute_gram_by_table if shares_table else _pack_direct_gram
    return jax.vmap(kernel, axes)(*arrays), True


def uses_table(k: int) -> bool:
    """Return whether a batch of weights of `k` columns shares any work."""
    return k <= _MAX_TABLE_COLUMNS


def _compute_gram_by_table(columns: Array, weights: Array) -> Array:
    pair_count = len(columns) * (len(columns) + 1) // 2
    return _sum_over_blocks(
        lambda z, w: _matmul(compute_product_table(z), w), columns, weights, pair_count
    )


def _pack_direct_gram(columns: Array, weights: Array) -> Array:
    return _compute_gram_directly(columns, weights)[np.triu_indices(len(columns))]


def _compute_gram_directly(columns: Array, weights: Array) -> Array:
    k = len(columns)
    return _sum_over_blocks(lambda z, w: _matmul(z * w[None, :], z.T), columns, weights, k)


def compute_gram(columns: Float[Any, "... k n"]) -> Float[Any, "... k k"]:
    """Return ``columns @ columns.T``, where `columns` differ across a batch.

    Only a NumPy array may have leading axes.
    """
    if isinstance(columns, np.ndarray):
        return multiply_matrices(columns, columns.mT)
    if len(columns) > MAX_FUSED_VECTORS:
        return columns @ columns.T
    # One pass over the stored columns makes all the sums, which is faster than many tiny products.
    rows = list(lax.optimization_barrier(columns))
    products = [lax.mul(rows[i], rows[j]) for i, j in zip(*np.triu_indices(len(rows)), strict=True)]
    return unpack_symmetric(jnp.stack(sum_vectors(products)))


def compute_quadratic_forms(
    columns: Float[Array, "k n"], matrix: Float[Array, "k k"]
) -> Float[Array, " n"]:
    """Return the diagonal of ``columns.T @ matrix @ columns``, for a symmetric matrix."""
    k, n = columns.shape
    block_count, size = _plan_row_blocks(n, k * (k + 1) // 2)
    first_indices, second_indices = np.triu_indices(k)
    multiplicities = np.where(first_indices == second_indices, 1.0, 2.0)
    packed = matrix[first_indices, second_indices] * multiplicities

    def compute_block_forms(block: Array) -> Array:
        if uses_table(k):
            return packed @ compute_product_table(block)
        return ((matrix @ block) * block).sum(axis=0)

    if block_count == 1:
        return compute_block_forms(columns)
    padded = jnp.pad(columns, ((0, 0), (0, block_count * size - n))).reshape(k, block_count, size)
    return lax.map(compute_block_forms, padded.swapaxes(0, 1)).reshape(-1)[:n]
