"""Joining the outputs of a job's chunks, on the device if they fit there."""

import math
import threading
from collections.abc import Callable
from itertools import groupby

import jax
import numpy as np

from jaxreg.engine.arrays import DeviceArray, run_where_stored
from jaxreg.engine.chunks import Chunk
from jaxreg.engine.devices import DeviceGroup
from jaxreg.numerics.stacks import PyTree, get_namespace

type Arrangement = Callable[[np.ndarray], np.ndarray]
"""A view of an array ``(datasets, replicates, ...)`` in the layout that the caller gets."""


def move_replicates_last(values: np.ndarray) -> np.ndarray:
    """Arrange outputs as ``(datasets, ..., replicates)``."""
    return get_namespace(values).moveaxis(values, 1, -1)


def drop_dataset_axis(values: np.ndarray) -> np.ndarray:
    """Arrange outputs as ``(elements, ...)``."""
    return values[0]


def drop_replicate_axis(values: np.ndarray) -> np.ndarray:
    """Arrange sums as ``(datasets, ...)``."""
    return values[:, 0]


class OutputCollector:
    """Takes padded outputs in any order and from several threads."""

    def __init__(
        self, device_group: DeviceGroup, grid: Chunk, arrange: Arrangement, is_reduced: bool = False
    ) -> None:
        """If `is_reduced`, a chunk has one sum for each data set, to be added to the others'."""
        self._device_group = device_group
        self._shape = (grid.shape[0], 1) if is_reduced else grid.shape
        self._arrange = arrange
        self._is_reduced = is_reduced
        self._lock = threading.Lock()
        self._is_on_device: bool | None = None
        self._device_outputs: list[tuple[Chunk, PyTree]] = []
        self._host_outputs: PyTree = None

    def add_outputs(self, chunks: list[Chunk], outputs: PyTree) -> None:
        """Store the `outputs` of one call, which ran each of `chunks` on a device of its own."""
        if self._is_reduced:
            chunks = [chunk._replace(replicates=slice(0, 1)) for chunk in chunks]
        with self._lock:
            if self._is_on_device is None:
                self._is_on_device = self._fits_on_device(outputs)
            if self._is_on_device:
                self._device_outputs.append((chunks[0], outputs))
                return
        extents = [tuple(map(slice, chunk.shape)) for chunk in chunks]
        for chunk, values in zip(
            chunks, self._device_group.gather_outputs(outputs, extents), strict=True
        ):
            self._store_on_host(chunk, values)

    def join_outputs(self) -> PyTree:
        """Return the outputs of the whole job, without padding."""
        if not self._is_on_device:
            return jax.tree.map(self._arrange, self._host_outputs)
        ordered = sorted(self._device_outputs, key=lambda item: [axis.start for axis in item[0]])
        extents = tuple((chunk.datasets.start, *chunk.shape) for chunk, _ in ordered)
        blocks = jax.tree.map(DeviceArray, [outputs for _, outputs in ordered])
        if not _is_regular(extents, self._shape[1]):
            # An out-of-memory error changed the shape of the chunks.
            self._is_on_device = False
            for chunk, outputs in ordered:
                self.add_outputs([chunk], outputs)
            return self.join_outputs()
        return _concatenate_blocks(blocks, extents=extents, arrange=self._arrange)

    def _fits_on_device(self, outputs: PyTree) -> bool:
        device_group = self._device_group
        if device_group.tuning.is_host or len(device_group) > 1 or self._is_reduced:
            return False
        member_bytes = sum(
            leaf.nbytes // math.prod(leaf.shape[:2]) for leaf in jax.tree.leaves(outputs)
        )
        # Joining them needs a second copy.
        return 2 * member_bytes * math.prod(self._shape) <= device_group.memory_budget

    def _store_on_host(self, chunk: Chunk, values: PyTree) -> None:
        with self._lock:
            if self._host_outputs is None:
                self._host_outputs = jax.tree.map(self._allocate_output, values)
            pairs = zip(jax.tree.leaves(self._host_outputs), jax.tree.leaves(values), strict=True)
            if self._is_reduced:
                for total, terms in pairs:
                    total[chunk] += terms
                return
        for output, block in pairs:
            output[chunk] = block

    def _allocate_output(self, block: np.ndarray) -> np.ndarray:
        """Return an array ``(datasets, replicates, ...)`` that is contiguous once arranged."""
        dataset_count, replicate_count = self._shape
        if self._arrange is move_replicates_last:
            output = np.empty((dataset_count, *block.shape[2:], replicate_count), block.dtype)
            return np.moveaxis(output, -1, 1)
        return np.zeros((*self._shape, *block.shape[2:]), block.dtype)


type _Extents = tuple[tuple[int, int, int], ...]
"""Each chunk's first data set, and its counts of data sets and of replicates."""


def _is_regular(extents: _Extents, replicate_count: int) -> bool:
    rows = groupby(extents, lambda extent: extent[:2])
    return all(sum(extent[2] for extent in row) == replicate_count for _, row in rows)


@run_where_stored
def _concatenate_blocks(blocks: list[PyTree], *, extents: _Extents, arrange: Arrangement) -> PyTree:
    def concatenate_leaf(*arrays: np.ndarray) -> np.ndarray:
        xp = get_namespace(*arrays)
        rows = []
        for _, row in groupby(zip(extents, arrays, strict=True), lambda item: item[0][0]):
            unpadded = [array[:height, :width] for (_, height, width), array in row]
            rows.append(xp.concatenate(unpadded, axis=1))
        return arrange(xp.concatenate(rows))

    return jax.tree.map(concatenate_leaf, *blocks)
