"""From the arguments of `Bootstrap.interval` to the interval of each data set."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxreg.bootstrapping.analytic_limits import compute_noise_sd_interval, replace_few_unit_limits
from jaxreg.bootstrapping.calibration import CalibratedTails, Calibration, replace_tied_tails
from jaxreg.bootstrapping.distribution import DrawDistribution, RefitDistribution
from jaxreg.bootstrapping.intervals import (
    DRAW_METHODS,
    METHODS,
    Interval,
    compute_bca_interval,
    compute_calibrated_interval,
    compute_studentized_interval,
)
from jaxreg.bootstrapping.method_selection import MethodSelector
from jaxreg.bootstrapping.widening import widen_interval
from jaxreg.data.settings import check_choice
from jaxreg.draws.quantiles import check_draw_count, compute_min_draw_count, count_successes
from jaxreg.estimates.noise_interval import CHI_SQUARE
from jaxreg.estimates.record import NeedsFitError
from jaxreg.notes import Note


class IntervalRequest(NamedTuple):
    """The arguments of `Bootstrap.interval`, with the level as the probability in each tail."""

    tail: float
    method: str = "auto"
    failed: str = "count"
    covariance: str | None = None

    @property
    def counts_failures(self) -> bool:
        """Whether failed refits count against the limits."""
        return check_choice("failed", self.failed, ("count", "drop")) == "count"


class IntervalEstimator(ABC):
    """The intervals of one distribution."""

    def __init__(
        self, distribution: DrawDistribution, has_draws: np.ndarray, has_truth: bool
    ) -> None:
        """`has_draws` flags the data sets with any successful refit."""
        self.distribution = distribution
        self._has_draws = has_draws
        self._has_truth = has_truth

    @abstractmethod
    def select_methods(self, method: str) -> np.ndarray:
        """Return the method of each data set that the name `method` stands for."""

    @property
    def default_method(self) -> str:
        """The name of what "auto" stands for, in the data sets that have any draws."""
        return " or ".join(self._list_distinct_methods(self.select_methods("auto")))

    def check_request(self, request: IntervalRequest) -> np.ndarray:
        """Raise for an interval that cannot be made. Return how many draws count toward it."""
        check_choice("method", request.method, METHODS)
        if request.covariance is not None and request.method != "studentized":
            raise ValueError('`covariance` applies only to `method="studentized"`.')
        draws = self.distribution.get_ranked_draws(counts_failures=False)
        counts = np.asarray(draws.shape[-1] if request.counts_failures else count_successes(draws))
        check_draw_count(int(np.max(counts)), request.tail, 1 - 2 * request.tail)
        if self._has_truth and request.method not in ("auto", "percentile"):
            raise ValueError(
                "With `truth`, the draws show how estimates scatter about it, and only their "
                '"percentile" range has a meaning. For a confidence interval, leave out `truth`.'
            )
        return counts

    def compute_interval(
        self, request: IntervalRequest, tails: CalibratedTails | None = None
    ) -> Interval:
        """Return each data set's interval. `tails` are the calibrated ones, if already known."""
        distribution = self.distribution
        draw_counts = self.check_request(request)
        interval = self._apply_methods(self.select_methods(request.method), request, tails)
        limits = interval.limits
        if distribution.bounds is not None:
            limits = np.clip(limits, distribution.bounds[..., :1], distribution.bounds[..., 1:])
        is_undefined = (
            draw_counts < compute_min_draw_count(request.tail)
        ) | distribution.is_unidentified[..., None]
        return interval._replace(limits=np.where(is_undefined, np.nan, limits))

    def _apply_methods(
        self, methods: np.ndarray, request: IntervalRequest, tails: CalibratedTails | None
    ) -> Interval:
        """Compute each data set's interval by its entry of `methods`."""
        distribution = self.distribution
        names = self._list_distinct_methods(methods)
        notes: list[Note] = []
        bounds, errors = np.full((2, *distribution.estimate.shape, 2), np.nan)
        for name in names:
            mask = (methods == name) | (len(names) == 1)
            with np.errstate(invalid="ignore"):
                interval = self._apply_method(name, request, mask, tails)
            bounds[mask] = interval.limits[mask]
            errors[mask] = interval.errors[mask]
            notes += interval.notes
        return Interval(
            limits=bounds,
            errors=errors,
            method=" or ".join(names),
            notes=tuple(notes),
            dataset_methods=None if len(names) == 1 else methods,
        )

    def _apply_method(
        self, name: str, request: IntervalRequest, mask: np.ndarray, tails: CalibratedTails | None
    ) -> Interval:
        """Compute the intervals of the method `name`, at least for the data sets in `mask`."""
        return DRAW_METHODS[name](self.distribution, request.tail, request.counts_failures)

    def _list_distinct_methods(self, methods: np.ndarray) -> list[str]:
        return np.unique(
            methods[self._has_draws] if self._has_draws.any() else methods[:1]
        ).tolist()


