"""The columns that a fit read, before any formula, and its predictors where they are changed."""

__lazy_modules__ = ["pandas", "jaxreg.data.variables"]

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxreg.data.columns import format_truncated_list, get_names_by_text
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import ColumnRole, Predictors
from jaxreg.data.variables import read_variable
from jaxreg.numerics.stacks import divide, select_datasets

type Rows = slice | np.ndarray


@dataclass(frozen=True, eq=False)
class Inputs:
    """A label is held as its level's index. An unused row repeats a used one, with weight 0."""

    fitted: Predictors
    roles: dict[str, ColumnRole]
    values: Float[np.ndarray, "datasets columns n"]
    design: Float[np.ndarray, "datasets d n"]
    """The predictors that `values` give."""
    weights: Float[np.ndarray, "datasets n"]
    """Each row's share of an average, which follows its trials or exposure."""
    absorbed_names: tuple[str, ...]
    """The columns of absorbed effects, whose level codes `fitted` and `design` leave out."""

    @classmethod
    def from_observations(cls, data: Observations) -> Self:
        """Read the inputs of the fit to `data`."""
        x = data.x
        absorbed_names = []
        if x.formula is not None:
            all_labels = x.formula.absorbed_labels.values()
            absorbed_names = [str(name) for labels in all_labels for name in labels.names]
            x = x.drop_absorbed()._replace(formula=x.formula.drop_absorbed())
        roles = {name: x.describe_column(name) for name in x.input_names}
        values = x.variables
        if any(role.levels is not None for role in roles.values()):
            columns = [
                values[:, index] if role.levels is None else _read_codes(data, name, role)
                for index, (name, role) in enumerate(roles.items())
            ]
            values = np.stack(np.broadcast_arrays(*columns), axis=1, dtype=float)
        sizes = np.where(data.used, data.row_sizes, 0)
        weights = divide(sizes, sizes.sum(axis=-1, keepdims=True))
        values, design = (_fill_rows(array, data.used) for array in (values, x.values))
        return cls(x, roles, values, design, weights, tuple(dict.fromkeys(absorbed_names)))

    @property
    def names(self) -> tuple[str, ...]:
        """The columns, in the order of `values`."""
        return tuple(self.roles)

    def check_names(self, names: str | Sequence[str], argument: str) -> tuple[str, ...]:
        """Return `names` without repeats, or raise if one is not a column of the fit."""
        names = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
        if unknown := [name for name in names if name not in self.roles]:
            raise ValueError(
                f"`{argument}` names {unknown[0]!r}, which is not a predictor column of the fit. "
                f"Those are {format_truncated_list(list(map(repr, self.names)), 20)}."
            )
        return names

    def get_column(self, name: str) -> Float[np.ndarray, "datasets n"]:
        """Return the values of the column `name`."""
        return self.values[:, self.names.index(name)]

    def list_levels(self, name: str) -> dict[object, float] | None:
        """Map each level of a discrete column to its value. A column with a slope gives None."""
        role = self.roles[name]
        if role.levels is not None:
            return {level: float(code) for code, level in enumerate(role.levels.tolist())}
        if role.is_boolean:
            return {False: 0.0, True: 1.0}
        if "category" not in role.uses and role.uses != {"comparison"}:
            return None
        values = np.unique(self.get_column(name)).tolist()
        if "category" not in role.uses and len(values) > 2:
            return None
        return {int(value) if value.is_integer() else value: value for value in values}

    def build_table(self, values: Float[np.ndarray, "datasets columns m"]) -> dict[str, object]:
        """Return `values` as a user's table, with labels, and with each data set's rows in turn."""
        columns = values.swapaxes(0, 1).reshape(len(self.roles), -1)
        return {
            name: column
            if role.levels is None
            else pd.Categorical.from_codes(cast("Sequence[int]", column.astype(int)), role.levels)
            for (name, role), column in zip(self.roles.items(), columns, strict=True)
        }

    def change_rows(self, changes: Mapping[str, np.ndarray | float], rows: Rows) -> np.ndarray:
        """Return the `values` of `rows`, with the columns in `changes` replaced."""
        values = self.values[..., rows]
        dataset_count = max([len(values), *(len(np.atleast_2d(v)) for v in changes.values())])
        values = np.array(np.broadcast_to(values, (dataset_count, *values.shape[1:])))
        for name, column in changes.items():
            values[:, self.names.index(name)] = column
        return values

    def encode_rows(self, changes: Mapping[str, np.ndarray | float], rows: Rows) -> Predictors:
        """Return the predictors for `change_rows`."""
        return self.encode_values(self.change_rows(changes, rows))

    def encode_values(self, values: Float[np.ndarray, "datasets columns m"]) -> Predictors:
        """Return the predictors for any `values`, which are not checked for being finite."""
        if (formula := self.fitted.formula) is None:
            return self.fitted._replace(values=values, row_index=None)
        points = formula.encode_table(self.build_table(values))
        return split_points(points, len(values))

    def select_datasets(self, datasets: slice) -> Self:
        """Return the inputs of the slice `datasets` of the stack."""
        values, design, weights = select_datasets(
            (self.values, self.design, self.weights), datasets
        )
        return replace(self, values=values, design=design, weights=weights)


def split_points(points: Predictors, dataset_count: int) -> Predictors:
    """Divide `points`, which list those of each data set in turn, into a stack."""
    return points._replace(
        values=split_rows(points.values, dataset_count),
        inputs=None if points.inputs is None else split_rows(points.inputs, dataset_count),
    )


def split_rows(
    values: Float[np.ndarray, "1 k all"], dataset_count: int
) -> Float[np.ndarray, "datasets k m"]:
    """Divide the last axis of `values` equally among `dataset_count` data sets."""
    _, column_count, row_count = values.shape
    return values[0].reshape(column_count, dataset_count, row_count // dataset_count).swapaxes(0, 1)


def _read_codes(data: Observations, name: str, role: ColumnRole) -> np.ndarray:
    assert role.levels is not None
    if role.is_untransformed:
        return data.x.values[:, role.design_indices[0]]
    column = data.table[get_names_by_text(data.table)[name]]
    # A stack from a long table has a row of labels for each data set.
    labels = read_variable(np.ravel(column) if np.ndim(column) > 1 else column, name, ["category"])
    assert isinstance(labels, pd.Categorical)
    codes = role.levels.get_indexer(labels.categories)[labels.codes]
    return codes.reshape(-1, len(data.kept))[:, data.kept]


def _fill_rows(
    values: Float[np.ndarray, "datasets k n"], is_used: Bool[np.ndarray, "datasets n"]
) -> np.ndarray:
    if is_used.all():
        return values
    if len(values) == 1:
        is_used = is_used.any(axis=0, keepdims=True)
    first = np.take_along_axis(values, is_used.argmax(axis=-1)[:, None, None], axis=-1)
    return np.where(is_used[:, None], values, first)
