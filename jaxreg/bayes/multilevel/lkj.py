"""The LKJ distribution, one partial correlation at a time. Importing this imports NumPyro."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints


class PartialCorrelationPrior(Distribution):
    """A symmetric beta distribution on (-1, 1), whose `concentration` exceeds 1/2."""

    pytree_data_fields = ("concentration", "log_normalizer")
    support = constraints.interval(-1.0, 1.0)

    def __init__(self, concentration: float) -> None:
        self.concentration = concentration
        self.log_normalizer = (
            math.lgamma(concentration) + math.lgamma(0.5) - math.lgamma(concentration + 0.5)
        )
        super().__init__(validate_args=False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        # The polar method of Ulrich (1984), which needs no rejection.
        assert key is not None
        radial, angular = jax.random.uniform(key, (2, *sample_shape))
        radius = jnp.sqrt(1 - radial ** (2 / (2 * self.concentration - 1)))
        return radius * jnp.cos(jnp.pi * angular)

    def log_prob(self, value: jax.typing.ArrayLike, intermediates: object = None) -> Array:
        return (self.concentration - 1) * jnp.log1p(-jnp.square(value)) - self.log_normalizer
