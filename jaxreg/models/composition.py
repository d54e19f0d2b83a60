"""The settings of curves that are ready, prefixed, tied, added or multiplied."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxreg.data.columns import convert_to_float64, format_truncated_list
from jaxreg.data.signatures import pass_by_position
from jaxreg.families.base import Family
from jaxreg.means.composite import (
    SUM,
    CompositeFunction,
    Operation,
    Term,
    list_operands,
    shift_indices,
)
from jaxreg.means.ties import Tie, check_ties
from jaxreg.models.ready.shapes import find_shape
from jaxreg.models.ready.start import AutomaticStart, StartFunction


@dataclass(frozen=True)
class CurveSettings:
    """A curve's function and what is known of its parameters, which have their full names."""

    function: CompositeFunction
    start_values: Mapping[str, Any]
    start_functions: tuple[StartFunction, ...]
    bounds: Mapping[str, Any]
    fixed: Mapping[str, float]

    @classmethod
    def from_function(cls, f: Callable[..., Any], argument_names: tuple[str, ...]) -> Self:
        """Return the settings of `f` alone."""
        if not isinstance(f, CompositeFunction):
            # A snapshot of a ready curve's function could not be pickled by name.
            shape = find_shape(f)
            f = pass_by_position(f, argument_names) if shape is None else shape.f
            f = CompositeFunction((Term(f, argument_names),))
        return cls(f, {}, (), {}, {})

    @property
    def names(self) -> tuple[str, ...]:
        """All the parameters, whether they are free, fixed or tied."""
        return tuple(name for term in self.function.terms for name in term.names)

    def add_prefix(self, prefix: str) -> "CurveSettings":
        """Return the settings with `prefix` before the name of every parameter."""

        def rename_keys[Value](mapping: Mapping[str, Value]) -> dict[str, Value]:
            return {prefix + name: value for name, value in mapping.items()}

        function = self.function
        terms = tuple(replace(term, prefix=prefix + term.prefix) for term in function.terms)
        ties = {prefix + name: tie.add_prefix(prefix) for name, tie in function.ties.items()}
        return CurveSettings(
            replace(function, terms=terms, ties=ties),
            rename_keys(self.start_values),
            tuple(item._replace(prefix=prefix + item.prefix) for item in self.start_functions),
            rename_keys(self.bounds),
            rename_keys(self.fixed),
        )

    def update_arguments(
        self, start: Any, prefix: str = "", **mappings: Mapping[str, Any] | None
    ) -> Self:
        """Add a user's `start`, and the `mappings` ``bounds``, ``fixed`` and ``tied``.

        Their keys may omit `prefix`, which these settings already have.
        """
        bounds, fixed, tied = (
            self._resolve_keys(argument, mappings.get(argument) or {}, prefix)
            for argument in ("bounds", "fixed", "tied")
        )
        if invalid := [name for name, function in tied.items() if not callable(function)]:
            raise TypeError(
                f"`tied[{invalid[0]!r}]` must be a function of a dict of parameters, such as "
                f"`lambda p: 2 * p['a']`; got {tied[invalid[0]]!r}."
            )
        ties = dict(self.function.ties)
        for name, function in tied.items():
            is_bound = isinstance(function, Tie)
            ties[name] = function if is_bound else Tie(function, (prefix,) if prefix else ())
        if conflicts := [repr(name) for name in fixed if name in ties]:
            raise ValueError(f"{format_truncated_list(conflicts)} cannot be both fixed and tied.")
        fixed = _omit_keys(self.fixed, ties) | fixed
        updated = replace(
            self,
            function=replace(self.function, ties=ties),
            bounds={**self.bounds, **bounds},
            fixed=fixed,
        )
        return updated._update_start(start, prefix)  # noqa: SLF001

    def build_fields(self, family: Family, allows_unknown: bool) -> dict[str, Any]:
        """Return the fields of a `Curve`. `allows_unknown` is as for `check_ties`."""
        function = self.function
        check_ties(function.argument_names, function.ties, allows_unknown)
        bounds = self._list_default_bounds(family) | dict(self.bounds)
        free_names = [name for name in function.argument_names if name not in self.fixed]
        values = {name: self.start_values[name] for name in free_names if name in self.start_values}
        start: Any = values
        missing = {*free_names} - values.keys()
        computed = {item.prefix + name for item in self.start_functions for name in item.names}
        ready = {name for term in function.terms if find_shape(term.f) for name in term.names}
        if missing and missing <= computed | ready:
            limits = {name: _read_limits(bounds, name) for name in bounds}
            values = {name: _read_start(name, values[name], limits) for name in values}
            start = AutomaticStart(
                function, values, self.start_functions, self.fixed, limits, family
            )
        elif missing:
            names = [name for name in free_names if name in missing - computed - ready]
            raise ValueError(f"`start` needs a value for {format_truncated_list(names, 20)}.")
        return {"start": start, "bounds": bounds, "fixed": self.fixed}

    def omit_constant(self, index: int) -> "CurveSettings":
        """Return the settings without the additive constant of the ready term at `index`."""
        terms = list(self.function.terms)
        name = _get_constant_name(terms[index])
        assert name is not None
        omitted = [terms[index].prefix + name]
        terms[index] = replace(terms[index], omitted_name=name)
        return CurveSettings(
            replace(self.function, terms=tuple(terms)),
            _omit_keys(self.start_values, omitted),
            self.start_functions,
            _omit_keys(self.bounds, omitted),
            _omit_keys(self.fixed, omitted),
        )

    def _resolve_keys(
        self, argument: str, mapping: Mapping[str, Any], prefix: str
    ) -> dict[str, Any]:
        names = self.names
        resolved = {
            f"{prefix}{name}" if f"{prefix}{name}" in names else name: value
            for name, value in mapping.items()
        }
        if unknown := [repr(name) for name in resolved if name not in names]:
            raise ValueError(
                f"`{argument}` names {format_truncated_list(unknown)}, but the parameters of `f` "
                f"are {format_truncated_list(names, 20)}."
            )
        return resolved

    def _update_start(self, start: Any, prefix: str) -> Self:
        untied_names = self.function.argument_names
        free_names = tuple(name for name in untied_names if name not in self.fixed)
        if start is None:
            return self
        if isinstance(start, AutomaticStart) and self._has_terms_of(start.function):
            term_prefix = start.function.terms[0].prefix
            extra = self.function.terms[0].prefix.removesuffix(term_prefix)
            functions = tuple(item._replace(prefix=extra + item.prefix) for item in start.functions)
            values = {extra + name: value for name, value in start.values.items()}
            return replace(self, start_values=values, start_functions=functions)
        if callable(start):
            names = tuple(name.removeprefix(prefix) for name in free_names)
            return replace(
                self, start_values={}, start_functions=(StartFunction(start, names, prefix),)
            )
        if not hasattr(start, "keys"):
            columns = np.atleast_1d(convert_to_float64(start, "`start`")).T
            choices = (free_names, untied_names, self.names)
            names = next((names for names in choices if len(names) == len(columns)), None)
            if names is None:
                raise ValueError(
                    f"`start` needs a value for each of {format_truncated_list(free_names, 20)}."
                )
            return replace(self, start_values=dict(zip(names, columns, strict=True)))
        values = self._resolve_keys("start", dict(start), prefix)
        return replace(self, start_values={**self.start_values, **values})

    def _has_terms_of(self, other: CompositeFunction) -> bool:
        """Return whether `other` has the same functions, or snapshots of them."""
        first, second = (
            [(term.local_names, find_shape(term.f)) for term in function.terms]
            for function in (self.function, other)
        )
        return first == second

    def _list_default_bounds(self, family: Family) -> dict[str, Any]:
        """Return the ready terms' own bounds, with the family's range for their levels."""
        has_range = family.link_function.is_identity and np.isfinite(family.mean_bounds).any()
        function = self.function
        bounds = {}
        for index, term in enumerate(function.terms):
            if (shape := find_shape(term.f)) is None:
                continue
            local_bounds = dict(shape.bounds)
            # The constant of a sloping polynomial is no value of the curve within the data.
            is_level = "c1" not in term.local_names and term.omitted_name is None
            if has_range and is_level and index in function.summand_indices:
                local_bounds |= dict.fromkeys(shape.level_names, family.mean_bounds)
            bounds |= {term.prefix + name: pair for name, pair in local_bounds.items()}
        return bounds


