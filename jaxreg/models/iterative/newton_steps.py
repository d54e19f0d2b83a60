"""The fit without each unit as a step from the full fit, with a bound on the error of that step.

Without unit u, the gradient of the log likelihood at a step δ is ``g - H δ + Q(δ) + R(δ)``, where Q
is quadratic and R is the remainder. Newton's step is ``δ₁ = H⁻¹ g``. The step that is returned is
``δ₂ = H⁻¹ (g + Q(δ₁))``, since the errors of δ₁ sum to as much as the jackknife bias.

The optimum is a fixed point of ``δ ↦ H⁻¹ (g + Q(δ) + R(δ))``. If that maps the ball of radius
`tolerance` around δ₂ into itself, the ball holds the optimum (Brouwer's theorem), which rules out
separation and loss of rank. Every sum over rows in that test is a quadratic form in δ₁ whose matrix
all units share, so the time is linear in the rows.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.estimates.linearization import Linearization
from jaxreg.models.iterative.score_expansion import RowValues, ScoreExpansion
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.models.iterative.step_coordinates import build_step_coordinates
from jaxreg.numerics.factor import map_eigenvalues
from jaxreg.numerics.stacks import compute_norm, sum_by_group, sum_squares

type Loadings = Float[np.ndarray, "datasets m size n"]
type Steps = Float[np.ndarray, "datasets size units"]
type UnitValues = Float[np.ndarray, "datasets units"]

# In standard errors. It is half the documented error, since a robust error can be smaller.
_TOLERANCE = 5e-4
# Longer steps, in standard errors, are refitted. Their number does not grow with the rows.
_MAX_STEP = 1.0
_RADIUS_COUNT = 6
# The remainder is measured at a stencil. For a cubic, its maximum is under this multiple of those.
_REMAINDER_SAFETY_FACTOR = 2
_MAX_LEVERAGE = 0.75
_MIN_EIGENVALUE = 1e-6
_MAX_SWEEPS = 12
_SWEEP_TOLERANCE = 1e-9


class NewtonSteps(NamedTuple):
    """The change in the coordinates without each unit. Only those flagged `is_accurate` count."""

    coordinate_changes: Float[np.ndarray, "datasets p units"]
    is_accurate: Bool[np.ndarray, "datasets units"]


def sum_outer_products(
    loadings: Loadings, weights: Float[np.ndarray, "datasets m m n"]
) -> Float[np.ndarray, "datasets size size"]:
    """Return ``Σⱼ Zⱼᵀ Wⱼ Zⱼ``, for each row's `loadings` Z and `weights` W."""
    return (np.einsum("dabn,dbpn->dapn", weights, loadings) @ loadings.mT).sum(axis=1)


def sum_quadratic_terms(
    loadings: Loadings, quadratic: Float[np.ndarray, "datasets m m m n"], steps: Steps
) -> Steps:
    """Return Q at each of `steps`, summed over all rows, one component at a time."""
    sums = np.empty(steps.shape)
    for index in range(steps.shape[1]):
        weights = np.einsum("dln,dlabn->dabn", loadings[:, :, index], quadratic)
        sums[:, index] = evaluate_quadratic_forms(sum_outer_products(loadings, weights), steps)
    return sums


def evaluate_quadratic_forms(matrices: np.ndarray, steps: Steps) -> UnitValues:
    """Return ``δᵀ M δ`` for each of `steps`, with its data set's one of `matrices`."""
    return np.einsum("dpu,dpu->du", steps, matrices @ steps)


# A fit that failed, or an infeasible stencil point, gives NaN, and so fails every comparison.
@np.errstate(all="ignore")
def compute_newton_steps(solution: IterativeSolution, linearization: Linearization) -> NewtonSteps:
    """Leave out each unit of a fit whose predictor is linear in its parameters."""
    system = _OmissionSystem(solution, linearization)
    first_steps, _ = system.solve_steps(system.gradients)
    steps, residuals = system.solve_steps(system.gradients + system.sum_retained_terms(first_steps))

    # Data that vary less than the family states have smaller robust and jackknife errors.
    sd_ratio = (linearization.residual_sd / linearization.noise_sd)[:, None]
    p = solution.problem.start.shape[1]
    tolerance = _TOLERANCE * np.minimum(sd_ratio, 1) / system.max_coordinate_scale
    distances = compute_norm((steps - first_steps).mT) + tolerance
    allowed_errors = system.compute_allowed_errors(steps, residuals, tolerance)
    is_accurate = _ErrorBound(system, first_steps, distances).find_accurate_units(
        allowed_errors, _MAX_STEP * np.maximum(sd_ratio, 1)
    )
    return NewtonSteps(system.step_to_state[:, :p] @ steps, is_accurate)


