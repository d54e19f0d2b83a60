"""A bootstrap test in the fit's least-squares problem, where imposing the null is a projection.

That is exact for a linear model. For any other, the hypothesis is placed at the distance at which
the least-squares loss would rise as much as the model's own loss does.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from jaxtyping import Float

from jaxreg.engine.random import NO_KEY
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import map_batched
from jaxreg.estimates.contrasts import Contrast, compute_wald_statistic
from jaxreg.estimates.refit import RefitSettings
from jaxreg.estimates.restricted import DatasetIndices
from jaxreg.hypothesis.inversion import DrawCounter, SearchLimits, find_crossing
from jaxreg.hypothesis.kernels import compute_joint_statistic, compute_part_moments
from jaxreg.hypothesis.noise_plans import SchemeChoice, plan_noise
from jaxreg.hypothesis.problem import (
    MAX_BLOCK_VALUES,
    NullBootstrap,
    NullProblem,
    PartResults,
    compute_root_ratio,
)
from jaxreg.numerics.stacks import (
    apply_matrices,
    compute_norm,
    divide,
    make_slices,
    select_datasets,
)

# A resample whose statistic is the observed one, apart from rounding, counts as extreme.
_TIE_TOLERANCE = 1e-8
_DRAW_SEARCH = SearchLimits(tolerance=1e-10, max_steps=100, max_ratio=1e6)
_PROFILE_SEARCH = SearchLimits(tolerance=1e-7, max_steps=60, max_ratio=1e6)


class ProjectedBootstrap(NullBootstrap):
    """The statistic is Wald's, with the covariance that suits the scheme."""

    def __init__(
        self,
        problem: NullProblem,
        datasets: DatasetIndices,
        choice: SchemeChoice,
        settings: RefitSettings,
    ) -> None:
        """`settings.key` has a row for each of `datasets`."""
        self.datasets = datasets
        self._problem = problem
        self._settings = settings
        estimate = problem.estimate
        bread = estimate.linearization.solution.bread
        self._follows_loss = (
            problem.restricted_fits is not None and bread is None and not estimate.has_noise_model
        )
        # A robust loss moves δ by `bread` times the scores, which are what a resample perturbs.
        gradients = problem.gradients if bread is None else problem.gradients @ bread
        gradients = select_datasets(gradients, datasets)
        self._scale = compute_norm(gradients)[:, 0]
        directions, distances = Contrast.from_gradients(gradients, problem.deviations[datasets])
        if self._follows_loss:
            assert problem.restricted_fits is not None
            length = np.sqrt(problem.restricted_fits.squared_distance[datasets])
            unit = np.nan_to_num(divide(distances, compute_norm(distances)[:, None]))
            distances = unit * length[:, None]
        self._distances = distances
        contrast = Contrast(directions, np.nan_to_num(distances))
        self._plan = plan_noise(estimate, datasets, contrast, choice, settings.n_resamples)
        _, self.resample_count, self.is_enumerated, self.multiplier_name, repeats = (
            self._plan.multipliers
        )
        self._counter = DrawCounter(self.is_enumerated, repeats)
        self._kind = self._plan.kind if self._plan.kind != "hc3" else None
        self._stored_draws: np.ndarray | None = None

    def run_test(self) -> PartResults:
        plan = self._plan
        variances, axes = np.linalg.eigh(np.nan_to_num(plan.covariance))
        statistic = divide(apply_matrices(axes.mT, self._distances) ** 2, variances).mean(axis=-1)
        statistic[variances[:, 0] < 1e-12 * variances[:, -1]] = np.nan
        p_value = np.empty(len(statistic))
        for block, draws in self._iterate_draws():
            if self._problem.count == 1:
                draws = _evaluate_draws(draws, self._distances[block, 0])
            else:
                draws = np.where(draws[:, 0] < 0, np.inf, draws[:, 0])
            threshold = self._discount_statistic(statistic[block], block) * (1 - _TIE_TOLERANCE)
            p_value[block] = self._counter.compute_p_value(draws, threshold)
        statistic, df = self._report_statistic(statistic)
        return PartResults(statistic, df, np.where(np.isnan(statistic), np.nan, p_value))

    def find_limit_distances(self, alpha: float) -> np.ndarray:
        distances = np.empty((len(self.datasets), 2))
        for block, draws in self._iterate_draws():
            sd = np.sqrt(self._plan.covariance[block, 0, 0])
            for index, side in enumerate((-1, 1)):
                compute_ratio = partial(self._compare_with_draws, draws, block, side, alpha)
                distances[block, index] = find_crossing(
                    compute_ratio, 2 * sd, np.full(len(sd), np.inf), _DRAW_SEARCH
                )
        return np.column_stack(list(map(self._convert_distance, (-1, 1), distances.T)))

    def _compare_with_draws(
        self, draws: np.ndarray, block: slice, side: int, alpha: float, distance: np.ndarray
    ) -> np.ndarray:
        """Return the statistic over its critical value, for a null on this `side` of the fit."""
        statistic = divide(distance**2, self._plan.covariance[block, 0, 0])
        statistics = _evaluate_draws(draws, -side * distance)
        critical_value = self._counter.find_critical_value(statistics, alpha)
        return compute_root_ratio(self._discount_statistic(statistic, block), critical_value)

    def _convert_distance(self, side: int, distance: np.ndarray) -> np.ndarray:
        """Convert a `distance` in δ to one in the units of the restriction."""
        problem = self._problem
        max_distance = problem.get_max_distance(side, self.datasets)
        if not self._follows_loss:
            return np.minimum(distance * self._scale, max_distance)

        def compute_ratio(trial: np.ndarray) -> np.ndarray:
            fits = problem.fit_at_distance(side, trial, self.datasets)
            return divide(np.sqrt(fits.squared_distance), distance)

        return find_crossing(compute_ratio, distance * self._scale, max_distance, _PROFILE_SEARCH)

    def _discount_statistic(self, statistic: np.ndarray, block: slice) -> np.ndarray:
        """Return the value to compare with the kernel's statistics."""
        discount, ratio = select_datasets((self._plan.discount, self._plan.variance_ratio), block)
        if discount is not None:
            statistic = discount.discount_statistic(statistic, self._problem.count)
        return statistic * ratio

    def _report_statistic(self, statistic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `statistic` and its df as `Fit.wald_test` has them for the plan's covariance."""
        problem = self._problem
        estimate = problem.estimate
        if self._kind is None:
            return statistic, estimate.df[self.datasets]
        wald = compute_wald_statistic(estimate, problem.contrast, self._kind)
        value = wald.value[self.datasets]
        if self._follows_loss:
            length = compute_norm(problem.contrast.distances[self.datasets])
            value *= np.where(length > 0, divide(compute_norm(self._distances), length), 1) ** 2
        return value, wald.df[self.datasets]

    def _iterate_draws(self) -> Iterator[tuple[slice, Float[np.ndarray, "count c resamples"]]]:
        """Yield the kernel's outputs for blocks of the data sets. A sole block is kept."""
        blocks = make_slices(len(self.datasets), 5 * self.resample_count, MAX_BLOCK_VALUES)
        for block in blocks:
            draws = self._run_kernel(block) if self._stored_draws is None else self._stored_draws
            if len(blocks) == 1:
                self._stored_draws = draws
            yield block, draws

    def _run_kernel(self, block: slice) -> np.ndarray:
        plan = self._plan
        settings = self._settings
        sampler, tables = select_datasets((plan.multipliers.sampler, plan.tables), block)
        key = NO_KEY[None] if self.is_enumerated else settings.key[block]
        counts = block.stop - block.start, self.resample_count
        batch = ReplicateBatch(sampler, tables, key, counts, plan.cost, settings.batch_size)
        kernel = compute_part_moments if self._problem.count == 1 else compute_joint_statistic
        draws = np.asarray(map_batched(kernel, batch, settings.progress))
        if draws.shape[1] < 5:
            return draws
        return _mark_ties(draws, plan.covariance[block, 0])


def _mark_ties(moments: Float[np.ndarray, "count 5 resamples"], variance: np.ndarray) -> np.ndarray:
    """Give NaN to the resamples that repeat the data at every null value, as constant signs do."""
    constant, slope, constant_variance, _, slope_variance = moments.swapaxes(0, 1)
    datasets, numbers = np.nonzero(np.abs(slope_variance) <= 1e-12 * slope**2)
    expected = variance[datasets, 0] * slope[datasets, numbers] ** 2
    error = (
        np.abs(constant_variance[datasets, numbers] - expected) + constant[datasets, numbers] ** 2
    )
    is_tie = error <= _TIE_TOLERANCE * expected
    if is_tie.any():
        moments = moments.copy()
        moments[datasets[is_tie], :, numbers[is_tie]] = np.nan
    return moments


def _evaluate_draws(
    moments: Float[np.ndarray, "count c resamples"], distance: Float[np.ndarray, " count"]
) -> Float[np.ndarray, "count resamples"]:
    """Return each resample's t², for a null that is `distance` below the estimate."""
    if moments.shape[1] == 2:
        estimate, variance = moments.swapaxes(0, 1)
    else:
        constant, slope, constant_variance, covariance, slope_variance = moments.swapaxes(0, 1)
        distance = distance[:, None]
        estimate = constant + distance * slope
        variance = constant_variance + 2 * distance * (covariance + distance / 2 * slope_variance)
    return divide(estimate**2, np.abs(variance))
