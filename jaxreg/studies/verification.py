"""Running stored replications again, to detect changes that a method's identity does not show.

Results must agree to rounding. Where they do not, the method's own variability is measured by
repeating it, and they must agree within that. A method that is repeatable has none, so a small
change in it is not mistaken for Monte Carlo error.
"""

__lazy_modules__ = ["scipy.special"]

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import chdtrc, ndtr, ndtri, stdtr

from jaxreg.studies.blocks import Block
from jaxreg.studies.estimates import CREDIBLE
from jaxreg.studies.functions import FunctionMethod
from jaxreg.studies.methods import Method
from jaxreg.studies.records import Records
from jaxreg.studies.scenarios import format_location

# A method is run again on this many replications over all scenarios, but on at most a fifth of a
# scenario's, and on at least 2 of each.
_SAMPLE_SIZE = 32
_SAMPLE_FRACTION = 0.2
_MIN_SAMPLE_SIZE = 2
# In standard errors: how far apart the results of two devices may be.
_DIRECT_TOLERANCE = 1e-5
_ITERATIVE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 1e-12
# Variability is measured by this many repetitions, of at most this many replications.
_REPETITION_COUNT = 6
_MAX_REPEATED_REPLICATIONS = 12
_FALSE_POSITIVE_RATE = 1e-7
# Monte Carlo errors can be heavy-tailed, so a t statistic below the first of these counts as at
# most the second, which one replication alone cannot make significant.
_EXTREME_T_STATISTIC = 100
_MAX_Z_SCORE = 4.5


class _Results(NamedTuple):
    """One method's results."""

    values: Float[np.ndarray, "parameters replications 4"]
    outcomes: np.ndarray
    """As text, all that is discrete: any failure or infinity, the scheme and the interval."""

    def select_replications(self, indices: Int[np.ndarray, " m"]) -> "_Results":
        """Return the results of some of the replications."""
        return _Results(self.values[:, indices], self.outcomes[:, indices])