def combine_settings(symbol: str, left: CurveSettings, right: CurveSettings) -> CurveSettings:
    """Return the settings of the sum or the product of two curves."""
    if symbol == SUM:
        left, right = _omit_redundant_constants(left, right)
    counts = Counter(left.names + right.names)
    if clashes := [repr(name) for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"Both curves have parameters named {format_truncated_list(clashes, 8)}. Give one a "
            'prefix, as in `gaussian_peak(prefix="b_")` or `Curve(f, start, prefix="b_")`. To '
            "share a value, use `tied`."
        )
    first = left.function
    second = right.function
    shifted = shift_indices(second.expression, len(first.terms))
    operands = list_operands(first.expression, symbol) + list_operands(shifted, symbol)
    return CurveSettings(
        CompositeFunction(
            first.terms + second.terms, Operation(symbol, operands), {**first.ties, **second.ties}
        ),
        {**left.start_values, **right.start_values},
        left.start_functions + right.start_functions,
        {**left.bounds, **right.bounds},
        {**left.fixed, **right.fixed},
    )


def _omit_redundant_constants(*sides: CurveSettings) -> list[CurveSettings]:
    """Leave peaks no offset, and the sum one free constant: a polynomial's, or else the first."""
    results = list(sides)
    constants = []
    for side, settings in enumerate(sides):
        for index in settings.function.summand_indices:
            term = settings.function.terms[index]
            shape = find_shape(term.f)
            name = _get_constant_name(term)
            if shape is None or name is None or term.prefix + name in settings.function.ties:
                continue
            value = settings.fixed.get(term.prefix + name)
            if shape.is_peak and not value:
                results[side] = results[side].omit_constant(index)
            elif value is None:
                constants.append((bool(shape.nonlinear_names), side, index))
    for is_optional, side, index in sorted(constants)[1:]:
        if is_optional:
            results[side] = results[side].omit_constant(index)
    return results


