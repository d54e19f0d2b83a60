"""The validation of a Gaussian process, whose held-out predictions have their own errors."""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.data.columns import convert_to_float64
from jaxreg.data.settings import check_level
from jaxreg.notes import format_notes
from jaxreg.numerics.distributions import compute_normal_cdf, compute_normal_quantile
from jaxreg.numerics.stacks import compute_weighted_mean, divide, to_public_array
from jaxreg.reports import build_summary, build_table
from jaxreg.validation.context import prefer_saved
from jaxreg.validation.leave_one_out import LeaveOneOut
from jaxreg.validation.result import Validation

_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True, eq=False, repr=False)
class GPValidation(Validation):
    """A `Validation` that also scores the predicted spread. Arrays are shaped like `predictions`.

    Its scores add the CRPS, the log score and how often 95% intervals cover.
    """

    @property
    @prefer_saved
    def observed_sd(self) -> np.ndarray:
        """The sd that was predicted for each held-out observation: curve and noise."""
        return self._to_public_rows(self._predicted_sd)

    @cached_property
    @prefer_saved
    def z_scores(self) -> np.ndarray:
        """The held-out errors over `observed_sd`; standard normal if the model is right."""
        context = self.record.get_context()
        data = context.estimate.data
        z = divide(data.y[:, None] - context.fits.predicted, self._predicted_sd)
        return self._to_public_rows(np.where(data.used[:, None], z, np.nan))

    @property
    @prefer_saved
    def pit(self) -> np.ndarray:
        """The predicted probability below each observation; uniform if the model is right."""
        return to_public_array(compute_normal_cdf(self.z_scores), True)

    def coverage(self, levels: Any = _LEVELS) -> "pd.DataFrame":
        """Return the fraction of held-out rows within the central interval of each level."""
        record = self.fit.record
        levels = np.atleast_1d(convert_to_float64(levels, "`levels`")).tolist()
        magnitudes = np.abs(self.z_scores).reshape(record.dataset_count, -1)
        is_defined = ~np.isnan(magnitudes)
        columns = [
            compute_weighted_mean(
                magnitudes <= compute_normal_quantile(1 - check_level(level)), is_defined
            )
            for level in levels
        ]
        fractions = np.where(is_defined.any(axis=-1, keepdims=True), np.hstack(columns), np.nan)
        table = build_table({"covered": fractions}, levels, "level", record.responses.stacking)
        title = f"{self.record.name}: coverage of prediction intervals"
        return build_summary(table, title, {}, format_notes(self._get_notes()))

    @property
    def _predicted_sd(self) -> np.ndarray:
        sd = self.record.get_context().fits.predicted_sd
        assert sd is not None
        return sd


@dataclass(frozen=True, eq=False, repr=False)
class GPLeaveOneOut(GPValidation, LeaveOneOut):
    """Leave-one-out in closed form, at the hyperparameters of the full fit."""

    def _get_jackknife_changes(self) -> np.ndarray:
        raise ValueError(
            "This holds a `GP`'s hyperparameters fixed, so it gives them no jackknife errors or "
            "bias. Use `bootstrap`."
        )
