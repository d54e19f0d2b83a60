"""Studies: their numbers, what those may depend on, and what counts as a failure."""

import math
import pickle
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear, Status, plots, study
from jaxreg.studies import RAISED, Analytic, Bayesian, Bootstrapped
from jaxreg.studies.identity import compute_identity
from jaxreg.studies.version_1 import Version1Method
from tests.helpers import make_design
from tests.studies.line_study import FIELDS, GROUPS, OLS, TRUTH, N, draws, line, numbers


def simulate_high_leverage(key, scenario):
    """Half the data sets have a row of high leverage, which needs another scheme."""
    x, noise, z = draws(key)
    x = x.at[0].add(jnp.where(z[0] > 0, 500, 0))
    return x, 1 + 2 * x + noise


def test_gaussian_least_squares_matches_theory():
    x = np.linspace(0, 3, N)
    result = study(
        lambda key, _: (x, 1 + 2 * x + jax.random.normal(key, (N,))),
        OLS,
        truth=TRUTH,
        n_datasets=20_000,
        seed=0,
        level=0.9,
    )
    table = result.summary(null={"x": 1.5}).loc["ols"]
    se = 1 / np.sqrt(N * x.var())
    t = scipy.stats.t.ppf(0.95, N - 2)
    scale = scipy.stats.chi(N - 2, scale=2 * t * se / np.sqrt(N - 2))
    power = scipy.stats.ncf.sf(t**2, 1, N - 2, (0.5 / se) ** 2)
    expected = {"bias": 0, "empirical_se": se, "model_se": se, "rmse": se, "coverage": 0.9}
    expected |= {"miss_below": 0.05, "miss_above": 0.05, "rejection_rate": power}
    expected |= {"width": scale.mean(), "median_width": scale.median(), "p90_width": scale.ppf(0.9)}
    for name, value in expected.items():
        assert abs(table.loc["x", name] - value) < 4 * table.loc["x", f"{name}_mc_error"], name
    assert_allclose(table["coverage"], 0.9, atol=4 * np.sqrt(0.09 / 20_000))

    # Each Monte Carlo error is the sd of its measure over 100 batches of 200 replications.
    batches = numbers(result, "ols")[FIELDS].to_numpy().reshape(100, 200, 4)
    estimate, stderr, lower, upper = np.moveaxis(batches, -1, 0)
    for name, values in {
        "bias": estimate.mean(axis=1),
        "empirical_se": estimate.std(axis=1),
        "model_se": np.sqrt((stderr**2).mean(axis=1)),
        "rmse": np.sqrt(((estimate - 2) ** 2).mean(axis=1)),
        "coverage": ((lower < 2) & (upper > 2)).mean(axis=1),
        "width": (upper - lower).mean(axis=1),
        "median_width": np.median(upper - lower, axis=1),
        "p90_width": np.quantile(upper - lower, 0.9, axis=1),
    }.items():
        assert_allclose(table.loc["x", f"{name}_mc_error"], values.std() / 10, rtol=0.3)


LIMITS = st.sampled_from([-np.inf, -1.0, 0.0, 1.5, 2.0, 3.0, np.inf])


@given(st.lists(st.none() | st.tuples(LIMITS, LIMITS).map(sorted), min_size=1, max_size=12))
def test_rates_match_direct_counts(intervals):
    remaining_intervals = iter(intervals)

    def return_next_interval(x, y):
        return {"x": (2.5, *limits) if (limits := next(remaining_intervals)) else (np.nan,) * 3}

    result = study(
        line, {"m": return_next_interval}, truth={"x": 2}, n_datasets=len(intervals), seed=0
    )
    returned = list(filter(None, intervals))
    finite = [pair for pair in returned if np.isfinite(pair).all()]
    counts = {
        "coverage": sum(a <= 2 <= b for a, b in finite),
        "miss_below": sum(b < 2 for _, b in finite),
        "miss_above": sum(a > 2 for a, _ in finite),
        "infinite_rate": len(returned) - len(finite),
        "rejection_rate": sum(not a <= 0 <= b for a, b in returned),
    }
    for failed, total in ("count", len(intervals)), ("drop", len(returned) or np.nan):
        row = result.summary(failed=failed).iloc[0]
        assert_allclose(row[list(counts)], np.array(list(counts.values())) / total)
        assert_allclose(row["failure_rate"], 1 - len(returned) / len(intervals))
    widths = [b - a for a, b in finite] + [np.inf] * counts["infinite_rate"]
    assert_allclose(row["median_width"], np.median(widths or np.nan))


