"""Functions that solve an ODE in JAX, or have a derivative in only one mode."""

import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.means.binding import Probe, bind_function
from jaxreg.means.solvers import compute_forward_jacobian
from tests.functions.helpers import (
    DOSE,
    LEVELS,
    THEOPH_START,
    TIMES,
    evaluate_closed_form,
    fit_curve,
    fit_with_scipy,
    get_draws,
)

EXPECTED, EXPECTED_STDERR = fit_with_scipy(evaluate_closed_form, TIMES, LEVELS, THEOPH_START)


def compute_rates(y, ka, ke):
    return jnp.array([-ka * y[0], ka * y[0] - ke * y[1]])


def solve_by_odeint(t, ka, ke, volume):
    return odeint(lambda y, _: compute_rates(y, ka, ke), jnp.array([DOSE, 0]), t)[:, 1] / volume


def solve_by_diffrax(t, ka, ke, volume):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _, y, args: compute_rates(y, *args)),
        diffrax.Tsit5(),
        0.0,
        t[-1],
        None,
        jnp.array([DOSE, 0]),
        (ka, ke),
        saveat=diffrax.SaveAt(ts=t),
        stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
    )
    return solution.ys[:, 1] / volume


def bind_at_times(f, times):
    bounds = np.full((2, 3), [[-np.inf], [np.inf]])
    return bind_function(
        f, (True,) * 3, Probe(times[None, None], EXPECTED[None], np.zeros(0), bounds)
    )


@pytest.mark.extended
@pytest.mark.parametrize("solve", [solve_by_odeint, solve_by_diffrax])
def test_solve_that_fails_gives_nan_for_its_member_alone(solve):
    times = TIMES[[3, 0, 10, 0, 5, 3]]
    params = np.array([EXPECTED, [1e12, 0.1, 0.5]])
    curve = bind_at_times(solve, times)
    good, stiff = curve.evaluate_stack(times[None, None], params[None], np.zeros(0))[0]
    assert_allclose(good, evaluate_closed_form(times, *EXPECTED), atol=1e-6)
    assert not np.isfinite(stiff[times > 0]).any()


@pytest.mark.extended
def test_theoph_by_diffrax_has_six_correct_digits():
    fit = fit_curve(solve_by_diffrax, TIMES, LEVELS, THEOPH_START)
    assert_allclose(fit.params, EXPECTED, rtol=5e-7)
    assert_allclose(fit.stderr, EXPECTED_STDERR, rtol=5e-7)


@pytest.mark.extended
def test_theoph_by_odeint_matches_its_closed_form_in_refits_and_predictions():
    fit = fit_curve(solve_by_odeint, TIMES, LEVELS, THEOPH_START)
    assert_allclose(fit.params, EXPECTED, rtol=5e-7)
    assert_allclose(fit.stderr, EXPECTED_STDERR, rtol=5e-7)
    counts = np.array([[2, 1, 1, 1, 0, 2, 1, 0, 1, 1, 1], [0, 2, 1, 1, 1, 1, 0, 2, 1, 0, 2]])
    indices = [np.arange(len(TIMES)).repeat(row)[::-1] for row in counts]
    boot = jaxreg.bootstrap(fit, scheme="pairs", indices=indices)
    expected = [fit_with_scipy(evaluate_closed_form, TIMES, LEVELS, EXPECTED, w)[0] for w in counts]
    assert_allclose(get_draws(boot, fit.names), expected, rtol=2e-5)
    points = np.array([30, 1, 7, 1])
    prediction = pickle.loads(pickle.dumps(fit)).predict(points)
    assert_allclose(prediction.mean, evaluate_closed_form(points, *EXPECTED), rtol=1e-6)


def test_users_reverse_mode_rule_is_used_in_both_modes():
    @jax.custom_vjp
    def round_value(value):
        return jnp.round(value, 12)

    round_value.defvjp(lambda value: (round_value(value), None), lambda _, slope: (slope,))
    curve = bind_at_times(lambda t, a, b, c: round_value(a * t) + b * c, TIMES)
    with jax.enable_x64(True):
        for differentiate in (jax.jacfwd, jax.jacrev):
            jacobian = jax.jit(differentiate(curve.compute_predictor, 1))(TIMES[None], EXPECTED, ())
            assert_allclose(jacobian, np.c_[TIMES, np.outer(TIMES**0, EXPECTED[:0:-1])])


def test_undefined_derivatives_are_replaced_by_finite_differences():
    x = np.array([0.0, 4.0])

    def evaluate_roots(params):
        return jnp.sqrt(params[0] * x) + params[1] + jnp.sqrt(params[2] * x) * params[1]

    with jax.enable_x64(True):
        values, jacobian = compute_forward_jacobian(evaluate_roots, jnp.array([1.0, 3, 4]), True)
    assert_allclose(values, [3, 17])
    assert_allclose(jacobian, [[0, 1], [1, 5], [0, 1.5]], atol=1e-7)
