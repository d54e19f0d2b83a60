"""Link functions, which relate a model's predictor to the mean of the response."""

__lazy_modules__ = ["scipy.special"]

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit, ndtr

_MAX_NODE_COUNT = 70


class Link(ABC):
    """An increasing map from the predictor to the mean."""

    is_identity = False

    @abstractmethod
    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        """Apply the inverse link on the host."""

    @abstractmethod
    def compute_mean_derivative(self, predictor: np.ndarray) -> np.ndarray | float:
        """Return the derivative of `compute_mean`."""

    @abstractmethod
    def compute_mean_curvature(self, predictor: np.ndarray) -> np.ndarray | float:
        """Return the second derivative of `compute_mean`."""

    def compute_marginal_mean(self, predictor: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the mean where the predictor has an added Gaussian effect of this `sd`."""
        # The trapezoidal rule converges fastest for a step of about 1 on the link's scale.
        count = int(np.clip(np.nan_to_num(np.fmax.reduce(sd, axis=None)) * 7, 7, _MAX_NODE_COUNT))
        nodes = np.linspace(-6, 6, 2 * count + 1)
        weights = np.exp(-(nodes**2) / 2)
        pairs = zip(nodes, weights / weights.sum(), strict=True)
        return np.asarray(sum(w * self.compute_mean(predictor + sd * z) for z, w in pairs))

    @abstractmethod
    def compute_device_mean(self, predictor: Array) -> Array:
        """Apply the inverse link to a JAX array."""

    @abstractmethod
    def estimate_predictor(self, mean: np.ndarray) -> np.ndarray:
        """Apply the link, at least accurately enough for a starting value."""

    def differentiate_device_mean(self, predictor: Array) -> tuple[Array, Array]:
        """Return `compute_device_mean` and its elementwise derivative."""
        return jax.jvp(self.compute_device_mean, (predictor,), (jnp.ones_like(predictor),))


@dataclass(frozen=True)
class IdentityLink(Link):
    is_identity = True

    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        return predictor

    def compute_mean_derivative(self, predictor: np.ndarray) -> float:
        return 1.0

    def compute_mean_curvature(self, predictor: np.ndarray) -> float:
        return 0.0

    def compute_device_mean(self, predictor: Array) -> Array:
        return predictor

    def estimate_predictor(self, mean: np.ndarray) -> np.ndarray:
        return mean


@dataclass(frozen=True)
class LogLink(Link):
    @np.errstate(over="ignore")
    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        return np.exp(predictor)

    def compute_mean_derivative(self, predictor: np.ndarray) -> np.ndarray:
        return self.compute_mean(predictor)

    def compute_mean_curvature(self, predictor: np.ndarray) -> np.ndarray:
        return self.compute_mean(predictor)

    def compute_marginal_mean(self, predictor: np.ndarray, sd: np.ndarray) -> np.ndarray:
        return self.compute_mean(predictor + sd**2 / 2)

    def compute_device_mean(self, predictor: Array) -> Array:
        return jnp.exp(predictor)

    def estimate_predictor(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean)


@dataclass(frozen=True)
class LogitLink(Link):
    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        return expit(predictor)

    def compute_mean_derivative(self, predictor: np.ndarray) -> np.ndarray:
        odds = np.exp(-np.abs(predictor))
        return odds / (1 + odds) ** 2

    def compute_mean_curvature(self, predictor: np.ndarray) -> np.ndarray:
        return -np.tanh(predictor / 2) * self.compute_mean_derivative(predictor)

    def compute_device_mean(self, predictor: Array) -> Array:
        return jax.nn.sigmoid(predictor)

    def estimate_predictor(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean / (1 - mean))


@dataclass(frozen=True)
class ProbitLink(Link):
    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        return ndtr(predictor)

    @np.errstate(over="ignore")
    def compute_mean_derivative(self, predictor: np.ndarray) -> np.ndarray:
        return np.exp(-(predictor**2) / 2) / math.sqrt(2 * math.pi)

    def compute_mean_curvature(self, predictor: np.ndarray) -> np.ndarray:
        return -predictor * self.compute_mean_derivative(predictor)

    def compute_marginal_mean(self, predictor: np.ndarray, sd: np.ndarray) -> np.ndarray:
        return ndtr(predictor / np.hypot(1, sd))

    def compute_device_mean(self, predictor: Array) -> Array:
        return jax.scipy.special.ndtr(predictor)

    def estimate_predictor(self, mean: np.ndarray) -> np.ndarray:
        return 0.6 * LogitLink().estimate_predictor(mean)


@dataclass(frozen=True)
class ComplementaryLogLogLink(Link):
    @np.errstate(over="ignore")
    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        return -np.expm1(-np.exp(predictor))

    @np.errstate(over="ignore")
    def compute_mean_derivative(self, predictor: np.ndarray) -> np.ndarray:
        return np.exp(predictor - np.exp(predictor))

    @np.errstate(over="ignore")
    def compute_mean_curvature(self, predictor: np.ndarray) -> np.ndarray:
        return self.compute_mean_derivative(predictor) - np.exp(2 * predictor - np.exp(predictor))

    def compute_device_mean(self, predictor: Array) -> Array:
        return -jnp.expm1(-jnp.exp(predictor))

    def estimate_predictor(self, mean: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-mean))


LINKS: dict[str, Link] = {
    "identity": IdentityLink(),
    "log": LogLink(),
    "logit": LogitLink(),
    "probit": ProbitLink(),
    "cloglog": ComplementaryLogLogLink(),
}
