"""The diagnosis of a global fit: levels may differ in noise, and each is a series of its own.

The data sets of a stack of global fits are simulations of one design, so they share their rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.estimates.diagnosis import STRICT_ALPHA, DatasetMask, Diagnosis
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.serial import confirm_serial_evidence, find_series
from jaxreg.estimates.serial_noise import SerialNoise
from jaxreg.estimates.uncertainty import MIN_DF
from jaxreg.numerics.distributions import compute_chi2_tail
from jaxreg.numerics.stacks import batch_groups_by_size, divide, sum_by_group, sum_squares
from jaxreg.solvers.block_least_squares import BlockSolution, gather_levels
from jaxreg.solvers.screening import ResidualRows, ResidualScreen, compute_uneven_scores

# With more levels than this, the tests have the power to be stricter.
_MAX_LIBERAL_LEVELS = 8
# The test of the noisiest level is for many levels, among which Bartlett's would miss one.
_NOISIEST_LEVEL_PENALTY = 4
_LAGS = (1, 2)
_MIN_SERIES_ROWS = 4


class LevelBatch(NamedTuple):
    """Levels that use equally many rows, with the indices of those."""

    levels: Int[np.ndarray, " count"]
    rows: Int[np.ndarray, "count size"]

    def stack_columns(self, columns: Float[np.ndarray, "datasets m n"]) -> np.ndarray:
        """Return `columns` as a stack, with an entry for each level of each data set."""
        return gather_levels(columns, self.rows).reshape(-1, columns.shape[1], self.rows.shape[1])

    def stack_values(self, values: Float[np.ndarray, "datasets n"]) -> np.ndarray:
        """As `stack_columns`, for one column."""
        return values[:, self.rows].reshape(-1, self.rows.shape[1])


class LevelFits(NamedTuple):
    """The separate least-squares fits of the levels."""

    q: Float[np.ndarray, "datasets m n"]
    residuals: Float[np.ndarray, "datasets n"]
    df: Float[np.ndarray, "datasets levels"]


class _RowCounts(NamedTuple):
    used: np.ndarray
    n_used: np.ndarray


class _SeriesStack(NamedTuple):
    """What `SerialNoise` reads of a `Linearization`."""

    data: _RowCounts
    q: np.ndarray
    residuals: np.ndarray
    rss: np.ndarray
    df: np.ndarray


class LevelSerialNoise:
    """An autoregression for each level. `partials`, which simulations use, is their average."""

    def __init__(self, diagnosis: "LevelDiagnosis") -> None:
        self._linearization = diagnosis.linearization
        solution = diagnosis.solution
        dataset_count = len(solution.residuals)
        self.models: list[tuple[LevelBatch, SerialNoise]] = []
        self.row_sd = diagnosis.linearization.residual_sd[:, None] * self._linearization.data.used
        self.innovation_sd = np.ones(solution.residuals.shape)
        weighted_partials = [np.zeros((dataset_count, 1))]
        total_weight = 0
        for batch in diagnosis.level_batches:
            count, size = batch.rows.shape
            if size < _MIN_SERIES_ROWS:
                continue
            residuals = batch.stack_values(solution.residuals)
            df = diagnosis.level_df[:, batch.levels].ravel()
            stack: Any = _SeriesStack(
                _RowCounts(np.ones((1, size), bool), np.array([size])),
                batch.stack_columns(solution.compact_q),
                residuals,
                sum_squares(residuals),
                np.where(df >= MIN_DF, df, 0),
            )
            is_uneven = diagnosis.is_uneven_within_levels.repeat(count)
            model = SerialNoise(stack, batch.stack_values(solution.predictor), is_uneven)
            self.models.append((batch, model))
            self.row_sd[:, batch.rows] = model.row_sd.reshape(-1, count, size)
            self.innovation_sd[:, batch.rows] = model.innovation_sd.reshape(-1, count, size)
            weighted_partials.append(size * model.partials.reshape(dataset_count, count, -1).sum(1))
            total_weight += batch.rows.size
        self.partials = np.zeros((dataset_count, max(part.shape[1] for part in weighted_partials)))
        for part in weighted_partials:
            self.partials[:, : part.shape[1]] += part / max(total_weight, 1)

    sd_inflation = SerialNoise.sd_inflation


class LevelDiagnosis(Diagnosis):
    """It reads only the compact factors, so its time is linear in the rows."""

    @property
    def solution(self) -> BlockSolution:
        """The solution of `linearization`."""
        solution: Any = self.linearization.solution
        return solution

    @cached_property
    def row_order(self) -> Int[np.ndarray, " used"]:
        rows = np.flatnonzero(self.linearization.data.used[0])
        return rows[np.argsort(self.solution.codes[rows], kind="stable")]

    @cached_property
    def level_batches(self) -> list[LevelBatch]:
        """The levels, by their number of used rows."""
        batches: Iterator[Any] = batch_groups_by_size(self.solution.codes[self.row_order])
        return [LevelBatch(levels, self.row_order[rows]) for levels, rows in batches]

    @cached_property
    def level_df(self) -> Float[np.ndarray, "datasets levels"]:
        """The share of each level in the residual degrees of freedom."""
        linearization = self.linearization
        return self.sum_by_level(linearization.data.used - linearization.leverage)

    @cached_property
    def separate_fits(self) -> LevelFits:
        """The linearised fits in which no parameter is shared.

        In a level with little noise, the global fit's residuals are partly the smooth error that
        noisier levels cause in the shared parameters. These residuals are free of that.
        """
        solution = self.solution
        q = solution.compact_q.copy()
        residuals = solution.residuals.copy()
        shared = solution.layout.shared
        for batch in self.level_batches if solution.layout.shared_count else ():
            columns = gather_levels(q[:, shared], batch.rows)
            values, vectors = np.linalg.eigh(columns @ columns.mT)
            is_nonzero = values > np.maximum(1e-10 * values[..., -1:], 1e-20)
            columns = (
                vectors / np.sqrt(np.where(is_nonzero, values, np.inf))[..., None, :]
            ).mT @ columns
            level_residuals = residuals[:, batch.rows]
            residuals[:, batch.rows] = (
                level_residuals
                - (np.vecdot(columns, level_residuals[:, :, None])[:, :, None] @ columns)[:, :, 0]
            )
            q[:, shared, batch.rows] = columns.swapaxes(1, 2)
        df = self.sum_by_level(self.linearization.data.used - sum_squares(q.mT))
        return LevelFits(q, residuals, df)

    def sum_by_level(self, values: Float[np.ndarray, "datasets n"]) -> np.ndarray:
        """Add `values` over the rows of each level."""
        return sum_by_group(values, self.solution.codes)

    def build_rows(self) -> ResidualRows:
        rows = super().build_rows()
        return rows._replace(x=rows.x[:, :-1])

    @cached_property
    def screen(self) -> ResidualScreen:
        rows = self.build_rows()
        max_leverage = rows.leverage.max(axis=-1)
        return ResidualScreen(max_leverage, compute_uneven_scores(rows), self._correlate_rows())

    @cached_property
    def alpha(self) -> np.ndarray:
        fraction = min(_MAX_LIBERAL_LEVELS / self.solution.layout.level_count, 1)
        return np.maximum(super().alpha * fraction, STRICT_ALPHA)

    @cached_property
    def within_p_value(self) -> Float[np.ndarray, " datasets"]:
        """For noise that varies with the mean, with x or with the leverage."""
        return Diagnosis.uneven_p_value.func(self)

    @cached_property
    @np.errstate(divide="ignore", invalid="ignore")
    def level_p_value(self) -> Float[np.ndarray, " datasets"]:
        """For levels that differ in variance: by Bartlett's test, or by the noisiest of them."""
        is_tested = self.level_df >= MIN_DF
        df = np.where(is_tested, self.level_df, 1)
        rss = self.sum_by_level(self.linearization.residuals**2) * is_tested
        count = is_tested.sum(axis=-1)
        total_df = (df * is_tested).sum(axis=-1)
        ratios = np.where(is_tested, rss / df * (total_df / rss.sum(axis=-1))[:, None], 1)
        correction = 1 + ((is_tested / df).sum(axis=-1) - 1 / total_df) / (3 * (count - 1))
        bartlett = compute_chi2_tail(count - 1, -(df * np.log(ratios)).sum(axis=-1) / correction)
        noisiest = compute_chi2_tail(df, df * ratios).min(axis=-1) * count
        p_value = np.minimum(bartlett, _NOISIEST_LEVEL_PENALTY * noisiest)
        is_testable = self.is_testable & (count > 1) & (not self.family.states_variance)
        return np.where(is_testable, np.nan_to_num(p_value, nan=1), 1)

    @cached_property
    def uneven_p_value(self) -> np.ndarray:
        return np.minimum(2 * np.minimum(self.within_p_value, self.level_p_value), 1)

    @property
    def is_uneven_within_levels(self) -> DatasetMask:
        """Where `within_p_value` alone is significant."""
        return 2 * self.within_p_value < self.alpha

    def get_uneven_factor(self) -> str | None:
        data = self.linearization.data
        assert data.levels is not None
        return data.levels.name if self.level_p_value[0] <= self.within_p_value[0] else None

    @cached_property
    def serial_noise(self) -> Any:
        return LevelSerialNoise(self)

    def confirm_serial_evidence(self, correlations: np.ndarray) -> DatasetMask:
        return confirm_serial_evidence(self._sorted_rows, correlations)

    def find_series(self) -> DatasetMask:
        return find_series(self._sorted_rows.data, self.screen.lag_correlations)

    @cached_property
    def _sorted_rows(self) -> Any:
        """What the tests of a series read of a `Linearization`, with each level's rows together."""
        linearization: Linearization = self.linearization
        data = linearization.data
        rows = self.row_order
        data = replace(
            data,
            x=data.x._replace(values=data.x.values[:, :-1, rows]),
            y=data.y[:, rows],
            errors=replace(data.errors, weights=None),
        )
        q = self.solution.compact_q[..., rows]
        return _SeriesStack(data, q, *[np.empty(0)] * 3)  # type: ignore[arg-type]

    def _correlate_rows(self) -> Float[np.ndarray, "datasets 2"]:
        """Average the levels' autocorrelations, less their means under independent noise."""
        rows = self.row_order
        codes = self.solution.codes[rows]
        q, residuals, df = self.separate_fits
        rss = self.sum_by_level(residuals**2)
        is_tested = (rss > 0) & (df >= MIN_DF)
        # At this scale every level counts by its degrees of freedom, whatever its noise.
        factors = np.sqrt(np.where(is_tested, divide(np.abs(df), rss), 0))
        residuals = residuals[:, None, rows] * factors[:, None, codes]
        q = q[..., rows] * is_tested[:, None, codes]
        series = np.concatenate([residuals, q], axis=1)
        sums = [
            np.einsum("dmn,dmn->dn", series[..., lag:], series[..., :-lag])
            @ (codes[lag:] == codes[:-lag])
            for lag in _LAGS
        ]
        total_df = (df * is_tested).sum(axis=-1, keepdims=True)
        return np.stack(sums, axis=-1) / np.maximum(total_df, 1)
