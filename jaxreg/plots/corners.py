"""The corner plot: every pair of parameters, for several results at once."""

from collections.abc import Mapping, Sequence
from typing import cast

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D

from jaxreg.data.settings import check_level
from jaxreg.draws import arviz
from jaxreg.draws.modes import estimate_marginal_modes
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.imported import import_trees
from jaxreg.plots.arguments import Names, read_names, read_results
from jaxreg.plots.canvas import COLORS, INK, AxesGrid, disable_math_text
from jaxreg.reports.numbers import format_estimate, format_percent, get_reporting_precision

_MAX_PARAMETERS = 12
_CONTOUR_LEVELS = [0.68, 0.95]
_MAX_DRAWS = 50_000
_FIT_STYLE = {
    "color": INK,
    "marker": "+",
    "markersize": 13,
    "markeredgewidth": 1.3,
    "linestyle": "",
}
_TRUTH_STYLE = {"color": "#000000", "linestyle": "--", "linewidth": 0.9}
_MODE_STYLE = {
    "marker": "o",
    "markersize": 5,
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "linestyle": "",
}


def corner(
    *positional: Draws,
    names: Names = None,
    level: float = 0.95,
    truth: Mapping[str, float] | Sequence[float] | None = None,
    titles: bool = False,
    ax: AxesGrid | None = None,
    **named: Draws,
) -> np.ndarray:
    """Plot the 68% and 95% contours of each pair of parameters, and each one's density and HDI.

    Results are labelled by their keywords, as in ``corner(bootstrap=boot, bayes=post)``. Dots mark
    their joint modes, and a cross the single fit. `names` may add ``"noise_sd"``, whose dot is at
    its own mode. With `titles`, each density is titled with the modes and HDIs. `ax` is a square
    grid of axes, which is also what is returned. A result may be an ArviZ tree, as for `compare`.
    """
    imported = import_trees([*positional, *named.values()])
    named = dict(zip(named, imported[len(positional) :], strict=True))
    results = read_results(tuple(imported[: len(positional)]), named, Draws)
    names = read_names(results, names, _MAX_PARAMETERS)
    first = next(iter(results.values()))
    check_level(level)
    true_values = {k: v for k, v in _read_truth(truth, first.names).items() if k in names}
    fitted = dict(zip(first.fit.names, first.fit.params, strict=True))
    fitted |= {name: float(values[0]) for name, values in first.fit.record.nuisance.items()}
    if first.record.is_derived:
        # A marginal effect has the name of a coefficient, but not its value.
        fitted = {}
    grid = _get_grid(ax, len(names), len(results) if titles else 0)
    title_lines: dict[str, list[str]] = {name: [] for name in names}
    handles: list[Artist] = []
    spans: dict[str, list[float]] = {
        name: [true_values[name]] if name in true_values else [] for name in names
    }

    for (label, result), color in zip(results.items(), COLORS, strict=False):
        draws = {name: result[name] for name in names if name in result.record.all_names}
        mode = _estimate_modes(result, draws)
        for row, column in zip(*np.tril_indices(len(names)), strict=True):
            x = names[column]
            y = names[row]
            panel = grid[row, column]
            if row == column and x in draws:
                limits = arviz.compute_hdi(draws[x], level)
                spans[x] += _draw_marginal(panel, draws[x], limits, color)
                panel.plot(mode[x], 0, color=color, clip_on=False, zorder=6, **_MODE_STYLE)
                prefix = f"{label}: " if len(results) > 1 else ""
                title_lines[x].append(prefix + _format_limits(mode[x], *limits))
            elif x in draws and y in draws:
                _draw_contours(panel, draws[x], draws[y], color)
                panel.plot(mode[x], mode[y], color=color, zorder=6, **_MODE_STYLE)
        failed_fraction = np.isnan(result.draws).any(axis=-1).mean()
        if failed_fraction:
            label += f" ({format_percent(failed_fraction)} failed, not shown)"
        handles.append(Line2D([], [], color=color, label=label))
    handles.append(Patch(color=INK, alpha=0.2, linewidth=0, label=f"{level * 100:g}% HDI"))
    if len(names) > 1:
        handles.append(Line2D([], [], color=INK, linewidth=0.8, label="68% and 95% contours"))
    handles.append(Line2D([], [], color=INK, label="joint mode", **_MODE_STYLE))  # type: ignore[arg-type]
    if fitted.keys() & set(names):
        handles.append(Line2D([], [], label="single fit", **_FIT_STYLE))  # type: ignore[arg-type]
    if true_values:
        handles.append(Line2D([], [], label="truth", **_TRUTH_STYLE))  # type: ignore[arg-type]
    _format_panels(grid, names, spans, fitted, true_values)
    if titles:
        for panel, lines in zip(np.diagonal(grid), title_lines.values(), strict=True):
            panel.set_title("\n".join(lines), fontsize="x-small", parse_math=False)
    _add_legend(grid, handles)
    return grid


