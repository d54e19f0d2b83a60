"""The log likelihoods of a multilevel model, on the device and up to constants.

Both rest on `GroupStatistics`, a Gaussian likelihood of each group's effects. For linear least
squares that is exact, and the effects are integrated out. Any other model samples them, as standard
scores of their conditional distribution under the Gaussian approximation (Tan 2021). That change
of variables is exact too, and it suits groups with any amount of data, unlike the centered and
non-centered forms.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxreg.bayes.multilevel.conditionals import integrate_effects, transform_scores
from jaxreg.bayes.multilevel.covariance import (
    build_covariance_root,
    multiply_groups,
)
from jaxreg.estimates.bayesian import ConditionalLikelihood, Scales
from jaxreg.numerics.stacks import PyTree


class GroupStatistics(NamedTuple):
    """Products of whitened columns: the state's and then the residuals', and the terms'."""

    gram: Float[Any, "k+1 k+1"]
    cross_products: Float[Any, "k+1 q groups"]
    information: Float[Any, "q q groups"]
    origin: Float[Any, " k"]
    """The state at which the residuals were taken, with no group effects."""
    noise_sd: Float[Any, ""]
    """The noise sd by which the columns were whitened."""
    row_count: Float[Any, ""]


class GroupedRows(NamedTuple):
    """The data of a `ConditionalLikelihood`, with the working columns and group of each row."""

    data: PyTree
    columns: Float[Any, "q n"]
    groups: Int[Any, " n"]

    def compute_row_effects(self, effects: Float[Array, "q groups"]) -> Float[Array, " n"]:
        """Return what `effects` add to each row's predictor."""
        row_effects = effects.at[:, self.groups].get(mode="promise_in_bounds")
        return (row_effects * self.columns).sum(axis=0)


@dataclass(frozen=True)
class GroupConditionals:
    """The Gaussian distribution of each group's effects, given the state and the scales."""

    follows_noise_sd: bool
    """Whether the information is in proportion to ``noise_sd**-2``, with no other large factor."""

    def build_arguments(
        self, statistics: GroupStatistics, state: Array, scales: Scales
    ) -> tuple[Array, Array, Array]:
        """Return the arguments of `transform_scores` that precede the scores."""
        ratio = statistics.noise_sd / scales.noise_sd if self.follows_noise_sd else 1.0
        combination = jnp.append(statistics.origin - state, 1) * ratio
        gradients = jnp.tensordot(combination, statistics.cross_products, 1)
        return build_covariance_root(scales.group_scales) * ratio, statistics.information, gradients

    def transform_latent(
        self, statistics: GroupStatistics, state: Array, scales: Scales
    ) -> tuple[Float[Array, "q groups"], Array]:
        """Return the effects whose scores are ``scales.latent``, and the scores' log prior."""
        scores = scales.latent.reshape(statistics.information.shape[1:])
        arguments = self.build_arguments(statistics, state, scales)
        standardized, log_jacobian = transform_scores(*arguments, scores)
        effects = multiply_groups(build_covariance_root(scales.group_scales), standardized)
        return effects, log_jacobian - (standardized**2).sum() / 2

    def compute_effects(
        self, data: tuple[GroupStatistics, Array], state: Array, scales: Scales
    ) -> Float[Array, "groups q"]:
        """Return the user's effects at ``scales.latent``. `data` ends with the map to them."""
        statistics, to_effects = data
        return multiply_groups(to_effects, self.transform_latent(statistics, state, scales)[0]).T


@dataclass(frozen=True)
class IntegratedLikelihood:
    """Linear least squares. Its cost does not depend on the number of rows."""

    conditionals: GroupConditionals

    def __call__(self, data: GroupStatistics, state: Array, scales: Scales) -> Array:
        combination = jnp.append(data.origin - state, 1)
        rss = ((data.gram * combination[None]).sum(axis=1) * combination).sum()
        chi2 = rss * (data.noise_sd / scales.noise_sd) ** 2
        log_integral = integrate_effects(*self.conditionals.build_arguments(data, state, scales))
        return log_integral - data.row_count * jnp.log(scales.noise_sd) - chi2 / 2


@dataclass(frozen=True)
class SampledLikelihood:
    """The joint density of the data and of the effects' scores, which are ``scales.latent``."""

    conditionals: GroupConditionals
    row_likelihood: ConditionalLikelihood

    def __call__(
        self, data: tuple[GroupStatistics, GroupedRows], state: Array, scales: Scales
    ) -> Array:
        statistics, rows = data
        effects, log_prior = self.conditionals.transform_latent(statistics, state, scales)
        row_effects = rows.compute_row_effects(effects)
        densities = self.row_likelihood.compute_row_densities(rows.data, state, scales, row_effects)
        return densities.sum() + log_prior
