"""The cost of a refit, by which the automatic rules judge what they can afford."""

from jaxreg.estimates.estimate import Estimate

# What one row and column of a search costs, in multiplications.
_SEARCH_OPERATIONS = 200
_NOISE_SEARCH_OPERATIONS = 1500
# However few its rows, a refit that absorbs effects on the host takes as long as this many.
_MIN_ABSORBING_OPERATIONS = 5e5
_ABSORBING_SEARCH_FACTOR = 15
# A refit that solves an ODE takes a millisecond or more.
_MIN_SOLVER_OPERATIONS = 1e7


def count_refit_operations(estimate: Estimate, row_count: int, is_iterative: bool) -> float:
    """Return about how many multiplications one refit to `row_count` rows takes."""
    k = len(estimate.names) + 1
    if estimate.data.x.absorbed_count:
        operations = max(row_count * k * _SEARCH_OPERATIONS, _MIN_ABSORBING_OPERATIONS)
        return operations * (_ABSORBING_SEARCH_FACTOR if is_iterative else 1)
    if estimate.is_expensive:
        return max(row_count * k * _SEARCH_OPERATIONS, _MIN_SOLVER_OPERATIONS)
    if not is_iterative:
        return row_count * k * k / 2 + 4 * k**3
    if estimate.model.has_noise_model:
        return row_count * (k + len(estimate.noise_names)) * _NOISE_SEARCH_OPERATIONS
    whitening = 0 if estimate.data.errors.is_independent else row_count
    return row_count * k * (_SEARCH_OPERATIONS + whitening)
