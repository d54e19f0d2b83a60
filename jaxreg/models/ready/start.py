"""The `start` of a curve that takes some of its starting values from the data."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import median_filter

from jaxreg.data.columns import convert_to_float64, format_truncated_list
from jaxreg.data.pickling import PickledByValue
from jaxreg.families.base import Family
from jaxreg.families.gaussian import Gaussian
from jaxreg.means.composite import CompositeFunction
from jaxreg.models.ready.candidates import SearchBlock
from jaxreg.models.ready.grid_start import search_grid
from jaxreg.models.ready.rows import SortedRows, take_columns
from jaxreg.models.ready.search import search_block
from jaxreg.models.ready.shapes import Shape, find_shape
from jaxreg.models.ready.space import Limits, SearchSpace
from jaxreg.numerics.stacks import make_slices, select_datasets

type _Data = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Stacks of x, y and weights."""

# A block of data sets holds the residuals of about this many candidates for each.
_CANDIDATES_PER_DATASET = 32
_BLOCK_VALUES = 2**23
# A mean on the boundary of its range would give some counts zero probability.
_LEVEL_MARGIN = 0.01
_OUTLIER_WINDOW = 5
_MIN_OUTLIER_Z = 5


class StartFunction(NamedTuple):
    """A user's ``start(x, y, weights)`` for one term."""

    function: Callable[..., Any]
    names: tuple[str, ...]
    """The parameters that it gives, without `prefix`."""
    prefix: str = ""

    def compute_values(self, *data: np.ndarray) -> dict[str, Any]:
        """Call the function, and return its values by their full names."""
        values = self.function(*data)
        if not hasattr(values, "keys"):
            columns = np.atleast_1d(convert_to_float64(values, "`start`")).T
            values = dict(zip(self.names, columns, strict=False))
        if missing := [name for name in self.names if name not in values]:
            raise ValueError(f"`start` needs a value for {format_truncated_list(missing, 20)}.")
        return {self.prefix + name: values[name] for name in self.names}


