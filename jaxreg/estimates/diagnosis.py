"""The one diagnosis of a fit's residuals, which every automatic rule reads."""

from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.engine.host_blocks import map_host_blocks
from jaxreg.estimates.binned_noise import compute_binned_p_value
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.serial import (
    compute_serial_alpha,
    compute_serial_p_value,
    confirm_serial_evidence,
    find_large_correlations,
    find_series,
)
from jaxreg.estimates.serial_noise import SerialNoise
from jaxreg.families.base import Family
from jaxreg.numerics.distributions import compute_chi2_tail, compute_normal_cdf
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.stacks import apply_weights, divide, interleave_datasets, sum_squares
from jaxreg.solvers.screening import ResidualRows, ResidualScreen, screen_residuals

type DatasetMask = Bool[np.ndarray, " datasets"]

MIN_DIAGNOSED_DF = 5
"""Fewer residual degrees of freedom can contradict no assumption."""
# Missing uneven noise costs far more coverage than a false alarm does, so the tests are liberal.
# They can be stricter where every estimate rests on many rows, which gives them power.
_LIBERAL_ALPHA = 0.19
STRICT_ALPHA = 0.01
_ALPHA_OVER_LEVERAGE = 4
# The fraction of alpha for noise that grows towards both ends of x, which harms a slope the most.
_LEVERAGE_FRACTION = 0.6


