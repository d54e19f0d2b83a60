"""Distinct names, and names that xarray and netCDF accept."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

# netCDF allows 256 bytes. The remainder is for the suffix that makes a name distinct.
_MAX_NAME_BYTES = 248
_SURROGATES = "\ud800-\udfff"
# netCDF reserves the second prefix, and strips it when it reads a file.
_INVALID_START = re.compile(r"^(?=[^A-Za-z0-9_\x80-\U0010ffff]|$|_nc4_non_coord_)")


def make_distinct(name: str, reserved: Iterable[str]) -> str:
    """Return `name`, with a suffix of ``_``, ``_2``, ``_3``... if it is in `reserved`."""
    reserved = reserved if isinstance(reserved, set) else set(reserved)
    candidate = name
    suffix_index = 0
    while candidate in reserved:
        suffix_index += 1
        candidate = f"{name}_{suffix_index if suffix_index > 1 else ''}"
    return candidate


def build_variable_names(names: Sequence[str], reserved: Iterable[str]) -> list[str]:
    """Return a valid netCDF name for each of `names`, distinct from the rest and `reserved`."""
    return _deduplicate(names, [_sanitize_name(name) for name in names], reserved)


def build_coordinate_labels(labels: Iterable[object]) -> list[str]:
    """Return a distinct string that netCDF can store for each of `labels`."""
    texts = [str(label) for label in labels]
    return _deduplicate(texts, [re.sub(f"[\0{_SURROGATES}]", "_", text) for text in texts], ())


def _sanitize_name(name: str) -> str:
    name = re.sub(f"[\0-\x1f\x7f{_SURROGATES}]", "_", name).replace("/", "∕")
    name = _INVALID_START.sub("_", unicodedata.normalize("NFC", name))
    if len(encoded := name.encode()) > _MAX_NAME_BYTES:
        name = encoded[:_MAX_NAME_BYTES].decode(errors="ignore")
    return re.sub(" $", "_", name)


def _deduplicate(
    originals: Sequence[str], candidates: Sequence[str], reserved: Iterable[str]
) -> list[str]:
    """Add suffixes to `candidates`. One that equals its original has priority, then the first."""
    assigned = set(reserved)
    results: dict[int, str] = {}
    for index, candidate in enumerate(candidates):
        if candidate == originals[index] and candidate not in assigned:
            results[index] = candidate
            assigned.add(candidate)
    for index, candidate in enumerate(candidates):
        if index not in results:
            results[index] = make_distinct(candidate, assigned)
            assigned.add(results[index])
    return [results[index] for index in range(len(candidates))]
