"""Saving and loading a `Derived`, with the errors of its fit's default kind of covariance."""

import math

import numpy as np

from jaxreg.data.settings import check_level
from jaxreg.estimates.delta_method import WALD, AnalyticQuantities
from jaxreg.estimates.record import NeedsFitError
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note, format_notes
from jaxreg.storage.bootstraps import SAVED_LEVELS
from jaxreg.storage.values import Record

_MAX_COVARIANCE_NAMES = 1000


class _StoredQuantities(AnalyticQuantities):
    def __init__(self, contents: Record) -> None:
        self.contents = contents
        self.names = tuple(contents["names"])
        self.values = contents["values"]
        self.method = contents["method"]

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        return self._get_array("stderr", kind)

    def compute_df(self, kind: str | None) -> np.ndarray:
        return self._get_array("df", kind)

    def compute_covariance(self, kind: str | None) -> np.ndarray:
        return self._get_array("covariance", kind)

    def compute_limits(self, tail: float, kind: str | None) -> np.ndarray:
        if self.method == WALD:
            return super().compute_limits(tail, kind)
        for level, limits in zip(
            self.contents["levels"], self._get_array("limits", kind), strict=True
        ):
            if math.isclose(check_level(level), tail):
                return limits
        raise NeedsFitError(
            f"These intervals were saved at the levels {self.contents['levels']}. For another, "
            'call `invert` again, or pass `method="wald"` to `interval`.'
        )

    def _get_array(self, key: str, kind: str | None) -> np.ndarray:
        if kind is not None or self.contents[key] is None:
            raise NeedsFitError(
                "A file holds errors only of the default kind, and the covariance of at most "
                f"{_MAX_COVARIANCE_NAMES:,} quantities. Compute them again from the fit."
            )
        return self.contents[key]


def pack_derived(result: Derived[Fit]) -> Record:
    """Describe `result`. Its arrays have a first axis of data sets, even if there is only one."""
    quantities = result.quantities
    if isinstance(quantities, _StoredQuantities):
        return dict(quantities.contents)
    has_covariance = len(result.names) <= _MAX_COVARIANCE_NAMES
    levels = [] if quantities.method == WALD else list(SAVED_LEVELS)
    return {
        "names": list(result.names),
        "title": result.title,
        "notes": format_notes(result.notes),
        "values": quantities.values,
        "stderr": quantities.compute_stderr(None),
        "df": np.array(quantities.compute_df(None)),
        "covariance": quantities.compute_covariance(None) if has_covariance else None,
        "method": quantities.method,
        "levels": levels,
        "limits": np.array(
            [quantities.compute_limits(check_level(level), None) for level in levels]
        ),
    }


def unpack_derived(contents: Record, fit: Fit) -> Derived[Fit]:
    """Invert `pack_derived`."""
    notes = tuple(map(Note.from_text, contents["notes"]))
    return Derived(fit, _StoredQuantities(contents), contents["title"], notes)
