"""Resuming a study from its store, and rejecting a store that belongs to another study."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NoReturn, cast

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.storage.values import Record
from jaxreg.studies.blocks import Block, StudyConfig
from jaxreg.studies.checksums import Checksum, are_checksums_close, compute_checksum
from jaxreg.studies.directory import StoredBlock, StoreDirectory
from jaxreg.studies.executors import Executor, execute_tasks
from jaxreg.studies.functions import FunctionMethod
from jaxreg.studies.identity import (
    Difference,
    Identity,
    compare_identities,
    compare_rules,
    compute_identity,
    find_changed_keys,
    select_difference,
)
from jaxreg.studies.records import Records
from jaxreg.studies.scenarios import Scenario, format_location, hash_scenario, read_scenario
from jaxreg.studies.sizing import group_methods
from jaxreg.studies.verification import Verification, select_sample
from jaxreg.studies.version_1 import Fingerprint, Version1Method

_MANIFEST_REPLICATIONS = range(5)


class Store:
    """One run's use of a store. It writes nothing until a block has finished."""

    def __init__(
        self,
        directory: StoreDirectory,
        config: StudyConfig,
        compute_truth: Callable[[Scenario], dict[str, float]],
        notes: Sequence[str],
    ) -> None:
        self._directory = directory
        self._config = config
        self._compute_truth = compute_truth
        self._notes = notes
        self._definitions = {
            label: method.function if isinstance(method, FunctionMethod) else method
            for label, method in config.methods.items()
        }
        # These are taken before any method has run, and so before it could change what it reads.
        self._identities = {
            label: compute_identity(method) for label, method in self._definitions.items()
        }
        self._stored_identities = directory.read_identities()
        self._version_1_methods = {
            label: Version1Method(self._definitions[label])
            for label, identity in self._stored_identities.items()
            if label in self._definitions and "settings" not in identity
        }
        self._checksums: dict[tuple[str, range], Checksum] = {}
        if directory.manifest is not None:
            self._check_manifest(directory.manifest)

    def load_results(
        self, scenarios: Sequence[Scenario], results: Sequence[Records], executor: Executor | None
    ) -> None:
        """Fill each scenario's `results` from the store, and verify that they are current."""
        results_by_digest = dict(zip(map(hash_scenario, scenarios), results, strict=True))
        first_blocks: dict[str, StoredBlock] = {}
        unconfirmed: list[tuple[str, str, Record]] = []
        for block in filter(None, map(self._directory.read_block, self._directory.block_names)):
            labels = [label for label in block.records.labels if label in self._identities]
            for label in labels:
                first_blocks.setdefault(label, block)
                identity = block.header.get("methods", self._stored_identities)[label]
                if self._check_identity(label, identity):
                    unconfirmed.append((block.name, label, identity))
            records = results_by_digest.get(hash_scenario(block.scenario))
            if records is not None and block.replications.start < records.replication_count:
                self._check_data(block.header, block.scenario, records.truth, block.replications)
                records.copy_block(block.replications.start, block.records)
        self._run_verifications(self._plan_samples(scenarios, results, first_blocks), executor, {})
        self._verify_unconfirmed_blocks(unconfirmed, executor)

    def save_block(
        self, block: Block, records: Records, checksum: Checksum, scenario_index: int
    ) -> None:
        """Write a finished block, given the `checksum` of its data."""
        if self._directory.manifest is None:
            self._create_manifest(block)
        for label in block.labels:
            if label not in self._stored_identities:
                index = len(self._stored_identities)
                identity = self._directory.create_method(label, index, self._identities[label])
                self._check_concurrent_identity(label, identity)
                self._stored_identities[label] = identity
        identities = {label: self._identities[label] for label in block.labels}
        fields = {"data": checksum, "methods": identities, "scenario_index": scenario_index}
        replications = range(block.replications[0], block.replications[-1] + 1)
        self._directory.write_block(block.scenario, replications, records, fields)

    def _create_manifest(self, block: Block) -> None:
        manifest = self._directory.create_manifest(
            {
                "seed": self._config.seed,
                "level": self._config.level,
                "methods": self._identities,
                "scenario": block.scenario,
                "truth": block.truth,
                "data": self._compute_checksum(block.scenario, _MANIFEST_REPLICATIONS),
                "remarks": self._notes,
            }
        )
        # A concurrent run may have written it first.
        self._stored_identities = dict(manifest["methods"])
        self._check_manifest(manifest)
        for label in self._stored_identities.keys() & self._identities.keys():
            self._check_concurrent_identity(label, self._stored_identities[label])

    def _check_manifest(self, manifest: Record) -> None:
        for name in ("seed", "level"):
            if manifest[name] != getattr(self._config, name):
                self._raise_mismatch(
                    f"its {name} is {manifest[name]}, not {getattr(self._config, name)}"
                )
        # An equal identity proves that a method is a duplicate only if it has no user code.
        new_labels = [
            label
            for label, identity in self._identities.items()
            if label not in self._stored_identities and not identity["variables"]
        ]
        for label, identity in self._stored_identities.items():
            if label in self._identities:
                self._check_identity(label, identity)
                continue
            for new_label in new_labels:
                if self._compare_identity(new_label, identity) is None:
                    labels = format_truncated_list(list(map(repr, self._stored_identities)), 20)
                    self._raise_mismatch(
                        f"its methods are {labels}, and {new_label!r} renames {label!r}"
                    )
        # This requires one simulator of all runs, even those that have no scenario in common.
        scenario = read_scenario(manifest["scenario"])
        truth = self._make_block(scenario, (), ()).truth
        self._check_data(manifest, scenario, truth, _MANIFEST_REPLICATIONS)

    def _compare_identity(
        self, label: str, stored: Record, ignored_variables: Collection[str] = ()
    ) -> Difference | None:
        current = self._identities[label]
        if "settings" in stored:
            return compare_identities(cast(Identity, stored), current, ignored_variables)
        method = self._version_1_methods.get(label) or Version1Method(self._definitions[label])
        difference = method.compare_fingerprint(cast(Fingerprint, stored))
        return select_difference([*compare_rules({}, current["rules"]), difference])

    def _check_identity(self, label: str, stored: Record) -> Difference | None:
        """Raise on a conclusive difference from the `stored` identity, and return any other."""
        difference = self._compare_identity(label, stored)
        if difference is not None and difference.is_conclusive:
            self._raise_method_mismatch(label, difference.description)
        return difference

    def _check_concurrent_identity(self, label: str, stored: Record) -> None:
        """Raise on any difference from a run that has no results to compare yet."""
        if difference := self._compare_identity(label, stored, self._find_mutated_variables(label)):
            self._raise_method_mismatch(label, difference.description)

    def _find_mutated_variables(self, label: str) -> list[str]:
        """Return the variables that running a method has changed, such as a counter."""
        variables = compute_identity(self._definitions[label])["variables"]
        return find_changed_keys(self._identities[label]["variables"], variables)

    def _check_data(
        self, header: Record, scenario: Scenario, truth: dict[str, float], replications: range
    ) -> None:
        stored_truth = header["truth"]
        if stored_truth.keys() != truth.keys() or not all(
            math.isclose(stored_truth[name], truth[name], rel_tol=1e-12) for name in truth
        ):
            self._raise_mismatch(f"its truth is {stored_truth}{format_location(scenario)}")
        if not are_checksums_close(header["data"], self._compute_checksum(scenario, replications)):
            self._raise_mismatch(f"its simulator made other data{format_location(scenario)}")

    def _compute_checksum(self, scenario: Scenario, replications: range) -> Checksum:
        key = (hash_scenario(scenario), replications)
        if key not in self._checksums:
            data = self._config.draw_datasets(scenario, replications)
            self._checksums[key] = compute_checksum(data, len(replications))
        return self._checksums[key]

    def _make_block(
        self, scenario: Scenario, replications: Sequence[int], labels: Sequence[str]
    ) -> Block:
        """Return a block of a stored scenario, which this run need not include."""
        try:
            size = self._config.sampler.measure_dataset(scenario)
            truth = self._compute_truth(scenario)
        except (LookupError, TypeError, ValueError) as error:
            self._raise_mismatch(
                f"`simulate` or `truth` fails{format_location(scenario)}, with {error!r}"
            )
        return Block(self._config, scenario, truth, size, replications, tuple(labels))

    def _plan_samples(
        self,
        scenarios: Sequence[Scenario],
        results: Sequence[Records],
        first_blocks: Mapping[str, StoredBlock],
    ) -> Iterator[Verification]:
        """Yield a sample of the stored replications of each method, in each scenario."""
        unsampled_blocks = dict(first_blocks)
        scenario_count = sum(not records.is_missing.all() for records in results)
        for scenario, records in zip(scenarios, results, strict=True):
            for labels, replications in self._group_stored_methods(records):
                sample = select_sample(records, labels[0], replications, scenario_count)
                block = self._make_block(scenario, sample, labels)
                yield Verification(
                    block, records.select_replications(sample), allow_variability=True
                )
                for label in labels:
                    unsampled_blocks.pop(label, None)
        # New scenarios must not be added by a method that has changed since the others ran.
        for label, stored in unsampled_blocks.items():
            indices = select_sample(stored.records, label, np.arange(len(stored.replications)), 1)
            block = self._make_block(
                stored.scenario, [stored.replications[k] for k in indices], [label]
            )
            self._check_data(stored.header, block.scenario, block.truth, stored.replications)
            yield Verification(
                block,
                stored.records.select_replications(indices, block.truth),
                allow_variability=True,
            )

    def _group_stored_methods(self, records: Records) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yield the methods that share their refits and their stored replications, with those."""
        methods = self._config.methods
        is_stored = dict(zip(records.labels, ~records.is_missing, strict=True))
        groups = [[label] for label in methods if isinstance(methods[label], FunctionMethod)]
        for group in [*groups, *group_methods(methods)]:
            subgroups: dict[bytes, list[str]] = {}
            for label in group:
                if is_stored[label].any():
                    subgroups.setdefault(is_stored[label].tobytes(), []).append(label)
            for labels in subgroups.values():
                yield labels, np.flatnonzero(is_stored[labels[0]])

    def _verify_unconfirmed_blocks(
        self, unconfirmed: Sequence[tuple[str, str, Record]], executor: Executor | None
    ) -> None:
        """Run whole blocks again, where a difference in a method's identity is inconclusive."""
        labels = {label for _, label, _ in unconfirmed}
        mutated_variables = {label: self._find_mutated_variables(label) for label in labels}
        causes: dict[str, str] = {}

        def plan_blocks() -> Iterator[Verification]:
            for name, label, identity in unconfirmed:
                difference = self._compare_identity(label, identity, mutated_variables[label])
                if difference and (stored := self._directory.read_block(name)):
                    causes[label] = f"{difference.description}, and "
                    block = self._make_block(stored.scenario, stored.replications, [label])
                    self._check_data(
                        stored.header, block.scenario, block.truth, stored.replications
                    )
                    records = stored.records.select_replications(
                        range(len(stored.replications)), block.truth
                    )
                    yield Verification(block, records, allow_variability=False)

        self._run_verifications(plan_blocks(), executor, causes)

    def _run_verifications(
        self,
        verifications: Iterator[Verification],
        executor: Executor | None,
        causes: Mapping[str, str],
    ) -> None:
        def check_result(_: Verification, mismatch: tuple[str, str] | None) -> None:
            if mismatch is not None:
                label, description = mismatch
                self._raise_method_mismatch(
                    label, f"{causes.get(label, '')}now gives {description}"
                )

        execute_tasks(Verification.find_mismatch, verifications, check_result, executor)

    def _raise_method_mismatch(self, label: str, description: str) -> NoReturn:
        self._raise_mismatch(
            f"the method {label!r} {description}",
            "Give the changed method a new label, or give `store` another directory",
        )

    def _raise_mismatch(
        self, reason: str, remedy: str = "Give `store` another directory"
    ) -> NoReturn:
        raise ValueError(
            f"The directory {self._directory.display_name} belongs to a different study: {reason}. "
            f"It has been left untouched, and `jaxreg.load` reads it. {remedy}."
        )
