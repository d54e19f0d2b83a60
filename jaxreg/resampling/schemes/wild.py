"""The wild bootstrap, in which each row or group keeps the size of its own residuals."""

from dataclasses import replace

import numpy as np

from jaxreg.engine.padding import compute_padded_size
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import IndexSampler, LookupSampler, RademacherSampler, TwoPointSampler
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.residuals import compute_noise_sd_influence, estimate_row_noise
from jaxreg.resampling.schemes.base import NoiseScheme

# Few units have few patterns of signs; Webb's (2023) six values give many more.
_WEBB_VALUES = np.sqrt([[1.5, 1, 0.5, 0.5, 1, 1.5]]) * [-1, -1, -1, 1, 1, 1]
_MIN_UNITS_FOR_SIGNS = 12


class Wild(NoiseScheme):
    """Each row's residual is multiplied by a random number of mean 0 and variance 1."""

    name = "wild"
    perturbation = Perturbation.ROW_MULTIPLIERS
    needs_nonzero_residual = True

    def make_multiplier_sampler(self, unit_count: int, min_unit_count: int) -> ReplicateSampler:
        """Return a sampler of ``compute_padded_size(unit_count)`` multipliers.

        `min_unit_count` is the number of units that the smallest data set of a stack uses.
        """
        if min_unit_count < _MIN_UNITS_FOR_SIGNS:
            return LookupSampler(
                IndexSampler.from_count(unit_count, _WEBB_VALUES.size), _WEBB_VALUES
            )
        return RademacherSampler.from_count(unit_count)

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        data = estimate.data
        residuals, leverage = estimate_row_noise(estimate, data.groups)
        unit_count = leverage.shape[1]
        if (multipliers := estimate.family.wild_multipliers) is not None:
            sampler = TwoPointSampler(
                *(np.full((1, compute_padded_size(unit_count)), value) for value in multipliers)
            )
            return self.make_noise_plan(estimate, sampler, np.abs(residuals), "hc3")
        sampler = self.make_multiplier_sampler(unit_count, data.n_units.min())
        covariance_kind = "hc3" if data.groups is None else "cluster"
        plan = self.make_noise_plan(estimate, sampler, residuals, covariance_kind)
        if not estimate.is_noise_sd_estimated:
            return plan
        # Signs leave a sum of squares as it was, so the noise sd gets its own multiplier bootstrap.
        influence = compute_noise_sd_influence(estimate)
        return replace(plan, problem=plan.problem._replace(noise_sd_influence=influence))


class WildCluster(Wild):
    """The residuals of a group share one multiplier."""

    name = "wild_cluster"
    perturbation = Perturbation.GROUP_MULTIPLIERS
    accepts_ungrouped = False
    accepts_grouped = True
