"""The settings of a bootstrap scheme, checked against the fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.columns import convert_to_float64, format_truncated_list, is_pandas_series
from jaxreg.data.settings import check_number
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.layout import NOISE_SD


class SchemeOptions(NamedTuple):
    """Settings, each None unless the user gave it."""

    truth: Float[np.ndarray, "datasets size"] | None = None
    """The state to simulate from."""
    block_length: float | None = None
    strata: Int[np.ndarray, " units"] | None = None
    indices: Int[np.ndarray, "datasets resamples units"] | None = None

    @property
    def specified_names(self) -> list[str]:
        """The names of the options that are set."""
        return [name for name, value in self._asdict().items() if value is not None]


def read_options(
    estimate: Estimate, truth: Any, block_length: Any, strata: Any, indices: Any
) -> SchemeOptions:
    """Check what `bootstrap` was given."""
    return SchemeOptions(
        None if truth is None else _read_truth(estimate, truth),
        None if block_length is None else _read_block_length(estimate, block_length),
        None if strata is None else _read_strata(estimate, strata),
        None if indices is None else _read_indices(estimate, indices),
    )


def _read_block_length(estimate: Estimate, block_length: Any) -> float:
    length = check_number("block_length", block_length, 1)
    n = estimate.data.n_used.max()
    if length >= n:
        raise ValueError(
            f"`block_length` must be below the number of rows, {n}, or most resamples would be "
            f"the data themselves; got {length:g}."
        )
    return length


def _read_truth(estimate: Estimate, truth: Any) -> np.ndarray:
    """Return the state that has the parameters, and any nuisance parameters, of `truth`."""
    names = estimate.names
    if estimate.model.has_data_dependent_basis:
        raise ValueError(
            f"The data do not determine the parameters of a `{type(estimate.model).__name__}`, so "
            "they have no `truth`. Simulate from the true curve, and use `fit_many`."
        )
    optional_names = estimate.layout.nuisance_names
    if not estimate.family.has_noise_sd:
        optional_names = tuple(name for name in optional_names if name != NOISE_SD)
    state = estimate.state.copy()
    nuisance = {
        name: state[:, estimate.layout.get_index(name)] for name in estimate.layout.nuisance_names
    }
    if isinstance(truth, Mapping) or is_pandas_series(truth):
        truth = dict(truth)
        for name in truth.keys() & set(optional_names):
            nuisance[name] = convert_to_float64(truth.pop(name), f"`truth[{name!r}]`")
        if set(truth) != set(names):
            optional = f", and may add {' and '.join(optional_names)}" if optional_names else ""
            raise ValueError(
                f"`truth` needs the parameters {format_truncated_list(names, 20)}{optional}; got "
                f"{format_truncated_list(list(truth), 20)}."
            )
        truth = np.stack(np.broadcast_arrays(*(truth[name] for name in names)), axis=-1)
    params = convert_to_float64(truth, "`truth`")
    shape = estimate.params.shape
    if params.shape not in (shape, shape[1:]) or not np.isfinite(params).all():
        raise ValueError(
            f"`truth` needs a finite value for each of {format_truncated_list(names, 20)}; "
            f"got {truth!r}."
        )
    for name, values in nuisance.items():
        state[:, estimate.layout.get_index(name)] = values
    estimate.check_nuisance_truth(state)
    state[:, estimate.layout.coordinates] = estimate.compute_coordinates(
        np.broadcast_to(params, shape)
    )
    return state


def _read_strata(estimate: Estimate, strata: Any) -> np.ndarray:
    codes = estimate.data.read_labels(strata, "strata")
    groups = estimate.data.groups
    if groups is not None:
        by_row = codes
        codes = np.empty(groups.max() + 1, int)
        codes[groups] = by_row
        if (codes[groups] != by_row).any():
            raise ValueError("Whole groups are resampled, so `strata` must be constant in each.")
    if np.bincount(codes).max() == 1:
        raise ValueError("Every stratum has one member, so every resample would be the same.")
    return codes


def _read_indices(estimate: Estimate, indices: Any) -> np.ndarray:
    data = estimate.data
    is_integer = isinstance(indices, np.ndarray) and indices.dtype.kind in "iu"
    table = indices if is_integer else convert_to_float64(indices, "`indices`")
    n_units = data.unit_sizes.shape[1]
    unit = "row" if data.groups is None else "group"
    stacked = data.stacked and table.ndim == 3 and len(table) in (1, len(data.y))
    if not (table.ndim == 2 or stacked) or table.shape[-1] != n_units or not table.size:
        raise ValueError(
            f"`indices` needs shape (resamples, {n_units}), with an entry for each {unit} of the "
            f"fit; got {table.shape}."
        )
    if (
        not (is_integer and table.min() >= 0 and table.max() < n_units)
        and not (valid := (table >= 0) & (table < n_units) & (table == np.floor(table))).all()
    ):
        raise ValueError(
            f"`indices` must be {unit} numbers from 0 to {n_units - 1}; got {table[~valid][0]:g}."
        )
    return table.astype(np.int32).reshape(-1, *table.shape[-2:])
