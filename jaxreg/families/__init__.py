"""Response distributions and losses, for the `family` of a `Linear`, `Polynomial` or `Curve`.

Examples
--------
>>> import jaxreg
>>> robust = jaxreg.Linear(family=jaxreg.families.Huber())
>>> print(jaxreg.fit(robust, range(7), [1, 3, 5, 7, 90, 11, 13]).params.round(6))
[1. 2.]
"""

from jaxreg.families.base import Family
from jaxreg.families.binomial import Binomial
from jaxreg.families.gamma import Gamma
from jaxreg.families.gaussian import Gaussian
from jaxreg.families.huber import Huber
from jaxreg.families.negative_binomial import NegativeBinomial
from jaxreg.families.poisson import Poisson
from jaxreg.families.quantile import Quantile
from jaxreg.families.quasi_poisson import QuasiPoisson
from jaxreg.families.student_t import StudentT

__all__ = [
    "Binomial",
    "Family",
    "Gamma",
    "Gaussian",
    "Huber",
    "NegativeBinomial",
    "Poisson",
    "Quantile",
    "QuasiPoisson",
    "StudentT",
]
