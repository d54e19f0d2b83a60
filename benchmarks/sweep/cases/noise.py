"""Each verb and scheme on a line with a noise model, against maximum likelihood in NumPy."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import statsmodels.api as sm
from scipy.special import stdtrit

import jaxreg
from benchmarks.bootstrap_peers import (
    GROUP_SIZE,
    REWEIGHTING_SCHEMES,
    compute_percentile_limits,
    draw_noise,
    draw_weights,
)
from benchmarks.sweep.case import Case, Comparison, Peer
from benchmarks.sweep.cases.fits import compare_fit, compute_residual_statistics
from benchmarks.sweep.cases.grid import make_case
from benchmarks.sweep.cases.posteriors import compare_posterior
from benchmarks.sweep.cases.schemes import FIXED_DESIGN_SCHEMES, make_limits_check, run_bootstrap
from benchmarks.sweep.cases.studies import check_mean_widths, compare_study
from benchmarks.sweep.cases.validation import compare_cross_validate, compare_select
from benchmarks.sweep.noise_problems import (
    AutoregressiveNoise,
    PowerNoise,
    compute_mean_and_sd,
    fit_power_noise,
)
from benchmarks.timing import add_intercept, make_closeness_check

_LABEL = "batched NumPy scoring"
_BATCH_SIZE = 100


def _compute_draws(
    design: np.ndarray, y: np.ndarray, count: int, scheme: str, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` draws of the coefficients. Each refit estimates the noise again."""
    theta = fit_power_noise(design, y)
    mean, sd = compute_mean_and_sd(design, theta)
    q = np.linalg.qr(design / sd[:, None])[0]
    pool = (y - mean) / sd / np.sqrt(1 - np.sum(q**2, axis=1))
    units = np.arange(len(y)) // (GROUP_SIZE if "cluster" in scheme else 1)
    scale = sd * pool if "wild" in scheme else sd

    def refit_batch(size: int) -> np.ndarray:
        if scheme in REWEIGHTING_SCHEMES:
            weights = draw_weights(scheme, rng, size, units[-1] + 1)[:, units]
            return fit_power_noise(design, y, weights, theta)
        noise = scale * draw_noise(scheme, rng, size, pool)[:, units]
        return fit_power_noise(design, mean + noise, initial_theta=theta)

    sizes = [min(_BATCH_SIZE, count - start) for start in range(0, count, _BATCH_SIZE)]
    return np.vstack([refit_batch(size) for size in sizes])[:, :-2]


def compare_bootstrap(scheme: str, problem: PowerNoise, count: int) -> Comparison:
    x, y = problem.data

    def run_numpy() -> np.ndarray:
        rng = np.random.default_rng(1)
        draws = _compute_draws(problem.compute_basis(x), y, count, scheme, rng)
        return compute_percentile_limits(draws)

    return Comparison(
        lambda: run_bootstrap(problem, count, scheme).interval(method="percentile"),
        [Peer(_LABEL, run_numpy)],
        make_limits_check(count),
    )


def compare_fit_many(problem: PowerNoise, count: int) -> Comparison:
    x, y = problem.simulate_stack(count)

    def run_numpy() -> np.ndarray:
        design = problem.compute_basis(x.reshape(-1, 1)).reshape(count, problem.n, -1)
        return fit_power_noise(design, y)[:, :-2]

    return Comparison(
        lambda: jaxreg.fit_many(problem.model, x, y).params,
        [Peer(_LABEL, run_numpy)],
        make_closeness_check(problem.tolerance),
    )


def compare_predict(problem: PowerNoise, count: int) -> Comparison:
    """Compare classical prediction bands at `count` points, excluding the time of the fit."""
    x, y = problem.data
    x_new = problem.sample_x(count, 1)
    fit = problem.fit_model()
    design = problem.compute_basis(x)
    theta = fit_power_noise(design, y)
    fitted, row_sd = compute_mean_and_sd(design, theta)
    whitened = design / row_sd[:, None]
    covariance = np.linalg.inv(whitened.T @ whitened)
    # One scoring step towards the restricted likelihood's maximum, as jaxreg's bands take.
    leverage = np.einsum("ij,ij->i", whitened @ covariance, whitened)
    sd_design = add_intercept(np.log(fitted))
    sd_covariance = np.linalg.inv(2 * (sd_design.T * (1 - leverage)) @ sd_design)
    theta[-2:] += sd_covariance @ (leverage @ sd_design)

    def run_numpy() -> np.ndarray:
        new_design = problem.compute_basis(x_new)
        mean, sd = compute_mean_and_sd(new_design, theta)
        variance = sd**2 + np.einsum("ij,ij->i", new_design @ covariance, new_design)
        gradients = add_intercept(np.log(mean))
        df = 0.5 / np.einsum("ij,ij->i", gradients @ sd_covariance, gradients)
        half_width = np.sqrt(variance) * stdtrit(df, 0.975)
        return np.column_stack([mean - half_width, mean + half_width])

    return Comparison(
        lambda: fit.predict(x_new, covariance="classical").prediction_band(),
        [Peer("NumPy", run_numpy)],
        make_closeness_check(1e-4),
    )


