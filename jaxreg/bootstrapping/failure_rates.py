"""How often a scheme's refits would fail, at a cost that does not exceed a small bootstrap's."""

__lazy_modules__ = ["scipy.special"]

from collections import Counter
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import bdtr

from jaxreg.bootstrapping.operation_counts import count_refit_operations
from jaxreg.bootstrapping.replicates import BootstrapJob, run_bootstrap_job
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import RefitSettings
from jaxreg.families.base import LikelihoodFamily
from jaxreg.numerics.stacks import get_dataset
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import Scheme

type RowMask = Bool[np.ndarray, " n"]

MAX_FAILURE_RATE = 0.005
_PILOT_KEY = np.array([[0x70696C6F, 0x74]], np.uint32)
_PILOT_RESAMPLES = 2500
_PILOT_SEARCHES = 1000
# In multiplications for each data set, which is a few tenths of a second.
_MAX_PILOT_OPERATIONS = 2e9
_MIN_LINEAR_PILOT = 50
# A curve's failures have no closed form, so its pilot alone must find them.
_MIN_CURVE_PILOT = 99
# A category of more units than this is omitted with a probability below 10⁻¹⁷.
_MAX_RARE_UNITS = 40


def estimate_failure_rates(
    estimate: LinearizedEstimate, scheme: Scheme, batch_size: int | None = None
) -> Float[np.ndarray, " datasets"]:
    """Return each data set's rate in a pilot, whose resamples all data sets share.

    A pilot that must be shortened would miss rare failures. Those that rare categories cause have
    a closed form, and if that alone is too high for every data set, no pilot runs.
    """
    is_iterative = not (estimate.model.is_closed_form and estimate.data.errors.has_exact_x)
    full_count = _PILOT_SEARCHES if is_iterative else _PILOT_RESAMPLES
    operations = count_refit_operations(estimate, estimate.data.y.shape[1], is_iterative)
    count = int(_MAX_PILOT_OPERATIONS / operations)
    count = max(count, _MIN_LINEAR_PILOT if estimate.model.is_linear else _MIN_CURVE_PILOT)
    rates = np.zeros(estimate.dataset_count)
    if count < full_count:
        rates = compute_category_failure_rates(estimate, scheme)
    if (rates <= MAX_FAILURE_RATE)[estimate.has_residuals].any():
        settings = RefitSettings(min(count, full_count), _PILOT_KEY, batch_size)
        job = BootstrapJob(estimate, scheme, SchemeOptions(), settings)
        status = run_bootstrap_job(job, uses_fallback=is_iterative).results.status
        rates = np.maximum(rates, (status != 0).mean(axis=-1))
    return np.where(estimate.has_residuals, rates, 0)


def compute_category_failure_rates(
    estimate: LinearizedEstimate, scheme: Scheme
) -> Float[np.ndarray, " datasets"]:
    """Return the probability that a resample omits a category, or all its non-extreme responses.

    That is a loss of rank or a separation, unless the model is a curve or has a penalty.
    """
    rates = np.zeros(estimate.dataset_count)
    if not estimate.model.is_linear or estimate.linearization.penalty is not None:
        return rates
    for dataset in np.flatnonzero(estimate.has_residuals).tolist():
        probabilities = []
        if scheme.picks_independent_units:
            probabilities = list(_iterate_omission_probabilities(estimate, dataset))
        elif scheme.draws_from_family:
            probabilities = list(_iterate_extreme_probabilities(estimate, dataset))
        rates[dataset] = 1 - np.prod(1 - np.array(probabilities))
    return rates


