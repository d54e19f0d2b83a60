"""Running every method on one block of replications, and classifying the errors that it raises."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxreg.bayes.verb import SamplingError
from jaxreg.data.columns import format_truncated_list
from jaxreg.fitting.result import Fit
from jaxreg.studies.datasets import DatasetIndices, DataSets, DatasetSampler, DatasetSize
from jaxreg.studies.estimates import EstimatesByName
from jaxreg.studies.functions import FunctionMethod, get_result_names, read_result
from jaxreg.studies.methods import Method
from jaxreg.studies.records import NO_TRUTH, RAISED, Records, is_single_test
from jaxreg.studies.scenarios import Scenario, derive_seeds, format_location
from jaxreg.studies.sizing import choose_stack_length, group_methods

# jaxreg rejects a data set with one of `_DATA_ERRORS`. A user's function may reject one with any
# exception except `_FATAL_ERRORS`, which no data could cause.
_DATA_ERRORS = (ValueError, SamplingError)
_FATAL_ERRORS = (TypeError, NameError, AttributeError, ImportError, MemoryError, OSError)
_MAX_ATTEMPTS = 100
"""A method that raises, and gives no result on this many data sets, is misconfigured."""
_MAX_NAME_ATTEMPTS = 20
"""A data set may lack a parameter, such as that of a rare level, but not this many in a row."""
_PERTURBATION = 2.0**-50


@dataclass(frozen=True, eq=False)
class StudyConfig:
    """Everything that determines a study's results, except its scenarios."""

    sampler: DatasetSampler
    methods: dict[str, Method | FunctionMethod]
    level: float
    seed: int

    def draw_datasets(self, scenario: Scenario, replications: Sequence[int]) -> DataSets:
        """Simulate the `replications` of `scenario`."""
        return self.sampler.draw_datasets(
            scenario, derive_seeds(self.seed, scenario, replications, "data")
        )


@dataclass(frozen=True, eq=False)
class Block:
    """The `replications` of one scenario, for the methods with these `labels`."""

    config: StudyConfig
    scenario: Scenario
    truth: dict[str, float]
    size: DatasetSize
    replications: Sequence[int]
    labels: tuple[str, ...]
    minimize_padding: bool = False
    """As for `choose_stack_length`. It must be false for results that are returned or stored."""

    def run_methods(self) -> tuple[Records, DataSets]:
        """Return the results and their data sets. Raise if a method or `truth` is misconfigured."""
        block_run = _BlockRun(self)
        for label, error in block_run.errors.items():
            if not block_run.has_succeeded(label) and self._fails_always(label):
                raise ValueError(
                    f"The method {label!r} failed on each of the first {_MAX_ATTEMPTS} data sets"
                    f"{format_location(self.scenario)}. {_format_error(error)}"
                ) from error
        if mismatch := block_run.find_truth_mismatch():
            if self.replications[0] or len(self.replications) < _MAX_NAME_ATTEMPTS:
                mismatch = _BlockRun(
                    replace(self, replications=range(_MAX_NAME_ATTEMPTS))
                ).find_truth_mismatch()
            if mismatch:
                raise ValueError(mismatch)
        return block_run.records, block_run.data

    def rerun_methods(self, repetition: int = 0, *, reseed: bool = False) -> Records:
        """Return the results again, without checking the methods' configuration.

        Each `repetition` above 0 changes the last bits of the data, as another device's rounding
        would. With `reseed`, it also gives the methods other seeds.
        """
        stream = f"methods {repetition}" if reseed else "methods"
        return _BlockRun(self, 1 - repetition * _PERTURBATION, stream).records

    def _fails_always(self, label: str) -> bool:
        """Return whether the method `label` fails on all the first `_MAX_ATTEMPTS` data sets."""
        single_blocks = (
            replace(self, replications=[replication], labels=(label,))
            for replication in range(_MAX_ATTEMPTS)
        )
        return not any(_BlockRun(block).has_succeeded(label) for block in single_blocks)


