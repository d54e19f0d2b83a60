"""A quantile's default errors, with the density at it from the spacings of sorted residuals.

Ranks are on the logit scale. There a quantile function is nearly linear for any weight of tail, so
a window about an extreme quantile has little bias. No row outside the window has any effect, and
the smallest and largest residuals are never in it.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.estimates.covariance_kinds import CR2, CovarianceKind
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.numerics.order_statistics import compute_hall_sheather_bandwidth, measure_tie_gap
from jaxreg.numerics.stacks import divide, make_slices, sum_by_group, sum_squares

# The window's half-width, in multiples of the bandwidth of Hall and Sheather (1988).
_BANDWIDTH_FACTOR = 1.25
_MAX_HALF_WIDTH = 1.5
# The density's variation with x is shrunk by this many rows of even noise for each parameter.
_PRIOR_ROWS_PER_PARAMETER = 0.5
_MAX_DENSITY_FLOOR = 0.07
# How much of each error in a quantile's density costs df. A noisy density inflates the standard
# error too, which covers the rest. See the tuning designs of `benchmarks/coverage/quantiles.py`.
_SPARSITY_WEIGHT = 0.25
_BREAD_WEIGHT = 0.45
_GROUP_WEIGHT = 2


class LocalDensity(NamedTuple):
    """Arrays over rows hold only the rows of the window."""

    sparsity: Float[np.ndarray, " datasets"]
    """The reciprocal of the mean density."""
    sparsity_variance: Float[np.ndarray, " datasets"]
    """The variance of its logarithm."""
    rows: np.ndarray
    weights: Float[np.ndarray, "datasets window"]
    """Each row's share of the density. They sum to less than 1, by the shrinkage."""
    q: Float[np.ndarray, "datasets p window"]
    """The orthonormal design, times the root of the number of rows."""
    bread: Float[np.ndarray, "datasets p p"]
    """The inverse of the design's Gram matrix, with rows weighted by their relative density."""

    def compute_bread_variance(self, gradients: Float[np.ndarray, "datasets k p"]) -> np.ndarray:
        """Return the variance that `bread` gives to the log standard error of each function."""
        left = gradients @ self.bread
        right = divide(left @ self.bread, sum_squares(left)[..., None])
        weights = self.weights[:, None]
        shares = divide(weights, weights.sum(axis=-1, keepdims=True))
        blocks = []
        for block in make_slices(left.shape[1], weights.size):
            terms = (left[:, block] @ self.q) * (right[:, block] @ self.q)
            terms -= (shares * terms).sum(axis=-1, keepdims=True)
            blocks.append(sum_squares(weights * terms))
        return np.concatenate(blocks, axis=1)

    def compute_group_concentration(self, groups: np.ndarray) -> Float[np.ndarray, " datasets"]:
        """Return the reciprocal of the effective number of `groups` in the window."""
        group_count = groups.max() + 1
        labels = groups[self.rows] + group_count * np.arange(len(self.rows))[:, None]
        totals = np.bincount(labels.ravel(), self.weights.ravel(), len(labels) * group_count)
        totals = totals.reshape(len(labels), group_count)
        return np.nan_to_num(divide(sum_squares(totals), totals.sum(axis=-1) ** 2))


