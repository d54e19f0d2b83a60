"""New data sets on the design of a fit, for a check of coverage."""

import numpy as np

from jaxreg.data.observations import Observations
from jaxreg.data.subsets import select_design
from jaxreg.engine.random import resolve_seed
from jaxreg.engine.replicates import draw_replicate_table
from jaxreg.estimates.estimate import Estimate, LatentEstimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.resampling.diagnosed_noise import DiagnosedNoise
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import Scheme
from jaxreg.resampling.schemes.parametric import Parametric
from jaxreg.resampling.schemes.registry import check_scheme
from jaxreg.resampling.schemes.wild import Wild, WildCluster
from jaxreg.resampling.schemes.wild_pooled import MAX_WILD_LEVERAGE, WildPooled


def select_simulation_scheme(estimate: Estimate) -> Scheme:
    """Return the scheme that simulates on the design of `estimate`, from its family if possible."""
    if estimate.data.groups is not None:
        return WildCluster()
    if Parametric().suits_responses(estimate):
        return Parametric()
    if estimate.max_leverage.max() > MAX_WILD_LEVERAGE or not Wild().suits_responses(estimate):
        return WildPooled()
    return Wild()


def simulate_datasets(estimate: Estimate, seeds: np.ndarray) -> Observations:
    """Return a data set for each of `seeds`, drawn from the single fit `estimate`."""
    if (source := estimate.simulation_source) is not estimate:
        return select_design(estimate.data, 0, simulate_datasets(source, seeds).y)
    keys = resolve_seed(seeds, len(seeds))[1]
    if isinstance(estimate, LatentEstimate):
        return select_design(estimate.data, 0, estimate.simulate_responses(keys))
    assert isinstance(estimate, LinearizedEstimate)
    if (noise := DiagnosedNoise.from_estimate(estimate)) is not None:
        return select_design(estimate.data, 0, noise.draw_responses(keys))
    scheme = select_simulation_scheme(estimate)
    check_scheme(estimate, scheme, SchemeOptions())
    sampler, noise_scale = scheme.make_dataset_sampler(estimate, SchemeOptions())
    assert noise_scale is not None
    multipliers = draw_replicate_table(sampler, keys, (len(seeds), 1), scheme.count_units(estimate))
    return estimate.build_noisy_datasets(0, noise_scale, multipliers[:, 0])
