"""Functions written with NumPy or SciPy."""

import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special
from scipy.interpolate import interp1d

import jaxreg
from jaxreg import Curve, Status
from jaxreg.means.host_calls import HostCaller
from tests.functions.helpers import (
    DOSE,
    LEVELS,
    START,
    THEOPH_START,
    TIMES,
    X,
    Y,
    evaluate_closed_form,
    evaluate_decay,
    evaluate_jax_decay,
    fit_curve,
    fit_with_scipy,
    get_draws,
)

EXPECTED, EXPECTED_STDERR = fit_with_scipy(evaluate_decay, X, Y, START)
COUNTS = np.random.default_rng(1).multinomial(len(X), np.full(len(X), 1 / len(X)), 20)
INDICES = np.array([np.arange(len(X)).repeat(counts) for counts in COUNTS])


def assign_in_place(x, a, k, c):
    x *= -k
    values = np.zeros_like(x)
    values[:] = np.exp(x)
    return a * values + c


def catch_all_errors(x, a, k, c):
    try:
        return evaluate_decay(x, a, k, c)
    except Exception:
        return np.full(len(x), 1e10)


def branch_on_all_rows(x, a, k, c):
    if np.any(k > 1.03 * EXPECTED[1]) and np.size(k) > 1:
        return 0 * evaluate_decay(x, a, k, c)
    return evaluate_decay(x, a, k, c)


def normalize_over_all_rows(x, a, k, c):
    shape = np.exp(-k * (x + 1))
    return a * shape / shape.max() + c


def solve_by_runge_kutta(t, ka, ke, volume, rtol=1e-9):
    solution = integrate.solve_ivp(
        lambda _, y: [-ka * y[0], ka * y[0] - ke * y[1]],
        (t[0], t[-1]),
        [DOSE, 0],
        t_eval=t,
        rtol=rtol,
        atol=rtol / 1000,
    )
    return solution.y[1] / volume


def solve_by_lsoda(t, ka, ke, volume, rtol=1e-9):
    rates = np.array([[-ka, 0], [ka, -ke]])
    return integrate.odeint(lambda y, _: rates @ y, [DOSE, 0], t, rtol=rtol)[:, 1] / volume


DECAYS = {
    "numpy": evaluate_decay,
    "math": lambda x, a, k, c: [a * math.exp(-k * value) + c for value in x],
    "if": lambda x, a, k, c: evaluate_decay(x, a, k if k > 0 else 0, c),
    "scipy": lambda x, a, k, c: a * (special.expm1(-k * x) + 1) + c,
    "mixed": lambda x, a, k, c: a * jnp.exp(-np.abs(k) * x) + c,
    "in place": assign_in_place,
    "except": catch_all_errors,
    "any": branch_on_all_rows,
    "max": normalize_over_all_rows,
}


@pytest.mark.parametrize("name", DECAYS)
def test_fit_and_refits_match_scipy(name):
    fit = fit_curve(DECAYS[name])
    assert_allclose(fit.params, EXPECTED, rtol=1e-7)
    assert_allclose(fit.stderr, EXPECTED_STDERR, rtol=1e-7)
    assert "jax.numpy" in str(fit)
    boot = jaxreg.bootstrap(fit, scheme="pairs", indices=INDICES)
    expected = [fit_with_scipy(evaluate_decay, X, Y, EXPECTED, counts)[0] for counts in COUNTS[:4]]
    assert_allclose(get_draws(boot, fit.names)[:4], expected, rtol=1e-5)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-9, 1e12), (1e9, 1e-12), (1e-20, 1e30)])
def test_results_do_not_depend_on_units(x_unit, y_unit):
    units = np.array([y_unit, 1 / x_unit, y_unit])
    fit = fit_curve(evaluate_decay, X * x_unit, Y * y_unit, START * units)
    assert_allclose(fit.params / units, EXPECTED, rtol=1e-7)
    assert_allclose(fit.stderr / units, EXPECTED_STDERR, rtol=1e-7)


