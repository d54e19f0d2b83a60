"""Linear least squares as a Bayesian model, through its sufficient statistics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.estimates.bayesian import Scales
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.means.linear import LinearPredictor
from jaxreg.models.iterative.likelihoods import (
    compute_gaussian_log_likelihood,
    integrate_gaussian_effects,
    pad_group_count,
)
from jaxreg.models.iterative.linear_bayesian import LinearBayesianModel
from jaxreg.numerics.stacks import apply_matrices, divide, sum_by_group
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, build_iterative_problem


class SufficientStatistics(NamedTuple):
    """The products of a model's columns, followed by its residuals."""

    gram: Float[Any, "p+1 p+1"]
    row_count: Float[Any, ""]
    group_sums: Float[Any, "p+1 groups"] | None = None
    group_weights: Float[Any, " groups"] | None = None


@dataclass(frozen=True)
class SufficientLikelihood:
    """Its cost does not depend on the number of rows."""

    def __call__(self, data: SufficientStatistics, state: Array, scales: Scales) -> Array:
        combination = jnp.append(-state, 1)
        rss = ((data.gram * combination[None]).sum(axis=1) * combination).sum()
        total = compute_gaussian_log_likelihood(rss, data.row_count, scales.noise_sd)
        if data.group_sums is None or data.group_weights is None:
            return total
        return total + integrate_gaussian_effects(
            combination @ data.group_sums, data.group_weights, scales
        )


class LeastSquaresBayesianModel(LinearBayesianModel):
    """The state is the step δ from the fit."""

    is_least_squares = True

    def __init__(self, estimate: LinearizedEstimate, has_ridge: bool) -> None:
        super().__init__(estimate)
        self._linearize_predictor = estimate.linearize_predictor
        self._solution = estimate.linearization.solution
        solution = self._solution
        self.has_intercept = solution.problem.basis.intercept
        self.has_ridge = has_ridge
        self.has_data_dependent_basis = estimate.model.has_data_dependent_basis
        self.state = np.zeros_like(solution.theta)
        k = self.state.shape[-1]
        self.bounds = np.tile([-np.inf, np.inf], (k, 1))
        gram = np.eye(k) - (0 if solution.penalty is None else solution.penalty)
        values, vectors = np.linalg.eigh(gram)
        root = np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT
        self.information_root = divide(root, self.noise_sd[:, None, None])

        products = np.empty((estimate.dataset_count, k + 1, k + 1))
        products[:, :k, :k] = gram
        products[:, k, k] = estimate.linearization.rss
        products[:, k, :k] = apply_matrices(solution.q, solution.residuals)
        products[:, :k, k] = products[:, k, :k]
        self.likelihood = SufficientLikelihood()
        self.likelihood_data = SufficientStatistics(
            products, self.data.n_used.astype(float), *self._sum_groups()
        )

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        return self._solution.params, self._solution.to_params

    @property
    def padding_dimension_count(self) -> int:
        k = self.state.shape[-1]
        # The rank of such a basis changes with every width and size of data.
        return compute_padded_size(k) - k if self.has_data_dependent_basis else 0

    def pad_likelihood_data(self) -> SufficientStatistics:
        data = self.likelihood_data
        indices = np.full(self.padding_dimension_count, self.state.shape[-1])
        gram = np.insert(np.insert(data.gram, indices, 0, -1), indices, 0, -2)
        sums = None if data.group_sums is None else np.insert(data.group_sums, indices, 0, -2)
        return data._replace(gram=gram, group_sums=sums)

    def compute_columns(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offset, gradients = self._linearize_predictor(x)
        return offset, gradients.mT

    def get_penalty(self) -> tuple[np.ndarray, np.ndarray] | None:
        solution = self._solution
        if (ridge := solution.problem.ridge) is None:
            return None
        return apply_matrices(ridge, solution.theta), ridge @ solution.to_theta

    def get_row_problem(self) -> tuple[IterativeKernel, IterativeProblem]:
        problem = build_iterative_problem(self.data, self.family, self.state)
        offset, columns = self.compute_columns(problem.x)
        kernel = IterativeKernel(
            LinearPredictor(), self.family, holds_nuisance=True, repairs_jacobian=False
        )
        return kernel, problem._replace(x=columns, y=problem.y - offset)

    def get_least_squares_columns(self) -> np.ndarray:
        solution = self._solution
        q = np.broadcast_to(solution.q, (len(self.data.y), *solution.q.shape[1:]))
        return np.concatenate([q, solution.residuals[:, None]], axis=1)

    def _sum_groups(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        if not self.group_count:
            return None, None
        data = self.data
        weights = np.ones((1, data.y.shape[1])) if data.weights is None else data.weights
        columns = self.get_least_squares_columns() * np.sqrt(weights)[:, None]
        size = pad_group_count(self.group_count)
        sums = pad_rows(sum_by_group(columns, data.groups), size=size)
        return sums, pad_rows(sum_by_group(weights, data.groups), size=size)
