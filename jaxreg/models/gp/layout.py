"""A kernel bound to the columns of x: one vector θ of hyperparameters, and a function of it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple, cast

import numpy as np
from jax import Array

from jaxreg.data.columns import format_truncated_list
from jaxreg.models.gp.kernel import (
    PER_INPUT_KINDS,
    SCALE_KINDS,
    BaseKernel,
    CompositeKernel,
    Kernel,
    KernelFunction,
    Product,
    Sum,
)

type CovarianceFunction = Callable[[Array, Array, Array], Array]
"""``covariance(θ, a, b)``, for points ``(d, ...)``. Equal functions share compiled code."""

type _AmplitudeRole = Literal["scales_with_y", "normalized", "relative"]


class HyperparameterSpec(NamedTuple):
    """The specification of one entry of θ."""

    name: str
    kind: str
    free: bool
    value: float = np.nan
    """The user's start or fixed value. If NaN, it is derived from the data."""
    bounds: tuple[float, float] = (-np.inf, np.inf)
    scales_with_y: bool = False
    """Whether it is proportional to the units of y."""
    columns: tuple[int, ...] = ()
    """The columns of x whose units it has."""
    group_indices: tuple[int, ...] = ()
    """The indices in θ of the same hyperparameter for all the kernel's columns."""


@dataclass(frozen=True)
class LeafCovariance:
    """A base kernel's `function`, applied to its `columns` of x and its `theta_ranges` of θ."""

    function: KernelFunction
    columns: tuple[int, ...]
    theta_ranges: tuple[tuple[int, int], ...]

    def __call__(self, theta: Array, a: Array, b: Array) -> Array:
        if self.columns != tuple(range(len(a))):
            a = a[np.array(self.columns)]
            b = b[np.array(self.columns)]
        return self.function(a, b, *(theta[start:stop] for start, stop in self.theta_ranges))


@dataclass(frozen=True)
class _CompositeCovariance:
    """The covariances of `operands`, reduced by `sum` or `math.prod`."""

    reduction: Callable[..., Array | int]
    operands: tuple[CovarianceFunction, ...]

    def __call__(self, theta: Array, a: Array, b: Array) -> Array:
        return cast(Array, self.reduction(operand(theta, a, b) for operand in self.operands))


def expand_products(covariance: CovarianceFunction) -> Iterator[tuple[LeafCovariance, ...]]:
    """Yield the products of base kernels whose sum is `covariance`; none for another function."""
    if isinstance(covariance, LeafCovariance):
        yield (covariance,)
    elif isinstance(covariance, _CompositeCovariance):
        expansions = map(expand_products, covariance.operands)
        if covariance.reduction is sum:
            yield from itertools.chain(*expansions)
        else:
            yield from (sum(factors, ()) for factors in itertools.product(*expansions))


