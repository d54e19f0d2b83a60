"""Conversion of the argument `x` to `Predictors`, for fitting and for prediction."""

__lazy_modules__ = ["pandas"]

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.alignment import check_dataset_order
from jaxreg.data.columns import (
    Column,
    Table,
    check_aligned,
    collect_table,
    convert_to_float64,
    format_argument_label,
    format_truncated_list,
    get_axis_index,
    get_column,
    get_column_names,
    get_names_by_text,
    get_row_index,
    get_series_name,
    is_data_array,
    is_pandas_series,
    is_table,
)
from jaxreg.engine.host_blocks import run_host_blocks
from jaxreg.numerics.stacks import make_slices

MISSING_ROWS_REMEDY = 'Pass `missing="drop"` to leave those rows out.'
MISSING_POINTS_REMEDY = (
    "Remove them. Of the fit's own table, `data[fit.kept]` has the rows that it used."
)


class ColumnRole(NamedTuple):
    """How one column of the user's data enters the predictors."""

    design_indices: tuple[int, ...]
    """The predictors that depend on it."""
    is_boolean: bool
    levels: "pd.Index | None" = None
    """Its labels, unless it holds numbers."""
    uses: frozenset[str] = frozenset()
    """As in `Expression.uses`."""
    is_additive: bool = True
    """Whether those predictors depend on no other column."""
    is_untransformed: bool = True
    """Whether the only such predictor is the column itself, or the index of its level."""


class Encoder(Protocol):
    """A formula whose transforms and levels have been fitted to training data."""

    @property
    def has_intercept(self) -> bool:
        """Whether the formula has an intercept."""

    @property
    def data_dependent_factors(self) -> tuple[str, ...]:
        """The factors, such as splines, that have state fitted to the training rows."""

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The predictor columns that hold numbers."""

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        """The predictor columns that hold labels."""

    @property
    def absorbed_labels(self) -> "dict[str, pd.Index]":
        """The levels of each term after the formula's ``|``, by its name."""

    @property
    def input_names(self) -> tuple[str, ...]:
        """The columns that a prediction reads, including those of absorbed effects."""

    def encode_table(self, table: Table) -> "Predictors":
        """Return the predictors for the rows of `table`."""

    def describe_column(self, name: str) -> ColumnRole:
        """Return how the formula uses the column `name`."""

    def drop_absorbed(self) -> "Encoder":
        """Return the encoder of the terms before any ``|``."""


class Predictors(NamedTuple):
    """Predictor values, with rows on the last axis, along which NumPy is fastest."""

    values: Float[np.ndarray, "datasets d n"]
    names: tuple[str, ...]
    has_user_names: bool
    """Whether `names` were supplied by the user, and so select the columns of a new table."""
    row_index: "pd.Index | None"
    formula: Encoder | None = None
    inputs: Float[np.ndarray, "1 k n"] | None = None
    """The numeric columns that the formula read."""
    table_columns: tuple[str, ...] = ()
    """Every column name in the fit's arguments, whether or not it is a predictor."""
    predictor_index: "pd.Index | None" = None
    """Where `x` was an xarray matrix, the coordinate of its axis of predictors."""
    dataset_index: "pd.Index | None" = None
    """The labels of a stack's data sets, where an xarray or pandas argument had them."""
    boolean_names: tuple[str, ...] = ()
    """The entries of `names` that were given as Booleans, where there is no formula."""
    absorbed_count: int = 0
    """How many of the last `values` are no predictors, but the level codes of absorbed effects."""

    def drop_absorbed(self) -> "Predictors":
        """Return the predictors without the level codes of absorbed effects."""
        count = len(self.names) - self.absorbed_count
        return self._replace(
            values=self.values[:, :count], names=self.names[:count], absorbed_count=0
        )

    @property
    def variables(self) -> Float[np.ndarray, "datasets k n"]:
        """The numeric input columns, before any formula is applied."""
        return self.values if self.inputs is None else self.inputs

    @property
    def input_names(self) -> tuple[str, ...]:
        """The columns that a prediction reads."""
        return self.names if self.formula is None else self.formula.input_names

    @property
    def data_dependent_factors(self) -> tuple[str, ...]:
        """The formula's factors that have state fitted to the training rows."""
        return () if self.formula is None else self.formula.data_dependent_factors

    def describe_column(self, name: str) -> ColumnRole:
        """Return the role of `name`, which is one of `input_names`."""
        if self.formula is not None:
            return self.formula.describe_column(name)
        return ColumnRole((self.names.index(name),), name in self.boolean_names)

    def select_rows(self, row_mask: np.ndarray) -> "Predictors":
        """Return the rows that the Boolean `row_mask` selects."""
        inputs = None if self.inputs is None else self.inputs[..., row_mask]
        return self._replace(values=np.compress(row_mask, self.values, axis=-1), inputs=inputs)

    def format_label(self, column_index: int) -> str:
        """Return the label of the predictor at `column_index`, for error messages."""
        is_anonymous = not self.has_user_names and len(self.names) == 1
        return format_argument_label("x", None if is_anonymous else self.names[column_index])


