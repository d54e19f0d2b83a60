"""What a bootstrap test of serially correlated rows must allow for beyond its resamples.

Resamples cannot show the error in an estimated autoregression, and independent multipliers do not
show the correlation at all. ``"hac"`` errors and their degrees of freedom allow for both.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.estimates.contrasts import compute_p_value
from jaxreg.estimates.covariance_kinds import HAC, Unordered, build_kind
from jaxreg.estimates.diagnosis import DatasetMask, Diagnosis
from jaxreg.numerics.distributions import compute_f_quantile
from jaxreg.numerics.stacks import divide

# Where x is smooth, a test that misses serial correlation rejects up to half of true nulls.
_SMOOTH_DESIGN_ALPHA = 0.15


def find_possibly_serial(diagnosis: Diagnosis) -> DatasetMask:
    """Flag `Diagnosis.is_serial`, and the series whose residuals show weaker evidence of it."""
    is_suspect = ~diagnosis.is_serial & (diagnosis.serial_p_value < _SMOOTH_DESIGN_ALPHA)
    if not (diagnosis.reads_row_order and is_suspect.any()):
        return diagnosis.is_serial
    return diagnosis.is_serial | (is_suspect & diagnosis.find_series())


class SerialDiscount(NamedTuple):
    """Variances are relative to that by which the statistic was studentized."""

    true_variance: Float[np.ndarray, " datasets"]
    true_df: Float[np.ndarray, " datasets"]
    resampled_variance: Float[np.ndarray, " datasets"]
    resampled_df: Float[np.ndarray, " datasets"]

    @classmethod
    def from_diagnosis(
        cls,
        diagnosis: Diagnosis,
        directions: Float[np.ndarray, "datasets k p"],
        covariance: Float[np.ndarray, "datasets k k"],
        draws_series: bool,
    ) -> Self:
        """Describe a statistic with this `covariance`, whose resamples may be series."""
        serial = build_kind(HAC, diagnosis)
        unordered = Unordered(diagnosis)

        def sum_variances(step_covariance: np.ndarray) -> np.ndarray:
            return np.einsum("dii->d", directions @ step_covariance @ directions.mT)

        true_variance = sum_variances(serial.step_covariance)
        if draws_series:
            scale = np.einsum("dii->d", covariance)
            resampled_variance = sum_variances(diagnosis.serial_noise.score_covariance)
        else:
            scale = resampled_variance = sum_variances(unordered.step_covariance)
        return cls(
            divide(true_variance, scale),
            serial.compute_joint_reference(directions)[:, 0],
            divide(resampled_variance, scale),
            unordered.compute_joint_reference(directions)[:, 0],
        )

    def discount_statistic(self, statistic: np.ndarray, count: int) -> np.ndarray:
        """Return the value that is as extreme among the resamples as `statistic` truly is."""
        tail = compute_p_value(statistic / self.true_variance, count, self.true_df)
        quantile = compute_f_quantile(np.asarray(count), self.resampled_df, 1 - tail)
        return np.fmin(self.resampled_variance * quantile, statistic)
