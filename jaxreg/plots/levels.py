"""The plot of a global fit: each level's rows and curve, in a color of its own."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from jaxreg.data.long_tables import get_row_levels
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.plots.adaptive import AdaptiveCurves, FixedCurves
from jaxreg.plots.canvas import COLORS, INK, MAX_MARKERS, choose_evenly

type RowDrawer = Callable[[Axes, Fit, np.ndarray, str, str | None, np.ndarray], None]
"""Draws some values of a fit's rows in a color, with a label, at the rows of a mask."""

MAX_LEVELS = 50
_MAX_LEVELS_WITH_BANDS = 12
_MAX_LEGEND_ENTRIES = 12
_SAMPLED_LEGEND_ENTRIES = 5
_MAX_SEEDS = 2048


class LevelPlot:
    """Up to `MAX_LEVELS` evenly chosen levels, each over the range of its own x."""

    def __init__(self, fitted: Fit, color: str | None, label: str | None) -> None:
        """`color` replaces the levels' own, and `label` precedes theirs."""
        self._fitted = fitted
        data = get_estimate(fitted).data
        assert data.levels is not None
        self._levels = data.levels
        self._codes = np.where(data.used[0], get_row_levels(data), -1)
        self._x = data.x.variables[0, 0]
        self._x_name = data.x.input_names[0]
        level_count = len(data.levels.labels)
        self._shown = choose_evenly(level_count, MAX_LEVELS)
        level_x = [self._x[self._codes == level] for level in self._shown]
        self._ranges = np.array([(x.min(), x.max()) for x in level_x])
        self._colors = _list_colors(len(self._shown)) if color is None else [color] * len(level_x)
        texts = [data.levels.texts[level] for level in self._shown]
        self._texts = texts if label is None else [f"{label}: {text}" for text in texts]
        self._legend_title = data.levels.name
        if len(self._shown) < level_count:
            self._legend_title += f" ({len(self._shown)} of {level_count:,})"

    def draw_rows(self, ax: Axes, values: np.ndarray, draw_rows: RowDrawer) -> None:
        """Draw `values`, which are in the units of y, against x."""
        for level, color in zip(self._shown, self._colors, strict=True):
            rows = np.flatnonzero(self._codes == level)
            # A density mesh would have no color of its own.
            rows = rows[choose_evenly(len(rows), MAX_MARKERS)]
            draw_rows(ax, self._fitted, values, color, None, np.isin(np.arange(len(self._x)), rows))

    def draw_curves(self, ax: Axes, result: Fit | Draws, level: float | None) -> None:
        """Draw the curves, and for a few of them confidence bands at `level`, unless it is None."""
        has_bands = level is not None and len(self._shown) <= _MAX_LEVELS_WITH_BANDS

        def evaluate_curves(table: dict[str, Any]) -> list[np.ndarray]:
            if level is None or not has_bands:
                return [self._fitted.predict(table).mean]
            prediction = result.predict(table)
            return [prediction.mean, *prediction.confidence_band(level).T]

        curves = self._sample_curves(ax, evaluate_curves)
        for index, color in enumerate(self._colors):
            if has_bands:
                self._draw_band(ax, curves, index, color)
            self._draw_line(ax, curves, index, color=color, gid="fit")

    def draw_components(self, ax: Axes) -> None:
        """Draw each term of a sum of curves as a dashed line."""
        curves = self._sample_curves(
            ax, lambda table: [term.mean for term in self._fitted.components(table).values()]
        )
        for index in range(len(curves.values)):
            color = self._colors[index % len(self._shown)]
            self._draw_line(ax, curves, index, color=color, linestyle="--", linewidth=1.1)

    def draw_legend(self, ax: Axes) -> None:
        """Add the levels to any legend of `ax`, or only a few of them if there are many."""
        handles, texts = ax.get_legend_handles_labels()
        lines = [line for line in ax.lines if line.get_gid() == "fit"][-len(self._shown) :]
        count = len(lines)
        # A label is given to the legend itself, which would otherwise skip one like "_a".
        for index in choose_evenly(
            count, count if count <= _MAX_LEGEND_ENTRIES else _SAMPLED_LEGEND_ENTRIES
        ):
            lines[index].set_label(self._texts[index])
            handles.append(lines[index])
            texts.append(self._texts[index])
        legend = ax.legend(handles, [" "] * len(texts), fontsize="small", ncols=1 + len(texts) // 8)
        legend.set_title(self._legend_title)
        legend.get_title().set(color=INK, fontsize="small", parse_math=False)
        for artist, text in zip(legend.get_texts(), texts, strict=True):
            artist.set(text=text, parse_math=False)

    def _sample_curves(
        self, ax: Axes, evaluate_table: Callable[[dict[str, Any]], list[np.ndarray]]
    ) -> AdaptiveCurves:
        """Sample each output of `evaluate_table` for every level, with the levels innermost."""
        if (points := get_estimate(self._fitted).get_fixed_points()) is not None:
            return self._interpolate_curves(ax, evaluate_table, points[0])
        labels = self._levels.labels[self._shown]

        def build_table(x: np.ndarray) -> dict[str, Any]:
            clipped = np.clip(x, self._ranges[:, :1], self._ranges[:, 1:])
            return {self._levels.name: labels.repeat(len(x)), self._x_name: clipped.ravel()}

        seeds = np.unique(self._x[np.isin(self._codes, self._shown)])
        seeds = np.append(seeds[choose_evenly(len(seeds), _MAX_SEEDS)], self._ranges)
        return AdaptiveCurves(
            ax,
            lambda x: np.reshape(evaluate_table(build_table(x)), (-1, len(x))),
            seeds,
            lambda x: self._fitted.predict(build_table(x)).mean.reshape(-1, len(x)),
            discrete=self._fitted.model.resolved_family.is_discrete,
        )

    def _interpolate_curves(
        self,
        ax: Axes,
        evaluate_table: Callable[[dict[str, Any]], list[np.ndarray]],
        points: np.ndarray,
    ) -> FixedCurves:
        """As `_sample_curves`, for a curve that is defined only at all the fit's `points`."""
        row_x = points[0]
        codes = points[-1].astype(int)
        table = {self._levels.name: self._levels.labels[codes], self._x_name: row_x}
        order = np.argsort(row_x)
        level_rows = [order[codes[order] == level] for level in self._shown]
        x = np.unique(row_x[np.isin(codes, self._shown)])
        values = [
            np.interp(x, row_x[rows], output[rows])
            for output in evaluate_table(table)
            for rows in level_rows
        ]
        return FixedCurves(ax, lambda _: np.array(values), x)

    def _draw_line(self, ax: Axes, curves: AdaptiveCurves, index: int, **style: Any) -> None:
        limits = self._ranges[index % len(self._shown)]
        (line,) = ax.plot(np.clip(curves.x, *limits), curves.values[index], **style)
        curves.add_listener(lambda x, values: line.set_data(np.clip(x, *limits), values[index]))

    def _draw_band(self, ax: Axes, curves: AdaptiveCurves, index: int, color: str) -> None:
        limits = self._ranges[index]
        rows = index + len(self._shown) * np.array([1, 2])
        x = np.clip(curves.x, *limits)
        band = ax.fill_between(x, *curves.values[rows], color=color, alpha=0.2, lw=0, zorder=0.5)

        def update_band(x: np.ndarray, values: np.ndarray) -> None:
            if band.axes is not None:
                band.set_data(np.clip(x, *limits), *values[rows])

        curves.add_listener(update_band)


def _list_colors(count: int) -> list[str]:
    if count <= len(COLORS):
        return list(COLORS[:count])
    return list(map(to_hex, plt.get_cmap("viridis")(np.linspace(0, 0.92, count))))
