"""The joint analytic errors of a linearised fit's parameters and nuisance parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.estimates.covariance import CovarianceEstimator
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.state_errors import Gradients, StateErrors
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.stacks import (
    compute_weighted_mean,
    concatenate_stacks,
    divide,
    propagate_errors,
    sum_by_group,
)

# Only the standard errors of nuisance intervals are read, and they do not depend on the tail.
_ANY_TAIL = 0.025


@dataclass(frozen=True, eq=False)
class LinearizedStateErrors(StateErrors):
    """δ and each nuisance parameter keep the errors that the fit reports for them."""

    estimate: Estimate
    uncertainty: CovarianceEstimator
    step_to_state: Float[np.ndarray, "datasets p p"] | None
    """The change in a state's coordinates for a step δ; None if they are δ itself."""
    estimate_dependence: Callable[[str | None], Float[np.ndarray, "datasets r r"] | None]
    """Returns a covariance of which only the correlations are used; None if there are none."""

    @cached_property
    def scale(self) -> np.ndarray:
        estimate = self.estimate
        layout = estimate.layout
        scale = np.repeat(estimate.noise_sd[:, None], layout.size, axis=1)
        scale[:, layout.noise_index] /= np.sqrt(2 * np.maximum(estimate.data.n_used, 1))
        if len(layout.nuisance_names) > 1:
            scale[:, layout.extra_nuisance] = self._compute_nuisance_stderr("classical")[:, 1:]
        return scale

    def convert_gradients(self, gradients: np.ndarray) -> Gradients:
        if self.step_to_state is None:
            return gradients
        layout = self.estimate.layout
        steps = gradients[..., layout.coordinates] @ self.step_to_state
        return concatenate_stacks(steps, gradients[..., layout.nuisance])

    def compute_stderr(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        steps = gradients[..., self.estimate.layout.coordinates]
        stderr = self.uncertainty.compute_function_errors(steps, kind)
        if not self._uses_nuisance(gradients):
            return stderr
        joint = propagate_errors(gradients, self._compute_joint_covariance(gradients, kind))
        return np.where(np.isnan(stderr), np.nan, joint)

    def compute_covariance(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        if self._uses_nuisance(gradients):
            return gradients @ self._compute_joint_covariance(gradients, kind) @ gradients.mT
        steps = gradients[..., self.estimate.layout.coordinates]
        return steps @ self.uncertainty.compute_step_covariance(kind) @ steps.mT

    def compute_df(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        steps = np.nan_to_num(gradients[..., self.estimate.layout.coordinates], posinf=0, neginf=0)
        return self.uncertainty.compute_function_df(steps, kind)

    def _uses_nuisance(self, gradients: Gradients) -> bool:
        return bool((np.abs(gradients[..., self.estimate.layout.nuisance]) > 0).any())

    def _compute_nuisance_stderr(
        self, kind: str | None, gradients: Gradients | None = None
    ) -> Float[np.ndarray, "datasets m"]:
        """Return 0 for a parameter that has no error, but raise if `gradients` depend on it."""
        layout = self.estimate.layout
        intervals = self.estimate.compute_nuisance_intervals(_ANY_TAIL, kind)
        stderr = np.zeros((self.estimate.dataset_count, len(layout.nuisance_names)))
        for index, name in enumerate(layout.nuisance_names):
            if name in intervals:
                stderr[:, index] = intervals[name].stderr
            elif (
                gradients is not None and (np.abs(gradients[..., layout.get_index(name)]) > 0).any()
            ):
                raise ValueError(
                    f"The {name!r} of {self.estimate.family!r} has no analytic standard error. "
                    "Use `bootstrap(fit).derive(fn)`."
                )
        return stderr

    def _compute_joint_covariance(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        layout = self.estimate.layout
        steps = layout.coordinates
        nuisance = layout.nuisance
        stderr = self._compute_nuisance_stderr(kind, gradients)
        covariance = np.zeros((len(stderr), layout.size, layout.size))
        covariance[:, steps, steps] = self.uncertainty.compute_step_covariance(kind)
        covariance[:, nuisance, nuisance] = stderr[..., None] ** 2 * np.eye(stderr.shape[1])
        if (dependence := self.estimate_dependence(kind)) is None:
            return covariance
        # Each block is whitened and then given its own errors, which keeps the whole definite.
        dependence = np.nan_to_num(dependence, posinf=0, neginf=0)
        sd = np.sqrt(np.abs(np.einsum("...ii->...i", dependence[:, nuisance, nuisance])))
        factors = np.where(sd > 0, divide(stderr, sd), 0)[:, None]
        rescale = _compute_matrix_power(covariance[:, steps, steps], 0.5)
        rescale = rescale @ _compute_matrix_power(dependence[:, steps, steps], -0.5)
        cross = rescale @ dependence[:, steps, nuisance] * factors
        covariance[:, steps, nuisance] = cross
        covariance[:, nuisance, steps] = cross.mT
        off_diagonal = dependence[:, nuisance, nuisance] * (1 - np.eye(stderr.shape[1]))
        covariance[:, nuisance, nuisance] += off_diagonal * factors * factors.mT
        return covariance


def estimate_residual_dependence(linearization: Linearization) -> Float[np.ndarray, "datasets r r"]:
    """Return the covariance of the scores of δ and of the noise sd, which skewed noise links."""
    data = linearization.data
    z = divide(linearization.residuals, linearization.noise_sd[:, None])
    deviations = np.where(data.used, z**2 - compute_weighted_mean(z**2, data.used), 0)
    scores = np.concatenate([linearization.q * z[:, None], deviations[:, None]], axis=1)
    scores = sum_by_group(scores, data.groups)
    return scores @ scores.mT


def _compute_matrix_power(matrices: np.ndarray, power: float) -> np.ndarray:
    """Raise symmetric `matrices` to `power`, leaving out the directions in which they are 0."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrices))
    is_positive = values > values.shape[-1] * EPS * np.abs(values[:, -1:])
    powers = np.where(is_positive, np.where(is_positive, values, 1) ** power, 0)
    return vectors * powers[:, None] @ vectors.mT
