"""An autoregressive model of a fit's working residuals, for ``"hac"`` and the sieve bootstrap.

A row's noise is a smooth scale times a stationary autoregression, whose innovations are
independent and each have their own sd. Residuals are less correlated than the noise, because the
fit absorbs part of it. So the autoregression is the one under which this design's residuals would
have the autocovariances that were observed.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.engine.host_blocks import run_host_blocks
from jaxreg.estimates.high_leverage import compute_pooling_weights
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.serial import RowBlock, compute_second_lag_weight, iterate_row_blocks
from jaxreg.numerics.autoregression import (
    compute_autocorrelations,
    compute_coefficients,
    compute_partials,
    whiten_series,
)
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.serial_filter import SerialFilter
from jaxreg.numerics.stacks import (
    apply_matrices,
    compute_binary_scale,
    compute_norm,
    divide,
    interleave_datasets,
    propagate_errors,
    select_datasets,
    sum_squares,
)

MAX_ORDER = 12
_MIN_RELATIVE_SCALE = 0.3
_MAX_LEVERAGE = 0.8
# With fewer rows for each parameter, one step does not converge to the unbiased autoregression.
_MIN_ROWS_FOR_ONE_STEP = 100
_STEP_COUNT = 3
# The asymptotic variance of the coefficients is multiplied by 1 plus this over the rows.
# It was chosen for coverage on the tuning designs of benchmarks/coverage/series.py.
_SMALL_SAMPLE_ROWS = 25
_DIFFERENCE_STEP = 0.01
# The fraction of the noise's variance that the residuals retain, relative to independent noise.
_MIN_RETAINED_VARIANCE = 0.4
_BISECTION_COUNT = 10


class _Autoregression(NamedTuple):
    """The model of data sets that have no unused row."""

    partials: Float[np.ndarray, "datasets k"]
    """The partial autocorrelations, which are 0 beyond a data set's order."""
    row_sd: Float[np.ndarray, "datasets n"]
    innovation_sd: Float[np.ndarray, "datasets n"]
    """With a mean square of 1."""


class _LaggedDesign(NamedTuple):
    """A design, and the products of its columns with those of 0, 1, ... rows later."""

    q: Float[np.ndarray, "datasets p n"]
    grams: Float[np.ndarray, "datasets lags p p"]


