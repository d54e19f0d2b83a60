"""Describing Python values by their content, so that equal descriptions imply equal behavior.

A description names the classes and functions that a value uses. It determines a program only
together with `loaded_code.compute_code_digest`, which covers what those names refer to.
"""

import hashlib
import sys
from abc import ABC
from collections.abc import Iterable
from enum import Enum
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Generic, Protocol

import numpy as np
from jax.tree_util import PyTreeDef

_LIBRARIES = (sys.stdlib_module_names - {"unittest"}) | frozenset(
    """
    arviz cloudpickle formulaic jax jaxlib jaxreg jaxtyping matplotlib ml_dtypes multipledispatch
    nanobind numpy numpyro pandas scipy sklearn threadpoolctl tqdm xarray
    """.split()  # noqa: SIM905
)
# The instances of these packages' classes keep all their state in attributes.
_PURE_PYTHON_PACKAGES = frozenset(["jaxreg", "numpyro"])
_LITERAL_TYPES = frozenset([bool, int, float, complex, str, bytes, range, type(None)])
_MAX_DEPTH = 40
_HEAP_TYPE_FLAG = 1 << 9


class Describer:
    """Describes values as strings, and records the parts that a description does not determine."""

    def __init__(self) -> None:
        self.user_code: list[object] = []
        """The functions, classes and instances from outside jaxreg and its dependencies."""
        self.opaque_values: list[object] = []
        """The objects of a library that are described only by their type."""
        self.array_count = 0
        self.containers: list[Iterable[object]] = []
        """Live views of the mutable containers that were read."""
        self.functions: list[FunctionType] = []
        self.array_checks: list[Any] = []
        """The holders of user code that have a method ``embeds_arrays()``."""
        self.unchecked_count = 0
        """How many of `user_code` and `opaque_values` are outside those holders."""
        self._ancestor_ids: list[int] = []

    def describe_value(self, value: object) -> str:
        """Return a description of `value` that is the same in every process."""
        if type(value) in _LITERAL_TYPES:
            return repr(value)
        if id(value) in self._ancestor_ids:
            return f"ancestor {self._ancestor_ids.index(id(value))}"
        if len(self._ancestor_ids) >= _MAX_DEPTH:
            return self._record_unknown(value, self.user_code)
        self._ancestor_ids.append(id(value))
        description = self._describe_object(value)
        self._ancestor_ids.pop()
        return description

    def _describe_all(self, values: Iterable[object]) -> str:
        return f"({','.join(map(self.describe_value, values))})"

    def _describe_object(self, value: Any) -> str:
        if is_user_code(value):
            return self._record_unknown(value, self.user_code)
        if type(value) is tuple:
            return self._describe_all(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if callable(value) and _is_determined_by_name(value):
            return f"{value.__module__}:{value.__qualname__}"
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            # A class that was created at run time may hold anything, whatever its module's name.
            is_builtin = value.__module__ == "builtins" and not value.__flags__ & _HEAP_TYPE_FLAG
            return repr(value) if is_builtin else self._record_unknown(value, self.opaque_values)
        if isinstance(value, PyTreeDef):
            return "tree" + self._describe_all([value.node_data(), *value.children()])
        if isinstance(value, np.dtype):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.array_count += int(value.size > 1)
            return f"{type(value)}{value.dtype!r}{value.shape}{compute_digest(value.tobytes())}"
        return self.describe_value(type(value)) + self._describe_state(value)

    def _describe_function(self, function: FunctionType) -> str:
        self.functions.append(function)
        # The cell of a variable that is not yet assigned equals a new, empty one.
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        description = _compute_bytecode_digest(function.__code__)
        if cells or function.__defaults__ or function.__kwdefaults__:
            description += self._describe_all(
                [tuple(cells), function.__defaults__, function.__kwdefaults__]
            )
        return description

    def _describe_state(self, value: Any) -> str:
        if isinstance(value, Enum):
            return self._describe_all([value.name, value.value])
        if isinstance(value, tuple):
            return self._describe_all(value)
        if type(value) is dict:
            self.containers += [value.keys(), value.values()]
            return self._describe_all(value.items())
        if type(value) is list:
            self.containers.append(value)
            return self._describe_all(value)
        if type(value) in (set, frozenset):
            self.containers.append(value)
            return repr(sorted(map(self.describe_value, value)))
        if (parts := _split_wrapper(value)) is not None:
            return self._describe_all(parts)
        if _is_plain_instance(value):
            return self._describe_instance(value)
        # Such as a function under `jax.jit`, whose options are unknown.
        wrapped = getattr(value, "__wrapped__", None) if callable(value) else None
        return self._record_unknown(value, self.opaque_values) + self.describe_value(wrapped)

    def _describe_instance(self, instance: object) -> str:
        attributes = getattr(instance, "__dict__", {})
        self.containers.append(attributes.values())
        slots = [
            (name, getattr(instance, name, None))
            for base in type(instance).__mro__
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        unchecked_count = self.unchecked_count
        description = self._describe_all([*attributes.items(), *slots])
        if self.unchecked_count > unchecked_count and hasattr(type(instance), "embeds_arrays"):
            self.unchecked_count = unchecked_count
            self.array_checks.append(instance)
        return description

    def _record_unknown(self, value: object, category: list[object]) -> str:
        category.append(value)
        self.unchecked_count += 1
        return "?"


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 digest of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def _compute_bytecode_digest(code: CodeType) -> str:
    constants = [
        _compute_bytecode_digest(constant)
        if isinstance(constant, CodeType)
        # The order of a set differs between processes.
        else (sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
        for constant in code.co_consts
    ]
    parts = code.co_filename, code.co_qualname, code.co_names, code.co_varnames, constants
    return compute_digest(code.co_code + repr(parts).encode())


def get_defining_module(value: Any) -> str:
    """Return the name of the module that defines `value`, or its class if it is an instance."""
    if isinstance(value, FunctionType):
        # `functools.wraps` overwrites `__module__`, and generated code may run in a copy of a
        # library's namespace, as that of `sympy.lambdify` does.
        namespace = value.__globals__
        name = str(namespace.get("__name__"))
        is_genuine = (
            value.__code__.co_filename == namespace.get("__file__")
            or getattr(sys.modules.get(name), "__dict__", None) is namespace
            or name.startswith("namedtuple_")
        )
        return name if is_genuine else "<generated>"
    if isinstance(value, ModuleType):
        return value.__name__
    return f"{(value if isinstance(value, type) else type(value)).__module__}"


def is_user_code(value: object) -> bool:
    """Return whether `value` is defined outside jaxreg, its dependencies and Python itself."""
    module_name = get_defining_module(value)
    # `collections.namedtuple` generates `__new__` in a namespace of its own.
    return not (
        module_name.partition(".")[0] in _LIBRARIES or module_name.startswith("namedtuple_")
    )


def _is_determined_by_name(value: object) -> bool:
    """Return whether `value` is a class or a library's function, and its name refers to it."""
    # A wrapper, such as the result of `jax.jit`, takes the name of the function that it wraps.
    module_name = str(getattr(value, "__module__", None))
    package = module_name.partition(".")[0]
    if package not in _LIBRARIES or (package == "jaxreg" and not isinstance(value, type)):
        return False
    target: object = sys.modules.get(module_name)
    for name in str(getattr(value, "__qualname__", "")).split("."):
        target = getattr(target, "__dict__", {}).get(name)
    return target is value


def _split_wrapper(value: object) -> list[object] | None:
    """Return the values that determine one of Python's own wrappers, or None for another type."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return None


def _is_plain_instance(value: object) -> bool:
    bases = [base for base in type(value).__mro__ if base not in (object, ABC, Generic, Protocol)]
    packages = {base.__module__.partition(".")[0] for base in bases}
    return bool(packages) and packages <= _PURE_PYTHON_PACKAGES
