"""Scores of predictions against observations.

Each works along the last axis, and broadcasts over any others. `weights` are relative; an
entry of weight 0 is ignored even if it is NaN, and any other NaN makes the score NaN.

Examples
--------
>>> from jaxreg import metrics
>>> print(metrics.mae([1, 2, 3], [[1, 2, 6], [2, 3, 4]]))
[1. 1.]
"""

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data.alignment import check_broadcast_aligned
from jaxreg.data.columns import convert_to_float64, get_column_names, is_table
from jaxreg.data.settings import check_number
from jaxreg.numerics.distributions import compute_normal_cdf
from jaxreg.numerics.ranks import compute_weight_below
from jaxreg.numerics.stacks import apply_weights, divide, sum_squares

__all__ = [
    "auc",
    "bias",
    "brier_score",
    "coverage",
    "crps",
    "interval_width",
    "log_loss",
    "log_score",
    "mae",
    "max_error",
    "median_error",
    "percentile_error",
    "pit",
    "r2",
    "residual_sd",
    "rmse",
]


def r2(y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return 1 - (mean squared error) / (variance of `y`), or NaN if `y` is constant."""
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    mean = _compute_mean(y, weights)
    variance = _compute_mean_square(y - mean[..., None], weights)
    # The mean of equal values can differ from them by a few ulps.
    has_variance = variance > (32 * np.finfo(float).eps * mean) ** 2
    return 1 - _compute_mean_square(y - predicted, weights) / np.where(
        has_variance, variance, np.nan
    )


def mae(y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return the mean absolute error."""
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    return _compute_mean(np.abs(y - predicted), weights)


def rmse(y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return the root mean squared error."""
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    return np.sqrt(_compute_mean_square(y - predicted, weights))


def max_error(
    y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the largest absolute error among the entries whose weight is above 0."""
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    return _compute_max(np.abs(y - predicted), weights)


def bias(y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return the mean of ``predicted - y``, which is positive if predictions are too high."""
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    return _compute_mean(predicted - y, weights)


def median_error(
    y: ArrayLike, predicted: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the median absolute error."""
    return percentile_error(y, predicted, 50, weights=weights)


def percentile_error(
    y: ArrayLike, predicted: ArrayLike, percent: float, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the absolute error that `percent` of the points, by weight, do not exceed.

    On a tie it is midway to the next error, as with NumPy's ``"averaged_inverted_cdf"``.
    """
    if check_number("percent", percent, 0) > 100:
        raise ValueError(f"`percent` must be from 0 to 100; got {percent!r}.")
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    errors = np.abs(y - predicted)
    if weights is None:
        errors = np.sort(errors)
        weights = np.ones(errors.shape[-1])
    else:
        errors, weights = np.broadcast_arrays(errors, weights)
        order = np.argsort(errors, axis=-1)
        errors = np.take_along_axis(errors, order, axis=-1)
        weights = np.take_along_axis(weights, order, axis=-1)
    cumulative_weights = np.cumsum(weights, axis=-1)
    target = cumulative_weights[..., -1:] * percent / 100
    tolerance = cumulative_weights[..., -1:] * 1e-13
    is_at_or_above = (cumulative_weights >= target - tolerance) & (weights > 0)
    is_at_or_below = cumulative_weights - weights <= target + tolerance
    lower = np.where(is_at_or_above, errors, np.inf).min(axis=-1)
    upper = _compute_max(errors, np.where(is_at_or_below, weights, 0))
    # Sorting puts any NaN last, so it is always included in `lower`, and propagates.
    return (lower + upper) / 2


def residual_sd(
    y: ArrayLike, predicted: ArrayLike, n_params: float, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the sd of a fit's residuals, on n - `n_params` degrees of freedom.

    With `weights` it is that of a point of average weight. Held-out errors lose no degrees
    of freedom: use `rmse` for those.
    """
    (y, predicted), weights = _read_arrays(weights, y=y, predicted=predicted)
    n = y.shape[-1] if weights is None else np.count_nonzero(weights, axis=-1)
    df = n - check_number("n_params", n_params, 0)
    return np.sqrt(_compute_mean_square(y - predicted, weights) * n / np.where(df > 0, df, np.nan))


def log_score(
    y: ArrayLike, mean: ArrayLike, sd: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the mean log density of `y` under Gaussian predictions. Higher is better.

    Here, in `crps` and in `pit`, `sd` is that of a new observation: a prediction's `observed_sd`.
    """
    z, sd, weights = _compute_z_scores(y, mean, sd, weights)
    return _compute_mean(-(z**2 + np.log(2 * np.pi)) / 2 - np.log(sd), weights)


def crps(
    y: ArrayLike, mean: ArrayLike, sd: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the mean continuous ranked probability score of Gaussian predictions.

    Lower is better. It is in the units of `y`, and tends to `mae` as `sd` tends to 0.
    """
    z, sd, weights = _compute_z_scores(y, mean, sd, weights)
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    return _compute_mean(
        sd * (z * (2 * compute_normal_cdf(z) - 1) + 2 * density - 1 / np.sqrt(np.pi)), weights
    )


def pit(y: ArrayLike, mean: ArrayLike, sd: ArrayLike) -> np.ndarray:
    """Return each Gaussian prediction's probability below `y`; uniform if they are calibrated."""
    return compute_normal_cdf(_compute_z_scores(y, mean, sd, None)[0])


def log_loss(
    y: ArrayLike, probability: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return minus the mean log probability of the outcomes `y`. Lower is better.

    Here, in `brier_score` and in `auc`, `y` is 0 or 1; or a fraction of successes, with the trials
    as `weights`. As in scikit-learn, `probability` is kept 2.2e-16 from 0 and 1.
    """
    y, probability, weights = _read_probabilities(y, probability, weights)
    eps = np.finfo(float).eps
    probability = np.clip(probability, eps, 1 - eps)
    return -_compute_mean(y * np.log(probability) + (1 - y) * np.log1p(-probability), weights)


def brier_score(
    y: ArrayLike, probability: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return the mean squared difference between the outcomes `y` and their `probability`."""
    y, probability, weights = _read_probabilities(y, probability, weights)
    return _compute_mean(y * (1 - probability) ** 2 + (1 - y) * probability**2, weights)


def auc(y: ArrayLike, probability: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return the area under the ROC curve: how often a 1 has a higher `probability` than a 0.

    Ties count half. Higher is better, and it is NaN if `y` has only one outcome.
    """
    y, probability, weights = _read_probabilities(y, probability, weights)
    # Adding 0 times a NaN makes the score NaN, which sorting alone would not.
    y = y + 0 * probability
    positives = apply_weights(y, weights)
    negatives = apply_weights(1 - y, weights)
    below = compute_weight_below(np.nan_to_num(probability), negatives)
    return divide(np.vecdot(positives, below), positives.sum(axis=-1) * negatives.sum(axis=-1))


def coverage(y: ArrayLike, limits: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return the fraction of `y` that lies within limits of shape ``(..., n, 2)``."""
    (y, lower, upper), weights = _read_arrays(weights, y=y, **_split_limits(limits))
    is_nan = np.isnan(y) | np.isnan(lower) | np.isnan(upper)
    return _compute_mean(np.where(is_nan, np.nan, (lower <= y) & (y <= upper)), weights)


def interval_width(limits: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """Return the mean width of limits of shape ``(..., n, 2)``."""
    (lower, upper), weights = _read_arrays(weights, **_split_limits(limits))
    return _compute_mean(upper - lower, weights)


def _split_limits(limits: ArrayLike) -> dict[str, np.ndarray]:
    limits = convert_to_float64(limits, "`limits`")
    if limits.ndim < 2 or limits.shape[-1] != 2 or (limits[..., 0] > limits[..., 1]).any():
        raise ValueError(f"`limits` needs shape (..., n, 2), lower first; got {limits.shape}.")
    return {"lower": limits[..., 0], "upper": limits[..., 1]}


def _read_probabilities(
    y: ArrayLike, probability: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    (y, probability), weights = _read_arrays(weights, y=y, probability=probability)
    for name, values in (("y", y), ("probability", probability)):
        if (is_outside := (values < 0) | (values > 1)).any():
            raise ValueError(f"`{name}` must be from 0 to 1; got {values[is_outside][0]:g}.")
    return y, probability, weights


def _compute_z_scores(
    y: ArrayLike, mean: ArrayLike, sd: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    (y, mean, sd), weights = _read_arrays(weights, y=y, mean=mean, sd=sd)
    if (sd <= 0).any():
        raise ValueError(f"`sd` must be above 0; got {sd[sd <= 0][0]:g}.")
    return (y - mean) / sd, sd, weights


def _compute_mean(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if weights is None:
        return values.mean(axis=-1)
    return divide(apply_weights(values, weights).sum(axis=-1), weights.sum(axis=-1))


def _compute_mean_square(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return (
        sum_squares(values) / values.shape[-1]
        if weights is None
        else _compute_mean(values**2, weights)
    )


def _compute_max(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if weights is None:
        return values.max(axis=-1)
    maximum = np.where(weights > 0, values, -np.inf).max(axis=-1)
    return maximum + np.where(weights.any(axis=-1), 0, np.nan)


def _read_arrays(
    weights: ArrayLike | None, **arguments: ArrayLike
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Return `arguments` and `weights` as float64 arrays. Raise if their last axes differ."""
    if weights is not None:
        arguments["weights"] = weights
    check_broadcast_aligned({f"`{name}`": value for name, value in arguments.items()})
    for name, value in arguments.items():
        if is_table(value) and len(get_column_names(value)) > 1:
            raise ValueError(
                f"`{name}` is a table of several columns. Pass one column, or `.to_numpy().T` to "
                "score each column."
            )
    arrays = {name: convert_to_float64(value, f"`{name}`") for name, value in arguments.items()}
    if all(array.shape[1:] in ((), (1,)) for array in arrays.values()):
        # A column, as a one-column data frame gives, is one series and not a batch.
        arrays = {name: array.ravel() if array.ndim else array for name, array in arrays.items()}
    lengths = {array.shape[-1] for array in arrays.values() if array.ndim}
    if len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(f"`{name}` {array.shape}" for name, array in arrays.items())
        raise ValueError(f"The last axes must have one length, above 0; got {shapes}.")
    if weights is not None:
        is_valid = np.isfinite(arrays["weights"]) & (arrays["weights"] >= 0)
        if not is_valid.all():
            invalid_weight = arrays["weights"][~is_valid][0]
            raise ValueError(f"`weights` must be finite, and 0 or above; got {invalid_weight:g}.")
    converted = [
        array if array.ndim else np.broadcast_to(array, max(lengths)) for array in arrays.values()
    ]
    return (converted, None) if weights is None else (converted[:-1], converted[-1])
