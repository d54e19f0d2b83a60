"""A summary as a LaTeX or Markdown table, with each estimate beside its error."""

__lazy_modules__ = ["pandas"]

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.reports.columns import find_error_columns, format_exported_cell
from jaxreg.reports.rendering import list_numeric_rows

# With any of these, the caller chooses the numbers and their format, and gets pandas's own table.
_FORMAT_OPTIONS = frozenset({"columns", "float_format", "floatfmt", "formatters", "header"})
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
)
# An underscore inside a word is not emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])")


def export_latex(summary: "pd.DataFrame", *args: Any, **options: Any) -> str | None:
    """Call ``DataFrame.to_latex`` on the formatted `summary`."""
    if _FORMAT_OPTIONS & options.keys():
        return pd.DataFrame(summary).to_latex(*args, **{"escape": True} | options)
    table = _format_table(summary, options, _escape_latex, _typeset_number)
    label_count = summary.index.nlevels if options.get("index", True) else 0
    alignment = "l" * label_count + "r" * (table.shape[1] - label_count)
    options = {"column_format": alignment} | options | {"index": False, "escape": False}
    return table.to_latex(*args, **options)


def export_markdown(summary: "pd.DataFrame", *args: Any, **options: Any) -> str | None:
    """Call ``DataFrame.to_markdown`` on the formatted `summary`."""
    if _FORMAT_OPTIONS & options.keys():
        return pd.DataFrame(summary).to_markdown(*args, **options)
    table = _format_table(summary, options, _escape_markdown, lambda text: text.replace("<", r"\<"))
    return table.to_markdown(*args, **options | {"index": False, "disable_numparse": True})


def _format_table(
    summary: "pd.DataFrame",
    options: dict[str, Any],
    escape_text: Callable[[str], str],
    mark_number: Callable[[str], str],
) -> "pd.DataFrame":
    """Return `summary` as strings, with its index as columns, and errors beside their values."""
    rows = list_numeric_rows(summary, np.arange(len(summary)))
    error_names = find_error_columns(rows[0].keys()) if rows else {}
    levels = range(summary.index.nlevels if options.get("index", True) else 0)
    columns: list[tuple[object, list[str]]] = [
        (labels.name or "", [escape_text(str(label)) for label in labels])
        for labels in map(summary.index.get_level_values, levels)
    ]
    for name, values in summary.items():
        if not rows or name not in rows[0]:
            columns.append((name, [escape_text(str(value)) for value in values]))
        elif name not in error_names.values():
            texts = (format_exported_cell(name, row, error_names.get(name)) for row in rows)
            columns.append((name, list(map(mark_number, texts))))
    names = [escape_text(str(name)) for name, _ in columns]
    return pd.DataFrame([cells for _, cells in columns], index=names).T


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _typeset_number(text: str) -> str:
    if text in ("", "NaN"):
        return text
    text = re.sub(r"e([-+]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", text)
    return "$" + text.replace("±", r"\pm").replace("inf", r"\infty") + "$"
