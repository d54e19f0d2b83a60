"""The default covariance, and the kinds that have their own degrees of freedom."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from jaxreg import Linear
from jaxreg.estimates import satterthwaite
from jaxreg.families import Poisson
from tests.helpers import make_design, make_regression_data


def compute_dense_errors(design, y, groups, power, contrasts):
    """Return Bell and McCaffrey's errors and df from n-by-n matrices, and each unit's score."""
    bread = np.linalg.inv(design.T @ design)
    residual_maker = np.eye(len(y)) - design @ bread @ design.T
    loadings = contrasts @ bread @ design.T
    vectors = []
    for group in np.unique(groups):
        rows = groups == group
        values, basis = np.linalg.eigh(residual_maker[np.ix_(rows, rows)])
        inflation = basis * np.where(values > 1e-9, values, np.inf) ** -power @ basis.T
        vectors.append(loadings[:, rows] @ inflation @ residual_maker[rows])
    vectors = np.stack(vectors, axis=1)
    scores = vectors @ y
    eigenvalues = np.linalg.eigvalsh(vectors @ vectors.mT)
    df = eigenvalues.sum(axis=1) ** 2 / (eigenvalues**2).sum(axis=1)
    return np.linalg.norm(scores, axis=1), df, scores


def get_half_widths(limits):
    return (limits[..., 1] - limits[..., 0]) / 2


def make_uneven_data(rng, shape):
    x = rng.lognormal(size=shape)
    return x, 1 + 2 * x + x * rng.normal(size=shape)


def measure_coverage(limits, truth):
    return ((limits[..., 0] < truth) & (truth < limits[..., 1])).mean(axis=0)


@pytest.mark.parametrize(("kind", "power"), [("cr2", 0.5), ("cr3", 1)])
@pytest.mark.parametrize("seed", range(3))
def test_cluster_kinds_match_dense_formulas(kind, power, seed):
    rng = np.random.default_rng(seed)
    x, y = make_regression_data(50, 2, seed)
    groups = np.unique(rng.geometric(0.15, 50), return_inverse=True)[1]
    fit = jaxreg.fit(Linear(), x, y, groups=groups, covariance=kind)
    # Fewer and more points than there are pairs of parameters take different routes.
    points = rng.normal(size=(9, 2))
    for contrasts, limits in (
        (np.eye(3), fit.interval()),
        (make_design(points), fit.predict(points).confidence_band()),
    ):
        errors, df, _ = compute_dense_errors(make_design(x), y, groups, power, contrasts)
        assert_allclose(get_half_widths(limits), stats.t.ppf(0.975, df) * errors, rtol=1e-9)


def test_bound_on_df_is_below_the_exact_value_and_near_it(rng, monkeypatch):
    x, y = make_regression_data(200)
    groups = np.arange(200) // 5
    exact = jaxreg.fit(Linear(), x, y, groups=groups).interval()
    monkeypatch.setattr(satterthwaite, "_MAX_OPERATIONS", 0)
    ratios = get_half_widths(jaxreg.fit(Linear(), x, y, groups=groups).interval())
    ratios /= get_half_widths(exact)
    assert ((ratios > 1) & (ratios < 1.06)).all()


def test_effects_nested_in_groups_cost_no_degrees_of_freedom(rng):
    person = np.arange(40).repeat(2)
    table = {"person": person, "x": rng.normal(size=80), "y": rng.normal(size=80) + person}
    fit = jaxreg.fit(Linear("y ~ x + C(person)"), data=table, groups="person")
    differences = sm.OLS(*(np.diff(table[name])[::2] for name in "yx")).fit()
    assert fit.covariance_kind == "cr2"
    assert_allclose(fit.stderr[fit.names.index("x")], differences.HC2_se[0])


def test_two_treated_groups_are_covered(rng):
    groups = np.arange(20).repeat(5)
    y = rng.normal(size=(2000, 20))[:, groups] + rng.normal(size=(2000, 100))
    fits = jaxreg.fit_many(Linear(), 1.0 * (groups < 2), y, groups=groups)
    assert measure_coverage(fits.interval()[:, 1], 0) > 0.92
    assert measure_coverage(fits.interval(covariance="cluster")[:, 1], 0) < 0.8


def test_uneven_noise_gets_hc3_with_satterthwaite_df(rng):
    # In this order, the rows show no serial correlation.
    x, y = rng.permutation(make_uneven_data(rng, 60), axis=1)
    fit = jaxreg.fit(Linear(), x, y)
    errors, df, scores = compute_dense_errors(make_design(x), y, np.arange(60), 1, np.eye(2))
    df = np.minimum(df, 3 * errors**4 / (scores**4).sum(axis=1))
    assert fit.covariance_kind == "hc3"
    assert "hc3 errors (uneven noise, p" in fit.summary().attrs["title"]
    assert_allclose(fit.covariance(), sm.OLS(y, make_design(x)).fit().cov_HC3)
    assert_allclose(get_half_widths(fit.interval()), stats.t.ppf(0.975, df) * errors)
    assert_allclose(fit.summary()["p_value"], 2 * stats.t.sf(abs(fit.params) / errors, df))


@pytest.mark.parametrize(("n", "minimum"), [(15, 0.85), (40, 0.92), (200, 0.92)])
def test_default_interval_covers_under_uneven_noise(rng, n, minimum):
    fits = jaxreg.fit_many(Linear(), *make_uneven_data(rng, (1500, n)))
    assert (measure_coverage(fits.interval(), [1, 2]) > minimum).all()
    assert measure_coverage(fits.interval(covariance="classical"), [1, 2])[1] < 0.65


@pytest.mark.parametrize(("n", "d"), [(15, 1), (40, 1), (40, 5), (200, 2)])
def test_most_clean_fits_keep_the_classical_numbers(rng, n, d):
    x = rng.normal(size=(2000, n, d))
    fits = jaxreg.fit_many(Linear(), x, x.sum(axis=-1) + rng.normal(size=(2000, n)))
    is_classical = fits.covariance_kind == "classical"
    assert is_classical.mean() > 0.7
    expected = fits.interval(covariance="classical")
    assert_array_equal(fits.interval()[is_classical], expected[is_classical])


def test_choice_depends_on_no_unit_origin_column_order_or_stack(rng):
    x = rng.normal(size=(40, 30, 2))
    y = x.sum(axis=-1) + np.exp(x[..., 0] / 4) * rng.normal(size=(40, 30))
    fits = jaxreg.fit_many(Linear(), x, y)
    assert {"classical", "hc3"} <= set(fits.covariance_kind)
    mapped = jaxreg.fit_many(Linear(), x[..., ::-1] * [-1e3, 1e-3] + [1e7, 5], 1e4 - 7 * y)
    assert_array_equal(mapped.covariance_kind, fits.covariance_kind)
    for index in range(8):
        assert_allclose(jaxreg.fit(Linear(), x[index], y[index]).interval(), fits.interval()[index])
        assert fits[index].covariance_kind == fits.covariance_kind[index]


def test_a_noisy_rare_category_is_found_among_many_rows(rng):
    x = np.zeros(50_000)
    x[rng.choice(50_000, 8, replace=False)] = 1
    y = rng.normal(size=50_000) * (1 + 5 * x)
    limits = jaxreg.fit(Linear(), x, y).interval()[1]
    # HC3 exceeds Welch's variance by n / (n - 1), and has at most his degrees of freedom.
    welch = stats.ttest_ind(y[x == 1], y[x == 0], equal_var=False).confidence_interval()
    assert 1 < np.ptp(limits) / np.ptp(welch) < 1.3


def test_a_row_of_leverage_one_leaves_the_default_finite(rng):
    x, y = make_uneven_data(rng, 60)
    fit = jaxreg.fit(Linear(), np.column_stack([x, np.arange(60) == 0]), y)
    assert fit.covariance_kind == "hc3"
    assert_allclose(fit.stderr[:2], sm.OLS(y[1:], make_design(x[1:])).fit().HC3_se)
    assert np.isfinite(fit.interval()).all()


def test_known_sigma_stays_absolute(rng):
    x, y = make_uneven_data(rng, 60)
    fit = jaxreg.fit(Linear(), x, y, sigma=1)
    assert fit.covariance_kind == "classical"
    assert_allclose(fit.covariance(), np.linalg.inv(make_design(x).T @ make_design(x)))


def test_overdispersed_counts_are_covered(rng):
    x = rng.normal(size=40)
    y = rng.poisson(np.exp(2 + x / 2) * rng.gamma(4, 1 / 4, (400, 40)))
    fits = jaxreg.fit_many(Linear(family=Poisson()), x, y)
    assert (measure_coverage(fits.interval(), [2, 0.5]) > 0.92).all()
    assert "overdispersion" in fits[0].summary().attrs["title"]


def test_robust_profile_of_a_linear_curve_equals_its_wald_interval(rng):
    fit = jaxreg.fit(
        jaxreg.Curve(lambda x, a, b: a + jnp.multiply(b, x), [1, 1]), *make_uneven_data(rng, 40)
    )
    assert fit.covariance_kind == "hc3"
    assert_allclose(fit.interval(method="profile"), fit.interval(), rtol=1e-4)


def test_ridge_summary_has_no_p_values():
    summary = jaxreg.fit(Linear(ridge=5), *make_regression_data()).summary()
    assert list(summary) == ["estimate", "stderr", "lower", "upper"]


@pytest.mark.parametrize(
    ("kind", "message"), [("cr2", "needs groups"), ("robust", "`covariance`.*hc3")]
)
def test_unusable_kind_is_refused_by_the_fit(kind, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(Linear(), *make_regression_data(), covariance=kind)


def test_a_loaded_result_keeps_its_kind_and_intervals(rng, tmp_path):
    fit = jaxreg.fit(Linear(), *make_uneven_data(rng, 40))
    jaxreg.save(jaxreg.loo(fit), tmp_path / "loo.npz")
    loaded = jaxreg.load(tmp_path / "loo.npz").fit
    assert loaded.covariance_kind == "hc3"
    assert_array_equal(loaded.interval(0.9), fit.interval(0.9))


@pytest.mark.parametrize("seed", range(8))
def test_a_category_with_constant_y_gets_a_finite_robust_error(seed):
    levels = np.arange(60) % 3
    y = np.random.default_rng(seed).normal(size=60) * (levels > 0)
    fit = jaxreg.fit(Linear(), np.eye(3)[levels, 1:], y)
    assert fit.covariance_kind == "hc3"
    assert_allclose(fit.interval()[0], 0, atol=1e-7)


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_robust_degrees_of_freedom_do_not_depend_on_extreme_units(unit):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, 60)
    y = x * rng.normal(size=60)
    fit = jaxreg.fit(Linear(), x, y)
    assert fit.covariance_kind == "hc3"
    limits = jaxreg.fit(Linear(), x / unit, y * unit).interval()[1]
    assert_allclose(limits / unit**2, fit.interval()[1])
