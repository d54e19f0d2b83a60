"""The argument `noise` of a model: its checks, and its binding to the data of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import format_locations
from jaxreg.noise.autoregressive import AR
from jaxreg.noise.base import ConstantVariance, NoiseModel, VarianceInputs, VarianceModel
from jaxreg.noise.design import NoiseDesign
from jaxreg.noise.series import Timeline
from jaxreg.predictions.new_rows import NewRows

if TYPE_CHECKING:
    from jaxreg.data.term_columns import TermColumns

type NoiseArgument = NoiseModel | Sequence[NoiseModel] | None


def check_noise(noise: object) -> NoiseModel | tuple[NoiseModel, ...] | None:
    """Return the canonical form of `noise`: None, a model, or a variance model and an `AR`."""
    if noise is None:
        return None
    models = list(noise) if isinstance(noise, list | tuple) else [noise]
    for model in models:
        if not isinstance(model, VarianceModel | AR):
            actual = f"the class {model.__name__}" if isinstance(model, type) else repr(model)
            raise TypeError(
                "`noise` must be a model from `jaxreg.noise`, such as `Power()`, or a list of "
                f"them; got {actual}."
            )
    variances = [model for model in models if isinstance(model, VarianceModel)]
    correlations = [model for model in models if isinstance(model, AR)]
    if len(variances) > 1 or len(correlations) > 1:
        raise ValueError(f"`noise` takes at most one variance model and one `AR`; got {noise!r}.")
    if len(models) == 2:
        return variances[0], correlations[0]
    return models[0] if models else None


def split_noise(noise: NoiseArgument) -> tuple[VarianceModel, AR | None]:
    """Return the variance model of a checked `noise`, and its `AR` if it has one."""
    models = noise if isinstance(noise, tuple) else (noise,)
    variance = models[0] if isinstance(models[0], VarianceModel) else ConstantVariance()
    return variance, models[-1] if isinstance(models[-1], AR) else None


@dataclass(frozen=True, eq=False)
class BoundNoise:
    """The noise model of one fit, on the host."""

    variance: VarianceModel
    correlation: AR | None
    terms: "TermColumns | None"

    @classmethod
    def from_data(
        cls, noise: NoiseArgument, data: Observations, param_names: tuple[str, ...]
    ) -> Self:
        """Check `noise` against `data` and the curve's `param_names`, and evaluate any terms."""
        errors = data.errors
        if not (errors.is_independent and errors.has_exact_x):
            raise ValueError(
                f"`{errors.argument_name}` states the errors in full, so `noise` has nothing to "
                "estimate. Leave out one of them."
            )
        variance, correlation = split_noise(noise)
        variance.check_data(data)
        bound = cls(variance, correlation, variance.read_terms(data))
        if duplicates := sorted(set(bound.names) & set(param_names)):
            raise ValueError(
                f"{duplicates[0]!r} would name both a parameter of the curve and one of "
                f"{bound.label}. Rename that parameter or column."
            )
        return bound

    @property
    def label(self) -> str:
        """The models, as text."""
        is_constant = isinstance(self.variance, ConstantVariance)
        models = (None if is_constant else self.variance, self.correlation)
        return " and ".join(repr(model) for model in models if model is not None)

    @property
    def variance_names(self) -> tuple[str, ...]:
        """The names of the variance model's values."""
        return self.variance.list_names(() if self.terms is None else self.terms.names)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all the values."""
        lags = () if self.correlation is None else self.correlation.list_names(())
        return (*self.variance_names, *lags)

    @property
    def bounds(self) -> Float[np.ndarray, "count 2"]:
        """The range of each value."""
        blocks = [self.variance.get_bounds(len(self.variance_names))]
        if self.correlation is not None:
            blocks.append(self.correlation.get_bounds(self.correlation.order))
        return np.concatenate(blocks)

    def applies_to(self, rows: NewRows) -> bool:
        """Return whether the variance model sets the noise of `rows`, and not their `sigma`."""
        return rows.sigma is None or self.variance.adds_to_sigma

    def describe_missing_terms(self, rows: NewRows) -> str | None:
        """Return an error message if the terms of the variance have no value at some of `rows`."""
        if self.terms is None or not self.applies_to(rows):
            return None
        if rows.noise_terms is not None:
            is_invalid = ~np.isfinite(rows.noise_terms).all(axis=1)
            if not is_invalid.any():
                return None
            locations = format_locations(is_invalid)
            return f"A term of {self.variance!r} is not finite at {locations} of `x`."
        return (
            f"The noise at new points follows {self.variance!r}, so `x` must be a table that has "
            f"the columns {format_truncated_list(self.terms.column_names, 20)}."
        )

    def build_design(self, data: Observations, y_offset: np.ndarray | float) -> NoiseDesign:
        """Return the arrays for `data`, which have the rows of `terms`."""
        return NoiseDesign(
            variance=self.variance.to_kernel_form(),
            correlation=self.correlation,
            is_sd_known=data.unit_sigma is not None,
            constant=self.variance.get_constant(data)[:, None],
            y_offset=y_offset + np.zeros((1, 1)),
            terms=None if self.terms is None else self.terms.values,
            timeline=None if self.correlation is None else Timeline.from_data(data),
        )

    def extract_dataset(self, index: int, is_kept: Bool[np.ndarray, " n"]) -> Self:
        """Return the model of data set `index` alone, at the rows where `is_kept` is true."""
        if self.terms is None:
            return self
        return replace(self, terms=self.terms.extract_dataset(index, is_kept))

    def compute_row_sd(
        self,
        stated_sd: Float[np.ndarray, "datasets draws points"],
        mean: Float[np.ndarray, "datasets draws points"],
        terms: Float[np.ndarray, "datasets k points"] | None,
        constant: Float[np.ndarray, "datasets 1"],
        values: Float[np.ndarray, "datasets draws count"],
    ) -> Float[np.ndarray, "datasets draws points"]:
        """Return the marginal sd of rows that would have `stated_sd` without the model."""
        constant = constant[:, None]
        values = values[..., : len(self.variance_names)]
        with np.errstate(all="ignore"):
            if self.variance.adds_to_sigma:
                # A new row may have an error bar of 0.
                stated_sd = np.maximum(stated_sd, 1e-20 * constant)
            weights = (constant / stated_sd) ** 2 if self.variance.adds_to_sigma else np.ones(1)
            inputs = VarianceInputs(
                mean, weights, None if terms is None else terms[:, None], constant
            )
            coordinates = self.variance.to_coordinates(values, constant)
            return stated_sd * np.exp(self.variance.compute_log_factors(coordinates, inputs))
