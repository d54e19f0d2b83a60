"""The covariance of the hyperparameters, from the Hessian of the log marginal likelihood."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.models.gp.solution import GPSolution

# This second derivative in a logarithm corresponds to a standard error of a factor of about e³⁰.
_MIN_CURVATURE = 1e-3
# The limit on the relative bias of a variance, beyond which one Newton step does not measure it.
_MAX_RELATIVE_BIAS = 0.5


class Curvature(NamedTuple):
    """The inverse observed information of each data set's state, and related quantities."""

    covariance: Float[np.ndarray, "datasets p+1 p+1"]
    """With 0 for entries that are fixed or `flat`."""
    flat: Bool[np.ndarray, "datasets p+1"]
    """Entries with no standard error: on a bound, or with a curvature below `_MIN_CURVATURE`."""
    sensitivity: Float[np.ndarray, "datasets p+1 free"]
    """The derivative of the optimal state in the loss's gradient in the free entries of θ."""
    restricted_covariance: Float[np.ndarray, "datasets p+1 p+1"]
    """`covariance`, with the errors of the mean's parameters corrected for the bias of θ."""
    restricted_df: Float[np.ndarray, "datasets p+1"]
    """Satterthwaite's degrees of freedom for the mean's parameters, and infinity for the rest."""

    @property
    def stderr(self) -> np.ndarray:
        """The standard errors, with NaN where `flat`."""
        variances = np.maximum(np.einsum("...ii->...i", self.covariance), 0)
        return np.where(self.flat, np.nan, np.sqrt(variances))


@np.errstate(all="ignore")
def compute_curvature(solution: GPSolution) -> Curvature:
    """Take central differences of the analytic gradient, in the logarithms of the free entries."""
    problem = solution.problem
    theta = solution.theta
    free_indices = problem.free_indices
    free_count = len(free_indices)
    dataset_count, state_size = solution.states.shape
    theta_size = theta.shape[1]
    datasets = np.arange(len(theta))
    lower, upper = problem.bounds[:, free_indices]
    scales = np.where((lower < 0) & np.isfinite(lower), upper - lower, theta[:, free_indices])
    center = problem.evaluate_loss(datasets, theta, gradient=True, rescale=False)
    steps = np.clip(np.nan_to_num(center.roundoff) ** (1 / 3), 1e-4, 0.05)[:, None]
    steps = steps / (1 + 30 * problem.count_coherent_cycles(datasets, theta)[:, free_indices])

    perturbed = np.tile(theta[:, None, None], (1, free_count, 2, 1))
    perturbed[:, np.arange(free_count), :, free_indices] += (steps * scales).T[..., None] * [-1, 1]
    q = solution.coefficients.shape[1]
    derivatives = np.zeros((dataset_count, free_count, theta_size + q + q**2))
    if free_count:
        evaluation = problem.evaluate_loss(
            datasets.repeat(2 * free_count),
            perturbed.reshape(-1, theta_size),
            gradient=True,
            rescale=False,
        )
        information = evaluation.information.reshape(len(evaluation.loss), q**2)
        outputs = np.hstack([evaluation.gradient, evaluation.coefficients, information])
        outputs = outputs.reshape(dataset_count, free_count, 2, -1)
        derivatives = np.nan_to_num(outputs[:, :, 1] - outputs[:, :, 0]) / (2 * steps[..., None])
    hessian = derivatives[..., free_indices] * scales[:, None]
    hessian = (hessian + hessian.mT) / 2

    is_on_bound = (theta[:, free_indices] == lower) | (theta[:, free_indices] == upper)
    inverse, is_flat = _invert_hessian(hessian, is_on_bound)

    # The mean is profiled out, so it depends on the hyperparameters and also has its own error.
    mean_slice = slice(len(solution.hyperparameter_indices), -1)
    to_params = problem.trend.to_params
    state_indices = np.where(free_indices == theta_size - 1, state_size - 1, np.arange(free_count))
    jacobian = np.zeros((dataset_count, state_size, free_count))
    jacobian[:, state_indices, np.arange(free_count)] = scales
    jacobian[:, mean_slice] = to_params @ derivatives[..., theta_size : theta_size + q].mT
    mean_covariance = np.linalg.pinv(np.nan_to_num(center.information), hermitian=True)
    covariance = np.zeros((dataset_count, state_size, state_size))
    covariance[:, mean_slice, mean_slice] = to_params @ mean_covariance @ to_params.mT
    is_state_flat = np.repeat(solution.failed[:, None], state_size, axis=1)
    is_state_flat[:, state_indices] |= is_flat
    is_held = problem.trend.is_held
    is_held = is_held | (solution.states[:, mean_slice, None] == problem.trend.bounds).any(axis=-1)
    is_state_flat[:, mean_slice] |= is_held
    jacobian[:, mean_slice][is_held] = 0
    covariance[:, mean_slice][is_held] = 0
    sensitivity = -jacobian @ inverse * scales[:, None]
    theta_covariance = jacobian @ inverse @ jacobian.mT
    covariance += theta_covariance

    is_held_pair = (is_held[:, None] | is_held[..., None])[:, None]
    information_derivatives = derivatives[..., theta_size + q :].reshape(*scales.shape, q, q)
    sd_ratios = np.ones((dataset_count, state_size))
    df = np.full((dataset_count, state_size), np.inf)
    sd_ratios[:, mean_slice], df[:, mean_slice] = _correct_mean_errors(
        to_params, mean_covariance, np.where(is_held_pair, 0, information_derivatives), inverse
    )
    # The mean's own covariance is too small by the term that θ adds (Kenward and Roger 1997).
    restricted_covariance = covariance.copy()
    restricted_covariance[:, mean_slice, mean_slice] += theta_covariance[:, mean_slice, mean_slice]
    restricted_covariance *= sd_ratios[:, None] * sd_ratios[..., None]
    return Curvature(covariance, is_state_flat, sensitivity, restricted_covariance, df)


