"""The full least-squares fit of a stack of data sets, computed once, in NumPy.

Everything after the fit works in the orthonormal coordinates of its QR factors. There the
fit itself is at 0, a refit is a small step δ, and its Gram matrix is near the identity.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.observations import Observations
from jaxreg.error_structures.base import ErrorStructure
from jaxreg.means.bases import Basis, CenteredBasis
from jaxreg.numerics.double_double import DoubleDouble
from jaxreg.numerics.factor import EPS, QRFactors, factorize_qr
from jaxreg.numerics.stacks import (
    apply_matrices,
    apply_weights,
    compress_rows,
    compute_norm,
    compute_weighted_mean,
    concatenate_stacks,
    make_slices,
    select_datasets,
    sum_squares,
)

# A job this small is refined until its digits are right. A larger one is refined only if
# rounding could matter beside the standard errors.
_MAX_SMALL_JOB_SIZE = 20_000
_RELATIVE_ERROR = 2e-13
_STDERR_FRACTION = 1e-7
_MAX_ONE_STEP_CONDITION = 1e3


class LeastSquaresProblem(NamedTuple):
    """A stack of least-squares problems. Rows of weight 0 hold arbitrary finite values."""

    basis: Basis
    x: Float[np.ndarray, "datasets d n"]
    y: Float[np.ndarray, "datasets n"]
    weights: Float[np.ndarray, "datasets n"] | None
    ridge: Float[np.ndarray, "datasets k p"] | None
    """The penalty is the squared norm of ``ridge @ θ``."""


class LeastSquaresSolution(NamedTuple):
    """Fits, with what refits need. One that failed has NaN `params` and zeros elsewhere."""

    problem: LeastSquaresProblem
    theta: Float[np.ndarray, "datasets p"]
    """The coefficients of the basis."""
    params: Float[np.ndarray, "datasets p"]
    residuals: Float[np.ndarray, "datasets n"]
    """Whitened, as `q` is."""
    q: Float[np.ndarray, "datasets p n"]
    penalty: Float[np.ndarray, "datasets p p"] | None
    """The ridge penalty on δ: with it, ``q @ q.T + penalty`` is the identity."""
    r: Float[np.ndarray, "datasets p p"]
    to_theta: Float[np.ndarray, "datasets p p"]
    """The change in θ for a step δ."""
    to_params: Float[np.ndarray, "datasets p p"]
    is_dependent: Bool[np.ndarray, "datasets p"]
    """Which columns take part in a linear dependence."""
    bread: Float[np.ndarray, "datasets p p"] | None = None
    """What a robust covariance of δ is multiplied by on each side, if not the identity."""
    predictor: Float[np.ndarray, "datasets n"] | None = None
    """In a linearised problem, the model's own predictor, less any constant."""
    quantile_residuals: Float[np.ndarray, "datasets n"] | None = None
    """For a quantile, y less the curve, weighted. They are exactly 0 on the curve."""
    is_undetermined: Bool[np.ndarray, "datasets p"] | None = None
    """The parameters, and entries of δ, that have no effect because a bound removes their term."""

    @property
    def failed(self) -> Bool[np.ndarray, " datasets"]:
        """Which fits failed."""
        return np.isnan(self.params[:, 0])

    @property
    def compact_q(self) -> Float[np.ndarray, "datasets m n"]:
        """`q`, for a caller that reads each row alone. A global fit omits its zeros."""
        return self.q

    def select_rows(self, is_kept: Bool[np.ndarray, " n"]) -> "LeastSquaresSolution":
        """Drop the rows outside `is_kept`, which must have weight 0."""
        problem = self.problem
        x, y, weights, residuals, q, predictor = compress_rows(
            (problem.x, problem.y, problem.weights, self.residuals, self.q, self.predictor), is_kept
        )
        problem = problem._replace(x=x, y=y, weights=weights)
        solution = self._replace(problem=problem, residuals=residuals, q=q, predictor=predictor)
        return solution._replace(quantile_residuals=compress_rows(self.quantile_residuals, is_kept))


def build_least_squares_problem(
    basis: Basis, data: Observations, ridge: float
) -> LeastSquaresProblem:
    """Gather the arrays that define the fits of `data` in `basis`."""
    x = data.x.values
    y = data.y
    if not data.used.all():
        x = np.where(data.used[:, None], x, basis.center)
        y = np.where(data.used, y, 0)
    return LeastSquaresProblem(basis, x, y, data.weights, basis.penalty(x, data.weights, ridge))


