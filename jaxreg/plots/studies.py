"""Figures of a Monte Carlo study."""

__lazy_modules__ = ["scipy.stats"]

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.stats import binom

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_choice
from jaxreg.numerics.stacks import divide
from jaxreg.plots.arguments import check_kind
from jaxreg.plots.canvas import (
    COLORS,
    INK,
    RED,
    SKY,
    AxesGrid,
    disable_math_text,
    draw_lines,
    get_panels,
    label_axes,
)
from jaxreg.plots.reliability import compute_wilson_interval
from jaxreg.studies.performance import is_covered
from jaxreg.studies.records import TEST
from jaxreg.studies.result import Study
from jaxreg.studies.scenarios import Scenario, format_scenario

_MARKERS = "osD^v<>PX*h"
_MAX_PANELS = 12
_MAX_SCENARIOS = 100
_MAX_LINES = 1000
_RANKS_PER_BIN = 20
_MAX_RANK_BINS = 20
_GRAY = "#999999"


def coverage(
    study: Study,
    names: str | Sequence[str] | None = None,
    *,
    scenario: Scenario | None = None,
    failed: str = "count",
    ax: AxesGrid | None = None,
) -> np.ndarray:
    """Plot each method's coverage in each scenario, with its 95% Wilson interval.

    There is a panel for each of `names`. `scenario` keeps only the scenarios that have its
    entries, and `failed` is as for `Study.summary`.
    """
    check_kind(study, Study)
    study = Study(study.record.filter_scenarios(scenario))
    estimated = dict.fromkeys(
        cell.name for cell in study.record.iterate_cells() if not cell.is_test
    )
    if not estimated:
        raise ValueError("This study has only tests, which have no coverage. Use `plots.power`.")
    names = _select_panels("names", names, tuple(estimated))
    if len(study.scenarios) > _MAX_SCENARIOS:
        raise ValueError(
            f"A plot shows up to {_MAX_SCENARIOS} scenarios; got {len(study.scenarios)}. Choose "
            "with `scenario`."
        )
    table = study.summary(failed=failed)[["coverage", "failure_rate"]].to_numpy()
    methods = study.methods
    has_one_scenario = len(study.scenarios) == 1
    percentages = np.full((len(study.names), len(methods), len(study.scenarios), 3), np.nan)
    for cell, (proportion, failure_rate) in zip(study.record.iterate_cells(), table, strict=True):
        count = len(cell.records.values[cell.selection])
        if failed == "drop":
            count *= 1 - failure_rate
        index = (
            study.names.index(cell.name),
            methods.index(cell.label),
            study.scenarios.index(cell.scenario),
        )
        percentages[index] = 100 * np.array(
            [proportion, *compute_wilson_interval(proportion, count)]
        )
    ticks = methods if has_one_scenario else _format_scenario_labels(study.scenarios)
    height = 1.3 + len(ticks) * (0.3 if has_one_scenario else max(0.3, 0.1 * len(methods) + 0.08))
    grid = get_panels(ax, len(names), (6.4 if len(names) == 1 else 4.4, max(height, 2.6)))
    offsets = 0.7 * (np.arange(len(methods)) - (len(methods) - 1) / 2) / len(methods)
    for name, panel in zip(names, grid, strict=True):
        for k, (values, *limits) in enumerate(percentages[study.names.index(name)].mT):
            rows = [k] if has_one_scenario else np.arange(len(ticks)) + offsets[k]
            panel.errorbar(
                values, rows, xerr=np.abs(limits - values), linewidth=1, **_get_method_style(k)
            )
        for row in range(1, len(ticks), 2):
            panel.axhspan(row - 0.5, row + 0.5, color="#F2F2F2", linewidth=0, zorder=0)
        panel.axvline(100 * study.level, color=INK, linestyle="--", linewidth=1, zorder=1)
        panel.set_ylim(len(ticks) - 0.5, -0.5)
        panel.set_yticks(range(len(ticks)), ticks, parse_math=False, fontsize="small")
        panel.tick_params(labelleft=ax is not None or _is_first_column(panel))
        panel.set_title(name, loc="left", fontsize="medium", parse_math=False)
        label_axes(panel, f"coverage of {study.level * 100:g}% intervals (%)", "", legend=False)
    if not has_one_scenario:
        _add_legend(
            grid,
            ax,
            {method: Line2D([], [], **_get_method_style(k)) for k, method in enumerate(methods)},
        )
    return grid


