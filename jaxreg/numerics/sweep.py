"""The sweep operator (Goodnight 1979), for many small positive definite matrices at once.

One loop gives the determinant, the inverse and the solutions. The batch is the last axis, so
every operation fills vector registers, where a LAPACK call for each matrix is mostly overhead.

A symmetric matrix M of m rows is held as a *band*, whose entry (i, k) is M[i, (i + k) mod m], for
k up to m / 2. That is half the entries, in an array that is still a rectangle.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.tuning import get_tuning

Band = Float[Array, "m k batch"]
PIVOT_BLOCK_SIZE = 5
"""How many pivots have their updates applied together, in one pass over the matrix."""

_slice_window = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)


def scan_band[Carry](
    step: Callable[[Carry, Array | int, Array, Array], Carry],
    initial: Carry,
    vectors: Float[Array, "count m batch"],
) -> Carry:
    """Fold ``step(carry, start, a, b)`` over blocks of a band's rows, from the row `start`.

    `a` holds the entry of `vectors` for each row of the block, and `b` that for the column of each
    entry. The block is the whole band, or on a CPU one row, which reads contiguous memory.
    """
    count, m, batch = vectors.shape
    width = m // 2 + 1
    wrapped = jnp.concatenate([vectors, vectors[:, :width]], axis=1)
    if get_tuning().scans_band_rows:

        def process_row(index: Array, carry: Carry) -> Carry:
            window = _slice_window(wrapped, index, width, axis=1)[:, None]
            return step(carry, index, window[:, :, :1], window)

        return lax.fori_loop(0, m, process_row, initial)
    # Rows that are read one longer than they were written each start one entry further on.
    length = m + width + 1
    repeated = jnp.tile(lax.optimization_barrier(wrapped), (1, m + 1, 1))[:, : m * length]
    columns = repeated.reshape(count, m, length, batch)[:, :, :width]
    return step(initial, 0, vectors[:, :, None], columns)


def read_rows(array: Array | np.ndarray, start: Array | int, count: int) -> Array:
    """Return `count` rows of `array` from the non-negative index `start`."""
    return _slice_window(array, start, count)


def write_rows(array: Array, start: Array | int, rows: Array) -> Array:
    """Return `array` with `rows` from the non-negative index `start`."""
    return lax.dynamic_update_slice_in_dim(array, rows, start, 0, allow_negative_indices=False)


def compute_trace_weights(m: int) -> Float[np.ndarray, "k 1"]:
    """Return how many entries of the matrix each entry in a row of its band stands for."""
    return np.where(2 * np.arange(m // 2 + 1)[:, None] % m == 0, 1.0, 2.0)


def compute_band_indices(m: int) -> np.ndarray:
    """Return where each entry of the matrix is, among the m k of its band."""
    i, j = np.indices((m, m), np.int32)
    width = m // 2 + 1
    # With m even, two indices hold each entry of the last offset. The upper one is what is read.
    offsets = (j - i) % m
    is_in_row_i = np.where(i > j, offsets < m / 2, offsets <= m / 2)
    return np.where(is_in_row_i, i * width + offsets, j * width + (i - j) % m)


def gather_entries(band: Band, band_indices: np.ndarray | Array) -> Array:
    """Return the entries at `band_indices`, from `compute_band_indices`."""
    flat = band.reshape(-1, band.shape[-1])
    return flat.at[band_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sweep_band(band: Band, n: int) -> tuple[Band, Float[Array, "n batch"]]:
    """Turn ``[[A, B], [Bᵀ, 0]]`` into ``[[2I - A⁻¹, A⁻¹B], [BᵀA⁻¹, -BᵀA⁻¹B]]``; also give pivots.

    A has `n` rows, a multiple of `PIVOT_BLOCK_SIZE`, and a diagonal of at most about 1. If it is
    not positive definite, the result is NaN.
    """
    band_indices = compute_band_indices(len(band))

    def subtract_outer_products(band: Band, start: Array | int, a: Array, b: Array) -> Band:
        rows = read_rows(band, start, a.shape[1])
        for row_update, column_update in zip(a, b, strict=True):
            rows -= row_update * column_update
        return write_rows(band, start, rows)

    def sweep_block(block: Array, state: tuple[Band, Array]) -> tuple[Band, Array]:
        band, pivots = state
        first_pivot = block * PIVOT_BLOCK_SIZE
        panel = gather_entries(band, read_rows(band_indices, first_pivot, PIVOT_BLOCK_SIZE))

        def sweep_row(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            row, updates, pivots = state
            index = first_pivot + step
            pivot = read_rows(row, index, 1)
            scale = lax.rsqrt(pivot)
            updates = write_rows(updates, step, (row * scale)[None])
            # With 1 taken from the pivot, the same rank-one update also divides its row and column.
            updates = lax.dynamic_update_slice(
                updates, ((pivot - 1) * scale)[None], (step, index, 0), allow_negative_indices=False
            )
            # Only the next row is updated (left-looking). The updates after `step` are still 0.
            row = read_rows(panel, step + 1, 1)[0]
            for update in updates[:-1]:
                row -= read_rows(update, index + 1, 1) * update
            return row, updates, write_rows(pivots, index, pivot)

        initial = panel[0], jnp.zeros_like(panel), pivots
        _, updates, pivots = lax.fori_loop(0, PIVOT_BLOCK_SIZE, sweep_row, initial)
        return scan_band(subtract_outer_products, band, updates), pivots

    start = band, jnp.zeros((n, band.shape[-1]))
    return lax.fori_loop(0, n // PIVOT_BLOCK_SIZE, sweep_block, start)
