"""Posterior sampling speed: the minimum bulk ESS per second, with one process for each sampler.

Run as a module with a job and a sampler name, it prints that sampler's first and repeat call.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

JOBS = {
    "linear": ("linear, n=5,000, 10 correlated predictors", ("Bambi with nutpie", "NumPyro")),
    "logistic": ("logistic, n=1,000, 10 correlated predictors", ("Bambi with nutpie", "NumPyro")),
    "curve": ("peak, n=100, p=4", ("PyMC with nutpie", "NumPyro")),
    "stack": ("1,000 lines of n=30", ("NumPyro in one `jit`",)),
}
Sampler = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""Maps x, y and a seed to draws of shape ``(data sets, parameters, chains, draws)``."""
PEAK_PARAMS = (3, 5, 1, 0.5)


def evaluate_peak(xp: ModuleType, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Evaluate a Gaussian peak with `xp`, which is NumPy, `jax.numpy` or `pymc.math`."""
    return a * xp.exp(-0.5 * ((x - b) / c) ** 2) + d


def simulate_data(job: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    if job == "curve":
        x = np.linspace(0, 10, 100)
        return x, evaluate_peak(np, x, *PEAK_PARAMS) + rng.normal(0, 0.1, 100)
    if job == "stack":
        x = rng.normal(size=(30, 1))
        return x, 1 + x[:, 0] + rng.normal(size=(1000, 30))
    n = 5000 if job == "linear" else 1000
    x = rng.normal(size=(n, 10)) + 2 * rng.normal(size=(n, 1))
    predictor = x @ rng.normal(size=10) / 5
    response = predictor + (rng.normal(size=n) if job == "linear" else rng.logistic(size=n))
    return x, response if job == "linear" else (response > 0).astype(int)


def make_jaxreg_sampler(job: str) -> Sampler:
    import jax.numpy as jnp
    import numpyro  # noqa: F401  Import time is excluded for every sampler.
    import scipy.fft  # noqa: F401

    import jaxreg

    family = jaxreg.families.Binomial() if job == "logistic" else jaxreg.families.Gaussian()
    model: jaxreg.Linear | jaxreg.Curve = jaxreg.Linear(family=family)
    if job == "curve":
        model = jaxreg.Curve(lambda x, a, b, c, d: evaluate_peak(jnp, x, a, b, c, d), PEAK_PARAMS)

    def sample_posterior(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        fit = jaxreg.fit_many(model, x[None], y) if job == "stack" else jaxreg.fit(model, x, y)
        draws = jaxreg.posterior(fit, seed=seed).draws
        return np.moveaxis(draws.reshape(-1, 4, 1000, draws.shape[-1]), -1, 1)

    return sample_posterior


def make_numpyro_sampler(job: str, dense_mass: bool) -> Sampler:
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.set_host_device_count(4)
    numpyro.enable_x64()

    def define_model(x: jax.Array, y: jax.Array) -> None:
        b = numpyro.sample("b", dist.Normal(0, 10).expand([4 if x.ndim == 1 else 1 + x.shape[1]]))
        mean = evaluate_peak(jnp, x, *b) if x.ndim == 1 else b[0] + x @ b[1:]
        if job == "logistic":
            numpyro.sample("y", dist.Bernoulli(logits=mean), obs=y)
        else:
            numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal(5))), obs=y)

    initial_values = {"b": np.array(PEAK_PARAMS, float), "sd": 0.1} if job == "curve" else {}
    kernel = NUTS(
        define_model, dense_mass=dense_mass, init_strategy=init_to_value(values=initial_values)
    )
    make_mcmc = partial(MCMC, kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc = make_mcmc(num_chains=4, jit_model_args=True) if job != "stack" else None

    @partial(jax.pmap, in_axes=(0, None, None))
    def run_chain(keys: jax.Array, x: jax.Array, ys: jax.Array) -> jax.Array:
        def sample_dataset(key_and_y: tuple[jax.Array, jax.Array]) -> jax.Array:
            (chain := make_mcmc()).run(key_and_y[0], x, key_and_y[1])
            return chain.get_samples()["b"]

        # A sequential map inside the compiled program is faster than `vmap` on a CPU.
        return jax.lax.map(sample_dataset, (keys, ys))

    def sample_posterior(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        if mcmc is None:
            keys = jax.random.split(jax.random.key(seed), (4, len(y)))
            return np.asarray(run_chain(keys, x, y)).transpose(1, 3, 0, 2)
        mcmc.run(jax.random.key(seed), x, y)
        return np.moveaxis(np.asarray(mcmc.get_samples(group_by_chain=True)["b"]), -1, 0)[None]

    return sample_posterior


def make_nutpie_sampler(job: str) -> Sampler:
    import bambi
    import nutpie  # noqa: F401
    import pandas as pd
    import pymc

    options = {"chains": 4, "cores": 2, "progressbar": False, "compute_convergence_checks": False}

    def sample_posterior(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        if job == "curve":
            with pymc.Model():
                b = [
                    pymc.Normal(k, 0, 10, initval=v)
                    for k, v in zip("abcd", PEAK_PARAMS, strict=True)
                ]
                pymc.Normal(
                    "y", evaluate_peak(pymc.math, x, *b), pymc.HalfNormal("sd", 5), observed=y
                )
                inference_data = pymc.sample(nuts_sampler="nutpie", random_seed=seed, **options)
            return np.array([inference_data.posterior[name] for name in "abcd"])[None]
        table = pd.DataFrame(x).add_prefix("x")
        family = "gaussian" if job == "linear" else "bernoulli"
        model = bambi.Model("y ~ " + " + ".join(table), table.assign(y=y), family)
        inference_data = model.fit(inference_method="nutpie", random_seed=seed, **options)
        return np.array([inference_data.posterior[name] for name in ("Intercept", *table)])[None]

    return sample_posterior


def _measure_in_subprocess(job: str, sampler_name: str) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "benchmarks.bayes", job, sampler_name]
    return json.loads(
        subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1]
    )


def run_benchmark() -> None:
    """Print the table for posteriors. NumPyro uses the faster of its two mass matrix types."""
    print("\n| Job | Sampler | First call | ESS a second | Ratio | Repeat | ESS a second | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for job, (title, peers) in JOBS.items():
        jaxreg_calls = _measure_in_subprocess(job, "jaxreg")
        for label in ("jaxreg", *peers):
            if "nutpie" in label and find_spec("nutpie") is None:
                print(f"| | {label} | nutpie is not installed | | | | | |", flush=True)
                continue
            variants = (
                ["diagonal", "dense"]
                if label == "NumPyro"
                else ["diagonal" if "jit" in label else label]
            )
            runs = (
                [jaxreg_calls]
                if label == "jaxreg"
                else [_measure_in_subprocess(job, variant) for variant in variants]
            )
            cells = []
            for call_index, jaxreg_call in enumerate(jaxreg_calls):
                best = max((calls[call_index] for calls in runs), key=lambda result: result["rate"])
                differences = np.subtract(best["mean"], jaxreg_call["mean"]) / jaxreg_call["sd"]
                assert np.abs(differences).max() < 0.3, (job, label, differences)
                ratio = "" if label == "jaxreg" else f"{jaxreg_call['rate'] / best['rate']:,.1f}"
                cells += [f"{best['seconds']:.3g} s", f"{best['rate']:,.0f}", ratio]
            title_cell = title if label == "jaxreg" else ""
            print(f"| {title_cell} | {label} | {' | '.join(cells)} |", flush=True)


def _measure_sampler(job: str, sampler_name: str) -> None:
    """Time two calls of the sampler `sampler_name` on `job`, and print the results as JSON."""
    if sampler_name in ("diagonal", "dense"):
        sampler = make_numpyro_sampler(job, sampler_name == "dense")
    else:
        sampler = make_jaxreg_sampler(job) if sampler_name == "jaxreg" else make_nutpie_sampler(job)
    calls = []
    for seed in range(2):
        data = simulate_data(job, seed)
        start = time.perf_counter()
        draws = sampler(*data, seed)
        calls.append((time.perf_counter() - start, draws))
    from jaxreg.draws.diagnostics import compute_diagnostics

    results = [
        {
            "seconds": seconds,
            "rate": compute_diagnostics(draws)[..., 1].min(axis=-1).sum() / seconds,
            "mean": draws[0].mean(axis=(1, 2)).tolist(),
            "sd": draws[0].std(axis=(1, 2)).tolist(),
        }
        for seconds, draws in calls
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    _measure_sampler(*sys.argv[1:])
