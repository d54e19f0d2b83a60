"""Padding with unused rows, so that nearby sizes share compiled code.

Only compiled functions receive padded rows. Host code works with the original rows.
"""

import numpy as np

from jaxreg.engine.padding import compute_padded_size, pad_indices, pad_rows
from jaxreg.models.gp.rows import GPRows


def compute_padded_order(n: int) -> int:
    """Return the padded order of an `n` by `n` matrix. The cost is O(n³), so steps are small."""
    step = 10 if n <= 200 else 20 if n <= 1000 else 50
    return -(-n // step) * step


def compute_padded_inducing_count(inducing_count: int) -> int:
    """Round `inducing_count` up to a multiple of 8, which leaves most powers of 2 unchanged."""
    return -(-inducing_count // 8) * 8


def sort_and_pad(rows: GPRows[np.ndarray], column: int) -> GPRows[np.ndarray]:
    """Return `rows` in the order of x's `column`, and then unused rows with the last x."""
    x = rows.x[:, column]
    order = np.arange(x.shape[1])[None]
    if (np.diff(x) < 0).any():
        order = np.argsort(x)
        # A stable sort is several times slower, and only ties need it.
        if not np.diff(np.take_along_axis(x, order, axis=-1)).all():
            order = np.argsort(x, kind="stable")
        rows = rows.take_rows(order)
    padded = rows.map_arrays(pad_rows)
    return padded._replace(x=pad_rows(rows.x, None), order=pad_indices(order))


def add_padding(rows: GPRows[np.ndarray]) -> GPRows[np.ndarray]:
    """Return `rows` with unused rows and unused inducing points appended."""
    n = rows.y.shape[1]
    inducing = rows.inducing
    inducing_used = None
    length = compute_padded_order(n) if inducing is None else compute_padded_size(n)
    if inducing is not None:
        inducing_count = inducing.shape[-1]
        inducing_used = (
            np.arange(compute_padded_inducing_count(inducing_count))[None] < inducing_count
        )
        inducing = pad_rows(inducing, None, size=inducing_used.size)
    return GPRows(
        x=pad_rows(rows.x, None, size=length),
        y=pad_rows(rows.y, size=length),
        basis=pad_rows(rows.basis, size=length),
        relative_variance=pad_rows(rows.relative_variance, size=length),
        used=pad_rows(rows.used, size=length),
        inducing=inducing,
        inducing_used=inducing_used,
    )
