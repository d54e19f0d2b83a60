"""The `RestrictedSearch` protocol: fitting an iterative model again, under a null hypothesis."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.estimates.refit import RefitSettings, SamplerPlan

type DatasetIndices = Int[np.ndarray, " count"]


class RestrictedFits(NamedTuple):
    """The fits of some data sets under restrictions. One that is not finite has NaN."""

    values: Float[np.ndarray, "count k"]
    """The right sides of the restrictions."""
    state: Float[np.ndarray, "count size"]
    squared_distance: Float[np.ndarray, " count"]
    """The squared norm of a δ that raises the linearised loss as much as the true one rose."""
    statistic: Float[np.ndarray, " count"]
    """That rise, over the variance of the noise: χ² in a large sample."""
    is_identified: Bool[np.ndarray, " count"]
    """Whether the data still determine every parameter that the restrictions leave free."""


class Projection(NamedTuple):
    """How nearly a model can reproduce a given predictor."""

    squared_distance: Float[np.ndarray, " datasets"]
    """In variances of the noise."""
    is_identified: Bool[np.ndarray, " datasets"]
    """Whether only one finite parameter vector does so."""


class RestrictedSearch(ABC):
    """Searches near the fits of one stack. `matrix` holds the restrictions' coefficients."""

    @abstractmethod
    def fit_restricted(
        self,
        matrix: Float[np.ndarray, "k p"],
        values: Float[np.ndarray, "count k"],
        datasets: DatasetIndices,
    ) -> RestrictedFits:
        """Fit each of `datasets`, with ``matrix @ params`` held at its row of `values`."""

    @abstractmethod
    def simulate_statistics(
        self,
        matrix: Float[np.ndarray, "k p"],
        fits: RestrictedFits,
        datasets: DatasetIndices,
        plan: SamplerPlan,
        settings: RefitSettings,
    ) -> Float[np.ndarray, "count resamples"]:
        """Return `RestrictedFits.statistic` of data that `plan` draws about each of `fits`.

        `plan` is for the whole stack, and `settings.key` has a row for each of `datasets`.
        """

    @abstractmethod
    def project_predictor(
        self, predictor: Float[np.ndarray, "datasets n"], start: Float[np.ndarray, "datasets p"]
    ) -> Projection:
        """Fit the model to the mean at `predictor`, with no noise, from the parameters `start`."""
