"""The devices that share a job. Each runs the same compiled code on a separate shard.

No device needs another's data, so each shard is an entire chunk, and a result does not depend on
which device computed it. With one device there is no mesh, and nothing is stacked.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.engine.compiled import DEVICE_AXIS, Compiled
from jaxreg.numerics.stacks import PyTree
from jaxreg.runtime import check_runtime, get_cpu_count
from jaxreg.tuning import CPU_TUNING, GPU_TUNING, Tuning

_CPU_BUDGET_BYTES = 2**29
_GPU_BUDGET_FRACTION = 0.25
# Smaller inputs are not worth caching on a CPU device.
_MIN_CACHED_BYTES = 2**17
ALLOCATION_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
"""JAX reports out-of-memory by the first on a kernel's first call, and by the second after it."""


_device_log: ContextVar[list["DeviceGroup"] | None] = ContextVar("device_log", default=None)


def get_memory_budget(device: jax.Device) -> int:
    """Return the bytes that concurrent chunks may use: on a GPU, a fraction of the free memory."""
    stats = None if device.platform == "cpu" else device.memory_stats()
    if not stats or not stats.get("bytes_limit"):
        return _CPU_BUDGET_BYTES
    return int((stats["bytes_limit"] - stats.get("bytes_in_use", 0)) * _GPU_BUDGET_FRACTION)


@dataclass(frozen=True, eq=False)
class DeviceGroup:
    """Devices of one kind. One call of a compiled function runs at most one shard on each."""

    devices: tuple[jax.Device, ...]
    tuning: Tuning

    @classmethod
    def from_devices(cls, devices: Sequence[jax.Device]) -> "DeviceGroup":
        """Return the group of `devices`, with the tuning of their platform."""
        return cls(tuple(devices), CPU_TUNING if devices[0].platform == "cpu" else GPU_TUNING)

    @classmethod
    def get_local(cls) -> "DeviceGroup":
        """Return all of this process's devices, unless `jax.default_device` names one."""
        check_runtime()
        default_device = jax.default_device.value
        if default_device is None or isinstance(default_device, str):
            return cls.from_devices(jax.local_devices(backend=default_device))
        return cls.from_devices([default_device])

    @classmethod
    def for_job(cls, job_bytes: int) -> "DeviceGroup":
        """Return the local devices; or the CPU, if the job is too small and the user pinned none.

        `job_bytes` is the working memory of all the job's members, which measures its parallelism.
        """
        local = cls.get_local()
        if job_bytes >= local.tuning.min_job_bytes or jax.default_device.value is not None:
            return local
        has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
        return cls.from_devices(jax.local_devices(backend="cpu")) if has_cpu else local

    @contextmanager
    def activate(self) -> Generator[None]:
        """Run this thread's compiled calls in float64, and on the first device unless sharded."""
        default_device = jax.default_device.value
        if default_device is None and self.devices[0].platform != jax.default_backend():
            default_device = self.devices[0]
        with jax.enable_x64(True), jax.default_device(default_device):
            yield

    def __len__(self) -> int:
        return len(self.devices)

    @property
    def memory_budget(self) -> int:
        """How many bytes the work on each device may use. CPU devices share the host's memory."""
        min_budget = min(map(get_memory_budget, self.devices))
        return min_budget // len(self) if self.tuning.is_host else min_budget

    @property
    def thread_count(self) -> int:
        """How many calls to run concurrently, to use all CPU cores or to overlap GPU transfers."""
        return -(-get_cpu_count() // len(self)) if self.tuning.is_host else 2

    @cached_property
    def first_device_group(self) -> "DeviceGroup":
        """A group of only the first device."""
        return self if len(self) == 1 else DeviceGroup(self.devices[:1], self.tuning)

    def group_by_device[Item](self, items: Iterable[Item]) -> Iterator[list[Item]]:
        """Group `items` into lists with one item per device. The last list may be shorter."""
        remaining = iter(items)
        return iter(lambda: list(islice(remaining, len(self))), [])

    def replicate_inputs(self, inputs: PyTree) -> PyTree:
        """Copy `inputs` to every device.

        A single device is the default one, and is not passed to `jax.device_put`: JAX would
        recompile for committed arrays. On a CPU, small arrays are faster to pass in each call.
        """
        if len(self) > 1:
            return jax.device_put(inputs, NamedSharding(self._mesh, PartitionSpec()))
        if (
            self.tuning.is_host
            and sum(leaf.nbytes for leaf in jax.tree.leaves(inputs)) < _MIN_CACHED_BYTES
        ):
            return inputs
        return jax.device_put(inputs)

    def shard_inputs(self, inputs: Sequence[PyTree], cache_on_device: bool = False) -> PyTree:
        """Shard `inputs`, one pytree per device, repeating the last if there are too few.

        With one device, return the host arrays unchanged unless `cache_on_device` is true.
        """
        if len(self) == 1:
            return self.replicate_inputs(inputs[0]) if cache_on_device else inputs[0]
        padded = [*inputs, *[inputs[-1]] * (len(self) - len(inputs))]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        return jax.device_put(stacked, NamedSharding(self._mesh, PartitionSpec(DEVICE_AXIS)))

    def bind_mesh(self, compiled: Compiled, is_sharded: tuple[bool, ...]) -> Callable[..., PyTree]:
        """Return `compiled` for these devices. `is_sharded` flags arguments from `shard_inputs`."""
        return compiled if len(self) == 1 else partial(compiled.run_on_mesh, self._mesh, is_sharded)

    def gather_outputs(
        self, outputs: PyTree, unpadded_slices: Sequence[tuple[slice, ...]]
    ) -> list[PyTree]:
        """Return each shard's `outputs` in NumPy, indexed by its entry of `unpadded_slices`."""
        is_host = self.tuning.is_host
        host_outputs = jax.tree.map(np.asarray, outputs) if is_host else jax.device_get(outputs)
        if len(self) > 1:
            return [
                jax.tree.map(itemgetter((index, *slices)), host_outputs)
                for index, slices in enumerate(unpadded_slices)
            ]
        return [jax.tree.map(itemgetter(unpadded_slices[0]), host_outputs)]

    @cached_property
    def _mesh(self) -> Mesh:
        # Not `jax.make_mesh`, whose explicit axes reject many ordinary indexing operations.
        return Mesh(np.array(self.devices), (DEVICE_AXIS,))


def record_device(device_group: DeviceGroup) -> None:
    """Add `device_group` to the log of any enclosing `track_devices`."""
    if (log := _device_log.get()) is not None:
        log.append(device_group)


@contextmanager
def track_devices() -> Generator[Callable[[], str]]:
    """Yield a function that names the accelerator that the engine has since used, or else "cpu"."""
    log: list[DeviceGroup] = []

    def get_device_name() -> str:
        names = (group.devices[0].device_kind for group in log if not group.tuning.is_host)
        return next(names, "cpu")

    token = _device_log.set(log)
    try:
        yield get_device_name
    finally:
        _device_log.reset(token)
        for device_group in log:
            record_device(device_group)


def check_can_shrink(error: Exception, batch_size: int) -> None:
    """Raise, unless `error` is an out-of-memory error and `batch_size` is above 1."""
    if "KeyboardInterrupt" in str(error):
        # XLA turns whatever a host callback raises into text.
        raise KeyboardInterrupt from None
    if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
        raise error
    if batch_size <= 1:
        raise MemoryError(
            "The device ran out of memory, even with one fit at a time. Free device memory, use a "
            'smaller model, or run on the CPU with `jax.default_device("cpu")`.'
        ) from error
