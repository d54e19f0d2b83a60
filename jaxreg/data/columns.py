"""Conversion of user-supplied tables and columns to NumPy arrays."""

__lazy_modules__ = ["pandas"]

import copy
import datetime
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxreg.data.settings import check_size
from jaxreg.runtime import TRACED_CALL_MESSAGE

# jaxreg reads these by duck typing, and depends on neither polars nor xarray.
type Table = Any
"""A pandas or polars data frame, a mapping of columns, or a record array."""
type Column = Any
"""A sequence, an array, a pandas or polars Series, or an xarray `DataArray`."""

_MAX_CONSOLIDATED_ROWS = 100_000


def is_table(value: object) -> bool:
    """Return whether `value` has named columns: a data frame, a mapping or a record array."""
    if type(value) is np.ndarray:
        return value.dtype.names is not None
    fields = getattr(getattr(value, "dtype", None), "names", None)
    return isinstance(value, Mapping) or hasattr(type(value), "columns") or fields is not None


def is_data_array(value: object) -> bool:
    """Return whether `value` is an xarray `DataArray`."""
    return hasattr(type(value), "coords") and not isinstance(value, Mapping)


def is_pandas_series(value: object) -> bool:
    """Return whether `value` is a pandas Series."""
    return hasattr(type(value), "iloc") and not is_table(value)


def collect_table(table: Table) -> Table:
    """Run the query of a polars `LazyFrame`, and return any other value unchanged."""
    return table.collect() if hasattr(type(table), "collect") else table


def copy_data(data: Table | Column) -> Table | Column:
    """Copy a table or a column so that it shares no memory with the original."""
    if isinstance(data, Mapping):
        return {name: copy_data(column) for name, column in data.items()}
    if hasattr(type(data), "iloc") and is_table(data) and len(data) > _MAX_CONSOLIDATED_ROWS:
        # `copy` would copy every column a second time, to merge those of one type.
        # pandas copies text on write, and shares it with no NumPy array.
        columns = [column.copy(deep=column.dtype != "str") for _, column in data.items()]
        return pd.concat(columns, axis=1).set_axis(data.columns, axis=1) if columns else data.copy()
    if hasattr(type(data), "iloc") or is_data_array(data):
        return data.copy(deep=True)
    if hasattr(type(data), "rechunk"):
        # A polars `clone` shares its buffers, which may be those of NumPy arrays.
        return data[np.arange(len(data))]
    return copy.copy(data) if isinstance(data, list | np.ndarray) else data


def get_column_names(table: Table) -> list[Hashable]:
    """Return a table's column names, in order."""
    if isinstance(table, Mapping):
        return list(table)
    names = table.columns if hasattr(type(table), "columns") else table.dtype.names
    return names.tolist() if hasattr(names, "tolist") else list(names)


def get_names_by_text(table: Table) -> dict[str, Hashable]:
    """Map ``str(name)`` to `name` for each column of `table`, since names may be numbers."""
    return {str(name): name for name in get_column_names(table)}


def get_column(
    table: Table, name: Hashable, argument: str, names: list[Hashable] | None = None
) -> Column:
    """Return the column `name` of `table`. `argument` is the parameter that errors refer to.

    `names` are the column names of `table`, if the caller has already listed them.
    """
    if table is None:
        raise ValueError(f"`{argument}` is the column name {name!r}, but no `data=` was given.")
    if not is_table(table):
        raise TypeError(f"`data` must be a data frame or a dict of columns; got {type(table)}.")
    table = collect_table(table)
    names = get_column_names(table) if names is None else names
    if names.count(name) != 1:
        problem = "more than one column" if name in names else "no column"
        is_in_index = name not in names and name in getattr(get_row_index(table), "names", ())
        remedy = " It is in the index, so pass `data.reset_index()`." if is_in_index else ""
        raise ValueError(
            f"`{argument}` needs the column {name!r}, but the table has {problem} of that "
            f"name. Its columns are {format_truncated_list(list(map(repr, names)), 20)}.{remedy}"
        )
    return table[name]


def get_series_name(value: object) -> str | None:
    """Return the name of a pandas or polars Series, or None if `value` has none."""
    name = getattr(value, "name", None)
    return None if name is None or is_table(value) or name == "" else str(name)


def format_argument_label(argument: str, column: Hashable = None) -> str:
    """Return the label of `argument`, or of its `column`, for error messages."""
    return f"`{argument}`" if column is None else f"`{argument}` (column {column!r})"


