"""How a user's function runs: traced as it is, with its solver rewritten, or on the host."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.functions import snapshot_function
from jaxreg.means.adapted import AdaptedCurve
from jaxreg.means.composite import CompositeFunction, MaskedFunction
from jaxreg.means.host import CALL_BY_HANDLE, HostFunction, try_calling
from jaxreg.means.host_calls import PROGRAMMING_ERRORS
from jaxreg.means.host_terms import HostInputs, HostTerms, get_composite
from jaxreg.means.jaxprs import compute_fingerprint, depends_on_arguments
from jaxreg.means.solver_jaxprs import iterate_primitive_names, rewrite_solvers
from jaxreg.means.solvers import SolverFunction
from jaxreg.means.traced import (
    TracedCurve,
    check_output,
    get_x_shape,
    merge_arguments,
    trace_function,
)
from jaxreg.numerics.stacks import get_dataset
from jaxreg.runtime import check_runtime
from jaxreg.status import Status

_SPECIAL_PRIMITIVE = re.compile(r"\b(while|diffeqsolve|custom_vjp_call|\w+_callback)\b")
# A function may raise at the starts of some data sets, which must not stop the others.
_MAX_PROBED_DATASETS = 50


class Probe(NamedTuple):
    """Where a function is first evaluated, if its trace does not tell how to call it."""

    x: Float[np.ndarray, "datasets d n"]
    starts: Float[np.ndarray, "datasets p"]
    fixed: Float[np.ndarray, " held"]
    bounds: Float[np.ndarray, "2 p"]

    def list_datasets(self) -> np.ndarray:
        """Return some data sets with finite starts: first those whose x is the least in order."""
        steps = np.diff(self.x[:, 0])
        is_shuffled = (steps < 0).any(axis=-1) & (steps > 0).any(axis=-1)
        disorder = 2 * is_shuffled + (steps <= 0).any(axis=-1)
        ranks = np.where(np.isfinite(self.starts).all(axis=-1), -disorder, 1)
        return np.argsort(ranks, kind="stable")[:_MAX_PROBED_DATASETS]


class _Trace(NamedTuple):
    jaxpr: Any
    text: str
    has_solver: bool


def bind_function(
    original: Callable[..., Any], free: tuple[bool, ...], probe: Probe
) -> TracedCurve:
    """Return `original` as a curve. Its held arguments are `probe.fixed`, then its `handles`."""
    check_runtime()
    shape = get_x_shape(*probe.x.shape[1:])
    snapshot = snapshot_function(original)
    trace = _try_tracing(snapshot, shape, len(free))
    if trace is not None and not trace.has_solver:
        return TracedCurve.from_jaxpr(original, snapshot, free, shape, trace.jaxpr, trace.text)
    f = snapshot
    hosts: tuple[HostFunction, ...] = ()
    if trace is None:
        # The failed trace may have left tracers in what the first snapshot holds.
        snapshot = snapshot_function(original)
        f, trace = _move_to_host(snapshot, shape, len(free))
        hosts = _make_hosts(f, original, snapshot, free, probe)
        free += (False,) * len(hosts)
    terms = f if isinstance(f, HostTerms) else None
    adapt = partial(
        AdaptedCurve, original, f, free, snapshot=snapshot, hosts=hosts, host_terms=terms
    )
    if trace.has_solver:
        check_output(trace.jaxpr, shape)
        curve = adapt(shape, compute_fingerprint(trace.jaxpr, trace.text))
        return _wrap_solver(curve, trace.jaxpr, probe)
    traced = TracedCurve.from_jaxpr(original, f, free, shape, trace.jaxpr, trace.text)
    return adapt(
        traced.shape,
        traced.fingerprint,
        traced.has_singular_derivatives,
        allows_padding=traced.is_pointwise,
    )


def is_provably_pointwise(original: Callable[..., Any], count: int, d: int, n: int) -> bool:
    """Return whether the trace of a function of `count` numbers shows that it mixes no points."""
    shape = get_x_shape(d, n)
    snapshot = snapshot_function(original)
    trace = _try_tracing(snapshot, shape, count)
    if trace is None or trace.has_solver:
        return False
    free = (True,) * count
    return TracedCurve.from_jaxpr(original, snapshot, free, shape, *trace[:2]).is_pointwise


def calibrate_hosts(curve: TracedCurve, probe: Probe) -> None:
    """Fit the steps of any numerical derivatives to a data set's optimum, in `probe.starts`."""
    if not isinstance(curve, AdaptedCurve) or not curve.hosts:
        return
    x, params = get_dataset((probe.x, probe.starts), probe.list_datasets()[0])
    if np.isfinite(params).all():
        curve.check_host_state()
        arguments = curve.list_user_arguments(params, probe.fixed)
        for host, inputs in zip(
            curve.hosts, _list_inputs(curve.host_terms, x, arguments), strict=True
        ):
            host.calibrate(*inputs)


def raise_host_error(curve: TracedCurve, status: int, explanation: str = "") -> None:
    """Raise what the function raised during a search that ended in `status`, if it matters.

    It does if it is a bug, or if it may be what stopped the search.
    """
    is_blocked = status in (Status.NOT_CONVERGED, Status.NOT_FINITE)
    for error in curve.get_host_errors():
        if is_blocked or isinstance(error, PROGRAMMING_ERRORS):
            if explanation:
                error.add_note(explanation)
            raise error


