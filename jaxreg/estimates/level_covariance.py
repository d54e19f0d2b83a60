"""The kinds of covariance of a global fit, in time linear in the levels.

Each level adds its own covariance of the compact scores. The degrees of freedom of a variance are
Satterthwaite's, for the sum of the levels' independent parts of it.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from jaxreg.data.long_tables import build_row_table
from jaxreg.data.observations import Observations
from jaxreg.estimates import covariance_kinds as kinds
from jaxreg.estimates.covariance_kinds import MIN_SERIAL_DF, CovarianceKind
from jaxreg.estimates.high_leverage import bound_residuals, compute_min_df
from jaxreg.estimates.level_diagnosis import LevelBatch, LevelDiagnosis
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.satterthwaite import (
    AdjustedDesign,
    compute_satterthwaite_df,
    compute_score_df,
)
from jaxreg.numerics.matrix_maximum import compute_matrix_maximum
from jaxreg.numerics.stacks import divide
from jaxreg.solvers.block_least_squares import check_dense_size, compute_level_grams
from jaxreg.solvers.block_sandwich import (
    LevelGradients,
    compute_block_covariance,
    compute_block_variances,
    eliminate_curvature,
)
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.sandwich import FULL_LEVERAGE, estimate_row_variances
from jaxreg.solvers.summary import Deferred, FitSummary

type Meat = Float[np.ndarray, "datasets levels m m"]
type Gradients = LevelGradients | Float[np.ndarray, "datasets k p"]


class LevelKind(CovarianceKind):
    """Gradients in δ may be full matrices, or `LevelGradients`."""

    diagnosis: LevelDiagnosis
    has_bread: ClassVar[bool] = True
    has_level_df: ClassVar[bool] = False
    """Whether it implements `compute_level_df`. If not, every variance has `max_df`."""

    def __init__(self, diagnosis: LevelDiagnosis) -> None:
        super().__init__(diagnosis)
        self.solution = diagnosis.solution
        self.layout = diagnosis.solution.layout

    @property
    @abstractmethod
    def meat(self) -> Meat:
        """The covariance of each level's scores."""

    def compute_level_df(self, batch: LevelBatch, weights: np.ndarray) -> np.ndarray:
        """Return the df of each level's part of the variances with `weights` on its scores."""
        raise NotImplementedError

    @cached_property
    def step_covariance(self) -> np.ndarray:
        return self._compute_matrix(LevelGradients.from_identity(self.layout))

    @property
    def param_covariance(self) -> np.ndarray:
        return self._compute_matrix(self._param_gradients)

    @cached_property
    def param_errors(self) -> np.ndarray:
        return self.compute_errors(self._param_gradients)

    def compute_errors(self, gradients: Gradients) -> np.ndarray:
        weights = self._apply_elimination(gradients)
        return np.sqrt(compute_block_variances(self.layout, weights, self._sandwich))

    def compute_df(self, gradients: Gradients | None) -> np.ndarray:
        if not self.has_level_df:
            return self.max_df
        shared_df = self._shared_df
        shared = self.layout.shared
        weights = self._apply_elimination(self._param_gradients if gradients is None else gradients)
        sd = np.sqrt(compute_block_variances(self.layout, weights, self._sandwich))[..., None]
        # At a variance of 1, no fourth power overflows.
        weights = replace(
            weights,
            shared=np.nan_to_num(divide(weights.shared, sd), posinf=0, neginf=0),
            local=np.nan_to_num(
                divide(weights.local, sd[:, weights.functions]), posinf=0, neginf=0
            ),
        )
        unit = np.abs(self._sandwich).max(axis=(1, 2, 3), keepdims=True)
        meat = divide(self._sandwich, unit)
        weights = replace(
            weights,
            shared=weights.shared * np.sqrt(unit[..., 0]),
            local=weights.local * np.sqrt(unit[..., 0]),
        )
        parts = meat[..., shared, shared].reshape(*meat.shape[:2], -1)
        products = weights.shared[..., None] * weights.shared[..., None, :]
        products = products.reshape(*products.shape[:2], -1)
        scatter = np.vecdot(products @ ((parts / shared_df[..., None]).mT @ parts), products)

        entries = weights.join_entries()
        level_variances = np.einsum("dei,deij,dej->de", entries, meat[:, weights.levels], entries)
        shared_variances = np.vecdot(products[:, weights.functions], parts[:, weights.levels])
        change = level_variances**2 / self._compute_entry_df(entries, weights.levels)
        change -= shared_variances**2 / shared_df[:, weights.levels]
        scatter += weights.sum_entries(change[..., None])[..., 0]
        return self.clip_df(divide(1, np.maximum(scatter, 0)))

    @cached_property
    def _param_gradients(self) -> LevelGradients:
        identity = LevelGradients.from_identity(self.layout)
        return identity.multiply_blocks(self.solution.factors.inverse, self.layout)

    @cached_property
    def _bread(self) -> tuple[Meat, Meat] | None:
        """The factors of `eliminate_curvature`, for a loss whose curvature varies between rows."""
        solution = self.solution
        if solution.relative_curvature is None or not self.has_bread:
            return None
        hessians = compute_level_grams(
            solution.compact_q, solution.codes, solution.relative_curvature
        )
        return eliminate_curvature(self.layout, hessians)

    @cached_property
    def _sandwich(self) -> Meat:
        if self._bread is None:
            return self.meat
        elimination, diagonal = self._bread
        return diagonal @ elimination.mT @ self.meat @ elimination @ diagonal

    def _apply_elimination(self, gradients: Gradients) -> LevelGradients:
        if not isinstance(gradients, LevelGradients):
            gradients = LevelGradients.from_dense(self.layout, gradients)
        if self._bread is None:
            return gradients
        return gradients.multiply_blocks(self._bread[0], self.layout)

    def _compute_matrix(self, gradients: LevelGradients) -> np.ndarray:
        check_dense_size(self.solution.params.size * self.layout.size, self.layout.size)
        weights = self._apply_elimination(gradients)
        return compute_block_covariance(self.layout, weights, self._sandwich)

    @cached_property
    def _shared_df(self) -> Float[np.ndarray, "datasets levels"]:
        """For each level, the minimum df of its part of the variance of a shared coordinate."""
        layout = self.layout
        levels = np.arange(layout.level_count).repeat(layout.shared_count)
        entries = np.tile(np.eye(len(layout.is_shared))[layout.shared], (layout.level_count, 1))
        entries = np.broadcast_to(entries, (len(self.meat), *entries.shape))
        df = self._compute_entry_df(entries, levels)
        return df.reshape(len(df), layout.level_count, -1).min(axis=-1, initial=np.inf)

    def _compute_entry_df(
        self, entries: Float[np.ndarray, "datasets entries m"], levels: np.ndarray
    ) -> Float[np.ndarray, "datasets entries"]:
        """Apply `compute_level_df` to each of `entries`, which belong to these `levels`."""
        if self._bread is not None:
            elimination, diagonal = self._bread
            entries = np.einsum("deij,dej->dei", (elimination @ diagonal)[:, levels], entries)
        df = np.full(entries.shape[:2], np.inf)
        for batch in self.diagnosis.level_batches:
            if np.isin(levels, batch.levels).any():
                table = build_row_table(levels, batch.levels)[0]
                weights = entries[:, table].reshape(-1, table.shape[1], entries.shape[-1])
                level_df = self.compute_level_df(batch, weights)
                level_df = np.broadcast_to(level_df, weights.shape[:2]).reshape(-1, *table.shape)
                df[:, table[table >= 0]] = level_df[:, table >= 0]
        return np.maximum(np.where(np.isnan(df), np.inf, df), 1)

    def _scale_meat(self, meat: Meat, factor: np.ndarray | float) -> Meat:
        return self.scale_covariance(np.ones((1, 1, 1)), factor)[..., None] * meat


