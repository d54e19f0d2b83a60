"""Estimands as functions of a refit's state: parameters, curves and user-defined quantities."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn, Protocol, Self, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.data.functions import snapshot_function
from jaxreg.data.pickling import pickle_by_value
from jaxreg.engine.arrays import AnyArray, DeviceArray, run_where_stored
from jaxreg.engine.padding import pad_rows
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import select_datasets
from jaxreg.runtime import check_concrete, check_runtime

States = Float[np.ndarray, "datasets s draws"]


class Quantity(Protocol):
    """Several functions of a state."""

    def evaluate(self, states: States) -> Float[np.ndarray, "datasets k draws"]:
        """Evaluate the functions at `states`. A state with NaN gives NaN."""

    def compute_gradients(self, states: States) -> Float[np.ndarray, "datasets draws k s"]:
        """Return the gradients at `states`. The draw axis has length 1 for linear functions."""

    def select_datasets(self, datasets: slice) -> Self:
        """Return the quantity for the slice `datasets` of the stack."""


@runtime_checkable
class DeviceQuantity(Protocol):
    """A `Quantity` that needs no user's function on the host."""

    def evaluate_on_device(self, states: DeviceArray) -> AnyArray:
        """As `Quantity.evaluate`."""


@dataclass(frozen=True, eq=False)
class QuantitySlice:
    """Some entries of a `quantity` that can only be evaluated whole."""

    quantity: Quantity
    entries: slice

    def evaluate(self, states: States) -> np.ndarray:
        return self.quantity.evaluate(states)[:, self.entries]

    def compute_gradients(self, states: States) -> np.ndarray:
        return self.quantity.compute_gradients(states)[..., self.entries, :]

    def select_datasets(self, datasets: slice) -> "QuantitySlice":
        return QuantitySlice(self.quantity.select_datasets(datasets), self.entries)


def evaluate_where_stored(quantity: Quantity, states: AnyArray) -> AnyArray:
    """Evaluate `quantity`, without downloading `states` if it can do without."""
    if isinstance(states, DeviceArray) and isinstance(quantity, DeviceQuantity):
        return quantity.evaluate_on_device(states)
    return quantity.evaluate(np.asarray(states))


@run_where_stored
def _apply_affine_map(
    base: np.ndarray, matrix: np.ndarray, states: States, *, start: int
) -> np.ndarray:
    values = matrix @ states[:, start : start + matrix.shape[-1]]
    values += base[..., None]
    return values


@dataclass(frozen=True, eq=False)
class AffineQuantity:
    """``base + matrix @ state``, where the matrix acts on `state_slice` of the state."""

    base: Float[np.ndarray, "datasets k"]
    matrix: Float[np.ndarray, "datasets k j"]
    state_slice: slice

    def evaluate(self, states: States) -> np.ndarray:
        with limit_blas_threads(states.size * self.matrix.shape[1]):
            return _apply_affine_map(self.base, self.matrix, states, start=self.state_slice.start)

    def evaluate_on_device(self, states: DeviceArray) -> DeviceArray:
        return _apply_affine_map(self.base, self.matrix, states, start=self.state_slice.start)

    def compute_gradients(self, states: States) -> np.ndarray:
        gradients = np.zeros((len(self.matrix), 1, self.matrix.shape[1], states.shape[1]))
        gradients[:, 0, :, self.state_slice] = self.matrix
        return gradients

    def select_datasets(self, datasets: slice) -> Self:
        return replace(
            self,
            base=select_datasets(self.base, datasets),
            matrix=select_datasets(self.matrix, datasets),
        )


@dataclass(frozen=True, eq=False)
class DerivedQuantity:
    """A user's function of other quantities."""

    inputs: tuple[Quantity, ...]
    function: Callable[[np.ndarray], np.ndarray]
    """Maps an array of inputs by draws to one of outputs by draws."""
    scale: Float[np.ndarray, "datasets s"]
    """The typical sd of a state, which sets the finite difference step."""

    def evaluate(self, states: States) -> np.ndarray:
        inputs = np.concatenate([quantity.evaluate(states) for quantity in self.inputs], axis=1)
        return apply_to_draws(self.function, inputs)

    def compute_gradients(self, states: States) -> np.ndarray:
        # Central differences, because the function need not be written with JAX.
        steps = 1e-3 * np.where(self.scale > 0, self.scale, 1)
        derivatives = []
        for direction in np.eye(states.shape[1]):
            step = (steps * direction)[..., None]
            with np.errstate(invalid="ignore"):
                difference = self.evaluate(states + step) - self.evaluate(states - step)
            derivatives.append(difference / (2 * step.sum(axis=1, keepdims=True)))
        return np.stack(derivatives, axis=-1).swapaxes(1, 2)

    def select_datasets(self, datasets: slice) -> Self:
        inputs = tuple(quantity.select_datasets(datasets) for quantity in self.inputs)
        return replace(self, inputs=inputs, scale=select_datasets(self.scale, datasets))