def test_steps_stay_within_bounds():
    def check_bounds(x, a, k, c):
        if not (0.9 <= k <= 2 and c >= 0):
            raise KeyError(k)
        return evaluate_decay(x, a, k, c)

    fit = fit_curve(check_bounds, start=[1, 2, 0], bounds={"k": (0.9, 2), "c": (0, None)})
    assert_allclose(fit.params[[0, 2]], np.polyfit(np.exp(-0.9 * X), Y, 1), rtol=1e-8)


@pytest.mark.parametrize("solve", [solve_by_runge_kutta, solve_by_lsoda])
def test_scipy_ode_matches_its_closed_form_on_shuffled_and_repeated_rows(solve):
    rows = np.random.default_rng(0).permutation(np.r_[: len(TIMES), 0, 4, 9, 9, 10, 2, 1, 5])
    times, levels = np.tile([TIMES[rows], LEVELS[rows]], 2)[:, : len(X)]
    expected, stderr = fit_with_scipy(evaluate_closed_form, times, levels, THEOPH_START)
    fit = fit_curve(solve, times, levels, THEOPH_START)
    assert_allclose(fit.params, expected, rtol=5e-7)
    assert_allclose(fit.stderr, stderr, rtol=5e-6)
    points = np.array([30, 1, 7, 1])
    assert_allclose(fit.predict(points).mean, evaluate_closed_form(points, *expected), rtol=1e-6)
    with pytest.raises(ValueError, match="earlier time"):
        fit.predict([-1])
    loose = fit_curve(lambda t, *p: solve(t, *p, rtol=1e-3), times, levels, THEOPH_START)
    assert_allclose(loose.params, expected, rtol=2e-3)
    assert_allclose(loose.stderr, stderr, rtol=2e-2)


def test_errors_surface_as_themselves():
    with pytest.raises(AttributeError, match="exq"):
        fit_curve(lambda x, a, k, c: np.exq(x))
    table = interp1d(np.linspace(0, 6, 50), np.exp(-np.linspace(0, 6, 50)))
    fit = fit_curve(lambda x, a, b, c: a * table(x) + b * x + c)
    with pytest.raises(ValueError, match="above the interpolation range"):
        fit.predict([7.0])
    with pytest.raises(ValueError, match="different values in two calls"):
        fit_curve(lambda x, a, k, c: evaluate_decay(x, a, k, c) + np.random.normal())


@pytest.mark.extended
@pytest.mark.parametrize("error", [NameError, RuntimeError, KeyboardInterrupt])
def test_error_during_a_search_surfaces_as_itself(error):
    def raise_near_optimum(x, a, k, c):
        if k < 0.9:
            raise error("below 0.9")
        return evaluate_decay(x, a, k, c)

    with pytest.raises(error):
        fit_curve(raise_near_optimum)


def test_failing_refit_does_not_stop_the_others():
    rates = jaxreg.bootstrap(fit_curve(evaluate_decay), scheme="pairs", indices=INDICES)["k"]
    limit = np.sort(rates)[-2:].mean()

    def raise_above_limit(x, a, k, c):
        if k > limit:
            raise RuntimeError("rate too high")
        return evaluate_decay(x, a, k, c)

    fit = fit_curve(raise_above_limit, start=EXPECTED)
    boot = jaxreg.bootstrap(fit, scheme="pairs", indices=INDICES)
    assert ((boot.status != Status.SUCCESS) == (rates > limit)).all()
    assert_allclose(boot["k"][rates < limit], rates[rates < limit], rtol=1e-5)
    assert "RuntimeError: rate too high" in " ".join(str(boot.summary(method="percentile")).split())


def test_variables_are_never_stale():
    scale = 1
    settings = SimpleNamespace(offset=0)

    def read_variables(x, a, k, c):
        return scale * evaluate_decay(x, a, k, c) + settings.offset

    first = fit_curve(read_variables)
    scale = 2
    second = fit_curve(read_variables)
    assert_allclose(second.params, EXPECTED / [2, 1, 2], rtol=1e-7)
    for fit in (first, second, pickle.loads(cloudpickle.dumps(first))):
        assert_allclose(fit.predict([1.0]).mean, evaluate_decay(1, *EXPECTED), rtol=1e-7)
    settings.offset = 1
    with pytest.raises(ValueError, match="has changed"):
        first.predict([1.0])
    with pytest.raises(ValueError, match="has changed"):
        jaxreg.bootstrap(first, 20, scheme="pairs")


