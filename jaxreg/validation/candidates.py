"""The models that `select` compares, and their fits to one set of rows."""

__lazy_modules__ = ["jaxreg.data.formulas"]

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from jaxreg.data.formulas import FormulaDesign
from jaxreg.data.long_tables import stack_levels
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors, check_no_missing
from jaxreg.estimates.estimate import Model
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.fitting.verbs import check_model, fit_observations

MAX_CANDIDATES = 10_000

type Candidates = Mapping[Any, Model] | Iterable[Model] | None


def read_candidates(fit: Fit, models: Candidates, grid: dict[str, Any]) -> dict[Hashable, Model]:
    """Label each model: by its key, by its description, or by its settings in the grid."""
    if (models is None) == (not grid):
        raise ValueError("Give either `models`, or lists of settings such as `ridge=[0.1, 1, 10]`.")
    candidates: dict[Any, Model]
    if grid:
        candidates = _expand_grid(get_estimate(fit).fitted_model, grid)
    elif isinstance(models, Mapping):
        candidates = dict(models)
    elif isinstance(models, Iterable):
        candidates = {}
        for index, model in enumerate(_read_values(models, "`models`")):
            check_model(model)
            label = repr(model)
            candidates[f"{label} #{index}" if label in candidates else label] = model
    else:
        raise TypeError(f"`models` must be a list or dict of models; got {models!r}.")
    if not candidates:
        raise ValueError("There are no models to compare.")
    for model in candidates.values():
        check_model(model)
    return candidates


def _read_values[Value](values: Iterable[Value], label: str) -> list[Value]:
    """Return `values` as a list, reading at most ``MAX_CANDIDATES + 1`` of them."""
    listed = list(itertools.islice(values, MAX_CANDIDATES + 1))
    if len(listed) > MAX_CANDIDATES:
        raise ValueError(
            f"{label} has too many values: a grid may have at most {MAX_CANDIDATES:,} points. "
            "Use a coarser one."
        )
    # `tolist` converts an array's entries to Python numbers, whose `repr` suits a label.
    convert = getattr(values, "tolist", None)
    return listed if convert is None else convert()


def _expand_grid(model: Model, grid: dict[str, Any]) -> dict[Hashable, Model]:
    field_names = [field.name for field in fields(model)]
    for name, values in grid.items():
        if name not in field_names:
            raise ValueError(
                f"`{type(model).__name__}` has no `{name}`; it has {', '.join(field_names)}."
            )
        if not isinstance(values, Iterable) or isinstance(values, str):
            raise TypeError(f"`{name}` must be a list of the values to try; got {values!r}.")
    lists = [_read_values(values, f"`{name}`") for name, values in grid.items()]
    if math.prod(map(len, lists)) > MAX_CANDIDATES:
        raise ValueError(f"A grid may have at most {MAX_CANDIDATES:,} points. Use a coarser one.")
    candidates = {}
    for values in itertools.product(*lists):
        candidate = replace(model, **dict(zip(grid, values, strict=True)))
        label = tuple(getattr(candidate, name) for name in grid)
        candidates[label[0] if len(grid) == 1 else label] = candidate
    return candidates


def refit_with(fit: Fit, model: Model) -> Fit:
    """Fit another model to the same rows, responses, error bars and groups."""
    data = get_estimate(fit).data
    if model == fit.model:
        return fit
    if data.long_rows is not None:
        source = _read_predictors(data.long_rows.source, model, fit.model)
        return fit_observations(model, stack_levels(source, data.long_rows.levels))
    if data.levels is not None:
        return fit_observations(model, data)
    return fit_observations(model, _read_predictors(data, model, fit.model))


def _read_predictors(data: Observations, model: Model, fitted_model: Model) -> Observations:
    """Return the `data` of `fitted_model` with the predictors that `model` needs."""
    model_formula = model.get_formula()
    if model_formula is not None and model_formula != fitted_model.get_formula():
        if data.table is None:
            raise ValueError("A formula needs a table: pass `data=` to the fit.")
        design = FormulaDesign(*model_formula, data.table, data.reserved)
        remedy = "Models must be compared on the same rows, so drop those before the fit."
        is_missing = ~design.find_complete_rows(np.zeros_like(data.kept))
        check_no_missing(is_missing & data.kept, "A column of the formula", remedy)
        x, y = design.fit_transform(data.kept, data.stacked)
        x = x.select_rows(data.kept)
        check_no_missing(~np.isfinite(x.values).all(axis=1), "A term of the formula", remedy)
        if y is not None and not np.array_equal(np.atleast_2d(y)[:, data.kept], data.y, True):
            raise ValueError(
                f"Its response is not the fit's, {data.y_name!r}, so errors cannot be compared."
            )
        data = replace(data, x=x)
    elif data.x.formula is not None and model_formula is None:
        formula = data.x.formula
        if formula.categorical_columns or data.x.absorbed_count:
            raise ValueError("The fit's formula has categories, so this model needs a formula too.")
        x = Predictors(data.x.variables, formula.numeric_columns, True, data.row_index)
        data = replace(data, x=x._replace(table_columns=data.x.table_columns))
    return data
