"""Linear models that need a search: for their family, or for errors in x."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from jaxreg.data.observations import Observations
from jaxreg.data.subsets import extract_observations, find_kept_rows
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.estimate import Model
from jaxreg.families.base import BOUNDARY_TOLERANCE, Family
from jaxreg.means.base import MeanFunction
from jaxreg.means.bases import Basis
from jaxreg.means.linear import BasisPredictor, LinearPredictor
from jaxreg.models.iterative.estimate import IterativeEstimate
from jaxreg.models.iterative.linear_bayesian import IterativeLinearBayesianModel
from jaxreg.models.iterative.parameterization import LinearParameterization
from jaxreg.models.iterative.stacks import IterativeFits, fit_stack
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import (
    apply_matrices,
    compute_norm,
    compute_weighted_mean,
    divide,
    select_datasets,
)
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, build_iterative_problem
from jaxreg.solvers.least_squares import (
    LeastSquaresSolution,
    build_least_squares_problem,
    solve_least_squares,
)


class IterativeLinearEstimate(IterativeEstimate):
    """The search runs in the coordinates that make the design's columns orthonormal."""

    def __init__(
        self,
        model: Model,
        names: tuple[str, ...],
        data: Observations,
        fits: IterativeFits,
        ridge: float = 0,
    ) -> None:
        super().__init__(model, names, data, fits)
        assert isinstance(fits.parameterization, LinearParameterization)
        self.parameterization = fits.parameterization
        self.ridge = ridge

    @property
    def has_baseline_mean(self) -> bool:
        return self.parameterization.basis.intercept or self.family.has_link_scale

    @property
    def state_to_basis(self) -> tuple[np.ndarray, np.ndarray]:
        first_entry = np.eye(1, self.layout.coordinate_count)
        return self.parameterization.origin * first_entry, self.parameterization.to_theta

    def get_model_notes(self) -> list[Note]:
        notes = super().get_model_notes()
        if self.ridge:
            notes.append(Note(NoteCode.RIDGE, {"ridge": self.ridge}))
        if self.family.max_predictor < math.inf:
            slack = self.family.max_predictor - self.linearize_predictor(self.data.x.values)[0]
            if ((slack < BOUNDARY_TOLERANCE) & self.data.used).any():
                notes.append(Note(NoteCode.MEAN_AT_BOUND))
        return notes

    def make_predictor_quantity(self, x: np.ndarray) -> AffineQuantity:
        columns = self.parameterization.compute_columns(x)
        return AffineQuantity(self.parameterization.origin, columns.mT, self.layout.coordinates)

    def compute_coordinates(self, params: np.ndarray) -> np.ndarray:
        offset, matrix = self.parameterization.to_params
        matrix = np.where(self.failed[:, None, None], np.eye(params.shape[1]), matrix)
        coordinates = np.linalg.solve(matrix, (params - offset)[..., None])[..., 0]
        if self.family.max_predictor < math.inf:
            excess = self.solution.compute_row_predictor(coordinates) - self.family.max_predictor
            if (excess > 1e-9).any():
                raise ValueError(
                    f"`truth` gives some row a mean that is impossible for {self.family!r}."
                )
        return coordinates

    def extract_dataset(self, index: int) -> Self:
        is_kept = find_kept_rows(self.data, index)
        data = extract_observations(self.data, index, is_kept)
        solution = self.solution.extract_dataset(index, is_kept)
        return type(self)(
            self.model, self.names, data, IterativeFits.from_solution(solution), self.ridge
        )

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        basis = select_datasets(self.parameterization.basis, [dataset])
        kernel, problem, parameterization, initial = prepare_linear_search(
            basis, data, self.ridge, self.family
        )
        fits, _ = fit_stack(kernel, problem, data, parameterization, 0, initial.failed)
        return type(self)(self.model, self.names, data, fits, self.ridge)

    def make_bayesian_model(self) -> BayesianModel:
        return IterativeLinearBayesianModel(self, self.solution, self.parameterization)


