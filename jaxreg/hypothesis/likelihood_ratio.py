"""The `likelihood_ratio_test` verb."""

from collections import Counter

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.restrictions import get_term_name
from jaxreg.estimates.contrasts import (
    Contrast,
    WaldStatistic,
    check_testable,
    compute_p_value,
    compute_wald_statistic,
    explain_undefined_statistic,
)
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.uncertainty import AUTOMATIC
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.fitting.significance import (
    HypothesisRecord,
    HypothesisTest,
    convert_to_reported,
    describe_distribution,
    get_untested_notes,
)
from jaxreg.hypothesis.nesting import Nesting, find_nesting
from jaxreg.hypothesis.trials import (
    correct_p_value,
    estimate_trial_count,
    fit_responses,
    simulate_null_responses,
)
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.numerics.distributions import compute_f_quantile
from jaxreg.numerics.stacks import divide, sum_squares

_CLASSICAL = "classical"
# "auto" keeps the classical test unless a test at 5% would be oversized by more than this.
_NOMINAL_SIZE = 0.05
_MAX_SIZE = 0.07
# Searches end this near their optimum, so a statistic above minus this is 0.
_SEARCH_TOLERANCE = 1e-4


def likelihood_ratio_test(
    reduced: Fit, full: Fit, *, covariance: str | None = None
) -> HypothesisTest:
    """Test a model against a larger one that contains it, on the same data.

    The statistic is F for least squares with estimated noise, and for a family with Pearson's
    dispersion. Otherwise it is χ², twice the difference in log likelihood.

    Parameters
    ----------
    reduced, full
        Two fits, or two stacks. They may differ in the mean, in `noise`, or as `Poisson` does
        from `NegativeBinomial`.
    covariance
        By default, that of `full`. Any kind but ``"classical"`` scales the statistic by the ratio
        of that kind's Wald statistic to the classical one before taking `p_value`. ``"auto"``
        does so with `groups`, and where the diagnosis shows that the classical test is oversized.
        Those kinds also allow for the search over a parameter that has no effect in `reduced`.

    Examples
    --------
    >>> import jaxreg
    >>> engel = jaxreg.datasets.engel()
    >>> line = jaxreg.fit(jaxreg.Polynomial(1), "income", "food", data=engel)
    >>> cubic = jaxreg.fit(jaxreg.Polynomial(3), "income", "food", data=engel)
    >>> test = jaxreg.likelihood_ratio_test(line, cubic)
    >>> print(round(test.statistic, 1), test.df, test.method)
    33.9 (2, 231.0) hac
    """
    reduced_estimate = _read_fit(reduced, "reduced")
    estimate = _read_fit(full, "full")
    kind = estimate.uncertainty.resolve_kind(covariance)
    nesting = find_nesting(reduced_estimate, estimate)
    count = nesting.restriction_count
    statistic, df = _compute_ratio(reduced_estimate, estimate, nesting)
    classical_p_value = compute_p_value(statistic, count, df)
    notes = []
    if names := [name for name in nesting.nuisance_names if estimate.nuisance_bounds[name][0] == 0]:
        # Under the hypothesis, half of the estimates are at the bound (Self and Liang 1987).
        boundary_p_value = 0
        if count > 1:
            boundary_p_value = compute_p_value(statistic * count / (count - 1), count - 1, df)
        classical_p_value = np.where(statistic == 0, 1, (classical_p_value + boundary_p_value) / 2)
        notes.append(Note(NoteCode.BOUNDARY_NULL, {"name": names[0]}))
    p_value = classical_p_value
    methods = np.array([_CLASSICAL])
    columns = {}
    if nesting.nuisance_names or nesting.contrast is None:
        _check_unadjusted_test(estimate, kind, is_named=covariance is not None)
        notes.append(Note(NoteCode.UNADJUSTED_RATIO))
    elif not estimate.uncertainty.is_classical(kind):
        adjusted, is_adjusted = _adjust_p_value(estimate, nesting.contrast, statistic, df, kind)
        p_value = np.where(is_adjusted, adjusted, p_value)
        methods = np.where(is_adjusted, estimate.uncertainty.list_kinds(kind), _CLASSICAL)
        if is_adjusted.any():
            errors = estimate.uncertainty.describe_errors(kind, estimate.data.stacked)
            notes.append(Note(NoteCode.ADJUSTED_RATIO, {"errors": errors}))
            columns = {"classical_p_value": classical_p_value}
    if not estimate.data.stacked and np.isnan(p_value[0]):
        raise ValueError(explain_undefined_statistic(estimate, count))
    is_searched = ~nesting.is_identified & ~np.isnan(p_value)
    if is_searched.any() and kind != _CLASSICAL:
        trial_counts = np.ones(len(p_value))
        for dataset in np.flatnonzero(is_searched).tolist():
            trial_counts[dataset] = _count_trials(reduced_estimate, estimate, nesting, dataset)
        p_value = correct_p_value(p_value, trial_counts)
        columns = {"classical_p_value": classical_p_value}
        notes.append(Note(NoteCode.UNIDENTIFIED_NULL, {"count": trial_counts.max()}))
    record = HypothesisRecord(
        title=f"Likelihood-ratio {describe_distribution(df)} test of a {estimate.title}",
        labels=_list_omitted_names(reduced_estimate, estimate, nesting),
        restriction_count=count,
        statistic=convert_to_reported(statistic, count, df),
        denominator_df=df,
        p_value=p_value,
        methods=methods,
        columns=columns,
        stacked=estimate.data.stacking,
        notes=tuple(format_notes(notes + get_untested_notes(p_value))),
    )
    return HypothesisTest(record)


