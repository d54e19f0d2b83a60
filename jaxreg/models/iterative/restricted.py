"""Fits under linear restrictions, in coordinates of which the restrictions hold some fixed."""

__lazy_modules__ = ["scipy.linalg"]

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import RefitSettings, SamplerPlan
from jaxreg.estimates.restricted import (
    DatasetIndices,
    Projection,
    RestrictedFits,
    RestrictedSearch,
)
from jaxreg.means.transformed import TransformedMean
from jaxreg.models.iterative.parameterization import LinearParameterization
from jaxreg.models.iterative.refit import IterativeRefit
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.stacks import apply_matrices, divide, select_datasets
from jaxreg.solvers.iterative.batches import refit_replicates
from jaxreg.solvers.iterative.fits import fit_with_fallback, get_starts
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.status import Status

# The bounds of an eliminated parameter are only checked afterwards, so others are preferred.
_BOUNDED_PIVOT_WEIGHT = 1e-6


class _Elimination(NamedTuple):
    """New coordinates, in which the restrictions hold the entries at `indices` at `values`."""

    basis: Float[np.ndarray, "datasets p p"] | None
    """From the new coordinates to the search's own; None if they are the same."""
    indices: Int[np.ndarray, " k"]
    values: Float[np.ndarray, "datasets k"]

    def restrict_search(
        self, kernel: IterativeKernel, problem: IterativeProblem
    ) -> tuple[IterativeKernel, IterativeProblem]:
        """Return the search in the new coordinates, from the point nearest `problem.start`."""
        start = np.nan_to_num(problem.start)
        if (basis := self.basis) is not None:
            start = apply_matrices(np.linalg.inv(basis), start)
            if kernel.mean_function.is_linear:
                problem = problem._replace(x=basis.mT @ problem.x)
            else:
                kernel = kernel.with_mean_function(TransformedMean(kernel.mean_function))
                problem = problem._replace(fixed=(problem.fixed, basis))
        shape = len(self.values), start.shape[1]
        arrays = {"start": start, "lower": problem.lower, "upper": problem.upper}
        for name, values in arrays.items():
            arrays[name] = np.broadcast_to(values, shape).copy()
            arrays[name][:, self.indices] = self.values
        return kernel, problem._replace(**arrays)


