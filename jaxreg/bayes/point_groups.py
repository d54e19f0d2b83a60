"""The groups of a prediction's points, and what their effects add to the predictor."""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxreg.bayes.simulation import Simulation, sum_effects
from jaxreg.data.columns import (
    Column,
    check_aligned,
    encode_labels,
    format_truncated_list,
    get_column,
    get_names_by_text,
    get_row_index,
    is_table,
)
from jaxreg.data.predictors import Predictors, check_no_missing, convert_row
from jaxreg.data.settings import check_flag
from jaxreg.engine.arrays import AnyArray
from jaxreg.predictions.new_rows import NewRows


class PointGroups:
    """The points of a model without group effects. `points` is the slice that `predictor` has."""

    def add_curve_effects(self, predictor: AnyArray, points: slice) -> AnyArray:
        """Return the predictor of the curve."""
        return predictor

    def add_response_effects(
        self, predictor: AnyArray, points: slice, simulation: Simulation
    ) -> AnyArray:
        """Return the predictor of a new response."""
        return self.add_curve_effects(predictor, points)


@dataclass(frozen=True, eq=False)
class _UnlabeledGroups(PointGroups):
    """The curve is for a group whose effects are 0, and each response is from a new group."""

    columns: Float[np.ndarray, "datasets q points"] | None
    """None if `x` did not give them. Only a response needs them."""

    def add_response_effects(
        self, predictor: AnyArray, points: slice, simulation: Simulation
    ) -> AnyArray:
        columns = _require_columns(self.columns, simulation)
        effects = simulation.draw_point_effects(columns[..., points], points.start)
        return np.asarray(predictor) + effects


@dataclass(frozen=True, eq=False)
class _LabeledGroups(PointGroups):
    """The curve and the responses are those of each point's own group."""

    columns: Float[np.ndarray, "datasets q points"]
    effects: Float[np.ndarray, "datasets draws groups q"]
    indices: Int[np.ndarray, " points"]

    def add_curve_effects(self, predictor: AnyArray, points: slice) -> AnyArray:
        effects = sum_effects(self.effects, self.indices[points], self.columns[..., points])
        return np.asarray(predictor) + effects


def read_point_groups(
    simulation: Simulation, x: object, rows: NewRows, groups: Column, allow_new_groups: object
) -> PointGroups:
    """Read the arguments of `Posterior.predict`, whose `x` gave `rows`."""
    model = simulation.model
    allow_new_groups = check_flag("allow_new_groups", allow_new_groups)
    if not model.group_count:
        if groups is not None:
            raise ValueError(
                "`groups` selects each point's group effects, but this posterior has none. Pass "
                "`groups` to the fit, and `group_effects` to `posterior`."
            )
        return PointGroups()
    if groups is None:
        return _UnlabeledGroups(rows.group_terms)
    if model.data.long_rows is not None:
        raise ValueError(
            "Each data set of a long table has its own group labels, so `groups` cannot select "
            "among them. Sample the posterior of one data set, `fits[label]`."
        )

    columns = _require_columns(rows.group_terms, simulation)
    codes, labels = _encode_groups(groups, x, rows, model.data.x)
    known_labels = model.data.group_labels
    assert known_labels is not None
    indices = pd.Index(known_labels).get_indexer(pd.Index(labels))
    is_new = indices < 0
    if is_new.any() and not allow_new_groups:
        raise ValueError(
            f"`groups` has {_format_labels(labels[is_new])}, but the fit's groups are "
            f"{_format_labels(known_labels)}. To predict for a new group, pass "
            "`allow_new_groups=True`."
        )
    effects = simulation.group_effects
    if is_new.any():
        new_effects = simulation.draw_new_group_effects(int(is_new.sum()))
        effects = effects[:, :, indices]
        effects[:, :, is_new] = new_effects
        indices = np.arange(len(labels))
    return _LabeledGroups(columns, effects, indices[codes])


def _require_columns(columns: np.ndarray | None, simulation: Simulation) -> np.ndarray:
    if columns is None:
        raise ValueError(
            f"`x` must be a table with every column that "
            f"`group_effects={simulation.model.group_formula!r}` reads."
        )
    return columns


def _encode_groups(
    groups: Column, x: object, rows: NewRows, fitted: Predictors
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's code, and the distinct labels. A column's name has priority."""
    point_count = rows.points.values.shape[-1]
    if isinstance(groups, str):
        table = convert_row(x, fitted.input_names, fitted.table_columns)
        if is_table(table) and groups in (names := get_names_by_text(table)):
            groups = get_column(table, names[groups], "groups")
    check_aligned({"`x`": rows.points.row_index, "`groups`": get_row_index(groups)})
    if np.ndim(groups) == 0:
        label = np.asarray(groups)[()] if hasattr(groups, "__array__") else groups
        groups = [label] * point_count
    codes, labels = encode_labels(groups, "`groups`", point_count)
    check_no_missing(codes < 0, "`groups`", "Give every point a label.")
    return codes, labels


def _format_labels(labels: np.ndarray) -> str:
    return format_truncated_list([repr(label) for label in pd.Index(labels).tolist()], 10)
