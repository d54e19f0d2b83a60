"""The held-out losses of several models on the same splits."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg import metrics
from jaxreg.data.folds import Assignment
from jaxreg.data.settings import check_size
from jaxreg.estimates.estimate import Estimate, Model
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import apply_weights, make_slices, sum_by_group
from jaxreg.validation.binary_scores import compute_binary_terms, list_binary_scores
from jaxreg.validation.candidates import refit_with
from jaxreg.validation.cross import validate_splits
from jaxreg.validation.leave_one_out import loo
from jaxreg.validation.result import Validation
from jaxreg.validation.ridge_path import RidgePath
from jaxreg.validation.scores import ScoredEntries


@dataclass(frozen=True, eq=False)
class SharedSplits:
    """The splits on which every candidate is validated; with no `assignment`, leave-one-out."""

    assignment: Assignment | None
    name: str
    progress: bool | None = None

    def validate_fit(self, fit: Fit) -> Validation:
        """Validate `fit`, which has the rows that the splits were assigned to."""
        if self.assignment is None:
            return loo(fit, progress=self.progress)
        data = get_estimate(fit).data
        assignment = (
            self.assignment if data is self.assignment.data else replace(self.assignment, data=data)
        )
        return validate_splits(fit, None, self.name, assignment, None, self.progress)


class CandidateLosses(NamedTuple):
    """Each model's weighted loss on each unit, summed over the times that it is held out."""

    losses: Float[np.ndarray, "datasets models units"]
    weights: Float[np.ndarray, "datasets units"]
    param_counts: Float[np.ndarray, "datasets models"]
    """The effective number of parameters."""
    held_fixed: list[str]


def compute_candidate_losses(
    fit: Fit, models: dict[Hashable, Model], splits: SharedSplits, score: str, is_ridge_grid: bool
) -> CandidateLosses:
    """Fit each of `models` to the data of `fit`, and compute its losses under `score`."""
    reference = get_estimate(fit)
    data = reference.data
    held_out_counts = np.ones((1, data.y.shape[1]))
    if splits.assignment is not None:
        held_out_counts = (splits.assignment.row_splits >= 0).sum(axis=1)
    if score in list_binary_scores(reference.family):
        held_out_counts = held_out_counts * data.row_sizes
    weights = sum_by_group(apply_weights(held_out_counts, data.weights), data.groups)
    shape = (len(data.y), len(models), weights.shape[1])
    check_size(math.prod(shape), "The models' errors", "Compare fewer at a time.")
    result = CandidateLosses(np.empty(shape), weights, np.empty(shape[:2]), [])
    is_unpredicted = np.zeros(shape[::2], bool)
    finished = set()
    if is_ridge_grid and splits.assignment is None and data.groups is None:
        finished = set(_fill_ridge_path(fit, list(models.values()), score, result))
    for index, (label, model) in enumerate(models.items()):
        if index in finished:
            continue
        try:
            candidate = refit_with(fit, model)
        except ValueError as error:
            raise ValueError(f"The model {label!r} cannot be fitted. {error}") from error
        get_estimate(candidate).check_predicts_held_out()
        context = splits.validate_fit(candidate).record.get_context()
        if (has_unknown_level := context.fits.has_unknown_level).any():
            is_unpredicted |= sum_by_group(np.any(has_unknown_level, axis=1), data.groups) > 0
        losses = _compute_losses(reference, context.fits, score, label)
        losses = np.where(context.assignment.row_splits >= 0, losses, 0).sum(axis=1)
        result.losses[:, index] = sum_by_group(apply_weights(losses, data.weights), data.groups)
        result.param_counts[:, index] = context.estimate.effective_param_count
        result.held_fixed.extend(context.held_fixed)
    # Models are compared on the same units, so one without its fixed effect is left out of all.
    result.losses.swapaxes(1, 2)[is_unpredicted] = np.nan
    return result._replace(held_fixed=list(dict.fromkeys(result.held_fixed)))


def _compute_losses(reference: Estimate, fits: FoldFits, score: str, label: object) -> np.ndarray:
    """Return each held-out loss. A family-specific `score` uses `reference.family`."""
    y = reference.data.y[:, None]
    if score in ("rmse", "mae"):
        return np.abs(fits.predicted - y) ** (2 if score == "rmse" else 1)
    if score != "crps":
        entries = ScoredEntries.from_layers(reference, fits.predicted, None)
        if score in list_binary_scores(reference.family):
            arrays = entries.y, entries.predicted, entries.sizes, entries.weights
            return compute_binary_terms(score, *arrays).reshape(fits.predicted.shape)
        return entries.compute_family_losses(reference.family).reshape(fits.predicted.shape)
    if fits.predicted_sd is None:
        raise ValueError(f'Only a `GP` has a CRPS, and {label!r} is none. Use "rmse".')
    return metrics.crps(y[..., None], fits.predicted[..., None], fits.predicted_sd[..., None])


def _fill_ridge_path(
    fit: Fit, models: list[Any], score: str, result: CandidateLosses
) -> Iterator[int]:
    """Fill in the leave-one-out losses of a ridge grid in closed form, and yield those indices."""
    estimate = get_estimate(fit)
    data = estimate.data
    ridges = np.array([model.ridge for model in models])
    has_path = fit.model.is_closed_form and estimate.has_row_residuals
    if not has_path or fit.model.has_data_dependent_basis or not ridges.any():
        return
    base_ridge = np.sqrt(ridges.max() * ridges[ridges > 0].min())
    base = get_estimate(refit_with(fit, replace(models[0], ridge=base_ridge)))
    assert isinstance(base, LinearizedEstimate)
    if base.failed.any():
        return
    result.held_fixed.extend(base.model.list_held_fixed(data))
    with limit_blas_threads(data.y.size * len(base.names) * max(len(ridges), len(base.names))):
        path = RidgePath(base.linearization, base_ridge)
        for block in make_slices(len(ridges), data.y.size, 2**20):
            errors, result.param_counts[:, block], is_accurate = path.compute_errors(ridges[block])
            (np.square if score == "rmse" else np.abs)(errors, out=result.losses[:, block])
            if score != "rmse" and data.weights is not None:
                result.losses[:, block] *= np.sqrt(data.weights)[:, None]
            yield from (block.start + np.flatnonzero(is_accurate)).tolist()
