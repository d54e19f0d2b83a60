"""The rule behind ``scheme="auto"``. It depends on the fit alone, never on the seed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.bootstrapping.distribution import MIN_RESAMPLED_GROUPS
from jaxreg.bootstrapping.failure_rates import MAX_FAILURE_RATE, estimate_failure_rates
from jaxreg.bootstrapping.replication import find_replicated_designs
from jaxreg.bootstrapping.widening import MAX_TOLERATED_FAILURE_RATE
from jaxreg.data.long_tables import get_row_levels
from jaxreg.estimates.diagnosis import MIN_DIAGNOSED_DF
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.families.glm import GLMFamily
from jaxreg.families.perturbation import Perturbation
from jaxreg.resampling.schemes.base import Scheme
from jaxreg.resampling.schemes.registry import get_scheme, list_compatible_schemes
from jaxreg.resampling.schemes.wild_pooled import MAX_WILD_LEVERAGE
from jaxreg.solvers.sandwich import FULL_LEVERAGE

type _RateEstimator = Callable[[LinearizedEstimate, Scheme], np.ndarray]

_MIN_ROWS_PER_PARAMETER = 4
_MAX_RANDOM_LEVERAGE = 0.8
# A curve's x is usually designed, as are counts' few large means; other leverage is often random.
_MAX_DESIGNED_LEVERAGE = 0.5
_MIN_DF_FOR_WILD = 20
_MIN_EVIDENCE_FRACTION = 1 / 3
# Rows are resampled within the levels of a global fit, which shows too little variance in a few.
_MIN_RESAMPLED_LEVEL_ROWS = 50
# These give each row the variance that the model states.
_MODEL_VARIANCE_KINDS = (Perturbation.POOLED_RESIDUALS, Perturbation.FAMILY_DRAWS)


def select_scheme(estimate: Estimate, batch_size: int | None) -> Scheme:
    """Return a scheme that suits `estimate`; in a stack, one that suits every data set."""
    estimate_rates = partial(estimate_failure_rates, batch_size=batch_size)
    return get_scheme(_select_scheme_names(estimate, 1, estimate_rates)[0])


def predict_scheme(estimate: Estimate) -> Scheme:
    """Return the result of `select_scheme` if no refit fails. It runs no pilot."""
    return get_scheme(_select_scheme_names(estimate, 1, lambda *_: np.zeros(1))[0])


def select_dataset_schemes(estimate: Estimate) -> np.ndarray:
    """Return the name of the scheme that each data set of a stack would get alone."""
    return np.array(_select_scheme_names(estimate, estimate.dataset_count, estimate_failure_rates))


def _select_scheme_names(
    estimate: Estimate, block_count: int, estimate_rates: _RateEstimator
) -> list[str]:
    names = [scheme.name for scheme in list_compatible_schemes(estimate)]
    if len(names) == 1:
        return names * block_count
    if estimate.data.unit_sigma is not None and "parametric" in names:
        return ["parametric"] * block_count
    assert isinstance(estimate, LinearizedEstimate)
    return _SchemeSelector(estimate, names, block_count, estimate_rates).select_names()


class _BlockTraits(NamedTuple):
    """The worst leverage and df among the data sets that share a choice, and their diagnosis."""

    max_leverage: float
    df: float
    has_few_groups: bool
    has_residuals: bool
    is_series: bool
    is_uneven: bool
    """Or overdispersed."""
    is_replicated: bool


class _SchemeSelector:
    """Divides a stack into equal blocks, and chooses a scheme for each."""

    def __init__(
        self,
        estimate: LinearizedEstimate,
        compatible_names: list[str],
        block_count: int,
        estimate_rates: _RateEstimator,
    ) -> None:
        self._estimate = estimate
        self._compatible_names = compatible_names
        self._block_count = block_count
        self._estimate_rates = estimate_rates
        self._has_residuals = estimate.has_residuals
        data = estimate.data
        self._has_small_level = (
            data.levels is not None
            and data.groups is None
            and (np.bincount(get_row_levels(data), data.used[0]).min() < _MIN_RESAMPLED_LEVEL_ROWS)
        )
        self._failure_rates: dict[str, np.ndarray] = {}

    def select_names(self) -> list[str]:
        """Return the name of each block's scheme."""
        estimate = self._estimate
        diagnosis = estimate.diagnosis
        is_usable = self._has_residuals
        has_few_groups = np.where(is_usable, estimate.data.n_units, np.inf) < MIN_RESAMPLED_GROUPS
        if (projector := estimate.linearization.unidentified_projector) is not None:
            has_few_groups |= projector.any(axis=(1, 2))
        columns = (
            self._split_blocks(np.where(is_usable, estimate.max_leverage, 0)).max(axis=1),
            self._split_blocks(np.where(is_usable, estimate.df, np.inf)).min(axis=1),
            self._split_blocks(has_few_groups).any(axis=1),
            self._split_blocks(is_usable).any(axis=1),
            self._find_common(diagnosis.is_series),
            self._find_common(diagnosis.is_uneven | diagnosis.is_overdispersed),
            self._find_common(find_replicated_designs(estimate.data)),
        )
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [self._select_name(block, _BlockTraits(*row)) for block, row in enumerate(rows)]

    def _select_name(self, block: int, traits: _BlockTraits) -> str:
        """Take the first candidate whose refits seldom fail, or else the one that fails least."""
        allowed = set(self._compatible_names)
        if traits.max_leverage > FULL_LEVERAGE and self._estimate.data.groups is None:
            allowed -= {"pairs", "wild", "bayesian"}
        if self._has_small_level:
            allowed -= {"pairs"} if traits.is_uneven else {"pairs", "bayesian"}
        if not traits.has_residuals and "parametric" in allowed:
            return "parametric"
        rejected: dict[str, float] = {}
        for name in filter(allowed.__contains__, self._iterate_candidates(traits)):
            scheme = get_scheme(name)
            # A few failures distort an interval less than a variance that the data reject.
            is_misspecified = traits.is_uneven and scheme.perturbation in _MODEL_VARIANCE_KINDS
            if is_misspecified and min(rejected.values(), default=1) <= MAX_TOLERATED_FAILURE_RATE:
                break
            if not traits.has_residuals or self._cannot_fail(name, traits.max_leverage):
                return name
            # No other scheme draws correlated noise, so those are kept while limits stay finite.
            max_rate = (
                MAX_FAILURE_RATE if scheme.assumes_independence else MAX_TOLERATED_FAILURE_RATE
            )
            if (rate := self._get_failure_rates(name)[block]) <= max_rate:
                return name
            rejected[name] = rate
        return min(rejected, key=rejected.__getitem__)

    def _iterate_candidates(self, traits: _BlockTraits) -> Iterator[str]:
        """Yield schemes from the most suitable, whether or not the model can use them."""
        estimate = self._estimate
        if estimate.data.groups is not None:
            if not traits.has_few_groups:
                yield "cluster"
            # Only a model that describes the groups accepts this.
            yield "parametric"
            yield "wild_cluster" if "wild_cluster" in self._compatible_names else "bayesian"
            return
        if estimate.data.x.absorbed_count and traits.df >= _MIN_DF_FOR_WILD:
            # Resampled rows leave each level fewer distinct rows, which overstates the errors.
            if traits.max_leverage <= MAX_WILD_LEVERAGE:
                yield "wild"
            yield from ("wild_pooled", "parametric", "bayesian")
            return
        if traits.is_series:
            yield "sieve" if "sieve" in self._compatible_names else "block"
        has_enough_df = traits.df >= MIN_DIAGNOSED_DF
        is_designed = estimate.family.has_link_scale or not estimate.model.is_linear
        has_low_leverage = traits.max_leverage <= (
            _MAX_DESIGNED_LEVERAGE if is_designed else _MAX_RANDOM_LEVERAGE
        )
        if isinstance(estimate.family, GLMFamily):
            # Drawing from the family would miss any variance beyond it, which the residuals show.
            if has_enough_df and has_low_leverage:
                yield "pairs"
            empirical = "wild_pooled" if traits.max_leverage > FULL_LEVERAGE else "bayesian"
            if has_enough_df and (has_low_leverage or traits.is_uneven):
                yield from (empirical, "parametric")
            else:
                yield from ("parametric", empirical)
            return
        if not has_enough_df:
            yield "parametric" if "parametric" in self._compatible_names else "residual"
            return
        param_count = len(estimate.names) + np.max(estimate.absorbed_rank)
        has_enough_rows = traits.df >= (_MIN_ROWS_PER_PARAMETER - 1) * param_count
        if has_enough_rows and not traits.is_replicated and (has_low_leverage or traits.is_uneven):
            yield "pairs"
        if traits.is_uneven and traits.is_replicated:
            yield "residual_scaled"
        # A wild scheme gives a row only its own residual, which may say little of its noise.
        if traits.is_uneven and traits.df >= _MIN_DF_FOR_WILD:
            yield "wild" if traits.max_leverage <= MAX_WILD_LEVERAGE else "wild_pooled"
        elif traits.is_uneven and has_enough_rows:
            yield "residual_scaled"
        yield from ("residual", "parametric")

    def _split_blocks(self, stack: np.ndarray) -> np.ndarray:
        stack = np.broadcast_to(stack, (self._estimate.dataset_count, *stack.shape[1:]))
        return stack.reshape(self._block_count, -1, *stack.shape[1:])

    def _cannot_fail(self, name: str, max_leverage: float) -> bool:
        if not self._estimate.refits_always_converge:
            return False
        if name != "pairs":
            return name not in ("cluster", "block")
        # A resample loses rank only by omitting at least 1/leverage particular rows.
        probability = len(self._estimate.names) * np.exp(-1 / max(max_leverage, 1e-3))
        return bool(probability < MAX_FAILURE_RATE / 5)

    def _get_failure_rates(self, name: str) -> np.ndarray:
        """Return each block's worst failure rate."""
        if name not in self._failure_rates:
            rates = self._estimate_rates(self._estimate, get_scheme(name))
            self._failure_rates[name] = self._split_blocks(rates).max(axis=1)
        return self._failure_rates[name]

    def _find_common(self, is_detected: np.ndarray) -> np.ndarray:
        """Flag the blocks in which `is_detected` is too frequent to be false alarms."""
        counts = self._split_blocks(is_detected & self._has_residuals).sum(axis=1)
        return counts > _MIN_EVIDENCE_FRACTION * self._split_blocks(self._has_residuals).sum(axis=1)
