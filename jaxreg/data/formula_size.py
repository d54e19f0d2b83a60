"""Counting the columns of a formula's design before any of them is allocated."""

import itertools
import math
from collections.abc import Mapping, Sized
from typing import NamedTuple

import pandas as pd
from formulaic.parser.types import Factor

from jaxreg.data.formula_evaluation import FactorResult, TransformCall, split_columns
from jaxreg.data.formula_parser import FormulaSide
from jaxreg.data.settings import MAX_PARAMETERS, check_size


class FactorSize(NamedTuple):
    """The number of columns of a factor, or of levels if it is categorical."""

    column_count: int
    is_categorical: bool = False


def measure_factor(result: FactorResult, calls: list[TransformCall]) -> FactorSize:
    """Return the size of an evaluated factor, given the transform calls that made it."""
    kind = getattr(getattr(result, "__formulaic_metadata__", None), "kind", None)
    values = getattr(result, "__wrapped__", result)
    has_labels = isinstance(values, pd.Series | pd.Categorical) and values.dtype.kind == "O"
    if kind is not Factor.Kind.CATEGORICAL and not has_labels:
        return FactorSize(len(split_columns(values)))
    declared_levels = calls[-1].kwargs.get("levels") if calls else None
    if isinstance(declared_levels, Sized):
        return FactorSize(len(declared_levels), True)
    return FactorSize(pd.Series(values).nunique(), True)


def check_design_size(side: FormulaSide, sizes: Mapping[str, FactorSize], row_count: int) -> int:
    """Count the columns of `side`. Raise if they exceed the limit on parameters or on memory."""
    # A term spans one block for each subset of its categorical factors, and terms share blocks.
    block_sizes: dict[frozenset[str], int] = {}
    for term in side.terms:
        keys = [factor.expr for factor in term.factors if factor.expr in sizes]
        categorical = [key for key in keys if sizes[key].is_categorical]
        numeric = [key for key in keys if not sizes[key].is_categorical]
        name = side.restore_names(str(term))
        level_count = math.prod(sizes[key].column_count for key in categorical)
        if level_count > MAX_PARAMETERS:
            raise ValueError(
                f"The term {name} has {level_count:,} levels; a model may have "
                f"{MAX_PARAMETERS:,} parameters. Absorb it, as in `y ~ x | firm`; or if it labels "
                "related rows, pass it as `groups`."
            )
        numeric_count = math.prod(sizes[key].column_count for key in numeric)
        for length in range(len(categorical) + 1):
            for subset in itertools.combinations(categorical, length):
                contrast_count = math.prod(sizes[key].column_count - 1 for key in subset)
                block_sizes[frozenset([*numeric, *subset])] = numeric_count * contrast_count
    column_count = sum(block_sizes.values())
    if column_count > MAX_PARAMETERS:
        largest = ":".join(sorted(max(block_sizes, key=block_sizes.__getitem__)))
        raise ValueError(
            f"The formula has {column_count:,} columns; a model may have {MAX_PARAMETERS:,} "
            f"parameters. Its largest term is {side.restore_names(largest)}. Use fewer levels or "
            "knots, or pass a column that labels related rows as `groups`."
        )
    check_size(column_count * row_count, "The formula's design", "Use fewer levels or knots.")
    return column_count
