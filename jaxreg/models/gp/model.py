"""The Gaussian process model."""

import os
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import ClassVar, Self

import jax
import numpy as np

from jaxreg.data.columns import Column, Table, copy_data, format_truncated_list
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import read_new_points
from jaxreg.data.settings import check_count, check_flag
from jaxreg.engine.progress import Progress
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.estimates.implied_values import ImpliedValues
from jaxreg.families.base import Family
from jaxreg.families.gaussian import Gaussian
from jaxreg.models.curve import Curve
from jaxreg.models.gp import exact
from jaxreg.models.gp.curve_search import subtract_curve, tune_with_curve
from jaxreg.models.gp.curve_starts import CurveStarts, check_mean_curve, find_curve_starts
from jaxreg.models.gp.curve_trend import CurveTrend
from jaxreg.models.gp.estimate import GPEstimate, TunableModel
from jaxreg.models.gp.kernel import PERIOD_KINDS, Kernel, read_bounds
from jaxreg.models.gp.layout import HyperparameterSpec, KernelLayout, iterate_leaves, replace_leaves
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.rounding import check_rounding
from jaxreg.models.gp.search import tune_hyperparameters
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.standard import RBF
from jaxreg.models.gp.state_space.model import MAX_STATE_SIZE
from jaxreg.models.gp.trend import MEAN_KINDS
from jaxreg.numerics.stacks import make_even_slices
from jaxreg.status import Status

MAX_INDUCING = 4000
MAX_HYPERPARAMETERS = 200
# The limits on a block of data sets that is tuned between updates of the progress bar.
_MAX_BLOCK_DATASETS = 2048
_MAX_BLOCK_BYTES = 2**29

_SCALABLE_KERNELS = (
    "With one input, sums and products of `kernels.Matern`, `SHO`, `Constant` and `Linear` are "
    f"exact in linear time, up to a state of {MAX_STATE_SIZE} values: use `Matern()` for `RBF`, "
    "and `SHO()` for `Periodic`. For another kernel, use `GP(inducing=256)`."
)
_UNSUPPORTED_INPUTS = {
    "groups": "assumes independent noise, so it takes no `groups`. Use a column of `x` and a "
    "kernel that reads it, or use `Linear` or `Curve`",
    "cov": "takes no `cov`. Use `sigma`, and a kernel term for the correlated part",
    "sigma_x": "takes no `sigma_x`. Use `Curve`, or add `extra_noise=True` to absorb small errors",
}


