"""The residual bootstrap, for noise whose sd is a smooth function of x."""

import numpy as np

from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.numerics.stacks import compute_weighted_mean
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.residuals import estimate_sd_ratios
from jaxreg.resampling.schemes.base import NoiseScheme
from jaxreg.resampling.schemes.residual import make_pool_sampler


class ResidualScaled(NoiseScheme):
    """Each row gets the standardised residual of a random row, times its own estimated sd.

    Where a few rows carry an estimate, the wild scheme fails whenever their residuals are small.
    """

    name = "residual_scaled"
    perturbation = Perturbation.SCALED_RESIDUALS

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        is_pooled = estimate.observed_noise.has_residual
        ratios = estimate_sd_ratios(estimate)
        values = np.where(is_pooled, estimate.observed_noise.standardized_residuals, 0)
        if estimate.family.is_least_squares:
            values = np.where(is_pooled, values - compute_weighted_mean(values, is_pooled), 0)
        scale = estimate.data.used * ratios * np.nan_to_num(estimate.noise_sd)[:, None]
        return self.make_noise_plan(estimate, make_pool_sampler(values, is_pooled), scale, "hc3")
