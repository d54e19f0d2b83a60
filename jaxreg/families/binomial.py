"""Counts of successes. On the device a response is the fraction of its trials that succeeded."""

__lazy_modules__ = ["numpyro", "scipy.special", "scipy.stats"]

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from numpyro import distributions
from scipy.special import kl_div
from scipy.stats import beta, betabinom, binom

from jaxreg.data.observations import Observations
from jaxreg.families.base import (
    BOUNDARY_TOLERANCE,
    DeviceRows,
    HostValues,
    LossTerms,
    ResponseParams,
    WorkingProblem,
)
from jaxreg.families.glm import FixedVarianceFamily, FrozenDistribution
from jaxreg.numerics.distributions import compute_normal_cdf
from jaxreg.numerics.stacks import make_slices

# A beta distribution of the same mean and variance approximates greater counts.
_MAX_TABULATED_COUNT = 1000
_MIN_BETA_PARAMETER = 1e-6


class _LogProbabilities(NamedTuple):
    success: Array
    failure: Array
    success_rate: Array
    """The derivative of `success` in the predictor."""
    failure_rate: Array
    """Minus that of `failure`."""


@dataclass(frozen=True, repr=False)
class Binomial(FixedVarianceFamily):
    """Successes out of `trials`; with no `trials`, responses of 0 or 1.

    `link` is ``"logit"``, ``"probit"``, ``"cloglog"`` or ``"log"``, whose coefficients are the logs
    of risk ratios. By default a linear model is logistic, and a `Curve` gives the probability.
    """

    size_name: ClassVar[str] = "trials"
    overdispersion_remedy: ClassVar[str] = (
        "Give each row its own effect: fit with a label for each in `groups=`, and pass "
        '`group_effects="random"` to `posterior`'
    )
    link_names: ClassVar[tuple[str, ...]] = ("logit", "probit", "cloglog", "log")

    @property
    def mean_bounds(self) -> tuple[float, float]:
        return 0, 1

    @property
    def max_predictor(self) -> float:
        return 0 if self.link == "log" else math.inf

    def check_data(self, data: Observations) -> None:
        trials = data.row_sizes
        is_fractional = (trials != np.round(trials)) & data.used
        if data.size_name == "trials" and is_fractional.any():
            raise ValueError(
                f"`trials` must be whole numbers; see {data.locate_rows(is_fractional)}."
            )
        super().check_data(data)
        is_invalid = (data.y < 0) | (data.y > trials) | (data.y != np.round(data.y))
        self.check_responses(
            data, is_invalid, "whole numbers, 0 to `trials`, which is 1 unless given"
        )

    def has_single_trials(self, sizes: np.ndarray) -> bool:
        return bool((sizes == 1).all())

    def estimate_predictor(self, y: np.ndarray, sizes: HostValues) -> np.ndarray:
        return self.link_function.estimate_predictor((y + 0.5) / (sizes + 1))

    def make_distribution(self, params: ResponseParams) -> FrozenDistribution:
        return binom(np.nan_to_num(params.sizes, nan=1).astype(np.int64), params.mean)

    def compute_skewness(self, params: ResponseParams) -> np.ndarray:
        skewness = super().compute_skewness(params)
        if self.link != "log":
            return skewness
        # A row on the boundary never varies, but its mean is not exactly 1.
        return np.where(params.mean > 1 - BOUNDARY_TOLERANCE, 0, skewness)

    def compute_deviance(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        successes = params.sizes * params.mean
        # The floor keeps the deviance finite where a probability has rounded to 1.
        failures = np.maximum(params.sizes - successes, 1e-16)
        return 2 * (kl_div(y, successes) + kl_div(params.sizes - y, failures))

    def compute_overdispersed_log_prob(
        self, y: np.ndarray, params: ResponseParams, variance_ratio: np.ndarray
    ) -> np.ndarray:
        return _make_beta_binomial(params.mean, np.asarray(params.sizes), variance_ratio).logpmf(y)

    def compute_overdispersed_quantile(
        self, params: ResponseParams, variance_ratio: np.ndarray, z: np.ndarray
    ) -> np.ndarray:
        # Count whichever of successes and failures is the rarer.
        counts_failures = params.mean > 0.5
        trials = np.asarray(params.sizes)
        probability = np.where(counts_failures, 1 - params.mean, params.mean)
        levels = compute_normal_cdf(np.where(counts_failures, -z, z))
        counts = _compute_beta_binomial_quantile(probability, trials, variance_ratio, levels)
        return np.where(counts_failures, trials - counts, counts)

    def compute_device_deviance(self, rows: DeviceRows, mean: Array) -> Array:
        return self.compute_loss_terms(rows).loss

    def compute_device_variance(self, rows: DeviceRows, mean: Array) -> Array:
        return mean * (1 - mean)

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        logs = self._compute_log_probabilities(rows.predictor)
        trials = rows.sqrt_weights**2
        loss = -2 * (rows.y * logs.success + (1 - rows.y) * logs.failure)
        score = rows.y * logs.success_rate - (1 - rows.y) * logs.failure_rate
        weight = logs.success_rate * logs.failure_rate
        return LossTerms(loss * trials, score * trials, weight * trials)

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        if self.link != "log":
            return super().linearize_loss(rows, counts, param_count)
        success = jnp.exp(rows.predictor)
        failure = jnp.maximum(-jnp.expm1(rows.predictor), 1e-300)
        # A probability of exactly 1 would claim infinite information, and so errors of 0. Rows on
        # the boundary get the information that they would have with half a failure among them.
        is_on_boundary = (failure < BOUNDARY_TOLERANCE) & (rows.y == 1)
        boundary_trials = counts @ jnp.where(is_on_boundary, rows.sqrt_weights**2, 0)
        failure = jnp.where(is_on_boundary, 0.5 / (boundary_trials + 1), failure)
        inverse_sd = rows.sqrt_weights / jnp.sqrt(jnp.maximum(success * failure, 1e-300))
        return WorkingProblem(success * inverse_sd, (rows.y - success) * inverse_sd, jnp.ones(()))

    def find_extreme_responses(self, y: Array) -> tuple[Array, Array]:
        is_lowest, is_highest = super().find_extreme_responses(y)
        return is_lowest, jnp.zeros_like(is_highest) if self.link == "log" else is_highest

    def to_numpyro(self, rows: DeviceRows) -> "distributions.Distribution":
        logs = self._compute_log_probabilities(rows.predictor)
        trials = jnp.round(rows.sqrt_weights**2).astype(int)
        return distributions.Binomial(trials, logits=logs.success - logs.failure)

    def _compute_log_probabilities(self, predictor: Array) -> _LogProbabilities:
        """Evaluate both tails without cancellation. An impossible `predictor` gives NaN."""
        if self.link == "logit":
            odds = jnp.exp(-jnp.abs(predictor))
            larger_probability = 1 / (1 + odds)
            log_normalizer = jnp.log(1 + odds)
            return _LogProbabilities(
                success=jnp.minimum(predictor, 0) - log_normalizer,
                failure=-jnp.maximum(predictor, 0) - log_normalizer,
                success_rate=jnp.where(predictor > 0, odds, 1) * larger_probability,
                failure_rate=jnp.where(predictor > 0, 1, odds) * larger_probability,
            )
        if self.link == "probit":
            success = log_ndtr(predictor)
            failure = log_ndtr(-predictor)
            log_density = -(predictor**2) / 2 - math.log(2 * math.pi) / 2
            rates = jnp.exp(log_density - success), jnp.exp(log_density - failure)
            return _LogProbabilities(success, failure, *rates)
        if self.link == "cloglog":
            hazard = jnp.exp(jnp.clip(predictor, -690, 690))
            success = jnp.log(-jnp.expm1(-hazard))
            return _LogProbabilities(success, -hazard, hazard / jnp.expm1(hazard), hazard)
        if self.link == "log":
            success = jnp.where(predictor <= 1e-9, predictor, jnp.nan)
            complement = jnp.maximum(-jnp.expm1(success), 1e-16)
            rates = jnp.ones_like(success), jnp.exp(success) / complement
            return _LogProbabilities(success, jnp.log(complement), *rates)
        is_valid = (predictor >= 0) & (predictor <= 1 + 1e-15)
        probability = jnp.where(is_valid, jnp.maximum(predictor, 1e-300), jnp.nan)
        complement = jnp.maximum(1 - predictor, 1e-16)
        rates = 1 / probability, 1 / complement
        return _LogProbabilities(jnp.log(probability), jnp.log(complement), *rates)


def _make_beta_binomial(
    probability: np.ndarray, trials: np.ndarray, variance_ratio: np.ndarray
) -> FrozenDistribution:
    excess = np.maximum(variance_ratio - 1, _MIN_BETA_PARAMETER)
    concentration = np.maximum((trials - 1) / excess - 1, _MIN_BETA_PARAMETER)
    a = np.maximum(concentration * probability, 1e-300)
    b = np.maximum(concentration * (1 - probability), 1e-300)
    return betabinom(trials.astype(np.int64), a, b)


def _compute_beta_binomial_quantile(
    probability: np.ndarray, trials: np.ndarray, variance_ratio: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    # SciPy would search for each quantile in a Python loop.
    grid = np.arange(min(trials.max(), _MAX_TABULATED_COUNT) + 1)[:, None]
    counts = np.empty(len(probability))
    for chunk in make_slices(len(probability), len(grid)):
        distribution = _make_beta_binomial(probability[chunk], trials[chunk], variance_ratio[chunk])
        counts[chunk] = (distribution.pmf(grid).cumsum(axis=0) < levels[chunk]).sum(axis=0)
    concentration = np.maximum(trials / variance_ratio - 1, _MIN_BETA_PARAMETER)
    fraction = beta.ppf(levels, concentration * probability, concentration * (1 - probability))
    approximation = np.fmax(np.round(trials * fraction), counts)
    return np.minimum(np.where(counts < len(grid), counts, approximation), trials)
