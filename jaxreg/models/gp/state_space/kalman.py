"""One step of the Kalman filter and of its adjoint, for many lanes at once.

Every array has a last axis over the lanes. The filter holds F, the identity less the state's
covariance, so it needs no process noise. It is then the Cholesky factorization of the rows'
covariance, and as accurate. The adjoint is the smoother of de Jong (1989), which inverts no matrix.
"""

from typing import NamedTuple

import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.models.gp.state_space.blocks import (
    Moments,
    add_terms,
    multiply_matrices,
    transpose_matrices,
)
from jaxreg.models.gp.state_space.model import StateSpaceModel


class RowSystem(NamedTuple):
    """The system at one row of each lane. An unused row has loadings of 0."""

    coefficients: list[Float[Array, " lanes"]]
    """Those of the transition to the next row."""
    loadings: list[Float[Array, " lanes"]]


class FilterStep(NamedTuple):
    """The filter's results at one row."""

    moments: Moments
    """Given this row and all earlier ones."""
    gain: Float[Array, "state lanes"]
    innovations: Float[Array, "columns lanes"]
    precision: Float[Array, " lanes"]
    """The reciprocal of the innovations' variance."""


class AdjointStep(NamedTuple):
    """The adjoint's results at one row. Its moments are N and r of de Jong (1989)."""

    at_next: Moments
    """For the later rows, at the next row's state."""
    weighted_transition: Float[Array, "state state lanes"]
    """N of `at_next`, times the transition."""
    exclusive: Moments
    """For the later rows, at this row's state."""
    inclusive: Moments
    """For this row and the later ones, at this row's state."""
    weighted_gain: Float[Array, "state lanes"]
    """N of `exclusive`, times the gain."""
    alpha: Float[Array, "columns lanes"]
    """This row of the inverse covariance, times each column."""
    precision_diagonal: Float[Array, " lanes"]


def build_transition(model: StateSpaceModel, system: RowSystem) -> Array:
    """Return A for each lane."""
    pairs = zip(model.matrices, system.coefficients, strict=True)
    terms = [matrix[..., None] * coefficient[None, None] for matrix, coefficient in pairs]
    return lax.optimization_barrier(add_terms(terms))


def _build_observation(model: StateSpaceModel, system: RowSystem) -> Float[Array, "state lanes"]:
    units = np.eye(model.state_size)[model.loading_indices]
    pairs = zip(units, system.loadings, strict=True)
    return add_terms([unit[:, None] * loading[None] for unit, loading in pairs])


def observe_states(model: StateSpaceModel, system: RowSystem, states: Array) -> Array:
    """Return hᵀ `states`, which have the shape ``(state, columns, lanes)``."""
    pairs = zip(model.loading_indices, system.loadings, strict=True)
    return add_terms([states[index] * loading[None] for index, loading in pairs])


def update_moments(
    model: StateSpaceModel, system: RowSystem, moments: Moments, noise: Array, columns: Array
) -> FilterStep:
    """Condition the predicted `moments` on the row's `columns`, whose variance is `noise`."""
    covariance = _build_observation(model, system) - observe_states(model, system, moments.matrix)
    precision = 1 / (noise + observe_states(model, system, covariance[:, None])[0])
    innovations = columns - observe_states(model, system, moments.vectors)
    covariance, precision, innovations = lax.optimization_barrier(
        (covariance, precision, innovations)
    )
    gain = covariance * precision[None]
    updated = Moments(
        moments.matrix + gain[:, None] * covariance[None],
        moments.vectors + gain[:, None] * innovations[None],
    )
    return FilterStep(lax.optimization_barrier(updated), gain, innovations, precision)


def predict_moments(model: StateSpaceModel, system: RowSystem, moments: Moments) -> Moments:
    """Return the filter's `moments` at the next row."""
    transition = build_transition(model, system)
    product = multiply_matrices(transition, moments.matrix)
    return Moments(
        multiply_matrices(product, transpose_matrices(transition)),
        multiply_matrices(transition, moments.vectors),
    )


def update_adjoint(
    model: StateSpaceModel, system: RowSystem, step: FilterStep, at_next: Moments
) -> AdjointStep:
    """Carry the adjoint `at_next` back through the row of `step`."""
    transition = build_transition(model, system)
    weighted_transition = multiply_matrices(at_next.matrix, transition)
    exclusive = Moments(
        multiply_matrices(transpose_matrices(transition), weighted_transition),
        multiply_matrices(transpose_matrices(transition), at_next.vectors),
    )
    gain = step.gain[None]
    weighted_gain = multiply_matrices(gain, exclusive.matrix)[0]
    diagonal = step.precision + multiply_matrices(gain, weighted_gain[:, None])[0, 0]
    alpha = step.innovations * step.precision[None] - multiply_matrices(gain, exclusive.vectors)[0]
    observation = _build_observation(model, system)
    update = diagonal[None] / 2 * observation - weighted_gain
    symmetric_update = observation[:, None] * update[None] + update[:, None] * observation[None]
    inclusive = Moments(
        exclusive.matrix + symmetric_update, exclusive.vectors + observation[:, None] * alpha[None]
    )
    return AdjointStep(
        at_next, weighted_transition, exclusive, inclusive, weighted_gain, alpha, diagonal
    )


def differentiate_system(
    model: StateSpaceModel, step: FilterStep, adjoint: AdjointStep
) -> RowSystem:
    """Return the gradient of the loss in the system at one row, for a single column."""
    reduction, mean = step.moments
    score = adjoint.exclusive.vectors
    shifted_mean = lax.optimization_barrier(mean - multiply_matrices(reduction, score))
    transition_gradient = -multiply_matrices(adjoint.weighted_transition, reduction)
    transition_gradient -= adjoint.at_next.vectors * transpose_matrices(shifted_mean)
    weighted_gain = adjoint.weighted_gain[:, None]
    observation_gradient = multiply_matrices(reduction, weighted_gain) - weighted_gain
    observation_gradient += step.gain[:, None] - adjoint.alpha[None] * (shifted_mean + score)
    coefficient_gradients = [
        add_terms(
            [matrix[i, j] * transition_gradient[i, j] for i, j in np.argwhere(matrix).tolist()]
        )
        for matrix in model.matrices
    ]
    loading_gradients = [observation_gradient[index, 0] for index in model.loading_indices]
    return RowSystem(coefficient_gradients, loading_gradients)
