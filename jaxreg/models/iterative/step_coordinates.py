"""Coordinates of a step from a fit, in standard errors, that separate its active constraints."""

__lazy_modules__ = ["scipy.optimize"]

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import nnls

from jaxreg.estimates.linearization import Linearization
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.stacks import compute_norm, get_dataset

# The interior-point search ends about 10⁻¹⁰ inside an active constraint.
_MAX_ACTIVE_SLACK = 1e-7
_MIN_SLACK = 1e-13
_ROUNDOFF = 1e-9


class StepCoordinates(NamedTuple):
    """A step has an entry for each parameter, then for each nuisance parameter that affects those.

    A constraint is active where a nuisance parameter is 0, or a row's predictor is at its maximum.
    Each has an entry of its own, which increases into the feasible region, and is held at 0.
    """

    step_to_state: Float[np.ndarray, "datasets size size"]
    """Maps a step to the changes in the search's coordinates and in those nuisance parameters."""
    loadings: Float[np.ndarray, "datasets m size n"]
    """The derivatives in the step of each row's linear predictor, and of those parameters."""
    is_free: Bool[np.ndarray, "datasets size 1"]
    nuisance: Float[np.ndarray, "datasets k 1"]
    removes_constraint: Bool[np.ndarray, "datasets units"]
    """Whether a unit holds every row of an active constraint."""


def build_step_coordinates(
    solution: IterativeSolution, linearization: Linearization
) -> StepCoordinates:
    """Describe the steps from fits whose predictor is linear in their parameters."""
    problem = solution.problem
    family = solution.kernel.family
    data = linearization.data
    dataset_count, p = problem.start.shape
    nuisance = np.zeros((dataset_count, 0))
    if problem.nuisance is not None and family.nuisance_affects_fit:
        nuisance = problem.nuisance
    k = nuisance.shape[1]
    step_to_state = np.zeros((dataset_count, p + k, p + k))
    step_to_state[:, :p, :p] = solution.linearized.to_theta * linearization.noise_sd[:, None, None]
    nuisance_stderr = compute_norm(solution.nuisance_influence[:, :k])
    step_to_state[:, range(p, p + k), range(p, p + k)] = nuisance_stderr
    is_free = np.ones((dataset_count, p + k), bool)
    is_free[:, p:] = nuisance > 0

    removes_constraint = np.zeros((dataset_count, data.unit_sizes.shape[1]), bool)
    slack = family.max_predictor - solution.compute_row_predictor(problem.start)
    is_active = (slack < _MAX_ACTIVE_SLACK) & data.used & (solution.status == 0)[:, None]
    for dataset in np.flatnonzero(is_active.any(axis=-1)).tolist():
        x, columns, sqrt_weights = get_dataset(
            (data.x.values, problem.x, problem.sqrt_weights), dataset
        )
        rows = np.flatnonzero(is_active[dataset])
        _, first, labels = np.unique(x.T[rows], return_index=True, return_inverse=True, axis=0)
        matrix = step_to_state[dataset, :p, :p]
        normals = columns.T[rows[first]] @ matrix
        # Under a log barrier, the multipliers are in proportion to these.
        multipliers = sqrt_weights[rows] ** 2 / np.maximum(slack[dataset, rows], _MIN_SLACK)
        is_basic = _find_basic_constraints(normals, np.bincount(labels, multipliers))
        matrix[:] = matrix @ _separate_constraints(normals[is_basic])
        is_free[dataset, : is_basic.sum()] = False
        units = rows if data.groups is None else data.groups[rows]
        is_shared = np.bincount(labels, units != units[first][labels]) > 0
        removes_constraint[dataset, units[first][is_basic & ~is_shared]] = True

    loadings = np.empty((dataset_count, 1 + k, p + k, problem.x.shape[-1]))
    loadings[:, 0] = step_to_state[:, :p].mT @ problem.x
    loadings[:, 1:] = step_to_state[:, p:, :, None]
    if is_active.any():
        # Rounding alone must not move an active row beyond its maximum.
        row_loadings = loadings[:, 0]
        is_roundoff = np.abs(row_loadings) < _ROUNDOFF * compute_norm(row_loadings.mT)[:, None]
        row_loadings[is_roundoff & is_active[:, None]] = 0
    return StepCoordinates(
        step_to_state, loadings, is_free[..., None], nuisance[..., None], removes_constraint
    )


def _find_basic_constraints(
    normals: Float[np.ndarray, "r p"], multipliers: Float[np.ndarray, " r"]
) -> Bool[np.ndarray, " r"]:
    """Flag independent `normals` that give the same gradient, with positive multipliers too."""
    return nnls(normals.T, multipliers @ normals / multipliers.sum())[0] > _ROUNDOFF


def _separate_constraints(normals: Float[np.ndarray, "r p"]) -> Float[np.ndarray, "p p"]:
    """Return unit columns: one that relaxes each constraint alone, then a basis that keeps all."""
    relaxing = -np.linalg.pinv(normals).T
    null_space = np.linalg.svd(normals)[2][len(normals) :]
    return np.vstack([relaxing / compute_norm(relaxing)[:, None], null_space]).T
