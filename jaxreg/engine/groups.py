"""Compiled loops over groups of members. A dynamic trip count lets one shape serve many sizes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.numerics.stacks import PyTree


def run_groups(
    kernel: Callable[[PyTree], PyTree], group_size: int, inputs: PyTree, count: Array
) -> PyTree:
    """Run a batched `kernel` on the groups that hold the first `count` of `inputs`.

    The other groups give zeros.
    """
    size = max(group_size, *map(len, jax.tree.leaves(inputs)))
    if size == group_size:
        return kernel(inputs)

    @jax.jit
    def run_group(start: Array) -> PyTree:
        group = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, group_size), inputs)
        return kernel(group)

    def store_group(state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        start, buffers = state

        def write_output(buffer: Array, output: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(buffer, output, start, 0)

        return start + group_size, jax.tree.map(write_output, buffers, run_group(start))

    # An unsigned index needs no code to wrap negative values.
    count = count.astype(jnp.uint32)
    shapes = run_group.eval_shape(count)
    buffers = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.while_loop(lambda state: state[0] < count, store_group, (jnp.uint32(0), buffers))[1]


def run_until_done(
    advance: Callable[[PyTree, PyTree], PyTree],
    find_done: Callable[[PyTree], Array],
    group_size: int,
    inputs: PyTree,
    states: PyTree,
    count: Array,
) -> PyTree:
    """Apply a batched ``advance(inputs, states)`` to the first `count` members until all are done.

    Each round takes only the unfinished members, in groups of `group_size`.
    """
    size = len(jax.tree.leaves(states)[0])

    def find_active(states: PyTree) -> Array:
        return ~find_done(states) & (jnp.arange(size) < count)

    def run_round(states: PyTree) -> PyTree:
        is_active = find_active(states)
        active_count = is_active.sum(dtype=jnp.int32)
        positions = jnp.where(is_active, jnp.cumsum(is_active, dtype=jnp.int32) - 1, size)
        order = (
            jnp.zeros(size, jnp.int32)
            .at[positions]
            .set(np.arange(size, dtype=np.int32), mode="drop")
        )

        def advance_group(index: Array, states: PyTree) -> PyTree:
            # The last group is filled with copies of its last member.
            ranks = index * group_size + np.arange(group_size, dtype=np.int32)
            members = order[jnp.minimum(ranks, active_count - 1)]

            def gather_members(stack: Array) -> Array:
                return stack.at[members].get(mode="promise_in_bounds", wrap_negative_indices=False)

            def scatter_members(stack: Array, values: Array) -> Array:
                return stack.at[members].set(
                    values, mode="promise_in_bounds", wrap_negative_indices=False
                )

            group = jax.tree.map(gather_members, (inputs, states))
            return jax.tree.map(scatter_members, states, advance(*group))

        return lax.fori_loop(
            np.int32(0), (active_count - 1) // group_size + 1, advance_group, states
        )

    return lax.while_loop(lambda states: find_active(states).any(), run_round, states)


def map_members(function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
    """Map `function` over the first axis of `stacks`. One member's code has no batch axis."""
    if len(jax.tree.leaves(stacks)[0]) > 1:
        return jax.vmap(function)(*stacks)
    outputs = function(*jax.tree.map(lambda stack: stack[0], stacks))
    return jax.tree.map(lambda output: jnp.asarray(output)[None], outputs)


def map_as_batch(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Make a function of one member from a `function` of stacks, which `jax.vmap` then calls."""

    @jax.custom_batching.custom_vmap
    def run_member(*arguments: PyTree) -> PyTree:
        outputs = function(*jax.tree.map(lambda leaf: leaf[None], arguments))
        return jax.tree.map(lambda output: output[0], outputs)

    @run_member.def_vmap
    def run_stack(size: int, batched: list[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        def broadcast_leaf(leaf: Array, is_batched: bool) -> Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))

        outputs = function(*jax.tree.map(broadcast_leaf, list(arguments), list(batched)))
        return outputs, jax.tree.map(lambda _: True, outputs)

    return run_member
