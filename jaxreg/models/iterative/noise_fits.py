"""The full fits of a stack under a noise model, and the linearisation at their optima."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.data.observations import Observations
from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.lookahead import compile_ahead
from jaxreg.engine.run import map_batched
from jaxreg.families.base import Family
from jaxreg.models.iterative.parameterization import Parameterization
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.noise.design import NoiseDesign
from jaxreg.noise.settings import BoundNoise
from jaxreg.numerics.factor import EPS, factorize_jacobian
from jaxreg.numerics.stacks import (
    compress_rows,
    compute_norm,
    compute_weighted_mean,
    copy_dataset,
    divide,
)
from jaxreg.solvers.iterative.fits import fit_datasets, get_starts
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.noise_errors import NoiseErrors, build_points, compute_errors
from jaxreg.solvers.iterative.noise_expansion import Expansion, NoiseRowTerms, expand_likelihood
from jaxreg.solvers.iterative.noise_search import NoiseKernel, NoiseLikelihood
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.solvers.least_squares import (
    LeastSquaresProblem,
    LeastSquaresSolution,
    make_identity_basis,
)
from jaxreg.status import Status

_MAX_VARIANCE_INFLATION = 1e12


class NoiseFits(NamedTuple):
    """The fits of a stack. `solution.linearized` is generalised least squares at the estimates."""

    solution: IterativeSolution
    noise: BoundNoise
    errors: NoiseErrors
    log_determinant: Float[np.ndarray, " datasets"]
    """That of the map from the errors in y to the whitened residuals."""
    influence: Float[np.ndarray, "datasets m n"]
    size_influence: Float[np.ndarray, "datasets m n"]
    """These two are as in `NoiseRowTerms`."""

    @property
    def design(self) -> NoiseDesign:
        """The noise model's arrays."""
        assert self.solution.problem.noise is not None
        return self.solution.problem.noise

    @property
    def corrected_nuisance(self) -> Float[np.ndarray, "datasets m"]:
        """`NoiseErrors.nuisance`, within its bounds."""
        return self.design.clip_nuisance(self.errors.nuisance)

    @property
    def coupled_entries(self) -> range:
        """The entries of the nuisance whose values each depend on several coordinates."""
        size = self.errors.nuisance.shape[1]
        order = self.design.order
        return range(size - order, size) if order > 1 else range(0)

    def extract_dataset(
        self, index: int, is_kept: Bool[np.ndarray, " n"], data: Observations
    ) -> "NoiseFits":
        """Return data set `index` at the rows of `data`, where `is_kept` is true."""
        solution = self.solution.extract_dataset(index, is_kept)
        noise = self.noise.extract_dataset(index, is_kept)
        design = noise.build_design(data, solution.parameterization.y_offset)
        return NoiseFits(
            solution._replace(problem=solution.problem._replace(noise=design)),
            noise,
            *copy_dataset((self.errors, self.log_determinant), index),
            *compress_rows(copy_dataset((self.influence, self.size_influence), index), is_kept),
        )


def check_noise_family(family: Family) -> None:
    """Raise `ValueError` unless a noise model can describe the errors of `family`."""
    if family.is_least_squares:
        return
    if family.has_noise_sd or not family.is_differentiable:
        raise ValueError(
            "`noise` is estimated by the Gaussian likelihood, so it cannot be used with "
            f"{family!r}. Leave out one of them."
        )
    raise ValueError(
        f"The variance of {family!r} follows from its mean, so it takes no `noise`. For more "
        "scatter than that, use `QuasiPoisson` or `NegativeBinomial`."
    )


