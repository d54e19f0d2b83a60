"""Comparing simulated data by value, so that any simulator that makes the same data is accepted."""

from collections.abc import Mapping

import numpy as np

from jaxreg.numerics.stacks import sum_squares
from jaxreg.studies.datasets import DataSets
from jaxreg.studies.descriptions import compute_digest

Checksum = Mapping[str, list[float]]

_TOLERANCE = 1e-9


def compute_checksum(data: DataSets, dataset_count: int) -> Checksum:
    """Return each array's norm, and its projection on a fixed direction."""
    checksum = {}
    for name, array in data.get_arrays().items():
        if array.dtype.kind not in "biuf":
            checksum[f"{name} {compute_digest(array.astype(str).tolist())}"] = [0.0, 0.0]
            continue
        rows = array.reshape(len(array), -1).astype(float)
        rows = np.nan_to_num(rows, copy=False, nan=0.1, posinf=0.2, neginf=0.3)
        row_weights = np.cos(np.arange(dataset_count, dtype=float) ** 2)
        column_weights = np.cos(np.arange(rows.shape[1], dtype=float) ** 2)
        norm = np.sqrt(sum_squares(rows).mean() * dataset_count)
        projection = (np.einsum("ij,j->i", rows, column_weights) * row_weights).sum()
        checksum[f"{name} {array.shape[1:]}"] = [float(norm), float(projection)]
    return checksum


def are_checksums_close(first: Checksum, second: Checksum) -> bool:
    """Return whether two blocks of data differ only as the rounding of two machines might."""
    return first.keys() == second.keys() and all(
        np.allclose(first[name], second[name], rtol=0, atol=_TOLERANCE * first[name][0])
        for name in first
    )
