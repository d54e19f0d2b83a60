import math
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear
from jaxreg.bootstrapping import double_bootstrap
from jaxreg.draws.quantiles import compute_quantile_limits
from tests.helpers import (
    METHODS,
    SCHEMES,
    assert_coverage,
    fit_least_squares,
    make_design,
    make_groups,
    make_regression_data,
)


@pytest.fixture(scope="module")
def boot():
    return jaxreg.bootstrap(jaxreg.fit(Linear(), *make_regression_data()), 999, seed=0)


@given(st.integers(0, 2**32 - 1), st.integers(0, 12), st.integers(1, 40))
def test_failures_count_as_draws_beyond_each_limit(seed, n_failed, rank):
    draws = np.random.default_rng(seed).normal(size=99)
    draws[:n_failed] = np.nan
    lower = np.sort(np.where(np.isnan(draws), -np.inf, draws))[rank - 1]
    upper = np.sort(np.where(np.isnan(draws), np.inf, draws))[-rank]
    assert_array_equal(
        compute_quantile_limits(draws, np.array([rank, 100 - rank]) / 100, True)[0], [lower, upper]
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_studentized_interval_matches_a_statsmodels_loop(rng, grouped):
    x, y = make_regression_data()
    units = np.arange(40) // (2 if grouped else 1)
    indices = rng.integers(units.max() + 1, size=(199, units.max() + 1))

    def refit_units(unit_indices):
        rows = np.concatenate([np.flatnonzero(units == unit) for unit in unit_indices])
        cluster_options = {"cov_type": "cluster", "cov_kwds": {"groups": units}}
        result = sm.OLS(y[rows], make_design(x[rows])).fit(
            **cluster_options if grouped else {"cov_type": "HC3"}
        )
        return result.params, result.bse

    estimate, stderr = refit_units(np.unique(units))
    t = np.sort([(params - estimate) / bse for params, bse in map(refit_units, indices)], axis=0)
    fit = jaxreg.fit(Linear(), x, y, groups=units if grouped else None)
    actual = jaxreg.bootstrap(fit, indices=indices).interval(method="studentized")
    assert_allclose(actual, (estimate - t[[194, 4]] * stderr).T, rtol=1e-9)


def test_parametric_studentized_intervals_match_normal_theory():
    fit = jaxreg.fit(Linear(), *make_regression_data(n=9))
    boot = jaxreg.bootstrap(fit, 100_000, scheme="parametric", seed=0)
    assert (np.abs(boot.interval() - fit.interval()) < 4 * boot.interval_error()).all()
    exact = fit.noise_sd * np.sqrt(6 / scipy.stats.chi2.ppf([0.975, 0.025], 6))
    noise_sd_row = boot.summary().loc["noise_sd"].to_numpy()
    assert (np.abs(noise_sd_row[3:5] - exact) < 4 * noise_sd_row[5:7]).all()
    x_new = np.array([[0, 0], [3, 3]])
    actual = boot.predict(x_new)
    expected = fit.predict(x_new)
    assert_allclose(actual.sd, expected.sd, rtol=0.01)
    assert_allclose(
        np.diff(actual.prediction_band()), np.diff(expected.prediction_band()), rtol=0.02
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.optimized
@pytest.mark.extended
def test_default_intervals_have_nominal_coverage(rng, scheme, monkeypatch):
    monkeypatch.setattr(double_bootstrap, "OUTER_COUNT", 100)
    x = rng.uniform(size=(600, 80))
    groups = None
    noise = rng.normal(size=x.shape)
    if "cluster" in scheme:
        groups = np.arange(80) // 2
        noise = (noise + rng.normal(size=(600, 40))[:, groups]) / np.sqrt(2)
    fit = jaxreg.fit_many(Linear(), x, 1 + 2 * x + noise, groups=groups)
    table = jaxreg.bootstrap(fit, 199, scheme=scheme, seed=0).summary()
    intervals = table[["lower", "upper"]].to_numpy().reshape(600, 3, 2)
    # The block scheme's percentile interval is only first-order accurate.
    assert_coverage(
        intervals, np.array([1, 2, 1]), extra_tolerance=0.04 if scheme == "block" else 0
    )


def test_bands_cover_the_curve_and_skewed_new_observations(rng):
    x = np.linspace(0, 1, 120)
    grid = np.linspace(-0.5, 1.5, 15)
    fit = jaxreg.fit_many(Linear(), x, 2 * x + rng.exponential(size=(1000, 120)) - 1)
    prediction = jaxreg.bootstrap(fit, 399, scheme="residual", seed=0).predict(grid)
    assert_coverage(prediction.confidence_band(), 2 * grid)
    deviations = prediction.confidence_band(simultaneous=True) - 2 * grid[:, None]
    assert_coverage(np.column_stack([deviations[..., 0].max(1), deviations[..., 1].min(1)]), 0)
    y_new = 1 + rng.exponential(size=1000) - 1
    band = prediction.prediction_band()[:, 7]
    assert_coverage(band, y_new)
    assert_allclose(np.median(band[:, 1]), -np.log(0.025), rtol=0.05)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.optimized
@pytest.mark.extended
def test_monte_carlo_errors_match_the_sd_over_seeds(method):
    x, y = make_regression_data(d=1)
    identical_fits = jaxreg.fit_many(Linear(), x.T, np.tile(y**2, (400, 1)))
    boot = jaxreg.bootstrap(identical_fits, 1999, scheme="pairs", seed=0)
    limit_sd = boot.interval(0.9, method=method).std(axis=0)
    # The sd of 400 values has a standard error of 3.5%.
    assert_allclose(boot.interval_error(0.9, method=method).mean(axis=0), limit_sd, rtol=0.15)


@pytest.mark.extended
@pytest.mark.parametrize("scheme", ["pairs", "residual", "wild", "parametric", "bayesian", "block"])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_exact_data_give_intervals_of_zero_width(scheme, slope):
    x = np.linspace(0, 1, 40)
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, 0.3 + slope * x), 199, scheme=scheme, seed=0)
    for method in METHODS:
        actual = boot.interval(method=method)
        assert_array_equal(actual[:, 0], actual[:, 1])
        assert_allclose(actual[:, 0], [0.3, slope], atol=1e-15)
    assert not boot.summary().isna().any(axis=None)
    prediction = boot.predict([2])
    for band in (prediction.confidence_band(simultaneous=True), prediction.prediction_band()):
        assert_allclose(band, 0.3 + 2 * slope)