@dataclass(frozen=True, repr=False, eq=False)
class GP(TunableModel):
    """A Gaussian process, whose hyperparameters maximise the marginal likelihood.

    Parameters
    ----------
    kernel
        From `jaxreg.kernels`. The default is `RBF`, with a length scale for each input.
    mean
        ``"constant"``, ``"linear"`` or ``"zero"``; or a `Curve`, whose parameters are then fitted
        with the kernel as the model of its correlated noise.
    inducing
        A number of inducing points, or the points themselves, for the sparse approximation of
        Titsias (2009). `log_likelihood` is then a lower bound.
    restarts
        The number of additional starts for the optimizer. By default it depends on how ambiguous
        the data are. With 0, the optimization is local, from the values given to the kernel.
    extra_noise
        Whether to learn noise beyond a fit's `sigma`, as the parameter ``extra_sd``.
    noise_bounds
        Bounds on the noise sd that is learned. To fix the noise, give the fit `sigma`.

    Examples
    --------
    >>> import jaxreg, numpy as np
    >>> x = np.linspace(0, 6, 40)
    >>> fit = jaxreg.fit(jaxreg.GP(), x, np.sin(x) + 0.1 * np.cos(x**3))
    >>> print(fit.names, fit.predict([1.5]).mean.round(1))
    ('length_scale', 'amplitude', 'intercept') [1.]
    """

    kernel: Kernel = RBF()  # noqa: RUF009
    _: KW_ONLY
    mean: str | Curve = "constant"
    inducing: int | Table | Column | None = None
    restarts: int | None = None
    extra_noise: bool = False
    noise_bounds: tuple[float | None, float | None] | None = None

    has_latent_curve: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                "`kernel` must be a kernel, such as `jaxreg.kernels.Matern()` or "
                f"`jaxreg.kernels.Custom(f)`; got {self.kernel!r}."
            )
        if isinstance(self.mean, Curve):
            check_mean_curve(self.mean)
        elif not (isinstance(self.mean, str) and self.mean in MEAN_KINDS):
            raise ValueError(
                f"`mean` must be one of {', '.join(map(repr, MEAN_KINDS))}, or a `Curve` such as "
                f"`Curve(f, start)`; got {self.mean!r}."
            )
        check_flag("extra_noise", self.extra_noise)
        read_bounds(self.noise_bounds, "`noise_bounds`")
        if self.restarts is not None:
            object.__setattr__(self, "restarts", check_count("restarts", self.restarts, 0, 1000))
        if np.isscalar(self.inducing):
            inducing_count = check_count("inducing", self.inducing, 1, MAX_INDUCING)
            object.__setattr__(self, "inducing", inducing_count)
        elif isinstance(self.inducing, range):
            check_count("len(inducing)", len(self.inducing), 1, MAX_INDUCING)
        object.__setattr__(self, "inducing", copy_data(self.inducing))
        object.__setattr__(self, "noise_bounds", copy_data(self.noise_bounds))

    def __repr__(self) -> str:
        arguments = [repr(self.kernel)]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value is field.default or (isinstance(value, str) and value == field.default):
                continue
            is_points = field.name == "inducing" and not np.isscalar(value)
            arguments.append("inducing=<points>" if is_points else f"{field.name}={value!r}")
        return f"GP({', '.join(arguments)})"

    @property
    def resolved_family(self) -> Family:
        return Gaussian()

    def fit_observations(self, data: Observations) -> GPEstimate:
        if data.groups is not None:
            raise ValueError(f"A `GP` {_UNSUPPORTED_INPUTS['groups']}.")
        if not isinstance(data.errors, IndependentErrors):
            raise ValueError(f"A `GP` {_UNSUPPORTED_INPUTS[data.errors.argument_name]}.")
        model = self
        curve = None
        if isinstance(self.mean, Curve):
            mean, curve = find_curve_starts(self.mean, data, partial(self._tune_data, data, None))
            model = self if mean is self.mean else replace(self, mean=mean)
        solution = self._tune_data(data, curve)
        if len(set(names := solution.names)) < len(names):
            raise ValueError(
                f"Two parameters have the same name, among {format_truncated_list(names, 20)}."
            )
        if not data.stacked and solution.failed[0]:
            raise ValueError(_describe_failure(self, solution))
        check_rounding(self.kernel, solution)
        return GPEstimate(model, data, solution)

    def build_implied_values(self) -> ImpliedValues | None:
        return self.mean.build_implied_values() if isinstance(self.mean, Curve) else None

    def list_automatic_rules(self) -> set[str]:
        """:meta private:"""
        kinds = {kind for leaf in iterate_leaves(self.kernel) for kind in leaf.kinds.values()}
        return {"gp_search"} if kinds.isdisjoint(PERIOD_KINDS) else {"gp_search", "period_search"}

    def select_dataset(self, index: int) -> Self:
        if isinstance(self.mean, str):
            return self
        return replace(self, mean=self.mean.select_dataset(index))

    def select_datasets(self, datasets: np.ndarray, dataset_count: int) -> Self:
        if isinstance(self.mean, str):
            return self
        return replace(self, mean=self.mean.select_datasets(datasets, dataset_count))

    def allows_padding(self, data: Observations) -> bool:
        return isinstance(self.mean, str) or self.mean.allows_padding(data)

    def bind_functions(self, solution: GPSolution) -> Self:
        leaves = solution.problem.layout.get_fitted_leaves(self.kernel)
        bound = replace(self, kernel=replace_leaves(self.kernel, iter(leaves)))
        trend = solution.problem.trend
        if not (isinstance(self.mean, Curve) and isinstance(trend, CurveTrend)):
            return bound
        function = trend.parameterization.curve.user_function
        return replace(bound, mean=replace(self.mean, f=function, tied=None))

    def _tune_data(self, data: Observations, curve: CurveStarts | None) -> GPSolution:
        layout = KernelLayout(self.kernel, data.x.names, () if curve is None else curve.names)
        return self.fit_rows(
            layout, data, data.x.values, data.y, data.weights, data.unit_sigma, curve, None
        )

    def fit_rows(
        self,
        layout: KernelLayout,
        data: Observations,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        sigma: np.ndarray | None,
        curve: CurveStarts | None,
        progress: bool | None,
    ) -> GPSolution:
        mean = self.mean
        if isinstance(mean, Curve):
            mean = "constant" if curve is None else "zero"
        problem = GPProblem.from_data(
            layout=layout,
            noise_specs=self._make_noise_specs(has_sigma=sigma is not None),
            mean=mean,
            x=x,
            y=y,
            weights=weights,
            sigma=sigma,
        )
        if curve is not None:
            problem = replace(problem, trend=curve.make_trend(problem.trend))
        row_count = y.shape[1]
        inducing_count = min(self.inducing, row_count) if isinstance(self.inducing, int) else None
        if inducing_count is None and self.inducing is not None:
            problem = problem.with_inducing(read_new_points(self.inducing, data.x, 1, False).values)
        _check_size(problem, inducing_count)

        inducing_blocks = []
        result_blocks = []
        bar = Progress(len(problem), progress)
        is_sequential = problem.uses_state_space and inducing_count is None
        dataset_bytes = 1000 * row_count if is_sequential else 50 * min(row_count, 500) ** 2
        block_size = np.clip(_MAX_BLOCK_BYTES // dataset_bytes, 1, _MAX_BLOCK_DATASETS)
        try:
            for dataset_slice in make_even_slices(len(problem), int(block_size)):
                block = problem.select_datasets(dataset_slice)
                if curve is None:
                    block, result = tune_hyperparameters(block, self.restarts, inducing_count)
                else:
                    starts = curve.starts[dataset_slice]
                    block, result = tune_with_curve(block, starts, self.restarts, inducing_count)
                if block.rows.inducing is not None:
                    inducing_blocks.append(block.rows.inducing)
                result_blocks.append(result)
                bar.update(dataset_slice.stop)
        finally:
            bar.close()
        if inducing_count is not None:
            problem = problem.with_inducing(np.concatenate(inducing_blocks))
        result = jax.tree.map(lambda *arrays: np.concatenate(arrays), *result_blocks)
        if curve is not None:
            problem = subtract_curve(problem, result.coefficients)
            result = result._replace(coefficients=result.coefficients - problem.trend.params)
        return GPSolution(problem, *result)

    def _make_noise_specs(self, has_sigma: bool) -> tuple[HyperparameterSpec, HyperparameterSpec]:
        """Return the specs of the last two entries of θ: the extra sd and the noise sd."""
        if self.extra_noise and not has_sigma:
            raise ValueError(
                "`extra_noise=True` adds to `sigma`, which was not given. Pass `sigma`, or omit "
                "`extra_noise`."
            )
        if self.noise_bounds is not None and has_sigma and not self.extra_noise:
            raise ValueError(
                f"`sigma` fixes the noise, so `noise_bounds={self.noise_bounds!r}` needs "
                "`extra_noise=True`."
            )
        fixed = HyperparameterSpec(name="", kind="noise", free=False, scales_with_y=True)
        learned = fixed._replace(free=True, bounds=read_bounds(self.noise_bounds, "`noise_bounds`"))
        extra = learned if self.extra_noise else fixed._replace(value=0.0)
        noise = fixed if has_sigma else learned
        return extra._replace(name="extra_sd"), noise._replace(name="noise_sd")


def _check_size(problem: GPProblem, inducing_count: int | None) -> None:
    """Raise `ValueError` if `problem` has too many hyperparameters, inducing points or rows."""
    n = problem.rows.y.shape[1]
    points = problem.rows.inducing
    if len(problem.free_indices) > MAX_HYPERPARAMETERS:
        raise ValueError(
            f"A `GP` is limited to {MAX_HYPERPARAMETERS} hyperparameters; got "
            f"{len(problem.free_indices):,}. Use a kernel with `shared=True`, or fewer columns."
        )
    if points is not None:
        check_count("len(inducing)", points.shape[-1], 1, MAX_INDUCING)
    if points is not None or inducing_count is not None:
        return
    size = problem.evaluation_bytes
    cost = f"An exact `GP` of {n:,} rows would take {size / 2**30:,.0f} GiB."
    if problem.uses_state_space:
        if size > _get_physical_memory():
            raise ValueError(f"{cost} That exceeds the memory. Use fewer rows or kernel terms.")
    elif n > exact.MAX_ROWS or size > _get_physical_memory():
        remedy = _SCALABLE_KERNELS if problem.rows.x.shape[1] == 1 else "Use `GP(inducing=256)`."
        raise ValueError(
            f"{cost} The limit is {exact.MAX_ROWS:,} rows, or what fits in memory. {remedy}"
        )


def _get_physical_memory() -> float:
    """Return the machine's memory in bytes, or infinity if the platform does not report it."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return np.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _describe_failure(model: GP, solution: GPSolution) -> str:
    """Return the error message for the failed first data set of `solution`."""
    if isinstance(model.mean, Curve):
        causes = {
            Status.RANK_DEFICIENT: "has parameters that are not identifiable, or no finite slope",
            Status.NOT_FINITE: "is not finite, or the kernel is not positive definite",
        }
        cause = causes.get(Status(solution.status[0]), "did not converge")
        return (
            f"`mean={model.mean!r}` {cause}, with {model.kernel!r} as its noise. Change the "
            "curve's `start`, `bounds` or `fixed`, or simplify it."
        )
    if solution.status[0] == Status.RANK_DEFICIENT:
        return (
            f"The rows ({solution.problem.n_used[0]}) do not determine `mean={model.mean!r}` with "
            "a residual degree of freedom for tuning: they are too few, or columns of a "
            '`mean="linear"` are collinear.'
        )
    if solution.status[0] == Status.NOT_FINITE:
        return (
            f"The likelihood of {model.kernel!r} is not finite. A `Custom` kernel must be finite, "
            "symmetric and positive definite for all values within its `bounds`."
        )
    return (
        f"Hyperparameter optimization of {model.kernel!r} did not converge. Set the kernel's "
        "`fixed` or `bounds`, or use a simpler kernel."
    )
