"""The mean block length of the stationary bootstrap, chosen from the data."""

import math

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from jaxreg.numerics.stacks import divide


def estimate_block_length(series: Float[np.ndarray, "... n"], n: np.ndarray) -> np.ndarray:
    """Return the block length that best estimates the variance of the mean of each of `series`.

    The series have mean 0, and are padded with zeros beyond their `n` values. The rule is
    that of Politis and White (2004), as corrected by Patton, Politis and White (2009).
    """
    padded_length = series.shape[-1]
    run_length = max(5, int(math.log10(padded_length)))
    max_lag = math.ceil(math.sqrt(padded_length)) + run_length
    fft_size = 2 ** math.ceil(math.log2(padded_length + max_lag + 1))
    spectrum = np.abs(np.fft.rfft(series, fft_size)) ** 2
    covariances = np.fft.irfft(spectrum, fft_size)[..., : max_lag + 1]

    # The bandwidth is twice the first lag that starts `run_length` insignificant correlations.
    threshold = 2 * np.sqrt(np.log10(n) / n)[..., None] * covariances[..., :1]
    is_insignificant = np.abs(covariances) <= threshold
    starts_run = sliding_window_view(is_insignificant, run_length, axis=-1).all(axis=-1)
    bandwidth = np.where(
        starts_run.any(axis=-1), np.clip(2 * starts_run.argmax(axis=-1), 2, max_lag), max_lag
    )
    lags = np.arange(max_lag + 1)
    tapered = covariances * np.clip(2 - 2 * lags / bandwidth[..., None], 0, 1)
    ratio = divide(2 * tapered @ lags, 2 * tapered.sum(axis=-1) - covariances[..., 0])
    block_length = np.cbrt(np.nan_to_num(ratio**2 * n))
    return np.clip(block_length, 1, np.ceil(np.minimum(3 * np.sqrt(n), n / 3)))
