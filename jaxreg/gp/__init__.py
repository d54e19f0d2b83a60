"""The public results that only a Gaussian process has. They are imported on first use."""

__lazy_modules__ = ["jaxreg.gp.fit", "jaxreg.models.gp.model"]

from jaxreg.estimates.estimate import LatentEstimate
from jaxreg.fitting.result import Fit, wrap_estimate
from jaxreg.gp.fit import GPFit
from jaxreg.models.gp.model import GP


@wrap_estimate.register
def _wrap_latent_estimate(estimate: LatentEstimate) -> Fit:
    assert isinstance(estimate.model, GP)
    return GPFit(estimate.model, estimate.names, estimate)
