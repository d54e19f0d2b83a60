"""Models and simulated data that several tasks share."""

import jax.numpy as jnp
import numpy as np

import jaxreg
from benchmarks.curve_problems import make_peaks_function
from benchmarks.gpu.tasks.base import Data

PEAK_START = (2.5, 4.8, 1.2, 0.4)
PEAK = jaxreg.Curve(make_peaks_function(jnp), PEAK_START)
LOGISTIC = jaxreg.Linear(family=jaxreg.families.Binomial())


def simulate_logistic(row_count: int, param_count: int) -> Data:
    """Return independent predictors and binary responses. `param_count` includes the intercept."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, param_count - 1))
    predictor = x @ np.linspace(-0.5, 0.5, param_count - 1)
    return x, (predictor + rng.logistic(size=row_count) > 0).astype(float)


def simulate_linear_stack(dataset_count: int, row_count: int, param_count: int) -> Data:
    """Return data sets that each have their own design. `param_count` includes the intercept."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(dataset_count, row_count, param_count - 1))
    return x, 1 + x.sum(axis=-1) + rng.normal(size=(dataset_count, row_count))