@dataclass(frozen=True, eq=False, repr=False)
class AutomaticStart(PickledByValue):
    """Completes the user's `values` and the results of `functions` by a search."""

    function: CompositeFunction
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    functions: tuple[StartFunction, ...] = ()
    fixed: Mapping[str, float] = field(default_factory=dict)
    limits: Limits = field(default_factory=dict)
    family: Family = Gaussian()  # noqa: RUF009

    def __repr__(self) -> str:
        return f"<start from the data{', given ' * bool(self.values)}{', '.join(self.values)}>"

    def __call__(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return the starting value of each free parameter, for each data set."""
        names = [name for name in self.function.argument_names if name not in self.fixed]
        user_starts = self._compute_user_starts(names, x, y, weights)
        if len(user_starts) == len(names):
            return user_starts
        if x.ndim > 2:
            raise ValueError(f"This curve takes one predictor, but `x` has {x.shape[-1]} columns.")
        data = self._convert_responses(x, y, weights)
        shape = self._find_grid_shape()
        if shape is None:
            return self._search_starts(data, user_starts, len(y) > 1)
        starts, needs_search = self._search_grid(shape, data)
        if (datasets := np.flatnonzero(needs_search)).size:
            searched = self._search_starts(select_datasets(data, datasets), {}, len(y) > 1)
            for name, values in searched.items():
                starts[name][datasets] = values
        return starts

    @property
    def uses_only_grid(self) -> bool:
        """Whether the start is always the best candidate of one small grid, fitted to y itself."""
        shape = self._find_grid_shape()
        is_identity = self.family.link_function.is_identity
        return shape is not None and not shape.min_grid_gain and is_identity

    @property
    def has_only_ready_terms(self) -> bool:
        """Whether the curve has no function of the user's, other than ties."""
        return all(find_shape(term.f) for term in self.function.terms)

    def list_settings(self) -> dict[str, object]:
        """Return what the user gave, by names that are part of a study's identity."""
        functions = {
            f"function.{index}": item.function for index, item in enumerate(self.functions)
        }
        return {name: values.tolist() for name, values in self.values.items()} | functions

    def select_datasets(self, datasets: np.ndarray) -> Self:
        """Return the start with only the values of these `datasets`."""
        return replace(self, values=select_datasets(dict(self.values), datasets))

    def _compute_user_starts(self, names: list[str], *data: np.ndarray) -> dict[str, np.ndarray]:
        values: dict[str, Any] = {}
        for function in self.functions:
            values |= function.compute_values(*data)
        values |= self.values
        user_starts = {
            name: np.ravel(convert_to_float64(values[name], "`start`"))
            for name in names
            if name in values
        }
        dataset_count = len(data[1])
        for name, column in user_starts.items():
            if len(column) not in (1, dataset_count):
                raise ValueError(
                    f"`start` for {name!r} has values for {len(column)} data sets, "
                    f"not {dataset_count}."
                )
        return user_starts

    def _find_grid_shape(self) -> Shape | None:
        """Return the ready curve, if that is all there is and a small grid can start it."""
        function = self.function
        shape = find_shape(function.terms[0].f)
        if len(function.terms) > 1 or function.ties or self.values or self.functions:
            return None
        return shape if shape is not None and shape.propose_grid else None

    def _search_grid(self, shape: Shape, data: _Data) -> tuple[dict[str, np.ndarray], np.ndarray]:
        prefix = self.function.terms[0].prefix
        fixed = {name.removeprefix(prefix): value for name, value in self.fixed.items()}
        limits = {name.removeprefix(prefix): pair for name, pair in self.limits.items()}
        for name in shape.level_names if self._has_bounded_mean else ():
            lower, upper = limits[name]
            margin = _LEVEL_MARGIN * min(np.mean(data[1]), upper - lower)
            limits[name] = lower + margin, upper - margin
        starts, needs_search = search_grid(shape, fixed, limits, *data)
        return {prefix + name: values for name, values in starts.items()}, needs_search

    def _search_starts(
        self, data: _Data, user_starts: dict[str, np.ndarray], is_stack: bool
    ) -> dict[str, np.ndarray]:
        dataset_count, row_count = data[1].shape
        space = SearchSpace(self.function, self.fixed, self.limits, user_starts, data[0], is_stack)
        blocks = []
        for datasets in make_slices(
            dataset_count, _CANDIDATES_PER_DATASET * row_count, _BLOCK_VALUES
        ):
            block = SearchBlock(space, space.curve, *select_datasets((data, user_starts), datasets))
            solutions = search_block(block)
            starts = block.restore_params(solutions.params)
            if self._has_bounded_mean:
                self._move_inside_range(block, starts, block.data[1] - solutions.residuals)
            blocks.append(starts)
        return {name: np.concatenate([item[name] for item in blocks]) for name in space.names}

    @property
    def _has_bounded_mean(self) -> bool:
        family = self.family
        return family.link_function.is_identity and bool(np.isfinite(family.mean_bounds).any())

    def _move_inside_range(
        self, block: SearchBlock, starts: dict[str, np.ndarray], fitted: np.ndarray
    ) -> None:
        """Change the levels among `starts`, so that each `fitted` value is a possible mean."""
        _, y, weights = block.data
        lower, upper = self.family.mean_bounds
        margin = _LEVEL_MARGIN * np.minimum(np.vecdot(weights, y) / weights.sum(-1), upper - lower)
        space = block.space
        if space.constant_column is not None:
            lowest = np.where(weights > 0, fitted, np.inf).min(axis=-1)
            starts[space.names[space.constant_column]] += np.maximum(lower + margin - lowest, 0)
        for term in space.terms:
            for name in term.shape.level_names if term.shape is not None else ():
                full_name = term.term.prefix + name
                if full_name in starts and self.limits.get(full_name) == (lower, upper):
                    starts[full_name] = starts[full_name].clip(lower + margin, upper - margin)

    def _convert_responses(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> _Data:
        """Return data whose least-squares fit is near that of the family."""
        family = self.family
        link = family.link_function
        if not link.is_identity:
            sizes = np.where(weights > 0, weights, 1) if family.size_name else 1.0
            y = family.estimate_predictor(y * sizes, sizes)
            power = 2 if family.is_least_squares else int(family.size_name is not None)
            return x, y, weights * link.compute_mean_derivative(y) ** power
        if family.is_least_squares or family.has_link_scale or self.uses_only_grid:
            return x, y, weights
        return x, _remove_outliers(x, y, weights), weights


def _remove_outliers(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Replace each y that is far from the median of its neighbours in x by that median."""
    rows = SortedRows.from_data(x, weights)
    ordered = rows.sort_values(y)
    medians = median_filter(ordered, (1, _OUTLIER_WINDOW), mode="nearest")
    distances = np.abs(ordered - medians) * np.sqrt(rows.weights)
    ordered = np.where(
        distances > _MIN_OUTLIER_Z * rows.estimate_noise_sd(ordered), medians, ordered
    )
    ranks = np.argsort(np.argsort(np.where(weights > 0, x, np.inf), kind="stable"))
    return take_columns(ordered, ranks)
