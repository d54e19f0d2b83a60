"""The F distribution that approximates that of a Wald statistic of several linear functions."""

import numpy as np
from jaxtyping import Float, Int

from jaxreg.estimates.satterthwaite import AdjustedDesign
from jaxreg.numerics.stacks import divide, make_slices, select_datasets, sum_by_group

type JointReference = Float[np.ndarray, "datasets 2"]
"""The denominator's degrees of freedom, and a factor for the statistic."""

# For one data set. Beyond either, the caller uses the minimum df of the single functions.
_MAX_OPERATIONS = 2e10
_MAX_VALUES = 2**24


def pool_df(df: Float[np.ndarray, "datasets k"]) -> JointReference:
    """Match the mean of a sum of uncorrelated squared t statistics (Fai and Cornelius 1996)."""
    min_df = df.min(axis=-1)
    pooled = 2 + divide(1, divide(1, df - 2).mean(axis=-1))
    df = np.where((min_df > 2) & (min_df < df.max(axis=-1)), pooled, min_df)
    return np.column_stack([df, np.ones(len(df))])


def convert_wishart_df(df: Float[np.ndarray, " datasets"], count: int) -> JointReference:
    """Return Hotelling's T² of `count` functions, whose covariance is Wishart with `df`."""
    denominator_df = np.maximum(df - count + 1, 1)
    return np.column_stack([denominator_df, 1 / (1 + (count - 1) / denominator_df)])


def compute_wishart_df(
    design: AdjustedDesign,
    gradients: Float[np.ndarray, "datasets k p"],
    groups: Int[np.ndarray, " n"],
) -> Float[np.ndarray, " datasets"] | None:
    """Match the total variance of a clustered covariance of these functions of δ to a Wishart's.

    This is the HTZ test of Pustejovsky and Tipton (2018), under even, independent noise. The
    result is None if it would cost too much.
    """
    _, p, n = design.q.shape
    k = gradients.shape[1]
    group_count = design.leverage.shape[1]
    gram_size = k * min(p, group_count)
    value_count = max(group_count * k * max(k, p), gram_size**2)
    if value_count > _MAX_VALUES or k * p * (n + group_count * gram_size) > _MAX_OPERATIONS:
        return None
    dataset_count = max(len(design.q), len(gradients))
    blocks = make_slices(dataset_count, value_count + n * max(k, p), 2**20)
    return np.concatenate(
        [_match_wishart(*select_datasets((design, gradients), block), groups) for block in blocks]
    )


def _match_wishart(design: AdjustedDesign, gradients: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """With A a group's adjusted loadings and U = A qᵀ, groups g and h share δ A Aᵀ - U Uᵀ."""
    loadings = gradients @ design.adjusted
    k = loadings.shape[1]

    def sum_products(columns: np.ndarray) -> Float[np.ndarray, "datasets groups k m"]:
        sums = [sum_by_group(loadings[:, index, None] * columns, groups) for index in range(k)]
        return np.moveaxis(np.stack(sums, axis=1), -1, 1)

    projections = sum_products(design.q)
    diagonal_blocks = sum_products(loadings) - projections @ projections.mT
    # Standardise the functions, so that the expected covariance is the identity.
    values, vectors = np.linalg.eigh(np.nan_to_num(diagonal_blocks.sum(axis=1)))
    is_positive = values > 1e-12 * values[:, -1:]
    root = (vectors / np.sqrt(np.where(is_positive, values, np.inf))[:, None])[:, None]
    diagonal_blocks = root.mT @ diagonal_blocks @ root
    projections = root.mT @ projections
    variance = _sum_block_variances(diagonal_blocks) - _sum_block_variances(
        projections @ projections.mT
    )
    dataset_count, group_count, _, p = projections.shape
    if p < group_count:
        flat = projections.reshape(dataset_count, group_count, k * p)
        gram = (flat.mT @ flat).reshape(dataset_count, k, p, k, p)
        variance += np.einsum("dsatb,dsatb->d", gram, gram + gram.swapaxes(1, 3))
    else:
        flat = projections.reshape(dataset_count, group_count * k, p)
        gram = (flat @ flat.mT).reshape(dataset_count, group_count, k, group_count, k)
        variance += _sum_block_variances(gram.swapaxes(2, 3).reshape(dataset_count, -1, k, k))
    return divide(k * (k + 1), variance)


def _sum_block_variances(blocks: Float[np.ndarray, "datasets count k k"]) -> np.ndarray:
    """Sum tr(B B) + tr(B)² over the `blocks` B."""
    traces = np.einsum("dgss->dg", blocks)
    return np.einsum("dgst,dgts->d", blocks, blocks) + np.vecdot(traces, traces)
