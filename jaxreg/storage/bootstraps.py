"""Saving and loading a `Bootstrap`."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.bootstrapping.distribution import DrawDistribution
from jaxreg.bootstrapping.interval_estimators import DrawIntervalEstimator, RefitIntervalEstimator
from jaxreg.bootstrapping.record import (
    BootstrapRecord,
    RunInfo,
    SavedBootstrapParts,
    get_loading_remedy,
)
from jaxreg.bootstrapping.replicates import BootstrapJob, BootstrapRun
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.engine.random import resolve_seed
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.estimates.record import EstimateRecord
from jaxreg.estimates.refit import RefitResults, RefitSettings
from jaxreg.fitting.result import Fit
from jaxreg.notes import format_notes
from jaxreg.resampling.options import SchemeOptions, read_options
from jaxreg.resampling.schemes.registry import get_scheme
from jaxreg.status import Status
from jaxreg.storage.coordinates import CoordinateMap
from jaxreg.storage.tables import pack_table, unpack_table
from jaxreg.storage.values import Record

SAVED_LEVELS = (0.5, 0.68, 0.8, 0.9, 0.95, 0.99)
"""The levels at which the default intervals are saved."""
_DRAW_KEYS = ("draws", "status", "noise_sd", "extra_nuisance", "heading")


class _StoredDraws(NamedTuple):
    """The draws in a file, as stacks."""

    values: Float[np.ndarray, "datasets k resamples"]
    values_with_divergences: Float[np.ndarray, "datasets k resamples"]
    nuisance: dict[str, Float[np.ndarray, "datasets 1 resamples"]]
    nuisance_with_divergences: dict[str, Float[np.ndarray, "datasets 1 resamples"]]
    status: Int[np.ndarray, "datasets resamples"]


def pack_bootstrap(boot: Bootstrap) -> Record:
    """Describe a bootstrap. The arrays that it makes public keep their public shapes."""
    record = boot.record
    saved = record.saved
    if saved is not None and saved.is_unchanged:
        return dict(saved.contents)
    to_public = boot.fit.record.to_public
    nuisance = dict(zip(record.nuisance_names, record.estimators[1:], strict=True))
    estimates = {name: to_public(item.distribution.estimate) for name, item in nuisance.items()}
    methods = {name: item.default_method for name, item in nuisance.items()}
    contents = _pack_draws(record) | {
        "names": list(boot.names),
        "seed": boot.seed,
        "scheme": boot.scheme,
        "device": boot.device,
        "precision": boot.precision,
        "block_length": boot.block_length,
        "estimate": boot.estimate,
        "noise_estimate": estimates.pop(NOISE_SD, None),
        "extra_estimates": estimates,
        "unmeasured": to_public(record.distribution.is_unidentified),
        "notes": {failed: format_notes(record.get_notes(failed)) for failed in ("count", "drop")},
        "method": None if saved else boot.method,
        "noise_method": methods.pop(NOISE_SD, None),
        "extra_methods": methods,
        "intervals": [
            {"level": level, "table": pack_table(record.build_table(level))}
            for level in (() if saved else SAVED_LEVELS)
        ],
    }
    if saved:
        source = saved.contents["source"] or {
            key: saved.contents[key] for key in _DRAW_KEYS if key in saved.contents
        }
        return contents | {"refits": saved.contents["refits"], "source": source}
    parameters = record.get_context()
    run = parameters.distribution.run
    source = None
    if record.estimators[0] is not parameters:
        source = _pack_draws(BootstrapRecord.from_run(boot.fit, run))
    return contents | {
        "refits": _pack_refits(run, parameters.distribution.estimate),
        "source": source,
    }


def _pack_draws(record: BootstrapRecord) -> Record:
    to_public = record.fit.record.to_public
    distributions = [estimator.distribution for estimator in record.estimators]
    limits = None
    if (has_diverged := record.status == Status.RAN_AWAY).any():
        limits = np.concatenate(
            [
                np.asarray(item.get_ranked_draws(counts_failures=True)).mT[has_diverged]
                for item in distributions
            ],
            axis=-1,
        )
    pairs = zip(record.nuisance_names, distributions[1:], strict=True)
    nuisance = {name: to_public(item.draws[:, 0]) for name, item in pairs}
    return {
        "draws": to_public(record.values.mT),
        "status": to_public(record.status),
        "noise_sd": nuisance.pop(NOISE_SD, None),
        "extra_nuisance": nuisance,
        "heading": limits,
    }


def _pack_refits(run: BootstrapRun, origin_params: np.ndarray) -> Record:
    """Describe what a fit needs, beyond the draws, to resume the refits."""
    estimate = run.job.estimate
    options = run.job.options
    results = run.results
    states = np.asarray(results.states)
    truth = None
    if options.truth is not None:
        truth = estimate.to_public(
            np.column_stack([origin_params, options.truth[:, estimate.layout.nuisance]])
        )
    last_params = None
    if (has_diverged := results.status == Status.RAN_AWAY).any():
        with np.errstate(invalid="ignore", over="ignore"):
            last_params = estimate.param_quantity.evaluate(states).mT[has_diverged]
    return {
        "truth": truth,
        "block_length": options.block_length,
        "strata": options.strata,
        "indices": options.indices,
        "is_scheme_automatic": run.job.is_scheme_automatic,
        "stopped": last_params,
        "coordinates": _get_coordinate_map(estimate).select_for_saving(
            states[:, estimate.layout.coordinates]
        ),
    }


def unpack_bootstrap(contents: Record, fit: Fit) -> Bootstrap:
    """Return the bootstrap: complete, if it is of the parameters and the fit was supplied."""
    context = None
    if isinstance(fit.record, Estimate):
        complete = BootstrapRecord.from_run(fit, _restore_run(contents, fit.record))
        if contents["source"] is None:
            return Bootstrap(
                replace(complete, saved_tables=_read_tables(contents)), contents["seed"]
            )
        context = complete.context
    return Bootstrap(_build_saved_record(contents, fit, context), contents["seed"])


def _read_tables(contents: Record) -> dict[float, Any]:
    return {item["level"]: unpack_table(item["table"]) for item in contents["intervals"]}


def _get_coordinate_map(estimate: Estimate) -> CoordinateMap:
    return CoordinateMap(estimate.param_quantity.base, estimate.param_quantity.matrix)


def _fill_diverged(draws: np.ndarray, status: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    """Return `draws` with one of `rows` in each refit that diverged."""
    if rows is None:
        return draws
    filled = draws.copy()
    filled.mT[status == Status.RAN_AWAY] = rows
    return filled


def _get_by_name(contents: Record, noise_key: str, extra_key: str) -> dict[str, Any]:
    """Merge the noise sd's entry, if it was estimated, with those of other nuisance parameters."""
    entries = {} if contents[noise_key] is None else {NOISE_SD: contents[noise_key]}
    return entries | contents.get(extra_key, {})


