"""Fits with a noise model as Bayesian models. The noise's values are sampled as scales."""

__lazy_modules__ = ["numpyro"]

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpyro import distributions

from jaxreg.engine.padding import pad_rows
from jaxreg.estimates.bayesian import (
    DEFAULT_PRIOR_WIDTH,
    GROUP_SD,
    DefaultPrior,
    DrawTable,
    Reparameterization,
    Scales,
)
from jaxreg.estimates.draw_blocks import map_draws
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.models.iterative.bayesian import IterativeBayesianModel
from jaxreg.models.iterative.curve_bayesian import CurveBayesianModel
from jaxreg.models.iterative.linear_bayesian import IterativeLinearBayesianModel
from jaxreg.models.iterative.noise_fits import NoiseFits
from jaxreg.models.iterative.noise_posterior import (
    NoisePosteriorLikelihood,
    PartialScores,
    StationaryCoefficients,
    read_noise_coordinates,
)
from jaxreg.noise.design import NoiseRows
from jaxreg.numerics.stacks import compute_weighted_mean, divide
from jaxreg.predictions.new_rows import NewRows
from jaxreg.solvers.iterative.problem import IterativeProblem

# Within the stationary region this is nearly flat, and rejection sampling can still draw from it.
_COEFFICIENT_PRIOR_WIDTH = 1.5