def derive_ratio(p):
    return {"ratio": p["intercept"] / p["x"]}


BOOTSTRAPS = {
    "percentile": Bootstrapped(Linear(), 199, method="percentile", derive=derive_ratio),
    "basic": Bootstrapped(Linear(), 199, method="basic"),
}


@pytest.fixture(scope="module")
def mixed_study():
    methods = {**OLS, **BOOTSTRAPS}
    return study(
        simulate_high_leverage, methods, truth=TRUTH | {"ratio": 0.5}, n_datasets=30, seed=3
    )


def test_each_replication_matches_separate_fit_and_bootstrap_calls(mixed_study):
    rows = mixed_study.rows().set_index(["method", "replication", "parameter"]).sort_index()
    assert rows.loc["basic", "scheme"].nunique() > 1 and rows["seed"].nunique() == 30
    for number in range(30):
        data = mixed_study.dataset(number)
        replication_rows = rows.loc["percentile", number]
        assert data["y"].dtype == np.float64
        ols = sm.OLS(data["y"], make_design(data["x"])).fit()
        expected = ols.params[1], ols.bse[1], *ols.conf_int()[1]
        assert_allclose(rows.loc[("ols", number, "x"), FIELDS].to_numpy(float), expected)
        boot = jaxreg.bootstrap(
            jaxreg.fit(Linear(), **data), 199, seed=replication_rows["seed"].iloc[0]
        )
        assert set(replication_rows["scheme"]) == {boot.scheme}
        assert set(replication_rows["interval"]) == {"percentile"}
        for name, values in ("x", boot["x"]), ("ratio", boot["intercept"] / boot["x"]):
            expected = values.std(ddof=1), *np.sort(values)[[4, 194]]
            assert_allclose(replication_rows.loc[name, FIELDS[1:]].to_numpy(float), expected)
        basic = rows.loc[("basic", number, "x"), FIELDS[2:]].to_numpy(float)
        assert_allclose(basic, 2 * ols.params[1] - np.sort(boot["x"])[[194, 4]])
    assert_array_equal(
        pickle.loads(pickle.dumps(mixed_study)).replay(29, "basic").draws, boot.draws
    )


@pytest.mark.extended
def test_stacked_gp_fits_match_individual_fits():
    def simulate_sine(key, scenario):
        x = jnp.linspace(0, 6, 20)
        return x, jnp.sin(x) + 0.2 * jax.random.normal(key, x.shape)

    result = study(
        simulate_sine, {"gp": Analytic(jaxreg.GP())}, truth={"noise_sd": 0.2}, n_datasets=4, seed=0
    )
    fits = [jaxreg.fit(jaxreg.GP(), **result.dataset(number)) for number in range(4)]
    assert_allclose(result.rows()["estimate"], [fit.noise_sd for fit in fits], rtol=1e-6)


def test_a_replication_depends_only_on_seed_scenario_and_number(mixed_study):
    def run_scenarios(scenarios, **settings):
        settings = {"n_datasets": 30, "seed": 3} | settings
        result = study(
            simulate_high_leverage, BOOTSTRAPS, truth={"x": 2}, scenarios=scenarios, **settings
        )
        rows = numbers(result, "basic").query("replication < 11")
        return (rows.query("a == 1") if scenarios else rows)[[*FIELDS]].to_numpy()

    expected = numbers(mixed_study, "basic")[FIELDS].to_numpy()[:11]
    assert_allclose(
        run_scenarios(None, n_datasets=11, block_size=4, seed=jax.random.key(3)), expected, 1e-12
    )
    single_scenario = run_scenarios([{"a": 1, "b": "p"}])
    assert_allclose(run_scenarios({"b": ["p"], "a": np.array([3.0, 1.0])}), single_scenario, 1e-12)
    assert (
        not np.isin(single_scenario, expected).any()
        and not np.isin(run_scenarios(None, seed=4), expected).any()
    )


