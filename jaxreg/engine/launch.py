"""Launching one chunk on each device, and transferring the arrays that the chunks need."""

import threading
from functools import cache

import jax
import numpy as np

from jaxreg.engine.chunks import Chunk, ChunkShape
from jaxreg.engine.compiled import CPU_OPTIONS, Compiled
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.program import Program, run_replicate_chunk
from jaxreg.numerics.stacks import PyTree


class Launcher:
    """Copies shared arrays to each device once, and per-data-set arrays with each chunk."""

    def __init__(
        self,
        sampler: PyTree,
        operand: PyTree,
        key: np.ndarray,
        is_single_dataset: bool,
        cache_on_device: bool,
    ) -> None:
        """If `is_single_dataset`, each chunk has one data set, and reuses a single fit's code.

        `cache_on_device` says that a data set has several chunks, so its arrays should stay there.
        """
        self._uses_dataset_index = key.ndim == 1 or not is_single_dataset
        keys = key[None] if key.ndim == 1 else key[:, None] if self._uses_dataset_index else key
        leaves, self._treedef = jax.tree.flatten((sampler, operand, keys))
        self._shared_leaves = [leaf if len(leaf) == 1 else None for leaf in leaves]
        self._stacked_leaves = [None if len(leaf) == 1 else np.asarray(leaf) for leaf in leaves]
        self._has_stacked_leaves = any(leaf is not None for leaf in self._stacked_leaves)
        self._shared_cache: dict[DeviceGroup, PyTree] = {}
        self._stacked_cache: dict[
            tuple[int, DeviceGroup], tuple[tuple[int, list[int]], PyTree]
        ] = {}
        self._cache_on_device = cache_on_device

    def launch_chunks(
        self,
        device_group: DeviceGroup,
        program: Program,
        shape: ChunkShape,
        chunks: list[Chunk],
        replicates: PyTree = None,
    ) -> PyTree:
        """Start `chunks`, at most one per device, within `DeviceGroup.activate`."""
        tuning = device_group.tuning
        run = device_group.bind_mesh(get_compiled(tuning.is_host), (False, True, True, True))
        if device_group not in self._shared_cache:
            self._shared_cache[device_group] = device_group.replicate_inputs(self._shared_leaves)
        shared = self._shared_cache[device_group]
        stacked = self._stacked_leaves
        if self._has_stacked_leaves:
            stacked = self._shard_stacked_leaves(device_group, shape, chunks)
        if shape.dataset_count == len(device_group) == 1:
            shared = [b if a is None else a for a, b in zip(shared, stacked, strict=True)]
            stacked = [None] * len(stacked)
        offsets = device_group.shard_inputs([self._get_offsets(chunk) for chunk in chunks])
        return run(program, tuning, shape, self._treedef, shared, stacked, replicates, offsets)

    def clear_cache(self) -> None:
        """Release the cached per-data-set arrays."""
        self._stacked_cache.clear()

    def _get_offsets(self, chunk: Chunk) -> np.ndarray:
        """Return the `chunk_offsets` argument of `run_replicate_chunk`."""
        first_dataset = chunk.datasets.start if self._uses_dataset_index else 0
        return np.array([first_dataset, chunk.replicates.start, chunk.shape[1]], np.uint32)

    def _shard_stacked_leaves(
        self, device_group: DeviceGroup, shape: ChunkShape, chunks: list[Chunk]
    ) -> PyTree:
        """Return the per-data-set arrays of `chunks`, reusing this thread's last if they match."""
        cache_key = threading.get_ident(), device_group
        count = shape.dataset_count
        starts = [chunk.datasets.start for chunk in chunks]
        cached_ranges, leaves = self._stacked_cache.get(cache_key, (None, None))
        if cached_ranges != (count, starts):
            shards = [
                [
                    None if leaf is None else get_padded_rows(leaf, start, count)
                    for leaf in self._stacked_leaves
                ]
                for start in starts
            ]
            leaves = device_group.shard_inputs(shards, cache_on_device=self._cache_on_device)
            self._stacked_cache[cache_key] = (count, starts), leaves
        return leaves


def get_padded_rows(stack: np.ndarray, start: int, count: int) -> np.ndarray:
    """Return `count` rows of `stack` from `start`, repeating the last if there are too few."""
    if start + count <= len(stack):
        return stack[start : start + count]
    return stack[np.minimum(np.arange(start, start + count), len(stack) - 1)]


@cache
def get_compiled(is_host: bool) -> Compiled:
    """Return `run_replicate_chunk`, compiled for a CPU or for an accelerator."""
    return Compiled(run_replicate_chunk, 4, CPU_OPTIONS if is_host else None)
