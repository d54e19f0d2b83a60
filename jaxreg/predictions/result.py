"""The result of `predict`."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.pickling import PickledByValue
from jaxreg.data.settings import check_level
from jaxreg.numerics.stack_axes import Stacking
from jaxreg.numerics.stacks import to_public_array
from jaxreg.predictions.bands import Bands
from jaxreg.reports import SummaryMixin, build_summary, build_table


class ConstantArray(NamedTuple):
    """A picklable callable that returns `values`."""

    values: np.ndarray

    def __call__(self) -> np.ndarray:
        return self.values


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(SummaryMixin, PickledByValue):
    """The curve at some points. Bands have shape ``(points, 2)``: lower limit, then upper."""

    _mean: Float[np.ndarray, "datasets points"]
    _get_sd: Callable[[], Float[np.ndarray, "datasets points"]]
    _get_noise_sd: Callable[[], np.ndarray]
    _bands: Bands
    _stacked: Stacking
    _noise_factor: float = 1.0
    """The sd of noise of scale 1."""

    @property
    def band_label(self) -> str:
        """The method of the bands.

        :meta private:
        """
        return self._bands.label

    @property
    def mean(self) -> np.ndarray:
        """The fitted curve."""
        return to_public_array(self._mean, self._stacked)

    @property
    def sd(self) -> np.ndarray:
        """The standard error of the curve."""
        return to_public_array(self._get_sd(), self._stacked)

    @property
    def observed_sd(self) -> np.ndarray:
        """The standard deviation of a new observation about `mean`: curve and noise."""
        return to_public_array(
            np.hypot(self._get_sd(), self._get_noise_sd() * self._noise_factor), self._stacked
        )

    def confidence_band(self, level: float = 0.95, *, simultaneous: bool = False) -> np.ndarray:
        """Return limits for the true curve: at each point, or at all of them at once."""
        return to_public_array(
            self._bands.compute_confidence_band(check_level(level), simultaneous), self._stacked
        )

    def prediction_band(self, level: float = 0.95) -> np.ndarray:
        """Return limits for one new observation at each point.

        By default they follow noise that varies with x or with the mean, and counts that scatter
        more than their family allows. Classical, parametric and posterior bands assume the model.
        """
        return to_public_array(
            self._bands.compute_prediction_band(check_level(level), self._get_noise_sd()),
            self._stacked,
        )

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the curve, its standard error and its limits, with a row for each point.

        ``lower`` and ``upper`` are the confidence band, and ``prediction_lower`` and
        ``prediction_upper`` the prediction band. A band that is undefined is left out.
        """
        tail = check_level(level)
        columns = {"mean": self._mean, "sd": self._get_sd()}
        notes = []
        try:
            band = self._bands.compute_confidence_band(tail, False)
        except ValueError as error:
            notes.append(str(error))
        else:
            columns |= {"lower": band[..., 0], "upper": band[..., 1]}
            # The noise at new points is often unknown; `prediction_band` raises with the cause.
            with suppress(ValueError):
                band = self._bands.compute_prediction_band(tail, self._get_noise_sd())
                columns |= {"prediction_lower": band[..., 0], "prediction_upper": band[..., 1]}
        table = build_table(columns, range(self._mean.shape[1]), "point", self._stacked)
        title = f"Prediction, with {self._bands.label} bands: {level * 100:g}% limits"
        return build_summary(table, title, {}, notes)
