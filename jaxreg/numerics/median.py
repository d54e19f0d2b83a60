"""A weighted median that needs no sorting, which XLA does slowly."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


def compute_weighted_median(
    values: Float[Array, " n"], counts: Float[Array, " n"]
) -> Float[Array, ""]:
    """Return the median of `values`, each of which is repeated `counts` times."""
    half_count = counts.sum() / 2

    def narrow_bracket(bracket: tuple[Array, ...]) -> tuple[Array, ...]:
        # The median lies from `low` to `high`, both of which are among the values.
        low, high, low_count, high_count = bracket
        fraction = jnp.clip((half_count - low_count) / (high_count - low_count), 0.1, 0.9)
        pivot = jnp.minimum(low + (high - low) * fraction, jnp.nextafter(high, low))
        is_below = values <= pivot
        count = jnp.where(is_below, counts, 0).sum()
        predecessor = jnp.where(is_below & (counts > 0), values, -jnp.inf).max()
        successor = jnp.where(~is_below & (counts > 0), values, jnp.inf).min()
        midpoint = predecessor + (successor - predecessor) / 2
        return (
            jnp.where(count > half_count, low, jnp.where(count < half_count, successor, midpoint)),
            jnp.where(
                count < half_count, high, jnp.where(count > half_count, predecessor, midpoint)
            ),
            jnp.where(count < half_count, count, low_count),
            jnp.where(count > half_count, count, high_count),
        )

    low = jnp.where(counts > 0, values, jnp.inf).min()
    high = jnp.where(counts > 0, values, -jnp.inf).max()
    start: tuple[Array, ...] = low, high, jnp.zeros(()), 2 * half_count
    return lax.while_loop(lambda bracket: bracket[0] < bracket[1], narrow_bracket, start)[0]
