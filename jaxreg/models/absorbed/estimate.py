"""The estimate of least squares with absorbed effects."""

__lazy_modules__ = ["pandas"]

from dataclasses import replace
from functools import cached_property
from typing import NoReturn, Self, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.folds import Assignment
from jaxreg.data.groupings import is_nested
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors, format_locations
from jaxreg.data.subsets import extract_observations, find_kept_rows
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.covariance_kinds import CR2, CR3, HAC, AutomaticHC3
from jaxreg.estimates.estimate import Model, NuisanceInterval
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.jackknife import Jackknife
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.linearized import LinearizedEstimate, check_fold_sizes
from jaxreg.estimates.noise_interval import compute_robust_noise_interval
from jaxreg.estimates.record import FixedEffect, Misfit
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.estimates.state_errors import AbsorbedErrors
from jaxreg.estimates.uncertainty import AUTOMATIC
from jaxreg.models.absorbed.base import PanelEstimate
from jaxreg.models.absorbed.covariance import AbsorbedCR2, AbsorbedCR3, AbsorbedHC, LevelHAC
from jaxreg.models.absorbed.diagnosis import AbsorbedDiagnosis
from jaxreg.models.absorbed.effects import (
    EffectBands,
    estimate_design_effects,
    estimate_sum_errors,
    normalize_effects,
)
from jaxreg.models.absorbed.folds import fit_absorbed_folds, leave_out_units
from jaxreg.models.absorbed.jackknife import AbsorbedJackknife
from jaxreg.models.absorbed.linearization import AbsorbedLinearization, select_informative_rows
from jaxreg.models.absorbed.refit import AbsorbedRefit
from jaxreg.models.absorbed.row_refits import LeastSquaresRefits, RefitDesign, RowRefits
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import divide, sum_by_group
from jaxreg.predictions.bands import Bands
from jaxreg.predictions.new_rows import NewRows
from jaxreg.solvers.absorbed.fits import AbsorbedFits, fit_least_squares
from jaxreg.solvers.absorbed.levels import EffectLevels
from jaxreg.solvers.absorbed.selection import MAX_FACTORIZED_LEVELS
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.least_squares_refit import LeastSquaresRefitProblem
from jaxreg.solvers.summary import Deferred, FitSummary

_VARIANTS: dict[type, type] = {
    CR2: AbsorbedCR2,
    CR3: AbsorbedCR3,
    AutomaticHC3: AbsorbedHC,
    HAC: LevelHAC,
    Jackknife: AbsorbedJackknife,
}
# An effect that is nested in the groups is eliminated first, if that leaves only so many levels.
_MAX_LEVELS_BESIDE_NESTED = 100
# A simulation takes a finding as true, so it needs more evidence than a wider interval does.
_SIMULATION_ALPHA = 0.01


