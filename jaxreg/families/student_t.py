"""Student's t noise."""

__lazy_modules__ = ["numpyro", "scipy.special"]

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from scipy.special import betaln, stdtrit

from jaxreg.data.settings import check_between
from jaxreg.engine.random import Key, derive_key, draw_uniforms
from jaxreg.families.base import DeviceRows, LikelihoodFamily, ResponseParams
from jaxreg.families.robust import RobustFamily
from jaxreg.numerics.distributions import compute_normal_quantile, compute_t_p_value


@dataclass(frozen=True)
class StudentT(RobustFamily, LikelihoodFamily):
    """Maximum likelihood for noise that is `noise_sd` times Student's t on `df` degrees of freedom.

    Gross outliers lose nearly all their weight. The likelihood can have several local maxima, and
    the fit is the one that is reached from least squares.
    """

    df: float = 4

    constant_names: ClassVar[tuple[str, ...]] = ("df", "stderr_ratio")

    def __post_init__(self) -> None:
        object.__setattr__(self, "df", check_between("df", self.df, 0, 1e12))

    @property
    def exact_fit_fraction(self) -> float:
        return self.df / (self.df + 1)

    @property
    def unit_noise_sd(self) -> float:
        return math.sqrt(self.df / (self.df - 2)) if self.df > 2 else math.inf

    @cached_property
    def stderr_ratio(self) -> float:
        return math.sqrt((self.df + 3) / (self.df + 1))

    def compute_unit_loss(self, z: Array) -> tuple[Array, Array, Array]:
        squares = z**2 / self.df
        psi_ratio = 1 / (1 + squares)
        return self.df * jnp.log1p(squares), psi_ratio, (1 - squares) * psi_ratio**2

    def update_scale(self, residuals: Array, counts: Array, scale: Array) -> Array:
        weights = counts / (1 + (residuals / scale) ** 2 / self.df)
        return jnp.sqrt(weights @ residuals**2 / counts.sum() * (1 + 1 / self.df))

    def compute_scale_influence(self, z: np.ndarray) -> np.ndarray:
        return (self.df + 1) * z**2 / (self.df + z**2) * (self.df + 3) / (2 * self.df)

    def draw_noise(self, key: Key, count: int) -> Array:
        # The polar method of Bailey (1994), which needs no rejection.
        radius = jnp.sqrt(self.df * jnp.expm1(-2 / self.df * jnp.log(draw_uniforms(key, count))))
        return radius * jnp.cos(jnp.pi * draw_uniforms(derive_key(key, 3, 0), count))

    def compute_noise_quantile(self, probability: np.ndarray) -> np.ndarray:
        return stdtrit(self.df, probability)

    def compute_normal_scores(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        t = self.standardize_residuals(y, params)
        tail_probability = np.maximum(compute_t_p_value(np.array(self.df), t) / 2, 1e-300)
        return np.copysign(compute_normal_quantile(tail_probability), t)

    def compute_log_prob(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        t = self.standardize_residuals(y, params)
        log_normalizer = betaln(self.df / 2, 0.5) + math.log(self.df) / 2
        log_kernel = -(self.df + 1) / 2 * np.log1p(t**2 / self.df)
        return log_kernel - log_normalizer - np.log(self.compute_row_scale(params))

    def compute_saturated_log_prob(self, rows: DeviceRows) -> Array:
        return -jnp.log(rows.scale)

    def compute_loss_precision(self, rows: DeviceRows) -> Array:
        return (1 + 1 / self.df) / rows.scale**2

    def to_numpyro(self, rows: DeviceRows) -> "distributions.Distribution":
        return distributions.StudentT(self.df, rows.predictor, rows.scale / rows.sqrt_weights)
