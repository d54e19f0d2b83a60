"""The double bootstrap of least squares under weights, as one kernel.

The sums of every inner refit of an outer resample are one matrix product: its rows of the table of
products, times the inner weights.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxreg.engine.arrays import run_where_stored
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.nested import NestedSampler, weigh_units
from jaxreg.engine.run import map_batched
from jaxreg.numerics.gram import compute_product_table, uses_table
from jaxreg.numerics.stacks import PyTree
from jaxreg.solvers.least_squares_refit import (
    GroupMoments,
    LeastSquaresArgs,
    LeastSquaresKernel,
    RowColumns,
)
from jaxreg.solvers.sides import SideCounts, SideTest, classify_errors

_BLOCKS_PER_DATASET = 4
_DATASETS_PER_CALL = 16
_MAX_GROUP_BYTES = 2**27


class NestedArgs(NamedTuple):
    """The arrays of one data set."""

    refit: LeastSquaresArgs
    sampler: NestedSampler
    test: SideTest | None
    """Without it, the kernel returns states, and not counts."""


@dataclass(frozen=True)
class NestedRefitKernel:
    """Maps the number of an outer resample to the results of `outer_count` of them from there."""

    kernel: LeastSquaresKernel
    outer_count: int
    group_size: int
    """How many of those are refitted together."""

    def __call__(self, args: NestedArgs, first_outer: Array) -> PyTree:
        sampler = args.sampler
        indices, weights = sampler.draw_resamples(
            first_outer + jnp.arange(self.outer_count, dtype=jnp.uint32),
            jnp.arange(sampler.inner_count, dtype=jnp.uint32),
        )
        weights = weights.astype(float)

        refit = args.refit
        units = refit.units
        assert units is not None

        def run_group(indices: Int[Array, "group units"]) -> PyTree:
            moments = _sum_moments(units, indices, weights)
            df = refit.df
            if (sizes := refit.unit_sizes) is not None:
                df += sizes[indices] @ weights.T - sizes.sum()
            states, is_singular = self.kernel.solve_moments(refit, moments, df)
            states = jnp.where(is_singular[None], jnp.nan, states)
            if args.test is None:
                return states
            errors = args.test.compute_errors(states.reshape(len(states), -1)).reshape(
                -1, *states.shape[1:]
            )
            terms = classify_errors(errors, args.test.tolerance[:, None, None])
            return SideCounts(*(term.sum(axis=-1).astype(jnp.int16) for term in terms))

        outputs = lax.map(run_group, indices.reshape(-1, self.group_size, indices.shape[-1]))
        return jax.tree.map(lambda output: lax.collapse(output.swapaxes(0, 1), 1, 3), outputs)


def _sum_moments(
    units: RowColumns | GroupMoments,
    indices: Int[Array, "group units"],
    weights: Float[Array, "inner units"],
) -> Float[Array, "pairs group inner"]:
    if isinstance(units, GroupMoments):
        table = units.packed[:, indices]
    elif units.groups is None and uses_table(len(units.columns)):
        table = compute_product_table(units.columns[:, indices])
    else:
        # Their table would be too large, so each refit weights the original units.
        def sum_refit(indices: Array, weights: Array) -> Array:
            return units.compute_moments(weigh_units(indices, weights))

        return jax.vmap(jax.vmap(sum_refit, (None, 0), 1), (0, None), 1)(indices, weights)
    return (lax.collapse(table, 0, 2) @ weights.T).reshape(*table.shape[:2], -1)


def run_nested_kernel(
    kernel: LeastSquaresKernel, args: NestedArgs, dataset_count: int, progress: bool | None
) -> PyTree:
    """Return `SideCounts` ``(datasets, k, outer)``, or with no `args.test` every state."""
    sampler = args.sampler
    # A single data set is split, so that several cores can share it.
    block_count = math.gcd(sampler.outer_count, _BLOCKS_PER_DATASET) if dataset_count == 1 else 1
    outer_count = sampler.outer_count // block_count
    units = args.refit.units
    assert units is not None
    row_count, unit_count = units[0].shape[-2:]
    pair_count = row_count if isinstance(units, GroupMoments) else row_count * (row_count + 1) // 2
    # The sums and systems of the inner refits, and the table or the weights that make them.
    is_gathered = isinstance(units, GroupMoments) or (
        units.groups is None and uses_table(row_count)
    )
    table_size = unit_count * (pair_count if is_gathered else sampler.inner_count)
    outer_bytes = 8 * (6 * pair_count * sampler.inner_count + table_size)
    starts = np.tile(outer_count * np.arange(block_count, dtype=np.uint32), dataset_count)
    tuning = DeviceGroup.for_job(len(starts) * outer_count * outer_bytes).tuning
    max_bytes = min(tuning.target_chunk_bytes // 2, _MAX_GROUP_BYTES)
    sizes = (size for size in range(outer_count, 1, -1) if outer_count % size == 0)
    group_size = next((size for size in sizes if size * outer_bytes <= max_bytes), 1)
    cost = ElementCost(
        group_size * outer_bytes,
        group_count=1 if dataset_count == 1 else _DATASETS_PER_CALL,
        is_slow=True,
    )
    batch = ElementBatch(args, starts, cost, np.arange(dataset_count).repeat(block_count))
    outputs = map_batched(NestedRefitKernel(kernel, outer_count, group_size), batch, progress)
    return _join_blocks(outputs, dataset_count=dataset_count)


@run_where_stored
def _join_blocks(outputs: PyTree, *, dataset_count: int) -> PyTree:
    def join_leaf(blocks: np.ndarray) -> np.ndarray:
        by_dataset = blocks.reshape(dataset_count, -1, *blocks.shape[1:]).swapaxes(1, 2)
        return by_dataset.reshape(dataset_count, blocks.shape[1], -1)

    return jax.tree.map(join_leaf, outputs)