class IterativeRestrictedSearch(RestrictedSearch):
    """A family's scale or dispersion keeps its estimate. A noise model is estimated again."""

    def __init__(self, estimate: LinearizedEstimate, solution: IterativeSolution) -> None:
        self._estimate = estimate
        self._solution = solution

    def fit_restricted(
        self, matrix: np.ndarray, values: np.ndarray, datasets: DatasetIndices
    ) -> RestrictedFits:
        estimate = self._estimate
        layout = estimate.layout
        kernel = self._hold_nuisance(self._solution.kernel)
        problem = self._select_problem(self._solution.problem, datasets)
        elimination = self._eliminate_parameters(matrix, values, datasets)
        full_loss = _search_locally(kernel, problem).loss
        restricted = _search_locally(*elimination.restrict_search(kernel, problem))
        coordinates = restricted.params
        if elimination.basis is not None:
            coordinates = apply_matrices(elimination.basis, coordinates)
        is_feasible = ((problem.lower <= coordinates) & (coordinates <= problem.upper)).all(axis=-1)
        is_valid = is_feasible & np.isfinite(restricted.loss)
        is_valid &= restricted.status != Status.NOT_FINITE
        rise = np.where(is_valid, np.maximum(restricted.loss - full_loss, 0), np.nan)
        state = estimate.state[datasets]
        state[:, layout.coordinates] = coordinates
        if estimate.has_noise_model:
            squared_distance = rise * state[:, layout.noise_index] ** 2
            state[:, layout.nuisance] = np.column_stack([restricted.scale, restricted.nuisance])
        else:
            squared_distance = divide(rise, select_datasets(self._solution.loss_rise, datasets))
        return RestrictedFits(
            values=values,
            state=np.where(is_valid[:, None], state, np.nan),
            squared_distance=squared_distance,
            statistic=self._standardize_rise(rise[:, None], full_loss[:, None], datasets)[:, 0],
            is_identified=np.isin(restricted.status, (Status.SUCCESS, Status.NOT_CONVERGED)),
        )

    def simulate_statistics(
        self,
        matrix: np.ndarray,
        fits: RestrictedFits,
        datasets: DatasetIndices,
        plan: SamplerPlan,
        settings: RefitSettings,
    ) -> np.ndarray:
        origin = self._estimate.state.copy()
        origin[datasets] = fits.state
        refit = IterativeRefit(self._estimate, self._solution, plan, settings, origin)
        kernel, problem = refit.replicate_job
        full_search = self._hold_nuisance(kernel), self._select_problem(problem, datasets)
        elimination = self._eliminate_parameters(matrix, fits.values, datasets)
        sampler = select_datasets(plan.sampler, datasets)
        counts = len(datasets), settings.n_resamples

        def make_batch(padded: IterativeProblem, cost: KernelCost) -> ReplicateBatch:
            return ReplicateBatch(sampler, padded, settings.key, counts, cost, settings.batch_size)

        # Only the least loss is needed, which a search nears even if its parameters diverge.
        uses_fallback = np.zeros(len(datasets), bool)
        full_loss, restricted_loss = (
            np.asarray(refit_replicates(*search, make_batch, uses_fallback, settings.progress).loss)
            for search in (full_search, elimination.restrict_search(*full_search))
        )
        with np.errstate(invalid="ignore"):
            rise = np.maximum(restricted_loss - full_loss, 0)
        return self._standardize_rise(rise, full_loss, datasets)

    def project_predictor(self, predictor: np.ndarray, start: np.ndarray) -> Projection:
        estimate = self._estimate
        solution = self._solution
        kernel = self._hold_nuisance(solution.kernel)
        problem = solution.problem
        if estimate.has_noise_model:
            kernel = IterativeKernel(kernel.mean_function, kernel.family, True, True)
            problem = problem._replace(noise=None, nuisance=None)
        mean = estimate.family.compute_mean(predictor) - solution.parameterization.y_offset
        start = np.clip(np.nan_to_num(start), problem.lower, problem.upper)
        y = np.where(estimate.data.used, np.nan_to_num(mean), 0)
        result = _search_locally(kernel, problem._replace(y=y, start=start))
        scale = estimate.residual_sd if estimate.has_noise_model else estimate.noise_sd
        return Projection(divide(result.loss, scale**2), result.status == Status.SUCCESS)

    def _hold_nuisance(self, kernel: IterativeKernel) -> IterativeKernel:
        return kernel if self._estimate.has_noise_model else replace(kernel, holds_nuisance=True)

    def _select_problem(
        self, problem: IterativeProblem, datasets: DatasetIndices
    ) -> IterativeProblem:
        return select_datasets(problem._replace(step_to_state=None), datasets)

    def _standardize_rise(
        self, rise: np.ndarray, full_loss: np.ndarray, datasets: DatasetIndices
    ) -> np.ndarray:
        """Divide each `rise` by the known variance, or by the loss for each degree of freedom."""
        estimate = self._estimate
        if estimate.has_noise_model:
            return rise
        if estimate.nuisance_names:
            return divide(rise * estimate.df[datasets, None], full_loss)
        variance = self._solution.loss_rise * estimate.noise_sd**2
        return rise / variance[datasets, None]

    def _eliminate_parameters(
        self, matrix: np.ndarray, values: np.ndarray, datasets: DatasetIndices
    ) -> _Elimination:
        parameterization = select_datasets(self._solution.parameterization, datasets)
        count, param_count = matrix.shape
        if isinstance(parameterization, LinearParameterization):
            # A rotation keeps the columns orthonormal, and these coordinates have no bounds.
            offset, to_params = parameterization.to_params
            basis, r = np.linalg.qr((matrix @ to_params).mT, "complete")
            held = apply_matrices(np.linalg.inv(r[:, :count].mT), values - offset @ matrix.T)
            return _Elimination(basis, np.arange(count), held)
        involved = np.flatnonzero(matrix.any(axis=0))
        if len(involved) == count:
            return _Elimination(None, involved, np.linalg.solve(matrix[:, involved], values.T).T)
        problem = self._solution.problem
        is_bounded = (np.isfinite(problem.lower) | np.isfinite(problem.upper)).any(axis=0)
        scale = np.where(matrix.any(axis=0), np.abs(matrix).max(axis=0), 1)
        weighted = matrix / scale * np.where(is_bounded, _BOUNDED_PIVOT_WEIGHT, 1)
        pivots = scipy.linalg.qr(weighted, mode="r", pivoting=True)[-1][:count]
        inverse = np.eye(param_count)
        inverse[pivots] = matrix
        return _Elimination(np.linalg.inv(inverse)[None], pivots, values)


def _search_locally(kernel: IterativeKernel, problem: IterativeProblem) -> SolverResult:
    return fit_with_fallback(kernel, problem, get_starts(problem))
