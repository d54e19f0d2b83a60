"""Which converged fits of a curve are no better than a constant.

A free amplitude beats a constant slightly at any local minimum. So a gain that is not significant
counts as none, provided that the residuals show a pattern which another minimum could explain.
"""

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.engine.host_blocks import map_host_blocks
from jaxreg.families.base import Family
from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.stacks import divide, make_slices, select_datasets, sum_squares
from jaxreg.solvers.iterative.discontinuities import find_undetermined_params
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.status import Status

_MIN_PATTERN_Z = 3.5


def compute_significant_gain(problem: IterativeProblem) -> Float[np.ndarray, " datasets"]:
    """Return the relative decrease in a sum of squares that pays BIC's penalty for the curve."""
    row_counts = np.maximum(np.count_nonzero(problem.sqrt_weights, axis=-1), 2)
    return problem.start.shape[-1] * np.log(row_counts) / row_counts


def find_poor_fits(
    curve: TracedCurve, family: Family, problem: IterativeProblem, result: SolverResult
) -> Bool[np.ndarray, " datasets"]:
    """Flag the successes in `result` that explain nothing, or that end at a discontinuity."""
    is_suspect = result.status == Status.SUCCESS
    if family.is_least_squares and problem.errors.is_independent and problem.errors.has_exact_x:
        # The loss is the sum of squares, so a good fit shows without evaluating the curve.
        threshold = result.loss * (1 + compute_significant_gain(problem))
        is_suspect &= ~(_bound_constant_rss(problem) > threshold)
    datasets = np.flatnonzero(is_suspect)
    for block in make_slices(len(datasets), problem.y.shape[1]):
        subset, params = select_datasets((problem, result.params), datasets[block])
        predictor = curve.evaluate_stack(subset.x, params[:, None], subset.fixed[0])[:, 0]
        is_suspect[datasets[block]] = _explains_nothing(subset, family.compute_mean(predictor))
    # A poor start can end at a discontinuity, where the gradient is 0.
    return is_suspect | find_undetermined_params(result).any(axis=-1)


def _bound_constant_rss(problem: IterativeProblem) -> np.ndarray:
    """Return a lower bound on the sum of squares about the mean, with no copy of the stack."""

    def bound_block(y: np.ndarray, sqrt_weights: np.ndarray) -> np.ndarray:
        weighted = y * sqrt_weights
        explained = divide(np.vecdot(weighted, sqrt_weights) ** 2, sum_squares(sqrt_weights))
        return sum_squares(weighted) * (1 - 4 * EPS * y.shape[1]) - explained

    return map_host_blocks(bound_block, problem.y, problem.sqrt_weights)


@np.errstate(over="ignore", invalid="ignore")
def _explains_nothing(problem: IterativeProblem, fitted: np.ndarray) -> np.ndarray:
    sqrt_weights = problem.sqrt_weights
    is_used = sqrt_weights > 0
    row_counts = is_used.sum(axis=-1)
    weights = sqrt_weights**2
    mean = divide(np.vecdot(problem.y, weights), weights.sum(axis=-1))[:, None]
    residuals = np.where(is_used, (problem.y - fitted) * sqrt_weights, 0)
    rss = sum_squares(residuals)
    gain = sum_squares((problem.y - mean) * sqrt_weights) - rss
    # Where the curve varies. A small peak that is fitted well is significant beside larger ones.
    fitted = np.where(is_used, fitted, mean)
    emphasis = ((fitted - np.median(fitted, axis=-1, keepdims=True)) * sqrt_weights) ** 2
    local_rss = row_counts * divide(np.vecdot(emphasis, residuals**2), emphasis.sum(axis=-1))
    is_weak = gain < compute_significant_gain(problem) * np.fmin(rss, local_rss)

    order = np.argsort(np.where(is_used, problem.x[:, 0], np.inf), axis=-1, kind="stable")
    residuals = np.take_along_axis(residuals, order, -1)
    products = [np.vecdot(residuals[:, lag:], residuals[:, :-lag]) for lag in (1, 2)]
    has_pattern = np.abs(products).max(axis=0) * np.sqrt(row_counts) > _MIN_PATTERN_Z * rss
    is_exact = rss <= (100 * EPS) ** 2 * sum_squares(problem.y * sqrt_weights)
    return ((gain <= 0) | (is_weak & has_pattern)) & ~is_exact
