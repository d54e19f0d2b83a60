"""The estimates of linear models and curves that have a noise model."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.columns import collect_table
from jaxreg.data.observations import Observations
from jaxreg.data.subsets import extract_observations, find_kept_rows, select_design
from jaxreg.engine.padding import pad_rows
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.draw_blocks import map_draws
from jaxreg.estimates.estimate import Model, NuisanceInterval
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.models.iterative.curve_estimate import CurveEstimate
from jaxreg.models.iterative.estimate import IterativeEstimate
from jaxreg.models.iterative.linear_estimate import IterativeLinearEstimate
from jaxreg.models.iterative.noise_bayesian import NoiseCurveBayesianModel, NoiseLinearBayesianModel
from jaxreg.models.iterative.noise_covariance import NoiseCovarianceEstimator
from jaxreg.models.iterative.noise_fits import NoiseFits, solve_with_noise
from jaxreg.models.iterative.noise_refit import NoiseRefit
from jaxreg.models.iterative.stacks import IterativeFits
from jaxreg.notes import Note
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import compute_diagonal_roots, divide, select_datasets
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.responses import ResponseModel
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.noise_search import NoiseLikelihood
from jaxreg.solvers.iterative.problem import IterativeProblem, ReplicateKind
from jaxreg.solvers.least_squares_refit import LeastSquaresRefitProblem

_MIN_PERSISTENCE_DF = 2


class NoiseEstimate(IterativeEstimate):
    """Its state ends with the noise model's values, and its working residuals are whitened."""

    tabulates_nuisance = True
    has_noise_model = True

    def __init__(
        self, model: Model, names: tuple[str, ...], data: Observations, fits: NoiseFits
    ) -> None:
        self.noise_fits = fits
        self.noise = fits.noise
        self.noise_names = fits.noise.names
        super().__init__(model, names, data, IterativeFits.from_solution(fits.solution))
        self.has_row_residuals = False

    @property
    def title(self) -> str:
        return f"{super().title}, with {self.noise.label} noise"

    @property
    def refits_always_converge(self) -> bool:
        return super().refits_always_converge and not self.noise.variance.failure_hint

    @property
    def has_noise_at_any_point(self) -> bool:
        column_names = () if self.noise.terms is None else self.noise.terms.column_names
        return super().has_noise_at_any_point and set(column_names) <= set(self.data.x.input_names)

    @property
    def models_groups(self) -> bool:
        return self.noise.correlation is not None and self.data.groups is not None

    @property
    def nuisance_bounds(self) -> dict[str, np.ndarray]:
        bounds = dict(zip(self.noise_names, self.noise.bounds, strict=True))
        return super().nuisance_bounds | bounds

    def get_notes(self, rests_on_known_noise: bool) -> list[Note]:
        return super().get_notes(not self.noise.variance.adds_to_sigma)

    # Analytic inference.

    @cached_property
    def uncertainty(self) -> NoiseCovarianceEstimator:
        return NoiseCovarianceEstimator(
            params=self.params,
            bounds=self.param_bounds,
            residual_df=self.df,
            has_groups=self.data.groups is not None,
            is_noise_known=self.is_noise_known,
            has_standard_errors=np.True_,
            default_kind=self.data.covariance,
            diagnosis=self.diagnosis,
            errors=self.noise_fits.errors,
            models_groups=self.models_groups,
        )

    def estimate_state_dependence(self, kind: str | None) -> np.ndarray:
        to_steps = np.tile(np.eye(self.layout.size), (self.dataset_count, 1, 1))
        to_steps[:, self.layout.coordinates, self.layout.coordinates] = self.solution.linearized.r
        return to_steps @ self.noise_fits.errors.covariance @ to_steps.mT

    def compute_log_determinant(self) -> np.ndarray:
        return self.noise_fits.log_determinant

    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        fits = self.noise_fits
        errors = fits.errors
        t = compute_t_quantile(self._compute_nuisance_df(), 1 - tail) * [-1, 1]
        stderr = compute_diagonal_roots(errors.covariance)[:, self.layout.nuisance]
        coordinate_errors = compute_diagonal_roots(errors.nuisance_covariance)
        center = fits.corrected_nuisance[:, None]
        limits = fits.design.from_nuisance(center + (t * coordinate_errors[..., None]).mT).mT
        linear = fits.design.from_nuisance(center).mT + t * stderr[..., None]
        for index in fits.coupled_entries:
            limits[:, index] = np.clip(linear[:, index], *self.noise.bounds[index - 1])
        return {
            name: NuisanceInterval(stderr[:, index], limits[:, index], "wald")
            for index, name in enumerate(self.layout.nuisance_names)
            if name in self.nuisance_names
        }

    def _compute_nuisance_df(self) -> Float[np.ndarray, "datasets m 2"]:
        """Return the degrees of freedom of each lower and upper limit.

        A curve absorbs the slow part of a series, and so hides how persistent that is. The upper
        limits that this affects get the least degrees of freedom of any direction of the curve.
        """
        df = np.tile(self.df[:, None, None], (1, len(self.layout.nuisance_names), 2))
        if order := self.noise_fits.design.order:
            curve_df = self.noise_fits.errors.compute_df(self.solution.linearized.r).min(axis=-1)
            min_df = np.minimum(np.maximum(curve_df, _MIN_PERSISTENCE_DF), self.df)
            df[:, np.r_[0, -order:0], 1] = min_df[:, None]
        return df

    def read_new_rows(self, x: object, *readers: Any, **arguments: Any) -> NewRows:
        x = collect_table(x)
        rows = super().read_new_rows(x, *readers, **arguments)
        if self.noise.terms is None:
            return rows
        return rows._replace(
            noise_terms=self.noise.terms.encode_points(x, rows.points, self.data.x)
        )

    def make_response_model(self, rows: NewRows, state: np.ndarray) -> ResponseModel:
        """Return the marginal noise at `rows`, corrected for bias unless `state` is a truth."""
        model = super().make_response_model(rows, state)
        if (message := self.noise.describe_missing_terms(rows)) is not None:
            return replace(model, noise=model.noise._replace(scale=None, error=message))
        if model.noise.scale is None or not self.noise.applies_to(rows):
            return model
        fits = self.noise_fits
        values = state[:, None, self.layout.nuisance]
        if is_fit := np.array_equal(state, self.state, equal_nan=True):
            # Central differences along each independent error give the error of a log sd.
            steps = fits.errors.nuisance_root
            steps = np.concatenate([0 * steps[:, :1], steps, -steps], axis=1)
            values = fits.design.from_nuisance(fits.corrected_nuisance[:, None] + steps)
        predictor = self.make_predictor_quantity(rows.points.values).evaluate(state[..., None])
        sd_ratio = divide(values[..., :1], state[:, None, None, self.layout.noise_index])
        sd = self.noise.compute_row_sd(
            model.noise.scale[:, None] * (sd_ratio if self.is_noise_sd_estimated else 1),
            self.family.compute_mean(predictor.mT),
            rows.noise_terms,
            fits.design.constant,
            values[..., 1:],
        )
        sd = np.broadcast_to(sd, (*values.shape[:2], predictor.shape[1]))
        model = replace(model, noise=model.noise._replace(scale=sd[:, 0]))
        if not is_fit:
            return model
        with np.errstate(all="ignore"):
            above, below = np.split(np.log(sd[:, 1:]), 2, axis=1)
            df = np.nan_to_num(2 / ((above - below) ** 2).sum(axis=1), nan=np.inf, posinf=np.inf)
        return replace(model, point_df=np.maximum(df, 1))

    def list_held_fixed(self) -> tuple[str, ...]:
        return () if self.noise.terms is None else self.noise.terms.encoder.data_dependent_factors

    def extract_dataset(self, index: int) -> Self:
        is_kept = find_kept_rows(self.data, index)
        if not self.solution.kernel.mean_function.is_pointwise:
            is_kept = np.ones_like(is_kept)
        data = extract_observations(self.data, index, is_kept)
        fits = self.noise_fits.extract_dataset(index, is_kept, data)
        return type(self)(self.model.select_dataset(index), self.names, data, fits)

    # For the verbs that refit or sample.

    def get_incompatibility(self, perturbation: Perturbation) -> str | None:
        if perturbation in (Perturbation.SERIAL_RESIDUALS, Perturbation.SCALED_RESIDUALS):
            return f"estimates a model of the noise of its own, but the fit has {self.noise.label}"
        is_series = self.noise.correlation is not None and self.data.groups is None
        if is_series and perturbation is Perturbation.WEIGHTS:
            return f"reweights rows, which would break the series that {self.noise.label} describes"
        return None

    def check_nuisance_truth(self, state: np.ndarray) -> None:
        super().check_nuisance_truth(state)
        coordinates = self.noise_fits.design.to_nuisance(state[:, None, self.layout.nuisance])[
            ..., 1:
        ]
        if not np.isfinite(coordinates[~self.failed]).all():
            raise ValueError(
                "`truth` needs the coefficients of a stationary autoregression; got "
                f"{state[:, -self.noise_fits.design.order :].squeeze()}."
            )

    def build_noise_problem(
        self, noise: np.ndarray, q: np.ndarray | None = None
    ) -> LeastSquaresRefitProblem:
        # Schemes inflate the residuals by their leverage, which `noise_sd` does not allow for.
        factor = np.sqrt(np.nan_to_num(divide(self.df, self.data.n_used)))
        return super().build_noise_problem(noise * factor[:, None], q)

    def make_simulation_plan(self, truth: np.ndarray | None) -> SamplerPlan:
        sampler, noise_scale = self.make_row_sampler(self.state if truth is None else truth)
        problem = super().build_noise_problem(noise_scale)._replace(groups=None)
        return SamplerPlan(sampler=sampler, problem=problem, reweights=False)

    def build_noisy_datasets(
        self, dataset: int, noise_scale: np.ndarray, multipliers: np.ndarray
    ) -> Observations:
        data = self.data
        n = data.y.shape[1]
        if data.groups is not None and multipliers.shape[1] != n:
            multipliers = multipliers[:, data.groups]
        solution = self.solution
        mean = self.family.compute_mean(solution.compute_row_predictor(solution.problem.start))
        problem = select_datasets(solution.problem._replace(y=mean), [dataset])
        kernel, problem = solution.kernel.prepare_for_device(problem)
        noise = select_datasets(noise_scale, [dataset]) * multipliers
        noise = pad_rows(noise, size=problem.y.shape[1])[None]
        responses = map_draws(_add_noise, kernel, problem, noise)[0, :, :n]
        offset = select_datasets(self.noise_fits.design.y_offset, [dataset])
        return select_design(data, dataset, responses + offset)

    def compute_plug_in_state(self) -> np.ndarray:
        return self.state.copy()

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        solution = self.solution
        problem, parameterization = select_datasets(
            (solution.problem, solution.parameterization), [dataset]
        )
        problem = problem._replace(y=np.where(data.used, data.y - parameterization.y_offset, 0))
        noise = self.noise.extract_dataset(dataset, np.ones(data.y.shape[1], bool))
        fits = solve_with_noise(solution.kernel, problem, data, parameterization, noise)
        return type(self)(self.model, self.names, data, fits)

    def make_refit(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> NoiseRefit:
        assert isinstance(plan, SamplerPlan)
        return NoiseRefit(self, self.noise_fits, plan, settings, origin)


def _add_noise(kernel: IterativeKernel, problem: IterativeProblem, noise: Array) -> Array:
    replicate = kernel.build_full_replicate(problem)._replace(whitened_noise=noise)
    return NoiseLikelihood.from_replicate(replicate, ReplicateKind.NOISE).replicate.problem.y


class NoiseLinearEstimate(NoiseEstimate, IterativeLinearEstimate):
    """A linear model with a noise model."""

    def make_bayesian_model(self) -> BayesianModel:
        return NoiseLinearBayesianModel(self, self.noise_fits, self.parameterization)


class NoiseCurveEstimate(NoiseEstimate, CurveEstimate):
    """A curve with a noise model."""

    def make_bayesian_model(self) -> BayesianModel:
        return NoiseCurveBayesianModel(self, self.noise_fits)