def find_columns(x: Table | Column, table: Table, stacked: bool) -> dict[str, Column] | None:
    """Return the columns that `x` names or holds, by their labels, or None if it is an array."""
    selection = _select_columns(x, table, stacked)
    return None if selection is None else _get_columns(*selection)


def _select_columns(
    x: Table | Column, table: Table, stacked: bool
) -> tuple[Table, Sequence[Hashable]] | None:
    if isinstance(x, Predictors):
        return None
    if isinstance(x, str):
        return table, [x]
    if table is not None and np.ndim(x) == 1 and all(isinstance(name, str) for name in x):
        return table, list(x)
    # In a stack, a data frame holds a data set in each row, like `y`.
    if is_table(x) and not (stacked and hasattr(x, "columns")):
        return x, get_column_names(x)
    return None


def _get_columns(table: Table, names: Sequence[Hashable]) -> dict[str, Column]:
    all_names = get_column_names(table) if is_table(table) else None
    return {
        format_argument_label("x", name): get_column(table, name, "x", all_names) for name in names
    }


def read_predictors(x: Table | Column, table: Table, stacked: bool) -> Predictors:
    """Copy `x`: an array, a table, or the names of columns in `table`."""
    if isinstance(x, Predictors):
        return x
    if (selection := _select_columns(x, table, stacked)) is not None:
        return _read_table(*selection, stacked)

    name = get_series_name(x)
    array = convert_to_float64(x, format_argument_label("x", name))
    if array.ndim == 1:
        values = array[None, None]
    elif array.ndim == 2:
        values = array[:, None] if stacked else array.T[None]
    elif array.ndim == 3 and stacked:
        values = array.mT
    else:
        shapes = "(n,), (datasets, n) or (datasets, n, d)" if stacked else "(n,) or (n, d)"
        raise ValueError(f"`x` must have shape {shapes}; got {array.shape}.")
    d = values.shape[1]
    names = (name or "x",) if d == 1 else tuple(f"x{j}" for j in range(d))
    row_axis = 1 if stacked and array.ndim > 1 else 0
    return Predictors(
        values=copy_stack(values),
        names=names,
        has_user_names=name is not None,
        row_index=get_axis_index(x, row_axis) if is_data_array(x) else get_row_index(x),
        predictor_index=get_axis_index(x, row_axis + 1),
        boolean_names=names if _has_boolean_type(x) else (),
    )


def _has_boolean_type(column: Column) -> bool:
    if isinstance(column, list | tuple):
        return all(isinstance(value, bool | np.bool_) for value in column)
    dtype = getattr(column, "dtype", None)
    return getattr(dtype, "kind", None) == "b" or type(dtype).__name__ == "Boolean"


def copy_stack(values: Float[np.ndarray, "datasets d n"]) -> np.ndarray:
    """Copy to C order, in blocks of rows that fit in cache, since this is usually a transpose."""
    count, d, n = values.shape
    copied = np.empty(values.shape)

    def copy_datasets(datasets: slice) -> None:
        for rows in make_slices(n, d, max(2**15, 64 * d)):
            copied[datasets, :, rows] = values[datasets, :, rows]

    run_host_blocks(copy_datasets, make_slices(count, d * n, 2**20))
    return copied


def _read_table(table: Table, names: Sequence[Hashable], stacked: bool) -> Predictors:
    if not names:
        raise ValueError("`x` has no columns.")
    raw_columns = _get_columns(table, names)
    columns = [
        np.atleast_1d(convert_to_float64(column, label)) for label, column in raw_columns.items()
    ]
    if len(columns) < len(names):
        raise ValueError(f"`x` names a column more than once: {format_truncated_list(names, 20)}.")
    lengths = {column.shape[-1] for column in columns}
    max_ndim = 2 if stacked else 1
    if len(lengths) > 1 or any(column.ndim > max_ndim for column in columns):
        shapes = format_truncated_list(
            [f"{name!r} {column.shape}" for name, column in zip(names, columns, strict=True)]
        )
        raise ValueError(f"The columns of `x` must be vectors of one length; got {shapes}.")
    values = np.stack(np.broadcast_arrays(*map(np.atleast_2d, columns)), axis=1)
    index = check_aligned({label: get_row_index(column) for label, column in raw_columns.items()})
    pairs = zip(map(str, names), raw_columns.values(), strict=True)
    booleans = tuple(name for name, column in pairs if _has_boolean_type(column))
    return Predictors(values, tuple(map(str, names)), True, index, boolean_names=booleans)