def test_methods_that_differ_in_their_interval_share_refits(monkeypatch):
    calls = []
    original_bootstrap = jaxreg.studies.methods.run_bootstrap
    monkeypatch.setattr(
        "jaxreg.studies.methods.run_bootstrap",
        lambda *a, **k: calls.append(k) or original_bootstrap(*a, **k),
    )
    result = study(simulate_high_leverage, BOOTSTRAPS, truth={"x": 2}, n_datasets=30, seed=3)
    assert sorted(call["selected_scheme"] for call in calls) == sorted(set(result.rows()["scheme"]))


def test_a_flat_prior_gives_a_t_interval():
    methods = {**OLS, "bayes": Bayesian(Linear(), priors="flat", warmup=300)}
    result = study(line, methods, truth=[1, 2], n_datasets=4, seed=0)
    exact, bayes = (numbers(result, label)[FIELDS].to_numpy() for label in methods)
    # A prior that is flat in the noise sd itself leaves t on one degree of freedom fewer.
    half_width = scipy.stats.t.ppf(0.975, N - 3) * math.sqrt((N - 2) / (N - 3))
    exact = np.column_stack(
        [exact[:, :2], exact[:, :1] + exact[:, 1:2] * [-half_width, half_width]]
    )
    # A 2.5% quantile of 2,000 effective draws from that has an error of 0.08 scales.
    assert_allclose(((bayes - exact) / exact[:, 1:2])[:, [0, 2, 3]], 0, atol=0.33)
    assert_allclose(result.replay(2, "bayes").interval()[1], bayes[2, 2:], rtol=1e-6)


def fit_by_statsmodels(x, y, groups=None, weights=1.0, sigma=None):
    x = np.column_stack(list(x.values())) if isinstance(x, dict) else x
    is_observed = np.isfinite(y)
    weights = np.broadcast_to(weights if sigma is None else sigma**-2.0, y.shape)
    model = sm.WLS(y[is_observed], make_design(x)[is_observed], weights[is_observed])
    if groups is not None:
        codes = np.unique(groups, return_inverse=True)[1]
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": codes}, use_t=True)
    else:
        fit = model.fit() if sigma is None else model.fit(cov_type="fixed scale")
    return {"x": (fit.params[-1], *fit.conf_int()[-1])}


@pytest.mark.parametrize(
    "extra",
    [
        lambda x, y, z: {"sigma": 2 + z[0]},
        lambda x, y, z: {"weights": 2 + z},
        lambda x, y, z: {"groups": list("abc") * 4},
        lambda x, y, z: {"groups": (GROUPS + (z > 0)) % 5},
        lambda x, y, z: {"x": {"z": z, "x": x}},
        lambda x, y, z: {"y": jnp.where(z > 1.4, jnp.nan, y), "missing": "drop"},
    ],
    ids=["sigma", "weights", "groups", "changing groups", "columns", "missing"],
)
def test_every_argument_of_fit_reaches_each_data_set(extra):
    def simulate(key, scenario):
        x, noise, z = draws(key)
        return {"x": x, "y": 2 * x + noise} | extra(x, 2 * x + noise, z)

    # As many data sets as rows, so that mixing up those axes would raise no error.
    kind = "cluster" if "groups" in simulate(jax.random.key(0), {}) else "classical"
    methods = {"ols": Analytic(Linear(), covariance=kind), "sm": fit_by_statsmodels}
    result = study(simulate, methods, truth={"x": 2}, n_datasets=N, seed=0)
    actual, expected = (numbers(result, m)[["estimate", "lower", "upper"]] for m in ("ols", "sm"))
    assert_allclose(actual, expected, equal_nan=False)


