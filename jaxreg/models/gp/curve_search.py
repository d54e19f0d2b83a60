"""The joint search for the hyperparameters and the parameters of a mean `Curve`.

From each start of the curve, the usual global search runs on its residuals. The curve and θ are
then optimized jointly. If that lowers the loss much, the global search runs on the new residuals.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.models.gp.candidates import LARGE_DATA_TOLERANCE, TOLERANCE
from jaxreg.models.gp.curve_trend import CurveTrend
from jaxreg.models.gp.local_optimizer import optimize_locally, replace_nan_with_inf
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.search import (
    TuningResult,
    configure_numerics,
    finalize_result,
    tune_hyperparameters,
)
from jaxreg.models.gp.starts import reset_degenerate_params
from jaxreg.models.gp.trend import fit_trend
from jaxreg.status import Status

# These are differences of log likelihood.
_MIN_GAIN_FOR_NEW_SEARCH = 5.0
_MIN_IMPROVEMENT = 1e-4
_MAX_ROUNDS = 8
_MAX_SMALL_ROWS = 400


class _Optimum(NamedTuple):
    """A point of each data set's joint likelihood."""

    theta: Float[np.ndarray, "datasets theta"]
    params: Float[np.ndarray, "datasets q"]
    loss: Float[np.ndarray, " datasets"]
    status: np.ndarray
    gain: Float[np.ndarray, " datasets"]
    """The decrease in the loss since the global search."""

    def update_where_better(self, datasets: np.ndarray, other: "_Optimum") -> None:
        """Overwrite each of `datasets` for which `other` is better, in place."""
        new, old = (np.where(item.status == 0, item.loss, np.inf) for item in (other, self))
        is_better = new < old[datasets] - _MIN_IMPROVEMENT
        for array, values in zip(self, other, strict=True):
            array[datasets[is_better]] = values[is_better]


def tune_with_curve(
    problem: GPProblem,
    starts: Float[np.ndarray, "datasets starts q"],
    restarts: int | None,
    inducing_count: int | None,
) -> tuple[GPProblem, TuningResult]:
    """Return the result of `tune_hyperparameters`, from the best of the curve's `starts`.

    The curve has not been subtracted from the y of `problem`, so that a poor start costs no
    precision. The result's coefficients are the curve's parameters themselves.
    """
    with configure_numerics(0):
        problem, best = _search_from_params(problem, starts[:, 0], restarts, inducing_count)
        for index in range(1, starts.shape[1]):
            params = starts[:, index]
            is_new = ~(params[:, None] == starts[:, :index]).all(axis=-1).any(axis=-1)
            _update_best_optimum(problem, best, params, is_new, restarts)
        has_moved = (best.gain > _MIN_GAIN_FOR_NEW_SEARCH) & (restarts != 0)
        _update_best_optimum(problem, best, best.params.copy(), has_moved, restarts)
        anchored = subtract_curve(problem, best.params)
        result = finalize_result(anchored, best.theta, best.status)
        params = anchored.trend.compute_params(result.coefficients)
    return problem, result._replace(coefficients=params)


def subtract_curve(problem: GPProblem, params: np.ndarray) -> GPProblem:
    """Return `problem` with its curve at `params` subtracted. NaN stands for the first start."""
    assert isinstance(problem.trend, CurveTrend)
    anchor = np.where(np.isnan(params), problem.trend.anchor, params)
    with np.errstate(all="ignore"):
        trend, rows = replace(problem.trend, anchor=anchor).subtract_curve(problem.rows)
    return replace(problem, trend=trend, rows=rows)


def _update_best_optimum(
    problem: GPProblem, best: _Optimum, params: np.ndarray, mask: np.ndarray, restarts: int | None
) -> None:
    """Update `best` by a search from `params`, for the data sets in `mask`."""
    datasets = np.flatnonzero(mask & np.isfinite(params).all(axis=-1))
    if len(datasets):
        subset = problem.select_datasets(datasets)
        best.update_where_better(
            datasets, _search_from_params(subset, params[datasets], restarts, None)[1]
        )


def _search_from_params(
    problem: GPProblem, params: np.ndarray, restarts: int | None, inducing_count: int | None
) -> tuple[GPProblem, _Optimum]:
    """Search from the curve's `params`. Also return `problem`, with any inducing points."""
    rows = subtract_curve(problem, params).rows
    trend, basis, y = fit_trend(
        "constant", rows.x, np.nan_to_num(rows.y, posinf=0, neginf=0), rows.used
    )
    residual_problem = replace(problem, trend=trend, rows=rows._replace(y=y, basis=basis))
    residual_problem, result = tune_hyperparameters(residual_problem, restarts, inducing_count)
    if residual_problem.rows.inducing is not None:
        problem = problem.with_inducing(residual_problem.rows.inducing)
    theta = reset_degenerate_params(residual_problem, result.theta[:, None])[:, 0]
    optimum = _Optimum(
        theta, params.copy(), np.full(len(theta), np.inf), result.status, result.loss
    )
    optimum.status[result.status == 0] = Status.NOT_CONVERGED
    _optimize_jointly(problem, optimum)
    return problem, optimum._replace(gain=result.loss - optimum.loss)


def _optimize_jointly(problem: GPProblem, optimum: _Optimum) -> None:
    """Optimize the unconverged data sets of `optimum` in place.

    Each round anchors the curve at its optimum so far, from which its own search is short.
    """
    tolerance = TOLERANCE if problem.n_used.max() < _MAX_SMALL_ROWS else LARGE_DATA_TOLERANCE
    for _ in range(_MAX_ROUNDS):
        active = np.flatnonzero(optimum.status == Status.NOT_CONVERGED)
        if not len(active):
            return
        subset = subtract_curve(problem.select_datasets(active), optimum.params[active])
        members = np.arange(len(active))
        theta = optimum.theta[active]
        is_first = np.isinf(optimum.loss[active]).all()
        if len(subset.free_indices) and not is_first:
            theta = optimize_locally(subset, members, theta, tolerance).theta
        evaluation = subset.evaluate_loss(members, theta, gradient=False)
        loss = replace_nan_with_inf(evaluation.loss)
        is_converged = loss > optimum.loss[active] - 100 * tolerance
        optimum.status[active[is_converged]] = Status.SUCCESS
        optimum.status[active[np.isinf(loss)]] = Status.NOT_FINITE
        optimum.theta[active] = subset.rescale_theta(theta, evaluation.scale)
        optimum.params[active] = subset.trend.compute_params(evaluation.coefficients)
        optimum.loss[active] = loss
