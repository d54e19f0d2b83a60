"""The model of ``fit(curve, ..., by=, shared=)``."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.functions import find_variables
from jaxreg.data.levels import Levels, read_shared_names
from jaxreg.data.long_tables import get_row_levels, remove_level_column, stack_levels
from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_size
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.estimates.estimate import Model, share_parameters
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.families import Family, Gaussian
from jaxreg.means.binding import calibrate_hosts, raise_host_error
from jaxreg.means.levels import LevelConstants, LevelCurves, LevelRows
from jaxreg.models.curve import MAX_CURVE_PARAMETERS, Curve
from jaxreg.models.curve_failures import explain_curve_failure
from jaxreg.models.global_fit.estimate import (
    DenseGlobalEstimate,
    GlobalEstimate,
    NoiseGlobalEstimate,
)
from jaxreg.models.global_fit.parameterization import GlobalParameterization
from jaxreg.models.global_fit.points import select_probe_levels
from jaxreg.models.global_fit.search import GlobalSearch
from jaxreg.models.global_fit.solution import linearize_blocks
from jaxreg.models.global_fit.starts import Table, compute_level_starts
from jaxreg.models.implied_values import check_tied_bounds
from jaxreg.models.iterative.noise_fits import solve_with_noise
from jaxreg.models.iterative.rounding import is_rounded
from jaxreg.models.iterative.stacks import IterativeFits, fit_stack
from jaxreg.noise.settings import BoundNoise, NoiseArgument
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.solvers.iterative.blocks import BlockKernel
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult, build_iterative_problem
from jaxreg.status import Status


@dataclass(frozen=True, repr=False, eq=False)
class GlobalCurve(Model):
    """`curve` for each level of `by`, with the parameters `shared` in common."""

    curve: Curve
    by: str
    shared: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shared", read_shared_names(self.shared))
        names = self.curve.free_names
        # A fixed parameter is the same in every level already.
        known_names = (*names, *(self.curve.fixed or {}))
        if unknown := [repr(name) for name in self.shared if name not in known_names]:
            raise ValueError(
                f"`shared` names {format_truncated_list(unknown)}, but the free parameters of the "
                f"curve are {format_truncated_list(names, 20)}."
            )

    def __repr__(self) -> str:
        return f"{self.curve!r} by {self.by}, sharing {', '.join(self.shared) or 'nothing'}"

    @property
    def resolved_family(self) -> Family:
        return self.curve.resolved_family

    @property
    def noise_setting(self) -> NoiseArgument:
        return self.curve.noise

    @property
    def components(self) -> dict[str, list[int]]:
        return self.curve.components

    @property
    def level_name(self) -> str:
        return self.by

    @property
    def shared_names(self) -> tuple[str, ...]:
        return self.shared

    def fit_observations(self, data: Observations) -> DenseGlobalEstimate:
        levels = data.levels
        if levels is None or levels.name != self.by:
            raise ValueError(
                f"The model {self!r} needs the data of a global fit, with `by={self.by!r}`. To "
                "compare it with one curve for all rows, share every parameter."
            )
        curve = self.curve
        codes = get_row_levels(data)
        problem = build_iterative_problem(data, self.resolved_family, curve.param_bounds[:1])
        if (held := curve.hold_defaults(problem._replace(x=problem.x[:, :-1]))) is not curve:
            return replace(self, curve=held).fit_observations(data)
        is_shared = tuple(name in self.shared for name in curve.free_names)
        layout = LevelLayout(is_shared, len(levels.labels))
        names = self._list_names(levels)
        self._check_design(data, codes, layout, names)
        with limit_blas_threads():
            starts = compute_level_starts(curve, problem, codes, layout)
            parameterization, problem = self._bind_function(problem, data, layout, starts)
            estimate, result = self._fit_problem(problem, data, parameterization, names, starts)
        if not data.stacked:
            self._check_estimate(estimate, result)
        bound = parameterization.curve
        if bound.runs_on_host:
            held_count = parameterization.fixed.shape[1] - len(bound.handles)
            calibrate_hosts(bound, estimate.build_probe(parameterization.fixed[0, :held_count]))
        return estimate

    def _bind_function(
        self, problem: IterativeProblem, data: Observations, layout: LevelLayout, starts: Table
    ) -> tuple[GlobalParameterization, IterativeProblem]:
        """Prepare the curve's function. Return `problem` with its x, bounds and constants."""
        curve = self.curve
        # A row of weight 0 is still among the points of a convolution or of an ODE.
        x = np.where(
            np.isfinite(data.x.values).all(axis=1, keepdims=True), data.x.values, problem.x
        )
        x[:, -1] = data.x.values[:, -1]
        probe_x, levels = select_probe_levels(x)
        single = curve.bind_at_points(probe_x, starts[0, levels][:, np.argsort(layout.order)])
        fit_points = None if single.fit_points is None else x
        rows = LevelRows.from_codes(get_row_levels(data), single.curve)
        bounds = layout.flatten_table(
            curve.param_bounds[:, None, layout.order].repeat(layout.level_count, axis=1)
        )
        problem = problem._replace(
            x=problem.x if fit_points is None else fit_points,
            start=bounds[:1],
            lower=bounds[:1],
            upper=bounds[1:],
            fixed=LevelConstants(single.fixed, jax.tree.map(lambda leaf: leaf[None], rows)),
        )
        return GlobalParameterization(
            single.curve, single.fixed, fit_points, layout=layout
        ), problem

    def _find_dense_reason(self, data: Observations) -> str | None:
        """Name what the block solver cannot take, if anything."""
        if not (data.errors.is_independent and data.errors.has_exact_x):
            return f"`{data.errors.argument_name}`"
        if self.has_noise_model:
            return "`noise`"
        return None if self.resolved_family.is_differentiable else repr(self.resolved_family)

    def _list_names(self, levels: Levels) -> tuple[str, ...]:
        names: list[str] = []
        texts = levels.texts
        for name in self.curve.free_names:
            names += [name] if name in self.shared else (f"{name}[{text}]" for text in texts)
        return tuple(names)

    def _check_design(
        self, data: Observations, codes: np.ndarray, layout: LevelLayout, names: tuple[str, ...]
    ) -> None:
        levels = data.levels
        assert levels is not None
        row_counts = np.bincount(codes, data.used[0], layout.level_count).astype(int)
        if (short := np.flatnonzero(row_counts < max(layout.local_count, 1))).size:
            local_names = [name for name in self.curve.free_names if name not in self.shared]
            needs = (
                f"its own {format_truncated_list(local_names, 20)}" if local_names else "the curve"
            )
            raise ValueError(
                f"There are too few rows at the {levels.format_levels(short)}: each level needs at "
                f"least {max(layout.local_count, 1)} to determine {needs}; got "
                f"{format_truncated_list(row_counts[short])}. Remove those rows, or add parameters "
                "to `shared`."
            )
        if row_counts.sum() < layout.size:
            raise ValueError(
                f"There are fewer rows ({row_counts.sum():,}) than parameters ({layout.size:,}), "
                "so the fit is not determined. Add parameters to `shared`."
            )
        all_names = (*names, NOISE_SD, *self.resolved_family.nuisance_names)
        if len(set(all_names)) < len(all_names):
            duplicate = Counter(all_names).most_common(1)[0][0]
            raise ValueError(
                f"Two parameters would be named {duplicate!r}. Rename that parameter, or give the "
                f"levels of {levels.name!r} distinct labels."
            )
        if data.groups is not None and data.n_units.max() < 2:
            raise ValueError("`groups` has only one group; cluster-robust errors need at least 2.")
        if (reason := self._find_dense_reason(data)) and layout.size > MAX_CURVE_PARAMETERS:
            raise ValueError(
                f"A global fit with {reason} is limited to {MAX_CURVE_PARAMETERS} parameters; got "
                f"{layout.size:,}, for {layout.level_count:,} levels of {levels.name!r}."
            )
        column_count = layout.size if reason else len(layout.is_shared)
        check_size(data.y.size * column_count, "The design", "Fit fewer rows at a time.")

    def _fit_problem(
        self,
        problem: IterativeProblem,
        data: Observations,
        parameterization: GlobalParameterization,
        names: tuple[str, ...],
        starts: Table,
    ) -> tuple[DenseGlobalEstimate, SolverResult]:
        family = self.resolved_family
        mean_function = LevelCurves(parameterization.curve, parameterization.layout)
        numeric = problem._replace(x=problem.x[:, :-1])
        if self._find_dense_reason(data) is None:
            kernel = BlockKernel.for_fit(mean_function, family, numeric, data)
            result = GlobalSearch(_add_repairs(kernel), problem).search_from_data(
                self.curve, data, starts
            )
            solution = linearize_blocks(kernel, problem, result, data, parameterization)
            return GlobalEstimate(self, names, data, IterativeFits.from_solution(solution)), result

        # The others start from the fit that takes the rows as independent, with exact x.
        curve = self.curve if family.is_differentiable else replace(self.curve, family=Gaussian())
        kernel = BlockKernel.for_fit(mean_function, curve.resolved_family, numeric, data)
        independent = problem._replace(errors=IndependentErrors(None))
        result = GlobalSearch(_add_repairs(kernel), independent).search_from_data(
            curve, data, starts
        )
        problem = problem._replace(start=np.nan_to_num(result.params))
        dense_kernel = IterativeKernel.for_fit(mean_function, family, numeric, data)
        if not self.has_noise_model:
            fits, result = fit_stack(dense_kernel, problem, data, parameterization)
            return DenseGlobalEstimate(self, names, data, fits), result
        noise = BoundNoise.from_data(self.curve.noise, data, names)
        try:
            noise_fits = solve_with_noise(dense_kernel, problem, data, parameterization, noise)
        except ValueError:
            # The failure of the curve itself has a more specific message.
            if result.status[0] != Status.SUCCESS:
                replace(self, curve=replace(curve, noise=None)).fit_observations(data)
            raise
        return NoiseGlobalEstimate(self, names, data, noise_fits), result

    def _check_estimate(self, estimate: DenseGlobalEstimate, result: SolverResult) -> None:
        """Raise if the single fit failed, or if one of the curve's own checks does."""
        data = estimate.data
        curve = self.curve
        if estimate.failed[0]:
            message = self._explain_failure(estimate, result)
            raise_host_error(estimate.parameterization.curve, estimate.status[0], message)
            raise ValueError(message)
        raise_host_error(estimate.parameterization.curve, Status.SUCCESS)
        if not data.errors.has_exact_x:
            estimate.check_pointwise()
        levels = data.levels
        assert levels is not None
        if curve.tied:
            bounds = dict(curve.bounds or {})
            for name in bounds.keys() & curve.tied.keys():
                bounds |= {f"{name}[{text}]": bounds[name] for text in levels.texts}
            check_tied_bounds(estimate, bounds)
        if find_variables(curve.f, is_rounded):
            # The fit of the longest level alone raises if that rounding matters.
            longest = np.bincount(get_row_levels(data)).argmax(keepdims=True)
            single = replace(remove_level_column(data), errors=IndependentErrors(data.weights))
            model = replace(curve.select_datasets(longest, len(levels.labels)), noise=None)
            if data.used[0, get_row_levels(data) == longest].sum() >= len(curve.free_names):
                model.fit_observations(stack_levels(replace(single, groups=None), longest))

    def _explain_failure(self, estimate: DenseGlobalEstimate, result: SolverResult) -> str:
        """Describe the failure as the curve does, with only the parameters that are at fault."""
        layout = estimate.parameterization.layout
        params = result.params[0]
        divergence = result.divergence[0]
        is_dependent = estimate.solution.linearized.is_dependent[0]
        status = Status(estimate.status[0])
        is_at_fault = ~np.isfinite(divergence) | is_dependent
        if status == Status.RAN_AWAY:
            is_at_fault = np.isinf(divergence)
        elif status == Status.RANK_DEFICIENT and is_dependent.any():
            is_at_fault = is_dependent
        elif status == Status.NOT_FINITE:
            is_at_fault = _find_undefined_levels(estimate, params)
        table = layout.expand_vector(is_at_fault)
        levels = np.flatnonzero(table[:, layout.local].any(axis=-1))
        shown = np.sort(layout.indices[levels[0] if levels.size else 0])
        message = explain_curve_failure(
            self.curve.family,
            status,
            np.array(estimate.names)[shown],
            params[shown],
            divergence[shown],
            is_dependent[shown],
        )
        if not levels.size:
            return message
        assert estimate.data.levels is not None
        return (
            f"{message} The fault is at the {estimate.data.levels.format_levels(levels)}: adding "
            "a parameter to `shared`, or removing those rows, may also help."
        )


@share_parameters.register(Curve)
@share_parameters.register(GlobalCurve)
def _share_curve_parameters(
    model: Curve | GlobalCurve, by: str, shared: tuple[str, ...]
) -> GlobalCurve:
    return GlobalCurve(model if isinstance(model, Curve) else model.curve, by, shared)


def _add_repairs(kernel: BlockKernel) -> BlockKernel:
    """A start may be where a derivative is NaN, as that of a root is at 0."""
    return replace(kernel, repairs_jacobian=kernel.mean_function.needs_accurate_jacobian)


def _find_undefined_levels(estimate: DenseGlobalEstimate, params: np.ndarray) -> Any:
    """Flag the local parameters of the levels in which the curve is not finite at `params`."""
    parameterization = estimate.parameterization
    data = estimate.data
    predictor = parameterization.compute_predictor(data.x.values, params[None, None])[0, 0]
    levels = get_row_levels(data)[~np.isfinite(predictor) & data.used[0]]
    layout = parameterization.layout
    return np.isin(np.arange(layout.size), layout.indices[levels][:, layout.local])
