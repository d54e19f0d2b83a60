"""The notes in the summary of a Gaussian process's fit."""

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.models.gp.kernel import SCALE_KINDS
from jaxreg.models.gp.local_optimizer import LocalOptima, optimize_locally
from jaxreg.models.gp.rows import NOISE_INDEX
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.gp.uncertainty import GPUncertainty
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import compute_weighted_mean
from jaxreg.reports.numbers import format_estimate

# About what a 95% interval allows one parameter.
_MAX_LOG_LIKELIHOOD_GAP = 2.0
_TOLERANCE = 1e-6
_PROFILE_REMEDY = ' For these the curvature gives no error; use `interval(method="profile")`.'


def list_gp_notes(solution: GPSolution, uncertainty: GPUncertainty) -> list[Note]:
    """Report what the data do not determine, and what was approximated."""
    has_no_signal = ~solution.failed & (solution.loss > solution.problem.noise_only_loss - 1)
    notes = _list_undetermined(solution, uncertainty.curvature.flat)
    notes += _list_held_mean(solution)
    notes += _list_secondary_optima(solution, ~has_no_signal, uncertainty)
    if has_no_signal.any() and len(solution.problem.free_indices):
        is_stack = len(has_no_signal) > 1
        subject = f"{has_no_signal.sum():,} of the fits are" if is_stack else "The fit is"
        notes.append(Note(NoteCode.NO_SIGNAL, {"subject": subject}))
    return notes + _list_approximations(solution)


def _list_undetermined(solution: GPSolution, is_flat: np.ndarray) -> list[Note]:
    """Name the hyperparameters that are on a bound, or in which the likelihood `is_flat`."""
    problem = solution.problem
    names_by_reason: dict[str, list[str]] = {}
    entries = list(enumerate(solution.hyperparameter_indices))
    if problem.specs[NOISE_INDEX].free:
        entries.append((-1, NOISE_INDEX))
    for state_index, theta_index in entries:
        spec = problem.specs[theta_index]
        value = solution.theta[:, theta_index]
        ratio = value / problem.typical_sizes[:, theta_index]
        is_unexplained = is_flat[:, state_index] & ~solution.failed
        is_scale = spec.kind in (*SCALE_KINDS, "noise")
        is_length = spec.kind == "length"
        reasons = {
            "On a bound, which you may want to widen": np.isin(value, spec.bounds),
            "Fell to 0, so the data show no such term": is_scale & (ratio < 1e-3),
            "Far beyond the range of x, so that input has no effect": is_length & (ratio > 30),
            "Not determined by the data": is_unexplained,
        }
        for reason, mask in reasons.items():
            if (mask := mask & is_unexplained).any():
                count = f" ({mask.sum():,} data sets)" if len(mask) > 1 else ""
                names_by_reason.setdefault(reason, []).append(spec.name + count)
            is_unexplained = is_unexplained & ~mask
    notes = []
    for position, (reason, names) in enumerate(names_by_reason.items(), 1):
        remedy = _PROFILE_REMEDY if position == len(names_by_reason) else ""
        values = {"reason": reason, "names": format_truncated_list(names, 20), "remedy": remedy}
        notes.append(Note(NoteCode.UNDETERMINED_HYPERPARAMETERS, values))
    return notes


def _list_held_mean(solution: GPSolution) -> list[Note]:
    """Name the parameters of a mean curve that are on a bound, or have no effect there."""
    trend = solution.problem.trend
    is_held = (trend.is_held & ~solution.failed[:, None]).any(axis=0)
    if not is_held.any():
        return []
    names = np.array(trend.get_names(solution.problem.layout.input_names))[is_held]
    values = {
        "reason": "On a bound of the mean, or with no effect there, and so treated as known",
        "names": format_truncated_list(names, 20),
        "remedy": " For these use `bootstrap` or `posterior`.",
    }
    return [Note(NoteCode.UNDETERMINED_HYPERPARAMETERS, values)]


def _list_secondary_optima(
    solution: GPSolution, mask: np.ndarray, uncertainty: GPUncertainty
) -> list[Note]:
    """Name any optimum that is nearly as good but outside the intervals, where `mask` is true."""
    if solution.secondary_optimum is None:
        return []
    indices = solution.hyperparameter_indices
    lower, upper = np.moveaxis(uncertainty.compute_state_limits(0.025)[:, : len(indices)], -1, 0)

    def find_excluded(optima: LocalOptima, datasets: np.ndarray | slice) -> np.ndarray:
        values = optima.theta[:, indices]
        is_close = optima.loss < solution.loss[datasets] + _MAX_LOG_LIKELIHOOD_GAP
        return is_close[:, None] & ((values < lower[datasets]) | (values > upper[datasets]))

    datasets = np.flatnonzero(
        mask & find_excluded(solution.secondary_optimum, slice(None)).any(axis=-1)
    )
    if not len(datasets):
        return []
    # The search pruned these early, so some would have converged to the best optimum.
    with np.errstate(all="ignore"):
        optima = optimize_locally(
            solution.problem, datasets, solution.secondary_optimum.theta[datasets], _TOLERANCE
        )
    is_excluded = find_excluded(optima, datasets)
    if not is_excluded.any():
        return []
    if len(mask) > 1:
        return [Note(NoteCode.SECONDARY_OPTIMA, {"count": is_excluded.any(axis=-1).sum()})]
    values = optima.theta[0, indices]
    precision = np.fmin(uncertainty.curvature.stderr[0, : len(values)], np.abs(values) / 10)
    texts = [
        f"{solution.names[index]} {format_estimate(values[index], precision[index])}"
        for index in np.flatnonzero(is_excluded[0])
    ]
    gap = abs(optima.loss[0] - solution.loss[0])
    return [
        Note(NoteCode.SECONDARY_OPTIMUM, {"values": format_truncated_list(texts, 20), "gap": gap})
    ]


def _list_approximations(solution: GPSolution) -> list[Note]:
    rows = solution.problem.rows
    notes = []
    if np.nansum(solution.jitter):
        notes.append(Note(NoteCode.JITTER, {"jitter": np.nanmax(solution.jitter)}))
    if rows.inducing is not None:
        precisions = solution.precisions
        ratios = compute_weighted_mean(precisions.unexplained / precisions.noise, rows.used)
        ratio = np.nanmax(ratios, initial=0)
        consequence = ", which distorts the fit: use more" if ratio > 0.02 else ""
        values = {
            "count": rows.inducing.shape[-1],
            "variance_ratio": ratio,
            "consequence": consequence,
        }
        notes.append(Note(NoteCode.SPARSE_APPROXIMATION, values))
    return notes