def _correct_mean_errors(
    to_params: Float[np.ndarray, "datasets q q"],
    mean_covariance: Float[np.ndarray, "datasets q q"],
    information_derivatives: Float[np.ndarray, "datasets free q q"],
    theta_covariance: Float[np.ndarray, "datasets free free"],
) -> tuple[Float[np.ndarray, "datasets q"], Float[np.ndarray, "datasets q"]]:
    """Return a factor for the standard error of each of the mean's parameters, and its df.

    The restricted loss adds half the log determinant of the mean's information. One Newton step
    in θ toward its minimum gives the relative bias of each variance. For white noise the results
    are exact: a factor of ``sqrt(n / (n - q))``, and ``n - q`` degrees of freedom.
    """
    loadings = to_params @ mean_covariance
    variances = np.vecdot(loadings, to_params)
    derivatives = -np.vecdot(loadings[:, None] @ information_derivatives, loadings[:, None])
    log_derivatives = np.nan_to_num(derivatives / variances[:, None]).mT
    gradient = np.einsum("dij,dfji->df", mean_covariance, information_derivatives) / 2
    projections = log_derivatives @ theta_covariance
    bias = np.clip(-np.matvec(projections, gradient), 0, _MAX_RELATIVE_BIAS)
    df = 2 * (1 - bias) / np.maximum(np.vecdot(projections, log_derivatives), 0)
    return (1 - bias) ** -0.5, np.maximum(df, 1)


def _invert_hessian(hessian: np.ndarray, is_on_bound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pseudo-inverse of `hessian`, and the mask of flat entries, for which it is 0."""
    is_flat = ~(np.einsum("...ii->...i", hessian) > _MIN_CURVATURE) | is_on_bound
    identity = np.eye(hessian.shape[-1])
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.nan_to_num(np.where(is_flat[:, None] | is_flat[..., None], identity, hessian))
    )
    is_singular = (eigenvalues < _MIN_CURVATURE)[:, None]
    is_flat |= np.where(is_singular, eigenvectors**2, 0).sum(axis=-1) > 0.01
    inverse = (eigenvectors / np.where(is_singular, np.inf, eigenvalues[:, None])) @ eigenvectors.mT
    return np.where(is_flat[:, None] | is_flat[..., None], 0, inverse), is_flat
