"""The x at which a fitted curve equals each reading.

All the crossings in the searched range are counted on a grid that holds the data's own x. Where
there is none, the curve is followed beyond each end for as long as it approaches the reading.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.columns import format_truncated_list
from jaxreg.effects.readings import Readings
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.roots import Brackets, expand_brackets, find_roots
from jaxreg.numerics.slopes import EXACT, INEXACT, differentiate_pointwise
from jaxreg.numerics.stacks import make_slices

_EVEN_POINT_COUNT = 33
_MAX_DATA_POINTS = 4096
_FIRST_STEP = 1 / 64
# The edge of a curve's domain leaves a larger fraction of the distance to the reading.
_MAX_RESIDUAL_FRACTION = 1e-6
SIDES = np.array([-1, 1])


@dataclass(frozen=True, eq=False)
class Solutions:
    """The solutions of `readings`, which are NaN unless they are unique."""

    readings: Readings

    @cached_property
    def grid(self) -> Float[np.ndarray, "datasets g"]:
        """Sorted points from one end of the searched range to the other."""
        section = self.readings.section
        values = np.sort(section.row_values)
        counts = np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True)
        point_count = min(values.shape[-1], _MAX_DATA_POINTS)
        # A data set with fewer rows than that repeats its last.
        spacing = np.maximum((counts - 1) / max(point_count - 1, 1), 1)
        indices = np.minimum(np.round(np.arange(point_count) * spacing), counts - 1).astype(int)
        data_points = np.take_along_axis(values, indices, axis=-1)
        if len(data_points) == 1:
            data_points = np.unique(data_points)[None]
        within = np.reshape(self.readings.within, (2, 1, 1))
        lower, upper = np.where(np.isfinite(within), within, np.clip(section.data_range, *within))
        even_points = lower + (upper - lower) * np.linspace(0, 1, _EVEN_POINT_COUNT)
        return np.sort(np.clip(np.hstack([even_points, data_points]), lower, upper))

    @cached_property
    def outward_steps(self) -> Float[np.ndarray, "datasets 1 2"]:
        """The first step beyond each end of `grid`; NaN at an end that the user set."""
        lower, upper = self.readings.section.data_range
        steps = _FIRST_STEP * np.where(upper > lower, upper - lower, np.abs(upper))[..., None]
        return np.where(np.isinf(self.readings.within), SIDES * steps, np.nan)

    @property
    def values(self) -> Float[np.ndarray, "datasets readings"]:
        """The x of each reading."""
        return self._values_and_counts[0]

    @cached_property
    def slopes(self) -> Float[np.ndarray, "datasets readings"]:
        """The derivative of the mean response at `values`."""
        section = self.readings.section
        ends = np.broadcast_to(self.grid[:, [0, -1]], (len(self.values), 2))
        x = np.hstack([np.where(np.isnan(self.values), ends[:, :1], self.values), ends])
        means = section.compute_mean(x)[:, None]
        # An end that the user set may lie outside the curve's domain.
        means = np.where(np.isfinite(means), means, means[..., :1])
        derivatives = differentiate_pointwise(
            lambda x, _: section.compute_mean(x)[:, None],
            x,
            means,
            INEXACT if section.estimate.has_inexact_curve else EXACT,
        )
        return np.where(np.isnan(self.values), np.nan, derivatives.slopes[:, 0, :-2])

    @cached_property
    def is_monotone(self) -> Bool[np.ndarray, " datasets"]:
        """Whether the curve only rises or only falls on `grid`, apart from rounding error."""
        rises = np.diff(self._grid_means)
        tolerance = 16 * EPS * np.abs(self._grid_means[:, 1:])
        return ~((rises > tolerance).any(axis=-1) & (rises < -tolerance).any(axis=-1))

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        """What a summary says of readings that have no ordinary solution."""
        values, counts = self._values_and_counts
        section = self.readings.section
        lower, upper = section.data_range
        margin = 1e-9 * (upper - lower)
        is_fitted = ~section.estimate.failed[:, None]
        masks = {
            NoteCode.EXTRAPOLATED_READINGS: (values < lower - margin) | (values > upper + margin),
            NoteCode.UNREACHED_READINGS: (counts == 0) & is_fitted,
            NoteCode.AMBIGUOUS_READINGS: counts > 1,
        }
        notes = [
            Note(code, {"names": self._format_readings(mask)})
            for code, mask in masks.items()
            if mask.any()
        ]
        if not self.is_monotone.all():
            notes.append(Note(NoteCode.NON_MONOTONE_CURVE, {"column": section.column}))
        return tuple(notes)

    @cached_property
    def _grid_means(self) -> Float[np.ndarray, "datasets g"]:
        return self.readings.section.compute_mean(self.grid)

    @cached_property
    def _values_and_counts(self) -> tuple[np.ndarray, Int[np.ndarray, "datasets readings"]]:
        y = self.readings.y
        counts, cells = np.empty((2, *y.shape), int)
        for block in make_slices(y.shape[1], self._grid_means.size):
            is_crossing = self._find_crossings(y[:, block])
            counts[:, block] = is_crossing.sum(axis=-1)
            cells[:, block] = is_crossing.argmax(axis=-1)
        values = self._solve_in_cells(np.where(counts == 1, y, np.nan), cells)
        counts[(counts == 1) & np.isnan(values)] = 0
        beyond = np.full((*y.shape, 2), np.nan)
        if (is_outside := (counts == 0) & ~np.isnan(y)).any():
            beyond = self._solve_beyond_ends(np.where(is_outside, y, np.nan))
            counts += np.count_nonzero(~np.isnan(beyond), axis=-1)
            values = np.where(counts == 1, np.fmin(values, np.fmin.reduce(beyond, axis=-1)), np.nan)
        if self.readings.raises and (counts != 1).any():
            index = int((counts[0] != 1).argmax())
            raise ValueError(self._describe_failure(index, counts[0, index], beyond[0, index]))
        return values, counts

    def _find_crossings(self, y: np.ndarray) -> Bool[np.ndarray, "datasets readings cells"]:
        is_above = self._grid_means[:, None] > y[..., None]
        is_not_above = self._grid_means[:, None] <= y[..., None]
        is_rising = is_not_above[..., :-1] & is_above[..., 1:]
        return is_rising | (is_above[..., :-1] & is_not_above[..., 1:])

    def _solve_in_cells(self, y: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the crossing of each `y` between the grid's points at `cells` and the next."""
        is_falling = np.take_along_axis(self._grid_means, cells, axis=-1) > y
        indices = (cells + is_falling, cells + ~is_falling)
        inner, outer = (np.take_along_axis(self.grid, index, axis=-1) for index in indices)
        low, high = (np.take_along_axis(self._grid_means, index, axis=-1) - y for index in indices)
        roots, residuals = find_roots(
            lambda x: self.readings.section.compute_mean(x) - y,
            Brackets(inner, np.where(np.isnan(y), np.nan, outer), low, high),
            4 * EPS * np.abs(y),
        )
        # The sign also changes at a pole.
        return np.where(np.abs(residuals) <= high - low, roots, np.nan)

    def _solve_beyond_ends(self, y: np.ndarray) -> Float[np.ndarray, "datasets readings 2"]:
        y = y[..., None]
        gaps = y - self._grid_means[:, None, [0, -1]]
        ends = self.grid[:, None, [0, -1]]

        def compute_means(x: np.ndarray) -> np.ndarray:
            return self.readings.section.compute_mean(x.reshape(len(x), -1)).reshape(len(y), -1, 2)

        def compute_excess(x: np.ndarray) -> np.ndarray:
            return np.sign(gaps) * (compute_means(x) - y)

        first_excess = np.sign(gaps) * (compute_means(ends + self.outward_steps) - y)
        is_skipped = (first_excess < -np.abs(gaps)) | np.isnan(gaps * self.outward_steps)
        is_at_end = np.abs(gaps) <= 16 * EPS * np.abs(y)
        start = np.where(is_skipped | is_at_end, np.nan, ends)
        brackets = expand_brackets(compute_excess, start, -np.abs(gaps), self.outward_steps, True)

        def compute_rising_excess(x: np.ndarray) -> np.ndarray:
            excess = compute_excess(x)
            return np.where(excess < brackets.inner_values, np.nan, excess)

        tolerance = 4 * EPS * np.abs(y)
        roots, residuals = find_roots(compute_rising_excess, brackets, tolerance)
        is_solved = np.abs(residuals) <= _MAX_RESIDUAL_FRACTION * np.abs(gaps) + tolerance
        is_solved &= roots != brackets.inner
        return np.where(is_at_end, ends, np.where(is_solved, roots, np.nan))

    def _describe_failure(self, index: int, count: int, beyond: np.ndarray) -> str:
        readings = self.readings
        column = readings.section.column
        y = readings.y[:, [index]]
        subject = f"y = {y.item():.6g}"
        remedy = 'pass `unsolved="nan"` to give such readings NaN'
        if len(readings.names) > 1:
            subject += f" (reading {index}, counting from 0)"
        if not count:
            means = self._grid_means
            return (
                f"The curve does not reach {subject}. For {column} from {self.grid.min():.6g} to "
                f"{self.grid.max():.6g} it runs from {np.fmin.reduce(means, axis=None):.6g} to "
                f"{np.fmax.reduce(means, axis=None):.6g}. Check the reading, or {remedy}."
            )
        cells = np.flatnonzero(self._find_crossings(y))[None]
        roots = self._solve_in_cells(y + 0 * cells, cells)[0] if cells.size else beyond
        return (
            f"The curve is not monotone, and reaches {subject} at {column} = "
            f"{format_truncated_list([f'{root:.6g}' for root in roots], 6)}. Choose one with "
            f"`within=(lower, upper)`, or {remedy}."
        )

    def _format_readings(self, mask: Bool[np.ndarray, "datasets readings"]) -> str:
        if self.readings.section.estimate.data.stacked:
            datasets = format_truncated_list(np.flatnonzero(mask.any(axis=-1)))
            return f"{np.count_nonzero(mask):,} of the readings, in data sets {datasets}"
        return format_truncated_list(np.array(self.readings.names)[mask[0]], 8)
