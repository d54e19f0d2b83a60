"""What the estimates of all iterative fits share."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.subsets import select_design
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import NormalSampler
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.estimates.estimate import Model, NuisanceInterval
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.linearized import LinearizedEstimate, check_fold_sizes
from jaxreg.estimates.refit import Plan, RefitSettings, SamplerPlan
from jaxreg.estimates.uncertainty import compute_log_wald_limits
from jaxreg.families.base import ResponseParams
from jaxreg.families.generative import AdditiveFamily, GenerativeFamily
from jaxreg.families.glm import GLMFamily
from jaxreg.models.iterative.folds import IterativeFoldFits, search_splits
from jaxreg.models.iterative.leave_one_out import NewtonFoldFits, supports_newton_steps
from jaxreg.models.iterative.profile import search_profile_limits
from jaxreg.models.iterative.refit import IterativeRefit
from jaxreg.models.iterative.restricted import IterativeRestrictedSearch
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.models.iterative.stacks import IterativeFits
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import compute_norm, divide, select_datasets
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.summary import Datasets, Deferred


class IterativeEstimate(LinearizedEstimate):
    """A state's coordinates are the parameters that the search used."""

    def __init__(
        self, model: Model, names: tuple[str, ...], data: Observations, fits: IterativeFits
    ) -> None:
        super().__init__(
            model, names, data, fits.summary, Deferred(partial(_get_linearized, fits.solution))
        )
        self.fits = fits

    @property
    def solution(self) -> IterativeSolution:
        """The problem at each optimum, which a large stack linearises only now."""
        return self.fits.solution.value

    @property
    def supports_float32(self) -> bool:
        return self.solution.kernel.supports_float32 and self.data.errors.has_exact_x

    @cached_property
    def state(self) -> np.ndarray:
        columns = [self.fits.coordinates, self.linearization.noise_sd]
        if self.fits.nuisance is not None:
            columns.append(np.where(self.failed[:, None], np.nan, self.fits.nuisance))
        return np.column_stack(columns)

    @property
    def param_bounds(self) -> np.ndarray:
        return self.fits.bounds

    @property
    def step_to_state(self) -> np.ndarray:
        return self.solution.linearized.to_theta

    @property
    def refits_always_converge(self) -> bool:
        return self.solution.kernel.mean_function.is_linear and not self.family.has_link_scale

    @property
    def restricted_search(self) -> IterativeRestrictedSearch:
        return IterativeRestrictedSearch(self, self.solution)

    @cached_property
    def param_quantity(self) -> AffineQuantity:
        return AffineQuantity(*self.fits.parameterization.to_params, self.layout.coordinates)

    def linearize_predictor(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parameterization = self.fits.parameterization
        coordinates = self.solution.problem.start[:, None]
        jacobian = parameterization.compute_jacobian(x, coordinates)[:, 0]
        predictor = parameterization.compute_predictor(x, coordinates)[:, 0]
        return predictor, jacobian.mT @ self.solution.linearized.to_theta

    def compute_log_determinant(self) -> np.ndarray:
        if (nearest := self.solution.nearest) is None:
            return super().compute_log_determinant()
        return self.sum_used_rows(np.log(nearest.sqrt_weights))

    def compute_profile_limits(self, tail: float, kind: str | None) -> np.ndarray:
        if not self.family.is_differentiable:
            raise ValueError("A quantile's loss is not a likelihood. Use `bootstrap` instead.")
        uncertainty = self.uncertainty
        t = compute_t_quantile(uncertainty.compute_param_df(kind), 1 - tail)
        half_widths = t * uncertainty.compute_stderr(kind)
        # A robust covariance raises each threshold as it does that parameter's variance.
        unit_widths = divide(half_widths, uncertainty.compute_stderr("classical"))
        loss_rises = (unit_widths * self.noise_sd[:, None]) ** 2 * self.solution.loss_rise[:, None]
        return search_profile_limits(self.solution, half_widths, loss_rises)

    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        intervals = super().compute_nuisance_intervals(tail, kind)
        values = self.state[:, self.layout.extra_nuisance]
        stderr = compute_norm(self.solution.nuisance_influence)
        # A maximum-likelihood estimate may be 0, so its interval is in ``log(value + stderr)``.
        offset = stderr if self.family.nuisance_affects_fit else np.zeros_like(stderr)
        limits = compute_log_wald_limits(values + offset, stderr, np.array([[0, np.inf]]), tail)
        limits = np.maximum(limits - offset[..., None], 0)
        for index, name in enumerate(self.family.nuisance_names):
            intervals[name] = NuisanceInterval(stderr[:, index], limits[:, index], "wald")
        return intervals

    def make_row_sampler(self, origin: np.ndarray) -> tuple[ReplicateSampler, np.ndarray]:
        data = self.data
        family = self.family
        assert isinstance(family, GenerativeFamily)
        if not isinstance(family, AdditiveFamily):
            mean = family.compute_mean(
                self.solution.compute_row_predictor(origin[:, self.layout.coordinates])
            )
            return family.make_sampler(
                self.build_response_params(mean, origin)
            ), self.response_scale
        noise_scale = np.where(data.used, origin[:, self.layout.noise_index, None], 0)
        if not data.errors.has_exact_x:
            return NormalSampler.from_count(data.y.shape[1], 1 + len(data.x.names)), noise_scale
        return family.make_sampler(ResponseParams(noise_scale)), noise_scale

    def build_noisy_datasets(
        self, dataset: int, noise_scale: np.ndarray, multipliers: np.ndarray
    ) -> Observations:
        if isinstance(self.family, GLMFamily):
            return select_design(self.data, dataset, multipliers.astype(float))
        if (nearest := self.solution.nearest) is None:
            return super().build_noisy_datasets(dataset, noise_scale, multipliers)
        n = self.data.y.shape[1]
        data = super().build_noisy_datasets(dataset, noise_scale, multipliers[:, :n])
        assert isinstance(data.errors, ErrorsInX)
        true_x = np.asarray(nearest.x)
        x_noise = data.errors.x_sd * multipliers[:, n:].reshape(len(multipliers), -1, n)
        x = data.x._replace(values=select_datasets(true_x, [dataset]) + x_noise)
        y = data.y - self.fitted[dataset] + self.linearize_predictor(true_x)[0][dataset]
        return replace(data, x=x, y=y)

    def make_refit(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> IterativeRefit:
        assert isinstance(plan, SamplerPlan)
        return IterativeRefit(self, self.solution, plan, settings, origin)

    def fit_folds(
        self, assignment: Assignment, batch_size: int | None, progress: bool | None
    ) -> FoldFits:
        check_fold_sizes(self, assignment)
        optima = search_splits(self, self.solution, assignment, batch_size, progress)
        return IterativeFoldFits(self, self.solution, assignment, optima)

    def fit_leave_one_out(self, assignment: Assignment, progress: bool | None) -> FoldFits:
        if not supports_newton_steps(self.solution, assignment):
            return super().fit_leave_one_out(assignment, progress)
        check_fold_sizes(self, assignment)
        return NewtonFoldFits(self, self.solution, assignment, progress)


def _get_linearized(
    solution: Deferred[IterativeSolution], datasets: Datasets
) -> LeastSquaresSolution:
    return solution.compute_subset(datasets).linearized
