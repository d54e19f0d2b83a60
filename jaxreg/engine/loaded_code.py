"""A digest of the code that a trace can run: jaxreg's, as it is in memory, and its libraries'.

The source files are not enough, because a program may replace a function or a constant at run
time, and a file may have changed since it was imported.
"""

import importlib.metadata
import sys
import threading
import types
from collections.abc import Mapping
from functools import cache
from itertools import chain
from operator import attrgetter, is_
from pathlib import Path

from jaxreg.engine.descriptions import Describer, compute_digest, get_defining_module, is_user_code

_TRACED_DISTRIBUTIONS = ("numpy", "numpyro", "scipy")
# The namespaces through which kernels call their libraries.
_LIBRARY_MODULES = ("jax", "math", "numpy", "numpy.linalg")
_MODULE_PREFIXES = (
    "jaxreg.",
    "jax.lax",
    "jax.nn",
    "jax.numpy",
    "jax.random",
    "jax.scipy",
    "numpyro.",
)
_GENERATING_MODULES = ("collections", "dataclasses", "enum", "reprlib", "typing")
_LAZY_IMPORT_TYPES = getattr(types, "LazyImportType", ())
_get_function_state = attrgetter("__code__", "__defaults__", "__kwdefaults__")


class _ModuleSnapshot:
    """A module's digest, and the objects that it was computed from, which are faster to check."""

    def __init__(self, module: types.ModuleType) -> None:
        describer = Describer()
        namespace = vars(module)
        if module.__name__.startswith("jaxreg."):
            lines = _describe_namespace(describer, module.__name__, namespace)
        else:
            lines = _describe_aliases(describer, namespace)
        self.digest = compute_digest("\n".join(lines).encode()) if lines else ""
        self.user_code = describer.user_code
        self._containers = describer.containers
        self._functions = describer.functions
        self._objects = self._list_objects()

    def is_current(self) -> bool:
        """Return whether no object has been replaced."""
        objects = self._list_objects()
        return len(objects) == len(self._objects) and all(map(is_, objects, self._objects))

    def _list_objects(self) -> list[object]:
        function_states = map(_get_function_state, self._functions)
        return list(chain.from_iterable(chain(self._containers, function_states)))


_snapshots: dict[types.ModuleType, _ModuleSnapshot] = {}
_snapshot_lock = threading.Lock()


def list_loaded_modules() -> list[types.ModuleType]:
    """Return the modules of jaxreg and of its libraries that a trace can run, sorted by name."""
    modules = sys.modules.copy()
    names = (
        name for name in modules if name.startswith(_MODULE_PREFIXES) or name in _LIBRARY_MODULES
    )
    return [modules[name] for name in sorted(names)]


def compute_code_digest(modules: list[types.ModuleType]) -> str | None:
    """Return the digest of `modules`, or None if user code has replaced a part of one."""
    with _snapshot_lock:
        digests = [_compute_source_digest()]
        for module in modules:
            if module not in _snapshots or not _snapshots[module].is_current():
                _snapshots[module] = _ModuleSnapshot(module)
            if _snapshots[module].user_code:
                return None
            digests.append(_snapshots[module].digest)
    return compute_digest("".join(digests).encode())


def _describe_aliases(describer: Describer, namespace: Mapping[str, object]) -> list[str]:
    """Return a line for each callable of a library that may be a replacement of the original."""
    describer.containers.append(namespace.values())
    return [
        f"{name}={getattr(value, '__name__', None)}{describer.describe_value(value)}"
        for name, value in list(namespace.items())
        if callable(value)
        and (
            getattr(value, "__name__", None) != name
            or is_user_code(value)
            or is_user_code(getattr(value, "__wrapped__", None))
        )
    ]


def _describe_namespace(
    describer: Describer, path: str, namespace: Mapping[str, object]
) -> list[str]:
    """Return a line for each definition and constant of the module or class named `path`."""
    describer.containers.append(namespace.values())
    is_module = "__name__" in namespace
    may_be_lazy = "__lazy_modules__" in namespace
    lines = []
    for name, value in list(namespace.items()):
        if is_module:
            # By convention, a module's caches have lowercase names, and its constants do not.
            is_state = name.islower() and type(value) in (dict, list, set)
            if is_state or name.startswith("__") or _is_import(path, name, value, may_be_lazy):
                continue
        elif _is_generated(name, value):
            continue
        if (
            isinstance(value, type)
            and f"{value.__module__}.{value.__qualname__}" == f"{path}.{name}"
        ):
            lines += _describe_namespace(describer, f"{path}.{name}", vars(value))
        else:
            lines.append(f"{path}.{name}={describer.describe_value(value)}")
    return lines


def _is_generated(name: str, member: object) -> bool:
    """Return whether Python added `member` to its class, as it does for a dataclass or an enum."""
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType):
        is_template = function.__code__.co_qualname.startswith("__create_fn__")
        return not is_user_code(function) and (
            is_template
            or name.startswith("__annotate")
            or get_defining_module(function).startswith(("namedtuple_", *_GENERATING_MODULES))
        )
    is_metadata = name.startswith("_") and name.endswith("_") and not callable(member)
    return is_metadata or name == "_abc_impl" or type(member).__module__ in _GENERATING_MODULES


def _is_import(path: str, name: str, value: object, may_be_lazy: bool) -> bool:
    """Return whether `value` is an import, which a lazy module may or may not have resolved."""
    if isinstance(value, _LAZY_IMPORT_TYPES):
        return True
    if isinstance(value, types.ModuleType):
        return may_be_lazy and not is_user_code(value)
    if not isinstance(value, (type, types.FunctionType)) or is_user_code(value):
        return False
    # What another module of jaxreg defines, even under a decorator, is described there.
    is_internal = f"{value.__module__}".startswith("jaxreg.")
    origin = value.__module__ if is_internal else get_defining_module(value)
    return origin != path and getattr(sys.modules.get(origin), "__dict__", {}).get(name) is value


@cache
def _compute_source_digest() -> str:
    """Return a digest of jaxreg's files and of the versions of the libraries that it traces."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in _TRACED_DISTRIBUTIONS]
    return compute_digest(repr(versions).encode() + b"\0".join(map(Path.read_bytes, paths)))
