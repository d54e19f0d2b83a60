"""Bootstraps, from the fit to the interval or band."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import jaxreg
from benchmarks.curve_problems import simulate_peak
from benchmarks.gpu.tasks.base import JAX_GPU, TORCH_GPU, Answer, Data, Implementation, Task
from benchmarks.gpu.tasks.data import LOGISTIC, PEAK, simulate_linear_stack, simulate_logistic
from benchmarks.timing import simulate_regression

LIMIT_ERROR = 2.67
"""The Monte Carlo error of a Gaussian's 2.5% quantile, in units of that of its mean."""
_MAX_MONTE_CARLO_ERRORS = 5


class IntervalTask(Task):
    """A task whose result is 95% intervals, of shape ``(..., 2)``."""

    unit = "refits"
    smoke_count = 999

    def summarize_result(self, result: np.ndarray) -> Answer:
        return Answer.from_limits(result)


@dataclass(frozen=True)
class PairsBootstrap(IntervalTask):
    precision: str = "float64"

    description = (
        "{count:,} pairs refits and their percentile interval, "
        "n={row_count:,}, p={param_count}, {precision}"
    )
    model: ClassVar[jaxreg.Linear | jaxreg.Curve] = jaxreg.Linear()
    torch_factory: ClassVar[str] = "batched_torch:make_linear_bootstrap_variants"
    smoke_row_count = 100

    def simulate_data(self) -> Data:
        return simulate_regression(self.row_count, self.param_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        fit = jaxreg.fit(self.model, x, y)
        boot = jaxreg.bootstrap(fit, self.count, scheme="pairs", seed=0, precision=self.precision)
        return boot.interval(method="percentile")

    def get_peers(self) -> tuple[Implementation, ...]:
        return (Implementation("PyTorch", TORCH_GPU, "torch", self.torch_factory),)

    def get_tolerance(self, implementation: Implementation) -> float:
        if implementation not in self.peers:
            # One seed gives jaxreg the same resamples on any device.
            return {"float64": self.tolerance, "float32": 1e-2}[self.precision]
        peer_count = self.scale_count(implementation.count_fraction).count
        return _MAX_MONTE_CARLO_ERRORS * LIMIT_ERROR * math.sqrt(1 / self.count + 1 / peer_count)


class PairsBootstrapWithLstsq(PairsBootstrap):
    """Also timed against a naive JAX program, which is too slow to run on every design."""

    def get_peers(self) -> tuple[Implementation, ...]:
        lstsq = Implementation("`vmap` of `lstsq`", JAX_GPU, "jax", "naive_jax:make_variants", 1e-3)
        return *super().get_peers(), lstsq


class CurveBootstrap(PairsBootstrap):
    description = "{count:,} pairs refits of a peak and their percentile interval, n={row_count:,}"
    model = PEAK
    torch_factory = "batched_torch:make_peak_bootstrap_variants"

    def simulate_data(self) -> Data:
        return simulate_peak(self.row_count)


class LogisticBootstrap(PairsBootstrap):
    description = (
        "{count:,} logistic pairs refits and their percentile interval, "
        "n={row_count:,}, p={param_count}"
    )
    model = LOGISTIC
    torch_factory = "batched_torch:make_logistic_bootstrap_variants"

    def simulate_data(self) -> Data:
        return simulate_logistic(self.row_count, self.param_count)


class CalibratedStack(IntervalTask):
    description = "Calibrated intervals of {count:,} lines, 999 pairs resamples, n={row_count:,}"
    # An interval is that of one data set, for all its parameters.
    unit = "intervals"
    smoke_count = 4

    def simulate_data(self) -> Data:
        return simulate_linear_stack(self.count, self.row_count, self.param_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        fits = jaxreg.fit_many(jaxreg.Linear(), x, y)
        return jaxreg.bootstrap(fits, 999, scheme="pairs", seed=0).interval(method="calibrated")


class CurveBands(IntervalTask):
    description = "Three bands of a peak at 200 points, from {count:,} refits, n={row_count:,}"
    smoke_row_count = 100

    def simulate_data(self) -> Data:
        x, y = simulate_peak(self.row_count)
        return x, y, np.linspace(x[0], x[-1], 200)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray, new_x: np.ndarray) -> np.ndarray:
        boot = jaxreg.bootstrap(jaxreg.fit(PEAK, x, y), self.count, scheme="residual", seed=0)
        prediction = boot.predict(new_x, method="percentile")
        pointwise = prediction.confidence_band()
        simultaneous = prediction.confidence_band(simultaneous=True)
        return np.array([pointwise, simultaneous, prediction.prediction_band()])


class DefaultBootstrap(IntervalTask):
    description = "The default bootstrap interval of a line, n={row_count:,}"

    def simulate_data(self) -> Data:
        return simulate_regression(self.row_count, self.param_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), x, y), self.count, seed=0).interval()
