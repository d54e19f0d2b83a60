"""Checks on scalar settings, and the limits on the size of a job."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import SupportsInt, TypeGuard

import numpy as np

MAX_PARAMETERS = 5000
MAX_ABSORBED_TERMS = 16
MAX_ABSORBED_LEVELS = 10_000_000
MAX_DEGREE = 50
MAX_VALUES = 2**31
"""The maximum number of float64 values (16 GiB) in a design matrix or a result."""


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        choices_text = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"`{name}` must be one of {choices_text}; got {value!r}.")
    return value


def _is_integral(value: object) -> TypeGuard[SupportsInt]:
    return isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())


def check_count(name: str, value: object, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum` inclusive."""
    if isinstance(value, bool) or not _is_integral(value) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number, {minimum} or more; got {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"`{name}` is limited to {maximum:,}; got {int(value):,}.")
    return int(value)


def check_flag(name: str, value: object) -> bool:
    """Return `value` as a bool, if it is one."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"`{name}` must be True or False; got {value!r}.")
    return bool(value)


def check_number(name: str, value: object, minimum: float) -> float:
    """Return `value` as a float, if it is finite and at least `minimum`."""
    if not isinstance(value, Real) or not minimum <= float(value) < float("inf"):
        raise ValueError(f"`{name}` must be a finite number, {minimum:g} or more; got {value!r}.")
    return float(value)


def check_between(name: str, value: object, lower: float, upper: float) -> float:
    """Return `value` as a float, if it lies strictly between `lower` and `upper`."""
    if not isinstance(value, Real) or not lower < float(value) < upper:
        raise ValueError(f"`{name}` must lie between {lower:g} and {upper:g}; got {value!r}.")
    return float(value)


def check_level(level: object) -> float:
    """Return the probability in each tail of an interval with this confidence level."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95; got {level!r}.")
    return (1 - float(level)) / 2


def check_size(value_count: int, subject: str, remedy: str) -> None:
    """Raise, before allocation, if `subject` would hold more than `MAX_VALUES` values."""
    if value_count > MAX_VALUES:
        raise ValueError(
            f"{subject} would take {value_count / 2**27:,.0f} GiB, above the limit of "
            f"{MAX_VALUES // 2**27} GiB. {remedy}"
        )
