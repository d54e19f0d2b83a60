"""The precision and alignment of a table's numeric columns.

Precision is inferred from the column names, so a table that was loaded from a file prints as the
original did.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

from jaxreg.reports.numbers import (
    format_estimate,
    format_measurement,
    format_number,
    format_p_value,
    get_reporting_precision,
)

type Row = Mapping[Hashable, float]

_ROW_ERROR_COLUMNS = ("stderr", "sd", "fold_sd")
_ERROR_SUFFIXES = ("_mc_error", "_stderr")
# Columns in the units of the row's error. So is the first column, whatever its name.
_LOCATION_COLUMNS = frozenset(
    {"estimate", "truth", "mean", "median", "mode", "centre", "held_out", "fold_mean", "training"}
)
_DISTANCE_COLUMNS = ("bias", "wasserstein")
# Dimensionless columns, with an error that gives the conventional number of decimals.
_NOMINAL_ERRORS = dict.fromkeys(("t", "z", "width_ratio", "shift", "overlap"), 0.1) | {
    "r_hat": 0.01
}
_TEST_COLUMNS = ("t", "z", "p_value")
_MAX_FIXED_RATIO = 1e5
# At most about 6 digits are printed of a width, or of a limit's distance from the row's estimate.
_MIN_RELATIVE_ERROR = 1e-4
# An exported error above this multiple of the row's precision does not round its estimate.
_MAX_ERROR_RATIO = 4


def format_cell(name: Hashable, value: float, row: Row) -> str:
    """Format the `value` of column `name`, given the floating-point values in its `row`."""
    label = str(name)
    if label in _TEST_COLUMNS and math.isnan(value) and "estimate" in row:
        return ""
    if label.endswith("p_value") and not math.isnan(value):
        return format_p_value(value)
    if label in _NOMINAL_ERRORS:
        if abs(value) >= _MAX_FIXED_RATIO:
            return f"{value:.2e}"
        return format_estimate(value, _NOMINAL_ERRORS[label])
    if label in _ROW_ERROR_COLUMNS or label.endswith(_ERROR_SUFFIXES):
        return format_estimate(value, abs(value))
    error = _find_error(label, value, row)
    return format_number(value) if error is None else format_estimate(value, error)


def find_error_columns(names: Collection[Hashable]) -> dict[Hashable, Hashable]:
    """Map each of the floating-point columns `names` that has an error to the column of that."""
    pairs: dict[Hashable, Hashable] = {
        name: f"{name}{suffix}"
        for name in names
        for suffix in _ERROR_SUFFIXES
        if f"{name}{suffix}" in names and not _is_limit(str(name))
    }
    row_errors = [name for name in _ROW_ERROR_COLUMNS if name in names]
    if row_errors and (first := next(iter(names))) not in row_errors:
        pairs.setdefault(first, row_errors[0])
    return pairs


def format_exported_cell(name: Hashable, row: Row, error_name: Hashable | None) -> str:
    """Format column `name` of `row`, with the error in column `error_name` if there is one."""
    value = row[name]
    if error_name is not None:
        error = row[error_name]
        precision = _find_error(str(name), value, row) or error
        if error > _MAX_ERROR_RATIO * precision:
            return f"{format_estimate(value, precision)} ± {format_estimate(error, error)}"
        return format_measurement(value, error)
    if _is_limit(str(name)) and (error := _find_error(str(name), value, row)) is not None:
        return format_estimate(value, get_reporting_precision(error))
    return format_cell(name, value, row)


def _is_limit(label: str) -> bool:
    return label.endswith(("lower", "upper"))


def align_decimals(cells: Sequence[str], padding: str) -> list[str]:
    """Pad formatted numbers to one width, with their decimal points at the same offset."""
    offsets = [_find_decimal_point(cell) for cell in cells]
    left_width = max(offsets, default=0)
    padded = [
        padding * (left_width - offset) + cell for cell, offset in zip(cells, offsets, strict=True)
    ]
    width = max(map(len, padded), default=0)
    return [cell.ljust(width, padding) for cell in padded]


def _find_decimal_point(cell: str) -> int:
    """Return the offset of the decimal point, or where it is implied."""
    return len(cell.partition("e")[0].partition(".")[0])


def _find_error(label: str, value: float, row: Row) -> float | None:
    """Return the error that sets the precision of column `label`, or None if it has none."""
    first_name, estimate = next(iter(row.items()))
    error = _get_row_error(row)
    if error is not None and _is_limit(label):
        if not error > 0:
            error = _get_half_width(row, label[: -len("lower")]) / 2
        distance = abs(value - estimate)
        return max(error, _MIN_RELATIVE_ERROR * distance) if math.isfinite(distance) else error
    if error is not None and label in _DISTANCE_COLUMNS and math.isfinite(value):
        return max(error, _MIN_RELATIVE_ERROR * abs(value)) if error else error
    if error is not None and (label in _LOCATION_COLUMNS or label == first_name):
        return error
    # A study's true values are compared with its bias.
    prefix = "bias" if label == "truth" else label
    error = next(
        (row[prefix + suffix] for suffix in _ERROR_SUFFIXES if prefix + suffix in row), None
    )
    if error is not None and label.endswith("width"):
        # A width that depends only on the design varies by rounding error alone.
        return max(error, _MIN_RELATIVE_ERROR * value)
    return error


def _get_row_error(row: Row) -> float | None:
    """Return the error of the row's estimate, or None if the table has no such column."""
    error = next((row[name] for name in _ROW_ERROR_COLUMNS if name in row), None)
    if error is None:
        return None
    # Heavy tails can inflate an sd far beyond the pooled score, or the interval's shorter side.
    limit = abs(row["held_out"]) if "held_out" in row else _get_shorter_side(row)
    if 0 < limit < math.inf and not error < limit:
        return limit
    return error


def _get_shorter_side(row: Row) -> float:
    """Return the distance from the row's estimate to its nearer limit, unless it lies on that."""
    estimate = next(iter(row.values()))
    sides = [abs(row[name] - estimate) for name in ("lower", "upper") if name in row]
    sides = [side for side in sides if 0 < side < math.inf]
    return max(min(sides), _MIN_RELATIVE_ERROR * max(sides)) if sides else math.nan


def _get_half_width(row: Row, prefix: str) -> float:
    return (row.get(f"{prefix}upper", math.nan) - row.get(f"{prefix}lower", math.nan)) / 2
