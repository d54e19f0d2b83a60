"""The analytic errors of any linear function of a state, which the delta method needs.

Functions are given by their gradients in *error coordinates*: those in which an estimate keeps its
covariance. For a linearised fit they are the step δ, followed by the nuisance parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.stacks import propagate_errors

type Gradients = Float[np.ndarray, "datasets k r"]


class StateErrors(ABC):
    """The covariance of an estimate's state, for each kind of covariance that it has."""

    @property
    @abstractmethod
    def scale(self) -> Float[np.ndarray, "datasets r"]:
        """The typical sd of each error coordinate, which sets finite difference steps."""

    def convert_gradients(self, gradients: Float[np.ndarray, "datasets k size"]) -> Gradients:
        """Turn `gradients` in the state into gradients in the error coordinates."""
        return gradients

    @abstractmethod
    def compute_stderr(
        self, gradients: Gradients, kind: str | None
    ) -> Float[np.ndarray, "datasets k"]:
        """Return the functions' standard errors, with NaN where the fit cannot measure one."""

    @abstractmethod
    def compute_covariance(
        self, gradients: Gradients, kind: str | None
    ) -> Float[np.ndarray, "datasets k k"]:
        """Return the functions' covariance matrix."""

    @abstractmethod
    def compute_df(self, gradients: Gradients, kind: str | None) -> Float[np.ndarray, "datasets k"]:
        """Return the errors' degrees of freedom. Either axis may have length 1."""


class Moments(NamedTuple):
    """A covariance matrix, with a variance of NaN for each value that has no standard error."""

    covariance: Float[np.ndarray, "datasets r r"]
    df: Float[np.ndarray, "datasets r"]


class AbsorbedErrors(NamedTuple):
    """Errors that are `regression` times δ, plus an uncorrelated part that has `covariance`."""

    regression: Float[np.ndarray, "datasets k p"]
    covariance: Float[np.ndarray, "datasets k k"]


class MatrixErrors(StateErrors):
    """The errors of some `values`. A function has the minimum df of those that it depends on."""

    def __init__(
        self,
        values: Float[np.ndarray, "datasets r"],
        compute_moments: Callable[[str | None], Moments],
    ) -> None:
        self.values = values
        self._compute_moments = compute_moments
        self._moments_by_kind: dict[str | None, Moments] = {}

    @property
    def scale(self) -> np.ndarray:
        variances = np.einsum("...ii->...i", self._get_moments(None).covariance)
        # Any step shows whether a function depends on a value that has no standard error.
        fallback = np.where(self.values == 0, 1, self.values)
        return np.where(np.isfinite(variances), np.sqrt(np.abs(variances)), fallback)

    def compute_stderr(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        covariance = self._get_moments(kind).covariance
        is_unknown = ~np.isfinite(np.einsum("...ii->...i", covariance))
        is_undefined = ((gradients != 0) & is_unknown[:, None]).any(axis=-1)
        stderr = propagate_errors(gradients, np.nan_to_num(covariance, posinf=0, neginf=0))
        return np.where(is_undefined, np.nan, stderr)

    def compute_covariance(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        covariance = np.nan_to_num(self._get_moments(kind).covariance, posinf=0, neginf=0)
        return gradients @ covariance @ gradients.mT

    def compute_df(self, gradients: Gradients, kind: str | None) -> np.ndarray:
        df = self._get_moments(kind).df[:, None]
        return np.where(gradients != 0, df, np.fmax.reduce(df, axis=-1, keepdims=True)).min(axis=-1)

    def _get_moments(self, kind: str | None) -> Moments:
        if kind not in self._moments_by_kind:
            self._moments_by_kind[kind] = self._compute_moments(kind)
        return self._moments_by_kind[kind]
