"""Which arguments of a user's function are parameters, and how they are passed."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any, Self

import numpy as np

from jaxreg.data.columns import convert_to_float64
from jaxreg.data.functions import FunctionHolder, snapshot_function
from jaxreg.data.pickling import PickledByValue


@dataclass(frozen=True, eq=False)
class KeywordFunction(FunctionHolder, PickledByValue):
    """Takes the parameters `names` in order, and passes all but the first few to `f` by name."""

    f: Callable[..., Any]
    names: tuple[str, ...]
    positional_count: int

    def __call__(self, x: Any, *arguments: Any) -> Any:
        count = self.positional_count
        keywords = dict(zip(self.names[count:], arguments[count:], strict=True))
        return self.f(x, *arguments[:count], **keywords)

    @property
    def __name__(self) -> str:
        return getattr(self.f, "__name__", "f")

    def take_snapshot(self) -> Self:
        return replace(self, f=snapshot_function(self.f))


def list_parameter_names(
    f: Callable[..., Any], start: Any, fixed: Collection[str], mentioned: Collection[str]
) -> tuple[str, ...]:
    """Return the parameters of ``f(x, ...)``, given its `start`.

    An argument that has a default keeps it, unless it is in `start`, `fixed` or `mentioned`. A
    `start` that is a sequence reaches as many arguments as it has values, as in `curve_fit`.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function f(x, a, b, ...); got {f!r}.")
    if isinstance(f, KeywordFunction):
        return f.names
    parameters = _list_parameters(f)
    positional = [item for item in parameters if item.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    keyword_only = [item for item in parameters if item.kind == Parameter.KEYWORD_ONLY]
    kinds = {item.kind for item in parameters}
    is_mapping = hasattr(start, "keys")
    supplied_names = list(
        dict.fromkeys([*(start.keys() if is_mapping else ()), *fixed, *mentioned])
    )
    named = [
        item.name
        for item in positional + keyword_only
        if item.default is Parameter.empty or item.name in supplied_names
    ]
    if is_mapping:
        if Parameter.VAR_POSITIONAL in kinds and Parameter.VAR_KEYWORD not in kinds:
            # `*args` has no names, so `start` determines the number of parameters.
            extra = [name for name in start.keys() if name not in named]  # noqa: SIM118
            if set(extra) - {item.name for item in parameters}:
                leading = [item.name for item in positional]
                return tuple(dict.fromkeys([*leading, *extra, *named]))
        return tuple(
            dict.fromkeys(named + (supplied_names if Parameter.VAR_KEYWORD in kinds else []))
        )
    if start is None:
        return tuple(named)
    if callable(start):
        return tuple(dict.fromkeys([*(item.name for item in positional), *named]))
    count = np.atleast_1d(convert_to_float64(start, "`start`")).shape[-1]
    if Parameter.VAR_POSITIONAL in kinds and count > len(positional):
        extra = [f"p{index}" for index in range(count - len(positional))]
        return tuple(dict.fromkeys([*(item.name for item in positional), *extra, *named]))
    if Parameter.VAR_KEYWORD in kinds and count > len(positional):
        raise ValueError(
            "`f` takes its parameters by name, so `start` must be a dict such as {'a': 1}; "
            f"got {start!r}."
        )
    started_names = [item.name for item in positional if item.name not in fixed][:count]
    return tuple(
        item.name for item in positional + keyword_only if item.name in named + started_names
    )


def get_defaults(f: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each argument after x that has one."""
    parameters = _list_parameters(f)
    return {item.name: item.default for item in parameters if item.default is not Parameter.empty}


def pass_by_position(f: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """Return a function that takes the parameters `names` of `f` in order: `f`, if that does."""
    if getattr(f, "argument_names", None) == names and isinstance(f, FunctionHolder):
        return f
    parameters = _list_parameters(f)
    positional = [item.name for item in parameters if item.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    kinds = {item.name: item.kind for item in parameters}
    has_keywords = Parameter.VAR_KEYWORD in kinds.values()
    is_variadic = Parameter.VAR_POSITIONAL in kinds.values()
    for index, name in enumerate(names):
        if index < len(positional):
            is_positional = name == positional[index]
        else:
            is_positional = is_variadic and kinds.get(name) != Parameter.KEYWORD_ONLY
            is_positional &= not has_keywords or name == f"p{index - len(positional)}"
        if not is_positional:
            return KeywordFunction(f, names, index)
    return f


def _list_parameters(f: Callable[..., Any]) -> list[Parameter]:
    """Return the parameters after x. A function with no signature takes any number."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:
        return [Parameter("args", Parameter.VAR_POSITIONAL)]
    takes_x_in_args = parameters and parameters[0].kind == Parameter.VAR_POSITIONAL
    return parameters if takes_x_in_args else parameters[1:]
