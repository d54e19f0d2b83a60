"""The base classes of generalised linear models, whose variance is a function of the mean."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.observations import Observations
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.families.base import (
    DeviceRows,
    HostValues,
    LikelihoodFamily,
    LossTerms,
    ResponseParams,
    WorkingProblem,
)
from jaxreg.families.count_sampler import InversionSampler
from jaxreg.families.generative import GenerativeFamily, PredictiveFamily
from jaxreg.families.linked import LinkedFamily
from jaxreg.families.perturbation import Perturbation
from jaxreg.numerics.distributions import compute_normal_cdf, compute_normal_quantile

type FrozenDistribution = Any
"""The result of a call such as ``scipy.stats.poisson(mean)``, for which SciPy exports no type."""

# SciPy's quantiles fail for counts of greater variance.
MAX_EXACT_VARIANCE = 1e9
# NumPy cannot draw counts of a greater mean, which a vague prior can reach.
_MAX_SAMPLED_MEAN = 1e18


@dataclass(frozen=True, repr=False)
class GLMFamily(LinkedFamily, PredictiveFamily):
    """A link, a variance function and its deviance, which together define a quasi-likelihood."""

    link_names: ClassVar[tuple[str, ...]] = ("log",)
    score_name: ClassVar[str] = "deviance"

    @abstractmethod
    def compute_deviance(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        """Return each response's deviance on the host, at a weight of 1."""

    @abstractmethod
    def compute_device_deviance(self, rows: DeviceRows, mean: Array) -> Array:
        """Return each row's weighted deviance at `mean`."""

    @abstractmethod
    def compute_device_variance(self, rows: DeviceRows, mean: Array) -> Array:
        """Return the variance of `rows.y` times its weight, without any constant dispersion."""

    @property
    def has_link_scale(self) -> bool:
        return True

    @property
    def mean_bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def check_data(self, data: Observations) -> None:
        super().check_data(data)
        if self.size_name is not None and data.unit_weight is not None:
            raise ValueError(
                f"The variance of {self!r} follows from its mean, so it takes no `weights`. For "
                f"rows that hold samples of different sizes, pass `{self.size_name}`."
            )

    def check_responses(self, data: Observations, is_invalid: np.ndarray, expected: str) -> None:
        """Raise `ValueError` if any used row `is_invalid`. `expected` describes a valid `y`."""
        is_invalid = is_invalid & data.used
        if not is_invalid.any():
            return
        message = (
            f"For {self!r}, `y` must hold {expected}; got {data.y[is_invalid][0]:g} at "
            f"{data.locate_rows(is_invalid)}."
        )
        if self.is_discrete:
            message += (
                " For a share or a rate, pass the count as `y`, and what it was divided by as "
                f"`{self.size_name}`."
            )
        if self.is_discrete and self.size_name == "exposure":
            message += " For amounts that are not counts, use `QuasiPoisson()`."
        raise ValueError(message)

    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        mean = self.link_function.compute_mean(predictor)
        if self.link_function.is_identity or self.max_predictor < math.inf:
            return np.clip(mean, *self.mean_bounds)
        return mean

    def estimate_predictor(self, y: np.ndarray, sizes: HostValues) -> np.ndarray:
        return np.log((y + 0.5) / sizes)

    def compute_score_losses(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        return self.compute_deviance(y, params)

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        """Take the score from the variance function, and the curvature by differentiating it."""

        def compute_score(predictor: Array) -> tuple[Array, tuple[Array, Array]]:
            mean, sqrt_information, residuals = self._standardize(
                rows._replace(predictor=predictor)
            )
            return sqrt_information * residuals, (mean, sqrt_information**2)

        tangent = jnp.ones_like(rows.predictor)
        score, derivative, (mean, information) = jax.jvp(
            compute_score, (rows.predictor,), (tangent,), has_aux=True
        )
        # Under the identity link the loss need not be convex, so Fisher scoring replaces Newton.
        weight = information if self.link_function.is_identity else jnp.maximum(-derivative, 0)
        return LossTerms(self.compute_device_deviance(rows, mean), score, weight)

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        _, sqrt_information, residuals = self._standardize(rows)
        return WorkingProblem(sqrt_information, residuals, jnp.ones(()))

    def find_extreme_responses(self, y: Array) -> tuple[Array, Array]:
        return y < 1e-100, y > self.mean_bounds[1] * (1 - 1e-15)

    def compute_device_mean(self, rows: DeviceRows) -> Array:
        """Return each row's mean, raised to just above 0; or NaN where it is negative."""
        mean = self.link_function.compute_device_mean(rows.predictor)
        return jnp.where(mean >= 0, jnp.maximum(mean, 1e-150), jnp.nan)

    def compute_pearson_residuals(self, rows: DeviceRows) -> Array:
        """Return each weighted residual over the square root of `compute_device_variance`."""
        return self._standardize(rows)[2]

    def _standardize(self, rows: DeviceRows) -> tuple[Array, Array, Array]:
        """Return the mean, the root of the Fisher information, and Pearson residuals."""
        mean = self.compute_device_mean(rows)
        _, derivative = self.link_function.differentiate_device_mean(rows.predictor)
        inverse_sd = rows.sqrt_weights * jax.lax.rsqrt(self.compute_device_variance(rows, mean))
        return mean, derivative * inverse_sd, (rows.y - mean) * inverse_sd


@dataclass(frozen=True, repr=False)
class DistributionFamily(GLMFamily, GenerativeFamily, LikelihoodFamily):
    """A generalised linear model with a full distribution, from which the host methods derive."""

    perturbations: ClassVar[frozenset[Perturbation]] = frozenset(
        {Perturbation.WEIGHTS, Perturbation.FAMILY_DRAWS}
    )

    @abstractmethod
    def make_distribution(self, params: ResponseParams) -> FrozenDistribution:
        """Return SciPy's distribution of the responses."""

    def compute_variance(self, params: ResponseParams) -> np.ndarray:
        return self.make_distribution(params).var()

    def compute_skewness(self, params: ResponseParams) -> np.ndarray:
        """Return the skewness of each response, which may be NaN where its variance is 0."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.make_distribution(params).stats("s")

    def compute_log_prob(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        distribution = self.make_distribution(params)
        return distribution.logpmf(y) if self.is_discrete else distribution.logpdf(y)

    def compute_quantile(self, params: ResponseParams, z: np.ndarray) -> np.ndarray:
        distribution = self.make_distribution(params)
        if not self.is_discrete:
            return distribution.ppf(compute_normal_cdf(z))
        is_huge = distribution.var() > MAX_EXACT_VARIANCE
        return np.where(
            is_huge,
            np.round(distribution.mean() + z * distribution.std()),
            distribution.ppf(np.where(is_huge, 1, compute_normal_cdf(z))),
        )

    def compute_normal_scores(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        """Return quantile residuals, randomised for counts (Dunn and Smyth 1996)."""
        distribution = self.make_distribution(params)
        upper_tail = distribution.sf(y)
        if self.is_discrete:
            position = _draw_step_positions(y)
            probability = distribution.pmf(y)
            lower_tail = distribution.cdf(y - 1) + position * probability
            upper_tail = upper_tail + (1 - position) * probability
        else:
            lower_tail = distribution.cdf(y)
        smaller_tail = np.maximum(np.minimum(lower_tail, upper_tail), 1e-300)
        return compute_normal_quantile(smaller_tail) * np.sign(upper_tail - lower_tail)

    def sample_responses(
        self, params: ResponseParams, rng: np.random.Generator, noise_shape: tuple[int, ...]
    ) -> np.ndarray:
        mean = np.minimum(params.mean, _MAX_SAMPLED_MEAN / params.sizes)
        nuisance = tuple(np.nan_to_num(values, nan=1) for values in params.nuisance)
        finite = params._replace(mean=np.nan_to_num(mean, nan=1e-300), nuisance=nuisance)
        responses = self.make_distribution(finite).rvs(mean.shape, random_state=rng)
        return np.where(np.isnan(mean), np.nan, responses)


@dataclass(frozen=True, repr=False)
class FixedVarianceFamily(DistributionFamily):
    """Counts whose variance has no parameter, and which real data may therefore exceed."""

    states_variance: ClassVar[bool] = True
    is_discrete: ClassVar[bool] = True
    perturbations: ClassVar[frozenset[Perturbation]] = frozenset(
        {Perturbation.WEIGHTS, Perturbation.MIXED_RESIDUALS, Perturbation.FAMILY_DRAWS}
    )

    @abstractmethod
    def compute_overdispersed_log_prob(
        self, y: np.ndarray, params: ResponseParams, variance_ratio: np.ndarray
    ) -> np.ndarray:
        """Return log probabilities under a mixture with `variance_ratio` times the variance."""

    @abstractmethod
    def compute_overdispersed_quantile(
        self, params: ResponseParams, variance_ratio: np.ndarray, z: np.ndarray
    ) -> np.ndarray:
        """Return that mixture's quantiles at normal scores `z`. All arrays are vectors."""

    def compute_variance(self, params: ResponseParams) -> np.ndarray:
        return params.sizes * params.mean * (1 - params.mean / self.mean_bounds[1])

    def make_sampler(self, params: ResponseParams) -> ReplicateSampler:
        return InversionSampler.from_distribution(
            self.make_distribution(params),
            params.sizes * params.mean,
            np.asarray(params.sizes * self.mean_bounds[1]),
        )

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        _, score, information = self.compute_loss_terms(rows)
        sqrt_information = jnp.sqrt(information)
        residuals = score / jnp.where(sqrt_information > 0, sqrt_information, 1)
        return WorkingProblem(sqrt_information, residuals, jnp.ones(()))

    def compute_saturated_log_prob(self, rows: DeviceRows) -> Array:
        return jnp.zeros(())


def _draw_step_positions(y: np.ndarray) -> np.ndarray:
    """Return a repeatable uniform position for each count, within its step of the CDF.

    A hash of the data set shifts the positions. Otherwise a row whose position is near 0 would be
    an outlier in every data set where its count is 0.
    """
    positions, hash_weights = np.random.default_rng(0).random((2, y.shape[-1]))
    shift = (np.nan_to_num(y) * hash_weights).sum(axis=-1, keepdims=True) % 1
    return (positions + shift) % 1
