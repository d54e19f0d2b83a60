"""The parametric refits of a Gaussian process.

Each resample is a new curve from the fitted prior, with new noise. Its hyperparameters are
optimised from those that it was drawn with.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from jaxreg.draws.quantities import Quantity, States
from jaxreg.engine.arrays import AnyArray
from jaxreg.engine.progress import Progress
from jaxreg.engine.random import get_dataset_stream
from jaxreg.estimates.refit import Plan, Refit, RefitResults, RefitSettings
from jaxreg.models.gp.curvature import compute_curvature
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.search import tune_from_start
from jaxreg.models.gp.simulation import ResponseSampler
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.uncertainty import GPUncertainty
from jaxreg.numerics.stacks import divide, make_even_slices, propagate_errors, sum_squares


def tune_resamples(problem: GPProblem, truth: GPSolution) -> GPSolution:
    """Fit the stack `problem`, starting from the one data set of `truth` that it was drawn from."""
    return GPSolution(problem, *tune_from_start(problem, truth.theta, truth.problem))


class GPRefit(Refit):
    """The refits run in blocks, which are drawn again when an interval needs more from them."""

    is_iterative = True
    # Tuned hyperparameters are biased.
    preferred_method = "bca"

    def __init__(
        self,
        solution: GPSolution,
        uncertainty: GPUncertainty,
        plan: Plan,
        settings: RefitSettings,
        origin: np.ndarray,
    ) -> None:
        super().__init__(plan, settings, origin)
        self._solution = solution
        self._uncertainty = uncertainty
        self._truth = GPSolution.from_states(solution.problem, origin)
        self._refit_curvature: tuple[np.ndarray, np.ndarray] | None = None

    def run_refits(self, is_usable: np.ndarray, uses_fallback: bool) -> RefitResults:
        count = self.settings.n_resamples
        states = np.full((*self.origin.shape, count), np.nan)
        status = self._solution.status[:, None].repeat(count, axis=1)
        for dataset, resamples, problem in self._iterate_resamples():
            solution = tune_resamples(problem, self._truth.select_datasets([dataset]))
            states[dataset, :, resamples] = solution.states.T
            status[dataset, resamples] = solution.status
        return RefitResults(states, status)

    @property
    def state_scale(self) -> np.ndarray:
        stderr = self._uncertainty.curvature.stderr
        is_positive = self._uncertainty.is_logarithmic
        return np.where(is_positive, np.fmin(stderr, self.origin), stderr)

    def compute_origin_errors(self, quantity: Quantity, kind: str) -> np.ndarray:
        curvature = self._uncertainty.curvature
        return _propagate_curvature(
            quantity, self.origin[..., None], curvature.covariance[:, None], curvature.flat[:, None]
        )[..., 0]

    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> np.ndarray:
        states = np.asarray(states)
        if self._refit_curvature is None:
            is_flat = np.ones(states.mT.shape, bool)
            covariance = np.zeros((*is_flat.shape, self.origin.shape[1]))
            for dataset, resamples, problem in self._iterate_resamples():
                solution = GPSolution.from_states(problem, states[dataset, :, resamples].T)
                curvature = compute_curvature(solution)
                covariance[dataset, resamples] = curvature.covariance
                is_flat[dataset, resamples] = curvature.flat
            self._refit_curvature = covariance, is_flat
        return _propagate_curvature(quantity, states, *self._refit_curvature)

    def compute_score_skewness(self, gradients: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num(gradients @ self._newton_steps)
        scores -= scores.mean(axis=-1, keepdims=True)
        scores = divide(scores, np.sqrt(sum_squares(scores) / scores.shape[-1])[..., None])
        return np.nan_to_num((scores**3).mean(axis=-1))

    @cached_property
    def _newton_steps(self) -> States:
        """How far each refit would move if the likelihood were quadratic, from its first score."""
        steps = np.zeros((*self.origin.shape, self.settings.n_resamples))
        sensitivity = self._uncertainty.curvature.sensitivity
        mean_slice = slice(len(self._truth.hyperparameter_indices), -1)
        for dataset, resamples, problem in self._iterate_resamples():
            theta = self._truth.theta[[dataset] * len(problem)]
            evaluation = problem.evaluate_loss(np.arange(len(problem)), theta, True, rescale=False)
            steps[dataset, :, resamples] = (
                sensitivity[dataset] @ evaluation.gradient[:, problem.free_indices].T
            )
            steps[dataset, mean_slice, resamples] += (
                problem.trend.to_params[0] @ evaluation.coefficients.T
            )
        return steps

    def _iterate_resamples(self) -> Iterator[tuple[int, slice, GPProblem]]:
        """Yield blocks of resamples, each as a stack of data sets that share one x."""
        settings = self.settings
        datasets = np.flatnonzero(~self._solution.failed).tolist()
        bar = Progress(len(datasets) * settings.n_resamples, settings.progress)
        try:
            for position, dataset in enumerate(datasets):
                sampler = ResponseSampler(self._truth.select_datasets([dataset]))
                stream = get_dataset_stream(settings.key, dataset)
                size = min(sampler.block_size, settings.batch_size or sampler.block_size)
                for resamples in make_even_slices(settings.n_resamples, size):
                    yield dataset, resamples, sampler.draw_resamples(*stream, resamples)
                    bar.update(position * settings.n_resamples + resamples.stop)
        finally:
            bar.close()


def _propagate_curvature(
    quantity: Quantity, states: States, covariance: np.ndarray, is_flat: np.ndarray
) -> np.ndarray:
    """Return the standard errors of `quantity`; NaN where it depends on an entry that `is_flat`."""
    gradients = quantity.compute_gradients(states)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = propagate_errors(gradients, covariance)
    return np.where(((gradients != 0) & is_flat[:, :, None]).any(axis=-1), np.nan, errors).mT
