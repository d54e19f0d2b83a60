"""The interval for serially correlated rows: another one, stretched as ``"hac"`` errors require.

No scheme's draws allow for the error in the estimated correlation, and blocks also lose the
correlation across their ends. The analytic error and its degrees of freedom allow for both. So
they set the width, and the draws set the asymmetry.
"""

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.bootstrapping.distribution import RefitDistribution
from jaxreg.bootstrapping.intervals import (
    Interval,
    compute_percentile_interval,
    replace_infinite_limits,
)
from jaxreg.bootstrapping.replicates import BootstrapJob
from jaxreg.draws.quantiles import compute_quantile_limits
from jaxreg.draws.quantities import AffineQuantity, DerivedQuantity
from jaxreg.estimates.covariance_kinds import (
    HAC,
    AutomaticHC3,
    CovarianceKind,
    Unordered,
    build_kind,
)
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.numerics.distributions import compute_normal_quantile, compute_t_quantile
from jaxreg.numerics.stacks import divide

# The largest ratio of an interval's two sides that is extrapolated, as near a bound.
_MAX_ASYMMETRY = 20
_MAX_STRETCHED_ASYMMETRY = 1000
MAX_TOLERATED_FAILURE_RATE = 0.1
"""Below this, the analytic error and the other refits give a limit that lies among failures."""


def find_serial_datasets(job: BootstrapJob) -> Bool[np.ndarray, " datasets"]:
    """Flag the data sets whose scheme, or else whose diagnosis, says that row order matters."""
    estimate = job.estimate
    if not isinstance(estimate, LinearizedEstimate):
        return np.zeros(estimate.dataset_count, bool)
    if job.is_scheme_automatic and job.scheme.assumes_independence:
        return estimate.diagnosis.is_serial
    return np.full(estimate.dataset_count, not job.scheme.assumes_independence)


def widen_interval(distribution: RefitDistribution, interval: Interval, tail: float) -> Interval:
    """Stretch `interval` on the scale, a shifted log, on which it is symmetric.

    So the interval of ``exp(b)`` is about the exponential of that of b.
    """
    job = distribution.run.job
    estimate = job.estimate
    if not isinstance(estimate, LinearizedEstimate) or estimate.data.groups is not None:
        raise ValueError(
            '`method="widened"` takes all rows as one series, so it is not for a `GP` or a fit '
            'with `groups`. Use `method="auto"`.'
        )
    if not job.scheme.assumes_independence:
        interval = _replace_failed_limits(distribution, interval, tail)
        if distribution.nuisance_name == NOISE_SD:
            return _invert_noise_interval(distribution, estimate.diagnosis, interval, tail)
    limits = interval.limits
    center = np.clip(distribution.estimate[..., None], limits[..., :1], limits[..., 1:])
    offsets = np.where(limits == center, 0, limits - center)
    if job.scheme.reweights_rows and not job.scheme.assumes_independence:
        offsets = _remove_linear_asymmetry(distribution, offsets, tail)
    ratio = np.nan_to_num(divide(np.abs(offsets[..., 1:]), np.abs(offsets[..., :1])), nan=1)
    # A side that is infinite, or is 0 as on a bound, says nothing of the scale.
    is_measured = np.isfinite(offsets) & (offsets != 0)
    ratio = np.where(is_measured.all(axis=-1, keepdims=True), ratio, 1)
    exponents = np.log(np.clip(ratio, 1 / _MAX_ASYMMETRY, _MAX_ASYMMETRY)) * np.array([-1, 1])

    gradients = np.nan_to_num(distribution.step_gradients, posinf=0, neginf=0)
    diagnosis = estimate.diagnosis
    target = _compute_half_widths(build_kind(HAC, diagnosis), gradients, tail)
    if not job.scheme.assumes_independence:
        # Resampled rows would have allowed for uneven noise that the diagnosis does not show.
        target = np.fmax(
            target,
            _compute_half_widths(build_kind(AutomaticHC3, diagnosis), gradients, tail),
        )
    # Beside absorbed effects HC3 is wider than the draws, so it cannot stand for them.
    if job.scheme.assumes_independence and not estimate.data.x.absorbed_count:
        current = _compute_half_widths(build_kind(Unordered, diagnosis), gradients, tail)
    else:
        sides = np.abs(offsets) / _compute_growth(exponents)
        current = np.where(is_measured, sides, sides[..., ::-1]).mean(axis=-1)
    factor = np.fmax(np.nan_to_num(divide(target, current), posinf=1), 1)[..., None]
    max_exponent = np.log(_MAX_STRETCHED_ASYMMETRY)
    stretched_exponents = np.clip(factor * exponents, -max_exponent, max_exponent)
    stretch = factor * _compute_growth(stretched_exponents) / _compute_growth(exponents)
    if not isinstance(distribution.quantity, DerivedQuantity):
        # A bound makes a parameter or a curve asymmetric too, and that must not be extrapolated.
        max_side = target[..., None] * _compute_growth(np.log(np.array(_MAX_ASYMMETRY)))
        stretch = np.fmin(stretch, np.maximum(divide(max_side, np.abs(offsets)), 1))
    return Interval(
        center + stretch * offsets, stretch * interval.errors, "widened", interval.notes
    )


