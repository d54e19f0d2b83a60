"""Comparing each test's rejections in a scenario with those where its hypothesis is true."""

from jaxreg.studies.performance import (
    compute_adjusted_power,
    compute_rejection_rate,
    flatten_measures,
)
from jaxreg.studies.scenarios import Scenario, format_scenario, hash_scenario, read_scenario
from jaxreg.studies.study_record import StudyRecord


def compute_power_rows(
    record: StudyRecord, null: Scenario, alpha: float
) -> tuple[list[int], list[dict[str, float]]]:
    """Return the positions of the cells that are tests of a false hypothesis, with their rows."""
    null = read_scenario(null)
    cells = list(record.iterate_cells())
    tests = {
        (hash_scenario(cell.scenario), cell.label, cell.name): cell
        for cell in cells
        if cell.is_test
    }
    if not tests:
        raise ValueError(
            "No method of this study returns a p-value or a test. For intervals, use the "
            "`rejection_rate` of `summary(null=)`."
        )
    positions = []
    rows = []
    for position, cell in enumerate(cells):
        if not cell.is_test or null.items() <= cell.scenario.items():
            continue
        null_scenario = cell.scenario | null
        if (null_cell := tests.get((hash_scenario(null_scenario), cell.label, cell.name))) is None:
            raise ValueError(
                f"`null` gives the scenario ({format_scenario(null_scenario)}), in which the study "
                f"has no test by {cell.label!r}. Add it to `scenarios`."
            )
        measures = {
            "size": compute_rejection_rate(null_cell.p_values, alpha, True),
            "power": compute_rejection_rate(cell.p_values, alpha, True),
            "adjusted_power": compute_adjusted_power(cell.p_values, null_cell.p_values, alpha),
        }
        positions.append(position)
        rows.append(flatten_measures(measures))
    if not rows:
        raise ValueError(
            f"Every scenario has the entries of `null`, {null}, so there is no power to measure. "
            "The size is the `rejection_rate` of `summary()`."
        )
    return positions, rows
