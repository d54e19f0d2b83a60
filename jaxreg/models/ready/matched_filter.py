"""Locating peaks in residuals, in time linear in the rows.

The filters are Gaussians in the row number, so they follow any spacing of x. Each octave of widths
reads the sums of pairs of the previous octave's bins.
"""

__lazy_modules__ = ["scipy.ndimage"]

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.ndimage import correlate1d

from jaxreg.models.ready.rows import SortedRows, take_columns
from jaxreg.numerics.stacks import divide

HALF_WIDTH_PER_SD = math.sqrt(2 * math.log(2))

# In bins. Only the first octave has the narrowest.
_FILTER_SDS = (0.8, 1.2, 1.7)
_MIN_BIN_COUNT = 4
_SHORTLIST_LENGTH = 48
# Of two filters that are more correlated than this, only the better one is a candidate.
_MAX_CORRELATION = 0.7
_SURROUND_RATIO = 2.5
_MIN_SIGNIFICANT_Z = 4
# In filter widths.
_CENTER_OFFSETS = np.linspace(-3, 3, 13)


class PeakLimits(NamedTuple):
    """Lower and upper limits, each a stack of shape ``(datasets, 1)``."""

    height: tuple[np.ndarray, np.ndarray]
    center: tuple[np.ndarray, np.ndarray]
    half_width: tuple[np.ndarray, np.ndarray]


class PeakCandidates(NamedTuple):
    """Distinct peaks, from the best. Each array has the shape ``(datasets, count)``."""

    center: np.ndarray
    half_width: np.ndarray
    gain: np.ndarray
    """How much the peak lowers the weighted sum of squares; negative if there is no such peak."""


class _Responses(NamedTuple):
    gain: Float[np.ndarray, "datasets k"]
    height: Float[np.ndarray, "datasets k"]
    rank: Float[np.ndarray, "1 k"]
    rank_sd: Float[np.ndarray, "1 k"]


def find_peaks(
    rows: SortedRows,
    residuals: Float[np.ndarray, "datasets n"],
    count: int,
    has_constant: bool,
    limits: PeakLimits | None = None,
) -> PeakCandidates:
    """Return the `count` best distinct peaks or dips in the sorted `residuals`, within `limits`.

    With `has_constant`, each is fitted together with a constant.
    """
    blocks = list(_iterate_responses(rows, residuals, has_constant))
    gain, height, rank, rank_sd = (np.hstack(parts) for parts in zip(*blocks, strict=True))
    if limits is not None:
        center, half_width = _convert_ranks(rows, rank, rank_sd)
        is_feasible = np.where(height > 0, limits.height[1] > 0, limits.height[0] < 0)
        is_feasible &= (center + half_width / 2 >= limits.center[0]) & (
            center - half_width / 2 <= limits.center[1]
        )
        is_feasible &= (1.5 * half_width >= limits.half_width[0]) & (
            half_width <= 1.5 * limits.half_width[1]
        )
        gain = np.where(is_feasible, gain, -1)
    padded = np.pad(gain, ((0, 0), (1, 1)), constant_values=-1)
    gain = np.where((gain >= padded[:, :-2]) & (gain >= padded[:, 2:]), gain, -1)
    length = min(_SHORTLIST_LENGTH, gain.shape[1])
    shortlist = np.argpartition(gain, -length, axis=-1)[:, -length:]
    gain, rank, rank_sd = (take_columns(values, shortlist) for values in (gain, rank, rank_sd))
    selected = []
    for _ in range(count):
        index = gain.argmax(axis=-1, keepdims=True)
        best = [take_columns(values, index) for values in (gain, rank, rank_sd)]
        selected.append(best)
        variance = rank_sd**2 + best[2] ** 2
        overlap = 2 * rank_sd * best[2] / variance * np.exp(-((rank - best[1]) ** 2) / variance)
        gain = np.where(overlap > _MAX_CORRELATION**2, -1, gain)
    gain, rank, rank_sd = (np.hstack(parts) for parts in zip(*selected, strict=True))
    return PeakCandidates(*_convert_ranks(rows, rank, rank_sd), gain)


