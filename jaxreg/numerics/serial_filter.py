"""The map from innovations to a stationary autoregression, on the host, in time linear in the rows.

Its inverse is a banded triangular matrix. LAPACK solves that for a few long series, and a loop over
the rows for many short ones.
"""

__lazy_modules__ = ["scipy.linalg.lapack"]

from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import get_lapack_funcs

from jaxreg.numerics.autoregression import compute_prediction_filters
from jaxreg.numerics.stacks import prefers_interleaving


class SerialFilter:
    """The lower Cholesky factor L of each data set's correlation matrix. Values must be finite."""

    def __init__(self, partials: Float[np.ndarray, "datasets k"], row_count: int) -> None:
        """Describe `row_count` rows of the series that have these partial autocorrelations."""
        self._order = partials.shape[1]
        self._coefficients, variances = compute_prediction_filters(partials)
        self._is_interleaved = prefers_interleaving((len(partials), row_count))
        history_lengths = np.minimum(np.arange(row_count), self._order)
        self._innovation_sd = np.sqrt(variances).T[history_lengths].T[:, None]

    def apply_factor(self, values: Float[np.ndarray, "datasets m n"]) -> np.ndarray:
        """Return L times each of `values`: the series that has those innovations."""
        if not self._is_interleaved:
            return self._solve_bands(values * self._innovation_sd, "N")
        rows = np.multiply(values, self._innovation_sd, order="F").T
        for index in range(1, len(rows)):
            weights = self._history_weights[min(index, self._order)]
            rows[index] += np.einsum("lmd,lmd->md", weights, rows[index - len(weights) : index])
        return rows.T

    def apply_transpose(self, values: Float[np.ndarray, "datasets m n"]) -> np.ndarray:
        """Return the loadings on the innovations of sums that have these loadings on the rows."""
        values = np.broadcast_to(values, (len(self._innovation_sd), *values.shape[1:]))
        if not self._is_interleaved:
            return self._solve_bands(values, "T") * self._innovation_sd
        rows = values.T.copy()
        for index in range(len(rows) - 1, 0, -1):
            weights = self._history_weights[min(index, self._order)]
            rows[index - len(weights) : index] += weights * rows[index]
        rows *= self._innovation_sd.T
        return rows.T

    @cached_property
    def _history_weights(self) -> list[Float[np.ndarray, "length 1 datasets"]]:
        """For each length of history, the coefficients of its rows, from the earliest."""
        return [
            self._coefficients[:, length, :length].T[::-1, None].copy()
            for length in range(self._order + 1)
        ]

    @cached_property
    def _bands(self) -> np.ndarray:
        """LAPACK's band storage: column t holds the coefficients of row t in the rows after it."""
        order = self._order
        dataset_count, _, row_count = self._innovation_sd.shape
        bands = np.zeros((dataset_count, row_count, order + 1))
        for lag in range(1, min(order + 1, row_count)):
            band = bands[:, :-lag, lag]
            band[:] = -self._coefficients[:, -1:, lag - 1]
            # The first rows have a shorter history.
            band[:, : order - lag] = -self._coefficients[:, lag : min(order, row_count), lag - 1]
        return bands.reshape(-1, order + 1).T

    def _solve_bands(self, values: np.ndarray, transpose: str) -> np.ndarray:
        count = values.shape[1]
        columns = values.swapaxes(0, 1).reshape(count, -1).T
        (solve,) = get_lapack_funcs(("tbtrs",), (self._bands,))
        solution, _ = solve(self._bands, columns, uplo="L", trans=transpose, diag="U")
        return solution.T.reshape(count, len(values), -1).swapaxes(0, 1)
