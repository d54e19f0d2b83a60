"""Describing arbitrary Python objects as JSON values, so that they can be hashed."""

import dataclasses
import hashlib
import importlib.util
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cache, partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from jaxreg.data.functions import get_code_names
from jaxreg.data.pickling import import_submodules, resolve_lazy_imports
from jaxreg.models.ready.shapes import SHAPES
from jaxreg.studies.source_code import get_attribute_names, get_variables, list_imports

_MAX_DEPTH = 40
# A library's other attributes change with its version. These say how an object was constructed.
_CONSTRUCTOR_ATTRIBUTES = (
    "args",
    "kwds",
    "dist",
    "name",
    "base_dist",
    "low",
    "high",
    "fget",
    "func",
)


class Describer(ABC):
    """Traverses an object, and collects the user's code that it reaches.

    Stores hold digests of these descriptions, so their form is part of the file format.
    """

    def __init__(self) -> None:
        self.user_code: list[CodeType] = []
        self._ancestor_ids: list[int] = []
        self._visited_functions: set[object] = set()

    def describe(self, value: object) -> object:
        """Return `value` as JSON values."""
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) > _MAX_DEPTH:
            return "cycle"
        self._ancestor_ids.append(id(value))
        try:
            return self._describe_value(value)
        finally:
            self._ancestor_ids.pop()

    @abstractmethod
    def _describe_variables(self, function: FunctionType, variables: dict[str, object]) -> object:
        """Describe a user's function, given the `variables` that it reads."""

    @abstractmethod
    def _describe_jaxreg_function(self, function: FunctionType) -> object:
        """Describe a function that jaxreg defines."""

    @abstractmethod
    def _describe_attributes(self, value: object) -> object:
        """Describe a dataclass, or an instance of a class that jaxreg or the user defines."""

    def _describe_value(self, value: object) -> object:
        if isinstance(value, str | bytes | Number | date | range | np.generic | None):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, Mapping):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.describe(item)) for item in value)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        return self._describe_instance(value)

    def _describe_class(self, cls: type) -> object:
        # Other special members differ between Python versions, as a dataclass's generated ones do.
        constructor = "__post_init__" if dataclasses.is_dataclass(cls) else "__init__"
        members = [
            {
                name: member
                for name, member in vars(base).items()
                if not name.startswith("__") or name in ("__call__", constructor)
            }
            for base in cls.__mro__
            if not is_library(base)
        ]
        return [cls.__name__, self.describe(members)]

    def _describe_instance(self, value: object) -> object:
        cls = type(value)
        if hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        if hasattr(value, "__array__"):
            with suppress(TypeError):
                columns = [str(column) for column in getattr(value, "columns", ())]
                return [_describe_array(np.asarray(value)), columns]
            return str(value)  # A JAX key.
        if dataclasses.is_dataclass(value) or not is_library(cls) or is_jaxreg(cls):
            return self._describe_attributes(value)
        if callable(value) and hasattr(value, "__name__"):
            return [_get_package(cls), value.__name__]
        if hasattr(value, "get_params"):
            attributes = value.get_params()
        else:
            names = [*getattr(value, "arg_constraints", ()), *_CONSTRUCTOR_ATTRIBUTES]
            attributes = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return [cls.__name__, self.describe(dict(sorted(attributes.items())))]

    def _describe_function(self, function: FunctionType) -> object:
        if is_jaxreg(function):
            return self._describe_jaxreg_function(function)
        if is_library(function):
            wrapped = getattr(function, "__wrapped__", None)
            if wrapped is not None and not is_library(wrapped):
                return self.describe(wrapped)
            return [_get_package(function), function.__name__]
        if function in self._visited_functions:
            return "seen"
        self._visited_functions.add(function)
        code = function.__code__
        self.user_code.append(code)
        resolve_lazy_imports(function.__globals__, set(get_code_names(code)))
        variables = get_variables(function)
        for name, value in variables.items():
            if isinstance(value, ModuleType) and not is_library(value):
                import_submodules(value, get_attribute_names(code))
                attributes = vars(value)
                names = sorted(get_attribute_names(code) & attributes.keys())
                resolve_lazy_imports(attributes, names)
                variables[name] = {attribute: attributes[attribute] for attribute in names}
        return self._describe_variables(function, variables)


def compute_digest(description: object) -> str:
    """Return 32 hexadecimal digits that identify some JSON values."""
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:32]


def is_jaxreg(value: object) -> bool:
    """Return whether jaxreg defines a module, class or function."""
    return _get_package(value) == "jaxreg"


def is_library(value: object) -> bool:
    """Return whether a module, class or function is installed code, and not the user's own."""
    package = _get_package(value)
    return _is_installed(package, getattr(sys.modules.get(package), "__file__", None) or "")


def import_user_modules(function: FunctionType) -> dict[str, ModuleType]:
    """Run the body's `import` statements that name the user's own modules, and return those.

    An import that fails is left out, since the code may never reach it.
    """
    modules = {}
    for name, attribute_names in list_imports(function.__code__):
        with suppress(ImportError, ValueError):
            absolute_name = importlib.util.resolve_name(
                name, function.__globals__.get("__package__")
            )
            package = absolute_name.partition(".")[0]
            spec = importlib.util.find_spec(package)
            if spec and not _is_installed(
                package, f"{spec.origin} {spec.submodule_search_locations}"
            ):
                module = __import__(absolute_name, fromlist=attribute_names)
                modules[module.__name__] = module
    return modules


def _is_installed(package: str, path: str) -> bool:
    if package == "jaxreg" or package in sys.stdlib_module_names:
        return True
    return package != "__main__" and ("site-packages" in path or "dist-packages" in path)


@cache
def get_ready_curve_names() -> dict[object, str]:
    """Return the public name of each function `f` in `jaxreg.curves`, whose own name is private."""
    return {shape.f: shape.name for shape in SHAPES}


def _get_package(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _describe_array(array: np.ndarray) -> object:
    if array.dtype.kind not in "biuf":
        return compute_digest(array.astype(str).tolist())
    values = np.ascontiguousarray(array, "<f8")
    return [array.shape, hashlib.sha256(values.tobytes()).hexdigest()]
