"""Gaussian noise, fitted by least squares."""

__lazy_modules__ = ["numpyro"]

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from jaxreg.data.observations import Observations
from jaxreg.engine.samplers import NormalSampler
from jaxreg.families.base import (
    DeviceRows,
    HostValues,
    LikelihoodFamily,
    LossTerms,
    ResponseParams,
    WorkingProblem,
)
from jaxreg.families.generative import AdditiveFamily
from jaxreg.families.linked import LinkedFamily
from jaxreg.numerics.distributions import compute_normal_quantile


@dataclass(frozen=True, repr=False)
class Gaussian(LinkedFamily, AdditiveFamily, LikelihoodFamily):
    """Least squares, which is the default.

    With ``link="log"`` the model gives the log of the mean. The noise is still added to the mean,
    so `y` may be 0 or negative, unlike in a fit to ``log(y)``.
    """

    link_names: ClassVar[tuple[str, ...]] = ("identity", "log")
    is_least_squares: ClassVar[bool] = True
    score_name: ClassVar[str] = "rmse"

    @property
    def unit_noise_sd(self) -> float:
        return 1.0

    def resolve_link(self, is_linear: bool) -> Self:
        # The default stays None, so that a model's text and a study's identity omit it.
        return replace(self, link=None) if self.link == "identity" else self

    def check_data(self, data: Observations) -> None:
        super().check_data(data)
        if not (data.errors.has_exact_x or self.link_function.is_identity):
            raise ValueError(
                f"`sigma_x` cannot be used with {self!r}. Write the exponential into a `Curve`."
            )

    def estimate_predictor(self, y: np.ndarray, sizes: HostValues) -> np.ndarray:
        if self.link_function.is_identity:
            return y
        # Least squares on this scale ignores means far below the largest, so a floor loses nothing.
        max_magnitude = np.abs(y).max(axis=-1, keepdims=True)
        floor = np.where(max_magnitude > 0, 0.01 * max_magnitude, 1)
        return self.link_function.estimate_predictor(np.maximum(y, floor) / sizes)

    def compute_score_losses(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        return (y - params.mean) ** 2

    def compute_noise_quantile(self, probability: np.ndarray) -> np.ndarray:
        return compute_normal_quantile(probability)

    def compute_scale_influence(self, z: np.ndarray) -> np.ndarray:
        return z**2 / 2

    def compute_log_prob(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        z = self.standardize_residuals(y, params)
        return -(z**2 + math.log(2 * math.pi)) / 2 - np.log(self.compute_row_scale(params))

    def make_sampler(self, params: ResponseParams) -> NormalSampler:
        return NormalSampler.from_count(params.mean.shape[-1], 1)

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        mean, derivative = self.link_function.differentiate_device_mean(rows.predictor)
        weights = rows.sqrt_weights**2
        residuals = rows.y - mean
        return LossTerms(
            weights * residuals**2, weights * residuals * derivative, weights * derivative**2
        )

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        mean, derivative = self.link_function.differentiate_device_mean(rows.predictor)
        residuals = (rows.y - mean) * rows.sqrt_weights
        return WorkingProblem(rows.sqrt_weights * derivative, residuals, rows.scale)

    def find_extreme_responses(self, y: Array) -> tuple[Array, Array]:
        if self.link_function.is_identity:
            return super().find_extreme_responses(y)
        return y <= 0, jnp.zeros(y.shape, bool)

    def compute_saturated_log_prob(self, rows: DeviceRows) -> Array:
        return -jnp.log(rows.scale)

    def compute_loss_precision(self, rows: DeviceRows) -> Array:
        return rows.scale**-2

    def to_numpyro(self, rows: DeviceRows) -> "distributions.Distribution":
        mean = self.link_function.compute_device_mean(rows.predictor)
        return distributions.Normal(mean, rows.scale / rows.sqrt_weights)
