"""The schemes and intervals for serially correlated or uneven noise.

The peers are given the true form of the noise: AR(1), or an sd that is linear in the mean. jaxreg
selects that form from the data.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.optimize import curve_fit
from scipy.signal import lfilter
from scipy.special import stdtrit

import jaxreg
from benchmarks.bootstrap_peers import compute_percentile_limits, draw_noise
from benchmarks.curve_peers import BATCH_SIZE
from benchmarks.sweep.case import Comparison, Peer
from benchmarks.sweep.cases.fits import get_optimistix_solver
from benchmarks.sweep.cases.grid import DEFAULT_SIZES, make_case
from benchmarks.sweep.cases.schemes import make_limits_check
from benchmarks.sweep.noise_problems import draw_ar_noise
from benchmarks.sweep.problems import NOISE_SD, Curve, Linear, Polynomial, Problem, RadialBasis
from benchmarks.timing import add_intercept

_PEER_BATCH_SIZE = 250


def _simulate_data(problem: Problem, scheme: str) -> tuple[np.ndarray, np.ndarray]:
    x = problem.data[0]
    mean = problem.compute_true_mean(x)
    rng = np.random.default_rng(3)
    if scheme == "sieve":
        return x, mean + draw_ar_noise(rng, problem.n)
    return x, rng.normal(mean, NOISE_SD * (1 + 2 * (mean - mean.min()) / np.ptp(mean)))


def _fit_autoregression(residuals: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the AR(1) coefficient of `residuals`, and their innovations."""
    coefficient = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
    return coefficient, lfilter([1, -coefficient], [1], residuals)


