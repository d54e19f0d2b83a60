"""Results that stay on an accelerator, and functions that run wherever their arguments are."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxreg.engine.compiled import Compiled
from jaxreg.numerics.stacks import PyTree, get_namespace


class DeviceArray:
    """An array on an accelerator, which `numpy.asarray` downloads once.

    It has no operators, since outside the engine JAX would round their results to float32.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape: tuple[int, ...] = array.shape
        self.ndim = array.ndim
        self.dtype = array.dtype
        self._host_copy: np.ndarray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self._host_copy is None:
            self._host_copy = jax.device_get(self.array)
        return np.asarray(self._host_copy, dtype, copy=copy)

    def __reduce__(self) -> tuple[Callable[..., np.ndarray], tuple[np.ndarray]]:
        return np.asarray, (np.asarray(self),)


type AnyArray = np.ndarray | DeviceArray
"""A result of the engine: in NumPy after a job on the CPU, and otherwise usually on the device."""


def fetch_arrays(tree: PyTree) -> PyTree:
    """Return `tree` with every array in NumPy."""
    return jax.tree.map(np.asarray, tree)


def fetch_writable(array: AnyArray) -> np.ndarray:
    """Return `array` in NumPy, copied only if it is read-only."""
    return np.require(array, requirements="W")


def fetch_if_nonzero(array: AnyArray) -> np.ndarray:
    """As `fetch_writable`, but without a download if `array` is all 0, as flags usually are."""
    if isinstance(array, DeviceArray) and not np.asarray(_find_nonzero(array)):
        return np.zeros(array.shape, array.dtype)
    return fetch_writable(array)


def unwrap_arrays(tree: PyTree) -> PyTree:
    """Replace each `DeviceArray` in `tree` by its JAX array, to pass to a compiled function."""
    return jax.tree.map(lambda leaf: leaf.array if isinstance(leaf, DeviceArray) else leaf, tree)


def run_where_stored(function: Callable[..., PyTree]) -> Callable[..., Any]:
    """Decorate a function of arrays that is written against `get_namespace`.

    If any argument holds a `DeviceArray`, the function is compiled, and its results stay on that
    device. Otherwise NumPy runs it. Keyword arguments are static.
    """

    @wraps(function)
    def dispatch_call(*arguments: PyTree, **settings: Hashable) -> PyTree:
        if not any(isinstance(leaf, DeviceArray) for leaf in jax.tree.leaves(arguments)):
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                return function(*arguments, **settings)
        with jax.enable_x64(True):
            outputs = _call_compiled(function, tuple(settings.items()), unwrap_arrays(arguments))
        return jax.tree.map(DeviceArray, outputs)

    return dispatch_call


def _call_function(
    function: Callable[..., PyTree], settings: tuple[tuple[str, Hashable], ...], arguments: PyTree
) -> PyTree:
    return function(*arguments, **dict(settings))


_call_compiled = Compiled(_call_function, 2)


@run_where_stored
def _find_nonzero(array: np.ndarray) -> np.bool_:
    return array.any()


@run_where_stored
def take_rows(stacks: PyTree, indices: np.ndarray) -> PyTree:
    """Index the first axis of each of `stacks` by `indices`."""
    return jax.tree.map(lambda stack: stack[indices], stacks)


def slice_last_axis(array: AnyArray, indices: slice) -> AnyArray:
    """Return ``array[..., indices]``, where it is stored."""
    if indices == slice(0, array.shape[-1]):
        return array
    if isinstance(array, np.ndarray):
        return array[..., indices]
    return _take_last_axis(array, np.r_[indices])


@run_where_stored
def _take_last_axis(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return array[..., indices]


def concatenate_last_axis(arrays: list[AnyArray]) -> AnyArray:
    """Join `arrays` along their last axis, where they are stored."""
    return arrays[0] if len(arrays) == 1 else _concatenate_last_axis(arrays)


@run_where_stored
def _concatenate_last_axis(arrays: list[np.ndarray]) -> np.ndarray:
    return get_namespace(*arrays).concatenate(arrays, axis=-1)
