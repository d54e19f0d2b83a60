"""The log link of `Binomial` and `Gaussian`."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxreg
from jaxreg.families import Binomial, Gaussian
from jaxreg.families.base import ResponseParams
from tests.families.registry import make_data

RISK_MODEL = jaxreg.Linear(family=Binomial("log"))
EXPONENTIAL_MODEL = jaxreg.Linear(family=Gaussian("log"))


def make_high_risks(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (40, 2))
    return x, (rng.random(40) < np.exp(-0.6 + x @ [0.55, 0.15])).astype(float)


def maximize_with_constraints(x, y):
    design = sm.add_constant(x)

    def compute_loss(params):
        predictor = design @ params
        return (
            -predictor[y == 1].sum()
            - np.log(-np.expm1(np.minimum(predictor[y == 0], -1e-12))).sum()
        )

    constraint = optimize.LinearConstraint(design, ub=0)
    return optimize.minimize(
        compute_loss, [-1, 0, 0], method="SLSQP", constraints=constraint, tol=1e-13
    )


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
def test_interior_risk_ratios_match_statsmodels():
    x, y, arguments = make_data(RISK_MODEL.family)
    outcomes = np.column_stack([y, arguments["trials"] - y])
    model = sm.GLM(outcomes, sm.add_constant(x), sm.families.Binomial(sm.families.links.Log()))
    expected = model.fit(tol=0, rtol=1e-14, tol_criterion="params", maxiter=60)
    fit = jaxreg.fit(RISK_MODEL, x, y, **arguments)
    assert_allclose([fit.params, fit.stderr], [expected.params, expected.bse], rtol=1e-7)
    assert not fit.summary().attrs["notes"]


def test_optimum_on_the_boundary_matches_constrained_optimization():
    boundary_count = 0
    for seed in range(12):
        x, y = make_high_risks(seed)
        fit = jaxreg.fit(RISK_MODEL, x, y)
        expected = maximize_with_constraints(x, y)
        assert_allclose(fit.params, expected.x, atol=1e-5)
        assert fit.log_likelihood == pytest.approx(-expected.fun, abs=1e-7)
        assert fit.fitted.max() <= 1 and (fit.stderr > 0.01).all()
        is_on_boundary = fit.fitted.max() > 1 - 1e-6
        assert is_on_boundary == ("on the boundary" in repr(fit).replace("\n", " "))
        boundary_count += is_on_boundary
    assert boundary_count >= 4


def test_curve_whose_search_meets_the_boundary_reaches_the_interior_optimum():
    x = np.random.default_rng(99).uniform(-1, 1, 40)
    trials = np.random.default_rng(98).integers(1, 6, 40)
    y = np.random.default_rng(0).binomial(trials, np.exp(-0.7 + 0.6 * x))
    model = jaxreg.Curve(lambda x, a, b: a + b * x, [-1, 0.1], family=Binomial("log"))
    expected = optimize.minimize(
        lambda p: -stats.binom.logpmf(y, trials, np.exp(p[0] + p[1] * x)).sum(),
        [-0.8, 0.6],
        method="Nelder-Mead",
        tol=1e-10,
    )
    assert_allclose(jaxreg.fit(model, x, y, trials=trials).params, expected.x, atol=1e-6)


def test_posterior_next_to_the_boundary_matches_importance_sampling():
    x, y = make_high_risks(0)
    fit = jaxreg.fit(RISK_MODEL, x, y)
    post = jaxreg.posterior(fit, priors="flat", draws=600, warmup=200, seed=0)
    proposals = np.random.default_rng(0).uniform([-1.8, -0.6, -1], [-0.1, 1.6, 1.2], (400_000, 3))
    predictor = proposals @ sm.add_constant(x).T
    is_feasible = (predictor < 0).all(axis=1)
    weights = np.exp(stats.bernoulli.logpmf(y, np.exp(predictor[is_feasible])).sum(axis=1))
    mean = np.average(proposals[is_feasible], 0, weights)
    sd = np.sqrt(np.average((proposals[is_feasible] - mean) ** 2, 0, weights))
    assert_allclose((post.mean - mean) / sd, 0, atol=0.15)
    assert_allclose(post.sd, sd, rtol=0.1)
    assert_allclose((post.map_estimate() - fit.params) / sd, 0, atol=0.05)


def test_rows_on_the_boundary_add_no_skewness():
    # These rows succeed in every simulated data set. With their skewness of -10⁵, a parametric
    # BCa interval would end at the estimate.
    skewness = RISK_MODEL.family.compute_skewness(ResponseParams(np.array([0.2, 1 - 1e-10])))
    assert_allclose(skewness, [1.5, 0])


def test_prediction_band_on_the_boundary_includes_the_noise():
    x, y = make_high_risks(1)
    x[:, 1] = np.arange(40) < 8
    x[:8, 0] = 0
    y[:8] = 1
    prediction = jaxreg.fit(RISK_MODEL, x, y).predict([[0, 1]], trials=8)
    lower, upper = prediction.prediction_band()[0]
    # The predictive distribution after 8 successes in 8 trials, under Jeffreys' prior.
    coverage = stats.betabinom(8, 8.5, 0.5).sf(np.ceil(lower) - 1)
    assert upper == 8 and 0.95 < coverage < 0.99


def test_group_with_no_successes_is_reported_as_separation():
    x, y = make_high_risks(1)
    x[:, 1] = np.arange(40) < 5
    y[:5] = 0
    with pytest.raises(ValueError, match="separation"):
        jaxreg.fit(RISK_MODEL, x, y)


def test_gaussian_log_link_matches_curve_fit_with_negative_responses():
    x = make_data(Gaussian())[0]
    y = np.exp(x @ [1.5, -1]) + np.random.default_rng(0).normal(0, 0.5, 40)
    params, covariance = optimize.curve_fit(
        lambda x, *params: np.exp(params[0] + x @ params[1:]),
        x,
        y,
        [0, 1, -1],
        xtol=1e-15,
        ftol=1e-15,
    )
    fit = jaxreg.fit(EXPONENTIAL_MODEL, x, y, covariance="classical")
    assert y.min() < 0
    assert_allclose(fit.params, params, atol=1e-6)
    assert_allclose(fit.covariance(), covariance, rtol=1e-4)
    prediction = fit.predict(x)
    assert_allclose(prediction.mean, np.exp(params[0] + x @ params[1:]), rtol=1e-5)
    assert prediction.confidence_band().min() > 0 > prediction.prediction_band().min()


@pytest.mark.parametrize("level", [[-1, 0.2, -2, -0.5, 0.1], 0], ids=["negative", "zero"])
def test_gaussian_log_link_rejects_a_level_whose_mean_is_not_positive(level):
    x, y, _ = make_data(Gaussian())
    x[:, 1] = np.arange(40) < 5
    y[:5] = level
    with pytest.raises(ValueError, match="0 or less"):
        jaxreg.fit(EXPONENTIAL_MODEL, x, y)
