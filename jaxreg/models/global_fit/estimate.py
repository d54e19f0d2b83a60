"""The estimates of a global fit."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxreg.data.long_tables import find_unit_strata
from jaxreg.data.observations import Observations
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.implied_values import ImpliedValues
from jaxreg.estimates.level_covariance import LevelLinearization
from jaxreg.estimates.level_diagnosis import LevelDiagnosis
from jaxreg.estimates.level_noise import LevelNoise
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.means.binding import Probe
from jaxreg.models.global_fit.implied_values import LevelImpliedValues
from jaxreg.models.global_fit.parameterization import (
    CoordinateQuantity,
    GlobalParameterization,
    LevelCurveQuantity,
    get_point_levels,
)
from jaxreg.models.global_fit.points import LevelPointChecks, select_probe_levels
from jaxreg.models.global_fit.refit import GlobalRefit, LargeCountRefit
from jaxreg.models.global_fit.search import GlobalSearch
from jaxreg.models.global_fit.solution import linearize_blocks
from jaxreg.models.iterative.curve_estimate import CurveEstimate
from jaxreg.models.iterative.noise_estimate import NoiseCurveEstimate
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.refit import IterativeRefit
from jaxreg.models.iterative.stacks import IterativeFits, fit_stack
from jaxreg.numerics.stacks import select_datasets
from jaxreg.solvers.block_sandwich import LevelGradients
from jaxreg.solvers.iterative.blocks import BlockKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, build_iterative_problem
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.summary import Deferred, FitSummary

_MAX_BCA_VALUES = 2**22


class DenseGlobalEstimate(CurveEstimate):
    """A global fit that treats its Jacobian as any other, as its errors or its family require."""

    @property
    def parameterization(self) -> GlobalParameterization:
        assert isinstance(self.fits.parameterization, GlobalParameterization)
        return self.fits.parameterization

    @property
    def fitted_model(self) -> Model:
        model: Any = self.model
        curve = replace(model.curve, f=self.parameterization.curve.user_function, tied=None)
        return replace(model, curve=curve)

    @property
    def title(self) -> str:
        levels = self.data.levels
        assert levels is not None
        title = super().title.replace(type(self.model).__name__, "Global", 1)
        return f"{title}, {len(levels.labels):,} levels of {levels.name}"

    @cached_property
    def implied_values(self) -> ImpliedValues | None:
        model: Any = self.fitted_model
        if (implied := model.curve.build_implied_values()) is None:
            return None
        assert self.data.levels is not None
        layout = self.parameterization.layout
        keys = np.array(model.curve.free_names)[layout.order].tolist()
        level_names = [
            dict(zip(keys, names, strict=True))
            for names in np.array(self.names)[layout.indices].tolist()
        ]
        params = dict(zip(self.names, self.params[np.argmin(self.failed)], strict=True))
        return LevelImpliedValues(implied, self.data.levels.texts, level_names, params)

    def build_probe(self, fixed: np.ndarray) -> Probe:
        parameterization = self.parameterization
        layout = parameterization.layout
        fit_points = parameterization.fit_points
        x, levels = select_probe_levels(self.data.x.values if fit_points is None else fit_points)
        indices = layout.indices[levels][:, np.argsort(layout.order)]
        params = self.params[np.argmin(self.failed)]
        return Probe(x, params[indices], fixed, self.param_bounds[0, indices[0]].T)

    def build_point_checks(self, fit_points: np.ndarray) -> Any:
        return LevelPointChecks(self.parameterization, fit_points, self.params[:, None])

    def make_curve_quantity(
        self, parameterization: CurveParameterization, x: np.ndarray
    ) -> LevelCurveQuantity:
        assert isinstance(parameterization, GlobalParameterization)
        return LevelCurveQuantity(parameterization, self.layout, x)

    def get_incompatibility(self, perturbation: Perturbation) -> str | None:
        if perturbation is Perturbation.WEIGHTS:
            levels = self.data.levels
            assert levels is not None
            strata = find_unit_strata(self.data)
            sizes = np.bincount(strata, self.data.unit_sizes[0] > 0)
            if (sizes == 1).any():
                unit = "row" if self.data.groups is None else "group"
                return (
                    f"resamples {unit}s within the levels of {levels.name!r}, so that none "
                    f"vanishes, but a {unit} has no other to be resampled with"
                )
        return super().get_incompatibility(perturbation)

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        problem = self.build_warm_problem(data, dataset)
        fits = fit_stack(self.solution.kernel, problem, data, self.parameterization)[0]
        return type(self)(self.model, self.names, data, fits)

    def build_warm_problem(self, data: Observations, dataset: int) -> IterativeProblem:
        """Return the problem of `data`, which have this fit's rows, from one `dataset`'s fit."""
        fitted = self.solution.problem
        problem = build_iterative_problem(data, self.family, self.params[[dataset]])
        if (fit_points := self.parameterization.fit_points) is not None and data.errors.has_exact_x:
            problem = problem._replace(x=select_datasets(fit_points, [dataset]))
        return problem._replace(lower=fitted.lower, upper=fitted.upper, fixed=fitted.fixed)


class NoiseGlobalEstimate(NoiseCurveEstimate, DenseGlobalEstimate):
    """A global fit with ``noise=``."""


class GlobalEstimate(DenseGlobalEstimate):
    """A global fit of independent rows, whose solution is a `BlockSolution`."""

    def build_linearization(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
    ) -> LevelLinearization:
        return LevelLinearization(data, summary, solution, is_sd_estimated)

    @cached_property
    def diagnosis(self) -> LevelDiagnosis:
        return LevelDiagnosis(self.linearization, self.family, self.has_noise_model)

    @cached_property
    def observed_noise(self) -> LevelNoise:
        return LevelNoise(self, self.diagnosis)

    @cached_property
    def param_quantity(self) -> CoordinateQuantity:
        return CoordinateQuantity(*self.parameterization.to_params, self.layout.coordinates)

    def linearize_prediction(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        if self.data.groups is not None:
            return self.linearize_predictor(x)
        layout = self.parameterization.layout
        jacobian = self.parameterization.compute_compact_jacobian(x, self.params[:, None])[:, 0]
        gradients = LevelGradients.from_points(layout, jacobian.mT, get_point_levels(x))
        inverse = self.diagnosis.solution.factors.inverse
        return self.compute_predictor(x), gradients.multiply_blocks(inverse, layout)

    def compute_predictor(self, x: np.ndarray) -> np.ndarray:
        return self.parameterization.compute_predictor(x, self.params[:, None])[:, 0]

    def convert_states(
        self, states: np.ndarray, source: Any, dataset: int, out: np.ndarray
    ) -> None:
        out[:] = states

    def make_refit(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> IterativeRefit:
        assert isinstance(plan, SamplerPlan)
        solution = self.solution
        if self.data.groups is not None:
            problem = solution.problem._replace(step_to_state=self.step_to_state)
            return IterativeRefit(self, solution._replace(problem=problem), plan, settings, origin)
        is_large = len(self.names) * self.data.y.shape[1] > _MAX_BCA_VALUES
        refit_type = LargeCountRefit if is_large and not self.family.has_noise_sd else GlobalRefit
        return refit_type(self, solution, plan, settings, origin)

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        kernel = self.solution.kernel
        assert isinstance(kernel, BlockKernel)
        problem = self.build_warm_problem(data, dataset)
        result = GlobalSearch(kernel, problem).search_nearby(problem.start.repeat(len(data.y), 0))
        solution = linearize_blocks(kernel, problem, result, data, self.parameterization)
        return type(self)(self.model, self.names, data, IterativeFits.from_solution(solution))
