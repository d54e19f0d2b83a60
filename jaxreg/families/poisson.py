"""Counts of events. On the device a response is the count over its exposure."""

__lazy_modules__ = ["numpyro", "scipy.special", "scipy.stats"]

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from scipy.special import kl_div
from scipy.stats import poisson

from jaxreg.data.observations import Observations
from jaxreg.families.base import DeviceRows, LossTerms, ResponseParams
from jaxreg.families.glm import FixedVarianceFamily, FrozenDistribution
from jaxreg.families.negative_binomial import NegativeBinomial


@dataclass(frozen=True, repr=False)
class Poisson(FixedVarianceFamily):
    """Counts of events, whose mean is a rate times `exposure`.

    By default a linear model gives the log of the rate, and a `Curve` gives the rate itself;
    with ``link="log"``, a `Curve` gives its log too.
    """

    size_name: ClassVar[str] = "exposure"
    overdispersion_remedy: ClassVar[str] = "Fit with `family=jaxreg.families.NegativeBinomial()`"

    def check_data(self, data: Observations) -> None:
        super().check_data(data)
        is_invalid = (data.y < 0) | (data.y != np.round(data.y))
        self.check_responses(data, is_invalid, "whole numbers, 0 or more")

    def is_nested_in(self, other: object) -> bool:
        return other in (self, NegativeBinomial(self.link))

    def make_distribution(self, params: ResponseParams) -> FrozenDistribution:
        return poisson(params.mean * params.sizes)

    def compute_deviance(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        return 2 * kl_div(y, params.mean * params.sizes)

    def compute_overdispersed_log_prob(
        self, y: np.ndarray, params: ResponseParams, variance_ratio: np.ndarray
    ) -> np.ndarray:
        return NegativeBinomial().compute_log_prob(y, _add_dispersion(params, variance_ratio))

    def compute_overdispersed_quantile(
        self, params: ResponseParams, variance_ratio: np.ndarray, z: np.ndarray
    ) -> np.ndarray:
        return NegativeBinomial().compute_quantile(_add_dispersion(params, variance_ratio), z)

    def compute_device_deviance(self, rows: DeviceRows, mean: Array) -> Array:
        return self.compute_loss_terms(rows).loss

    def compute_device_variance(self, rows: DeviceRows, mean: Array) -> Array:
        return mean

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        y = rows.y
        if self.link_function.is_identity:
            rate = jnp.where(rows.predictor >= 0, jnp.maximum(rows.predictor, 1e-200), jnp.nan)
            log_rate = jnp.log(rate)
            log_derivative = 1 / rate
        else:
            rate = jnp.exp(rows.predictor)
            log_rate = rows.predictor
            log_derivative = jnp.ones(())
        log_ratio = log_rate - jnp.log(jnp.where(y > 0, y, 1))
        # For huge counts the direct form is all rounding error, but then the series is exact.
        series = (
            y * log_ratio**2 * (1 + log_ratio * (1 / 3 + log_ratio * (1 / 12 + log_ratio / 60)))
        )
        uses_series = (y > 0) & (jnp.abs(log_ratio) < 1e-3)
        loss = jnp.where(uses_series, series, 2 * (rate - y - y * log_ratio))
        exposure = rows.sqrt_weights**2
        return LossTerms(
            loss * exposure,
            (y - rate) * log_derivative * exposure,
            rate * log_derivative * log_derivative * exposure,
        )

    def to_numpyro(self, rows: DeviceRows) -> "distributions.Distribution":
        rate = self.link_function.compute_device_mean(rows.predictor)
        return distributions.Poisson(rows.sqrt_weights**2 * rate)


def _add_dispersion(params: ResponseParams, variance_ratio: np.ndarray) -> ResponseParams:
    """Return the negative binomial's parameters for `variance_ratio` times Poisson's variance."""
    dispersion = (variance_ratio - 1) / np.maximum(params.mean * params.sizes, 1e-200)
    return params._replace(nuisance=(dispersion,))
