"""Bootstrap refits of linear least squares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.draws.quantities import AffineQuantity, Quantity
from jaxreg.engine.arrays import AnyArray, fetch_if_nonzero, fetch_writable, run_where_stored
from jaxreg.engine.nested import NestedSampler
from jaxreg.engine.padding import round_down_count
from jaxreg.engine.program import Kernel
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import map_batched
from jaxreg.estimates.linearization import estimate_sd
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.estimates.refit import RefitResults
from jaxreg.numerics.stacks import (
    PyTree,
    apply_weights,
    get_namespace,
    make_slices,
    select_datasets,
)
from jaxreg.solvers.fixed_design_errors import FixedDesignErrorKernel
from jaxreg.solvers.least_squares import refit_by_qr
from jaxreg.solvers.least_squares_refit import LeastSquaresArgs, LeastSquaresKernel
from jaxreg.solvers.nested_refit import NestedArgs, run_nested_kernel
from jaxreg.solvers.sides import SideCounts, SideTest, classify_errors
from jaxreg.status import Status

# With fewer, a covariance of δ costs little more, and its code serves any quantity.
_MIN_COORDINATES_FOR_LOADINGS = 24
_MAX_STORED_VALUES = 2**23
_REDUCED_CHUNK_BYTES = 2**24


class LeastSquaresRefit(LinearizedRefit):
    """Each refit solves normal equations on the device. A nearly singular one is redone by QR."""

    def run_refits(self, is_usable: np.ndarray, uses_fallback: bool) -> RefitResults:
        layout = self.layout
        kind = self.plan.covariance_kind if self._studentizes_in_pass else None
        kernel = self._make_kernel(kind, self.settings.precision)
        batch = self._make_kernel_batch(kernel)
        states, needs_fallback, *covariances = map_batched(kernel, batch, self.settings.progress)
        if kind is not None:
            (self.refit_covariances[kind],) = covariances
        if states.shape[1] > layout.size:
            states = _drop_padded_coordinates(states, coordinate_count=layout.coordinate_count)
        needs_fallback = fetch_if_nonzero(needs_fallback)
        status = np.zeros(needs_fallback.shape, np.int8)
        if not uses_fallback:
            status[needs_fallback] = Status.RANK_DEFICIENT
        elif needs_fallback.any() and (mask := needs_fallback & is_usable[:, None]).any():
            states = fetch_writable(states)
            datasets, resamples = np.nonzero(mask)
            for block, weights in batch.iterate_replicates(datasets, resamples):
                self.run_fallback(weights, datasets[block], resamples[block], states, status)
        if (origin := self.origin[:, layout.coordinates]).any():
            states = _shift_states(states, np.pad(origin, ((0, 0), (0, 1))))
        return RefitResults(states, status)

    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> AnyArray:
        if (
            self.plan.reweights
            or kind == "classical"
            or self.layout.coordinate_count < _MIN_COORDINATES_FOR_LOADINGS
            or not isinstance(quantity, AffineQuantity)
            or quantity.state_slice != self.layout.coordinates
        ):
            return super().compute_refit_errors(quantity, kind, states)
        kernel = FixedDesignErrorKernel(not self.estimate.is_noise_sd_estimated)
        args = kernel.build_args(self.plan.problem, quantity.matrix)
        batch = self.make_batch(self.plan.sampler, args, kernel.estimate_cost(args))
        return map_batched(kernel, batch, self.settings.progress)

    def make_covariance_job(self, kind: str, states: AnyArray) -> tuple[Kernel, ReplicateBatch]:
        kernel = self._make_kernel(covariance_kind=kind)
        return kernel, self._make_kernel_batch(kernel)

    def run_nested_refits(self, sampler: NestedSampler, datasets: np.ndarray) -> AnyArray:
        return self._run_nested_kernel(sampler, datasets, None)

    def count_nested_sides(
        self, sampler: NestedSampler, datasets: np.ndarray, test: SideTest
    ) -> Iterator[tuple[slice, SideCounts]]:
        yield slice(None), self._run_nested_kernel(sampler, datasets, test)

    def count_sides(self, test: SideTest) -> tuple[np.ndarray, np.ndarray]:
        if (
            self.plan.problem.q.shape[1] > self.layout.coordinate_count
            or self.origin[:, self.layout.coordinates].any()
        ):
            return super().count_sides(test)
        kernel = self._make_test_kernel(test)
        args = kernel.build_args(self.plan.problem)
        cost = kernel.estimate_cost(self.plan.problem, args)
        settings = self.settings
        counts = len(self.origin), settings.n_resamples
        # No output is stored, so a larger chunk costs little memory and saves dispatches.
        size = settings.batch_size or round_down_count(_REDUCED_CHUNK_BYTES // cost.memory_bytes)
        batch = ReplicateBatch(self.plan.sampler, (args, test), settings.key, counts, cost, size)
        return map_batched(_TestedKernel(kernel), batch, reduction=_classify_refit)

    def _run_nested_kernel(
        self, sampler: NestedSampler, datasets: np.ndarray, test: SideTest | None
    ) -> PyTree:
        kernel = self._make_kernel() if test is None else self._make_test_kernel(test)
        args = NestedArgs(
            select_datasets(kernel.build_args(self.plan.problem), datasets), sampler, test
        )
        return run_nested_kernel(kernel, args, len(datasets), self.settings.progress)

    @property
    def _studentizes_in_pass(self) -> bool:
        """Whether covariances will be needed, and are few enough to keep."""
        settings = self.settings
        p = self.layout.coordinate_count
        is_small = (
            p < _MIN_COORDINATES_FOR_LOADINGS
            and len(self.origin) * settings.n_resamples * p * p <= _MAX_STORED_VALUES
        )
        is_needed = settings.expects_studentizing and self.plan.covariance_kind != "classical"
        return is_needed and is_small and settings.precision == "float64"

    def _make_test_kernel(self, test: SideTest) -> LeastSquaresKernel:
        """Return the kernel whose states `test` reads, which need no noise sd unless it does."""
        kernel = self._make_kernel()
        if test.matrix[..., self.layout.noise_index].any():
            return kernel
        return replace(kernel, is_noise_known=True)

    def _make_kernel(
        self, covariance_kind: str | None = None, precision: str = "float64"
    ) -> LeastSquaresKernel:
        return LeastSquaresKernel(
            reweights=self.plan.reweights,
            is_noise_known=not self.estimate.is_noise_sd_estimated,
            covariance_kind=covariance_kind,
            has_noise_sd_loading=self.plan.problem.noise_sd_influence is not None,
            precision=precision,
        )

    def _make_kernel_batch(self, kernel: LeastSquaresKernel) -> ReplicateBatch:
        args = kernel.build_args(self.plan.problem)
        return self.make_batch(
            self.plan.sampler, args, kernel.estimate_cost(self.plan.problem, args)
        )

    def run_fallback(
        self,
        weights: np.ndarray,
        all_datasets: np.ndarray,
        all_resamples: np.ndarray,
        states: np.ndarray,
        status: np.ndarray,
    ) -> None:
        """Refit by QR the replicates at these indices, which have these unit `weights`."""
        data = self.estimate.data
        solution = self.linearization.solution
        for block in make_slices(len(weights), solution.q[0].size, 2**20):
            counts = weights[block, : self.plan.problem.unit_count].astype(float)
            if data.groups is not None:
                counts = counts[:, data.groups]
            datasets = all_datasets[block]
            resamples = all_resamples[block]
            steps, rss = refit_by_qr(solution, datasets, counts)
            noise_sd = np.where(
                np.isnan(rss), np.nan, self.origin[datasets, self.layout.noise_index]
            )
            if self.estimate.is_noise_sd_estimated:
                extra_rows = apply_weights(counts - 1, select_datasets(data.used, datasets)).sum(
                    axis=-1
                )
                noise_sd = estimate_sd(rss, self.estimate.df[datasets] + extra_rows)
            states[datasets, :, resamples] = np.column_stack([steps, noise_sd])
            status[datasets, resamples] = np.where(
                np.isnan(rss), Status.RANK_DEFICIENT, Status.SUCCESS
            )


@dataclass(frozen=True)
class _TestedKernel:
    kernel: LeastSquaresKernel

    def __call__(self, operand: tuple[LeastSquaresArgs, SideTest], replicate: Array) -> PyTree:
        return self.kernel(operand[0], replicate)


def _classify_refit(
    operand: tuple[LeastSquaresArgs, SideTest], output: tuple[Array, Array]
) -> SideCounts:
    state, is_singular = output
    test = operand[1]
    errors = test.compute_errors(jnp.where(is_singular, jnp.nan, state)[:, None])
    return classify_errors(errors[:, 0], test.tolerance)


@run_where_stored
def _drop_padded_coordinates(states: np.ndarray, *, coordinate_count: int) -> np.ndarray:
    return get_namespace(states).concatenate([states[:, :coordinate_count], states[:, -1:]], axis=1)


@run_where_stored
def _shift_states(states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    states += offsets[..., None]
    return states