class _BlockRun:
    """One execution of a block, which the constructor runs."""

    def __init__(self, block: Block, data_factor: float = 1, seed_stream: str = "methods") -> None:
        self._block = block
        config = block.config
        methods = {label: config.methods[label] for label in block.labels}
        self.data = config.draw_datasets(block.scenario, block.replications)
        if data_factor != 1:
            self.data = self.data.perturb_values(data_factor)
        self.records = Records.allocate(block.labels, block.truth, len(block.replications))
        if block.size.truth_names:
            self.records.truths = self._gather_truths()
        self.errors: dict[str, Exception] = {}
        self._test_labels: set[str] = set()
        self._seeds = derive_seeds(config.seed, block.scenario, block.replications, seed_stream)
        self._names: dict[str, dict[str, None]] = {}
        """The parameter names of each method that has succeeded on a data set."""
        for label, method in methods.items():
            if isinstance(method, FunctionMethod):
                self._run_function(label, method)
        for group in group_methods(methods):
            self._run_group(group)

    def has_succeeded(self, label: str) -> bool:
        """Return whether the method `label` gave estimates for any data set."""
        return label in self._names

    def find_truth_mismatch(self) -> str | None:
        """Return an error message if `truth` does not match the methods' parameters."""
        truth = self._block.truth
        location = format_location(self._block.scenario)
        if len(self._test_labels) == len(self._block.config.methods):
            return None
        for label, names in self._names.items():
            if label in self._test_labels:
                continue
            if truth == NO_TRUTH and names.keys().isdisjoint(truth):
                return (
                    f"The method {label!r} returns values by name, so `study` needs their `truth`: "
                    "pass it, or return it from `simulate`. Without it, a method must return one "
                    "test or p-value."
                )
            if names.keys().isdisjoint(truth):
                return (
                    f"`truth` names {format_truncated_list(list(truth), 20)}, but the method "
                    f"{label!r} estimates none of these{location}. It has "
                    f"{format_truncated_list(list(names), 20)}."
                )
        estimated_names = {name: None for names in self._names.values() for name in names}
        # Whether the noise sd is estimated may differ from one scenario to the next.
        unknown_names = [
            name
            for name in truth
            if name not in estimated_names and name not in ("noise_sd", "dispersion")
        ]
        if unknown_names and len(self._names) == len(self._block.config.methods):
            return (
                f"`truth` names {unknown_names[0]!r}, which no method estimates{location}. "
                f"They have {format_truncated_list(list(estimated_names), 20)}."
            )
        return None

    def _gather_truths(self) -> np.ndarray:
        """Return each parameter's truth in each replication: the simulator's, or the fixed one."""
        block = self._block
        arrays = self.data.get_truths()
        if arrays.keys() != set(block.size.truth_names) or not all(
            np.isfinite(values).all() for values in arrays.values()
        ):
            raise ValueError(
                "`simulate` must return a finite 'truth' with the same names for every data set"
                f"{format_location(block.scenario)}."
            )
        columns = (arrays.get(name, value) for name, value in block.truth.items())
        return np.array([np.broadcast_to(column, len(block.replications)) for column in columns])

    def _run_function(self, label: str, method: FunctionMethod) -> None:
        block = self._block
        level = block.config.level
        for index, seed in enumerate(self._seeds.tolist()):
            try:
                result = method.call_on_dataset(
                    self.data.get_dataset(index), seed, level, block.scenario
                )
                estimates = read_result(result, level, block.truth)
            except _FATAL_ERRORS as error:
                replication = block.replications[index]
                error.add_note(
                    f"In {label!r}, on replication {replication}{format_location(block.scenario)}."
                )
                raise
            except Exception as error:
                self._record_error(label, index, error)
            else:
                self._record_estimates(
                    label, np.array([index]), estimates, get_result_names(result)
                )

    def _run_group(self, group: dict[str, Method]) -> None:
        """Run methods that share a result, in stacks whose data sets have the same scheme."""
        first_method = next(iter(group.values()))
        size = self._block.size
        dataset_count = len(self._seeds)
        length = 1
        if self.data.is_stackable:
            minimize_padding = self._block.minimize_padding
            length = choose_stack_length(
                group.values(), size, dataset_count, minimize_padding=minimize_padding
            )
        indices_by_scheme: dict[str, list[int]] = {}
        for indices, fit in self._fit_stacks(group, np.arange(dataset_count), length):
            count = len(indices)
            status = fit.record.status
            is_fitted = np.broadcast_to(status, len(fit.record.responses.y))[:count] == 0
            for label in group:
                self.records.mark_parameters(
                    label, fit.names if first_method.estimates_parameters else ()
                )
                self.records.set_status(label, indices[~is_fitted], status[:count][~is_fitted])
            if not is_fitted[0] and self._block.replications[indices[0]] == 0:
                self._record_fit_error(group)
            if not is_fitted.any():
                continue
            schemes = _call_or_get_error(first_method.select_schemes, fit)
            if isinstance(schemes, Exception):
                self._run_individually(group, indices[is_fitted], "auto")
                continue
            schemes = schemes[:count]
            if is_fitted.all() and (schemes == schemes[0]).all():
                self._run_stack(group, indices, fit, str(schemes[0]))
                continue
            for index, scheme in zip(indices[is_fitted], schemes[is_fitted].tolist(), strict=True):
                indices_by_scheme.setdefault(scheme, []).append(index)
        for scheme, scheme_indices in indices_by_scheme.items():
            for indices, fit in self._fit_stacks(group, np.array(scheme_indices), length):
                self._run_stack(group, indices, fit, scheme)

    def _fit_stacks(
        self, group: dict[str, Method], indices: DatasetIndices, length: int
    ) -> Iterator[tuple[DatasetIndices, Fit]]:
        """Fit `indices` in stacks padded to `length`. If a stack raises, fit them one by one."""
        model = next(iter(group.values())).model
        for start in range(0, len(indices), length):
            stack_indices = indices[start : start + length]
            try:
                fit = self.data.fit_stack(model, np.resize(stack_indices, length))
            except _DATA_ERRORS as error:
                if length > 1:
                    yield from self._fit_stacks(group, stack_indices, 1)
                else:
                    for label in group:
                        self._record_error(label, stack_indices[0], error)
            else:
                yield stack_indices, fit

    def _run_stack(
        self, group: dict[str, Method], indices: DatasetIndices, fit: Fit, scheme: str
    ) -> None:
        stack_seeds = np.resize(self._seeds[indices], len(fit.record.responses.y))
        seed = stack_seeds if fit.record.responses.stacked else int(stack_seeds[0])
        first_method = next(iter(group.values()))
        result = _call_or_get_error(first_method.compute_result, fit, seed, scheme)
        failed_methods = {}
        for label, method in group.items():
            if isinstance(result, Exception):
                estimates = result
            else:
                estimates = _call_or_get_error(
                    method.extract_estimates, result, self._block.config.level, self._block.truth
                )
            if not isinstance(estimates, Exception):
                self._record_estimates(label, indices, estimates, fit.names)
            elif len(stack_seeds) > 1:
                failed_methods[label] = method
            else:
                self._record_error(label, indices[0], estimates)
        if failed_methods:
            self._run_individually(failed_methods, indices, scheme)

    def _run_individually(
        self, group: dict[str, Method], indices: DatasetIndices, scheme: str
    ) -> None:
        for stack_indices, fit in self._fit_stacks(group, indices, 1):
            self._run_stack(group, stack_indices, fit, scheme)

    def _record_fit_error(self, group: dict[str, Method]) -> None:
        """Record the error that `fit` raises on the first data set, in case all of them fail."""
        error = _call_or_get_error(self.data.fit_dataset, next(iter(group.values())).model, 0)
        if isinstance(error, Exception):
            for label in group:
                self.records.record_error(label, 0, _format_error(error))

    def _record_estimates(
        self,
        label: str,
        indices: DatasetIndices,
        estimates: EstimatesByName,
        names: Iterable[object],
    ) -> None:
        self.records.set_estimates(label, indices, estimates)
        if is_single_test(estimates):
            self._test_labels.add(label)
        self._names.setdefault(label, {}).update(dict.fromkeys([*map(str, names), *estimates]))

    def _record_error(self, label: str, index: int, error: Exception) -> None:
        self.errors.setdefault(label, error)
        self.records.set_status(label, np.array([index]), RAISED)
        self.records.record_error(label, self._block.replications[index], _format_error(error))


def _call_or_get_error[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result | Exception:
    """Return ``function(*arguments)``, or the error if it raises one of `_DATA_ERRORS`."""
    try:
        return function(*arguments)
    except _DATA_ERRORS as error:
        return error


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
