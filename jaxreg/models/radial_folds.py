"""The splits of a radial basis, each fitted as if the held-out rows did not exist."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.folds import Assignment
from jaxreg.engine.devices import get_cpu_count
from jaxreg.engine.workers import run_tasks
from jaxreg.estimates.linearized import LinearizedEstimate, LinearizedFoldFits
from jaxreg.means.gaussian_basis import GaussianBasis, compute_right_singular_vectors
from jaxreg.numerics.factor import EPS, find_row_space
from jaxreg.numerics.stacks import apply_weights, get_dataset, make_slices, select_datasets
from jaxreg.status import Status

# Smaller fits are mostly Python, in which threads only contend for the interpreter.
_MIN_THREADED_SIZE = 2**14


class RadialSettings(NamedTuple):
    """The fields of `RadialBasis` that a split's fit needs."""

    ridge: float
    rcond: float
    is_centered_on_rows: bool


class RebuiltBasisFoldFits(LinearizedFoldFits):
    """Each fit has its own centers and rank. The coefficient of a dropped center is NaN."""

    def __init__(
        self,
        estimate: LinearizedEstimate,
        assignment: Assignment,
        basis: GaussianBasis,
        settings: RadialSettings,
        progress: bool | None,
    ) -> None:
        super().__init__(estimate, assignment)
        self._basis = basis
        data = estimate.data
        split_count = assignment.folds.n_splits
        self._params = np.full((len(data.y), split_count, len(estimate.names)), np.nan)
        self._predicted = np.full((len(data.y), *assignment.row_splits.shape[1:]), np.nan)
        is_large = data.y.shape[1] * len(estimate.names) > _MIN_THREADED_SIZE
        thread_count = get_cpu_count() if is_large else 1
        run_tasks(
            self._run_task,
            self._iterate_tasks(settings),
            len(data.y) * split_count,
            thread_count,
            progress,
        )

    @property
    def status(self) -> np.ndarray:
        return np.where(np.isnan(self._params[..., 0]), Status.RANK_DEFICIENT, Status.SUCCESS)

    @property
    def param_changes(self) -> np.ndarray:
        return self._params.mT - self.estimate.params[..., None]

    @property
    def predicted(self) -> np.ndarray:
        return self._predicted

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        params = self._params[:, splits].mT
        return params[:, :1] + self._basis.evaluate_functions(x).mT @ np.nan_to_num(params[:, 1:])

    def _iterate_tasks(
        self, settings: RadialSettings
    ) -> Iterator[tuple[int, "_SplitSolver", np.ndarray]]:
        x = self.estimate.data.x.values
        solver = None
        for dataset in range(len(self._params)):
            # A stack that shares its x shares one solver.
            if solver is None or len(x) > 1:
                design = (
                    select_datasets(self._basis, [dataset]).evaluate_functions(x[[dataset]])[0].T
                )
                solver = _SplitSolver(design, settings)
            for splits in make_slices(self.assignment.folds.n_splits, solver.cost):
                yield dataset, solver, np.r_[splits]

    def _run_task(self, task: tuple[int, "_SplitSolver", np.ndarray]) -> int:
        dataset, solver, splits = task
        data = self.estimate.data
        counts = self.assignment.get_row_counts(np.array([dataset]), splits)
        weights = apply_weights(counts, select_datasets(data.weights, [dataset]))
        params = np.array([solver.solve_split(data.y[dataset], row) for row in weights])
        self._params[dataset, splits] = params
        curves = params[:, :1] + np.nan_to_num(params[:, 1:]) @ solver.design.T
        row_splits = get_dataset(self.assignment.row_splits, dataset) - splits[0]
        layers, rows = np.nonzero((row_splits >= 0) & (row_splits < len(splits)))
        self._predicted[dataset, layers, rows] = curves[row_splits[layers, rows], rows]
        return len(splits)


class _SplitSolver:
    """Fits subsets of the rows of one `design`, whose columns are the Gaussian functions."""

    def __init__(self, design: Float[np.ndarray, "n m"], settings: RadialSettings) -> None:
        self.design = design
        self._settings = settings
        self._left_factor = np.nan_to_num(design)
        self._right_factor = None
        self._roundoff = EPS * np.linalg.norm(self._left_factor)
        # Where the functions span few dimensions, every fit can work in those.
        values, directions = compute_right_singular_vectors(
            self._left_factor, find_row_space(self._left_factor)
        )
        rank = max(1, int(np.count_nonzero(values > 4 * EPS * values[0])))
        if rank < min(design.shape) / 2:
            self._right_factor = directions[:rank].T
            self._left_factor = self._left_factor @ self._right_factor
        self.cost = self._left_factor.size * self._left_factor.shape[1] + 2**18

    def solve_split(self, y: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, " m+1"]:
        """Return the intercept and coefficients; NaN for a function centered on an unused row."""
        ridge, rcond, is_centered_on_rows = self._settings
        is_training = weights > 0
        params = np.full(self.design.shape[1] + 1, np.nan)
        if not is_training.any():
            return params
        columns = is_training if is_centered_on_rows else slice(None)
        design = self._left_factor[is_training]
        row_space = None
        if self._right_factor is None:
            design = design[:, columns]
        else:
            row_space, upper = np.linalg.qr(self._right_factor[columns])
            design = design @ upper.T
        weights = weights[is_training]
        y = y[is_training]
        means = weights @ design / weights.sum()
        offset = weights @ y / weights.sum()
        design = (design - means) * np.sqrt(weights)[:, None]
        target = (y - offset) * np.sqrt(weights)
        if not np.linalg.norm(design) > self._roundoff:
            target = np.zeros_like(target)
        if ridge:
            design = np.vstack([design, np.sqrt(ridge) * np.eye(len(means))])
            target = np.append(target, np.zeros(len(means)))
        coefficients = np.linalg.lstsq(design, target, rcond)[0]
        params[0] = offset - means @ coefficients
        params[1:][columns] = coefficients if row_space is None else row_space @ coefficients
        return params
