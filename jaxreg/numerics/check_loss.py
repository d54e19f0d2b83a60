"""Minimising a sum of tilted absolute values, which is a linear program.

The method is the primal-dual interior point of Portnoy and Koenker (1997), with Mehrotra's
corrector. Each step is one weighted least-squares problem, so it suits `vmap`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxreg.numerics.small_systems import solve_positive_definite

_MAX_ITERATIONS = 200
_FRACTION_TO_BOUNDARY = 0.99995


class _Iterate(NamedTuple):
    """A point of the linear program, or a direction in it."""

    step: Array
    positive_part: Array
    negative_part: Array
    """The residuals are ``positive_part - negative_part``, with both above 0."""
    dual: Array
    dual_slack: Array
    """``1 - dual``, stored separately since either can be tiny."""


def compute_check_loss(residuals: Array, q: Array | float) -> Array:
    """Return each residual's magnitude, times `q` if it is positive and ``1 - q`` if not."""
    return residuals * jnp.where(residuals < 0, q - 1, q)


def minimize_check_loss(
    columns: Float[Array, "p n"],
    residuals: Float[Array, " n"],
    weights: Float[Array, " n"],
    q: Array | float,
    residual_scale: Array,
    tolerance: Array,
    compute_gram: Callable[[Array], Array],
) -> tuple[Float[Array, " p"], Array]:
    """Return the step that best fits `residuals`, and the duality gap that bounds its excess loss.

    `compute_gram` maps row weights to the weighted Gram matrix of `columns`.
    """

    def compute_gap(point: _Iterate) -> Array:
        return weights @ (point.positive_part * point.dual_slack + point.negative_part * point.dual)

    def compute_step_length(shrink_rates: Array) -> Array:
        max_rate = jnp.where(weights > 0, shrink_rates, 0).max(initial=_FRACTION_TO_BOUNDARY)
        return _FRACTION_TO_BOUNDARY / max_rate

    def run_iteration(state: tuple[_Iterate, Array, Array]) -> tuple[_Iterate, Array, Array]:
        point, gap, iteration = state
        inverse_dual = 1 / point.dual
        inverse_slack = 1 / point.dual_slack
        scaling = 1 / (point.positive_part * inverse_slack + point.negative_part * inverse_dual)
        matrix = compute_gram(weights * scaling)
        matrix += jnp.diag(1e-14 * jnp.diagonal(matrix))

        def compute_direction(
            positive_target: Array | float, negative_target: Array | float
        ) -> _Iterate:
            """Return Newton's direction toward these values of the complementarity products."""
            positive_change = positive_target * inverse_slack - point.positive_part
            negative_change = negative_target * inverse_dual - point.negative_part
            difference = negative_change - positive_change
            rhs = columns @ (weights * (point.dual - (1 - q) + scaling * difference))
            step = solve_positive_definite(matrix, rhs[:, None])[:, 0]
            dual_change = scaling * (difference - step @ columns)
            positive_change += point.positive_part * inverse_slack * dual_change
            negative_change -= point.negative_part * inverse_dual * dual_change
            return _Iterate(step, positive_change, negative_change, dual_change, -dual_change)

        def take_step(direction: _Iterate) -> _Iterate:
            """Follow `direction` as far as the primal and the dual variables stay feasible."""
            primal_rates = jnp.maximum(
                -direction.positive_part / point.positive_part,
                -direction.negative_part / point.negative_part,
            )
            dual_rates = jnp.maximum(-direction.dual * inverse_dual, direction.dual * inverse_slack)
            primal_length = compute_step_length(primal_rates)
            # Rows of weight 0 do not move, since no step length keeps them feasible.
            primal_lengths = jnp.where(weights > 0, primal_length, 0)
            dual_lengths = jnp.where(weights > 0, compute_step_length(dual_rates), 0)
            return _Iterate(
                point.step + primal_length * direction.step,
                point.positive_part + primal_lengths * direction.positive_part,
                point.negative_part + primal_lengths * direction.negative_part,
                point.dual + dual_lengths * direction.dual,
                point.dual_slack + dual_lengths * direction.dual_slack,
            )

        predictor = compute_direction(0.0, 0.0)
        target = (compute_gap(take_step(predictor)) / gap) ** 3 * gap / (2 * weights.sum())
        corrector = compute_direction(
            target + predictor.positive_part * predictor.dual,
            target - predictor.negative_part * predictor.dual,
        )
        new_point = take_step(corrector)
        new_gap = compute_gap(new_point)
        is_finite = jnp.isfinite(new_gap)
        return (
            new_point._replace(step=jnp.where(is_finite, new_point.step, point.step)),
            jnp.where(is_finite, new_gap, gap),
            jnp.where(is_finite, iteration + 1, _MAX_ITERATIONS),
        )

    margin = residual_scale * jnp.minimum(q, 1 - q)
    start = _Iterate(
        step=jnp.zeros(len(columns)),
        positive_part=jnp.maximum(residuals, 0) + margin,
        negative_part=jnp.maximum(-residuals, 0) + margin,
        dual=jnp.ones_like(weights) * (1 - q),
        dual_slack=jnp.ones_like(weights) * q,
    )
    solution, gap, _ = lax.while_loop(
        lambda state: (state[1] > tolerance) & (state[2] < _MAX_ITERATIONS),
        run_iteration,
        (start, compute_gap(start), jnp.int32(0)),
    )
    return solution.step, gap
