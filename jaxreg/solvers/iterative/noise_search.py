"""The joint maximum of the likelihood of a curve and its noise model, by damped Newton steps.

The search runs over the curve's parameters followed by the noise's coordinates. An unknown noise sd
is profiled out. `IterativeProblem.nuisance` and `SolverResult.nuisance` hold the noise's values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import compute_padded_size
from jaxreg.noise.design import NoiseDesign, NoiseRows
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.levenberg import (
    LMSettings,
    LMState,
    Objective,
    QuadraticModel,
    make_initial_state,
    minimize_objective,
)
from jaxreg.numerics.row_sums import sum_products
from jaxreg.numerics.small_systems import is_positive_definite
from jaxreg.numerics.stacks import PyTree
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, ReplicateKind, SolverResult
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem
from jaxreg.solvers.iterative.termination import select_status
from jaxreg.status import Status

_FIT = LMSettings(use_qr=False, tolerance=1e-10, max_steps=300, damping=1e-6)
# Newton's last step, which is added to the result, squares this error.
_REFIT = LMSettings(use_qr=False, tolerance=1e-4, max_steps=100, damping=1e-7)
# Newton's steps replace Fisher scoring within about this squared distance, in standard errors.
_NEWTON_RANGE = 1
_MAX_INVERSE_NORM = 1e12
# Each stage of a first fit divides the floor under the mean by this.
_FLOOR_RATIO = 5
_MAX_STAGES = 30


class NoiseLikelihood(NamedTuple):
    """The likelihood of one replicate, whose `counts` weight each row's conditional density."""

    replicate: ResampledProblem
    design: NoiseDesign
    mean_floor: Array | None = None

    @classmethod
    def from_replicate(cls, replicate: ResampledProblem, kind: ReplicateKind) -> "NoiseLikelihood":
        """Give any whitened noise of `replicate` the sd and correlation at the problem's values."""
        problem = replicate.problem
        design = problem.noise
        assert design is not None
        if kind is ReplicateKind.WEIGHTS and problem.groups is None and design.timeline is not None:
            design = replace(design, timeline=replace(design.timeline, has_gaps=True))
        likelihood = cls(replicate, design)
        if kind is not ReplicateKind.NOISE:
            return likelihood
        noise = design.unwhiten(
            jnp.asarray(replicate.whitened_noise),
            likelihood.build_rows(problem.y),
            design.to_coordinates(jnp.asarray(problem.nuisance)),
        )
        return cls(replicate._replace(problem=problem._replace(y=problem.y + noise)), design)

    def build_rows(self, mean: Array) -> NoiseRows:
        """Return the replicate's rows at this `mean`."""
        replicate = self.replicate
        return NoiseRows(
            mean, replicate.problem.sqrt_weights, replicate.counts > 0, self.mean_floor
        )

    def linearize_mean(self, params: Array) -> tuple[Float[Array, " n"], Float[Array, "p n"]]:
        """Return the mean and its Jacobian, which are 0 in unused rows."""
        replicate = self.replicate
        mean, jacobian = replicate.compute_jacobian(params)
        if not (link := replicate.family.link_function).is_identity:
            mean, derivative = link.differentiate_device_mean(mean)
            jacobian *= derivative[None]
        return replicate.mask_unused(mean), replicate.mask_unused(jacobian)

    def whiten_residuals(self, mean: Array, coordinates: Array) -> tuple[Array, Array]:
        """Return the whitened residuals, and each row's conditional log sd over the noise sd."""
        residuals = self.replicate.problem.y - mean
        return self.design.whiten(residuals, self.build_rows(mean), coordinates)

    def estimate_variance(self, residuals: Array) -> Array:
        """Return the variance of the whitened `residuals`: the known one, or the most likely."""
        counts = self.replicate.counts
        if self.design.is_sd_known:
            return jnp.asarray(self.replicate.problem.scale) ** 2
        return (counts * residuals**2).sum() / counts.sum()

    def build_model(self, point: Array, use_qr: bool) -> QuadraticModel:
        """Expand the deviance about `point`, in which the mean function is taken as linear."""
        replicate = self.replicate
        counts = replicate.counts
        row_count = counts.sum()
        param_count = len(replicate.problem.lower)
        size = len(point)
        mean, jacobian = self.linearize_mean(point[:param_count])

        def compute_gradients(mean: Array, coordinates: Array) -> tuple[PyTree, PyTree]:
            """Return the rows, and half the deviance's gradient at a constant variance."""
            (residuals, log_sd), pull_back = jax.vjp(self.whiten_residuals, mean, coordinates)
            variance = self.estimate_variance(lax.stop_gradient(residuals))
            return (residuals, log_sd), pull_back((counts * residuals / variance, counts))

        ((residuals, log_sd), _), (derivatives, curvatures) = differentiate_along(
            compute_gradients, (mean, point[param_count:]), list_tangents(jacobian, size)
        )
        variance = self.estimate_variance(residuals)
        sd = jnp.sqrt(variance)
        z = (residuals / sd)[None]
        mean_loadings, sd_loadings = compute_loadings(residuals, derivatives, sd)
        y = replicate.problem.y * jnp.exp(-log_sd) / sd
        misfit_gradient, sd_gradient, (misfit, log_determinant, data_square, log_magnitude) = (
            sum_products(
                (-mean_loadings * z - sd_loadings * z**2, counts[None]),
                (sd_loadings, counts[None]),
                (jnp.stack([z[0] ** 2, log_sd, y**2, jnp.abs(log_sd) + 1]), counts[None]),
            )
        )
        gradient = misfit_gradient + sd_gradient
        hessian = jnp.concatenate([curvatures[0] @ jacobian.T, curvatures[1]], axis=1)
        information = compute_information(mean_loadings, sd_loadings, counts)
        if not self.design.is_sd_known:
            misfit = row_count * jnp.log(variance)
            hessian -= 2 * jnp.outer(misfit_gradient, misfit_gradient) / row_count
            information -= 2 * jnp.outer(sd_gradient, sd_gradient) / row_count
        deviance = misfit + 2 * log_determinant
        # Far from the optimum the Hessian may be indefinite, but the information never is.
        is_near = (gradient**2 / jnp.diagonal(information)).sum() < _NEWTON_RANGE
        hessian = jnp.where(is_near & is_positive_definite(hessian), hessian, information)
        gram = jnp.block([[hessian, gradient[:, None]], [gradient[None], deviance[None, None]]])
        data_norm = jnp.sqrt(data_square)
        magnitude = data_norm * jnp.sqrt(row_count) + log_magnitude
        loss_roundoff = 8 * EPS * (magnitude + jnp.abs(deviance))
        return QuadraticModel(gram, None, data_norm, jnp.sqrt(row_count), 1.0, loss_roundoff)


