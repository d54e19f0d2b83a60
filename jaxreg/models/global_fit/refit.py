"""The refits of a global fit, whose standard errors take time linear in the levels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.draws.quantities import AffineQuantity, Quantity
from jaxreg.engine.arrays import AnyArray, fetch_arrays
from jaxreg.engine.run import map_batched
from jaxreg.estimates.layout import StateLayout
from jaxreg.means.levels import LevelCurves
from jaxreg.models.global_fit.parameterization import CoordinateQuantity, LevelCurveQuantity
from jaxreg.models.global_fit.solution import make_compact_kernel
from jaxreg.models.iterative.refit import IterativeRefit
from jaxreg.numerics.block_levenberg import solve_systems
from jaxreg.numerics.stacks import compute_norm, divide, make_slices
from jaxreg.solvers.block_least_squares import BlockSolution, compute_level_grams
from jaxreg.solvers.block_sandwich import LevelGradients, compute_block_variances
from jaxreg.solvers.iterative.blocks import BlockKernel
from jaxreg.solvers.iterative.problem import IterativeProblem
from jaxreg.solvers.sandwich import estimate_row_variances

# A function of more parameters than this is nearly linear in each, so its gradient is held.
_MAX_DIFFERENTIATED_ENTRIES = 24
_DIFFERENCE_STEP = 1e-3


class GlobalRefit(IterativeRefit):
    """For rows that have no groups. A sandwich here ignores any variation in a loss's curvature."""

    @property
    def state_scale(self) -> np.ndarray:
        scale = np.repeat(self.origin[:, self.layout.noise_index, None], self.layout.size, axis=1)
        solution = self._blocks
        norms = solution.layout.flatten_table(compute_norm(solution.factors.inverse))
        scale[:, self.layout.coordinates] *= norms
        scale[:, self.layout.extra_nuisance] = compute_norm(self.nuisance_influence)
        return scale

    def compute_origin_errors(self, quantity: Quantity, kind: str) -> np.ndarray:
        solution = self._blocks
        noise_sd = self.origin[:, self.layout.noise_index, None]
        variances = noise_sd**2 * np.ones(solution.residuals.shape)
        if kind != "classical":
            leverage = self.linearization.leverage
            variances = estimate_row_variances(solution.residuals, leverage, 2, variances)
        meat = compute_level_grams(solution.compact_q, solution.codes, variances)
        states = self.origin[..., None]
        gradients, nuisance_gradients = self._compute_gradients(quantity, states, None)
        gradients = gradients.multiply_blocks(solution.factors.inverse[:, None], solution.layout)
        variances = compute_block_variances(solution.layout, gradients, meat[:, None])
        return self._add_nuisance_errors(variances, nuisance_gradients, states)[..., 0]

    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> np.ndarray:
        layout = self._blocks.layout
        origin_gradients = None
        if not isinstance(quantity, CoordinateQuantity | LevelCurveQuantity):
            origin_gradients = quantity.compute_gradients(self.origin[..., None])
        host_states = np.asarray(states)
        if (
            origin_gradients is not None
            and not origin_gradients[..., self.layout.coordinates].any()
        ):
            nuisance_gradients = origin_gradients[..., self.layout.nuisance]
            return self._add_nuisance_errors(0.0, nuisance_gradients, host_states)
        kernel, batch = self.make_state_job(states)
        assert isinstance(kernel, BlockKernel)
        kernel = _SandwichKernel(make_compact_kernel(kernel), kind, self.layout)
        function_count = quantity.evaluate(self.origin[..., None]).shape[1]
        values_per_resample = (layout.level_count + function_count) * len(layout.is_shared) ** 2
        blocks = []
        for resamples in make_slices(states.shape[-1], len(states) * values_per_resample):
            outputs = map_batched(
                kernel, batch.select_replicates(resamples), self.settings.progress
            )
            elimination, meat = (np.moveaxis(values, -1, 1) for values in fetch_arrays(outputs))
            block_states = host_states[..., resamples]
            with np.errstate(invalid="ignore", over="ignore"):
                gradients, nuisance_gradients = self._compute_gradients(
                    quantity, block_states, origin_gradients
                )
                gradients = gradients.multiply_blocks(elimination, layout)
                variances = compute_block_variances(layout, gradients, meat)
            blocks.append(self._add_nuisance_errors(variances, nuisance_gradients, block_states))
        return np.concatenate(blocks, axis=-1)

    @cached_property
    def _blocks(self) -> BlockSolution:
        solution: Any = self.linearization.solution
        return solution

    def _compute_gradients(
        self, quantity: Quantity, states: np.ndarray, origin_gradients: np.ndarray | None
    ) -> tuple[LevelGradients, np.ndarray | None]:
        """Return gradients ``(datasets, draws, ...)`` in the parameters, and in the rest."""
        layout = self._blocks.layout
        if isinstance(quantity, CoordinateQuantity):
            identity = LevelGradients.from_identity(layout)
            return replace(identity, shared=identity.shared[None], local=identity.local[None]), None
        if isinstance(quantity, LevelCurveQuantity):
            return quantity.compute_level_gradients(states), None
        gradients = origin_gradients
        if gradients is None:
            gradients = quantity.compute_gradients(states)
        elif not isinstance(quantity, AffineQuantity):
            gradients = self._differentiate_sparsely(quantity, states, gradients)
        coordinates = LevelGradients.from_dense(layout, gradients[..., self.layout.coordinates])
        return coordinates, gradients[..., self.layout.nuisance]

    def _differentiate_sparsely(
        self, quantity: Quantity, states: np.ndarray, origin_gradients: np.ndarray
    ) -> np.ndarray:
        """Take central differences in only the entries on which `quantity` depends at the fit."""
        entries = np.flatnonzero((origin_gradients != 0).any(axis=(0, 1, 2)))
        if len(entries) > _MAX_DIFFERENTIATED_ENTRIES:
            return origin_gradients
        gradients = np.zeros((len(states), states.shape[-1], *origin_gradients.shape[2:]))
        steps = _DIFFERENCE_STEP * np.where(self.state_scale > 0, self.state_scale, 1)
        for entry in entries:
            offset = (steps * (np.arange(self.layout.size) == entry))[..., None]
            difference = quantity.evaluate(states + offset) - quantity.evaluate(states - offset)
            gradients[..., entry] = (difference / (2 * offset[:, entry, None])).mT
        return gradients

    @np.errstate(invalid="ignore", over="ignore")
    def _add_nuisance_errors(
        self, variances: np.ndarray | float, gradients: np.ndarray | None, states: np.ndarray
    ) -> np.ndarray:
        """Return errors ``(datasets, k, draws)``, given `variances` with the last two swapped."""
        if gradients is not None and gradients.any():
            layout = self.layout
            errors = states[:, layout.nuisance].mT.copy()
            errors[..., 0] *= divide(
                float(self.estimate.is_noise_sd_estimated), np.sqrt(2 * self.estimate.df[:, None])
            )
            # A dispersion's error is nearly proportional to it, but does not vanish at 0.
            stderr = compute_norm(self.nuisance_influence)[:, None]
            errors[..., 1:] += stderr
            errors[..., 1:] *= divide(stderr, self.origin[:, None, layout.extra_nuisance] + stderr)
            terms = np.where(gradients != 0, gradients * errors[:, :, None], 0)
            variances = variances + (terms**2).sum(axis=-1)
        shape = (
            len(states),
            states.shape[-1],
            np.shape(variances)[-1] if np.ndim(variances) else 1,
        )
        return np.sqrt(np.broadcast_to(variances, shape)).mT