class Diagnosis:
    """What the residuals of each data set show. A p-value is 1 where a test does not apply."""

    reads_row_order: ClassVar[bool] = True
    """Whether `is_serial` is about nearby rows, which `serial_noise` then describes."""

    def __init__(self, linearization: Linearization, family: Family, has_noise_model: bool) -> None:
        self.linearization = linearization
        self.family = family
        self.has_noise_model = has_noise_model
        data = linearization.data
        self.is_testable: DatasetMask = (linearization.df >= MIN_DIAGNOSED_DF) & (
            data.unit_sigma is None
        )
        """Known error bars are absolute, so their fits are not tested."""

    def select_datasets(self, datasets: np.ndarray) -> "Diagnosis":
        """Return the diagnosis of only these `datasets`. A large stack factorises only those."""
        return self.rebuild(self.linearization.select_datasets(datasets))

    def rebuild(self, linearization: Linearization) -> Self:
        """Return the diagnosis of the same model on another `linearization`."""
        return type(self)(linearization, self.family, self.has_noise_model)

    @cached_property
    def screen(self) -> ResidualScreen:
        """The statistics of the residuals. A large stack's kernel has computed them already."""
        linearization = self.linearization
        has_gaps = not linearization.data.used.all()

        def screen_rows(rows: ResidualRows) -> ResidualScreen:
            return screen_residuals(interleave_datasets(rows), has_gaps)

        if (screen := linearization.summary.screen) is None:
            rows = self.build_rows()
            return map_host_blocks(screen_rows, rows)
        if (datasets := np.flatnonzero(np.isnan(screen.max_leverage) & self.is_testable)).size:
            exact = screen_rows(self.select_datasets(datasets).build_rows())
            for output, values in zip(screen, exact, strict=True):
                output[datasets] = values
        return screen

    def build_rows(self) -> ResidualRows:
        """Return the working residuals, with what they may depend on."""
        linearization = self.linearization
        data = linearization.data
        residuals = linearization.residuals
        x = data.x.values
        if (predictor := linearization.solution.predictor) is None:
            scale = None if data.weights is None else np.where(data.used, data.weights, 1) ** -0.5
            predictor = data.y - apply_weights(residuals, scale)
        if not data.used.all():
            x = np.where(data.used[:, None], x, 0)
            predictor = np.where(data.used, predictor, 0)
        return ResidualRows(
            linearization.solution.compact_q,
            linearization.leverage,
            residuals,
            data.used,
            x,
            predictor,
        )

    @cached_property
    def alpha(self) -> Float[np.ndarray, " datasets"]:
        """The significance level of the tests of the variance."""
        alpha = _ALPHA_OVER_LEVERAGE * self.screen.max_leverage
        return np.clip(alpha, STRICT_ALPHA, _LIBERAL_ALPHA)

    @cached_property
    def uneven_p_value(self) -> Float[np.ndarray, " datasets"]:
        """For noise whose size varies with the mean, with a column of x or with the leverage."""
        if self.family.states_variance or not self.is_testable.any():
            return np.ones(len(self.is_testable))
        column_count = len(self.linearization.data.x.names)
        p_value = map_host_blocks(partial(_combine_tests, column_count), self.screen.uneven_scores)
        return np.where(self.is_testable, np.nan_to_num(p_value, nan=1), 1)

    @cached_property
    def overdispersion_p_value(self) -> Float[np.ndarray, " datasets"]:
        """For counts that scatter more than their family allows, by Pearson's χ²."""
        linearization = self.linearization
        family = self.family
        if not family.states_variance or family.has_single_trials(linearization.data.row_sizes):
            return np.ones(len(self.is_testable))
        chi2 = divide(linearization.rss, linearization.noise_sd**2)
        return np.where(self.is_testable, compute_chi2_tail(linearization.df, chi2), 1)

    @cached_property
    def serial_p_value(self) -> Float[np.ndarray, " datasets"]:
        """For positive correlation between nearby rows. With `groups`, order has no meaning."""
        data = self.linearization.data
        if data.groups is not None or not self.is_testable.any():
            return np.ones(len(self.is_testable))
        p_value = compute_serial_p_value(self.screen.lag_correlations, data.n_used)
        return np.where(self.is_testable, np.nan_to_num(p_value, nan=1), 1)

    @cached_property
    def is_uneven(self) -> DatasetMask:
        """Where `uneven_p_value` is significant."""
        return self._find_significant(self.uneven_p_value)

    @cached_property
    def needs_variance_function(self) -> DatasetMask:
        """Where `is_uneven`, or the noise has a pattern that matters only to prediction bands."""
        is_undecided = self.is_testable & ~self.is_uneven
        if self.family.states_variance or not is_undecided.any():
            return self.is_uneven
        has_pattern = compute_binned_p_value(self.build_rows()) < STRICT_ALPHA
        return self.is_uneven | (is_undecided & has_pattern)

    @cached_property
    def is_overdispersed(self) -> DatasetMask:
        """Where `overdispersion_p_value` is significant."""
        return self._find_significant(self.overdispersion_p_value)

    @cached_property
    def is_serial(self) -> DatasetMask:
        """Where correlation between nearby rows increases the variance of an estimate."""
        is_serial = self.serial_p_value < compute_serial_alpha(self.linearization.data.n_used)
        if not is_serial.any():
            return is_serial
        correlations = self.screen.lag_correlations
        is_serial &= find_large_correlations(correlations)
        if self.has_noise_model:
            # It states how rows are correlated, which only a series can refute.
            is_serial &= self.find_series()
        if (datasets := np.flatnonzero(is_serial)).size:
            subset = self if is_serial.all() else self.select_datasets(datasets)
            is_confirmed = subset.confirm_serial_evidence(correlations[datasets])
            # The rounding errors of an exact fit are correlated too.
            is_serial[datasets] = is_confirmed & ~subset.is_exact
        return is_serial

    @property
    def row_order(self) -> np.ndarray | None:
        """The indices of the used rows in the order of the series, if that is not their own."""
        return None

    def confirm_serial_evidence(self, correlations: np.ndarray) -> DatasetMask:
        """Flag the data sets whose `correlations` inflate a variance, and are not from sorting."""
        return confirm_serial_evidence(self.linearization, correlations)

    def find_series(self) -> DatasetMask:
        """Flag the data sets in which x or the residuals vary smoothly."""
        return find_series(self.linearization.data, self.screen.lag_correlations)

    def get_uneven_factor(self) -> str | None:
        """Name the column whose levels differ in noise, if that is the main finding of one fit."""
        return None

    @property
    def is_exact(self) -> DatasetMask:
        """Where the residuals, in the units of y, are only its rounding errors."""
        linearization = self.linearization
        data = linearization.data
        rss = linearization.rss
        if self.has_noise_model:
            # The residuals are whitened, and the search for the noise fails on an exact fit.
            return np.zeros(len(rss), bool)
        if (
            self.family.has_link_scale
            and (predictor := linearization.solution.predictor) is not None
        ):
            mean = data.row_sizes * self.family.compute_mean(predictor)
            rss = sum_squares(np.where(data.used, data.y - mean, 0))
        return rss <= (10 * EPS) ** 2 * sum_squares(apply_weights(data.y, data.used))

    @cached_property
    def is_series(self) -> DatasetMask:
        """Where `is_serial`, and x or the residuals vary smoothly, as in a series or a spectrum."""
        if not self.is_serial.any():
            return self.is_serial
        return self.is_serial & self.find_series()

    @cached_property
    def serial_noise(self) -> SerialNoise:
        """An autoregression of each data set's residuals, whether or not it `is_serial`."""
        return SerialNoise(self.linearization, self.build_rows().predictor, self.is_uneven)

    @property
    def robust_kinds(self) -> np.ndarray | str:
        """The kind of covariance for independent rows whose noise contradicts the model."""
        return "hc3"

    @property
    def serial_description(self) -> str:
        """What `is_serial` has found in a single fit."""
        return "serial correlation"

    def describe_evidence(self) -> list[str]:
        """Name what the residuals of a single fit show."""
        findings = (
            (self.serial_description, self.is_serial, self.serial_p_value),
            ("uneven noise", self.is_uneven, self.uneven_p_value),
            ("overdispersion", self.is_overdispersed, self.overdispersion_p_value),
        )
        return [
            f"{name}, p {'< 1e-16' if p_value[0] < 1e-16 else f'= {p_value[0]:.2g}'}"
            for name, is_significant, p_value in findings
            if is_significant[0]
        ]

    def _find_significant(self, p_value: np.ndarray) -> DatasetMask:
        is_significant = p_value < _LIBERAL_ALPHA
        return is_significant & (p_value < self.alpha) if is_significant.any() else is_significant


def _combine_tests(column_count: int, scores: Float[np.ndarray, "datasets tests"]) -> np.ndarray:
    """Return the p-value of the `scores` of `compute_uneven_scores`, by a weighted Šidák test."""
    tails = compute_normal_cdf(-interleave_datasets(scores))
    test_count = tails.shape[-1]
    fractions = np.tile([(1 - _LEVERAGE_FRACTION) / 2, _LEVERAGE_FRACTION], 2) * 2 / test_count
    multiplicities = (np.array([column_count, 1, 1, column_count]) / fractions)[:test_count]
    p_value = 1 - ((1 - tails) ** multiplicities).max(axis=-1)
    # For a tail too small to subtract from 1.
    return np.where(p_value < 1e-8, (tails * multiplicities).min(axis=-1), p_value)
