"""The ``|`` of a formula: it starts the absorbed effects, and is refused anywhere else."""

import re
from functools import lru_cache
from typing import NamedTuple

from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Token

from jaxreg.data.settings import MAX_ABSORBED_TERMS

_CATEGORY_CALL = re.compile(r"C\(\s*(?:`(?P<quoted>[^`]*)`|(?P<word>[^\s,()`'\"]+))\s*\)")
_BAR = re.compile(r"`[^`]*`|\|+")


class AbsorbedTerm(NamedTuple):
    """A term after the ``|``, which has a level for each observed combination of its columns."""

    columns: tuple[str, ...]
    explicit_categories: frozenset[str] = frozenset()
    """The columns that were written inside ``C()``."""

    @property
    def name(self) -> str:
        """The term's key in `Fit.fixed_effects`."""
        return ":".join(self.columns)


@lru_cache(maxsize=64)
def split_formula(formula: str) -> tuple[str, tuple[AbsorbedTerm, ...]]:
    """Return the text before the ``|`` of `formula`, and the terms after it."""
    if "|" not in formula:
        return formula, ()
    tokens = list(tokenize(formula))
    open_indices: list[int] = []
    for index, token in enumerate(tokens):
        if token.kind is Token.Kind.CONTEXT and token.token in "([":
            open_indices.append(index)
        elif token.kind is Token.Kind.CONTEXT and open_indices:
            open_indices.pop()
        elif _is_bar(token) and open_indices:
            raise ValueError(_explain_random_term(formula, tokens[open_indices[-1]]))
    bars = [index for index, token in enumerate(tokens) if _is_bar(token)]
    if not bars:
        return formula, ()
    absorbed = tokens[bars[0] + 1 :]
    if len(bars) > 1 or any(
        token.kind is Token.Kind.OPERATOR and "~" in token.token for token in absorbed
    ):
        raise ValueError(
            f"The formula {formula!r} has several parts, as for instrumental variables, which are "
            "not supported. Its form must be `y ~ x | firm + year`."
        )
    bar = tokens[bars[0]]
    if bar.token != "|":
        raise ValueError(_explain_absorbed_syntax(formula, bar.token))
    return formula[: formula.index("|", bar.source_start)], _read_terms(formula, absorbed)


def _is_bar(token: Token) -> bool:
    return token.kind is Token.Kind.OPERATOR and "|" in token.token


def _read_terms(formula: str, tokens: list[Token]) -> tuple[AbsorbedTerm, ...]:
    if len(tokens) % 2 == 0:
        unexpected = next(
            (token.token for token in tokens if token.kind is not Token.Kind.NAME), "|"
        )
        raise ValueError(_explain_absorbed_syntax(formula, unexpected))
    factors: list[list[Token]] = [[tokens[0]]]
    for operator, operand in zip(tokens[1::2], tokens[2::2], strict=True):
        if operator.kind is not Token.Kind.OPERATOR or operator.token not in ("+", ":", "^"):
            raise ValueError(_explain_absorbed_syntax(formula, operator.token))
        if operator.token == "+":
            factors.append([])
        factors[-1].append(operand)
    terms: dict[frozenset[str], AbsorbedTerm] = {}
    for term_tokens in factors:
        kinds = {_read_column_name(formula, token): token.kind for token in term_tokens}
        explicit = frozenset(name for name, kind in kinds.items() if kind is Token.Kind.PYTHON)
        terms.setdefault(frozenset(kinds), AbsorbedTerm(tuple(kinds), explicit))
    if len(terms) > MAX_ABSORBED_TERMS:
        raise ValueError(
            f"The formula has {len(terms):,} terms after its `|`; the limit is "
            f"{MAX_ABSORBED_TERMS}. Write those with few levels as `C(column)` before it."
        )
    return tuple(terms.values())


def _read_column_name(formula: str, token: Token) -> str:
    if token.kind is Token.Kind.NAME:
        return token.token
    if token.kind is Token.Kind.PYTHON and (match := _CATEGORY_CALL.fullmatch(token.token)):
        return match["quoted"] or match["word"]
    raise ValueError(_explain_absorbed_syntax(formula, token.token))


def _explain_absorbed_syntax(formula: str, unexpected: str) -> str:
    return (
        f"In the formula {formula!r}, `|` must be followed by column names that are joined by `+` "
        f"or `:`, as in `y ~ x | firm + industry:year`; got {unexpected!r}. Add a transformed "
        "column to the table first, and write a slope for each level as `x:C(firm)` before the `|`."
    )


def _explain_random_term(formula: str, bracket: Token) -> str:
    """Translate the lme4 term that starts at `bracket` to the arguments that jaxreg takes."""
    text = formula[(bracket.source_start or 0) + 1 :]
    bar = next(match for match in _BAR.finditer(text) if match[0].startswith("|"))
    terms = " ".join(text[: bar.start()].split())
    group = text[bar.end() :].split(")")[0].strip().strip("`")
    if not re.match(r"-?\s*[01]\b", terms):
        terms = f"1 + {terms}"
    return (
        f"The formula {formula!r} has a random-effects term, in the notation of lme4. Leave the "
        f'term out, pass `groups="{group}"` to the fit, and call '
        f'`posterior(fit, group_effects="{terms}")`. For a fixed effect of each level, end the '
        f"formula with `| {group}`, without parentheses."
    )
