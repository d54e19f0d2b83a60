"""The rule behind ``method="auto"``. Each data set of a stack gets what it would get alone."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool

from jaxreg.bootstrapping.analytic_limits import has_noise_sd_interval
from jaxreg.bootstrapping.distribution import RefitDistribution
from jaxreg.bootstrapping.double_bootstrap import INNER_COUNT, OUTER_COUNT
from jaxreg.bootstrapping.noise_pivots import MAX_UNBOUNDED_FRACTION
from jaxreg.bootstrapping.operation_counts import count_refit_operations
from jaxreg.bootstrapping.replicates import BootstrapJob
from jaxreg.bootstrapping.widening import find_serial_datasets
from jaxreg.data.subsets import count_resampled_rows
from jaxreg.draws.moments import compute_mean_and_sd
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.engine.arrays import run_where_stored
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.noise_interval import CHI_SQUARE
from jaxreg.estimates.refit import Refit
from jaxreg.estimates.uncertainty import get_plain_kind
from jaxreg.families.glm import GLMFamily
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import divide, sum_by_group, sum_squares
from jaxreg.resampling.schemes.base import Scheme

type DatasetMask = Bool[np.ndarray, " datasets"]

# From here on, the error in a standard error costs a 95% interval under half a point of coverage.
_LARGE_DF = 200
_LARGE_DF_FOR_NUISANCE = 5000
_MIN_ROWS_PER_PARAMETER = 40
_MIN_EFFECTIVE_UNITS = 25
# What a calibration may cost, in multiplications.
_MAX_OPERATIONS = 1e10
_MAX_NONLINEARITY = 0.1
_MAX_FAILURE_RATE = 0.025
_MAX_T_RATIO = 4


def is_usually_studentized(estimate: Estimate, scheme: Scheme) -> bool:
    """Predict, before any refit, whether `MethodSelector` will choose a studentized interval."""
    is_independent_noise = scheme.assumes_independence and not scheme.reweights_rows
    return is_independent_noise and bool((estimate.df < _LARGE_DF).all())


def is_usually_calibrated(job: BootstrapJob, refit: Refit) -> bool:
    """Predict, before any refit, whether `MethodSelector` will choose a calibrated interval."""
    is_small = bool((job.estimate.df < _LARGE_DF).all())
    is_selected = refit.preferred_method is None and job.scheme.picks_independent_units
    return is_selected and is_small and _can_calibrate(job, refit)


def _can_calibrate(job: BootstrapJob, refit: Refit) -> bool:
    """Return whether a double bootstrap suits the model and the scheme, and is affordable."""
    estimate = job.estimate
    if estimate.model.has_data_dependent_basis or job.options.indices is not None:
        return False
    if not estimate.family.is_differentiable or estimate.has_single_trials:
        # Percentiles of a quantile, and BCa for single trials, cover without calibration.
        return False
    if not (job.scheme.picks_independent_units or estimate.family.has_noise_sd):
        return False
    data = estimate.data
    row_count = count_resampled_rows(data) if job.scheme.reweights_rows else data.y.shape[1]
    operations = count_refit_operations(estimate, row_count, refit.is_iterative)
    return OUTER_COUNT * INNER_COUNT * operations <= _MAX_OPERATIONS


class MethodSelector:
    """Chooses the interval method for one `RefitDistribution`."""

    def __init__(self, distribution: RefitDistribution) -> None:
        self._distribution = distribution
        self._job = distribution.run.job
        self._refit = distribution.run.refit
        self._results = distribution.run.results
        self._estimate = self._job.estimate
        self._is_noise_sd = distribution.nuisance_name == NOISE_SD

    @cached_property
    def methods(self) -> np.ndarray:
        """The name of each data set's method."""
        return np.where(find_serial_datasets(self._job), "widened", self.unordered_methods)

    @cached_property
    def unordered_methods(self) -> np.ndarray:
        """The method that each would have without serial correlation, which "widened" stretches."""
        estimate = self._estimate
        methods = np.full(estimate.dataset_count, "percentile", "U11")
        if self._job.options.truth is not None or not self._job.scheme.assumes_independence:
            return methods
        if self._refit.preferred_method is not None:
            methods[~self._is_at_bound] = self._refit.preferred_method
            return methods
        if self._is_noise_sd and has_noise_sd_interval(self._distribution.run):
            methods[:] = CHI_SQUARE
            return methods
        if isinstance(estimate.family, GLMFamily):
            # These fits are biased, and a percentile interval doubles that bias.
            methods[~self._is_at_bound] = "bca"
        calibrates = self._find_calibrated()
        if not calibrates.all():
            methods[self.studentizes] = "studentized"
        methods[calibrates] = "calibrated"
        return methods

    @cached_property
    def studentizes(self) -> DatasetMask:
        """Where the sample is small, and its t statistics are well behaved."""
        estimate = self._estimate
        results = self._results
        if self._refit.preferred_method == "studentized":
            return self.unordered_methods == "studentized"
        # A count's error moves with its estimate, and a quantile's is too noisy to divide by.
        mask = self._is_small & estimate.family.has_noise_sd
        if mask.any():
            mask &= self._is_nearly_linear
        if self._is_noise_sd:
            return mask
        mask &= ~self._job.scheme.find_unreliable_errors(estimate)
        if self._refit.is_iterative:
            # A t statistic means nothing on a bound, and a diverged refit has none.
            is_failed = results.status != 0
            fraction = _measure_bounded_fraction(
                results.states, estimate.uncertainty.bounds, is_failed if is_failed.any() else None
            )
            mask &= np.asarray(fraction) <= MAX_UNBOUNDED_FRACTION
        elif self._job.scheme.draws_from_family:
            return mask
        if not mask.any():
            return mask
        # Refits that omit an outlier can have almost no error, and so enormous t statistics.
        max_t = _MAX_T_RATIO * compute_t_quantile(self.unit_df, 0.975)
        return mask & np.asarray(_test_pivots(self._distribution.compute_pivots(None)[0], max_t))

    @cached_property
    def unit_df(self) -> np.ndarray:
        """The degrees of freedom of an estimate to which all units contribute equally."""
        kind = get_plain_kind(self._estimate.data.groups)
        return self._estimate.uncertainty.compute_param_df(kind)[:, 0]

    @property
    def _is_at_bound(self) -> DatasetMask:
        """Where a parameter, or this nuisance parameter, is on its bound, so that refits tie."""
        estimate = self._estimate
        if self._distribution.nuisance_name is not None:
            return self._distribution.estimate[:, 0] == 0
        return (estimate.params[..., None] == estimate.uncertainty.bounds).any(axis=(1, 2))

    def _find_calibrated(self) -> DatasetMask:
        estimate = self._estimate
        if self._is_noise_sd or not (
            self._is_small.any() and _can_calibrate(self._job, self._refit)
        ):
            return np.zeros(estimate.dataset_count, bool)
        # Where failures fill a tail, the inner intervals say nothing of the one that is reported.
        mask = self._is_small & ((self._results.status != 0).mean(axis=-1) < _MAX_FAILURE_RATE)
        mask &= estimate.noise_sd > 0
        if self._distribution.nuisance_name is not None:
            mask &= ~self._is_at_bound
        if self._job.scheme.picks_independent_units or not mask.any():
            return mask
        # With x fixed, well-behaved t statistics are closer to pivots than depths are.
        return mask & ~self.studentizes

    @cached_property
    def _is_small(self) -> DatasetMask:
        """Where the sd of the refits is itself uncertain, or too small on average."""
        estimate = self._estimate
        scheme = self._job.scheme
        is_noise_known = scheme.draws_from_family and estimate.data.unit_sigma is not None
        if is_noise_known or not scheme.assumes_independence or self._job.options.truth is not None:
            return np.zeros(estimate.dataset_count, bool)
        df = np.minimum(estimate.df, estimate.data.n_units - 1)
        has_errors = (df > 0) & ~np.isnan(self.unit_df)
        if self._is_noise_sd:
            # The resampled values of a median have no smooth error to divide by.
            is_smooth = scheme.draws_from_family or estimate.family.has_smooth_scale
            return has_errors & (df < _LARGE_DF_FOR_NUISANCE) & is_smooth
        is_small = df < _LARGE_DF
        if self._refit.plan.covariance_kind != "classical":
            param_count = estimate.effective_param_count - estimate.absorbed_rank
            is_small |= estimate.df < _MIN_ROWS_PER_PARAMETER * param_count
            # A level's own parameters rest on its rows alone.
            is_small |= estimate.data.levels is not None
            if not is_small.all():
                is_small |= self._count_effective_units() < _MIN_EFFECTIVE_UNITS
        return has_errors & is_small

    def _count_effective_units(self) -> np.ndarray:
        """Count the units that a robust error rests on, however many others there are."""
        estimate = self._estimate
        assert isinstance(estimate, LinearizedEstimate)
        groups = estimate.data.groups
        loadings = self._distribution.step_gradients @ estimate.linearization.q
        min_count = np.full(estimate.dataset_count, np.inf)
        for variances in (
            sum_by_group(loadings**2, groups),
            sum_by_group(loadings * estimate.linearization.residuals[:, None], groups) ** 2,
        ):
            fractions = divide(variances, variances.sum(axis=-1, keepdims=True))
            min_count = np.fmin(
                min_count, np.fmin.reduce(divide(1, sum_squares(fractions)), axis=-1)
            )
        return min_count

    @cached_property
    def _is_nearly_linear(self) -> DatasetMask:
        """Where an analytic standard error describes the quantities."""
        distribution = self._distribution
        if isinstance(distribution.quantity, AffineQuantity):
            return np.ones(self._estimate.dataset_count, bool)
        with np.errstate(invalid="ignore"):
            steps = np.asarray(self._results.states) - self._refit.origin[..., None]
            remainders = distribution.draws - distribution.gradients @ steps
            remainder_sd = compute_mean_and_sd(remainders, distribution.estimate)[1]
        return (remainder_sd <= _MAX_NONLINEARITY * distribution.bias_and_sd[1]).all(axis=-1)


@run_where_stored
def _measure_bounded_fraction(
    states: np.ndarray, bounds: np.ndarray, is_failed: np.ndarray | None
) -> np.ndarray:
    """Return the fraction of each data set's refits that failed or lie on `bounds`."""
    coordinates = states[:, : bounds.shape[1], :, None]
    is_bounded = (coordinates == bounds[:, :, None]).any(axis=(1, 3))
    return (is_bounded if is_failed is None else is_bounded | is_failed).mean(axis=-1)


@run_where_stored
def _test_pivots(pivots: np.ndarray, max_t: np.ndarray) -> DatasetMask:
    """Flag the data sets in which few t statistics are infinite, or beyond `max_t`."""
    magnitudes = abs(pivots)
    is_bounded = (magnitudes == np.inf).mean(axis=-1).max(axis=-1) <= MAX_UNBOUNDED_FRACTION
    return is_bounded & ((magnitudes > max_t[:, None, None]).mean(axis=-1).max(axis=-1) <= 0.025)
