"""The designs of the coverage audit. Each draws new predictors for every data set."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import nn, random
from scipy.stats import norm

import jaxreg
from jaxreg import Linear
from jaxreg.families import Binomial, Gaussian, Huber, Poisson, Quantile


class Design(NamedTuple):
    model: object
    simulate: Callable
    """A function of a key, which returns the arguments of a fit."""
    truth: dict
    """True values by parameter name. The first is the parameter of interest."""

    @property
    def has_groups(self):
        return "groups" in self.simulate(random.key(0))

    @property
    def is_iterative(self):
        return isinstance(self.model, jaxreg.Curve) or self.model.family != Gaussian()


def draw_predictor(key, kind, shape):
    """Draw values of x, and return them with their root mean square."""
    if kind == "uniform":
        return random.uniform(key, shape, minval=0, maxval=3**0.5), 1
    z = random.normal(key, shape)
    return (jnp.exp(z), np.e) if kind == "lognormal" else (z, 1)


def draw_noise(key, kind, scale):
    """Draw noise of mean 0 and mean square 1. `scale` must have mean square 1."""
    z = random.normal(key, scale.shape)
    return {
        "Gaussian": z,
        "skewed": random.exponential(key, z.shape) - 1,
        "uneven": z * jnp.abs(scale),
        "heavy tails": random.t(key, 3, z.shape) / 3**0.5,
        "lognormal": (jnp.exp(z) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1)),
    }[kind]


def make_linear_design(n, x_kind, noise_kind, d=1, family=None):
    def simulate_data(key):
        x_key, noise_key = random.split(key)
        x, x_rms = draw_predictor(x_key, x_kind, (n, d))
        return {
            "x": x,
            "y": 1 + 2 * x.sum(axis=1) + draw_noise(noise_key, noise_kind, x[:, 0] / x_rms),
        }

    truth = {"x" if d == 1 else "x0": 2, "intercept": 1}
    return Design(Linear(family=family or Gaussian()), simulate_data, truth)


def make_quadratic_design(n):
    def simulate_data(key):
        x_key, noise_key = random.split(key)
        x, _ = draw_predictor(x_key, "uniform", (n,))
        return {"x": x, "y": 1 + 2 * x - x**2 + draw_noise(noise_key, "uneven", x)}

    return Design(jaxreg.Polynomial(2), simulate_data, {"x^2": -1, "x": 2})


def make_rare_category_design(n, category_size, noise_scale=1.0):
    indicator = (np.arange(n) < category_size).astype(float)

    def simulate_data(key):
        x, z = random.normal(key, (2, n))
        y = 1 + 2 * indicator + x + z * np.where(indicator, noise_scale, 1)
        return {"x": jnp.column_stack([indicator, x]), "y": y}

    return Design(Linear(), simulate_data, {"x0": 2, "intercept": 1})


def make_singleton_design(n):
    """Return a design with heteroscedastic noise, and a category that has a single row."""
    indicator = (np.arange(n) == 0).astype(float)

    def simulate_data(key):
        x_key, noise_key = random.split(key)
        x, x_rms = draw_predictor(x_key, "normal", (n,))
        y = 1 + 2 * x + indicator + draw_noise(noise_key, "uneven", x / x_rms)
        return {"x": jnp.column_stack([x, indicator]), "y": y}

    return Design(Linear(), simulate_data, {"x0": 2, "intercept": 1})


def make_cluster_design(sizes, x_kind="normal"):
    """Return a design with groups of these `sizes`.

    Half of the variance of the noise, and of x or its logarithm, is common to a group.
    """
    groups = np.arange(len(sizes)).repeat(sizes)

    def simulate_data(key):
        group_key, row_key = random.split(key)
        group_effects = random.normal(group_key, (2, len(sizes)))[:, groups]
        x, z = (group_effects + random.normal(row_key, (2, len(groups)))) / 2**0.5
        x = jnp.exp(x) if x_kind == "lognormal" else x
        return {"x": x, "y": 1 + 2 * x + z, "groups": groups}

    return Design(Linear(), simulate_data, {"x": 2, "intercept": 1})


def make_known_sigma_design(n):
    def simulate_data(key):
        x, z, log_sigma = random.normal(key, (3, n))
        sigma = jnp.exp(log_sigma / 2)
        return {"x": x, "y": 1 + 2 * x + sigma * z, "sigma": sigma}

    return Design(Linear(), simulate_data, {"x": 2, "intercept": 1})


def make_curve_design(mean_function, truth, x, noise_sd):
    def simulate_data(key):
        return {"x": x, "y": mean_function(x, **truth) + noise_sd * random.normal(key, x.shape)}

    initial_params = {name: 1.2 * value for name, value in truth.items()}
    return Design(jaxreg.Curve(mean_function, initial_params), simulate_data, truth)


def evaluate_decay(x, amplitude, rate):
    return amplitude * jnp.exp(-rate * x)


def evaluate_saturation(x, max_rate, half_saturation):
    return max_rate * x / (half_saturation + x)


def evaluate_peak(x, height, center, width):
    return height * jnp.exp(-(((x - center) / width) ** 2) / 2)


def make_logistic_design(n, slope, intercept):
    def simulate_data(key):
        x_key, noise_key = random.split(key)
        x = random.normal(x_key, (n,))
        is_success = random.bernoulli(noise_key, nn.sigmoid(intercept + slope * x))
        return {"x": x, "y": jnp.where(is_success, 1.0, 0.0)}

    return Design(Linear(family=Binomial()), simulate_data, {"x": slope, "intercept": intercept})


def make_poisson_design(n, slope, intercept, gamma_shape=None):
    """Return a Poisson design.

    With `gamma_shape`, each rate is multiplied by a gamma variate, which adds overdispersion.
    """

    def simulate_data(key):
        x_key, noise_key, gamma_key = random.split(key, 3)
        x = random.normal(x_key, (n,))
        rate_factor = (
            1 if gamma_shape is None else random.gamma(gamma_key, gamma_shape, (n,)) / gamma_shape
        )
        return {
            "x": x,
            "y": 1.0 * random.poisson(noise_key, rate_factor * jnp.exp(intercept + slope * x)),
        }

    return Design(Linear(family=Poisson()), simulate_data, {"x": slope, "intercept": intercept})


def make_quantile_design(n, q, noise_kind):
    design = make_linear_design(n, "normal", noise_kind, family=Quantile(q))
    shift = norm.ppf(q) if noise_kind == "Gaussian" else -np.log1p(-q) - 1
    return design._replace(truth={"x": 2, "intercept": 1 + shift})


TUNING_DESIGNS = {
    **{
        f"n={n}, {x} x, {kind} noise": make_linear_design(n, x, kind)
        for n in (15, 40)
        for x in ("normal", "lognormal")
        for kind in ("Gaussian", "skewed", "uneven")
    },
    "n=25, uniform x, lognormal noise": make_linear_design(25, "uniform", "lognormal"),
    "n=20, heavy tails": make_linear_design(20, "normal", "heavy tails"),
    "n=400, lognormal x, uneven noise": make_linear_design(400, "lognormal", "uneven"),
    "n=30, 5 predictors, uneven noise": make_linear_design(30, "normal", "uneven", d=5),
    "n=50, a category of 4": make_rare_category_design(50, 4),
    "n=60, a category of 1, uneven noise": make_singleton_design(60),
    "10 clusters of 8": make_cluster_design([8] * 10),
    "50 clusters of 2 to 10": make_cluster_design([2, 4, 6, 8, 10] * 10),
    "n=15, known sigma": make_known_sigma_design(15),
    "n=15, decay": make_curve_design(
        evaluate_decay, {"rate": 0.7, "amplitude": 5}, np.linspace(0, 4, 15), 0.4
    ),
    "n=12, Michaelis-Menten": make_curve_design(
        evaluate_saturation,
        {"half_saturation": 2, "max_rate": 10},
        np.repeat([0.5, 1, 2, 4, 8, 16], 2),
        0.7,
    ),
    "n=50, logistic": make_logistic_design(50, 1, -0.5),
    "n=30, Poisson": make_poisson_design(30, 0.5, 0.5),
    "n=50, median": make_quantile_design(50, 0.5, "skewed"),
}
"""The designs that were used to choose the default rules."""

HELD_OUT_DESIGNS = {
    "n=35, uniform x, skewed noise": make_linear_design(35, "uniform", "skewed"),
    "n=70, 3 lognormal predictors, uneven noise": make_linear_design(
        70, "lognormal", "uneven", d=3
    ),
    "n=24, quadratic, uneven noise": make_quadratic_design(24),
    "n=60, a noisier category of 6": make_rare_category_design(60, 6, noise_scale=1.5),
    "20 clusters of 1 to 16, lognormal x": make_cluster_design([1, 2, 4, 8, 16] * 4, "lognormal"),
    "n=25, peak": make_curve_design(
        evaluate_peak, {"width": 0.8, "height": 3, "center": 0.3}, np.linspace(-3, 3, 25), 0.3
    ),
    "n=40, overdispersed counts": make_poisson_design(40, 0.4, 1.5, gamma_shape=3),
    "n=30, Huber, heavy tails": make_linear_design(30, "normal", "heavy tails", family=Huber()),
    "n=80, 0.8 quantile": make_quantile_design(80, 0.8, "Gaussian"),
}
"""Designs that were not used to choose the rules."""
