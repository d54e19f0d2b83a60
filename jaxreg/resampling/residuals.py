"""Estimates of a fit's noise from its residuals, for the schemes that reuse them."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.estimates.jackknife import inflate_residuals
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.families.generative import AdditiveFamily
from jaxreg.numerics.stacks import apply_weights, compute_weighted_mean, divide, sum_by_group
from jaxreg.solvers.sandwich import FULL_LEVERAGE


def estimate_row_noise(
    estimate: LinearizedEstimate, groups: Int[np.ndarray, " n"] | None
) -> tuple[Float[np.ndarray, "datasets n"], Float[np.ndarray, "datasets units"]]:
    """Return leverage-corrected residuals, and the leverage of each row or of each of `groups`."""
    linearization = estimate.linearization
    residuals, leverage = inflate_residuals(linearization, groups, 0.5)
    if not (estimate.family.is_least_squares or estimate.family.has_link_scale):
        # A robust fit follows each row only as far as that row's bounded score.
        residuals += estimate.weighted_residuals - linearization.residuals
    return residuals, leverage


def pool_row_noise(
    estimate: LinearizedEstimate,
) -> tuple[Float[np.ndarray, "datasets n"], Bool[np.ndarray, "datasets n"]]:
    """Return `estimate_row_noise` as one sample of the noise, and which rows are in it."""
    residuals, leverage = estimate_row_noise(estimate, None)
    is_pooled = np.broadcast_to(estimate.data.used & (leverage < FULL_LEVERAGE), residuals.shape)
    if estimate.family.is_least_squares:
        residuals = residuals - compute_weighted_mean(residuals, is_pooled)
    return apply_weights(residuals, is_pooled), is_pooled


def estimate_sd_ratios(estimate: LinearizedEstimate) -> Float[np.ndarray, "datasets n"]:
    """Return each row's noise sd over the fit's, by the variance function; 1 for an unused row."""
    data = estimate.data
    predictor = estimate.compute_predictor(data.x.values)
    ratios = estimate.observed_noise.compute_ratio_and_df(data.x, predictor)[0]
    return np.where(data.used, ratios, 1)


def compute_noise_sd_influence(estimate: LinearizedEstimate) -> Float[np.ndarray, "datasets units"]:
    """Return each unit's influence on the log of the noise sd."""
    data = estimate.data
    family = estimate.family
    assert isinstance(family, AdditiveFamily)
    if family.is_least_squares:
        rms = np.sqrt(divide(estimate.linearization.rss, data.n_used))
        z = divide(estimate.linearization.residuals, rms[:, None])
    else:
        z = divide(estimate.weighted_residuals, estimate.noise_sd[:, None])
    influence = family.compute_scale_influence(z)
    influence = apply_weights(influence - compute_weighted_mean(influence, data.used), data.used)
    return np.nan_to_num(divide(sum_by_group(influence, data.groups), data.n_used[:, None]))
