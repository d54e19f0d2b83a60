"""The Wald statistic of one resample of a least-squares problem, with no refit.

The noise of a resample is some *parts* times its multipliers. With several restrictions there is
one part, and a kernel returns the F statistic. With one restriction there may be two: the
residuals, and their change with the null value. A kernel then returns each part's estimate,
followed by their covariance, from which the statistic at any null value follows (Roodman et al.
2019).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.numerics.gram import compute_weighted_gram
from jaxreg.numerics.small_systems import solve_positive_definite

type Moments = tuple[Float[Array, " c"], Float[Array, "c c"]]
"""Estimates with their covariance: of each part, or else of each restriction."""


class RowTables(NamedTuple):
    """For multipliers of rows. The covariance is a sum over rows, plus a pooled term."""

    q: Float[Any, "p n"]
    parts: Float[Any, "m n"]
    directions: Float[Any, "k p"]
    loadings: Float[Any, "k n"] | None
    """Each row's weight in each estimate, times its inflation; None for a classical covariance."""
    pooled: Float[Any, "k k"]
    """The covariance for each unit of the residual sum of squares."""
    known: Float[Any, "k k"]
    """The covariance that known error bars give."""

    def compute_moments(self, multipliers: Array) -> Moments:
        noise = self.parts * multipliers[None]
        steps = noise @ self.q.T
        estimates = (steps @ self.directions.T).ravel()
        if self.loadings is None:
            rss = jnp.sum(noise**2) - jnp.sum(steps**2)
            return estimates, self.known + self.pooled * rss
        residuals = noise - steps @ self.q
        if len(self.loadings) > 1:
            squares = residuals[0] ** 2
            covariance = compute_weighted_gram(self.loadings, squares)
            return estimates, covariance + self.pooled * squares.sum()
        products = residuals[:, None] * residuals[None]
        return estimates, products @ (self.loadings[0] ** 2 + self.pooled[0, 0])


class ExpandedTables(NamedTuple):
    """For one restriction, all that a resample needs is one product of its multipliers.

    With a the units' scores, a resample's are ``a * v - C @ δ``, and their squares expand.
    """

    sums: Float[Any, "units 2mp"]
    """Each part's effect on δ, followed by its scores times C."""
    direction: Float[Any, " p"]
    loading_gram: Float[Any, "p p"]
    score_products: Float[Any, "units mm"] | None
    """None for signs, whose squares are 1."""
    score_gram: Float[Any, "m m"]

    def compute_moments(self, multipliers: Array) -> Moments:
        steps, weighted = (multipliers @ self.sums).reshape(2, len(self.score_gram), -1)
        covariance = self.score_gram
        if self.score_products is not None:
            covariance = (multipliers**2 @ self.score_products).reshape(covariance.shape)
        # Products this small are faster as loops than as calls to a library.
        halves = steps @ self.loading_gram / 2 - weighted
        cross = jnp.sum(halves[:, None] * steps[None], axis=-1)
        return steps @ self.direction, covariance + cross + cross.T


class JointClusterTables(NamedTuple):
    """For several restrictions, the scores of a resample's clusters are computed one by one."""

    steps: Float[Any, "groups p"]
    scores: Float[Any, "k groups"]
    loadings: Float[Any, "k groups p"]

    def compute_moments(self, multipliers: Array) -> Moments:
        scores = self.scores * multipliers[None] - self.loadings @ (multipliers @ self.steps)
        return self.scores @ multipliers, scores @ scores.T


class QuadraticTables(NamedTuple):
    """For any design and groupings: each covariance is a quadratic form in the multipliers."""

    scores: Float[Any, "c groups"]
    forms: Float[Any, "groups cc*groups"]

    def compute_moments(self, multipliers: Array) -> Moments:
        count = len(self.scores)
        products = (multipliers @ self.forms).reshape(count, count, -1)
        return self.scores @ multipliers, jnp.sum(products * multipliers[None, None], axis=-1)


type Tables = RowTables | ExpandedTables | JointClusterTables | QuadraticTables


def compute_part_moments(tables: Tables, replicate: Array) -> Array:
    """Return the parts' estimates, followed by the upper triangle of their covariance."""
    estimates, covariance = tables.compute_moments(replicate.astype(float))
    entries = zip(*np.triu_indices(len(estimates)), strict=True)
    return jnp.stack([*estimates, *(covariance[row, column] for row, column in entries)])


def compute_joint_statistic(tables: Tables, replicate: Array) -> Array:
    """Return the F statistic of several restrictions, in an array of one."""
    estimates, covariance = tables.compute_moments(replicate.astype(float))
    return estimates @ solve_positive_definite(covariance, estimates[:, None]) / len(estimates)