class DrawIntervalEstimator(IntervalEstimator):
    """The intervals of draws that have no refits behind them, as after loading."""

    def __init__(
        self,
        distribution: DrawDistribution,
        has_draws: np.ndarray,
        has_truth: bool,
        saved_method: str | None,
        remedy: str,
    ) -> None:
        """`saved_method` is what "auto" stood for. `remedy` ends the message for other methods."""
        super().__init__(distribution, has_draws, has_truth)
        self.saved_method = saved_method
        self.remedy = remedy

    @property
    def default_method(self) -> str:
        if self.saved_method is None:
            raise self._make_error("auto")
        return self.saved_method

    def select_methods(self, method: str) -> np.ndarray:
        name = self.default_method if method == "auto" else method
        if name not in DRAW_METHODS:
            raise self._make_error(method)
        return np.full(len(self._has_draws), name)

    def _make_error(self, method: str) -> NeedsFitError:
        subject = "The default interval" if method == "auto" else f"A {method!r} interval"
        return NeedsFitError(
            f"{subject} needs more than the saved draws. {self.remedy}; or pass "
            '`method="percentile"`, "basic" or "normal".'
        )


class PercentileEstimator(IntervalEstimator):
    """The intervals of draws that add noise of their own to the refits."""

    automatic_method = "percentile"

    def __init__(self, distribution: DrawDistribution) -> None:
        super().__init__(distribution, ~np.isnan(distribution.draws).all(axis=(1, 2)), False)

    def select_methods(self, method: str) -> np.ndarray:
        check_choice("method", method, ("auto", *DRAW_METHODS))
        return np.full(len(self._has_draws), self.automatic_method if method == "auto" else method)


class RefitIntervalEstimator(IntervalEstimator):
    """Every method, for a distribution whose refits can be run again."""

    distribution: RefitDistribution

    def __init__(
        self,
        distribution: RefitDistribution,
        calibration: Calibration,
        selector: MethodSelector | None = None,
    ) -> None:
        """A `selector` makes "auto" mean what it means for another distribution."""
        run = distribution.run
        super().__init__(distribution, run.has_draws, run.job.options.truth is not None)
        self.calibration = calibration
        self.selector = selector or MethodSelector(distribution)

    def select_methods(self, method: str) -> np.ndarray:
        check_choice("method", method, METHODS)
        return self.selector.methods if method == "auto" else np.full(len(self._has_draws), method)

    def _apply_method(
        self, name: str, request: IntervalRequest, mask: np.ndarray, tails: CalibratedTails | None
    ) -> Interval:
        interval = self._apply_refit_method(name, request, mask, tails)
        scheme = self.distribution.run.job.scheme
        # Calibration by resampled groups allows for how few of them matter.
        is_calibrated = name == "calibrated" and scheme.picks_independent_units
        if request.method != "auto" or self._has_truth or is_calibrated:
            return interval
        return replace_few_unit_limits(
            interval, self.distribution, request.tail, request.counts_failures
        )

    def _apply_refit_method(
        self, name: str, request: IntervalRequest, mask: np.ndarray, tails: CalibratedTails | None
    ) -> Interval:
        distribution = self.distribution
        tail = request.tail
        counts_failures = request.counts_failures
        is_automatic = request.method == "auto"
        if name == CHI_SQUARE:
            return compute_noise_sd_interval(distribution.run.job.estimate, tail)
        if name == "calibrated":
            tails = tails or self.calibration.compute_tails([distribution.quantity], tail, mask)[0]
            tails = replace_tied_tails(tails, distribution, tail)
            return compute_calibrated_interval(
                distribution, tail, tails, counts_failures, is_automatic
            )
        if name == "bca":
            return compute_bca_interval(distribution, tail, counts_failures, is_automatic)
        if name == "widened":
            methods = np.where(mask, self.selector.unordered_methods, "percentile")
            interval = self._apply_methods(methods, request._replace(method="auto"), tails)
            return widen_interval(distribution, interval, tail)
        if name == "studentized":
            return compute_studentized_interval(
                distribution, tail, counts_failures, request.covariance
            )
        return super()._apply_method(name, request, mask, tails)
