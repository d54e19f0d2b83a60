"""Sampling each data set until its chains pass the diagnostics, or no attempts remain.

A posterior that is nearly Gaussian first gets fixed-length HMC. NUTS takes the others, and any
whose HMC chains are rejected.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.bayes.chain import clip_positions, estimate_covariance_factor
from jaxreg.bayes.convergence import ConvergenceCriteria, find_inefficient_chains
from jaxreg.bayes.gaussianity import find_nearly_gaussian
from jaxreg.bayes.hmc import choose_subchain_length, run_hmc
from jaxreg.bayes.nuts import NUTSSettings, run_nuts
from jaxreg.bayes.padding import DimensionPadding
from jaxreg.bayes.priors import Priors
from jaxreg.bayes.segments import STATISTICS, ChainDraws, ChainSettings, SamplingProblem
from jaxreg.bayes.target import (
    TargetData,
    TargetDensity,
    build_target,
    reparameterize_target,
    unconstrain_values,
)
from jaxreg.draws.diagnostics import compute_diagnostics, compute_nested_r_hat, compute_variance_ess
from jaxreg.numerics.stacks import apply_matrices, select_datasets
from jaxreg.status import Status

_NUTS_ATTEMPTS = (
    NUTSSettings(0.8, 1, 1.5),
    NUTSSettings(0.95, 2, 0.7),
    NUTSSettings(0.9995, 3, 0.3),
)


@dataclass(frozen=True, eq=False)
class SamplerRun:
    """The chains of every data set, which are NaN where it has no fit."""

    priors: Priors
    target: TargetDensity
    data: TargetData
    chains: ChainDraws
    latent: Float[np.ndarray, "datasets draws latent"] | None
    """The pooled draws of any latent values that were sampled."""
    named_draws: Float[np.ndarray, "datasets named draws"]
    """The pooled draws of the parameters and scales. In a stack, a data set that failed has NaN."""
    diagnostics: Float[np.ndarray, "datasets named 3"]
    attempts: Int[np.ndarray, " datasets"]
    """The number of the last attempt. HMC shares the first with NUTS."""
    is_hmc: Bool[np.ndarray, " datasets"]
    status: Int[np.ndarray, " datasets"]
    failure_message: str = ""
    """The convergence criteria that the first failed data set violated."""

    @cached_property
    def points(self) -> Float[np.ndarray, "datasets draws size"]:
        """The draws with the chains pooled. In a stack, a data set that failed has NaN."""
        has_failed = (self.status != 0) & self.priors.model.data.stacked
        points = _pool_points(self.data.to_point, self.chains.values)
        return np.where(has_failed[:, None, None], np.nan, points) if has_failed.any() else points


def sample_posterior(priors: Priors, settings: ChainSettings, key: np.ndarray) -> SamplerRun:
    """Sample every data set that was fitted, and retry those that fail their diagnostics."""
    model = priors.model
    sampler = _StackSampler(priors, settings, key)
    is_hmc = np.zeros(len(model.state), bool)
    if len(candidates := np.flatnonzero(model.may_be_gaussian)):
        is_hmc[sampler.run_hmc_attempt(candidates)] = True
    attempts = is_hmc.astype(int)
    pending = np.flatnonzero(model.is_usable & ~is_hmc)
    for attempt in range(1, len(_NUTS_ATTEMPTS) + 1):
        if len(pending):
            attempts[pending] = attempt
            pending = sampler.run_nuts_attempt(pending, attempt)
    status = model.status
    status[pending] = Status.NOT_CONVERGED
    if model.data.stacked:
        sampler.named_draws[status != 0] = np.nan
    return SamplerRun(
        priors=priors,
        target=sampler.target,
        data=sampler.data,
        chains=sampler.get_unpadded_chains(),
        latent=sampler.get_latent_draws(),
        named_draws=sampler.named_draws,
        diagnostics=sampler.diagnostics,
        attempts=attempts,
        is_hmc=is_hmc,
        status=status,
        failure_message=sampler.failure_message if len(pending) else "",
    )


class _StackSampler:
    """Holds the draws of a stack. Each attempt overwrites those of its data sets."""

    def __init__(self, priors: Priors, settings: ChainSettings, key: np.ndarray) -> None:
        self._priors = priors
        self._settings = settings
        self._key = key
        self._padding = DimensionPadding.from_model(priors.model)
        self.target, self.data = build_target(priors)
        dataset_count, size = self.data.center.shape
        shape = (dataset_count, settings.chain_count, settings.draw_count)
        self._value_count = size + self._padding.dimension_count
        self._chains = ChainDraws(
            values=np.empty((*shape, self._value_count + self.target.latent_size)),
            statistics=np.empty((*shape, len(STATISTICS))),
        )
        for array in self._chains:
            array[~priors.model.is_usable] = np.nan
        self.named_draws = np.empty((dataset_count, len(priors.names), shape[1] * shape[2]))
        self.diagnostics = np.full((dataset_count, len(priors.names), 3), np.nan)
        self.failure_message = ""

    def get_unpadded_chains(self) -> ChainDraws:
        """Return the draws without the padding dimensions and the latent values."""
        return self._chains._replace(values=self._select_values(np.arange(len(self.named_draws))))

    def get_latent_draws(self) -> np.ndarray | None:
        """Return the latent values, if there are any, with the chains pooled."""
        if not self.target.latent_size:
            return None
        return _pool_points(None, self._chains.values)[..., self._value_count :]

    def run_hmc_attempt(self, datasets: np.ndarray) -> np.ndarray:
        """Sample those of `datasets` that are nearly Gaussian, and return those that passed."""
        problem = self._build_problem(datasets, attempt=0)
        datasets = datasets[find_nearly_gaussian(problem)]
        if not len(datasets):
            return datasets
        problem = replace(problem, datasets=datasets)
        subchain_length = choose_subchain_length(problem, self._settings)
        run_hmc(problem, self._settings, subchain_length, self._chains)
        draws = self._diagnose_draws(datasets)
        if subchain_length < self._settings.draw_count:
            r_hat = self.diagnostics[..., 0]
            r_hat[datasets] = np.fmax(r_hat[datasets], compute_nested_r_hat(draws, subchain_length))
        diagnostics = self.diagnostics[datasets]
        criteria = self._get_criteria(problem)
        violations = criteria.find_violations(
            diagnostics, self._average_statistic("diverging", datasets)
        )
        is_inefficient = find_inefficient_chains(
            np.dstack([diagnostics[..., 1:], compute_variance_ess(draws)]) / draws[0, 0].size,
            self._average_statistic("acceptance_rate", datasets),
        )
        return datasets[~violations.any(axis=1) & ~is_inefficient]

    def run_nuts_attempt(self, datasets: np.ndarray, attempt: int) -> np.ndarray:
        """Sample `datasets` with the settings of `attempt`, and return those that failed."""
        if attempt > 1:
            self.data = _update_whitening(self.data, self._select_values(datasets), datasets)
        problem = self._build_problem(datasets, attempt)
        nuts = _NUTS_ATTEMPTS[attempt - 1]
        acceptance = max(nuts.target_acceptance, self._priors.model.min_target_acceptance)
        run_nuts(problem, self._settings, nuts._replace(target_acceptance=acceptance), self._chains)
        self._diagnose_draws(datasets)
        diagnostics = self.diagnostics[datasets]
        divergent_fractions = self._average_statistic("diverging", datasets)
        criteria = self._get_criteria(problem)
        failed = np.flatnonzero(criteria.find_violations(diagnostics, divergent_fractions).any(1))
        if len(failed):
            self.failure_message = criteria.describe_violations(
                diagnostics[failed[0]], divergent_fractions[failed[0]], self._priors.names
            )
        return datasets[failed]

    def _build_problem(self, datasets: np.ndarray, attempt: int) -> SamplingProblem:
        priors = self._priors
        target, data = self._padding.pad_target(
            *reparameterize_target(priors, self.target, self.data, is_retry=attempt > 1)
        )
        user_priors = tuple(priors.proper_priors.values())
        value_count = priors.model.count_gradient_values()
        return SamplingProblem(target, data, user_priors, value_count, datasets, self._key, attempt)

    def _get_criteria(self, problem: SamplingProblem) -> ConvergenceCriteria:
        return ConvergenceCriteria.from_settings(
            self._settings.chain_count,
            self._settings.draw_count,
            is_last_attempt=problem.attempt == len(_NUTS_ATTEMPTS),
            has_jumps=bool(problem.target.jump_axes),
        )

    def _select_values(self, datasets: np.ndarray) -> np.ndarray:
        values = self._chains.values[..., : self._value_count]
        return self._padding.unpad_array(
            values if len(datasets) == len(values) else values[datasets]
        )

    def _average_statistic(self, statistic: str, datasets: np.ndarray) -> np.ndarray:
        return self._chains.statistics[datasets, :, :, STATISTICS.index(statistic)].mean(
            axis=(1, 2)
        )

    # Chains that have overflowed fail the criteria, and need no warning.
    @np.errstate(over="ignore", invalid="ignore")
    def _diagnose_draws(
        self, datasets: np.ndarray
    ) -> Float[np.ndarray, "count named chains draws"]:
        """Update `named_draws` and `diagnostics` of `datasets`, and return the former by chain."""
        to_point = select_datasets(self.data.to_point, datasets)
        points = _pool_points(to_point, self._select_values(datasets))
        named_draws = self._priors.map_draws_to_named(points, datasets)
        if len(datasets) == len(self.named_draws):
            self.named_draws = named_draws
        else:
            self.named_draws[datasets] = named_draws
        by_chain = named_draws.reshape(*named_draws.shape[:2], self._settings.chain_count, -1)
        self.diagnostics[datasets] = compute_diagnostics(by_chain)
        return by_chain


def _pool_points(to_point: tuple[np.ndarray, np.ndarray] | None, values: np.ndarray) -> np.ndarray:
    """Concatenate the chains of `values`, and map them to points."""
    pooled = values.reshape(len(values), -1, values.shape[-1])
    if to_point is None:
        return pooled
    return to_point[0][:, None] + apply_matrices(to_point[1], pooled)


@np.errstate(over="ignore", invalid="ignore")
def _update_whitening(data: TargetData, values: np.ndarray, datasets: np.ndarray) -> TargetData:
    """Whiten `datasets` by the median and covariance of their `values` from a failed attempt."""
    center = np.array(data.center)
    inverse_whitener = np.array(data.inverse_whitener)
    pooled = values.reshape(len(datasets), -1, values.shape[-1])
    unconstrained = unconstrain_values(pooled, data.lower[0], data.upper[0])[0]
    previous = inverse_whitener[datasets]
    z = apply_matrices(np.linalg.inv(previous), unconstrained - center[datasets, None])
    center[datasets] += apply_matrices(previous, np.median(clip_positions(z), axis=1))
    inverse_whitener[datasets] = previous @ estimate_covariance_factor(z)
    return data._replace(center=center, inverse_whitener=inverse_whitener)
