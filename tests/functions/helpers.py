"""Data and functions that the tests of users' functions share."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import jaxreg

X = np.linspace(0, 5, 30)
Y = 3 * np.exp(-0.8 * X) + 0.5 + np.random.default_rng(0).normal(0, 0.05, len(X))
START = [1.0, 1.0, 0.0]
# The first subject of R's Theoph.
TIMES = np.array([0, 0.25, 0.57, 1.12, 2.02, 3.82, 5.1, 7.03, 9.05, 12.12, 24.37])
LEVELS = np.array([0.74, 2.84, 6.57, 10.5, 9.66, 8.58, 8.36, 7.47, 6.89, 5.94, 3.28])
DOSE = 4.02
THEOPH_START = [1.5, 0.1, 0.5]


def evaluate_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def evaluate_jax_decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def evaluate_closed_form(t, ka, ke, volume, xp=np):
    return DOSE * ka / volume / (ka - ke) * (xp.exp(-ke * t) - xp.exp(-ka * t))


def fit_curve(f, x=X, y=Y, start=START, **settings):
    return jaxreg.fit(jaxreg.Curve(f, start, **settings), x, y, covariance="classical")


def fit_with_scipy(f, x, y, start, weights=1.0):
    """Return the estimates and their standard errors, with derivatives by a complex step."""
    result = least_squares(
        lambda params: (f(x, *params) - y) * np.sqrt(weights),
        start,
        jac="cs",
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
    )
    variance = 2 * result.cost / (len(y) - len(start))
    return result.x, np.sqrt(variance * np.diag(np.linalg.inv(result.jac.T @ result.jac)))


def get_draws(result, names):
    return np.column_stack([result[name] for name in names])
