"""Changes of the sampler's coordinates for iterative fits. None changes the posterior itself."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.numerics.small_systems import invert_cholesky_factor
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem


@dataclass(frozen=True)
class ConditionallyLinear:
    """Non-centred parameterisation of the conditionally linear parameters at `indices`.

    Each is a z-score of its Gaussian conditional given the nonlinear parameters, which removes
    their posterior correlation. The marginal density can vanish where a column degenerates, as at
    a decay rate of 0, so the sampler adds Metropolis moves along the nonlinear axes.
    """

    kernel: IterativeKernel
    indices: tuple[int, ...]
    has_density_zeros = True

    def __call__(
        self, data: tuple[IterativeProblem, Array, Array], values: Array, noise_sd: Array
    ) -> tuple[Array, Array]:
        problem, prior_precision, prior_mean = data
        indices = np.array(self.indices)
        # From 0, since their fitted values would cancel where the others make a column huge.
        zeroed = values.at[indices].set(0)
        replicate = self.kernel.build_replicate(problem, zeroed)
        curve, jacobian = replicate.compute_jacobian(zeroed[: len(problem.start)])
        columns = replicate.whiten(jacobian[indices]) / noise_sd
        inverse = invert_cholesky_factor(columns @ columns.T + jnp.diag(prior_precision))
        rhs = (
            columns @ replicate.whiten(problem.y - curve) / noise_sd + prior_precision * prior_mean
        )
        coefficients = (inverse @ rhs + values[indices]) @ inverse
        return zeroed.at[indices].add(coefficients), jnp.log(jnp.diagonal(inverse)).sum()


class InterceptConditional(NamedTuple):
    """The Gaussian approximation to the intercept's coordinate, given the other coordinates."""

    optimum: Float[Any, " k"]
    regression: Float[Any, " k"]
    """The change in its mean for a change in each coordinate."""
    sd: Float[Any, ""]
    columns: Float[Any, "k n"]
    """The predictor's derivatives. An unused row repeats a used one."""


@dataclass(frozen=True)
class BoundedIntercept:
    """Maps a z-score to an intercept at which no row's predictor exceeds `max_predictor`.

    Far from that bound the map is affine, and near it the distance is exponential in the score.
    """

    max_predictor: float
    indices = (0,)
    has_density_zeros = False

    def __call__(
        self, data: InterceptConditional, values: Array, noise_sd: Array
    ) -> tuple[Array, Array]:
        others = values[: len(data.optimum)].at[0].set(0)
        max_intercept = ((self.max_predictor - others @ data.columns) / data.columns[0]).min()
        mean = data.optimum[0] + data.regression @ (others - data.optimum)
        distance = (max_intercept - mean) / data.sd - values[0]
        intercept = max_intercept - data.sd * jax.nn.softplus(distance)
        return values.at[0].set(intercept), jax.nn.log_sigmoid(distance)
