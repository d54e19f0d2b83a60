"""Composite and ready curves beside lmfit: a fit, a bootstrap, and large stacks."""

import numpy as np
from numpy.testing import assert_allclose

import jaxreg
from benchmarks.timing import time_call, time_repeated_calls
from jaxreg import curves

X = np.linspace(0, 10, 200)
PEAKS = np.array([[1.0, 3.0, 0.4], [0.6, 4.2, 0.5], [0.8, 7.0, 0.3]])
RESAMPLE_COUNT = 1999
PEER_RESAMPLE_COUNT = 100
STACK_SIZE = 10_000


def compute_peaks(x, peaks):
    return sum(height * np.exp(-0.5 * ((x - center) / sd) ** 2) for height, center, sd in peaks)


def make_model(starts=(None, None, None)):
    peaks = (curves.gaussian_peak(prefix=f"p{j}_", start=start) for j, start in enumerate(starts))
    return sum(peaks) + curves.polynomial(1)


def fit_with_lmfit(y):
    """Fit from the truth."""
    from lmfit.models import GaussianModel, LinearModel

    model = sum((GaussianModel(prefix=f"p{j}_") for j in range(3)), LinearModel())
    values = {"intercept": 0.2, "slope": 0.03}
    for j, (height, center, sd) in enumerate(PEAKS):
        values[f"p{j}_amplitude"] = np.sqrt(2 * np.pi) * height * sd
        values |= {f"p{j}_center": center, f"p{j}_sigma": sd}
    return model.fit(y, model.make_params(**values), x=X)


def print_row(label, job, peer_seconds=None):
    first = time_call(job)[0]
    repeat = time_repeated_calls(job)
    peer = (
        "| | |"
        if peer_seconds is None
        else f"| lmfit | {peer_seconds:.3g} s | {peer_seconds / repeat:.3g}"
    )
    print(f"| {label} | {first:.3g} s | {repeat:.3g} s {peer} |", flush=True)


def run_benchmark():
    rng = np.random.default_rng(0)
    mean = compute_peaks(X, PEAKS) + 0.2 + 0.03 * X
    y = mean + rng.normal(0, 0.02, len(X))
    peer = fit_with_lmfit(y)
    fit_seconds = time_repeated_calls(lambda: fit_with_lmfit(y))
    print_row("Three peaks, from no start", lambda: jaxreg.fit(make_model(), X, y), fit_seconds)
    fit = jaxreg.fit(make_model(), X, y)
    assert_allclose(fit.fitted, peer.best_fit, rtol=1e-6)

    def run_lmfit_loop():
        residuals = y - peer.best_fit
        resamples = peer.best_fit + rng.choice(residuals, (PEER_RESAMPLE_COUNT, len(X)))
        refits = (peer.model.fit(row, peer.params, x=X, calc_covar=False) for row in resamples)
        return np.std([refit.params["p1_center"].value for refit in refits])

    loop_seconds, peer_stderr = time_call(run_lmfit_loop)
    refit_seconds = loop_seconds / PEER_RESAMPLE_COUNT
    for label, scheme, method in (
        ("residual resamples, percentile interval", "residual", "percentile"),
        ("resamples, default scheme and interval", "auto", "auto"),
    ):

        def run_bootstrap(scheme=scheme, method=method):
            boot = jaxreg.bootstrap(fit, RESAMPLE_COUNT, scheme=scheme, seed=0)
            assert_allclose(boot["p1_center"].std(), peer_stderr, rtol=0.3)
            return boot.interval(method=method)

        print_row(f"{RESAMPLE_COUNT:,} {label}", run_bootstrap, RESAMPLE_COUNT * refit_seconds)

    stack = mean + rng.normal(0, 0.02, (STACK_SIZE // 5, len(X)))
    centers = [{"center": center + 0.1} for center in PEAKS[:, 1]]
    for label, model in (("no start", make_model()), ("given centers", make_model(centers))):
        print_row(
            f"{len(stack):,} spectra of three peaks, from {label}",
            lambda model=model: jaxreg.fit_many(model, X, stack),
            len(stack) * refit_seconds,
        )
    for signal in (30, 5):
        single = compute_peaks(X[::2], [[signal, 4, 0.4]]) + rng.normal(size=(STACK_SIZE, 100))
        print_row(
            f"{STACK_SIZE:,} single peaks of {signal} noise sds",
            lambda single=single: jaxreg.fit_many(curves.gaussian_peak(), X[::2], single),
        )
