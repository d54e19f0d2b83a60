"""A fit as a function of one predictor column, with the others held at given values."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_between
from jaxreg.effects.inputs import Inputs, split_points, split_rows
from jaxreg.estimates.estimate import Estimate
from jaxreg.predictions.new_rows import NewRows

type Points = Float[np.ndarray, "datasets m"]


@dataclass(frozen=True, eq=False)
class Section:
    """Its methods take any x. Where that is NaN or outside a formula's domain, so is the result."""

    estimate: Estimate
    inputs: Inputs
    column: str
    held: Float[np.ndarray, " columns"]
    """The value of each of the inputs, of which that of `column` is ignored."""
    other_columns: dict[str, object]
    """Values of columns that are no predictors, such as those of a noise model."""

    @classmethod
    def from_values(
        cls, estimate: Estimate, inputs: Inputs, column: str, at: Mapping[str, object]
    ) -> Self:
        """Vary `column`, and take the other columns of `inputs` from `at`."""
        known = (*inputs.names, *inputs.fitted.table_columns)
        inputs.check_names([name for name in at if name not in known], "at")
        held = [
            0 if name == column else _read_value(inputs, name, at[name]) for name in inputs.names
        ]
        others = {name: value for name, value in at.items() if name not in inputs.names}
        return cls(estimate, inputs, column, np.array(held, float), others)

    @cached_property
    def data_range(self) -> Float[np.ndarray, "2 datasets 1"]:
        """The least and greatest value of `column` among each data set's rows."""
        values = self.row_values
        return np.array([np.fmin.reduce(values, axis=-1), np.fmax.reduce(values, axis=-1)])[
            ..., None
        ]

    @cached_property
    def row_values(self) -> Float[np.ndarray, "datasets n"]:
        """The values of `column`, with NaN in the rows that a fit did not use."""
        values = self.inputs.get_column(self.column)
        used = self.estimate.data.used
        return values if used.all() else np.where(used, values, np.nan)

    def build_argument(self, x: Points) -> tuple[object, Bool[np.ndarray, "datasets m"]]:
        """Return `x` as `predict` takes it, and which points are defined. The rest hold another.

        For a formula, the table lists the points of each data set in turn.
        """
        inputs = self.inputs
        is_defined = np.isfinite(x)
        values = self._build_values(x, is_defined)
        if inputs.fitted.formula is None:
            values = values if self.estimate.data.stacked else values[0]
            if not inputs.fitted.has_user_names:
                return values.mT, is_defined
            columns = dict(zip(inputs.names, np.moveaxis(values, -2, 0), strict=True))
            return self.other_columns | columns, is_defined
        is_defined &= np.isfinite(inputs.encode_values(values).values).all(axis=1)
        table = inputs.build_table(self._build_values(x, is_defined))
        return self.other_columns | table, is_defined

    def read_rows(self, x: Points) -> tuple[NewRows, Bool[np.ndarray, "datasets m"]]:
        """Return the rows at `x`, and which of them are defined."""
        with suppress(ValueError):
            return self._read_all_rows(x)
        # A spline raises beyond its boundary knots, and an ODE before its initial time.
        column = self.inputs.get_column(self.column)
        x = np.where(x >= column.min(), x, np.nan)
        with suppress(ValueError):
            return self._read_all_rows(x)
        return self._read_all_rows(np.where(x <= column.max(), x, np.nan))

    def _read_all_rows(self, x: Points) -> tuple[NewRows, np.ndarray]:
        argument, is_defined = self.build_argument(x)
        rows = self.estimate.read_new_rows(argument)
        if self.inputs.fitted.formula is not None:
            terms = None if rows.noise_terms is None else split_rows(rows.noise_terms, len(x))
            rows = rows._replace(points=split_points(rows.points, len(x)), noise_terms=terms)
        return rows, is_defined

    @np.errstate(all="ignore")
    def compute_mean(self, x: Points) -> Points:
        """Return the fitted mean response at `x`."""
        estimate = self.estimate
        rows, is_defined = self.read_rows(x)
        quantity = estimate.make_predictor_quantity(rows.points.values)
        predictor = quantity.evaluate(estimate.state[..., None])[..., 0]
        is_defined = is_defined & ~estimate.failed[:, None]
        return np.where(is_defined, estimate.family.compute_mean(predictor), np.nan)

    def _build_values(self, x: Points, is_defined: np.ndarray) -> np.ndarray:
        values = np.tile(self.held[:, None], (len(x), 1, x.shape[-1]))
        fallback = np.nan_to_num(self.inputs.get_column(self.column)[: len(x), :1])
        values[:, self.inputs.names.index(self.column)] = np.where(is_defined, x, fallback)
        return values


def check_values(at: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the argument `at` as a dict of single values."""
    if at is None:
        return {}
    if not isinstance(at, Mapping) or any(np.ndim(value) for value in at.values()):
        raise TypeError(f"`at` must be a dict with one value for each column; got {at!r}.")
    return dict(zip(map(str, at), at.values(), strict=True))


def _read_value(inputs: Inputs, name: str, value: Any) -> float:
    if inputs.roles[name].levels is None:
        number = float(value) if isinstance(value, np.bool_ | np.ndarray) else value
        return check_between(f"at[{name!r}]", number, -np.inf, np.inf)
    levels = inputs.list_levels(name) or {}
    if value not in levels:
        raise ValueError(
            f"`at[{name!r}]` must be one of the fit's levels, "
            f"{format_truncated_list(list(map(repr, levels)), 10)}; got {value!r}."
        )
    return levels[value]
