"""ArviZ's own functions on `to_arviz()`, and what its groups hold."""

import copy
import pickle
import tracemalloc

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxreg
from jaxreg import Linear
from jaxreg.families import Binomial, NegativeBinomial
from tests.helpers import make_regression_data

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    # ArviZ's advice on Pareto tails and on discrete data.
    pytest.mark.filterwarnings("ignore:Estimated shape parameter", "ignore:Variables y in"),
]
X, Y = make_regression_data(40, d=1)
X = X[:, 0]
COUNTS = np.random.default_rng(0).negative_binomial(3, 3 / (3 + np.exp(1.5 + X / 2)))
GROUPS = np.arange(40) % 18
COVARIANCE = 0.8 ** np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
LINE_FIT = jaxreg.fit(Linear(), X, Y)
DECAY = jaxreg.Curve(lambda x, a, b: a * jnp.exp(b * x), [1, 0.3], bounds={"b": (0, 2)})
MODELS = {
    "intercepts": (Linear(), Y, {"groups": GROUPS}, "random"),
    "slopes": (Linear(), Y, {"groups": GROUPS}, "1 + x"),
    "counts": (Linear(family=NegativeBinomial()), COUNTS, {}, None),
    "binomial": (Linear(family=Binomial()), COUNTS, {"trials": 50}, None),
    "curve": (DECAY, Y + 3, {}, None),
    "radial": (jaxreg.RadialBasis(1.0, centers=np.linspace(-2, 2, 6), ridge=0.1), Y, {}, None),
    "series": (Linear(noise=jaxreg.noise.AR(2)), Y, {}, None),
    "errors in x": (Linear(), Y, {"sigma": 1, "sigma_x": 0.2}, None),
    "gp": (jaxreg.GP(), np.sin(2 * X) + (Y - LINE_FIT.fitted) / 5, {}, None),
}


@pytest.fixture(scope="module")
def post():
    return jaxreg.posterior(LINE_FIT, seed=0)


def run_arviz_functions(tree):
    """Return the LOO-PIT values, after checking that each function gives finite results."""
    for plot in (az.plot_prior_posterior, az.plot_loo_pit):
        plot(tree)
    az.plot_ppc_dist(tree, num_samples=3)
    plt.close("all")
    assert np.isfinite(az.loo(tree).elpd)
    assert np.isfinite(az.psense_summary(tree)[["prior", "likelihood"]].to_numpy(float)).all()
    return az.loo_pit(tree)["y"].to_numpy()


def test_loo_pit_of_a_line_matches_the_studentized_residuals(post):
    design = np.column_stack([np.ones(40), X])
    leverage = np.diag(design @ np.linalg.pinv(design))
    residuals = LINE_FIT.residuals
    variances = (residuals @ residuals - residuals**2 / (1 - leverage)) / 36
    expected = stats.t.cdf(residuals / np.sqrt(variances * (1 - leverage)), 36)
    assert_allclose(run_arviz_functions(post.to_arviz()), expected, atol=0.035)


@pytest.mark.extended
@pytest.mark.parametrize("name", MODELS)
def test_arviz_functions_take_every_kind_of_model(name):
    model, y, arguments, group_effects = MODELS[name]
    fit = jaxreg.fit(model, X, y, **arguments)
    post = jaxreg.posterior(fit, group_effects=group_effects, draws=250, warmup=200, seed=0)
    tree = post.to_arviz()
    assert stats.kstest(run_arviz_functions(tree), "uniform").pvalue > 0.001
    assert np.isfinite(tree.prior.dataset.to_dataarray()).all()
    assert (tree.posterior_predictive["y"].dtype.kind == "i") == (y is COUNTS)
    if name == "slopes":
        assert_array_equal(tree["group_effects"]["x"][0], post.group_effects[:250, :, 1])


@pytest.mark.extended
def test_loo_pit_of_correlated_rows_is_conditional_on_the_other_rows():
    y = 1 + X + np.linalg.cholesky(COVARIANCE) @ np.random.default_rng(1).normal(size=40)
    post = jaxreg.posterior(jaxreg.fit(Linear(), X, y, cov=COVARIANCE), priors="flat", seed=0)
    design = np.column_stack([np.ones(40), X])
    precision = np.linalg.inv(COVARIANCE + 1e6 * design @ design.T)
    expected = special.ndtr(precision @ y / np.sqrt(np.diag(precision)))
    tree = post.to_arviz()
    assert_allclose(az.loo_pit(tree)["y"], expected, atol=0.04)
    assert np.isnan(tree.prior["x"]).all() and not tree.log_prior["x"].any()


def test_the_prior_and_its_log_density_match_scipy(post):
    tree = post.to_arviz()
    scale = 2.5 * np.hypot(Y.std(), LINE_FIT.noise_sd)
    design = np.column_stack([np.ones(40), X])
    normal = stats.multivariate_normal(
        [Y.mean(), 0], scale**2 * 40 * np.linalg.inv(design.T @ design)
    )
    log_prior = tree.log_prior
    assert_allclose(np.ravel(log_prior["intercept"] + log_prior["x"]), normal.logpdf(post.draws))
    half_normal = stats.halfnorm(0, scale)
    assert_allclose(np.ravel(log_prior["noise_sd"]), half_normal.logpdf(post["noise_sd"]))
    for name, expected in (("noise_sd", half_normal), ("x", stats.norm(0, scale / X.std()))):
        assert stats.kstest(tree.prior[name][0], expected.cdf).pvalue > 0.001


@pytest.mark.extended
def test_psense_finds_a_prior_that_conflicts_with_the_data():
    post = jaxreg.posterior(LINE_FIT, priors={"x": dist.Normal(0, 0.2)}, seed=0)
    tree = post.to_arviz()
    assert_allclose(np.ravel(tree.log_prior["x"]), stats.norm.logpdf(post["x"], 0, 0.2))
    assert "conflict" in az.psense_summary(tree).loc["x", "diagnosis"]
    derived = post.derive(lambda p: {"double": 2 * p["x"]}).to_arviz()
    assert "conflict" in az.psense_summary(derived).loc["double", "diagnosis"]


@pytest.mark.extended
def test_rows_of_weight_0_are_left_out():
    fit = jaxreg.fit(Linear(), X, Y, weights=np.arange(40) % 4)
    tree = jaxreg.posterior(fit, draws=100, seed=0).to_arviz()
    rows = np.flatnonzero(np.arange(40) % 4)
    assert_array_equal(tree.observed_data["y"], Y[rows])
    for group in ("log_likelihood", "posterior_predictive"):
        assert_array_equal(tree[group]["row"], rows)
        assert np.isfinite(tree[group]["y"]).all()


@pytest.mark.extended
def test_new_responses_need_little_more_memory_than_their_result():
    x, y = make_regression_data(2000, d=1)
    tree = jaxreg.posterior(jaxreg.fit(Linear(), x, y), seed=0).to_arviz(
        log_likelihood=False, posterior_predictive=True
    )
    tracemalloc.start()
    try:
        responses = tree.posterior_predictive["y"].to_numpy()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert responses.nbytes < peak_bytes < 1.4 * responses.nbytes
    # Blocks of draws must not repeat each other's noise.
    assert np.abs(np.corrcoef(np.diff(responses[0], axis=0)[::2]) - np.eye(500)).max() < 0.2


def test_a_tree_can_be_copied_and_pickled_before_its_responses_are_drawn(post):
    xr.testing.assert_equal(
        pickle.loads(pickle.dumps(post.to_arviz())), copy.deepcopy(post.to_arviz())
    )
