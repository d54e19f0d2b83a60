"""Leaving out one row or group of a fit with absorbed effects, in closed form."""

from functools import cached_property

import numpy as np
from jaxtyping import Int

from jaxreg.estimates.jackknife import Jackknife, inflate_residuals
from jaxreg.estimates.linearization import estimate_sd
from jaxreg.models.absorbed.linearization import AbsorbedLinearization
from jaxreg.numerics.stacks import sum_by_group, sum_squares

_MIN_UNIDENTIFIED_LEVERAGE = 1e-9


class AbsorbedJackknife(Jackknife):
    """A unit that alone determines only effects leaves the slopes defined."""

    def __init__(
        self, linearization: AbsorbedLinearization, groups: Int[np.ndarray, " n"] | None
    ) -> None:
        self._linearization = linearization
        self._groups = groups
        self._effect_leverage = linearization.projection.leverage
        self.residuals, self.leverage = inflate_residuals(linearization, groups, 1)
        is_undefined = linearization.failed[:, None]
        if groups is None:
            is_undefined = is_undefined | linearization.has_full_leverage
        elif (design := linearization.unidentified_design) is not None:
            leverages = sum_by_group(sum_squares(design.mT), groups)
            is_undefined = is_undefined | (leverages > _MIN_UNIDENTIFIED_LEVERAGE)[:, groups]
        self.residuals = np.where(is_undefined, np.nan, self.residuals)

    @cached_property
    def steps(self) -> np.ndarray:
        return sum_by_group(self._linearization.q * -self.residuals[:, None], self._groups)

    @cached_property
    def displacement(self) -> np.ndarray:
        changes = self.residuals - self._linearization.residuals
        return np.maximum(sum_by_group(self.residuals * changes, self._groups), 0)

    @cached_property
    def noise_sd(self) -> np.ndarray:
        linearization = self._linearization
        if not linearization.is_sd_estimated:
            return super().noise_sd
        removed = sum_by_group(self.residuals * linearization.residuals, self._groups)
        removed_df = linearization.data.used * (1 - self._effect_leverage)
        # The effects that only this unit determines leave with it.
        removed_df = np.ceil(sum_by_group(removed_df, self._groups) - 1e-6)
        rss = np.maximum(linearization.rss[:, None] - removed, 0)
        return estimate_sd(rss, linearization.df[:, None] - removed_df)
