"""Running the refits of one bootstrap."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.draws.quantities import DerivedQuantity, Quantity, evaluate_where_stored
from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.engine.devices import track_devices
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import Plan, Refit, RefitResults, RefitSettings
from jaxreg.numerics.stacks import get_namespace
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import Scheme
from jaxreg.status import Status


@dataclass(frozen=True, eq=False)
class BootstrapJob:
    """Everything that fixes a set of refits."""

    estimate: Estimate
    scheme: Scheme
    options: SchemeOptions
    settings: RefitSettings
    is_scheme_automatic: bool = False
    """Whether ``"auto"`` selected the scheme, so that the user stated no assumption by it."""

    def make_refit(self) -> Refit:
        """Plan the resamples, and return the model's way of refitting them."""
        estimate = self.estimate
        truth = self.options.truth
        if isinstance(estimate, LinearizedEstimate):
            plan: Plan = self.scheme.make_plan(estimate, self.options)
        else:
            plan = estimate.make_simulation_plan(truth)
        return estimate.make_refit(plan, self.settings, estimate.state if truth is None else truth)

    def find_usable(self, refit: Refit) -> Bool[np.ndarray, " datasets"]:
        """Flag the data sets that `refit` can resample."""
        estimate = self.estimate
        if self.scheme.draws_from_family:
            return ~estimate.failed & ~np.isnan(refit.origin[:, estimate.layout.noise_index])
        return estimate.has_residuals


@dataclass(frozen=True, eq=False)
class BootstrapRun:
    """The results of a job's refits, whether they were just run or read from a file."""

    job: BootstrapJob
    refit: Refit
    results: RefitResults
    device: str
    """The name of what ran the refits."""
    param_draws: Float[np.ndarray, "datasets p resamples"] | None = None
    """The parameters as a file holds them, which the states reproduce only to rounding."""

    @cached_property
    def has_draws(self) -> Bool[np.ndarray, " datasets"]:
        """Which data sets have any successful refit."""
        return (self.results.status == Status.SUCCESS).any(axis=-1)

    def evaluate_quantity(self, quantity: Quantity) -> tuple[AnyArray, AnyArray]:
        """Return the draws of `quantity`, and the same with each diverged refit at its limit."""
        results = self.results
        is_params = quantity is self.job.estimate.param_quantity
        if is_params and self.param_draws is not None:
            values = self.param_draws
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                values = evaluate_where_stored(quantity, results.states)
        if results.diverged_params is None:
            return values, values
        has_succeeded = results.status[:, None] == Status.SUCCESS
        draws = np.where(has_succeeded, values, np.nan)
        if is_params:
            return draws, np.where(has_succeeded, draws, results.diverged_params)
        # The curve itself has a limit when parameters diverge; a function of them may not.
        return draws, draws if isinstance(quantity, DerivedQuantity) else values


def run_bootstrap_job(job: BootstrapJob, uses_fallback: bool = True) -> BootstrapRun:
    """Run the refits of `job`. Without the fallback, a numerically doubtful one is not redone."""
    estimate = job.estimate
    refit = job.make_refit()
    is_usable = job.find_usable(refit)
    with track_devices() as get_device_name:
        results = refit.run_refits(is_usable, uses_fallback)
    if not is_usable.all():
        results = results._replace(states=_mask_datasets(results.states, is_usable))
        reasons = np.where(estimate.failed, estimate.status, Status.NO_RESIDUALS)
        results.status[~is_usable] = reasons[~is_usable, None]
    return BootstrapRun(job, refit, results, get_device_name())


@run_where_stored
def _mask_datasets(states: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    return get_namespace(states).where(is_usable[:, None, None], states, np.nan)
