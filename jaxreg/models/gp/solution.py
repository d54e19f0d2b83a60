"""A stack of fitted Gaussian processes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.local_optimizer import LocalOptima
from jaxreg.models.gp.problem import DatasetIndex, GPProblem
from jaxreg.models.gp.rows import (
    NOISE_INDEX,
    RowPrecisions,
    compute_nominal_variances,
)
from jaxreg.numerics.stacks import divide


class LOOStatistics(NamedTuple):
    """Leave-one-out results with fixed hyperparameters and a refitted mean (Dubrule 1983)."""

    residuals: Float[np.ndarray, "datasets n"]
    variances: Float[np.ndarray, "datasets n"]
    leverage: Float[np.ndarray, "datasets n"]
    mean_changes: Float[np.ndarray, "datasets q n"]

    @property
    def z_scores(self) -> np.ndarray:
        """The residuals divided by their sds."""
        return self.residuals / np.sqrt(self.variances)

    @property
    def cooks_distance(self) -> np.ndarray:
        """The squared change in the curve, in its posterior's metric, per effective parameter."""
        effective_df = self.leverage.sum(axis=-1, keepdims=True)
        return divide(self.z_scores**2 * self.leverage, (1 - self.leverage) * effective_df)


@dataclass(frozen=True, eq=False)
class GPSolution:
    """A *state* lists the parameters, as `names` does, and then the noise sd. NaN marks failure."""

    problem: GPProblem
    theta: Float[np.ndarray, "datasets theta"]
    coefficients: Float[np.ndarray, "datasets q"]
    """The mean's coefficients on the standardized basis, minus those of the problem's trend."""
    loss: Float[np.ndarray, " datasets"]
    status: Int[np.ndarray, " datasets"]
    secondary_optimum: LocalOptima | None = None
    """The best local optimum that is distinct from `theta`."""

    @classmethod
    def from_states(cls, problem: GPProblem, states: Float[np.ndarray, "datasets p+1"]) -> Self:
        """Return the solution of `problem` at `states`, with a NaN loss."""
        indices = _get_hyperparameter_indices(problem)
        trend = problem.trend
        theta = problem.specified_theta.copy()
        theta[:, indices] = states[:, : len(indices)]
        theta[:, NOISE_INDEX] = states[:, -1]
        changes = states[:, len(indices) : -1] - trend.params
        return cls(
            problem=problem,
            theta=theta,
            coefficients=np.linalg.solve(trend.to_params, changes[..., None])[..., 0],
            loss=np.full(len(theta), np.nan),
            status=np.zeros(len(theta), np.int8),
        )

    def select_datasets(self, datasets: DatasetIndex) -> Self:
        """Return the solution of `datasets`, which may have repeats, without secondary optima."""
        return type(self)(
            problem=self.problem.select_datasets(datasets),
            theta=self.theta[datasets],
            coefficients=self.coefficients[datasets],
            loss=self.loss[datasets],
            status=self.status[datasets],
        )

    def anchor_mean(self) -> Self:
        """Return the solution with a mean curve linearized at its own parameters."""
        if self.problem.trend.is_linear:
            return self
        problem = self.problem.absorb_coefficients(self.coefficients)
        coefficients = np.where(np.isnan(self.coefficients), np.nan, 0)
        return replace(self, problem=problem, coefficients=coefficients)

    def condition_on_mean(self) -> Self:
        """Return the solution with the parameters of the mean taken as known."""
        trend, rows = self.problem.trend.fix_coefficients(self.problem.rows, self.coefficients)
        problem = replace(self.problem, trend=trend, rows=rows)
        return replace(self, problem=problem, coefficients=np.zeros(self.coefficients.shape))

    @property
    def hyperparameter_indices(self) -> np.ndarray:
        """The indices in θ of the leading parameters: all free entries except the noise sd."""
        return _get_hyperparameter_indices(self.problem)

    @property
    def names(self) -> tuple[str, ...]:
        """The tuned hyperparameters except the noise sd, and then the mean's coefficients."""
        mean_names = self.problem.trend.get_names(self.problem.layout.input_names)
        tuned_names = (self.problem.specs[index].name for index in self.hyperparameter_indices)
        return (*tuned_names, *mean_names)

    @cached_property
    def states(self) -> Float[np.ndarray, "datasets p+1"]:
        """The state of each data set, in the user's units."""
        mean = self.problem.trend.compute_params(self.coefficients)
        hyperparameters = self.theta[:, self.hyperparameter_indices]
        return np.column_stack([hyperparameters, mean, self.theta[:, NOISE_INDEX]])

    @property
    def params(self) -> Float[np.ndarray, "datasets p"]:
        """The states without the noise sd."""
        return self.states[:, :-1]

    @property
    def failed(self) -> np.ndarray:
        """The mask of data sets whose fit failed."""
        return self.status != 0

    @cached_property
    def bounds(self) -> Float[np.ndarray, "p+1 2"]:
        """The lower and upper bound of each entry of a state."""
        pairs = np.nan_to_num(self.problem.bounds.T, neginf=0, posinf=np.inf)
        mean_bounds = self.problem.trend.bounds
        return np.array([*pairs[self.hyperparameter_indices], *mean_bounds, pairs[NOISE_INDEX]])

    @cached_property
    def factors(self) -> PyTree:
        """What predictions use: `PosteriorFactors`, or the state-space solver's own results."""
        return self._map_datasets(self.problem.likelihood_module.compute_factors)

    @cached_property
    def precisions(self) -> RowPrecisions[np.ndarray]:
        """Each row's terms of the inverse covariance, without padding."""
        padded = self._map_datasets(self.problem.likelihood_module.compute_precisions)
        n = self.problem.rows.y.shape[1]
        trimmed = RowPrecisions(*(array[..., :n] for array in padded))
        return trimmed._replace(information=padded.information)

    def _map_datasets(self, function: Callable[..., PyTree]) -> PyTree:
        """Return ``function(covariance, theta, rows)`` for every data set."""
        call = BatchedCall(function, self.problem.layout.covariance)
        return self.problem.run_batch(call, np.arange(len(self.theta)), self.theta)

    @cached_property
    def held_out(self) -> LOOStatistics:
        """Leave-one-out results; NaN for a row that is unused, or alone determines the mean."""
        precisions = self.precisions
        used = self.problem.rows.used
        mean_covariance = np.linalg.pinv(np.nan_to_num(precisions.information), hermitian=True)
        mean_weights = mean_covariance @ precisions.basis
        diagonal = precisions.diagonal - (precisions.basis * mean_weights).sum(axis=1)
        leverage = np.where(used, 1 - precisions.noise * diagonal, 0)
        diagonal = np.where(used & (diagonal > 1e-10 * precisions.diagonal), diagonal, np.nan)
        residuals = precisions.alpha / diagonal
        coefficient_changes = -mean_weights * np.where(used, residuals, 0)[:, None]
        return LOOStatistics(
            residuals=residuals,
            variances=1 / diagonal + precisions.unexplained,
            leverage=leverage,
            mean_changes=self.problem.trend.to_params @ coefficient_changes,
        )

    @cached_property
    def jitter(self) -> Float[np.ndarray, " datasets"]:
        """The floor on the ratio of noise to kernel variance, where it adds over 1%; or else 0."""
        rows = self.problem.rows
        nominal = compute_nominal_variances(self.theta, rows.relative_variance)
        is_raised = ((divide(self.precisions.noise, nominal) > 1.01) & rows.used).any(axis=-1)
        jitter = self.problem.likelihood_module.compute_jitter(self.problem.n_used)
        return np.where(self.failed, np.nan, np.where(is_raised, jitter, 0))


def _get_hyperparameter_indices(problem: GPProblem) -> np.ndarray:
    return problem.free_indices[problem.free_indices < len(problem.specs) - 1]
