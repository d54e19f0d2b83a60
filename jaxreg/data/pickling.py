"""Pickling of user functions that `pickle` cannot import by name, and of their lazy imports."""

import copy
import io
import pickle
import types
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import NoReturn, Self, SupportsIndex

import cloudpickle

from jaxreg.data.functions import get_code_names

# Python 3.12, which GPU hosts have, lacks the type.
_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", ())


class PickledByValue:
    """Makes `pickle` write any lambda or local function that an instance refers to."""

    def __reduce_ex__(
        self, protocol: SupportsIndex
    ) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return pickle.loads, (pickle_by_value(self),)

    # `copy` would otherwise go through `__reduce_ex__`.
    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        copied = object.__new__(type(self))
        memo[id(self)] = copied
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def pickle_by_value(value: object) -> bytes:
    """Pickle `value` with cloudpickle, which supports lambdas and functions from a notebook."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def choose_picklable[Function](function: Function, snapshot: Function) -> Function:
    """Return `function` if `pickle` can import it by name, and otherwise its `snapshot`."""
    is_local = "<" in getattr(function, "__qualname__", "")
    return snapshot if is_local or isinstance(function, PickledByValue) else function


def resolve_lazy_imports(namespace: dict[str, object], names: Collection[str]) -> None:
    """Bind those of `names` that are lazy imports in `namespace`, as their first use would.

    An import that fails stays lazy, since the code may never reach it.
    """
    for name in names:
        value = namespace.get(name)
        if isinstance(value, _LAZY_IMPORT_TYPE):
            with suppress(ImportError):
                namespace[name] = value.resolve()


def import_submodules(module: ModuleType, names: Collection[str]) -> None:
    """Load lazily imported submodules, which are not yet attributes or in `sys.modules`."""
    if "__path__" not in vars(module):
        return
    for name in set(names) - set(dir(module)):
        if "__getattr__" in vars(module):
            continue  # The package loads its own submodules, and may warn of other names.
        with suppress(ImportError):
            getattr(module, name, None)
    for name in names:
        child = vars(module).get(name)
        if isinstance(child, ModuleType) and child.__name__ == f"{module.__name__}.{name}":
            import_submodules(child, names)


@dataclass(frozen=True)
class _FailedImport:
    """Replaces a lazy import that cannot be resolved, and raises only if it is used."""

    description: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(f"{self.description} could not be imported in the calling process.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, _LAZY_IMPORT_TYPE):
            return _FailedImport, (repr(obj),)
        if isinstance(obj, PickledByValue):
            return object.__reduce_ex__(obj, pickle.HIGHEST_PROTOCOL)
        if not isinstance(obj, FunctionType):
            return super().reducer_override(obj)
        if super().reducer_override(obj) is NotImplemented:
            return NotImplemented  # The function is pickled by name, without its globals.
        names = get_code_names(obj.__code__)
        resolve_lazy_imports(obj.__globals__, names)
        for name in names:
            if isinstance(module := obj.__globals__.get(name), ModuleType):
                import_submodules(module, names)
        return super().reducer_override(obj)
