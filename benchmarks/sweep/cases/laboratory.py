"""Composite curves, global fits, ODEs and NumPy functions, beside lmfit and SciPy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.optimize import curve_fit, least_squares

import jaxreg
from benchmarks import composites, functions
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.fits import make_prefix_check
from benchmarks.timing import make_closeness_check

_LEVEL_START = {"amplitude": 3.0, "rate": 0.5, "offset": 1.0}
_COMPOSITE_TRUTH = np.append(composites.PEAKS, (0.2, 0.03))


def _evaluate_composite(x: np.ndarray, *params: float) -> np.ndarray:
    peaks = np.reshape(params[:-2], (-1, 3))
    return composites.compute_peaks(x, peaks) + params[-2] + params[-1] * x


def _simulate_spectra(row_count: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(0, 10, row_count)
    mean = _evaluate_composite(x, *_COMPOSITE_TRUTH)
    return x, np.random.default_rng(0).normal(mean, 0.02, (count, row_count))


def compare_composite_fits(size: Size) -> Comparison:
    """Compare one fit, or a stack of `size.count`. Only the peer has initial values."""
    x, y = _simulate_spectra(size.n, max(size.count, 1))
    timed_rows = y[:50]

    def run_jaxreg() -> np.ndarray:
        if size.count:
            return jaxreg.fit_many(composites.make_model(), x, y).fitted
        return jaxreg.fit(composites.make_model(), x, y[0]).fitted[None]

    def run_scipy() -> list[np.ndarray]:
        fits = (curve_fit(_evaluate_composite, x, row, _COMPOSITE_TRUTH) for row in timed_rows)
        return [_evaluate_composite(x, *params) for params, _ in fits]

    peer = Peer("`curve_fit` from the truth", run_scipy, len(y) / len(timed_rows))
    return Comparison(run_jaxreg, [peer], make_prefix_check(1e-4))


def _compare_refits(
    make_fit: Callable[[], jaxreg.Fit],
    peer_function: Callable[..., Any],
    x: np.ndarray,
    count: int,
    timed_count: int,
) -> Comparison:
    """Compare the standard errors of residual bootstraps. The peer's refits are warm-started."""

    def run_jaxreg() -> np.ndarray:
        boot = jaxreg.bootstrap(make_fit(), count, scheme="residual", seed=0)
        boot.interval(method="percentile")
        return boot.stderr

    def make_peers() -> Iterator[Peer]:
        fit = make_fit()
        pool = fit.residuals * np.sqrt(len(x) / (len(x) - len(fit.params)))
        responses = fit.fitted + np.random.default_rng(1).choice(pool, (timed_count, len(x)))

        def run_loop() -> np.ndarray:
            draws = [curve_fit(peer_function, x, y, fit.params)[0] for y in responses]
            return np.std(draws, axis=0, ddof=1)

        yield Peer("`curve_fit` loop", run_loop, count / timed_count)

    # The tolerance is five Monte Carlo errors of the peer's standard errors.
    check = partial(np.testing.assert_allclose, rtol=5 / np.sqrt(2 * timed_count))
    return Comparison(run_jaxreg, make_peers(), check)


def compare_composite_refits(size: Size) -> Comparison:
    x, (y,) = _simulate_spectra(size.n, 1)
    make_fit = partial(jaxreg.fit, composites.make_model(), x, y)
    return _compare_refits(make_fit, _evaluate_composite, x, size.count, 100)


def compare_numpy_refits(size: Size) -> Comparison:
    x = np.linspace(0, 5, size.n)
    truth = [3, 0.8, 0.5]
    y = np.random.default_rng(0).normal(functions.evaluate_decay(x, *truth), 0.1)
    make_fit = partial(jaxreg.fit, jaxreg.Curve(functions.evaluate_decay, truth), x, y)
    return _compare_refits(make_fit, functions.evaluate_decay, x, size.count, 200)


def compare_ode_refits(size: Size) -> Comparison:
    """Compare `odeint` with `solve_ivp`, at the same tolerance, on one subject of Theoph."""
    model = jaxreg.Curve(functions.solve_by_odeint, [1.5, 0.1, 0.5])
    times = functions.THEOPH_TIMES
    make_fit = partial(jaxreg.fit, model, times, functions.THEOPH_LEVELS)
    return _compare_refits(make_fit, functions.solve_by_scipy, times, size.count, 20)


def _evaluate_decay(t: Any, amplitude: Any, rate: Any, offset: Any) -> Any:
    return amplitude * jnp.exp(-rate * t) + offset


def compare_global_fit(size: Size) -> Comparison:
    """Compare fits of `size.count` decays that share a rate.

    SciPy gets the sparsity of its Jacobian, and computes no standard errors. lmfit has one
    parameter for the rate and one vectorized residual, which is faster than its ties.
    """
    rng = np.random.default_rng(0)
    times = np.linspace(0, 5, size.n)
    amplitudes, offsets = rng.uniform((2, 0), (8, 3), (size.count, 2)).T[..., None]
    y = rng.normal(amplitudes * np.exp(-0.8 * times) + offsets, 0.1)
    table = {"t": np.tile(times, len(y)), "y": y.ravel(), "run": np.arange(len(y)).repeat(size.n)}
    level_start = _LEVEL_START["amplitude"], _LEVEL_START["offset"]
    start = np.append(_LEVEL_START["rate"], np.tile(level_start, len(y)))

    def run_jaxreg() -> float:
        model = jaxreg.Curve(_evaluate_decay, _LEVEL_START)
        fit = jaxreg.fit(model, "t", "y", data=table, by="run", shared="rate")
        assert np.isfinite(fit.stderr).all()
        return fit["rate"]

    def compute_residuals(params: np.ndarray) -> np.ndarray:
        return (params[1::2, None] * np.exp(-params[0] * times) + params[2::2, None] - y).ravel()

    def run_scipy() -> float:
        blocks = sparse.kron(sparse.eye(len(y)), np.ones((size.n, 2)), "csr")
        pattern = sparse.hstack([np.ones((y.size, 1)), blocks], "csr")
        return least_squares(compute_residuals, start, jac_sparsity=pattern).x[0]

    def run_lmfit() -> float:
        import lmfit

        params = lmfit.create_params(**{f"p{index}": value for index, value in enumerate(start)})
        result = lmfit.minimize(lambda values: compute_residuals(np.array(values)), params)
        return result.params["p0"].value

    peers = [Peer("SciPy, sparse", run_scipy)]
    # lmfit's Jacobian is dense, and it takes minutes for 1,000 levels.
    if size.count < 200:
        peers.append(Peer("lmfit", run_lmfit))
    return Comparison(run_jaxreg, peers, make_closeness_check(1e-5))


CASES = [
    Case("fit", "three peaks", compare_composite_fits, (211,), (11,)),
    Case("fit_many", "three peaks", compare_composite_fits, (211,), (11,), (997,)),
    Case(
        "residual",
        "three peaks",
        compare_composite_refits,
        (211,),
        (11,),
        (1999,),
        headline_sizes=(Size(200, 11, 10_000),),
    ),
    Case("residual", "NumPy function", compare_numpy_refits, (53, 5003), (3,), (1999,)),
    Case(
        "residual",
        "ODE",
        compare_ode_refits,
        (11,),
        (3,),
        (499,),
        headline_sizes=(Size(11, 3, 2000),),
    ),
    Case("fit", "global", compare_global_fit, (53,), (3,), (7, 101, 997)),
]