class Sparsity(CovarianceKind):
    """A quantile's sandwich, with the density from the spacings of the residuals near it.

    It allows for uneven noise, groups and serial evidence. Its df reflect the density's error.
    """

    compares_groups = True

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        solution = self.linearization.solution
        level = diagnosis.family.quantile_level
        if level is None or solution.quantile_residuals is None:
            raise ValueError(
                f'The "sparsity" covariance is for a `Quantile` fit; got {diagnosis.family!r}.'
            )
        data = self.linearization.data
        self._level = level
        self._residuals = solution.quantile_residuals
        self._density = estimate_local_density(self._residuals, data.used, solution.q, level)
        self._groups = None if data.groups is None else CR2(diagnosis)
        # Powell's bread is part of δ, and this undoes it.
        identity = np.eye(solution.q.shape[1])
        self._to_step = np.linalg.inv(
            np.where(solution.failed[:, None, None], identity, solution.r @ solution.to_theta)
        )

    @cached_property
    def step_covariance(self) -> np.ndarray:
        root = self._to_step @ self._density.bread @ self._meat_root
        variance = self._level * (1 - self._level) * self._density.sparsity**2
        return variance[:, None, None] * (root @ root.mT)

    @cached_property
    def _meat_root(self) -> Float[np.ndarray, "datasets p p"]:
        """A root of the scores' covariance, over that for independent rows, which is its floor."""
        linearization = self.linearization
        if self._groups is not None:
            sums = sum_by_group(
                self._groups.design.adjusted * self._compute_scores()[:, None],
                linearization.data.groups,
            )
            meat = sums @ sums.mT
        elif (is_serial := self.diagnosis.is_serial).any():
            # The working residuals are the scores, times their sd `noise_sd`.
            factors = np.where(is_serial, divide(1, linearization.noise_sd**2), 0)
            meat = factors[:, None, None] * self.diagnosis.serial_noise.score_covariance
        else:
            return np.eye(linearization.coordinate_count)[None]
        values, vectors = np.linalg.eigh(np.nan_to_num(meat, posinf=0, neginf=0))
        return vectors * np.sqrt(np.maximum(values, 1))[:, None]

    def _compute_scores(self) -> Float[np.ndarray, "datasets n"]:
        """Return the derivatives of the check loss, scaled to a variance of 1."""
        is_used = self.linearization.data.used
        scores = np.where(self._residuals < 0, self._level - 1, self._level) * is_used
        # The rows on the curve share what makes the scores sum to 0.
        is_zero = (self._residuals == 0) & is_used
        zero_counts = np.maximum(is_zero.sum(axis=-1, keepdims=True), 1)
        scores -= is_zero * scores.sum(axis=-1, keepdims=True) / zero_counts
        return scores / np.sqrt(self._level * (1 - self._level))

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        density = self._density
        groups = self.linearization.data.groups
        gradients = self.linearization.to_params if gradients is None else gradients
        gradients = gradients @ self._to_step
        weights = gradients @ density.bread
        # The variance of the log of an error that has df degrees of freedom is 1 / (2 df).
        variance = _BREAD_WEIGHT * np.nan_to_num(density.compute_bread_variance(gradients))
        variance += _SPARSITY_WEIGHT * density.sparsity_variance[:, None]
        if self._groups is not None and groups is not None:
            # The part of a variance that is due to the groups rests on only those in the window.
            share = 1 - divide(sum_squares(weights), sum_squares(weights @ self._meat_root))
            concentration = density.compute_group_concentration(groups)[:, None]
            excess = np.maximum(concentration - 1 / self.linearization.data.n_units[:, None], 0)
            variance += 0.5 / self._groups.compute_df(weights)
            variance += _GROUP_WEIGHT * np.nan_to_num(share) * excess
        elif (is_serial := self.diagnosis.is_serial).any():
            errors = self.diagnosis.serial_noise.compute_log_variance_errors(weights)
            variance += np.where(is_serial[:, None], errors**2 / 4, 0)
        return np.clip(divide(0.5, variance), 1, self.linearization.df[:, None])


