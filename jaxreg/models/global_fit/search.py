"""The search of a global fit, from starts that each level's own rows give.

A joint step can carry one level into another basin, if the others gain more than it loses. So the
levels are first fitted with the shared parameters held. After the joint search they are fitted so
again from other starts, and each keeps its best.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.data.long_tables import (
    remove_level_column,
    stack_levels,
)
from jaxreg.data.observations import Observations
from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.run import map_batched
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.means.levels import LevelCurves
from jaxreg.models.curve import Curve
from jaxreg.models.global_fit.starts import (
    Table,
    fill_with_medians,
    find_determined_levels,
    iterate_level_sets,
)
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.numerics.stacks import divide, select_datasets, sum_by_group
from jaxreg.solvers.iterative.blocks import BlockKernel
from jaxreg.solvers.iterative.fits import find_improvements
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.status import Status

# A tolerance and a maximum number of steps.
_HELD_RULE = (1e-5, 60)
_JOINT_RULE = (1e-11, 1000)
_INEXACT_JOINT_RULE = (1e-9, 300)
_MIN_LEVEL_GAIN = 1e-4
# A level that keeps this fraction of its sum of squares is no better than a constant.
_POOR_FRACTION = 0.9
_MAX_SHARED_CANDIDATES = 3


class _Stage(NamedTuple):
    start: Any
    lower: Any
    upper: Any
    stopping_rule: Any


class _Outcome(NamedTuple):
    result: SolverResult
    level_losses: Float[np.ndarray, "datasets levels"]


@dataclass(frozen=True)
class _StageKernel:
    """One compiled search serves every stage, since its bounds and its end are arguments."""

    kernel: BlockKernel

    def __call__(self, problem: IterativeProblem, stage: _Stage) -> tuple[SolverResult, Array]:
        kernel = self.kernel
        start, lower, upper, (tolerance, max_steps) = stage
        problem = kernel.reset_scale(problem._replace(lower=lower, upper=upper))
        settings = kernel.select_settings(use_qr=True)
        settings = settings._replace(tolerance=tolerance, max_steps=max_steps)
        return kernel.search_levels(kernel.build_replicate(problem, start), start, settings, True)


def estimate_level_cost(kernel: BlockKernel, problem: IterativeProblem) -> ElementCost:
    """Return the cost of a pass over one data set of `problem`."""
    memory_bytes = kernel.estimate_cost(problem).memory_bytes
    return ElementCost(memory_bytes, group_count=1 if len(problem.y) == 1 else 16, is_slow=True)


class GlobalSearch:
    """Searches each data set of `problem`, whose mean function is that of `kernel`."""

    def __init__(self, kernel: BlockKernel, problem: IterativeProblem) -> None:
        assert isinstance(kernel.mean_function, LevelCurves)
        self._kernel = kernel
        self._problem = problem
        self._layout: LevelLayout = kernel.mean_function.layout
        self._codes = problem.fixed.rows.codes[0]

    def search_nearby(self, starts: Float[np.ndarray, "datasets p"]) -> SolverResult:
        """Run only the joint search, from `starts`."""
        return self._run_stage(starts, np.arange(len(starts)), holds_shared=False).result

    def search_from_data(self, curve: Curve, data: Observations, starts: Table) -> SolverResult:
        """Search from the `starts` of `curve` for each level of `data`."""
        layout = self._layout
        datasets = np.arange(len(data.y))
        shared = np.median(starts[..., layout.shared], axis=1)
        best = self._search_from_table(starts, shared, datasets)
        params = layout.expand_vector(best.result.params)
        typical = np.broadcast_to(np.median(params, axis=1, keepdims=True), params.shape)
        is_settled = np.ones(best.level_losses.shape, bool)
        for table in (typical, starts) if layout.local_count else ():
            is_settled &= self._try_local_starts(best, table, datasets)
        is_poor, has_poor_total = self._find_poor_levels(best)
        needs_all = has_poor_total | (best.result.status != Status.SUCCESS) | (curve.restarts > 0)
        needs_separate_fit = needs_all[:, None] | (is_poor & ~is_settled)
        for dataset in np.flatnonzero(needs_separate_fit.any(axis=-1)).tolist():
            table = self._fit_separately(curve, data, dataset, needs_separate_fit[dataset])
            self._try_separate_fits(best, table, starts[[dataset]], dataset, needs_all[dataset])
        return best.result

    def _run_stage(self, starts: np.ndarray, datasets: np.ndarray, holds_shared: bool) -> _Outcome:
        problem = self._problem
        is_held = np.zeros(self._layout.size, bool)
        is_held[self._layout.indices[0, self._layout.shared]] = holds_shared
        rule = _HELD_RULE if holds_shared else _JOINT_RULE
        if self._kernel.mean_function.is_inexact and not holds_shared:
            rule = _INEXACT_JOINT_RULE
        stage = _Stage(
            starts,
            np.where(is_held, starts, problem.lower),
            np.where(is_held, starts, problem.upper),
            np.tile(rule, (len(starts), 1)),
        )
        kernel, problem = self._kernel.prepare_for_device(problem)
        batch = ElementBatch(problem, stage, estimate_level_cost(kernel, problem), datasets)
        return _Outcome(*jax.tree.map(fetch_writable, map_batched(_StageKernel(kernel), batch)))

    def _search_from_table(
        self, table: Table, shared: np.ndarray, datasets: np.ndarray
    ) -> _Outcome:
        starts = self._layout.join_parts(shared, table[..., self._layout.local])
        if self._layout.local_count:
            starts = self._run_stage(starts, datasets, holds_shared=True).result.params
        return self._run_stage(starts, datasets, holds_shared=False)

    def _try_local_starts(
        self, best: _Outcome, table: Table, datasets: np.ndarray
    ) -> Bool[np.ndarray, "datasets levels"]:
        """Update `best` where a level fits better from `table`. Flag those that end as before."""
        layout = self._layout
        current = layout.expand_vector(best.result.params[datasets])
        losses = best.level_losses[datasets]
        starts = layout.join_parts(current[:, 0, layout.shared], table[..., layout.local])
        other = self._run_stage(starts, datasets, holds_shared=True)
        margin = _MIN_LEVEL_GAIN * np.abs(np.nan_to_num(losses))
        is_better = np.isfinite(other.level_losses) & ~(other.level_losses >= losses - margin)
        is_same = np.abs(other.level_losses - losses) <= margin
        # A level that ran away may fit no worse at a finite optimum.
        is_failed = best.result.status[datasets, None] != Status.SUCCESS
        is_better |= is_same & is_failed
        if (changed := np.flatnonzero(is_better.any(axis=-1))).size:
            merged = np.where(
                is_better[..., None], layout.expand_vector(other.result.params), current
            )
            starts = layout.flatten_table(merged)[changed]
            joint = self._run_stage(starts, datasets[changed], holds_shared=False)
            self._merge_improvements(best, joint, datasets[changed])
        return is_same

    def _merge_improvements(self, best: _Outcome, other: _Outcome, datasets: np.ndarray) -> None:
        old = jax.tree.map(lambda leaf: leaf[datasets], best.result)
        is_better = find_improvements(self._kernel, old, other.result)
        # A search that resumes where another ran away no longer sees that it did.
        is_better &= (other.result.status == Status.SUCCESS) | (old.status != Status.RAN_AWAY)
        is_better &= np.isfinite(other.result.loss)
        best.result.overwrite_members(datasets[is_better], other.result, is_better)
        best.level_losses[datasets[is_better]] = other.level_losses[is_better]

    def _find_poor_levels(self, best: _Outcome) -> tuple[np.ndarray, np.ndarray]:
        """Flag the levels, and the data sets, that are no better than a constant for each level."""
        problem = self._problem
        family = self._kernel.family
        if not family.is_least_squares:
            return np.zeros(best.level_losses.shape, bool), np.zeros(len(problem.y), bool)
        weights = problem.sqrt_weights**2
        means = divide(
            sum_by_group(problem.y * weights, self._codes), sum_by_group(weights, self._codes)
        )
        squares = sum_by_group((problem.y - means[:, self._codes]) ** 2 * weights, self._codes)
        has_poor_total = best.level_losses.sum(axis=-1) > _POOR_FRACTION * squares.sum(axis=-1)
        return best.level_losses > _POOR_FRACTION * squares, has_poor_total

    def _fit_separately(
        self, curve: Curve, data: Observations, dataset: int, is_included: np.ndarray
    ) -> Table:
        """Fit some levels alone, with the curve's restarts and wider search; NaN for the others."""
        layout = self._layout
        single = remove_level_column(data)
        single = replace(
            single,
            x=single.x._replace(values=select_datasets(single.x.values, [dataset])),
            y=data.y[[dataset]],
            errors=IndependentErrors(data.weights),
            groups=None,
            covariance="classical",
        )
        mean_function = self._kernel.mean_function
        assert isinstance(mean_function, LevelCurves)
        table = np.full((1, layout.level_count, len(layout.is_shared)), np.nan)
        is_included = is_included & find_determined_levels(self._problem, self._codes, layout)
        for levels in iterate_level_sets(
            self._codes, is_included, mean_function.curve.is_pointwise
        ):
            model = replace(curve.select_datasets(levels, layout.level_count), noise=None)
            table[0, levels] = model.fit_observations(stack_levels(single, levels)).params
        return table[..., layout.order]

    def _try_separate_fits(
        self, best: _Outcome, table: Table, starts: Table, dataset: int, moves_shared: bool
    ) -> None:
        """Update `best` from the levels' own optima, and from the shared values among those."""
        layout = self._layout
        datasets = np.array([dataset])
        is_fitted = np.isfinite(table).all(axis=-1, keepdims=True)
        if not is_fitted.any():
            return
        if moves_shared:
            fitted = table[0, is_fitted[0, :, 0], layout.shared]
            indices = np.linspace(0, len(fitted) - 1, _MAX_SHARED_CANDIDATES).round().astype(int)
            candidates = np.unique(np.vstack([np.median(fitted, axis=0), fitted[indices]]), axis=0)
            for shared in candidates if layout.shared_count else ():
                outcome = self._search_from_table(
                    np.where(is_fitted, table, starts), shared[None], datasets
                )
                self._merge_improvements(best, outcome, datasets)
        if layout.local_count:
            self._try_local_starts(best, fill_with_medians(table), datasets)