class LinearSearch(NamedTuple):
    """A search that starts from a least-squares fit."""

    kernel: IterativeKernel
    problem: IterativeProblem
    parameterization: LinearParameterization
    initial: LeastSquaresSolution


def prepare_linear_search(
    basis: Basis, data: Observations, ridge: float, family: Family
) -> LinearSearch:
    """Return the problem in the coordinates that make the columns of `basis` orthonormal."""
    origin = np.zeros((len(data.y), 1))
    if family.has_link_scale:
        initial_y = family.estimate_predictor(np.where(data.used, data.y, 0), data.row_sizes)
    else:
        # Medians, since an outlier would cost a mean, and so all the rows, their digits.
        if basis.intercept:
            origin = _compute_row_quantile(data.y, data, 0.5)
        max_deviation = 1e3 * _compute_row_quantile(np.abs(data.y - origin), data, 0.75)
        max_deviation = np.where(
            (max_deviation > 0) & data.errors.has_exact_x, max_deviation, np.inf
        )
        initial_y = np.clip(data.y - origin, -max_deviation, max_deviation)
    initial_problem = build_least_squares_problem(basis, replace(data, y=initial_y), ridge)
    initial = solve_least_squares(initial_problem, refine=False)
    parameterization = LinearParameterization(
        basis, origin, initial.to_theta, data.errors.has_exact_x
    )

    problem = build_iterative_problem(data, family, apply_matrices(initial.r, initial.theta))
    problem = problem._replace(y=np.where(data.used, problem.y - origin, 0))
    param_count = initial.theta.shape[1]
    mean_function: MeanFunction = LinearPredictor()
    if isinstance(errors := problem.errors, ErrorsInX):
        mean_function = BasisPredictor(param_count == len(data.x.names) + int(basis.intercept))
        problem = problem._replace(fixed=(basis, initial.to_theta))
        if basis.intercept and param_count == 2:
            line = _find_best_line(problem, errors, initial.params[:, 1:])
            problem = problem._replace(start=apply_matrices(initial.q, line * problem.sqrt_weights))
    else:
        penalty = (
            None if initial_problem.ridge is None else initial_problem.ridge @ initial.to_theta
        )
        problem = problem._replace(
            x=parameterization.compute_columns(initial_problem.x), ridge=penalty
        )
    kernel = IterativeKernel.for_fit(mean_function, family, problem, data)
    return LinearSearch(kernel, problem, parameterization, initial)


def _compute_row_quantile(values: np.ndarray, data: Observations, fraction: float) -> np.ndarray:
    indices = np.broadcast_to((data.n_used[:, None] * fraction).astype(int), (len(values), 1))
    ordered = np.sort(np.where(data.used, values, np.nan))
    return np.nan_to_num(np.take_along_axis(ordered, indices, -1))


def _find_best_line(
    problem: IterativeProblem, errors: ErrorsInX, first_slope: np.ndarray
) -> np.ndarray:
    """Evaluate the best line on a grid of slopes, since York's sum can have two minima."""
    y = problem.y
    precision = problem.sqrt_weights**2
    centered_x = problem.x[:, 0] - compute_weighted_mean(problem.x[:, 0], precision)
    centered_y = y - compute_weighted_mean(y, precision)
    norms = (compute_norm(values * problem.sqrt_weights) for values in (centered_y, centered_x))
    unit_slope = divide(*norms)[:, None]
    angles = np.pi * np.arange(-15.5, 16) / 32
    best_line = np.zeros(y.shape)
    best_loss = np.full((len(y), 1), np.inf)
    for slope in (first_slope, *(unit_slope * np.tan(angle) for angle in angles)):
        weights = precision / (1 + precision * (slope * errors.x_sd[:, 0]) ** 2)
        line = slope * centered_x + compute_weighted_mean(y - slope * centered_x, weights)
        loss = (weights * (y - line) ** 2).sum(axis=-1, keepdims=True)
        best_line = np.where(loss < best_loss, line, best_line)
        best_loss = np.fmin(loss, best_loss)
    return best_line