def _iterate_responses(
    rows: SortedRows, residuals: np.ndarray, has_constant: bool
) -> Iterator[_Responses]:
    weights = rows.weights
    total_weight = weights.sum(axis=-1, keepdims=True)
    sums = weights * residuals
    if has_constant:
        sums = sums - weights * divide(sums.sum(axis=-1, keepdims=True), total_weight)
    bin_size = 1
    while bin_size == 1 or _MIN_BIN_COUNT * bin_size <= rows.used_count.max():
        first_ranks = bin_size * np.arange(sums.shape[1])[None]
        is_valid = first_ranks < rows.used_count
        is_valid &= (bin_size == 1) | (_MIN_BIN_COUNT * bin_size <= rows.used_count)
        for sd in _FILTER_SDS if bin_size == 1 else _FILTER_SDS[1:]:
            radius = math.ceil(3 * sd)
            taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sd) ** 2)
            norms = correlate1d(weights, taps**2, mode="constant")
            if has_constant:
                norms -= divide(correlate1d(weights, taps, mode="constant") ** 2, total_weight)
            products = correlate1d(sums, taps, mode="constant")
            height = products / np.where(is_valid & (norms > 0), norms, np.inf)
            ranks = first_ranks + (bin_size - 1) / 2
            gain = np.where(is_valid, height * products, -1)
            yield _Responses(gain, height, ranks, np.full(ranks.shape, sd * bin_size))
        sums = _add_pairs(sums)
        weights = _add_pairs(weights)
        bin_size *= 2


def _add_pairs(values: np.ndarray) -> np.ndarray:
    sums = values[:, ::2].copy()
    sums[:, : values.shape[1] // 2] += values[:, 1::2]
    return sums


def _convert_ranks(
    rows: SortedRows, rank: np.ndarray, rank_sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers and half widths in x of filters in the row number."""
    first, last = (np.clip(rank + sign * rank_sd, 0, rows.used_count - 1) for sign in (-1, 1))
    slope = (rows.interpolate_x(last) - rows.interpolate_x(first)) / np.maximum(last - first, 0.5)
    sd = np.maximum(slope * rank_sd, rows.min_spacing / 2)
    return rows.interpolate_x(rank), HALF_WIDTH_PER_SD * sd


def estimate_half_width(
    rows: SortedRows,
    residuals: Float[np.ndarray, "datasets n"],
    center: Float[np.ndarray, "datasets 1"],
) -> Float[np.ndarray, "datasets 1"]:
    """Return the half width of the narrowest significant peak or dip at `center`.

    The width of least squares could instead reach a larger peak that the model lacks so far.
    """
    step_count = int(2 * np.log2(rows.span / rows.spacing).max()) + 1
    sds = rows.spacing * 2 ** (np.arange(step_count) / 2)
    heights = np.zeros((len(residuals), step_count + 1))
    z = np.zeros((len(residuals), step_count))
    for index in range(step_count):
        sd = sds[:, index, None]
        contrast = _compute_contrast(rows, center, sd)
        height = np.abs(np.vecdot(contrast * rows.weights, residuals))
        heights[:, index] = np.where((sd <= rows.span / 2)[:, 0], height, 0)
        z[:, index] = divide(heights[:, index], np.sqrt(np.vecdot(contrast**2, rows.weights)))
    z = np.nan_to_num(z)
    is_maximum = np.diff(heights) <= 0
    is_maximum &= z > _MIN_SIGNIFICANT_Z * rows.estimate_noise_sd(residuals)
    indices = np.where(is_maximum.any(axis=-1), is_maximum.argmax(axis=-1), z.argmax(axis=-1))
    return HALF_WIDTH_PER_SD * take_columns(sds, indices[:, None])


def refine_center(
    rows: SortedRows,
    residuals: Float[np.ndarray, "datasets n"],
    center: Float[np.ndarray, "datasets 1"],
) -> Float[np.ndarray, "datasets 1"]:
    """Return the center of the peak or dip on which a rough `center` lies."""
    sd = estimate_half_width(rows, residuals, center) / HALF_WIDTH_PER_SD
    centers = center + sd * _CENTER_OFFSETS
    heights = [
        np.vecdot(_compute_contrast(rows, column[:, None], sd) * rows.weights, residuals)
        for column in centers.T
    ]
    return take_columns(centers, np.abs(heights).argmax(axis=0)[:, None])


def _compute_contrast(rows: SortedRows, center: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the filter for a narrow local mean less a wide one, which ignores a baseline."""
    exponent = -0.5 * ((rows.x - center) / sd) ** 2
    inner, outer = (
        divide(window, np.vecdot(window, rows.weights)[:, None])
        for window in (np.exp(exponent), np.exp(exponent / _SURROUND_RATIO**2))
    )
    return np.nan_to_num(inner - outer)
