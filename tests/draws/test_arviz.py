"""ArviZ's container: names, netCDF files, memory and diagnostics."""

import pickle
import tracemalloc
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from jaxreg import Linear
from jaxreg.draws.names import build_variable_names
from tests.helpers import make_regression_data

# ArviZ's files use parts of other libraries that are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
INVALID_NAMES = [
    *("%a", "_%a", "(a)", "a ", "a_", " ", "", "a\n", "a/b", "a∕b", "\ud800", "_nc4_non_coord_a"),
    *("é", "e\u0301", "é" * 200, "é" * 201, "chain", "chain_", "draw", "row", "y"),
]


@pytest.fixture(scope="module")
def grouped_posterior():
    x, y = make_regression_data(60, d=2)
    table = {"group_sd": x[:, 0], "group_effect": x[:, 1], "energy": y + np.arange(60) % 6}
    groups = np.array(["a\0b", "a_b", "%", "", "é", "x/y"], object)[np.arange(60) % 6]
    fit = jaxreg.fit(Linear(), ["group_sd", "group_effect"], "energy", data=table, groups=groups)
    return jaxreg.posterior(fit, group_effects="random", seed=0)


def save_and_load(tree, path):
    tree.to_netcdf(path, engine="netcdf4")
    with xr.open_datatree(path, engine="netcdf4") as stored:
        xr.testing.assert_equal(stored.load(), tree)
    return stored


def test_every_parameter_round_trips_through_netcdf_under_a_distinct_name(tmp_path):
    x, y = make_regression_data(60, d=len(INVALID_NAMES))
    fit = jaxreg.fit(Linear(), dict(zip(INVALID_NAMES, x.T, strict=True)), y)
    boot = jaxreg.bootstrap(fit, 9, scheme="parametric", seed=0)
    stored = save_and_load(boot.to_arviz(), tmp_path / "boot.nc")
    assert_array_equal(stored.posterior.dataset.to_dataarray()[:-1, 0].T, boot.draws)
    for name in ("_%a", "a_", "a∕b", "é", "chain_", "y"):
        assert_array_equal(stored.posterior[name][0], boot[name])
    assert_array_equal(stored.observed_data["y_"], y)


@given(st.lists(st.text(st.characters(max_codepoint=0x30F), max_size=3), max_size=8))
def test_netcdf_accepts_the_replacement_of_any_name(names):
    replaced = build_variable_names(names, ["a"])
    dataset = xr.Dataset({name: ((), float(index)) for index, name in enumerate(replaced)})
    with xr.open_dataset(dataset.to_netcdf(engine="netcdf4"), engine="netcdf4") as stored:
        assert [stored[name].item() for name in replaced] == list(range(len(names)))
    assert "a" not in replaced


def test_a_predictor_keeps_a_name_that_collides_with_a_sampler_variable(
    grouped_posterior, tmp_path
):
    post = grouped_posterior
    stored = save_and_load(post.to_arviz(), tmp_path / "post.nc")
    assert_array_equal(stored.posterior["group_sd"].to_numpy().ravel(), post.draws[:, 1])
    assert_array_equal(stored.posterior["group_sd_"].to_numpy().ravel(), post["group_sd_"])
    assert post.summary().index.is_unique and post.priors["group_sd_"].startswith("HalfNormal")
    assert stored.posterior["group_effect_"].shape == (4, 1000, 6)
    assert stored.log_likelihood["energy"].shape == (4, 1000, 60)
    assert len(set(stored.posterior["group_label"].to_numpy())) == 6
    derived = post.derive(lambda p: {"energy": p["noise_sd"], "lp": p["group_sd"]}).to_arviz()
    assert set(derived.posterior.data_vars) == {"energy", "lp"}


def test_log_likelihood_and_group_effects_can_be_omitted(grouped_posterior):
    tree = grouped_posterior.to_arviz(log_likelihood=False, group_effects=False)
    assert set(tree.children) == {
        "posterior",
        "prior",
        "log_prior",
        "sample_stats",
        "observed_data",
    }
    assert "group_label" not in tree.posterior.dims and "group_label" not in tree.prior.dims
    tree = grouped_posterior.to_arviz(posterior_predictive=False, prior=False)
    assert set(tree.children) == {"posterior", "log_likelihood", "sample_stats", "observed_data"}


def test_a_prediction_from_a_grouped_posterior_can_be_pickled(grouped_posterior):
    prediction = grouped_posterior.predict([[0, 1]])
    assert_array_equal(pickle.loads(pickle.dumps(prediction)).observed_sd, prediction.observed_sd)


@pytest.mark.parametrize("level", [0.89, 0.95])
def test_diagnostics_match_arviz_summary(grouped_posterior, level):
    tree = grouped_posterior.to_arviz(log_likelihood=False, group_effects=False)
    expected = az.summary(tree, kind="diagnostics", ci_prob=level, round_to="none")
    columns = ["ess_bulk", "ess_tail"]
    assert_allclose(grouped_posterior.summary(level)[columns], expected[columns], atol=0.51)


def test_the_log_likelihood_needs_little_more_memory_than_its_result():
    x, y = make_regression_data(2000, d=1)
    post = jaxreg.posterior(jaxreg.fit(Linear(), x, y), seed=0)
    post.to_arviz(log_likelihood=False)
    tracemalloc.start()
    try:
        densities = post.to_arviz().log_likelihood["y"].to_numpy()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.4 * densities.nbytes
    expected = stats.norm.logpdf(y[-1], post.draws @ [1, x[-1, 0]], post["noise_sd"])
    assert_allclose(densities[..., -1].ravel(), expected)


def test_a_file_written_through_h5netcdf_opens_with_netcdf4():
    path = Path(__file__).parents[1] / "version_1" / "posterior.nc"
    with az.from_netcdf(path, engine="netcdf4") as tree:
        x = np.arange(12.0)
        y = 1 + 2 * x + np.cos(x**2) + np.repeat([1, -1, 0.5], 4)
        assert_allclose(tree.observed_data["y"], y)
        draws = tree.posterior
        assert draws["group"].to_numpy().tolist() == ["a", "b", "é"]
        assert tree.sample_stats["diverging"].dtype == bool
        mean = draws["intercept"] + 11 * draws["dose∕kg"] + draws["group_effect"].sel(group="é")
        expected = stats.norm.logpdf(y[11], mean, draws["noise_sd"])
        assert_allclose(tree.log_likelihood["y"][..., 11], expected)
