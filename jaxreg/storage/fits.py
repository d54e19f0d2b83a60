"""Saving and loading the fit of a result: its estimates and standard errors, but not its x."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxreg.estimates.layout import NOISE_SD, SCALE_BOUNDS
from jaxreg.estimates.record import EstimateRecord, FixedEffect, Misfit, NeedsFitError
from jaxreg.estimates.uncertainty import (
    AUTOMATIC,
    COVARIANCE_KINDS,
    RESTRICTED,
    LogWaldUncertainty,
    StudentUncertainty,
    Uncertainty,
    get_plain_kind,
)
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.gp.fit import GPFit
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stack_axes import StackAxes, Stacking
from jaxreg.storage.identity import compute_checksums, describe_difference
from jaxreg.storage.models import build_model, describe_model
from jaxreg.storage.tables import pack_index, pack_table, unpack_index, unpack_table
from jaxreg.storage.values import Record, convert_label

# Release 0.1.0 saved only the text of notes. These prefixes describe its files, and never change.
_VERSION_1_NOTE_PREFIXES = {
    "The counts scatter": NoteCode.OVERDISPERSED_INTERVALS,
    "The intervals rest on": NoteCode.ERROR_BARS,
    "A second optimum": NoteCode.SECONDARY_OPTIMUM,
}


class StoredResponses(NamedTuple):
    """The `Responses` in a file, whose keys have these names."""

    y: np.ndarray
    y_name: str
    stacked: bool
    kept: np.ndarray
    groups: np.ndarray | None
    group_labels: np.ndarray | None
    n_units: np.ndarray
    axes: StackAxes | None = None

    @property
    def stacking(self) -> Stacking:
        """As for `Observations`."""
        return self.axes or self.stacked


@dataclass(eq=False)
class _StoredUncertainty(StudentUncertainty):
    errors_by_kind: Record
    stored_kinds: list[str] | None

    @property
    def automatic_kinds(self) -> np.ndarray:
        if self.stored_kinds is None:
            raise NeedsFitError
        return np.array(self.stored_kinds)

    def compute_param_df(self, kind: str | None) -> np.ndarray:
        df = self._get_errors(kind)["df"]
        return df.reshape(len(df), -1)

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        return self._get_errors(kind)["stderr"]

    def _get_errors(self, kind: str | None) -> Record:
        if (errors := self.errors_by_kind.get(self.resolve_kind(kind))) is None:
            raise NeedsFitError
        return errors


class _StoredLogWaldUncertainty(LogWaldUncertainty):
    def __init__(self, contents: Record) -> None:
        super().__init__(contents["values"], contents["bounds"], contents.get("mean_count", 0))
        self._stderr = contents["stderr"]
        self._errors_by_kind = contents.get("errors", {})
        self.default_kind = contents.get("covariance", "classical")

    def compute_state_stderr(self) -> np.ndarray:
        return self._stderr

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        errors = self._errors_by_kind.get(self.resolve_kind(kind))
        return super().compute_stderr(kind) if errors is None else errors["stderr"]

    def compute_param_df(self, kind: str | None) -> np.ndarray:
        errors = self._errors_by_kind.get(self.resolve_kind(kind))
        return super().compute_param_df(kind) if errors is None else errors["df"]


class StoredEstimate(EstimateRecord):
    """The estimate of a result that was loaded without its fit. `contents` is the file's record."""

    def __init__(self, contents: Record) -> None:
        self.contents = contents
        self.names = tuple(contents["names"])
        self.params = contents["params"]
        self.status = contents["status"]
        responses = StoredResponses(*(contents[name] for name in StoredResponses._fields[:-1]))
        self.responses = responses._replace(axes=unpack_axes(contents.get("axes")))
        self.is_noise_known = contents["noise_stated"]
        self.saved_summary = unpack_table(contents["summary"])

    @cached_property
    def uncertainty(self) -> Uncertainty:
        contents = self.contents
        if "process" in contents:
            return _StoredLogWaldUncertainty(contents["process"])
        return _StoredUncertainty(
            params=self.params,
            bounds=contents["bounds"],
            residual_df=self.df,
            has_groups=self.responses.groups is not None,
            is_noise_known=self.is_noise_known,
            has_standard_errors=contents["measurable"],
            default_kind=contents.get("covariance", get_plain_kind(self.responses.groups)),
            errors_by_kind=contents["errors"],
            stored_kinds=contents.get("automatic_kinds"),
        )

    @property
    def nuisance(self) -> dict[str, np.ndarray]:
        noise_sd = self.reported_noise_sd
        values = {} if noise_sd is None or self.is_noise_known else {NOISE_SD: noise_sd}
        return values | self.contents.get("extra_nuisance", {})

    @property
    def nuisance_bounds(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.nuisance, SCALE_BOUNDS) | self.contents.get("nuisance_bounds", {})

    @property
    def reported_noise_sd(self) -> np.ndarray | None:
        return self.contents["noise_sd"]

    @property
    def df(self) -> np.ndarray:
        return self.contents["df_residual"]

    @property
    def reduced_chi2(self) -> np.ndarray:
        return self.contents["reduced_chi2"]

    @property
    def max_leverage(self) -> np.ndarray:
        if "largest_leverage" not in self.contents:
            raise NeedsFitError
        return self.contents["largest_leverage"]

    @property
    def is_penalized(self) -> bool:
        return self.contents.get("is_penalized", False)

    @property
    def fixed_effects(self) -> dict[str, FixedEffect]:
        return {
            effect["name"]: FixedEffect(unpack_index(effect["labels"]), effect["values"])
            for effect in self.contents.get("fixed_effects", [])
        }

    def find_misfits(self) -> list[Misfit]:
        return [Misfit(**fields) for fields in self.contents.get("misfits", [])]

    def get_notes(self, rests_on_known_noise: bool) -> list[Note]:
        """Return the notes of the default summary."""
        codes = self.contents.get("note_codes")
        notes = []
        for index, text in enumerate(self.contents["summary"]["attrs"]["notes"]):
            if codes is None:
                matches = (
                    code
                    for prefix, code in _VERSION_1_NOTE_PREFIXES.items()
                    if text.startswith(prefix)
                )
                code = next(matches, NoteCode.STORED)
            else:
                code = NoteCode.__members__.get(codes[index], NoteCode.STORED)
            notes.append(Note(code, saved_text=text))
        return notes


