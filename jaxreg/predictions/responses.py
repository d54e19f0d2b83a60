"""From a prediction of the predictor to one of the response, through the family's link."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from jaxtyping import Float

from jaxreg.families.base import ResponseParams
from jaxreg.families.generative import AdditiveFamily, PredictiveFamily
from jaxreg.families.overdispersion import Overdispersion
from jaxreg.numerics.distributions import compute_normal_quantile, compute_t_quantile
from jaxreg.numerics.stack_axes import Stacking
from jaxreg.predictions.bands import MIN_NOISE_FRACTION, Bands, enclose_limits
from jaxreg.predictions.new_rows import RowNoise
from jaxreg.predictions.result import ConstantArray, Prediction


class NoiseEvidence(Protocol):
    """What a fit's residuals show of the noise at new points, beyond what its model states."""

    @property
    def overdispersion(self) -> Overdispersion | None:
        """The excess variance of counts, if any."""

    @property
    def ratio_and_df(self) -> tuple[np.ndarray, np.ndarray]:
        """At each point, the noise sd over the model's, and its degrees of freedom."""

    def compute_quantile_bounds(self, tail: float) -> Float[np.ndarray, "2 datasets 1"]:
        """Return confidence limits for the half-width that holds noise of scale 1."""


@dataclass(frozen=True, eq=False)
class ResponseModel:
    """The distribution of new responses, given their predictor."""

    noise: RowNoise
    nuisance: tuple[Float[np.ndarray, "datasets 1"], ...]
    variance_df: Float[np.ndarray, " datasets"]
    """The degrees of freedom of the estimated variance; infinite if it is known."""
    evidence: NoiseEvidence | None = None
    """None for bands that assume the model's noise."""
    is_classical: bool = False
    """Whether the bands are the textbook ones, with no adjustment."""
    point_df: Float[np.ndarray, "datasets points"] | None = None
    """Under an estimated noise model, what replaces `variance_df` at each point."""

    @property
    def overdispersion(self) -> Overdispersion | None:
        """The excess variance of counts, if the bands allow for any."""
        return None if self.evidence is None else self.evidence.overdispersion

    @property
    def noise_df(self) -> Float[np.ndarray, "datasets points"]:
        """The degrees of freedom of each point's variance. The last axis may have length 1."""
        df = self.variance_df[:, None] if self.point_df is None else self.point_df
        if self.evidence is None or self.noise.family.is_discrete:
            return df
        return np.minimum(df, self.evidence.ratio_and_df[1])

    def compute_scale(self) -> np.ndarray:
        """Return the scale of each point's noise, or raise `ValueError` if it is unknown."""
        scale = self.noise.get_scale()
        if self.evidence is None or self.noise.family.is_discrete:
            return scale
        return scale * self.evidence.ratio_and_df[0]

    def compute_equivalent_sd(self, tail: float) -> np.ndarray:
        """Return the sd of the Gaussian that has the `tail` quantile of noise of scale 1.

        That quantile is the family's, moved as far as any `evidence` requires.
        """
        family = self.noise.family
        assert isinstance(family, AdditiveFamily)
        quantile = family.compute_noise_quantile(np.array(1 - tail))
        if self.evidence is not None:
            quantile = np.clip(quantile, *self.evidence.compute_quantile_bounds(tail))
        return quantile / compute_normal_quantile(1 - tail)

    def build_params(self, mean: np.ndarray) -> ResponseParams:
        """Return the distributions' parameters, given each point's `mean` for a size of 1."""
        return self.noise._replace(scale=self.compute_scale()).build_params(mean, self.nuisance)

    def build_prediction(
        self, predictor: np.ndarray, predictor_sd: np.ndarray, bands: Bands, stacking: Stacking
    ) -> Prediction:
        """Return the prediction of `y`, given the `predictor` with its sd and its `bands`."""
        family = self.noise.family
        if not family.has_link_scale:
            factor = family.unit_noise_sd if isinstance(family, AdditiveFamily) else 1.0
            get_sd = ConstantArray(predictor_sd)
            return Prediction(predictor, get_sd, self.compute_scale, bands, stacking, factor)
        assert isinstance(family, PredictiveFamily)
        linked = LinkBands(bands, predictor, predictor_sd, family, self)
        mean = self.noise.sizes * family.compute_mean(predictor)
        get_sd = ConstantArray(linked.mean_sd)
        return Prediction(mean, get_sd, linked.compute_noise_sd, linked, stacking)