def _read_draws(contents: Record, estimate: EstimateRecord) -> _StoredDraws:
    values = np.ascontiguousarray(estimate.to_stack(contents["draws"]).mT)
    status = estimate.to_stack(contents["status"])
    nuisance = {
        name: estimate.to_stack(draws)[:, None]
        for name, draws in _get_by_name(contents, "noise_sd", "extra_nuisance").items()
    }
    if (limits := contents["heading"]) is None:
        return _StoredDraws(values, values, nuisance, nuisance, status)
    k = values.shape[1]
    nuisance_with_divergences = {
        name: _fill_diverged(draws, status, limits[:, index, None])
        for index, (name, draws) in enumerate(nuisance.items(), k)
    }
    return _StoredDraws(
        values,
        _fill_diverged(values, status, limits[:, :k]),
        nuisance,
        nuisance_with_divergences,
        status,
    )


def _restore_run(contents: Record, estimate: Estimate) -> BootstrapRun:
    """Return the refits as they were saved, without running any."""
    refits = contents["refits"]
    layout = estimate.layout
    draws = _read_draws(contents["source"] or contents, estimate)
    options = SchemeOptions(None, refits["block_length"], refits["strata"], refits["indices"])
    if refits["truth"] is not None:
        truth = dict(zip((*estimate.names, *layout.nuisance_names), refits["truth"].T, strict=True))
        if not estimate.family.has_noise_sd:
            del truth[NOISE_SD]
        options = options._replace(truth=read_options(estimate, truth, None, None, None).truth)
    dataset_count, resample_count = draws.status.shape
    key = resolve_seed(contents["seed"], dataset_count)[1]
    settings = RefitSettings(resample_count, key, precision=contents.get("precision", "float64"))
    is_automatic = refits.get("is_scheme_automatic", False)
    job = BootstrapJob(estimate, get_scheme(contents["scheme"]), options, settings, is_automatic)
    refit = job.make_refit()

    last_params = _fill_diverged(draws.values, draws.status, refits["stopped"])
    states = np.empty((dataset_count, layout.size, resample_count))
    states[:, layout.coordinates] = _get_coordinate_map(estimate).recover_coordinates(
        last_params, refits["coordinates"]
    )
    states[:, layout.nuisance] = np.where(
        np.isnan(last_params[:, :1]), np.nan, refit.origin[:, layout.nuisance, None]
    )
    for name, values in draws.nuisance_with_divergences.items():
        states[:, layout.get_index(name)] = values[:, 0]
    limits = draws.values_with_divergences if (draws.status == Status.RAN_AWAY).any() else None
    return BootstrapRun(
        job, refit, RefitResults(states, draws.status, limits), contents["device"], draws.values
    )


