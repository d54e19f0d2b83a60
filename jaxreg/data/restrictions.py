"""Linear restrictions on named parameters, read from text or from a matrix, and checked."""

__lazy_modules__ = ["difflib", "formulaic.errors", "formulaic.utils.constraints"]

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraintParser
from jaxtyping import Float

from jaxreg.data.columns import convert_to_float64, format_truncated_list

type Hypothesis = str | Collection[Any]
"""Text; a list of texts; a dict from texts to values; a matrix; or a matrix with its values."""

MAX_RESTRICTIONS = 2000
_MAX_TEXT_LENGTH = 10**6
_RANK_TOLERANCE = 1e-10
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w.])")
_OPERATOR = re.compile(r"==?|[-+*/(),]")
_QUOTED_NAME = re.compile(r"`([^`]*)`")
_UNKNOWN_NAME = re.compile(r"(\([^()]*\)|\[[^\]]*\]|[^\s=,+*/()-])+")
# A level may hold brackets, as an interval does. A list among a transform's arguments is no level.
_LEVEL = re.compile(r"(?<![=(,\s])\[.*?\](?=:|$)")


class Restrictions(NamedTuple):
    """The hypothesis that ``matrix @ params`` equals `values`. Its rows are independent."""

    matrix: Float[np.ndarray, "k p"]
    values: Float[np.ndarray, " k"]
    labels: tuple[str, ...]

    @property
    def involved(self) -> np.ndarray:
        """The indices of the parameters that any restriction has a coefficient for."""
        return np.flatnonzero(self.matrix.any(axis=0))

    def apply_matrix(self, stack: Float[np.ndarray, "datasets p m"]) -> np.ndarray:
        """Return ``matrix @ stack``, which a NaN in another parameter's row does not affect."""
        return self.matrix[:, self.involved] @ stack[:, self.involved]


class _Row(NamedTuple):
    """One restriction: the sum of `coefficients` times their parameters is `value`."""

    coefficients: dict[int, float]
    value: float
    label: str


class _Token(NamedTuple):
    text: str
    """As the user wrote it, with any spaces before it."""
    code: str
    """As formulaic reads it. The parameter at index 3 is ``p3``."""


def read_restrictions(hypothesis: Hypothesis, names: Sequence[str]) -> Restrictions:
    """Return the restrictions that `hypothesis` places on the parameters with these `names`."""
    if isinstance(hypothesis, str):
        hypothesis = [hypothesis]
    if not isinstance(hypothesis, Collection) or getattr(hypothesis, "ndim", 1) == 0:
        raise TypeError(
            '`hypothesis` must be text such as "a = b, c = 0", or a list of names; got '
            f"{type(hypothesis).__name__}."
        )
    if not all(isinstance(item, str) for item in hypothesis):
        return _check_independent(_read_matrix(hypothesis, names))
    _check_count(len(hypothesis))
    if sum(map(len, hypothesis)) > _MAX_TEXT_LENGTH:
        raise ValueError(f"`hypothesis` is limited to {_MAX_TEXT_LENGTH:,} characters.")
    parser = _Parser(names)
    rows: list[_Row] = []
    for text in map(str, hypothesis):
        new_rows = parser.parse_text(text)
        if isinstance(hypothesis, Mapping):
            new_rows = [_add_value(row, text, hypothesis[text]) for row in new_rows]
        rows += new_rows
        _check_count(len(rows))
    matrix = np.zeros((len(rows), len(names)))
    for output, row in zip(matrix, rows, strict=True):
        output[list(row.coefficients)] = list(row.coefficients.values())
    values = np.array([row.value for row in rows], float) + 0.0
    return _check_independent(Restrictions(matrix, values, tuple(row.label for row in rows)))


def _check_count(count: int) -> None:
    if count > MAX_RESTRICTIONS:
        raise ValueError(
            f"A test is limited to {MAX_RESTRICTIONS:,} restrictions; `hypothesis` has "
            f"{count:,} or more."
        )


def _add_value(row: _Row, text: str, value: object) -> _Row:
    number = convert_to_float64(value, f"`hypothesis[{text!r}]`")
    if number.ndim or not row.label.endswith(" = 0"):
        raise ValueError(
            f"A dict as `hypothesis` maps each expression to one number; got {text!r}: {value!r}."
        )
    return _Row(row.coefficients, row.value + float(number), f"{row.label[:-1]}{number:g}")


