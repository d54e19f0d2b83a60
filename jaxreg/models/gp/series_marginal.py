"""A long series' posterior at new points, from the smoothed states at the two rows around each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.predict import GPMarginal
from jaxreg.models.gp.series_paths import draw_prior_paths
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.state_space.likelihood import SmoothedStates
from jaxreg.models.gp.state_space.model import StateSpaceModel
from jaxreg.numerics.stacks import get_dataset, make_even_slices, make_slices, select_datasets

# The limit on the working memory of the data sets that are smoothed together.
_MAX_SMOOTHED_BYTES = 2**27
_MAX_INTERPOLATED_VALUES = 2**18


class _PointStates(NamedTuple):
    """The smoother's results at new points, with the mean's coefficients taken as known."""

    means: Float[np.ndarray, "points columns"]
    """For each column of the basis, and then for the residuals."""
    filtered: Float[np.ndarray, "points state"]
    """The covariance of the state with the curve, given the earlier rows."""
    adjoint: Float[np.ndarray, "points state"]
    """The vector whose product with `filtered` is the curve's variance given all the rows."""


class _Smoother(NamedTuple):
    """One data set's smoothed `states` at the sorted and padded values `x` of its input."""

    model: StateSpaceModel
    theta: np.ndarray
    x: np.ndarray
    states: SmoothedStates[np.ndarray]

    def interpolate_states(self, x: np.ndarray, term: CovarianceFunction | None) -> _PointStates:
        """Return the results for `term` at the values `x` of the input."""
        blocks = make_slices(len(x), self.model.state_size**2, _MAX_INTERPOLATED_VALUES)
        results = [self._interpolate_block(x[block], term) for block in blocks]
        return _PointStates(*map(np.concatenate, zip(*results, strict=True)))

    def _interpolate_block(self, x: np.ndarray, term: CovarianceFunction | None) -> _PointStates:
        model = self.model
        states = self.states
        indices = np.searchsorted(self.x, x, side="right")
        left = np.maximum(indices - 1, 0)
        right = np.minimum(indices, len(self.x) - 1)
        # Beyond the rows a transition of 0 leaves the prior.
        from_left = model.make_transitions(self.theta, np.abs(x - self.x[left]))
        from_left[indices == 0] = 0
        to_right = model.make_transitions(self.theta, np.abs(self.x[right] - x))
        to_right[indices == len(self.x)] = 0
        observations = model.make_observations(self.theta, x, term)
        at_left = _apply_transposed(from_left, observations)
        reduction = _apply_transposed(states.reduction[left], at_left)
        filtered = observations - _apply_transposed(from_left.mT, reduction)
        at_right = _apply_transposed(to_right.mT, filtered)
        means = _apply_transposed(states.means[left], at_left)
        means += _apply_transposed(states.scores[right], at_right)
        weighted = _apply_transposed(states.curvature[right], at_right)
        return _PointStates(means, filtered, observations - _apply_transposed(to_right, weighted))

    def compute_covariance(self, x: np.ndarray, points: _PointStates) -> np.ndarray:
        """Return the covariance of the `points` at `x`, with the mean taken as known."""
        order = np.argsort(x, kind="stable")
        transitions = self._compute_error_transitions(x[order])
        propagated = points.filtered[order]
        covariance = np.empty((len(x), len(x)))
        for rank, index in enumerate(order):
            propagated[:rank] = propagated[:rank] @ transitions[rank].T
            values = propagated[: rank + 1] @ points.adjoint[index]
            covariance[index, order[: rank + 1]] = values
            covariance[order[: rank + 1], index] = values
        return covariance

    def _compute_error_transitions(self, x: np.ndarray) -> Float[np.ndarray, "points state state"]:
        """Return the derivative of the filter's mean at each sorted `x` in that at the previous."""
        model = self.model
        positions = np.searchsorted(self.x, x, side="right")
        merged_x = np.insert(self.x, positions, x)
        gains = np.insert(self.states.gain, positions, 0, axis=0)
        # Each step reaches a row or a point, and conditions on it if it is a row.
        steps = model.make_transitions(self.theta, np.diff(merged_x, prepend=merged_x[0]))
        observed = _apply_transposed(steps, model.make_observations(self.theta, merged_x))
        steps -= gains[:, :, None] * observed[:, None]
        return _multiply_segments(steps, np.diff(positions, prepend=0) + 1)


