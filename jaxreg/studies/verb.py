"""The `study` function."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import compress, pairwise

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data.settings import check_count, check_level, check_size
from jaxreg.engine.progress import Progress
from jaxreg.engine.random import Seed
from jaxreg.estimates.estimate import Model
from jaxreg.storage.files import PathLike
from jaxreg.studies.blocks import Block, StudyConfig
from jaxreg.studies.checksums import Checksum, compute_checksum
from jaxreg.studies.datasets import DatasetSampler
from jaxreg.studies.directory import StoreDirectory
from jaxreg.studies.executors import Executor, check_executor, execute_tasks
from jaxreg.studies.functions import FunctionMethod
from jaxreg.studies.methods import Analytic, Method
from jaxreg.studies.numpy_simulator import NumPySimulator
from jaxreg.studies.records import BYTES_PER_ROW, NO_TRUTH, NOT_RUN, Records
from jaxreg.studies.result import Study
from jaxreg.studies.scenarios import (
    Scenario,
    format_location,
    read_scenarios,
    read_seed,
    read_truth,
)
from jaxreg.studies.simulator import JaxSimulator
from jaxreg.studies.sizing import choose_block_size
from jaxreg.studies.store import Store
from jaxreg.studies.study_record import StudyRecord

type TrueValues = Mapping[str, ArrayLike] | ArrayLike
type Truth = TrueValues | Callable[[Scenario], TrueValues]
type Scenarios = Mapping[str, Collection[object]] | Sequence[Mapping[str, object]]

_MAX_NAMING_ATTEMPTS = 100


def study(
    simulate: Callable[..., object],
    methods: Mapping[str, object],
    *,
    truth: Truth | None = None,
    scenarios: Scenarios | None = None,
    n_datasets: int = 1000,
    seed: Seed | None = None,
    store: PathLike | None = None,
    executor: Executor | None = None,
    level: float = 0.95,
    block_size: int | None = None,
    progress: bool | None = None,
) -> Study:
    """Compare methods on many simulated data sets, in each of some scenarios.

    All methods see the same data sets. A replication depends only on the seed, on its scenario's
    content and on its number. One that fails is counted, and never drawn again.

    Parameters
    ----------
    simulate
        A function that returns one data set: ``(x, y)``, or a dict of the arguments of `fit`.
        ``simulate(rng, scenario)`` gets a ``numpy.random.Generator``, and runs as plain Python.
        ``simulate(key, scenario)`` gets a JAX key, and is compiled in float64. All of its
        randomness must come from that first argument. If it draws the parameters too, it returns
        them by name: as ``(x, y, truth)``, or as the entry ``"truth"`` of its dict.
    methods
        A dict from labels to models, to `studies.Analytic`, `studies.Bootstrapped` or
        `studies.Bayesian`, or to Python functions such as ``f(x, y, seed)`` that return
        ``{name: (estimate, lower, upper)}``. A test is a `studies.WaldTested`, a
        `studies.BootstrapTested`, or a function that returns a test or a p-value.
    truth
        The true values of the parameters to score: a dict by name, a sequence in the order of the
        first model's parameters, or a function of the scenario that returns either. Tests need
        none, and neither does a parameter whose truth `simulate` returns.
    scenarios
        A dict of lists, for every combination of them, or a list of dicts.
    n_datasets
        The number of replications of each scenario. A larger count extends a smaller one.
    seed
        An integer or a JAX key. None takes that of the `store`, or else draws a fresh one.
    store
        A directory that keeps each block as it finishes. Calling again resumes, or adds
        replications, scenarios or methods. `load` reads it.
    executor
        A Dask client or a `concurrent.futures` executor, to run the blocks.
    block_size
        How many replications are stored, or sent to a worker, at once. It changes no result.
    progress
        As for `bootstrap`.

    Examples
    --------
    >>> import jax, jaxreg
    >>> def simulate(key, scenario):
    ...     x, noise = jax.random.normal(key, (2, 20))
    ...     return x, 1 + 2 * x + noise * abs(x)
    >>> model = jaxreg.Linear()
    >>> classical = jaxreg.studies.Analytic(model, covariance="classical")
    >>> methods = {"classical": classical, "default": model}
    >>> result = jaxreg.study(simulate, methods, truth={"x": 2}, n_datasets=2000, seed=0)
    >>> print(result.summary()["coverage"].round(2).to_numpy())
    [0.77 0.94]
    """
    return run_study(
        _read_simulator(simulate),
        methods,
        truth=truth,
        scenarios=scenarios,
        n_datasets=n_datasets,
        seed=seed,
        store=store,
        executor=executor,
        level=level,
        block_size=block_size,
        progress=progress,
    )


def run_study(
    sampler: DatasetSampler,
    methods: Mapping[str, object],
    *,
    truth: Truth | None,
    scenarios: Scenarios | None,
    n_datasets: int,
    seed: Seed | None,
    store: PathLike | None,
    executor: Executor | None,
    level: float,
    block_size: int | None,
    progress: bool | None,
    notes: tuple[str, ...] = (),
) -> Study:
    """Run a study on data from `sampler`. A store saves `notes` for `load` to show."""
    check_level(level)
    check_executor(executor)
    dataset_count = check_count("n_datasets", n_datasets)
    scenario_list = read_scenarios(scenarios)
    if block_size is not None:
        block_size = check_count("block_size", block_size)
    methods_by_label = _read_methods(methods, level)
    _check_row_count(dataset_count * len(scenario_list) * len(methods))
    with ExitStack() as stack:
        directory = None
        resolved_seed = read_seed(seed)
        if store is not None:
            directory = StoreDirectory(store)
            directory.check_usable()
            if seed is None:
                stack.callback(directory.release_seed)
                resolved_seed = directory.reserve_seed(resolved_seed)
        config = StudyConfig(sampler, methods_by_label, float(level), resolved_seed)
        results = _allocate_results(config, truth, scenario_list, dataset_count, block_size)
        result_store = None
        if directory is not None:
            result_store = Store(directory, config, partial(_compute_truth, config, truth), notes)
            result_store.load_results(scenario_list, results, executor)
        _run_missing_replications(
            config, scenario_list, results, result_store, executor, block_size, progress
        )
    return Study(StudyRecord(scenario_list, config.level, config.seed, tuple(results), config))


def _allocate_results(
    config: StudyConfig,
    truth: Truth | None,
    scenarios: Sequence[Scenario],
    dataset_count: int,
    block_size: int | None,
) -> list[Records]:
    """Check every scenario, and return its records with no replication run."""
    truths = []
    for scenario in scenarios:
        value_count = (
            min(block_size or 1, dataset_count)
            * config.sampler.measure_dataset(scenario).value_count
        )
        check_size(value_count, "A block's data", "Lower `block_size`.")
        truths.append(_compute_truth(config, truth, scenario))
    _check_row_count(dataset_count * sum(map(len, truths)) * len(config.methods))
    return [
        Records.allocate(list(config.methods), values, dataset_count, NOT_RUN) for values in truths
    ]


def _run_missing_replications(
    config: StudyConfig,
    scenarios: Sequence[Scenario],
    results: Sequence[Records],
    store: Store | None,
    executor: Executor | None,
    block_size: int | None,
    progress: bool | None,
) -> None:
    """Run the replications that `results` lack, and write each block to any `store`."""
    scenario_indices = {id(scenario): index for index, scenario in enumerate(scenarios)}
    missing_count = sum(int(records.is_missing.any(axis=0).sum()) for records in results)
    progress_bar = Progress(missing_count, progress, "data sets")
    finished_count = 0

    def plan_blocks() -> Iterator[Block]:
        for scenario, records in zip(scenarios, results, strict=True):
            size = config.sampler.measure_dataset(scenario)
            for labels, replications in _find_missing_ranges(records):
                methods = {label: config.methods[label] for label in labels}
                length = block_size or choose_block_size(methods, size)
                for start in range(0, len(replications), length):
                    block_replications = replications[start : start + length]
                    yield Block(config, scenario, records.truth, size, block_replications, labels)

    def collect_block(block: Block, result: tuple[Records, Checksum]) -> None:
        nonlocal finished_count
        records, checksum = result
        index = scenario_indices[id(block.scenario)]
        if store is not None:
            store.save_block(block, records, checksum, index)
        results[index].copy_block(block.replications[0], records)
        finished_count += len(block.replications)
        progress_bar.update(finished_count)

    run_block = partial(_run_block, needs_checksum=store is not None)
    with closing(progress_bar):
        execute_tasks(run_block, plan_blocks(), collect_block, executor)


def _run_block(block: Block, needs_checksum: bool) -> tuple[Records, Checksum]:
    records, data = block.run_methods()
    return records, compute_checksum(data, len(block.replications)) if needs_checksum else {}


def _find_missing_ranges(records: Records) -> Iterator[tuple[tuple[str, ...], range]]:
    """Yield each range of replications that the same methods lack, with those methods' labels."""
    is_missing = records.is_missing
    changes = np.flatnonzero(np.diff(is_missing, axis=1).any(axis=0)) + 1
    for start, stop in pairwise([0, *changes.tolist(), records.replication_count]):
        if labels := tuple(compress(records.labels, is_missing[:, start])):
            yield labels, range(start, stop)


