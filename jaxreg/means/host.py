"""A function that runs on the host, with numerical derivatives.

A kernel gets the function's *handle* as an ordinary argument. So all such functions share their
compiled code, and that code can never call another function than the fit's own.
"""

import pickle
import secrets
import sys
import threading
from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.pickling import choose_picklable, pickle_by_value
from jaxreg.engine.callbacks import call_host
from jaxreg.means.host_calls import HostCaller, draw_nearby_arguments
from jaxreg.means.jets import JetAxes, JetFunction, get_jet_shape
from jaxreg.means.traced import CHANGED_MESSAGE
from jaxreg.numerics.differences import (
    CENTRAL_STEP,
    StepRule,
    differentiate_centrally,
    differentiate_forward,
)
from jaxreg.numerics.stacks import make_slices, select_datasets

# A function that makes more Python calls than this has a solver, or a loop over its points.
_MAX_DIRECT_CALLS = 150
_MAX_CACHED_JETS = 8
# The jets of this many values are differenced together, within a core's cache.
_BLOCK_VALUES = 2**17

_functions: "WeakValueDictionary[float, HostFunction]" = WeakValueDictionary()
# One lock for all functions, since they may share a buffer or a solver that is not reentrant.
_lock = threading.RLock()


@contextmanager
def enter_host() -> Generator[None]:
    """Hold the lock for users' functions, and give them float64 and silent overflow."""
    with _lock, jax.enable_x64(True), np.errstate(all="ignore"):
        yield


