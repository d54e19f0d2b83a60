"""The analytic interval for the noise sd of least squares, under noise of any shape.

The estimand is the root of the mean, over the fit's own rows, of the noise's variance. The estimate
of that variance is taken as a scaled χ², whose degrees of freedom match the scatter of the units'
squared residuals. A sample that lacks the rare, large values understates both the variance and that
scatter. So scatter beyond a Gaussian's is counted again, by how few units it rests on.
"""

__lazy_modules__ = ["scipy.special"]

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jaxreg.estimates.diagnosis import MIN_DIAGNOSED_DF, Diagnosis
from jaxreg.estimates.estimate import NuisanceInterval
from jaxreg.estimates.jackknife import inflate_residuals
from jaxreg.estimates.linearization import Linearization
from jaxreg.numerics.distributions import compute_normal_cdf, compute_t_quantile
from jaxreg.numerics.stacks import divide, sum_by_group, sum_squares
from jaxreg.solvers.sandwich import FULL_LEVERAGE

CHI_SQUARE = "chi-square"
"""The name of both intervals."""

# These were chosen on the tuning designs of `benchmarks/coverage/noise_sd.py`.
_EXCESS_WEIGHT = 4
_MIN_SCATTER_RATIO = 0.6
_DF_TO_SHOW_LIGHT_TAILS = 40
_MAX_HELD_OUT_SHIFT = 0.25
_MIN_DF = 2
_MIN_SCATTER_DF = 4


def compute_gaussian_noise_interval(linearization: Linearization, tail: float) -> NuisanceInterval:
    """Return the interval that is exact for independent Gaussian noise of one size."""
    df = linearization.df[:, None]
    noise_sd = linearization.noise_sd
    limits = noise_sd[:, None] * np.sqrt(divide(df, chdtri(df, [tail, 1 - tail])))
    return NuisanceInterval(divide(noise_sd, np.sqrt(2 * linearization.df)), limits, CHI_SQUARE)


@np.errstate(divide="ignore", invalid="ignore")
def compute_robust_noise_interval(diagnosis: Diagnosis, tail: float) -> NuisanceInterval:
    """Return the interval that allows for heavy tails, uneven noise, groups and serial evidence."""
    linearization = diagnosis.linearization
    groups = linearization.data.groups
    df = linearization.df
    noise_sd = linearization.noise_sd
    sizes = _count_informative_rows(linearization)
    row_count = sizes.sum(axis=-1)
    unit_count = np.count_nonzero(sizes, axis=-1)
    # Each unit's sum of squares, in noise variances: unbiased, and then as if it were held out.
    unbiased, held_out = (
        sum_by_group(
            (inflate_residuals(linearization, groups, power)[0] / noise_sd[:, None]) ** 2, groups
        )
        for power in (0.5, 1)
    )
    deviations = held_out / held_out.sum(axis=-1, keepdims=True) - sizes / row_count[:, None]
    scatter = sum_squares(deviations)
    concentration = np.nan_to_num(np.sqrt(sum_squares(deviations**2)) / scatter)
    scatter = np.nan_to_num(scatter * unit_count / (unit_count - 1) * row_count / df, posinf=0)

    gaussian_scatter = 2 / df
    min_ratio = _MIN_SCATTER_RATIO * np.sqrt(np.minimum(_DF_TO_SHOW_LIGHT_TAILS / df, 1))
    excess = np.maximum(scatter - gaussian_scatter, 0)
    scatter = np.maximum(scatter, min_ratio * gaussian_scatter)
    chi2_df = 2 / (scatter + _EXCESS_WEIGHT * concentration * excess)
    chi2_df = np.maximum(chi2_df, _MIN_DF)

    # A fit absorbs the noise of its most influential units, so their held-out residuals matter.
    upper_variance = np.fmax(unbiased.sum(axis=-1) / row_count, 1)
    upper_variance = np.clip(
        np.nan_to_num(held_out.sum(axis=-1) / row_count),
        upper_variance,
        upper_variance * (1 + _MAX_HELD_OUT_SHIFT * np.sqrt(scatter)),
    )
    if diagnosis.reads_row_order and (is_serial := diagnosis.is_serial).any():
        noise = diagnosis.serial_noise
        # This is the sum of the squared autocorrelations, exactly so for an order of 1.
        inflation = ((1 + noise.partials**2) / (1 - noise.partials**2)).prod(axis=-1)
        inflation = np.where(is_serial, inflation, 1)
        scatter = scatter * inflation
        chi2_df = np.maximum(chi2_df / inflation, _MIN_DF)
        serial_variance = sum_squares(noise.row_sd) / row_count / noise_sd**2
        upper_variance = np.fmax(upper_variance, is_serial * serial_variance)
    # The scatter is itself estimated, in effect from this many units.
    scatter_df = np.maximum(sum_squares(sizes) ** 2 / sum_squares(sizes**2) - 1, _MIN_SCATTER_DF)
    tails = compute_normal_cdf(compute_t_quantile(scatter_df, tail))
    lower = chi2_df / chdtri(chi2_df, tails)
    upper = upper_variance * chi2_df / chdtri(chi2_df, 1 - tails)
    limits = noise_sd[:, None] * np.sqrt(np.column_stack([lower, upper]))
    stderr = noise_sd * np.sqrt(scatter) / 2
    gaussian = compute_gaussian_noise_interval(linearization, tail)
    is_estimable = df >= MIN_DIAGNOSED_DF
    return NuisanceInterval(
        np.where(is_estimable, stderr, gaussian.stderr),
        np.where(is_estimable[:, None], limits, gaussian.limits),
        CHI_SQUARE,
    )


def _count_informative_rows(linearization: Linearization) -> Float[np.ndarray, "datasets units"]:
    """Count each unit's rows, less the parameters that it alone determines."""
    data = linearization.data
    if data.groups is None:
        return (data.used & (linearization.leverage < FULL_LEVERAGE)).astype(float)
    sizes = data.unit_sizes.astype(float)
    if (projector := linearization.unidentified_projector) is None:
        return sizes
    q = linearization.q
    return sizes - np.round(sum_by_group(np.einsum("dpn,dpn->dn", projector @ q, q), data.groups))
