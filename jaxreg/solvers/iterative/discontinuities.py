"""Optima at which a sigmoid is infinitely steep, and so a discontinuity between two levels.

Its *steepness* parameter tends to 0 or to infinity, and its *location* is then determined only to
within the spacing of x. The result has `Status.SUCCESS` and parameters at which the loss is at its
infimum. Its `divergence` is ±inf, in the direction of the limit, for the steepness; NaN for the
location; and the value of each other parameter.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.stacks import compute_norm, make_slices, select_datasets
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.solvers.iterative.vanished_terms import PinnedSearch
from jaxreg.status import Status

_LIMIT_FACTOR = 1e30
# The time of a function on the host may grow with a parameter, as that of a convolution does.
_HOST_LIMIT_FACTOR = 1e4
_ZERO_FRACTION = 1e-4
# Relative to the range of the curve.
_NEGLIGIBLE_CHANGE = 1e-4
_TRANSITION_CHANGE = 1e-2
# A smoothed sigmoid has about this fraction of the rows in its transition.
_TRANSITION_FRACTION = 0.3
_SMOOTHING_POWERS = np.linspace(0.01, 1, 100)
_MIN_RELATIVE_GAIN = 1e-9
_MIN_MEAN_MARGIN = 1e-8


class Discontinuities(NamedTuple):
    """The roles of the parameters in `m` parameter vectors."""

    exponents: Float[np.ndarray, "m p"]
    """1 for a steepness that tends to infinity, -1 for one that tends to 0, and otherwise 0."""
    is_undetermined: Bool[np.ndarray, "m p"]
    """Flags each steepness and location."""


def search_discontinuities(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    results: SolverResult,
    search_from: PinnedSearch,
) -> None:
    """Overwrite the failures in `results` that end at a discontinuity.

    The gradient is 0 there, so each is first searched again from a smooth sigmoid.
    """
    indices = np.arange(len(results.loss))
    indices, params, detected = _detect_among_failures(kernel, problem, results, indices)
    if not len(indices):
        return
    starts = smooth_sigmoids(kernel, select_datasets(problem, indices), params, detected.exponents)
    retried = search_from(indices, starts, np.zeros(starts.shape, bool))
    criterion = kernel.get_criterion(results)[indices]
    is_better = kernel.get_criterion(retried) < criterion - _MIN_RELATIVE_GAIN * np.abs(criterion)
    results.overwrite_members(indices[is_better], retried, is_better)

    indices, params, detected = _detect_among_failures(kernel, problem, results, indices)
    if not len(indices):
        return
    held = search_from(indices, params, detected.is_undetermined)
    divergence = np.where(detected.is_undetermined, np.nan, held.params)
    directions = np.copysign(np.inf, detected.exponents * held.params)
    held = held._replace(divergence=np.where(detected.exponents == 0, divergence, directions))
    is_optimum = held.status == Status.SUCCESS
    results.overwrite_members(indices[is_optimum], held, is_optimum)


def find_undetermined_params(results: SolverResult) -> Bool[np.ndarray, "datasets p"]:
    """Flag the steepness and the location of each discontinuity in the stack `results`."""
    is_discontinuous = (results.status == Status.SUCCESS) & np.isinf(results.divergence).any(axis=1)
    return is_discontinuous[:, None] & ~np.isfinite(results.divergence)


def report_as_diverged(results: SolverResult) -> SolverResult:
    """Give `Status.RAN_AWAY` to the refits at a discontinuity, with the limit of each steepness.

    The arrays of `results` are ``(datasets, ..., replicates)``.
    """
    if not isinstance(results.divergence, np.ndarray):
        # Only the host's fallback gives a discontinuity.
        return results
    is_steepness = np.isinf(results.divergence) & (results.status == Status.SUCCESS)[:, None]
    if not (is_discontinuous := is_steepness.any(axis=1)).any():
        return results
    limits = np.where(
        np.sign(results.divergence) == np.sign(results.params), results.divergence, 0.0
    )
    limits = np.where(is_steepness, limits, results.params)
    return results._replace(
        status=np.where(is_discontinuous, np.int8(Status.RAN_AWAY), results.status),
        divergence=np.where(is_discontinuous[:, None], limits, results.divergence),
    )


def mask_discontinuities(
    jacobian: Float[np.ndarray, "datasets p n"], residuals: np.ndarray, results: SolverResult
) -> np.ndarray:
    """Put 0 in the undetermined columns of `jacobian`, and in the rows that those fit exactly."""
    is_undetermined = find_undetermined_params(results)
    if not is_undetermined.any():
        return jacobian
    steepness = np.where(is_undetermined & np.isinf(results.divergence), results.params, 0)
    effects = np.abs(np.nan_to_num(jacobian) * steepness[..., None]).max(axis=1)
    is_transition = effects > _NEGLIGIBLE_CHANGE * compute_norm(residuals)[:, None]
    return np.where(is_undetermined[..., None] | is_transition[:, None], 0, jacobian)


def _detect_among_failures(
    kernel: IterativeKernel, problem: IterativeProblem, results: SolverResult, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Discontinuities]:
    """Return those of `indices` whose search failed at a discontinuity, with their parameters."""
    is_candidate = (results.status != Status.SUCCESS) & (results.status != Status.NOT_FINITE)
    is_candidate &= np.isfinite(results.params).all(axis=-1)
    indices = indices[is_candidate[indices]]
    # A width may have reached its bound of 0, from which no factor moves it.
    params = np.where(results.params == 0, _ZERO_FRACTION * problem.start, results.params)[indices]
    param_count = params.shape[-1]
    exponents = np.zeros((len(indices), param_count))
    is_undetermined = np.zeros(exponents.shape, bool)
    for block in make_slices(len(indices), 2 * param_count * problem.y.shape[-1]):
        subset = select_datasets(problem, indices[block])
        exponents[block], is_undetermined[block] = detect_discontinuities(
            kernel, subset, params[block]
        )
    mask = exponents.any(axis=-1)
    params = np.where(exponents == 0, results.params[indices], params)
    return indices[mask], params[mask], Discontinuities(exponents[mask], is_undetermined[mask])


@np.errstate(all="ignore")
def detect_discontinuities(
    kernel: IterativeKernel, problem: IterativeProblem, params: Float[np.ndarray, "m p"]
) -> Discontinuities:
    """Find each parameter whose limit changes the curve at no more than one value of x.

    It is a steepness if, at that limit, it and another parameter have derivatives of 0 at every
    other x. A spike is excluded, because neither limit of its height changes another x.
    """
    is_undetermined = np.zeros(params.shape, bool)
    curve = kernel.mean_function
    # Extreme values make an ODE stiff, and with errors in x a location always has a gradient.
    if not isinstance(curve, TracedCurve) or curve.is_expensive or not problem.errors.has_exact_x:
        return Discontinuities(np.zeros(params.shape), is_undetermined)
    param_count = params.shape[-1]
    powers = np.vstack([np.eye(param_count), -np.eye(param_count)])
    limits, curves, changes = _evaluate_scaled(kernel, problem, params, powers[None])
    is_flat = _is_confined(problem, ~(changes < _NEGLIGIBLE_CHANGE))
    is_flat_above, is_flat_below = np.split(is_flat, 2, axis=1)
    exponents = is_flat_above.astype(float) - is_flat_below
    family = kernel.family
    if family.is_discrete:
        # A level at the end of the mean's range is separation, which remains a failure.
        distances = np.abs(family.compute_mean(curves)[..., None] - family.mean_bounds)
        exponents[(distances < _MIN_MEAN_MARGIN).any(axis=(1, 2))] = 0
    for index in np.flatnonzero(exponents.any(axis=0)):
        limit = np.where(
            exponents[:, [index]] > 0, limits[:, index], limits[:, index - param_count]
        )
        jacobian = curve.evaluate_stack(
            problem.x, limit[:, None], problem.fixed[0], differentiates=True
        )[:, 0]
        has_no_effect = _is_confined(problem, jacobian != 0)
        is_steepness = (exponents[:, index] != 0) & has_no_effect[:, index]
        is_steepness &= has_no_effect.sum(axis=-1) >= 2
        is_steepness &= ~(has_no_effect & is_flat_above & is_flat_below).any(axis=-1)
        exponents[~is_steepness, index] = 0
        is_undetermined |= has_no_effect & is_steepness[:, None]
    return Discontinuities(exponents, is_undetermined)


def _is_confined(
    problem: IterativeProblem, mask: Bool[np.ndarray, "m k n"]
) -> Bool[np.ndarray, "m k"]:
    """Return whether the used rows within `mask` all have the same x."""
    mask = mask & (problem.sqrt_weights[:, None] > 0)
    first_x = np.take_along_axis(problem.x, mask.argmax(axis=-1)[:, None], -1)
    return ~(mask & (problem.x[:, :, None] != first_x[..., None]).any(axis=1)).any(axis=-1)


@np.errstate(all="ignore")
def smooth_sigmoids(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    params: Float[np.ndarray, "m p"],
    exponents: Float[np.ndarray, "m p"],
) -> Float[np.ndarray, "m p"]:
    """Move each steepness from its limit until `_TRANSITION_FRACTION` of the rows have changed."""
    smoothed = np.empty_like(params)
    for block in make_slices(len(params), len(_SMOOTHING_POWERS) * problem.y.shape[-1]):
        subset = select_datasets(problem, block)
        powers = -_SMOOTHING_POWERS[:, None] * exponents[block, None]
        points, _, changes = _evaluate_scaled(kernel, subset, params[block], powers)
        min_counts = _TRANSITION_FRACTION * np.count_nonzero(subset.sqrt_weights, axis=-1)
        counts = np.minimum((changes > _TRANSITION_CHANGE).sum(axis=-1), min_counts[:, None])
        smoothed[block] = points[np.arange(len(points)), counts.argmax(axis=-1)]
    return smoothed


def _evaluate_scaled(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    params: Float[np.ndarray, "m p"],
    powers: Float[np.ndarray, "#m k p"],
) -> tuple[Float[np.ndarray, "m k p"], Float[np.ndarray, "m n"], Float[np.ndarray, "m k n"]]:
    """Scale `params` by these `powers` of the limit factor.

    Returns the scaled parameters, the curves at `params`, and the relative changes in those.
    """
    factors = (_HOST_LIMIT_FACTOR if kernel.mean_function.runs_on_host else _LIMIT_FACTOR) ** powers
    points = np.clip(params[:, None] * factors, problem.lower[:, None], problem.upper[:, None])
    assert isinstance(kernel.mean_function, TracedCurve)
    curves = kernel.mean_function.evaluate_stack(
        problem.x, np.concatenate([params[:, None], points], axis=1), problem.fixed[0]
    )
    changes = np.abs(curves[:, 1:] - curves[:, :1]) / np.ptp(curves[:, :1], axis=-1, keepdims=True)
    return points, curves[:, 0], np.where(problem.sqrt_weights[:, None] > 0, changes, 0)