class _Parser:
    """Replaces each parameter's name by an identifier, and passes the algebra to formulaic.

    Its own tokenizer would read ``x:z``, ``x^2`` or ``1e-3`` as several tokens.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._indices = {name: index for index, name in enumerate(names)}
        self._compact_names = [_remove_spaces(name) for name in names]

    def parse_text(self, text: str) -> list[_Row]:
        """Return the restrictions in `text`, which commas separate."""
        if indices := self._find_term(text):
            return [_Row({index: 1}, 0, f"{self._names[index]} = 0") for index in indices]
        rows = []
        for tokens in _split_tokens(list(self._iterate_tokens(text)), ","):
            sides = _split_tokens(tokens, "=")
            if len(sides) == 1:
                sides.append([_Token("0", "0")])
            _check_count(len(rows) + len(sides) - 1)
            rows += [_parse_equation(*pair) for pair in pairwise(sides)]
        return rows

    def _find_term(self, text: str) -> list[int]:
        """Return the parameter named `text`, or else the term's, with its factors in any order."""
        if text in self._indices:
            return [self._indices[text]]
        factors = _list_factors(text)
        return [
            index
            for index, name in enumerate(self._names)
            if ("[" in name or ":" in name) and _list_factors(get_term_name(name)) == factors
        ]

    def _iterate_tokens(self, text: str) -> Iterator[_Token]:
        name_pattern, indices = self._compile_names(text)
        end = 0
        separator_count = 0
        while end < len(text):
            start = end
            while start < len(text) and text[start].isspace():
                start += 1
            if start == len(text):
                return
            if match := _QUOTED_NAME.match(text, start):
                code = f"p{self._get_index(match[1])}"
            elif match := name_pattern.match(text, start):
                code = f"p{self._indices.get(match[0], indices[(match.lastindex or 1) - 1])}"
            elif match := _NUMBER.match(text, start):
                code = np.format_float_positional(float(match[0]), trim="0")
            elif match := _OPERATOR.match(text, start):
                code = match[0][0]
                separator_count += code == ","
                _check_count(separator_count)
            else:
                unknown = _UNKNOWN_NAME.match(text, start)
                raise self._make_name_error(unknown[0] if unknown else text[start])
            yield _Token(text[end : match.end()], code)
            end = match.end()

    def _compile_names(self, text: str) -> tuple[re.Pattern[str], list[int]]:
        """Return a pattern with a group for each name in `text`, and those parameters' indices.

        The longest name matches first, and spaces around its punctuation are optional. A name
        that is a number needs backticks.
        """
        compact_text = _remove_spaces(text)
        indices = [
            index
            for index, name in enumerate(self._compact_names)
            if name and name in compact_text and not _NUMBER.fullmatch(name)
        ]
        indices.sort(key=lambda index: -len(self._compact_names[index]))
        groups = (
            r"\s*".join(map(re.escape, re.findall(r"\w+|\S", self._names[index])))
            for index in indices
        )
        alternatives = "|".join(f"({group})" for group in groups) or "(?!)"
        return re.compile(rf"(?:{alternatives})(?![\w.:^(\[])"), indices

    def _get_index(self, name: str) -> int:
        if name not in self._indices:
            raise self._make_name_error(name)
        return self._indices[name]

    def _make_name_error(self, name: str) -> ValueError:
        if name[:1] in ("<", ">", "!"):
            return ValueError(f"`hypothesis` takes equations only; got the inequality {name!r}.")
        message = f"`hypothesis` names {name!r}, which is not a parameter."
        if self._find_term(name):
            message += f" To test all the levels of that term against 0, pass [{name!r}]."
        elif matches := get_close_matches(name[:200], self._names, 1):
            message += f" Did you mean {matches[0]!r}?"
        listed = format_truncated_list(list(map(repr, self._names)), 20)
        return ValueError(f"{message} The parameters are {listed}.")


def get_term_name(name: str) -> str:
    """Return a parameter's `name` without its levels, so that ``g[T.b]:x`` becomes ``g:x``."""
    return _LEVEL.sub("", name)


def _list_factors(term: str) -> list[str]:
    return sorted(_remove_spaces(term).split(":"))


def _remove_spaces(text: str) -> str:
    return "".join(text.split())


