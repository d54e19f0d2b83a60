"""The part of the diagnosis that asks whether the order of the rows matters."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.observations import Observations
from jaxreg.engine.host_blocks import BLOCK_VALUES, run_host_blocks
from jaxreg.estimates.linearization import Linearization
from jaxreg.numerics.distributions import compute_normal_cdf
from jaxreg.numerics.stacks import (
    compute_binary_scale,
    divide,
    make_even_slices,
    select_datasets,
    sum_squares,
)

# The level rises over these numbers of rows. In fewer, the test has little power to lose.
_ALPHAS = (0.01, 0.05)
_ALPHA_ROW_COUNTS = (10, 20)
# A variance that is too small by this fraction costs a 95% interval 0.6 points of coverage.
_MIN_INFLATION = 0.05
# The weight of lag 2 rises from 0 to 1 over these numbers of rows.
_SECOND_LAG_ROW_COUNTS = (30, 100)
# Lag 1 alone counts if its z score passes by this margin, which adds under 0.1% of false alarms.
_FIRST_LAG_MARGIN = 1.0
_MIN_SERIES_CORRELATION = 0.4
_MAX_RESET_FRACTION = 0.2
_MIN_RESET_SIZE = 3


def compute_serial_alpha(row_counts: np.ndarray) -> np.ndarray:
    """Return the significance level of `compute_serial_p_value`."""
    return np.interp(row_counts, _ALPHA_ROW_COUNTS, _ALPHAS)


def compute_second_lag_weight(row_counts: np.ndarray | int) -> np.ndarray:
    """Return the weight of lag 2 beside lag 1. A short series has too little power to share."""
    return np.asarray(np.interp(row_counts, _SECOND_LAG_ROW_COUNTS, (0, 1)))


def compute_serial_p_value(
    correlations: Float[np.ndarray, "datasets 2"], row_counts: Int[np.ndarray, " datasets"]
) -> Float[np.ndarray, " datasets"]:
    """Test the sum of the `correlations`, which is what inflates the variance of a mean."""
    n = np.maximum(row_counts, 4)
    weight = compute_second_lag_weight(n)
    first, second = (correlations * np.sqrt(n * (n + 2.0))[:, None]).T
    z = (first + weight * second) / np.sqrt(n - 2 + weight**2 * (n - 3))
    return compute_normal_cdf(-np.maximum(z, first / np.sqrt(n - 2) - _FIRST_LAG_MARGIN))


def find_large_correlations(correlations: Float[np.ndarray, "datasets 2"]) -> np.ndarray:
    """Flag the data sets in which `correlations` could matter to the estimates of some design."""
    return 2 * np.abs(correlations).sum(axis=-1) > _MIN_INFLATION


def confirm_serial_evidence(
    linearization: Linearization, correlations: Float[np.ndarray, "datasets 2"]
) -> Bool[np.ndarray, " datasets"]:
    """Flag the data sets whose `correlations` inflate a variance, and are not due to sorting."""
    data = linearization.data
    is_confirmed = np.zeros(len(correlations), bool)
    arrays = linearization.q, data.x.values, data.y

    def confirm_block(block: RowBlock) -> None:
        q, x, y = map(block.gather_rows, arrays)
        is_inflated = _find_inflated_variances(q, correlations[block.datasets])
        is_sorted_by_y = _is_sorted(y) & ~_has_trend(x).any(axis=-1)
        is_confirmed[block.datasets] = is_inflated & ~is_sorted_by_y

    blocks = iterate_row_blocks(data.used, len(correlations), linearization.q[0].size)
    run_host_blocks(confirm_block, list(blocks))
    return is_confirmed


def find_series(
    data: Observations, correlations: Float[np.ndarray, "datasets 2"]
) -> Bool[np.ndarray, " datasets"]:
    """Flag the data sets whose residuals' `correlations`, or those of a column of x, are strong."""
    is_series = correlations.max(axis=-1) > _MIN_SERIES_CORRELATION
    x = data.x.values
    for block in iterate_row_blocks(data.used, len(correlations), x[0].size):
        values = block.gather_rows(x)
        values = values - values[..., :1]
        values /= compute_binary_scale(values)[..., None]
        # Von Neumann's ratio, which is 2 less twice the correlation.
        ratios = divide(sum_squares(np.diff(values)), values.var(axis=-1) * values.shape[-1])
        is_series[block.datasets] |= (1 - ratios / 2 > _MIN_SERIES_CORRELATION).any(axis=-1)
    return is_series


