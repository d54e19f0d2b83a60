"""Simulation from a Gaussian process: a new curve from its prior, with new noise."""

from dataclasses import replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.engine.random import derive_key, draw_normals
from jaxreg.models.gp import exact
from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.problem import GPProblem, get_likelihood_module
from jaxreg.models.gp.rows import GPRows
from jaxreg.models.gp.solution import GPSolution

_MAX_BLOCK_SIZE = 1024
_MAX_BLOCK_ELEMENTS = 2**22
_MAX_BLOCK_BYTES = 2**32


class ResponseSampler:
    """Draws resamples of the one data set of `truth`, up to `block_size` at a time.

    A resample is the Cholesky factor of the rows' covariance, in their own order, times standard
    normals. So a seed gives the same resamples with either exact solver. Above `exact.MAX_ROWS`
    rows, that factor is too large, and the state-space solver uses that of the sorted rows.
    """

    def __init__(self, truth: GPSolution, block_size: int | None = None) -> None:
        problem = truth.problem
        max_size = min(
            _MAX_BLOCK_ELEMENTS // problem.padded_rows.y.shape[1],
            _MAX_BLOCK_BYTES // problem.evaluation_bytes,
        )
        self.truth = truth
        self.block_size = block_size or min(max(max_size, 1), _MAX_BLOCK_SIZE)

    def draw_resamples(self, key: np.ndarray, stream_index: int, resamples: slice) -> GPProblem:
        """Return the `resamples` of the stream `stream_index`, as a stack that shares its x.

        The compiled function always draws `block_size` resamples, and any excess is discarded.
        """
        truth = self.truth
        problem = truth.problem
        n = problem.rows.y.shape[1]
        count = resamples.stop - resamples.start
        factor = self._unsorted_factor
        function = _draw_responses if factor is None else _draw_standard_normals
        call = BatchedCall(function, problem.layout.covariance, (self.block_size,))
        words = np.array([[*key, stream_index, resamples.start, n]], np.uint32)
        extra_bytes = 32 * self.block_size * problem.padded_rows.y.shape[1]
        draws = problem.run_batch(
            call, np.zeros(1, int), truth.theta, words, extra_bytes=extra_bytes
        )
        y = draws[0, :count, :n]
        if factor is not None:
            y = np.where(problem.rows.used, y @ factor[:n, :n], 0)
        copies = problem.absorb_coefficients(truth.coefficients).select_datasets(
            np.zeros(count, int)
        )
        return replace(copies, rows=copies.rows._replace(y=y))

    @cached_property
    def _unsorted_factor(self) -> Float[np.ndarray, "n n"] | None:
        """The upper Cholesky factor, if the state-space solver's own would be in another order."""
        problem = self.truth.problem
        rows = problem.padded_rows
        if rows.order is None or problem.rows.y.shape[1] > exact.MAX_ROWS:
            return None
        if (np.diff(rows.order[rows.used]) > 0).all():
            return None
        return replace(self.truth, problem=problem.as_dense()).factors.upper_factor[0]


def compute_responses(problem: GPProblem) -> Float[np.ndarray, "datasets n"]:
    """Return the y of `problem` with its trend added back."""
    rows = problem.rows
    return np.where(rows.used, rows.y + problem.trend.compute_values(rows.x), 0)


def simulate_responses(truth: GPSolution, keys: np.ndarray) -> Float[np.ndarray, "keys n"]:
    """Return one simulated y for each of `keys`, from the single data set of `truth`."""
    sampler = ResponseSampler(truth, block_size=1)
    problems = (sampler.draw_resamples(key, 0, slice(0, 1)) for key in keys)
    return np.concatenate([compute_responses(problem) for problem in problems])


def _draw_standard_normals(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array], words: Array, count: int
) -> Array:
    """Return `count` vectors, with an entry for each row and then for each inducing point.

    `words` holds a key of two words, the index of the data set's stream, the index of the first
    resample, and the unpadded row count.
    """
    n = len(rows.y)
    m = 0 if rows.inducing is None else rows.inducing.shape[-1]
    resample_indices = words[3] + jnp.arange(count, dtype=jnp.uint32)
    keys = jax.vmap(partial(derive_key, words[:2], words[2]))(resample_indices)
    draws = jax.vmap(lambda key: draw_normals(key, n + m))(keys)
    # The inducing points' draws follow those of the unpadded rows, so padding does not change them.
    return jnp.hstack([draws[:, :n], lax.dynamic_slice_in_dim(draws, words[4], m, axis=1)])


def _draw_responses(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array], words: Array, count: int
) -> Array:
    """Return responses with a mean of 0, for the result of `_draw_standard_normals`."""
    normals = _draw_standard_normals(covariance, theta, rows, words, count)
    y = get_likelihood_module(rows).transform_normals(covariance, theta, rows, normals)
    return jnp.where(rows.used[None], y, 0)
