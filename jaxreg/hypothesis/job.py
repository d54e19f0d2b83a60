"""A bootstrap test of a stack, as one `NullBootstrap` for each set of data sets that are alike."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.engine.random import compute_splitmix
from jaxreg.estimates.refit import RefitSettings
from jaxreg.hypothesis.multipliers import MAX_ENUMERATED_UNITS
from jaxreg.hypothesis.noise_plans import (
    SchemeChoice,
    perturbs_working_residuals,
    restricts_residuals,
)
from jaxreg.hypothesis.problem import NullBootstrap, NullProblem
from jaxreg.hypothesis.projected import ProjectedBootstrap
from jaxreg.hypothesis.refitted import RefittedBootstrap
from jaxreg.hypothesis.scheme_selection import check_test_scheme, select_scheme_names
from jaxreg.hypothesis.serial import find_possibly_serial
from jaxreg.numerics.stacks import select_datasets
from jaxreg.resampling.schemes import Scheme, get_scheme


class JobResults(NamedTuple):
    """The test of each data set."""

    statistic: Float[np.ndarray, " datasets"]
    """As F."""
    df: Float[np.ndarray, " datasets"]
    p_value: Float[np.ndarray, " datasets"]
    resample_counts: Int[np.ndarray, " datasets"]
    is_enumerated: Bool[np.ndarray, " datasets"]
    failure_count: int
    trial_count: float


class NullBootstrapJob:
    """Each data set gets the scheme, the multipliers and the statistic that it would get alone."""

    def __init__(
        self, problem: NullProblem, scheme_name: str, multiplier_name: str, settings: RefitSettings
    ) -> None:
        self.problem = problem
        estimate = problem.estimate
        if scheme_name == "auto":
            self.scheme_names = select_scheme_names(problem)
        else:
            check_test_scheme(problem, get_scheme(scheme_name))
            if multiplier_name != "auto":
                _check_takes_multipliers(get_scheme(scheme_name))
            self.scheme_names = np.full(estimate.dataset_count, scheme_name)
        self._is_automatic = scheme_name == "auto"
        self._multiplier_name = multiplier_name
        self._settings = settings
        self.parts = self._build_parts(is_regular=False)

    def _build_parts(self, is_regular: bool) -> list[NullBootstrap]:
        """Divide the stack. With `is_regular`, the null is taken to be near the estimates."""
        problem = self.problem
        estimate = problem.estimate
        keys = _derive_dataset_keys(self._settings.key, estimate.dataset_count)
        unit_counts = estimate.linearization.coarsest_part.data.n_units
        unit_counts = np.minimum(unit_counts, MAX_ENUMERATED_UNITS + 1)
        parts: list[NullBootstrap] = []
        for name in np.unique(self.scheme_names[problem.is_testable]).tolist():
            scheme = get_scheme(name)
            is_member = problem.is_testable & (self.scheme_names == name)
            is_member &= scheme.draws_from_family | estimate.has_residuals
            is_serial = not scheme.assumes_independence
            pools_variance = False
            if self._is_automatic and not scheme.draws_from_family:
                is_serial = find_possibly_serial(estimate.diagnosis)
                is_classical = estimate.uncertainty.automatic_kinds == "classical"
                pools_variance = is_classical & (problem.count > 1)
            is_refitted = self._find_refitted(scheme, is_regular)
            columns = is_refitted, is_serial, pools_variance, unit_counts, is_member
            traits = np.column_stack(np.broadcast_arrays(*columns))
            for row in np.unique(traits[is_member], axis=0):
                datasets = np.flatnonzero((traits == row).all(axis=-1))
                settings = replace(self._settings, key=keys[datasets])
                uses_refits, *flags = map(bool, row[:3])
                if uses_refits:
                    parts.append(RefittedBootstrap(problem, datasets, scheme, settings))
                else:
                    choice = SchemeChoice(scheme, self._multiplier_name, *flags)
                    parts.append(ProjectedBootstrap(problem, datasets, choice, settings))
        return parts

    def run_tests(self) -> JobResults:
        """Test every data set. One that has no test gets NaN."""
        count = self.problem.estimate.dataset_count
        statistic, df, p_value = np.full((3, count), np.nan)
        resample_counts = np.zeros(count, int)
        is_enumerated = np.zeros(count, bool)
        failure_count = 0
        trial_count = 1.0
        for part in self.parts:
            results = part.run_test()
            statistic[part.datasets] = results.statistic
            df[part.datasets] = results.df
            p_value[part.datasets] = results.p_value
            resample_counts[part.datasets] = part.resample_count
            is_enumerated[part.datasets] = part.is_enumerated
            failure_count += results.failure_count
            trial_count = max(trial_count, results.trial_count)
        return JobResults(
            statistic, df, p_value, resample_counts, is_enumerated, failure_count, trial_count
        )

    def invert_test(self, alpha: float) -> Float[np.ndarray, "datasets 2"]:
        """Return the null values of one restriction at which the p-value falls to `alpha`."""
        values = self.problem.function_values
        limits = np.full((len(values), 2), np.nan)
        has_refits = any(isinstance(part, RefittedBootstrap) for part in self.parts)
        for part in self._build_parts(is_regular=True) if has_refits else self.parts:
            distances = part.find_limit_distances(alpha)
            bounds = select_datasets(self.problem.function_bounds, part.datasets).transpose(2, 0, 1)
            limits[part.datasets] = np.clip(values[part.datasets] + distances * [-1, 1], *bounds)
        return limits

    def _find_refitted(self, scheme: Scheme, is_regular: bool) -> np.ndarray:
        """Flag the data sets whose resamples are fitted by the model's own search.

        The linearisation serves a wild scheme, unless the null is on a bound or is singular.
        """
        problem = self.problem
        if not problem.is_testable.any() or (fits := problem.restricted_fits) is None:
            return np.zeros(1, bool)
        if not perturbs_working_residuals(scheme):
            return np.ones(1, bool)
        if is_regular or scheme.get_incompatibility(problem.estimate) is not None:
            return np.zeros(1, bool)
        is_on_bound = problem.function_bounds == problem.restrictions.values[:, None]
        return ~fits.is_identified | is_on_bound.any(axis=(1, 2))


def _check_takes_multipliers(scheme: Scheme) -> None:
    if not restricts_residuals(scheme):
        raise ValueError(
            f"`multipliers` is for the scheme 'wild' or 'wild_cluster', not {scheme.name!r}."
        )


def _derive_dataset_keys(key: np.ndarray, count: int) -> np.ndarray:
    """Return a key for each of `count` data sets. The first has that of a single fit."""
    if key.ndim == 2:
        return key
    high, low = key.astype(np.uint64)
    words = compute_splitmix(high << np.uint64(32) | low, np.arange(1, count, dtype=np.uint64))
    return np.vstack([key, np.column_stack(divmod(words, 2**32))]).astype(np.uint32)
