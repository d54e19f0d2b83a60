"""Candidates for a damped sine: a least-squares periodogram at each of several decay rates.

The rows are summed on a fine uniform grid, so uneven x also takes O(n log n) time.
"""

import numpy as np
from jaxtyping import Float

from jaxreg.models.ready.rows import SortedRows, take_columns
from jaxreg.numerics.stacks import divide, make_slices, select_datasets

# In units of the reciprocal of the range of x.
_RATES = (0.0, 2.5, 7.0, 20.0, -3.0)
_CELLS_PER_SPACING = 4
_FREQUENCIES_PER_PEAK = 4
# This limits the frequencies of x that is clustered to 8 times those of evenly spaced x.
_MAX_SPACINGS_PER_ROW = 8
_CANDIDATE_COUNT = 6


def propose_sines(
    rows: SortedRows, residuals: Float[np.ndarray, "datasets n"]
) -> dict[str, Float[np.ndarray, "datasets k"]]:
    """Return the rate, frequency and phase of the highest peaks, up to half a cycle per spacing."""
    spacing = np.maximum(rows.spacing, rows.span / (_MAX_SPACINGS_PER_ROW * rows.used_count))
    rows = rows._replace(spacing=spacing)
    cell_counts = _FREQUENCIES_PER_PEAK * _CELLS_PER_SPACING * rows.span[:, 0] / spacing[:, 0]
    # Each data set's length depends on its own rows alone.
    lengths = 2 ** np.ceil(np.log2(np.maximum(cell_counts, 64)) - 1e-9).astype(int)
    lengths = np.broadcast_to(lengths, len(residuals))
    candidates = np.empty((3, len(residuals), _CANDIDATE_COUNT))
    for length in np.unique(lengths).tolist():
        members = np.flatnonzero(lengths == length)
        for block in make_slices(len(members), length, 2**19):
            datasets = members[block]
            subset = select_datasets(rows, datasets)
            candidates[:, datasets] = _find_sines(subset, residuals[datasets], length)
    rate, frequency, phase = candidates
    phase -= 2 * np.pi * frequency * rows.x[:, :1]
    return {"rate": rate, "frequency": frequency, "phase": phase}


def _find_sines(rows: SortedRows, residuals: np.ndarray, length: int) -> np.ndarray:
    """Return the rates, frequencies and phases at the least x, from transforms of `length`."""
    times = rows.x - rows.x[:, :1]
    cell_size = rows.spacing / _CELLS_PER_SPACING
    cells = np.rint(times / cell_size).astype(int)
    indices = np.arange(1, length // (2 * _CELLS_PER_SPACING))

    def transform(values: np.ndarray) -> np.ndarray:
        flat_cells = cells + length * np.arange(len(values))[:, None]
        sums = np.bincount(flat_cells.ravel(), values.ravel(), len(values) * length)
        return np.fft.rfft(sums.reshape(-1, length))

    weights = divide(rows.weights, rows.weights.sum(axis=-1, keepdims=True))
    centered = weights * (residuals - np.vecdot(weights, residuals)[:, None])
    best: np.ndarray = np.zeros((4, len(residuals), len(indices)))
    for rate in _RATES:
        envelope = np.exp(-rate * times / rows.span)
        means = transform(weights * envelope)[:, indices]
        squares = transform(weights * envelope**2)
        products = transform(centered * envelope)[:, indices]
        # The Gram matrix of the centered cosine and negated sine.
        total = squares[:, :1].real
        doubled = squares[:, 2 * indices]
        cosines = (total * (1 + 1e-6) + doubled.real) / 2 - means.real**2
        sines = (total * (1 + 1e-6) - doubled.real) / 2 - means.imag**2
        cross = doubled.imag / 2 - means.real * means.imag
        determinant = cosines * sines - cross**2
        cosine = divide(sines * products.real - cross * products.imag, determinant)
        sine = divide(cosines * products.imag - cross * products.real, determinant)
        gain = cosine * products.real + sine * products.imag
        is_better = gain > best[0]
        for output, values in zip(best, (gain, rate, cosine, -sine), strict=True):
            np.copyto(output, values, where=is_better)
    padded = np.pad(best[0], ((0, 0), (1, 1)))
    is_peak = (best[0] >= padded[:, :-2]) & (best[0] >= padded[:, 2:])
    top = np.argsort(np.where(is_peak, -best[0], 0), axis=-1, kind="stable")[:, :_CANDIDATE_COUNT]
    rate, cosine, sine = (take_columns(values, top) for values in best[1:])
    frequency = indices[top] / (length * cell_size)
    return np.stack([rate / rows.span, frequency, np.arctan2(cosine, sine)])
