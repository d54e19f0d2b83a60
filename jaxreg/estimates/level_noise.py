"""The noise of new rows of a global fit, whose levels may each have their own."""

__lazy_modules__ = ["scipy.special"]

from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy.special import digamma, polygamma

from jaxreg.data.predictors import Predictors
from jaxreg.estimates.level_diagnosis import LevelDiagnosis
from jaxreg.estimates.observed_noise import ObservedNoise
from jaxreg.estimates.uncertainty import MIN_DF
from jaxreg.numerics.stacks import compute_weighted_mean
from jaxreg.solvers.block_least_squares import compute_level_grams

_MIN_PRIOR_DF = 0.1
# A few levels say little of how alike levels are.
_MAX_PRIOR_DF_PER_LEVEL = 2


class LevelNoise(ObservedNoise):
    """The variance function of all the rows, times a factor for each level."""

    _diagnosis: LevelDiagnosis

    @cached_property
    def standardized_residuals(self) -> np.ndarray:
        ratios = self._level_ratio_and_df[0][:, self._diagnosis.solution.codes]
        return self._pooled_residuals / ratios

    def compute_ratio_and_df(
        self, points: Predictors, predictor: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        ratio, df = super().compute_ratio_and_df(points, predictor)
        level_ratio, level_df = self._level_ratio_and_df
        codes = points.values[0, -1].astype(int)
        return ratio * level_ratio[:, codes], np.minimum(df, level_df[:, codes])

    def compute_fit_variances(self, q: np.ndarray, variances: np.ndarray) -> np.ndarray:
        solution = self._diagnosis.solution
        shared = solution.layout.shared
        meat = compute_level_grams(q, solution.codes, variances)
        meat[..., shared, shared] = meat[..., shared, shared].sum(axis=1, keepdims=True)
        terms = [
            q[:, index] * np.einsum("dnj,djn->dn", meat[:, solution.codes, index], q)
            for index in range(q.shape[1])
        ]
        return np.sum(terms, axis=0)

    @cached_property
    def _is_indicator(self) -> np.ndarray:
        return np.zeros(len(self._estimate.data.x.names), bool)

    @cached_property
    def _pooled_residuals(self) -> np.ndarray:
        return ObservedNoise.standardized_residuals.func(self)

    @cached_property
    def _level_ratio_and_df(self) -> tuple[Float[np.ndarray, "datasets levels"], np.ndarray]:
        """Each level's sd, shrunk toward the others' as far as they are alike (Smyth 2004)."""
        diagnosis = self._diagnosis
        shares = (1 - self._linearization.leverage) * self.has_residual
        df = diagnosis.sum_by_level(shares)
        squares = diagnosis.sum_by_level(shares * np.nan_to_num(self._pooled_residuals) ** 2)
        is_measured = (df >= MIN_DF) & (squares > 0)
        safe_df = np.where(is_measured, df, 1)
        logs = np.log(np.where(is_measured, squares, 1) / 2) - digamma(safe_df / 2)
        center = compute_weighted_mean(logs, is_measured)
        count = is_measured.sum(axis=-1, keepdims=True)
        spread = compute_weighted_mean((logs - center) ** 2, is_measured)
        spread *= count / np.maximum(count - 1, 1)
        spread -= compute_weighted_mean(polygamma(1, safe_df / 2), is_measured)
        prior_df = 2 * _invert_trigamma(np.maximum(spread, 1e-6))
        prior_df = np.maximum(np.minimum(prior_df, _MAX_PRIOR_DF_PER_LEVEL * count), _MIN_PRIOR_DF)
        prior_squares = 2 * np.exp(center + digamma(prior_df / 2))
        # Capping the prior's df must not move its center away from the levels' own.
        prior_squares = np.maximum(prior_squares, np.where(spread > 0, 0, prior_df))
        ratios = np.sqrt((prior_squares + squares) / (prior_df + df))
        is_uneven = diagnosis.is_uneven[:, None] & (count > 1) & (ratios > 0)
        return np.where(is_uneven, ratios, 1), np.where(
            is_uneven, np.fmax(prior_df + df, 1), np.inf
        )


def _invert_trigamma(values: np.ndarray) -> np.ndarray:
    """Solve ``polygamma(1, x) == values``, by Newton's method on the reciprocal."""
    x = 0.5 + 1 / values
    for _ in range(12):
        trigamma = polygamma(1, x)
        x = x + trigamma * (1 - trigamma / values) / polygamma(2, x)
    return x
