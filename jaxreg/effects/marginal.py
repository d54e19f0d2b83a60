"""Average marginal effects, as a function of a fit's state."""

from dataclasses import dataclass, replace
from typing import TypeGuard, cast

import numpy as np
from jaxtyping import Float

from jaxreg.draws.quantities import AffineQuantity, Quantity, States
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.features import Features
from jaxreg.effects.latent import LatentEffects
from jaxreg.effects.linear import LinearEffects
from jaxreg.effects.pointwise import PointwiseEffects, RowShifts
from jaxreg.estimates.delta_method import LinearizedQuantities
from jaxreg.estimates.estimate import Estimate, LatentEstimate
from jaxreg.estimates.state_errors import MatrixErrors, Moments

# It stands for -inf in a level whose counts are all 0, and its exponential is 0 too.
_MIN_PREDICTOR = -1e4


def build_effect_quantity(estimate: Estimate, plan: EffectPlan) -> Quantity:
    """Return the effects in `plan`, by the cheapest route that suits `estimate`."""
    if not estimate.model.is_linear:
        return PointwiseEffects(estimate, RowShifts.from_plan(estimate, plan))
    if estimate.data.x.absorbed_count:
        return _build_absorbed_features(estimate, plan).build_effects(estimate.family.link_function)
    features = Features(
        plan,
        lambda x: cast("AffineQuantity", estimate.make_predictor_quantity(x)),
        estimate.model.is_affine_in_x,
    )
    return features.build_effects(estimate.family.link_function)


def linearize_effects(estimate: Estimate, plan: EffectPlan) -> LinearizedQuantities:
    """Return the effects in `plan` at the fit, with their errors."""
    if isinstance(estimate, LatentEstimate):
        errors = LatentEffects.from_plan(estimate, plan).build_errors()
        return LinearizedQuantities.from_errors(plan.names, errors)
    quantity = build_effect_quantity(estimate, plan)
    effects = LinearizedQuantities.from_quantity(estimate, quantity, plan.names)
    if not depends_on_absorbed_effects(quantity, estimate):
        return effects

    def compute_moments(kind: str | None) -> Moments:
        shifted, remainder = add_absorbed_errors(estimate, quantity, estimate.state, kind)
        linearized = LinearizedQuantities.from_quantity(estimate, shifted, plan.names)
        covariance, df = linearized.compute_moments(kind)
        return Moments(covariance + remainder, df)

    errors = MatrixErrors(effects.values, compute_moments)
    return LinearizedQuantities.from_errors(plan.names, errors)


def depends_on_absorbed_effects(quantity: Quantity, estimate: Estimate) -> TypeGuard[LinearEffects]:
    """Return whether the marginal effects in `quantity` vary with the absorbed effects."""
    return bool(estimate.data.x.absorbed_count) and isinstance(quantity, LinearEffects)


def add_absorbed_errors(
    estimate: Estimate, quantity: LinearEffects, origin: np.ndarray, kind: str | None
) -> tuple[Quantity, Float[np.ndarray, "datasets k k"]]:
    """Add to `quantity` the error of the absorbed effects that a step from `origin` predicts.

    The second result is the covariance of the rest of that error.
    """
    row_gradients = quantity.compute_row_gradients(estimate.state[..., None])
    regression, covariance = estimate.compute_absorbed_errors(row_gradients, kind)
    coordinates = estimate.layout.coordinates
    shift = AffineQuantity(-np.matvec(regression, origin[:, coordinates]), regression, coordinates)
    return _QuantitySum(quantity, shift), covariance


@dataclass(frozen=True, eq=False)
class _QuantitySum:
    first: Quantity
    second: Quantity

    def evaluate(self, states: States) -> np.ndarray:
        return self.first.evaluate(states) + self.second.evaluate(states)

    def compute_gradients(self, states: States) -> np.ndarray:
        return self.first.compute_gradients(states) + self.second.compute_gradients(states)

    def select_datasets(self, datasets: slice) -> "_QuantitySum":
        return _QuantitySum(*(part.select_datasets(datasets) for part in (self.first, self.second)))


def _build_absorbed_features(estimate: Estimate, plan: EffectPlan) -> Features:
    """The parameters are the design's coefficients, and the absorbed effects are an offset."""
    params = estimate.param_quantity

    def predict_slopes(x: np.ndarray) -> AffineQuantity:
        return replace(params, base=np.vecmat(params.base, x), matrix=x.mT @ params.matrix)

    if estimate.family.link_function.is_identity:
        return Features(plan, predict_slopes, True)
    predictor = cast("AffineQuantity", estimate.make_predictor_quantity(estimate.data.x.values))
    slopes = predict_slopes(plan.inputs.design)
    used = estimate.data.used
    base = np.where(used, np.maximum(predictor.base, _MIN_PREDICTOR), 0) - slopes.base
    matrix = np.where(used[..., None], predictor.matrix, 0) - slopes.matrix
    return Features(plan, predict_slopes, True, replace(params, base=base, matrix=matrix))
