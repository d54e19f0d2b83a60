"""Monte Carlo studies: how estimates and intervals behave over many simulated data sets."""

from jaxreg.studies.coverage import check_coverage
from jaxreg.studies.methods import Analytic, Bayesian, Bootstrapped, BootstrapTested, WaldTested
from jaxreg.studies.records import RAISED
from jaxreg.studies.result import Study
from jaxreg.studies.verb import study

__all__ = [
    "RAISED",
    "Analytic",
    "Bayesian",
    "BootstrapTested",
    "Bootstrapped",
    "Study",
    "WaldTested",
    "check_coverage",
    "study",
]
