"""Non-negative responses whose variance is proportional to their mean."""

__lazy_modules__ = ["scipy.stats"]

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jax import Array
from scipy.stats import gamma

from jaxreg.data.observations import Observations
from jaxreg.families.base import DeviceRows, HostValues, LossTerms, ResponseParams
from jaxreg.families.dispersion import PearsonDispersion
from jaxreg.families.perturbation import Perturbation
from jaxreg.families.poisson import Poisson
from jaxreg.numerics.distributions import compute_normal_cdf


@dataclass(frozen=True, repr=False)
class QuasiPoisson(PearsonDispersion):
    """Any responses of 0 or more, of variance ``dispersion * mean``, with an optional `exposure`.

    The estimates and the link are Poisson's, and ``fit["dispersion"]`` is Pearson's estimate, as in
    R's ``glm``. It states no distribution, so it has no likelihood, posterior or parametric
    bootstrap; `NegativeBinomial` and `Gamma` have those.
    """

    size_name: ClassVar[str] = "exposure"
    perturbations: ClassVar[frozenset[Perturbation]] = frozenset(
        {Perturbation.WEIGHTS, Perturbation.MIXED_RESIDUALS}
    )
    posterior_alternative: ClassVar[str] = "`NegativeBinomial()` or `Gamma()`, or "

    def check_data(self, data: Observations) -> None:
        super().check_data(data)
        self.check_responses(data, data.y < 0, "numbers of 0 or more")

    def estimate_predictor(self, y: np.ndarray, sizes: HostValues) -> np.ndarray:
        # The responses have arbitrary units, so the constant that lifts zeros scales with them.
        mean = y.mean(axis=-1, keepdims=True)
        return np.log((y + np.where(mean > 0, 0.1 * mean, 1)) / sizes)

    def estimate_residual_scale(self, y: np.ndarray, sqrt_weights: np.ndarray) -> np.ndarray:
        mean = (y * sqrt_weights**2).mean(axis=-1)
        return np.sqrt(np.where(mean > 0, mean, 1))

    def compute_variance(self, params: ResponseParams) -> np.ndarray:
        return params.nuisance[0] / params.weights * params.mean * params.sizes

    def compute_quantile(self, params: ResponseParams, z: np.ndarray) -> np.ndarray:
        """Use the gamma distribution of equal mean and variance, with a continuity correction.

        The responses may be counts, which are often exactly 0 where that distribution is near 0.
        """
        dispersion = np.maximum(params.nuisance[0] / params.weights, 1e-300)
        shape = np.clip(params.mean * params.sizes / dispersion, 1e-300, 1e30)
        ratio = gamma.ppf(compute_normal_cdf(z), shape) / shape
        correction = np.where(z < 0, dispersion / 2, 0)
        return np.maximum(params.mean * params.sizes * ratio - correction, 0)

    def compute_deviance(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        return self._poisson.compute_deviance(y, params)

    def compute_device_deviance(self, rows: DeviceRows, mean: Array) -> Array:
        return self._poisson.compute_device_deviance(rows, mean)

    def compute_device_variance(self, rows: DeviceRows, mean: Array) -> Array:
        return mean

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        return self._poisson.compute_loss_terms(rows)

    @property
    def _poisson(self) -> Poisson:
        return Poisson(self.link)
