"""Bands around a curve, from its bootstrap refits."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat

import numpy as np
from jaxtyping import Float

from jaxreg.bootstrapping.calibration import CalibratedTails
from jaxreg.bootstrapping.distribution import MIN_RESAMPLED_GROUPS, RefitDistribution
from jaxreg.bootstrapping.double_bootstrap import INNER_COUNT, OUTER_COUNT
from jaxreg.bootstrapping.interval_estimators import IntervalRequest, RefitIntervalEstimator
from jaxreg.bootstrapping.intervals import compute_percentile_interval
from jaxreg.draws.moments import compute_mean_and_covariance
from jaxreg.draws.quantiles import (
    check_draw_count,
    compute_min_draw_count,
    compute_quantile_limits,
    compute_quantiles,
)
from jaxreg.draws.quantities import AffineQuantity, Quantity, QuantitySlice
from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.estimates.estimate import LatentEstimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.generative import AdditiveFamily
from jaxreg.numerics.distributions import compute_normal_cdf, compute_t_quantile
from jaxreg.numerics.stacks import (
    compute_weighted_mean,
    divide,
    get_namespace,
    make_slices,
    propagate_errors,
)
from jaxreg.predictions.bands import compute_least_band, enclose_limits, make_symmetric_limits
from jaxreg.predictions.components import build_component_prediction
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.responses import ResponseModel
from jaxreg.predictions.result import Prediction


def predict_from_refits(
    parameters: RefitIntervalEstimator, rows: NewRows, method: str, failed: str
) -> Prediction:
    """Return the curve at `rows`, with bands from the refits behind `parameters`."""
    run = parameters.distribution.run
    job = run.job
    estimate = job.estimate
    if isinstance(estimate, LatentEstimate):
        if method not in ("auto", "percentile"):
            raise ValueError(
                'The curve of a `GP` is random, so its bands are percentiles. Use `method="auto"`.'
            )
        return estimate.predict_mixture(rows, run.results, job.settings.key, failed == "count")
    assert isinstance(estimate, LinearizedEstimate)
    origin = run.refit.origin
    curve = estimate.make_predictor_quantity(rows.points.values)
    predictor = curve.evaluate(origin[..., None])[..., 0]
    model = estimate.make_response_model(rows, origin)
    if not job.scheme.draws_from_family:
        model = estimate.add_noise_evidence(model, rows, predictor)
    bands = BootstrapBands(parameters, rows.points.values, model, method, failed)
    if isinstance(curve, AffineQuantity) and not run.refit.is_iterative:
        coordinates = estimate.layout.coordinates
        covariance = compute_mean_and_covariance(run.results.states, origin)[1][
            :, coordinates, coordinates
        ]
        is_unidentified = estimate.linearization.find_unidentified(curve.matrix)
        sd = np.where(is_unidentified, np.nan, propagate_errors(curve.matrix, covariance))
    else:
        sd = bands.compute_sd()
    sd, all_bands = estimate.add_effect_errors(rows, predictor, sd, bands)
    return model.build_prediction(predictor, sd, all_bands, estimate.data.stacking)


def predict_component_from_refits(
    parameters: RefitIntervalEstimator, method: str, failed: str, name: str, rows: NewRows
) -> Prediction:
    """Return the term `name` of the curve at `rows`, as `predict_from_refits` does the whole."""
    run = parameters.distribution.run
    estimate = run.job.estimate
    assert isinstance(estimate, LinearizedEstimate)
    origin = run.refit.origin
    make_curve = partial(estimate.make_component_quantity, name)
    mean = make_curve(rows.points.values).evaluate(origin[..., None])[..., 0]
    model = estimate.make_response_model(rows, origin)
    bands = BootstrapBands(parameters, rows.points.values, model, method, failed, make_curve)
    return build_component_prediction(mean, bands.compute_sd(), bands, estimate.data.stacking)


class BootstrapBands:
    """Bands made a block of points at a time, so that memory does not grow with their number."""

    def __init__(
        self,
        parameters: RefitIntervalEstimator,
        x: Float[np.ndarray, "datasets d points"],
        model: ResponseModel,
        method: str,
        failed: str,
        make_curve: Callable[[np.ndarray], Quantity] | None = None,
    ) -> None:
        """`make_curve` returns the quantity at some points; by default, the whole predictor."""
        self._model = model
        self._parameters = parameters
        self._x = x
        self._method = method
        self._failed = failed
        self._counts_failures = failed == "count"
        self._run = parameters.distribution.run
        self._job = self._run.job
        self._make_curve = make_curve or self._job.estimate.make_predictor_quantity
        self._shape = (self._job.estimate.dataset_count, x.shape[-1])
        self._pointwise_bands: dict[float, np.ndarray] = {}
        """By tail. The other kinds need them too, and they may take a double bootstrap."""

    @property
    def label(self) -> str:
        return f"{self._job.scheme.name} bootstrap"

    def compute_sd(self) -> np.ndarray:
        """Return the standard deviation of the refitted curves."""
        sd = np.empty(self._shape)
        for points, distribution in self._iterate_distributions():
            sd[:, points] = distribution.stderr
        return sd

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        if not simultaneous:
            return self._compute_pointwise_band(tail)
        return self._enclose_calibrated(self._compute_simultaneous_band(2 * tail), tail)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        check_draw_count(self._job.settings.n_resamples, tail, 1 - 2 * tail)
        unit_noise, inflation = self._draw_unit_noise(tail)
        # The draws allow for the error in one pooled sd, and a variance function has more.
        model = self._model
        pooled_t = compute_t_quantile(model.variance_df[:, None], 1 - tail)
        noise_sd = noise_sd * (compute_t_quantile(model.noise_df, 1 - tail) / pooled_t)
        noise_sd = np.broadcast_to(noise_sd, self._shape)
        center = np.empty(self._shape)
        band = np.empty((*self._shape, 2))
        for points, distribution in self._iterate_distributions():
            center[:, points] = distribution.estimate
            estimate = distribution.estimate[..., None]
            draws = distribution.get_ranked_draws(self._counts_failures)
            errors = _compute_prediction_errors(
                draws, estimate, noise_sd[:, points], unit_noise, inflation
            )
            offsets, _ = compute_quantile_limits(
                errors, np.array([tail, 1 - tail]), self._counts_failures
            )
            band[:, points] = np.where(
                distribution.is_unidentified[..., None], np.nan, estimate + offsets
            )
        # The confidence band may be wider than the refits' errors show, and the noise adds to it.
        quantiles = np.quantile(unit_noise, [tail, 0.5, 1 - tail], axis=-1)
        margins = np.diff(quantiles, axis=0).min(axis=0)[:, None] * noise_sd
        min_band = compute_least_band(self._compute_pointwise_band(tail), center, margins)
        return enclose_limits(band, min_band)

    def _iterate_curves(self) -> Iterator[tuple[slice, Quantity]]:
        plan = self._run.refit.plan
        assert isinstance(plan, SamplerPlan)
        values_per_point = self._shape[0] * max(
            self._job.settings.n_resamples, plan.problem.unit_count
        )
        for points in make_slices(
            self._shape[1], max(values_per_point, OUTER_COUNT * INNER_COUNT // 2)
        ):
            if self._job.estimate.get_fixed_points() is None:
                yield points, self._make_curve(self._x[..., points])
            else:
                yield points, QuantitySlice(self._make_curve(self._x), points)

    def _iterate_distributions(self) -> Iterator[tuple[slice, RefitDistribution]]:
        for points, curve in self._iterate_curves():
            yield points, RefitDistribution(self._run, curve)

    def _enclose_calibrated(self, band: np.ndarray, tail: float) -> np.ndarray:
        """Widen `band` to contain the pointwise one, where that is calibrated or widened."""
        methods = self._parameters.select_methods(self._method)
        if (is_widened := methods == "widened").any():
            band[is_widened] = self._stretch_as_pointwise(band, tail)[is_widened]
        estimate = self._job.estimate
        # Where few groups or tail rows matter, the pointwise band is the fit's own.
        may_be_analytic = estimate.data.groups is not None or not estimate.family.is_differentiable
        mask = is_widened | (methods == "calibrated") | (may_be_analytic and self._method == "auto")
        if mask.any():
            band[mask] = enclose_limits(band, self._compute_pointwise_band(tail))[mask]
        return band

    def _stretch_as_pointwise(self, band: np.ndarray, tail: float) -> np.ndarray:
        """Multiply the width of `band` by that of the pointwise band over that of the draws."""
        widths = np.empty((*self._shape, 1))
        for points, distribution in self._iterate_distributions():
            widths[:, points] = np.diff(
                compute_percentile_interval(distribution, tail, False).limits
            )
        with np.errstate(invalid="ignore"):
            factors = divide(np.diff(self._compute_pointwise_band(tail)), widths)
            stretched = band + np.diff(band) * (factors - 1) * np.array([-0.5, 0.5])
        return np.where(np.isfinite(stretched) & (factors > 1), stretched, band)

    def _compute_pointwise_band(self, tail: float) -> np.ndarray:
        if tail in self._pointwise_bands:
            return self._pointwise_bands[tail]
        parameters = self._parameters
        request = IntervalRequest(tail, self._method, self._failed)
        parameters.check_request(request)
        block_tails: Iterable[CalibratedTails | None] = repeat(None)
        if (mask := parameters.select_methods(self._method) == "calibrated").any():
            curves = (curve for _, curve in self._iterate_curves())
            block_tails = parameters.calibration.compute_tails(curves, tail, mask)
        band = np.empty((*self._shape, 2))
        for (points, distribution), tails in zip(
            self._iterate_distributions(), block_tails, strict=False
        ):
            estimator = RefitIntervalEstimator(
                distribution, parameters.calibration, parameters.selector
            )
            band[:, points] = estimator.compute_interval(request, tails).limits
        self._pointwise_bands[tail] = band
        return band

    def _compute_simultaneous_band(self, alpha: float) -> np.ndarray:
        """Return the band that entirely contains all but `alpha` of the standardised curves."""
        check_draw_count(self._job.settings.n_resamples, alpha, 1 - alpha)
        center, scale = np.empty((2, *self._shape))
        max_pivots: AnyArray = np.zeros((1, 1))
        studentizes = np.array([self._method == "studentized"])
        if self._method in ("auto", "calibrated"):
            # Within 2 or 3 groups, a refit's error can be 0 and its t statistic infinite.
            has_few = self._parameters.distribution.rests_on_few_units.any(axis=-1)
            has_few &= self._job.estimate.data.n_units >= MIN_RESAMPLED_GROUPS
            studentizes = self._parameters.selector.studentizes & ~has_few
        for points, distribution in self._iterate_distributions():
            errors = distribution.bias_and_sd[1][..., None]
            draws = distribution.get_ranked_draws(self._counts_failures)
            t = None
            if studentizes.any():
                t, stderr = distribution.compute_pivots(None)
                errors = np.where(studentizes[:, None, None], stderr, errors)
            max_pivots = _update_max_pivots(
                max_pivots, draws, distribution.estimate, errors, t, studentizes
            )
            center[:, points] = np.where(
                distribution.is_unidentified, np.nan, distribution.estimate
            )
            scale[:, points] = errors[..., 0]
        factor = compute_quantiles(
            max_pivots, np.array([1 - alpha]), np.array([False]), self._counts_failures
        )
        with np.errstate(invalid="ignore"):
            return make_symmetric_limits(center, np.where(np.isinf(factor), factor, factor * scale))

    def _draw_unit_noise(
        self, tail: float
    ) -> tuple[Float[np.ndarray, "datasets resamples"], np.ndarray]:
        """Return noise of scale 1 for each refit, and a factor for the error in the noise sd."""
        job = self._job
        estimate = job.estimate
        family = estimate.family
        assert isinstance(estimate, LinearizedEstimate) and isinstance(family, AdditiveFamily)
        rng = np.random.default_rng(job.settings.key.ravel())
        shape = self._run.results.status.shape
        noise = rng.standard_normal(shape)
        inflation = np.ones(shape)
        if not family.is_least_squares:
            noise = family.compute_noise_quantile(compute_normal_cdf(noise))
        if estimate.is_noise_sd_estimated and job.options.truth is None:
            df = np.where(estimate.df > 0, estimate.df, 1)[:, None]
            inflation = np.sqrt(df / rng.chisquare(df, shape))
        if job.scheme.draws_from_family or not estimate.is_noise_sd_estimated:
            return noise, inflation

        # A new residual is equally likely to fall in each gap between the sorted old ones.
        is_pooled = estimate.observed_noise.has_residual
        residuals = estimate.observed_noise.standardized_residuals
        if family.is_least_squares:
            residuals = residuals - compute_weighted_mean(residuals, is_pooled)
        levels = (rng.permutation(shape[1]) + 1) / (shape[1] + 1)
        empirical = compute_quantiles(residuals, levels, np.zeros(shape[1], bool), False)
        has_enough = is_pooled.sum(axis=-1, keepdims=True) >= compute_min_draw_count(tail)
        return np.where(has_enough, empirical, noise), np.where(has_enough, 1, inflation)


@run_where_stored
def _compute_prediction_errors(
    draws: np.ndarray,
    estimate: np.ndarray,
    noise_sd: np.ndarray,
    unit_noise: np.ndarray,
    inflation: np.ndarray,
) -> np.ndarray:
    return (noise_sd[..., None] * unit_noise[:, None] - (draws - estimate)) * inflation[:, None]


@run_where_stored
def _update_max_pivots(
    max_pivots: np.ndarray,
    draws: np.ndarray,
    estimate: np.ndarray,
    errors: np.ndarray,
    t: np.ndarray | None,
    studentizes: np.ndarray,
) -> np.ndarray:
    """Include some more points in each refit's largest deviation: `t`, or else over `errors`."""
    xp = get_namespace(draws, max_pivots, t)
    pivots = (draws - estimate[..., None]) / xp.where(errors > 0, errors, 1)
    if t is not None:
        pivots = xp.where(studentizes[:, None, None], t, pivots)
    return xp.maximum(max_pivots, abs(pivots).max(axis=1))
