"""The GPU benchmark saves what it measures, and reports a target as met only if that shows it."""

import json
import os
import time

import jax
import numpy as np
import pytest

from benchmarks.gpu import __main__ as gpu_main
from benchmarks.gpu import plan, runner
from benchmarks.gpu.report import format_report
from benchmarks.gpu.results import TaskResults, save_atomically
from benchmarks.gpu.tasks.base import (
    JAX_CPU,
    JAX_GPU,
    JAXREG_CPU,
    JAXREG_GPU,
    Answer,
    Implementation,
    Task,
)
from benchmarks.gpu.tasks.bootstraps import DefaultBootstrap, PairsBootstrapWithLstsq

PAIRS = PairsBootstrapWithLstsq("pairs", 10_000, 10, target_rate=5000)
TORCH, LSTSQ = PAIRS.peers
TIMED_OUT = {"status": "timed out"}


def make_fields(seconds, shift=0.0, device="cpu"):
    """Return a finished measurement, whose limits are moved by `shift` standard errors."""
    return {
        "repeat_seconds": [seconds * 0.8, seconds, seconds * 9],
        "work": 10_000,
        "answer": Answer.from_limits(np.array([[-1.96, 1.96]]) + shift),
        "device": device,
        "status": "done",
    }


def get_verdicts(task, rows):
    results = TaskResults(task)
    for implementation, fields in rows.items():
        results.add_fields(implementation, fields)
    return [target["verdict"] for target in results.evaluate_targets()]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ["met", "met", "met"]),
        ({JAXREG_GPU: make_fields(2.1)}, ["missed", "met", "met"]),
        ({TORCH: make_fields(1.9)}, ["met", "missed", "met"]),
        ({JAXREG_CPU: make_fields(0.92)}, ["met", "met", "met"]),
        ({JAXREG_CPU: make_fields(0.9)}, ["met", "met", "inconclusive"]),
        ({JAXREG_CPU: make_fields(0.72)}, ["met", "met", "missed"]),
        ({TORCH: TIMED_OUT}, ["met", "not measured", "met"]),
        ({TORCH: make_fields(1.9), LSTSQ: TIMED_OUT}, ["met", "missed", "met"]),
        ({JAXREG_CPU: TIMED_OUT}, ["met", "met", "not measured"]),
        ({JAXREG_GPU: TIMED_OUT}, ["not measured"] * 3),
        (
            dict.fromkeys([JAXREG_CPU, TORCH, LSTSQ], TIMED_OUT),
            ["answer not checked", "not measured", "not measured"],
        ),
        # The Monte Carlo error of the difference between two limits is 0.038.
        ({TORCH: make_fields(5, shift=0.1)}, ["met"] * 3),
        ({TORCH: make_fields(5, shift=0.3)}, ["answers differ"] * 3),
        ({TORCH: make_fields(5, shift=np.nan)}, ["answers differ"] * 3),
        ({JAXREG_CPU: make_fields(5, shift=1e-3)}, ["answers differ"] * 3),
    ],
)
def test_verdicts_require_agreement_and_complete_measurements(overrides, expected):
    rows = {
        JAXREG_CPU: make_fields(5),
        JAXREG_GPU: make_fields(1),
        TORCH: make_fields(5),
        LSTSQ: make_fields(50),
    }
    assert get_verdicts(PAIRS, rows | overrides) == expected


@pytest.mark.parametrize(("device", "expected"), [("cpu", "met"), ("NVIDIA H100", "missed")])
def test_a_small_task_has_a_placement_verdict_and_no_peer_verdict(device, expected):
    task = DefaultBootstrap("small", 9999, 40, is_small=True)
    rows = {JAXREG_GPU: make_fields(0.002, device=device), JAXREG_CPU: make_fields(0.0015)}
    assert get_verdicts(task, rows) == ["met", expected]


def test_tasks_are_selected_by_name_and_keep_their_priority():
    schedule = plan.schedule_measurements(plan.select_stages(["bands", "calibrated"], False))
    assert [(backend, [task.name for task, _ in group]) for backend, group in schedule] == [
        (JAX_GPU, ["calibrated"]),
        (JAX_CPU, ["calibrated"]),
        (JAX_GPU, ["bands"]),
        (JAX_CPU, ["bands"]),
    ]


def test_a_killed_run_keeps_its_measurements(monkeypatch, tmp_path):
    def measure_once(backend, measurements, timeout, deadline):
        yield measurements[0], make_fields(2)
        raise KeyboardInterrupt

    monkeypatch.setattr(gpu_main, "run_measurements", measure_once)
    with pytest.raises(KeyboardInterrupt):
        gpu_main.run_benchmark(plan.select_stages(["bands"], True), tmp_path / "a.json", True, 9, 9)
    report = json.loads((tmp_path / "a.json").read_text())
    rows = report["tasks"][0]["rows"]
    assert rows["jaxreg"]["rate"] == 5000
    assert rows["jaxreg on the CPU"] == {"status": "not run"}
    assert "no GPU peer" in "\n".join(format_report(report))


def test_a_failed_write_leaves_the_previous_file(tmp_path):
    save_atomically({"seconds": 1}, tmp_path / "a.json")
    with pytest.raises(TypeError):
        save_atomically({"seconds": 2, "tasks": object()}, tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text()) == {"seconds": 1}


class SleepingTask(Task):
    """It sleeps for `count` seconds, and its answer is whether JAX's disk cache is enabled."""

    def simulate_data(self):
        return ()

    def run_jaxreg(self):
        print("Output does not corrupt the worker's messages.")
        time.sleep(self.count)

    def summarize_result(self, result):
        return Answer(jax.config.jax_enable_compilation_cache, 1)


class ExitingTask(SleepingTask):
    def run_jaxreg(self):
        os._exit(1)


@pytest.mark.extended
def test_measurements_continue_after_an_error_a_timeout_and_a_crash():
    uninstalled = Implementation("peer", JAX_CPU, "no_such_library")
    measurements = [
        (SleepingTask("raises", -1, 1), JAXREG_CPU),
        (SleepingTask("hangs", 100, 1), JAXREG_CPU),
        (SleepingTask("has no library", 0, 1), uninstalled),
        (SleepingTask("succeeds", 0, 1), JAXREG_CPU),
        (ExitingTask("crashes", 0, 1), JAXREG_CPU),
    ]
    updates = runner.run_measurements(JAX_CPU, measurements, 3, time.monotonic() + 100)
    rows = {task.name: fields for (task, _), fields in updates}
    assert [row["status"] for row in rows.values()] == [
        "failed: ValueError",
        "timed out",
        "absent: no_such_library is not installed",
        "done",
        "failed: the worker process exited",
    ]
    assert rows["succeeds"]["answer"].values is False


def test_no_measurement_starts_after_the_deadline():
    measurements = [(SleepingTask(name, 100, 1), JAXREG_CPU) for name in "ab"]
    updates = runner.run_measurements(JAX_CPU, measurements, 100, time.monotonic() + 0.1)
    assert [(task.name, fields) for (task, _), fields in updates] == [("a", TIMED_OUT)]
