"""Several results on one axis, and a posterior's chains and predictions."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxreg.bayes.result import Posterior
from jaxreg.data.settings import check_choice, check_count
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.plots.arguments import Names, check_result, read_names, read_results
from jaxreg.plots.canvas import (
    COLORS,
    GREEN,
    INK,
    SKY,
    AxesGrid,
    choose_evenly,
    draw_lines,
    get_axes,
    get_panels,
    label_axes,
)
from jaxreg.plots.curves import (
    Truth,
    add_truth_and_labels,
    compute_band,
    draw_data,
    list_seeds,
    sample_curves,
)

_MAX_ROWS = 30
_MAX_TRACE = 2000
_MAX_STEPS = 300


def forest(
    *positional: Draws | Fit | Derived,
    names: Names = None,
    level: float = 0.95,
    truth: dict[str, float] | None = None,
    ax: AxesGrid | None = None,
    **named: Draws | Fit | Derived,
) -> np.ndarray:
    """Plot each result's interval, and its central half, with a scale for each parameter."""
    results = read_results(positional, named, Draws, Fit, Derived)
    names = read_names(results, names, _MAX_ROWS)
    grid = _get_row_panels(ax, len(names), 0.45 + 0.22 * len(results))
    for position, (result, color) in enumerate(zip(results.values(), COLORS, strict=False)):
        outer_limits, inner_limits = (
            _compute_limits(result, probability) for probability in (level, 0.5)
        )
        for name, panel in zip(names, grid, strict=True):
            if name not in outer_limits:
                continue
            center = (
                result.params[result.names.index(name)]
                if isinstance(result, Fit | Derived)
                else np.nanmedian(result[name])
            )
            arrow_length = (
                4 * np.ptp(inner_limits[name])
                if np.isfinite(inner_limits[name]).all()
                else abs(center)
            )
            for limits, width in ((outer_limits[name], 1.3), (inner_limits[name], 4)):
                ends = np.where(np.isinf(limits), center + np.sign(limits) * arrow_length, limits)
                panel.plot(
                    ends, [position] * 2, color=color, linewidth=width, solid_capstyle="butt"
                )
                for end, limit, arrow in zip(ends, limits, "<>", strict=True):
                    if np.isinf(limit):
                        panel.plot(end, position, arrow, color=color)
            panel.plot(center, position, "o", color=color, markerfacecolor="white", markersize=5)
    for name, panel in zip(names, grid, strict=True):
        if truth is not None and name in truth:
            panel.axvline(truth[name], color=GREEN, linestyle="--")
        panel.set_yticks(range(len(results)), list(results), parse_math=False, fontsize="small")
        panel.set_ylim(len(results) - 0.4, -0.6)
        panel.set_title(name, loc="left", fontsize="medium", parse_math=False)
        panel.xaxis.set_major_locator(MaxNLocator(6))
    grid[-1].set_xlabel(f"50% and {level * 100:g}% intervals")
    return grid


def _compute_limits(result: Draws | Fit | Derived, level: float) -> dict[str, np.ndarray]:
    if isinstance(result, Fit | Derived):
        return dict(zip(result.names, result.interval(level), strict=True))
    table = result.record.build_table(level)
    return dict(zip(result.record.all_names, table[["lower", "upper"]].to_numpy(), strict=True))


def trace(post: Posterior, names: Names = None, *, ax: AxesGrid | None = None) -> np.ndarray:
    """Plot each chain's draws in order, with a tick at each divergence. Mixed chains overlap."""
    check_result(post, Posterior)
    names = read_names({"": post}, post.record.all_names if names is None else names, _MAX_ROWS)
    grid = _get_row_panels(ax, len(names), 1.3)
    diverged = post.record.chains.statistics[0, ..., 0] > 0
    steps = np.arange(0, diverged.shape[1], 1 + (diverged.shape[1] - 1) // _MAX_TRACE)
    for name, panel in zip(names, grid, strict=True):
        for number, chain in enumerate(post[name].reshape(diverged.shape)):
            panel.plot(
                steps, chain[steps], color=COLORS[number % len(COLORS)], linewidth=0.4, alpha=0.7
            )
        divergence_indices = np.nonzero(diverged)[1]
        text = "divergence" if len(divergence_indices) else None
        transform = panel.get_xaxis_transform()
        panel.plot(
            divergence_indices,
            np.zeros_like(divergence_indices),
            "|",
            color="k",
            transform=transform,
            markersize=14,
            label=text,
        )
        panel.margins(x=0)
        label_axes(panel, "draw" if panel is grid[-1] else "", name, legend=panel is grid[0])
    return grid


def predictive(post: Posterior, *, n_curves: int = 50, ax: Axes | None = None) -> Axes:
    """Plot the distribution of `y` beside those of data sets drawn from the posterior."""
    fit = check_result(post, Posterior)
    ax = get_axes(ax)
    count = check_count("n_curves", n_curves)
    simulation = post.record.get_context()
    draw_indices = choose_evenly(simulation.points.shape[1], count)
    replicates = simulation.select_draws(draw_indices).replicate_responses()[0]
    used = get_estimate(fit).data.used[0]
    ranks = choose_evenly(used.sum(), _MAX_STEPS)
    fractions = (ranks + 1) / used.sum()
    vertices = (
        np.repeat(np.sort(replicates[:, used])[:, ranks], 2, axis=1)[:, 1:],
        np.repeat(fractions, 2)[:-1],
    )
    draw_lines(
        ax, *vertices, f"{len(replicates)} drawn data sets", [SKY], alpha=0.35, linewidths=0.8
    )
    ax.step(
        np.sort(fit.record.responses.y[0, used])[ranks],
        fractions,
        where="post",
        color=INK,
        label="observed",
    )
    return label_axes(ax, fit.record.responses.y_name, "share of rows at or below", "lower right")


def bands(
    *positional: Draws | Fit,
    level: float = 0.95,
    kind: str = "confidence",
    truth: Truth = None,
    ax: Axes | None = None,
    **named: Draws | Fit,
) -> Axes:
    """Plot each result's ``"confidence"`` or ``"prediction"`` band over the first one's data."""
    results = read_results(positional, named, Draws, Fit)
    check_choice("kind", kind, ("confidence", "prediction"))
    fit = check_result(next(iter(results.values())), Draws, Fit)
    ax, name = draw_data(fit, ax)
    for (text, result), color in zip(results.items(), COLORS, strict=False):
        result_fit = check_result(result, Draws, Fit)
        evaluate = partial(_evaluate_band, result, kind, level)
        curves = sample_curves(ax, result_fit, evaluate, list_seeds(fit))
        curves.draw_band(0, color, None, alpha=0.15)
        curves.draw_line(0, color, f"{text}, {level * 100:g}% {kind}", linewidth=1.2)
        curves.draw_line(1, color, None, linewidth=1.2)
    return add_truth_and_labels(ax, fit, name, truth)


def _evaluate_band(result: Draws | Fit, kind: str, level: float, x: np.ndarray) -> np.ndarray:
    return compute_band(result.predict(x), kind, level)


def _get_row_panels(ax: AxesGrid | None, count: int, height: float) -> np.ndarray:
    if ax is None:
        ax = plt.subplots(
            count, figsize=(6.4, 0.4 + count * (height + 0.15)), layout="constrained"
        )[1]
    return get_panels(ax, count, (0, 0))
