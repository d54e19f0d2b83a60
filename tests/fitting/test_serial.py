"""The diagnosis of serial correlation, and the hac covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import toeplitz
from statsmodels.tsa.arima_process import arma_acf

import jaxreg
from jaxreg import Linear
from jaxreg.families import Gamma, Huber, Poisson
from jaxreg.numerics.autoregression import compute_partials
from jaxreg.numerics.matrix_maximum import compute_matrix_maximum
from jaxreg.numerics.serial_filter import SerialFilter
from jaxreg.solvers.serial_screen import compute_lag_correlations
from tests.helpers import draw_autoregression, make_design


def compute_true_errors(x, coefficients, row_sd=1):
    correlations = toeplitz(arma_acf([1, *np.negative(coefficients)], [1], len(x)))
    loadings = np.linalg.pinv(make_design(x)) * row_sd
    return np.sqrt(np.diag(loadings @ correlations @ loadings.T))


@pytest.mark.parametrize("repeat_count", [1, 70])
def test_filter_is_the_cholesky_factor_of_each_correlation_matrix(rng, repeat_count):
    coefficients = np.tile([[0.5, 0.3, -0.2], [0.9, 0, 0]], (repeat_count, 1))
    serial_filter = SerialFilter(compute_partials(coefficients), 9)
    values = rng.normal(size=(len(coefficients), 4, 9))
    factors = np.linalg.cholesky([toeplitz(arma_acf([1, *-row], [1], 9)) for row in coefficients])
    assert_allclose(serial_filter.apply_factor(values), values @ factors.mT)
    assert_allclose(serial_filter.apply_transpose(values), values @ factors)


def test_matrix_maximum_bounds_both_matrices_in_any_basis(rng):
    basis = rng.normal(size=(3, 3))
    first, second, expected = (
        (basis * variances @ basis.T)[None] for variances in ([1, 5, 0], [2, 3, 0], [2, 5, 0])
    )
    assert_allclose(compute_matrix_maximum(first, second), expected, atol=1e-9)


def test_screen_skips_unused_rows_on_the_host_and_the_device(rng):
    is_used = rng.random(30) > 0.3
    q = np.linalg.qr(make_design(np.arange(30.0)) * is_used[:, None])[0].T
    residuals = rng.normal(size=30) * is_used
    kept = residuals[is_used]
    hat = (q.T @ q)[np.ix_(is_used, is_used)]
    expected = [
        kept[lag:] @ kept[:-lag] / (kept @ kept) + np.trace(hat, lag) / (len(kept) - 2)
        for lag in (1, 2)
    ]
    arguments = q, (q**2).sum(axis=0), residuals, is_used, True
    assert_allclose(compute_lag_correlations(*arguments), expected)
    with jax.enable_x64(True):
        assert_allclose(jax.jit(compute_lag_correlations, static_argnums=4)(*arguments), expected)


@pytest.mark.parametrize("row_count", [20, 30, 100])
def test_independent_noise_is_flagged_at_the_nominal_rate(row_count, rng):
    fits = jaxreg.fit_many(Linear(), np.arange(row_count), rng.normal(size=(4000, row_count)))
    assert_allclose((fits.covariance_kind == "hac").mean(), 0.05, atol=4 * 0.0035)


@pytest.mark.parametrize(
    ("row_count", "coefficients", "minimum"),
    [(30, [0.5], 0.88), (30, [0.8], 0.88), (100, [0.8], 0.92), (150, [0.1, 0.6], 0.92)],
)
def test_default_interval_covers_a_trend(row_count, coefficients, minimum, rng):
    x = np.linspace(-1, 1, row_count)
    limits = jaxreg.fit_many(
        Linear(), x, draw_autoregression(rng, coefficients, (3000, row_count))
    ).interval()
    assert ((limits[..., 0] < 0) & (limits[..., 1] > 0)).mean(axis=0).min() > minimum
    ideal_widths = 2 * 1.96 * compute_true_errors(x, coefficients)
    assert (np.median(np.diff(limits)[..., 0], axis=0) < 1.6 * ideal_widths).all()


@pytest.mark.parametrize("coefficients", [[0.7], [0.1, 0.5], [1.0, -0.4]])
@pytest.mark.parametrize("is_uneven", [False, True])
def test_hac_is_consistent(coefficients, is_uneven, rng):
    x = draw_autoregression(rng, [0.6], 1000)
    row_sd = 0.3 + np.abs(x) if is_uneven else 1
    fits = jaxreg.fit_many(Linear(), x, row_sd * draw_autoregression(rng, coefficients, (50, 1000)))
    expected = compute_true_errors(x, coefficients, row_sd)
    # A single error varies by up to 15%, so their median varies by 3%.
    assert_allclose(np.median(fits.stderr, axis=0), expected, rtol=0.1)


def test_hac_never_narrows_an_interval(rng):
    x = rng.lognormal(size=(300, 40, 2))
    y = x[..., 0] ** rng.integers(2, size=(300, 1)) * draw_autoregression(rng, [-0.3], (300, 40))
    fits = jaxreg.fit_many(Linear(), x, y)
    assert {"classical", "hc3"} <= set(fits.covariance_kind)
    assert (np.diff(fits.interval(covariance="hac")) > np.diff(fits.interval()) * (1 - 1e-9)).all()


def test_correlation_that_changes_no_variance_is_ignored(rng):
    x = (-1.0) ** np.arange(200) * rng.uniform(1, 2, 200) * (np.arange(200) % 3 == 0)
    table = {"x": x, "y": draw_autoregression(rng, [0.7], 200)}
    assert jaxreg.fit(Linear("y ~ x"), data=table).covariance_kind == "hac"
    assert jaxreg.fit(Linear("y ~ x - 1"), data=table).covariance_kind != "hac"


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("category_count", [1, 2, 8])
@pytest.mark.parametrize("digits", [0, 9])
def test_rows_that_are_sorted_by_y_keep_their_intervals(direction, category_count, digits, rng):
    x = rng.normal(size=240)
    y = np.round(3 * (x + rng.normal(size=240)), digits)
    order = np.lexsort([direction * y, np.arange(240) % category_count])
    expected = jaxreg.fit(Linear(), x, y)
    assert expected.covariance_kind != "hac"
    assert_allclose(jaxreg.fit(Linear(), x[order], y[order]).interval(), expected.interval())


def test_order_counts_for_a_series_that_only_rises_or_that_drifts(rng):
    rising = rng.exponential(size=100).cumsum()
    assert jaxreg.fit(Linear(), np.arange(100), rising).covariance_kind == "hac"
    drifting = rng.normal(1.3, 1, 100).cumsum()
    assert jaxreg.fit(Linear(), rng.normal(size=100), drifting).covariance_kind == "hac"


def test_an_exact_fit_shows_no_correlation():
    x = np.linspace(0, 1, 200)
    assert jaxreg.fit(Linear(), x, 0.1 + 0.3 * x).covariance_kind != "hac"
    assert_array_equal(jaxreg.fit(Linear(), x, 0 * x, covariance="hac").stderr, 0)


def test_sigma_and_groups_turn_the_test_off(rng):
    x = np.arange(60)
    y = draw_autoregression(rng, [0.9], 60)
    assert "hac errors (serial correlation" in repr(jaxreg.fit(Linear(), x, y))
    assert jaxreg.fit(Linear(), x, y, sigma=1).covariance_kind == "classical"
    grouped = jaxreg.fit(Linear(), x, y, groups=x // 6)
    assert grouped.covariance_kind == "cr2"
    with pytest.raises(ValueError, match="one series"):
        grouped.interval(covariance="hac")


def test_hac_does_not_depend_on_units(rng):
    x = np.linspace(0, 1, 120)
    y = np.exp(2 * x) * draw_autoregression(rng, [0.7], 120)
    fit = jaxreg.fit(Linear(), x, y)
    assert "serial" in repr(fit) and "uneven" in repr(fit)
    rescaled = jaxreg.fit(Linear(), 1e6 - 1e3 * x, 1e-30 * (y + 50))
    assert_allclose(-1e33 * rescaled.interval()[1, ::-1], fit.interval()[1], rtol=1e-6)


def test_each_data_set_of_a_stack_with_missing_rows_gets_its_own_interval(rng):
    x = np.linspace(0, 1, 80)
    y = np.exp(rng.integers(3, size=(12, 1)) * x) * draw_autoregression(rng, [0.4, 0.2], (12, 80))
    y[rng.random(y.shape) < 0.1] = np.nan
    y[0, 1:] = np.nan
    fits = jaxreg.fit_many(Linear(), x, y, missing="drop")
    expected = [jaxreg.fit(Linear(), x, row, missing="drop").interval() for row in y[1:]]
    assert_allclose(fits.interval()[1:], expected, rtol=1e-8)
    assert np.isnan(fits.interval(covariance="hac")[0]).all()


@pytest.mark.extended
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_large_stack_of_curves_gets_the_diagnosis_of_single_fits(has_gaps, rng):
    x = np.linspace(0, 3, 40)
    y = np.exp(-x) + 0.05 * draw_autoregression(rng, [0.3], (1000, 40))
    y[has_gaps & (rng.random(y.shape) < 0.1)] = np.nan
    model = jaxreg.Curve(lambda x, a, rate: a * jnp.exp(-rate * x), [1, 1])
    large, small = (jaxreg.fit_many(model, x, rows, missing="drop") for rows in (y, y[:200]))
    assert_array_equal(large.covariance_kind[:200], small.covariance_kind)
    assert_allclose(large.interval()[:200], small.interval(), rtol=1e-5)


@pytest.mark.extended
@pytest.mark.parametrize("family", [Huber(), Poisson()])
def test_default_interval_covers_for_other_families(family, rng):
    noise = draw_autoregression(rng, [0.7], (600, 200))
    y = rng.poisson(np.exp(2 + 0.4 * noise)) if family == Poisson() else noise
    limits = jaxreg.fit_many(Linear(family=family), np.linspace(-1, 1, 200), y).interval()[:, 1]
    assert 0.91 < ((limits[:, 0] < 0) & (limits[:, 1] > 0)).mean() < 0.985


@pytest.mark.extended
@pytest.mark.parametrize("model", [Linear(noise=jaxreg.noise.Power(2)), Linear(family=Gamma())])
def test_serial_evidence_in_rescaled_residuals_does_not_depend_on_the_unit_of_y(model):
    x = np.linspace(1, 2, 60)
    y = x * np.exp(0.05 * draw_autoregression(np.random.default_rng(0), [0.7], 60))
    kinds = [jaxreg.fit(model, x, unit * y).covariance_kind for unit in (1, 1e16)]
    assert kinds == ["hac", "hac"]


def test_bands_stay_bounded_where_many_smooth_terms_absorb_the_noise(rng):
    x = np.linspace(-1, 1, 100)
    factor = np.linalg.cholesky(toeplitz(0.8 ** np.arange(len(x))))
    fits = jaxreg.fit_many(jaxreg.Polynomial(8), x, rng.normal(size=(400, len(x))) @ factor.T)
    lower, upper = np.moveaxis(fits.predict(x[5::10]).confidence_band(), -1, 0)
    q = np.linalg.qr(np.vander(x, 9))[0]
    true_sd = np.linalg.norm(q[5::10] @ q.T @ factor, axis=1)
    width_ratios = np.mean((upper - lower) / (2 * 1.96 * true_sd), axis=1)
    assert np.quantile(width_ratios, 0.98) < 3
    assert np.mean((lower < 0) & (upper > 0)) > 0.87
