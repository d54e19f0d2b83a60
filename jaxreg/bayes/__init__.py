"""The Bayesian counterpart of any fit, by NumPyro, which is imported on first use."""

from jaxreg.bayes.numpyro_export import numpyro_model
from jaxreg.bayes.result import Posterior
from jaxreg.bayes.verb import SamplingError, posterior, prior_predictive

__all__ = ["Posterior", "SamplingError", "numpyro_model", "posterior", "prior_predictive"]
