"""Bootstrap refits that estimate the noise model again."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.draws.quantities import AffineQuantity, Quantity
from jaxreg.engine.arrays import AnyArray, fetch_arrays
from jaxreg.engine.run import map_batched
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import RefitSettings, SamplerPlan
from jaxreg.models.iterative.noise_fits import NoiseFits
from jaxreg.models.iterative.refit import IterativeRefit
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import (
    compute_diagonal_roots,
    make_slices,
    propagate_errors,
    sum_by_group,
)
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.noise_errors import NoiseErrors, build_points, compute_errors
from jaxreg.solvers.iterative.noise_expansion import Expansion, expand_likelihood
from jaxreg.solvers.iterative.noise_search import NoiseLikelihood
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult

# Up to this many values, the refits' errors are kept, since every parameter's interval needs them.
_MAX_STORED_VALUES = 2**23


class NoiseRefit(IterativeRefit):
    """Its t statistics use the corrected errors, which removes most of the estimates' bias."""

    preferred_method = "studentized"

    def __init__(
        self,
        estimate: LinearizedEstimate,
        fits: NoiseFits,
        plan: SamplerPlan,
        settings: RefitSettings,
        origin: np.ndarray,
    ) -> None:
        super().__init__(estimate, fits.solution, plan, settings, origin)
        self._fits = fits
        self._stored_errors: NoiseErrors | None = None

    @property
    def state_scale(self) -> np.ndarray:
        return compute_diagonal_roots(self._fits.errors.covariance)

    @cached_property
    def jackknife_states(self) -> np.ndarray:
        states = super().jackknife_states
        index = self.layout.noise_index
        if self.plan.block_length is None:
            changes = sum_by_group(self._fits.influence[:, 0], self.estimate.data.groups)
            states[:, index] = self.origin[:, index, None] * np.exp(-changes)
        return states

    def get_noise_sd_loadings(self) -> np.ndarray | None:
        """Under a wild scheme, return each unit's influence on the nuisance.

        Signs leave the sizes of the residuals, and their products within a group, as they were. So
        that part of the error gets its own multiplier bootstrap.
        """
        groups = self.estimate.data.groups
        if not self._is_wild:
            return None
        return (
            self._fits.size_influence
            if groups is None
            else sum_by_group(self._fits.influence, groups)
        )

    def compute_nuisance(
        self, results: SolverResult, datasets: slice | np.ndarray
    ) -> tuple[AnyArray, AnyArray]:
        if not self._is_wild:
            return super().compute_nuisance(results, datasets)
        # A wild scheme has no nested sampler, so `datasets` are all of them.
        fits = self._fits
        scale, values, shifts = fetch_arrays(
            (results.scale, results.nuisance, results.noise_sd_statistic)
        )
        nuisance = fits.design.to_nuisance(np.concatenate([scale[:, None], values], axis=1).mT)
        values = fits.design.from_nuisance(nuisance + shifts.mT).mT
        return values[:, 0], values[:, 1:]

    @property
    def _is_wild(self) -> bool:
        return not self.plan.reweights and self.plan.covariance_kind != "classical"

    def compute_origin_errors(self, quantity: Quantity, kind: str) -> np.ndarray:
        gradients = quantity.compute_gradients(self.origin[..., None])[:, 0]
        return _propagate_errors(self._fits.errors, gradients, kind)

    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> AnyArray:
        states = np.asarray(states)
        gradients = quantity.compute_gradients(self.origin[..., None])
        blocks = []
        for block, errors in self._iterate_errors(states, gradients.shape[2]):
            if not isinstance(quantity, AffineQuantity):
                gradients = quantity.compute_gradients(states[..., block])
            blocks.append(_propagate_errors(errors, gradients, kind).mT)
        return np.concatenate(blocks, axis=-1)

    @np.errstate(all="ignore")
    def compute_nuisance_pivots(
        self, name: str, kind: str, states: AnyArray
    ) -> tuple[AnyArray, np.ndarray] | None:
        """Studentize the corrected coordinate, which has no bound, and map its limits to values."""
        fits = self._fits
        index = self.layout.nuisance_names.index(name)
        if index in fits.coupled_entries:
            return None
        states = np.asarray(states)
        origin = self.origin[:, None, self.layout.nuisance]
        truth = fits.design.to_nuisance(origin)[..., index]
        blocks = [
            (errors.nuisance[..., index] - truth) / _compute_coordinate_errors(errors, index, kind)
            for _, errors in self._iterate_errors(states, 1)
        ]
        error = _compute_coordinate_errors(fits.errors, index, kind)
        if self._is_wild:
            # Multipliers cannot show how a few residuals understate the tails of the noise.
            error = np.maximum(error, _compute_coordinate_errors(fits.errors, index, "classical"))
        shifts = (_enclose_normal_scores(np.concatenate(blocks, -1)) * error[:, None])[..., None]
        limits = fits.design.from_nuisance(fits.corrected_nuisance[:, None] - shifts)[..., index]
        pivots = np.where(np.isnan(states[:, 0]), np.nan, origin[..., index] - limits)
        stderr = self.state_scale[:, self.layout.get_index(name), None, None]
        return pivots[:, None] / stderr, stderr

    def _iterate_errors(
        self, states: np.ndarray, quantity_count: int
    ) -> Iterator[tuple[slice, NoiseErrors]]:
        """Yield blocks of the resamples, with their errors as ``(datasets, resamples, ...)``."""
        resample_count = states.shape[-1]
        value_count = sum(leaf.size for leaf in self._fits.errors)
        if self._stored_errors is None and value_count * resample_count <= _MAX_STORED_VALUES:
            self._stored_errors = self._analyze_refits(states, slice(0, resample_count))
        block_cost = value_count * max(quantity_count // self.layout.size, 1)
        for block in make_slices(resample_count, block_cost):
            if self._stored_errors is None:
                yield block, self._analyze_refits(states, block)
            else:
                yield block, NoiseErrors(*(leaf[:, block] for leaf in self._stored_errors))

    def _analyze_refits(self, states: np.ndarray, resamples: slice) -> NoiseErrors:
        def expand_refits(points: np.ndarray) -> tuple[Expansion, np.ndarray]:
            inputs = np.empty((len(states), points.shape[-1], states.shape[-1]))
            inputs[..., resamples] = points.mT
            kernel, batch = self.make_state_job(inputs)
            outputs = map_batched(
                _ExpansionKernel(kernel), batch.select_replicates(resamples), self.settings.progress
            )
            return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 1), fetch_arrays(outputs))

        design = self._fits.design
        points = build_points(design, states[..., resamples].mT, self.layout.coordinate_count)
        fitted, shifts = expand_refits(points)
        has_groups = self._problem.groups is not None
        errors = compute_errors(
            design, points, fitted, lambda points: expand_refits(points)[0], has_groups
        )[0]
        # The scoring step has undone the shift that a wild scheme added to `states`.
        return errors._replace(nuisance=errors.nuisance + shifts)


