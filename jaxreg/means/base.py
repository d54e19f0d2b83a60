"""The `MeanFunction` protocol."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import jax
from jax import Array
from jaxtyping import Float


class MeanFunction(ABC):
    """A hashable map from x and parameters to the predictor of one data set, on the device.

    `fixed` holds whatever else it needs, as arrays, so that equal instances share compiled code.
    """

    @property
    def is_linear(self) -> bool:
        """Whether `x` is itself the Jacobian, which all replicates of a batch then share."""
        return False

    @property
    def is_linear_in_x(self) -> bool:
        """Whether the nearest point to one with errors in x has a closed form."""
        return False

    @property
    def is_pointwise(self) -> bool:
        """Whether each value depends on its own point alone, so that rows may be selected."""
        return True

    @property
    def allows_padding(self) -> bool:
        """Whether copies of the last point may follow the others."""
        return self.is_pointwise

    @property
    def is_inexact(self) -> bool:
        """Whether its values or derivatives have more error than rounding, as a solver's do."""
        return False

    @property
    def runs_on_host(self) -> bool:
        """Whether it calls Python, with numerical derivatives. It then skips NaN parameters."""
        return False

    @property
    def is_expensive(self) -> bool:
        """Whether it iterates, so that it is slow, and may be very slow at extreme parameters."""
        return False

    @property
    def needs_accurate_jacobian(self) -> bool:
        """Whether standard errors need `compute_jacobian` with `repairs_jacobian`."""
        return self.has_singular_derivatives or self.runs_on_host

    @property
    def has_singular_derivatives(self) -> bool:
        """Whether it takes roots, powers or logarithms, whose derivatives can be NaN at 0."""
        return False

    @property
    def holds_arrays(self) -> bool:
        """Whether it reads arrays of its own, which JAX cannot take at two precisions."""
        return False

    @abstractmethod
    def compute_predictor(
        self, x: Float[Array, "d n"], params: Array, fixed: Any
    ) -> Float[Array, " n"]:
        """Return the predictor."""

    @abstractmethod
    def compute_jacobian(
        self, x: Float[Array, "d n"], params: Array, fixed: Any, repairs_jacobian: bool
    ) -> tuple[Float[Array, " n"], Float[Array, "p n"]]:
        """Return the predictor and its Jacobian.

        If `repairs_jacobian`, non-finite derivatives are replaced by finite differences, and
        numerical ones are central.
        """

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise `ValueError` if a new trace would no longer compute what was fitted."""

    def check_host_state(self) -> None:  # noqa: B027
        """As `check_unchanged`, for the code that it calls on the host. Each job calls this."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def evaluate_with_repair(
    mean_function: MeanFunction, x: Array, fixed: object, state: Array
) -> Array:
    """Return the predictor, whose derivative in `state` is the repaired Jacobian."""
    return mean_function.compute_predictor(x, state, fixed)


@evaluate_with_repair.defjvp
def _differentiate_with_repair(
    mean_function: MeanFunction, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    x, fixed, state = primals
    predictor, jacobian = mean_function.compute_jacobian(x, state, fixed, True)
    return predictor, tangents[2] @ jacobian


class WrapperMean(MeanFunction):
    """A mean function that evaluates another, and so has that one's numerical properties."""

    @property
    @abstractmethod
    def wrapped(self) -> MeanFunction:
        """The function that it evaluates."""

    @property
    def has_singular_derivatives(self) -> bool:
        return self.wrapped.has_singular_derivatives

    @property
    def is_inexact(self) -> bool:
        return self.wrapped.is_inexact

    @property
    def runs_on_host(self) -> bool:
        return self.wrapped.runs_on_host

    @property
    def is_expensive(self) -> bool:
        return self.wrapped.is_expensive

    @property
    def holds_arrays(self) -> bool:
        return self.wrapped.holds_arrays

    def check_unchanged(self) -> None:
        self.wrapped.check_unchanged()

    def check_host_state(self) -> None:
        self.wrapped.check_host_state()
