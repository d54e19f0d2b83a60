"""`Fit.derive`, against the delta method in closed form and against statsmodels."""

import math
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg


def simulate_line(seed=0, row_count=40):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 5, row_count)
    return x, 2 + 3 * x + rng.normal(size=row_count)


def compute_ratio(p):
    return p["intercept"] / p["x"]


@pytest.mark.parametrize("kind", ["classical", "hc1", "hc3", "cluster"])
def test_ratio_matches_statsmodels_covariance(kind):
    x, y = simulate_line()
    groups = np.arange(40) % 8 if kind == "cluster" else None
    result = jaxreg.fit(jaxreg.Linear(), x, y, groups=groups, covariance=kind).derive(compute_ratio)
    settings = {"cov_type": {"classical": "nonrobust"}.get(kind, kind), "use_t": True}
    if groups is not None:
        settings["cov_kwds"] = {"groups": groups}
    reference = sm.OLS(y, sm.add_constant(x)).fit(**settings)
    a, b = reference.params
    gradient = np.array([1 / b, -a / b**2])
    stderr = np.sqrt(gradient @ reference.cov_params() @ gradient)
    df = 7 if kind == "cluster" else 38
    assert result.names == ("compute_ratio",)
    assert_allclose(result.stderr, [stderr], rtol=1e-9)
    assert_allclose(result.interval(0.9)[0], stats.t.interval(0.9, df, a / b, stderr), rtol=1e-9)


@pytest.mark.parametrize("kind", ["auto", "hac", "cr2"])
def test_identity_has_the_errors_of_the_fit(kind):
    x, y = simulate_line()
    groups = np.arange(40) ** 2 // 200 if kind == "cr2" else None
    fit = jaxreg.fit(jaxreg.Linear(), x, y + x * np.sin(9 * x), groups=groups, covariance=kind)
    result = fit.derive(lambda p: {name: p[name] for name in ("intercept", "x")})
    assert_allclose(result.summary(), fit.summary(), rtol=1e-8)
    assert_allclose(result.covariance(), fit.covariance(), rtol=1e-8)


def test_numpy_jax_and_plain_python_agree():
    fit = jaxreg.fit(jaxreg.Linear(), *simulate_line())
    for log in (np.log, jnp.log, math.log):
        result = fit.derive(lambda p, log=log: log(p["x"]))
        assert_allclose(result.stderr, [fit.stderr[1] / fit["x"]], rtol=1e-9)


def test_detection_limit_includes_the_error_of_the_noise_sd():
    fit = jaxreg.fit(jaxreg.Linear(), *simulate_line(), covariance="classical")
    result = fit.derive(lambda p: 3.3 * p["noise_sd"] / p["x"])
    relative_error = np.sqrt(1 / (2 * 38) + (fit.stderr[1] / fit["x"]) ** 2)
    assert_allclose(result.stderr, result.params * relative_error, rtol=1e-9)


def test_skewed_noise_correlates_the_mean_and_the_noise_sd():
    y = np.random.default_rng(1).exponential(size=(2000, 400))
    fits = jaxreg.fit_many(jaxreg.Polynomial(0), np.arange(400.0), y)
    result = fits.derive(lambda p: p["noise_sd"] / p[fits.names[0]])
    # The sd of an exponential sample's coefficient of variation is 1/√n; uncorrelated, √(3/n).
    assert_allclose(result.stderr.mean(), result.params.std(), rtol=0.15)


def test_each_data_set_of_a_stack_gets_its_own_result():
    x, y = simulate_line()
    stack = np.stack([y, y[::-1] + 9 * x, np.full(40, np.nan)])
    fits = jaxreg.fit_many(jaxreg.Linear(), x, stack, missing="drop")
    result = fits.derive(lambda p: [compute_ratio(p), p["noise_sd"]])
    for index in range(2):
        alone = jaxreg.fit(jaxreg.Linear(), x, stack[index])
        expected = alone.derive(lambda p: [compute_ratio(p), p["noise_sd"]])
        assert_allclose(result.interval()[index], expected.interval(), rtol=1e-8)
    assert np.isnan(result.interval()[2]).all()


