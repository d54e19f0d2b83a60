"""Bootstrap refits of a fit with absorbed effects.

Weights change the projection, and new noise has its own effects, so in general each refit absorbs
the effects again, on the host. The device's kernel runs those for which it is exact.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxreg.data.settings import check_size
from jaxreg.draws.quantities import Quantity
from jaxreg.engine.arrays import AnyArray
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.nested import NestedSampler
from jaxreg.engine.padding import compute_padded_size
from jaxreg.engine.random import NO_KEY
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.estimates.refit import RefitResults, RefitSettings, SamplerPlan
from jaxreg.models.absorbed.base import PanelEstimate
from jaxreg.models.absorbed.row_refits import RowRefits
from jaxreg.models.least_squares.refit import LeastSquaresRefit
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import divide, get_dataset
from jaxreg.status import Status

type _RefitBlock = tuple[int, np.ndarray, RowRefits]
"""A data set, positions among the replicates that were given, and their refits."""


class AbsorbedRefit(LeastSquaresRefit):
    """The refits of least squares."""

    estimate: PanelEstimate
    count_nested_sides = LinearizedRefit.count_nested_sides
    count_sides = LinearizedRefit.count_sides

    def __init__(
        self,
        estimate: PanelEstimate,
        plan: SamplerPlan,
        settings: RefitSettings,
        origin: np.ndarray,
    ) -> None:
        problem = plan.problem
        is_spanned = not self.is_iterative and problem.q is estimate.linearization.spanning_columns
        # With x fixed, δ needs no projection. Only a noise sd from the residuals does.
        needs_residuals = estimate.is_noise_sd_estimated and problem.noise_sd_influence is None
        is_direct = not (
            self.is_iterative or plan.reweights or (needs_residuals and problem.is_padded)
        )
        self._has_device_errors = is_spanned
        self._has_device_states = is_spanned or is_direct
        if not is_spanned:
            settings = replace(settings, expects_studentizing=False)
        super().__init__(estimate, estimate.linearization, plan, settings, origin)

    def run_refits(self, is_usable: np.ndarray, uses_fallback: bool) -> RefitResults:
        if self._has_device_states:
            # To the device, a resample that omits a level has lost rank.
            return super().run_refits(is_usable, uses_fallback=True)
        batch = self.make_batch(self.plan.sampler, None, self._sampling_cost)
        datasets = np.arange(len(self.origin))
        return self._refit_batch(batch, datasets, is_usable, self.settings.n_resamples)

    def run_fallback(
        self,
        weights: np.ndarray,
        all_datasets: np.ndarray,
        all_resamples: np.ndarray,
        states: np.ndarray,
        status: np.ndarray,
    ) -> None:
        for dataset, positions, refits in self._iterate_refits(all_datasets, weights):
            states[dataset, :, all_resamples[positions]] = self._build_states(dataset, refits)
            status[dataset, all_resamples[positions]] = refits.status

    def run_nested_refits(self, sampler: NestedSampler, datasets: np.ndarray) -> np.ndarray:
        counts = len(datasets), sampler.outer_count * sampler.inner_count
        batch = ReplicateBatch(sampler, None, NO_KEY, counts, self._sampling_cost)
        is_usable = self.estimate.has_residuals[datasets]
        return np.asarray(self._refit_batch(batch, datasets, is_usable, counts[1]).states)

    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> AnyArray:
        is_fixed = not self.is_iterative and self.plan.covariance_kind == kind == "classical"
        if not (self._has_device_errors or is_fixed or kind in self.refit_covariances):
            self.refit_covariances[kind] = self._compute_covariances(kind)
        return LinearizedRefit.compute_refit_errors(self, quantity, kind, states)

    @property
    def _sampling_cost(self) -> KernelCost:
        length = compute_padded_size(self.plan.problem.unit_count)
        return KernelCost(value_count=length, memory_bytes=8 * length, min_group_size=1)

    def _refit_batch(
        self, batch: ReplicateBatch, datasets: np.ndarray, is_usable: np.ndarray, count: int
    ) -> RefitResults:
        """Refit the `count` replicates of each row of `batch`, for that entry of `datasets`."""
        states = np.full((len(datasets), self.layout.size, count), np.nan)
        status = np.zeros((len(datasets), count), np.int8)
        rows, numbers = np.nonzero(np.broadcast_to(is_usable[:, None], status.shape))
        for block, table in batch.iterate_replicates(rows, numbers):
            for dataset, positions, refits in self._iterate_refits(datasets[rows[block]], table):
                indices = block[positions]
                states[rows[indices], :, numbers[indices]] = self._build_states(dataset, refits)
                status[rows[indices], numbers[indices]] = refits.status
        return RefitResults(states, status)

    def _compute_covariances(self, kind: str) -> Float[np.ndarray, "datasets p p resamples"]:
        p = self.layout.coordinate_count
        shape = len(self.origin), p, p, self.settings.n_resamples
        check_size(int(np.prod(shape)), "The refits' covariances", "Use another `method`.")
        covariances = np.full(shape, np.nan)
        batch = self.make_batch(self.plan.sampler, None, self._sampling_cost)
        is_usable = np.broadcast_to(self.estimate.has_residuals[:, None], shape[::3])
        datasets, numbers = np.nonzero(is_usable)
        for block, table in batch.iterate_replicates(datasets, numbers):
            for dataset, positions, refits in self._iterate_refits(datasets[block], table):
                noise_sd = self.estimate.estimate_nuisance(refits, dataset)[:, 0]
                values = refits.compute_covariance(kind, noise_sd)
                covariances[dataset, :, :, numbers[block[positions]]] = values
        return covariances

    def _iterate_refits(self, datasets: np.ndarray, table: np.ndarray) -> Iterator[_RefitBlock]:
        """Refit each replicate in `table`, which belongs to that entry of `datasets`."""
        estimate = self.estimate
        problem = self.plan.problem
        with limit_blas_threads():
            for dataset in np.unique(datasets).tolist():
                design = estimate.build_refit_design(dataset)
                members = np.flatnonzero(datasets == dataset)
                for block in design.make_blocks(len(members)):
                    values = table[members[block], : problem.unit_count].astype(float)
                    by_row = values if problem.groups is None else values.take(problem.groups, -1)
                    if self.plan.reweights:
                        refits = estimate.refit_rows(design, dataset, by_row)
                    else:
                        noise = estimate.convert_multipliers(
                            by_row, get_dataset(problem.noise, dataset)
                        )
                        refits = estimate.refit_rows(design, dataset, None, noise)
                    yield dataset, members[block], refits

    def _build_states(self, dataset: int, refits: RowRefits) -> np.ndarray:
        states = np.hstack([refits.steps, self.estimate.estimate_nuisance(refits, dataset)])
        return np.where((refits.status == Status.SUCCESS)[:, None], states, np.nan)


class AbsorbedPoissonRefit(AbsorbedRefit):
    """Each refit runs Newton's method from the fit."""

    is_iterative = True

    @property
    def nuisance_influence(self) -> np.ndarray:
        if len(self.layout.nuisance_names) == 1:
            return super().nuisance_influence
        return compute_dispersion_influence(self.estimate)[:, None]


def compute_dispersion_influence(estimate: PanelEstimate) -> Float[np.ndarray, "datasets n"]:
    """Return each row's effect on Pearson's estimate of a dispersion."""
    linearization = estimate.linearization
    expected = estimate.data.used * (1 - estimate.leverage) * linearization.noise_sd[:, None] ** 2
    return np.nan_to_num(divide(linearization.residuals**2 - expected, linearization.df[:, None]))