def _find_inflated_variances(q: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Flag the data sets where some linear function of δ gains `_MIN_INFLATION` of variance.

    It is to first order in the positive `correlations`, and depends on no origin of x.
    """
    products = sum(
        np.maximum(correlation, 0)[:, None, None] * (q[..., lag:] @ q[..., :-lag].mT)
        for lag, correlation in enumerate(correlations.T, 1)
    )
    inflation = products + np.swapaxes(products, 1, 2)
    # The diagonal bounds the largest eigenvalue from below, which decides most data sets.
    is_inflated = (np.diagonal(inflation, 0, 1, 2) > _MIN_INFLATION).any(axis=-1)
    is_inflated[~is_inflated] = np.linalg.eigvalsh(inflation[~is_inflated])[:, -1] > _MIN_INFLATION
    return is_inflated


def _is_sorted(values: Float[np.ndarray, "datasets n"]) -> np.ndarray:
    """Return whether `values` are sorted in either direction, overall or within categories.

    Between categories they reset in a few large steps. A series that drifts steps back in small
    ones.
    """
    steps = np.diff(values)
    steps *= np.where(np.sign(steps).sum(axis=-1, keepdims=True) < 0, -1, 1)
    forward_count = np.count_nonzero(steps > 0, axis=-1)
    reset_count = np.count_nonzero(steps < 0, axis=-1)
    forward_size = np.maximum(steps, 0).sum(axis=-1) / np.maximum(forward_count, 1)
    reset_total = np.maximum(-steps, 0).sum(axis=-1)
    has_few_resets = reset_count <= _MAX_RESET_FRACTION * (forward_count + reset_count)
    return has_few_resets & (reset_total >= _MIN_RESET_SIZE * forward_size * reset_count)


def _has_trend(values: np.ndarray) -> np.ndarray:
    """Return whether the steps in one direction outnumber those in the other by half the rows."""
    signs = np.sign(np.diff(values))
    return 2 * np.abs(signs.sum(axis=-1)) >= signs.shape[-1]


class RowBlock:
    """Data sets that use equally many rows. Without their unused rows, they are one array."""

    def __init__(self, datasets: np.ndarray, used: Bool[np.ndarray, "datasets n"]) -> None:
        """Describe the data sets at the indices `datasets`, of a stack whose rows are `used`."""
        self.datasets = datasets
        used = select_datasets(used, datasets)
        self._rows = None if used.all() else np.nonzero(used)[1].reshape(len(used), -1)

    def gather_rows(self, stack: np.ndarray) -> np.ndarray:
        """Return the used rows of these data sets, from the last axis of `stack`."""
        values = select_datasets(stack, self.datasets)
        if self._rows is None:
            return values
        rows = np.expand_dims(self._rows, tuple(range(1, stack.ndim - 1)))
        return np.take_along_axis(values, rows, axis=-1)

    def scatter_rows(self, values: np.ndarray, stack: Float[np.ndarray, "datasets n"]) -> None:
        """Write `values` to the used rows of these data sets in `stack`."""
        if self._rows is None:
            stack[self.datasets] = values
        else:
            stack[self.datasets[:, None], self._rows] = values


def iterate_row_blocks(
    used: Bool[np.ndarray, "datasets n"], dataset_count: int, dataset_size: int
) -> Iterator[RowBlock]:
    """Divide the data sets that have any rows into blocks that fit in a processor's cache."""
    row_counts = np.broadcast_to(used.sum(axis=-1), dataset_count)
    for row_count in np.unique(row_counts[row_counts > 0]):
        datasets = np.flatnonzero(row_counts == row_count)
        for block in make_even_slices(len(datasets), BLOCK_VALUES // max(dataset_size, 1)):
            yield RowBlock(datasets[block], used)
