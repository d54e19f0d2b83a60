"""Keeping executables between processes.

An executable is stored under a *program key*, a digest of its lowered module and of the compiler's
environment. If jaxreg's own code and the arguments determine that module, the entry of a *call key*
maps the digest of the loaded code to the executable, and finds it without tracing. A kernel that
runs user code has no call key.
"""

import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import stages
from jax._src.config import trace_context  # noqa: PLC2701
from jax.experimental import serialize_executable
from jax.sharding import Mesh, Sharding
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

from jaxreg.engine.cache_directory import CacheDirectory
from jaxreg.engine.descriptions import Describer, compute_digest
from jaxreg.engine.loaded_code import compute_code_digest, list_loaded_modules
from jaxreg.engine.lookahead import compile_lowered
from jaxreg.runtime import get_cpu_count
from jaxreg.tuning import get_tuning

_FORMAT_VERSION = 2
_MAX_REFERENCES = 16
# MLIR prints an array whose elements are all equal as a scalar.
_ARRAY_CONSTANT = re.compile(r'constant dense(<["\[]|_resource)')
_HOST_CALLBACK = re.compile(r"custom_call @\S*callback")


class KernelCall(NamedTuple):
    """What determines an executable, besides the code and the environment."""

    definition: object
    """The function, its static arguments and the structure of the others."""
    leaves: Sequence[Any]
    mesh: Mesh | None
    options: Mapping[str, str | int]


class _StoredExecutable(NamedTuple):
    serialized: bytes
    platform: str
    device_ids: list[int]
    uses_lapack: bool


def load_or_compile(call: KernelCall, lower: Callable[[], stages.Lowered]) -> stages.Compiled:
    """Return the executable of `call` from disk, or else compile ``lower()`` and store it."""
    directory = _open_directory()
    if directory is None:
        return compile_lowered(lower())
    # Here and below, a failure of the cache may cost only time, whatever JAX or pickle raises.
    entries = None
    with suppress(Exception):
        entries = _KernelEntries(directory, call)
        if (executable := entries.load_by_call()) is not None:
            return executable
    lowered = lower()
    if entries is None:
        return compile_lowered(lowered)
    executable = None
    with suppress(Exception):
        executable = entries.load_by_program(lowered)
    if executable is None:
        with ThreadPoolExecutor(1, "jaxreg") as pool:
            # The first digest of a process takes 0.1 s, and XLA releases the GIL.
            pool.submit(lambda: entries.code_digest)
            executable = compile_lowered(lowered)
        with suppress(Exception):
            entries.store_executable(lowered, executable)
    with suppress(Exception):
        entries.store_reference(lowered.out_tree)
    return executable


def has_array_constants(lowered: stages.Lowered) -> bool:
    """Return whether `lowered` holds an array of two or more different values."""
    return bool(_get_lowering(lowered).const_args or _ARRAY_CONSTANT.search(lowered.as_text()))


def _get_lowering(lowered: stages.Lowered) -> Any:
    """Return what the module omits: the unused arguments, and constants passed as arguments."""
    return lowered._lowering  # noqa: SLF001


def _open_directory() -> CacheDirectory | None:
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return None
    return CacheDirectory.open_default()


