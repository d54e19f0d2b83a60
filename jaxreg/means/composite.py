"""Sums and products of curves, as one function of all their parameters."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxreg.data.functions import FunctionHolder, snapshot_function
from jaxreg.data.pickling import PickledByValue
from jaxreg.means.ties import Tie, TiedValues

SUM = "+"
PRODUCT = "*"


@dataclass(frozen=True)
class Term(FunctionHolder):
    """A function ``f(x, ...)`` within a composite."""

    f: Callable[..., Any]
    local_names: tuple[str, ...]
    """The arguments of `f` after x."""
    prefix: str = ""
    omitted_name: str | None = None
    """An additive constant that is 0 and no parameter, since another term supplies it."""
    origin: float = 0.0
    """What is subtracted from x."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its parameters in the composite."""
        return tuple(self.prefix + name for name in self.local_names if name != self.omitted_name)

    @property
    def function_name(self) -> str:
        """The name of `f`."""
        name = getattr(self.f, "__name__", "").lstrip("_")
        return name if name.isidentifier() else "curve"

    def evaluate(self, x: Array, values: Mapping[str, Any]) -> Any:
        """Return `f` at `x`, given the `values` of the composite's parameters."""
        arguments = [
            0.0 if name == self.omitted_name else values[self.prefix + name]
            for name in self.local_names
        ]
        return self.f(x - self.origin if self.origin else x, *arguments)

    def take_snapshot(self) -> Self:
        # A ready curve reads no variables, and only the original can be pickled by name.
        is_ready = str(getattr(self.f, "__module__", "")).startswith("jaxreg.models.")
        return self if is_ready else replace(self, f=snapshot_function(self.f))


class Operation(NamedTuple):
    """The `SUM` or the `PRODUCT` of some operands."""

    symbol: str
    operands: tuple["Expression", ...]


type Expression = Operation | int
"""An integer is the index of a term."""


def list_operands(expression: Expression, symbol: str) -> tuple[Expression, ...]:
    """Return the operands of `expression` if it has this `symbol`, or else itself alone."""
    if isinstance(expression, Operation) and expression.symbol == symbol:
        return expression.operands
    return (expression,)


def iterate_indices(expression: Expression) -> Iterator[int]:
    """Yield the index of each term in `expression`."""
    if isinstance(expression, int):
        yield expression
        return
    for operand in expression.operands:
        yield from iterate_indices(operand)


def shift_indices(expression: Expression, offset: int) -> Expression:
    """Return `expression` with `offset` added to each index."""
    if isinstance(expression, int):
        return expression + offset
    operands = tuple(shift_indices(operand, offset) for operand in expression.operands)
    return Operation(expression.symbol, operands)


def _format_expression(expression: Expression, labels: Sequence[str], is_factor: bool) -> str:
    if isinstance(expression, int):
        return labels[expression]
    is_product = expression.symbol == PRODUCT
    parts = [_format_expression(operand, labels, is_product) for operand in expression.operands]
    text = f" {expression.symbol} ".join(parts)
    return f"({text})" if is_factor else text


