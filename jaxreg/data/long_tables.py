"""A long table, with a level for each row, as the data of a global fit or as stacks."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from jaxreg.data.columns import Table, get_column, get_column_names, is_table
from jaxreg.data.error_bars import normalize_weights
from jaxreg.data.levels import LevelEncoder
from jaxreg.data.observations import LongRows, Observations, SourceRows
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.numerics.stack_axes import StackAxes

# A stack is padded to at most this many times its rows, unless it is small anyway.
_MAX_PADDING_RATIO = 3
_SMALL_STACK_VALUES = 2**17


def get_row_levels(data: Observations) -> Int[np.ndarray, " n"]:
    """Return the index of the level of each row of `data`, which was read with `by`."""
    assert data.levels is not None
    return data.levels.codes if data.source.rows is None else data.levels.codes[data.source.rows]


def find_unit_strata(data: Observations) -> Int[np.ndarray, " units"]:
    """Number the units of a global fit so that resampling within each number keeps every level.

    A row's stratum is its level, and that of a group is the set of levels that it has.
    """
    codes = get_row_levels(data)
    if data.groups is None:
        return codes
    level_sets: list[set[int]] = [set() for _ in range(data.groups.max() + 1)]
    pairs = np.unique(np.stack([data.groups, codes])[:, data.used[0]], axis=1)
    for group, level in pairs.T.tolist():
        level_sets[group].add(level)
    strata: dict[frozenset[int], int] = {}
    return np.array([strata.setdefault(frozenset(levels), len(strata)) for levels in level_sets])


def append_level_column(data: Observations) -> Observations:
    """Return the data of a global fit, whose last predictor is the index of each row's level."""
    assert data.levels is not None
    numeric = data.x._replace(values=data.x.values[..., :0].copy(), has_user_names=True)
    x = LevelEncoder(data.levels, numeric).append_codes(data.x, get_row_levels(data))
    errors = data.errors
    if isinstance(errors, ErrorsInX):
        errors = replace(errors, x_sd=np.pad(errors.x_sd, ((0, 0), (0, 1), (0, 0))))
    return replace(data, x=x, errors=errors)


def remove_level_column(data: Observations) -> Observations:
    """Invert `append_level_column`."""
    assert isinstance(data.x.formula, LevelEncoder)
    errors = data.errors
    if isinstance(errors, ErrorsInX):
        errors = replace(errors, x_sd=errors.x_sd[:, :-1])
    x = data.x.formula.numeric._replace(values=data.x.values[:, :-1])
    return replace(data, x=x, errors=errors)


def partition_levels(
    row_counts: Int[np.ndarray, " levels"], allows_padding: bool = True
) -> list[np.ndarray]:
    """Divide the levels into sets whose stacks need little padding, from the longest rows down."""
    order = np.argsort(-row_counts, kind="stable")
    parts = []
    while len(order):
        counts = row_counts[order]
        padded_totals = counts[0] * np.arange(1, len(order) + 1)
        if allows_padding:
            max_totals = np.maximum(_MAX_PADDING_RATIO * counts.cumsum(), _SMALL_STACK_VALUES)
        else:
            max_totals = counts.cumsum()
        size = np.count_nonzero(padded_totals <= max_totals)
        parts.append(np.sort(order[:size]))
        order = order[size:]
    return parts


