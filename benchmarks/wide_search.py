"""How often a user's own curve reaches its optimum from a poor start.

    python -m benchmarks.wide_search

A problem counts if the loss is no higher than that of SciPy's search from the truth. Starts are
drawn apart from the truths, so a search may also end at another real minimum, which is kept.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import jaxreg

_PROBLEM_COUNT = 50
_X = np.linspace(0.5, 100, 120)


class _Case(NamedTuple):
    formula: Callable[..., Any]
    """Takes the array module, x and the parameters."""
    lower: list[float]
    upper: list[float]
    start: list[float]


_CASES = {
    "Sine": _Case(
        lambda xp, x, a, f, phase: a * xp.sin(2 * np.pi * f * x + phase),
        [0.5, 0.05, -3],
        [2, 0.5, 3],
        [1, 0.02, 0],
    ),
    "Peak, started at 1": _Case(
        lambda xp, x, a, mu, sd, c: a * xp.exp(-0.5 * ((x - mu) / sd) ** 2) + c,
        [0.5, 20, 1, -1],
        [3, 90, 6, 1],
        [1, 1, 1, 1],
    ),
    "Step, started at 1": _Case(
        lambda xp, x, a, mu, k, c: a / (1 + xp.exp(-k * (x - mu))) + c,
        [1, 40, 0.1, -1],
        [3, 80, 1, 1],
        [1, 1, 1, 1],
    ),
    "Damped cosine": _Case(
        lambda xp, x, a, tau, period: a * xp.exp(-x / tau) * xp.cos(2 * np.pi * x / period),
        [1, 20, 3],
        [3, 100, 20],
        [1, 10, 50],
    ),
}


def run_case(case: _Case) -> tuple[float, float, float]:
    """Return the success rates of jaxreg and of SciPy, and jaxreg's seconds for each problem."""
    rng = np.random.default_rng(7)
    truths = rng.uniform(case.lower, case.upper, (_PROBLEM_COUNT, len(case.start)))
    y = case.formula(np, _X, *truths.T[..., None]) + rng.normal(0, 0.15, (_PROBLEM_COUNT, len(_X)))

    def compute_rss(row: np.ndarray, start: Any) -> float:
        return 2 * least_squares(lambda p: case.formula(np, _X, *p) - row, start, method="lm").cost

    with warnings.catch_warnings(action="ignore"):
        limits = np.array(list(map(compute_rss, y, truths))) * (1 + 1e-6)
        peer_rss = np.array([compute_rss(row, case.start) for row in y])
    model = jaxreg.Curve(lambda x, *params: case.formula(jnp, x, *params), case.start)
    jaxreg.fit_many(model, _X, y[:2])
    start = time.perf_counter()
    rss = (jaxreg.fit_many(model, _X, y).residuals ** 2).sum(axis=-1)
    seconds = (time.perf_counter() - start) / _PROBLEM_COUNT
    return np.mean(rss <= limits).item(), np.mean(peer_rss <= limits).item(), seconds


def main() -> None:
    """Print a row for each curve."""
    print("| Curve | jaxreg | SciPy | Time for each |\n|---|--:|--:|--:|")
    for name, case in _CASES.items():
        rate, peer_rate, seconds = run_case(case)
        print(f"| {name} | {rate:.0%} | {peer_rate:.0%} | {seconds * 1000:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
