"""One file of arrays with a JSON header, written atomically.

The file is a ZIP archive that `numpy.load` opens. docs/reference/formats.md describes it.
"""

import errno
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Generator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

PathLike = str | os.PathLike[str]

VERSION = 1
"""The format version of every kind of file that `_KIND_VERSIONS` does not list."""
_KIND_VERSIONS = {"study": 2, "study manifest": 2, "study method": 2, "study block": 2}
_HEADER = "jaxreg.json"
# An archive starts with its first member's name, here, so even a truncated file is recognised.
_ZIP_MAGIC = b"PK\x03\x04"
_NAME_OFFSET = 30
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError)


class FormatError(ValueError):
    """A file is not one that this version of jaxreg can read."""


class DamagedFileError(FormatError):
    """A jaxreg file is truncated or corrupt."""


def write_archive(
    path: PathLike, kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Replace the file at `path` atomically: a failure leaves any existing file intact."""
    version = _KIND_VERSIONS.get(kind, VERSION)
    envelope = {"format": "jaxreg", "version": version, "kind": kind, "arrays": list(arrays)}
    text = json.dumps(envelope | {"header": header}, default=_convert_numpy_value)
    with _replace_atomically(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        # A `ZipInfo` has a fixed date, so the same contents give the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and arrays at `path`. Raise `FormatError` unless it is of `kind`."""
    actual_kind, header, arrays = read_any(path)
    if actual_kind != kind:
        raise FormatError(f"{os.fspath(path)!r} holds a saved {actual_kind!r}, not a {kind!r}.")
    return header, arrays


def read_any(path: PathLike) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """Return a file's kind, header and arrays."""
    display_name = repr(os.fspath(path))
    if is_foreign(path):
        raise FormatError(
            f"{display_name} is not a file that jaxreg saved, or its start is damaged."
        )
    with open(path, "rb") as file, _report_damage(display_name), zipfile.ZipFile(file) as archive:
        # NumPy would otherwise parse an array's header, and allocate, before any checksum is read.
        if member_name := archive.testzip():
            raise zipfile.BadZipFile(f"{member_name} does not match its checksum.")
        envelope = json.loads(archive.read(_HEADER))
        max_version = _KIND_VERSIONS.get(envelope["kind"], VERSION)
        if envelope["version"] > max_version:
            raise FormatError(
                f"{display_name} is in format version {envelope['version']}, and this jaxreg "
                f"reads up to version {max_version}. Upgrade jaxreg."
            )
        arrays = {}
        for name in envelope["arrays"]:
            with archive.open(f"{name}.npy") as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
        return envelope["kind"], envelope["header"], arrays


def is_foreign(path: PathLike) -> bool:
    """Return whether the file is nonempty and lacks jaxreg's signature, even a truncated one."""
    with open(path, "rb") as file:
        start = file.read(_NAME_OFFSET + len(_HEADER))
    has_signature = start.startswith(_ZIP_MAGIC) and _HEADER.encode().startswith(
        start[_NAME_OFFSET:]
    )
    return bool(start) and not has_signature


@contextmanager
def _report_damage(display_name: str) -> Generator[None]:
    try:
        yield
    except FormatError:
        raise
    except (*_CORRUPTION_ERRORS, OverflowError, OSError) as error:
        # A corrupt offset makes `seek` fail with EINVAL. Other codes are the file system's errors.
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, None):
            raise
        raise DamagedFileError(f"{display_name} is truncated or damaged: {error}") from error


@contextmanager
def _replace_atomically(path: Path) -> Generator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` after it is synced to disk."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"There is no directory {str(path.parent)!r} to save {path.name!r} in."
        )
    temporary = target.with_name(f".jaxreg-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    # Sync the directory to make the rename durable. Not every system supports that.
    with suppress(OSError):
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _convert_numpy_value(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A file's header cannot hold {value!r}, of type {type(value).__name__}.")
