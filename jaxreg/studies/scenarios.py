"""Scenarios, the truth in each, and the random streams that belong to them."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt64

from jaxreg.data.columns import convert_to_float64
from jaxreg.engine.random import compute_splitmix, resolve_seed

Scenario = dict[str, Any]

MAX_SCENARIOS = 100_000
COLUMNS = (
    "method",
    "parameter",
    "replication",
    "seed",
    "truth",
    "estimate",
    "stderr",
    "lower",
    "upper",
    "status",
    "scheme",
    "interval",
)
"""The columns of a study's rows that follow the scenario's own."""


def read_scenarios(scenarios: object) -> tuple[Scenario, ...]:
    """Return the scenarios of a dict of lists, which is a full grid, or of a list of dicts."""
    if scenarios is None:
        return ({},)
    if isinstance(scenarios, Mapping):
        for name, values in scenarios.items():
            if isinstance(values, str | Mapping | set) or not hasattr(values, "__len__"):
                raise TypeError(
                    f"`scenarios[{name!r}]` must be a list of values; got {values!r}. For one "
                    "value, use a list of one."
                )
        count = math.prod(map(len, scenarios.values()))
        grid = itertools.product(*scenarios.values()) if count <= MAX_SCENARIOS else ()
        raw_scenarios: Iterable[object] = (
            dict(zip(scenarios, values, strict=True)) for values in grid
        )
    elif isinstance(scenarios, list | tuple):
        count = len(scenarios)
        raw_scenarios = scenarios
    else:
        raise TypeError(
            "`scenarios` must be a dict of lists or a list of dicts; got "
            f"{type(scenarios).__name__}."
        )
    if not 0 < count <= MAX_SCENARIOS:
        raise ValueError(f"A study takes from 1 to {MAX_SCENARIOS:,} scenarios; got {count:,}.")
    scenarios_by_content: dict[frozenset[tuple[str, object]], Scenario] = {}
    for scenario in map(read_scenario, raw_scenarios):
        # A table shows a name that a scenario lacks as None, so the two must not both occur.
        content = frozenset(item for item in scenario.items() if item[1] is not None)
        if scenarios_by_content.setdefault(content, scenario) is not scenario:
            raise ValueError(
                f"The scenario {scenario} is listed twice. Raise `n_datasets` instead."
            )
    return tuple(scenarios_by_content.values())


def read_scenario(scenario: object) -> Scenario:
    """Return a copy of one scenario in built-in types, with tuples for lists."""
    if not isinstance(scenario, Mapping) or not all(isinstance(name, str) for name in scenario):
        raise TypeError(f"A scenario must be a dict whose keys are strings; got {scenario!r}.")
    if reserved_names := [name for name in scenario if name in COLUMNS]:
        raise ValueError(
            f"{reserved_names[0]!r} is a column of a study's rows. Rename it in `scenarios`."
        )
    return {name: _convert_to_builtin(name, value) for name, value in scenario.items()}


def _convert_to_builtin(name: str, value: object) -> object:
    """Convert the entry `name` of a scenario to built-in types, with tuples for lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(_convert_to_builtin(name, item) for item in value)
    if not isinstance(value, int | float | str | None) or value != value:
        raise TypeError(
            f"A scenario holds numbers, strings, None and tuples of them; {name!r} is {value!r}. "
            "Pass a string key, and look the object up inside `simulate`."
        )
    return value


def hash_scenario(scenario: Scenario) -> str:
    """Return 16 hexadecimal digits that depend only on the content of `scenario`."""

    def canonicalize(value: object) -> object:
        if isinstance(value, tuple):
            return list(map(canonicalize, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    text = json.dumps({name: canonicalize(scenario[name]) for name in sorted(scenario)})
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_seed(seed: object) -> int:
    """Return a seed as the integer that has the same key. None draws a fresh one."""
    high, low = resolve_seed(seed)[1].tolist()
    return high << 32 | low


def derive_seeds(
    seed: int, scenario: Scenario, replications: Sequence[int] | np.ndarray, stream: str
) -> UInt64[np.ndarray, " m"]:
    """Return a 63-bit seed for each of `replications`, in a `stream` such as "data" or "methods".

    They are terms of a SplitMix64 sequence, so each is computed without the preceding ones.
    """
    start = hashlib.sha256(f"{seed} {hash_scenario(scenario)} {stream}".encode()).digest()[:8]
    return (
        compute_splitmix(np.uint64(int.from_bytes(start)), np.asarray(replications, np.uint64)) >> 1
    )


def read_truth(truth: Any, names: tuple[str, ...] = ()) -> dict[str, float]:
    """Return true values by name. A sequence has one for each of `names`."""
    if hasattr(truth, "keys"):
        truth = dict(truth)
        if not truth or not all(isinstance(name, str) for name in truth):
            raise ValueError(f"`truth` must map names of parameters to numbers; got {truth!r}.")
        names = tuple(truth)
        values = [convert_to_float64(value, "`truth`") for value in truth.values()]
    else:
        values = list(np.atleast_1d(convert_to_float64(truth, "`truth`")))
    if len(values) != len(names) or any(
        np.ndim(value) or not np.isfinite(value) for value in values
    ):
        raise ValueError(
            f"`truth` needs one finite number for each of {', '.join(names)}; got {truth!r}. A "
            "dict may name only some of the parameters."
        )
    return dict(zip(names, map(float, values), strict=True))


def format_scenario(scenario: Scenario) -> str:
    """Return a scenario as short text, such as ``n=15, noise=skewed``."""
    return ", ".join(f"{name}={value}" for name, value in scenario.items())


def format_location(scenario: Scenario) -> str:
    """Return a phrase for messages that identifies `scenario`, or "" if it is empty."""
    return f" in the scenario ({format_scenario(scenario)})" if scenario else ""