class LevelClassical(LevelKind):
    """One noise variance for all the levels."""

    has_bread = False

    @cached_property
    def meat(self) -> Meat:
        grams = compute_level_grams(self.solution.compact_q, self.solution.codes)
        return self.linearization.noise_sd[:, None, None, None] ** 2 * grams

    @property
    def max_df(self) -> np.ndarray:
        return kinds.Classical(self.diagnosis).max_df


class LevelHC0(LevelKind):
    """Each row's variance is its squared residual, over 1 less its leverage to this `power`."""

    power: ClassVar[int] = 0

    @cached_property
    def residuals(self) -> Float[np.ndarray, "datasets n"]:
        """The residuals whose squares estimate the rows' variances."""
        return self.linearization.residuals

    @cached_property
    def meat(self) -> Meat:
        linearization = self.linearization
        variances = self.residuals**2
        if self.power:
            variances = estimate_row_variances(
                self.residuals,
                linearization.leverage,
                self.power,
                linearization.noise_sd[:, None] ** 2,
            )
        meat = compute_level_grams(self.solution.compact_q, self.solution.codes, variances)
        return self._scale_meat(meat, self.compute_factor())

    def compute_factor(self) -> np.ndarray | float:
        """Return the multiple of the sandwich that is reported."""
        return 1.0