class SerialNoise:
    """The fitted model of each data set of a stack. Arrays of rows are 0 in the unused ones."""

    def __init__(
        self,
        linearization: Linearization,
        predictor: Float[np.ndarray, "datasets n"],
        is_uneven: Bool[np.ndarray, " datasets"],
    ) -> None:
        """Where `is_uneven`, the scale follows the fitted `predictor` and the leverage."""
        self._linearization = linearization
        shape = linearization.residuals.shape
        partials = np.zeros((shape[0], MAX_ORDER))
        self.row_sd: Float[np.ndarray, "datasets n"] = np.zeros(shape)
        self.innovation_sd: Float[np.ndarray, "datasets n"] = np.zeros(shape)
        """Each row's own, relative to their root mean square."""
        self._has_noise = (linearization.rss > 0) & (linearization.df > 0)
        arrays = linearization.q, linearization.residuals, predictor

        def fit_block(block: RowBlock) -> None:
            q, residuals, block_predictor = map(block.gather_rows, arrays)
            with limit_blas_threads():
                model = _fit_model(q, residuals, block_predictor, is_uneven[block.datasets])
            partials[block.datasets, : model.partials.shape[1]] = model.partials
            block.scatter_rows(model.row_sd, self.row_sd)
            block.scatter_rows(model.innovation_sd, self.innovation_sd)

        run_host_blocks(fit_block, self._blocks)
        self.partials: Float[np.ndarray, "datasets k"] = _trim_order(partials)
        """The partial autocorrelations, which are 0 beyond a data set's order."""

    @property
    def sd_inflation(self) -> Float[np.ndarray, " datasets"]:
        """The noise's sd over the residuals', since a fit absorbs more of a correlated noise."""
        linearization = self._linearization
        sd = np.sqrt(divide(sum_squares(self.row_sd), linearization.data.n_used))
        return np.fmax(divide(sd, linearization.residual_sd), 1)

    @cached_property
    def score_covariance(self) -> Float[np.ndarray, "datasets p p"]:
        """The covariance of ``q @ noise``."""
        return self._compute_covariance(self.partials)

    def compute_log_variance_errors(
        self, gradients: Float[np.ndarray, "datasets k p"]
    ) -> Float[np.ndarray, "datasets k"]:
        """Return the error in the log variance of each function of the scores, due to `partials`.

        Their errors are nearly independent of that of the innovations' variance.
        """
        sd = propagate_errors(gradients, self.score_covariance)
        log_ratios = [
            2 * np.log(np.nan_to_num(divide(propagate_errors(gradients, perturbed), sd), nan=1))
            for perturbed in self._perturbed_covariances
        ]
        return compute_norm(np.stack(log_ratios, axis=-1)) / _DIFFERENCE_STEP

    @cached_property
    def _perturbed_covariances(self) -> list[np.ndarray]:
        """`score_covariance`, with the coefficients moved along each independent error.

        Their covariance is the innovations' variance over n, times the inverse of the correlation
        matrix of k rows. The filter that whitens those rows is a factor of that inverse.
        """
        n = np.maximum(self._linearization.data.n_used, 1)
        coefficients = compute_coefficients(self.partials)
        variance = np.prod(1 - self.partials**2, axis=1)
        step = _DIFFERENCE_STEP * np.sqrt(variance * (1 + _SMALL_SAMPLE_ROWS / n) / n)
        order = self.partials.shape[1]
        directions = whiten_series(np.eye(order)[None], self.partials[:, None])
        limit = 1 - 0.5 / n[:, None]
        covariances = []
        for index in range(order):
            is_estimated = self.partials[:, index:].any(axis=1)
            moved = coefficients - (step * is_estimated)[:, None] * directions[..., index]
            partials = np.clip(compute_partials(moved), -limit, limit)
            marginal_ratio = variance / np.prod(1 - partials**2, axis=1)
            covariances.append(marginal_ratio[:, None, None] * self._compute_covariance(partials))
        return covariances

    def _compute_covariance(self, partials: np.ndarray) -> np.ndarray:
        q = self._linearization.q
        covariance = np.zeros((len(partials), q.shape[1], q.shape[1]))

        def compute_block(block: RowBlock) -> None:
            loadings = block.gather_rows(q) * block.gather_rows(self.row_sd)[:, None]
            serial_filter = SerialFilter(_trim_order(partials[block.datasets]), loadings.shape[-1])
            scores = serial_filter.apply_transpose(loadings)
            scores *= interleave_datasets(block.gather_rows(self.innovation_sd))[:, None]
            with limit_blas_threads(scores[0].size * q.shape[1]):
                covariance[block.datasets] = compute_gram(scores)

        run_host_blocks(compute_block, self._blocks)
        return covariance

    @cached_property
    def _blocks(self) -> list[RowBlock]:
        linearization = self._linearization
        used = linearization.data.used
        if not self._has_noise.all():
            used = used & self._has_noise[:, None]
        # They are larger than the cache, since `_estimate_partials` divides them by order.
        return list(iterate_row_blocks(used, len(self._has_noise), linearization.q[0].size // 8))


def _fit_model(
    q: np.ndarray, residuals: np.ndarray, predictor: np.ndarray, is_uneven: np.ndarray
) -> _Autoregression:
    scale = compute_binary_scale(residuals)[:, None].repeat(residuals.shape[1], axis=1)
    residuals = residuals / scale
    if (datasets := np.flatnonzero(is_uneven)).size:
        q = np.broadcast_to(q, (len(residuals), *q.shape[1:])).copy()
        subset = q[datasets], residuals[datasets]
        relative_scale = _estimate_scale(*subset, select_datasets(predictor, datasets))
        q[datasets], residuals[datasets] = _refit_with_scale(*subset, relative_scale)
        scale[datasets] *= relative_scale
    partials, residual_df = _estimate_partials(q, residuals)
    sd = np.sqrt(sum_squares(residuals) / residual_df)
    innovation_sd = _estimate_innovation_sd(residuals, partials, sum_squares(q.mT))
    return _Autoregression(partials, scale * sd[:, None], innovation_sd)


def _estimate_scale(q: np.ndarray, residuals: np.ndarray, predictor: np.ndarray) -> np.ndarray:
    """Regress |residual| on the predictor and the root of the leverage, relative to its mean."""
    leverage = sum_squares(q.mT)
    magnitudes = np.abs(residuals) / np.sqrt(1 - np.minimum(leverage, _MAX_LEVERAGE))
    magnitudes /= magnitudes.mean(axis=-1, keepdims=True)
    covariates = np.stack(np.broadcast_arrays(predictor, np.sqrt(leverage)), axis=1)
    covariates /= compute_binary_scale(covariates)[..., None]
    deviations = covariates - covariates.mean(axis=-1, keepdims=True)
    norms = compute_norm(deviations)
    deviations /= np.where(norms > 1e-11 * compute_norm(covariates), norms, np.inf)[..., None]
    # The small ridge is for covariates that are constant or collinear.
    gram = deviations @ deviations.mT + 1e-6 * np.eye(2)
    slopes = np.linalg.solve(gram, deviations @ magnitudes[..., None])
    return np.maximum(1 + (slopes.mT @ deviations)[:, 0], _MIN_RELATIVE_SCALE)


def _refit_with_scale(
    q: np.ndarray, residuals: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `q` and `residuals` of the weighted fit in which each row has the sd `scale`."""
    penalty = np.eye(q.shape[1]) - q @ q.mT
    weighted_q = q / scale[:, None]
    factor = np.linalg.cholesky(weighted_q @ weighted_q.mT + penalty)
    inverse_factor = np.linalg.inv(factor)
    gradient = apply_matrices(q, residuals / scale**2) - apply_matrices(q, residuals)
    weighted_q = inverse_factor @ weighted_q
    step = apply_matrices(inverse_factor, gradient)
    return weighted_q, residuals / scale - apply_matrices(weighted_q.mT, step)


def _estimate_partials(q: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the partials, and the expected sum of squared residuals for noise of variance 1."""
    _, p, n = q.shape
    lags = range(min(max(int(math.sqrt(n) / 2.5), 1), MAX_ORDER) + 1)
    series = residuals[:, None]
    observed = _solve_yule_walker(_sum_lagged_products(series, series, lags))
    independent = -_sum_lagged_products(q, q, lags)
    independent[:, 0] += n
    limit = 1 - 1 / n
    initial = np.clip(observed - _solve_yule_walker(independent), -limit, limit)
    orders = _select_orders(initial, n)
    result = np.zeros((len(orders), orders.max()))
    residual_df = np.empty(len(orders))
    for order in np.unique(orders).tolist():
        datasets = np.flatnonzero(orders == order)
        subset_q = q if len(datasets) == len(orders) else select_datasets(q, datasets)
        grams = [subset_q[..., : n - lag] @ subset_q[..., lag:].mT for lag in lags[: order + 1]]
        design = interleave_datasets(_LaggedDesign(subset_q, np.stack(grams, axis=1)))
        target = observed[datasets, :order]
        partials = initial[datasets, :order]
        for _ in range(1 if n >= _MIN_ROWS_FOR_ONE_STEP * p else _STEP_COUNT):
            expected = _solve_yule_walker(_compute_expected_sums(design, partials))
            partials = np.clip(partials + target - expected, -limit, limit)
        # Matching expected sums leaves the bias of their ratio, which is of this order.
        partials = np.minimum(partials + np.maximum(partials, 0) / n, limit)
        result[datasets, :order], residual_df[datasets] = _limit_correction(
            design, target, partials
        )
    return result, residual_df


def _limit_correction(
    design: _LaggedDesign, observed: np.ndarray, corrected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shrink `corrected` toward `observed` until the residuals retain `_MIN_RETAINED_VARIANCE`.

    Near a unit root the residuals hardly depend on the partials, whereas the noise's variance
    diverges. Also return the expected sum of squared residuals.
    """
    _, p, n = design.q.shape
    design = design._replace(grams=design.grams[:, :1])
    min_df = _MIN_RETAINED_VARIANCE * (n - p)
    df = _compute_expected_sums(design, corrected)[:, 0]
    datasets = np.flatnonzero(df < min_df)
    if not datasets.size:
        return corrected, df
    design, lower, upper = select_datasets((design, observed, corrected), datasets)
    for _ in range(_BISECTION_COUNT):
        midpoint = (lower + upper) / 2
        midpoint_df = _compute_expected_sums(design, midpoint)
        lower = np.where(midpoint_df < min_df, lower, midpoint)
        upper = np.where(midpoint_df < min_df, midpoint, upper)
        corrected[datasets] = midpoint
        df[datasets] = midpoint_df[:, 0]
    return corrected, df


def _select_orders(partials: np.ndarray, n: int) -> Int[np.ndarray, " datasets"]:
    """Select an order of at least 1, by a penalised likelihood.

    A negative partial narrows the intervals of smooth regressors, so it pays the penalty of BIC. A
    positive one pays half that, and less at lag 2, as far as the test for correlation reads it.
    """
    penalties = np.full(partials.shape[1], math.log(n) / 2)
    penalties[1:2] *= 1 - compute_second_lag_weight(n)
    gains = -n * np.log1p(-(partials**2)) - np.where(partials > 0, penalties, math.log(n))
    return gains.cumsum(axis=1).argmax(axis=1) + 1


def _compute_expected_sums(design: _LaggedDesign, partials: np.ndarray) -> np.ndarray:
    """Return the expected sums of the residuals' lagged products, at the lags of `design`.

    With R the correlations of the noise, the residuals' covariance is (I - qᵀq) R (I - qᵀq).
    """
    q, grams = design
    n = q.shape[-1]
    lag_count = grams.shape[1]
    serial_filter = SerialFilter(partials, n)
    loadings = serial_filter.apply_transpose(q)
    score_covariance = compute_gram(loadings)
    sums = (n - np.arange(lag_count)) * compute_autocorrelations(partials, lag_count)
    sums += np.einsum("dkij,dij->dk", grams, score_covariance)
    sums[:, 0] -= 2 * np.einsum("dii->d", score_covariance)
    if lags := range(1, lag_count):
        correlated = serial_filter.apply_factor(loadings)
        sums[:, 1:] -= _sum_lagged_products(q, correlated, lags)
        sums[:, 1:] -= _sum_lagged_products(correlated, q, lags)
    return sums


def _estimate_innovation_sd(
    residuals: np.ndarray, partials: np.ndarray, leverage: np.ndarray
) -> np.ndarray:
    """Return each row's absolute innovation; or the pooled one, as far as the fit hides that."""
    squares = whiten_series(residuals, partials) ** 2
    observed_fraction = np.ones_like(squares) - compute_pooling_weights(leverage)
    # The first row also holds the level that the series inherits, which a fit absorbs.
    observed_fraction[:, 0] *= np.prod(1 - partials**2, axis=1)
    squares *= observed_fraction / (1 - np.minimum(leverage, _MAX_LEVERAGE))
    variances = divide(
        squares * observed_fraction.sum(axis=-1)[:, None], squares.sum(axis=-1)[:, None]
    )
    return np.sqrt(np.nan_to_num(variances + 1 - observed_fraction, nan=1))


def _sum_lagged_products(left: np.ndarray, right: np.ndarray, lags: range) -> np.ndarray:
    n = left.shape[-1]
    sums = [np.einsum("...ji,...ji->...", left[..., : n - lag], right[..., lag:]) for lag in lags]
    return np.stack(sums, axis=-1)


def _solve_yule_walker(sums: Float[np.ndarray, "datasets k+1"]) -> Float[np.ndarray, "datasets k"]:
    """Return the partial autocorrelations of these autocovariances, by Levinson's recursion."""
    coefficients = sums[:, :0]
    variance = sums[:, 0]
    partials = []
    for lag in range(1, sums.shape[1]):
        covariance = sums[:, lag] - np.vecdot(coefficients, sums[:, lag - 1 : 0 : -1])
        partial = np.clip(np.nan_to_num(divide(covariance, variance)), -1, 1)[:, None]
        coefficients = np.hstack([coefficients - partial * coefficients[:, ::-1], partial])
        variance = variance * (1 - partial[:, 0] ** 2)
        partials.append(partial)
    return np.hstack(partials)


def _trim_order(partials: np.ndarray) -> np.ndarray:
    """Drop the lags after the last that any data set uses, but keep one."""
    return partials[:, : np.flatnonzero(partials.any(axis=0)).max(initial=0) + 1]
