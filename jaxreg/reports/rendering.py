"""Rendering a summary table as text and as HTML."""

__lazy_modules__ = ["pandas"]

import html
import textwrap

import numpy as np
import pandas as pd

from jaxreg.reports.columns import Row, align_decimals, format_cell
from jaxreg.reports.numbers import format_number

ERRORS_KEY = "_errors"
_MAX_ROWS = 60
_TRUNCATED_ROWS = 12
_LINE_WIDTH = 88
# pandas strips whitespace from HTML cells, so a Unicode noncharacter marks the padding.
_PADDING_SENTINEL = "\ufdd0"
_FIGURE_SPACE = "&#8199;"


def get_errors(summary: "pd.DataFrame") -> "pd.DataFrame | None":
    """Return the `errors` that were passed to `build_summary`."""
    return vars(summary).get(ERRORS_KEY)


def render_text(summary: "pd.DataFrame") -> str:
    """Return the title, table, statistics and notes."""
    body = _format_table(summary, " ").to_string(
        max_rows=_get_row_limit(summary),
        index_names=_needs_index_names(summary.index),
        col_space=[len(name) + 1 for name in map(str, summary.columns)],
    )
    lines = [line.rstrip() for line in body.split("\n")]
    footer = [textwrap.fill(line, _LINE_WIDTH) for line in _build_footer(summary)]
    return "\n".join([summary.attrs.get("title", ""), *lines, *footer])


def render_html(summary: "pd.DataFrame") -> str:
    """Return the content of `render_text` as HTML, with all text escaped."""
    body = _format_table(summary, _PADDING_SENTINEL).to_html(
        max_rows=_get_row_limit(summary), border=0, index_names=_needs_index_names(summary.index)
    )
    body = body.replace(_PADDING_SENTINEL, _FIGURE_SPACE)
    body = body.replace("<tbody>", '<tbody style="font-family: monospace; text-align: right">')
    footer = "".join(f"<p>{html.escape(line)}</p>" for line in _build_footer(summary))
    title = html.escape(summary.attrs.get("title", ""))
    # These classes stop notebooks from reading a pair of dollar signs as mathematics.
    opening = '<div class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<p><strong>{title}</strong></p>{body}{footer}</div>"


def list_numeric_rows(summary: "pd.DataFrame", indices: np.ndarray) -> list[Row]:
    """Return the floating-point values of the rows at `indices`, with their hidden errors."""
    tables = (table for table in (summary, get_errors(summary)) if table is not None)
    numbers = {
        name: values[indices].tolist()
        for table in tables
        for name, column in table.items()
        if (values := column.to_numpy()).dtype.kind == "f"
    }
    return [
        dict(zip(numbers, values, strict=True)) for values in zip(*numbers.values(), strict=True)
    ]


def _get_row_limit(summary: "pd.DataFrame") -> int | None:
    return _TRUNCATED_ROWS if len(summary) > _MAX_ROWS else None


def _format_table(summary: "pd.DataFrame", padding: str) -> "pd.DataFrame":
    """Return the rows to display, with floating-point columns as aligned strings."""
    indices = np.arange(len(summary))
    if len(summary) > _MAX_ROWS:
        # One more than the limit, so that pandas truncates the table and marks the gap.
        indices = np.r_[: _TRUNCATED_ROWS // 2 + 1, -_TRUNCATED_ROWS // 2 : 0]
    visible = summary.take(indices)
    columns = [column.to_numpy() for _, column in visible.items()]
    rows = list_numeric_rows(summary, indices)
    cells = np.empty(visible.shape, object)
    for index, (name, values) in enumerate(zip(visible.columns, columns, strict=True)):
        if values.dtype.kind == "f":
            pairs = zip(values.tolist(), rows, strict=True)
            texts = [format_cell(name, value, row) for value, row in pairs]
            cells[:, index] = align_decimals(texts, padding)
        else:
            cells[:, index] = visible.iloc[:, index].astype(object)
    return pd.DataFrame(cells, visible.index, visible.columns, dtype=object)


def _build_footer(summary: "pd.DataFrame") -> list[str]:
    statistics = ", ".join(
        f"{name}={format_number(value, 6) if isinstance(value, float) else value}"
        for name, value in summary.attrs.get("statistics", {}).items()
    )
    return [line for line in (statistics, *summary.attrs.get("notes", ())) if line]


def _needs_index_names(index: "pd.Index") -> bool:
    """Return whether a `MultiIndex` has a level that is not text, such as a study's scenarios."""
    return any(level.inferred_type != "string" for level in getattr(index, "levels", ()))
