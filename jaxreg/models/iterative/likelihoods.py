"""Log likelihoods that take the rows one by one, on the device and up to constants.

The state is the one that the fit's refits use. Rows and groups are padded with ones of weight 0,
so that nearby sizes share their code.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.engine.padding import compute_padded_size
from jaxreg.estimates.bayesian import Scales
from jaxreg.families.base import DeviceRows, LikelihoodFamily, LossTerms
from jaxreg.means.base import evaluate_with_repair
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem

# The trapezoid rule converges exponentially on a smooth peak, so a few points give its area.
_INTEGRATION_GRID = np.linspace(-6, 6, 17)
_SAMPLING_GRID = np.linspace(-6, 6, 81)
_MAX_MODE_STEPS = 60


@dataclass(frozen=True)
class PointwiseLikelihood:
    """Any mean function and family, by the code that fits them, with group effects integrated."""

    kernel: IterativeKernel
    padded_group_count: int

    @classmethod
    def from_problem(
        cls, kernel: IterativeKernel, problem: IterativeProblem, groups: np.ndarray | None
    ) -> tuple[Self, IterativeProblem]:
        """Return the likelihood of a stack of problems, and its data."""
        problem = problem.with_groups(groups)._replace(step_to_state=None, ridge=None)
        kernel, problem = replace(kernel, holds_nuisance=True).prepare_for_device(problem)
        return cls(kernel, 0 if groups is None else pad_group_count(int(groups.max()) + 1)), problem

    def __call__(self, data: IterativeProblem, state: Array, scales: Scales) -> Array:
        replicate = self.kernel.build_replicate(data, state)
        family = replicate.family
        assert isinstance(family, LikelihoodFamily)
        predictor = compute_differentiable_predictor(self.kernel, data, state)
        if family.is_least_squares and not (self.padded_group_count and family.has_link_scale):
            residuals = replicate.whiten(
                data.y - family.link_function.compute_device_mean(predictor)
            )
            rss = (residuals**2).sum()
            total = compute_gaussian_log_likelihood(rss, replicate.counts.sum(), scales.noise_sd)
            if not self.padded_group_count:
                return total
            sums = self._sum_by_group(data, residuals * data.sqrt_weights)
            weights = self._sum_by_group(data, data.sqrt_weights**2)
            return total + integrate_gaussian_effects(sums, weights, scales)
        saturated = family.compute_saturated_log_prob(_build_rows(data, predictor, scales))
        total = jnp.where(data.sqrt_weights > 0, saturated, 0).sum()
        if not self.padded_group_count:
            return total - _compute_scaled_terms(family, data, predictor, scales).loss.sum() / 2
        _, log_densities, widths = self._tabulate_effects(
            data, predictor, scales, _INTEGRATION_GRID
        )
        log_areas = jax.nn.logsumexp(log_densities, axis=0) + jnp.log(widths / scales.group_sd)
        return (
            total + jnp.where(self._sum_by_group(data, data.sqrt_weights) > 0, log_areas, 0).sum()
        )

    def compute_group_effects(
        self, data: IterativeProblem, state: Array, scales: Scales, levels: Array
    ) -> Float[Array, " groups"]:
        """Return each group's effect, at these `levels` of its conditional distribution."""
        predictor = compute_differentiable_predictor(self.kernel, data, state)
        effects, log_densities, _ = self._tabulate_effects(data, predictor, scales, _SAMPLING_GRID)
        mass = jax.nn.softmax(log_densities, axis=0)
        return jax.vmap(jnp.interp, (0, 1, 1))(levels, mass.cumsum(axis=0) - mass / 2, effects)

    def compute_row_densities(
        self, data: IterativeProblem, state: Array, scales: Scales, effects: Array
    ) -> Float[Array, " n"]:
        """Implement `ConditionalLikelihood`, as the next two methods do."""
        family = self._bind_family(data)
        predictor = compute_differentiable_predictor(self.kernel, data, state) + effects
        saturated = family.compute_saturated_log_prob(_build_rows(data, predictor, scales))
        losses = _compute_scaled_terms(family, data, predictor, scales).loss
        return jnp.where(data.sqrt_weights > 0, saturated, 0) - losses / 2

    def compute_state_columns(self, data: IterativeProblem, state: Array) -> Float[Array, "k n"]:
        kernel = self.kernel
        mean_function = kernel.mean_function
        return mean_function.compute_jacobian(data.x, state, data.fixed, kernel.repairs_jacobian)[1]

    def linearize_rows(
        self, data: IterativeProblem, state: Array, scales: Scales, effects: Array, columns: Array
    ) -> tuple[Array, Array]:
        predictor = compute_differentiable_predictor(self.kernel, data, state) + effects
        terms = _compute_scaled_terms(self._bind_family(data), data, predictor, scales)
        return columns * jnp.sqrt(terms.weight)[None], columns * terms.score[None]

    def _bind_family(self, data: IterativeProblem) -> LikelihoodFamily:
        self.kernel.mean_function.check_unchanged()
        family = self.kernel.family.bind_constants(data.family_constants)
        assert isinstance(family, LikelihoodFamily)
        return family

    def _sum_by_group(self, data: IterativeProblem, values: Array) -> Array:
        return jax.ops.segment_sum(values, jnp.asarray(data.groups), self.padded_group_count)

    def _tabulate_effects(
        self, data: IterativeProblem, predictor: Array, scales: Scales, grid: np.ndarray
    ) -> tuple[Array, Array, Array]:
        """Center `grid` on each effect's mode. Return its points, log densities and unit."""
        family = self._bind_family(data)

        def compute_terms(effects: Array, predictor: Array, scales: Scales) -> LossTerms:
            terms = _compute_scaled_terms(family, data, predictor + effects[data.groups], scales)
            loss, score, weight = (self._sum_by_group(data, term) for term in terms)
            return LossTerms(
                loss + (effects / scales.group_sd) ** 2,
                score - effects / scales.group_sd**2,
                weight + scales.group_sd**-2,
            )

        constants = lax.stop_gradient((predictor, scales))

        def take_step(search: _ModeSearch) -> _ModeSearch:
            effects, terms, step_fraction, step_count = search
            trial = effects + step_fraction * terms.score / terms.weight
            trial_terms = compute_terms(trial, *constants)
            is_better = trial_terms.loss <= terms.loss
            select = partial(jnp.where, is_better)
            effects, terms = jax.tree.map(select, (trial, trial_terms), (effects, terms))
            return _ModeSearch(
                effects, terms, jnp.where(is_better, 1, step_fraction / 4), step_count + 1
            )

        def is_unfinished(search: _ModeSearch) -> Array:
            is_far = search.terms.score**2 > 1e-3 * search.terms.weight
            return is_far.any() & (search.step_count < _MAX_MODE_STEPS)

        zeros = jnp.zeros(self.padded_group_count)
        initial = _ModeSearch(zeros, compute_terms(zeros, *constants), zeros + 1, jnp.int32(0))
        mode = lax.while_loop(is_unfinished, take_step, initial)
        widths = mode.terms.weight**-0.5
        # The spacing grows away from the mode, to cover a long tail.
        effects = mode.effects[None] + 3 * np.sinh(grid / 3)[:, None] * widths[None]
        losses = jax.vmap(lambda point: compute_terms(point, predictor, scales).loss)(effects)
        return effects, np.log(np.cosh(grid / 3))[:, None] - losses / 2, widths


