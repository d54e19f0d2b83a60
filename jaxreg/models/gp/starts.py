"""Candidate starts for the optimizer, over the range of values that the data can resolve."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.models.gp.kernel import SCALE_KINDS
from jaxreg.models.gp.layout import HyperparameterSpec
from jaxreg.models.gp.periods import CandidatePeriods
from jaxreg.models.gp.problem import GPProblem

_LATTICE_SIZE = 13
_LATTICE_GENERATOR = (1, 8)
# Pairs of factors for a kernel's length scales and its amplitude.
_NEAR_RIDGE_MOVES = ((0.5, 0.7), (1.5, 1.6))
_DISTANT_RIDGE_MOVES = ((0.12, 0.5), (8, 6))
# The factor for the lower end of a wide range of starts, by kind of hyperparameter.
_WIDE_RANGE_FACTORS = {"length": 0.1, "noise": 0.1}
_CANDIDATES_PER_AXIS = 10
_MAX_CANDIDATES = 160


class CandidateStarts(NamedTuple):
    """Values of θ. If the user gave any starts, the first candidate has them all."""

    theta: Float[np.ndarray, "datasets candidates theta"]
    is_neighbor: Bool[np.ndarray, "candidates candidates"]
    """Which pairs are neighbors, and so likely to converge to the same optimum."""
    axis_count: int
    """The number of hyperparameters that the design varies."""


def propose_starts(
    problem: GPProblem, periods: CandidatePeriods, *, min_count: int, wide_range: bool
) -> CandidateStarts:
    """Return at least `min_count` starts. `wide_range` adds shorter lengths and less noise."""
    specs = problem.specs
    amplitude_indices = [
        index
        for index in problem.free_indices
        if specs[index].scales_with_y and specs[index].kind in SCALE_KINDS
    ]
    axis_indices = list(problem.free_indices)
    # With a closed form for the common scale, a single amplitude needs no search.
    if problem.can_rescale and len(amplitude_indices) == 1:
        axis_indices.remove(amplitude_indices[0])
    design, is_neighbor = _make_design(len(axis_indices), min_count)
    candidate_indices = np.arange(len(design))
    theta = np.repeat(problem.typical_sizes[:, None], len(design), axis=1)
    for index, fraction in zip(axis_indices, design.T, strict=True):
        spec = specs[index]
        if spec.kind == "period":
            peaks = periods[index]
            theta[..., index] = peaks[:, (fraction**2 * peaks.shape[1]).astype(int)]
            continue
        if spec.kind == "length" and len(spec.group_indices) > 1:
            # Every fourth candidate is isotropic. In the others, most inputs have long scales.
            is_isotropic = candidate_indices % 4 == 0
            common = design[:, axis_indices.index(spec.group_indices[0])]
            fraction = np.where(is_isotropic, common, fraction ** (2 / len(spec.group_indices)))
        low, high = _get_start_range(spec, problem, len(amplitude_indices))
        if wide_range:
            low = low * _WIDE_RANGE_FACTORS.get(spec.kind, 1)
        theta[..., index] *= np.reshape(low, (-1, 1)) ** (1 - fraction) * high**fraction
        if spec.kind == "damped_period":
            # A cycle of low quality leaves no peak, so every third candidate ignores the peaks.
            peaks = periods[index][:, (fraction**2 * periods[index].shape[1]).astype(int)]
            theta[..., index] = np.where(candidate_indices % 3 == 2, theta[..., index], peaks)
        if spec.kind == "custom" and np.isfinite(np.ptp(spec.bounds)) and spec.bounds[0] <= 0:
            theta[..., index] = spec.bounds[0] + fraction * np.ptp(spec.bounds)
    # Half the candidates keep the user's starts. The others ignore them, in case they are poor.
    keeps_specified = (candidate_indices % 2 == 0)[:, None] | ~problem.free_mask
    specified = problem.specified_theta[:, None]
    theta = np.where(keeps_specified & ~np.isnan(specified), specified, theta)
    return CandidateStarts(clip_to_limits(problem, theta), is_neighbor, len(axis_indices))


def propose_ridge_moves(
    problem: GPProblem, theta: np.ndarray, include_distant: bool
) -> Float[np.ndarray, "datasets moves theta"]:
    """Return copies of `theta`, each with one kernel's lengths and amplitude scaled together."""
    specs = problem.specs
    length_groups = dict.fromkeys(
        specs[index].group_indices
        for index in problem.free_indices
        if specs[index].kind == "length"
    )
    moves = _NEAR_RIDGE_MOVES + _DISTANT_RIDGE_MOVES if include_distant else _NEAR_RIDGE_MOVES
    move_factors = []
    for group, (length_factor, amplitude_factor) in itertools.product(length_groups, moves):
        factors = np.ones(theta.shape[1])
        factors[list(group)] = length_factor
        amplitude_index = group[-1] + 1
        if specs[amplitude_index].free:
            factors[amplitude_index] = amplitude_factor
        move_factors.append(factors)
    return clip_to_limits(problem, theta[:, None] * np.reshape(move_factors, (-1, theta.shape[1])))


