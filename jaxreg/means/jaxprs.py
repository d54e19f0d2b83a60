"""Jaxpr analysis: fingerprints that detect changes, and proof that a function is pointwise."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

PROBE_LENGTH = 211
"""A point count unlikely to equal another dimension of a jaxpr, which identifies the point axis."""

# Operations that cannot mix points, provided that each output has the full point axis.
_POINTWISE_PRIMITIVES = frozenset(
    """
    abs acos acosh add and asin asinh atan atan2 atanh bessel_i0e bessel_i1e broadcast_in_dim cbrt
    ceil clamp concatenate convert_element_type copy cos cosh digamma div dot_general eq erf
    erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac integer_pow is_finite le lgamma log
    log1p logistic lt max min mul ne neg not or pow reduce_max reduce_min reduce_prod reduce_sum
    rem round rsqrt select_n sign sin sinh slice split sqrt square squeeze stack stop_gradient sub
    tan tanh transpose unstack xor jaxreg_host_call
    """.split()  # noqa: SIM905
)
_CALL_PRIMITIVES = frozenset(["jit", "custom_jvp_call"])


def compute_fingerprint(jaxpr: Any, text: str) -> bytes:
    """Return a SHA-256 digest of `text`, the printed `jaxpr`, and of its constants."""
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", text).encode())
    for constant in iterate_constants(jaxpr):
        # An implicit solver's parameters hold inner traces, whose tracers are operands as well.
        if not isinstance(constant, jax.core.Tracer):
            digest.update(np.asarray(constant).tobytes())
    return digest.digest()


def iterate_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield the constants and literals of `jaxpr` recursively, which its text omits."""
    yield from getattr(jaxpr, "consts", ())
    for equation in getattr(jaxpr, "eqns", ()):
        yield from (variable.val for variable in equation.invars if hasattr(variable, "val"))
        for nested in _list_equation_params(equation):
            yield from iterate_constants(nested)


def _list_equation_params(equation: Any) -> list[Any]:
    return jax.tree.leaves(list(equation.params.values()))


def depends_on_arguments(jaxpr: Any) -> bool:
    """Return whether the output of `jaxpr` is computed from any input after the first."""
    inner = jaxpr.jaxpr
    dependent = set(map(id, inner.invars[1:]))
    for equation in inner.eqns:
        if not dependent.isdisjoint(map(id, equation.invars)):
            dependent.update(map(id, equation.outvars))
    return not dependent.isdisjoint(map(id, inner.outvars))


def prove_pointwise(probe: Any, length: int, jaxpr: Any, n: int) -> bool:
    """Return whether the traces `probe` (`length` points) and `jaxpr` (`n`) are pointwise."""
    texts = re.sub(rf"\b{length}\b(?![.:])", str(n), str(probe)), str(jaxpr)
    first, second = (
        compute_fingerprint(trace, "".join(text.split()))
        for trace, text in zip((probe, jaxpr), texts, strict=True)
    )
    return first == second and _is_pointwise(probe, length)


def _is_pointwise(jaxpr: Any, length: int) -> bool:
    for equation in jaxpr.eqns:
        input_axis_counts, output_axis_counts = (
            [item.aval.shape.count(length) for item in variables]
            for variables in (equation.invars, equation.outvars)
        )
        if not any(input_axis_counts + output_axis_counts):
            continue
        if equation.primitive.name in _CALL_PRIMITIVES:
            nested_jaxprs = (
                item for item in _list_equation_params(equation) if hasattr(item, "eqns")
            )
            if not all(_is_pointwise(item, length) for item in nested_jaxprs):
                return False
        elif equation.primitive.name not in _POINTWISE_PRIMITIVES or set(output_axis_counts) != {1}:
            return False
    return True