@dataclass(frozen=True, eq=False)
class Verification:
    """Some stored replications to run again. It can be sent to an executor."""

    block: Block
    stored: Records
    """The results of `block.replications`, in that order."""
    allow_variability: bool

    def find_mismatch(self) -> tuple[str, str] | None:
        """Return the label of the first method that gives other results, and a description."""
        # Short stacks are cheaper, but round differently, so only their agreement is conclusive.
        if all(self.block.config.methods[key].has_iterative_refits for key in self.block.labels):
            block = replace(self.block, minimize_padding=True)
            if replace(self, block=block, allow_variability=False).compare_results() is None:
                return None
        return self.compare_results()

    def compare_results(self) -> tuple[str, str] | None:
        """Run `block` again as it is configured, and return any mismatch with `stored`."""
        current = self.block.rerun_methods()
        for label in self.block.labels:
            stored = _get_results(self.stored, label)
            tolerance = _compute_tolerance(self.block.config.methods[label], stored.values)
            is_different = _find_differences(stored, _get_results(current, label), tolerance)
            if not is_different.any():
                continue
            if self.allow_variability:
                indices = np.argsort(~is_different, stable=True)[:_MAX_REPEATED_REPLICATIONS]
                if self._is_within_variability(label, indices, stored, tolerance):
                    continue
            replication = self.block.replications[int(is_different.argmax())]
            location = format_location(self.block.scenario)
            return label, f"another result on replication {replication}{location}"
        return None

    def _is_within_variability(
        self, label: str, indices: Int[np.ndarray, " m"], stored: _Results, tolerance: np.ndarray
    ) -> bool:
        replications = [self.block.replications[index] for index in indices]
        block = replace(self.block, replications=replications, labels=(label,))
        # On another device a chain diverges from the stored one, as if it had another seed.
        reseed = bool((stored.outcomes == CREDIBLE).any())
        counts = [_REPETITION_COUNT]
        # Before rejecting on few replications, measure their variability with more repetitions.
        may_be_random = reseed or isinstance(block.config.methods[label], FunctionMethod)
        if may_be_random and len(replications) < _MAX_REPEATED_REPLICATIONS:
            counts.append(_REPETITION_COUNT * _MAX_REPEATED_REPLICATIONS // len(replications))
        repetitions: list[_Results] = []
        for count in counts:
            while len(repetitions) < count:
                records = block.rerun_methods(len(repetitions) + 1, reseed=reseed)
                repetitions.append(_get_results(records, label))
            if _is_consistent(
                stored.select_replications(indices), repetitions, tolerance[:, indices]
            ):
                return True
        return False


def select_sample(
    records: Records, label: str, replications: Int[np.ndarray, " n"], scenario_count: int
) -> list[int]:
    """Return which of the stored `replications` to run again.

    They are the first and last, each kind of outcome, the extreme estimates, and then an even grid.
    """
    size = min(-(-_SAMPLE_SIZE // scenario_count), int(_SAMPLE_FRACTION * len(replications)))
    size = max(size, _MIN_SAMPLE_SIZE)
    method = records.labels.index(label)
    indices = [0, len(replications) - 1]
    extremes = []
    for parameter in np.flatnonzero(records.has_parameter[method]):
        status = records.status[method, parameter, replications].astype(int)
        schemes, intervals = records.codes[method, parameter, replications].astype(int).T
        indices += np.unique((status * 256 + schemes) * 256 + intervals, True)[1].tolist()
        estimates = records.values[method, parameter, replications, 0]
        if (status == 0).any():
            extremes += [int(np.nanargmin(estimates)), int(np.nanargmax(estimates))]
    indices = list(dict.fromkeys(indices + extremes))[: max(size // 2, _MIN_SAMPLE_SIZE)]
    grid = np.linspace(0, len(replications) - 1, size - len(indices) + 2).astype(int)
    return replications[np.union1d(indices, grid)].tolist()


def _get_results(records: Records, label: str) -> _Results:
    method = records.labels.index(label)
    values = records.values[method]
    categories = np.array(records.categories)[records.codes[method]]
    special_values = np.where(np.isfinite(values), 0, values).astype("U4")
    outcomes = np.concatenate([categories, special_values], axis=-1)
    outcomes[records.status[method] != 0] = ""
    return _Results(np.where(np.isfinite(values), values, np.nan), outcomes)


def _compute_tolerance(
    method: Method | FunctionMethod, values: Float[np.ndarray, "parameters replications 4"]
) -> Float[np.ndarray, "parameters replications 4"]:
    """Return how much each value may differ through rounding, or where a search stops."""
    estimates = np.ma.masked_invalid(values[..., :1])
    deviations = abs(estimates - np.ma.median(estimates, axis=1, keepdims=True))
    typical_error = np.ma.filled(np.ma.median(deviations, axis=1, keepdims=True), 0)
    scale = np.where(values[..., 1:2] > 0, values[..., 1:2], typical_error)
    scale = np.broadcast_to(scale, values.shape).copy()
    scale[..., 2:] = np.fmax(scale[..., 2:], abs(values[..., 2:] - values[..., :1]))
    factor = _DIRECT_TOLERANCE if method.has_full_precision else _ITERATIVE_TOLERANCE
    return factor * scale + _RELATIVE_TOLERANCE * abs(values)


def _find_differences(
    stored: _Results, current: _Results, tolerance: np.ndarray
) -> Bool[np.ndarray, " replications"]:
    has_other_values = (abs(stored.values - current.values) > tolerance).any(axis=(0, 2))
    return has_other_values | (stored.outcomes != current.outcomes).any(axis=(0, 2))


def _is_consistent(stored: _Results, repetitions: list[_Results], tolerance: np.ndarray) -> bool:
    """Test whether the stored results could be one more of the `repetitions`."""
    values = np.stack([results.values for results in repetitions])
    outcomes = np.stack([results.outcomes for results in repetitions])
    counts = np.isfinite(values).sum(axis=0)
    is_testable = (counts > 1) & np.isfinite(stored.values)
    counts = np.maximum(counts, 2)
    # Subtracting the stored values first avoids cancellation where they are large.
    differences = values - stored.values
    mean = np.nansum(differences, axis=0) / counts
    sd = np.sqrt(np.nansum((differences - mean) ** 2, axis=0) / (counts - 1)) * is_testable

    is_variable = (sd > tolerance).any() or (outcomes != outcomes[0]).any()
    is_unmatched = ~(outcomes == stored.outcomes).all(axis=-1).any(axis=0).all(axis=0)
    # A sampler may pass its diagnostics, or fail them, in just one of several runs.
    if is_unmatched.sum() > (len(is_unmatched) // 2 if is_variable else 0):
        return False

    # A few repetitions of a discrete result can all be equal, so each sd is at least their mean.
    sample_size = np.maximum(is_testable.sum(axis=1), 1)
    sd = np.maximum(sd, (sd.sum(axis=1) / sample_size)[:, None])
    excess = np.where(is_testable, np.maximum(abs(mean) - tolerance, 0), 0)
    if ((excess > 0) & (sd <= tolerance / _EXTREME_T_STATISTIC)).any():
        return False
    t_statistics = excess / (np.where(sd > 0, sd, 1) * np.sqrt(1 + 1 / counts))
    tail = np.maximum(stdtr(counts - 1, -t_statistics), np.finfo(float).tiny)
    z_scores = -ndtri(tail)
    is_capped = (t_statistics < _EXTREME_T_STATISTIC) & (sample_size > 1)[:, None]
    z_scores = np.copysign(np.where(is_capped, z_scores.clip(max=_MAX_Z_SCORE), z_scores), mean)
    scatter_p_values = chdtrc(sample_size, (z_scores**2).sum(axis=1))
    shift_p_values = 2 * ndtr(-abs(z_scores.sum(axis=1)) / np.sqrt(sample_size))
    return min(scatter_p_values.min(), shift_p_values.min()) > _FALSE_POSITIVE_RATE