def _read_fit(fit: Fit, name: str) -> LinearizedEstimate:
    if not isinstance(fit, Fit):
        raise TypeError(f"`{name}` must be the result of `jaxreg.fit`; got {type(fit).__name__}.")
    estimate = get_estimate(fit)
    if not isinstance(estimate, LinearizedEstimate):
        raise ValueError(
            "A simpler `GP` has a hyperparameter at 0 or at infinity, where a likelihood ratio has "
            "no known distribution. Use `select`, or `wald_test` for the parameters of its mean."
        )
    check_testable(estimate)
    if estimate.log_likelihood is None and estimate.deviance is None:
        raise ValueError(
            f"{estimate.family!r} is a loss and not a likelihood, so it has no likelihood ratio. "
            "Use `full.wald_test`."
        )
    return estimate


def _compute_ratio(
    reduced: LinearizedEstimate, full: LinearizedEstimate, nesting: Nesting
) -> tuple[Float[np.ndarray, " datasets"], Float[np.ndarray, " datasets"]]:
    """Return the statistic as F, and the degrees of freedom of its denominator."""
    family = full.family
    df = np.where(full.failed, np.nan, np.inf)
    has_dispersion = bool(family.nuisance_names) and not family.nuisance_affects_fit
    with np.errstate(invalid="ignore"):
        if family.is_least_squares and not full.has_noise_model:
            rise = reduced.linearization.rss - full.linearization.rss
            statistic = divide(rise, full.noise_sd**2)
            df = full.df if full.is_noise_sd_estimated else df
        elif has_dispersion:
            assert reduced.deviance is not None and full.deviance is not None
            statistic = divide(reduced.deviance - full.deviance, full.noise_sd**2)
            df = full.df
        else:
            assert reduced.log_likelihood is not None and full.log_likelihood is not None
            statistic = 2 * (full.log_likelihood - reduced.log_likelihood)
    is_worse = statistic < -_SEARCH_TOLERANCE
    if is_worse[0] and not full.data.stacked:
        raise ValueError(
            "`full` fits worse than `reduced`, which it contains, so its search ended at a local "
            "optimum. Fit it again with a `start` near the estimates of `reduced`."
        )
    if nesting.nuisance_names:
        statistic = np.where(statistic < _SEARCH_TOLERANCE**2, 0, statistic)
    statistic = np.where(nesting.is_nested & ~is_worse, np.maximum(statistic, 0), np.nan)
    return statistic / nesting.restriction_count, df


