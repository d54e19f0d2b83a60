"""What all the ways to run a bootstrap test share: the hypothesis, and the fits under it."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.restrictions import Restrictions
from jaxreg.estimates.contrasts import (
    Contrast,
    compute_function_gradients,
    compute_function_values,
)
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.restricted import DatasetIndices, RestrictedFits
from jaxreg.numerics.stacks import compute_norm, divide, select_datasets

MAX_BLOCK_VALUES = 2**22
"""The data sets of a stack run in blocks, whose draws have about this many values."""


class NullProblem:
    """A stack of fits with a hypothesis."""

    def __init__(self, estimate: LinearizedEstimate, restrictions: Restrictions) -> None:
        self.estimate = estimate
        self.restrictions = restrictions
        self.count = len(restrictions.values)
        self.function_values = compute_function_values(estimate, restrictions)
        self.deviations = self.function_values - restrictions.values
        self.gradients = compute_function_gradients(estimate, restrictions)
        self.contrast = Contrast.from_gradients(self.gradients, self.deviations)
        self.is_testable: Bool[np.ndarray, " datasets"] = np.isfinite(self.contrast.distances).all(
            axis=-1
        )

    @cached_property
    def restricted_fits(self) -> RestrictedFits | None:
        """The fit of every data set under the hypothesis; None if the loss is quadratic."""
        if self.estimate.restricted_search is None:
            return None
        datasets = np.flatnonzero(self.is_testable)
        values = np.tile(self.restrictions.values, (len(datasets), 1))
        fits = self.fit_restricted(values, datasets)
        positions = np.maximum(self.is_testable.cumsum() - 1, 0)
        return RestrictedFits(*(field[positions] for field in fits))

    def fit_restricted(self, values: np.ndarray, datasets: DatasetIndices) -> RestrictedFits:
        """Fit `datasets` with the restrictions' right sides at these `values`."""
        search = self.estimate.restricted_search
        assert search is not None
        return search.fit_restricted(self.restrictions.matrix, values, datasets)

    @cached_property
    def function_bounds(self) -> Float[np.ndarray, "datasets k 2"]:
        """The range of each left side, within the bounds of the parameters."""
        involved = self.restrictions.involved
        coefficients = self.restrictions.matrix[:, involved, None]
        bounds = self.estimate.param_bounds
        bounds = np.broadcast_to(bounds, (len(bounds), len(self.estimate.names), 2))
        terms = coefficients * np.where(coefficients == 0, 0, bounds[:, None, involved])
        return np.sort(terms, axis=-1).sum(axis=2)

    def get_max_distance(self, side: int, datasets: DatasetIndices) -> Float[np.ndarray, " count"]:
        """Return how far the one restriction's left side can move in the direction `side`."""
        bound = select_datasets(self.function_bounds, datasets)[:, 0, int(side > 0)]
        return np.abs(bound - self.function_values[datasets, 0])

    def get_function_scale(self, datasets: DatasetIndices) -> Float[np.ndarray, " count"]:
        """Return the change in the one restriction's left side for each unit of δ."""
        return compute_norm(select_datasets(self.gradients, datasets))[:, 0]

    def fit_at_distance(
        self, side: int, distance: np.ndarray, datasets: DatasetIndices
    ) -> RestrictedFits:
        """Fit `datasets` with the one restriction's left side at `distance` from its estimate."""
        bounds = select_datasets(self.function_bounds, datasets).transpose(2, 0, 1)
        values = np.clip(self.function_values[datasets] + side * distance[:, None], *bounds)
        return self.fit_restricted(values, datasets)


class PartResults(NamedTuple):
    """The test of some data sets."""

    statistic: Float[np.ndarray, " count"]
    """As F."""
    df: Float[np.ndarray, " count"]
    """That of the denominator of the F distribution which it would follow in a large sample."""
    p_value: Float[np.ndarray, " count"]
    failure_count: int = 0
    trial_count: float = 1
    """The most trials for which any p-value was corrected."""


class NullBootstrap(ABC):
    """The resamples of some data sets under the hypothesis."""

    datasets: DatasetIndices
    resample_count: int
    is_enumerated: bool = False
    multiplier_name: str | None = None

    @abstractmethod
    def run_test(self) -> PartResults:
        """Return the statistic of each data set, with its p-value."""

    @abstractmethod
    def find_limit_distances(self, alpha: float) -> Float[np.ndarray, "count 2"]:
        """Return the distances below and above the estimate at which the p-value is `alpha`."""


def compute_root_ratio(statistic: np.ndarray, critical_value: np.ndarray) -> np.ndarray:
    """Return the ratio of two F statistics as one of t statistics, which is nearly linear."""
    return np.sqrt(np.where(np.isposinf(critical_value), 0, divide(statistic, critical_value)))
