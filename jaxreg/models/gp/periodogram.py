"""Likely periods of one series, which may be far below the mean spacing of uneven times.

A periodogram by FFT proposes peaks. Each is then refined and scored by least squares with a
floating trend, as by Lomb and Scargle, but with as many harmonics as the data support. Times are
scaled to [0, 1], so a frequency is a number of cycles.
"""

__lazy_modules__ = ["scipy.fft"]

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.fft import next_fast_len

from jaxreg.numerics.stacks import make_slices

CANDIDATE_COUNT = 7
# The default range of frequencies is this many cycles for each row, within the limits below.
_CYCLES_PER_ROW = 25
# Beyond this many, a peak must be higher to rank first.
_UNPENALIZED_CYCLES_PER_ROW = 5
_MAX_DEFAULT_CYCLES = 2**16
_MAX_DAMPED_CYCLES = 2**12
_MAX_BOUNDED_CYCLES = 2**20
_MIN_CYCLES = 1.25
_OVERSAMPLING = 5
_LONG_SERIES_OVERSAMPLING = 2
_BINS_PER_CYCLE = 4
_MIN_GRID_COHERENCE = 0.999
_GRID_TEST_GAPS = 256
_MIN_ALIAS_COHERENCE = 0.7
_MAX_HARMONICS = 4
# The gain in log likelihood that each further harmonic needs, over log n. With 1, as in the BIC,
# twice the period of a sine wave would win in about 5% of short series.
_HARMONIC_PENALTY = 2
_REFINEMENT_STEPS = 2
_MAX_PEAKS_TIMES_ROWS = 4000
_PEAK_COUNT_RANGE = (6, 40)


