"""The points of a global fit, for a curve whose trace does not prove that it is pointwise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.models.global_fit.parameterization import (
    GlobalParameterization,
    LevelStack,
    get_point_levels,
)
from jaxreg.models.iterative.point_checks import PointChecks
from jaxreg.models.iterative.points import Points
from jaxreg.numerics.stacks import batch_groups_by_size


def select_probe_levels(x: Points) -> tuple[Float[np.ndarray, "levels d n"], np.ndarray]:
    """Return the x and the indices of equally long levels, at which to evaluate a function first.

    They include a level whose x is not in order, if there is one, since a solver then needs a sort.
    """

    def rank_batch(batch: tuple[np.ndarray, np.ndarray]) -> tuple[bool, bool, int]:
        steps = np.diff(x[0, 0, batch[1]])
        return bool((steps < 0).any()), bool((steps == 0).any()), steps.shape[1]

    levels, rows = max(batch_groups_by_size(get_point_levels(x)), key=rank_batch)
    return x[0, :-1][:, rows].swapaxes(0, 1), levels


@dataclass(frozen=True, eq=False)
class LevelPointChecks:
    """The `PointChecks` of each level's curve, at that level's own points."""

    parameterization: GlobalParameterization
    fit_points: Points
    params: Float[np.ndarray, "datasets 1 p"]

    @cached_property
    def mixing_error(self) -> ValueError | None:
        """Why the curve is defined only at the fit's own points, if that is so."""
        return self._longest_checks.mixing_error

    def check_points(self, x: Points) -> None:
        """Raise unless the curve of each level at `x` continues the fitted one."""
        if self.mixing_error is not None:
            raise self.mixing_error.with_traceback(None)
        if self.parameterization.curve.is_inexact and x.shape[-1]:
            for stack in self.parameterization.iterate_level_stacks(x, self.params):
                _build_checks(stack).check_points(stack.x)

    def check_pointwise(self) -> None:
        """Raise unless each point's value depends on its own x alone, as errors in x require."""
        self._longest_checks.check_pointwise()

    @cached_property
    def _longest_checks(self) -> PointChecks:
        stacks = self.parameterization.iterate_level_stacks(self.fit_points, self.params)
        return _build_checks(max(stacks, key=lambda stack: stack.x.shape[-1]))


def _build_checks(stack: LevelStack) -> PointChecks:
    fit_points = stack.parameterization.fit_points
    assert fit_points is not None
    return PointChecks(stack.parameterization, fit_points, stack.params)
