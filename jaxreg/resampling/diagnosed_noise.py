"""Responses with the serial correlation and the variance that a single fit's diagnosis shows.

They are a Gaussian copula: each row's quantile, at the normal score of a latent autoregression.
"""

import numpy as np
from jaxtyping import Float

from jaxreg.engine.replicates import draw_replicate_table
from jaxreg.engine.samplers import NormalSampler
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.families.base import ResponseParams
from jaxreg.families.generative import PredictiveFamily
from jaxreg.numerics.distributions import compute_normal_cdf, compute_normal_quantile
from jaxreg.numerics.serial_filter import SerialFilter
from jaxreg.numerics.stacks import compute_weighted_mean, divide
from jaxreg.resampling.residuals import estimate_row_noise, estimate_sd_ratios

_SCORE_COUNT = 16
# A simulation takes a finding as true, so it needs more evidence than a wider interval does.
_ALPHA = 0.01


class DiagnosedNoise:
    """The distribution of new responses on the design of one fit."""

    def __init__(self, estimate: LinearizedEstimate) -> None:
        self._estimate = estimate
        self._is_serial = estimate.diagnosis.reads_row_order and bool(
            estimate.diagnosis.is_serial[0]
        )
        self.sd_inflation = 1.0
        """The sd of the noise, over that of the residuals."""
        if self._is_serial and estimate.family.has_noise_sd:
            self.sd_inflation = float(estimate.diagnosis.serial_noise.sd_inflation[0])

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> "DiagnosedNoise | None":
        """Return None if the diagnosis shows nothing that a plain simulation would omit."""
        data = estimate.data
        has_plain_rows = data.groups is None and data.errors.is_independent
        has_plain_rows &= not estimate.model.has_noise_model
        if not (isinstance(estimate, LinearizedEstimate) and has_plain_rows):
            return None
        diagnosis = estimate.diagnosis
        is_detected = diagnosis.is_serial & (diagnosis.serial_p_value < _ALPHA)
        is_detected = is_detected & diagnosis.reads_row_order
        if isinstance(estimate.family, PredictiveFamily):
            is_detected = is_detected | (diagnosis.uneven_p_value < _ALPHA)
            is_detected = is_detected | (diagnosis.overdispersion_p_value < _ALPHA)
        return cls(estimate) if is_detected[0] else None

    def describe_evidence(self) -> str:
        """Name what is simulated, with its evidence."""
        return "; ".join(self._estimate.diagnosis.describe_evidence())

    def draw_responses(self, keys: np.ndarray) -> Float[np.ndarray, "count n"]:
        """Return the responses of a data set for each of `keys`."""
        data = self._estimate.data
        is_used = data.used[0]
        sampler = NormalSampler.from_count(len(is_used), 1)
        scores = np.array(draw_replicate_table(sampler, keys, (len(keys), 1), len(is_used))[:, 0])
        if self._is_serial:
            serial_filter = SerialFilter(self._compute_latent_partials(), is_used.sum())
            rows = self._estimate.diagnosis.row_order
            rows = is_used if rows is None else rows
            scores[:, rows] = serial_filter.apply_factor(scores[None][..., rows])[0]
        return np.where(is_used, self._compute_responses(scores), data.y)

    def _compute_latent_partials(self) -> Float[np.ndarray, "1 k"]:
        """Raise the residuals' partials, because discrete responses keep only part of them."""
        estimate = self._estimate
        partials = estimate.diagnosis.serial_noise.partials
        if estimate.family.is_least_squares:
            return partials
        scores = compute_normal_quantile((np.arange(_SCORE_COUNT) + 0.5) / _SCORE_COUNT)
        responses = self._compute_responses(scores[:, None] + np.zeros(estimate.data.y.shape))
        covariances = scores @ (responses - responses.mean(axis=0)) / _SCORE_COUNT
        squared_correlations = divide(covariances**2, scores.var() * responses.var(axis=0))
        is_defined = estimate.data.used[0] & np.isfinite(squared_correlations)
        retained_fraction = (
            compute_weighted_mean(squared_correlations, is_defined) if is_defined.any() else 1
        )
        return partials / (retained_fraction + (1 - retained_fraction) * np.abs(partials))

    @np.errstate(invalid="ignore")
    def _compute_responses(self, scores: Float[np.ndarray, "count n"]) -> np.ndarray:
        estimate = self._estimate
        data = estimate.data
        family = estimate.family
        if not isinstance(family, PredictiveFamily):
            assert family.wild_multipliers is not None
            above, below, probability = family.wild_multipliers
            multipliers = np.where(compute_normal_cdf(scores) < probability, below, above)
            noise = multipliers * np.abs(estimate_row_noise(estimate, None)[0])
            return estimate.fitted + data.errors.unwhiten(noise[None])[0]
        params = estimate.build_response_params()
        if not family.is_discrete:
            weights = params.weights / self._compute_sd_ratios() ** 2
            return family.compute_quantile(params._replace(weights=weights), scores)
        responses = family.compute_quantile(params, scores)
        if (overdispersion := estimate.observed_noise.overdispersion) is not None:
            ratios = overdispersion.compute_variance_ratio(params)
            mean, sizes, ratios, _ = np.broadcast_arrays(params.mean, params.sizes, ratios, scores)
            mask = (ratios > 1) & data.used
            responses[mask] = overdispersion.family.compute_overdispersed_quantile(
                ResponseParams(mean[mask], sizes[mask]), ratios[mask], scores[mask]
            )
        return responses

    def _compute_sd_ratios(self) -> Float[np.ndarray, "1 n"]:
        """Return each row's noise sd over the model's."""
        estimate = self._estimate
        data = estimate.data
        ratios = estimate_sd_ratios(estimate)
        if estimate.family.is_least_squares:
            ratios /= np.sqrt(compute_weighted_mean(ratios**2, data.used))
        return ratios * self.sd_inflation