def _estimate_modes(result: Draws, draws: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Return the joint mode of `result`, with the marginal mode of any other entry of `draws`."""
    joint = dict(zip(result.names, result.map_estimate(), strict=True))
    return {
        name: joint[name] if name in joint else estimate_marginal_modes(values).item()
        for name, values in draws.items()
    }


def _format_limits(center: float, lower: float, upper: float) -> str:
    error = get_reporting_precision((upper - lower) / 4)
    return "{} [{}, {}]".format(*(format_estimate(v, error) for v in (center, lower, upper)))


def _read_truth(
    truth: Mapping[str, float] | Sequence[float] | None, names: tuple[str, ...]
) -> dict[str, float]:
    if truth is None:
        return {}
    if hasattr(truth, "keys"):
        return dict(cast("Mapping[str, float]", truth))
    if len(truth) != len(names):
        raise ValueError(
            f"`truth` needs a dict, or a value for each of {', '.join(names)}; "
            f"got {len(truth)} values."
        )
    return dict(zip(names, cast("Sequence[float]", truth), strict=True))


def _get_grid(ax: AxesGrid | None, k: int, title_line_count: int) -> np.ndarray:
    if ax is not None:
        grid = np.asarray(ax, object)
        if grid.size != k * k:
            raise ValueError(f"`ax` must be a {k} by {k} grid of axes; got {grid.size}.")
        return grid.reshape(k, k)
    side = {1: 3.6, 2: 2.5, 3: 2.0}.get(k, 1.5)
    margin = 1.05
    legend_width = 2 if k == 1 else 0
    size = np.array([k * side + margin + 0.15 + legend_width, k * side + margin + 0.15])
    size[1] += 0.13 * title_line_count
    left, bottom = margin / size
    right, top = (margin + k * side) / size
    spacing = {
        "left": left,
        "bottom": bottom,
        "right": right,
        "top": top,
        "wspace": 0.06,
        "hspace": 0.06,
    }
    return plt.subplots(k, k, figsize=size, squeeze=False, gridspec_kw=spacing)[1]


def _draw_marginal(ax: Axes, draws: np.ndarray, limits: np.ndarray, color: str) -> list[float]:
    """Draw a density, shaded between `limits`, and return the range that should be in view."""
    grid, density = arviz.estimate_density(draws)
    if len(grid) == 1:
        ax.axvline(grid[0], color=color)
        return list(grid)
    lower, upper = limits
    ax.plot(grid, density, color=color)
    ax.fill_between(
        grid, density, where=(lower <= grid) & (grid <= upper), color=color, alpha=0.2, linewidth=0
    )
    return list(np.clip(np.nanquantile(draws, [0.002, 0.998]), grid[0], grid[-1]))


def _draw_contours(ax: Axes, x: np.ndarray, y: np.ndarray, color: str) -> None:
    """Draw density contours, estimated in whitened coordinates to resolve high correlation."""
    pair = np.array([x, y])
    pair = pair[:, np.isfinite(pair).all(axis=0)][:, :_MAX_DRAWS]
    if pair.shape[1] < 20:
        return
    low, center, high = np.quantile(pair, [0.05, 0.5, 0.95], axis=1)
    if (high - low <= 1e-14 * np.abs(center)).any():
        return
    scaled = (pair - center[:, None]) / (high - low)[:, None]
    inliers = scaled[:, (np.abs(scaled) < 4).all(axis=0)]
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(inliers))
    covariance_factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-30))
    to_data = np.eye(3)
    to_data[:2, :2] = (high - low)[:, None] * covariance_factor
    to_data[:2, 2] = center
    # The far tails are excluded, so each contour's probability is rescaled to the inliers.
    levels = [
        min(level * scaled.shape[1] / inliers.shape[1], 0.99 + level / 200)
        for level in _CONTOUR_LEVELS
    ]
    whitened = np.linalg.solve(covariance_factor, inliers)
    # Two more points widen ArviZ's grid, so that the outer contour can close.
    whitened_x, whitened_y = np.column_stack(
        [whitened, whitened.min(axis=1) - 1, whitened.max(axis=1) + 1]
    )
    density, grid_x, grid_y, heights = arviz.estimate_pair_density(whitened_x, whitened_y, levels)
    transform = Affine2D(to_data) + ax.transData
    ax.contour(
        grid_x,
        grid_y,
        density.T,
        np.unique(heights),
        colors=color,
        linewidths=1.2,
        transform=transform,
    )


def _format_panels(
    grid: np.ndarray,
    names: list[str],
    spans: Mapping[str, list[float]],
    fitted: Mapping[str, float],
    true_values: Mapping[str, float],
) -> None:
    """Set each panel's limits and ticks, and mark the `fitted` and `true_values`."""
    axis_limits = {}
    for name, values in spans.items():
        visible_values = [*values, fitted.get(name, np.nan)]
        low = np.nanmin(visible_values)
        high = np.nanmax(visible_values)
        pad = 0.04 * (high - low) or 0.01 * abs(low) or 1
        axis_limits[name] = low - pad, high + pad
    for (row, column), panel in np.ndenumerate(grid):
        panel.set_visible(row >= column)
        if row < column:
            continue
        x = names[column]
        y = names[row]
        if row == column:
            panel.set(xlim=axis_limits[x], ylim=(0, None), yticks=[])
            panel.plot(fitted.get(x, np.nan), 0, clip_on=False, zorder=5, **_FIT_STYLE)
            panel.spines[["left", "top", "right"]].set_visible(False)
        else:
            panel.set(xlim=axis_limits[x], ylim=axis_limits[y])
            panel.plot(fitted.get(x, np.nan), fitted.get(y, np.nan), zorder=5, **_FIT_STYLE)
            _format_axis(panel, "y", y, axis_limits[y], column == 0, len(names))
        _format_axis(panel, "x", x, axis_limits[x], row == len(names) - 1, len(names))
        if x in true_values:
            panel.axvline(true_values[x], **_TRUTH_STYLE)
        if y in true_values and row > column:
            panel.axhline(true_values[y], **_TRUTH_STYLE)
    # Aligning any other panel would build and measure its ticks at each draw.
    grid[0, 0].figure.align_xlabels(grid[-1])
    grid[0, 0].figure.align_ylabels(grid[1:, 0])


def _format_axis(
    ax: Axes, axis_name: str, name: str, limits: tuple[float, float], has_labels: bool, k: int
) -> None:
    """Put a few short ticks on an axis, and move any offset or power of ten into its label."""
    low, high = limits
    axis = getattr(ax, f"{axis_name}axis")
    span = high - low
    offset = (
        float(np.round((low + high) / 2, -int(np.floor(np.log10(span))) - 1))
        if abs(low) > 300 * span
        else 0
    )
    power = int(np.floor(np.log10(max(abs(low - offset), abs(high - offset)))))
    power = 0 if -3 < power < 5 else power
    ticks = np.array(
        MaxNLocator(4, min_n_ticks=3).tick_values(*((np.array(limits) - offset) / 10.0**power))
    )
    positions = ticks * 10.0**power + offset
    is_inside = (positions > low + 0.04 * span) & (positions < high - 0.04 * span)
    if not has_labels:
        axis.set_ticks(positions[is_inside])
        axis.set_tick_params(**{"labelbottom" if axis_name == "x" else "labelleft": False})
        return
    texts = [f"{round(tick, 12) + 0:g}".replace("-", "−") for tick in ticks[is_inside]]
    rotation = 45 if axis_name == "x" and k > 3 else 0
    axis.set_ticks(positions[is_inside], texts, fontsize="small", rotation=rotation)
    text = _wrap_name(name, 18 if k > 3 else 26)
    if offset or power:
        text += "\n"
    if offset:
        sign = "+" if offset < 0 else "−"
        text += f"{sign} {abs(offset):.15g} "
    if power:
        text += f"/ 1e{power}"
    axis.set_label_text(text, parse_math=False, fontsize="medium")


def _wrap_name(name: str, width: int) -> str:
    """Wrap `name` to two lines of `width`, at a word boundary if that avoids truncation."""
    if len(name) <= width:
        return name
    break_indices = range(max(1, len(name) - width), width + 1)
    word_boundaries = [k for k in break_indices if name[k] in " [(" or name[k - 1] in "_.:,-/"]
    break_index = max(word_boundaries, default=width)
    second_line = name[break_index:].strip()
    if len(second_line) > width:
        second_line = "…" + second_line[1 - width :]
    return f"{name[:break_index]}\n{second_line}"


def _add_legend(grid: np.ndarray, handles: list[Artist]) -> None:
    legend_axes = grid[0, 0]
    k = len(grid)
    location = (
        {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
        if k < 3
        else {
            "loc": "upper right",
            "bbox_to_anchor": (1, 1),
            "bbox_transform": grid[0, -1].transAxes,
        }
    )
    size = "small" if k < 4 else "medium" if k < 6 else "large"
    legend = legend_axes.legend(handles=handles, frameon=False, fontsize=size, **location)
    disable_math_text(legend).set_in_layout(k == 1)
