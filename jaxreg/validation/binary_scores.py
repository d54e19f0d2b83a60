"""The scores of predicted probabilities. Each trial of a row counts as one binary response."""

import numpy as np

from jaxreg import metrics
from jaxreg.families.base import Family
from jaxreg.numerics.ranks import compute_weight_below
from jaxreg.numerics.stacks import divide

_METRICS = {metric.__name__: metric for metric in (metrics.log_loss, metrics.brier_score)}
AUC = "auc"


def list_binary_scores(family: Family) -> tuple[str, ...]:
    """Return the names of these scores if `family` predicts probabilities, and otherwise none."""
    return (*_METRICS, AUC) if family.size_name == "trials" else ()


def compute_binary_scores(
    y: np.ndarray, predicted: np.ndarray, sizes: np.ndarray | None, weights: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return each set's scores. The arrays have the shape ``(sets, entries)``."""
    fractions, probabilities, weights = _convert_counts(y, predicted, sizes, weights)
    # A third axis, so that sets of one entry are never taken for a single column.
    return {
        name: metric(fractions[None], probabilities[None], weights=weights)[0]
        for name, metric in (_METRICS | {AUC: metrics.auc}).items()
    }


def compute_binary_terms(
    score: str,
    y: np.ndarray,
    predicted: np.ndarray,
    sizes: np.ndarray | None,
    weights: np.ndarray | None,
) -> np.ndarray:
    """Return terms whose weighted sum, over that of the trials, is `score`.

    For the AUC they are pseudo-values, whose scatter gives the error of DeLong et al. (1988).
    """
    fractions, probabilities, weights = _convert_counts(y, predicted, sizes, weights)
    trials = 1 if sizes is None else sizes
    if score != AUC:
        return (
            trials * _METRICS[score](fractions[None, ..., None], probabilities[None, ..., None])[0]
        )
    positives = weights * fractions
    negatives = weights - positives
    positive_total = positives.sum(axis=-1, keepdims=True)
    negative_total = negatives.sum(axis=-1, keepdims=True)
    below = divide(compute_weight_below(probabilities, negatives), negative_total)
    above = 1 - divide(compute_weight_below(probabilities, positives), positive_total)
    auc = divide((np.nan_to_num(below) * positives).sum(axis=-1, keepdims=True), positive_total)
    influence = divide(fractions * (below - auc), positive_total)
    influence += divide((1 - fractions) * (above - auc), negative_total)
    terms = trials * (auc + (positive_total + negative_total) * influence)
    return np.where(np.isnan(predicted), np.nan, terms)


def _convert_counts(
    y: np.ndarray, predicted: np.ndarray, sizes: np.ndarray | None, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    trials = np.ones(y.shape) if sizes is None else sizes
    weights = trials if weights is None else np.where(weights > 0, trials * weights, 0)
    # A log link or a curve can predict more than 1 for a row that it was not fitted to.
    return np.where(weights > 0, y / trials, 0), np.clip(predicted / trials, 0, 1), weights
