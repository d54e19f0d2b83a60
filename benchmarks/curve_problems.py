"""Gaussian peak models and data for the curve benchmarks."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from jax import Array

type NumericArray = np.ndarray | Array

PEAK_PARAMS = (3, 5, 1, 0.5)


def make_peaks_function(xp: ModuleType, slope: float = 0) -> Callable[..., Any]:
    """Return a sum of Gaussian peaks on a baseline of known `slope`.

    `xp` is NumPy or `jax.numpy`, and determines the type of the function's result.
    """

    def evaluate_peaks(x: NumericArray, *p: NumericArray | float) -> NumericArray | float:
        total = p[-1] + slope * x if slope else p[-1]
        for k in range(0, len(p) - 1, 3):
            total = total + p[k] * xp.exp(-0.5 * ((x - p[k + 1]) / p[k + 2]) ** 2)
        return total

    return evaluate_peaks


def simulate_peak(n: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(0, 10, n)
    return x, make_peaks_function(np)(x, *PEAK_PARAMS) + np.random.default_rng(0).normal(0, 0.1, n)