def apply_to_draws(function: Callable[[np.ndarray], np.ndarray], draws: States) -> States:
    """Apply a result of `vectorize_function` to each data set's `draws`, with NaN for failures."""
    columns = draws.swapaxes(0, 1).reshape(draws.shape[1], -1)
    is_valid = ~np.isnan(columns[0])
    results = function(columns if is_valid.all() else columns[:, is_valid])
    values = np.full((len(results), len(is_valid)), np.nan)
    values[:, is_valid] = results
    return np.ascontiguousarray(values.reshape(-1, *draws.shape[::2]).swapaxes(0, 1))


def vectorize_function(
    fn: Callable[[dict[str, Any]], Any],
    names: tuple[str, ...],
    trial_draws: Float[np.ndarray, "k m"],
) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[str, ...]]:
    """Return `fn` as a function of an array of draws, and the names of its outputs.

    The strategies, fastest first, are broadcasting, `jax.vmap` and a Python loop. One is used only
    if it matches the loop on `trial_draws`.
    """
    check_runtime()  # `fn` may use `jax.numpy`.
    fn = snapshot_function(fn)

    def call_with_names(values: np.ndarray | jax.Array) -> Any:
        return fn(_ParameterDict(zip(names, values, strict=True)))

    def compute_outputs(values: np.ndarray | jax.Array) -> Any:
        result = call_with_names(values)
        return list(result.values()) if isinstance(result, Mapping) else result

    def evaluate_draw(values: np.ndarray) -> np.ndarray:
        try:
            return np.ravel(compute_outputs(values))
        except (ValueError, ArithmeticError):
            # The `math` module raises where NumPy would give NaN.
            return np.full(len(output_names), np.nan)

    def evaluate_in_loop(columns: np.ndarray) -> np.ndarray:
        return np.array([evaluate_draw(values) for values in columns.T], float).T

    def run_strategy(strategy: Callable[[np.ndarray], object], columns: np.ndarray) -> np.ndarray:
        if not columns.size:
            return np.empty((len(output_names), 0))
        with jax.enable_x64(True), np.errstate(all="ignore"):
            return np.asarray(strategy(columns), float).reshape(len(output_names), columns.shape[1])

    with jax.enable_x64(True), np.errstate(all="ignore"):
        first_result = call_with_names(trial_draws[:, 0])
        check_concrete(jax.tree.leaves(first_result), "`fn` returns")
        output_names = _get_output_names(fn, first_result)
    expected = run_strategy(evaluate_in_loop, trial_draws)

    def matches_loop(strategy: Callable[[np.ndarray], object]) -> bool:
        try:
            return np.allclose(
                run_strategy(strategy, trial_draws), expected, 1e-12, 0, equal_nan=True
            )
        except (TypeError, ValueError, IndexError, AttributeError):
            return False

    best_strategy = next(
        filter(matches_loop, (compute_outputs, jax.vmap(compute_outputs, in_axes=1, out_axes=-1))),
        evaluate_in_loop,
    )

    def evaluate_columns(columns: np.ndarray) -> np.ndarray:
        check_runtime()
        if not matches_loop(best_strategy):
            raise ValueError(
                "`fn` no longer gives the values that it gave when `derive` was called. It must "
                "not be random, or read anything that changes."
            )
        if best_strategy is evaluate_in_loop or not columns.size:
            return run_strategy(best_strategy, columns)
        # A function that uses `jax.numpy` compiles for each length.
        return run_strategy(best_strategy, pad_rows(columns, None))[:, : columns.shape[1]]

    return _VectorizedFunction(evaluate_columns, fn, names, trial_draws), output_names


@dataclass(frozen=True, eq=False)
class _VectorizedFunction:
    """A closure from `vectorize_function`, with the arguments that rebuild it on unpickling."""

    apply: Callable[[np.ndarray], np.ndarray]
    fn: Callable[[dict[str, Any]], Any]
    names: tuple[str, ...]
    trial_draws: np.ndarray

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        return self.apply(columns)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        # `fn` is a snapshot, often of a lambda, which `pickle` cannot look up by name.
        return _load_vectorized, (pickle_by_value(self.fn), self.names, self.trial_draws)


def _load_vectorized(
    pickled_fn: bytes, names: tuple[str, ...], trial_draws: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    fn = pickle.loads(pickled_fn)
    # Deferred to the first call: an error while a forked worker unpickles would hang its pool.
    build = cache(lambda: vectorize_function(fn, names, trial_draws)[0])
    return _VectorizedFunction(lambda columns: build()(columns), fn, names, trial_draws)


class _ParameterDict(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"There is no parameter {name!r}. The names are {', '.join(self)}.")


def _get_output_names(fn: object, result: object) -> tuple[str, ...]:
    values = list(result.values()) if isinstance(result, Mapping) else result
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim > 1 or not array.size:
        raise TypeError(
            f"`fn` must return a real number, or a dict or sequence of them; got {result!r}."
        )
    if isinstance(result, Mapping):
        return tuple(map(str, result))
    name = getattr(fn, "__name__", "")
    name = name if name.isidentifier() else "derived"
    return (name,) if array.ndim == 0 else tuple(f"{name}[{j}]" for j in range(len(array)))
