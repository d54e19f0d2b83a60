"""The conditional distribution of each group's effects, with gradients in closed form.

A group's effects are ``root @ u``, where u is standard normal a priori. Their log likelihood is
quadratic, with the group's `information` and, at 0, its `gradients`. Differentiating the
elimination automatically would cost four to six times as much. `information` is a constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.bayes.multilevel.covariance import (
    apply_group_matrices,
    invert_precision_factors,
    multiply_groups,
)

type _Vectors = Float[Array, "q groups"]
type _Matrices = Float[Array, "q q groups"]


class _Conditional(NamedTuple):
    """Given its group's data, u is ``inverse_factors.T @ (whitened_means + scores)``."""

    root: Float[Array, "q q"]
    information: _Matrices
    gradients: _Vectors
    inverse_factors: _Matrices
    whitened_means: _Vectors

    @property
    def log_jacobian(self) -> Array:
        """That of the map from the scores to u."""
        product = self.inverse_factors[0, 0]
        for index in range(1, len(self.root)):
            product = product * self.inverse_factors[index, index]
        return jnp.log(product).sum()

    def unwhiten_vectors(self, vectors: Array) -> Array:
        """Multiply by the transposes of `inverse_factors`."""
        return apply_group_matrices(self.inverse_factors.swapaxes(0, 1), vectors)

    def unwhiten_rows(self, matrices: _Matrices) -> _Matrices:
        """Multiply `matrices` by `inverse_factors` from the right."""
        return apply_group_matrices(self.inverse_factors.swapaxes(0, 1)[None], matrices)

    def compute_loadings(self) -> _Matrices:
        """Return ``information @ root @ inverse_factors.T``."""
        products = multiply_groups(self.root.T[None], self.information)
        return apply_group_matrices(self.inverse_factors[None], products)


def _build_conditional(root: Array, information: _Matrices, gradients: _Vectors) -> _Conditional:
    inverse_factors = invert_precision_factors(root, information)
    whitened_means = apply_group_matrices(inverse_factors, multiply_groups(root.T, gradients))
    return _Conditional(root, information, gradients, inverse_factors, whitened_means)


@jax.custom_vjp
def integrate_effects(root: Array, information: _Matrices, gradients: _Vectors) -> Array:
    """Return the log of the likelihood's mean over the effects, relative to its value at 0."""
    return _integrate_forward(root, information, gradients)[0]


def _integrate_forward(
    root: Array, information: _Matrices, gradients: _Vectors
) -> tuple[Array, _Conditional]:
    conditional = _build_conditional(root, information, gradients)
    return (conditional.whitened_means**2).sum() / 2 + conditional.log_jacobian, conditional


def _integrate_backward(conditional: _Conditional, cotangent: Array) -> tuple[Array, None, Array]:
    means = conditional.unwhiten_vectors(conditional.whitened_means)
    effects = multiply_groups(conditional.root, means)
    residuals = conditional.gradients - apply_group_matrices(conditional.information, effects)
    determinant_terms = conditional.unwhiten_rows(conditional.compute_loadings())
    root_gradient = (residuals[:, None] * means[None] - determinant_terms).sum(axis=-1)
    return cotangent * root_gradient, None, cotangent * effects


integrate_effects.defvjp(_integrate_forward, _integrate_backward)


@jax.custom_vjp
def transform_scores(
    root: Array, information: _Matrices, gradients: _Vectors, scores: _Vectors
) -> tuple[_Vectors, Array]:
    """Return the u that have these conditional `scores`, and the log Jacobian of that map."""
    return _transform_forward(root, information, gradients, scores)[0]


def _transform_forward(
    root: Array, information: _Matrices, gradients: _Vectors, scores: _Vectors
) -> tuple[tuple[_Vectors, Array], tuple[_Conditional, _Vectors]]:
    conditional = _build_conditional(root, information, gradients)
    standardized = conditional.unwhiten_vectors(conditional.whitened_means + scores)
    return (standardized, conditional.log_jacobian), (conditional, scores)


def _transform_backward(
    residuals: tuple[_Conditional, _Vectors], cotangents: tuple[_Vectors, Array]
) -> tuple[Array, None, _Vectors, _Vectors]:
    """Apply the derivative of a Cholesky factor (Murray 2016) in whitened coordinates."""
    conditional, scores = residuals
    identity = np.eye(len(scores))[..., None]
    lower_mask = np.tri(len(scores))[..., None] - identity / 2
    score_gradients = apply_group_matrices(conditional.inverse_factors, cotangents[0])
    shifts = conditional.whitened_means[:, None] + lower_mask * scores[:, None]
    products = shifts * score_gradients[None]
    symmetric = products + products.swapaxes(0, 1) + cotangents[1] * identity
    precision_terms = apply_group_matrices(symmetric[None], conditional.compute_loadings())
    mean_gradients = conditional.unwhiten_vectors(score_gradients)
    mean_terms = conditional.gradients[:, None] * mean_gradients[None]
    root_gradient = (mean_terms - conditional.unwhiten_rows(precision_terms)).sum(axis=-1)
    return root_gradient, None, multiply_groups(conditional.root, mean_gradients), score_gradients


transform_scores.defvjp(_transform_forward, _transform_backward)
