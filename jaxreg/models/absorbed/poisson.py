"""The estimate of a log-linear mean with absorbed effects, by Poisson's likelihood."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.observations import Observations
from jaxreg.data.subsets import select_design
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.estimates.estimate import NuisanceInterval
from jaxreg.estimates.linearization import estimate_sd
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.estimates.uncertainty import compute_log_wald_limits
from jaxreg.families.generative import GenerativeFamily
from jaxreg.models.absorbed.base import PanelPoints
from jaxreg.models.absorbed.estimate import AbsorbedEstimate, read_effect_levels, read_finite_rows
from jaxreg.models.absorbed.linearization import AbsorbedLinearization
from jaxreg.models.absorbed.refit import AbsorbedPoissonRefit, compute_dispersion_influence
from jaxreg.models.absorbed.row_refits import PoissonRefits, RefitDesign, RowRefits
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import apply_matrices, compute_norm, select_datasets
from jaxreg.solvers.absorbed.fits import AbsorbedFits, fit_poisson
from jaxreg.solvers.absorbed.projection import invert_positive
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.summary import Deferred, FitSummary


class AbsorbedPoissonEstimate(AbsorbedEstimate):
    """A *separated* row has y = 0, and effects that give it a mean of 0, so it has no weight."""

    make_simulation_plan = LinearizedEstimate.make_simulation_plan

    @classmethod
    def solve_observations(cls, data: Observations) -> AbsorbedFits:
        x, y = read_finite_rows(data)
        sizes = np.where(data.used, data.row_sizes, 1)
        return fit_poisson(read_effect_levels(data), x, y, sizes, data.used)

    def build_linearization(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
    ) -> AbsorbedLinearization:
        known_sd = np.ones(len(summary.rss))
        if self.model.resolved_family.nuisance_names:
            fits = self.fits
            df = fits.is_active.sum(axis=-1) - fits.projection.rank - summary.params.shape[1]
            known_sd = estimate_sd(summary.rss, df)
        summary = summary._replace(known_sd=known_sd)
        return super().build_linearization(data, summary, solution, is_sd_estimated)

    @cached_property
    def state(self) -> np.ndarray:
        dispersion = [self.linearization.noise_sd**2] * len(self.family.nuisance_names)
        return np.column_stack([super().state, *dispersion])

    @cached_property
    def is_separated(self) -> Bool[np.ndarray, "datasets n"]:
        """Which rows have a fitted mean of 0."""
        return self.data.used & ~self.fits.is_active & ~self.failed[:, None]

    @cached_property
    def _is_zero_level(self) -> Bool[np.ndarray, "datasets levels"]:
        """Which levels have only separated rows."""
        projection = self.fits.projection
        return (projection.levels.sum_rows(self.is_separated) > 0) & (projection.totals == 0)

    @cached_property
    def leverage(self) -> np.ndarray:
        return np.where(self.is_separated, 1, self.linearization.leverage)

    @cached_property
    def fitted_and_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.data.used.all():
            return super().fitted_and_residuals
        fitted = np.where(self.failed[:, None], np.nan, self.fits.projection.row_weights)
        return fitted, self.data.y - fitted

    @property
    def refits_always_converge(self) -> bool:
        return False

    def get_model_notes(self) -> list[Note]:
        notes = super().get_model_notes()
        if row_count := self.is_separated.sum(axis=-1).max():
            level_count = self._is_zero_level.sum(axis=-1).max()
            values = {"row_count": row_count, "level_count": level_count}
            notes.insert(1, Note(NoteCode.ZERO_LEVELS, values))
        return notes

    def compute_profile_limits(self, tail: float, kind: str | None) -> np.ndarray:
        raise ValueError(
            f'`method="profile"` is not available for {self.family!r} with absorbed effects. Use '
            "`bootstrap`, or write the effects as `C(column)`."
        )

    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        intervals = {}
        for name, values in self.nuisance.items():
            stderr = compute_norm(compute_dispersion_influence(self))
            bounds = self.nuisance_bounds[name][None]
            limits = compute_log_wald_limits(values[:, None], stderr[:, None], bounds, tail)
            intervals[name] = NuisanceInterval(stderr, limits[:, 0], "wald")
        return intervals

    def compute_unknown_predictor(self, points: PanelPoints) -> Float[np.ndarray, "datasets m"]:
        """Return -inf in a level whose responses are all 0, or in the cell of a separated row."""
        levels = self.fits.projection.levels
        is_zero_level = self._is_zero_level
        is_zero = levels.expand_coefficients(is_zero_level * 1.0, points.codes) > 0
        is_other = self.is_separated & (levels.expand_coefficients(is_zero_level * 1.0) == 0)
        for dataset in np.flatnonzero(is_other.any(axis=-1)):
            cells = levels.codes[:, is_other[dataset]]
            keys = np.unique(np.hstack([cells, points.codes]), axis=1, return_inverse=True)[1]
            is_zero[dataset] |= np.isin(keys[cells.shape[1] :], keys[: cells.shape[1]])
        return np.where(is_zero, -np.inf, np.nan)

    def make_row_sampler(self, origin: np.ndarray) -> tuple[ReplicateSampler, np.ndarray]:
        family = self.family
        assert isinstance(family, GenerativeFamily)
        changes = apply_matrices(self.row_gradients.mT, origin[:, self.layout.coordinates])
        means = self.fits.projection.row_weights * np.exp(changes * self.fits.is_active)
        params = self.build_response_params(means * invert_positive(self.data.row_sizes), origin)
        return family.make_sampler(params), self.response_scale

    def build_noisy_datasets(
        self, dataset: int, noise_scale: np.ndarray, multipliers: np.ndarray
    ) -> Observations:
        return select_design(self.data, dataset, multipliers.astype(float))

    def convert_multipliers(self, multipliers: np.ndarray, noise_scale: np.ndarray) -> np.ndarray:
        """Return `multipliers`, which are whole responses for this family."""
        return multipliers

    def refit_rows(
        self,
        design: RefitDesign,
        dataset: int,
        counts: np.ndarray | None,
        noise: np.ndarray | None = None,
    ) -> RowRefits:
        means = design.projection.row_weights
        y = select_datasets(self.data.y, [dataset]) if noise is None else noise
        start = np.log(np.where(means > 0, means, 1))
        return PoissonRefits(design, counts, np.where(means > 0, y, 0), start)

    def estimate_nuisance(self, refits: RowRefits, dataset: int) -> np.ndarray:
        if not self.family.nuisance_names:
            return super().estimate_nuisance(refits, dataset)
        dispersion = refits.compute_variance()
        return np.column_stack([np.sqrt(dispersion), dispersion])

    def make_refit(
        self, plan: Plan, settings: RefitSettings, origin: np.ndarray
    ) -> AbsorbedPoissonRefit:
        assert isinstance(plan, SamplerPlan)
        return AbsorbedPoissonRefit(self, plan, settings, origin)
