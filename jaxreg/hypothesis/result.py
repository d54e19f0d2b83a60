"""The result of a bootstrap test."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.restrictions import Restrictions
from jaxreg.data.settings import check_level
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import RefitSettings
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.fitting.significance import HypothesisTest
from jaxreg.hypothesis.job import NullBootstrapJob
from jaxreg.hypothesis.problem import NullProblem
from jaxreg.numerics.stacks import to_public_array


class BootstrapTestRequest(NamedTuple):
    """All that is needed, with the fit, to draw a test's resamples again."""

    restrictions: Restrictions
    n_resamples: int
    scheme: str
    multipliers: str
    seed: Seed

    def build_job(
        self, fit: Fit, batch_size: int | None = None, progress: bool | None = None
    ) -> NullBootstrapJob:
        """Plan the resamples of `fit`."""
        estimate = get_estimate(fit)
        assert isinstance(estimate, LinearizedEstimate)
        key = resolve_seed(self.seed, estimate.dataset_count)[1]
        settings = RefitSettings(self.n_resamples, key, batch_size, progress)
        problem = NullProblem(estimate, self.restrictions)
        return NullBootstrapJob(problem, self.scheme, self.multipliers, settings)


@dataclass(frozen=True, eq=False, repr=False)
class BootstrapTest(HypothesisTest):
    """A test whose p-value comes from resamples in which the hypothesis is true.

    `df` is that of the distribution which the resamples replace.
    """

    fit: Fit
    """The fit that was tested."""
    request: BootstrapTestRequest
    """:meta private:"""
    resample_counts: Int[np.ndarray, " datasets"]
    """:meta private:"""
    enumerated: Bool[np.ndarray, " datasets"]
    """:meta private:"""
    limits_by_level: dict[float, Float[np.ndarray, "datasets 2"]] = field(default_factory=dict)
    """:meta private:"""
    jobs: list[NullBootstrapJob] = field(default_factory=list)
    """The job, if it has been built. It holds the draws of a single fit.

    :meta private:
    """

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"jobs": []}

    @property
    def seed(self) -> Seed:
        """The seed that repeats this test."""
        return self.request.seed

    @property
    def scheme(self) -> Any:
        """The scheme that was named, or that ``"auto"`` chose for each data set."""
        return self.method

    @property
    def n_resamples(self) -> Any:
        """How many resamples were drawn, or how many distinct ones were enumerated."""
        return to_public_array(self.resample_counts, self.record.stacked)

    @property
    def is_enumerated(self) -> Any:
        """Whether every pattern of multipliers was used, so that `seed` has no effect."""
        return to_public_array(self.enumerated, self.record.stacked)

    def interval(self, level: float = 0.95) -> np.ndarray:
        """Return the least and greatest values of one restriction that the test does not reject.

        The values are those of its right side, with all its parameters on the left. A limit is
        infinite, or a bound, if no p-value on that side is as small as 1 less `level`.
        """
        alpha = 2 * check_level(level)
        if self.n_restrictions > 1:
            raise ValueError(
                f"An interval needs a test of one restriction; this one has {self.n_restrictions}."
            )
        if level not in self.limits_by_level:
            if not self.jobs:
                self.jobs.append(self.request.build_job(self.fit))
            limits = self.jobs[0].invert_test(alpha)
            limits[np.isnan(self.record.p_value)] = np.nan
            self.limits_by_level[float(level)] = limits
        return to_public_array(self.limits_by_level[level], self.record.stacked)
