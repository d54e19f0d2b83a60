"""A smooth estimate of how the noise sd varies with the predictors and with the mean.

The log of the sd is a sum of smooth terms, fitted to the absolute residuals by quasi-likelihood.
Each term has a Gaussian prior whose variance is estimated too, so that one without evidence
vanishes. No term depends on the origin, the scale or the sign of its variable.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import compute_weighted_mean, divide, sum_by_group, sum_squares

_MAX_VARIABLES = 6
_MAX_INDICATORS = 64
_FREQUENCIES = np.arange(2, 7)
_ITERATIONS = 30
# In mean absolute residuals, of which 4 are 3.2 Gaussian sds. It bounds an outlier's influence.
_MAX_RESIDUAL = 4.0
_MIN_RESIDUAL = 1e-6
# The variance of an absolute Gaussian value, over its squared mean.
_GAUSSIAN_DISPERSION = np.pi / 2 - 1
_MIN_PRIOR_VARIANCE = 1e-4
_MIN_MONOTONE_VARIANCE = 32.0
_FLAT_PRIOR_VARIANCE = 1e4
_MIN_DF = 3
# The posterior variance of a log sd omits the errors in the prior variances and in the residuals.
_DF_FACTOR = 0.6
_FLOOR_QUANTILE = 0.01
_FLOOR_FRACTION = 0.25


class NoiseFeatures(NamedTuple):
    """What the noise of some rows may depend on."""

    variables: Float[np.ndarray, "datasets k n"]
    """The mean or its predictor, followed by the numeric inputs."""
    indicators: Float[np.ndarray, "datasets m n"]
    """The columns that encode categories."""


class _Warp(NamedTuple):
    """Logs of a variable's distances from two points just outside its range, as its coordinates.

    They stretch an end of the range where rows are dense, as the log of a positive variable does.
    """

    lower: Float[np.ndarray, "datasets k 1"]
    median: Float[np.ndarray, "datasets k 1"]
    upper: Float[np.ndarray, "datasets k 1"]
    inner_lower: Float[np.ndarray, "datasets k 1"]
    """The second smallest value. One row says little, so predictions extrapolate from here."""
    inner_upper: Float[np.ndarray, "datasets k 1"]
    margins: Float[np.ndarray, "datasets k 2 1"]
    """The distances of the two points from the range, as fractions of it."""

    @classmethod
    def from_rows(cls, variables: np.ndarray, used: np.ndarray) -> Self:
        values = np.sort(np.where(used[:, None] & np.isfinite(variables), variables, np.nan))
        last = np.maximum(np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True) - 1, 0)
        ranks = np.stack([0 * last, np.minimum(last // 2, 1), last // 4, last // 2])
        lower, inner_lower, quartile_1, below, upper, inner_upper, quartile_3, above = (
            np.nan_to_num(np.take_along_axis(values, rank, axis=-1))
            for rank in (*ranks, *(last - ranks))
        )
        # A range at the level of rounding errors is no variation.
        span = np.where(upper - lower > 1e-13 * np.abs(upper), upper - lower, np.inf)
        margins = []
        for end, quartile in ((lower, quartile_1), (upper, quartile_3)):
            distances = np.abs(values - end) / span
            nearest = np.where(distances > 1e-4, distances, 1).min(axis=-1, keepdims=True)
            fraction = np.clip(np.abs(quartile - end) / span, nearest, 1)
            margins.append(fraction / (4 - 3.9 * fraction))
        upper = np.where(np.isinf(span), lower, upper)
        return cls(
            lower, (below + above) / 2, upper, inner_lower, inner_upper, np.stack(margins, axis=2)
        )

    def select_variables(self, indices: Int[np.ndarray, "datasets k"]) -> "_Warp":
        datasets = np.arange(len(indices))[:, None]
        return _Warp(*(array[datasets, indices] for array in self))

    def compute_coordinates(self, variables: np.ndarray) -> Float[np.ndarray, "datasets k 2 n"]:
        """Return both logs, scaled to run from 0 to 1 over the range and constant outside it."""
        variables = np.where(np.isnan(variables), self.median, variables)
        span = np.where(self.upper > self.lower, self.upper - self.lower, np.inf)
        fractions = (np.clip(variables, self.lower, self.upper) - self.lower) / span
        distances = np.stack([fractions, 1 - fractions], axis=2)
        return np.log1p(distances / self.margins) / np.log1p(1 / self.margins)

    def compute_terms(self, variables: np.ndarray) -> Float[np.ndarray, "datasets columns n"]:
        """Return each variable's two monotone columns, and then its cosines."""
        coordinates = self.compute_coordinates(variables)
        position = (coordinates[:, :, :1] + 1 - coordinates[:, :, 1:]) / 2
        frequencies = _FREQUENCIES[:, None]
        cosines = np.cos(np.pi * frequencies * position) / frequencies**1.5
        terms = np.concatenate([coordinates, cosines], axis=2)
        return terms.reshape(len(terms), -1, terms.shape[-1])

    def split_overshoot(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Clip to the inner range. Also return each excess, over its end's distance to `median`."""
        ends = np.clip(variables, self.inner_lower, self.inner_upper)
        scale = np.maximum(np.abs(ends - self.median), (self.inner_upper - self.inner_lower) / 4)
        return ends, np.nan_to_num(np.abs(variables - ends) / np.where(scale > 0, scale, np.inf))


class _Basis(NamedTuple):
    """The columns of the log sd: a constant, the terms of some variables, and some indicators."""

    variable_indices: Int[np.ndarray, "datasets k"]
    warp: _Warp
    indicator_indices: Int[np.ndarray, "datasets m"]

    @classmethod
    def from_rows(cls, features: NoiseFeatures, magnitudes: np.ndarray, used: np.ndarray) -> Self:
        """Keep the variables that best predict `magnitudes`, and the most frequent indicators."""
        warp = _Warp.from_rows(features.variables, used)
        scores = np.zeros(warp.lower.shape[:2])
        if scores.shape[1] > _MAX_VARIABLES:
            deviations = np.where(used, magnitudes - compute_weighted_mean(magnitudes, used), 0)
            for index in range(scores.shape[1]):
                single = warp.select_variables(np.full((len(scores), 1), index))
                terms = single.compute_terms(features.variables[:, index, None])[:, :3]
                terms = (terms - compute_weighted_mean(terms, used[:, None])) * used[:, None]
                products = (terms @ deviations[..., None])[..., 0]
                scores[:, index] = (products**2 / (sum_squares(terms) + 1e-9)).max(axis=-1)
        counts = ((features.indicators != 0) & used[:, None]).sum(axis=-1)
        variable_indices = np.argsort(-scores, kind="stable")[:, :_MAX_VARIABLES]
        indicator_indices = np.argsort(-counts, kind="stable")[:, :_MAX_INDICATORS]
        return cls(variable_indices, warp.select_variables(variable_indices), indicator_indices)

    @property
    def term_labels(self) -> Int[np.ndarray, " columns"]:
        """Equal for the columns that share a prior variance, and odd for the monotone ones."""
        pattern = np.repeat([1, 2], [2, len(_FREQUENCIES)])
        labels = (2 * np.arange(self.variable_indices.shape[1])[:, None] + pattern).ravel()
        return np.r_[0, labels, np.full(self.indicator_indices.shape[1], -2)]

    @property
    def min_prior_variances(self) -> Float[np.ndarray, " columns"]:
        """The noise is known to vary, so monotone terms are never shrunk away entirely."""
        monotone = _MIN_MONOTONE_VARIANCE / self.variable_indices.shape[1] ** 3
        return np.where(self.term_labels % 2, monotone, 0) + _MIN_PRIOR_VARIANCE

    def select_features(self, features: NoiseFeatures) -> NoiseFeatures:
        return NoiseFeatures(
            np.take_along_axis(features.variables, self.variable_indices[..., None], axis=1),
            np.take_along_axis(features.indicators, self.indicator_indices[..., None], axis=1),
        )

    def compute_columns(self, selected: NoiseFeatures) -> Float[np.ndarray, "datasets columns n"]:
        terms = self.warp.compute_terms(selected.variables)
        constant = np.ones_like(terms[:, :1])
        return np.concatenate([constant, terms, np.nan_to_num(selected.indicators)], axis=1)


class VarianceFunction(NamedTuple):
    """The noise sd of each data set of a stack, as a function of `NoiseFeatures`."""

    basis: _Basis
    coefficients: Float[np.ndarray, "datasets 1 columns"]
    covariance: Float[np.ndarray, "datasets columns columns"]
    """The posterior covariance of `coefficients`."""
    row_sd: Float[np.ndarray, "datasets n"]
    """The sd at the rows that it was fitted to. Their residuals over it have a mean square of 1."""
    sd_bounds: Float[np.ndarray, "2 datasets 1"]
    """Limits on the smooth terms, which bounded scores do not constrain at an outlying x."""

    def rescale_sd(self, factor: Float[np.ndarray, "datasets 1"]) -> "VarianceFunction":
        """Return the function times `factor`."""
        coefficients = self.coefficients.copy()
        coefficients[..., 0] += np.log(factor)
        bounds = self.sd_bounds * factor
        return self._replace(
            coefficients=coefficients, row_sd=self.row_sd * factor, sd_bounds=bounds
        )

    def compute_sd_and_df(
        self, features: NoiseFeatures, extrapolates: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sd at some points, and the degrees of freedom of that estimate.

        Beyond the second most extreme row it is constant, except that one which was rising
        continues linearly if `extrapolates`.
        """
        warp = self.basis.warp
        selected = self.basis.select_features(features)
        ends, overshoot = warp.split_overshoot(selected.variables)
        columns = self.basis.compute_columns(selected._replace(variables=ends))
        sd = np.clip(np.exp(self.coefficients @ columns)[:, 0], *self.sd_bounds)
        log_variance = np.einsum("dcn,dcn->dn", self.covariance @ columns, columns)
        distance = overshoot.max(axis=1, keepdims=True)
        if extrapolates and distance.any():
            inner = ends + (warp.median - ends) * overshoot / np.where(distance > 0, distance, 1)
            inner_columns = self.basis.compute_columns(selected._replace(variables=inner))
            inner_sd = np.clip(np.exp(self.coefficients @ inner_columns)[:, 0], *self.sd_bounds)
            sd += np.maximum(sd - inner_sd, 0) * distance[:, 0]
        return sd, np.maximum(divide(_DF_FACTOR / 2, log_variance), _MIN_DF)


def fit_variance_function(
    features: NoiseFeatures,
    residuals: Float[np.ndarray, "datasets n"],
    used: Bool[np.ndarray, "datasets n"],
    groups: Int[np.ndarray, " n"] | None = None,
) -> VarianceFunction:
    """Fit the sd of `residuals`, which are not all 0. Rows of one of `groups` may be dependent."""
    used = np.broadcast_to(used, residuals.shape)
    magnitudes = np.where(used, np.abs(residuals), 0)
    unit = compute_weighted_mean(magnitudes, used)
    magnitudes = np.maximum(magnitudes / unit, _MIN_RESIDUAL)
    basis = _Basis.from_rows(features, np.minimum(magnitudes, _MAX_RESIDUAL), used)
    columns = basis.compute_columns(basis.select_features(features))
    # A term without evidence is selected about as rarely among many variables as for one.
    penalty = 1 + np.log(max(features.variables.shape[1] - 1, 1))
    with limit_blas_threads(columns[0].size):
        coefficients, covariance = _solve_coefficients(
            columns * used[:, None], magnitudes, basis, penalty, groups
        )
    scale = np.exp(coefficients @ columns)[:, 0]
    bounds = _compute_scale_bounds(scale, magnitudes, used)
    scale = np.clip(scale, *bounds)
    # An outlying row whose scale is far too small must not set the level of all the others.
    ratios = np.minimum(magnitudes / scale, np.maximum(magnitudes, 2 * _MAX_RESIDUAL))
    level = unit * np.sqrt(compute_weighted_mean(ratios**2, used))
    return VarianceFunction(basis, coefficients, covariance, scale, bounds).rescale_sd(level)


def _compute_scale_bounds(
    scale: np.ndarray, magnitudes: np.ndarray, used: np.ndarray
) -> Float[np.ndarray, "2 datasets 1"]:
    """Return a fraction of a low quantile of `scale`, and the largest of `magnitudes`."""
    ranks = (_FLOOR_QUANTILE * used.sum(axis=-1, keepdims=True)).astype(int)
    quantile = np.take_along_axis(np.sort(np.where(used, scale, np.inf)), ranks, axis=-1)
    return np.stack([_FLOOR_FRACTION * quantile, magnitudes.max(axis=-1, keepdims=True)])


def _solve_coefficients(
    columns: Float[np.ndarray, "datasets columns n"],
    magnitudes: Float[np.ndarray, "datasets n"],
    basis: _Basis,
    penalty: float,
    groups: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Alternate Fisher scoring with MacKay's update of the prior variances, over `penalty`.

    The information of a log scale is constant, so one Gram matrix serves every step. A fixed
    number of steps gives each data set of a stack the result that it would get alone.
    """
    used = columns[:, 0]
    row_counts = used.sum(axis=-1)[:, None, None]
    gram = columns @ columns.mT
    identity = np.eye(gram.shape[-1])
    same_term = (basis.term_labels[:, None] == basis.term_labels).astype(float)
    coefficients = np.zeros(gram[:, :1].shape)
    prior_variances = np.full(coefficients.shape, 4.0)
    covariance = gram
    for _ in range(_ITERATIONS):
        ratios = magnitudes * np.exp(-coefficients @ columns)[:, 0]
        scores = (np.minimum(ratios, _MAX_RESIDUAL) - 1) * used
        total = sum_squares(scores)
        if groups is not None:
            total = np.maximum(total, sum_squares(sum_by_group(scores, groups)))
        dispersion = np.maximum(total[:, None, None] / row_counts, _GAUSSIAN_DISPERSION)
        prior_variances[..., 0] = _FLAT_PRIOR_VARIANCE
        covariance = np.linalg.inv(gram / dispersion + identity / prior_variances)
        target = coefficients @ gram + scores[:, None] @ columns.mT
        coefficients = target / dispersion @ covariance
        effective_counts = 1 - np.einsum("dii->di", covariance)[:, None] / prior_variances
        prior_variances = np.clip(
            coefficients**2 @ same_term / np.maximum(penalty * effective_counts @ same_term, 1e-9),
            basis.min_prior_variances,
            _FLAT_PRIOR_VARIANCE,
        )
    return coefficients, covariance
