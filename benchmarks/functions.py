"""Bootstraps of functions that solve an ODE, or are written with NumPy, beside `curve_fit` loops.

Both sides refit the same residual resamples, from the full fit. A slow loop runs only the first
few, and its time is scaled.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from scipy.integrate import solve_ivp
from scipy.optimize import approx_fprime, curve_fit
from scipy.special import voigt_profile

import jaxreg
from benchmarks.timing import TABLE_HEADER, format_duration, time_call, time_repeated_calls

# The first subject of R's Theoph: hours, and mg/L after a dose of 4.02 mg/kg.
THEOPH_TIMES = np.array([0, 0.25, 0.57, 1.12, 2.02, 3.82, 5.1, 7.03, 9.05, 12.12, 24.37])
THEOPH_LEVELS = np.array([0.74, 2.84, 6.57, 10.5, 9.66, 8.58, 8.36, 7.47, 6.89, 5.94, 3.28])
DOSE = 4.02
# That of `odeint`, for every solver.
TOLERANCE = 1.4e-8


def solve_by_scipy(t: Any, ka: float, ke: float, volume: float) -> Any:
    def compute_rates(_: float, y: Any) -> Any:
        return -ka * y[0], ka * y[0] - ke * y[1]

    solution = solve_ivp(
        compute_rates, (0, t[-1]), [DOSE, 0], t_eval=t, rtol=TOLERANCE, atol=TOLERANCE
    )
    return solution.y[1] / volume


def solve_by_odeint(t: Any, ka: float, ke: float, volume: float) -> Any:
    def compute_rates(y: Any, _: float) -> Any:
        return jnp.array([-ka * y[0], ka * y[0] - ke * y[1]])

    return odeint(compute_rates, jnp.array([DOSE, 0]), t)[:, 1] / volume


def solve_by_diffrax(t: Any, ka: float, ke: float, volume: float) -> Any:
    import diffrax

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _, y, args: jnp.array([-ka * y[0], ka * y[0] - ke * y[1]])),
        diffrax.Dopri5(),
        0.0,
        t[-1],
        None,
        jnp.array([DOSE, 0]),
        saveat=diffrax.SaveAt(ts=t),
        stepsize_controller=diffrax.PIDController(TOLERANCE, TOLERANCE),
    )
    return solution.ys[:, 1] / volume


def evaluate_decay(x: Any, amplitude: float, rate: float, offset: float) -> Any:
    return amplitude * np.exp(-rate * x) + offset


def evaluate_with_branch(x: Any, amplitude: float, rate: float, offset: float) -> Any:
    """The same decay, in a form that does not broadcast over parameters."""
    if rate < 0:
        return np.full_like(x, math.inf)
    return amplitude * np.exp(-rate * x) + offset


def evaluate_voigt(x: Any, area: float, center: float, sigma: float, gamma: float) -> Any:
    return area * voigt_profile(x - center, sigma, gamma)


class Job(NamedTuple):
    name: str
    f: Callable[..., Any]
    peer_f: Callable[..., Any]
    x: np.ndarray
    y: np.ndarray
    start: list[float]
    resample_count: int
    peer_count: int


def make_simulated_job(name: str, f: Callable[..., Any], n: int, truth: list[float]) -> Job:
    x = np.linspace(0, 5, n)
    mean = f(x, *truth)
    y = np.random.default_rng(0).normal(mean, 0.03 * np.ptp(mean))
    return Job(f"{name}, n={n:,}", f, f, x, y, truth, 2000, 2000 if n <= 200 else 500)


def list_jobs() -> list[Job]:
    theoph = THEOPH_TIMES, THEOPH_LEVELS, [1.5, 0.1, 0.5]
    return [
        make_simulated_job("`np.exp` decay", evaluate_decay, 50, [3, 0.8, 0.5]),
        make_simulated_job("`np.exp` decay", evaluate_decay, 200, [3, 0.8, 0.5]),
        make_simulated_job("`np.exp` decay", evaluate_decay, 5000, [3, 0.8, 0.5]),
        make_simulated_job("Decay with an `if`", evaluate_with_branch, 50, [3, 0.8, 0.5]),
        make_simulated_job("`voigt_profile`", evaluate_voigt, 200, [2, 2.4, 0.3, 0.2]),
        Job("Theoph by `solve_ivp`", solve_by_scipy, solve_by_scipy, *theoph, 50, 50),
        Job("Theoph by `odeint`", solve_by_odeint, solve_by_scipy, *theoph, 2000, 30),
        Job("Theoph by diffrax", solve_by_diffrax, solve_by_scipy, *theoph, 2000, 30),
    ]


def print_timing(job: Job) -> None:
    """Time both sides, check that their refits agree, and print a row of the table."""
    fit = jaxreg.fit(jaxreg.Curve(job.f, job.start), job.x, job.y)

    n = len(job.x)
    indices = np.random.default_rng(1).integers(n, size=(job.resample_count, n))

    def run_bootstrap() -> jaxreg.Bootstrap:
        return jaxreg.bootstrap(fit, scheme="residual", indices=indices)

    first_seconds, boot = time_call(run_bootstrap)
    seconds = time_repeated_calls(run_bootstrap)
    steps = 1e-5 * fit.params
    jacobian = approx_fprime(fit.params, lambda params: job.peer_f(job.x, *params), steps)
    pool = fit.residuals / np.sqrt(1 - (np.linalg.qr(jacobian)[0] ** 2).sum(axis=1))
    responses = fit.fitted + (pool - pool.mean())[indices[: job.peer_count]]

    def run_loop() -> np.ndarray:
        return np.array([curve_fit(job.peer_f, job.x, y, fit.params)[0] for y in responses])

    peer_seconds, expected = time_call(run_loop)
    if peer_seconds < 1:
        peer_seconds = time_repeated_calls(run_loop)
    peer_seconds *= job.resample_count / job.peer_count
    actual = np.column_stack([boot[name][: job.peer_count] for name in fit.names])
    errors = (actual - expected) / fit.stderr
    np.testing.assert_allclose(errors, 0, atol=0.01)
    durations = map(format_duration, (first_seconds, seconds, peer_seconds))
    print(
        "| {}, {:,} resamples | {} | {} | `curve_fit` loop | {} | {:,.2f} |".format(
            job.name, job.resample_count, *durations, peer_seconds / seconds
        ),
        flush=True,
    )


def run_benchmark() -> None:
    print(TABLE_HEADER)
    for job in list_jobs():
        print_timing(job)
