import math
import pickle
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit, least_squares, minimize_scalar

import jaxreg
from jaxreg import Curve, Status, curves
from tests.helpers import (
    SCHEMES,
    SINGLE_BOOTSTRAP_METHODS,
    assert_coverage,
    make_groups,
    make_regression_data,
)

X = np.linspace(0, 4, 30)
SCIPY_TOLERANCES = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def evaluate_decay(x, a, rate, c):
    return a * jnp.exp(-rate * x) + c


def evaluate_decay_numpy(x, a, rate, c):
    return a * np.exp(-rate * x) + c


DECAY = Curve(evaluate_decay, {"a": 1, "rate": 1, "c": 0})


def make_response(seed=0, shape=30):
    return evaluate_decay_numpy(X, 3, 1.3, 0.5) + np.random.default_rng(seed).normal(0, 0.1, shape)


def fit_with_scipy(x, y, **options):
    return curve_fit(evaluate_decay_numpy, x, y, [3, 1.3, 0.5], **options | SCIPY_TOLERANCES)


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_fit_matches_scipy(seed, is_sigma_known):
    y = make_response(seed)
    sigma = np.linspace(0.05, 0.2, 30)
    error_bars = {"sigma": sigma} if is_sigma_known else {"weights": sigma**-2}
    fit = jaxreg.fit(DECAY, X, y, **error_bars, covariance="classical")
    params, covariance = fit_with_scipy(X, y, sigma=sigma, absolute_sigma=is_sigma_known)
    assert_allclose(fit.params, params, rtol=1e-6)
    assert_allclose(fit.covariance(), covariance, rtol=1e-4, atol=1e-8)
    a, rate, _ = params
    jacobian = np.column_stack([np.exp(-rate * X), -a * X * np.exp(-rate * X), np.ones(30)])
    assert_allclose(
        fit.predict(X).sd ** 2, np.sum(jacobian @ covariance * jacobian, axis=1), rtol=1e-4
    )


@pytest.mark.extended
@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s != "parametric"])
def test_linear_curve_matches_linear(scheme):
    x, y = make_regression_data()
    linear_curve = Curve(
        lambda x, intercept, x0, x1: intercept + x0 * x[:, 0] + x1 * x[:, 1], [0, 0, 0]
    )
    results = []
    for model in (linear_curve, jaxreg.Linear()):
        fit = jaxreg.fit(model, x, y, groups=make_groups(scheme), weights=np.linspace(1, 2, 40))
        boot = jaxreg.bootstrap(fit, 199, scheme=scheme, seed=0)
        loo = jaxreg.loo(fit)
        prediction = boot.predict(x[:3], weights=1)
        outputs = [boot.draws, boot.summary(method="studentized")]
        outputs += [boot.interval(method=method) for method in SINGLE_BOOTSTRAP_METHODS]
        outputs += [
            prediction.sd,
            prediction.confidence_band(simultaneous=True),
            prediction.prediction_band(),
        ]
        outputs += [boot.derive(lambda p: p["x0"] * p["x1"]).interval(method="studentized")]
        outputs += [fit.summary(), fit.r2, fit.aic, loo.predictions, loo.stderr, loo.cooks_distance]
        results.append(np.concatenate([np.ravel(output) for output in outputs]))
    assert_allclose(*results, rtol=1e-5, atol=1e-5)


def test_refits_match_scipy(rng):
    y = make_response()
    indices = rng.integers(30, size=(20, 30))
    fit = jaxreg.fit(DECAY, X, y)
    expected = [fit_with_scipy(X[rows], y[rows])[0] for rows in indices]
    assert_allclose(jaxreg.bootstrap(fit, indices=indices).draws, expected, rtol=1e-6)
    expected = np.array([fit_with_scipy(X[mask], y[mask])[0] for mask in ~np.eye(30, dtype=bool)])
    assert_allclose(jaxreg.loo(fit).predictions, evaluate_decay_numpy(X, *expected.T), rtol=1e-6)


