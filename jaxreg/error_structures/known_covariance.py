"""Errors in y with a known covariance matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.padding import pad_rows
from jaxreg.error_structures.base import ErrorStructure
from jaxreg.numerics.stacks import compress_rows, sum_squares


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KnownCovariance(ErrorStructure):
    """The structure of a fit with `cov`, whose diagonal gives the weights."""

    whitener: Float[np.ndarray, "datasets n n"]
    """The inverse of the lower Cholesky factor of the correlation matrix."""

    is_independent: ClassVar[bool] = False
    argument_name: ClassVar[str] = "cov"
    title_suffix: ClassVar[str] = " with correlated errors"

    def select_rows(self, is_kept: np.ndarray) -> Self:
        return compress_rows(replace(self, whitener=self.whitener[:, is_kept]), is_kept)

    def to_solver_form(self, unit_sd: np.ndarray) -> Self:
        return replace(self, weights=None)

    def pad_rows(self) -> Self:
        padded = super().pad_rows()
        return replace(padded, whitener=pad_rows(padded.whitener, axis=-2))

    def decorrelate[Values: (np.ndarray, Array)](self, values: Values) -> Values:
        return values @ self.whitener.mT

    def correlate(self, values: np.ndarray) -> np.ndarray:
        return values @ np.linalg.inv(self.whitener).mT

    def compute_log_determinant(self) -> np.ndarray:
        diagonal = np.diagonal(self.whitener, 0, 1, 2)
        if self.weights is not None:
            diagonal = np.where(self.weights > 0, diagonal, 1)
        return super().compute_log_determinant() + np.log(diagonal).sum(axis=-1)

    def condition_on_other_rows(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        precision = sum_squares(self.whitener.mT)[:, None]
        return self.decorrelate(z) @ self.whitener / precision, precision**-0.5

    def get_incompatibility(self, reweights_rows: bool, draws_from_family: bool) -> str | None:
        if reweights_rows:
            return "reweights rows, which would undo the correlations in `cov`"
        return None

    def to_fit_arguments(
        self, unit_sd: float, predictor_names: Sequence[str]
    ) -> dict[str, np.ndarray | dict[str, np.ndarray]]:
        sd = super().to_fit_arguments(unit_sd, predictor_names)["sigma"]
        factor = np.linalg.inv(self.whitener[0]) * np.reshape(np.asarray(sd), (-1, 1))
        return {"cov": factor @ factor.T}
