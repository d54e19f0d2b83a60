"""The data of a fit: predictors, responses, error bars and groups, checked together."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.columns import (
    Column,
    Table,
    check_aligned,
    get_row_index,
)
from jaxreg.data.error_bars import (
    resolve_column,
)
from jaxreg.data.groupings import Grouping
from jaxreg.data.levels import Levels
from jaxreg.data.predictors import (
    Predictors,
    check_no_missing,
    format_locations,
)
from jaxreg.error_structures.base import ErrorStructure
from jaxreg.numerics.stack_axes import StackAxes, Stacking
from jaxreg.numerics.stacks import sum_by_group


class SourceRows(NamedTuple):
    """The user's rows, including any that were dropped. Simulated data sets inherit them."""

    count: int
    rows: Int[np.ndarray, " n"] | None
    """The index among them of each row of the fit. None if no row was dropped."""
    groups: Int[np.ndarray, " count"] | None
    """The group of each, or -1 where its label is missing."""

    def select_rows(self, is_kept: Bool[np.ndarray, " n"]) -> "SourceRows":
        """Drop the rows of the fit at which `is_kept` is false."""
        if is_kept.all():
            return self
        rows = np.flatnonzero(is_kept) if self.rows is None else self.rows[is_kept]
        return self._replace(rows=rows)


class LongRows(NamedTuple):
    """The origin of a stack that was made from a long table."""

    source: "Observations"
    """The whole table, as a single data set with `levels`."""
    levels: Int[np.ndarray, " datasets"]
    """The index of each data set among those."""
    rows: Int[np.ndarray, "datasets n"]
    """The row of `source` behind each row of the stack, or -1 for padding."""

    def scatter_rows(self, stack: Float[np.ndarray, "datasets n"]) -> Float[np.ndarray, " rows"]:
        """Return the values of `stack` in the order of the rows of `source`."""
        values = np.full(self.source.y.shape[1], np.nan)
        values[self.rows[self.rows >= 0]] = stack[self.rows >= 0]
        return values


@dataclass(frozen=True, eq=False)
class Observations:
    """Checked data. A row of weight 0 takes no part in a fit, and may hold NaN."""

    x: Predictors
    y: Float[np.ndarray, "datasets n"]
    y_name: str
    errors: ErrorStructure
    unit_sigma: Float[np.ndarray, " datasets"] | None
    """Where `sigma` was given, the noise sd of a row of weight 1."""
    unit_weight: Float[np.ndarray, " datasets"] | None
    """Where `weights` were given, the user's weight that became 1."""
    equal_noise: bool
    """Whether one noise sd was stated or is estimated for all rows, and so for new ones."""
    groups: Int[np.ndarray, " n"] | None
    group_labels: np.ndarray | None
    kept: Bool[np.ndarray, " n_input"]
    """Which of the user's rows are here. A stack keeps all, with weight 0 where missing."""
    source: SourceRows
    n_dropped: Int[np.ndarray, " datasets"]
    stacked: bool
    row_index: Table | Column
    table: Table
    reserved: tuple[str, ...]
    """The columns of the table that are not predictors."""
    sizes: Float[np.ndarray, "datasets n"] | None = None
    """The trials or exposure, whichever `size_name` says."""
    size_name: str | None = None
    covariance: str = "auto"
    """The kind of covariance that analytic errors use by default."""
    source_rows: Int[np.ndarray, "datasets n"] | None = None
    """For a stack of resamples, the row of the original data that each of their rows copies."""
    levels: Levels | None = None
    """Those of `by`, unless each has become a data set of a stack."""
    shared: tuple[str, ...] = ()
    """The parameters that the `levels` of a global fit have in common."""
    long_rows: LongRows | None = None
    axes: StackAxes | None = None
    second_groups: Int[np.ndarray, " n"] | None = None
    """Under two-way clustering, the grouping that crosses `groups`."""

    @property
    def stacking(self) -> Stacking:
        """How public arrays and tables lay out the data sets."""
        return self.stacked and (self.axes or True)

    @property
    def groupings(self) -> list[Int[np.ndarray, " n"]]:
        """The codes of each way in which the rows are clustered."""
        return [codes for codes in (self.groups, self.second_groups) if codes is not None]

    def check_one_way(self, subject: str, remedy: str) -> None:
        """Raise `ValueError` under two-way clustering, which `subject` cannot allow for."""
        if self.second_groups is not None:
            raise ValueError(
                f"{subject} needs independent groups, but `groups` names two columns, so every "
                f"group shares errors with others. {remedy}"
            )

    @property
    def weights(self) -> Float[np.ndarray, "datasets n"] | None:
        """Inverse variances that average 1 over the used rows, or None if all are 1."""
        return self.errors.weights

    @cached_property
    def used(self) -> Bool[np.ndarray, "datasets n"]:
        """Which rows take part in each fit."""
        return np.ones((1, self.y.shape[1]), bool) if self.weights is None else self.weights > 0

    @cached_property
    def row_sizes(self) -> Float[np.ndarray, "datasets n"]:
        """The trials or exposure of each row, which are 1 unless they were given."""
        return np.ones((1, self.y.shape[1])) if self.sizes is None else self.sizes

    @cached_property
    def n_used(self) -> Int[np.ndarray, " datasets"]:
        """How many rows take part in each fit."""
        return self.used.sum(axis=-1)

    @cached_property
    def unit_sizes(self) -> Float[np.ndarray, "datasets units"]:
        """The rows that take part in each independent unit: a group, or else a row."""
        return sum_by_group(self.used, self.groups)

    @cached_property
    def n_units(self) -> Int[np.ndarray, " datasets"]:
        """How many independent units take part in each fit."""
        return self.n_used if self.groups is None else np.count_nonzero(self.unit_sizes, axis=-1)

    def locate_rows(self, flags: Bool[np.ndarray, "datasets n"]) -> str:
        """Name flagged rows by their indices in the user's data, before any were dropped."""
        original_flags = np.zeros((len(flags), len(self.kept)), bool)
        original_flags[:, self.kept] = flags
        return format_locations(original_flags)

    def read_labels(self, values: Column, argument: str) -> Int[np.ndarray, " n"]:
        """Encode `values`, one label per original row, and return the codes of the kept rows."""
        values, label = resolve_column(values, self.table, argument)
        check_aligned({"The fit's data": self.row_index, label: get_row_index(values)})
        codes = Grouping.from_column(values, label, len(self.kept)).codes
        check_no_missing((codes < 0) & self.kept, label, "Give every row a label.")
        return codes[self.kept]
