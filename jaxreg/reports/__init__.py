"""Summary tables with a title, statistics and notes, printed as text or as HTML."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxreg.numerics.stack_axes import StackAxes, Stacking
from jaxreg.reports.exports import export_latex, export_markdown
from jaxreg.reports.rendering import ERRORS_KEY, get_errors, render_html, render_text


class SummaryMixin:
    """Makes a result's `repr` and HTML display its `summary`."""

    def summary(self) -> "pd.DataFrame":
        """Return the result as a table."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._build_printed_table())

    def _repr_html_(self) -> str:
        return render_html(self._build_printed_table())

    def _build_printed_table(self) -> "pd.DataFrame":
        return self.summary()


def build_table(
    columns: Mapping[str, np.ndarray],
    labels: Sequence[Hashable],
    label_name: str | tuple[str, ...],
    stacked: Stacking,
) -> "pd.DataFrame":
    """Build a table from arrays of shape ``(datasets, labels)``. A stack adds an index level."""
    names = label_name if isinstance(label_name, tuple) else (label_name,)
    if len(names) > 1:
        index = pd.MultiIndex.from_tuples(cast("list[tuple[Hashable, ...]]", labels), names=names)
    else:
        index = _build_index(labels).rename(names[0])
    arrays = np.broadcast_arrays(*columns.values())
    if stacked:
        datasets, label_indices = np.divmod(np.arange(arrays[0].size), len(index))
        levels = [index.get_level_values(level)[label_indices] for level in range(len(names))]
        axis_names, axis_labels = _label_datasets(datasets, stacked)
        index = pd.MultiIndex.from_arrays([*axis_labels, *levels], names=[*axis_names, *names])
    return _build_data_frame(dict(zip(columns, arrays, strict=True)), index)


def build_dataset_index(dataset_count: int, stacked: Stacking) -> "pd.Index":
    """Build the index of a table that has one row for each data set of a stack."""
    names, labels = _label_datasets(np.arange(dataset_count), stacked)
    if len(names) == 1:
        return pd.Index(labels[0], name=names[0])
    return pd.MultiIndex.from_arrays(labels, names=names)


def _label_datasets(datasets: np.ndarray, stacked: Stacking) -> tuple[tuple[str, ...], list[Any]]:
    if isinstance(stacked, StackAxes):
        return stacked.names, stacked.get_labels(datasets)
    return ("dataset",), [datasets]


def build_series(values: Mapping[str, float], name: str) -> "pd.Series":
    """Build a Series called `name` from `values`, indexed by their keys."""
    index = _build_index(list(values))
    return pd.Series(np.array(list(values.values())), index, name=name, copy=False)


def build_level_series(
    values: np.ndarray, labels: "pd.Index", name: str, stacked: Stacking
) -> "pd.Series":
    """Build a Series from `values` ``(datasets, labels)``. A stack adds an index level."""
    index = labels
    if stacked:
        datasets, positions = np.divmod(np.arange(values.size), len(labels))
        axis_names, axis_labels = _label_datasets(datasets, stacked)
        levels = [labels.get_level_values(level)[positions] for level in range(labels.nlevels)]
        index = pd.MultiIndex.from_arrays(
            [*axis_labels, *levels], names=[*axis_names, *labels.names]
        )
    return pd.Series(values.ravel(), index.copy(), name=name, copy=True)


def append_columns(summary: "pd.DataFrame", columns: Mapping[str, np.ndarray]) -> "pd.DataFrame":
    """Return a numeric `summary` with more `columns`, each of shape ``(datasets, labels)``."""
    existing = dict(zip(summary.columns.tolist(), summary.to_numpy().T, strict=True))
    return _restore_summary(
        _build_data_frame(existing | dict(columns), summary.index), summary.attrs
    )


def build_summary(
    table: "pd.DataFrame",
    title: str,
    statistics: Mapping[str, object],
    notes: Sequence[str],
    errors: "pd.DataFrame | None" = None,
) -> "pd.DataFrame":
    """Return `table` as a summary, which stores its title and footer in ``attrs`` and prints them.

    `errors` has the same rows as `table`. Its columns, such as ``bias_mc_error``, set the
    printed precision of those of `table`, and are not printed themselves.
    """
    attrs: dict[Hashable, object] = {
        "title": title,
        "statistics": dict(statistics),
        "notes": list(notes),
    }
    return _restore_summary(table, attrs, errors)


def copy_table[Table: (pd.DataFrame, pd.Series)](table: Table) -> Table:
    """Copy `table`. Unlike pandas's method, this keeps a summary's title, notes and precision."""
    if isinstance(table, get_summary_type()):
        return cast(
            "Table", _restore_summary(table.copy(), deepcopy(table.attrs), get_errors(table))
        )
    return table.copy()


def _restore_summary(
    table: "pd.DataFrame", attrs: Mapping[Hashable, object], errors: "pd.DataFrame | None" = None
) -> "pd.DataFrame":
    summary = get_summary_type()(table)
    summary.attrs = attrs
    vars(summary)[ERRORS_KEY] = errors
    return summary


@cache
def get_summary_type() -> "type[pd.DataFrame]":
    """Return the class of summaries. It is created on first use, since pandas is slow to import."""

    class Summary(pd.DataFrame):
        def __repr__(self) -> str:
            return render_text(self)

        def _repr_html_(self) -> str:
            return render_html(self)

        def to_latex(self, *args: Any, **options: Any) -> Any:
            """As in pandas, but with each estimate and its error as ``$2903.1 \\pm 0.6$``."""
            return export_latex(self, *args, **options)

        def to_markdown(self, *args: Any, **options: Any) -> Any:
            """As in pandas, but with each estimate and its error as ``2903.1 ± 0.6``."""
            return export_markdown(self, *args, **options)

        def __reduce__(self) -> tuple[Callable[..., pd.DataFrame], tuple[object, ...]]:
            return _restore_summary, (pd.DataFrame(self), self.attrs, get_errors(self))

    return Summary


def _build_data_frame(columns: Mapping[str, np.ndarray], index: "pd.Index") -> "pd.DataFrame":
    arrays = [values.ravel() for values in columns.values()]
    if all(values.dtype.kind in "iuf" for values in arrays):
        return pd.DataFrame(np.array(arrays).T, index, _build_index(list(columns)), copy=False)
    table = pd.DataFrame(dict(enumerate(arrays)), index, copy=False)
    table.columns = _build_index(list(columns))
    return table


def _build_index(labels: Sequence[Hashable]) -> "pd.Index":
    if isinstance(labels, list | tuple) and all(type(label) is str for label in labels):
        return _build_text_index(tuple(labels)).copy(deep=True)
    return pd.Index(
        labels if isinstance(labels, range | np.ndarray) else list(labels), tupleize_cols=False
    )


@lru_cache(maxsize=64)
def _build_text_index(labels: tuple[Hashable, ...]) -> "pd.Index":
    # Cached, because building a string index takes as long as a small fit.
    return pd.Index(labels)
