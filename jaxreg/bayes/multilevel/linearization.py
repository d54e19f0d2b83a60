"""The Gaussian approximation of a likelihood, about the mode of each group's effects."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.bayes.multilevel.covariance import (
    apply_group_matrices,
    invert_precision_factors,
    multiply_groups,
)
from jaxreg.bayes.multilevel.likelihoods import GroupedRows, GroupStatistics
from jaxreg.estimates.bayesian import ConditionalLikelihood, Scales, split_scales

_MAX_MODE_STEPS = 100
_MAX_NEWTON_DECREMENT = 1e-4


class ExpansionPoint(NamedTuple):
    """The values about which to approximate a likelihood."""

    state: Float[Any, " k"]
    scales: Float[Any, " s"]
    """Those of the noise and the family."""
    root: Float[Any, "q q"]
    """The lower Cholesky factor of the effects' covariance."""
    standardized_effects: Float[Any, "q groups"]
    """Where the search for their mode starts."""


class Linearization(NamedTuple):
    """What `LinearizationKernel` returns."""

    statistics: GroupStatistics
    standardized_effects: Float[Any, "q groups"]
    scale_gradient: Float[Any, " s"]
    """That of the log likelihood, averaged over the effects."""
    scale_information: Float[Any, "s s"]
    """The sum of the outer products of the rows' gradients."""


class _ModeCandidate(NamedTuple):
    standardized_effects: Float[Array, "q groups"]
    log_density: Float[Array, " groups"]
    newton_step: Float[Array, "q groups"]
    newton_decrement: Float[Array, " groups"]


type _ModeSearch = tuple[_ModeCandidate, Array, Array]
"""The best candidate, the fraction of its step to take next, and the number of steps taken."""


@dataclass(frozen=True)
class LinearizationKernel:
    """Finds the effects' modes by Newton's method, and expands the log likelihood there."""

    row_likelihood: ConditionalLikelihood
    scale_roles: tuple[str, ...]

    def __call__(self, operand: tuple[GroupedRows, Array], point: ExpansionPoint) -> Linearization:
        rows, known_noise_sd = operand
        scales = split_scales(self.scale_roles, point.scales, known_noise_sd)
        standardized = self._find_modes(rows, point, scales)
        effects = multiply_groups(point.root, standardized)
        term_count, group_count = effects.shape
        state_columns = self.row_likelihood.compute_state_columns(rows.data, point.state)
        whitened, gradients = self.row_likelihood.linearize_rows(
            rows.data,
            point.state,
            scales,
            rows.compute_row_effects(effects),
            jnp.concatenate([rows.columns, state_columns]),
        )
        products = _sum_by_group(whitened[:, None] * whitened[None, :term_count], rows, group_count)
        information, cross_products = jnp.split(products, [term_count])
        # The expansion's gradients where the effects are 0.
        effect_gradients = _sum_by_group(gradients[:term_count], rows, group_count)
        effect_gradients += apply_group_matrices(information, effects)
        state_gradient = gradients[term_count:].sum(axis=1) + jnp.tensordot(cross_products, effects)
        state_gram = whitened[term_count:] @ whitened[term_count:].T
        statistics = GroupStatistics(
            gram=jnp.block([[state_gram, state_gradient[:, None]], [state_gradient[None], 0.0]]),
            cross_products=jnp.concatenate([cross_products, effect_gradients[None]]),
            information=information,
            origin=point.state,
            noise_sd=scales.noise_sd,
            row_count=jnp.zeros(()),
        )
        point = point._replace(standardized_effects=standardized)
        return Linearization(
            statistics, standardized, *self._differentiate_scales(operand, point, information)
        )

    def _find_modes(self, rows: GroupedRows, point: ExpansionPoint, scales: Scales) -> Array:
        start = point.standardized_effects
        sum_by_group = partial(_sum_by_group, rows=rows, group_count=start.shape[1])

        def evaluate_candidate(standardized: Array) -> _ModeCandidate:
            row_effects = rows.compute_row_effects(multiply_groups(point.root, standardized))
            arguments = rows.data, point.state, scales, row_effects
            densities = self.row_likelihood.compute_row_densities(*arguments)
            whitened, gradients = self.row_likelihood.linearize_rows(*arguments, rows.columns)
            information = sum_by_group(whitened[:, None] * whitened[None])
            inverse_factors = invert_precision_factors(point.root, information)
            gradient = multiply_groups(point.root.T, sum_by_group(gradients)) - standardized
            gradient = apply_group_matrices(inverse_factors, gradient)
            return _ModeCandidate(
                standardized,
                sum_by_group(densities) - (standardized**2).sum(axis=0) / 2,
                apply_group_matrices(inverse_factors.swapaxes(0, 1), gradient),
                (gradient**2).sum(axis=0),
            )

        def take_step(search: _ModeSearch) -> _ModeSearch:
            best, fractions, step_count = search
            trial = evaluate_candidate(
                best.standardized_effects + fractions[None] * best.newton_step
            )
            is_better = trial.log_density >= best.log_density
            best = jax.tree.map(
                lambda new, old: jnp.where(jnp.broadcast_to(is_better, new.shape), new, old),
                trial,
                best,
            )
            return best, jnp.where(is_better, 1, fractions / 4), step_count + 1

        def is_unfinished(search: _ModeSearch) -> Array:
            best, _, step_count = search
            is_far = best.newton_decrement > _MAX_NEWTON_DECREMENT
            return is_far.any() & (step_count < _MAX_MODE_STEPS)

        ones = jnp.ones(start.shape[1])
        initial = _ModeCandidate(start, -jnp.inf * ones, jnp.zeros_like(start), ones)
        best = lax.while_loop(is_unfinished, take_step, (initial, ones, jnp.int32(0)))[0]
        return best.standardized_effects

    def _differentiate_scales(
        self, operand: tuple[GroupedRows, Array], point: ExpansionPoint, information: Array
    ) -> tuple[Array, Array]:
        """Average over two opposite points, each one conditional sd from the effects' modes."""
        if not self.scale_roles:
            return jnp.zeros(0), jnp.zeros((0, 0))
        rows, known_noise_sd = operand
        standardized = point.standardized_effects
        counters = jnp.arange(standardized.size, dtype=float).reshape(standardized.shape)
        signs = jnp.sign(jnp.cos(counters**2))
        inverse_factors = invert_precision_factors(point.root, information)
        offsets = apply_group_matrices(inverse_factors.swapaxes(0, 1), signs)

        def compute_densities(scale_values: Array, direction: Array) -> Array:
            effects = multiply_groups(point.root, standardized + direction * offsets)
            scales = split_scales(self.scale_roles, scale_values, known_noise_sd)
            return self.row_likelihood.compute_row_densities(
                rows.data, point.state, scales, rows.compute_row_effects(effects)
            )

        differentiate = jax.vmap(jax.jacfwd(compute_densities), (None, 0))
        gradients = differentiate(point.scales, np.array([-1.0, 1.0]))
        gradients = gradients.reshape(-1, len(self.scale_roles))
        return gradients.sum(axis=0) / 2, gradients.T @ gradients / 2


def _sum_by_group(
    values: Float[Array, "... n"], rows: GroupedRows, group_count: int
) -> Float[Array, "... groups"]:
    return jax.ops.segment_sum(values.T, rows.groups, group_count).T
