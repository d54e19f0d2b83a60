"""A Gaussian process's splits, whose held-out predictions have their own errors."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_size
from jaxreg.estimates.folds import FoldFits, Influence
from jaxreg.models.gp.curve_starts import CurveStarts
from jaxreg.models.gp.padding import compute_padded_order
from jaxreg.models.gp.rows import compute_nominal_variances
from jaxreg.models.gp.series_marginal import build_marginal
from jaxreg.models.gp.solution import GPSolution
from jaxreg.numerics.stacks import divide, select_datasets
from jaxreg.status import Status

# With more rows than this, the work on unused ones would outweigh a compilation.
_MAX_SHARED_ROWS = 1000
# Up to this many fits times rows cubed, splits run faster in the full fit's code than they compile.
_MAX_FULL_LENGTH_WORK = 5 * 10**7
_SHARED_LENGTH_TENTHS = (2, 5, 8, 9, 10)

type RowFitter = Callable[
    [np.ndarray, np.ndarray, np.ndarray, np.ndarray | None, CurveStarts | None], GPSolution
]
"""Tunes a stack, given its x, y and weights, any known noise sd, and any mean curve."""


class ClosedFormLeaveOneOut(FoldFits):
    """Leaves out each row in closed form, and so keeps the hyperparameters."""

    def __init__(self, solution: GPSolution, data: Observations) -> None:
        self._solution = solution
        self._data = data
        self.predicted_sd = np.sqrt(solution.held_out.variances)[:, None]
        if len(solution.problem.free_indices):
            self.held_fixed = ("the hyperparameters (`cross_validate` tunes them again)",)

    @cached_property
    def status(self) -> np.ndarray:
        solution = self._solution
        is_undefined = np.isnan(solution.held_out.residuals) & self._data.used
        status = np.where(is_undefined, Status.RANK_DEFICIENT, Status.SUCCESS)
        return np.where(solution.failed[:, None], solution.status[:, None], status)

    @cached_property
    def param_changes(self) -> np.ndarray:
        padding = ((0, 0), (len(self._solution.hyperparameter_indices), 0), (0, 0))
        changes = np.pad(self._solution.held_out.mean_changes, padding)
        return np.where(self.status[:, None] == 0, changes, np.nan)

    @cached_property
    def predicted(self) -> np.ndarray:
        return (self._data.y - self._solution.held_out.residuals)[:, None]

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        # Omitting a row equals replacing its y by its held-out prediction.
        marginal = build_marginal(self._solution, x)
        residuals = np.where(self._data.used, self._solution.held_out.residuals, 0)[:, None, splits]
        changes = marginal.compute_row_weights(splits) * residuals
        return marginal.compute_mean()[..., None] - changes

    def compute_influence(self) -> Influence:
        held_out = self._solution.held_out
        return Influence(held_out.leverage, held_out.cooks_distance)


class RetunedFoldFits(FoldFits):
    """Searches for the hyperparameters again in each split, as one stack of data sets."""

    def __init__(
        self, solution: GPSolution, data: Observations, assignment: Assignment, fit_rows: RowFitter
    ) -> None:
        split_count = assignment.folds.n_splits
        dataset_count, n = data.y.shape
        size = dataset_count * split_count * n * (len(data.x.names) + 4)
        check_size(size, "The splits' training sets", "Use fewer splits, or `loo`.")
        datasets, splits = np.divmod(np.arange(dataset_count * split_count), split_count)
        counts = assignment.get_row_counts(datasets, splits)
        if counts.max() > 1:
            raise ValueError(
                "These splits repeat training rows, which a `GP` would take for data without "
                "noise. Use splits that do not, such as `KFold`."
            )
        weights = counts * (1 if data.weights is None else select_datasets(data.weights, datasets))
        length = max(np.count_nonzero(weights, axis=-1).max(), 1)
        if solution.problem.rows.inducing is None:
            length = _round_training_length(length, n, len(weights))
        rows = np.argsort(weights == 0, axis=-1, kind="stable")[:, :length]
        curve = CurveStarts.from_solution(solution, datasets)
        if curve is not None and curve.parameterization.fit_points is not None:
            # This curve needs all its points, in order. The held-out ones have a weight of 0.
            rows = np.broadcast_to(np.arange(n), weights.shape)
        self._solutions = fit_rows(
            np.take_along_axis(select_datasets(data.x.values, datasets), rows[:, None], axis=-1),
            np.take_along_axis(data.y[datasets], rows, axis=-1),
            np.take_along_axis(weights, rows, axis=-1),
            select_datasets(data.unit_sigma, datasets),
            curve,
        )
        self._full_params = solution.params
        self._shape = (dataset_count, split_count)
        self._predicted, self.predicted_sd = _predict_held_out(self._solutions, data, assignment)

    @property
    def status(self) -> np.ndarray:
        return self._solutions.status.reshape(self._shape)

    @property
    def param_changes(self) -> np.ndarray:
        params = self._solutions.params.reshape(*self._shape, self._full_params.shape[1])
        return params.mT - self._full_params[..., None]

    @property
    def predicted(self) -> np.ndarray:
        return self._predicted

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        dataset_count, split_count = self._shape
        indices = (split_count * np.arange(dataset_count)[:, None] + splits).ravel()
        solutions = self._solutions
        if not np.array_equal(splits, np.arange(split_count)):
            solutions = solutions.select_datasets(indices)
        means = build_marginal(solutions, select_datasets(x, indices // split_count)).compute_mean()
        return means.reshape(dataset_count, -1, x.shape[-1]).mT


def _round_training_length(min_length: int, n: int, fit_count: int) -> int:
    """Return a length for `fit_count` training sets from `n` rows, which other fits share."""
    if fit_count * n**3 <= _MAX_FULL_LENGTH_WORK:
        return n
    if n > _MAX_SHARED_ROWS:
        return min_length
    lengths = (compute_padded_order(n) * tenths // 10 for tenths in _SHARED_LENGTH_TENTHS)
    return min(n, next(length for length in lengths if length >= min_length))


def _predict_held_out(
    solutions: GPSolution, data: Observations, assignment: Assignment
) -> Float[np.ndarray, "2 datasets layers n"]:
    """Return each held-out row's mean and sd, given `solutions` for every data set and split."""
    split_count = assignment.folds.n_splits
    fit_count = len(solutions.theta)
    row_splits = np.broadcast_to(
        assignment.row_splits, (len(data.y), *assignment.row_splits.shape[1:])
    )
    datasets, layers, rows = np.nonzero(row_splits >= 0)
    fit_indices = datasets * split_count + row_splits[datasets, layers, rows]
    # Each fit predicts only the rows that it holds out, which go first in its row of points.
    order = np.argsort(fit_indices, kind="stable")
    sizes = np.bincount(fit_indices, minlength=fit_count)
    positions = np.empty_like(fit_indices)
    positions[order] = np.arange(len(fit_indices)) - (np.cumsum(sizes) - sizes)[fit_indices[order]]
    held_out = np.zeros((fit_count, sizes.max()), int)
    held_out[fit_indices, positions] = rows
    x = select_datasets(data.x.values, np.arange(fit_count) // split_count)
    marginal = build_marginal(solutions, np.take_along_axis(x, held_out[:, None], axis=-1))

    weights = 1 if data.weights is None else data.weights[datasets % len(data.weights), rows, None]
    noise_variance = compute_nominal_variances(solutions.theta[fit_indices], divide(1, weights))[
        :, 0
    ]
    mean = marginal.compute_mean()[fit_indices, positions]
    variance = marginal.compute_variance()[fit_indices, positions]
    moments = np.full((2, *row_splits.shape), np.nan)
    moments[:, datasets, layers, rows] = mean, np.sqrt(variance + noise_variance)
    return moments
