"""An array that xarray reads as it would one in a file. Importing this imports xarray."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing


class _ComputedArray(BackendArray):
    def __init__(
        self, compute: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: type
    ) -> None:
        self._compute = compute
        self.shape = shape
        self.dtype = np.dtype(dtype)

    @cached_property
    def _values(self) -> np.ndarray:
        return self._compute()

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._values.__getitem__
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., object], tuple[np.ndarray]]:
        # A pickle holds the values, and not the model that computes them.
        return indexing.NumpyIndexingAdapter, (self._values,)


def wrap_lazily(compute: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: type) -> object:
    """Return the data of an xarray variable, which calls `compute` when it is first read."""
    array = indexing.LazilyIndexedArray(_ComputedArray(compute, shape, dtype))
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(array))  # type: ignore[arg-type]
