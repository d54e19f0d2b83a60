"""Default intervals of derived quantities that have plateaus, steps or folds.

The draws of such a quantity tie with its estimate, or lie all on one side of the truth, so no
adjustment of their level is valid. Its *index* is the linear function of the state that it varies
with. That gets the usual interval, and the quantity's is the range of its values over that one.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.bootstrapping.analytic_limits import compute_noise_sd_interval, has_noise_sd_interval
from jaxreg.bootstrapping.calibration import CalibratedTails
from jaxreg.bootstrapping.distribution import RefitDistribution
from jaxreg.bootstrapping.interval_estimators import IntervalRequest, RefitIntervalEstimator
from jaxreg.bootstrapping.intervals import (
    Interval,
    compute_percentile_interval,
    replace_infinite_limits,
)
from jaxreg.draws.moments import compute_mean_and_covariance
from jaxreg.draws.quantities import AffineQuantity, Quantity, States
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import apply_matrices, divide, select_datasets
from jaxreg.predictions.bands import enclose_limits

_PROBE_COUNT = 500
# Probes are refits that are moved this many times as far from the fit, to find a plateau's edge.
_PROBE_STRETCH = 4
_MIN_CHECKED_SDS = 3
_GRID = np.linspace(0, 1, 33)
# Each round shrinks the bracket about an extreme by a factor of 16.
_ZOOM_ROUNDS = 7
# A quantity depends only on its index if that predicts its draws to this many of their sds.
_INDEX_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class _PartlyIndexedQuantity:
    """A quantity with the outputs at `is_indexed` replaced by their indices."""

    original: Quantity
    index: AffineQuantity
    is_indexed: Bool[np.ndarray, "datasets k"]

    def evaluate(self, states: States) -> np.ndarray:
        mask = self.is_indexed[..., None]
        return np.where(mask, self.index.evaluate(states), self.original.evaluate(states))

    def compute_gradients(self, states: States) -> np.ndarray:
        gradients = (quantity.compute_gradients(states) for quantity in (self.index, self.original))
        return np.where(self.is_indexed[:, None, :, None], *gradients)

    def select_datasets(self, datasets: slice) -> Self:
        return replace(
            self,
            original=self.original.select_datasets(datasets),
            index=self.index.select_datasets(datasets),
            is_indexed=select_datasets(self.is_indexed, datasets),
        )


class IndexLines:
    """For each output, the line through the fit along which its index varies among the refits."""

    def __init__(self, distribution: RefitDistribution) -> None:
        self._distribution = distribution
        run = distribution.run
        estimate = run.job.estimate
        self._origin = run.refit.origin
        self._bounds = np.tile([-np.inf, np.inf], (*self._origin.shape, 1))
        for name in (NOISE_SD, *estimate.family.nuisance_names):
            self._bounds[:, estimate.layout.get_index(name), 0] = 0
        self._bounds[:, estimate.layout.coordinates] = estimate.uncertainty.bounds
        states = np.asarray(run.results.states)
        if run.results.status.any():
            states = np.where(run.results.status[:, None] == 0, states, np.nan)
        self._steps = np.nan_to_num(states[..., :_PROBE_COUNT] - self._origin[..., None])
        self._covariance = np.nan_to_num(compute_mean_and_covariance(states, self._origin)[1])
        gradients = np.nan_to_num(distribution.gradients, posinf=0, neginf=0)
        for output in np.flatnonzero(~gradients.any(axis=-1).all(axis=0)).tolist():
            is_flat = ~gradients[:, output].any(axis=-1, keepdims=True)
            gradients[:, output] += is_flat * self._find_distant_gradient(output)
        directions = gradients @ self._covariance
        sds = np.sqrt(np.abs(np.vecdot(gradients, directions)))[..., None]
        self.gradients = np.nan_to_num(divide(gradients, sds), posinf=0, neginf=0)
        """Those of the indices, which are 0 at the fit and have an sd of 1."""
        self._directions = np.nan_to_num(divide(directions, sds), posinf=0, neginf=0)

    @property
    def index(self) -> AffineQuantity:
        """The indices, as a function of the state."""
        base = -apply_matrices(self.gradients, np.nan_to_num(self._origin))
        return AffineQuantity(base, self.gradients, slice(0, self._origin.shape[1]))

    def find_irregular(self, half_width: Float[np.ndarray, " datasets"]) -> np.ndarray:
        """Flag the outputs that are flat or not monotonic within `half_width` sds, poles aside."""
        positions = half_width[:, None] * (2 * _GRID - 1)
        is_irregular = np.zeros(self.gradients.shape[:2], bool)
        for output in range(is_irregular.shape[1]):
            rises = np.diff(self._evaluate_line(output, positions, clips=False))
            is_irregular[:, output] = (rises == 0).any(axis=-1) | ((rises < 0).sum(axis=-1) > 1)
        return is_irregular

    def find_single_index(self, output: int) -> Bool[np.ndarray, " datasets"]:
        """Flag the data sets in which the index of `output` determines its draws."""
        distribution = self._distribution
        positions = (self.gradients[:, output, None] @ self._steps)[:, 0]
        errors = (
            self._evaluate_line(output, positions) - distribution.draws[:, output, :_PROBE_COUNT]
        )
        tolerance = _INDEX_TOLERANCE * distribution.bias_and_sd[1][:, output, None]
        return ~(np.abs(errors) > tolerance).any(axis=-1)

    def compute_range(
        self, output: int, limits: Float[np.ndarray, "datasets m 2"]
    ) -> Float[np.ndarray, "datasets m 2"]:
        """Return the least and greatest value of `output` between each pair of index `limits`."""
        signs = np.array([1, -1])[:, None]
        brackets = np.stack([limits, limits], axis=2)

        def search_grid(brackets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the best grid point in each bracket with its neighbours, and their values."""
            positions = brackets[..., :1] + (brackets[..., -1:] - brackets[..., :1]) * _GRID
            values = self._evaluate_line(output, positions.reshape(len(limits), -1))
            values = signs * values.reshape(positions.shape)
            best = np.where(np.isnan(values), np.inf, values).argmin(axis=-1, keepdims=True)
            indices = np.clip(best + np.array([-1, 0, 1]), 0, len(_GRID) - 1)
            positions = np.take_along_axis(positions, indices, -1)
            return positions, np.take_along_axis(values, indices, -1)

        for _ in range(_ZOOM_ROUNDS - 1):
            brackets = search_grid(brackets)[0]
        values = search_grid(brackets)[1]
        extremes = values[..., 1]
        # The fold of an absolute value or a square is at 0, which a search only approaches.
        resolution = np.abs(np.diff(values)).min(axis=-1)
        tolerance = np.minimum(1e3 * resolution, 1e-3 * np.abs(extremes[..., ::-1]))
        return np.where(np.abs(extremes) <= tolerance, 0, extremes * signs[:, 0])

    def _evaluate_line(
        self, output: int, positions: Float[np.ndarray, "datasets m"], clips: bool = True
    ) -> Float[np.ndarray, "datasets m"]:
        """Evaluate `output` on its line. Beyond a bound it is NaN, unless `clips` is true."""
        states = self._origin[..., None] + self._directions[:, output, :, None] * positions[:, None]
        clipped = self._clip_states(states)
        values = self._distribution.quantity.evaluate(clipped)[:, output]
        return values if clips else np.where((clipped == states).all(axis=1), values, np.nan)

    def _clip_states(self, states: States) -> States:
        return np.clip(states, self._bounds[..., :1], self._bounds[..., 1:])

    def _find_distant_gradient(self, output: int) -> Float[np.ndarray, "datasets size"]:
        """Return a gradient of `output` beyond the plateau that the fit is on; 0 if it has none."""
        quantity = self._distribution.quantity
        steps = _PROBE_STRETCH * self._steps
        probes = self._clip_states(self._origin[..., None] + steps)
        changes = quantity.evaluate(probes)[:, output] - self._distribution.estimate[:, [output]]
        changes = np.nan_to_num(changes, posinf=0, neginf=0)
        # The nearest probes that differ are the least likely to be on another plateau.
        scales = self._distribution.run.refit.state_scale[..., None]
        distances = np.nansum(divide(steps, scales) ** 2, axis=1)
        nearest = np.argsort(np.where(changes == 0, np.inf, distances))[:, None, :16]
        gradients = quantity.compute_gradients(np.take_along_axis(probes, nearest, -1))
        gradients = np.nan_to_num(gradients[:, :, output], posinf=0, neginf=0)
        first = gradients.any(axis=-1).argmax(axis=-1)
        gradients = gradients[np.arange(len(first)), first]
        # A step has no gradient, so it gets the slope of its regression on the state.
        sds = np.sqrt(np.einsum("dii->di", self._covariance))
        scores = np.nan_to_num(divide(steps, sds[..., None]))
        scores -= scores.mean(axis=-1, keepdims=True)
        slopes = divide(apply_matrices(np.linalg.pinv(scores.mT), changes), sds)
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        return np.where(gradients.any(axis=-1, keepdims=True), gradients, slopes)


