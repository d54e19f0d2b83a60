"""Checking that a factor's value in a row depends on that row alone.

Any other factor would be a different function at prediction, where it is evaluated on other rows.
"""

import ast
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from formulaic.errors import FactorEvaluationError

from jaxreg.data.formula_evaluation import (
    CATEGORICAL_TRANSFORMS,
    FUNCTIONS,
    STATEFUL_TRANSFORMS,
    Columns,
    FactorResult,
    TransformCall,
    evaluate_expression,
    parse_source,
    split_columns,
)
from jaxreg.data.formula_parser import Expression

_SAMPLE_SIZE = 500


def check_row_count(expression: Expression, result: FactorResult, row_count: int) -> None:
    """Raise unless each column of the factor's `result` has `row_count` values."""
    shapes = {column.shape for column in split_columns(result)} - {(row_count,)}
    if shapes:
        raise ValueError(
            f"The term `{expression.name}` must give one value per row: expected shape "
            f"{(row_count,)}, got {min(shapes)}. A term may not depend on other rows."
        )


def check_row_independence(
    expression: Expression, columns: Columns, calls: list[TransformCall], result: FactorResult
) -> None:
    """Reevaluate `expression` on subsets of the rows, and raise if it differs from `result`."""
    operations = list(_find_unproven_operations(parse_source(expression.source), expression))
    if not operations:
        return
    inputs = {name: columns[name] for name in expression.identifiers}
    outputs = split_columns(result)
    tolerances = [_compute_tolerance(output) for output in outputs]
    for rows in _generate_row_subsets(inputs, outputs):
        subset = {name: column[rows] for name, column in inputs.items()}
        try:
            # A reduction such as `std` warns on a single row.
            with warnings.catch_warnings(action="ignore"):
                actual = split_columns(evaluate_expression(expression, subset, list(calls)))
        except FactorEvaluationError as error:
            raise ValueError(_describe_dependence(expression, operations)) from error
        expected = [output[rows] for output in outputs]
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected, tolerances)):
            raise ValueError(_describe_dependence(expression, operations))


def _describe_dependence(expression: Expression, operations: list[str]) -> str:
    names = " or ".join(f"`{name}`" for name in dict.fromkeys(operations) if name)
    cause = f"{names} in the term" if names else "The term"
    return (
        f"{cause} `{expression.name}` makes a row depend on other rows, which predictions and "
        "splits cannot reproduce. Use `center` or `scale`, write the constant as a number, or add "
        "the term to the table as a column."
    )


def _find_unproven_operations(node: ast.expr, expression: Expression) -> Iterator[str]:
    """Yield the name, or "", of each operation that is not elementwise by construction."""
    operands: list[ast.expr] = []
    match node:
        case ast.Constant() | ast.Name() | ast.Attribute(value=ast.Name(id="np")):
            pass
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) is not ast.MatMult:
            operands = [left, right]
        case ast.UnaryOp(operand=operand):
            operands = [operand]
        case ast.Compare(left=left, ops=[operator]) if type(operator) not in (ast.In, ast.NotIn):
            operands = [left, *node.comparators]
        case ast.Call(
            func=ast.Attribute(value=ast.Name(id="np"), attr="where" | "clip"),
            args=[_, _, _] as args,
            keywords=[],
        ):
            operands = args
        case ast.Call(func=function, args=args, keywords=[]) if _is_elementwise(function):
            operands = args
        case ast.Call(func=ast.Name(id=name), args=[data, *settings], keywords=keywords) if (
            name in STATEFUL_TRANSFORMS | CATEGORICAL_TRANSFORMS
        ):
            operands = [data]
            if any(_reads_columns(setting, expression) for setting in (*settings, *keywords)):
                yield name
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
            operands = args
            yield name
        case _:
            yield getattr(node, "attr", "")
    for operand in operands:
        yield from _find_unproven_operations(operand, expression)


def _is_elementwise(node: ast.expr) -> bool:
    match node:
        case ast.Name(id="I" | "Q"):
            return True
        case ast.Name(id=name):
            function = FUNCTIONS.get(name)
        case ast.Attribute(value=ast.Name(id="np"), attr=name):
            function = getattr(np, name)
        case _:
            return False
    return isinstance(function, np.ufunc) and function.signature is None


def _reads_columns(node: ast.AST, expression: Expression) -> bool:
    names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
    return not names.isdisjoint(["Q", *expression.identifiers.values()])


def _generate_row_subsets(inputs: Columns, outputs: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield subsets that change the count, order, extremes and quantiles of the rows."""
    row_count = len(outputs[0])
    keys = [
        column.codes if isinstance(column, pd.Categorical) else column for column in inputs.values()
    ]
    sort_keys = keys + [output for output in outputs[:1] if output.dtype.kind in "biuf"]
    extreme_indices = [(int(key.argmin()), int(key.argmax())) for key in sort_keys]
    for row in {0, row_count - 1}.union(*extreme_indices):
        yield np.array([row])
    yield np.random.default_rng(0).integers(row_count, size=_SAMPLE_SIZE)
    for key, (min_index, max_index) in zip(keys, extreme_indices, strict=False):
        # Each extreme becomes an outlier, which a rule such as clipping at 3 sd then changes.
        yield np.repeat([min_index, max_index], [_SAMPLE_SIZE, 1])
        yield np.repeat([max_index, min_index], [_SAMPLE_SIZE, 1])
        # These cover every row, since a factor may differ from an elementwise one in only a few.
        is_low = key <= key.mean()
        is_interior = (key != key[min_index]) & (key != key[max_index])
        for mask in (is_low, ~is_low, is_interior):
            if mask.any():
                yield np.flatnonzero(mask)[::-1]


def _compute_tolerance(values: np.ndarray) -> float | None:
    """Return the largest difference that rounding explains, or None if values must be equal."""
    if values.dtype.kind != "f":
        return None
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0
    return float(1e-9 * np.ptp(finite) + 1e-14 * np.abs(finite).max())


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float | None) -> bool:
    if actual.size != expected.size:
        return False
    actual = actual.reshape(expected.shape)
    if np.array_equal(actual, expected):
        return True
    if tolerance is not None and actual.dtype.kind in "biuf":
        return np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    is_present = ~pd.isna(expected)
    return np.array_equal(~pd.isna(actual), is_present) and np.array_equal(
        actual[is_present], expected[is_present]
    )
