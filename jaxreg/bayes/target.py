"""The posterior density in unconstrained, approximately whitened coordinates.

A position z is unwhitened, and then mapped within the bounds to *values*. Those are the point
itself, unless a linear model's parameters have bounds: then they are the named values. Any latent
values end the position, and are neither whitened nor mapped.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.bayes.priors import Priors, ProperPriors
from jaxreg.estimates.bayesian import Likelihood, Reparameterization, Scales, split_scales
from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import PyTree, apply_matrices, compute_norm, divide

_MAX_POTENTIAL = 1e100


class TargetData(NamedTuple):
    """The arrays of one data set or a stack: NumPy's on the host, and JAX's in compiled code."""

    likelihood_data: PyTree
    noise_sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    prior_whitener: np.ndarray
    prior_location: np.ndarray
    to_point: tuple[np.ndarray, np.ndarray] | None
    """The offset and matrix that map the values to a point, or None for the identity."""
    to_prior_arguments: tuple[np.ndarray, np.ndarray]
    """The offset and matrix that map the values to the named values with a proper user prior."""
    center: np.ndarray
    inverse_whitener: np.ndarray
    reparameterization_data: PyTree = None


@dataclass(frozen=True)
class TargetDensity:
    """The static argument of the sampler's kernels. Equal instances share their compiled code."""

    likelihood: Likelihood
    scale_roles: tuple[str, ...]
    has_bounds: tuple[tuple[bool, bool], ...]
    """Whether each value has a lower bound, and whether it has an upper one."""
    is_log: tuple[bool, ...]
    """Whether each entry of a point has a default prior on its logarithm."""
    reparameterization: Reparameterization | None = None
    jump_axes: tuple[int, ...] = ()
    """The axes along which the density may vanish between modes, and needs Metropolis jumps."""
    latent_size: int = 0

    def compute_draw(self, data: TargetData, z: Array) -> Array:
        """Return the values at the position `z`, followed by its latent values."""
        values = self.compute_values(data, z)[0]
        return jnp.append(values, z[len(values) :]) if self.latent_size else values

    def compute_values(self, data: TargetData, z: Array) -> tuple[Array, Array]:
        """Return the values at the position `z`, and the log Jacobian of the map to them."""
        z = z[: len(self.has_bounds)]
        unconstrained = jnp.add(data.center, (data.inverse_whitener * z[None]).sum(axis=1))
        has_lower, has_upper = np.array(self.has_bounds).T
        values = unconstrained
        log_derivatives = jnp.zeros_like(unconstrained)
        if (is_one_sided := has_lower ^ has_upper).any():
            log_derivatives = jnp.where(is_one_sided, unconstrained, 0)
            bound = jnp.where(has_lower, data.lower, data.upper)
            offsets = np.where(has_lower, 1, -1) * jnp.exp(log_derivatives)
            values = jnp.where(is_one_sided, bound + offsets, unconstrained)
        if (is_two_sided := has_lower & has_upper).any():
            lower = jnp.where(is_two_sided, data.lower, 0)
            upper = jnp.where(is_two_sided, data.upper, 1)
            values = jnp.where(
                is_two_sided, lower + (upper - lower) * jax.nn.sigmoid(unconstrained), values
            )
            log_derivatives = jnp.where(
                is_two_sided,
                jax.nn.log_sigmoid(unconstrained) + jax.nn.log_sigmoid(-unconstrained),
                log_derivatives,
            )
        if self.reparameterization is None:
            return values, log_derivatives.sum()
        values, log_jacobian = self.reparameterization(
            data.reparameterization_data, values, self._get_scales(data, values).noise_sd
        )
        return values, log_derivatives.sum() + log_jacobian

    def _get_scales(self, data: TargetData, point: Array) -> Scales:
        scales = point[len(point) - len(self.scale_roles) :]
        return split_scales(self.scale_roles, scales, data.noise_sd)

    def compute_point(self, data: TargetData, values: Array) -> Array:
        """Map `values` to a point."""
        return values if data.to_point is None else data.to_point[0] + data.to_point[1] @ values

    def compute_log_density(
        self,
        data: TargetData,
        user_priors: ProperPriors,
        values: Array,
        latent: Array | None = None,
    ) -> Array:
        """Return the log posterior density of the user's parameters, up to a constant."""
        point = self.compute_point(data, values)
        is_log = np.array(self.is_log)
        k = len(point) - len(self.scale_roles)
        scales = self._get_scales(data, point)._replace(latent=latent)
        total = self.likelihood(data.likelihood_data, point[:k], scales)
        transformed = point
        if is_log.any():
            transformed = jnp.where(is_log, jnp.log(jnp.where(is_log, point, 1)), point)
            total -= jnp.where(is_log, transformed, 0).sum()
        whitened = (data.prior_whitener * (transformed - data.prior_location)[None]).sum(axis=1)
        total -= (whitened**2).sum() / 2
        arguments = data.to_prior_arguments[0] + data.to_prior_arguments[1] @ values
        return total + sum(
            prior.log_prob(value) for prior, value in zip(user_priors, arguments, strict=True)
        )

    def compute_potential(self, data: TargetData, user_priors: ProperPriors, z: Array) -> Array:
        """Return the negative log density of the position `z`."""
        values, log_jacobian = self.compute_values(data, z)
        latent = z[len(values) :] if self.latent_size else None
        potential = -self.compute_log_density(data, user_priors, values, latent) - log_jacobian
        # Above this, the kinetic energy can overflow to minus infinity, which NUTS would accept.
        return jnp.where(potential < _MAX_POTENTIAL, potential, jnp.inf)


