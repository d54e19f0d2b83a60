"""Lines with a noise model, and their maximum likelihood fits in NumPy and SciPy."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter

import jaxreg
from benchmarks.curve_problems import NumericArray
from benchmarks.sweep.problems import NOISE_SD, Fitter, PeerFit, Polynomial, Problem
from jaxreg.estimates.estimate import Model
from jaxreg.noise import AR, Power

_AR_COEFFICIENT = 0.6
_MAX_ITERATIONS = 100
_STEP_TOLERANCE = 1e-6


def draw_ar_noise(rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Draw an AR(1) series whose innovations have an sd of `NOISE_SD`."""
    return lfilter([1], [1, -_AR_COEFFICIENT], rng.normal(0, NOISE_SD, row_count))


def fit_power_noise(
    design: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | float = 1.0,
    initial_theta: np.ndarray | None = None,
) -> np.ndarray:
    """Return the coefficients, the log of `noise_sd` and `noise_power`, by Fisher scoring.

    Leading axes are a batch. `weights` are frequencies, and a batch needs `initial_theta` unless
    `y` has the batch's shape.
    """
    theta = initial_theta
    if theta is None:
        params = np.linalg.solve(design.mT @ design, design.mT @ y[..., None])
        log_sd = np.log((y - (design @ params)[..., 0]).std(axis=-1, keepdims=True))
        theta = np.concatenate([params[..., 0], log_sd, np.zeros_like(log_sd)], axis=-1)
    columns = np.ascontiguousarray(design.mT)
    for _ in range(_MAX_ITERATIONS):
        mean = theta[..., None, :-2] @ columns
        log_mean = np.log(mean)
        power = theta[..., None, -1:]
        inverse_sd = np.exp(-theta[..., None, -2:-1] - power * log_mean)
        z = (y[..., None, :] - mean) * inverse_sd
        mean_gradients = columns * inverse_sd
        sd_gradients = np.concatenate([columns * (power / mean), np.ones_like(mean), log_mean], -2)
        row_weights = np.atleast_1d(weights)[..., None, :]
        weighted_mean = mean_gradients * row_weights
        weighted_sd = sd_gradients * row_weights
        score = weighted_sd @ (z * z - 1).mT
        score[..., :-2, :] += weighted_mean @ z.mT
        information = 2 * weighted_sd @ sd_gradients.mT
        information[..., :-2, :-2] += weighted_mean @ mean_gradients.mT
        step = np.linalg.solve(information, score)[..., 0]
        theta = theta + step
        if np.abs(step).max() < _STEP_TOLERANCE:
            return theta
    raise RuntimeError(f"Fisher scoring did not converge in {_MAX_ITERATIONS} iterations.")


def compute_mean_and_sd(design: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and sd, for one result of `fit_power_noise`."""
    mean = design @ theta[:-2]
    return mean, np.exp(theta[-2]) * mean ** theta[-1]


class PowerNoise(Polynomial):
    """The sd is proportional to the mean, and the model estimates that exponent."""

    name = "noise="
    tolerance = 1e-5

    @property
    def model(self) -> Model:
        return jaxreg.Polynomial(self.p - 1, noise=Power())

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        return 2 + x[..., 0]

    def simulate_data(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        x = self.sample_x(self.n, seed)
        factors = np.random.default_rng([1, seed]).normal(1, NOISE_SD, self.n)
        return x, self.compute_true_mean(x) * factors

    def get_candidates(self) -> list[Problem]:
        return [replace(self, p=p) for p in (self.p, self.p + 1)]

    def get_fitters(self) -> dict[str, Fitter]:
        def fit_data(x: np.ndarray, y: np.ndarray) -> PeerFit:
            params = fit_power_noise(self.compute_basis(x), y)[:-2]
            return PeerFit(params, lambda x_new: self.compute_basis(x_new) @ params)

        return {"NumPy scoring": fit_data}


class AutoregressiveNoise(Polynomial):
    name = "AR noise"
    tolerance = 1e-5

    @property
    def model(self) -> Model:
        return jaxreg.Polynomial(self.p - 1, noise=AR())

    def simulate_data(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        x = np.linspace(-1, 1, self.n)[:, None]
        return x, self.compute_true_mean(x) + draw_ar_noise(np.random.default_rng(seed), self.n)

    def get_fitters(self) -> dict[str, Fitter]:
        return {"SciPy profile likelihood": self._fit_profile_likelihood}

    def _fit_profile_likelihood(self, x: np.ndarray, y: np.ndarray) -> PeerFit:
        """Search over the AR(1) coefficient. The whitened Gram matrix is quadratic in it."""
        table = np.column_stack([self.compute_basis(x), y])
        gram = table.T @ table
        lagged_gram = table[1:].T @ table[:-1]
        inner_gram = table[1:-1].T @ table[1:-1]

        def solve_whitened(coefficient: float) -> tuple[np.ndarray, float]:
            system = gram - coefficient * (lagged_gram + lagged_gram.T - coefficient * inner_gram)
            params = np.linalg.solve(system[:-1, :-1], system[:-1, -1])
            rss = system[-1, -1] - params @ system[:-1, -1]
            return params, len(y) * np.log(rss) - np.log1p(-(coefficient**2))

        optimum = minimize_scalar(lambda value: solve_whitened(value)[1], bounds=(-1, 1))
        params = solve_whitened(optimum.x)[0]
        return PeerFit(params, lambda x_new: self.compute_basis(x_new) @ params)
