"""The argument `by`: a level for each row, which a global fit holds as its last predictor."""

__lazy_modules__ = ["pandas", "jaxreg.data.variables"]

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxreg.data.columns import (
    Column,
    Table,
    check_aligned,
    format_truncated_list,
    get_column,
    get_names_by_text,
    get_row_index,
    get_series_name,
    is_table,
)
from jaxreg.data.error_bars import resolve_column
from jaxreg.data.predictors import (
    MISSING_POINTS_REMEDY,
    ColumnRole,
    Predictors,
    check_no_missing,
    convert_row,
    read_new_points,
    repeat_scalars,
)
from jaxreg.data.text import check_distinct_labels
from jaxreg.data.variables import match_levels, read_variable


class Levels(NamedTuple):
    """The distinct values of `by`, and the one that each row has."""

    name: str
    labels: "pd.Index"
    codes: Int[np.ndarray, " n_input"]
    """The index among `labels` for each of the user's rows, or -1 where it is missing."""

    @property
    def texts(self) -> list[str]:
        """The labels as they appear in the names of parameters."""
        return list(map(str, self.labels.tolist()))

    def format_levels(self, indices: np.ndarray | list[int]) -> str:
        """Name the levels at `indices`, for a message."""
        noun = "level" if len(indices) == 1 else "levels"
        labels = format_truncated_list(list(map(repr, self.labels[indices].tolist())))
        return f"{noun} {labels} of {self.name!r}"

    def is_in_table(self, table: object) -> bool:
        """Return whether `table` has a column of these levels' name."""
        return is_table(table) and self.name in get_names_by_text(table)

    def encode_table(self, table: Table) -> Int[np.ndarray, " m"]:
        """Return the level of each row of a new `table`. Raise for one that is not in `labels`."""
        column = get_column(table, get_names_by_text(table)[self.name], "x")
        codes = np.asarray(match_levels(column, self.name, self.labels).codes, int)
        check_no_missing(codes < 0, f"The column {self.name!r}", MISSING_POINTS_REMEDY)
        return codes


def get_level_name(by: Column) -> str:
    """Return the name of the column `by`, by which a table of new points gives their levels."""
    return by if isinstance(by, str) else get_series_name(by) or "level"


def read_shared_names(shared: object) -> tuple[str, ...]:
    """Return `shared`, which is one name or a collection of names, as a tuple of distinct ones."""
    if isinstance(shared, str):
        return (shared,)
    if isinstance(shared, Iterable) and not isinstance(shared, Mapping):
        names = list(shared)
        if all(isinstance(name, str) for name in names):
            return tuple(dict.fromkeys(map(str, names)))
    raise TypeError(f"`shared` must be a list of the names of parameters; got {shared!r}.")


def read_levels(by: Column, table: Table, row_count: int, row_index: "pd.Index | None") -> Levels:
    """Check `by` against the user's `row_count` rows. A categorical keeps its order of levels."""
    column, label = resolve_column(by, table, "by")
    if np.shape(column) != (row_count,):
        raise ValueError(
            f"{label} must be one column name, or one label for each of the {row_count:,} rows; "
            f"got shape {np.shape(column)}. To use several columns, join them into one."
        )
    check_aligned({"The fit's data": row_index, label: get_row_index(column)})
    name = get_level_name(by)
    categorical = read_variable(column, name, ("category",))
    assert isinstance(categorical, pd.Categorical)
    if categorical.categories.dtype.kind in "OUST":
        check_distinct_labels(categorical.categories.tolist(), label)
    return Levels(name, categorical.categories, np.asarray(categorical.codes, int))


@dataclass(frozen=True, eq=False)
class LevelEncoder:
    """The `Encoder` of a global fit: its numeric predictors, followed by the index of the level."""

    levels: Levels
    numeric: Predictors
    """The names and origin of the other predictors, with no rows."""
    has_intercept = True
    data_dependent_factors = ()

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        return self.numeric.names

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        return (self.levels.name,)

    @property
    def absorbed_labels(self) -> "dict[str, pd.Index]":
        return {}

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.numeric_columns + self.categorical_columns))

    def encode_table(self, table: Table) -> Predictors:
        names = self.input_names
        table = convert_row(table, names, self.numeric.table_columns)
        if not self.levels.is_in_table(table):
            example = dict.fromkeys(names, "...") | {
                self.levels.name: repr(self.levels.labels[:1].tolist()[0])
            }
            entries = ", ".join(f"{name!r}: {value}" for name, value in example.items())
            raise ValueError(
                f"A global fit has one curve for each level of {self.levels.name!r}, so `x` must "
                f"be a table that has that column, such as {{{entries}}}."
            )
        table = repeat_scalars(table, names)
        points = read_new_points(table, self.numeric, 1, False)
        codes = self.levels.encode_table(table)
        if len(codes) != points.values.shape[-1]:
            raise ValueError(
                f"The column {self.levels.name!r} of `x` needs one label, or one for each of the "
                f"{points.values.shape[-1]:,} points; got {len(codes):,}."
            )
        return self.append_codes(points, codes)

    def drop_absorbed(self) -> "LevelEncoder":
        return self

    def describe_column(self, name: str) -> ColumnRole:
        if name != self.levels.name:
            return self.numeric.describe_column(name)
        return ColumnRole((len(self.numeric.names),), False, self.levels.labels)

    def append_codes(self, points: Predictors, codes: Int[np.ndarray, " m"]) -> Predictors:
        """Return `points` with the index of each one's level as a last column."""
        return points._replace(
            values=np.concatenate([points.values, codes[None, None]], axis=1),
            names=(*points.names, self.levels.name),
            formula=self,
            inputs=points.values,
        )