def test_formulas_and_functions_read_the_data_by_name():
    def simulate(key, scenario):
        x, noise, _ = draws(key)
        return {"data": {"t": x, "site": list("ab") * 6, "v": scenario["slope"] * x + noise}}

    def fit_custom(data, *, seed, level, scenario, unused=7):
        fit = sm.formula.ols("v ~ t + site", pd.DataFrame(data)).fit()
        lower, upper = fit.conf_int(1 - level).loc["t"]
        estimates = {"estimate": fit.params["t"], "stderr": fit.bse["t"]}
        return {
            "t": estimates | {"lower": lower, "upper": upper},
            "k": seed % 9 + scenario["slope"],
        }

    model = Linear("v ~ t + site")
    result = study(
        simulate,
        {"model": model, "custom": fit_custom, "fit": lambda **data: jaxreg.fit(model, **data)},
        truth=lambda s: {"t": s["slope"], "k": 0},
        scenarios={"slope": [3]},
        n_datasets=3,
        level=0.8,
        seed=0,
    )
    for label in ("model", "fit"):
        assert_allclose(numbers(result, label, "t")[FIELDS], numbers(result, "custom", "t")[FIELDS])
    point_estimates = numbers(result, "custom", "k")
    assert_array_equal(point_estimates["estimate"], point_estimates["seed"] % 9 + 3)
    assert not point_estimates["status"].any()
    assert np.isnan(result.summary().loc[(3, "custom", "k"), "coverage"])


def test_a_function_may_return_derived_quantities():
    def derive_double(x, y):
        fit = jaxreg.fit(Linear(), x, y, covariance="classical")
        return fit.derive(lambda p: {"double": 2 * p["x"]})

    def fit_reference(x, y):
        fit = sm.OLS(2 * y, sm.add_constant(x)).fit()
        values = (fit.params[1], fit.bse[1], *fit.conf_int()[1])
        return {"double": dict(zip(FIELDS, values, strict=True))}

    methods = {"derived": derive_double, "reference": fit_reference}
    result = study(line, methods, truth={"double": 4}, n_datasets=3, seed=0)
    actual, expected = (numbers(result, label, "double")[FIELDS] for label in methods)
    assert_allclose(actual, expected, rtol=1e-6)
    assert not result.rows()["status"].any()


def simulate_rare_level(key, scenario):
    x, noise, z = draws(key)
    return jnp.where(x > 1.1, 1.0, 0.0), jnp.where(z[0] > 1.5, jnp.nan, noise)


def test_failures_are_counted_and_do_not_affect_other_replications():
    def raise_on_two_ones(x, y):
        return {"x": 1 / int(x.sum() - 2)}

    wild = Bootstrapped(Linear(), 199, scheme="wild", method="percentile")
    methods = {**OLS, "wild": wild, "raising": raise_on_two_ones}
    result = study(simulate_rare_level, methods, truth={"x": 0}, n_datasets=60, seed=0)
    data = [result.dataset(number) for number in range(60)]
    one_counts, has_nan = np.array([(d["x"].sum(), np.isnan(d["y"]).any()) for d in data], int).T
    assert has_nan.any() and {0, 1, 2} <= set(one_counts[has_nan == 0])
    fit_status = np.where(has_nan, RAISED, np.where(one_counts == 0, Status.RANK_DEFICIENT, 0))
    expected = {"ols": fit_status, "wild": np.where(one_counts == 1, RAISED, fit_status)}
    for label, status in (expected | {"raising": np.where(one_counts == 2, RAISED, 0)}).items():
        assert_array_equal(numbers(result, label)["status"], status)
        assert_array_equal(numbers(result, label)["estimate"].isna(), status != 0)
        assert result.summary().loc[(label, "x"), "failure_rate"] == np.mean(status != 0)
    assert "ZeroDivisionError" in repr(result) and "rank deficient" in repr(result)
    with pytest.raises(ValueError, match="leverage 1"):
        result.replay(np.argmax((one_counts == 1) & (has_nan == 0)), "wild")
    # Failures of another kind do not mask a configuration error.
    with pytest.raises(ValueError, match="each of the first 100"):
        study(
            simulate_rare_level,
            {"m": Analytic(Linear(), covariance="cluster")},
            truth={"x": 0},
            n_datasets=9,
            seed=0,
        )
    # A block whose only data set raises is not a configuration error.
    single_blocks = study(
        simulate_rare_level,
        {**OLS, "raising": raise_on_two_ones},
        truth={"x": 0},
        n_datasets=60,
        seed=0,
        block_size=1,
    )
    assert_array_equal(numbers(single_blocks, "ols")["status"], fit_status)


