"""The mean functions of models that are linear in their parameters."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.means.base import MeanFunction
from jaxreg.means.bases import Basis


@dataclass(frozen=True)
class LinearPredictor(MeanFunction):
    """`x` holds the orthonormalised columns of the design."""

    is_linear = True

    def compute_predictor(self, x: Array, params: Array, fixed: None) -> Array:
        return params @ x

    def compute_jacobian(
        self, x: Array, params: Array, fixed: None, repairs_jacobian: bool
    ) -> tuple[Array, Array]:
        return params @ x, x


@dataclass(frozen=True)
class BasisPredictor(MeanFunction):
    """For an x that has errors, and so varies. `fixed` holds the basis and the map to θ."""

    is_linear_in_x: bool = False

    def compute_predictor(self, x: Array, params: Array, fixed: tuple[Basis, Array]) -> Array:
        return self.compute_jacobian(x, params, fixed, False)[0]

    def compute_jacobian(
        self, x: Array, params: Array, fixed: tuple[Basis, Array], repairs_jacobian: bool
    ) -> tuple[Array, Array]:
        basis, to_theta = fixed
        stacked_basis = jax.tree.map(lambda leaf: leaf[None], basis)
        columns = to_theta.T @ jnp.asarray(stacked_basis.columns(x[None]))[0]
        return params @ columns, columns
