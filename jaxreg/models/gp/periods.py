"""Candidate values of a kernel's periods: from the data, and from the harmonics of a fit."""

import numpy as np
from jaxtyping import Float

from jaxreg.models.gp.kernel import PERIOD_KINDS
from jaxreg.models.gp.periodogram import CANDIDATE_COUNT, Series, find_candidate_periods
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.rows import NOISE_INDEX
from jaxreg.numerics.stacks import get_dataset

type CandidatePeriods = dict[int, Float[np.ndarray, "datasets peaks"]]
"""Likely values of each free period, best first, by its index in θ."""

_HARMONIC_FACTORS = (1 / 5, 1 / 4, 1 / 3, 1 / 2, 2, 3)
# The length scale of a `Periodic` kernel that is nearly a sine wave.
_SMOOTH_CYCLE_LENGTH = 2.0
_DETAILED_CYCLE_LENGTH = 0.5


def find_periods(problem: GPProblem) -> CandidatePeriods:
    """Return candidates for each free period.

    A later period of the same column comes from the residuals of the best earlier ones.
    """
    indices = [int(i) for i in problem.free_indices if problem.specs[i].kind in PERIOD_KINDS]
    periods = {index: np.ones((len(problem), CANDIDATE_COUNT)) for index in indices}
    for column in {problem.specs[index].columns[0] for index in indices}:
        column_indices = [index for index in indices if problem.specs[index].columns[0] == column]
        for dataset in range(len(problem)):
            rows = get_dataset(problem.rows, dataset)
            x = rows.x[column, rows.used]
            y = rows.y[rows.used]
            is_inner = (x > x.min(initial=np.inf)) & (x < x.max(initial=-np.inf))
            if not (is_inner.any() and np.ptp(x[is_inner]) > 0 and np.isfinite(y).all()):
                for index in column_indices:
                    periods[index][dataset] = problem.typical_sizes[dataset, index]
                continue
            series = Series.from_rows(x, y, 1 / rows.relative_variance[rows.used])
            earlier = None
            for index in column_indices:
                spec = problem.specs[index]
                series = series if earlier is None else series.remove_period(earlier[0])
                candidates = find_candidate_periods(series, spec.bounds, spec.kind != "period")
                if earlier is not None:
                    # Either kernel may suit either period.
                    candidates[1], earlier[-2] = earlier[0], candidates[0]
                periods[index][dataset] = candidates
                earlier = periods[index][dataset]
    return periods


def propose_period_moves(
    problem: GPProblem, theta: np.ndarray, periods: CandidatePeriods
) -> tuple[Float[np.ndarray, "datasets moves theta"], np.ndarray]:
    """Return copies of `theta` with one undamped period changed, and the mask of those to try.

    A multiple of the true period fits too, with a more detailed cycle, and so may an alias.
    """
    moves = [np.empty((len(theta), 0, theta.shape[1]))]
    masks = [np.empty((len(theta), 0), bool)]
    for index, peaks in periods.items():
        spec = problem.specs[index]
        if spec.kind != "period":
            continue
        current = theta[:, index, None]
        span = problem.typical_sizes[:, index, None]
        values = np.hstack([current * _HARMONIC_FACTORS, peaks[:, [0, 2, -1]]])
        move = theta[:, None].repeat(values.shape[1], axis=1)
        move[..., index] = values
        length_index = spec.group_indices[-1] + 1
        if problem.specs[length_index].free:
            lengths = np.minimum(move[..., length_index], _SMOOTH_CYCLE_LENGTH)
            lengths[:, : len(_HARMONIC_FACTORS)] /= _HARMONIC_FACTORS
            move[..., length_index] = np.minimum(lengths, _SMOOTH_CYCLE_LENGTH)
        # Below both the Nyquist period and every peak, a period could be an alias.
        min_period = np.minimum(2 * span[:, 0] / problem.n_used, 0.99 * peaks.min(axis=1))
        is_allowed = (values >= np.maximum(min_period, spec.bounds[0])[:, None]) & (values <= span)
        is_new = ~is_same_peak(values, current, span)
        moves.append(move)
        masks.append(is_allowed & is_new & (values <= spec.bounds[1]))
    return np.hstack(moves), np.hstack(masks)


def propose_fundamental(
    problem: GPProblem, theta: np.ndarray, index: int, peak: np.ndarray
) -> tuple[Float[np.ndarray, "datasets theta"], np.ndarray]:
    """Return `theta` with the period at `index` moved to the periodogram's best `peak`.

    Also flag each data set whose period could fit by chance: a multiple of `peak`; one below both
    `peak` and the Nyquist period; or one with a detailed cycle. A user's start is never flagged.
    """
    spec = problem.specs[index]
    period = theta[:, index]
    span = problem.typical_sizes[:, index]
    length_index = spec.group_indices[-1] + 1
    multiples = np.maximum(np.rint(period / peak), 2)
    is_suspect = is_same_peak(period / multiples, peak, span)
    is_suspect |= period < np.minimum(peak, 2 * span / problem.n_used)
    is_suspect |= theta[:, length_index] < _DETAILED_CYCLE_LENGTH
    is_suspect &= ~is_same_peak(period, peak, span) & ~is_same_peak(period, spec.value, span)
    moved = theta.copy()
    moved[:, index] = peak
    if problem.specs[length_index].free:
        moved[:, length_index] = _SMOOTH_CYCLE_LENGTH
    if problem.specs[NOISE_INDEX].free:
        moved[:, NOISE_INDEX] = np.maximum(theta[:, NOISE_INDEX], problem.y_sd / 10)
    return moved, is_suspect


def is_same_peak(first: np.ndarray, second: np.ndarray | float, span: np.ndarray) -> np.ndarray:
    """Return whether two periods differ by less than half a cycle over `span`."""
    return np.abs(span / first - span / second) < 0.5
