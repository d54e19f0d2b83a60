"""Data, and textbook formulas on dense matrices, for the tests of Gaussian processes."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
from scipy.stats import multivariate_normal

import jaxreg
from jaxreg.models.gp.search import finalize_result


def make_data(n, d, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 5, (n, d))
    return x, np.sin(2 * x[:, 0]) + np.cos(x[:, -1]) + noise * rng.normal(size=n)


def compute_rbf(a, b, lengths, amplitude):
    return amplitude**2 * np.exp(-(((a[:, None] - b) / lengths) ** 2).sum(axis=-1) / 2)


def fix_hyperparameters(problem):
    """Return `problem` with no free entry of θ, so that it is not rescaled and needs no solver."""
    return replace(problem, specs=tuple(spec._replace(free=False) for spec in problem.specs))


def fit_at_start(model, x, y, noise_sd, **arguments):
    """Return a fit whose free hyperparameters equal their starts and `noise_sd`, and its θ."""

    def skip_tuning(problem, *_):
        theta = np.where(np.isnan(problem.specified_theta), noise_sd, problem.specified_theta)
        return problem, finalize_result(fix_hyperparameters(problem), theta, np.zeros(1, int))

    with mock.patch("jaxreg.models.gp.model.tune_hyperparameters", skip_tuning):
        fit = jaxreg.fit(model, x, y, **arguments)
    return fit, fit.record.solution.theta


def predict_dense(x, y, noise, x_new, lengths, amplitude, mean):
    """Return universal kriging, as in section 2.7 of Rasmussen and Williams (2006)."""
    q = {"zero": 0, "constant": 1, "linear": 1 + x.shape[1]}[mean]
    basis, new_basis = (np.column_stack([np.ones(len(a)), a])[:, :q] for a in (x, x_new))
    matrix = compute_rbf(x, x, lengths, amplitude) + noise * np.eye(len(x))
    inverse = np.linalg.inv(matrix)
    cross_covariance = compute_rbf(x_new, x, lengths, amplitude)
    coefficient_covariance = np.linalg.inv(basis.T @ inverse @ basis)
    coefficients = coefficient_covariance @ basis.T @ inverse @ y
    residuals = y - basis @ coefficients
    basis_residuals = new_basis - cross_covariance @ inverse @ basis
    prior_covariance = compute_rbf(x_new, x_new, lengths, amplitude)
    covariance = prior_covariance - cross_covariance @ inverse @ cross_covariance.T
    return SimpleNamespace(
        coefficients=coefficients,
        coefficient_covariance=coefficient_covariance,
        mean=new_basis @ coefficients + cross_covariance @ inverse @ residuals,
        covariance=covariance + basis_residuals @ coefficient_covariance @ basis_residuals.T,
        log_likelihood=multivariate_normal(cov=matrix).logpdf(residuals),
    )
