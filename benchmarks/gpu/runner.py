"""Running measurements in worker processes, each within a timeout and all before a deadline."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.plan import Measurement
from benchmarks.gpu.tasks.base import Backend
from benchmarks.gpu.worker import Fields

_ROOT = Path(__file__).parents[2]
# Code that an earlier run compiled would hide the compilation time of a first call.
_DISK_CACHES_OFF = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # This also turns off jaxreg's own.
    "CUDA_CACHE_DISABLE": "1",
    "USE_PYTORCH_KERNEL_CACHE": "0",
}


def make_environment(backend: Backend) -> dict[str, str]:
    """Return environment variables that expose at most one GPU, and only to `backend.library`."""
    environment = os.environ | _DISK_CACHES_OFF
    # XLA keeps its autotuning results in this directory too.
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    gpu_id = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment["CUDA_VISIBLE_DEVICES"] = gpu_id if backend.on_gpu else ""
    if backend.library != "jax" or not backend.on_gpu:
        environment["JAX_PLATFORMS"] = "cpu"
    return environment


class Worker:
    """A `benchmarks.gpu.worker` process, which starts at the first measurement after a `stop`."""

    def __init__(self, backend: Backend, deadline: float) -> None:
        """`deadline` is a value of `time.monotonic`, after which no measurement continues."""
        self._backend = backend
        self._deadline = deadline
        self._process: subprocess.Popen[bytes] | None = None
        self._device_name = ""

    def run_measurement(self, measurement: Measurement, timeout: float) -> Iterator[Fields]:
        """Yield fields as they arrive, up to a status. `timeout` excludes the process's start."""
        try:
            if self._process is None:
                self._start_process()
            if self._backend.on_gpu and self._device_name == "cpu":
                yield {"status": f"absent: {self._backend.library} finds no GPU"}
                return
            deadline = min(self._deadline, time.monotonic() + timeout)
            pickle.dump(measurement, self._process.stdin)
            self._process.stdin.flush()
            fields: Fields = {"backend_device": self._device_name}
            while "status" not in fields:
                fields = fields | self._receive_fields(deadline)
                yield fields
            if fields["status"] != "done":
                # After some CUDA errors, every later call in the process fails too.
                self.stop()
        except queue.Empty:
            self.stop()
            yield {"status": "timed out"}
        except (EOFError, BrokenPipeError):
            self.stop()
            yield {"status": "failed: the worker process exited"}

    def stop(self) -> None:
        """Kill the process, which releases its GPU memory."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            self._process = None

    def _start_process(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.worker", self._backend.library],
            cwd=_ROOT,
            env=make_environment(self._backend),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._messages: queue.SimpleQueue[Fields | None] = queue.SimpleQueue()
        arguments = self._process, self._messages
        threading.Thread(target=_read_messages, args=arguments, daemon=True).start()
        self._device_name = self._receive_fields(self._deadline)["device"]

    def _receive_fields(self, deadline: float) -> Fields:
        fields = self._messages.get(timeout=max(0, deadline - time.monotonic()))
        if fields is None:
            raise EOFError
        return fields


def _read_messages(
    process: subprocess.Popen[bytes], messages: queue.SimpleQueue[Fields | None]
) -> None:
    """Put each object that `process` sends into `messages`, and None when its output closes."""
    with process.stdout as channel, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(channel))
    messages.put(None)


def run_measurements(
    backend: Backend, measurements: Sequence[Measurement], timeout: float, deadline: float
) -> Iterator[tuple[Measurement, Fields]]:
    """Yield the fields of each of `measurements` that starts before `deadline`, as they arrive."""
    worker = Worker(backend, deadline)
    try:
        for measurement in measurements:
            if time.monotonic() >= deadline:
                return
            library = measurement[1].library
            if find_spec(library) is None:
                yield measurement, {"status": f"absent: {library} is not installed"}
                continue
            for fields in worker.run_measurement(measurement, timeout):
                yield measurement, fields
    finally:
        worker.stop()
