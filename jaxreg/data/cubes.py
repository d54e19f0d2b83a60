"""A `y` with several leading axes, such as an image with a spectrum in each pixel, as a stack."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.data.arguments import Arguments, read_observations
from jaxreg.data.columns import (
    Column,
    Table,
    check_aligned,
    convert_to_float64,
    get_axis_index,
    get_column,
    get_series_name,
    is_data_array,
)
from jaxreg.data.error_bars import resolve_column
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import MISSING_ROWS_REMEDY, check_no_missing, read_predictors
from jaxreg.numerics.stack_axes import StackAxes

_ROW_ARGUMENTS = ("sigma", "weights", "trials", "exposure")


def is_cube(y: Column, table: Table) -> bool:
    """Return whether `y`, or the column of `table` that it names, has more than two axes."""
    y = resolve_column(y, table, "y")[0]
    axis_count = 0
    while isinstance(y, list | tuple) and y:
        axis_count += 1
        y = y[0]
    return axis_count + getattr(y, "ndim", 0) > 2


def read_cube(x: Table | Column, y: Column, table: Table, arguments: Arguments) -> Observations:
    """Read a stack whose data sets are the pixels of `y`. Missing values of `y` are left out."""
    arguments = arguments.split_groups(table)
    y_name = y if isinstance(y, str) else get_series_name(y) or "y"
    y, y_label = resolve_column(y, table, "y")
    if isinstance(x, str):
        x = {x: get_column(table, x, "x")}
    elif isinstance(x, list | tuple) and all(isinstance(name, str) for name in x):
        x = {name: get_column(table, name, "x") for name in x}
    if is_data_array(y):
        y = y.transpose(..., _find_row_dimension(x, y))
    cube = _Cube(y)
    responses = cube.flatten_values(y, y_label)
    is_missing = ~np.isfinite(responses)

    settings: dict[str, Any] = {"missing": "drop"}
    for name in _ROW_ARGUMENTS:
        if (value := getattr(arguments, name)) is not None:
            values = cube.flatten_values(*resolve_column(value, table, name))
            settings[name] = _mask_values(values, is_missing)
    if isinstance(arguments.sigma_x, Mapping):
        settings["sigma_x"] = cube.flatten_columns(arguments.sigma_x, "sigma_x")
    elif isinstance(arguments.sigma_x, str) or np.ndim(arguments.sigma_x) == len(cube.shape):
        settings["sigma_x"] = cube.flatten_values(
            *resolve_column(arguments.sigma_x, table, "sigma_x")
        )
    if np.ndim(arguments.cov) > 3:
        settings["cov"] = cube.axes.flatten_argument(np.asarray(arguments.cov))
    if isinstance(arguments.second_groups, str):
        settings["second_groups"] = get_column(table, arguments.second_groups, "groups")
    if isinstance(arguments.groups, str):
        settings["groups"] = get_column(table, arguments.groups, "groups")

    predictors = read_predictors(cube.flatten_predictors(x), None, True)
    arguments.check_consistency()
    if arguments.missing == "raise" and len(predictors.values) == 1:
        check_no_missing(~np.isfinite(predictors.values).all(axis=1), "`x`", MISSING_ROWS_REMEDY)
    data = read_observations(predictors, responses, None, arguments._replace(**settings))
    return replace(data, y_name=y_name, axes=cube.axes)


def _find_row_dimension(x: Table | Column, y: Column) -> Hashable:
    """Return the dimension of the xarray `y` along which `x` varies: by default, the last."""
    for column in x.values() if isinstance(x, Mapping) else [x]:
        if is_data_array(column) and column.ndim == 1 and column.dims[0] in y.dims:
            return column.dims[0]
    return y.dims[-1]


def _mask_values(values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Put NaN where `y` is missing, so that a masked pixel's error bar of 0 is no error."""
    if values.ndim < 2:
        return values
    if values.shape[1] == 1:
        is_missing = is_missing.all(axis=-1, keepdims=True)
    return np.where(is_missing, np.nan, values)


class _Cube:
    """The axes of `y`, against which the other arguments are broadcast."""

    def __init__(self, y: Column) -> None:
        self._y = y
        self.shape: tuple[int, ...] = np.shape(y)
        names = [f"axis_{axis}" for axis in range(len(self.shape) - 1)]
        labels = []
        for axis, length in enumerate(self.shape[:-1]):
            index: Any = get_axis_index(y, axis)
            labels.append(np.arange(length) if index is None else index.to_flat_index().copy())
        self.axes = StackAxes(
            tuple(map(str, y.dims[:-1]) if is_data_array(y) else names), tuple(labels)
        )

    def flatten_values(self, values: Column, label: str) -> np.ndarray:
        """Return a scalar, ``(n,)`` if all pixels share it, or ``(datasets, n or 1)``."""
        array = convert_to_float64(self._align_dimensions(values, label), label)
        if array.ndim == 0:
            return array
        has_valid_rank = array.ndim in (1, len(self.shape))
        if not has_valid_rank or any(
            length not in (1, expected)
            for length, expected in zip(array.shape[::-1], self.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"{label} must be a scalar or have shape {self.shape[-1:]} or {self.shape}, in "
                f"which any length may be 1; got {array.shape}."
            )
        if array.size == array.shape[-1]:
            return array.reshape(()) if array.size == 1 else array.ravel()
        length = array.shape[-1]
        return np.broadcast_to(array, (*self.shape[:-1], length)).reshape(-1, length)

    def flatten_columns(self, columns: Table, argument: str) -> dict[Hashable, np.ndarray]:
        """Apply `flatten_values` to each of a mapping of `columns`."""
        return {
            name: self.flatten_values(column, f"`{argument}` (column {name!r})")
            for name, column in columns.items()
        }

    def flatten_predictors(self, x: Table | Column) -> Table | Column:
        """Return `x` in one of the forms that a stack with one leading axis takes."""
        if is_data_array(x) and is_data_array(self._y) and set(x.dims) <= set(self._y.dims):
            values = self.flatten_values(x, "`x`")
            return values if (name := get_series_name(x)) is None else {name: values}
        if isinstance(x, Mapping):
            return self.flatten_columns(x, "x")
        if hasattr(x, "columns"):
            return {name: x[name] for name in x.columns}
        if np.ndim(x) == 2:
            return convert_to_float64(x, "`x`")[None]
        if np.ndim(x) == len(self.shape) and np.shape(x)[-1] == self.shape[-1]:
            return self.flatten_values(x, "`x`")
        return self.axes.flatten_argument(x)

    def _align_dimensions(self, values: Column, label: str) -> Column:
        """Order the axes of an xarray argument as those of `y`, and check its coordinates."""
        y = self._y
        if not (is_data_array(values) and is_data_array(y) and set(values.dims) <= set(y.dims)):
            return values
        for dimension in values.dims:
            indexes = {"`y`": y.indexes.get(dimension), label: values.indexes.get(dimension)}
            check_aligned(indexes)
        absent = [dimension for dimension in y.dims if dimension not in values.dims]
        return np.asarray(values.variable.set_dims([*absent, *values.dims]).transpose(*y.dims))
