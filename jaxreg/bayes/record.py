"""The contents of a `Posterior`, as stacks."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxreg.bayes.map_estimate import find_map_estimates
from jaxreg.bayes.prior_tables import PriorTables, build_prior_tables
from jaxreg.bayes.sampling import SamplerRun
from jaxreg.bayes.segments import STATISTICS
from jaxreg.bayes.simulation import Simulation
from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_level
from jaxreg.draws.arviz import DeferredArray
from jaxreg.draws.diagnostics import DIAGNOSTICS, compute_diagnostics, compute_tail_ess
from jaxreg.draws.modes import estimate_joint_mode
from jaxreg.draws.moments import compute_mean_and_sd
from jaxreg.draws.quantiles import compute_min_draw_count, compute_quantile_limits
from jaxreg.draws.quantities import apply_to_draws, vectorize_function
from jaxreg.estimates.bayesian import INTERCEPT
from jaxreg.estimates.record import NeedsFitError
from jaxreg.fitting.draws import DrawRecord
from jaxreg.fitting.export import GroupDraws, PriorDraws
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.reports import build_summary, build_table
from jaxreg.status import describe_failures

_MAX_PRINTED_PRIORS = 12
_MAX_PRIOR_SENSITIVITY = 0.15
_KNOWN_NOISE_CODES = (
    NoteCode.ERROR_BARS,
    NoteCode.CONTRADICTED_ERROR_BARS,
    NoteCode.OVERDISPERSED_INTERVALS,
)


class ChainResults(NamedTuple):
    """What the sampler returned."""

    names: tuple[str, ...]
    """The parameters, followed by the scales."""
    draws: Float[np.ndarray, "datasets named draws"]
    statistics: Float[np.ndarray, "datasets chains draws k"]
    diagnostics: Float[np.ndarray, "datasets named 3"]
    attempts: Int[np.ndarray, " datasets"]
    is_hmc: Bool[np.ndarray, " datasets"]
    status: Int[np.ndarray, " datasets"]

    @property
    def divergence_counts(self) -> Int[np.ndarray, " datasets"]:
        """How many draws of each data set followed a divergence."""
        return np.count_nonzero(self.statistics[..., 0] > 0, axis=(1, 2))


class SavedPosteriorParts(NamedTuple):
    """What a file holds of the results that need the priors."""

    prior_texts: dict[str, str]
    is_prior_influential: Bool[np.ndarray, "datasets named"]
    parameter_mode: Float[np.ndarray, "datasets 2 p"]
    group_term_names: tuple[str, ...]
    group_effects: Float[np.ndarray, "datasets draws groups q"] | None
    prior_tables: PriorTables | None
    contents: Mapping[str, Any]
    """The file's record, from which to save the result again."""


