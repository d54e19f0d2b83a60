"""The device's side of the posterior of a fit with a noise model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jaxtyping import Float

from jaxreg.estimates.bayesian import Scales
from jaxreg.models.iterative.likelihoods import (
    PointwiseLikelihood,
    compute_differentiable_predictor,
    compute_gaussian_log_likelihood,
    integrate_gaussian_effects,
)
from jaxreg.noise.design import NoiseDesign, NoiseRows
from jaxreg.numerics.autoregression import compute_coefficients
from jaxreg.solvers.iterative.problem import IterativeProblem


def read_noise_coordinates(design: NoiseDesign, scales: Scales) -> Array:
    """Return the coordinates of the noise's values among `scales`."""
    return design.to_coordinates(jnp.zeros(0) if scales.nuisance is None else scales.nuisance)


@dataclass(frozen=True)
class NoisePosteriorLikelihood(PointwiseLikelihood):
    """The exact Gaussian likelihood, with any group effects integrated out in closed form."""

    def __call__(self, data: IterativeProblem, state: Array, scales: Scales) -> Array:
        design, rows, coordinates = self._build_arguments(data, state, scales)
        errors, log_sd = design.whiten(data.y - rows.mean, rows, coordinates)
        rss = (errors**2).sum()
        total = compute_gaussian_log_likelihood(rss, rows.is_observed.sum(), scales.noise_sd)
        total -= log_sd.sum()
        if not self.padded_group_count:
            return total
        return total + integrate_gaussian_effects(*self._sum_effects(data, state, scales), scales)

    def compute_group_effects(
        self, data: IterativeProblem, state: Array, scales: Scales, levels: Array
    ) -> Array:
        sums, weights = self._sum_effects(data, state, scales)
        precision = weights + (scales.noise_sd / scales.group_sd) ** 2
        return sums / precision + ndtri(levels) * scales.noise_sd / jnp.sqrt(precision)

    def unwhiten_errors(
        self, data: IterativeProblem, state: Array, scales: Scales, normals: Array
    ) -> Float[Array, " n"]:
        """Turn independent standard `normals` into errors of the rows."""
        design, rows, coordinates = self._build_arguments(data, state, scales)
        return scales.noise_sd * design.unwhiten(normals, rows, coordinates)

    def condition_errors(
        self, data: IterativeProblem, state: Array, scales: Scales, errors: Array
    ) -> Float[Array, "n 2"]:
        """Return each row's entry of `errors` less its mean given all the others, and its sd."""
        design, rows, coordinates = self._build_arguments(data, state, scales)
        errors, log_sd = design.condition_on_other_rows(errors, rows, coordinates)
        sd_ratio = jnp.exp(log_sd)
        return jnp.stack([errors * sd_ratio, scales.noise_sd * sd_ratio], axis=-1)

    def compute_row_densities(
        self, data: IterativeProblem, state: Array, scales: Scales, effects: Array
    ) -> Array:
        design, rows, coordinates = self._build_arguments(data, state, scales)
        errors, log_sd = design.whiten(data.y - rows.mean - effects, rows, coordinates)
        counts = rows.is_observed.astype(float)
        return compute_gaussian_log_likelihood(errors**2, counts, scales.noise_sd) - log_sd

    def linearize_rows(
        self, data: IterativeProblem, state: Array, scales: Scales, effects: Array, columns: Array
    ) -> tuple[Array, Array]:
        design, rows, coordinates = self._build_arguments(data, state, scales)
        columns = jnp.concatenate([columns, (data.y - rows.mean - effects)[None]])
        whitened = design.whiten(columns, rows, coordinates)[0] / scales.noise_sd
        return whitened[:-1], whitened[:-1] * whitened[-1:]

    def _build_arguments(
        self, data: IterativeProblem, state: Array, scales: Scales
    ) -> tuple[NoiseDesign, NoiseRows, Array]:
        assert data.noise is not None
        self.kernel.mean_function.check_unchanged()
        predictor = compute_differentiable_predictor(self.kernel, data, state)
        mean = self.kernel.family.link_function.compute_device_mean(predictor)
        rows = NoiseRows(mean, data.sqrt_weights, data.sqrt_weights > 0)
        return data.noise, rows, read_noise_coordinates(data.noise, scales)

    def _sum_effects(
        self, data: IterativeProblem, state: Array, scales: Scales
    ) -> tuple[Array, Array]:
        """Return the products of each group's whitened indicator with the residuals and itself."""
        design, rows, coordinates = self._build_arguments(data, state, scales)
        columns = jnp.stack([data.y - rows.mean, jnp.ones_like(data.y)])
        whitened = design.whiten(columns, rows, coordinates)[0]
        products = (whitened * whitened[1:]).T
        sums = jax.ops.segment_sum(products, jnp.asarray(data.groups), self.padded_group_count)
        return sums[:, 0], sums[:, 1]


class PartialScores(NamedTuple):
    """The approximate distribution of an autoregression's coordinates, given the noise sd."""

    center: Float[Any, " order"]
    noise_sd: Float[Any, ""]
    regression: Float[Any, " order"]
    """On the log of the noise sd over `noise_sd`."""
    root: Float[Any, "order order"]


@dataclass(frozen=True)
class StationaryCoefficients:
    """Samples partial autocorrelations, so that no trajectory leaves the stationary region."""

    indices: tuple[int, ...]
    has_density_zeros: bool = False

    def __call__(self, data: PartialScores, values: Array, noise_sd: Array) -> tuple[Array, Array]:
        entries = np.array(self.indices)
        coordinates = data.center + data.regression * jnp.log(noise_sd / data.noise_sd)
        coordinates += data.root @ values[entries]
        # The determinant of the map from partial autocorrelations r is a product of powers of
        # 1 - r and 1 + r. That of tanh adds one of each.
        lags = jnp.arange(1, len(entries) + 1)
        log_jacobian = (lags // 2 + 1) * jax.nn.log_sigmoid(-2 * coordinates)
        log_jacobian += ((lags - 1) // 2 + 1) * jax.nn.log_sigmoid(2 * coordinates)
        coefficients = compute_coefficients(jnp.tanh(coordinates))
        return values.at[entries].set(coefficients), log_jacobian.sum()
