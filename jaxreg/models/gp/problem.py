"""A stack of data sets prepared for a Gaussian process, and its likelihood at any θ.

Hyperparameters stay in the user's units. Results are still independent of those units, because
every start, limit and step is a multiple of some scale of the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Self

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxreg.engine.resident import ResidentStacks
from jaxreg.models.gp import exact, profiled, small, sparse
from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.kernel import PERIOD_KINDS
from jaxreg.models.gp.layout import CovarianceFunction, HyperparameterSpec, KernelLayout
from jaxreg.models.gp.padding import add_padding, sort_and_pad
from jaxreg.models.gp.restarts import BatchedLikelihood
from jaxreg.models.gp.rows import NOISE_INDEX, GPRows, LossEvaluation
from jaxreg.models.gp.state_space import likelihood as state_space
from jaxreg.models.gp.state_space.model import StateSpaceModel
from jaxreg.models.gp.trend import Trend, fit_trend
from jaxreg.numerics.stacks import compute_weighted_mean, select_datasets

type DatasetIndex = slice | Sequence[int] | np.ndarray

# The ratio of a default limit to a hyperparameter's typical size; squared if it scales with y.
_LIMIT_RATIO = 1e8
_MAX_SMALL_STACK_SIZE = 16
_MIN_STATE_SPACE_ROWS = small.MAX_ROWS + 1
# A CPU scans this many data sets of a large stack side by side, if each needs this little memory.
_LANE_GROUP_SIZE = 32
_MAX_LANE_BYTES = 2**22


def get_likelihood_module(rows: GPRows[np.ndarray] | GPRows[Array]) -> ModuleType:
    """Return the solver of the padded `rows`. All three share an interface."""
    if rows.order is not None:
        return state_space
    return exact if rows.inducing is None else sparse


def _evaluate_with_curve(
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    rescale: Array,
    gradient: bool,
) -> LossEvaluation[Array]:
    solver = get_likelihood_module(rows)
    return profiled.evaluate_loss(solver, covariance, theta, rows, rescale, gradient)


@dataclass(frozen=True, eq=False)
class GPProblem:
    """Arrays are stacks, whose first axis has length 1 where the data sets share them."""

    layout: KernelLayout
    specs: tuple[HyperparameterSpec, ...]
    """One for each entry of θ: the kernel's, and then the two noise terms."""
    rows: GPRows[np.ndarray]
    trend: Trend
    specified_theta: Float[np.ndarray, "datasets theta"]
    """Each fixed value, and each start that the user gave; otherwise NaN."""
    allows_state_space: bool = True

    @classmethod
    def from_data(
        cls,
        *,
        layout: KernelLayout,
        noise_specs: tuple[HyperparameterSpec, HyperparameterSpec],
        mean: str,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        sigma: np.ndarray | None,
    ) -> Self:
        """Detrend the data. Rows of weight 0 may hold NaN; `sigma` is that of a row of weight 1."""
        weights = np.ones((1, y.shape[1])) if weights is None else weights
        used = weights > 0
        if not used.all():
            x = np.broadcast_to(x, (max(len(x), len(used)), *x.shape[1:]))
            first_used_x = np.take_along_axis(x, used.argmax(axis=-1)[:, None, None], axis=-1)
            x = np.where(used[:, None], x, np.nan_to_num(first_used_x))
            y = np.where(used, y, 0)
        trend, basis, residuals = fit_trend(mean, x, y, used)
        relative_variance = 1 / np.where(used, weights, np.inf)
        rows = GPRows(x, residuals, basis, relative_variance, used)

        specs = (*layout.specs, *noise_specs)
        specified_theta = np.tile([spec.value for spec in specs], (len(y), 1))
        for index, spec in enumerate(specs):
            if not spec.free and np.isnan(spec.value):
                column = spec.columns[0] if spec.columns else 0
                defaults = {
                    "center": trend.center[:, column],
                    "slope": 1 / trend.scale[:, column],
                    "noise": sigma,
                }
                specified_theta[:, index] = defaults.get(spec.kind, 1)
        return cls(layout, specs, rows, trend, specified_theta)

    def __len__(self) -> int:
        return len(self.rows.y)

    def select_datasets(self, datasets: DatasetIndex) -> Self:
        """Return the problem of `datasets`, which may have repeats."""
        rows, trend = select_datasets((self.rows, self.trend), datasets)
        specified_theta = self.specified_theta[datasets]
        # Copies of a single data set share its memory.
        y = np.broadcast_to(rows.y, (len(specified_theta), rows.y.shape[1]))
        return replace(self, rows=rows._replace(y=y), trend=trend, specified_theta=specified_theta)

    def with_inducing(self, points: np.ndarray) -> Self:
        """Return the sparse problem with the inducing `points`."""
        return replace(self, rows=self.rows._replace(inducing=points))

    def absorb_coefficients(self, coefficients: np.ndarray) -> Self:
        """Return the problem whose trend is the mean at `coefficients`."""
        trend, rows = self.trend.absorb_coefficients(self.rows, coefficients)
        return replace(self, trend=trend, rows=rows)

    def as_dense(self) -> Self:
        """Return the problem without the state-space solver."""
        return replace(self, allows_state_space=False)

    @property
    def is_large_stack(self) -> bool:
        """Whether there are enough data sets that arithmetic, not overhead, dominates the time."""
        return len(self) > _MAX_SMALL_STACK_SIZE

    @cached_property
    def free_mask(self) -> np.ndarray:
        """The mask of the entries of θ that are tuned."""
        return np.array([spec.free for spec in self.specs])

    @cached_property
    def free_indices(self) -> np.ndarray:
        """The indices of the entries of θ that are tuned."""
        return np.flatnonzero(self.free_mask)

    @cached_property
    def kinds(self) -> np.ndarray:
        """The kind of each entry of θ."""
        return np.array([spec.kind for spec in self.specs])

    @cached_property
    def bounds(self) -> Float[np.ndarray, "2 theta"]:
        """The user's bounds, which are infinite where there are none."""
        return np.array([spec.bounds for spec in self.specs]).T

    @cached_property
    def rescale_mask(self) -> np.ndarray:
        """The mask of the free sds that are in the units of y."""
        return np.array([spec.scales_with_y and spec.free for spec in self.specs])

    @cached_property
    def can_rescale(self) -> bool:
        """Whether all sds are free to change by a common factor, which then has a closed form."""
        is_unbounded = all(np.isinf(spec.bounds).all() for spec in self.specs if spec.scales_with_y)
        return self.layout.is_scalable and self.specs[NOISE_INDEX].free and is_unbounded

    @cached_property
    def n_used(self) -> np.ndarray:
        """The number of used rows in each data set."""
        return np.broadcast_to(self.rows.used.sum(axis=-1), len(self))

    @cached_property
    def is_determined(self) -> np.ndarray:
        """Whether the mean's basis has full rank, with a residual degree of freedom for tuning."""
        basis = self.rows.basis
        held = self.trend.is_held[..., None] * np.eye(basis.shape[1])
        eigenvalues = np.linalg.eigvalsh(np.nan_to_num(basis @ basis.mT, posinf=0, neginf=0) + held)
        has_full_rank = (eigenvalues > 1e-12 * eigenvalues[:, -1:]).all(axis=-1)
        min_residual_df = 1 if len(self.free_indices) else 0
        return has_full_rank & (self.n_used >= max(1, basis.shape[1] + min_residual_df))

    @cached_property
    def y_sd(self) -> np.ndarray:
        """The residual sd about the least-squares mean or, if that is 0, a positive scale of y."""
        sd = np.sqrt(compute_weighted_mean(self.rows.y**2, self.rows.used))[:, 0]
        if (sd > 0).all():
            return sd
        magnitude = np.abs(self.trend.compute_values(self.rows.x)).max(axis=-1)
        return np.where(sd > 0, sd, np.where(magnitude > 0, 1e-8 * magnitude, 1))

    @cached_property
    def noise_only_loss(self) -> np.ndarray:
        """The loss of a model with the mean function and white noise, and no kernel."""
        relative_variance = np.where(self.rows.used, self.rows.relative_variance, 1)
        variance = compute_weighted_mean(self.rows.y**2 / relative_variance, self.rows.used)[:, 0]
        variance = np.maximum(variance, 1e-300)
        log_determinant = np.log(relative_variance).sum(axis=-1)
        return (self.n_used * (np.log(2 * np.pi * variance) + 1) + log_determinant) / 2

    @cached_property
    def typical_sizes(self) -> Float[np.ndarray, "datasets theta"]:
        """A typical size for each hyperparameter: for a length, the range of its columns."""
        spans = np.ptp(self.rows.x, axis=-1)
        sizes = np.ones(self.specified_theta.shape)
        for index, spec in enumerate(self.specs):
            if spec.kind in ("length", *PERIOD_KINDS):
                span = spans[:, spec.columns].max(axis=-1)
                sizes[:, index] = np.where(span > 0, span, 1)
            elif spec.kind == "slope":
                sizes[:, index] = 1 / self.trend.scale[:, spec.columns[0]]
            elif spec.kind == "custom":
                sizes[:, index] = abs(spec.value) or 1
            if spec.scales_with_y:
                sizes[:, index] *= self.y_sd
        return sizes

    @cached_property
    def limits(self) -> Float[np.ndarray, "2 datasets theta"]:
        """The user's bounds, and otherwise finite limits that approximate 0 and infinity."""
        lower, upper = self.bounds
        ratios = np.array(
            [_LIMIT_RATIO**2 if spec.scales_with_y else _LIMIT_RATIO for spec in self.specs]
        )
        sizes = np.clip(
            self.typical_sizes, np.where(lower < 0, 0, lower), np.where(upper > 0, upper, 1)
        )
        is_signed = (self.kinds == "custom") & np.isfinite(upper - lower)
        lower = np.where((lower > 0) | is_signed, lower, sizes / ratios)
        return np.stack([lower, np.where(np.isfinite(upper), upper, sizes * ratios)])

    @cached_property
    def shifts(self) -> Float[np.ndarray, "datasets theta"]:
        """The offset to subtract from a hyperparameter that can be 0 or below, before its log."""
        lower, upper = self.limits
        return np.where(lower <= 0, 2 * lower - upper, 0)

    @cached_property
    def state_space_model(self) -> StateSpaceModel | None:
        """The kernel's state-space form, if it has one."""
        return StateSpaceModel.find_model(self.layout.covariance)

    @cached_property
    def uses_state_space(self) -> bool:
        """Whether the state-space solver applies, and is faster than a dense factorization."""
        rows = self.rows
        n = rows.y.shape[1]
        is_allowed = (
            self.allows_state_space and rows.inducing is None and n >= _MIN_STATE_SPACE_ROWS
        )
        if not is_allowed or self.state_space_model is None:
            return False
        covariance = self.layout.covariance
        return state_space.estimate_work(covariance, rows) < exact.estimate_work(covariance, rows)

    @cached_property
    def padded_rows(self) -> GPRows[np.ndarray]:
        """The rows that compiled functions receive."""
        if self.uses_state_space:
            assert self.state_space_model is not None
            rows = sort_and_pad(self.rows, self.state_space_model.column)
        else:
            rows = add_padding(self.rows)
        return rows._replace(curve=self.trend.make_curve_rows())

    @cached_property
    def _resident_rows(self) -> ResidentStacks:
        return ResidentStacks(self.padded_rows)

    @property
    def evaluation_work(self) -> int:
        """A rough count of the operations in one likelihood with its gradient."""
        return self.likelihood_module.estimate_work(self.layout.covariance, self.padded_rows)

    @property
    def evaluation_bytes(self) -> int:
        """The memory needed to evaluate one likelihood with its gradient."""
        rows = self.rows if self.uses_state_space else self.padded_rows
        return self.likelihood_module.estimate_memory(self.layout.covariance, rows)

    @property
    def likelihood_module(self) -> ModuleType:
        """`exact`, `sparse` or `state_space`."""
        return state_space if self.uses_state_space else get_likelihood_module(self.rows)

    def run_batch(
        self,
        call: BatchedCall,
        datasets: np.ndarray,
        theta: np.ndarray,
        *extra_inputs: np.ndarray,
        extra_bytes: int = 0,
    ) -> PyTree:
        """Run `call` on each `theta`, with the padded rows of `datasets` and any `extra_inputs`.

        `extra_bytes` is the memory that one batch element needs beyond `evaluation_bytes`.
        """
        element_bytes = self.evaluation_bytes + extra_bytes
        return call.run_batch(self._resident_rows, datasets, (theta, *extra_inputs), element_bytes)

    @property
    def likelihood(self) -> BatchedLikelihood:
        """The faster implementation of the likelihood and its gradient for these rows."""
        covariance = self.layout.covariance
        _, d, n = self.padded_rows.x.shape
        max_small_rows = small.MAX_ROWS_IN_LARGE_STACK if self.is_large_stack else small.MAX_ROWS
        element_bytes = self.evaluation_bytes
        function = self.likelihood_module.evaluate_loss
        if not self.trend.is_linear:
            function = _evaluate_with_curve
        if function is exact.evaluate_loss and n <= max_small_rows:
            call = BatchedCall(small.evaluate_loss, covariance, is_vectorized=True)
            element_bytes += 4 * d * n**2
        elif self.uses_state_space:
            fills_lanes = self.is_large_stack and element_bytes <= _MAX_LANE_BYTES
            group_size = _LANE_GROUP_SIZE if fills_lanes else 1
            call = BatchedCall(function, covariance, (True,), False, group_size)
        else:
            call = BatchedCall(function, covariance, (True,))
        return BatchedLikelihood(call, self._resident_rows, element_bytes)

    def evaluate_loss(
        self, datasets: np.ndarray, theta: np.ndarray, gradient: bool, rescale: bool | None = None
    ) -> LossEvaluation[np.ndarray]:
        """Return the loss of `datasets` at `theta`.

        With `rescale`, which defaults to `can_rescale`, it is at the optimal common scale.
        """
        rescale_flag = np.array([self.can_rescale if rescale is None else rescale])
        likelihood = self.likelihood
        # In these cases, the gradient costs less than a second compilation.
        is_sequential = self.uses_state_space and not self.is_large_stack
        has_curve = not self.trend.is_linear
        if not (gradient or likelihood.call.is_vectorized or is_sequential or has_curve):
            call = replace(likelihood.call, static_args=(False,))
            return self.run_batch(call, datasets, theta, rescale_flag)
        if len(self.free_indices):
            return likelihood.evaluate_loss(datasets, theta, rescale_flag)
        # With nothing to search for, the solver is not worth compiling.
        elements = theta, rescale_flag
        return likelihood.call.run_batch(
            likelihood.rows, datasets, elements, likelihood.evaluation_bytes
        )

    def count_coherent_cycles(self, datasets: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Return the cycles over which each period in `theta` keeps its phase; 0 for the rest."""
        cycles = np.zeros(theta.shape)
        for index in np.flatnonzero(np.isin(self.kinds, PERIOD_KINDS)):
            cycles[:, index] = self.typical_sizes[datasets, index] / theta[:, index]
            if self.kinds[index] == "damped_period":
                quality = theta[:, self.specs[index].group_indices[-1] + 1]
                cycles[:, index] = np.minimum(cycles[:, index], quality / np.pi)
        return cycles

    def rescale_theta(self, theta: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Multiply the free sds in `theta` by the `scale` of a `LossEvaluation`."""
        return np.where(self.rescale_mask, theta * scale[..., None], theta)
