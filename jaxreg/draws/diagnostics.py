"""R-hat and effective sample sizes, by the rank methods of Vehtari et al. (2021).

They match ArviZ's, but take a whole stack at once, and avoid the cost of importing ArviZ.
"""

__lazy_modules__ = ["scipy"]

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from jaxreg.engine.workers import run_tasks
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import divide, make_slices
from jaxreg.runtime import get_cpu_count

DIAGNOSTICS = ("r_hat", "ess_bulk", "ess_tail")
# For chains that mix well, Geyer's rule stops within this many lags, and direct products are
# several times faster than an FFT.
_DIRECT_LAG_COUNT = 24


def compute_diagnostics(
    draws: Float[np.ndarray, "... chains draws"], tail: float = 0.05
) -> Float[np.ndarray, "... 3"]:
    """Return the `DIAGNOSTICS` of each quantity. They are NaN if it is constant or has a NaN.

    `tail` is as for `compute_tail_ess`.
    """
    half_length = draws.shape[-1] // 2
    size = 2 * draws.shape[-2] * half_length
    scores = compute_normal_quantile((np.arange(2, 2 * size + 1) / 2 - 0.375) / (size + 0.25))

    def diagnose_block(chains: np.ndarray) -> np.ndarray:
        halves = _split_in_half(chains)
        offsets = size * np.arange(len(halves))[:, None]
        order = np.argsort(halves.reshape(-1, size)) + offsets
        ordered = halves.take(order)
        bulk = np.empty(halves.shape)
        bulk.ravel()[order] = _get_rank_scores(ordered, scores)
        median = ordered[:, size // 2 - 1 : size // 2 + 1].mean(axis=-1, keepdims=True)
        distances = np.abs(ordered - median)
        folded_order = np.argsort(distances) + offsets
        folded = np.empty(halves.shape)
        folded.ravel()[order.take(folded_order)] = _get_rank_scores(
            distances.take(folded_order), scores
        )
        r_hat = np.fmax(_compute_r_hat(bulk), _compute_r_hat(folded))
        if draws.shape[-1] % 2:
            ordered = np.sort(chains.reshape(len(chains), -1))
        tail_ess = _estimate_tail_ess(halves, ordered, tail)
        return np.stack([r_hat, _estimate_ess(bulk), tail_ess], axis=-1)

    return _map_blocks(diagnose_block, draws, len(DIAGNOSTICS))


def compute_tail_ess(draws: Float[np.ndarray, "... chains draws"], tail: float) -> np.ndarray:
    """Return the lesser effective sample size of the quantiles at `tail` and ``1 - tail``."""

    def estimate_block(chains: np.ndarray) -> np.ndarray:
        ordered = np.sort(chains.reshape(len(chains), -1))
        return _estimate_tail_ess(_split_in_half(chains), ordered, tail)[:, None]

    return _map_blocks(estimate_block, draws, 1)[..., 0]


def compute_variance_ess(draws: Float[np.ndarray, "... chains draws"]) -> np.ndarray:
    """Return the effective sample size of the squared deviations from the mean.

    It is low for a chain that alternates between two points, whose bulk ESS is high.
    """

    def estimate_block(chains: np.ndarray) -> np.ndarray:
        deviations = chains - chains.mean(axis=(1, 2), keepdims=True)
        # The scale keeps the squares within the range of float32.
        deviations *= divide(1, np.abs(deviations).max(axis=(1, 2), keepdims=True))
        return _estimate_ess(_split_in_half(deviations**2))[:, None]

    return _map_blocks(estimate_block, draws, 1)[..., 0]


def compute_nested_r_hat(
    draws: Float[np.ndarray, "... chains draws"], subchain_length: int
) -> np.ndarray:
    """Return the nested R-hat (Margossian et al. 2024) of each quantity.

    Each chain is a concatenation of subchains that share an initial position. An incomplete last
    subchain is ignored.
    """
    subchain_count = draws.shape[-1] // subchain_length

    def compute_block(chains: np.ndarray) -> np.ndarray:
        subchains = chains[..., : subchain_count * subchain_length].reshape(
            *chains.shape[:2], subchain_count, subchain_length
        )
        means = subchains.mean(axis=-1)
        within = means.var(axis=-1, ddof=1) + subchains.var(axis=-1, ddof=1).mean(axis=-1)
        between = means.mean(axis=-1).var(axis=-1, ddof=1)
        return np.sqrt(1 + divide(between, within.mean(axis=-1)))[:, None]

    return _map_blocks(compute_block, draws, 1)[..., 0]


def _map_blocks(
    function: Callable[[np.ndarray], np.ndarray],
    draws: Float[np.ndarray, "... chains draws"],
    output_count: int,
) -> Float[np.ndarray, "... outputs"]:
    """Apply `function` to blocks of quantities in threads, with NaN for any that do not vary."""
    series = draws.reshape(-1, *draws.shape[-2:])
    results = np.empty((len(series), output_count))

    @np.errstate(over="ignore", invalid="ignore")
    def process_block(block: slice) -> int:
        is_varying = np.ptp(series[block], axis=(1, 2)) > 0
        results[block] = np.where(is_varying[:, None], function(series[block]), np.nan)
        return block.stop - block.start

    slices = make_slices(len(series), series[0].size, 2**16)
    run_tasks(process_block, iter(slices), len(series), min(get_cpu_count(), len(slices)), False)
    return results.reshape(*draws.shape[:-2], output_count)


def _split_in_half(chains: Float[np.ndarray, "k chains draws"]) -> np.ndarray:
    """Treat each half of a chain as a chain, so that R-hat detects a trend."""
    half_length, remainder = divmod(chains.shape[-1], 2)
    if remainder:
        chains = np.delete(chains, half_length, axis=-1)
    return chains.reshape(len(chains), -1, half_length)


def _estimate_tail_ess(
    halves: Float[np.ndarray, "k chains draws"], ordered: np.ndarray, tail: float
) -> np.ndarray:
    """Return `compute_tail_ess` of split chains, given all their draws in `ordered`."""
    ranks = (np.array([tail, 1 - tail]) * (ordered.shape[1] - 1)).astype(int)
    is_below = halves <= ordered.T[ranks, :, None, None]
    return _estimate_ess(is_below.reshape(-1, *halves.shape[1:])).reshape(2, -1).min(axis=0)


def _get_rank_scores(ordered: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Index `scores` by twice the rank from 0 of each sorted value. Ties share their mean rank."""
    size = ordered.shape[1]
    is_start = np.ones(ordered.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=ordered.size)
    doubled_ranks = 2 * (starts - starts // size * size) + lengths - 1
    return scores.take(doubled_ranks).repeat(lengths).reshape(ordered.shape)


def _compute_r_hat(scores: Float[np.ndarray, "k chains draws"]) -> np.ndarray:
    """Return R-hat of normal `scores`, whose unit scale permits a one-pass variance."""
    n = scores.shape[-1]
    means = scores.mean(axis=-1)
    within = np.maximum(np.vecdot(scores, scores) - n * means**2, 0).mean(axis=-1) / (n - 1)
    return np.sqrt((n - 1) / n + divide(means.var(axis=-1, ddof=1), within))


def _estimate_ess(chains: Float[np.ndarray, "k chains draws"]) -> np.ndarray:
    series_count, chain_count, n = chains.shape
    size = chain_count * n
    lag_count = min(_DIRECT_LAG_COUNT, n)
    # The zeros after each chain keep its lagged products apart from the next chain's.
    padded = np.zeros((series_count, chain_count, n + lag_count), np.float32)
    centered = padded[..., :n]
    centered[:] = chains
    means = centered.mean(axis=-1)
    centered -= means[..., None]
    between_variance = means.var(axis=-1, ddof=1, dtype=float)
    flat = padded.reshape(series_count, -1)
    lagged = sliding_window_view(flat, flat.shape[1] - lag_count + 1, axis=-1)
    covariances = np.vecdot(lagged, lagged[:, :1]) / size
    times, is_complete = _sum_autocorrelations(covariances, between_variance, n)
    if lag_count < n and not is_complete.all():
        padded_length = fft.next_fast_len(2 * n, real=True)
        spectrum = fft.rfft(centered[~is_complete], padded_length)
        power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
        times[~is_complete] = _sum_autocorrelations(
            fft.irfft(power, padded_length)[:, :n] / n, between_variance[~is_complete], n
        )[0]
    is_varying = covariances[:, 0] + between_variance > 0
    return np.where(is_varying, size / np.maximum(times, 1 / np.log10(size)), size)


def _sum_autocorrelations(
    covariances: Float[np.ndarray, "k lags"], between_variance: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return autocorrelation times for chains of length `n`, and whether the lags sufficed."""
    within_variance = covariances[:, :1] * n / (n - 1)
    pooled_variance = covariances[:, :1] + between_variance[:, None]
    correlations = 1 - divide(within_variance - covariances, pooled_variance)
    correlations[:, 0] = 1
    # Geyer's rule: sums of adjacent autocorrelations count while positive and decreasing.
    pair_sums = correlations[:, :-1:2] + correlations[:, 1::2]
    times = 2 * np.minimum.accumulate(np.maximum(pair_sums, 0), axis=-1).sum(axis=-1) - 1
    is_stop = pair_sums <= 0
    is_complete = is_stop.any(axis=-1)
    next_correlation = correlations[np.arange(len(times)), 2 * is_stop.argmax(axis=-1)]
    return times + np.where(is_complete, np.maximum(next_correlation, 0), 0), is_complete
