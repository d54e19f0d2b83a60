"""The Bayesian bootstrap (Rubin 1981)."""

import numpy as np

from jaxreg.engine.nested import SamplerPair
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import DirichletSampler
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import WeightScheme
from jaxreg.resampling.schemes.pairs import make_index_sampler


class BayesianWeights(WeightScheme):
    """Each replicate gives the rows, or the groups, Dirichlet weights."""

    name = "bayesian"
    accepts_grouped = True
    needs_nonzero_residual = True

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        is_present = estimate.data.unit_sizes > 0
        return self.make_weight_plan(estimate, DirichletSampler(pad_rows(is_present.astype(float))))

    def make_dataset_sampler(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> tuple[ReplicateSampler, None]:
        # Fractional weights are not a data set, so this scheme is calibrated on resampled units.
        return make_index_sampler(estimate, options), None

    def make_nested_samplers(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> SamplerPair:
        # An outer resample lists the absent units first.
        is_present = np.sort(estimate.data.unit_sizes > 0)
        weights = DirichletSampler(pad_rows(is_present.astype(float)))
        return SamplerPair(make_index_sampler(estimate, options), weights)
