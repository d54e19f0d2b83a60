"""Time jaxreg and its peers on one GPU, within eight minutes: ``python -m benchmarks.gpu``."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gpu.plan import DEFAULT_TIMEOUT, IMPLEMENTATIONS, SMOKE_TASKS, TASKS, Task
from benchmarks.gpu.report import Rows, check_rows, evaluate_targets, format_tables
from jaxreg.engine.devices import get_cpu_count

_ROOT = Path(__file__).parents[2]
_NO_GPU_MESSAGE = (
    "JAX finds no GPU, so there is nothing to time. On a machine with an NVIDIA GPU, run "
    "`pip install -e '.[cuda,bench-gpu]'`. To try this program on the CPU, pass --smoke."
)


def make_environment(library: str, on_gpu: bool) -> dict[str, str]:
    """Return environment variables that expose one GPU, if `on_gpu`, and only to `library`."""
    gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # Code cached by an earlier run would hide the compilation time of a first call.
    settings = {
        "CUDA_VISIBLE_DEVICES": gpu_id if on_gpu else "",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    if "torch" in library or not on_gpu:
        settings["JAX_PLATFORMS"] = "cpu"
    return os.environ | settings


def get_gpu_name(timeout: float) -> str:
    """Return the GPU's name, queried in a subprocess because JAX preallocates most GPU memory."""
    code = "import jax; d = jax.devices()[0]; print(d.device_kind if d.platform == 'gpu' else '')"
    command = [sys.executable, "-c", code]
    env = make_environment("jax", True)
    process = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=timeout)
    return process.stdout.strip() or sys.exit(_NO_GPU_MESSAGE)


def run_implementation(name: str, tasks: tuple[Task, ...], smoke: bool, timeout: float) -> Rows:
    """Run the implementation `name` for at most `timeout` seconds, and return a row per task."""
    implementation = IMPLEMENTATIONS[name]
    lines = []
    status = f"absent: {implementation.library} is not installed"
    if find_spec(implementation.library):
        with tempfile.TemporaryDirectory() as directory:
            log_path = Path(directory) / "log"
            log_path.touch()
            command = [sys.executable, "-m", "benchmarks.gpu.worker", name, log_path]
            command.append("smoke" if smoke else "full")
            env = make_environment(implementation.library, implementation.on_gpu and not smoke)
            try:
                process = subprocess.run(command, cwd=_ROOT, env=env, timeout=timeout)
                status = f"failed: exit status {process.returncode}"
            except subprocess.TimeoutExpired:
                status = "out of time"
            # Any text after the last newline is an incomplete record.
            lines = log_path.read_text().split("\n")[:-1]
    rows = {
        task.title: {"count": implementation.get_fit_count(task), "status": status}
        for task in tasks
        if task.kind in implementation.task_kinds
    }
    for title, fields in map(json.loads, lines):
        rows[title] |= fields
    return rows


def run_benchmark(smoke: bool, total_timeout: float) -> dict[str, Any]:
    """Run the implementations sequentially, so that each has exclusive use of the GPU."""
    start_time = time.monotonic()
    tasks = SMOKE_TASKS if smoke else TASKS
    gpu_name = None if smoke else get_gpu_name(total_timeout)
    rows_by_implementation = {}
    for name, implementation in IMPLEMENTATIONS.items():
        remaining_weight = sum(
            other.time_weight
            for other_name, other in IMPLEMENTATIONS.items()
            if other_name not in rows_by_implementation
        )
        timeout = (
            max(0, start_time + total_timeout - time.monotonic())
            * implementation.time_weight
            / remaining_weight
        )
        print(f"{name}: up to {timeout:.0f} s", file=sys.stderr, flush=True)
        rows_by_implementation[name] = run_implementation(name, tasks, smoke, timeout)
    results = []
    for task in tasks:
        names = sorted(
            rows_by_implementation, key=lambda name: (not IMPLEMENTATIONS[name].is_jaxreg, name)
        )
        rows = check_rows(
            {
                name: rows_by_implementation[name][task.title]
                for name in names
                if task.title in rows_by_implementation[name]
            }
        )
        verdicts = [
            verdict | {"verdict": "no GPU"} if smoke else verdict
            for verdict in evaluate_targets(task, rows)
        ]
        results.append({"title": task.title, **task._asdict(), "rows": rows, "targets": verdicts})
    libraries = filter(find_spec, ("jax", "numpy", "torch", "gpytorch"))
    return {
        "card": gpu_name,
        "cores": get_cpu_count(),
        "versions": {"Python": platform.python_version()}
        | {library: version(library) for library in libraries},
        "seconds": time.monotonic() - start_time,
        "tasks": results,
    }


def main() -> int:
    """Print the tables. Return 1 if an implementation failed or results differ, else 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run tiny sizes on the CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--seconds", type=float, default=DEFAULT_TIMEOUT, help="the total timeout")
    options = parser.parse_args()
    if not 0 < options.seconds < 1e6:
        parser.error(f"--seconds must be above 0 and below 1e6; got {options.seconds:g}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json must name a file in an existing directory; got {options.json}")
    results = run_benchmark(options.smoke, options.seconds)
    gpu_name = results["card"] or "Smoke test on the CPU, which says nothing of a GPU's speed"
    print(f"{gpu_name}; {results['cores']} cores; {results['seconds']:.0f} s in all")
    print(", ".join(map(" ".join, results["versions"].items())), end="\n\n")
    print("\n".join(format_tables(results["tasks"])))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    rows = [row for task in results["tasks"] for row in task["rows"].values()]
    return int(any(row["status"].startswith("failed") or not row.get("agrees", 1) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