def _iterate_omission_probabilities(estimate: LinearizedEstimate, dataset: int) -> Iterator[float]:
    """Yield the probability of each way in which a sample of the units can omit too many."""
    data = estimate.data
    unit_count = get_dataset(data.n_units, dataset)
    labels = np.arange(data.y.shape[1]) if data.groups is None else data.groups
    categories = _list_categories(estimate, dataset)
    # A category with its own slopes needs as many distinct rows as it has coefficients.
    required_counts = Counter(np.packbits(rows).tobytes() for rows, _ in categories)
    extremes = [mask for _, mask in _list_extreme_responses(estimate, dataset)]

    def compute_probability(rows: RowMask, required_count: int = 1) -> float:
        size = len(np.unique(labels[rows]))
        if size > _MAX_RARE_UNITS:
            return 0
        if required_count == 1 or data.groups is not None:
            return float((1 - size / unit_count) ** unit_count)
        # Each row is in a resample with a probability of about 1 - 1/e.
        return float(bdtr(min(required_count - 1, size), size, -np.expm1(-1)))

    for rows, has_one_sign in categories:
        if required_count := required_counts.pop(np.packbits(rows).tobytes(), 0):
            yield compute_probability(rows, required_count)
        if has_one_sign:
            yield from (compute_probability(rows & ~mask) for mask in extremes if mask[rows].any())


def _iterate_extreme_probabilities(estimate: LinearizedEstimate, dataset: int) -> Iterator[float]:
    """Yield the probability that the family draws only one extreme response in each category."""
    family = estimate.family
    if not (isinstance(family, LikelihoodFamily) and family.is_discrete):
        return
    params = estimate.build_response_params()
    separable = [rows for rows, has_one_sign in _list_categories(estimate, dataset) if has_one_sign]
    for bound, _ in _list_extreme_responses(estimate, dataset):
        responses = np.full(estimate.data.y.shape, bound) * estimate.data.row_sizes
        log_probs = family.compute_log_prob(responses, params)[dataset]
        yield from (np.exp(log_probs[rows].sum()) for rows in separable)


def _list_extreme_responses(
    estimate: LinearizedEstimate, dataset: int
) -> list[tuple[float, RowMask]]:
    """Return each mean that an infinite predictor gives, with the rows that are at or beyond it."""
    family = estimate.family
    if not family.has_link_scale:
        return []
    y = get_dataset(estimate.data.y / estimate.data.row_sizes, dataset)
    lowest, highest = family.compute_mean(np.array([-np.inf, np.inf]))
    extremes = [(lowest, y <= lowest)]
    if np.isfinite(highest) and family.max_predictor == np.inf:
        extremes.append((highest, y >= highest))
    return extremes


def _list_categories(estimate: LinearizedEstimate, dataset: int) -> list[tuple[RowMask, bool]]:
    """List sets of rows whose predictor the model can change alone, and whether in one direction.

    They are the rows where a column differs from its median; and for each run of mutually exclusive
    indicators, the rows of the baseline level, which has no column.
    """
    columns, is_used = get_dataset(
        (estimate.data.x.drop_absorbed().values, estimate.data.used), dataset
    )
    categories = [(is_used, True)]
    for column in columns:
        values = column[is_used]
        median = np.partition(values, len(values) // 2)[len(values) // 2]
        if (rows := is_used & (column != median)).any():
            categories.append((rows, median in (values.min(), values.max())))
    for run in _group_exclusive_indicators(columns, is_used):
        if len(run) > 1 and (is_baseline := is_used & ~np.any(run, axis=0)).any():
            categories.append((is_baseline, True))
    return categories


def _group_exclusive_indicators(columns: np.ndarray, is_used: RowMask) -> list[list[RowMask]]:
    """Return the rows of each 0/1 column, in consecutive runs within which no row repeats."""
    runs: list[list[RowMask]] = []
    is_covered = is_used
    for column in columns:
        is_member = is_used & (column == 1)
        if np.count_nonzero(column[is_used]) != np.count_nonzero(is_member):
            continue
        if not runs or (is_member & is_covered).any():
            runs.append([])
            is_covered = np.zeros_like(is_used)
        runs[-1].append(is_member)
        is_covered = is_covered | is_member
    return runs
