"""A spectrum of two peaks on a line, and SciPy's fits to compare with."""

import numpy as np
from scipy.optimize import curve_fit

from jaxreg import curves

X = np.linspace(0, 10, 120)
TRUTH = np.array([1.0, 3.5, 0.5, 0.6, 5.0, 0.6, 0.2, 0.03])


def compute_gaussian(x, height, center, width):
    return height * np.exp(-0.5 * ((x - center) / width) ** 2)


def compute_spectrum(x, *params):
    """Return any number of Gaussians, on the line that the last two `params` give."""
    peaks = np.reshape(params[:-2], (-1, 3))
    return sum(compute_gaussian(x, *peak) for peak in peaks) + params[-2] + params[-1] * x


def make_spectrum(seed=0, shape=(), noise_sd=0.03, truth=TRUTH):
    noise = np.random.default_rng(seed).normal(0, noise_sd, (*shape, len(X)))
    return compute_spectrum(X, *truth) + noise


def make_model(first=None, second=None):
    """Return two Gaussians and a line. `first` and `second` are the peaks' options."""
    peaks = curves.gaussian_peak(prefix="a_", **first or {})
    return peaks + curves.gaussian_peak(prefix="b_", **second or {}) + curves.polynomial(1)


def fit_with_scipy(f, x, y, start, **options):
    """Return the estimates and their classical covariance."""
    tolerances = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    return curve_fit(f, x, y, start, method="trf", jac="3-point", **tolerances | options)