def clip_to_limits(problem: GPProblem, theta: np.ndarray) -> np.ndarray:
    """Clip the free entries of `theta`, of shape ``(datasets, candidates, theta)``."""
    indices = problem.free_indices
    theta = theta.copy()
    theta[..., indices] = np.clip(theta[..., indices], *problem.limits[:, :, None, indices])
    return theta


def reset_degenerate_params(problem: GPProblem, theta: np.ndarray) -> np.ndarray:
    """Clip very long lengths and vanishing sds in `theta`, since other data may need them."""
    theta = theta.copy()
    typical_sizes = problem.typical_sizes[:, None]
    for index in problem.free_indices:
        spec = problem.specs[index]
        if spec.kind == "length":
            theta[..., index] = np.minimum(theta[..., index], 30 * typical_sizes[..., index])
        elif spec.kind == "quality":
            cycles = typical_sizes[..., index - 1] / theta[..., index - 1]
            theta[..., index] = np.minimum(theta[..., index], 100 * np.maximum(cycles, 1))
        elif spec.kind in (*SCALE_KINDS, "noise"):
            theta[..., index] = np.maximum(theta[..., index], 1e-3 * typical_sizes[..., index])
    return clip_to_limits(problem, theta)


def _get_start_range(
    spec: HyperparameterSpec, problem: GPProblem, amplitude_count: int
) -> tuple[np.ndarray | float, float]:
    """Return the range of starts for `spec`, as multiples of its typical size."""
    if spec.kind == "damped_period":
        return 4 / np.maximum(problem.n_used, 8), 1
    if spec.kind == "quality":
        return 0.4, 30
    if spec.kind == "length":
        d = max(len(spec.group_indices), len(spec.columns))
        return 0.7 * np.maximum(problem.n_used, 2) ** (-1 / min(d, 2)), 1.5 * np.sqrt(d)
    if spec.kind in SCALE_KINDS:
        return (0.2, 4) if amplitude_count == 1 else (0.02, 2)
    if spec.kind == "noise":
        return 0.02 if problem.layout.leaf_count == 1 else 0.003, 2
    return (0.3, 3) if spec.kind == "ratio" else (0.1, 10)


@cache
def _make_design(axis_count: int, min_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points of the unit cube, the first at its center, and the mask of neighboring pairs.

    The design is a rank-1 lattice if it is small, and otherwise a Latin hypercube.
    """
    if axis_count <= 2 and min_count <= _LATTICE_SIZE:
        count = _LATTICE_SIZE
        steps = np.arange(count)[:, None] * np.array(_LATTICE_GENERATOR)[:axis_count]
        design = (0.5 + steps / count) % 1
    else:
        count = max(min(_CANDIDATES_PER_AXIS * axis_count, _MAX_CANDIDATES), min_count)
        ranks = np.random.default_rng(0).permuted(
            np.tile(np.arange(count), (axis_count, 1)), axis=1
        )
        design = (ranks.T + 0.5) / count
        design[0] = 0.5
    distances = np.linalg.norm(design[:, None] - design, axis=-1)
    return design, distances < min(1.55 * count ** (-1 / axis_count), 0.45)
