"""Finite differences of a batch of vector functions, with steps that follow the function.

A step is judged by its own stencil: the second difference, and the rounding error, must both be
small beside the first difference. So no step depends on the units or the origin of a parameter.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.numerics.stacks import compute_norm

type Evaluate = Callable[[Int[np.ndarray, " r"], Float[np.ndarray, "r q"]], np.ndarray]
"""Evaluates the functions of these members at these points. A failure gives a row of NaN."""

CENTRAL_STEP = 6e-6
"""The cube root of float64's epsilon, which balances the errors of a central difference."""
_FORWARD_RATIO = 1 / 60
_NESTED_RATIO = 80
_MAX_SCORE = 2e-4
_MAX_NOISY_SCORE = 1e-2
_MAX_ROUNDS = 10
_MAX_FORWARD_ERROR = 3e-5
# A forward difference is trusted within this factor of its size at the calibration.
_MAX_CHANGE_RATIO = 30


class Derivatives(NamedTuple):
    """Central differences, with the step that each took and its score."""

    values: Float[np.ndarray, "m k n"]
    steps: Float[np.ndarray, "m k"]
    scores: Float[np.ndarray, "m k"]


class StepRule(NamedTuple):
    """The bounds of each parameter, and the steps that suited it at one point."""

    lower: Float[np.ndarray, " q"]
    upper: Float[np.ndarray, " q"]
    typical_sizes: Float[np.ndarray, " q"]
    absolute_steps: Float[np.ndarray, " q"]
    """NaN where the step is proportional to the parameter."""
    max_scores: Float[np.ndarray, " q"]
    forward_changes: Float[np.ndarray, " q"]
    """The relative change of the function in a forward step; NaN if that step is inaccurate."""
    magnitude: float = np.inf

    @classmethod
    def from_bounds(cls, lower: np.ndarray, upper: np.ndarray) -> Self:
        """Return the rule before any calibration."""
        ones = np.ones(len(lower))
        return cls(lower, upper, ones, ones * np.nan, ones * _MAX_SCORE, ones * np.nan)

    def choose_steps(self, points: np.ndarray, axes: np.ndarray) -> Float[np.ndarray, "m k"]:
        """Return the first central steps to try along `axes`."""
        sizes = np.abs(points[:, axes])
        relative = CENTRAL_STEP * np.where(sizes > 0, sizes, self.typical_sizes[axes])
        return np.where(np.isnan(self.absolute_steps[axes]), relative, self.absolute_steps[axes])

    def calibrate(
        self, evaluate: Evaluate, point: np.ndarray, axes: np.ndarray, limits_steps: bool = False
    ) -> Self:
        """Return the rule whose first steps along `axes` are those that suit `point`.

        If `limits_steps`, steps stay below each parameter's size, now or at an earlier calibration.
        """
        rule = self.from_bounds(self.lower, self.upper)
        points = point[None]
        values = evaluate(np.zeros(1, int), points)
        magnitude = float(_compute_magnitude(values)[0])
        sizes = np.abs(point)
        if np.isfinite(self.magnitude):
            sizes = np.maximum(sizes, self.typical_sizes)
        # Nothing but the function itself gives a scale to a parameter that is near 0.
        no_limits = 1e20 * np.maximum(sizes, max(magnitude, 1))
        limits = np.where((sizes > 0) & limits_steps, sizes / 2, no_limits)[None, axes]
        initial = rule.choose_steps(points, axes)
        central = _search_steps(evaluate, points, values, axes, rule, initial, limits, _MAX_ROUNDS)
        is_resolved = central.scores[0] < _MAX_NOISY_SCORE
        is_absolute = is_resolved & ((central.steps != initial)[0] | (point[axes] == 0))
        rule.absolute_steps[axes] = np.where(is_absolute, central.steps[0], np.nan)
        rule.typical_sizes[:] = np.where(sizes == 0, 1, sizes)
        rule.max_scores[axes] = np.where(
            is_resolved, np.clip(3 * central.scores[0], _MAX_SCORE, _MAX_NOISY_SCORE), _MAX_SCORE
        )
        jets, changes = _take_forward_steps(evaluate, points, axes, rule)
        errors = compute_norm(jets[0, 1:] - central.values[0]) / compute_norm(central.values[0])
        rule.forward_changes[axes] = np.where(errors <= _MAX_FORWARD_ERROR, changes[0], np.nan)
        return rule._replace(magnitude=magnitude or np.inf)


