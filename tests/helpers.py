"""Test data and reference solutions that share no code with jaxreg."""

import numpy as np
from scipy.optimize import linprog
from scipy.signal import lfilter

RELEASED_SCHEMES = (
    "pairs",
    "residual",
    "wild",
    "wild_pooled",
    "parametric",
    "bayesian",
    "cluster",
    "wild_cluster",
    "block",
)
SCHEMES = (*RELEASED_SCHEMES, "sieve", "residual_scaled")
SINGLE_BOOTSTRAP_METHODS = ("percentile", "basic", "normal", "bca", "studentized")
METHODS = (*SINGLE_BOOTSTRAP_METHODS, "calibrated")


def make_regression_data(n=40, d=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return x, 1 + x @ np.arange(1.0, d + 1) + rng.normal(size=n)


def draw_autoregression(rng, coefficients, shape):
    """Draw stationary Gaussian series of variance 1, along the last axis of `shape`."""
    *counts, row_count = np.atleast_1d(shape)
    denominator = [1, *np.negative(coefficients)]
    sd = np.linalg.norm(lfilter([1], denominator, np.eye(1, 200)[0]))
    return lfilter([1 / sd], denominator, rng.normal(size=(*counts, row_count + 200)))[..., 200:]


def make_design(x):
    return np.column_stack([np.ones(len(x)), x])


def make_groups(scheme, n=40):
    return np.arange(n) % 13 if "cluster" in scheme else None


def fit_least_squares(x, y, weights=None, penalty=None):
    """Fit an intercept and slopes, with a penalty of sum(penalty * slopes**2)."""
    sqrt_weights = np.ones(len(y)) if weights is None else np.sqrt(weights)
    design = make_design(x) * sqrt_weights[:, None]
    target = y * sqrt_weights
    if penalty is not None:
        design = np.vstack([design, np.diag(np.sqrt([0, *penalty]))])
        target = np.concatenate([target, np.zeros(design.shape[1])])
    return np.linalg.lstsq(design, target)[0]


def assert_coverage(limits, truth, level=0.95, extra_tolerance=0.0):
    """Assert that the fraction of `limits` that contain `truth` is `level`.

    The tolerance is four Monte Carlo standard errors plus `extra_tolerance`.
    """
    covered = (limits[..., 0] <= truth) & (truth <= limits[..., 1])
    tolerance = 4 * np.sqrt(level * (1 - level) / len(covered)) + extra_tolerance
    np.testing.assert_allclose(covered.mean(axis=0), level, rtol=0, atol=tolerance)


def make_heavy_tailed_data(n=40, seed=0, df=2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    return x, 1 + x @ [1, 2] + rng.standard_t(df, n)


def make_count_data(family, n=40):
    """Return `n` rows of predictors, counts, and the trials or exposure that `family` takes."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n, 2))
    sizes = rng.integers(1, 9, n)
    odds = np.exp(0.3 + x @ [0.5, -0.4])
    if family.size_name == "trials":
        return x, rng.binomial(sizes, odds / (1 + odds)), sizes
    return x, rng.poisson(odds * sizes / 2), sizes / 2


def fit_quantile_by_simplex(x, y, q):
    dual = linprog(-y, A_eq=make_design(x).T, b_eq=np.zeros(x.shape[1] + 1), bounds=(q - 1, q))
    return -dual.eqlin.marginals