def _replace_failed_limits(
    distribution: RefitDistribution, interval: Interval, tail: float
) -> Interval:
    """Replace an infinite limit by that of the refits that succeeded, if few failed."""
    if not np.isinf(interval.limits).any():
        return interval
    failure_rates = (distribution.run.results.status != 0).mean(axis=-1)
    successes = compute_percentile_interval(distribution, tail, counts_failures=False)
    is_rare = (failure_rates <= MAX_TOLERATED_FAILURE_RATE)[:, None, None]
    limits = np.where(is_rare, successes.limits, np.inf)
    return replace_infinite_limits(interval, limits, successes.errors)


def _remove_linear_asymmetry(
    distribution: RefitDistribution, offsets: Float[np.ndarray, "datasets k 2"], tail: float
) -> np.ndarray:
    """Keep only the asymmetry of a nonlinear quantity. That of long blocks is mostly noise."""
    sides = np.abs(offsets)
    if not isinstance(distribution.quantity, AffineQuantity):
        run = distribution.run
        steps = np.asarray(run.results.states) - run.refit.origin[..., None]
        with np.errstate(over="ignore"):
            linear_draws = distribution.gradients @ steps
        sides = np.abs(compute_quantile_limits(linear_draws, np.array([tail, 1 - tail]), False)[0])
    factors = divide(sides.mean(axis=-1, keepdims=True), sides)
    return offsets * np.where(np.isfinite(factors).all(axis=-1, keepdims=True), factors, 1)


def _compute_half_widths(
    kind: CovarianceKind, gradients: Float[np.ndarray, "datasets k p"], tail: float
) -> Float[np.ndarray, "datasets k"]:
    return compute_t_quantile(kind.compute_df(gradients), 1 - tail) * kind.compute_errors(gradients)


def _invert_noise_interval(
    distribution: RefitDistribution, diagnosis: Diagnosis, interval: Interval, tail: float
) -> Interval:
    """Take the refits' log errors as a pivot for the sd of the noise, with tails of Student's t."""
    df = build_kind(HAC, diagnosis).compute_df(
        np.eye(diagnosis.linearization.coordinate_count)[None]
    )
    t = compute_t_quantile(df.min(axis=-1, keepdims=True), 1 - tail)
    factor = (t / compute_normal_quantile(1 - tail))[..., None]
    bias, sd = distribution.bias_and_sd
    root_mean_square = np.hypot(distribution.estimate + bias, sd)[..., None]
    center = (distribution.estimate * diagnosis.serial_noise.sd_inflation[:, None])[..., None]
    quantiles = np.abs(interval.limits[..., ::-1])
    limits = np.where(center == 0, 0, center * divide(root_mean_square, quantiles) ** factor)
    limits = np.where(np.isinf(interval.limits), interval.limits, limits)
    errors = factor * limits * np.nan_to_num(divide(interval.errors[..., ::-1], quantiles))
    return Interval(limits, errors, "widened")


def _compute_growth(exponents: np.ndarray) -> np.ndarray:
    """Return ``expm1(x) / x``, which is 1 at 0."""
    with np.errstate(over="ignore"):
        return np.where(exponents == 0, 1, divide(np.expm1(exponents), exponents))
