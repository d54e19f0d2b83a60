"""Bootstrap refits that each need a search."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.nested import NestedSampler
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.program import Kernel
from jaxreg.engine.random import NO_KEY
from jaxreg.engine.replicates import ReplicateBatch, ReplicateSampler
from jaxreg.engine.samplers import CountSampler
from jaxreg.estimates.layout import StateLayout
from jaxreg.estimates.linearization import estimate_sd
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.estimates.refit import RefitResults, RefitSettings, SamplerPlan
from jaxreg.families.glm import GLMFamily
from jaxreg.families.robust import RobustFamily
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.small_systems import solve_positive_definite
from jaxreg.numerics.stacks import get_namespace, select_datasets
from jaxreg.solvers.iterative.batches import fetch_by_replicate, refit_replicates
from jaxreg.solvers.iterative.discontinuities import report_as_diverged
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, ReplicateKind, SolverResult
from jaxreg.solvers.least_squares_refit import LeastSquaresArgs, LeastSquaresKernel, RowColumns
from jaxreg.status import Status


class IterativeRefit(LinearizedRefit):
    """Each search starts from the origin. Without the fallback, a stalled one is kept."""

    is_iterative = True

    def __init__(
        self,
        estimate: LinearizedEstimate,
        solution: IterativeSolution,
        plan: SamplerPlan,
        settings: RefitSettings,
        origin: np.ndarray,
    ) -> None:
        super().__init__(estimate, estimate.linearization, plan, settings, origin)
        self._solution = solution
        kind = ReplicateKind.WEIGHTS if plan.reweights else ReplicateKind.NOISE
        self._kernel = replace(solution.kernel, replicate_kind=kind)

    @property
    def step_to_state(self) -> np.ndarray:
        return self._solution.linearized.to_theta

    @property
    def replicate_job(self) -> tuple[IterativeKernel, IterativeProblem]:
        """The kernel of a refit, and the problem to which it applies a replicate."""
        return self._kernel, self._problem

    @property
    def nuisance_influence(self) -> np.ndarray:
        return self._solution.nuisance_influence

    def run_refits(self, is_usable: np.ndarray, uses_fallback: bool) -> RefitResults:
        settings = self.settings
        problem = self._build_problem_with_loadings()
        make_batch = partial(self.make_batch, self.plan.sampler)
        kernel = replace(self._kernel, precision=settings.precision)
        results = refit_replicates(
            kernel, problem, make_batch, is_usable & uses_fallback, settings.progress
        )
        return self._collect_results(report_as_diverged(results), retains_stalled=not uses_fallback)

    def make_covariance_job(self, kind: str, states: AnyArray) -> tuple[Kernel, ReplicateBatch]:
        kernel, batch = self.make_state_job(states)
        return _CovarianceKernel(kernel, kind, self.layout), batch

    def make_state_job(self, states: AnyArray) -> tuple[IterativeKernel, ReplicateBatch]:
        """Return the device's kernel, and a batch that pairs each resample with its state."""
        kernel, problem = self._kernel.prepare_for_device(self._build_problem_with_loadings())
        cost = kernel.estimate_cost(problem)
        return kernel, self.make_batch(self.plan.sampler, problem, cost, states)

    def run_nested_refits(self, sampler: NestedSampler, datasets: np.ndarray) -> AnyArray:
        problem = select_datasets(self._build_problem_with_loadings(), datasets)
        settings = self.settings

        def run_searches(
            source: ReplicateSampler, key: np.ndarray, count: int, uses_fallback: bool
        ) -> SolverResult:
            def make_batch(padded: IterativeProblem, cost: KernelCost) -> ReplicateBatch:
                return ReplicateBatch(
                    source, padded, key, (len(datasets), count), cost, settings.batch_size
                )

            mask = np.full(len(datasets), uses_fallback)
            return refit_replicates(self._kernel, problem, make_batch, mask, settings.progress)

        # Only the side of the truth that a refit ends on matters, so none needs the fallback.
        results = run_searches(sampler, NO_KEY, sampler.outer_count * sampler.inner_count, False)
        outer_sampler = CountSampler(sampler.samplers.outer)
        is_fitted = (
            run_searches(outer_sampler, sampler.outer_key, sampler.outer_count, True).status
            == Status.SUCCESS
        )
        is_retained = None
        if results.status.any() or not is_fitted.all():
            is_retained = _find_retained(results.status, True) & is_fitted.repeat(
                sampler.inner_count, axis=1
            )
        return _build_states(results.params, *self.compute_nuisance(results, datasets), is_retained)

    def _collect_results(self, results: SolverResult, retains_stalled: bool) -> RefitResults:
        status = results.status
        is_retained = None
        limits = None
        if status.any():
            is_retained = _find_retained(status, retains_stalled)
            if (status == Status.RAN_AWAY).any():
                limits = self._solution.parameterization.compute_diverged_params(
                    fetch_by_replicate(results)
                ).mT
        nuisance = self.compute_nuisance(results, slice(None))
        return RefitResults(_build_states(results.params, *nuisance, is_retained), status, limits)

    def compute_nuisance(
        self, results: SolverResult, datasets: slice | np.ndarray
    ) -> tuple[AnyArray, AnyArray]:
        """Return the noise sd and the other nuisance parameters of the `results` of `datasets`."""
        return self._compute_noise_sd(results, datasets), results.nuisance

    @cached_property
    def _problem(self) -> IterativeProblem:
        """The problem to which replicates apply. Noise is added to the mean at the origin."""
        solution = self._solution
        family = self.estimate.family
        problem = solution.problem.with_groups(self.plan.problem.groups)
        if self.plan.reweights:
            return problem
        coordinates = self.origin[:, self.layout.coordinates]
        mean = family.compute_mean(solution.compute_row_predictor(coordinates))
        return problem._replace(
            x=problem.x if solution.nearest is None else np.asarray(solution.nearest.x),
            # The samplers of a generalised linear model draw the whole response.
            y=np.zeros_like(mean) if isinstance(family, GLMFamily) else mean,
            start=coordinates,
            nuisance=None
            if problem.nuisance is None
            else self.origin[:, self.layout.extra_nuisance],
            noise_scale=self.plan.noise_scale,
        )

    def _build_problem_with_loadings(self) -> IterativeProblem:
        return self._problem._replace(noise_sd_loadings=pad_rows(self.get_noise_sd_loadings()))

    def get_noise_sd_loadings(self) -> np.ndarray | None:
        """Return the coefficients of the sum over a replicate that its noise sd needs, if any."""
        problem = self.plan.problem
        if problem.noise_sd_influence is not None:
            return problem.noise_sd_influence
        uses_rss = self.estimate.is_noise_sd_estimated and not self._kernel.estimates_scale
        return problem.unit_sizes if uses_rss else None

    def _compute_noise_sd(self, results: SolverResult, datasets: slice | np.ndarray) -> AnyArray:
        estimate = self.estimate
        origin_sd = self.origin[datasets, self.layout.noise_index, None]
        if self.plan.problem.noise_sd_influence is not None:
            return _scale_by_exponential(origin_sd, results.noise_sd_statistic)
        if not estimate.is_noise_sd_estimated:
            return origin_sd
        if self._kernel.estimates_scale:
            return results.scale
        df = estimate.df
        if self.plan.problem.unit_sizes is not None:
            # `noise_sd_statistic` is then the number of rows in the resample, and otherwise 0.
            df = df - estimate.data.n_used
        ridge, df = select_datasets((self._solution.problem.ridge, df), datasets)
        return _estimate_residual_sd(
            results.loss, results.params, ridge, df, results.noise_sd_statistic
        )


