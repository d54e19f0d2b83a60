"""A `Curve` as the mean function. Its basis is its Jacobian at an *anchor* of its parameters."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxreg.models.gp.profiled import compute_curve_change
from jaxreg.models.gp.rows import CurveRows, GPRows
from jaxreg.models.gp.trend import Trend
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.point_checks import PointChecks
from jaxreg.models.iterative.points import is_same_points
from jaxreg.numerics.stacks import compute_norm, get_dataset


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CurveTrend(Trend):
    """The curve at `anchor`."""

    parameterization: CurveParameterization
    names: tuple[str, ...] = field(metadata={"static": True})
    limits: Float[np.ndarray, "1 q 2"]
    anchor: Float[np.ndarray, "datasets q"]
    units: Float[np.ndarray, "datasets q"]
    """The change in each parameter that gives its column of the basis a norm of 1."""
    is_free: Bool[np.ndarray, "datasets q"]

    is_linear: ClassVar[bool] = False

    @property
    def params(self) -> np.ndarray:
        return self.anchor

    @property
    def to_params(self) -> np.ndarray:
        return self.units[..., None] * np.eye(len(self.names))

    @property
    def bounds(self) -> np.ndarray:
        return self.limits[0]

    @property
    def is_held(self) -> np.ndarray:
        return ~self.is_free

    def get_names(self, input_names: tuple[str, ...]) -> tuple[str, ...]:
        return self.names

    def compute_values(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate_curve(x, differentiates=False)

    def compute_basis(self, x: np.ndarray) -> np.ndarray:
        if not self.is_free.any():
            return np.zeros((1, len(self.names), x.shape[-1]))
        jacobian = self._evaluate_curve(x, differentiates=True)
        return np.where(self.is_free[..., None], jacobian * self.units[..., None], 0)

    def compute_params(self, coefficients: np.ndarray) -> np.ndarray:
        params = self.anchor + self.units * coefficients
        # The round trip through `units` must not take a parameter off its bound.
        tolerance = 8 * np.finfo(float).eps * (np.abs(self.anchor) + np.abs(params))
        for bound in self.bounds.T:
            params = np.where(np.abs(params - bound) <= tolerance, bound, params)
        return params

    def absorb_coefficients(
        self, rows: GPRows[np.ndarray], coefficients: np.ndarray
    ) -> tuple[Self, GPRows[np.ndarray]]:
        params = self.compute_params(coefficients)
        trend = replace(self, anchor=np.where(np.isnan(params), self.anchor, params))
        return trend.subtract_curve(self._restore_responses(rows))

    def fix_coefficients(
        self, rows: GPRows[np.ndarray], coefficients: np.ndarray
    ) -> tuple[Self, GPRows[np.ndarray]]:
        is_free = np.zeros((1, len(self.names)), bool)
        trend = replace(self, anchor=self.compute_params(coefficients), is_free=is_free)
        x = self._get_row_points(rows)
        y = np.where(rows.used, self._restore_responses(rows).y - trend.compute_values(x), 0)
        return trend, rows._replace(y=y, basis=trend.compute_basis(x))

    def subtract_curve(self, rows: GPRows[np.ndarray]) -> tuple[Self, GPRows[np.ndarray]]:
        """Return the trend with its units, and `rows` with its basis and their residuals from it.

        A parameter on a bound is held. Such a value, like a height of 0, may leave other parameters
        with no effect, and these are held too.
        """
        x = self._get_row_points(rows)
        y = np.where(rows.used, rows.y - self.compute_values(x), 0)
        jacobian = np.where(rows.used[:, None], self._evaluate_curve(x, differentiates=True), 0)
        norms = compute_norm(jacobian)
        is_on_bound = (self.anchor[..., None] == self.limits).any(axis=-1)
        is_free = ~(is_on_bound | ((norms == 0) & is_on_bound.any(axis=-1, keepdims=True)))
        units = 1 / np.where(np.isfinite(norms) & (norms > 1e-300), norms, 1)
        basis = np.where(is_free[..., None], jacobian * units[..., None], 0)
        return replace(self, units=units, is_free=is_free), rows._replace(y=y, basis=basis)

    def compute_change(self, rows: GPRows[Array], params: Array) -> Array:
        return compute_curve_change(rows, params)

    def make_curve_rows(self) -> CurveRows[np.ndarray]:
        parameterization = self.parameterization
        return CurveRows(
            function=parameterization.curve,
            fixed=parameterization.fixed,
            points=parameterization.fit_points,
            limits=self.limits,
            anchor=self.anchor,
            units=self.units,
        )

    def compress_rows(self, row_mask: np.ndarray) -> Self:
        if (fit_points := self.parameterization.fit_points) is None:
            return self
        parameterization = replace(self.parameterization, fit_points=fit_points[..., row_mask])
        return replace(self, parameterization=parameterization)

    def check_points(self, x: np.ndarray) -> None:
        fit_points = self.parameterization.fit_points
        if fit_points is not None and _find_point_indices(fit_points, x) is None:
            PointChecks(self.parameterization, fit_points, self.anchor[:, None]).check_points(x)

    def _restore_responses(self, rows: GPRows[np.ndarray]) -> GPRows[np.ndarray]:
        """Return `rows`, whose y are residuals from this trend, with the trend added back."""
        return rows._replace(y=rows.y + self.compute_values(self._get_row_points(rows)))

    def _get_row_points(self, rows: GPRows[np.ndarray]) -> np.ndarray:
        fit_points = self.parameterization.fit_points
        return rows.x if fit_points is None else fit_points

    def _evaluate_curve(self, x: np.ndarray, differentiates: bool) -> np.ndarray:
        """Return the values or the Jacobian. A curve that mixes its points sees all of its own."""
        parameterization = self.parameterization
        fit_points = parameterization.fit_points
        indices = None if fit_points is None else _find_point_indices(fit_points, x)
        points = x if fit_points is None or indices is None else fit_points
        params = np.broadcast_to(self.anchor, (max(len(points), len(self.anchor)), len(self.names)))
        evaluate = parameterization.compute_predictor
        if differentiates:
            evaluate = parameterization.compute_jacobian
        values = evaluate(points, params[:, None])[:, 0]
        if indices is None:
            return values
        return np.take_along_axis(values, indices[:, None] if differentiates else indices, -1)


def _find_point_indices(
    fitted_x: np.ndarray, x: np.ndarray
) -> Int[np.ndarray, "datasets points"] | None:
    """Return the index in `fitted_x` of each of the points `x`, or None if it lacks any of them."""
    n = fitted_x.shape[-1]
    if is_same_points(fitted_x, x):
        return np.arange(n)[None]
    indices = np.zeros((max(len(fitted_x), len(x)), x.shape[-1]), int)
    for dataset in range(len(indices)):
        dataset_x, points = get_dataset((fitted_x, x), dataset)
        points = np.where(np.isnan(points).any(axis=0), dataset_x[:, :1], points)
        _, firsts, inverse = np.unique(
            np.hstack([dataset_x, points]), axis=1, return_index=True, return_inverse=True
        )
        indices[dataset] = firsts[inverse.ravel()[n:]]
        if (indices[dataset] >= n).any():
            return None
    return indices
