"""The calibration of predicted probabilities."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxreg import metrics
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.ranks import compute_weight_below
from jaxreg.numerics.stacks import divide
from jaxreg.plots.canvas import BLUE, INK, get_axes, label_axes
from jaxreg.reports.numbers import format_number

_MIN_BIN_COUNT = 3
_MAX_BIN_COUNT = 20


def compute_wilson_interval(proportions: ArrayLike, counts: ArrayLike) -> np.ndarray:
    """Return the lower and upper limits of 95% Wilson intervals, along a new first axis."""
    proportions = np.asarray(proportions)
    shrinkage = divide(compute_normal_quantile(0.975) ** 2, np.asarray(counts))
    variances = np.maximum(proportions * (1 - proportions), 0) + shrinkage / 4
    half_widths = np.sqrt(shrinkage * variances)
    return (proportions + shrinkage / 2 + np.array([-half_widths, half_widths])) / (1 + shrinkage)


def draw_reliability(
    fractions: np.ndarray,
    probabilities: np.ndarray,
    trials: np.ndarray,
    labels: tuple[str, str],
    ax: Axes | None,
) -> Axes:
    """Draw the observed `fractions` in bins of equal size, with Wilson's 95% intervals.

    `labels` are the name of y and the kind of the `probabilities`.
    """
    y_name, kind = labels
    total = trials.sum()
    bin_count = int(np.clip(round(total ** (1 / 3)), _MIN_BIN_COUNT, _MAX_BIN_COUNT))
    # Tied probabilities have one rank, and so one bin.
    ranks = compute_weight_below(probabilities, trials) / total
    bins = np.unique((ranks * bin_count).astype(int), return_inverse=True)[1]
    sizes = np.bincount(bins, trials)
    predicted = np.bincount(bins, trials * probabilities) / sizes
    observed = np.bincount(bins, trials * fractions) / sizes
    lower, upper = compute_wilson_interval(observed, sizes)
    ax = get_axes(ax)
    ends = [min(predicted.min(), lower.min()), max(predicted.max(), upper.max())]
    ax.plot(ends, ends, color=BLUE, label="perfect calibration")
    ax.vlines(predicted, lower, upper, color=INK, linewidth=1)
    brier, auc = (
        format_number(float(metric(fractions, probabilities, weights=trials)), 3)
        for metric in (metrics.brier_score, metrics.auc)
    )
    text = f"observed, with 95% intervals\nBrier score {brier}, AUC {auc}"
    ax.plot(predicted, observed, "o", color=INK, markersize=4, label=text)
    return label_axes(ax, f"{kind} probability", f"observed mean of {y_name}", "upper left")