def test_a_scenario_in_which_every_fit_fails_is_counted_and_explained():
    def simulate(key, scenario):
        x, y = line(key, scenario)
        return x * scenario["x_scale"], y

    scenarios = {"x_scale": [1, 0]}
    result = study(simulate, OLS, truth={"x": 2}, scenarios=scenarios, n_datasets=3, seed=0)
    assert result.summary().loc[(slice(None), "ols"), "failure_rate"].tolist() == [0, 1]
    assert "is constant" in result.summary().attrs["notes"][0]


def test_a_simulator_may_capture_a_key_or_use_a_callback():
    fixed = jax.random.key(1)

    def make_shifted_simulator(offset):
        def simulate(key, scenario):
            shift = jax.pure_callback(
                lambda: np.float32(offset), jax.ShapeDtypeStruct((), "float32")
            )
            return np.arange(N), shift + draws(key)[0]

        return simulate

    methods = {"mean": lambda data: {"mean": data["y"].mean()}}
    run = partial(study, methods=methods, truth={"mean": 0}, n_datasets=2, seed=0)
    first, second = (run(make_shifted_simulator(offset)).rows()["estimate"] for offset in (0, 5))
    assert_allclose(second - first, 5)
    result = run(lambda key, _: (jax.random.uniform(fixed, (N,), "float32"), draws(key)[0]))
    assert_allclose(result.dataset(1)["x"], jax.random.uniform(fixed, (N,)))


def test_an_undefined_derived_quantity_does_not_fail_the_parameters():
    method = Bootstrapped(Linear(), 199, scheme="residual", method="basic", derive=derive_root)
    result = study(line, {"m": method}, truth={"x": 2, "derive_root": 0}, n_datasets=9, seed=1)
    slope_rows = numbers(result, "m")
    assert slope_rows["estimate"].iloc[0] < 2 and not slope_rows["status"].any()
    assert_array_equal(
        numbers(result, "m", "derive_root")["status"] != 0, slope_rows["estimate"] < 2
    )


def derive_root(p):
    return math.sqrt(p["x"] - 2)


def make_simulator_with(**extra):
    return lambda key, s: dict(zip("xy", line(key, s), strict=True)) | extra


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"simulate": lambda key, s: (np.arange(5), np.random.rand(5))}, "no use of `key`"),
        ({"simulate": lambda key, s: (np.arange(N), np.exp(draws(key)[0]))}, "written with JAX"),
        ({"simulate": lambda key, s: draws(key)}, r"must return `\(x, y\)`"),
        ({"simulate": lambda key, s: (draws(key), draws(key)[0])}, "one data set"),
        ({"simulate": lambda key, s: (jax.random.uniform(key, (10**11,)),) * 2}, "GiB"),
        ({"simulate": make_simulator_with(sd=1)}, "'sd', but the arguments"),
        ({"simulate": make_simulator_with(sigma=-1)}, "each of the first 100 .* `sigma`"),
        ({"methods": {"m": Analytic(Linear(), covariance="cluster")}}, "'m' failed .* groups"),
        ({"methods": {"m": Bootstrapped(Linear(), scheme="cluster")}}, "needs groups"),
        ({"methods": {"m": Bootstrapped(Linear(), 9)}}, "at least 39"),
        ({"methods": {"m": lambda x, y: x[99]}}, "IndexError"),
        ({"methods": {"m": lambda x, y: 2.0}}, "must return"),
        ({"methods": {"m": lambda x, y: {"x": (2, 3, 1)}}}, "lower limit is above"),
        ({"methods": {"m": lambda x, y, rng: 0}}, "asks for 'rng'"),
        ({"methods": {"m": Linear}}, "must be a model"),
        ({"methods": [Linear()]}, "dict from labels"),
        ({"truth": {"slope": 2}}, "estimates none of these. It has intercept, x"),
        ({"truth": {"x": 2, "Intercept": 1}}, "'Intercept', which no method"),
        ({"truth": [2]}, "each of intercept, x"),
        ({"truth": {"x": np.nan}}, "finite"),
        ({"scenarios": {"n": 5}}, "must be a list"),
        ({"scenarios": {"n": [5, 5.0]}}, "twice"),
        ({"scenarios": {"method": ["a"]}}, "Rename"),
        ({"scenarios": {"f": [np.sin]}}, "Pass a string key"),
        ({"scenarios": dict.fromkeys("abcdefgh", range(99))}, "100,000 scenarios"),
        ({"n_datasets": 2 * 10**9}, "GiB"),
        ({"n_datasets": 0}, "whole number"),
        ({"level": 95}, "between 0 and 1"),
        ({"executor": 4}, "Dask `Client`"),
    ],
)
def test_an_invalid_argument_raises(settings, message):
    defaults = {"simulate": line, "methods": OLS, "truth": {"x": 2}, "n_datasets": 3}
    with pytest.raises((TypeError, ValueError), match=message):
        study(**defaults | settings)


