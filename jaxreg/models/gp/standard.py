"""The standard kernels (Rasmussen and Williams 2006, chapter 4).

A kernel function takes points `a` and `b` of shape ``(d, ...)`` that broadcast together, so the
same code gives a matrix or its diagonal. A hyperparameter has a first axis of length 1 or d, and
any other axes broadcast with those of the points.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxreg.data.settings import check_flag
from jaxreg.models.gp.kernel import BaseKernel, KernelFunction
from jaxreg.models.gp.oscillator import compute_oscillation

_MAX_UNROLLED_COLUMNS = 10


def sum_over_columns(term: Callable[..., Array], a: Array, b: Array, *values: Array) -> Array:
    """Sum ``term(a, b, *values)`` over the columns, without allocating a matrix for each."""
    columns = (a, b, *(jnp.broadcast_to(value, (len(a), *value.shape[1:])) for value in values))
    if len(a) <= _MAX_UNROLLED_COLUMNS:
        first, *others = (term(*column) for column in zip(*columns, strict=True))
        return sum(others, first)

    def add_column(total: Array, column: tuple[Array, ...]) -> tuple[Array, None]:
        return total + jax.checkpoint(term)(*column), None

    return lax.scan(add_column, jnp.zeros(jnp.broadcast_shapes(a.shape, b.shape)[1:]), columns)[0]


def _compute_squared_distance(a: Array, b: Array, length: Array) -> Array:
    """Return the squared Euclidean distance between `a` and `b`, in units of `length`."""
    # Subtracting before scaling keeps the full precision of a difference of timestamps.
    return sum_over_columns(lambda a, b, weight: (a - b) ** 2 * weight, a, b, length**-2)


def _compute_distance(a: Array, b: Array, length: Array) -> Array:
    # The square root has no derivative at 0. Elsewhere this offset is below the rounding error.
    return jnp.sqrt(_compute_squared_distance(a, b, length) + 1e-40)


def _evaluate_rbf(a: Array, b: Array, length: Array, amplitude: Array) -> Array:
    return amplitude[0] ** 2 * jnp.exp(-0.5 * _compute_squared_distance(a, b, length))


def evaluate_matern_12(a: Array, b: Array, length: Array, amplitude: Array) -> Array:
    return amplitude[0] ** 2 * jnp.exp(-_compute_distance(a, b, length))


def evaluate_matern_32(a: Array, b: Array, length: Array, amplitude: Array) -> Array:
    r = _compute_distance(a, b, length / 3**0.5)
    return amplitude[0] ** 2 * (1 + r) * jnp.exp(-r)


def evaluate_matern_52(a: Array, b: Array, length: Array, amplitude: Array) -> Array:
    r = _compute_distance(a, b, length / 5**0.5)
    return amplitude[0] ** 2 * (1 + r + r**2 / 3) * jnp.exp(-r)


def _evaluate_rational_quadratic(
    a: Array, b: Array, length: Array, amplitude: Array, alpha: Array
) -> Array:
    ratio = _compute_squared_distance(a, b, length) / (2 * alpha[0])
    return amplitude[0] ** 2 * jnp.exp(-alpha[0] * jnp.log1p(ratio))


def _evaluate_periodic(a: Array, b: Array, period: Array, length: Array, amplitude: Array) -> Array:
    def compute_squared_sine(a: Array, b: Array, period: Array) -> Array:
        # The angle-difference identity needs a sine and a cosine per point, not a sine per pair.
        origin = a[tuple(slice(size) for size in period.shape or (1,) * a.ndim)]
        a, b = ((points - origin) * (jnp.pi / period) for points in (a, b))
        # Without the barrier, XLA would recompute them for each pair.
        sines, cosines = lax.optimization_barrier([(f(a), f(b)) for f in (jnp.sin, jnp.cos)])
        return (sines[0] * cosines[1] - cosines[0] * sines[1]) ** 2

    squared_sines = sum_over_columns(compute_squared_sine, a, b, period)
    return amplitude[0] ** 2 * jnp.exp(-2 / length[0] ** 2 * squared_sines)


def evaluate_oscillator(
    a: Array, b: Array, period: Array, quality: Array, amplitude: Array
) -> Array:
    covariance = amplitude[0] ** 2
    for column in range(len(a)):
        gaps = jnp.abs(a[column] - b[column])
        cosine, _, damped_sine = compute_oscillation(gaps, period[column], quality[0])
        covariance *= cosine + damped_sine
    return covariance


def evaluate_linear(a: Array, b: Array, slope: Array, center: Array) -> Array:
    return sum_over_columns(
        lambda a, b, slope, center: (slope * (a - center)) * (slope * (b - center)),
        a,
        b,
        slope,
        center,
    )


def evaluate_constant(a: Array, b: Array, amplitude: Array) -> Array:
    return jnp.broadcast_to(amplitude[0] ** 2, jnp.broadcast_shapes(a.shape, b.shape)[1:])


_MATERN_FUNCTIONS = {0.5: evaluate_matern_12, 1.5: evaluate_matern_32, 2.5: evaluate_matern_52}


@dataclass(frozen=True, eq=False, repr=False)
class _RadialKernel(BaseKernel):
    _: KW_ONLY
    shared: bool = False

    KINDS: ClassVar[dict[str, str]] = {"length_scale": "length", "amplitude": "amplitude"}

    def __post_init__(self) -> None:
        check_flag("shared", self.shared)
        super().__post_init__()


@dataclass(frozen=True, eq=False, repr=False)
class RBF(_RadialKernel):
    """Very smooth curves: ``amplitude² exp(-r²/2)``, for a distance r in length scales.

    Each input has its own length scale, unless ``shared=True``.
    """

    length_scale: ArrayLike | None = None
    amplitude: float | None = None

    def make_function(self, column_count: int) -> KernelFunction:
        return _evaluate_rbf


@dataclass(frozen=True, eq=False, repr=False)
class Matern(_RadialKernel):
    """Rougher curves than `RBF`'s: `nu` of 0.5, 1.5 or 2.5 gives 0, 1 or 2 derivatives."""

    nu: float = 2.5
    length_scale: ArrayLike | None = None
    amplitude: float | None = None

    def __post_init__(self) -> None:
        if self.nu not in tuple(_MATERN_FUNCTIONS):
            raise ValueError(f"`nu` must be 0.5, 1.5 or 2.5; got {self.nu!r}. `RBF` is the limit.")
        super().__post_init__()

    def make_function(self, column_count: int) -> KernelFunction:
        return _MATERN_FUNCTIONS[self.nu]


