"""Drawing primitives shared by all plots: axes, colors, labels, points, lines and histograms."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import Collection, LineCollection
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm
from matplotlib.legend import Legend

from jaxreg.numerics.stacks import divide
from jaxreg.plots.legends import find_legend_location

type AxesGrid = Axes | Sequence[Axes] | Sequence[Sequence[Axes]] | np.ndarray

# Okabe and Ito's palette, which is distinguishable under the common color vision deficiencies.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PINK = "#CC79A7"
SKY = "#56B4E9"
COLORS = (BLUE, ORANGE, GREEN, RED, PINK, SKY)
INK = "#333333"
AXES_SIZE = (5.6, 4.0)
MAX_MARKERS = 20_000
_MESH_SIZE = 200
_MISSING_COLOR = "#BBBBBB"
_VALUE_COLORMAP = plt.get_cmap("viridis").with_extremes(bad=_MISSING_COLOR)
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list("density", ["#8C8C8C", "#101010"])


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax` or, if it is None, the axes of a new figure."""
    return get_panels(ax, 1, AXES_SIZE)[0]


def get_panels(ax: AxesGrid | None, count: int, size: tuple[float, float]) -> np.ndarray:
    """Return `count` axes as a flat array: `ax`, or a new grid with panels of `size` inches."""
    if ax is not None:
        user_axes = np.asarray(ax, object).ravel()
        if len(user_axes) != count:
            raise ValueError(f"`ax` must hold {count} axes; got {len(user_axes)}.")
        return user_axes
    columns = count if count <= 4 else 3 if count <= 9 else 4
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, k + 1) for k in range(count)])


def label_axes(ax: Axes, x: str, y: str, legend: bool | str = True) -> Axes:
    """Set the axis labels, with TeX parsing disabled. `legend` is a flag or a legend location."""
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    if legend and (count := len(ax.get_legend_handles_labels()[0])):
        location: Any = find_legend_location(ax) if legend is True else legend
        disable_math_text(ax.legend(fontsize="small", loc=location, ncols=1 + count // 8))
    return ax


def disable_math_text(legend: Legend) -> Legend:
    """Disable TeX parsing of the text of `legend`, and return it."""
    for text in legend.get_texts():
        text.set_parse_math(False)
    return legend


def choose_evenly(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def draw_points(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    values: np.ndarray | None = None,
    n_levels: int = 0,
    **style: Any,
) -> Collection:
    """Draw markers or, above `MAX_MARKERS` points, a mesh in which single points stay visible.

    `values` sets the colors; a mesh cell has the mean of its points' values. If `n_levels` is
    nonzero, `values` are category codes, and a cell has the code of its last point.
    """
    color_options: dict[str, Any] = {"cmap": _VALUE_COLORMAP}
    if n_levels:
        fits_palette = n_levels <= len(COLORS)
        colormap = (
            ListedColormap(COLORS[:n_levels])
            if fits_palette
            else _VALUE_COLORMAP.resampled(n_levels)
        )
        color_options = {
            "cmap": colormap.with_extremes(bad=_MISSING_COLOR),
            "vmin": -0.5,
            "vmax": n_levels - 0.5,
        }
    is_finite = np.isfinite(x) & np.isfinite(y)
    x = x[is_finite]
    y = y[is_finite]
    values = None if values is None else values[is_finite]
    if len(x) <= MAX_MARKERS:
        size, alpha = (18, 0.85) if len(x) <= 300 else (6, 0.5)
        settings: dict[str, Any] = {"s": size, "alpha": alpha, "linewidths": 0}
        settings |= (
            {"color": INK}
            if values is None
            else {"c": values, "plotnonfinite": True, **color_options}
        )
        return ax.scatter(x, y, **(settings | style))
    edges = [np.histogram_bin_edges([v.min(), v.max()], _MESH_SIZE) for v in (x, y)]
    column, row = (
        np.minimum(((v - e[0]) * (_MESH_SIZE / (e[-1] - e[0]))).astype(int), _MESH_SIZE - 1)
        for v, e in zip((x, y), edges, strict=True)
    )
    cells = row * _MESH_SIZE + column
    counts = np.bincount(cells, minlength=_MESH_SIZE**2)
    if values is None:
        cell_values = np.where(counts > 0, counts, np.nan)
        color_options.update(cmap=_DENSITY_COLORMAP, norm=LogNorm(1))
    else:
        has_value = np.isfinite(values)
        sums, counts = (
            np.bincount(cells[has_value], v, _MESH_SIZE**2) for v in (values[has_value], None)
        )
        cell_values = divide(sums, counts)
        color_options["cmap"] = color_options["cmap"].with_extremes(bad="none")
        if n_levels:
            # The mean of two category codes could be the code of a third category.
            cell_values[cells[has_value]] = values[has_value]
    mesh = ax.pcolormesh(
        *edges,
        cell_values.reshape(_MESH_SIZE, _MESH_SIZE),
        rasterized=True,
        gid="density",
        **color_options,
    )
    if values is None:
        ax.plot([], [], "s", color=INK, label="density")
    mesh.sticky_edges.x.clear()
    mesh.sticky_edges.y.clear()
    return mesh


def draw_lines(
    ax: Axes, x: np.ndarray, y: np.ndarray, text: str | None, colors: Sequence[str], **style: Any
) -> LineCollection:
    """Draw one line per row as a single artist, which is much faster than one artist per line."""
    collection = LineCollection(build_segments(x, y), colors=colors, **style)
    ax.add_collection(collection)
    ax.autoscale_view()
    if text is not None:
        ax.plot([], [], color=colors[0], alpha=max(style["alpha"], 0.5), linewidth=1, label=text)
    return collection


def build_segments(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Return the vertices of a line for each row of `x` and `y`, which are broadcast."""
    return list(np.stack(np.broadcast_arrays(x, y), axis=-1))


def draw_histogram(ax: Axes, values: np.ndarray, label: str | None = None) -> np.ndarray:
    """Draw a density histogram of the finite `values`, and return the bin edges."""
    values = values[np.isfinite(values)]
    if not len(values):
        raise ValueError("There are no finite values to plot.")
    bins = int(np.clip(2 * len(values) ** (1 / 3), 5, 80))
    center = values.mean()
    half_width = max(np.ptp(values), 1e-13 * np.abs(values).max()) or 1
    bin_range = (
        (values.min(), values.max())
        if half_width == np.ptp(values)
        else (center - half_width, center + half_width)
    )
    density, edges = np.histogram(values, bins, bin_range, density=True)
    ax.stairs(density, edges, fill=True, color=BLUE, alpha=0.6, label=label)
    ax.margins(y=0.35)  # Space for the legend.
    return edges
