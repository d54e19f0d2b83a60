"""Marginal and joint modes of draws."""

__lazy_modules__ = ["scipy.special"]

import numpy as np
from jaxtyping import Float
from scipy.special import digamma

from jaxreg.draws.skew import SkewTransform
from jaxreg.numerics.distributions import compute_normal_cdf, compute_normal_quantile
from jaxreg.numerics.stacks import sum_squares

_BATCH_COUNT = 10
_START_COUNT = 20
_MIN_NEIGHBORS = 300
_MAX_DISCRETE_VALUES = 20
_MIN_ATOM_FRACTION = 0.1
_MIN_TAIL_DRAWS = 5
# Bin edges and bandwidths are in normal scores.
_BIN_EDGES = np.linspace(-3.5, 3.5, 57)
_BANDWIDTHS = np.array([1.5, 0.7, 0.35, 0.18])


def estimate_marginal_modes(draws: Float[np.ndarray, "... draws"]) -> np.ndarray:
    """Return the mode of each quantity's finite draws."""
    modes = np.empty(draws.shape[:-1])
    for index in np.ndindex(modes.shape):
        modes[index] = _estimate_marginal_mode(draws[index][np.isfinite(draws[index])])
    return modes


def estimate_joint_mode(draws: Float[np.ndarray, "k draws"]) -> Float[np.ndarray, "2 k"]:
    """Return the joint mode of the finite draws, and its Monte Carlo error."""
    draws = draws[:, np.isfinite(draws).all(axis=0)]
    if draws.shape[1] < 2 * _BATCH_COUNT:
        return np.full((2, len(draws)), np.nan)
    if len(draws) == 1 and draws.size > 2 * _BATCH_COUNT * _MAX_DISCRETE_VALUES:
        subsets = [draws[0], *np.array_split(draws[0], _BATCH_COUNT)]
        modes = np.array([[_estimate_marginal_mode(subset)] for subset in subsets])
    else:
        modes = _find_joint_modes(draws)
    return np.array([modes[0], modes[1:].std(axis=0, ddof=1) / _BATCH_COUNT**0.5])


def _find_joint_modes(draws: Float[np.ndarray, "k draws"]) -> Float[np.ndarray, "batches+1 k"]:
    """Return the mode of all the draws, and then of each batch, by mean shift.

    Skewed quantities are made symmetric first, and the draws are weighted by the Jacobian of that
    map, so the mode is that of the original density.
    """
    draws = draws.copy()
    transforms = {
        index: transform
        for index, values in enumerate(draws)
        if (transform := SkewTransform.estimate(values)) is not None
    }
    log_weights = np.zeros(draws.shape[1])
    for index, transform in transforms.items():
        log_weights += np.log(transform.compute_derivative(draws[index]))
        draws[index] = transform.apply(draws[index])
    modes = _find_weighted_modes(draws, np.exp(log_weights - log_weights.max()))
    for index, transform in transforms.items():
        modes[:, index] = transform.invert(modes[:, index])
    return modes


