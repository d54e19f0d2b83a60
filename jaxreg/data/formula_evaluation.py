"""Evaluating one factor of a formula, with a separate state for each call of a transform."""

import ast
import itertools
from collections.abc import Callable, Generator, Mapping, Sized
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FactorEvaluationError
from formulaic.transforms import TRANSFORMS

from jaxreg.data.formula_parser import Expression
from jaxreg.data.settings import MAX_PARAMETERS, check_size

type Columns = Mapping[str, np.ndarray | pd.Categorical]
type FactorResult = Any
"""What user code returns: a Series, an array, or a dict of columns, perhaps in `FactorValues`."""

# formulaic's `exp10` computes x**10.
FUNCTIONS: dict[str, Any] = {**TRANSFORMS, "exp10": partial(np.power, 10.0)}
STATEFUL_TRANSFORMS = frozenset(
    name
    for name, function in FUNCTIONS.items()
    if hasattr(function, "__is_stateful_transform__") and name != "Q"
)
CATEGORICAL_TRANSFORMS = frozenset(["C", "hashed"])


class TransformCall(NamedTuple):
    """The arguments of one call of a transform on the training rows, and its fitted state."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    state: dict[str, object]


def _count_b_spline_columns(
    x: object,
    df: int | None = None,
    knots: Sized | None = None,
    degree: int = 3,
    *args: object,
    **kwargs: object,
) -> int:
    return df or degree + (0 if knots is None else len(knots))


def _count_cubic_spline_columns(
    x: object, df: int | None = None, knots: Sized | None = None, *args: object, **kwargs: object
) -> int:
    return df or (1 if knots is None else len(knots))


def _count_polynomial_columns(x: object, degree: int = 1, *args: object, **kwargs: object) -> int:
    return degree


def _count_hashed_columns(data: object, levels: int, *args: object, **kwargs: object) -> int:
    return levels


# For each transform whose arguments determine its size, a lower bound on its number of columns.
_COLUMN_COUNTERS: dict[str, Callable[..., int]] = {
    "bs": _count_b_spline_columns,
    "cc": _count_cubic_spline_columns,
    "cr": _count_cubic_spline_columns,
    "cs": _count_cubic_spline_columns,
    "poly": _count_polynomial_columns,
    "hashed": _count_hashed_columns,
}


def evaluate_expression(
    expression: Expression, columns: Columns, calls: list[TransformCall]
) -> FactorResult:
    """Evaluate a factor. An empty `calls` is filled in, and a filled one is applied unchanged."""
    if expression.is_column:
        column = columns[next(iter(expression.identifiers))]
        return pd.Series(column) if isinstance(column, pd.Categorical) else column
    with _explain_evaluation_errors(expression):
        result = eval(_compile_source(expression.source), _bind_names(expression, columns, calls))
        if isinstance(result, list | tuple | range | pd.Index):
            result = np.asarray(result)
    if type(result) is np.ndarray and result.ndim == 1 and result.dtype.kind == "U":
        return pd.Series(result)
    return result


def count_basis_columns(expression: Expression, columns: Columns) -> int | None:
    """Return the size of a factor that is a spline or other basis, without evaluating it."""
    match parse_source(expression.source):
        case ast.Call(func=ast.Name(id=name)) if name in _COLUMN_COUNTERS:
            namespace = _bind_names(expression, columns, []) | {name: _COLUMN_COUNTERS[name]}
            with _explain_evaluation_errors(expression):
                return int(eval(_compile_source(expression.source), namespace))
    return None


def split_columns(result: FactorResult) -> list[np.ndarray]:
    """Return each column of an evaluated factor."""
    result = getattr(result, "__wrapped__", result)
    if isinstance(result, dict):
        return [column for value in result.values() for column in split_columns(value)]
    array = np.asarray(result)
    return list(array.T) if array.ndim == 2 else [array]


@lru_cache(maxsize=256)
def parse_source(source: str) -> ast.expr:
    """Return the syntax tree of a factor. It is shared, so callers must not modify it."""
    return ast.parse(source, mode="eval").body


@contextmanager
def _explain_evaluation_errors(expression: Expression) -> Generator[None]:
    try:
        # A NaN from a transform is reported later, with its column and rows.
        with np.errstate(all="ignore"):
            yield
    except Exception as error:  # A factor is arbitrary Python code.
        raise FactorEvaluationError(
            f"Unable to evaluate factor `{expression.name}`. [{type(error).__name__}: {error}]"
        ) from error


def _bind_names(
    expression: Expression, columns: Columns, calls: list[TransformCall]
) -> dict[str, object]:
    series = {name: pd.Series(columns[name], copy=False) for name in expression.identifiers}
    call_indices = itertools.count()

    def call_transform(name: str, data: Sized, *args: object, **kwargs: object) -> FactorResult:
        if name in _COLUMN_COUNTERS:
            _check_basis_size(name, _COLUMN_COUNTERS[name](data, *args, **kwargs), len(data))
        index = next(call_indices)
        if index == len(calls):
            calls.append(TransformCall(args, kwargs, {}))
        call = calls[index]
        if name in STATEFUL_TRANSFORMS:
            return FUNCTIONS[name](data, *call.args, **call.kwargs, _state=call.state)
        return FUNCTIONS[name](data, *call.args, **call.kwargs)

    transforms = STATEFUL_TRANSFORMS | CATEGORICAL_TRANSFORMS
    return {
        **FUNCTIONS,
        **{name: partial(call_transform, name) for name in transforms},
        **{identifier: series[name] for name, identifier in expression.identifiers.items()},
        "Q": series.__getitem__,
        "_cast_boolean": _cast_boolean,
        "_call_function": _call_function,
        "_negate_boolean": _negate_boolean,
    }


def _check_basis_size(name: str, column_count: int, row_count: int) -> None:
    if column_count > MAX_PARAMETERS:
        raise ValueError(
            f"`{name}` has {column_count:,} columns; the limit is {MAX_PARAMETERS:,} parameters."
        )
    check_size(column_count * row_count, f"`{name}`", "Use fewer columns.")


def _is_boolean(value: object) -> bool:
    return isinstance(value, bool) or getattr(getattr(value, "dtype", None), "kind", "") == "b"


def _cast_boolean(value: FactorResult) -> FactorResult:
    # Multiplication converts to integers and preserves the container type.
    return value * 1 if _is_boolean(value) else value


def _negate_boolean(value: FactorResult) -> FactorResult:
    if not _is_boolean(value):
        raise TypeError(
            f"`~` needs a Boolean operand; got {getattr(value, 'dtype', type(value).__name__)}. "
            "Compare a number first, as in `~(a > 0)`"
        )
    return np.logical_not(value)


def _call_function(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call `function`, with Booleans as integers where it would add them or use float16."""
    is_sum = getattr(function, "__name__", "") in ("add", "radd", "subtract", "sub", "rsub")
    if is_sum or (
        isinstance(function, np.ufunc) and not any("?" in signature for signature in function.types)
    ):
        args = tuple(map(_cast_boolean, args))
    return function(*args, **kwargs)


class _BooleanArithmetic(ast.NodeTransformer):
    """Makes arithmetic treat Booleans as 0 and 1, where NumPy's ``+`` is a logical or."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        # A product of Booleans is already correct, and remains a valid operand of `~`.
        if not isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Mult):
            node.left = _make_call("_cast_boolean", node.left)
            node.right = _make_call("_cast_boolean", node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Invert):
            return _make_call("_negate_boolean", node.operand)
        node.operand = _make_call("_cast_boolean", node.operand)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        call = _make_call("_call_function", node.func, *node.args)
        call.keywords = node.keywords
        return call


def _make_call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


@lru_cache(maxsize=256)
def _compile_source(source: str) -> CodeType:
    tree = _BooleanArithmetic().visit(ast.parse(source, mode="eval"))
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")
