"""A batch of independent elements, such as the starts of searches, each with its own data set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cache
from typing import Literal, NamedTuple, Self

import jax
import numpy as np

from jaxreg.engine.arrays import DeviceArray, fetch_arrays, take_rows, unwrap_arrays
from jaxreg.engine.chunks import Chunk, ChunkShape
from jaxreg.engine.compiled import CPU_OPTIONS, Compiled, CompilerOptions
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.outputs import OutputCollector, drop_dataset_axis
from jaxreg.engine.padding import choose_padded_count
from jaxreg.engine.program import Program, run_element_chunk
from jaxreg.engine.resident import ResidentStacks
from jaxreg.engine.run import Batch
from jaxreg.numerics.stacks import PyTree, select_datasets
from jaxreg.tuning import CPU_TUNING

type CompileMode = Literal["one core", "all cores", "small arrays", "quick compilation"]

_DISABLED_PASSES = "xla_disable_hlo_passes"
_CPU_OPTIONS_BY_MODE: dict[CompileMode, CompilerOptions] = {
    "one core": CPU_OPTIONS,
    "all cores": {name: value for name, value in CPU_OPTIONS.items() if name != _DISABLED_PASSES},
    # The library that XLA would call for sums is slower than plain loops on small arrays.
    "small arrays": {
        **CPU_OPTIONS,
        _DISABLED_PASSES: f"{CPU_OPTIONS[_DISABLED_PASSES]},dot-library-rewriter",
        "xla_backend_optimization_level": 1,
    },
    # For a long loop of small steps, this is as fast, and compiles in a third less time.
    "quick compilation": {**CPU_OPTIONS, "xla_backend_optimization_level": 1},
}
# An element of this much working memory saturates an accelerator.
_SATURATING_BYTES = 2**26
_MIN_ACCELERATOR_COUNT = 64
_GROUP_BYTES = 2**19
_MAX_GROUP_SIZE = 64
_MAX_GROUP_COUNT = 16


class ElementCost(NamedTuple):
    """The working memory of one element, and how a CPU should group the elements."""

    memory_bytes: int
    group_size: int = 1
    """How many run together, under `jax.vmap`. A kernel that calls LAPACK needs 1."""
    group_count: int = 1
    """How many groups one call takes. It skips those that are padding."""
    mode: CompileMode = "one core"
    is_slow: bool = False
    """Whether even one group is worth a thread of its own."""
    is_sequential: bool = False
    """Whether even an accelerator must run one at a time, as for the QR of a tall matrix."""
    is_thread_safe: bool = True

    @classmethod
    def from_vector_work(cls, memory_bytes: int) -> Self:
        """Return the cost of elements that a CPU vectorises, in groups that fit its cache."""
        group_size = min(max(_GROUP_BYTES // memory_bytes, 1), _MAX_GROUP_SIZE)
        group_count = 2 * CPU_TUNING.target_chunk_bytes // (group_size * memory_bytes)
        return cls(
            memory_bytes, group_size, min(max(group_count, 1), _MAX_GROUP_COUNT), is_slow=True
        )


class ElementBatch(Batch):
    """Elements for ``kernel(operand, element)``. Outputs have a first axis over the elements.

    `operand` is a pytree of stacks over data sets, of length 1 where they are shared. Element i
    belongs to data set ``datasets[i]``, or by default to data set i. `elements` is a pytree of
    stacks, which may be on the device; or a function from indices to those stacks, with a `count`.
    With `datasets`, an operand that several batches use may be a `ResidentStacks`.
    """

    def __init__(
        self,
        operand: PyTree,
        elements: PyTree | Callable[[np.ndarray], PyTree],
        cost: ElementCost,
        datasets: np.ndarray | None = None,
        count: int | None = None,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Plan the chunks. Each call enters ``context()``, for JAX's thread-local settings."""
        self._resident = operand if isinstance(operand, ResidentStacks) else None
        leaves, self._treedef = jax.tree.flatten(operand.stacks if self._resident else operand)
        can_share = self._resident is None
        self._shared_leaves = [leaf if can_share and len(leaf) == 1 else None for leaf in leaves]
        self._stacked_leaves = [None if len(leaf) == 1 else leaf for leaf in leaves]
        self._elements = elements
        self._datasets = datasets
        self._cost = cost
        self._context = context
        self._uploads: dict[object, PyTree] = {}
        self._keeps_uploads = False
        count = count or max(map(len, jax.tree.leaves(elements)))
        self.grid = Chunk(slice(0, 1), slice(0, count))

        device_group = DeviceGroup.for_job((1 if cost.is_sequential else count) * cost.memory_bytes)
        exceeds_host = (
            device_group.tuning.is_host and device_group.memory_budget < cost.memory_bytes
        )
        if count == 1 or exceeds_host or not cost.is_thread_safe:
            device_group = device_group.first_device_group
        self.device_group = device_group
        self._plan_chunks(count)

    def with_elements(self, elements: PyTree) -> Self:
        """Return the batch of as many other `elements`. Its operand then stays on the device."""
        batch = copy(self)
        batch._elements = elements  # noqa: SLF001
        batch._keeps_uploads = True  # noqa: SLF001
        return batch

    def launch_chunks(self, program: Program, shape: ChunkShape, chunks: list[Chunk]) -> PyTree:
        device_group = self.device_group
        tuning = device_group.tuning
        compiled = get_compiled(self._cost.mode if tuning.is_host else None)
        run = device_group.bind_mesh(compiled, (False, True, True, True))
        ranges = [chunk.replicates for chunk in chunks]
        counts = [np.int32(indices.stop - indices.start) for indices in ranges]
        with device_group.activate(), self._context():
            if None not in self._uploads:
                self._uploads[None] = device_group.replicate_inputs(self._shared_leaves)
            cache_key = tuple((indices.start, indices.stop) for indices in ranges), shape
            if (stacked := self._uploads.get(cache_key)) is None:
                shards = [self._gather_operand(indices, shape) for indices in ranges]
                stacked = device_group.shard_inputs(shards, cache_on_device=self._keeps_uploads)
                if self._keeps_uploads:
                    self._uploads[cache_key] = stacked
            elements = [self._gather_elements(indices, shape) for indices in ranges]
            return run(
                program,
                tuning,
                shape,
                self._treedef,
                self._uploads[None],
                stacked,
                device_group.shard_inputs(elements),
                device_group.shard_inputs(counts),
            )

    def halve_shape(self) -> None:
        size = -(-self.shape.replicate_count // 2)
        group_size = min(self.shape.group_size, size)
        self.shape = ChunkShape(1, size - size % group_size, group_size, group_size)
        self._uploads = {}

    def make_collector(self, is_reduced: bool) -> OutputCollector:
        assert not is_reduced
        return OutputCollector(self.device_group, self.grid, drop_dataset_axis)

    def _plan_chunks(self, count: int) -> None:
        cost = self._cost
        device_group = self.device_group
        tuning = device_group.tuning
        max_concurrent = max(1, device_group.memory_budget // cost.memory_bytes)
        per_device = -(-count // len(device_group))
        if tuning.is_host:
            group_size = cost.group_size
            size = group_size * cost.group_count
        else:
            max_size = min(tuning.max_chunk_size, max_concurrent // 2)
            if cost.memory_bytes >= _SATURATING_BYTES or cost.is_sequential or count == 1:
                max_size = 1
            # Small elements are padded freely, so that many counts share compiled code.
            min_count = min(_MIN_ACCELERATOR_COUNT, _SATURATING_BYTES // cost.memory_bytes)
            size = choose_padded_count(
                max(per_device, min_count), max(max_size, 1), tuning.count_ratio
            )
            group_size = size
        self.shape = ChunkShape(1, size, group_size, group_size)
        self.thread_count = min(device_group.thread_count, max(1, max_concurrent // group_size))
        if not cost.is_thread_safe:
            self.thread_count = 1
        extent = per_device
        if cost.is_slow:
            extent = -(-per_device // (self.thread_count * group_size)) * group_size
        self.chunk_extent = self.shape._replace(replicate_count=min(size, extent))

    def _gather_operand(self, indices: slice, shape: ChunkShape) -> PyTree:
        if self._datasets is None:
            return _gather_rows(self._stacked_leaves, indices, shape)
        datasets = self._datasets[_pad_indices(indices, shape)]
        if self._resident is not None:
            return _pad_stacks(self._resident.gather_leaves(datasets, self.device_group), shape)
        return _pad_stacks(select_datasets(self._stacked_leaves, datasets), shape)

    def _gather_elements(self, indices: slice, shape: ChunkShape) -> PyTree:
        elements = self._elements
        if callable(elements):
            return _pad_stacks(elements(_pad_indices(indices, shape)), shape)
        leaves = jax.tree.leaves(elements)
        is_on_device = any(isinstance(leaf, DeviceArray) for leaf in leaves)
        if is_on_device and len(self.device_group) == 1 and not self.device_group.tuning.is_host:
            is_whole = all(len(leaf) == shape.replicate_count == indices.stop for leaf in leaves)
            return unwrap_arrays(
                elements if is_whole else take_rows(elements, _pad_indices(indices, shape))
            )
        return _gather_rows(fetch_arrays(elements) if is_on_device else elements, indices, shape)


def _pad_indices(indices: slice, shape: ChunkShape) -> np.ndarray:
    """Return the `indices`, with the last one repeated to fill the last group."""
    length = -(-(indices.stop - indices.start) // shape.group_size) * shape.group_size
    return np.minimum(indices.start + np.arange(length), indices.stop - 1)


def _gather_rows(stacks: PyTree, indices: slice, shape: ChunkShape) -> PyTree:
    if indices.stop - indices.start == shape.replicate_count:
        return _pad_stacks(select_datasets(stacks, indices), shape)
    return _pad_stacks(select_datasets(stacks, _pad_indices(indices, shape)), shape)


def _pad_stacks(stacks: PyTree, shape: ChunkShape) -> PyTree:
    """Extend `stacks` to the size of a chunk, by groups that are never read."""

    def pad_stack(stack: np.ndarray) -> np.ndarray:
        if shape.replicate_count in (len(stack), shape.group_size):
            return stack
        padded = np.empty((shape.replicate_count, *stack.shape[1:]), stack.dtype)
        padded[: len(stack) if len(stack) > 1 else None] = stack
        return padded

    return jax.tree.map(pad_stack, stacks)


@cache
def get_compiled(mode: CompileMode | None) -> Compiled:
    """Return `run_element_chunk`, compiled with a CPU's options for `mode`, or with none."""
    return Compiled(run_element_chunk, 4, None if mode is None else _CPU_OPTIONS_BY_MODE[mode])