class LargeCountRefit(GlobalRefit):
    """BCa, the default for counts, would need a full matrix of every row's influence."""

    preferred_method = "percentile"


@dataclass(frozen=True)
class _SandwichKernel:
    """Maps a replicate's values and its state to the blocks of its parameters' covariance.

    The first is for `LevelGradients.multiply_blocks`, and the second is the meat.
    """

    kernel: BlockKernel
    kind: str
    layout: StateLayout

    def __call__(
        self, problem: IterativeProblem, inputs: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        levels = self.kernel.mean_function
        assert isinstance(levels, LevelCurves)
        layout = levels.layout
        shared = layout.shared
        local = layout.local
        rows = problem.fixed.rows
        values, state = inputs
        replicate = self.kernel.build_replicate(problem, values)
        if problem.nuisance is not None:
            replicate = replicate.with_nuisance(state[self.layout.extra_nuisance])
        scale = state[self.layout.noise_index] if self.kernel.family.has_noise_sd else problem.scale
        columns, working = replicate.linearize_loss(state[self.layout.coordinates], scale)
        counts = replicate.counts
        sd = working.sd
        if self.kernel.estimates_scale:
            sd = jnp.sqrt(counts @ working.residuals**2 / (counts.sum() - layout.size))

        gram = rows.compute_grams(columns * jnp.sqrt(counts)[None], layout.level_count)
        identity = jnp.broadcast_to(jnp.eye(gram.shape[-1]), gram.shape)
        inverse = solve_systems(gram[:, local, local], identity[:, local, local])
        coupling = (inverse[..., None] * gram[:, None, local, shared]).sum(axis=2)
        reduced = (gram[:, local, shared, None] * coupling[:, :, None]).sum(axis=1)
        complement = (gram[:, shared, shared] - reduced).sum(axis=0, keepdims=True)
        shared_inverse = solve_systems(complement, identity[:1, shared, shared])[0]
        # With the local columns projected out of the shared ones, the inverse is block diagonal.
        remainder = columns[shared] - (coupling[rows.codes] * columns[local].T[..., None]).sum(1).T
        loadings = jnp.concatenate(
            [shared_inverse @ remainder, (inverse[rows.codes] * columns[local].T[:, None]).sum(2).T]
        )
        variances = sd**2
        if self.kind != "classical":
            leverage = (loadings * jnp.concatenate([remainder, columns[local]])).sum(axis=0)
            variances = estimate_row_variances(working.residuals, leverage, 2, variances)
        meat = rows.compute_grams(loadings * jnp.sqrt(counts * variances)[None], layout.level_count)
        return identity.at[:, local, shared].set(-coupling), meat
