"""Comparison of several estimates of one fit's uncertainty, with the main cause of a difference."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.bayes.misfits import find_remaining_misfits
from jaxreg.bayes.result import Posterior
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_level
from jaxreg.draws.moments import compute_mean_and_sd
from jaxreg.draws.quantiles import compute_quantiles
from jaxreg.estimates.bayesian import GROUP_SD
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.record import Misfit, NeedsFitError
from jaxreg.estimates.uncertainty import AUTOMATIC, GROUPED_KINDS, LogWaldUncertainty
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.imported import Tree, import_trees
from jaxreg.fitting.result import Fit
from jaxreg.notes import NoteCode
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.stacks import divide
from jaxreg.reports import build_summary, build_table

_PROBABILITIES = (np.arange(200) + 0.5) / 200
# The indices in `_PROBABILITIES` of the central 95% range.
_CENTRAL_RANGE = [5, -6]
_SANDWICH_KINDS = ("hc1", "hc3", "hac", *GROUPED_KINDS)
_MAX_WIDTH_RATIO = 1.25
_MAX_SHIFT = 0.3
_MIN_RESIDUAL_DF = 20
_MIN_ERROR_RATIO = 1.1
_SAME_CAUSE = "The likely cause is the same."
_NO_CAUSE = "No cause is evident. Look at `check_residuals` and `plots.corner`."

type _Result = Draws | Fit | Derived
type _Rows = dict[str, dict[str, np.ndarray]]
"""The table's values, by method label and then by column name."""


class _DistributionSummary(NamedTuple):
    center: Float[np.ndarray, "datasets k"]
    sd: Float[np.ndarray, "datasets k"]
    limits: Float[np.ndarray, "datasets k 2"]
    quantiles: Float[np.ndarray, "datasets k levels"]

    def compare_with(self, reference: "_DistributionSummary") -> dict[str, np.ndarray]:
        """Return the columns of `compare` for this summary, relative to `reference`."""
        lower, upper = np.moveaxis(self.limits, -1, 0)
        reference_lower, reference_upper = np.moveaxis(reference.limits, -1, 0)
        with np.errstate(invalid="ignore"):
            intersection = np.maximum(
                np.minimum(upper, reference_upper) - np.maximum(lower, reference_lower), 0
            )
            span = np.maximum(upper, reference_upper) - np.minimum(lower, reference_lower)
            distance = np.abs(self.quantiles - reference.quantiles).mean(axis=-1)
            # A few extreme refits can make an sd larger than any shift.
            half_range = np.ptp(reference.quantiles[..., _CENTRAL_RANGE], axis=-1) / 2
            scale = np.where(half_range > 0, np.fmin(reference.sd, half_range), reference.sd)
            return {
                "centre": self.center,
                "sd": self.sd,
                "lower": lower,
                "upper": upper,
                "width_ratio": divide(upper - lower, reference_upper - reference_lower),
                "shift": divide(self.center - reference.center, scale),
                "overlap": divide(intersection, span),
                "wasserstein": distance,
            }


def compare(*, level: float = 0.95, **results: Draws | Fit | Derived) -> "pd.DataFrame":
    """Return a table of each result's centre, sd and interval, measured against the first's.

    The first result's fit adds the rows "classical" and "sandwich"; for derived quantities, the
    first `Derived` does. Where results disagree, a note names the main cause and its remedy. A
    result may also be the ArviZ tree of a posterior from Bambi, PyMC or NumPyro.

    ``centre`` is the median of the draws, and ``shift`` its distance from the first result's, in
    that one's sds; or in halves of its central 95% range, if heavy tails make the sd larger.
    ``overlap`` is the fraction of the two intervals' span that both cover. ``wasserstein`` is the
    mean distance between their quantiles, in the parameter's units. "sandwich" is the fit's
    automatic interval where that is a sandwich, and otherwise the HC3 one.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    >>> boot, post = jaxreg.bootstrap(fit, seed=0), jaxreg.posterior(fit, seed=0)
    >>> table = jaxreg.compare(bootstrap=boot, bayes=post)
    >>> print(table.loc["income", "width_ratio"].round(1).tolist())
    [1.0, 0.2, 0.2, 1.5]
    """
    check_level(level)
    results = dict(zip(results, import_trees(results.values()), strict=True))
    names = _find_shared_names(results)
    fit = _get_fit(next(iter(results.values())))
    summaries = {
        label: _summarize_result(result, names, level) for label, result in results.items()
    }
    analytic = next((result for result in results.values() if isinstance(result, Derived)), None)
    if _are_parameters(results, names, fit):
        analytic = fit
    if analytic is not None:
        for label, kind in _choose_covariance_kinds(_get_fit(analytic)).items():
            # A file holds derived quantities' errors only of the default kind.
            with suppress(NeedsFitError):
                summary = _summarize_analytic(analytic, names, level, kind)
                if label == "sandwich":
                    summary = _apply_automatic_sandwich(summary, analytic, names, level)
                summaries.setdefault(label, summary)
    reference = next(iter(summaries.values()))
    rows = {label: summary.compare_with(reference) for label, summary in summaries.items()}
    columns = {
        name: np.stack([row[name] for row in rows.values()], axis=-1).reshape(len(reference.sd), -1)
        for name in next(iter(rows.values()))
    }
    labels = [(name, label) for name in names for label in rows]
    table = build_table(columns, labels, ("parameter", "method"), fit.record.responses.stacking)
    title = f"Comparison with {next(iter(results))}: {level * 100:g}% intervals"
    return build_summary(table, title, {}, _build_notes(results, names, rows, fit))


