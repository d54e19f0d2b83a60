"""The files of a study's store. docs/reference/formats.md describes them."""

import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxreg.data.columns import format_truncated_list
from jaxreg.storage import files
from jaxreg.storage.values import Record
from jaxreg.studies.descriptions import compute_digest
from jaxreg.studies.records import Records
from jaxreg.studies.scenarios import Scenario, hash_scenario, read_scenario

_MANIFEST_NAME = "study.jaxreg"
_SEED_RESERVATION_NAME = ".jaxreg-0.tmp"
_BLOCK_PATTERN = re.compile(r"[0-9a-f]{16}-(\d+)-(\d+)(?:-[0-9a-f]{8})?\.jaxreg")
_METHOD_PATTERN = re.compile(r"method-[0-9a-f]{32}\.jaxreg")
_TEMPORARY_PATTERN = re.compile(r"\.jaxreg-[0-9a-f]+\.tmp")


class StoredBlock(NamedTuple):
    """The contents of one block's file."""

    name: str
    scenario: Scenario
    replications: range
    header: Record
    records: Records


class StoreDirectory:
    """A directory that is missing, empty, or holds one study. Several runs may write to it."""

    def __init__(self, path: files.PathLike) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"`store` must be the path of a directory; got {path!r}.")
        self._path = Path(path).expanduser().absolute()
        self.display_name = repr(os.fspath(path))
        if self._path.exists() and not self._path.is_dir():
            raise ValueError(f"`store` must be a directory, but {self.display_name} is a file.")
        self._names = sorted(os.listdir(self._path)) if self._path.exists() else []
        self.manifest = self._read_manifest()
        self._has_reserved_seed = False

    @property
    def block_names(self) -> list[str]:
        """The blocks that existed when the directory was opened."""
        return list(filter(_BLOCK_PATTERN.fullmatch, self._names))

    def check_usable(self) -> None:
        """Raise unless the directory holds a study, or one can be created in it."""
        if self.manifest is not None:
            return
        if names := [name for name in self._names if not _TEMPORARY_PATTERN.fullmatch(name)]:
            raise ValueError(
                f"The directory {self.display_name} holds other files "
                f"({format_truncated_list(names, 3)}), and no study. Give `store` a new or empty "
                "directory."
            )
        existing_path = next(path for path in (self._path, *self._path.parents) if path.exists())
        if not os.access(existing_path, os.W_OK):
            raise PermissionError(f"The directory {self.display_name} cannot be written.")

    def read_identities(self) -> dict[str, Record]:
        """Return each method's identity by label: those of the manifest, then those added."""
        if self.manifest is None:
            return {}
        headers = [
            files.read_archive(self._path / name, "study method")[0]
            for name in filter(_METHOD_PATTERN.fullmatch, self._names)
        ]
        headers.sort(key=lambda header: (header["index"], header["label"]))
        return self.manifest["methods"] | {
            header["label"]: header["identity"] for header in headers
        }

    def read_block(self, name: str) -> StoredBlock | None:
        """Return a block, or None if its file is damaged."""
        path = self._path / name
        if files.is_foreign(path):
            return None
        try:
            header, arrays = files.read_archive(path, "study block")
        except files.DamagedFileError:
            return None
        if self.manifest is None or header["study"] != self.manifest["id"]:
            raise ValueError(
                f"The block {name} in {self.display_name} was copied from a different study. "
                "Remove it."
            )
        start, stop = map(int, name.removesuffix(".jaxreg").split("-")[1:3])
        scenario = read_scenario(header["scenario"])
        records = Records.deserialize(header, arrays)
        return StoredBlock(name, scenario, range(start, stop), header, records)

    def write_block(
        self,
        scenario: Scenario,
        replications: range,
        records: Records,
        fields: Mapping[str, object],
    ) -> None:
        """Write a block, with `fields` added to its header. The manifest must exist."""
        assert self.manifest is not None
        name = f"{hash_scenario(scenario)}-{replications.start}-{replications.stop}"
        if set(records.labels) != set(self.manifest["methods"]):
            name += f"-{compute_digest(sorted(records.labels))[:8]}"
        header, arrays = records.serialize()
        header |= {"study": self.manifest["id"], "scenario": scenario, **fields}
        try:
            files.write_archive(self._path / f"{name}.jaxreg", "study block", header, arrays)
        except OSError as error:
            error.add_note(f"The blocks in {self.display_name} are intact. Run again to resume.")
            raise

    def create_manifest(self, fields: Mapping[str, object]) -> Record:
        """Write the manifest, unless another run has. Return the one that the directory holds."""
        header = {"id": secrets.token_hex(8), **fields}
        self.manifest = self._create_file(_MANIFEST_NAME, "study manifest", header)
        return self.manifest

    def create_method(self, label: str, index: int, identity: Mapping[str, object]) -> Record:
        """Add a method, unless another run has. Return the identity that the directory holds."""
        header = {"label": label, "index": index, "identity": identity}
        name = f"method-{compute_digest(label)}.jaxreg"
        return self._create_file(name, "study method", header)["identity"]

    def reserve_seed(self, seed: int) -> int:
        """Return the stored seed, or else the `seed` that the first of any concurrent runs gave."""
        if self.manifest is not None:
            return self.manifest["seed"]
        self._has_reserved_seed = True
        with suppress(FileNotFoundError):  # Another run may end, and remove the reservation.
            seed = self._create_file(_SEED_RESERVATION_NAME, "study seed", {"seed": seed})["seed"]
        self.manifest = self._read_manifest()
        return seed if self.manifest is None else self.manifest["seed"]

    def release_seed(self) -> None:
        """Remove the file that `reserve_seed` created."""
        if self._has_reserved_seed:
            (self._path / _SEED_RESERVATION_NAME).unlink(missing_ok=True)

    def _read_manifest(self) -> Record | None:
        path = self._path / _MANIFEST_NAME
        return files.read_archive(path, "study manifest")[0] if path.exists() else None

    def _create_file(self, name: str, kind: str, header: Mapping[str, object]) -> Record:
        """Write a file unless it exists, and return the header that it then has."""
        path = self._path / name
        self._path.mkdir(parents=True, exist_ok=True)
        temporary_path = self._path / f".jaxreg-{secrets.token_hex(8)}.tmp"
        try:
            files.write_archive(temporary_path, kind, header, {})
            # A link, unlike a rename, fails if the name exists. Some file systems have no links.
            try:
                os.link(temporary_path, path)
            except OSError:
                if not path.exists():
                    os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
        return files.read_archive(path, kind)[0]
