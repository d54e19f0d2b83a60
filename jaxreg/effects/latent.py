"""The marginal effects of a random curve: linear functions of it, and so Gaussian given a state."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxreg.draws.quantities import States
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.estimates.estimate import LatentEstimate
from jaxreg.estimates.state_errors import MatrixErrors, Moments
from jaxreg.numerics.distributions import scale_normals
from jaxreg.numerics.stacks import apply_matrices, make_slices

MAX_SLOPE_COUNT = 2500
"""The limit on rows times predictors. The covariance of twice as many points is needed."""
# In standard deviations. The variance of a shorter difference would be lost to rounding.
_STEP = 2.0**-13
# A difference quotient of a curve that has no slope has twice the variance at half the step.
_MAX_VARIANCE_RATIO = 1.2
_STREAM = 0x736C6F70


@dataclass(frozen=True, eq=False)
class LatentEffects:
    """Each effect is a weighted sum of the curve at some `points`."""

    estimate: LatentEstimate
    points: Float[np.ndarray, "datasets d m"]
    weights: Float[np.ndarray, "datasets k m"]

    @classmethod
    def from_plan(cls, estimate: LatentEstimate, plan: EffectPlan) -> Self:
        """Return the effects in `plan`, or raise if the curve has no slope."""
        slope_count = plan.inputs.values.shape[-1] * len(plan.names)
        if slope_count > MAX_SLOPE_COUNT:
            raise ValueError(
                f"The marginal effects of a `GP` are limited to {MAX_SLOPE_COUNT:,} rows times "
                f"predictors; got {slope_count:,}. Name fewer `predictors`, or take differences "
                "of `predict(x).sample()`."
            )
        effects = cls._from_step(estimate, plan, _STEP)
        fine, coarse = (
            np.einsum("...ii->...i", item.compute_moments("classical").covariance)
            for item in (effects, cls._from_step(estimate, plan, 2 * _STEP))
        )
        if (is_rough := (fine > _MAX_VARIANCE_RATIO * np.abs(coarse)).any(axis=0)).any():
            raise ValueError(
                f"This `GP` has no slope in {plan.names[is_rough.argmax()]!r} that the data "
                "determine: its kernel is not differentiable, or it has almost no noise. Use a "
                "smoother kernel, or take differences of `predict(x).sample()`."
            )
        return effects

    @classmethod
    def _from_step(cls, estimate: LatentEstimate, plan: EffectPlan, step: float) -> Self:
        inputs = plan.inputs
        points = []
        weights = []
        for contrast in plan.contrasts:
            values = inputs.get_column(contrast.column)
            if contrast.levels is None:
                sd = values.std(axis=-1, keepdims=True)
                columns = [values + sign * step * np.where(sd > 0, sd, 1) for sign in (-1, 1)]
                matrix = np.eye(len(plan.names))[:, [contrast.first_output]] * [-1, 1]
                row_weights = inputs.weights / (columns[1] - columns[0])
            else:
                columns = list(contrast.levels.values())
                matrix = contrast.build_level_matrix(len(plan.names))
                row_weights = inputs.weights + np.zeros(values.shape)
            for column, outputs in zip(columns, matrix.T, strict=True):
                points.append(inputs.encode_rows({contrast.column: column}, slice(None)).values)
                weights.append(outputs[:, None] * row_weights[:, None])
        return cls(estimate, np.concatenate(points, axis=-1), np.concatenate(weights, axis=-1))

    def compute_values(self) -> Float[np.ndarray, "datasets k"]:
        """Return the effects of the posterior mean at the fit."""
        estimate = self.estimate
        curve = estimate.make_predictor_quantity(self.points).evaluate(estimate.state[..., None])
        return (self.weights @ curve)[..., 0]

    def compute_moments(self, kind: str | None) -> Moments:
        """Return the effects' covariance, which allows for the hyperparameters as bands do."""
        covariance = self.estimate.compute_curve_covariance(self.points, kind)
        covariance = self.weights @ covariance @ self.weights.mT
        return Moments(covariance, np.full(covariance.shape[:2], np.inf))

    def build_errors(self) -> MatrixErrors:
        """Return the effects at the fit, with their errors."""
        return MatrixErrors(self.compute_values(), self.compute_moments)

    def draw_effects(
        self, states: States, key: np.ndarray
    ) -> Float[np.ndarray, "datasets k draws"]:
        """Draw the effects once from the curve's posterior under each of `states`."""
        dataset_count, _, draw_count = states.shape
        weights = self.weights[:, None]
        rng = np.random.default_rng([*key.ravel(), _STREAM])
        draws = rng.standard_normal((dataset_count, draw_count, weights.shape[2]))
        for block in make_slices(draw_count, dataset_count * weights.shape[-1] ** 2, 2**23):
            means, covariances = self.estimate.compute_state_curves(self.points, states[..., block])
            deviations = scale_normals(weights @ covariances @ weights.mT, draws[:, block, :, None])
            draws[:, block] = apply_matrices(self.weights, means) + deviations[..., 0]
        return np.where(np.isnan(states).any(axis=1, keepdims=True), np.nan, draws.mT)