def test_distant_origin_loses_no_digits():
    x, y = simulate_line()
    fit = jaxreg.fit(jaxreg.Linear(), x + 1e6, y)
    result = fit.derive(lambda p: p["intercept"] + p["x"] * (1e6 + 2))
    assert_allclose(result.stderr, jaxreg.fit(jaxreg.Linear(), x, y).predict([2]).sd, rtol=1e-5)


def test_result_can_be_pickled_and_derived_again():
    fit = jaxreg.fit(jaxreg.Linear(), *simulate_line())
    result = pickle.loads(pickle.dumps(fit.derive(lambda p: {"a": p["intercept"], "b": p["x"]})))
    chained = result.derive(lambda p: p["a"] / p["b"])
    assert_allclose(chained.interval(), fit.derive(compute_ratio).interval(), rtol=1e-9)


def test_undefined_and_constant_outputs_are_named():
    fit = jaxreg.fit(jaxreg.Linear(), *simulate_line())
    result = fit.derive(lambda p: {"root": np.sqrt(-p["x"]), "step": p["x"] > 0, "x": p["x"]})
    assert_allclose(result.stderr, [np.nan, 0, fit.stderr[1]], rtol=1e-9)
    assert "no standard error: root" in str(result)
    assert "standard error of 0: step" in " ".join(result.summary().attrs["notes"])
    with pytest.raises(KeyError, match="no parameter 'slope'"):
        fit.derive(lambda p: p["slope"])


@pytest.mark.extended
@pytest.mark.parametrize(
    "model",
    [
        jaxreg.Curve(lambda x, a, b: a + b * x, start={"a": 1, "b": 1}),
        jaxreg.Linear(family=jaxreg.families.NegativeBinomial()),
        jaxreg.Linear(noise=jaxreg.noise.Power()),
        jaxreg.GP(jaxreg.kernels.RBF()),
    ],
    ids=["curve", "negative binomial", "noise", "gp"],
)
def test_identity_has_the_errors_of_any_model(model):
    x, _ = simulate_line()
    fit = jaxreg.fit(model, x, np.random.default_rng(2).negative_binomial(8, 1 / (2 + x**2)))
    result = fit.derive(dict)
    table = fit.summary()
    assert_allclose(result.summary().loc[table.index, "stderr"], table["stderr"], rtol=1e-7)
    assert np.isfinite(result.stderr).all()


@pytest.mark.extended
def test_robust_scale_has_no_analytic_error():
    fit = jaxreg.fit(jaxreg.Linear(family=jaxreg.families.Huber()), *simulate_line())
    assert_allclose(fit.derive(lambda p: 2 * p["x"]).stderr, 2 * fit.stderr[1], rtol=1e-9)
    with pytest.raises(ValueError, match="no analytic standard error"):
        fit.derive(lambda p: p["noise_sd"]).interval()


def test_derived_and_inverted_results_save_and_load(tmp_path):
    fit = jaxreg.fit(jaxreg.Linear(), *simulate_line())
    for result in (fit.derive(dict), fit.invert([5, 25])):
        jaxreg.save(result, tmp_path / "result.npz")
        loaded = jaxreg.load(tmp_path / "result.npz")
        assert str(loaded) == str(result)
        assert_allclose(loaded.interval(0.9), result.interval(0.9))
        totals = [item.derive(lambda p: sum(p.values())).interval() for item in (loaded, result)]
        assert_allclose(*totals, rtol=1e-8)
        assert "agrees" in str(jaxreg.compare(loaded=loaded, original=result).attrs)
        with pytest.raises(ValueError, match="default kind"):
            loaded.covariance("hc0")