class DerivedIntervalEstimator(RefitIntervalEstimator):
    """The intervals of a user's function. A named method applies to its draws as they are."""

    def select_methods(self, method: str) -> np.ndarray:
        if method == "auto" and self._index_estimator is not None:
            return self._index_estimator.select_methods(method)
        return super().select_methods(method)

    def compute_interval(
        self, request: IntervalRequest, tails: CalibratedTails | None = None
    ) -> Interval:
        if request.method != "auto" or self._index_estimator is None:
            return super().compute_interval(request, tails)
        self.check_request(request)
        interval = self._index_estimator.compute_interval(request)
        limits = interval.limits.copy()
        errors = interval.errors.copy()
        if self._is_of_noise_sd.any():
            estimate = self.distribution.run.job.estimate
            offsets = (
                compute_noise_sd_interval(estimate, request.tail).limits
                - (estimate.noise_sd[:, None, None])
            )
            slopes = self._lines.gradients[..., estimate.layout.noise_index, None]
            limits[self._is_of_noise_sd] = np.sort(slopes * offsets)[self._is_of_noise_sd]
            errors[self._is_of_noise_sd] = 0
        with np.errstate(invalid="ignore"):
            percentile = compute_percentile_interval(
                self.distribution, request.tail, request.counts_failures
            )
            if np.isinf(percentile.limits).any():
                # Where the index has finite limits in spite of failures, so does its function.
                successes = compute_percentile_interval(self.distribution, request.tail, False)
                is_finite = np.isfinite(limits).all(axis=-1, keepdims=True)
                percentile = replace_infinite_limits(
                    percentile, np.where(is_finite, successes.limits, np.inf), successes.errors
                )
            for output in np.flatnonzero(self._is_indexed.any(axis=0)).tolist():
                mask = self._is_indexed[:, output]
                limits[mask, output], errors[mask, output] = (
                    array[mask] for array in self._map_limits(output, limits, errors, percentile)
                )
        return interval._replace(limits=limits, errors=errors)

    def _map_limits(
        self, output: int, limits: np.ndarray, errors: np.ndarray, percentile: Interval
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the limits and errors of `output`, from the `limits` and `errors` of its index."""
        limits = limits[:, output]
        shifts = np.nan_to_num(errors[:, output, None], posinf=0) * [[0, 0], [-1, 1], [1, -1]]
        ranges = self._lines.compute_range(output, limits[:, None] + shifts)
        mapped = ranges[:, 0]
        fallback = percentile.limits[:, output]
        # A line can miss the extremes of a function of several indices.
        mapped = np.where(
            self._lines.find_single_index(output)[:, None], mapped, enclose_limits(mapped, fallback)
        )
        mapped = np.where(np.isinf(limits).any(axis=-1, keepdims=True), fallback, mapped)
        mapped_errors = np.abs(ranges[:, 1] - ranges[:, 2]) / 2
        return (
            np.where(np.isnan(limits), np.nan, mapped),
            np.where(mapped == ranges[:, 0], mapped_errors, percentile.errors[:, output]),
        )

    @cached_property
    def _lines(self) -> IndexLines:
        with np.errstate(invalid="ignore", over="ignore"):
            return IndexLines(self.distribution)

    @cached_property
    def _is_of_noise_sd(self) -> Bool[np.ndarray, "datasets k"]:
        """Flags the functions of a noise sd alone, where that has an interval of its own kind."""
        run = self.distribution.run
        is_used = self._lines.gradients != 0
        is_alone = is_used[..., run.job.estimate.layout.noise_index] & (is_used.sum(-1) == 1)
        return is_alone & has_noise_sd_interval(run)

    @cached_property
    def _is_indexed(self) -> Bool[np.ndarray, "datasets k"]:
        """Flags the outputs whose default interval comes from that of their index."""
        distribution = self.distribution
        run = distribution.run
        half_width = np.fmax(compute_t_quantile(self.selector.unit_df, 0.995), _MIN_CHECKED_SDS)
        with np.errstate(invalid="ignore", over="ignore"):
            is_indexed = self._lines.find_irregular(half_width) | self._is_of_noise_sd
        index = RefitDistribution(run, self._lines.index)
        # An analytic limit is on a tangent, which may leave the function's range.
        is_indexed |= index.rests_on_few_units
        # Undefined draws count as failures, which the index would hide.
        is_undefined = np.isnan(distribution.draws) & (run.results.status == 0)[:, None]
        return is_indexed & self._lines.gradients.any(axis=-1) & ~is_undefined.any(axis=-1)

    @cached_property
    def _index_estimator(self) -> RefitIntervalEstimator | None:
        distribution = self.distribution
        if distribution.run.job.options.truth is not None or not self._is_indexed.any():
            return None
        quantity: Quantity = self._lines.index
        if not self._is_indexed.all():
            quantity = _PartlyIndexedQuantity(
                distribution.quantity, self._lines.index, self._is_indexed
            )
        return RefitIntervalEstimator(
            RefitDistribution(distribution.run, quantity), self.calibration
        )
