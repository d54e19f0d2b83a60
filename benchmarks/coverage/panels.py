"""The coverage of a slope's 95% interval with absorbed effects, and under two-way clustering."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import jaxreg
from jaxreg.families import Gaussian, Poisson

# Each design has this many draws of x, which share the data sets equally.
X_COUNT = 5
DATASET_COUNT = 1000
TUNING_SIZES = ((30, 2), (30, 3), (30, 10), (10, 40))
HELD_OUT_SIZES = ((50, 4), (100, 6), (15, 15))
BOOTSTRAPPED_SIZE = (50, 4)
NOISES = ("even", "uneven", "AR 0.5", "AR 0.8, treatment", "Poisson", "overdispersed")
TWO_WAY_NOISES = ("independent", "firm", "firm and year", "a fifth of firms treated")


def draw_series(rng: np.random.Generator, coefficient: float, shape: tuple[int, ...]) -> np.ndarray:
    """Return stationary autoregressions of variance 1, along the last axis."""
    innovations = rng.normal(size=shape)
    innovations[..., 1:] *= np.sqrt(1 - coefficient**2)
    return np.asarray(lfilter([1], [1, -coefficient], innovations))


def iterate_panels(
    size: tuple[int, int], noise: str, dataset_count: int
) -> Iterator[tuple[jaxreg.Linear, dict[str, np.ndarray], np.ndarray]]:
    """Yield a model, a table and a stack of responses, in which the slope of x is 0."""
    rng = np.random.default_rng([*size, NOISES.index(noise)])
    firm, year = np.indices(size).reshape(2, -1)
    shape = (dataset_count // X_COUNT, *size)
    coefficient = float(noise[3:6]) if noise.startswith("AR") else 0
    for _ in range(X_COUNT):
        x = draw_series(rng, coefficient, size)
        if noise.endswith("treatment"):
            x = np.arange(size[1]) >= rng.integers(1, 2 * size[1] - 1, size=(size[0], 1))
        effects = rng.normal(size=(size[0], 1)) + rng.normal(size=size[1])
        errors = draw_series(rng, coefficient, shape) * (0.2 + abs(x) if noise == "uneven" else 1)
        y = effects + errors
        family = Gaussian()
        if noise in ("Poisson", "overdispersed"):
            family = Poisson()
            mixing = rng.gamma(2, 0.5, shape) if noise == "overdispersed" else np.ones(shape)
            y = rng.poisson(np.exp(1 + effects / 2) * mixing)
        table = {"x": x.ravel().astype(float), "firm": firm, "year": year}
        yield jaxreg.Linear("~ x | firm + year", family=family), table, y.reshape(len(y), -1)


def measure_coverage(limits: list[np.ndarray]) -> float:
    """Return the percentage of the last parameter's intervals that hold 0."""
    lower, upper = np.concatenate(limits)[:, -1].T
    return 100 * float(np.mean((lower <= 0) & (upper >= 0)))


def audit_absorbed(size: tuple[int, int], noise: str) -> dict[str, object]:
    """Return one row of the table of absorbed effects."""
    limits: dict[str, list[np.ndarray]] = {}
    for index, (model, table, y) in enumerate(iterate_panels(size, noise, DATASET_COUNT)):
        fits = jaxreg.fit_many(model, y=y, data=table)
        grouped = jaxreg.fit_many(model, y=y, data=table, groups="firm")
        limits.setdefault("classical", []).append(fits.interval(covariance="classical"))
        limits.setdefault("default", []).append(fits.interval())
        limits.setdefault('groups="firm"', []).append(grouped.interval())
        if size == BOOTSTRAPPED_SIZE and model.is_closed_form:
            for label, stack in (("bootstrap", fits), ("bootstrap, groups", grouped)):
                boot = jaxreg.bootstrap(stack, 399, seed=index)
                limits.setdefault(label, []).append(boot.interval())
    row = {"Firms × years": f"{size[0]} × {size[1]}", "Noise": noise}
    return row | {label: measure_coverage(values) for label, values in limits.items()}


def audit_two_way(size: tuple[int, int], noise: str) -> dict[str, object]:
    """Return one row of the table of two-way clustering."""
    rng = np.random.default_rng([*size, TWO_WAY_NOISES.index(noise)])
    firm, year = np.indices(size).reshape(2, -1)

    def draw_values(count: int) -> np.ndarray:
        values = rng.normal(size=(count, *size))
        if noise != "independent":
            values += rng.normal(size=(count, size[0], 1))
        if noise not in ("independent", "firm"):
            values += rng.normal(size=(count, 1, size[1]))
        return values.reshape(count, -1)

    limits: dict[str, list[np.ndarray]] = {"cluster": [], "cr2": [], "auto": []}
    for x in draw_values(X_COUNT):
        table = {"x": firm < size[0] / 5 if "treated" in noise else x, "firm": firm, "year": year}
        y = draw_values(DATASET_COUNT // X_COUNT)
        fits = jaxreg.fit_many(jaxreg.Linear("~ x"), y=y, data=table, groups=["firm", "year"])
        for kind, values in limits.items():
            values.append(fits.interval(covariance=kind))
    row = {"Firms × years": f"{size[0]} × {size[1]}", "Shared errors": noise}
    return row | {kind: measure_coverage(values) for kind, values in limits.items()}


def run_audit(store: Path) -> dict[str, pd.DataFrame]:
    """Return the tables. They take a few minutes, so nothing is stored."""
    tables = {}
    for label, sizes in (("tuning", TUNING_SIZES), ("held-out", HELD_OUT_SIZES)):
        rows = [audit_absorbed(size, noise) for size in sizes for noise in NOISES]
        tables[f"Absorbed effects, {label} sizes"] = pd.DataFrame(rows)
    sizes = ((10, 10), (30, 10), (40, 40))
    rows = [audit_two_way(size, noise) for size in sizes for noise in TWO_WAY_NOISES]
    return tables | {"Two-way clustering": pd.DataFrame(rows)}
