"""Detecting that a simulator draws from some generator other than the one that it is given."""

import pickle
import random
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType

import numpy as np
from jaxtyping import Float, UInt64

from jaxreg.data.functions import get_code_names
from jaxreg.studies.datasets import DataSets, DatasetSize
from jaxreg.studies.descriptions import is_library
from jaxreg.studies.scenarios import Scenario, format_location
from jaxreg.studies.source_code import get_string_constants, get_variables

_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_CONSTRUCTOR_NAMES = {"default_rng", "Generator", "RandomState", "Random", "SystemRandom"}
_SEEDING_NAMES = _CONSTRUCTOR_NAMES | {"seed", "key", "PRNGKey", "random_state"}
_MAX_DEPTH = 5
_MAX_CONTAINER_LENGTH = 100
# The test for fixed noise simulates this many data sets, and regresses some rows on a basis.
_PROBE_COUNT = 64
_MAX_PROBE_VALUES = 2**17
_PROBE_ROW_COUNT = 20
_MAX_BASIS_SIZE = 40
_MAX_DEGREE = 8
# Residuals below these fractions, of the pooled residual and of y, count as 0.
_NOISE_RATIO = 1e-3
_ROUNDING_RATIO = 1e-9


class GeneratorMonitor:
    """Observes the global generators, and any others that a simulator refers to."""

    def __init__(self, simulate: object) -> None:
        self.creates_generators = False
        """Whether the simulator may construct generators, which cannot be observed."""
        self.sets_seed = False
        """Whether the simulator may seed a generator or a JAX key of its own."""
        self._generators: list[object] = []
        self._visited: dict[int, object] = {}
        self._find_generators(simulate, _MAX_DEPTH)

    def get_state(self) -> bytes:
        """Return a value that changes whenever one of the generators is drawn from."""
        global_states = [np.random.get_state(legacy=False), random.getstate()]
        return pickle.dumps([global_states, self._generators])

    def _find_generators(self, value: object, depth: int) -> None:
        if id(value) in self._visited or depth < 0:
            return
        self._visited[id(value)] = value
        if type(value) in _GENERATOR_TYPES:
            self._generators.append(value)
            return
        if isinstance(value, FunctionType):
            names = set(get_code_names(value.__code__))
            self.creates_generators |= bool(_CONSTRUCTOR_NAMES & names)
            if not is_library(value):
                keywords = get_string_constants(value.__code__)
                self.sets_seed |= bool(_SEEDING_NAMES & (names | keywords))
        for child in _get_children(value):
            self._find_generators(child, depth - 1)


def check_noise_varies(
    simulate: object,
    draw: Callable[[Scenario, UInt64[np.ndarray, " m"]], DataSets],
    scenario: Scenario,
    size: DatasetSize,
) -> None:
    """Raise if `simulate` sets a seed of its own, and every data set has the same noise.

    Repeating a call cannot detect this, since a fixed seed repeats, as it does for a fixed design.
    """
    if size.value_count > _MAX_PROBE_VALUES or not GeneratorMonitor(simulate).sets_seed:
        return
    arrays = draw(scenario, np.arange(_PROBE_COUNT, dtype=np.uint64)).get_arrays()
    y = arrays.pop("y", None)
    y = y if y is not None and y.dtype.kind in "biuf" else arrays.pop("data/y", None)
    if y is None or y.dtype.kind not in "biuf" or y[0].size != size.row_count:
        return
    rows = np.unique(np.linspace(0, size.row_count - 1, _PROBE_ROW_COUNT).astype(int))
    columns = [
        np.broadcast_to(array, (_PROBE_COUNT, *array.shape[1:]))
        .reshape(_PROBE_COUNT, size.row_count, -1)[:, rows]
        .astype(float)
        for array in [y, *arrays.values()]
        if array.dtype.kind in "biuf" and array[0].size % size.row_count == 0
    ]
    values = np.concatenate(columns, axis=-1)
    if np.isfinite(values).all() and _has_fixed_noise(values[..., 1:], values[..., 0]):
        raise ValueError(
            f"`simulate` gives every data set the same noise{format_location(scenario)}: it sets "
            "a seed of its own, so that randomness does not come from `key` or `rng`. Draw the "
            "noise with `jax.random` from `key`, or write `simulate(rng, scenario)` and draw it "
            "from `rng`. To hold the noise fixed on purpose, draw it outside `simulate`."
        )


def _has_fixed_noise(
    x: Float[np.ndarray, "datasets rows columns"], y: Float[np.ndarray, "datasets rows"]
) -> bool:
    """Return whether `y` is a function of `x` within each row, but not across the rows."""
    x = x[..., np.ptp(x, axis=(0, 1)) > 0]
    if x.shape[-1] > _MAX_BASIS_SIZE:
        return False
    scaled = (x - x.mean(axis=(0, 1))) / x.std(axis=(0, 1))
    powers = [scaled**degree for degree in range(2, _MAX_DEGREE + 1)]
    terms = [np.ones_like(y)[..., None], scaled, abs(x) / abs(x).max(axis=(0, 1)), *powers]
    basis = np.concatenate(terms, axis=-1)[..., : _MAX_BASIS_SIZE + 1]
    row_residuals = [_compute_residual(basis[:, row], y[:, row]) for row in range(y.shape[1])]
    pooled_residual = _compute_residual(basis.reshape(y.size, -1), y.ravel())
    has_noise = pooled_residual > _ROUNDING_RATIO * abs(y).max()
    return bool(has_noise and max(row_residuals) < _NOISE_RATIO * pooled_residual)


def _compute_residual(basis: Float[np.ndarray, "n k"], y: Float[np.ndarray, " n"]) -> float:
    """Return the sd of the residuals of least squares."""
    return float(np.std(y - basis @ np.linalg.lstsq(basis, y)[0]))


def are_arrays_equal(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    """Return whether two simulations gave the same arrays, to rounding."""
    if first.keys() != second.keys():
        return False
    for name, array in first.items():
        other = second[name]
        if array.shape != other.shape or array.dtype.kind != other.dtype.kind:
            return False
        if array.dtype.kind == "f":
            # Threads may sum in any order.
            magnitude = np.abs(array[np.isfinite(array)]).max(initial=0)
            tolerance = 100 * np.finfo(array.dtype).eps * magnitude
            if not np.allclose(array, other, rtol=0, atol=tolerance, equal_nan=True):
                return False
        elif not np.array_equal(array.astype(str), other.astype(str)):
            return False
    return True


def _get_children(value: object) -> list[object]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, dict | list | tuple):
        if len(value) > _MAX_CONTAINER_LENGTH:
            return []
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, FunctionType) and not is_library(value):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*get_variables(value).values(), *defaults]
    if isinstance(value, ModuleType | type) and is_library(value):
        return []
    return list(getattr(value, "__dict__", {}).values())
