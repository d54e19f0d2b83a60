"""The double bootstrap against brute force and theory, and the rule that selects it."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from jaxreg import Linear
from jaxreg.bootstrapping import double_bootstrap
from jaxreg.bootstrapping.interval_estimators import IntervalRequest
from jaxreg.bootstrapping.scheme_selection import select_dataset_schemes
from jaxreg.families import Poisson
from jaxreg.resampling.simulation import simulate_datasets
from tests.helpers import assert_coverage, make_regression_data

X, Y = make_regression_data(15, 1)
X = X[:, 0]
COUNTS = np.arange(15) % 4 + 2
AR1_COVARIANCE = 0.6 ** np.abs(np.subtract.outer(np.arange(15), np.arange(15)))


def compute_calibrated_interval(fit, n_resamples=999, **options):
    return jaxreg.bootstrap(fit, n_resamples, seed=0, **options).interval(method="calibrated")


def assert_within_error(boot, expected):
    actual = boot.interval(method="calibrated")
    errors = boot.interval_error(method="calibrated")
    assert (errors < 0.04 * np.diff(expected)).all()
    assert (np.abs(actual - expected) < 4 * errors).all(), (actual, expected, errors)


def test_calibrated_pairs_interval_matches_a_brute_force_double_bootstrap(rng):
    x, y = rng.normal(size=(2, 30))
    y *= np.abs(x)

    def fit_lines(rows):
        x_centered = x[rows] - x[rows].mean(axis=-1, keepdims=True)
        slope = (x_centered * y[rows]).sum(axis=-1) / (x_centered**2).sum(axis=-1)
        return np.stack([y[rows].mean(axis=-1) - slope * x[rows].mean(axis=-1), slope])

    outer_indices = rng.integers(30, size=(40_000, 30))
    estimate = fit_lines(np.arange(30))[:, None]
    fractions_below = [
        (fit_lines(rng.choice(rows, (400, 30))) < estimate).mean(axis=1)
        for rows in outer_indices[:3000]
    ]
    tails = np.quantile(np.minimum(fractions_below, np.subtract(1, fractions_below)), 0.05, axis=0)
    expected = [
        np.quantile(d, [t, 1 - t]) for d, t in zip(fit_lines(outer_indices), tails, strict=True)
    ]
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), 40_000, scheme="pairs", seed=0)
    assert_within_error(boot, np.array(expected))
    assert (np.diff(expected) > 1.05 * np.diff(boot.interval(method="percentile"))).any()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "x", "fit_options"),
    [
        (Linear(), X, {}),
        (Linear(), X, {"weights": np.arange(1, 16)}),
        (Linear(), X, {"sigma": np.arange(1, 16)}),
        (Linear(), X, {"cov": AR1_COVARIANCE}),
        (Linear(ridge=20), X, {"sigma": 1}),
        (jaxreg.Polynomial(6), 2000 + np.arange(15), {}),
        (jaxreg.RadialBasis(1.0, centers=[-1, 0, 1]), X, {}),
    ],
    ids=["unweighted", "weights", "sigma", "cov", "ridge", "years", "radial_basis"],
)
def test_calibrated_interval_matches_the_exact_interval_under_gaussian_noise(model, x, fit_options):
    fit = jaxreg.fit(model, x, Y, covariance="classical", **fit_options)
    boot = jaxreg.bootstrap(fit, 40_000, scheme="parametric", seed=0)
    assert_within_error(boot, fit.interval())
    actual = boot.predict(x[:3], method="calibrated")
    expected = fit.predict(x[:3])
    assert_allclose(
        np.diff(actual.confidence_band()), np.diff(expected.confidence_band()), rtol=0.12
    )


@pytest.mark.extended
def test_calibrated_interval_of_a_linear_curve_matches_linear():
    line = jaxreg.Curve(lambda x, a, b: a + b * x, [0, 0])
    fits = (jaxreg.fit(model, X, Y) for model in (line, Linear()))
    assert_allclose(*(compute_calibrated_interval(fit, scheme="wild") for fit in fits), rtol=1e-3)


def test_calibration_of_grouped_duplicate_rows_matches_weighted_rows():
    row_indices = np.arange(15).repeat(np.arange(15) % 3 + 1)
    grouped = jaxreg.fit(Linear(), X[row_indices], Y[row_indices], groups=row_indices)
    weighted = jaxreg.fit(Linear(), X, Y, weights=np.bincount(row_indices))
    assert_allclose(
        compute_calibrated_interval(grouped, scheme="cluster"),
        compute_calibrated_interval(weighted, scheme="pairs"),
    )


def test_calibrated_interval_is_equivariant_under_a_monotone_function():
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), X, Y), seed=0)
    derived = boot.derive(lambda p: np.exp(-p["x"]))
    assert boot.method == derived.method == "calibrated" and "calibrated" in repr(derived)
    assert_allclose(derived.interval()[0], np.exp(-boot.interval()[1, ::-1]), rtol=1e-3)


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.floats(0.5, 0.99))
def test_a_higher_level_gives_a_wider_interval(seed, level):
    x, y = np.random.default_rng(seed).standard_t(3, (2, 15))
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), 1999, scheme="pairs", seed=seed)
    inner, outer = (
        boot.interval(confidence_level, method="calibrated")
        for confidence_level in (level, level + 0.009)
    )
    assert (outer[:, 0] <= inner[:, 0]).all() and (inner[:, 1] <= outer[:, 1]).all()


def test_widths_converge_at_the_minimum_calibrated_tail_probability():
    # With 2 degrees of freedom, the exact tail would be that of 4.3 normal sds.
    fit = jaxreg.fit(Linear(), X[:4], Y[:4])
    boot = jaxreg.bootstrap(fit, 200_000, scheme="parametric", seed=0)
    assert "widest level" in repr(boot.summary(method="calibrated"))
    widths = np.diff(boot.interval(method="calibrated"))[:, 0]
    assert_allclose(widths, 2 * stats.norm.isf(0.002) * fit.stderr, rtol=0.02)


def test_defaults_are_selected_per_dataset_in_a_stack(rng):
    x, y = rng.normal(size=(2, 4, 15))
    x[1, 0] = 100
    y[2, :3] = np.nan
    y[3] = np.nan
    stack = jaxreg.fit_many(Linear(), x, y, missing="drop")
    seeds = np.arange(4)
    boot = jaxreg.bootstrap(stack, 999, scheme="pairs", seed=seeds)
    actual = boot.interval()
    for index in (0, 1):
        fit = jaxreg.fit(Linear(), x[index], y[index])
        single_boot = jaxreg.bootstrap(fit, 999, scheme="pairs", seed=index)
        assert_allclose(actual[index], single_boot.interval())
        assert select_dataset_schemes(stack.record)[index] == jaxreg.bootstrap(fit, 99).scheme
    assert np.isfinite(actual[2]).all() and np.isnan(actual[3]).all()
    assert_allclose(boot.predict([0]).confidence_band()[:, 0], actual[:, 0])


def test_a_few_failures_leave_the_default_interval_finite(rng):
    fit = jaxreg.fit(Linear(), np.arange(40) < 4, rng.normal(size=40))
    boot = jaxreg.bootstrap(fit, scheme="pairs", seed=0)
    assert 0.005 < boot.n_failed / 9999 < 0.025
    assert np.isinf(boot.interval(method="calibrated")).any()
    actual = boot.interval()
    percentile = boot.interval(method="percentile")
    assert np.isfinite(actual).all() and "found without them" in repr(boot)
    assert actual[1, 0] <= percentile[1, 0] and percentile[1, 1] <= actual[1, 1]


@pytest.mark.parametrize(
    ("n", "d", "noise_df", "method"),
    [
        (40, 1, 99, "calibrated"),
        (1000, 1, 1.5, "calibrated"),
        (1000, 9, 99, "percentile"),
        (400, 50, 99, "studentized"),
    ],
)
def test_auto_selects_the_method_by_sample_size_tail_weight_and_cost(rng, n, d, noise_df, method):
    fit = jaxreg.fit(Linear(), rng.normal(size=(n, d)), rng.standard_t(noise_df, n))
    assert jaxreg.bootstrap(fit, 99, scheme="pairs", seed=0).method == method


@pytest.mark.parametrize("scheme", ["pairs", "residual"])
def test_default_noise_sd_interval_has_nominal_coverage(rng, scheme):
    fit = jaxreg.fit_many(Linear(), X, rng.normal(size=(1000, 15)))
    boot = jaxreg.bootstrap(fit, 999, scheme=scheme, seed=0)
    assert_coverage(boot.record.estimators[1].compute_interval(IntervalRequest(0.025)).limits, 1)


@pytest.mark.parametrize("n_groups", [2, 3, 5])
def test_default_intervals_have_nominal_coverage_with_few_groups(rng, n_groups):
    groups = np.arange(30) % n_groups
    x = np.arange(30) // n_groups
    y = rng.normal(size=(600, 30)) + rng.normal(size=(600, n_groups))[:, groups] * x
    boot = jaxreg.bootstrap(jaxreg.fit_many(Linear(), x, y, groups=groups), 199, seed=0)
    assert_coverage(boot.interval(), 0)


def test_simultaneous_and_prediction_bands_contain_the_pointwise_band(monkeypatch):
    fit = jaxreg.fit(Linear(), X, Y + np.where(np.arange(15) == 7, 40, 0))
    prediction = jaxreg.bootstrap(fit, 999, scheme="pairs", seed=0).predict([-3, 0, 3])
    pointwise = prediction.confidence_band()
    # The other bands must reuse the calibration of the pointwise band.
    monkeypatch.delattr("jaxreg.bootstrapping.calibration.Calibration.compute_tails")
    for band in (prediction.confidence_band(simultaneous=True), prediction.prediction_band()):
        assert ((band - pointwise) * [[-1, 1]] >= 0).all()


def test_intervals_are_reproducible_from_indices_and_after_pickling(rng):
    fit = jaxreg.fit(Linear(), X, Y)
    indices = rng.integers(15, size=(199, 15))
    assert_array_equal(*(jaxreg.bootstrap(fit, indices=indices).summary() for _ in range(2)))
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    expected = boot.interval()
    copy = pickle.loads(pickle.dumps(boot))
    assert_allclose(copy.derive(lambda p: p["x"]).interval()[0], expected[1])
    assert_array_equal(copy.interval(), expected)


def test_gp_interval_is_calibrated_only_on_request(monkeypatch):
    monkeypatch.setattr(double_bootstrap, "OUTER_COUNT", 24)
    monkeypatch.setattr(double_bootstrap, "INNER_COUNT", 64)
    # With a fixed kernel and known `sigma`, the exact interval of the mean is the analytic one.
    kernel = jaxreg.kernels.RBF(fixed={"length_scale": 1, "amplitude": 1})
    fit = jaxreg.fit(jaxreg.GP(kernel), X, 100 + Y, sigma=1)
    boot = jaxreg.bootstrap(fit, 64, seed=0)
    assert boot.method == "bca"
    actual = boot.interval(0.5, method="calibrated")
    assert_allclose(actual, fit.interval(0.5), atol=0.6 * fit.stderr[0])


SIZES = np.arange(15) % 4 + 1.0


@pytest.mark.parametrize(
    ("model", "y", "fit_options", "get_covariance"),
    [
        (Linear(), Y, {"cov": AR1_COVARIANCE}, lambda fit: AR1_COVARIANCE),
        (Linear(), Y, {"sigma": SIZES}, lambda fit: np.diag(SIZES**2)),
        (Linear(family=Poisson()), COUNTS, {"exposure": SIZES}, lambda fit: np.diag(fit.fitted)),
    ],
    ids=["cov", "sigma", "Poisson"],
)
def test_simulated_data_have_the_fitted_mean_and_covariance(model, y, fit_options, get_covariance):
    fit = jaxreg.fit(model, X, y, **fit_options)
    data = simulate_datasets(fit.record, np.arange(5000))
    z = np.linalg.solve(np.linalg.cholesky(get_covariance(fit)), (data.y - fit.fitted).T)
    assert_allclose(z.mean(axis=1), 0, atol=4 / 5000**0.5)
    assert_allclose(np.cov(z), np.eye(15), atol=7 / 5000**0.5)
    assert_array_equal(simulate_datasets(fit.record, np.arange(5000)[::-1]).y[-1], data.y[0])


def test_simulated_errors_in_x_have_sd_sigma_x():
    curve = jaxreg.Curve(lambda x, a, b: a * jnp.exp(b * x), [1, 1])
    fit = jaxreg.fit(curve, X, np.exp(X), sigma=0.3, sigma_x=SIZES / 50)
    data = simulate_datasets(fit.record, np.arange(2000))
    for z in ((data.x.values[:, 0] - X) * 50 / SIZES, (data.y - np.exp(X)) / 0.3):
        assert stats.kstest(z.ravel(), "norm").pvalue > 0.001
