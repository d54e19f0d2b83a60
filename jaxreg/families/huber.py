"""Huber's loss."""

__lazy_modules__ = ["scipy.special"]

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from jaxreg.data.settings import check_between
from jaxreg.engine.random import Key, draw_uniforms
from jaxreg.families.robust import RobustFamily
from jaxreg.numerics.median import compute_weighted_median

_NORMAL = NormalDist()
# The upper quartile of a standard normal, as R's MASS rounds it.
_QUARTILE = 0.6745


@dataclass(frozen=True)
class Huber(RobustFamily):
    """Squared error within `threshold` noise sds of the curve, and absolute error beyond.

    The noise sd is the median absolute residual over 0.6745, as in R's ``rlm``. The default
    threshold keeps 95% of the efficiency of least squares on Gaussian noise. It resists
    outliers in y, but not in x.
    """

    threshold: float = 1.345

    has_smooth_scale: ClassVar[bool] = False
    constant_names: ClassVar[tuple[str, ...]] = (
        "threshold",
        "_center_area",
        "_tail_area",
        "_quartile_factor",
        "stderr_ratio",
    )
    posterior_alternative: ClassVar[str] = "`StudentT()` for a robust posterior, or "

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", check_between("threshold", self.threshold, 0, 1e6))

    def compute_unit_loss(self, z: Array) -> tuple[Array, Array, Array]:
        magnitude = jnp.abs(z)
        clipped = jnp.minimum(magnitude, self.threshold)
        psi_ratio = self.threshold / jnp.maximum(magnitude, self.threshold)
        psi_derivative = (magnitude <= self.threshold).astype(float)
        return clipped * (2 * magnitude - clipped), psi_ratio, psi_derivative

    def update_scale(self, residuals: Array, counts: Array, scale: Array) -> Array:
        return compute_weighted_median(jnp.abs(residuals), counts) / _QUARTILE

    def compute_scale_influence(self, z: np.ndarray) -> np.ndarray:
        return np.sign(np.abs(z) - _QUARTILE) / (4 * _QUARTILE * _NORMAL.pdf(_QUARTILE))

    # Its noise has the density exp(-loss / 2), scaled to have the quartiles of a Gaussian.

    def compute_noise_quantile(self, probability: np.ndarray) -> np.ndarray:
        return self._quartile_factor * self._compute_unscaled_quantile(probability, np, ndtri)

    def draw_noise(self, key: Key, count: int) -> Array:
        probability = draw_uniforms(key, count)
        unscaled = self._compute_unscaled_quantile(probability, jnp, jax.scipy.special.ndtri)
        return self._quartile_factor * unscaled

    @property
    def unit_noise_sd(self) -> float:
        return math.sqrt(np.mean(self._magnitude_grid**2))

    @cached_property
    def stderr_ratio(self) -> float:
        psi = np.minimum(self._magnitude_grid, self.threshold)
        return math.sqrt(np.mean(psi**2)) / np.mean(self._magnitude_grid <= self.threshold)

    @cached_property
    def _center_area(self) -> float:
        """The area under the Gaussian center."""
        return 2 * _NORMAL.cdf(self.threshold) - 1

    @cached_property
    def _tail_area(self) -> float:
        """The area under each exponential tail."""
        return max(_NORMAL.pdf(self.threshold) / self.threshold, 1e-300)

    @cached_property
    def _quartile_factor(self) -> float:
        return _QUARTILE / float(
            self._compute_unscaled_quantile(np.array(0.75), np, _NORMAL.inv_cdf)
        )

    @cached_property
    def _magnitude_grid(self) -> np.ndarray:
        """Equally probable absolute values of the noise, for numerical integration."""
        return self.compute_noise_quantile(0.5 + (np.arange(20_000) + 0.5) / 40_000)

    def _compute_unscaled_quantile[Values: (np.ndarray, Array)](
        self, probability: Values, xp: ModuleType, normal_quantile: Callable[..., Any]
    ) -> Values:
        tail = self._tail_area
        outer_area = xp.minimum(probability, 1 - probability) * (self._center_area + 2 * tail)
        in_center = -normal_quantile(xp.maximum(outer_area - tail, 0) + (1 - self._center_area) / 2)
        in_tail = self.threshold + xp.log(tail / outer_area) / self.threshold
        return xp.sign(probability - 0.5) * xp.where(outer_area < tail, in_tail, in_center)
