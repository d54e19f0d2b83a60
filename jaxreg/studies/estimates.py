"""Extracting estimates, standard errors and intervals from each kind of result."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Collection

import numpy as np

from jaxreg.bayes.result import Posterior
from jaxreg.bootstrapping.interval_estimators import IntervalRequest
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.data.settings import check_level
from jaxreg.draws.quantiles import check_draw_count, compute_quantile_limits
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.studies.records import Estimates

EstimatesByName = dict[str, Estimates]

CREDIBLE = "credible"
"""The name of a posterior's interval."""


def extract_fit_estimates(
    fit: Fit,
    level: float,
    requested_names: Collection[str],
    method: str = "wald",
    covariance: str | None = None,
) -> EstimatesByName:
    """Return a fit's analytic intervals, with its nuisance parameters' if any is requested."""
    params = fit.record.params
    interval_limits = fit.interval(level, method=method, covariance=covariance).reshape(
        *params.shape, 2
    )
    values = _stack_fields(
        params, fit.record.uncertainty.compute_stderr(covariance), interval_limits
    )
    estimates = {name: Estimates(values[:, j], interval=method) for j, name in enumerate(fit.names)}
    estimate = get_estimate(fit)
    if any(name in requested_names for name in estimate.nuisance_names):
        intervals = estimate.compute_nuisance_intervals(check_level(level), covariance)
        for name, interval in intervals.items():
            values = _stack_fields(estimate.nuisance[name], interval.stderr, interval.limits)
            estimates[name] = Estimates(values, interval=interval.method)
    return estimates


def extract_derived_estimates(derived: Derived[Fit], level: float) -> EstimatesByName:
    """Return the default intervals of a fit's derived quantities."""
    values = derived.fit.record.to_stack(
        _stack_fields(derived.params, derived.stderr, derived.interval(level))
    )
    method = derived.quantities.method
    return {name: Estimates(values[:, j], interval=method) for j, name in enumerate(derived.names)}


def extract_bootstrap_estimates(
    boot: Bootstrap,
    level: float,
    requested_names: Collection[str],
    method: str = "auto",
    failed: str = "count",
) -> EstimatesByName:
    """Return a bootstrap's intervals. To save time, those not requested may be omitted."""
    record = boot.record
    if not any(name in requested_names for name in record.all_names):
        return {}
    status = record.run_info.status
    status = np.where(status.all(axis=-1), status[:, 0], 0)
    request = IntervalRequest(check_level(level), method, failed)
    estimates = {}
    name_groups = (record.names, *((name,) for name in record.nuisance_names))
    for names, estimator in zip(name_groups, record.estimators, strict=True):
        if names is not record.names and names[0] not in requested_names:
            continue
        interval = estimator.compute_interval(request)
        values = _stack_fields(
            estimator.distribution.estimate, estimator.distribution.stderr, interval.limits
        )
        for name, columns in zip(names, values.swapaxes(0, 1), strict=True):
            estimates[name] = Estimates(columns, status, boot.scheme, interval.methods)
    return estimates


def extract_posterior_estimates(posterior: Posterior, level: float) -> EstimatesByName:
    """Return a posterior's means, sds and equal-tailed intervals."""
    draws = posterior.record.all_values
    tail = check_level(level)
    check_draw_count(draws.shape[-1], tail, level)
    values = _stack_fields(
        *posterior.record.moments,
        compute_quantile_limits(draws, np.array([tail, 1 - tail]), True)[0],
    )
    return {
        name: Estimates(
            values[:, j], posterior.record.chains.status, interval=CREDIBLE, draws=draws[:, j]
        )
        for j, name in enumerate(posterior.record.all_names)
    }


def _stack_fields(
    estimate: np.ndarray, stderr: np.ndarray | float, interval_limits: np.ndarray
) -> np.ndarray:
    """Stack the `FIELDS` along a new last axis."""
    return np.stack(
        np.broadcast_arrays(estimate, stderr, interval_limits[..., 0], interval_limits[..., 1]),
        axis=-1,
    )
