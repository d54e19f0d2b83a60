"""Checks that labeled arrays, from pandas or xarray, have their entries in the same order."""

__lazy_modules__ = ["pandas"]

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pandas as pd

from jaxreg.data.columns import (
    Column,
    check_aligned,
    get_axis_index,
    get_row_index,
    is_data_array,
    is_table,
)

type AxisRoles = Sequence[str]
"""The role of each axis of an argument, such as "rows" or "data sets"."""


def check_coordinates(
    arguments: Mapping[str, tuple[Column, AxisRoles]],
    known_indexes: Mapping[str, Mapping[str, "pd.Index | None"]] | None = None,
) -> dict[str, "pd.Index | None"]:
    """Raise if the xarray `arguments` are misaligned; return the common index of each axis role.

    `known_indexes` maps a role to the indexes of non-xarray arguments, keyed by argument label.
    """
    indexes = defaultdict(
        dict, {role: dict(by_label) for role, by_label in (known_indexes or {}).items()}
    )
    auxiliary_coordinates: defaultdict[tuple[str, str], dict[str, pd.Index]] = defaultdict(dict)
    first_uses: dict[str, tuple[str, str]] = {}
    for label, (array, roles) in arguments.items():
        if not is_data_array(array):
            continue
        for axis, (dimension, role) in enumerate(zip(array.dims, roles, strict=False)):
            if array.shape[axis] == 1:
                continue
            first_label, first_role = first_uses.setdefault(dimension, (label, role))
            # xarray gives unnamed dimensions the names dim_0, dim_1...
            if first_role != role and not str(dimension).startswith("dim_"):
                raise ValueError(
                    f"The dimension {dimension!r} indexes the {first_role} of {first_label}, "
                    f"but the {role} of {label}. Reorder the axes with `.transpose`."
                )
            axis_label = label if array.ndim == 1 else f"{label} along {dimension!r}"
            indexes[role][axis_label] = get_axis_index(array, axis)
            for name, coordinate in array.coords.items():
                if coordinate.dims == (dimension,) and name not in array.indexes:
                    auxiliary_coordinates[role, name][axis_label] = pd.Index(coordinate.values)
    for coordinates in auxiliary_coordinates.values():
        check_aligned(coordinates)
    return {role: check_aligned(by_label) for role, by_label in indexes.items()}


def check_broadcast_aligned(arguments: Mapping[str, Column]) -> None:
    """Raise if `arguments` have different indexes on axes that broadcasting would pair."""
    check_aligned({label: get_row_index(value) for label, value in arguments.items()})
    axes = {}
    for label, value in arguments.items():
        if is_data_array(value):
            array = value.squeeze(drop=True)
            axes[label] = array, [f"axis {axis}" for axis in range(-array.ndim, 0)]
    check_coordinates(axes)


def check_dataset_order(dataset_index: "pd.Index | None", arguments: Mapping[str, Column]) -> None:
    """Raise if the leading axis of a prediction argument differs from the fit's `dataset_index`."""
    for label, value in arguments.items():
        if getattr(value, "ndim", 1) > 1:
            index = get_axis_index(value, 0) if is_data_array(value) else get_row_index(value)
            check_aligned({"The fit's data sets": dataset_index, f"those of {label}": index})


def get_axis_roles(array: Column, stacked: bool) -> AxisRoles:
    """Return the roles of the axes of `x`, `y` or another argument with a value for each row."""
    if stacked and getattr(array, "ndim", 1) > 1:
        return "data sets", "rows", "predictors"
    return "rows", "predictors"


def find_indexes(
    arguments: Mapping[str, tuple[Column, AxisRoles]], x_index: "pd.Index | None", stacked: bool
) -> tuple["pd.Index | None", "pd.Index | None"]:
    """Check that a fit's `arguments` are aligned; return the row index and the data set index."""
    indexes = {
        label: get_row_index(value)
        for label, (value, _) in arguments.items()
        if not is_data_array(value)
    }
    # In a stack, a data frame's index labels the data sets, and its columns label the rows.
    data_frames = {
        label: value
        for label, (value, _) in arguments.items()
        if stacked and is_table(value) and indexes[label] is not None
    }
    row_indexes = {"`x`": x_index} | {
        label: index for label, index in indexes.items() if label not in data_frames
    }
    if "`x`" in data_frames:
        del row_indexes["`x`"]
    dataset_indexes = {label: data_frame.index for label, data_frame in data_frames.items()}
    known_indexes = {"rows": row_indexes, "data sets": dataset_indexes}
    common_indexes = check_coordinates(arguments, known_indexes)
    index = common_indexes["rows"]
    headers = {
        f"the columns of {label}": data_frame.columns for label, data_frame in data_frames.items()
    }
    for label, header in headers.items():
        for other_label, other_index in {"A Series": index, **headers}.items():
            # Unrelated labels, such as wavelengths and row numbers, do not imply an order.
            if other_index is not None and set(other_index) == set(header):
                check_aligned({other_label: other_index, label: header})
    return _copy_index(index), _copy_index(common_indexes["data sets"])


def _copy_index(index: "pd.Index | None") -> "pd.Index | None":
    return None if index is None else index.copy(deep=True)