@pytest.mark.optimized
@pytest.mark.extended
def test_parametric_intervals_of_a_stack_have_nominal_coverage():
    fit = jaxreg.fit_many(DECAY, X, make_response(shape=(500, 30)))
    assert_coverage(fit.interval(), np.array([3, 1.3, 0.5]))
    assert_coverage(
        jaxreg.bootstrap(fit, 199, scheme="parametric", seed=0).interval(), np.array([3, 1.3, 0.5])
    )


def test_parametric_draws_are_centered_on_truth():
    truth = {"a": 5, "rate": 2, "c": -1, "noise_sd": 1e-3}
    boot = jaxreg.bootstrap(jaxreg.fit(DECAY, X, make_response()), 999, truth=truth, seed=0)
    assert_allclose(
        [*boot.draws.mean(axis=0), boot["noise_sd"].mean()], list(truth.values()), rtol=0.03
    )


@pytest.mark.extended
@pytest.mark.optimized
def test_an_optimum_on_a_bound_is_reported_and_refits_respect_it():
    y = make_response()
    model = Curve(evaluate_decay, [1, 1, 0.9], bounds={"c": (0.55, None)})
    fit = jaxreg.fit(model, X, y)
    expected = least_squares(
        lambda p: evaluate_decay_numpy(X, *p, 0.55) - y, [3, 1], **SCIPY_TOLERANCES
    ).x
    assert_allclose(fit.params, [*expected, 0.55], rtol=1e-7)
    assert fit.at_bound.tolist() == [False, False, True] and "On a bound: c" in repr(fit)
    assert_allclose(
        jaxreg.fit(Curve(evaluate_decay, [1, 1], fixed={"c": 0.55}), X, y).params,
        expected,
        rtol=1e-7,
    )
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    assert boot.n_failed == 0 and boot["c"].min() == 0.55
    for limits in (
        boot.interval(),
        boot.interval(method="basic"),
        fit.interval(),
        fit.interval(method="profile"),
    ):
        assert limits[2, 0] == 0.55


def test_restarts_find_the_global_minimum():
    def evaluate_sine(x, frequency):
        return jnp.sin(frequency * x)

    # Both frequencies explain much, so the first search is kept.
    y = 0.8 * np.sin(2 * X) + np.sin(9 * X)
    single_start, multistart = (
        Curve(evaluate_sine, [2], bounds={"frequency": (0.5, 12)}, restarts=k) for k in (0, 40)
    )
    for model, start in ((single_start, 2), (multistart, 9)):
        expected = minimize_scalar(
            lambda frequency: ((np.sin(frequency * X) - y) ** 2).sum(), (start - 0.1, start + 0.1)
        )
        assert abs(expected.x - start) < 0.5
        assert_allclose(jaxreg.fit(model, X, y).params, expected.x, rtol=1e-6)


@pytest.mark.extended
def test_stack_has_per_dataset_starts_lengths_and_statuses():
    y = make_response(shape=(5, 30))
    y[1, 20:] = np.nan
    y[2] = 1 - X
    y[4] = np.nan
    model = Curve(evaluate_decay, {"a": [1, 2, 3, 4, 1], "rate": [1, 1, 1, -1e3, 1], "c": 0})
    fit = jaxreg.fit_many(model, X, y, missing="drop")
    is_fitted = np.array([True, True, False, True, False])
    assert_array_equal(fit.status == Status.SUCCESS, is_fitted)
    # The curve is not finite at this one's start, so the wider search fits it.
    assert_allclose(fit.params[3], fit_with_scipy(X, y[3])[0], rtol=1e-6)
    assert_allclose(fit.params[1], fit_with_scipy(X[:20], y[1, :20])[0], rtol=1e-6)
    boot = jaxreg.bootstrap(fit, 99, scheme="pairs", seed=0)
    for values in (fit.stderr, boot.stderr, jaxreg.loo(fit).stderr, boot.predict([1]).sd):
        assert np.isfinite(values[is_fitted]).all() and np.isnan(values[~is_fitted]).all()