def _find_shared_names(results: dict[str, _Result]) -> list[str]:
    """Return the parameters that all the results have."""
    for label, result in results.items():
        if not isinstance(result, Draws | Fit | Derived):
            raise TypeError(
                f"`{label}` must be a `Bootstrap`, `Posterior`, `Fit`, `Derived` or ArviZ tree; "
                f"got {type(result)}."
            )
    if not results:
        raise TypeError("Pass results by name, such as `bootstrap=boot, bayes=post`.")
    sizes = {label: _describe_size(_get_fit(result)) for label, result in results.items()}
    if len(set(sizes.values())) > 1:
        details = ", ".join(f"`{label}` is {size}" for label, size in sizes.items())
        raise ValueError(f"The results are for different numbers of data sets: {details}.")
    name_lists = [result.names for result in results.values()]
    names = [name for name in name_lists[0] if all(name in other for other in name_lists)]
    if not names:
        raise ValueError(
            f"The results have no parameter in common: {format_truncated_list(name_lists)}."
        )
    return names


def _describe_size(fit: Fit) -> str:
    responses = fit.record.responses
    return f"a stack of {len(responses.y):,}" if responses.stacked else "a single fit"


def _get_fit(result: _Result) -> Fit:
    return result if isinstance(result, Fit) else result.fit


def _is_derived(result: _Result) -> bool:
    return result.record.is_derived if isinstance(result, Draws) else isinstance(result, Derived)


def _are_parameters(results: dict[str, _Result], names: list[str], fit: Fit) -> bool:
    """Return whether `names` are parameters of `fit`. A marginal effect has the name of one."""
    return set(names) <= set(fit.names) and not any(map(_is_derived, results.values()))


def _select_parameters(result: _Result, values: np.ndarray, names: list[str]) -> np.ndarray:
    stack = _get_fit(result).record.to_stack(values)
    return stack[:, [result.names.index(name) for name in names]]


def _summarize_result(result: _Result, names: list[str], level: float) -> _DistributionSummary:
    if isinstance(result, Fit | Derived):
        return _summarize_analytic(result, names, level, None)
    draws = result.record.values[:, [result.names.index(name) for name in names]]
    quantiles = compute_quantiles(
        draws, np.append(_PROBABILITIES, 0.5), np.zeros(len(_PROBABILITIES) + 1, bool), False
    )
    sd = compute_mean_and_sd(draws, np.nan_to_num(quantiles[..., -1]))[1]
    limits = _select_parameters(result, result.interval(level), names)
    return _DistributionSummary(quantiles[..., -1], sd, limits, quantiles[..., :-1])


def _summarize_analytic(
    result: Fit | Derived, names: list[str], level: float, kind: str | None
) -> _DistributionSummary:
    errors = result.record.uncertainty if isinstance(result, Fit) else result.quantities
    center = _select_parameters(result, result.params, names)
    sd = errors.compute_stderr(kind)[:, [result.names.index(name) for name in names]]
    limits = _select_parameters(result, result.interval(level, covariance=kind), names)
    return _DistributionSummary(
        center,
        sd,
        limits,
        center[..., None] + sd[..., None] * compute_normal_quantile(_PROBABILITIES),
    )


def _apply_automatic_sandwich(
    summary: _DistributionSummary, result: Fit | Derived, names: list[str], level: float
) -> _DistributionSummary:
    """Replace `summary` for each data set whose automatic covariance is a sandwich."""
    try:
        kinds = _get_fit(result).record.uncertainty.list_kinds(AUTOMATIC)
    except NeedsFitError:  # A file of release 0.1.0 has no automatic covariance.
        return summary
    is_sandwich = np.isin(kinds, _SANDWICH_KINDS)
    if not is_sandwich.any():
        return summary
    automatic = _summarize_analytic(result, names, level, AUTOMATIC)
    return summary._make(
        np.where(is_sandwich, new.T, old.T).T for new, old in zip(automatic, summary, strict=True)
    )


