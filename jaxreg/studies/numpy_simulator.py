"""A user's ``simulate(rng, scenario)``, run as plain Python once for each data set."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import UInt64

from jaxreg.estimates.estimate import Model
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit
from jaxreg.studies.datasets import (
    TRUTH,
    DatasetIndices,
    DatasetSize,
    FitArguments,
    SimulatedStack,
    collapse_equal_rows,
    drop_truth,
    iterate_leaves,
    map_leaves,
    perturb_arguments,
)
from jaxreg.studies.randomness import GeneratorMonitor, are_arrays_equal
from jaxreg.studies.scenarios import Scenario, format_location
from jaxreg.studies.simulator_base import Simulator
from jaxreg.studies.simulator_output import measure_output, read_output

_PROBE_SEEDS = np.arange(3, dtype=np.uint64)
# One data set in this many is simulated twice, to detect a generator that cannot be monitored.
_REPEAT_INTERVAL = 16


@runtime_checkable
class _Table(Protocol):
    @property
    def columns(self) -> Iterable[str]: ...

    def __getitem__(self, name: str, /) -> object: ...


class NumPySimulator(Simulator):
    """A function ``simulate(rng, scenario)`` that makes one data set."""

    def _check_and_measure(self, scenario: Scenario) -> DatasetSize:
        datasets = self._simulate_each(scenario, _PROBE_SEEDS)
        sizes = [measure_output(arguments, scenario) for arguments in datasets]
        self._check_repeatable(scenario, _PROBE_SEEDS, datasets)
        return max(sizes, key=lambda size: size.value_count)

    def draw_datasets(self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]) -> "DataSetList":
        """Make one data set from each seed."""
        monitor = GeneratorMonitor(self._simulate)
        state = monitor.get_state()
        datasets = self._simulate_each(scenario, seeds)
        # Seeding a global generator from `rng` is valid, so a changed state proves nothing yet.
        step = _REPEAT_INTERVAL if monitor.get_state() == state else 1
        self._check_repeatable(scenario, seeds[::step], datasets[::step])
        return DataSetList(datasets)

    def _check_repeatable(
        self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"], datasets: list[FitArguments]
    ) -> None:
        repeated = DataSetList(self._simulate_each(scenario, seeds))
        if not are_arrays_equal(DataSetList(datasets).get_arrays(), repeated.get_arrays()):
            raise ValueError(
                f"`simulate(rng, scenario)` gave different data for the same `rng`"
                f"{format_location(scenario)}, so it has randomness that does not come from "
                "`rng`, or keeps state between calls. Draw with `rng.normal(...)` in place of "
                "`np.random`, `random` or another `Generator`, and pass `rng` to libraries, as in "
                "`scipy.stats.t.rvs(3, random_state=rng)`."
            )

    def _simulate_each(
        self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]
    ) -> list[FitArguments]:
        datasets = []
        try:
            with jax.enable_x64(True):
                for seed in seeds.tolist():
                    # PCG64 is named, since NumPy may change the default of `default_rng`.
                    rng = np.random.Generator(np.random.PCG64(seed))
                    arguments = read_output(self._simulate(rng, dict(scenario)))
                    datasets.append(map_leaves(_copy_leaf, arguments))
        except Exception as error:
            error.add_note(f"Raised by `simulate(rng, scenario)`{format_location(scenario)}.")
            if isinstance(error, TypeError):
                error.add_note(
                    "A first parameter named `rng` gets a `numpy.random.Generator`. For a JAX "
                    "key, name it `key`."
                )
            raise
        return datasets


@dataclass(frozen=True, eq=False)
class DataSetList:
    """Data sets that may differ in shape, or hold tables. They are stacked if possible."""

    datasets: list[FitArguments]

    @cached_property
    def _stack(self) -> SimulatedStack | None:
        """The data sets as a stack, or None if `fit_many` could not read them as `fit` would."""
        datasets = self.datasets
        if any(hasattr(value, "iloc") for value in datasets[0].values()):
            datasets = list(map(_convert_pandas, datasets))
        try:
            stack = SimulatedStack(_stack_dicts(datasets))
        except _NotStackableError:
            return None
        return stack if stack.is_stackable else None

    @property
    def is_stackable(self) -> bool:
        return self._stack is not None

    def fit_stack(self, model: Model, indices: DatasetIndices) -> Fit:
        if self._stack is None:
            return self.fit_dataset(model, indices.item())
        return self._stack.fit_stack(model, indices)

    def fit_dataset(self, model: Model, index: int) -> Fit:
        return fit(model, **self.get_dataset(index))

    def get_dataset(self, index: int) -> FitArguments:
        return map_leaves(_copy_leaf, drop_truth(self.datasets[index]))

    def get_truths(self) -> dict[str, np.ndarray]:
        truths = [arguments.get(TRUTH, {}) for arguments in self.datasets]
        names = dict.fromkeys(name for truth in truths for name in truth)
        return {name: np.array([truth.get(name, np.nan) for truth in truths]) for name in names}

    def get_arrays(self) -> dict[str, np.ndarray]:
        columns: dict[str, dict[int, np.ndarray]] = {}
        for index, arguments in enumerate(self.datasets):
            for path, leaf in iterate_leaves(map_leaves(_split_table, arguments)):
                columns.setdefault("/".join(map(str, path)), {})[index] = np.asarray(leaf).ravel()
        return {name: _pad_rows(rows, len(self.datasets)) for name, rows in columns.items()}

    def perturb_values(self, factor: float) -> "DataSetList":
        return DataSetList(list(map(partial(perturb_arguments, factor=factor), self.datasets)))


def _copy_leaf(leaf: object) -> object:
    """Copy a value, since a simulator may reuse its buffers, and a method may write to them."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return np.array(leaf) if isinstance(leaf, jax.Array) else deepcopy(leaf)


