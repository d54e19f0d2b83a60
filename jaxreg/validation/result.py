"""Held-out predictions and their scores."""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.engine.random import Seed
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.numerics.stacks import compute_weighted_mean, divide
from jaxreg.reports import (
    SummaryMixin,
    build_dataset_index,
    build_series,
    build_summary,
    build_table,
)
from jaxreg.status import describe_failures
from jaxreg.validation.conformal import ConformalPrediction, predict_conformal
from jaxreg.validation.context import ValidationRecord, list_held_fixed_notes, prefer_saved
from jaxreg.validation.scores import ScoredEntries, ScoreTable, compute_fold_scores


@dataclass(frozen=True, eq=False, repr=False)
class Validation(SummaryMixin):
    """How well a model predicts rows that it was not fitted to.

    Scores carry the fit's weights. A split whose fit failed has NaN predictions, which the
    scores leave out and the summary names. For a stack, arrays have a leading axis.
    """

    fit: Fit
    """The fit to all the rows, whose model and data were validated."""
    seed: Seed | None
    """The seed that repeats random splits."""
    record: ValidationRecord
    """:meta private:"""

    @property
    def device(self) -> str | None:
        """What fitted the splits: ``"cpu"``, or the name of the GPU. None if read from a file."""
        return self.record.device

    @property
    @prefer_saved
    def predictions(self) -> np.ndarray:
        """Each row's held-out prediction, shape ``(n,)``; NaN if it was never held out.

        If rows are held out more than once, the shape is ``(times, n)``: every row's first
        prediction, then its second, and so on.
        """
        return self._to_public_rows(self.record.get_context().fits.predicted)

    @property
    @prefer_saved
    def split(self) -> np.ndarray:
        """The split behind each entry of `predictions`, or -1 where there is none."""
        return self._to_public_rows(self.record.get_context().assignment.row_splits)

    @property
    @prefer_saved
    def outside(self) -> np.ndarray:
        """Which `predictions` extrapolate: some predictor lies beyond its training range."""
        return self._to_public_rows(self.record.get_context().assignment.outside)

    @cached_property
    @prefer_saved
    def params(self) -> np.ndarray:
        """The parameters of each split's fit, shape ``(splits, parameters)``."""
        changes = self.record.get_context().fits.param_changes
        return self.fit.record.to_public((self.fit.record.params[..., None] + changes).mT)

    @property
    @prefer_saved
    def status(self) -> np.ndarray:
        """A `Status` code for each split; 0 is success."""
        return self.fit.record.to_public(self.record.get_context().fits.status.astype(np.int8))

    def predict(
        self,
        x: Any,
        *,
        sigma: Any = None,
        weights: Any = None,
        trials: Any = None,
        exposure: Any = None,
    ) -> ConformalPrediction:
        """Return the curve at new points, with a jackknife+ band after `loo`, or else a CV+ band.

        The splits must partition the rows, as those of ``KFold`` do. The arguments are as for
        `Fit.predict`.

        Examples
        --------
        >>> import jaxreg
        >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
        >>> print(jaxreg.loo(fit).predict([1000]).prediction_band(0.9).round())
        [[480. 785.]]
        """
        context = self.record.get_context()
        rows = context.estimate.read_new_rows(
            x, sigma=sigma, weights=weights, trials=trials, exposure=exposure
        )
        return predict_conformal(context, rows)

    @prefer_saved
    def scores(self) -> Any:
        """Return the scores of all held-out predictions together, as a pandas Series.

        For a stack it is a table, with a row for each data set.
        """
        scores = self._entries.compute_scores(self.record.get_context().estimate.family)
        record = self.fit.record
        if stacking := record.responses.stacking:
            return pd.DataFrame(scores, build_dataset_index(record.dataset_count, stacking))
        return build_series({name: value[0] for name, value in scores.items()}, "held_out")

    @prefer_saved
    def fold_scores(self) -> "pd.DataFrame":
        """Return the held-out scores of each split alone. R² is NaN for a split of one row."""
        return build_table(
            self._fold_scores, self._get_split_labels(), "split", self.fit.record.responses.stacking
        )

    @prefer_saved
    def summary(self) -> "pd.DataFrame":
        """Return the pooled scores, their mean and sd over splits, and the training scores.

        The training scores are those of the full fit on its own rows, and so are optimistic.
        """
        context = self.record.get_context()
        estimate = context.estimate
        scores = {"held_out": self._entries.compute_scores(estimate.family)}
        held_out_count = np.count_nonzero(context.assignment.row_splits[0] >= 0)
        if 1 < context.assignment.folds.n_splits < held_out_count:
            scores["fold_mean"] = {}
            scores["fold_sd"] = {}
            for name, values in self._fold_scores.items():
                is_defined = ~np.isnan(values)
                count = is_defined.sum(axis=-1)
                mean = compute_weighted_mean(values, is_defined)
                squares = np.nansum((values - mean) ** 2, axis=-1)
                scores["fold_mean"][name] = np.where(count > 0, mean[:, 0], np.nan)
                scores["fold_sd"][name] = np.sqrt(divide(squares, np.maximum(count - 1, 0)))
        fitted = estimate.fitted[:, None]
        # The training rows have no held-out predictive distribution.
        training_sd = None if context.fits.predicted_sd is None else np.full(fitted.shape, np.nan)
        scores["training"] = ScoredEntries.from_layers(
            estimate, fitted, training_sd
        ).compute_scores(estimate.family)
        columns = {
            label: np.column_stack(list(values.values())) for label, values in scores.items()
        }
        table = build_table(columns, list(scores["held_out"]), "score", estimate.data.stacking)
        return build_summary(
            table, f"{self.record.name} of a {estimate.title}", {}, format_notes(self._get_notes())
        )

    def _to_public_rows(self, values: np.ndarray) -> np.ndarray:
        return self.fit.record.to_public(values[:, 0] if values.shape[1] == 1 else values)

    @cached_property
    def _entries(self) -> ScoredEntries:
        context = self.record.get_context()
        return ScoredEntries.from_layers(
            context.estimate, context.fits.predicted, context.fits.predicted_sd
        )

    @cached_property
    def _fold_scores(self) -> ScoreTable:
        context = self.record.get_context()
        return compute_fold_scores(self._entries, context.estimate.family, context.assignment)

    def _get_split_labels(self) -> Any:
        return range(self.record.get_context().assignment.folds.n_splits)

    def _get_notes(self) -> list[Note]:
        if (summary := self.record.saved.get("summary")) is not None:
            return list(map(Note.from_text, summary.attrs["notes"]))
        context = self.record.get_context()
        data = context.estimate.data
        try:
            context.estimate.check_predicts_held_out()
        except ValueError as error:
            return [Note.from_text(str(error))]
        notes = []
        is_held_out = (context.assignment.row_splits >= 0) & data.used[:, None]
        has_unknown_level = context.fits.has_unknown_level
        if count := np.count_nonzero(has_unknown_level):
            notes.append(Note(NoteCode.UNKNOWN_LEVELS, {"count": count}))
        is_undefined = (np.isnan(context.fits.predicted) & is_held_out & ~has_unknown_level).any(1)
        if is_undefined.any():
            values = {
                "rows": data.locate_rows(is_undefined),
                "failures": describe_failures(context.fits.status),
            }
            notes.append(Note(NoteCode.UNDEFINED_PREDICTIONS, values))
        if not data.stacked and (
            count := np.count_nonzero(context.assignment.outside & is_held_out)
        ):
            notes.append(Note(NoteCode.EXTRAPOLATION, {"count": count, "total": is_held_out.sum()}))
        return notes + list_held_fixed_notes(context.held_fixed)