class AbsorbedEstimate(PanelEstimate):
    """Its parameters are the slopes, and its degrees of freedom count the effects too."""

    def __init__(
        self, model: Model, names: tuple[str, ...], data: Observations, fits: AbsorbedFits
    ) -> None:
        self.fits = fits
        summary = FitSummary.from_solution(fits.solution, fits.status, data.unit_sigma)
        solution = Deferred.from_value(fits.solution)
        super().__init__(model, names, data, solution, 0, summary)

    @classmethod
    def solve_observations(cls, data: Observations) -> AbsorbedFits:
        """Fit every data set of `data`."""
        x, y = read_finite_rows(data)
        return fit_least_squares(read_effect_levels(data), x, y, data.weights)

    def build_linearization(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
    ) -> AbsorbedLinearization:
        projection = self.fits.projection
        informative = select_informative_rows(data, projection)
        return AbsorbedLinearization(
            informative, summary, solution, is_sd_estimated, projection, _VARIANTS
        )

    @cached_property
    def diagnosis(self) -> AbsorbedDiagnosis:
        return AbsorbedDiagnosis(self.linearization, self.family, has_noise_model=False)

    @property
    def supports_float32(self) -> bool:
        return False

    @property
    def has_baseline_mean(self) -> bool:
        return True

    @property
    def absorbed_rank(self) -> np.ndarray:
        return self.fits.projection.rank

    @property
    def rank(self) -> np.ndarray:
        return len(self.names) + self.absorbed_rank

    @property
    def max_leverage(self) -> np.ndarray:
        """Leaves out the rows that the effects fit exactly, which no slope depends on."""
        return np.where(self.linearization.is_absorbed_row, 0, self.leverage).max(axis=-1)

    @property
    def effect_labels(self) -> "dict[str, pd.Index]":
        """The levels of each effect, by its name."""
        assert self.data.x.formula is not None
        return self.data.x.formula.absorbed_labels

    @cached_property
    def fixed_effects(self) -> dict[str, FixedEffect]:
        values = normalize_effects(self.fits, self.data.used)
        items = zip(self.effect_labels.items(), values, strict=True)
        return {name: FixedEffect(labels, effect) for (name, labels), effect in items}

    def get_model_notes(self) -> list[Note]:
        linearization = self.linearization
        terms = ", ".join(
            f"{name} ({len(labels):,} levels)" for name, labels in self.effect_labels.items()
        )
        notes = [
            Note(NoteCode.ABSORBED_EFFECTS, {"terms": terms, "rank": self.absorbed_rank.max()})
        ]
        if count := linearization.singleton_counts.max():
            notes.append(Note(NoteCode.SINGLETONS, {"count": count}))
        if self.fits.projection.levels.secondary_count > MAX_FACTORIZED_LEVELS:
            notes.append(Note(NoteCode.APPROXIMATE_LEVERAGE, {"limit": MAX_FACTORIZED_LEVELS}))
        return notes + super().get_model_notes()

    def find_misfits(self) -> list[Misfit]:
        """Return none: the remedies are models of the noise, which take no absorbed effects."""
        return []

    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        intervals = super().compute_nuisance_intervals(tail, kind)
        if NOISE_SD in intervals and self.uncertainty.resolve_kind(kind) != "classical":
            for datasets, grouped in self.diagnosis.iterate_grouped(self.diagnosis.is_serial):
                stderr, limits, _ = compute_robust_noise_interval(grouped, tail)
                intervals[NOISE_SD].stderr[datasets] = stderr
                intervals[NOISE_SD].limits[datasets] = limits
        return intervals

    # Predictions.

    def read_points(self, x: object) -> Predictors:
        points = super().read_points(x)
        if not self.data.stacked:
            is_unknown = np.isnan(self.linearize_predictor(points.values)[0][0])
            if is_unknown.any():
                raise ValueError(
                    f"The fit does not determine the effects {' + '.join(self.effect_labels)} at "
                    f"{format_locations(is_unknown)} of `x`, counting from 0: a level has no row "
                    "of positive weight, or no chain of rows connects the levels. Leave those "
                    "rows out."
                )
        return points

    def compute_effect_sd(self, rows: NewRows, kind: str | None) -> Float[np.ndarray, "datasets m"]:
        """Return the error in the sum of the effects at `rows`, were the slopes known."""
        points = self.split_points(rows.points.values)
        projection = self.fits.projection
        variances = projection.compute_variances(points.codes)
        if (is_robust := self.uncertainty.list_kinds(kind) != "classical").any():
            factors = np.where(is_robust[:, None], self._design_effects, 1)
            primary = projection.primary_scale.take(points.codes[0], axis=-1) ** 2
            secondary_factor = factors[:, 1:].max(axis=-1, keepdims=True, initial=1)
            variances = factors[:, :1] * primary + secondary_factor * (variances - primary)
        sd = self.noise_sd[:, None] * np.sqrt(variances)
        return np.where(self.find_known_points(points), sd, np.nan)

    def compute_absorbed_errors(
        self, row_gradients: np.ndarray, kind: str | None
    ) -> AbsorbedErrors:
        return estimate_sum_errors(
            self.linearization,
            row_gradients,
            self.uncertainty.list_kinds(kind),
            self.uncertainty.compute_step_covariance(kind),
        )

    def compute_curve_covariance(self, x: np.ndarray, kind: str | None) -> np.ndarray:
        """The effects of different cells are taken to be uncorrelated."""
        sd = self.compute_effect_sd(NewRows(self.data.x._replace(values=x)), kind)
        codes = self.split_points(x).codes
        is_same_cell = (codes[:, None] == codes[..., None]).all(axis=0)
        return (
            super().compute_curve_covariance(x, kind) + is_same_cell * sd[:, None] * sd[..., None]
        )

    @cached_property
    def _design_effects(self) -> np.ndarray:
        one_way_parts = cast(list[AbsorbedLinearization], self.linearization.one_way_parts)
        parts = one_way_parts[:2] or [self.linearization]
        return np.fmax.reduce([estimate_design_effects(part) for part in parts])

    def compute_predictor_errors(
        self, rows: NewRows, gradients: np.ndarray, kind: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        uncertainty = self.uncertainty
        slope_sd = uncertainty.compute_function_errors(gradients, kind)
        sd = np.hypot(slope_sd, self.compute_effect_sd(rows, kind))
        slope_df = uncertainty.compute_param_df(kind).min(axis=-1, keepdims=True)
        if uncertainty.resolve_kind(kind) in ("classical", "cluster"):
            return sd, slope_df
        slope_fraction = np.nan_to_num(divide(slope_sd, sd) ** 2)
        noise_df = np.maximum(self.df[:, None], slope_df)
        df = divide(1, slope_fraction**2 / slope_df + (1 - slope_fraction) ** 2 / noise_df)
        return sd, np.minimum(df, noise_df)

    def add_effect_errors(
        self, rows: NewRows, predictor: np.ndarray, sd: np.ndarray, bands: Bands
    ) -> tuple[np.ndarray, Bands]:
        effect_sd = self.compute_effect_sd(rows, AUTOMATIC)
        cell_count = np.unique(self.split_points(rows.points.values).codes, axis=1).shape[1]
        df = self.uncertainty.compute_param_df("classical")
        return np.hypot(sd, effect_sd), EffectBands(bands, predictor, effect_sd, df, cell_count)

    # Other fits of the same model.

    def extract_dataset(self, index: int) -> Self:
        data = extract_observations(self.data, index, find_kept_rows(self.data, index))
        fits = self.solve_observations(data)
        # The parameters agree to rounding, and keep the values that the stack reported.
        solution = fits.solution._replace(params=self.params[[index]])
        return type(self)(self.model, self.names, data, fits._replace(solution=solution))

    def fit_warm_start(self, data: Observations, dataset: int) -> Self:
        return type(self)(self.model, self.names, data, self.solve_observations(data))

    @property
    def simulation_source(self) -> LinearizedEstimate:
        diagnosis = self.diagnosis
        is_correlated = diagnosis.is_serial & (diagnosis.serial_p_value < _SIMULATION_ALPHA)
        if not (is_correlated.all() and self.family.is_least_squares):
            return self
        _, grouped = next(diagnosis.iterate_grouped(is_correlated))
        data = replace(self.data, groups=grouped.linearization.data.groups)
        return type(self)(self.model, self.names, data, self.fits)

    # Refits.

    def refit_rows(
        self,
        design: RefitDesign,
        dataset: int,
        counts: np.ndarray | None,
        noise: np.ndarray | None = None,
    ) -> RowRefits:
        noise = self.linearization.residuals[[dataset]] if noise is None else noise
        return LeastSquaresRefits(design, counts, noise)

    def convert_multipliers(self, multipliers: np.ndarray, noise_scale: np.ndarray) -> np.ndarray:
        return multipliers * noise_scale

    def build_noise_problem(
        self, noise: np.ndarray, q: np.ndarray | None = None
    ) -> LeastSquaresRefitProblem:
        return super().build_noise_problem(noise, self._device_design if q is None else q)

    def build_reweighting_problem(self) -> LeastSquaresRefitProblem:
        problem = super().build_reweighting_problem()
        if (q := self._device_design) is None:
            return problem
        row_df = self.data.used * (1 - self.fits.projection.leverage)
        return problem._replace(q=q, unit_sizes=sum_by_group(row_df, self.data.groups))

    @property
    def _device_design(self) -> np.ndarray | None:
        return self.linearization.spanning_columns if self.family.is_least_squares else None

    def make_refit(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> AbsorbedRefit:
        assert isinstance(plan, SamplerPlan)
        return AbsorbedRefit(self, plan, settings, origin)

    def check_predicts_held_out(self) -> None:
        if nested := self.linearization.nested_effects:
            name = list(self.effect_labels)[self.fits.projection.levels.order[nested[0]]]
            raise ValueError(
                f"Splits hold out whole `groups`, and each level of {name!r} lies within one, so "
                "no held-out row has a known fixed effect. To hold out rows, fit without "
                "`groups`. `loo(fit)` still gives each group's influence and jackknife errors."
            )

    def fit_folds(
        self, assignment: Assignment, batch_size: int | None, progress: bool | None
    ) -> FoldFits:
        self.check_predicts_held_out()
        check_fold_sizes(self, assignment)
        return fit_absorbed_folds(self, assignment)

    def fit_leave_one_out(self, assignment: Assignment, progress: bool | None) -> FoldFits:
        return leave_out_units(self, assignment)

    def check_has_posterior(self) -> NoReturn:
        name = next(iter(self.effect_labels))
        raise ValueError(
            "Absorbed effects have no prior, so this fit has no posterior. Write each as "
            f"`C({name})` before the `|`; or for random effects, leave it out, pass "
            f'`groups="{name}"` to the fit, and call `posterior(fit, group_effects="1")`. '
            "`bootstrap` takes this fit as it is."
        )

    def make_bayesian_model(self) -> BayesianModel:
        self.check_has_posterior()


def read_finite_rows(data: Observations) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictors and the responses, with 0 for a missing value of an unused row."""
    x = data.x.drop_absorbed().values
    if data.used.all():
        return x, data.y
    return np.where(data.used[:, None], x, 0), np.where(data.used, data.y, 0)


def read_effect_levels(data: Observations) -> EffectLevels:
    """Return the level codes of `data`, with the effect that is best eliminated first."""
    assert data.x.formula is not None
    counts = [len(labels) for labels in data.x.formula.absorbed_labels.values()]
    codes = data.x.values[:, -len(counts) :]
    if len(codes) > 1 and not np.array_equal(codes[1:], codes[:-1], equal_nan=True):
        raise ValueError(
            "The data sets of a stack must share the columns of their absorbed effects. For a "
            "long table, use `fit_many(..., by=)`."
        )
    primary = int(np.argmax(counts))
    if data.groups is not None and sum(counts) - min(counts) <= _MAX_LEVELS_BESIDE_NESTED:
        integers = np.nan_to_num(codes[0]).astype(np.intp)
        nested_counts = [
            count * is_nested(row, data.groups) for row, count in zip(integers, counts, strict=True)
        ]
        primary = int(np.argmax(nested_counts)) if any(nested_counts) else primary
    return EffectLevels(codes[0], counts, primary)
