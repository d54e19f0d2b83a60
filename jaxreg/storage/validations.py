"""Saving and loading a `Validation` or a `Selection`."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from jaxreg.data.folds import Assignment, Folds, TrainingTable
from jaxreg.estimates.estimate import Estimate
from jaxreg.fitting.result import Fit
from jaxreg.gp.validation import GPValidation
from jaxreg.numerics.stacks import make_slices, to_public_array
from jaxreg.storage.models import build_model, describe_model
from jaxreg.storage.tables import pack_table, unpack_table
from jaxreg.storage.values import Record, convert_label
from jaxreg.validation.candidate_losses import CandidateLosses, SharedSplits
from jaxreg.validation.context import FoldContext, ValidationRecord
from jaxreg.validation.leave_one_out import get_validation_type
from jaxreg.validation.result import Validation
from jaxreg.validation.selection import Selection, SelectionRecord

_ARRAYS = (
    "predictions",
    "split",
    "outside",
    "params",
    "status",
    "leverage",
    "cooks_distance",
    "stderr",
    "bias",
    "observed_sd",
    "z_scores",
    "pit",
)
_TABLES = ("scores", "fold_scores", "summary", "influence")


def pack_validation(result: Validation) -> Record:
    """Describe a validation by its public arrays and tables."""
    if result.record.contents is not None:
        return dict(result.record.contents)
    context = result.record.get_context()
    record: Record = {"name": result.record.name, "seed": result.seed}
    record["folds"] = None if context.is_leave_one_out else _pack_folds(context.assignment)
    # Hyperparameters that are held fixed have no jackknife.
    undefined = ("stderr", "bias") if isinstance(result, GPValidation) else ()
    for name in (*_ARRAYS, *_TABLES):
        if name not in undefined and hasattr(type(result), name):
            member = getattr(result, name)
            record[name] = pack_table(member()) if name in _TABLES else member
    return record


def unpack_validation(record: Record, fit: Fit) -> Validation:
    """Return the validation. The fit adds only the plots that show the data."""
    is_leave_one_out = record["folds"] is None
    saved = {name: to_public_array(record[name], True) for name in _ARRAYS if name in record}
    saved |= {name: unpack_table(record[name]) for name in _TABLES if name in record}
    context = None
    if isinstance(estimate := fit.record, Estimate):
        assignment = _unpack_folds(record["folds"], estimate) or Assignment.make_leave_one_out(
            estimate.data
        )
        context = FoldContext(estimate, assignment, is_leave_one_out)
    result_type = get_validation_type(fit, is_leave_one_out)
    return result_type(
        fit, record["seed"], ValidationRecord(record["name"], context, saved, record)
    )


def _pack_folds(assignment: Assignment) -> Record:
    folds = assignment.folds
    training = None
    if folds.training is not None:
        count_chunks = (
            folds.get_training_counts(np.r_[split_slice])
            for split_slice in make_slices(folds.n_splits, folds.n_positions)
        )
        training = np.concatenate(
            [counts.astype(np.min_scalar_type(int(counts.max()))) for counts in count_chunks]
        )
    return {
        "shape": [folds.n_splits, folds.n_positions],
        "split": folds.split_indices,
        "place": folds.held_out_positions,
        "training": training,
        "places": assignment.unit_positions,
    }


def _unpack_folds(record: Record | None, estimate: Estimate) -> Assignment | None:
    if record is None:
        return None
    training = None if record["training"] is None else TrainingTable(record["training"])
    split_count, position_count = record["shape"]
    folds = Folds(split_count, position_count, record["split"], record["place"], training)
    return Assignment(folds, estimate.data, record["places"])


def pack_selection(result: Selection) -> Record:
    """Describe a selection, with each model's loss on each held-out row or group."""
    record = result.record
    if record.contents is not None:
        return dict(record.contents)
    assignment = None if record.context is None else record.context.assignment
    return {
        "name": record.name,
        "seed": result.seed,
        "score": result.score,
        "grid": list(record.grid_names),
        "labels": [convert_label(label) for label in result.models],
        "models": [describe_model(model) for model in result.models.values()],
        "losses": record.losses.losses,
        "weights": record.losses.weights,
        "sizes": record.losses.param_counts,
        "folds": None if assignment is None else _pack_folds(assignment),
        "summary": pack_table(result.summary()),
    }


def unpack_selection(contents: Record, fit: Fit) -> Selection:
    """Return the selection, whose `validation` works if the fit was supplied."""
    models = [build_model(description) for description in contents["models"]]
    grid_names = tuple(contents["grid"])
    context = None
    if isinstance(fit.record, Estimate):
        context = SharedSplits(_unpack_folds(contents["folds"], fit.record), contents["name"])
        for index, description in enumerate(contents["models"]):
            # A point of a grid is the fit's own model, with some settings that a file may hold.
            if grid_names and isinstance(models[index], str):
                with suppress(KeyError):
                    settings = {name: description["settings"][name] for name in grid_names}
                    if "family" in settings:
                        settings["family"] = build_model(settings["family"])
                    models[index] = replace(fit.model, **settings)
    record = SelectionRecord(
        fit=fit,
        name=contents["name"],
        grid_names=grid_names,
        score=contents["score"],
        losses=CandidateLosses(contents["losses"], contents["weights"], contents["sizes"], []),
        context=context,
        saved={"summary": unpack_table(contents["summary"])},
        contents=contents,
    )
    return Selection(
        dict(zip(contents["labels"], models, strict=True)),
        contents["score"],
        contents["seed"],
        record,
    )