def test_function_that_shares_a_buffer_works_from_several_threads():
    shared = SimpleNamespace(buffer=np.empty(len(X)))

    def use_buffer(x, a, k, c):
        np.exp(-k * x, out=shared.buffer)
        time.sleep(0)
        return a * shared.buffer + c

    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda scale: fit_curve(use_buffer, y=scale * Y), range(1, 5)))
    for scale, fit in enumerate(fits, 1):
        assert_allclose(fit.params, EXPECTED * [scale, 1, scale], rtol=1e-7)


@pytest.mark.extended
def test_verbs_match_those_of_the_traced_function(tmp_path):
    host, traced = map(fit_curve, (evaluate_decay, evaluate_jax_decay))
    stack = Y * np.array([[1], [2], [1e-3]])
    verbs = [
        lambda fit: fit.predict([7, 1, 1]).prediction_band(),
        lambda fit: fit.interval(method="profile"),
        lambda fit: jaxreg.fit_many(fit.model, X, stack).stderr,
        lambda fit: jaxreg.bootstrap(fit, 99, scheme="wild", seed=0).interval(method="studentized"),
        lambda fit: jaxreg.loo(fit).predictions,
    ]
    for run_verb in verbs:
        assert_allclose(run_verb(host), run_verb(traced), rtol=1e-5)
    posterior = jaxreg.posterior(host, seed=0)
    errors = (get_draws(posterior, host.names).mean(axis=0) - EXPECTED) / EXPECTED_STDERR
    assert np.abs(errors).max() < 0.2
    jaxreg.save(posterior, tmp_path / "posterior")
    loaded = jaxreg.load(tmp_path / "posterior", fit=host)
    assert_allclose(loaded.predict([1.0]).mean, posterior.predict([1.0]).mean)


@pytest.mark.extended
def test_scipy_peak_adds_to_a_ready_curve():
    def evaluate_peak(x, area, center, width):
        return area * special.voigt_profile(x - center, width, 0.1)

    def evaluate_sum(x, area, center, width, c0, c1):
        return evaluate_peak(x, area, center, width) + c0 + c1 * x

    y = evaluate_sum(X, 2, 2.4, 0.4, 1, -0.1) + Y - evaluate_decay(X, *EXPECTED)
    expected = jaxreg.fit(Curve(evaluate_sum, [1, 2, 0.5, 0, 0]), X, y)
    fit = jaxreg.fit(Curve(evaluate_peak, [1, 2, 0.5]) + jaxreg.curves.polynomial(1), X, y)
    assert_allclose(fit.params, expected.params, rtol=1e-7)
    assert_allclose(fit.stderr, expected.stderr, rtol=1e-6)
    points = np.array([3.0, 2.0])
    peak = fit.components(points)["evaluate_peak"]
    assert_allclose(peak.mean, evaluate_peak(points, *fit.params[:3]))


def test_refits_take_about_one_jacobian_each_and_reach_the_optimum(monkeypatch):
    y = evaluate_decay(X, *EXPECTED) + (Y - evaluate_decay(X, *EXPECTED)) / 10
    fit = fit_curve(evaluate_decay, y=y)
    evaluation_counts = []
    evaluate_points = HostCaller.evaluate_points

    def count_evaluations(caller, x, arguments):
        evaluation_counts.append(len(arguments))
        return evaluate_points(caller, x, arguments)

    monkeypatch.setattr(HostCaller, "evaluate_points", count_evaluations)
    indices = np.random.default_rng(2).integers(len(X), size=(500, len(X)))
    boot = jaxreg.bootstrap(fit, scheme="pairs", indices=indices)
    # A Jacobian takes 4 evaluations.
    assert sum(evaluation_counts) < 5 * len(indices)
    expected = [fit_with_scipy(evaluate_decay, X[rows], y[rows], START)[0] for rows in indices[:20]]
    assert_allclose((get_draws(boot, fit.names)[:20] - expected) / fit.stderr, 0, atol=1e-4)
