"""Curves that need more than a trace: with parts that run on the host, a solver, or row indices."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.data.pickling import choose_picklable
from jaxreg.engine.arrays import AnyArray
from jaxreg.means.host import HostFunction
from jaxreg.means.host_terms import HostTerms
from jaxreg.means.jets import JetFunction
from jaxreg.means.solvers import compute_forward_jacobian
from jaxreg.means.traced import TracedCurve


@dataclass(frozen=True)
class AdaptedCurve(TracedCurve):
    """`f` wraps the user's function. Its last arguments are held, and are the `hosts`' handles."""

    snapshot: Callable[..., Any] = field(compare=False, kw_only=True)
    """The user's function, bound to the values of its variables at the fit."""
    hosts: tuple[HostFunction, ...] = field(default=(), compare=False)
    host_terms: HostTerms | None = field(default=None, compare=False)
    """The composite whose terms the `hosts` are, unless one host is the whole function."""
    has_solver: bool = False
    sorts_points: bool = False
    """Whether x is sorted on the device."""
    allows_padding: bool = False
    is_inexact: bool = True
    holds_arrays: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        snapshot = choose_picklable(self.original, self.snapshot)
        return partial(AdaptedCurve, **state | {"original": snapshot, "snapshot": snapshot}), ()

    @property
    def runs_on_host(self) -> bool:
        return bool(self.hosts)

    @property
    def is_expensive(self) -> bool:
        return self.has_solver or any(host.is_expensive for host in self.hosts)

    @property
    def user_function(self) -> Callable[..., Any]:
        return self.snapshot

    @property
    def eager_function(self) -> Callable[..., Any]:
        directions = [host.caller.sort_direction for host in self.hosts]
        direction = int(self.sorts_points) or next(filter(None, directions), 0)
        return partial(_call_eagerly, self.snapshot, direction, self.runs_on_host)

    @property
    def handles(self) -> list[float]:
        return [host.handle for host in self.hosts]

    def get_host_errors(self) -> list[Exception]:
        return [host.caller.error for host in self.hosts if host.caller.error is not None]

    def check_unchanged(self) -> None:
        # A solver keeps its trace, and checks a new one itself.
        if not self.has_solver:
            super().check_unchanged()

    def check_host_state(self) -> None:
        for host in self.hosts:
            host.check_unchanged()

    def embeds_arrays(self) -> bool:
        return True

    def compute_jacobian(
        self, x: Array, params: Array, fixed: Array, repairs_jacobian: bool
    ) -> tuple[Array, Array]:
        if repairs_jacobian and self.hosts:
            fixed = jnp.asarray(fixed).at[-len(self.hosts) :].multiply(-1)
        if isinstance(self.f, JetFunction):
            axes = tuple(index for index, is_free in enumerate(self.free) if is_free)
            jet = self.f.evaluate_jet((axes,), x, self.interleave_arguments(params, fixed))
            # XLA vectorises the later passes over separate rows, but not over slices.
            values, *partials = lax.optimization_barrier(list(jet))
            return values, jnp.stack(partials)
        return compute_forward_jacobian(
            lambda point: self.compute_predictor(x, point, fixed),
            jnp.asarray(params),
            repairs_jacobian and self.has_singular_derivatives,
        )

    def evaluate_on_device(
        self, x: np.ndarray, params: np.ndarray, fixed: np.ndarray, differentiates: bool = False
    ) -> AnyArray:
        self.check_host_state()
        return super().evaluate_on_device(x, params, fixed, differentiates)


def _call_eagerly(
    f: Callable[..., Any], sort_direction: int, is_on_host: bool, x: Any, *arguments: Any
) -> np.ndarray:
    convert = np.array if is_on_host else jnp.asarray
    numbers = [convert(argument)[()] for argument in arguments]
    if not sort_direction:
        return np.asarray(f(convert(x), *numbers))
    points, indices = np.unique(sort_direction * np.asarray(x), return_inverse=True)
    return np.asarray(f(convert(sort_direction * points), *numbers))[indices]


@dataclass(frozen=True)
class IndexedCurve(TracedCurve):
    """A curve of the row index, which `curve` gives by evaluating all the rows, in their order.

    It serves resamples that repeat or shuffle rows. The rows' x follows the fixed arguments.
    """

    curve: TracedCurve = field(kw_only=True)
    column_count: int = 1

    @classmethod
    def from_curve(cls, curve: TracedCurve, column_count: int) -> "IndexedCurve":
        """Wrap a `curve` whose x has `column_count` columns."""
        return cls(
            curve.original,
            curve.f,
            curve.free,
            curve.shape,
            curve.fingerprint,
            curve.has_singular_derivatives,
            is_pointwise=True,
            curve=curve,
            column_count=column_count,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedCurve.from_curve, (self.curve, self.column_count)

    @property
    def is_inexact(self) -> bool:
        return self.curve.is_inexact

    @property
    def runs_on_host(self) -> bool:
        return self.curve.runs_on_host

    @property
    def is_expensive(self) -> bool:
        return self.curve.is_expensive

    @property
    def holds_arrays(self) -> bool:
        return True

    def check_unchanged(self) -> None:
        self.curve.check_unchanged()

    def embeds_arrays(self) -> bool:
        return self.curve.embeds_arrays()

    def compute_predictor(self, x: Array, params: Array | list[Array], fixed: Array) -> Array:
        points, held = self._split_fixed(fixed)
        return self.curve.compute_predictor(points, params, held)[x[0].astype(int)]

    def compute_jacobian(
        self, x: Array, params: Array, fixed: Array, repairs_jacobian: bool
    ) -> tuple[Array, Array]:
        points, held = self._split_fixed(fixed)
        values, jacobian = self.curve.compute_jacobian(points, params, held, repairs_jacobian)
        rows = x[0].astype(int)
        return values[rows], jacobian[:, rows]

    def _split_fixed(self, fixed: Array) -> tuple[Array, Array]:
        held_count = self.free.count(False)
        return fixed[held_count:].reshape(self.column_count, -1), fixed[:held_count]
