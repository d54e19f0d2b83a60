"""Counting the refits that fall on each side of the truth, which is all that calibration needs."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.numerics.stacks import get_namespace


class SideCounts(NamedTuple):
    """For each quantity and outer resample, counts over the inner refits."""

    balance: Any
    """How many lie above the truth, less how many lie below."""
    total: Any
    """How many succeeded."""


class SideTest(NamedTuple):
    """Linear functions of a state that are 0 at the truth. On the host, its arrays are stacks."""

    matrix: Float[Any, "k size"]
    offset: Float[Any, " k"]
    tolerance: Float[Any, " k"]
    """A refit this near the truth ties with it, to rounding or to a search's tolerance."""

    def compute_errors(self, states: Float[Any, "... size refits"]) -> Float[Any, "... k refits"]:
        """Evaluate the functions."""
        return self.matrix @ states + self.offset[..., None]

    def count_sides(self, states: AnyArray, inner_count: int) -> SideCounts:
        """Count the sides of a stack of `states`, as the function `count_sides` does."""
        errors = run_where_stored(SideTest.compute_errors)(self, states)
        return count_sides(
            errors, np.zeros_like(self.offset), self.tolerance, inner_count=inner_count
        )


def classify_errors(errors: Any, tolerance: Any) -> SideCounts:
    """Return each refit's term of the counts. `errors` are NaN where it failed."""
    # XLA vectorises sums of floats, but not those of narrow integers.
    dtype = "int16" if get_namespace(errors) is np else float
    is_above, is_below, is_valid = (
        mask.astype(dtype) for mask in (errors > tolerance, errors < -tolerance, errors == errors)
    )
    return SideCounts(is_above - is_below, is_valid)


@run_where_stored
def count_sides(
    values: Float[np.ndarray, "datasets k refits"],
    truth: Float[np.ndarray, "datasets k"],
    tolerance: Float[np.ndarray, "datasets k"],
    *,
    inner_count: int,
) -> SideCounts:
    """Count the sides of `values`, in which each outer resample's refits are consecutive."""
    errors = (values - truth[..., None]).reshape(*values.shape[:2], -1, inner_count)
    terms = classify_errors(errors, tolerance[..., None, None])
    return SideCounts(*(term.sum(axis=-1, dtype=term.dtype) for term in terms))
