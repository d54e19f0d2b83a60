"""The mean response against one predictor of a model that has several."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxreg.data.columns import format_truncated_list, get_names_by_text
from jaxreg.data.settings import check_level
from jaxreg.effects.inputs import Inputs
from jaxreg.effects.section import Section, check_values
from jaxreg.estimates.estimate import Estimate
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.plots.adaptive import AdaptiveCurves
from jaxreg.plots.arguments import check_result
from jaxreg.plots.canvas import COLORS, INK, choose_evenly, draw_points, get_axes, label_axes
from jaxreg.plots.legends import make_room_for_legend
from jaxreg.reports.numbers import format_number

_MAX_SEEDS = 2000
_MAX_TICKS = 500
_MAX_LEVELS = 100
_MAX_HELD_LABELS = 4
_TITLE_WIDTH = 70


def effect(
    result: Fit | Draws,
    predictor: str,
    *,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean response against the column `predictor`, with its confidence band.

    Other columns are held at their values in `at`; or else a number at its mean, a category at its
    most frequent level, and absorbed effects at the levels of the row with the median fitted value.
    `by` draws a curve for each level of a category, or for each quartile of a number. Points are
    partial residuals; under a link, ticks mark the data's x instead.
    """
    estimate = get_estimate(check_result(result, Fit, Draws))
    check_level(level)
    inputs = Inputs.from_observations(estimate.data)
    inputs.check_names([predictor], "predictor")
    inputs.check_names([] if by is None else [by], "by")
    at = check_values(at)
    if by == predictor or predictor in at or by in at:
        raise ValueError("`predictor`, `by` and `at` must name different columns.")
    held = {
        name: at[name] if name in at else _find_typical_value(inputs, name)
        for name in inputs.names
        if name not in (predictor, by)
    }
    for name, absorbed_level in _find_typical_labels(estimate, inputs).items():
        held[name] = at.get(name, absorbed_level)
    by_values = [{}] if by is None else [{by: value} for value in _list_by_values(inputs, by)]
    sections = [
        Section.from_values(estimate, inputs, predictor, at | held | value) for value in by_values
    ]
    levels = inputs.list_levels(predictor)
    if levels is not None and len(levels) > _MAX_LEVELS:
        raise ValueError(f"`predictor` is limited to {_MAX_LEVELS} levels; got {len(levels):,}.")
    ax = get_axes(ax)
    for index, (section, value) in enumerate(zip(sections, by_values, strict=True)):
        label = _format_values(value)[0] if value else f"mean, with {level * 100:g}% confidence"
        if levels is None:
            _draw_curve(ax, result, section, level, COLORS[index], label)
        else:
            offset = 0.5 * (index - (len(sections) - 1) / 2) / len(sections)
            values = _evaluate_band(result, section, level, np.array(list(levels.values())))
            positions = np.arange(len(levels)) + offset
            ax.vlines(positions, values[1], values[2], color=COLORS[index])
            ax.plot(positions, values[0], "o", color=COLORS[index], label=label)
    if levels is None:
        _draw_rows(ax, sections, by)
    else:
        ax.set_xticks(range(len(levels)), list(map(str, levels)), parse_math=False)
        ax.set_xlim(-0.5, len(levels) - 0.5)
    if held:
        title = "at " + format_truncated_list(_format_values(held), _MAX_HELD_LABELS)
        # The placeholder keeps each name on one line with its value.
        title = textwrap.fill(title.replace(" = ", "\0=\0"), _TITLE_WIDTH).replace("\0", " ")
        ax.set_title(title, loc="left", fontsize="small", parse_math=False)
    data = estimate.data
    y_label = data.y_name if data.sizes is None else f"{data.y_name} / {data.size_name}"
    make_room_for_legend(label_axes(ax, predictor, y_label))
    return ax


