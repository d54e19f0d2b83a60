"""Scans over the sorted rows of a stack of data sets, which are cut into blocks.

A *lane* is one block of one data set, and all lanes advance together. A first scan summarizes each
block. Joining the summaries gives the exact filter and adjoint at the blocks' ends, from which the
other scans start. A stack with enough data sets to fill the lanes needs no blocks, nor does a short
series on a CPU.

Each row's system is computed inside the scans, since memory traffic costs more than arithmetic.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxreg.models.gp.state_space.blocks import (
    BlockSummary,
    Moments,
    join_blocks,
    make_identities,
    multiply_matrices,
)
from jaxreg.models.gp.state_space.kalman import (
    AdjointStep,
    FilterStep,
    RowSystem,
    build_transition,
    observe_states,
    predict_moments,
    update_adjoint,
    update_moments,
)
from jaxreg.models.gp.state_space.model import StateSpaceModel
from jaxreg.tuning import get_tuning

# Joining the blocks costs about as much as this many steps.
_MIN_BLOCK_LENGTH = 24
# Fewer blocks would add more work than they save.
_MIN_BLOCK_COUNT = 8


class LaneLayout(NamedTuple):
    """The division of a stack's rows among lanes."""

    dataset_count: int
    block_count: int

    @classmethod
    def from_shape(cls, dataset_count: int, n: int, state_size: int) -> Self:
        """Return the layout for `dataset_count` data sets of `n` rows."""
        tuning = get_tuning()
        max_lanes = min(tuning.gp_scan_lanes, tuning.gp_scan_values // state_size**2)
        limit = min(n // _MIN_BLOCK_LENGTH, max_lanes // dataset_count)
        if limit < _MIN_BLOCK_COUNT or n <= tuning.gp_max_unblocked_rows:
            return cls(dataset_count, 1)
        return cls(dataset_count, math.gcd(n, 2 ** (limit.bit_length() - 1)))

    def split_rows(
        self, values: Float[Array, "datasets *columns n"]
    ) -> Float[Array, "steps *columns lanes"]:
        """Cut the last axis of `values` into blocks of consecutive rows."""
        step_count = values.shape[-1] // self.block_count
        blocks = values.reshape(*values.shape[:-1], self.block_count, step_count)
        return self.merge_lanes(jnp.moveaxis(blocks, (-1, 0), (0, -2)))

    def merge_rows(
        self, values: Float[Array, "steps *columns lanes"]
    ) -> Float[Array, "datasets *columns n"]:
        """Return the inverse of `split_rows`."""
        blocks = jnp.moveaxis(self.split_lanes(values), (0, -2), (-1, 0))
        return blocks.reshape(*blocks.shape[:-2], self.block_count * len(values))

    def split_lanes(self, values: Array) -> Float[Array, "*leading datasets blocks"]:
        """Return `values` with two axes in place of that over the lanes."""
        return values.reshape(*values.shape[:-1], *self)

    def merge_lanes(self, values: Array) -> Float[Array, "*leading lanes"]:
        """Return the inverse of `split_lanes`."""
        return values.reshape(*values.shape[:-2], math.prod(self))

    def expand_datasets(self, values: Float[Array, "datasets *columns"]) -> Array:
        """Return each data set's `values` for each of its lanes, as the last axis."""
        return jnp.moveaxis(values, 0, -1).repeat(self.block_count, axis=-1)

    def sum_lanes(self, values: Array) -> Float[Array, "datasets *columns"]:
        """Return each data set's sum of `values` over its lanes."""
        return jnp.moveaxis(self.split_lanes(values).sum(axis=-1), -1, 0)

    def compute_gaps(self, x: Float[Array, "steps lanes"]) -> Float[Array, "steps lanes"]:
        """Return the distance from each row to the next, and 0 for a data set's last."""
        first, last = self.split_lanes(x[:1]), self.split_lanes(x[-1:])
        next_first = jnp.concatenate([first[..., 1:], last[..., -1:]], axis=-1)
        return jnp.concatenate([x[1:], self.merge_lanes(next_first)]) - x

    def join_summaries(self, summary: BlockSummary) -> tuple[Moments, Moments]:
        """Return `join_blocks` for each data set."""
        return jax.tree.map(self.merge_lanes, join_blocks(jax.tree.map(self.split_lanes, summary)))


class LaneRows(NamedTuple):
    """The rows of the lanes, or one row of each."""

    x: Float[Array, "*steps lanes"]
    gaps: Float[Array, "*steps lanes"]
    relative_variance: Float[Array, "*steps lanes"]
    """It is 0 for an unused row."""
    noise: Float[Array, "*steps lanes"]
    columns: list[Float[Array, "*steps lanes"]]


class FilterResult(NamedTuple):
    """The results of filtering every column."""

    gram: Float[Array, "datasets columns columns"]
    """The columns' products under the inverse covariance."""
    log_determinant: Float[Array, " datasets"]
    predicted: Float[Array, "steps state state+columns lanes"]
    """The moments at each row, given the earlier rows, side by side."""
    precision: Float[Array, "steps lanes"]
    gain: Float[Array, "steps state lanes"]
    final_adjoint: Moments


class Scanner(NamedTuple):
    """The scans of `rows`. `theta` has each entry's value in each lane."""

    model: StateSpaceModel
    layout: LaneLayout
    theta: list[Float[Array, " lanes"]]
    rows: LaneRows

    def build_system(self, row: LaneRows) -> RowSystem:
        """Return the system at `row`."""
        loadings = self.model.compute_loadings(self.theta, row.x)
        return RowSystem(
            self.model.compute_coefficients(self.theta, row.gaps),
            [jnp.where(row.relative_variance > 0, loading, 0) for loading in loadings],
        )

    def run_filter(self) -> FilterResult:
        """Filter every column. XLA omits whichever results are not used."""
        model = self.model

        def advance_filter(
            carry: tuple[Moments, Array, Array], row: LaneRows
        ) -> tuple[tuple[Moments, Array, Array], tuple[Array, Array, Array]]:
            moments, gram, log_precision = carry
            system = self.build_system(row)
            step = update_moments(model, system, moments, row.noise, jnp.stack(row.columns))
            gram += _compute_weighted_products(step, len(gram))
            predicted = predict_moments(model, system, step.moments)
            outputs = jnp.hstack(moments), step.precision, step.gain
            return (predicted, gram, log_precision + jnp.log(step.precision)), outputs

        initial, final_adjoint = self._compute_boundaries()
        _, column_count, lane_count = initial.vectors.shape
        carry = initial, jnp.zeros((column_count, column_count, lane_count)), jnp.zeros(lane_count)
        (_, gram, log_precision), outputs = lax.scan(advance_filter, carry, self.rows)
        sum_lanes = self.layout.sum_lanes
        return FilterResult(sum_lanes(gram), -sum_lanes(log_precision), *outputs, final_adjoint)

    def run_adjoint[Sums, Output](
        self,
        filtered: FilterResult,
        column_weights: Float[Array, "datasets columns combinations"],
        visit_row: Callable[[Sums, LaneRows, FilterStep, AdjointStep], tuple[Sums, Output]],
        initial_sums: Sums,
    ) -> tuple[Sums, Output]:
        """Scan `visit_row` from the last row to the first, for combinations of the columns."""
        model = self.model
        size = model.state_size
        weights = self.layout.expand_datasets(column_weights)

        def advance_adjoint(
            carry: tuple[Moments, Sums], inputs: tuple[LaneRows, Array]
        ) -> tuple[tuple[Moments, Sums], Output]:
            row, predicted = inputs
            system = self.build_system(row)
            moments = Moments(predicted[:, :size], multiply_matrices(predicted[:, size:], weights))
            columns = multiply_matrices(jnp.stack(row.columns)[None], weights)[0]
            step = update_moments(model, system, moments, row.noise, columns)
            adjoint = update_adjoint(model, system, step, carry[0])
            sums, output = visit_row(carry[1], row, step, adjoint)
            return (adjoint.inclusive, sums), output

        matrix, vectors = filtered.final_adjoint
        carry = Moments(matrix, multiply_matrices(vectors, weights)), initial_sums
        (_, sums), outputs = lax.scan(
            advance_adjoint, carry, (self.rows, filtered.predicted), reverse=True
        )
        return sums, outputs

    def _compute_boundaries(self) -> tuple[Moments, Moments]:
        """Return the filter's moments at the start of each lane, and the adjoint's at its end."""
        model = self.model
        size = model.state_size
        zeros = jnp.zeros((size, size + len(self.rows.columns), math.prod(self.layout)))
        if self.layout.block_count == 1:
            prior = Moments(zeros[:, :size], zeros[:, size:])
            return prior, prior

        # Columns that start as the identity, and observe 0, give the derivatives in the mean.
        def summarize_row(
            carry: tuple[Moments, Array], row: LaneRows
        ) -> tuple[tuple[Moments, Array], None]:
            moments, products = carry
            system = self.build_system(row)
            columns = jnp.stack([*jnp.zeros_like(zeros[:, 0]), *row.columns])
            step = update_moments(model, system, moments, row.noise, columns)
            products += _compute_weighted_products(step, size)
            return (predict_moments(model, system, step.moments), products), None

        prior = Moments(zeros[:, :size], jnp.hstack([make_identities(zeros), zeros[:, size:]]))
        (end, products), _ = lax.scan(summarize_row, (prior, zeros), self.rows)
        summary = BlockSummary(
            transition=end.vectors[:, :size],
            end=Moments(end.matrix, end.vectors[:, size:]),
            start=Moments(products[:, :size], -products[:, size:]),
        )
        return self.layout.join_summaries(summary)


def _compute_weighted_products(step: FilterStep, count: int) -> Array:
    """Return the products of the first `count` innovations with all, over their variance."""
    return (step.innovations[:count] * step.precision[None])[:, None] * step.innovations[None]


def propagate_inputs(
    model: StateSpaceModel,
    layout: LaneLayout,
    systems: RowSystem,
    inputs: Float[Array, "steps state columns lanes"],
) -> Float[Array, "steps columns lanes"]:
    """Return hᵀ s at each row, where the state s starts at 0 and each row adds its `inputs`."""
    size = model.state_size

    def advance_states(states: Array, row: tuple[RowSystem, Array]) -> tuple[Array, Array]:
        system, row_inputs = row
        states += jnp.pad(row_inputs, ((0, 0), (0, states.shape[1] - row_inputs.shape[1]), (0, 0)))
        outputs = observe_states(model, system, states)
        return multiply_matrices(build_transition(model, system), states), outputs

    initial = jnp.zeros_like(inputs[0])
    if layout.block_count > 1:
        identities = make_identities(initial)
        zeros = Moments(jnp.zeros_like(identities), initial)
        end, _ = lax.scan(advance_states, jnp.hstack([initial, identities]), (systems, inputs))
        summary = BlockSummary(end[:, -size:], zeros._replace(vectors=end[:, :-size]), zeros)
        initial = layout.join_summaries(summary)[0].vectors
    return lax.scan(advance_states, initial, (systems, inputs))[1]
