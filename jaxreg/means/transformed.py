"""A mean function in other linear coordinates."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxreg.means.base import MeanFunction, WrapperMean


@dataclass(frozen=True)
class TransformedMean(WrapperMean):
    """`fixed` holds that of `inner`, and the matrix from these coordinates to its parameters."""

    inner: MeanFunction

    @property
    def is_linear_in_x(self) -> bool:
        return self.inner.is_linear_in_x

    @property
    def is_pointwise(self) -> bool:
        return self.inner.is_pointwise

    @property
    def allows_padding(self) -> bool:
        return self.inner.allows_padding

    @property
    def wrapped(self) -> MeanFunction:
        return self.inner

    def compute_predictor(self, x: Array, params: Array, fixed: tuple[Any, Array]) -> Array:
        inner_fixed, basis = fixed
        return self.inner.compute_predictor(x, basis @ params, inner_fixed)

    def compute_jacobian(
        self, x: Array, params: Array, fixed: tuple[Any, Array], repairs_jacobian: bool
    ) -> tuple[Array, Array]:
        inner_fixed, basis = fixed
        predictor, jacobian = self.inner.compute_jacobian(
            x, basis @ params, inner_fixed, repairs_jacobian
        )
        return predictor, basis.T @ jacobian
