"""Keeping a legend off what is drawn."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, QuadMesh

_CORNERS = ("upper right", "upper left", "lower left", "lower right")
# As fractions of the axes.
_CLEARANCE = 0.05
_MAX_LEGEND_HEIGHT = 0.6
_NOMINAL_LEGEND_SIZE = (0.5, 0.25)


def find_legend_location(ax: Axes) -> str:
    """Return ``"best"``; or with a density mesh, which that ignores, the emptiest corner."""
    if not any(isinstance(collection, QuadMesh) for collection in ax.collections):
        return "best"
    return _CORNERS[_compute_clearances(ax, _NOMINAL_LEGEND_SIZE[0]).argmax()]


def make_room_for_legend(ax: Axes) -> None:
    """Extend the y axis, if that is needed for the legend to fit in a corner."""
    legend: Any = ax.get_legend()
    if legend is None or not ax.get_autoscaley_on():
        return
    has_mesh = find_legend_location(ax) != "best"
    # A fixed location skips Matplotlib's search.
    legend.set_loc(_CORNERS[0])
    width, height = legend.get_window_extent().size / ax.bbox.size + _CLEARANCE
    clearances = _compute_clearances(ax, width)
    corner = _CORNERS[clearances.argmax()]
    legend.set_loc(corner if has_mesh else "best")
    if clearances.max() < height < _MAX_LEGEND_HEIGHT:
        extent = (1 - clearances.max()) / (1 - height)
        to_data = ax.transAxes + ax.transData.inverted()
        point = to_data.transform((0.5, extent if corner.startswith("upper") else 1 - extent))
        ax.update_datalim([point], updatex=False)
        ax.autoscale_view()


def _compute_clearances(ax: Axes, width: float) -> Float[np.ndarray, " corners"]:
    """Return the height that is empty in each corner over this `width`, as fractions."""
    ax.autoscale_view()
    x, y = (ax.transData + ax.transAxes.inverted()).transform(_collect_points(ax)).T
    is_drawn = np.isfinite(x) & np.isfinite(y)
    left = y[is_drawn & (x < width)]
    right = y[is_drawn & (x > 1 - width)]
    gaps = (1 - right, 1 - left, left, right)
    return np.array([values.min(initial=1) for values in gaps])


def _collect_points(ax: Axes) -> Float[np.ndarray, "points 2"]:
    """Return the markers, vertices and occupied cells that are drawn in data coordinates."""
    points = [np.empty((0, 2))]
    points += [line.get_xydata() for line in ax.lines if line.get_transform() == ax.transData]
    for collection in ax.collections:
        if isinstance(collection, QuadMesh):
            corners: Any = collection.get_coordinates()
            is_occupied = ~np.ma.getmaskarray(np.ma.asarray(collection.get_array()))
            points.append(corners[:-1, :-1][is_occupied])
        elif isinstance(collection, PathCollection):
            points.append(collection.get_offsets())
        else:
            points += [path.vertices for path in collection.get_paths()]
    return np.concatenate([np.asarray(block, float) for block in points])