def build_target(priors: Priors) -> tuple[TargetDensity, TargetData]:
    """Return the posterior density, whitened by the information of the fit and of `priors`."""
    model = priors.model
    size = priors.location.shape[1]
    is_usable = model.is_usable[:, None, None]
    proper_indices = list(priors.proper_priors)
    base = priors.base
    matrix = priors.matrix
    to_point = None
    bounds = priors.bounds
    if len(bounds) > size:
        bounds = np.vstack([model.bounds, bounds[len(model.estimate.names) :]])
    point, information_root = model.approximate_likelihood()
    if model.is_linear and np.isfinite(priors.bounds[: len(model.estimate.names)]).any():
        inverse = np.linalg.inv(np.where(is_usable, matrix, np.eye(size)))
        to_point = -apply_matrices(inverse, base), inverse
        base = np.zeros((1, size))
        matrix = np.eye(size)[None]

    # The product of Gaussian approximations to the likelihood and to each prior.
    is_log = priors.has_log_default
    with np.errstate(invalid="ignore", divide="ignore"):
        transformed = np.where(is_log, np.log(point), point)
        transform_derivative = np.where(is_log, 1 / point, 1)
    mean, sd = (moment[:, proper_indices] for moment in priors.moments)
    named_values = priors.map_to_named(point[:, None])[:, 0, proper_indices]
    system = [
        information_root,
        priors.whitener * transform_derivative[:, None],
        priors.matrix[:, proper_indices] / sd[..., None],
    ]
    right_sides = [
        np.zeros_like(point),
        apply_matrices(priors.whitener, priors.location - transformed),
        (mean - named_values) / sd,
    ]
    augmented = np.concatenate(
        [np.concatenate(system, 1), np.concatenate(right_sides, 1)[..., None]], -1
    )
    factor = compute_qr_r(np.where(is_usable, augmented, np.eye(*augmented.shape[1:])))[:, :size]
    covariance_root = np.linalg.inv(factor[..., :size])
    center = point + (covariance_root @ factor[..., size:])[..., 0]
    if to_point is not None:
        center = priors.map_to_named(center[:, None])[:, 0]
        covariance_root = priors.matrix @ covariance_root

    lower, upper = bounds.T
    posterior_sd = compute_norm(covariance_root)
    # A log-normal scale is Gaussian in its logarithm, however wide that is.
    is_log_scale = is_log & (np.arange(size) >= model.state.shape[-1])
    if is_log_scale.any():
        center[:, is_log_scale] = point[:, is_log_scale] * np.exp(
            center[:, is_log_scale] / point[:, is_log_scale] - 1
        )
        posterior_sd = np.where(is_log_scale, center, posterior_sd)
    margin = np.minimum(posterior_sd / 2, (upper - lower) / 4)
    center, derivative = unconstrain_values(
        np.clip(center, lower + margin, upper - margin), lower, upper
    )
    # Near a bound, the derivative of that map would overstate the unconstrained sd.
    max_derivative = np.where(np.isfinite(bounds).any(axis=1), 1 / posterior_sd, 1)
    derivative = np.minimum(np.abs(derivative), max_derivative) * np.sign(derivative)
    has_bounds = tuple((bool(below), bool(above)) for below, above in np.isfinite(bounds))
    likelihood, likelihood_data = model.get_sampled_likelihood()
    target = TargetDensity(
        likelihood,
        model.scale_roles,
        has_bounds,
        tuple(is_log.tolist()),
        latent_size=model.latent_size,
    )
    data = TargetData(
        likelihood_data=likelihood_data,
        noise_sd=model.noise_sd,
        lower=lower[None],
        upper=upper[None],
        prior_whitener=priors.whitener,
        prior_location=priors.location,
        to_point=to_point,
        to_prior_arguments=(base[:, proper_indices], matrix[:, proper_indices]),
        center=center,
        inverse_whitener=derivative[..., None] * covariance_root,
    )
    return target, data