def power(
    study: Study,
    along: str | None = None,
    *,
    name: str | None = None,
    null: float = 0.0,
    scenario: Scenario | None = None,
    ax: AxesGrid | None = None,
) -> np.ndarray:
    """Plot each method's rejection rate against an entry of the scenarios, with 95% Wilson bars.

    `along` names that entry, and may be left out if only one varies. There is a panel for each
    combination of the others, and `scenario` keeps only those that have its entries. Tests are
    drawn with any intervals for the parameter `name`, which reject where they exclude `null`.
    """
    check_kind(study, Study)
    study = Study(study.record.filter_scenarios(scenario))
    varying = _find_varying_keys(study.scenarios)
    if along is None and len(varying) == 1:
        along = varying[0]
    keys = tuple(dict.fromkeys(key for entries in study.scenarios for key in entries))
    if not keys:
        raise ValueError("A plot of power needs a study with `scenarios`, such as effect sizes.")
    along = check_choice("along", keys[0] if len(keys) == 1 and not along else along, keys)
    names = [parameter for parameter in study.names if parameter != TEST]
    if names and (name is not None or TEST not in study.names or len(names) == 1):
        name = check_choice("name", names[0] if len(names) == 1 and not name else name, names)
    lines: dict[str, dict[str, list[tuple[Any, float, int]]]] = {}
    rates = study.summary(null=null)["rejection_rate"]
    for cell, rate in zip(study.record.iterate_cells(), rates, strict=True):
        if cell.name in (name, TEST):
            title = format_scenario({k: cell.scenario.get(k) for k in varying if k != along})
            points = lines.setdefault(title, {}).setdefault(cell.label, [])
            points.append((cell.scenario.get(along), rate, len(cell.p_values)))
    titles = _select_panels("scenario", None, tuple(lines))
    values = list(dict.fromkeys(entries.get(along) for entries in study.scenarios))
    is_numeric = all(isinstance(value, int | float) for value in values)
    styles = {
        method: _get_method_style(k) | {"linestyle": "-" if is_numeric else "none"}
        for k, method in enumerate(study.methods)
    }
    grid = get_panels(ax, len(titles), (5.6 if len(titles) == 1 else 3.8, 3.6))
    for title, panel in zip(titles, grid, strict=True):
        for method, points in lines[title].items():
            rows = [(x if is_numeric else values.index(x), *others) for x, *others in points]
            x, rate, count = np.array(sorted(rows), float).T
            limits = compute_wilson_interval(rate, count)
            errors = 100 * np.abs(limits - rate)
            panel.errorbar(x, 100 * rate, errors, linewidth=1, **styles[method])
        if not is_numeric:
            panel.set_xticks(range(len(values)), list(map(str, values)), parse_math=False)
        alpha = 100 * (1 - study.level)
        panel.axhline(alpha, color=INK, linestyle="--", linewidth=1, zorder=1)
        panel.set_title(title, loc="left", fontsize="medium", parse_math=False)
        y_label = (
            f"% rejected by {alpha:g}% tests" if ax is not None or _is_first_column(panel) else ""
        )
        label_axes(panel, along, y_label, legend=False)
    top = max(panel.dataLim.y1 for panel in grid)
    for panel in grid:
        panel.set_ylim(-0.02 * top, 1.04 * top)
    drawn = {method for panel_lines in lines.values() for method in panel_lines}
    _add_legend(grid, ax, {m: Line2D([], [], **styles[m]) for m in study.methods if m in drawn})
    return grid


