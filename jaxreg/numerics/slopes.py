"""Derivatives of a pointwise function of one variable, by differences with a step for each point.

Steps shrink until the two one-sided slopes agree, so a logarithm is accurate near 0. At a kink the
result is the mean of both slopes, and at a jump it is the slope beside the jump.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.numerics.factor import EPS
from jaxreg.numerics.stacks import make_slices

type Evaluate = Callable[
    [Float[np.ndarray, "datasets m"], Int[np.ndarray, " m"]], Float[np.ndarray, "datasets q m"]
]
"""Takes values of the variable, and the indices of the points that they replace."""

_STEP_RATIO = 16
_ROUND_COUNT = 12
_MAX_ERROR = 1e-3
_BLOCK_VALUES = 2**19


class Accuracy(NamedTuple):
    """The first step, in sds of the variable, and the relative error at which steps stop."""

    first_step: float
    tolerance: float


EXACT = Accuracy(2.0**-15, 1e-8)
INEXACT = Accuracy(2.0**-9, 1e-3)
"""For a function that is smooth only to a solver's tolerance, which short steps would amplify."""


class Derivatives(NamedTuple):
    """Each slope is the sum of two `weights` times the function's changes over two `offsets`."""

    slopes: Float[np.ndarray, "datasets q n"]
    offsets: Float[np.ndarray, "2 datasets n"]
    weights: Float[np.ndarray, "2 datasets n"]
    is_infinite: Bool[np.ndarray, "datasets n"]
    """Where a finite function has no finite slope. `slopes` and `weights` are NaN there."""


def differentiate_pointwise(
    evaluate: Evaluate,
    x: Float[np.ndarray, "datasets n"],
    values: Float[np.ndarray, "datasets q n"],
    accuracy: Accuracy = EXACT,
    sizes: Float[np.ndarray, "datasets q 1"] | None = None,
) -> Derivatives:
    """Differentiate the function that has `values` at `x`, within the range of `x`.

    Errors are measured against `sizes`, which by default are the sds of `values`.
    """
    first_step, tolerance = accuracy
    lower = x.min(axis=-1, keepdims=True)
    upper = x.max(axis=-1, keepdims=True)
    is_constant = lower == upper
    sd = np.where(is_constant, np.where(lower == 0, 1, np.abs(lower)), x.std(-1, keepdims=True))
    lower, upper = np.where(is_constant, [[[-np.inf]], [[np.inf]]], [lower, upper])
    sizes = values.std(axis=-1, keepdims=True) if sizes is None else sizes
    typical_slopes = sizes / sd[..., None]
    x = np.broadcast_to(x, (len(values), x.shape[-1]))
    slopes = np.full(values.shape, np.nan)
    offsets = np.zeros((2, *x.shape))
    weights = np.full((2, *x.shape), np.nan)
    errors = np.where(np.isfinite(values).all(axis=1), np.inf, 0)
    for block in make_slices(x.shape[-1], values[..., 0].size, _BLOCK_VALUES):
        rows = np.r_[block]
        previous = None
        for round_index in range(_ROUND_COUNT):
            step = sd * first_step / _STEP_RATIO**round_index
            centers = x[:, rows]
            below = np.where(centers - step < lower, 2 * step, -step)
            above = np.where(centers + step > upper, -2 * step, step)
            points = centers + np.array([below, above])
            base = values[..., rows]
            changes = np.array([evaluate(side, rows) - base for side in points])
            trial = _choose_stencils(
                points - centers, changes, base, typical_slopes, previous, tolerance
            )
            is_better = (trial.errors < errors[:, rows]) & (errors[:, rows] > tolerance)
            for target, source, mask in (
                (slopes, trial.slopes, is_better[:, None]),
                (offsets, points - centers, is_better),
                (weights, trial.weights, is_better),
                (errors, trial.errors, is_better),
            ):
                target[..., rows] = np.where(mask, source, target[..., rows])
            is_pending = (errors[:, rows] > tolerance).any(axis=0)
            if not is_pending.any():
                break
            rows = rows[is_pending]
            previous = [secant[..., is_pending] for secant in trial.secants]
    is_infinite = errors > _MAX_ERROR
    np.copyto(slopes, np.nan, where=is_infinite[:, None])
    return Derivatives(slopes, offsets, np.where(is_infinite, np.nan, weights), is_infinite)


class _Trial(NamedTuple):
    slopes: Float[np.ndarray, "datasets q m"]
    weights: Float[np.ndarray, "2 datasets m"]
    errors: Float[np.ndarray, "datasets m"]
    """The estimated relative error of the worst of the q slopes."""
    secants: list[np.ndarray]


@np.errstate(all="ignore")
def _choose_stencils(
    offsets: Float[np.ndarray, "2 datasets m"],
    changes: Float[np.ndarray, "2 datasets q m"],
    base: Float[np.ndarray, "datasets q m"],
    typical_slopes: Float[np.ndarray, "datasets q 1"],
    previous: list[np.ndarray] | None,
    tolerance: float,
) -> _Trial:
    """Use the parabola through three points, or else a secant that the last step also gave."""
    a, b = offsets
    rounding = 16 * EPS * np.abs(base / a[:, None])

    def measure_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        excess = np.maximum(np.abs(first - second) - rounding, 0)
        ratios = np.where(excess == 0, 0, excess / (np.abs(first) + typical_slopes)).max(axis=1)
        return np.where(np.isnan(ratios), np.inf, ratios)

    secants = [(changes[1] - changes[0]) / (b - a)[:, None], *(changes / offsets[:, :, None])]
    weights = np.array([b / a, -a / b]) / (b - a)
    errors = measure_difference(secants[1], secants[2]) ** 2
    if previous is not None:
        candidates = ([1 / (a - b), 1 / (b - a)], [1 / a, 0 * a], [0 * b, 1 / b])
        for candidate, secant, last in zip(candidates, secants, previous, strict=True):
            candidate_errors = measure_difference(secant, last) / 100
            is_better = (candidate_errors < errors) & (errors > tolerance)
            weights = np.where(is_better, candidate, weights)
            errors = np.where(is_better, candidate_errors, errors)
    slopes = weights[0][:, None] * changes[0] + weights[1][:, None] * changes[1]
    return _Trial(slopes, weights, errors, secants)
