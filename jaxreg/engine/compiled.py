"""`jax.jit`, for one device or for several, with a bound on the code that a process caches.

On a CPU each compiled kernel holds up to a few hundred memory maps, and Linux lets a process have
65,530. A long-lived one would reach that limit by fitting enough curves or sizes of data.
Kernels are compiled ahead of time, so that `disk_cache` can supply one without tracing it.
"""

import gc
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import stages
from jax._src.config import trace_context  # noqa: PLC2701
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import PyTreeDef

from jaxreg.engine.disk_cache import KernelCall, load_or_compile
from jaxreg.engine.lookahead import get_output_shapes, is_compile_only
from jaxreg.numerics.stacks import PyTree
from jaxreg.runtime import check_runtime, is_transforming

type CompilerOptions = Mapping[str, str | int]

MAX_KERNELS = 96
"""After this many compilations the cache is cleared, and kernels still in use compile again."""
DEVICE_AXIS = "devices"

# Each core runs a separate chunk, so splitting one operation between cores only costs time.
CPU_OPTIONS: dict[str, str | int] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}

_lock = threading.Lock()
jit_cache: dict[Hashable, Any] = {}
"""The executable of each call signature, and the result of each `Compiled.get_jitted`."""
trace_log: list[None] = []
"""One entry for each kernel that was traced or loaded since `jit_cache` was last cleared."""
rejected_options: set[str] = set()


class Compiled:
    """A jitted function whose first `static_count` arguments are static, and so hashable."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        static_count: int,
        options: CompilerOptions | None = None,
    ) -> None:
        self._function = function
        self._static_count = static_count
        self._options = options or {}

    def __call__(self, *arguments: object) -> PyTree:
        return self.run_on_mesh(None, (), *arguments)

    def run_on_mesh(
        self, mesh: Mesh | None, is_sharded: tuple[bool, ...], *arguments: object
    ) -> PyTree:
        """Run the function as `get_jitted` would, without any compiler option that XLA rejects."""
        check_runtime()
        previously_rejected = rejected_options.copy()
        try:
            if is_transforming() or jax.config.jax_disable_jit:
                return self.get_jitted(mesh, is_sharded)(*arguments)
            static = arguments[: self._static_count]
            leaves, treedef = jax.tree_util.tree_flatten(arguments[self._static_count :])
            # As in `jax.jit`, static arguments of different types differ, even if they are equal.
            signature = (
                (self, mesh, is_sharded, static, *map(type, static), treedef, trace_context()),
                *map(_get_leaf_signature, leaves),
            )
            entry = jit_cache.get(signature) or _add_entry(signature, _LazyExecutable)
            if entry.executable is None:
                with entry.lock:
                    entry.executable = entry.executable or self._build_executable(
                        mesh, is_sharded, static, treedef, leaves
                    )
            if is_compile_only():
                return get_output_shapes(entry.executable)
            return entry.executable(*leaves)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # XLA's options only tune speed, and any release may rename or remove one.
            rejected = {name for name in self._options if name in str(error)}
            if rejected <= previously_rejected:
                raise
        with _lock:
            rejected_options.update(rejected)
            jit_cache.clear()
        return self.run_on_mesh(mesh, is_sharded, *arguments)

    def get_accepted_options(self) -> dict[str, str | int]:
        """Return the compiler options that are not in `rejected_options`."""
        return {
            name: value for name, value in self._options.items() if name not in rejected_options
        }

    def get_jitted(
        self, mesh: Mesh | None = None, is_sharded: tuple[bool, ...] = ()
    ) -> stages.Wrapped:
        """Return the jitted function for one device, or for a `mesh` of them.

        On a mesh, the outputs have a first axis over the devices. So does each non-static argument
        whose entry of `is_sharded` is true. The other arguments are replicated on every device.
        """

        def build_jitted() -> stages.Wrapped:
            def trace_function(*arguments: PyTree) -> PyTree:
                trace_log.append(None)
                return self._trace_function(mesh, is_sharded, *arguments)

            # JAX caches code for the lifetime of a function object, so each entry is a new one.
            return jax.jit(
                trace_function,
                static_argnums=range(self._static_count),
                compiler_options=self.get_accepted_options() or None,
            )

        return _add_entry((self, mesh, is_sharded), build_jitted)

    def _build_executable(
        self,
        mesh: Mesh | None,
        is_sharded: tuple[bool, ...],
        static: tuple[object, ...],
        treedef: PyTreeDef,
        leaves: list[Any],
    ) -> stages.Compiled:
        """Load or compile the function of `leaves`, the flattened non-static arguments."""
        options = self.get_accepted_options()

        def run_kernel(*leaves: jax.Array) -> PyTree:
            return self._trace_function(mesh, is_sharded, *static, *treedef.unflatten(leaves))

        trace_log.append(None)
        call = KernelCall((self._function, is_sharded, static, treedef), leaves, mesh, options)
        jitted = jax.jit(run_kernel, compiler_options=options or None)
        return load_or_compile(call, lambda: jitted.lower(*leaves))

    def _trace_function(
        self, mesh: Mesh | None, is_sharded: tuple[bool, ...], *arguments: PyTree
    ) -> PyTree:
        function = partial(self._function, *arguments[: self._static_count])
        if mesh is None:
            return function(*arguments[self._static_count :])

        def run_on_device(*shards: PyTree) -> PyTree:
            local_arguments = (
                jax.tree.map(lambda leaf: leaf[0], shard) if flag else shard
                for shard, flag in zip(shards, is_sharded, strict=True)
            )
            return jax.tree.map(lambda output: output[None], function(*local_arguments))

        sharded_spec = PartitionSpec(DEVICE_AXIS)
        in_specs = tuple(sharded_spec if flag else PartitionSpec() for flag in is_sharded)
        return jax.shard_map(
            run_on_device, mesh=mesh, in_specs=in_specs, out_specs=sharded_spec, check_vma=False
        )(*arguments[self._static_count :])


class _LazyExecutable:
    """Threads that need the same executable build it once, and others do not wait for it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.executable: stages.Compiled | None = None


def _add_entry[Entry](key: Hashable, build_entry: Callable[[], Entry]) -> Entry:
    """Return the entry of `key` in `jit_cache`, which is first cleared if it is full."""
    with _lock:
        if len(trace_log) >= MAX_KERNELS:
            clear_jit_cache()
        if key not in jit_cache:
            jit_cache[key] = build_entry()
        return jit_cache[key]


def _get_leaf_signature(leaf: Any) -> Hashable:
    """Return the shape, dtype and weak type of `leaf`, and its sharding if it is committed."""
    if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
        return leaf.shape, leaf.dtype, False, None
    aval = getattr(leaf, "aval", None) or jax.typeof(leaf)
    sharding = leaf.sharding if getattr(leaf, "committed", False) else None
    return aval.shape, aval.dtype, aval.weak_type, sharding


def clear_jit_cache() -> None:
    """Release the code of all `Compiled` functions, and reset the count of compilations."""
    jit_cache.clear()
    trace_log.clear()
    gc.collect()
