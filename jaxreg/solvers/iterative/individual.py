"""Searches by QR: for a single fit, and for the replicates that a batched search could not finish.

Each runs to its own end, so that its many steps delay no other. Replicates are applied on the host,
so that the code of the single fit serves every kind.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.run import map_batched
from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.stacks import get_dataset, make_slices, select_datasets
from jaxreg.solvers.iterative.discontinuities import search_discontinuities
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, ReplicateKind, SolverResult
from jaxreg.solvers.iterative.vanished_terms import search_vanished_terms
from jaxreg.status import Status

_MAX_LINEAR_CONTINUATIONS = 5
# Up to this many values in a design, compilation takes far longer than the searches.
_MAX_SMALL_DESIGN_VALUES = 512
_SMALL_SEARCHES_PER_CALL = 16


class SearchInputs(NamedTuple):
    """A problem with one replicate applied. On the host, each array is a stack of searches."""

    problem: IterativeProblem
    counts: Any
    whitened_noise: Any
    omitted_directions: Any
    stopping_rule: Any
    """The tolerance and the maximum number of steps."""

    def pin_params(self, start: np.ndarray | Array, is_held: Any = False) -> "SearchInputs":
        """Return the search from `start`, in which the parameters at `is_held` cannot move."""
        where = start.__array_namespace__().where
        lower = where(is_held, start, self.problem.lower)
        upper = where(is_held, start, self.problem.upper)
        return self._replace(problem=self.problem._replace(start=start, lower=lower, upper=upper))


@dataclass(frozen=True)
class IndividualKernel:
    """Runs the search that one `SearchInputs` describes."""

    kernel: IterativeKernel

    def __call__(self, operand: None, inputs: SearchInputs) -> SolverResult:
        problem = inputs.problem
        replicate = self.kernel.build_replicate(problem, problem.start)._replace(
            counts=inputs.counts,
            whitened_noise=inputs.whitened_noise,
            omitted_directions=inputs.omitted_directions,
        )
        tolerance, max_steps = inputs.stopping_rule
        settings = self.kernel.select_settings(use_qr=True)
        settings = settings._replace(tolerance=tolerance, max_steps=max_steps)
        return self.kernel.solve_replicate(replicate, problem.start, settings, is_cold=True)

    def estimate_cost(self, inputs: SearchInputs) -> ElementCost:
        """Return the cost of one search of the stack `inputs`."""
        problem = inputs.problem
        is_small = problem.x[0].size <= _MAX_SMALL_DESIGN_VALUES
        return ElementCost(
            memory_bytes=8 * problem.y.shape[-1] * (problem.start.shape[-1] + 4),
            group_count=_SMALL_SEARCHES_PER_CALL if is_small else 1,
            mode="quick compilation" if is_small else "all cores",
            is_slow=True,
            is_sequential=True,
        )

    def run_searches(self, inputs: SearchInputs, progress: bool | None = False) -> SolverResult:
        """Run a stack of searches."""
        batch = ElementBatch(None, inputs, self.estimate_cost(inputs))
        return jax.tree.map(fetch_writable, map_batched(self, batch, progress))


def prepare_searches(
    kernel: IterativeKernel, problem: IterativeProblem, datasets: np.ndarray, values: np.ndarray
) -> tuple[IndividualKernel, SearchInputs]:
    """Apply each row of `values`, which is a replicate of `kernel`'s kind, to its data set."""
    device_kernel, padded = kernel.prepare_for_device(select_datasets(problem, datasets))
    settings = kernel.select_settings(use_qr=True)
    stopping_rule = np.array([settings.tolerance, settings.max_steps])

    def prepare_search(index: int) -> SearchInputs:
        single = device_kernel.reset_scale(get_dataset(padded, index))
        replicate = device_kernel.build_full_replicate(single)
        replicate = replicate.apply_values(kernel.replicate_kind, cast("Array", values[index]))
        single = replicate.problem._replace(
            start=values[index]
            if kernel.replicate_kind is ReplicateKind.INITIAL_PARAMS
            else single.start,
            groups=None,
            noise_scale=None,
            step_to_state=None,
            noise_sd_loadings=None,
        )
        noise = replicate.whitened_noise + np.zeros(len(single.y))
        return SearchInputs(
            single, replicate.counts, noise, replicate.omitted_directions, stopping_rule
        )

    def stack_leaves(*leaves: np.ndarray) -> np.ndarray:
        return np.asarray(leaves[0])[None] if len(leaves) == 1 else np.stack(leaves)

    inputs = jax.tree.map(stack_leaves, *map(prepare_search, range(len(values))))
    cold = replace(
        device_kernel,
        repairs_jacobian=True,
        replicate_kind=ReplicateKind.INITIAL_PARAMS,
        precision="float64",
    )
    return IndividualKernel(cold), inputs


