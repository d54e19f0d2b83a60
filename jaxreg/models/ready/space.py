"""The terms and parameters of a composite, as the search for its start sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxreg.means.binding import Probe, bind_function
from jaxreg.means.composite import CompositeFunction, MaskedFunction, Term
from jaxreg.means.ties import check_ties
from jaxreg.means.traced import TracedCurve
from jaxreg.models.ready.shapes import Shape, find_shape

type Limits = Mapping[str, tuple[float, float]]

UNBOUNDED = (-np.inf, np.inf)
# `Shape.restore_origin` changes none of these.
_ORIGIN_INVARIANT_NAMES = ("offset", "rate", "frequency")


class SearchTerm(NamedTuple):
    """A term of the composite. Names have no prefix."""

    position: int
    term: Term
    shape: Shape | None
    """None for a user's function."""
    columns: dict[str, int]
    """The index of each free parameter."""
    user_start_names: frozenset[str]
    """The free parameters that have a user's start."""
    fixed: dict[str, float]
    is_factor: bool
    is_shifted: bool
    """Whether the search measures its x from a point within the data."""

    @property
    def is_peak(self) -> bool:
        """Whether it is a ready peak."""
        return self.shape is not None and self.shape.is_peak

    @property
    def nonlinear_names(self) -> tuple[str, ...]:
        """The parameters that a linear solve leaves as they are."""
        return self.term.local_names if self.shape is None else self.shape.nonlinear_names

    @property
    def is_anchored(self) -> bool:
        """Whether the user has chosen among its local optima."""
        if self.is_peak:
            return "center" in self.user_start_names or "center" in self.fixed
        return self.shape is None or not self.user_start_names.isdisjoint(self.nonlinear_names)

    @property
    def is_movable(self) -> bool:
        """Whether it is a peak whose center the search chooses."""
        return self.is_peak and "center" in self.columns and not self.is_anchored


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """What the searches of all the data sets share."""

    function: CompositeFunction
    fixed: Mapping[str, float]
    limits: Limits
    user_starts: Mapping[str, np.ndarray]
    """The starts that the user gave."""
    x: np.ndarray
    is_stack: bool

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The free parameters."""
        return tuple(name for name in self.function.argument_names if name not in self.fixed)

    @cached_property
    def terms(self) -> list[SearchTerm]:
        """The terms, in the composite's order."""
        return [self._describe_term(index) for index in range(len(self.function.terms))]

    @cached_property
    def curve(self) -> TracedCurve:
        """The composite as a `MaskedFunction`."""
        shifted = tuple(term.position for term in self.terms if term.is_shifted)
        is_free = [name not in self.fixed for name in self.function.argument_names]
        is_free += [False] * (len(self.terms) + len(shifted))
        masked = MaskedFunction(self.function, shifted)
        # Only a user's term is evaluated at these starts, and it has a start for each value.
        columns = [self.user_starts.get(name, np.ones(1)) for name in self.names]
        starts = np.clip(np.stack(np.broadcast_arrays(*columns), axis=-1), *self.bounds)
        fixed = np.r_[self.fixed_values, np.ones(len(self.terms)), np.zeros(len(shifted))]
        probe = Probe(self.x[:, None], starts, fixed, self.bounds)
        return bind_function(masked, tuple(is_free), probe)

    @cached_property
    def fixed_values(self) -> np.ndarray:
        """The values of the fixed parameters, in the order of the arguments."""
        names = self.function.argument_names
        return np.array([self.fixed[name] for name in names if name in self.fixed], float)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower and the upper bounds of the free parameters."""
        return np.array([self.limits.get(name, UNBOUNDED) for name in self.names], float).T

    @cached_property
    def is_nonlinear(self) -> np.ndarray:
        """Flags the free parameters that a linear solve holds."""
        columns = [term.columns.get(name) for term in self.terms for name in term.nonlinear_names]
        return np.array([column in columns for column in range(len(self.names))])

    @cached_property
    def term_indices(self) -> np.ndarray:
        """The index of each free parameter's term."""
        return np.array([term.position for term in self.terms for _ in term.columns])

    @cached_property
    def constant_column(self) -> int | None:
        """The index of a free parameter that is added to the whole curve, if there is one."""
        summands = [term for term in self.terms if term.shape is not None and not term.is_factor]
        columns = [term.columns.get(name) for term in summands for name in ("offset", "c0")]
        return next((column for column in columns if column is not None), None)

    @cached_property
    def unsigned_height_columns(self) -> list[int]:
        """The indices of the heights whose sign neither a bound nor a start determines."""
        return [
            column
            for column in self.list_peak_columns("height")
            if self.bounds[0, column] < 0 < self.bounds[1, column]
            and self.names[column] not in self.user_starts
        ]

    def list_peak_columns(self, name: str) -> list[int]:
        """Return the index of the parameter `name` of each peak in which that is free."""
        return [term.columns[name] for term in self.terms if term.is_peak and name in term.columns]

    @cached_property
    def _tie_inputs(self) -> set[str]:
        return check_ties(self.function.argument_names, self.function.ties)

    def _describe_term(self, index: int) -> SearchTerm:
        term = self.function.terms[index]
        shape = find_shape(term.f)
        full_names = {name.removeprefix(term.prefix): name for name in term.names}
        columns = {
            name: self.names.index(full) for name, full in full_names.items() if full in self.names
        }
        user_start_names = {name for name, full in full_names.items() if full in self.user_starts}
        fixed = {name: self.fixed[full] for name, full in full_names.items() if full in self.fixed}
        is_shifted = shape is not None and shape.restore_origin is not None
        for name, full in full_names.items():
            is_constrained = name in user_start_names or name in fixed or full in self._tie_inputs
            is_constrained |= bool(np.isfinite(self.limits.get(full, UNBOUNDED)).any())
            is_shifted &= name in _ORIGIN_INVARIANT_NAMES or not is_constrained
            is_shifted &= full not in self.function.ties
        is_factor = index not in self.function.summand_indices
        return SearchTerm(
            index, term, shape, columns, frozenset(user_start_names), fixed, is_factor, is_shifted
        )
