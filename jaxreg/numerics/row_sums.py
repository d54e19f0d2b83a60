"""Sums of products along the rows of a data set, in NumPy or inside a stack's kernel."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import compress, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.numerics.stacks import get_namespace
from jaxreg.tuning import get_tuning, use_tuning

MAX_FUSED_VECTORS = 6
"""Up to this many vectors of rows are processed one by one, which XLA fuses into a single loop."""
# XLA reduces in scalars. But it unrolls a sum of this few segments, and vectorises along them.
_SEGMENT_COUNTS = (8, 7, 6, 5, 4)
_SIMD_WIDTH = 8


def materialize[Tree](tree: Tree) -> Tree:
    """Make XLA store the arrays of `tree`, and not recompute them in each of their consumers."""
    return tree if get_namespace(*jax.tree.leaves(tree)) is np else lax.optimization_barrier(tree)


@contextmanager
def vectorize_sums() -> Generator[None]:
    """Trace `sum_vectors` for a long job: on a CPU it then runs faster, but compiles slower."""
    tuning = get_tuning()
    with use_tuning(replace(tuning, vectorizes_sums=tuning.is_host)):
        yield


def sum_vectors(vectors: list[Array]) -> list[Array]:
    """Sum the last axis of each of `vectors`, which have one shape, in a single loop."""
    *batch_shape, n = vectors[0].shape
    zeros = [np.zeros((), vectors[0].dtype)] * len(vectors)

    def sum_first_axis(arrays: list[Array]) -> list[Array]:
        axes = (len(batch_shape),)
        return lax.reduce(arrays, zeros, lambda left, right: list(map(lax.add, left, right)), axes)

    count = next((count for count in _SEGMENT_COUNTS if n % (count * _SIMD_WIDTH) == 0), None)
    if count and get_tuning().vectorizes_sums:
        vectors = sum_first_axis([vector.reshape(*batch_shape, count, -1) for vector in vectors])
    return sum_first_axis(vectors)


def sum_products(*terms: tuple[Any, ...]) -> list[Any]:
    """Sum the last axis of the product of each term's factors, of shapes ``(..., k, n)``."""
    if get_namespace(*(factor for term in terms for factor in term)) is np:
        return [np.einsum(",".join(["...i"] * len(term)) + "->...", *term) for term in terms]
    products = [reduce(jnp.multiply, term) for term in terms]
    is_fused = [0 < product.shape[-2] <= MAX_FUSED_VECTORS for product in products]
    vectors = [
        vector
        for product in compress(products, is_fused)
        for vector in jnp.unstack(product, axis=-2)
    ]
    sums = iter(sum_vectors(vectors) if vectors else ())
    return [
        jnp.stack(list(islice(sums, product.shape[-2])), axis=-1)
        if flag
        # XLA's library is slow at a product fused with its sum, and fast at the sum alone.
        else lax.optimization_barrier(product).sum(axis=-1)
        for product, flag in zip(products, is_fused, strict=True)
    ]
