"""Posteriors with default settings, from the fit to the credible interval."""

from typing import NamedTuple

import numpy as np

import jaxreg
from benchmarks.gpu.tasks.base import JAX_GPU, Answer, Data, Implementation, Task
from benchmarks.gpu.tasks.bootstraps import LIMIT_ERROR
from benchmarks.gpu.tasks.data import LOGISTIC, simulate_linear_stack, simulate_logistic
from benchmarks.timing import simulate_regression
from jaxreg.draws.diagnostics import compute_diagnostics

CHAIN_COUNT = 4
DRAW_COUNT = 1000
"""These are the defaults of `jaxreg.posterior`, whose `warmup` equals its `draws`."""


class PosteriorResult(NamedTuple):
    draws: np.ndarray
    """``(..., draws, parameters)``, with the chains one after another."""
    limits: np.ndarray
    """``(..., parameters, 2)``."""


class LinePosterior(Task):
    description = "The posterior of a line, n={row_count:,}"
    unit = "effective draws"
    # Chains amplify rounding, so even jaxreg's differ between devices. This is 6 Monte Carlo errors
    # of the difference between two means of 1,000 effective draws.
    tolerance = 0.27

    def simulate_data(self) -> Data:
        return simulate_regression(self.row_count, self.param_count)

    def fit_model(self, x: np.ndarray, y: np.ndarray) -> jaxreg.Fit:
        return jaxreg.fit(jaxreg.Linear(), x, y)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> PosteriorResult:
        posterior = jaxreg.posterior(self.fit_model(x, y), seed=0)
        return PosteriorResult(posterior.draws, posterior.interval())

    def summarize_result(self, result: PosteriorResult) -> Answer:
        sd = result.draws.std(axis=-2)
        values = [result.draws.mean(axis=-2), sd, *np.moveaxis(result.limits, -1, 0)]
        return Answer(np.array(values), np.array([sd, sd, LIMIT_ERROR * sd, LIMIT_ERROR * sd]))

    def measure_work(self, result: PosteriorResult) -> float:
        """Return the minimum bulk ESS over the parameters, summed over the data sets."""
        chains = result.draws.reshape(-1, CHAIN_COUNT, DRAW_COUNT, result.draws.shape[-1])
        return float(compute_diagnostics(np.moveaxis(chains, -1, 1))[..., 1].min(axis=-1).sum())


class LogisticPosterior(LinePosterior):
    description = "A logistic posterior, n={row_count:,}, p={param_count}"
    # With fewer rows, the peer's weak priors and jaxreg's would give different answers.
    smoke_row_count = 400

    def simulate_data(self) -> Data:
        return simulate_logistic(self.row_count, self.param_count)

    def fit_model(self, x: np.ndarray, y: np.ndarray) -> jaxreg.Fit:
        return jaxreg.fit(LOGISTIC, x, y)

    def get_peers(self) -> tuple[Implementation, ...]:
        factory = "plain_numpyro:make_logistic_variants"
        return (Implementation("NumPyro", JAX_GPU, "numpyro", factory),)


class LineStackPosterior(LinePosterior):
    description = "The posteriors of {count:,} lines, n={row_count:,}"
    smoke_count = 4

    def simulate_data(self) -> Data:
        return simulate_linear_stack(self.count, self.row_count, self.param_count)

    def fit_model(self, x: np.ndarray, y: np.ndarray) -> jaxreg.Fit:
        return jaxreg.fit_many(jaxreg.Linear(), x, y)

    def get_peers(self) -> tuple[Implementation, ...]:
        factory = "plain_numpyro:make_line_stack_variants"
        return (Implementation("NumPyro", JAX_GPU, "numpyro", factory),)
