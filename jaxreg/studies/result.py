"""The result of a Monte Carlo study."""

__lazy_modules__ = ["pandas"]

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from jaxreg.data.settings import check_between, check_choice, check_count
from jaxreg.reports import SummaryMixin, build_summary
from jaxreg.status import describe_failures
from jaxreg.studies.blocks import StudyConfig
from jaxreg.studies.datasets import FitArguments
from jaxreg.studies.functions import FunctionMethod
from jaxreg.studies.performance import (
    compute_measures,
    compute_rejection_rate,
    compute_uniformity_p_value,
    flatten_measures,
)
from jaxreg.studies.power import compute_power_rows
from jaxreg.studies.records import FIELDS, NOT_RUN, P_VALUE, RAISED, TEST, Records
from jaxreg.studies.scenarios import (
    COLUMNS,
    Scenario,
    derive_seeds,
    format_location,
    format_scenario,
)
from jaxreg.studies.study_record import StudyRecord

_PRINTED_COLUMNS = ["bias", "rmse", "coverage", "coverage_mc_error", "median_width"]
_PRINTED_TEST_COLUMNS = ["rejection_rate", "rejection_rate_mc_error"]
_MAX_PRINTED_ROWS = 16
_PRINTED_RATE_ERROR = 0.01
"""A nominal error that prints every rate of a long study with 3 decimals."""


