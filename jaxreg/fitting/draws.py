"""The base classes of bootstrap and posterior results."""

__lazy_modules__ = ["pandas", "xarray"]

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray
from jaxtyping import Float

from jaxreg.data.settings import check_level
from jaxreg.draws import arviz
from jaxreg.draws.modes import estimate_joint_mode, estimate_marginal_modes
from jaxreg.draws.moments import compute_mean_and_covariance
from jaxreg.draws.quantiles import check_draw_count
from jaxreg.fitting.export import GroupDraws, PriorDraws, TreeBuilder
from jaxreg.fitting.implied import list_implied_names, make_implied_function, make_peak_function
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note
from jaxreg.numerics.stacks import divide
from jaxreg.predictions.result import Prediction
from jaxreg.reports import SummaryMixin, append_columns


@dataclass(frozen=True, eq=False)
class DrawRecord(ABC):
    """The contents of a `Draws`. Arrays are stacks, with the draws along the last axis."""

    fit: Fit
    names: tuple[str, ...]
    nuisance_names: tuple[str, ...]
    quantity_notes: tuple[Note, ...] = field(default=(), kw_only=True)
    """What a summary says of `names`, where those are not the fit's parameters."""

    @property
    def all_names(self) -> tuple[str, ...]:
        """`names`, followed by `nuisance_names`."""
        return self.names + self.nuisance_names

    @property
    @abstractmethod
    def values(self) -> Float[np.ndarray, "datasets k draws"]:
        """The draws of `names`."""

    @property
    @abstractmethod
    def all_values(self) -> Float[np.ndarray, "datasets all draws"]:
        """The draws of `all_names`."""

    @property
    @abstractmethod
    def origin(self) -> Float[np.ndarray, "datasets k"]:
        """A point among `values`, about which moments are accumulated."""

    @property
    def is_derived(self) -> bool:
        """Whether `names` are other quantities than the fit's parameters, even if named alike."""
        return False

    @property
    def chain_count(self) -> int:
        """How many chains of equal length the draws consist of."""
        return 1

    @cached_property
    def mode(self) -> Float[np.ndarray, "datasets 2 k"]:
        """The joint mode of `names`, and its Monte Carlo error."""
        return np.array([estimate_joint_mode(draws) for draws in self.values])

    @abstractmethod
    def build_table(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the part of the summary that needs no ArviZ."""

    def build_printed_table(self) -> "pd.DataFrame":
        """Return the table that ``str`` shows."""
        return self.build_table()

    def get_values(self, index: int) -> Float[np.ndarray, "datasets draws"]:
        """Return the draws of entry `index` of `all_names`."""
        return self.all_values[:, index]

    def get_group_draws(self) -> GroupDraws | None:
        """Return the draws of the groups' effects, if the model has any."""
        return None

    def get_prior_draws(self) -> PriorDraws | None:
        """Return what describes the prior, if there is one."""
        return None

    def get_reported_rows(self) -> np.ndarray | slice:
        """Return the rows of `compute_log_likelihood`."""
        return np.s_[:]

    def defer_row_responses(self) -> arviz.DeferredArray | None:
        """Return responses from the densities of `compute_log_likelihood`, not yet drawn."""
        return None

    def get_sampler_statistics(self) -> dict[str, Float[np.ndarray, "datasets draws"]]:
        """Return the sampler's statistics for each draw, by name."""
        return {}

    def compute_log_likelihood(self) -> Float[np.ndarray, "datasets draws n"] | None:
        """Return each row's log density under each draw, if that is defined."""
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Draws(SummaryMixin):
    """Draws of some quantities. For a stack, every array has a leading axis of data sets."""

    record: DrawRecord
    """:meta private:"""

    @property
    def names(self) -> tuple[str, ...]:
        """The quantities that were drawn: the fit's parameters, or those that `derive` made."""
        return self.record.names

    @property
    def fit(self) -> Fit:
        """The fit that the draws came from."""
        return self.record.fit

    @property
    def draws(self) -> np.ndarray:
        """The values, of shape ``(draws, parameters)``."""
        return self.fit.record.to_public(self.record.values.mT)

    @property
    def correlation(self) -> np.ndarray:
        """The correlation matrix of the draws that succeeded."""
        covariance = compute_mean_and_covariance(self.record.values, self.record.origin)[1]
        sd = np.sqrt(np.maximum(np.einsum("...ii->...i", covariance), 0))
        return self.fit.record.to_public(
            np.clip(divide(covariance, sd[..., None] * sd[:, None]), -1, 1)
        )

    def __getitem__(self, name: str) -> np.ndarray:
        """Return the draws of one of `names`, or of an estimated scale such as ``"noise_sd"``."""
        names = self.record.all_names
        is_derived = self.names != self.fit.names
        if name not in names and not is_derived and name in list_implied_names(self.fit.record):
            return self.derive(make_implied_function(self.fit.record, [name]))[name]
        if name not in names:
            raise KeyError(f"There is no {name!r}. The names are {', '.join(names)}.")
        return self.fit.record.to_public(self.record.get_values(names.index(name)))

    def interval(
        self, level: float = 0.95, *, method: str = "auto", failed: str = "count"
    ) -> np.ndarray:
        """Return intervals, of shape ``(parameters, 2)``."""
        raise NotImplementedError

    def predict(self, x: object) -> Prediction:
        """Return the curve at new points, with bands from the draws."""
        raise NotImplementedError

    def derive(self, fn: Callable[[dict[str, Any]], Any]) -> Self:
        """Return the draws of a function of the parameters."""
        raise NotImplementedError

    def peaks(self) -> Self:
        """Return the draws of each peak's area and full width at half maximum; see `Fit.peaks`."""
        return self.derive(make_peak_function(self.fit.record))

    def hdi(self, level: float = 0.95) -> np.ndarray:
        """Return the narrowest intervals containing a fraction `level` of the successful draws."""
        check_draw_count(self.record.values.shape[-1], 2 * check_level(level), level)
        return self.fit.record.to_public(arviz.compute_hdi(self.record.values, level))

    def map_estimate(self) -> np.ndarray:
        """Return the joint mode, which need not be the mode of any one parameter.

        It is the mode of a smoothed density of the draws. For a bootstrap that is the mode of a
        sampling distribution, and no better an estimate than the fit itself.
        """
        return self.fit.record.to_public(self.record.mode[:, 0])

    def map_error(self) -> np.ndarray:
        """Return how much `map_estimate` varies from seed to seed, as an sd."""
        return self.fit.record.to_public(self.record.mode[:, 1])

    def to_arviz(
        self,
        *,
        log_likelihood: bool = True,
        group_effects: bool = True,
        posterior_predictive: bool | None = None,
        prior: bool = True,
    ) -> "xarray.DataTree":
        """Return the draws and the data in ArviZ's container.

        A bootstrap is one chain in the group ``posterior``, so that ArviZ's plots take it. A
        single fit's failed refits are left out. A name that netCDF rejects, or that is already in
        use, is changed: ``a/b`` to ``a∕b``, ``%a`` to ``_%a``, and ``chain`` to ``chain_``.

        Parameters
        ----------
        log_likelihood, group_effects
            Whether a posterior includes these, which take 8 bytes for each draw of each row or
            effect. ``arviz.loo`` needs the first.
        posterior_predictive
            Whether it includes new responses, for ``arviz.plot_ppc_dist`` and ``arviz.loo_pit``; by
            default, if it includes `log_likelihood`. They take as much memory as that, but only
            once they are read.
        prior
            Whether it includes the groups ``prior`` and ``log_prior``, for
            ``arviz.plot_prior_posterior`` and ``arviz.psense_summary``.
        """
        if posterior_predictive is None:
            posterior_predictive = log_likelihood
        record = self.record
        builder = TreeBuilder(
            self.fit.record.responses,
            record.get_reported_rows(),
            record.all_names,
            record.chain_count,
        )
        group_draws = record.get_group_draws() if group_effects else None
        builder.add_posterior(record.all_values, group_draws, record.get_sampler_statistics())
        if prior and (prior_draws := record.get_prior_draws()) is not None:
            builder.add_prior(prior_draws)
        if log_likelihood and (densities := record.compute_log_likelihood()) is not None:
            builder.add_log_likelihood(densities)
        if posterior_predictive and (responses := record.defer_row_responses()) is not None:
            builder.add_posterior_predictive(responses)
        return builder.build_tree()

    def _build_printed_table(self) -> "pd.DataFrame":
        return self.record.build_printed_table()

    def _append_distribution_columns(self, table: "pd.DataFrame", level: float) -> "pd.DataFrame":
        """Add each quantity's mean, median, mode and HDI to a table."""
        # Sorted once, since the median, the HDI and the density would each do it.
        draws = np.sort(self.record.all_values)
        mean = np.full(draws.shape[:2], np.nan)
        median = np.full(draws.shape[:2], np.nan)
        for index in np.ndindex(draws.shape[:2]):
            if count := len(values := draws[index][np.isfinite(draws[index])]):
                mean[index] = values.mean()
                median[index] = (values[(count - 1) // 2] + values[count // 2]) / 2
        limits = arviz.compute_hdi(draws, level)
        columns = {"mean": mean, "median": median, "mode": estimate_marginal_modes(draws)}
        return append_columns(
            table, columns | {"hdi_lower": limits[..., 0], "hdi_upper": limits[..., 1]}
        )