class _KernelEntries:
    """The two entries of one call: its executable, and the reference to that from its call key."""

    def __init__(self, directory: CacheDirectory, call: KernelCall) -> None:
        self._directory = directory
        self._in_tree = jax.tree.structure(((0,) * len(call.leaves), {}))
        self._environment = _describe_environment(call)
        self._describer = Describer()
        description = self._describer.describe_value(call.definition)
        self._modules = list_loaded_modules()
        self._call_key: str | None = None
        if not (self._describer.user_code or self._describer.opaque_values):
            self._call_key = _compute_key(self._environment, description)
        self._references: dict[str | None, bytes] = {}
        self._program_key: str | None = None
        self._module_text = ""
        self._is_stored = False

    @cached_property
    def code_digest(self) -> str | None:
        """That of the modules that were loaded before the trace, which may import others."""
        return compute_code_digest(self._modules)

    def load_by_call(self) -> stages.Compiled | None:
        """Return the executable that the call key refers to, if there is one."""
        if self._call_key is None or not (payload := self._directory.read_entry(self._call_key)):
            return None
        self._references = pickle.loads(payload)
        reference = self._references.get(self.code_digest)
        return None if reference is None else self._load_executable(*pickle.loads(reference))

    def load_by_program(self, lowered: stages.Lowered) -> stages.Compiled | None:
        """Return the executable of `lowered`, if there is one."""
        lowering = _get_lowering(lowered)
        self._module_text = lowered.as_text()
        if _HOST_CALLBACK.search(self._module_text):
            return None
        self._program_key = _compute_key(
            self._environment,
            self._module_text,
            [compute_digest(np.asarray(array).tobytes()) for array in lowering.const_args],
            sorted(lowering.compile_args["kept_var_idx"]),
            lowering.compile_args["global_out_avals"],
        )
        executable = self._load_executable(self._program_key, lowered.out_tree)
        self._is_stored = executable is not None
        return executable

    def store_executable(self, lowered: stages.Lowered, executable: stages.Compiled) -> None:
        """Store the result of compiling `lowered`, which `load_by_program` did not find."""
        if self._program_key is None or (
            has_array_constants(lowered) and self._may_embed_user_arrays()
        ):
            return
        runtime_executable: Any = executable.runtime_executable()
        devices = runtime_executable.local_devices()
        stored = _StoredExecutable(
            serialize_executable.serialize(executable)[0],
            devices[0].platform,
            [device.id for device in devices],
            "@lapack_" in self._module_text,
        )
        self._directory.write_entry(self._program_key, pickle.dumps(tuple(stored)))
        self._is_stored = True

    def store_reference(self, out_tree: PyTreeDef) -> None:
        """Make the call key refer to the stored executable."""
        if self._call_key is None or not self._is_stored or self.code_digest is None:
            return
        references = dict(list(self._references.items())[1 - _MAX_REFERENCES :])
        # Pickled separately, because other code may lack the classes in `out_tree`.
        references[self.code_digest] = pickle.dumps((self._program_key, out_tree))
        self._directory.write_entry(self._call_key, pickle.dumps(references))

    def _may_embed_user_arrays(self) -> bool:
        # jaxreg's kernels have constants of their own, such as the indices of a triangle.
        return (
            self.code_digest is None
            or self._describer.array_count > 0
            or self._describer.unchecked_count > 0
            or any(holder.embeds_arrays() for holder in self._describer.array_checks)
        )

    def _load_executable(self, program_key: str, out_tree: PyTreeDef) -> stages.Compiled | None:
        payload = self._directory.read_entry(program_key)
        if payload is None:
            return None
        stored = _StoredExecutable(*pickle.loads(payload))
        if stored.uses_lapack:
            _initialize_lapack()
        devices = {device.id: device for device in jax.local_devices(backend=stored.platform)}
        return serialize_executable.deserialize_and_load(
            stored.serialized,
            self._in_tree,
            out_tree,
            stored.platform,
            [devices[device_id] for device_id in stored.device_ids],
        )


def _compute_key(*parts: object) -> str:
    return compute_digest(repr(parts).encode())


def _describe_environment(call: KernelCall) -> str:
    """Describe the compiler, its settings, the devices and the types of the arguments."""
    shardings = [
        leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
        for leaf in call.leaves
    ]
    default_device = jax.default_device.value
    if default_device is None or isinstance(default_device, str):
        default_device = jax.local_devices(backend=default_device)[0]
    parts = [
        _FORMAT_VERSION,
        sys.version,
        jax.__version__,
        jaxlib.__version__,
        os.environ.get("XLA_FLAGS"),
        sorted(jax.config.values.items()),
        re.sub(" at 0x[0-9a-fA-F]+", "", repr(trace_context())),
        sorted(call.options.items()),
        get_cpu_count(),
        get_tuning(),
        _describe_device(default_device),
        call.mesh and (call.mesh, list(map(_describe_device, call.mesh.devices.flat))),
        [jax.typeof(leaf) for leaf in call.leaves],
        [sharding and _describe_sharding(sharding) for sharding in shardings],
    ]
    return repr(parts)


def _describe_sharding(sharding: Sharding) -> str:
    mesh = getattr(sharding, "mesh", None)
    devices = mesh.devices.flat if isinstance(mesh, Mesh) else sharding.device_set
    return repr([sharding, *map(_describe_device, devices)])


@cache
def _describe_device(device: Any) -> str:
    # The topology includes a CPU's instruction set extensions, and a GPU's compute capability.
    topology = xla_client.get_topology_for_devices([device])
    return repr(
        [device.id, device.device_kind, device.client.platform_version, topology.fingerprint()]
    )


@cache
def _initialize_lapack() -> None:
    """Make JAX load LAPACK, which it does only when it lowers a call. A call would crash before."""
    jax.jit(jnp.linalg.cholesky).trace(np.eye(2, dtype=np.float32)).lower(
        lowering_platforms=("cpu",)
    )