def _estimate_row_sd(fitted: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return each row's sd up to a constant factor."""
    design = add_intercept(fitted)
    return design @ np.linalg.solve(design.T @ design, design.T @ np.abs(residuals))


def _filter_loadings(pseudo_inverse: np.ndarray, coefficient: float) -> np.ndarray:
    """Return the map from innovations to parameters, so that no resample needs filtering."""
    return lfilter([1], [1, -coefficient], pseudo_inverse[:, ::-1])[:, ::-1]


def _fit_linear(problem: Linear, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the map from `y` to the parameters, the fitted values and the adjusted residuals."""
    basis, to_params = problem.get_full_rank_basis()
    design = basis(problem.data[0])
    pseudo_inverse = np.linalg.solve(design.T @ design, design.T)
    fitted = design @ (pseudo_inverse @ y)
    residuals = (y - fitted) / np.sqrt(1 - np.einsum("ij,ji->i", design, pseudo_inverse))
    return pseudo_inverse if to_params is None else to_params @ pseudo_inverse, fitted, residuals


def _draw_offsets(scheme: str, loadings: np.ndarray, pool: np.ndarray, count: int) -> np.ndarray:
    rng = np.random.default_rng(1)
    sizes = [min(_PEER_BATCH_SIZE, count - start) for start in range(0, count, _PEER_BATCH_SIZE)]
    return np.vstack([draw_noise(scheme, rng, size, pool) @ loadings.T for size in sizes])


def _compute_linear_limits(problem: Linear, y: np.ndarray, count: int, scheme: str) -> np.ndarray:
    pseudo_inverse, fitted, residuals = _fit_linear(problem, y)
    if scheme == "sieve":
        coefficient, innovations = _fit_autoregression(residuals)
        loadings = _filter_loadings(pseudo_inverse, coefficient) * innovations
        offsets = _draw_offsets("wild", loadings, innovations, count)
    else:
        sd = _estimate_row_sd(fitted, residuals)
        offsets = _draw_offsets("residual", pseudo_inverse * sd, residuals / sd, count)
    return compute_percentile_limits(pseudo_inverse @ y + offsets)


def _compute_curve_limits(
    problem: Curve, y: np.ndarray, count: int, scheme: str, refit: Callable[..., np.ndarray]
) -> np.ndarray:
    """Return percentile limits. `refit` maps initial parameters and a batch of y to estimates."""
    x = problem.data[0]
    rng = np.random.default_rng(1)
    params = curve_fit(problem.mean_function, x, y, problem.initial_params)[0]
    fitted = problem.mean_function(x, *params)
    q = np.linalg.qr(problem.compute_jacobian(x, params))[0]
    residuals = (y - fitted) / np.sqrt(1 - np.sum(q**2, axis=1))
    if scheme == "sieve":
        coefficient, innovations = _fit_autoregression(residuals)
        signs = draw_noise("wild", rng, count, innovations)
        noise = lfilter([1], [1, -coefficient], signs * innovations)
    else:
        sd = _estimate_row_sd(fitted, residuals)
        noise = sd * draw_noise("residual", rng, count, residuals / sd)
    batches = np.split(fitted + noise, count // BATCH_SIZE)
    return compute_percentile_limits(np.vstack([refit(params, batch) for batch in batches]))


def compare_scheme(scheme: str, problem: Problem, count: int) -> Comparison:
    x, y = _simulate_data(problem, scheme)
    timed_count = 2 * BATCH_SIZE if isinstance(problem, Curve) else count

    def run_jaxreg() -> np.ndarray:
        boot = jaxreg.bootstrap(jaxreg.fit(problem.model, x, y), count, scheme=scheme, seed=0)
        return boot.interval(method="percentile")

    def make_peers() -> Iterator[Peer]:
        if not isinstance(problem, Curve):
            yield Peer("tuned NumPy", partial(_compute_linear_limits, problem, y, count, scheme))
            return
        solve_batch = get_optimistix_solver(problem.n, problem.p)
        mean_function = problem.mean_function
        refits = {
            "`curve_fit` loop": lambda params, batch: [
                curve_fit(mean_function, x, row, params)[0] for row in batch
            ],
            "optimistix": lambda params, batch: solve_batch(params, x, batch, 1.0),
        }
        for label, refit in refits.items():
            job = partial(_compute_curve_limits, problem, y, timed_count, scheme, refit)
            yield Peer(label, job, count / timed_count)

    return Comparison(run_jaxreg, make_peers(), make_limits_check(min(timed_count, count)))


def compare_widened(problem: Linear, count: int) -> Comparison:
    """Compare sieve intervals that are stretched to the width of the analytic t interval."""
    x, y = _simulate_data(problem, "sieve")

    def run_jaxreg() -> np.ndarray:
        boot = jaxreg.bootstrap(jaxreg.fit(problem.model, x, y), count, scheme="sieve", seed=0)
        return boot.interval(method="widened")

    def run_numpy() -> np.ndarray:
        pseudo_inverse, _, residuals = _fit_linear(problem, y)
        coefficient, innovations = _fit_autoregression(residuals)
        loadings = _filter_loadings(pseudo_inverse, coefficient) * innovations
        offsets = compute_percentile_limits(_draw_offsets("wild", loadings, innovations, count))
        variances = np.sum(loadings**2, axis=1)
        # Satterthwaite's df, with the change in variance at one standard error of the coefficient.
        perturbed = coefficient + np.sqrt((1 - coefficient**2) / problem.n)
        perturbed_loadings = _filter_loadings(pseudo_inverse, perturbed) * innovations
        log_errors = np.log(np.sum(perturbed_loadings**2, axis=1) / variances)
        df = 1 / (1 / (problem.n - problem.p) + log_errors**2 / 2)
        factors = 2 * stdtrit(df, 0.975) * np.sqrt(variances) / np.ptp(offsets, axis=1)
        return (pseudo_inverse @ y)[:, None] + np.maximum(factors, 1)[:, None] * offsets

    return Comparison(run_jaxreg, [Peer("tuned NumPy", run_numpy)], make_limits_check(count))


SCHEME_CASES = [
    make_case(
        scheme,
        problem_type,
        partial(compare_scheme, scheme),
        n=(503, 5003) if problem_type is Linear else (211,),
        p=DEFAULT_SIZES[problem_type]["p"][:1],
        count=(1999,),
    )
    for problem_type in (Linear, Polynomial, RadialBasis, Curve)
    for scheme in ("residual_scaled", "sieve")
]
INTERVAL_CASES = [
    make_case("widened", Linear, compare_widened, n=(503, 5003), p=(7,), count=(1999,))
]
