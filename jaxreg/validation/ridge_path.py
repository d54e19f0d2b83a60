"""Leave-one-out errors for many values of `ridge`, from one factorisation.

In the eigenvectors of a fit's penalty, the system for any other ridge is diagonal.
"""

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.estimates.linearization import Linearization
from jaxreg.numerics.stacks import apply_matrices

# Beyond these limits the path loses more than 6 digits, so that `ridge` is fitted directly.
_MAX_RATIO = 1e6
_MIN_PIVOT = 1e-6


class RidgePath:
    """The fits that differ from a penalised one only in `ridge`."""

    def __init__(self, linearization: Linearization, ridge: float) -> None:
        solution = linearization.solution
        assert solution.penalty is not None
        self._ridge = ridge
        self._residuals = solution.residuals
        self._eigenvalues, eigenvectors = np.linalg.eigh(solution.penalty)
        self._q = eigenvectors.mT @ solution.q
        self._q_squared = self._q**2
        # The penalty ignores the intercept, whose size would only add rounding errors.
        theta = solution.theta.copy()
        theta[:, : int(solution.problem.basis.intercept)] = 0
        self._coordinates = apply_matrices(eigenvectors.mT, apply_matrices(solution.r, theta))

    def compute_errors(
        self, ridges: Float[np.ndarray, " m"]
    ) -> tuple[
        Float[np.ndarray, "datasets m n"], Float[np.ndarray, "datasets m"], Bool[np.ndarray, " m"]
    ]:
        """Return weighted held-out residuals, effective parameters, and an accuracy mask."""
        ratios = ridges[:, None] / self._ridge
        eigenvalues = self._eigenvalues[:, None]
        penalty_changes = (ratios - 1) * eigenvalues
        inverse_diagonal = 1 / np.maximum(1 + penalty_changes, _MIN_PIVOT)
        one_minus_leverage = 1 - inverse_diagonal @ self._q_squared
        errors = (penalty_changes * inverse_diagonal * self._coordinates[:, None]) @ self._q
        errors += self._residuals[:, None]
        is_accurate = (one_minus_leverage.min(axis=(0, 2)) > _MIN_PIVOT) & (
            ratios[:, 0] < _MAX_RATIO
        )
        is_accurate &= penalty_changes.min(axis=(0, 2)) + 1 > _MIN_PIVOT
        errors /= np.maximum(one_minus_leverage, _MIN_PIVOT, out=one_minus_leverage)
        return errors, (inverse_diagonal * (1 - eigenvalues)).sum(axis=-1), is_accurate
