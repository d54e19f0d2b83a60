"""The search of a global fit, and its analytic errors."""

import pickle
import tracemalloc
from dataclasses import replace

import jax.numpy as jnp
import lmfit
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import jaxreg
from jaxreg import curves, families, plots
from tests.levels.helpers import DECAY, compute_decay, fit_as_one_curve, fit_decays, make_decays

TABLE = make_decays([14, 9, 20])


def fit_with_scipy(table, is_shared, bounds=(-np.inf, np.inf)):
    """Return the optimum and its Jacobian, in the order of a global fit's names."""
    level_count = table["run"].max() + 1
    counts = np.where(is_shared, 1, level_count)

    def compute_residuals(params):
        amplitude, rate, offset = (
            np.broadcast_to(part, level_count)[table["run"]]
            for part in np.split(params, counts.cumsum()[:-1])
        )
        return amplitude * np.exp(-rate * table["t"]) + offset - table["y"]

    lower, upper = (np.repeat(np.broadcast_to(side, 3), counts) for side in bounds)
    start = np.clip(np.repeat([5, 0.8, 2], counts), lower, upper)
    settings = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    return least_squares(compute_residuals, start, "3-point", (lower, upper), **settings)


def test_puromycin_agrees_with_lmfit_and_scipy():
    table = jaxreg.datasets.puromycin()
    fit = jaxreg.fit(
        curves.michaelis_menten(), "conc", "rate", data=table, by="state", shared=["km"]
    )
    assert fit.names == ("vmax[treated]", "vmax[untreated]", "km")

    def compute_residuals(params):
        vmax = np.where(table["state"] == "treated", params[0], params[1])
        return (vmax * table["conc"] / (params[2] + table["conc"]) - table["rate"]).to_numpy()

    tolerances = {"xtol": 1e-14, "ftol": 1e-14}
    expected = least_squares(compute_residuals, [200, 160, 0.05], "3-point", **tolerances)
    assert_allclose(fit.params, expected.x, rtol=1e-7)
    result = lmfit.minimize(
        lambda params: compute_residuals(list(params.valuesdict().values())),
        lmfit.create_params(a=200, b=160, km=0.05),
        epsfcn=1e-15,
        **tolerances,
    )
    assert_allclose(fit.params, [item.value for item in result.params.values()], rtol=5e-7)
    assert_allclose(fit.stderr, [item.stderr for item in result.params.values()], rtol=5e-7)


def test_estimates_errors_and_bands_match_the_full_jacobian():
    fit = fit_decays(TABLE, covariance="classical")
    expected = fit_with_scipy(TABLE, [False, True, False])
    assert_allclose(fit.params, expected.x, rtol=1e-7)
    assert_allclose(fit.residuals, -expected.fun, atol=1e-7)
    inverse = np.linalg.inv(expected.jac.T @ expected.jac)
    covariance = inverse * 2 * expected.cost / (len(TABLE) - 7)
    assert_allclose(fit.covariance(), covariance, rtol=1e-6)
    assert_allclose(fit.stderr**2, covariance.diagonal(), rtol=1e-6)
    leverage = np.einsum("ij,jk,ik->i", expected.jac, inverse, expected.jac)
    scores = inverse @ expected.jac.T * expected.fun / (1 - leverage)
    assert_allclose(fit.covariance("hc3"), scores @ scores.T, rtol=1e-5)
    prediction = fit.predict(TABLE, covariance="hc3")
    assert_allclose(prediction.mean, TABLE["y"] + expected.fun, rtol=1e-7)
    assert_allclose(prediction.sd, np.linalg.norm(expected.jac @ scores, axis=1), rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(fit)).interval(), fit.interval())


@pytest.mark.extended
def test_row_order_units_and_table_type_change_nothing():
    expected = fit_decays(TABLE)
    shuffled = TABLE.sample(frac=1, random_state=1)
    shuffled = shuffled.assign(y=shuffled["y"] * 1e-9, run=shuffled["run"].map("run {}".format))
    fit = fit_decays(pl.DataFrame(shuffled.to_dict("list")), replace(DECAY, start=[1e-9, 1, 0]))
    assert fit.names[0] == "amplitude[run 0]"
    factors = np.repeat([1e-9, 1, 1e-9], [3, 1, 3])[:, None]
    assert_allclose(fit.interval(), expected.interval() * factors, rtol=1e-7)
    incomplete = pd.concat([TABLE, pd.DataFrame({"t": [1, 2], "y": [np.nan, 1], "run": [0, None]})])
    assert_allclose(fit_decays(incomplete, missing="drop").params, expected.params, rtol=1e-9)


