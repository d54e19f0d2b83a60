"""The summary table of a fit."""

__lazy_modules__ = ["pandas"]

import numpy as np
import pandas as pd

from jaxreg.data.settings import check_level
from jaxreg.estimates.estimate import Estimate
from jaxreg.fitting.derived import HasRecord, build_test_columns
from jaxreg.notes import format_notes
from jaxreg.reports import build_summary, build_table


def build_fit_summary(
    fit: HasRecord, estimate: Estimate, level: float, covariance: str | None
) -> "pd.DataFrame":
    """Return the summary of `fit`, whose record is `estimate`."""
    uncertainty = estimate.uncertainty
    columns = _build_columns(estimate, level, covariance)
    errors = uncertainty.describe_errors(covariance, estimate.data.stacked)
    row_names = estimate.names
    if estimate.tabulates_nuisance:
        row_names += estimate.nuisance_names
        statistic_names = ("r2",)
    elif estimate.has_row_residuals:
        statistic_names = ("r2", "residual_sd")
    else:
        statistic_names = ("deviance", *estimate.nuisance_names)
    return build_summary(
        build_table(columns, row_names, "parameter", estimate.data.stacking),
        f"{estimate.title}: {errors}, {level * 100:g}% intervals",
        get_statistics(fit, *statistic_names),
        format_notes(estimate.get_notes(uncertainty.is_classical(covariance))),
    )


def get_statistics(fit: HasRecord, *first_names: str) -> dict[str, float]:
    """Return the statistics `first_names`, then those of every summary. A stack has none."""
    record = fit.record
    if record.responses.stacked:
        return {}
    nuisance = record.nuisance
    values = {
        name: record.to_public(nuisance[name]) if name in nuisance else getattr(fit, name)
        for name in (*first_names, "df_residual", "reduced_chi2", "aic", "bic")
    }
    return {name: value for name, value in values.items() if value is not None}


def _build_columns(
    estimate: Estimate, level: float, covariance: str | None
) -> dict[str, np.ndarray]:
    """Return the estimates, errors, limits and tests, with a row for each tabulated parameter."""
    uncertainty = estimate.uncertainty
    stderr = uncertainty.compute_stderr(covariance)
    limits = uncertainty.compute_wald_limits(check_level(level), covariance)
    columns = {
        "estimate": estimate.params,
        "stderr": stderr,
        "lower": limits[..., 0],
        "upper": limits[..., 1],
    }
    if not estimate.is_penalized:
        df = uncertainty.compute_param_df(covariance)
        columns |= build_test_columns(estimate.params, stderr, df)
    if estimate.tabulates_nuisance:
        return _append_nuisance_rows(columns, estimate, check_level(level))
    return columns


def _append_nuisance_rows(
    columns: dict[str, np.ndarray], estimate: Estimate, tail: float
) -> dict[str, np.ndarray]:
    """Add each nuisance parameter's estimate, error and limits. It has no test."""
    blocks = {name: [values] for name, values in columns.items()}
    for name, interval in estimate.compute_nuisance_intervals(tail).items():
        entries = (estimate.nuisance[name], interval.stderr, *interval.limits.T)
        row = dict(zip(("estimate", "stderr", "lower", "upper"), entries, strict=True))
        for label, block in blocks.items():
            block.append(row.get(label, np.full(estimate.dataset_count, np.nan)))
    return {name: np.column_stack(block) for name, block in blocks.items()}
