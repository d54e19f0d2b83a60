"""Padding of rows and of batches that affects no result, so that nearby sizes share code."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# These divide the usual numbers of resamples, so little of a chunk is padding.
_COUNTS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000)
# The fixed cost of a call, as a fraction of the work in a full chunk.
_CALL_OVERHEAD_FRACTION = 1 / 16


def compute_padded_size(n: int) -> int:
    """Return the length to which `n` rows are padded, so that nearby sizes share compiled code.

    Lengths are multiples of 8, with 4 to each doubling up to 1,024 and 16 to each after that.
    """
    step = max(8, 2 ** (n - 1).bit_length() // (8 if n <= 1024 else 32))
    return max(16, -(-n // step) * step)


def round_down_count(count: int) -> int:
    """Return the largest standard count of replicates that does not exceed `count`; at least 1."""
    return max((candidate for candidate in _COUNTS if candidate <= count), default=1)


def round_up_count(count: int) -> int:
    """Return the least standard count of replicates that holds `count`, if there is one."""
    return next((candidate for candidate in _COUNTS if candidate >= count), count)


def choose_padded_count(count: int, max_size: int, ratio: int) -> int:
    """Return the cheapest chunk size for `count` members: `max_size`, or a power of `ratio`."""
    powers = (ratio**k for k in range(max_size.bit_length(), -1, -1) if 2 * ratio**k <= max_size)
    return min(
        (max_size, *powers),
        key=lambda size: -(-count // size) * (size + _CALL_OVERHEAD_FRACTION * max_size),
    )


def pad_rows(
    values: Any, fill: ArrayLike | None = 0, axis: int = -1, size: int | None = None
) -> Any:
    """Pad `axis` to `size`, by default `compute_padded_size`. ``fill=None`` repeats the last."""
    if values is None:
        return None
    shape = list(values.shape)
    n = values.shape[axis]
    shape[axis] = size or compute_padded_size(n)
    if shape[axis] == n:
        return values
    padded = np.empty(shape, values.dtype)
    view = padded.swapaxes(axis, -1)
    values = values.swapaxes(axis, -1)
    view[..., :n] = values
    view[..., n:] = values[..., -1:] if fill is None else fill
    return padded


def pad_indices(indices: np.ndarray) -> np.ndarray:
    """Pad a table of row `indices`, so that each padding row holds its own index."""
    n = indices.shape[-1]
    return pad_rows(indices.astype(np.int32), np.arange(n, compute_padded_size(n)))
