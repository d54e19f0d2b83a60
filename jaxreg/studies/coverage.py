"""`check_coverage`: a study whose data come from a fitted model, on its own design."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import UInt64

from jaxreg.bootstrapping.double_bootstrap import INNER_COUNT, OUTER_COUNT
from jaxreg.bootstrapping.intervals import METHODS
from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_choice
from jaxreg.engine.random import Seed
from jaxreg.estimates.estimate import Estimate, Model
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.fitting.result import Fit, check_fit, get_estimate
from jaxreg.fitting.verbs import fit_observations
from jaxreg.numerics.stacks import select_datasets
from jaxreg.resampling.diagnosed_noise import DiagnosedNoise
from jaxreg.resampling.simulation import select_simulation_scheme, simulate_datasets
from jaxreg.storage.files import PathLike
from jaxreg.studies.datasets import DatasetIndices, DatasetSize, FitArguments, perturb_array
from jaxreg.studies.executors import Executor
from jaxreg.studies.methods import Analytic, Bootstrapped, Method
from jaxreg.studies.result import Study
from jaxreg.studies.scenarios import Scenario
from jaxreg.studies.sizing import estimate_refit_cost
from jaxreg.studies.verb import run_study

type _Methods = str | Sequence[str] | Mapping[str, Method | Model]

_METHOD_NAMES = ("classical", "analytic", *METHODS[1:], METHODS[0])
# About 15 seconds of one core, in the units of `estimate_refit_cost`. It is not timed, so that a
# seed gives the same check on any machine.
_COST_BUDGET = 6e9
_DATASET_COUNTS = (1000, 500, 200, 100, 50, 20)
_MIN_CALIBRATED_DATASETS = 100
# A data set is refitted for the pilot of "auto", for the draws, and for their t statistics.
_REFITS_PER_RESAMPLE = 3
_PROBE_COUNT = 16
_SCHEME_NOTES = {
    "parametric": "The data come from the fitted model, so this cannot show that it is wrong.",
    **dict.fromkeys(
        ("wild", "wild_pooled"),
        "The family does not say how the noise is distributed, so the data were made by the "
        "wild scheme, from the fit's own residuals.",
    ),
    "wild_cluster": "The fit does not say how the rows of a group are related, so the data were "
    "made by the wild cluster scheme, from the fit's own residuals.",
}


def check_coverage(
    fit: Fit,
    n_datasets: int | None = None,
    *,
    methods: _Methods | None = None,
    n_resamples: int = 999,
    scheme: str = "auto",
    level: float = 0.95,
    seed: Seed | None = None,
    store: PathLike | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Study:
    """Simulate from a fitted model on its own design, and report how each interval covers.

    The truth is the fit's estimates. This shows how a small sample or an unbalanced design affects
    each method if the curve is right. The noise has any serial correlation, uneven size or
    overdispersion that the fit's residuals show. A fit with `groups` or a `Quantile` family does
    not specify the distribution of the noise, so its own residuals are reused with random signs.

    Parameters
    ----------
    n_datasets
        By default 1,000; or, with the default `methods`, as many of those as take some seconds.
    methods
        A list of ``"analytic"``, ``"classical"`` and the names of bootstrap interval methods. By
        default most, but a double bootstrap only where it is the default interval, and is quick. Or
        a dict from labels to `studies.Analytic`, `studies.Bootstrapped` or `studies.Bayesian`.
    n_resamples, scheme
        For the bootstrap of each data set, where `methods` are names.
    level, seed, store, executor, progress
        As for `study`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), *jaxreg.datasets.noisy_line(10, seed=0)[:2])
    >>> check = jaxreg.check_coverage(fit, methods=["analytic", "percentile"], seed=0)
    >>> print(check.summary()["coverage"].xs("x", level="parameter").round(2).to_dict())
    {'analytic': 0.96, 'percentile': 0.91}
    """
    if check_fit(fit).record.responses.stacked:
        raise ValueError(
            "`check_coverage` takes one data set, but `fit` is a stack of "
            f"{len(fit.record.responses.y)}. Call `jaxreg.fit` on one of them."
        )
    if fit.model.has_data_dependent_basis:
        raise ValueError(
            f"The data do not determine the parameters of a `{type(fit.model).__name__}`, so they "
            "have no true values to cover. Use a spline formula, or `GP`."
        )
    fit.record.uncertainty.check_noise_estimable()
    estimate = get_estimate(fit)
    estimate.data.check_one_way("`check_coverage`", "Simulate both kinds of error in `study`.")
    nuisance, note = _describe_simulation(estimate.simulation_source)
    truth = dict(zip(fit.names, fit.params.tolist(), strict=True)) | nuisance
    notes = [note]
    if getattr(fit.model, "ridge", 0):
        notes.append("`ridge` shrinks the estimates again, which lowers their coverage.")
    sampler = _FitSampler(fit)
    dataset_count = _DATASET_COUNTS[0]
    if methods is None:
        methods, dataset_count = _plan_default_check(sampler, n_resamples, scheme)
        if "auto" not in methods:
            notes.append(
                "On such data the default interval can be a double bootstrap, which is slow to "
                'check. To do so, pass `methods="auto"`.'
            )
    if n_datasets is None and dataset_count < _DATASET_COUNTS[0]:
        notes.append("For smaller Monte Carlo errors, raise `n_datasets`.")
    dataset_count = dataset_count if n_datasets is None else n_datasets
    methods_by_label = _read_methods(fit, methods, n_resamples, scheme)
    result = run_study(
        sampler,
        methods_by_label,
        truth=truth,
        scenarios=None,
        n_datasets=dataset_count,
        seed=seed,
        store=store,
        executor=executor,
        level=level,
        block_size=None,
        progress=progress,
        notes=tuple(notes),
    )
    return replace(result, record=replace(result.record, notes=tuple(notes)))


def _describe_simulation(estimate: Estimate) -> tuple[dict[str, float], str]:
    """Return the nuisance parameters that have true values, and a note on the simulated noise."""
    nuisance = {name: float(values[0]) for name, values in estimate.nuisance.items()}
    if (noise := DiagnosedNoise.from_estimate(estimate)) is None:
        scheme = select_simulation_scheme(estimate)
        return nuisance if scheme.draws_from_family else {}, _SCHEME_NOTES[scheme.name]
    note = (
        "The data come from the fitted curve, with the noise that its residuals show "
        f"({noise.describe_evidence()})."
    )
    if not estimate.family.is_least_squares:
        return {}, note
    return nuisance | {NOISE_SD: nuisance[NOISE_SD] * noise.sd_inflation}, note


def _plan_default_check(
    sampler: "_FitSampler", n_resamples: int, scheme: str
) -> tuple[list[str], int]:
    """Return the method names and the number of data sets whose cost is within `_COST_BUDGET`."""
    fit = sampler.fit
    calibration_refits = OUTER_COUNT * INNER_COUNT
    default = Bootstrapped(get_estimate(fit).fitted_model, n_resamples, scheme=scheme)
    max_refits = _COST_BUDGET / estimate_refit_cost(fit.model, sampler.measure_dataset({}))
    refit_count = _REFITS_PER_RESAMPLE * default.n_resamples
    # "auto" calibrates neither a GP, nor a fit for which that would take the whole budget.
    if fit.model.has_latent_curve or max_refits < calibration_refits:
        calibrated_fraction = 0
    else:
        calibrated_fraction = _estimate_calibrated_fraction(sampler, default)
    mean_calibration_refits = calibrated_fraction * calibration_refits
    min_refits = _MIN_CALIBRATED_DATASETS * (refit_count + mean_calibration_refits)
    if calibrated_fraction and max_refits < min_refits:
        excluded = ["calibrated", "auto"]
    else:
        excluded = ["calibrated"] if calibrated_fraction < 1 else []
        refit_count += round(mean_calibration_refits)
    count = next(
        (count for count in _DATASET_COUNTS if count * refit_count <= max_refits),
        _DATASET_COUNTS[-1],
    )
    # Where it applies, "auto" is the widened interval.
    excluded.append("widened")
    if DiagnosedNoise.from_estimate(get_estimate(fit)) is None:
        excluded.append("classical")
    return [name for name in _METHOD_NAMES if name not in excluded], count


def _estimate_calibrated_fraction(sampler: "_FitSampler", default: Bootstrapped) -> float:
    """Return the fraction of a few data sets, with fixed seeds, that "auto" calibrates."""
    data = sampler.draw_datasets({}, np.arange(_PROBE_COUNT, dtype=np.uint64))
    calibrated_count = 0
    for index in range(_PROBE_COUNT):
        with suppress(ValueError):  # The study reports such failures.
            boot = default.compute_result(data.fit_dataset(default.model, index), 0)
            if boot.method == "calibrated":
                calibrated_count += 1
    return calibrated_count / _PROBE_COUNT


def _read_methods(
    fit: Fit, methods: _Methods, n_resamples: int, scheme: str
) -> Mapping[str, object]:
    if isinstance(methods, Mapping):
        if not all(isinstance(method, Method | Model) for method in methods.values()):
            raise TypeError(
                "A dict of `methods` must hold models, `Analytic`, `Bootstrapped` or `Bayesian`; "
                f"got {methods!r}. For a function of your own, use `study`."
            )
        return methods
    names = methods if isinstance(methods, list | tuple) else [methods]
    model = get_estimate(fit).fitted_model
    return {
        name: Analytic(model, covariance=None if name == "analytic" else name)
        if name in ("analytic", "classical")
        else Bootstrapped(model, n_resamples, scheme=scheme, method=name)
        for name in (check_choice("methods", name, _METHOD_NAMES) for name in names)
    }


@dataclass(frozen=True, eq=False)
class _FitSampler:
    """A `DatasetSampler` that simulates from `fit` on its own design."""

    fit: Fit

    def measure_dataset(self, scenario: Scenario) -> DatasetSize:
        _, column_count, row_count = get_estimate(self.fit).data.x.values.shape
        return DatasetSize(row_count, column_count, row_count * (column_count + 1))

    def draw_datasets(
        self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]
    ) -> "_ObservationStack":
        chunks = [
            simulate_datasets(get_estimate(self.fit), chunk_seeds)
            for chunk_seeds in self.measure_dataset(scenario).chunk_seeds(seeds)
        ]
        y = np.concatenate([chunk.y for chunk in chunks])[: len(seeds)]
        x = chunks[0].x
        if not chunks[0].errors.has_exact_x:
            x = x._replace(
                values=np.concatenate([chunk.x.values for chunk in chunks])[: len(seeds)]
            )
        return _ObservationStack(replace(chunks[0], x=x, y=y))


@dataclass(frozen=True, eq=False)
class _ObservationStack:
    """Validated data sets that differ only in y, and in x if that has errors."""

    data: Observations

    @property
    def is_stackable(self) -> bool:
        return True

    def fit_stack(self, model: Model, indices: DatasetIndices) -> Fit:
        return fit_observations(model, self._select_datasets(indices))

    def fit_dataset(self, model: Model, index: int) -> Fit:
        return fit_observations(model, replace(self._select_datasets([index]), stacked=False))

    def get_dataset(self, index: int) -> FitArguments:
        data = self._select_datasets([index])
        x = dict(zip(data.x.names, data.x.values[0].copy(), strict=True))
        arguments: FitArguments = {"x": x, "y": data.y[0], "groups": data.groups}
        if data.unit_sigma is None:
            arguments["weights"] = None if data.weights is None else data.weights[0]
        else:
            arguments |= data.errors.to_fit_arguments(data.unit_sigma[0], data.x.names)
        if data.size_name is not None and data.sizes is not None:
            arguments[data.size_name] = data.sizes[0]
        return {name: deepcopy(value) for name, value in arguments.items() if value is not None}

    def get_arrays(self) -> dict[str, np.ndarray]:
        names = "y", "unit_sigma", "sizes"
        arrays_by_name = {name: getattr(self.data, name) for name in names} | {
            "x": self.data.x.values
        }
        # Stores hold checksums under the names of the error structure's fields.
        arrays_by_name |= vars(self.data.errors)
        arrays_by_name["groups"] = None if self.data.groups is None else self.data.groups[None]
        return {name: value for name, value in arrays_by_name.items() if value is not None}

    def get_truths(self) -> dict[str, np.ndarray]:
        return {}

    def perturb_values(self, factor: float) -> "_ObservationStack":
        return _ObservationStack(replace(self.data, y=perturb_array(self.data.y, factor)))

    def _select_datasets(self, indices: DatasetIndices | list[int]) -> Observations:
        x = self.data.x._replace(values=select_datasets(self.data.x.values, indices))
        return replace(self.data, x=x, y=self.data.y[indices])
