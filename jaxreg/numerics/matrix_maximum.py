"""The maximum of two covariance matrices, which does not depend on their basis."""

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.factor import EPS


def compute_matrix_maximum(
    first: Float[np.ndarray, "datasets p p"], second: Float[np.ndarray, "datasets p p"]
) -> Float[np.ndarray, "datasets p p"]:
    """Take the larger variance in each direction of the basis in which both are diagonal.

    Every linear function has at least its variance under either. They may be singular, and a data
    set in which one is not finite gets NaN.
    """
    total = first + second
    is_finite = np.isfinite(total).all(axis=(1, 2), keepdims=True)
    variances, axes = np.linalg.eigh(np.where(is_finite, total, 0))
    sd = np.sqrt(np.maximum(variances, 0))[:, None]
    whitener = axes / np.where(sd > np.sqrt(EPS) * sd[..., -1:], sd, np.inf)
    fractions, rotation = np.linalg.eigh(whitener.mT @ np.where(is_finite, first, 0) @ whitener)
    factor = axes * sd @ rotation
    maximum = factor * np.maximum(fractions, 1 - fractions)[:, None] @ factor.mT
    return np.where(is_finite, maximum, np.nan)
