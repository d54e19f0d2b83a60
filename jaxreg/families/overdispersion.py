"""Measuring how far counts exceed the variance of a `FixedVarianceFamily`, for prediction bands.

A count's variance is its family's times a *ratio* of 1 + excess · shape. The excess makes Pearson's
statistic equal its degrees of freedom (Williams 1982), and the likeliest of a few shapes is used.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.observations import Observations
from jaxreg.families.base import ResponseParams
from jaxreg.families.glm import FixedVarianceFamily
from jaxreg.numerics.stacks import apply_weights, divide

_NEWTON_STEPS = 12


@dataclass(frozen=True, eq=False)
class Overdispersion:
    """The excess variance of each data set of a stack."""

    family: FixedVarianceFamily
    excess: Float[np.ndarray, "datasets 1"]
    """0 where the family's variance suffices."""
    shape_index: Int[np.ndarray, "datasets 1"]
    df: Float[np.ndarray, "datasets 1"]
    residuals: Float[np.ndarray, "datasets n"]
    """Each over its sd; NaN for a row that carries no information on the variance."""

    @classmethod
    def estimate(
        cls,
        family: FixedVarianceFamily,
        data: Observations,
        fitted: np.ndarray,
        df: np.ndarray,
        is_overdispersed: np.ndarray,
    ) -> Self:
        """Measure the variance about `fitted`, with `df` residual df, where `is_overdispersed`."""
        sizes = np.where(data.used, data.row_sizes, 1)
        params = ResponseParams(np.where(data.used, fitted, 0.5) / sizes, sizes)
        variance = family.compute_variance(params)
        max_counts = family.mean_bounds[1] * sizes
        # The variance of a single trial follows from its mean.
        is_informative = data.used & (max_counts > 1) & (variance > 0)
        residuals = np.where(is_informative, divide(data.y - fitted, np.sqrt(variance)), np.nan)
        squares = apply_weights(residuals**2, is_informative)
        df_fraction = divide(df, data.n_used)[:, None]
        df = df_fraction * is_informative.sum(axis=-1, keepdims=True)
        is_significant = (df > 0) & is_overdispersed[:, None]
        shapes = apply_weights(_compute_shapes(family, params), is_informative)
        excess = np.where(is_significant, _solve_pearson_equation(squares, shapes, df), 0)
        ratios = _compute_ratio(excess, shapes, max_counts)
        gains = family.compute_overdispersed_log_prob(data.y, params, ratios)
        gains -= family.compute_log_prob(data.y, params)
        # The fit has absorbed a fraction of the variance, which a restricted likelihood restores.
        gains += (1 - df_fraction) * np.log(ratios) / 2
        gains = apply_weights(gains, is_informative).sum(axis=-1, keepdims=True)
        shape_index = gains.argmax(axis=0)
        excess = np.where(gains.max(axis=0) > 0, np.choose(shape_index, excess), 0)
        ratio = np.where(excess > 0, np.choose(shape_index, ratios), 1)
        return cls(family, excess, shape_index, df, residuals / np.sqrt(ratio))

    def compute_residual_quantiles(self, tail: float) -> Float[np.ndarray, "datasets 1 2"]:
        """Return both `tail` quantiles of the residuals where there is an excess, and else 0."""
        residuals = np.where(self.excess > 0, self.residuals, 0)
        return np.nanquantile(residuals, [tail, 1 - tail], axis=-1).T[:, None]

    def compute_variance_ratio(self, params: ResponseParams) -> np.ndarray:
        """Return the variance of new counts, over that of their family."""
        shape = np.choose(self.shape_index, _compute_shapes(self.family, params))
        return _compute_ratio(self.excess, shape, self.family.mean_bounds[1] * params.sizes)


def _compute_shapes(family: FixedVarianceFamily, params: ResponseParams) -> np.ndarray:
    """Stack the forms of a ratio: constant, from noise in the predictor, or linear in trials."""
    max_counts = family.mean_bounds[1] * params.sizes
    shapes: list[np.ndarray | float] = [
        max_counts > 1,
        family.compute_variance(params) * (1 - 1 / max_counts),
    ]
    if np.isfinite(family.mean_bounds[1]):
        shapes.append(max_counts - 1)
    return np.stack(np.broadcast_arrays(*shapes))


def _compute_ratio(
    excess: np.ndarray, shape: np.ndarray, max_counts: np.ndarray | float
) -> np.ndarray:
    # Trials that all succeed or fail together have the greatest variance.
    return np.minimum(1 + excess * shape, max_counts)


def _solve_pearson_equation(squares: np.ndarray, shapes: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Find each shape's excess. The statistic's reciprocal is nearly linear in it, and concave."""
    excess = np.zeros((len(shapes), *df.shape))
    with np.errstate(divide="ignore", invalid="ignore"):
        for _ in range(_NEWTON_STEPS):
            ratios = 1 + excess * shapes
            statistic = (squares / ratios).sum(axis=-1, keepdims=True)
            derivative = (squares * shapes / ratios**2).sum(axis=-1, keepdims=True)
            excess = np.fmax(excess + statistic * (statistic / df - 1) / derivative, 0)
    return excess
