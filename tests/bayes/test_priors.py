"""Transformed and mixed priors keep their support and density in every code path."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ExpTransform,
    PowerTransform,
    SigmoidTransform,
)
from scipy import stats

import jaxreg
from jaxreg.bayes.distributions import compute_log_prior
from jaxreg.bayes.model import read_priors

X = np.linspace(-1, 1, 30)
FIT = jaxreg.fit(jaxreg.Linear(), X, 0.5 * X + np.random.default_rng(0).normal(size=30), sigma=1)
NEGATIVE = dist.TransformedDistribution(dist.HalfNormal(5.0), AffineTransform(0.0, -1.0))
Transformed = dist.TransformedDistribution


def build_mixture(first, second):
    return dist.MixtureGeneral(
        dist.Categorical(np.array([0.25, 0.75])), [first, second], support=dist.constraints.real
    )


# Each entry has a prior, its support, and its density by SciPy.
PRIORS = {
    "reflected": (NEGATIVE, (-np.inf, 0), lambda x: stats.halfnorm.pdf(-x, scale=5)),
    "shifted log-normal": (
        Transformed(dist.LogNormal(0.0, 1.0), AffineTransform(2.0, 1.0)),
        (2, np.inf),
        stats.lognorm(1, 2).pdf,
    ),
    "exponentiated truncation": (
        Transformed(dist.TruncatedNormal(0.0, 1.0, low=0.0), ExpTransform()),
        (1, np.inf),
        lambda x: np.where(x >= 1, 2 * stats.lognorm.pdf(x, 1), 0),
    ),
    "reciprocal": (
        Transformed(dist.Uniform(0.5, 2.0), PowerTransform(-1.0)),
        (0.5, 2),
        lambda x: np.where((x > 0.5) & (x < 2), 1 / (1.5 * x**2), 0),
    ),
    "scaled logistic": (
        Transformed(dist.Logistic(0.0, 1.0), [SigmoidTransform(), AffineTransform(0.0, -3.0)]),
        (-3, 0),
        stats.uniform(-3, 3).pdf,
    ),
    "mixture of one family": (
        dist.MixtureSameFamily(
            dist.Categorical(np.array([0.5, 0.5])),
            Transformed(dist.HalfNormal(np.ones(2)), AffineTransform(np.array([1.0, -1]), -1.0)),
        ),
        (-np.inf, 1),
        lambda x: (stats.halfnorm.pdf(1 - x) + stats.halfnorm.pdf(-1 - x)) / 2,
    ),
    "mixture with a gap": (
        build_mixture(NEGATIVE, dist.Uniform(1.0, 3.0)),
        (-np.inf, 3),
        lambda x: 0.25 * stats.halfnorm.pdf(-x, scale=5) + 0.75 * stats.uniform.pdf(x, 1, 2),
    ),
}


@pytest.mark.parametrize(("prior", "support", "density"), PRIORS.values(), ids=PRIORS)
def test_support_density_and_prior_draws(prior, support, density):
    # NumPyro's sampler for mixtures relies on rank promotion.
    with jax.numpy_rank_promotion("allow"):
        priors = read_priors(FIT, {"x": prior}, None)
        slopes = priors.map_draws_to_named(priors.sample_points(200, np.zeros(2, int)))[0, 1]
    assert_allclose(priors.bounds[1], support, atol=1e-12)
    x = np.linspace(-4.01, 4.02, 40)
    assert_allclose(np.exp(compute_log_prior(priors.user_priors[1], x)), density(x), rtol=1e-9)
    assert (density(slopes) > 0).all()


def test_a_reflected_prior_gives_a_truncated_posterior():
    post = jaxreg.posterior(FIT, priors={"x": NEGATIVE}, seed=0)
    # x is centered, so the slope's posterior is the product of two normals, truncated at 0.
    sd = (X @ X + 1 / 25) ** -0.5
    mean = FIT["x"] * (X @ X) * sd**2
    expected = stats.truncnorm(-np.inf, -mean / sd, mean, sd)
    assert FIT["x"] > 0 and post["x"].max() <= 0
    assert abs(post["x"].mean() - expected.mean()) < 4 * expected.std() / np.sqrt(1000)
    assert (
        post.priors["x"] == "TransformedDistribution(HalfNormal(5), AffineTransform) on [-inf, 0]"
    )
    prediction = post.predict([0.5])
    assert repr(pickle.loads(pickle.dumps(prediction))) == repr(prediction)


def test_the_numpyro_site_has_the_true_support_and_a_distinct_name():
    fit = jaxreg.fit(jaxreg.Linear(), {"y": X}, FIT.fitted, sigma=1)
    model = jaxreg.bayes.numpyro_model(fit, priors={"y": NEGATIVE})
    with jax.enable_x64(True):
        trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
        assert trace["y"]["value"] < 0 and not trace["y"]["fn"].support(0.1)
    assert trace["y_"]["is_observed"]


def test_an_improper_prior_keeps_its_support():
    prior = dist.ImproperUniform(dist.constraints.positive, (), ())
    assert read_priors(FIT, {"x": prior}, None).bounds[1].tolist() == [0, np.inf]


def test_a_transform_that_is_not_one_to_one_is_rejected():
    with pytest.raises(ValueError, match="FoldedDistribution"):
        jaxreg.posterior(FIT, priors={"x": Transformed(dist.Uniform(-1.0, 2.0), AbsTransform())})


def test_a_narrow_prior_is_described_with_enough_digits():
    priors = read_priors(FIT, {"intercept": dist.Normal(2459000.5199, 0.0004)}, None)
    assert priors.describe_priors()["intercept"] == "Normal(2459000.5199, 0.0004)"
