"""The bootstrap schemes, one to a module. docs/reference/extending.md shows how to add one."""

from jaxreg.estimates.refit import SamplerPlan
from jaxreg.resampling.schemes.base import NoiseScheme, Scheme, WeightScheme
from jaxreg.resampling.schemes.bayesian import BayesianWeights
from jaxreg.resampling.schemes.block import Block
from jaxreg.resampling.schemes.pairs import Cluster, Pairs
from jaxreg.resampling.schemes.parametric import Parametric
from jaxreg.resampling.schemes.registry import (
    check_scheme,
    find_implied_scheme,
    get_scheme,
    get_scheme_names,
    list_compatible_schemes,
    register_scheme,
    unregister_scheme,
)
from jaxreg.resampling.schemes.residual import Residual
from jaxreg.resampling.schemes.residual_scaled import ResidualScaled
from jaxreg.resampling.schemes.sieve import Sieve
from jaxreg.resampling.schemes.wild import Wild, WildCluster
from jaxreg.resampling.schemes.wild_pooled import WildPooled

__all__ = [
    "BayesianWeights",
    "Block",
    "Cluster",
    "NoiseScheme",
    "Pairs",
    "Parametric",
    "Residual",
    "ResidualScaled",
    "SamplerPlan",
    "Scheme",
    "Sieve",
    "WeightScheme",
    "Wild",
    "WildCluster",
    "WildPooled",
    "check_scheme",
    "find_implied_scheme",
    "get_scheme",
    "get_scheme_names",
    "list_compatible_schemes",
    "register_scheme",
    "unregister_scheme",
]

# Error messages list schemes in this order, and an option implies the first scheme that takes it.
register_scheme(Pairs())
register_scheme(Residual())
register_scheme(Wild())
register_scheme(WildPooled())
register_scheme(Parametric())
register_scheme(BayesianWeights())
register_scheme(Cluster())
register_scheme(WildCluster())
register_scheme(Block())
register_scheme(Sieve())
register_scheme(ResidualScaled())
