"""The multipliers of a wild test: signs or Webb's values, drawn at random or enumerated."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jaxreg.engine.padding import pad_rows
from jaxreg.engine.random import Key
from jaxreg.engine.replicates import ReplicateSampler
from jaxreg.engine.samplers import IndexSampler, LookupSampler, RademacherSampler

MULTIPLIER_VALUES = {
    "rademacher": np.array([[1.0, -1.0]]),
    "webb": np.sqrt([[0.5, 1, 1.5, 0.5, 1, 1.5]]) * [1, 1, 1, -1, -1, -1],
}
"""The positive values come first, so that the first half of the patterns lacks only negatives."""
# With 5 or 6 units, signs give p-values in steps of 1/16 or 1/32, so they reject too seldom, and
# Webb's values reject too often. Their mixture does neither. With fewer, only Webb's can reject.
_MIXED_UNIT_COUNTS = (5, 6)
_SIGN_ODDS = 2
# An exact p-value is worth this many times the requested resamples.
_MAX_ENUMERATION_RATIO = 3
MAX_ENUMERATED_UNITS = 31


class PatternSampler(NamedTuple):
    """Replicate b has the `values` at the digits of b. A unit's digit is that of its `powers`."""

    values: Any
    powers: Any

    def draw(self, key: Key, number: Array) -> Array:
        digits = (number.astype(jnp.int64) // self.powers) % len(self.values)
        return jnp.asarray(self.values)[digits]


class Multipliers(NamedTuple):
    """The replicates of a test."""

    sampler: ReplicateSampler
    count: int
    is_enumerated: bool = False
    name: str | None = None
    repeats: Int[np.ndarray, " count"] | None = None
    """How many times each replicate counts, if not once."""


def select_multipliers(
    name: str, is_used: Bool[np.ndarray, "datasets units"], resample_count: int
) -> Multipliers:
    """Return the multipliers of this `name`, for data sets that use equally few units, or many.

    A pattern and its negative give the same statistic, so only one of them is enumerated.
    """
    used_count = int(is_used.sum(axis=-1).min())
    if name == "auto" and used_count in _MIXED_UNIT_COUNTS:
        return _mix_multipliers(is_used, used_count)
    if name == "auto":
        name = "webb" if used_count < min(_MIXED_UNIT_COUNTS) else "rademacher"
    values = MULTIPLIER_VALUES[name]
    pattern_count = values.size ** min(used_count, MAX_ENUMERATED_UNITS + 1) // 2
    if pattern_count <= min(_MAX_ENUMERATION_RATIO * resample_count, 2**30):
        positions = np.maximum(is_used.cumsum(axis=-1) - 1, 0)
        sampler = PatternSampler(values, pad_rows(values.size**positions, 1))
        return Multipliers(sampler, pattern_count, True, name)
    unit_count = is_used.shape[1]
    if name == "rademacher":
        return Multipliers(RademacherSampler.from_count(unit_count), resample_count, False, name)
    sampler = LookupSampler(IndexSampler.from_count(unit_count, values.size), values)
    return Multipliers(sampler, resample_count, False, name)


def _mix_multipliers(is_used: np.ndarray, used_count: int) -> Multipliers:
    """Enumerate Webb's patterns, with more weight on those that are all signs."""
    values = MULTIPLIER_VALUES["webb"][0]
    webb = select_multipliers("webb", is_used, values.size**used_count)
    digits = np.arange(webb.count)[:, None] // values.size ** np.arange(used_count) % values.size
    is_signs = (np.abs(values[digits]) == 1).all(axis=-1)
    repeats = 1 + is_signs * (_SIGN_ODDS * webb.count // is_signs.sum())
    return webb._replace(name="rademacher and webb", repeats=repeats)
