"""Quantiles and tail areas. SciPy loads on first use, since many jobs need none of them."""

__lazy_modules__ = ["scipy.special"]

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc, chdtri, fdtrc, fdtri, ndtr, ndtri, stdtr, stdtrit

from jaxreg.numerics.factor import compute_matrix_root
from jaxreg.numerics.stacks import compute_diagonal_roots, divide


def compute_normal_quantile(probability: ArrayLike) -> np.ndarray:
    """Return standard normal quantiles."""
    probability = np.asarray(probability, float)
    if probability.size <= 32 and ((probability > 0) & (probability < 1)).all():
        # Enough for a percentile interval, and avoids SciPy's import time of 0.1 s.
        return np.reshape(list(map(NormalDist().inv_cdf, probability.flat)), probability.shape)
    return ndtri(probability)


def compute_normal_cdf(z: ArrayLike) -> np.ndarray:
    """Return the standard normal probability below `z`."""
    z = np.asarray(z, float)
    if z.size <= 32:
        return np.reshape([math.erfc(-value / math.sqrt(2)) / 2 for value in z.flat], z.shape)
    return ndtr(z)


def compute_t_quantile(df: np.ndarray, probability: float) -> np.ndarray:
    """Return quantiles of Student's t, which is normal where `df` is infinite."""
    unique_df, inverse_indices = np.unique(df, return_inverse=True)
    return stdtrit(unique_df, probability)[inverse_indices]


def compute_t_scores(df: np.ndarray, count: int) -> np.ndarray:
    """Return `count` evenly spaced quantiles of Student's t, for each entry of `df`."""
    unique_df, inverse_indices = np.unique(df, return_inverse=True)
    return stdtrit(unique_df[:, None], np.arange(1, count + 1) / (count + 1))[inverse_indices]


def compute_t_p_value(df: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Return the probability that Student's t is further from 0 than `t`."""
    return 2 * stdtr(df, -np.abs(t))


def compute_f_quantile(
    numerator_df: np.ndarray, df: np.ndarray, probability: np.ndarray | float
) -> np.ndarray:
    """Return quantiles of F, whose denominator may have infinite degrees of freedom."""
    limit = chdtri(numerator_df, 1 - probability) / numerator_df
    return np.where(np.isinf(df), limit, fdtri(numerator_df, df, probability))


def compute_f_tail(numerator_df: np.ndarray, df: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return the probability that F exceeds `value`."""
    return fdtrc(numerator_df, df, value)


def compute_chi2_tail(df: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return the probability that chi-square exceeds `value`."""
    return chdtrc(df, value)


def scale_normals(covariance: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Give each column of standard `normals` this `covariance`, which may be singular or NaN."""
    sd = compute_diagonal_roots(covariance)[..., None]
    correlation = np.nan_to_num(divide(divide(covariance, sd), sd.mT), posinf=0, neginf=0)
    return sd * compute_matrix_root(correlation) @ normals
