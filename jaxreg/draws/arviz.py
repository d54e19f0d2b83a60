"""Every call to ArviZ."""

__lazy_modules__ = ["arviz", "jaxreg.draws.lazy_array", "xarray"]

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import arviz
import numpy as np
import xarray
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxreg.draws.lazy_array import wrap_lazily
from jaxreg.draws.skew import SkewTransform

# How far a density extends from the median, in widths of the central 90% interval.
_MAX_DISTANCE = 4
# ArviZ's own functions add the last two.
DIMENSIONS = ("chain", "draw", "dataset", "row", "group_label", "group", "sample")


class DeferredArray(NamedTuple):
    """An array that is computed when it is first read."""

    compute: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: type


class Variable(NamedTuple):
    """An array, and the names of its axes after any ``chain`` and ``draw`` axes."""

    values: np.ndarray | DeferredArray
    dims: tuple[str, ...] = ()


def compute_hdi(draws: Float[np.ndarray, "... draws"], level: float) -> Float[np.ndarray, "... 2"]:
    """Return the narrowest intervals containing a fraction `level` of the non-NaN `draws`."""
    limits = np.full((*draws.shape[:-1], 2), np.nan)
    # One series at a time, since each has its own number of NaN draws.
    for index in np.ndindex(draws.shape[:-1]):
        values = draws[index][~np.isnan(draws[index])]
        if len(values) * (1 - level) >= 1:
            limits[index] = arviz.hdi(values, level)
    return limits


def estimate_density(draws: Float[np.ndarray, " draws"]) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid, which may be one point, and a kernel density on it without the far tails."""
    draws = draws[np.isfinite(draws)]
    if not len(draws):
        return np.full(1, np.nan), np.full(1, np.nan)
    if (transform := SkewTransform.estimate(draws)) is None:
        return _run_kde(draws)
    grid, densities = _run_kde(transform.apply(draws))
    grid = transform.invert(grid)
    low, center, high = np.quantile(draws, [0.05, 0.5, 0.95])
    is_shown = np.abs(grid - center) < _MAX_DISTANCE * (high - low)
    return grid[is_shown], (densities * transform.compute_derivative(grid))[is_shown]


def _run_kde(draws: Float[np.ndarray, " draws"]) -> tuple[np.ndarray, np.ndarray]:
    low, center, high = np.quantile(draws, [0.05, 0.5, 0.95])
    if high - low <= 1e-14 * abs(center):
        return np.array([center]), np.ones(1)
    scaled = (draws - center) / (high - low)
    inliers = scaled[np.abs(scaled) < _MAX_DISTANCE]
    bandwidth = 0.35 * len(inliers) ** -0.2
    grid, densities = arviz.kde(inliers, bw=bandwidth)[:2]
    return center + (high - low) * grid, densities / (high - low) * len(inliers) / len(draws)


def build_data_tree(
    groups: Mapping[str, Mapping[str, Variable]], coords: Mapping[str, ArrayLike]
) -> "xarray.DataTree":
    """Return ArviZ's container, without copying the arrays. `coords` may have unused entries."""
    datasets = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Mm]ore chains")
        # One group at a time, since two groups may have variables of one name and different axes.
        for group, variables in groups.items():
            datasets[group] = arviz.dict_to_dataset(
                {name: _wrap_values(variable.values) for name, variable in variables.items()},
                dims={name: list(variable.dims) for name, variable in variables.items()},
                coords=dict(coords),
                sample_dims=[] if group == "observed_data" else ["chain", "draw"],
            )
    return xarray.DataTree.from_dict(datasets)


def _wrap_values(values: np.ndarray | DeferredArray) -> Any:
    return wrap_lazily(*values) if isinstance(values, DeferredArray) else values


def estimate_pair_density(
    x: np.ndarray, y: np.ndarray, levels: list[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return a density ``(x, y)``, its two axes, and its contours that enclose `levels`."""
    # The time of ArviZ's convolution grows as the fourth power of the grid's size.
    return arviz.kde2d(x, y, gridsize=(64, 64), hdi_probs=levels)