def _choose_covariance_kinds(fit: Fit) -> dict[str, str]:
    if isinstance(fit.record.uncertainty, LogWaldUncertainty):
        return {"classical": "classical", "reml": "reml"}
    if not (fit.record.df >= 1).any():
        return {"classical": "classical"} if fit.record.is_noise_known else {}
    robust_kind = "hc3" if fit.record.max_leverage.max() < 0.99 else "hc1"
    return {
        "classical": "classical",
        "sandwich": robust_kind if fit.record.responses.groups is None else "cluster",
    }


def _build_notes(results: dict[str, _Result], names: list[str], rows: _Rows, fit: Fit) -> list[str]:
    (reference_label, reference), *others = results.items()
    notes = []
    causes: list[str] = []
    for label, result in others:
        ratio, shift = (rows[label][name] for name in ("width_ratio", "shift"))
        differs = (
            (ratio > _MAX_WIDTH_RATIO)
            | (ratio < 1 / _MAX_WIDTH_RATIO)
            | (np.abs(shift) > _MAX_SHIFT)
        )
        if not differs.any():
            notes.append(f"{label} agrees with {reference_label}.")
        elif fit.record.responses.stacked:
            notes.append(
                f"{label} differs from {reference_label} in {differs.any(axis=-1).sum():,} "
                "of the data sets."
            )
        else:
            indices = np.flatnonzero(differs[0])
            differing_names = [names[index] for index in indices]
            # A derived quantity may depend on any parameter.
            parameters = differing_names if _are_parameters(results, names, fit) else fit.names
            pair = (reference, result)
            if (explanation := _describe_mismatch(pair)) is None:
                cause = _find_cause(
                    pair,
                    list(map(fit.names.index, parameters)),
                    ratio[0, indices],
                    _are_both_robust(rows, label, indices),
                )
                explanation = _NO_CAUSE
                if cause is not None:
                    explanation = _SAME_CAUSE if cause in causes else f"Likely cause: {cause}."
                    causes.append(cause)
            notes.append(
                f"{label} differs from {reference_label} for "
                f"{format_truncated_list(differing_names, 8)}. {explanation}"
            )
    # An ArviZ tree may hold any number of auxiliary variables.
    native_results = [result for result in results.values() if not isinstance(result, Tree)]
    all_names = dict.fromkeys(name for result in native_results for name in result.names)
    if omitted := [name for name in all_names if name not in names]:
        notes.append(
            f"Not compared, since some result lacks them: {format_truncated_list(omitted, 8)}."
        )
    if not causes:
        is_one_fit = all(_is_same_fit(fit, _get_fit(result)) for _, result in others)
        subject = "The data" if is_one_fit else f"The residuals of the fit of {reference_label}"
        # Results that rest on one wrong model can agree with each other.
        notes += [
            f"{subject} show {misfit.cause}. {misfit.remedy}."
            for misfit in find_remaining_misfits(fit, results.values(), any)
            if (misfit.error_ratios > _MAX_WIDTH_RATIO).any()
        ]
    if any(
        _has_group_effects(result) != _has_group_effects(reference)
        and (np.abs(rows[label]["shift"]) > _MAX_SHIFT).any()
        for label, result in others
    ):
        notes.append(
            "The slopes answer different questions. With group effects, a slope is mostly the "
            "change within a group; the fit also counts differences between groups."
        )
    return notes


def _has_group_effects(result: _Result) -> bool:
    return isinstance(result, Posterior) and GROUP_SD in result.record.chains.names


def _is_same_fit(first: Fit, second: Fit) -> bool:
    return first is second or (
        first.names == second.names and np.array_equal(first.params, second.params)
    )


def _are_both_robust(rows: _Rows, label: str, indices: np.ndarray) -> bool:
    """Return whether `label` and the reference are as wide as the sandwich, unlike "classical"."""
    if not {"classical", "sandwich"} <= rows.keys():
        return False
    widths = {name: row["width_ratio"][0, indices] for name, row in rows.items()}
    min_width = widths["sandwich"] / _MAX_WIDTH_RATIO
    is_robust = (np.minimum(widths[label], 1) >= min_width) & (widths["classical"] < min_width)
    return bool(is_robust.any())


