"""NumPyro's NUTS with vectorized chains, as many draws as jaxreg's, and weak priors.

The whole run is one `jit`, so that a repeat call compiles nothing. The predictors are independent,
which suits the default diagonal mass matrix. No diagnostics are computed in the timed call.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import numpyro
from jax import Array
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

from benchmarks.gpu.tasks.base import Task
from benchmarks.gpu.tasks.posteriors import CHAIN_COUNT, DRAW_COUNT, PosteriorResult
from benchmarks.timing import Job


def _sample_predictor(x: Array) -> Array:
    coefficients = numpyro.sample("b", distributions.Normal(0, 10).expand([1 + x.shape[1]]))
    return coefficients[0] + x @ coefficients[1:]


def _define_logistic_model(x: Array, y: Array) -> None:
    numpyro.sample("y", distributions.Bernoulli(logits=_sample_predictor(x)), obs=y)


def _define_linear_model(x: Array, y: Array) -> None:
    noise_sd = numpyro.sample("noise_sd", distributions.HalfNormal(5))
    numpyro.sample("y", distributions.Normal(_sample_predictor(x), noise_sd), obs=y)


def _run_chains(model: Callable[..., None], key: Array, x: Array, y: Array) -> Array:
    mcmc = MCMC(
        NUTS(model),
        num_warmup=DRAW_COUNT,
        num_samples=DRAW_COUNT,
        num_chains=CHAIN_COUNT,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(key, x, y)
    return mcmc.get_samples()["b"]


def _sample_posterior(
    run_chains: Callable[..., Array], key: Array, x: np.ndarray, y: np.ndarray
) -> PosteriorResult:
    with jax.enable_x64(True):
        draws = np.asarray(run_chains(key, x, y))
    return PosteriorResult(draws, np.moveaxis(np.quantile(draws, [0.025, 0.975], axis=-2), 0, -1))


def make_logistic_variants(task: Task, x: np.ndarray, y: np.ndarray) -> list[Job]:
    run_chains = jax.jit(partial(_run_chains, _define_logistic_model))
    return [partial(_sample_posterior, run_chains, jax.random.key(1), x, y)]


def make_line_stack_variants(task: Task, x: np.ndarray, y: np.ndarray) -> list[Job]:
    run_chains = jax.jit(jax.vmap(partial(_run_chains, _define_linear_model)))
    keys = jax.random.split(jax.random.key(1), len(y))
    return [partial(_sample_posterior, run_chains, keys, x, y)]