def format_truncated_list(items: Sequence[object] | np.ndarray, max_count: int = 5) -> str:
    """Join the first `max_count` of `items`, and append the number omitted."""
    text = ", ".join(str(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def _split_array_and_mask(values: Column, label: str) -> tuple[np.ndarray, np.ndarray | np.bool_]:
    if isinstance(values, range):
        check_size(len(values), label, "Pass fewer values.")
        return np.arange(values.start, values.stop, values.step), np.ma.nomask
    values = collect_table(values)
    try:
        # `np.ma.asarray` preserves the masks of masked arrays inside a list.
        array = np.ma.asarray(values) if isinstance(values, list | tuple) else values
        return np.asarray(array), np.ma.getmask(array) if np.ma.isMA(array) else np.ma.nomask
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(f"{label} is a traced value. {TRACED_CALL_MESSAGE}") from error
    except ValueError as error:
        raise ValueError(f"{label} must be rectangular, but its rows differ in length.") from error


def is_categorical(values: Column) -> bool:
    """Return whether `values` is a pandas categorical."""
    return type(getattr(values, "dtype", None)).__name__ == "CategoricalDtype"


def convert_to_float64(values: Column, label: str) -> np.ndarray:
    """Return `values` as float64, with NaN for every missing entry. The result may be a view."""
    if is_categorical(values):
        raise TypeError(
            f"{label} is categorical. Convert it with `.astype(float)` if its values are "
            "numeric, or make indicator columns with `pandas.get_dummies(drop_first=True)`."
        )
    array, mask = _split_array_and_mask(values, label)
    if array.size == 0:
        return np.empty(array.shape)
    if array.dtype.kind not in "biuf":
        array = _convert_objects_to_float64(array, label)
    elif array.dtype.kind in "iu":
        minimum = int(array.min())
        maximum = int(array.max())
        if 0 < maximum - minimum < max(-minimum, maximum) * 1e-9 and max(-minimum, maximum) > 2**53:
            raise ValueError(
                f"{label} has integers from {minimum} to {maximum}, whose differences float64 "
                "cannot represent accurately. Subtract an offset first, such as their minimum."
            )
    array = array.astype(float, copy=False)
    return array if mask is np.ma.nomask else np.where(mask, np.nan, array)


def _convert_objects_to_float64(array: np.ndarray, label: str) -> np.ndarray:
    is_missing = pd.isna(array)
    value_types = (
        set(map(type, array[~is_missing])) if array.dtype == object else {array.dtype.type}
    )
    time_types = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    if any(issubclass(value_type, (*time_types, pd.Period)) for value_type in value_types):
        raise TypeError(
            f"{label} holds dates or times, so a slope would have no defined unit. Convert it "
            "first, for example to days: `(t - t.min()) / numpy.timedelta64(1, 'D')`."
        )
    if any(issubclass(value_type, complex | np.complexfloating) for value_type in value_types):
        raise TypeError(f"{label} holds complex numbers. Pass the real part or the magnitude.")
    if any(issubclass(value_type, str | bytes) for value_type in value_types):
        example = next(
            (item for item in array.ravel().tolist() if isinstance(item, str | bytes)), ""
        )
        raise TypeError(
            f"{label} holds text, such as {example!r}. Convert numbers with "
            "`pandas.to_numeric`, dates with `pandas.to_datetime`, and categories with "
            "`pandas.get_dummies(drop_first=True)`."
        )
    try:
        return np.where(is_missing, np.nan, array).astype(float)
    except (TypeError, ValueError) as error:
        type_names = ", ".join(sorted(value_type.__name__ for value_type in value_types))
        raise TypeError(f"{label} must be an array of numbers; got {type_names}.") from error


def encode_labels(values: Column, label: str, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's code, which is -1 where missing, and the sorted distinct labels."""
    if is_categorical(values) and len(values) == row_count:
        categorical = pd.Categorical(values)
        ranks, labels = pd.factorize(np.asarray(categorical.categories), sort=True)
        is_used = np.bincount(np.add(categorical.codes, 1, dtype=np.intp), minlength=len(ranks) + 1)
        if is_used[1:].all():
            # A missing row's code of -1 selects the last entry.
            return np.append(ranks, -1)[categorical.codes], labels
    # Use the object dtype, because NumPy would turn a NaN among strings into the label "nan".
    is_sequence = isinstance(values, list | tuple)
    array, mask = _split_array_and_mask(np.array(values, object) if is_sequence else values, label)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{label} needs one label per row: expected shape {(row_count,)}, got {array.shape}."
        )
    if array.dtype.kind == "i":
        codes, labels = factorize_codes(array.ravel())
    else:
        codes, labels = pd.factorize(array.ravel(), sort=True)
    return codes if mask is np.ma.nomask else np.where(np.ravel(mask), -1, codes), labels


def factorize_codes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each signed integer among the distinct `values`, and those in order."""
    if not values.size or int(values.max()) - (minimum := int(values.min())) > 2 * values.size:
        return pd.factorize(values, sort=True)
    # A table over their range is several times faster than hashing or sorting.
    offsets = np.subtract(values, minimum, dtype=np.intp)
    is_present = np.bincount(offsets) > 0
    labels = (np.flatnonzero(is_present) + minimum).astype(values.dtype)
    return offsets if is_present.all() else (np.cumsum(is_present) - 1)[offsets], labels


def get_axis_index(array: Column, axis: int) -> "pd.Index | None":
    """Return the coordinate of an axis of an xarray `DataArray`, if it has one."""
    if not is_data_array(array) or axis >= array.ndim:
        return None
    return array.indexes.get(array.dims[axis])


def get_row_index(value: Table | Column) -> "pd.Index | None":
    """Return the index of a pandas object or of an xarray vector, or None for anything else."""
    if hasattr(type(value), "iloc"):
        return value.index
    if is_data_array(value) and value.shape[1:] in ((), (1,)):
        return get_axis_index(value, 0)
    return None


def check_aligned(indexes: Mapping[str, "pd.Index | None"]) -> "pd.Index | None":
    """Raise if `indexes` of equal length differ; return the first one that is not None."""
    items = [(label, index) for label, index in indexes.items() if index is not None]
    if not items:
        return None
    first_label, first_index = items[0]
    for label, index in items[1:]:
        if len(index) == len(first_index) and not index.equals(first_index):
            raise ValueError(
                f"{first_label} and {label} have different pandas indexes or xarray coordinates, "
                "so pairing them by position could mismatch rows. Align them with `.reindex`, or "
                "pass `.to_numpy()` to pair them by position."
            )
    return first_index
