"""Parsing a formula into terms whose factors refer to columns by generated identifiers.

formulaic treats a column name as Python source, so names such as ``1``, ``class``, ``µ`` or
``CD4+`` are lost or confused with one another. It therefore receives only the identifiers.
"""

import ast
import keyword
import re
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import formulaic
from formulaic.errors import DataMismatchWarning, FormulaicError, FormulaParsingError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, Term, Token

from jaxreg.data.formula_operators import BOUNDED_PARSER

_IDENTIFIER = re.compile(r"_column_\d+_")
_PYTHON_TOKEN = re.compile(
    r"""
    [a-zA-Z]{0,2} (?: "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' )  # string
    | `(?P<quoted>[^`]*)`
    | \.\w+ | \d[\w.]*                                          # attribute or number
    | (?:np|contr)(?=\.) | (?:True|False|None)\b
    | (?P<word> (?:\w|[^\x00-\x7f\s])+ )
    """,
    re.VERBOSE,
)
# What follows a function name, a keyword argument or a Python keyword, but never a variable.
_NOT_AFTER_VARIABLE = re.compile(r"\s*\(|\s*=(?!=)")
_OPERAND = re.compile(r"""\s+[\w`'"]""")

# The syntax of R's formulas that formulaic lacks.
_FOREIGN_SYNTAX_REMEDIES = {
    r"\boffset\(": "For `offset(log(t))`, pass `exposure=` to the fit.",
    r"\b(?:factor|relevel)\(": "For categories, write `C(a)`, or `C(a, Treatment('base'))`.",
    r"\bns\(": "For a natural spline, write `cr(a, df=4, constraints='center')`.",
    r"\bi\(": "For `i(year, x)`, write `C(year):x`.",
    r"\bifelse\(": "For `ifelse`, write `np.where`.",
    r"\bcbind\(": "For a binomial response, write the successes before `~`, and pass `trials=`.",
    r"\w\([^()]*\^": "Inside a function, a power is written `**`, as in `I(a**2)`.",
}


class Expression(NamedTuple):
    """A factor of a formula: a column, or Python code that reads columns."""

    name: str
    """The factor as it appears in parameter names."""
    source: str
    identifiers: dict[str, str]
    """The identifier in `source` of each column that it reads."""
    uses: frozenset[tuple[str, str]]
    """Pairs of a column and its use: "category" in ``C()``, "comparison", "label" or "value"."""

    @property
    def is_column(self) -> bool:
        """Whether the factor is a column with no transform."""
        return _IDENTIFIER.fullmatch(self.source) is not None


