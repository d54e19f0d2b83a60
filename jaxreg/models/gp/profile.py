"""Profile likelihood intervals for one hyperparameter, with the others optimized at each value."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxreg.models.gp.local_optimizer import optimize_locally
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.starts import reset_degenerate_params
from jaxreg.numerics.stacks import divide

_MAX_LOG_STEP = 16.0
_MAX_ITERATIONS = 40


def compute_profile_interval(
    solution: GPSolution, entry: int, z: float, stderr: np.ndarray
) -> Float[np.ndarray, "datasets 2"]:
    """Return the values of the state's `entry` at which the profile loss has increased by z²/2.

    Each limit is bracketed and interpolated in the step of the logarithm, starting from the Wald
    limit for `stderr`.
    """
    # Each data set has two batch elements: its lower and its upper limit.
    doubled = solution.select_datasets(np.arange(len(solution.theta)).repeat(2))
    problem = doubled.problem
    index = solution.hyperparameter_indices[entry]
    lower, upper = problem.limits[..., index]
    shift = problem.shifts[:, index]
    start = doubled.theta[:, index] - shift
    signs = np.resize([-1, 1], len(problem))
    max_steps = np.abs(np.log((np.where(signs < 0, lower, upper) - shift) / start))
    # Finite bounds on a fixed sd also disable the common rescaling.
    fixed_spec = problem.specs[index]._replace(free=False, bounds=(0, 1))
    specs = (*problem.specs[:index], fixed_spec, *problem.specs[index + 1 :])
    problem = replace(problem, specs=specs)

    # The two ends of each bracket: a step, and the square root of the deviance there.
    inner_steps, inner_z = np.zeros((2, len(problem)))
    outer_steps, outer_z = np.full((2, len(problem)), np.inf)
    wald_steps = np.nan_to_num(z * stderr.repeat(2) / start, nan=_MAX_LOG_STEP / 2)
    steps = np.minimum(wald_steps, max_steps)
    active = np.flatnonzero(~doubled.failed)
    theta = reset_degenerate_params(problem, doubled.theta[:, None])[:, 0]
    for _ in range(_MAX_ITERATIONS):
        if not len(active):
            break
        trial = theta[active]
        trial[:, index] = (shift + start * np.exp(signs * steps))[active]
        if len(problem.free_indices):
            trial, losses, _ = optimize_locally(problem, active, trial, tolerance=1e-7)
        else:
            losses = problem.evaluate_loss(active, trial, gradient=False).loss
        loss_increases = np.nan_to_num(losses - doubled.loss[active], nan=1e6)
        trial_z = np.sqrt(2 * np.clip(loss_increases, 0, 1e6))
        is_inside = trial_z < z
        inside = active[is_inside]
        outside = active[~is_inside]
        inner_steps[inside] = steps[inside]
        inner_z[inside] = trial_z[is_inside]
        outer_steps[outside] = steps[outside]
        outer_z[outside] = trial_z[~is_inside]
        next_starts = reset_degenerate_params(problem.select_datasets(active), trial[:, None])
        theta[inside] = next_starts[is_inside, 0]
        active = active[(np.abs(trial_z - z) > 1e-4) & (inner_steps[active] < max_steps[active])]
        fraction = np.clip(divide(z - inner_z, outer_z - inner_z), 0.02, 0.98)
        fraction = np.where(outer_z > 3 * z, 0.5, fraction)
        interpolated = inner_steps + fraction * (outer_steps - inner_steps)
        extrapolated = inner_steps * np.clip(divide(z, inner_z) * 1.01, 1, 3)
        next_steps = np.where(np.isinf(outer_steps), extrapolated, interpolated)
        steps[active] = np.minimum(next_steps, max_steps)[active]
    bounds = np.resize(solution.bounds[entry], len(problem))
    limits = np.where(inner_steps >= max_steps, bounds, shift + start * np.exp(signs * steps))
    return np.where(np.isfinite(doubled.loss), limits, np.nan).reshape(-1, 2)
