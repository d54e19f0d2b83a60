"""The scores of held-out predictions."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxreg import metrics
from jaxreg.data.folds import Assignment
from jaxreg.estimates.estimate import Estimate
from jaxreg.families.base import Family, ResponseParams
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import batch_groups_by_size, compute_weighted_mean
from jaxreg.validation.binary_scores import compute_binary_scores, list_binary_scores

_POINT_METRICS = (metrics.r2, metrics.mae, metrics.rmse, metrics.max_error, metrics.bias)

type ScoreTable = dict[str, np.ndarray]


class ScoredEntries(NamedTuple):
    """Observations and their predictions. Every array has the shape ``(sets, entries)``."""

    y: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray | None
    sizes: np.ndarray | None
    nuisance: tuple[np.ndarray, ...]
    """The full fit's, at which a deviance is evaluated."""
    predicted_sd: np.ndarray | None

    @classmethod
    def from_layers(
        cls, estimate: Estimate, predicted: np.ndarray, predicted_sd: np.ndarray | None
    ) -> Self:
        """Gather each data set's entries of `predicted`, of shape ``(datasets, layers, n)``."""
        data = estimate.data
        by_row = data.y, data.weights, data.sizes, estimate.get_family_nuisance()
        y, weights, sizes, nuisance = jax.tree.map(lambda values: values[:, None], by_row)
        if (is_missing := np.isnan(predicted)).any():
            weights = np.where(is_missing, 0.0, 1.0 if weights is None else weights)

        def flatten_layers(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values, predicted.shape).reshape(len(predicted), -1)

        return jax.tree.map(
            flatten_layers, cls(y, predicted, weights, sizes, nuisance, predicted_sd)
        )

    def compute_family_losses(self, family: Family) -> np.ndarray:
        """Return each entry's term of the score `family.score_name`."""
        sizes = 1.0 if self.sizes is None else self.sizes
        params = ResponseParams(self.predicted / sizes, sizes, nuisance=self.nuisance)
        return family.compute_score_losses(self.y, params)

    def compute_scores(self, family: Family) -> ScoreTable:
        """Return each set's scores, with those of the predictive distribution if it has an sd."""
        # A third axis, so that sets of one entry are never taken for a single column.
        arguments = self.y[None], self.predicted[None]
        scores = {
            metric.__name__: metric(*arguments, weights=self.weights)[0]
            for metric in _POINT_METRICS
        }
        if family.score_name not in scores:
            losses = compute_weighted_mean(self.compute_family_losses(family), self.weights)[:, 0]
            scores[family.score_name] = np.where(np.isnan(scores["mae"]), np.nan, losses)
        if list_binary_scores(family):
            scores |= compute_binary_scores(self.y, self.predicted, self.sizes, self.weights)
        if self.predicted_sd is None:
            return scores
        sd = np.where(self.predicted_sd > 0, self.predicted_sd, np.nan)
        # The sds already allow for the weights, so for the last two every row counts equally.
        is_present = None if self.weights is None else self.weights > 0
        scores["crps"] = metrics.crps(*arguments, sd[None], weights=self.weights)[0]
        scores["log_score"] = metrics.log_score(*arguments, sd[None], weights=is_present)[0]
        is_covered = np.abs(self.y - self.predicted) <= compute_normal_quantile(0.975) * sd
        coverage = compute_weighted_mean(is_covered.astype(float), is_present)[:, 0]
        scores["coverage_95"] = np.where(np.isfinite(scores["log_score"]), coverage, np.nan)
        return scores


def compute_fold_scores(
    entries: ScoredEntries, family: Family, assignment: Assignment
) -> ScoreTable:
    """Return the scores of each split alone, of shape ``(datasets, splits)``."""
    dataset_count = len(entries.y)
    split_count = assignment.folds.n_splits
    # Each data set has an extra first fold, for the rows that are not held out.
    labels = assignment.row_splits + 1 + (split_count + 1) * np.arange(dataset_count)[:, None, None]
    columns: ScoreTable = defaultdict(lambda: np.full(dataset_count * (split_count + 1), np.nan))
    for folds, indices in batch_groups_by_size(labels.ravel()):
        if indices.size:
            subset = jax.tree.map(partial(np.take, indices=indices), entries)
            for name, values in subset.compute_scores(family).items():
                columns[name][folds] = values
    return {name: values.reshape(dataset_count, -1)[:, 1:] for name, values in columns.items()}
