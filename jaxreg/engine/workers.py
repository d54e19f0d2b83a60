"""Running tasks on a thread pool, with a progress bar and an immediate response to Ctrl-C."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context

import jax

from jaxreg.engine.progress import Progress
from jaxreg.numerics.blas import limit_blas_threads


@limit_blas_threads()
def run_tasks[Task](
    run_task: Callable[[Task], int],
    tasks: Iterator[Task],
    total: int,
    thread_count: int,
    show_progress: bool | None,
    unit: str = "refits",
) -> None:
    """Run all `tasks`, in any order. `run_task` returns how many of the `total` refits it ran."""
    lock = threading.Lock()
    stop_event = threading.Event()
    finished_counts = [0] * thread_count
    # `jax.default_device` is thread-local, so each worker must enter the caller's setting.
    default_device = jax.default_device.value

    def run_worker(thread_index: int) -> None:
        with jax.default_device(default_device):
            while not stop_event.is_set():
                with lock:
                    task = next(tasks, None)
                if task is None:
                    return
                finished_counts[thread_index] += run_task(task)

    progress_bar = Progress(total, show_progress, unit)
    pool = ThreadPoolExecutor(thread_count, "jaxreg")
    try:
        # This thread only polls, so Ctrl-C is handled without waiting for a task.
        running = {
            pool.submit(copy_context().run, run_worker, index) for index in range(thread_count)
        }
        while running:
            finished, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            progress_bar.update(sum(finished_counts))
    finally:
        stop_event.set()
        pool.shutdown(wait=False)
        progress_bar.close()
