"""Robust, quantile, logistic and errors-in-x fits against R."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.families import Binomial, Huber, Quantile

STACKLOSS = "stack_loss ~ air_flow + water_temp + acid_conc"


def test_huber_matches_rlm_on_stack_loss(reference):
    expected = reference("classics/stackloss.json")["rlm_huber_converged"]
    model = jaxreg.Linear(STACKLOSS, family=Huber())
    fit = jaxreg.fit(model, data=reference("classics/stackloss.csv"), covariance="classical")
    assert_allclose(fit.params, expected["coef"], rtol=1e-9)
    assert_allclose(fit.stderr, expected["se"], rtol=1e-9)
    assert_allclose(fit.noise_sd, expected["scale"], rtol=1e-9)


@pytest.mark.parametrize("quantile_index", range(3))
def test_quantiles_match_rq_on_stack_loss(reference, quantile_index):
    expected = reference("classics/stackloss.json")["rq"][quantile_index]
    model = jaxreg.Linear(STACKLOSS, family=Quantile(expected["tau"]))
    fit = jaxreg.fit(model, data=reference("classics/stackloss.csv"))
    assert_allclose(fit.params, expected["coef"], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("quantile_index", range(5))
def test_quantile_params_and_stderr_match_rq_on_engel(reference, quantile_index):
    expected = reference("classics/engel.json")["rq"][quantile_index]
    model = jaxreg.Linear(family=Quantile(expected["tau"]))
    fit = jaxreg.fit(model, "income", "foodexp", data=reference("classics/engel.csv"))
    assert_allclose(fit.params, expected["coef"], rtol=1e-9)
    assert_allclose(np.diag(fit.covariance("classical")) ** 0.5, expected["se_ker"], rtol=1e-9)


def test_logistic_matches_glm_on_birth_weight(reference):
    expected = reference("classics/birthwt.json")["logistic"]
    formula = "low ~ age + lwt + C(race) + smoke + ptl + ht + ui + ftv"
    fit = jaxreg.fit(
        jaxreg.Linear(formula, family=Binomial()), data=reference("classics/birthwt.csv")
    )
    assert_allclose(fit.params, expected["coef"], rtol=1e-9)
    assert_allclose(fit.stderr, expected["se"], rtol=1e-8)
    assert_allclose(np.sqrt(np.diag(fit.covariance("hc0"))), expected["se_hc0"], rtol=1e-8)
    assert_allclose(fit.interval(), expected["ci95_wald"], rtol=1e-7)
    assert_allclose(
        [fit.deviance, fit.log_likelihood, fit.aic, fit.reduced_chi2 * fit.df_residual],
        [expected[name] for name in ("deviance", "loglik", "aic", "pearson_chi2")],
        rtol=1e-9,
    )
    # R interpolates its profiles with a spline.
    differences = (fit.interval(method="profile") - expected["ci95_profile"]) / fit.stderr[:, None]
    assert np.abs(differences).max() < 1e-3


@pytest.mark.parametrize(
    "model",
    [jaxreg.Linear(), jaxreg.Polynomial(1), jaxreg.Curve(lambda x, a, b: a + b * x, [1, 1])],
    ids=["Linear", "Polynomial", "Curve"],
)
def test_errors_in_x_fit_matches_york_regression(reference, model):
    table = reference("classics/pearson_york.csv")
    expected = reference("classics/pearson_york.json")["computed"]
    uncertainties = {"sigma": table.weight_y**-0.5, "sigma_x": table.weight_x**-0.5}
    fit = jaxreg.fit(model, table.x, table.y, **uncertainties)
    assert_allclose(fit.params, expected["coef"], rtol=1e-9)
    assert_allclose(fit.covariance(), expected["vcov"], rtol=1e-9)
    assert_allclose(fit.reduced_chi2, expected["reduced_chi2"], rtol=1e-9)
