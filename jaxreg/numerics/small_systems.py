"""Positive definite systems, solved thousands at a time under `vmap`."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.numerics.gram import get_packed_indices, unpack_symmetric
from jaxreg.numerics.row_sums import MAX_FUSED_VECTORS
from jaxreg.numerics.stacks import get_namespace, make_even_slices, multiply_matrices, sum_squares

# Below this size, the overhead of one LAPACK call a system exceeds the work itself.
_MAX_ELIMINATION_SIZE = 28
_PIVOTS_PER_STAGE = 8
# Up to this size, elimination is written out in scalars, which a batch makes one vectorised loop.
_MAX_UNROLLED_SIZE = 6
_MAX_UNROLLED_FACTOR_SIZE = 3


@jax.custom_batching.custom_vmap
def _run_gauss_jordan(system: Float[Array, "p columns ..."]) -> Float[Array, "p sides ..."]:
    """Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix."""

    def clear_column(first_row: int, index: Array, system: Array) -> Array:
        row = lax.dynamic_slice_in_dim(system, first_row + index, 1, axis=0)
        column = lax.dynamic_slice_in_dim(system, index, 1, axis=1)
        row = row / lax.dynamic_slice_in_dim(row, index, 1, axis=1)
        row_indices = lax.broadcasted_iota(jnp.int32, system.shape, 0)
        return jnp.where(row_indices == first_row + index, row, system - column * row)

    # The columns that one stage has cleared are of no use to the next.
    for stage in make_even_slices(len(system), _PIVOTS_PER_STAGE):
        count = stage.stop - stage.start
        system = lax.fori_loop(0, count, partial(clear_column, stage.start), system)[:, count:]
    return system


@_run_gauss_jordan.def_vmap
def _run_gauss_jordan_batch(size: int, batched: list[bool], systems: Array) -> tuple[Array, bool]:
    # With the batch as the last axis, every operation is vectorised across systems.
    return jnp.moveaxis(_run_gauss_jordan(jnp.moveaxis(systems, 0, -1)), -1, 0), True


def solve_positive_definite(
    matrix: Float[Array, "p p"], rhs: Float[Array, "p k"]
) -> Float[Array, "p k"]:
    """Solve a positive definite system. A singular one gives NaN or huge values, no error."""
    size = len(matrix)
    if size <= _MAX_ELIMINATION_SIZE:
        return _run_gauss_jordan(jnp.concatenate([matrix, rhs], axis=1))
    # Batched LAPACK waits on XLA's own threads, and deadlocks when every one of them does so.
    solve_sequentially = jax.custom_batching.sequential_vmap(_solve_by_cholesky)
    return lax.platform_dependent(matrix, rhs, cpu=solve_sequentially, default=_solve_by_cholesky)


def _solve_by_cholesky(matrix: Array, rhs: Array) -> Array:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), rhs)


def get_diagonal(matrix: Float[Any, "... p p"]) -> Float[Any, "... p"]:
    """Return the diagonal as a strided slice, which XLA fuses, unlike `jax.numpy.diagonal`."""
    return matrix.reshape(*matrix.shape[:-2], -1)[..., :: matrix.shape[-1] + 1]


def invert_gram(gram: Float[Array, "p p"]) -> tuple[Float[Array, "p p"], Float[Array, " p"]]:
    """Return the inverse of a positive definite `gram`, and its variance inflation factors."""
    scale = lax.rsqrt(get_diagonal(gram))
    outer_scale = jnp.outer(scale, scale)
    inverse = solve_positive_definite(gram * outer_scale, jnp.eye(len(gram)))
    return inverse * outer_scale, get_diagonal(inverse)


def invert_cholesky_factor(matrix: Float[Any, "... p p"]) -> Float[Any, "... p p"]:
    """Return the inverse of the lower Cholesky factor, by elimination in NumPy or JAX.

    It has NaN or huge entries if `matrix` is not positive definite.
    """
    xp = get_namespace(matrix)
    size = matrix.shape[-1]
    rows, identity = (
        values.reshape(*[1] * (matrix.ndim - 2), size, -1)
        for values in (np.arange(size), np.eye(size))
    )

    def clear_column(pivot: Any, system: Any) -> Any:
        row = system[..., pivot, :]
        row = (row / xp.sqrt(row[..., pivot, None]))[..., None, :]
        multipliers = xp.where(rows > pivot, row[..., :size].mT, 0)
        return xp.where(rows == pivot, row, system - multipliers * row)

    system = xp.concatenate([matrix, xp.zeros_like(matrix) + identity], axis=-1)
    if xp is jnp and size > _MAX_UNROLLED_FACTOR_SIZE:
        return lax.fori_loop(0, size, clear_column, system)[..., size:]
    for pivot in range(size):
        system = clear_column(pivot, system)
    return system[..., size:]


def combine_rows(matrix: Float[Any, "... k p"], rows: Float[Any, "... p n"]) -> Any:
    """Return ``matrix @ rows``. For a small JAX matrix, a batch of these is one fused loop."""
    if get_namespace(matrix, rows) is np:
        return multiply_matrices(matrix, rows)
    if len(rows) > MAX_FUSED_VECTORS:
        return matrix @ rows
    return reduce(jnp.add, (matrix[:, j, None] * rows[j][None] for j in range(len(rows))))


def sum_column_squares(rows: Float[Any, "... p n"]) -> Float[Any, "... n"]:
    """Return ``(rows**2).sum(axis=-2)``. For a few JAX rows, that is one fused loop."""
    if isinstance(rows, np.ndarray):
        return sum_squares(rows.mT)
    if len(rows) > MAX_FUSED_VECTORS:
        return (rows**2).sum(axis=0)
    return reduce(jnp.add, rows**2)


def is_positive_definite(matrix: Float[Array, "p p"]) -> Array:
    """Return whether every pivot of the elimination of a symmetric `matrix` is positive."""

    def eliminate(remainder: Array, index: Array) -> tuple[Array, Array]:
        row = remainder[index]
        return remainder - jnp.outer(row, row / row[index]), row[index]

    return (lax.scan(eliminate, matrix, jnp.arange(len(matrix)))[1] > 0).all()


def solve_with_inverse_norm(
    matrix: Float[Array, "p p"], rhs: Float[Array, " p"]
) -> tuple[Float[Array, " p"], Float[Array, ""]]:
    """Solve a system, and estimate the norm of the inverse from one more right-hand side."""
    solutions = solve_positive_definite(matrix, jnp.stack([rhs, _make_probe(len(rhs))], axis=1))
    return solutions[:, 0], jnp.abs(solutions[:, 1]).sum()


def _make_probe(size: int) -> np.ndarray:
    # No dependence between real columns is orthogonal to this vector, bar coincidence.
    return np.cos(np.arange(1, size + 1) ** 2)


def solve_packed(packed: Float[Array, "pairs ..."]) -> tuple[Float[Array, "p ..."], Array]:
    """As `solve_with_inverse_norm`, for a packed Gram matrix whose last column is the right side.

    Any further axes are a batch.
    """
    size = math.isqrt(2 * len(packed)) - 1
    if size > _MAX_UNROLLED_SIZE:
        if packed.ndim > 1:
            return jax.vmap(solve_packed, -1, -1)(packed)
        gram = unpack_symmetric(packed)
        return solve_with_inverse_norm(gram[:-1, :-1], gram[:-1, -1])
    # Each jax.numpy operator is a small jit, and hundreds of them are slow to trace.
    indices = get_packed_indices(size + 1)
    rows = [
        {j: lax.index_in_dim(packed, indices[i, j], keepdims=False) for j in range(i, size + 1)}
        | {size + 1: lax.full(packed.shape[1:], value, packed.dtype)}
        for i, value in enumerate(_make_probe(size))
    ]
    reciprocals = []
    for pivot, pivot_row in enumerate(rows):
        reciprocals.append(lax.reciprocal(pivot_row[pivot]))
        for i in range(pivot + 1, size):
            factor = lax.mul(pivot_row[i], reciprocals[pivot])
            rows[i] = {
                j: lax.sub(value, lax.mul(factor, pivot_row[j])) for j, value in rows[i].items()
            }
    for column in (size, size + 1):
        for i, row in reversed(list(enumerate(rows))):
            for j in range(i + 1, size):
                row[column] = lax.sub(row[column], lax.mul(row[j], rows[j][column]))
            row[column] = lax.mul(row[column], reciprocals[i])
    inverse_norm = reduce(lax.add, (lax.abs(row[size + 1]) for row in rows))
    return jnp.stack([row[size] for row in rows]), inverse_norm
