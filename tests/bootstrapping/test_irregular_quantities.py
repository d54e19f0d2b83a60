"""Default intervals on bounds, with few treated groups, for `noise_sd` and under skewed noise."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from benchmarks.coverage import noise_sd, treated_groups
from benchmarks.coverage.simulation import measure_coverage
from jaxreg import Linear
from jaxreg.families import Binomial, Poisson
from tests.helpers import make_regression_data

X, Y = make_regression_data(d=1)
FIT = jaxreg.fit(Linear(), X, Y)
GROUPS = np.arange(40) // 2
BOOTSTRAPS = {
    "calibrated": lambda: jaxreg.bootstrap(FIT, 999, scheme="pairs", seed=0),
    "studentized": lambda: jaxreg.bootstrap(FIT, 999, scheme="residual", seed=0),
    "percentile": lambda: jaxreg.bootstrap(jaxreg.fit(Linear(), X, Y, sigma=1), 999, seed=0),
    "bca": lambda: jaxreg.bootstrap(
        jaxreg.fit(Linear(family=Binomial()), X, np.arange(40) % 2), 999, seed=0
    ),
}


def compute_irregular_functions(z):
    return {
        "plateau": max(z, 0),
        "upper plateau": min(z + 2, 0),
        "clipped": np.clip(z, 0.2, 0.4),
        "indicator": z > 0,
        "absolute": abs(z),
        "square": z**2,
        "constant": max(z - 100, 0),
        "linear": z,
    }


@pytest.mark.parametrize(
    "method",
    [*list(BOOTSTRAPS)[:-1], pytest.param("bca", marks=pytest.mark.extended)],
)
def test_the_interval_of_an_irregular_function_is_the_image_of_its_arguments(method):
    boot = BOOTSTRAPS[method]()
    center = boot.estimate[1] + boot.stderr[1]
    scale = boot.stderr[1]
    lower, upper = (boot.interval()[1] - center) / scale
    derived = boot.derive(lambda p: compute_irregular_functions((p["x"] - center) / scale))
    expected = [
        [0, upper],
        [lower + 2, 0],
        [0.2, 0.4],
        [0, 1],
        [0, -lower],
        [0, lower**2],
        [0, 0],
        [lower, upper],
    ]
    assert boot.method == derived.method == method
    assert_allclose(derived.interval(), expected, rtol=1e-6)
    assert_allclose(derived.interval_error()[0], [0, boot.interval_error()[1, 1] / scale], 1e-5)


def test_each_data_set_of_a_stack_gets_its_own_irregular_interval():
    slopes = FIT.stderr[1] * np.array([-1, 1, 9, np.nan])[:, None]
    fits = jaxreg.fit_many(Linear(), X[:, 0], FIT.residuals + slopes * X[:, 0], missing="drop")
    boot = jaxreg.bootstrap(fits, 999, scheme="residual", seed=0)
    derived = pickle.loads(pickle.dumps(boot.derive(lambda p: np.maximum(p["x"], 0))))
    assert_allclose(derived.interval()[:, 0], np.maximum(boot.interval()[:, 1], 0), rtol=1e-6)


def test_a_function_of_two_plateaus_keeps_the_range_of_its_draws():
    boot = BOOTSTRAPS["calibrated"]()
    a, b = boot.estimate + boot.stderr / 2
    derived = boot.derive(lambda p: max(p["intercept"] - a, 0) + max(p["x"] - b, 0))
    lower, upper = derived.interval()[0]
    assert lower == 0 and upper >= derived.interval(method="percentile")[0, 1] > 0


@pytest.mark.extended
def test_a_parameter_on_its_bound_has_the_upper_limit_of_the_free_one():
    bound = FIT["x"] + FIT.stderr[1] / 2
    curve = jaxreg.Curve(lambda x, a, b: a + b * x, [1, bound + 1], bounds={"b": (bound, None)})
    boot = jaxreg.bootstrap(jaxreg.fit(curve, X, Y), 1999, scheme="pairs", seed=0)
    assert boot.method == "calibrated"
    expected = [bound, FIT.interval(covariance="hc3")[1, 1]]
    assert_allclose(boot.interval()[1], expected, atol=0.3 * FIT.stderr[1])


@pytest.mark.extended
def test_overdispersed_counts_of_high_leverage_are_covered(rng):
    x = np.append(np.linspace(0, 2, 28), [5, 9])
    # The variance is three times the mean.
    y = rng.negative_binomial(np.exp(1.5 + 0.3 * x) / 2, 1 / 3, (200, 30))
    boot = jaxreg.bootstrap(jaxreg.fit_many(Linear(family=Poisson()), x, y), 250, seed=0)
    default, bca = (
        (np.prod(boot.interval(method=method)[:, 1] - 0.3, axis=-1) < 0).mean()
        for method in ("auto", "bca")
    )
    assert boot.scheme == "bayesian" and bca < 0.85 and default > 0.92


def test_summary_counts_infinite_draws():
    boot = BOOTSTRAPS["percentile"]()
    threshold = np.sort(boot["x"])[-4]
    derived = boot.derive(lambda p: np.where(p["x"] > threshold, np.inf, p["x"]))
    assert "stderr undefined: 3." in " ".join(repr(derived).split())


def test_two_treated_groups_get_the_interval_of_bell_and_mccaffrey():
    fit = jaxreg.fit(Linear(), GROUPS < 2, Y, groups=GROUPS)
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    # With equal groups this is Welch's error, with the df that equal variances would give it.
    means = Y.reshape(20, 2).mean(axis=1)
    stderr = np.sqrt(means[:2].var(ddof=1) / 2 + means[2:].var(ddof=1) / 18)
    df = (1 / 2 + 1 / 18) ** 2 / (1 / 4 + 1 / (18**2 * 17))
    expected = stats.t.interval(0.95, df, means[:2].mean() - means[2:].mean(), stderr)
    assert_allclose(boot.interval()[1], expected)
    assert_array_equal(boot.interval()[0], boot.interval(method="studentized")[0])
    assert_allclose(boot.derive(lambda p: np.exp(p["x"])).interval()[0], np.exp(expected), 1e-6)
    assert "For x, too few groups" in " ".join(repr(boot).split())
    prediction = boot.predict([True])
    margins = prediction.confidence_band(simultaneous=True) - prediction.confidence_band()
    assert np.isfinite(margins).all() and (margins * [[-1, 1]] >= 0).all()


@pytest.mark.extended
def test_three_treated_groups_and_the_intercept_are_covered():
    fits, _ = treated_groups.Design(3, (4, 20, 8, 12) * 5).simulate_fits(600)
    intercept, effect = measure_coverage(jaxreg.bootstrap(fits, 199, seed=0).interval(), 0)
    assert 92 <= intercept <= 97.5 and effect >= 92


@pytest.mark.parametrize(
    ("design", "minimum", "maximum"),
    [
        (noise_sd.Design(40), 94, 97),
        (noise_sd.Design(40, "exponential"), 90, 97),
        (noise_sd.Design(40, scale="|x|", x="lognormal"), 90, 98),
        (noise_sd.make_grouped_design((1, 2, 4, 8, 16) * 4), 90, 98),
    ],
    ids=["Gaussian", "exponential", "uneven", "groups"],
)
def test_the_noise_sd_interval_covers_the_root_mean_square(design, minimum, maximum):
    fits, truth = design.simulate_fits(2000)
    limits = fits.record.compute_nuisance_intervals(0.025)["noise_sd"].limits
    assert minimum <= measure_coverage(limits, truth) <= maximum


@pytest.mark.parametrize("has_fixed_effects", [False, True])
def test_the_noise_sd_interval_is_near_the_exact_one_for_gaussian_noise(rng, has_fixed_effects):
    groups = np.arange(200) // 2
    x = np.eye(100)[groups, 1:] if has_fixed_effects else np.sin(np.arange(200))[:, None]
    y = rng.normal(size=(40, 200))
    fits = jaxreg.fit_many(Linear(), x[None], y, groups=groups if has_fixed_effects else None)
    df = 199 - x.shape[1]
    exact = fits.noise_sd[:, None] * np.sqrt(df / stats.chi2.ppf([0.975, 0.025], df))
    default, classical = (
        fits.record.compute_nuisance_intervals(0.025, kind)["noise_sd"].limits
        for kind in ("auto", "classical")
    )
    assert_allclose(classical, exact)
    assert 0.9 < np.median(np.diff(default) / np.diff(exact)) < 1.15


def test_the_bootstrap_and_functions_of_noise_sd_share_its_analytic_interval():
    boot = BOOTSTRAPS["calibrated"]()
    expected = FIT.record.compute_nuisance_intervals(0.025)["noise_sd"].limits[0]
    assert_allclose(boot.summary().loc["noise_sd", ["lower", "upper"]], expected)
    derived = boot.derive(lambda p: p["noise_sd"] ** -2)
    assert_allclose(derived.interval()[0], expected[::-1] ** -2, rtol=1e-6)


@pytest.mark.extended
def test_the_intercept_is_covered_under_lognormal_noise(rng):
    y = rng.lognormal(size=(1000, 25)) - np.exp(0.5)
    fits = jaxreg.fit_many(Linear(), rng.uniform(size=y.shape), y)
    coverage = measure_coverage(jaxreg.bootstrap(fits, 1999, scheme="pairs", seed=0).interval(), 0)
    assert ((coverage >= 92.5) & (coverage <= 97.5)).all(), coverage
