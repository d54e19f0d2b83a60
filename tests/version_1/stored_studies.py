"""The studies in `stores/`, which jaxreg 0.1.0 wrote.

Those stores hold digests of this source text, so do not edit or reformat its functions.
`lines` and `nonlinear` were written under Python 3.13, and `coverage` under Python 3.15.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxreg
from jaxreg import GP, Curve, Linear, Polynomial, RadialBasis, curves, families, kernels
from jaxreg.studies import Analytic, Bayesian, Bootstrapped

ROW_COUNT = 12
OPTIONS = {"trim": 1}
CALLS = []


def draw_uniform(key):
    return math.sqrt(3) * (2 * jax.random.uniform(key, (3, ROW_COUNT)) - 1)


def simulate_line(key, scenario):
    x, noise, _ = draw_uniform(key)
    return x, 1 + scenario["slope"] * x + noise


def simulate_decay(key, scenario):
    x = np.linspace(0, 4, ROW_COUNT)
    return x, 3 * jnp.exp(-x) + 0.1 * draw_uniform(key)[1]


def trim_values(values):
    return np.sort(values)[OPTIONS["trim"] : -OPTIONS["trim"]]


def estimate_trimmed_slope(x, y, seed):
    CALLS.append(seed)
    slopes = trim_values(np.diff(y) / np.diff(x))
    return {"x": (slopes.mean(), slopes[0], slopes[-1])}


def derive_ratio(params):
    return {"ratio": params["intercept"] / params["x"]}


def get_line_arguments():
    return {
        "simulate": simulate_line,
        "methods": {
            "ols": Linear(),
            "hc3": Analytic(Linear(), covariance="hc3"),
            "bootstrap": Bootstrapped(Linear(), 199, method="percentile", derive=derive_ratio),
            "bayes": Bayesian(Linear(), priors={"x": dist.Normal(0, 10)}, warmup=300),
            "trimmed": estimate_trimmed_slope,
        },
        "truth": lambda scenario: {"x": scenario["slope"], "ratio": 1 / scenario["slope"]},
        "scenarios": {"slope": [2, 3.5], "label": ["a"]},
        "n_datasets": 10,
        "block_size": 5,
        "seed": 7,
    }


def get_nonlinear_arguments():
    kernel = kernels.RBF() + kernels.Constant(fixed={"amplitude": 1})
    return {
        "simulate": simulate_decay,
        "methods": {"decay": curves.exponential_decay(fixed={"offset": 0}), "gp": GP(kernel)},
        "truth": {"rate": 1, "noise_sd": 0.1},
        "n_datasets": 3,
        "seed": 8,
    }


def get_coverage_arguments():
    x = np.arange(ROW_COUNT)
    fit = jaxreg.fit(Linear(), x, np.cos(x))
    return {"fit": fit, "n_datasets": 6, "methods": "analytic", "seed": 9}


@dataclasses.dataclass
class ShrunkMean:
    factor: float = 0.5

    def __call__(self, x, y):
        return {"x": self.factor * y.mean()}


def get_pinned_methods():
    """Return methods whose released digests are in `stores/digests.json`."""
    line = Linear("y ~ x", ridge=0.5)
    custom = kernels.Custom(lambda a, b, q: q * jnp.minimum(a, b), {"q": 1})
    periodic = kernels.Periodic(2.0, name="cycle") * kernels.Matern(1.5, shared=True)
    models = {name: getattr(curves, name)() for name in READY_CURVES} | {
        "formula": line,
        "huber": Polynomial(2, intercept=False, family=families.Huber(2.0)),
        "student": Linear(family=families.StudentT()),
        "quantile": Linear(family=families.Quantile(0.9)),
        "probit": Linear(family=families.Binomial("probit")),
        "radial": RadialBasis(1.5, centers=np.arange(3.0)),
        "counted peak": curves.gaussian_peak(family=families.Poisson(), bounds={"center": (0, 9)}),
        "counted step": curves.logistic4(family=families.Binomial(), fixed={"left": 0}),
        "started decay": curves.exponential_decay(start=[1, 2, 3], restarts=2),
        "curve": Curve(lambda x, a, b: a * jnp.exp(b * x), [1, 2], bounds={"a": (0, None)}),
        "default gp": GP(),
        "composite gp": GP(periodic + kernels.Linear() + custom, mean="linear", inducing=5),
        "rational gp": GP(kernels.RationalQuadratic(alpha=2, columns=0), extra_noise=True),
    }
    return {name: Analytic(model) for name, model in models.items()} | {
        "profile": Analytic(Linear(), method="profile"),
        "default bootstrap": Bootstrapped(Linear()),
        "block": Bootstrapped(line, 999, scheme="block", block_length=3, precision="float32"),
        "default bayes": Bayesian(Linear()),
        "flat": Bayesian(Linear(), priors="flat", draws=500, chains=2, group_effects="random"),
        "partial": partial(np.quantile, q=0.1),
        "object": ShrunkMean(0.25),
        "closure": lambda x, y: jaxreg.bootstrap(jaxreg.fit(line, x, y), seed=0),
    }


READY_CURVES = (
    "arrhenius",
    "exponential_decay",
    "gaussian_peak",
    "logistic4",
    "lorentzian_peak",
    "michaelis_menten",
    "power_law",
)
