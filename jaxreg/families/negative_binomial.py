"""Overdispersed counts: a Poisson distribution whose mean has a gamma distribution."""

__lazy_modules__ = ["numpyro", "scipy.stats"]

from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from scipy.stats import gamma, nbinom, poisson

from jaxreg.data.observations import Observations
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.random import Key
from jaxreg.families.base import DeviceRows, ResponseParams
from jaxreg.families.dispersion import LikelihoodDispersion
from jaxreg.families.glm import FrozenDistribution
from jaxreg.families.variates import draw_poisson, draw_unit_gamma
from jaxreg.numerics.distributions import compute_normal_cdf
from jaxreg.numerics.special import compute_log1p_ratio, compute_stirling_remainder

# SciPy's parameters lose the mean to rounding where the variance is nearer than this to Poisson's.
_MIN_EXCESS_VARIANCE = 1e-7
# Above this mean, a gamma distribution of equal mean and variance gives the quantiles.
_MAX_EXACT_MEAN = 1000


@dataclass(frozen=True, repr=False)
class NegativeBinomial(LikelihoodDispersion):
    """Counts of variance ``mean + dispersion * mean**2``, whose mean is a rate times `exposure`.

    ``fit["dispersion"]`` is the maximum-likelihood estimate, which is 1/θ in R's ``glm.nb`` and
    alpha in statsmodels. It is 0 if the counts vary no more than Poisson's. The link is as for
    `Poisson`.
    """

    size_name: ClassVar[str] = "exposure"
    states_variance: ClassVar[bool] = True
    is_discrete: ClassVar[bool] = True

    def check_data(self, data: Observations) -> None:
        super().check_data(data)
        is_invalid = (data.y < 0) | (data.y != np.round(data.y))
        self.check_responses(data, is_invalid, "whole numbers, 0 or more")

    def make_distribution(self, params: ResponseParams) -> FrozenDistribution:
        mean = params.mean * params.sizes
        excess = np.maximum(params.nuisance[0] * mean, _MIN_EXCESS_VARIANCE)
        return nbinom(np.maximum(mean / excess, 1e-300), 1 / (1 + excess))

    def compute_variance(self, params: ResponseParams) -> np.ndarray:
        mean = params.mean * params.sizes
        return mean * (1 + params.nuisance[0] * mean)

    def compute_log_prob(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        mean = params.mean * params.sizes
        is_poisson = params.nuisance[0] * np.maximum(mean, y) < _MIN_EXCESS_VARIANCE
        log_prob = super().compute_log_prob(y, params)
        return (
            np.where(is_poisson, poisson.logpmf(y, mean), log_prob)
            if is_poisson.any()
            else log_prob
        )

    def compute_quantile(self, params: ResponseParams, z: np.ndarray) -> np.ndarray:
        mean, dispersion, z = np.broadcast_arrays(params.mean * params.sizes, params.nuisance[0], z)
        variance_ratio = 1 + dispersion * mean
        counts = gamma.ppf(compute_normal_cdf(z), mean / variance_ratio, scale=variance_ratio)
        counts = np.array(np.round(counts))
        is_small = mean <= _MAX_EXACT_MEAN
        small = ResponseParams(mean[is_small], nuisance=(dispersion[is_small],))
        counts[is_small] = self.make_distribution(small).ppf(compute_normal_cdf(z[is_small]))
        return counts

    def compute_deviance(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        mean = np.maximum(params.mean * params.sizes, 1e-150)
        return _compute_deviance(y, mean, params.nuisance[0], np)

    def make_sampler(self, params: ResponseParams) -> "_Sampler":
        mean = pad_rows(np.nan_to_num(params.mean * params.sizes))
        return _Sampler(mean, np.nan_to_num(params.nuisance[0]))

    def sample_responses(
        self, params: ResponseParams, rng: np.random.Generator, noise_shape: tuple[int, ...]
    ) -> np.ndarray:
        # NumPy's own generator refuses the parameters that a vague prior can reach.
        shape = 1 / np.maximum(np.nan_to_num(params.nuisance[0]), 1e-30)
        mean = params.mean * params.sizes
        rate = np.nan_to_num(mean) * (rng.standard_gamma(shape, mean.shape) / shape)
        return np.where(np.isnan(mean), np.nan, rng.poisson(np.minimum(rate, 1e18)))

    def compute_device_deviance(self, rows: DeviceRows, mean: Array) -> Array:
        exposure = rows.sqrt_weights**2
        return exposure * _compute_deviance(rows.y, mean, self.get_dispersion(rows) * exposure, jnp)

    def compute_device_variance(self, rows: DeviceRows, mean: Array) -> Array:
        return mean * (1 + self.get_dispersion(rows) * rows.sqrt_weights**2 * mean)

    def compute_saturated_log_prob(self, rows: DeviceRows) -> Array:
        dispersion = self.get_dispersion(rows)
        excess = dispersion * rows.y * rows.sqrt_weights**2
        remainder = compute_stirling_remainder(dispersion / (1 + excess))
        return remainder - compute_stirling_remainder(dispersion) - jnp.log1p(excess) / 2

    def get_dispersion_offset(self, rows: DeviceRows, counts: Array) -> Array:
        max_count = jnp.where(counts > 0, rows.y * rows.sqrt_weights**2, 0).max()
        return 1 / (1 + max_count)

    def to_numpyro(self, rows: DeviceRows) -> "distributions.Distribution":
        mean = self.link_function.compute_device_mean(rows.predictor) * rows.sqrt_weights**2
        return distributions.NegativeBinomial2(mean, 1 / self.get_dispersion(rows))


def _compute_deviance[Values: (np.ndarray, Array)](
    y: Values, mean: Values, dispersion: Values, xp: ModuleType
) -> Values:
    """Return ``2 (y log(y / mean) - (y + θ) log((y + θ) / (mean + θ)))``, for θ = 1 / `dispersion`.

    The terms are regrouped so that they stay accurate, with their derivatives in `dispersion`, both
    where that is 0 and where the counts are huge.
    """
    y_factor = 1 + dispersion * y
    mean_factor = 1 + dispersion * mean
    factor_ratio = y_factor / mean_factor
    residual = (y - mean) / mean_factor
    ratio = xp.where(y > 0, y / (mean * factor_ratio), 1)
    error = xp.where(y > 0, (y - mean) / (mean * y_factor), 0)
    count_term = y * error * compute_log1p_ratio(error, ratio, xp)
    shape_term = residual * compute_log1p_ratio(dispersion * residual, factor_ratio, xp)
    return 2 * (count_term - shape_term)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Sampler:
    mean: np.ndarray | Array
    dispersion: np.ndarray | Array

    def draw(self, key: Key, number: Array) -> Array:
        variance = jnp.broadcast_to(self.dispersion, self.mean.shape)
        return draw_poisson(key, jnp.asarray(self.mean) * draw_unit_gamma(key, variance))
