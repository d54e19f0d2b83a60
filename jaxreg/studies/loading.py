"""Reading a store as a `Study`, without running anything."""

from jaxreg.storage.files import FormatError, PathLike
from jaxreg.studies.directory import StoredBlock, StoreDirectory
from jaxreg.studies.records import NOT_RUN, Records
from jaxreg.studies.result import Study
from jaxreg.studies.scenarios import hash_scenario, read_scenario
from jaxreg.studies.study_record import StudyRecord


def load_store(path: PathLike) -> Study:
    """Return the study of all the replications that a store holds."""
    directory = StoreDirectory(path)
    manifest = directory.manifest
    if manifest is None:
        raise FormatError(
            f"The directory {directory.display_name} holds no study. `load` takes a file that "
            "`save` wrote, or a `store` in which a block has finished."
        )
    labels = list(directory.read_identities())
    notes = list(manifest.get("remarks", ()))
    blocks_by_scenario: dict[str, list[StoredBlock]] = {}
    for name in directory.block_names:
        if block := directory.read_block(name):
            blocks_by_scenario.setdefault(hash_scenario(block.scenario), []).append(block)
            labels += [label for label in block.records.labels if label not in labels]
        else:
            notes.append(f"The block {name} is damaged, and was left out.")
    groups = sorted(blocks_by_scenario.values(), key=_get_sort_key)
    scenarios = [blocks[0].scenario for blocks in groups]
    results = [_merge_blocks(blocks, labels) for blocks in groups]
    if not groups:
        scenarios = [read_scenario(manifest["scenario"])]
        results = [Records.allocate(labels, manifest["truth"], 0)]
    level = manifest["level"]
    seed = manifest["seed"]
    return Study(StudyRecord(tuple(scenarios), level, seed, tuple(results), notes=tuple(notes)))


def _merge_blocks(blocks: list[StoredBlock], labels: list[str]) -> Records:
    replication_count = max(block.replications.stop for block in blocks)
    records = Records.allocate(labels, blocks[0].records.truth, replication_count, NOT_RUN)
    for block in blocks:
        records.copy_block(block.replications.start, block.records)
    return records


def _get_sort_key(blocks: list[StoredBlock]) -> tuple[int, list[tuple[float, str]]]:
    """Order scenarios as they were given or, since format 1 lacks that, by their values."""
    index = max(block.header.get("scenario_index", -1) for block in blocks)
    values = [
        (value, "") if isinstance(value, int | float) else (0, str(value))
        for value in blocks[0].scenario.values()
    ]
    return index, values
