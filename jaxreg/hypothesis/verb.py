"""The `bootstrap_test` verb."""

from typing import Any

import numpy as np

from jaxreg.data.restrictions import read_restrictions
from jaxreg.data.settings import check_choice, check_count, check_size
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.estimates.contrasts import check_identified, check_testable, explain_undefined_statistic
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.fitting.significance import HypothesisRecord, convert_to_reported, get_untested_notes
from jaxreg.hypothesis.job import JobResults, NullBootstrapJob
from jaxreg.hypothesis.multipliers import MULTIPLIER_VALUES
from jaxreg.hypothesis.problem import NullProblem
from jaxreg.hypothesis.result import BootstrapTest, BootstrapTestRequest
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.numerics.stacks import divide
from jaxreg.resampling.schemes import get_scheme_names

MAX_BOOTSTRAP_RESTRICTIONS = 200


def bootstrap_test(
    fit: Fit,
    hypothesis: Any,
    n_resamples: int = 9999,
    *,
    scheme: str = "auto",
    seed: Seed | None = None,
    multipliers: str = "auto",
    batch_size: int | None = None,
    progress: bool | None = None,
) -> BootstrapTest:
    """Test linear restrictions against resamples in which they are true.

    With `groups`, this is the restricted wild cluster bootstrap (Cameron, Gelbach and Miller 2008).

    Parameters
    ----------
    fit
        The result of `fit` or `fit_many`.
    hypothesis
        As for `Fit.wald_test`.
    n_resamples
        If a wild scheme has at most three times this many distinct resamples, each is used once.
    scheme
        Any scheme of `bootstrap` that holds x fixed. ``"auto"`` chooses for each data set, from
        its groups, family and error bars, and from what its residuals show.
    multipliers
        For ``"wild"`` and ``"wild_cluster"``: ``"rademacher"``, which are signs, or ``"webb"``,
        which have six values. ``"auto"`` takes signs for 7 or more groups or rows, Webb's for up
        to 4, and between those a mixture, which is always enumerated.
    seed, batch_size, progress
        As for `bootstrap`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    >>> test = jaxreg.bootstrap_test(fit, "income = 0.5", seed=0)
    >>> print(test.scheme, round(test.p_value, 1), test.interval().round(1))
    wild 0.9 [0.3 0.6]
    """
    estimate = get_estimate(fit)
    _check_model(estimate)
    restrictions = read_restrictions(hypothesis, estimate.names)
    count = len(restrictions.values)
    if count > MAX_BOOTSTRAP_RESTRICTIONS:
        raise ValueError(
            f"A bootstrap test is limited to {MAX_BOOTSTRAP_RESTRICTIONS} restrictions; got "
            f"{count:,}. Use `fit.wald_test`."
        )
    request = BootstrapTestRequest(
        restrictions,
        check_count("n_resamples", n_resamples),
        check_choice("scheme", scheme, ("auto", *get_scheme_names())),
        check_choice("multipliers", multipliers, ("auto", *MULTIPLIER_VALUES)),
        resolve_seed(seed, estimate.dataset_count)[0],
    )
    check_size(request.n_resamples * 16, "The draws", "Lower `n_resamples`.")
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    job = request.build_job(fit, batch_size, progress)
    results = job.run_tests()
    if not estimate.data.stacked and np.isnan(results.p_value[0]):
        raise ValueError(_explain_failure(job.problem))
    record = _build_record(job, results)
    return BootstrapTest(
        record, fit, request, results.resample_counts, results.is_enumerated, jobs=[job]
    )


def _check_model(estimate: Estimate) -> None:
    if not isinstance(estimate, LinearizedEstimate):
        raise ValueError(
            "A `GP` has no fit under restrictions. Use `fit.wald_test` for the parameters of its "
            "mean, and `bootstrap` for intervals."
        )
    check_identified(estimate)
    check_testable(estimate)
    if not estimate.family.is_differentiable:
        raise ValueError(
            f"The residuals of {estimate.family!r} do not give the density on which its errors "
            "depend, so it has no bootstrap test. Use `fit.wald_test`, or `bootstrap`."
        )


def _explain_failure(problem: NullProblem) -> str:
    fits = problem.restricted_fits if problem.is_testable[0] else None
    if fits is not None and np.isnan(fits.statistic[0]):
        return (
            "The model has no finite fit within its `bounds` under `hypothesis`, so there is "
            "nothing to resample from. Test other values, or use `fit.wald_test`."
        )
    return explain_undefined_statistic(problem.estimate, problem.count)


def _build_record(job: NullBootstrapJob, results: JobResults) -> HypothesisRecord:
    problem = job.problem
    estimate = problem.estimate
    p_value = results.p_value
    columns = {"estimate": problem.function_values[:, 0]} if problem.count == 1 else {}
    if not results.is_enumerated.all():
        error = np.sqrt(divide(p_value * (1 - p_value), results.resample_counts))
        columns["p_value_mc_error"] = np.where(results.is_enumerated, 0, error)
    notes = get_untested_notes(p_value)
    if results.failure_count:
        notes.append(Note(NoteCode.FAILED_TEST_REFITS, {"count": results.failure_count}))
    if job.parts and (fits := problem.restricted_fits) and not fits.is_identified.all():
        notes.append(Note(NoteCode.UNIDENTIFIED_NULL, {"count": results.trial_count}))
    descriptions = dict.fromkeys(
        f"{'all ' if part.is_enumerated else ''}{part.resample_count:,} "
        f"{job.scheme_names[part.datasets[0]]} resamples"
        + (f" ({part.multiplier_name})" if part.multiplier_name else "")
        for part in job.parts
    )
    resamples = " or ".join(descriptions) or "no resamples"
    return HypothesisRecord(
        title=f"Bootstrap test of a {estimate.title}: {resamples}",
        labels=problem.restrictions.labels,
        restriction_count=problem.count,
        statistic=convert_to_reported(results.statistic, problem.count, results.df),
        denominator_df=results.df,
        p_value=p_value,
        methods=job.scheme_names,
        columns=columns,
        stacked=estimate.data.stacking,
        notes=tuple(format_notes(notes)),
    )
