"""Padding dimensions, which let models of similar rank share their compiled code.

The rank of a `RadialBasis` changes with its rows and its width. A padding dimension is standard
normal and independent of the others, so their posterior is unchanged.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from jaxreg.bayes.target import TargetData, TargetDensity
from jaxreg.estimates.bayesian import BayesianModel


class DimensionPadding(NamedTuple):
    """`dimension_count` extra dimensions, which follow the state and precede the scales."""

    state_size: int
    dimension_count: int
    likelihood_data: object

    @classmethod
    def from_model(cls, model: BayesianModel) -> Self:
        """Return the padding for `model`, which is empty for most models."""
        return cls(
            model.state.shape[-1], model.padding_dimension_count, model.pad_likelihood_data()
        )

    def pad_target(
        self, target: TargetDensity, data: TargetData
    ) -> tuple[TargetDensity, TargetData]:
        """Add the padding dimensions to `target` and to a stack's `data`."""
        count = self.dimension_count
        if not count:
            return target, data
        k = self.state_size
        data = data._replace(
            likelihood_data=self.likelihood_data,
            lower=self.pad_array(data.lower, -np.inf),
            upper=self.pad_array(data.upper, np.inf),
            prior_whitener=self._pad_matrices(data.prior_whitener),
            prior_location=self.pad_array(data.prior_location),
            to_prior_arguments=(
                data.to_prior_arguments[0],
                self.pad_array(data.to_prior_arguments[1]),
            ),
            center=self.pad_array(data.center),
            inverse_whitener=self._pad_matrices(data.inverse_whitener),
        )
        has_bounds = target.has_bounds[:k] + ((False, False),) * count + target.has_bounds[k:]
        is_log = target.is_log[:k] + (False,) * count + target.is_log[k:]
        return replace(target, has_bounds=has_bounds, is_log=is_log), data

    def pad_array(self, values: np.ndarray, fill_value: float = 0, axis: int = -1) -> np.ndarray:
        """Insert `fill_value` for each padding dimension along `axis` of `values`."""
        return np.insert(values, np.full(self.dimension_count, self.state_size), fill_value, axis)

    def unpad_array(self, values: np.ndarray) -> np.ndarray:
        """Remove the padding dimensions from the last axis of `values`."""
        return np.delete(values, self._indices, axis=-1) if self.dimension_count else values

    @property
    def _indices(self) -> np.ndarray:
        return self.state_size + np.arange(self.dimension_count)

    def _pad_matrices(self, matrices: np.ndarray) -> np.ndarray:
        """Insert an identity block into each of the square `matrices`."""
        padded = self.pad_array(self.pad_array(matrices), axis=-2)
        padded[:, self._indices, self._indices] = 1
        return padded
