"""The `ErrorStructure` protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.engine.padding import pad_rows
from jaxreg.numerics.stacks import apply_weights, divide


@dataclass(frozen=True, eq=False)
class ErrorStructure(ABC):
    """How the errors of the rows are scaled and correlated.

    An instance is a pytree. On the host its arrays are stacks, and `values` have the shape
    ``(datasets, m, n)``; on the device it is one data set's, and `values` are ``(..., n)``.
    """

    weights: Float[np.ndarray, "datasets n"] | None
    """Inverse variances that average 1 over the used rows, or None if all are 1."""

    is_independent: ClassVar[bool] = True
    """Whether the rows' errors are independent, so that rows can be reweighted or left out."""
    has_exact_x: ClassVar[bool] = True
    argument_name: ClassVar[str] = "sigma"
    """The argument of `fit` that states it."""
    title_suffix: ClassVar[str] = ""

    @abstractmethod
    def select_rows(self, is_kept: Bool[np.ndarray, " n"]) -> Self:
        """Return the structure of the rows at which `is_kept` is true."""

    @abstractmethod
    def to_solver_form(self, unit_sd: np.ndarray) -> Self:
        """Drop the weights, which solvers take separately, and divide any sds by `unit_sd`."""

    def pad_rows(self) -> Self:
        """Extend every array with zeros, to the padded number of rows."""
        return jax.tree.map(pad_rows, self)

    def decorrelate[Values: (np.ndarray, Array)](self, values: Values) -> Values:
        """Map weighted errors to independent ones of the same variance."""
        return values

    def correlate(self, values: np.ndarray) -> np.ndarray:
        """Invert `decorrelate`."""
        return values

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Map errors to independent ones, with the variance of a row of weight 1."""
        if self.weights is not None:
            values = apply_weights(values, np.sqrt(self.weights)[:, None])
        return self.decorrelate(values)

    def unwhiten(self, values: np.ndarray) -> np.ndarray:
        """Invert `whiten`. A row of weight 0 gets 0."""
        values = self.correlate(values)
        if self.weights is None:
            return values
        weights = self.weights[:, None]
        return np.where(weights > 0, divide(values, np.sqrt(weights)), 0)

    def compute_log_determinant(self) -> Float[np.ndarray, " datasets"]:
        """Return the log determinant of `whiten`, over the used rows."""
        if self.weights is None:
            return np.zeros(1)
        return np.log(np.where(self.weights > 0, self.weights, 1)).sum(axis=-1) / 2

    def condition_on_other_rows(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Given weighted errors `z`, return each less its mean given the others, and its sd."""
        return z, 1.0

    def get_incompatibility(self, reweights_rows: bool, draws_from_family: bool) -> str | None:
        """Return why a bootstrap scheme with these traits is invalid, as a predicate."""
        return None

    def to_fit_arguments(
        self, unit_sd: float, predictor_names: Sequence[str]
    ) -> dict[str, np.ndarray | dict[str, np.ndarray]]:
        """Return the arguments of `fit` that state the first data set's errors, at `unit_sd`."""
        weights = np.ones(()) if self.weights is None else self.weights[0]
        return {"sigma": unit_sd / np.sqrt(np.where(weights > 0, weights, np.nan))}