def _apply_transposed(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("nij,ni->nj", matrices, vectors)


def _multiply_segments(matrices: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the product of each run of `lengths` consecutive `matrices`, the last on the left."""
    while lengths.max() > 1:
        stops = lengths.cumsum()
        ranks = np.arange(stops[-1]) - np.repeat(stops - lengths, lengths)
        seconds = np.flatnonzero(ranks % 2)
        matrices[seconds - 1] = matrices[seconds] @ matrices[seconds - 1]
        matrices = matrices[np.flatnonzero(ranks % 2 == 0)]
        lengths = (lengths + 1) // 2
    return matrices[: len(lengths)]


@dataclass(frozen=True, eq=False)
class StateSpaceMarginal(GPMarginal):
    """A posterior whose cost is linear in the rows plus the points, except for its covariance."""

    def compute_variance(self) -> Float[np.ndarray, "datasets points"]:
        return self._moments[1].copy()

    def compute_covariance(self) -> Float[np.ndarray, "datasets points points"]:
        point_count = self.x.shape[-1]
        matrices = np.full((len(self.solution.theta), point_count, point_count), np.nan)
        for dataset, smoother, x in self._iterate_smoothers():
            points = smoother.interpolate_states(x, self.term)
            mean_errors = self._whiten_basis(dataset, smoother, points)
            matrices[dataset] = smoother.compute_covariance(x, points) + mean_errors @ mean_errors.T
        is_missing = self.is_missing
        return np.where(is_missing[:, None] | is_missing[..., None], np.nan, matrices)

    def compute_row_weights(self, rows: np.ndarray) -> Float[np.ndarray, "datasets points rows"]:
        solution = self.solution
        precisions = solution.precisions
        mean_covariance = np.linalg.pinv(np.nan_to_num(precisions.information), hermitian=True)
        weights = self.basis.mT @ mean_covariance @ precisions.basis[..., rows]
        weights = np.broadcast_to(weights, (len(solution.theta), *weights.shape[1:])).copy()
        model = self._model
        for dataset in range(len(weights)):
            theta = solution.theta[dataset]
            row_x = get_dataset(solution.problem.rows.x, dataset)[model.column]
            x = get_dataset(self.filled_x, dataset)[model.column]
            row_observations = model.make_observations(theta, row_x)
            for block in make_slices(len(x), len(row_x) * model.state_size**2):
                gaps = x[block, None] - row_x
                transitions = model.make_transitions(theta, np.abs(gaps))
                observations = model.make_observations(theta, x[block], self.term)
                # A process of one input is reversible, so the order of a pair does not matter.
                covariance = np.einsum(
                    "pnij,pi,nj->pn", transitions, observations, row_observations
                )
                solved = _replace_responses(solution, dataset, covariance)
                weights[dataset, block] += solved.precisions.alpha[:, rows]
        return weights

    @property
    def has_linear_paths(self) -> bool:
        return True

    def draw_deviations(self, count: int, *key: int) -> Float[np.ndarray, "datasets count points"]:
        """Draw from the prior at the rows and points, and subtract the posterior mean of each."""
        solution = self.solution
        deviations = np.empty((len(solution.theta), count, self.x.shape[-1]))
        for dataset in range(len(deviations)):
            rng = np.random.default_rng([*key, dataset])
            x = get_dataset(self.filled_x, dataset)
            size = x.shape[-1] + solution.problem.rows.y.shape[1]
            for block in make_slices(count, size * self._model.state_size):
                y, paths = draw_prior_paths(
                    solution, dataset, x, self.term, block.stop - block.start, rng
                )
                simulated = replace(
                    self, solution=_replace_responses(solution, dataset, y), x=x[None]
                )
                deviations[dataset, block] = paths - simulated.compute_detrended_mean()
        return np.where(self.is_missing[:, None], np.nan, deviations)

    def compute_detrended_mean(self) -> Float[np.ndarray, "datasets points"]:
        return self._moments[0]

    @cached_property
    def _model(self) -> StateSpaceModel:
        return StateSpaceModel.from_covariance(self.solution.problem.layout.covariance)

    @cached_property
    def _moments(self) -> Float[np.ndarray, "2 datasets points"]:
        """The detrended mean and the variance."""
        moments = np.full((2, len(self.solution.theta), self.x.shape[-1]), np.nan)
        for dataset, smoother, x in self._iterate_smoothers():
            points = smoother.interpolate_states(x, self.term)
            mean = smoother.states.coefficients @ get_dataset(self.basis, dataset)
            variance = np.einsum("ni,ni->n", points.filtered, points.adjoint)
            variance += (self._whiten_basis(dataset, smoother, points) ** 2).sum(axis=-1)
            moments[:, dataset] = mean + points.means[:, -1], np.maximum(variance, 0)
        return np.where(self.is_missing, np.nan, moments)

    def _whiten_basis(self, dataset: int, smoother: _Smoother, points: _PointStates) -> np.ndarray:
        """Return a square root of the covariance that the error in the mean's coefficients adds."""
        unexplained = get_dataset(self.basis, dataset).T - points.means[:, :-1]
        eigenvalues, eigenvectors = np.linalg.eigh(smoother.states.information)
        return unexplained @ eigenvectors / np.sqrt(np.where(eigenvalues > 0, eigenvalues, np.nan))

    def _iterate_smoothers(self) -> Iterator[tuple[int, _Smoother, np.ndarray]]:
        """Yield each data set that was fitted, with its smoother and its points' input."""
        solution = self.solution
        model = self._model
        dataset_count = len(solution.theta)
        if not self.x.shape[-1]:
            return
        max_size = max(1, _MAX_SMOOTHED_BYTES // solution.problem.evaluation_bytes)
        for block in make_even_slices(dataset_count, max_size):
            subset = solution if max_size >= dataset_count else solution.select_datasets(block)
            rows = subset.problem.padded_rows
            points = select_datasets(self.filled_x, block)[:, model.column]
            for index, theta in enumerate(subset.theta):
                x, states = get_dataset((rows.x, subset.factors), index)
                if np.isfinite(theta).all() and np.isfinite(states.coefficients).all():
                    smoother = _Smoother(model, theta, x[model.column], states)
                    yield block.start + index, smoother, get_dataset(points, index)


def _replace_responses(solution: GPSolution, dataset: int, y: np.ndarray) -> GPSolution:
    """Return copies of one `dataset` of `solution`, with each of the detrended responses `y`."""
    copies = solution.select_datasets([dataset]).select_datasets(np.zeros(len(y), int))
    rows = copies.problem.rows
    rows = rows._replace(y=np.where(rows.used, y, 0))
    return replace(copies, problem=replace(copies.problem, rows=rows))


def build_marginal(
    solution: GPSolution, x: np.ndarray, term: CovarianceFunction | None = None
) -> GPMarginal:
    """Return the posterior of `term` at `x`, by the solver that fitted `solution`."""
    marginal_type = StateSpaceMarginal if solution.problem.uses_state_space else GPMarginal
    return marginal_type(solution, x, term)
