"""Predictions from a posterior, made a block of points at a time.

Curves that an accelerator evaluates are reduced there. New responses are drawn on the host.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxreg.bayes.point_groups import PointGroups, read_point_groups
from jaxreg.bayes.simulation import Simulation
from jaxreg.data.columns import collect_table
from jaxreg.data.settings import check_size
from jaxreg.draws.quantiles import check_draw_count, compute_quantile_limits, compute_quantiles
from jaxreg.draws.quantities import Quantity
from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.estimates.bayesian import DrawTable
from jaxreg.estimates.estimate import Estimate
from jaxreg.families.base import ResponseParams
from jaxreg.families.generative import AdditiveFamily
from jaxreg.numerics.stacks import divide, get_namespace
from jaxreg.predictions.bands import make_symmetric_limits
from jaxreg.predictions.components import build_component_prediction
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.result import ConstantArray, Prediction

type _Blocks = Iterator[tuple[slice, AnyArray]]


class PosteriorBands:
    """Equal-tailed bands."""

    label = "posterior"

    def __init__(self, simulation: Simulation, rows: NewRows, groups: PointGroups) -> None:
        model = simulation.model
        self._simulation = simulation
        self._smooth_simulation = replace(simulation, shares_noise=True)
        self._rows = rows
        self._groups = groups
        self._family = model.family
        self._shape = (len(simulation.points), rows.points.values.shape[-1])
        self._rms_noise_sd = np.sqrt(np.mean(simulation.scales.noise_sd**2, axis=-1))
        self._row_noise = rows.read_noise(model.data, model.family, self._rms_noise_sd)

    def build_prediction(self) -> Prediction:
        """Return the posterior mean and sd of the curve, with these bands."""
        model = self._simulation.model
        family = self._family
        mean, sd = self._moments
        stacking = model.data.stacking
        if family.has_link_scale or model.group_count or model.has_extra_noise:
            return Prediction(mean, ConstantArray(sd), self.estimate_noise_sd, self, stacking)
        assert isinstance(family, AdditiveFamily)
        return Prediction(
            mean,
            ConstantArray(sd),
            self._row_noise.get_scale,
            self,
            stacking,
            family.unit_noise_sd,
        )

    def estimate_noise_sd(self) -> np.ndarray:
        """Return the sd that simulated responses have beyond that of the curve."""
        responses = self.iterate_responses(self._smooth_simulation)
        variance = _reduce_blocks(responses, _compute_moments)[..., 1] ** 2
        return np.sqrt(np.maximum(variance - self._moments[1] ** 2, 0))

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        if not simultaneous:
            return self._compute_limits(self._iterate_curves(self._smooth_simulation), tail)
        mean, sd = self._moments
        max_distances = np.zeros(self._simulation.points.shape[:2])
        for points, curves in self._iterate_curves(self._simulation):
            distances = _compute_max_distances(curves, mean[:, points], sd[:, points])
            max_distances = np.fmax(max_distances, np.asarray(distances))
        factor = compute_quantiles(max_distances, np.array([1 - 2 * tail]), np.zeros(1, bool), True)
        return make_symmetric_limits(mean, factor * sd)

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        band = self._compute_limits(self.iterate_responses(self._smooth_simulation), tail)
        return np.round(band) if self._family.is_discrete else band

    def iterate_responses(self, simulation: Simulation) -> _Blocks:
        """Yield draws of a new response at each point."""
        row_params = self._row_noise.build_params(np.zeros(self._shape), ())
        sizes, weights, noise_sd = (
            np.broadcast_to(values, self._shape)[:, None]
            for values in (row_params.sizes, row_params.weights, row_params.noise_sd)
        )
        sd_ratio = 1.0
        if self._rows.sigma is None:
            sd_ratio = divide(simulation.scales.noise_sd, self._rms_noise_sd[:, None])[..., None]
        for points, predictor in self._iterate_predictors(simulation):
            row_sd = noise_sd[..., points] * sd_ratio
            if simulation.model.has_noise_model:
                mean = self._family.compute_mean(np.asarray(predictor))
                row_sd = simulation.model.apply_noise_model(
                    row_sd, mean, simulation.scales, self._rows, points
                )
            params = ResponseParams(
                mean=self._family.compute_mean(
                    np.asarray(self._groups.add_response_effects(predictor, points, simulation))
                ),
                sizes=sizes[..., points],
                weights=weights[..., points],
                noise_sd=row_sd,
                nuisance=simulation.nuisance,
            )
            yield points, simulation.draw_responses(params, points.start)

    @cached_property
    def _point_slices(self) -> list[slice]:
        estimate = self._simulation.model.estimate
        draw_count = self._simulation.points[..., 0].size
        return estimate.make_point_slices(self._shape[1], draw_count, 2**22) or [slice(0, 0)]

    @cached_property
    def _first_predictor(self) -> tuple[AnyArray, DrawTable | None]:
        """The predictor in the first block, which is usually the only one."""
        return self._simulation.compute_predictor(
            self._rows.points.values[..., self._point_slices[0]], 0
        )

    def _iterate_predictors(self, simulation: Simulation) -> _Blocks:
        x = self._rows.points.values
        for points in self._point_slices:
            moments = (
                simulation.compute_predictor(x[..., points], points.start)
                if points.start
                else self._first_predictor
            )
            yield points, simulation.draw_predictor(*moments, points.start)

    def _iterate_curves(self, simulation: Simulation) -> _Blocks:
        sizes = np.broadcast_to(self._row_noise.sizes, self._shape)[:, None]
        for points, predictor in self._iterate_predictors(simulation):
            mean = self._groups.add_curve_effects(predictor, points)
            if not self._family.link_function.is_identity:
                mean = self._family.compute_mean(np.asarray(mean))
            yield points, _multiply_tables(mean, sizes[..., points])

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        curves = self._iterate_curves(self._smooth_simulation)
        moments = _reduce_blocks(curves, _compute_moments)
        return moments[..., 0], moments[..., 1]

    def _compute_limits(self, blocks: _Blocks, tail: float) -> np.ndarray:
        check_draw_count(self._simulation.points.shape[1], tail, 1 - 2 * tail)
        probabilities = np.array([tail, 1 - tail])
        return _reduce_blocks(
            blocks,
            lambda draws: compute_quantile_limits(_transpose_table(draws), probabilities, True)[0],
        )


def predict_curve(
    simulation: Simulation,
    estimate: Estimate,
    x: object,
    groups: object,
    allow_new_groups: object,
    **arguments: Any,
) -> Prediction:
    """Implement `Posterior.predict`."""
    # A lazy query may order its rows differently each time, so it runs once.
    x = collect_table(x)

    def predict_rows(rows: NewRows) -> Prediction:
        point_groups = read_point_groups(simulation, x, rows, groups, allow_new_groups)
        return PosteriorBands(simulation, rows, point_groups).build_prediction()

    read_terms = simulation.model.read_group_terms
    return estimate.predict_points(x, predict_rows, read_group_terms=read_terms, **arguments)


class _ComponentBands(PosteriorBands):
    """The bands of one term, which `make_curve` returns at some points."""

    def __init__(
        self, simulation: Simulation, rows: NewRows, make_curve: Callable[[np.ndarray], Quantity]
    ) -> None:
        super().__init__(simulation, rows, PointGroups())
        self._make_curve = make_curve

    def build_prediction(self) -> Prediction:
        stacking = self._simulation.model.data.stacking
        return build_component_prediction(*self._moments, self, stacking)

    def _iterate_curves(self, simulation: Simulation) -> _Blocks:
        for points in self._point_slices:
            curve = self._make_curve(self._rows.points.values[..., points])
            yield points, curve.evaluate(simulation.states.mT).mT


def predict_component(
    simulation: Simulation, estimate: Estimate, name: str, rows: NewRows
) -> Prediction:
    """Return the posterior of the term `name` of the curve at `rows`."""
    make_curve = partial(estimate.make_component_quantity, name)
    return _ComponentBands(simulation, rows, make_curve).build_prediction()


def draw_predictive(
    simulation: Simulation, estimate: Estimate, x: object, arguments: dict[str, object]
) -> np.ndarray:
    """Draw responses for the rows of `estimate`, or at new points `x` with these `arguments`."""
    if x is None:
        if arguments:
            raise ValueError(f"`{min(arguments)}` describes new points, so it needs `x`.")
        return simulation.replicate_responses()
    x = collect_table(x)
    groups = arguments.pop("groups", None)
    allow_new_groups = arguments.pop("allow_new_groups", False)
    rows = estimate.read_new_rows(x, simulation.model.read_group_terms, **arguments)
    size = simulation.points[..., 0].size * rows.points.values.shape[-1]
    check_size(size, "The draws of y", "Take fewer points at a time.")
    point_groups = read_point_groups(simulation, x, rows, groups, allow_new_groups)
    blocks = PosteriorBands(simulation, rows, point_groups).iterate_responses(simulation)
    return np.concatenate([np.asarray(responses) for _, responses in blocks], axis=-1)


def _reduce_blocks(blocks: _Blocks, reduction: Callable[[AnyArray], AnyArray]) -> np.ndarray:
    return np.concatenate([np.asarray(reduction(table)) for _, table in blocks], axis=1)


@run_where_stored
def _multiply_tables(left: DrawTable, right: DrawTable) -> DrawTable:
    return left * right


@run_where_stored
def _transpose_table(table: DrawTable) -> np.ndarray:
    return table.mT


@run_where_stored
def _compute_moments(table: DrawTable) -> np.ndarray:
    return get_namespace(table).stack([table.mean(axis=1), table.std(axis=1)], axis=-1)


@run_where_stored
def _compute_max_distances(curves: DrawTable, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return each curve's greatest distance from `mean` in units of `sd`, ignoring NaN."""
    xp = get_namespace(curves)
    distances = xp.abs(curves - mean[:, None]) / sd[:, None]
    return xp.where(xp.isnan(distances), 0, distances).max(axis=-1, initial=0)
