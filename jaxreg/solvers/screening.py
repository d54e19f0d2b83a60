"""The statistics of residuals that every data set gets, in NumPy or inside a stack's kernel.

Arrays may have any leading axes. An unused row has residual 0, and 0 in `q`.
"""

from collections.abc import Iterator
from itertools import batched, cycle
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.numerics.row_sums import materialize, sum_products
from jaxreg.numerics.stacks import get_namespace
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.solvers.serial_screen import compute_lag_correlations

MAX_TESTED_ROWS = 8192
"""Beyond this, a sample of the rows finds any uneven noise that would matter to an interval."""
INFLUENTIAL_LEVERAGE = 1e-3
"""A row of less leverage has less than this fraction of any estimate's classical variance."""
_SAMPLE_FRACTIONS = np.sort(np.arange(MAX_TESTED_ROWS // 2) * (1 + 5**0.5) / 2 % 1)
# A covariate whose sd is below this fraction of its root mean square is constant, to rounding.
_MIN_RELATIVE_SD = 1e-12


class ResidualRows(NamedTuple):
    """What the diagnosis reads of a fit's rows."""

    q: Float[Any, "... p n"]
    leverage: Float[Any, "... n"]
    residuals: Float[Any, "... n"]
    is_used: Bool[Any, "... n"]
    x: Float[Any, "... d n"]
    """Finite in every row, as `predictor` is."""
    predictor: Float[Any, "... n"]


class ResidualScreen(NamedTuple):
    """The statistics, with no axis of rows."""

    max_leverage: Float[Any, "..."]
    uneven_scores: Float[Any, "... tests"]
    """The z scores of `compute_uneven_scores`."""
    lag_correlations: Float[Any, "... 2"]


def screen_residuals(rows: ResidualRows, has_gaps: bool) -> ResidualScreen:
    """Return the statistics of `rows`. Unless it `has_gaps`, any unused rows are the last."""
    xp = get_namespace(rows.residuals)
    max_leverage = xp.broadcast_to(rows.leverage.max(axis=-1), rows.residuals.shape[:-1])
    correlations = compute_lag_correlations(
        rows.q, rows.leverage, rows.residuals, rows.is_used, has_gaps
    )
    return ResidualScreen(max_leverage, compute_uneven_scores(rows), correlations)


def compute_uneven_scores(rows: ResidualRows) -> Float[Any, "... tests"]:
    """Return z scores of the correlation of |residual| with covariates (Glejser 1969).

    The first two are for the best column of x, in absolute value, and for the leverage. Unless the
    model is a line, two follow for the predictor, and for the best squared deviation of a column
    from its mean. None depends on an origin or a unit.
    """
    xp = get_namespace(rows.residuals)
    if rows.residuals.shape[-1] > MAX_TESTED_ROWS and xp is np:
        rows = sample_rows(rows, rows.leverage)
    has_residual = rows.is_used & (rows.leverage < FULL_LEVERAGE)
    inflation = 1 / xp.sqrt(xp.where(has_residual, 1 - rows.leverage, 1))
    mask = has_residual[..., None, :]
    is_complete = xp is np and mask.all()
    count = mask.shape[-1] if is_complete else xp.maximum(sum_products((mask * 1.0,))[0], 1)

    def mask_rows(values: Any) -> Any:
        return values if is_complete else xp.where(mask, values, 0)

    def standardize_rows(*variables: Any) -> Iterator[Any]:
        means = [total / count for total in sum_products(*((mask_rows(v),) for v in variables))]
        deviations = [
            mask_rows(v - mean[..., None]) for v, mean in zip(variables, means, strict=True)
        ]
        squares = sum_products(*((values, values) for values in deviations))
        for values, mean, total in zip(deviations, means, squares, strict=True):
            is_varying = total / count > (_MIN_RELATIVE_SD * mean) ** 2
            yield (
                values
                * materialize(xp.sqrt(count / xp.where(is_varying, total, xp.inf)))[..., None]
            )

    def compress_values(z: Any) -> Any:
        # Otherwise the residual of one remote row would decide the test.
        return z / (1 + abs(z))

    is_line = rows.x.shape[-2] <= 1 and rows.q.shape[-2] <= 2
    magnitudes = materialize(abs(rows.residuals) * inflation)[..., None, :]
    predictors = [] if is_line else [rows.predictor[..., None, :]]
    magnitudes, x, *predictors = standardize_rows(magnitudes, rows.x, *predictors)
    covariates = [compress_values(x), mask_rows(rows.leverage[..., None, :])]
    if not is_line:
        covariates += [compress_values(predictors[0]), x * x]
    sums = sum_products(*(term for v in covariates for term in ((v,), (v, v), (v, magnitudes))))
    scores = []
    for (total, squares, products), is_two_sided in zip(batched(sums, 3), cycle([True, False])):
        variation = squares - total**2 / count
        score = products / xp.sqrt(
            xp.where(variation > _MIN_RELATIVE_SD * squares, variation, xp.inf)
        )
        scores.append((abs(score) if is_two_sided else score).max(axis=-1, initial=-xp.inf))
    return xp.stack(scores, axis=-1)


def sample_rows(rows: ResidualRows, leverage: np.ndarray) -> ResidualRows:
    """Keep half of `MAX_TESTED_ROWS`, spread with no period, and each row of high `leverage`."""
    p, n = rows.q.shape[-2:]
    is_kept = leverage > max(INFLUENTIAL_LEVERAGE, 4 * p / n)
    is_kept[..., (_SAMPLE_FRACTIONS * n).astype(int)] = True
    indices = np.flatnonzero(is_kept.reshape(-1, n).any(axis=0))
    rows = ResidualRows(*(np.take(values, indices, axis=-1) for values in rows))
    return rows._replace(is_used=rows.is_used & is_kept[..., indices])
