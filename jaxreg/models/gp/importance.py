"""A few values of the hyperparameters that represent their error, by adaptive importance sampling.

The prior of each logarithm is a Laplace distribution about its typical size. Below that size it is
flat in an amplitude or a length, and in the noise variance. So the posterior is proper even if the
likelihood is greatest at 0.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.models.gp.curvature import Curvature
from jaxreg.models.gp.rows import NOISE_INDEX
from jaxreg.models.gp.solution import GPSolution
from jaxreg.numerics.stacks import make_slices, sum_squares

NODE_COUNT = 16
# With more rows than either limit, the error in the hyperparameters widens a band very little.
_MAX_ROWS_PER_HYPERPARAMETER = 100
_MAX_ROWS = 500
_ROUND_SIZE = 32
_MAX_ROUNDS = 8
_TARGET_EFFECTIVE_SIZE = 40
_PROPOSAL_INFLATION = 1.15
_MAX_LOG_STDERR = 1.5
_SCAN_STEPS = np.arange(19)
_MAX_LOSS_INCREASE = 15


class HyperparameterNodes(NamedTuple):
    """Equally weighted values from the posterior of θ."""

    theta: Float[np.ndarray, "datasets nodes theta"]
    rms_theta: Float[np.ndarray, "datasets theta"]
    """The posterior root mean square of each entry."""


def find_uncertain_datasets(solution: GPSolution) -> Bool[np.ndarray, " datasets"]:
    """Flag the fits that tuned hyperparameters on few enough rows for their error to matter."""
    problem = solution.problem
    max_rows = min(_MAX_ROWS_PER_HYPERPARAMETER * len(problem.free_indices), _MAX_ROWS)
    return ~solution.failed & (problem.n_used <= max_rows)


def sample_hyperparameters(solution: GPSolution, curvature: Curvature) -> HyperparameterNodes:
    """Return the nodes of each data set, which are its tuned values unless it is uncertain."""
    nodes = HyperparameterNodes(
        np.repeat(solution.theta[:, None], NODE_COUNT, axis=1), solution.theta.copy()
    )
    uncertain = np.flatnonzero(find_uncertain_datasets(solution))
    dataset_cost = _MAX_ROUNDS**2 * _ROUND_SIZE * solution.theta.shape[1]
    for block in make_slices(len(uncertain), dataset_cost):
        datasets = uncertain[block]
        with np.errstate(all="ignore"):
            posterior = _LogPosterior(solution, datasets)
            points, weights = _sample_posterior(posterior, *posterior.build_proposal(curvature))
        theta = posterior.compute_theta(np.arange(len(datasets))[:, None], points)
        # A data set none of whose samples fit keeps its tuned values.
        is_valid = weights.sum(axis=-1) > 0
        rms = np.sqrt(weights[:, None] @ theta**2)[:, 0]
        nodes.theta[datasets[is_valid]] = _resample_nodes(theta, weights)[is_valid]
        nodes.rms_theta[datasets[is_valid]] = rms[is_valid]
    return nodes


class _LogPosterior:
    """The posterior of some data sets, in the log of each free entry over its typical size."""

    def __init__(self, solution: GPSolution, datasets: np.ndarray) -> None:
        self._solution = solution
        self._datasets = datasets
        problem = solution.problem
        self._free = problem.free_indices
        index = np.ix_(datasets, self._free)
        self._shifts = problem.shifts[index]
        self._lower, self._upper = (limits[index] for limits in problem.limits)
        typical = np.clip(problem.typical_sizes[index], self._lower, self._upper)
        self._units = typical - self._shifts
        self._tuned = np.log((solution.theta[index] - self._shifts) / self._units)

    def compute_theta(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return θ at `points`, for the data sets at the indices `members`, within its limits."""
        theta = self._solution.theta[self._datasets[members]]
        theta = np.broadcast_to(theta, (*points.shape[:-1], theta.shape[-1])).copy()
        values = self._shifts[members] + self._units[members] * np.exp(np.minimum(points, 100))
        theta[..., self._free] = np.clip(values, self._lower[members], self._upper[members])
        return theta

    def compute_log_density(
        self, members: np.ndarray, points: Float[np.ndarray, "members count free"]
    ) -> Float[np.ndarray, "members count"]:
        """Return the log density up to a constant, with the mean's coefficients integrated out."""
        solution = self._solution
        theta = self.compute_theta(members[:, None], points)
        datasets = self._datasets[members].repeat(points.shape[1])
        evaluation = solution.problem.evaluate_loss(
            datasets, theta.reshape(len(datasets), -1), gradient=False, rescale=False
        )
        increase = evaluation.loss - solution.loss[datasets]
        log_density = -increase - np.linalg.slogdet(evaluation.information)[1] / 2
        is_plausible = np.isfinite(log_density) & (increase < _MAX_LOSS_INCREASE + len(self._free))
        log_density = np.where(is_plausible, log_density, -np.inf).reshape(points.shape[:2])
        is_noise = solution.problem.kinds[self._free] == "noise"
        return log_density - np.abs(points) @ np.where(is_noise, 2, 1)

    def build_proposal(self, curvature: Curvature) -> tuple[np.ndarray, np.ndarray]:
        """Return a first mean and covariance: from the curvature, or a scan where that is flat."""
        free_count = len(self._free)
        is_noise = self._free == self._solution.theta.shape[1] - 1
        entries = np.where(is_noise, NOISE_INDEX, np.arange(free_count))
        values = self._units * np.exp(self._tuned)
        covariance = curvature.covariance[np.ix_(self._datasets, entries, entries)]
        covariance = covariance / values[:, None] / values[..., None]
        is_flat = curvature.flat[np.ix_(self._datasets, entries)]
        is_flat |= ~(np.einsum("dii->di", covariance) < _MAX_LOG_STDERR**2)
        identity = np.eye(free_count)
        covariance = np.where(is_flat[:, None] | is_flat[..., None], 2 * identity, covariance)
        # The prior has a variance of 2.
        covariance = np.linalg.solve(identity + covariance / 2, covariance)
        mean = self._tuned.copy()
        members, flat_entries = np.nonzero(is_flat)
        if len(members):
            tuned = self._tuned[members, flat_entries, None]
            grid = np.hstack([tuned, np.sign(tuned) * _SCAN_STEPS])
            is_scanned = identity[flat_entries, None] > 0
            points = np.where(is_scanned, grid[..., None], self._tuned[members, None])
            best = self.compute_log_density(members, points).argmax(axis=-1)
            mean[members, flat_entries] = grid[np.arange(len(grid)), best]
        return mean, covariance


