"""The Markdown tables of a run, from the contents of its JSON file."""

from collections.abc import Iterator

from benchmarks.gpu.results import NOISE_FRACTION, NOISE_SECONDS
from benchmarks.gpu.worker import Fields
from benchmarks.timing import format_duration


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _format_outcome(row: Fields) -> str:
    if "agrees" not in row:
        return "" if row["status"] == "done" else row["status"]
    if row["difference"] is None:
        return "DIFFERS: not finite, or of another shape"
    outcome = "agrees" if row["agrees"] else "DIFFERS"
    return f"{outcome}: {row['difference']:.1g}, tolerance {row['tolerance']:.2g}"


def _format_times(task: Fields) -> Iterator[str]:
    title = f"`{task['name']}`: {task['title']}"
    for name, row in task["rows"].items():
        times = (
            format_duration(row[key]) if key in row else "" for key in ("first_seconds", "seconds")
        )
        rate = f"{_format_number(row['rate'])} {task['unit']}" if row.get("rate") else ""
        device = row.get("device", row.get("backend_device", ""))
        yield _format_cells(title, name, device, *times, rate, _format_outcome(row))
        title = ""
    if not task["peers"]:
        yield _format_cells("", "no GPU peer", *[""] * 5)


def format_report(report: Fields) -> Iterator[str]:
    """Yield the lines that describe the machine, the times and the targets."""
    gpu_name = report["card"] or "Smoke test on the CPU, which says nothing of a GPU's speed"
    yield f"{gpu_name}; {report['cores']} cores; {report['seconds']:.0f} s in all"
    yield ", ".join(map(" ".join, report["versions"].items()))
    yield "\n| Task | Implementation | Device | First call | Repeat | A second | Against jaxreg |"
    yield "|---|---|---|--:|--:|--:|---|"
    for task in report["tasks"]:
        yield from _format_times(task)
    yield "\n| Task | Target on an H100 | Measured rate or speedup | Verdict |\n|---|---|--:|---|"
    for task in report["tasks"]:
        for target in task["targets"]:
            value = _format_number(target["value"])
            yield _format_cells(f"`{task['name']}`", target["target"], value, target["verdict"])
    yield (
        "\nVerdicts use the median repeat. For timing noise, the GPU may exceed the CPU's time "
        f"by {NOISE_FRACTION:.0%} plus {format_duration(NOISE_SECONDS)}; if only its fastest "
        "repeat is within that, the verdict is inconclusive."
    )
