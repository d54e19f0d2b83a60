"""Moments of the draws that succeeded, computed where the draws are stored."""

import numpy as np
from jaxtyping import Float

from jaxreg.engine.arrays import AnyArray, DeviceArray, fetch_arrays, run_where_stored
from jaxreg.numerics.stacks import divide, get_namespace, make_slices


def compute_mean_and_covariance(
    draws: AnyArray, origin: Float[np.ndarray, "datasets k"]
) -> tuple[Float[np.ndarray, "datasets k"], Float[np.ndarray, "datasets k k"]]:
    """Return the mean minus `origin`, and the covariance, of the draws with no NaN.

    `draws` are ``(datasets, k, draws)``. `origin` should be near them, to avoid cancellation.
    """
    count, sums, products = _sum_in_blocks(draws, origin, is_joint=True)
    mean = divide(sums, count)
    with np.errstate(invalid="ignore"):
        centered_products = products - count[..., None] * mean[..., None] * mean[:, None]
    return mean, divide(centered_products, count[..., None] - 1)


def compute_mean_and_sd(
    draws: AnyArray, origin: Float[np.ndarray, "datasets k"]
) -> tuple[Float[np.ndarray, "datasets k"], Float[np.ndarray, "datasets k"]]:
    """Return each quantity's mean minus `origin`, and its standard deviation."""
    count, sums, squares = _sum_in_blocks(draws, origin, is_joint=False)
    mean = divide(sums, count)
    with np.errstate(invalid="ignore"):
        variance = divide(squares - count * mean * mean, count - 1)
    return mean, np.sqrt(np.maximum(variance, 0))


def _sum_in_blocks(draws: AnyArray, origin: np.ndarray, is_joint: bool) -> list[np.ndarray]:
    if isinstance(draws, DeviceArray):
        return fetch_arrays(_sum_deviations(draws, origin, is_joint=is_joint))
    blocks = make_slices(draws.shape[-1], origin.size, max(2**18, 256 * origin.size))
    sums = [_sum_deviations(draws[..., block], origin, is_joint=is_joint) for block in blocks]
    with np.errstate(invalid="ignore"):
        return [np.sum(terms, axis=0) for terms in zip(*sums, strict=True)]


@run_where_stored
def _sum_deviations(draws: np.ndarray, origin: np.ndarray, *, is_joint: bool) -> list[np.ndarray]:
    """Return the deviations' count, sum, and sums of products if `is_joint` or else of squares."""
    xp = get_namespace(draws)
    deviations = draws - origin[..., None]
    is_nan = xp.isnan(deviations)
    count = xp.full((len(origin), 1), draws.shape[-1])
    if xp is not np or is_nan.any():
        is_nan = is_nan.any(axis=1, keepdims=True) if is_joint else is_nan
        deviations = xp.where(is_nan, 0, deviations)
        count = count - is_nan.sum(axis=-1)
    products = deviations @ deviations.mT if is_joint else xp.vecdot(deviations, deviations)
    return [xp.broadcast_to(count, origin.shape).astype("int32"), deviations.sum(axis=-1), products]


def compute_skewness_and_kurtosis(
    draws: AnyArray, mean: np.ndarray, sd: np.ndarray
) -> list[np.ndarray]:
    """Return the third and fourth moments of each quantity's standardised draws."""
    return fetch_arrays(_average_powers(draws, mean, sd))


@run_where_stored
def _average_powers(draws: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> list[np.ndarray]:
    xp = get_namespace(draws)
    standardized = xp.nan_to_num((draws - mean[..., None]) / sd[..., None])
    squares = standardized * standardized
    count = (~xp.isnan(draws)).sum(axis=-1)
    return [xp.vecdot(squares, power) / count for power in (standardized, squares)]
