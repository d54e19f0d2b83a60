"""Each split's least-squares fit, as a step δ from the full fit in its basis."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.data.folds import Assignment, find_omitted_rows
from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.random import NO_KEY
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import map_batched
from jaxreg.error_structures.known_covariance import KnownCovariance
from jaxreg.estimates.folds import predict_held_out
from jaxreg.estimates.jackknife import Jackknife
from jaxreg.estimates.linearized import LinearizedEstimate, LinearizedFoldFits
from jaxreg.numerics.factor import invert_near_identity
from jaxreg.numerics.stacks import divide, get_dataset, make_slices, sum_squares
from jaxreg.solvers.least_squares import refit_by_qr
from jaxreg.solvers.least_squares_refit import LeastSquaresKernel
from jaxreg.status import Status

# Values in all the splits' designs together, below which compiling would cost more than it saves.
_MIN_DEVICE_JOB_SIZE = 2**17
_MIN_JACKKNIFE_FOLDS = 100


class LeastSquaresFoldFits(LinearizedFoldFits):
    """Splits that keep the full fit's basis."""

    @property
    @abstractmethod
    def steps(self) -> Float[np.ndarray, "datasets p splits"]:
        """Each fit's δ."""

    @property
    def status(self) -> np.ndarray:
        return np.where(np.isnan(self.steps[:, 0]), Status.RANK_DEFICIENT, Status.SUCCESS)

    @cached_property
    def param_changes(self) -> np.ndarray:
        return self.estimate.linearization.to_params @ self.steps

    @cached_property
    def predicted(self) -> np.ndarray:
        solution = self.estimate.linearization.solution
        x = self.estimate.data.x.values
        thetas = solution.theta[:, None] + (solution.to_theta @ self.steps).mT
        return predict_held_out(solution.problem.basis.columns, x, thetas, self.assignment)

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        mean, gradients = self.estimate.linearize_predictor(x)
        return mean[..., None] + gradients @ self.steps[..., splits]

    def compute_displacement(self) -> np.ndarray:
        if self.estimate.has_row_residuals:
            return self.jackknife.displacement
        return sum_squares(self.steps.mT)


class JackknifeFoldFits(LeastSquaresFoldFits):
    """Splits that partition the rows by `labels`, solved in closed form."""

    def __init__(
        self, estimate: LinearizedEstimate, assignment: Assignment, labels: np.ndarray | None
    ) -> None:
        super().__init__(estimate, assignment)
        self.jackknife = Jackknife(estimate.linearization, labels)

    @property
    def steps(self) -> np.ndarray:
        return self.jackknife.steps

    @cached_property
    def predicted(self) -> np.ndarray:
        data = self.estimate.data
        if not data.used.all():
            return super().predicted
        errors = self.jackknife.residuals
        if data.weights is not None:
            errors = divide(errors, np.sqrt(data.weights))
        return (data.y - errors)[:, None]


class RefittedFoldFits(LeastSquaresFoldFits):
    """Splits whose steps were each solved for."""

    def __init__(
        self, estimate: LinearizedEstimate, assignment: Assignment, steps: np.ndarray
    ) -> None:
        super().__init__(estimate, assignment)
        self._steps = steps

    @property
    def steps(self) -> np.ndarray:
        return self._steps


def fit_least_squares_folds(
    estimate: LinearizedEstimate,
    assignment: Assignment,
    batch_size: int | None,
    progress: bool | None,
) -> LeastSquaresFoldFits:
    """Choose the cheapest way to fit the splits of `assignment`."""
    folds = assignment.folds
    errors = estimate.data.errors
    if isinstance(errors, KnownCovariance):
        return RefittedFoldFits(
            estimate, assignment, _solve_correlated_steps(estimate, errors, assignment)
        )
    is_partition = folds.training is None and len(folds.layers) == 1 and folds.layers.min() >= 0
    if is_partition and folds.n_splits > _MIN_JACKKNIFE_FOLDS and len(assignment.row_splits) == 1:
        return JackknifeFoldFits(estimate, assignment, assignment.row_splits[0, 0])
    return RefittedFoldFits(
        estimate, assignment, _solve_steps(estimate, assignment, batch_size, progress)
    )


def _solve_steps(
    estimate: LinearizedEstimate,
    assignment: Assignment,
    batch_size: int | None,
    progress: bool | None,
) -> np.ndarray:
    solution = estimate.linearization.solution
    split_count = assignment.folds.n_splits
    p, n = solution.q.shape[1:]
    steps = np.empty((estimate.dataset_count, p, split_count))
    needs_fallback = np.ones((estimate.dataset_count, split_count), bool)

    if steps.size * n > _MIN_DEVICE_JOB_SIZE:
        problem = estimate.build_reweighting_problem()
        kernel = LeastSquaresKernel(reweights=True, is_noise_known=True)
        args = kernel.build_args(problem)
        cost = kernel.estimate_cost(problem, args)
        batch = ReplicateBatch(
            assignment.make_sampler(),
            args,
            NO_KEY,
            needs_fallback.shape,
            cost,
            batch_size,
            is_count_fixed=True,
        )
        states, needs_fallback = fetch_arrays(map_batched(kernel, batch, progress))
        steps[:] = states[:, :p]
    steps[solution.failed] = np.nan
    datasets, splits = np.nonzero(needs_fallback & ~solution.failed[:, None])
    for block in make_slices(len(splits), p * n, 2**20):
        counts = assignment.get_row_counts(datasets[block], splits[block])
        steps[datasets[block], :, splits[block]] = refit_by_qr(solution, datasets[block], counts)[0]
    return steps


def _solve_correlated_steps(
    estimate: LinearizedEstimate, errors: KnownCovariance, assignment: Assignment
) -> np.ndarray:
    """Leave out correlated rows, by removing the whitened directions along which only they vary."""
    solution = estimate.linearization.solution
    folds = assignment.folds
    max_omitted = folds.max_omitted_count
    p, n = solution.q.shape[1:]
    steps = np.full((estimate.dataset_count, p, folds.n_splits), np.nan)
    for dataset in np.flatnonzero(~solution.failed):
        whitener, q, residuals = get_dataset(
            (errors.whitener, solution.q, solution.residuals), dataset
        )
        projections = np.vstack([q, residuals]) @ whitener
        precision = whitener.T @ whitener if max_omitted > 1 else None
        for block in make_slices(
            folds.n_splits, n + max_omitted * (max_omitted + p) + p * p, 2**20
        ):
            counts = assignment.get_row_counts(np.array([dataset]), np.r_[block])
            rows = find_omitted_rows(counts, max_omitted)
            is_real = rows >= 0
            if precision is None:
                submatrix = sum_squares(whitener.T)[rows, None]
            else:
                entries = precision[rows[:, None], rows[..., None]]
                submatrix = np.where(
                    is_real[:, None] & is_real[..., None], entries, np.eye(max_omitted)
                )
            rhs = np.where(is_real[..., None], projections.T[rows], 0)
            downdate = rhs.mT @ np.linalg.solve(submatrix, rhs)
            inverse = invert_near_identity(np.eye(p) - downdate[:, :p, :p], 1e-10)
            steps[dataset, :, block] = -(inverse @ downdate[:, :p, p:])[..., 0].T
    return steps