class LevelHC1(LevelHC0):
    """As `HC1`."""

    def compute_factor(self) -> np.ndarray:
        return kinds.HC1(self.diagnosis).compute_factor()


class LevelHC2(LevelHC0):
    """As `HC2`."""

    power = 1

    def compute_factor(self) -> np.ndarray:
        return kinds.check_leverage(self.linearization, f"hc{self.power + 1}")


class LevelHC3(LevelHC2):
    """As `HC3`."""

    power = 2


class LevelAutomaticHC3(LevelHC0):
    """As `AutomaticHC3`."""

    power = 2
    has_level_df = True

    @cached_property
    def residuals(self) -> np.ndarray:
        return bound_residuals(self.linearization)

    def compute_df(self, gradients: Gradients | None) -> np.ndarray:
        df = np.maximum(super().compute_df(gradients), compute_min_df(self.linearization))
        return self.clip_df(df)

    def compute_level_df(self, batch: LevelBatch, weights: np.ndarray) -> np.ndarray:
        q = batch.stack_columns(self.solution.compact_q)
        leverage = batch.stack_values(self.linearization.leverage)
        has_residual = leverage < FULL_LEVERAGE
        leverage = leverage * has_residual
        design = AdjustedDesign(q, q * (has_residual / (1 - leverage))[:, None], leverage)
        scores = design.adjusted * batch.stack_values(self.residuals)[:, None]
        return np.fmin(
            compute_satterthwaite_df(design, weights, None, 1), compute_score_df(scores, weights)
        )


class LevelUnordered(LevelKind):
    """As `Unordered`."""

    def __init__(self, diagnosis: LevelDiagnosis) -> None:
        super().__init__(diagnosis)
        self.is_robust = diagnosis.is_uneven | diagnosis.is_overdispersed
        self._classical = LevelClassical(diagnosis)
        self._robust = LevelAutomaticHC3(diagnosis) if self.is_robust.any() else self._classical

    @cached_property
    def meat(self) -> Meat:
        return np.where(
            self.is_robust[:, None, None, None], self._robust.meat, self._classical.meat
        )

    @cached_property
    def _bread(self) -> tuple[Meat, Meat] | None:
        if (bread := super()._bread) is None:
            return None
        identity = np.eye(bread[0].shape[-1])
        is_robust = self.is_robust[:, None, None, None]
        return np.where(is_robust, bread[0], identity), np.where(is_robust, bread[1], identity)

    def compute_df(self, gradients: Gradients | None) -> np.ndarray:
        robust_df = self._robust.compute_df(gradients)
        return np.where(self.is_robust[:, None], robust_df, self._classical.max_df)


class LevelHAC(LevelUnordered):
    """As `HAC`, with an autoregression for each level."""

    has_level_df = True

    @cached_property
    def meat(self) -> Meat:
        meat = super().meat
        for batch, model in self.diagnosis.serial_noise.models:
            unordered = meat[:, batch.levels]
            maximum = compute_matrix_maximum(
                model.score_covariance, unordered.reshape(-1, *meat.shape[2:])
            )
            meat[:, batch.levels] = maximum.reshape(unordered.shape)
        return self._scale_meat(meat, 1.0)

    def compute_level_df(self, batch: LevelBatch, weights: np.ndarray) -> np.ndarray:
        df = np.maximum(self.diagnosis.level_df[:, batch.levels].reshape(-1, 1), 1)
        for other, model in self.diagnosis.serial_noise.models:
            if other is batch:
                return df / (1 + df * model.compute_log_variance_errors(weights) ** 2 / 2)
        return df

    def compute_df(self, gradients: Gradients | None) -> np.ndarray:
        serial_df = np.maximum(LevelKind.compute_df(self, gradients), MIN_SERIAL_DF)
        return np.minimum(super().compute_df(gradients), serial_df)


_LEVEL_KINDS: dict[type, Any] = {
    kinds.Classical: LevelClassical,
    kinds.HC0: LevelHC0,
    kinds.HC1: LevelHC1,
    kinds.HC2: LevelHC2,
    kinds.HC3: LevelHC3,
    kinds.AutomaticHC3: LevelAutomaticHC3,
    kinds.Unordered: LevelUnordered,
    kinds.HAC: LevelHAC,
}


class LevelLinearization(Linearization):
    """Its solution is a `BlockSolution`. The kinds that compare groups use full matrices."""

    def get_variant[Base](self, base: type[Base]) -> type[Base]:
        return _LEVEL_KINDS.get(base, base)

    def rebuild(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
        datasets: np.ndarray | None = None,
    ) -> "LevelLinearization":
        return LevelLinearization(data, summary, solution, is_sd_estimated)
