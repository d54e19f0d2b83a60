"""Each verb estimates the noise model again, and agrees with an independent route."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions
from numpyro.infer.util import log_density
from scipy import stats

import jaxreg
from jaxreg.noise import AR, Extra, LogLinear, Power
from jaxreg.studies import Analytic
from jaxreg.studies.identity import compute_identity
from tests.noise.reference import (
    X,
    build_correlation,
    compute_log_likelihood,
    get_values,
    make_series,
    maximize,
)

MEAN = 2 + 3 * X
Y = MEAN + make_series([0.6])
TIMES = np.arange(len(X))
SERIES = jaxreg.Linear(noise=AR())


def maximize_series(y, times):
    def compute_likelihood(intercept, slope, noise_sd, coefficient):
        correlation = build_correlation([coefficient], times)
        return compute_log_likelihood(y, intercept + slope * X[times], noise_sd, correlation)

    return maximize(compute_likelihood, [2, 3, 1, 0.5])[0]


def test_study_identity_tells_noise_models_apart():
    settings = [None, AR(), AR(2), Power(), Power(1), Extra(), LogLinear("~ x"), LogLinear("~ z")]
    identities = [compute_identity(Analytic(jaxreg.Linear(noise=noise))) for noise in settings]
    assert len({repr(identity) for identity in identities}) == len(settings)
    assert jaxreg.Linear(noise=[AR(), Power()]) == jaxreg.Linear(noise=(Power(), AR()))
    assert jaxreg.Linear(noise=[AR()]) == SERIES


@pytest.mark.extended
def test_refit_maximizes_the_likelihood_of_its_resample(tmp_path):
    fit = jaxreg.fit(SERIES, X, Y)
    indices = np.random.default_rng(1).integers(40, size=(50, 40))
    boot = jaxreg.bootstrap(fit, scheme="residual", indices=indices)
    factor = np.linalg.cholesky(build_correlation([fit["ar1"]], TIMES))
    q = np.linalg.qr(np.linalg.solve(factor, np.c_[np.ones(40), X]))[0]
    noise = np.linalg.solve(factor, fit.residuals) / np.sqrt(1 - (q**2).sum(axis=1))
    y = fit.fitted + factor @ (noise - noise.mean())[indices[0]] * np.sqrt(38 / 40)
    actual = [boot[name][0] for name in ("intercept", "x", "noise_sd", "ar1")]
    assert_allclose(actual, maximize_series(y, TIMES), rtol=1e-5)

    jaxreg.save(boot, tmp_path / "boot.npz")
    loaded = jaxreg.load(tmp_path / "boot.npz")
    assert loaded.fit.model == SERIES and loaded.fit["ar1"] == fit["ar1"]
    assert loaded.summary().equals(boot.summary())
    assert loaded.summary(0.9, method="basic").loc["ar1", "upper"] <= 1
    restored = jaxreg.load(tmp_path / "boot.npz", fit=fit)
    assert_allclose(restored.interval(0.8), boot.interval(0.8))
    with pytest.raises(ValueError, match="not the fit"):
        jaxreg.load(tmp_path / "boot.npz", fit=jaxreg.fit(jaxreg.Linear(), X, Y))
    plt.close(jaxreg.plots.fit(fit).figure)


@pytest.mark.extended
def test_held_out_rows_are_gaps_in_the_series():
    is_test = np.isin(TIMES, [0, 11, 12, 30])
    validation = jaxreg.cross_validate(jaxreg.fit(SERIES, X, Y), [(~is_test, is_test)])
    intercept, slope, *_ = maximize_series(Y[~is_test], TIMES[~is_test])
    assert_allclose(validation.predictions[is_test], intercept + slope * X[is_test], rtol=1e-6)


@pytest.mark.extended
def test_each_data_set_of_a_stack_gets_what_it_would_alone():
    y = np.stack([Y, MEAN + make_series([-0.5], seed=1), MEAN])
    y[1, 37:] = np.nan
    fits = jaxreg.fit_many(SERIES, X, y, missing="drop")
    assert list(fits.status > 0) == [False, False, True]
    for index in (0, 1):
        alone = jaxreg.fit(SERIES, X, y[index], missing="drop")
        assert_allclose(fits.summary().loc[index], alone.summary(), rtol=1e-6)
        assert_allclose(fits[index].summary(), alone.summary(), rtol=1e-6)


@pytest.mark.extended
def test_posterior_and_bootstrap_agree_on_engel():
    fit = jaxreg.fit(jaxreg.Linear(noise=Power()), "income", "food", data=jaxreg.datasets.engel())
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    post = jaxreg.posterior(fit, seed=0)
    assert_allclose(np.diff(boot.interval()), np.diff(post.interval()), rtol=0.15)
    for name in ("intercept", "income", "noise_power"):
        assert boot[name].std() == pytest.approx(post[name].std(), rel=0.12)
        assert boot[name].mean() == pytest.approx(post[name].mean(), abs=0.2 * post[name].std())
    bands = [result.predict([500, 3000]).prediction_band() for result in (post, fit, boot)]
    widths = np.diff(bands)[..., 0]
    assert_allclose(widths[1:], widths[[0, 0]], rtol=0.15)


@pytest.mark.extended
def test_posterior_of_an_autoregression_matches_quadrature():
    y = MEAN + make_series([0.9, -0.4], seed=1)
    fit = jaxreg.fit(jaxreg.Linear(noise=AR(2)), X, y)
    post = jaxreg.posterior(fit, priors="flat", seed=0)
    # Under flat priors the line and the sd integrate out in closed form.
    grid = np.stack(np.meshgrid(np.linspace(0, 1.7, 35), np.linspace(-0.95, 0.3, 26)), -1)
    grid = grid[grid.sum(axis=-1) < 0.975]
    log_densities = []
    for coefficients in grid:
        factor = np.linalg.cholesky(build_correlation(coefficients, TIMES))
        r = np.abs(np.diag(np.linalg.qr(np.linalg.solve(factor, np.c_[np.ones(40), X, y]), "r")))
        log_densities.append(-np.log(np.diag(factor)).sum() - np.log(r) @ [1, 1, 37])
    mass = np.exp(log_densities - np.max(log_densities))
    expected = mass @ grid / mass.sum()
    # The posterior sds are 0.15, so this is about four Monte Carlo errors.
    assert_allclose([post["ar1"].mean(), post["ar2"].mean()], expected, atol=0.02)

    names = ("intercept", "x", "noise_sd", "ar1", "ar2")
    intercept, slope, noise_sd, *coefficients = (post[name][0] for name in names)
    precision = np.linalg.inv(build_correlation(coefficients, TIMES)) / noise_sd**2
    diagonal = np.diag(precision)
    errors = precision @ (y - intercept - slope * X) / diagonal
    densities = post.to_arviz()["log_likelihood"]["y"][0, 0]
    assert_allclose(densities, stats.norm.logpdf(errors, scale=diagonal**-0.5))


@pytest.mark.extended
def test_numpyro_model_has_the_likelihood_and_a_prior_without_units():
    y = MEAN * (1 + 0.1 * make_series([0.6]))
    model = jaxreg.Linear(noise=[Power(), AR()])

    def compute_density(unit, priors, changes):
        fit = jaxreg.fit(model, X, y * unit)
        values = dict(zip(fit.summary().index, get_values(fit), strict=True))
        # This changes the exponent, and keeps the sd at a mean of 10 in the original unit.
        values["noise_power"] += changes
        values["noise_sd"] *= (10 * unit) ** -changes
        program = jaxreg.bayes.numpyro_model(fit, priors=priors)
        density = float(log_density(program, (), {}, values)[0])
        return density + (np.log(values["noise_sd"]) if priors is None else 0), fit

    density, fit = compute_density(1, "flat", 0)
    assert density == pytest.approx(fit.log_likelihood, abs=1e-3)
    changes = [
        compute_density(unit, None, 0.5)[0] - compute_density(unit, None, 0)[0] for unit in (1, 1e3)
    ]
    assert changes[0] == pytest.approx(changes[1], abs=1e-3)
    priors = {"ar1": distributions.Uniform(0, 1)}
    assert np.isfinite(jaxreg.bayes.prior_predictive(fit, [1], priors=priors, seed=0)).all()
