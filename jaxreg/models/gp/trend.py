"""The mean function near its fit, which is subtracted from y so that an offset costs no precision.

The solvers fit *coefficients*: changes from the trend, in the units of its basis.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.models.gp.rows import CurveRows, GPRows
from jaxreg.numerics.stacks import apply_matrices, compute_weighted_mean

MEAN_KINDS = ("zero", "constant", "linear")


@dataclass(frozen=True, eq=False)
class Trend(ABC):
    """A stack of mean functions, as a pytree. `center` and `scale` standardize x."""

    center: Float[np.ndarray, "datasets d"]
    scale: Float[np.ndarray, "datasets d"]

    is_linear: ClassVar[bool]
    """Whether the basis is the same at any coefficients."""

    @property
    @abstractmethod
    def params(self) -> Float[np.ndarray, "datasets q"]:
        """The mean's parameters, in the user's units."""

    @property
    @abstractmethod
    def to_params(self) -> Float[np.ndarray, "datasets q q"]:
        """The map from coefficients to changes in `params`."""

    @property
    def bounds(self) -> Float[np.ndarray, "q 2"]:
        """The lower and upper bound of each of `params`."""
        return np.tile([-np.inf, np.inf], (self.params.shape[1], 1))

    @property
    def is_held(self) -> Bool[np.ndarray, "datasets q"]:
        """The mask of `params` that are treated as known. Their columns of the basis are 0."""
        return np.zeros((1, self.params.shape[1]), bool)

    @abstractmethod
    def get_names(self, input_names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names of `params`."""

    @abstractmethod
    def compute_values(self, x: np.ndarray) -> Float[np.ndarray, "datasets n"]:
        """Return the mean at `x`, of shape ``(datasets, d, n)``."""

    @abstractmethod
    def compute_basis(self, x: np.ndarray) -> Float[np.ndarray, "datasets q n"]:
        """Return the derivatives of `compute_values` in the coefficients."""

    def compute_params(self, coefficients: np.ndarray) -> Float[np.ndarray, "datasets q"]:
        """Return the parameters at `coefficients`."""
        return self.params + np.matvec(self.to_params, coefficients)

    @abstractmethod
    def absorb_coefficients(
        self, rows: GPRows[np.ndarray], coefficients: np.ndarray
    ) -> tuple[Self, GPRows[np.ndarray]]:
        """Return the trend at `coefficients`, and `rows` with their residuals from it."""

    @abstractmethod
    def fix_coefficients(
        self, rows: GPRows[np.ndarray], coefficients: np.ndarray
    ) -> tuple[Self, GPRows[np.ndarray]]:
        """Return `absorb_coefficients` with a basis of 0, so that the mean is taken as known."""

    @abstractmethod
    def compute_change(self, rows: GPRows[Array], params: Array) -> Array:
        """Return the mean at `params` less the trend, for one data set in a compiled function."""

    def make_curve_rows(self) -> CurveRows[np.ndarray] | None:
        """Return what a solver needs to fit a mean that is not linear."""
        return None

    def compress_rows(self, row_mask: np.ndarray) -> Self:
        """Return the trend of a data set that has only the rows `row_mask`."""
        return self

    def check_points(self, x: np.ndarray) -> None:  # noqa: B027
        """Raise `ValueError` if the mean is not defined at `x`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LinearTrend(Trend):
    """Its basis is empty, a constant, or that and the standardized x."""

    coefficients: Float[np.ndarray, "datasets q"]
    is_known: bool = field(default=False, metadata={"static": True})

    is_linear: ClassVar[bool] = True

    @property
    def params(self) -> np.ndarray:
        return np.matvec(self.to_params, self.coefficients)

    @property
    def to_params(self) -> np.ndarray:
        q = self.coefficients.shape[1]
        matrix = np.tile(np.eye(q), (len(self.center), 1, 1))
        if q > 1:
            matrix[:, 1:, 1:] /= self.scale[:, None]
            matrix[:, 0, 1:] = -self.center / self.scale
        return matrix

    def get_names(self, input_names: tuple[str, ...]) -> tuple[str, ...]:
        names = ("intercept", *(f"slope[{name}]" for name in input_names))
        return names[: self.coefficients.shape[1]]

    def compute_values(self, x: np.ndarray) -> np.ndarray:
        return (self.coefficients[:, None] @ self._build_columns(x))[:, 0]

    def compute_basis(self, x: np.ndarray) -> np.ndarray:
        columns = self._build_columns(x)
        return np.zeros_like(columns[:1]) if self.is_known else columns

    def _build_columns(self, x: np.ndarray) -> np.ndarray:
        q = self.coefficients.shape[1]
        if q < 2:
            return np.ones((1, q, x.shape[-1]))
        standardized = (x - self.center[..., None]) / self.scale[..., None]
        return np.concatenate([np.ones_like(standardized[:, :1]), standardized], axis=1)

    def absorb_coefficients(
        self, rows: GPRows[np.ndarray], coefficients: np.ndarray
    ) -> tuple[Self, GPRows[np.ndarray]]:
        y = rows.y - np.vecmat(coefficients, rows.basis)
        return replace(self, coefficients=self.coefficients + coefficients), rows._replace(y=y)

    def fix_coefficients(
        self, rows: GPRows[np.ndarray], coefficients: np.ndarray
    ) -> tuple[Self, GPRows[np.ndarray]]:
        trend, rows = self.absorb_coefficients(rows, coefficients)
        return replace(trend, is_known=True), rows._replace(basis=np.zeros_like(rows.basis[:1]))

    def compute_change(self, rows: GPRows[Array], params: Array) -> Array:
        if len(params) < 2:
            return (params - self.coefficients).sum()
        slope_changes = params[1:] - self.coefficients[1:] / self.scale
        change = params[0] + params[1:] @ self.center - self.coefficients[0]
        return change + slope_changes @ (rows.x - self.center[:, None])


def fit_trend(
    mean: str, x: np.ndarray, y: np.ndarray, used: np.ndarray
) -> tuple[LinearTrend, Float[np.ndarray, "datasets q n"], Float[np.ndarray, "datasets n"]]:
    """Return the trend of the `used` rows, and its basis and residuals, with 0 in unused rows."""
    center = x[..., :1] + compute_weighted_mean(x - x[..., :1], used[:, None])
    sd = np.sqrt(compute_weighted_mean((x - center) ** 2, used[:, None]))[..., 0]
    q = (0, 1, 1 + x.shape[1])[MEAN_KINDS.index(mean)]
    trend = LinearTrend(center[..., 0], np.where(sd > 0, sd, 1), np.zeros((len(y), q)))
    basis = np.where(used[:, None], trend.compute_basis(x), 0)
    residuals = y
    pseudoinverse = np.linalg.pinv(basis @ basis.mT, hermitian=True) @ basis
    if q:
        for _ in range(2):  # The second pass removes the rounding errors of the first.
            trend.coefficients[:] += apply_matrices(pseudoinverse, residuals)
            residuals = y - apply_matrices(basis.mT, trend.coefficients)
    return trend, basis, residuals