def _sample_posterior(
    posterior: _LogPosterior, mean: np.ndarray, covariance: np.ndarray
) -> tuple[Float[np.ndarray, "datasets samples free"], Float[np.ndarray, "datasets samples"]]:
    """Return weighted samples, from rounds that each fit a Gaussian proposal to all earlier ones.

    Every data set uses the same random numbers, and stops once its own samples suffice.
    """
    dataset_count, free_count = mean.shape
    normals = np.random.default_rng(0).standard_normal((_MAX_ROUNDS, _ROUND_SIZE // 2, free_count))
    normals /= np.sqrt(np.mean(normals**2, axis=1, keepdims=True))
    points = np.zeros((dataset_count, _MAX_ROUNDS * _ROUND_SIZE, free_count))
    log_densities = np.zeros(points.shape[:2])
    weights = np.zeros(points.shape[:2])
    means = np.zeros((dataset_count, _MAX_ROUNDS, free_count))
    whiteners = np.zeros((*means.shape, free_count))
    active = np.arange(dataset_count)
    for index, half in enumerate(normals):
        stop = (index + 1) * _ROUND_SIZE
        ridge = 1e-10 * covariance * np.eye(free_count) + 1e-30 * np.eye(free_count)
        root = _PROPOSAL_INFLATION * np.linalg.cholesky(covariance + ridge).mT
        means[active, index] = mean
        whiteners[active, index] = np.linalg.inv(root)
        new_points = mean[:, None] + np.vstack([half, -half]) @ root
        points[active, stop - _ROUND_SIZE : stop] = new_points
        log_densities[active, stop - _ROUND_SIZE : stop] = posterior.compute_log_density(
            active, new_points
        )
        pool = points[active, :stop]
        log_proposal = _compute_log_mixture(
            pool, means[active, : index + 1], whiteners[active, : index + 1]
        )
        pool_weights = _normalize_weights(log_densities[active, :stop] - log_proposal)
        weights[active, :stop] = pool_weights
        effective_size = np.nan_to_num(1 / sum_squares(pool_weights), posinf=0)
        mean, covariance = _update_proposal(mean, covariance, pool, pool_weights, effective_size)
        needs_more = effective_size < _TARGET_EFFECTIVE_SIZE
        if not needs_more.any():
            break
        active, mean, covariance = active[needs_more], mean[needs_more], covariance[needs_more]
    return points, weights


def _compute_log_mixture(
    points: np.ndarray, means: np.ndarray, whiteners: np.ndarray
) -> np.ndarray:
    """Return the log of the sum of Gaussian densities, whose `whiteners` are triangular."""
    squares = sum_squares((points[:, None] - means[:, :, None]) @ whiteners)
    log_determinants = np.log(np.einsum("...ii->...i", whiteners)).sum(axis=-1, keepdims=True)
    return np.logaddexp.reduce(log_determinants - squares / 2, axis=1)


def _normalize_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1, or are all 0. Truncating the largest bounds their variance."""
    weights = np.nan_to_num(np.exp(log_weights - log_weights.max(axis=-1, keepdims=True)))
    max_weight = weights.sum(axis=-1, keepdims=True) / np.sqrt(weights.shape[-1])
    weights = np.minimum(weights, max_weight)
    return np.nan_to_num(weights / weights.sum(axis=-1, keepdims=True))


def _update_proposal(
    mean: np.ndarray,
    covariance: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    effective_size: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Move toward the moments of the weighted `points`, as far as their number allows."""
    fraction = (effective_size / (effective_size + mean.shape[-1]))[:, None]
    mean = mean + fraction * (weights[:, None] @ (points - mean[:, None]))[:, 0]
    deviations = points - mean[:, None]
    scatter = (weights[..., None] * deviations).mT @ deviations
    # With no plausible point, the proposal was too wide.
    retained = np.where(fraction > 0, 1 - fraction, 0.25)
    return mean, retained[..., None] * covariance + fraction[..., None] * scatter


def _resample_nodes(theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Select the samples at evenly spaced quantiles of the noise, which affects a band most."""
    order = np.argsort(theta[..., -2:].sum(axis=-1), kind="stable")
    cumulative = np.take_along_axis(weights, order, axis=-1).cumsum(axis=-1)
    levels = (np.arange(NODE_COUNT) + 0.5) / NODE_COUNT
    ranks = (cumulative[:, None, :-1] < levels[:, None]).sum(axis=-1)
    indices = np.take_along_axis(order, ranks, axis=-1)
    return np.take_along_axis(theta, indices[..., None], axis=1)
