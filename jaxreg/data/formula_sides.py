"""Encoding one side of a formula as columns, with formulaic."""

import warnings
from collections.abc import Callable

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaMaterializationError
from formulaic.materializers import NAAction

from jaxreg.data.formula_evaluation import (
    Columns,
    FactorResult,
    TransformCall,
    count_basis_columns,
    evaluate_expression,
)
from jaxreg.data.formula_parser import (
    Expression,
    FormulaSide,
)
from jaxreg.data.formula_rows import check_row_count, check_row_independence
from jaxreg.data.formula_size import FactorSize, check_design_size, measure_factor

_MAX_ARRAY_ROWS = 50_000


class SideEncoder:
    """One side of a formula, with the fitted state of its transforms and contrasts."""

    def __init__(self, side: FormulaSide) -> None:
        self.side = side
        self.calls: dict[str, list[TransformCall]] = {key: [] for key in side.expressions}
        self.names: tuple[str, ...] = ()
        self._spec: formulaic.ModelSpec | None = None

    def fit_transform(
        self,
        columns: Columns,
        row_count: int,
        is_response: bool,
        check_column_count: Callable[[int], None] | None = None,
    ) -> np.ndarray:
        """Fit the transforms to `columns`, and return the design columns without the intercept."""
        results: dict[str, FactorResult] = {}
        sizes: dict[str, FactorSize] = {}
        for key, expression in self.side.expressions.items():
            if (column_count := count_basis_columns(expression, columns)) is not None:
                sizes[key] = FactorSize(column_count)
            else:
                results[key] = self._evaluate_factor(key, columns, row_count)
                sizes[key] = measure_factor(results[key], self.calls[key])
        column_count = check_design_size(self.side, sizes, row_count)
        if check_column_count is not None:
            check_column_count(column_count)
        for key, expression in self.side.expressions.items():
            if key not in results:
                results[key] = self._evaluate_factor(key, columns, row_count)
            if not is_response:
                check_row_independence(expression, columns, self.calls[key], results[key])

        if all(len(term.factors) == 1 for term in self.side.terms) and all(
            type(result) in (np.ndarray, pd.Series)
            and result.ndim == 1
            and result.dtype.kind in "biuf"
            for result in results.values()
        ):
            self.names = tuple(expression.name for expression in self.side.expressions.values())
        else:
            formula = formulaic.SimpleFormula([*self.side.terms])
            # An array is built row by row, which is slow for many rows; a table has a fixed cost.
            output = "pandas" if row_count > _MAX_ARRAY_ROWS else "numpy"
            self._spec = formulaic.ModelSpec(formula, na_action=NAAction.IGNORE, output=output)
        return self._combine_factors(results, row_count)

    @property
    def is_plain(self) -> bool:
        """Whether each design column is a column of the table, with no transform."""
        return self._spec is None and all(item.is_column for item in self.side.expressions.values())

    def encode_columns(self, columns: Columns, row_count: int) -> np.ndarray:
        """Evaluate the terms on new `columns`, with the fitted state."""
        if row_count == 0:
            return np.empty((len(self.names), 0))
        results = {key: self._evaluate_factor(key, columns, row_count) for key in self.calls}
        return self._combine_factors(results, row_count)

    def list_term_columns(self) -> list[tuple[list[Expression], list[int]]]:
        """Return each term's factors, with the indices of its design columns."""
        expressions = self.side.expressions
        if self._spec is None:
            return [([expression], [j]) for j, expression in enumerate(expressions.values())]
        return [
            (
                [expressions[factor.expr] for factor in term.factors if factor.expr in expressions],
                [j - self.side.has_intercept for j in indices],
            )
            for term, indices in self._spec.term_indices.items()
        ]

    def _evaluate_factor(self, key: str, columns: Columns, row_count: int) -> FactorResult:
        expression = self.side.expressions[key]
        result = evaluate_expression(expression, columns, self.calls[key])
        if not expression.is_column:
            check_row_count(expression, result, row_count)
        return result

    def _combine_factors(self, results: dict[str, FactorResult], row_count: int) -> np.ndarray:
        if self._spec is None:
            values = np.empty((len(results), row_count))
            for column, key in zip(values, self.side.expressions, strict=True):
                column[:] = results[key]
            return values
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("error", DataMismatchWarning)
                empty_table = pd.DataFrame(index=range(row_count))
                matrix = self._spec.get_model_matrix(empty_table, context=results)
        except FormulaMaterializationError as error:
            raise FormulaMaterializationError(self.side.restore_names(str(error))) from error
        start = int(self.side.has_intercept)
        if self._spec.structure is None:
            assert matrix.model_spec is not None
            self._spec = matrix.model_spec
            self.names = tuple(map(self.side.restore_names, self._spec.column_names[start:]))
        if self._spec.output == "numpy":
            return np.array(np.asarray(matrix, float).T[start:], order="C")
        columns = [np.asarray(column) for _, column in matrix.items()][start:]
        return np.array(columns, float).reshape(len(columns), row_count)