class FormulaSide(NamedTuple):
    """The terms on one side of the ``~``. Each factor is a literal or a key of `expressions`."""

    terms: tuple[Term, ...]
    expressions: dict[str, Expression]

    @property
    def has_intercept(self) -> bool:
        """Whether the constant 1 is a term."""
        return any(str(term) == "1" for term in self.terms)

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns that the terms read."""
        expressions = self.expressions.values()
        return tuple(dict.fromkeys(name for item in expressions for name in item.identifiers))

    def collect_uses(self) -> dict[str, set[str]]:
        """Return the uses of each column, as defined in `Expression.uses`."""
        uses: dict[str, set[str]] = {}
        for expression in self.expressions.values():
            for name, use in expression.uses:
                uses.setdefault(name, set()).add(use)
        return uses

    def restore_names(self, text: str) -> str:
        """Replace the keys of `expressions` in a term or a parameter name with their names."""
        return re.sub(r"\0\d+\0", lambda match: self.expressions[match[0]].name, text)


class _Identifiers:
    """Assigns an identifier to each column name on first use."""

    def __init__(self, columns: Iterable[str]) -> None:
        self._table_columns = frozenset(columns)
        self._by_column: dict[str, str] = {}
        self._by_identifier: dict[str, str] = {}

    def assign_identifier(self, column: str) -> str:
        identifier = self._by_column.setdefault(column, f"_column_{len(self._by_column)}_")
        self._by_identifier[identifier] = column
        return identifier

    def rewrite_token(self, token: Token) -> str:
        if token.kind is Token.Kind.NAME:
            return self.assign_identifier(token.token)
        if token.kind is Token.Kind.PYTHON:
            code = _PYTHON_TOKEN.sub(self._rewrite_python_token, token.token)
            in_braces = (token.source or "").startswith("{", token.source_start)
            return f"{{({code})}}" if in_braces else code
        if token.kind is Token.Kind.OPERATOR and token.token.isalpha():
            return f"%{token.token}%"
        return token.token

    def _rewrite_python_token(self, match: re.Match[str]) -> str:
        if match["quoted"] is not None:
            return f" {self.assign_identifier(match['quoted'])} "
        word = match["word"]
        if word not in self._table_columns or _NOT_AFTER_VARIABLE.match(match.string, match.end()):
            return match[0]
        if keyword.iskeyword(word) and _OPERAND.match(match.string, match.end()):
            return word
        return self.assign_identifier(word)

    def restore_columns(self, source: str) -> str:
        def restore_column(match: re.Match[str]) -> str:
            return quote_name(self._by_identifier.get(match[0], match[0]))

        return _IDENTIFIER.sub(restore_column, source)

    def read_expression(self, source: str) -> Expression:
        identifiers: dict[str, str] = {}
        uses = set()
        for parent in ast.walk(ast.parse(source, mode="eval")):
            for node in ast.iter_child_nodes(parent):
                column = self._get_column(node)
                if column is not None:
                    identifiers[column] = self.assign_identifier(column)
                    uses.add((column, _classify_use(parent, node)))
        name = self._by_identifier.get(source) or self.restore_columns(source)
        return Expression(name, source, identifiers, frozenset(uses))

    def _get_column(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(id=identifier):
                return self._by_identifier.get(identifier)
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(column))]):
                return column
        return None


def _classify_use(parent: ast.AST, node: ast.AST) -> str:
    match parent:
        case ast.Call(func=ast.Name(id="C"), args=[first, *_]) if first is node:
            return "category"
        case ast.Compare():
            return "comparison"
        case ast.Attribute(attr="isin" | "map" | "str"):
            return "label"
    return "value"


@lru_cache(maxsize=64)
def parse_formula(
    formula: str, columns: tuple[str, ...], reserved: tuple[str, ...]
) -> tuple[FormulaSide | None, FormulaSide]:
    """Return the left side, if any, and the right. ``.`` is the `columns` not in `reserved`."""
    identifiers = _Identifiers(columns)
    text = " ".join(identifiers.rewrite_token(token) for token in tokenize(formula))

    def parse_sides(available: list[str]) -> tuple[FormulaSide | None, FormulaSide]:
        context = {"__formulaic_variables_available__": available}
        try:
            parsed = formulaic.Formula.from_spec(text, parser=BOUNDED_PARSER, context=context)
        except (FormulaParsingError, SyntaxError) as error:
            raise FormulaParsingError(identifiers.restore_columns(str(error))) from error
        sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)
        if not all(isinstance(side, formulaic.SimpleFormula | None) for side in sides):
            raise ValueError(f"The formula {formula!r} has several parts, which is not supported.")
        left = None if sides[0] is None else _read_side(sides[0], identifiers)
        return left, _read_side(sides[1], identifiers)

    available = [identifiers.assign_identifier(name) for name in columns if name not in reserved]
    left, right = parse_sides(available)
    if left is not None and set(left.variables) & set(right.variables):
        # formulaic leaves the response in `.` if it is inside a transform such as `scale`.
        responses = {identifiers.assign_identifier(name) for name in left.variables}
        return parse_sides([name for name in available if name not in responses])
    return left, right


def _read_side(terms: Iterable[Term], identifiers: _Identifiers) -> FormulaSide:
    keys: dict[str, str] = {}

    def convert_factor(factor: Factor) -> Factor:
        if factor.eval_method is Factor.EvalMethod.LITERAL:
            return factor
        return Factor(keys.setdefault(factor.expr, f"\0{len(keys)}\0"), eval_method="lookup")

    converted = tuple(Term(map(convert_factor, term.factors)) for term in terms)
    expressions = {key: identifiers.read_expression(source) for source, key in keys.items()}
    return FormulaSide(converted, expressions)


def quote_name(name: str) -> str:
    """Return `name`, in backticks unless it is a Python identifier."""
    return name if name.isidentifier() else f"`{name}`"


@contextmanager
def explain_formula_errors(formula: str, columns: Iterable[str]) -> Generator[None]:
    """Convert formulaic's errors to a `ValueError` that names the formula and a likely fix."""
    try:
        yield
    except (FormulaicError, DataMismatchWarning) as error:
        message = f"In the formula {formula!r}: {error}"
        unquoted = re.sub("`.*?`|'.*?'|\".*?\"", "", formula)
        names_to_quote = [
            name
            for name in columns
            if name in unquoted and not (name.isidentifier() or name.isdigit())
        ]
        if names_to_quote or isinstance(error, FormulaParsingError):
            example = names_to_quote[0] if names_to_quote else "a b"
            message += f"\nPut a name with spaces or symbols in backticks: `{example}`."
        for pattern, remedy in _FOREIGN_SYNTAX_REMEDIES.items():
            if re.search(pattern, unquoted):
                message += f"\n{remedy}"
        raise ValueError(message) from error
