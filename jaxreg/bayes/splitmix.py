"""A lightweight JAX generator for the sampler: SplitMix64 (Steele, Lea and Flood 2014).

NUTS draws a few random numbers at each of many call sites. With Threefry at all of them, the
generator takes longer to compile than the sampler. Each chain's first key is its seed.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from jaxreg.engine.random import compute_splitmix

# Keys and bits come from disjoint ranges of a key's sequence, so they never coincide.
_SPLIT_OFFSET = 2**62
_FOLD_IN_OFFSET = 2**63


def _generate_words(key: Array, counters: np.ndarray | Array) -> Array:
    return compute_splitmix(jax.lax.bitcast_convert_type(key, jnp.uint64), counters)


def _make_counters(shape: tuple[int, ...], start: int) -> np.ndarray:
    return np.arange(start, start + math.prod(shape), dtype=np.uint64).reshape(shape)


def _convert_to_key_data(words: Array) -> Array:
    return jax.lax.bitcast_convert_type(words, jnp.uint32)


_IMPLEMENTATION = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _convert_to_key_data(jnp.asarray(seed, jnp.uint64)),
    split=lambda key, shape: _convert_to_key_data(
        _generate_words(key, _make_counters(shape, _SPLIT_OFFSET))
    ),
    random_bits=lambda key, width, shape: _generate_words(key, _make_counters(shape, 1)).astype(
        f"uint{width}"
    ),
    fold_in=lambda key, data: _convert_to_key_data(
        _generate_words(key, jnp.uint64(data) + np.uint64(_FOLD_IN_OFFSET))
    ),
    name="splitmix64",
)


def wrap_key(words: np.ndarray | Array) -> Array:
    """Return the SplitMix64 key whose data are the two 32-bit `words`."""
    return jax.random.wrap_key_data(jnp.asarray(words), impl=_IMPLEMENTATION)
