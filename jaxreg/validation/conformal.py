"""Jackknife+ and CV+ prediction bands (Barber, Candès, Ramdas and Tibshirani 2021).

Each row gives an interval: the prediction of the fit that did not see it, plus or minus its
held-out error. The band's limits are order statistics of those intervals' ends.
"""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxreg.data.observations import Observations
from jaxreg.data.pickling import PickledByValue
from jaxreg.data.settings import check_level
from jaxreg.families.perturbation import Perturbation
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.numerics.stacks import divide, make_slices, to_public_array
from jaxreg.predictions.new_rows import NewRows, RowNoise
from jaxreg.reports import SummaryMixin, build_summary, build_table
from jaxreg.status import describe_failures
from jaxreg.validation.context import FoldContext, list_held_fixed_notes

# So that a rank which is a whole number is not rounded to the next one.
_RANK_TOLERANCE = 1e-7
_BLOCK_VALUES = 2**21


class _RankedScores(NamedTuple):
    """The rows of each data set, from the largest held-out error to the smallest."""

    scores: Float[np.ndarray, "datasets n"]
    """Absolute errors for a row of weight and size 1: inf after a failed fit, -inf if unused."""
    splits: Int[np.ndarray, "datasets n"]
    masses: Float[np.ndarray, "datasets n"]
    """Each row's share of its unit."""

    @classmethod
    def from_context(cls, context: FoldContext) -> Self:
        data = context.estimate.data
        scores = np.abs(data.y - context.fits.predicted[:, 0])
        if data.weights is not None:
            scores *= np.sqrt(data.weights)
        scores = divide(scores, np.sqrt(data.row_sizes))
        scores = np.where(data.used, np.where(np.isnan(scores), np.inf, scores), -np.inf)
        masses = data.used.astype(float)
        if data.groups is not None:
            masses /= np.maximum(data.unit_sizes[:, data.groups], 1)
        order = np.argsort(-scores)
        arrays = scores, context.assignment.row_splits[:, 0], masses
        return cls(*(np.take_along_axis(values, order, axis=-1) for values in arrays))


