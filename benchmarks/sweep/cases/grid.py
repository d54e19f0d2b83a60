"""The default sizes at which each model is timed."""

from collections.abc import Callable
from typing import Any

from benchmarks.sweep.case import Case, Comparison
from benchmarks.sweep.problems import GP, Curve, Linear, Polynomial, Problem, RadialBasis

DEFAULT_SIZES: dict[type[Problem], dict[str, Any]] = {
    Linear: {"n": (503, 53, 5003), "p": (7, 1, 71, 200), "complexity_exponents": {"p": 3}},
    Polynomial: {"n": (211, 23, 2111), "p": (3, 2, 31), "complexity_exponents": {"p": 3}},
    RadialBasis: {"n": (47, 23, 467), "p": (1,), "complexity_exponents": {"n": 3}},
    Curve: {"n": (211, 23, 2111), "p": (4, 40), "complexity_exponents": {"p": 3}},
    GP: {"n": (37, 19, 373), "p": (1, 11), "complexity_exponents": {"n": 3}},
}


def make_case[P: Problem](
    verb: str,
    problem_type: type[P],
    build_comparison: Callable[[P, int], Comparison],
    /,
    **overrides: Any,
) -> Case:
    """Return a case with the default sizes of `problem_type`. `overrides` are fields of `Case`."""
    return Case(
        verb,
        problem_type.name,
        lambda size: build_comparison(problem_type(size.n, size.p, size.setting), size.count),
        **(DEFAULT_SIZES.get(problem_type, {}) | overrides),
    )
