"""Posteriors, against the time that NumPyro needs for the same effective sample size.

The peer is NumPyro's NUTS in one precompiled `jit`, with a dense mass matrix, initialised at the
optimum. One chain is timed, and perfect scaling to all cores is assumed.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreg
from benchmarks.curve_problems import make_peaks_function
from benchmarks.sweep.case import Comparison, Peer
from benchmarks.sweep.cases.grid import make_case
from benchmarks.sweep.noise_problems import PowerNoise, fit_power_noise
from benchmarks.sweep.problems import (
    GP,
    NOISE_SD,
    Curve,
    Linear,
    Polynomial,
    Problem,
    RadialBasis,
)
from benchmarks.timing import make_closeness_check
from jaxreg.engine.devices import get_cpu_count

_CHAIN_COUNT = 4


def _compute_regression_potential(
    mean_function: Callable[..., Array], theta: Array, x: Array, y: Array, _: Array
) -> Array:
    """Return the negative log posterior under flat priors. ``theta[-1]`` is the log noise sd."""
    residuals = (y - mean_function(x, theta[:-1])) * jnp.exp(-theta[-1])
    return residuals @ residuals / 2 + (len(y) - 1) * theta[-1]


def _compute_power_potential(theta: Array, x: Array, y: Array, _: Array) -> Array:
    """Return the negative log posterior under flat priors, for the `theta` of `fit_power_noise`."""
    mean = x @ theta[:-2]
    log_sd = theta[-2] + theta[-1] * jnp.log(jnp.abs(mean))
    residuals = (y - mean) * jnp.exp(-log_sd)
    return residuals @ residuals / 2 + log_sd.sum()


def _compute_gp_potential(theta: Array, x: Array, y: Array, initial_theta: Array) -> Array:
    """Return the negative log posterior of a GP.

    `theta` holds the mean, and the logs of the length scale, the amplitude and the noise sd.
    """
    import tinygp

    length_scale, amplitude, noise_sd = jnp.exp(theta[1:])
    kernel = amplitude**2 * tinygp.kernels.ExpSquared(length_scale)
    process = tinygp.GaussianProcess(kernel, x[:, 0], diag=noise_sd**2, mean=theta[0])
    prior = (
        jnp.sum((theta - initial_theta)[1:3] ** 2) / (2 * 1.5**2) + theta[0] ** 2 / 200 - theta[3]
    )
    return prior - process.log_probability(y)


_POTENTIALS = {
    "linear": partial(_compute_regression_potential, jnp.matmul),
    "curve": partial(
        _compute_regression_potential, lambda x, params: make_peaks_function(jnp)(x, *params)
    ),
    "power": _compute_power_potential,
    "gp": _compute_gp_potential,
}


@cache
def _compile_nuts(
    kind: str, shape: tuple[int, ...], param_count: int, warmup: int
) -> jax.stages.Compiled:
    """Compile a NUTS chain of `warmup` warmup steps, followed by the same number of draws."""
    from numpyro.infer.hmc import HMCState, hmc

    def run_chain(x: Array, y: Array, initial_theta: Array) -> Array:
        init_kernel, sample_kernel = hmc(
            lambda theta: _POTENTIALS[kind](theta, x, y, initial_theta)
        )
        state = init_kernel(
            initial_theta, warmup, dense_mass=param_count < 30, rng_key=jax.random.key(0)
        )

        def take_step(state: HMCState, _: None) -> tuple[HMCState, Array]:
            state = sample_kernel(state)
            return state, state.z

        return jax.lax.scan(take_step, state, length=2 * warmup)[1][warmup:]

    return (
        jax.jit(run_chain).lower(np.ones(shape), np.ones(shape[0]), np.ones(param_count)).compile()
    )


def _make_numpyro_job(problem: Problem, warmup: int) -> Callable[[], np.ndarray]:
    x, y = problem.data
    to_params = None
    if isinstance(problem, GP):
        fit = problem.fit_model()
        params = dict(zip(fit.names, fit.params, strict=True))
        log_params = np.log([params["length_scale"], params["amplitude"], fit.noise_sd])
        kind = "gp"
        initial_theta = np.append(params["intercept"], log_params)
    elif isinstance(problem, PowerNoise):
        x = problem.compute_basis(x)
        kind = "power"
        initial_theta = fit_power_noise(x, y)
    elif isinstance(problem, Curve):
        kind = "curve"
        initial_theta = np.append(problem.params, np.log(NOISE_SD))
    else:
        basis, to_params = problem.get_full_rank_basis()
        x = basis(x)
        kind = "linear"
        initial_theta = np.append(np.linalg.lstsq(x, y)[0], np.log(NOISE_SD))
    with jax.enable_x64(True):
        chain = _compile_nuts(kind, x.shape, len(initial_theta), warmup)

    @jax.enable_x64(True)
    def sample_posterior() -> np.ndarray:
        theta = np.asarray(chain(x, y, initial_theta))
        if kind == "gp":
            return np.exp(theta[:, 1:2])
        if kind == "power":
            return theta[:, :-2]
        return theta[:, :-1] if to_params is None else theta[:, :-1] @ to_params.T

    return sample_posterior


def _compute_min_ess(draws: np.ndarray, chain_count: int) -> float:
    from numpyro.diagnostics import effective_sample_size

    return effective_sample_size(draws.reshape(chain_count, -1, draws.shape[-1])).min()


def scale_chain_time(required_ess: float, chain_ess: float) -> float:
    """Return the time to reach `required_ess`, over that of a chain which is half warmup.

    Each core runs one warmup, and then an equal fraction of the required draws.
    """
    return (1 + required_ess / chain_ess / get_cpu_count()) / 2


def compare_posterior(problem: Problem, count: int) -> Comparison:
    warmup = 200 if isinstance(problem, GP) else 1000

    def run_jaxreg() -> np.ndarray:
        post = jaxreg.posterior(
            problem.fit_model(), draws=count, warmup=warmup, chains=_CHAIN_COUNT, seed=0
        )
        return post["length_scale"][:, None] if isinstance(problem, GP) else post.draws

    def make_peers() -> Iterator[Peer]:
        def compute_time_scale(jaxreg_draws: np.ndarray, peer_draws: np.ndarray) -> float:
            return scale_chain_time(
                _compute_min_ess(jaxreg_draws, _CHAIN_COUNT), _compute_min_ess(peer_draws, 1)
            )

        yield Peer("NumPyro in one `jit`", _make_numpyro_job(problem, warmup), compute_time_scale)

    def check_agreement(jaxreg_draws: np.ndarray, peer_draws: np.ndarray) -> None:
        sd = jaxreg_draws.std(axis=0)
        differences = (np.median(jaxreg_draws, axis=0) - np.median(peer_draws, axis=0)) / sd
        assert np.abs(differences).max() < 0.6, differences

    return Comparison(run_jaxreg, make_peers(), check_agreement)


def compare_summary(problem: Linear, count: int) -> Comparison:
    """Compare summaries of existing draws. jaxreg computed its diagnostics during sampling."""
    post = jaxreg.posterior(problem.fit_model(), draws=count, seed=0)

    def make_peers() -> Iterator[Peer]:
        import arviz

        job = partial(arviz.summary, post.to_arviz(), kind="stats", round_to="none")
        yield Peer("`arviz.summary`", lambda: job()["mean"].to_numpy())

    return Comparison(
        lambda: post.summary()["mean"].to_numpy(), make_peers(), make_closeness_check(1e-9)
    )


_DRAW_COUNTS = (997, 251, 9973)
CASES = [
    make_case(
        "posterior",
        Linear,
        compare_posterior,
        p=(7, 1, 71),
        count=_DRAW_COUNTS,
        nearby_axes=("n", "count"),
    ),
    make_case(
        "summary of a posterior", Linear, compare_summary, n=(503,), p=(7,), count=_DRAW_COUNTS
    ),
    make_case(
        "posterior",
        Polynomial,
        compare_posterior,
        n=(211, 2111),
        p=(3,),
        count=_DRAW_COUNTS[:1],
        nearby_axes=("n",),
    ),
    make_case(
        "posterior",
        RadialBasis,
        compare_posterior,
        n=(47, 467),
        count=_DRAW_COUNTS[:1],
        nearby_axes=("n",),
    ),
    make_case(
        "posterior",
        Curve,
        compare_posterior,
        p=(4,),
        count=_DRAW_COUNTS[::2],
        nearby_axes=("n", "setting"),
    ),
    make_case(
        "posterior", GP, compare_posterior, n=(17, 67), p=(1,), count=(251,), nearby_axes=("n",)
    ),
]
