"""Curves that are sampled again when their axes' scale, limits or size changes."""

from collections.abc import Callable
from typing import cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase

from jaxreg.plots.sampling import AxisView, Evaluate, Samples, Viewport, fill_gaps

# In pixels: the spacing of the initial points, and the narrowest segment that is subdivided.
_PROBE_SPACING = 0.25
_PROBE_MIN_WIDTH = 1e-4
_CURVE_SPACING = 2.0
_CURVE_MIN_WIDTH = 0.02
_DISCRETE_MIN_WIDTH = 0.5


class AdaptiveCurves(Artist):
    """An invisible artist that keeps the vertices of other artists within a pixel of some curves.

    A cheap `probe` is sampled densely to locate narrow features. The curves, whose bands may take
    thousands of draws for each point, are then evaluated only where a polyline needs a vertex.

    Parameters
    ----------
    evaluate
        Returns the curves at some x, as an array of shape ``(curves, points)``.
    seeds
        Values of x near which the curves may have features. They are drawn over this range.
    probe
        Like `evaluate`, for curves with the same features. By default it is `evaluate`.
    discrete
        Whether the curves may have steps, which are located only to within a pixel of x.
    """

    zorder = -np.inf

    def __init__(
        self,
        ax: Axes,
        evaluate: Evaluate,
        seeds: np.ndarray,
        probe: Evaluate | None = None,
        discrete: bool = False,
    ) -> None:
        super().__init__()
        self.set_in_layout(False)
        self._ax = ax
        self._min_width = _DISCRETE_MIN_WIDTH if discrete else _CURVE_MIN_WIDTH
        self._listeners: list[Callable[[np.ndarray, np.ndarray], object]] = []
        self._seeds = np.unique(seeds)
        self._view: Viewport | None = None
        view = _get_viewport(ax)
        endpoints = self._seeds[[0, -1]]
        # The first pass covers the whole range, since the axes' limits are not yet final.
        lower, upper = ax.xaxis.limit_range_for_scale(*endpoints)
        if lower < upper:
            view = view._replace(x=view.x._replace(limits=(lower, upper)))
        self._probe = Samples.from_function(
            probe or evaluate, self._list_probe_points(endpoints, view)
        )
        self._samples = Samples.from_function(evaluate, self._list_vertices(endpoints, view))
        self._refine_curves(view)
        self._initial_x = self._probe.x, self._samples.x
        ax.add_artist(self)
        ax.callbacks.connect("xlim_changed", self._resample_curves)

    @property
    def x(self) -> np.ndarray:
        """The current vertices' x."""
        return self._samples.x

    @property
    def values(self) -> np.ndarray:
        """The curves at `x`, shape ``(curves, points)``."""
        return self._samples.values

    def draw_line(self, index: int, color: str, label: str | None, **style: float | str) -> None:
        """Draw curve number `index` as a line."""
        line = self._ax.plot(self.x, self.values[index], color=color, label=label)[0]
        line.update(style)
        self.add_listener(lambda x, values: line.set_data(x, values[index]))

    def draw_band(self, index: int, color: str, label: str | None, **style: float) -> None:
        """Fill the area between curves number `index` and ``index + 1``."""
        lower, upper = self.values[index : index + 2]
        band = self._ax.fill_between(self.x, lower, upper, color=color, linewidth=0, label=label)
        band.update(style)

        def update_band(x: np.ndarray, values: np.ndarray) -> None:
            # The user may have removed the band from the axes.
            if band.axes is not None:
                band.set_data(x, values[index], values[index + 1])

        self.add_listener(update_band)

    def add_listener(self, listener: Callable[[np.ndarray, np.ndarray], object]) -> None:
        """Call ``listener(x, values)`` whenever the vertices change."""
        self._listeners.append(listener)

    def draw(self, renderer: RendererBase) -> None:
        """Update the listeners' artists, which are drawn after this one."""
        self._resample_curves(self._ax)

    def __getstate__(self) -> dict[str, object]:
        # The curves may be closures, so a pickled figure keeps only its current vertices.
        omitted = {"_listeners": [], "_probe": None, "_samples": None, "_seeds": None}
        return cast("dict[str, object]", super().__getstate__()) | omitted

    def _resample_curves(self, ax: Axes) -> None:
        if not self._listeners or (view := _get_viewport(ax)) == self._view:
            return
        self._view = view
        previous = self._samples
        self._probe, self._samples = (
            _discard_hidden(samples, initial_x, view)
            for samples, initial_x in zip((self._probe, previous), self._initial_x, strict=True)
        )
        self._probe = self._probe.add_points(self._list_probe_points(self._probe.x, view))
        self._samples = self._samples.add_points(self._list_vertices(self._samples.x, view))
        self._refine_curves(view)
        if self._samples is not previous:
            for listener in self._listeners:
                listener(self.x, self.values)

    @np.errstate(all="ignore")
    def _list_probe_points(self, x: np.ndarray, view: Viewport) -> np.ndarray:
        """Return `x`, the visible seeds, and points that fill the visible gaps of `x`."""
        start, stop = np.searchsorted(self._seeds, view.x.limits)
        seeds = self._seeds[start:stop]
        x = np.concatenate([x, seeds, fill_gaps(x, view.x, _PROBE_SPACING)])
        return np.clip(x, self._seeds[0], self._seeds[-1])

    @np.errstate(all="ignore")
    def _list_vertices(self, x: np.ndarray, view: Viewport) -> np.ndarray:
        """Refine the probe, and return `x` with the points that its features need."""
        x = np.clip(np.append(x, fill_gaps(x, view.x, _CURVE_SPACING)), x[0], x[-1])
        self._probe = self._probe.add_points(x).refine_segments(view, _PROBE_MIN_WIDTH)
        return np.append(x, self._probe.find_vertices(x, view))

    @np.errstate(all="ignore")
    def _refine_curves(self, view: Viewport) -> None:
        self._samples = self._samples.refine_segments(view, self._min_width)


class FixedCurves(AdaptiveCurves):
    """Curves that are defined only at all of some points together, and are drawn through those."""

    def __init__(self, ax: Axes, evaluate: Evaluate, x: np.ndarray) -> None:
        Artist.__init__(self)
        self._ax = ax
        self._listeners = []
        order = np.argsort(x, kind="stable")
        self._samples = Samples(evaluate, x[order], evaluate(x)[:, order])


def _get_viewport(ax: Axes) -> Viewport:
    return Viewport(
        _get_axis_view(ax.xaxis, ax.get_xlim(), ax.bbox.width),
        _get_axis_view(ax.yaxis, ax.get_ylim(), ax.bbox.height),
    )


def _get_axis_view(axis: Axis, limits: tuple[float, float], length: float) -> AxisView:
    return AxisView(axis.get_transform(), (min(limits), max(limits)), max(length, 1))


def _discard_hidden(samples: Samples, initial_x: np.ndarray, view: Viewport) -> Samples:
    """Drop the points that earlier views added outside this one, so that memory stays bounded."""
    lower, upper = view.x.limits
    visible = (samples.x >= lower) & (samples.x <= upper)
    return samples.select_points(visible | np.isin(samples.x, initial_x))
