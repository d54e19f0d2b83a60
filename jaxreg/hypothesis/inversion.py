"""Inverting a test: the null values at which its statistic meets its critical value."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.numerics.stacks import divide

# The tolerance keeps a level such as 1 - 0.95 from rounding below an attainable p-value.
_LEVEL_TOLERANCE = 1e-9
_MIN_GROWTH = 1.02
_MAX_GROWTH = 4.0
_MAX_EXCESS = 10.0


class SearchLimits(NamedTuple):
    """When the search for a limit ends."""

    tolerance: float
    max_steps: int
    max_ratio: float
    """A limit beyond this multiple of the first trial counts as unbounded."""


class DrawCounter(NamedTuple):
    """Turns resampled statistics into p-values. A NaN among them counts as extreme."""

    is_enumerated: bool = False
    """Random draws are joined by the data themselves, which an enumeration already holds."""
    repeats: Int[np.ndarray, " resamples"] | None = None
    """How many times each draw counts, if not once."""

    def compute_p_value(
        self, draws: Float[np.ndarray, "datasets resamples"], statistic: np.ndarray
    ) -> Float[np.ndarray, " datasets"]:
        """Return the share of `draws` that are at least `statistic`."""
        is_below = draws < statistic[:, None]
        total = draws.shape[1] + (0 if self.is_enumerated else 1)
        below_count = np.count_nonzero(is_below, axis=-1)
        if self.repeats is not None:
            repeated = np.flatnonzero(self.repeats > 1)
            extra = self.repeats[repeated] - 1
            total += extra.sum()
            below_count += is_below[:, repeated] @ extra
        return np.where(np.isnan(statistic), np.nan, (total - below_count) / total)

    def find_critical_value(
        self, draws: Float[np.ndarray, "datasets resamples"], alpha: float
    ) -> Float[np.ndarray, " datasets"]:
        """Return the statistic above which the p-value is at most `alpha`. It reorders `draws`."""
        if self.repeats is not None:
            draws = draws.repeat(self.repeats, axis=-1)
        added = 0 if self.is_enumerated else 1
        total = draws.shape[1]
        max_count = int(alpha * (total + added) + _LEVEL_TOLERANCE) - added
        if max_count < 0:
            return np.full(len(draws), np.inf)
        index = max(total - 1 - max_count, 0)
        draws.partition(index, axis=-1)
        return np.nan_to_num(draws[:, index], nan=np.inf, posinf=np.inf)


def find_crossing(
    compute_ratio: Callable[[np.ndarray], np.ndarray],
    first_trial: Float[np.ndarray, " datasets"],
    max_distance: Float[np.ndarray, " datasets"],
    limits: SearchLimits,
) -> Float[np.ndarray, " datasets"]:
    """Return the distance from the estimate at which `compute_ratio` reaches 1, or `max_distance`.

    The ratio is 0 at the estimate and nearly linear, and NaN counts as above 1. Its crossing is
    bracketed by extrapolation, and found by the Illinois form of regula falsi.
    """
    trial = np.minimum(first_trial, max_distance)
    is_done = ~((trial > 0) & np.isfinite(trial))
    result = trial.copy()
    trial = np.where(is_done, 0, trial)
    inner = np.stack([0 * trial, 0 * trial - 1])
    outer = np.full(inner.shape, np.nan)
    was_inside = np.ones(len(trial), bool)
    for _ in range(limits.max_steps):
        if is_done.all():
            break
        excess = np.fmin(compute_ratio(trial) - 1, _MAX_EXCESS)
        is_inside = excess < 0
        factors = np.stack([np.ones(len(trial)), np.where(is_inside == was_inside, 0.5, 1)])
        inner = np.where(is_inside, [trial, excess], inner * factors)
        outer = np.where(is_inside, outer * factors, [trial, excess])
        was_inside = is_inside
        is_bracketed = ~np.isnan(outer[0])
        width = outer[0] - inner[0]
        fraction = np.where(outer[1] < _MAX_EXCESS, divide(inner[1], inner[1] - outer[1]), 0.5)
        growth = np.clip(divide(_MIN_GROWTH, 1 + excess), _MIN_GROWTH, _MAX_GROWTH)
        is_root = (np.abs(excess) <= limits.tolerance) | (width <= limits.tolerance * trial)
        is_unbounded = ~is_bracketed & (
            (trial >= max_distance) | (trial > limits.max_ratio * first_trial)
        )
        next_trial = np.where(
            is_bracketed, inner[0] + fraction * width, np.minimum(trial * growth, max_distance)
        )
        best = np.where(is_root, trial, np.where(is_bracketed, next_trial, max_distance))
        result = np.where(is_done, result, best)
        is_done |= is_root | is_unbounded
        trial = np.where(is_done, trial, next_trial)
    return result
