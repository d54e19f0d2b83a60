"""A curve as a Bayesian model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.engine.arrays import AnyArray
from jaxreg.estimates.bayesian import (
    CURVE_PRIOR_WIDTH,
    DEFAULT_PRIOR_WIDTH,
    DefaultPrior,
    Reparameterization,
)
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.families.glm import GLMFamily
from jaxreg.models.iterative.bayesian import IterativeBayesianModel
from jaxreg.models.iterative.likelihoods import PointwiseLikelihood
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.reparameterizations import ConditionallyLinear
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import apply_weights, compute_norm, divide, select_datasets

# A sign is taken as certain if the estimate is this many standard errors from 0.
_MIN_CERTAIN_Z = 5
# A prior of this width narrows a posterior by 1.4%.
_MIN_WIDTH_IN_ERRORS = 6


class CurveBayesianModel(IterativeBayesianModel):
    """The state is the parameters."""

    def __init__(self, estimate: FittedData, solution: IterativeSolution) -> None:
        super().__init__(estimate, solution)
        family = self.family
        if (
            isinstance(family, GLMFamily)
            and family.is_discrete
            and family.link_function.is_identity
        ):
            self.information_root = self._compute_count_information_root(family)
        lower = self.bounds[:, 0]
        self.bounds[:, 0] = np.where(self._is_prefactor, np.maximum(lower, 0), lower)

    def build_default_prior(self) -> DefaultPrior:
        """Return independent normals about the fit, much wider than the error that one row leaves.

        A prefactor's is in its logarithm, since it trades off with a rate over orders of magnitude.
        """
        is_log = self._is_prefactor
        width = CURVE_PRIOR_WIDTH * np.sqrt(np.maximum(self.data.n_used, 1))[:, None] * self._stderr
        if self.has_exponential_mean:
            width = np.fmin(width, self._compute_max_log_link_width())
        magnitudes = np.where(is_log, self.state, 1)
        log_width = np.minimum(width / magnitudes, 3 + 10 * self._stderr / magnitudes)
        sd = np.where(is_log, log_width, width)
        anchor = np.where(is_log, np.log(magnitudes), self.state)
        return DefaultPrior(np.eye(len(is_log)) / sd[..., None], anchor, is_log)

    def compute_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray
    ) -> tuple[AnyArray, None]:
        parameterization = self.solution.parameterization
        assert isinstance(parameterization, CurveParameterization)
        return parameterization.evaluate_on_device(x, states), None

    def make_reparameterization(
        self, is_unbounded: np.ndarray, prior_precision: np.ndarray, is_retry: bool
    ) -> tuple[Reparameterization, Any] | None:
        # It doubles the cost of a step, so it waits until the original coordinates have failed.
        likelihood = self.likelihood
        if (
            not is_retry
            or not isinstance(likelihood, PointwiseLikelihood)
            or self.family.has_link_scale
        ):
            return None
        stderr = self._stderr[np.argmax(self.is_usable)]
        jacobians = self._compute_unit_jacobians(np.diag(stderr, -1)[:, :-1])
        is_constant = compute_norm(jacobians[1:] - jacobians[:1]) < 1e-10
        indices: list[int] = []
        for index in np.flatnonzero(is_unbounded).tolist():
            if is_constant[np.ix_([*indices, index], [*indices, index])].all():
                indices.append(index)
        if not indices:
            return None
        kernel = replace(likelihood.kernel, repairs_jacobian=False)
        data = self.likelihood_data, prior_precision[:, indices], self.state[:, indices]
        return ConditionallyLinear(kernel, tuple(indices)), data

    def _compute_max_log_link_width(self) -> Float[np.ndarray, "datasets k"]:
        """Return the sds that move some row's log mean by `DEFAULT_PRIOR_WIDTH`, if still weak."""
        jacobian = self.solution.parameterization.compute_jacobian(
            self.solution.problem.x, self.state[:, None]
        )[:, 0]
        slopes = np.abs(apply_weights(jacobian, self.data.used[:, None])).max(axis=-1)
        return np.maximum(divide(DEFAULT_PRIOR_WIDTH, slopes), _MIN_WIDTH_IN_ERRORS * self._stderr)

    def _compute_count_information_root(self, family: GLMFamily) -> np.ndarray:
        """Floor the variance, since a mean of 0 would claim unlimited information."""
        problem = self.solution.problem
        parameterization = self.solution.parameterization
        mean = parameterization.compute_predictor(problem.x, self.state[:, None])[:, 0]
        jacobian = parameterization.compute_jacobian(problem.x, self.state[:, None])[:, 0]
        sizes = problem.sqrt_weights**2
        variance = (
            family.compute_variance(self.estimate.build_response_params(mean)) / self.data.row_sizes
        )
        # The data allow about one count in all.
        variance = np.maximum(variance, divide(0.5, sizes.sum(axis=-1, keepdims=True)))
        return compute_qr_r(np.nan_to_num(jacobian * np.sqrt(sizes / variance)[:, None]).mT)

    @cached_property
    def _stderr(self) -> Float[np.ndarray, "datasets k"]:
        identity = np.eye(self.state.shape[-1])
        root = np.where(self.is_usable[:, None, None], self.information_root, identity)
        return compute_norm(np.linalg.inv(root))

    @np.errstate(all="ignore")
    def _compute_unit_jacobians(self, steps: np.ndarray) -> Float[np.ndarray, "m k n"]:
        """Return the first usable fit's Jacobian after each of `steps`, over its first norms."""
        dataset = int(np.argmax(self.is_usable))
        solution = self.solution
        x, parameterization = select_datasets(
            (solution.problem.x, solution.parameterization), [dataset]
        )
        states = (self.state[dataset] + steps)[None]
        jacobians = parameterization.compute_jacobian(x, states)[0]
        return jacobians / compute_norm(jacobians[:1])[..., None]

    @cached_property
    def _is_prefactor(self) -> Bool[np.ndarray, " k"]:
        """Flags a parameter that multiplies the whole curve, and is certainly positive."""
        k = self.state.shape[-1]
        with np.errstate(all="ignore"):
            doubled = self.state[:, None] * (1 + np.eye(k + 1, k, -1))
            curves = self.solution.parameterization.compute_predictor(
                self.solution.problem.x, doubled
            )
            errors = compute_norm(curves[:, 1:] - 2 * curves[:, :1])
            doubles_curve = errors <= 1e-12 * compute_norm(curves[:, :1])
            is_positive = compute_norm(self.information_root.mT) * self.state > _MIN_CERTAIN_Z
        return (doubles_curve & is_positive)[self.is_usable].all(axis=0)
