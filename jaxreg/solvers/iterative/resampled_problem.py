"""One replicate of a data set on the device, and its loss near given parameters."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxreg.error_structures.errors_in_x import ErrorsInX, NearestPoints
from jaxreg.error_structures.known_covariance import KnownCovariance
from jaxreg.families.base import DeviceRows, Family, WorkingProblem
from jaxreg.means.base import MeanFunction
from jaxreg.numerics.gram import compute_weighted_gram
from jaxreg.numerics.levenberg import (
    Inexactness,
    Objective,
    QuadraticModel,
    compute_column_products,
)
from jaxreg.numerics.small_systems import solve_positive_definite
from jaxreg.solvers.iterative.problem import IterativeProblem, ReplicateKind

_OUTLIER_CLIP_FACTOR = 1e9
# The default relative tolerance of `scipy.integrate.solve_ivp`.
_MAX_SOLVER_ERROR = 1e-3


class ResampledProblem(NamedTuple):
    """A problem with other repeat counts, other noise, or some correlated rows left out."""

    mean_function: MeanFunction
    family: Family
    problem: IterativeProblem
    repairs_jacobian: bool
    counts: Float[Array, " n"]
    """0 for an unused row."""
    whitened_noise: Array | float = 0.0
    """What is added to the whitened responses of least squares."""
    omitted_directions: Float[Array, "m n"] | None = None
    """The directions, after whitening, along which only the omitted rows vary."""

    def apply_values(self, kind: ReplicateKind, values: Array) -> "ResampledProblem":
        """Apply the `values` that a sampler drew, in NumPy or JAX."""
        problem = self.problem
        n = len(self.counts)
        if kind is ReplicateKind.INITIAL_PARAMS:
            return self
        if kind is ReplicateKind.OMITTED_ROWS:
            assert isinstance(problem.errors, KnownCovariance)
            indices = values.astype("int32")
            where = values.__array_namespace__().where
            directions = where(indices[:, None] >= 0, problem.errors.whitener.T[indices], 0)
            return self._replace(omitted_directions=directions)
        by_row = values if problem.groups is None else values[problem.groups]
        if kind is ReplicateKind.WEIGHTS:
            return self._replace(counts=self.counts * by_row[:n])
        noise_scale = problem.noise_scale
        assert noise_scale is not None
        if isinstance(problem.errors, ErrorsInX):
            by_variable = by_row.reshape(1 + len(problem.x), -1)[:, :n]
            x_noise = problem.errors.x_sd * noise_scale[None] * by_variable[1:]
            problem = problem._replace(x=problem.x + x_noise)
            by_row = by_variable[0]
        elif self.family.is_least_squares:
            return self._replace(whitened_noise=noise_scale * by_row[:n])
        where = problem.sqrt_weights.__array_namespace__().where
        divisor = where(problem.sqrt_weights == 0, 1, problem.sqrt_weights)
        y = problem.y + noise_scale * by_row[:n] / divisor
        return self._replace(problem=problem._replace(y=y))

    def with_nuisance(self, nuisance: Array) -> "ResampledProblem":
        """Return the replicate whose loss is evaluated at these `nuisance` parameters."""
        return self._replace(problem=self.problem._replace(nuisance=nuisance))

    def compute_predictor(self, params: Array) -> Float[Array, " n"]:
        """Evaluate the model."""
        return self.mean_function.compute_predictor(self.problem.x, params, self.problem.fixed)

    def compute_jacobian(self, params: Array) -> tuple[Float[Array, " n"], Float[Array, "p n"]]:
        """Evaluate the model and its derivatives."""
        problem = self.problem
        return self.mean_function.compute_jacobian(
            problem.x, params, problem.fixed, self.repairs_jacobian
        )

    def build_rows(self, predictor: Array, scale: Array) -> DeviceRows:
        """Return the arguments of the family's device methods."""
        problem = self.problem
        return DeviceRows(problem.y, predictor, problem.sqrt_weights, scale, problem.nuisance)

    def compute_residuals(self, params: Array) -> Float[Array, " n"]:
        """Return the weighted residuals of one copy of each row, under the identity link."""
        problem = self.problem
        return self.mask_unused((problem.y - self.compute_predictor(params)) * problem.sqrt_weights)

    def clip_outliers(self, params: Array, scale: Array) -> "ResampledProblem":
        """Clip `y` so that each weighted residual at `params` is at most ``1e9 * scale``.

        A robust score is saturated there, so the estimate is unchanged, and the loss keeps its
        precision.
        """
        problem = self.problem
        residuals = self.compute_residuals(params)
        offset = jnp.sign(residuals) * _OUTLIER_CLIP_FACTOR * scale / problem.sqrt_weights
        is_outlier = jnp.abs(residuals) > _OUTLIER_CLIP_FACTOR * scale
        y = jnp.where(is_outlier, self.compute_predictor(params) + offset, problem.y)
        return self._replace(problem=problem._replace(y=y))

    def mask_unused(self, values: Array) -> Array:
        """Put 0 in the unused rows of `values`, where the model may be NaN."""
        return jnp.where(jnp.broadcast_to(self.counts > 0, values.shape), values, 0)

    def build_objective(self, scale: Array) -> Objective:
        """Return what Levenberg-Marquardt minimises, at this `scale` of the noise."""
        problem = self.problem
        build_model = self._approximate_squares
        mean_function = self._compute_whitened_mean
        if not self.family.is_least_squares:
            build_model = partial(self._approximate_loss, scale)
            mean_function = self.compute_predictor
        inexactness = self.describe_inexactness()
        # The second derivative of an inexact function is too slow and too rough to help.
        accelerates = problem.errors.has_exact_x and inexactness is None
        return Objective(
            build_model,
            mean_function if accelerates else None,
            problem.lower,
            problem.upper,
            inexactness,
        )

    def describe_inexactness(self) -> Inexactness | None:
        """Return what a search must allow for, if the mean function `is_inexact`."""
        if not self.mean_function.is_inexact:
            return None
        max_error = 0.0
        if self.family.is_least_squares:
            max_error = _MAX_SOLVER_ERROR * jnp.linalg.norm(self.whiten(self.problem.y))
        return Inexactness(max_error, self.mean_function.runs_on_host)

    def linearize_loss(
        self, params: Array, scale: Array
    ) -> tuple[Float[Array, "p n"], WorkingProblem]:
        """Return the weighted Jacobian at the optimum `params`, and the working problem there."""
        problem = self.problem
        if self.family.is_least_squares:
            columns = self._replace(counts=jnp.sign(self.counts)).build_columns(params)[0]
            return columns[:-1], WorkingProblem(problem.sqrt_weights, -columns[-1], scale)
        predictor, jacobian = self.compute_jacobian(params)
        rows = self.build_rows(jnp.where(self.counts > 0, predictor, problem.y), scale)
        working = self.family.linearize_loss(rows, self.counts, len(params))
        working = working._replace(residuals=self.mask_unused(working.residuals))
        return self.mask_unused(jacobian * working.sqrt_weights[None]), working

    def find_nearest_points(self, params: Array) -> NearestPoints:
        """Return the points of the curve that are nearest to data with errors in x."""
        problem = self.problem
        assert isinstance(problem.errors, ErrorsInX)
        return problem.errors.find_nearest_points(
            curve=lambda x: self.mean_function.compute_predictor(x, params, problem.fixed),
            x=problem.x,
            y=problem.y,
            sqrt_weights=self.mask_unused(problem.sqrt_weights),
            unit_sd=problem.scale,
            is_linear_in_x=self.mean_function.is_linear_in_x,
        )

    def whiten(self, values: Array) -> Array:
        """Weight and decorrelate `values`, and project out any `omitted_directions`."""
        sqrt_weights = self.problem.sqrt_weights * jnp.sqrt(self.counts)
        values = self.mask_unused(values * jnp.broadcast_to(sqrt_weights, values.shape))
        values = self.problem.errors.decorrelate(values)
        if (directions := self.omitted_directions) is not None:
            gram = directions @ directions.T
            gram += jnp.diag(jnp.where(jnp.diagonal(gram) == 0, 1.0, 0))
            coefficients = solve_positive_definite(gram, directions @ jnp.atleast_2d(values).T)
            values -= (coefficients.T @ directions).reshape(values.shape)
        return values

    def build_columns(self, params: Array) -> tuple[Float[Array, "p+1 n"], Array | float]:
        """Return the whitened Jacobian followed by the residuals, and the norm of x among those."""
        problem = self.problem
        if problem.errors.has_exact_x:
            mean, jacobian = self.compute_jacobian(params)
            if not (link := self.family.link_function).is_identity:
                mean, derivative = link.differentiate_device_mean(mean)
                jacobian *= derivative[None]
            residuals = self.whiten(mean - problem.y) - self.whitened_noise
            return jnp.concatenate([self.whiten(jacobian), residuals[None]]), 0.0
        nearest = self.find_nearest_points(params)
        _, jacobian = self._replace(problem=problem._replace(x=nearest.x)).compute_jacobian(params)
        columns = jnp.concatenate([jacobian * nearest.sqrt_weights[None], nearest.residuals[None]])
        x_norm = jnp.linalg.norm(self.mask_unused(nearest.x_magnitude))
        return self.mask_unused(columns * jnp.sqrt(self.counts)[None]), x_norm

    def _compute_whitened_mean(self, params: Array) -> Array:
        link = self.family.link_function
        return self.whiten(link.compute_device_mean(self.compute_predictor(params)))

    def _approximate_squares(self, params: Array, use_qr: bool) -> QuadraticModel:
        problem = self.problem
        columns, x_norm = self.build_columns(params)
        if problem.ridge is not None:
            penalty_columns = jnp.concatenate([problem.ridge.T, (problem.ridge @ params)[None]])
            columns = jnp.concatenate([columns, penalty_columns], axis=1)
        gram = compute_column_products(columns, use_qr)
        sqrt_weights = problem.sqrt_weights * jnp.sqrt(self.counts)
        if isinstance(problem.errors, KnownCovariance):
            sqrt_weights *= jnp.linalg.norm(problem.errors.whitener, axis=0)
        data_norm = x_norm + jnp.linalg.norm(problem.y * sqrt_weights)
        return QuadraticModel(gram, columns, data_norm, jnp.sqrt(gram[-1, -1]))

    def _approximate_loss(self, scale: Array, params: Array, use_qr: bool) -> QuadraticModel:
        problem = self.problem
        predictor, jacobian = self.compute_jacobian(params)
        terms = self.family.compute_loss_terms(self.build_rows(predictor, scale))
        losses, score, weight = (self.mask_unused(self.counts * term) for term in terms)
        loss = jnp.maximum(losses.sum(), 0)
        tolerance_scale = scale * jnp.sqrt(self.counts.sum())
        data_norm = jnp.sqrt(weight @ self.mask_unused(predictor) ** 2)
        loss_roundoff = 2e-15 * loss
        if self.family.size_name is not None:
            # A deviance of counts is a difference of terms as large as the counts.
            total_count = (self.counts * problem.sqrt_weights**2) @ (problem.y + 1e-3 * scale**2)
            loss_roundoff += 1e-14 * total_count + 1e-15 * data_norm**2
        if self.mean_function.is_linear:
            # The columns are shared, so the Gram matrices of a batch are one matrix product.
            hessian = compute_weighted_gram(jacobian, weight)
            gradient = -(jacobian @ score)
            if problem.ridge is not None:
                penalized = problem.ridge @ params
                hessian += problem.ridge.T @ problem.ridge
                gradient += penalized @ problem.ridge
                loss += penalized @ penalized
            gram = jnp.block([[hessian, gradient[:, None]], [gradient[None], loss[None, None]]])
            return QuadraticModel(
                gram, None, data_norm, tolerance_scale, loss_roundoff=loss_roundoff
            )
        sqrt_weights = jnp.sqrt(weight)
        residuals = -score / jnp.where(sqrt_weights > 0, sqrt_weights, 1)
        columns = jnp.concatenate(
            [self.mask_unused(jacobian * sqrt_weights[None]), residuals[None]]
        )
        gram = compute_column_products(columns, use_qr).at[-1, -1].set(loss)
        return QuadraticModel(
            gram, columns, data_norm, tolerance_scale, sqrt_weights, loss_roundoff
        )
