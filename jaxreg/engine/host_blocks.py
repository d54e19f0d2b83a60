"""NumPy computations on a large stack, in blocks of data sets that run on every core."""

import threading
from collections.abc import Callable

import jax
import numpy as np

from jaxreg.engine.workers import run_tasks
from jaxreg.numerics.stacks import PyTree, make_even_slices, select_datasets
from jaxreg.runtime import get_cpu_count

# Larger blocks leave the cache, and threads with smaller ones contend for the interpreter.
BLOCK_VALUES = 2**17
_MAX_THREADS = 4


def run_host_blocks[Block](process_block: Callable[[Block], None], blocks: list[Block]) -> None:
    """Call `process_block` on each of `blocks`, in any order and from several threads."""
    thread_count = min(get_cpu_count(), _MAX_THREADS, len(blocks))
    if thread_count <= 1:
        for block in blocks:
            process_block(block)
    else:
        run_tasks(
            lambda block: process_block(block) or 1, iter(blocks), len(blocks), thread_count, False
        )


def map_host_blocks(function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
    """Return ``function(*stacks)``, in which no data set's outputs depend on another's arrays."""
    leaves = jax.tree.leaves(stacks)
    count = max(map(len, leaves))
    dataset_size = sum(leaf[0].size for leaf in leaves if len(leaf) == count)
    blocks = make_even_slices(count, BLOCK_VALUES // dataset_size)
    if len(blocks) == 1:
        return function(*stacks)
    lock = threading.Lock()
    outputs: list[PyTree] = []

    def allocate_output(values: np.ndarray) -> np.ndarray:
        return np.empty((count, *values.shape[1:]), values.dtype)

    def process_block(block: slice) -> None:
        results = function(*select_datasets(stacks, block))
        with lock:
            if not outputs:
                outputs.append(jax.tree.map(allocate_output, results))
        for output, values in zip(*map(jax.tree.leaves, (outputs, results)), strict=True):
            output[block] = values

    run_host_blocks(process_block, blocks)
    return outputs[0]
