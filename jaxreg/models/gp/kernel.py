"""Kernel specifications: the function, and the user's starts, bounds and fixed values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import ClassVar, Self, cast

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxreg.data.columns import convert_to_float64, copy_data, format_truncated_list

type KernelFunction = Callable[..., Array]
"""``function(a, b, *hyperparameters)``, for points `a` and `b` of shape ``(d, ...)``."""

PERIOD_KINDS = ("period", "damped_period")
"""The kinds of hyperparameter whose starts come from a periodogram."""
PER_INPUT_KINDS = ("length", *PERIOD_KINDS, "slope", "center")
"""The kinds of hyperparameter whose units depend on those of a column of x."""
SCALE_KINDS = ("amplitude", "slope")
"""The kinds of hyperparameter whose square multiplies the whole kernel."""


class Kernel:
    """A covariance between the curve's values at two points."""

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum.from_kernels(self, other)

    def __radd__(self, other: "Kernel") -> "Kernel":
        return Sum.from_kernels(self, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product.from_kernels(self, other)

    def __rmul__(self, other: "Kernel") -> "Kernel":
        return Product.from_kernels(self, other)


@dataclass(frozen=True, eq=False, repr=False)
class CompositeKernel(Kernel):
    """A sum or product of the kernels in `parts`."""

    parts: tuple[Kernel, ...]

    @classmethod
    def from_kernels(cls, *kernels: object) -> Kernel:
        """Combine `kernels`, flattening any that are already of this class."""
        operands: list[Kernel] = []
        for kernel in kernels:
            if not isinstance(kernel, Kernel):
                raise TypeError(
                    f"A kernel combines only with another kernel; got {kernel!r}. To scale one, "
                    "set its `amplitude`; to add an offset, use `Constant()`."
                )
            operands.extend(kernel.parts if isinstance(kernel, cls) else [kernel])
        return cls(tuple(operands))


class Sum(CompositeKernel):
    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(CompositeKernel):
    def __repr__(self) -> str:
        return " * ".join(
            f"({factor!r})" if isinstance(factor, Sum) else repr(factor) for factor in self.parts
        )


@dataclass(frozen=True, eq=False, repr=False)
class BaseKernel(Kernel):
    """A kernel that is not a sum or product."""

    _: KW_ONLY
    fixed: Mapping[str, ArrayLike] | None = None
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None
    columns: str | int | Sequence[str | int] | None = None
    name: str | None = None

    KINDS: ClassVar[dict[str, str]] = {}

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, copy_data(getattr(self, field.name)))
        for argument in ("fixed", "bounds"):
            mapping = getattr(self, argument)
            if not isinstance(mapping, Mapping | None):
                raise TypeError(
                    f"`{argument}` must be a dict whose keys are hyperparameters; got {mapping!r}."
                )
            if unknown_names := [repr(name) for name in mapping or () if name not in self.kinds]:
                raise ValueError(
                    f"`{argument}` names {format_truncated_list(unknown_names)}, but the "
                    "hyperparameters of "
                    f"`{type(self).__name__}` are {format_truncated_list(list(self.kinds), 20)}."
                )
            object.__setattr__(self, argument, dict(mapping) if mapping else None)
        if self.columns is not None:
            columns = [self.columns] if np.ndim(self.columns) == 0 else self.columns
            object.__setattr__(self, "columns", tuple(cast(Sequence[str | int], columns)))
        for name in self.kinds:
            self.read_hyperparameter(name)

    def __repr__(self) -> str:
        ordered = sorted(fields(self), key=lambda field: bool(field.kw_only))
        values = {field.name: (getattr(self, field.name), field.default) for field in ordered}
        arguments = (
            getattr(value, "__name__", "f") if callable(value) else f"{name}={value!r}"
            for name, (value, default) in values.items()
            if value is not default
        )
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each hyperparameter, in the order of the kernel function's arguments."""
        return self.KINDS

    @property
    def label(self) -> str:
        """The default `name` in a sum or product."""
        return type(self).__name__.lower()

    def make_function(self, column_count: int) -> KernelFunction:
        """Return the hashable kernel function, for points with `column_count` coordinates."""
        raise NotImplementedError

    def bind_function(self, function: KernelFunction) -> Self:
        """Return the kernel with any user's function bound to the values that `function` read."""
        return self

    def get_start(self, name: str) -> ArrayLike | None:
        """Return the user's start for the hyperparameter `name`, or None."""
        return getattr(self, name)

    def read_hyperparameter(self, name: str) -> tuple[np.ndarray | None, bool, tuple[float, float]]:
        """Validate and return the user's values of `name`, whether it is fixed, and its bounds."""
        is_signed = self.kinds[name] in ("center", "custom")
        is_fixed = name in (self.fixed or {})
        bounds = read_bounds((self.bounds or {}).get(name), f"`bounds` for {name!r}", is_signed)
        raw_value = (self.fixed or {}).get(name, self.get_start(name))
        if raw_value is None and not is_fixed:
            return None, False, bounds
        values = np.atleast_1d(convert_to_float64(raw_value, f"`{name}`"))
        if values.ndim > 1 or not (np.isfinite(values) & (is_signed | (values > 0))).all():
            requirement = "finite" if is_signed else "finite and above 0"
            raise ValueError(f"`{name}` must be {requirement}; got {raw_value}.")
        lower, upper = bounds
        if ((values < lower) | (values > upper)).any():
            raise ValueError(
                f"`{name}` is {raw_value}, which is outside its bounds ({lower:g}, {upper:g})."
            )
        return values, is_fixed, bounds


def read_bounds(
    pair: tuple[float | None, float | None] | None, label: str, is_signed: bool = False
) -> tuple[float, float]:
    """Validate `pair` and return a lower and an upper bound, which are infinite for None."""
    if pair is None:
        return -np.inf, np.inf
    if np.shape(cast(ArrayLike, pair)) != (2,):
        raise ValueError(f"{label} must be (lower, upper); got {pair!r}.")
    limits = convert_to_float64(pair, label)
    lower, upper = np.where(np.isnan(limits), [-np.inf, np.inf], limits).tolist()
    if not lower < upper or (not is_signed and (upper <= 0 or -np.inf < lower < 0)):
        requirement = "lower < upper" if is_signed else "0 <= lower < upper"
        raise ValueError(f"{label} needs {requirement}; got {pair!r}. To hold a value, fix it.")
    return lower, upper