@dataclass(frozen=True, eq=False, repr=False)
class ConformalPrediction(SummaryMixin, PickledByValue):
    """The curve at some points, with a prediction band from held-out errors.

    The band assumes only that the new row is exchangeable with the fit's rows. Its level is an
    average over x, so it does not follow noise that varies with x unless `weights` state it.
    """

    _context: FoldContext
    _rows: NewRows
    _noise: RowNoise
    """Its scale is relative to that of a row of weight 1."""

    @property
    def mean(self) -> np.ndarray:
        """The curve that was fitted to all the rows."""
        return to_public_array(self._mean, self._data.stacking)

    def prediction_band(self, level: float = 0.95) -> np.ndarray:
        """Return limits for one new observation at each point, shape ``(points, 2)``.

        The limits are infinite with fewer than ``level / (1 - level)`` rows or groups. A row whose
        split failed counts as an infinite error.
        """
        return to_public_array(self._compute_band(2 * check_level(level)), self._data.stacking)

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the curve and the prediction band, with a row for each point."""
        alpha = 2 * check_level(level)
        columns = {"mean": self._mean}
        notes = self._list_notes(alpha)
        if self._noise.scale is None:
            notes.append(Note.from_text(self._noise.error))
        else:
            band = self._compute_band(alpha)
            columns |= {"prediction_lower": band[..., 0], "prediction_upper": band[..., 1]}
        table = build_table(columns, range(self._mean.shape[1]), "point", self._data.stacking)
        label = "jackknife+" if self._context.is_leave_one_out else "CV+"
        title = f"Prediction, with {label} bands: {level * 100:g}% limits"
        return build_summary(table, title, {}, format_notes(notes))

    @property
    def _data(self) -> Observations:
        return self._context.estimate.data

    @cached_property
    def _mean(self) -> np.ndarray:
        estimate = self._context.estimate
        curve = estimate.make_predictor_quantity(self._rows.points.values)
        predictor = curve.evaluate(estimate.state[..., None])[..., 0]
        return self._noise.sizes * estimate.family.compute_mean(predictor)

    @cached_property
    def _ranked(self) -> _RankedScores:
        return _RankedScores.from_context(self._context)

    def _compute_band(self, alpha: float) -> Float[np.ndarray, "datasets points 2"]:
        shape = self._mean.shape
        sizes = np.broadcast_to(self._noise.sizes, shape)
        scales = self._noise.get_scale() / np.sqrt(sizes)
        # The new unit has a mass of 1 at infinity, which leaves this much for rows beyond a limit.
        outer_mass = alpha * (self._data.n_units[:, None] + 1) - 1 + _RANK_TOLERANCE
        splits = np.arange(self._context.assignment.folds.n_splits)
        band = np.empty((*shape, 2))
        estimate = self._context.estimate
        for points in estimate.make_point_slices(shape[1], self._data.y.size, _BLOCK_VALUES):
            curves = self._context.fits.compute_curves(
                self._rows.points.values[..., points], splits
            )
            for side, sign in enumerate((-1, 1)):
                band[:, points, side] = sign * _select_upper_limits(
                    sign * curves, scales[:, points], self._ranked, outer_mass
                )
        return np.where(np.isnan(self._mean)[..., None], np.nan, sizes[..., None] * band)

    def _list_notes(self, alpha: float) -> list[Note]:
        context = self._context
        notes = []
        min_count = int(np.ceil((1 - _RANK_TOLERANCE) / alpha)) - 1
        if (self._data.n_units < min_count).any():
            units = "rows" if self._data.groups is None else "groups"
            notes.append(Note(NoteCode.TOO_FEW_FOR_BAND, {"count": min_count, "units": units}))
        if context.fits.status.any():
            failures = describe_failures(context.fits.status)
            notes.append(Note(NoteCode.FAILED_SPLITS_IN_BAND, {"failures": failures}))
        return notes + list_held_fixed_notes(context.held_fixed)


def predict_conformal(context: FoldContext, rows: NewRows) -> ConformalPrediction:
    """Return the prediction at `rows`, or raise `ValueError` if the splits give no such band."""
    estimate = context.estimate
    data = estimate.data
    if estimate.get_incompatibility(Perturbation.WEIGHTS) is not None:
        raise ValueError(
            "Jackknife+ and CV+ need exchangeable rows, but this fit's rows are correlated. Use "
            "`fit.predict` or `bootstrap(fit).predict`."
        )
    _check_partition(context)
    if rows.sigma is not None and data.unit_sigma is None:
        raise ValueError(
            "This band measures the noise from held-out errors, and the fit has no `sigma` to "
            "compare that of the new points with. Leave `sigma` out, or use `fit.predict`."
        )
    unit_sd = np.ones(1) if data.unit_sigma is None else data.unit_sigma
    noise = rows.read_relative_noise(data, estimate.family, unit_sd)
    return ConformalPrediction(context, rows, noise)


def _check_partition(context: FoldContext) -> None:
    """Raise `ValueError` unless each unit is held out once, by a split that trains on the rest."""
    folds = context.assignment.folds
    if len(folds.layers) > 1:
        problem = f"hold out some rows {len(folds.layers):,} times"
    elif ((context.assignment.row_splits[:, 0] < 0) & context.estimate.data.used).any():
        problem = "never hold out some rows"
    elif folds.training is not None and not all(
        np.array_equal(
            folds.get_training_counts(np.r_[block]), folds.layers != np.r_[block][:, None]
        )
        for block in make_slices(folds.n_splits, folds.n_positions)
    ):
        problem = "omit or repeat training rows"
    else:
        return
    raise ValueError(
        "CV+ needs splits that partition the rows, each trained once on all the other rows; these "
        f"{problem}. Use `splits.KFold(k)` with no `repeats`, or `loo`."
    )


def _select_upper_limits(
    curves: Float[np.ndarray, "datasets points splits"],
    scales: Float[np.ndarray, "datasets points"],
    ranked: _RankedScores,
    outer_mass: Float[np.ndarray, "datasets 1"],
) -> Float[np.ndarray, "datasets points"]:
    """Return the least ``curve + scale * score`` above which rows have at most `outer_mass`."""
    count = _count_candidates(curves, scales, ranked, outer_mass)
    scores = ranked.scores[:, None, :count]
    ends = np.take_along_axis(curves, ranked.splits[:, None, :count], axis=-1)
    with np.errstate(invalid="ignore"):
        ends += scales[..., None] * scores
    # In increasing order of these, a failed fit is first and an unused row is last.
    keys = np.where(scores == -np.inf, np.inf, np.fmax(-ends, -np.inf))
    masses = ranked.masses[:, None, :count]
    if ((masses == 1) | (masses == 0)).all():
        keys.sort()
        ranks = np.floor(outer_mass).astype(int)
    else:
        order = np.argsort(keys)
        keys = np.take_along_axis(keys, order, axis=-1)
        cumulative = np.take_along_axis(masses, order, axis=-1).cumsum(axis=-1)
        ranks = (cumulative <= outer_mass[..., None]).sum(axis=-1)
    limits = -np.take_along_axis(keys, np.clip(ranks, 0, count - 1)[..., None], axis=-1)[..., 0]
    return np.where(outer_mass < 0, np.inf, limits)


def _count_candidates(
    curves: np.ndarray, scales: np.ndarray, ranked: _RankedScores, outer_mass: np.ndarray
) -> int:
    """Return how many of the largest scores can reach a limit, given how much the curves differ."""
    row_count = ranked.scores.shape[-1]
    ranks = (ranked.masses.cumsum(axis=-1) <= outer_mass).sum(axis=-1, keepdims=True)
    limit_scores = np.take_along_axis(ranked.scores, np.minimum(ranks, row_count - 1), axis=-1)
    with np.errstate(invalid="ignore"):
        min_scores = limit_scores - divide(np.ptp(curves, axis=-1), scales).max(-1, keepdims=True)
    # If a curve is NaN, so is the minimum, and every row is a candidate.
    return int(np.count_nonzero(~(ranked.scores < min_scores), axis=-1).max())