def test_bca_matches_scipy_with_more_rows_than_resamples(rng):
    x = rng.lognormal(size=300)
    y = rng.exponential(size=300)
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), 199, scheme="pairs", seed=0)
    ratio = boot.derive(lambda p: p["x"] / p["intercept"])

    def compute_ratio(x, y):
        intercept, slope = fit_least_squares(x, y)
        return slope / intercept

    stored = type("Stored", (), {"bootstrap_distribution": ratio.draws[:, 0]})
    expected = scipy.stats.bootstrap(
        (x, y),
        compute_ratio,
        paired=True,
        n_resamples=0,
        bootstrap_result=stored,
        confidence_level=0.8,
    ).confidence_interval
    # The two quantile conventions differ by at most one draw.
    ranks = [
        np.searchsorted(np.sort(ratio["derived"]), v)
        for v in (ratio.interval(0.8, method="bca")[0], expected)
    ]
    assert_allclose(*ranks, atol=1)


def test_too_few_resamples_error_states_the_minimum_count():
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), *make_regression_data()), 9, seed=0)
    with pytest.raises(ValueError, match="at least 199 resamples"):
        boot.interval(0.99)
    assert "need at least 39" in repr(boot)


FUNCTIONS = {
    "operators": lambda p: (p["x0"] ** 2 + p["x1"] ** 2) ** 0.5,
    "math": lambda p: math.hypot(p["x0"], p["x1"]),
    "numpy reduction": lambda p: np.linalg.norm([p["x0"], p["x1"]]),
    "jax reduction": lambda p: jnp.linalg.norm(jnp.array([p["x0"], p["x1"]])),
    "branch": lambda p: np.hypot(p["x0"], p["x1"]) if p["noise_sd"] > 0 else 0,
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_derive_accepts_any_function_of_scalars(boot, fn):
    assert_allclose(boot.derive(fn).draws[:, 0], np.hypot(boot["x0"], boot["x1"]), rtol=1e-14)


@pytest.mark.parametrize("method", METHODS)
def test_derived_and_predicted_intervals_agree_with_the_parameters(boot, method):
    derived = boot.derive(lambda p: {"flipped": -3 * p["x0"], "at": p["intercept"] + 2 * p["x1"]})
    actual = derived.interval(method=method)
    assert derived.names == ("flipped", "at")
    assert_allclose(actual[0], -3 * boot.interval(method=method)[1, ::-1])
    assert_allclose(actual[1], boot.predict([0, 2], method=method).confidence_band()[0])
    assert_allclose(derived.derive(lambda p: p["at"]).interval(method=method)[0], actual[1])


def test_undefined_derived_values_count_as_failures(boot):
    threshold = np.sort(boot["x0"])[100]
    root = boot.derive(lambda p: np.sqrt(p["x0"] - threshold))
    assert_array_equal(root.interval(), [[-np.inf, np.inf]])
    assert_allclose(root.stderr, np.nanstd(root.draws, ddof=1))
    assert root.n_failed == 100 and "100 not finite" in repr(root)
    assert_array_equal(boot.derive(lambda p: math.sqrt(p["x0"] - threshold)).draws, root.draws)


def test_correlation_matches_corrcoef_of_the_draws(boot):
    assert_allclose(boot.correlation, np.corrcoef(boot.draws.T))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_results_are_equivariant_under_a_change_of_units(scheme):
    x, y = make_regression_data(d=1)
    results = []
    for x_scale, x_shift, y_scale, y_shift in [(1, 0, 1, 0), (1e-9, 1e-6, 1e12, -3e14)]:
        fit = jaxreg.fit(
            Linear(), x_scale * x + x_shift, y_scale * y + y_shift, groups=make_groups(scheme)
        )
        boot = jaxreg.bootstrap(fit, 199, scheme=scheme, seed=0)
        prediction = boot.predict(x_scale * x[:2] + x_shift)
        slopes = [boot.interval(method=method)[1] * x_scale / y_scale for method in METHODS]
        bands = [prediction.confidence_band(simultaneous=True), prediction.prediction_band()]
        results.append(np.vstack([*slopes, *((band - y_shift) / y_scale for band in bands)]))
    assert_allclose(*results, rtol=1e-8)


@pytest.mark.parametrize("method", ["auto", "bca", "studentized"])
def test_derive_captures_closure_values_at_call_time(boot, method):
    derived = [boot.derive(lambda p: k * p["x0"]) for k in (1, 2, 3)]  # noqa: B023
    actual = [result.interval(method=method)[0] for result in derived]
    assert_allclose(actual, np.outer([1, 2, 3], boot.interval(method=method)[1]))


def test_derive_rejects_a_function_whose_output_has_changed(boot):
    settings = SimpleNamespace(factor=1)
    derived = boot.derive(lambda p: settings.factor * p["x0"])
    settings.factor = 2
    with pytest.raises(ValueError, match="no longer gives"):
        derived.interval(method="bca")


@pytest.mark.parametrize("fn", [lambda v: max(v - 0.05, 0), lambda v: 1 / v])
def test_default_interval_of_a_nonlinear_function_is_within_the_range_of_draws(boot, fn):
    center = boot.estimate[1] - 0.02
    derived = boot.derive(lambda p: fn(p["x0"] - center))
    lower, upper = derived.interval()[0]
    assert derived.draws.min() <= lower < upper <= derived.draws.max()


HIGH_LEVERAGE_DESIGNS = {
    "cubic on 10 rows": (jaxreg.Polynomial(3), np.linspace(0, 1, 10)),
    "mean of 3": (jaxreg.Polynomial(0), np.arange(3)),
    "outlier in x": (Linear(), np.append(np.linspace(-2, 2, 299), 100)),
}


@pytest.mark.parametrize(("model", "x"), HIGH_LEVERAGE_DESIGNS.values(), ids=HIGH_LEVERAGE_DESIGNS)
def test_default_intervals_have_nominal_coverage_with_high_leverage(rng, model, x):
    fit = jaxreg.fit_many(model, x, rng.normal(size=(1000, len(x))))
    assert_coverage(jaxreg.bootstrap(fit, 199, seed=0).interval(), 0)


def test_rare_level_selects_the_small_sample_method(rng):
    levels = (np.arange(300) < size for size in (3, 90))
    fits = (jaxreg.fit(Linear(), x, (1 + 4 * x) * rng.normal(size=300)) for x in levels)
    assert [jaxreg.bootstrap(fit, 99, seed=0).method for fit in fits] == [
        "studentized",
        "percentile",
    ]


def test_one_outlier_does_not_inflate_the_default_interval():
    quartet = jaxreg.datasets.anscombe().query("dataset in ('I', 'III')")
    fit = jaxreg.fit_many(
        Linear(), quartet["x"][:11].to_numpy(), quartet["y"].to_numpy().reshape(2, 11)
    )
    boot = jaxreg.bootstrap(fit, 999, scheme="pairs", seed=0)
    assert (np.diff(boot.interval()) < 2 * np.diff(fit.interval())).all()
    assert np.diff(boot.predict([5, 9]).confidence_band(simultaneous=True)).max() < 10
