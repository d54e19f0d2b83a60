"""Detecting the two contexts in which JAX cannot run jaxreg's kernels: a fork, and a trace."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

import jax
from jax._src import core, xla_bridge  # noqa: PLC2701

_THREAD_DIRECTORY = Path("/proc/self/task")

TRACED_CALL_MESSAGE = (
    "jaxreg cannot run inside `jax.jit`, `jax.vmap`, `jax.grad` or a `jax.lax` loop: it checks "
    "concrete values, and compiles its own kernels. Call it outside the transformed function. To "
    "fit many data sets at once, use `fit_many` or `study`."
)


def _has_lost_backend_threads() -> bool:
    """Return whether JAX has started, yet the process has no native thread. Linux only."""
    return (
        xla_bridge.backends_are_initialized()
        and _THREAD_DIRECTORY.is_dir()
        and len(os.listdir(_THREAD_DIRECTORY)) <= threading.active_count()
    )


# A child inherits XLA's thread pools without their threads, so any work submitted to them hangs.
# The initial value covers a child that imports jaxreg only after the fork.
_is_forked_after_jax = _has_lost_backend_threads()


def _record_fork() -> None:
    global _is_forked_after_jax
    _is_forked_after_jax = xla_bridge.backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def check_not_forked() -> None:
    """Raise if this process was forked after JAX had started."""
    if _is_forked_after_jax:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would deadlock in it. Start "
            'workers with `multiprocessing.get_context("spawn")`, and keep the script\'s own work '
            'under `if __name__ == "__main__":`. One process already uses every core, and '
            "`fit_many` and `study` batch many data sets."
        )


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_transforming() -> bool:
    """Return whether this thread is inside a JAX transformation, such as `jax.vmap`."""
    return not core.trace_state_clean()


def check_runtime() -> None:
    """Raise unless a kernel that is called here would run and return concrete arrays."""
    check_not_forked()
    if is_transforming() and isinstance(jax.lax.stop_gradient(0.0), jax.core.Tracer):
        raise TypeError(TRACED_CALL_MESSAGE)


def check_concrete(values: Iterable[object], subject: str) -> None:
    """Raise if any of `values` is a tracer. The message starts with `subject`, such as "x is"."""
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise TypeError(f"{subject} a traced value. {TRACED_CALL_MESSAGE}")
