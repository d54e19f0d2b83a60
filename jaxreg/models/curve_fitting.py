"""The steps of a `Curve`'s fit that follow its starts: a model of the noise, and failure."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from jaxreg.data.observations import Observations
from jaxreg.families.base import Family
from jaxreg.means.binding import raise_host_error
from jaxreg.models.curve_failures import explain_curve_failure
from jaxreg.models.iterative.curve_estimate import CurveEstimate
from jaxreg.models.iterative.noise_fits import NoiseFits, solve_with_noise
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.noise.settings import BoundNoise
from jaxreg.solvers.iterative.fits import fit_datasets
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem, SolverResult
from jaxreg.status import Status


def solve_curve_with_noise(
    parameterization: CurveParameterization,
    problem: IterativeProblem,
    data: Observations,
    family: Family,
    restarts: int,
    noise: BoundNoise,
    fit_without_noise: Callable[[], object],
) -> NoiseFits:
    """Search from the least-squares fit; or, where that fails, from `problem.start`."""
    kernel = IterativeKernel.for_fit(parameterization.curve, family, problem, data)
    initial = fit_datasets(kernel, problem, restarts)
    has_start = initial.status[:, None] == Status.SUCCESS
    problem = problem._replace(start=np.where(has_start, initial.params, problem.start))
    try:
        return solve_with_noise(kernel, problem, data, parameterization, noise)
    except ValueError:
        # The failure of the curve itself has a more specific message.
        if not has_start.all():
            fit_without_noise()
        raise


def raise_fit_failure(
    estimate: CurveEstimate, result: SolverResult, family: Family, x: np.ndarray
) -> NoReturn:
    """Raise the error of a single fit to `x`, whose search ended at `result`."""
    message = explain_curve_failure(
        family,
        estimate.status[0],
        np.array(estimate.names),
        result.params[0],
        result.divergence[0],
        estimate.solution.linearized.is_dependent[0],
    )
    if (np.abs(x).min(axis=-1) > 10 * np.ptp(x, axis=-1)).any():
        message += " x is far from 0 for its range, so subtracting an origin may help."
    raise_host_error(estimate.parameterization.curve, estimate.status[0], message)
    raise ValueError(message)
