"""`bootstrap_test`."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.signal
import scipy.special
import scipy.stats
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import bootstrap_test, families
from tests.hypothesis.helpers import (
    DECAY,
    build_design,
    compute_wild_p_value,
    make_decay,
    make_table,
)

MODEL = jaxreg.Linear("y ~ x + z")
WEBB = np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel()
extended = pytest.mark.extended


def list_patterns(values, count):
    return np.array(list(itertools.product(values, repeat=count)))


def assert_within_monte_carlo_error(test, expected):
    assert abs(test.p_value - expected) < 4 * np.sqrt(expected * (1 - expected) / test.n_resamples)


@pytest.mark.parametrize(
    ("group_count", "values", "hypothesis", "matrix", "right_sides"),
    [
        (8, [-1, 1], "x - z = 0.1", [[0, 1, -1]], [0.1]),
        (8, [-1, 1], "x = 0.1, z = 0", [[0, 1, 0], [0, 0, 1]], [0.1, 0]),
        pytest.param(4, WEBB, "x = 0", [[0, 1, 0]], [0], marks=extended),
    ],
)
def test_few_groups_are_enumerated(group_count, values, hypothesis, matrix, right_sides):
    table = make_table(group_count=group_count)
    patterns = list_patterns(values, group_count)
    design = build_design(table, "x", "z")
    y, groups = table["y"].to_numpy(), table["firm"].to_numpy()
    test = bootstrap_test(jaxreg.fit(MODEL, data=table, groups="firm"), hypothesis)
    assert test.is_enumerated and test.n_resamples == len(patterns) // 2
    assert test.p_value == compute_wild_p_value(design, y, matrix, right_sides, patterns, groups)
    reference = smf.ols("y ~ x + z", table).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(test.statistic, reference.f_test(hypothesis).fvalue, rtol=1e-10)


@extended
def test_six_groups_mix_signs_and_webb_values():
    table = make_table(30, group_count=6)
    data = build_design(table, "x", "z"), table["y"].to_numpy(), [0, 1, 0]

    def compute_p_value(value):
        signs, webb = (
            compute_wild_p_value(*data, [value], list_patterns(values, 6), table["firm"].to_numpy())
            for values in ([-1, 1], WEBB)
        )
        return (2 * signs + webb) / 3

    test = bootstrap_test(jaxreg.fit(MODEL, data=table, groups="firm"), "x = 0")
    assert_allclose(test.p_value, compute_p_value(0), rtol=1e-12)
    upper = test.interval()[1]
    assert compute_p_value(upper + 1e-6) <= 0.05 < compute_p_value(upper - 1e-6)


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_interval_ends_where_refitting_starts_to_reject(level):
    table = make_table()
    fit = jaxreg.fit(MODEL, data=table, groups="firm", weights=1 + table["z"] ** 2)
    roots = np.sqrt(1 + table["z"].to_numpy() ** 2)
    data = build_design(table, "x", "z") * roots[:, None], table["y"].to_numpy() * roots
    limits = bootstrap_test(fit, "2 * x = 0").interval(level)
    patterns = list_patterns([-1, 1], 8)
    for limit, step in zip(limits, [-1e-7, 1e-7], strict=True):
        inside, outside = (
            compute_wild_p_value(*data, [0, 2, 0], [value], patterns, table["firm"].to_numpy())
            for value in (limit - step, limit + step)
        )
        assert outside <= 1 - level < inside


def test_ties_bound_the_p_value_of_a_remote_null():
    test = bootstrap_test(jaxreg.fit(MODEL, data=make_table(), groups="firm"), "x = 1e6")
    assert test.p_value == 1 / 128
    assert_array_equal(test.interval(0.999), [-np.inf, np.inf])


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=extended)])
def test_wild_test_of_rows_matches_refitting(count):
    table = make_table(11)
    test = bootstrap_test(jaxreg.fit(MODEL, data=table), ["x", "z"][:count], scheme="wild")
    data = build_design(table, "x", "z"), table["y"].to_numpy()
    matrix = np.eye(3)[1 : 1 + count]
    patterns = list_patterns([-1, 1], 11)
    assert test.p_value == compute_wild_p_value(*data, matrix, np.zeros(count), patterns)


@extended
@pytest.mark.parametrize("multipliers", ["rademacher", "webb"])
def test_random_multipliers_match_refitting(multipliers):
    table = make_table(group_count=20)
    fit = jaxreg.fit(MODEL, data=table, groups="firm")
    test = bootstrap_test(fit, "x = 0", seed=0, multipliers=multipliers)
    values = WEBB if multipliers == "webb" else [-1, 1]
    patterns = np.random.default_rng(0).choice(values, (50_000, 20))
    data = build_design(table, "x", "z"), table["y"].to_numpy()
    expected = compute_wild_p_value(*data, [0, 1, 0], [0], patterns, table["firm"].to_numpy())
    assert_within_monte_carlo_error(test, expected)
    repeated = bootstrap_test(fit, "x = 0", seed=0, multipliers=multipliers, batch_size=37)
    assert repeated.p_value == test.p_value


@extended
@pytest.mark.parametrize("settings", [{}, {"sigma": 1.2}])
def test_parametric_test_of_least_squares_tends_to_the_exact_one(settings):
    fit = jaxreg.fit(MODEL, data=make_table(9), covariance="classical", **settings)
    for hypothesis in ("x = 0, z = 0", "x = 0"):
        test = bootstrap_test(fit, hypothesis, 99_999, scheme="parametric", seed=0)
        assert_within_monte_carlo_error(test, fit.wald_test(hypothesis).p_value)
    assert_allclose(test.interval(), fit.interval()[1], atol=0.05 * fit.stderr[1])


@extended
def test_each_data_set_of_a_stack_gets_its_own_scheme_and_draws():
    rng = np.random.default_rng(1)
    x = np.linspace(0, 1, 40)
    y = rng.normal(size=(4, 40))
    y[1] = y[1].cumsum()
    y[2] = np.nan
    fits = jaxreg.fit_many(jaxreg.Linear(), x, y, missing="drop")
    test = bootstrap_test(fits, "x = 0", 999, seed=np.arange(4))
    assert test.scheme[[0, 1]].tolist() == ["wild", "sieve"] and np.isnan(test.p_value[2])
    for index in (0, 1, 3):
        alone = bootstrap_test(jaxreg.fit(jaxreg.Linear(), x, y[index]), "x = 0", 999, seed=index)
        assert test.p_value[index] == alone.p_value
        assert_allclose(test.interval()[index], alone.interval(), rtol=1e-7)


@extended
def test_large_effect_in_a_small_category_is_detected():
    is_treated = np.arange(40) % 10 == 0
    y = 5 * is_treated + np.random.default_rng(3).normal(size=40)
    fit = jaxreg.fit(jaxreg.Linear(), 1.0 * is_treated, y)
    test = bootstrap_test(fit, "x = 0", seed=0)
    assert fit.covariance_kind == "classical" and test.p_value < 0.001


def test_result_does_not_depend_on_units():
    table = make_table()
    rescaled = table.assign(x=1e6 + 1e3 * table["x"], y=1e-30 * table["y"])
    test, other = (
        bootstrap_test(jaxreg.fit(MODEL, data=data, groups="firm"), "x = 0")
        for data in (table, rescaled)
    )
    assert other.p_value == test.p_value
    assert_allclose(other.interval() * 1e33, test.interval(), rtol=1e-7)


@extended
def test_poisson_test_matches_the_exact_distribution_of_the_likelihood_ratio():
    def compute_ratio(first, second):
        mean = (first + second) / 2
        return 2 * sum(scipy.special.kl_div(total, mean) for total in (first, second))

    y = np.array([1, 0, 2, 1, 0, 1, 2, 1, 3, 2, 1, 2])
    fit = jaxreg.fit(jaxreg.Linear(family=families.Poisson()), np.arange(12) // 6, y)
    totals = np.mgrid[:60, :60]
    is_extreme = compute_ratio(*totals) >= compute_ratio(5, 11) - 1e-9
    expected = scipy.stats.poisson.pmf(totals, 8).prod(axis=0)[is_extreme].sum()
    test = bootstrap_test(fit, "x = 0", seed=0)
    assert test.scheme == "parametric" and test.df == 1
    assert_allclose(test.statistic, compute_ratio(5, 11), rtol=1e-8)
    assert_within_monte_carlo_error(test, expected)
    for limit in test.interval(0.9):
        assert abs(bootstrap_test(fit, {"x": limit}, seed=0).p_value - 0.1) < 0.015


@extended
def test_curve_is_fitted_under_a_restriction_of_two_parameters():
    t, y = make_decay()
    functions = (
        lambda t, k, c: 3 * k * np.exp(-k * t) + c,
        lambda t, a, k, c: a * np.exp(-k * t) + c,
    )
    rss = [np.sum((y - f(t, *scipy.optimize.curve_fit(f, t, y)[0])) ** 2) for f in functions]
    statistic = (rss[0] - rss[1]) / (rss[1] / 27)
    test = bootstrap_test(
        jaxreg.fit(DECAY, t, y), "a = 3 * rate", 1999, scheme="parametric", seed=0
    )
    assert_allclose(test.statistic, statistic, rtol=1e-5)
    assert_within_monte_carlo_error(test, scipy.stats.f.sf(statistic, 1, 27))


@extended
@pytest.mark.parametrize("name", ["rate", "count"])
def test_interval_of_a_nonlinear_model_inverts_its_wild_test(name):
    fit = jaxreg.fit(DECAY, *make_decay())
    if name == "count":
        model = jaxreg.Linear("count ~ x", family=families.Poisson())
        fit = jaxreg.fit(model, data=make_table(), groups="firm")
    parameter = fit.names[1]
    settings = {"seed": 0, "scheme": "wild" if name == "rate" else "auto"}
    limits = bootstrap_test(fit, [parameter], **settings).interval()
    for limit, step in zip(limits, [-1e-5, 1e-5], strict=True):
        inside, outside = (
            bootstrap_test(fit, {parameter: value}, **settings).p_value
            for value in (limit - step, limit + step)
        )
        assert outside <= 0.05 < inside


@pytest.mark.parametrize(
    ("hypothesis", "settings", "message"),
    [
        ("x = 0", {"scheme": "cluster"}, "cannot impose the null. Use 'wild_cluster'"),
        ("x = 0", {"scheme": "wild"}, "break up"),
        ("x = 0", {"multipliers": "mammen"}, "`multipliers` must be"),
        ("x = 0", {"n_resamples": 0}, "`n_resamples`"),
        ("x = 0", {"n_resamples": 2**30}, "above the limit"),
        ("w = 0", {}, "not a parameter"),
    ],
)
def test_invalid_arguments_raise(hypothesis, settings, message):
    with pytest.raises(ValueError, match=message):
        bootstrap_test(jaxreg.fit(MODEL, data=make_table(), groups="firm"), hypothesis, **settings)


def test_interval_of_several_restrictions_raises():
    test = bootstrap_test(jaxreg.fit(MODEL, data=make_table(), groups="firm"), "x, z")
    with pytest.raises(ValueError, match="one restriction"):
        test.interval()


def test_results_are_saved_and_pickled_whole(tmp_path):
    fit = jaxreg.fit(MODEL, data=make_table(), groups="firm")
    for test in (fit.wald_test("x, z"), bootstrap_test(fit, "x = 0", seed=3)):
        jaxreg.save(test, tmp_path / "test.npz")
        for copy in (jaxreg.load(tmp_path / "test.npz"), pickle.loads(pickle.dumps(test))):
            assert repr(copy) == repr(test)
            assert (copy.statistic, copy.df, copy.p_value) == (
                test.statistic,
                test.df,
                test.p_value,
            )
    loaded = jaxreg.load(tmp_path / "test.npz")
    with pytest.raises(ValueError, match="fit=fit"):
        loaded.interval(0.8)
    assert_array_equal(loaded.interval(), test.interval())
    assert_array_equal(
        jaxreg.load(tmp_path / "test.npz", fit=fit).interval(0.8), copy.interval(0.8)
    )


@extended
def test_restriction_across_the_levels_of_a_global_fit_equals_sharing():
    settings = {"data": jaxreg.datasets.puromycin(), "by": "state", "covariance": "classical"}
    shared, separate = (
        jaxreg.fit(jaxreg.curves.michaelis_menten(), "conc", "rate", shared=names, **settings)
        for names in (["km"], [])
    )
    expected = jaxreg.likelihood_ratio_test(shared, separate)
    test = bootstrap_test(separate, "km[treated] = km[untreated]", 999, scheme="parametric", seed=0)
    assert_allclose(test.statistic, expected.statistic, rtol=1e-6)
    assert_within_monte_carlo_error(test, expected.p_value)


@extended
def test_size_holds_on_a_short_series_whose_correlation_the_diagnosis_can_miss():
    t = np.linspace(-1, 1, 40)
    innovations = np.random.default_rng(3).normal(size=(2000, 140))
    y = scipy.signal.lfilter([1], [1, -0.5], innovations)[:, 100:]
    fits = jaxreg.fit_many(jaxreg.Polynomial(2), t, y)
    size = np.mean(bootstrap_test(fits, fits.names[1:], 199, seed=0).p_value <= 0.05)
    # Three Monte Carlo standard errors.
    assert abs(size - 0.05) < 0.015
