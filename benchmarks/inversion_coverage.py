"""The coverage of the default 95% intervals of `invert`, on simulated calibrations.

Run ``python -m benchmarks.inversion_coverage [fit] [bootstrap] [posterior]``. Each data set has one
new sample at each of three true x. A reading with no solution counts as a miss.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxreg
from jaxreg import Linear, Polynomial

DATASET_COUNTS = {"fit": 4000, "bootstrap": 400, "posterior": 200}


class Design(NamedTuple):
    """A calibration experiment."""

    model: Linear | Polynomial | jaxreg.Curve
    x: np.ndarray
    curve: Callable[[np.ndarray], np.ndarray]
    noise_sd: Callable[[np.ndarray], np.ndarray | float]
    """A function of the true mean."""
    replicates: int = 1
    truth: tuple[float, ...] = (1.5, 5.0, 9.0)


def _compute_line(x: np.ndarray) -> np.ndarray:
    return 1 + 2 * x


def _make_standards(level_count: int, replicate_count: int) -> np.ndarray:
    return np.repeat(np.linspace(1, 10, level_count), replicate_count)


DESIGNS = {
    "Line, 6 rows": Design(Linear(), _make_standards(6, 1), _compute_line, lambda _: 0.5),
    "Line, 18 rows, 3 replicates": Design(
        Linear(), _make_standards(6, 3), _compute_line, lambda _: 0.5, 3
    ),
    "Quadratic, 24 rows": Design(
        Polynomial(2), _make_standards(8, 3), lambda x: 3 * x - 0.08 * x**2, lambda _: 0.3
    ),
    "Michaelis-Menten, 24 rows, 2 replicates": Design(
        jaxreg.curves.michaelis_menten(),
        _make_standards(8, 3),
        lambda x: 20 * x / (4 + x),
        lambda _: 0.3,
        2,
    ),
    "Line, 24 rows, proportional noise": Design(
        Linear(), _make_standards(8, 3), _compute_line, lambda mean: 0.05 * mean
    ),
    "Line, 80 rows, proportional noise, 3 replicates": Design(
        Linear(), _make_standards(10, 8), _compute_line, lambda mean: 0.05 * mean, 3
    ),
    "Line, 24 rows, proportional noise, `noise=Power()`": Design(
        Linear(noise=jaxreg.noise.Power()),
        _make_standards(8, 3),
        _compute_line,
        lambda mean: 0.05 * mean,
    ),
    # No rule was chosen on the designs below.
    "Held out: line, 21 rows in geometric steps, proportional noise": Design(
        Linear(), np.repeat(np.geomspace(1, 10, 7), 3), _compute_line, lambda mean: 0.04 * mean
    ),
    "Held out: quadratic, 30 rows, variance ∝ mean, 2 replicates": Design(
        Polynomial(2),
        _make_standards(10, 3),
        lambda x: 3 * x - 0.08 * x**2,
        lambda mean: 0.1 * np.sqrt(mean),
        2,
    ),
    "Held out: falling line, 16 rows, proportional noise": Design(
        Linear(), _make_standards(8, 2), lambda x: 25 - 2 * x, lambda mean: 0.03 * mean
    ),
    "Held out: Michaelis-Menten, 32 rows, proportional noise": Design(
        jaxreg.curves.michaelis_menten(),
        _make_standards(8, 4),
        lambda x: 20 * x / (8 + x),
        lambda mean: 0.03 * mean,
    ),
}


def measure_coverage(design: Design, source: str) -> np.ndarray:
    """Return the fraction of intervals from `source` that cover each true x."""
    rng = np.random.default_rng(17)
    count = DATASET_COUNTS[source]
    truth = np.array(design.truth)

    def simulate_means(x: np.ndarray, replicates: int) -> np.ndarray:
        mean = design.curve(x)
        return mean + design.noise_sd(mean) * rng.normal(size=(count, len(x))) / np.sqrt(replicates)

    result = jaxreg.fit_many(design.model, design.x, simulate_means(design.x, 1))
    if source == "bootstrap":
        result = jaxreg.bootstrap(result, 999, seed=0)
    elif source == "posterior":
        result = jaxreg.posterior(result, seed=0)
    readings = simulate_means(truth, design.replicates)
    limits = result.invert(readings, replicates=design.replicates).interval()
    return ((limits[..., 0] <= truth) & (truth <= limits[..., 1])).mean(axis=0)


if __name__ == "__main__":
    print("| Design | Source | Data sets | Coverage at x = 1.5, 5, 9 (%) |\n|---|---|--:|---|")
    for source in sys.argv[1:] or DATASET_COUNTS:
        for name, design in DESIGNS.items():
            text = ", ".join(f"{100 * value:.1f}" for value in measure_coverage(design, source))
            print(f"| {name} | {source} | {DATASET_COUNTS[source]:,} | {text} |", flush=True)
