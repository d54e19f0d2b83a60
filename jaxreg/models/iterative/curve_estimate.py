"""The estimate of a curve."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors
from jaxreg.data.subsets import extract_observations, find_kept_rows
from jaxreg.draws.quantities import Quantity, States
from jaxreg.engine.arrays import AnyArray, DeviceArray, run_where_stored
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.layout import StateLayout
from jaxreg.families.base import Family
from jaxreg.means.adapted import IndexedCurve
from jaxreg.means.binding import Probe, bind_function
from jaxreg.means.composite import CompositeFunction, MaskedFunction
from jaxreg.means.traced import TracedCurve
from jaxreg.models.iterative.curve_bayesian import CurveBayesianModel
from jaxreg.models.iterative.estimate import IterativeEstimate
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.point_checks import PointChecks
from jaxreg.models.iterative.points import is_same_points
from jaxreg.models.iterative.solution import IterativeSolution, linearize_solution
from jaxreg.models.iterative.stacks import IterativeFits, fit_stack
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import select_datasets
from jaxreg.solvers.iterative.discontinuities import detect_discontinuities, smooth_sigmoids
from jaxreg.solvers.iterative.fits import fit_datasets
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult, build_iterative_problem
from jaxreg.status import Status


@dataclass(frozen=True, eq=False)
class CurveQuantity:
    """A curve at some points, as a function of a state."""

    parameterization: CurveParameterization
    layout: StateLayout
    x: Float[np.ndarray, "datasets d k"]

    def evaluate(self, states: States) -> np.ndarray:
        coordinates = states[:, self.layout.coordinates].mT
        return np.ascontiguousarray(self.parameterization.compute_predictor(self.x, coordinates).mT)

    def evaluate_on_device(self, states: DeviceArray) -> AnyArray:
        if self.parameterization.fit_points is not None:
            return self.evaluate(np.asarray(states))
        return _evaluate_curves(
            self.x, states, self.parameterization.fixed[0], curve=self.parameterization.curve
        )

    def compute_gradients(self, states: States) -> np.ndarray:
        jacobian = self.parameterization.compute_jacobian(
            self.x, states[:, self.layout.coordinates].mT
        )
        return np.pad(jacobian.mT, ((0, 0), (0, 0), (0, 0), (0, len(self.layout.nuisance_names))))

    def select_datasets(self, datasets: slice) -> Self:
        x, parameterization = select_datasets((self.x, self.parameterization), datasets)
        return replace(self, x=x, parameterization=parameterization)


@run_where_stored
def _evaluate_curves(x: Array, states: Array, fixed: Array, *, curve: TracedCurve) -> Array:
    curve.check_unchanged()
    evaluate_draws = jax.vmap(curve.compute_predictor, (None, 1, None), 1)
    x = jnp.broadcast_to(x, (len(states), *x.shape[1:]))
    return jax.vmap(evaluate_draws, (0, 0, None))(x, states[:, : sum(curve.free)], fixed)


class CurveEstimate(IterativeEstimate):
    """A state's coordinates are the curve's free parameters."""

    @property
    def parameterization(self) -> CurveParameterization:
        assert isinstance(self.fits.parameterization, CurveParameterization)
        return self.fits.parameterization

    @property
    def fitted_model(self) -> Model:
        settings: dict[str, Any] = {"f": self.parameterization.curve.user_function, "tied": None}
        return replace(self.model, **settings)

    @property
    def has_inexact_curve(self) -> bool:
        return self.parameterization.curve.is_inexact

    @property
    def is_expensive(self) -> bool:
        return self.parameterization.curve.is_expensive

    @property
    def state_to_basis(self) -> tuple[np.ndarray, np.ndarray]:
        return self.parameterization.to_params

    def get_model_notes(self) -> list[Note]:
        notes = super().get_model_notes()
        is_at_bound = (self.params[..., None] == self.param_bounds).any(axis=(0, 2))
        if is_at_bound.any():
            names = format_truncated_list(np.array(self.names)[is_at_bound], 20)
            notes.append(Note(NoteCode.AT_BOUND, {"names": names}))
        notes += self._list_undetermined_notes()
        curve = self.parameterization.curve
        if curve.runs_on_host:
            notes.append(Note(NoteCode.HOST_FUNCTION))
        for error in curve.get_host_errors():
            notes.append(Note(NoteCode.HOST_ERROR, {"error": f"{type(error).__name__}: {error}"}))
        return notes

    def _list_undetermined_notes(self) -> list[Note]:
        is_undetermined = np.isnan(self.uncertainty.compute_stderr("classical"))
        datasets = np.flatnonzero(is_undetermined.any(axis=-1) & self.has_residuals)
        if not datasets.size:
            return []
        solution = self.fits.solution.compute_subset(datasets)
        problem = solution.problem
        at_step = detect_discontinuities(solution.kernel, problem, problem.start).is_undetermined
        is_vanished = is_undetermined[datasets] & ~at_step
        masks = {NoteCode.VANISHED_TERM: is_vanished, NoteCode.DISCONTINUITY: at_step}
        return [
            Note(code, {"names": format_truncated_list(np.array(self.names)[mask.any(axis=0)], 20)})
            for code, mask in masks.items()
            if mask.any()
        ]

    def make_curve_quantity(
        self, parameterization: CurveParameterization, x: np.ndarray
    ) -> Quantity:
        """Return the curve of `parameterization`, which takes this fit's parameters, at `x`."""
        return CurveQuantity(parameterization, self.layout, x)

    def make_predictor_quantity(self, x: np.ndarray) -> Quantity:
        return self.make_curve_quantity(self.parameterization, x)

    def make_component_quantity(self, name: str, x: np.ndarray) -> Quantity:
        components = self.model.components
        if len(components) == 1:
            return self.make_predictor_quantity(x)
        term_count = sum(map(len, components.values()))
        is_enabled = np.isin(np.arange(term_count), components[name])
        curve = self._masked_curve
        fixed = curve.append_handles(np.append(self._user_fixed, is_enabled))[None]
        parameterization = replace(self.parameterization, curve=curve, fixed=fixed)
        return self.make_curve_quantity(parameterization, x)

    @property
    def _user_fixed(self) -> np.ndarray:
        fixed = self.parameterization.fixed[0]
        return fixed[: len(fixed) - len(self.parameterization.curve.handles)]

    @cached_property
    def _masked_curve(self) -> TracedCurve:
        """The composite with a switch for each term, so that the components share their code."""
        curve = self.parameterization.curve
        curve.check_unchanged()
        curve.check_host_state()
        composite = curve.user_function
        assert isinstance(composite, CompositeFunction)
        term_count = len(composite.terms)
        is_free = curve.free[: len(composite.argument_names)] + (False,) * term_count
        probe = self.build_probe(np.append(self._user_fixed, np.ones(term_count)))
        return bind_function(MaskedFunction(composite), is_free, probe)

    def build_probe(self, fixed: np.ndarray) -> Probe:
        """Return the fit's points and parameters, for a function with these `fixed` values."""
        x = self.parameterization.fit_points
        bounds = self.param_bounds[0].T
        return Probe(self.data.x.values if x is None else x, self.params, fixed, bounds)

    def compute_coordinates(self, params: np.ndarray) -> np.ndarray:
        bounds = self.param_bounds
        if ((params < bounds[..., 0]) | (params > bounds[..., 1])).any():
            raise ValueError(
                f"`truth` must lie within the curve's `bounds`; got {params.squeeze()}."
            )
        return params

    def read_points(self, x: object) -> Predictors:
        points = super().read_points(x)
        checks = self._point_checks
        if checks is not None and not is_same_points(checks.fit_points, points.values):
            checks.check_points(points.values)
        return points

    def get_fixed_points(self) -> np.ndarray | None:
        checks = self._point_checks
        return None if checks is None or checks.mixing_error is None else checks.fit_points

    def check_pointwise(self) -> None:
        """Raise `ValueError` if the curve's value at a point depends on the other points."""
        if self._point_checks is not None:
            self._point_checks.check_pointwise()

    @cached_property
    def _point_checks(self) -> PointChecks | None:
        fit_points = self.parameterization.fit_points
        return None if fit_points is None else self.build_point_checks(fit_points)

    def build_point_checks(self, fit_points: np.ndarray) -> PointChecks:
        """Return the checks of a curve that is not provably pointwise, fitted at `fit_points`."""
        return PointChecks(self.parameterization, fit_points, self.fits.coordinates[:, None])

    def extract_dataset(self, index: int) -> Self:
        is_kept = find_kept_rows(self.data, index)
        if not self.parameterization.curve.is_pointwise:
            # This curve's values depend on all its points, so missing rows stay, with weight 0.
            is_kept = np.ones_like(is_kept)
        data = extract_observations(self.data, index, is_kept)
        solution = self.solution.extract_dataset(index, is_kept)
        return type(self)(
            self.model.select_dataset(index),
            self.names,
            data,
            IterativeFits.from_solution(solution),
        )

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        bounds = self.param_bounds[0].T
        parameterization = select_datasets(self.parameterization, [dataset])
        fit_points = parameterization.fit_points
        if fit_points is not None and data.source_rows is not None and data.errors.has_exact_x:
            # The curve must see the fit's rows in their order, whichever a resample takes.
            curve = IndexedCurve.from_curve(parameterization.curve, fit_points.shape[1])
            parameterization = CurveParameterization(
                curve, np.append(parameterization.fixed, fit_points)[None]
            )
            indices = data.source_rows[:, None].astype(float)
            data = replace(data, x=data.x._replace(values=indices))
        problem = build_iterative_problem(data, self.family, self.params[[dataset]])
        if parameterization.fit_points is not None and data.errors.has_exact_x:
            problem = problem._replace(x=parameterization.fit_points)
        fits, _ = solve_curve(parameterization, problem, bounds, data, self.family, 0)
        return type(self)(self.model, self.names, data, fits)

    def make_bayesian_model(self) -> BayesianModel:
        return CurveBayesianModel(self, self._smooth_solution())

    def _smooth_solution(self) -> IterativeSolution:
        """Return `solution`, but with smooth sigmoids, which give chains and priors a scale."""
        solution = self.solution
        if solution.linearized.is_undetermined is None:
            return solution
        kernel, problem = solution.kernel, solution.problem
        exponents = detect_discontinuities(kernel, problem, problem.start).exponents
        if not exponents.any():
            return solution
        params = smooth_sigmoids(kernel, problem, problem.start, exponents)
        zeros = np.zeros(len(params))
        result = SolverResult(
            params, zeros, problem.scale, problem.nuisance, solution.status, params, zeros
        )
        return linearize_solution(kernel, problem, result, self.data, self.parameterization)


def solve_curve(
    parameterization: CurveParameterization,
    problem: IterativeProblem,
    bounds: Float[np.ndarray, "2 p"],
    data: Observations,
    family: Family,
    restarts: int,
) -> tuple[IterativeFits, SolverResult]:
    """Search from `problem.start`, within `bounds`. Also return where each search ended."""
    problem = problem._replace(lower=bounds[:1], upper=bounds[1:], fixed=parameterization.fixed)
    kernel = IterativeKernel.for_fit(parameterization.curve, family, problem, data)
    if isinstance(problem.errors, ErrorsInX):
        # From a poor start, orthogonal distances have more local minima than those in y.
        exact_x = replace(problem.errors, x_sd=np.zeros_like(problem.errors.x_sd))
        initial = fit_datasets(kernel, problem._replace(errors=exact_x), restarts)
        has_start = initial.status[:, None] == Status.SUCCESS
        problem = problem._replace(start=np.where(has_start, initial.params, problem.start))
    return fit_stack(kernel, problem, data, parameterization, restarts)
