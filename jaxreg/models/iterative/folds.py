"""A search for each split's optimum, as one batch that starts from the full fit."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.folds import Assignment
from jaxreg.data.split_samplers import OmittedRowSampler, SplitSubsetSampler
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.engine.random import NO_KEY
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.estimates.folds import predict_held_out
from jaxreg.estimates.linearized import LinearizedEstimate, LinearizedFoldFits
from jaxreg.models.iterative.parameterization import LinearParameterization
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.stacks import make_slices, sum_squares
from jaxreg.solvers.iterative.batches import refit_replicates
from jaxreg.solvers.iterative.individual import solve_individually
from jaxreg.solvers.iterative.problem import IterativeProblem, ReplicateKind
from jaxreg.solvers.iterative.vanished_terms import accept_vanished_terms

# These refits take under a twentieth of the time in which a batched search compiles.
_MAX_INDIVIDUAL_REFITS = 256
_MAX_INEXACT_INDIVIDUAL_REFITS = 16
_MAX_INDIVIDUAL_VALUES = 2**18


class SplitOptima(NamedTuple):
    """Where the search of each split ended. The coordinates count only where it succeeded."""

    coordinates: Float[np.ndarray, "datasets splits p"]
    status: Int[np.ndarray, "datasets splits"]


def search_splits(
    estimate: LinearizedEstimate,
    solution: IterativeSolution,
    assignment: Assignment,
    batch_size: int | None,
    progress: bool | None,
    splits: Int[np.ndarray, "datasets count"] | None = None,
) -> SplitOptima:
    """Refit each data set's `splits`, by default all, from the full fit."""
    split_count = assignment.folds.n_splits if splits is None else splits.shape[1]
    shape = (estimate.dataset_count, split_count)
    if _is_small_job(estimate, solution, math.prod(shape)):
        splits = np.broadcast_to(np.arange(split_count), shape) if splits is None else splits
        return _search_splits_individually(solution, assignment, splits, progress)
    sampler = assignment.make_sampler()
    if splits is not None:
        sampler = SplitSubsetSampler(sampler, pad_rows(splits.astype(np.int32), None))
    kind = ReplicateKind.WEIGHTS
    omitted_count = 0
    if not estimate.data.errors.is_independent:
        kind = ReplicateKind.OMITTED_ROWS
        max_omitted = assignment.folds.max_omitted_count
        omitted_count = max_omitted if max_omitted < 2 else compute_padded_size(max_omitted)
        row_count = np.array([assignment.folds.n_positions])
        sampler = OmittedRowSampler(sampler, row_count, omitted_count)

    def make_batch(padded: IterativeProblem, cost: KernelCost) -> ReplicateBatch:
        memory_bytes = cost.memory_bytes + 16 * omitted_count * padded.y.shape[1]
        cost = cost._replace(memory_bytes=memory_bytes)
        return ReplicateBatch(sampler, padded, NO_KEY, shape, cost, batch_size, is_count_fixed=True)

    kernel = replace(solution.kernel, replicate_kind=kind)
    problem = solution.problem.with_groups(estimate.data.groups)
    results = refit_replicates(kernel, problem, make_batch, ~estimate.failed, progress)
    status = accept_vanished_terms(results.status, results.divergence)
    return SplitOptima(np.asarray(results.params).mT, status)


def _is_small_job(estimate: LinearizedEstimate, solution: IterativeSolution, count: int) -> bool:
    """Return whether `count` refits should reuse the compiled search of a single fit."""
    kernel = solution.kernel
    # A quantile's optimum may not be unique, and then depends on the kind of search.
    if not kernel.family.is_differentiable or estimate.has_noise_model:
        return False
    if estimate.failed.any() or not estimate.data.errors.is_independent:
        return False
    is_inexact = kernel.mean_function.is_inexact
    max_count = _MAX_INEXACT_INDIVIDUAL_REFITS if is_inexact else _MAX_INDIVIDUAL_REFITS
    value_count = count * solution.problem.y.shape[1] * solution.problem.start.shape[1]
    is_small = count <= max_count and value_count <= _MAX_INDIVIDUAL_VALUES
    return is_small and DeviceGroup.for_job(8 * value_count).tuning.is_host


def _search_splits_individually(
    solution: IterativeSolution,
    assignment: Assignment,
    splits: Int[np.ndarray, "datasets count"],
    progress: bool | None,
) -> SplitOptima:
    datasets = np.arange(len(splits)).repeat(splits.shape[1])
    counts = pad_rows(assignment.get_row_counts(datasets, splits.ravel()))
    kernel = replace(solution.kernel, replicate_kind=ReplicateKind.WEIGHTS)
    results = solve_individually(kernel, solution.problem, datasets, counts, progress)
    status = accept_vanished_terms(results.status, results.divergence)
    return SplitOptima(results.params.reshape(*splits.shape, -1), status.reshape(splits.shape))


class IterativeFoldFits(LinearizedFoldFits):
    """The splits of an estimate that needs a search."""

    def __init__(
        self,
        estimate: LinearizedEstimate,
        solution: IterativeSolution,
        assignment: Assignment,
        optima: SplitOptima,
    ) -> None:
        super().__init__(estimate, assignment)
        self.solution = solution
        self._status = np.where(estimate.failed[:, None], estimate.status[:, None], optima.status)
        self._coordinates = np.where(self._status[..., None] == 0, optima.coordinates, np.nan)
        self.coordinate_changes = (self._coordinates - solution.problem.start[:, None]).mT

    @property
    def status(self) -> np.ndarray:
        return self._status

    @property
    def param_changes(self) -> np.ndarray:
        return self.solution.parameterization.convert_changes(self.coordinate_changes)

    @cached_property
    def predicted(self) -> np.ndarray:
        data = self.estimate.data
        parameterization = self.solution.parameterization
        if isinstance(parameterization, LinearParameterization):
            predictor = parameterization.origin[..., None] + predict_held_out(
                parameterization.compute_columns, data.x.values, self._coordinates, self.assignment
            )
            predicted = self.estimate.family.compute_mean(predictor)
        else:
            predicted = self._predict_from_curves()
        return predicted if data.sizes is None else predicted * data.sizes[:, None]

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        predictor = self.solution.parameterization.compute_predictor(
            x, self._coordinates[:, splits]
        )
        mean = self.estimate.family.compute_mean(predictor.mT)
        return np.where(self._status[:, None, splits] == 0, mean, np.nan)

    def compute_displacement(self) -> np.ndarray:
        if self.estimate.has_row_residuals:
            return super().compute_displacement()
        return sum_squares((self.solution.linearized.r @ self.coordinate_changes).mT)

    def _predict_from_curves(self) -> np.ndarray:
        """Evaluate each fit at every row, since a curve's value may depend on all its points."""
        data = self.estimate.data
        dataset_count, split_count = self._status.shape
        row_splits = self.assignment.row_splits
        row_splits = np.broadcast_to(row_splits, (dataset_count, *row_splits.shape[1:]))
        predicted = np.full(row_splits.shape, np.nan)
        for chunk in make_slices(split_count, data.y.size):
            curves = self.compute_curves(data.x.values, np.r_[chunk])
            entries = np.nonzero((row_splits >= chunk.start) & (row_splits < chunk.stop))
            datasets, _, rows = entries
            predicted[entries] = curves[datasets, rows, row_splits[entries] - chunk.start]
        return predicted
