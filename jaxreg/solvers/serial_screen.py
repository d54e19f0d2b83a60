"""The correlation of neighbouring residuals, in NumPy or inside a stack's kernel.

Arrays may have any leading axes. An unused row has residual 0, and 0 in `q`.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxreg.numerics.row_sums import sum_products
from jaxreg.numerics.stacks import get_namespace

_LAGS = (1, 2)
# The bias of a correlation is at most the number of parameters over that of the rows.
_NEGLIGIBLE_BIAS = 5e-4


def compute_lag_correlations(
    q: Float[Any, "... p n"],
    leverage: Float[Any, "... n"],
    residuals: Float[Any, "... n"],
    is_used: Bool[Any, "... n"],
    has_gaps: bool,
) -> Float[Any, "... 2"]:
    """Return the autocorrelations at lags 1 and 2, less their mean under independent noise.

    Lags count only the rows that are `is_used`. Unless it `has_gaps`, those come first.
    """
    xp = get_namespace(residuals)
    residuals = residuals[..., None, :]
    is_biased = has_gaps or q.shape[-1] * _NEGLIGIBLE_BIAS <= q.shape[-2]
    series = (residuals, q) if is_biased else (residuals,)
    rss, fitted_df = sum_products((residuals, residuals), (leverage[..., None, :],))
    df = is_used.sum(axis=-1, dtype=float)[..., None] - fitted_df
    divisors = xp.where(rss > 0, rss, xp.inf), xp.maximum(df, 1)
    correlations = []
    for terms in _pair_lagged_rows(series, is_used if has_gaps else None):
        sums = (values.sum(axis=-1, keepdims=True) for values in sum_products(*terms))
        correlations.append(reduce(xp.add, map(xp.divide, sums, divisors)))
    return xp.concatenate(correlations, axis=-1)


def _pair_lagged_rows(series: tuple[Any, ...], is_used: Any) -> Iterator[list[tuple[Any, Any]]]:
    """For each of `_LAGS`, yield each of `series` beside its values that many used rows before."""
    if is_used is None:
        for lag in _LAGS:
            yield [(values[..., lag:], values[..., :-lag]) for values in series]
        return
    xp = get_namespace(*series)
    indices = xp.where(is_used, xp.arange(1, is_used.shape[-1] + 1, dtype="int32"), 0)
    if xp is np:
        indices = np.maximum.accumulate(indices, axis=-1)
    else:
        indices = lax.cummax(indices, indices.ndim - 1)
    # With a 0 before each array, these select the previous used row, or that 0.
    previous = _prepend_zero(indices)[..., None, :-1]
    lagged = series
    for _ in _LAGS:
        lagged = [xp.take_along_axis(_prepend_zero(values), previous, axis=-1) for values in lagged]
        yield list(zip(series, lagged, strict=True))


def _prepend_zero(values: Any) -> Any:
    return get_namespace(values).pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)])
