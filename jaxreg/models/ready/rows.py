"""The rows of a stack in order of x, which the filters behind the starting values read."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

# The median absolute difference of two independent standard normals.
_MEDIAN_DIFFERENCE = 0.9539


class SortedRows(NamedTuple):
    """Stacks in which the rows of weight 0 come last, and repeat the greatest x."""

    x: Float[np.ndarray, "datasets n"]
    weights: Float[np.ndarray, "datasets n"]
    order: Int[np.ndarray, "datasets n"]
    used_count: Int[np.ndarray, "datasets 1"]
    spacing: Float[np.ndarray, "datasets 1"]
    """The median distance between neighbouring distinct values of x."""
    min_spacing: Float[np.ndarray, "datasets 1"]

    @classmethod
    def from_data(cls, x: np.ndarray, weights: np.ndarray) -> Self:
        """Sort the rows of each data set."""
        is_used = weights > 0
        order = np.argsort(np.where(is_used, x, np.inf), axis=-1, kind="stable")
        used_count = np.maximum(is_used.sum(axis=-1, keepdims=True), 1)
        order_of_used = take_columns(order, np.minimum(np.arange(x.shape[-1]), used_count - 1))
        x = take_columns(x, order_of_used)
        gaps = np.diff(x, append=x[:, -1:])
        is_gap = gaps > 1e-9 * (x[:, -1:] - x[:, :1])
        spacing = np.nan_to_num(compute_median(gaps, is_gap), posinf=1.0)
        min_spacing = np.minimum(np.where(is_gap, gaps, np.inf).min(-1, keepdims=True), spacing)
        return cls(x, take_columns(weights, order), order_of_used, used_count, spacing, min_spacing)

    @property
    def span(self) -> Float[np.ndarray, "datasets 1"]:
        """The range of x, or `spacing` if that is greater."""
        return np.maximum(self.x[:, -1:] - self.x[:, :1], self.spacing)

    @property
    def first_step(self) -> Float[np.ndarray, "datasets 1"]:
        """The distance from the least x to the next distinct one."""
        distances = self.x - self.x[:, :1]
        return np.where(distances > 0, distances, self.span).min(axis=-1, keepdims=True)

    def sort_values(self, values: Float[np.ndarray, "datasets n"]) -> np.ndarray:
        """Return `values` in the order of `x`. Unused rows repeat the last used one."""
        return take_columns(values, self.order)

    def interpolate_x(self, ranks: Float[np.ndarray, "datasets k"]) -> np.ndarray:
        """Return x at fractional row numbers, which are clipped to the used rows."""
        ranks = np.clip(ranks, 0, self.used_count - 1)
        below = take_columns(self.x, np.floor(ranks).astype(int))
        return below + ranks % 1 * (take_columns(self.x, np.ceil(ranks).astype(int)) - below)

    def estimate_noise_sd(self, values: Float[np.ndarray, "datasets n"]) -> np.ndarray:
        """Return the noise sd of a row of weight 1, from the differences of sorted `values`."""
        weights = np.minimum(self.weights[:, 1:], self.weights[:, :-1])
        differences = np.abs(np.diff(values)) * np.sqrt(weights)
        return compute_median(differences, weights > 0) / _MEDIAN_DIFFERENCE


def take_columns(stack: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Index the last axis of `stack` by `indices`, either of which may be shared."""
    if len(stack) == 1:
        return stack[0][indices]
    return stack[:, indices[0]] if len(indices) == 1 else np.take_along_axis(stack, indices, -1)


def compute_median(values: np.ndarray, mask: np.ndarray) -> Float[np.ndarray, "datasets 1"]:
    """Return the upper median of the `values` within `mask`, or infinity if there are none."""
    ordered = np.sort(np.where(mask, values, np.inf), axis=-1)
    return take_columns(ordered, mask.sum(axis=-1, keepdims=True) // 2)
