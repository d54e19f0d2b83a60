"""The full fits of a stack of data sets, each from its own start."""

from functools import partial

import jax
import numpy as np

from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.run import iterate_batched, map_batched
from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.stacks import select_datasets
from jaxreg.solvers.iterative.individual import solve_individually
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.poor_fits import find_poor_fits
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.solvers.iterative.vanished_terms import accept_vanished_terms
from jaxreg.solvers.iterative.wide_search import find_best_starts
from jaxreg.status import Status

_EXPENSIVE_RESTARTS = 8
_PLATEAU_TOLERANCE = 1e-6
_MIN_LONG_JOB_CHUNKS = 32
_LONG_JOB_CHUNK_FACTOR = 3


class _PaddedStack:
    """Pads the rows of the data sets that a chunk selects, which saves a copy of the stack."""

    def __init__(self, stack: np.ndarray, row_count: int) -> None:
        self._stack = stack
        self.shape = len(stack), row_count

    def __len__(self) -> int:
        return len(self._stack)

    def __getitem__(self, datasets: slice | np.ndarray) -> np.ndarray:
        return pad_rows(self._stack[datasets], size=self.shape[1])


def fit_datasets(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    restarts: int = 0,
    first_results: SolverResult | None = None,
) -> SolverResult:
    """Fit each data set from `problem.start`, and from the best of `restarts` further starts.

    A curve that then fails, or is no better than a constant, is searched more widely.
    `first_results` are those of `make_search_batch`, if it has been run.
    """
    result = fit_with_fallback(kernel, problem, get_starts(problem), first_results)
    if restarts:
        _apply_restarts(kernel, problem, result, restarts)
    if not isinstance(kernel.mean_function, TracedCurve):
        return result
    is_poor = find_poor_fits(kernel.mean_function, kernel.family, problem, result)
    is_poor |= (result.status != Status.SUCCESS) & problem.sqrt_weights.any(axis=-1)
    if is_poor.any() and kernel.mean_function.is_expensive:
        # A scan's extreme values make an ODE stiff, and so too slow to solve.
        subset, retried = select_datasets((problem, result), np.flatnonzero(is_poor))
        _apply_restarts(kernel, subset, retried, _EXPENSIVE_RESTARTS)
        result.overwrite_members(is_poor, retried)
    elif is_poor.any():
        _apply_wide_search(kernel, problem, result, np.flatnonzero(is_poor))
    return result._replace(status=accept_vanished_terms(result.status, result.divergence))


def _apply_restarts(
    kernel: IterativeKernel, problem: IterativeProblem, result: SolverResult, restarts: int
) -> None:
    dataset_count = len(problem.y)
    starts = get_starts(problem)
    candidates = _draw_restarts(problem, starts[:, None], restarts).reshape(-1, starts.shape[-1])
    explored = _run_searches(kernel, problem, candidates, np.arange(dataset_count).repeat(restarts))
    criteria = np.nan_to_num(kernel.get_criterion(explored), nan=np.inf).reshape(-1, restarts)
    best = np.arange(dataset_count) * restarts + criteria.argmin(axis=1)
    restarted = fit_with_fallback(kernel, problem, explored.params[best])
    # A failure that fits better shows that the success was only a local minimum.
    is_better = find_improvements(kernel, result, restarted)
    result.overwrite_members(is_better, restarted, is_better)


def _apply_wide_search(
    kernel: IterativeKernel, problem: IterativeProblem, result: SolverResult, datasets: np.ndarray
) -> None:
    """Overwrite the entries of `datasets` in `result` for which a wider search succeeds."""
    problem, first = select_datasets((problem, result), datasets)
    starts = find_best_starts(kernel, problem, first, partial(_run_searches, kernel))
    if starts is None or not (has_moved := (starts != first.params).any(axis=-1)).any():
        return
    problem, first, starts = select_datasets((problem, first, starts), np.flatnonzero(has_moved))
    second = fit_with_fallback(kernel, problem, starts)
    is_better = accept_vanished_terms(second.status, second.divergence) == Status.SUCCESS
    is_better &= find_improvements(kernel, first, second)
    is_better &= ~_find_plateaus(kernel, problem, first, second)
    result.overwrite_members(datasets[has_moved][is_better], second, is_better)


