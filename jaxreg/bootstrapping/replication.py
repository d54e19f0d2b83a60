"""Recognising a designed experiment from its predictors."""

import numpy as np
from jaxtyping import Bool

from jaxreg.data.observations import Observations
from jaxreg.engine.random import compute_splitmix
from jaxreg.estimates.serial import iterate_row_blocks

_MIN_MEAN_COUNT = 1.5
_MAX_COUNT_RATIO = 2


def find_replicated_designs(data: Observations) -> Bool[np.ndarray, " datasets"]:
    """Flag the data sets that repeat each of several values of x about equally often.

    The result has length 1 if they all share their rows.
    """
    x = data.x.values
    is_replicated = np.zeros(max(len(x), len(data.used)), bool)
    for block in iterate_row_blocks(data.used, len(is_replicated), data.y.shape[1]):
        values = block.gather_rows(x)
        hashes = np.zeros(values.shape[::2], np.uint64)
        for column in values.swapaxes(0, 1):
            # Adding 0 turns -0 into 0.
            hashes = compute_splitmix((column + 0.0).view(np.uint64), hashes)
        hashes.sort(axis=-1)
        row_count = hashes.shape[1]
        is_first = np.ones(hashes.shape, bool)
        is_first[:, 1:] = hashes[:, 1:] != hashes[:, :-1]
        counts = np.diff(np.flatnonzero(is_first), append=is_first.size)
        value_counts = is_first.sum(axis=-1)
        starts = value_counts.cumsum() - value_counts
        max_counts = np.maximum.reduceat(counts, starts)
        is_balanced = max_counts <= _MAX_COUNT_RATIO * np.minimum.reduceat(counts, starts)
        is_repeated = (value_counts > 1) & (row_count >= _MIN_MEAN_COUNT * value_counts)
        is_replicated[block.datasets] = is_balanced & is_repeated
    return is_replicated
