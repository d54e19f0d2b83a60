"""What the two estimators of a quantile's standard error share."""

from statistics import NormalDist

import numpy as np
from jaxtyping import Bool, Float

# Fewer untied rows than this may all be outliers.
_MIN_UNTIED_COUNT = 5
_MIN_UNTIED_FRACTION = 0.05


def compute_hall_sheather_bandwidth(level: float, row_counts: np.ndarray) -> np.ndarray:
    """Return the half-width in probability of a window about the quantile `level`."""
    normal = NormalDist()
    z = normal.inv_cdf(level)
    constant = normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1)
    return np.cbrt(constant / row_counts)


def measure_tie_gap(
    residuals: Float[np.ndarray, "datasets n"],
    is_used: Bool[np.ndarray, "datasets n"],
    fraction: float = 0,
) -> Float[np.ndarray, " datasets"]:
    """Return the quantile `fraction` of the nonzero ``abs(residuals)``, or 0 if they are few."""
    is_untied = is_used & (residuals != 0)
    counts = is_untied.sum(axis=-1)
    magnitudes = np.where(is_untied, np.abs(residuals), np.inf)
    if fraction:
        indices = (fraction * counts).astype(int)[:, None]
        gaps = np.take_along_axis(np.sort(magnitudes), indices, -1)[:, 0]
    else:
        gaps = magnitudes.min(axis=-1)
    min_counts = np.maximum(_MIN_UNTIED_COUNT, _MIN_UNTIED_FRACTION * is_used.sum(axis=-1))
    return np.where(counts >= min_counts, gaps, 0)
