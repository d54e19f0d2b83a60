"""The covariance of a group's effects, and the factors of each group's conditional precision.

Each function runs in NumPy with any leading axes, or on the device with none. Groups are on the
last axis, and nothing calls LAPACK, so that a sampler's step compiles to one vectorized loop.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.stacks import get_namespace


def count_terms(scale_count: int) -> int:
    """Return the number of terms that have `scale_count` sds and correlations in all."""
    return (math.isqrt(8 * scale_count + 1) - 1) // 2


def build_covariance_root(scales: Float[Any, "... m"]) -> Float[Any, "... q q"]:
    """Return the lower Cholesky factor, from q sds followed by the partial correlations.

    That of terms i < j is conditional on the terms before i (Lewandowski, Kurowicka and Joe 2009).
    Any values between -1 and 1 give a positive definite covariance.
    """
    xp = get_namespace(scales)
    term_count = count_terms(scales.shape[-1])
    first, second = np.triu_indices(term_count, 1)
    indices = np.zeros((term_count, term_count), int)
    indices[second, first] = term_count + np.arange(len(first))
    partials = xp.where(indices > 0, scales[..., indices], np.eye(term_count))
    lengths = scales[..., :term_count]
    columns = []
    for index in range(term_count):
        columns.append(lengths * partials[..., index])
        partial = xp.where(indices[:, index] > 0, partials[..., index], 0)
        lengths = lengths * xp.sqrt((1 - partial) * (1 + partial))
    return xp.stack(columns, axis=-1)


def compute_partial_scales(root: Float[np.ndarray, "... q q"]) -> Float[np.ndarray, "... m"]:
    """Invert `build_covariance_root`."""
    lengths = np.sqrt(np.cumsum(root[..., ::-1] ** 2, axis=-1))[..., ::-1]
    first, second = np.triu_indices(root.shape[-1], 1)
    partials = root[..., second, first] / lengths[..., second, first]
    return np.concatenate([lengths[..., 0], partials], axis=-1)


def compute_sds_and_correlations(root: Float[Any, "... q q"]) -> Float[Any, "... m"]:
    """Return the sds of the covariance ``root @ root.T``, followed by its correlations."""
    xp = get_namespace(root)
    sds = xp.sqrt((root**2).sum(axis=-1))
    directions = root / sds[..., None]
    first, second = np.triu_indices(root.shape[-1], 1)
    correlations = (directions @ directions.mT)[..., first, second]
    return xp.concatenate([sds, xp.clip(correlations, -1, 1)], axis=-1)


def multiply_groups(
    matrix: Float[Any, "... i j"], vectors: Float[Any, "... j groups"]
) -> Float[Any, "... i groups"]:
    """Multiply each group's vector by one `matrix`."""
    return apply_group_matrices(matrix[..., None], vectors)


def apply_group_matrices(
    matrices: Float[Any, "... i j groups"], vectors: Float[Any, "... j groups"]
) -> Float[Any, "... i groups"]:
    """Multiply each group's vector by its own matrix."""
    # A sum of slices fuses with its neighbors, unlike a product or a reduction of so few terms.
    total = matrices[..., 0, :] * vectors[..., None, 0, :]
    for index in range(1, vectors.shape[-2]):
        total = total + matrices[..., index, :] * vectors[..., None, index, :]
    return total


def invert_precision_factors(
    root: Float[Any, "... q q"], information: Float[Any, "... q q groups"]
) -> Float[Any, "... q q groups"]:
    """Return the inverse of the lower Cholesky factor of ``I + root.T @ information @ root``.

    That matrix is the precision of a group's standardized effects u, given its data, where the
    effects themselves are ``root @ u``.
    """
    xp = get_namespace(root, information)
    term_count = root.shape[-1]
    transposed = root.mT[..., None, :, :]
    precision = multiply_groups(
        transposed, multiply_groups(transposed, information).swapaxes(-2, -3)
    )
    identity = xp.broadcast_to(np.eye(term_count)[..., None], precision.shape)
    system = xp.concatenate([precision + identity, identity], axis=-2)
    rows = []
    for remaining_count in range(term_count, 0, -1):
        # Only rounding can make a pivot less than 1.
        row = system[..., :1, 1:, :] / xp.sqrt(xp.maximum(system[..., :1, :1, :], 1))
        rows.append(row[..., -term_count:, :])
        multipliers = row[..., : remaining_count - 1, :].swapaxes(-2, -3)
        system = system[..., 1:, 1:, :] - multipliers * row
    return xp.concatenate(rows, axis=-3)