class _OmissionSystem:
    """The equations of the fits without each unit, where the full fit's Hessian is the identity.

    That holds for the free entries of a step. The others stay 0, and their gradients are the
    constraints' Lagrange multipliers.
    """

    def __init__(self, solution: IterativeSolution, linearization: Linearization) -> None:
        problem = solution.problem
        self._groups = linearization.data.groups
        self._coordinates = build_step_coordinates(solution, linearization)
        step_to_state = self._coordinates.step_to_state
        loadings = self._coordinates.loadings
        self._is_free = self._coordinates.is_free
        predictor_errors = compute_norm((loadings * self._is_free[:, None]).mT)
        self.expansion = ScoreExpansion(solution, linearization.noise_sd, predictor_errors)
        polynomial = self.expansion.polynomial
        dataset_count, size = step_to_state.shape[:2]
        p = problem.start.shape[1]

        hessian = sum_outer_products(loadings, polynomial.curvature)
        penalty_gradient = np.zeros((dataset_count, size, 1))
        if problem.ridge is not None:
            ridge = problem.ridge / linearization.noise_sd[:, None, None]
            penalty_loadings = ridge @ step_to_state[:, :p]
            hessian += penalty_loadings.mT @ penalty_loadings
            penalty_gradient = penalty_loadings.mT @ ridge @ problem.start[..., None]
        is_free_pair = self._is_free & self._is_free.mT
        whitener = _compute_inverse_root(np.where(is_free_pair, hessian, np.eye(size)))
        whitener = np.where(is_free_pair, whitener, np.eye(size))
        self.max_coordinate_scale = _compute_spectral_norm(whitener[:, :p])[:, None]
        """The most standard errors by which a step of length 1 moves the coordinates."""
        self.step_to_state = step_to_state @ whitener
        self.loadings = whitener[:, None] @ loadings
        self.norms = compute_norm(self.loadings.mT)
        self.free_loadings = self.loadings * self._is_free[:, None]
        self.free_norms = compute_norm(self.free_loadings.mT)
        self._hessian = whitener @ hessian @ whitener
        unit_scores = self._sum_by_unit(polynomial.scores)
        self.gradients = unit_scores.sum(axis=-1, keepdims=True) - unit_scores
        self.gradients -= whitener @ penalty_gradient
        row_leverage = np.einsum(
            "dabn,dan,dbn->dn", np.abs(polynomial.curvature), self.norms, self.free_norms
        )
        self._leverage = sum_by_group(row_leverage, self._groups)
        """A bound on the norm of each unit's term of the Hessian."""

    def solve_steps(self, gradients: Steps) -> tuple[Steps, Steps]:
        """Return ``H⁻¹ gradients`` and its residuals. Each sweep gains a factor of the leverage."""
        steps = np.zeros(gradients.shape)
        residuals = gradients
        for _ in range(_MAX_SWEEPS):
            updates = np.where(self._is_free, residuals, 0)
            is_unfinished = sum_squares(updates.mT) > _SWEEP_TOLERANCE**2
            if not (is_unfinished & (self._leverage < _MAX_LEVERAGE)).any():
                break
            steps += updates
            unit_terms = self.expansion.polynomial.compute_linear_terms(self._project_steps(steps))
            residuals = gradients - self._hessian @ steps - self._sum_by_unit(unit_terms)
        return steps, residuals

    def sum_retained_terms(self, steps: Steps) -> Steps:
        """Return Q at each unit's step, summed over the other units' rows."""
        polynomial = self.expansion.polynomial
        unit_terms = polynomial.compute_quadratic_terms(self._project_steps(steps))
        all_terms = sum_quadratic_terms(self.loadings, polynomial.quadratic, steps)
        return all_terms - self._sum_by_unit(unit_terms)

    def compute_allowed_errors(
        self, steps: Steps, residuals: Steps, tolerance: Float[np.ndarray, "datasets 1"]
    ) -> UnitValues:
        """Return the error in each gradient that keeps the optimum within `tolerance` of `steps`.

        It is negative if an active constraint could be released, or a nuisance parameter reach 0.
        """
        free_residuals = np.where(self._is_free, residuals, 0)
        allowed = tolerance * (1 - self._leverage) - compute_norm(free_residuals.mT)
        nuisance = self._coordinates.nuisance
        to_nuisance = self.step_to_state[:, steps.shape[1] - nuisance.shape[1] :]
        margins = (tolerance * compute_norm(to_nuisance))[..., None]
        is_valid = ((nuisance == 0) | (nuisance + to_nuisance @ steps > margins)).all(axis=1)
        # A multiplier changes by at most its row of the Hessian, the unit's term and the error.
        margins = (tolerance * (compute_norm(self._hessian) + 1))[..., None]
        is_valid &= (self._is_free | (residuals < -margins)).all(axis=1)
        is_valid &= (self._leverage < _MAX_LEVERAGE) & ~self._coordinates.removes_constraint
        return np.where(is_valid, allowed, -1)

    def _project_steps(self, steps: Steps) -> RowValues:
        """Return the change in each row's predictors at its own unit's step."""
        row_steps = steps if self._groups is None else steps[..., self._groups]
        return np.einsum("dmpn,dpn->dmn", self.loadings, row_steps)

    def _sum_by_unit(self, scores: RowValues) -> Steps:
        return sum_by_group(np.einsum("dmpn,dmn->dpn", self.loadings, scores), self._groups)


