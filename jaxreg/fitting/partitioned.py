"""The result of `fit_many` for a long table whose levels cannot be padded to one length."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.data.columns import collect_table
from jaxreg.data.long_tables import get_row_levels, partition_levels, stack_levels
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import repeat_scalars
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.record import EstimateRecord
from jaxreg.fitting.indexing import find_dataset
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.numerics.stack_axes import StackAxes
from jaxreg.numerics.stacks import to_public_array
from jaxreg.predictions.gathered import PredictionPart, join_predictions, predict_own_levels
from jaxreg.predictions.result import Prediction
from jaxreg.reports import build_summary, build_table
from jaxreg.status import Status, describe_failures

type FitFunction = Callable[[Model, Observations], Fit]

# The verbs that resample hold several arrays of this size for each parameter.
MAX_PADDED_VALUES = 2**24


def fit_levels(model: Model, data: Observations, fit_observations: FitFunction) -> Fit:
    """Fit `model` to each level of the single `data` separately."""
    assert data.levels is not None
    level_count = len(data.levels.labels)
    codes = get_row_levels(data)
    row_counts = np.bincount(codes, minlength=level_count)
    allows_padding = np.ptp(row_counts) == 0 or model.allows_padding(data)
    level_sets = partition_levels(row_counts, allows_padding)
    if data.x.absorbed_count or data.second_groups is not None:
        # The data sets of a stack share these columns, so each level is a stack of its own.
        level_sets = list(np.arange(level_count)[:, None])
        allows_padding = False
    if len(level_sets) == 1:
        return fit_observations(model, stack_levels(data, level_sets[0]))
    used_counts = np.bincount(codes, data.used[0], level_count)
    level_sets.sort(key=lambda levels: -used_counts[levels].max())
    parts: list[tuple[np.ndarray, Fit]] = []
    for levels in level_sets:
        if not parts or used_counts[levels].max() >= len(parts[0][1].names):
            part_model = model.select_datasets(levels, level_count)
            parts.append((levels, fit_observations(part_model, stack_levels(data, levels))))
    return PartitionedFit(model, data, parts, fit_observations if allows_padding else None)


def _gather_property(name: str, fill: object = np.nan) -> Any:
    """Return a property that joins the member `name` of the parts."""

    def gather_member(fit: "PartitionedFit") -> Any:
        return fit.gather_values(attrgetter(name), fill)

    return property(gather_member, doc=getattr(Fit, name).__doc__)


class PartitionedFit(Fit):
    """Stacks of levels of similar length, as one. Other verbs see a stack of all, padded."""

    def __init__(
        self,
        model: Model,
        data: Observations,
        parts: list[tuple[np.ndarray, Fit]],
        fit_padded: FitFunction | None,
    ) -> None:
        """Each of `parts` is some levels with their fit. Any other level has too few rows."""
        assert data.levels is not None
        object.__setattr__(self, "model", model)
        object.__setattr__(self, "names", parts[0][1].names)
        self._data = data
        self._levels = data.levels
        self._parts = parts
        self._fit_padded = fit_padded
        self._axes = StackAxes((data.levels.name,), (data.levels.labels,))

    @cached_property
    def record(self) -> EstimateRecord:  # type: ignore[override]
        """The fit of all the levels as one stack, which is made only for a verb that needs it."""
        level_count = len(self.levels)
        row_counts = np.bincount(get_row_levels(self._data))
        remedy = "Apply it to one level, `fits[index]`, or fit levels of like length together."
        if self._fit_padded is None:
            raise ValueError(
                f"This needs the levels of {self._levels.name!r} as one stack, but each has its "
                "own absorbed effects or pair of groupings; or they differ in length, and the "
                f"model's value at a row may depend on the other rows. {remedy}"
            )
        if level_count * row_counts.max() > MAX_PADDED_VALUES:
            raise ValueError(
                f"This needs all {level_count:,} levels padded to the {row_counts.max():,} rows of "
                f"the {self._levels.format_levels([int(row_counts.argmax())])}, above the limit of "
                f"{MAX_PADDED_VALUES:,} rows in all. {remedy}"
            )
        return self._fit_padded(self.model, stack_levels(self._data, np.arange(level_count))).record

    params = _gather_property("params")
    stderr = _gather_property("stderr")
    covariance_kind = _gather_property("covariance_kind", "classical")
    noise_sd = _gather_property("noise_sd")
    residual_sd = _gather_property("residual_sd")
    df_residual = _gather_property("df_residual")
    rank = _gather_property("rank", 0)
    at_bound = _gather_property("at_bound", False)
    r2 = _gather_property("r2")
    reduced_chi2 = _gather_property("reduced_chi2")
    deviance = _gather_property("deviance")
    log_likelihood = _gather_property("log_likelihood")
    aic = _gather_property("aic")
    bic = _gather_property("bic")
    status = _gather_property("status", np.int8(Status.RANK_DEFICIENT))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and (key in self or key not in self.levels):
            return self.gather_values(lambda fit: fit[key])
        index = find_dataset(key, self._axes, self.status)
        levels, fit = next(part for part in self._parts if index in part[0])
        return fit[np.searchsorted(levels, index)]

    def __contains__(self, name: object) -> bool:
        return name in self._parts[0][1]

    @property
    def device(self) -> str | None:
        return self._parts[0][1].device

    @property
    def levels(self) -> "pd.Index":
        return self._levels.labels.rename(self._levels.name)

    @property
    def fixed_effects(self) -> "dict[str, pd.Series]":
        parts = sorted(self._parts, key=lambda part: part[0][0])
        effects = [fit.fixed_effects for _, fit in parts]
        return {name: pd.concat([part[name] for part in effects]).dropna() for name in effects[0]}

    @property
    def kept(self) -> np.ndarray:
        return to_public_array(self._data.kept, True)

    @property
    def n_dropped(self) -> np.ndarray:
        codes = self._levels.codes[~self._data.kept]
        return to_public_array(np.bincount(codes[codes >= 0], minlength=len(self.levels)), True)

    @property
    def fitted(self) -> np.ndarray:
        fitted = np.full(self._data.y.shape[1], np.nan)
        codes = get_row_levels(self._data)
        for levels, fit in self._parts:
            is_member = np.isin(codes, levels)
            fitted[is_member] = fit.fitted[is_member]
        return to_public_array(fitted, True)

    @property
    def residuals(self) -> np.ndarray:
        return to_public_array(self._data.y[0] - self.fitted, True)

    def gather_values(self, get_values: Callable[[Fit], Any], fill: Any = np.nan) -> Any:
        """Join what `get_values` returns for each part. A level in no part gets `fill`."""
        blocks = [get_values(fit) for _, fit in self._parts]
        if blocks[0] is None:
            return None
        dtype = np.result_type(np.asarray(fill), *blocks)
        output = np.full((len(self.levels), *blocks[0].shape[1:]), fill, dtype)
        for (levels, _), values in zip(self._parts, blocks, strict=True):
            output[levels] = values
        return to_public_array(output, True)

    def covariance(self, kind: str | None = None) -> np.ndarray:
        return self.gather_values(methodcaller("covariance", kind))

    def interval(self, level: float = 0.95, **settings: Any) -> np.ndarray:
        return self.gather_values(methodcaller("interval", level, **settings))

    def predict(self, x: Any, *, covariance: str | None = None, **arguments: Any) -> Prediction:
        x = collect_table(x)
        parts = []
        if self._levels.is_in_table(x):
            x = repeat_scalars(x, (*self._data.x.input_names, self._levels.name))
            codes = self._levels.encode_table(x)
            for levels, fit in self._parts:
                estimate = get_estimate(fit)
                predict_rows = partial(estimate.predict_rows, kind=covariance)
                rows = estimate.read_new_rows(x, **arguments)
                parts.append(predict_own_levels(rows, codes, levels, predict_rows))
            return join_predictions(parts, (1, len(codes)), False)
        for levels, fit in self._parts:
            part_arguments = self._select_levels({"x": x, **arguments}, levels)
            prediction = fit.predict(**part_arguments, covariance=covariance)
            parts.append(PredictionPart(prediction, slice(None), levels))
        shape = len(self.levels), parts[0].prediction.mean.shape[1]
        return join_predictions(parts, shape, self._axes)

    def summary(self, level: float = 0.95, *, covariance: str | None = None) -> "pd.DataFrame":
        summaries = {fit: fit.summary(level, covariance=covariance) for _, fit in self._parts}
        first = next(iter(summaries.values()))
        names = first.index.get_level_values(-1)[: len(first) // len(self._parts[0][0])].tolist()
        values = self.gather_values(
            lambda fit: summaries[fit].to_numpy().reshape(-1, len(names), first.shape[1])
        )
        columns = dict(zip(first.columns, np.moveaxis(values, -1, 0), strict=True))
        kinds = np.concatenate(
            [fit.record.uncertainty.list_kinds(covariance) for _, fit in self._parts]
        )
        title = (
            f"{type(self.model).__name__} fit to {len(self.levels):,} data sets of up to "
            f"{np.bincount(get_row_levels(self._data)).max():,} rows: "
            f"{' or '.join(np.unique(kinds))} errors, {level * 100:g}% intervals"
        )
        table = build_table(columns, names, "parameter", self._axes)
        return build_summary(table, title, {}, format_notes(self._list_notes(covariance)))

    def _list_notes(self, covariance: str | None) -> list[Note]:
        notes = {}
        if self.status.any():
            failures = {"failures": describe_failures(self.status)}
            notes[NoteCode.FAILED_FITS] = Note(NoteCode.FAILED_FITS, failures)
        if dropped_count := np.count_nonzero(~self.kept):
            notes[NoteCode.DROPPED_ROWS] = Note(NoteCode.DROPPED_ROWS, {"count": dropped_count})
        part_notes = [
            note
            for _, fit in self._parts
            for note in fit.record.get_notes(fit.record.uncertainty.is_classical(covariance))
            if note.code not in notes
        ]
        return [*notes.values(), *part_notes]

    def _select_levels(self, value: Any, levels: np.ndarray) -> Any:
        """Index an argument of `predict` by `levels`, if it has a first axis over all of them."""
        if isinstance(value, Mapping):
            return {name: self._select_levels(column, levels) for name, column in value.items()}
        if hasattr(value, "columns") or np.ndim(value) < 2 or len(value) != len(self.levels):
            return value
        return np.asarray(value)[levels]
