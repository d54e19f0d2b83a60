"""Batched BFGS from each start to a local maximum of the marginal likelihood.

The steps run on the device. Between its calls, the host finds the best restart of each data set,
against which the others are pruned. So no result depends on how the restarts are chunked.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxreg.models.gp.coordinates import UnboundedCoordinates
from jaxreg.models.gp.kernel import SCALE_KINDS
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.restarts import Incumbent, RestartSettings, initialize_restarts
from jaxreg.numerics.stacks import select_datasets
from jaxreg.status import Status

type _Index = np.ndarray | tuple[np.ndarray | slice | int, ...]

# After this many evaluations, BFGS starts a new segment in coordinates for the current θ.
_SEGMENT_EVALUATIONS = 41
_MAX_SEGMENTS = 12
_MAX_STEP = 1.5
_MIN_CURVATURE = 0.02
# Limits on the work of one restart in one call of the device loop, which Ctrl-C may have to wait
# for. The lower one applies while it competes with other restarts, which may make it redundant.
_MAX_CALL_WORK = 2**29
_MAX_COMPETING_WORK = 2**25
# Each call on a long series maps fresh memory, which costs about as much as an evaluation.
_MAX_SERIES_CALL_WORK = 2**34
_MIN_COMPARISON_INTERVAL = 4
# Two restarts are duplicates if all their hyperparameters agree to these relative tolerances.
_DUPLICATE_RTOL_BY_KIND = {"period": 0.001, "damped_period": 0.01, "amplitude": 0.3}
_DUPLICATE_RTOL = 0.15


class LocalOptima(NamedTuple):
    """The end points of a batch of local optimizations."""

    theta: Float[np.ndarray, "*batch theta"]
    loss: Float[np.ndarray, " *batch"]
    status: Int[np.ndarray, " *batch"]

    @classmethod
    def make_unsolved(cls, theta: np.ndarray) -> Self:
        """Return entries with an infinite loss at `theta`, which may have any leading axes."""
        shape = theta.shape[:-1]
        return cls(theta.copy(), np.full(shape, np.inf), np.full(shape, Status.NOT_FINITE, np.int8))

    def get_entries(self, index: _Index) -> "LocalOptima":
        """Apply `index` to the leading axes of every field."""
        return LocalOptima(*(array[index] for array in self))

    def set_entries(self, index: _Index, source: "LocalOptima") -> None:
        """Overwrite the entries at `index` with `source`, in place."""
        for array, values in zip(self, source, strict=True):
            array[index] = values


def _make_coordinates(
    problem: GPProblem, datasets: np.ndarray, theta: np.ndarray, row_counts: np.ndarray
) -> tuple[UnboundedCoordinates[np.ndarray], np.ndarray]:
    """Return coordinates that are scaled at each `theta`, and its position in them."""
    kinds = problem.kinds
    is_free = problem.free_mask
    is_reciprocal = np.isin(kinds, ("length", "ratio", "quality"))
    power = np.where(is_reciprocal, -1, 1)
    typical_sizes = problem.typical_sizes[datasets]
    shift = problem.shifts[datasets]
    # A fixed entry gets arbitrary finite limits.
    limits = np.where(is_free, problem.limits[:, datasets] - shift, [[[0.5]], [[2]]])
    q_min, q_max = np.sort(limits**power, axis=0)
    # The derivative in t is 0 on a limit, so the start is moved slightly inside.
    margin = np.minimum((q_max / q_min) ** 0.05, 1.02)
    q = np.clip(np.where(is_free, theta - shift, 1) ** power, q_min * margin, q_max / margin)
    excess = np.sqrt(q**2 - q_min**2)
    linear_scale = np.where(
        kinds == "length", np.minimum(0.5 / typical_sizes, excess), 0.3 * excess
    )
    max_argument = np.arcsinh(np.sqrt(q_max**2 - q_min**2) / linear_scale)
    # A change in a period shifts the phase in proportion to the number of cycles in the data.
    values = np.where(is_free, q**power, theta)
    cycle_factors = 1 + 3 * problem.count_coherent_cycles(datasets, values)

    n = np.maximum(row_counts, 2)
    group_sizes = np.array([max(len(spec.group_indices), 1) for spec in problem.specs])
    information_per_df = np.select(
        [kinds == "noise", kinds == "period"],
        [-2, 0],
        np.where(np.isin(kinds, SCALE_KINDS), 2, 6) / (group_sizes * problem.layout.leaf_count),
    )
    information_per_row = np.where((kinds == "noise") | (kinds == "period"), 2, 0)
    # Each interval over which a damped cycle keeps its phase measures its period once.
    interval_counts = np.where(kinds == "damped_period", 6 * typical_sizes / q / cycle_factors, 0)
    base_information = (
        1 + information_per_row * n[:, None] + np.minimum(interval_counts, n[:, None])
    )
    coordinates = UnboundedCoordinates(
        is_free=is_free[None],
        is_reciprocal=is_reciprocal[None],
        offset=np.where(is_free, shift, theta),
        linear_scale=linear_scale,
        relative_min=q_min / linear_scale,
        max_argument=max_argument,
        max_step=np.minimum(_MAX_STEP / cycle_factors, max_argument / 2),
        base_information=base_information * cycle_factors**2,
        information_per_df=information_per_df[None],
        max_df=n - 1.0,
    )
    return coordinates, max_argument * np.arcsin(np.arcsinh(excess / linear_scale) / max_argument)


def estimate_preconditioner(
    problem: GPProblem,
    datasets: np.ndarray,
    theta: np.ndarray,
    reference: GPProblem,
    reference_datasets: np.ndarray,
) -> Float[np.ndarray, "batch p p"]:
    """Return an inverse square root of the Hessian at each start `theta`.

    The Hessian is in units of the approximate standard errors. It comes from finite differences
    on the `reference_datasets` of `reference`, which must resemble the `datasets` of `problem`.
    """
    coordinates, start = _make_coordinates(
        problem, datasets, theta, reference.n_used[reference_datasets]
    )
    free_indices = problem.free_indices
    p = len(free_indices)
    steps = 1e-4 * coordinates.max_step
    directions = np.vstack([np.zeros(theta.shape[1]), np.eye(theta.shape[1])[free_indices]])
    trial_theta, derivatives = coordinates.compute_theta(start + directions[:, None] * steps)
    evaluation = reference.evaluate_loss(
        np.tile(reference_datasets, p + 1), np.concatenate(trial_theta), gradient=True
    )
    gradients = coordinates.convert_gradient(
        evaluation.gradient.reshape(derivatives.shape), derivatives
    )
    gradients = gradients[..., free_indices].swapaxes(0, 1)
    stderr = coordinates.estimate_stderr(evaluation.df[: len(theta)])[:, free_indices]
    steps = steps[:, free_indices]
    hessian = (gradients[:, 1:] - gradients[:, :1]) * (stderr / steps)[..., None] * stderr[:, None]
    hessian[~np.isfinite(hessian).all(axis=(1, 2))] = np.eye(p)
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.mT) / 2)
    return eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_CURVATURE))[:, None]


def optimize_locally(
    problem: GPProblem,
    datasets: np.ndarray,
    theta: np.ndarray,
    tolerance: float,
    preconditioner: np.ndarray | None = None,
    incumbents: LocalOptima | None = None,
) -> LocalOptima:
    """Minimize the loss from each start `theta`, until its predicted decrease is below `tolerance`.

    `datasets` gives the data set of each start, and `incumbents` the best optimum so far of each
    data set. A restart is pruned once it cannot improve on the best of its data set. One that
    duplicates a better restart ends with an infinite loss.
    """
    optima = LocalOptima.make_unsolved(theta)
    active_indices = np.arange(len(theta))
    identity = np.eye(len(problem.free_indices))
    if preconditioner is None:
        preconditioner = identity
    if incumbents is None:
        incumbents = LocalOptima.make_unsolved(problem.specified_theta)
    for segment in range(_MAX_SEGMENTS):
        segment_optima = _run_segment(
            problem,
            datasets[active_indices],
            optima.theta[active_indices],
            tolerance,
            preconditioner if segment == 0 else identity,
            incumbents,
        )
        optima.set_entries(active_indices, segment_optima)
        is_active = segment_optima.status == Status.NOT_CONVERGED
        if not is_active.any():
            break
        incumbents = _update_incumbents(
            incumbents, datasets[active_indices[~is_active]], segment_optima.get_entries(~is_active)
        )
        active_indices = active_indices[is_active]
    return optima


def _run_segment(
    problem: GPProblem,
    datasets: np.ndarray,
    theta: np.ndarray,
    tolerance: float,
    preconditioner: np.ndarray,
    incumbents: LocalOptima,
) -> LocalOptima:
    """Make up to `_SEGMENT_EVALUATIONS` evaluations, in coordinates that are scaled at `theta`."""
    coordinates, start = _make_coordinates(problem, datasets, theta, problem.n_used[datasets])
    inverse_hessian = np.zeros((*theta.shape, theta.shape[1]))
    inverse_hessian[:, problem.free_indices[:, None], problem.free_indices] = (
        preconditioner @ preconditioner.mT
    )
    states = initialize_restarts(start, inverse_hessian, problem.rows.basis.shape[1])
    rtol = np.array(
        [[_DUPLICATE_RTOL_BY_KIND.get(kind, _DUPLICATE_RTOL) for kind in problem.kinds]]
    )
    # Over many cycles, even adjacent peaks of the likelihood are closer than that.
    rtol = np.minimum(rtol, 1 / (1 + 4 * problem.count_coherent_cycles(datasets, theta)))
    optima = LocalOptima.make_unsolved(theta)
    active_indices = np.arange(len(theta))
    incumbent = Incumbent(incumbents.theta[datasets], incumbents.loss[datasets], rtol)
    likelihood = problem.likelihood
    evaluation_count = 0
    while len(datasets) and evaluation_count < _SEGMENT_EVALUATIONS:
        limit = _choose_evaluation_limit(problem, datasets, evaluation_count)
        evaluation_count += limit
        settings = RestartSettings(
            coordinates=coordinates,
            tolerance=np.array([tolerance]),
            rescale=np.array([problem.can_rescale]),
            rescale_mask=problem.rescale_mask[None],
            incumbent=incumbent,
        )
        states.remaining_evaluations[:] = limit
        states = likelihood.advance_restarts(datasets, settings, states)
        search = states.search
        theta = settings.rescale_theta(coordinates.compute_theta(search.position)[0], states.scale)
        current = LocalOptima(theta, search.value, search.status)
        optima.set_entries(active_indices, current)

        incumbents = _update_incumbents(incumbents, datasets, current)
        incumbent = incumbent._replace(
            theta=incumbents.theta[datasets], loss=incumbents.loss[datasets]
        )
        is_running = search.status == Status.NOT_CONVERGED
        is_pruned, is_duplicate = incumbent.classify_restart(theta, search)
        optima.status[active_indices[is_running & is_pruned]] = Status.SUCCESS
        optima.loss[active_indices[is_running & is_duplicate]] = np.inf
        remaining = np.flatnonzero(is_running & ~is_pruned)
        active_indices = active_indices[remaining]
        datasets = datasets[remaining]
        coordinates, states, incumbent = select_datasets(
            (coordinates, states, incumbent), remaining
        )
    return optima


def _choose_evaluation_limit(
    problem: GPProblem, datasets: np.ndarray, evaluation_count: int
) -> int:
    """Return the evaluations in the next call, for restarts that have made `evaluation_count`."""
    max_work = _MAX_SERIES_CALL_WORK if problem.uses_state_space else _MAX_CALL_WORK
    limit = max_work // problem.evaluation_work
    if np.bincount(datasets).max() > 1:
        # The best restart changes less often as the search goes on.
        interval = max(_MIN_COMPARISON_INTERVAL, evaluation_count // 2)
        limit = min(interval, _MAX_COMPETING_WORK // problem.evaluation_work)
    return max(1, min(limit, _SEGMENT_EVALUATIONS - evaluation_count))


def replace_nan_with_inf(losses: np.ndarray) -> np.ndarray:
    """Return `losses` with infinity for NaN, so that a failed evaluation ranks last."""
    return np.where(np.isnan(losses), np.inf, losses)


def _update_incumbents(
    incumbents: LocalOptima, datasets: np.ndarray, optima: LocalOptima
) -> LocalOptima:
    """Return each data set's best θ and loss, among `incumbents` and `optima` of `datasets`."""
    best = LocalOptima(*map(np.copy, incumbents))
    np.minimum.at(best.loss, datasets, optima.loss)
    is_best = optima.loss == best.loss[datasets]
    best.theta[datasets[is_best]] = optima.theta[is_best]
    return best
