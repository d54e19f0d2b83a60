"""Timing of jaxreg and its peers on one job, with a check that their results agree."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from jaxreg.engine.devices import get_cpu_count

type Job[T] = Callable[[], T]
type AgreementCheck = Callable[[Any, Any], None]
"""Takes jaxreg's result and a peer's, whose types depend on the job, and raises if they differ."""
TABLE_HEADER = (
    "| Job | jaxreg, first call | jaxreg, repeat | Peer | Peer, repeat | Ratio |\n"
    "|---|--:|--:|---|--:|--:|"
)


def time_call[T](job: Job[T]) -> tuple[float, T]:
    """Call `job` once, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context manager that limits BLAS to one thread."""
    return _get_blas_controller().limit(limits=1)


def wait_until_idle() -> None:
    """Wait until BLAS's threads are idle: after a product they spin, which slows other jobs."""
    for _ in range(60):
        cpu_start = time.process_time()
        time.sleep(0.005)
        if time.process_time() - cpu_start < 0.001:
            return


def time_repeated_calls(job: Job, budget_seconds: float = 1.5) -> float:
    """Return the median seconds of up to 25 calls of `job`, stopping after `budget_seconds`."""
    seconds: list[float] = []
    while len(seconds) < 25 and sum(seconds) < budget_seconds:
        seconds.append(time_call(job)[0])
    return float(np.median(seconds))


def select_fastest[J: Job](variants: list[J]) -> J:
    """Return the fastest of a peer's `variants`, such as its batch sizes."""
    wait_until_idle()
    return min(variants, key=lambda job: time_repeated_calls(job, 0.3))


def format_duration(seconds: float) -> str:
    """Format `seconds` to three significant figures, in s or ms."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def make_closeness_check(rtol: float) -> AgreementCheck:
    """Return a check that two results differ by at most `rtol` times the second's largest value."""
    return lambda actual, expected: np.testing.assert_allclose(
        actual, expected, rtol=0, atol=rtol * np.abs(expected).max()
    )


def simulate_regression(n: int, p: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Simulate `n` rows for a linear model with `p` parameters, including the intercept."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p - 1))
    return x, 1 + x @ rng.normal(size=p - 1) + rng.normal(size=n)


def add_intercept(x: np.ndarray) -> np.ndarray:
    """Prepend a column of ones to `x`."""
    return np.column_stack([np.ones(len(x)), x])


def describe_machine() -> str:
    """Return the CPU model, the core count and the library versions."""
    libraries = ("jax", "numpy", "scipy", "scikit-learn", "statsmodels", "matplotlib")
    cpuinfo_path = Path("/proc/cpuinfo")
    cpu_models = (
        re.findall(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else []
    )
    return (
        f"{get_cpu_count()} cores of {cpu_models[0] if cpu_models else platform.machine()}, "
        f"Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in libraries)
    )
