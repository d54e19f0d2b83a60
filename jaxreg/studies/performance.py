"""Measures of a method's performance, with their Monte Carlo errors.

The formulas are those of Morris, White and Crowther (2019), "Using simulation studies to evaluate
statistical methods", Statistics in Medicine 38, table 6.
"""

import math

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.draws.quantiles import compute_quantile_limits
from jaxreg.numerics.stacks import divide

Measure = tuple[float, float]
_UNDEFINED = math.nan, math.nan
# 1 less a level such as 0.9 rounds to just below the p-value that it stands for.
_LEVEL_TOLERANCE = 1e-9


def compute_measures(
    values: Float[np.ndarray, "replications 4"],
    is_failed: Bool[np.ndarray, " replications"],
    truth: Float[np.ndarray, " replications"],
    null: float,
    count_failures: bool,
) -> dict[str, Measure]:
    """Return each measure with its Monte Carlo standard error.

    With `count_failures`, failed replications are in the denominator of every rate.
    """
    estimate, stderr, lower, upper = values[~is_failed].T
    truth = truth[~is_failed]
    errors = estimate - truth
    total = len(is_failed) if count_failures else len(estimate)
    has_limits = ~np.isnan(lower)
    if len(estimate) and not has_limits.any():
        total = 0
    is_finite = np.isfinite(lower) & np.isfinite(upper)
    widths = np.where(is_finite, upper - np.where(is_finite, lower, 0), np.inf)[has_limits]
    median, p90 = _compute_width_quantiles(widths)
    return {
        "bias": _compute_mean(errors),
        "empirical_se": _compute_sd(errors),
        "model_se": _compute_root_mean_square(stderr[np.isfinite(stderr)]),
        "rmse": _compute_root_mean_square(errors),
        "coverage": _compute_proportion(is_covered(lower, upper, truth), total),
        "miss_below": _compute_proportion(is_finite & (upper < truth), total),
        "miss_above": _compute_proportion(is_finite & (lower > truth), total),
        "infinite_rate": _compute_proportion(has_limits & ~is_finite, total),
        "width": _compute_mean(widths[np.isfinite(widths)]),
        "median_width": median,
        "p90_width": p90,
        "rejection_rate": _compute_proportion((lower > null) | (upper < null), total),
        "failure_rate": _compute_proportion(is_failed, len(is_failed)),
    }


def flatten_measures(measures: dict[str, Measure]) -> dict[str, float]:
    """Return the columns of a table, in which each measure is followed by its error."""
    row = {}
    for label, (value, error) in measures.items():
        row |= {label: value, f"{label}_mc_error": error}
    return row


def compute_rejection_rate(p_values: np.ndarray, alpha: float, count_failures: bool) -> Measure:
    """Return the share of `p_values` that are at most `alpha`. A failed test has NaN."""
    total = len(p_values) if count_failures else int(np.count_nonzero(~np.isnan(p_values)))
    return _compute_proportion(p_values <= alpha * (1 + _LEVEL_TOLERANCE), total)


def compute_adjusted_power(
    p_values: np.ndarray, null_p_values: np.ndarray, alpha: float
) -> Measure:
    """Return the power at the threshold that rejects at most `alpha` of `null_p_values`.

    Its error includes that of the threshold. A failed test rejects nothing.
    """
    count = len(null_p_values)
    ordered = np.append(np.sort(np.nan_to_num(null_p_values, nan=np.inf)), np.inf)
    ranks = count * alpha + np.array([-1, 0, 1]) * math.sqrt(count * alpha * (1 - alpha))
    thresholds = ordered[np.clip(ranks + _LEVEL_TOLERANCE, 0, count).astype(int)]
    lower, power, upper = (_compute_proportion(p_values < t, len(p_values)) for t in thresholds)
    return power[0], math.hypot(power[1], (upper[0] - lower[0]) / 2)


def compute_uniformity_p_value(ranks: np.ndarray) -> float:
    """Test whether `ranks` are uniform, by Neyman's smooth test with two Legendre polynomials.

    The first shows a bias, and the second a posterior that is too narrow or too wide.
    """
    centered = 2 * ranks[~np.isnan(ranks)] - 1
    if not len(centered):
        return math.nan
    statistic = 3 * centered.sum() ** 2 + 5 * (1.5 * centered**2 - 0.5).sum() ** 2
    return math.exp(-statistic / len(centered) / 2)


def is_covered(lower: np.ndarray, upper: np.ndarray, truth: np.ndarray | float) -> np.ndarray:
    """Return which intervals are finite and contain `truth`."""
    return np.isfinite(lower) & np.isfinite(upper) & (lower <= truth) & (truth <= upper)


def _compute_proportion(mask: np.ndarray, total: int) -> Measure:
    """Return the proportion of `total` that `mask` selects, and its binomial standard error."""
    if not total:
        return _UNDEFINED
    proportion = np.count_nonzero(mask) / total
    return proportion, math.sqrt(proportion * (1 - proportion) / total)


def _compute_mean(values: np.ndarray) -> Measure:
    if not len(values):
        return _UNDEFINED
    return values.mean(), _compute_sd(values)[0] / math.sqrt(len(values))


def _compute_sd(values: np.ndarray) -> Measure:
    if len(values) < 2:
        return _UNDEFINED
    sd = values.std(ddof=1)
    return sd, sd / math.sqrt(2 * (len(values) - 1))


def _compute_root_mean_square(values: np.ndarray) -> Measure:
    # Scaled first, since the error of a mean square involves fourth powers.
    scale = np.abs(values).max(initial=0) or 1
    mean, error = _compute_mean((values / scale) ** 2)
    root = math.sqrt(mean)
    return scale * root, scale * float(divide(error, 2 * root) if error else 0)


def _compute_width_quantiles(widths: np.ndarray) -> tuple[Measure, Measure]:
    """Return the median and the 90th percentile of `widths`."""
    if not len(widths):
        return _UNDEFINED, _UNDEFINED
    quantiles, errors = compute_quantile_limits(widths, np.array([0.5, 0.9]), False)
    return (quantiles[0], errors[0]), (quantiles[1], errors[1])
