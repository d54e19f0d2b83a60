"""Tests, by its behaviour at the optimum, of the points at which a fitted curve is defined."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.points import Points, list_reference_rows, merge_points
from jaxreg.numerics.stacks import get_dataset

# An adaptive solver's steps, and so its error, depend on the points. A fraction of the range.
_SOLVER_TOLERANCE = 1e-3
_ROUNDING_TOLERANCE = 1e-9
_MAX_SMALL_COUNT = 12
_MIXING_MESSAGE = (
    "`f` uses other points than the one at hand, as `x - x[0]`, `x.mean()` and a convolution do, "
    "so it would be another curve at new points. Use the fit's own x, or write what `f` takes "
    "from x into it as a constant."
)


@dataclass(frozen=True, eq=False)
class PointChecks:
    """For a curve whose trace does not prove that it is pointwise."""

    parameterization: CurveParameterization
    fit_points: Points
    params: Float[np.ndarray, "datasets 1 p"]

    @cached_property
    def mixing_error(self) -> ValueError | None:
        """Why the curve is defined only at the fit's own points, if that is so."""
        fit_points = self.fit_points
        n = fit_points.shape[-1]
        values = np.nan_to_num(self._fitted_values)
        # A narrow peak may be all that is convolved.
        extremes = np.column_stack([values.argmin(axis=-1), values.argmax(axis=-1)])
        rows = np.hstack([np.full_like(extremes, [n // 2, n // 3]), extremes])
        if len(fit_points) == 1:
            rows = rows[[np.isfinite(self.params).all(axis=(1, 2)).argmax()]]
        x = np.take_along_axis(fit_points, rows[:, None], -1)
        if fit_points.shape[1] == 1 and n < _MAX_SMALL_COUNT:
            # These rows and the reference points may be all the rows.
            x = np.concatenate([x, (x[..., :1] + x[..., 1:2]) / 2], axis=-1)
        try:
            actual = self.parameterization.compute_predictor(x, self.params)[:, 0]
        except (TypeError, ValueError, IndexError) as error:
            return ValueError(f"`f` cannot be evaluated at other points than the fit's: {error}")
        return None if self._matches_fitted_values(actual, rows) else ValueError(_MIXING_MESSAGE)

    def check_points(self, x: Points) -> None:
        """Raise unless the curve at `x` continues the fitted one."""
        if self.mixing_error is not None:
            raise self.mixing_error.with_traceback(None)
        curve = self.parameterization.curve
        if not curve.is_inexact or not x.shape[-1]:
            return
        rows = list_reference_rows(self.fit_points)
        segments = np.take_along_axis(self.fit_points, rows[:, None], -1), x
        count = max(map(len, segments))
        x = np.concatenate([np.broadcast_to(a, (count, *a.shape[1:])) for a in segments], axis=-1)
        actual = self.parameterization.compute_predictor(x, self.params)[:, 0]
        if self._matches_fitted_values(actual, rows):
            return
        self._call_directly(merge_points(self.fit_points, x))
        raise ValueError(
            "`f` gives other values at the fit's own points once the new ones join them, as an ODE "
            f"that starts at `t[0]` does for an earlier time. The fit's x runs from "
            f"{self.fit_points.min():g} to {self.fit_points.max():g}; "
            f"got {np.nanmin(x):g} to {np.nanmax(x):g}."
        )

    def check_pointwise(self) -> None:
        """Raise unless each point's value depends on its own x alone, as errors in x require."""
        if self.mixing_error is not None:
            raise self.mixing_error.with_traceback(None)
        curve = self.parameterization.curve
        if not curve.is_inexact:
            return
        n = self.fit_points.shape[-1]
        rows = np.array([[n // 3, 2 * n // 3]])
        fixed = self.parameterization.fixed[0]
        actual = curve.evaluate_stack(self.fit_points[..., rows[0]], self.params, fixed)[:, 0]
        if not self._matches_fitted_values(actual, rows):
            raise ValueError(
                "`sigma_x` moves each point alone, but `f` uses other points too, as an ODE that "
                "starts at `t[0]` does. Write that number into `f` as a constant."
            )

    @cached_property
    def _fitted_values(self) -> Float[np.ndarray, "datasets n"]:
        return self.parameterization.compute_predictor(self.fit_points, self.params)[:, 0]

    @np.errstate(invalid="ignore")
    def _matches_fitted_values(
        self, actual: np.ndarray, rows: Int[np.ndarray, "datasets k"]
    ) -> bool:
        """Return whether the first entries of `actual` are the fitted values of `rows`."""
        values = np.where(np.isfinite(self._fitted_values), self._fitted_values, np.nan)
        lowest = np.fmin.reduce(values, axis=-1, keepdims=True)
        highest = np.fmax.reduce(values, axis=-1, keepdims=True)
        tolerance = _ROUNDING_TOLERANCE * np.maximum(-lowest, highest)
        if self.parameterization.curve.is_inexact:
            tolerance += _SOLVER_TOLERANCE * (highest - lowest)
        expected = np.take_along_axis(values, rows, -1)
        is_close = np.abs(actual[:, : rows.shape[1]] - expected) <= tolerance
        return bool((is_close | np.isnan(expected)).all())

    def _call_directly(self, merged: tuple[Points, np.ndarray]) -> None:
        """Let the user's function raise its own error for the first fitted data set, if it does."""
        dataset = np.isfinite(self.params).all(axis=(1, 2)).argmax()
        x, indices = get_dataset(merged, dataset)
        curve = self.parameterization.curve
        arguments = curve.list_user_arguments(
            self.params[dataset, 0], self.parameterization.fixed[0]
        )
        points = x[:, : max(indices.max() + 1, np.count_nonzero(np.diff(x).any(axis=0)) + 1)]
        with jax.enable_x64(True), np.errstate(all="ignore"):
            curve.eager_function(points[0] if len(x) == 1 else points.T, *arguments)
