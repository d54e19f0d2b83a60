"""The protocols of families that describe new responses, and so can simulate and predict them."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.families.base import Family, ResponseParams
from jaxreg.families.perturbation import ADDITIVE_PERTURBATIONS, Perturbation
from jaxreg.numerics.distributions import compute_normal_cdf
from jaxreg.numerics.stacks import divide


@dataclass(frozen=True)
class PredictiveFamily(Family):
    """A family that gives a new response a variance and quantiles."""

    @abstractmethod
    def compute_variance(self, params: ResponseParams) -> np.ndarray:
        """Return the variance of each response, whose mean is ``params.sizes * params.mean``."""

    @abstractmethod
    def compute_quantile(self, params: ResponseParams, z: np.ndarray) -> np.ndarray:
        """Return each response's quantile at the standard normal score `z`."""


@dataclass(frozen=True)
class GenerativeFamily(PredictiveFamily):
    """A family from which responses can be drawn."""

    @abstractmethod
    def make_sampler(self, params: ResponseParams) -> ReplicateSampler:
        """Return a device sampler of one value for each row, padded.

        An `AdditiveFamily` draws noise of scale 1, and any other family whole responses.
        """

    @abstractmethod
    def sample_responses(
        self, params: ResponseParams, rng: np.random.Generator, noise_shape: tuple[int, ...]
    ) -> np.ndarray:
        """Draw responses on the host. Points may share random numbers of `noise_shape`."""


@dataclass(frozen=True)
class AdditiveFamily(GenerativeFamily):
    """A response is its mean plus `noise_sd` times symmetric noise of a fixed distribution."""

    has_noise_sd: ClassVar[bool] = True
    perturbations: ClassVar[frozenset[Perturbation]] = ADDITIVE_PERTURBATIONS

    @property
    @abstractmethod
    def unit_noise_sd(self) -> float:
        """The standard deviation of noise of scale 1."""

    @abstractmethod
    def compute_noise_quantile(self, probability: np.ndarray) -> np.ndarray:
        """Return quantiles of noise of scale 1."""

    @abstractmethod
    def compute_scale_influence(self, z: np.ndarray) -> np.ndarray:
        """Return n times each residual's effect on the log of `noise_sd`, up to a constant."""

    def compute_variance(self, params: ResponseParams) -> np.ndarray:
        return (self.compute_row_scale(params) * self.unit_noise_sd) ** 2

    def compute_quantile(self, params: ResponseParams, z: np.ndarray) -> np.ndarray:
        noise = self.compute_noise_quantile(compute_normal_cdf(z))
        return params.mean + self.compute_row_scale(params) * noise

    def compute_normal_scores(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        return self.standardize_residuals(y, params)

    def sample_responses(
        self, params: ResponseParams, rng: np.random.Generator, noise_shape: tuple[int, ...]
    ) -> np.ndarray:
        noise = self.compute_noise_quantile(rng.uniform(2.0**-53, 1, noise_shape))
        return params.mean + self.compute_row_scale(params) * noise

    @staticmethod
    def compute_row_scale(params: ResponseParams) -> np.ndarray:
        """Return the scale of each row's noise."""
        return divide(params.noise_sd, np.sqrt(params.weights))

    def standardize_residuals(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        """Return each residual over the scale of its noise."""
        return divide(y - params.mean, self.compute_row_scale(params))
