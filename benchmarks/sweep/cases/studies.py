"""Monte Carlo studies of a model's fit, and checks of a bootstrap's coverage."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from benchmarks import studies
from benchmarks.bootstrap_peers import compute_percentile_limits
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.grid import DEFAULT_SIZES, make_case
from benchmarks.sweep.cases.schemes import (
    compute_curve_fit_draws,
    compute_gp_draws,
    compute_linear_draws,
)
from benchmarks.sweep.problems import (
    GP,
    NOISE_SD,
    Curve,
    Fitter,
    Linear,
    Polynomial,
    Problem,
    RadialBasis,
)


def _check_medians(jaxreg_result: np.ndarray, peer_result: list[float]) -> None:
    """Check that the peer's median is the median of `jaxreg_result`, to five Monte Carlo errors."""
    fraction_below = np.mean(jaxreg_result < np.median(peer_result))
    tolerance = min(2.5 * np.sqrt(1 / len(jaxreg_result) + 1 / len(peer_result)), 0.5)
    assert abs(fraction_below - 0.5) < tolerance, fraction_below


def check_mean_widths(widths: np.ndarray, peer_widths: list[float]) -> None:
    """Check that the mean widths differ by under five Monte Carlo errors plus 5%."""
    tolerance = 5 * widths.std() * np.sqrt(1 / len(widths) + 1 / len(peer_widths))
    assert abs(widths.mean() - np.mean(peer_widths)) < tolerance + 0.05 * widths.mean()


def compare_study(problem: Problem, count: int) -> Comparison:
    """Compare studies of `count` data sets, each with new noise and a small perturbation of x."""
    x = problem.data[0]
    rng = np.random.default_rng(1)
    name = problem.first_param_name

    def simulate_data(key: jax.Array, scenario: object) -> tuple[jax.Array, jax.Array]:
        x_key, noise_key = jax.random.split(key)
        perturbed_x = x + 0.01 * jax.random.normal(x_key, x.shape)
        mean = problem.compute_true_mean(perturbed_x, jnp)
        return perturbed_x, mean + NOISE_SD * jax.random.normal(noise_key, x.shape[:1])

    def run_jaxreg() -> np.ndarray:
        methods = {"fit": problem.model}
        result = jaxreg.study(simulate_data, methods, truth={name: 1}, n_datasets=count, seed=0)
        result.summary()
        return result.rows()["estimate"].to_numpy()

    def run_iteration(fitter: Fitter, _: int) -> float:
        perturbed_x = x + 0.01 * rng.standard_normal(x.shape)
        y = problem.compute_true_mean(perturbed_x) + rng.normal(0, NOISE_SD, len(x))
        return fitter(perturbed_x, y).params[0]

    return Comparison(run_jaxreg, problem.make_loop_peers(count, run_iteration), _check_medians)


def compare_coverage_check(problem: Problem, count: int) -> Comparison:
    """Compare percentile intervals of `count` data sets, by the parametric or pairs scheme."""
    resample_count = 39 if isinstance(problem, GP) else 199
    name = problem.first_param_name
    scheme = "parametric" if isinstance(problem, GP) else "pairs"
    timed_count = min(count, 30 if isinstance(problem, Linear) else 2)

    def run_jaxreg() -> np.ndarray:
        settings = {
            "methods": "percentile",
            "n_resamples": resample_count,
            "scheme": scheme,
            "seed": 0,
        }
        rows = jaxreg.check_coverage(problem.fit_model(), count, **settings).rows()
        rows = rows[rows["parameter"] == name]
        return (rows["upper"] - rows["lower"]).to_numpy()

    def make_peers() -> Iterator[Peer]:
        fit = problem.fit_model()
        rng = np.random.default_rng(2)
        params = dict(zip(fit.names, fit.params, strict=True), noise_sd=fit.noise_sd)

        def compute_width() -> float:
            y = fit.fitted + rng.normal(0, fit.noise_sd, problem.n)
            if isinstance(problem, Linear):
                draws = compute_linear_draws(
                    problem, y, resample_count, scheme, batch_size=resample_count
                )
            elif isinstance(problem, Curve):
                draws = compute_curve_fit_draws(problem, y, resample_count, scheme)
            else:
                draws = compute_gp_draws(problem, params, resample_count, uses_optax=True)
            return np.ptp(compute_percentile_limits(draws)[0])

        label = {Curve: "`curve_fit`", GP: "tinygp in one `jit`"}.get(type(problem), "tuned NumPy")
        yield Peer(
            f"{label} loop",
            lambda: [compute_width() for _ in range(timed_count)],
            count / timed_count,
        )

    return Comparison(run_jaxreg, make_peers(), check_mean_widths)


def compare_bootstrap_study(size: Size) -> Comparison:
    """Compare the coverage and width of pairs percentile intervals, with a NumPy simulator."""
    timed_count = min(size.count, 300)

    def make_peers() -> Iterator[Peer]:
        for batch_size in (250, studies.RESAMPLE_COUNT):
            job = partial(studies.run_scipy_loop, timed_count, batch_size)
            yield Peer("`scipy.stats.bootstrap` loop", job, size.count / timed_count)

    # The data sets differ, so this is four Monte Carlo errors of the peer's coverage.
    check = partial(np.testing.assert_allclose, rtol=0, atol=4 * np.sqrt(0.07 / timed_count))
    return Comparison(partial(studies.run_study, size.count), make_peers(), check)


def _get_case_options(problem_type: type[Problem]) -> dict[str, Any]:
    return {"p": DEFAULT_SIZES[problem_type]["p"][: 3 if problem_type is Linear else 1]}


CASES = [
    Case(
        "study",
        "pairs bootstraps",
        compare_bootstrap_study,
        (studies.ROW_COUNT,),
        (2,),
        (307,),
        headline_sizes=(Size(studies.ROW_COUNT, 2, 10_000),),
    ),
    *(
        make_case(
            "study",
            problem_type,
            compare_study,
            count=(307, 31, 3067),
            **_get_case_options(problem_type),
        )
        for problem_type in (Linear, Polynomial, Curve)
    ),
    make_case(
        "study", RadialBasis, compare_study, count=(31, 307), **_get_case_options(RadialBasis)
    ),
    make_case("study", GP, compare_study, n=(37, 373), count=(7, 71), **_get_case_options(GP)),
    *(
        make_case(
            "check_coverage",
            problem_type,
            compare_coverage_check,
            count=(53, 7, 523),
            **_get_case_options(problem_type),
        )
        for problem_type in (Linear, Polynomial, Curve)
    ),
    make_case(
        "check_coverage",
        GP,
        compare_coverage_check,
        n=(37,),
        count=(3, 31),
        **_get_case_options(GP),
    ),
]
