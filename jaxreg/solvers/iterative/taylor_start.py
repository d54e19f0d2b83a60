"""The start of a refit whose curve runs on the host, from its second-order Taylor expansion.

All the refits of a data set share that expansion about the full fit. Its least-squares optimum is
usually within the tolerance, so that a refit evaluates one Jacobian and not two or three.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.means.adapted import AdaptedCurve
from jaxreg.numerics.gram import compute_weighted_gram, compute_weighted_sums
from jaxreg.numerics.small_systems import solve_positive_definite
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem

# The Gram matrix of the expansion's terms grows as the fourth power of this.
_MAX_PARAM_COUNT = 8
_STEP_COUNT = 4
# The second-order correction must be below this fraction of the first-order step.
_MAX_CORRECTION = 0.5


def predict_optimum(replicate: ResampledProblem, start: Float[Array, " p"]) -> Float[Array, " p"]:
    """Return the optimum of the expansion about `start`; or `start`, where that is unreliable."""
    if not _supports_expansion(replicate):
        return start
    problem = replicate.problem
    param_count = len(start)
    (mean, jacobian), (_, hessian) = jax.vmap(
        lambda tangent: jax.jvp(replicate.compute_jacobian, (start,), (tangent,)),
        out_axes=(None, 0),
    )(jnp.eye(param_count))
    first, second = np.triu_indices(param_count)
    is_used = problem.sqrt_weights > 0
    terms = jnp.concatenate([jacobian, hessian[first, second]]) * problem.sqrt_weights[None]
    terms = jnp.where(is_used[None], terms, 0)
    residuals = jnp.where(is_used, (mean - problem.y) * problem.sqrt_weights, 0)
    gram = compute_weighted_gram(terms, replicate.counts)
    moments = compute_weighted_sums(
        terms, replicate.counts * (residuals - replicate.whitened_noise)
    )

    def compute_coefficients(change: Array) -> Array:
        return jnp.append(
            change, np.where(first == second, 0.5, 1) * change[first] * change[second]
        )

    def take_step(change: Array, _: None) -> tuple[Array, Array]:
        derivatives = jax.jacfwd(compute_coefficients)(change)
        gradient = (gram @ compute_coefficients(change) + moments) @ derivatives
        matrix = derivatives.T @ gram @ derivatives
        change -= solve_positive_definite(matrix, gradient[:, None])[:, 0]
        return change, change

    change, history = lax.scan(take_step, jnp.zeros(param_count), length=_STEP_COUNT)
    steps = jnp.stack([history[0], change - history[0]])
    linear_step, correction = ((steps @ gram[:param_count, :param_count]) * steps).sum(axis=1)
    optimum = start + change
    is_reliable = correction < _MAX_CORRECTION**2 * linear_step
    is_reliable &= ((problem.lower <= optimum) & (optimum <= problem.upper)).all()
    return jnp.where(is_reliable, optimum, start)


def _supports_expansion(replicate: ResampledProblem) -> bool:
    curve = replicate.mean_function
    family = replicate.family
    errors = replicate.problem.errors
    return (
        isinstance(curve, AdaptedCurve)
        and not curve.has_solver
        and sum(curve.free) <= _MAX_PARAM_COUNT
        and family.is_least_squares
        and family.link_function.is_identity
        and errors.is_independent
        and errors.has_exact_x
    )
