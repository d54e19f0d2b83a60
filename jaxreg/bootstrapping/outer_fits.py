"""A double bootstrap whose outer resamples are made and fitted as data sets of their own."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.bootstrapping.replicates import BootstrapJob, run_bootstrap_job
from jaxreg.data.subsets import count_resampled_rows, select_units
from jaxreg.engine.replicates import ReplicateSampler, draw_replicate_table
from jaxreg.engine.workers import run_tasks
from jaxreg.estimates.estimate import Estimate, LatentEstimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.numerics.stacks import divide, get_dataset, make_even_slices, select_datasets
from jaxreg.resampling.options import SchemeOptions
from jaxreg.solvers.sides import SideCounts, SideTest

_MAX_BLOCK_VALUES = 2**21
_MAX_BLOCK_SIZE = 500


class _OuterStack(NamedTuple):
    estimate: Estimate
    options: SchemeOptions
    """The settings with which to resample them."""
    noise_sd: np.ndarray | None = None
    """That of each, for the wild schemes, which do not take it from the residuals."""


class OuterFits:
    """Makes the inner refits of a bootstrap's data sets, one data set at a time."""

    def __init__(self, job: BootstrapJob, plan: Plan, outer_count: int, inner_count: int) -> None:
        self._job = job
        self._plan = plan
        self._outer_count = outer_count
        self._inner_count = inner_count

    def run_inner_refits(
        self, dataset: int, keys: np.ndarray
    ) -> Float[np.ndarray, "1 size refits"]:
        """Return the inner refits of one `dataset` as states of its fit, by outer resample."""
        size = self._job.estimate.layout.size
        states = np.empty((size, self._outer_count, self._inner_count))
        for block, outer, job in self._iterate_jobs(dataset, keys):
            # Only the side of the truth that a refit ends on matters, so none needs the fallback.
            inner_states = np.asarray(run_bootstrap_job(job, uses_fallback=False).results.states)
            self._convert_states(inner_states, outer, dataset, states.swapaxes(0, 1)[block])
        return states.reshape(1, size, -1)

    def count_sides(self, datasets: np.ndarray, keys: np.ndarray, test: SideTest) -> SideCounts:
        """Return the counts of `test`, which has a row for each of `datasets`, as `keys` has."""
        size = self._job.estimate.layout.size
        shape = (len(datasets), test.offset.shape[1], self._outer_count)
        counts = SideCounts(np.empty(shape, np.int16), np.empty(shape, np.int16))

        def count_dataset(index: int) -> int:
            dataset = datasets[index].item()
            matrix, offset, tolerance = select_datasets(test, [index])
            for block, outer, job in self._iterate_jobs(dataset, keys[index]):
                # The conversion of states is affine, so it can be applied to the test instead.
                basis = np.broadcast_to(
                    np.eye(size, size + 1), (block.stop - block.start, size, size + 1)
                )
                images = np.empty(basis.shape)
                self._convert_states(basis, outer, dataset, images)
                images = matrix @ images
                outer_test = SideTest(
                    images[..., :-1] - images[..., -1:], images[..., -1] + offset, tolerance
                )
                refit = job.make_refit()
                assert isinstance(refit, LinearizedRefit)
                is_usable = job.find_usable(refit)[:, None]
                for output, values in zip(counts, refit.count_sides(outer_test), strict=True):
                    output[index, :, block] = np.where(is_usable, values, 0).T
            return 1

        # A second thread prepares one data set while the engine runs another.
        indices = iter(range(len(datasets)))
        run_tasks(
            count_dataset, indices, len(datasets), 2, self._job.settings.progress, "data sets"
        )
        return counts

    def _iterate_jobs(
        self, dataset: int, keys: np.ndarray
    ) -> Iterator[tuple[slice, _OuterStack, BootstrapJob]]:
        """Yield blocks of outer resamples, with the jobs that bootstrap them."""
        job = self._job
        progress = job.settings.progress if job.estimate.dataset_count == 1 else False
        block = slice(0, 0)
        for outer in self._iterate_outer_fits(dataset, keys[0]):
            block = slice(block.stop, block.stop + outer.estimate.dataset_count)
            # Shared resamples cost nothing to draw. They apply to other rows or residuals in each
            # outer resample, and so act as if independent; but parametric ones would not.
            block_keys = keys[1:][block] if job.scheme.draws_from_family else keys[1:2]
            settings = RefitSettings(
                self._inner_count, block_keys, job.settings.batch_size, progress
            )
            yield block, outer, BootstrapJob(outer.estimate, job.scheme, outer.options, settings)

    def _convert_states(
        self, states: np.ndarray, outer: _OuterStack, dataset: int, out: np.ndarray
    ) -> None:
        estimate = self._job.estimate
        estimate.convert_states(states, outer.estimate, dataset, out)
        if outer.noise_sd is not None:
            out[:, estimate.layout.noise_index] *= divide(outer.noise_sd, outer.estimate.noise_sd)[
                :, None
            ]

    def _iterate_outer_fits(self, dataset: int, key: np.ndarray) -> Iterator[_OuterStack]:
        """Yield stacks of fitted outer resamples."""
        estimate = self._job.estimate
        if isinstance(estimate, LatentEstimate):
            for outer in estimate.iterate_simulated_fits(dataset, key, self._outer_count):
                yield _OuterStack(outer, SchemeOptions())
            return
        plan = self._plan
        assert isinstance(estimate, LinearizedEstimate) and isinstance(plan, SamplerPlan)
        data = estimate.data
        strata = self._job.options.strata
        sampler, noise_scale = self._dataset_sampler
        shape = (1, self._outer_count)
        values = draw_replicate_table(
            select_datasets(sampler, [dataset]), key, shape, self._job.scheme.count_units(estimate)
        )[0]
        options = SchemeOptions(
            block_length=None
            if plan.block_length is None
            else float(get_dataset(plan.block_length, dataset)),
            strata=None if strata is None else strata[values[0]],
        )
        dataset_size = count_resampled_rows(data) * (len(estimate.names) + 1)
        for block in make_even_slices(
            self._outer_count, min(_MAX_BLOCK_SIZE, _MAX_BLOCK_VALUES // dataset_size)
        ):
            noise_sd = None
            if noise_scale is None:
                resamples = select_units(data, dataset, values[block])
            else:
                resamples = estimate.build_noisy_datasets(dataset, noise_scale, values[block])
            if (influence := plan.problem.noise_sd_influence) is not None:
                noise_sd = estimate.noise_sd[dataset] * np.exp(
                    values[block] @ get_dataset(influence, dataset)
                )
            yield _OuterStack(estimate.fit_warm_start(resamples, dataset), options, noise_sd)

    @cached_property
    def _dataset_sampler(self) -> tuple[ReplicateSampler, np.ndarray | None]:
        """What draws the outer resamples: unit indices, or multipliers of this noise scale."""
        assert isinstance(self._job.estimate, LinearizedEstimate)
        return self._job.scheme.make_dataset_sampler(self._job.estimate, self._job.options)
