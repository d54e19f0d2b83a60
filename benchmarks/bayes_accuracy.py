"""Simulation-based calibration (Talts et al. 2018).

Parameters are drawn from the prior, and data given them. If the sampler is correct, the rank of
each true value among the posterior draws is uniform.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import jaxreg

MODELS = {
    "linear": jaxreg.Linear(),
    "curve": jaxreg.Curve(lambda x, intercept, x_rate: intercept * jnp.exp(x_rate * x), [1, 0]),
    "Poisson": jaxreg.Linear(family=jaxreg.families.Poisson()),
}
_BIN_COUNT = 10


def check_calibration(
    model_name: str, n_datasets: int, **options: int
) -> tuple[np.ndarray, int, int]:
    """Return each parameter's p-value for uniform ranks, and the counts of failed and HMC runs."""
    rng = np.random.default_rng(0)
    x = np.linspace(-1, 1, 12)
    model = MODELS[model_name]
    a, b = rng.normal([[2], [0]], 0.5, (2, n_datasets))[..., None]
    sd = rng.lognormal(-1.5, 0.3, (n_datasets, 1))
    slope_name = "x_rate" if model_name == "curve" else "x"
    priors = {"intercept": dist.Normal(2, 0.5), slope_name: dist.Normal(0, 0.5)}
    if model_name == "Poisson":
        y = rng.poisson(np.exp(a + b * x))
    else:
        y = rng.normal(a * np.exp(b * x) if model_name == "curve" else a + b * x, sd)
        priors["noise_sd"] = dist.LogNormal(-1.5, 0.3)
    post = jaxreg.posterior(jaxreg.fit_many(model, x, y), priors=priors, seed=0, **options)
    p_values = []
    for parameter, truth in zip(priors, (a, b, sd), strict=False):
        # Thinned to 99 draws that are nearly independent, which leaves 100 possible ranks.
        draws = post[parameter][:, :: post.draws.shape[1] // 99][:, :99]
        ranks = (draws < truth).sum(axis=1)[post.status == 0]
        p_values.append(
            stats.chisquare(np.bincount(ranks // _BIN_COUNT, minlength=_BIN_COUNT)).pvalue
        )
    return np.array(p_values), np.count_nonzero(post.status), np.sum(post.sampler == "hmc")


def run_benchmark() -> None:
    """Print the table of p-values."""
    print('\n| Model | Data sets | By `"hmc"` | Failed | p-values of uniform ranks |')
    print("|---|--:|--:|--:|---|")
    for model_name in MODELS:
        p_values, failure_count, hmc_count = check_calibration(model_name, 2000)
        p_value_text = ", ".join(f"{p:.2f}" for p in p_values)
        print(
            f"| {model_name} | 2,000 | {hmc_count:,} | {failure_count} | {p_value_text} |",
            flush=True,
        )
        assert p_values.min() > 0.001
