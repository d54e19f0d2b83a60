"""The Wald test of linear restrictions."""

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.restrictions import Hypothesis, Restrictions, read_restrictions
from jaxreg.estimates.contrasts import (
    Contrast,
    WaldStatistic,
    check_identified,
    check_testable,
    compute_function_gradients,
    compute_function_values,
    compute_p_value,
    compute_wald_statistic,
    explain_undefined_statistic,
)
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.fitting.significance import (
    HypothesisRecord,
    HypothesisTest,
    convert_to_reported,
    describe_distribution,
    get_untested_notes,
)
from jaxreg.notes import format_notes
from jaxreg.numerics.stacks import apply_matrices, compute_norm, divide, sum_squares


def run_wald_test(estimate: Estimate, hypothesis: Hypothesis, kind: str | None) -> HypothesisTest:
    """Test `hypothesis` in each data set of `estimate`, with this `kind` of covariance."""
    check_identified(estimate)
    check_testable(estimate)
    restrictions = read_restrictions(hypothesis, estimate.names)
    count = len(restrictions.values)
    values = compute_function_values(estimate, restrictions)
    deviations = values - restrictions.values
    if isinstance(estimate, LinearizedEstimate):
        gradients = compute_function_gradients(estimate, restrictions)
        contrast = Contrast.from_gradients(gradients, deviations)
        statistic, df, variances = compute_wald_statistic(estimate, contrast, kind)
        variances = variances * compute_norm(gradients) ** 2
    else:
        statistic, df, variances = _compute_latent_statistic(
            estimate, restrictions, deviations, kind
        )
    p_value = compute_p_value(statistic, count, df)
    if not estimate.data.stacked and np.isnan(p_value[0]):
        raise ValueError(explain_undefined_statistic(estimate, count))
    columns = {"estimate": values[:, 0], "stderr": np.sqrt(variances[:, 0])} if count == 1 else {}
    errors = estimate.uncertainty.describe_errors(kind, estimate.data.stacked)
    record = HypothesisRecord(
        title=f"Wald {describe_distribution(df)} test of a {estimate.title}: {errors}",
        labels=restrictions.labels,
        restriction_count=count,
        statistic=convert_to_reported(statistic, count, df),
        denominator_df=df,
        p_value=p_value,
        methods=estimate.uncertainty.list_kinds(kind),
        columns=columns,
        stacked=estimate.data.stacking,
        notes=tuple(format_notes(get_untested_notes(p_value))),
    )
    return HypothesisTest(record)


def _compute_latent_statistic(
    estimate: Estimate, restrictions: Restrictions, deviations: np.ndarray, kind: str | None
) -> WaldStatistic:
    """Test the parameters of a Gaussian process's mean, by the curvature of its likelihood."""
    involved = restrictions.involved
    is_positive = (estimate.uncertainty.bounds[:, involved, 0] >= 0).any(axis=0)
    if is_positive.any():
        names = format_truncated_list([repr(estimate.names[j]) for j in involved[is_positive]])
        raise ValueError(
            f"The estimate of {names} must be positive and is far from normal, so a `GP` has no "
            'Wald test of it. Use `fit.interval(method="profile")`.'
        )
    covariance = estimate.compute_param_covariance(kind)
    covariance = restrictions.apply_matrix(restrictions.apply_matrix(covariance).mT)
    variances = np.einsum("dii->di", covariance)
    sd = np.sqrt(variances)
    correlation = divide(covariance, sd[:, None] * sd[..., None])
    is_valid = np.isfinite(correlation).all(axis=(1, 2))
    values, vectors = np.linalg.eigh(np.where(is_valid[:, None, None], correlation, 0))
    roots = np.sqrt(np.where(values > 1e-14, values, np.nan))
    scores = apply_matrices(vectors.mT, divide(deviations, sd)) / roots
    statistic = sum_squares(scores) / scores.shape[1]
    df = np.broadcast_to(estimate.uncertainty.compute_param_df(kind), estimate.params.shape)
    return WaldStatistic(statistic, df[:, involved].min(axis=-1), variances)
