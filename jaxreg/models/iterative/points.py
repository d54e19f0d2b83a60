"""Evaluating a curve at other points than those of its fit.

A solver needs sorted times, and often starts at the first of them. So new points are merged with
a few *reference points* of the fit, whose values then show whether it is still the same curve.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.engine.padding import pad_rows
from jaxreg.means.traced import TracedCurve

type Points = Float[np.ndarray, "datasets d n"]

_MIN_PADDED_SIZE = 128
_MAX_COARSE_SIZE = 1024


class MergedPoints(NamedTuple):
    """The points at which a curve is evaluated, and the indices among them of those asked for."""

    x: Points
    indices: Int[np.ndarray, "datasets m"]


def is_same_points(fit_points: Points, x: Points) -> bool:
    """Return whether `x` is the `fit_points`, apart from missing values."""
    if x.shape[1:] != fit_points.shape[1:] or (
        1 not in (len(x), len(fit_points)) and len(x) != len(fit_points)
    ):
        return False
    return bool(((x == fit_points) | np.isnan(x).any(axis=1, keepdims=True)).all())


def list_reference_rows(fit_points: Points) -> Int[np.ndarray, "datasets 6"]:
    """Return the first row, the rows of the extreme x and of two between, and the last row."""
    n = fit_points.shape[-1]
    order = np.argsort(fit_points[:, 0], kind="stable")[:, [0, n // 3, 2 * n // 3, n - 1]]
    return np.pad(order, ((0, 0), (1, 1)), constant_values=((0, 0), (0, n - 1)))


def merge_points(fit_points: Points, x: Points) -> MergedPoints:
    """Put `x` among the reference points; sorted and without repeats, if `fit_points` are."""
    references = np.take_along_axis(fit_points, list_reference_rows(fit_points)[:, None], -1)
    segments = (
        references[..., :-1],
        np.where(np.isnan(x), fit_points[..., :1], x),
        references[..., -1:],
    )
    count = max(len(fit_points), len(x))
    merged = np.concatenate([np.broadcast_to(a, (count, *a.shape[1:])) for a in segments], axis=-1)
    indices = np.tile(np.arange(merged.shape[-1]), (count, 1))
    steps = np.diff(fit_points[:, 0])
    directions = np.where((steps >= 0).all(axis=-1), 1, np.where((steps <= 0).all(axis=-1), -1, 0))
    for dataset in range(count if fit_points.shape[1] == 1 else 0):
        if direction := directions[dataset % len(fit_points)]:
            points, indices[dataset] = np.unique(
                direction * merged[dataset, 0], return_inverse=True
            )
            merged[dataset, 0] = pad_rows(direction * points, None, size=merged.shape[-1])
    padded = pad_rows(merged, None, size=_choose_size(merged.shape[-1]))
    return MergedPoints(padded, indices[:, references.shape[-1] - 1 : -1])


def _choose_size(count: int) -> int:
    """Return a power of 2, or of 8 for few points, since a solver is slow to compile."""
    size = _MIN_PADDED_SIZE
    while size < count:
        size *= 8 if size < _MAX_COARSE_SIZE else 2
    return size


def evaluate_merged(
    curve: TracedCurve,
    fit_points: Points,
    x: Points,
    params: Float[np.ndarray, "datasets m p"],
    fixed: np.ndarray,
    differentiates: bool,
) -> np.ndarray:
    """As `TracedCurve.evaluate_stack`, with `x` among the reference points of `fit_points`."""
    merged = merge_points(fit_points, x)
    values = curve.evaluate_stack(merged.x, params, fixed, differentiates)
    axes = tuple(range(1, values.ndim - 1))
    values = np.take_along_axis(values, np.expand_dims(merged.indices, axes), -1)
    return np.where(np.expand_dims(np.isnan(x).any(axis=1), axes), np.nan, values)
