"""The measurements so far: their agreement, the verdicts on the targets, and their file."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.gpu.tasks.base import JAXREG_CPU, JAXREG_GPU, Answer, Implementation, Task
from benchmarks.gpu.worker import Fields

TARGET_SPEEDUP = 2
"""The target on an H100, as a multiple of the fastest GPU peer's rate."""
NOISE_FRACTION = 0.1
NOISE_SECONDS = 0.001
"""A job is no slower on the GPU if its median exceeds the CPU's by at most the sum of these two.
If only its fastest repeat is within that limit, the comparison is inconclusive."""


def compute_difference(answer: Answer, reference: Answer, quantile: float) -> float:
    """Return `quantile` of the differences over `reference.scale`; NaN if any is not finite."""
    if np.shape(answer.values) != np.shape(reference.values):
        return math.nan
    with np.errstate(invalid="ignore", divide="ignore"):
        differences = np.abs(np.subtract(answer.values, reference.values) / reference.scale)
    return float(np.quantile(differences, quantile)) if np.isfinite(differences).all() else math.nan


class TaskResults:
    """A row of fields for each implementation of `task`."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.rows: dict[Implementation, Fields] = {
            implementation: {"status": "not run"} for implementation in task.implementations
        }
        self._answers: dict[Implementation, Answer] = {}

    def add_fields(self, implementation: Implementation, fields: Fields) -> None:
        """Update the row of `implementation`. An "answer" is compared with jaxreg's on the GPU."""
        row = self.rows[implementation]
        row |= {"status": "interrupted"} | fields
        if (answer := row.pop("answer", None)) is None:
            return
        row["seconds"] = median(row["repeat_seconds"])
        row["rate"] = _to_json_number(row["work"] / row["seconds"])
        row["work"] = _to_json_number(row["work"])
        self._answers[implementation] = answer
        if (reference := self._answers.get(JAXREG_GPU)) is None:
            return
        for other in self._answers.keys() - {JAXREG_GPU}:
            quantile = self.task.agreement_quantile
            difference = compute_difference(self._answers[other], reference, quantile)
            tolerance = self.task.get_tolerance(other)
            self.rows[other] |= {
                "difference": _to_json_number(difference),
                "tolerance": tolerance,
                "agrees": difference <= tolerance,
            }

    def evaluate_targets(self) -> Iterator[Fields]:
        """Yield each target that applies to the task, with its measured value and its verdict."""
        task = self.task
        gpu_row = self.rows[JAXREG_GPU]
        rate = gpu_row.get("rate")
        if task.target_rate is not None:
            is_met = None if rate is None else rate >= task.target_rate
            yield self._make_verdict(f"{task.target_rate:,.0f} {task.unit} a second", rate, is_met)
        if task.peers:
            yield self._compare_with_peers(rate)
        yield self._compare_with_cpu(gpu_row.get("seconds"))
        if task.is_small:
            device = gpu_row.get("device")
            yield self._make_verdict("stays on the CPU", None, device and device == "cpu")

    def _compare_with_peers(self, rate: float | None) -> Fields:
        target = f"{TARGET_SPEEDUP} times the fastest GPU peer"
        peer_rates = [self.rows[peer].get("rate") for peer in self.task.peers]
        if rate is None or not any(peer_rates):
            return self._make_verdict(target, None, None)
        speedup = rate / max(filter(None, peer_rates))
        if speedup >= TARGET_SPEEDUP and not all(peer_rates):
            # A peer that did not finish might have been the fastest.
            return self._make_verdict(target, speedup, None)
        return self._make_verdict(target, speedup, speedup >= TARGET_SPEEDUP)

    def _compare_with_cpu(self, seconds: float | None) -> Fields:
        target = "no slower than the CPU"
        cpu_seconds = self.rows[JAXREG_CPU].get("seconds")
        if seconds is None or cpu_seconds is None:
            return self._make_verdict(target, None, None)
        max_seconds = cpu_seconds * (1 + NOISE_FRACTION) + NOISE_SECONDS
        result = self._make_verdict(target, cpu_seconds / seconds, seconds <= max_seconds)
        min_seconds = min(self.rows[JAXREG_GPU]["repeat_seconds"])
        if result["verdict"] == "missed" and min_seconds <= max_seconds:
            result["verdict"] = "inconclusive"
        return result

    def _make_verdict(self, target: str, value: float | None, is_met: bool | None) -> Fields:
        """`is_met` is None if a measurement is missing."""
        agreements = [row["agrees"] for row in self.rows.values() if "agrees" in row]
        if not all(agreements):
            verdict = "answers differ"
        elif is_met is None:
            verdict = "not measured"
        elif not is_met:
            verdict = "missed"
        else:
            verdict = "met" if agreements else "answer not checked"
        return {"target": target, "value": value, "verdict": verdict}

    def build_record(self, smoke: bool) -> Fields:
        """Return the task's entry in the JSON file. If `smoke`, no target has a verdict."""
        override = {"verdict": "no GPU"} if smoke else {}
        return vars(self.task) | {
            "title": self.task.title,
            "unit": self.task.unit,
            "peers": [peer.name for peer in self.task.peers],
            "rows": {implementation.name: row for implementation, row in self.rows.items()},
            "targets": [target | override for target in self.evaluate_targets()],
        }


def _to_json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def has_failure(task_records: Sequence[Fields]) -> bool:
    """Return whether any implementation failed, or gave a different answer."""
    rows = (row for record in task_records for row in record["rows"].values())
    return any(row["status"].startswith("failed") or not row.get("agrees", True) for row in rows)


def save_atomically(report: dict[str, Any], path: Path) -> None:
    """Replace `path` with `report` as JSON, so that a killed process leaves a complete file."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    with temporary_path.open("w") as file:
        json.dump(report, file, indent=1, allow_nan=False)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