def _split_table(leaf: object) -> object:
    """Return a pandas or polars table as a dict of its columns, and anything else as an array."""
    if not isinstance(leaf, np.ndarray) and isinstance(leaf, _Table):
        return {name: np.asarray(leaf[name]) for name in leaf.columns}
    return np.asarray(leaf)


def _convert_pandas(arguments: FitArguments) -> FitArguments:
    """Replace numeric pandas objects in `x` and `y` by arrays, where that changes no fit."""
    names = [name for name in ("x", "y") if hasattr(arguments.get(name), "iloc")]
    # `fit` rejects indices that differ, also those of any columns in a dict.
    if not names or isinstance(arguments.get("x"), dict):
        return arguments
    if not arguments[names[0]].index.equals(arguments[names[-1]].index):
        return arguments
    converted = dict(arguments)
    if "y" in names:
        converted["y"] = arguments["y"].to_numpy()
    if "x" in names:
        x = arguments["x"]
        table = x if x.ndim == 2 else x.to_frame("x" if x.name is None else x.name)
        is_numeric = all(isinstance(dtype, np.dtype) for dtype in table.dtypes)
        has_names = table.columns.is_unique and all(isinstance(name, str) for name in table.columns)
        if is_numeric and has_names:
            converted["x"] = _split_table(table)
    return converted


class _NotStackableError(Exception):
    """Some data sets differ in structure or shape, or hold something other than numbers."""


def _stack_dicts(dicts: Sequence[FitArguments], is_top_level: bool = True) -> FitArguments:
    """Stack the arrays of nested dicts along a new first axis."""
    if len(set(map(tuple, dicts))) > 1:
        raise _NotStackableError
    stack: FitArguments = {}
    for name in dicts[0]:
        values = [arguments[name] for arguments in dicts]
        types = set(map(type, values))
        if types == {dict}:
            stack[name] = _stack_dicts(values, is_top_level=False)
            continue
        if types != {np.ndarray} or len({(value.shape, value.dtype) for value in values}) > 1:
            raise _NotStackableError
        if values[0].dtype.kind not in "biuf" and not (is_top_level and name == "groups"):
            raise _NotStackableError
        stack[name] = collapse_equal_rows(np.array(values))
    return stack


def _pad_rows(rows: dict[int, np.ndarray], row_count: int) -> np.ndarray:
    """Return vectors of any lengths as the rows of one matrix, which is text if any of them is."""
    is_numeric = all(row.dtype.kind in "biuf" for row in rows.values())
    shape = (row_count, max(1, *map(len, rows.values())))
    matrix = np.zeros(shape) if is_numeric else np.full(shape, "", object)
    for index, row in rows.items():
        matrix[index, : len(row)] = row if is_numeric else row.astype(str)
    return matrix
