"""Roots of many functions at once, each of which may be undefined beyond its root.

SciPy's elementwise solver drops finished elements and rejects NaN. Here every call evaluates an
array of one shape, so that a stack keeps its axes and a traced curve its compiled code.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.numerics.factor import EPS

type Function = Callable[[np.ndarray], np.ndarray]

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-12
_EXPANSIONS = 2.0 ** np.r_[0:8, 10:32:3]


class Brackets(NamedTuple):
    """A function is at most 0 at `inner`, and positive or NaN at `outer`. NaN ends are skipped."""

    inner: np.ndarray
    outer: np.ndarray
    inner_values: np.ndarray
    outer_values: np.ndarray


@np.errstate(all="ignore")
def expand_brackets(
    function: Function,
    start: np.ndarray,
    start_values: np.ndarray,
    steps: np.ndarray,
    needs_rise: bool = False,
) -> Brackets:
    """Grow `steps` from `start` until `function` is positive or NaN, or else `outer` is infinite.

    With `needs_rise`, a value below the previous one counts as NaN.
    """
    inner = start
    inner_values = start_values
    outer = np.where(np.isnan(start), np.nan, np.copysign(np.inf, steps))
    outer_values = np.full(start.shape, np.nan)
    for expansion in _EXPANSIONS:
        if not (is_pending := np.isinf(outer)).any():
            break
        x = np.where(is_pending, start + steps * expansion, np.nan)
        values = function(x)
        if needs_rise:
            values = np.where(values < inner_values, np.nan, values)
        is_inside = is_pending & (values <= 0)
        inner = np.where(is_inside, x, inner)
        inner_values = np.where(is_inside, values, inner_values)
        outer = np.where(is_pending & ~is_inside, x, outer)
        outer_values = np.where(is_pending & ~is_inside, values, outer_values)
    return Brackets(inner, outer, inner_values, outer_values)


@np.errstate(all="ignore")
def find_roots(
    function: Function,
    brackets: Brackets,
    value_tolerance: np.ndarray | float = 0.0,
    width_tolerance: float = _TOLERANCE,
) -> tuple[np.ndarray, np.ndarray]:
    """Return where `function` stops being at most 0, and its value there (Chandrupatla 1997).

    `width_tolerance` is a fraction of a bracket. Where that is not finite, the result is its
    `outer` end, with a value of NaN.
    """
    b, a, fb, fa = brackets
    is_valid = np.isfinite(a) & np.isfinite(b)
    fa = np.where(np.isnan(fa), np.inf, fa)
    min_width = width_tolerance * np.abs(b - a)
    value_tolerance = value_tolerance + _TOLERANCE * np.minimum(np.abs(fa), np.abs(fb))
    fraction = np.where(np.isinf(fa) | np.isinf(fb), 0.5, fa / (fa - fb))
    for _ in range(_MAX_ITERATIONS):
        margin = (min_width + 2 * EPS * np.abs(a)) / np.abs(b - a)
        is_pending = is_valid & (margin < 0.5) & (np.fmin(np.abs(fa), np.abs(fb)) > value_tolerance)
        if not is_pending.any():
            break
        x = np.where(is_pending, a + np.clip(fraction, margin, 1 - margin) * (b - a), np.nan)
        values = function(x)
        values = np.where(np.isnan(values), np.inf, values)
        has_crossed = is_pending & ((values > 0) != (fa > 0))
        c, fc = np.where(has_crossed, [b, fb], [a, fa])
        b, fb = np.where(has_crossed, [a, fa], [b, fb])
        a, fa = np.where(is_pending, [x, values], [a, fa])
        relative_x = (a - b) / (c - b)
        relative_value = (fa - fb) / (fc - fb)
        is_smooth = (relative_value**2 < relative_x) & ((1 - relative_value) ** 2 < 1 - relative_x)
        quadratic = fa / (fb - fa) * fc / (fb - fc)
        quadratic += (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
        fraction = np.where(is_smooth & np.isfinite(quadratic), quadratic, 0.5)
    roots, values = np.where(np.abs(fa) < np.abs(fb), [a, fa], [b, fb])
    return np.where(is_valid, roots, brackets.outer), np.where(is_valid, values, np.nan)
