"""The coverage of a quantile's default intervals, from the median to the 2% point."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import jaxreg
from benchmarks.coverage import simulation
from jaxreg.families import Quantile

DATASET_COUNT = 2000
BOOTSTRAP_DATASET_COUNT = 300
RESAMPLE_COUNT = 199


class Design(NamedTuple):
    """The true quantile is 0 at every x."""

    q: float
    noise: str = "Gaussian"
    scale: str = "1"
    x: str = "normal"
    row_count: int = 500
    predictor_count: int = 1
    group_count: int = 0
    is_bootstrapped: bool = False

    @property
    def name(self):
        parts = [f"q={self.q}", f"n={self.row_count}", f"{self.noise} noise"]
        if self.scale != "1":
            parts.append(f"scale {self.scale}")
        if self.x != "normal":
            parts.append(f"{self.x} x")
        if self.predictor_count > 1:
            parts.append(f"{self.predictor_count} predictors")
        if self.group_count:
            parts.append(f"{self.group_count} groups")
        return ", ".join(parts)

    def simulate_fits(self, dataset_count):
        rng = simulation.make_rng(self.name)
        shape = dataset_count, self.row_count
        groups = np.arange(self.row_count) % self.group_count if self.group_count else None
        x = simulation.PREDICTORS[self.x](
            simulation.draw_normals(rng, (*shape, self.predictor_count), groups)
        )
        noise = simulation.NOISE[self.noise]
        if groups is None:
            values = noise.rvs(shape, random_state=rng)
        else:
            values = noise.ppf(stats.norm.cdf(simulation.draw_normals(rng, shape, groups)))
        y = (values - noise.ppf(self.q)) * simulation.SCALES[self.scale](x[..., 0])
        return jaxreg.fit_many(jaxreg.Linear(family=Quantile(self.q)), x, y, groups=groups)


TUNING_DESIGNS = [
    *(
        design
        for q in (0.5, 0.1, 0.02)
        for design in (
            Design(q),
            Design(q, "t(3)", is_bootstrapped=q == 0.02),
            Design(q, "exponential"),
            Design(q, scale="|x|"),
            Design(q, scale="0.2 + x", x="lognormal", is_bootstrapped=q == 0.02),
            Design(q, predictor_count=4),
            Design(q, group_count=25, is_bootstrapped=q == 0.02),
        )
    ),
    Design(0.5, x="rare indicator"),
    Design(0.5, group_count=10),
    Design(0.02, "t(3)", group_count=100),
    Design(0.5, "exponential", row_count=50),
    Design(0.2, row_count=50),
]
HELD_OUT_DESIGNS = [
    Design(0.98, "lognormal"),
    Design(0.97, "Laplace", "exp(x/2)"),
    Design(0.05, "gamma(2)", "0.2 + x", "uniform"),
    Design(0.25, "logistic", "exp(x/2)", predictor_count=4),
    Design(0.95, "gamma(2)", "exp(x/2)", group_count=50),
    Design(0.75, "t(5)", predictor_count=4, group_count=20),
    Design(0.9, "lognormal", row_count=100, is_bootstrapped=True),
    Design(0.5, "Laplace", "exp(x/2)", row_count=100),
]


def audit_design(design):
    """Return the row of `design` in the report."""
    fits = design.simulate_fits(DATASET_COUNT)
    intercept, slope = simulation.measure_coverage(fits.interval()[:, :2], 0)
    released_kind = "cluster" if design.group_count else "classical"
    row = {
        "Design": design.name,
        "Slope": slope,
        "Intercept": intercept,
        "Error ratio": f"{np.median(fits.stderr[:, 1]) / fits.params[:, 1].std():.2f}",
        "Kernel": simulation.measure_coverage(fits.interval(covariance=released_kind)[:, 1], 0),
    }
    if design.is_bootstrapped:
        fits = design.simulate_fits(BOOTSTRAP_DATASET_COUNT)
        # These are the default schemes. Naming them saves a pilot of 1,000 fits for each data set.
        scheme = "cluster" if design.group_count else "pairs"
        limits = jaxreg.bootstrap(fits, RESAMPLE_COUNT, scheme=scheme, seed=0).interval()
        row["Bootstrap intercept"], row["Bootstrap slope"] = simulation.measure_coverage(limits, 0)
    return row


def run_audit(store_directory: Path) -> dict[str, pd.DataFrame]:
    """Return the tables by title. The audit is short, so it stores nothing."""
    return {
        f"Quantiles: {title} designs": pd.DataFrame(map(audit_design, designs))
        for title, designs in (("tuning", TUNING_DESIGNS), ("held-out", HELD_OUT_DESIGNS))
    }