@pytest.mark.extended
def test_bounds_hold_in_every_level():
    fit = fit_decays(TABLE, replace(DECAY, bounds={"amplitude": (0, 5.5)}))
    expected = fit_with_scipy(TABLE, [False, True, False], (-np.inf, [5.5, np.inf, np.inf]))
    assert_allclose(fit.params, expected.x, rtol=1e-6)
    assert np.flatnonzero(fit.at_bound).tolist() == [2]


@pytest.mark.extended
def test_default_errors_follow_each_levels_noise():
    sd = np.array([0.02, 0.1, 0.5])
    fit = fit_decays(make_decays([14, 9, 20], sd))
    assert fit.covariance_kind == "hc3"
    errors = fit.stderr[4:]
    assert errors[2] > 2 * errors[0]
    prediction = fit.predict({"t": [4.0] * 3, "run": [0, 1, 2]})
    noise_sd = np.sqrt(prediction.observed_sd**2 - prediction.sd**2)
    assert noise_sd[2] > 4 * noise_sd[0]
    derived = fit.derive(lambda p: [p["offset[2]"], p["rate"]])
    assert_allclose(derived.interval(), fit.interval()[[6, 3]], rtol=1e-6)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"`shared` names 'tau', but .* amplitude, rate, offset"):
        fit_decays(TABLE, shared=["rate", "tau"])
    with pytest.raises(ValueError, match="too few rows at the level 1 of 'run'"):
        fit_decays(make_decays([8, 1, 8]))
    with pytest.raises(ValueError, match="`shared` needs `by`"):
        jaxreg.fit(DECAY, "t", "y", data=TABLE, shared=["rate"])
    with pytest.raises(TypeError, match=r"takes a `Curve`.*y ~ 0 \+ C\(run\) \+ x"):
        fit_decays(TABLE, jaxreg.Linear())
    with pytest.raises(TypeError, match="`shared` must be a list"):
        fit_decays(TABLE, shared=[1])
    fit = fit_decays(TABLE)
    with pytest.raises(ValueError, match="must be a table that has that column"):
        fit.predict([1.0, 2.0])
    with pytest.raises(ValueError, match="has the level 7"):
        fit.predict({"t": 1.0, "run": 7})


@pytest.mark.extended
def test_undetermined_level_is_named():
    table = TABLE.assign(t=TABLE["t"].where(TABLE["run"] != 1, 2.0))
    with pytest.raises(ValueError, match=r"'amplitude\[1\]', 'offset\[1\]' are not identifiable"):
        fit_decays(table)


@pytest.mark.extended
@pytest.mark.parametrize("shared", [[], ["amplitude", "offset"], ["amplitude", "rate", "offset"]])
def test_any_parameters_can_be_shared(shared):
    fit = fit_decays(TABLE, shared=shared)
    expected = fit_with_scipy(TABLE, [name in shared for name in ("amplitude", "rate", "offset")])
    assert_allclose(fit.params, expected.x, rtol=1e-6)
    inverse = np.linalg.inv(expected.jac.T @ expected.jac)
    assert_allclose(fit.covariance("classical"), inverse * fit.noise_sd**2, rtol=1e-5, atol=1e-12)
    robust = fit.summary(covariance="hac")
    assert np.isfinite(robust.to_numpy()).all()


@pytest.mark.extended
def test_memory_is_linear_in_the_levels():
    table = make_decays([20_000, *[6] * 5000], sd=np.resize([0.05, 0.2], 5001))
    fit_decays(table).predict(table[:3])
    tracemalloc.start()
    fit = fit_decays(table)
    summary = fit.summary()
    band = fit.predict(table[:3]).prediction_band()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One matrix of the 10,003 parameters would take 800 MB.
    assert peak_bytes < 100e6
    assert np.isfinite(band).all()
    assert summary.loc["rate", "lower"] < 0.8 < summary.loc["rate", "upper"]
    truth = 4 + np.arange(5001) % 5
    assert ((summary["lower"][:5001] < truth) & (truth < summary["upper"][:5001])).mean() > 0.94
    with pytest.raises(ValueError, match="full matrix of the global fit's 10,003 parameters"):
        fit.covariance()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"family": families.Huber()}, {}),
        ({"family": families.QuasiPoisson(link="identity")}, {}),
        ({"family": families.Quantile(0.5)}, {}),
        ({"noise": jaxreg.noise.Power()}, {}),
        ({}, {"groups": np.arange(43) % 9}),
        ({}, {"cov": 0.01 * 0.5 ** np.abs(np.subtract.outer(range(43), range(43)))}),
    ],
    ids=["huber", "quasi", "quantile", "noise", "groups", "cov"],
)
def test_families_and_error_structures_match_one_curve(settings, arguments):
    fit = fit_decays(TABLE, replace(DECAY, start=[5, 1, 2], **settings), **arguments)
    expected = fit_as_one_curve(TABLE, settings, **arguments)
    assert_allclose(fit.params, expected.params, rtol=1e-5)
    for kind in ("classical", "cr2" if "groups" in arguments else "hc3"):
        assert_allclose(fit.covariance(kind), expected.covariance(kind), rtol=1e-3, atol=1e-9)


