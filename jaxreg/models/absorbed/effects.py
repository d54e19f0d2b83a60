"""The effects as users see them, and the error that they add to a prediction."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import factorize_codes
from jaxreg.estimates.jackknife import inflate_residuals
from jaxreg.estimates.state_errors import AbsorbedErrors
from jaxreg.estimates.uncertainty import GROUPED_KINDS
from jaxreg.models.absorbed.linearization import AbsorbedLinearization
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import divide, sum_by_group
from jaxreg.predictions.bands import Bands
from jaxreg.solvers.absorbed.fits import AbsorbedFits
from jaxreg.solvers.absorbed.levels import sum_by_index
from jaxreg.solvers.absorbed.projection import invert_positive
from jaxreg.solvers.sandwich import FULL_LEVERAGE

# The power of 1 / (1 - leverage) by which each kind multiplies residuals, where it is not 1/2.
_RESIDUAL_POWERS = {"hc0": 0, "hc1": 0, "cluster": 0, "hc3": 1, "cr3": 1}


def normalize_effects(
    fits: AbsorbedFits, is_used: np.ndarray
) -> list[Float[np.ndarray, "datasets levels"]]:
    """Return the effects in the order of the formula, with the constant in the first.

    Each other effect is 0 at its first level in each component that it forms with the first.
    """
    projection = fits.projection
    levels = projection.levels
    effects = fits.effects.copy()
    first = levels.order.index(0)
    for design, (weights, totals) in enumerate(
        zip(projection.row_weights, projection.totals, strict=True)
    ):
        rows = effects if len(projection.totals) == 1 else effects[design : design + 1]
        for other in set(range(len(levels.counts))) - {first}:
            first_labels, labels = levels.label_components(first, other, weights > 0)
            block = levels.slices[other]
            present = np.flatnonzero(totals[block] > 0)
            components, positions = np.unique(labels[present], return_index=True)
            shifts = np.zeros((len(rows), len(first_labels) + len(labels)))
            shifts[:, components] = rows[:, block][:, present[positions]]
            rows[:, levels.slices[first]] += shifts[:, first_labels]
            rows[:, block] -= shifts[:, labels]
    # A level whose rows are used, but have no weight, has a mean of 0.
    limits = np.where(levels.sum_rows(is_used) > 0, -np.inf, np.nan)
    effects = np.where(projection.totals > 0, effects, limits)
    effects[fits.solution.failed] = np.nan
    return [
        effects[:, levels.slices[levels.order.index(index)]] for index in range(len(levels.order))
    ]


def estimate_design_effects(
    linearization: AbsorbedLinearization,
) -> Float[np.ndarray, "datasets effects"]:
    """Return the variance of a level's mean over that under the model, but at least 1.

    One level has too few rows or groups to measure that, so all levels of an effect are pooled.
    """
    projection = linearization.projection
    levels = projection.levels
    scale = divide(np.sqrt(projection.row_weights), linearization.noise_sd[:, None])
    ratios = []
    for effect, (codes, count) in enumerate(zip(levels.codes, levels.counts, strict=True)):
        # Residuals sum to 0 within a nested level, so only the scores of rows measure its error.
        groups = None if effect in linearization.nested_effects else linearization.data.groups
        sums = inflate_residuals(linearization, groups, 0.5)[0] * scale
        if groups is not None:
            cells, keys = factorize_codes(groups * count + codes)
            sums = sum_by_index(sums, cells, len(keys))
            codes = keys % count
        totals = projection.totals[:, levels.slices[effect]]
        variances = sum_by_index(sums**2, codes, count) * invert_positive(totals)
        level_counts = np.count_nonzero(variances > 1e-12, axis=-1)
        ratios.append(divide(variances.sum(axis=-1), level_counts))
    return np.fmax(np.column_stack(ratios), 1)


def estimate_sum_errors(
    linearization: AbsorbedLinearization,
    row_gradients: Float[np.ndarray, "datasets k n"],
    kinds: np.ndarray,
    step_covariance: Float[np.ndarray, "datasets p p"],
) -> AbsorbedErrors:
    """Return the errors of the rows' effects, summed with the weights `row_gradients`.

    `kinds` names each data set's kind of covariance. Where the noise is uneven or clustered, the
    sums are correlated with δ, so their sandwich includes its scores.
    """
    projection = linearization.projection
    ratios = np.nan_to_num(row_gradients) * invert_positive(projection.row_weights)[:, None]
    fitted = ratios - projection.subtract_effects(ratios)[0]
    loadings = fitted * np.sqrt(projection.row_weights)[:, None]
    regression = np.zeros((*loadings.shape[:2], linearization.coordinate_count))
    covariance = np.zeros((*loadings.shape[:2], loadings.shape[1]))
    has_residual = np.zeros(linearization.residuals.shape, bool)
    for kind in set(kinds.tolist()) - {"classical"}:
        is_member = np.broadcast_to(kinds == kind, len(loadings))
        groups, residuals = _select_score_residuals(linearization, kind)
        step_scores = sum_by_group(linearization.q * residuals[:, None], groups)
        scores = sum_by_group(loadings * residuals[:, None], groups)
        gram = step_scores @ step_scores.mT
        slopes = scores @ step_scores.mT @ np.linalg.pinv(gram, hermitian=True)
        scores -= slopes @ step_scores
        # The factor for degrees of freedom, or the design effect that scores of rows omit.
        factor = np.fmax(divide(np.linalg.trace(step_covariance), np.linalg.trace(gram)), 1)
        regression[is_member] = slopes[is_member]
        covariance[is_member] = (factor[:, None, None] * (scores @ scores.mT))[is_member]
        has_residual |= is_member[:, None] & (linearization.leverage < FULL_LEVERAGE)
    pooled = loadings * (~has_residual * linearization.noise_sd[:, None])[:, None]
    return AbsorbedErrors(regression, covariance + pooled @ pooled.mT)


def _select_score_residuals(
    linearization: AbsorbedLinearization, kind: str
) -> tuple[np.ndarray | None, Float[np.ndarray, "datasets n"]]:
    """Return the groups of this `kind` of sandwich, and its leverage-corrected residuals."""
    part = linearization.coarsest_part
    groups = part.data.groups if kind in GROUPED_KINDS else None
    power = _RESIDUAL_POWERS.get(kind, 0.5)
    if groups is not None and linearization.nested_effects:
        # Residuals sum to 0 within a nested level, so only the scores of rows measure its error.
        groups = None
        power = 0.5
    residuals = inflate_residuals(part, groups, power)[0] if power else part.residuals
    return groups, np.nan_to_num(residuals)


@dataclass(frozen=True, eq=False)
class EffectBands:
    """Bands from refits of the slopes, widened by the analytic error of the effects."""

    slope_bands: Bands
    predictor: Float[np.ndarray, "datasets points"]
    effect_sd: Float[np.ndarray, "datasets points"]
    df: Float[np.ndarray, "datasets 1"]
    cell_count: int
    """The number of distinct combinations of levels among the points."""

    @property
    def label(self) -> str:
        return self.slope_bands.label

    @np.errstate(invalid="ignore")
    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        signs = np.array([-1, 1])
        center = self.predictor[..., None]
        offsets = self.slope_bands.compute_confidence_band(tail, simultaneous) - center
        # Bonferroni's bound covers every cell at once.
        effect_tail = tail / self.cell_count if simultaneous else tail
        margins = (compute_t_quantile(self.df, 1 - effect_tail) * self.effect_sd)[..., None]
        if simultaneous:
            return center + offsets + signs * margins
        return center + signs * np.hypot(offsets, margins)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        return self.slope_bands.compute_prediction_band(tail, np.hypot(noise_sd, self.effect_sd))
