"""The noise of new rows as a fit's residuals show it, for default prediction bands."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.predictors import Predictors
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.estimates.variance_function import (
    NoiseFeatures,
    VarianceFunction,
    fit_variance_function,
)
from jaxreg.families.generative import AdditiveFamily
from jaxreg.families.glm import FixedVarianceFamily
from jaxreg.families.overdispersion import Overdispersion
from jaxreg.numerics.stacks import (
    compute_weighted_mean,
    divide,
    make_slices,
    select_datasets,
    sum_by_group,
    sum_squares,
)
from jaxreg.solvers.sandwich import FULL_LEVERAGE

# The minimum share of a residual's variance that is attributed to its own row's noise.
_MIN_NOISE_SHARE = 1 / 16
# Above this mean share, a correction is not worth a second fit.
_MAX_CORRECTED_SHARE = 0.998
# How many binomial sds a family's quantile may be from the residuals'. A robust family's
# distribution is a working assumption, so its tolerance is smaller.
_LEAST_SQUARES_TOLERANCE = 2.5
_ROBUST_TOLERANCE = 1.0
_VALUES_PER_ROW = 32


class _FittedBlock(NamedTuple):
    """The variance function of some data sets, relative to the noise sd that their fits report."""

    datasets: Int[np.ndarray, " count"]
    function: VarianceFunction
    residual_ratio: Float[np.ndarray, "count n"]
    """The sd of each residual, which includes any error that noisier rows cause in the fit."""


class ObservedNoise:
    """How the noise departs from the model's, where `diagnosis` says so. Every member is lazy."""

    def __init__(self, estimate: FittedData, diagnosis: Diagnosis) -> None:
        self._estimate = estimate
        self._diagnosis = diagnosis
        self._linearization = diagnosis.linearization
        family = estimate.family
        self._is_robust = family.has_noise_sd and not family.is_least_squares

    @cached_property
    def overdispersion(self) -> Overdispersion | None:
        """The excess variance of counts, or None if no data set has any."""
        estimate = self._estimate
        family = estimate.family
        if not (isinstance(family, FixedVarianceFamily) and self._diagnosis.is_overdispersed.any()):
            return None
        return Overdispersion.estimate(
            family, estimate.data, estimate.fitted, estimate.df, self._diagnosis.is_overdispersed
        )

    @cached_property
    def has_residual(self) -> Bool[np.ndarray, "datasets n"]:
        """Which rows say anything of the noise."""
        has_residual = self._estimate.data.used & (self._linearization.leverage < FULL_LEVERAGE)
        return has_residual & ~self._estimate.failed[:, None]

    @cached_property
    def standardized_residuals(self) -> Float[np.ndarray, "datasets n"]:
        """Each residual over its scale, as a sample of the noise; NaN unless `has_residual`."""
        residuals = np.where(self.has_residual, self._residuals, np.nan)
        for block in self._blocks:
            residuals[block.datasets] /= block.residual_ratio
        return residuals

    @cached_property
    def pooled_df(self) -> Float[np.ndarray, "datasets 1"]:
        """The degrees of freedom of one variance for all rows, which groups may reduce."""
        data = self._estimate.data
        df = np.where(self._estimate.df > 0, self._estimate.df, np.nan)
        if data.groups is None:
            return df[:, None]
        squares = np.nan_to_num(self.standardized_residuals) ** 2
        deviations = squares - self.has_residual * compute_weighted_mean(squares, self.has_residual)
        variance = sum_squares(sum_by_group(deviations, data.groups))
        group_df = divide(2 * squares.sum(axis=-1) ** 2, variance) * (1 - divide(1, data.n_units))
        return np.minimum(np.fmax(group_df, data.n_units - 1), df)[:, None]

    def compute_ratio_and_df(
        self, points: Predictors, predictor: np.ndarray
    ) -> tuple[Float[np.ndarray, "datasets m"], Float[np.ndarray, "datasets m"]]:
        """Return the noise sd at `points` over the fit's, and its degrees of freedom."""
        if not self._blocks:
            return np.ones((1, 1)), self.pooled_df
        family = self._estimate.family
        mean = family.compute_mean(predictor)
        ratio = np.ones(mean.shape)
        df = np.repeat(self.pooled_df, mean.shape[-1], axis=-1)
        for datasets, function, _ in self._blocks:
            features = self._build_features(points, mean, datasets)
            for chunk in make_slices(mean.shape[-1], _VALUES_PER_ROW * len(datasets)):
                # Another family's variance already grows with its mean, outside the rows too.
                ratio[datasets, chunk], function_df = function.compute_sd_and_df(
                    NoiseFeatures(*(values[..., chunk] for values in features)),
                    extrapolates=family.has_noise_sd,
                )
                df[datasets, chunk] = np.minimum(df[datasets, chunk], function_df)
        return ratio, df

    def compute_quantile_bounds(self, tail: float) -> Float[np.ndarray, "2 datasets 1"]:
        """Return confidence limits for the quantile of |noise| that leaves twice `tail` above it.

        They are order statistics, and are 0 or infinite where the rows are too few.
        """
        magnitudes = np.sort(np.abs(self.standardized_residuals))
        counts = self.has_residual.sum(axis=-1, keepdims=True)
        unit_counts = np.maximum(self._estimate.data.n_units[:, None], 1)
        tolerance = _ROBUST_TOLERANCE if self._is_robust else _LEAST_SQUARES_TOLERANCE
        margin = tolerance * np.sqrt(2 * tail * (1 - 2 * tail) / unit_counts)
        center = (1 - 2 * tail) * (counts + 1)
        ranks = np.stack([np.floor(center - margin * counts), np.ceil(center + margin * counts)])
        indices = np.maximum(np.minimum(ranks, counts) - 1, 0).astype(int)
        bounds = np.take_along_axis(magnitudes[None], indices, axis=-1)
        is_informative = (ranks >= 1) & self._diagnosis.is_testable[:, None] & (bounds > 0)
        is_informative[1] &= ranks[1] <= counts
        return np.where(is_informative, bounds, np.reshape([0, np.inf], (2, 1, 1)))

    def compute_fit_variances(self, q: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return the variance of each fitted value, if the rows have these `variances`."""
        return np.einsum("dpn,dpn->dn", (q * variances[:, None]) @ q.mT @ q, q)

    @cached_property
    def _residuals(self) -> Float[np.ndarray, "datasets n"]:
        """Working residuals, corrected for leverage, over the fit's scale; 0 if there is none."""
        linearization = self._linearization
        inflation = np.where(self.has_residual, 1 - linearization.leverage, 1) ** -0.5
        residuals = linearization.residuals * inflation
        scale = linearization.noise_sd
        if self._is_robust:
            # A robust fit follows each row only as far as that row's bounded score.
            residuals += self._estimate.weighted_residuals - linearization.residuals
            scale = self._estimate.noise_sd
        is_defined = self.has_residual & (scale > 0)[:, None]
        return np.where(is_defined, divide(residuals, scale[:, None]), 0)

    @cached_property
    def _blocks(self) -> list[_FittedBlock]:
        datasets = np.flatnonzero(self._diagnosis.needs_variance_function)
        if not datasets.size:
            return []
        datasets = datasets[self._residuals[datasets].any(axis=-1)]
        _, column_count, row_count = self._estimate.data.x.values.shape
        cost = (_VALUES_PER_ROW + column_count) * (row_count + _VALUES_PER_ROW)
        return [self._fit_block(datasets[block]) for block in make_slices(len(datasets), cost)]

    def _fit_block(self, datasets: np.ndarray) -> _FittedBlock:
        estimate = self._estimate
        data = estimate.data
        features = self._build_features(data.x, estimate.fitted / data.row_sizes, datasets)
        residuals = self._residuals[datasets]
        used = self.has_residual[datasets]
        function = fit_variance_function(features, residuals, used, data.groups)
        if self._is_robust:
            assert isinstance(estimate.family, AdditiveFamily)
            magnitudes = np.where(used, np.abs(residuals) / function.row_sd, np.nan)
            median = np.nanmedian(magnitudes, axis=-1, keepdims=True)
            factor = median / estimate.family.compute_noise_quantile(np.array(0.75))
            function = function.rescale_sd(np.where(factor > 0, factor, 1))
            return _FittedBlock(datasets, function, function.row_sd)
        # Where the noise is small, a residual is partly the error that noisier rows cause in the
        # fit. A band adds that error itself, so it must not count as noise too.
        q, leverage = select_datasets(
            (self._linearization.solution.compact_q, self._linearization.leverage), datasets
        )
        variances = function.row_sd**2
        fit_variances = self.compute_fit_variances(q, variances)
        shares = np.clip(1 + leverage - fit_variances / variances, _MIN_NOISE_SHARE, 1)
        shares[compute_weighted_mean(shares, used)[:, 0] > _MAX_CORRECTED_SHARE] = 1
        if (shares == 1).all():
            return _FittedBlock(datasets, function, function.row_sd)
        corrected = fit_variance_function(features, residuals * np.sqrt(shares), used, data.groups)
        return _FittedBlock(datasets, corrected, function.row_sd)

    def _build_features(
        self, points: Predictors, mean: np.ndarray, datasets: np.ndarray
    ) -> NoiseFeatures:
        variables = points.values if self._estimate.data.x.inputs is None else points.variables
        variables, indicators = (
            np.broadcast_to(values, (len(datasets), *values.shape[1:]))
            for values in select_datasets(
                (variables, points.values[:, self._is_indicator]), datasets
            )
        )
        return NoiseFeatures(np.concatenate([mean[datasets, None], variables], axis=1), indicators)

    @cached_property
    def _is_indicator(self) -> Bool[np.ndarray, " columns"]:
        """Which columns of a formula encode its categories."""
        x = self._estimate.data.x
        if x.inputs is None:
            return np.zeros(len(x.names), bool)
        return np.isin(np.nan_to_num(x.values), (-1, 0, 1)).all(axis=(0, 2))


class PointNoise:
    """An `ObservedNoise` at the points of one prediction, as its `NoiseEvidence`."""

    def __init__(self, noise: ObservedNoise, points: Predictors, predictor: np.ndarray) -> None:
        self._noise = noise
        self._points = points
        self._predictor = predictor

    @property
    def overdispersion(self) -> Overdispersion | None:
        return self._noise.overdispersion

    @cached_property
    def ratio_and_df(self) -> tuple[np.ndarray, np.ndarray]:
        return self._noise.compute_ratio_and_df(self._points, self._predictor)

    def compute_quantile_bounds(self, tail: float) -> np.ndarray:
        return self._noise.compute_quantile_bounds(tail)