@np.errstate(divide="ignore", invalid="ignore")
def estimate_local_density(
    residuals: Float[np.ndarray, "datasets n"],
    is_used: Bool[np.ndarray, "datasets n"],
    q: Float[np.ndarray, "datasets p n"],
    level: float,
) -> LocalDensity:
    """Estimate the density at the quantile `level`. A row on the curve has a residual of 0."""
    p = q.shape[1]
    is_used = np.broadcast_to(is_used, residuals.shape)
    row_counts = is_used.sum(axis=-1, keepdims=True)
    keys = np.where(is_used, residuals, np.inf)
    order = np.argsort(keys)
    ordered = np.take_along_axis(keys, order, -1)

    # Any quantile fit passes through p rows. They count as one rank, and show nothing of a density.
    is_zero = ordered == 0
    zero_counts = is_zero.sum(axis=-1, keepdims=True)
    free_fraction = np.maximum(zero_counts - p, 0) / zero_counts
    masses = np.where(is_zero, free_fraction + 1 / zero_counts, np.isfinite(ordered))
    ranks = np.cumsum(masses, axis=-1)
    total = ranks[:, -1:]
    midpoints = _compute_logit((ranks - masses / 2) / total)
    center = _compute_logit(np.clip(level, 1.5 / total, 1 - 1.5 / total))
    half_width = _compute_half_width(level, row_counts)

    def apply_kernel(positions: np.ndarray) -> np.ndarray:
        return np.fmax(1 - ((positions - center) / half_width) ** 2, 0)

    gaps = np.arange(1, ordered.shape[1])
    kernel = apply_kernel(_compute_logit(ranks / total)[:, :-1])
    kernel[(gaps == 1) | (gaps >= row_counts - 1)] = 0
    rises, runs = (
        np.where(kernel > 0, kernel * np.diff(values), 0) for values in (ordered, midpoints)
    )
    sparsity = rises.sum(axis=-1) / (runs.sum(axis=-1) * level * (1 - level))
    # Tied responses have a density if they are spread over the gap to the next value.
    tied_sparsity = measure_tie_gap(residuals, is_used) * (row_counts / zero_counts)[:, 0]
    sparsity = np.where(zero_counts[:, 0] > p, np.maximum(sparsity, tied_sparsity), sparsity)

    weights = apply_kernel(midpoints) * np.where(is_zero, free_fraction, masses)
    weights = _average_ties(weights, ordered)
    weights = np.nan_to_num(weights / weights.sum(axis=-1, keepdims=True))
    window_fraction = 1 / (sum_squares(weights)[:, None] * row_counts)
    weights /= 1 + _PRIOR_ROWS_PER_PARAMETER * p * sum_squares(weights)[:, None]
    window = np.flatnonzero(weights.any(axis=0))
    weights = weights[:, window]
    rows = order[:, window]
    window_q = np.take_along_axis(q, rows[:, None], -1) * np.sqrt(row_counts)[..., None]
    gram = (window_q * weights[:, None]) @ window_q.mT
    gram += (1 - weights.sum(axis=-1))[:, None, None] * np.eye(p)
    variance = sum_squares(runs) / runs.sum(axis=-1) ** 2
    return LocalDensity(
        sparsity, variance, rows, weights, window_q, _invert_gram(gram, q, window_fraction)
    )


def _invert_gram(
    gram: Float[np.ndarray, "datasets p p"],
    q: Float[np.ndarray, "datasets p n"],
    window_fraction: Float[np.ndarray, "datasets 1"],
) -> np.ndarray:
    """Invert `gram`, with a floor for a direction, such as a rare category, that few rows have.

    It may have no row in the window by chance, which does not show that its density is 0.
    """
    values, vectors = np.linalg.eigh(gram)
    if (values < _MAX_DENSITY_FLOOR).any():
        expected_rows = window_fraction / sum_squares((vectors.mT @ q) ** 2)
        values = np.fmax(values, np.minimum(0.5 / (expected_rows + 0.5), _MAX_DENSITY_FLOOR))
    return (vectors / values[:, None]) @ vectors.mT


def _compute_logit(probability: np.ndarray) -> np.ndarray:
    return np.log(probability / (1 - probability))


def _compute_half_width(level: float, row_counts: np.ndarray) -> np.ndarray:
    """Return the window's half-width on the logit scale."""
    bandwidth = compute_hall_sheather_bandwidth(level, row_counts)
    return np.minimum(_BANDWIDTH_FACTOR * bandwidth / (level * (1 - level)), _MAX_HALF_WIDTH)


def _average_ties(weights: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Share `weights` equally among rows whose `ordered` residuals differ only by rounding."""
    is_first = np.ones(ordered.shape, bool)
    is_first[:, 1:] = ~(np.diff(ordered) <= 1e-6 * np.abs(ordered[:, :-1]))
    labels = np.cumsum(is_first) - 1
    return (np.bincount(labels, weights.ravel()) / np.bincount(labels))[labels].reshape(
        weights.shape
    )
