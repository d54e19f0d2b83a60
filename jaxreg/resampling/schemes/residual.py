"""The residual bootstrap, for noise of one distribution in every row."""

import numpy as np

from jaxreg.engine.padding import pad_rows
from jaxreg.engine.random import IntegerLayout
from jaxreg.engine.samplers import IndexSampler, LookupSampler, ReplaySampler
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.numerics.stacks import compute_binary_scale
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.residuals import pool_row_noise
from jaxreg.resampling.schemes.base import NoiseScheme


class Residual(NoiseScheme):
    """Each row gets its fitted value plus the leverage-corrected residual of a random row."""

    name = "residual"
    perturbation = Perturbation.POOLED_RESIDUALS
    option_names = ("indices",)

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        residuals, is_pooled = pool_row_noise(estimate)
        scale = compute_binary_scale(residuals)[:, None]
        if options.indices is None:
            sampler = make_pool_sampler(residuals / scale, is_pooled)
        else:
            sampler = LookupSampler(
                ReplaySampler.from_indices(options.indices), pad_rows(residuals / scale)
            )
        return self.make_noise_plan(estimate, sampler, estimate.data.used * scale, "classical")


def make_pool_sampler(values: np.ndarray, is_pooled: np.ndarray) -> LookupSampler:
    """Return a sampler that gives each row one of the `values` at which `is_pooled` is true."""
    order = np.argsort(~is_pooled, axis=-1, kind="stable")
    pool_sizes = np.maximum(is_pooled.sum(axis=-1), 1).astype(np.int32)
    index_sampler = IndexSampler(IntegerLayout.from_count(order.shape[1]), pool_sizes)
    return LookupSampler(index_sampler, pad_rows(np.take_along_axis(values, order, axis=-1)))
