"""Random streams: one for each replicate, determined by the seed and the replicate's index.

The generator is Threefry-2x32 with 20 rounds (Salmon et al. 2011), the same as JAX's. It is
unrolled here because on a CPU JAX's own rolled loop runs at half the speed and takes
longer to compile than the rest of a refit, and so that no JAX setting can change the draws.
"""

import math
import secrets
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int, UInt32, UInt64

from jaxreg.engine.padding import compute_padded_size
from jaxreg.runtime import check_concrete

Key = UInt32[Array, " 2"]
Seed = int | Array | np.ndarray
NO_KEY = np.zeros(2, np.uint32)
"""The key of a batch that draws nothing."""

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
# Integers use this many bits of a 64-bit word. The other 22 bits bound the relative error of any
# outcome's probability by 2⁻²², for any range that an array can have.
_USABLE_BITS = 42


def resolve_seed(seed: object, dataset_count: int | None = None) -> tuple[Seed, np.ndarray]:
    """Return the seed to record and its key. ``seed=None`` draws new entropy.

    An array of `dataset_count` seeds gives an array of keys, with one row for each data set.
    """
    check_concrete([seed], "`seed` is")
    if isinstance(seed, np.ndarray) and seed.shape == (dataset_count,):
        if seed.dtype.kind not in "iu" or seed.min() < 0:
            raise ValueError(f"An array as `seed` must hold integers of 0 or more; got {seed!r}.")
        seeds = seed.astype(np.uint64)
        return seeds, np.stack(divmod(seeds, 2**32), axis=-1).astype(np.uint32)
    if seed is None:
        seed = secrets.randbits(63)
    if isinstance(seed, Integral) and 0 <= int(seed) < 2**64:
        return int(seed), np.array(divmod(int(seed), 2**32), np.uint32)
    if isinstance(seed, jax.Array):
        is_typed_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval():  # A concrete key must stay concrete inside `jax.jit`.
            words = np.array(jax.random.key_data(seed) if is_typed_key else seed)
        if words.shape == (2,) and words.dtype == np.uint32:
            return seed, words
    raise ValueError(
        "`seed` must be an integer from 0 to 2**64 - 1, one key from `jax.random.key`, or "
        f"None; got {seed!r}."
    )


def get_dataset_stream[KeyArray: (np.ndarray, Array), Index: (int, Array)](
    key: KeyArray, dataset: Index
) -> tuple[KeyArray, Index | int]:
    """Return the key of the data set at index `dataset`, and its stream index under that key.

    If `key` has rows, each data set gets the draws of a single fit with its row as the key; so
    with one row, all data sets get the same draws.
    """
    if key.ndim == 1:
        return key, dataset
    return key[0 if len(key) == 1 else dataset % len(key)], 0


