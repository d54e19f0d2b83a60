"""The coverage of the default interval for `noise_sd`, which a fit and its bootstrap share."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.coverage import simulation

DATASET_COUNT = 4000


class Design(NamedTuple):
    """With `group_sizes`, half of the noise's variance is common to a group."""

    row_count: int
    noise: str = "Gaussian"
    scale: str = "1"
    x: str = "normal"
    predictor_count: int = 1
    group_sizes: tuple[int, ...] | None = None

    @property
    def name(self):
        parts = [f"n={self.row_count}", f"{self.noise} noise"]
        if self.scale != "1":
            parts.append(f"scale {self.scale}")
        if self.x != "normal":
            parts.append(f"{self.x} x")
        if self.predictor_count > 1:
            parts.append(f"{self.predictor_count} predictors")
        if self.group_sizes:
            sizes = " to ".join(map(str, sorted({min(self.group_sizes), max(self.group_sizes)})))
            parts.append(f"{len(self.group_sizes)} groups of {sizes}")
        return ", ".join(parts)

    def simulate_fits(self, dataset_count):
        """Return the fits, and the root mean square of the noise's sd over each one's rows."""
        rng = simulation.make_rng(self.name)
        shape = dataset_count, self.row_count
        groups = simulation.make_groups(self.group_sizes)
        x = simulation.PREDICTORS[self.x](
            simulation.draw_normals(rng, (*shape, self.predictor_count), groups)
        )
        noise = simulation.NOISE[self.noise]
        values = noise.rvs(shape, random_state=rng) - noise.mean()
        if groups is not None:
            effects = noise.rvs((dataset_count, groups.max() + 1), random_state=rng) - noise.mean()
            values = (values + effects[:, groups]) / np.sqrt(2)
        scales = simulation.SCALES[self.scale](x[..., 0])
        fits = jaxreg.fit_many(jaxreg.Linear(), x, scales * values / noise.std(), groups=groups)
        return fits, np.sqrt((scales**2).mean(axis=-1))


def make_grouped_design(group_sizes, *settings):
    return Design(sum(group_sizes), *settings, group_sizes=group_sizes)


TUNING_DESIGNS = [
    *(Design(row_count) for row_count in (15, 40, 200)),
    Design(40, predictor_count=5),
    Design(40, "uniform"),
    Design(40, "Laplace"),
    *(Design(row_count, "exponential") for row_count in (15, 40, 200)),
    Design(40, "exponential", predictor_count=5),
    Design(40, scale="|x|"),
    *(Design(row_count, scale="|x|", x="lognormal") for row_count in (40, 400)),
    Design(40, "exponential", "|x|"),
    Design(40, "exponential", "|x|", "lognormal"),
    make_grouped_design((8,) * 5),
    make_grouped_design((8,) * 10),
    make_grouped_design((8,) * 10, "exponential"),
    make_grouped_design((1, 2, 4, 8, 16) * 4, "Gaussian", "1", "lognormal"),
    Design(40, "t(3)"),
]
HELD_OUT_DESIGNS = [
    Design(100, predictor_count=30),
    Design(50, "gamma(2)", x="uniform"),
    Design(60, "logistic", "exp(x/2)", predictor_count=3),
    Design(40, "Laplace", "0.2 + x", "lognormal"),
    Design(1000, "exponential", "exp(x/2)"),
    make_grouped_design((2,) * 20, "Laplace"),
    make_grouped_design((3, 5, 20) * 5, "gamma(2)", "exp(x/2)"),
    Design(40, "t(5)"),
    Design(400, "t(3)"),
    *(Design(row_count, "lognormal") for row_count in (40, 400)),
]


def audit_design(design):
    """Return the row of `design` in the report."""
    fits, truth = design.simulate_fits(DATASET_COUNT)
    default, classical = (
        fits.record.compute_nuisance_intervals(0.025, kind)["noise_sd"].limits
        for kind in ("auto", "classical")
    )
    return {
        "Design": design.name,
        "Default": simulation.measure_coverage(default, truth),
        "Classical": simulation.measure_coverage(classical, truth),
        "Median width": f"{np.median(np.diff(default) / np.diff(classical)):.2f}",
    }


def run_audit(store_directory: Path) -> dict[str, pd.DataFrame]:
    """Return the tables by title. The audit is short, so it stores nothing."""
    return {
        f"noise_sd: {title} designs": pd.DataFrame(map(audit_design, designs))
        for title, designs in (("tuning", TUNING_DESIGNS), ("held-out", HELD_OUT_DESIGNS))
    }
