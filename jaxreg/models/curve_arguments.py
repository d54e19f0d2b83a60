"""Checking the `start`, `bounds` and `fixed` of a `Curve`, and converting them to arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import convert_to_float64, format_truncated_list


def check_names(argument: str, keys: Collection[str], names: tuple[str, ...]) -> None:
    """Raise unless each of `keys`, which are those of `argument`, is among `names`."""
    if unknown := [repr(key) for key in keys if key not in names]:
        raise ValueError(
            f"`{argument}` names {format_truncated_list(unknown)}, but the parameters of `f` "
            f"are {format_truncated_list(names, 20)}."
        )


def read_bounds(bounds: Mapping[str, Any], names: tuple[str, ...]) -> Float[np.ndarray, "2 p"]:
    """Return the lower and the upper `bounds` of `names`. A missing one is infinite."""
    pairs = [bounds.get(name, (None, None)) for name in names]
    if any(np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(f"Each of `bounds` must be (lower, upper); got {bounds!r}.")
    limits = convert_to_float64(pairs, "`bounds`")
    return np.where(np.isnan(limits), [-np.inf, np.inf], limits).T


def read_starts(
    start: Any, free_names: tuple[str, ...], argument_names: tuple[str, ...]
) -> Float[np.ndarray, "datasets p"]:
    """Return the values of `free_names`. A sequence `start` may also list all `argument_names`."""
    start = {} if start is None else start
    if not hasattr(start, "keys"):
        values = np.atleast_1d(convert_to_float64(start, "`start`")).T
        names = free_names if len(values) == len(free_names) else argument_names
        start = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
    start = dict(start)
    check_names("start", start, argument_names)
    if any(name not in start for name in free_names):
        raise ValueError(
            f"`start` needs a value for each of {format_truncated_list(free_names, 20)}."
        )
    columns = [np.ravel(convert_to_float64(start[name], "`start`")) for name in free_names]
    return np.stack(np.broadcast_arrays(*columns), axis=-1)