def _find_typical_value(inputs: Inputs, name: str) -> object:
    values = inputs.get_column(name)[0]
    weights = inputs.weights[0]
    if (levels := inputs.list_levels(name)) is None:
        return float(values @ weights)
    codes = np.searchsorted(list(levels.values()), values)
    return list(levels)[np.bincount(codes, weights).argmax()]


def _find_typical_labels(estimate: Estimate, inputs: Inputs) -> dict[str, object]:
    """Return the absorbed levels of the row whose fitted mean is the median of those not 0."""
    names = [name for name in inputs.absorbed_names if name not in inputs.names]
    if not names:
        return {}
    data = estimate.data
    means = (estimate.fitted / data.row_sizes)[0]
    rows = np.flatnonzero(data.used[0] & (means != 0))
    row = np.flatnonzero(data.kept)[rows[np.argsort(means[rows])[len(rows) // 2]]]
    columns = get_names_by_text(data.table)
    return {name: np.asarray(data.table[columns[name]])[row] for name in names}


def _list_by_values(inputs: Inputs, name: str) -> list[object]:
    if (levels := inputs.list_levels(name)) is None:
        values = inputs.get_column(name)[0, inputs.weights[0] > 0]
        distinct = np.unique(values)
        if len(distinct) > len(COLORS):
            distinct = np.unique(np.quantile(values, [0.25, 0.5, 0.75]))
        return distinct.tolist()
    if len(levels) > len(COLORS):
        raise ValueError(
            f"`by` is limited to {len(COLORS)} levels; {name!r} has {len(levels):,}. Plot some "
            f"with `at={{{name!r}: level}}`."
        )
    return list(levels)


def _format_values(values: Mapping[str, object]) -> list[str]:
    return [
        f"{name} = {format_number(value, 4) if isinstance(value, float) else value}"
        for name, value in values.items()
    ]


def _evaluate_band(
    result: Fit | Draws, section: Section, level: float, x: np.ndarray
) -> np.ndarray:
    """Return the mean response at `x`, and then its lower and upper limits."""
    points, is_defined = section.build_argument(x[None])
    prediction = result.predict(points)
    curves = np.vstack([prediction.mean, prediction.confidence_band(level).T])
    return np.where(is_defined, curves, np.nan)


def _draw_curve(
    ax: Axes, result: Fit | Draws, section: Section, level: float, color: str, label: str
) -> None:
    curves = AdaptiveCurves(
        ax,
        lambda x: _evaluate_band(result, section, level, x),
        _thin_values(section.row_values[0], _MAX_SEEDS),
        lambda x: section.compute_mean(x[None]),
    )
    curves.draw_band(1, color, None, alpha=0.25, zorder=2.6)
    curves.draw_line(0, color, label, zorder=2.7)


def _draw_rows(ax: Axes, sections: list[Section], by: str | None) -> None:
    """Draw the partial residuals if they lie about the curves, and otherwise the data's x."""
    section = sections[0]
    estimate = section.estimate
    x = section.row_values[0]
    row_sections = np.zeros(len(x), int)
    if by is not None:
        by_values = [item.held[section.inputs.names.index(by)] for item in sections]
        row_sections = np.abs(section.inputs.get_column(by).T - by_values).argmin(axis=-1)
    if estimate.family.has_link_scale:
        ticks = _thin_values(x, _MAX_TICKS)
        transform = ax.get_xaxis_transform()
        ax.plot(ticks, np.full(len(ticks), 0.015), "|", color=INK, alpha=0.4, transform=transform)
        return
    y = estimate.residuals[0].copy()
    for index, item in enumerate(sections):
        if (is_member := row_sections == index).any():
            y[is_member] += item.compute_mean(x[None, is_member])[0]
    if by is None:
        draw_points(ax, x, y, label="partial residuals", alpha=0.5)
    else:
        draw_points(ax, x, y, row_sections.astype(float), len(sections), alpha=0.5)


def _thin_values(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return evenly spaced order statistics of `values`, from the least to the greatest."""
    ordered = np.sort(values[~np.isnan(values)])
    return ordered[choose_evenly(len(ordered), max_count)]
