"""The fit-dependent context of a validation, and the lookup of a loaded one's saved values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any

import numpy as np

from jaxreg.data.folds import Assignment
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.folds import FoldFits, Influence
from jaxreg.estimates.record import NeedsFitError
from jaxreg.notes import Note, NoteCode
from jaxreg.reports import copy_table


@dataclass(frozen=True, eq=False)
class FoldContext:
    """An estimate and its splits, which are fitted on first use."""

    estimate: Estimate
    assignment: Assignment
    is_leave_one_out: bool
    batch_size: int | None = None
    progress: bool | None = None

    @cached_property
    def fits(self) -> FoldFits:
        """The fit of each split."""
        if self.is_leave_one_out:
            return self.estimate.fit_leave_one_out(self.assignment, self.progress)
        return self.estimate.fit_folds(self.assignment, self.batch_size, self.progress)

    @cached_property
    def influence(self) -> Influence:
        """The diagnostics of each unit, for leave-one-out."""
        return self.fits.compute_influence()

    @property
    def held_fixed(self) -> list[str]:
        """What the splits took from the full fit."""
        estimate = self.estimate
        items = estimate.model.list_held_fixed(estimate.data)
        return [*items, *estimate.list_held_fixed(), *self.fits.held_fixed]


@dataclass(frozen=True, eq=False)
class ValidationRecord:
    """The contents of a `Validation`. A loaded one has a `context` only if its fit was supplied."""

    name: str
    context: FoldContext | None
    saved: Mapping[str, Any] = field(default_factory=dict)
    """The public arrays and tables that a file holds, by their names."""
    contents: Mapping[str, Any] | None = None
    """The file's record, from which to save the result again."""
    device: str | None = None

    def get_context(self) -> FoldContext:
        """Return `context`, or raise `NeedsFitError` if there is none."""
        if self.context is None:
            raise NeedsFitError
        return self.context


def prefer_saved[Result, Value](method: Callable[[Result], Value]) -> Callable[[Result], Value]:
    """Make a result's `method` return the value of that name in `record.saved`, if there is one."""

    @wraps(method)
    def get_value(result: Any) -> Any:
        value = result.record.saved.get(method.__name__)
        if value is None:
            return method(result)
        return value if isinstance(value, np.ndarray) else copy_table(value)

    return get_value


def list_held_fixed_notes(items: Sequence[str]) -> list[Note]:
    """Return the note that names the `items` that splits took from the full fit, if any."""
    return [Note(NoteCode.HELD_FIXED, {"items": "; ".join(items)})] if items else []
