"""The designs of the audit of bands. Rules were chosen on the tuning ones only."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

import jaxreg
from jaxreg import families

UNIFORM = stats.uniform(0, 10)
LOGNORMAL = stats.lognorm(1)
NORMAL = stats.norm()
EXPONENTIAL = stats.expon(-1)
STUDENT = stats.t(3)


class BandDesign(NamedTuple):
    """Bands are checked at the 10, 50 and 90% points of the first predictor."""

    row_count: int
    x_distribution: object
    draw_responses: Callable
    """From a generator, the true mean and the first predictor to y."""
    model: object = jaxreg.Linear()
    compute_mean: Callable = lambda x: 1 + 2 * x
    extra_predictor_count: int = 0
    """Standard normal predictors, each with a slope of 1, which are 0 at the checked points."""
    compute_weights: Callable | None = None
    estimates_mean: bool = True
    """False for a robust fit under skewed noise, whose curve is another location."""


def add_noise(compute_sd=lambda x: 1, distribution=NORMAL):
    """Return a `draw_responses` that adds noise whose scale is a function of x."""
    return lambda rng, mean, x: mean + compute_sd(x) * distribution.rvs(x.shape, random_state=rng)


def scale_by_mean(fraction):
    """Return a `draw_responses` whose noise sd is this `fraction` of the mean."""
    return lambda rng, mean, x: mean * (1 + fraction * rng.normal(size=x.shape))


def draw_negative_binomial(rng, mean, x):
    return rng.poisson(mean * rng.gamma(3, 1 / 3, x.shape))


def draw_quasi_poisson(rng, mean, x):
    return rng.poisson(rng.gamma(mean / 3, 3))


def draw_gamma(rng, mean, x):
    shape = 40 / (1 + x)
    return mean * rng.gamma(shape, 1 / shape)


def compute_rate(x):
    return np.exp(2 + 0.2 * x)


def compute_decay(x, height, rate, offset):
    return offset + height * np.e ** (-rate * x)


def make_linear(family):
    return jaxreg.Linear(family=family)


TUNING_DESIGNS = {
    "even, 15": BandDesign(15, UNIFORM, add_noise()),
    "even, 40": BandDesign(40, UNIFORM, add_noise()),
    "even, exponential, 100": BandDesign(100, UNIFORM, add_noise(distribution=EXPONENTIAL)),
    "even, t(3), 100": BandDesign(100, UNIFORM, add_noise(distribution=STUDENT)),
    "sd = x, 40": BandDesign(40, UNIFORM, add_noise(lambda x: x)),
    "sd = x, 200": BandDesign(200, UNIFORM, add_noise(lambda x: x)),
    "sd = x, exponential, 100": BandDesign(100, UNIFORM, add_noise(lambda x: x, EXPONENTIAL)),
    "sd = 1 + 0.3 x, 40": BandDesign(40, UNIFORM, add_noise(lambda x: 1 + 0.3 * x)),
    "sd = 1 + 0.3 x, 100": BandDesign(100, UNIFORM, add_noise(lambda x: 1 + 0.3 * x)),
    "lognormal x, sd = x, 40": BandDesign(40, LOGNORMAL, add_noise(lambda x: x)),
    "lognormal x, sd = x, 200": BandDesign(200, LOGNORMAL, add_noise(lambda x: x)),
    "lognormal x, sd = √x, 100": BandDesign(100, LOGNORMAL, add_noise(np.sqrt)),
    "sd = exp(0.7 x), 200": BandDesign(200, NORMAL, add_noise(lambda x: np.exp(0.7 * x))),
    "step in sd, 200": BandDesign(200, UNIFORM, add_noise(lambda x: np.where(x > 7, 4, 1))),
    "Huber, even, 100": BandDesign(100, UNIFORM, add_noise(), make_linear(families.Huber())),
    "Huber, sd = 1 + x, t(3), 100": BandDesign(
        100, UNIFORM, add_noise(lambda x: 1 + x, STUDENT), make_linear(families.Huber())
    ),
    "Poisson fit, negative binomial, 100": BandDesign(
        100, UNIFORM, draw_negative_binomial, make_linear(families.Poisson()), compute_rate
    ),
}

HELD_OUT_DESIGNS = {
    "even, lognormal noise, 60": BandDesign(
        60, NORMAL, add_noise(distribution=stats.lognorm(0.8, -np.exp(0.32)))
    ),
    "even, uniform noise, 500": BandDesign(
        500, NORMAL, add_noise(distribution=stats.uniform(-1, 2))
    ),
    "even, 10 predictors, 60": BandDesign(60, NORMAL, add_noise(), extra_predictor_count=9),
    "sd peaks in the middle, 300": BandDesign(
        300, UNIFORM, add_noise(lambda x: 1 + 2 * np.exp(-((x - 5) ** 2) / 6))
    ),
    "sd = 1 + x²/2, 150": BandDesign(150, NORMAL, add_noise(lambda x: 1 + x**2 / 2)),
    "exponential x, sd = 0.5 + x, Laplace, 80": BandDesign(
        80, stats.expon(), add_noise(lambda x: 0.5 + x, stats.laplace())
    ),
    "8 predictors, sd = exp(x/2), 200": BandDesign(
        200, NORMAL, add_noise(lambda x: np.exp(x / 2)), extra_predictor_count=7
    ),
    "3 predictors, sd ∝ mean, 100": BandDesign(
        100, UNIFORM, scale_by_mean(0.1), compute_mean=lambda x: 6 + 2 * x, extra_predictor_count=2
    ),
    "weights 1/x, sd = x, 100": BandDesign(
        100, stats.uniform(1, 9), add_noise(lambda x: x), compute_weights=lambda x: 1 / x
    ),
    "decay, sd ∝ mean, 100": BandDesign(
        100,
        UNIFORM,
        scale_by_mean(0.1),
        jaxreg.Curve(compute_decay, start=[10, 0.4, 1]),
        lambda x: compute_decay(x, 10, 0.4, 1),
    ),
    "StudentT, sd = 1 + x, exponential, 150": BandDesign(
        150,
        UNIFORM,
        add_noise(lambda x: 1 + x, EXPONENTIAL),
        make_linear(families.StudentT()),
        estimates_mean=False,
    ),
    "Gamma, dispersion rises with x, 150": BandDesign(
        150, UNIFORM, draw_gamma, make_linear(families.Gamma()), compute_rate
    ),
    "Poisson fit, variance 4 × mean, 60": BandDesign(
        60, UNIFORM, draw_quasi_poisson, make_linear(families.Poisson()), compute_rate
    ),
}
