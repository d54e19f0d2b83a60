"""The tied parameters and the measures of peaks of a global fit, for each level."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.estimates.implied_values import ImpliedValues

# Any change in a local parameter shows whether a value depends on it.
_PROBE_FACTORS = (1.013, 0.971)


class LevelImpliedValues(ImpliedValues):
    """A value that depends on a local parameter is named as that is, such as ``area[treated]``."""

    def __init__(
        self,
        implied: ImpliedValues,
        labels: Sequence[str],
        level_names: Sequence[Mapping[str, str]],
        params: Mapping[str, float],
    ) -> None:
        """`level_names` map the curve's parameters to each level's, whose values are `params`."""
        self._implied = implied
        self._level_names = level_names
        self._sources: dict[str, tuple[str, int]] = {}
        is_local = self._find_local_values(params)
        for name in implied.names:
            if is_local[name]:
                self._sources |= {f"{name}[{label}]": (name, i) for i, label in enumerate(labels)}
            else:
                self._sources[name] = name, 0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._sources)

    @property
    def peak_names(self) -> tuple[str, ...]:
        peak_names = self._implied.peak_names
        return tuple(name for name, (source, _) in self._sources.items() if source in peak_names)

    def compute_values(self, names: Sequence[str], params: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name in names:
            source, level = self._sources[name]
            level_params = {
                key: params[full_name] for key, full_name in self._level_names[level].items()
            }
            values[name] = self._implied.compute_values([source], level_params)[source]
        return values

    def _find_local_values(self, params: Mapping[str, float]) -> dict[str, bool]:
        """Compare each value across the levels, and as each local parameter moves."""
        names = self._level_names
        columns = {key: np.array([params[level[key]] for level in names]) for key in names[0]}
        local_keys = [key for key, name in names[0].items() if key != name]
        probes = [columns]
        for key in local_keys:
            probes += [columns | {key: columns[key] * factor + 1e-3} for factor in _PROBE_FACTORS]
        table = {key: np.concatenate([probe[key] for probe in probes]) for key in columns}
        with jax.enable_x64(True), np.errstate(all="ignore"):
            values = self._implied.compute_values(self._implied.names, table)
        return {name: bool(np.ptp(np.asarray(column)) != 0) for name, column in values.items()}
