"""Distributions of parameters and of scores, and the comparison of models."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.data.settings import check_choice
from jaxreg.plots.arguments import Names, check_result, read_names
from jaxreg.plots.canvas import (
    BLUE,
    COLORS,
    GREEN,
    INK,
    RED,
    SKY,
    AxesGrid,
    choose_evenly,
    draw_histogram,
    get_axes,
    get_panels,
    label_axes,
)
from jaxreg.reports.numbers import format_number, format_percent
from jaxreg.validation.result import Validation
from jaxreg.validation.selection import Selection

_MAX_PANELS = 36
_MAX_POINTS = 500


def parameters(
    boot: Bootstrap,
    names: Names = None,
    *,
    level: float = 0.95,
    truth: Mapping[str, float] | None = None,
    ax: AxesGrid | None = None,
) -> np.ndarray:
    """Plot each parameter's draws, with its estimate, its interval and any true value.

    `names` chooses among the parameters and ``"noise_sd"``.
    """
    check_result(boot, Bootstrap)
    names = read_names({"": boot}, names, _MAX_PANELS)
    draws = [boot[name] for name in names]
    summary = boot.record.build_table(level)
    grid = get_panels(ax, len(names), (3.8, 3.0))
    for name, values, panel in zip(names, draws, grid, strict=True):
        failed_fraction = np.isnan(values).mean()
        draw_histogram(
            panel,
            values,
            label=f"refits ({format_percent(failed_fraction)} failed)"
            if failed_fraction
            else "refits",
        )
        panel.axvline(summary.loc[name].iloc[0], color=INK, label=summary.columns[0])
        limits = [v for v in summary[["lower", "upper"]].loc[name].to_numpy() if np.isfinite(v)]
        for limit, text in zip(limits, (f"{level * 100:g}% interval", None), strict=False):
            panel.axvline(limit, color=RED, linestyle=":", label=text)
        if truth is not None and name in truth:
            panel.axvline(truth[name], color=GREEN, linestyle="--", label="truth")
        panel.xaxis.set_major_locator(MaxNLocator(5))
        label_axes(panel, name, "density", legend=panel is grid[0])
    return grid


def scores(
    validations: Validation | Mapping[Any, Validation],
    score: str = "rmse",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the spread of a score over the splits of one result, or of a dict of them."""
    named = validations if isinstance(validations, Mapping) else {"": validations}
    columns = []
    for validation in named.values():
        check_result(validation, Validation)
        table = validation.fold_scores()
        values = table[check_choice("score", score, table.columns.tolist())].to_numpy()
        columns.append(values[~np.isnan(values)])
        if not len(columns[-1]):
            raise ValueError(f"No split has a score {score!r}; splits of one row have no R².")
    ax = get_axes(ax)
    for index, values in enumerate(columns):
        # Subsample evenly from the sorted scores, which keeps the minimum and maximum.
        subsample = np.sort(values)[choose_evenly(len(values), _MAX_POINTS)]
        jitter = 0.36 * ((np.arange(len(subsample)) * 0.618 + 0.5) % 1 - 0.5)
        size = 18 if len(subsample) <= 50 else 7
        ax.scatter(
            index + jitter,
            subsample,
            s=size,
            color=COLORS[index % len(COLORS)],
            alpha=0.7,
            linewidths=0,
        )
    positions = range(len(columns))
    median_style = {"color": INK}
    ax.boxplot(columns, positions=positions, widths=0.5, showfliers=False, medianprops=median_style)
    pooled = [validation.scores()[score] for validation in named.values()]
    ax.plot(positions, pooled, "D", color=INK, markerfacecolor="white", label="all splits pooled")
    ax.set_xticks(positions, [_format_label(name) for name in named], parse_math=False)
    if sum(len(_format_label(name)) for name in named) > 40:
        for text in ax.get_xticklabels():
            text.set(rotation=20, ha="right")
    return label_axes(ax, "", f"held-out {score} of each split")


def selection(result: Selection, *, ax: Axes | None = None) -> Axes:
    """Plot each model's held-out error, marking the best and the one-standard-error choice."""
    check_result(result, Selection)
    ax = get_axes(ax)
    summary = result.summary()
    labels = list(result.models)
    values = summary[result.score].to_numpy()
    errors = summary["stderr"].to_numpy()
    settings = result.record.grid_names
    keys = [k if len(settings) > 1 else (k,) for k in labels]
    if settings and all(isinstance(key[0], Real) for key in keys):
        x = np.array([key[0] for key in keys], float)
        for number, other_settings in enumerate(dict.fromkeys(key[1:] for key in keys)):
            indices = np.array([k for k in np.argsort(x) if keys[k][1:] == other_settings])
            text = (
                ", ".join(
                    f"{k}={_format_label(v)}"
                    for k, v in zip(settings[1:], other_settings, strict=True)
                )
                or None
            )
            color = COLORS[number % len(COLORS)]
            marker = ".sv^PxD"[number % 7]
            ax.plot(
                x[indices], values[indices], marker=marker, markersize=4, color=color, label=text
            )
            limits = (values - errors)[indices], (values + errors)[indices]
            ax.fill_between(x[indices], *limits, color=color, alpha=0.15, linewidth=0)
        positive = x[x > 0]
        if len(positive) and positive.max() > 20 * positive.min() and settings[0] != "degree":
            if x.min() > 0:
                ax.set_xscale("log")
            else:
                ax.set_xscale("symlog", linthresh=positive.min())
        elif settings[0] == "degree":
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        x = np.arange(len(labels), dtype=float)
        ax.errorbar(x, values, errors, fmt=".", color=BLUE, ecolor=SKY)
        ax.set_xticks(
            x, [_format_label(k) for k in labels], rotation=20, ha="right", parse_math=False
        )
        ax.margins(x=0.15)
    best = result.record.best_indices[0]
    one_se = result.record.one_se_indices[0]
    sign = result.record.loss_sign
    text = f"best {'+' if sign > 0 else '-'} 1 standard error"
    ax.axhline(values[best] + sign * errors[best], color=INK, linestyle=":", label=text)
    ax.plot(x[best], values[best], "*", color=RED, markersize=12, label="best")
    ring_style = {"color": INK, "markersize": 13, "markerfacecolor": "none"}
    ax.plot(x[one_se], values[one_se], "o", label="simplest within it", **ring_style)  # type: ignore[arg-type]
    if np.nanmax(values) > 20 * values[best] > 0:
        ax.set_yscale("log")
        ax.set_ylim(bottom=values[best] / 2)
    return label_axes(ax, settings[0] if settings else "", f"held-out {result.score}")


def _format_label(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_format_label, value)) if len(value) <= 3 else f"{len(value)} values"
    return format_number(value) if isinstance(value, float) else str(value)