@pytest.mark.extended
def test_diverged_refits_affect_only_the_limit_in_the_direction_of_divergence():
    model = Curve(lambda s, V, K: V * s / (K + s), [5, 3])
    s = np.array([0.5, 1, 2, 3, 4, 6])
    v = np.array([1.303, 0.217, 2.146, 2.529, 3.175, 4.21])
    fit = jaxreg.fit(model, s, v)
    boot = jaxreg.bootstrap(fit, 2000, scheme="pairs", seed=0)
    assert boot.method == "percentile" and np.isfinite(boot.summary().loc["noise_sd", "upper"])
    assert_allclose(np.mean(boot.status == Status.RAN_AWAY), 0.11, atol=0.03)
    assert_array_equal(np.isnan(boot["K"]), boot.status != 0)
    for method in ("auto", "percentile", "bca"):
        lower, upper = boot.interval(method=method)[1]
        assert 0 < lower < fit.params[1] and upper == np.inf
    assert np.isfinite(boot.interval(method="percentile", failed="drop")).all()
    assert np.isfinite(boot.predict([2]).confidence_band()).all()
    assert fit.interval(method="profile")[1, 1] == np.inf
    with pytest.raises(ValueError, match="V, K ran away"):
        jaxreg.fit(replace(model, bounds={"K": (0, None)}), s, s + s**2 / 10)


@pytest.mark.parametrize("bounds", [None, {"a": (0, 10), "b": (0, 10)}])
def test_unidentifiable_parameters_are_named_in_the_error(bounds):
    with pytest.raises(ValueError, match="'a', 'b' are not identifiable"):
        jaxreg.fit(
            Curve(lambda x, a, b, c: a * b * x + c, [1, 2, 0], bounds=bounds),
            X,
            make_response()[::-1],
        )


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, a: np.exp(a * x[:3]), r"shape \(30,\)"),
        (lambda x, a: math.log(a - 5) * x, "positive input|math domain"),
        (lambda x, a: a * x[:3], r"shape \(30,\)"),
        (lambda x, a: jnp.log(-1 - a**2) * x, "not finite at a=1"),
    ],
)
def test_invalid_function_error_states_the_cause_or_fix(f, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxreg.fit(Curve(f, [1]), X, make_response())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": [1, 2]}, "a value for each of a, rate, c"),
        ({"start": {"a": 1, "k": 1}}, "`start` names 'k'"),
        ({"bounds": {"a": (2, 3)}}, "outside its bounds"),
        ({"bounds": {"a": (1, 1)}}, "use `fixed`"),
    ],
)
def test_invalid_settings_error_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        Curve(evaluate_decay, **{"start": [1, 1, 0]} | options)


@pytest.mark.extended
@pytest.mark.parametrize(
    "f",
    [
        lambda x, a, b: a * x**b,
        lambda x, a, b: a + jnp.sqrt(b * x),
        lambda x, a, b: b + jnp.sqrt(b * x) + a * x,
    ],
)
def test_fit_converges_with_nan_derivatives_at_zero(rng, f):
    def evaluate_curve(params):
        with jax.enable_x64(True):
            return np.asarray(f(X, *params))

    y = evaluate_curve([2.0, 0.7]) + rng.normal(0, 0.02, 30)
    fit = jaxreg.fit(Curve(f, [1, 1]), X, y)
    assert_allclose(
        fit.params,
        least_squares(lambda p: evaluate_curve(p) - y, [2, 0.7], **SCIPY_TOLERANCES).x,
        rtol=1e-6,
    )
    assert jaxreg.bootstrap(fit, 99, scheme="pairs", seed=0).n_failed == 0


