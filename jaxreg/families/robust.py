"""The base class of M-estimates: losses that downweight outliers, with an estimated scale."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.engine.padding import compute_padded_size
from jaxreg.engine.random import Key
from jaxreg.families.base import DeviceRows, LossTerms, ResponseParams, WorkingProblem
from jaxreg.families.generative import AdditiveFamily
from jaxreg.notes import Note, NoteCode


@dataclass(frozen=True)
class RobustFamily(AdditiveFamily):
    """An M-estimate, with the standard errors of Huber (1981, section 7.6)."""

    @cached_property
    @abstractmethod
    def stderr_ratio(self) -> float:
        """The ratio of the standard errors to those of least squares, for noise of scale 1."""

    @abstractmethod
    def compute_unit_loss(self, z: Array) -> tuple[Array, Array, Array]:
        """Return the loss, which is z² near 0, then ψ(z)/z and ψ'(z), for ψ half its derivative."""

    @abstractmethod
    def update_scale(self, residuals: Array, counts: Array, scale: Array) -> Array:
        """Return a better `scale`. The estimate is a fixed point of this map."""

    @abstractmethod
    def draw_noise(self, key: Key, count: int) -> Array:
        """Draw `count` values of noise of scale 1, on the device."""

    @property
    def exact_fit_fraction(self) -> float:
        """The fraction of the rows which, if fitted exactly, makes the scale 0."""
        return 0.5

    def get_notes(self, row_counts: np.ndarray, noise_sd: np.ndarray) -> list[Note]:
        return [Note(NoteCode.ZERO_SCALE)] if (noise_sd == 0).any() else []

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        residuals = (rows.y - rows.predictor) * rows.sqrt_weights
        loss, psi_ratio, psi_derivative = self.compute_unit_loss(residuals / rows.scale)
        # Nearly Newton's weights, but never 0, so that a step exists even if all rows are outliers.
        weight = jnp.maximum(psi_derivative, 0.05 * psi_ratio)
        return LossTerms(
            loss * rows.scale**2,
            psi_ratio * residuals * rows.sqrt_weights,
            weight * rows.sqrt_weights**2,
        )

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        has_scale = rows.scale > 0
        residuals = jnp.where(has_scale, (rows.y - rows.predictor) * rows.sqrt_weights, 0)
        row_count = counts.sum()
        z = residuals / jnp.where(has_scale, rows.scale, 1)
        _, psi_ratio, psi_derivative = self.compute_unit_loss(z)
        mean_curvature = counts @ psi_derivative / row_count
        relative_curvature = psi_derivative / mean_curvature
        variance = (counts @ (relative_curvature - 1) ** 2) / jnp.maximum(row_count - 1, 1)
        correction = 1 + param_count / row_count * variance
        return WorkingProblem(
            sqrt_weights=rows.sqrt_weights,
            residuals=psi_ratio * residuals * correction / mean_curvature,
            sd=rows.scale * self.stderr_ratio,
            relative_curvature=relative_curvature,
            mean_curvature=mean_curvature,
        )

    def make_sampler(self, params: ResponseParams) -> "_NoiseSampler":
        return _NoiseSampler(*self.split_constants(), compute_padded_size(params.mean.shape[-1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _NoiseSampler:
    family: RobustFamily = field(metadata={"static": True})
    constants: np.ndarray | Array | None
    count: int = field(metadata={"static": True})

    def draw(self, key: Key, number: Array) -> Array:
        return self.family.bind_constants(self.constants).draw_noise(key, self.count)
