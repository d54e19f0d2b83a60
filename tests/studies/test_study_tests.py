"""Studies whose methods are tests, and whose simulators return their own truth."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.studies import Analytic, Bayesian, BootstrapTested, WaldTested

LINE = jaxreg.Linear()
X = np.linspace(-1, 1, 12)
SCENARIOS = {"slope": [0, 0.5, 1]}


def simulate_line(rng, scenario):
    return X, scenario["slope"] * X + rng.normal(size=12)


def simulate_from_prior(rng, scenario):
    slope = rng.normal()
    return X, slope * X + rng.normal(size=12), {"x": slope}


def run_wald_test(x, y):
    return jaxreg.fit(LINE, x, y).wald_test("x = 0", covariance="classical")


@pytest.fixture(scope="module")
def power_study():
    methods = {"t": WaldTested(LINE, "x = 0", covariance="classical"), "line": LINE}
    return jaxreg.study(
        simulate_line, methods, truth=lambda s: {"x": s["slope"]}, scenarios=SCENARIOS, seed=0
    )


def test_size_and_power_match_the_noncentral_f_distribution(power_study):
    noncentrality = np.array(SCENARIOS["slope"]) ** 2 * (X @ X)
    expected = scipy.stats.ncf.sf(scipy.stats.f.isf(0.05, 1, 10), 1, 10, noncentrality + 1e-12)
    table = power_study.summary().xs("t", level="method")
    assert_allclose(
        table["rejection_rate_mc_error"], np.sqrt(expected * (1 - expected) / 1000), 0.2
    )
    assert (abs(table["rejection_rate"] - expected) < 3 * table["rejection_rate_mc_error"]).all()
    assert table[["truth", "bias", "coverage"]].isna().all(axis=None)

    power = power_study.power({"slope": 0})
    assert_allclose(power["size"], table["rejection_rate"].iloc[0])
    assert_allclose(power["power"], table["rejection_rate"].iloc[1:])
    p_values = power_study.rows().query("method == 't'")["p_value"].to_numpy().reshape(3, -1)
    assert_allclose(power["adjusted_power"], (p_values[1:] < np.sort(p_values[0])[50]).mean(axis=1))
    assert (power["adjusted_power_mc_error"] > power["power_mc_error"]).all()
    with pytest.raises(ValueError, match="Add it to `scenarios`"):
        power_study.power({"slope": 2})


def test_plot_of_power_draws_each_rejection_rate(power_study):
    (ax,) = jaxreg.plots.power(power_study)
    rates = power_study.summary()["rejection_rate"].to_numpy().reshape(3, 2)
    drawn = [container.lines[0].get_ydata().astype(float) for container in ax.containers]
    assert_allclose(drawn, 100 * rates.T)
    assert ax.get_xlabel() == "slope"
    with pytest.raises(ValueError, match="no ranks"):
        jaxreg.plots.ranks(power_study, scenario={"slope": 0})
    plt.close("all")


def test_every_form_of_a_test_gives_the_same_p_values():
    methods = {
        "stack": WaldTested(LINE, "x = 0", covariance="classical"),
        "test": run_wald_test,
        "number": lambda x, y: run_wald_test(x, y).p_value,
        "dict": lambda x, y: {"p_value": run_wald_test(x, y).p_value},
        "scipy": lambda x, y: scipy.stats.linregress(x, y),
    }
    settings = {"scenarios": [{"slope": 0.5}], "n_datasets": 10, "seed": 0}
    result = jaxreg.study(simulate_line, methods, **settings)
    p_values = result.rows()["p_value"].to_numpy().reshape(5, 10)
    assert_allclose(p_values, np.tile(p_values[-1], (5, 1)), rtol=1e-9)
    assert "rejection_rate" in repr(result) and "coverage" not in repr(result)
    assert_allclose(result.replay(3, "stack").p_value, p_values[0, 3])
    by_name = {"named": lambda x, y: {"x": run_wald_test(x, y)}}
    rows = jaxreg.study(simulate_line, by_name, truth={"x": 0.5}, **settings).rows()
    assert_allclose(rows["p_value"], p_values[0])
    assert (rows["parameter"] == "x").all() and rows["estimate"].isna().all()


def test_failed_tests_are_counted():
    methods = {"partial": lambda x, y: 0.01 if y[0] > 0 else np.nan}
    result = jaxreg.study(simulate_line, methods, scenarios=[{"slope": 0}], n_datasets=40, seed=0)
    (rate, failure_rate), *_ = result.summary()[["rejection_rate", "failure_rate"]].to_numpy()
    assert 0 < rate < 1 and rate + failure_rate == pytest.approx(1)
    assert result.summary(failed="drop")["rejection_rate"].item() == 1


@pytest.mark.parametrize(
    ("simulate", "method", "truth", "error", "message"),
    [
        (simulate_line, lambda x, y: 1.5, None, TypeError, "from 0 to 1"),
        (simulate_line, LINE, None, ValueError, "needs their `truth`"),
        (simulate_line, WaldTested(LINE, "w = 0"), None, ValueError, "not a parameter"),
        (simulate_from_prior, LINE, {"x": 1}, ValueError, "returns too"),
        (lambda rng, s: (X, rng.normal(X), {"x": X}), LINE, None, TypeError, "single numbers"),
        (lambda rng, s: (X, rng.normal(X), {"x": np.nan}), LINE, None, ValueError, "finite"),
    ],
)
def test_invalid_study_raises(simulate, method, truth, error, message):
    with pytest.raises(error, match=message):
        jaxreg.study(simulate, {"m": method}, truth=truth, scenarios=[{"slope": 0}], n_datasets=3)


def test_each_replication_is_scored_against_its_own_truth():
    def fit_slope(**data):
        assert set(data) == {"x", "y"}
        return {"x": scipy.stats.linregress(data["x"], data["y"]).slope}

    methods = {"line": Analytic(LINE, covariance="classical"), "function": fit_slope}
    result = jaxreg.study(simulate_from_prior, methods, n_datasets=300, seed=0, block_size=70)
    rows = result.rows().query("method == 'line'")
    table = result.summary()
    assert 0.8 < rows["truth"].std() < 1.2 and table["truth"].isna().all()
    assert_allclose(table["rmse"], np.sqrt(np.mean((rows["estimate"] - rows["truth"]) ** 2)))
    assert_allclose(table["empirical_se"], (X @ X) ** -0.5, rtol=0.15)
    assert table["coverage"].iloc[0] == rows.eval("lower <= truth <= upper").mean() > 0.9


def test_store_resumes_tests_and_simulated_truths(tmp_path):
    methods = {"line": LINE, "test": run_wald_test}
    settings = {"seed": 0, "truth": {"intercept": 0}, "block_size": 4}
    store = tmp_path / "store"
    jaxreg.study(simulate_from_prior, methods, n_datasets=6, store=store, **settings)
    methods["stack"] = WaldTested(LINE, "x = 0")
    resumed = jaxreg.study(simulate_from_prior, methods, n_datasets=10, store=store, **settings)
    jaxreg.save(resumed, tmp_path / "study.npz")
    expected = jaxreg.study(simulate_from_prior, methods, n_datasets=10, **settings).rows()
    for result in (resumed, jaxreg.load(store), jaxreg.load(tmp_path / "study.npz")):
        pd.testing.assert_frame_equal(result.rows(), expected)
    methods["stack"] = WaldTested(LINE, "x = 1")
    with pytest.raises(ValueError, match="different study"):
        jaxreg.study(simulate_from_prior, methods, n_datasets=10, store=store, **settings)


@pytest.mark.extended
def test_stacked_bootstrap_test_repeats_the_single_one():
    def simulate(key, scenario):
        return jax.random.normal(key, (2, 30))[0], jax.random.normal(key, (2, 30))[1]

    methods = {"wild": BootstrapTested(LINE, "x = 0", 199)}
    result = jaxreg.study(simulate, methods, n_datasets=5, seed=0)
    expected = [result.replay(index, "wild").p_value for index in range(5)]
    assert result.rows()["p_value"].tolist() == expected


@pytest.mark.extended
def test_ranks_are_uniform_only_under_the_right_prior():
    from numpyro.distributions import Normal

    def simulate(key, scenario):
        values = jax.random.normal(key, (13,))
        return {"x": X, "y": values[0] * X + values[1:], "sigma": 1.0, "truth": {"x": values[0]}}

    model = jaxreg.Linear(intercept=False)
    methods = {
        label: Bayesian(model, priors={"x": Normal(0, sd)})
        for label, sd in {"right": 1.0, "narrow": 0.3}.items()
    }
    result = jaxreg.study(simulate, methods, n_datasets=60, seed=0)
    right, narrow = result.summary()["rank_p_value"]
    assert right > 0.01 and narrow < 1e-6
    rows = result.rows().query("method == 'right' and status == 0")
    precision = X @ X + 1
    means = [X @ result.dataset(index)["y"] / precision for index in rows["replication"]]
    expected = scipy.stats.norm.cdf(rows["truth"], means, precision**-0.5)
    assert_allclose(rows["truth_rank"], expected, atol=0.05)
    assert len(jaxreg.plots.ranks(result)) == 1
    plt.close("all")
