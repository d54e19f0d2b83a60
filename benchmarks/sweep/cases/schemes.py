"""Each scheme on each model, from arrays to a 95% percentile interval."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import curve_fit

import jaxreg
from benchmarks import bootstrap_peers
from benchmarks.bootstrap_peers import (
    BLOCK_LENGTH,
    GROUP_SIZE,
    REWEIGHTING_SCHEMES,
    compute_percentile_limits,
)
from benchmarks.curve_peers import BATCH_SIZE
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.fits import get_optimistix_solver
from benchmarks.sweep.cases.grid import DEFAULT_SIZES, make_case
from benchmarks.sweep.problems import (
    GP,
    Curve,
    Linear,
    Polynomial,
    Problem,
    RadialBasis,
    compute_rbf_kernel,
)
from benchmarks.timing import AgreementCheck
from jaxreg.engine.devices import get_cpu_count

RESAMPLE_COUNTS = (1999, 199, 19_999)
# No row has high leverage, so the peers can treat the pooled scheme as the ordinary wild one.
FIXED_DESIGN_SCHEMES = ("parametric", "residual", "wild", "wild_pooled", "wild_cluster")


def run_bootstrap(problem: Problem, count: int, scheme: str = "pairs") -> jaxreg.Bootstrap:
    fit = problem.fit_model(
        groups=np.arange(problem.n) // GROUP_SIZE if "cluster" in scheme else None
    )
    block_length = BLOCK_LENGTH if scheme == "block" else None
    return jaxreg.bootstrap(fit, count, scheme=scheme, block_length=block_length, seed=0)


def make_limits_check(resample_count: int) -> AgreementCheck:
    """Return a check that 95% limits differ by under five Monte Carlo errors."""

    def check_agreement(jaxreg_result: np.ndarray, peer_result: np.ndarray) -> None:
        # A 2.5% quantile of normal draws has a Monte Carlo error of 0.68 widths over √resamples.
        tolerance = 5 * 0.68 * np.sqrt(2 / resample_count) * np.diff(jaxreg_result)
        np.testing.assert_array_less(
            np.abs(jaxreg_result - peer_result), np.broadcast_to(tolerance, jaxreg_result.shape)
        )

    return check_agreement


def get_timed_count(problem: Problem, count: int, max_operations: float = 4e9) -> int:
    """Return how many of a peer's `count` refits to time, given a limit of `max_operations`."""
    return min(count, max(199, int(max_operations / (problem.n * problem.p**2))))