def differentiate_centrally(
    evaluate: Evaluate, points: np.ndarray, axes: np.ndarray, rule: StepRule, is_nested: bool
) -> Float[np.ndarray, "m 1+k n"]:
    """Return the values at `points`, followed by their derivatives along `axes`.

    If `is_nested`, the function is itself a difference, and takes one larger step.
    """
    values = evaluate(np.arange(len(points)), points)
    steps = rule.choose_steps(points, axes) * (_NESTED_RATIO if is_nested else 1)
    # An adaptive solver can take very long far from the point, so a step has a limit.
    limits = np.maximum(np.abs(points[:, axes]), rule.typical_sizes[axes]) / 2
    limits *= np.maximum(_compute_magnitude(values) / rule.magnitude, 1)[:, None]
    limits = np.maximum(limits, 100 * steps)
    round_count = 1 if is_nested else _MAX_ROUNDS
    central = _search_steps(evaluate, points, values, axes, rule, steps, limits, round_count)
    return np.concatenate([values[:, None], central.values], axis=1)


def differentiate_forward(
    evaluate: Evaluate, points: np.ndarray, axes: np.ndarray, rule: StepRule
) -> Float[np.ndarray, "m 1+k n"]:
    """As `differentiate_centrally`, but by forward steps for members near the calibration."""
    expected = rule.forward_changes[axes]
    if np.isnan(expected).any():
        return differentiate_centrally(evaluate, points, axes, rule, False)
    jets, changes = _take_forward_steps(evaluate, points, axes, rule)
    is_typical = (changes < _MAX_CHANGE_RATIO * expected) & (_MAX_CHANGE_RATIO * changes > expected)
    if (members := np.flatnonzero(~is_typical.all(axis=1))).size:
        jets[members] = differentiate_centrally(
            lambda rows, trials: evaluate(members[rows], trials), points[members], axes, rule, False
        )
    return jets


def _take_forward_steps(
    evaluate: Evaluate, points: np.ndarray, axes: np.ndarray, rule: StepRule
) -> tuple[Float[np.ndarray, "m 1+k n"], Float[np.ndarray, "m k"]]:
    """Return the values and their derivatives, and the relative change of the values."""
    count = 1 + len(axes)
    centers = points[:, axes]
    steps = _FORWARD_RATIO * rule.choose_steps(points, axes)
    moved = np.where(centers + steps <= rule.upper[axes], centers + steps, centers - steps)
    trials = points[:, None].repeat(count, axis=1)
    trials[:, np.arange(1, count), axes] = moved
    jets = evaluate(np.arange(len(points)).repeat(count), trials.reshape(-1, points.shape[1]))
    jets = jets.reshape(len(points), count, -1)
    jets[:, 1:] -= jets[:, :1]
    norms = compute_norm(jets)
    jets[:, 1:] *= (1 / (moved - centers))[..., None]
    return jets, norms[:, 1:] / norms[:, :1]


def _compute_magnitude(values: np.ndarray) -> np.ndarray:
    return np.abs(values).max(axis=-1, initial=0, where=np.isfinite(values))


class _Stencil(NamedTuple):
    steps: Float[np.ndarray, " r"]
    derivatives: Float[np.ndarray, "r n"]
    first_differences: Float[np.ndarray, " r"]
    second_differences: Float[np.ndarray, " r"]
    is_defined: Bool[np.ndarray, "2 r"]
    """At each of its two points. If it is central, the first is the upper one."""


