"""The variables that a user's function reads: copying, listing and replacing them."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Self, cast

from jaxreg.data.columns import copy_data

_MAX_DEPTH = 8
_MAX_FUNCTION_DEPTH = 3
_SCALAR_TYPES = frozenset([bool, int, float, complex, str, bytes, type(None)])
_LIBRARIES = sys.stdlib_module_names | frozenset(
    ["jax", "jaxlib", "jaxreg", "matplotlib", "numpy", "pandas", "polars", "scipy", "xarray"]
)


class FunctionHolder(ABC):
    """An object of jaxreg's whose attributes hold a user's functions."""

    @abstractmethod
    def take_snapshot(self) -> Self:
        """Return a copy that holds `snapshot_function` of each."""


class _Node(NamedTuple):
    """The child values that an object refers to, and a function that rebuilds it from new ones."""

    names: list[str]
    """For each value, a variable name, or a suffix such as ``.t0`` or ``[0]``."""
    values: list[object]
    rebuild: Callable[[list[Any]], object]


def snapshot_function[Function](fn: Function) -> Function:
    """Return a copy of `fn` bound to the current values of its variables.

    Arrays and containers are copied. Results call the function later, when a loop variable that it
    reads may have changed. Also, JAX can fail on an array that it has compiled in both float32 and
    float64, which a copy avoids. Functions from the same module are bound too, up to
    `_MAX_FUNCTION_DEPTH` calls deep.
    """
    if isinstance(fn, FunctionHolder):
        return fn.take_snapshot()
    if not isinstance(fn, FunctionType | partial):
        return fn
    module = getattr(fn, "func", fn).__module__

    def copy_value(value: object, function_depth: int, container_depth: int) -> object:
        if isinstance(value, FunctionType):
            if value.__module__ != module or function_depth < 0:
                return value
            function_depth -= 1
            node = _split_function(value)
        else:
            node = _split_container(value) if container_depth else None
            container_depth -= 1
        if node is None:
            return copy_data(value) if hasattr(type(value), "__array__") else value
        return node.rebuild(
            [copy_value(child, function_depth, container_depth) for child in node.values]
        )

    return cast("Function", copy_value(fn, _MAX_FUNCTION_DEPTH, _MAX_DEPTH))


def find_variables(fn: object, predicate: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """Return the name and value of each variable reachable from `fn` that satisfies `predicate`."""
    matches: dict[int, tuple[str, Any]] = {}

    def record_match(name: str, value: object) -> object:
        if predicate(value):
            matches.setdefault(id(value), (name, value))
        return value

    _map_variables(fn, record_match)
    return list(matches.values())


def replace_variable[Function](fn: Function, old: object, new: object) -> Function:
    """Return a copy of `fn` that reads `new` wherever `fn` reads the object `old`."""
    return cast("Function", _map_variables(fn, lambda name, value: new if value is old else value))


def _map_variables(fn: object, transform: Callable[[str, object], object]) -> object:
    """Apply `transform` to the leaves, and copy only the ancestors of a changed leaf."""
    results: dict[int, object] = {}

    def visit_value(name: str, value: object, code_names: list[str], depth: int) -> object:
        if id(value) in results:
            return results[id(value)]
        node = _split_object(value, code_names) if depth else None
        if node is None:
            return transform(name, value)
        if isinstance(value, FunctionType):
            code_names = get_code_names(value.__code__)
        results[id(value)] = value
        children = [
            visit_value(name + key if key[:1] in ".[" else key, child, code_names, depth - 1)
            for key, child in zip(node.names, node.values, strict=True)
        ]
        is_changed = any(new is not old for new, old in zip(children, node.values, strict=True))
        result = node.rebuild(children) if is_changed else value
        results[id(value)] = result
        if isinstance(value, ModuleType):
            del results[id(value)]  # Another function may read other attributes of it.
        return result

    return visit_value("f", fn, [], _MAX_DEPTH)


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function, class and comprehension nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def get_code_names(code: CodeType) -> list[str]:
    """Return each global, attribute and module name that `code` uses, in order of appearance."""
    return list(dict.fromkeys(name for nested in walk_code(code) for name in nested.co_names))


def _split_function(fn: FunctionType) -> _Node:
    code = fn.__code__
    global_names = [name for name in get_code_names(code) if name in fn.__globals__]
    cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    # The cell of a variable that is not yet assigned equals a new, empty one.
    closure = {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}
    defaults = fn.__defaults__ or ()
    keyword_defaults = fn.__kwdefaults__ or {}

    def rebuild_function(values: list[object]) -> FunctionType:
        remaining = iter(values)
        namespace = fn.__globals__ | {name: next(remaining) for name in global_names}
        new_cells = cells | {name: CellType(next(remaining)) for name in closure}
        new_defaults = tuple(next(remaining) for _ in defaults)
        rebuilt = FunctionType(
            code, namespace, fn.__name__, new_defaults or None, (*new_cells.values(),)
        )
        rebuilt.__kwdefaults__ = {name: next(remaining) for name in keyword_defaults} or None
        return rebuilt

    default_names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    global_values = [fn.__globals__[name] for name in global_names]
    return _Node(
        [*global_names, *closure, *default_names, *keyword_defaults],
        [*global_values, *closure.values(), *defaults, *keyword_defaults.values()],
        rebuild_function,
    )


def _split_container(value: Any) -> _Node | None:
    if isinstance(value, partial):
        end = 1 + len(value.args)
        return _Node(
            ["", *(f".args[{index}]" for index in range(end - 1)), *value.keywords],
            [value.func, *value.args, *value.keywords.values()],
            lambda children: partial(
                *children[:end], **dict(zip(value.keywords, children[end:], strict=True))
            ),
        )
    if isinstance(value, tuple) and hasattr(value, "_make"):
        named_tuple: Any = value
        return _Node([f".{name}" for name in named_tuple._fields], list(value), named_tuple._make)
    if type(value) not in (dict, list, tuple):
        return None
    items = value.items() if isinstance(value, dict) else enumerate(value)
    keys = [key for key, item in items if type(item) not in _SCALAR_TYPES]

    def rebuild_container(children: list[object]) -> object:
        rebuilt: Any = dict(value) if isinstance(value, dict) else list(value)
        for key, item in zip(keys, children, strict=True):
            rebuilt[key] = item
        return tuple(rebuilt) if isinstance(value, tuple) else rebuilt

    return _Node([f"[{key!r}]" for key in keys], [value[key] for key in keys], rebuild_container)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _split_object(value: Any, code_names: list[str]) -> _Node | None:
    """Return the children of `value`, or None for an array, a scalar or library code.

    Of a module's attributes, only those in `code_names` are children.
    """
    if isinstance(value, FunctionType) and not hasattr(value, "__wrapped__"):
        return None if _is_library(value.__module__) else _split_function(value)
    if hasattr(type(value), "__array__"):
        return None
    if isinstance(value, staticmethod | classmethod | property):
        function = value.fget if isinstance(value, property) else value.__func__
        return _Node([""], [function], lambda children: type(value)(*children))
    if isinstance(value, MethodType):
        return _Node(
            ["", "self"], [value.__func__, value.__self__], lambda children: MethodType(*children)
        )
    if isinstance(value, ModuleType):
        if _is_library(value.__name__):
            return None
        attributes = {name: vars(value)[name] for name in code_names if name in vars(value)}
        return _split_attributes(attributes, partial(_rebuild_module, value))
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if not _is_library(base.__module__)]
        attributes = {name: item for base in bases[::-1] for name, item in vars(base).items()}
        attributes = {
            name: item
            for name, item in attributes.items()
            if name == "__call__" or name[:2] != "__"
        }
        return _split_attributes(
            attributes, lambda changes: type(value.__name__, (value,), changes | {"__slots__": ()})
        )
    if isinstance(value, FunctionHolder):
        return _split_instance(value)
    value_type = type(value)
    if not _is_library(value_type.__module__) or value_type.__name__.endswith("Namespace"):
        return _split_container(value) or _split_instance(value)
    if callable(value) and hasattr(value, "__wrapped__"):
        if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
            return _split_function(value)
        # Such as a function under `jax.jit`.
        return _Node([""], [value.__wrapped__], lambda children: children[0])
    return _split_container(value)


def _split_attributes(
    attributes: dict[str, object], rebuild: Callable[[dict[str, object]], object]
) -> _Node:
    def rebuild_changed(values: list[object]) -> object:
        pairs = zip(attributes.items(), values, strict=True)
        return rebuild({name: new for (name, old), new in pairs if new is not old})

    names = ["" if name == "__class__" else f".{name}" for name in attributes]
    return _Node(names, list(attributes.values()), rebuild_changed)


def _rebuild_module(module: ModuleType, changes: dict[str, object]) -> ModuleType:
    rebuilt = ModuleType(module.__name__)
    vars(rebuilt).update(vars(module) | changes)
    return rebuilt


def _split_instance(instance: object) -> _Node:
    slots = [name for name in getattr(type(instance), "__slots__", ()) if name[:2] != "__"]
    attributes = {name: getattr(instance, name, None) for name in slots}
    attributes |= getattr(instance, "__dict__", {}) | {"__class__": type(instance)}

    def rebuild_instance(changes: dict[str, object]) -> object:
        rebuilt = copy.copy(instance)
        for name, value in changes.items():
            object.__setattr__(rebuilt, name, value)  # Also for a frozen dataclass.
        return rebuilt

    return _split_attributes(attributes, rebuild_instance)
