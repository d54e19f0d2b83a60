"""A Gaussian process as a Bayesian model: its hyperparameters, with the function integrated out."""

__lazy_modules__ = ["numpyro"]

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from jaxreg.estimates.bayesian import (
    CURVE_PRIOR_WIDTH,
    DEFAULT_PRIOR_WIDTH,
    BayesianModel,
    DefaultPrior,
    Reparameterization,
    Scales,
)
from jaxreg.estimates.draw_blocks import copy_first_dataset
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.models.gp.curvature import Curvature
from jaxreg.models.gp.density import GPDensity, GPDensityData
from jaxreg.models.gp.predict import GPMarginal
from jaxreg.models.gp.rows import NOISE_INDEX
from jaxreg.models.gp.series_marginal import build_marginal
from jaxreg.models.gp.solution import GPSolution
from jaxreg.numerics.stacks import make_slices

_LOG_PRIOR_SD = 1.5
# The calls to LAPACK cost this much for any number of rows, and gain nothing from `jax.vmap`.
_MIN_GRADIENT_VALUES = 2**12
# With fewer rows for each tuned value, about 1% of posteriors are nearly Gaussian.
_MIN_GAUSSIAN_ROWS_PER_HYPERPARAMETER = 25


@dataclass(frozen=True)
class MarginalLikelihood:
    """The likelihood of the parameters."""

    density: GPDensity

    def __call__(self, data: GPDensityData[Array], state: Array, scales: Scales) -> Array:
        return self.density.compute_log_likelihood(data, state, scales.noise_sd)


@dataclass(frozen=True)
class NonCenteredMean:
    """Samples the mean's coefficients as z-scores, since their error grows with the amplitude."""

    density: GPDensity
    indices: tuple[int, ...]
    has_density_zeros = False

    def __call__(
        self, data: tuple[GPDensityData[Array], Array, Array], values: Array, noise_sd: Array
    ) -> tuple[Array, Array]:
        density_data, fitted_mean, covariance_root = data
        indices = np.array(self.indices)
        sd_ratio = jnp.sqrt(self.density.compute_variance_ratio(density_data, values, noise_sd))
        mean = fitted_mean + sd_ratio * covariance_root @ values[indices]
        return values.at[indices].set(mean), len(indices) * jnp.log(sd_ratio)