def _count_trials(
    reduced: LinearizedEstimate, full: LinearizedEstimate, nesting: Nesting, dataset: int
) -> float:
    """Return how many trials the search of `full` is worth, where `reduced` is true."""
    predictor = reduced.linearize_predictor(reduced.data.x.values)[0]
    y = simulate_null_responses(full, dataset, predictor)
    fits = fit_responses(reduced, dataset, y), fit_responses(full, dataset, y)
    statistic, df = _compute_ratio(*fits, nesting._replace(is_nested=np.ones(len(y), bool)))
    return estimate_trial_count(compute_p_value(statistic, nesting.restriction_count, df))


def _check_unadjusted_test(estimate: LinearizedEstimate, kind: str, is_named: bool) -> None:
    """Raise if a test of the noise or of effects was to allow for what only a sandwich can."""
    ignores_groups = estimate.data.groups is not None and not estimate.models_groups
    if kind not in (_CLASSICAL, "reml") and (ignores_groups or (is_named and kind != AUTOMATIC)):
        raise ValueError(
            "These models differ in their noise or in their absorbed effects, and a test of those "
            "cannot allow for `groups` or use a robust covariance. Use "
            '`covariance="classical"` if the rows are independent, with noise as the model states.'
        )


def _adjust_p_value(
    estimate: LinearizedEstimate,
    contrast: Contrast,
    statistic: np.ndarray,
    df: np.ndarray,
    kind: str,
) -> tuple[Float[np.ndarray, " datasets"], Bool[np.ndarray, " datasets"]]:
    """Return p-values under this `kind` of covariance, and which data sets are to use them.

    For linear least squares they are those of the Wald test.
    """
    count = contrast.distances.shape[1]
    wald = compute_wald_statistic(estimate, contrast, kind)
    variance = estimate.noise_sd**2
    classical = divide(sum_squares(contrast.distances), count * variance)
    scaled = np.where(classical == 0, 0 * wald.value, statistic * divide(wald.value, classical))
    is_adjusted = estimate.uncertainty.list_kinds(kind) != _CLASSICAL
    if estimate.has_noise_model:
        # The ratio estimates the noise again under the null, so scaling it would correct it twice.
        p_values = (
            compute_p_value(wald.value, count, wald.df),
            compute_p_value(statistic, count, df),
        )
        return np.maximum(*p_values), is_adjusted
    if kind == AUTOMATIC and estimate.data.groups is None:
        is_adjusted = is_adjusted & ~(_estimate_size(wald, variance, df) <= _MAX_SIZE)
    return compute_p_value(scaled, count, wald.df), is_adjusted


def _estimate_size(wald: WaldStatistic, variance: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Return the size of the classical test if the covariance is that of `wald`.

    The statistic is then a weighted sum of χ² variables, as in Rao and Scott (1984).
    """
    ratios = divide(wald.variances, variance[:, None])
    critical_value = compute_f_quantile(np.asarray(ratios.shape[1]), df, 1 - _NOMINAL_SIZE)
    effective_count = divide(ratios.sum(axis=-1) ** 2, sum_squares(ratios))
    return compute_p_value(divide(critical_value, ratios.mean(axis=-1)), effective_count, wald.df)


def _list_omitted_names(
    reduced: LinearizedEstimate, full: LinearizedEstimate, nesting: Nesting
) -> tuple[str, ...]:
    """Name the parameters that `reduced` lacks, if those account for the restrictions."""
    names = (*(name for name in full.names if name not in reduced.names), *nesting.nuisance_names)
    if len(names) != nesting.restriction_count:
        return ("reduced model",)
    # A term is named once if `reduced` lacks all of its several levels.
    terms = Counter(map(get_term_name, names))
    partial_terms = set(map(get_term_name, reduced.names))
    first, *others = dict.fromkeys(
        term if terms[term := get_term_name(name)] > 1 and term not in partial_terms else name
        for name in names
    )
    return (f"without {first}", *others)
