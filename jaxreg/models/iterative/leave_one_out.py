"""Leave-one-out for generalised linear models: Newton steps, and refits where those may be off."""

import numpy as np

from jaxreg.data.folds import Assignment
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.models.iterative.folds import IterativeFoldFits, SplitOptima, search_splits
from jaxreg.models.iterative.newton_steps import (
    compute_newton_steps,
    evaluate_quadratic_forms,
    sum_quadratic_terms,
)
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import apply_weights

# With fewer units, most steps are too long for the bound, and refitting them all costs little.
_MIN_UNITS = 100
_PREDICTOR_STEP = 1e-4


def supports_newton_steps(solution: IterativeSolution, assignment: Assignment) -> bool:
    """Return whether each row's loss is a smooth function of its own linear predictor.

    A curve's predictor has curvature of its own, and a robust loss has kinks or several minima.
    """
    return (
        solution.kernel.mean_function.is_linear
        and solution.kernel.family.has_link_scale
        and assignment.data.errors.is_independent
        and assignment.folds.n_splits >= _MIN_UNITS
    )


class NewtonFoldFits(IterativeFoldFits):
    """The fits without each unit, in time that is linear in the rows."""

    def __init__(
        self,
        estimate: LinearizedEstimate,
        solution: IterativeSolution,
        assignment: Assignment,
        progress: bool | None,
    ) -> None:
        start = solution.problem.start
        with limit_blas_threads(estimate.data.y.size * start.shape[1] ** 2):
            changes, is_accurate = compute_newton_steps(solution, estimate.linearization)
        optima = SplitOptima(start[:, None] + changes.mT, np.zeros(is_accurate.shape, np.int8))
        self.needs_refit = ~is_accurate & ~estimate.failed[:, None]
        if refit_count := self.needs_refit.sum(axis=-1).max():
            # A data set that needs fewer refits than the others also gets some that it could skip.
            splits = np.argsort(~self.needs_refit, axis=-1, kind="stable")[:, :refit_count]
            refits = search_splits(estimate, solution, assignment, None, progress, splits)
            is_needed = np.take_along_axis(self.needs_refit, splits, axis=-1)
            optima.coordinates[self.needs_refit] = refits.coordinates[is_needed]
            optima.status[self.needs_refit] = refits.status[is_needed]
        super().__init__(estimate, solution, assignment, optima)

    def compute_displacement(self) -> np.ndarray:
        if not self.estimate.has_row_residuals:
            return super().compute_displacement()
        displacement = self._expand_displacement()
        if len(splits := np.flatnonzero(self.needs_refit.any(axis=0))):
            displacement[:, splits] = np.where(
                self.needs_refit[:, splits],
                self.sum_squared_changes(splits),
                displacement[:, splits],
            )
        return displacement

    def _expand_displacement(self) -> np.ndarray:
        """Expand the squared changes in the fitted values to third order in the steps."""
        problem = self.solution.problem
        steps = self.coordinate_changes
        predictor = self.solution.compute_row_predictor(problem.start)
        link = self.estimate.family.link_function
        lower, derivative, upper = (
            link.compute_mean_derivative(predictor + offset)
            for offset in (-_PREDICTOR_STEP, 0, _PREDICTOR_STEP)
        )
        weighted = apply_weights(np.asarray(derivative), problem.sqrt_weights**2)
        gram = (problem.x * (weighted * derivative)[:, None]) @ problem.x.mT
        cubic = weighted * (upper - lower) / (2 * _PREDICTOR_STEP)
        cubic_terms = sum_quadratic_terms(problem.x[:, None], cubic[:, None, None, None], steps)
        return evaluate_quadratic_forms(gram, steps) + (steps * cubic_terms).sum(axis=1)