def reparameterize_target(
    priors: Priors, target: TargetDensity, data: TargetData, *, is_retry: bool
) -> tuple[TargetDensity, TargetData]:
    """Apply the model's reparameterization, if it has one, to the parameters without bounds."""
    k = priors.model.state.shape[-1]
    is_unbounded = np.array([not any(sides) for sides in target.has_bounds[:k]])
    prior_precision = divide(1, priors.moments[1] ** 2)
    result = priors.model.make_reparameterization(is_unbounded, prior_precision, is_retry)
    if result is None or any(any(target.has_bounds[index]) for index in result[0].indices):
        return target, data
    reparameterization, reparameterization_data = result
    indices = list(reparameterization.indices)
    other_indices = np.setdiff1d(np.arange(len(target.has_bounds)), indices)
    center = np.array(data.center)
    center[:, indices] = 0
    inverse_whitener = np.zeros(data.inverse_whitener.shape)
    inverse_whitener[:, indices, indices] = 1
    other_factor = compute_qr_r(data.inverse_whitener[:, other_indices].mT).mT
    inverse_whitener[:, other_indices[:, None], other_indices] = other_factor
    jump_axes = ()
    if reparameterization.has_density_zeros:
        jump_axes = tuple(other_indices[other_indices < k].tolist())
    target = replace(target, reparameterization=reparameterization, jump_axes=jump_axes)
    return target, data._replace(
        center=center,
        inverse_whitener=inverse_whitener,
        reparameterization_data=reparameterization_data,
    )


def unconstrain_values(
    values: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Map `values` between `lower` and `upper` to the real line, and return the derivatives too."""
    has_lower = np.isfinite(lower)
    has_upper = np.isfinite(upper)
    lower_gap = np.maximum(np.where(has_lower, values - lower, 1), 1e-300)
    upper_gap = np.maximum(np.where(has_upper, upper - values, 1), 1e-300)
    unconstrained = np.where(
        has_lower,
        np.log(lower_gap) - np.log(upper_gap),
        np.where(has_upper, np.log(upper_gap), values),
    )
    derivative = np.where(
        has_lower,
        1 / lower_gap + np.where(has_upper, 1 / upper_gap, 0),
        np.where(has_upper, -1 / upper_gap, 1),
    )
    return unconstrained, derivative
