"""`Observations` from one data set of a stack: itself, its design, or resamples of its units."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.long_tables import select_table_rows
from jaxreg.data.observations import Observations, SourceRows
from jaxreg.numerics.stacks import compress_rows, copy_dataset, select_datasets


def find_kept_rows(data: Observations, index: int) -> Bool[np.ndarray, " n"]:
    """Return the rows of data set `index` that ``missing="drop"`` keeps in a single fit."""
    if data.long_rows is not None:
        return data.long_rows.rows[index] >= 0
    is_used, x, y = copy_dataset((data.used, data.x.values, data.y), index)
    if np.count_nonzero(~is_used) == data.n_dropped[index]:
        return is_used[0]
    # The user gave some rows a weight of 0, and a single fit keeps those.
    return np.isfinite(x[0]).all(axis=0) & np.isfinite(y[0])


def extract_observations(
    data: Observations, index: int, is_kept: Bool[np.ndarray, " n"]
) -> Observations:
    """Return the rows of data set `index` at which `is_kept` is true, as a single fit has them."""
    arrays = copy_dataset((data.x.values, data.x.inputs, data.y, data.sizes), index)
    values, inputs, y, sizes = compress_rows(arrays, is_kept)
    errors = copy_dataset(data.errors, index).select_rows(is_kept)
    if data.equal_noise and errors.weights is not None and (errors.weights == 1).all():
        errors = replace(errors, weights=None)
    groups = None
    group_labels = None
    if data.groups is not None and data.group_labels is not None:
        labeled = data
        rows = is_kept
        if data.long_rows is not None:
            # The stack of a long table only numbers the groups within each data set.
            labeled = data.long_rows.source
            rows = data.long_rows.rows[index, is_kept]
        assert labeled.groups is not None and labeled.group_labels is not None
        codes, groups = np.unique(labeled.groups[rows], return_inverse=True)
        group_labels = labeled.group_labels[codes]
    second_groups = None
    if data.second_groups is not None:
        second_groups = np.unique(data.second_groups[is_kept], return_inverse=True)[1]
    kept = is_kept
    source = data.source.select_rows(is_kept)
    if data.long_rows is None:
        table = _extract_table(data, index)
    else:
        # The padding is none of the user's rows.
        table = select_table_rows(data.long_rows.source, data.long_rows.rows[index, is_kept])
        kept = is_kept[is_kept]
        source = SourceRows(len(kept), None, groups)
    return replace(
        data,
        x=data.x._replace(values=values, inputs=inputs),
        y=y,
        errors=errors,
        unit_sigma=copy_dataset(data.unit_sigma, index),
        unit_weight=copy_dataset(data.unit_weight, index),
        groups=groups,
        group_labels=group_labels,
        second_groups=second_groups,
        kept=kept,
        source=source,
        n_dropped=copy_dataset(data.n_dropped, index),
        stacked=False,
        table=table,
        sizes=sizes,
        long_rows=None,
        axes=None,
    )


def select_stack(data: Observations, datasets: slice | Sequence[int] | np.ndarray) -> Observations:
    """Return the stack of only these `datasets`."""
    names = ("y", "errors", "unit_sigma", "unit_weight", "n_dropped", "sizes")
    selected: dict[str, Any] = {
        name: select_datasets(getattr(data, name), datasets) for name in names
    }
    values, inputs = select_datasets((data.x.values, data.x.inputs), datasets)
    x = data.x._replace(values=values, inputs=inputs)
    return replace(data, **selected, x=x, stacked=True, long_rows=None, axes=None)


def select_design(
    data: Observations, dataset: int, y: Float[np.ndarray, "count n"]
) -> Observations:
    """Return a stack that shares the design of one `dataset`, with each row of `y` as responses."""
    return replace(select_stack(data, [dataset]), y=y, kept=np.ones(y.shape[1], bool))


def select_units(
    data: Observations, dataset: int, indices: Int[np.ndarray, "count units"]
) -> Observations:
    """Return a stack of the rows, or groups, of one `dataset` that each row of `indices` lists.

    A stack shares its groups, so each is padded to the largest size with rows of weight 0.
    """
    data = select_design(data, dataset, data.y[[dataset]])
    rows = indices
    groups = None
    is_real_row = None
    if data.groups is not None:
        sizes = np.bincount(data.groups)
        order = np.argsort(data.groups, kind="stable")
        offsets = np.arange(sizes.max())
        members = order[(sizes.cumsum() - sizes)[:, None] + np.minimum(offsets, sizes[:, None] - 1)]
        rows = members[indices].reshape(len(indices), -1)
        groups = np.arange(len(sizes)).repeat(len(offsets))
        if sizes.min() < sizes.max():
            is_real_row = (offsets < sizes[:, None])[indices].reshape(rows.shape)

    def gather_rows(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values[0][..., rows], -2, 0).copy()

    x, y, errors, row_sizes = jax.tree.map(
        gather_rows, (data.x.values, data.y, data.errors, data.sizes)
    )
    if is_real_row is not None:
        weights = np.where(is_real_row, 1.0 if errors.weights is None else errors.weights, 0.0)
        errors = replace(errors, weights=weights)
    return replace(
        data,
        x=data.x._replace(values=x, inputs=None),
        y=y,
        errors=errors,
        sizes=row_sizes,
        groups=groups,
        kept=np.ones(rows.shape[1], bool),
        source_rows=rows,
    )


def count_resampled_rows(data: Observations) -> int:
    """Return how many rows a data set from `select_units` has."""
    if data.groups is None:
        return data.y.shape[1]
    return int((data.groups.max() + 1) * np.bincount(data.groups).max())


def _extract_table(data: Observations, index: int) -> object:
    """Return the user's table, in which a dict may have a row of a column for each data set."""
    if not isinstance(data.table, Mapping):
        return data.table
    stack_shapes = (data.y.shape, (1, data.y.shape[1]))
    return {
        name: copy_dataset(np.asarray(column), index)[0]
        if np.shape(column) in stack_shapes
        else column
        for name, column in data.table.items()
    }
