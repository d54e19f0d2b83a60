"""A block of simulated data sets, and fitting any of them as a stack."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int, UInt64

from jaxreg.estimates.estimate import Model
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit, fit_many
from jaxreg.numerics.stacks import select_datasets
from jaxreg.studies.scenarios import Scenario

DatasetIndices = Int[np.ndarray, " m"]
"""Indices of data sets within a block."""

# The values are whatever `fit` accepts: arrays, tables, column names, or dicts of those.
FitArguments = dict[str, Any]

TRUTH = "truth"
"""The key under which a simulator may return true values, beside the arguments of `fit`."""

_MAX_CHUNK_LENGTH = 50
_MAX_CHUNK_VALUES = 2**20


class DataSets(Protocol):
    """Some replications of one scenario."""

    @property
    def is_stackable(self) -> bool:
        """Whether each data set gets the same resamples in a stack as it would individually."""

    def fit_stack(self, model: Model, indices: DatasetIndices) -> Fit:
        """Fit the data sets at `indices` as a stack. Without `is_stackable`, pass one index."""

    def fit_dataset(self, model: Model, index: int) -> Fit:
        """Fit the data set at `index` as `jaxreg.fit` would."""

    def get_dataset(self, index: int) -> FitArguments:
        """Return the data set at `index` as the arguments of `jaxreg.fit`."""

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return every array by name. Its first axis is over data sets, of length 1 if shared."""

    def get_truths(self) -> dict[str, np.ndarray]:
        """Return any true values that the simulator returned, for each data set or for all."""

    def perturb_values(self, factor: float) -> "DataSets":
        """Return the data sets with their continuous x and y multiplied by `factor`."""


@dataclass(frozen=True)
class DatasetSize:
    """The dimensions of one data set of a scenario."""

    row_count: int
    column_count: int
    value_count: int
    truth_names: tuple[str, ...] = ()
    """The parameters whose true values the simulator returns with it."""

    @property
    def chunk_length(self) -> int:
        """How many data sets are simulated at once. It is fixed, since it affects rounding."""
        return max(1, min(_MAX_CHUNK_LENGTH, _MAX_CHUNK_VALUES // self.value_count))

    def chunk_seeds(self, seeds: UInt64[np.ndarray, " m"]) -> UInt64[np.ndarray, "chunks length"]:
        """Pad `seeds` into chunks of `chunk_length`."""
        length = self.chunk_length
        return np.resize(seeds, (-(-len(seeds) // length), length))


class DatasetSampler(Protocol):
    """The generator of a study's data sets."""

    def measure_dataset(self, scenario: Scenario) -> DatasetSize:
        """Check that a scenario can be simulated, and measure one of its data sets."""

    def draw_datasets(self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]) -> DataSets:
        """Make one data set from each seed."""


@dataclass(frozen=True, eq=False)
class SimulatedStack:
    """Arguments of `fit`. Each array has a first axis over data sets, of length 1 if shared."""

    arguments: FitArguments

    @cached_property
    def _supports_fit_many(self) -> bool:
        """Whether `fit_many` accepts the arguments. It depends only on their structure."""
        arguments = self.arguments
        return (
            not arguments.keys() & {"data", "by"}
            and not isinstance(arguments.get("sigma_x"), dict)
            and all(isinstance(leaf, np.ndarray) for _, leaf in iterate_leaves(arguments))
        )

    @cached_property
    def is_stackable(self) -> bool:
        groups, weights = (self.arguments.get(name, np.ones(1)) for name in ("groups", "weights"))
        return self._supports_fit_many and len(groups) == 1 and bool(weights.all())

    def fit_stack(self, model: Model, indices: DatasetIndices) -> Fit:
        if not self._supports_fit_many:
            return self.fit_dataset(model, indices.item())
        stack = map_leaves(lambda leaf: select_datasets(leaf, indices), drop_truth(self.arguments))
        x = stack.pop("x")
        y = stack.pop("y")
        y = np.broadcast_to(y.reshape(len(y), -1), (len(indices), y.shape[1]))
        for name, value in stack.items():
            if len(value) == 1:
                stack[name] = value[0]
            elif name == "sigma_x" and _count_columns(x) > 1:
                rows = value.reshape(len(value), *[1] * (3 - value.ndim), *value.shape[1:])
                stack[name] = np.broadcast_to(rows, (len(value), y.shape[1], _count_columns(x)))
            elif name != "cov":
                stack[name] = value.reshape(len(value), -1)
        return fit_many(model, x, y, **stack)

    def fit_dataset(self, model: Model, index: int) -> Fit:
        return fit(model, **self.get_dataset(index))

    def get_dataset(self, index: int) -> FitArguments:
        def select_leaf(value: object) -> object:
            return copy(value[index % len(value)] if isinstance(value, np.ndarray) else value)

        return map_leaves(select_leaf, drop_truth(self.arguments))

    def get_truths(self) -> dict[str, np.ndarray]:
        return self.arguments.get(TRUTH, {})

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {
            "/".join(map(str, path)): leaf
            if isinstance(leaf, np.ndarray)
            else np.asarray(leaf)[None]
            for path, leaf in iterate_leaves(self.arguments)
        }

    def perturb_values(self, factor: float) -> "SimulatedStack":
        return SimulatedStack(perturb_arguments(self.arguments, factor))


def drop_truth(arguments: FitArguments) -> FitArguments:
    """Return a simulator's output without its true values, which no method may see."""
    return {name: value for name, value in arguments.items() if name != TRUTH}


def perturb_arguments(arguments: FitArguments, factor: float) -> FitArguments:
    """Apply `perturb_array` to the arrays in `x`, `y` and `data`."""

    def perturb_leaf(leaf: object) -> object:
        return perturb_array(leaf, factor) if type(leaf) is np.ndarray else leaf

    names = arguments.keys() & {"x", "y", "data"}
    return arguments | {name: map_leaves(perturb_leaf, arguments[name]) for name in names}


def perturb_array(array: np.ndarray, factor: float) -> np.ndarray:
    """Multiply by `factor`, except for whole numbers, which may be counts or labels."""
    if array.dtype.kind != "f":
        return array
    return np.where(array == np.round(array), array, array * factor)


def collapse_equal_rows(array: np.ndarray) -> np.ndarray:
    """Return only the first row of `array` if all are equal, so that a stack broadcasts it."""
    is_shared = np.all(array[-1] == array[0]) and np.all(array == array[:1])
    return array[:1] if is_shared else array


def iterate_leaves(
    values: FitArguments, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yield the leaves of nested dicts with their paths. Unlike JAX, it keeps their order."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from iterate_leaves(value, (*path, name))
        else:
            yield (*path, name), value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of the nested dicts `value`, in insertion order."""
    if isinstance(value, dict):
        return {name: map_leaves(function, child) for name, child in value.items()}
    return function(value)


def _count_columns(x: np.ndarray | dict[str, np.ndarray]) -> int:
    """Return the number of predictors in a stacked `x`."""
    if isinstance(x, dict):
        return len(x)
    return x.shape[2] if x.ndim == 3 else 1
