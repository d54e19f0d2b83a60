"""The `FoldFits` protocol: a model's fits to the training rows of each split."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.folds import Assignment
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import make_slices

_BLOCK_VALUES = 2**18
# With up to this many splits in a layer, evaluating all at every row is faster than gathering.
_MAX_DENSE_SPLITS = 20


class Influence(NamedTuple):
    """Diagnostics of each unit that leave-one-out omits."""

    leverage: Float[np.ndarray, "datasets units"]
    cooks_distance: Float[np.ndarray, "datasets units"]


class FoldFits(ABC):
    """The fits of all splits. One that failed is NaN throughout."""

    predicted_sd: Float[np.ndarray, "datasets layers n"] | None = None
    """The sd of each held-out observation, if the model predicts one."""
    held_fixed: tuple[str, ...] = ()
    """What these fits took from the full fit, beyond `Model.list_held_fixed`."""

    @property
    def has_unknown_level(self) -> Bool[np.ndarray, "datasets layers n"] | np.bool_:
        """Which rows a successful fit cannot predict, for want of their fixed effects."""
        return np.False_

    @property
    @abstractmethod
    def status(self) -> Int[np.ndarray, "datasets splits"]:
        """A `Status` code for each fit."""

    @property
    @abstractmethod
    def param_changes(self) -> Float[np.ndarray, "datasets p splits"]:
        """The parameters less those of the full fit."""

    @property
    @abstractmethod
    def predicted(self) -> Float[np.ndarray, "datasets layers n"]:
        """The prediction of each row by each split that holds it out."""

    @abstractmethod
    def compute_curves(
        self, x: np.ndarray, splits: np.ndarray
    ) -> Float[np.ndarray, "datasets m splits"]:
        """Evaluate the fits of some `splits` at the points `x`."""

    def compute_influence(self) -> Influence:
        """Return the diagnostics of each split, given that each omits one unit."""
        raise NotImplementedError(f"{type(self).__name__} does not leave out single units.")


def predict_held_out(
    compute_columns: Callable[[np.ndarray], Float[np.ndarray, "datasets p rows"]],
    x: Float[np.ndarray, "datasets d n"],
    coefficients: Float[np.ndarray, "datasets splits p"],
    assignment: Assignment,
) -> Float[np.ndarray, "datasets layers n"]:
    """Multiply each row's columns by the `coefficients` of the splits that hold it out."""
    dataset_count, _, p = coefficients.shape
    # A first row of NaN serves the entries that are not held out, whose split is -1.
    table = np.concatenate([np.full((dataset_count, 1, p), np.nan), coefficients], axis=1)
    row_splits = assignment.row_splits
    predicted = np.empty((dataset_count, *row_splits.shape[1:]))
    row_cost = dataset_count * max(p, _MAX_DENSE_SPLITS)
    with limit_blas_threads():
        for rows in make_slices(predicted.shape[-1], row_cost, _BLOCK_VALUES):
            columns = compute_columns(x[..., rows])
            layer_cost = row_cost * columns.shape[-1]
            for layers in make_slices(predicted.shape[1], layer_cost, _BLOCK_VALUES):
                indices = row_splits[:, layers, rows] + 1
                predicted[:, layers, rows] = _multiply_selected_rows(table, indices, columns)
    return predicted


def _multiply_selected_rows(
    table: Float[np.ndarray, "datasets splits p"],
    indices: Int[np.ndarray, "datasets layers rows"],
    columns: Float[np.ndarray, "datasets p rows"],
) -> Float[np.ndarray, "datasets layers rows"]:
    """Return the product of each of `columns` with the row of `table` at each of its `indices`."""
    first = indices.min()
    table = table[:, first : indices.max() + 1]
    dataset_count, split_count, _ = table.shape
    datasets = np.arange(dataset_count)[:, None, None]
    if split_count > _MAX_DENSE_SPLITS * indices.shape[1]:
        return np.einsum("dlnp,dpn->dln", table[datasets, indices - first], columns)
    row_count = columns.shape[-1]
    offsets = (split_count * datasets - first) * row_count + np.arange(row_count)
    return (table @ columns).take(indices * row_count + offsets)
