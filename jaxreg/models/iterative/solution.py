"""The optimum of a search, with the least-squares problem that approximates it there."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxreg.data.observations import Observations
from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch
from jaxreg.engine.host_blocks import map_host_blocks
from jaxreg.engine.run import map_batched
from jaxreg.error_structures.errors_in_x import NearestPoints
from jaxreg.families.base import Family
from jaxreg.families.quantile import Quantile
from jaxreg.families.robust import RobustFamily
from jaxreg.models.iterative.parameterization import Parameterization
from jaxreg.numerics.factor import EPS, factorize_jacobian, invert_near_identity
from jaxreg.numerics.stacks import (
    apply_matrices,
    compress_rows,
    compute_norm,
    concatenate_stacks,
    copy_dataset,
    divide,
)
from jaxreg.solvers.iterative.discontinuities import mask_discontinuities
from jaxreg.solvers.iterative.fits import estimate_element_cost, get_starts
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.solvers.least_squares import (
    LeastSquaresProblem,
    LeastSquaresSolution,
    make_identity_basis,
)
from jaxreg.status import Status


class IterativeSolution(NamedTuple):
    """Fits of a stack of data sets."""

    kernel: IterativeKernel
    problem: IterativeProblem
    """Its `start`, `scale` and `nuisance` are the estimates. `start` is NaN after failure."""
    parameterization: Parameterization
    status: Int[np.ndarray, " datasets"]
    linearized: LeastSquaresSolution
    """Scaled so that δ has the covariance noise_sd² · I."""
    known_sd: Float[np.ndarray, " datasets"] | None
    """The sd of the working residuals, if the family or `sigma` gives it."""
    nearest: NearestPoints | None
    loss_rise: Float[np.ndarray, " datasets"]
    """How much the loss rises, in noise variances, one standard error from its minimum."""
    nuisance_influence: Float[np.ndarray, "datasets k n"]

    def compute_row_predictor(self, coordinates: Float[np.ndarray, "datasets p"]) -> np.ndarray:
        """Return the predictor less `y_offset` in each row, at its estimated true x."""
        if self.kernel.mean_function.is_linear:
            return np.nan_to_num(apply_matrices(self.problem.x.mT, coordinates))
        x = self.problem.x if self.nearest is None else np.asarray(self.nearest.x)
        predictor = self.parameterization.compute_predictor(x, coordinates[:, None])[:, 0]
        return np.nan_to_num(predictor - self.parameterization.y_offset)

    def extract_dataset(self, index: int, is_kept: Bool[np.ndarray, " n"]) -> "IterativeSolution":
        """Return data set `index`, without the rows outside `is_kept`, which have weight 0."""
        solution = copy_dataset(self, index)
        problem = solution.problem
        x, y, sqrt_weights = compress_rows((problem.x, problem.y, problem.sqrt_weights), is_kept)
        errors = problem.errors.select_rows(is_kept)
        return solution._replace(
            problem=problem._replace(x=x, y=y, sqrt_weights=sqrt_weights, errors=errors),
            linearized=solution.linearized.select_rows(is_kept),
            nearest=compress_rows(solution.nearest, is_kept),
            nuisance_influence=compress_rows(solution.nuisance_influence, is_kept),
        )


class _RowTerms(NamedTuple):
    jacobian: Any
    residuals: Any
    relative_curvature: Any
    nearest: NearestPoints | None
    nuisance_influence: Any
    predictor: Any


@dataclass(frozen=True)
class LinearizationKernel:
    """Returns the rows of the least-squares problem at an optimum, its sd and its curvature."""

    kernel: IterativeKernel

    def __call__(self, problem: IterativeProblem, params: Array) -> tuple[_RowTerms, Any, Any]:
        replicate = self.kernel.build_replicate(problem, params)
        nearest = None if problem.errors.has_exact_x else replicate.find_nearest_points(params)
        jacobian, working = replicate.linearize_loss(params, problem.scale)
        influence = jnp.zeros((0, len(problem.y)))
        predictor = replicate.compute_predictor(params)
        if replicate.mean_function.is_expensive and nearest is None:
            # XLA shares this solve with that of `linearize_loss`, and so compiles only one.
            predictor = replicate.compute_jacobian(params)[0]
        if problem.nuisance is not None:
            rows = replicate.build_rows(predictor, problem.scale)
            influence = replicate.family.compute_nuisance_influence(rows, replicate.counts)
        terms = _RowTerms(
            jacobian, working.residuals, working.relative_curvature, nearest, influence, predictor
        )
        return terms, working.sd, working.mean_curvature


def compile_linearization(kernel: IterativeKernel, problem: IterativeProblem) -> None:
    """Call the kernel of `linearize_solution` at the starts, as a task of `compile_ahead`."""
    count = len(problem.y)
    nuisance = np.ones((count, len(kernel.family.nuisance_names)))
    _run_linearization(
        kernel, _set_nuisance(problem, np.ones(count), nuisance), get_starts(problem)
    )


def _set_nuisance(
    problem: IterativeProblem, scale: np.ndarray, nuisance: np.ndarray
) -> IterativeProblem:
    return problem._replace(scale=scale, nuisance=None if problem.nuisance is None else nuisance)


def _run_linearization(
    kernel: IterativeKernel, problem: IterativeProblem, coordinates: np.ndarray
) -> tuple[_RowTerms, np.ndarray, np.ndarray]:
    repairing = replace(kernel, repairs_jacobian=kernel.mean_function.needs_accurate_jacobian)
    device_kernel, padded = repairing.prepare_for_device(problem)
    batch = ElementBatch(padded, coordinates, estimate_element_cost(padded, len(coordinates)))
    return fetch_arrays(map_batched(LinearizationKernel(device_kernel), batch))


def linearize_solution(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    result: SolverResult,
    data: Observations,
    parameterization: Parameterization,
) -> IterativeSolution:
    """Approximate the fits in `result` by least squares, and test their rank."""
    family = kernel.family
    coordinates = np.array(result.params)
    n = problem.y.shape[1]
    is_finite = (result.status != Status.NOT_FINITE) & np.isfinite(coordinates).all(axis=-1)
    scale = result.scale
    quantile_residuals = None
    if isinstance(family, Quantile):
        quantile_residuals = _compute_quantile_residuals(
            problem, parameterization, coordinates, data
        )
        scale = family.compute_bandwidth(quantile_residuals, data.used)
    problem = _set_nuisance(problem, np.nan_to_num(scale), result.nuisance)
    terms, working_sd, loss_rise = _run_linearization(kernel, problem, coordinates)
    terms = jax.tree.map(lambda rows: rows[..., :n], terms)
    jacobian = _zero_datasets(terms.jacobian, ~is_finite)
    residuals = np.where(is_finite[:, None], terms.residuals, 0)
    if not kernel.mean_function.is_linear:
        jacobian = mask_discontinuities(jacobian, residuals, result)

    augmented = (
        jacobian if problem.ridge is None else concatenate_stacks(jacobian, problem.ridge.mT)
    )
    is_undetermined = (result.status == Status.SUCCESS)[:, None] & ~augmented.any(axis=-1)
    if kernel.mean_function.is_linear or not is_undetermined.any():
        is_undetermined = None
    else:
        placeholders = _build_placeholder_rows(problem, coordinates, residuals, is_undetermined)
        augmented = concatenate_stacks(augmented, placeholders)
    factors = map_host_blocks(factorize_jacobian, augmented)
    is_deficient = (result.status == Status.SUCCESS) & ~factors.full_rank
    status = np.where(is_deficient, Status.RANK_DEFICIENT, result.status)
    if kernel.estimates_scale:
        status = flag_interpolation(family, problem, status, data)
    failed = status != Status.SUCCESS
    residuals[failed] = 0
    if family.is_least_squares:
        residuals[find_exact_fits(problem, jacobian, residuals, coordinates)] = 0
    coordinates[failed] = np.nan
    q = _zero_datasets(factors.q, failed)
    step_to_state = _zero_datasets(factors.inverse, failed)
    penalty = None if problem.ridge is None else q[..., n:] @ q[..., n:].mT
    q = q[..., :n]
    df = data.n_used - q.shape[1] + (0 if penalty is None else (penalty**2).sum(axis=(1, 2)))

    bread = None
    if terms.relative_curvature is not None:
        curvature = np.where(data.used & ~failed[:, None], terms.relative_curvature, 0)
        hessian = (q * curvature[:, None]) @ q.mT + (0 if penalty is None else penalty)
        if is_undetermined is not None:
            hessian += is_undetermined[:, None] * np.eye(q.shape[1])
        bread = invert_near_identity(hessian, 1e-12)
    ridge = problem.ridge
    r = factors.r
    influence = terms.nuisance_influence
    ratio, known_sd = measure_working_scale(kernel, data, residuals, df, working_sd, scale)
    if isinstance(family, RobustFamily):
        loss_rise = loss_rise * ratio**2
        ratio = ratio[:, None, None]
        residuals = residuals / ratio[..., 0]
        jacobian = jacobian / ratio
        step_to_state = step_to_state * ratio
        r = r / ratio
        ridge = None if ridge is None else ridge / ratio
    if problem.nuisance is not None and not family.nuisance_affects_fit:
        problem, known_sd, influence = correct_dispersion(problem, data, df, working_sd, influence)
    if isinstance(family, Quantile) and bread is not None:
        # Even its classical errors are a sandwich, so the bread becomes part of the coordinates.
        step_to_state = step_to_state @ bread
        bread = None

    to_params = parameterization.to_params[1] @ step_to_state
    if is_undetermined is not None:
        to_params[is_undetermined] = np.nan
    basis = make_identity_basis(coordinates.shape[1])
    linearized = LeastSquaresSolution(
        problem=LeastSquaresProblem(basis, jacobian, residuals, None, ridge),
        theta=np.nan_to_num(coordinates),
        params=parameterization.compute_params(coordinates[:, None])[:, 0],
        residuals=residuals,
        q=q,
        penalty=penalty,
        r=r,
        to_theta=step_to_state,
        to_params=to_params,
        is_dependent=factors.dependent,
        bread=bread,
        predictor=np.where(np.isfinite(terms.predictor) & ~failed[:, None], terms.predictor, 0),
        quantile_residuals=quantile_residuals,
        is_undetermined=is_undetermined,
    )
    return IterativeSolution(
        kernel=kernel,
        problem=problem._replace(start=coordinates, step_to_state=step_to_state),
        parameterization=parameterization,
        status=status.astype(np.int8),
        linearized=linearized,
        known_sd=known_sd,
        nearest=terms.nearest,
        loss_rise=loss_rise,
        nuisance_influence=influence,
    )


def _zero_datasets(matrices: np.ndarray, mask: Bool[np.ndarray, " datasets"]) -> np.ndarray:
    return np.where(mask[:, None, None], 0, matrices) if mask.any() else matrices


def measure_working_scale(
    kernel: IterativeKernel,
    data: Observations,
    residuals: np.ndarray,
    df: np.ndarray,
    working_sd: np.ndarray,
    scale: np.ndarray,
) -> tuple[Float[np.ndarray, " datasets"], np.ndarray | None]:
    """Return a divisor of the working `residuals`, and then their sd if that is known.

    The divisor makes their sd a robust family's `scale`, and is 1 for any other family.
    """
    family = kernel.family
    if not isinstance(family, RobustFamily):
        return np.ones(len(residuals)), data.unit_sigma if family.is_least_squares else working_sd
    if kernel.estimates_scale:
        working_sd = divide(compute_norm(residuals), np.sqrt(np.maximum(df, 0)))
    ratio = divide(working_sd, scale)
    return np.where(np.isfinite(ratio) & (ratio > 0), ratio, 1), data.unit_sigma


def correct_dispersion(
    problem: IterativeProblem,
    data: Observations,
    df: np.ndarray,
    working_sd: np.ndarray,
    influence: np.ndarray,
) -> tuple[IterativeProblem, np.ndarray, np.ndarray]:
    """Divide Pearson's χ² by `df`, where the search divided it by the rows.

    Returns `problem`, `working_sd` and the rows' `influence`, with that dispersion.
    """
    assert problem.nuisance is not None
    correction = data.n_used / np.where(df > 0, df, np.nan)
    known_sd = working_sd * np.sqrt(correction)
    problem = problem._replace(
        # The tolerances of later searches are relative to `scale`.
        scale=np.fmin(problem.scale, np.maximum(known_sd, 1e-12 * problem.scale)),
        nuisance=problem.nuisance * correction[:, None],
        fitted_df=data.n_used - df + np.zeros(1),
    )
    return problem, known_sd, influence * correction[:, None, None]


def _build_placeholder_rows(
    problem: IterativeProblem,
    coordinates: np.ndarray,
    residuals: np.ndarray,
    is_undetermined: Bool[np.ndarray, "datasets p"],
) -> Float[np.ndarray, "datasets p p"]:
    """Return rows that give each parameter of a vanished term a coordinate of δ to itself.

    Its scale follows the parameter's bounds, or else its size.
    """
    extents = problem.upper - problem.lower
    extents = np.where(np.isfinite(extents), extents, np.abs(coordinates))
    norms = divide(compute_norm(residuals)[:, None], extents)
    norms = np.where(np.isfinite(norms) & (norms > 0), norms, 1)
    return (norms * is_undetermined)[:, None] * np.eye(coordinates.shape[1])


def flag_interpolation(
    family: Family, problem: IterativeProblem, status: np.ndarray, data: Observations
) -> np.ndarray:
    """Fail the robust fits whose scale is 0 only because any p rows can be fitted exactly."""
    assert isinstance(family, RobustFamily)
    param_count = problem.start.shape[-1]
    interpolates = problem.scale <= 1e-10 * compute_norm(problem.y * problem.sqrt_weights)
    interpolates &= family.exact_fit_fraction * data.n_used <= param_count
    status = np.where(interpolates & (status == Status.SUCCESS), Status.NO_RESIDUALS, status)
    if not data.stacked and status[0] == Status.NO_RESIDUALS:
        raise ValueError(
            f"With {data.n_used[0]} rows and {param_count} parameters, {family!r} passes "
            "exactly through most rows, and sees no noise. Pass `sigma`, or use least squares."
        )
    return status


@np.errstate(invalid="ignore", over="ignore")
def find_exact_fits(
    problem: IterativeProblem, jacobian: np.ndarray, residuals: np.ndarray, coordinates: np.ndarray
) -> np.ndarray:
    """Flag the fits whose `residuals` are no larger than their rounding error."""
    magnitude = compute_norm(problem.y * problem.sqrt_weights)
    magnitude = magnitude + (compute_norm(jacobian) * np.abs(coordinates)).sum(axis=-1)
    return compute_norm(residuals) <= 2 * EPS * magnitude


@np.errstate(invalid="ignore", over="ignore")
def _compute_quantile_residuals(
    problem: IterativeProblem,
    parameterization: Parameterization,
    coordinates: np.ndarray,
    data: Observations,
) -> np.ndarray:
    """Return the weighted residuals, with 0 for any within the solver's tolerance of that."""
    fitted = parameterization.compute_predictor(data.x.values, coordinates[:, None])[:, 0]
    residuals = np.where(data.used, (data.y - fitted) * problem.sqrt_weights, 0)
    residuals[~np.isfinite(residuals)] = 0
    magnitudes = np.abs(residuals)
    roundoff = 1e-12 * np.abs(np.where(data.used, fitted * problem.sqrt_weights, 0)).max(axis=-1)
    roundoff = np.minimum(roundoff, 1e-6 * np.abs(problem.y * problem.sqrt_weights).max(axis=-1))
    # The unused rows sort first, and these are the upper quartiles of the others.
    indices = np.broadcast_to(-1 - data.n_used // 4, len(residuals))[:, None]
    tolerance = np.fmax(
        roundoff[:, None], 1e-7 * np.take_along_axis(np.sort(magnitudes), indices, -1)
    )
    # If most responses are tied, those quartiles are rounding error, which grows with any outlier.
    nearest = np.where(data.used, magnitudes, np.inf).argmin(axis=-1, keepdims=True)
    distances = np.abs(data.y - np.take_along_axis(data.y, nearest, -1))
    gaps = np.where(data.used & (distances > 0), distances, np.inf).min(axis=-1, keepdims=True)
    tie_tolerance = np.minimum(1e-4 * gaps, 1e-9 * magnitudes.max(axis=-1, keepdims=True))
    return np.where(magnitudes <= np.maximum(tolerance, tie_tolerance), 0, residuals)
