"""The bootstrap distribution of some quantities: their draws, and what the refits add to those."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.bootstrapping.noise_pivots import compute_noise_pivots, has_noise_pivots
from jaxreg.bootstrapping.replicates import BootstrapRun
from jaxreg.data.settings import check_choice
from jaxreg.draws.moments import compute_mean_and_sd
from jaxreg.draws.quantities import Quantity
from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.estimates.uncertainty import AUTOMATIC
from jaxreg.families.glm import GLMFamily
from jaxreg.families.perturbation import Perturbation
from jaxreg.numerics.distributions import compute_t_scores
from jaxreg.numerics.stacks import divide, get_namespace, sum_by_group, sum_squares

MIN_RESAMPLED_GROUPS = 6
"""Fewer groups than this have too few distinct resamples."""
_MIN_GROUP_DF = 5
_MIN_DF_FOR_KNOWN_KERNEL = 100
# Counts are never studentized, and BCa makes no allowance for a small sample.
_MIN_DF_FOR_GLM = 50
_MIN_TAIL_ROWS = 2.5
# Gaussian noise rarely leaves residuals that are more skewed than this.
_MIN_NOISE_SKEWNESS = 1
# One unit in more than this barely moves a fit, and a marginal effect costs a pass over the rows.
_MAX_EVALUATED_UNITS = 5000


class DrawDistribution:
    """The draws alone, which suffice for percentile, basic and normal intervals."""

    def __init__(
        self,
        estimate: Float[np.ndarray, "datasets k"],
        get_draws: Callable[[], tuple[AnyArray, AnyArray]],
        is_unidentified: Bool[np.ndarray, "datasets k"],
        bounds: Float[np.ndarray, "datasets k 2"] | None,
    ) -> None:
        """``get_draws()`` gives draws ``(datasets, k, resamples)`` with NaN where a refit failed,
        and then the same with each diverged refit at its limit. It is called on first use.
        """
        self.estimate = estimate
        self._get_draws = get_draws
        self.is_unidentified = is_unidentified
        """Whether one group alone determines a quantity, so resampling cannot measure its error."""
        self.bounds = bounds
        """The limits to which intervals are clipped."""

    @classmethod
    def from_draws(
        cls,
        estimate: np.ndarray,
        draws: np.ndarray,
        draws_with_divergences: np.ndarray,
        is_unidentified: np.ndarray,
        bounds: np.ndarray | None,
    ) -> "DrawDistribution":
        """Describe draws that are already on the host."""
        return DrawDistribution(
            estimate, partial(tuple, (draws, draws_with_divergences)), is_unidentified, bounds
        )

    @classmethod
    def from_values(cls, estimate: np.ndarray, draws: np.ndarray) -> "DrawDistribution":
        """Describe unbounded quantities whose draws are NaN for every kind of failure."""
        return cls.from_draws(estimate, draws, draws, np.zeros(estimate.shape, bool), None)

    @cached_property
    def _stored_draws(self) -> tuple[AnyArray, AnyArray]:
        return self._get_draws()

    @property
    def draws(self) -> Float[np.ndarray, "datasets k resamples"]:
        """The draws on the host, with NaN where a refit failed."""
        return np.asarray(self._stored_draws[0])

    def get_ranked_draws(self, counts_failures: bool) -> AnyArray:
        """Return the draws to take quantiles of, where they are stored."""
        return self._stored_draws[1 if counts_failures else 0]

    @cached_property
    def bias_and_sd(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean less the estimate, and the sd, of the refits that succeeded."""
        return compute_mean_and_sd(self._stored_draws[0], self.estimate)

    @property
    def stderr(self) -> Float[np.ndarray, "datasets k"]:
        """The sd of the refits, or NaN where resampling groups cannot measure it."""
        return np.where(self.is_unidentified, np.nan, self.bias_and_sd[1])


