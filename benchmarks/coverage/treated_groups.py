"""The coverage of default intervals where a treatment is given to only a few whole groups."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.coverage import simulation
from jaxreg.families import Gaussian, Poisson

DATASET_COUNT = 1000
RESAMPLE_COUNT = 399


class Design(NamedTuple):
    """The first groups are treated. Half of the noise's variance is common to a group."""

    treated_count: int
    group_sizes: tuple[int, ...]
    is_panel: bool = False
    """Whether this is a difference in differences, with a shock for each group and period."""
    treated_scale: float = 1
    has_counts: bool = False

    @property
    def name(self):
        sizes = " to ".join(map(str, sorted({min(self.group_sizes), max(self.group_sizes)})))
        parts = [f"{self.treated_count} of {len(self.group_sizes)} groups of {sizes}"]
        if self.is_panel:
            parts.append("difference in differences")
        if self.treated_scale != 1:
            parts.append(f"treated noise times {self.treated_scale}")
        if self.has_counts:
            parts.append("Poisson")
        return ", ".join(parts)

    def simulate_fits(self, dataset_count):
        """Return the fits, and the true intercept. The effect, which is 0, is the first slope."""
        rng = simulation.make_rng(self.name)
        groups = simulation.make_groups(self.group_sizes)
        is_treated = groups < self.treated_count
        columns = [is_treated]
        noise = simulation.draw_normals(rng, (dataset_count, len(groups)), groups)
        if self.is_panel:
            is_after = np.arange(len(groups)) % 2
            columns = [is_treated * is_after, is_treated, is_after]
            noise += simulation.draw_normals(rng, noise.shape, 2 * groups + is_after)
        y = noise * np.where(is_treated, self.treated_scale, 1)
        if self.has_counts:
            y = rng.poisson(np.exp(2 + y / 3 - 1 / 18))
        model = jaxreg.Linear(family=Poisson() if self.has_counts else Gaussian())
        x = np.broadcast_to(np.column_stack(columns), (*y.shape, len(columns)))
        return jaxreg.fit_many(model, x.astype(float), y, groups=groups), 2 * self.has_counts


TUNING_DESIGNS = [
    Design(2, (8,) * 10),
    Design(3, (8,) * 10),
    Design(2, (8,) * 20),
    Design(3, (8,) * 20),
    Design(4, (8,) * 20),
    Design(3, (8,) * 50),
    Design(2, (4, 20, 8, 12) * 5),
    Design(3, (4, 20, 8, 12) * 5),
    Design(3, (8,) * 20, is_panel=True),
    Design(3, (5,) * 15, has_counts=True),
]
HELD_OUT_DESIGNS = [
    Design(2, (6,) * 50, is_panel=True),
    Design(3, (30, 2, 6, 10, 4) * 3, is_panel=True),
    Design(3, (2, 2, 2, 20, 20, 20) * 2),
    Design(3, (5,) * 30, treated_scale=3),
    Design(2, (5,) * 12, treated_scale=2),
    Design(2, (3, 6, 3, 3) * 5, has_counts=True),
]


def audit_design(design):
    """Return the row of `design` in the report."""
    fits, intercept = design.simulate_fits(DATASET_COUNT)
    boot = jaxreg.bootstrap(fits, RESAMPLE_COUNT, seed=0)
    default, analytic, studentized = (
        simulation.measure_coverage(limits[:, :2], np.array([intercept, 0]))
        for limits in (boot.interval(), fits.interval(), boot.interval(method="studentized"))
    )
    return {
        "Design": design.name,
        "Bootstrap": default[1],
        "Analytic": analytic[1],
        "Studentized": studentized[1],
        "Bootstrap intercept": default[0],
        "Analytic intercept": analytic[0],
    }


def run_audit(store_directory: Path) -> dict[str, pd.DataFrame]:
    """Return the tables by title. The audit is short, so it stores nothing."""
    return {
        f"Few treated groups: {title} designs": pd.DataFrame(map(audit_design, designs))
        for title, designs in (("tuning", TUNING_DESIGNS), ("held-out", HELD_OUT_DESIGNS))
    }
