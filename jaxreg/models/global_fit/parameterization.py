"""A global fit's curve at any points, on the host. The last column of x is the level's index."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxreg.data.long_tables import build_row_table, fill_row_table
from jaxreg.draws.quantities import AffineQuantity, States
from jaxreg.engine.arrays import AnyArray
from jaxreg.estimates.layout import StateLayout
from jaxreg.means.levels import LevelRows
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.points import is_same_points
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.numerics.stacks import batch_groups_by_size, select_datasets
from jaxreg.solvers.block_least_squares import check_dense_size
from jaxreg.solvers.block_sandwich import LevelGradients


def get_point_levels(x: Float[np.ndarray, "datasets d n"]) -> np.ndarray:
    """Return the level of each of the points `x`, which all data sets share."""
    return x[0, -1].astype(int)


class LevelStack(NamedTuple):
    """Some levels of every data set, as a stack of fits of the curve alone."""

    parameterization: CurveParameterization
    x: Float[np.ndarray, "stack d width"]
    params: Float[np.ndarray, "stack draws m"]
    table: Int[np.ndarray, "levels width"]
    """The index of each of `x` among all the levels' points, or -1 for padding."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GlobalParameterization(CurveParameterization):
    """The coordinates are the vector of `layout`."""

    layout: LevelLayout = field(kw_only=True, metadata={"static": True})

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.layout.size
        # Each row of the identity is a window on one vector, so this takes no quadratic memory.
        identity = sliding_window_view(np.eye(1, 2 * size - 1, size - 1)[0], size)[::-1]
        return np.zeros((1, size)), identity[None]

    def evaluate_on_device(
        self, x: np.ndarray, coordinates: np.ndarray, differentiates: bool = False
    ) -> AnyArray:
        if not differentiates:
            return self._evaluate_tiles(x, coordinates, differentiates=False)
        check_dense_size(coordinates.size * x.shape[-1], self.layout.size)
        compact = self.compute_compact_jacobian(x, coordinates)
        return self.layout.scatter_columns(compact, get_point_levels(x))

    def compute_compact_jacobian(
        self, x: np.ndarray, coordinates: np.ndarray
    ) -> Float[np.ndarray, "datasets draws m n"]:
        """Return each point's derivatives in its own level's row of the table of parameters."""
        return self._evaluate_tiles(x, coordinates, differentiates=True)[:, :, self.layout.order]

    def iterate_level_stacks(self, x: np.ndarray, coordinates: np.ndarray) -> Iterator[LevelStack]:
        """Yield the points `x` of a curve that has `fit_points`, as stacks of whole levels."""
        fit_points = self.fit_points
        assert fit_points is not None
        codes = get_point_levels(x)
        for fit_levels, fit_rows in batch_groups_by_size(get_point_levels(fit_points)):
            is_needed = np.isin(fit_levels, codes)
            if (levels := fit_levels[is_needed]).size:
                table = build_row_table(codes, levels)[0]
                fit_x = _stack_points(fit_points, fit_rows[is_needed], len(coordinates))
                yield LevelStack(
                    CurveParameterization(self.curve, self.fixed, fit_x),
                    _stack_points(x, fill_row_table(table), len(coordinates)),
                    self._stack_params(coordinates, levels),
                    table,
                )

    def _stack_params(self, coordinates: np.ndarray, levels: np.ndarray) -> np.ndarray:
        indices = self.layout.indices[levels][:, np.argsort(self.layout.order)]
        params = coordinates[..., indices].swapaxes(1, 2)
        return params.reshape(-1, *params.shape[2:])

    def _evaluate_tiles(
        self, x: np.ndarray, coordinates: np.ndarray, differentiates: bool
    ) -> np.ndarray:
        dataset_count, draw_count, _ = coordinates.shape
        columns = (len(self.layout.is_shared),) if differentiates else ()
        shape = (dataset_count, draw_count, *columns, x.shape[-1])
        if not x.shape[-1] or not draw_count:
            return np.empty(shape)

        def split_stack(values: AnyArray) -> np.ndarray:
            by_dataset = np.asarray(values).reshape(dataset_count, -1, *values.shape[1:])
            return np.moveaxis(by_dataset, 1, -2)

        if (fit_points := self.fit_points) is not None:
            if is_same_points(fit_points, x):
                x = fit_points
            elif self.curve.is_inexact:
                outputs = np.empty(shape)
                for curve, points, params, table in self.iterate_level_stacks(x, coordinates):
                    values = split_stack(curve.evaluate_on_device(points, params, differentiates))
                    outputs[..., table[table >= 0]] = values[..., table >= 0]
                return outputs
        rows = LevelRows.from_codes(get_point_levels(x), self.curve)
        blocks = [
            self.curve.evaluate_stack(
                _stack_points(x, tiles.rows, dataset_count),
                self._stack_params(coordinates, tiles.levels),
                self.fixed[0],
                differentiates,
            )
            for tiles in rows.tile_sets
        ]
        return rows.gather_rows(list(map(split_stack, blocks)))


def _stack_points(x: np.ndarray, rows: np.ndarray, dataset_count: int) -> np.ndarray:
    """Return the curve's own x, with an entry for each list of `rows` of each data set."""
    points = x[:, :-1, rows].swapaxes(1, 2)
    points = np.broadcast_to(points, (dataset_count, *points.shape[1:]))
    return points.reshape(-1, *points.shape[2:])


@dataclass(frozen=True, eq=False)
class LevelCurveQuantity:
    """The curves of a global fit at some points, as a function of a state."""

    parameterization: GlobalParameterization
    layout: StateLayout
    x: Float[np.ndarray, "datasets d k"]

    def evaluate(self, states: States) -> np.ndarray:
        coordinates = states[:, self.layout.coordinates].mT
        return np.ascontiguousarray(self.parameterization.compute_predictor(self.x, coordinates).mT)

    def compute_gradients(self, states: States) -> np.ndarray:
        coordinates = states[:, self.layout.coordinates].mT
        jacobian = self.parameterization.compute_jacobian(self.x, coordinates)
        return np.pad(jacobian.mT, ((0, 0), (0, 0), (0, 0), (0, len(self.layout.nuisance_names))))

    def compute_level_gradients(self, states: States) -> LevelGradients:
        """Return `compute_gradients` in the parameters, without the entries that must be 0."""
        parameterization = self.parameterization
        coordinates = states[:, self.layout.coordinates].mT
        jacobian = parameterization.compute_compact_jacobian(self.x, coordinates)
        levels = get_point_levels(self.x)
        return LevelGradients.from_points(parameterization.layout, jacobian.mT, levels)

    def select_datasets(self, datasets: slice) -> Self:
        x, parameterization = select_datasets((self.x, self.parameterization), datasets)
        return replace(self, x=x, parameterization=parameterization)


@dataclass(frozen=True, eq=False)
class CoordinateQuantity(AffineQuantity):
    """The quantity whose matrix is the identity, which it never multiplies by on the host."""

    def evaluate(self, states: States) -> np.ndarray:
        return states[:, self.state_slice].copy()

    def compute_gradients(self, states: States) -> np.ndarray:
        check_dense_size(self.matrix.size, self.matrix.shape[-1])
        return super().compute_gradients(states)
