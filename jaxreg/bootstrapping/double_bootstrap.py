"""The refits of a double bootstrap.

Each *outer* resample stands for new data from a population whose truth is the estimate. It is
bootstrapped as the data were, which gives its *inner* refits. If the scheme has a nested sampler,
those are refits of the original data under other weights. Otherwise `OuterFits` makes them.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.bootstrapping.outer_fits import OuterFits
from jaxreg.bootstrapping.replicates import BootstrapJob
from jaxreg.data.settings import check_size
from jaxreg.data.subsets import select_design
from jaxreg.draws.quantities import AffineQuantity, Quantity, evaluate_where_stored
from jaxreg.engine.arrays import AnyArray
from jaxreg.engine.nested import NestedSampler
from jaxreg.engine.random import get_dataset_stream
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.estimates.refit import Refit
from jaxreg.numerics.stacks import select_datasets
from jaxreg.solvers.sides import SideCounts, SideTest, count_sides

OUTER_COUNT = 500
INNER_COUNT = 250
# More resamples ask for more precise limits, so each 10,000 add `OUTER_COUNT` outer ones.
_RESAMPLES_PER_ROUND = 10_000
_MAX_ROUNDS = 4
# A refit within this many standard errors of the truth ties with it.
_TIE_TOLERANCE = 1e-5


class DoubleBootstrap:
    """Counts on which side of the truth the inner refits fall."""

    def __init__(self, job: BootstrapJob, refit: Refit) -> None:
        self._job = job
        self._refit = refit
        round_count = round(self._job.settings.n_resamples / _RESAMPLES_PER_ROUND)
        self._outer_count = OUTER_COUNT * min(max(round_count, 1), _MAX_ROUNDS)
        self._last_states: tuple[int, AnyArray] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last_states": None}

    def count_dataset_sides(self, quantity: Quantity, dataset: int) -> SideCounts:
        """Return the counts ``(1, k, outer)`` of any `quantity`, and keep the refits."""
        if self._last_states is None or self._last_states[0] != dataset:
            self._last_states = dataset, self.run_inner_refits(dataset)
        tolerance = self._compute_tolerance(quantity)[[dataset]]
        quantity = quantity.select_datasets(slice(dataset, dataset + 1))
        with np.errstate(invalid="ignore", over="ignore"):
            values = evaluate_where_stored(quantity, self._last_states[1])
            truth = quantity.evaluate(self._compute_truth(np.array([dataset])))[..., 0]
        return count_sides(values, truth, tolerance, inner_count=INNER_COUNT)

    def count_stack_sides(
        self, quantity: AffineQuantity, datasets: np.ndarray
    ) -> Iterator[tuple[np.ndarray, SideCounts]]:
        """Yield blocks of `datasets` with their counts. No refit of a stack leaves its kernel."""
        if not len(datasets):
            return
        refit = self._refit
        if self._job.estimate.dataset_count == 1 or not isinstance(refit, LinearizedRefit):
            for dataset in datasets.tolist():
                yield np.array([dataset]), self.count_dataset_sides(quantity, dataset)
            return
        truth = self._compute_truth(datasets)
        matrix = select_datasets(quantity.compute_gradients(truth)[:, 0], datasets)
        test = SideTest(
            matrix, -(matrix @ truth)[..., 0], self._compute_tolerance(quantity)[datasets]
        )
        if (sampler := self._make_nested_sampler(datasets)) is not None:
            for block, counts in refit.count_nested_sides(sampler, datasets, test):
                yield datasets[block], counts
        else:
            keys = self._generate_keys(datasets, self._outer_count)
            yield datasets, self._outer_fits.count_sides(datasets, keys, test)

    def run_inner_refits(self, dataset: int) -> AnyArray:
        """Return the states ``(1, size, outer * inner)``, which are NaN where a refit failed."""
        value_count = self._outer_count * INNER_COUNT * self._job.estimate.layout.size
        check_size(value_count, "A double bootstrap", "Use another `method`.")
        datasets = np.array([dataset])
        if (sampler := self._make_nested_sampler(datasets)) is None:
            keys = self._generate_keys(datasets, self._outer_count)[0]
            return self._outer_fits.run_inner_refits(dataset, keys)
        refit = self._refit
        assert isinstance(refit, LinearizedRefit)
        return refit.run_nested_refits(sampler, datasets)

    @cached_property
    def _outer_fits(self) -> OuterFits:
        return OuterFits(self._job, self._refit.plan, self._outer_count, INNER_COUNT)

    def _make_nested_sampler(self, datasets: np.ndarray) -> NestedSampler | None:
        job = self._job
        if not isinstance(job.estimate, LinearizedEstimate):
            return None
        if (samplers := job.scheme.make_nested_samplers(job.estimate, job.options)) is None:
            return None
        keys = self._generate_keys(datasets, 1)
        samplers = select_datasets(samplers, datasets)
        return NestedSampler(samplers, keys[:, 0], keys[:, 1], INNER_COUNT, self._outer_count)

    def _generate_keys(self, datasets: np.ndarray, inner_key_count: int) -> np.ndarray:
        """Return each data set's key of its outer resamples, followed by keys of inner ones."""
        streams = (
            get_dataset_stream(self._job.settings.key, dataset) for dataset in datasets.tolist()
        )
        words = [
            np.random.SeedSequence([*key, stream]).generate_state(2 + 2 * inner_key_count)
            for key, stream in streams
        ]
        return np.reshape(words, (len(datasets), -1, 2))

    def _compute_tolerance(self, quantity: Quantity) -> Float[np.ndarray, "datasets k"]:
        with np.errstate(invalid="ignore", over="ignore"):
            errors = self._refit.compute_origin_errors(quantity, "classical")
        return _TIE_TOLERANCE * np.nan_to_num(errors, posinf=0)

    def _compute_truth(self, datasets: np.ndarray) -> Float[np.ndarray, "datasets size 1"]:
        estimate = self._job.estimate
        truth = self._refit.origin[datasets, :, None]
        if not isinstance(estimate, LinearizedEstimate):
            return truth
        if self._job.scheme.reweights_rows:
            return estimate.compute_plug_in_state()[datasets, :, None]
        if estimate.linearization.penalty is None:
            return truth
        for index, dataset in enumerate(datasets.tolist()):
            # Intervals are for the penalised coefficients, and these data shrink them once more.
            noise_free = select_design(estimate.data, dataset, estimate.fitted[[dataset]])
            shrunk = estimate.fit_warm_start(noise_free, dataset)
            state = truth[[index]]
            state[:, estimate.layout.coordinates, 0] = shrunk.state[:, estimate.layout.coordinates]
            estimate.convert_states(state, shrunk, dataset, truth[index : index + 1])
        return truth
