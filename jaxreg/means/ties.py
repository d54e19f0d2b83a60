"""Tied parameters, each of which is a function of other parameters."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.functions import FunctionHolder, snapshot_function
from jaxreg.data.pickling import PickledByValue


class TieError(ValueError):
    """The ties form a cycle, or one reads a name that is not a parameter."""


class UnknownNameError(TieError, KeyError):
    """A tie reads a name that is not a parameter."""

    __str__ = ValueError.__str__


@dataclass(frozen=True)
class Tie(FunctionHolder, PickledByValue):
    """A user's function of a dict of parameters."""

    function: Callable[[Mapping[str, Any]], Any]
    prefixes: tuple[str, ...] = ()
    """These are tried in order before a name that `function` reads, and then no prefix."""

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.function(_PrefixedValues(values, self.prefixes) if self.prefixes else values)

    def add_prefix(self, prefix: str) -> Self:
        """Return the tie of a curve whose parameters all gain `prefix`."""
        return replace(self, prefixes=tuple(prefix + old for old in (*self.prefixes, "")))

    def take_snapshot(self) -> Self:
        return replace(self, function=snapshot_function(self.function))


class _PrefixedValues(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any], prefixes: tuple[str, ...]) -> None:
        self._values = values
        self._prefixes = prefixes

    def __getitem__(self, name: str) -> Any:
        full_names = (f"{prefix}{name}" for prefix in self._prefixes)
        return self._values[next((full for full in full_names if full in self._values), name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class TiedValues(Mapping[str, Any]):
    """The values of all parameters. A tied one is computed when it is first read."""

    def __init__(self, values: Mapping[str, Any], ties: Mapping[str, Tie]) -> None:
        self._values = dict(values)
        self._ties = ties
        self._names = dict.fromkeys([*values, *ties])
        self._pending: list[str] = []
        self.tie_inputs: set[str] = set()
        """The names that the ties have read so far."""

    def __getitem__(self, name: str) -> Any:
        if self._pending:
            self.tie_inputs.add(name)
        if name not in self._values:
            self._values[name] = self._evaluate_tie(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _evaluate_tie(self, name: str) -> Any:
        if name not in self._ties:
            reader = f"`tied[{self._pending[-1]!r}]`" if self._pending else "The function"
            raise UnknownNameError(
                f"{reader} reads {name!r}, but the parameters are "
                f"{format_truncated_list(list(self._names), 20)}."
            )
        if name in self._pending:
            cycle = " -> ".join(map(repr, [*self._pending[self._pending.index(name) :], name]))
            raise TieError(f"`tied` has a cycle: {cycle}. Leave one of these parameters untied.")
        self._pending.append(name)
        try:
            return self._ties[name](self)
        finally:
            self._pending.pop()


def check_ties(
    names: Collection[str], ties: Mapping[str, Tie], allows_unknown: bool = False
) -> set[str]:
    """Raise for a cycle or an unknown name among `ties`, and return the names that they read.

    `names` are the untied parameters. With `allows_unknown`, a later term may supply a name.
    """
    values = TiedValues(dict.fromkeys(names, np.float64(0.5)), ties)
    for name in ties:
        try:
            with jax.enable_x64(True), np.errstate(all="ignore"), suppress(ArithmeticError):
                if np.shape(value := values[name]) != () or value is None:
                    raise TieError(f"`tied[{name!r}]` must return one number; got {value!r}.")
        except UnknownNameError:
            if not allows_unknown:
                raise
        except TieError:
            raise
        except ValueError:
            # The `math` module raises for a trial value outside its domain.
            continue
    return values.tie_inputs
