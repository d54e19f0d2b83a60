"""Conversion to and from standardized units. Fits do not require it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data.arguments import Arguments, read_observations
from jaxreg.data.columns import (
    Column,
    collect_table,
    convert_to_float64,
    get_names_by_text,
    is_table,
)
from jaxreg.data.predictors import convert_row, read_predictors
from jaxreg.data.settings import check_flag
from jaxreg.estimates.estimate import Model
from jaxreg.fitting.verbs import check_model
from jaxreg.models.linear import Linear, Polynomial


@dataclass(frozen=True, eq=False)
class Axis:
    """The map ``(value - mean) / sd`` of x or of y. Results are arrays."""

    mean: Any
    sd: Any
    _names: tuple[str, ...] | None = None

    def scale(self, values: Column) -> np.ndarray:
        """Return values in scaled units."""
        return (self._read_values(values) - self.mean) / self.sd

    def unscale(self, values: Column) -> np.ndarray:
        """Return scaled values, such as predictions or bands, in the original units."""
        return self._read_values(values) * self.sd + self.mean

    def scale_sd(self, values: Column) -> np.ndarray:
        """Return error bars or other differences, such as a width, in scaled units."""
        return self._read_values(values) / self.sd

    def unscale_sd(self, values: Column) -> np.ndarray:
        """Return scaled error bars, such as draws of `noise_sd`, in the original units."""
        return self._read_values(values) * self.sd

    def _read_values(self, values: Column) -> np.ndarray:
        values = collect_table(values)
        if self._names is not None:
            if is_table(values):
                available = get_names_by_text(values)
                names = [available.get(name, name) for name in self._names]
                return read_predictors(names, values, False).values[0].T
            if is_table(row := convert_row(values, self._names, ())):
                return self._read_values(row)[0]
        array = convert_to_float64(values, "`values`")
        if np.ndim(self.sd) and array.shape[-1:] not in ((), self.sd.shape):
            raise ValueError(f"`values` needs {len(self.sd)} columns; got shape {array.shape}.")
        return array


class Scaler:
    """Gives x and y a mean of 0 and a population sd of 1, and maps parameters to match.

    Its members `x` and `y` each have `mean`, `sd`, `scale`, `unscale`, `scale_sd` and
    `unscale_sd`. With ``center=False`` it only rescales, as a model with no intercept needs.
    `data` and `missing` are as for `fit`.

    Examples
    --------
    >>> import jaxreg
    >>> x, y, model = [10, 20, 30, 40], [1, 3, 4, 8], jaxreg.Linear()
    >>> scaler = jaxreg.Scaler(x, y)
    >>> fit = jaxreg.fit(model, scaler.x.scale(x), scaler.y.scale(y))
    >>> print(scaler.unscale_params(fit.params, model))
    [-1.5   0.22]
    """

    def __init__(
        self,
        x: Column,
        y: Column,
        *,
        data: Column = None,
        center: bool = True,
        missing: str = "raise",
    ) -> None:
        observed = read_observations(x, y, data, Arguments(missing=missing))
        self._center = check_flag("center", center)
        columns = np.vstack([observed.x.values[0], observed.y])
        constant = np.flatnonzero(np.ptp(columns, axis=1) == 0)
        if len(constant):
            name = (*observed.x.names, observed.y_name)[constant[0]]
            raise ValueError(f"{name!r} is constant, so it cannot be scaled to an sd of 1.")
        mean = columns.mean(axis=1) if self._center else np.zeros(len(columns))
        sd = columns.std(axis=1)
        x_index = 0 if len(columns) == 2 else slice(-1)
        self.x = Axis(
            mean[x_index], sd[x_index], observed.x.names if observed.x.has_user_names else None
        )
        self.y = Axis(mean[-1], sd[-1])

    def __repr__(self) -> str:
        return (
            f"Scaler(x: mean {self.x.mean}, sd {self.x.sd}; y: mean {self.y.mean}, sd {self.y.sd})"
        )

    def scale_params(self, params: ArrayLike, model: Model) -> np.ndarray:
        """Return a model's parameters, or draws of them along the last axis, in scaled units.

        For `RadialBasis`, scale its width and centres yourself, with `x.scale_sd` and `x.scale`.
        """
        return self._transform_params(
            params, model, self.x.mean, self.x.sd, -self.y.mean / self.y.sd, 1 / self.y.sd
        )

    def unscale_params(self, params: ArrayLike, model: Model) -> np.ndarray:
        """Return parameters or draws that are in scaled units in the original ones.

        Map draws and then take intervals: the limits of an interval cannot be mapped elementwise.
        """
        return self._transform_params(
            params, model, -self.x.mean / self.x.sd, 1 / self.x.sd, self.y.mean, self.y.sd
        )

    def _transform_params(
        self, params: ArrayLike, model: Model, a: Any, b: Any, c: float, d: float
    ) -> np.ndarray:
        """Return the parameters of ``c + d * curve(a + b * x)``."""
        check_model(model)
        params = convert_to_float64(params, "`params`")
        intercept = getattr(model, "intercept", True)
        if model.resolved_family.has_link_scale:
            raise ValueError(
                "Counts, and other responses with a link, cannot be scaled. "
                "Fit them in their own units."
            )
        if self._center and not intercept:
            raise ValueError("Centring would give this model an intercept. Use `center=False`.")
        if isinstance(model, Polynomial) and np.ndim(b) == 0:
            powers = range(model.degree + 1)
            matrix = np.array(
                [[math.comb(k, j) * a ** max(k - j, 0) * b**j for j in powers] for k in powers]
            )
        elif isinstance(model, Linear) and model.formula is None:
            matrix = np.diag(np.append(np.ones(1), b))
            matrix[1:, 0] = a
        elif model.has_data_dependent_basis:
            matrix = np.eye(params.shape[-1] if params.ndim else 1)
        else:
            raise ValueError(f"The parameters of {model!r} do not follow from scaling `x`.")
        matrix = matrix if intercept else matrix[1:, 1:]
        if params.shape[-1:] != matrix.shape[:1]:
            raise ValueError(
                f"`params` needs the model's {len(matrix)} parameters along its last axis; got "
                f"shape {params.shape}."
            )
        mapped = d * (params if model.has_data_dependent_basis else params @ matrix)
        mapped[..., 0] += c
        return mapped
