"""The kernel of a global fit, whose searches solve a block for each level."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.engine.chunks import KernelCost
from jaxreg.means.base import MeanFunction
from jaxreg.means.levels import LevelCurves, Tiles
from jaxreg.numerics.block_levenberg import BlockObjective, BlockState, LevelModels
from jaxreg.numerics.levenberg import LMSettings
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import CONVERGENCE_TOLERANCE, IterativeProblem, SolverResult
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem
from jaxreg.solvers.iterative.search import search_optimum
from jaxreg.solvers.iterative.termination import select_status
from jaxreg.status import Status

# Beyond this, normal equations cannot tell a Gram matrix from a singular one.
_MAX_INVERSE_NORM = 1e12
_MAX_DETERMINED_INVERSE_NORM = 1e7
_MIN_DIVERGENT_GROWTH = 1e3


class _TileRows(NamedTuple):
    x: Array
    y: Array
    sqrt_weights: Array
    counts: Array
    whitened_noise: Array


class BlockReplicate(ResampledProblem):
    """A replicate of independent rows with exact x, whose mean function is `LevelCurves`."""

    __slots__ = ()

    def build_objective(self, scale: Array) -> Any:
        """Return the `BlockObjective`, in which each tile is a problem of the curve alone."""
        levels = self.mean_function
        assert isinstance(levels, LevelCurves)
        layout = levels.layout
        problem = self.problem
        rows = problem.fixed.rows
        tile_rows = list(map(self._gather_tiles, rows.tile_sets))
        columns = np.array([*layout.order, len(layout.order)])

        def build_tile_model(tile: _TileRows, params: Array) -> LevelModels:
            tile_problem = problem._replace(
                x=tile.x, y=tile.y, sqrt_weights=tile.sqrt_weights, fixed=problem.fixed.fixed
            )
            replicate = ResampledProblem(
                levels.curve,
                self.family,
                tile_problem,
                self.repairs_jacobian,
                tile.counts,
                tile.whitened_noise,
            )
            model = replicate.build_objective(scale).build_model(params, False)
            return LevelModels(
                model.gram[np.ix_(columns, columns)],
                model.data_norm**2,
                model.tolerance_scale**2,
                jnp.asarray(model.loss_roundoff, float),
            )

        def build_models(table: Array) -> LevelModels:
            table = table[:, np.argsort(layout.order)]
            blocks = [
                jax.vmap(build_tile_model)(values, table[tiles.levels])
                for values, tiles in zip(tile_rows, rows.tile_sets, strict=True)
            ]
            return rows.sum_by_level(blocks, layout.level_count)

        return BlockObjective(
            build_models, layout, problem.lower, problem.upper, self.describe_inexactness()
        )

    def _gather_tiles(self, tiles: Tiles) -> _TileRows:
        problem = self.problem
        noise = jnp.broadcast_to(self.whitened_noise, problem.y.shape)
        return _TileRows(
            problem.x[:-1, tiles.rows].swapaxes(0, 1),
            problem.y[tiles.rows],
            problem.sqrt_weights[tiles.rows],
            jnp.where(tiles.is_real, self.counts[tiles.rows], 0),
            jnp.where(tiles.is_real, noise[tiles.rows], 0),
        )


@dataclass(frozen=True)
class BlockKernel(IterativeKernel):
    """The settings that would use QR give a longer search, with more cautious damping."""

    @property
    def is_resumable(self) -> bool:
        return False

    @property
    def supports_float32(self) -> bool:
        return False

    def estimate_cost(self, problem: IterativeProblem) -> KernelCost:
        assert isinstance(self.mean_function, LevelCurves)
        column_count = len(self.mean_function.layout.is_shared)
        return super().estimate_cost(problem._replace(start=np.zeros((1, 2 * column_count))))

    def with_mean_function(self, mean_function: MeanFunction) -> IterativeKernel:
        return IterativeKernel(**vars(self) | {"mean_function": mean_function})

    def build_full_replicate(self, problem: IterativeProblem) -> BlockReplicate:
        return BlockReplicate(*super().build_full_replicate(problem))

    def solve_replicate(
        self, replicate: ResampledProblem, start: Array, settings: LMSettings, is_cold: bool
    ) -> SolverResult:
        return self.search_levels(replicate, start, settings, is_cold)[0]

    def search_levels(
        self, replicate: ResampledProblem, start: Array, settings: LMSettings, is_cold: bool
    ) -> tuple[SolverResult, Array]:
        """Return the result of `solve_replicate`, and the loss of each level."""
        problem = replicate.problem
        search = search_optimum(replicate, start, settings, self.holds_nuisance, is_cold)
        state: Any = search.state
        point = state.point
        status, divergence = _classify_search(replicate, state, start)
        if not settings.use_qr:
            is_done = (status == Status.SUCCESS) & point.is_converged(settings.tolerance)
            status = jnp.where(is_done, Status.SUCCESS, Status.NOT_CONVERGED)
        params = state.get_final_params(problem.lower, problem.upper)
        result = SolverResult(
            params=jnp.where(status == Status.SUCCESS, params, point.params),
            loss=point.loss,
            scale=search.scale,
            nuisance=jnp.zeros(0) if search.nuisance is None else search.nuisance,
            status=status.astype(jnp.int8),
            divergence=divergence,
            noise_sd_statistic=jnp.zeros(()),
        )
        return result, point.models.losses


def _classify_search(
    replicate: ResampledProblem, state: BlockState, start: Array
) -> tuple[Array, Array]:
    """Return the status and divergence, by `classify_curve`'s tests but for each parameter."""
    point = state.point
    magnitudes = jnp.abs(point.params)
    is_least_squares = replicate.family.is_least_squares
    fraction = 1e-6 if is_least_squares else 1e-4
    is_inactive = point.is_free & (point.column_norms < fraction * state.scale)
    is_singular = ~(point.inverse_norms < _MAX_INVERSE_NORM)
    noise = point.residual_roundoff
    if not is_least_squares:
        noise += 1e-6 * point.tolerance_scale / jnp.sqrt(replicate.counts.sum())
    resolution = noise * jnp.sqrt(jnp.maximum(point.inverse_norms, 1)) / point.column_norms
    is_unresolved = is_singular | (is_inactive & ~(resolution < 1e-3 * magnitudes))
    is_converged = point.is_converged(CONVERGENCE_TOLERANCE)
    displacement = point.params - start
    has_moved = jnp.abs(displacement) * state.scale > point.tolerance_scale
    has_grown = magnitudes > jnp.where(is_inactive, 1, _MIN_DIVERGENT_GROWTH) * jnp.abs(start)
    is_diverging = has_moved & has_grown & (is_unresolved | (is_inactive & ~is_converged))
    status = select_status(
        [~jnp.isfinite(point.loss), is_diverging.any(), is_unresolved.any(), ~is_converged],
        [Status.NOT_FINITE, Status.RAN_AWAY, Status.RANK_DEFICIENT, Status.NOT_CONVERGED],
        Status.SUCCESS,
    )
    is_determined = (point.inverse_norms < _MAX_DETERMINED_INVERSE_NORM) & ~is_inactive
    finite_limits = jnp.where(is_determined, point.params, jnp.nan)
    return status, jnp.where(is_diverging, displacement * jnp.inf, finite_limits)
