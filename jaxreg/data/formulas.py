"""Construction of predictors and responses from a formula and a table, with formulaic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxreg.data.absorbed_levels import AbsorbedLevels, check_level_count
from jaxreg.data.arguments import Arguments, read_observations
from jaxreg.data.columns import (
    Column,
    Table,
    check_aligned,
    convert_to_float64,
    format_truncated_list,
    get_column,
    get_column_names,
    get_names_by_text,
    get_row_index,
    is_table,
)
from jaxreg.data.formula_evaluation import (
    Columns,
)
from jaxreg.data.formula_parser import (
    Expression,
    FormulaSide,
    explain_formula_errors,
    parse_formula,
    quote_name,
)
from jaxreg.data.formula_parts import split_formula
from jaxreg.data.formula_sides import SideEncoder
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import (
    MISSING_POINTS_REMEDY,
    MISSING_ROWS_REMEDY,
    ColumnRole,
    Predictors,
    check_no_missing,
    repeat_scalars,
)
from jaxreg.data.variables import (
    is_boolean_column,
    match_levels,
    read_categories,
    read_variable,
    remove_unused_levels,
)


def read_formula(
    formula: str, intercept: bool, x: Table, y: Column, table: Table, arguments: Arguments
) -> Observations:
    """Read the arguments of a fit whose model has a formula."""
    if table is None and is_table(x):
        table = x
    elif x is not None or not is_table(table):
        raise TypeError("A formula replaces `x`: pass a table as `data=`, and omit `x`.")
    arguments = arguments.split_groups(table)
    design = FormulaDesign(formula, intercept, table, arguments.get_column_names(y))
    if design.has_response == (y is not None):
        raise ValueError("Name the response once: before the `~` of the formula, or as `y`.")

    def read_rows(row_mask: np.ndarray) -> Observations:
        predictors, responses = design.fit_transform(row_mask, arguments.stacked)
        return read_observations(predictors, responses if y is None else y, table, arguments)

    is_complete = design.find_complete_rows(np.full(design.row_count, arguments.missing != "drop"))
    if arguments.missing == "drop" and not arguments.stacked:
        is_complete = design.exclude_missing_responses(is_complete)
    data = read_rows(is_complete)
    # Rows dropped for a missing response, weight or group must not set knots or add levels either.
    if (is_complete & ~data.kept).any():
        data = read_rows(data.kept)
    return replace(data, reserved=data.reserved + design.responses)


@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """Builds a fit's design columns from new data. It stores no row of the training table."""

    formula: str
    numeric_columns: tuple[str, ...]
    _levels: Mapping[str, pd.Index]
    _boolean_columns: frozenset[str]
    _encoder: SideEncoder
    _absorbed: tuple[AbsorbedLevels, ...]

    @property
    def has_intercept(self) -> bool:
        """Whether the formula has an intercept, which no absorbed effect replaces."""
        return self._encoder.side.has_intercept and not self._absorbed

    @property
    def absorbed_labels(self) -> dict[str, pd.Index]:
        """The levels of each term after the formula's ``|``, by its name."""
        return {levels.term.name: levels.labels for levels in self._absorbed}

    @property
    def input_names(self) -> tuple[str, ...]:
        """The columns that a prediction reads, including those of absorbed effects."""
        absorbed = (name for levels in self._absorbed for name in levels.term.columns)
        return tuple(dict.fromkeys((*self.numeric_columns, *self.categorical_columns, *absorbed)))

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        """The predictor columns that hold labels."""
        return tuple(self._levels)

    @property
    def data_dependent_factors(self) -> tuple[str, ...]:
        """The factors whose transforms have state fitted to the training rows."""
        return tuple(
            expression.name
            for key, expression in self._encoder.side.expressions.items()
            if any(call.state for call in self._encoder.calls[key])
        )

    def encode_table(self, table: Table) -> Predictors:
        """Return the predictors for the rows of `table`."""
        required_names = self.input_names
        if not is_table(table):
            if len(required_names) > 1:
                raise TypeError(
                    f"`x` must be a table with the columns "
                    f"{format_truncated_list(required_names, 20)}; got {type(table).__name__}."
                )
            table = {required_names[0] if required_names else "": table}
        names = get_names_by_text(table)
        table = repeat_scalars(table, [names.get(name, name) for name in required_names])
        raw_columns = _get_columns(table, required_names, "x")
        index = _get_common_index(raw_columns)
        numbers = {
            name: convert_to_float64(raw_columns[name], f"The column {name!r}")
            for name in self.numeric_columns
        }
        labels = {
            name: match_levels(raw_columns[name], name, fitted_levels)
            for name, fitted_levels in self._levels.items()
        }
        columns = {**labels, **numbers}
        row_count = _count_rows(columns, table)
        _find_missing_rows(columns, np.ones(row_count, bool), MISSING_POINTS_REMEDY)
        for name in self._boolean_columns.intersection(numbers):
            columns[name] = self._read_boolean(name, numbers[name])
        with explain_formula_errors(self.formula, names):
            values = self._encoder.encode_columns(columns, row_count)
        inputs = np.reshape(list(numbers.values()), (1, len(numbers), row_count))
        codes = [levels.encode_columns(raw_columns) for levels in self._absorbed]
        _count_rows({**columns, **dict(zip(self.absorbed_labels, codes, strict=True))}, table)
        return Predictors(
            values=_append_codes(values, codes)[None],
            names=(*self._encoder.names, *self.absorbed_labels),
            has_user_names=True,
            row_index=index,
            inputs=inputs,
            absorbed_count=len(codes),
        )

    def drop_absorbed(self) -> "FormulaEncoder":
        """Return the encoder of the terms before any ``|``."""
        return replace(self, _absorbed=())

    def describe_column(self, name: str) -> ColumnRole:
        """Return how the formula uses the column `name`."""
        factors: list[Expression] = []
        indices: list[int] = []
        for term_factors, term_indices in self._encoder.list_term_columns():
            if any(name in factor.identifiers for factor in term_factors):
                factors += term_factors
                indices += term_indices
        return ColumnRole(
            design_indices=tuple(indices),
            is_boolean=name in self._boolean_columns,
            levels=self._levels.get(name),
            uses=frozenset(self._encoder.side.collect_uses()[name]),
            is_additive=all(
                len(factor.identifiers) == (name in factor.identifiers) for factor in factors
            ),
            is_untransformed=[self._encoder.names[j] for j in indices] == [factors[0].name]
            and factors[0].is_column,
        )

    def _read_boolean(self, name: str, values: np.ndarray) -> np.ndarray:
        """Convert a column that was Boolean in the fit. Untransformed, it may be a proportion."""
        is_nonbinary = (values != 0) & (values != 1)
        if not is_nonbinary.any():
            return values == 1
        for expression in self._encoder.side.expressions.values():
            if name in expression.identifiers and not expression.is_column:
                raise ValueError(
                    f"The column {name!r} is Boolean in the fit, so `{expression.name}` needs True "
                    f"or False; got {values[is_nonbinary][0]:g}. To predict at other values, "
                    "convert it with `.astype(float)` before the fit."
                )
        return values


