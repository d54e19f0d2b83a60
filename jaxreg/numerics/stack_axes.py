"""The shape and labels under which the data sets of a stack are reported."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class StackAxes:
    """The leading axes of a stack's public arrays. Its data sets run over them in C order."""

    names: tuple[str, ...]
    labels: tuple[Any, ...]
    """For each axis, an array or a pandas Index with one label for each entry."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(map(len, self.labels))

    def expand_stack(self, stack: np.ndarray) -> np.ndarray:
        """Return a view of `stack` in which these axes replace the first."""
        trailing_shape = stack.shape[1:]
        stack = np.broadcast_to(stack, (math.prod(self.shape), *trailing_shape))
        return stack.reshape(*self.shape, *trailing_shape)

    def flatten_argument(self, value: Any) -> Any:
        """Merge these axes, if `value` or a column of that dict has them before its last axis."""
        if isinstance(value, dict):
            return {name: self.flatten_argument(column) for name, column in value.items()}
        shape = getattr(value, "shape", ())
        axis_count = len(self.names)
        if axis_count == 1 or shape[:axis_count] != self.shape or len(shape) == axis_count:
            return value
        return np.asanyarray(value).reshape(-1, *shape[axis_count:])

    def get_labels(self, datasets: np.ndarray) -> list[Any]:
        """Return the labels of the data sets at the flat indices `datasets`, along each axis."""
        indices = np.unravel_index(datasets, self.shape)
        return [labels[index] for labels, index in zip(self.labels, indices, strict=True)]


type Stacking = bool | StackAxes
"""False for a single fit, true for a stack whose data sets are numbered, or its `StackAxes`."""
