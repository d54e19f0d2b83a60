"""Bootstrap and validation with each family, against independent fits and by simulation."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import log_loss, mean_pinball_loss

import jaxreg
from jaxreg import Linear, Status
from jaxreg.engine.replicates import draw_replicate_table
from jaxreg.families import Binomial, Huber, Poisson, Quantile, StudentT
from jaxreg.families.base import ResponseParams
from tests.helpers import (
    SINGLE_BOOTSTRAP_METHODS,
    assert_coverage,
    fit_quantile_by_simplex,
    make_count_data,
    make_design,
    make_heavy_tailed_data,
    make_regression_data,
)

FAMILIES = [Huber(), StudentT(), Quantile(0.3), Binomial(), Poisson()]


def make_family_data(family):
    if family.size_name is None:
        return *make_heavy_tailed_data(), {}
    x, y, sizes = make_count_data(family)
    return x, y, {family.size_name: sizes}


def fit_reference(family, x, y, sizes, rows):
    x = x[rows]
    y = y[rows]
    sizes = {name: values[rows] for name, values in sizes.items()}
    if isinstance(family, Quantile):
        return fit_quantile_by_simplex(x, y, family.q)
    if isinstance(family, Poisson):
        return sm.GLM(y, make_design(x), sm.families.Poisson(), **sizes).fit(tol=1e-13).params
    if isinstance(family, Binomial):
        successes_and_failures = np.column_stack([y, sizes["trials"] - y])
        return (
            sm.GLM(successes_and_failures, make_design(x), sm.families.Binomial())
            .fit(tol=1e-13)
            .params
        )
    # Iteratively reweighted least squares, which converges slowly but reliably.
    weights = np.ones(len(y))
    scale = y.std()
    for _ in range(400):
        params = np.linalg.solve(
            make_design(x).T * weights @ make_design(x), make_design(x).T * weights @ y
        )
        abs_residuals = np.abs(y - make_design(x) @ params)
        if isinstance(family, Huber):
            weights = 1 / np.maximum(1, abs_residuals / (1.345 * np.median(abs_residuals) / 0.6745))
        else:
            weights = 5 / (4 + (abs_residuals / scale) ** 2)
            scale = np.sqrt(np.mean(weights * abs_residuals**2))
    return params


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_refits_match_independent_fits(family, rng):
    x, y, sizes = make_family_data(family)
    fit = jaxreg.fit(Linear(family=family), x, y, **sizes)
    indices = rng.integers(40, size=(20, 40))
    expected = [fit_reference(family, x, y, sizes, rows) for rows in indices]
    assert_allclose(jaxreg.bootstrap(fit, indices=indices).draws, expected, atol=2e-5)

    expected = np.array(
        [fit_reference(family, x, y, sizes, rows) for rows in ~np.eye(40, dtype=bool)]
    )
    validation = jaxreg.loo(fit)
    predictor = (make_design(x) * expected).sum(axis=1)
    assert_allclose(validation.params, expected, atol=2e-5)
    inverse_link = {Binomial: special.expit, Poisson: np.exp}.get(type(family), np.asarray)
    assert_allclose(
        validation.predictions, inverse_link(predictor) * next(iter(sizes.values()), 1), atol=1e-3
    )
    assert np.isfinite(validation.cooks_distance).all()


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_stack_with_missing_values_equals_separate_fits(family):
    x, y, sizes = make_family_data(family)
    stack = np.array([y, np.where(np.arange(40) % 4, y, np.nan), y * np.nan])
    fits = jaxreg.fit_many(Linear(family=family), x[None], stack, missing="drop", **sizes)
    assert fits.status.tolist() == [0, 0, Status.RANK_DEFICIENT]
    for index in range(2):
        single_fit = jaxreg.fit(fits.model, x, stack[index], missing="drop", **sizes)
        assert_allclose(fits.params[index], single_fit.params, rtol=1e-8)
        assert_allclose(fits.stderr[index], single_fit.stderr, rtol=1e-7)
    limits = jaxreg.bootstrap(fits, 99, scheme="pairs", seed=0).interval(method="percentile")
    assert np.isfinite(limits[:2]).all() and np.isnan(limits[2]).all()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        (Huber(), "pairs"),
        (Huber(), "wild"),
        (Huber(), "parametric"),
        (StudentT(), "residual"),
        (StudentT(), "cluster"),
        (Quantile(0.3), "wild"),
        (Quantile(0.3), "pairs"),
        (Poisson(), "parametric"),
        (Binomial(), "bayesian"),
        (Poisson(), "block"),
    ],
    ids=str,
)
def test_large_sample_bootstrap_intervals_approximate_analytic_intervals(family, scheme):
    if family.size_name is None:
        x, y = make_heavy_tailed_data(600, df=6)
        sizes = {}
    else:
        x, y, values = make_count_data(family, 600)
        sizes = {family.size_name: values}
    groups = np.arange(600) // 2 if scheme == "cluster" else None
    fit = jaxreg.fit(Linear(family=family), x, y, groups=groups, **sizes)
    boot = jaxreg.bootstrap(fit, 1000, scheme=scheme, seed=0)
    # A limit's Monte Carlo error is 0.09 standard errors; quantile regression adds more error.
    tolerance = 1.0 if isinstance(family, Quantile) else 0.55
    for method in SINGLE_BOOTSTRAP_METHODS:
        differences = (boot.interval(method=method) - fit.interval()) / fit.stderr[:, None]
        assert np.abs(differences).max() < tolerance, method
    actual = boot.predict(x[:3])
    expected = fit.predict(x[:3])
    assert (
        tolerance * expected.sd > np.abs(actual.confidence_band() - expected.confidence_band()).T
    ).all()
    if family.has_noise_sd:
        assert 0.03 < boot["noise_sd"].std() / fit.noise_sd < 0.06
        assert_allclose(actual.prediction_band(0.8), expected.prediction_band(0.8), atol=0.25)


def draw_samples(sampler, n, count=20_000):
    return draw_replicate_table(sampler, np.array([0, 1], np.uint32), (1, count), n)[0]


@pytest.mark.parametrize("family", [Binomial(), Poisson()], ids=repr)
def test_sampled_counts_match_scipy_distributions(family):
    mean = np.array([[0, 1, 0.3, 0.9, 0.02, 0.5, 0.1, 0.4]])
    sizes = np.array([[4, 4, 1, 7, 90, 700, 5000, 1e9]])
    draws = draw_samples(family.make_sampler(ResponseParams(mean, sizes)), 8)
    for column, m, size in zip(draws.T, mean[0], sizes[0], strict=True):
        distribution = (
            stats.binom(int(size), m) if isinstance(family, Binomial) else stats.poisson(size * m)
        )
        values, repeats = np.unique(column, return_counts=True)
        # The Kolmogorov-Smirnov critical value at a significance level of 0.001.
        assert np.abs(repeats.cumsum() / 20_000 - distribution.cdf(values)).max() < 1.95 / np.sqrt(
            20_000
        )


def test_sampled_noise_follows_the_robust_family_distribution():
    t_draws = draw_samples(StudentT(3).make_sampler(ResponseParams(np.zeros((1, 2)))), 2).ravel()
    assert stats.kstest(t_draws, stats.t(3).cdf).pvalue > 0.001
    huber_draws = draw_samples(Huber().make_sampler(ResponseParams(np.zeros((1, 2)))), 2).ravel()
    grid = np.linspace(-30, 30, 60_001)
    cumulative_density = np.exp(-special.huber(1.345, grid)).cumsum()
    scale = 0.6745 / np.interp(0.75, cumulative_density / cumulative_density[-1], grid)
    assert (
        stats.kstest(
            huber_draws,
            lambda z: np.interp(z / scale, grid, cumulative_density / cumulative_density[-1]),
        ).pvalue
        > 0.001
    )


@pytest.mark.extended
@pytest.mark.parametrize("family", [Huber(), StudentT(), Poisson()], ids=repr)
def test_analytic_intervals_and_bands_have_nominal_coverage(family, rng):
    x = np.linspace(-1, 1, 80)
    if isinstance(family, Poisson):
        y, y_new = rng.poisson(np.exp(5 + x), (2, 1000, 80))
    else:
        y, y_new = 5 + x + rng.standard_t(4, (2, 1000, 80))
    fits = jaxreg.fit_many(Linear(family=family), x, y)
    assert_coverage(fits.interval(), [5, 1])
    assert_coverage(fits.predict(x[-1:]).prediction_band(), y_new[:, -1:], extra_tolerance=0.01)


def draw_zero_inflated_counts(rng, mean, size):
    counts = rng.poisson(mean, size)
    return np.where(rng.random(size) < 0.8, counts, 0)


@pytest.mark.parametrize("kind", ["Poisson", "gamma", "zeros", "beta"])
def test_default_prediction_bands_include_count_overdispersion(kind, rng):
    x = make_regression_data()[0]
    family = Binomial() if kind == "beta" else Poisson()
    size = (2000, 40)
    mean = np.exp(3.5 + 0.3 * x[:, 0])
    counts = {
        "Poisson": lambda: rng.poisson(mean, size),
        "gamma": lambda: rng.poisson(mean * rng.gamma(4, 1 / 4, size)),
        "zeros": lambda: draw_zero_inflated_counts(rng, mean, size),
        "beta": lambda: rng.binomial(200, rng.beta(mean / 10, 5, size)),
    }[kind]()
    sizes = {family.size_name: 200}
    coverages = []
    width_ratios = []
    for y in counts[:12]:
        fit = jaxreg.fit(Linear(family=family), x, y, **sizes)
        boot = jaxreg.bootstrap(fit, 199, scheme="pairs", seed=0)
        prediction = boot.predict(x, method="percentile", **sizes)
        analytic = fit.predict(x, **sizes, covariance="classical")
        lower, upper = prediction.prediction_band().T
        confidence_band = prediction.confidence_band()
        assert (lower <= confidence_band[:, 0]).all() and (confidence_band[:, 1] <= upper).all()
        default_lower, default_upper = fit.predict(x, **sizes).prediction_band().T
        assert_allclose(np.mean(default_upper - default_lower), np.mean(upper - lower), rtol=0.1)
        coverages.append(((lower <= counts[12:]) & (counts[12:] <= upper)).mean())
        width_ratios.append((upper - lower).mean() / np.diff(analytic.prediction_band()).mean())
    tolerance = 3 * stats.sem(coverages)
    # Integer limits overcover slightly. With zero inflation, the band also covers every zero.
    assert 0.95 - tolerance < np.mean(coverages) < (1 if kind == "zeros" else 0.97 + tolerance)
    assert kind != "Poisson" or np.median(width_ratios) < 1.05


def test_separated_refits_affect_only_the_limit_in_the_direction_of_divergence():
    x = make_regression_data()[0]
    x_with_rare_level = np.column_stack([x[:, 0], np.arange(40) < 8])
    outcome = np.where(x_with_rare_level[:, 1], np.arange(40) > 0, np.arange(40) % 2)
    boot = jaxreg.bootstrap(
        jaxreg.fit(Linear(family=Binomial()), x_with_rare_level, outcome),
        999,
        scheme="pairs",
        seed=0,
    )
    # A fraction 1/e of the resamples omit the rare level's only zero outcome.
    assert abs(np.mean(boot.status == Status.RAN_AWAY) - (39 / 40) ** 40) < 0.06
    assert np.isinf(boot.interval()).tolist() == [[False, False], [False, False], [False, True]]


@pytest.mark.parametrize("seed", range(6))
def test_logistic_fit_to_30_rows_has_finite_default_intervals(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(30, 2))
    fit = jaxreg.fit(Linear(family=Binomial()), x, rng.random(30) < special.expit(x @ [1.5, -1]))
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    width_ratios = np.diff(boot.interval()) / np.diff(fit.interval())
    assert boot.n_failed <= 10 and ((width_ratios > 0.6) & (width_ratios < 2.5)).all()


def test_parametric_draws_are_centered_on_truth():
    x, y, exposure = make_count_data(Poisson(), 600)
    fit = jaxreg.fit(Linear(family=Poisson()), x + 3, y, exposure=exposure)
    boot = jaxreg.bootstrap(fit, 1000, truth=[2, 0.1, -0.2], seed=0)
    assert (np.abs(boot.draws.mean(axis=0) - [2, 0.1, -0.2]) < 4 * boot.stderr / 1000**0.5).all()


@pytest.mark.parametrize(
    ("family", "scheme"),
    [(Binomial(), "residual"), (Poisson(), "wild"), (Quantile(0.3), "parametric")],
)
def test_incompatible_scheme_error_lists_compatible_schemes(family, scheme):
    x, y, sizes = make_family_data(family)
    with pytest.raises(ValueError, match="Use 'pairs' or"):
        jaxreg.bootstrap(jaxreg.fit(Linear(family=family), x, y, **sizes), scheme=scheme)


def test_scores_and_selection_use_the_family_loss():
    x, y = make_heavy_tailed_data()
    quantile = jaxreg.fit(Linear(family=Quantile(0.3)), x, y)
    validation = jaxreg.loo(quantile)
    expected = mean_pinball_loss(y, validation.predictions, alpha=0.3)
    assert_allclose(validation.scores()["check_loss"], expected)
    assert_allclose(jaxreg.select(quantile, [quantile.model]).summary()["check_loss"], expected)

    logistic = jaxreg.fit(Linear(family=Binomial(), ridge=1), x, y > 1)
    selection = jaxreg.select(logistic, ridge=[1, 100])
    expected = [2 * log_loss(y > 1, selection.validation(k).predictions) for k in (1, 100)]
    assert_allclose(selection.summary()["deviance"], expected)


def test_residual_checks_pass_poisson_counts_and_flag_overdispersed_counts(rng):
    x = np.linspace(-1, 1, 80)
    mean = np.exp(1 + x)
    is_overdispersed = np.arange(200)[:, None] >= 100
    y = rng.poisson(np.where(is_overdispersed, mean * rng.exponential(size=(200, 80)) * 5, mean))
    flagged = jaxreg.check_residuals(jaxreg.fit_many(Linear(family=Poisson()), x, y))["flagged"]
    assert flagged[:500].mean() < 0.08 and flagged.xs("outliers", level=1)[100:].mean() > 0.9


@pytest.mark.extended
@pytest.mark.parametrize("family", [Huber(), Quantile(0.3), Binomial()], ids=repr)
def test_plots_draw_the_mean_for_one_trial(family):
    x, y, sizes = make_family_data(family)
    fit = jaxreg.fit(Linear(family=family), x[:, 0], y, **sizes)
    grid, curve = jaxreg.plots.fit(fit).lines[0].get_data()
    line = fit.params[0] + fit.params[1] * grid
    assert_allclose(curve, special.expit(line) if sizes else line, atol=1e-9)
    assert jaxreg.plots.qq(fit).collections
    plt.close("all")


def test_default_logit_intervals_of_complementary_proportions_are_symmetric():
    fits = jaxreg.fit_many(jaxreg.Polynomial(0, family=Binomial()), [0], [[7], [13]], trials=20)
    limits = jaxreg.bootstrap(fits, 9999, seed=0).interval()[:, 0]
    assert_allclose(limits[0], -limits[1, ::-1], atol=1e-4)
