"""The diagnosis of a panel, in which rows are correlated within a level and not by their order."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.estimates.diagnosis import DatasetMask, Diagnosis
from jaxreg.models.absorbed.linearization import AbsorbedLinearization
from jaxreg.numerics.distributions import compute_normal_cdf
from jaxreg.numerics.stacks import compute_norm, divide, sum_squares
from jaxreg.solvers.absorbed.levels import sum_by_index
from jaxreg.solvers.absorbed.projection import invert_positive
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.solvers.screening import (
    MAX_TESTED_ROWS,
    ResidualScreen,
    compute_uneven_scores,
    sample_rows,
)

# The panel's unit is the formula's first effect, or the one of most levels. Correlation within it
# is common, and a false alarm costs little, so its test is liberal.
_UNIT_ALPHA = 0.15
_OTHER_ALPHA = 0.01
_MIN_TESTED_LEVELS = 4
_MIN_VARIANCE_RATIO = 1.05
# Where the effects take more of the rows' df, HC3's errors would be over a fifth too large.
_MAX_HC3_ABSORBED_FRACTION = 0.3


class LevelEvidence(NamedTuple):
    """The effect within whose levels correlation most increases the variance of a slope."""

    effect: Int[np.ndarray, " datasets"]
    p_value: Float[np.ndarray, " datasets"]
    is_significant: DatasetMask


class AbsorbedDiagnosis(Diagnosis):
    """`is_serial` means that the scores of the slopes are correlated within an effect's levels."""

    linearization: AbsorbedLinearization
    reads_row_order = False

    @cached_property
    def screen(self) -> ResidualScreen:
        linearization = self.linearization
        rows = self.build_rows()
        if rows.residuals.shape[-1] > MAX_TESTED_ROWS:
            rows = sample_rows(rows, linearization.slope_leverage)
        # A slope's variance depends on how the noise varies with x's deviation from its effects.
        within = linearization.solution.r.mT @ rows.q
        rows = rows._replace(x=np.concatenate(np.broadcast_arrays(rows.x, within), axis=1))
        shape = linearization.df.shape
        max_leverage = np.broadcast_to(linearization.slope_leverage.max(axis=-1), shape)
        return ResidualScreen(max_leverage, compute_uneven_scores(rows), np.zeros((*shape, 2)))

    @property
    def robust_kinds(self) -> np.ndarray:
        linearization = self.linearization
        row_counts = linearization.data.n_used
        absorbed_counts = row_counts - linearization.df - linearization.coordinate_count
        return np.where(absorbed_counts > _MAX_HC3_ABSORBED_FRACTION * row_counts, "hc2", "hc3")

    @cached_property
    def level_evidence(self) -> LevelEvidence:
        """Each slope's variance, summed within levels, against that for independent rows."""
        linearization = self.linearization
        levels = linearization.projection.levels
        dataset_count = len(linearization.df)
        effects = np.arange(len(levels.counts))
        is_unit = (np.array(levels.order) == 0) | (np.array(levels.counts) == max(levels.counts))
        p_values = np.ones((dataset_count, len(effects)))
        ratios = np.zeros(p_values.shape)
        if linearization.data.groups is None and self.is_testable.any():
            ratios, p_values = self._test_levels()
        is_significant = np.less(p_values, np.where(is_unit, _UNIT_ALPHA, _OTHER_ALPHA))
        is_significant &= (ratios > _MIN_VARIANCE_RATIO) & self.is_testable[:, None]
        first = levels.order.index(0)
        chosen = np.where(is_significant.any(axis=-1), (ratios * is_significant).argmax(-1), first)
        indices = np.arange(dataset_count), chosen
        return LevelEvidence(chosen, p_values[indices], is_significant[indices])

    @cached_property
    def serial_p_value(self) -> np.ndarray:
        return self.level_evidence.p_value

    @cached_property
    def is_serial(self) -> DatasetMask:
        return self.level_evidence.is_significant

    @cached_property
    def is_series(self) -> DatasetMask:
        return np.zeros_like(self.is_serial)

    @property
    def serial_description(self) -> str:
        formula = self.linearization.data.x.formula
        assert formula is not None
        index = self.linearization.projection.levels.order[self.level_evidence.effect[0]]
        return f"correlation within {list(formula.absorbed_labels)[index]}"

    def iterate_grouped(self, mask: DatasetMask) -> Iterator[tuple[np.ndarray, Diagnosis]]:
        """Yield the data sets in `mask`, grouped by the levels of their `level_evidence`."""
        effects = self.level_evidence.effect
        for effect in np.unique(effects[mask]).tolist():
            datasets = np.flatnonzero(mask & (effects == effect))
            yield datasets, self.rebuild(self.linearization.group_by_effect(effect, datasets))

    def _test_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each effect, the largest ratio of variances and the p-value of all slopes."""
        linearization = self.linearization
        projection = linearization.projection
        levels = projection.levels
        residuals = linearization.residuals
        leverage = linearization.leverage
        variances = residuals**2 * invert_positive((1 - leverage) * (leverage < FULL_LEVERAGE))
        to_params = linearization.to_params
        directions = np.nan_to_num(divide(to_params, compute_norm(to_params)[..., None]))
        shape = len(residuals), len(levels.counts), directions.shape[1]
        ratios = np.zeros(shape)
        tails = np.ones(shape)
        row_counts = linearization.data.n_used
        for index in range(shape[2]):
            loadings = (directions[:, index, None] @ linearization.q)[:, 0]
            scores = loadings * residuals
            squares = np.square(loadings, out=loadings)
            independent = np.vecdot(squares, variances)
            for effect, (codes, count) in enumerate(zip(levels.codes, levels.counts, strict=True)):
                level_leverages = sum_by_index(squares, codes, count)
                sums = sum_by_index(scores, codes, count)
                level_counts = np.count_nonzero(level_leverages > 1e-20, axis=-1)
                # The slopes and the other effects shrink each level's sum.
                clustered = np.vecdot(
                    sums**2, invert_positive((1 - level_leverages) * (level_leverages < 0.99))
                )
                clustered *= divide(row_counts - level_counts, linearization.df + shape[2])
                ratio = np.nan_to_num(divide(clustered, independent), posinf=0)
                ratios[:, effect, index] = ratio * (level_counts >= _MIN_TESTED_LEVELS)
                df = np.maximum(invert_positive(sum_squares(level_leverages)) - 1, 1)
                tails[:, effect, index] = _approximate_chi2_tail(df, ratios[:, effect, index])
        smallest = tails.min(axis=-1)
        p_values = np.where(smallest < 1e-8, shape[2] * smallest, 1 - (1 - smallest) ** shape[2])
        return ratios.max(axis=-1), p_values


def _approximate_chi2_tail(df: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """Return the probability that χ²/df exceeds `ratio`, by Wilson and Hilferty's cube root."""
    variance = 2 / (9 * df)
    return compute_normal_cdf((1 - variance - np.cbrt(ratio)) / np.sqrt(variance))
