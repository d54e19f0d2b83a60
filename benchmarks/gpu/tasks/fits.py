"""Fits of one data set or of a stack, with their standard errors or intervals."""

__lazy_modules__ = ["benchmarks.gp_problems"]

import numpy as np

import jaxreg
from benchmarks.curve_problems import PEAK_PARAMS, make_peaks_function, simulate_peak
from benchmarks.gp_problems import simulate_surface
from benchmarks.gpu.tasks.base import TORCH_GPU, Answer, Data, Implementation, Task
from benchmarks.gpu.tasks.data import PEAK, simulate_linear_stack

type Estimates = tuple[np.ndarray, np.ndarray]
"""Parameters and their standard errors."""


class LinearStack(Task):
    description = "{count:,} linear fits with standard errors, n={row_count:,}, p={param_count}"
    unit = "fits"
    # From this many data sets, `fit_many` defers all but the estimates, as it does at full size.
    smoke_count = 1000
    model: jaxreg.Linear | jaxreg.Curve = jaxreg.Linear()
    torch_factory = "batched_torch:make_linear_stack_variants"

    def simulate_data(self) -> Data:
        return simulate_linear_stack(self.count, self.row_count, self.param_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> Estimates:
        fits = jaxreg.fit_many(self.model, x, y, covariance="classical")
        return fits.params, fits.stderr

    def summarize_result(self, result: Estimates) -> Answer:
        return Answer(np.array(result), result[1])

    def get_peers(self) -> tuple[Implementation, ...]:
        return (Implementation("PyTorch", TORCH_GPU, "torch", self.torch_factory),)


class CurveStack(LinearStack):
    description = "{count:,} independent peak fits with standard errors, n={row_count:,}"
    smoke_row_count = 100
    model = PEAK
    torch_factory = "batched_torch:make_peak_stack_variants"

    def simulate_data(self) -> Data:
        rng = np.random.default_rng(0)
        x = np.linspace(0, 10, self.row_count)
        params = np.array(PEAK_PARAMS)[:, None, None] * rng.uniform(0.95, 1.05, (4, self.count, 1))
        noise = rng.normal(0, 0.1, (self.count, self.row_count))
        return x, make_peaks_function(np)(x[None], *params) + noise


class CurveProfile(Task):
    description = "One peak fit and its profile intervals, n={row_count:,}"
    unit = "fits"
    smoke_row_count = 100

    def simulate_data(self) -> Data:
        return simulate_peak(self.row_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return jaxreg.fit(PEAK, x, y).interval(method="profile")

    def summarize_result(self, result: np.ndarray) -> Answer:
        return Answer.from_limits(result)


class ExactGP(Task):
    """Here `param_count` is the number of inputs, and the result is the log marginal likelihood."""

    description = "One exact GP, n={row_count:,}, d={param_count}"
    unit = "fits"
    smoke_row_count = 100
    tolerance = 0.05

    def simulate_data(self) -> Data:
        return simulate_surface(self.row_count, self.param_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(jaxreg.fit(jaxreg.GP(), x, y).log_likelihood)

    def summarize_result(self, result: np.ndarray) -> Answer:
        return Answer(result, 1)

    def get_peers(self) -> tuple[Implementation, ...]:
        return (Implementation("GPyTorch", TORCH_GPU, "gpytorch", "gp_torch:make_variants"),)


class GPStack(ExactGP):
    description = "{count:,} exact GPs, n={row_count:,}, d={param_count}"
    # A few data sets may have two optima.
    agreement_quantile = 0.9

    def simulate_data(self) -> Data:
        datasets = (
            simulate_surface(self.row_count, self.param_count, seed) for seed in range(self.count)
        )
        return tuple(map(np.array, zip(*datasets, strict=True)))

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return jaxreg.fit_many(jaxreg.GP(), x, y).log_likelihood


class SeriesGP(ExactGP):
    description = "One Matérn GP by the state-space solver, n={row_count:,}"
    smoke_row_count = 200

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(jaxreg.fit(jaxreg.GP(jaxreg.kernels.Matern(1.5)), x, y).log_likelihood)

    def get_peers(self) -> tuple[Implementation, ...]:
        return ()


class SparseGP(ExactGP):
    description = "One sparse GP with 128 inducing points, n={row_count:,}, d={param_count}"
    smoke_row_count = 200

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(jaxreg.fit(jaxreg.GP(inducing=128), x, y).log_likelihood)

    def get_peers(self) -> tuple[Implementation, ...]:
        # GPyTorch would choose other inducing points, and so maximise another bound.
        return ()
