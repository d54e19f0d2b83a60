"""The compiled part of a batch: running one chunk on one device."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef

from jaxreg.engine.chunks import ChunkShape
from jaxreg.engine.groups import map_members, run_groups, run_until_done
from jaxreg.engine.random import derive_key, get_dataset_stream
from jaxreg.numerics.stacks import PyTree
from jaxreg.tuning import Tuning, get_tuning, use_tuning

type Kernel = Callable[[PyTree, PyTree], PyTree]
"""A pure function ``kernel(operand, member)`` of one data set, and one replicate or element."""
type Reduction = Callable[[PyTree, PyTree], PyTree]
"""A pure function ``reduction(operand, output)``, whose results are summed over the replicates."""


class Solver(Protocol):
    """A hashable iteration, whose pure methods see one data set and one replicate or element."""

    def initialize(self, operand: PyTree, member: PyTree, /) -> PyTree:
        """Return the first state."""

    def advance(self, operand: PyTree, member: PyTree, state: PyTree, /) -> PyTree:
        """Return the state after a few steps."""

    def is_done(self, state: PyTree, /) -> Array:
        """Return whether the iteration has ended. Every state must reach that."""

    def finalize(self, operand: PyTree, member: PyTree, state: PyTree, /) -> PyTree:
        """Return the outputs."""


class Program(NamedTuple):
    """What to compute for each member of a chunk: a `kernel`, or else a `solver`."""

    kernel: Kernel | None = None
    solver: Solver | None = None
    reduction: Reduction | None = None

    def run_members(
        self,
        unpack: Callable[[PyTree], tuple[PyTree, PyTree]],
        group_size: int,
        inputs: PyTree,
        count: Array,
    ) -> PyTree:
        """Run the first `count` of the stacks `inputs`. `unpack` gives one's operand and member."""

        def map_function(function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
            return map_members(lambda item, *state: function(*unpack(item), *state), *stacks)

        def map_groups(function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
            return run_groups(
                lambda group: map_function(function, *group), group_size, stacks, count
            )

        if (solver := self.solver) is None:
            assert self.kernel is not None
            return map_groups(self.kernel, inputs)
        states = run_until_done(
            partial(map_function, solver.advance),
            jax.vmap(solver.is_done),
            min(group_size, max(group_size // 8, get_tuning().min_compaction_size)),
            inputs,
            map_groups(solver.initialize, inputs),
            count,
        )
        return map_groups(solver.finalize, inputs, states)


def run_element_chunk(
    program: Program,
    tuning: Tuning,
    shape: ChunkShape,
    treedef: PyTreeDef,
    shared_leaves: list[Array | None],
    stacked_leaves: list[Array | None],
    elements: PyTree,
    count: Array,
) -> PyTree:
    """Run `program` on the first `count` of `elements`.

    Each leaf of the operand is in `shared_leaves`, or has a row per element in `stacked_leaves`.
    """

    def unpack_element(item: tuple[list[Array | None], PyTree]) -> tuple[PyTree, PyTree]:
        return _merge_leaves(treedef, shared_leaves, item[0]), item[1]

    inputs = jax.tree.map(
        lambda stack: jnp.broadcast_to(stack, (shape.replicate_count, *stack.shape[1:])),
        (stacked_leaves, elements),
    )
    with use_tuning(tuning):
        outputs = program.run_members(unpack_element, shape.group_size, inputs, count)
    return jax.tree.map(lambda output: output[None], outputs)


def run_replicate_chunk(
    program: Program,
    tuning: Tuning,
    shape: ChunkShape,
    treedef: PyTreeDef,
    shared_leaves: list[Array | None],
    stacked_leaves: list[Array | None],
    replicates: PyTree,
    chunk_offsets: Array,
) -> PyTree:
    """Run `program` on a chunk of `shape`, drawing its `replicates` if they are None.

    Each leaf of ``(sampler, operand, key)`` is in one of `shared_leaves` and `stacked_leaves`.
    `chunk_offsets` holds the first data set, the first replicate and the unpadded replicate count.
    """
    count = chunk_offsets[2].astype(jnp.int32)

    def run_dataset(dataset: Array, leaves: list[Array | None], replicates: PyTree) -> PyTree:
        sampler, operand, key = _merge_leaves(treedef, shared_leaves, leaves)
        if replicates is not None and (program.solver is not None or shape.dataset_count == 1):
            outputs = program.run_members(
                lambda item: (operand, item), shape.group_size, replicates, count
            )
        else:
            outputs = run_kernel(sampler, operand, get_dataset_stream(key, dataset), replicates)
        if program.reduction is None:
            return outputs
        is_unpadded = jnp.arange(shape.replicate_count) < count

        def sum_terms(terms: Array) -> Array:
            mask = jnp.expand_dims(is_unpadded, range(1, terms.ndim))
            return jnp.where(mask, terms, 0).sum(axis=0, keepdims=True)

        return jax.tree.map(sum_terms, jax.vmap(partial(program.reduction, operand))(outputs))

    def run_kernel(sampler: PyTree, operand: PyTree, stream: PyTree, replicates: PyTree) -> PyTree:
        assert program.kernel is not None
        kernel = partial(program.kernel, operand)
        # Either the replicates, or the arguments of `sampler.draw` for each.
        inputs = replicates
        if replicates is None:
            indices = chunk_offsets[1] + jnp.arange(shape.replicate_count, dtype=jnp.uint32)
            inputs = jax.vmap(partial(derive_key, *stream))(indices), indices

        def run_group(group: PyTree) -> PyTree:
            if replicates is not None:
                return jax.vmap(kernel)(group)
            if shape.draw_size == shape.group_size:
                return jax.vmap(lambda item: kernel(sampler.draw(*item)))(group)
            drawn = lax.map(lambda item: sampler.draw(*item), group, batch_size=shape.draw_size)
            return jax.vmap(kernel)(drawn)

        if shape.dataset_count == 1 or shape.group_size == shape.replicate_count:
            return run_groups(run_group, shape.group_size, inputs, count)
        # Under `vmap`, a loop of static length stores its outputs more cheaply.
        groups = jax.tree.map(
            lambda a: a.reshape(len(a) // shape.group_size, shape.group_size, *a.shape[1:]), inputs
        )
        return jax.tree.map(
            lambda a: a.reshape(shape.replicate_count, *a.shape[2:]), lax.map(run_group, groups)
        )

    datasets = chunk_offsets[0] + jnp.arange(shape.dataset_count, dtype=jnp.uint32)
    with use_tuning(tuning):
        if all(len(table) == 1 for table in jax.tree.leaves(replicates)):
            shared_replicates = jax.tree.map(itemgetter(0), replicates)
            return map_members(
                partial(run_dataset, replicates=shared_replicates), datasets, stacked_leaves
            )
        replicates = jax.tree.map(
            lambda table: jnp.broadcast_to(table, (shape.dataset_count, *table.shape[1:])),
            replicates,
        )
        return map_members(run_dataset, datasets, stacked_leaves, replicates)


def _merge_leaves(
    treedef: PyTreeDef, shared_leaves: list[Array | None], dataset_leaves: list[Array | None]
) -> PyTree:
    pairs = zip(shared_leaves, dataset_leaves, strict=True)
    return treedef.unflatten(
        [stacked if shared is None else shared[0] for shared, stacked in pairs]
    )