def test_changed_closure_does_not_reuse_stale_compiled_code():
    table = np.ones(1)
    model = Curve(lambda x, a: a * x * jnp.asarray(table)[0], [1])
    fits = []
    for value in (1.0, 1 + 1e-9, 4.0):
        table = np.array([value])
        fits.append(jaxreg.fit(model, X, 8 * X))
    assert_allclose([fit.params[0] for fit in fits], [8, 8 / (1 + 1e-9), 2], rtol=1e-12)
    assert_allclose([fit.predict([1, 2]).mean for fit in fits], [[8, 16]] * 3)


@pytest.mark.parametrize("user_compiles_first", [True, False])
def test_a_closure_that_the_user_also_compiles_keeps_float64(user_compiles_first):
    template = np.linspace(1, 2, 30) / 3

    def evaluate_curve(x, a):
        return a * template + x

    if user_compiles_first:
        jax.jit(evaluate_curve)(X, 1.0)
    fit = jaxreg.fit(Curve(evaluate_curve, [1]), X, np.pi * template + X)
    assert_allclose(fit.params, np.pi, rtol=1e-13)
    assert jax.jit(evaluate_curve)(X, 1.0).dtype == np.float32


BUILTIN_CURVE_CASES = {
    "exponential_decay": (np.linspace(0, 9e-6, 40), [3e4, 5e5, -20]),
    "power_law": (np.linspace(0, 900, 40), [1e-3, 1.7]),
    "michaelis_menten": (np.geomspace(1e-7, 1e-4, 40), [40, 3e-6]),
    "arrhenius": (np.linspace(300, 360, 40), [2e9, 6e4]),
    "logistic4": (np.linspace(-9, -3, 40), [100, 5, -5.2, 0.3]),
    "gaussian_peak": (np.linspace(2700, 3100, 40), [-0.4, 2800, 15, 1]),
    "lorentzian_peak": (np.linspace(-1, 1, 40), [7, 0.55, 0.08, 2]),
    "pseudo_voigt_peak": (np.linspace(500, 520, 40), [3e-4, 512, 2, 0.4, 1e-5]),
    "voigt_peak": (np.linspace(-3e3, 1e3, 40), [-8, -900, 400, 0.6, 20]),
    "hill": (np.append(0, np.geomspace(1e-10, 1e-4, 39)), [100, 8, 3e-7, 1.4]),
    "biexponential": (np.geomspace(1e-3, 6, 40), [5e3, 60, 4e3, 1.5, 100]),
    "damped_sine": (np.linspace(0, 2e-3, 40), [4, 600, 3100, -2, 10]),
    "polynomial": (np.linspace(1e3, 2e3, 40), [-7, 0.02]),
}


@pytest.mark.extended
@pytest.mark.parametrize("name", curves.__all__)
def test_builtin_curves_estimate_start_values_in_any_units(rng, name):
    x, truth = BUILTIN_CURVE_CASES[name]
    model = getattr(curves, name)()
    with jax.enable_x64(True):
        exact = np.asarray(model.f(x, *truth))
    assert_allclose(jaxreg.fit(model, x, exact).params, truth, rtol=1e-8)
    fit = jaxreg.fit_many(model, x, exact + rng.normal(0, 0.03 * np.ptp(exact), (300, 40)))
    assert not fit.status.any()
    assert_coverage(fit.interval()[:, 1], truth[1])


def test_uncopyable_array_cached_by_jax_as_float32_raises():
    holder = SimpleNamespace(shape=np.linspace(1, 2, 30) / 3)
    compiled = jax.jit(lambda a: a * holder.shape)
    compiled(1.0)
    with pytest.raises(TypeError, match="copy"):
        jaxreg.fit(Curve(lambda x, a: a * holder.shape, [1]), X, X)


def test_jitted_functions_that_differ_only_in_an_array_give_distinct_fits():
    def make_template_function(rate):
        table = np.exp(-rate * X)
        return jax.jit(lambda x, a, c: a * jnp.interp(x, X.copy(), table) + c)

    for rate in (0.7, 2):
        expected = np.polyfit(np.exp(-rate * X), make_response(), 1)
        assert_allclose(
            jaxreg.fit(Curve(make_template_function(rate), [1, 1]), X, make_response()).params,
            expected,
        )


