"""Gaussian processes of many rows: exact, sparse, and long series."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import jaxreg
from benchmarks.gp_problems import compute_sklearn_log_likelihood, simulate_surface
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.fits import check_likelihoods
from jaxreg import kernels

_SERIES_KERNELS = {"Matern": kernels.Matern(1.5), "SHO": kernels.SHO()}
_TIMED_SERIES_COUNT = 20
# Above this, the dispatch of each step is under 1% of the peer's time.
_MAX_JIT_ROW_COUNT = 20_000


def compare_series_fit(kind: str, size: Size) -> Comparison:
    """Compare one fit, or a stack of `size.count`. Only tinygp has a start, which is the truth."""
    from benchmarks import gp_peers, gp_series

    x, y = gp_series.simulate_series(kind, size.n, max(size.count, 1))
    model = jaxreg.GP(_SERIES_KERNELS[kind])
    timed_data = x[:_TIMED_SERIES_COUNT], y[:_TIMED_SERIES_COUNT]
    time_scale = len(y) / len(timed_data[1])

    def run_jaxreg() -> np.ndarray | float:
        fit = jaxreg.fit_many(model, x, y) if size.count else jaxreg.fit(model, x[0], y[0])
        return fit.log_likelihood

    def make_peers() -> Iterator[Peer]:
        arguments = gp_series.LOSS_FUNCTIONS[kind], gp_series.get_initial_params(kind), *timed_data
        yield Peer("tinygp", lambda: -gp_peers.minimize_with_scipy(*arguments)[0], time_scale)
        if size.n <= _MAX_JIT_ROW_COUNT:
            yield Peer("tinygp", lambda: -gp_peers.minimize_with_optax(*arguments)[0], time_scale)

    return Comparison(run_jaxreg, make_peers(), check_likelihoods)


def compare_surface_fit(inducing_count: int | None, size: Size) -> Comparison:
    x, y = simulate_surface(size.n, size.p)

    def make_peers() -> Iterator[Peer]:
        from benchmarks.gp_peers import fit_stack

        if inducing_count is None:
            yield Peer("scikit-learn", partial(compute_sklearn_log_likelihood, x, y))
        library = "tinygp" if inducing_count is None else "GPJax"
        yield Peer(library, lambda: fit_stack(library, x[None], y[None], inducing_count)[0])

    model = jaxreg.GP(inducing=inducing_count)
    return Comparison(
        lambda: jaxreg.fit(model, x, y).log_likelihood, make_peers(), check_likelihoods
    )


CASES = [
    Case(
        "fit",
        "Matérn series",
        partial(compare_series_fit, "Matern"),
        (5003, 997),
        (1,),
        headline_sizes=(Size(100_000, 1),),
    ),
    Case("fit", "oscillator series", partial(compare_series_fit, "SHO"), (30_011,), (1,)),
    Case("fit_many", "Matérn series", partial(compare_series_fit, "Matern"), (997,), (1,), (211,)),
    Case(
        "fit",
        "large GP",
        partial(compare_surface_fit, None),
        (997,),
        (3,),
        headline_sizes=(Size(2000, 1),),
    ),
    Case("fit", "sparse GP", partial(compare_surface_fit, 101), (20_011,), (2,)),
]