def ranks(
    study: Study,
    names: str | Sequence[str] | None = None,
    *,
    scenario: Scenario | None = None,
    ax: AxesGrid | None = None,
) -> np.ndarray:
    """Plot the ranks of simulated truths among each posterior's draws (Talts et al. 2018).

    There is a panel for each of `names`. A calibrated posterior's histogram is flat, with 99% of
    its bars in the band. A U shape shows one that is too narrow, and a slope shows a bias.
    """
    check_kind(study, Study)
    record = study.record.select_scenario(scenario)
    cells = [cell for cell in record.iterate_cells() if not np.isnan(cell.ranks).all()]
    if not cells:
        raise ValueError(
            "This study has no ranks. They need a posterior among its methods, and a `simulate` "
            "that returns its own truth."
        )
    names = _select_panels("names", names, tuple(dict.fromkeys(cell.name for cell in cells)))
    count = min(int(np.count_nonzero(~np.isnan(cell.ranks))) for cell in cells)
    bin_count = int(np.clip(count // _RANKS_PER_BIN, 2, _MAX_RANK_BINS))
    band = np.array(binom.interval(0.99, count, 1 / bin_count)) * bin_count / count
    colors = {method: _get_method_style(k)["color"] for k, method in enumerate(study.methods)}
    grid = get_panels(ax, len(names), (4.8 if len(names) == 1 else 3.4, 3.2))
    for name, panel in zip(names, grid, strict=True):
        panel.axhspan(*band, color="#E6E6E6", linewidth=0, zorder=0)
        for cell in cells:
            if cell.name == name:
                values = cell.ranks[~np.isnan(cell.ranks)]
                histogram = np.histogram(values, bin_count, (0, 1), density=True)
                panel.stairs(*histogram, baseline=None, color=colors[cell.label], linewidth=1.5)
        panel.set_xlim(0, 1)
        panel.set_ylim(bottom=0)
        panel.set_title(name, loc="left", fontsize="medium", parse_math=False)
        y_label = "density" if ax is not None or _is_first_column(panel) else ""
        label_axes(panel, "share of draws below the truth", y_label, legend=False)
    _add_legend(grid, ax, {cell.label: Line2D([], [], color=colors[cell.label]) for cell in cells})
    return grid


def zip_plot(
    study: Study,
    name: str | None = None,
    *,
    scenario: Scenario | None = None,
    methods: str | Sequence[str] | None = None,
    ax: AxesGrid | None = None,
) -> np.ndarray:
    """Plot every interval for one parameter in one scenario, with the misses at the top.

    There is a panel for each of `methods`. Intervals are ranked by how far the truth lies toward
    their limit, so if a method has nominal coverage, the colour changes at the dashed line (Morris,
    White and Crowther 2019). Above 1,000 replications, evenly spaced ranks represent the rest.
    """
    check_kind(study, Study)
    study = Study(study.record.select_scenario(scenario))
    if name is None and len(study.names) > 1:
        raise ValueError(
            f"`name` must be one of {format_truncated_list(list(map(repr, study.names)), 20)}; "
            "got None."
        )
    name = check_choice("name", study.names[0] if name is None else name, study.names)
    cells = [cell for cell in study.record.iterate_cells() if cell.name == name]
    values_by_method = {cell.label: cell.values for cell in cells}
    truth = cells[0].truth
    x_label = name
    if cells[0].records.truths is not None:
        shifts = np.array([1, 0, 1, 1])
        values_by_method = {
            cell.label: cell.values - cell.true_values[:, None] * shifts for cell in cells
        }
        truth = 0
        x_label = f"{name}, less its truth"
    methods = _select_panels("methods", methods, tuple(values_by_method))
    x_limits = _compute_x_limits(
        np.concatenate([values_by_method[method][:, 2:] for method in methods]), truth
    )
    grid = get_panels(ax, len(methods), (4.4 if len(methods) == 1 else 3.0, 3.8))
    for method, panel in zip(methods, grid, strict=True):
        proportion = _draw_zip(panel, values_by_method[method], truth, x_limits)
        panel.axhline(100 * study.level, color=INK, linestyle="--", linewidth=1)
        title = f"{method}: {proportion:.1%}"
        panel.set_title(title, loc="left", fontsize="medium", parse_math=False)
        y_label = "centile" if ax is not None or _is_first_column(panel) else ""
        label_axes(panel, x_label, y_label, legend=False)
    colors_by_label = {"covers": SKY, "misses": RED}
    if any(np.isnan(values_by_method[method][:, 2]).any() for method in methods):
        colors_by_label["no interval"] = _GRAY
    _add_legend(
        grid, ax, {text: Line2D([], [], color=color) for text, color in colors_by_label.items()}
    )
    return grid


def _draw_zip(ax: Axes, values: np.ndarray, truth: float, x_limits: np.ndarray) -> float:
    """Draw one method's intervals, and return the proportion that contain `truth`."""
    estimate, _, lower, upper = values.T
    is_hit = is_covered(lower, upper, truth)
    center = np.clip(estimate, lower, upper)
    relative_distance = np.abs(
        divide(truth - center, np.where(truth > center, upper, lower) - center)
    )
    kind = np.where(is_hit, 0, np.where(np.isnan(lower), 2, 1))
    order = np.lexsort(
        (np.where(truth == center, 0, relative_distance), np.isinf(values[:, 2:]).any(-1), kind)
    )
    line_count = min(len(order), _MAX_LINES)
    centiles = (np.arange(line_count) + 0.5) / line_count
    plotted_indices = order[(centiles * len(order)).astype(int)]
    endpoints = np.clip(
        np.where(kind[plotted_indices, None] == 2, x_limits, values[plotted_indices, 2:]), *x_limits
    )
    colors = to_rgba_array([SKY, RED, _GRAY])[kind[plotted_indices]]
    line_width = np.clip(250 / line_count, 0.4, 1.5)
    draw_lines(ax, endpoints, 100 * centiles[:, None], None, colors, linewidths=line_width)
    ax.axvline(truth, color=INK, linewidth=1)
    ax.set(xlim=x_limits, ylim=(0, 100))
    ax.xaxis.set_major_locator(MaxNLocator(4))
    return float(is_hit.mean())


def _compute_x_limits(limits: np.ndarray, truth: float) -> np.ndarray:
    """Return x limits that contain `truth` and the central 99% of the finite `limits`."""
    limits = limits[np.isfinite(limits)]
    if not len(limits):
        raise ValueError("There are no finite intervals to plot.")
    endpoints = np.quantile(limits, [0.005, 0.995])
    endpoints = np.array([min(endpoints[0], truth), max(endpoints[1], truth)])
    return endpoints + np.array([-0.1, 0.1]) * (np.ptp(endpoints) or abs(truth) or 1)


def _select_panels(
    argument: str, selection: str | Sequence[str] | None, choices: tuple[str, ...]
) -> list[str]:
    """Validate `selection`, the value of `argument`, and return the `choices` that it names."""
    selected = (
        choices if selection is None else [selection] if isinstance(selection, str) else selection
    )
    if not 0 < len(selected) <= _MAX_PANELS:
        raise ValueError(
            f"A plot has from 1 to {_MAX_PANELS} panels; got {len(selected)}. Choose with "
            f"`{argument}`."
        )
    return [check_choice(argument, name, choices) for name in selected]


def _find_varying_keys(scenarios: tuple[Scenario, ...]) -> list[str]:
    keys = dict.fromkeys(key for scenario in scenarios for key in scenario)
    return [key for key in keys if len({scenario.get(key) for scenario in scenarios}) > 1]


def _format_scenario_labels(scenarios: tuple[Scenario, ...]) -> list[str]:
    """Name each scenario by the entries that are not the same in all of them."""
    varying = _find_varying_keys(scenarios)
    varying_entries = (
        {key: value for key, value in scenario.items() if key in varying} for scenario in scenarios
    )
    return [textwrap.fill(format_scenario(entries), 50) for entries in varying_entries]


def _get_method_style(index: int) -> dict[str, Any]:
    color = COLORS[index % len(COLORS)]
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": color, "marker": marker, "markersize": 4.5, "linestyle": "none"}


def _is_first_column(panel: Axes) -> bool:
    subplot_spec = panel.get_subplotspec()
    assert subplot_spec is not None
    return subplot_spec.is_first_col()


def _add_legend(grid: np.ndarray, ax: AxesGrid | None, entries: dict[str, Line2D]) -> None:
    """Add a legend above the figure if `ax` is None, or else inside the first axes of `grid`."""
    figure = grid[0].figure
    character_count = 14 * figure.bbox.width / figure.dpi
    column_count = max(1, int(character_count / (7 + max(map(len, entries)))))
    figure_settings = {"loc": "outside upper center", "ncols": column_count, "frameon": False}
    parent, settings = (figure, figure_settings) if ax is None else (grid[0], {})
    # Matplotlib would leave out a label that starts with an underscore.
    disable_math_text(
        parent.legend(entries.values(), [f" {k}" for k in entries], fontsize="small", **settings)
    )
