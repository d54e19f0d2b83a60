"""The argument `groups`: one label for each row, or the names of one or two columns."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxreg.data.columns import (
    Column,
    Table,
    encode_labels,
    factorize_codes,
    format_truncated_list,
    get_column_names,
    is_table,
)
from jaxreg.data.text import check_distinct_labels


class Grouping(NamedTuple):
    """Each row's index among the sorted `labels`, or -1 where its label is missing."""

    codes: Int[np.ndarray, " n"]
    labels: np.ndarray
    name: str
    """The argument or column, as error messages refer to it."""

    @classmethod
    def from_column(cls, values: Column, name: str, row_count: int) -> Self:
        """Encode `values`, which must hold `row_count` labels."""
        codes, labels = encode_labels(values, name, row_count)
        if labels.dtype.kind in "OUST":
            check_distinct_labels(labels.tolist(), name)
        return cls(codes, labels, name)

    def select_rows(self, is_kept: Bool[np.ndarray, " n"]) -> Self:
        """Return the rows where `is_kept` is true, with no unused label and no code of -1."""
        codes = self.codes[is_kept]
        # A row with no label has weight 0, so it can join any group.
        codes, used_codes = factorize_codes(np.where(codes < 0, codes.max(), codes))
        return self._replace(codes=codes, labels=self.labels[used_codes])


def remove_nested_grouping(
    groupings: list[Grouping], is_used: Bool[np.ndarray, " n"]
) -> list[Grouping]:
    """Of two `groupings` that are nested in the rows `is_used`, return only the coarser."""
    if len(groupings) < 2:
        return groupings
    for outer, inner in (groupings, groupings[::-1]):
        if is_nested(inner.codes[is_used], outer.codes[is_used]):
            return [outer]
    return groupings


def split_groups(groups: Column, table: Table) -> tuple[Column, Column]:
    """Return the first grouping, and the second or None."""
    if _holds_several_columns(groups):
        raise ValueError(
            "`groups` holds several columns. To cluster by two, put them in `data` and pass "
            'their names, as in `groups=["firm", "year"]`.'
        )
    if not _lists_column_names(groups, table):
        return groups, None
    names = list(dict.fromkeys(groups))
    if len(names) > 2:
        raise ValueError(
            f"`groups` names {len(names)} columns ({format_truncated_list(names)}); clustering is "
            "by one or two."
        )
    return names[0], names[1] if len(names) == 2 else None


def _holds_several_columns(groups: Column) -> bool:
    if isinstance(groups, list | tuple):
        return len(groups) == 2 and all(np.ndim(item) == 1 and len(item) > 2 for item in groups)
    return np.ndim(groups) == 2 and np.shape(groups)[1] == 2


def _lists_column_names(groups: Column, table: Table) -> bool:
    """Return whether `groups` is a list of column names, as opposed to a label for each row."""
    if not (isinstance(groups, list | tuple) and groups and is_table(table)):
        return False
    if not all(isinstance(name, str) for name in groups):
        return False
    names: set[Hashable] = set(get_column_names(table))
    row_count = np.shape(table[next(iter(names))])[-1:] if names else ()
    return (len(groups),) != row_count and (len(groups) <= 2 or names.issuperset(groups))


def is_nested(inner: Int[np.ndarray, " n"], outer: Int[np.ndarray, " n"]) -> bool:
    """Return whether all rows that share a code in `inner` also share one in `outer`."""
    outer_by_inner = np.empty(inner.max() + 1, outer.dtype)
    outer_by_inner[inner] = outer
    return np.array_equal(outer_by_inner[inner], outer)
