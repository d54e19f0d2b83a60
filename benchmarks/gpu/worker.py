"""The process that times jobs on one backend, with exclusive use of the GPU.

It reads pickled measurements from its standard input, and writes pickled fields of their rows.
Every job takes and returns NumPy arrays, so transfers are timed and no work is left queued.
"""

import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from benchmarks.gpu.tasks.base import Implementation, Task
from benchmarks.timing import Job, select_fastest, time_call, wait_until_idle
from jaxreg.engine.compiled import clear_jit_cache
from jaxreg.engine.devices import track_devices

type Fields = dict[str, Any]
"""Entries of a row. The last that a measurement sends has its "status"."""


def initialize_jax() -> str:
    """Initialize the default device outside the timed calls, and return its name."""
    return jax.device_put(0.0).block_until_ready().device.device_kind


_INITIALIZERS = {
    "jax": "benchmarks.gpu.worker:initialize_jax",
    "torch": "benchmarks.gpu.peers.batched_torch:initialize_torch",
}


def time_repeats(job: Job) -> list[float]:
    """Return the seconds of 3 to 25 calls that fill 0.5 s, or of fewer if they exceed 4 s."""
    wait_until_idle()
    seconds: list[float] = []
    while len(seconds) < 25 and sum(seconds) < (4 if len(seconds) < 3 else 0.5):
        seconds.append(time_call(job)[0])
    return seconds


def make_variants(task: Task, implementation: Implementation) -> list[Job]:
    """Return the jobs of `implementation`, bound to the data of `task`."""
    data = task.simulate_data()
    if implementation.factory is None:
        return [partial(task.run_jaxreg, *data)]
    return pkgutil.resolve_name(f"benchmarks.gpu.peers.{implementation.factory}")(task, *data)


def measure_task(task: Task, implementation: Implementation) -> Iterator[Fields]:
    """Yield the first call's time, and then the fastest variant's repeat times and answer."""
    task = task.scale_count(implementation.count_fraction)
    job, *other_jobs = make_variants(task, implementation)
    # An earlier task may have compiled some of the same kernels.
    clear_jit_cache()
    jax.clear_caches()
    with track_devices() as get_device_name:
        first_seconds, result = time_call(job)
    placement = {"device": get_device_name()} if implementation.factory is None else {}
    yield {"first_seconds": first_seconds} | placement
    if other_jobs:
        # Warm up every variant, so that first-call overhead does not affect the selection.
        results = {job: result} | {other_job: other_job() for other_job in other_jobs}
        job = select_fastest(list(results))
        result = results[job]
    yield {
        "repeat_seconds": time_repeats(job),
        "work": task.measure_work(result),
        "answer": task.summarize_result(result),
        "status": "done",
    }


def serve_requests(library: str) -> None:
    """Send the name of the device of `library`, then run measurements until the input closes."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as channel:
        # Whatever a library prints must not corrupt the channel.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

        def send_fields(fields: Fields) -> None:
            pickle.dump(fields, channel)
            channel.flush()

        send_fields({"device": pkgutil.resolve_name(_INITIALIZERS[library])()})
        while sys.stdin.buffer.peek(1):
            try:
                for fields in measure_task(*pickle.load(sys.stdin.buffer)):
                    send_fields(fields)
            except Exception as error:  # GPU time is limited, so the other tasks must still run.
                traceback.print_exc()
                send_fields({"status": f"failed: {type(error).__name__}"})


if __name__ == "__main__":
    serve_requests(sys.argv[1])
