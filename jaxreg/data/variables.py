"""Validation and conversion of the columns that a formula reads, before formulaic evaluates it."""

from collections.abc import Collection, Sequence
from typing import cast

import numpy as np
import pandas as pd

from jaxreg.data.columns import Column, convert_to_float64, encode_labels, format_truncated_list
from jaxreg.data.formula_parser import quote_name
from jaxreg.data.text import check_distinct_labels, find_numeric_text, normalize_text
from jaxreg.runtime import check_concrete


def is_boolean_column(column: Column) -> bool:
    """Return whether every non-missing value of `column` is a Boolean."""
    return pd.api.types.infer_dtype(_convert_to_array(column), skipna=True) == "boolean"


def read_variable(column: Column, name: str, uses: Collection[str]) -> np.ndarray | pd.Categorical:
    """Return a column as float64 or as a pandas Categorical, with NaN where it is missing.

    `uses` are the formula's uses of the column, as defined in `Expression.uses`.
    """
    label = f"The column {name!r}"
    check_concrete(column if isinstance(column, list | tuple) else [column], f"{label} is")
    if np.ndim(column) != 1:
        raise ValueError(f"{label} must be a vector; got shape {np.shape(column)}.")
    dtype = getattr(column, "dtype", None)
    allow_variants = "category" in uses
    if type(dtype).__name__.startswith(("Categorical", "Enum")):
        levels = read_categories(column, label, allow_variants)
        # The order of the categories determines the reference level.
        declared_levels = (
            list(getattr(dtype, "categories", ())) if "Categorical" not in str(dtype) else []
        )
        ordered_levels = [level for level in declared_levels if level in levels.categories]
        return levels.reorder_categories(ordered_levels) if ordered_levels else levels
    if set(uses) == {"category"}:
        return read_categories(column, label, allow_variants)
    array = _convert_to_array(column)
    if array.dtype.kind not in "OUST" or not any(isinstance(item, str | bytes) for item in array):
        # A number that is also used outside C() stays a number, which C() then encodes itself.
        return convert_to_float64(column, label)

    levels = read_categories(column, label, allow_variants)
    if "value" in uses and "category" not in uses:
        examples = find_numeric_text(levels.categories.tolist())
        if examples:
            raise ValueError(
                f"{label} looks like numbers or dates held as text "
                f"({format_truncated_list(list(map(repr, examples)))}). Convert it with "
                f"`pandas.to_numeric` or `to_datetime`, or write C({quote_name(name)}) if each "
                "value is a category."
            )
    return levels


def _convert_to_array(column: Column) -> np.ndarray:
    return np.array(column, object) if isinstance(column, list | tuple) else np.asarray(column)


def read_categories(column: Column, label: str, allow_variants: bool) -> pd.Categorical:
    """Return labels as a Categorical with no unused level. Blank text is missing.

    `allow_variants` accepts labels that differ only in spaces or Unicode form.
    """
    codes, labels = encode_labels(column, label, len(column))
    levels = remove_unused_levels(codes, pd.Index(labels))
    if labels.dtype.kind not in "OUST":
        return levels
    is_blank = [not normalize_text(str(level)) for level in levels.categories.tolist()]
    if any(is_blank):
        levels = levels.set_categories(levels.categories[~np.array(is_blank)])
    check_distinct_labels(levels.categories.tolist(), label, allow_variants)
    return levels


def remove_unused_levels(codes: np.ndarray, labels: pd.Index) -> pd.Categorical:
    """Return `codes` as a Categorical of the `labels` that occur. pandas would sort the codes."""
    is_used = np.bincount(np.add(codes, 1, dtype=np.intp), minlength=len(labels) + 1)[1:] > 0
    if not is_used.all():
        # A missing row's code of -1 selects the last entry.
        codes = np.append(np.cumsum(is_used) - 1, -1)[codes]
    return pd.Categorical.from_codes(cast("Sequence[int]", codes), labels[is_used])


def match_levels(
    column: Column, name: str, fitted_levels: pd.Index, remedy: str = ""
) -> pd.Categorical:
    """Return `column` as a Categorical of `fitted_levels`. Raise if it has any other level."""
    levels = read_categories(column, f"The column {name!r}", allow_variants=True)
    unknown_levels = [repr(level) for level in levels.categories if level not in fitted_levels]
    if unknown_levels:
        raise ValueError(
            f"The column {name!r} has the level {format_truncated_list(unknown_levels)}, which is "
            "not in the fit's data. The fit's levels are "
            f"{format_truncated_list([repr(level) for level in fitted_levels], 10)}.{remedy}"
        )
    return levels.set_categories(fitted_levels)
