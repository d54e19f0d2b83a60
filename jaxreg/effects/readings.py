"""The arguments of `invert`: new readings of y, their noise, and where to look for x."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import convert_to_float64, format_truncated_list
from jaxreg.data.error_bars import read_error_bars
from jaxreg.data.predictors import check_no_missing
from jaxreg.data.settings import check_choice, check_size
from jaxreg.effects.inputs import Inputs
from jaxreg.effects.section import Section, check_values
from jaxreg.estimates.estimate import Estimate
from jaxreg.predictions.new_rows import NewRows

# The search holds about this many arrays with a value for each reading.
_ARRAY_COUNT = 32


class InversionArguments(NamedTuple):
    """The arguments of `invert`, as the user gave them."""

    y: Any
    replicates: Any
    sigma: Any
    weights: Any
    within: Any
    at: Mapping[str, Any] | None
    unsolved: str


@dataclass(frozen=True, eq=False)
class Readings:
    """Checked readings. Each array broadcasts to ``(datasets, readings)``."""

    section: Section
    names: tuple[str, ...]
    y: Float[np.ndarray, "datasets readings"]
    replicates: Float[np.ndarray, "datasets readings"]
    noise: dict[str, Float[np.ndarray, "datasets readings"]]
    """Any `sigma` or `weights` of a single reading."""
    within: tuple[float, float]
    raises: bool
    """Whether a reading that has no unique solution is an error."""

    @classmethod
    def from_arguments(cls, estimate: Estimate, arguments: InversionArguments) -> Self:
        """Check `arguments` against `estimate`."""
        is_stacked = estimate.data.stacked
        if (axes := estimate.data.axes) is not None:
            arguments = InversionArguments(*map(axes.flatten_argument, arguments))
        raises = check_choice("unsolved", arguments.unsolved, ("raise", "nan")) == "raise"
        section = _read_section(estimate, check_values(arguments.at))
        raw_readings = convert_to_float64(arguments.y, "`y`")
        y = np.array(raw_readings, ndmin=2)
        if (
            raw_readings.ndim > 1 + is_stacked
            or not y.size
            or len(y) not in (1, estimate.dataset_count)
        ):
            shapes = f" or ({estimate.dataset_count}, readings)" if is_stacked else ""
            raise ValueError(
                f"`y` must be a number or have shape (readings,){shapes}; got {raw_readings.shape}."
            )
        shape = (estimate.dataset_count, y.shape[1])
        check_size(_ARRAY_COUNT * shape[0] * shape[1], "The search", "Pass fewer readings.")
        if raises and not is_stacked:
            check_no_missing(~np.isfinite(y), "`y`", 'Pass `unsolved="nan"` to give them NaN.')
        noise = {
            name: read_error_bars(values, f"`{name}`", shape, is_stacked, name == "sigma")
            for name, values in (("sigma", arguments.sigma), ("weights", arguments.weights))
            if values is not None
        }
        column = section.column
        return cls(
            section=section,
            names=tuple(f"{column}[{j}]" for j in range(shape[1]))
            if raw_readings.ndim
            else (column,),
            y=np.broadcast_to(np.where(np.isfinite(y), y, np.nan), shape),
            replicates=_read_replicates(arguments.replicates, shape, is_stacked),
            noise=noise,
            within=_read_range(arguments.within),
            raises=raises and not is_stacked,
        )

    @property
    def has_equal_noise(self) -> bool:
        """Whether the noise at a point is the same for all the readings."""
        return all(values.shape[1] == 1 for values in (self.replicates, *self.noise.values()))

    def read_rows(
        self, x: Float[np.ndarray, "datasets count g"], readings: slice = slice(None)
    ) -> tuple[NewRows, np.ndarray, np.ndarray]:
        """Return the rows at `x`, which of them are defined, and their numbers of replicates.

        The second axis of `x` runs over `readings`. The results join it with the third.
        """

        def repeat_values(values: np.ndarray) -> np.ndarray:
            if values.shape[1] == 1:
                return values
            return values[:, readings].repeat(x.shape[-1], axis=-1)

        rows, is_defined = self.section.read_rows(x.reshape(len(x), -1))
        noise: dict[str, Any] = {}
        for name, values in self.noise.items():
            values = repeat_values(values)
            noise[name] = values.item() if values.size == 1 else values
        return rows._replace(**noise), is_defined, repeat_values(self.replicates)


def _read_section(estimate: Estimate, at: dict[str, Any]) -> Section:
    inputs = Inputs.from_observations(estimate.data)
    free_names = [name for name in inputs.names if name not in at]
    unset_names = [name for name in inputs.absorbed_names if name not in (*at, *free_names)]
    free_names += unset_names
    if unset_names or len(free_names) != 1 or inputs.list_levels(free_names[0]) is not None:
        names = format_truncated_list(list(map(repr, free_names)), 20) or "none"
        raise ValueError(
            "`invert` solves for one numeric predictor, so `at` must give a value to each other "
            f"column, as in `at={{name: value}}`. The columns without a value are {names}."
        )
    return Section.from_values(estimate, inputs, free_names[0], at)


def _read_replicates(replicates: Any, shape: tuple[int, int], is_stacked: bool) -> np.ndarray:
    counts = convert_to_float64(replicates, "`replicates`")
    if not ((counts >= 1) & (counts == np.round(counts))).all():
        raise ValueError(
            "`replicates` must be whole numbers, 1 or more, or `math.inf` for a `y` that has no "
            f"noise; got {replicates!r}."
        )
    inverses = read_error_bars(1 / counts, "`replicates`", shape, is_stacked, allow_zero=True)
    return counts.reshape(inverses.shape)


def _read_range(within: Any) -> tuple[float, float]:
    if within is None:
        return -np.inf, np.inf
    limits = convert_to_float64(within, "`within`")
    if limits.shape != (2,) or not limits[0] < limits[1]:
        raise ValueError(f"`within` must be a pair (lower, upper), in that order; got {within!r}.")
    return float(limits[0]), float(limits[1])