def compute_splitmix(seed: Any, counters: Any) -> Any:
    """Return the SplitMix64 terms (Steele, Lea and Flood 2014) at `counters`, in NumPy or JAX."""
    z = seed + counters * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def compute_threefry(
    key: Key, first_counter: ArrayLike, second_counter: ArrayLike
) -> tuple[Array, Array]:
    """Return 64 random bits, in two halves, for each pair of counters."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a = jnp.asarray(first_counter, jnp.uint32) + schedule[0]
    b = jnp.asarray(second_counter, jnp.uint32) + schedule[1]
    a, b = jnp.broadcast_arrays(a, b)
    for step in range(1, 6):
        a, b = _run_rounds(a, b, _ROTATIONS[(step - 1) % 2])
        a = lax.add(a, schedule[step % 3])
        b = lax.add(lax.add(b, schedule[(step + 1) % 3]), np.uint32(step))
    return a, b


# JAX traces, batches and lowers a jitted function once for all its calls. XLA inlines them.
@partial(jax.jit, static_argnums=2)
def _run_rounds(a: Array, b: Array, rotations: tuple[int, ...]) -> tuple[Array, Array]:
    for bits in rotations:
        # Each jax.numpy operator is a small jit, which is slow to trace.
        left = lax.shift_left(b, np.uint32(bits))
        right = lax.shift_right_logical(b, np.uint32(32 - bits))
        a = lax.add(a, b)
        b = lax.bitwise_xor(lax.bitwise_or(left, right), a)
    return a, b


def derive_key(key: Key, first_counter: ArrayLike, second_counter: ArrayLike) -> Key:
    """Derive from `key` an independent key for a pair of counters."""
    word = _join_halves(*compute_threefry(key, first_counter, second_counter))
    # With `jnp.stack`, XLA would compile the rounds once for each half.
    return (word[None] >> jnp.arange(32, -1, -32, dtype=jnp.uint64)).astype(jnp.uint32)


def _join_halves(high: Array, low: Array) -> Array:
    return (high.astype(jnp.uint64) << 32) | low.astype(jnp.uint64)


def _draw_words(
    key: Key, count: int, stream: int, offset: int | np.ndarray | Array = 0
) -> UInt64[Array, " count"]:
    counters = offset + jnp.arange(count, dtype=jnp.uint32)
    return _join_halves(*compute_threefry(key, stream, counters))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntegerLayout:
    """The layout of bounded integers as the digits of 64-bit words, as a stack of one.

    Only the padded sizes are static, and they change none of the unpadded integers.
    """

    count: Int[np.ndarray, " 1"]
    digit_count: Int[np.ndarray, " 1"]
    """The number of integers in each word."""
    word_count: Int[np.ndarray, " 1"]
    padded_length: int = field(metadata={"static": True})
    padded_word_count: int = field(metadata={"static": True})

    @classmethod
    def from_count(
        cls, count: int, limit: int | None = None, padded_length: int | None = None
    ) -> "IntegerLayout":
        """Lay out `count` integers below `limit`, which defaults to `count`."""
        padded_length = padded_length or compute_padded_size(count)
        digit_count = min(count, _count_digits(limit or count))
        counts = np.array([[count], [digit_count], [-(-count // digit_count)]], np.int32)
        padded_word_count = -(-padded_length // _count_digits(limit or padded_length))
        return cls(counts[0], counts[1], counts[2], padded_length, padded_word_count)


def _count_digits(base: int) -> int:
    return max(1, int(_USABLE_BITS / math.log2(max(base, 2))))


def _extract_digit(fraction: Array, base: ArrayLike) -> tuple[Array, Array]:
    """Return the fractional and integer parts of a 64-bit fixed-point `fraction` times `base`."""
    base = jnp.asarray(base, jnp.uint32).astype(jnp.uint64)
    carry = ((fraction & 0xFFFFFFFF) * base) >> 32
    return fraction * base, (((fraction >> 32) * base + carry) >> 32).astype(jnp.int32)


def draw_integers(key: Key, layout: IntegerLayout, limits: ArrayLike) -> Int[Array, " padded"]:
    """Draw uniform integers below `limits`: one for all or one each, at most `layout`'s limit."""
    padded_word_count = layout.padded_word_count
    limits = jnp.asarray(limits, jnp.uint32)
    bases = jnp.pad(limits, (0, padded_word_count)) if limits.ndim else None

    def store_digits(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Each iteration overwrites the digits of the previous iteration's padding words.
        start = (index * layout.word_count,)
        base = limits if bases is None else lax.dynamic_slice(bases, start, (padded_word_count,))
        fraction, digits = _extract_digit(state[0], base)
        return fraction, lax.dynamic_update_slice(state[1], digits, start)

    # A loop, because XLA would fuse an array expression and recompute each word for each digit.
    words = _draw_words(key, padded_word_count, 0)
    buffer = jnp.zeros(layout.padded_length + padded_word_count, jnp.int32)
    _, integers = lax.fori_loop(np.int32(0), layout.digit_count, store_digits, (words, buffer))
    return integers[: layout.padded_length]


def draw_multinomial(key: Key, layout: IntegerLayout, dtype: str) -> Int[Array, " padded"]:
    """Count each value of `layout`'s integers below its count. Not storing them halves the time."""

    def count_digits(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        fraction, digits = _extract_digit(state[0], layout.count)
        word_indices = jnp.arange(layout.padded_word_count, dtype=jnp.int32)
        remaining_count = layout.count - index * layout.word_count
        is_used = word_indices < jnp.minimum(layout.word_count, remaining_count)
        return fraction, scatter_add(state[1], digits, is_used.astype(dtype))

    words = _draw_words(key, layout.padded_word_count, 0)
    counts = jnp.zeros(layout.padded_length, dtype)
    return lax.fori_loop(np.int32(0), layout.digit_count, count_digits, (words, counts))[1]


@jax.custom_batching.custom_vmap
def scatter_add(
    counts: Int[Array, " n"], indices: Int[Array, " m"], increments: Array
) -> Int[Array, " n"]:
    """Add `increments` to `counts` at `indices`, which must be in bounds."""
    return counts.at[indices].add(increments, mode="promise_in_bounds", wrap_negative_indices=False)


@scatter_add.def_vmap
def _scatter_add_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    # One flat scatter runs at twice the speed of a batched one.
    counts, indices, increments = (jnp.broadcast_to(a, (size, a.shape[-1])) for a in arrays)
    index_dtype = np.min_scalar_type(-max(counts.size, 2**31))
    indices += counts.shape[1] * jnp.arange(size, dtype=index_dtype)[:, None]
    flat_counts = scatter_add(counts.ravel(), indices.ravel(), increments.ravel())
    return flat_counts.reshape(counts.shape), True


def draw_uniforms(
    key: Key, count: int, offset: int | np.ndarray | Array = 0
) -> Float[Array, " count"]:
    """Draw `count` numbers strictly between 0 and 1, independent of `draw_integers` with `key`.

    They are one stream, which is read from index `offset`.
    """
    return convert_to_uniform(_draw_words(key, count, 1, offset))


def convert_to_uniform(words: UInt64[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Map random `words` to uniform numbers strictly between 0 and 1."""
    bits = (words >> 12) | np.float64(1).view(np.uint64)
    return lax.bitcast_convert_type(bits, jnp.float64) - (1 - 2.0**-53)


def draw_normals(
    key: Key, count: int, offset: int | np.ndarray | Array = 0
) -> Float[Array, " count"]:
    """Draw `count` standard normals, from index `offset` of the stream of `draw_uniforms`."""
    return convert_to_normal(draw_uniforms(key, count, offset))


def draw_chi_square(key: Key, df: np.ndarray | Array) -> Float[Array, ""]:
    """Draw a chi-square number, by the rejection method of Marsaglia and Tsang (2000)."""
    # The method needs a gamma shape of 1 or more, so this draws at shape df / 2 + 1 and rescales.
    d = df / 2 + 2 / 3

    def propose_value(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first_uniform, second_uniform = (
            (half.astype(float) + 0.5) * 2.0**-32 for half in compute_threefry(key, 2, state[0])
        )
        z = convert_to_normal(first_uniform)
        v = (1 + z / jnp.sqrt(9 * d)) ** 3
        log_acceptance = z**2 / 2 + d * (1 - v + jnp.log(v))
        # Given acceptance, `second_uniform` over the acceptance probability is uniform again, and
        # is reused for the rescaling.
        log_ratio = jnp.log(second_uniform) - log_acceptance
        return state[0] + 1, jnp.where(log_ratio < 0, 2 * d * v * jnp.exp(2 * log_ratio / df), -1.0)

    initial_state = jnp.uint32(0), jnp.float64(-1)
    return lax.while_loop(lambda state: state[1] < 0, propose_value, initial_state)[1]


def convert_to_normal(uniform: Array) -> Array:
    """Apply the standard normal quantile function."""
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)
