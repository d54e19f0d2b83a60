"""Calling a function that JAX cannot trace, for many parameter vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.stacks import make_slices, select_datasets

PROGRAMMING_ERRORS = (NameError, AttributeError, TypeError, KeyError, ImportError)
"""What no choice of parameters should cause."""
_MIN_BROADCAST_COUNT = 6
# With more points, one call's overhead is negligible, and a block would exceed the cache.
_MAX_BROADCAST_POINTS = 1024
_BLOCK_VALUES = 2**15
_PROBE_COUNT = 7


class HostCaller:
    """Calls ``f(x, *arguments)`` without the padding of x, and with x sorted if it needs that."""

    def __init__(self, f: Callable[..., Any], x: Float[np.ndarray, "datasets d n"]) -> None:
        self.f = f
        self.sort_direction = 0
        """If it is 1 or -1, `f` gets the distinct points in ascending or descending order."""
        self.error: Exception | None = None
        """The first exception that `evaluate_points` turned into NaN; or the first bug."""
        self._broadcasts = False
        self._broadcasts_x = False
        # Padding repeats the last point, which these rows may do as well.
        n = x.shape[-1]
        self._min_count = n if n > 1 and (x[..., -1] == x[..., -2]).all(axis=-1).any() else 1

    def call_function(self, x: Float[np.ndarray, "d n"], arguments: np.ndarray) -> np.ndarray:
        """Return `f` at each point of `x`, or raise what it raises."""
        points, indices = self._arrange_points(x)
        return self._call_once(points, arguments)[indices]

    def evaluate_points(
        self, x: Float[np.ndarray, "#r d n"], arguments: Float[np.ndarray, "r q"]
    ) -> Float[np.ndarray, "r n"]:
        """Return `f` for each row of `arguments`, with NaN where it raises."""
        if len(x) == 1:
            points, indices = self._arrange_points(x[0])
            values = self._evaluate_arranged(points[None], arguments, self._broadcasts)
            return values if isinstance(indices, slice) else values.take(indices, axis=1)
        counts = self.count_points(x)
        if not self.sort_direction and (counts == counts[0]).all():
            points = x[:, 0, : counts[0]] if x.shape[1] == 1 else x[..., : counts[0]].mT
            values = self._evaluate_arranged(points, arguments, self._broadcasts_x)
            return values.take(np.arange(x.shape[-1]), axis=1, mode="clip")
        return np.concatenate(
            [self.evaluate_points(x[[row]], arguments[[row]]) for row in range(len(x))]
        )

    def probe_broadcasting(
        self, x: Float[np.ndarray, "d n"], arguments: Float[np.ndarray, "r q"]
    ) -> None:
        """Use one call for many rows, if that gives what separate calls give for `arguments`."""
        points = self._arrange_points(x)[0][None]
        if points.shape[1] > _MAX_BROADCAST_POINTS:
            return
        self._broadcasts = self._test_broadcasting(points, arguments)
        if self._broadcasts and points.ndim == 2:
            factors = np.linspace(1, 0.99, len(arguments))[:, None]
            shrunk = points.mean() + factors * (points - points.mean())
            self._broadcasts_x = self._test_broadcasting(shrunk, arguments)

    def _test_broadcasting(self, points: np.ndarray, arguments: np.ndarray) -> bool:
        values = self._call_broadcast(points, arguments)
        if values is None or not np.isfinite(values).all() or not np.ptp(values, axis=0).any():
            return False
        return _is_equal(values, self._call_separately(points, arguments))

    def count_points(self, x: np.ndarray) -> np.ndarray:
        """Return how many points precede the padding."""
        n = x.shape[-1]
        if n == 1 or (x[..., -1] != x[..., -2]).any(axis=-1).all():
            return np.full(x.shape[:-2], n)
        is_distinct = (x != x[..., -1:]).any(axis=-2)
        counts = np.where(is_distinct.any(axis=-1), n + 1 - is_distinct[..., ::-1].argmax(-1), 1)
        return np.maximum(counts, min(self._min_count, n))

    def _arrange_points(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
        """Return the points as `f` takes them, and the index of each of `x` among those."""
        if direction := self.sort_direction:
            points, indices = np.unique(direction * x[0], return_inverse=True)
            return direction * points, indices
        n = x.shape[-1]
        count = int(self.count_points(x))
        points = x[0, :count] if len(x) == 1 else x[:, :count].T
        return points, slice(None) if count == n else np.minimum(np.arange(n), count - 1)

    def _evaluate_arranged(
        self, points: np.ndarray, arguments: np.ndarray, broadcasts: bool
    ) -> np.ndarray:
        count = points.shape[1]
        if not broadcasts or len(arguments) < _MIN_BROADCAST_COUNT or count > _MAX_BROADCAST_POINTS:
            return self._call_separately(points, arguments)
        values = np.empty((len(arguments), count))
        for block in make_slices(len(arguments), count, _BLOCK_VALUES):
            inputs = select_datasets(points, block), arguments[block]
            outputs = self._call_broadcast(*inputs)
            # A branch on all the rows, as in ``if np.any(rate < 0)``, shows only in some batches.
            if outputs is None or not _is_equal(
                outputs[[0, -1]], self._call_separately(*_select_ends(*inputs))
            ):
                outputs = self._call_separately(*inputs)
            values[block] = outputs
        return values

    def _call_broadcast(self, points: np.ndarray, arguments: np.ndarray) -> np.ndarray | None:
        """Pass each parameter as a column. Return None if `f` does not take that."""
        columns = np.array(arguments.T[..., None], order="C")
        try:
            values = np.asarray(
                self.f(np.array(points if len(points) > 1 else points[0]), *columns)
            )
        except Exception:
            return None
        is_valid = values.shape == (len(arguments), points.shape[1]) and values.dtype == np.float64
        return values if is_valid else None

    def _call_separately(self, points: np.ndarray, arguments: np.ndarray) -> np.ndarray:
        values = np.empty((len(arguments), points.shape[1]))
        for row, numbers in enumerate(arguments):
            try:
                values[row] = self._call_once(points[row % len(points)], numbers)
            except Exception as error:
                values[row] = np.nan
                self._record_error(error)
        return values

    def _call_once(self, points: np.ndarray, arguments: np.ndarray) -> np.ndarray:
        # `f` may change its x in place.
        values = np.asarray(self.f(points.copy(), *arguments))
        shape = points.shape[:1]
        if values.shape not in (shape, ()) or values.dtype.kind not in "fiub":
            raise ValueError(
                f"`f` must return real numbers of shape {shape} for `x` of shape {points.shape}; "
                f"got {values.dtype} of shape {values.shape}."
            )
        return values if values.ndim else np.full(shape, values)

    def _record_error(self, error: Exception) -> None:
        is_new_bug = isinstance(error, PROGRAMMING_ERRORS) and not isinstance(
            self.error, PROGRAMMING_ERRORS
        )
        if self.error is None or is_new_bug:
            self.error = error


def draw_nearby_arguments(
    arguments: np.ndarray, steps: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> Float[np.ndarray, "r q"]:
    """Return distinct rows within `steps` of `arguments`, for `HostCaller.probe_broadcasting`."""
    # A fixed seed, so that a fit is repeatable.
    shape = (_PROBE_COUNT, len(arguments))
    limits = np.maximum(arguments - steps, lower), np.minimum(arguments + steps, upper)
    return limits[0] + np.random.default_rng(0).random(shape) * (limits[1] - limits[0])


def _select_ends(points: np.ndarray, arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return points if len(points) == 1 else points[[0, -1]], arguments[[0, -1]]


def _is_equal(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether each row is equal to within rounding."""
    if np.array_equal(actual, expected):
        return True
    tolerance = 1e-14 * np.abs(expected).max(axis=1, keepdims=True)
    return bool((np.abs(actual - expected) <= tolerance).all())
