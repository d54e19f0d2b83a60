"""A Gaussian process's bootstrap bands, which add the error in its hyperparameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.draws.quantiles import check_draw_count, compute_quantile_limits, compute_quantiles
from jaxreg.draws.quantities import States
from jaxreg.estimates.refit import RefitResults
from jaxreg.models.gp.predict import GPMarginal
from jaxreg.models.gp.prediction import GaussianBands
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.rows import EXTRA_NOISE_INDEX, NOISE_INDEX
from jaxreg.models.gp.series_marginal import build_marginal
from jaxreg.models.gp.solution import GPSolution
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import compute_weighted_mean, divide, make_slices, select_datasets
from jaxreg.predictions.bands import enclose_limits, make_symmetric_limits
from jaxreg.predictions.new_rows import NewRows


@dataclass(frozen=True, eq=False)
class GPCurveQuantity:
    """The posterior mean at some points, as the fit's own data give it under each state."""

    problem: GPProblem
    x: Float[np.ndarray, "datasets d k"]

    def build_marginal(self, states: States) -> GPMarginal:
        """Return the posteriors, as a stack of data sets times `states`."""
        datasets = np.arange(len(states)).repeat(states.shape[-1])
        problem = self.problem.select_datasets(datasets)
        solution = GPSolution.from_states(problem, states.mT.reshape(len(datasets), -1))
        return build_marginal(solution, select_datasets(self.x, datasets))

    def evaluate(self, states: States) -> np.ndarray:
        return (
            self.build_marginal(states).compute_mean().reshape(len(states), states.shape[-1], -1).mT
        )

    def compute_gradients(self, states: States) -> np.ndarray:
        raise NotImplementedError("The bands of a `GP` are percentiles, which need no gradients.")

    def select_datasets(self, datasets: slice) -> Self:
        return replace(
            self,
            problem=self.problem.select_datasets(datasets),
            x=select_datasets(self.x, datasets),
        )


class _Mixture(NamedTuple):
    mean: Float[np.ndarray, "datasets points resamples"]
    variance: Float[np.ndarray, "datasets points resamples"]
    theta: Float[np.ndarray, "datasets hyperparameters resamples"]


class MixtureBands:
    """Bands of the mixture of the posteriors that the data give under each refit's state.

    They contain any averaged `fitted` bands, since resamples without noise show too little error.
    """

    label = "parametric bootstrap"

    def __init__(
        self,
        solution: GPSolution,
        fitted: GaussianBands,
        rows: NewRows,
        results: RefitResults,
        key: np.ndarray,
        counts_failures: bool,
    ) -> None:
        self._solution = solution
        self._rows = rows
        self._results = results
        self._key = key.ravel()
        self._counts_failures = counts_failures
        self._resample_count = results.status.shape[1]
        self._point_slices = make_slices(rows.points.values.shape[-1], results.status.size, 2**23)
        self.fitted = fitted

    @cached_property
    def sd(self) -> np.ndarray:
        """The root mean square distance of the mixture from the fitted curve."""
        sd = np.empty(self.fitted.mean.shape)
        for points, mixture in self._iterate_blocks():
            squares = mixture.variance + (mixture.mean - self.fitted.mean[:, points, None]) ** 2
            sd[:, points] = np.sqrt(compute_weighted_mean(squares, ~np.isnan(squares))[..., 0])
        return np.where(np.isnan(self.fitted.mean), np.nan, sd)

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        band = (
            self._compute_simultaneous_band(tail)
            if simultaneous
            else self._compute_pointwise_band(tail, None)
        )
        if not self.fitted.is_averaged:
            return band
        return enclose_limits(band, self.fitted.compute_confidence_band(tail, simultaneous))

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        band = self._compute_pointwise_band(tail, noise_sd)
        if not self.fitted.is_averaged:
            return band
        return enclose_limits(band, self.fitted.compute_prediction_band(tail, noise_sd))

    def _compute_simultaneous_band(self, tail: float) -> np.ndarray:
        check_draw_count(self._resample_count, 2 * tail, 1 - 2 * tail)
        paths = self.fitted.draw_standard_paths(self._resample_count, *self._key).mT
        max_deviations = np.zeros(self._results.status.shape)
        for points, mixture in self._iterate_blocks():
            curves = mixture.mean + np.sqrt(mixture.variance) * paths[:, points]
            scale = np.where(self.sd > 0, self.sd, 1)[:, points, None]
            deviations = np.abs((curves - self.fitted.mean[:, points, None]) / scale)
            max_deviations = np.maximum(max_deviations, deviations.max(axis=1))
        factor = compute_quantiles(
            max_deviations, np.array([1 - 2 * tail]), np.array([False]), self._counts_failures
        )
        return make_symmetric_limits(self.fitted.mean, factor * self.sd)

    def _compute_pointwise_band(self, tail: float, noise_sd: np.ndarray | None) -> np.ndarray:
        check_draw_count(self._resample_count, tail, 1 - 2 * tail)
        # Evenly spaced normal quantiles leave less Monte Carlo error than random numbers.
        ranks = np.random.default_rng(self._key).permutation(self._resample_count)
        z = compute_normal_quantile((ranks + 0.5) / len(ranks))
        band = np.empty((*self.fitted.mean.shape, 2))
        for points, (mean, variance, theta) in self._iterate_blocks():
            if noise_sd is not None:
                block_sd = np.broadcast_to(noise_sd, band.shape[:2])[:, points, None]
                variance = variance + self._compute_noise_variance(block_sd, theta)
            draws = mean + np.sqrt(variance) * z
            band[:, points] = compute_quantile_limits(
                draws, np.array([tail, 1 - tail]), self._counts_failures
            )[0]
        return band

    def _compute_noise_variance(self, fitted_sd: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Return the noise variance under each refit's `theta`, given its sd under the fit's."""
        fitted = self._solution.theta[..., None]
        variance = np.maximum(fitted_sd**2 - fitted[:, EXTRA_NOISE_INDEX, None] ** 2, 0)
        if self._rows.sigma is None:
            variance = (
                variance * divide(theta[:, NOISE_INDEX, None], fitted[:, NOISE_INDEX, None]) ** 2
            )
        return variance + theta[:, EXTRA_NOISE_INDEX, None] ** 2

    def _iterate_blocks(self) -> Iterator[tuple[slice, _Mixture]]:
        """Yield blocks of points with their mixtures, which are cached if there is only one."""
        is_single = len(self._point_slices) == 1
        for points in self._point_slices:
            yield points, self._full_mixture if is_single else self._compute_mixture(points)

    @cached_property
    def _full_mixture(self) -> _Mixture:
        return self._compute_mixture(slice(None))

    def _compute_mixture(self, points: slice) -> _Mixture:
        quantity = GPCurveQuantity(self._solution.problem, self._rows.points.values[..., points])
        marginal = quantity.build_marginal(np.asarray(self._results.states))
        arrays = marginal.compute_mean(), marginal.compute_variance(), marginal.solution.theta
        return _Mixture(*(values.reshape(*self._results.status.shape, -1).mT for values in arrays))
