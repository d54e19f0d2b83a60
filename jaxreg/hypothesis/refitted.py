"""A bootstrap test that fits each resample twice: with the restrictions, and without."""

from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Float

from jaxreg.estimates.refit import RefitSettings
from jaxreg.estimates.restricted import DatasetIndices, RestrictedFits
from jaxreg.hypothesis.inversion import DrawCounter, SearchLimits, find_crossing
from jaxreg.hypothesis.problem import (
    MAX_BLOCK_VALUES,
    NullBootstrap,
    NullProblem,
    PartResults,
    compute_root_ratio,
)
from jaxreg.hypothesis.trials import (
    correct_p_value,
    estimate_trial_count,
    fit_responses,
    simulate_null_responses,
)
from jaxreg.numerics.distributions import compute_t_quantile
from jaxreg.numerics.stacks import make_slices, select_datasets
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import Scheme

# Discrete responses often repeat the observed statistic, to the precision of a search.
_TIE_TOLERANCE = 1e-5
# The tolerance is well below the Monte Carlo error of a critical value.
_SEARCH = SearchLimits(tolerance=2e-3, max_steps=16, max_ratio=200)


class RefittedBootstrap(NullBootstrap):
    """The statistic is the likelihood ratio, or the same rise in another loss."""

    def __init__(
        self,
        problem: NullProblem,
        datasets: DatasetIndices,
        scheme: Scheme,
        settings: RefitSettings,
    ) -> None:
        """`settings.key` has a row for each of `datasets`."""
        self.datasets = datasets
        self.resample_count = settings.n_resamples
        self._problem = problem
        self._scheme = scheme
        self._settings = settings
        values_per_dataset = settings.n_resamples * problem.estimate.layout.size
        self._blocks = make_slices(len(datasets), values_per_dataset, MAX_BLOCK_VALUES)

    def run_test(self) -> PartResults:
        problem = self._problem
        estimate = problem.estimate
        assert problem.restricted_fits is not None
        fits = select_datasets(problem.restricted_fits, self.datasets)
        p_value = np.empty(len(self.datasets))
        trial_counts = np.ones(len(self.datasets))
        failure_count = 0
        for block in self._blocks:
            draws = self._simulate_statistics(select_datasets(fits, block), block)
            threshold = fits.statistic[block] * (1 - _TIE_TOLERANCE) - _TIE_TOLERANCE**2
            p_value[block] = DrawCounter().compute_p_value(draws, threshold)
            failure_count += np.count_nonzero(np.isnan(draws[~np.isnan(threshold)]))
            for index in np.flatnonzero(~fits.is_identified[block] & ~np.isnan(threshold)):
                position = block.start + index
                searched_draws = self._simulate_searches(self.datasets[position])
                trial_counts[position], p_value[position] = _allow_for_search(
                    fits.statistic[position], p_value[position], draws[index], searched_draws
                )
        is_chi2 = estimate.has_noise_model or not estimate.nuisance_names
        df = np.full(len(p_value), np.inf) if is_chi2 else estimate.df[self.datasets]
        statistic = fits.statistic / problem.count
        return PartResults(statistic, df, p_value, int(failure_count), float(trial_counts.max()))

    def _simulate_searches(self, dataset: int) -> np.ndarray:
        """Return statistics under the null from the model's whole search, and not a local one."""
        problem = self._problem
        estimate = problem.estimate
        assert problem.restricted_fits is not None
        quantity = estimate.make_predictor_quantity(estimate.data.x.values)
        predictor = quantity.evaluate(problem.restricted_fits.state[..., None])[..., 0]
        y = simulate_null_responses(estimate, dataset, np.asarray(predictor))
        simulated = NullProblem(fit_responses(estimate, dataset, y), problem.restrictions)
        if not simulated.is_testable.any():
            return np.empty(0)
        assert simulated.restricted_fits is not None
        return simulated.restricted_fits.statistic[simulated.is_testable]

    def find_limit_distances(self, alpha: float) -> np.ndarray:
        problem = self._problem
        distances = np.empty((len(self.datasets), 2))
        for block in self._blocks:
            datasets = self.datasets[block]
            stderr = problem.get_function_scale(datasets) * problem.estimate.noise_sd[datasets]
            df = np.maximum(problem.estimate.df[datasets], 3)
            first_trial = compute_t_quantile(df, 1 - alpha / 2) * stderr
            for index, side in enumerate((-1, 1)):
                distances[block, index] = find_crossing(
                    partial(self._compare_with_draws, block, side, alpha),
                    first_trial,
                    problem.get_max_distance(side, datasets),
                    _SEARCH,
                )
        return distances

    def _compare_with_draws(
        self, block: slice, side: int, alpha: float, distance: np.ndarray
    ) -> np.ndarray:
        """Return the statistic over its critical value, for a null on this `side` of the fit."""
        fits = self._problem.fit_at_distance(side, distance, self.datasets[block])
        draws = self._simulate_statistics(fits, block)
        critical_value = DrawCounter().find_critical_value(draws, alpha)
        ratio = compute_root_ratio(fits.statistic, critical_value)
        return np.where(np.isnan(fits.statistic), np.nan, ratio)

    def _simulate_statistics(
        self, fits: RestrictedFits, block: slice
    ) -> Float[np.ndarray, "count resamples"]:
        estimate = self._problem.estimate
        datasets = self.datasets[block]
        truth = estimate.state.copy()
        truth[datasets] = np.where(np.isnan(fits.state), truth[datasets], fits.state)
        options = SchemeOptions(truth if "truth" in self._scheme.option_names else None)
        search = estimate.restricted_search
        assert search is not None
        return search.simulate_statistics(
            self._problem.restrictions.matrix,
            fits._replace(state=truth[datasets]),
            datasets,
            self._scheme.make_plan(estimate, options),
            replace(self._settings, key=self._settings.key[block]),
        )


def _allow_for_search(
    statistic: float, p_value: float, local_draws: np.ndarray, searched_draws: np.ndarray
) -> tuple[float, float]:
    """Return the number of trials in a search, and `p_value` corrected for them."""
    counter = DrawCounter()
    local_draws = np.broadcast_to(local_draws, (len(searched_draws), len(local_draws)))
    trial_count = estimate_trial_count(counter.compute_p_value(local_draws, searched_draws))
    if trial_count == 1:
        return trial_count, p_value
    corrected = correct_p_value(np.array(p_value), np.array(trial_count))
    if p_value * (local_draws.shape[1] + 1) < 1.5:
        # No local draw is as large, so `corrected` is only an upper bound, and so is this.
        direct = counter.compute_p_value(searched_draws[None], np.array([statistic]))[0]
        corrected = np.minimum(corrected, direct)
    return trial_count, float(corrected)