class FormulaDesign:
    """A formula and the columns that it reads from one table."""

    def __init__(
        self, formula: str, intercept: bool, table: Table, reserved: tuple[str, ...]
    ) -> None:
        self._formula = formula
        self._table_columns = tuple(get_names_by_text(table))
        with explain_formula_errors(formula, self._table_columns):
            text, self._absorbed_terms = split_formula(formula)
            absorbed_names = tuple(name for term in self._absorbed_terms for name in term.columns)
            if absorbed_names:
                # The effects span the constant, so each category needs a reference level.
                text += " + 1"
            elif not intercept:
                text += " - 1"
            self._left, self._right = parse_formula(
                text, self._table_columns, reserved + absorbed_names
            )
        self.has_response = self._left is not None
        self.responses = () if self._left is None else self._left.variables

        raw_columns = _get_columns(table, self.responses + self._right.variables, "formula")
        raw_labels = _get_columns(table, absorbed_names, "formula")
        self._index = _get_common_index(raw_columns | raw_labels)
        explicit = {name for term in self._absorbed_terms for name in term.explicit_categories}
        self._labels = {
            name: read_categories(column, f"The column {name!r}", name in explicit)
            for name, column in raw_labels.items()
        }
        uses = self._right.collect_uses()
        if self._left is not None:
            uses = self._left.collect_uses() | uses
        self._columns = {
            name: read_variable(raw_columns[name], name, uses[name]) for name in raw_columns
        }
        self._boolean_columns = frozenset(
            name
            for name, column in self._columns.items()
            if isinstance(column, np.ndarray) and is_boolean_column(raw_columns[name])
        )
        self.row_count = _count_rows({**self._labels, **self._columns}, table)

    def find_complete_rows(self, required: np.ndarray) -> np.ndarray:
        """Return a mask of rows with no missing predictor. Raise if a `required` row has one."""
        predictors = {name: self._columns[name] for name in self._right.variables}
        is_complete = ~_find_missing_rows(
            {**self._labels, **predictors}, required, MISSING_ROWS_REMEDY
        )
        if not is_complete.any():
            raise ValueError("The data have no complete rows, so there is nothing to fit.")
        return is_complete

    def exclude_missing_responses(self, row_mask: np.ndarray) -> np.ndarray:
        """Clear `row_mask` where an untransformed response is missing, unless that is every row."""
        expressions = () if self._left is None else self._left.expressions.values()
        columns = {item.name: self._columns[item.name] for item in expressions if item.is_column}
        is_complete = row_mask & ~_find_missing_rows(columns, np.zeros_like(row_mask), "")
        return is_complete if is_complete.any() else row_mask

    def fit_transform(
        self,
        rows: np.ndarray,
        stacked: bool,
        check_column_count: Callable[[int], None] | None = None,
    ) -> tuple[Predictors, Column]:
        """Return predictors and responses, which are NaN outside `rows`.

        Levels and knots are computed only from the rows in the Boolean mask `rows`.
        `check_column_count` may refuse the design before it is allocated.
        """
        absorbed, codes = self._encode_absorbed_terms(rows)
        columns = self._select_rows(rows)
        encoder = SideEncoder(self._right)
        with explain_formula_errors(self._formula, self._table_columns):
            values = encoder.fit_transform(
                columns, int(rows.sum()), is_response=False, check_column_count=check_column_count
            )
        levels = {
            name: column.categories
            for name in self._right.variables
            if isinstance(column := columns[name], pd.Categorical)
        }
        numeric_columns = tuple(name for name in self._right.variables if name not in levels)
        values = _expand_rows(_append_codes(values, codes), rows)
        if encoder.names == numeric_columns and encoder.is_plain and rows.all():
            inputs = values[: len(numeric_columns)]
        else:
            inputs = np.array([self._columns[name] for name in numeric_columns], float)
        predictors = Predictors(
            values=values[None],
            names=(*encoder.names, *(term.name for term in self._absorbed_terms)),
            has_user_names=True,
            row_index=self._index,
            formula=FormulaEncoder(
                self._formula, numeric_columns, levels, self._boolean_columns, encoder, absorbed
            ),
            inputs=inputs.reshape(1, -1, len(rows)),
            table_columns=self._table_columns,
            absorbed_count=len(absorbed),
        )
        if self._left is None:
            return predictors, None
        return predictors, self._evaluate_responses(self._left, columns, rows, stacked)

    def _encode_absorbed_terms(
        self, row_mask: np.ndarray
    ) -> tuple[tuple[AbsorbedLevels, ...], list[np.ndarray]]:
        labels = {name: _select_values(column, row_mask) for name, column in self._labels.items()}
        all_levels = []
        all_codes = []
        for term in self._absorbed_terms:
            levels, codes = AbsorbedLevels.from_columns(term, labels)
            all_levels.append(levels)
            all_codes.append(codes)
            check_level_count(all_levels)
        return tuple(all_levels), all_codes

    def _select_rows(self, row_mask: np.ndarray) -> Columns:
        columns = {name: _select_values(column, row_mask) for name, column in self._columns.items()}
        for name in self._boolean_columns:
            # Only a response can still have missing values.
            if not np.isnan(columns[name]).any():
                columns[name] = np.asarray(columns[name], bool)
        return columns

    def _evaluate_responses(
        self, side: FormulaSide, columns: Columns, row_mask: np.ndarray, stacked: bool
    ) -> Column:
        encoder = SideEncoder(side)
        with explain_formula_errors(self._formula, self._table_columns):
            values = encoder.fit_transform(columns, int(row_mask.sum()), is_response=True)
        names = encoder.names
        if len(names) != len(side.terms) or (len(names) > 1 and not stacked):
            remedy = "For several responses, use `fit_many`."
            for name in self.responses:
                if isinstance(column := columns[name], pd.Categorical):
                    comparison = f"{quote_name(name)} == {column.categories.tolist()[-1]!r}"
                    remedy = f"To encode one category as 1, write I({comparison})."
            raise ValueError(
                f"The response must be one column of numbers; got {format_truncated_list(names)}. "
                f"{remedy}"
            )
        # A comparison gives False for a missing value, which must stay missing.
        for column, term in zip(values, side.terms, strict=True):
            for factor in term.factors:
                uses = side.expressions[factor.expr].uses if factor.expr in side.expressions else ()
                for name, use in uses:
                    if use == "comparison":
                        column[pd.isna(columns[name])] = np.nan
        values = _expand_rows(values, row_mask)
        return values if stacked else pd.Series(values[0], self._index, name=names[0])