class HostFunction:
    """A user's function, with the steps that differentiate it."""

    def __init__(
        self,
        original: Callable[..., Any],
        snapshot: Callable[..., Any],
        x: Float[np.ndarray, "datasets d n"],
        bounds: Float[np.ndarray, "2 q"],
    ) -> None:
        """An argument whose `bounds` are equal is never differentiated."""
        self.caller = HostCaller(snapshot, x)
        self.handle = float(1 + secrets.randbits(52))
        self.is_expensive = False
        self._original = original
        self._axes = np.flatnonzero(bounds[0] < bounds[1])
        # The shifts of x follow the arguments.
        unbounded = np.full(x.shape[1], np.inf)
        self._rule = StepRule.from_bounds(np.r_[bounds[0], -unbounded], np.r_[bounds[1], unbounded])
        self._reference: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._shared_jets: dict[Hashable, np.ndarray] = {}
        _functions[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        f = pickle_by_value(choose_picklable(self._original, self.caller.f))
        state = vars(self) | {"_original": None, "caller": None, "_shared_jets": {}}
        return _restore_function, (f, state, vars(self.caller) | {"f": None, "error": None})

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def calibrate(self, x: Float[np.ndarray, "d n"], arguments: Float[np.ndarray, " q"]) -> None:
        """Choose the steps at `arguments`, where `f` must give the same values from now on."""
        caller = self.caller
        with enter_host():
            values, call_count = _count_calls(partial(caller.call_function, x, arguments))
            self._reference = x.copy(), arguments.copy(), values.astype(float)
            if not self._is_unchanged():
                raise ValueError(
                    "`f` gives different values in two calls with the same arguments. Draw any "
                    "random numbers once, outside it, and do not let it change what it reads."
                )
            self.is_expensive = call_count > _MAX_DIRECT_CALLS
            # These trial points say nothing about the fit.
            error = caller.error
            point = np.r_[arguments, np.zeros(len(x))]
            rule = self._rule.calibrate(
                lambda _, points: caller.evaluate_points(x[None], points[:, : len(arguments)]),
                point,
                self._axes,
                self.is_expensive,
            )
            rule.absolute_steps[len(arguments) :] = CENTRAL_STEP
            steps = 1000 * rule.choose_steps(point[None], np.arange(len(arguments)))[0]
            limits = rule.lower[: len(arguments)], rule.upper[: len(arguments)]
            caller.probe_broadcasting(x, draw_nearby_arguments(arguments, steps, *limits))
            caller.error = error
            self._rule = rule
            self._shared_jets.clear()

    def check_unchanged(self) -> None:
        """Raise `ValueError` if `f` no longer gives the values that it gave at the calibration."""
        with enter_host():
            if not self._is_unchanged():
                raise ValueError(CHANGED_MESSAGE)

    def compute_jets(
        self,
        axes: JetAxes,
        x: Float[np.ndarray, "#m d n"],
        arguments: Float[np.ndarray, "m q"],
        is_accurate: bool,
    ) -> np.ndarray:
        """Return a jet for each row of `arguments`. Unless `is_accurate`, steps may be forward."""
        with enter_host():
            if len(axes) < 2 or len(arguments) > 1:
                return self._differentiate_function(axes, x, arguments, is_accurate)
            # Each group of refits asks for the same second derivatives at the full fit.
            cache_key = axes, x.tobytes(), arguments.tobytes()
            if cache_key not in self._shared_jets:
                if len(self._shared_jets) >= _MAX_CACHED_JETS:
                    self._shared_jets.clear()
                self._shared_jets[cache_key] = self._differentiate_function(
                    axes, x, arguments, True
                )
            return self._shared_jets[cache_key]

    def _differentiate_function(
        self, axes: JetAxes, x: np.ndarray, arguments: np.ndarray, is_accurate: bool
    ) -> np.ndarray:
        argument_count = arguments.shape[1]
        moves_x = any(axis >= argument_count for level in axes for axis in level)
        x_units = _choose_x_units(x) if moves_x else None

        def evaluate_levels(level_count: int, members: np.ndarray, points: np.ndarray) -> Any:
            if not level_count:
                rows = members if len(x) > 1 else slice(None)
                moved = x[rows]
                if x_units is not None:
                    moved = moved + points[:, argument_count:, None] * x_units[rows]
                return self.caller.evaluate_points(moved, points[:, :argument_count])

            def evaluate_inner(rows: np.ndarray, trials: np.ndarray) -> np.ndarray:
                return evaluate_levels(level_count - 1, members[rows], trials)

            level = np.array(axes[level_count - 1], int)
            if is_accurate or len(axes) > 1:
                is_nested = level_count > 1
                jets = differentiate_centrally(evaluate_inner, points, level, self._rule, is_nested)
            else:
                jets = differentiate_forward(evaluate_inner, points, level, self._rule)
            if x_units is not None:
                by_point = jets.reshape(len(points), 1 + len(level), -1, x.shape[-1])
                for index in np.flatnonzero(level >= argument_count):
                    units = x_units[members % len(x), level[index] - argument_count]
                    by_point[:, 1 + index] /= units[:, None]
            return jets.reshape(len(points), -1)

        points = np.hstack([arguments, np.zeros((len(arguments), x.shape[1]))])
        return evaluate_levels(len(axes), np.arange(len(points)), points)

    def _is_unchanged(self) -> bool:
        assert self._reference is not None
        x, arguments, expected = self._reference
        tolerance = 1e-9 * np.abs(expected).max(initial=0, where=np.isfinite(expected))
        actual = self.caller.call_function(x, arguments)
        return np.allclose(actual, expected, 0, tolerance, equal_nan=True)


def _restore_function(
    f: bytes, state: dict[str, Any], caller_state: dict[str, Any]
) -> HostFunction:
    """Return the function that has this handle, since the handle is in the fit's arrays too."""
    function = object.__new__(HostFunction)
    original = pickle.loads(f)
    vars(function).update(state, _original=original)
    function.caller = object.__new__(HostCaller)
    vars(function.caller).update(caller_state, f=original)
    return _functions.setdefault(function.handle, function)


def _count_calls[Result](function: Callable[[], Result]) -> tuple[Result, int]:
    """Return the result of `function`, and how many Python functions it calls once it is warm."""
    result = function()
    count = 0

    def count_call(frame: object, event: str, argument: object) -> None:
        nonlocal count
        count += event == "call"

    profiler = sys.getprofile()
    # A native profiler's object is not callable, and could not be restored.
    if profiler is None:
        sys.setprofile(count_call)
        try:
            function()
        finally:
            sys.setprofile(None)
    return result, count


def _choose_x_units(x: np.ndarray) -> np.ndarray:
    """Return each point's scale: its size, which may span decades, but at most the range."""
    spans = np.ptp(x, axis=-1, keepdims=True)
    spans = np.where(spans > 0, spans, np.where(x == 0, 1, np.abs(x)))
    return np.where(np.abs(x) < 1e-12 * spans, spans, np.minimum(np.abs(x), spans))


class HandleCall(JetFunction):
    """Evaluates, within a kernel, the `HostFunction` whose handle is the last argument.

    A negated handle asks for accurate derivatives.
    """

    def compute_jet(self, axes: JetAxes, x: Array, arguments: tuple[Array, ...]) -> Array:
        shape = get_jet_shape(axes, x.shape[-1])
        return call_host(_JetCallback(axes), shape, x, jnp.stack(arguments))


CALL_BY_HANDLE = HandleCall()


@dataclass(frozen=True)
class _JetCallback:
    axes: JetAxes

    def __call__(self, outputs: np.ndarray, x: np.ndarray, arguments: np.ndarray) -> None:
        arguments = np.broadcast_to(arguments, (len(outputs), arguments.shape[1]))
        if len(x) > 1 and (x == x[:1]).all():
            x = x[:1]
        # Padding, and the first step of refits, repeat a member. A finished search passes NaN.
        is_new = np.isfinite(arguments).all(axis=1) & np.isfinite(x).all(axis=(1, 2))
        if not is_new.all():
            outputs[~is_new] = np.nan
        is_repeat = is_new[1:] & (arguments[1:] == arguments[:-1]).all(axis=1)
        if len(x) > 1:
            is_repeat &= (x[1:] == x[:-1]).all(axis=(1, 2))
        is_new[1:] &= ~is_repeat
        if not len(members := np.flatnonzero(is_new)):
            return
        handle = arguments[members[0], -1]
        function = _functions[abs(handle)]
        # The handle's own axis is never differentiated, so those of x move down by one.
        last = arguments.shape[1] - 1
        axes = tuple(tuple(axis - (axis > last) for axis in level) for level in self.axes)
        count = function.caller.count_points(x).max()
        for block in make_slices(len(members), outputs[0].size, _BLOCK_VALUES):
            indices = members[block]
            points = select_datasets(x[..., :count], indices)
            jets = function.compute_jets(axes, points, arguments[indices, :-1], handle < 0)
            jets = jets.reshape(len(indices), *outputs.shape[1:-1], count)
            outputs[indices, ..., :count] = jets
            outputs[indices, ..., count:] = jets[..., -1:]
        if is_repeat.any():
            repeats = 1 + np.flatnonzero(is_repeat)
            outputs[repeats] = outputs[members[np.searchsorted(members, repeats) - 1]]


def try_calling(function: HostFunction, x: np.ndarray, arguments: np.ndarray) -> np.ndarray:
    """Return `function` at `x`, or NaN if it raises."""
    with enter_host(), suppress(Exception):
        return function.caller.call_function(x, arguments)
    return np.full(x.shape[-1], np.nan)
