"""The result of `Fit.derive`, `Fit.marginal_effects` and `Fit.invert`."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_choice, check_level
from jaxreg.estimates.delta_method import WALD, AnalyticQuantities
from jaxreg.estimates.record import EstimateRecord
from jaxreg.notes import Note, format_notes
from jaxreg.numerics.distributions import compute_t_p_value
from jaxreg.numerics.stacks import divide
from jaxreg.reports import SummaryMixin, build_summary, build_table


class HasRecord(Protocol):
    """What is needed of a `Fit`, whose module imports this one."""

    @property
    def record(self) -> EstimateRecord: ...


@dataclass(frozen=True, eq=False, repr=False)
class Derived[FitType: HasRecord](SummaryMixin):
    """Functions of a fit's parameters, with errors by the delta method.

    The errors are of the fit's kind of covariance, with its degrees of freedom. For a stack, every
    array has a leading axis of data sets.
    """

    fit: FitType
    """The fit that the values came from."""
    quantities: AnalyticQuantities
    """:meta private:"""
    title: str = "Derived quantities"
    """:meta private:"""
    notes: tuple[Note, ...] = ()
    """:meta private:"""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the quantities."""
        return self.quantities.names

    @property
    def params(self) -> np.ndarray:
        """The estimates, in the order of `names`."""
        return self.fit.record.to_public(self.quantities.values)

    @property
    def stderr(self) -> np.ndarray:
        """Standard errors, of the kind that `covariance_kind` names."""
        return self.fit.record.to_public(self.quantities.compute_stderr(None))

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom of each standard error; infinite where intervals are normal."""
        return self.fit.record.to_public(self.quantities.compute_df(None))

    @property
    def covariance_kind(self) -> Any:
        """The fit's kind of covariance."""
        return self.fit.record.to_public(self.fit.record.uncertainty.list_kinds(None))

    def __getitem__(self, name: str) -> float | np.ndarray:
        """Return the estimate called `name`."""
        if name not in self.names:
            names = format_truncated_list(self.names, 20)
            raise KeyError(f"There is no estimate {name!r}. The names are {names}.")
        return self.fit.record.to_public(self.quantities.values[:, self.names.index(name)])

    def __contains__(self, name: object) -> bool:
        """Return whether `name` is one of `names`."""
        return name in self.names

    def covariance(self, kind: str | None = None) -> np.ndarray:
        """Return the covariance matrix of the estimates. `kind` is as for `Fit.covariance`."""
        return self.fit.record.to_public(self.quantities.compute_covariance(kind))

    def interval(
        self, level: float = 0.95, *, method: str = "auto", covariance: str | None = None
    ) -> np.ndarray:
        """Return confidence intervals, shape ``(quantities, 2)``.

        ``"wald"`` intervals are multiples of the standard error. They are the default, except
        that those of `Fit.invert` hold each x whose prediction band contains the reading.
        """
        tail = check_level(level)
        record = self.fit.record
        record.uncertainty.check_noise_estimable()
        if check_choice("method", method, ("auto", WALD)) == WALD:
            return record.to_public(self.quantities.compute_wald_limits(tail, covariance))
        return record.to_public(self.quantities.compute_limits(tail, covariance))

    def derive(self, fn: Callable[[dict[str, Any]], Any]) -> "Derived[FitType]":
        """Return a function of these quantities, as `Fit.derive` does of parameters."""
        quantities = self.quantities.derive_quantities(fn)
        notes = quantities.list_notes(~self.fit.record.failed)
        return Derived(self.fit, quantities, notes=(*self.notes, *notes))

    def summary(self, level: float = 0.95, *, covariance: str | None = None) -> "pd.DataFrame":
        """Return estimates, errors and intervals. Wald intervals come with a test against 0."""
        record = self.fit.record
        quantities = self.quantities
        uncertainty = record.uncertainty
        is_stacked = record.responses.stacked
        limits = quantities.compute_limits(check_level(level), covariance)
        stderr = quantities.compute_stderr(covariance)
        columns = {"estimate": quantities.values, "stderr": stderr}
        columns |= {"lower": limits[..., 0], "upper": limits[..., 1]}
        intervals = "intervals" if quantities.method == WALD else f"{quantities.method} intervals"
        if quantities.method == WALD and not record.is_penalized:
            columns |= build_test_columns(
                quantities.values, stderr, quantities.compute_df(covariance)
            )
        errors = uncertainty.describe_errors(covariance, is_stacked)
        notes = record.get_notes(uncertainty.is_classical(covariance))
        return build_summary(
            build_table(columns, self.names, "parameter", record.responses.stacking),
            f"{self.title}: {errors}, {level * 100:g}% {intervals}",
            {},
            format_notes([*notes, *self.notes]),
        )


def build_test_columns(
    estimates: np.ndarray, stderr: np.ndarray, df: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a summary's columns that test each of `estimates` against 0."""
    statistic = divide(estimates, stderr)
    label = "z" if np.isinf(df).any() and not np.isfinite(df).any() else "t"
    return {label: statistic, "p_value": compute_t_p_value(df, statistic)}
