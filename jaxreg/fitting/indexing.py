"""Finding one data set of a stack by its index or label."""

import operator
from typing import Any

import numpy as np

from jaxreg.numerics.stack_axes import StackAxes, Stacking
from jaxreg.status import Status


def find_dataset(key: Any, stacking: Stacking, status: np.ndarray) -> int:
    """Return the flat index of the data set at `key`, whose entry of the public `status` is 0."""
    if isinstance(key, str) and isinstance(stacking, StackAxes):
        indices: Any = (stacking.labels[0].get_loc(key),)
    else:
        indices = key if isinstance(key, tuple) and np.ndim(status) > 1 else (key,)
    for index in indices:
        if isinstance(index, bool) or getattr(index, "ndim", 0) or not hasattr(index, "__index__"):
            raise TypeError(
                "A fit is indexed by a parameter's name, and a stack also by the integer index of "
                f"one data set; got {type(index).__name__}."
            )
    if not stacking:
        raise TypeError(
            "Only a stack from `fit_many` has an integer index. For an estimate, use "
            '`fit["name"]` or `fit.params[index]`.'
        )
    if len(indices) != status.ndim:
        raise TypeError(
            f"The data sets have shape {status.shape}, so one of them needs {status.ndim} indices; "
            f"got {len(indices)}."
        )
    indices = tuple(map(operator.index, indices))
    for index, length in zip(indices, status.shape, strict=True):
        if not -length <= index < length:
            raise IndexError(f"Index {index} is out of range for {length:,} data sets.")
    flat_index = int(np.ravel_multi_index(indices, status.shape, mode="wrap"))
    if (code := Status(status[indices])) != Status.SUCCESS:
        label = repr(key) if isinstance(key, str | tuple) else flat_index
        raise ValueError(
            f"The fit of data set {label} failed with status {code.name}. Use only indices "
            "where `status` is 0, or call `jaxreg.fit` on that data set to see the cause."
        )
    return flat_index