def solve_with_noise(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    data: Observations,
    parameterization: Parameterization,
    noise: BoundNoise,
    failed: np.ndarray | bool = False,
) -> NoiseFits:
    """Search from `problem.start`, which is near least squares, for the maximum of the likelihood.

    `failed` flags the data sets whose design lacks rank. A single fit that fails raises.
    """
    kernel = NoiseKernel(**vars(kernel))
    design = noise.build_design(data, parameterization.y_offset)
    problem = problem._replace(noise=design, nuisance=np.zeros((1, len(noise.names))))
    value_count = problem.start.shape[1] + len(noise.names) + int(not design.is_sd_known)
    if not data.stacked and data.n_used[0] < value_count:
        raise ValueError(
            f"There are too few rows ({data.n_used[0]}) to estimate the {value_count} parameters "
            f"of the curve and of {noise.label}. Use a smaller model."
        )
    point_size = problem.start.shape[1] + 2 * (len(noise.names) + 1)
    with compile_ahead(
        lambda _: _expand_fits(kernel, problem, data, np.zeros((len(data.y), 1, point_size)))
    ):
        result = fit_datasets(kernel, problem)
    if noise.variance.adds_to_sigma:
        result = _try_second_start(kernel, problem, data, parameterization, noise, result)
    status = np.where(data.n_used < value_count, Status.NO_RESIDUALS, result.status)
    result = result._replace(status=np.where(failed, Status.RANK_DEFICIENT, status))
    fits = _linearize_fits(kernel, problem, result, data, parameterization, noise)
    if not data.stacked and fits.solution.status[0] != Status.SUCCESS:
        raise ValueError(_explain_failure(fits, problem.start, data))
    return fits


def _try_second_start(
    kernel: NoiseKernel,
    problem: IterativeProblem,
    data: Observations,
    parameterization: Parameterization,
    noise: BoundNoise,
    result: SolverResult,
) -> SolverResult:
    """Search from the variance model's own start too, and keep the better of the two optima."""
    assert problem.noise is not None
    residuals = data.y - _compute_mean(kernel, data, parameterization, get_starts(problem))
    mean_square = compute_weighted_mean(residuals**2, data.used)[:, 0]
    values = noise.variance.propose_start(mean_square, problem.noise.constant)
    if values is None:
        return result
    values = np.pad(values, ((0, 0), (0, problem.noise.order)))
    other = fit_datasets(kernel, problem._replace(nuisance=values))
    is_better = (other.status == 0) & ((result.status != 0) | (other.loss < result.loss - 1e-6))
    result.overwrite_members(is_better, other, is_better)
    return result


@np.errstate(all="ignore")
def _compute_mean(
    kernel: IterativeKernel,
    data: Observations,
    parameterization: Parameterization,
    coordinates: np.ndarray,
) -> np.ndarray:
    x = np.where(data.used[:, None], data.x.values, 0) if not data.used.all() else data.x.values
    return kernel.family.compute_mean(
        parameterization.compute_predictor(x, coordinates[:, None])[:, 0]
    )


@dataclass(frozen=True)
class _ExpansionKernel:
    kernel: IterativeKernel

    def __call__(self, problem: IterativeProblem, point: Array) -> tuple[Expansion, NoiseRowTerms]:
        replicate = self.kernel.build_replicate(problem, point)
        likelihood = NoiseLikelihood.from_replicate(replicate, self.kernel.replicate_kind)
        return expand_likelihood(likelihood, point)


def _expand_fits(
    kernel: IterativeKernel, problem: IterativeProblem, data: Observations, points: np.ndarray
) -> tuple[Expansion, NoiseRowTerms]:
    """Expand each data set at its entry of `points`. Both have an axis of draws, of length 1."""
    repairing = replace(kernel, repairs_jacobian=kernel.mean_function.needs_accurate_jacobian)
    device_kernel, padded = repairing.prepare_for_device(problem.with_groups(data.groups))
    memory_bytes = 2 * kernel.estimate_cost(problem).memory_bytes
    cost = ElementCost(memory_bytes, mode="quick compilation")
    if len(points) > 1:
        cost = ElementCost.from_vector_work(memory_bytes)
    batch = ElementBatch(padded._replace(start=padded.start[:1], nuisance=None), points[:, 0], cost)
    expansion, terms = map_batched(_ExpansionKernel(device_kernel), batch)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, None], expansion), terms