def _get_constant_name(term: Term) -> str | None:
    shape = find_shape(term.f)
    if shape is None or not shape.level_names or term.omitted_name is not None:
        return None
    return shape.level_names[0]


def _omit_keys[Value](mapping: Mapping[str, Value], keys: Collection[str]) -> dict[str, Value]:
    return {name: value for name, value in mapping.items() if name not in keys}


def _read_limits(bounds: Mapping[str, Any], name: str) -> tuple[float, float]:
    if np.shape(bounds[name]) != (2,):
        raise ValueError(f"Each of `bounds` must be (lower, upper); got {bounds!r}.")
    limits = convert_to_float64(bounds[name], "`bounds`")
    lower, upper = np.where(np.isnan(limits), [-np.inf, np.inf], limits).tolist()
    return lower, upper


def _read_start(name: str, value: object, limits: Mapping[str, tuple[float, float]]) -> np.ndarray:
    values = np.array(convert_to_float64(value, "`start`")).ravel()
    if not values.size or not np.isfinite(values).all():
        raise ValueError(f"`start` for {name!r} must be finite; got {value!r}.")
    lower, upper = limits.get(name, (-np.inf, np.inf))
    if ((values < lower) | (values > upper)).any():
        raise ValueError(f"`start` for {name!r} is outside its bounds.")
    return values