def solve_individually(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    datasets: np.ndarray,
    values: np.ndarray,
    progress: bool | None = False,
) -> SolverResult:
    """Fit each replicate in `values` to its entry of `datasets`. Return a stack of results."""
    blocks = []
    for block in make_slices(len(values), problem.value_count):
        fallback, inputs = prepare_searches(kernel, problem, datasets[block], values[block])
        results = fallback.run_searches(inputs, progress)
        if kernel.mean_function.is_linear:
            _continue_searches(fallback, inputs, results)
        elif isinstance(kernel.mean_function, TracedCurve):
            search_from = partial(_search_pinned, fallback, inputs)
            sqrt_weights = inputs.problem.sqrt_weights * np.sqrt(inputs.counts)
            resampled = inputs.problem._replace(sqrt_weights=sqrt_weights)
            search_discontinuities(kernel, resampled, results, search_from)
            _search_kinks(fallback, inputs, results)
            search_vanished_terms(kernel.mean_function, inputs.problem, results, search_from)
        blocks.append(results)
    return (
        blocks[0]
        if len(blocks) == 1
        else SolverResult(*map(np.concatenate, zip(*blocks, strict=True)))
    )


def _continue_searches(
    fallback: IndividualKernel, inputs: SearchInputs, results: SolverResult
) -> None:
    """Resume stalled searches: a point far out in x can move when the loss does not show it."""
    for _ in range(_MAX_LINEAR_CONTINUATIONS):
        if (stalled := np.flatnonzero(results.status == Status.NOT_CONVERGED)).size:
            resumed = select_datasets(inputs, stalled).pin_params(results.params[stalled])
            results.overwrite_members(stalled, fallback.run_searches(resumed))


def _search_pinned(
    fallback: IndividualKernel,
    inputs: SearchInputs,
    indices: np.ndarray,
    start: np.ndarray,
    is_held: np.ndarray,
) -> SolverResult:
    return fallback.run_searches(select_datasets(inputs, indices).pin_params(start, is_held))


def _search_kinks(fallback: IndividualKernel, inputs: SearchInputs, results: SolverResult) -> None:
    """Look for minima where the gradient is discontinuous, as when a breakpoint meets an x.

    With that parameter held, the others converge, and the loss is higher on both sides of it.
    """
    for is_held in np.eye(results.params.shape[1], dtype=bool):
        stalled = np.flatnonzero(results.status == Status.NOT_CONVERGED)
        if not stalled.size:
            return
        search_from = partial(_search_pinned, fallback, inputs, is_held=is_held)
        centers = search_from(stalled, results.params[stalled])
        is_converged = centers.status == Status.SUCCESS
        if is_converged.any():
            indices = stalled[is_converged]
            centers = SolverResult(*(values[is_converged] for values in centers))
            params = results.params[indices]
            distances = np.abs(params - inputs.problem.start[indices])
            offsets = np.where(is_held, 1e-6 * np.maximum(np.abs(params), distances), 0)
            is_minimum = _test_neighbors(search_from, inputs.problem, indices, centers, offsets)
            results.overwrite_members(indices[is_minimum], centers, is_minimum)


def _test_neighbors(
    search_from: Callable[[np.ndarray, np.ndarray], SolverResult],
    problem: IterativeProblem,
    indices: np.ndarray,
    centers: SolverResult,
    offsets: np.ndarray,
) -> np.ndarray:
    """Flag the `centers` whose loss is higher at each of ±`offsets` that lies within the bounds."""
    neighbors = np.stack([centers.params - offsets, centers.params + offsets])
    is_feasible = (
        (problem.lower[indices] <= neighbors) & (neighbors <= problem.upper[indices])
    ).all(axis=-1)
    losses = search_from(np.tile(indices, 2), np.concatenate(neighbors)).loss.reshape(2, -1)
    is_higher = losses > centers.loss + 1e-13 * np.abs(centers.loss)
    return is_feasible.any(axis=0) & (is_higher | ~is_feasible).all(axis=0)
