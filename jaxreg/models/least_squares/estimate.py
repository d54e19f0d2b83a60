"""The estimate of linear least squares."""

from functools import cached_property, partial
from typing import Self

import numpy as np

from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.subsets import extract_observations, find_kept_rows, select_stack
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import NormalSampler, RotatedNoiseSampler
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.linearized import LinearizedEstimate, check_fold_sizes
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.means.bases import Basis
from jaxreg.models.least_squares.bayesian import LeastSquaresBayesianModel
from jaxreg.models.least_squares.folds import JackknifeFoldFits, fit_least_squares_folds
from jaxreg.models.least_squares.refit import LeastSquaresRefit
from jaxreg.models.least_squares.stacks import is_large_stack, summarize_solution, summarize_stack
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import apply_matrices, copy_dataset, select_datasets
from jaxreg.solvers.least_squares import (
    LeastSquaresSolution,
    build_least_squares_problem,
    solve_generalized_least_squares,
    solve_least_squares,
)
from jaxreg.solvers.summary import Datasets, Deferred, FitSummary


def solve_in_basis(
    basis: Basis, data: Observations, ridge: float, refine: bool
) -> LeastSquaresSolution:
    """Fit `data` in `basis`, by ordinary or generalised least squares as its errors require."""
    problem = build_least_squares_problem(basis, data, ridge)
    if data.errors.is_independent:
        return solve_least_squares(problem, refine)
    return solve_generalized_least_squares(problem, data.errors)


def _complete_solution(
    basis: Basis, data: Observations, params: np.ndarray, datasets: Datasets
) -> LeastSquaresSolution:
    basis, params = select_datasets((basis, params), datasets)
    solution = solve_in_basis(basis, select_stack(data, datasets), 0, refine=True)
    # The parameters agree to rounding, and keep the values that the fit reported.
    return solution._replace(params=params)