@dataclass(frozen=True, eq=False)
class LinkBands:
    """Bands that are made for the predictor, and then mapped through the inverse link."""

    predictor_bands: Bands
    predictor: np.ndarray
    predictor_sd: np.ndarray
    family: PredictiveFamily
    model: ResponseModel

    @property
    def label(self) -> str:
        return self.predictor_bands.label

    @property
    def mean_sd(self) -> np.ndarray:
        """The standard error of the mean response."""
        derivative = self.family.link_function.compute_mean_derivative(self.predictor)
        return self.model.noise.sizes * derivative * self.predictor_sd

    def compute_noise_sd(self) -> np.ndarray:
        """Return the sd of a new response about its mean."""
        params = self._build_params()
        variance = self.family.compute_variance(params)
        if self.model.overdispersion is not None:
            variance = variance * self.model.overdispersion.compute_variance_ratio(params)
        return np.sqrt(variance)

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        limits = self.predictor_bands.compute_confidence_band(tail, simultaneous)
        return self.model.noise.sizes[..., None] * self.family.compute_mean(limits)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        if (overdispersion := self.model.overdispersion) is None:
            params, z = self._split_error(self.model.noise_df, tail, noise_sd)
            band = self.family.compute_quantile(params, z)
            if self.family.is_discrete or self.model.is_classical:
                return band
            return enclose_limits(band, self._compute_minimum_band(tail, noise_sd))
        fitted = self._build_params()
        ratio = overdispersion.compute_variance_ratio(fitted)
        # A variance that was measured is uncertain, as a noise sd is.
        params, z = self._split_error(
            np.where(ratio > 1, overdispersion.df, np.inf), tail, noise_sd
        )
        band = self.family.compute_quantile(params, z)
        mean, sizes, ratio, z = np.broadcast_arrays(params.mean, params.sizes, ratio[..., None], z)
        if (mask := (ratio > 1) & np.isfinite(mean)).any():
            band[mask] = overdispersion.family.compute_overdispersed_quantile(
                ResponseParams(mean[mask], sizes[mask]), ratio[mask], z[mask]
            )
            # The data may have heavier tails than any such distribution, as with extra zeros.
            total_sd = np.hypot(self.mean_sd, noise_sd)[..., None]
            offsets = overdispersion.compute_residual_quantiles(tail) * total_sd
            empirical = np.round(sizes * fitted.mean[..., None] + offsets)
            empirical = np.clip(empirical, 0, self.family.mean_bounds[1] * sizes)
            band = np.where(mask, enclose_limits(band, empirical), band)
        enclosed = enclose_limits(band, self.compute_confidence_band(tail, False))
        return np.where(overdispersion.excess[..., None] > 0, enclosed, band)

    def _compute_minimum_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        """Return the confidence band, widened by a fraction of what the noise adds in quadrature.

        Where the mean's error exceeds the noise, the link can put other limits inside that band.
        """
        limits = self.compute_confidence_band(tail, False)
        params = (
            self._build_params()
            .add_axis(-1)
            ._replace(mean=limits / self.model.noise.sizes[..., None])
        )
        fraction = np.tan(np.arctan2(noise_sd, self.mean_sd) / 2)[..., None] * MIN_NOISE_FRACTION
        z = compute_normal_quantile([tail, 1 - tail]).reshape(1, 1, 2)
        with np.errstate(invalid="ignore"):
            margins = self.family.compute_quantile(params, z) - self.family.compute_quantile(
                params, 0 * z
            )
        return limits + fraction * np.where(np.isfinite(margins), margins, 0)

    def _build_params(self) -> ResponseParams:
        return self.model.build_params(self.family.compute_mean(self.predictor))

    def _split_error(
        self, df: np.ndarray, tail: float, noise_sd: np.ndarray
    ) -> tuple[ResponseParams, np.ndarray]:
        """Divide the t scores of both limits between the mean's error and the noise.

        Returns the parameters at the shifted mean, and the normal scores left for the noise.
        """
        t = compute_t_quantile(df, 1 - tail)
        scores = np.stack([-t, t], axis=-1)
        if self.family.max_predictor < math.inf:
            # The noise is 0 on the boundary, but the true mean may be a standard error below it.
            predictor = np.minimum(self.predictor, self.family.max_predictor - self.predictor_sd)
            noise_sd = np.maximum(noise_sd, replace(self, predictor=predictor).compute_noise_sd())
        angle = np.arctan2(self.mean_sd, noise_sd)
        shifted = (
            self.predictor[..., None] + (np.sin(angle) * self.predictor_sd)[..., None] * scores
        )
        params = self._build_params().add_axis(-1)._replace(mean=self.family.compute_mean(shifted))
        return params, np.cos(angle)[..., None] * scores