def test_predict_raises_if_the_function_changed_or_depends_on_other_rows():
    settings = SimpleNamespace(scale=1.25)
    fit = jaxreg.fit(Curve(lambda x, a: settings.scale * a * x, [1]), X, X)
    settings.scale = 2
    with pytest.raises(ValueError, match="has changed"):
        fit.predict([1, 2, 3])
    shifted = jaxreg.fit(
        Curve(lambda x, a, k: a * jnp.exp(-k * (x - x[0])), [1, 1]), X, make_response()
    )
    assert_allclose(shifted.predict(X).mean, shifted.fitted)
    with pytest.raises(ValueError, match="uses other points"):
        shifted.predict(X[10:])


def test_named_parameters_keep_their_names_with_variadic_arguments():
    model = Curve(
        lambda x, a, rate, *args: evaluate_decay(x, a, rate, args[0]), {"c": 0, "rate": 1, "a": 1}
    )
    fit = jaxreg.fit(model, X, make_response())
    assert fit.names == ("a", "rate", "c")
    assert_allclose(fit.params, fit_with_scipy(X, make_response())[0], rtol=1e-6)


def test_breakpoint_fit_converges_at_a_data_point(rng):
    x = np.linspace(0, 10, 31)
    y = 1 + np.maximum(x - 5.1, 0) + rng.normal(0, 0.5, (60, 31))
    fit = jaxreg.fit_many(
        Curve(lambda x, a, b, c: a + b * jnp.maximum(x - c, 0), [1, 1, 5.1]), x, y
    )
    assert not fit.status.any() and (np.abs(fit.params[:, 2, None] - x).min(axis=1) < 1e-6).any()
    for response, (_, _, c), residuals in zip(y, fit.params, fit.residuals, strict=True):
        rss = [
            np.polyfit(np.maximum(x - c - h, 0), response, 1, full=True)[1][0]
            for h in (0, -1e-4, 1e-4)
        ]
        assert_allclose(residuals @ residuals, min(rss), rtol=1e-9)


def test_profile_interval_is_accurate_over_many_orders_of_magnitude(rng):
    t = np.arange(1990.0, 2020)
    y = 10 * np.exp(-0.1 * (t - 1990)) + 2 + rng.normal(0, 0.5, 30)
    fit = jaxreg.fit(curves.exponential_decay(), t, y)
    for amplitude in fit.interval(method="profile")[0]:

        def compute_residuals(p, amplitude=amplitude):
            return np.exp(np.log(amplitude) - p[0] * t) + p[1] - y

        rss = (
            2
            * least_squares(
                compute_residuals, [np.log(amplitude / 10) / 1990, 2], **SCIPY_TOLERANCES
            ).cost
        )
        assert_allclose(rss / fit.noise_sd**2 - 27, scipy.stats.t.ppf(0.975, 27) ** 2, rtol=1e-5)


@pytest.mark.extended
def test_builtin_curves_start_within_their_bounds():
    x = np.linspace(0, 10, 200)
    small_peak = 4 * np.exp(-0.5 * ((x - 7.3) / 0.3) ** 2)
    for height, bounds in [(10, {"center": (6, 9)}), (-5, {"height": (0, None)})]:
        y = small_peak + height * np.exp(-0.5 * ((x - 2) / 0.3) ** 2)
        assert_allclose(
            jaxreg.fit(curves.gaussian_peak(bounds=bounds), x, y).params[1], 7.3, atol=0.01
        )


def test_results_can_be_pickled():
    boot = jaxreg.bootstrap(jaxreg.fit(curves.exponential_decay(), X, make_response()), 99, seed=0)
    assert_allclose(
        pickle.loads(pickle.dumps(boot)).predict([1, 2, 7]).sd, boot.predict([1, 2, 7]).sd
    )