def _enclose_normal_scores(t: np.ndarray) -> np.ndarray:
    """Move each of `t` outwards to the normal score of its rank, if it is nearer to 0 than that.

    The bias that the refits show is that at the estimate, which overcorrects a limit far from it.
    """
    ranks = np.argsort(np.argsort(t))
    counts = np.count_nonzero(~np.isnan(t), axis=-1, keepdims=True)
    scores = compute_normal_quantile((ranks + 1) / (counts + 1))
    return np.where(scores > 0, np.maximum(t, scores), np.minimum(t, scores))


def _compute_coordinate_errors(errors: NoiseErrors, index: int, kind: str) -> np.ndarray:
    """Return the standard error of entry `index` of the nuisance."""
    variance = errors.nuisance_covariance[..., index, index]
    if kind != "classical":
        entry = index - errors.nuisance.shape[-1]
        variance = variance * (errors.robust_covariance / errors.covariance)[..., entry, entry]
    return np.sqrt(variance)


@np.errstate(invalid="ignore", over="ignore")
def _propagate_errors(errors: NoiseErrors, gradients: np.ndarray, kind: str) -> np.ndarray:
    """Return standard errors, times the ratio of Student's 97.5% quantile to the normal one.

    That ratio grows with the autocorrelation, which makes the t statistics depend less on it.
    """
    if kind == "cluster":
        return propagate_errors(gradients, errors.robust_covariance)
    covariance = errors.covariance if kind == "classical" else errors.robust_covariance
    param_count = errors.gls_covariance.shape[-1]
    inverse_df = np.nan_to_num(1 / np.maximum(errors.compute_df(gradients[..., :param_count]), 1))
    ratios = np.polynomial.polynomial.polyval(inverse_df, [1, 1.21, 1.44, 1.3])
    return propagate_errors(gradients, covariance) * ratios


@dataclass(frozen=True)
class _ExpansionKernel:
    """Maps a replicate's values and a point to its `Expansion`, and its shift of the nuisance."""

    kernel: IterativeKernel

    def __call__(
        self, problem: IterativeProblem, inputs: tuple[Array, Array]
    ) -> tuple[Expansion, Array]:
        values, point = inputs
        replicate = self.kernel.build_replicate(problem, values)
        likelihood = NoiseLikelihood.from_replicate(replicate, self.kernel.replicate_kind)
        loadings = problem.noise_sd_loadings
        shift = jnp.zeros(1) if loadings is None else loadings @ values
        return expand_likelihood(likelihood, point)[0], shift
