"""The names, axes and groups under which draws go into ArviZ's container."""

__lazy_modules__ = ["xarray"]

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray
from jaxtyping import Float

from jaxreg.draws import arviz
from jaxreg.draws.names import build_coordinate_labels, build_variable_names
from jaxreg.estimates.record import Responses


class GroupDraws(NamedTuple):
    """Draws of each group's effects. Random intercepts alone have no axis of terms."""

    effects: Float[np.ndarray, "datasets draws groups *terms"]
    term_names: tuple[str, ...]


class PriorDraws(NamedTuple):
    """Draws from the prior, which are NaN where it is flat, and the terms of its log density."""

    values: Float[np.ndarray, "datasets all prior_draws"] | None
    group_effects: Float[np.ndarray, "datasets prior_draws groups"] | None
    log_densities: dict[str, Float[np.ndarray, "datasets draws"]]


class TreeBuilder:
    """Collects the groups of one result, whose draws have these `names`, without copying them."""

    def __init__(
        self, data: Responses, rows: np.ndarray | slice, names: tuple[str, ...], chain_count: int
    ) -> None:
        self._data = data
        self._rows = rows
        self._chain_count = chain_count
        *self._names, self._y_name, self._effect_name = build_variable_names(
            [*names, data.y_name, "group_effect"], arviz.DIMENSIONS
        )
        self._groups: dict[str, dict[str, arviz.Variable]] = {}
        self._coords: dict[str, np.ndarray | list[str]] = {"row": np.flatnonzero(data.kept)[rows]}
        if data.group_labels is not None:
            self._coords["group_label"] = build_coordinate_labels(data.group_labels)
        self._response_dtype: type = np.float64

    def add_posterior(
        self,
        draws: Float[np.ndarray, "datasets all draws"],
        group_draws: GroupDraws | None,
        statistics: Mapping[str, np.ndarray],
    ) -> None:
        """Add the groups ``posterior`` and ``sample_stats``, and for slopes ``group_effects``."""
        if not self._data.stacked and self._chain_count == 1:
            draws = draws[..., ~np.isnan(draws[0]).any(axis=0)]
        intercepts = None
        if group_draws is not None:
            # The result's own effects must not change with the container's.
            effects = np.broadcast_to(group_draws.effects, group_draws.effects.shape)
            if effects.ndim == 3:
                intercepts = effects
            else:
                # ArviZ plots each element of `posterior`, and refuses more than 40.
                names = build_variable_names(group_draws.term_names, arviz.DIMENSIONS)
                by_term = dict(zip(names, np.moveaxis(effects, -1, 0), strict=True))
                self._add_variables("group_effects", by_term, "group_label")
        self._add_draws("posterior", np.array(draws), intercepts, self._chain_count)
        if statistics:
            self._add_variables("sample_stats", statistics)

    def add_prior(self, prior: PriorDraws) -> None:
        """Add the groups ``prior``, as one chain, and ``log_prior``."""
        if prior.values is not None:
            has_effects = self._effect_name in self._groups["posterior"]
            effects = np.array(prior.group_effects) if has_effects else None
            self._add_draws("prior", np.array(prior.values), effects, 1)
        names = build_variable_names(list(prior.log_densities), arviz.DIMENSIONS)
        log_densities = map(np.array, prior.log_densities.values())
        self._add_variables("log_prior", dict(zip(names, log_densities, strict=True)))

    def add_log_likelihood(self, densities: Float[np.ndarray, "datasets draws n"]) -> None:
        """Add the group ``log_likelihood``."""
        self._add_variables("log_likelihood", {self._y_name: densities}, "row")

    def add_posterior_predictive(self, responses: arviz.DeferredArray) -> None:
        """Add the group ``posterior_predictive``. The observed responses get the same type."""

        def compute_chains() -> np.ndarray:
            return self._split_chains(responses.compute(), self._chain_count)

        shape = self._split_chains(np.broadcast_to(0, responses.shape), self._chain_count).shape
        values = arviz.DeferredArray(compute_chains, shape, responses.dtype)
        self._groups["posterior_predictive"] = {self._y_name: self._name_axes(values, "row")}
        self._response_dtype = responses.dtype

    def build_tree(self) -> "xarray.DataTree":
        """Return the container of all those groups, and of ``observed_data``."""
        data = self._data
        y = np.array(data.y if data.stacked else data.y[0, self._rows], self._response_dtype)
        observed = {self._y_name: self._name_axes(y, "row")}
        groups = {"posterior": self._groups["posterior"], **self._groups, "observed_data": observed}
        return arviz.build_data_tree(groups, self._coords)

    def _add_draws(
        self, group: str, draws: np.ndarray, effects: np.ndarray | None, chain_count: int
    ) -> None:
        self._groups[group] = {
            name: self._name_axes(self._split_chains(values, chain_count))
            for name, values in zip(self._names, draws.swapaxes(0, 1), strict=True)
        }
        if effects is not None:
            chains = self._split_chains(effects, chain_count)
            self._groups[group][self._effect_name] = self._name_axes(chains, "group_label")

    def _add_variables(self, group: str, stacks: Mapping[str, np.ndarray], *dims: str) -> None:
        self._groups[group] = {
            name: self._name_axes(self._split_chains(values, self._chain_count), *dims)
            for name, values in stacks.items()
        }

    def _split_chains(
        self, values: Float[np.ndarray, "datasets draws ..."], chain_count: int
    ) -> np.ndarray:
        """Return a view of `values` in ArviZ's axis order."""
        chains = values.reshape(len(values), chain_count, -1, *values.shape[2:])
        return np.moveaxis(chains, 0, 2) if self._data.stacked else chains[0]

    def _name_axes(self, values: np.ndarray | arviz.DeferredArray, *dims: str) -> arviz.Variable:
        return arviz.Variable(values, ("dataset", *dims) if self._data.stacked else dims)
