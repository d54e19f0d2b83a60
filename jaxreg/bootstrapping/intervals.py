"""Bootstrap confidence intervals, as in Davison and Hinkley (1997, chapter 5).

Each leaves probability `tail` on either side. `counts_failures` says whether failed refits count
against the limits, and `is_automatic` whether "auto" chose the method.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.bootstrapping.calibration import MIN_TAIL_FRACTION, CalibratedTails
from jaxreg.bootstrapping.distribution import DrawDistribution, RefitDistribution
from jaxreg.data.columns import format_truncated_list
from jaxreg.draws.moments import compute_skewness_and_kurtosis
from jaxreg.draws.quantiles import compute_quantile_limits, count_below, count_successes
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.distributions import compute_normal_cdf, compute_normal_quantile
from jaxreg.numerics.stacks import divide
from jaxreg.predictions.bands import enclose_limits

METHODS = ("auto", "percentile", "basic", "normal", "bca", "studentized", "calibrated", "widened")
_SKEW_WEIGHT = 1.5
_MIN_SKEWED_TAIL_FRACTION = 0.02


class Interval(NamedTuple):
    """Limits, their Monte Carlo standard errors, and the method that made them."""

    limits: Float[np.ndarray, "datasets k 2"]
    errors: Float[np.ndarray, "datasets k 2"]
    method: str
    notes: tuple[Note, ...] = ()
    dataset_methods: np.ndarray | None = None
    """Each data set's method, if they differ."""

    @property
    def methods(self) -> np.ndarray:
        """The method of each data set."""
        if self.dataset_methods is None:
            return np.full(len(self.limits), self.method)
        return self.dataset_methods

    def name_notes(self, names: Sequence[str]) -> list[Note]:
        """Return `notes`, in which those of `flag_quantities` list some of `names`."""
        return [
            Note(note.code, {"names": format_truncated_list(list(compress(names, mask)))})
            if isinstance(mask := note.values.get("mask"), np.ndarray)
            else note
            for note in self.notes
        ]


def flag_quantities(code: NoteCode, mask: Bool[np.ndarray, "datasets k limits"]) -> Note:
    """Return a note on the quantities that `mask` flags in any data set."""
    return Note(code, {"mask": mask.any(axis=(0, 2))})


def compute_percentile_interval(
    distribution: DrawDistribution, tail: float, counts_failures: bool
) -> Interval:
    """Return quantiles of the draws."""
    draws = distribution.get_ranked_draws(counts_failures)
    return Interval(
        *compute_quantile_limits(draws, np.array([tail, 1 - tail]), counts_failures), "percentile"
    )


def compute_basic_interval(
    distribution: DrawDistribution, tail: float, counts_failures: bool
) -> Interval:
    """Return those quantiles, reflected about the estimate."""
    percentile = compute_percentile_interval(distribution, tail, counts_failures)
    estimate = distribution.estimate[..., None]
    reflected = estimate - (percentile.limits[..., ::-1] - estimate)
    return Interval(reflected, percentile.errors[..., ::-1], "basic")


def compute_normal_interval(
    distribution: DrawDistribution, tail: float, counts_failures: bool
) -> Interval:
    """Return the estimate less its bias, plus and minus normal multiples of the sd."""
    bias, sd = (moment[..., None] for moment in distribution.bias_and_sd)
    draws = distribution.get_ranked_draws(counts_failures=False)
    estimate = distribution.estimate[..., None]
    success_count = count_successes(draws)
    failed_fraction = 1 - success_count / draws.shape[-1] if counts_failures else 0
    # Failures take up part of each tail, so the normal quantiles must be more extreme.
    remaining_tail = np.maximum(divide(tail - failed_fraction, 1 - failed_fraction), 0)
    z = compute_normal_quantile(remaining_tail) * np.array([1, -1])
    bounds = estimate - bias + np.where(np.isinf(z), z, z * sd)
    moments = compute_skewness_and_kurtosis(draws, (estimate + bias)[..., 0], sd[..., 0])
    skew, kurtosis = (moment[..., None] for moment in moments)
    variances = np.maximum(1 - z * skew + z**2 * (kurtosis - 1) / 4, 0)
    errors = sd * np.sqrt(divide(variances, success_count))
    return Interval(np.where(success_count > 0, bounds, np.nan), errors, "normal")


DRAW_METHODS = {
    "percentile": compute_percentile_interval,
    "basic": compute_basic_interval,
    "normal": compute_normal_interval,
}
"""The methods that need only the draws."""


def compute_studentized_interval(
    distribution: RefitDistribution, tail: float, counts_failures: bool, kind: str | None
) -> Interval:
    """Return limits from the quantiles of the t statistics, under this `kind` of covariance."""
    pivots, stderr = distribution.compute_pivots(kind)
    t, errors = (
        array[..., ::-1]
        for array in compute_quantile_limits(pivots, np.array([tail, 1 - tail]), counts_failures)
    )
    offsets = np.where(np.isinf(t), t, stderr * t)
    return Interval(distribution.estimate[..., None] - offsets, stderr * errors, "studentized")


