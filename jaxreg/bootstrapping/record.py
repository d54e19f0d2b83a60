"""The contents of a `Bootstrap`, as stacks."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxreg.bootstrapping.calibration import Calibration
from jaxreg.bootstrapping.distribution import DrawDistribution, RefitDistribution
from jaxreg.bootstrapping.index_intervals import DerivedIntervalEstimator
from jaxreg.bootstrapping.interval_estimators import (
    DrawIntervalEstimator,
    IntervalEstimator,
    IntervalRequest,
    PercentileEstimator,
    RefitIntervalEstimator,
)
from jaxreg.bootstrapping.intervals import Interval
from jaxreg.bootstrapping.replicates import BootstrapRun
from jaxreg.data.settings import check_choice, check_level
from jaxreg.draws.quantiles import compute_min_draw_count
from jaxreg.draws.quantities import DerivedQuantity, apply_to_draws, vectorize_function
from jaxreg.estimates.record import NeedsFitError
from jaxreg.fitting.draws import DrawRecord
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.reports import build_summary, build_table, copy_table
from jaxreg.status import Status, describe_failures


class RunInfo(NamedTuple):
    """How the refits were made."""

    scheme_name: str
    device: str
    precision: str
    block_length: Float[np.ndarray, " datasets"] | None
    has_truth: bool
    status: Int[np.ndarray, "datasets resamples"]


class SavedBootstrapParts(NamedTuple):
    """What a file adds to the draws."""

    notes: Mapping[str, Sequence[str]]
    """By the value of `failed`."""
    contents: Mapping[str, Any]
    """The file's record, from which to save the result again."""
    is_unchanged: bool = True


