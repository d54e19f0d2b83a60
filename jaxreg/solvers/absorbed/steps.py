"""Fits of slopes and effects together, for a stack of weights or responses on one design.

The design's `columns` must be near orthonormal once the effects are removed, so that the normal
equations are accurate and a loss of rank can be told from the Gram matrix alone.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.numerics.factor import invert_near_identity
from jaxreg.numerics.stacks import apply_weights, divide, select_datasets
from jaxreg.solvers.absorbed.levels import EffectLevels, sum_by_index
from jaxreg.solvers.absorbed.projection import Projection, invert_positive
from jaxreg.solvers.absorbed.selection import build_projection
from jaxreg.status import Status

_MIN_EIGENVALUE = 1e-11
_MAX_ITERATIONS = 100
_MAX_HALVINGS = 30
# In the log of a mean. Newton's step overshoots far where a count greatly exceeds its mean.
_MAX_STEP = 5.0
_MIN_SEPARATING_STEP = 0.1
_SEPARATION_TOLERANCE = 1e-6
_SEPARATED_FRACTION = 1e-3


class JointStep(NamedTuple):
    """A weighted least-squares fit. Where the slopes are not determined, all is NaN."""

    slopes: Float[np.ndarray, "datasets p"]
    effects: Float[np.ndarray, "datasets levels"]
    fitted: Float[np.ndarray, "datasets n"]
    within: Float[np.ndarray, "datasets p n"]
    """The columns less their fit by the effects."""
    bread: Float[np.ndarray, "datasets p p"]
    """The inverse of the weighted Gram matrix of `within`."""


def solve_joint_step(
    projection: Projection,
    columns: Float[np.ndarray, "datasets p n"],
    scores: Float[np.ndarray, "datasets n"],
) -> JointStep:
    """Fit the responses whose products with the projection's weights are `scores`."""
    levels = projection.levels
    within, column_effects = projection.subtract_effects(columns)
    weighted = within * projection.row_weights[:, None]
    bread = invert_near_identity(weighted @ within.mT, _MIN_EIGENVALUE)
    slopes = (bread @ (within @ scores[..., None]))[..., 0]
    norms = np.sqrt(np.vecdot(scores * invert_positive(projection.row_weights), scores))
    effects = projection.solve_sums(levels.sum_rows(scores)[:, None], norms[:, None])[:, 0]
    fitted = levels.expand_coefficients(effects) + (slopes[:, None] @ within)[:, 0]
    return JointStep(
        slopes, effects - (slopes[:, None] @ column_effects)[:, 0], fitted, within, bread
    )


class PoissonOptimum(NamedTuple):
    """The changes from a starting predictor that maximise a Poisson likelihood."""

    slopes: Float[np.ndarray, "datasets p"]
    effects: Float[np.ndarray, "datasets levels"]
    predictor: Float[np.ndarray, "datasets n"]
    """The log of each mean, if the row `is_active`."""
    is_active: Bool[np.ndarray, "datasets n"]
    """False for a row that has no weight, or whose mean is 0 at the optimum."""
    status: Int[np.ndarray, " datasets"]


def find_positive_rows(
    levels: EffectLevels,
    y: Float[np.ndarray, "datasets n"],
    counts: Float[np.ndarray, "datasets n"],
) -> Bool[np.ndarray, "datasets n"]:
    """Flag the counted rows none of whose levels has only responses of 0."""
    is_zero = (levels.sum_rows(y * counts) <= 0).astype(float)
    return (levels.expand_coefficients(is_zero) == 0) & (counts > 0)


