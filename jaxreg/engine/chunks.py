"""How much of a batch runs at once, and from how many threads."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.padding import choose_padded_count, round_down_count, round_up_count
from jaxreg.tuning import CPU_TUNING, Tuning

# Even beyond the cache, a chunk needs this many replicates for an efficient matrix product.
_MIN_CHUNK_SIZE = 50
_MAX_STACK_REPLICATES = 250
_CHUNKS_PER_CALL = 4


class ChunkShape(NamedTuple):
    """The padded dimensions of a chunk: `dataset_count` by `replicate_count` refits."""

    dataset_count: int
    replicate_count: int
    group_size: int
    """How many replicates are refitted together. A chunk of one data set skips padding groups."""
    draw_size: int
    """How many replicates of a group are drawn together."""


class Chunk(NamedTuple):
    """A chunk's index ranges in the batch. It indexes arrays of data sets by replicates."""

    datasets: slice
    replicates: slice

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self
        return rows.stop - rows.start, columns.stop - columns.start

    def shift_replicates(self, offset: int) -> "Chunk":
        """Return the chunk whose replicates are `offset` later."""
        return Chunk(
            self.datasets, slice(self.replicates.start + offset, self.replicates.stop + offset)
        )

    def get_subchunk(self, shape: ChunkShape, row: int, column: int) -> "Chunk":
        """Return the chunk at these indices among those of `iter_subchunks`."""
        ranges = []
        for indices, size, index in zip(self, shape[:2], (row, column), strict=True):
            start = indices.start + index * size
            ranges.append(slice(start, min(start + size, indices.stop)))
        return Chunk(*ranges)

    def iter_subchunks(self, shape: ChunkShape) -> Iterator["Chunk"]:
        """Split the chunk into chunks of at most `shape`."""
        rows, columns = self
        for row in range(rows.start, rows.stop, shape.dataset_count):
            for column in range(columns.start, columns.stop, shape.replicate_count):
                yield Chunk(
                    slice(row, min(row + shape.dataset_count, rows.stop)),
                    slice(column, min(column + shape.replicate_count, columns.stop)),
                )


class KernelCost(NamedTuple):
    """What one replicate needs: `value_count` random values, and `memory_bytes` of memory."""

    value_count: int
    memory_bytes: int
    min_group_size: int
    """How many replicates must run together to amortize the work that they share."""
    sample_separately: bool = False
    """Whether the kernel is so slow to compile that all samplers and stacks should share it."""
    shared_bytes: int = 0
    """The memory of the work that replicates share, for each data set."""


def plan_chunks(
    device_group: DeviceGroup,
    total_datasets: int,
    cost: KernelCost,
    batch_size: int | None,
    max_replicates: int | None = None,
) -> tuple[ChunkShape, int]:
    """Return the shape of one device's chunk, and the number of host threads that launch chunks.

    Without `max_replicates`, the shape is independent of the number of replicates, so changing
    that number never recompiles.
    """
    tuning = device_group.tuning
    budget = device_group.memory_budget
    device_count = len(device_group)
    min_size = max(
        min(cost.min_group_size, _MIN_CHUNK_SIZE),
        min(10, 16 * tuning.target_chunk_bytes // cost.memory_bytes),
    )
    target_size = min(
        max(tuning.target_chunk_bytes // cost.memory_bytes, min_size),
        tuning.max_chunk_size // device_count,
    )
    size = batch_size or round_down_count(min(target_size, budget // (2 * cost.memory_bytes)))

    thread_count = min(device_group.thread_count, max(1, budget // (size * cost.memory_bytes)))
    single_shape = _make_shape(1, size, cost, tuning)
    if (
        tuning.is_host
        and cost.sample_separately
        and single_shape.group_size == single_shape.draw_size
        and (total_datasets == 1 or max_replicates is None)
    ):
        return single_shape, thread_count
    replicate_count = size if total_datasets == 1 else min(size, _MAX_STACK_REPLICATES)
    if max_replicates is not None:
        per_device = -(-max_replicates // max(1, device_count // total_datasets))
        replicate_count = min(replicate_count, round_up_count(per_device))
    dataset_bytes = cost.shared_bytes + replicate_count * cost.memory_bytes
    max_datasets = min(size // replicate_count, max(budget // (2 * dataset_bytes), 1))
    dataset_count = choose_padded_count(
        -(-total_datasets // device_count), max_datasets, tuning.count_ratio
    )
    shape = _make_shape(dataset_count, replicate_count, cost, tuning)
    if (
        tuning.is_host
        and shape == single_shape
        and not (batch_size or max_replicates or cost.sample_separately)
        and size * cost.memory_bytes <= tuning.target_chunk_bytes
        and size * _CHUNKS_PER_CALL <= tuning.max_chunk_size // device_count
    ):
        # A call's dispatch and allocations cost a tenth of one such chunk. Its groups share memory.
        shape = shape._replace(replicate_count=size * _CHUNKS_PER_CALL)
    return shape, thread_count


def halve_shape(shape: ChunkShape, cost: KernelCost, tuning: Tuning) -> ChunkShape:
    """Return `shape` with half the data sets or, if it has only one, half the replicates."""
    if shape.dataset_count > 1:
        return _make_shape(-(-shape.dataset_count // 2), shape.replicate_count, cost, tuning)
    return _make_shape(1, -(-shape.replicate_count // 2), cost, tuning)


def _make_shape(
    dataset_count: int, replicate_count: int, cost: KernelCost, tuning: Tuning
) -> ChunkShape:
    cached_size = tuning.max_draw_values // (cost.value_count * dataset_count)
    max_draw_size = max(1, min(cached_size, tuning.max_draw_size))
    min_group_size = cost.min_group_size
    if dataset_count == 1 and 0 < cost.shared_bytes <= 8 * tuning.table_values:
        # Shared work that fits in the cache is computed once for all groups.
        min_group_size = min(min_group_size, _MIN_CHUNK_SIZE)
    group_size = _find_largest_divisor(replicate_count, max(max_draw_size, min_group_size))
    draw_size = _find_largest_divisor(group_size, max_draw_size)
    return ChunkShape(dataset_count, replicate_count, group_size, draw_size)


def _find_largest_divisor(size: int, max_divisor: int) -> int:
    return next(k for k in range(min(max_divisor, size), 0, -1) if size % k == 0)


def shrink_for_workers(
    shape: ChunkShape, cost: KernelCost, replicate_count: int, worker_count: int
) -> ChunkShape:
    """Shrink a one-data-set `shape` so that each worker gets a chunk, unless the job is small."""
    is_small = replicate_count * cost.memory_bytes < CPU_TUNING.target_chunk_bytes
    if shape.dataset_count > 1 or (is_small and not cost.sample_separately):
        return shape
    per_worker = -(-max(replicate_count, 1) // (worker_count * shape.group_size)) * shape.group_size
    return shape._replace(replicate_count=min(shape.replicate_count, per_worker))
