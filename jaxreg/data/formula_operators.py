"""formulaic's interaction operators, with a limit on the number of terms that they expand to."""

from typing import override

from formulaic.errors import FormulaParsingError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Operator, OrderedSet, Term

from jaxreg.data.settings import MAX_PARAMETERS

type Terms = OrderedSet[Term]

# A later `-` may remove terms, so this is above the limit on parameters.
_MAX_TERMS = 2 * MAX_PARAMETERS


def _expand_interaction(left: Terms, right: Terms) -> Terms:
    products: dict[Term, None] = {}
    for left_term in left:
        products |= dict.fromkeys(left_term * right_term for right_term in right)
        if len(products) > _MAX_TERMS:
            raise ValueError(
                f"The formula expands to over {_MAX_TERMS:,} terms; a model may have "
                f"{MAX_PARAMETERS:,} parameters. Use interactions of a lower order."
            )
    return OrderedSet(products)


def _expand_crossing(left: Terms, right: Terms) -> Terms:
    return OrderedSet([*left, *right, *_expand_interaction(left, right)])


def _expand_power(base: Terms, exponent: Terms) -> Terms:
    """Multiply one factor at a time, where formulaic would list all ``len(base)**k`` products."""
    text = " + ".join(map(str, exponent))
    if not text.isdecimal() or int(text) < 1:
        raise FormulaParsingError(f"The exponent of `**` must be a positive integer; got {text}.")
    terms = base
    for _ in range(1, min(int(text), len(base))):
        terms = _expand_interaction(terms, base)
    return terms


_EXPANDERS = {
    ":": _expand_interaction,
    "*": _expand_crossing,
    "**": _expand_power,
    "^": _expand_power,
}


class _BoundedResolver(DefaultOperatorResolver):
    @property
    @override
    def operators(self) -> list[Operator]:
        operators = super().operators
        for index, operator in enumerate(operators):
            if operator.symbol in _EXPANDERS:
                operators[index] = Operator(
                    operator.symbol,
                    arity=operator.arity,
                    precedence=operator.precedence,
                    associativity=operator.associativity,
                    to_terms=_EXPANDERS[operator.symbol],
                )
        return operators


BOUNDED_PARSER = DefaultFormulaParser(operator_resolver=_BoundedResolver())
