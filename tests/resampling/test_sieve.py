"""The sieve scheme, the widened interval, and the default scheme for series and designs."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import toeplitz
from statsmodels.tsa.arima_process import arma_acf

import jaxreg
from jaxreg import Linear
from jaxreg.bootstrapping.scheme_selection import select_dataset_schemes
from jaxreg.engine.random import resolve_seed
from jaxreg.engine.replicates import draw_replicate_table
from jaxreg.engine.serial_sampler import SerialSampler
from jaxreg.families import Huber, Poisson
from jaxreg.numerics.autoregression import compute_partials
from tests.helpers import draw_autoregression, make_design

X = np.linspace(-1, 1, 100)
Y = draw_autoregression(np.random.default_rng(0), [0.7], 100)


@pytest.fixture(scope="module")
def series_fit():
    return jaxreg.fit(Linear(), X, Y)


def select_scheme_name(*arguments, **settings):
    return select_dataset_schemes(jaxreg.fit(Linear(), *arguments, **settings).record)[0]


def test_sampler_draws_a_stationary_series_over_the_used_rows():
    coefficients = np.array([[0.5, 0.5, -0.3]])
    used = np.arange(40)[None] % 9 != 4
    sampler = SerialSampler.from_partials(compute_partials(coefficients), 1.0 * used, None, used)
    series = draw_replicate_table(sampler, resolve_seed(0)[1], (1, 20_000), 40)[0][:, used[0]]
    expected = toeplitz(arma_acf([1, *-coefficients[0]], [1], used.sum()))
    assert_allclose(series.T @ series / 20_000, expected, atol=5 * np.sqrt(2 / 20_000))


def test_a_series_gets_the_sieve_with_the_errors_of_hac(series_fit, tmp_path):
    boot = jaxreg.bootstrap(series_fit, seed=0)
    assert (boot.scheme, boot.method) == ("sieve", "widened")
    assert_allclose(boot.stderr, series_fit.stderr, rtol=0.03)
    assert_allclose(np.diff(boot.interval()), np.diff(series_fit.interval()), rtol=0.01)
    growth = boot.derive(lambda p: np.exp(p["x"]))
    assert_allclose(np.log(growth.interval()[0]), boot.interval()[1], atol=0.03)
    prediction = boot.predict([-1, 0, 1])
    pointwise = np.diff(prediction.confidence_band())
    assert_allclose(pointwise, np.diff(series_fit.predict([-1, 0, 1]).confidence_band()), rtol=0.01)
    assert (np.diff(prediction.confidence_band(simultaneous=True)) > 1.1 * pointwise).all()

    jaxreg.save(boot, tmp_path / "boot.npz")
    assert_array_equal(jaxreg.load(tmp_path / "boot.npz").interval(), boot.interval())
    loaded = jaxreg.load(tmp_path / "boot.npz", fit=series_fit)
    assert_allclose(loaded.interval(0.85), boot.interval(0.85))


def test_each_row_keeps_its_scale_on_engel():
    fit = jaxreg.fit(Linear(), "income", "food", data=jaxreg.datasets.engel())
    assert jaxreg.bootstrap(fit, 999, scheme="sieve", seed=0).stderr[1] > 0.045


def test_weak_correlation_in_a_table_stretches_only_the_estimates_that_it_affects(tmp_path):
    rng = np.random.default_rng(1)
    x = rng.normal(size=1000)
    fit = jaxreg.fit(Linear(), x, draw_autoregression(rng, [0.3], 1000))
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    named = jaxreg.bootstrap(fit, 999, scheme="pairs", seed=0)
    assert (boot.scheme, boot.method, named.method) == ("pairs", "widened", "percentile")
    ratios = (np.diff(boot.interval()) / np.diff(named.interval()))[:, 0]
    assert_allclose(ratios, [np.sqrt(1.3 / 0.7), 1], rtol=0.1)
    jaxreg.save(boot, tmp_path / "boot.npz")
    loaded = jaxreg.load(tmp_path / "boot.npz", fit=fit)
    assert_allclose(loaded.interval(0.85), boot.interval(0.85))


@pytest.mark.extended
@pytest.mark.parametrize("scheme", ["auto", "block"])
def test_default_interval_covers_a_trend(scheme, rng):
    fits = jaxreg.fit_many(Linear(), X, draw_autoregression(rng, [0.8], (1000, 100)))
    boot = jaxreg.bootstrap(fits, 499, scheme=scheme, seed=0)
    limits = boot.interval()
    assert ((limits[..., 0] < 0) & (limits[..., 1] > 0)).mean(axis=0).min() > 0.92
    if scheme == "auto":
        noise_limits = boot.summary().xs("noise_sd", level="parameter")
        assert ((noise_limits["lower"] < 1) & (noise_limits["upper"] > 1)).mean() > 0.9


def test_only_balanced_replicates_hold_x_fixed():
    signs = np.resize([1, -1, 0.2, -2], 24)
    doses = np.repeat(np.arange(6.0), 4)
    assert select_scheme_name(doses, signs) == "residual"
    assert select_scheme_name(doses, signs * 2**doses) == "residual_scaled"
    assert select_scheme_name(np.repeat([0.0, 1, 2], [12, 8, 4]), signs) == "pairs"
    assert select_scheme_name(np.arange(24), signs) == "pairs"


def test_scaled_residuals_follow_an_uneven_sd(rng):
    doses = np.repeat(np.arange(1.0, 11), 40)
    fits = jaxreg.fit_many(Linear(), doses, doses * rng.normal(size=(20, 400)))
    boot = jaxreg.bootstrap(fits, 499, seed=0)
    assert boot.scheme == "residual_scaled"
    expected = np.linalg.norm(np.linalg.pinv(make_design(doses)) * doses, axis=1)
    # Pooled residuals would give the intercept 1.4 times its error.
    assert_allclose(boot.stderr.mean(axis=0), expected, rtol=0.06)


def test_false_alarms_do_not_decide_the_scheme_of_a_stack(rng):
    fits = jaxreg.fit_many(Linear(), X, rng.normal(size=(100, 100)))
    assert "hac" in fits.covariance_kind
    assert jaxreg.bootstrap(fits, 9, seed=0).scheme == "pairs"


def test_widened_interval_rejects_groups():
    fit = jaxreg.fit(Linear(), X, Y, groups=np.arange(100) // 5)
    with pytest.raises(ValueError, match="would break up"):
        jaxreg.bootstrap(fit, scheme="sieve")
    with pytest.raises(ValueError, match="one series"):
        jaxreg.bootstrap(fit, 99, scheme="cluster", seed=0).interval(method="widened")


@pytest.mark.extended
def test_sieve_of_a_curve_matches_that_of_the_same_linear_model(series_fit):
    fit = jaxreg.fit(jaxreg.Curve(lambda x, a, b: a + jnp.sinh(b) * x, [0, 1]), X, Y)
    boot, expected = (jaxreg.bootstrap(item, 199, seed=0) for item in (fit, series_fit))
    assert_allclose(np.sinh(boot["b"]), expected["x"], atol=1e-4)


@pytest.mark.extended
def test_an_outlier_does_not_widen_the_sieve_of_a_robust_fit():
    boots = [
        jaxreg.bootstrap(jaxreg.fit(Linear(family=Huber()), X, y), 999, seed=0)
        for y in (Y, Y + 1e4 * (np.arange(100) == 50))
    ]
    assert boots[1].scheme == "sieve"
    assert_allclose(boots[1].stderr, boots[0].stderr, rtol=0.3)


@pytest.mark.extended
def test_a_series_of_counts_gets_blocks(rng):
    fit = jaxreg.fit(Linear(family=Poisson()), X, rng.poisson(np.exp(2 + 0.5 * Y)))
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    assert (boot.scheme, boot.method) == ("block", "widened")
    assert (np.diff(boot.interval()) > 0.999 * np.diff(fit.interval())).all()
    with pytest.raises(ValueError, match="cannot make responses"):
        jaxreg.bootstrap(fit, scheme="sieve")


@pytest.mark.extended
def test_widening_does_not_extrapolate_the_asymmetry_of_a_bound():
    def decay(x, height, rate, offset):
        return offset + height * jnp.exp(-rate * x)

    x = np.linspace(1, 10, 60)
    y = 5 * np.exp(-0.4 * x) - 0.2 + 0.05 * draw_autoregression(np.random.default_rng(1), [0.9], 60)
    fit = jaxreg.fit(jaxreg.Curve(decay, start=[4, 0.3, 0.1], bounds={"offset": (0, None)}), x, y)
    boot = jaxreg.bootstrap(fit, 199, scheme="sieve", seed=0)
    assert fit["offset"] == 0
    assert_allclose(boot.interval()[-1], fit.interval()[-1], rtol=0.1)
    widths = [np.diff(result.predict([9]).confidence_band()) for result in (boot, fit)]
    assert widths[0] < 7 * widths[1]


@pytest.mark.extended
def test_peaks_of_a_spectrum_have_finite_areas_although_some_refits_fail(reference):
    spectrum = reference("ethanol/ethanol_IR.csv").to_numpy()
    x, y = spectrum[(spectrum[:, 0] > 2650) & (spectrum[:, 0] < 3150)].T

    def evaluate_peaks(x, h0, c0, w0, h1, c1, w1, h2, c2, w2):
        peaks = (h0, c0, w0), (h1, c1, w1), (h2, c2, w2)
        return sum(h * jnp.exp(-0.5 * ((x - c) / w) ** 2) for h, c, w in peaks)

    def compute_areas(p):
        return [p[f"h{index}"] * abs(p[f"w{index}"]) for index in range(3)]

    start = [0.4, 2900, 30, 0.1, 2955, 12, 0.6, 2985, 20]
    fit = jaxreg.fit(jaxreg.Curve(evaluate_peaks, start), x, y)
    boot = jaxreg.bootstrap(fit, 499, seed=0)
    areas = compute_areas(dict(zip(fit.names, fit.params, strict=True)))
    lower, upper = boot.derive(compute_areas).interval().T
    assert boot.scheme == "sieve"
    assert np.isfinite([lower, upper]).all()
    assert ((lower < areas) & (areas < upper)).all()
