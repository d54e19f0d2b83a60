"""Columns from a one-sided formula, evaluated at the rows of a fit or at new points."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.columns import (
    Column,
    Table,
    format_truncated_list,
    get_column,
    get_names_by_text,
    is_data_array,
    is_table,
)
from jaxreg.data.formula_parser import FormulaSide, explain_formula_errors, parse_formula
from jaxreg.data.formula_parts import split_formula
from jaxreg.data.formulas import FormulaDesign
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Encoder, Predictors, check_no_missing, convert_row
from jaxreg.numerics.factor import factorize_qr
from jaxreg.numerics.stacks import (
    apply_weights,
    compress_rows,
    compute_norm,
    compute_weighted_mean,
    copy_dataset,
)

type _Columns = dict[str, Column]


@dataclass(frozen=True, eq=False)
class TermColumns:
    """The values are the terms less `center` in the used rows, and are 0 in the others."""

    names: tuple[str, ...]
    values: Float[np.ndarray, "datasets k n"]
    center: Float[np.ndarray, "datasets k 1"]
    encoder: Encoder

    @property
    def column_names(self) -> tuple[str, ...]:
        """The columns that the formula reads."""
        return self.encoder.numeric_columns + self.encoder.categorical_columns

    def extract_dataset(self, index: int, is_kept: Bool[np.ndarray, " n"]) -> Self:
        """Return data set `index` alone, at the rows where `is_kept` is true."""
        values, center = copy_dataset((self.values, self.center), index)
        return replace(self, values=compress_rows(values, is_kept), center=center)

    def encode_points(
        self, x: Table | Column, points: Predictors, fitted: Predictors
    ) -> Float[np.ndarray, "datasets k points"] | None:
        """Evaluate the terms at `points`, which were read from `x`. None if it lacks a column."""
        available = _list_point_columns(x, points, fitted)
        if not available.keys() >= set(self.column_names):
            return None
        point_count = points.values.shape[-1]
        columns = {name: available[name] for name in self.column_names}
        columns = {
            name: [column] * point_count if np.ndim(column) == 0 else column
            for name, column in columns.items()
        }
        table, dataset_count = _flatten_columns(columns)
        values = _split_datasets(self.encoder.encode_table(table).values[0], dataset_count)
        if values.shape[-1] != point_count:
            raise ValueError(
                f"The columns {format_truncated_list(self.column_names)} of `x` need one value for "
                f"each of its {point_count:,} points; got {values.shape[-1]:,}."
            )
        return values - self.center


def find_incomplete_rows(formula: str, data: Observations) -> Bool[np.ndarray, "datasets n_input"]:
    """Flag the rows of the user's table that have no value in a column that `formula` reads."""
    design, dataset_count = _build_design(formula, data)
    is_complete = design.find_complete_rows(np.zeros(design.row_count, bool))
    is_incomplete = ~is_complete.reshape(dataset_count, -1)
    # Predictors stand in for a missing table, and have lost the rows that were dropped.
    return is_incomplete if is_table(data.table) else np.zeros((1, len(data.kept)), bool)


def read_term_columns(formula: str, data: Observations, label: str) -> TermColumns:
    """Return the terms of a noise model, centered on their means over the used rows."""
    terms = evaluate_terms(formula, data, label)
    if not terms.names or not terms.encoder.has_intercept:
        raise ValueError(
            f"{label} needs at least one term, and its intercept, which is `noise_sd`."
        )
    used = data.used[:, None]
    center = compute_weighted_mean(terms.values, used)
    centered = apply_weights(terms.values - center, used)
    if not data.stacked:
        factors = factorize_qr(centered, compute_norm(terms.values))
        if not factors.full_rank[0]:
            names = format_truncated_list(np.array(terms.names)[factors.dependent[0]], 10)
            raise ValueError(f"In {label}, the terms {names} are constant or collinear.")
    return replace(terms, values=centered, center=center)


