"""Quantiles of draws among which some failed.

The quantile at probability p of B draws is at position (B + 1)p among the sorted draws,
counting from 1. Between two draws it is interpolated on the scale of normal quantiles. This
is the convention of Davison and Hinkley (1997, section 5.2) and of R's boot package.
"""

__lazy_modules__ = ["jax.scipy.special"]

import math

import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Bool, Float

from jaxreg.engine.arrays import AnyArray, fetch_arrays, run_where_stored
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import divide, get_namespace, make_slices


def compute_min_draw_count(tail: float) -> int:
    """Return the least draw count B for which ``1 / (B + 1)`` is at most the probability `tail`."""
    return math.ceil(1 / tail - 1 - 1e-6)


def check_draw_count(draw_count: int, tail: float, level: float) -> None:
    """Raise `ValueError` if `draw_count` draws are too few for the quantile at `tail`."""
    min_count = compute_min_draw_count(tail)
    if draw_count < min_count:
        raise ValueError(
            f"A {level * 100:g}% interval needs at least {min_count:,} resamples, and "
            f"{10 * min_count:,} or more to be stable; there are {draw_count:,}."
        )


def count_successes(draws: AnyArray) -> np.ndarray:
    """Count the draws that are not NaN along the last axis, and keep that axis."""
    return np.asarray(_count_successes(draws))


@run_where_stored
def _count_successes(draws: np.ndarray) -> np.ndarray:
    xp = get_namespace(draws)
    is_nan = xp.isnan(draws)
    if xp is np and not is_nan.any():
        return np.full((1,) * draws.ndim, draws.shape[-1])
    return draws.shape[-1] - xp.count_nonzero(is_nan, axis=-1, keepdims=True)


def count_below(
    draws: AnyArray, threshold: np.ndarray, tolerance: np.ndarray | float
) -> np.ndarray:
    """Count the draws below `threshold`, in which those within `tolerance` of it count half."""
    return np.asarray(_count_below(draws, threshold - tolerance, threshold + tolerance))


@run_where_stored
def _count_below(draws: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return (
        (draws < lower).sum(axis=-1, keepdims=True) + (draws <= upper).sum(axis=-1, keepdims=True)
    ) / 2


def compute_quantiles(
    draws: AnyArray,
    probabilities: Float[np.ndarray, "... m"],
    is_lower: Bool[np.ndarray, " m"],
    counts_failures: bool,
) -> Float[np.ndarray, "... m"]:
    """Return the quantiles at `probabilities`: lower limits at `is_lower`, and otherwise upper.

    A failed draw is NaN. If `counts_failures`, it is -inf for a lower limit, and otherwise inf.
    """
    return np.asarray(
        _compute_quantiles(draws, probabilities, is_lower, counts_failures=counts_failures)
    )


@run_where_stored
def _compute_quantiles(
    draws: np.ndarray, probabilities: np.ndarray, is_lower: np.ndarray, *, counts_failures: bool
) -> np.ndarray:
    xp = get_namespace(draws)
    probabilities = _prepend_axes(probabilities, draws.ndim)
    success_count = _count_successes(draws)
    total_count = draws.shape[-1] if counts_failures else xp.maximum(success_count, 1)
    position = xp.clip((total_count + 1) * xp.nan_to_num(probabilities), 1, total_count)
    rank = xp.floor(position + 1e-6).astype(int)
    positions = xp.broadcast_arrays(rank, position, xp.minimum(rank + 1, total_count))
    levels = xp.stack([values / (total_count + 1) for values in positions])
    lower_score, score, upper_score = compute_normal_quantile(levels) if xp is np else ndtri(levels)
    fraction = xp.where(
        position - rank > 1e-6, (score - lower_score) / (upper_score - lower_score), 0
    )

    left_index = (
        rank - 1 - xp.where(_prepend_axes(is_lower, draws.ndim), total_count - success_count, 0)
    )
    indices = xp.concatenate([left_index, left_index + 1], axis=-1)
    values = _select_order_statistics(draws, xp.clip(indices, 0, draws.shape[-1] - 1))
    values = xp.where(indices < 0, -np.inf, xp.where(indices >= success_count, np.inf, values))
    left, right = xp.split(values, 2, axis=-1)
    result = xp.where(xp.isinf(left) | (fraction == 0), left, left + fraction * (right - left))
    return xp.where((success_count > 0) & ~xp.isnan(probabilities), result, np.nan)


def find_tied_tails(draws: AnyArray, center: np.ndarray, tail: float) -> Bool[np.ndarray, "..."]:
    """Flag where `center` equals the quantile that leaves `tail` below, or the one above."""
    return np.asarray(_find_tied_tails(draws, center, np.array([tail, 1 - tail])))


@run_where_stored
def _find_tied_tails(
    draws: np.ndarray, center: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    is_lower = np.array([True, False])
    limits = _compute_quantiles(draws, probabilities, is_lower, counts_failures=False)
    return (limits == center[..., None]).any(axis=-1)


def _prepend_axes(values: np.ndarray, ndim: int) -> np.ndarray:
    return values.reshape((1,) * (ndim - values.ndim) + values.shape)


def _select_order_statistics(draws: np.ndarray, indices: np.ndarray) -> np.ndarray:
    xp = get_namespace(draws)
    rows = draws.reshape(-1, draws.shape[-1])
    shape = (*draws.shape[:-1], indices.shape[-1])
    indices = xp.broadcast_to(indices, shape).reshape(len(rows), shape[-1])
    # NumPy's vectorized sort, in blocks that fit the cache, is faster than partitioning.
    blocks = make_slices(len(rows), rows.shape[1], 2**17 if xp is np else rows.size) or [slice(0)]
    values = [xp.take_along_axis(xp.sort(rows[block]), indices[block], axis=-1) for block in blocks]
    return xp.concatenate(values).reshape(shape)


def compute_quantile_limits(
    draws: AnyArray,
    probabilities: Float[np.ndarray, "... 2"],
    counts_failures: bool,
    variances: Float[np.ndarray, "... 2"] | None = None,
) -> tuple[Float[np.ndarray, "... 2"], Float[np.ndarray, "... 2"]]:
    """Return a lower and an upper quantile, and their Monte Carlo standard errors.

    `variances` is each draw's contribution to the variance of the true tail probability of
    a limit, if that is not the binomial one.
    """
    if variances is None:
        variances = probabilities * (1 - probabilities)
    # The slope of the quantile function is a central difference over two standard errors each side.
    n = draws.shape[-1]
    sd = np.sqrt(variances / n)
    below, above = np.clip(
        [probabilities - 2 * sd, probabilities + 2 * sd], 1 / (n + 1), n / (n + 1)
    )
    all_probabilities = np.concatenate([probabilities, below, above], axis=-1)
    limits, rise = fetch_arrays(
        _compute_limits_and_rise(draws, all_probabilities, counts_failures=counts_failures)
    )
    with np.errstate(invalid="ignore"):
        return limits, sd * divide(rise, above - below)


@run_where_stored
def _compute_limits_and_rise(
    draws: np.ndarray, probabilities: np.ndarray, *, counts_failures: bool
) -> tuple[np.ndarray, np.ndarray]:
    quantiles = _compute_quantiles(
        draws, probabilities, np.tile([True, False], 3), counts_failures=counts_failures
    )
    return quantiles[..., :2], quantiles[..., 4:] - quantiles[..., 2:4]