class _ErrorBound:
    """Bounds ``‖Q(δ) - Q(δ₁) + R(δ)‖`` for every δ within `distances` of the steps δ₁.

    With each row's loadings scaled to unit vectors z, ``‖Σ zⱼ vⱼ‖² ≤ ‖Σ ωⱼ zⱼ zⱼᵀ‖ Σ vⱼ² / ωⱼ`` for
    any positive ω. With the leverages as ω, the first factor is about 1.
    """

    def __init__(self, system: _OmissionSystem, steps: Steps, distances: UnitValues) -> None:
        polynomial = system.expansion.polynomial
        norms = system.norms
        free_norms = system.free_norms
        self._expansion = system.expansion
        self._norms = norms
        self._free_norms = free_norms
        self._steps = steps
        self._distances = distances
        self._max_norms = compute_norm(steps.mT) + distances
        self._directions = _normalize_loadings(system.free_loadings, free_norms)
        leverage = np.abs(np.einsum("daan->dan", polynomial.curvature)) * norms**2
        leverage += 0.1 / norms.shape[-1]
        gram = _sum_weighted_products(_normalize_loadings(system.loadings, norms), leverage)
        self._row_weights = _compute_spectral_norm(gram)[:, None, None] / leverage

        magnitudes = np.abs(polynomial.quadratic)
        coefficients = np.einsum("dlabn,dan,dbn->dln", magnitudes, free_norms, free_norms)
        at_step, at_distance = self._bound_row_sums(coefficients)
        self._quadratic_errors = distances * (2 * at_step + at_distance)

    def find_accurate_units(
        self, allowed_errors: UnitValues, max_step: Float[np.ndarray, "datasets 1"]
    ) -> Bool[np.ndarray, "datasets units"]:
        """Flag the units whose bound is within `allowed_errors`.

        The remainder's coefficient holds within a radius, which is halved for the shorter steps
        that fail: one row near a bound, or far out in x, can dominate it at the longest.
        """
        max_norms = self._max_norms
        allowed_errors = allowed_errors - self._quadratic_errors
        is_pending = (allowed_errors > 0) & (max_norms <= max_step)
        is_accurate = np.zeros(max_norms.shape, bool)
        radius = np.where(is_pending, max_norms, 0).max(axis=-1, keepdims=True)
        outer = self._measure_cubic_coefficients(radius)
        for _ in range(_RADIUS_COUNT):
            if not is_pending.any():
                break
            inner = self._measure_cubic_coefficients(radius / 2)
            coefficients = _REMAINDER_SAFETY_FACTOR * np.maximum(outer, inner)
            at_step, at_distance = self._bound_row_sums(coefficients)
            is_accurate |= is_pending & (max_norms**2 * (at_step + at_distance) <= allowed_errors)
            radius = radius / 2
            outer = inner
            is_pending &= ~is_accurate & (max_norms <= radius)
        return is_accurate

    def _measure_cubic_coefficients(self, radius: Float[np.ndarray, "datasets 1"]) -> RowValues:
        radius = radius[..., None]
        return self._expansion.measure_remainders(radius * self._free_norms) / radius**3

    def _bound_row_sums(self, coefficients: RowValues) -> tuple[UnitValues, UnitValues]:
        """Bound the gradient from scores of up to `coefficients` times the largest ``|z·δ|``.

        Return that at δ₁, and at any δ whose length is the unit's distance.
        """
        weights = (self._row_weights * (coefficients * self._norms) ** 2).sum(axis=1, keepdims=True)
        matrices = _sum_weighted_products(self._directions, weights)
        at_step = np.sqrt(np.abs(evaluate_quadratic_forms(matrices, self._steps)))
        return at_step, np.sqrt(_compute_spectral_norm(matrices))[:, None] * self._distances


def _normalize_loadings(loadings: Loadings, norms: RowValues) -> Loadings:
    return loadings / np.where(norms > 0, norms, 1)[:, :, None]


def _sum_weighted_products(loadings: Loadings, weights: RowValues) -> np.ndarray:
    """Return `sum_outer_products` for diagonal weights."""
    return ((loadings * weights[:, :, None]) @ loadings.mT).sum(axis=1)


def _compute_inverse_root(matrices: np.ndarray) -> np.ndarray:
    """Return symmetric inverse square roots; NaN for a matrix that is not positive definite."""
    is_finite = np.isfinite(matrices).all(axis=(1, 2), keepdims=True)
    return map_eigenvalues(
        lambda values: np.where(values > _MIN_EIGENVALUE, values, np.nan) ** -0.5,
        np.where(is_finite, matrices, 0),
    )


def _compute_spectral_norm(matrices: np.ndarray) -> Float[np.ndarray, " datasets"]:
    """Return the largest singular values; NaN for a matrix that is not finite."""
    is_finite = np.isfinite(matrices).all(axis=(1, 2))
    norms = np.linalg.norm(np.where(is_finite[:, None, None], matrices, 0), 2, axis=(1, 2))
    return np.where(is_finite, norms, np.nan)
