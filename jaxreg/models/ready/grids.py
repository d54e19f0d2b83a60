"""Grids of candidates for the nonlinear parameters of the ready curves.

Each function returns arrays of shape ``(datasets, candidates)``, given stacks of x, y and weights.
"""

import numpy as np

from jaxreg.models.ready.rows import SortedRows, take_columns

type Grid = dict[str, np.ndarray]

GAS_CONSTANT = 8.31446261815324

_LOG_GRID = np.geomspace(0.1, 100, 13)
_SIGNED_LOG_GRID = np.concatenate([_LOG_GRID, -_LOG_GRID[:9]])
_RATES_NEAR_ZERO = np.array([-2, -0.2, 0.04])
_STEP_WIDTHS = (0.01, 0.04, 0.16)
_FINE_STEP_WIDTHS = (0.008, 0.02, 0.05, 0.125)
_FINE_STEP_QUANTILES = np.linspace(0.03, 0.97, 18)


def _compute_range(values: np.ndarray) -> np.ndarray:
    return np.ptp(values, axis=-1, keepdims=True)


def propose_rates(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return rates of decay and of growth."""
    return {"rate": _SIGNED_LOG_GRID / _compute_range(x)}


def propose_exponents(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return exponents of either sign."""
    return {"exponent": np.linspace(-5.9, 6.1, 25)[None]}


def propose_half_saturations(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return Michaelis constants."""
    return {"km": np.geomspace(1e-4, 10, 16) * x.max(axis=-1, keepdims=True)}


def propose_energies(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return activation energies of either sign."""
    return {"energy": _SIGNED_LOG_GRID * GAS_CONSTANT / _compute_range(1 / x)}


def propose_steps(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return midpoints at quantiles of x, each with several widths."""
    midpoints = np.quantile(x, np.linspace(0.05, 0.95, 10), axis=-1).T
    return _combine_steps(midpoints, _STEP_WIDTHS, _compute_range(x))


def propose_fine_steps(rows: SortedRows, residuals: np.ndarray) -> Grid:
    """Return a finer grid than `propose_steps`."""
    midpoints = rows.interpolate_x(_FINE_STEP_QUANTILES * (rows.used_count - 1))
    return _combine_steps(midpoints, _FINE_STEP_WIDTHS, rows.span)


def _combine_steps(midpoints: np.ndarray, widths: tuple[float, ...], span: np.ndarray) -> Grid:
    return {
        "midpoint": np.repeat(midpoints, len(widths), axis=-1),
        "width": np.tile(widths, midpoints.shape[1]) * span,
    }


def propose_doses(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return steps in the logarithm of the dose."""
    return _propose_doses(x, np.linspace(0.05, 0.95, 10), _STEP_WIDTHS)


def propose_fine_doses(rows: SortedRows, residuals: np.ndarray) -> Grid:
    """Return a finer grid than `propose_doses`."""
    return _propose_doses(rows.x, _FINE_STEP_QUANTILES, _FINE_STEP_WIDTHS)


def _propose_doses(x: np.ndarray, fractions: np.ndarray, widths: tuple[float, ...]) -> Grid:
    if (x < 0).any():
        raise ValueError(
            f"`hill` takes doses of 0 or more, but `x` has {x.min():g}. For the logarithm of a "
            "dose, use `logistic4`."
        )
    lowest = np.log(np.where(x > 0, x, np.inf).min(axis=-1, keepdims=True))
    span = np.maximum(np.log(x.max(axis=-1, keepdims=True)) - lowest, 1)
    steps = _combine_steps(lowest + fractions * span, widths, span)
    return {"ec50": np.exp(steps["midpoint"]), "slope": 1 / steps["width"]}


def propose_peaks(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return narrow peaks at the extremes of y, and broad ones on a uniform grid."""
    extreme_indices = (np.where(weights > 0, sign * y, -np.inf).argmax(axis=-1) for sign in (1, -1))
    extreme_x = take_columns(x, np.stack(list(extreme_indices), axis=-1))
    grid_x = np.broadcast_to(
        x.min(axis=-1, keepdims=True) + np.linspace(0.1, 0.9, 7) * _compute_range(x), (len(y), 7)
    )
    widths = np.append(np.tile(np.geomspace(0.003, 0.3, 6), 2), np.full(7, 0.1))
    return {
        "center": np.hstack([np.repeat(extreme_x, 6, axis=-1), grid_x]),
        "width": widths * _compute_range(x),
    }


def propose_mixed_peaks(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Grid:
    """Return `propose_peaks`, half way between a Gaussian and a Lorentzian."""
    return propose_peaks(x, y, weights) | {"fraction": np.full((1, 1), 0.5)}


def propose_rate_pairs(rows: SortedRows, residuals: np.ndarray) -> Grid:
    """Return pairs of rates, up to the reciprocal of the first step in x."""
    slowest = 0.3 / rows.span
    rates = slowest * (1 / (rows.first_step * slowest)) ** np.linspace(0, 1, 9)
    # A search cannot cross a rate of 0, at which the amplitude and the offset are infinite.
    rates = np.hstack([_RATES_NEAR_ZERO / rows.span, rates])
    fast, slow = np.tril_indices(rates.shape[1], -1)
    slow = slow[fast >= len(_RATES_NEAR_ZERO)]
    fast = fast[fast >= len(_RATES_NEAR_ZERO)]
    return {"rate1": rates[:, fast], "rate2": rates[:, slow]}


def replace_infeasible(values: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Move candidates within their bounds: if both are finite, to a golden-ratio sequence."""
    fractions = (np.arange(values.shape[1]) * 0.618 + 0.5) % 1
    replacements = (
        lower + fractions * (upper - lower)
        if np.isfinite(upper - lower)
        else values.clip(lower, upper)
    )
    return np.where((values < lower) | (values > upper), replacements, values)
