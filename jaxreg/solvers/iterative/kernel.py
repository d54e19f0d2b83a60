"""The kernel of one search in a batch, by normal equations."""

import math
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.observations import Observations
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import compute_padded_size
from jaxreg.families.base import Family
from jaxreg.families.robust import RobustFamily
from jaxreg.means.base import MeanFunction
from jaxreg.numerics.gram import count_table_bytes
from jaxreg.numerics.levenberg import (
    LMSettings,
    LMState,
    advance_search,
    is_search_finished,
    make_initial_state,
)
from jaxreg.solvers.iterative.problem import (
    CONVERGENCE_TOLERANCE,
    IterativeProblem,
    ReplicateKind,
    SearchResult,
    SolverResult,
)
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem
from jaxreg.solvers.iterative.search import finish_search, is_single_loop, search_optimum
from jaxreg.solvers.iterative.single_precision import FINAL_TOLERANCE, improve_start
from jaxreg.solvers.iterative.taylor_start import predict_optimum
from jaxreg.solvers.iterative.termination import (
    classify_batched_curve,
    classify_curve,
    classify_linear,
)
from jaxreg.status import Status

_FALLBACK_FIT = LMSettings(use_qr=True, tolerance=1e-12, max_steps=20_000, damping=1e-2)
_FALLBACK_REFIT = LMSettings(use_qr=True, tolerance=1e-8, max_steps=1000, damping=1e-2)
_EXPENSIVE_FIT = _FALLBACK_FIT._replace(tolerance=1e-9, max_steps=500)
_EXPENSIVE_REFIT = _FALLBACK_REFIT._replace(tolerance=1e-7, max_steps=200)
# With its last step, a refit ends within about 10⁻⁶ of a standard error.
# One that needs more steps goes to the fallback.
_BATCHED_REFIT = LMSettings(use_qr=False, tolerance=1e-6, max_steps=24, damping=1e-7)
_BATCHED_FIT = LMSettings(use_qr=False, tolerance=1e-7, max_steps=60, damping=1e-2)
# Orthonormal columns never need QR. With a link, a fit stops while separation shows in the step.
_LINEAR_REFIT = LMSettings(use_qr=False, tolerance=1e-6, max_steps=300, damping=1e-9)
_LINEAR_FIT = _LINEAR_REFIT._replace(tolerance=1e-11)
# Of a batch. Each step is slow, and the last is taken as well. That of `curve_fit` is 10⁻⁴.
_INEXACT_REFIT_TOLERANCE = 3e-5
_MIN_HOST_GROUP_SIZE = 25
_MIN_EXPENSIVE_GROUP_SIZE = 10
_MIN_COST_VALUES = 520
_EXPENSIVE_COST_VALUES = 6500
_MAX_LOW_DIMENSION = 10
_MAX_STEPS_HIGH_DIMENSION = 200
_STEPS_PER_ROUND = 4
_FIRST_COLD_STEPS = 6


