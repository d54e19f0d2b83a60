"""Default priors on a link's scale admit the fit, and expect no absurd counts."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxreg
from jaxreg import Linear
from jaxreg.bayes.model import read_priors
from jaxreg.families import Binomial, Gamma, Gaussian, Poisson

X = np.linspace(-1, 1, 40) / np.linspace(-1, 1, 40).std()
IS_RARE = (np.arange(40) == 7).astype(float)


def test_a_logistic_prior_is_zellners_plus_the_outer_product_of_the_fit():
    y = np.round(1000 * special.expit(15 * X))
    fit = jaxreg.fit(Linear(family=Binomial()), X, y, trials=1000)
    mean, sd = (moment[0] for moment in read_priors(fit, None, None).default_moments)
    assert_allclose(mean, 0, atol=1e-9)
    assert_allclose(sd, np.hypot(2.5, fit.params))


@pytest.mark.parametrize(
    "family",
    [Poisson(), *(pytest.param(f, marks=pytest.mark.extended) for f in (Gamma(), Gaussian("log")))],
    ids=repr,
)
def test_a_steep_log_link_fit_is_within_one_prior_sd(family):
    y = np.ceil(np.exp(10 + 6 * X + np.cos(np.arange(40.0) ** 2) / 20))
    fit = jaxreg.fit(Linear(family=family), X, y)
    mean, sd = (moment[0, :2] for moment in read_priors(fit, None, None).default_moments)
    assert (np.abs(fit.params - mean) < sd).all()


@pytest.mark.parametrize(
    "model",
    [
        Linear(family=Poisson()),
        pytest.param(
            jaxreg.Curve(lambda x, a, b: a + b * x, [1, 0], family=Poisson("log")),
            marks=pytest.mark.extended,
        ),
    ],
    ids=["Linear", "Curve"],
)
def test_the_prior_of_a_rare_level_expects_moderate_counts(model):
    fit = jaxreg.fit(model, IS_RARE, np.arange(40) % 4 + 2)
    counts = jaxreg.bayes.prior_predictive(fit, seed=0)
    assert 100 < np.quantile(counts[:, 7], 0.975) < 1e5


def test_the_prior_of_group_sd_follows_the_spread_of_the_groups():
    groups = np.arange(40) // 5
    offsets = np.linspace(-6, 6, 8)
    y = np.round(np.exp(12 + offsets[groups]))
    fit = jaxreg.fit(Linear(family=Poisson()), np.arange(40) % 5, y, groups=groups)
    sd = read_priors(fit, None, "random").default_moments[1][0, -1]
    assert_allclose(sd, 2.5 * offsets.std(), rtol=1e-3)


@pytest.mark.extended
def test_a_logistic_slope_of_15_has_the_posterior_of_a_flat_prior(rng):
    x = rng.normal(size=1000)
    y = rng.random(1000) < special.expit(15 * x)
    fit = jaxreg.fit(Linear(family=Binomial()), x, y)
    a, b = np.meshgrid(np.linspace(-1.5, 1.5, 31), np.linspace(5, 30, 251))
    log_likelihood = special.log_expit((a[..., None] + b[..., None] * x) * (2 * y - 1)).sum(axis=-1)
    cdf = special.softmax(log_likelihood).sum(axis=1).cumsum()
    expected = np.interp([0.025, 0.975], cdf, b[:, 0] + 0.05)
    post = jaxreg.posterior(fit, seed=0)
    assert post.sampler == "hmc"
    assert_allclose(post.interval()[1], expected, atol=0.35 * fit.stderr[1])
    narrow = jaxreg.posterior(fit, priors={"x": dist.Normal(0, 2.5)}, seed=0)
    assert narrow.mean[1] < post.mean[1] - fit.stderr[1]
