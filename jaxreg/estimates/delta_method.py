"""Functions of an estimate, with the gradients that give their errors by the delta method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.draws.quantities import Quantity, apply_to_draws, vectorize_function
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.state_errors import Gradients, MatrixErrors, Moments, StateErrors
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import divide, make_slices
from jaxreg.predictions.bands import make_symmetric_limits

WALD = "wald"

# In standard deviations. The stencil's own error is of the order of its fourth power.
_STEP = 2e-3
_OFFSETS = np.array([1, -1, 2, -2])
_TRIAL_COUNT = 10


class AnalyticQuantities(ABC):
    """Named values with analytic errors, for any `kind` of covariance that their fit has."""

    method = WALD
    """The name of the intervals that `compute_limits` gives."""
    names: tuple[str, ...]
    values: Float[np.ndarray, "datasets k"]

    @abstractmethod
    def compute_stderr(self, kind: str | None) -> Float[np.ndarray, "datasets k"]:
        """Return the standard errors."""

    @abstractmethod
    def compute_df(self, kind: str | None) -> Float[np.ndarray, "datasets k"]:
        """Return the degrees of freedom of the standard errors."""

    @abstractmethod
    def compute_covariance(self, kind: str | None) -> Float[np.ndarray, "datasets k k"]:
        """Return the covariance matrix, with NaN for each value that has no standard error."""

    def compute_moments(self, kind: str | None) -> Moments:
        """Return the covariance and the degrees of freedom together."""
        return Moments(self.compute_covariance(kind), self.compute_df(kind))

    def compute_wald_limits(
        self, tail: float, kind: str | None
    ) -> Float[np.ndarray, "datasets k 2"]:
        """Return multiples of the standard errors that leave probability `tail` on each side."""
        factor = compute_t_quantile(self.compute_df(kind), 1 - tail)
        return make_symmetric_limits(self.values, factor * self.compute_stderr(kind))

    def compute_limits(self, tail: float, kind: str | None) -> Float[np.ndarray, "datasets k 2"]:
        """Return the default intervals."""
        return self.compute_wald_limits(tail, kind)

    def derive_quantities(self, fn: Callable[[dict[str, Any]], Any]) -> "LinearizedQuantities":
        """Return the function `fn` of the named values."""
        errors = MatrixErrors(self.values, self.compute_moments)
        return LinearizedQuantities.from_errors(self.names, errors).derive_quantities(fn)


@dataclass(eq=False)
class LinearizedQuantities(AnalyticQuantities):
    """Each value has a gradient in the coordinates of `errors`."""

    names: tuple[str, ...]
    values: Float[np.ndarray, "datasets k"]
    gradients: Gradients
    errors: StateErrors

    @classmethod
    def from_errors(cls, names: tuple[str, ...], errors: MatrixErrors) -> Self:
        """Describe the values of `errors` themselves."""
        return cls(names, errors.values, np.eye(len(names))[None], errors)

    @classmethod
    def from_quantity(cls, estimate: Estimate, quantity: Quantity, names: tuple[str, ...]) -> Self:
        """Linearise `quantity` at the state of `estimate`."""
        states = estimate.state[..., None]
        errors = estimate.state_errors
        values = np.where(estimate.failed[:, None], np.nan, quantity.evaluate(states)[..., 0])
        gradients = errors.convert_gradients(quantity.compute_gradients(states)[:, 0])
        return cls(names, values, gradients, errors)

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Self:
        """Describe the parameters of `estimate`, and its estimated nuisance parameters."""
        layout = estimate.layout
        gradients = estimate.param_quantity.compute_gradients(estimate.state[..., None])[:, 0]
        rows = np.eye(layout.size)[[layout.get_index(name) for name in estimate.nuisance_names]]
        rows = np.broadcast_to(rows, (len(gradients), *rows.shape))
        values = np.column_stack([estimate.params, *estimate.nuisance.values()])
        errors = estimate.state_errors
        return cls(
            estimate.names + estimate.nuisance_names,
            np.where(estimate.failed[:, None], np.nan, values),
            errors.convert_gradients(np.concatenate([gradients, rows], axis=1)),
            errors,
        )

    def list_notes(self, is_fitted: Bool[np.ndarray, " datasets"]) -> list[Note]:
        """Name the values that the delta method cannot describe, in the data sets `is_fitted`."""
        masks = {
            NoteCode.NO_GRADIENT: np.isnan(self.gradients).any(axis=-1),
            NoteCode.ZERO_GRADIENT: ~self.gradients.any(axis=-1),
        }
        notes = []
        for code, mask in masks.items():
            if (is_noted := (mask & is_fitted[:, None]).any(axis=0)).any():
                names = format_truncated_list(np.array(self.names)[is_noted], 8)
                notes.append(Note(code, {"names": names}))
        return notes

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        stderr = self.errors.compute_stderr(self.gradients, kind)
        return np.where(np.isnan(self.values), np.nan, stderr)

    def compute_df(self, kind: str | None) -> np.ndarray:
        return np.broadcast_to(self.errors.compute_df(self.gradients, kind), self.values.shape)

    def compute_covariance(self, kind: str | None) -> np.ndarray:
        is_undefined = np.isnan(self.compute_stderr(kind))
        covariance = self.errors.compute_covariance(self.gradients, kind)
        return np.where(is_undefined[:, None] | is_undefined[..., None], np.nan, covariance)

    def derive_quantities(self, fn: Callable[[dict[str, Any]], Any]) -> "LinearizedQuantities":
        scale = np.nan_to_num(self.errors.scale, posinf=0)[:, None]
        # Steps follow the error coordinates, so that correlated inputs lose no digits.
        steps = _STEP * np.nan_to_num(self.gradients, posinf=0, neginf=0) * scale
        dataset = np.argmax(np.isfinite(self.values).all(axis=-1))
        trials = np.pad(steps[dataset % len(steps), :, :_TRIAL_COUNT] / _STEP, ((0, 0), (1, 0)))
        function, names = vectorize_function(fn, self.names, self.values[dataset, :, None] + trials)

        def apply_function(points: np.ndarray) -> np.ndarray:
            # `apply_to_draws` skips a point whose first entry is NaN, but `fn` may not read that.
            is_missing = np.isnan(points).all(axis=1, keepdims=True)
            flagged = np.concatenate([np.where(is_missing, np.nan, 0), points], axis=1)
            return apply_to_draws(lambda columns: function(columns[1:]), flagged)

        values = apply_function(self.values[..., None])[..., 0]
        slopes = np.empty((*values.shape, steps.shape[-1]))
        for block in make_slices(
            steps.shape[-1], len(_OFFSETS) * max(self.values.size, values.size)
        ):
            points = self.values[..., None, None] + steps[..., None, block] * _OFFSETS[:, None]
            outputs = apply_function(points.reshape(*points.shape[:2], -1))
            outputs = outputs.reshape(*values.shape, len(_OFFSETS), -1)
            with np.errstate(invalid="ignore", over="ignore"):
                near, far = np.moveaxis(outputs[:, :, ::2] - outputs[:, :, 1::2], 2, 0)
                slopes[..., block] = (8 * near - far) / (12 * _STEP)
        gradients = np.where(scale != 0, divide(slopes, scale), 0)
        is_defined = np.isfinite(values)[..., None] & np.isfinite(gradients)
        if (is_unknown := ~np.isfinite(self.gradients).all(axis=-1)).any():
            # An input without a gradient leaves none to the outputs that depend on it.
            masked = np.where(is_unknown, self.values * (1 + _STEP) + _STEP, self.values)
            is_defined &= apply_function(masked[..., None]) == values[..., None]
        gradients = np.where(is_defined, gradients, np.nan)
        return replace(self, names=names, values=values, gradients=gradients)
