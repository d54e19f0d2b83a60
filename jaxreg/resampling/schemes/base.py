"""The `Scheme` protocol."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from jaxtyping import Bool

from jaxreg.engine.nested import SamplerPair
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.perturbation import Perturbation
from jaxreg.resampling.options import SchemeOptions


class Scheme(ABC):
    """A way to resample a fit. Subclass `WeightScheme` or `NoiseScheme`, and register an instance.

    Interval rules read the traits below, and never compare a scheme's name.
    """

    option_names: ClassVar[tuple[str, ...]] = ()
    """The fields of `SchemeOptions` that it uses. `bootstrap` refuses the others."""
    accepts_ungrouped: ClassVar[bool] = True
    accepts_grouped: ClassVar[bool] = False
    """Whether its units can be the fit's `groups`."""
    assumes_independence: ClassVar[bool] = True
    """Whether it treats units as independent, and so ignores their order."""
    picks_independent_units: ClassVar[bool] = False
    """Whether a resample is a simple random sample of the units, with replacement."""
    needs_nonzero_residual: ClassVar[bool] = False
    """Whether a row of leverage 1, whose residual is 0, would be silently given no noise."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The value of `scheme=` that selects it, which saved files record."""

    @property
    @abstractmethod
    def perturbation(self) -> Perturbation:
        """What it changes in the data. That decides which families accept it."""

    @property
    def reweights_rows(self) -> bool:
        """Whether a replicate is a weight for each unit, as opposed to a multiplier of noise."""
        return self.perturbation is Perturbation.WEIGHTS

    @property
    def draws_from_family(self) -> bool:
        """Whether it simulates from the fitted distribution, and so reads no residual."""
        return self.perturbation is Perturbation.FAMILY_DRAWS

    @abstractmethod
    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        """Return the sampler of replicates, with what a refit needs of `estimate`."""

    @abstractmethod
    def make_dataset_sampler(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> tuple[ReplicateSampler, np.ndarray | None]:
        """Return a sampler of whole data sets, for a double bootstrap or a coverage check.

        It draws unit indices, and comes with None; or multipliers, and comes with their
        `SamplerPlan.noise_scale`.
        """

    def make_nested_samplers(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> SamplerPair | None:
        """Return the samplers of a double bootstrap that only reweights the units, if it is one.

        That needs weights that do not depend on the data's values. It is many times faster.
        """
        return None

    def get_incompatibility(self, estimate: Estimate) -> str | None:
        """Return why the scheme has no meaning for `estimate`, as the predicate of a sentence."""
        data = estimate.data
        if not (isinstance(estimate, LinearizedEstimate) or self.draws_from_family):
            return "reuses rows or residuals, but a `GP` needs a new curve and new noise each time"
        if estimate.model.has_data_dependent_basis and self.reweights_rows:
            name = type(estimate.model).__name__
            return f"reweights rows, but the bootstrap of a `{name}` holds its centres and x fixed"
        if data.levels is not None and self.reweights_rows and not self.assumes_independence:
            return f"draws runs of rows, and so could omit a level of {data.levels.name!r}"
        if data.groups is None and not self.accepts_ungrouped:
            return "needs groups, which are passed to the fit as `groups=`"
        if data.x.absorbed_count and not self.assumes_independence:
            return (
                "takes all rows as one series, but the fit has absorbed effects; for correlation "
                "within their levels, pass that column as `groups`"
            )
        keeps_groups = self.accepts_grouped or (self.draws_from_family and estimate.models_groups)
        if data.groups is not None and not keeps_groups:
            return "would break up the fit's `groups`"
        if reason := estimate.get_incompatibility(self.perturbation):
            return reason
        if not self.suits_responses(estimate):
            return f"cannot make responses that suit {estimate.family!r}"
        return None

    def count_units(self, estimate: Estimate) -> int:
        """Return how many values a replicate has for each variable that it perturbs."""
        data = estimate.data
        return (data.y if self.draws_from_family else data.unit_sizes).shape[1]

    def suits_responses(self, estimate: Estimate) -> bool:
        """Return whether its resamples are valid responses for the family of `estimate`."""
        return self.perturbation in estimate.family.perturbations

    def find_unreliable_errors(self, estimate: Estimate) -> Bool[np.ndarray, " datasets"]:
        """Flag the data sets in which the plan's `covariance_kind` is unfit for studentizing."""
        return np.zeros(estimate.dataset_count, bool)


class WeightScheme(Scheme):
    """A scheme whose replicate is a weight for each row or group."""

    perturbation = Perturbation.WEIGHTS

    def make_weight_plan(
        self, estimate: LinearizedEstimate, sampler: ReplicateSampler
    ) -> SamplerPlan:
        """Plan refits with the weights that `sampler` draws."""
        return SamplerPlan(
            sampler=sampler,
            problem=estimate.build_reweighting_problem(),
            reweights=True,
            covariance_kind="hc3" if estimate.data.groups is None else "cluster",
        )


class NoiseScheme(Scheme):
    """A scheme that holds x fixed. Its replicate multiplies a noise scale for each row."""

    def make_noise_plan(
        self,
        estimate: LinearizedEstimate,
        sampler: ReplicateSampler,
        noise_scale: np.ndarray,
        covariance_kind: str,
    ) -> SamplerPlan:
        """Plan refits to the fitted values plus `noise_scale` times what `sampler` draws."""
        problem = estimate.build_noise_problem(noise_scale)
        return SamplerPlan(
            sampler=sampler, problem=problem, reweights=False, covariance_kind=covariance_kind
        )

    def make_dataset_sampler(
        self, estimate: LinearizedEstimate, options: SchemeOptions
    ) -> tuple[ReplicateSampler, np.ndarray | None]:
        plan = self.make_plan(estimate, SchemeOptions())
        return plan.sampler, plan.noise_scale