@dataclass(frozen=True, eq=False, repr=False)
class Study(SummaryMixin):
    """The performance of some methods on data sets that were simulated in some scenarios."""

    record: StudyRecord
    """:meta private:"""

    @property
    def scenarios(self) -> tuple[Scenario, ...]:
        """Each scenario, as the dict that the simulator was given."""
        return self.record.scenarios

    @property
    def level(self) -> float:
        """The level of every interval."""
        return self.record.level

    @property
    def seed(self) -> int:
        """The seed that repeats this study."""
        return self.record.seed

    @property
    def methods(self) -> tuple[str, ...]:
        """The methods' labels."""
        return self.record.results[0].labels

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters that were scored, in any scenario."""
        return tuple(dict.fromkeys(cell.name for cell in self.record.iterate_cells()))

    @property
    def n_datasets(self) -> int:
        """The number of replications of each scenario; for an incomplete store, the largest."""
        return int(self._count_replications().max())

    def summary(
        self, *, null: float | Mapping[str, float] = 0.0, failed: str = "count"
    ) -> "pd.DataFrame":
        """Return each method's performance, for each scenario and parameter.

        Every measure is followed by its Monte Carlo standard error, as ``<name>_mc_error``.

        Parameters
        ----------
        null
            `rejection_rate` is how often the interval excludes this: a number, or a dict by name.
            For a test, it is how often the p-value is at most 1 less `level`.
        failed
            ``"count"`` takes a failed replication as a miss. ``"drop"`` gives coverage and the
            other rates among those that succeeded, as bias, errors and widths always are.
        """
        count_failures = check_choice("failed", failed, ("count", "drop")) == "count"
        nulls = self._read_nulls(null)
        cells = list(self.record.iterate_cells())
        has_ranks = any(cell.records.ranks is not None for cell in cells)
        rows = []
        for cell in cells:
            is_failed = cell.records.status[cell.selection] != 0
            measures = compute_measures(
                cell.values, is_failed, cell.true_values, nulls.get(cell.name, 0), count_failures
            )
            if cell.is_test:
                measures = dict.fromkeys(measures, (np.nan, np.nan)) | {
                    "rejection_rate": compute_rejection_rate(
                        cell.p_values, 1 - self.level, count_failures
                    ),
                    "failure_rate": measures["failure_rate"],
                }
            row = {"truth": cell.truth} | flatten_measures(measures)
            if has_ranks:
                row["rank_p_value"] = compute_uniformity_p_value(cell.ranks)
            rows.append(row)
        size = f"{self.n_datasets:,} data set{'' if self.n_datasets == 1 else 's'}"
        title = f"Study of {size}" if self._is_complete() else f"Incomplete study of up to {size}"
        if len(self.scenarios) > 1:
            title += f" in each of {len(self.scenarios):,} scenarios"
        table = pd.DataFrame(rows, self._build_index(), dtype=float)
        subjects = {
            f"tests at {(1 - self.level) * 100:g}%"
            if cell.is_test
            else f"{self.level * 100:g}% intervals"
            for cell in cells
        }
        title += f": {' and '.join(sorted(subjects)) or f'{self.level * 100:g}% intervals'}"
        return build_summary(table, title, {}, self._build_notes(table, count_failures))

    def power(self, null: Scenario, *, alpha: float | None = None) -> "pd.DataFrame":
        """Return the size and power of each test, with their Monte Carlo errors.

        Parameters
        ----------
        null
            The entries, such as ``{"effect": 0}``, of the scenarios in which the hypothesis is
            true. Each other scenario has a row, and is compared with the one that differs from it
            only in those. `adjusted_power` is at the threshold that gives that one a size of
            `alpha`, so it compares tests of unequal size fairly.
        alpha
            By default, 1 less `level`. A failed test rejects nothing.
        """
        alpha = check_between("alpha", 1 - self.level if alpha is None else alpha, 0, 1)
        positions, rows = compute_power_rows(self.record, null, alpha)
        table = pd.DataFrame(rows, self._build_index()[positions], dtype=float)
        title = f"Size and power at {alpha * 100:g}%, against ({format_scenario(null)})"
        return build_summary(table, title, {}, [])

    def rows(self) -> "pd.DataFrame":
        """Return a row for each scenario, method, parameter and replication.

        `status` is a `Status` code, or `studies.RAISED`; 0 is success. `scheme` and `interval`
        name what was used, and `seed` is what the method drew its resamples from. A study of
        tests adds `p_value`. One of posteriors with a simulated truth adds `truth_rank`, the share
        of the draws below it.
        """
        row_index = self._build_index()
        cells = [
            (cell.scenario, cell.records, cell.selection) for cell in self.record.iterate_cells()
        ]
        replications = [
            np.arange(records.replication_count)[index[2]] for _, records, index in cells
        ]
        counts = list(map(len, replications))
        columns: dict[str, ArrayLike] = {}
        for position, name in enumerate(map(str, row_index.names)):
            level = row_index.levels[position]
            if level.dtype.kind in "biuf":
                columns[name] = row_index.get_level_values(name).repeat(counts)
            else:
                codes = row_index.codes[position]
                columns[name] = pd.Categorical.from_codes(codes, level).repeat(counts)
        columns["replication"] = np.concatenate(replications)
        cell_seeds = [
            derive_seeds(self.seed, scenario, cell_replications, "methods")
            for (scenario, _, _), cell_replications in zip(cells, replications, strict=True)
        ]
        columns["seed"] = np.concatenate(cell_seeds).astype(np.int64)
        columns |= self._gather_values()
        columns["status"] = np.concatenate([records.status[index] for _, records, index in cells])
        categories = sorted(
            {category for records in self.record.results for category in records.categories}
            - {"", TEST, P_VALUE}
        )
        for position, name in enumerate(COLUMNS[-2:]):
            category_codes = []
            for _, records, index in cells:
                code_map = np.array(
                    [
                        categories.index(word) if word in categories else -1
                        for word in records.categories
                    ]
                )
                category_codes.append(code_map[records.codes[index][:, position]])
            columns[name] = pd.Categorical.from_codes(
                np.concatenate(category_codes), pd.Index(categories)
            )
        return pd.DataFrame(columns, copy=False)

    def dataset(self, replication: int, scenario: Scenario | None = None) -> FitArguments:
        """Simulate one replication's data again, as a dict of the arguments of `fit`.

        `scenario` needs only enough of its entries to distinguish it from the others.
        """
        config, scenario, replications = self._find_replication(replication, scenario)
        return config.draw_datasets(scenario, replications).get_dataset(0)

    def replay(self, replication: int, method: str, scenario: Scenario | None = None) -> Any:
        """Run one method on one replication again, unstacked.

        Return its `Fit`, `Bootstrap`, `Posterior` or test, or what its function returns. A
        replication that failed raises the error that says why.
        """
        config, scenario, replications = self._find_replication(replication, scenario)
        selected = config.methods[check_choice("method", method, self.methods)]
        data = config.draw_datasets(scenario, replications)
        seed = derive_seeds(self.seed, scenario, replications, "methods")
        if isinstance(selected, FunctionMethod):
            return selected.call_on_dataset(data.get_dataset(0), seed.item(), self.level, scenario)
        return selected.compute_result(data.fit_dataset(selected.model, 0), seed.item())

    def _gather_values(self) -> dict[str, np.ndarray]:
        """Return the numeric columns of `rows`."""
        cells = list(self.record.iterate_cells())
        columns = {"truth": np.concatenate([cell.true_values for cell in cells])}
        for position, name in enumerate(FIELDS):
            columns[name] = np.concatenate([cell.values[:, position] for cell in cells])
        if any(cell.is_test for cell in cells):
            columns["p_value"] = np.concatenate([cell.p_values for cell in cells])
        if any(cell.records.ranks is not None for cell in cells):
            columns["truth_rank"] = np.concatenate([cell.ranks for cell in cells])
        return columns

    def _build_printed_table(self) -> "pd.DataFrame":
        """Return the main measures or, if they have many rows, the coverage of each method."""
        summary = self.summary()
        kinds = {cell.is_test for cell in self.record.iterate_cells()}
        printed = [*_PRINTED_COLUMNS] if kinds != {True} else []
        printed += _PRINTED_TEST_COLUMNS if True in kinds else []
        printed += [name for name in ("rank_p_value", "failure_rate") if name in summary]
        measure = "rejection_rate" if True in kinds else "coverage"
        if len(summary) <= _MAX_PRINTED_ROWS or len(self.methods) == 1:
            errors = summary.filter(like="_mc_error").drop(columns=printed, errors="ignore")
            return build_summary(
                summary[printed],
                summary.attrs["title"],
                {},
                summary.attrs["notes"],
                errors,
            )
        error = summary[f"{measure}_mc_error"].max()
        note = (
            f"The table is of {measure}, with Monte Carlo errors of up to {error:.2g}. `summary()` "
            "has the other measures."
        )
        table = summary[measure].unstack("method").rename_axis(columns=None)
        errors = pd.DataFrame(_PRINTED_RATE_ERROR, table.index, table.columns + "_mc_error")
        notes = [note, *summary.attrs["notes"]]
        return build_summary(table, summary.attrs["title"], {}, notes, errors)

    def _count_replications(self) -> Int[np.ndarray, "scenarios methods"]:
        return np.array(
            [np.count_nonzero(~records.is_missing, axis=1) for records in self.record.results]
        )

    def _is_complete(self) -> bool:
        counts = self._count_replications()
        return bool(counts.min() == counts.max() > 0)

    def _build_index(self) -> "pd.MultiIndex":
        keys = dict.fromkeys(key for scenario in self.scenarios for key in scenario)
        rows = [
            [*map(cell.scenario.get, keys), cell.label, cell.name]
            for cell in self.record.iterate_cells()
        ]
        labels = pd.DataFrame(rows, columns=[*keys, *COLUMNS[:2]])
        # With levels in the order given, pandas treats a grid as sorted, and issues no warning.
        codes, levels = zip(*(column.factorize() for _, column in labels.items()), strict=True)
        return pd.MultiIndex(levels, codes, names=list(labels))

    def _read_nulls(self, null: float | Mapping[str, float]) -> dict[str, float]:
        nulls = null if isinstance(null, Mapping) else dict.fromkeys(self.names, null)
        for name, value in nulls.items():
            check_choice("null", name, self.names)
            check_between("null", value, -np.inf, np.inf)
        return dict(nulls)

    def _find_replication(
        self, replication: int, scenario: Scenario | None
    ) -> tuple[StudyConfig, Scenario, list[int]]:
        if self.record.config is None:
            raise ValueError(
                "A loaded study has no simulator. To replay, call `study` again with "
                f"`seed={self.seed}` and `n_datasets=1`; any replication can then be replayed."
            )
        replications = [check_count("replication", replication, 0)]
        return self.record.config, self.record.select_scenario(scenario).scenarios[0], replications

    def _build_notes(self, table: "pd.DataFrame", count_failures: bool) -> list[str]:
        notes = list(self.record.notes)
        if not self._is_complete():
            counts = self._count_replications()
            notes.append(
                f"A method has from {counts.min():,} to {counts.max():,} replications in a "
                "scenario, and is scored on those. `rows()` lists them."
            )
        for method, label in enumerate(self.methods):
            status = np.concatenate(
                [_get_first_failures(records, method) for records in self.record.results]
            )
            status = status[status != NOT_RUN]
            if not status.any():
                continue
            descriptions = [describe_failures(status[status != RAISED])]
            if raised_count := np.count_nonzero(status == RAISED):
                descriptions.append(f"{raised_count:,} raised an error")
            notes.append(
                f"Replications of {label!r} that failed: {', '.join(filter(None, descriptions))}."
            )
            for scenario, records in zip(self.scenarios, self.record.results, strict=True):
                if label in records.errors:
                    replication, text = records.errors[label]
                    notes[-1] += f" Number {replication}{format_location(scenario)} raised {text}"
                    break
        if table["failure_rate"].any():
            effect = "are left out of coverage, and also"
            if count_failures:
                effect = "count as misses, and are"
            notes.append(f"Failures {effect} left out of bias, errors and widths.")
        if (table["infinite_rate"] > 0).any():
            notes.append("An infinite interval counts as a miss, and is left out of mean width.")
        return notes


def _get_first_failures(records: Records, method: int) -> np.ndarray:
    """Return, for each replication, the status of the first parameter that a method failed on."""
    status = records.status[method, [k for m, k in records.scored_indices if m == method]]
    return np.take_along_axis(status, (status != 0).argmax(axis=0)[None], axis=0)[0]
