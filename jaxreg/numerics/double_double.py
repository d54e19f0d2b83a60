"""Arrays with about 32 significant digits, each value the sum of two float64 numbers.

These are the error-free transformations of Dekker (1971) and Knuth. They stay in NumPy,
because a compiler simplifies their rounding errors, which they must capture, to zero.
"""

from types import EllipsisType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

type _Operand = DoubleDouble | np.ndarray | float
type _Index = int | slice | np.ndarray | EllipsisType | None


def _add_exactly(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


def _split_mantissa(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = (2.0**27 + 1) * a
    high = scaled - (scaled - a)
    return high, a - high


class DoubleDouble:
    """An array that adds, subtracts and multiplies in twice the usual precision."""

    # Makes NumPy defer mixed arithmetic to the methods below.
    __array_ufunc__ = None

    def __init__(self, high: ArrayLike, low: np.ndarray | None = None) -> None:
        self.high = np.asarray(high, dtype=float)
        self.low = np.zeros_like(self.high) if low is None else low

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.high.shape

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> Self:
        return type(self)(self.high[index], self.low[index])

    def __neg__(self) -> Self:
        return type(self)(-self.high, -self.low)

    def __add__(self, other: _Operand) -> Self:
        other = _to_double_double(other)
        total, error = _add_exactly(self.high, other.high)
        return type(self)(*_add_exactly(total, error + (self.low + other.low)))

    def __sub__(self, other: _Operand) -> Self:
        return self + -other

    def __mul__(self, other: _Operand) -> Self:
        other = _to_double_double(other)
        product = self.high * other.high
        a, b = _split_mantissa(self.high)
        c, d = _split_mantissa(other.high)
        error = (((a * c - product) + a * d) + b * c) + b * d
        return type(self)(product, error + (self.high * other.low + self.low * other.high))

    __rmul__ = __mul__

    def sum(self, axis: int) -> Self:
        """Add along an axis, by the extraction of Rump, Ogita and Oishi (2008)."""
        bound = np.abs(self.high).max(axis, keepdims=True) * (self.high.shape[axis] + 2)
        grid = np.ldexp(1.0, np.frexp(bound)[1])
        # Rounded to a common grid, the leading parts add with no error at all.
        leading = (grid + self.high) - grid
        remainder = (self.high - leading) + self.low
        return type(self)(*_add_exactly(leading.sum(axis), remainder.sum(axis)))

    def to_float64(self) -> np.ndarray:
        """Return the nearest float64 values."""
        return self.high + self.low


def _to_double_double(value: _Operand) -> DoubleDouble:
    return value if isinstance(value, DoubleDouble) else DoubleDouble(value)


def concatenate(arrays: list[Any], axis: int) -> Any:
    """Join arrays: in double-double if any of them is, and in JAX if the last is."""
    if not any(isinstance(array, DoubleDouble) for array in arrays):
        return arrays[-1].__array_namespace__().concat(arrays, axis=axis)
    converted = [_to_double_double(array) for array in arrays]
    return DoubleDouble(
        np.concatenate([array.high for array in converted], axis),
        np.concatenate([array.low for array in converted], axis),
    )
