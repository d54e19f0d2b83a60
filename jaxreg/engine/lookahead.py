"""Compiling a kernel that will be needed later, in another thread, while an earlier one compiles.

XLA releases the GIL, and one compilation leaves much of a second core idle.
"""

import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import jax
from jax import stages

from jaxreg.numerics.stacks import PyTree
from jaxreg.runtime import get_cpu_count

type _Listener = Callable[[stages.Lowered], None]

_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)
_is_compile_only = ContextVar("is_compile_only", default=False)


class CompileOnlyError(Exception):
    """Ends a task of `compile_ahead` once the kernels of its first batch are compiled."""


@contextmanager
def compile_ahead(task: Callable[[PyTree], object]) -> Generator[None]:
    """When a kernel in this block first has to compile, start `task` on the shapes of its outputs.

    In `task`, a `Compiled` function returns only shapes, and the first batch is the last. The block
    waits for it. The `task` of an enclosing block starts when this one's kernel has to compile.
    """
    outer_listener = _listener.get()
    threads: list[threading.Thread] = []
    is_started = threading.Lock()

    def run_task(shapes: PyTree, default_device: jax.Device | None, enable_x64: bool) -> None:
        _listener.set(outer_listener)
        _is_compile_only.set(True)
        # JAX's settings are thread-local. The real call meets any error again, and raises it.
        with suppress(Exception), jax.default_device(default_device), jax.enable_x64(enable_x64):
            task(shapes)

    def start_thread(lowered: stages.Lowered) -> None:
        if get_cpu_count() > 1 and is_started.acquire(blocking=False):
            arguments = get_output_shapes(lowered), jax.default_device.value, jax.enable_x64.value
            threads.append(threading.Thread(target=run_task, args=arguments, name="jaxreg"))
            threads[0].start()

    token = _listener.set(start_thread)
    try:
        yield
    except KeyboardInterrupt:
        threads.clear()
        raise
    finally:
        _listener.reset(token)
        for thread in threads:
            thread.join()


def compile_lowered(lowered: stages.Lowered) -> stages.Compiled:
    """Compile `lowered`, beside the task of any enclosing `compile_ahead`."""
    if (listener := _listener.get()) is not None:
        listener(lowered)
    return lowered.compile()


def is_compile_only() -> bool:
    """Return whether this thread's calls should build their executables and not run them."""
    return _is_compile_only.get()


def get_output_shapes(stage: stages.Lowered | stages.Compiled) -> PyTree:
    """Return the shapes and dtypes of the outputs of `stage`."""
    return jax.tree.map(
        lambda output: jax.ShapeDtypeStruct(output.shape, output.dtype), stage.out_info
    )
