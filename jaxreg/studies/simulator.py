"""A user's ``simulate(key, scenario)``, traced for each scenario and mapped over keys."""

from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import UInt64

from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.random import resolve_seed
from jaxreg.engine.run import map_batched
from jaxreg.means.jaxprs import compute_fingerprint
from jaxreg.studies.datasets import (
    DatasetSize,
    FitArguments,
    SimulatedStack,
    collapse_equal_rows,
    iterate_leaves,
    map_leaves,
)
from jaxreg.studies.randomness import GeneratorMonitor, are_arrays_equal
from jaxreg.studies.scenarios import Scenario, format_location
from jaxreg.studies.simulator_base import Simulator
from jaxreg.studies.simulator_output import measure_output, read_output

_NUMPY_HINT = (
    "To use NumPy, SciPy or plain Python instead, write `simulate(rng, scenario)`: a first "
    "parameter named `rng` gets a `numpy.random.Generator`."
)
# Within each value of this context, JAX traces again any jitted function that a simulator calls.
_RETRACE_CONTEXT = jax.make_user_context()
_MAX_RETRACE_COUNT = 10
_PROBE_SEEDS = np.arange(2, dtype=np.uint64)


@dataclass(frozen=True)
class _Program:
    """What a simulator computes in one scenario. Equal ones share their compiled code."""

    jaxpr: ClosedJaxpr = field(compare=False)
    fingerprint: bytes | object
    """A unique object, if the program holds something that cannot be compared."""

    def __call__(self, operand: None, key_data: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(self.jaxpr)(key_data)

    @property
    def is_comparable(self) -> bool:
        return isinstance(self.fingerprint, bytes)


class _Trace(NamedTuple):
    program: _Program
    template: FitArguments
    """The arguments of `fit`, with a placeholder for each output of the program."""

    def get_constants(self) -> dict[str, np.ndarray]:
        """Return the arguments of `fit` that are not outputs of the program."""
        return {
            str(path): np.asarray(leaf)
            for path, leaf in iterate_leaves(self.template)
            if not isinstance(leaf, jax.ShapeDtypeStruct)
        }


class JaxSimulator(Simulator):
    """A function ``simulate(key, scenario)`` that makes one data set."""

    def __init__(self, simulate: Callable[..., object]) -> None:
        super().__init__(simulate)
        self._traces: dict[str, _Trace] = {}

    def _check_and_measure(self, scenario: Scenario) -> DatasetSize:
        size = measure_output(self._get_trace(scenario).template, scenario)
        self._check_randomness(scenario)
        return size

    def draw_datasets(self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]) -> SimulatedStack:
        """Make one data set from each seed."""
        return _evaluate_trace(self._get_trace(scenario), scenario, seeds)

    def _check_randomness(self, scenario: Scenario) -> None:
        """Raise if tracing again draws from another generator, or gives other data."""
        trace = self._get_trace(scenario)
        monitor = GeneratorMonitor(self._simulate)
        for index in range(_MAX_RETRACE_COUNT):
            state = monitor.get_state()
            with _RETRACE_CONTEXT(index):
                new_trace = self._trace_simulator(scenario)
            has_drawn = monitor.get_state() != state
            if not _are_traces_equal(trace, new_trace, scenario):
                break
            # A discrete draw may repeat by chance, and another thread may advance a generator.
            needs_retrace = index + 1 < _MAX_RETRACE_COUNT and monitor.creates_generators
            if not has_drawn and not (needs_retrace and trace.program.is_comparable):
                return
        raise ValueError(
            f"`simulate` has randomness that does not come from `key`{format_location(scenario)}, "
            "such as a draw from `np.random`, a `Generator` or `random`. JAX would make that draw "
            "once for all data sets. Draw with `jax.random` from `key`, and make any fixed "
            f"design outside `simulate`. {_NUMPY_HINT}"
        )

    def _get_trace(self, scenario: Scenario) -> _Trace:
        """Cache only the latest trace, since a scenario's blocks are consecutive."""
        traces = self._traces
        name = repr(scenario)
        if name not in traces:
            traces = {name: self._trace_simulator(scenario)}
            self._traces = traces
        return traces[name]

    def _trace_simulator(self, scenario: Scenario) -> _Trace:
        template: FitArguments = {}

        def compute_outputs(key_data: jax.Array) -> list[jax.Array]:
            key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
            arguments = read_output(self._simulate(key, dict(scenario)))
            template.update(map_leaves(_make_placeholder, arguments))
            return [leaf for _, leaf in iterate_leaves(arguments) if isinstance(leaf, jax.Array)]

        try:
            with _use_fixed_config():
                jaxpr = jax.make_jaxpr(compute_outputs)(np.zeros(2, np.uint32))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "`simulate` must be written with JAX: draw with `jax.random` from `key`, compute "
                "with `jax.numpy`, and use `jax.numpy.where` for `if`. Shapes may depend on the "
                f"scenario, but not on the draws. {_NUMPY_HINT}"
            ) from error
        except Exception as error:
            error.add_note(f"Raised by `simulate(key, scenario)`{format_location(scenario)}.")
            if isinstance(error, AttributeError | TypeError):
                error.add_note(f"Its first argument is a JAX key. {_NUMPY_HINT}")
            raise
        if not _depends_on_key(jaxpr):
            raise ValueError(
                f"`simulate` makes no use of `key`{format_location(scenario)}, so every data "
                f"set would be the same. Draw with `jax.random`. {_NUMPY_HINT}"
            )
        return _Trace(_Program(jaxpr, _compute_fingerprint(jaxpr)), template)