def pack_fit(fit: Fit) -> Record:
    """Describe a fit. Its arrays have a first axis of data sets, even if there is only one."""
    if isinstance(fit.record, StoredEstimate):
        return fit.record.contents
    estimate = get_estimate(fit)
    data = estimate.data
    uncertainty = estimate.uncertainty
    public_names = ("params", "stderr", "noise_sd", "status", "df_residual", "reduced_chi2")
    notes = estimate.get_notes(uncertainty.is_classical(None))
    record = {name: estimate.to_stack(getattr(fit, name)) for name in public_names} | {
        "model": describe_model(fit.model),
        "names": list(fit.names),
        "stacked": data.stacked,
        "bounds": uncertainty.bounds,
        "noise_stated": estimate.is_noise_known,
        "is_penalized": estimate.is_penalized,
        "extra_nuisance": {
            name: values for name, values in estimate.nuisance.items() if name != NOISE_SD
        },
        "nuisance_bounds": {name: estimate.nuisance_bounds[name] for name in estimate.noise_names},
        "y": data.y,
        "y_name": data.y_name,
        "kept": data.kept,
        "groups": data.groups,
        "group_labels": None
        if data.group_labels is None
        else list(map(convert_label, data.group_labels)),
        "n_units": data.n_units,
        "checks": compute_checksums(estimate),
        "summary": pack_table(fit.summary()),
        "note_codes": [note.code.name for note in notes],
    }
    if isinstance(data.stacking, StackAxes):
        record["axes"] = pack_axes(data.stacking)
    if isinstance(uncertainty, LogWaldUncertainty):
        stderr = uncertainty.compute_state_stderr()
        return record | {
            # `describe_difference` compares these, as release 0.1.0 saved them.
            "stderr": uncertainty.compute_stderr("classical"),
            "process": {
                "values": uncertainty.states,
                "stderr": stderr,
                "bounds": uncertainty.state_bounds,
                "mean_count": uncertainty.mean_count,
                "covariance": uncertainty.resolve_kind(None),
                "errors": {
                    RESTRICTED: {
                        "stderr": uncertainty.compute_stderr(RESTRICTED),
                        "df": uncertainty.compute_param_df(RESTRICTED),
                    }
                },
            },
        }
    if effects := estimate.fixed_effects:
        record["fixed_effects"] = [
            {"name": name, "labels": pack_index(effect.labels), "values": effect.values}
            for name, effect in effects.items()
        ]
    errors = {}
    for kind in COVARIANCE_KINDS:
        # Not every fit has every kind.
        with suppress(ValueError):
            errors[kind] = {
                "stderr": uncertainty.compute_stderr(kind),
                "df": uncertainty.compute_param_df(kind),
            }
    return record | {
        "errors": errors,
        "misfits": [misfit._asdict() for misfit in estimate.find_misfits()],
        "covariance": data.covariance,
        "automatic_kinds": uncertainty.list_kinds(AUTOMATIC).tolist(),
        "largest_leverage": estimate.max_leverage,
        "measurable": np.atleast_1d(uncertainty.has_standard_errors),
    }


def pack_axes(axes: StackAxes) -> list[Record]:
    """Describe the leading axes of a stack."""
    pairs = zip(axes.names, axes.labels, strict=True)
    return [pack_table(pd.Series(labels, name=name)) for name, labels in pairs]


def unpack_axes(records: list[Record] | None) -> StackAxes | None:
    """Invert `pack_axes`."""
    if records is None:
        return None
    columns = list(map(unpack_table, records))
    return StackAxes(tuple(column.name for column in columns), tuple(map(pd.Index, columns)))


def unpack_fit(record: Record, fit: Fit | None) -> Fit:
    """Return `fit` if it matches `record` or, if `fit` is None, a fit built from `record`."""
    if fit is not None:
        if (mismatch := describe_difference(record, get_estimate(fit))) is not None:
            raise ValueError(f"`fit` is not the fit that this result came from: {mismatch}.")
        return fit
    fit_type = GPFit if "process" in record else Fit
    return fit_type(build_model(record["model"]), tuple(record["names"]), StoredEstimate(record))
