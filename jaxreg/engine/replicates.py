"""A batch of replicates: the same number for every data set of a stack, drawn on the device."""

from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from copy import copy
from typing import Protocol, Self

import jax
import numpy as np
from jax import Array

from jaxreg.engine.arrays import AnyArray, DeviceArray, run_where_stored, unwrap_arrays
from jaxreg.engine.chunks import (
    Chunk,
    ChunkShape,
    KernelCost,
    halve_shape,
    plan_chunks,
    shrink_for_workers,
)
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.launch import Launcher
from jaxreg.engine.lookahead import compile_ahead
from jaxreg.engine.outputs import OutputCollector, drop_replicate_axis, move_replicates_last
from jaxreg.engine.padding import compute_padded_size
from jaxreg.engine.program import Program
from jaxreg.engine.random import NO_KEY, Key
from jaxreg.engine.run import Batch, map_batched
from jaxreg.numerics.stacks import PyTree, make_slices

# Replicates that all data sets share are cached on the device, up to this many values each.
_MAX_CACHED_VALUES = 2048


class ReplicateSampler(Protocol):
    """A pytree that draws replicates of one data set."""

    def draw(self, key: Key, number: Array) -> Array:
        """Return the replicate at index `number`, given the `key` derived for that index."""


class ReplicateBatch(Batch):
    """Replicates for ``kernel(operand, replicate)``. Outputs are ``(datasets, ..., replicates)``.

    `sampler` and `operand` are pytrees of stacks over data sets, of length 1 where they are shared.
    Sampling is compiled into the kernel, unless `cost.sample_separately` is set, which a solver
    requires, or all data sets have the same replicates.
    """

    def __init__(
        self,
        sampler: ReplicateSampler,
        operand: PyTree,
        key: np.ndarray,
        counts: tuple[int, int],
        cost: KernelCost,
        batch_size: int | None = None,
        is_count_fixed: bool = False,
        extra_inputs: AnyArray | None = None,
    ) -> None:
        """Plan the chunks of `counts`, which are those of the data sets and of their replicates.

        Unless `is_count_fixed`, other counts of replicates share the compiled code. With
        `extra_inputs` ``(datasets, k, replicates)``, the kernel gets each replicate in a pair with
        its column of these.
        """
        dataset_count, replicate_count = counts
        self.grid = Chunk(slice(0, dataset_count), slice(0, replicate_count))
        self.device_group = DeviceGroup.for_job(dataset_count * replicate_count * cost.memory_bytes)
        self.first_number = 0
        self._cost = cost
        self._extra_inputs = extra_inputs
        self._shares_replicates = dataset_count > 1 and _can_share_replicates(sampler, key, cost)
        if self._shares_replicates and not cost.sample_separately:
            memory_bytes = max(cost.memory_bytes - 8 * cost.value_count, 64)
            self._cost = cost._replace(value_count=1, memory_bytes=memory_bytes)
        limits = (
            (replicate_count,) if is_count_fixed else self.device_group.tuning.bootstrap_chunk_sizes
        )
        max_replicates = next((limit for limit in limits if replicate_count <= limit), None)
        self.shape, self.thread_count = plan_chunks(
            self.device_group, dataset_count, self._cost, batch_size, max_replicates
        )
        worker_count = -(-self.thread_count * len(self.device_group) // dataset_count)
        self.chunk_extent = shrink_for_workers(
            self.shape, self._cost, replicate_count, worker_count
        )

        is_single_dataset = self.shape.dataset_count == 1
        is_reused = replicate_count > self.chunk_extent.replicate_count
        self._sampler_launcher = Launcher(
            sampler=sampler,
            operand=None,
            key=key,
            is_single_dataset=is_single_dataset or self._shares_replicates,
            cache_on_device=is_reused,
        )
        self._samples_separately = self._shares_replicates or cost.sample_separately
        assert self._samples_separately or extra_inputs is None
        if self._samples_separately:
            self._kernel_launcher = Launcher(None, operand, NO_KEY, is_single_dataset, is_reused)
        else:
            self._kernel_launcher = Launcher(sampler, operand, key, is_single_dataset, is_reused)
        self._replicate_cache: dict[Hashable, Array] = {}

    def launch_chunks(self, program: Program, shape: ChunkShape, chunks: list[Chunk]) -> PyTree:
        device_group = self.device_group
        replicates: PyTree = None
        chunks = [chunk.shift_replicates(self.first_number) for chunk in chunks]

        def launch_kernel(replicates: PyTree) -> PyTree:
            if self._extra_inputs is not None:
                tables = [
                    self._gather_extra_inputs(self._extra_inputs, shape, chunk) for chunk in chunks
                ]
                replicates = replicates, device_group.shard_inputs(tables)
            return self._kernel_launcher.launch_chunks(
                device_group, program, shape, chunks, replicates
            )

        with device_group.activate():
            if self._samples_separately:
                # Elsewhere, another thread would transfer the kernel's operand a second time.
                is_local = device_group.tuning.is_host and len(device_group) == 1
                with compile_ahead(launch_kernel) if is_local else nullcontext():
                    replicates = self._draw_on_devices(device_group, shape, chunks)
            return launch_kernel(replicates)

    def halve_shape(self) -> None:
        self.shape = halve_shape(self.shape, self._cost, self.device_group.tuning)
        self._kernel_launcher.clear_cache()
        self._replicate_cache.clear()

    def make_collector(self, is_reduced: bool) -> OutputCollector:
        arrange = drop_replicate_axis if is_reduced else move_replicates_last
        return OutputCollector(self.device_group, self.grid, arrange, is_reduced)

    def select_replicates(self, numbers: slice) -> Self:
        """Return the batch of only these replicates, which shares this one's device arrays."""
        batch = copy(self)
        batch.grid = self.grid._replace(replicates=slice(0, numbers.stop - numbers.start))
        batch.first_number = numbers.start
        return batch

    def iterate_replicates(
        self, datasets: np.ndarray, numbers: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draw again the replicates at these indices of data sets and of replicates.

        Yields blocks of positions in those arrays, each with its replicates, one to a row.
        """
        device_group = self.device_group.first_device_group
        shape = self.shape
        if (size := device_group.tuning.transfer_size) < shape.replicate_count:
            shape = ChunkShape(shape.dataset_count, size, size, size)
        rows, row_offsets = np.divmod(datasets, shape.dataset_count)
        columns, column_offsets = np.divmod(numbers, shape.replicate_count)
        chunk_ids = rows * self.grid.shape[1] + columns

        def draw_members(members: np.ndarray) -> np.ndarray:
            chunk = self.grid.get_subchunk(
                shape, rows[members[0]].item(), columns[members[0]].item()
            )
            with device_group.activate():
                table = jax.device_get(self._draw_on_devices(device_group, shape, [chunk]))
            return table[row_offsets[members] % len(table), column_offsets[members]]

        order = np.argsort(chunk_ids, kind="stable")
        for block in make_slices(len(order), self._cost.memory_bytes, 2**26):
            positions = order[block]
            boundaries = np.flatnonzero(np.diff(chunk_ids[positions])) + 1
            yield (
                positions,
                np.concatenate(list(map(draw_members, np.split(positions, boundaries)))),
            )

    def _draw_on_devices(
        self, device_group: DeviceGroup, shape: ChunkShape, chunks: list[Chunk]
    ) -> Array:
        """Return the replicates of `chunks` as a device array. Shared ones are drawn only once."""
        program = Program(_cast_replicate if self._samples_separately else _return_replicate)
        if not self._shares_replicates:
            return self._sampler_launcher.launch_chunks(device_group, program, shape, chunks)
        ranges = ((chunk.replicates.start, chunk.replicates.stop) for chunk in chunks)
        cache_key = device_group, shape, *ranges
        if (replicates := self._replicate_cache.get(cache_key)) is None:
            replicates = self._sampler_launcher.launch_chunks(
                device_group, program, shape._replace(dataset_count=1), chunks
            )
            self._replicate_cache[cache_key] = replicates
        return replicates

    def _gather_extra_inputs(self, inputs: AnyArray, shape: ChunkShape, chunk: Chunk) -> PyTree:
        device_group = self.device_group
        if isinstance(inputs, DeviceArray) and (
            device_group.tuning.is_host or len(device_group) > 1
        ):
            inputs = np.asarray(inputs)
        datasets, numbers = (
            np.minimum(indices.start + np.arange(size, dtype=np.int32), indices.stop - 1)
            for indices, size in zip(chunk, shape[:2], strict=True)
        )
        return unwrap_arrays(_take_columns(inputs, datasets, numbers))


@run_where_stored
def _take_columns(inputs: np.ndarray, datasets: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return inputs[datasets[:, None], :, numbers[None]]


def _can_share_replicates(sampler: ReplicateSampler, key: np.ndarray, cost: KernelCost) -> bool:
    """Return whether all data sets get the same replicates, and those are small enough to cache."""
    if key.shape != (1, 2) or cost.value_count > _MAX_CACHED_VALUES:
        return False
    return all(len(leaf) == 1 for leaf in jax.tree.leaves(sampler))


def _return_replicate(operand: None, replicate: Array) -> Array:
    return replicate


def _cast_replicate(operand: None, replicate: Array) -> Array:
    return replicate.astype(float)


def draw_replicate_table(
    sampler: ReplicateSampler, key: np.ndarray, shape: tuple[int, int], unit_count: int
) -> np.ndarray:
    """Draw `shape` (data sets, replicates) replicates, of one or more values for each unit."""
    padded_length = compute_padded_size(unit_count)
    cost = KernelCost(value_count=padded_length, memory_bytes=8 * padded_length, min_group_size=1)
    batch = ReplicateBatch(sampler, None, key, shape, cost, is_count_fixed=True)
    table = np.asarray(map_batched(_return_replicate, batch)).mT
    return table.reshape(*shape, -1, padded_length)[..., :unit_count].reshape(*shape, -1)
