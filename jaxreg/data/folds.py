"""Splits into training and held-out units, and their assignment to a fit's data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_size
from jaxreg.data.split_samplers import HeldOutSampler, PermutedSampler, RangeSampler, TableSampler
from jaxreg.engine.padding import compute_padded_size, pad_indices, pad_rows
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.numerics.stacks import get_dataset, make_slices, select_datasets

VALIDATION_REMEDY = "To hold out the groups of one column, fit with only that as `groups`."


class TrainingCounts(ABC):
    """How often each split trains on each position, where that is not once for all the rest."""

    @abstractmethod
    def get_counts(self, splits: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the counts, with axes over `splits` and `positions`."""

    @abstractmethod
    def make_sampler(self, position_count: int) -> ReplicateSampler:
        """Return the sampler that builds a split's counts on the device."""


@dataclass(frozen=True, eq=False)
class TrainingTable(TrainingCounts):
    """Arbitrary counts."""

    table: Int[np.ndarray, "splits positions"]

    def get_counts(self, splits: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.table[np.ix_(splits, positions)]

    def make_sampler(self, position_count: int) -> TableSampler:
        return TableSampler(pad_rows(pad_rows(self.table[None]), None, axis=1))


@dataclass(frozen=True, eq=False)
class TrainingRanges(TrainingCounts):
    """Each split trains once on ``range(start, stop)``."""

    starts: Int[np.ndarray, " splits"]
    stops: Int[np.ndarray, " splits"]

    def get_counts(self, splits: np.ndarray, positions: np.ndarray) -> np.ndarray:
        is_training = positions >= self.starts[splits, None]
        is_training &= positions < self.stops[splits, None]
        return is_training.view(np.uint8)

    def make_sampler(self, position_count: int) -> RangeSampler:
        starts = pad_rows(self.starts[None], None)
        stops = pad_rows(self.stops[None], None)
        return RangeSampler(starts, stops, compute_padded_size(position_count))


@dataclass(frozen=True, eq=False)
class Folds:
    """Splits of the positions ``range(n_positions)``, to which an `Assignment` maps units.

    For each entry j, split ``split_indices[j]`` holds out position ``held_out_positions[j]``.
    """

    n_splits: int
    n_positions: int
    split_indices: Int[np.ndarray, " entries"]
    """In increasing order."""
    held_out_positions: Int[np.ndarray, " entries"]
    training: TrainingCounts | None = None
    """None means a count of 1 wherever a position is not held out."""

    @classmethod
    def from_held_out(cls, held_out: Int[np.ndarray, "splits m"], n_positions: int) -> "Folds":
        """Make one split for each row of positions in `held_out`."""
        n_splits, m = held_out.shape
        return cls(n_splits, n_positions, np.repeat(np.arange(n_splits), m), held_out.ravel())

    @cached_property
    def entry_offsets(self) -> Int[np.ndarray, " splits+1"]:
        """The index of each split's first entry, followed by the number of entries."""
        return np.searchsorted(self.split_indices, np.arange(self.n_splits + 1))

    @cached_property
    def layers(self) -> Int[np.ndarray, "layers positions"]:
        """The split that holds each position out for the first time, the second, ...; or -1."""
        if (layers := self._stack_partitions()) is not None:
            return layers
        held_out_counts = np.bincount(self.held_out_positions, minlength=self.n_positions)
        layer_count = int(held_out_counts.max())
        check_size(layer_count * self.n_positions, "The held-out predictions", "Use fewer splits.")
        layers = np.full((self.n_positions, layer_count), -1)
        positions = self.held_out_positions.astype(np.min_scalar_type(self.n_positions))
        order = np.argsort(positions, kind="stable")
        layers[np.arange(layer_count) < held_out_counts[:, None]] = self.split_indices[order]
        return np.ascontiguousarray(layers.T)

    def _stack_partitions(self) -> Int[np.ndarray, "layers positions"] | None:
        """Return `layers` without sorting, if the entries are a sequence of permutations."""
        if len(self.split_indices) % self.n_positions:
            return None
        positions = self.held_out_positions.reshape(-1, self.n_positions)
        offsets = self.n_positions * np.arange(len(positions))
        layers = np.full(positions.size, -1)
        layers[(positions + offsets[:, None]).ravel()] = self.split_indices
        return layers.reshape(positions.shape) if layers.min() >= 0 else None

    @cached_property
    def max_omitted_count(self) -> int:
        """The largest number of positions with a training count of 0 in any one split."""
        splits = np.arange(self.n_splits)
        blocks = (
            self.get_training_counts(splits[split_slice])
            for split_slice in make_slices(self.n_splits, self.n_positions)
        )
        return max(int((counts == 0).sum(axis=-1).max()) for counts in blocks)

    def get_training_counts(
        self, splits: np.ndarray, positions: np.ndarray | None = None
    ) -> np.ndarray:
        """Return how often `splits` train on each of the distinct `positions`, by default all."""
        positions = np.arange(self.n_positions) if positions is None else positions
        if self.training is not None:
            return self.training.get_counts(splits, positions)
        offsets = self.entry_offsets[splits]
        sizes = self.entry_offsets[splits + 1] - offsets
        rows = np.repeat(np.arange(len(splits)), sizes)
        entries = np.arange(len(rows)) + (offsets - np.cumsum(sizes) + sizes)[rows]
        # Entries that are not in `positions` are written to an extra column, which is dropped.
        columns = np.full(self.n_positions, len(positions))
        columns[positions] = np.arange(len(positions))
        counts = np.ones((len(splits), len(positions) + 1), np.uint8)
        counts.ravel()[rows * counts.shape[1] + columns[self.held_out_positions[entries]]] = 0
        return counts[:, :-1]

    def make_sampler(self) -> ReplicateSampler:
        """Return the sampler that builds a split's training counts on the device."""
        if self.training is not None:
            return self.training.make_sampler(self.n_positions)
        return HeldOutSampler.from_entries(
            self.held_out_positions, self.entry_offsets, self.n_positions
        )


def find_omitted_rows(counts: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices along the last axis where `counts` is 0, padded to `max_count` with -1."""
    rows = np.argsort(counts > 0, axis=-1, kind="stable")[..., :max_count]
    return np.where(np.take_along_axis(counts, rows, axis=-1) > 0, -1, rows)


@dataclass(frozen=True, eq=False)
class Assignment:
    """Folds applied to a fit's units."""

    folds: Folds
    data: Observations
    unit_positions: Int[np.ndarray, "datasets units"] | None = None
    """Each data set's permutation from units to positions in `folds`. None is the identity."""

    @classmethod
    def make_leave_one_out(cls, data: Observations) -> "Assignment":
        """Make one split for each unit of `data`, which holds out only that unit."""
        data.check_one_way("Leave-one-out", VALIDATION_REMEDY)
        unit_count = data.y.shape[1] if data.groups is None else data.unit_sizes.shape[1]
        indices = np.arange(unit_count)
        return cls(Folds(unit_count, unit_count, indices, indices), data)

    @cached_property
    def row_splits(self) -> Int[np.ndarray, "datasets layers n"]:
        """The splits that hold out each row, or -1."""
        layers = self.folds.layers
        if self.unit_positions is None:
            unit_splits = layers[None]
        else:
            unit_splits = layers[:, self.unit_positions].swapaxes(0, 1)
        return unit_splits if self.data.groups is None else unit_splits[..., self.data.groups]

    def make_sampler(self) -> ReplicateSampler:
        """Return the sampler that builds a split's training count of each unit on the device."""
        sampler = self.folds.make_sampler()
        if self.unit_positions is None:
            return sampler
        return PermutedSampler(sampler, pad_indices(self.unit_positions))

    def get_row_counts(self, datasets: np.ndarray, splits: np.ndarray) -> Float[np.ndarray, "m n"]:
        """Return the training count of each row, for each pair from `datasets` and `splits`."""
        counts = self.folds.get_training_counts(splits).astype(float)
        if self.unit_positions is not None:
            positions = select_datasets(self.unit_positions, datasets)
            counts = np.take_along_axis(counts, positions, axis=-1)
        return counts if self.data.groups is None else counts[:, self.data.groups]

    @cached_property
    def outside(self) -> Bool[np.ndarray, "datasets layers n"]:
        """Whether any predictor of a held-out row is outside its split's training range."""
        stacks = self.data.x.variables, self.data.used, self.row_splits
        outside = np.zeros((max(map(len, stacks)), *self.row_splits.shape[1:]), bool)
        for dataset, is_outside in enumerate(outside):
            columns, is_used, splits = get_dataset(stacks, dataset)
            for values in (*columns, *-columns):
                minima = self._compute_training_minima(dataset, np.where(is_used, values, np.inf))
                is_outside |= (values < minima[splits]) & (splits >= 0)
        return outside

    def _compute_training_minima(
        self, dataset: int, values: np.ndarray
    ) -> Float[np.ndarray, " splits"]:
        """Return the minimum of `values` over each split's training rows of `dataset`."""
        folds = self.folds
        positions = np.arange(len(values)) if self.data.groups is None else self.data.groups
        if self.unit_positions is not None:
            positions = get_dataset(self.unit_positions, dataset)[positions]
        minima = np.full(folds.n_positions, np.inf)
        np.minimum.at(minima, positions, values)
        # A split that holds out m positions and trains on the rest has one of the lowest m + 1.
        candidate_count = (
            folds.n_positions if folds.training else np.diff(folds.entry_offsets).max() + 1
        )
        partition_index = min(candidate_count, folds.n_positions) - 1
        candidates = np.argpartition(minima, partition_index)[:candidate_count]
        splits = np.arange(folds.n_splits)
        blocks = (
            folds.get_training_counts(splits[split_slice], candidates)
            for split_slice in make_slices(len(splits), candidate_count)
        )
        return np.concatenate(
            [np.where(counts > 0, minima[candidates], np.inf).min(1) for counts in blocks]
        )