def evaluate_terms(
    formula: str,
    data: Observations,
    label: str,
    check_column_count: Callable[[int], None] | None = None,
) -> TermColumns:
    """Evaluate `formula` at the rows of `data`. `label` names its model in error messages."""
    design, dataset_count = _build_design(formula, data)
    input_count = design.row_count // dataset_count
    rows = data.source.rows if is_table(data.table) else None
    if is_table(data.table) and input_count != data.source.count:
        raise ValueError(
            f"The columns of {label} need one value for each of the {data.source.count:,} rows of "
            f"`y`; got {input_count:,}."
        )
    rows = np.arange(input_count) if rows is None else rows
    is_used = np.zeros((dataset_count, input_count), bool)
    is_used[:, rows] = data.used if dataset_count > 1 else data.used.any(axis=0)
    is_complete = design.find_complete_rows(np.zeros(design.row_count, bool))
    is_missing = is_used & ~is_complete.reshape(is_used.shape)
    check_no_missing(is_missing, f"A column of {label}", "Remove those rows before the fit.")
    predictors = design.fit_transform(is_used.ravel(), False, check_column_count)[0]
    assert predictors.formula is not None
    if dataset_count > 1 and (factors := predictors.data_dependent_factors):
        raise ValueError(
            f"In {label}, {format_truncated_list(factors)} would be fitted to all the data sets "
            "together. Write its constants as numbers, or call `fit` on each data set."
        )
    values = _split_datasets(predictors.values[0], dataset_count)[..., rows]
    used = data.used[:, None]
    if (is_invalid := (~np.isfinite(values) & used).any(axis=1)).any():
        raise ValueError(f"A term of {label} is not finite at {data.locate_rows(is_invalid)}.")
    center = np.zeros((1, len(predictors.names), 1))
    return TermColumns(predictors.names, apply_weights(values, used), center, predictors.formula)


def parse_terms(formula: str, data: Observations) -> FormulaSide:
    """Parse `formula` against the columns of `data`, without evaluating any of it."""
    names = tuple(get_names_by_text(_get_table(data)))
    with explain_formula_errors(formula, names):
        if split_formula(formula)[1]:
            raise ValueError(f"The formula {formula!r} takes no `|`. Write `C(name)` for levels.")
        left, right = parse_formula(formula, names, data.reserved)
    if left is not None:
        raise ValueError(f"A formula for the noise has nothing before its `~`; got {formula!r}.")
    return right


def _get_table(data: Observations) -> Table:
    return data.table if is_table(data.table) else _list_predictor_columns(data.x, data.x.names)


def _build_design(formula: str, data: Observations) -> tuple[FormulaDesign, int]:
    """Return the formula on the rows of all data sets, and how many have columns of their own."""
    table = _get_table(data)
    names = get_names_by_text(table)
    right = parse_terms(formula, data)
    if is_table(data.table) or set(right.variables) <= names.keys():
        columns = {
            name: get_column(table, names.get(name, name), "formula") for name in right.variables
        }
    else:
        unknown = next(name for name in right.variables if name not in names)
        raise ValueError(
            f"The formula {formula!r} reads the column {unknown!r}, but the fit has only the "
            f"predictors {format_truncated_list(data.x.names)}. Pass a table as `data=`."
        )
    if data.y_name in columns and data.y_name in data.reserved:
        raise ValueError(
            f"The formula {formula!r} reads the response {data.y_name!r}, on which a likelihood "
            "cannot condition. For noise that grows with the mean, use `noise.Power()`."
        )
    flattened, dataset_count = _flatten_columns(columns) if data.stacked else (columns, 1)
    design = FormulaDesign(formula, True, flattened if dataset_count > 1 else table, data.reserved)
    return design, dataset_count


def _list_predictor_columns(x: Predictors, names: tuple[str, ...]) -> _Columns:
    columns = x.variables[0] if len(x.variables) == 1 else x.variables.swapaxes(0, 1)
    return dict(zip(names, columns, strict=True))


def _list_point_columns(x: Table | Column, points: Predictors, fitted: Predictors) -> _Columns:
    """Return the columns that the argument `x` of a prediction has, by the fit's names."""
    formula = fitted.formula
    names = fitted.input_names
    if formula is not None or (fitted.has_user_names and not is_data_array(x)):
        x = convert_row(x, names, fitted.table_columns)
    columns: _Columns = {}
    if is_table(x):
        columns = {text: get_column(x, name, "x") for text, name in get_names_by_text(x).items()}
    elif formula is not None and names:
        columns = {names[0]: x}
    if formula is None:
        columns |= _list_predictor_columns(points, names)
    return columns


def _flatten_columns(columns: Mapping[str, Column]) -> tuple[_Columns, int]:
    """Join the data sets of any columns that have a row for each, and return their number."""
    if all(np.ndim(column) < 2 for column in columns.values()):
        return dict(columns), 1
    arrays = np.broadcast_arrays(*(np.atleast_2d(column) for column in columns.values()))
    flattened = {name: array.ravel() for name, array in zip(columns, arrays, strict=True)}
    return flattened, len(arrays[0])


def _split_datasets(values: Float[np.ndarray, "k rows"], dataset_count: int) -> np.ndarray:
    return values.reshape(len(values), dataset_count, values.shape[-1] // dataset_count).swapaxes(
        0, 1
    )
