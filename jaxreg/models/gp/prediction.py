"""A Gaussian process at new points, with its covariance and sample paths."""

__lazy_modules__ = ["scipy.linalg.lapack"]

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import get_lapack_funcs

from jaxreg.data.settings import check_count, check_size
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.models.gp.averaged import AveragedMarginal
from jaxreg.models.gp.predict import GPMarginal
from jaxreg.models.gp.rows import EXTRA_NOISE_INDEX, NOISE_INDEX
from jaxreg.models.gp.uncertainty import GPUncertainty
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import divide, make_slices, to_public_array
from jaxreg.predictions.bands import make_symmetric_limits
from jaxreg.predictions.new_rows import RowNoise
from jaxreg.predictions.result import Prediction

MAX_JOINT_POINTS = 10_000
_BAND_PATH_COUNT = 20_000


class GaussianBands:
    """Bands of a Gaussian process, whose variances are computed only on demand."""

    label = "Gaussian"
    is_averaged = False
    """Whether they allow for the error in the hyperparameters."""

    def __init__(self, marginal: GPMarginal | AveragedMarginal) -> None:
        self.marginal = marginal
        self.mean = marginal.compute_mean()

    def get_sd(self) -> np.ndarray:
        """Return the standard deviation of the curve."""
        return self._sd

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        factor = compute_normal_quantile(1 - tail)
        if simultaneous and self._sd.size:
            # The largest deviation has no closed form, so it is simulated, from a fixed seed.
            maxima = [
                np.abs(self.draw_standard_paths(block.stop - block.start, block.start)).max(axis=-1)
                for block in make_slices(_BAND_PATH_COUNT, self._sd.size)
            ]
            factor = np.maximum(
                np.quantile(np.hstack(maxima), 1 - 2 * tail, axis=1)[:, None], factor
            )
        return make_symmetric_limits(self.mean, factor * self._sd)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        return make_symmetric_limits(
            self.mean, compute_normal_quantile(1 - tail) * np.hypot(self._sd, noise_sd)
        )

    def compute_covariance(self) -> np.ndarray:
        """Return the covariance of the curve, if its points are few enough."""
        dataset_count, point_count = self.mean.shape
        if point_count > MAX_JOINT_POINTS:
            raise ValueError(
                f"A covariance, sample paths or a simultaneous band are limited to "
                f"{MAX_JOINT_POINTS:,} points; got {point_count:,}. Use a coarser grid."
            )
        check_size(dataset_count * point_count**2, "The covariances", "Use fewer points.")
        return self.marginal.compute_covariance()

    def draw_deviations(self, count: int, *key: int) -> Float[np.ndarray, "datasets count points"]:
        """Draw `count` paths about the mean. With the same `key`, more paths extend fewer."""
        marginal = self.marginal
        is_large = self.mean.shape[1] > MAX_JOINT_POINTS
        if is_large and isinstance(marginal, GPMarginal) and marginal.has_linear_paths:
            return marginal.draw_deviations(count, *key)
        paths = []
        for dataset, factor in enumerate(self._covariance_factors):
            rng = np.random.default_rng([*key, dataset])
            paths.append(rng.standard_normal((count, len(factor))) @ factor)
        return np.stack(paths)

    def draw_standard_paths(self, count: int, *key: int) -> np.ndarray:
        """Draw deviations that have an sd of 1 at each point, or are 0."""
        sd = np.stack([np.linalg.norm(factor, axis=0) for factor in self._covariance_factors])
        return self.draw_deviations(count, *key) / np.where(sd > 0, sd, 1)[:, None]

    @cached_property
    def _sd(self) -> np.ndarray:
        return np.sqrt(self.marginal.compute_variance())

    @cached_property
    def _covariance_factors(self) -> list[np.ndarray]:
        """For each data set, R with Rᵀ R the covariance. Pivoting needs no jitter at low rank."""
        (dpstrf,) = get_lapack_funcs(["pstrf"], dtype=np.float64)
        factors = []
        for matrix in self.compute_covariance():
            upper, pivots, rank, _ = dpstrf(np.nan_to_num(matrix))
            factors.append(np.triu(upper[:rank])[:, np.argsort(pivots)])
        return factors


class AveragedBands(GaussianBands):
    """Bands that allow for the error in the hyperparameters. Sds and paths take them as known."""

    label = "hyperparameter-averaged"
    is_averaged = True

    def __init__(
        self, marginal: GPMarginal, uncertainty: GPUncertainty, noise: "TotalNoise", has_sigma: bool
    ) -> None:
        """`has_sigma` says whether `noise` is stated for the new rows, and so has no error."""
        super().__init__(marginal)
        self._averaged = GaussianBands(AveragedMarginal(marginal, self.mean, uncertainty))
        self._uncertainty = uncertainty
        self._noise = noise
        self._has_sigma = has_sigma

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        return self._averaged.compute_confidence_band(tail, simultaneous)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        # Each estimated noise sd is raised to its posterior root mean square.
        scale = self._noise.row_noise.get_scale()
        rms = self._uncertainty.nodes.rms_theta
        if not self._has_sigma:
            ratio = divide(rms[:, NOISE_INDEX], self._uncertainty.states[:, NOISE_INDEX])
            scale = scale * np.fmax(ratio, 1)[:, None]
        extra_sd = np.maximum(self._noise.extra_sd, rms[:, EXTRA_NOISE_INDEX, None])
        return self._averaged.compute_prediction_band(tail, np.hypot(scale, extra_sd))


class GPPrediction(Prediction):
    """A `Prediction` that also knows how its points vary together."""

    _bands: GaussianBands

    def covariance(self) -> np.ndarray:
        """Return the covariance of the curve, without the noise, shape ``(points, points)``."""
        return to_public_array(self._bands.compute_covariance(), self._stacked)

    def sample(self, n_paths: int = 1, *, seed: Seed | None = None) -> np.ndarray:
        """Draw curves, without the noise, shape ``(n_paths, points)``."""
        n_paths = check_count("n_paths", n_paths)
        check_size(n_paths * self._mean.size, "The paths", "Ask for fewer.")
        paths = self._bands.draw_deviations(n_paths, *resolve_seed(seed)[1])
        return to_public_array(self._mean[:, None] + paths, self._stacked)


class TotalNoise(NamedTuple):
    """A picklable callable that returns the noise sd of new rows, with any `extra_sd`."""

    row_noise: RowNoise
    extra_sd: np.ndarray

    def __call__(self) -> np.ndarray:
        return np.hypot(self.row_noise.get_scale(), self.extra_sd)
