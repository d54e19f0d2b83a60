"""Each scheme against brute-force refits, or against its theoretical distribution."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from arch.bootstrap import StationaryBootstrap, optimal_block_length
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear, Polynomial
from jaxreg.bootstrapping import scheme_selection
from jaxreg.bootstrapping.scheme_selection import select_dataset_schemes
from jaxreg.families import Binomial, Poisson
from tests.helpers import (
    METHODS,
    SCHEMES,
    fit_least_squares,
    make_design,
    make_groups,
    make_regression_data,
)

RESAMPLE_COUNT = 40_000


def assert_covariance(boot, expected):
    sd = np.sqrt(np.diag(expected))
    # A correlation from B draws has a standard error of about √(2/B) at most.
    scaled = (np.cov(boot.draws.T) - expected) / np.outer(sd, sd)
    assert np.abs(scaled).max() < 5 * np.sqrt(2 / RESAMPLE_COUNT)
    assert np.abs(boot.bias / sd).max() < 5 / np.sqrt(RESAMPLE_COUNT)


def fit_anscombe_four():
    return jaxreg.fit(Linear(), "x", "y", data=jaxreg.datasets.anscombe().query("dataset == 'IV'"))


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 3.0]), st.booleans())
def test_replayed_pairs_equal_brute_force_refits(seed, ridge, weighted):
    x, y = make_regression_data(seed=seed)
    rng = np.random.default_rng(seed)
    weights = np.where(weighted, rng.uniform(0.1, 2, 40), 1.0)
    indices = rng.integers(40, size=(20, 40))
    weights /= weights.mean()
    fit = jaxreg.fit(Linear(ridge=ridge), x, y, weights=weights)
    boot = jaxreg.bootstrap(fit, indices=indices)
    penalty = ridge * np.diag(np.cov(x.T, aweights=weights, ddof=0))
    for rows, draw, noise_sd in zip(indices, boot.draws, boot["noise_sd"], strict=True):
        assert_allclose(
            draw, fit_least_squares(x[rows], y[rows], weights[rows], penalty), atol=1e-11
        )
        rss = weights[rows] @ (y[rows] - make_design(x[rows]) @ draw) ** 2
        assert_allclose(noise_sd**2, rss / fit.df_residual)


@pytest.mark.parametrize(("n", "d"), [(4099, 3), (300, 20), (600, 130)])
def test_long_and_wide_designs_equal_brute_force_refits(rng, n, d):
    x, y = make_regression_data(n, d)
    indices = rng.integers(n, size=(3, n))
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), indices=indices, batch_size=3)
    assert_allclose(
        boot.draws, [fit_least_squares(x[rows], y[rows]) for rows in indices], atol=1e-10
    )


@pytest.mark.parametrize(("n", "d", "n_groups"), [(40, 2, 13), (3000, 40, 1500)])
def test_replayed_clusters_equal_brute_force_refits(rng, n, d, n_groups):
    x, y = make_regression_data(n, d)
    groups = rng.permutation(n) % n_groups
    indices = rng.integers(n_groups, size=(4, n_groups))
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y, groups=groups), indices=indices)
    for group_indices, draw, noise_sd in zip(indices, boot.draws, boot["noise_sd"], strict=True):
        rows = np.concatenate([np.flatnonzero(groups == g) for g in group_indices])
        assert_allclose(draw, fit_least_squares(x[rows], y[rows]), atol=1e-10)
        assert_allclose(noise_sd, np.std(y[rows] - make_design(x[rows]) @ draw, ddof=d + 1))


def test_nearly_singular_refits_are_accurate(rng):
    x = np.append(rng.normal(size=19) * 1e-7, 1)
    y = rng.normal(size=20)
    indices = rng.integers(20, size=(50, 20))
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), indices=indices)
    assert_allclose(boot["x"], [np.polyfit(x[rows], y[rows], 1)[0] for rows in indices], rtol=1e-6)


def test_residual_scheme_resamples_leverage_corrected_residuals(rng):
    x, y = make_regression_data()
    indices = rng.integers(40, size=(10, 40))
    hat = make_design(x) @ np.linalg.pinv(make_design(x))
    pool = (y - hat @ y) / np.sqrt(1 - np.diag(hat))
    pool -= pool.mean()
    fit = jaxreg.fit(Linear(), x, y)
    replayed = jaxreg.bootstrap(fit, scheme="residual", indices=indices)
    assert_allclose(
        replayed.draws, [fit_least_squares(x, hat @ y + pool[rows]) for rows in indices]
    )
    boot = jaxreg.bootstrap(fit, RESAMPLE_COUNT, scheme="residual", seed=0)
    assert_covariance(boot, pool.var() * np.linalg.inv(make_design(x).T @ make_design(x)))


@pytest.mark.parametrize("n_groups", [None, 6, 13])
def test_wild_schemes_have_the_leverage_corrected_sandwich_covariance(n_groups):
    x, y = make_regression_data()
    groups = np.arange(40) % (n_groups or 40)
    pseudoinverse = np.linalg.pinv(make_design(x))
    residual_matrix = np.eye(40) - make_design(x) @ pseudoinverse
    scores = []
    for in_group in groups == np.unique(groups)[:, None]:
        matrix_sqrt = scipy.linalg.sqrtm(residual_matrix[np.ix_(in_group, in_group)])
        scores.append(
            pseudoinverse[:, in_group]
            @ np.linalg.solve(matrix_sqrt, (residual_matrix @ y)[in_group])
        )
    fit = jaxreg.fit(Linear(), x, y, groups=groups if n_groups else None)
    boot = jaxreg.bootstrap(
        fit, RESAMPLE_COUNT, scheme="wild_cluster" if n_groups else "wild", seed=0
    )
    assert_covariance(boot, np.transpose(scores) @ scores)


@pytest.mark.parametrize(("n", "d", "ridge"), [(4, 2, 0), (40, 2, 0), (15, 2, 5), (6, 9, 2)])
def test_parametric_scheme_equals_simulating_every_row(rng, n, d, ridge):
    x, y = make_regression_data(n, d)
    fit = jaxreg.fit(Linear(ridge=ridge), x, y)
    boot = jaxreg.bootstrap(fit, RESAMPLE_COUNT, scheme="parametric", seed=0)
    smoother = np.column_stack(
        [fit_least_squares(x, unit, penalty=ridge * x.var(0)) for unit in np.eye(n)]
    )
    assert_covariance(boot, fit.noise_sd**2 * smoother @ smoother.T)
    noise = rng.normal(0, fit.noise_sd, (n, RESAMPLE_COUNT))
    sd = np.linalg.norm(noise - make_design(x) @ smoother @ noise, axis=0) / np.sqrt(
        fit.df_residual
    )
    assert scipy.stats.ks_2samp(boot["noise_sd"], sd).pvalue > 1e-3


@pytest.mark.parametrize("ridge", [0, 10])
def test_truth_sets_the_parameters_of_the_parametric_simulation(ridge):
    x, y = make_regression_data()
    truth = {"intercept": -4, "x0": 7, "x1": 0, "noise_sd": 0.1}
    boot = jaxreg.bootstrap(
        jaxreg.fit(Linear(ridge=ridge), x, y), RESAMPLE_COUNT, truth=truth, seed=0
    )
    expected = fit_least_squares(x, make_design(x) @ [-4, 7, 0], penalty=ridge * x.var(axis=0))
    assert_allclose(boot.bias, expected - [-4, 7, 0], atol=5 * boot.stderr.max() / 200)
    assert boot.scheme == "parametric" and "stated truth" in repr(boot)
    with pytest.raises(ValueError, match="leave out `truth`"):
        boot.interval(method="bca")


@pytest.mark.parametrize("scheme", ["pairs", "bayesian"])
def test_random_weights_match_numpy_distributions(rng, scheme):
    x, y = make_regression_data(n=13, d=1)
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), RESAMPLE_COUNT, scheme=scheme, seed=0)
    counts = rng.multinomial(13, np.ones(13) / 13, 5000)
    weights = counts if scheme == "pairs" else rng.dirichlet(np.ones(13), 5000)
    assert (
        scipy.stats.ks_2samp(boot["x"], [fit_least_squares(x, y, w)[1] for w in weights]).pvalue
        > 1e-3
    )


def test_stratified_resampling_preserves_stratum_sizes(rng):
    treated = np.arange(40) % 10 == 0
    y = rng.normal(size=40)
    boot = jaxreg.bootstrap(
        jaxreg.fit(Linear(), treated, y), RESAMPLE_COUNT, strata=treated, seed=0
    )
    control_variance = y[~treated].var() / 36
    treated_variance = y[treated].var() / 4
    assert boot.n_failed == 0
    assert_covariance(
        boot,
        np.array(
            [
                [control_variance, -control_variance],
                [-control_variance, control_variance + treated_variance],
            ]
        ),
    )


def test_block_scheme_matches_the_arch_package(rng):
    y = scipy.signal.lfilter([1], [1, -0.7], rng.normal(size=400))
    boot = jaxreg.bootstrap(
        jaxreg.fit(Polynomial(0), np.arange(400), y), RESAMPLE_COUNT, scheme="block", seed=0
    )
    assert_allclose(boot.block_length, optimal_block_length(y)["stationary"].item(), rtol=1e-9)
    expected = StationaryBootstrap(boot.block_length, y, seed=0).apply(np.mean, 5000)[:, 0]
    assert scipy.stats.ks_2samp(boot["intercept"], expected).pvalue > 1e-3


@pytest.mark.extended
@pytest.mark.parametrize("scheme", SCHEMES)
def test_ragged_stack_resamples_only_nonmissing_rows(scheme):
    x, y = make_regression_data(d=1)
    groups = make_groups(scheme)
    stack = np.array([y, np.where(np.arange(40) % 13 > 0, y, np.nan), y])
    fit = jaxreg.fit_many(Linear(), x.T, stack, groups=groups, missing="drop")
    boot = jaxreg.bootstrap(fit, 5000, scheme=scheme, seed=0)
    single_fit = jaxreg.fit(Linear(), x, stack[1], groups=groups, missing="drop")
    expected = jaxreg.bootstrap(single_fit, 5000, scheme=scheme, seed=1)
    for name in ("x", "noise_sd"):
        assert scipy.stats.ks_2samp(boot[name][1], expected[name]).pvalue > 1e-3
    # The first and last data sets are identical, but their resamples must be independent.
    assert abs(np.corrcoef(boot["x"][0], boot["x"][2])[0, 1]) < 5 / np.sqrt(5000)


def test_pairs_on_anscombe_four_marks_unidentified_slopes_as_failed():
    boot = jaxreg.bootstrap(fit_anscombe_four(), scheme="pairs", seed=0)
    assert_allclose(boot.n_failed / 9999, (10 / 11) ** 11, atol=4 * 0.48 / 100)
    assert_array_equal(np.isnan(boot["x"]), boot.status == jaxreg.Status.RANK_DEFICIENT)
    assert np.nanmin(boot["x"]) > 0.3 and np.nanmax(boot["x"]) < 0.7
    for method in METHODS:
        assert_array_equal(boot.interval(method=method), [[-np.inf, np.inf]] * 2)
    assert np.isfinite(boot.interval(method="percentile", failed="drop")).all()


def test_wild_rejects_a_row_of_leverage_one():
    with pytest.raises(ValueError, match=r"leverage 1 \(row 7\)"):
        jaxreg.bootstrap(fit_anscombe_four(), scheme="wild")


def test_wild_pooled_uses_pooled_residuals_only_for_the_row_of_leverage_one(tmp_path):
    x = np.column_stack([np.linspace(0.1, 2, 40), np.arange(40) == 5])
    y = x[:, 0] ** 3 * np.random.default_rng(1).normal(size=40)
    fit = jaxreg.fit(Linear(), x, y)
    pseudoinverse = np.linalg.pinv(make_design(x))
    hat = make_design(x) @ pseudoinverse
    other_rows = np.arange(40) != 5
    corrected_residuals = (y - hat @ y)[other_rows] / np.sqrt(1 - np.diag(hat)[other_rows])
    boot = jaxreg.bootstrap(fit, RESAMPLE_COUNT, seed=0)
    assert boot.scheme == "wild_pooled"
    assert_covariance(
        boot,
        pseudoinverse
        * np.insert(corrected_residuals**2, 5, corrected_residuals.var())
        @ pseudoinverse.T,
    )
    # Row 5 has leverage 1, so its refitted value equals its resampled response.
    sampled_noise = boot.draws @ make_design(x)[5] - y[5]
    assert_allclose(
        np.unique(sampled_noise.round(9)),
        np.sort(corrected_residuals - corrected_residuals.mean()),
        atol=1e-8,
    )

    boot = jaxreg.bootstrap(fit, 999, seed=0)
    jaxreg.save(boot, tmp_path / "boot.npz")
    loaded = jaxreg.load(tmp_path / "boot.npz", fit=fit)
    assert_allclose(loaded.interval(0.85), boot.interval(0.85))


def test_auto_does_not_studentize_when_a_high_leverage_residual_is_pooled(rng):
    x, y = make_regression_data()
    noisy_indicator = (np.arange(40) == 5) + 0.04 * rng.normal(size=40)
    fit = jaxreg.fit(Linear(), np.column_stack([x[:, 0], noisy_indicator]), y)
    assert 0.8 < jaxreg.loo(fit).leverage.max() < 0.99
    assert jaxreg.bootstrap(fit, 999, scheme="wild_pooled", seed=0).method == "calibrated"


@pytest.mark.parametrize("family", [Poisson(), Binomial()])
def test_wild_pooled_captures_count_overdispersion_with_a_row_of_leverage_one(family, rng):
    x = np.column_stack([np.linspace(-1, 1, 40), np.arange(40) == 5])
    y = np.where(x[:, 1], 20, rng.binomial(50, rng.beta(1.5, 3, 40)))
    fit = jaxreg.fit(Linear(family=family), x, y, covariance="classical", **{family.size_name: 50})
    boot = jaxreg.bootstrap(fit, 4000, seed=0)
    variances = fit.fitted * (1 - fit.fitted / 50) if isinstance(family, Binomial) else fit.fitted
    pseudoinverse = np.linalg.pinv(make_design(x) * np.sqrt(variances)[:, None]) / np.sqrt(
        variances
    )
    leverage = np.diag(make_design(x) @ pseudoinverse) * variances
    sandwich = np.sqrt(pseudoinverse[1] ** 2 @ (fit.residuals**2 / (1 - leverage + x[:, 1])))
    assert boot.scheme == "wild_pooled" and sandwich > 2 * fit.stderr[1]
    # The sandwich is a first-order approximation; the Monte Carlo error is 1%.
    assert_allclose(boot.stderr[1], sandwich, rtol=0.08)
    assert boot.stderr[2] > 2 * fit.stderr[2] and np.isfinite(boot.interval()).all()


def test_auto_scheme_gives_widths_within_a_factor_of_3_of_analytic(rng):
    x, y = make_regression_data()
    cases = [
        ("pairs", jaxreg.fit(Linear(), x, y)),
        ("parametric", jaxreg.fit(Linear(), x, y, sigma=1)),
        ("cluster", jaxreg.fit(Linear(), x, y, groups=np.arange(40) // 2)),
        ("wild_cluster", jaxreg.fit(Linear(), x, y, groups=np.arange(40) // 8)),
        ("residual", fit_anscombe_four()),
        ("parametric", jaxreg.fit(Linear(), x[:5], y[:5])),
        ("residual", jaxreg.fit(Polynomial(3), np.arange(10), rng.normal(size=10))),
    ]
    for scheme, fit in cases:
        boot = jaxreg.bootstrap(fit, 999, seed=0)
        assert boot.scheme == scheme and scheme in repr(boot) and boot.method in repr(boot)
        ratio = np.diff(boot.interval()) / np.diff(fit.interval())
        assert (ratio > 1 / 3).all() and (ratio < 3).all()


def test_auto_pools_residuals_of_a_rare_level_unless_its_variance_differs(rng):
    is_rare = np.arange(40) < 3
    noise = rng.normal(size=(200, 40))
    x = np.column_stack([make_regression_data()[0], is_rare])[None]
    homoscedastic, heteroscedastic = (
        select_dataset_schemes(
            jaxreg.fit_many(Linear(), x, noise * np.where(is_rare, sd, 1)).record
        )
        for sd in (1, 5)
    )
    # The tests' false positive rates sum to under 0.25, with a Monte Carlo error of 0.03.
    assert set(homoscedastic) <= {"residual", "wild", "sieve"}
    assert (homoscedastic == "residual").mean() > 0.75 - 4 * 0.03
    assert np.isin(heteroscedastic, ["wild", "sieve"]).mean() > 0.9


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"pairs": 0.3}, "residual_scaled"),
        ({"pairs": 0.02, "residual_scaled": 0.03, "residual": 0.01}, "pairs"),
        ({"pairs": 0.3, "residual_scaled": 0.2}, "residual"),
    ],
)
def test_auto_keeps_uneven_noise_unless_over_a_tenth_of_refits_fail(monkeypatch, rates, expected):
    x = np.arange(1.0, 21)
    fit = jaxreg.fit(Linear(), x, x**2 * np.resize([1, -1, -1, 1, -1], 20))
    monkeypatch.setattr(type(fit.record), "refits_always_converge", False)
    monkeypatch.setattr(
        scheme_selection,
        "estimate_failure_rates",
        lambda _, scheme: np.array([rates.get(scheme.name, 0)]),
    )
    assert select_dataset_schemes(fit.record) == [expected]


def test_auto_interval_of_a_high_variance_rare_level_approximates_welch():
    x, y = make_regression_data()
    is_rare = np.arange(40) < 3
    rare_noise = np.where(is_rare, 3 * (-1) ** np.arange(40), 0)
    fit = jaxreg.fit(Linear(), np.column_stack([x, is_rare]), y + rare_noise)
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    # The level's effect is approximately a mean of 3 values.
    welch_width = 2 * scipy.stats.t.ppf(0.975, 2) * scipy.stats.sem(fit.residuals[is_rare])
    assert boot.scheme == "wild" and 0.5 < np.diff(boot.interval()[-1]) / welch_width < 1.5


def test_per_dataset_seeds_reproduce_separate_bootstraps(rng):
    x, y = rng.normal(size=(2, 3, 40))
    seeds = np.array([5, 2**63 + 1, 5], np.uint64)
    stack = jaxreg.bootstrap(jaxreg.fit_many(Linear(), x, y), 99, scheme="pairs", seed=seeds)
    for index, seed in enumerate(seeds.tolist()):
        fit = jaxreg.fit(Linear(), x[index], y[index])
        single_boot = jaxreg.bootstrap(fit, 99, scheme="pairs", seed=seed)
        assert_allclose(stack.draws[index], single_boot.draws, atol=1e-12)
