"""Inverse prediction, against Fieller's theorem, closed forms and simulated coverage."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import Linear, Polynomial
from tests.helpers import assert_coverage

extended = pytest.mark.extended
X = np.linspace(0, 10, 11)
NOISE = np.random.default_rng(0).normal(size=11)


def fit_line(slope=2.0, **settings):
    return jaxreg.fit(Linear(), X, 1 + slope * X + NOISE, covariance="classical", **settings)


def fit_parabola():
    return jaxreg.fit(Polynomial(2), X, 30 - (X - 6) ** 2 + 0.1 * NOISE)


@pytest.mark.parametrize("replicates", [1, 3, math.inf])
@pytest.mark.parametrize("slope", [2, -0.5])
def test_line_has_fiellers_interval_and_the_textbook_error(slope, replicates):
    y = 1 + slope * X + NOISE
    b, a = np.polyfit(X, y, 1)
    variance = np.sum((y - a - b * X) ** 2) / 9
    readings = 1 + slope * np.array([0.3, 4.1, 14.0])
    result = fit_line(slope).invert(readings, replicates=replicates)
    sxx = np.sum((X - 5) ** 2)
    bound = stats.t.ppf(0.975, 9) ** 2 * variance
    for reading, limits, stderr in zip(readings, result.interval(), result.stderr, strict=True):
        d = reading - y.mean()
        share = 1 / replicates + 1 / 11
        expected = 5 + np.roots([b**2 - bound / sxx, -2 * b * d, d**2 - bound * share])
        assert_allclose(limits, np.sort(expected), rtol=1e-8)
        assert_allclose(stderr, np.sqrt(variance * (share + d**2 / (b**2 * sxx))) / abs(b), 1e-8)
    assert_allclose(result.params, (readings - a) / b, rtol=1e-10)
    assert result.names == ("x[0]", "x[1]", "x[2]")
    assert "extrapolated: x[2]" in str(result.summary().attrs["notes"])


def test_flat_line_has_an_unbounded_interval():
    assert_allclose(fit_line(0.02).invert(1.1).interval(), [[-np.inf, np.inf]])


def test_difference_of_two_readings_shares_the_error_of_the_line():
    fit = fit_line()
    result = pickle.loads(pickle.dumps(fit.invert([5, 15])))
    difference = result.derive(lambda p: p["x[1]"] - p["x[0]"])
    variance = 2 * fit.noise_sd**2 + (fit.stderr[1] * 10 / fit["x"]) ** 2
    assert_allclose(difference.stderr, [np.sqrt(variance) / fit["x"]], rtol=1e-8)


def test_reading_with_two_solutions_is_an_error_until_one_is_chosen():
    fit = fit_parabola()
    expected = np.sort(np.roots(fit.params[::-1] - [0, 0, 21]))
    with pytest.raises(ValueError, match=f"x = {expected[0]:.6g}, {expected[1]:.6g}.*`within"):
        fit.invert(21)
    assert_allclose(fit.invert(21, within=(0, 6)).params, expected[:1])
    assert_allclose(fit.invert(21, within=(6, math.inf)).params, expected[1:])
    assert fit.invert(29.99, within=(0, 6.0)).interval()[0, 1] == 6
    assert "not monotone" in str(fit.invert(0).summary().attrs["notes"])
    with pytest.raises(ValueError, match="not monotone"):
        fit.invert(-50)


def test_reading_that_the_curve_does_not_reach_is_an_error_or_nan():
    fit = fit_parabola()
    with pytest.raises(ValueError, match=r"does not reach y = 40 \(reading 1"):
        fit.invert([0, 40])
    result = fit.invert([0, 40, 21, np.nan], unsolved="nan")
    assert np.isnan(result.interval()).all(axis=1).tolist() == [False, True, True, True]
    notes = str(result.summary().attrs["notes"])
    assert "never reaches it: x[1], x[3]" in notes and "more than once: x[2]" in notes
    assert_allclose(result.derive(lambda p: p["x[0]"]).stderr, result.stderr[:1])


def test_formula_is_solved_for_its_column_at_given_values_of_the_others(table):
    fit = jaxreg.fit(Linear("y ~ log(z) + site + x"), data=table)
    result = fit.invert([0.5, 4], at={"site": "b", "x": 0.2}, replicates=math.inf)
    offset = fit["intercept"] + fit["site[T.b]"] + 0.2 * fit["x"]
    assert_allclose(result.params, np.exp((np.array([0.5, 4]) - offset) / fit["log(z)"]), 1e-9)
    band = fit.predict({"z": result.interval()[0], "site": "b", "x": 0.2}).confidence_band()
    assert_allclose(np.diag(band), 0.5, rtol=1e-8)
    with pytest.raises(ValueError, match="without a value are 'z', 'x', 'site'"):
        fit.invert(0.5)
    with pytest.raises(ValueError, match="fit's levels"):
        fit.invert(0.5, at={"site": "d", "x": 0})


def test_spline_is_solved_only_between_its_boundary_knots():
    fit = jaxreg.fit(Linear("y ~ bs(x, df=4)"), data={"x": X, "y": 3 * X + NOISE})
    result = fit.invert(fit.predict([9.9]).mean)
    assert_allclose([result.params[0], result.interval()[0, 1]], [9.9, 10])
    with pytest.raises(ValueError, match="does not reach"):
        fit.invert(50)


def test_error_bars_of_the_readings_are_needed_and_used():
    fit = fit_line(sigma=0.5 + X / 10)
    with pytest.raises(ValueError, match=r"invert\(y, sigma="):
        fit.invert(9)
    result = fit.invert([9, 9, 9], sigma=[0.5, 1, 2], replicates=[1, 4, 1])
    assert_allclose(result.interval()[0], result.interval()[1])
    band = fit.predict(result.interval()[2], sigma=2).prediction_band()
    assert_allclose([band[0, 1], band[1, 0]], 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [[1, 2], [3, 4]]}, "`y` must be a number"),
        ({"y": np.nan}, "missing"),
        ({"y": 5, "replicates": 0}, "`replicates`"),
        ({"y": 5, "replicates": [1, 2]}, "`replicates`"),
        ({"y": 5, "within": (3, 1)}, "`within`"),
        ({"y": 5, "at": {"w": 1}}, "`at` names 'w'"),
        ({"y": 5, "unsolved": "drop"}, "`unsolved`"),
    ],
)
def test_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_line().invert(**arguments)


def test_units_and_stacking_change_nothing():
    y = np.array([X + 0.05 * X**2 + 0.3 * NOISE, 20 - X + 0.3 * NOISE[::-1], X * np.nan])
    y[1, -2:] = np.nan
    fits = jaxreg.fit_many(Polynomial(2), X, y, missing="drop")
    limits = fits.invert([[3, 16], [18, 10.5], [1, 1]]).interval()
    for index, readings in enumerate(([3, 16], [18, 10.5])):
        fit = jaxreg.fit(Polynomial(2), 1e-9 * (X + 1e3), 1e6 * y[index], missing="drop")
        alone = fit.invert(1e6 * np.array(readings)).interval()
        assert_allclose(limits[index], 1e9 * alone - 1e3, rtol=1e-7)
    assert np.isnan(limits[2]).all()


def test_default_interval_covers_with_uneven_noise():
    rng = np.random.default_rng(1)
    x = np.repeat(np.linspace(1, 10, 10), 8)
    fits = jaxreg.fit_many(Linear(), x, 2 * x * (1 + 0.05 * rng.normal(size=(500, 80))))
    truth = np.array([2.0, 9.0])
    readings = 2 * truth * (1 + 0.05 * rng.normal(size=(500, 2)) / np.sqrt(3))
    assert_coverage(fits.invert(readings, replicates=3).interval(), truth)


def test_band_that_widens_at_the_end_of_a_rising_curve_does_not_extend_the_interval():
    x = np.r_[np.repeat([1.0, 2, 3, 4], 4), 10]
    sigma = np.where(x < 10, 0.2, 30)
    fit = jaxreg.fit(Polynomial(3), x, 2 * x + 0.1 * x**2, sigma=sigma)
    assert fit.predict([10]).confidence_band()[0, 0] < 4
    limits = fit.invert(4, replicates=math.inf).interval()[0]
    assert limits[1] < 2
    assert_allclose(np.diag(fit.predict(limits[::-1]).confidence_band()), 4)


@pytest.mark.extended
def test_bootstrap_agrees_with_the_exact_interval(tmp_path):
    fit = fit_line()
    result = jaxreg.bootstrap(fit, 1999, scheme="parametric", seed=0).invert([5, 15], replicates=2)
    exact = fit.invert([5, 15], replicates=2)
    assert_allclose(result.estimate, exact.params)
    for method in ("auto", "percentile"):
        assert_allclose(result.interval(method=method), exact.interval(), atol=0.1)
    assert_allclose(result.derive(lambda p: 10 * p["x[0]"]).draws[:, 0], 10 * result["x[0]"])
    assert "bootstrap agrees" in str(jaxreg.compare(fit=exact, bootstrap=result).attrs)
    jaxreg.save(result, tmp_path / "x.npz")
    assert_allclose(jaxreg.load(tmp_path / "x.npz").interval(), result.interval())


@extended
def test_posterior_with_flat_priors_agrees_with_the_exact_interval():
    x = np.linspace(0, 10, 60)
    fit = jaxreg.fit(Linear(), x, 2 * x + np.random.default_rng(2).normal(size=60))
    result = jaxreg.posterior(fit, priors="flat", seed=0).invert([5, 5], replicates=2)
    assert_allclose(result.interval(), fit.invert([5, 5], replicates=2).interval(), atol=0.06)
    assert abs(result.correlation[0, 1]) < 0.15


@extended
def test_saturating_curve_has_a_one_sided_interval_near_its_plateau():
    data = jaxreg.datasets.puromycin().query("state == 'treated'")
    fit = jaxreg.fit(jaxreg.curves.michaelis_menten(), "conc", "rate", data=data)
    vmax, km = fit.params
    readings = np.array([100, 195])
    assert_allclose(fit.invert(readings).params, km * readings / (vmax - readings), rtol=1e-9)
    for result in (fit, jaxreg.bootstrap(fit, 999, seed=0), jaxreg.posterior(fit, seed=0)):
        table = result.invert(readings).summary()
        assert np.isfinite(table["lower"]).all()
        assert np.isinf(table["upper"]).tolist() == [False, True]
    with pytest.raises(ValueError, match="does not reach"):
        fit.invert(vmax + 1)


@extended
def test_noise_model_sets_the_noise_of_the_reading():
    x = np.repeat(np.linspace(1, 10, 10), 4)
    y = 2 * x * (1 + 0.05 * np.random.default_rng(3).normal(size=40))
    fit = jaxreg.fit(Linear(noise=jaxreg.noise.Power(1)), x, y, covariance="classical")
    limits = fit.invert([4, 16]).interval()
    assert_allclose(np.diff(limits)[1] / np.diff(limits)[0], 4, rtol=0.1)
    assert_allclose(fit.predict(limits[:, 0]).prediction_band()[:, 1], [4, 16])


@pytest.mark.extended
def test_median_dose_of_a_logistic_fit_has_fiellers_interval(table):
    fit = jaxreg.fit(Linear("event ~ x", family=jaxreg.families.Binomial()), data=table)
    (a, b), v = fit.params, fit.covariance() * stats.norm.ppf(0.975) ** 2
    expected = np.roots([b**2 - v[1, 1], 2 * (a * b - v[0, 1]), a**2 - v[0, 0]])
    assert_allclose(fit.invert(0.5, replicates=math.inf).interval()[0], np.sort(expected), 1e-7)
