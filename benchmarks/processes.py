"""The peak memory of very large bootstraps, each in a new process."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.timing import format_duration, time_call

DATA_CODE = """
import numpy as np
rng = np.random.default_rng(0)
x, y = rng.normal(size=({n}, {p} - 1)), rng.normal(size={n})
"""
BOOTSTRAP_CODE = """
import jaxreg
fit = jaxreg.fit(jaxreg.Linear(), x, y)
jaxreg.bootstrap(fit, {resample_count}, seed=0).interval(method="percentile")
"""
# VmHWM is reset by `exec`, whereas `resource`'s `ru_maxrss` is inherited from the parent process.
PEAK_MEMORY_CODE = """
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def run_python(code: str, **environment: str) -> str:
    """Run `code` in a subprocess with the extra variables `environment`, and return its stdout."""
    command = [sys.executable, "-c", code]
    environment = os.environ | environment
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def run_benchmark() -> None:
    """Print the table of peak memory, on Linux."""
    if sys.platform != "linux":
        return
    print("\n| New process: fit, bootstrap, interval | Time | Peak memory |\n|---|--:|--:|")
    for n, resample_count in [(1_000_000, 1000), (100, 5_000_000)]:
        code = (
            DATA_CODE.format(n=n, p=10)
            + BOOTSTRAP_CODE.format(resample_count=resample_count)
            + PEAK_MEMORY_CODE
        )
        seconds, peak_kib = time_call(partial(run_python, code))
        print(
            f"| n={n:,}, p=10, {resample_count:,} | {format_duration(seconds)} "
            f"| {int(peak_kib) * 1024 / 1e9:.2f} GB |"
        )
