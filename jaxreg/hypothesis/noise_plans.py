"""The noise that each scheme adds to the restricted fit of a least-squares problem."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.serial_sampler import SerialSampler
from jaxreg.estimates.contrasts import Contrast
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.restricted import DatasetIndices
from jaxreg.families.perturbation import Perturbation
from jaxreg.hypothesis.kernels import Tables
from jaxreg.hypothesis.multipliers import Multipliers, select_multipliers
from jaxreg.hypothesis.panels import (
    add_effect_columns,
    build_quadratic_tables,
    estimate_variance_ratio,
    needs_quadratic_tables,
)
from jaxreg.hypothesis.serial import SerialDiscount
from jaxreg.hypothesis.tables import (
    ResamplingProblem,
    StatisticTables,
    build_classical_tables,
    build_cluster_tables,
    build_hc3_tables,
)
from jaxreg.numerics.stacks import select_datasets
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes import Scheme


class SchemeChoice(NamedTuple):
    """How some data sets are resampled."""

    scheme: Scheme
    multiplier_name: str
    is_serial: bool
    """Whether the test allows for serial correlation, even if `scheme` does not."""
    pools_variance: bool
    """Whether a wild scheme's statistic is the classical one, which has more power."""


class NoisePlan(NamedTuple):
    """The resamples of some data sets, and how they are studentized."""

    multipliers: Multipliers
    kind: str
    tables: Tables
    cost: KernelCost
    covariance: Float[np.ndarray, "count k k"]
    """That of the contrast, by the formula that the resamples use."""
    discount: SerialDiscount | None
    variance_ratio: Float[np.ndarray, " count"]
    """A resample's variance over the kernel's, if the kernel omits absorbed effects."""


def restricts_residuals(scheme: Scheme) -> bool:
    """Return whether `scheme` multiplies the residuals of the restricted fit."""
    return scheme.perturbation in (Perturbation.ROW_MULTIPLIERS, Perturbation.GROUP_MULTIPLIERS)


def perturbs_working_residuals(scheme: Scheme) -> bool:
    """Return whether `scheme` needs only the linearised problem, and so suits any family."""
    return restricts_residuals(scheme) or scheme.perturbation is Perturbation.SERIAL_RESIDUALS


def plan_noise(
    estimate: LinearizedEstimate,
    datasets: DatasetIndices,
    contrast: Contrast,
    choice: SchemeChoice,
    resample_count: int,
) -> NoisePlan:
    """Plan the resamples of `datasets`, which `contrast` describes."""
    scheme, multiplier_name, is_serial, pools_variance = choice
    diagnosis = estimate.diagnosis
    if len(datasets) < estimate.dataset_count:
        diagnosis = diagnosis.select_datasets(datasets)
    linearization = diagnosis.linearization
    directions = contrast.directions
    kind = "hc3" if estimate.data.groups is None else "cluster"
    if restricts_residuals(scheme):
        is_used = linearization.coarsest_part.data.unit_sizes > 0
        multipliers = select_multipliers(multiplier_name, is_used, resample_count)
        problem = _restrict_residuals(linearization, contrast)
        kind = "classical" if pools_variance else kind
    elif perturbs_working_residuals(scheme):
        multipliers, problem = _plan_series(diagnosis, directions, resample_count)
    else:
        plan = scheme.make_plan(estimate, SchemeOptions())
        kind = plan.covariance_kind
        arrays = plan.sampler, plan.problem.q, plan.problem.noise
        is_padded = plan.problem.is_padded
        if estimate.data.x.absorbed_count:
            # The effects are fitted to rows, which a plan may have rotated.
            sampler, noise = scheme.make_dataset_sampler(estimate, SchemeOptions())
            assert noise is not None
            arrays = sampler, estimate.linearization.q, noise
            is_padded = True
        sampler, q, noise = select_datasets(arrays, datasets)
        multipliers = Multipliers(sampler, resample_count)
        problem = ResamplingProblem(q, noise[:, None], directions, is_padded)
    variance_ratio = np.ones(1)
    complete = add_effect_columns(linearization, problem)
    if complete is None and needs_quadratic_tables(linearization):
        tables = build_quadratic_tables(linearization, problem)
    else:
        if complete is None and not (kind == "classical" and estimate.is_noise_known):
            variance_ratio = estimate_variance_ratio(linearization, problem, kind)
        has_signs = multipliers.name == "rademacher"
        tables = _build_tables(
            linearization, complete or problem, kind, has_signs, estimate.is_noise_known
        )
    discount = None
    if is_serial:
        discount = SerialDiscount.from_diagnosis(
            diagnosis, directions, tables.covariance, not scheme.assumes_independence
        )
    return NoisePlan(multipliers, kind, *tables, discount, variance_ratio)


def _build_tables(
    linearization: Linearization,
    problem: ResamplingProblem,
    kind: str,
    has_signs: bool,
    is_noise_known: bool,
) -> StatisticTables:
    if kind == "classical":
        return build_classical_tables(linearization, problem, is_noise_known)
    if kind == "cluster":
        return build_cluster_tables(linearization, problem, has_signs)
    return build_hc3_tables(linearization, problem, has_signs)


def _restrict_residuals(linearization: Linearization, contrast: Contrast) -> ResamplingProblem:
    """Return the restricted residuals; for one restriction, as a linear function of its value."""
    directions, distances = contrast
    residuals = linearization.residuals[:, None]
    loadings = directions @ linearization.q
    if distances.shape[1] == 1:
        parts = np.concatenate(np.broadcast_arrays(residuals, loadings), axis=1)
    else:
        parts = residuals + distances[:, None] @ loadings
    return ResamplingProblem(linearization.q, parts, directions)


def _plan_series(
    diagnosis: Diagnosis, directions: np.ndarray, resample_count: int
) -> tuple[Multipliers, ResamplingProblem]:
    linearization = diagnosis.linearization
    noise = diagnosis.serial_noise
    sampler = SerialSampler.from_partials(
        noise.partials, noise.innovation_sd, None, linearization.data.used
    )
    problem = ResamplingProblem(linearization.q, noise.row_sd[:, None], directions)
    return Multipliers(sampler, resample_count), problem