def make_identity_basis(param_count: int) -> Basis:
    """Return the basis whose columns are x itself."""
    return CenteredBasis(np.zeros((1, param_count, 1)), False)


def solve_least_squares(problem: LeastSquaresProblem, refine: bool = True) -> LeastSquaresSolution:
    """Fit every data set. With `refine`, correct those whose rounding errors could be noticed."""
    basis, _, y, weights, ridge = problem
    n = y.shape[1]
    offset = _compute_offset(problem)
    target = apply_weights(y - offset, None if weights is None else np.sqrt(weights))

    factors = _factorize_design(problem)
    q = factors.q[..., :n]
    coordinates = apply_matrices(q, target)
    residuals = target - apply_matrices(q.mT, coordinates)
    theta = apply_matrices(factors.inverse, coordinates)
    matrix = basis.matrix()
    to_params = matrix @ factors.inverse
    target_norm = compute_norm(target)
    residual_norm = compute_norm(residuals)
    # First-order bounds on rounding, in the fitted values and then in each parameter.
    roundoff = EPS * (target_norm + (compute_norm(factors.r.mT) * np.abs(theta)).sum(axis=-1))
    theta[:, :1] += offset
    params = apply_matrices(matrix, theta)
    error = compute_norm(to_params) * (roundoff + EPS * factors.condition * residual_norm)[:, None]
    error += EPS * apply_matrices(np.abs(matrix), np.abs(theta))

    is_small = y.size * theta.shape[1] <= _MAX_SMALL_JOB_SIZE
    fraction = _RELATIVE_ERROR if is_small else _STDERR_FRACTION
    stderr = compute_norm(to_params) * residual_norm[:, None] / np.sqrt(n)
    tolerance = np.maximum(_RELATIVE_ERROR * np.abs(params), 0 if is_small else fraction * stderr)
    is_inaccurate = (error > tolerance).any(axis=-1) | (roundoff > fraction * residual_norm)
    inaccurate = np.flatnonzero(is_inaccurate & factors.full_rank & basis.refinable & refine)
    for chunk in make_slices(len(inaccurate), n * theta.shape[1], 2**16):
        datasets = inaccurate[chunk]
        theta[datasets], params[datasets], residuals[datasets] = _refine_solution(
            *select_datasets((problem, factors.inverse, factors.condition, theta), datasets)
        )

    # Residuals no larger than the rounding of y are not noise: the fit is exact.
    y_norm = np.sqrt(target_norm**2 + n * offset[:, 0] ** 2)
    failed = np.broadcast_to(~factors.full_rank, len(y))
    residuals[(compute_norm(residuals) <= EPS * (y_norm / 2 + 8 * target_norm)) | failed] = 0
    params[failed] = np.nan
    penalty_q = factors.q[..., n:]
    return LeastSquaresSolution(
        problem=problem,
        theta=theta,
        params=params,
        residuals=residuals,
        q=q,
        penalty=None if ridge is None else penalty_q @ penalty_q.mT,
        r=factors.r,
        to_theta=factors.inverse,
        to_params=to_params,
        is_dependent=factors.dependent,
    )


def solve_generalized_least_squares(
    problem: LeastSquaresProblem, errors: ErrorStructure
) -> LeastSquaresSolution:
    """Fit correlated rows. `q` and the residuals are then those of whitened rows."""
    basis, x, y, _, ridge = problem
    offset = _compute_offset(problem)
    columns = errors.whiten(basis.columns(x))
    whitened_y = errors.whiten((y - offset)[:, None])[:, 0]
    identity = make_identity_basis(columns.shape[1])
    solution = solve_least_squares(LeastSquaresProblem(identity, columns, whitened_y, None, ridge))
    theta = solution.theta.copy()
    theta[:, :1] += offset
    matrix = basis.matrix()
    # Whitening changes the rounding errors by which a dependence between columns is detected.
    is_dependent = _factorize_design(problem).dependent | solution.is_dependent
    return solution._replace(
        problem=problem,
        theta=theta,
        params=np.where(is_dependent.any(axis=-1)[:, None], np.nan, apply_matrices(matrix, theta)),
        to_params=matrix @ solution.to_theta,
        is_dependent=is_dependent,
    )


