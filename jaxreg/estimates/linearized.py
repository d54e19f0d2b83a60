"""Estimates that least squares describes exactly, or approximates at their optimum."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_size
from jaxreg.data.subsets import select_design
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.estimates.covariance import CovarianceEstimator
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.estimate import Estimate, Model, NuisanceInterval, StudentizedResiduals
from jaxreg.estimates.folds import FoldFits, Influence
from jaxreg.estimates.jackknife import Jackknife, build_jackknife, compute_cooks_distance
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.linearized_errors import LinearizedStateErrors, estimate_residual_dependence
from jaxreg.estimates.misfits import find_misfits
from jaxreg.estimates.noise_interval import (
    compute_gaussian_noise_interval,
    compute_robust_noise_interval,
)
from jaxreg.estimates.observed_noise import ObservedNoise, PointNoise
from jaxreg.estimates.record import Misfit
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.estimates.restricted import RestrictedSearch
from jaxreg.families.base import LikelihoodFamily
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import (
    apply_matrices,
    apply_weights,
    divide,
    make_slices,
    select_datasets,
)
from jaxreg.predictions.bands import AnalyticBands, Bands
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.responses import ResponseModel
from jaxreg.predictions.result import Prediction
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.least_squares_refit import LeastSquaresRefitProblem
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.solvers.summary import Deferred, FitSummary


class LinearizedEstimate(Estimate):
    """Its `linearization` gives analytic errors, leverages, and residuals for any scheme."""

    has_noise_model: ClassVar[bool] = False
    """Whether the user stated a model of the noise, by which the working residuals are whitened."""

    def __init__(
        self,
        model: Model,
        names: tuple[str, ...],
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
    ) -> None:
        family = model.resolved_family
        is_sd_estimated = family.has_noise_sd and data.unit_sigma is None
        self.model = model
        self.linearization = self.build_linearization(data, summary, solution, is_sd_estimated)
        """The least-squares problem at the optimum."""
        super().__init__(
            names, data, family, summary.params, summary.status, self.linearization.coordinate_count
        )
        self.has_row_residuals = (
            family.is_least_squares and data.errors.is_independent and data.errors.has_exact_x
        )

    def build_linearization(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
    ) -> Linearization:
        """Return `linearization`. Only `model` is set by then."""
        return Linearization(data, summary, solution, is_sd_estimated)

    @abstractmethod
    def linearize_predictor(
        self, x: Float[np.ndarray, "datasets d m"]
    ) -> tuple[Float[np.ndarray, "datasets m"], Float[np.ndarray, "datasets m p"]]:
        """Return the predictor at the points `x`, and its gradients in δ."""

    def compute_predictor(self, x: np.ndarray) -> Float[np.ndarray, "datasets m"]:
        """Return the predictor at the points `x`."""
        return self.linearize_predictor(x)[0]

    def linearize_prediction(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        """As `linearize_predictor`, with gradients in any form that `uncertainty` takes."""
        return self.linearize_predictor(x)

    @abstractmethod
    def fit_warm_start(self, data: Observations, dataset: int) -> "LinearizedEstimate":
        """Fit resamples `data` of one `dataset`, in its basis or from its parameters."""

    @property
    @abstractmethod
    def state_to_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and matrix from a state's coordinates to those that warm starts share."""

    @abstractmethod
    def make_row_sampler(self, origin: np.ndarray) -> tuple[ReplicateSampler, np.ndarray]:
        """Return a sampler of each row's noise under the family, and its `noise_scale`."""

    @property
    def param_bounds(self) -> Float[np.ndarray, "datasets p 2"]:
        """The lower and upper bound of each parameter."""
        return np.array([[[-np.inf, np.inf]]])

    @property
    def is_penalized(self) -> bool:
        return self.linearization.penalty is not None

    @property
    def refits_always_converge(self) -> bool:
        """Whether a refit can fail only through a resample that loses rank."""
        return True

    @property
    def restricted_search(self) -> RestrictedSearch | None:
        """What fits the model under restrictions; None if `linearization` does that exactly."""
        return None

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """What the residuals show."""
        return Diagnosis(self.linearization, self.family, self.has_noise_model)

    @cached_property
    def observed_noise(self) -> ObservedNoise:
        """The noise that prediction bands follow, where `diagnosis` contradicts the model's."""
        return ObservedNoise(self, self.diagnosis)

    @cached_property
    def uncertainty(self) -> CovarianceEstimator:
        return CovarianceEstimator(
            params=self.params,
            bounds=self.param_bounds,
            residual_df=self.df,
            has_groups=self.data.groups is not None,
            is_noise_known=self.is_noise_known,
            has_standard_errors=self.family.has_standard_errors(self.data.n_used, self.df),
            default_kind=self.data.covariance,
            diagnosis=self.diagnosis,
        )

    @property
    def step_to_state(self) -> Float[np.ndarray, "datasets p p"] | None:
        """The change in a state's coordinates for a step δ; None if they are δ itself."""
        return None

    @property
    def state_errors(self) -> LinearizedStateErrors:
        return LinearizedStateErrors(
            self, self.uncertainty, self.step_to_state, self.estimate_state_dependence
        )

    def estimate_state_dependence(self, kind: str | None) -> np.ndarray | None:
        """Return a covariance with the correlations of δ and the nuisance parameters, if any."""
        if not self.has_row_residuals or self.uncertainty.resolve_kind(kind) == "classical":
            return None
        return estimate_residual_dependence(self.linearization)

    @property
    def df(self) -> np.ndarray:
        return self.linearization.df

    @property
    def effective_param_count(self) -> np.ndarray | int:
        return self.linearization.effective_param_count

    @property
    def leverage(self) -> np.ndarray:
        return self.linearization.leverage

    @property
    def reduced_chi2(self) -> np.ndarray:
        return (self.linearization.residual_sd / self.noise_sd) ** 2

    @property
    def has_residuals(self) -> Bool[np.ndarray, " datasets"]:
        return super().has_residuals & self.uncertainty.has_standard_errors

    @cached_property
    def fitted_and_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        data = self.data
        if self.has_row_residuals and data.used.all():
            residuals = np.where(self.failed[:, None], np.nan, self.linearization.residuals)
            if data.weights is not None:
                residuals = residuals / np.sqrt(data.weights)
            return data.y - residuals, residuals
        fitted = self.family.compute_mean(self.compute_predictor(data.x.values))
        if data.sizes is not None:
            fitted = fitted * data.sizes
        return fitted, data.y - fitted

    @cached_property
    def weighted_residuals(self) -> np.ndarray:
        return (
            self.linearization.residuals if self.has_row_residuals else super().weighted_residuals
        )

    @cached_property
    def log_likelihood(self) -> np.ndarray | None:
        family = self.family
        if not isinstance(family, LikelihoodFamily):
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            if not family.is_least_squares:
                log_probs = family.compute_log_prob(self.data.y, self.build_response_params())
                return np.where(self.noise_sd == 0, np.inf, self.sum_used_rows(log_probs))
            n = self.data.n_used
            rss = self.linearization.rss
            variance = rss / n if self.is_noise_sd_estimated else self.noise_sd**2
            chi2 = n if self.is_noise_sd_estimated else rss / variance
            return self.compute_log_determinant() - (n * np.log(2 * np.pi * variance) + chi2) / 2

    def compute_log_determinant(self) -> np.ndarray:
        """Return the log determinant of the map from the errors in y to the working residuals."""
        return self.data.errors.compute_log_determinant()

    def get_model_notes(self) -> list[Note]:
        if self.linearization.unidentified_projector is None:
            return []
        return [Note(NoteCode.UNIDENTIFIED_BY_GROUPS)]

    def find_misfits(self) -> list[Misfit]:
        if self.data.stacked or not self.has_residuals[0]:
            return []
        return find_misfits(self.diagnosis, self.names, self.fitted)

    def compute_param_covariance(self, kind: str | None) -> np.ndarray:
        return self.uncertainty.compute_param_covariance(kind)

    def compute_profile_limits(self, tail: float, kind: str | None) -> np.ndarray:
        """Return Wald limits, which equal the profile's if the loss is quadratic."""
        return self.uncertainty.compute_wald_limits(tail, kind)

    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        if not (self.is_noise_sd_estimated and self.has_row_residuals):
            return {}
        if self.uncertainty.resolve_kind(kind) == "classical":
            return {NOISE_SD: compute_gaussian_noise_interval(self.linearization, tail)}
        return {NOISE_SD: compute_robust_noise_interval(self.diagnosis, tail)}

    def predict_rows(self, rows: NewRows, kind: str | None) -> Prediction:
        uncertainty = self.uncertainty
        predictor, gradients = self.linearize_prediction(rows.points.values)
        sd, df = self.compute_predictor_errors(rows, gradients, kind)
        model = self.make_response_model(rows, self.state)
        if uncertainty.resolve_kind(kind) in ("classical", "cluster"):
            model = replace(model, is_classical=True)
            if not self.family.has_link_scale:
                model = replace(model, variance_df=df[:, 0])
        else:
            model = self.add_noise_evidence(model, rows, predictor)
        bands = AnalyticBands(predictor, sd, df, self.rank, uncertainty.noise_error, model)
        return model.build_prediction(predictor, sd, bands, self.data.stacking)

    def compute_predictor_errors(
        self, rows: NewRows, gradients: np.ndarray, kind: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors of the predictor at `rows`, and their degrees of freedom."""
        sd = self.uncertainty.compute_function_errors(gradients, kind)
        return sd, self.uncertainty.compute_function_df(gradients, kind)

    def add_effect_errors(
        self, rows: NewRows, predictor: np.ndarray, sd: np.ndarray, bands: Bands
    ) -> tuple[np.ndarray, Bands]:
        """Widen the `sd` and `bands` of refits by the error of any effects that no state holds."""
        return sd, bands

    def add_noise_evidence(
        self, model: ResponseModel, rows: NewRows, predictor: np.ndarray
    ) -> ResponseModel:
        """Make `model` follow `observed_noise`, unless the fit or `rows` have known error bars."""
        if rows.sigma is not None or self.data.unit_sigma is not None:
            return model
        return replace(model, evidence=PointNoise(self.observed_noise, rows.points, predictor))

    def make_response_model(self, rows: NewRows, state: np.ndarray) -> ResponseModel:
        """Return the distribution of new responses at `rows`, at the nuisance values of `state`."""
        noise = rows.read_noise(self.data, self.family, state[:, self.layout.noise_index])
        df = np.where(self.df > 0, self.df, np.nan) if self.nuisance_names else np.full(1, np.inf)
        return ResponseModel(noise, self.get_family_nuisance(state), df)

    def build_gaussian_linearization(self) -> Linearization:
        """Return `linearization` with residuals that are Gaussian if the family is right."""
        if self.family.is_least_squares:
            return self.linearization
        scores = self.family.compute_normal_scores(self.data.y, self.build_response_params())
        is_valid = self.data.used & np.isfinite(scores)
        return self.linearization.with_residuals(
            np.where(is_valid, scores * self.noise_sd[:, None], 0)
        )

    def studentize_residuals(self) -> StudentizedResiduals:
        gaussian = self.build_gaussian_linearization()
        jackknife = build_jackknife(gaussian, None)
        has_residual = self.data.used & (self.leverage < FULL_LEVERAGE)
        residuals = np.where(has_residual, jackknife.residuals, np.nan)
        t = divide(residuals * np.sqrt(1 - self.leverage), jackknife.noise_sd)
        df = self.df - 1 if gaussian.is_sd_estimated else self.df + np.inf
        if gaussian is not self.linearization:
            jackknife = build_jackknife(self.linearization, None)
        return StudentizedResiduals(t, df, jackknife.cooks_distance)

    # What schemes build their plans from.

    def build_noise_problem(
        self, noise: np.ndarray, q: np.ndarray | None = None
    ) -> LeastSquaresRefitProblem:
        """Return the problem whose multipliers scale `noise`. `q` replaces the design."""
        q = self.linearization.solution.compact_q if q is None else q
        penalty = self.linearization.penalty
        if self.model.has_data_dependent_basis:
            # Its rank changes with every width and size of data, so that is padded too.
            q = pad_rows(q, axis=1)
            penalty = pad_rows(pad_rows(penalty), axis=1)
        return LeastSquaresRefitProblem(q, noise, self.data.groups, self.df, self.noise_sd, penalty)

    def build_reweighting_problem(self) -> LeastSquaresRefitProblem:
        """Return the problem whose replicates are weights of the units."""
        data = self.data
        solution = self.linearization.solution
        problem = LeastSquaresRefitProblem(
            solution.compact_q,
            solution.residuals,
            data.groups,
            self.df,
            self.noise_sd,
            solution.penalty,
        )
        if solution.penalty is not None:
            problem = problem._replace(
                penalty_gradient=-apply_matrices(solution.q, solution.residuals)
            )
        if data.groups is not None or not data.used.all():
            problem = problem._replace(unit_sizes=data.unit_sizes)
        return problem

    @property
    def response_scale(self) -> Float[np.ndarray, "datasets n"]:
        """The `noise_scale` of a `GLMFamily`, whose samplers draw whole responses."""
        data = self.data
        scale = (
            data.row_sizes**-0.5 if data.weights is None else np.sqrt(data.weights / data.row_sizes)
        )
        return np.where(data.used, scale, 0)

    def make_simulation_plan(self, truth: np.ndarray | None) -> SamplerPlan:
        sampler, noise_scale = self.make_row_sampler(self.state if truth is None else truth)
        problem = self.build_noise_problem(noise_scale)
        return SamplerPlan(sampler=sampler, problem=problem, reweights=False)

    def build_noisy_datasets(
        self, dataset: int, noise_scale: np.ndarray, multipliers: Float[np.ndarray, "count units"]
    ) -> Observations:
        """Return one `dataset`'s fitted values, plus the noise of each row of `multipliers`."""
        data = select_design(self.data, dataset, self.fitted[[dataset]])
        by_row = multipliers if data.groups is None else multipliers[:, data.groups]
        noise = select_datasets(noise_scale, [dataset]) * by_row
        return replace(data, y=data.y + data.errors.unwhiten(noise[None])[0])

    def compute_plug_in_state(self) -> np.ndarray:
        """Return the true state of the population whose rows are this fit's own.

        Its variance is that of the residuals, with no correction for degrees of freedom.
        """
        state = self.state.copy()
        if self.is_noise_sd_estimated and self.family.is_least_squares:
            state[:, self.layout.noise_index] = np.sqrt(
                divide(self.linearization.rss, self.data.n_used)
            )
        if not self.family.nuisance_affects_fit:
            state[:, self.layout.extra_nuisance] *= divide(self.df, self.data.n_used)[:, None]
        return state

    def convert_states(
        self, states: np.ndarray, source: Estimate, dataset: int, out: np.ndarray
    ) -> None:
        assert isinstance(source, LinearizedEstimate)
        layout = self.layout
        source_offset, source_matrix = source.state_to_basis
        offset, matrix = select_datasets(self.state_to_basis, [dataset])
        inverse = np.linalg.inv(matrix)
        np.matmul(
            inverse @ source_matrix, states[:, layout.coordinates], out=out[:, layout.coordinates]
        )
        out[:, layout.coordinates] += inverse @ (source_offset - offset)[..., None]
        out[:, layout.nuisance] = states[:, layout.nuisance]


def check_fold_sizes(estimate: Estimate, assignment: Assignment) -> None:
    """Raise `ValueError` if the splits' parameters or predictions would be too large."""
    folds = assignment.folds
    remedy = "Use fewer splits, or fewer data sets at a time."
    check_size(
        estimate.dataset_count * folds.n_splits * len(estimate.names),
        "The splits' parameters",
        remedy,
    )
    check_size(estimate.data.y.size * len(folds.layers), "The predictions", remedy)


class LinearizedFoldFits(FoldFits):
    """Splits whose influence is measured in the full fit's `Linearization`."""

    def __init__(self, estimate: LinearizedEstimate, assignment: Assignment) -> None:
        self.estimate = estimate
        self.assignment = assignment

    @cached_property
    def jackknife(self) -> Jackknife:
        """The closed-form fits without each unit."""
        return build_jackknife(self.estimate.linearization, self.estimate.data.groups)

    def compute_displacement(self) -> Float[np.ndarray, "datasets splits"]:
        """Return each fit's weighted sum of squared changes in the fitted values."""
        return self.sum_squared_changes(np.arange(self.assignment.folds.n_splits))

    def sum_squared_changes(self, splits: np.ndarray) -> Float[np.ndarray, "datasets splits"]:
        """Return the displacement of some `splits`, by evaluating their fits at every row."""
        data = self.estimate.data
        weights = None if data.weights is None else data.weights[:, None]
        blocks = []
        for chunk in make_slices(len(splits), data.y.size):
            changes = (
                self.compute_curves(data.x.values, splits[chunk]).mT - self.estimate.fitted[:, None]
            )
            blocks.append(apply_weights(changes**2, weights).sum(axis=-1))
        return np.concatenate(blocks, axis=-1)

    def compute_influence(self) -> Influence:
        distance = compute_cooks_distance(self.estimate.linearization, self.compute_displacement())
        return Influence(self.jackknife.leverage, distance)