def _split_tokens(tokens: list[_Token], separator: str) -> list[list[_Token]]:
    parts: list[list[_Token]] = [[]]
    for token in tokens:
        if token.code == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _parse_equation(left: list[_Token], right: list[_Token]) -> _Row:
    label = " = ".join("".join(token.text for token in side).strip() for side in (left, right))
    if not (left and right):
        raise ValueError(f"`hypothesis` has an empty restriction or side: {label!r}.")
    variables = list(dict.fromkeys(t.code for t in (*left, *right) if t.code.startswith("p")))
    # In parentheses, a sign is no longer part of the operator before it.
    formula = " = ".join(f"({' '.join(token.code for token in side)})" for side in (left, right))
    try:
        matrix, values = map(np.asarray, LinearConstraintParser(variables).get_matrix(formula))
    except (FormulaicError, RuntimeError, ZeroDivisionError, KeyError, SyntaxError) as error:
        raise ValueError(
            f"The restriction {label!r} is not a linear equation, such as '2 * a - b = 1'. For a "
            "product or ratio of parameters, use `fit.derive`."
        ) from error
    indices = (int(variable[1:]) for variable in variables)
    return _Row(dict(zip(indices, matrix[0].tolist(), strict=True)), float(values[0]), label)


def _read_matrix(hypothesis: Any, names: Sequence[str]) -> Restrictions:
    values: Any = 0
    if isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0]):
        hypothesis, values = hypothesis
    if np.ndim(next(iter(hypothesis), 0)):
        _check_count(len(hypothesis))
    message = (
        "`hypothesis` must be text, a list of names, or a matrix with a column for each of the "
        f"{len(names)} parameters and a value for each row"
    )
    if isinstance(hypothesis, range) and len(hypothesis) != len(names):
        raise ValueError(f"{message}; got {hypothesis}.")
    matrix = np.atleast_2d(convert_to_float64(hypothesis, "`hypothesis`"))
    values = convert_to_float64(values, "`hypothesis`").ravel()
    if matrix.shape[1:] != (len(names),) or len(values) not in (1, len(matrix)):
        raise ValueError(f"{message}; got the shapes {matrix.shape} and {values.shape}.")
    values = np.broadcast_to(values, len(matrix)).copy()
    labels = []
    for row, value in zip(matrix, values, strict=True):
        terms = (
            f"{row[j]:+g} * {names[j]}".removeprefix("+1 * ") for j in np.flatnonzero(row).tolist()
        )
        labels.append(f"{' + '.join(terms).replace('+ +', '+ ') or 0} = {value:g}")
    return Restrictions(matrix.copy(), values, tuple(labels))


def _check_independent(restrictions: Restrictions) -> Restrictions:
    """Raise if a restriction is empty, or if those before it imply or contradict it."""
    matrix, values, labels = restrictions
    if not labels:
        raise ValueError("`hypothesis` has no restriction.")
    for row, value, label in zip(matrix, values, labels, strict=True):
        if not (np.isfinite(row).all() and np.isfinite(value)):
            raise ValueError(f"The restriction {label!r} needs finite numbers.")
        if not row.any():
            raise ValueError(f"The restriction {label!r} names no parameter, or they cancel.")
    if len(labels) == 1:
        return restrictions
    # Scaling the columns makes the test of rank independent of the parameters' units.
    scaled = matrix[:, restrictions.involved]
    scaled = scaled / np.abs(scaled).max(axis=0)
    norms = np.abs(scaled).max(axis=1)
    scaled = scaled / norms[:, None]
    pivots = np.abs(np.diagonal(np.linalg.qr(scaled.T, "r")))
    index = int(np.append(pivots < _RANK_TOLERANCE, True).argmax())
    if index == len(labels):
        return restrictions
    weights = np.linalg.lstsq(scaled[:index].T, scaled[index])[0]
    causes = np.flatnonzero(np.abs(weights) > _RANK_TOLERANCE)
    terms = np.append(weights[causes] * (values / norms)[causes], -values[index] / norms[index])
    others = format_truncated_list([repr(labels[cause]) for cause in causes])
    if abs(terms.sum()) <= _RANK_TOLERANCE * np.abs(terms).sum():
        raise ValueError(
            f"The restriction {labels[index]!r} is redundant: it is implied by {others}. Remove it."
        )
    raise ValueError(f"The restriction {labels[index]!r} contradicts {others}. Remove one of them.")
