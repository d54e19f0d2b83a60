"""Simulated panels, and their analysis by dense linear algebra on indicator columns."""

import numpy as np
import pandas as pd

import jaxreg

SLOPES = ["x", "z"]


def make_panel(firm_count=14, year_count=6, seed=0, kept_share=0.8):
    """Return an unbalanced panel in random order, with a response and a count."""
    rng = np.random.default_rng(seed)
    firm, year = np.indices((firm_count, year_count)).reshape(2, -1)
    rows = rng.permutation(len(firm))[: int(kept_share * len(firm))]
    firm = firm[rows]
    year = year[rows]
    effects = rng.normal(size=firm_count)[firm] + rng.normal(size=year_count)[year]
    x = effects + rng.normal(size=len(rows))
    z = rng.normal(size=len(rows))
    exposure = rng.uniform(0.5, 2, len(rows))
    columns = {
        "firm": firm,
        "year": 2000 + year,
        "region": firm // 2,
        "shift": rng.integers(4, size=len(rows)),
        "site": rng.integers(7, size=len(rows)),
        "x": x,
        "z": z,
        "w": exposure,
        "y": effects + x - 0.5 * z + rng.normal(size=len(rows)),
        "count": rng.poisson(exposure * np.exp(1.5 + 0.3 * effects + 0.2 * x - 0.3 * z)),
    }
    return pd.DataFrame(columns)


def fit_panel(formula, data, family=None, **arguments):
    settings = {} if family is None else {"family": family}
    return jaxreg.fit(jaxreg.Linear(formula, **settings), data=data, **arguments)


def build_design(data, effects):
    """Return the slopes' columns, followed by an indicator for every level."""
    indicators = [pd.get_dummies(data[name]).to_numpy(float) for name in effects]
    return np.column_stack([data[SLOPES], *indicators])


def solve_least_squares(design, y, weights=1.0):
    roots = np.sqrt(np.broadcast_to(weights, len(y)))
    return np.linalg.lstsq(design * roots[:, None], np.asarray(y) * roots, rcond=1e-10)[0]


def solve_poisson(design, y, exposure=1.0, counts=1.0):
    """Run Newton's method. A separated row's mean falls until it is below rounding."""
    y = np.asarray(y, float)
    offset = np.log(np.asarray(exposure))
    coefficients = solve_least_squares(design, np.log(y + 0.5) - offset, counts)
    for _ in range(32):
        means = np.exp(design @ coefficients + offset)
        coefficients += solve_least_squares(design, y / means - 1, counts * means)
    return coefficients


def compute_corrected_errors(design, residuals, groups, power):
    """Return the slopes' CR2 or CR3 errors and their Satterthwaite df, from the definitions."""
    loadings = np.linalg.pinv(design, rcond=1e-10)
    annihilator = np.eye(len(design)) - design @ loadings
    adjusted = np.zeros((len(SLOPES), len(np.unique(groups)), len(design)))
    for index, label in enumerate(np.unique(groups)):
        rows = np.flatnonzero(groups == label)
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        factors = np.where(values > 1e-9, values, np.inf) ** -power
        adjusted[:, index, rows] = loadings[: len(SLOPES), rows] @ (vectors * factors @ vectors.T)
    pairs = adjusted @ annihilator @ adjusted.mT
    df = np.trace(pairs, axis1=1, axis2=2) ** 2 / (pairs**2).sum(axis=(1, 2))
    return np.linalg.norm(adjusted @ residuals, axis=-1), df


def make_chain(firm_count, seed=0):
    """Return workers and firms, where two workers link each firm to the next and no other."""
    rng = np.random.default_rng(seed)
    worker = np.arange(2 * (firm_count - 1)).repeat(3)
    firm = worker // 2 + np.tile([0, 1, 1], len(worker) // 3)
    effects = rng.normal(size=firm_count).cumsum()[firm] + rng.normal(size=len(worker))[worker]
    x = effects + rng.normal(size=len(worker))
    z = rng.normal(size=len(worker))
    y = effects + x - 0.5 * z + rng.normal(size=len(worker))
    return pd.DataFrame({"worker": worker, "firm": firm, "x": x, "z": z, "y": y})