def _estimate_marginal_mode(draws: Float[np.ndarray, " draws"]) -> float:
    """Maximize the log density, as estimated from the spacings of quantiles.

    It is smoothed as a function of the normal score, in which it is exactly quadratic for a normal
    or log-normal distribution. So skew does not bias the mode, as it does a kernel estimate's.
    """
    values, counts = np.unique(draws, return_counts=True)
    if not len(values):
        return np.nan
    if len(values) <= _MAX_DISCRETE_VALUES or counts.max() >= _MIN_ATOM_FRACTION * len(draws):
        return values[counts.argmax()]
    ranks = np.cumsum(counts) - counts / 2
    margin = min(_MIN_TAIL_DRAWS, len(draws) // 20)
    edge_ranks = np.clip(len(draws) * compute_normal_cdf(_BIN_EDGES), margin, len(draws) - margin)
    edges = np.unique(np.searchsorted(ranks, edge_ranks).clip(max=len(values) - 1))
    edge_scores = compute_normal_quantile(ranks[edges] / len(draws))
    bin_scores = (edge_scores[1:] + edge_scores[:-1]) / 2
    bin_counts = np.diff(ranks[edges])
    # The sum of m spacings has a gamma distribution, whose log has the mean digamma(m).
    log_density = digamma(bin_counts) - np.log(np.diff(values[edges]))
    smoothed = _smooth_local_quadratic(bin_scores, log_density, bin_counts)
    mode_index = int(smoothed.argmax())
    score = bin_scores[mode_index]
    if 0 < mode_index < len(smoothed) - 1:
        neighbors = slice(mode_index - 1, mode_index + 2)
        slopes = np.diff(smoothed[neighbors]) / np.diff(bin_scores[neighbors])
        midpoints = (bin_scores[neighbors][1:] + bin_scores[neighbors][:-1]) / 2
        score = np.interp(0, -slopes, midpoints)
    return float(np.interp(score, edge_scores, values[edges]))


def _smooth_local_quadratic(x: np.ndarray, y: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """Return a local quadratic regression of `y`, at the bandwidth with the least BIC."""
    offsets = x - x[:, None]
    weights = precisions * np.exp(-0.5 * (offsets / _BANDWIDTHS[:, None, None]) ** 2)
    squares = offsets**2
    powers = np.stack([np.ones_like(offsets), offsets, squares, squares * offsets, squares**2], -1)
    moments = (weights[:, :, None] @ powers)[:, :, 0]
    gram = moments[..., np.add.outer(range(3), range(3))]
    # The ridge term keeps an isolated bin's system nonsingular.
    coefficients = np.linalg.inv(gram + 1e-6 * np.eye(3))[..., :1]
    smoothers = weights * (powers[..., :3] @ coefficients)[..., 0]
    fitted = smoothers @ (y - y.mean())
    chi2 = (fitted - (y - y.mean())) ** 2 @ precisions
    penalty = np.log(precisions.sum()) * np.trace(smoothers, axis1=1, axis2=2)
    return fitted[(chi2 + penalty).argmin()]


def _find_weighted_modes(
    draws: Float[np.ndarray, "k draws"], weights: Float[np.ndarray, " draws"]
) -> Float[np.ndarray, "batches+1 k"]:
    """Return the mode of a weighted kernel density of all the draws, and then of each batch."""
    low, center, high = np.quantile(draws, [0.1, 0.5, 0.9], axis=1)
    scales = np.where(high > low, high - low, np.ptp(draws, axis=1))
    scaled = (draws.T - center) / np.where(scales > 0, scales, 1)
    # The kernel's shape comes from the bulk of the draws, since outliers would dominate it.
    distances = np.abs(scaled).max(axis=1)
    bulk = scaled[distances <= max(2, np.median(distances))]
    _, singular_values, directions = np.linalg.svd(bulk - bulk.mean(axis=0), full_matrices=False)
    is_nonzero = singular_values > 1e-10 * singular_values[0]
    covariance_root = (
        directions[is_nonzero] * singular_values[is_nonzero, None] / np.sqrt(len(bulk))
    )
    bandwidth = _choose_bandwidth(weights.sum() ** 2 / sum_squares(weights), len(covariance_root))
    points = scaled @ np.linalg.pinv(covariance_root) / bandwidth

    starts = np.vstack([points[:: max(1, len(points) // _START_COUNT)], np.median(points, axis=0)])
    subset = slice(None, None, max(1, len(points) // 2000))
    candidates = _run_mean_shift(points[subset], weights[subset], starts, 10)
    densities = _evaluate_kernels(points[subset], candidates) @ weights[subset]
    mode = _run_mean_shift(points, weights, candidates[[densities.argmax()]], 500)
    batches = zip(
        np.array_split(points, _BATCH_COUNT), np.array_split(weights, _BATCH_COUNT), strict=True
    )
    modes = np.vstack([mode, *(_run_mean_shift(*batch, mode, 50) for batch in batches)])
    return center + modes @ (bandwidth * covariance_root * scales)


def _choose_bandwidth(draw_count: float, dimension: int) -> float:
    """Return a bandwidth for a gradient, widened until enough draws lie near a Gaussian's mode."""
    bandwidth = 1.2 * draw_count ** (-1 / (dimension + 6))
    min_fraction = min(_MIN_NEIGHBORS / draw_count, 0.5)
    while (1 - (1 + bandwidth**2) ** -2) ** (dimension / 2) < min_fraction:
        bandwidth *= 1.1
    return bandwidth


def _evaluate_kernels(points: np.ndarray, positions: np.ndarray) -> np.ndarray:
    squares = sum_squares(positions)[:, None] - 2 * positions @ points.T + sum_squares(points)
    return np.exp(-np.clip(squares / 2, 0, 600))


def _run_mean_shift(
    points: np.ndarray, weights: np.ndarray, positions: np.ndarray, max_iterations: int
) -> np.ndarray:
    for _ in range(max_iterations):
        kernels = _evaluate_kernels(points, positions) * np.maximum(weights, 1e-30)
        previous = positions
        positions = kernels @ points / kernels.sum(axis=1, keepdims=True)
        if np.abs(positions - previous).max(initial=0) < 1e-4:
            break
    return positions
