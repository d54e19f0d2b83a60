"""The stationary bootstrap (Politis and Romano 1994), for rows in time order."""

from dataclasses import replace

import numpy as np

from jaxreg.engine.nested import SamplerPair
from jaxreg.engine.padding import pad_indices
from jaxreg.engine.random import IntegerLayout
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import BlockIndexSampler
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.resampling.block_length import estimate_block_length
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import WeightScheme
from jaxreg.resampling.schemes.pairs import make_count_sampler


class Block(WeightScheme):
    """Each resample joins runs of consecutive rows, whose lengths are geometric."""

    name = "block"
    option_names = ("block_length", "indices")
    assumes_independence = False

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        index_sampler = _make_block_sampler(estimate, options)
        plan = self.make_weight_plan(estimate, make_count_sampler(index_sampler, options))
        return replace(plan, block_length=index_sampler.block_length)

    def make_dataset_sampler(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> tuple[ReplicateSampler, None]:
        return _make_block_sampler(estimate, options), None

    def make_nested_samplers(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> SamplerPair:
        return SamplerPair(_make_block_sampler(estimate, options))


def _make_block_sampler(estimate: LinearizedEstimate, options: SchemeOptions) -> BlockIndexSampler:
    order = np.argsort(~estimate.data.used, axis=-1, kind="stable")
    row_counts = np.maximum(estimate.data.n_used, 1)
    if options.block_length is None:
        # What matters to a coefficient is the dependence in its score, not in the residual.
        scores = estimate.linearization.q * estimate.linearization.residuals[:, None]
        scores = np.take_along_axis(scores, order[:, None], axis=-1)
        lengths = estimate_block_length(scores, row_counts[:, None]).max(axis=-1)
    else:
        lengths = np.array([options.block_length])
    layout = IntegerLayout.from_count(order.shape[1])
    return BlockIndexSampler(layout, pad_indices(order), row_counts.astype(np.int32), lengths)
