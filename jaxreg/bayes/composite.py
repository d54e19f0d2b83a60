"""The true support and density of transformed and mixed NumPyro distributions.

NumPyro reports the codomain of the last transform as the support of a `TransformedDistribution`,
and its `log_prob` is finite outside the true one. Importing this module imports NumPyro.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import distributions
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from jaxreg.bayes.distributions import get_bounds

_MIXTURES = (distributions.MixtureGeneral, distributions.MixtureSameFamily)
_WRAPPERS = (distributions.ExpandedDistribution, distributions.MaskedDistribution)


class CompositePrior(Distribution):
    """A scalar distribution with its true support, and a log density of -inf in any gaps."""

    pytree_data_fields = ("base_dist", "_support")

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist = base_dist
        self._support = build_constraint(*map(float, compute_bounds(base_dist)))
        super().__init__(validate_args=False)

    @property
    def support(self) -> Constraint:
        assert self._support is not None
        return self._support

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.asarray(self.base_dist.sample(key, sample_shape))

    def log_prob(self, value: jax.typing.ArrayLike, intermediates: object = None) -> Array:
        return jnp.vectorize(partial(_compute_log_prob, self.base_dist))(value)


def correct_support(prior: Distribution) -> Distribution:
    """Return `prior`, wrapped in a `CompositePrior` if its own `support` cannot be trusted."""
    return CompositePrior(prior) if _is_composite(prior) else prior


def build_constraint(lower: float, upper: float) -> Constraint:
    """Return the constraint for an interval whose bounds may be infinite."""
    if lower > -jnp.inf and upper < jnp.inf:
        return constraints.interval(lower, upper)
    if lower > -jnp.inf:
        return constraints.greater_than(lower)
    return constraints.less_than(upper) if upper < jnp.inf else constraints.real


def compute_bounds(prior: Distribution) -> Array:
    """Return the infimum and supremum of the support, shape ``(2, *batch_shape)``."""
    if _is_transformed(prior):
        lower, upper = compute_bounds(prior.base_dist)
        # A bijection of an interval is monotonic, so it maps endpoints to endpoints.
        for transform in prior.transforms:
            images = jnp.stack([transform(lower), transform(upper)])
            # `SigmoidTransform` clips its limit of 0 to the least positive float.
            images = jnp.where(jnp.abs(images) <= jnp.finfo(images.dtype).tiny, 0, images)
            lower = images.min(axis=0)
            upper = images.max(axis=0)
    elif isinstance(prior, _MIXTURES):
        lower, upper = _stack_components(prior, compute_bounds)
        is_active = jnp.asarray(prior.mixing_distribution.probs) > 0
        lower = jnp.where(is_active, lower, jnp.inf).min(axis=-1)
        upper = jnp.where(is_active, upper, -jnp.inf).max(axis=-1)
    elif isinstance(prior, _WRAPPERS):
        lower, upper = compute_bounds(prior.base_dist)
    else:
        lower, upper = get_bounds(prior.support)
    return jnp.stack([jnp.full(prior.batch_shape, bound, float) for bound in (lower, upper)])


def _is_composite(prior: Distribution) -> bool:
    if isinstance(prior, _WRAPPERS):
        return _is_composite(prior.base_dist)
    if isinstance(prior, distributions.MixtureSameFamily):
        return _is_composite(prior.component_distribution)
    return _is_transformed(prior) or isinstance(prior, distributions.MixtureGeneral)


def _stack_components(
    mixture: distributions.MixtureGeneral | distributions.MixtureSameFamily,
    function: Callable[[Distribution], Array],
) -> Array:
    """Apply `function` to the components of `mixture`, which run along the result's last axis."""
    if isinstance(mixture, distributions.MixtureSameFamily):
        return function(mixture.component_distribution)
    return jnp.stack(
        [function(component) for component in mixture.component_distributions], axis=-1
    )


def _is_transformed(prior: Distribution) -> TypeGuard[distributions.TransformedDistribution]:
    # Subclasses such as `LogNormal` declare a support of their own.
    return type(prior).support is distributions.TransformedDistribution.support


def _compute_log_prob(prior: Distribution, value: Array) -> Array:
    """Return the log density of a scalar `value`, shape ``batch_shape``."""
    lower, upper = compute_bounds(prior)
    is_in_support = (value >= lower) & (value <= upper)
    # A NaN outside the support would reach the gradient even through the final `where`.
    value = jnp.where(is_in_support, value, _find_interior_point(lower, upper))
    if _is_transformed(prior):
        log_prob = jnp.zeros_like(value, float)
        for transform in reversed(prior.transforms):
            preimage = jnp.asarray(transform.inv(value))
            log_prob -= transform.log_abs_det_jacobian(preimage, value)
            value = preimage
        log_prob += _compute_log_prob(prior.base_dist, value)
    elif isinstance(prior, _MIXTURES):
        log_weights = jax.nn.log_softmax(jnp.asarray(prior.mixing_distribution.logits))
        terms = _stack_components(prior, partial(_compute_log_prob, value=value))
        log_prob = jax.nn.logsumexp(log_weights + terms, axis=-1)
    elif isinstance(prior, distributions.ExpandedDistribution):
        log_prob = _compute_log_prob(prior.base_dist, value)
    else:
        log_prob = prior.log_prob(value)
    return jnp.where(is_in_support, log_prob, -jnp.inf)


def _find_interior_point(lower: Array, upper: Array) -> Array:
    finite_lower = jnp.where(jnp.isfinite(lower), lower, jnp.minimum(upper, 0) * 2 - 1)
    finite_upper = jnp.where(jnp.isfinite(upper), upper, jnp.maximum(lower, 0) * 2 + 1)
    return (finite_lower + finite_upper) / 2