class GPBayesianModel(BayesianModel):
    """The state is the parameters. A tuned value that is degenerate starts from a typical one."""

    # The likelihood falls steeply at long length scales. With the usual 0.8, most posteriors have a
    # divergence there, and are sampled again.
    min_target_acceptance = 0.95

    def __init__(self, estimate: FittedData, solution: GPSolution, curvature: Curvature) -> None:
        super().__init__(estimate)
        self._solution = solution
        self._curvature = curvature
        self._density, self.likelihood_data = GPDensity.from_solution(solution)
        self.likelihood = MarginalLikelihood(self._density)
        self.bounds = solution.bounds[:-1]
        tuned = slice(len(solution.hyperparameter_indices))
        is_flat = curvature.flat[:, :-1]
        is_positive = (np.arange(len(self.bounds)) < tuned.stop) & (self.bounds[:, 0] >= 0)
        typical_sizes = solution.problem.typical_sizes
        typical = typical_sizes[:, solution.hyperparameter_indices]
        state = np.array(solution.params)
        clipped = np.clip(state[:, tuned], typical / 10, typical * 3)
        state[:, tuned] = np.where((is_flat & is_positive)[:, tuned], clipped, state[:, tuned])
        # Extra noise may well be 0, so it gets the half-normal prior of a noise sd.
        self._is_extra_noise = np.array(estimate.names) == "extra_sd"
        self.has_extra_noise = bool(self._is_extra_noise.any())
        self._is_log = is_positive & ~self._is_extra_noise
        state = np.where(self._is_extra_noise & is_flat, self.noise_sd[:, None] / 2, state)
        self.state = np.clip(state, *self.bounds.T)
        if self.scale_names:
            floor = np.where(curvature.flat[:, -1], 1e-3 * typical_sizes[:, NOISE_INDEX], 0)
            self.noise_sd = np.maximum(self.noise_sd, floor)

        flat_stderr = np.where(self._is_extra_noise, self.state, 0)
        self._stderr = np.where(is_flat, flat_stderr, curvature.stderr[:, :-1])
        scales = np.where(self._stderr > 0, self._stderr, np.inf)
        correlation = np.nan_to_num(
            curvature.covariance[:, :-1, :-1] / scales[:, None] / scales[..., None]
        )
        diagonal = np.where((self._is_extra_noise & is_flat)[:, None], np.eye(len(self.bounds)), 0)
        values, vectors = np.linalg.eigh(correlation + diagonal)
        inverse_roots = np.where(values > 1e-12, values, np.inf) ** -0.5
        self.information_root = vectors.mT * inverse_roots[..., None] / scales[:, None]

    @property
    def is_usable(self) -> np.ndarray:
        return ~self.estimate.failed

    @property
    def may_be_gaussian(self) -> np.ndarray:
        problem = self._solution.problem
        min_row_count = _MIN_GAUSSIAN_ROWS_PER_HYPERPARAMETER * len(problem.free_indices)
        return self.is_usable & (problem.n_used >= min_row_count)

    def count_gradient_values(self) -> int:
        rows = self.likelihood_data.rows
        problem = self._solution.problem
        if problem.uses_state_space:
            return max(problem.evaluation_bytes // 8, _MIN_GRADIENT_VALUES)
        columns = rows.x if rows.inducing is None else rows.inducing
        return max(rows.x.shape[-1] * columns.shape[-1] // 2, _MIN_GRADIENT_VALUES)

    def build_default_prior(self) -> DefaultPrior:
        """Return log-normals about the tuned values, and for the mean, normals as for a curve."""
        response_sd = self.response_sd[:, None]
        width = CURVE_PRIOR_WIDTH * np.sqrt(np.maximum(self.data.n_used, 1))[:, None] * self._stderr
        width = np.where(
            width > 0, width, np.nan_to_num(np.diff(self.bounds)[:, 0], posinf=0) + response_sd
        )
        sd = np.where(self._is_log, _LOG_PRIOR_SD, width)
        sd = np.where(self._is_extra_noise, DEFAULT_PRIOR_WIDTH * response_sd, sd)
        anchor = np.where(self._is_log, np.log(np.where(self._is_log, self.state, 1)), self.state)
        anchor = np.where(self._is_extra_noise, 0, anchor)
        return DefaultPrior(np.eye(len(self.bounds)) / sd[..., None], anchor, self._is_log)

    def make_reparameterization(
        self, is_unbounded: np.ndarray, prior_precision: np.ndarray, is_retry: bool
    ) -> tuple[Reparameterization, Any] | None:
        indices = range(len(self._solution.hyperparameter_indices), len(is_unbounded))
        mean = slice(indices.start, indices.stop)
        if not indices or not self._solution.problem.trend.is_linear:
            return None
        if not is_unbounded[mean].all():
            return None
        covariance = self._curvature.covariance[:, mean, mean]
        # A prior much narrower than the data's error sets the width by itself.
        if np.nanmax(np.diagonal(covariance, 0, 1, 2) * prior_precision[:, mean]) > 1:
            return None
        root = np.linalg.cholesky(
            np.where(self.is_usable[:, None, None], covariance, np.eye(len(indices)))
        )
        return NonCenteredMean(self._density, tuple(indices)), (
            self.likelihood_data,
            self.state[:, mean],
            root,
        )

    def add_extra_noise(self, noise_sd: np.ndarray, states: np.ndarray) -> np.ndarray:
        return (
            np.hypot(noise_sd, states[..., self._is_extra_noise])
            if self.has_extra_noise
            else noise_sd
        )

    def compute_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        dataset_count, draw_count, _ = states.shape
        moments = np.empty((2, dataset_count, draw_count, x.shape[-1]))
        # Each draw has its own residuals.
        for draws in make_slices(draw_count, self._solution.problem.rows.y.size):
            marginal = self._build_marginal(x, states[:, draws], noise_sd[:, draws], is_prior=False)
            block = moments[:, :, draws]
            block[:] = np.reshape(
                [marginal.compute_mean(), marginal.compute_variance()], block.shape
            )
        mean, variance = np.where(np.isnan(states).any(axis=-1, keepdims=True), np.nan, moments)
        return mean, variance

    def sample_prior_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        marginal = self._build_marginal(x, states, noise_sd, is_prior=True)
        values, vectors = np.linalg.eigh(marginal.compute_covariance())
        steps = np.sqrt(np.maximum(values, 0)) * rng.standard_normal(values.shape)
        paths = marginal.compute_mean() + (vectors @ steps[..., None])[..., 0]
        return paths.reshape(*states.shape[:2], -1)

    def compute_held_out_errors(
        self, states: np.ndarray, scales: Scales
    ) -> tuple[np.ndarray, np.ndarray]:
        held_out = self._build_solutions(states, scales.noise_sd).held_out
        shape = (*states.shape[:2], -1)
        return held_out.residuals.reshape(shape), np.sqrt(held_out.variances).reshape(shape)

    def observe_in_numpyro(
        self, state: Array, scales: Scales, make_site_name: Callable[[str], str]
    ) -> dict[str, Array]:
        numpyro.factor(
            make_site_name("y"),
            self.likelihood(copy_first_dataset(self.likelihood_data), state, scales),
        )
        return {}

    def _build_solutions(self, states: np.ndarray, noise_sd: np.ndarray) -> GPSolution:
        """Return a stack of data sets times `states`. A NaN becomes the fit's own value."""
        dataset_count, draw_count, _ = states.shape
        full_states = np.concatenate([states, noise_sd[..., None]], axis=-1)
        full_states = np.where(np.isnan(full_states), self._solution.states[:, None], full_states)
        problem = self._solution.problem.select_datasets(
            np.repeat(np.arange(dataset_count), draw_count)
        )
        flat_states = full_states.reshape(dataset_count * draw_count, -1)
        return GPSolution.from_states(problem, flat_states).condition_on_mean()

    def _build_marginal(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray, is_prior: bool
    ) -> GPMarginal:
        points = x if len(x) == 1 else np.repeat(x, states.shape[1], axis=0)
        solutions = self._build_solutions(states, noise_sd)
        if is_prior:
            return GPMarginal(solutions, points, prior=True)
        return build_marginal(solutions, points)
