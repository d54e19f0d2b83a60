"""A sampler of stationary autoregressions on the device, in time linear in the rows."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass
from jaxtyping import Bool, Float

from jaxreg.engine.padding import pad_indices, pad_rows
from jaxreg.engine.random import IntegerLayout, Key, draw_integers
from jaxreg.numerics.serial_filter import SerialFilter

# The recursion advances by this many rows at a time, which is the highest order that it can hold.
_BLOCK_LENGTH = 32
# Multipliers take this many evenly spaced values. Unlike signs, they vary a sum of squares about as
# much as new noise would: their squares have a variance of 0.76, and Gaussian noise needs 2/3.
_VALUE_COUNT = 8
_VALUE_SD = ((_VALUE_COUNT**2 - 1) / 12) ** 0.5


@register_dataclass
@dataclass(frozen=True)
class SerialSampler:
    """A series of variance 1 over the used rows, whose innovations are scaled multipliers."""

    layout: IntegerLayout
    innovation_sd: np.ndarray
    """In the order of the series, as `unfiltered_sd` is."""
    unfiltered_sd: np.ndarray | None
    """What a row's multiplier adds to that row alone."""
    first_factor: np.ndarray
    """The first block of the series, as a function of its innovations."""
    factor: np.ndarray
    """The same for any later block, to which `transition` adds the effect of the one before."""
    transition: np.ndarray
    positions: np.ndarray | None
    """Each row's index in the series, if any row is unused."""

    @classmethod
    def from_partials(
        cls,
        partials: Float[np.ndarray, "datasets k"],
        innovation_sd: Float[np.ndarray, "datasets n"],
        unfiltered_sd: Float[np.ndarray, "datasets n"] | None,
        used: Bool[np.ndarray, "datasets n"],
        row_order: np.ndarray | None = None,
    ) -> "SerialSampler":
        """Make a sampler from partial autocorrelations, and arrays in the order of the rows.

        `row_order` lists the used rows in the order of the series, if that is not their own.
        """
        length = _BLOCK_LENGTH
        responses = SerialFilter(partials, 2 * length).apply_factor(np.eye(2 * length)[None])
        first_factor = responses[:, :length, :length]
        transition = np.linalg.solve(first_factor, responses[:, :length, length:])
        positions = None
        if row_order is not None or not used.all():
            order = np.argsort(~used, axis=-1, kind="stable")
            if row_order is not None:
                order[:, : len(row_order)] = row_order
            positions = pad_indices(np.argsort(order, axis=-1))
            innovation_sd = np.take_along_axis(innovation_sd, order, axis=-1)
            if unfiltered_sd is not None:
                unfiltered_sd = np.take_along_axis(unfiltered_sd, order, axis=-1)
        return cls(
            layout=IntegerLayout.from_count(used.shape[1], _VALUE_COUNT),
            innovation_sd=pad_rows(innovation_sd),
            unfiltered_sd=pad_rows(unfiltered_sd),
            first_factor=first_factor,
            factor=responses[:, length:, length:],
            transition=transition,
            positions=positions,
        )

    def draw(self, key: Key, number: Array) -> Array:
        integers = draw_integers(key, self.layout, _VALUE_COUNT)
        multipliers = (integers.astype(float) - (_VALUE_COUNT - 1) / 2) / _VALUE_SD
        row_count = len(multipliers)
        innovations = jnp.pad(multipliers * self.innovation_sd, (0, -row_count % _BLOCK_LENGTH))
        blocks = innovations.reshape(-1, _BLOCK_LENGTH)

        def advance_block(previous: Array, block: Array) -> tuple[Array, Array]:
            values = previous @ self.transition + block
            return values, values

        first = blocks[0] @ self.first_factor
        later = lax.scan(advance_block, first, blocks[1:] @ self.factor)[1]
        series = jnp.append(first, later)[:row_count]
        if self.unfiltered_sd is not None:
            series += multipliers * self.unfiltered_sd
        return series if self.positions is None else series[self.positions]