def refit_by_qr(
    solution: LeastSquaresSolution,
    datasets: Int[np.ndarray, " m"],
    counts: Float[np.ndarray, "m n"],
) -> tuple[Float[np.ndarray, "m p"], Float[np.ndarray, " m"]]:
    """Refit `datasets` with each row repeated `counts` times, by a new QR factorisation.

    Returns δ and the residual sum of squares, which are NaN where the design loses rank.
    """
    problem, theta, residuals, r = select_datasets(
        (solution.problem, solution.theta, solution.residuals, solution.r), datasets
    )
    weights = counts if problem.weights is None else counts * problem.weights
    factors = _factorize_design(problem._replace(weights=weights))
    target = np.sqrt(counts) * residuals
    if problem.ridge is not None:
        target = concatenate_stacks(target, -apply_matrices(problem.ridge, theta))
    coordinates = apply_matrices(factors.q, target)
    new_residuals = (target - apply_matrices(factors.q.mT, coordinates))[:, : counts.shape[1]]
    steps = apply_matrices(r, apply_matrices(factors.inverse, coordinates))
    return (
        np.where(factors.full_rank[:, None], steps, np.nan),
        np.where(factors.full_rank, sum_squares(new_residuals), np.nan),
    )


def _compute_offset(problem: LeastSquaresProblem) -> Float[np.ndarray, "datasets 1"]:
    """Return what is subtracted from y: its mean if there is an intercept, and otherwise 0."""
    if problem.basis.intercept:
        return compute_weighted_mean(problem.y, problem.weights)
    return np.zeros((len(problem.y), 1))


def _factorize_design(problem: LeastSquaresProblem) -> QRFactors:
    columns = problem.basis.columns(problem.x)
    total_weight = np.full((1, 1), columns.shape[-1])
    if problem.weights is not None:
        columns = columns * np.sqrt(problem.weights)[:, None]
        total_weight = problem.weights.sum(axis=-1, keepdims=True)
    if problem.ridge is not None:
        columns = concatenate_stacks(columns, problem.ridge.mT)
    return factorize_qr(columns, problem.basis.removed() * np.sqrt(total_weight))


def _refine_solution(
    problem: LeastSquaresProblem, inverse: np.ndarray, condition: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Correct θ by the seminormal equations, with the gradient in double-double precision."""
    theta = DoubleDouble(start)
    min_step_norm = np.full(len(start), np.inf)
    remaining_steps = 1 if condition.max() < _MAX_ONE_STEP_CONDITION else 4
    while True:
        residuals, gradient = _compute_residuals_and_gradient(problem, theta)
        step = apply_matrices(inverse.mT, gradient)
        # Steps that stop shrinking consist of rounding errors.
        is_shrinking = compute_norm(step) < min_step_norm
        change = np.where(is_shrinking[:, None], apply_matrices(inverse, step), 0)
        theta = theta + change
        min_step_norm = np.minimum(compute_norm(step), min_step_norm)
        remaining_steps -= 1
        if remaining_steps == 0:
            break
    residuals -= apply_matrices(problem.basis.columns(problem.x).mT, change)
    params = (theta[:, None] * problem.basis.matrix(precise=True)).sum(-1)
    sqrt_weights = None if problem.weights is None else np.sqrt(problem.weights)
    return theta.to_float64(), params.to_float64(), apply_weights(residuals, sqrt_weights)


def _compute_residuals_and_gradient(
    problem: LeastSquaresProblem, theta: DoubleDouble
) -> tuple[np.ndarray, np.ndarray]:
    residuals = np.empty((theta.shape[0], problem.y.shape[1]))
    gradient = DoubleDouble(np.zeros(theta.shape))
    for rows in make_slices(problem.y.shape[1], theta.high.size, 2**15):
        columns = problem.basis.columns(DoubleDouble(problem.x[..., rows]))
        residual = -(theta[..., None] * columns).sum(1) + problem.y[:, rows]
        residuals[:, rows] = residual.to_float64()
        if problem.weights is not None:
            residual = residual * problem.weights[:, rows]
        gradient = gradient + (residual[:, None] * columns).sum(-1)
    if problem.ridge is not None and problem.ridge.size:
        penalized = (theta[:, None] * problem.ridge).sum(-1)
        gradient = gradient - (penalized[..., None] * problem.ridge).sum(1)
    return residuals, gradient.to_float64()
