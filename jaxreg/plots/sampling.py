"""Adaptive sampling of curves, so that straight segments match them to within a pixel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from matplotlib.transforms import Transform

type Evaluate = Callable[[Float[np.ndarray, " points"]], Float[np.ndarray, "curves points"]]

# In pixels. Sampling aims well below the error that triggers it, so that a small change in the
# figure's size needs no new evaluation.
_TARGET_ERROR = 0.1
_MAX_ERROR = 0.4
_MAX_GAP_RATIO = 4
_MAX_SUBDIVISIONS = 8
_MAX_ITERATIONS = 20
# Refinement never converges on a function that is random.
_MAX_POINTS = 200_000


class AxisView(NamedTuple):
    """The visible range of one axis, and its length in pixels."""

    transform: Transform
    limits: tuple[float, float]
    length: float

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Return the offsets of `values` from the lower limit."""
        start, stop = self._transform_limits()
        scaled = self.transform.transform(np.ravel(values)).reshape(np.shape(values))
        return (scaled - start) * (self.length / (stop - start))

    def to_data(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_pixels`."""
        start, stop = self._transform_limits()
        return self.transform.inverted().transform(start + pixels * ((stop - start) / self.length))

    def _transform_limits(self) -> np.ndarray:
        return self.transform.transform(np.array(self.limits))


class Viewport(NamedTuple):
    """How an axes maps data to pixels."""

    x: AxisView
    y: AxisView


@dataclass(frozen=True, eq=False)
class Samples:
    """The values of some curves at increasing `x`, and the function that evaluates them."""

    evaluate: Evaluate
    x: Float[np.ndarray, " points"]
    values: Float[np.ndarray, "curves points"]

    @classmethod
    def from_function(cls, evaluate: Evaluate, x: np.ndarray) -> Self:
        """Evaluate the curves at the distinct values of `x`."""
        x = np.unique(x)
        return cls(evaluate, x, evaluate(x))

    def add_points(self, x: np.ndarray) -> Self:
        """Add the values of `x` that are new and within the sampled range."""
        x = np.setdiff1d(x[(x > self.x[0]) & (x < self.x[-1])], self.x)
        if not len(x):
            return self
        indices = np.searchsorted(self.x, x)
        values = np.insert(self.values, indices, self.evaluate(x), axis=1)
        return replace(self, x=np.insert(self.x, indices, x), values=values)

    def select_points(self, mask: np.ndarray) -> Self:
        """Keep the points where `mask` is true."""
        return self if mask.all() else replace(self, x=self.x[mask], values=self.values[:, mask])

    def refine_segments(self, view: Viewport, min_width: float) -> Self:
        """Subdivide the visible segments that bend, down to `min_width` pixels."""
        samples = self
        for _ in range(_MAX_ITERATIONS):
            pixels = view.x.to_pixels(samples.x)
            errors = _estimate_segment_errors(pixels, view.y.to_pixels(samples.values), view)
            # The error falls as the square of a segment's width.
            counts = np.minimum(np.sqrt(errors / _TARGET_ERROR), np.diff(pixels) / min_width)
            counts = np.where(
                errors > _MAX_ERROR, np.minimum(np.ceil(counts), _MAX_SUBDIVISIONS), 1
            )
            if counts.sum() > _MAX_POINTS:
                break
            refined = samples.add_points(
                view.x.to_data(_subdivide_intervals(pixels, counts.astype(int)))
            )
            if refined is samples:
                break
            samples = refined
        return samples

    def find_vertices(self, x: np.ndarray, view: Viewport) -> np.ndarray:
        """Return the sampled points that a polyline through `x` needs to follow these curves.

        This is Douglas and Peucker's algorithm, applied to all segments at once.
        """
        pixels = view.x.to_pixels(self.x)
        y_pixels = view.y.to_pixels(self.values)
        selected = np.isin(self.x, x)
        initial = selected.copy()
        selected[[0, -1]] = True
        visible = (pixels >= -1) & (pixels <= view.x.length + 1)
        threshold = _MAX_ERROR
        for _ in range(_MAX_ITERATIONS):
            chords = np.array([np.interp(pixels, pixels[selected], h[selected]) for h in y_pixels])
            errors = np.where(_is_off_screen(view, y_pixels, chords), 0, np.abs(y_pixels - chords))
            errors = np.where(visible & ~selected, np.nan_to_num(errors).max(axis=0), 0)
            if errors.max() <= threshold:
                break
            threshold = _TARGET_ERROR
            segment_maxima = np.maximum.reduceat(errors, np.flatnonzero(selected))
            selected |= (errors > threshold) & (errors == segment_maxima[selected.cumsum() - 1])
        return self.x[selected & ~initial]


def fill_gaps(x: np.ndarray, axis: AxisView, spacing: float) -> np.ndarray:
    """Return points about `spacing` pixels apart, within the visible gaps of the sorted `x`."""
    pixels = axis.to_pixels(x)
    grid = np.linspace(0, axis.length, 2 + int(axis.length / spacing))
    gaps = np.diff(pixels, prepend=pixels[0], append=pixels[-1])[np.searchsorted(pixels, grid)]
    return axis.to_data(grid[~(gaps <= _MAX_GAP_RATIO * spacing)])


def _estimate_segment_errors(
    pixels: np.ndarray, y_pixels: np.ndarray, view: Viewport
) -> np.ndarray:
    """Return each visible segment's vertical distance from the curves, by second differences."""
    widths = np.diff(pixels)
    gradients = np.diff(y_pixels) / widths
    curvatures = np.abs(np.diff(gradients)) / (widths[1:] + widths[:-1])
    curvatures = np.pad(np.nan_to_num(curvatures, posinf=0), ((0, 0), (1, 1)))
    errors = np.maximum(curvatures[:, 1:], curvatures[:, :-1]) * widths**2 / 4
    hidden = _is_off_screen(view, y_pixels[:, 1:], y_pixels[:, :-1])
    errors = np.where(hidden, 0, errors).max(axis=0, initial=0)
    visible = (pixels[:-1] >= -1) & (pixels[1:] <= view.x.length + 1)
    return np.where(visible, np.nan_to_num(errors), 0)


def _is_off_screen(view: Viewport, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return where `first` and `second` are both far beyond the same edge of the view."""
    length = view.y.length
    return (np.maximum(first, second) < -length) | (np.minimum(first, second) > 2 * length)


def _subdivide_intervals(edges: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the interior points that divide each interval into its `counts` equal parts."""
    intervals, steps = np.nonzero(np.arange(1, _MAX_SUBDIVISIONS) < counts[:, None])
    return edges[intervals] + np.diff(edges)[intervals] * (steps + 1) / counts[intervals]
