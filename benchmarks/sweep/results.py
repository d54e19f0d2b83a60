"""The sweep's records, their JSON file, and the statistics derived from them.

A record describes one case at one size. Times are in seconds, and memory in megabytes.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks.timing import format_duration

Record = dict[str, Any]
TARGET_SPEEDUP = 2
AXES = ("n", "p", "count")


@dataclass
class Results:
    machine: str = ""
    cases: dict[str, list[Record]] = field(default_factory=dict)
    startup: list[Record] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path | None) -> Self:
        return cls(**json.loads(path.read_text("utf-8"))) if path and path.exists() else cls()

    def save(self, path: Path) -> None:
        """Write JSON to `path`, with four significant digits and one record per line."""
        rounded = json.loads(
            json.dumps(asdict(self)), parse_float=lambda text: float(f"{float(text):.4g}")
        )
        path.write_text(json.dumps(rounded).replace('{"axis"', '\n{"axis"') + "\n", "utf-8")

    def iter_successful_records(self) -> Iterator[tuple[str, Record]]:
        """Yield the records that have no error, each with the name of its case."""
        for name, records in self.cases.items():
            yield from ((name, record) for record in records if "error" not in record)


def get_fastest_peer(record: Record) -> tuple[str, float]:
    return min(record["peers"].items(), key=lambda item: item[1])


def compute_speedup(record: Record) -> float:
    """Return the fastest peer's time divided by that of jaxreg's repeat call."""
    return get_fastest_peer(record)[1] / record["repeat"]


def compute_lost_seconds(record: Record, call: str) -> float:
    """Return jaxreg's time less the fastest peer's. `call` is "first" or "repeat"."""
    return record[call] - get_fastest_peer(record)[1]


def rank_losses(results: Results, call: str) -> list[tuple[str, Record]]:
    """Return each case that loses time on `call`, at its worst size, the largest loss first."""
    worst_records: dict[str, Record] = {}
    for name, record in sorted(
        results.iter_successful_records(), key=lambda item: -compute_lost_seconds(item[1], call)
    ):
        if compute_lost_seconds(record, call) > 0:
            worst_records.setdefault(name, record)
    return list(worst_records.items())


def select_axis_records(records: list[Record], axis: str) -> list[Record]:
    """Return the records of the usual size and of the sizes that vary `axis`, sorted by `axis`."""
    selected = (
        record for record in records if record["axis"] in ("usual", axis) and "error" not in record
    )
    return sorted(selected, key=lambda record: record[axis])


def compute_exponents(records: list[Record], axis: str) -> tuple[float, float] | None:
    """Return the measured and theoretical exponents of time between the two largest sizes."""
    if len(axis_records := select_axis_records(records, axis)) < 2:
        return None
    small, large = axis_records[-2:]
    exponent = math.log(large["repeat"] / small["repeat"]) / math.log(large[axis] / small[axis])
    return exponent, large["needs"]


def format_size(record: Record) -> str:
    return " × ".join(f"{record[axis]:,}" for axis in AXES if record[axis])


def format_progress(name: str, record: Record) -> str:
    """Return a one-line progress message for `record`."""
    if "error" in record:
        return f"{name} ({format_size(record)}): {record['error']}"
    nearby_text = "".join(
        f"; nearby {axis} {nearby_record.get('error') or round(nearby_record['cost'], 1)}"
        for axis, nearby_record in record.get("nearby", {}).items()
    )
    return (
        f"{name} ({format_size(record)}): first {format_duration(record['first'])} with "
        f"{record['compilations']} compiled, repeat {format_duration(record['repeat'])}, "
        f"ratio {compute_speedup(record):.2f} to {get_fastest_peer(record)[0]}{nearby_text}"
    )
