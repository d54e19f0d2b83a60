"""Time, compilations and memory of one case."""

import ctypes
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from benchmarks.sweep.case import Case, Comparison
from benchmarks.sweep.results import Record
from benchmarks.timing import (
    Job,
    limit_blas_threads,
    time_call,
    time_repeated_calls,
    wait_until_idle,
)
from jaxreg.engine import compiled

SAMPLED_SUFFIX = "†"
"""The label suffix of a peer that was timed on part of the job."""
NEARBY_VALUE_COUNT = 20
MAX_NEARBY_COST = 6
"""Stop measuring nearby values once their cost reaches this many first calls."""
_SLOW_CALL_SECONDS = 1.0
"""For a job that takes longer than this, one timed call is enough."""
_compilation_durations: list[float] = []


def _record_compilation(event: str, seconds: float, **_: object) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        _compilation_durations.append(seconds)


jax.monitoring.register_event_duration_secs_listener(_record_compilation)


def _read_megabytes(field: str) -> float:
    """Return `field` of /proc/self/status in megabytes, or NaN if the platform is not Linux."""
    if sys.platform != "linux":
        return np.nan
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def _reset_peak_memory() -> float:
    """Release freed memory, reset the high-water mark, and return the resident megabytes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _read_megabytes("VmRSS")


@contextmanager
def _record_errors(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A failing case must not abort the sweep.
        traceback.print_exc(-3)
        record["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _time_first_call[T](job: Job[T]) -> tuple[float, int, T]:
    """Return the seconds, the compilation count and the result of one call of `job`."""
    initial_count = len(_compilation_durations)
    seconds, result = time_call(job)
    return seconds, len(_compilation_durations) - initial_count, result


def _time_repeat_calls(job: Job, record: Record) -> float:
    return time_repeated_calls(job, 0.4 if record["axis"] == "headline" else 0.04)


def _measure_jaxreg[T](job: Job[T], record: Record) -> T:
    wait_until_idle()
    record["first"], record["compilations"], result = _time_first_call(job)
    baseline_megabytes = _reset_peak_memory()
    seconds = time_call(job)[0]
    record["memory"] = max(_read_megabytes("VmHWM") - baseline_megabytes, 0)
    record["repeat"] = (
        seconds if seconds > _SLOW_CALL_SECONDS else min(seconds, _time_repeat_calls(job, record))
    )
    return result


def _measure_peers(comparison: Comparison, jaxreg_result: object, record: Record) -> None:
    times: dict[str, float] = record.setdefault("peers", {})
    for label, job, time_scale in comparison.peers:
        wait_until_idle()
        cpu_start = time.process_time()
        seconds, compilation_count, peer_result = _time_first_call(job)
        is_multithreaded = time.process_time() - cpu_start > 1.2 * seconds
        comparison.check_agreement(jaxreg_result, peer_result)
        if time_scale != 1:
            label += SAMPLED_SUFFIX
        time_scale = time_scale(jaxreg_result, peer_result) if callable(time_scale) else time_scale
        # A first call includes loading code only at the usual size, or if it compiles.
        is_warm = not compilation_count and record["axis"] != "usual"
        is_much_slower = time_scale * seconds > 4 * min(times.values(), default=np.inf)
        skip_repeats = is_warm and (
            seconds > _SLOW_CALL_SECONDS or (is_much_slower and record["axis"] != "headline")
        )
        if not skip_repeats:
            seconds = min(seconds, _time_repeat_calls(job, record))
        if is_multithreaded and not skip_repeats and seconds < _SLOW_CALL_SECONDS / 5:
            # BLAS threads slow a small job, especially if NumPy's and SciPy's pools alternate.
            wait_until_idle()
            with limit_blas_threads():
                seconds = min(seconds, _time_repeat_calls(job, record))
        times[label] = min(time_scale * seconds, times.get(label, np.inf))
    if comparison.lower_bound is not None:
        comparison.lower_bound.job()
        record["floor"] = [
            comparison.lower_bound.label,
            comparison.lower_bound.time_scale
            * time_repeated_calls(comparison.lower_bound.job, 0.02),
        ]


def _measure_nearby_values(case: Case, axis: str, usual_record: Record) -> Record:
    """Increment `axis` from the usual size, and measure the cost of recompilation.

    The cost is the time in excess of repeat calls, in units of the first call of `usual_record`.
    """
    record: Record = {"values": 1, "compilations": usual_record["compilations"], "cost": 1.0}
    baseline_megabytes = _reset_peak_memory()
    with _record_errors(record):
        while record["values"] < NEARBY_VALUE_COUNT and record["cost"] < MAX_NEARBY_COST:
            size = case.usual_size._replace(
                **{axis: getattr(case.usual_size, axis) + record["values"]}
            )
            seconds, compilation_count, _ = _time_first_call(case.build_comparison(size).jaxreg_job)
            record["values"] += 1
            record["compilations"] += compilation_count
            if compilation_count:
                record["cost"] += (seconds - usual_record["repeat"]) / usual_record["first"]
    return record | {"memory": max(_reset_peak_memory() - baseline_megabytes, 0)}


def measure_case(case: Case, quick: bool) -> Iterator[Record]:
    """Yield a record for each size; if `quick`, only for the usual one, and with no nearby values.

    JAX's caches are cleared before the usual size and each headline size, whose first calls are
    therefore cold. Any other size can reuse the kernels of the earlier ones.
    """
    for axis, size in case.get_sizes()[: 1 if quick else None]:
        if axis in ("usual", "headline"):
            jax.clear_caches()
            # Otherwise its size limit could evict a kernel between the first and repeat calls.
            compiled.clear_jit_cache()
        start = time.perf_counter()
        record: Record = {"axis": axis, "n": size.n, "p": size.p, "count": size.count}
        with _record_errors(record):
            comparison = case.build_comparison(size)
            result = _measure_jaxreg(comparison.jaxreg_job, record)
            _measure_peers(comparison, result, record)
            if axis == "usual" and record["compilations"] and not quick:
                record["nearby"] = {
                    nearby_axis: _measure_nearby_values(case, nearby_axis, record)
                    for nearby_axis in case.nearby_axes
                }
        yield record | {
            "needs": case.complexity_exponents.get(axis, 1),
            "spent": time.perf_counter() - start,
        }