@contextmanager
def _use_fixed_config() -> Generator[None]:
    # `threefry_partitionable` fixes the draws, whatever the user's own setting.
    with jax.enable_x64(True), jax.threefry_partitionable(True):
        yield


def _are_traces_equal(first: _Trace, second: _Trace, scenario: Scenario) -> bool:
    if first.program == second.program:
        return are_arrays_equal(first.get_constants(), second.get_constants())
    arrays = [
        _evaluate_trace(trace, scenario, _PROBE_SEEDS).get_arrays() for trace in (first, second)
    ]
    return are_arrays_equal(*arrays)


def _evaluate_trace(
    trace: _Trace, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]
) -> SimulatedStack:
    size = measure_output(trace.template, scenario)
    cost = ElementCost(
        8 * size.value_count,
        size.chunk_length,
        # Full optimization triples the time to compile `jax.random`, and does not speed it up.
        mode="quick compilation",
        # A simulator that calls back to the host may not expect two calls at once.
        is_thread_safe=trace.program.is_comparable,
    )
    batch = ElementBatch(None, resolve_seed(seeds, len(seeds))[1], cost, context=_use_fixed_config)
    outputs = iter(fetch_arrays(map_batched(trace.program, batch)))

    def fill_placeholder(leaf: object) -> object:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return collapse_equal_rows(next(outputs))
        return leaf[None] if isinstance(leaf, np.ndarray) else leaf

    return SimulatedStack(map_leaves(fill_placeholder, trace.template))


def _compute_fingerprint(jaxpr: ClosedJaxpr) -> bytes | object:
    text = str(jaxpr)
    if "callback" not in text:
        # A key from outside the function cannot be read as an array.
        with suppress(TypeError):
            return compute_fingerprint(jaxpr, text)
    return object()


def _depends_on_key(jaxpr: ClosedJaxpr) -> bool:
    """Return whether any output depends on the only input."""
    dependent_ids = {id(jaxpr.jaxpr.invars[0])}
    for equation in jaxpr.jaxpr.eqns:
        if not dependent_ids.isdisjoint(map(id, equation.invars)):
            dependent_ids.update(map(id, equation.outvars))
    return not dependent_ids.isdisjoint(map(id, jaxpr.jaxpr.outvars))


def _make_placeholder(leaf: object) -> object:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf
