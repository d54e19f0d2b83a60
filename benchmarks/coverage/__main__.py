"""The coverage audit: ``python -m benchmarks.coverage [TOPIC ...]``.

It prints the tables of docs/reference/coverage.md. Its studies resume from the `--store` directory.
"""

import argparse
from importlib import import_module
from pathlib import Path

import numpy as np

TOPICS = (
    "independent",
    "series",
    "bands",
    "quantiles",
    "noise_sd",
    "treated_groups",
    "noise_models",
    "panels",
)


def format_cell(value, column):
    if isinstance(value, float):
        is_ratio = "width" in column.lower() or ", intercept" in column
        return "" if np.isnan(value) else f"{value:.{2 if is_ratio else 1}f}"
    return str(value).replace("|", r"\|")


def format_markdown(table):
    if table.index.inferred_type == "string":
        table = table.rename_axis("Design").reset_index()
    rows = [list(map(format_cell, row, table)) for row in table.itertuples(index=False)]
    lines = [list(table), ["---"] * table.shape[1], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", choices=TOPICS)
    parser.add_argument("--store", type=Path, default=Path("coverage-audit"))
    options = parser.parse_args()
    options.store.mkdir(exist_ok=True)
    for topic in options.topics or TOPICS:
        tables = import_module(f"benchmarks.coverage.{topic}").run_audit(options.store)
        for title, table in tables.items():
            print(f"### {title}\n\n{format_markdown(table)}\n", flush=True)


if __name__ == "__main__":
    main()
