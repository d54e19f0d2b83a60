"""The estimate of a Gaussian process."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors
from jaxreg.data.subsets import extract_observations, find_kept_rows, select_design
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.engine.random import get_dataset_stream
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.estimate import LatentEstimate, Model, NuisanceInterval, StudentizedResiduals
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.linearization import estimate_sd
from jaxreg.estimates.refit import Plan, RefitResults, RefitSettings
from jaxreg.estimates.state_errors import MatrixErrors
from jaxreg.models.gp.averaged import AveragedMarginal
from jaxreg.models.gp.bayesian import GPBayesianModel
from jaxreg.models.gp.curve_starts import CurveStarts
from jaxreg.models.gp.folds import ClosedFormLeaveOneOut, RetunedFoldFits
from jaxreg.models.gp.importance import find_uncertain_datasets
from jaxreg.models.gp.layout import KernelLayout
from jaxreg.models.gp.mixture import GPCurveQuantity, MixtureBands
from jaxreg.models.gp.notes import list_gp_notes
from jaxreg.models.gp.predict import GPMarginal
from jaxreg.models.gp.prediction import AveragedBands, GaussianBands, GPPrediction, TotalNoise
from jaxreg.models.gp.profile import compute_profile_interval
from jaxreg.models.gp.refit import GPRefit, tune_resamples
from jaxreg.models.gp.rows import EXTRA_NOISE_INDEX
from jaxreg.models.gp.series_marginal import build_marginal
from jaxreg.models.gp.simulation import ResponseSampler, compute_responses, simulate_responses
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.uncertainty import GPUncertainty
from jaxreg.notes import Note
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import compress_rows, copy_dataset, make_slices, sum_squares
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.result import ConstantArray, Prediction


class TunableModel(Model):
    """What an estimate needs of its `GP`."""

    @abstractmethod
    def fit_rows(
        self,
        layout: KernelLayout,
        data: Observations,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        sigma: np.ndarray | None,
        curve: CurveStarts | None,
        progress: bool | None,
    ) -> GPSolution:
        """Tune the stack of data sets `x` and `y`, where `x` has the columns of `data`."""

    @abstractmethod
    def bind_functions(self, solution: GPSolution) -> Self:
        """Return the model with any user's functions bound to the values that `solution` read."""


