"""A mean `Curve` bound to the data, with the starts of its search."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.observations import Observations
from jaxreg.families.gaussian import Gaussian
from jaxreg.models.curve import Curve
from jaxreg.models.gp.curve_trend import CurveTrend
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.trend import Trend
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.numerics.stacks import compute_weighted_mean, select_datasets


class CurveStarts(NamedTuple):
    """The curve of a stack of data sets. The first of `starts` is the likeliest."""

    parameterization: CurveParameterization
    names: tuple[str, ...]
    limits: Float[np.ndarray, "1 q 2"]
    starts: Float[np.ndarray, "datasets starts q"]

    @classmethod
    def from_solution(cls, solution: GPSolution, datasets: np.ndarray) -> Self | None:
        """Return the fitted curve of `datasets`, or None if the mean of `solution` is linear."""
        trend = select_datasets(solution.problem.trend, datasets)
        if not isinstance(trend, CurveTrend):
            return None
        anchor = np.broadcast_to(trend.anchor, (len(datasets), len(trend.names)))
        return cls(trend.parameterization, trend.names, trend.limits, anchor[:, None])

    def make_trend(self, like: Trend) -> CurveTrend:
        """Return the curve at its first start, with the standardization of x in `like`."""
        anchor = self.starts[:, 0]
        return CurveTrend(
            center=like.center,
            scale=like.scale,
            parameterization=self.parameterization,
            names=self.names,
            limits=self.limits,
            anchor=anchor,
            units=np.ones(anchor.shape),
            is_free=np.ones(anchor.shape, bool),
        )


def check_mean_curve(curve: Curve) -> None:
    """Raise `ValueError` if `curve` has its own model of the noise."""
    if curve.family != Gaussian() or curve.has_noise_model:
        raise ValueError(
            "A `GP` models Gaussian noise by its kernel, so its `mean` takes no `family` or "
            f"`noise`; got {curve!r}. Omit them, or fit the `Curve` alone."
        )


def find_curve_starts(
    curve: Curve, data: Observations, fit_without_curve: Callable[[], GPSolution]
) -> tuple[Curve, CurveStarts]:
    """Return `curve` with any default arguments fixed, and its starts.

    These are its least-squares fit and its own start. Correlated noise can mislead a start that is
    computed from the data, so that is computed again from what a process alone leaves unexplained.
    """
    estimate, default_starts = curve.fit_as_start(data)
    resolved = estimate.model
    assert isinstance(resolved, Curve)
    starts = [np.where(estimate.failed[:, None], default_starts, estimate.params), default_starts]
    if callable(curve.start):
        precisions = fit_without_curve().precisions
        level = compute_weighted_mean(np.where(data.used, data.y, 0), data.used)
        residuals = np.nan_to_num(precisions.noise * precisions.alpha)
        starts[1] = resolved.fit_as_start(replace(data, y=level + residuals))[1]
    problem = estimate.solution.problem
    limits = np.stack([problem.lower[:1], problem.upper[:1]], axis=-1)
    stacked_starts = np.stack(np.broadcast_arrays(*starts), axis=1)
    return resolved, CurveStarts(estimate.parameterization, estimate.names, limits, stacked_starts)