def _find_plateaus(
    kernel: IterativeKernel, problem: IterativeProblem, first: SolverResult, second: SolverResult
) -> np.ndarray:
    """Flag the `second` searches that began too far along a divergence to detect it.

    Counts that are separated have a loss that flattens, so that such a search seems to converge.
    """
    if not kernel.family.is_discrete:
        return np.zeros(len(first.loss), bool)
    tolerance = _PLATEAU_TOLERANCE * (problem.scale**2 + np.abs(second.loss))
    is_same_limit = (first.status == Status.RAN_AWAY) & (first.loss - second.loss < tolerance)
    return is_same_limit | (np.abs(second.loss) < tolerance)


def find_improvements(kernel: IterativeKernel, old: SolverResult, new: SolverResult) -> np.ndarray:
    """Flag the `new` results that fit better than `old`, or as well as one that failed."""
    current = kernel.get_criterion(old)
    candidate = kernel.get_criterion(new)
    is_better = ~(current <= candidate + 1e-9 * np.abs(candidate))
    return is_better | (old.status != 0) & (candidate <= current + 1e-9 * np.abs(current))


def estimate_element_cost(problem: IterativeProblem, count: int) -> ElementCost:
    """Return the cost of a pass over one data set of the padded `problem`, among `count`."""
    memory_bytes = 8 * problem.y.shape[-1] * (problem.start.shape[-1] + 4)
    if count == 1:
        return ElementCost(memory_bytes, mode="all cores")
    return ElementCost.from_vector_work(memory_bytes)


def get_starts(problem: IterativeProblem) -> np.ndarray:
    """Return the start of each data set."""
    return np.broadcast_to(problem.start, (len(problem.y), problem.start.shape[-1]))


def make_search_batch(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    starts: np.ndarray,
    datasets: np.ndarray | None = None,
) -> tuple[IterativeKernel, ElementBatch]:
    """Return the device's kernel, and the batch of a search from each of `starts`."""
    device_kernel, padded = kernel.prepare_for_device(problem._replace(y=problem.y[:1]))
    padded = padded._replace(start=padded.start[:1])
    if len(problem.y) > 1:
        padded = padded._replace(y=_PaddedStack(problem.y, padded.y.shape[-1]))
    cost = estimate_element_cost(padded, len(starts))
    is_long_job = len(starts) >= _MIN_LONG_JOB_CHUNKS * cost.group_size * cost.group_count
    if is_long_job and not kernel.mean_function.is_inexact:
        # Each chunk costs a dispatch, and ends each round with a group that is partly padding.
        cost = cost._replace(group_count=_LONG_JOB_CHUNK_FACTOR * cost.group_count)
    return device_kernel, ElementBatch(padded, starts, cost, datasets)


def _run_searches(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    starts: np.ndarray,
    datasets: np.ndarray | None = None,
) -> SolverResult:
    device_kernel, batch = make_search_batch(kernel, problem, starts, datasets)
    run_batch = iterate_batched if kernel.is_resumable else map_batched
    return jax.tree.map(fetch_writable, run_batch(device_kernel, batch, None))


def fit_with_fallback(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    starts: np.ndarray,
    results: SolverResult | None = None,
) -> SolverResult:
    """Search locally from each data set's row of `starts`, and by QR where that fails."""
    if len(starts) == 1:
        return solve_individually(kernel, problem, np.zeros(1, int), starts)
    results = results or _run_searches(kernel, problem, starts)
    if (datasets := np.flatnonzero(kernel.needs_fallback(results.status))).size:
        reruns = solve_individually(kernel, problem, datasets, starts[datasets], None)
        results.overwrite_members(datasets, reruns)
    return results


def _draw_restarts(problem: IterativeProblem, starts: np.ndarray, count: int) -> np.ndarray:
    # A fixed seed, so that a fit is repeatable.
    rng = np.random.default_rng(0)
    shape = (count, starts.shape[-1])
    is_bounded = np.isfinite(problem.upper - problem.lower)
    lower, upper = np.where(is_bounded, [problem.lower, problem.upper], 0)
    draws = np.where(
        is_bounded, rng.uniform(lower, upper, shape), starts * rng.lognormal(size=shape)
    )
    return np.clip(draws, problem.lower, problem.upper)
