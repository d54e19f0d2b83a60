"""The degrees of freedom of a leverage-corrected sandwich variance (Bell and McCaffrey 2002).

Under even, independent noise the estimated variance of a linear function is a quadratic form in
the residuals. Satterthwaite's degrees of freedom are those of the χ² with its first two moments.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.numerics.stacks import (
    compute_binary_scale,
    divide,
    make_slices,
    propagate_errors,
    select_datasets,
    sum_by_group,
    sum_squares,
)

# Beyond this many multiplications for one data set, a lower bound replaces the exact value.
_MAX_OPERATIONS = 4e9
_BLOCK_VALUES = 2**20


class AdjustedDesign(NamedTuple):
    """A design, and its units' blocks times the ``(I - H)**-power`` that inflates residuals."""

    q: Float[np.ndarray, "datasets p n"]
    adjusted: Float[np.ndarray, "datasets p n"]
    leverage: Float[np.ndarray, "datasets units"]
    """Each unit's largest leverage below 1."""


class _Moments(NamedTuple):
    """With a the adjusted loadings of a function and u = q a, the sums within each unit."""

    loading_squares: Float[np.ndarray, "datasets k units"]
    projection_squares: Float[np.ndarray, "datasets k units"]
    cross_products: Float[np.ndarray, "datasets k entries"]
    """The entries of a Gram matrix of the units' u."""


def compute_satterthwaite_df(
    design: AdjustedDesign,
    gradients: Float[np.ndarray, "datasets k p"],
    groups: Int[np.ndarray, " n"] | None,
    power: float,
) -> Float[np.ndarray, "datasets k"]:
    """Return the degrees of freedom of each linear function of δ, in time linear in n and k."""
    gradients = _normalize_gradients(gradients)
    if _is_too_costly(design, gradients):
        return _bound_df(design, gradients, groups, power)
    return _compute_exact_df(design, gradients, groups)


def compute_score_df(
    scores: Float[np.ndarray, "datasets p n"], gradients: Float[np.ndarray, "datasets k p"]
) -> Float[np.ndarray, "datasets k"]:
    """Return degrees of freedom from the spread of the rows' `scores` (Lipsitz et al. 1999).

    They are few where uneven noise lets a few rows dominate a variance.
    """
    # The moments have fourth powers, which overflow in the units of the data.
    scores = scores / compute_binary_scale(scores.reshape(len(scores), -1))[:, None, None]
    design = AdjustedDesign(scores[:, :0], scores, np.zeros((1, scores.shape[-1])))
    if _is_too_costly(design, gradients):
        return np.full((1, 1), np.inf)
    # The fourth moment of a Gaussian score is 3 times its squared variance.
    return 3 * _compute_exact_df(design, _normalize_gradients(gradients), None)


def _normalize_gradients(gradients: np.ndarray) -> np.ndarray:
    """Scale each to length 1. Far from a peak its square would underflow; 0 becomes NaN."""
    scaled = divide(gradients, np.abs(gradients).max(axis=-1, keepdims=True))
    return scaled / np.sqrt(sum_squares(scaled))[..., None]


def _count_functions(gradients: np.ndarray) -> int:
    _, k, p = gradients.shape
    return min(k, p * (p + 1) // 2)


def _is_too_costly(design: AdjustedDesign, gradients: np.ndarray) -> bool:
    _, p, n = design.adjusted.shape
    unit_count = design.leverage.shape[1]
    function_count = _count_functions(gradients)
    per_unit = design.q.shape[1] * min(p, unit_count) + function_count
    return function_count * (n * p + unit_count * per_unit) > _MAX_OPERATIONS


def _compute_exact_df(
    design: AdjustedDesign, gradients: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    if not gradients.shape[1]:
        return np.empty(gradients.shape[:2])
    function_count = _count_functions(gradients)
    is_direct = function_count == gradients.shape[1]
    compute_df = _compute_df_directly if is_direct else _compute_df_by_basis
    dataset_count = max(len(design.adjusted), len(gradients))
    slices = make_slices(dataset_count, function_count * design.adjusted[0].size, _BLOCK_VALUES)
    return np.concatenate(
        [compute_df(*select_datasets((design, gradients), block), groups) for block in slices]
    )


def _compute_df_directly(
    design: AdjustedDesign, gradients: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    d, e, cross = _compute_moments(design, gradients, groups)
    squared_norm = np.vecdot(d, d - 2 * e) + sum_squares(cross)
    return divide((d - e).sum(axis=-1) ** 2, squared_norm)


def _compute_df_by_basis(
    design: AdjustedDesign, gradients: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """The moments are linear in a gradient's outer product, so a few gradients give them all."""
    p = gradients.shape[-1]
    first, second = np.triu_indices(p)
    is_diagonal = first == second
    basis = np.eye(p)[first] + np.eye(p)[second] * ~is_diagonal[:, None]
    d, e, cross = _compute_moments(design, basis[None], groups)
    gram = d @ (d - 2 * e).mT + cross @ cross.mT
    traces = (d - e).sum(axis=-1)[..., None]
    blocks = []
    for block in make_slices(gradients.shape[1], len(gradients) * len(first), _BLOCK_VALUES):
        values = gradients[:, block]
        weights = values[..., first] * values[..., second]
        weights[..., is_diagonal] = values * (2 * values - values.sum(axis=-1, keepdims=True))
        blocks.append(divide((weights @ traces)[..., 0] ** 2, np.vecdot(weights @ gram, weights)))
    return np.concatenate(blocks, axis=1)


def _compute_moments(
    design: AdjustedDesign, gradients: np.ndarray, groups: np.ndarray | None
) -> _Moments:
    q = design.q
    blocks = []
    for block in make_slices(gradients.shape[1], design.adjusted.size, _BLOCK_VALUES):
        loadings = gradients[:, block] @ design.adjusted
        squares = loadings**2
        projections = q[:, None] * loadings[:, :, None]
        if groups is None:
            projection_squares = squares * design.leverage[:, None]
        else:
            squares = sum_by_group(squares, groups)
            projections = sum_by_group(projections, groups)
            projection_squares = sum_squares(projections.mT)
        if projections.shape[-2] > projections.shape[-1]:
            projections = projections.mT
        cross = projections @ projections.mT
        blocks.append(
            (squares, projection_squares, cross.reshape(*cross.shape[:2], cross.shape[-1] ** 2))
        )
    return _Moments(*(np.concatenate(arrays, axis=1) for arrays in zip(*blocks, strict=True)))


def _bound_df(
    design: AdjustedDesign, gradients: np.ndarray, groups: np.ndarray | None, power: float
) -> np.ndarray:
    """Bound each unit's adjusted loadings by its leverage, which leaves one quadratic form."""
    max_squares = design.leverage * (1 - design.leverage) ** (-2 * power)
    max_squares = max_squares if groups is None else max_squares[:, groups]
    weighted = (design.q * max_squares[:, None]) @ design.q.mT
    return divide(1, propagate_errors(gradients, weighted) ** 2)
