"""The sums over rows that the errors of a noise model need, on the device.

The *nuisance* is the log noise sd, followed by the noise's coordinates. An axis of length ``size``
runs over the curve's p coordinates and then the m entries of the nuisance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.numerics.small_systems import invert_gram
from jaxreg.solvers.iterative.noise_search import (
    NoiseLikelihood,
    compute_loadings,
    differentiate_along,
    list_tangents,
)

_MAX_LEVERAGE = 0.9


class Expansion(NamedTuple):
    """The likelihood at one value of the nuisance. On the host, arrays have leading axes."""

    products: Float[Any, "2*size+3 2*size+3"]
    """The Gram matrix of the mean loadings, the sd loadings, 1, z and z², in that order.

    z is a row's standardised residual at the estimate.
    """
    inverse_information: Float[Any, "size size"]
    inflation: Float[Any, " size"]
    """The variance inflation factors of `inverse_information`."""
    sandwich: Float[Any, "size size"]
    """The cluster-robust covariance; or without groups, HC3."""
    gls_covariance: Float[Any, "p p"]
    gram_derivatives: Float[Any, "m p p"]
    """Those of the inverse of `gls_covariance`, before each is added to its transpose."""


class NoiseRowTerms(NamedTuple):
    """The rows behind an `Expansion`."""

    jacobian: Float[Any, "p n"]
    """Whitened, as `residuals` are."""
    residuals: Float[Any, " n"]
    log_sd: Float[Any, " n"]
    mean: Float[Any, " n"]
    influence: Float[Any, "m n"]
    """Each row's effect on the nuisance."""
    size_influence: Float[Any, "m n"]
    """The part of `influence` that depends on the size of the residual, and not on its sign."""


def expand_likelihood(
    likelihood: NoiseLikelihood, point: Float[Array, " size+m"]
) -> tuple[Expansion, NoiseRowTerms]:
    """Expand `likelihood`. `point` is the estimate, followed by the nuisance to expand at."""
    design = likelihood.design
    counts = likelihood.replicate.counts
    p = len(likelihood.replicate.problem.lower)
    fitted, nuisance = jnp.split(point[p:], 2)
    size = p + len(nuisance)
    mean, jacobian = likelihood.linearize_mean(point[:p])
    z = likelihood.whiten_residuals(mean, fitted[1:])[0] * jnp.exp(-fitted[0])
    sd = jnp.exp(nuisance[0])
    coordinates = nuisance[1:]

    (residuals, log_sd), derivatives = differentiate_along(
        likelihood.whiten_residuals, (mean, coordinates), list_tangents(jacobian, size - 1)
    )
    mean_loadings, sd_loadings = compute_loadings(residuals, derivatives, sd)
    ones = jnp.ones((1, len(counts)))
    sd_row = float(not design.is_sd_known) * ones
    mean_loadings = jnp.concatenate([mean_loadings[:p], 0 * ones, mean_loadings[p:]])
    sd_loadings = jnp.concatenate([sd_loadings[:p], sd_row, sd_loadings[p:]])
    columns = jnp.concatenate([mean_loadings, sd_loadings, ones, z[None], z[None] ** 2])
    products = (columns * counts[None]) @ columns.T
    information = products[:size, :size] + 2 * products[size:-3, size:-3]
    is_estimated = (np.arange(size) != p) | (not design.is_sd_known)
    inverse, inflation = invert_gram(information + np.diag(1.0 - is_estimated))
    inverse *= np.outer(is_estimated, is_estimated)

    whitened, whitened_derivatives = differentiate_along(
        lambda coordinates: design.whiten(jacobian, likelihood.build_rows(mean), coordinates)[0],
        (coordinates,),
        (jnp.eye(len(coordinates)),),
    )
    # The first derivative, that in the log noise sd, is minus the Gram matrix.
    gram_derivatives = jnp.concatenate([-whitened[None], whitened_derivatives]) @ (
        whitened * (counts / sd**2)[None]
    ).T.reshape(1, -1, p)
    size_scores = sd_loadings * (z**2 - 1)[None]
    influence = inverse @ (mean_loadings * z[None] + size_scores)
    weighted = influence * jnp.sqrt(counts)[None]
    if (groups := likelihood.replicate.problem.groups) is not None:
        weighted = jax.ops.segment_sum(weighted.T, groups, len(groups)).T
    else:
        leverage = (mean_loadings * (inverse @ mean_loadings)).sum(axis=0)
        weighted /= 1 - jnp.minimum(leverage, _MAX_LEVERAGE)[None]
    expansion = Expansion(
        products=products,
        inverse_information=inverse,
        inflation=inflation,
        sandwich=weighted @ weighted.T,
        gls_covariance=invert_gram(-gram_derivatives[0])[0],
        gram_derivatives=gram_derivatives,
    )
    size_influence = inverse[p:] @ size_scores
    return expansion, NoiseRowTerms(
        whitened, residuals, log_sd, mean, influence[p:], size_influence
    )
