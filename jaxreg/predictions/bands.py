"""The `Bands` protocol, and analytic bands."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.distributions import compute_f_quantile, compute_t_quantile
from jaxreg.numerics.stacks import divide

MIN_NOISE_FRACTION = 0.5
"""A prediction band adds at least this much of the noise to the confidence band, in quadrature."""


class Bands(Protocol):
    """A way to make bands, each a stack of shape ``(datasets, points, 2)``."""

    @property
    def label(self) -> str:
        """The method's name."""

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        """Return limits for the curve, which leave probability `tail` on each side."""

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        """Return limits for new observations whose noise has this scale."""


class NoiseDistribution(Protocol):
    """What an analytic prediction band needs of additive noise, beside its scale."""

    @property
    def noise_df(self) -> Float[np.ndarray, "datasets points"]:
        """The degrees of freedom of the scale."""

    def compute_equivalent_sd(self, tail: float) -> np.ndarray:
        """Return the sd of the Gaussian that has the `tail` quantile of noise of scale 1."""


@dataclass(frozen=True, eq=False)
class AnalyticBands:
    """Student's t bands; the simultaneous one is Scheffé's, and holds for every x."""

    mean: np.ndarray
    sd: np.ndarray
    df: Float[np.ndarray, "datasets points"]
    param_count: np.ndarray
    error: str | None
    """The message to raise if the fit has no bands."""
    noise: NoiseDistribution
    label: str = "analytic"

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        self._check_defined()
        if simultaneous:
            param_count = self.param_count[:, None]
            factor = np.sqrt(param_count * compute_f_quantile(param_count, self.df, 1 - 2 * tail))
        else:
            factor = compute_t_quantile(self.df, 1 - tail)
        return make_symmetric_limits(self.mean, factor * self.sd)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        self._check_defined()
        noise_sd = noise_sd * self.noise.compute_equivalent_sd(tail)
        total_sd = np.hypot(self.sd, noise_sd)
        noise_df = self.noise.noise_df
        confidence_factor = compute_t_quantile(self.df, 1 - tail)
        if not ((self.df < noise_df) | (self.df > noise_df)).any():
            return make_symmetric_limits(self.mean, confidence_factor * total_sd)
        fraction = np.nan_to_num(divide(self.sd, total_sd) ** 2)
        factor = compute_t_quantile(_combine_df(self.df, noise_df, fraction), 1 - tail)
        min_half_width = np.hypot(
            confidence_factor * self.sd, MIN_NOISE_FRACTION * factor * noise_sd
        )
        return make_symmetric_limits(self.mean, np.maximum(factor * total_sd, min_half_width))

    def _check_defined(self) -> None:
        if self.error is not None:
            raise ValueError(self.error)


def _combine_df(
    curve_df: np.ndarray, noise_df: np.ndarray, curve_fraction: np.ndarray
) -> np.ndarray:
    """Return Satterthwaite's df for a sum of two variances from the same residuals."""
    common = 1 / np.maximum(curve_df, noise_df)
    curve_term = curve_fraction**2 * (1 / curve_df - common)
    noise_term = (1 - curve_fraction) ** 2 * (1 / noise_df - common)
    return divide(1, common + curve_term + noise_term)


def enclose_limits(limits: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Widen `limits`, which lie along the last axis, to contain `inner`."""
    lower = np.minimum(limits, inner)[..., 0]
    upper = np.maximum(limits, inner)[..., 1]
    return np.stack([lower, upper], axis=-1)


def compute_least_band(
    confidence: np.ndarray, center: np.ndarray, margins: np.ndarray
) -> np.ndarray:
    """Return the least prediction band about `confidence`, for noise of half-width `margins`."""
    signs = np.array([-1, 1])
    distances = np.maximum(signs * (confidence - center[..., None]), 0)
    return center[..., None] + signs * np.hypot(distances, MIN_NOISE_FRACTION * margins[..., None])


def make_symmetric_limits(center: np.ndarray, half_width: np.ndarray) -> np.ndarray:
    """Return ``center ± half_width`` along a new last axis."""
    return np.stack([center - half_width, center + half_width], axis=-1)