class _ModeSearch(NamedTuple):
    effects: Array
    terms: LossTerms
    step_fraction: Array
    step_count: Array


def pad_group_count(count: int) -> int:
    """Return the padded number of groups. Rows grow with them, so a few take coarser steps."""
    return max(compute_padded_size(count), min(2 ** (count - 1).bit_length(), 256))


def compute_gaussian_log_likelihood(rss: Array, row_count: Array, noise_sd: Array) -> Array:
    """Return the log likelihood of `row_count` whitened residuals whose sum of squares is `rss`."""
    return -rss / (2 * noise_sd**2) - row_count * jnp.log(noise_sd)


def integrate_gaussian_effects(sums: Array, weights: Array, scales: Scales) -> Array:
    """Return what group effects add to that, given each group's weighted residual `sums`."""
    ratio = (scales.group_sd / scales.noise_sd) ** 2
    explained = (sums / scales.noise_sd) ** 2 * ratio / (1 + ratio * weights)
    return (explained - jnp.log1p(ratio * weights)).sum() / 2


def _build_rows(data: IterativeProblem, predictor: Array, scales: Scales) -> DeviceRows:
    return DeviceRows(data.y, predictor, data.sqrt_weights, scales.noise_sd, scales.nuisance)


def _compute_scaled_terms(
    family: LikelihoodFamily, data: IterativeProblem, predictor: Array, scales: Scales
) -> LossTerms:
    """Return the family's terms, scaled so that the loss is minus twice a log likelihood ratio."""
    rows = _build_rows(data, predictor, scales)
    precision = family.compute_loss_precision(rows)
    terms = family.compute_loss_terms(rows)
    return LossTerms(*(jnp.where(data.sqrt_weights > 0, precision * term, 0) for term in terms))


def compute_differentiable_predictor(
    kernel: IterativeKernel, data: IterativeProblem, state: Array
) -> Array:
    """Evaluate the model, so that differentiation repairs the Jacobian as the fit did."""
    if kernel.repairs_jacobian:
        return evaluate_with_repair(kernel.mean_function, data.x, data.fixed, state)
    return kernel.mean_function.compute_predictor(data.x, state, data.fixed)
