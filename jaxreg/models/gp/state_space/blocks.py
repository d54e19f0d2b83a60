"""Small matrices with a last axis over blocks of rows, and the operator that joins the blocks.

The operator is that of Särkkä and García-Fernández (2021). Here each block is first filtered from
the stationary prior, and not from a known state, so every matrix has a norm of at most 1 however
small the noise is.
"""

import operator
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.numerics.small_systems import solve_positive_definite


def add_terms(terms: list[Array]) -> Array:
    """Return the sum of `terms` as elementwise operations, which fuse better than a reduction."""
    return reduce(operator.add, terms)


def multiply_matrices(
    a: Float[Array, "i j *blocks"], b: Float[Array, "j k *blocks"]
) -> Float[Array, "i k *blocks"]:
    """Return the product of each block's matrices."""
    product = add_terms([a[:, j, None] * b[None, j] for j in range(len(b))])
    # Without the barrier, XLA would compute the product again for each entry that reads it.
    return lax.optimization_barrier(product)


def transpose_matrices(matrices: Float[Array, "i j *blocks"]) -> Float[Array, "j i *blocks"]:
    """Return the transpose of each block's matrix."""
    return matrices.swapaxes(0, 1)


def make_identities(like: Float[Array, "state columns *blocks"]) -> Array:
    """Return an identity matrix for each block of `like`."""
    size = len(like)
    identity = np.expand_dims(np.eye(size), tuple(range(2, like.ndim)))
    return jnp.broadcast_to(identity, (size, size, *like.shape[2:]))


class Moments(NamedTuple):
    """A matrix and a vector for each column of data, which describe a state in either direction.

    Given earlier rows, they are the reduction of its covariance from the identity, and its mean.
    For later rows, they are the negative Hessian and the gradient of their log likelihood in that
    mean.
    """

    matrix: Float[Array, "state state *blocks"]
    vectors: Float[Array, "state columns *blocks"]


class BlockSummary(NamedTuple):
    """What consecutive rows say about the states at their two ends, with no other rows."""

    transition: Float[Array, "state state *blocks"]
    """The derivative of the filter's last mean in its first."""
    end: Moments
    start: Moments


def _solve_coupling(earlier: Moments, later: Moments, extra_columns: Array) -> Array:
    """Return (I - F J)⁻¹ [F, m - F η, `extra_columns`], for `earlier` F, m and `later` J, η."""
    matrix = make_identities(earlier.matrix) - multiply_matrices(earlier.matrix, later.matrix)
    vectors = earlier.vectors - multiply_matrices(earlier.matrix, later.vectors)
    # The symmetric part of the matrix is positive definite, so it needs no pivoting either.
    return solve_positive_definite(matrix, jnp.hstack([earlier.matrix, vectors, extra_columns]))


def _combine_summaries(first: BlockSummary, second: BlockSummary) -> BlockSummary:
    """Return the summary of the rows of `first` followed by those of `second`."""
    size = len(first.transition)
    splits = [size, size + first.end.vectors.shape[1]]
    solution = _solve_coupling(first.end, second.start, first.transition)
    matrix, vectors, transition = jnp.split(
        multiply_matrices(second.transition, solution), splits, axis=1
    )
    end = Moments(
        second.end.matrix + multiply_matrices(matrix, transpose_matrices(second.transition)),
        second.end.vectors + vectors,
    )
    pullback = transpose_matrices(solution[:, -size:])
    matrix = multiply_matrices(second.start.matrix, first.transition)
    vectors = second.start.vectors - multiply_matrices(second.start.matrix, first.end.vectors)
    start = Moments(
        first.start.matrix + multiply_matrices(pullback, matrix),
        first.start.vectors + multiply_matrices(pullback, vectors),
    )
    return BlockSummary(transition, end, start)


def _shift_blocks(values: Array, fill: Array, distance: Array | int) -> Array:
    """Move `values` later by `distance` blocks. The first blocks come from `fill`."""
    count = values.shape[-1]
    return lax.dynamic_slice_in_dim(
        jnp.concatenate([fill, values], -1), count - distance, count, -1
    )


def join_blocks(summary: BlockSummary) -> tuple[Moments, Moments]:
    """Return the filter's moments at the start of each block, and the adjoint's at its end."""
    # The operator is symmetric under time reversal, so one doubling scan serves both directions.
    reverse = BlockSummary(transpose_matrices(summary.transition), summary.start, summary.end)
    both = jax.tree.map(lambda a, b: jnp.stack([a, b[..., ::-1]], axis=2), summary, reverse)
    empty = jax.tree.map(jnp.zeros_like, both)._replace(transition=make_identities(both.transition))

    def double_span(level: Array, spans: BlockSummary) -> BlockSummary:
        earlier = jax.tree.map(lambda a, fill: _shift_blocks(a, fill, 1 << level), spans, empty)
        return _combine_summaries(lax.optimization_barrier(earlier), spans)

    level_count = (summary.transition.shape[-1] - 1).bit_length()
    inclusive = lax.fori_loop(0, level_count, double_span, both).end
    exclusive = jax.tree.map(lambda a, fill: _shift_blocks(a, fill, 1), inclusive, empty.end)
    before = Moments(*(array[:, :, 0] for array in exclusive))
    through = Moments(*(array[:, :, 0] for array in inclusive))
    after = Moments(*(array[:, :, 1, ..., ::-1] for array in exclusive))
    adjoint = _solve_coupling(after, through, after.matrix[:, :0])
    return before, Moments(*jnp.split(adjoint, [len(adjoint)], axis=1))
