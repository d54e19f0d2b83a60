"""Profile intervals: how far each parameter can go while the others are optimised again."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxreg.engine.elements import ElementBatch
from jaxreg.engine.run import iterate_batched
from jaxreg.models.iterative.parameterization import LinearParameterization
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.stacks import get_dataset, make_slices, select_datasets
from jaxreg.solvers.iterative.individual import prepare_searches
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem
from jaxreg.solvers.iterative.profile import ProfileInputs, ProfileSolver


def search_profile_limits(
    solution: IterativeSolution, half_widths: np.ndarray, loss_rises: np.ndarray
) -> Float[np.ndarray, "datasets p 2"]:
    """Find where holding each parameter raises the minimum loss by its entry of `loss_rises`.

    The Wald intervals' `half_widths` set the first steps.
    """
    params = solution.linearized.params
    limits = np.where(half_widths == 0, params, np.nan)[..., None].repeat(2, axis=-1)
    kernel = replace(solution.kernel, holds_nuisance=True)
    all_datasets, all_indices = np.nonzero(half_widths > 0)
    for block in make_slices(len(all_datasets), 2 * solution.problem.value_count):
        datasets = all_datasets[block].repeat(2)
        indices = all_indices[block].repeat(2)
        sides = np.arange(len(datasets)) % 2
        problem = select_datasets(solution.problem, datasets)
        offsets = np.zeros(len(datasets))
        units = np.ones(len(datasets))
        if isinstance(solution.parameterization, LinearParameterization):
            base, matrices = get_dataset(solution.parameterization.to_params, datasets)
            offsets = base[np.arange(len(base)), indices]
            problem, units = _rotate_to_parameters(
                kernel, problem, matrices[np.arange(len(base)), indices], indices
            )
        starts = np.broadcast_to(problem.start, (len(datasets), params.shape[1]))
        fallback, inputs = prepare_searches(kernel, problem, np.arange(len(datasets)), starts)
        steps = (2 * sides - 1) * half_widths[datasets, indices] / units
        tasks = ProfileInputs(
            inputs,
            indices[:, None] == np.arange(params.shape[1]),
            steps,
            loss_rises[datasets, indices],
        )
        batch = ElementBatch(None, tasks, fallback.estimate_cost(inputs))
        values = np.asarray(iterate_batched(ProfileSolver(fallback), batch, None))
        limits[datasets, indices, sides] = offsets + units * values
    return limits


def _rotate_to_parameters(
    kernel: IterativeKernel, problem: IterativeProblem, gradients: np.ndarray, indices: np.ndarray
) -> tuple[IterativeProblem, np.ndarray]:
    """Rotate the coordinates so that only its entry of `indices` changes each parameter.

    Returns a stack of rotated problems, and each parameter's derivative in that entry.
    """
    rotations = np.linalg.qr(gradients[..., None], "complete")[0]
    units = np.vecdot(gradients, rotations[..., 0])
    columns = (np.arange(gradients.shape[1]) - indices[:, None]) % gradients.shape[1]
    rotations = np.take_along_axis(rotations * np.sign(units)[:, None, None], columns[:, None], -1)
    ridge = None if problem.ridge is None else problem.ridge @ rotations
    problem = problem._replace(start=(problem.start[:, None] @ rotations)[:, 0], ridge=ridge)
    if kernel.mean_function.is_linear:
        return problem._replace(x=rotations.mT @ problem.x), np.abs(units)
    basis, to_theta = problem.fixed
    return problem._replace(fixed=(basis, to_theta @ rotations)), np.abs(units)