def _check_row_count(row_count: int) -> None:
    check_size(row_count * BYTES_PER_ROW // 8, "The study's rows", "Lower `n_datasets`.")


def _read_simulator(simulate: Callable[..., object]) -> DatasetSampler:
    if not callable(simulate):
        raise TypeError(
            "`simulate` must be a function `simulate(key, scenario)` or "
            f"`simulate(rng, scenario)`; got {simulate!r}."
        )
    if next(iter(inspect.signature(simulate).parameters), None) == "rng":
        return NumPySimulator(simulate)
    return JaxSimulator(simulate)


def _read_methods(
    methods: Mapping[str, object], level: float
) -> dict[str, Method | FunctionMethod]:
    if not isinstance(methods, Mapping) or not methods or not all(type(k) is str for k in methods):
        raise TypeError(
            "`methods` must be a dict from labels to methods, such as `{'ols': jaxreg.Linear()}`; "
            f"got {methods!r}."
        )
    methods_by_label: dict[str, Method | FunctionMethod] = {}
    for label, method in methods.items():
        method = Analytic(method) if isinstance(method, Model) else method
        if isinstance(method, Method):
            method.check_draw_count(level)
            methods_by_label[label] = method
        elif callable(method) and not isinstance(method, type):
            methods_by_label[label] = FunctionMethod(method)
        else:
            raise TypeError(
                f"The method {label!r} must be a model such as `jaxreg.Linear()`, a method of "
                f"`jaxreg.studies` such as `Bootstrapped`, or a function; got {method!r}."
            )
    return methods_by_label


def _compute_truth(
    config: StudyConfig, truth: Truth | None, scenario: Scenario
) -> dict[str, float]:
    """Return the parameters to score. One whose truth is simulated has the placeholder 0."""
    simulated = dict.fromkeys(config.sampler.measure_dataset(scenario).truth_names, 0.0)
    if truth is None:
        return simulated or dict(NO_TRUTH)
    with jax.enable_x64(True):
        values = truth(dict(scenario)) if callable(truth) else truth
    names = () if hasattr(values, "keys") else _get_parameter_names(config, scenario)
    fixed = read_truth(values, names)
    if duplicates := fixed.keys() & simulated.keys():
        raise ValueError(
            f"`truth` names {min(duplicates)!r}, whose truth `simulate` returns too. Remove one."
        )
    return fixed | simulated


def _get_parameter_names(config: StudyConfig, scenario: Scenario) -> tuple[str, ...]:
    """Return the parameters of the first model."""
    models = [method.model for method in config.methods.values() if isinstance(method, Method)]
    if not models:
        raise TypeError("With no model among the methods, `truth` must be a dict by name.")
    last_error = None
    for replication in range(_MAX_NAMING_ATTEMPTS):
        data = config.draw_datasets(scenario, [replication])
        try:
            return data.fit_stack(models[0], np.zeros(1, int)).names
        except ValueError as error:
            last_error = error
    message = f"{models[0]!r} fits no data set{format_location(scenario)}. {last_error}"
    raise ValueError(message) from last_error