def differentiate_along(
    function: Callable[..., PyTree], primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[PyTree, PyTree]:
    """Return ``function(*primals)``, and its derivative along each row of `tangents`."""
    return jax.vmap(partial(jax.jvp, function, primals), out_axes=(None, 0))(tangents)


def list_tangents(jacobian: Float[Array, "p n"], size: int) -> tuple[Array, Array]:
    """Return the changes in the mean and in the coordinates along each of `size` axes."""
    param_count = len(jacobian)
    mean_changes = jnp.pad(jacobian, ((0, size - param_count), (0, 0)))
    return mean_changes, jnp.eye(size, size - param_count, -param_count)


def compute_loadings(
    residuals: Array, derivatives: tuple[Array, Array], sd: Array
) -> tuple[Float[Array, "size n"], Float[Array, "size n"]]:
    """Return the derivatives of each row's conditional mean, over its sd, and of that log sd."""
    residual_derivatives, log_sd_derivatives = derivatives
    mean_loadings = -(residual_derivatives + residuals[None] * log_sd_derivatives) / sd
    return mean_loadings, log_sd_derivatives


def compute_information(mean_loadings: Array, sd_loadings: Array, counts: Array) -> Array:
    """Return the sum of the rows' Fisher information, each given the earlier rows."""
    roots = jnp.sqrt(counts)[None]
    return compute_gram(jnp.concatenate([mean_loadings * roots, 2**0.5 * sd_loadings * roots], 1))


@dataclass(frozen=True)
class NoiseKernel(IterativeKernel):
    """The kernel of a problem that has `noise`. Its loss is minus twice the log likelihood."""

    @property
    def estimates_scale(self) -> bool:
        return True

    @property
    def is_resumable(self) -> bool:
        return False

    @property
    def supports_float32(self) -> bool:
        return False

    def estimate_cost(self, problem: IterativeProblem) -> KernelCost:
        assert problem.nuisance is not None and problem.noise is not None
        size = problem.start.shape[-1] + problem.nuisance.shape[-1] + 2
        value_count = compute_padded_size(problem.y.shape[-1]) * size
        return KernelCost(
            value_count=8 * value_count,
            memory_bytes=8 * value_count * (12 + 4 * problem.noise.order**2),
            min_group_size=1,
            sample_separately=True,
        )

    def needs_fallback(self, status: np.ndarray) -> np.ndarray:
        return np.zeros(status.shape, bool)

    def reset_scale(self, problem: IterativeProblem) -> IterativeProblem:
        return problem

    def select_settings(self, use_qr: bool) -> LMSettings:
        return _FIT if self.replicate_kind is ReplicateKind.INITIAL_PARAMS else _REFIT

    def solve_replicate(
        self, replicate: ResampledProblem, start: Array, settings: LMSettings, is_cold: bool
    ) -> SolverResult:
        problem = replicate.problem
        likelihood = NoiseLikelihood.from_replicate(replicate, self.replicate_kind)
        design = likelihood.design
        coordinates = design.to_coordinates(jnp.asarray(problem.nuisance))
        bounds = design.get_coordinate_bounds(len(coordinates))
        inexactness = replicate.describe_inexactness()
        objective = Objective(
            build_model=likelihood.build_model,
            mean_function=None,
            lower=jnp.concatenate([problem.lower, bounds[0]]),
            upper=jnp.concatenate([problem.upper, bounds[1]]),
            inexactness=inexactness and inexactness._replace(max_error=0.0),
        )
        initial = jnp.concatenate([start, coordinates])
        if is_cold and design.variance.depends_on_mean:
            state = _search_in_stages(likelihood, objective, initial, settings)
        else:
            state = minimize_objective(objective, initial, settings)

        point = state.point
        is_converged = point.is_converged(_REFIT.tolerance)
        final = jnp.where(
            is_converged, state.get_final_params(objective.lower, objective.upper), point.params
        )
        params = final[: len(start)]
        coordinates = final[len(start) :]
        mean = likelihood.linearize_mean(params)[0]
        variance = likelihood.estimate_variance(likelihood.whiten_residuals(mean, coordinates)[0])
        # An sd that has shrunk to the rounding error of its row passes the test of convergence.
        is_degenerate = point.residual_roundoff > 0.05 * point.tolerance_scale
        if design.correlation is not None:
            is_degenerate |= (jnp.abs(coordinates[-design.order :]) >= bounds[1, -1]).any()
        status = select_status(
            [
                ~jnp.isfinite(point.gram).all(),
                is_degenerate | ~is_converged,
                ~(point.inverse_norm_estimate < _MAX_INVERSE_NORM),
            ],
            [Status.NOT_FINITE, Status.NOT_CONVERGED, Status.RANK_DEFICIENT],
            Status.SUCCESS,
        )
        return SolverResult(
            params=params,
            loss=point.loss,
            scale=jnp.sqrt(variance),
            nuisance=design.to_values(coordinates),
            status=status.astype(jnp.int8),
            divergence=params,
            noise_sd_statistic=jnp.zeros(()),
        )


def _search_in_stages(
    likelihood: NoiseLikelihood, objective: Objective, start: Array, settings: LMSettings
) -> LMState:
    """Lower a floor under the magnitude of the mean to 0, and search at each stage.

    The likelihood vanishes where a row's mean is 0, so without the floor a search could not carry
    a small mean to the right sign.
    """
    counts = likelihood.replicate.counts
    param_count = len(likelihood.replicate.problem.lower)

    def compute_magnitudes(point: Array) -> Array:
        return jnp.abs(
            likelihood.linearize_mean(point[:param_count])[0] + likelihood.design.y_offset
        )

    def run_stage(stage: tuple[LMState, Array, Array]) -> tuple[LMState, Array, Array]:
        state, floor, stage_count = stage
        point = state.point.params
        smallest = jnp.where(counts > 0, compute_magnitudes(point), jnp.inf).min()
        is_last = (stage_count > 0) & ~(floor > smallest) | (stage_count >= _MAX_STAGES)
        floor = jnp.where(is_last, 0, floor / _FLOOR_RATIO)
        build_model = partial(NoiseLikelihood.build_model, likelihood._replace(mean_floor=floor))
        state = minimize_objective(objective._replace(build_model=build_model), point, settings)
        return state, floor, stage_count + 1

    initial_floor = jnp.sqrt(counts @ compute_magnitudes(start) ** 2 / counts.sum())
    initial = make_initial_state(objective, start, settings), initial_floor, jnp.int32(0)
    return lax.while_loop(lambda stage: (stage[1] > 0) | (stage[2] == 0), run_stage, initial)[0]
