"""The sieve bootstrap (Bühlmann 1997), with wild innovations so that each row keeps its scale."""

import numpy as np

from jaxreg.engine.serial_sampler import SerialSampler
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.numerics.stacks import divide
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import NoiseScheme


class Sieve(NoiseScheme):
    """The noise is the diagnosis's autoregression, with each innovation times a random number."""

    name = "sieve"
    perturbation = Perturbation.SERIAL_RESIDUALS
    assumes_independence = False

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        noise = estimate.diagnosis.serial_noise
        outliers = None
        if not estimate.family.is_least_squares:
            # The autoregression is of bounded scores. What exceeds them stays in its own row.
            excess = estimate.weighted_residuals - estimate.linearization.residuals
            outliers = np.where(noise.row_sd > 0, divide(excess, noise.row_sd), 0)
        sampler = SerialSampler.from_partials(
            noise.partials,
            noise.innovation_sd,
            outliers,
            estimate.data.used,
            estimate.diagnosis.row_order,
        )
        return self.make_noise_plan(estimate, sampler, noise.row_sd, "hc3")
