"""Inverse prediction: the values of x whose prediction band contains a new reading.

For a line with even noise that is Fieller's interval, whose coverage is exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.settings import check_size
from jaxreg.effects.readings import Readings
from jaxreg.effects.solutions import SIDES, Solutions
from jaxreg.estimates.delta_method import AnalyticQuantities
from jaxreg.estimates.estimate import Estimate
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.roots import Brackets, expand_brackets, find_roots
from jaxreg.numerics.stacks import divide, make_slices
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.result import Prediction

type Predict = Callable[[NewRows], Prediction]


class ReadingErrors(NamedTuple):
    """The sds of the fitted curve and of a mean of replicates, in the units of y."""

    curve_sd: Float[np.ndarray, "datasets points"]
    noise_sd: Float[np.ndarray, "datasets points"]

    @classmethod
    def from_prediction(cls, prediction: Prediction, replicates: np.ndarray) -> "ReadingErrors":
        """Describe means of this many `replicates` at the points of `prediction`."""
        sd = prediction.sd.reshape(-1, prediction.sd.shape[-1])
        if np.isinf(replicates).all():
            return cls(sd, np.zeros(sd.shape))
        with np.errstate(invalid="ignore", over="ignore"):
            variance = prediction.observed_sd.reshape(sd.shape) ** 2 - sd**2
            return cls(sd, np.sqrt(np.maximum(variance, 0) / replicates))


@dataclass(frozen=True, eq=False)
class BandInversion:
    """Intervals from the bands that `predict` gives."""

    solutions: Solutions
    predict: Predict
    tolerance: float = 1e-10
    """The precision of a limit, as a fraction of the band's width."""

    @np.errstate(all="ignore")
    def compute_limits(self, tail: float) -> Float[np.ndarray, "datasets readings 2"]:
        """Return the smallest interval that holds each accepted x in the range of the grid.

        An x is accepted if its band contains the reading. From an end of that range, the interval
        continues for as long as x is accepted.
        """
        solutions = self.solutions
        y = solutions.readings.y[..., None]

        def compute_excess(x: np.ndarray) -> np.ndarray:
            return _measure_excess(self._compute_band(x, slice(None), tail), y)

        inner, outer, outer_values = self._search_grid(tail)
        band = self._compute_band(inner, slice(None), tail)
        inner_values = np.minimum(_measure_excess(band, y), 0)
        inner = np.where(np.isnan(inner_values), np.nan, inner)
        is_open = np.isnan(outer) & ~np.isnan(inner)
        start = np.where(is_open & ~np.isnan(solutions.outward_steps), inner, np.nan)
        expanded = expand_brackets(compute_excess, start, inner_values, solutions.outward_steps)
        closed = Brackets(inner, outer, inner_values, outer_values)
        brackets = Brackets(*np.where(np.isnan(start), closed, expanded))
        tolerance = self.tolerance * np.nan_to_num(np.diff(band)[..., 0], posinf=0)
        limits = find_roots(compute_excess, brackets, tolerance, self.tolerance / 100)[0]
        return np.where((is_open & np.isnan(start)) | np.isnan(inner), inner, limits)

    def _search_grid(self, tail: float) -> np.ndarray:
        """Return the outermost accepted point on each side, then the next point and its excess."""
        solutions = self.solutions
        readings = solutions.readings
        grid = solutions.grid[:, None]
        results = np.empty((3, *readings.y.shape, 2))
        shared_band = self._compute_band(grid, slice(1), tail) if readings.has_equal_noise else None
        for block in make_slices(readings.y.shape[1], len(readings.y) * grid.shape[-1], 2**20):
            band = shared_band
            if band is None:
                band = self._compute_band(grid.repeat(block.stop - block.start, 1), block, tail)
            excess = _measure_excess(band, readings.y[:, block, None])
            # Where a curve clearly rises or falls, a rejected x excludes every x beyond it. A band
            # that widens again there, for lack of data, does not bring those back.
            is_separated = np.fmax.reduce(band[..., 0], axis=-1) > np.fmin.reduce(
                band[..., 1], axis=-1
            )
            is_ordered = (is_separated & solutions.is_monotone[:, None])[..., None]
            for side, order in enumerate((slice(None, None, -1), slice(None))):
                sign = 2 * side - 1
                positions = sign * grid[..., order]
                center = sign * solutions.values[:, block]
                is_rejected = (excess[..., order] > 0) & (positions > center[..., None])
                is_excluded = is_ordered & np.logical_or.accumulate(is_rejected, axis=-1)
                accepted = np.where((excess[..., order] <= 0) & ~is_excluded, positions, -np.inf)
                inner = np.maximum(accepted.max(axis=-1), center)
                is_beyond = positions > inner[..., None]
                indices = is_beyond.argmax(axis=-1, keepdims=True)
                outer = np.take_along_axis(positions, indices, axis=-1)[..., 0]
                results[:, :, block, side] = (
                    sign * inner,
                    np.where(is_beyond.any(axis=-1), sign * outer, np.nan),
                    np.take_along_axis(excess[..., order], indices, axis=-1)[..., 0],
                )
        return results

    def _compute_band(
        self, x: Float[np.ndarray, "datasets count g"], block: slice, tail: float
    ) -> Float[np.ndarray, "datasets count g 2"]:
        """Return limits at `x` for the mean of the replicates of each of the readings `block`."""
        readings = self.solutions.readings
        rows, is_defined, replicates = readings.read_rows(x, block)
        band = compute_reading_band(readings.section.estimate, self.predict(rows), replicates, tail)
        return np.where(is_defined[..., None], band, np.nan).reshape(len(band), *x.shape[1:], 2)