@pytest.mark.extended
def test_each_level_gets_its_own_start():
    rng = np.random.default_rng(0)
    centers = rng.uniform(10, 90, 30)
    x = np.tile(np.linspace(0, 100, 200), 30)
    level = np.arange(30).repeat(200)
    y = 5 * np.exp(-0.5 * ((x - centers[level]) / 1.5) ** 2) + rng.normal(0, 0.3, len(x))
    fit = jaxreg.fit(curves.gaussian_peak(), x, y, by=level, shared=["width", "offset"])
    assert_allclose([fit[f"center[{index}]"] for index in range(30)], centers, atol=0.3)
    peaks = fit.peaks()
    assert_allclose(peaks["fwhm"], fit["width"] * np.sqrt(8 * np.log(2)))
    assert_allclose(fit["area[3]"], fit["height[3]"] * fit["width"] * np.sqrt(2 * np.pi))


@pytest.mark.extended
def test_poor_shared_start_is_searched_more_widely():
    rng = np.random.default_rng(0)
    x = np.tile(np.linspace(0, 100, 300), 3)
    level = np.arange(3).repeat(300)
    y = (1 + level) * np.sin(1.759 * x) + rng.normal(0, 0.2, len(x))
    model = jaxreg.Curve(lambda x, a, w: a * jnp.sin(w * x), {"a": 1, "w": 1.5})
    assert_allclose(jaxreg.fit(model, x, y, by=level, shared="w").params, [1, 2, 3, 1.759], 0.05)


@pytest.mark.extended
def test_curve_that_mixes_its_points_sees_each_level_whole():
    model = jaxreg.Curve(lambda t, a, b: a + b * (t - jnp.mean(t)), {"a": 0, "b": 0})
    table = TABLE.assign(t=TABLE["t"] ** 2)
    fit = fit_decays(table, model, "b")
    assert_allclose(fit.params[:3], table.groupby("run")["y"].mean(), rtol=1e-9)
    with pytest.raises(ValueError, match="uses other points"):
        fit.predict({"t": [1.5], "run": 0})
    ax = plots.fit(fit)
    first = (table["run"] == 0).to_numpy()
    assert_allclose(np.interp(table["t"][first], *ax.lines[0].get_data()), fit.fitted[first])
    plt.close(ax.figure)


@pytest.mark.extended
def test_scipy_ode_takes_shuffled_levels_and_new_times():
    def solve_decay(t, amplitude, rate, offset):
        solution = solve_ivp(lambda _, y: -rate * y, (0, t[-1]), [amplitude], t_eval=t, rtol=1e-7)
        return solution.y[0] + offset

    table = TABLE.sample(frac=1, random_state=1)
    fit = fit_decays(table, jaxreg.Curve(solve_decay, [1, 1, 0]))
    expected = fit_decays(TABLE)
    assert_allclose(fit.interval(), expected.interval(), rtol=1e-4)
    new = {"t": [7, 0.3, 1.5, 2], "run": [1, 0, 1, 2]}
    band = expected.predict(new).confidence_band()
    assert_allclose(fit.predict(new).confidence_band(), band, rtol=1e-4)


@pytest.mark.extended
def test_sum_of_curves_with_a_tie_and_a_fixed_value():
    model = jaxreg.Curve(compute_decay, [5, 1, 0], fixed={"offset": 0}, prefix="a_") + jaxreg.Curve(
        lambda t, level: level + 0 * t, [1]
    )
    model = jaxreg.Curve(model, tied={"level": lambda p: p["a_amplitude"] / 2})
    fit = fit_decays(TABLE, model, "a_rate")
    assert fit["level[1]"] == pytest.approx(fit["a_amplitude[1]"] / 2)

    def compute_residuals(params):
        return params[TABLE["run"]] * (np.exp(-params[3] * TABLE["t"]) + 0.5) - TABLE["y"]

    expected = least_squares(compute_residuals, [5, 5, 5, 1], xtol=1e-14, ftol=1e-14)
    assert_allclose(fit.params, expected.x, rtol=1e-6)
    terms = fit.components(TABLE)
    assert_allclose(sum(term.mean for term in terms.values()), fit.fitted)
