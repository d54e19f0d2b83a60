"""A test for noise whose size has any pattern along a variable, such as a peak in the middle."""

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.distributions import compute_chi2_tail
from jaxreg.numerics.stacks import compute_weighted_mean, divide, sum_squares
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.solvers.screening import ResidualRows

_BIN_COUNT = 7
# Irrational, so that no level of an evenly spaced design lies on a bin's edge.
_BINS_PER_SD = np.e / 1.5
_MAX_RESIDUAL = 4.0


def compute_binned_p_value(rows: ResidualRows) -> Float[np.ndarray, " datasets"]:
    """Compare the mean |residual| between bins of the predictor, and of each column of x.

    The p-value is the smallest one, with Bonferroni's correction.
    """
    used = np.broadcast_to(rows.is_used & (rows.leverage < FULL_LEVERAGE), rows.residuals.shape)
    weights = None if used.all() else used
    magnitudes = np.abs(np.nan_to_num(rows.residuals)) / np.sqrt(
        np.where(used, 1 - rows.leverage, 1)
    )
    magnitudes = np.minimum(magnitudes, _MAX_RESIDUAL * compute_weighted_mean(magnitudes, weights))
    deviations = np.where(used, magnitudes - compute_weighted_mean(magnitudes, weights), 0)
    variance = divide(sum_squares(deviations), used.sum(axis=-1) - 1)
    offsets = _BIN_COUNT * np.arange(len(used))[:, None]
    p_values = []
    for values in (rows.predictor, *rows.x.swapaxes(0, 1)):
        mean = compute_weighted_mean(values, weights)
        centered = values - mean
        sd = np.sqrt(compute_weighted_mean(centered**2, weights))
        scale = _BINS_PER_SD / np.where(sd > 1e-13 * np.abs(mean), sd, np.inf)
        # Unlike `clip`, these map the NaN of a failed fit to a bin.
        positions = np.fmin(np.fmax(centered * scale + _BIN_COUNT / 2, 0), _BIN_COUNT - 1)
        bins = (positions.astype(np.intp) + offsets).ravel()
        sums, counts = (
            np.bincount(bins, terms, _BIN_COUNT * len(used)).reshape(-1, _BIN_COUNT)
            for terms in (deviations.ravel(), None if weights is None else weights.ravel())
        )
        chi2 = divide((sums**2 / np.maximum(counts, 1)).sum(axis=-1), variance)
        df = np.count_nonzero(counts, axis=-1) - 1
        p_values.append(np.where(df > 0, compute_chi2_tail(np.maximum(df, 1), chi2), 1))
    return np.fmin(len(p_values) * np.min(p_values, axis=0), 1)
