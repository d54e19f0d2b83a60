"""Searches for a whole batch, followed by the fallback for those that failed."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool

from jaxreg.engine.arrays import fetch_if_nonzero, fetch_writable
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import iterate_batched, map_batched
from jaxreg.solvers.iterative.individual import solve_individually
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult

type BatchFactory = Callable[[IterativeProblem, KernelCost], ReplicateBatch]
"""Makes the batch of replicates, given the padded problem and the cost of one refit."""


def refit_replicates(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    make_batch: BatchFactory,
    uses_fallback: Bool[np.ndarray, " datasets"],
    progress: bool | None,
) -> SolverResult:
    """Refit every replicate, then rerun the failures of the data sets where `uses_fallback`.

    Each field is ``(datasets, ..., replicates)``. Only `status` is sure to be on the host.
    """
    device_kernel, padded = kernel.prepare_for_device(problem)
    batch = make_batch(padded, kernel.estimate_cost(problem))
    # A solver's steps are slow, and the host skips finished refits by itself.
    curve = kernel.mean_function
    has_device_solver = curve.is_expensive and not curve.runs_on_host
    if kernel.is_resumable and (
        batch.device_group.tuning.compacts_warm_starts or has_device_solver
    ):
        results = iterate_batched(device_kernel, batch, progress)
    else:
        results = map_batched(device_kernel, batch, progress)
    results = results._replace(status=fetch_if_nonzero(results.status))
    datasets, numbers = np.nonzero(kernel.needs_fallback(results.status) & uses_fallback[:, None])
    if not len(datasets):
        return results
    results = jax.tree.map(fetch_writable, results)
    for block, values in batch.iterate_replicates(datasets, numbers):
        reruns = solve_individually(kernel, problem, datasets[block], values, progress)
        # The last field, `noise_sd_statistic`, does not depend on the search.
        for output, rerun in zip(results[:-1], reruns[:-1], strict=True):
            output[datasets[block], ..., numbers[block]] = rerun
    return results


def fetch_by_replicate(results: SolverResult) -> SolverResult:
    """Return the `results` of `refit_replicates` in NumPy, as ``(datasets, replicates, ...)``."""
    return jax.tree.map(lambda values: np.moveaxis(np.asarray(values), -1, 1), results)
