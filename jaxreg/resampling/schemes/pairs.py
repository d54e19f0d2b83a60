"""Resampling whole rows or whole groups, with replacement."""

from dataclasses import replace

import numpy as np

from jaxreg.data.long_tables import find_unit_strata
from jaxreg.engine.nested import SamplerPair
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import (
    CountSampler,
    IndexSampler,
    ReplaySampler,
    StratifiedIndexSampler,
)
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.notes import Note, NoteCode
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import WeightScheme

_MIN_STRATUM_SIZE = 10


class Pairs(WeightScheme):
    """Each resample is a random sample of the rows, within `strata` if there are any."""

    name = "pairs"
    option_names = ("strata", "indices")
    picks_independent_units = True

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        sampler = make_count_sampler(make_index_sampler(estimate, options), options)
        plan = self.make_weight_plan(estimate, sampler)
        if options.strata is None:
            return plan
        smallest_size = np.bincount(options.strata)[options.strata].min()
        if smallest_size >= _MIN_STRATUM_SIZE:
            return plan
        return replace(plan, notes=(Note(NoteCode.SMALL_STRATUM, {"size": smallest_size}),))

    def make_dataset_sampler(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> tuple[ReplicateSampler, None]:
        return make_index_sampler(estimate, options), None

    def make_nested_samplers(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> SamplerPair:
        return SamplerPair(make_index_sampler(estimate, options))


class Cluster(Pairs):
    """Each resample is a random sample of the groups."""

    name = "cluster"
    accepts_ungrouped = False
    accepts_grouped = True


def make_index_sampler(estimate: LinearizedEstimate, options: SchemeOptions) -> ReplicateSampler:
    """Return a sampler of unit indices that keeps the size of each stratum."""
    is_present = estimate.data.unit_sizes > 0
    strata = options.strata
    if estimate.data.levels is not None:
        # No level of a global fit may vanish from a resample.
        levels = find_unit_strata(estimate.data)
        strata = levels if strata is None else strata * (levels.max() + 1) + levels
    if strata is None and is_present.all():
        return IndexSampler.from_count(is_present.shape[1])
    # Units that take no part in the fit are resampled among themselves, to no effect.
    strata = 0 if strata is None else strata
    return StratifiedIndexSampler.from_strata(np.where(is_present, strata, -1))


def make_count_sampler(index_sampler: ReplicateSampler, options: SchemeOptions) -> CountSampler:
    """Return a sampler of how often each unit is picked, by `options.indices` if those are set."""
    if options.indices is not None:
        return CountSampler(ReplaySampler.from_indices(options.indices))
    return CountSampler(index_sampler)