class LeastSquaresEstimate(LinearizedEstimate):
    """A state's coordinates are the step δ from the fit, which is itself at 0."""

    def __init__(
        self,
        model: Model,
        names: tuple[str, ...],
        data: Observations,
        solution: LeastSquaresSolution | Deferred[LeastSquaresSolution],
        ridge: float,
        summary: FitSummary | None = None,
    ) -> None:
        """Describe a `solution`, which comes with its `summary` if it is deferred."""
        if not isinstance(solution, Deferred):
            summary = summarize_solution(solution, data.unit_sigma)
            solution = Deferred.from_value(solution)
        assert summary is not None
        super().__init__(model, names, data, summary, solution)
        self.ridge = ridge

    @classmethod
    def fit_in_basis(
        cls, model: Model, names: tuple[str, ...], data: Observations, basis: Basis, ridge: float
    ) -> Self:
        """Fit `data`. A large stack runs on the device, and is factorised only on demand."""
        if not is_large_stack(basis, data, ridge):
            return cls(model, names, data, solve_in_basis(basis, data, ridge, refine=True), ridge)
        summary = summarize_stack(basis, data)
        return cls(
            model,
            names,
            data,
            Deferred(partial(_complete_solution, basis, data, summary.params)),
            ridge,
            summary,
        )

    @property
    def supports_float32(self) -> bool:
        return True

    @property
    def solution(self) -> LeastSquaresSolution:
        """The factors and residuals."""
        return self.linearization.solution

    @cached_property
    def state(self) -> np.ndarray:
        steps = np.zeros((len(self.params), self.layout.coordinate_count))
        return np.column_stack([steps, self.linearization.noise_sd])

    @property
    def has_baseline_mean(self) -> bool:
        return self.solution.problem.basis.intercept

    @property
    def state_to_basis(self) -> tuple[np.ndarray, np.ndarray]:
        return self.solution.theta, self.solution.to_theta

    @cached_property
    def param_quantity(self) -> AffineQuantity:
        return AffineQuantity(self.params, self.solution.to_params, self.layout.coordinates)

    def get_model_notes(self) -> list[Note]:
        notes = super().get_model_notes()
        return [*notes, Note(NoteCode.RIDGE, {"ridge": self.ridge})] if self.ridge else notes

    def linearize_predictor(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        solution = self.solution
        columns = solution.problem.basis.columns(x).mT
        mean = np.where(self.failed[:, None], np.nan, apply_matrices(columns, solution.theta))
        return mean, columns @ solution.to_theta

    def make_predictor_quantity(self, x: np.ndarray) -> AffineQuantity:
        return AffineQuantity(*self.linearize_predictor(x), self.layout.coordinates)

    def compute_coordinates(self, params: np.ndarray) -> np.ndarray:
        change = np.nan_to_num(params - self.params)[..., None]
        theta_change = np.linalg.solve(self.solution.problem.basis.matrix(), change)[..., 0]
        return apply_matrices(self.solution.r, theta_change)

    def extract_dataset(self, index: int) -> Self:
        is_kept = find_kept_rows(self.data, index)
        data = extract_observations(self.data, index, is_kept)
        solution = copy_dataset(self.solution, index).select_rows(is_kept)
        solution = solution._replace(problem=solution.problem._replace(weights=data.weights))
        return type(self)(self.model, self.names, data, solution, self.ridge)

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        basis = select_datasets(self.solution.problem.basis, [dataset])
        solution = solve_in_basis(basis, data, self.ridge, refine=False)
        return type(self)(self.model, self.names, data, solution, self.ridge)

    def make_row_sampler(self, origin: np.ndarray) -> tuple[ReplicateSampler, np.ndarray]:
        noise_scale = np.where(self.data.used, origin[:, self.layout.noise_index, None], 0)
        return NormalSampler.from_count(self.data.y.shape[1], 1), noise_scale

    def make_simulation_plan(self, truth: np.ndarray | None) -> SamplerPlan:
        """Plan parametric refits that cost O(p), and not O(n).

        Gaussian noise is invariant under rotation. In coordinates where the design fills the first
        rows, the other rows matter only through their norm, so a replicate has exactly the
        distribution that simulating every row would give.
        """
        solution = self.solution
        row_counts = self.data.n_used - self.absorbed_rank
        noise_sd = self.noise_sd if truth is None else truth[:, self.layout.noise_index]
        _, p, n = solution.q.shape
        rank = min(p, n)
        rotated = np.eye(p)[None]
        if solution.penalty is not None:
            rotated = compute_qr_r(solution.q.mT).mT
            rotated *= np.where(np.einsum("...ii->...i", rotated[:, :rank]) < 0, -1, 1)[:, None]
        padded_rank = compute_padded_size(rank) if self.model.has_data_dependent_basis else rank
        is_used = np.arange(padded_rank) < np.minimum(row_counts, rank)[:, None]
        noise_scale = np.where(pad_rows(is_used, True, size=padded_rank + 1), noise_sd[:, None], 0)
        problem = self.build_noise_problem(noise_scale, pad_rows(rotated, size=padded_rank + 1))
        problem = problem._replace(noise_sd=noise_sd, is_padded=False)
        if truth is not None and solution.penalty is not None:
            # Data from a stated truth have not been shrunk by the penalty yet.
            coordinates = (
                apply_matrices(solution.r, solution.theta) + truth[:, self.layout.coordinates]
            )
            problem = problem._replace(
                penalty_gradient=-apply_matrices(solution.penalty, coordinates)
            )
        sampler = RotatedNoiseSampler(np.maximum(row_counts - rank, 0.0), padded_rank)
        return SamplerPlan(sampler=sampler, problem=problem, reweights=False)

    def make_refit(
        self, plan: Plan, settings: RefitSettings, origin: np.ndarray
    ) -> LeastSquaresRefit:
        assert isinstance(plan, SamplerPlan)
        return LeastSquaresRefit(self, self.linearization, plan, settings, origin)

    def fit_folds(
        self, assignment: Assignment, batch_size: int | None, progress: bool | None
    ) -> FoldFits:
        check_fold_sizes(self, assignment)
        return fit_least_squares_folds(self, assignment, batch_size, progress)

    def fit_leave_one_out(self, assignment: Assignment, progress: bool | None) -> FoldFits:
        if self.has_row_residuals:
            return JackknifeFoldFits(self, assignment, self.data.groups)
        return super().fit_leave_one_out(assignment, progress)

    def make_bayesian_model(self) -> BayesianModel:
        return LeastSquaresBayesianModel(self, has_ridge=bool(self.ridge))
