"""The number of data sets in a stack and in a block. Neither changes any result.

A stack is about a tenth of a second of work on a CPU. Its length affects which code is compiled, so
a method's stacks in a block are padded to one length. A block is the unit that is stored and sent
to a worker: a few seconds of work.
"""

from collections.abc import Collection, Iterable

from jaxreg.engine.devices import DeviceGroup
from jaxreg.estimates.estimate import Model
from jaxreg.studies.datasets import DatasetSize
from jaxreg.studies.functions import FunctionMethod
from jaxreg.studies.methods import Method, is_iterative_model

_STACK_LENGTHS = (1, 2, 5, 10, 25, 50, 125, 250, 500)
# Cost is counted in rows of linear refits, with each refit's overhead as additional rows.
_STACK_COST = 4e7
_OVERHEAD_ROWS = 20
_ABSORBING_COST_FACTOR = 8
_ITERATIVE_COST_FACTOR = 20
# In a longer stack, each GP would get a shorter hyperparameter search than it does individually.
_MAX_GP_STACK_LENGTH = 10
_MAX_STACK_VALUES = 2**22
_MAX_BLOCK_VALUES = 2**23
_STACKS_PER_BLOCK = 20
_MAX_BLOCK_SIZE = 5000
_MAX_FUNCTION_BLOCK_SIZE = 250


def group_methods(methods: dict[str, Method | FunctionMethod]) -> list[dict[str, Method]]:
    """Group the `methods` that share a fit and its refits."""
    groups: list[dict[str, Method]] = []
    for label, method in methods.items():
        if isinstance(method, Method):
            for group in groups:
                if method.shares_result_with(next(iter(group.values()))):
                    group[label] = method
                    break
            else:
                groups.append({label: method})
    return groups


def estimate_refit_cost(model: Model, size: DatasetSize) -> float:
    """Return the approximate cost of one refit, in units of which a CPU core does 4e8 a second."""
    cost = (size.row_count + _OVERHEAD_ROWS) * max(1, _count_design_columns(model, size) / 3)
    if (formula := model.get_formula()) is not None and "|" in formula[0]:
        cost *= _ABSORBING_COST_FACTOR
    if model.has_latent_curve:
        return cost * _ITERATIVE_COST_FACTOR * size.row_count
    return cost * (_ITERATIVE_COST_FACTOR if is_iterative_model(model) else 1)


def _count_design_columns(model: Model, size: DatasetSize) -> int:
    return (
        size.row_count
        if model.has_data_dependent_basis
        else size.column_count + getattr(model, "degree", 1)
    )


def choose_stack_length(
    group: Collection[Method], size: DatasetSize, count: int, *, minimize_padding: bool = False
) -> int:
    """Return how many of `count` data sets to run at once, for methods that share their work.

    `minimize_padding` shortens the stacks of an iterative bootstrap, which changes their rounding.
    """
    max_length = _compute_max_stack_length(group, size)
    if minimize_padding and all(method.has_iterative_refits for method in group):
        return next(length for length in _STACK_LENGTHS if length >= min(count, max_length))
    if any(method.needs_fixed_shapes for method in group):
        return max_length
    return -(-count // -(-count // max_length))


def _compute_max_stack_length(group: Iterable[Method], size: DatasetSize) -> int:
    """Return the largest stack length within the limits on cost and memory."""
    method = max(group, key=lambda candidate: candidate.refit_cost)
    model = method.model
    if not method.is_stackable:
        return 1
    column_count = _count_design_columns(model, size)
    cost = method.refit_cost * estimate_refit_cost(model, size)
    budget = _STACK_COST * DeviceGroup.get_local().tuning.relative_speed
    value_count = max(
        size.value_count,
        size.row_count * column_count,
        getattr(method, "n_resamples", 1) * column_count,
    )
    max_length = min(budget / cost, _MAX_STACK_VALUES / value_count)
    max_length = min(max_length, _MAX_GP_STACK_LENGTH) if model.has_latent_curve else max_length
    return max(length for length in _STACK_LENGTHS if length <= max(max_length, 1))


def choose_block_size(methods: dict[str, Method | FunctionMethod], size: DatasetSize) -> int:
    """Return the number of data sets in a block."""
    lengths = [_compute_max_stack_length(group.values(), size) for group in group_methods(methods)]
    max_size = min(_MAX_BLOCK_SIZE, max(1, _MAX_BLOCK_VALUES // size.value_count))
    if any(isinstance(method, FunctionMethod) for method in methods.values()):
        max_size = min(max_size, _MAX_FUNCTION_BLOCK_SIZE)
    return min(max_size, _STACKS_PER_BLOCK * min(lengths, default=_MAX_BLOCK_SIZE))
