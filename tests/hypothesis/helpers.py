"""Data, and reference computations by dense matrices."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxreg

DECAY = jaxreg.Curve(lambda t, a, rate, c: a * jnp.exp(-rate * t) + c, {"a": 3, "rate": 1, "c": 0})


def make_table(row_count=60, group_count=8, seed=0):
    """Return rows in groups of unequal size, with a Gaussian response and a count."""
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    firm = rng.permutation(
        np.r_[:group_count, rng.integers(group_count, size=row_count - group_count)]
    )
    table = pd.DataFrame({"x": x, "z": z, "firm": firm, "g": np.resize(list("abc"), row_count)})
    table["y"] = 1 + 0.3 * x + 0.1 * z + noise
    table["count"] = rng.poisson(np.exp(1 + 0.2 * x))
    return table


def make_decay(seed=0):
    t = np.linspace(0, 4, 30)
    return t, 3 * np.exp(-t) + 0.1 + 0.1 * np.random.default_rng(seed).normal(size=30)


def build_design(table, *names):
    return np.column_stack([np.ones(len(table)), *(table[name] for name in names)])


def compute_restricted_mean(design, y, matrix, values):
    """Solve the Lagrangian system of restricted least squares."""
    system = np.block([[design.T @ design, matrix.T], [matrix, np.zeros((len(matrix),) * 2)]])
    return design @ np.linalg.solve(system, np.r_[design.T @ y, values])[: design.shape[1]]


def compute_sandwich_statistics(design, responses, matrix, values, groups=None):
    """Fit each of `responses`, and return its Wald statistic by HC3 or by plain cluster sums."""
    inverse = np.linalg.pinv(design)
    residuals = responses - responses @ inverse.T @ design.T
    if groups is None:
        residuals = residuals / (1 - np.diag(design @ inverse))
        groups = np.arange(len(design))
    scores = (matrix @ inverse * residuals[:, None]) @ (groups[:, None] == np.unique(groups))
    deviations = responses @ (matrix @ inverse).T - values
    return np.vecdot(deviations, np.linalg.solve(scores @ scores.mT, deviations[..., None])[..., 0])


def compute_wild_p_value(design, y, matrix, values, patterns, groups=None):
    """Refit the restricted wild resample of each of `patterns`. Ties count as extreme."""
    matrix = np.atleast_2d(matrix).astype(float)
    mean = compute_restricted_mean(design, y, matrix, values)
    multipliers = patterns if groups is None else patterns[:, groups]
    responses = np.vstack([y, mean + (y - mean) * multipliers])
    observed, *draws = compute_sandwich_statistics(design, responses, matrix, values, groups)
    return np.mean(np.array(draws) >= observed * (1 - 1e-10))
