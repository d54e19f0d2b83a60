"""Positive responses with a constant coefficient of variation."""

__lazy_modules__ = ["numpyro", "scipy.stats"]

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from scipy.stats import gamma

from jaxreg.data.observations import Observations
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.random import Key
from jaxreg.families.base import DeviceRows, HostValues, ResponseParams
from jaxreg.families.dispersion import PearsonDispersion
from jaxreg.families.glm import DistributionFamily, FrozenDistribution
from jaxreg.families.variates import draw_unit_gamma
from jaxreg.numerics.special import compute_log1p_ratio, compute_stirling_remainder
from jaxreg.numerics.stacks import divide


@dataclass(frozen=True, repr=False)
class Gamma(PearsonDispersion, DistributionFamily):
    """Responses above 0, of variance ``dispersion * mean**2``, divided by any `weights`.

    ``fit["dispersion"]`` is Pearson's estimate, as in R's ``glm``, for a row of average weight.
    By default a linear model gives the log of the mean, and a `Curve` gives the mean itself.
    """

    def check_data(self, data: Observations) -> None:
        super().check_data(data)
        self.check_responses(data, data.y <= 0, "numbers above 0")

    def estimate_predictor(self, y: np.ndarray, sizes: HostValues) -> np.ndarray:
        return np.log(np.where(y > 0, y / sizes, 1))

    def make_distribution(self, params: ResponseParams) -> FrozenDistribution:
        relative_variance = _compute_relative_variance(params)
        return gamma(1 / relative_variance, scale=params.mean * relative_variance)

    def compute_deviance(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * (y / params.mean - 1 - np.log(y / params.mean))

    def make_sampler(self, params: ResponseParams) -> "_Sampler":
        arrays = np.broadcast_arrays(params.mean, _compute_relative_variance(params))
        return _Sampler(*(pad_rows(np.nan_to_num(values, posinf=0)) for values in arrays))

    def compute_device_deviance(self, rows: DeviceRows, mean: Array) -> Array:
        ratio = jnp.where(rows.y > 0, rows.y / mean, 1)
        error = ratio - 1
        return 2 * rows.sqrt_weights**2 * error * (1 - compute_log1p_ratio(error, ratio))

    def compute_device_variance(self, rows: DeviceRows, mean: Array) -> Array:
        return mean**2

    def compute_loss_precision(self, rows: DeviceRows) -> Array:
        return 1 / self.get_dispersion(rows)

    def compute_saturated_log_prob(self, rows: DeviceRows) -> Array:
        weights = jnp.where(rows.sqrt_weights > 0, rows.sqrt_weights**2, 1)
        dispersion = self.get_dispersion(rows)
        return -jnp.log(dispersion) / 2 - compute_stirling_remainder(dispersion / weights)

    def to_numpyro(self, rows: DeviceRows) -> "distributions.Distribution":
        shape = rows.sqrt_weights**2 / self.get_dispersion(rows)
        mean = self.link_function.compute_device_mean(rows.predictor)
        return distributions.Gamma(shape, shape / mean)


def _compute_relative_variance(params: ResponseParams) -> np.ndarray:
    # The floor keeps the distribution defined after an exact fit.
    return divide(np.maximum(params.nuisance[0], 1e-30), params.weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Sampler:
    mean: np.ndarray | Array
    relative_variance: np.ndarray | Array

    def draw(self, key: Key, number: Array) -> Array:
        return jnp.asarray(self.mean) * draw_unit_gamma(key, jnp.asarray(self.relative_variance))
