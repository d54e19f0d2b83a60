"""The optimum of a global fit, with the block least-squares problem that approximates it there."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.data.observations import Observations
from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch
from jaxreg.engine.run import map_batched
from jaxreg.means.levels import LevelCurves
from jaxreg.models.global_fit.parameterization import GlobalParameterization
from jaxreg.models.global_fit.search import estimate_level_cost
from jaxreg.models.iterative.solution import (
    IterativeSolution,
    LinearizationKernel,
    correct_dispersion,
    find_exact_fits,
    flag_interpolation,
    measure_working_scale,
)
from jaxreg.solvers.block_least_squares import BlockSolution, factorize_blocks
from jaxreg.solvers.iterative.blocks import BlockKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.status import Status


def make_compact_kernel(kernel: BlockKernel) -> BlockKernel:
    """Return the kernel whose Jacobians have only the entries of each row's own level."""
    assert isinstance(kernel.mean_function, LevelCurves)
    return replace(kernel, mean_function=replace(kernel.mean_function, is_compact=True))


def linearize_blocks(
    kernel: BlockKernel,
    problem: IterativeProblem,
    result: SolverResult,
    data: Observations,
    parameterization: GlobalParameterization,
) -> IterativeSolution:
    """As `linearize_solution`, in time linear in the levels."""
    layout = parameterization.layout
    codes = problem.fixed.rows.codes[0]
    params = np.array(result.params)
    problem = problem._replace(scale=np.nan_to_num(result.scale))
    if problem.nuisance is not None:
        problem = problem._replace(nuisance=result.nuisance)
    repairing = replace(kernel, repairs_jacobian=kernel.mean_function.needs_accurate_jacobian)
    device_kernel, padded = make_compact_kernel(repairing).prepare_for_device(problem)
    batch = ElementBatch(padded, params, estimate_level_cost(kernel, problem))
    terms, working_sd, loss_rise = fetch_arrays(
        map_batched(LinearizationKernel(device_kernel), batch)
    )
    is_finite = np.isfinite(terms.jacobian).all(axis=(1, 2)) & np.isfinite(params).all(axis=-1)
    jacobian = np.where(is_finite[:, None, None], terms.jacobian, 0)
    factors = factorize_blocks(layout, jacobian, codes)
    is_deficient = (result.status == Status.SUCCESS) & factors.is_dependent.any(axis=-1)
    status = np.where(is_deficient, Status.RANK_DEFICIENT, result.status)
    if kernel.estimates_scale:
        status = flag_interpolation(kernel.family, problem, status, data)
    failed = status != Status.SUCCESS
    residuals = np.where(failed[:, None], 0, terms.residuals)
    if kernel.family.is_least_squares:
        row_params = layout.expand_vector(params)[:, codes].mT
        with np.errstate(invalid="ignore"):
            terms_of_curve = jacobian * row_params
        residuals[find_exact_fits(problem, terms_of_curve, residuals, np.ones(1))] = 0
    params[failed] = np.nan

    df = data.n_used - layout.size
    ratio, known_sd = measure_working_scale(kernel, data, residuals, df, working_sd, result.scale)
    influence = terms.nuisance_influence
    if problem.nuisance is not None and not kernel.family.nuisance_affects_fit:
        problem, known_sd, influence = correct_dispersion(problem, data, df, working_sd, influence)
    block_ratio = ratio[:, None, None, None]
    factors = factors._replace(
        q=np.where(failed[:, None, None], 0, factors.q),
        r=factors.r / block_ratio,
        inverse=np.where(failed[:, None, None, None], 0, factors.inverse) * block_ratio,
    )
    curvature = terms.relative_curvature
    linearized: Any = BlockSolution(
        layout=layout,
        level_codes=codes[None],
        factors=factors,
        params=params,
        residuals=residuals / ratio[:, None],
        predictor=np.where(np.isfinite(terms.predictor) & ~failed[:, None], terms.predictor, 0),
        relative_curvature=None
        if curvature is None
        else np.where(data.used & ~failed[:, None], curvature, 0),
    )
    return IterativeSolution(
        kernel=kernel,
        problem=problem._replace(start=params),
        parameterization=parameterization,
        status=status.astype(np.int8),
        linearized=linearized,
        known_sd=known_sd,
        nearest=None,
        loss_rise=loss_rise * ratio**2,
        nuisance_influence=influence,
    )
