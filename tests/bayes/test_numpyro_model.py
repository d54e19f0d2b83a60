"""The plain NumPyro model has the density that `posterior` samples, computed independently."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy.special import logsumexp

import jaxreg
from jaxreg import Linear
from jaxreg.bayes.model import read_priors
from jaxreg.bayes.target import build_target
from jaxreg.families import Binomial, Poisson, StudentT
from tests.helpers import make_regression_data

X, Y = make_regression_data(12, d=1)
COUNTS = np.round(Y**2)
CURVE = jaxreg.Curve(lambda x, a, b: a + b * x + 0.1 * (b * x) ** 2, [1, 1], bounds={"b": (0, 9)})
CASES = {
    "weights": (jaxreg.Polynomial(2), Y, {"weights": np.arange(12)}, {"x": dist.Laplace(1, 2)}),
    "cov": (CURVE, Y, {"cov": np.eye(12) + 0.5}, {"b": dist.Normal(0, 3)}),
    "t": (Linear(family=StudentT(), ridge=2), Y, {}, {"noise_sd": dist.Exponential(1.0)}),
    "probit": (Linear(family=Binomial("probit")), COUNTS, {"trials": 30}, None),
    "poisson": (Linear(family=Poisson()), COUNTS, {"exposure": 1.5}, {"x": "flat"}),
    "gp": (jaxreg.GP(), Y, {}, None),
}


def compute_density_changes(fit, priors, evaluate_numpyro, **options):
    """Return how each density changes between two sets of parameters."""
    model_priors = read_priors(fit, priors, options.get("group_effects"))
    target, data = build_target(model_priors)
    model = jaxreg.bayes.numpyro_model(fit, priors=priors, **options)
    densities = []
    with jax.enable_x64(True):
        dataset = jax.tree.map(lambda leaf: jnp.array(leaf[0]), data)
        evaluate_target = jax.jit(
            lambda z: target.compute_log_density(
                dataset,
                tuple(model_priors.proper_priors.values()),
                target.compute_values(dataset, z)[0],
            )
        )
        for z in np.random.default_rng(0).normal(size=(2, len(dataset.center))):
            point = np.asarray(target.compute_point(dataset, target.compute_values(dataset, z)[0]))
            named_values = dict(
                zip(
                    model_priors.names,
                    model_priors.map_draws_to_named(point[None, None])[0, :, 0],
                    strict=True,
                )
            )
            densities.append(
                [
                    evaluate_target(z),
                    evaluate_numpyro(
                        jax.jit(lambda sites: log_density(model, (), {}, sites)[0]), named_values
                    ),
                ]
            )
    return np.diff(densities, axis=0)[0]


@pytest.mark.extended
@pytest.mark.parametrize("case", CASES)
def test_densities_agree(case):
    model, y, arguments, priors = CASES[case]
    fit = jaxreg.fit(model, X, y, **arguments)
    assert_allclose(
        *compute_density_changes(
            fit, priors, lambda log_density_fn, named_values: log_density_fn(named_values)
        ),
        rtol=1e-7,
    )


def make_marginal_density(site, shape):
    """Integrate out independent sites, by varying one of them at a time."""

    def evaluate_numpyro(log_density_fn, named_values):
        def evaluate_at(values):
            return log_density_fn(named_values | {site: values.reshape(shape)})

        grid = np.linspace(-7, 7, 701)
        size = int(np.prod(shape))
        log_density_at_zero = evaluate_at(np.zeros(size))
        log_densities = jax.vmap(jax.vmap(evaluate_at))(np.eye(size)[:, None] * grid[:, None])
        return log_density_at_zero + logsumexp(log_densities - log_density_at_zero, axis=1).sum()

    return evaluate_numpyro


@pytest.mark.parametrize("family", [jaxreg.families.Gaussian(), Poisson(), StudentT()], ids=repr)
def test_group_effects_integrate_to_the_same_density(family):
    fit = jaxreg.fit(Linear(family=family), X, COUNTS, groups=np.arange(12) % 4)
    changes = compute_density_changes(
        fit, None, make_marginal_density("group_z", (4,)), group_effects="random"
    )
    assert_allclose(*changes, atol=2e-3)


@pytest.mark.parametrize("model", [Linear(), CURVE], ids=["Linear", "Curve"])
def test_true_x_integrate_to_the_same_density(model):
    fit = jaxreg.fit(model, X, Y, sigma=0.8, sigma_x=0.3)
    assert_allclose(
        *compute_density_changes(fit, None, make_marginal_density("x_shift", (1, 12))), atol=1e-5
    )
