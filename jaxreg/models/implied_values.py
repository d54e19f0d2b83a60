"""The tied parameters of a curve, and the measures of its peaks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np

from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.implied_values import ImpliedValues
from jaxreg.means.composite import CompositeFunction, Term
from jaxreg.means.ties import TiedValues
from jaxreg.models.ready.shapes import Shape, find_shape


@dataclass(frozen=True, eq=False)
class CurveImpliedValues(ImpliedValues):
    """Those of `function`, with some parameters `fixed`."""

    function: CompositeFunction
    fixed: Mapping[str, float]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.function.ties, *self._peak_terms)

    @property
    def peak_names(self) -> tuple[str, ...]:
        return tuple(name for name in self._peak_terms if name.endswith(("area", "fwhm")))

    def compute_values(self, names: Sequence[str], params: Mapping[str, Any]) -> dict[str, Any]:
        untied = {
            name: self.fixed[name] if name in self.fixed else params[name]
            for name in self.function.argument_names
        }
        values = TiedValues(untied, self.function.ties)
        # A value that depends only on fixed parameters still has an entry for each draw.
        zeros = 0 * next(value for name, value in untied.items() if name not in self.fixed)
        results: dict[str, Any] = {}
        for name in names:
            if name in values:
                results[name] = values[name]
            elif name not in results:
                results = _measure_peak(self._peak_terms[name], values) | results
        return {name: results[name] + zeros for name in names}

    @cached_property
    def _peak_terms(self) -> dict[str, Term]:
        """The term of each measure, except for one that has the name of a parameter."""
        terms = self.function.terms
        parameter_names = {name for term in terms for name in term.names}
        return {
            term.prefix + name: term
            for term in terms
            for name in _list_measure_names(find_shape(term.f))
            if term.prefix + name not in parameter_names
        }


def check_tied_bounds(estimate: Estimate, bounds: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a tied parameter of a single fit lies outside its `bounds`."""
    implied = estimate.implied_values
    assert implied is not None
    names = [name for name in implied.names if name in bounds]
    with jax.enable_x64(True):
        params = dict(zip(estimate.names, estimate.params[0], strict=True))
        values = {name: float(v) for name, v in implied.compute_values(names, params).items()}
    for name, value in values.items():
        lower, upper = np.array(bounds[name], float)
        if value < lower or value > upper:
            raise ValueError(
                f"The tied parameter {name!r} is {value:g} at the optimum, outside its bounds "
                f"{bounds[name]}. Put bounds on the parameters that its tie reads."
            )


@cache
def _list_measure_names(shape: Shape | None) -> tuple[str, ...]:
    if shape is None or shape.measure_peak is None:
        return ()
    return tuple(shape.measure_peak(dict.fromkeys(("height", "width", "fraction"), np.ones(()))))


def _measure_peak(term: Term, values: Mapping[str, Any]) -> dict[str, Any]:
    shape = find_shape(term.f)
    assert shape is not None and shape.measure_peak is not None
    params = {name.removeprefix(term.prefix): values[name] for name in term.names}
    return {term.prefix + name: value for name, value in shape.measure_peak(params).items()}