def build_row_table(
    codes: Int[np.ndarray, " n"], levels: np.ndarray, groups: np.ndarray | None = None
) -> tuple[Int[np.ndarray, "levels width"], Int[np.ndarray, " width"] | None]:
    """List the rows of each of the sorted `levels`, in their order, padded with -1.

    The data sets of a stack share their groups. So with `groups`, each level's first group fills
    the same columns, as does its second; and the group of each column is returned too.
    """
    rows = np.flatnonzero(np.isin(codes, levels))
    datasets = np.searchsorted(levels, codes[rows])
    cells = datasets
    cell_groups = np.zeros(0, int)
    if groups is not None:
        group_count = groups.max() + 1
        pairs, cells = np.unique(datasets * group_count + groups[rows], return_inverse=True)
        cell_groups = _rank_within(pairs // group_count)
    columns = _rank_within(cells)
    column_groups = None
    width = columns.max(initial=0) + 1
    if groups is not None:
        widths = np.ones(cell_groups.max(initial=0) + 1, int)
        np.maximum.at(widths, cell_groups, np.bincount(cells))
        columns = columns + (widths.cumsum() - widths)[cell_groups[cells]]
        column_groups = np.arange(len(widths)).repeat(widths)
        width = len(column_groups)
    table = np.full((len(levels), width), -1)
    table[datasets, columns] = rows
    return table, column_groups


def fill_row_table(table: Int[np.ndarray, "levels width"]) -> np.ndarray:
    """Replace each -1 by a row of the same level, or by row 0 if the level has none."""
    return np.where(table < 0, np.maximum(table.max(axis=-1, keepdims=True), 0), table)


def _rank_within(codes: np.ndarray) -> np.ndarray:
    """Return how many earlier entries of `codes` equal each one."""
    order = np.argsort(codes, kind="stable")
    counts = np.bincount(codes)
    ranks = np.empty(len(codes), int)
    ranks[order] = np.arange(len(codes)) - (counts.cumsum() - counts).repeat(counts)
    return ranks


def stack_levels(data: Observations, levels: np.ndarray) -> Observations:
    """Return a stack with a data set for each of the sorted `levels` of the single `data`."""
    assert data.levels is not None
    if not data.errors.is_independent:
        raise ValueError(
            "`cov` relates the rows of different levels of `by`, so they cannot be fitted "
            "separately. Pass `y` as (datasets, n), with a `cov` for each data set."
        )
    table, groups = build_row_table(get_row_levels(data), levels, data.groups)
    rows = fill_row_table(table)

    def gather_rows(values: np.ndarray) -> np.ndarray:
        stack = np.moveaxis(values[0][..., rows], -2, 0)
        # Data sets that share an array also share the work on it.
        return np.ascontiguousarray(stack[:1] if (stack == stack[:1]).all() else stack)

    precision = np.ones((1, 1)) if data.weights is None else gather_rows(data.weights)
    is_padding = table < 0 if (table < 0).any() else np.zeros((1, table.shape[1]), bool)
    weights, unit = normalize_weights(precision, is_padding)
    errors = replace(data.errors, weights=weights)
    if isinstance(errors, ErrorsInX):
        errors = replace(errors, x_sd=gather_rows(errors.x_sd))
    labels = data.levels.labels[levels]
    x = data.x._replace(
        values=gather_rows(data.x.values),
        inputs=None if data.x.inputs is None else gather_rows(data.x.inputs),
        row_index=None,
        dataset_index=labels,
    )
    input_counts = np.bincount(data.levels.codes + 1, minlength=len(data.levels.labels) + 1)[1:]
    width = table.shape[1]
    second_groups = None
    if data.second_groups is not None:
        (level_rows,) = rows
        second_groups = np.unique(data.second_groups[level_rows], return_inverse=True)[1]
    return replace(
        data,
        x=x,
        y=data.y[0, rows],
        errors=errors,
        unit_sigma=None if data.unit_sigma is None else data.unit_sigma / np.sqrt(unit),
        unit_weight=None if data.unit_weight is None else data.unit_weight * unit,
        groups=groups,
        group_labels=None if groups is None else np.arange(groups[-1] + 1),
        second_groups=second_groups,
        kept=np.ones(width, bool),
        source=SourceRows(width, None, groups),
        n_dropped=input_counts[levels] - (table >= 0).sum(axis=-1),
        stacked=True,
        row_index=None,
        table=select_table_rows(data, rows),
        sizes=None if data.sizes is None else gather_rows(data.sizes),
        levels=None,
        long_rows=LongRows(data, levels, table),
        axes=StackAxes((data.levels.name,), (labels,)),
    )


def select_table_rows(data: Observations, rows: np.ndarray) -> Table:
    """Return the user's table at the `rows` of `data`, which may have any shape."""
    if not is_table(data.table):
        return None
    return _RowSelection(data.table, rows if data.source.rows is None else data.source.rows[rows])


@dataclass(frozen=True, eq=False)
class _RowSelection(Mapping[Hashable, np.ndarray]):
    """A table that copies a column only when it is read."""

    table: Table
    rows: np.ndarray

    def __getitem__(self, name: Hashable) -> np.ndarray:
        if name not in get_column_names(self.table):
            raise KeyError(name)
        return np.asarray(get_column(self.table, name, "data"))[self.rows]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(get_column_names(self.table))

    def __len__(self) -> int:
        return len(get_column_names(self.table))