class NoiseBayesianModel(IterativeBayesianModel):
    """Any group effect adds to the mean, but does not enter a variance that depends on the mean."""

    has_extra_noise = True
    has_noise_model = True

    def __init__(self, estimate: FittedData, fits: NoiseFits, *arguments: Any) -> None:
        super().__init__(estimate, fits.solution, *arguments)
        self._fits = fits
        self._noise = fits.noise
        self._design = fits.design
        first = self.scale_names.index(NOISE_SD) + 1 if NOISE_SD in self.scale_names else 0
        self._values = slice(first, first + len(self._noise.names))
        """The entries of the scales that are the noise model's."""
        self._lags = slice(self._values.stop - self._design.order, self._values.stop)

    def without_group_effects(self) -> Self:
        model = super().without_group_effects()
        model.likelihood, model.likelihood_data = model.make_pointwise_likelihood()
        return model

    def make_pointwise_likelihood(self) -> tuple[NoisePosteriorLikelihood, IterativeProblem]:
        groups = self.data.groups if self.group_count else None
        return NoisePosteriorLikelihood.from_problem(*self.get_row_problem(), groups)

    @cached_property
    def typical_noise_sd(self) -> np.ndarray:
        return self.noise_sd * np.exp(-divide(self._fits.log_determinant, self.data.n_used))

    @property
    def scale_bounds(self) -> np.ndarray:
        bounds = super().scale_bounds
        bounds[self._values] = self._noise.bounds
        if self._design.order > 1:
            # The stationary region is no box, so `make_reparameterization` enforces it.
            bounds[self._lags] = -np.inf, np.inf
        return bounds

    def find_invalid_scales(self, scales: np.ndarray) -> np.ndarray:
        is_invalid = super().find_invalid_scales(scales)
        if (correlation := self._design.correlation) is not None:
            with np.errstate(all="ignore"):
                coordinates = correlation.to_coordinates(scales[..., self._lags], None)
            is_invalid[..., self._lags] = ~np.isfinite(coordinates).all(axis=-1, keepdims=True)
        return is_invalid

    def approximate_scales(self) -> tuple[np.ndarray, np.ndarray]:
        estimate = self.estimate
        indices = np.array(
            [estimate.layout.get_index(name) for name in estimate.nuisance_names], int
        )
        count = len(self.scale_names)
        values = np.empty((len(self.state), count))
        values[:, : len(indices)] = estimate.state[:, indices]
        covariance = np.tile(np.eye(count), (len(values), 1, 1))
        fitted = self._fits.errors.covariance[:, indices[:, None], indices]
        covariance[self.is_usable, : len(indices), : len(indices)] = fitted[self.is_usable]
        root = np.linalg.inv(np.linalg.cholesky(covariance))
        if self.group_count:
            values[:, -1], root[:, -1, -1] = self.estimate_scale(GROUP_SD)
        return values, root

    def build_default_scale_prior(self) -> DefaultPrior:
        """Return independent priors, but for a noise sd whose unit depends on an exponent.

        That is log-normal where the mean has its typical magnitude, which frees it of units.
        """
        prior = super().build_default_scale_prior()
        rows = prior.rows
        variance = self._noise.variance
        entries = slice(self._values.start, self._lags.start)
        information = variance.compute_prior_root(
            self._design.terms, self.data.used, self.response_sd
        )
        rows[:, entries, entries] = information / DEFAULT_PRIOR_WIDTH
        rows[:, self._lags, self._lags] = np.eye(self._design.order) / _COEFFICIENT_PRIOR_WIDTH
        if not variance.depends_on_mean:
            return prior
        with np.errstate(divide="ignore", invalid="ignore"):
            log_mean = compute_weighted_mean(np.log(np.abs(self.estimate.fitted)), self.data.used)
            powers = self.estimate.state[:, self.estimate.layout.extra_nuisance]
            powers = powers[:, : entries.stop - entries.start]
            prior.anchor[:, 0] = np.log(self.noise_sd) + (powers * log_mean).sum(axis=-1)
        rows[:, 0, 0] = 1 / DEFAULT_PRIOR_WIDTH
        rows[:, 0, entries] = log_mean / DEFAULT_PRIOR_WIDTH
        prior.is_log[0] = True
        return prior

    def make_reparameterization(
        self, is_unbounded: np.ndarray, prior_precision: np.ndarray, is_retry: bool
    ) -> tuple[Reparameterization, Any] | None:
        if (order := self._design.order) < 2:
            return None
        errors = self._fits.errors
        entries = np.r_[0, -order:0]
        covariance = errors.nuisance_covariance[:, entries[:, None], entries]
        covariance = np.where(self.is_usable[:, None, None], covariance, np.eye(order + 1))
        # A known noise sd has a variance of 0, and no covariance.
        covariance[:, 0, 0] = np.where(covariance[:, 0, 0] > 0, covariance[:, 0, 0], 1)
        root = np.linalg.cholesky(covariance)
        values = self.estimate.state[:, self.estimate.layout.extra_nuisance]
        scores = PartialScores(
            center=self._design.to_coordinates(values)[:, -order:],
            noise_sd=np.array(self.noise_sd),
            regression=root[:, 1:, 0] / root[:, :1, 0],
            root=root[:, 1:, 1:],
        )
        indices = self.state.shape[-1] + np.r_[self._lags]
        return StationaryCoefficients(tuple(indices.tolist())), scores

    def apply_noise_model(
        self, stated_sd: np.ndarray, mean: DrawTable, scales: Scales, rows: NewRows, points: slice
    ) -> np.ndarray:
        if (message := self._noise.describe_missing_terms(rows)) is not None:
            raise ValueError(message)
        if not self._noise.applies_to(rows):
            return stated_sd
        terms = None if rows.noise_terms is None else rows.noise_terms[..., points]
        values = np.zeros((1, 1, 0)) if scales.nuisance is None else scales.nuisance
        return self._noise.compute_row_sd(stated_sd, mean, terms, self._design.constant, values)

    def unwhiten_errors(self, states: np.ndarray, scales: Scales, normals: DrawTable) -> DrawTable:
        function = NoisePosteriorLikelihood.unwhiten_errors
        return self._map_rows(function, states, scales, normals)[..., 0]

    def condition_errors(
        self, states: np.ndarray, scales: Scales, errors: DrawTable
    ) -> tuple[DrawTable, DrawTable]:
        outputs = self._map_rows(NoisePosteriorLikelihood.condition_errors, states, scales, errors)
        return outputs[..., 0], outputs[..., 1]

    def _map_rows(
        self, function: Any, states: np.ndarray, scales: Scales, table: DrawTable
    ) -> Float[np.ndarray, "datasets draws n outputs"]:
        padded = pad_rows(table, size=self.likelihood_data.y.shape[-1])
        outputs = map_draws(function, self.likelihood, self.likelihood_data, states, scales, padded)
        return outputs.reshape(*padded.shape, -1)[:, :, : table.shape[-1]]

    def build_row_distribution(
        self,
        problem: IterativeProblem,
        predictor: Float[Array, " n"],
        effects: Array | float,
        scales: Scales,
    ) -> "distributions.Distribution":
        """Return each row's distribution given the observed rows before it."""
        assert problem.noise is not None
        design = replace(problem.noise, y_offset=jnp.zeros(1))
        used = self.data.used[0]
        y = jnp.asarray(np.where(used, self.data.y[0], 0))
        mean = self.family.link_function.compute_device_mean(predictor)
        rows = NoiseRows(mean, problem.sqrt_weights, jnp.asarray(used.copy()))
        coordinates = read_noise_coordinates(design, scales)
        errors, log_sd = design.whiten(y - mean - effects, rows, coordinates)
        sd_ratio = jnp.exp(log_sd)
        indices = np.flatnonzero(used)
        return distributions.Normal(
            (y - errors * sd_ratio)[indices],
            scales.noise_sd * sd_ratio[indices],
            validate_args=False,
        )


class NoiseLinearBayesianModel(NoiseBayesianModel, IterativeLinearBayesianModel):
    """A linear model with a noise model."""


class NoiseCurveBayesianModel(NoiseBayesianModel, CurveBayesianModel):
    """A curve with a noise model."""