def _linearize_fits(
    kernel: IterativeKernel,
    problem: IterativeProblem,
    result: SolverResult,
    data: Observations,
    parameterization: Parameterization,
    noise: BoundNoise,
) -> NoiseFits:
    """Whiten the rows at the estimates in `result`, and compute their errors."""
    assert problem.noise is not None
    n = problem.y.shape[1]
    p = result.params.shape[1]
    states = np.column_stack([result.params, result.scale, result.nuisance])
    points = build_points(problem.noise, states[:, None], p)
    expand = partial(_expand_fits, kernel, problem, data)
    fitted, terms = expand(points)
    outputs = compute_errors(
        problem.noise, points, fitted, lambda points: expand(points)[0], data.groups is not None
    )
    errors, to_values = jax.tree.map(lambda leaf: leaf[:, 0], outputs)
    terms = jax.tree.map(fetch_writable, terms)

    is_determined = (fitted.inflation[:, 0] > 0) & (
        fitted.inflation[:, 0] < _MAX_VARIANCE_INFLATION
    )
    is_determined = is_determined.all(axis=-1) & np.isfinite(errors.covariance).all(axis=(1, 2))
    is_usable = is_determined & (result.status == Status.SUCCESS)
    jacobian = np.where(is_usable[:, None, None], terms.jacobian[..., :n], 0)
    factors = factorize_jacobian(jacobian)
    failed = ~(is_usable & factors.full_rank)
    status = np.where(failed & (result.status == 0), Status.RANK_DEFICIENT, result.status)
    for values in (*errors, states):
        values[failed] = np.nan
    for values in (*terms, to_values):
        values[failed] = 0
    coordinates = states[:, :p]
    residuals = terms.residuals[:, :n]
    linearized = LeastSquaresSolution(
        problem=LeastSquaresProblem(make_identity_basis(p), jacobian, residuals, None, None),
        theta=np.nan_to_num(coordinates),
        params=parameterization.compute_params(coordinates[:, None])[:, 0],
        residuals=residuals,
        q=factors.q,
        penalty=None,
        r=factors.r,
        to_theta=factors.inverse,
        to_params=parameterization.to_params[1] @ factors.inverse,
        is_dependent=factors.dependent,
        predictor=terms.mean[:, :n],
    )
    influence = terms.influence[..., :n] * data.used[:, None]
    solution = IterativeSolution(
        kernel=kernel,
        problem=problem._replace(
            start=coordinates, nuisance=states[:, p + 1 :], step_to_state=factors.inverse
        ),
        parameterization=parameterization,
        status=status.astype(np.int8),
        linearized=linearized,
        known_sd=states[:, p],
        nearest=None,
        # The loss is a deviance, which has no units.
        loss_rise=divide(1, states[:, p] ** 2),
        nuisance_influence=(to_values @ influence)[:, 1:],
    )
    size_influence = terms.size_influence[..., :n] * data.used[:, None]
    return NoiseFits(solution, noise, errors, -terms.log_sd.sum(axis=-1), influence, size_influence)


def _explain_failure(fits: NoiseFits, start: np.ndarray, data: Observations) -> str:
    """Return why the single fit in `fits` failed, given the `start` of its search."""
    solution = fits.solution
    noise = fits.noise
    mean = _compute_mean(solution.kernel, data, solution.parameterization, start)
    y = np.where(data.used, data.y, 0)
    residuals = np.where(data.used, y - mean, 0)
    if data.unit_sigma is None and compute_norm(residuals)[0] <= 1e3 * EPS * compute_norm(y)[0]:
        return f"The curve fits `y` exactly, so there is no noise for {noise.label} to describe."
    is_zero = data.used & (np.abs(mean) <= 1e-13 * np.abs(y).max())
    if noise.variance.depends_on_mean and is_zero.any():
        return (
            f"The mean is 0 at {data.locate_rows(is_zero)}, where {noise.label} would give no "
            "noise. Leave those rows out, or use `LogLinear`."
        )
    hints = [noise.variance.failure_hint]
    if noise.correlation is not None:
        hints.append("The `order` may be too high for the rows, or the residuals free of noise.")
    message = f"The data do not determine {noise.label}: its likelihood has no proper maximum."
    return " ".join([message, *filter(None, hints)])