class KernelLayout:
    """The specifications of a kernel's hyperparameters, its covariance and its additive terms.

    Only one amplitude of a product is identifiable. So one factor scales with y, and each other
    factor is *normalized*: its first amplitude is fixed, at 1 unless the user gave another value.
    Any further amplitudes of such a factor are *relative*: they are free, and do not scale with y.
    """

    def __init__(
        self, kernel: Kernel, input_names: tuple[str, ...], mean_names: tuple[str, ...] = ()
    ) -> None:
        """A single kernel's hyperparameters get its label too, if one is among `mean_names`."""
        self.input_names = input_names
        leaves = list(iterate_leaves(kernel))
        self._labels = iter(_make_labels(leaves))
        self.specs: list[HyperparameterSpec] = []
        self._leaf_functions: list[KernelFunction] = []
        self.leaf_count = len(leaves)
        self._has_labels = len(leaves) > 1 or not leaves[0].kinds.keys().isdisjoint(mean_names)
        self.is_scalable = _is_scalable(kernel)
        terms = kernel.parts if isinstance(kernel, Sum) else (kernel,)
        self.terms: dict[str, CovarianceFunction] = dict(
            self._bind_kernel(term, "scales_with_y") for term in terms
        )
        self.covariance: CovarianceFunction = _CompositeCovariance(sum, tuple(self.terms.values()))

    def get_fitted_leaves(self, kernel: Kernel) -> list[BaseKernel]:
        """Return the leaves of this layout's `kernel`, bound to the values that they read."""
        pairs = zip(iterate_leaves(kernel), self._leaf_functions, strict=True)
        return [leaf.bind_function(function) for leaf, function in pairs]

    def _bind_kernel(self, kernel: Kernel, role: _AmplitudeRole) -> tuple[str, CovarianceFunction]:
        """Append the specs of `kernel`, and return its label and covariance function."""
        if isinstance(kernel, BaseKernel):
            return self._bind_leaf(kernel, role)
        assert isinstance(kernel, CompositeKernel)
        roles: list[_AmplitudeRole]
        if isinstance(kernel, Product):
            priorities = [_get_scaling_priority(factor) for factor in kernel.parts]
            roles = [
                "normalized" if _is_scalable(factor) else "relative" for factor in kernel.parts
            ]
            roles[priorities.index(max(priorities))] = role
        else:
            roles = ["relative" if role == "normalized" else role for _ in kernel.parts]
            roles[0] = role
        labels, operands = zip(*map(self._bind_kernel, kernel.parts, roles), strict=True)
        if isinstance(kernel, Product):
            return " * ".join(labels), _CompositeCovariance(math.prod, operands)
        return f"({' + '.join(labels)})", _CompositeCovariance(sum, operands)

    def _bind_leaf(
        self, kernel: BaseKernel, role: _AmplitudeRole
    ) -> tuple[str, CovarianceFunction]:
        label = next(self._labels)
        columns = self._resolve_columns(kernel)
        theta_ranges = []
        for name, kind in kernel.kinds.items():
            values, is_fixed, bounds = kernel.read_hyperparameter(name)
            is_per_input = kind in PER_INPUT_KINDS and not getattr(kernel, "shared", False)
            column_sets = [(column,) for column in columns] if is_per_input else [columns]
            entry_count = len(column_sets)
            if values is not None and len(values) not in (1, entry_count):
                expected = f"1 or {entry_count}" if entry_count > 1 else "1"
                raise ValueError(
                    f"`{name}` of {kernel!r} has {len(values)} values; expected {expected} for "
                    "the columns of `x`."
                )
            group_indices = tuple(range(len(self.specs), len(self.specs) + entry_count))
            theta_ranges.append((group_indices[0], group_indices[-1] + 1))
            stem = f"{label}.{name}" if self._has_labels else name
            starts = np.broadcast_to(np.nan if values is None else values, entry_count).tolist()
            for entry, (column_set, value) in enumerate(zip(column_sets, starts, strict=True)):
                is_normalized = kind in SCALE_KINDS and role == "normalized" and entry == 0
                spec = HyperparameterSpec(
                    name=f"{stem}[{self.input_names[column_set[0]]}]" if entry_count > 1 else stem,
                    kind=kind,
                    free=not (is_fixed or is_normalized or kind == "center"),
                    value=value,
                    bounds=bounds,
                    scales_with_y=kind in SCALE_KINDS and role == "scales_with_y",
                    columns=column_set,
                    group_indices=group_indices,
                )
                self.specs.append(spec)
        self._leaf_functions.append(kernel.make_function(len(columns)))
        return label, LeafCovariance(self._leaf_functions[-1], columns, tuple(theta_ranges))

    def _resolve_columns(self, kernel: BaseKernel) -> tuple[int, ...]:
        """Return the indices of the columns of x that `kernel` reads."""
        names = self.input_names
        if kernel.columns is None:
            return tuple(range(len(names)))
        assert isinstance(kernel.columns, tuple)
        index_by_key: dict[object, int] = {name: index for index, name in enumerate(names)}
        index_by_key |= {index: index for index in range(len(names))}
        matches = [
            index_by_key.get(key) if isinstance(key, str | Integral) else None
            for key in kernel.columns
        ]
        columns = tuple(column for column in matches if column is not None)
        if not 0 < len(set(columns)) == len(matches):
            raise ValueError(
                f"`columns` must be distinct names of columns of `x` "
                f"({format_truncated_list(names, 20)}) or "
                f"numbers from 0 to {len(names) - 1}; got {kernel.columns!r}."
            )
        return columns


def replace_leaves(kernel: Kernel, leaves: Iterator[BaseKernel]) -> Kernel:
    """Return `kernel` with its base kernels replaced, in order, by the next `leaves`."""
    if not isinstance(kernel, CompositeKernel):
        return next(leaves)
    return type(kernel)(tuple(replace_leaves(operand, leaves) for operand in kernel.parts))


def iterate_leaves(kernel: Kernel) -> Iterator[BaseKernel]:
    """Yield the base kernels of `kernel`, in order."""
    if isinstance(kernel, BaseKernel):
        yield kernel
    for operand in getattr(kernel, "parts", ()):
        yield from iterate_leaves(operand)


def _make_labels(leaves: list[BaseKernel]) -> list[str]:
    """Return a unique label for each of `leaves`, with a number appended to repeated names."""
    stems = [leaf.name or leaf.label for leaf in leaves]
    stem_counts = Counter([*stems, "mean"])
    labels = [
        f"{stem}{stems[: index + 1].count(stem)}" if stem_counts[stem] > 1 else stem
        for index, stem in enumerate(stems)
    ]
    if len(set(labels)) < len(labels):
        raise ValueError(
            f"Two kernels have the same `name`, among {format_truncated_list(labels, 20)}."
        )
    return labels


def _is_scalable(kernel: Kernel) -> bool:
    """Return whether free amplitudes can multiply the whole `kernel` by any positive number."""
    if isinstance(kernel, CompositeKernel):
        return (all if isinstance(kernel, Sum) else any)(map(_is_scalable, kernel.parts))
    assert isinstance(kernel, BaseKernel)
    return "amplitude" not in (kernel.fixed or {}) and kernel.kinds.get("amplitude") in SCALE_KINDS


def _get_scaling_priority(factor: Kernel) -> tuple[bool, bool, bool]:
    """Return a sort key for `factor`. The first greatest factor of a product scales with y."""
    leaves = list(iterate_leaves(factor))
    has_bounds = any("amplitude" in (leaf.bounds or {}) for leaf in leaves)
    has_several_amplitudes = len(leaves) > 1 or "slope" in leaves[0].kinds.values()
    return _is_scalable(factor), has_bounds, has_several_amplitudes
