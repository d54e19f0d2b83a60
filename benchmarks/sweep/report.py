"""The sections of docs/reference/sweep.md that are generated from the sweep's results.

Each lies between ``<!-- sweep: name -->`` and ``<!-- end -->``.
"""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from benchmarks.sweep.cases import CASES, SECTIONS
from benchmarks.sweep.figure import plot_results
from benchmarks.sweep.measure import NEARBY_VALUE_COUNT
from benchmarks.sweep.results import (
    AXES,
    TARGET_SPEEDUP,
    Record,
    Results,
    compute_exponents,
    compute_lost_seconds,
    compute_speedup,
    format_size,
    get_fastest_peer,
    rank_losses,
    select_axis_records,
)
from benchmarks.sweep.startup import IMPORT_JOBS
from benchmarks.timing import format_duration

_RANKED_CASE_COUNT = 10
_TARGET_NEARBY_COST = 5
_EXPONENT_TOLERANCE = 0.25
"""A measured exponent is set in bold if it exceeds the theoretical one by more than this."""


def _format_table(header: str, rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table. In `header`, such as ``Left | >Right``, ``>`` aligns right."""
    headings = header.split(" | ")
    alignments = ["--:" if heading.startswith(">") else "---" for heading in headings]
    lines = [[heading.lstrip(">") for heading in headings], alignments, *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_speedup(value: float) -> str:
    """Format the speedup `value` to two significant figures, in bold if the peer is faster."""
    text = f"{value:,.0f}" if value >= 10 else f"{value:#.2g}" if value >= 0.1 else f"{value:.1g}"
    text = "<0.001" if value < 0.001 else text.rstrip(".")
    return f"**{text}**" if value < 1 else text


def _format_job(name: str) -> str:
    case = CASES[name]
    return f"{case.verb}, {case.model}"


def _format_lower_bound(record: Record) -> str:
    return format_duration(record["floor"][1]) if "floor" in record else ""


def format_overview(results: Results) -> str:
    successful_records = [record for _, record in results.iter_successful_records()]
    slower_records = [record for record in successful_records if compute_speedup(record) < 1]
    on_target_count = sum(
        compute_speedup(record) >= TARGET_SPEEDUP for record in successful_records
    )
    slightly_slower_count = sum(
        record["repeat"] - get_fastest_peer(record)[1] < 0.005 for record in slower_records
    )
    below_target_count = len(successful_records) - on_target_count - len(slower_records)
    errors = [
        f"{name} ({format_size(record)})"
        for name, records in results.cases.items()
        for record in records
        if "error" in record
    ]
    text = (
        f"Measured on {results.machine}.\n\nOf {len(successful_records)} jobs, a repeat call is "
        f"at least {TARGET_SPEEDUP} times as fast as the fastest peer in {on_target_count}, "
        f"less far ahead in {below_target_count}, and behind in {len(slower_records)}; "
        f"in {slightly_slower_count} of those, by under 5 ms."
    )
    if errors:
        text += f" These raised an error, or disagreed with a peer: {'; '.join(errors)}."
    return text


def format_headlines(results: Results) -> str:
    rows = (
        [
            _format_job(name),
            format_size(record),
            format_duration(record["first"]),
            format_duration(record["repeat"]),
            "; ".join(
                f"{label} {format_duration(seconds)} "
                f"({_format_speedup(seconds / record['repeat'])})"
                for label, seconds in sorted(record["peers"].items(), key=lambda item: item[1])
            ),
        ]
        for name, record in results.iter_successful_records()
        if record["axis"] == "headline"
    )
    return _format_table("Job | Size | >First | >Repeat | Each peer, with its ratio", rows)


def format_losses(call: str, results: Results) -> str:
    """Tabulate the cases that lose the most seconds on `call`, which is "first" or "repeat"."""
    rows = (
        [
            _format_job(name),
            format_size(record),
            *map(format_duration, (compute_lost_seconds(record, call), record[call])),
            get_fastest_peer(record)[0],
            format_duration(get_fastest_peer(record)[1]),
        ]
        for name, record in rank_losses(results, call)[:_RANKED_CASE_COUNT]
    )
    return _format_table("Job | Size | >Lost | >jaxreg | Fastest peer | >Its time", rows)


def _format_axis(records: list[Record], axis: str) -> str:
    if (exponents := compute_exponents(records, axis)) is None:
        return ""
    measured, theoretical = exponents
    axis_records = (
        record for record in select_axis_records(records, axis) if record["axis"] == axis
    )
    exponent = f"{round(measured, 1) + 0:.1f}/{theoretical}"
    exponent = f"**{exponent}**" if measured > theoretical + _EXPONENT_TOLERANCE else exponent
    return (
        ", ".join(
            f"{record[axis]}: {_format_speedup(compute_speedup(record))}" for record in axis_records
        )
        + f" ({exponent})"
    )


def _format_row(name: str, records: list[Record]) -> list[str]:
    usual_record = records[0]
    if "error" in usual_record:
        return [_format_job(name), format_size(usual_record), "error"]
    memory = max(
        record["memory"]
        for record in records
        if "memory" in record and record["axis"] != "headline"
    )
    first_cell = format_duration(usual_record["first"])
    if usual_record["compilations"]:
        first_cell += f" ({usual_record['compilations']})"
    return [
        _format_job(name),
        format_size(usual_record),
        first_cell,
        format_duration(usual_record["repeat"]),
        _format_speedup(compute_speedup(usual_record)),
        get_fastest_peer(usual_record)[0],
        _format_lower_bound(usual_record),
        *(_format_axis(records, axis) for axis in AXES),
        f"{memory:.0f}",
    ]


def format_all_cases(results: Results) -> str:
    header = (
        "Job | Size | >First | >Repeat | >Ratio | Fastest peer | >Floor | Other n | "
        "Other p | Other counts | >MB"
    )
    sections = []
    for title, cases in SECTIONS.items():
        rows = (
            _format_row(case.name, results.cases[case.name])
            for case in cases
            if case.name in results.cases
        )
        sections.append(f"### {title}\n\n{_format_table(header, rows)}")
    return "\n\n".join(sections)


def _format_nearby_cost(nearby_record: Record) -> str:
    if "error" in nearby_record:
        return "error"
    text = f"{nearby_record['cost']:.1f}"
    if nearby_record["values"] < NEARBY_VALUE_COUNT:
        text = f"over {text}"
    return f"**{text}**" if nearby_record["cost"] > _TARGET_NEARBY_COST else text


def format_nearby_costs(results: Results) -> str:
    """Tabulate the cost of nearby values, with a row for each verb whose models compile."""
    verbs: dict[str, dict[str, list[str]]] = {}
    memory: dict[str, float] = {}
    for name, record in results.iter_successful_records():
        verb = CASES[name].verb
        model = CASES[name].model
        for axis, nearby_record in record.get("nearby", {}).items():
            verbs.setdefault(verb, {}).setdefault(axis, []).append(
                f"{model} {_format_nearby_cost(nearby_record)}"
            )
            memory[verb] = max(memory.get(verb, 0), nearby_record["memory"])
    rows = (
        [
            verb,
            *(", ".join(costs.get(axis, [])) for axis in ("n", "count", "setting")),
            f"{memory[verb]:.0f}",
        ]
        for verb, costs in verbs.items()
    )
    return _format_table("Job | Nearby n | Nearby counts | Nearby settings | >MB", rows)


def format_startup(results: Results) -> str:
    if not results.startup:
        return ""
    empty_cache_seconds = {record["job"]: record["empty"] for record in results.startup}
    rows = (
        [
            record["job"],
            format_duration(record["empty"]),
            format_duration(record["full"]) if "full" in record else "",
        ]
        for record in results.startup
    )
    import_ratio = empty_cache_seconds[IMPORT_JOBS[1]] / empty_cache_seconds[IMPORT_JOBS[0]]
    return (
        _format_table("New process | >Empty cache | >Full cache", rows)
        + f"\n\n{IMPORT_JOBS[1]} costs {import_ratio:.2f} times {IMPORT_JOBS[0]}."
    )


def update_page(results: Results, page: Path) -> None:
    """Regenerate the tables in `page`, and the PNG figure of the same name, from `results`."""
    formatters = {
        "overview": format_overview,
        "headlines": format_headlines,
        "first_losses": partial(format_losses, "first"),
        "repeat_losses": partial(format_losses, "repeat"),
        "everything": format_all_cases,
        "nearby": format_nearby_costs,
        "startup": format_startup,
    }
    text = re.sub(
        r"<!-- sweep: (\w+) -->.*?<!-- end -->",
        lambda match: (
            f"<!-- sweep: {match[1]} -->\n\n{formatters[match[1]](results)}\n\n<!-- end -->"
        ),
        page.read_text("utf-8"),
        flags=re.S,
    )
    page.write_text(text, "utf-8")
    plot_results(results, page.with_suffix(".png"))
