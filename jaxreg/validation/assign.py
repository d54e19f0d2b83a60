"""Parsing of `splits`: a jaxreg splitter, a scikit-learn splitter, or lists of row indices."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data.folds import VALIDATION_REMEDY, Assignment, Folds, TrainingTable
from jaxreg.data.long_tables import get_row_levels
from jaxreg.data.observations import Observations
from jaxreg.numerics.stacks import sum_by_group
from jaxreg.splits import Splitter

type _SplitRows = Sequence[np.ndarray | Sequence[int]]


def assign_splits(splits: Any, data: Observations, key: np.ndarray) -> tuple[Assignment, str]:
    """Return the assignment of the units of `data` to `splits`, and a display name for it."""
    data.check_one_way("Cross-validation", VALIDATION_REMEDY)
    if isinstance(splits, Splitter):
        return _assign_from_splitter(splits, data, np.random.default_rng(key)), repr(splits)
    if hasattr(splits, "get_n_splits") and not isinstance(splits, type):
        with warnings.catch_warnings():
            # A splitter that ignores groups gets a clearer error below.
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            pairs = splits.split(data.x.drop_absorbed().values[0].T, data.y[0], data.groups)
            pairs = _check_row_ranges(pairs, data)
            assignment = _assign_from_rows(pairs, data, np.ones(data.y.shape[1], bool))
        return assignment, type(splits).__name__
    if isinstance(splits, Iterable) and not isinstance(splits, str):
        return _assign_from_rows(splits, data, data.kept), "Given splits"
    raise TypeError(
        "`splits` must be a splitter, such as `jaxreg.splits.KFold(5)` or one of scikit-learn's, "
        f"or a list of (train, test) row numbers; got {splits!r}."
    )


def _assign_from_splitter(
    splitter: Splitter, data: Observations, rng: np.random.Generator
) -> Assignment:
    unit_count = data.unit_sizes.shape[1]
    folds = splitter.make_folds(unit_count, rng)
    positions = None
    if not len(folds.split_indices):
        raise ValueError(f"{splitter!r} held nothing out. Use more repeats.")
    if splitter.is_random and data.levels is not None and data.groups is None:
        folds = _stratify_folds(folds, get_row_levels(data), rng)
    elif splitter.is_random and len(data.y) > 1:
        positions = rng.permuted(np.tile(np.arange(unit_count), (len(data.y), 1)), axis=1)
    elif data.groups is not None:
        first_rows = np.unique(data.groups, return_index=True)[1]
        positions = np.argsort(np.argsort(first_rows))[None]
    return Assignment(folds, data, positions)


def _stratify_folds(folds: Folds, levels: np.ndarray, rng: np.random.Generator) -> Folds:
    """Spread each level evenly over the splits, if they are partitions that train on the rest."""
    if folds.training is not None or len(folds.split_indices) % folds.n_positions:
        return folds
    positions = folds.held_out_positions.reshape(-1, folds.n_positions).copy()
    if (np.sort(positions) != np.arange(folds.n_positions)).any():
        return folds
    ranks = np.arange(len(folds.split_indices)) - folds.entry_offsets[folds.split_indices]
    for partition, partition_ranks in zip(positions, ranks.reshape(positions.shape), strict=True):
        # Entries in this order cycle through the splits, and the rows follow level by level.
        rows = np.lexsort((rng.random(len(levels)), levels))
        partition[np.argsort(partition_ranks, kind="stable")] = rows
    return replace(folds, held_out_positions=positions.ravel())


def _check_row_ranges(pairs: Iterable[_SplitRows], data: Observations) -> Iterator[_SplitRows]:
    for pair in pairs:
        if max(np.max(rows, initial=0) for rows in pair) >= data.y.shape[1]:
            raise ValueError(
                f"The splitter was made for more than the fit's {data.y.shape[1]} rows. If rows "
                "were dropped as missing, pass `list(splitter.split(...))` of the original rows."
            )
        yield pair


def _assign_from_rows(
    pairs: Iterable[_SplitRows], data: Observations, kept: np.ndarray
) -> Assignment:
    held_out = []
    explicit_counts = {}
    for split_index, pair in enumerate(pairs):
        if not hasattr(pair, "__len__") or len(pair) != 2 or np.ndim(pair[0]) != 1:
            raise ValueError("`splits` needs a list of (train, test) pairs, even for one split.")
        train, test = (_count_units(rows, data, kept, split_index) for rows in pair)
        if not train.any() or not test.any():
            raise ValueError(
                f"Split {split_index} has no {'test' if train.any() else 'training'} rows."
            )
        if (train * test).any():
            raise ValueError(f"Split {split_index} trains on rows that it also holds out.")
        held_out.append(np.flatnonzero(test))
        if (train != (test == 0)).any():
            explicit_counts[split_index] = train.astype(np.min_scalar_type(train.max()))
    if not held_out:
        raise ValueError("`splits` is empty. A generator can be used only once; pass a list.")

    split = np.repeat(np.arange(len(held_out)), [len(units) for units in held_out])
    unit_count = data.y.shape[1] if data.groups is None else int(data.groups.max()) + 1
    folds = Folds(len(held_out), unit_count, split, np.concatenate(held_out))
    if not explicit_counts:
        return Assignment(folds, data)
    dtype = np.result_type(*{counts.dtype for counts in explicit_counts.values()})
    table = folds.get_training_counts(np.arange(folds.n_splits)).astype(dtype)
    for split_index, counts in explicit_counts.items():
        table[split_index] = counts
    return Assignment(replace(folds, training=TrainingTable(table)), data)


def _count_units(
    rows: ArrayLike, data: Observations, kept: np.ndarray, split_index: int
) -> np.ndarray:
    rows = np.asarray(rows)
    n = len(kept)
    if rows.dtype == bool and rows.shape == (n,):
        rows = np.flatnonzero(rows)
    if rows.size and (
        rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n
    ):
        raise ValueError(
            f"Split {split_index} must hold row numbers from 0 to {n - 1}, or masks of {n} rows."
        )
    counts = np.bincount(rows.astype(int), minlength=n)[kept]
    if data.groups is None:
        return counts
    by_group = sum_by_group(counts, data.groups) / np.bincount(data.groups)
    is_group_divided = by_group[data.groups] != counts
    if is_group_divided.any() and data.group_labels is not None:
        label = data.group_labels[data.groups[is_group_divided][0]]
        raise ValueError(
            f"Split {split_index} divides the group {label}. Use "
            "a splitter from `jaxreg.splits`, or one that keeps groups whole, such as `GroupKFold`."
        )
    return by_group.astype(int)
