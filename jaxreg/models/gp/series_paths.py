"""Joint draws from the prior at the rows and at new points, in time linear in their number."""

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.padding import pad_rows
from jaxreg.engine.resident import ResidentStacks
from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.state_space.kalman import RowSystem
from jaxreg.models.gp.state_space.model import StateSpaceModel
from jaxreg.models.gp.state_space.scans import LaneLayout, propagate_inputs
from jaxreg.numerics.stacks import get_dataset

# The process noise is I - A Aᵀ, whose rounding error is below this times the state's size.
_PROCESS_NOISE_JITTER = 2e-15


def draw_prior_paths(
    solution: GPSolution,
    dataset: int,
    x: Float[np.ndarray, "d points"],
    term: CovarianceFunction | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "count n"], Float[np.ndarray, "count points"]]:
    """Return responses at the rows of one `dataset` with a mean of 0, and `term` at `x`."""
    covariance = solution.problem.layout.covariance
    model = StateSpaceModel.from_covariance(covariance)
    size = model.state_size
    theta = solution.theta[dataset]
    row_x = get_dataset(solution.problem.rows.x, dataset)[model.column]
    n = len(row_x)
    merged_x = np.concatenate([row_x, x[model.column]])
    if solution.failed[dataset]:
        return np.zeros((count, n)), np.full((count, x.shape[1]), np.nan)
    observations = np.concatenate(
        [model.make_observations(theta, row_x), model.make_observations(theta, merged_x[n:], term)]
    )
    order = np.argsort(merged_x, kind="stable")
    sorted_x = merged_x[order]
    transitions = model.make_transitions(theta, np.diff(sorted_x, prepend=sorted_x[0]))
    transitions[0] = 0
    identity = (1 + _PROCESS_NOISE_JITTER * size) * np.eye(size)
    roots = np.linalg.cholesky(identity - transitions @ transitions.mT)
    # Each path takes consecutive random numbers, so more paths extend fewer.
    noise_normals, state_normals = np.split(
        rng.standard_normal((count, n + len(order) * size)), [n], axis=1
    )
    inputs = np.einsum("nij,cjn->cin", roots, state_normals.reshape(count, size, -1))
    loadings = observations[order][:, model.loading_indices].T
    operand = ResidentStacks((pad_rows(sorted_x, None)[None], pad_rows(loadings)[None]))
    sorted_paths = BatchedCall(_propagate_path, covariance).run_batch(
        operand, np.zeros(count, int), (theta[None], pad_rows(inputs)), 64 * size * len(order)
    )
    paths = np.empty((count, len(order)))
    paths[:, order] = sorted_paths[:, : len(order)]
    return paths[:, :n] + np.sqrt(solution.precisions.noise[dataset]) * noise_normals, paths[:, n:]


def _propagate_path(
    covariance: CovarianceFunction, theta: Array, points: tuple[Array, Array], inputs: Array
) -> Array:
    """Return the curve at `points`, their sorted x and loadings, given the process noise."""
    model = StateSpaceModel.from_covariance(covariance)
    x, loadings = points
    layout = LaneLayout.from_shape(1, len(x), model.state_size)
    gaps = layout.compute_gaps(layout.split_rows(x[None]))
    systems = RowSystem(
        model.compute_coefficients(theta, gaps), list(map(layout.split_rows, loadings[:, None]))
    )
    path = propagate_inputs(model, layout, systems, layout.split_rows(inputs[None, :, None]))
    return layout.merge_rows(path)[0, 0]
