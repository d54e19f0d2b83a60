"""Calling NumPy code from a kernel, once for all the members that run together.

`jax.pure_callback` is unsuitable: it copies its arguments to a device within the callback, which
can deadlock a small thread pool, and which rounds them to float32 in XLA's own threads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

type HostCallback = Callable[..., None]
"""Fills its first argument, a stack of members, from other stacks. One of length 1 is shared."""

HOST_CALL = Primitive("jaxreg_host_call")


def call_host(callback: HostCallback, shape: tuple[int, ...], *arguments: Array) -> Array:
    """Return the float64 array of `shape` that `callback` gives for one member's `arguments`.

    `callback` must be hashable and pure, and must not keep its arguments, which are XLA's buffers.
    """
    return HOST_CALL.bind(*(argument[None] for argument in arguments), run=callback, shape=shape)[0]


def _infer_output(*stacks: Any, run: HostCallback, shape: tuple[int, ...]) -> Any:
    member_count = max(stack.shape[0] for stack in stacks)
    return jax.core.ShapedArray((member_count, *shape), np.dtype(np.float64))


def _run_callback(*stacks: Any, run: HostCallback, shape: tuple[int, ...]) -> np.ndarray:
    outputs = np.empty((max(map(len, stacks)), *shape))
    run(outputs, *map(np.asarray, stacks))
    return outputs


def _batch_call(
    stacks: Sequence[Array], axes: Sequence[int | None], **settings: Any
) -> tuple[Array, int]:
    """Merge the mapped axis into that of the members."""
    stacks = [
        stack[None] if axis is None else jnp.moveaxis(stack, axis, 0)
        for stack, axis in zip(stacks, axes, strict=True)
    ]
    counts = np.broadcast_shapes(*(stack.shape[:2] for stack in stacks))

    def merge_axes(stack: Array) -> Array:
        if stack.shape[:2] == (1, 1):
            return stack[0]
        return lax.collapse(jnp.broadcast_to(stack, (*counts, *stack.shape[2:])), 0, 2)

    outputs = HOST_CALL.bind(*map(merge_axes, stacks), **settings)
    return outputs.reshape(*counts, *outputs.shape[1:]), 0


def _call_in_place(*stacks: Array, run: HostCallback, shape: tuple[int, ...]) -> Array:
    """On a CPU, let the callback read and write XLA's own buffers."""
    outputs = _infer_output(*stacks, run=run, shape=shape)
    return buffer_callback(
        lambda context, *buffers: run(*map(np.asarray, buffers)),
        jax.ShapeDtypeStruct(outputs.shape, outputs.dtype),
    )(*stacks)


def lower_with_copies(context: Any, *operands: Any, **settings: Any) -> Any:
    """On an accelerator, return pairs of 32-bit words, which no thread's settings can round."""
    (outputs,) = context.avals_out
    words = jax.core.ShapedArray((*outputs.shape, 2), np.dtype(np.uint32))
    results, _, _ = mlir.emit_python_callback(
        context.replace(avals_out=[words]),
        lambda *stacks: (_run_callback(*stacks, **settings)[..., None].view(np.uint32),),
        None,
        list(operands),
        context.avals_in,
        [words],
        has_side_effect=False,
        returns_token=False,
    )
    convert = partial(lax.bitcast_convert_type, new_dtype=np.float64)
    return mlir.lower_fun(convert, False)(context.replace(avals_in=[words]), *results)


HOST_CALL.def_impl(lambda *stacks, **settings: jnp.asarray(_run_callback(*stacks, **settings)))
HOST_CALL.def_abstract_eval(_infer_output)
batching.primitive_batchers[HOST_CALL] = _batch_call
mlir.register_lowering(HOST_CALL, lower_with_copies, cacheable=False)
mlir.register_lowering(HOST_CALL, mlir.lower_fun(_call_in_place, False), "cpu", cacheable=False)
