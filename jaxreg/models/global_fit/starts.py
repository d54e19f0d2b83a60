"""The starts of a global fit, which each level's own rows give."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.long_tables import build_row_table, fill_row_table, partition_levels
from jaxreg.models.curve import Curve
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.solvers.iterative.problem import IterativeProblem

type Table = Float[np.ndarray, "datasets levels m"]


def iterate_level_sets(
    codes: np.ndarray, is_included: Bool[np.ndarray, " levels"], allows_padding: bool
) -> Iterator[np.ndarray]:
    """Yield the included levels, in sets that each make one stack."""
    levels = np.flatnonzero(is_included)
    for indices in partition_levels(np.bincount(codes)[levels], allows_padding):
        yield levels[indices]


def find_determined_levels(
    problem: IterativeProblem, codes: np.ndarray, layout: LevelLayout
) -> Bool[np.ndarray, " levels"]:
    """Flag the levels that have enough rows to determine all the curve's parameters alone."""
    return np.bincount(codes, problem.sqrt_weights[0] > 0) >= len(layout.is_shared)


def compute_level_starts(
    curve: Curve, problem: IterativeProblem, codes: np.ndarray, layout: LevelLayout
) -> Table:
    """Return each level's start. One that its rows cannot give is the median of the others."""
    dataset_count = len(problem.y)
    starts = np.full((dataset_count, layout.level_count, len(layout.is_shared)), np.nan)
    is_included = find_determined_levels(problem, codes, layout) | (not callable(curve.start))
    for levels in iterate_level_sets(codes, is_included, allows_padding=True):
        table = build_row_table(codes, levels)[0]
        rows = fill_row_table(table)

        def gather_rows(values: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
            stack = np.moveaxis(values[..., rows], -2, 1)
            stack = np.broadcast_to(stack, (dataset_count, *stack.shape[1:]))
            return stack.reshape(-1, *stack.shape[2:])

        x = gather_rows(problem.x[:, :-1])
        stack = problem._replace(
            x=x[:1] if (x == x[:1]).all() else x,
            y=gather_rows(problem.y),
            sqrt_weights=gather_rows(problem.sqrt_weights)
            * np.tile(table >= 0, (dataset_count, 1)),
        )
        model = curve.select_datasets(np.tile(levels, dataset_count), layout.level_count)
        values = np.broadcast_to(model.compute_starts(stack), (len(x), starts.shape[-1]))
        starts[:, levels] = values.reshape(dataset_count, len(levels), -1)
    is_valid = np.isfinite(starts).all(axis=-1, keepdims=True)
    if not is_valid.any(axis=1).all():
        pooled = curve.select_datasets(np.zeros(1, int), layout.level_count).compute_starts(
            problem._replace(x=problem.x[:, :-1])
        )
        starts = np.where(is_valid.any(axis=1, keepdims=True), starts, pooled[:, None])
    return fill_with_medians(starts)[..., layout.order]


@np.errstate(invalid="ignore")
def fill_with_medians(table: Table) -> Table:
    """Replace each value that is not finite by the median over the other levels."""
    is_finite = np.isfinite(table)
    if is_finite.all():
        return table
    medians = np.ma.median(np.ma.masked_array(table, ~is_finite), axis=1, keepdims=True)
    return np.where(is_finite, table, np.ma.filled(medians, np.nan))