def _describe_mismatch(pair: tuple[_Result, _Result]) -> str | None:
    """Return a sentence if `pair` holds different quantities or fits, and otherwise None."""
    if len({_is_derived(result) for result in pair if not isinstance(result, Tree)}) > 1:
        return "One holds the fit's parameters, and the other derived quantities of the same names."
    if not _is_same_fit(*map(_get_fit, pair)):
        return "They come from different fits."
    return None


def _find_cause(
    pair: tuple[_Result, _Result], indices: list[int], width_ratios: np.ndarray, are_robust: bool
) -> str | None:
    """Return the main cause of a difference within `pair` with its remedy, if one is evident.

    The parameters that differ are at `indices` of the fit's, and have these `width_ratios`.
    `are_robust` is the result of `_are_both_robust`.
    """
    fit = _get_fit(pair[0])
    with np.errstate(divide="ignore"):
        differences = np.log(width_ratios)
    is_posterior = [isinstance(result, Posterior) for result in pair]

    def measure_effect(misfit: Misfit) -> float:
        effects = np.nan_to_num(np.log(misfit.error_ratios[indices]))
        if is_posterior[0] == is_posterior[1] or len(effects) != len(differences):
            return float(np.abs(effects).max())
        # A posterior ignores the misfit, so the other result must differ in that direction.
        return float((effects * np.sign(differences) * (1 if is_posterior[0] else -1)).max())

    misfits = sorted(find_remaining_misfits(fit, pair, all), key=measure_effect, reverse=True)
    misfits = [misfit for misfit in misfits if measure_effect(misfit) > np.log(_MIN_ERROR_RATIO)]
    other_causes = list(_iterate_other_causes(pair, fit))
    difference = np.abs(differences).max()
    # A misfit that explains under half of the difference in widths is the cause only by default.
    if misfits and (measure_effect(misfits[0]) > difference / 2 or not other_causes):
        main, *others = misfits
        prefix = "their different allowances for " if are_robust and not any(is_posterior) else ""
        sentences = [f"{prefix}{main.cause}. {main.remedy}"]
        sentences += [
            f"The data also show {misfit.cause}. {misfit.remedy}"
            for misfit in others
            if measure_effect(misfit) > max(np.log(_MAX_WIDTH_RATIO), measure_effect(main) / 2)
        ]
        return ". ".join(sentences)
    if other_causes:
        return other_causes[0]
    if fit.record.responses.groups is not None and any(isinstance(r, Posterior) for r in pair):
        return _describe_groups(fit, indices)
    if fit.record.responses.n_units[0] - len(fit.names) < _MIN_RESIDUAL_DF:
        units = "rows" if fit.record.responses.groups is None else "groups"
        return f"few {units}, from which a bootstrap learns the noise only roughly"
    if isinstance(fit.model, Model) and fit.model.is_closed_form:
        return None
    return "a skewed likelihood, whose skew a bootstrap and a posterior show differently"


def _iterate_other_causes(pair: tuple[_Result, _Result], fit: Fit) -> Iterator[str]:
    """Yield the causes that do not lie in the noise, with their remedies, from the most serious."""
    if any(isinstance(result, Tree) for result in pair):
        yield "other priors or another model, which an ArviZ tree does not state"
        return
    posteriors = [result for result in pair if isinstance(result, Posterior)]
    for result in pair:
        if isinstance(result, Bootstrap) and result.n_failed > 0.005 * result.n_resamples:
            yield (
                f"{result.n_failed / result.n_resamples:.1%} of the refits failed, and count "
                'against the bootstrap\'s limits. Try `scheme="auto"`, or a simpler model'
            )
    if posteriors and any(
        note.code is NoteCode.SECONDARY_OPTIMUM for note in fit.record.get_notes(True)
    ):
        yield "a second optimum of the likelihood, which only the posterior takes in"
    if any(result.record.is_prior_influential.any() for result in posteriors):
        yield 'a strong prior. To see its effect, pass `priors="flat"`'
    bounds = np.broadcast_to(fit.record.uncertainty.bounds[0], (len(fit.names), 2))
    if (np.abs(bounds - fit.params[:, None]) <= 2 * np.nan_to_num(fit.stderr)[:, None]).any():
        yield "a bound near the estimate, on which refits pile up and a posterior does not"


def _describe_groups(fit: Fit, indices: list[int]) -> str:
    """Describe a difference that a posterior's random intercepts cause."""
    errors = fit.record.uncertainty.compute_stderr
    if (errors("cluster") < errors("classical") / _MAX_WIDTH_RATIO)[0, indices].any():
        return (
            "the groups agree more closely than independent rows would, as when they share a "
            "pattern that the curve lacks. Look at `plots.residuals`"
        )
    return "the group effects, which only the posterior has"
