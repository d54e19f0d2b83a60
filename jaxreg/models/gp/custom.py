"""A kernel defined by a user's function."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg.data.functions import snapshot_function
from jaxreg.data.pickling import choose_picklable
from jaxreg.means.traced import TracedCurve
from jaxreg.models.gp.kernel import BaseKernel, KernelFunction


@dataclass(frozen=True, eq=False, repr=False)
class Custom(BaseKernel):
    """A function ``f(a, b, ...)`` of two points, written with `jax.numpy`.

    A point is a number, or a vector if the kernel reads several columns. The other arguments are
    hyperparameters, and `start` is a dict of their starting values. They stay above 0, unless
    their `bounds` extend below it. Multiply by `Constant` for an amplitude in any units.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> brownian = jaxreg.kernels.Custom(lambda a, b, q: q * jnp.minimum(a, b), {"q": 1})
    >>> walk = jaxreg.GP(brownian, mean="zero")
    >>> print(jaxreg.fit(walk, [1, 2, 3, 4], [2, 0, 2, 4], sigma=1e-6).params.round(3))
    [4.]
    """

    f: Callable[..., ArrayLike]
    start: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if not callable(self.f) or len(inspect.signature(self.f).parameters) < 2:
            raise TypeError(f"`f` must be a function of two points, f(a, b, ...); got {self.f!r}.")
        if not isinstance(self.start, Mapping | None):
            raise TypeError(f"`start` must be a dict of hyperparameters; got {self.start!r}.")
        object.__setattr__(self, "start", dict(self.start) if self.start else None)
        super().__post_init__()
        specified_names = [*(self.start or ()), *(self.fixed or ())]
        if set(specified_names) != set(self.kinds):
            raise ValueError(
                "`start` or `fixed` needs a value for each argument of `f` after the two points, "
                f"and no others: expected {list(self.kinds)}, got {specified_names}."
            )
        for name in self.kinds:
            values, is_fixed, (lower, upper) = self.read_hyperparameter(name)
            is_signed = -np.inf < lower < 0 or values is None or (values <= 0).any()
            if is_signed and not is_fixed and not np.isfinite(upper - lower):
                raise ValueError(
                    f"{name!r} can be 0 or below only between two finite `bounds`; got the start "
                    f"{self.get_start(name)} and the bounds ({lower:g}, {upper:g})."
                )

    @property
    def kinds(self) -> dict[str, str]:
        parameters = list(inspect.signature(self.f).parameters.values())[2:]
        return {
            parameter.name: "custom"
            for parameter in parameters
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        }

    def get_start(self, name: str) -> float | None:
        return (self.start or {}).get(name)

    def bind_function(self, function: KernelFunction) -> Self:
        assert isinstance(function, _TracedKernelFunction)
        assert isinstance(function.traced.f, _PairFunction)
        return replace(self, f=function.traced.f.bound)

    def make_function(self, column_count: int) -> KernelFunction:
        traced = TracedCurve.from_function(
            _PairFunction(self.f), (True,) * len(self.kinds), column_count, 2
        )
        return _TracedKernelFunction(traced)


class _PairFunction:
    """Adapts ``f(a, b, *values)`` to the ``f(x, *values)`` of `TracedCurve`, with two rows in x."""

    def __init__(self, function: Callable[..., ArrayLike]) -> None:
        self._original = function
        self.bound = snapshot_function(function)

    def __reduce__(self) -> tuple[type, tuple[Callable[..., ArrayLike]]]:
        return _PairFunction, (choose_picklable(self._original, self.bound),)

    def __call__(self, pair: Array, *values: Array) -> Array:
        covariance = jnp.asarray(self.bound(pair[0], pair[1], *values), float)
        if covariance.size != 1:
            raise ValueError(
                f"`f` must return one number for two points; got shape {covariance.shape}. Sum "
                "over the columns, or choose one with `columns`."
            )
        return covariance.reshape(())


@dataclass(frozen=True)
class _TracedKernelFunction:
    """A `KernelFunction` that broadcasts a traced function of one pair of points."""

    traced: TracedCurve

    def __call__(self, a: Array, b: Array, *values: Array) -> Array:
        self.traced.check_unchanged()

        def evaluate_points(a: Array, b: Array, *values: Array) -> Array:
            pair = jnp.stack([a, b]).reshape(self.traced.shape)
            return _evaluate_pair(self.traced, pair, list(values))

        points = (jnp.moveaxis(array, 0, -1) for array in (a, b))
        signature = f"(d),(d){',()' * len(values)}->()"
        vectorized = jnp.vectorize(evaluate_points, signature=signature)
        return vectorized(*points, *(value[0] for value in values))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate_pair(traced: TracedCurve, pair: Array, values: list[Array]) -> Array:
    return traced.f(pair, *values)


@_evaluate_pair.defjvp
def _compute_pair_jvp(
    traced: TracedCurve, primals: tuple[Array, list[Array]], tangents: tuple[Array, list[Array]]
) -> tuple[Array, Array]:
    pair, values = primals
    covariance, gradient = jax.value_and_grad(lambda values: traced.f(pair, *values))(values)
    # Autodiff gives NaN for a scaled distance of 0, whose true derivative in the scale is 0.
    terms = (
        jnp.where(jnp.isfinite(derivative), derivative, 0) * tangent
        for derivative, tangent in zip(gradient, tangents[1], strict=True)
    )
    return covariance, sum(terms, jnp.zeros(()))
