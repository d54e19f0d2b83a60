"""Marginal effects, against statsmodels, closed forms and differences of predictions."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import odeint
from scipy.special import expit

import jaxreg
from jaxreg import Linear, families
from jaxreg.draws.quantities import evaluate_where_stored
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.marginal import build_effect_quantity
from jaxreg.engine.arrays import DeviceArray
from jaxreg.families.links import LINKS

extended = pytest.mark.extended


def fit_logistic(formula, data, **settings):
    return jaxreg.fit(Linear(formula, family=families.Binomial()), data=data, **settings)


def compute_difference(fit, data, **levels):
    ((name, (first, second)),) = levels.items()
    means = [fit.predict(data.assign(**{name: level})).mean for level in (first, second)]
    return np.mean(means[1] - means[0])


@pytest.mark.parametrize(
    ("name", "response", "family"),
    [
        ("logit", "event", families.Binomial()),
        pytest.param("poisson", "count", families.Poisson(), marks=extended),
    ],
)
def test_effects_and_errors_match_statsmodels(table, name, response, family):
    data = table.assign(site=table.site == "b")
    formula = f"{response} ~ x + z + site + flag"
    fit = jaxreg.fit(Linear(formula, family=family), data=data, covariance="classical")
    effects = fit.marginal_effects(["site", "flag", "x", "z"])
    expected = getattr(smf, name)(formula, data).fit(disp=0, tol=1e-14).get_margeff(dummy=True)
    assert effects.names == ("site", "flag", "x", "z")
    assert_allclose(effects.params, expected.margeff, rtol=1e-8)
    assert_allclose(effects.stderr, expected.margeff_se, rtol=1e-8)
    assert_allclose(effects.interval(), expected.conf_int(), rtol=1e-7)


def test_additive_effects_are_the_coefficients(table):
    fit = jaxreg.fit(Linear("y ~ x + site + flag"), data=table)
    effects = fit.marginal_effects()
    assert effects.names == ("x", "site[b]", "site[c]", "flag")
    assert_allclose(effects.summary(), fit.summary()[1:], rtol=1e-9)
    assert "Differences are from site = a, flag = False." in effects.summary().attrs["notes"]


def test_slopes_pass_through_powers_logarithms_and_interactions(table):
    data = table.assign(z=table.z**6)  # From 1e-8 to 1e7, so no one step suits all the rows.
    fit = jaxreg.fit(Linear("y ~ x + I(x**2) + log(z) + x:log(z)"), data=data)
    x, z = data.x, data.z
    gradients = np.array(
        [[0, 1, 2 * x.mean(), 0, np.log(z).mean()], [0, 0, 0, (1 / z).mean(), (x / z).mean()]]
    )
    effects = fit.marginal_effects()
    assert_allclose(effects.params, gradients @ fit.params, rtol=1e-8)
    assert_allclose(effects.covariance(), gradients @ fit.covariance() @ gradients.T, rtol=1e-7)


@pytest.mark.extended
def test_logistic_interactions_match_a_direct_calculation(table):
    fit = fit_logistic("event ~ x * site + I(x**2) + flag:x", table)
    x, b, c, flag = (
        v.to_numpy(float) for v in (table.x, table.site == "b", table.site == "c", table.flag)
    )
    assert fit.names[1:] == (
        *("x", "site[T.b]", "site[T.c]", "I(x ** 2)"),
        *("x:site[T.b]", "x:site[T.c]", "flag:x"),
    )

    def compute_effects(p):
        def predict(b=b, c=c, flag=flag):
            slope = p[1] + p[5] * b + p[6] * c + p[7] * flag
            mean = 1 / (1 + np.exp(-(p[0] + p[2] * b + p[3] * c + slope * x + p[4] * x**2)))
            return mean.mean(), (mean * (1 - mean) * (slope + 2 * p[4] * x)).mean()

        baseline = predict(0, 0)[0]
        levels = predict(1, 0)[0] - baseline, predict(0, 1)[0] - baseline
        return np.array([predict()[1], *levels, predict(flag=1)[0] - predict(flag=0)[0]])

    jacobian = np.array([compute_effects(fit.params + 1e-30j * e).imag for e in np.eye(8)]) * 1e30
    effects = fit.marginal_effects()
    assert_allclose(effects.params, compute_effects(fit.params), rtol=1e-9)
    assert_allclose(effects.covariance(), jacobian.T @ fit.covariance() @ jacobian, rtol=1e-7)


def test_spline_that_holds_a_cubic_has_its_slope(table):
    fits = [
        jaxreg.fit(Linear(formula), data=table)
        for formula in ("y ~ bs(x, df=3)", "y ~ poly(x, 3)", "y ~ x + I(x**2) + I(x**3)")
    ]
    fits.append(jaxreg.fit(jaxreg.Polynomial(3), "x", "y", data=table))
    expected = np.polyval(np.polyder(np.polyfit(table.x, table.y, 3)), table.x).mean()
    for fit in fits:
        assert_allclose(fit.marginal_effects().params, [expected], rtol=1e-8)
        assert_allclose(fit.marginal_effects().stderr, fits[0].marginal_effects().stderr, rtol=1e-7)


def test_kinks_and_jumps_at_the_data_do_not_inflate_a_slope(table):
    data = table.assign(k=np.arange(240) % 6)
    fit = jaxreg.fit(Linear("y ~ k + I(k > 0) + I(k >= 4) + np.maximum(k - 2, 0)"), data=data)
    # Half of the rows are beyond the kink, and a sixth are on it.
    expected = fit.params[1] + fit.params[4] * (1 / 2 + 1 / 12)
    assert_allclose(fit.marginal_effects().params, [expected], rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ I(x > 0)", "only in steps"),
        ("y ~ np.sqrt(k)", "no finite slope"),
        ("y ~ 1", "at least"),
    ],
)
def test_predictor_without_a_slope_is_an_error(table, formula, message):
    fit = jaxreg.fit(Linear(formula), data=table.assign(k=np.arange(240) % 6))
    with pytest.raises(ValueError, match=message):
        fit.marginal_effects()
    with pytest.raises(ValueError, match="`predictors` names 'w'"):
        fit.marginal_effects(["w"])


def test_baseline_is_that_of_the_formula(table):
    data = table.assign(dose=np.arange(240) % 3 * 5)
    fit = jaxreg.fit(
        Linear("y ~ x * C(site, contr.treatment('b')) + C(dose, contr.sum)"), data=data
    )
    effects = fit.marginal_effects(["site", "dose"])
    assert effects.names == ("site[a]", "site[c]", "dose[5]", "dose[10]")
    assert_allclose(effects["site[c]"], compute_difference(fit, data, site=("b", "c")))
    assert_allclose(effects["dose[10]"], compute_difference(fit, data, dose=(0, 10)))


@pytest.mark.extended
def test_boolean_column_without_a_formula_has_a_difference(table):
    model = Linear(family=families.Binomial())
    fit = jaxreg.fit(model, table[["x", "flag"]], table.event)
    expected = compute_difference(fit, table, flag=(False, True))
    assert_allclose(fit.marginal_effects()["flag"], expected, rtol=1e-10)


def test_container_order_units_and_dropped_rows_change_nothing(table):
    formula = "y ~ x * site + log(z) + flag"
    expected = jaxreg.fit(Linear(formula), data=table, covariance="hc3").marginal_effects()
    incomplete = table[:2].assign(y=np.nan, site=["unseen", None])
    shuffled = pd.concat([incomplete, table.sample(frac=1, random_state=0)], ignore_index=True)
    shuffled = shuffled.assign(x=shuffled.x + 1e4, z=shuffled.z * 1e-6)
    columns = shuffled.astype(object).where(shuffled.notna(), None).to_dict("list")
    for data in (shuffled, shuffled.astype({"site": "category"}), pl.DataFrame(columns)):
        fit = jaxreg.fit(Linear(formula), data=data, missing="drop", covariance="hc3")
        limits = fit.marginal_effects().interval() * [[1], [1], [1], [1e-6], [1]]
        assert_allclose(limits, expected.interval(), rtol=1e-7)


def test_each_data_set_of_a_stack_gets_its_own_effects(table):
    data = table.assign(batch=np.arange(240) % 7 % 3)
    model = Linear("y ~ x * site + log(z)")
    effects = jaxreg.fit_many(model, data=data, by="batch").marginal_effects()
    for index, rows in data.groupby("batch"):
        expected = jaxreg.fit(model, data=rows).marginal_effects()
        assert_allclose(effects.interval()[index], expected.interval(), rtol=1e-7)


@extended
def test_trials_and_exposure_give_the_effects_of_the_separate_rows(table):
    data = table.assign(x=table.x.round(), trials=1)
    totals = data.groupby(["x", "site"], as_index=False)[["event", "count", "trials"]].sum()
    for response, family, size in (
        ("event", families.Binomial(), "trials"),
        ("count", families.Poisson(), "exposure"),
    ):
        model = Linear(f"{response} ~ x + site", family=family)
        expected = jaxreg.fit(model, data=data, covariance="classical").marginal_effects()
        grouped = jaxreg.fit(model, data=totals, covariance="classical", **{size: "trials"})
        assert_allclose(grouped.marginal_effects().interval(), expected.interval(), rtol=1e-7)


@extended
@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_other_links_match_the_delta_method_of_a_closed_form(table, link):
    fit = jaxreg.fit(Linear(family=families.Binomial(link)), "x", "event", data=table)

    def compute_slope(p):
        z = p["intercept"] + p["x"] * table.x.to_numpy()
        density = (
            np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) if link == "probit" else np.exp(z - np.exp(z))
        )
        return p["x"] * density.mean()

    assert_allclose(fit.marginal_effects().interval(), fit.derive(compute_slope).interval(), 1e-8)


@pytest.mark.extended
def test_least_squares_bootstrap_is_that_of_the_linear_combination(table, tmp_path):
    fit = jaxreg.fit(Linear("y ~ x + I(x**2)"), data=table)
    boot = jaxreg.bootstrap(fit, 499, scheme="pairs", seed=0)
    effects = pickle.loads(pickle.dumps(boot.marginal_effects()))
    expected = boot.derive(lambda p: p["x"] + 2 * table.x.mean() * p["I(x ** 2)"])
    assert_allclose(effects.draws, expected.draws, rtol=1e-8)
    assert_allclose(effects.interval(method="bca"), expected.interval(method="bca"), rtol=1e-6)
    assert_allclose(effects.derive(lambda p: 2 * p["x"]).draws, 2 * effects.draws)
    jaxreg.save(effects, tmp_path / "effects.npz")
    assert_allclose(jaxreg.load(tmp_path / "effects.npz").interval(), effects.interval())


@extended
def test_compare_shows_effects_and_never_the_coefficients_of_the_same_name(table):
    fit = fit_logistic("event ~ x + site", table)
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    post = jaxreg.posterior(fit, seed=0)
    design = pd.get_dummies(table[["x", "site"]], drop_first=True).to_numpy(float)
    for result in (boot, post):
        means = expit(result.draws[:, :1] + result.draws[:, 1:] @ design.T)
        slopes = result["x"] * (means * (1 - means)).mean(axis=1)
        assert_allclose(result.marginal_effects()["x"], slopes, rtol=1e-8)
    results = {"delta": fit, "bootstrap": boot, "bayes": post}
    effects = {name: result.marginal_effects() for name, result in results.items()}
    rows = jaxreg.compare(**effects).loc["x"]
    assert rows.index.tolist() == [*results, "classical", "sandwich"]
    assert_allclose(rows["width_ratio"], 1, atol=0.15)
    assert_allclose(rows["shift"], 0, atol=0.3)
    assert len(jaxreg.compare(bootstrap=effects["bootstrap"]).loc["x"]) == 1
    assert "derived quantities" in str(jaxreg.compare(fit=fit, effects=effects["delta"]).attrs)


@extended
def test_memory_does_not_grow_with_rows_times_draws():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=6000), "flag": rng.random(6000) < 0.5})
    fit = fit_logistic("y ~ x + flag", data.assign(y=rng.random(6000) < expit(data.x)))
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    boot.interval()
    tracemalloc.start()
    limits = boot.marginal_effects().interval()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 6000 * 999 / 5
    effects = fit.marginal_effects()
    assert (np.abs(limits - effects.interval()) < 0.4 * effects.stderr[:, None]).all()


@extended
def test_curve_has_the_average_of_its_derivative():
    data = jaxreg.datasets.puromycin()
    model = jaxreg.Curve(lambda x, a, b: a * x / (b + x), start={"a": 200, "b": 0.1})
    fit = jaxreg.fit(model, "conc", "rate", data=data)
    x = data.conc.to_numpy()
    for result in (fit, jaxreg.bootstrap(fit, 499, seed=0), jaxreg.posterior(fit, seed=0)):
        expected = result.derive(lambda p: jnp.mean(p["a"] * p["b"] / (p["b"] + x) ** 2))
        assert_allclose(result.marginal_effects().interval(), expected.interval(), rtol=1e-5)


@extended
def test_posterior_effects_average_over_the_population_of_groups(table):
    model = Linear("count ~ x", family=families.Poisson())
    fit = jaxreg.fit(model, data=table, groups=np.arange(240) // 12)
    post = jaxreg.posterior(fit, group_effects="random", draws=400, seed=0)
    rates = np.exp(post["intercept"] + post["x"] * table.x.to_numpy()[:, None]).mean(axis=0)
    expected = post["x"] * rates * np.exp(post["group_sd"] ** 2 / 2)
    assert_allclose(post.marginal_effects()["x"], expected, rtol=1e-6)


@extended
def test_gaussian_process_has_the_slopes_of_its_sample_paths():
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 6, 30)
    y = np.sin(x) + 0.2 * rng.normal(size=30)
    fit = jaxreg.fit(jaxreg.GP(jaxreg.kernels.RBF()), x, y, covariance="classical")
    prediction = fit.predict(np.r_[x - 0.005, x + 0.005])
    weights = np.repeat([-1, 1], 30) / (30 * 0.01)
    effects = fit.marginal_effects()
    assert_allclose(effects.params, [weights @ prediction.mean], rtol=1e-3)
    assert_allclose(effects.stderr**2, [weights @ prediction.covariance() @ weights], rtol=1e-3)
    drawn = jaxreg.bootstrap(fit, 199, seed=0).marginal_effects()
    assert_allclose(drawn.stderr, effects.stderr, rtol=0.3)
    with pytest.raises(ValueError, match="not differentiable"):
        jaxreg.fit(jaxreg.GP(jaxreg.kernels.Matern(0.5)), x, y).marginal_effects()


@extended
def test_random_slopes_add_to_the_slope_of_the_mean_count(table):
    fit = jaxreg.fit(
        Linear("count ~ x", family=families.Poisson()), data=table, groups=np.arange(240) // 12
    )
    post = jaxreg.posterior(fit, group_effects="0 + x", draws=400, seed=0)
    x = table.x.to_numpy()[:, None]
    variance = post["group_sd[x]"] ** 2
    rates = np.exp(post["intercept"] + post["x"] * x + variance * x**2 / 2)
    expected = (rates * (post["x"] + variance * x)).mean(axis=0)
    assert_allclose(post.marginal_effects()["x"], expected, rtol=1e-6)


@pytest.mark.parametrize("name", LINKS)
def test_mean_over_groups_matches_quadrature(name):
    link = LINKS[name]
    for sd in (0.3, 2.5):
        expected = stats.norm(-0.7, sd).expect(link.compute_mean, lb=-30, ub=30)
        assert_allclose(
            link.compute_marginal_mean(np.array([-0.7]), np.array([sd])), expected, 1e-4
        )


def test_radial_basis_has_the_slope_of_its_predictions(table):
    fit = jaxreg.fit(jaxreg.RadialBasis(1.0, ridge=0.1), "x", "y", data=table)
    changes = fit.predict(table.x + 1e-4).mean - fit.predict(table.x - 1e-4).mean
    assert_allclose(fit.marginal_effects().params, [changes.mean() / 2e-4], rtol=1e-6)


@extended
def test_solver_tolerance_does_not_spoil_the_slope_of_an_ode():
    t = np.linspace(0, 5, 20)
    y = 3 * np.exp(-0.7 * t) + 0.05 * np.random.default_rng(0).normal(size=20)
    model = jaxreg.Curve(
        lambda t, a, k: odeint(lambda y, _: -k * y, a, t)[:, 0], start={"a": 2, "k": 1}
    )
    fit = jaxreg.fit(model, t, y)
    expected = fit.derive(lambda p: -p["a"] * p["k"] * np.exp(-p["k"] * t).mean())
    assert_allclose(fit.marginal_effects().interval(), expected.interval(), rtol=1e-4)


@extended
def test_states_on_a_device_give_the_effects_of_those_on_the_host(table):
    estimate = fit_logistic("event ~ x * site + flag", table).record
    quantity = build_effect_quantity(estimate, EffectPlan.from_observations(estimate.data, None))
    states = estimate.state[..., None] + np.random.default_rng(0).normal(size=(1, 8, 5))
    with jax.enable_x64(True):
        stored = DeviceArray(jnp.asarray(states))
    assert_allclose(evaluate_where_stored(quantity, stored), quantity.evaluate(states), rtol=1e-10)


def test_forest_plot_shows_the_interval_of_an_effect(table):
    effects = jaxreg.fit(Linear("y ~ x + I(x**2)"), data=table).marginal_effects()
    (panel,) = jaxreg.plots.forest(delta=effects)
    assert_allclose(panel.lines[0].get_xdata(), effects.interval()[0])


@extended
def test_global_fit_has_effects_an_inverse_and_a_plot_for_each_level():
    data = jaxreg.datasets.puromycin()
    model = jaxreg.curves.michaelis_menten()
    fit = jaxreg.fit(model, "conc", "rate", data=data, by="state", shared=["km"])
    x = data.conc.to_numpy()

    def compute_effects(p):
        vmax = np.where(data.state == "treated", p["vmax[treated]"], p["vmax[untreated]"])
        difference = (p["vmax[untreated]"] - p["vmax[treated]"]) * np.mean(x / (p["km"] + x))
        return np.mean(vmax * p["km"] / (p["km"] + x) ** 2), difference

    effects = fit.marginal_effects()
    assert effects.names == ("conc", "state[untreated]")
    assert_allclose(effects.interval(), fit.derive(compute_effects).interval(), rtol=1e-6)
    half = fit.invert(fit["vmax[untreated]"] / 2, at={"state": "untreated"})
    assert_allclose(half.params, [fit["km"]])
    grid, curve = jaxreg.plots.effect(fit, "conc", by="state").lines[0].get_data()
    assert_allclose(curve, fit["vmax[treated]"] * grid / (fit["km"] + grid))