class GPEstimate(LatentEstimate):
    """The curve is a linear smoother of y, whose trace is its effective number of parameters."""

    error_bar_remedy = " To learn the rest, use `GP(extra_noise=True)`."
    model: TunableModel

    def __init__(self, model: TunableModel, data: Observations, solution: GPSolution) -> None:
        names = solution.names
        super().__init__(
            names, data, model.resolved_family, solution.params, solution.status, len(names)
        )
        self.model = model
        self.solution = solution

    @property
    def state(self) -> np.ndarray:
        return self.solution.states

    @property
    def fitted_model(self) -> Model:
        return self.model.bind_functions(self.solution)

    @cached_property
    def uncertainty(self) -> GPUncertainty:
        return GPUncertainty(self.solution, self.data.covariance)

    @property
    def state_errors(self) -> MatrixErrors:
        return MatrixErrors(self.state, self.uncertainty.compute_moments)

    @property
    def leverage(self) -> np.ndarray:
        return self.solution.held_out.leverage

    @cached_property
    def effective_param_count(self) -> np.ndarray:
        return self.leverage.sum(axis=-1)

    @property
    def likelihood_param_count(self) -> int:
        # The marginal likelihood already penalises the curve.
        return len(self.names) + len(self.nuisance_names)

    @cached_property
    def df(self) -> np.ndarray:
        return self.data.n_used - self.effective_param_count

    @cached_property
    def fitted_and_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        data = self.data
        if data.used.all():
            # A summary needs the precisions anyway, so this way it compiles nothing more.
            residuals = self.solution.precisions.noise * self.solution.precisions.alpha
            return data.y - residuals, residuals
        fitted = build_marginal(self.solution, data.x.values).compute_mean()
        return fitted, data.y - fitted

    @property
    def reduced_chi2(self) -> np.ndarray:
        z = np.where(self.data.used, self.residuals, 0) / np.sqrt(self.solution.precisions.noise)
        return estimate_sd(sum_squares(z), self.df) ** 2

    @property
    def log_likelihood(self) -> np.ndarray:
        return -self.solution.loss

    def get_model_notes(self) -> list[Note]:
        return list_gp_notes(self.solution, self.uncertainty)

    @cached_property
    def param_quantity(self) -> AffineQuantity:
        p = len(self.names)
        return AffineQuantity(np.zeros((1, p)), np.eye(p)[None], self.layout.coordinates)

    def make_predictor_quantity(self, x: np.ndarray) -> GPCurveQuantity:
        return GPCurveQuantity(self.solution.problem, x)

    def compute_coordinates(self, params: np.ndarray) -> np.ndarray:
        lower, upper = np.moveaxis(self.uncertainty.bounds, -1, 0)
        is_zero = (params == 0) & (lower == 0) & self.uncertainty.is_logarithmic[:-1]
        if ((params < lower) | (params > upper) | is_zero).any():
            raise ValueError(
                f"`truth` needs hyperparameters above 0 and in bounds; got {params.squeeze()}."
            )
        return params

    def compute_param_covariance(self, kind: str | None) -> np.ndarray:
        covariance = self.uncertainty.compute_moments(kind).covariance
        return covariance[:, self.layout.coordinates, self.layout.coordinates]

    def compute_profile_limits(self, tail: float, kind: str | None) -> np.ndarray:
        limits = self.uncertainty.compute_wald_limits(tail, kind)
        z = float(compute_normal_quantile(1 - tail))
        stderr = self.uncertainty.compute_stderr(kind)
        with np.errstate(all="ignore"):
            for index in range(len(self.solution.hyperparameter_indices)):
                limits[:, index] = compute_profile_interval(
                    self.solution, index, z, stderr[:, index]
                )
        return limits

    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        if not self.is_noise_sd_estimated:
            return {}
        stderr = self.uncertainty.compute_state_stderr()[:, self.layout.noise_index]
        limits = self.uncertainty.compute_state_limits(tail)[:, self.layout.noise_index]
        return {NOISE_SD: NuisanceInterval(stderr, limits, "wald")}

    def read_points(self, x: object) -> Predictors:
        points = super().read_points(x)
        self.solution.problem.trend.check_points(points.values)
        return points

    def predict_rows(self, rows: NewRows, kind: str | None) -> GPPrediction:
        return self.build_prediction(rows, build_marginal(self.solution, rows.points.values), kind)

    def build_prediction(
        self, rows: NewRows, marginal: GPMarginal, kind: str | None
    ) -> GPPrediction:
        """Return the prediction at `rows` whose curve is `marginal` at the tuned values.

        Unless `kind` is classical, its bands allow for the error in the hyperparameters.
        """
        noise = self._read_noise(rows)
        bands = self._build_bands(rows, marginal, kind)
        return GPPrediction(bands.mean, bands.get_sd, noise, bands, self.data.stacking)

    def predict_mixture(
        self, rows: NewRows, results: RefitResults, key: np.ndarray, counts_failures: bool
    ) -> Prediction:
        noise = self._read_noise(rows)
        fitted = self._build_bands(rows, build_marginal(self.solution, rows.points.values), None)
        bands = MixtureBands(self.solution, fitted, rows, results, key, counts_failures)
        return Prediction(fitted.mean, ConstantArray(bands.sd), noise, bands, self.data.stacking)

    def compute_curve_covariance(self, x: np.ndarray, kind: str | None) -> np.ndarray:
        marginal = build_marginal(self.solution, x)
        if not self._averages_hyperparameters(kind):
            return marginal.compute_covariance()
        averaged = AveragedMarginal(marginal, marginal.compute_mean(), self.uncertainty)
        return averaged.compute_covariance()

    def compute_state_curves(
        self, x: np.ndarray, states: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        marginal = self.make_predictor_quantity(x).build_marginal(states)
        shape = (*states.shape[::2], x.shape[-1])
        return marginal.compute_mean().reshape(shape), marginal.compute_covariance().reshape(
            *shape, -1
        )

    def studentize_residuals(self) -> StudentizedResiduals:
        held_out = self.solution.held_out
        return StudentizedResiduals(held_out.z_scores, np.array([np.inf]), held_out.cooks_distance)

    def extract_dataset(self, index: int) -> Self:
        row_mask = find_kept_rows(self.data, index)
        solution = self.solution.select_datasets([index])
        rows = solution.problem.rows
        rows = rows.map_arrays(lambda values: compress_rows(values, row_mask))._replace(
            inducing=rows.inducing, inducing_used=rows.inducing_used
        )
        solution = replace(
            solution,
            problem=replace(
                solution.problem, rows=rows, trend=solution.problem.trend.compress_rows(row_mask)
            ),
            secondary_optimum=copy_dataset(self.solution.secondary_optimum, index),
        )
        model = self.model.select_dataset(index)
        return type(self)(model, extract_observations(self.data, index, row_mask), solution)

    def make_simulation_plan(self, truth: np.ndarray | None) -> Plan:
        return Plan()

    def make_refit(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> GPRefit:
        return GPRefit(self.solution, self.uncertainty, plan, settings, origin)

    def simulate_responses(self, keys: np.ndarray) -> np.ndarray:
        return simulate_responses(self.solution, keys)

    def iterate_simulated_fits(self, dataset: int, key: np.ndarray, count: int) -> Iterator[Self]:
        truth = self.solution.select_datasets([dataset])
        sampler = ResponseSampler(truth)
        for resamples in make_slices(count, 1, sampler.block_size):
            problem = sampler.draw_resamples(*get_dataset_stream(key, 0), resamples)
            data = select_design(self.data, dataset, compute_responses(problem))
            yield type(self)(self.model, data, tune_resamples(problem, truth).anchor_mean())

    def fit_folds(
        self, assignment: Assignment, batch_size: int | None, progress: bool | None
    ) -> FoldFits:
        # The fit's layout holds a `Custom` kernel's variables as they were at the fit.
        fit_rows = partial(
            self.model.fit_rows, self.solution.problem.layout, self.data, progress=progress
        )
        return RetunedFoldFits(self.solution, self.data, assignment, fit_rows)

    def fit_leave_one_out(self, assignment: Assignment, progress: bool | None) -> FoldFits:
        return ClosedFormLeaveOneOut(self.solution, self.data)

    def make_bayesian_model(self) -> BayesianModel:
        return GPBayesianModel(self, self.solution, self.uncertainty.curvature)

    def _averages_hyperparameters(self, kind: str | None) -> bool:
        is_classical = self.uncertainty.resolve_kind(kind) == "classical"
        return not is_classical and bool(find_uncertain_datasets(self.solution).any())

    def _build_bands(self, rows: NewRows, marginal: GPMarginal, kind: str | None) -> GaussianBands:
        if not self._averages_hyperparameters(kind):
            return GaussianBands(marginal)
        noise = self._read_noise(rows)
        return AveragedBands(marginal, self.uncertainty, noise, rows.sigma is not None)

    def _read_noise(self, rows: NewRows) -> TotalNoise:
        row_noise = rows.read_noise(self.data, self.family, self.noise_sd)
        return TotalNoise(row_noise, self.solution.theta[:, EXTRA_NOISE_INDEX, None])