def _get_columns(table: Table, required_names: tuple[str, ...], argument: str) -> dict[str, Column]:
    names = get_names_by_text(table)
    all_names = get_column_names(table)
    return {
        name: get_column(table, names.get(name, name), argument, all_names)
        for name in required_names
    }


def _get_common_index(columns: dict[str, Column]) -> pd.Index | None:
    indexes = {f"The column {name!r}": get_row_index(column) for name, column in columns.items()}
    return check_aligned(indexes)


def _count_rows(columns: Columns, table: Table) -> int:
    if not columns:
        return len(np.atleast_1d(table[get_column_names(table)[0]]))
    shapes = {name: column.shape for name, column in columns.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise ValueError(f"The formula's columns must be vectors of one length; got {shapes}.")
    return next(iter(shapes.values()))[0]


def _find_missing_rows(columns: Columns, required: np.ndarray, remedy: str) -> np.ndarray:
    """Return a mask of rows with a missing value. Raise if a `required` row has one."""
    any_missing = np.zeros(len(required), bool)
    for name, column in columns.items():
        is_missing = column.isna() if isinstance(column, pd.Categorical) else ~np.isfinite(column)
        check_no_missing(is_missing & required, f"The column {name!r}", remedy)
        any_missing |= is_missing
    return any_missing


def _select_values[Values: np.ndarray | pd.Categorical](
    column: Values, row_mask: np.ndarray
) -> Values:
    if row_mask.all():
        return column
    selected: Any = column[row_mask]
    if isinstance(column, np.ndarray):
        return selected
    return cast("Values", remove_unused_levels(selected.codes, selected.categories))


def _append_codes(values: np.ndarray, codes: list[np.ndarray]) -> np.ndarray:
    return np.vstack([values, *codes]) if codes else values


def _expand_rows(values: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    if row_mask.all():
        return values
    expanded = np.full((len(values), len(row_mask)), np.nan)
    expanded[:, row_mask] = values
    return expanded
