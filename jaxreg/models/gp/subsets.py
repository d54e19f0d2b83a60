"""Small subsets of the rows of large data sets, on which a search from many starts is cheap."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxreg.models.gp.problem import GPProblem

_NEIGHBORHOOD_COUNT = 4
_RUN_COUNT = 4


def select_rows(problem: GPProblem, row_indices: Int[np.ndarray, "datasets size"]) -> GPProblem:
    """Return the exact problem on the rows at `row_indices` of each data set."""
    return replace(problem, rows=problem.rows.take_rows(row_indices))


def choose_random_rows(problem: GPProblem, size: int) -> Int[np.ndarray, "datasets size"]:
    """Return `size` random row indices, used rows first. They determine long length scales."""
    used = problem.rows.used
    row_count = used.shape[1]
    ranks = np.random.default_rng(0).permutation(row_count)
    return np.argsort(np.where(used, ranks, ranks + row_count), axis=-1)[:, :size]


def choose_series_rows(problem: GPProblem, size: int) -> Int[np.ndarray, "datasets size"]:
    """Return `size` indices for the state-space solver, which determine every length scale.

    Three quarters are in runs of consecutive used rows, and the others are scattered between them.
    """
    rows = problem.padded_rows
    assert rows.order is not None
    used_first = np.argsort(~rows.used, axis=-1, kind="stable")
    run_length = size // _RUN_COUNT * 3 // 4
    scattered_count = size // _RUN_COUNT - run_length
    strides = np.maximum(rows.used.sum(axis=-1), size)[:, None, None] // _RUN_COUNT
    # Distinct offsets, whose gaps are random and at least 1.
    fractions = np.sort(np.random.default_rng(0).random((_RUN_COUNT, scattered_count)))
    spare_counts = strides - run_length - scattered_count
    scattered = run_length + np.arange(scattered_count) + (fractions * spare_counts).astype(int)
    runs = np.broadcast_to(np.arange(run_length), (len(strides), _RUN_COUNT, run_length))
    ranks = np.concatenate([runs, scattered], axis=-1) + strides * np.arange(_RUN_COUNT)[:, None]
    positions = np.take_along_axis(used_first, ranks.reshape(len(ranks), -1), axis=-1)
    return np.take_along_axis(rows.order, positions, axis=-1)


def choose_neighborhood_rows(problem: GPProblem, size: int) -> Int[np.ndarray, "datasets size"]:
    """Return `size` indices of the neighbors of a few rows. They determine short length scales."""
    x = problem.rows.x / problem.trend.scale[..., None]
    is_excluded = np.broadcast_to(~problem.rows.used, (len(x), x.shape[-1])).copy()
    center_indices = choose_random_rows(problem, _NEIGHBORHOOD_COUNT)
    centers = np.take_along_axis(x, center_indices[:, None], axis=-1)
    row_counts = np.diff(np.linspace(0, size, _NEIGHBORHOOD_COUNT + 1, dtype=int))
    neighborhoods = []
    for center, row_count in zip(centers.T, row_counts, strict=True):
        distances = np.where(is_excluded, np.inf, ((x - center.T[..., None]) ** 2).sum(axis=1))
        # Rounding to float32 breaks the ties of a uniform grid in the same order in any units.
        order = np.argsort(distances.astype(np.float32), axis=-1, kind="stable")
        neighborhoods.append(order[:, :row_count])
        np.put_along_axis(is_excluded, neighborhoods[-1], True, axis=-1)
    return np.concatenate(neighborhoods, axis=-1)
