"""A small study of a straight line, for several test modules."""

import math

import jax
import numpy as np

from jaxreg import Linear
from jaxreg.studies import Analytic

N = 12
OLS = {"ols": Analytic(Linear(), covariance="classical")}
TRUTH = {"intercept": 1, "x": 2, "noise_sd": 1}
FIELDS = ["estimate", "stderr", "lower", "upper"]
GROUPS = np.arange(N) % 4


def draws(key):
    # Uniform draws compile several times faster than normal ones.
    return math.sqrt(3) * (2 * jax.random.uniform(key, (3, N)) - 1)


def line(key, scenario):
    x, noise, _ = draws(key)
    return x, 1 + 2 * x + noise


def numbers(result, method, parameter="x"):
    return result.rows().query("method == @method and parameter == @parameter")
