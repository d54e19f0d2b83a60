"""A private directory of checksummed entries, bounded in size and shared by concurrent processes.

Its entries hold code that will run. No operation raises: an entry that cannot be read or trusted
is a miss, and one that cannot be written is dropped.
"""

import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

MAX_CACHE_BYTES = 2**28
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 32
_ENTRY_SUFFIX = ".entry"
_TEMPORARY_SUFFIX = ".partial"


@dataclass(frozen=True)
class CacheDirectory:
    """Maps keys, which must be valid file names, to bytes."""

    path: Path
    max_bytes: int = MAX_CACHE_BYTES

    @classmethod
    def open_default(cls) -> Self | None:
        """Create jaxreg's directory in the user's cache. Return None if it is not usable."""
        try:
            path = _get_cache_home() / "jaxreg"
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(mode=0o700, exist_ok=True)
            return cls(path) if _is_private(path.stat()) else None
        except (OSError, RuntimeError):  # `Path.home` raises RuntimeError if there is no home.
            return None

    def read_entry(self, key: str) -> bytes | None:
        """Return the payload of `key` and mark it as recently used, or return None."""
        path = self.path / (key + _ENTRY_SUFFIX)
        try:
            with path.open("rb") as file:
                # The owner of a parent directory could have replaced this one since it was checked.
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum = file.read(_CHECKSUM_BYTES)
                payload = file.read()
        except OSError:
            return None
        if checksum != _compute_checksum(key, payload):
            return None
        with suppress(OSError):
            os.utime(path)
        return payload

    def write_entry(self, key: str, payload: bytes) -> None:
        """Store `payload` atomically, and evict the least recently used entries over the bound."""
        if len(payload) + _CHECKSUM_BYTES > self.max_bytes:
            return
        with suppress(OSError):
            descriptor, temporary_path = tempfile.mkstemp(_TEMPORARY_SUFFIX, dir=self.path)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_compute_checksum(key, payload) + payload)
                os.replace(temporary_path, self.path / (key + _ENTRY_SUFFIX))
            finally:
                Path(temporary_path).unlink(missing_ok=True)
            self._evict_entries()

    def _evict_entries(self) -> None:
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                # A process that was killed may have left a temporary file.
                if entry.name.endswith((_ENTRY_SUFFIX, _TEMPORARY_SUFFIX)):
                    with suppress(OSError):  # Another process may have evicted it.
                        status = entry.stat()
                        files.append((status.st_mtime_ns, status.st_size, entry.path))
        total_bytes = 0
        for _, size, path in sorted(files, reverse=True):
            total_bytes += -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
            if total_bytes > self.max_bytes:
                with suppress(OSError):
                    os.unlink(path)


def _get_cache_home() -> Path:
    # The XDG specification says to ignore a relative path.
    if (configured := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
        return configured
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _is_private(status: os.stat_result) -> bool:
    """Return whether the user owns a file, and nobody else may write to it."""
    if sys.platform == "win32":
        return True  # Mode bits do not apply. `mkdir(mode=0o700)` sets an access control list.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