def _evaluate_stencil(
    evaluate: Evaluate,
    members: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
    axes: np.ndarray,
    rule: StepRule,
    steps: np.ndarray,
    sides: np.ndarray,
) -> _Stencil:
    """Take two steps from each of `points`: to one side if its bounds or `sides` demand it."""
    rows = np.arange(len(points))
    centers = points[rows, axes]
    steps = np.maximum(steps, 4 * np.spacing(np.abs(centers)))
    below = centers - rule.lower[axes]
    above = rule.upper[axes] - centers
    is_central = (sides == 0) & (steps < below) & (steps < above)
    is_upward = is_central | np.where(sides == 0, above >= below, sides > 0)
    steps = np.where(is_central, steps, np.minimum(steps, np.where(is_upward, above, below) / 3))
    offsets = np.where(is_upward, steps, -steps)
    moved = centers + np.stack([offsets, offsets * np.where(is_central, -1, 2)])
    trials = np.stack([points, points])
    trials[:, rows, axes] = moved
    slopes = evaluate(np.tile(members, 2), np.concatenate(trials)).reshape(2, len(points), -1)
    offsets = (moved - centers)[..., None]
    slopes -= values
    slopes /= offsets
    # A row at which the function is undefined takes no part in a fit.
    slopes[:, ~np.isfinite(values)] = 0
    gaps = slopes[0] - slopes[1]
    derivatives = slopes[0] + gaps * (offsets[0] / (offsets[1] - offsets[0]))
    first, second = (np.abs(array).max(axis=-1) * steps for array in (derivatives, gaps))
    return _Stencil(steps, derivatives, first, second, np.isfinite(slopes).all(axis=-1))


def _search_steps(
    evaluate: Evaluate,
    points: Float[np.ndarray, "m q"],
    values: Float[np.ndarray, "m n"],
    axes: Int[np.ndarray, " k"],
    rule: StepRule,
    steps: Float[np.ndarray, "m k"],
    limits: Float[np.ndarray, "m k"],
    round_count: int,
) -> Derivatives:
    """Adjust each of `steps`, up to `limits`, until its score is small or stops improving.

    A large second difference means curvature, a kink or a jump, all of which a smaller step
    avoids; or else noise, which calls for a larger one.
    """
    shape = steps.shape
    members = np.arange(len(points)).repeat(len(axes))
    axes = np.tile(axes, len(points))
    steps = steps.flatten()
    limits = limits.ravel()
    magnitudes = _compute_magnitude(values)[members]
    derivatives = np.full((len(steps), values.shape[1]), np.nan)
    best_steps = np.full(len(steps), np.nan)
    best_scores = np.full(len(steps), np.inf)
    sides = np.zeros(len(steps))
    is_noisy = np.zeros(len(steps), bool)
    active = np.flatnonzero(np.isfinite(values).any(axis=1)[members])
    for _ in range(round_count):
        if not len(active):
            break
        rows = members[active]
        stencil = _evaluate_stencil(
            evaluate, rows, points[rows], values[rows], axes[active], rule, steps[active],
            sides[active],
        )  # fmt: skip
        step, _, first, second, is_defined = stencil
        is_valid = is_defined.all(axis=0)
        # The rounding error, weighted so that the least score is near the least total error.
        rounding = CENTRAL_STEP**2 * magnitudes[active]
        scores = np.where(first > 0, (second + rounding) / first, np.inf)
        previous_steps = best_steps[active]
        is_first = np.isnan(previous_steps)
        has_score = np.isfinite(best_scores[active])
        # A step that leaves a flat region says nothing about the derivative within it.
        is_better = (1.5 * scores < best_scores[active]) & (has_score | (2 * second < first))
        is_better = is_valid & (is_better | is_first)
        improved = active[is_better]
        derivatives[improved] = stencil.derivatives[is_better]
        best_steps[improved] = step[is_better]
        best_scores[improved] = scores[is_better]

        is_stalled = is_valid & ~is_better & (second < 1e-3 * magnitudes[active])
        has_shrunk = step < previous_steps
        is_noisy[active] |= is_stalled & has_shrunk & has_score
        factors = np.sqrt(rounding / np.maximum(second, CENTRAL_STEP * rounding))
        factors = np.where(first + second == 0, 1e4, np.fmax(factors, 1e-5))
        proposed = np.where(is_noisy[active], 10 * best_steps[active], step * factors)
        is_one_sided = (sides[active] == 0) & (is_defined[0] != is_defined[1])
        sides[active] += np.where(is_one_sided, np.where(is_defined[0], 1, -1), 0)
        proposed = np.where(is_valid, proposed, np.where(is_one_sided, step, 1e-3 * step))
        steps[active] = np.minimum(proposed, limits[active])

        is_done = best_scores[active] <= rule.max_scores[axes[active]]
        is_done |= is_valid & (np.abs(np.log(steps[active] / step)) < 1)
        is_done |= ~is_first & ~is_better & ~has_shrunk & (has_score | ~(first + second == 0))
        active = active[~is_done]
    return Derivatives(
        derivatives.reshape(*shape, -1), best_steps.reshape(shape), best_scores.reshape(shape)
    )
