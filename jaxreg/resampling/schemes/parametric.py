"""The parametric bootstrap, which simulates from the fitted model."""

import numpy as np

from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import NoiseScheme


class Parametric(NoiseScheme):
    """Noise from the family is added to the fitted curve, and to x if that has errors."""

    name = "parametric"
    perturbation = Perturbation.FAMILY_DRAWS
    option_names = ("truth",)

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        return estimate.make_simulation_plan(options.truth)

    def make_dataset_sampler(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> tuple[ReplicateSampler, np.ndarray]:
        return estimate.make_row_sampler(estimate.state)
