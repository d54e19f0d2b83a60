"""Selection of inducing points among the rows, to minimize the unexplained prior variance.

That variance is the trace penalty of the variational bound. This is a pivoted Cholesky
factorization that draws a few candidate pivots in proportion to their residual variance
(Chen et al. 2025), and keeps the one that reduces the trace most.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.engine.resident import ResidentStacks
from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.padding import compute_padded_inducing_count
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.rows import compute_cross_covariance
from jaxreg.models.gp.sparse import INDUCING_JITTER
from jaxreg.models.gp.subsets import choose_random_rows, select_rows

_CANDIDATES_PER_PIVOT = 8
_MIN_POOL_SIZE = 4000
_POOL_ROWS_PER_POINT = 8


def choose_inducing_points(
    problem: GPProblem, theta: np.ndarray, inducing_count: int
) -> Float[np.ndarray, "datasets d m"]:
    """Return `inducing_count` points for each data set, given an approximate `theta` for each."""
    row_count = problem.rows.y.shape[1]
    pool_size = min(row_count, max(_MIN_POOL_SIZE, _POOL_ROWS_PER_POINT * inducing_count))
    pool = select_rows(problem, choose_random_rows(problem, pool_size)).rows
    # Each pivot depends only on those before it, so padding does not change the result.
    pivot_count = compute_padded_inducing_count(inducing_count)
    padded_length = compute_padded_size(pool_size)
    offsets = np.random.default_rng(0).random((1, pivot_count, 1))
    uniforms = (np.arange(_CANDIDATES_PER_PIVOT) + offsets) / _CANDIDATES_PER_PIVOT
    x = pad_rows(pool.x, None, size=padded_length)
    used = pad_rows(pool.used, size=padded_length)
    call = BatchedCall(_choose_pivots, problem.layout.covariance)
    points = call.run_batch(
        ResidentStacks((x, used)),
        np.arange(len(theta)),
        (theta, uniforms),
        16 * pivot_count * padded_length,
    )
    return points[..., :inducing_count]


def _choose_pivots(
    covariance: CovarianceFunction, theta: Array, pool: tuple[Array, Array], uniforms: Array
) -> Array:
    """Return one point of `pool` for each row of `uniforms`, which draws its candidates."""
    x, used = pool
    prior_variances = jnp.where(used, covariance(theta, x, x), 0)
    floor = INDUCING_JITTER * prior_variances.sum() / used.sum()

    def add_pivot(
        state: tuple[Array, Array], step: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        factor, residual_variances = state
        step_index, draws = step
        cumulative = jnp.cumsum(residual_variances)
        candidates = (cumulative[None] < draws[:, None] * cumulative[-1]).sum(axis=1)
        columns = compute_cross_covariance(covariance, theta, x[:, candidates], x)
        columns -= factor[:, candidates].T @ factor
        pivot_sds = jnp.sqrt(residual_variances[candidates] + floor)[:, None]
        columns *= jnp.where(used[None], 1.0, 0.0) / pivot_sds
        best = jnp.argmax((columns**2).sum(axis=1))
        residual_variances = jnp.maximum(residual_variances - columns[best] ** 2, 0)
        residual_variances = residual_variances.at[candidates[best]].set(0)
        return (factor.at[step_index].set(columns[best]), residual_variances), candidates[best]

    initial_state = jnp.zeros((len(uniforms), len(used))), prior_variances
    return x[:, lax.scan(add_pivot, initial_state, (jnp.arange(len(uniforms)), uniforms))[1]]