def maximize_poisson(
    levels: EffectLevels,
    columns: Float[np.ndarray, "datasets p n"],
    y: Float[np.ndarray, "datasets n"],
    counts: Float[np.ndarray, "datasets n"],
    start: Float[np.ndarray, "datasets n"],
    tolerance: float,
) -> PoissonOptimum:
    """Run Newton's method until no step changes a row's predictor by more than `tolerance`.

    Each row is repeated `counts` times. The error that remains is about ``tolerance**2``.
    """
    is_active = find_positive_rows(levels, y, counts)
    dataset_count = len(is_active)
    optimum = PoissonOptimum(
        slopes=np.zeros((dataset_count, columns.shape[1])),
        effects=np.zeros((dataset_count, levels.size)),
        predictor=np.where(is_active, start, 0),
        is_active=is_active,
        status=np.full(dataset_count, Status.NOT_CONVERGED, np.int8),
    )
    has_separated = np.zeros(dataset_count, bool)
    pending = np.arange(dataset_count)
    for _ in range(_MAX_ITERATIONS):
        rows_y, rows_counts, rows_columns = select_datasets((y, counts, columns), pending)
        weights = rows_counts * optimum.is_active[pending]
        totals = weights * rows_y
        means = weights * np.exp(optimum.predictor[pending])
        shifts = _match_level_totals(levels, totals, means)
        step = solve_joint_step(build_projection(levels, means), rows_columns, totals - means)
        is_singular = np.isnan(step.slopes[:, 0])
        changes = np.where((weights > 0) & ~is_singular[:, None], step.fitted, 0)
        lengths = _choose_step_lengths(changes, totals, means)[:, None]
        optimum.slopes[pending] += lengths * step.slopes
        optimum.effects[pending] += lengths * step.effects + shifts
        optimum.predictor[pending] += lengths * changes + levels.expand_coefficients(shifts)

        is_separated = _find_separated_rows(changes, rows_y)
        optimum.is_active[pending] &= ~is_separated
        optimum.predictor[pending] *= optimum.is_active[pending]
        has_separated[pending] |= is_separated.any(axis=-1)
        is_finished = np.abs(changes).max(axis=-1) <= tolerance
        failures = np.where(has_separated[pending], Status.RAN_AWAY, Status.RANK_DEFICIENT)
        status = np.where(is_singular, failures, Status.SUCCESS)
        optimum.status[pending[is_finished]] = status[is_finished]
        if not (pending := pending[~is_finished]).size:
            break
    optimum.slopes[optimum.status != Status.SUCCESS] = np.nan
    return optimum


def _match_level_totals(levels: EffectLevels, totals: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Scale `means` in place to each effect's `totals` in turn, and return the logs of the scales.

    That maximises the likelihood over one effect exactly, however far it is from its optimum.
    """
    shifts = np.empty((len(means), levels.size))
    for effect in reversed(range(len(levels.counts))):
        codes = levels.codes[effect]
        observed = sum_by_index(totals, codes, levels.counts[effect])
        expected = sum_by_index(means, codes, levels.counts[effect])
        ratios = np.where(expected > 0, divide(observed, expected), 1)
        means *= ratios.take(codes, axis=-1)
        shifts[:, levels.slices[effect]] = np.log(ratios)
    return shifts


def _choose_step_lengths(changes: np.ndarray, totals: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the fraction of each Newton step, halved until the likelihood does not fall."""
    largest = changes.max(axis=-1)
    lengths = _MAX_STEP / np.maximum(largest, _MAX_STEP)
    # Over shorter steps the curvature grows by under a factor of 2, so the likelihood rises.
    pending = np.flatnonzero(largest > np.log(2))
    for _ in range(_MAX_HALVINGS):
        if not pending.size:
            break
        steps = lengths[pending, None] * changes[pending]
        gains = np.vecdot(totals[pending], steps) - np.vecdot(means[pending], np.expm1(steps))
        pending = pending[gains < 0]
        lengths[pending] /= 2
    return lengths


def _find_separated_rows(changes: np.ndarray, y: np.ndarray) -> Bool[np.ndarray, "datasets n"]:
    """Flag the rows that a step lowers, if all have y = 0 and it changes no other row.

    The likelihood then rises without end along that step (Correia, Guimarães and Zylkin 2019).
    """
    depth = -changes.min(axis=-1, keepdims=True)
    violation = np.maximum(changes, -apply_weights(changes, y > 0)).max(axis=-1, keepdims=True)
    is_separating = (depth > _MIN_SEPARATING_STEP) & (violation < _SEPARATION_TOLERANCE * depth)
    return is_separating & (changes < -_SEPARATED_FRACTION * depth)