def _try_tracing(f: Callable[..., Any], shape: tuple[int, ...], count: int) -> _Trace | None:
    """Return None if JAX cannot trace and differentiate `f`."""
    try:
        jaxpr = trace_function(f, shape, count)
    except Exception:
        # Libraries raise all kinds of errors for a tracer. A real bug recurs on the host.
        return None
    # So a function returns a constant if it catches those errors itself.
    if count and not depends_on_arguments(jaxpr):
        return None
    text = str(jaxpr)
    if not _SPECIAL_PRIMITIVE.search(text):
        return _Trace(jaxpr, text, False)
    names = set(iterate_primitive_names(rewrite_solvers(jaxpr)))
    if any(name.endswith("_callback") and name != "debug_callback" for name in names):
        return None
    # Some of diffrax's adjoints have only loops of a fixed length.
    return _Trace(jaxpr, text, bool(names & {"while", "custom_vjp_call"}) or "diffeqsolve" in text)


def _move_to_host(
    f: Callable[..., Any], shape: tuple[int, ...], count: int
) -> tuple[Callable[..., Any], _Trace]:
    """Return a traceable function that calls the host for some terms of `f`, or else for all."""
    if isinstance(f, CompositeFunction | MaskedFunction):
        indices = tuple(
            index
            for index, term in enumerate(get_composite(f).terms)
            if _try_tracing(snapshot_function(term.f), shape, len(term.local_names)) is None
        )
        terms = HostTerms(f, indices)
        if indices and (trace := _try_tracing(terms, shape, count + len(indices))):
            return terms, trace
    jaxpr = trace_function(CALL_BY_HANDLE, shape, count + 1)
    return CALL_BY_HANDLE, _Trace(jaxpr, str(jaxpr), False)


def _list_inputs(f: object, x: np.ndarray, arguments: np.ndarray) -> list[HostInputs]:
    return f.list_host_inputs(x, arguments) if isinstance(f, HostTerms) else [(x, arguments)]


def _make_hosts(
    f: Callable[..., Any],
    original: Callable[..., Any],
    snapshot: Callable[..., Any],
    free: tuple[bool, ...],
    probe: Probe,
) -> tuple[HostFunction, ...]:
    """Return the functions that `f`, the result of `_move_to_host`, calls."""
    bounds = merge_arguments(free, probe.bounds, probe.fixed)
    if isinstance(f, HostTerms):
        # A composite is pickled by value, so its terms need no original.
        terms = get_composite(f.f).terms
        hosts = [
            HostFunction(terms[index].f, terms[index].f, probe.x, limits)
            for index, limits in zip(f.indices, f.list_host_bounds(bounds), strict=True)
        ]
    else:
        hosts = [HostFunction(original, snapshot, probe.x, bounds)]
    points = [get_dataset((probe.x, probe.starts), index) for index in probe.list_datasets()]
    inputs = [_list_inputs(f, x, merge_arguments(free, start, probe.fixed)) for x, start in points]
    for host, candidates in zip(hosts, zip(*inputs, strict=True), strict=True):
        host.calibrate(*_choose_sort_direction(host, candidates))
    return tuple(hosts)


def _choose_sort_direction(host: HostFunction, candidates: Sequence[HostInputs]) -> HostInputs:
    """Sort x for `host` only if it fails without that. Return the inputs that suit it best."""
    best = 0, 0, candidates[0]
    for x, arguments in candidates:
        for direction in _list_directions(x):
            host.caller.sort_direction = direction
            finite_count = np.isfinite(try_calling(host, x, arguments)).sum()
            if finite_count > best[0] and (
                not direction or _accepts_fewer_points(host, x, arguments)
            ):
                best = finite_count, direction, (x, arguments)
            if best[0] == x.shape[1]:
                return best[2]
    host.caller.sort_direction = best[1]
    return best[2]


def _list_directions(x: Float[np.ndarray, "d n"]) -> tuple[int, ...]:
    steps = np.diff(x[0])
    if len(x) > 1 or (steps > 0).all():
        return (0,)
    return (0, -1, 1) if (steps <= 0).all() else (0, 1)


def _accepts_fewer_points(host: HostFunction, x: np.ndarray, arguments: np.ndarray) -> bool:
    """Return False if the function reads an array with a value for each row, in the rows' order."""
    fewer = x[:, x[0] != np.sort(x[0])[x.shape[1] // 2]]
    return not fewer.size or bool(np.isfinite(try_calling(host, fewer, arguments)).any())


def _wrap_solver(curve: AdaptedCurve, jaxpr: Any, probe: Probe) -> AdaptedCurve:
    """Return `curve` with its solver rewritten, and with x sorted if it fails without that."""
    original = curve.f if curve.hosts else curve.original
    unsorted, in_order = (
        replace(
            curve,
            f=SolverFunction(
                original, curve.f, curve.shape, curve.fingerprint, sorts_points, jaxpr
            ),
            has_solver=True,
            sorts_points=sorts_points,
        )
        for sorts_points in (False, True)
    )
    x, start = get_dataset((probe.x, probe.starts), probe.list_datasets()[0])
    if len(x) > 1 or (np.diff(x[0]) >= 0).all():
        return unsorted

    def count_finite(candidate: AdaptedCurve) -> int:
        fixed = candidate.append_handles(probe.fixed)
        return np.isfinite(candidate.evaluate_stack(x[None], start[None, None], fixed)).sum()

    unsorted_count = count_finite(unsorted)
    if unsorted_count == x.shape[1]:
        return unsorted
    with suppress(Exception):
        # This raises if the function reads an array with a value for each row.
        trace_function(curve.f, (x.shape[1] + 1,), len(curve.free))
        if count_finite(in_order) > unsorted_count:
            return in_order
    return unsorted