def _find_retained(status: np.ndarray, retains_stalled: bool) -> np.ndarray:
    """Flag the refits whose last state is kept."""
    is_retained = (status == Status.SUCCESS) | (status == Status.RAN_AWAY)
    return is_retained | (status == Status.NOT_CONVERGED) if retains_stalled else is_retained


@run_where_stored
def _scale_by_exponential(values: np.ndarray, log_factors: np.ndarray) -> np.ndarray:
    return values * get_namespace(log_factors).exp(log_factors)


@run_where_stored
def _estimate_residual_sd(
    loss: np.ndarray,
    params: np.ndarray,
    ridge: np.ndarray | None,
    df: np.ndarray,
    added_df: np.ndarray,
) -> np.ndarray:
    xp = get_namespace(loss)
    rss = loss if ridge is None else xp.maximum(loss - ((ridge @ params) ** 2).sum(axis=1), 0)
    return estimate_sd(rss, df[:, None] + added_df)


@run_where_stored
def _build_states(
    params: np.ndarray, noise_sd: np.ndarray, nuisance: np.ndarray, is_retained: np.ndarray | None
) -> np.ndarray:
    xp = get_namespace(params)
    noise_sd = xp.broadcast_to(noise_sd[:, None], params[:, :1].shape)
    states = xp.concatenate([params, noise_sd, nuisance], axis=1)
    return states if is_retained is None else xp.where(is_retained[:, None], states, xp.nan)


@dataclass(frozen=True)
class _CovarianceKernel:
    """Maps a replicate's values and its state to the covariance of its δ."""

    kernel: IterativeKernel
    kind: str
    layout: StateLayout

    def __call__(self, problem: IterativeProblem, inputs: tuple[Array, Array]) -> tuple[Array]:
        layout = self.layout
        family = self.kernel.family
        p = layout.coordinate_count
        values, state = inputs
        replicate = self.kernel.build_replicate(problem, values)
        if problem.nuisance is not None:
            replicate = replicate.with_nuisance(state[layout.extra_nuisance])
        scale = state[layout.noise_index] if family.has_noise_sd else problem.scale
        jacobian, working = replicate.linearize_loss(state[layout.coordinates], scale)
        assert problem.step_to_state is not None
        columns = problem.step_to_state.T @ jacobian
        counts = replicate.counts
        sd = working.sd
        if self.kernel.estimates_scale:
            sd = jnp.sqrt(counts @ working.residuals**2 / (counts.sum() - p))

        unit_count = len(counts) if problem.groups is None else len(values)
        reweights = self.kernel.replicate_kind is ReplicateKind.WEIGHTS
        weights = values[:unit_count] if reweights else jnp.ones(unit_count)
        ridge = (
            jnp.zeros((1, p)) if problem.ridge is None else problem.ridge @ problem.step_to_state
        )
        args = LeastSquaresArgs(
            units=RowColumns(jnp.concatenate([columns, working.residuals[None]]), problem.groups),
            df=None,
            noise_sd=sd,
            penalty=None if problem.ridge is None else ridge.T @ ridge,
            # This keeps the optimum of the working problem at the refit's state.
            penalty_gradient=-columns @ (counts * working.residuals),
        )
        *_, covariance = LeastSquaresKernel(
            reweights=True, is_noise_known=True, covariance_kind=self.kind
        )(args, weights)
        if (relative_curvature := working.relative_curvature) is None or (
            self.kind == "classical" and isinstance(family, RobustFamily)
        ):
            return (covariance,)
        gram, hessian = (
            (columns * (counts * curvature)[None]) @ columns.T + ridge.T @ ridge
            for curvature in (1, relative_curvature)
        )
        bread = solve_positive_definite(hessian, gram)
        return (bread @ covariance @ bread.T,)
