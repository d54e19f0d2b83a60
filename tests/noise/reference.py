"""The likelihood of a line with a noise model, from a dense covariance matrix and SciPy alone."""

import numpy as np
from scipy import linalg, optimize, signal, stats

X = np.linspace(1, 10, 40)


def build_correlation(coefficients, times, groups=None):
    """Return the correlations of an autoregression at `times`, from its impulse response."""
    response = signal.lfilter([1], np.r_[1, -np.asarray(coefficients)], np.eye(1, 1500)[0])
    covariances = signal.fftconvolve(response, response[::-1])[len(response) - 1 :]
    correlation = covariances[np.abs(times[:, None] - times)] / covariances[0]
    return correlation if groups is None else correlation * (groups[:, None] == groups)


def compute_log_likelihood(y, mean, sd, correlation=None):
    if correlation is None:
        return stats.norm.logpdf(y, mean, sd).sum()
    factor = np.linalg.cholesky(correlation) * (sd + np.zeros(len(y)))[:, None]
    z = linalg.solve_triangular(factor, y - mean, lower=True)
    return stats.norm.logpdf(z).sum() - np.log(np.diag(factor)).sum()


def maximize(log_likelihood, start):
    """Return the maximum and its value, by a search that uses no derivative."""
    options = {"xatol": 1e-7, "fatol": 1e-12, "maxfev": 20_000, "adaptive": True}
    result = optimize.minimize(
        lambda values: -log_likelihood(*values), start, method="Nelder-Mead", options=options
    )
    assert result.success
    return result.x, -result.fun


def make_series(coefficients, row_count=40, seed=0):
    """Return a stationary series of variance 1."""
    correlation = build_correlation(coefficients, np.arange(row_count))
    return np.linalg.cholesky(correlation) @ np.random.default_rng(seed).normal(size=row_count)


def get_values(fit):
    """Return the parameters, followed by the nuisance parameters."""
    return fit.summary()["estimate"].to_numpy()
