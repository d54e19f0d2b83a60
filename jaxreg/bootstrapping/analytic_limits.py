"""The default intervals that resamples cannot give, and that come from the fit instead."""

import numpy as np

from jaxreg.bootstrapping.distribution import RefitDistribution
from jaxreg.bootstrapping.intervals import Interval, compute_percentile_interval, flag_quantities
from jaxreg.bootstrapping.noise_pivots import has_noise_pivots
from jaxreg.bootstrapping.replicates import BootstrapRun
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.uncertainty import AUTOMATIC
from jaxreg.notes import NoteCode
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.predictions.bands import enclose_limits, make_symmetric_limits


def has_noise_sd_interval(run: BootstrapRun) -> bool:
    """Return whether the noise sd is a root mean square of the residuals, with no noise model.

    A resample holds no value larger than the sample's, so it cannot show that one's upper limit.
    """
    job = run.job
    estimate = job.estimate
    is_plain = estimate.has_row_residuals and estimate.nuisance_names == (NOISE_SD,)
    return is_plain and job.options.truth is None and has_noise_pivots(run)


def compute_noise_sd_interval(estimate: Estimate, tail: float) -> Interval:
    """Return the fit's own interval for the noise sd, which has no Monte Carlo error."""
    interval = estimate.compute_nuisance_intervals(tail, AUTOMATIC)[NOISE_SD]
    limits = interval.limits[:, None]
    return Interval(limits, np.zeros(limits.shape), interval.method)


def replace_few_unit_limits(
    interval: Interval, distribution: RefitDistribution, tail: float, counts_failures: bool
) -> Interval:
    """Use the fit's own t interval, enclosing the percentile one, where few units matter."""
    if not (mask := distribution.rests_on_few_units).any():
        return interval
    state_errors = distribution.run.job.estimate.state_errors
    gradients = state_errors.convert_gradients(distribution.gradients)
    stderr = state_errors.compute_stderr(gradients, AUTOMATIC)
    half_widths = compute_t_quantile(distribution.analytic_df, 1 - tail) * stderr
    if not (mask := (mask & np.isfinite(half_widths))[..., None]).any():
        return interval
    percentile = compute_percentile_interval(distribution, tail, counts_failures)
    analytic = make_symmetric_limits(distribution.estimate, half_widths)
    limits = enclose_limits(percentile.limits, analytic)
    errors = np.where(limits == analytic, 0, percentile.errors)
    return interval._replace(
        limits=np.where(mask, limits, interval.limits),
        errors=np.where(mask, errors, interval.errors),
        notes=(*interval.notes, flag_quantities(NoteCode.FEW_INFORMATIVE_UNITS, mask)),
    )