@dataclass(frozen=True, eq=False, repr=False)
class RationalQuadratic(_RadialKernel):
    """A mixture of length scales: ``amplitude² (1 + r²/(2 alpha))^-alpha``."""

    length_scale: ArrayLike | None = None
    amplitude: float | None = None
    alpha: float | None = None

    KINDS: ClassVar[dict[str, str]] = _RadialKernel.KINDS | {"alpha": "ratio"}

    @property
    def label(self) -> str:
        return "rational"

    def make_function(self, column_count: int) -> KernelFunction:
        return _evaluate_rational_quadratic


@dataclass(frozen=True, eq=False, repr=False)
class Periodic(BaseKernel):
    """Curves that repeat: ``amplitude² exp(-2 Σ sin²(π Δx / period) / length_scale²)``.

    Each input has its own period, which starts from the peaks of a periodogram. The length scale
    has no units: well above 1 it gives a sine wave, and below 1 a more detailed cycle.
    """

    period: ArrayLike | None = None
    length_scale: float | None = None
    amplitude: float | None = None

    KINDS: ClassVar[dict[str, str]] = {
        "period": "period",
        "length_scale": "ratio",
        "amplitude": "amplitude",
    }

    def make_function(self, column_count: int) -> KernelFunction:
        return _evaluate_periodic


@dataclass(frozen=True, eq=False, repr=False)
class SHO(BaseKernel):
    """A damped harmonic oscillator that is driven by white noise (Foreman-Mackey et al. 2017).

    `period` is that of the undamped oscillator, and `amplitude` is the sd of the curve. The cycle
    keeps its phase for about ``quality / π`` periods. At a `quality` of 0.5 this is a `Matern`
    with ``nu=1.5``, and below that it does not oscillate. With several inputs it is a product, in
    which each has its own period.
    """

    period: ArrayLike | None = None
    quality: float | None = None
    amplitude: float | None = None

    KINDS: ClassVar[dict[str, str]] = {
        "period": "damped_period",
        "quality": "quality",
        "amplitude": "amplitude",
    }

    def make_function(self, column_count: int) -> KernelFunction:
        return evaluate_oscillator


@dataclass(frozen=True, eq=False, repr=False)
class Linear(BaseKernel):
    """Straight lines through 0 at `center`: ``Σ amplitude² (a - center)(b - center)``.

    Each input has its own amplitude, the sd of its slope. `center` is never tuned; by default it
    is the mean of x.
    """

    amplitude: ArrayLike | None = None
    center: ArrayLike | None = None

    KINDS: ClassVar[dict[str, str]] = {"amplitude": "slope", "center": "center"}

    def make_function(self, column_count: int) -> KernelFunction:
        return evaluate_linear


@dataclass(frozen=True, eq=False, repr=False)
class Constant(BaseKernel):
    """An offset with prior variance ``amplitude²``. As a factor, it scales a `Custom` kernel."""

    amplitude: float | None = None

    KINDS: ClassVar[dict[str, str]] = {"amplitude": "amplitude"}

    def make_function(self, column_count: int) -> KernelFunction:
        return evaluate_constant
