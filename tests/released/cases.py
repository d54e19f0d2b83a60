"""The fits and results that define the fixtures in `tests/version_1/`.

The data come from closed formulas, so they do not depend on a random generator's version.
"""

from functools import cache, partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxreg
from jaxreg import GP, Curve, Linear, Polynomial, RadialBasis, kernels
from jaxreg.families import Binomial, Huber, Poisson, Quantile, StudentT
from jaxreg.splits import KFold

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "version_1"
PINNED_DRAW_COUNT = 5

ROWS = np.arange(40)
X = np.linspace(0.2, 5, 40)
NOISE = np.cos(ROWS**2.0)
X_TWO_COLUMNS = np.column_stack([X, np.sin(ROWS**3.0)])
Y_LINE = 1 + X_TWO_COLUMNS @ [2, -1] + NOISE
Y_DECAY = 3 * np.exp(-X) + NOISE / 10
Y_WAVE = np.sin(2 * X) + NOISE / 4
SIGMA = 0.5 + ROWS % 3 / 4
COVARIANCE = 0.5 ** np.abs(ROWS[:, None] - ROWS)
GROUPS = ROWS % 13
SIZES = 4 + ROWS % 5
SUCCESSES = np.round(SIZES / (1 + np.exp(2 - 0.8 * X - NOISE)))
EVENTS = np.round(SIZES * np.exp(0.3 * X + NOISE / 4) / 2)


def evaluate_decay(x, a, rate):
    return a * jnp.exp(-rate * x)


def evaluate_saturation(x, v, k):
    return v * x / (k + x)


DECAY = Curve(evaluate_decay, [2, 2])


def define_fit(model, x, y, **options):
    return partial(jaxreg.fit_many if np.ndim(y) == 2 else jaxreg.fit, model, x, y, **options)


def define_family_fit(family, y=Y_LINE, **options):
    return define_fit(Linear(family=family), X_TWO_COLUMNS, y, **options)


FITS = {
    "linear": define_fit(Linear(), X_TWO_COLUMNS, Y_LINE),
    "weights": define_fit(Linear(), X_TWO_COLUMNS, Y_LINE, weights=SIGMA**-2),
    "sigma": define_fit(Linear(), X_TWO_COLUMNS, Y_LINE, sigma=SIGMA),
    "cov": define_fit(Linear(), X_TWO_COLUMNS, Y_LINE, cov=COVARIANCE),
    "sigma_x": define_fit(Linear(), X, Y_LINE, sigma=SIGMA, sigma_x=0.1),
    "stack": define_fit(Linear(), X, np.stack([Y_LINE, Y_DECAY, Y_WAVE])),
    "polynomial": define_fit(Polynomial(2, ridge=0.1), X, Y_DECAY),
    "radial_basis": define_fit(RadialBasis(1.0, ridge=0.1), X, Y_WAVE),
    "curve": define_fit(DECAY, X, Y_DECAY),
    "curve_stack": define_fit(DECAY, X, np.stack([Y_DECAY, 2 * Y_DECAY - NOISE / 10])),
    "huber": define_family_fit(Huber()),
    "student_t": define_family_fit(StudentT()),
    "quantile": define_family_fit(Quantile(0.71)),
    "binomial": define_family_fit(Binomial(), SUCCESSES, trials=SIZES),
    "poisson": define_family_fit(Poisson(), EVENTS, exposure=SIZES),
    "poisson_large_counts": define_family_fit(Poisson(), 90 * EVENTS, exposure=SIZES),
    "gp": define_fit(GP(restarts=0), X, Y_WAVE),
    "sparse_gp": define_fit(GP(inducing=np.linspace(0.2, 5, 9), restarts=0), X, Y_WAVE),
}
"""Each kind of model, family and error structure, for the pinned draws."""

_SAVED_FITS = {
    "diverged_curve": define_fit(
        Curve(evaluate_saturation, [30, 10], bounds={"k": (0, None)}),
        X,
        40 * X / (18 + X) + np.sin(ROWS**2.0),
    ),
    "composite_gp": define_fit(GP(kernels.RBF() + kernels.Constant(), restarts=0), X, Y_WAVE),
    "grouped": define_fit(Linear(), X, 1 + 2 * X + np.cos(GROUPS**2.0) + NOISE, groups=GROUPS),
}

_run_bootstrap = partial(jaxreg.bootstrap, n_resamples=59, seed=7)
_sample_posterior = partial(jaxreg.posterior, chains=2, draws=100, warmup=200, seed=7)
SAVED_RESULTS = {
    "diverged_curve_bootstrap": ("diverged_curve", partial(_run_bootstrap, scheme="pairs")),
    "glm_bootstrap": ("binomial", partial(_run_bootstrap, scheme="pairs")),
    "glm_posterior": ("binomial", _sample_posterior),
    "glm_validation": ("poisson", partial(jaxreg.cross_validate, splits=KFold(4), seed=7)),
    "gp_bootstrap": ("gp", _run_bootstrap),
    "gp_validation": ("composite_gp", jaxreg.loo),
    "stack_bootstrap": ("stack", partial(_run_bootstrap, scheme="wild")),
    "stack_validation": ("stack", jaxreg.loo),
    "grouped_posterior": ("grouped", partial(_sample_posterior, group_effects="random")),
}
"""For each file, the name of its fit and the function that computes the result."""


@cache
def get_fit(name, grouped=False):
    """Return the fit `name`, with `groups=GROUPS` if `grouped` is true."""
    run_fit = (FITS | _SAVED_FITS)[name]
    return run_fit(groups=GROUPS) if grouped else run_fit()


def compute_first_draws(name, scheme):
    """Return the first draws of `scheme` for the fit `name`, with `noise_sd` if it is estimated."""
    scheme, _, variant = scheme.partition(":")
    fit = get_fit(name, grouped="cluster" in scheme or variant == "groups")
    options = {"strata": ROWS % 2} if variant == "strata" else {}
    boot = jaxreg.bootstrap(fit, PINNED_DRAW_COUNT, scheme=scheme, seed=7, **options)
    if "noise_sd" not in boot.summary().index.get_level_values(-1):
        return boot.draws
    return np.concatenate([boot.draws, boot["noise_sd"][..., None]], axis=-1)


def read_members(result):
    """Return the public arrays of `result` that do not require the fit, by name."""
    if isinstance(result, jaxreg.Validation):
        names = ("predictions", "split", "params", "status", "leverage", "observed_sd", "pit")
        members = {name: getattr(result, name, None) for name in names}
        members["scores"] = result.scores()
    else:
        members = {"draws": result.draws, "status": result.status, "interval": result.interval()}
        for name in result.summary().index.get_level_values(-1).unique():
            members[f"draws of {name}"] = result[name]
    if "draws of group_sd" in members:
        members["group_effects"] = result.group_effects
    return {name: np.asarray(value, float) for name, value in members.items() if value is not None}


def compute_band(result):
    """Return the confidence band of `result` at three training points, which requires the fit."""
    x = (X_TWO_COLUMNS if "x1" in result.names else X)[::15]
    options = {"method": "percentile"} if isinstance(result, jaxreg.Bootstrap) else {}
    return np.asarray(result.predict(x, **options).confidence_band())
