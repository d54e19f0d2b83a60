"""The algebra of stationary autoregressions, for NumPy and JAX arrays alike.

An autoregression of order k is given by its k partial autocorrelations, `partials`. It is
stationary exactly if each lies in (-1, 1). Its marginal variance is 1. Leading axes broadcast.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxreg.numerics.stacks import get_namespace


class PredictionFilters[Values: (np.ndarray, Array)](NamedTuple):
    """The best linear predictions of a row from the 0, 1, ..., k rows before it."""

    coefficients: Values
    """Shape ``(..., k + 1, k)``: entry ``[j, i]`` multiplies lag ``i + 1``, given j rows."""
    variances: Values
    """Shape ``(..., k + 1)``: the variances of the prediction errors."""


def compute_prediction_filters[Values: (np.ndarray, Array)](
    partials: Values,
) -> PredictionFilters[Values]:
    """Run the Durbin-Levinson recursion on `partials`, of shape ``(..., k)``."""
    xp = get_namespace(partials)
    order = partials.shape[-1]
    coefficients = partials[..., :0]
    filters = [xp.zeros_like(partials)]
    variances = [xp.ones(partials.shape[:-1], partials.dtype)]
    for lag in range(order):
        partial = partials[..., lag : lag + 1]
        updated = coefficients - partial * coefficients[..., ::-1]
        coefficients = xp.concatenate([updated, partial], axis=-1)
        filters.append(xp.concatenate([coefficients, filters[0][..., lag + 1 :]], axis=-1))
        variances.append(variances[-1] * (1 - partial[..., 0]) * (1 + partial[..., 0]))
    return PredictionFilters(xp.stack(filters, axis=-2), xp.stack(variances, axis=-1))


def compute_coefficients[Values: (np.ndarray, Array)](partials: Values) -> Values:
    """Return the coefficients of lags 1 to k."""
    coefficients: Any = compute_prediction_filters(partials).coefficients
    return coefficients[..., -1, :]


def compute_partials[Values: (np.ndarray, Array)](coefficients: Values) -> Values:
    """Invert `compute_coefficients`. If they are not stationary, a result is outside (-1, 1)."""
    xp = get_namespace(coefficients)
    current: Any = coefficients
    partials = [current[..., :0]]
    while current.shape[-1]:
        partial = current[..., -1:]
        partials.append(partial)
        lower = current[..., :-1]
        current = (lower + partial * lower[..., ::-1]) / ((1 - partial) * (1 + partial))
    return xp.concatenate(partials[::-1], axis=-1)


def compute_autocorrelations(partials: np.ndarray, lag_count: int) -> np.ndarray:
    """Return the autocorrelations at lags 0 to ``lag_count - 1``, on the last axis."""
    order = partials.shape[-1]
    filters = compute_prediction_filters(partials).coefficients
    correlations = np.zeros((*partials.shape[:-1], lag_count))
    correlations[..., :1] = 1
    for lag in range(1, lag_count):
        # The Yule-Walker equation of order `count`, at `lag`.
        count = min(lag, order)
        previous = correlations[..., lag - count : lag][..., ::-1]
        correlations[..., lag] = (filters[..., count, :count] * previous).sum(axis=-1)
    return correlations


def shift_rows[Values: (np.ndarray, Array)](values: Values, lag: int) -> Values:
    """Return `values` delayed by `lag` along the last axis, or advanced if it is negative.

    Rows that come from beyond either end are 0.
    """
    xp = get_namespace(values)
    row_count = values.shape[-1]
    padded = xp.pad(values, [(0, 0)] * (values.ndim - 1) + [(max(lag, 0), max(-lag, 0))])
    return padded[..., :row_count] if lag >= 0 else padded[..., -row_count:]


def whiten_series[Values: (np.ndarray, Array)](values: Values, partials: Values) -> Values:
    """Map a stationary series on the last axis to independent values of the same variance.

    It is exact in the first k rows too (Prais and Winsten). `values` and `partials` have the same
    number of axes.
    """
    xp = get_namespace(values, partials)
    order = partials.shape[-1]
    filters = compute_prediction_filters(partials)
    history_length = np.minimum(np.arange(values.shape[-1]), order)
    errors = values
    for lag in range(order):
        errors = errors - filters.coefficients[..., history_length, lag] * shift_rows(
            values, lag + 1
        )
    return errors / xp.sqrt(filters.variances)[..., history_length]
