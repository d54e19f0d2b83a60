"""The likelihood of a fit with errors in x, with each true x integrated out.

The true values are taken to be a normal population, with the mean and covariance that the measured
ones imply (as in Kelly 2007). A flat prior would bias slopes toward 0, as least squares does.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.observations import Observations
from jaxreg.engine.padding import pad_rows
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.estimates.bayesian import Scales
from jaxreg.models.iterative.likelihoods import compute_differentiable_predictor
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.stacks import compute_weighted_mean, divide
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem

_GRID_HALF_WIDTH = 6
_MAX_NODES = 1024


class TrueXDistribution(NamedTuple):
    """The distribution of each true x, given the measured one and the population."""

    problem: IterativeProblem
    """Its x is where the curve is to be linearised."""
    mean: Float[Any, "d n"]
    covariance: Float[Any, "d d n"]
    nodes: Float[Any, "k d n"] | None = None
    """Values of x to integrate over instead."""
    log_weights: Float[Any, "k n"] | None = None


@dataclass(frozen=True)
class ErrorsInVariablesLikelihood:
    """Gaussian errors in x as well as in y."""

    kernel: IterativeKernel

    @classmethod
    def from_solution(
        cls, solution: IterativeSolution, data: Observations
    ) -> tuple[Self, TrueXDistribution]:
        """Return the likelihood of a stack of fits, and its data."""
        problem, *arrays = _add_grid(_estimate_true_x(solution, data), solution, data)
        kernel, problem = solution.kernel.prepare_for_device(problem)
        padded = (pad_rows(values, None, size=problem.y.shape[-1]) for values in arrays)
        return cls(kernel), TrueXDistribution(problem, *padded)

    def __call__(self, data: TrueXDistribution, state: Array, scales: Scales) -> Array:
        return self.compute_log_densities(data, state, scales.noise_sd).sum()

    def compute_log_densities(
        self, data: TrueXDistribution, state: Array, noise_sd: Array
    ) -> Float[Array, " n"]:
        """Return the log density of each `y`, given its measured x."""
        problem = data.problem
        is_used = problem.sqrt_weights > 0
        variance = (noise_sd / jnp.where(is_used, problem.sqrt_weights, 1)) ** 2

        def compute_log_density(mean: Array, variance: Array) -> Array:
            return -((problem.y - mean) ** 2 / variance + jnp.log(2 * np.pi * variance)) / 2

        def compute_node_density(x: Array) -> Array:
            mean = compute_differentiable_predictor(self.kernel, problem._replace(x=x), state)
            return compute_log_density(mean, variance)

        if data.nodes is not None and data.log_weights is not None:
            log_densities = jax.vmap(compute_node_density)(data.nodes)
            return jnp.where(is_used, jax.nn.logsumexp(log_densities + data.log_weights, axis=0), 0)
        values, vjp_fn = jax.vjp(
            lambda x: self.kernel.mean_function.compute_predictor(x, state, problem.fixed),
            problem.x,
        )
        (gradient,) = vjp_fn(jnp.ones_like(values))
        x_variance = (gradient[:, None] * data.covariance * gradient[None]).sum(axis=(0, 1))
        mean = values + (gradient * (data.mean - problem.x)).sum(axis=0)
        return jnp.where(is_used, compute_log_density(mean, variance + x_variance), 0)


def _estimate_true_x(solution: IterativeSolution, data: Observations) -> TrueXDistribution:
    """Shrink each measured x toward the mean of the population."""
    assert isinstance(data.errors, ErrorsInX) and solution.nearest is not None
    x, variances = np.broadcast_arrays(solution.problem.x, data.errors.x_sd**2)
    is_used = data.used[:, None]
    identity = np.eye(x.shape[1])
    centered = np.where(is_used, x - compute_weighted_mean(x, is_used), 0)
    measured = centered @ centered.mT / np.maximum(data.n_used - 1, 1)[:, None, None]
    units = np.sqrt(
        np.diagonal(measured, 0, 1, 2) + compute_weighted_mean(variances, is_used)[..., 0]
    )
    units = np.where(units > 0, units, 1)[..., None]
    centered = centered / units
    variances = variances / units**2
    measured = measured / (units * units.mT)

    # The errors may explain all but a twentieth of the variance in any direction.
    values, vectors = np.linalg.eigh(measured + 1e-12 * identity)
    root = vectors * values[:, None] ** 0.5
    inverse_root = vectors.mT * values[..., None] ** -0.5
    mean_errors = identity * compute_weighted_mean(variances, is_used)
    fractions, rotation = np.linalg.eigh(inverse_root @ mean_errors @ inverse_root.mT)
    population = (root @ rotation * np.maximum(1 - fractions, 0.05)[:, None]) @ (root @ rotation).mT
    errors = identity * variances.mT[..., None]
    shrinkage = errors @ np.linalg.inv(population[:, None] + errors)
    mean = x - units * (shrinkage @ centered.mT[..., None])[..., 0].mT
    covariance = np.moveaxis(errors - shrinkage @ errors, 1, -1) * (units * units.mT)[..., None]
    problem = solution.problem._replace(x=np.nan_to_num(solution.nearest.x), step_to_state=None)
    return TrueXDistribution(problem, mean, covariance)


def _add_grid(
    true_x: TrueXDistribution, solution: IterativeSolution, data: Observations
) -> TrueXDistribution:
    """Add quadrature nodes if one predictor of a curve has errors. Otherwise linearise."""
    assert isinstance(data.errors, ErrorsInX) and solution.nearest is not None
    problem = solution.problem
    reduced = solution.nearest.sqrt_weights
    # The grid must resolve the curve's crossing of each error bar in y.
    steepness = np.nanmax(divide(problem.sqrt_weights, reduced), initial=1, where=reduced > 0)
    count = 2 ** int(np.ceil(np.log2(min(2 * _GRID_HALF_WIDTH * 1.5 * steepness, 2 * _MAX_NODES))))
    inexact_count = np.count_nonzero(data.errors.x_sd.any(axis=(0, 2)))
    if solution.kernel.mean_function.is_linear_in_x or inexact_count > 1 or count > _MAX_NODES:
        return true_x
    z = np.linspace(-_GRID_HALF_WIDTH, _GRID_HALF_WIDTH, count)[:, None]
    sd = np.sqrt(np.maximum(np.einsum("diin->din", true_x.covariance), 0))
    nodes = true_x.mean[:, None] + z[..., None] * sd[:, None]
    nodes = np.broadcast_to(nodes, (len(data.y), *nodes.shape[1:]))
    compute_predictor = solution.parameterization.compute_predictor
    curves = [compute_predictor(x, problem.start[:, None]) for x in nodes.swapaxes(0, 1)]
    is_defined = np.isfinite(np.concatenate(curves, axis=1))
    log_weights = np.where(is_defined, -(z**2) / 2 - np.log(np.exp(-(z**2) / 2).sum()), -np.inf)
    nodes = np.where(is_defined[:, :, None], nodes, true_x.problem.x[:, None])
    return true_x._replace(nodes=nodes, log_weights=log_weights)