def get_numpy_variants(problem: Problem, count: int) -> list[dict[str, int]]:
    """Return the candidate batch sizes and thread counts for the NumPy peer."""
    batch_size = max(100 if problem.n > 10**4 else 25, 2**18 // max(problem.n, problem.p**2 // 16))
    variants = [{"batch_size": batch_size}]
    if count * problem.n * problem.p > 10**6:
        thread_batch_size = min(batch_size, -(-count // get_cpu_count()))
        variants.append({"batch_size": thread_batch_size, "thread_count": get_cpu_count()})
    return variants


def compute_linear_draws(
    problem: Linear, y: np.ndarray, count: int, scheme: str, **variant: int
) -> np.ndarray:
    basis, to_params = problem.get_full_rank_basis()
    draws = bootstrap_peers.compute_numpy_draws(basis(problem.data[0]), y, count, scheme, **variant)
    return draws if to_params is None else draws @ to_params.T


def _draw_curve_resamples(
    problem: Curve, y: np.ndarray, count: int, scheme: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the full fit's parameters, and each resample's y and weights."""
    x = problem.data[0]
    n = problem.n
    rng = np.random.default_rng(1)
    initial_params = curve_fit(problem.mean_function, x, y, problem.initial_params)[0]
    units = np.arange(n) // (GROUP_SIZE if "cluster" in scheme else 1)
    if scheme in REWEIGHTING_SCHEMES:
        weights = bootstrap_peers.draw_weights(scheme, rng, count, units[-1] + 1)[:, units]
        return initial_params, np.broadcast_to(y, weights.shape), weights
    fitted = problem.mean_function(x, *initial_params)
    q = np.linalg.qr(problem.compute_jacobian(x, initial_params))[0]
    pool = (y - fitted) / np.sqrt(1 - np.sum(q**2, axis=1))
    scale = {"parametric": np.std(y - fitted, ddof=problem.p), "residual": 1}.get(scheme, pool)
    return (
        initial_params,
        fitted + scale * bootstrap_peers.draw_noise(scheme, rng, count, pool)[:, units],
        None,
    )


def compute_curve_fit_draws(problem: Curve, y: np.ndarray, count: int, scheme: str) -> np.ndarray:
    initial_params, ys, weights = _draw_curve_resamples(problem, y, count, scheme)
    x = problem.data[0]
    mean_function = problem.mean_function
    if weights is None:
        return np.array([curve_fit(mean_function, x, row, initial_params)[0] for row in ys])
    return np.array(
        [
            curve_fit(mean_function, x[w > 0], y[w > 0], initial_params, w[w > 0] ** -0.5)[0]
            for w in weights
        ]
    )


def _compute_optimistix_draws(problem: Curve, y: np.ndarray, count: int, scheme: str) -> np.ndarray:
    initial_params, ys, weights = _draw_curve_resamples(problem, y, count, scheme)
    solve_batch = get_optimistix_solver(problem.n, problem.p)
    x = problem.data[0]
    batches = (slice(offset, offset + BATCH_SIZE) for offset in range(0, count, BATCH_SIZE))
    return np.vstack(
        [
            solve_batch(initial_params, x, ys[batch], 1.0 if weights is None else weights[batch])
            for batch in batches
        ]
    )


def compute_gp_draws(
    problem: GP, params: dict[str, float], count: int, uses_optax: bool
) -> np.ndarray:
    """Return the length scales of tinygp's fits to `count` data sets from the GP with `params`."""
    from benchmarks.gp_peers import fit_stack

    x = problem.data[0]
    signal_covariance = params["amplitude"] ** 2 * compute_rbf_kernel(x, x, params["length_scale"])
    cholesky_factor = np.linalg.cholesky(
        signal_covariance + params["noise_sd"] ** 2 * np.eye(problem.n)
    )
    y = np.random.default_rng(1).normal(size=(count, problem.n)) @ cholesky_factor.T
    return fit_stack("tinygp", np.broadcast_to(x, (count, *x.shape)), y, uses_optax=uses_optax)[1]


def _make_peers(problem: Problem, count: int, timed_count: int, scheme: str) -> Iterator[Peer]:
    def make_peer(label: str, compute_draws: Callable[..., np.ndarray], **options: int) -> Peer:
        job = partial(compute_draws, problem, problem.data[1], timed_count, scheme, **options)
        return Peer(label, lambda: compute_percentile_limits(job()), count / timed_count)

    if isinstance(problem, Curve):
        yield make_peer("`curve_fit` loop", compute_curve_fit_draws)
        if problem.p < 10:
            yield make_peer("optimistix", _compute_optimistix_draws)
        return
    for variant in get_numpy_variants(problem, timed_count):
        yield make_peer("tuned NumPy", compute_linear_draws, **variant)
    if scheme == "pairs":
        yield make_scipy_peer(problem, count, timed_count, "percentile")


def make_scipy_peer(problem: Linear, count: int, timed_count: int, method: str) -> Peer:
    x, y = problem.data
    batch_size = max(1, 2**15 // problem.n)

    def run_scipy() -> np.ndarray:
        return bootstrap_peers.compute_scipy_limits(
            problem.compute_basis(x), y, timed_count, batch_size, method
        )

    return Peer("`scipy.stats.bootstrap`", run_scipy, count / timed_count)


def make_product_peer(problem: Problem, count: int, scheme: str) -> Peer | None:
    """Return a peer that runs only the matrix product of a linear bootstrap, with no sampling."""
    if not isinstance(problem, Linear) or scheme == "parametric":
        return None
    unit_count = problem.n // (GROUP_SIZE if "cluster" in scheme else 1)
    column_count = (
        (problem.p + 1) * (problem.p + 2) // 2 if scheme in REWEIGHTING_SCHEMES else problem.p
    )
    batch_size = min(count, max(100, 2**17 // unit_count))
    left = np.ones((batch_size, unit_count))
    right = np.ones((unit_count, column_count))
    return Peer("its matrix product", lambda: left @ right, count / batch_size)


def compare_bootstrap(scheme: str, problem: Problem, count: int) -> Comparison:
    timed_count = get_timed_count(problem, count) if scheme in REWEIGHTING_SCHEMES else count
    timed_count = (
        (2 * BATCH_SIZE if problem.p < 10 else 40) if isinstance(problem, Curve) else timed_count
    )
    return Comparison(
        lambda: run_bootstrap(problem, count, scheme).interval(method="percentile", failed="drop"),
        _make_peers(problem, count, timed_count, scheme),
        make_limits_check(min(timed_count, count)),
        make_product_peer(problem, count, scheme),
    )


def compare_gp_bootstrap(problem: GP, count: int) -> Comparison:
    """Compare GP bootstraps. The peer's time excludes the initial fit.

    The peer computes only a few draws, whose median must lie in jaxreg's interval.
    """
    timed_count = min(count, 20 if problem.n < 100 else 3)

    def make_peers() -> Iterator[Peer]:
        fit = problem.fit_model()
        params = dict(zip(fit.names, fit.params, strict=True), noise_sd=fit.noise_sd)
        for label, uses_optax in (("tinygp loop", False), ("tinygp in one `jit`", True)):
            job = partial(compute_gp_draws, problem, params, timed_count, uses_optax)
            yield Peer(label, job, count / timed_count)

    def run_jaxreg() -> np.ndarray:
        boot = run_bootstrap(problem, count, "parametric")
        return boot.interval(method="percentile")[boot.names.index("length_scale")]

    def check_agreement(limits: np.ndarray, draws: np.ndarray) -> None:
        assert limits[0] < np.median(draws) < limits[1], (limits, draws)

    return Comparison(run_jaxreg, make_peers(), check_agreement)


def _make_scheme_case(scheme: str, problem_type: type[Problem]) -> Case:
    """Return a case. Only `Linear` varies every axis, since the other models share its schemes."""
    is_main_scheme = scheme in ("pairs", "parametric")
    sizes = DEFAULT_SIZES[problem_type]
    overrides: dict[str, Any] = {
        "count": RESAMPLE_COUNTS,
        "headline_sizes": _HEADLINE_SIZES.get((scheme, problem_type), ()),
    }
    if is_main_scheme:
        overrides["nearby_axes"] = ("n", "count", "setting")
    elif problem_type is Linear:
        overrides["nearby_axes"] = ("n",)
    if problem_type is not Linear and scheme != "pairs":
        overrides["p"] = sizes["p"][:1]
    if problem_type is not Linear and not is_main_scheme:
        overrides |= {"n": sizes["n"][::2], "count": RESAMPLE_COUNTS[:1]}
    if problem_type is Polynomial:
        # The peers cannot compute monomial coefficients of a high degree.
        overrides["p"] = sizes["p"][:1]
    return make_case(scheme, problem_type, partial(compare_bootstrap, scheme), **overrides)


_HEADLINE_SIZES = {
    ("pairs", Linear): (Size(1000, 10, 10_000), Size(100_000, 10, 1000)),
    ("pairs", Curve): (Size(100, 4, 10_000),),
}
CASES = [
    *(
        _make_scheme_case(scheme, problem_type)
        for problem_type in (Linear, Polynomial, Curve)
        for scheme in (*REWEIGHTING_SCHEMES, *FIXED_DESIGN_SCHEMES)
    ),
    *(_make_scheme_case(scheme, RadialBasis) for scheme in FIXED_DESIGN_SCHEMES),
    make_case(
        "parametric",
        GP,
        compare_gp_bootstrap,
        p=(1,),
        count=(99, 39, 999),
        nearby_axes=("n", "count"),
    ),
]
