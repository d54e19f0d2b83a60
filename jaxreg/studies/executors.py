"""Running blocks here, or on a Dask client or any `concurrent.futures` executor."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Protocol

from jaxreg.data.pickling import pickle_by_value

_MIN_IN_FLIGHT = 16


class Executor(Protocol):
    """A `concurrent.futures` executor, or a Dask client."""

    @property
    def submit(self) -> Callable[..., Future]:
        """Schedules a call of a function."""
        ...


def check_executor(executor: Executor | None) -> None:
    """Raise unless `executor` is None, or can run blocks."""
    if executor is None:
        return
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise TypeError(
            "`executor` must be a Dask `Client` or a `concurrent.futures` executor; got "
            f"{executor!r}. For a Dask cluster, pass `cluster.get_client()`."
        )
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise ValueError(
            "This `executor` forks, and JAX can deadlock in a forked process. Make it with "
            '`mp_context=multiprocessing.get_context("spawn")`.'
        )


def execute_tasks[Task, Result](
    run_task: Callable[[Task], Result],
    tasks: Iterator[Task],
    collect_result: Callable[[Task, Result], None],
    executor: Executor | None,
) -> None:
    """Run every task, and pass each result to `collect_result` in this thread as it arrives."""
    if executor is None:
        for task in tasks:
            collect_result(task, run_task(task))
        return
    pool = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    running: dict[Future[Result], Task] = {}
    try:
        while True:
            # Enough to keep every worker busy, and few enough to bound the memory of results.
            free_slots = max(_MIN_IN_FLIGHT, 2 * _count_workers(executor)) - len(running)
            for task in islice(tasks, max(free_slots, 0)):
                running[_submit_task(pool, run_task, task)] = task
            if not running:
                return
            finished = wait(running, return_when=FIRST_COMPLETED).done
            # An error must not lose the blocks that arrived along with it.
            for future in sorted(finished, key=lambda future: future.exception() is not None):
                collect_result(running.pop(future), future.result())
    finally:
        for future in running:
            future.cancel()


def _submit_task[Task, Result](
    pool: Executor, run_task: Callable[[Task], Result], task: Task
) -> Future[Result]:
    if isinstance(pool, ThreadPoolExecutor):
        return pool.submit(run_task, task)
    return pool.submit(_deserialize_and_run, pickle_by_value((run_task, task)))


def _deserialize_and_run(payload: bytes) -> object:
    run_task, task = pickle.loads(payload)
    return run_task(task)


def _count_workers(executor: Executor) -> int:
    if hasattr(executor, "nthreads"):
        return sum(executor.nthreads().values())
    return getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", 0)