def compare_residual_checks(problem: PowerNoise, _: int) -> Comparison:
    x, y = problem.data

    def run_statsmodels() -> list[float]:
        design = problem.compute_basis(x)
        mean, sd = compute_mean_and_sd(design, fit_power_noise(design, y))
        return compute_residual_statistics(sm.OLS((y - mean) / sd, design / sd[:, None]).fit(), x)

    return Comparison(
        lambda: jaxreg.check_residuals(problem.fit_model())["statistic"].to_numpy(),
        [Peer("NumPy scoring and statsmodels", run_statsmodels)],
        make_closeness_check(1e-3),
    )


def compare_loo(problem: PowerNoise, _: int) -> Comparison:
    x, y = problem.data

    def run_numpy() -> np.ndarray:
        design = problem.compute_basis(x)
        thetas = fit_power_noise(design, y, 1 - np.eye(problem.n), fit_power_noise(design, y))
        return np.einsum("ij,ij->i", design, thetas[:, :-2])

    return Comparison(
        lambda: jaxreg.loo(problem.fit_model()).predictions,
        [Peer(_LABEL, run_numpy)],
        make_closeness_check(problem.tolerance),
    )


def compare_coverage_check(problem: PowerNoise, count: int) -> Comparison:
    """Compare the intercept's percentile intervals in `count` data sets, by the pairs scheme."""
    x, y = problem.data
    resample_count = 199

    def run_jaxreg() -> np.ndarray:
        rows = jaxreg.check_coverage(
            problem.fit_model(),
            count,
            methods="percentile",
            n_resamples=resample_count,
            scheme="pairs",
            seed=0,
        ).rows()
        rows = rows[rows["parameter"] == "intercept"]
        return (rows["upper"] - rows["lower"]).to_numpy()

    def simulate_widths() -> Iterator[float]:
        rng = np.random.default_rng(2)
        design = problem.compute_basis(x)
        mean, sd = compute_mean_and_sd(design, fit_power_noise(design, y))
        for new_y in rng.normal(mean, sd, (count, problem.n)):
            draws = _compute_draws(design, new_y, resample_count, "pairs", rng)
            yield np.ptp(compute_percentile_limits(draws)[0])

    return Comparison(
        run_jaxreg, [Peer(_LABEL, lambda: list(simulate_widths()))], check_mean_widths
    )


def _make_noise_case(
    verb: str, build_comparison: Callable[[PowerNoise, int], Comparison], count: int = 0
) -> Case:
    """Return a case of one size, because each size compiles its own kernels."""
    return make_case(verb, PowerNoise, build_comparison, n=(211,), p=(2,), count=(count,))


CASES = [
    _make_noise_case("fit", compare_fit),
    make_case("fit", AutoregressiveNoise, compare_fit, n=(211,), p=(2,)),
    _make_noise_case("fit_many", compare_fit_many, 307),
    _make_noise_case("predict", compare_predict, 997),
    _make_noise_case("check_residuals", compare_residual_checks),
    _make_noise_case("loo", compare_loo),
    _make_noise_case("cross_validate", compare_cross_validate, 55),
    _make_noise_case("select", compare_select),
    _make_noise_case("posterior", compare_posterior, 997),
    _make_noise_case("study", compare_study, 307),
    _make_noise_case("check_coverage", compare_coverage_check, 23),
    *(
        _make_noise_case(scheme, partial(compare_bootstrap, scheme), 1999)
        for scheme in (*REWEIGHTING_SCHEMES, *FIXED_DESIGN_SCHEMES)
    ),
]
