"""Intervals, summaries, derived quantities and bands from a pairs bootstrap of `Linear`."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

import jaxreg
from benchmarks.bootstrap_peers import (
    compute_calibrated_tails,
    compute_percentile_limits,
    compute_studentized_limits,
)
from benchmarks.sweep.case import Comparison, Peer
from benchmarks.sweep.cases.grid import make_case
from benchmarks.sweep.cases.schemes import (
    RESAMPLE_COUNTS,
    compute_linear_draws,
    get_numpy_variants,
    get_timed_count,
    make_limits_check,
    make_product_peer,
    make_scipy_peer,
    run_bootstrap,
)
from benchmarks.sweep.problems import Linear
from jaxreg.engine.devices import get_cpu_count

_NORMAL_QUANTILES = ndtri(np.array([0.025, 0.975]))
Postprocessor = Callable[[Linear, np.ndarray], np.ndarray]
"""Computes a peer's result from its bootstrap draws."""


def _compute_estimate(problem: Linear) -> np.ndarray:
    design = problem.compute_basis(problem.data[0])
    return np.linalg.solve(design.T @ design, design.T @ problem.data[1])[:, None]


def _compute_quantiles(draws: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.array(
        [np.quantile(column, levels) for column, levels in zip(draws.T, probabilities, strict=True)]
    )


def _compute_bca_limits(problem: Linear, draws: np.ndarray) -> np.ndarray:
    design = problem.compute_basis(problem.data[0])
    y = problem.data[1]
    pseudo_inverse = np.linalg.solve(design.T @ design, design.T)
    estimate = pseudo_inverse @ y
    influence = (
        pseudo_inverse
        * (y - design @ estimate)
        / (1 - np.einsum("ij,ji->i", design, pseudo_inverse))
    )
    influence -= influence.mean(axis=1, keepdims=True)
    squares = influence * influence
    acceleration = ((squares * influence).sum(axis=1) / (6 * squares.sum(axis=1) ** 1.5))[:, None]
    bias = ndtri((draws < estimate).mean(axis=0))[:, None]
    return _compute_quantiles(
        draws,
        ndtr(bias + (bias + _NORMAL_QUANTILES) / (1 - acceleration * (bias + _NORMAL_QUANTILES))),
    )


def _compute_calibrated_limits(problem: Linear, draws: np.ndarray) -> np.ndarray:
    tails = compute_calibrated_tails(
        problem.compute_basis(problem.data[0]), problem.data[1], get_cpu_count()
    )
    return _compute_quantiles(draws, np.column_stack([tails, 1 - tails]))


def _compute_normal_limits(problem: Linear, draws: np.ndarray) -> np.ndarray:
    return (
        2 * _compute_estimate(problem)
        - draws.mean(axis=0)[:, None]
        + draws.std(axis=0)[:, None] * _NORMAL_QUANTILES
    )


_POSTPROCESSORS: dict[str, Postprocessor] = {
    "percentile": lambda problem, draws: compute_percentile_limits(draws),
    "basic": lambda problem, draws: (
        2 * _compute_estimate(problem) - compute_percentile_limits(draws)[:, ::-1]
    ),
    "normal": _compute_normal_limits,
    "bca": _compute_bca_limits,
    "calibrated": _compute_calibrated_limits,
}


def _make_numpy_peers(
    problem: Linear, count: int, postprocess: Postprocessor, label_suffix: str = ""
) -> Iterator[Peer]:
    compute_draws = partial(compute_linear_draws, problem, problem.data[1], count, "pairs")
    for variant in get_numpy_variants(problem, count):
        yield Peer(
            f"tuned NumPy{label_suffix}",
            lambda variant=variant: postprocess(problem, compute_draws(**variant)),
        )


def compare_interval(method: str, problem: Linear, count: int) -> Comparison:
    x, y = problem.data
    timed_count = get_timed_count(problem, count, 2e8) if method == "studentized" else count

    def make_peers() -> Iterator[Peer]:
        if method == "studentized":
            batch_size = max(1, 2**16 // (problem.n * problem.p))
            job = partial(
                compute_studentized_limits, problem.compute_basis(x), y, timed_count, batch_size
            )
            yield from (
                Peer("tuned NumPy", partial(job, thread_count), count / timed_count)
                for thread_count in {1, get_cpu_count()}
            )
            return
        yield from _make_numpy_peers(problem, count, _POSTPROCESSORS[method])
        if method in ("basic", "bca") and problem.n * problem.p < 10_000:
            yield make_scipy_peer(problem, count, count, method)

    # These limits lie further out than the percentiles, and so are noisier.
    effective_counts = {
        "calibrated": min(count, 500) // 2,
        "bca": timed_count // 2,
        "studentized": timed_count // 2,
    }
    return Comparison(
        lambda: run_bootstrap(problem, count).interval(method=method),
        make_peers(),
        make_limits_check(effective_counts.get(method, count)),
        make_product_peer(problem, count, "pairs"),
    )


def _summarize_draws(problem: Linear, draws: np.ndarray) -> np.ndarray:
    import arviz

    columns = np.ascontiguousarray(draws.T)
    densities = [arviz.kde(column)[:2] for column in columns]
    table = pd.DataFrame(np.quantile(columns, [0.025, 0.975, 0.5], axis=1).T)
    table["mean"] = columns.mean(axis=1)
    table["sd"] = columns.std(axis=1)
    table["mode"] = [grid[density.argmax()] for grid, density in densities]
    table[["hdi_lower", "hdi_upper"]] = [arviz.hdi(column, 0.95) for column in columns]
    return table[[0, 1]].to_numpy()


def compare_summary(problem: Linear, count: int) -> Comparison:
    def run_jaxreg() -> np.ndarray:
        table = run_bootstrap(problem, count).summary(method="percentile")
        return table[["lower", "upper"]].to_numpy()[:-1]

    return Comparison(
        run_jaxreg,
        _make_numpy_peers(problem, count, _summarize_draws, " and ArviZ"),
        make_limits_check(count),
    )


def compare_default_summary(problem: Linear, count: int) -> Comparison:
    """Compare with default settings. The peer uses jaxreg's method, and computes only intervals."""
    last_bootstrap = []

    def run_jaxreg() -> np.ndarray:
        last_bootstrap[:] = [jaxreg.bootstrap(problem.fit_model(), seed=0)]
        return last_bootstrap[0].summary()[["lower", "upper"]].to_numpy()[:-1]

    def make_peers() -> Iterator[Peer]:
        yield from _make_numpy_peers(problem, count, _POSTPROCESSORS[last_bootstrap[0].method])

    return Comparison(run_jaxreg, make_peers(), make_limits_check(250))


def compare_derive(problem: Linear, count: int) -> Comparison:
    def run_jaxreg() -> np.ndarray:
        boot = run_bootstrap(problem, count)
        ratio = boot.derive(lambda p: p[boot.names[1]] / p["intercept"])
        return ratio.interval(method="percentile")

    peers = _make_numpy_peers(
        problem, count, lambda _, draws: compute_percentile_limits(draws[:, 1:2] / draws[:, :1])
    )
    return Comparison(
        run_jaxreg, peers, make_limits_check(count), make_product_peer(problem, count, "pairs")
    )


def compare_band(problem: Linear, count: int) -> Comparison:
    x_new = problem.sample_x(101, 1)
    return Comparison(
        lambda: run_bootstrap(problem, count).predict(x_new, method="percentile").confidence_band(),
        _make_numpy_peers(
            problem,
            count,
            lambda _, draws: compute_percentile_limits((problem.compute_basis(x_new) @ draws.T).T),
        ),
        make_limits_check(count),
        make_product_peer(problem, count, "pairs"),
    )


_COMMON_OPTIONS = {"count": RESAMPLE_COUNTS, "p": (7, 1, 71)}
_NEARBY_OPTIONS = {"nearby_axes": ("n",)}
CASES = [
    *(
        make_case(method, Linear, partial(compare_interval, method), **_COMMON_OPTIONS)
        for method in ("percentile", "basic", "normal", "bca")
    ),
    make_case(
        "studentized",
        Linear,
        partial(compare_interval, "studentized"),
        **_COMMON_OPTIONS | _NEARBY_OPTIONS,
    ),
    make_case(
        "calibrated",
        Linear,
        partial(compare_interval, "calibrated"),
        **_COMMON_OPTIONS | _NEARBY_OPTIONS | {"n": (101, 23, 1009), "p": (2, 1, 19)},
    ),
    make_case("summary of a bootstrap", Linear, compare_summary, **_COMMON_OPTIONS),
    make_case(
        "default summary",
        Linear,
        compare_default_summary,
        n=(151, 41, 1511),
        p=(5,),
        count=(9999,),
        **_NEARBY_OPTIONS,
    ),
    make_case(
        "derive of a bootstrap", Linear, compare_derive, **_COMMON_OPTIONS | {"p": (7, 2, 71)}
    ),
    make_case("band of a bootstrap", Linear, compare_band, **_COMMON_OPTIONS),
]
