"""A user's curve, traced once to validate it and to detect later changes."""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.data.functions import snapshot_function
from jaxreg.data.pickling import choose_picklable
from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.engine.disk_cache import has_array_constants
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.padding import choose_padded_count, compute_padded_size, pad_rows
from jaxreg.engine.run import map_batched
from jaxreg.means.base import MeanFunction
from jaxreg.means.jaxprs import (
    PROBE_LENGTH,
    compute_fingerprint,
    iterate_constants,
    prove_pointwise,
)
from jaxreg.runtime import check_concrete, check_runtime
from jaxreg.tuning import CPU_TUNING

CHANGED_MESSAGE = "`f`, or something that it reads, has changed since the fit. Fit again."


@dataclass(frozen=True)
class TracedCurve(MeanFunction):
    """A curve as a function of its free parameters. Equal ones share their compiled code."""

    original: Callable[..., Any] = field(compare=False)
    f: Callable[..., Any] = field(compare=False)
    free: tuple[bool, ...]
    shape: tuple[int, ...]
    fingerprint: bytes
    has_singular_derivatives: bool = False
    is_pointwise: bool = False
    """If this is proved, `shape` is the same for any number of points."""

    @classmethod
    def from_function(
        cls, original: Callable[..., Any], free: tuple[bool, ...], d: int, n: int
    ) -> "TracedCurve":
        """Trace `original` on `n` points of `d` predictors; raise `TypeError` if JAX cannot."""
        check_runtime()
        f = snapshot_function(original)
        shape = get_x_shape(d, n)
        try:
            jaxpr = trace_function(f, shape, len(free))
        except jax.errors.TracerBoolConversionError as error:
            raise TypeError(
                "`f` uses `if`, `max` or `min` on x or on a parameter. Write "
                "`jax.numpy.where(condition, a, b)` or `jax.numpy.maximum` instead."
            ) from error
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "`f` passes x or a parameter to NumPy, SciPy or `math`, which JAX cannot "
                "differentiate. Write `jax.numpy.exp` for `numpy.exp` or `math.exp`, and so on."
            ) from error
        return cls.from_jaxpr(original, f, free, shape, jaxpr, str(jaxpr))

    @classmethod
    def from_jaxpr(
        cls,
        original: Callable[..., Any],
        f: Callable[..., Any],
        free: tuple[bool, ...],
        shape: tuple[int, ...],
        jaxpr: Any,
        text: str,
    ) -> "TracedCurve":
        """Check the `jaxpr` of the snapshot `f` for x of `shape`. `text` is the printed jaxpr."""
        check_output(jaxpr, shape)
        has_singular_derivatives = bool(re.search(r"\b(sqrt|cbrt|pow|log)\b", text))
        traced = cls(
            original, f, free, shape, compute_fingerprint(jaxpr, text), has_singular_derivatives
        )
        return replace(traced, **_generalize_shape(traced))

    def __reduce__(self) -> tuple[Any, ...]:
        f = choose_picklable(self.original, self.f)
        other_fields = (
            self.free,
            self.shape,
            self.fingerprint,
            self.has_singular_derivatives,
            self.is_pointwise,
        )
        return TracedCurve, (f, f, *other_fields)

    @property
    def holds_arrays(self) -> bool:
        return any(
            np.ndim(constant)
            for constant in iterate_constants(trace_function(self.f, self.shape, len(self.free)))
        )

    @property
    def user_function(self) -> Callable[..., Any]:
        """The user's function, bound to the values that its variables had at the fit."""
        return self.f

    @property
    def eager_function(self) -> Callable[..., Any]:
        """`user_function` for a direct call, with points in any order that the fit accepts."""
        return self.f

    @property
    def handles(self) -> list[float]:
        """The values of the last held arguments, which are not the user's."""
        return []

    def append_handles(self, fixed: np.ndarray) -> np.ndarray:
        """Return all the held arguments, given the user's along the last axis of `fixed`."""
        handles = np.broadcast_to(self.handles, (*fixed.shape[:-1], len(self.handles)))
        return np.concatenate([fixed, handles], axis=-1)

    def list_user_arguments(self, params: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        """Return the arguments of `user_function`. Any handles in `fixed` are ignored."""
        free = self.free[: len(self.free) - len(self.handles)]
        return merge_arguments(free, params, fixed[: free.count(False)])

    def get_host_errors(self) -> list[Exception]:
        """Return what the functions on the host have raised at some parameters."""
        return []

    def check_unchanged(self) -> None:
        """Raise `ValueError` if the jaxpr of `f` no longer matches `fingerprint`."""
        jaxpr = trace_function(self.f, self.shape, len(self.free))
        if compute_fingerprint(jaxpr, str(jaxpr)) != self.fingerprint:
            raise ValueError(CHANGED_MESSAGE)

    def embeds_arrays(self) -> bool:
        """Return whether `f` or its derivative reads an array, which must not be cached on disk."""
        return _embeds_arrays(self)

    def interleave_arguments(self, params: Array | list[Array], fixed: Array) -> list[Array]:
        """Return the arguments of `f` after x."""
        free = iter(params)
        fixed_values = iter(fixed)
        return [next(free if flag else fixed_values) for flag in self.free]

    def compute_predictor(
        self, x: Float[Array, "d n"], params: Array | list[Array], fixed: Array
    ) -> Float[Array, " n"]:
        """Evaluate the curve."""
        arguments = self.interleave_arguments(params, fixed)
        return jnp.broadcast_to(self.f(x[0] if len(x) == 1 else x.T, *arguments), x.shape[1:])

    def compute_jacobian(
        self, x: Float[Array, "d n"], params: Array, fixed: Array, repairs_jacobian: bool
    ) -> tuple[Float[Array, " n"], Float[Array, "p n"]]:
        """Return the curve and its Jacobian.

        If `repairs_jacobian`, non-finite derivatives are replaced by finite differences.
        """
        values = self.compute_predictor(x, params, fixed)
        param_list = list(params)

        def compute_partial(j: int) -> Array:
            def evaluate_at(value: Array) -> Array:
                return self.compute_predictor(
                    x, [*param_list[:j], value, *param_list[j + 1 :]], fixed
                )

            return jax.jvp(evaluate_at, (param_list[j],), (jnp.ones(()),))[1]

        # One parameter at a time: zero tangents would cost time, and turn infinities into NaN.
        partials = [compute_partial(j) for j in range(len(params))]
        # If XLA fused these into the stack, it would evaluate the curve again for each of them.
        values, partials = jax.lax.optimization_barrier((values, partials))
        jacobian = jnp.stack(partials)
        if repairs_jacobian:
            steps = jnp.where(params == 0, 1e-12, 1e-7 * params)
            perturbed = jax.vmap(lambda step: self.compute_predictor(x, params + step, fixed))(
                jnp.diag(steps)
            )
            jacobian = jnp.where(
                jnp.isfinite(jacobian), jacobian, (perturbed - values[None]) / steps[:, None]
            )
        return values, jacobian

    def evaluate_stack(
        self,
        x: Float[np.ndarray, "datasets d n"],
        params: Float[np.ndarray, "datasets m p"],
        fixed: np.ndarray,
        differentiates: bool = False,
    ) -> np.ndarray:
        """Return curves ``(datasets, m, n)``, or their derivatives ``(datasets, m, p, n)``."""
        outputs = self.evaluate_on_device(x, params, fixed, differentiates)
        return np.require(np.asarray(outputs), requirements="W")

    def evaluate_on_device(
        self, x: np.ndarray, params: np.ndarray, fixed: np.ndarray, differentiates: bool = False
    ) -> AnyArray:
        """Return `evaluate_stack`, but leave a result on an accelerator there."""
        dataset_count, curve_count, p = params.shape
        n = x.shape[-1]
        shape = (dataset_count, curve_count, *([p] if differentiates else []), n)
        if not math.prod(shape):
            return np.empty(shape)
        x = pad_rows(x, None) if self.allows_padding else x
        memory_bytes = 8 * x.shape[-1] * (p if differentiates else 1)
        count = dataset_count * curve_count
        max_size = max(1, CPU_TUNING.target_chunk_bytes // memory_bytes)
        cost = ElementCost(
            memory_bytes, choose_padded_count(count, max_size, 16) if count > 1 else 1
        )
        datasets = np.arange(dataset_count).repeat(curve_count)
        batch = ElementBatch((x, fixed[None]), params.reshape(count, p), cost, datasets)
        return _unpad_curves(map_batched(_CurveKernel(self, differentiates), batch), shape=shape)


@run_where_stored
def _unpad_curves(curves: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    return curves[..., : shape[-1]].reshape(shape)


def merge_arguments(free: tuple[bool, ...], params: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Interleave the free `params` and the `fixed` values along the last axis."""
    arguments = np.empty((*params.shape[:-1], len(free)))
    arguments[..., np.array(free)] = params
    arguments[..., ~np.array(free)] = fixed
    return arguments


def get_x_shape(d: int, n: int) -> tuple[int, ...]:
    """Return the shape of the x that a user's function gets, for `n` points of `d` predictors."""
    return (n,) if d == 1 else (n, d)


def check_output(jaxpr: Any, shape: tuple[int, ...]) -> None:
    """Raise unless `jaxpr` gives a float64 for each point of x, which has this `shape`."""
    check_concrete(jaxpr.consts, "`f` reads")
    (output,) = jaxpr.out_avals
    if output.shape not in ((), shape[:1]) or output.dtype != np.float64:
        raise ValueError(
            f"`f` must return float64 of shape {shape[:1]} for `x` of shape {shape}; got "
            f"{output.dtype} of shape {output.shape}."
        )


def trace_function(f: Callable[..., Any], shape: tuple[int, ...], n_params: int) -> Any:
    """Return the jaxpr of `f` in float64, for x of `shape` and `n_params` numbers."""
    with jax.enable_x64(True):
        # A new function each time, or JAX would reuse an earlier trace.
        return jax.make_jaxpr(lambda *a: jnp.asarray(f(*a)))(
            *map(np.zeros, [shape, *[()] * n_params])
        )


@lru_cache(maxsize=256)
def _generalize_shape(curve: TracedCurve) -> dict[str, Any]:
    """Return the fields that make a pointwise curve the same for any number of points."""
    n, *predictor_shape = curve.shape
    param_count = len(curve.free)
    fields: dict[str, Any] = {}
    shape = (PROBE_LENGTH, *predictor_shape)
    # A function that holds arrays as long as its own x may raise anything for another length.
    with contextlib.suppress(Exception):
        probe = trace_function(curve.f, shape, param_count)
        jaxprs = {
            m: trace_function(curve.f, (m, *predictor_shape), param_count)
            for m in (2, n, compute_padded_size(n))
        }
        if all(prove_pointwise(probe, shape[0], jaxpr, m) for m, jaxpr in jaxprs.items()):
            fingerprint = compute_fingerprint(probe, str(probe))
            fields = {"shape": shape, "fingerprint": fingerprint, "is_pointwise": True}
    _check_precision(replace(curve, **fields))
    return fields


def _lower_curve(curve: TracedCurve, method: Callable[..., Any]) -> jax.stages.Lowered:
    """Lower ``method(x, params, fixed)`` for the shapes of `curve`."""
    n, d = (*curve.shape, 1)[:2]
    params, fixed = (np.zeros(curve.free.count(flag)) for flag in (True, False))
    with jax.enable_x64(True):
        return jax.jit(method).lower(np.zeros((d, n)), params, fixed)


@lru_cache(maxsize=256)
def _check_precision(curve: TracedCurve) -> None:
    try:
        _lower_curve(curve, curve.compute_predictor)
    except ValueError as error:
        raise TypeError(
            "`f` cannot be compiled in float64. That happens when it reads a NumPy array that "
            "JAX has already compiled in float32; give `f` a `.copy()` of that array."
        ) from error


@lru_cache(maxsize=256)
def _embeds_arrays(curve: TracedCurve) -> bool:
    lowered = _lower_curve(curve, partial(curve.compute_jacobian, repairs_jacobian=False))
    return has_array_constants(lowered)


@dataclass(frozen=True)
class _CurveKernel:
    curve: TracedCurve
    differentiates: bool

    def __call__(self, operand: tuple[Array, Array], params: Array) -> Array:
        x, fixed = operand
        self.curve.check_unchanged()
        if self.differentiates:
            return self.curve.compute_jacobian(x, params, fixed, True)[1]
        return self.curve.compute_predictor(x, params, fixed)
