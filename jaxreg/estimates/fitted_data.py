"""An estimate together with its data: residuals, and statistics of the goodness of fit."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.observations import Observations
from jaxreg.estimates.layout import NOISE_SD, SCALE_BOUNDS, StateLayout
from jaxreg.estimates.linearization import estimate_sd
from jaxreg.estimates.record import EstimateRecord
from jaxreg.families.base import Family, ResponseParams
from jaxreg.families.glm import GLMFamily
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.distributions import compute_chi2_tail
from jaxreg.numerics.stacks import (
    apply_weights,
    compute_weighted_mean,
    divide,
    make_slices,
    sum_squares,
)
from jaxreg.status import describe_failures

_MISFIT_ALPHA = 0.001


class FittedData(EstimateRecord):
    """Statistics have one entry for each data set, which is NaN where its fit failed."""

    has_row_residuals: bool = True
    """Whether the working residuals are the rows' own, times the roots of the weights."""
    noise_names: tuple[str, ...] = ()
    """The names of the values of an estimated noise model, which end a state."""
    error_bar_remedy: ClassVar[str] = (
        " To scale the errors to it, pass `weights=1/sigma**2` instead."
    )

    def __init__(
        self,
        names: tuple[str, ...],
        data: Observations,
        family: Family,
        params: np.ndarray,
        status: np.ndarray,
        coordinate_count: int,
    ) -> None:
        self.names = names
        self.data = data
        self.responses = data
        self.family = family
        self.params = params
        self.status = status
        extra_names = (*family.nuisance_names, *self.noise_names)
        self.layout = StateLayout(coordinate_count, (NOISE_SD, *extra_names))
        self.is_noise_known = family.states_variance or data.unit_sigma is not None
        self.is_noise_sd_estimated = family.has_noise_sd and data.unit_sigma is None
        self.nuisance_names = (
            (NOISE_SD, *extra_names) if self.is_noise_sd_estimated else extra_names
        )
        """The entries of `layout.nuisance_names` that were estimated."""

    @property
    @abstractmethod
    def state(self) -> Float[np.ndarray, "datasets size"]:
        """The fit itself, as `layout` describes."""

    @property
    @abstractmethod
    def effective_param_count(self) -> np.ndarray | int:
        """The trace of the hat matrix."""

    @property
    @abstractmethod
    def leverage(self) -> Float[np.ndarray, "datasets n"]:
        """The diagonal of the hat matrix."""

    @property
    @abstractmethod
    def fitted_and_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean of each row's `y`, and `y` less that."""

    @property
    @abstractmethod
    def log_likelihood(self) -> Float[np.ndarray, " datasets"] | None:
        """Infinite for an exact fit, and None for a loss that is not a likelihood."""

    def get_fixed_points(self) -> Float[np.ndarray, "datasets d n"] | None:
        """Return the fit's x if the model is defined only at all of it, as a convolution is."""
        return None

    def make_point_slices(self, point_count: int, point_cost: int, budget: int) -> list[slice]:
        """Split the points of a prediction as `make_slices` does, if the model allows that."""
        if self.get_fixed_points() is not None:
            return [slice(0, point_count)]
        return make_slices(point_count, point_cost, budget)

    @abstractmethod
    def get_model_notes(self) -> list[Note]:
        """Return what a summary should say about the model."""

    @property
    def noise_sd(self) -> Float[np.ndarray, " datasets"]:
        """The sd of the working residuals under the model."""
        return self.state[:, self.layout.noise_index]

    @property
    def nuisance(self) -> dict[str, np.ndarray]:
        return {name: self.state[:, self.layout.get_index(name)] for name in self.nuisance_names}

    @property
    def nuisance_bounds(self) -> dict[str, Float[np.ndarray, " 2"]]:
        return dict.fromkeys(self.layout.nuisance_names, SCALE_BOUNDS)

    @property
    def reported_noise_sd(self) -> np.ndarray | None:
        return self.noise_sd if self.family.has_noise_sd else None

    @property
    def max_leverage(self) -> np.ndarray:
        return self.leverage.max(axis=-1)

    @property
    def fitted(self) -> Float[np.ndarray, "datasets n"]:
        """The mean of each row's `y`."""
        return self.fitted_and_residuals[0]

    @property
    def residuals(self) -> Float[np.ndarray, "datasets n"]:
        """`y` less `fitted`."""
        return self.fitted_and_residuals[1]

    @property
    def has_single_trials(self) -> bool:
        """Whether every response is 0 or 1, so that the residuals say nothing of the variance."""
        return self.family.has_single_trials(self.data.row_sizes)

    @property
    def has_residuals(self) -> Bool[np.ndarray, " datasets"]:
        """Which fits succeeded, and have residual degrees of freedom to resample."""
        return (self.df > 0) & (self.data.n_units > 1)

    @property
    def has_baseline_mean(self) -> bool:
        """Whether R² compares the fit with the mean of `y`, and not with 0."""
        return True

    @property
    def likelihood_param_count(self) -> np.ndarray | int:
        """How many parameters an information criterion charges for."""
        return self.effective_param_count + len(self.nuisance_names)

    @cached_property
    def weighted_residuals(self) -> Float[np.ndarray, "datasets n"]:
        """Residuals on the scale of a row of weight 1; 0 for an unused row or a failed fit."""
        weights = self.data.weights
        residuals = apply_weights(self.residuals, None if weights is None else np.sqrt(weights))
        return np.where(self.failed[:, None], 0, residuals)

    @cached_property
    def residual_sd(self) -> Float[np.ndarray, " datasets"]:
        """The scatter of the rows about the curve."""
        return estimate_sd(self._row_rss, self.df)

    @cached_property
    def r2(self) -> Float[np.ndarray, " datasets"]:
        """The explained fraction of the weighted sum of squares; NaN if y is constant."""
        data = self.data
        y = np.where(data.used, data.y, 0)
        if self.has_baseline_mean:
            # Subtracting one value first makes the deviations of a constant y exactly 0.
            y = y - np.take_along_axis(y, data.used.argmax(axis=-1)[:, None], axis=-1)
            y = y - compute_weighted_mean(y, data.weights)
        return 1 - divide(self._row_rss, apply_weights(y**2, data.weights).sum(axis=-1))

    @cached_property
    def deviance(self) -> Float[np.ndarray, " datasets"] | None:
        """The deviance of a generalised linear model, and otherwise None."""
        if not isinstance(self.family, GLMFamily):
            return None
        losses = self.family.compute_deviance(self.data.y, self.build_response_params())
        return np.maximum(self.sum_used_rows(apply_weights(losses, self.data.weights)), 0)

    def compute_information_criterion(self, penalty: np.ndarray | float) -> np.ndarray | None:
        """Return minus twice the log likelihood, plus `penalty` for each parameter."""
        if self.log_likelihood is None:
            return None
        return penalty * self.likelihood_param_count - 2 * self.log_likelihood

    def get_family_nuisance(self, state: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return a column for each of the family's nuisance parameters, by default the fit's."""
        state = self.state if state is None else state
        return tuple(
            state[:, self.layout.get_index(name), None] for name in self.family.nuisance_names
        )

    def build_response_params(
        self, mean: np.ndarray | None = None, state: np.ndarray | None = None
    ) -> ResponseParams:
        """Describe the rows' distributions, at the fit or at another `mean` and `state`."""
        data = self.data
        state = self.state if state is None else state
        return ResponseParams(
            mean=self.fitted / data.row_sizes if mean is None else mean,
            sizes=data.row_sizes,
            weights=1.0 if data.weights is None else np.where(data.used, data.weights, 1),
            noise_sd=state[:, self.layout.noise_index, None],
            nuisance=self.get_family_nuisance(state),
        )

    def sum_used_rows(self, values: np.ndarray) -> Float[np.ndarray, " datasets"]:
        """Sum `values` over the used rows of each data set, giving NaN where its fit failed."""
        return np.where(self.failed, np.nan, np.where(self.data.used, values, 0).sum(axis=-1))

    def get_notes(self, rests_on_known_noise: bool) -> list[Note]:
        data = self.data
        notes = []
        if self.failed.any():
            notes.append(Note(NoteCode.FAILED_FITS, {"failures": describe_failures(self.status)}))
        if data.n_dropped.any():
            notes.append(Note(NoteCode.DROPPED_ROWS, {"count": data.n_dropped.sum()}))
        notes += self.get_model_notes()
        notes += self.family.get_notes(data.n_used, self.noise_sd)
        if not (self.is_noise_known and rests_on_known_noise):
            return notes
        if data.unit_sigma is None:
            return notes + self.get_overdispersion_notes(NoteCode.OVERDISPERSED_INTERVALS)
        p_value, ratio = self._test_known_variance()
        values: dict[str, object] = {"argument": "sigma" if data.errors.is_independent else "cov"}
        if _MISFIT_ALPHA < p_value < 1 - _MISFIT_ALPHA:
            return [*notes, Note(NoteCode.ERROR_BARS, values)]
        values |= {
            "ratio": ratio,
            "remedy": self.error_bar_remedy if self.has_row_residuals else "",
        }
        return [*notes, Note(NoteCode.CONTRADICTED_ERROR_BARS, values)]

    def get_overdispersion_notes(self, code: NoteCode) -> list[Note]:
        """Return a note with this `code` if counts clearly exceed their family's variance."""
        if not self.family.states_variance or self.has_single_trials:
            return []
        p_value, ratio = self._test_known_variance()
        return [Note(code, {"ratio": ratio})] if p_value < _MISFIT_ALPHA else []

    def _test_known_variance(self) -> tuple[float, float]:
        """Return the upper tail of the stack's χ², and its observed over its known scatter."""
        df = np.nansum(self.df)
        if not df > 0:
            return 0.5, 1
        chi2 = np.nansum(self.reduced_chi2 * self.df)
        return float(compute_chi2_tail(df, chi2)), float(np.sqrt(chi2 / df))

    @cached_property
    def _row_rss(self) -> np.ndarray:
        return np.where(self.failed, np.nan, sum_squares(self.weighted_residuals))