@dataclass(frozen=True, eq=False, repr=False)
class CompositeFunction(FunctionHolder, PickledByValue):
    """The function ``f(x, *parameters)`` of a curve with several terms, a prefix or ties."""

    terms: tuple[Term, ...]
    expression: Expression = 0
    ties: Mapping[str, Tie] = field(default_factory=dict)

    def __call__(self, x: Array, *arguments: Any, **named_arguments: Any) -> Any:
        values = self.bind_arguments(arguments, named_arguments)
        return _combine_terms(self.expression, [term.evaluate(x, values) for term in self.terms])

    def __repr__(self) -> str:
        return f"<{self.__name__}: {', '.join(self.argument_names)}>"

    @property
    def __name__(self) -> str:
        labels = [term.function_name for term in self.terms]
        return _format_expression(self.expression, labels, False)

    @property
    def argument_names(self) -> tuple[str, ...]:
        """The parameters that are not tied, in the order of the arguments."""
        return tuple(name for term in self.terms for name in term.names if name not in self.ties)

    @property
    def summand_indices(self) -> list[int]:
        """The terms that are added to the rest, and not multiplied by anything."""
        return [item for item in list_operands(self.expression, SUM) if isinstance(item, int)]

    def bind_arguments(
        self, arguments: Sequence[Any], named_arguments: Mapping[str, Any]
    ) -> TiedValues:
        """Return the values of all the parameters, given those of `argument_names`."""
        names = self.argument_names
        if len(arguments) > len(names) or set(named_arguments) != set(names[len(arguments) :]):
            raise TypeError(f"This function takes x, and one value for each of {', '.join(names)}.")
        return TiedValues(
            dict(zip(names, arguments, strict=False)) | {**named_arguments}, self.ties
        )

    def list_components(self) -> dict[str, list[int]]:
        """Return the indices of the terms in each operand of the outermost sum, by its label."""
        labels = [term.prefix.rstrip("_.- ") or term.function_name for term in self.terms]
        components: dict[str, list[int]] = {}
        for operand in list_operands(self.expression, SUM):
            text = _format_expression(operand, labels, False)
            label = text
            count = 1
            while label in components:
                count += 1
                label = f"{text}_{count}"
            components[label] = list(iterate_indices(operand))
        return components

    def list_settings(self) -> dict[str, object]:
        """Return all that defines the function, by names that are part of a study's identity."""
        indices = [str(index) for index in range(len(self.terms))]
        settings: dict[str, object] = {
            "expression": _format_expression(self.expression, indices, False)
        }
        for index, term in zip(indices, self.terms, strict=True):
            settings[index] = {"f": term.f, "names": ", ".join(term.names), "origin": term.origin}
        for name, tie in self.ties.items():
            settings[f"tied.{name}"] = {"f": tie.function, "prefixes": tie.prefixes}
        return settings

    def take_snapshot(self) -> Self:
        terms = tuple(term.take_snapshot() for term in self.terms)
        ties = {name: tie.take_snapshot() for name, tie in self.ties.items()}
        return replace(self, terms=terms, ties=ties)


def _combine_terms(expression: Expression, outputs: Sequence[Any]) -> Any:
    if isinstance(expression, int):
        return outputs[expression]
    combine = operator.add if expression.symbol == SUM else operator.mul
    return reduce(combine, (_combine_terms(operand, outputs) for operand in expression.operands))


@dataclass(frozen=True, eq=False)
class MaskedFunction(FunctionHolder, PickledByValue):
    """A composite whose terms can be disabled or moved at run time, so that one kernel serves all.

    After the composite's arguments come one for each term that is 1 to enable it or 0 to disable
    it, and then one for each term at `shifted_indices` that is subtracted from its x.
    """

    composite: CompositeFunction
    shifted_indices: tuple[int, ...] = ()

    def __call__(self, x: Array, *arguments: Array) -> Array:
        terms = self.composite.terms
        count = len(self.composite.argument_names)
        values = self.composite.bind_arguments(arguments[:count], {})
        is_enabled = [flag > 0 for flag in arguments[count : count + len(terms)]]
        origins = dict(zip(self.shifted_indices, arguments[count + len(terms) :], strict=True))
        outputs = [
            term.evaluate(x - origins[index] if index in origins else x, values)
            for index, term in enumerate(terms)
        ]
        return _combine_enabled(self.composite.expression, outputs, is_enabled, 0.0)

    def take_snapshot(self) -> Self:
        return replace(self, composite=self.composite.take_snapshot())


def _combine_enabled(
    expression: Expression, outputs: Sequence[Any], is_enabled: Sequence[Array], neutral: float
) -> Array:
    """Evaluate `expression` without its disabled terms; return `neutral` if all are disabled."""
    if isinstance(expression, int):
        return jnp.where(is_enabled[expression], outputs[expression], neutral)
    is_sum = expression.symbol == SUM
    operands = (
        _combine_enabled(operand, outputs, is_enabled, 0.0 if is_sum else 1.0)
        for operand in expression.operands
    )
    value = reduce(operator.add if is_sum else operator.mul, operands)
    has_enabled = reduce(operator.or_, (is_enabled[index] for index in iterate_indices(expression)))
    return jnp.where(has_enabled, value, neutral)