def compute_reading_band(
    estimate: Estimate, prediction: Prediction, replicates: np.ndarray, tail: float
) -> Float[np.ndarray, "datasets points 2"]:
    """Return limits for the mean of `replicates` new responses at the points of `prediction`."""
    level = 1 - 2 * tail
    mean = estimate.to_stack(prediction.mean)[..., None]
    margins = np.maximum(SIDES * (estimate.to_stack(prediction.confidence_band(level)) - mean), 0)
    if estimate.family.is_discrete:
        # The quantiles of one count are too coarse to give those of a mean.
        errors = ReadingErrors.from_prediction(prediction, replicates)
        margins = np.hypot(margins, compute_normal_quantile(1 - tail) * errors.noise_sd[..., None])
    elif np.isfinite(replicates).any():
        limits = estimate.to_stack(prediction.prediction_band(level))
        single = np.maximum(SIDES * (limits - mean), margins)
        fractions = 1 / replicates[..., None]
        combined = np.sqrt(fractions * single**2 + (1 - fractions) * margins**2)
        margins = np.where(np.isinf(single), np.where(fractions, single, margins), combined)
    return mean + SIDES * margins


def _measure_excess(band: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return how far `y` lies outside `band`, which is negative within it."""
    return np.maximum(band[..., 0] - y, y - band[..., 1])


class InvertedReadings(AnalyticQuantities):
    """The solutions of a fit, with errors by the delta method and intervals from its bands."""

    method = "inversion"

    def __init__(self, readings: Readings) -> None:
        self.solutions = Solutions(readings)
        self.estimate = readings.section.estimate
        self.names = readings.names
        self.values = self.solutions.values
        # This raises now if the noise of the readings is unknown.
        self._default_errors = self._compute_errors(None)

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        errors = self._default_errors if kind is None else self._compute_errors(kind)
        return divide(np.hypot(*errors), np.abs(self.solutions.slopes))

    def compute_df(self, kind: str | None) -> np.ndarray:
        df = np.fmin.reduce(self.estimate.uncertainty.compute_param_df(kind), axis=-1)
        return np.broadcast_to(df[:, None], self.values.shape)

    def compute_limits(self, tail: float, kind: str | None) -> np.ndarray:
        inversion = BandInversion(
            self.solutions, lambda rows: self.estimate.predict_rows(rows, kind)
        )
        return inversion.compute_limits(tail)

    def compute_covariance(self, kind: str | None) -> np.ndarray:
        check_size(self.values.size * len(self.names), "The covariance", "Pass fewer readings.")
        solutions = self.solutions
        points = solutions.readings.section.read_rows(self.values)[0].points
        covariance = self.estimate.compute_curve_covariance(points.values, kind)
        errors = self._compute_errors(kind)
        # A link only scales each point's error.
        factors = divide(errors.curve_sd, np.sqrt(np.einsum("...ii->...i", covariance)))
        factors = np.where(errors.curve_sd == 0, 0, factors)
        covariance = covariance * factors[:, None] * factors[..., None]
        covariance += errors.noise_sd[:, None] ** 2 * np.eye(len(self.names))
        return divide(covariance, solutions.slopes[:, None] * solutions.slopes[..., None])

    @np.errstate(all="ignore")
    def _compute_errors(self, kind: str | None) -> ReadingErrors:
        readings = self.solutions.readings
        rows, _, replicates = readings.read_rows(self.values[..., None])
        try:
            prediction = self.estimate.predict_rows(rows, kind)
            return ReadingErrors.from_prediction(prediction, replicates)
        except ValueError as error:
            raise ValueError(str(error).replace("`predict(x, ", "`invert(y, ")) from None