def _build_saved_record(
    contents: Record, fit: Fit, context: RefitIntervalEstimator | None
) -> BootstrapRecord:
    estimate = fit.record
    draws = _read_draws(contents, estimate)
    tables = _read_tables(contents)
    is_derived = contents["source"] is not None
    has_truth = contents["refits"]["truth"] is not None
    make_estimator = partial(
        DrawIntervalEstimator,
        has_draws=(draws.status == Status.SUCCESS).any(axis=-1),
        has_truth=has_truth,
        remedy=get_loading_remedy(is_derived, tables),
    )
    distribution = DrawDistribution.from_draws(
        estimate=estimate.to_stack(contents["estimate"]),
        draws=draws.values,
        draws_with_divergences=draws.values_with_divergences,
        is_unidentified=estimate.to_stack(contents["unmeasured"]),
        bounds=None if is_derived else estimate.uncertainty.bounds,
    )
    estimators = [make_estimator(distribution, saved_method=contents["method"])]
    methods = _get_by_name(contents, "noise_method", "extra_methods")
    for name, value in _get_by_name(contents, "noise_estimate", "extra_estimates").items():
        value = estimate.to_stack(value)
        distribution = DrawDistribution.from_draws(
            value,
            draws.nuisance[name],
            draws.nuisance_with_divergences[name],
            np.zeros(value.shape, bool),
            estimate.nuisance_bounds[name][None, None],
        )
        estimators.append(make_estimator(distribution, saved_method=methods.get(name)))
    run_info = RunInfo(
        scheme_name=contents["scheme"],
        device=contents["device"],
        precision=contents.get("precision", "float64"),
        block_length=estimate.to_stack(contents["block_length"]),
        has_truth=has_truth,
        status=draws.status,
    )
    saved = SavedBootstrapParts(contents["notes"], contents)
    return BootstrapRecord(
        fit,
        tuple(contents["names"]),
        tuple(draws.nuisance),
        tuple(estimators),
        run_info,
        context,
        saved,
        tables,
    )
