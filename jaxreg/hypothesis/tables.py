"""The sums over rows that the kernels of a bootstrap test read, computed once on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.settings import check_size
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.estimates.linearization import Linearization
from jaxreg.hypothesis.kernels import ExpandedTables, JointClusterTables, RowTables, Tables
from jaxreg.numerics.stacks import divide, sum_by_group
from jaxreg.solvers.sandwich import FULL_LEVERAGE

# Fewer resamples than this make an inefficient matrix product.
MIN_GROUP_SIZE = 50
# Expanding the squares of rows' residuals takes memory, and loses digits at a high leverage.
_MAX_EXPANDED_VALUES = 2**24
_MAX_EXPANDED_LEVERAGE = 0.9


class ResamplingProblem(NamedTuple):
    """The noise that multipliers scale, and the design that it is fitted to."""

    q: Float[np.ndarray, "datasets p n"]
    parts: Float[np.ndarray, "datasets m n"]
    directions: Float[np.ndarray, "datasets k p"]
    is_padded: bool = True
    """Whether a replicate's length is padded by `compute_padded_size`."""


class StatisticTables(NamedTuple):
    """A kernel's operand, with the covariance that its formula gives for the fit itself."""

    tables: Tables
    cost: KernelCost
    covariance: Float[np.ndarray, "datasets k k"]


def build_classical_tables(
    linearization: Linearization, problem: ResamplingProblem, is_noise_known: bool
) -> StatisticTables:
    """Studentize by the pooled residuals, or by the known variance."""
    identity = np.eye(problem.directions.shape[1])[None]
    covariance = identity * linearization.noise_sd[:, None, None] ** 2
    pooled = identity * divide(1, linearization.df)[:, None, None]
    terms = (0 * identity, covariance) if is_noise_known else (pooled, 0 * identity)
    return StatisticTables(*_build_row_tables(problem, None, *terms), covariance)


def build_hc3_tables(
    linearization: Linearization, problem: ResamplingProblem, has_signs: bool
) -> StatisticTables:
    """Studentize by HC3. A row of leverage 1 is given the pooled variance."""
    leverage = linearization.leverage
    has_residual = (leverage < FULL_LEVERAGE)[:, None]
    loadings = problem.directions @ problem.q
    pooled_loadings = np.where(has_residual, 0, loadings)
    pooled = pooled_loadings @ pooled_loadings.mT / linearization.df[:, None, None]
    loadings = np.where(has_residual, divide(loadings, 1 - leverage[:, None]), 0)
    scores = loadings * linearization.residuals[:, None]
    covariance = scores @ scores.mT + pooled * linearization.rss[:, None, None]
    value_count = 2 * len(covariance) * problem.parts.shape[1] * problem.q[0].size
    is_expandable = value_count <= _MAX_EXPANDED_VALUES and leverage.max() < _MAX_EXPANDED_LEVERAGE
    if loadings.shape[1] > 1 or not (is_expandable and problem.is_padded):
        tables = _build_row_tables(problem, loadings, pooled, 0 * pooled)
        return StatisticTables(*tables, covariance)
    q = pad_rows(problem.q)
    weighted_parts = pad_rows(problem.parts * loadings)
    weighted_q = (q * pad_rows(loadings)).mT[:, None]
    steps = pad_rows(problem.parts)[..., None] * q.mT[:, None]
    tables = _build_expanded_tables(
        steps, weighted_parts, weighted_q, problem.directions, has_signs
    )
    return StatisticTables(*tables, covariance)


def _build_row_tables(
    problem: ResamplingProblem, loadings: np.ndarray | None, pooled: np.ndarray, known: np.ndarray
) -> tuple[RowTables, KernelCost]:
    q, parts, directions, is_padded = problem
    if is_padded:
        q, parts, loadings = map(pad_rows, (q, parts, loadings))
    _, part_count, n = parts.shape
    memory_bytes = 8 * (n * (3 * part_count + 1) + 4 * directions.shape[1] ** 2)
    cost = KernelCost(n, memory_bytes, MIN_GROUP_SIZE if q[0].size > 20_000 else 1)
    return RowTables(q, parts, directions, loadings, pooled, known), cost


def build_cluster_tables(
    linearization: Linearization, problem: ResamplingProblem, has_signs: bool
) -> StatisticTables:
    """Studentize by the sums of the scores within groups, with no correction for their number."""
    q, parts, directions, _ = problem
    groups = linearization.data.groups
    assert groups is not None
    _, k, p = directions.shape
    group_count = compute_padded_size(int(groups.max()) + 1)
    remedy = "Test fewer restrictions, or fewer data sets at a time."
    check_size(len(parts) * (k + 4) * group_count * p, "The sums over groups", remedy)
    loadings = directions @ q

    def sum_steps(rows: Float[np.ndarray, "datasets m n"]) -> Float[np.ndarray, "datasets m g p"]:
        sums = [sum_by_group(q * row[:, None], groups) for row in rows.swapaxes(0, 1)]
        return pad_rows(np.stack(sums, axis=1)).mT

    steps = sum_steps(parts)
    loading_steps = sum_steps(loadings)
    observed = sum_by_group(loadings * linearization.residuals[:, None], groups)
    covariance = observed @ observed.mT
    if k > 1:
        tables = JointClusterTables(steps[:, 0], directions @ steps[:, 0].mT, loading_steps)
        cost = KernelCost(group_count, 8 * (group_count * (2 * k + 1) + 4 * k * k), MIN_GROUP_SIZE)
        return StatisticTables(tables, cost, covariance)
    scores = (steps @ directions.mT[:, None])[..., 0]
    tables = _build_expanded_tables(steps, scores, loading_steps, directions, has_signs)
    return StatisticTables(*tables, covariance)


def _build_expanded_tables(
    steps: Float[np.ndarray, "datasets m units p"],
    scores: Float[np.ndarray, "datasets m units"],
    loading_steps: Float[np.ndarray, "datasets 1 units p"],
    directions: Float[np.ndarray, "datasets 1 p"],
    has_signs: bool,
) -> tuple[ExpandedTables, KernelCost]:
    *_, unit_count, p = steps.shape
    sums = np.concatenate(np.broadcast_arrays(steps, scores[..., None] * loading_steps), axis=1)
    products = (scores[:, :, None] * scores[:, None]).reshape(len(scores), -1, unit_count).mT
    tables = ExpandedTables(
        sums=sums.swapaxes(1, 2).reshape(len(sums), unit_count, -1),
        direction=directions[:, 0],
        loading_gram=loading_steps[:, 0].mT @ loading_steps[:, 0],
        score_products=None if has_signs else products,
        score_gram=scores @ scores.mT,
    )
    # Multipliers are drawn a group at a time, so a chunk holds only a part of them at once.
    cost = KernelCost(unit_count, 2 * unit_count + 8 * p, MIN_GROUP_SIZE)
    return tables, cost
