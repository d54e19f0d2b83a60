"""The points of a prediction, with their noise or their sizes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.alignment import check_dataset_order
from jaxreg.data.columns import check_aligned, get_column, get_row_index, is_table
from jaxreg.data.error_bars import read_error_bars
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors, check_no_missing
from jaxreg.families.base import Family, ResponseParams
from jaxreg.families.generative import PredictiveFamily

_QUANTILE_NOISE_ERROR = (
    "One quantile does not describe the noise. For a band that holds 95% of new points, use "
    "two fits, with `Quantile(0.025)` and `Quantile(0.975)`."
)


class RowNoise(NamedTuple):
    """What a family needs of new rows, beside their means."""

    family: Family
    sizes: Float[np.ndarray, "datasets points"]
    scale: Float[np.ndarray, "datasets points"] | None
    """Each row's noise sd; or for a family that has none, its ratio to that of weight 1."""
    error: str
    """The message to raise if `scale` is unknown."""

    def get_scale(self) -> np.ndarray:
        """Return `scale`, or raise `ValueError` if it is unknown."""
        if self.scale is None:
            raise ValueError(self.error)
        return self.scale

    def build_params(self, mean: np.ndarray, nuisance: tuple[np.ndarray, ...]) -> ResponseParams:
        """Return the distributions' parameters, given each row's `mean` for a size of 1."""
        if self.family.has_noise_sd:
            return ResponseParams(mean, noise_sd=self.get_scale(), nuisance=nuisance)
        return ResponseParams(mean, self.sizes, self.get_scale() ** -2.0, nuisance=nuisance)


class NewRows(NamedTuple):
    """Points to predict at, with the arguments of `predict` that describe them."""

    points: Predictors
    sigma: object = None
    weights: object = None
    trials: object = None
    exposure: object = None
    noise_terms: Float[np.ndarray, "datasets k points"] | None = None
    """The terms of the fit's noise model, if it has any and `x` has their columns."""
    group_terms: Float[np.ndarray, "datasets q points"] | None = None
    """Likewise, the terms of a posterior's group effects."""

    def resolve_columns(self, x: object) -> "NewRows":
        """Replace each argument that names a column of the table `x` by that column."""
        names = {key: value for key, value in self._asdict().items() if isinstance(value, str)}
        if names and not is_table(x):
            raise ValueError(f"`{min(names)}` names a column, so `x` must be a table that has it.")
        return self._replace(**{key: get_column(x, name, key) for key, name in names.items()})

    def read_noise(self, data: Observations, family: Family, noise_sd: np.ndarray) -> RowNoise:
        """Check the arguments against `family`. `noise_sd` is that of a row of weight 1."""
        accepted = []
        if family.has_noise_sd:
            accepted = ["sigma", "weights"]
        elif family.size_name is None and isinstance(family, PredictiveFamily):
            accepted = ["weights"]
        sizes = self._read_sizes(data, family, accepted)
        if not isinstance(family, PredictiveFamily):
            return RowNoise(family, sizes, None, _QUANTILE_NOISE_ERROR)
        scale = self._read_scale(data, noise_sd if family.has_noise_sd else np.ones(1))
        return RowNoise(family, sizes, scale, _describe_unknown_noise(data))

    def read_relative_noise(
        self, data: Observations, family: Family, unit_sd: np.ndarray
    ) -> RowNoise:
        """Return scales over `unit_sd`, that of a row of weight 1, for any family."""
        sizes = self._read_sizes(data, family, ["sigma", "weights"])
        scale = self._read_scale(data, unit_sd)
        ratio = None if scale is None else scale / unit_sd[:, None]
        return RowNoise(family, sizes, ratio, _describe_unknown_noise(data))

    def _read_sizes(self, data: Observations, family: Family, accepted: list[str]) -> np.ndarray:
        """Return the trials or exposure. Raise for any other argument that is not `accepted`."""
        for name, value in sorted(self._asdict().items()):
            if value is not None and name not in (
                "points",
                "noise_terms",
                "group_terms",
                family.size_name,
                *accepted,
            ):
                raise ValueError(f"A prediction from {family!r} takes no `{name}`.")
        if family.size_name is None or (values := getattr(self, family.size_name)) is None:
            return np.ones((1, 1))
        sizes = self._read_column(data, values, f"`{family.size_name}`", allows_zero=False)
        if family.size_name == "trials" and (sizes != np.round(sizes)).any():
            raise ValueError("`trials` must be whole numbers.")
        return sizes

    def _read_scale(self, data: Observations, unit_sd: np.ndarray) -> np.ndarray | None:
        if self.sigma is not None and self.weights is not None:
            raise ValueError("Give `sigma` or `weights` for the new points, not both.")
        if self.sigma is not None:
            return self._read_column(data, self.sigma, "`sigma`", allows_zero=True)
        if self.weights is None:
            return unit_sd[:, None] if data.equal_noise else None
        if data.unit_weight is None:
            raise ValueError(
                "The fit has no `weights` to compare these with. Pass `sigma` instead."
            )
        weights = self._read_column(data, self.weights, "`weights`", allows_zero=False)
        return unit_sd[:, None] * np.sqrt(data.unit_weight[:, None] / weights)

    def _read_column(
        self, data: Observations, column: object, label: str, allows_zero: bool
    ) -> np.ndarray:
        if data.stacked:
            check_dataset_order(data.x.dataset_index, {label: column})
        else:
            check_aligned({"`x`": self.points.row_index, label: get_row_index(column)})
        shape = (len(data.y), self.points.values.shape[-1])
        values = read_error_bars(column, label, shape, data.stacked, allows_zero)
        check_no_missing(np.isnan(values), label, "Give every point a value.")
        return values


def _describe_unknown_noise(data: Observations) -> str:
    argument = "sigma" if data.unit_weight is None else "weights"
    fit_argument = argument if data.errors.is_independent else data.errors.argument_name
    return (
        f"The fit's rows each have their own `{fit_argument}`, so the noise at new points "
        f"is unknown. Pass it as `predict(x, {argument}=...)`."
    )