def test_a_long_study_prints_every_method_and_names_its_scenarios():
    methods = {f"m{k}": Analytic(Linear(), covariance=f"hc{k % 4}") for k in range(11)}
    result = study(line, methods, truth=[1, 2], scenarios={"size": [7, 3, 5]}, n_datasets=8, seed=0)
    _, header, names, *rows = (text.split() for text in repr(result).splitlines())
    assert header == list(methods) and names == ["size", "parameter"]
    assert rows[2][:2] == ["3", "intercept"]
    intervals = result.rows().query("size == 3 and parameter == 'intercept'")
    is_covered = ((intervals["lower"] <= 1) & (intervals["upper"] >= 1)).to_numpy().reshape(11, 8)
    assert_allclose(np.array(rows[2][2:], float), is_covered.mean(axis=1))


def test_precision_is_passed_to_bootstrap():
    method = Bootstrapped(Linear(), 199, scheme="pairs", method="percentile", precision="float32")
    result = study(line, {"single": method}, truth={"x": 2}, n_datasets=1, seed=0)
    assert result.replay(0, "single").precision == "float32"
    # As in the stores that were written before methods had a precision.
    fingerprint = Version1Method(Bootstrapped(Linear(), 199)).fingerprint
    assert fingerprint["values"] == "b5138ac42eb7a955b87102f62a739657"
    assert compute_identity(method) != compute_identity(replace(method, precision="float64"))


def test_tables_and_plots_match_the_rows_and_escape_text():
    text = r"_$\oops$ <b>"
    scenarios = [{text: text, "shape": (1, 2)}, {text: None, "shape": (3,), "extra": 1}]
    methods = {text: Linear(), "open": lambda x, y: {"x": (2, 0, np.inf if x[0] > 0 else 5)}}
    result = study(line, methods, truth=[1, 2], scenarios=scenarios, n_datasets=40, seed=0)
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result.summary()._repr_html_()
    rows = result.rows().query("parameter == 'x'")
    assert pd.isna(rows[text].iloc[-1]) and rows["shape"].iloc[-1] == (3,)
    is_covered = ((rows["lower"] <= 2) & rows["upper"].between(2, 99)).to_numpy().reshape(2, 2, 40)

    (panel,) = plots.coverage(result, "x")
    plotted = [container.lines[0].get_xdata() for container in panel.containers]
    assert_allclose(np.array(plotted, float), 100 * is_covered.mean(axis=-1).T)
    zip_panels = plots.zip_plot(result, "x", scenario={"extra": 1})
    for axes, is_hit in zip(zip_panels, is_covered[1], strict=True):
        is_blue = axes.collections[0].get_colors()[:, 2] > 0.5
        assert_array_equal(is_blue, np.arange(40) < is_hit.sum())
    for axes in (panel, zip_panels[0]):
        axes.figure.canvas.draw()  # It would raise if the text were read as TeX.
    with pytest.raises(ValueError, match="must select one"):
        plots.zip_plot(result, "x")
    plt.close("all")
