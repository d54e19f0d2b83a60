"""The engine: a kernel or a solver, run over a `Batch` a chunk at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain, islice

import jax

from jaxreg.engine.chunks import Chunk, ChunkShape
from jaxreg.engine.devices import ALLOCATION_ERRORS, DeviceGroup, check_can_shrink, record_device
from jaxreg.engine.lookahead import CompileOnlyError, is_compile_only
from jaxreg.engine.outputs import OutputCollector
from jaxreg.engine.program import Kernel, Program, Reduction, Solver
from jaxreg.engine.workers import run_tasks
from jaxreg.numerics.stacks import PyTree


class Batch(ABC):
    """The inputs of a job, and its chunks. See `ReplicateBatch` and `ElementBatch`."""

    device_group: DeviceGroup
    grid: Chunk
    """The index ranges of the whole job."""
    shape: ChunkShape
    """The padded shape of a chunk. It shrinks after an out-of-memory error."""
    chunk_extent: ChunkShape
    """How much of the grid a chunk covers: `shape`, or less so that every core gets a chunk."""
    thread_count: int

    @abstractmethod
    def launch_chunks(self, program: Program, shape: ChunkShape, chunks: list[Chunk]) -> PyTree:
        """Start `chunks`, at most one per device. The outputs' first axes are those of `shape`."""

    @abstractmethod
    def halve_shape(self) -> None:
        """Make `shape` smaller, and release any cached device arrays."""

    @abstractmethod
    def make_collector(self, is_reduced: bool) -> OutputCollector:
        """Return what joins the chunks' outputs."""


def map_batched(
    kernel: Kernel, batch: Batch, progress: bool | None = False, reduction: Reduction | None = None
) -> PyTree:
    """Return ``kernel(operand, member)`` for every replicate or element of `batch`.

    `kernel` is pure, and must compare equal from one call to the next to keep its compiled code.
    With a `reduction`, only its sums over each data set's replicates leave the kernel.
    Each output is a NumPy array, or a `DeviceArray` if it fits in an accelerator's memory.
    """
    return _run_program(Program(kernel=kernel, reduction=reduction), batch, progress)


def iterate_batched(solver: Solver, batch: Batch, progress: bool | None = False) -> PyTree:
    """Run `solver` to its end for every member of `batch`. Outputs are as for `map_batched`.

    After each `Solver.advance` the unfinished members are compacted, without leaving the device.
    """
    return _run_program(Program(solver=solver), batch, progress)


def _run_program(program: Program, batch: Batch, progress: bool | None) -> PyTree:
    device_group = batch.device_group
    record_device(device_group)
    collector = batch.make_collector(program.reduction is not None)

    def process_chunks(chunks: list[Chunk]) -> int:
        for finished_chunks, outputs in _run_with_retry(program, batch, chunks):
            collector.add_outputs(finished_chunks, outputs)
        return sum(math.prod(chunk.shape) for chunk in chunks)

    tasks = device_group.group_by_device(batch.grid.iter_subchunks(batch.chunk_extent))
    first_tasks = list(islice(tasks, batch.thread_count + 1))
    if is_compile_only():
        batch.launch_chunks(program, batch.shape, first_tasks[0])
        raise CompileOnlyError
    if len(first_tasks) == 1:
        # Starting a thread would take longer than some entire jobs.
        process_chunks(first_tasks[0])
    else:
        run_tasks(
            process_chunks,
            chain(first_tasks, tasks),
            total=math.prod(batch.grid.shape),
            thread_count=min(len(first_tasks), batch.thread_count),
            show_progress=progress,
        )
    return collector.join_outputs()


def _run_with_retry(
    program: Program, batch: Batch, chunks: list[Chunk]
) -> Iterator[tuple[list[Chunk], PyTree]]:
    """Yield chunks with their outputs. Out of memory, halve these and all later ones."""
    device_count = len(batch.device_group)
    while chunks:
        shape = batch.shape
        chunks = [subchunk for chunk in chunks for subchunk in chunk.iter_subchunks(shape)]
        try:
            outputs = batch.launch_chunks(program, shape, chunks[:device_count])
            jax.block_until_ready(outputs)
        except ALLOCATION_ERRORS as error:
            check_can_shrink(error, shape.dataset_count * shape.replicate_count)
            if batch.shape is shape:  # Otherwise another thread has halved it already.
                batch.halve_shape()
        else:
            yield chunks[:device_count], outputs
            chunks = chunks[device_count:]
