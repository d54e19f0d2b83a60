"""Another library's posterior, in ArviZ's container, as draws that can be compared and plotted."""

__lazy_modules__ = ["pandas"]

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.settings import check_level
from jaxreg.draws.foreign_names import match_variables
from jaxreg.draws.quantiles import check_draw_count, compute_quantile_limits
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.record import EstimateRecord, NeedsFitError
from jaxreg.estimates.uncertainty import Uncertainty
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.draws import DrawRecord, Draws
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note
from jaxreg.reports import build_table

_SAMPLE_DIMS = ("chain", "draw", "sample")
# A larger variable that matches no parameter, such as each row's mean, is not copied.
_MAX_UNMATCHED_SIZE = 100


@dataclass(frozen=True, eq=False)
class ImportedRecord(DrawRecord):
    """`fit` is that of another result. `nuisance_names` are the variables that it lacks."""

    draws: Float[np.ndarray, "1 all draws"]

    @property
    def all_values(self) -> np.ndarray:
        return self.draws

    @property
    def values(self) -> np.ndarray:
        return self.draws[:, : len(self.names)]

    @property
    def origin(self) -> np.ndarray:
        return np.nan_to_num(self.values[..., 0])

    def build_table(self, level: float = 0.95) -> "pd.DataFrame":
        columns = {"mean": self.draws.mean(axis=-1), "sd": self.draws.std(axis=-1)}
        return build_table(columns, self.all_names, "parameter", False)


@dataclass(frozen=True, eq=False, repr=False)
class Tree(Draws):
    """The posterior in an ArviZ tree. Plots label it by the name of this class."""

    def interval(
        self, level: float = 0.95, *, method: str = "auto", failed: str = "count"
    ) -> np.ndarray:
        """Return equal-tailed intervals."""
        tail = check_level(level)
        check_draw_count(self.record.values.shape[-1], tail, level)
        return compute_quantile_limits(self.record.values, np.array([tail, 1 - tail]), True)[0][0]


def import_trees(results: Iterable[Any]) -> list[Any]:
    """Replace each ArviZ tree in `results` by a `Tree`, with the others' names where they match."""
    results = list(results)
    native_results = [result for result in results if isinstance(result, Draws | Fit | Derived)]
    return [
        _import_tree(result, native_results) if _is_tree(result) else result for result in results
    ]


def _is_tree(result: object) -> bool:
    # No tree can exist unless xarray has been imported.
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(result, xarray.DataTree | xarray.Dataset)


def _import_tree(tree: Any, native_results: list[Draws | Fit | Derived]) -> Tree:
    fits = [result if isinstance(result, Fit) else result.fit for result in native_results]
    if any(fit.record.responses.stacked for fit in fits):
        raise ValueError(
            "An ArviZ tree is for one data set, but another result is a stack. Select one data "
            "set with `fits[index]`."
        )
    parameter_names = [name for result in native_results for name in result.names]
    scale_names = [
        name
        for result in native_results
        if isinstance(result, Draws)
        for name in result.record.nuisance_names
    ]
    draws = _read_draws(tree, list(dict.fromkeys(parameter_names + scale_names)))
    names = [name for name in draws if name in parameter_names]
    # With no match, the parameters are all but the scales and Bambi's group effects.
    names = names or [
        name
        for name in draws
        if name != NOISE_SD and not name.startswith("group_") and "|" not in name
    ]
    other_names = [name for name in draws if name not in names]
    values = np.array([[draws[name] for name in names + other_names]], float)
    fit = fits[0] if fits else Fit(None, (), _EmptyRecord())  # type: ignore[arg-type]
    return Tree(ImportedRecord(fit, tuple(names), tuple(other_names), values))


def _read_draws(tree: Any, known_names: list[str]) -> dict[str, np.ndarray]:
    """Return the pooled draws of each scalar in the posterior of `tree`, by name."""
    posterior = tree["posterior"] if "posterior" in getattr(tree, "children", ()) else tree
    sample_dims = [dim for dim in _SAMPLE_DIMS if dim in posterior.dims]
    arrays = {
        str(name): array.transpose(..., *sample_dims)
        for name, array in posterior.data_vars.items()
        if sample_dims and set(sample_dims) <= set(array.dims) and array.dtype.kind in "biuf"
    }
    max_size = max(_MAX_UNMATCHED_SIZE, len(known_names))
    axes = {
        name: [list(map(str, array[dim].to_numpy())) for dim in array.dims[: -len(sample_dims)]]
        for name, array in arrays.items()
        if np.prod(array.shape[: -len(sample_dims)]) <= max_size
    }
    draws = {
        name: values
        for variable, names in match_variables(axes, known_names).items()
        for name, values in zip(
            names, arrays[variable].to_numpy().reshape(len(names), -1), strict=True
        )
        if name is not None
    }
    if not draws:
        raise ValueError(
            "An ArviZ tree needs a group `posterior` whose variables have the dimensions `chain` "
            f"and `draw`, and at most {max_size:,} elements; got the groups "
            f"{list(getattr(tree, 'children', ()))} and the dimensions {list(posterior.dims)}."
        )
    return draws


class _EmptyResponses(NamedTuple):
    y: np.ndarray = np.zeros((1, 0))
    y_name: str = "y"
    stacked: bool = False
    stacking: bool = False
    kept: np.ndarray = np.zeros(0, bool)
    groups: None = None
    group_labels: None = None
    n_units: np.ndarray = np.zeros(1, int)


class _EmptyRecord(EstimateRecord):
    """The estimate of no parameters, for results that are all trees."""

    names = ()
    params = np.zeros((1, 0))
    status = np.zeros(1, np.int8)
    responses = _EmptyResponses()
    is_noise_known = False

    @property
    def uncertainty(self) -> Uncertainty:
        raise NeedsFitError

    @property
    def nuisance(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def nuisance_bounds(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def reported_noise_sd(self) -> None:
        return None

    @property
    def df(self) -> np.ndarray:
        raise NeedsFitError

    @property
    def reduced_chi2(self) -> np.ndarray:
        raise NeedsFitError

    @property
    def max_leverage(self) -> np.ndarray:
        raise NeedsFitError

    def get_notes(self, rests_on_known_noise: bool) -> list[Note]:
        return []
