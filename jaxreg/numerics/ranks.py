"""Weighted ranks."""

import numpy as np


def compute_weight_below(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weight of the lesser `values` along the last axis, plus half that of any ties."""
    values, weights = np.broadcast_arrays(values, weights)
    order = np.argsort(values, axis=-1)
    values = np.take_along_axis(values, order, axis=-1)
    weights = np.take_along_axis(weights, order, axis=-1)
    through = np.cumsum(weights, axis=-1)
    is_first = np.diff(values, prepend=-np.inf) != 0
    is_last = np.diff(values, append=np.inf) != 0
    before_ties = np.maximum.accumulate(np.where(is_first, through - weights, 0), axis=-1)
    through_ties = np.minimum.accumulate(np.where(is_last, through, np.inf)[..., ::-1], axis=-1)
    result = np.empty(values.shape)
    np.put_along_axis(result, order, (before_ties + through_ties[..., ::-1]) / 2, axis=-1)
    return result