class RefitDistribution(DrawDistribution):
    """The distribution of a function of the states, with t statistics and an acceleration."""

    def __init__(
        self, run: BootstrapRun, quantity: Quantity, nuisance_name: str | None = None
    ) -> None:
        """Describe `quantity`, which is the nuisance parameter `nuisance_name` if that is set."""
        self.run = run
        self.quantity = quantity
        self.nuisance_name = nuisance_name
        self._pivots: dict[str, tuple[AnyArray, np.ndarray]] = {}
        estimate = run.job.estimate
        values = quantity.evaluate(run.refit.origin[..., None])[..., 0]
        is_unidentified = np.zeros(values.shape, bool)
        if (
            isinstance(estimate, LinearizedEstimate)
            and estimate.linearization.unidentified_projector is not None
        ):
            is_unidentified |= estimate.linearization.find_unidentified(self.step_gradients)
        bounds = None
        if nuisance_name is not None:
            bounds = estimate.nuisance_bounds[nuisance_name][None, None]
        if quantity is estimate.param_quantity:
            bounds = estimate.uncertainty.bounds
        super().__init__(values, partial(run.evaluate_quantity, quantity), is_unidentified, bounds)

    @cached_property
    def gradients(self) -> Float[np.ndarray, "datasets k size"]:
        """The derivatives in the state, at the full fit."""
        return self.quantity.compute_gradients(self.run.refit.origin[..., None])[:, 0]

    @cached_property
    def step_gradients(self) -> Float[np.ndarray, "datasets k p"]:
        """The derivatives in δ, for a linearised estimate."""
        refit = self.run.refit
        assert isinstance(refit, LinearizedRefit)
        return refit.compute_step_gradients(self.gradients)

    @cached_property
    def analytic_df(self) -> Float[np.ndarray, "datasets k"]:
        """The degrees of freedom of each quantity's analytic error."""
        errors = self.run.job.estimate.state_errors
        df = errors.compute_df(errors.convert_gradients(self.gradients), AUTOMATIC)
        return np.broadcast_to(df, self.estimate.shape)

    @cached_property
    def rests_on_few_units(self) -> Bool[np.ndarray, "datasets k"]:
        """Flags the quantities whose error is too uncertain, in the fit, for resamples to show."""
        estimate = self.run.job.estimate
        mask = np.zeros(self.estimate.shape, bool)
        if self.nuisance_name is not None:
            return mask
        if not isinstance(estimate, LinearizedEstimate):
            # Resamples of a GP take its kernel as known, and so understate the error of its mean.
            return self.analytic_df < _MIN_DF_FOR_KNOWN_KERNEL
        scheme = self.run.job.scheme
        is_glm = isinstance(estimate.family, GLMFamily)
        if estimate.data.groups is not None:
            mask |= self.analytic_df < (_MIN_DF_FOR_GLM if is_glm else _MIN_GROUP_DF)
        elif (
            is_glm
            and scheme.assumes_independence
            and not (scheme.picks_independent_units or scheme.draws_from_family)
        ):
            # These schemes serve designs of high leverage, and their draws vary less than HC3.
            diagnosis = estimate.diagnosis
            if (is_robust := diagnosis.is_overdispersed & ~diagnosis.is_serial).any():
                mask |= is_robust[:, None] & (self.analytic_df < _MIN_DF_FOR_GLM)
        if (level := estimate.family.quantile_level) is not None:
            solution = estimate.linearization.solution
            # These are the loadings of least squares, which do not depend on the responses.
            gradients = self.gradients[..., estimate.layout.coordinates]
            factor = np.where(
                solution.failed[:, None, None], np.eye(len(solution.q[0])), solution.r
            )
            squares = (np.linalg.solve(factor.mT, gradients.mT).mT @ solution.q) ** 2
            row_counts = divide(squares.sum(axis=-1) ** 2, sum_squares(squares))
            mask |= row_counts * min(level, 1 - level) < _MIN_TAIL_ROWS
        return mask

    @cached_property
    def skewness(self) -> Float[np.ndarray, "datasets k"]:
        """What clearly skewed noise gives each least-squares estimate, and otherwise 0."""
        estimate = self.run.job.estimate
        if not (isinstance(estimate, LinearizedEstimate) and estimate.has_row_residuals):
            return np.zeros(self.estimate.shape)
        linearization = estimate.linearization
        noise = np.sqrt(estimate.data.n_used) * _compute_cube_ratio(linearization.residuals)
        noise = np.where(np.abs(noise) > _MIN_NOISE_SKEWNESS, noise, 0)
        if not noise.any():
            return np.zeros(self.estimate.shape)
        loadings = sum_by_group(self.step_gradients @ linearization.q, estimate.data.groups)
        return noise[:, None] * _compute_cube_ratio(loadings)

    @cached_property
    def acceleration(self) -> Float[np.ndarray, "datasets k"]:
        """A sixth of the skewness of the quantities' linear approximation (Efron 1987)."""
        job = self.run.job
        refit = self.run.refit
        if job.scheme.draws_from_family and self.nuisance_name in (None, NOISE_SD):
            return refit.compute_score_skewness(self.gradients) / 6
        assert isinstance(refit, LinearizedRefit)
        states = refit.jackknife_states
        if states.shape[-1] > _MAX_EVALUATED_UNITS:
            influence = self.gradients @ (refit.origin[..., None] - states)
        else:
            influence = self.estimate[..., None] - self.quantity.evaluate(states)
        influence[~np.isfinite(influence)] = 0
        if job.options.strata is not None:
            strata = np.unique(job.options.strata, return_inverse=True)[1]
            influence -= (sum_by_group(influence, strata) / np.bincount(strata))[..., strata]
        return _compute_cube_ratio(influence) / 6

    def compute_pivots(self, kind: str | None) -> tuple[AnyArray, np.ndarray]:
        """Return each refit's t statistic, and the full fit's standard error of this `kind`."""
        refit = self.run.refit
        default_kind = refit.plan.covariance_kind
        if self.nuisance_name == NOISE_SD and kind is None and has_noise_pivots(self.run):
            return self._noise_pivots
        if kind is None and default_kind == "cluster":
            return self._cluster_pivots
        kind = check_choice("covariance", kind or default_kind, sorted({"classical", default_kind}))
        if kind not in self._pivots and (name := self.nuisance_name) is not None:
            states = self.run.results.states
            if (nuisance_pivots := refit.compute_nuisance_pivots(name, kind, states)) is not None:
                self._pivots[kind] = nuisance_pivots
        if kind not in self._pivots:
            stderr = refit.compute_origin_errors(self.quantity, kind)[..., None]
            errors = refit.compute_refit_errors(self.quantity, kind, self.run.results.states)
            pivots = _divide_by_errors(self._stored_draws[0], self.estimate, errors, stderr)
            self._pivots[kind] = pivots, stderr
        return self._pivots[kind]

    @cached_property
    def _cluster_pivots(self) -> tuple[AnyArray, np.ndarray]:
        """Few groups have too few resamples to give the tails of t, so Student's replace them."""
        pivots, stderr = self.compute_pivots("cluster")
        job = self.run.job
        group_counts = np.broadcast_to(job.estimate.data.n_units, len(pivots))
        has_few = (group_counts < MIN_RESAMPLED_GROUPS) & (group_counts > 1)
        if job.scheme.perturbation is not Perturbation.GROUP_MULTIPLIERS or not has_few.any():
            return pivots, stderr
        pivots = np.array(pivots)
        scores = compute_t_scores(group_counts[has_few] - 1, job.settings.n_resamples)[:, None]
        pivots[has_few] = np.where(np.isnan(self.draws[has_few]), np.nan, scores)
        return pivots, np.where(has_few[:, None, None], self.stderr[..., None], stderr)

    @cached_property
    def _noise_pivots(self) -> tuple[AnyArray, np.ndarray]:
        return compute_noise_pivots(self.run)


def _compute_cube_ratio(values: np.ndarray) -> np.ndarray:
    """Return the sum of cubes along the last axis over the cubed norm, or 0 if that is 0."""
    unit = divide(values, np.sqrt(sum_squares(values))[..., None])
    return np.nan_to_num(np.einsum("...i,...i,...i->...", unit, unit, unit))


@run_where_stored
def _divide_by_errors(
    draws: np.ndarray, estimate: np.ndarray, errors: np.ndarray, origin_errors: np.ndarray
) -> np.ndarray:
    xp = get_namespace(draws, errors)
    deviations = draws - estimate[..., None]
    # A refit that interpolates its points has an error of 0, apart from rounding.
    pivots = deviations / xp.where(errors > 1e-7 * origin_errors, errors, 0)
    return xp.where(deviations == 0, 0, pivots)