@dataclass(frozen=True)
class IterativeKernel:
    """Maps a problem and one replicate's values to a `SolverResult`."""

    mean_function: MeanFunction
    family: Family
    holds_nuisance: bool
    """Whether the scale and any nuisance parameters keep the problem's values."""
    repairs_jacobian: bool
    """Whether a derivative may be NaN, and is then to be replaced by a finite difference."""
    replicate_kind: ReplicateKind = ReplicateKind.INITIAL_PARAMS
    precision: str = "float64"
    """That of the first steps."""

    @classmethod
    def for_fit(
        cls,
        mean_function: MeanFunction,
        family: Family,
        problem: IterativeProblem,
        data: Observations,
    ) -> Self:
        """Return the kernel of the full fits. The derivative of ``sqrt(a * x)`` is NaN at x = 0."""
        repairs_jacobian = mean_function.has_singular_derivatives and bool((problem.x == 0).any())
        return cls(mean_function, family, data.unit_sigma is not None, repairs_jacobian)

    @property
    def estimates_scale(self) -> bool:
        """Whether the search includes a robust family's scale."""
        return isinstance(self.family, RobustFamily) and not self.holds_nuisance

    @property
    def is_resumable(self) -> bool:
        """Whether its search is one loop, which `iterate_batched` can run a few steps at a time."""
        return is_single_loop(self.family, self.holds_nuisance)

    @property
    def supports_float32(self) -> bool:
        """Whether Levenberg-Marquardt minimises its loss, and its function holds no array."""
        is_smooth = self.family.is_differentiable and self.family.max_predictor == math.inf
        return is_smooth and not self.mean_function.holds_arrays

    def with_mean_function(self, mean_function: MeanFunction) -> "IterativeKernel":
        """Return the same search for a `mean_function` of no special structure."""
        return replace(self, mean_function=mean_function)

    def prepare_for_device(self, problem: IterativeProblem) -> tuple[Self, IterativeProblem]:
        """Return the kernel and problem whose code also serves nearby sizes and constants."""
        family, constants = self.family.split_constants()
        has_nuisance = isinstance(family, RobustFamily) or bool(family.nuisance_names)
        kernel = replace(self, family=family, holds_nuisance=self.holds_nuisance and has_nuisance)
        self.mean_function.check_host_state()
        if self.mean_function.allows_padding:
            problem = problem.pad_rows()
        return kernel, problem._replace(family_constants=constants)

    def estimate_cost(self, problem: IterativeProblem) -> KernelCost:
        """Estimate the work and memory of one replicate."""
        n = compute_padded_size(problem.y.shape[-1])
        p = problem.start.shape[-1]
        # The refits that run together wait for their slowest, so keep them to about a hundred.
        if self.mean_function.is_linear:
            return KernelCost(
                value_count=max(2 * n, _MIN_COST_VALUES),
                memory_bytes=8 * (8 * n + 4 * p * p),
                min_group_size=1 if n * p < 20_000 else 25,
                sample_separately=True,
                shared_bytes=count_table_bytes(p, n),
            )
        value_count = n * (p + 4)
        # The refits of a group share each callback, and the evaluation at their start.
        min_group_size = _MIN_HOST_GROUP_SIZE if self.mean_function.runs_on_host else 1
        if self.mean_function.is_expensive and self.mean_function.runs_on_host:
            # Small groups waste few solves on padding, and small chunks report their progress.
            value_count = max(value_count, _EXPENSIVE_COST_VALUES)
            min_group_size = _MIN_EXPENSIVE_GROUP_SIZE
        return KernelCost(
            value_count=max(value_count, _MIN_COST_VALUES),
            memory_bytes=8 * value_count,
            min_group_size=min_group_size if problem.errors.is_independent else 50,
            sample_separately=True,
        )

    def build_replicate(self, problem: IterativeProblem, values: Array) -> ResampledProblem:
        """Return the replicate of `problem` that has these `values`."""
        self.mean_function.check_unchanged()
        return self.build_full_replicate(problem).apply_values(self.replicate_kind, values)

    def get_criterion(self, results: SolverResult) -> np.ndarray:
        """Return what the best of several searches minimises."""
        # Losses at different scales cannot be compared, but the scales can.
        return results.scale if self.estimates_scale else results.loss

    def needs_fallback(self, status: np.ndarray) -> np.ndarray:
        """Flag the results of this kernel that `solve_individually` could improve."""
        return (
            status == Status.NOT_CONVERGED
            if self.mean_function.is_linear
            else status != Status.SUCCESS
        )

    def __call__(self, problem: IterativeProblem, values: Array) -> SolverResult:
        replicate, start, settings = self._prepare_search(problem, values)
        result = self.solve_replicate(
            replicate,
            self._improve_start(replicate, start),
            settings,
            self.replicate_kind is ReplicateKind.INITIAL_PARAMS,
        )
        return _add_noise_sd_statistic(result, problem, values)

    # The same search as a `Solver`, if it `is_resumable`.

    def initialize(self, problem: IterativeProblem, values: Array) -> LMState:
        replicate, start, settings = self._prepare_search(problem, values)
        return make_initial_state(
            replicate.build_objective(problem.scale),
            self._improve_start(replicate, start),
            settings,
        )

    def advance(self, problem: IterativeProblem, values: Array, state: LMState) -> LMState:
        replicate, _, settings = self._prepare_search(problem, values)
        objective = replicate.build_objective(problem.scale)
        step_count = jnp.int32(_STEPS_PER_ROUND)
        if self.replicate_kind is ReplicateKind.INITIAL_PARAMS:
            # Most searches end soon after their first round, so the next rounds are short.
            later_count = jnp.clip(state.step_count // 4, 1, _STEPS_PER_ROUND)
            step_count = jnp.where(state.step_count == 0, _FIRST_COLD_STEPS, later_count)
        return advance_search(objective, settings, state, step_count)

    def is_done(self, state: LMState) -> Array:
        return is_search_finished(state, self._select_batch_settings(len(state.scale)))

    def finalize(self, problem: IterativeProblem, values: Array, state: LMState) -> SolverResult:
        replicate, start, settings = self._prepare_search(problem, values)
        search = finish_search(replicate, state, self.holds_nuisance)
        return _add_noise_sd_statistic(
            self._build_result(replicate, search, start, settings), problem, values
        )

    def _prepare_search(
        self, problem: IterativeProblem, values: Array
    ) -> tuple[ResampledProblem, Array, LMSettings]:
        start = values if self.replicate_kind is ReplicateKind.INITIAL_PARAMS else problem.start
        replicate = self.build_replicate(self.reset_scale(problem), values)
        return replicate, start, self._select_batch_settings(len(start))

    def _improve_start(self, replicate: ResampledProblem, start: Array) -> Array:
        if self.precision == "float32":
            return improve_start(replicate, start)
        is_cold = self.replicate_kind is ReplicateKind.INITIAL_PARAMS
        return start if is_cold else predict_optimum(replicate, start)

    def _select_batch_settings(self, param_count: int) -> LMSettings:
        settings = self.select_settings(use_qr=False)
        if self.precision == "float32" and self.is_resumable:
            settings = settings._replace(tolerance=FINAL_TOLERANCE)
        if self.mean_function.is_inexact:
            is_cold = self.replicate_kind is ReplicateKind.INITIAL_PARAMS
            needs_full_accuracy = is_cold or not self.is_resumable
            tolerance = CONVERGENCE_TOLERANCE if needs_full_accuracy else _INEXACT_REFIT_TOLERANCE
            settings = settings._replace(tolerance=tolerance)
        if param_count <= _MAX_LOW_DIMENSION:
            return settings
        # Few of these run together, so waiting for a slow one costs less than its fallback.
        return settings._replace(max_steps=max(settings.max_steps, _MAX_STEPS_HIGH_DIMENSION))

    def build_full_replicate(self, problem: IterativeProblem) -> ResampledProblem:
        """Return the replicate that has each used row once."""
        family = self.family.bind_constants(problem.family_constants)
        counts = (problem.sqrt_weights > 0).astype(float)
        return ResampledProblem(self.mean_function, family, problem, self.repairs_jacobian, counts)

    def reset_scale(self, problem: IterativeProblem) -> IterativeProblem:
        """Make a robust fit from a new start choose its initial scale."""
        if self.estimates_scale and self.replicate_kind is ReplicateKind.INITIAL_PARAMS:
            return problem._replace(scale=np.zeros(()))
        return problem

    def select_settings(self, use_qr: bool) -> LMSettings:
        """Return the settings of the fallback if `use_qr`, and otherwise those of a batch."""
        is_cold = self.replicate_kind is ReplicateKind.INITIAL_PARAMS
        if self.mean_function.is_linear:
            return (
                _LINEAR_FIT if is_cold and self.family.link_function.is_identity else _LINEAR_REFIT
            )
        if use_qr and self.mean_function.is_expensive:
            return _EXPENSIVE_FIT if is_cold else _EXPENSIVE_REFIT
        if use_qr:
            return _FALLBACK_FIT if is_cold else _FALLBACK_REFIT
        return _BATCHED_FIT if is_cold else _BATCHED_REFIT

    def solve_replicate(
        self, replicate: ResampledProblem, start: Array, settings: LMSettings, is_cold: bool
    ) -> SolverResult:
        """Search from `start`, which is near the optimum unless `is_cold`, and classify the end."""
        search = search_optimum(replicate, start, settings, self.holds_nuisance, is_cold)
        return self._build_result(replicate, search, start, settings)

    def _build_result(
        self, replicate: ResampledProblem, search: SearchResult, start: Array, settings: LMSettings
    ) -> SolverResult:
        problem = replicate.problem
        state, scale, nuisance = search
        if self.mean_function.is_linear:
            status, divergence = classify_linear(
                replicate,
                state,
                FINAL_TOLERANCE if self.precision == "float32" else CONVERGENCE_TOLERANCE,
            )
        elif settings.use_qr:
            status, divergence = classify_curve(replicate, state, start)
        else:
            status, divergence = classify_batched_curve(replicate, state, settings.tolerance)
        params = state.get_final_params(problem.lower, problem.upper)
        if not self.mean_function.is_linear:
            params = jnp.where(status == Status.SUCCESS, params, state.point.params)
        return SolverResult(
            params=params,
            loss=state.point.loss,
            scale=scale,
            nuisance=jnp.zeros(0) if nuisance is None else nuisance,
            status=status.astype(jnp.int8),
            divergence=divergence,
            noise_sd_statistic=jnp.zeros(()),
        )


def _add_noise_sd_statistic(
    result: SolverResult, problem: IterativeProblem, values: Array
) -> SolverResult:
    if problem.noise_sd_loadings is None:
        return result
    return result._replace(noise_sd_statistic=problem.noise_sd_loadings @ values)
