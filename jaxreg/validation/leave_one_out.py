"""Leave-one-out validation and the jackknife."""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass
from functools import singledispatch
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxreg.data.folds import Assignment
from jaxreg.engine.devices import track_devices
from jaxreg.engine.random import Seed
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.numerics.stacks import apply_weights, compute_weighted_mean
from jaxreg.reports import build_table
from jaxreg.validation.context import FoldContext, ValidationRecord, prefer_saved
from jaxreg.validation.result import Validation


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut(Validation):
    """A `Validation` whose splits each leave out one row or, with `groups`, one group."""

    @property
    @prefer_saved
    def leverage(self) -> np.ndarray:
        """How much each row's `y` moves its own fitted value, from 0 to 1."""
        estimate = self.record.get_context().estimate
        return estimate.to_public(np.where(estimate.failed[:, None], np.nan, estimate.leverage))

    @property
    @prefer_saved
    def cooks_distance(self) -> np.ndarray:
        """How far the fit moves without each split, against the size of its confidence region."""
        return self.fit.record.to_public(self.record.get_context().influence.cooks_distance)

    @property
    @prefer_saved
    def stderr(self) -> np.ndarray:
        """Jackknife standard errors of the parameters; NaN if any split's fit failed."""
        changes = self._get_jackknife_changes()
        data = self.record.get_context().estimate.data
        is_present = data.unit_sizes[:, None] > 0
        unit_count = np.where(data.n_units > 0, data.n_units, np.nan)[:, None]
        squares = apply_weights(
            (changes - compute_weighted_mean(changes, is_present)) ** 2, is_present
        )
        return self.fit.record.to_public(np.sqrt((1 - 1 / unit_count) * squares.sum(axis=-1)))

    @property
    @prefer_saved
    def bias(self) -> np.ndarray:
        """The jackknife estimate of the parameters' bias."""
        changes = self._get_jackknife_changes()
        data = self.record.get_context().estimate.data
        mean_change = compute_weighted_mean(changes, data.unit_sizes[:, None] > 0)[..., 0]
        return self.fit.record.to_public((data.n_units[:, None] - 1) * mean_change)

    @prefer_saved
    def influence(self) -> "pd.DataFrame":
        """Return each row's leverage and Cook's distance. A group's leverage is its largest."""
        context = self.record.get_context()
        data = context.estimate.data
        label_name = "row" if data.groups is None else "group"
        return build_table(
            context.influence._asdict(), self._get_split_labels(), label_name, data.stacking
        )

    def _get_jackknife_changes(self) -> np.ndarray:
        return self.record.get_context().fits.param_changes

    def _get_split_labels(self) -> Any:
        data = self.record.get_context().estimate.data
        if data.groups is not None:
            return data.group_labels
        return np.flatnonzero(data.kept) if data.row_index is None else data.row_index[data.kept]


@singledispatch
def get_validation_type(fit: Fit, is_leave_one_out: bool) -> type[Validation]:
    """Return the class of a validation of `fit`. A model may register its own subclasses."""
    return LeaveOneOut if is_leave_one_out else Validation


def run_validation(fit: Fit, seed: Seed | None, name: str, context: FoldContext) -> Validation:
    """Fit the splits of `context` now, so that any error is raised by the public function."""
    with track_devices() as get_device_name:
        _ = context.fits
    return get_validation_type(fit, context.is_leave_one_out)(
        fit, seed, ValidationRecord(name, context, device=get_device_name())
    )


def loo(fit: Fit, *, progress: bool | None = None) -> LeaveOneOut:
    """Predict each row from a fit to all the others; with `groups`, to all other groups.

    It equals refitting once for each, and costs about one fit for linear least squares, and
    for a `GP`, whose hyperparameters it holds fixed. For a generalised linear model it takes time
    linear in the rows, and is within a thousandth of a standard error of refitting. Other models
    are refitted each time. A row that alone determines a parameter has no such prediction: it is
    NaN, with a nonzero `status`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), [0, 1, 2, 3], [2, 4, 5, 9])
    >>> print(jaxreg.loo(fit).predictions.round(2))
    [1.   3.86 6.57 6.67]
    """
    estimate = get_estimate(fit)
    assignment = Assignment.make_leave_one_out(estimate.data)
    name = "Leave-one-out" if estimate.data.groups is None else "Leave-one-group-out"
    context = FoldContext(estimate, assignment, is_leave_one_out=True, progress=progress)
    return cast("LeaveOneOut", run_validation(fit, None, name, context))