class Series(NamedTuple):
    """Times in [0, 1] and weighted, detrended responses."""

    times: Float[np.ndarray, " n"]
    span: float
    sqrt_weights: Float[np.ndarray, " n"]
    trend_basis: Float[np.ndarray, "n 3"]
    """Orthonormal columns that span the weighted quadratics."""
    residuals: Float[np.ndarray, " n"]

    @classmethod
    def from_rows(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """Return the series of rows whose `x` has at least 4 distinct values."""
        span = np.ptp(x)
        times = (x - x.min()) / span
        sqrt_weights = np.sqrt(weights)
        columns = np.polynomial.chebyshev.chebvander(2 * times - 1, 2) * sqrt_weights[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(columns.T @ columns)
        basis = columns @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[-1])))
        residuals = sqrt_weights * y / (np.abs(y).max() or 1)
        return cls(times, span, sqrt_weights, basis, residuals - basis @ (residuals @ basis))

    def remove_period(self, period: float) -> Self:
        """Return the series less its least-squares cycle of that `period`."""
        columns = self.build_harmonics(np.array([self.span / period]))[1][0]
        fitted = np.linalg.lstsq(columns.T, self.residuals)[0] @ columns
        return self._replace(residuals=self.residuals - fitted)

    def build_harmonics(self, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the phasors of `cycles`, and the detrended cosine and sine of each harmonic."""
        phasors = np.exp(2j * np.pi * cycles[:, None] * self.times)
        harmonic_count = np.clip((len(self.times) - 4) // 5, 1, _MAX_HARMONICS)
        waves = phasors[:, None].repeat(harmonic_count, axis=1).cumprod(axis=1)
        columns = np.stack([waves.real, waves.imag], axis=2).reshape(
            len(cycles), -1, len(self.times)
        )
        return phasors, self.remove_trend(columns * self.sqrt_weights)

    def remove_trend(self, columns: np.ndarray) -> np.ndarray:
        """Return the weighted `columns` less their projection on the trend."""
        return columns - columns @ self.trend_basis @ self.trend_basis.T


def find_candidate_periods(
    series: Series, bounds: tuple[float, float], is_damped: bool
) -> Float[np.ndarray, " candidates"]:
    """Return `CANDIDATE_COUNT` periods, the likeliest first. Its peaks are within `bounds`."""
    span = series.span
    nyquist, max_cycles = _choose_frequency_range(series, bounds[0], is_damped)
    min_cycles = max(_MIN_CYCLES, span / bounds[1])
    cycles, power = _find_peaks(series, min_cycles, max_cycles)
    if not len(cycles) or not series.residuals.any():
        return span / np.arange(1, CANDIDATE_COUNT + 1)
    n = len(series.times)
    count = np.clip(_MAX_PEAKS_TIMES_ROWS // n, *_PEAK_COUNT_RANGE)
    is_slow = cycles <= max(nyquist, cycles[0])
    # A stochastic trend has most of its power at long periods, which this ranking discounts.
    by_weighted = _select_largest(cycles[is_slow], (power * cycles)[is_slow], 2)
    ranked = _select_largest(cycles, power, count)
    # A damped cycle has no harmonics, so its peaks need weighing only if they may be aliases.
    if not is_damped or (ranked > nyquist).any():
        # The aliases of a nearly even grid could crowd out the peak that they repeat.
        pools = [ranked, _select_largest(cycles[is_slow], power[is_slow], count // 2)]
        if not is_damped:
            pools += [ranked[:3] / 2, ranked[:3] / 3]
        pool = np.unique(np.concatenate(pools))
        ranked = _rank_peaks(series, pool[pool >= min_cycles], nyquist)
    first, second, third = np.resize(ranked, 3)
    by_weighted = np.resize(by_weighted, 2)
    # The best peak may be the second or third harmonic of the period.
    return span / np.r_[first, by_weighted[0], second, first / 2, first / 3, by_weighted[1], third]


def _select_largest(values: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` of `values`, in decreasing order of `keys`."""
    indices = np.argpartition(-keys, min(count, len(keys)) - 1)[:count]
    return values[indices[np.argsort(-keys[indices])]]


def _choose_frequency_range(
    series: Series, min_period: float, is_damped: bool
) -> tuple[float, float]:
    """Return the Nyquist frequency of the typical gap, and the highest frequency to search."""
    gaps = np.diff(np.sort(series.times))
    gaps = gaps[gaps > 1e-6 / len(gaps)]
    typical_count = 1 / np.median(gaps)
    nyquist = min(typical_count, 4 * len(gaps)) / 2
    limit = _MAX_DAMPED_CYCLES if is_damped else _MAX_DEFAULT_CYCLES
    max_cycles = max(min(max(_CYCLES_PER_ROW * len(gaps), typical_count), limit), nyquist)
    if min_period > 0:
        max_cycles = min(series.span / min_period, max(_MAX_BOUNDED_CYCLES, nyquist))
    # On a grid, even one with gaps, higher frequencies than its own Nyquist are exact aliases.
    rates = np.arange(1, 2 * _CYCLES_PER_ROW + 1) / gaps.min()
    phases = 2 * np.pi * rates[:, None] * gaps[:: len(gaps) // _GRID_TEST_GAPS + 1]
    is_grid = np.cos(phases).mean(axis=1) > _MIN_GRID_COHERENCE
    return nyquist, min(max_cycles, rates[is_grid].min(initial=np.inf) / 2)


def _find_peaks(
    series: Series, min_cycles: float, max_cycles: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the increasing frequency, and the power, of each peak of the classical periodogram."""
    is_long = max_cycles > _MAX_DAMPED_CYCLES and max_cycles < 2 * len(series.times)
    oversampling = _LONG_SERIES_OVERSAMPLING if is_long else _OVERSAMPLING
    bin_count = next_fast_len(int(_BINS_PER_CYCLE * max_cycles + 4.01), real=True)
    # Each row is shared between its two nearest bins, which scales the transform by sinc².
    fractions, bins = np.modf(series.times * bin_count)
    bins = bins.astype(int)
    values = series.residuals * series.sqrt_weights
    binned = np.bincount(bins, values * (1 - fractions), bin_count + 2)
    binned[1:] += np.bincount(bins, values * fractions, bin_count + 1)
    transform = np.fft.rfft(binned, oversampling * bin_count)[
        : int(oversampling * max_cycles + 2.01)
    ]
    amplitudes = np.abs(transform)
    is_peak = (amplitudes[1:-1] > amplitudes[:-2]) & (amplitudes[1:-1] >= amplitudes[2:])
    indices = np.flatnonzero(is_peak) + 1
    before, peak, after = (amplitudes[indices + shift] for shift in (-1, 0, 1))
    offsets = (after - before) / (2 * (2 * peak - before - after))
    cycles = np.minimum((indices + offsets) / oversampling, max_cycles)
    heights = (peak + offsets * (after - before) / 4) / np.sinc(cycles / bin_count) ** 2
    is_in_range = cycles >= min_cycles
    return cycles[is_in_range], heights[is_in_range] ** 2


def _fit_harmonics(series: Series, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each frequency's phasors, gain in log likelihood and Gauss-Newton step.

    The gain is penalized, and is at the best number of harmonics.
    """
    phasors, columns = series.build_harmonics(cycles)
    y = series.residuals
    size = columns.shape[1]
    ridge = 1e-9 * (series.sqrt_weights**2).sum() * np.eye(size)
    whitener = np.linalg.inv(np.linalg.cholesky(columns @ columns.mT + ridge))
    projections = np.matvec(whitener, columns @ y)
    unexplained = 1 - (projections**2).cumsum(axis=1)[:, 1::2] / (y @ y)
    extra_harmonics = np.arange(size // 2)
    residual_df = np.maximum(len(y) - 5 - 2 * extra_harmonics, 1)
    gains = -residual_df / 2 * np.log(np.maximum(unexplained, 1e-12))
    gains -= extra_harmonics * _HARMONIC_PENALTY * np.log(len(y))
    is_selected = np.arange(size) // 2 <= gains.argmax(axis=1)[:, None]
    coefficients = np.vecmat(projections * is_selected, whitener)

    amplitudes = coefficients[:, ::2] - 1j * coefficients[:, 1::2]
    slopes = np.zeros(phasors.shape, complex)
    for harmonic in range(size // 2, 0, -1):
        slopes = (slopes + 2j * np.pi * harmonic * amplitudes[:, harmonic - 1, None]) * phasors
    derivatives = series.remove_trend(slopes.real * (series.times - 0.5) * series.sqrt_weights)
    overlaps = np.matvec(whitener, np.matvec(columns, derivatives)) * is_selected
    scores = derivatives @ y - np.vecdot(overlaps, projections)
    steps = scores / (np.vecdot(derivatives, derivatives) - np.vecdot(overlaps, overlaps))
    return phasors, gains.max(axis=1), np.clip(np.nan_to_num(steps), -0.25, 0.25)


def _rank_peaks(series: Series, cycles: np.ndarray, nyquist: float) -> np.ndarray:
    """Return the refined `cycles`, best first, without likely aliases or false alarms."""
    limits = cycles.min() - 0.25, cycles.max() + 0.25
    blocks = make_slices(len(cycles), 2 * _MAX_HARMONICS * len(series.times))

    def fit_peaks(cycles: np.ndarray) -> Iterator[np.ndarray]:
        results = (_fit_harmonics(series, cycles[block]) for block in blocks)
        return map(np.concatenate, zip(*results, strict=True))

    phasors, gains, steps = fit_peaks(cycles)
    for _ in range(_REFINEMENT_STEPS):
        cycles = np.clip(cycles + steps, *limits)
        phasors, gains, steps = fit_peaks(cycles)
    n = len(series.times)
    coherence = np.maximum(abs(phasors @ phasors.T), abs(phasors @ phasors.T.conj()))
    is_alias = coherence > _MIN_ALIAS_COHERENCE * n
    # The likelihood alone would choose at random between a frequency and its faster aliases. Peaks
    # are evenly spaced in frequency, so this adds a prior that is uniform in the log period.
    ranks = np.argsort(np.log(cycles) - gains, kind="stable").argsort()
    is_outranked = is_alias & (ranks[:, None] > ranks) & (cycles[:, None] > cycles - 0.5)
    scores = gains - 2 * np.log(np.maximum(cycles / (_UNPENALIZED_CYCLES_PER_ROW * n), 1))
    order = np.argsort(-scores, kind="stable")
    order = order[~is_outranked.any(axis=1)[order]]
    is_false_alarm = (cycles > max(nyquist, cycles[order[0]])) & (gains < np.log(n * cycles))
    return cycles[order[~is_false_alarm[order]]]