@dataclass(frozen=True, eq=False)
class PosteriorRecord(DrawRecord):
    """A loaded posterior has a `context` only if its fit was supplied."""

    chains: ChainResults
    source: SamplerRun | SavedPosteriorParts
    context: Simulation | None
    derived: Float[np.ndarray, "datasets k draws"] | None = None
    device: str | None = None

    @classmethod
    def from_run(cls, fit: Fit, run: SamplerRun, key: np.ndarray, device: str) -> Self:
        """Describe the draws of a `run` that was seeded by `key`."""
        names = run.priors.names
        chains = ChainResults(
            names,
            run.named_draws,
            run.chains.statistics,
            run.diagnostics,
            run.attempts,
            run.is_hmc,
            run.status,
        )
        simulation = Simulation(run.priors.model, run.points, key.ravel(), latent=run.latent)
        return cls(fit, fit.names, names[len(fit.names) :], chains, run, simulation, device=device)

    @property
    def all_values(self) -> np.ndarray:
        return self.chains.draws if self.derived is None else self.derived

    @property
    def values(self) -> np.ndarray:
        return self.all_values[:, : len(self.names)]

    @property
    def origin(self) -> np.ndarray:
        return self.moments[0][:, : len(self.names)]

    @property
    def is_derived(self) -> bool:
        return self.derived is not None

    @property
    def chain_count(self) -> int:
        return self.chains.statistics.shape[1]

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd of each of `all_names`."""
        first_draw = np.nan_to_num(self.all_values[..., 0])
        shift, sd = compute_mean_and_sd(self.all_values, first_draw)
        return first_draw + shift, sd

    @cached_property
    def mode(self) -> np.ndarray:
        return self.parameter_mode if self.derived is None else super().mode

    @cached_property
    def parameter_mode(self) -> Float[np.ndarray, "datasets 2 p"]:
        """The fit's parameters at the maximum of the posterior density, and their error."""
        if isinstance(self.source, SavedPosteriorParts):
            return self.source.parameter_mode
        parameters = np.s_[:, : len(self.fit.names)]
        if self.source.latent is not None:
            # Only the draws integrate the latent values out.
            return np.array([estimate_joint_mode(draws) for draws in self.chains.draws[parameters]])
        modes = find_map_estimates(self.source)[parameters]
        return np.stack([modes, np.where(np.isnan(modes), np.nan, 0)], axis=1)

    @property
    def prior_texts(self) -> dict[str, str]:
        """Each prior of the first data set, as text."""
        if isinstance(self.source, SavedPosteriorParts):
            return dict(self.source.prior_texts)
        return self.source.priors.describe_priors()

    @cached_property
    def is_prior_influential(self) -> Bool[np.ndarray, "datasets named"]:
        """Whether each prior noticeably moves or narrows its parameter."""
        if isinstance(self.source, SavedPosteriorParts):
            return self.source.is_prior_influential
        return self.source.priors.compute_sensitivity(self.source.points) > _MAX_PRIOR_SENSITIVITY

    @cached_property
    def prior_tables(self) -> PriorTables | None:
        """Draws from the prior, and its log density. A file of release 0.1.0 has neither."""
        if isinstance(self.source, SavedPosteriorParts):
            return self.source.prior_tables
        return build_prior_tables(self.source.priors, self.get_context())

    @property
    def group_term_names(self) -> tuple[str, ...]:
        """The terms that vary between groups, if any do."""
        if isinstance(self.source, SavedPosteriorParts):
            return self.source.group_term_names
        model = self.source.priors.model
        return model.group_term_names if model.group_count else ()

    @property
    def group_effects(self) -> Float[np.ndarray, "datasets draws groups q"]:
        """The draws of the groups' effects, for a posterior that has `group_term_names`."""
        if isinstance(self.source, SavedPosteriorParts):
            assert self.source.group_effects is not None
            return self.source.group_effects
        return self.get_context().group_effects

    def check_has_groups(self) -> None:
        """Raise `ValueError` if the model has no group effects."""
        if not self.group_term_names:
            raise ValueError(
                "There are no group effects. Pass `groups` to the fit, and `group_effects` to "
                "`posterior`."
            )

    def get_context(self) -> Simulation:
        """Return `context`, or raise `NeedsFitError` if there is none."""
        if self.context is None:
            raise NeedsFitError
        return self.context

    def get_group_draws(self) -> GroupDraws | None:
        if self.derived is not None or not (terms := self.group_term_names):
            return None
        return GroupDraws(squeeze_intercepts(self.group_effects, terms), terms)

    def get_prior_draws(self) -> PriorDraws | None:
        if (tables := self.prior_tables) is None:
            return None
        log_densities = dict(
            zip(self.chains.names, tables.log_densities.swapaxes(0, 1), strict=True)
        )
        if self.derived is not None:
            return PriorDraws(None, None, log_densities)
        return PriorDraws(tables.draws, tables.group_effects, log_densities)

    def get_reported_rows(self) -> np.ndarray | slice:
        return np.s_[:] if self.context is None else self.context.reported_rows

    def defer_row_responses(self) -> DeferredArray | None:
        if (simulation := self.context) is None:
            return None
        model = simulation.model
        is_complete = model.data.used[:, simulation.reported_rows].all()
        is_complete &= not np.isnan(simulation.points[:, 0, 0]).any()
        dtype = np.int64 if model.family.is_discrete and is_complete else np.float64
        compute = partial(simulation.compute_in_blocks, Simulation.draw_row_responses, dtype)
        return DeferredArray(compute, simulation.row_table_shape, dtype)

    def get_sampler_statistics(self) -> dict[str, np.ndarray]:
        pooled = self.chains.statistics.reshape(len(self.chains.status), -1, len(STATISTICS))
        statistics = dict(zip(STATISTICS, np.moveaxis(pooled, -1, 0).copy(), strict=True))
        return statistics | {"diverging": statistics["diverging"] > 0}

    def compute_log_likelihood(self) -> np.ndarray | None:
        return None if self.context is None else self.context.compute_log_likelihood()

    def derive_quantities(self, fn: Callable[[dict[str, Any]], Any]) -> Self:
        """Return the record of the function `fn` of the named values."""
        draws = self.all_values
        is_valid = ~np.isnan(draws).any(axis=1)
        datasets, indices = (positions[:10] for positions in np.nonzero(is_valid))
        function, names = vectorize_function(fn, self.all_names, draws[datasets, :, indices].T)
        derived = apply_to_draws(function, np.where(is_valid[:, None], draws, np.nan))
        return self.replace_quantities(names, derived, self.quantity_notes)

    def replace_quantities(
        self, names: tuple[str, ...], draws: np.ndarray, notes: tuple[Note, ...]
    ) -> Self:
        """Return the record of other quantities of the same chains."""
        return replace(self, names=names, nuisance_names=(), derived=draws, quantity_notes=notes)

    def build_table(self, level: float = 0.95) -> "pd.DataFrame":
        tail = check_level(level)
        draws = self.all_values
        bounds = compute_quantile_limits(draws, np.array([tail, 1 - tail]), True)[0]
        if draws.shape[-1] < compute_min_draw_count(tail):
            bounds = np.full_like(bounds, np.nan)
        columns = dict(zip(("mean", "sd"), self.moments, strict=True))
        columns |= {"lower": bounds[..., 0], "upper": bounds[..., 1]}
        by_chain = draws.reshape(*draws.shape[:2], self.chain_count, -1)
        if self.derived is None:
            diagnostics = np.dstack(
                [self.chains.diagnostics[..., :2], compute_tail_ess(by_chain, tail)]
            )
        else:
            diagnostics = compute_diagnostics(by_chain, tail)
        for index, name in enumerate(DIAGNOSTICS):
            columns[name] = diagnostics[..., index].round(0 if index else 3)
        title = (
            f"Posterior, {self.chain_count} chains of {draws.shape[-1] // self.chain_count:,} "
            f"draws: {level * 100:g}% equal-tailed intervals"
        )
        table = build_table(
            columns, self.all_names, "parameter", self.fit.record.responses.stacking
        )
        statistics = {"divergences": int(self.chains.divergence_counts.sum())}
        return build_summary(table, title, statistics, format_notes(self._get_notes()))

    def _get_notes(self) -> list[Note]:
        chains = self.chains
        record = self.fit.record
        is_stacked = record.responses.stacked
        texts = [f"{name} ~ {text}" for name, text in self.prior_texts.items()]
        if len(texts) > _MAX_PRINTED_PRIORS:
            texts[_MAX_PRINTED_PRIORS - 2 : -2] = ["… (see `priors`)"]
        scope = " of the first data set" if is_stacked else ""
        notes = [Note(NoteCode.PRIORS, {"scope": scope, "priors": "; ".join(texts)})]
        notes += self.quantity_notes
        # Group effects add to a known noise, so its misfit in the fit says nothing here.
        if record.is_noise_known and record.responses.groups is None:
            notes += [note for note in record.get_notes(True) if note.code in _KNOWN_NOISE_CODES]
        if len(names := np.array(chains.names)[self.is_prior_influential.any(axis=0)]):
            notes.append(
                Note(NoteCode.INFLUENTIAL_PRIOR, {"names": format_truncated_list(names, 8)})
            )
        if retry_count := np.count_nonzero((chains.attempts > 1) & (chains.status == 0)):
            subject = f"{retry_count:,} data sets were" if is_stacked else "It was"
            notes.append(Note(NoteCode.RESAMPLED_CHAINS, {"subject": subject}))
        if chains.status.any() and is_stacked:
            notes.append(
                Note(NoteCode.FAILED_DATASETS, {"failures": describe_failures(chains.status)})
            )
        elif chains.status.any():
            notes.append(Note(NoteCode.FAILED_CHAINS))
        if self.derived is not None and (
            nan_count := np.isnan(self.derived[chains.status == 0]).any(axis=1).sum()
        ):
            notes.append(Note(NoteCode.NAN_DRAWS, {"count": nan_count}))
        return notes


def squeeze_intercepts(effects: np.ndarray, term_names: tuple[str, ...]) -> np.ndarray:
    """Remove the last axis of `effects` if the intercept is their only term."""
    return effects[..., 0] if term_names == (INTERCEPT,) else effects
