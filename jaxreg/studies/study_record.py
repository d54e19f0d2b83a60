"""The data behind a `Study`: the records of each scenario, and how to simulate them again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.storage.values import Record
from jaxreg.studies.blocks import StudyConfig
from jaxreg.studies.records import P_VALUE, TEST, Records
from jaxreg.studies.scenarios import Scenario, read_scenario


class Cell(NamedTuple):
    """One scenario, method and parameter: a row of `Study.summary`."""

    scenario: Scenario
    records: Records
    label: str
    name: str
    selection: tuple[int, int, slice | np.ndarray]
    """The index into `records` of the method, the parameter and the replications that were run."""
    is_test: bool
    """Whether the first of its values is a p-value, and the others are NaN."""

    @property
    def truth(self) -> float:
        """The true value; NaN for a test of no one parameter, or if it is simulated."""
        has_none = self.records.truths is not None or (self.is_test and self.name == TEST)
        return np.nan if has_none else self.records.truth[self.name]

    @property
    def true_values(self) -> Float[np.ndarray, " replications"]:
        """The true value in each replication."""
        records = self.records
        if records.truths is None or self.name not in records.truth:
            return np.full(len(records.status[self.selection]), self.truth)
        return records.truths[list(records.truth).index(self.name), self.selection[2]]

    @property
    def values(self) -> Float[np.ndarray, "replications 4"]:
        """The `FIELDS`, which a test lacks."""
        values = self.records.values[self.selection]
        return np.full(values.shape, np.nan) if self.is_test else values

    @property
    def p_values(self) -> Float[np.ndarray, " replications"]:
        """A test's, with NaN for a failure."""
        values = self.records.values[self.selection][:, 0]
        return values if self.is_test else np.full(len(values), np.nan)

    @property
    def ranks(self) -> Float[np.ndarray, " replications"]:
        """The share of a posterior's draws below a simulated truth, or else NaN."""
        if self.records.ranks is None:
            return np.full(len(self.records.status[self.selection]), np.nan)
        return self.records.ranks[self.selection]


@dataclass(frozen=True, eq=False)
class StudyRecord:
    """The scenarios of a study, with their results."""

    scenarios: tuple[Scenario, ...]
    level: float
    seed: int
    results: tuple[Records, ...]
    """The records of each of `scenarios`."""
    config: StudyConfig | None = None
    """The simulator and the methods, or None for a study that was loaded."""
    notes: tuple[str, ...] = ()

    def iterate_cells(self) -> Iterator[Cell]:
        """Yield each scenario, method and parameter for which a replication has been run."""
        for scenario, records in zip(self.scenarios, self.results, strict=True):
            names = list(records.truth)
            is_missing = records.is_missing
            for method, parameter in records.scored_indices:
                replications = slice(None)
                if is_missing[method].any():
                    replications = np.flatnonzero(~is_missing[method])
                    if not len(replications):
                        continue
                selection = (method, parameter, replications)
                is_single_test = records.has_category(method, parameter, TEST)
                is_test = is_single_test or records.has_category(method, parameter, P_VALUE)
                name = TEST if is_single_test else names[parameter]
                yield Cell(scenario, records, records.labels[method], name, selection, is_test)

    def filter_scenarios(self, scenario: Scenario | None) -> Self:
        """Keep the scenario that equals `scenario`, or else all those that have its entries."""
        if scenario is None:
            return self
        entries = read_scenario(scenario)
        candidates = list(enumerate(self.scenarios))
        indices = [k for k, candidate in candidates if entries == candidate]
        indices = indices or [
            k for k, candidate in candidates if entries.items() <= candidate.items()
        ]
        if not indices:
            raise ValueError(
                f"No scenario has {scenario}. They are {format_truncated_list(self.scenarios)}."
            )
        scenarios = tuple(self.scenarios[k] for k in indices)
        return replace(self, scenarios=scenarios, results=tuple(self.results[k] for k in indices))

    def select_scenario(self, scenario: Scenario | None) -> Self:
        """Keep the one scenario that `scenario` matches, and raise if it matches several."""
        matches = self.filter_scenarios(scenario)
        if len(matches.scenarios) > 1:
            raise ValueError(
                f"`scenario` must select one of {format_truncated_list(matches.scenarios)}; got "
                f"{scenario!r}."
            )
        return matches

    def serialize(self) -> tuple[Record, dict[str, np.ndarray]]:
        """Return the header and the arrays of a file. They omit `config`, which holds code."""
        serialized = [records.serialize() for records in self.results]
        header = {
            "scenarios": self.scenarios,
            "level": self.level,
            "seed": self.seed,
            "remarks": self.notes,
            "records": [scenario_header for scenario_header, _ in serialized],
        }
        arrays = {
            f"{index}/{name}": array
            for index, (_, scenario_arrays) in enumerate(serialized)
            for name, array in scenario_arrays.items()
        }
        return header, arrays

    @classmethod
    def deserialize(cls, header: Record, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return the record that `serialize` converted to `header` and `arrays`."""
        scenario_arrays: list[dict[str, np.ndarray]] = [{} for _ in header["records"]]
        for path, array in arrays.items():
            index, name = path.split("/")
            scenario_arrays[int(index)][name] = array
        results = tuple(map(Records.deserialize, header["records"], scenario_arrays))
        scenarios = tuple(map(read_scenario, header["scenarios"]))
        notes = tuple(header["remarks"])
        return cls(scenarios, header["level"], header["seed"], results, notes=notes)