def convert_row(
    x: Table | Column, required_names: Sequence[str], known_names: Collection[str]
) -> Table:
    """Return `x` as a dict if it is one row of a table, and otherwise unchanged.

    `required_names` are the columns to be read. Raise if `x` is a vector whose name is in
    `known_names` but not in `required_names`.
    """
    known_names = {*required_names, *known_names}
    if isinstance(x, tuple) and known_names.intersection(getattr(x, "_fields", ())):
        return dict(zip(getattr(x, "_fields", ()), x, strict=True))
    name = get_series_name(x)
    index = get_row_index(x)
    if index is not None and not is_table(x) and required_names:
        if index.dtype.kind == "O":
            is_row = name not in required_names and not known_names.isdisjoint(index.tolist())
        else:
            # Integer column names can also be row numbers, so all must match.
            is_row = (
                name is not None
                and len(index) == len(known_names)
                and {*map(str, index)} == known_names
            )
            if is_row and len(required_names) == 1 and name in known_names:
                raise ValueError(
                    f"`x` could be a row or the column {name!r} of the fit's table. Pass a table, "
                    "such as `data.iloc[[0]]`, or an array."
                )
        if is_row or (len(required_names) > 1 and is_pandas_series(x)):
            return dict(zip(index, np.asarray(x, object), strict=True))
    if name in known_names and required_names and name not in required_names:
        raise ValueError(
            f"`x` is named {name!r}, which is another column of the fit's data; the fit needs "
            f"{format_truncated_list(list(map(repr, required_names)), 20)}. If these are the "
            "intended values, pass `x.to_numpy()`."
        )
    return x


def read_new_points(
    x: Table | Column, fitted: Predictors, dataset_count: int, stacked: bool
) -> Predictors:
    """Read the prediction points `x`, with their columns in the order of `fitted`."""
    d = len(fitted.names)
    formula = fitted.formula
    x = collect_table(x)
    if formula is not None:
        x = convert_row(x, formula.input_names, fitted.table_columns)
    elif fitted.has_user_names and (d == 1 or not is_data_array(x) or x.ndim == 1):
        x = convert_row(x, fitted.names, fitted.table_columns)
    arguments: dict[str, Column] = {}
    if formula is not None:
        points = formula.encode_table(x)
    elif is_table(x) and fitted.has_user_names:
        table_names = get_names_by_text(x)
        names = [table_names.get(name, name) for name in fitted.names]
        points = _read_table(repeat_scalars(x, names), names, stacked)
        arguments = _get_columns(x, names)
    else:
        arguments = find_columns(x, None, stacked) or {"`x`": x}
        points = read_predictors(
            [x] if np.isscalar(x) or getattr(x, "ndim", 1) == 0 else x, None, stacked
        )
        if d > 1 and points.values.shape == (1, 1, d) and np.ndim(x) == 1:
            # A vector of length d is a single point.
            points = points._replace(values=points.values.mT, predictor_index=get_axis_index(x, 0))
        check_aligned(
            {"The fit's predictors": fitted.predictor_index, "`x`": points.predictor_index}
        )
    if stacked:
        check_dataset_order(fitted.dataset_index, arguments)
    if points.values.shape[1] != d or len(points.values) not in (1, dataset_count):
        expected_shape = f"(1 or {dataset_count}, points, {d})" if stacked else f"(points, {d})"
        actual_shape = points.values.mT.shape if stacked else points.values.mT.shape[1:]
        raise ValueError(
            f"`x` needs the fit's predictors, {format_truncated_list(fitted.names)}: expected "
            f"shape {expected_shape}, got {actual_shape}."
        )
    if not (is_finite := np.isfinite(points.values)).all():
        column_index = int(is_finite.all(axis=(0, 2)).argmin())
        check_no_missing(
            ~is_finite[:, column_index], fitted.format_label(column_index), MISSING_POINTS_REMEDY
        )
    return points


def repeat_scalars(table: Table, names: Iterable[Hashable]) -> Table:
    """If `table` is a mapping or a record, broadcast its scalars in `names` to the row count."""
    if isinstance(table, np.void):
        table = {name: table[str(name)] for name in get_column_names(table)}
    if not isinstance(table, Mapping):
        return table
    shapes = {name: np.shape(table[name]) for name in names if name in table}
    row_count = max((shape[-1] for shape in shapes.values() if shape), default=1)
    return {**table, **{name: [table[name]] * row_count for name in shapes if not shapes[name]}}


def format_locations(mask: np.ndarray) -> str:
    """Format the zero-based indices at which `mask`, of shape (datasets, n) or (n,), is true."""
    datasets, rows = np.nonzero(np.atleast_2d(mask))
    if mask.ndim == 1 or len(mask) == 1:
        noun = "rows" if len(rows) > 1 else "row"
        return f"{noun} {format_truncated_list(rows)}"
    text = f"data set {datasets[0]}, {format_locations(mask[datasets[0]])}"
    if datasets[-1] != datasets[0]:
        text += f" (and {np.count_nonzero(datasets != datasets[0]):,} in other data sets)"
    return text


def check_no_missing(is_missing: np.ndarray, label: str, remedy: str) -> None:
    """Raise if any entry of `is_missing` is true, with `label` and `remedy` in the message."""
    if is_missing.any():
        raise ValueError(
            f"{label} has missing or infinite values (NaN, inf, NA or masked) at "
            f"{format_locations(is_missing)}, counting from 0. {remedy}"
        )