def compute_calibrated_interval(
    distribution: RefitDistribution,
    tail: float,
    tails: CalibratedTails,
    counts_failures: bool,
    is_automatic: bool,
) -> Interval:
    """Return quantiles at the `tails` that a double bootstrap found for `tail`.

    Resamples lack the rare values of a skewed noise, so "auto" extends the limit on their side.
    """
    draws = distribution.get_ranked_draws(counts_failures)
    n = draws.shape[-1]
    probabilities = np.stack([tails.values, 1 - tails.values], axis=-1)
    errors = tails.errors[..., None]
    if is_automatic and (skewness := distribution.skewness[..., None] * [-1, 1]).any():
        z = compute_normal_quantile(probabilities)
        max_z = -compute_normal_quantile(_MIN_SKEWED_TAIL_FRACTION * tail)
        factors = 1 + _SKEW_WEIGHT * np.maximum(skewness, 0)
        stretched = np.clip(z * factors, -max_z, max_z)
        slopes = factors * np.exp((z**2 - stretched**2) / 2) * (np.abs(stretched) < max_z)
        errors = errors * slopes
        probabilities = np.where(factors > 1, compute_normal_cdf(stretched), probabilities)
    # The level comes from other resamples, whose error adds to that of the quantiles.
    variances = probabilities * (1 - probabilities) + n * errors**2
    notes = []
    if (tails.values <= MIN_TAIL_FRACTION * tail).any():
        notes.append(Note(NoteCode.CALIBRATION_FLOOR))
    if (tails.values < 1 / (n + 1)).any():
        notes.append(Note(NoteCode.CLIPPED_LIMIT))
    interval = Interval(
        *compute_quantile_limits(draws, probabilities, counts_failures, variances),
        "calibrated",
        tuple(notes),
    )
    if is_automatic and np.isinf(interval.limits).any():
        percentile = compute_percentile_interval(distribution, tail, counts_failures)
        bounds, errors = compute_quantile_limits(
            distribution.get_ranked_draws(counts_failures=False), probabilities, False, variances
        )
        return replace_infinite_limits(interval, enclose_limits(bounds, percentile.limits), errors)
    return interval


def compute_bca_interval(
    distribution: RefitDistribution, tail: float, counts_failures: bool, is_automatic: bool
) -> Interval:
    """Return quantiles at levels that are corrected for bias and skewness (Efron 1987)."""
    draws = distribution.get_ranked_draws(counts_failures)
    estimate = distribution.estimate[..., None]
    n = np.maximum(count_successes(draws), 1)
    tolerance = 0.0
    if distribution.run.refit.is_iterative:
        # Refits to counts often equal the estimate, but only to the tolerance of their search.
        tolerance = 1e-5 * np.nan_to_num(distribution.bias_and_sd[1], posinf=0)[..., None]
    fraction = np.clip(count_below(draws, estimate, tolerance) / n, 0.5 / n, 1 - 0.5 / n)
    z0 = compute_normal_quantile(fraction)
    shifted = z0 + compute_normal_quantile(np.array([tail, 1 - tail]))
    factor = 1 / np.maximum(1 - distribution.acceleration[..., None] * shifted, 1e-3)
    z = z0 + factor * shifted
    adjusted = np.clip(compute_normal_cdf(z), 1 / (n + 1), n / (n + 1))
    # The adjusted levels come from the draws too, which adds to the Monte Carlo error.
    sensitivity = (1 + factor**2) * np.exp((z0**2 - z**2) / 2)
    variances = adjusted * (1 - adjusted) + sensitivity**2 * fraction * (1 - fraction)
    variances -= 2 * sensitivity * (np.minimum(adjusted, fraction) - adjusted * fraction)
    is_clipped = (np.abs(adjusted - compute_normal_cdf(z)) > 1e-12).any()
    notes = (Note(NoteCode.CLIPPED_LIMIT),) if is_clipped else ()
    interval = Interval(
        *compute_quantile_limits(draws, adjusted, counts_failures, variances), "bca", notes
    )
    if is_automatic and np.isinf(interval.limits).any():
        percentile = compute_percentile_interval(distribution, tail, counts_failures)
        return replace_infinite_limits(interval, percentile.limits, percentile.errors)
    return interval


def replace_infinite_limits(interval: Interval, bounds: np.ndarray, errors: np.ndarray) -> Interval:
    """Use finite `bounds` where a limit of `interval` lies among the failures."""
    mask = np.isinf(interval.limits) & np.isfinite(bounds)
    if not mask.any():
        return interval
    bounds, errors = np.where(mask, [bounds, errors], [interval.limits, interval.errors])
    return Interval(
        bounds,
        errors,
        interval.method,
        (*interval.notes, flag_quantities(NoteCode.LIMIT_AMONG_FAILURES, mask)),
    )