@dataclass(frozen=True, eq=False)
class BootstrapRecord(DrawRecord):
    """A loaded bootstrap has a `context` only if its fit was supplied."""

    estimators: tuple[IntervalEstimator, ...]
    """One for `names`, and then one for each of `nuisance_names`."""
    run_info: RunInfo
    context: RefitIntervalEstimator | None
    """The estimator of the fit's own parameters, through which the refits can be run again."""
    saved: SavedBootstrapParts | None = None
    saved_tables: Mapping[float, "pd.DataFrame"] = field(default_factory=dict)
    """A file's default tables by level, which later rules must not change. `derive` drops them."""

    @classmethod
    def from_run(cls, fit: Fit, run: BootstrapRun) -> Self:
        """Describe the parameters of `fit`, and its estimated nuisance parameters."""
        job = run.job
        estimate = job.estimate
        distributions = [RefitDistribution(run, estimate.param_quantity)]
        for name in estimate.nuisance_names:
            distributions.append(RefitDistribution(run, estimate.layout.make_quantity(name), name))
        calibration = Calibration(run, [item.quantity for item in distributions])
        estimators = tuple(RefitIntervalEstimator(item, calibration) for item in distributions)
        run_info = RunInfo(
            scheme_name=job.scheme.name,
            device=run.device,
            precision=job.settings.precision,
            block_length=run.refit.plan.block_length,
            has_truth=job.options.truth is not None,
            status=run.results.status,
        )
        return cls(
            fit, estimate.names, estimate.nuisance_names, estimators, run_info, estimators[0]
        )

    @property
    def distribution(self) -> DrawDistribution:
        """That of `names`."""
        return self.estimators[0].distribution

    @property
    def values(self) -> np.ndarray:
        return self.distribution.draws

    @property
    def all_values(self) -> np.ndarray:
        return np.concatenate(
            [estimator.distribution.draws for estimator in self.estimators], axis=1
        )

    @property
    def origin(self) -> np.ndarray:
        return self.distribution.estimate

    @property
    def is_derived(self) -> bool:
        if self.saved is None:
            return self.estimators[0] is not self.context
        return self.saved.contents["source"] is not None or not self.saved.is_unchanged

    @cached_property
    def status(self) -> Int[np.ndarray, "datasets resamples"]:
        """The refits' status, with `Status.NOT_FINITE` where a derived quantity is NaN."""
        status = self.run_info.status
        if self.estimators[0] is self.context:
            return status
        is_undefined = np.isnan(self.values).any(axis=1) & (status == Status.SUCCESS)
        return np.where(is_undefined, Status.NOT_FINITE, status).astype(np.int8)

    def get_values(self, index: int) -> np.ndarray:
        if index < len(self.names):
            return self.values[:, index]
        return self.estimators[1 + index - len(self.names)].distribution.draws[:, 0]

    def get_context(self) -> RefitIntervalEstimator:
        """Return `context`, or raise `NeedsFitError` if there is none."""
        if self.context is None:
            raise NeedsFitError
        return self.context

    def compute_interval(
        self,
        level: float,
        method: str = "auto",
        failed: str = "count",
        covariance: str | None = None,
    ) -> Interval:
        """Return the interval of `names`: a saved one if there is one, and else a new one."""
        request = IntervalRequest(check_level(level), method, failed, covariance)
        if (
            covariance is not None
            or (table := self._find_saved_table(level, method, failed)) is None
        ):
            return self.estimators[0].compute_interval(request)
        self.estimators[0].check_request(request)
        columns = table[["lower", "upper", "lower_mc_error", "upper_mc_error"]].to_numpy()
        values = columns.reshape(len(self.values), -1, 4)[:, : len(self.names)]
        return Interval(values[..., :2], values[..., 2:], self.estimators[0].default_method)

    def derive_quantities(self, fn: Callable[[dict[str, Any]], Any]) -> Self:
        """Return the record of the function `fn` of the named values."""
        status = self.run_info.status
        dataset = np.argmax((status == Status.SUCCESS).any(axis=-1))
        resamples = np.flatnonzero(status[dataset] == Status.SUCCESS)[:10]
        distributions = [estimator.distribution for estimator in self.estimators]
        estimates = np.concatenate([item.estimate for item in distributions], axis=1)
        first_draws = np.concatenate([item.draws[dataset][:, resamples] for item in distributions])
        function, names = vectorize_function(
            fn, self.all_names, np.column_stack([estimates[dataset], first_draws])
        )
        source = self.estimators[0]
        if isinstance(source, RefitIntervalEstimator):
            run = source.distribution.run
            inputs = tuple(
                item.quantity for item in distributions if isinstance(item, RefitDistribution)
            )
            quantity = DerivedQuantity(inputs, function, run.refit.state_scale)
            estimator: IntervalEstimator = DerivedIntervalEstimator(
                RefitDistribution(run, quantity), source.calibration
            )
            return self.replace_quantities(names, estimator, self.quantity_notes)
        draws = apply_to_draws(function, self.all_values)
        estimate = apply_to_draws(function, estimates[..., None])[..., 0]
        # Whatever depends on a quantity whose error cannot be measured may have none either.
        is_unidentified = np.broadcast_to(
            self.distribution.is_unidentified.any(axis=1, keepdims=True), estimate.shape
        )
        distribution = DrawDistribution.from_draws(estimate, draws, draws, is_unidentified, None)
        has_draws = (status == Status.SUCCESS).any(axis=-1)
        if self.saved is None:
            estimator = PercentileEstimator(distribution)
            return self.replace_quantities(names, estimator, self.quantity_notes)
        remedy = get_loading_remedy(self.saved.contents["source"] is not None, ())
        estimator = DrawIntervalEstimator(
            distribution, has_draws, self.run_info.has_truth, None, remedy
        )
        saved = self.saved._replace(is_unchanged=False)
        return replace(
            self,
            names=names,
            nuisance_names=(),
            estimators=(estimator,),
            saved=saved,
            saved_tables={},
        )

    def replace_quantities(
        self, names: tuple[str, ...], estimator: IntervalEstimator, notes: Sequence[Note]
    ) -> Self:
        """Return the record of other quantities of the same refits."""
        return replace(
            self,
            names=names,
            nuisance_names=(),
            estimators=(estimator,),
            saved=None,
            saved_tables={},
            quantity_notes=tuple(notes),
        )

    def build_printed_table(self) -> "pd.DataFrame":
        has_default = self.saved is None or 0.95 in self.saved_tables
        return self.build_table(method="auto" if has_default else "percentile")

    def build_table(
        self, level: float = 0.95, method: str = "auto", failed: str = "count"
    ) -> "pd.DataFrame":
        tail = check_level(level)
        if (saved := self._find_saved_table(level, method, failed)) is not None:
            return copy_table(saved)
        notes = self.get_notes(failed)
        resample_count = self.run_info.status.shape[1]
        distributions = [estimator.distribution for estimator in self.estimators]
        if resample_count >= compute_min_draw_count(tail):
            request = IntervalRequest(tail, method, failed)
            intervals = [estimator.compute_interval(request) for estimator in self.estimators]
        else:
            blanks = (np.full((*item.estimate.shape, 2), np.nan) for item in distributions)
            intervals = [Interval(blank, blank, "no") for blank in blanks]
            notes.append(Note(NoteCode.TOO_FEW_RESAMPLES, {"count": compute_min_draw_count(tail)}))
        for name, interval in zip(self.nuisance_names, intervals[1:], strict=True):
            if interval.method != intervals[0].method:
                notes.append(
                    Note(NoteCode.NUISANCE_METHOD, {"name": name, "method": interval.method})
                )
        if not np.isfinite(self.distribution.bias_and_sd[0]).all() and (
            count := np.count_nonzero(np.isinf(self.values).any(axis=1))
        ):
            notes.append(Note(NoteCode.INFINITE_DRAWS, {"count": count}))
        notes += intervals[0].name_notes(self.names)
        for name, interval in zip(self.nuisance_names, intervals[1:], strict=True):
            notes += interval.name_notes([name])

        blocks = [
            np.dstack(
                [item.estimate, item.bias_and_sd[0], item.stderr, interval.limits, interval.errors]
            )
            for item, interval in zip(distributions, intervals, strict=True)
        ]
        center = "truth" if self.run_info.has_truth else "estimate"
        labels = (center, "bias", "stderr", "lower", "upper", "lower_mc_error", "upper_mc_error")
        columns = dict(zip(labels, np.moveaxis(np.concatenate(blocks, axis=1), -1, 0), strict=True))
        table = build_table(
            columns, self.all_names, "parameter", self.fit.record.responses.stacking
        )
        title = (
            f"Bootstrap, {resample_count:,} {self.run_info.scheme_name} resamples: "
            f"{level * 100:g}% {intervals[0].method} intervals"
        )
        return build_summary(table, title, {}, format_notes(notes))

    def get_notes(self, failed: str) -> list[Note]:
        """Return the notes that do not depend on the interval method."""
        run_info = self.run_info
        check_choice("failed", failed, ("count", "drop"))
        if self.saved is not None:
            notes = list(map(Note.from_text, self.saved.notes[failed]))
            if (new_failures := self.status[run_info.status == Status.SUCCESS]).any():
                notes.append(
                    Note(
                        NoteCode.UNDEFINED_DERIVED_DRAWS,
                        {"failures": describe_failures(new_failures)},
                    )
                )
            return notes
        run = self.get_context().distribution.run
        job = run.job
        notes = [
            *job.estimate.get_notes(job.scheme.draws_from_family),
            *run.refit.plan.notes,
            *self.quantity_notes,
        ]
        if self.status.any():
            counts_divergence = failed == "count" and (self.status == Status.RAN_AWAY).any()
            treatment = "count at both ends of" if failed == "count" else "are left out of"
            values = {"failures": describe_failures(self.status), "treatment": treatment}
            notes.append(
                Note(
                    NoteCode.DIVERGED_REFITS if counts_divergence else NoteCode.FAILED_REFITS,
                    values,
                )
            )
        if run_info.block_length is not None and job.options.indices is None:
            notes.append(Note(NoteCode.BLOCK_LENGTH, {"length": run_info.block_length.mean()}))
        if run_info.precision == "float32":
            notes.append(Note(NoteCode.FLOAT32))
        if run_info.has_truth:
            notes.append(Note(NoteCode.SIMULATED_FROM_TRUTH))
        return notes

    def _find_saved_table(self, level: float, method: str, failed: str) -> "pd.DataFrame | None":
        return self.saved_tables.get(level) if (method, failed) == ("auto", "count") else None


def get_loading_remedy(is_derived: bool, saved_levels: Iterable[float]) -> str:
    """Return the advice for a loaded bootstrap that was asked for an interval that needs refits."""
    remedy = "Load the result with `fit=`"
    if is_derived:
        remedy = (
            "A file cannot hold the function given to `derive`, so save the parameters' "
            "bootstrap, load it with `fit=` and derive again"
        )
    levels = ", ".join(f"{level:g}" for level in saved_levels)
    return f"The default was saved at levels {levels}. {remedy}" if levels else remedy
