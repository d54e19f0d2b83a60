"""A fitted model's likelihood at any parameters, as a pure JAX function.

It is for samplers: trace it in float64, and differentiate or `vmap` it. `params` and
`noise_sd` are in the user's units, with `params` in the order of the fit's names.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.problem import get_likelihood_module
from jaxreg.models.gp.rows import NOISE_INDEX, GPRows, LossEvaluation
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.trend import Trend


class GPDensityData[A: (np.ndarray, Array)](NamedTuple):
    """The padded data of one data set, or of a stack, where a first axis of length 1 is shared."""

    rows: GPRows[A]
    trend: Trend
    theta: Float[A, "*datasets theta"]


@dataclass(frozen=True)
class GPDensity:
    """Hashable, and equal for equal models. Its methods take the `data` of one data set."""

    covariance: CovarianceFunction
    hyperparameter_indices: tuple[int, ...]

    @classmethod
    def from_solution(cls, solution: GPSolution) -> tuple[Self, GPDensityData[np.ndarray]]:
        """Split `solution` into a static density and a stack of data."""
        problem = solution.problem
        density = cls(problem.layout.covariance, tuple(solution.hyperparameter_indices.tolist()))
        return density, GPDensityData(problem.padded_rows, problem.trend, solution.theta)

    def compute_log_likelihood(
        self, data: GPDensityData[Array], params: Array, noise_sd: Array
    ) -> Float[Array, ""]:
        """Return the log marginal likelihood, or for a sparse model its lower bound."""
        rows = self._subtract_mean(data, params)
        theta = self._build_theta(data, params, noise_sd)
        rows_without_y = rows._replace(y=None)  # type: ignore[arg-type]
        return -_compute_loss(self.covariance, theta, rows.y, rows_without_y)

    def compute_variance_ratio(
        self, data: GPDensityData[Array], params: Array, noise_sd: Array
    ) -> Array:
        """Return the approximate prior variance of the mean of y, relative to that of the fit."""
        rows = data.rows
        fitted_theta = jnp.asarray(data.theta)
        variance, fitted_variance = (
            jnp.where(rows.used, self.covariance(theta, rows.x, rows.x), 0).sum()
            + theta[NOISE_INDEX] ** 2
            for theta in (self._build_theta(data, params, noise_sd), fitted_theta)
        )
        return variance / fitted_variance

    def _build_theta(self, data: GPDensityData[Array], params: Array, noise_sd: Array) -> Array:
        indices = np.array(self.hyperparameter_indices, int)
        theta = jnp.asarray(data.theta).at[NOISE_INDEX].set(noise_sd)
        return theta.at[indices].set(params[: len(indices)])

    def _subtract_mean(self, data: GPDensityData[Array], params: Array) -> GPRows[Array]:
        """Return the rows with the mean function of `params` subtracted from y, and no basis."""
        rows, trend, _ = data
        mean_params = jnp.asarray(params)[len(self.hyperparameter_indices) :]
        # `rows.y` is already detrended, so only the difference from the trend is subtracted.
        change = trend.compute_change(rows, mean_params)
        return rows._replace(
            y=rows.y - jnp.where(rows.used, change, 0), basis=rows.basis[:0], curve=None
        )


def _evaluate_responses(
    covariance: CovarianceFunction, theta: Array, y: Array, rows: GPRows[Array], gradient: bool
) -> LossEvaluation[Array]:
    """Evaluate the loss with `y` in place of `rows.y`, and with no rescaling."""
    return get_likelihood_module(rows).evaluate_loss(
        covariance, theta, rows._replace(y=y), rescale=False, gradient=gradient
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_loss(
    covariance: CovarianceFunction, theta: Array, y: Array, rows: GPRows[Array]
) -> Array:
    return _evaluate_responses(covariance, theta, y, rows, gradient=False).loss


@_compute_loss.defjvp
def _compute_loss_jvp(
    covariance: CovarianceFunction,
    primals: tuple[Array, Array, GPRows[Array]],
    tangents: tuple[Array, Array, GPRows[Array]],
) -> tuple[Array, Array]:
    evaluation = _evaluate_responses(covariance, *primals, gradient=True)
    return evaluation.loss, evaluation.gradient @ tangents[0] + evaluation.alpha @ tangents[1]
