"""A study of pairs bootstraps, its SciPy equivalent, and its cost at a billion refits."""

import numpy as np

import jaxreg
from benchmarks.bootstrap_peers import compute_scipy_limits
from benchmarks.processes import PEAK_MEMORY_CODE, run_python
from benchmarks.timing import add_intercept, format_duration
from jaxreg.studies import Bootstrapped

ROW_COUNT = 50
RESAMPLE_COUNT = 999
TRUTH = {"intercept": 1.0, "x": 2.0}
PAIRS_METHOD = Bootstrapped(jaxreg.Linear(), RESAMPLE_COUNT, scheme="pairs", method="percentile")
LARGE_STUDY_CODE = """
import time
from benchmarks.studies import run_study
run_study(1000)
start = time.perf_counter()
run_study({})
print(time.perf_counter() - start)
"""


def simulate_data(rng, scenario):
    x, noise = rng.normal(size=(2, ROW_COUNT))
    return x, TRUTH["intercept"] + TRUTH["x"] * x + noise


def run_study(n_datasets: int) -> np.ndarray:
    """Run `jaxreg.study`, and return each parameter's coverage and mean width."""
    result = jaxreg.study(
        simulate_data, {"pairs": PAIRS_METHOD}, truth=TRUTH, n_datasets=n_datasets, seed=0
    )
    return result.summary()[["coverage", "width"]].to_numpy()


def score_limits(limits: list[np.ndarray]) -> np.ndarray:
    """Return each parameter's coverage and mean width, from each data set's limits."""
    truth = np.array(list(TRUTH.values()))
    lower, upper = np.moveaxis(limits, -1, 0)
    return np.mean([(lower <= truth) & (truth <= upper), upper - lower], axis=1).T


def run_scipy_loop(n_datasets: int, batch_size: int) -> np.ndarray:
    x, noise = np.random.default_rng(0).normal(size=(2, n_datasets, ROW_COUNT))
    truth = np.array(list(TRUTH.values()))
    y = truth[0] + truth[1] * x + noise
    limits = [
        compute_scipy_limits(add_intercept(x_row), y_row, RESAMPLE_COUNT, batch_size)
        for x_row, y_row in zip(x, y, strict=True)
    ]
    return score_limits(limits)


def run_benchmark(dataset_counts: tuple[int, ...] = (10_010, 100_100, 1_001_002)) -> None:
    """Print the time and peak memory of large studies, each in a new process, on Linux."""
    print("\n| Data sets | Refits | Time | Refits a second | Peak memory |\n|--:|--:|--:|--:|--:|")
    for dataset_count in dataset_counts:
        seconds, peak_kib = map(
            float, run_python(LARGE_STUDY_CODE.format(dataset_count) + PEAK_MEMORY_CODE).split()
        )
        refit_count = dataset_count * RESAMPLE_COUNT
        print(
            f"| {dataset_count:,} | {refit_count:.1e} | {format_duration(seconds)} "
            f"| {refit_count / seconds / 1e6:.2f} million | {peak_kib * 1024 / 1e9:.2f} GB |",
            flush=True,
        )
