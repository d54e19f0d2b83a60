"""The moves of the search: each makes new candidates from one solution for each data set."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxreg.models.ready.candidates import Candidates, SearchBlock, Solutions
from jaxreg.models.ready.grids import Grid, replace_infeasible
from jaxreg.models.ready.matched_filter import (
    PeakLimits,
    estimate_half_width,
    find_peaks,
    refine_center,
)
from jaxreg.models.ready.rows import SortedRows, take_columns
from jaxreg.models.ready.space import SearchTerm
from jaxreg.numerics.stacks import divide, select_datasets

_PEAK_NAMES = ("height", "center", "width", "fraction")
_ANCHORED_WIDTH_FACTORS = np.array([1, 0.4, 2.5])
_SPREAD_COUNT = 5
_MAX_SPLIT_PEAKS = 5
# The ways to divide a peak. Each row holds, for the old peak and then the new, the factor on the
# height, the shift of the center in half widths, and the factor on the width.
_SPLITS = np.array(
    [
        [[0.7, -0.55, 0.7], [0.7, 0.55, 0.7]],
        [[0.6, 0.0, 0.6], [0.5, 0.0, 1.4]],
    ]
)


def make_initial_candidates(block: SearchBlock) -> Candidates:
    """Return the user's own terms at their starts, with each ready term disabled."""
    space = block.space
    params = np.zeros((block.dataset_count, len(space.names)))
    rows = block.rows
    # A tie may read the parameters of a disabled term, so these are of a plausible size.
    for term in space.terms:
        values: Grid = {}
        if term.is_peak:
            values = {"center": rows.x[:, :1] + rows.span / 2, "width": rows.span / 30}
            values["fraction"] = np.full((1, 1), 0.5)
        elif term.shape is not None and term.nonlinear_names:
            values = _propose_grid(term, rows, rows.sort_values(block.data[1]))
        for name in values.keys() & term.columns.keys():
            params[:, term.columns[name]] = values[name][:, values[name].shape[1] // 2]
    is_enabled = np.tile([term.shape is None for term in space.terms], (len(params), 1))
    params = np.where(np.isnan(block.user_starts), params, block.user_starts)
    return Candidates(np.arange(len(params)), params, is_enabled)


def propose_insertions(
    block: SearchBlock, solutions: Solutions, term: SearchTerm, count: int
) -> Candidates:
    """Enable the ready `term` at each of its candidates. A peak has up to `count` of those."""
    datasets = solutions.datasets
    rows = select_datasets(block.rows, datasets)
    residuals = rows.sort_values(solutions.residuals)
    if term.is_factor:
        # The curve lacks this factor's scale, so its best multiple is what to subtract.
        y = rows.sort_values(block.data[1][datasets])
        fitted = y - residuals
        scale = divide(np.vecdot(rows.weights * fitted, y), np.vecdot(rows.weights, fitted**2))
        residuals = y - np.nan_to_num(scale)[:, None] * fitted
    is_valid = True
    if term.is_movable:
        limits = _get_peak_limits(block, datasets, term)
        has_constant = block.space.constant_column is not None
        peaks = find_peaks(rows, residuals, count, has_constant, limits)
        values = _convert_peak(term, peaks.center, peaks.half_width)
        is_valid = (peaks.gain >= 0) | (np.arange(count) == 0)
    elif term.is_peak:
        center = _read_peak(block, solutions, term)[:, 1:2]
        if "center" in term.user_start_names:
            center = block.user_starts[datasets, term.columns["center"], None]
            # Alone, a peak that starts on a flank could widen toward a larger one.
            if len(block.space.terms) == 1:
                center = refine_center(rows, residuals, center)
        half_width = estimate_half_width(rows, residuals, center)
        if not term.is_anchored:
            half_width = _read_typical_half_width(block, solutions)
        values = _convert_peak(term, center, half_width * _ANCHORED_WIDTH_FACTORS[:count])
    else:
        origins = block.origins[datasets, term.position, None] + term.term.origin
        if origins.any():
            # Data sets that share their x share their origin too.
            rows = rows._replace(x=rows.x - origins[: len(rows.x)])
        values = _propose_grid(term, rows, residuals)
        for name in values.keys() & term.columns.keys():
            values[name] = replace_infeasible(
                values[name], *block.space.bounds[:, term.columns[name]]
            )
    user_start_names = term.user_start_names - {"center"} if term.is_peak else term.user_start_names
    searched = [name for name in values if name in term.columns and name not in user_start_names]
    size = max((values[name].shape[1] for name in searched), default=1)
    candidates = solutions.repeat_candidates(size)
    candidates.is_enabled[:, term.position] = True
    params = candidates.params.reshape(len(datasets), size, -1)
    for index, (name, column) in enumerate(term.columns.items()):
        if name in user_start_names:
            params[..., column] = block.user_starts[datasets, column, None]
        elif name in searched:
            params[..., column] = values[name]
        else:
            # A factor of 0 would leave the other factors with no gradient.
            params[..., column] = float(term.is_factor and index == 0)
    mask = np.broadcast_to(is_valid, (len(datasets), size)).ravel()
    return candidates.select_rows(mask)


def propose_splits(block: SearchBlock, solutions: Solutions, term: SearchTerm) -> list[Candidates]:
    """Enable the peak `term` as one part of another peak, for each of those that fit worst."""
    others = [
        other
        for other in block.space.terms
        if other.is_peak and other is not term and solutions.is_enabled[0, other.position]
    ]
    peaks = [_read_peak(block, solutions, other) for other in others]
    ranks = np.zeros((len(others), len(solutions.datasets)))
    if len(others) > _MAX_SPLIT_PEAKS:
        x, _, weights = select_datasets(block.data, solutions.datasets)
        squares = weights * solutions.residuals**2
        misfits = [np.vecdot(squares, abs(x - peak[:, 1:2]) < 2 * peak[:, 2:3]) for peak in peaks]
        ranks = np.argsort(np.argsort(np.negative(misfits), axis=0, kind="stable"), axis=0)
    blocks = []
    for other, peak, rank in zip(others, peaks, ranks, strict=True):
        splits = list(_SPLITS)
        if not are_interchangeable(block, term, other):
            splits += [split[::-1] for split in _SPLITS]
        for split in splits:
            candidates = solutions.repeat_candidates()
            candidates.is_enabled[:, term.position] = True
            # An anchored peak stays where it is, so the new one takes the whole separation.
            shifts = split[:, 1] - (0 if other.is_movable else split[0, 1])
            for target, factors, shift in zip((other, term), split, shifts, strict=True):
                part = peak * [factors[0], 1, factors[2], 1]
                part[:, 1] += shift * peak[:, 2]
                _write_peak(candidates.params, target, part)
            blocks.append(candidates.select_rows(rank < _MAX_SPLIT_PEAKS))
    return blocks


def propose_spreads(
    block: SearchBlock,
    solutions: Solutions,
    terms: Sequence[SearchTerm],
    signal: Float[np.ndarray, "datasets n"],
) -> list[Candidates]:
    """Spread all the peaks `terms` over quantiles of the area under the positive `signal`."""
    rows = select_datasets(block.rows, solutions.datasets)
    steps = np.diff(rows.x, prepend=rows.x[:, :1])
    areas = np.cumsum(np.maximum(rows.sort_values(signal), 0) * steps, axis=-1)

    def find_quantiles(fractions: np.ndarray) -> np.ndarray:
        targets = fractions[:, None] * areas[:, None, -1:]
        return take_columns(rows.x, (areas[:, None] >= targets).argmax(axis=-1))

    blocks = []
    for index in range(_SPREAD_COUNT):
        # A golden-ratio sequence moves each peak within its share of the area.
        offsets = (0.5 + 0.618 * index * np.arange(1, len(terms) + 1)) % 1
        fractions = (np.arange(len(terms)) + 0.2 + 0.6 * offsets) / len(terms)
        lower, center, upper = (
            find_quantiles(fractions + shift / len(terms)) for shift in (-0.15, 0, 0.15)
        )
        # The middle 30% of a Gaussian's area lies within a third of its half width.
        half_width = 3 * np.maximum(np.minimum(center - lower, upper - center), rows.spacing / 2)
        candidates = solutions.repeat_candidates()
        for term, *values in zip(terms, center.T, half_width.T, strict=True):
            peak = np.column_stack(np.broadcast_arrays(np.nan, *values, 0.5))
            _write_peak(candidates.params, term, peak)
        blocks.append(candidates)
    return blocks


def permute_peaks(
    block: SearchBlock, solutions: Solutions, terms: Sequence[SearchTerm], order: np.ndarray
) -> Candidates:
    """Give each of `terms` the peak of the one that `order`, ``(datasets, terms)``, points to."""
    peaks = np.stack([_read_peak(block, solutions, term) for term in terms], axis=1)
    peaks = np.take_along_axis(peaks, order[..., None], axis=1)
    candidates = solutions.repeat_candidates()
    for index, term in enumerate(terms):
        _write_peak(candidates.params, term, peaks[:, index])
    return candidates


def are_interchangeable(block: SearchBlock, first: SearchTerm, second: SearchTerm) -> bool:
    """Return whether exchanging two peaks is sure to change neither the curve nor its bounds."""
    space = block.space
    first_bounds, second_bounds = (
        space.bounds[:, list(term.columns.values())] for term in (first, second)
    )
    return (
        not (space.function.ties or first.is_factor or second.is_factor)
        and first.is_movable == second.is_movable
        and (first.shape, first.fixed) == (second.shape, second.fixed)
        and np.array_equal(first_bounds, second_bounds)
    )


def _propose_grid(term: SearchTerm, rows: SortedRows, residuals: np.ndarray) -> Grid:
    shape = term.shape
    assert shape is not None
    if shape.propose_candidates is not None:
        return shape.propose_candidates(rows, residuals)
    return {} if shape.propose_grid is None else shape.propose_grid(rows.x, residuals, rows.weights)


def _get_peak_limits(
    block: SearchBlock, datasets: np.ndarray, term: SearchTerm
) -> PeakLimits | None:
    """Return the limits that the user's bounds and values imply, or None if there are none."""
    assert term.shape is not None
    limits = {}
    for name in PeakLimits._fields:
        local_name = name.removeprefix("half_")
        lower, upper = np.array([-np.inf, np.inf]).reshape(2, 1, 1)
        value = np.full((1, 1), term.fixed.get(local_name, np.nan))
        if (column := term.columns.get(local_name)) is not None:
            lower, upper = block.space.bounds[:, column, None, None]
            value = block.user_starts[datasets, column, None]
        factor = term.shape.half_width_ratio if name == "half_width" else 1
        is_unknown = np.isnan(value) | (value == 0)
        lower, upper = (factor * np.where(is_unknown, end, value) for end in (lower, upper))
        limits[name] = lower, upper
    ends = [*limits["height"], *limits["center"], limits["half_width"][1]]
    is_bounded = any(np.isfinite(end).any() for end in ends) or (limits["half_width"][0] > 0).any()
    return PeakLimits(**limits) if is_bounded else None


def _convert_peak(term: SearchTerm, center: np.ndarray, half_width: np.ndarray) -> Grid:
    assert term.shape is not None
    width = half_width / term.shape.half_width_ratio
    return {"center": center, "width": width, "fraction": np.full((1, 1), 0.5)}


def _read_typical_half_width(
    block: SearchBlock, solutions: Solutions
) -> Float[np.ndarray, "datasets 1"]:
    """Return the mean of the enabled peaks' free half widths, or else a thirtieth of the range."""
    half_widths = [
        solutions.params[:, term.columns["width"]] * term.shape.half_width_ratio
        for term in block.space.terms
        if term.shape is not None and term.is_peak and "width" in term.columns
        if solutions.is_enabled[0, term.position]
    ]
    span = np.broadcast_to(block.rows.span, (block.dataset_count, 1))[solutions.datasets]
    return np.mean(half_widths, axis=0)[:, None] if half_widths else span / 30


def _read_peak(
    block: SearchBlock, solutions: Solutions, term: SearchTerm
) -> Float[np.ndarray, "datasets 4"]:
    """Return the height, center, half width and fraction. A tied height or center is NaN."""
    assert term.shape is not None
    peak = np.tile([term.fixed.get(name, np.nan) for name in _PEAK_NAMES], (len(solutions.rss), 1))
    for index, name in enumerate(_PEAK_NAMES):
        if name in term.columns:
            peak[:, index] = solutions.params[:, term.columns[name]]
    peak[:, 2] *= term.shape.half_width_ratio
    if "width" not in term.columns and "width" not in term.fixed:
        peak[:, 2:3] = _read_typical_half_width(block, solutions)
    return peak


def _write_peak(params: np.ndarray, term: SearchTerm, peak: np.ndarray) -> None:
    """Store the entries of `peak`, as `_read_peak` returns it, that are known and free."""
    assert term.shape is not None
    for name, values in zip(
        _PEAK_NAMES, (peak / [1, 1, term.shape.half_width_ratio, 1]).T, strict=True
    ):
        if (column := term.columns.get(name)) is not None:
            params[:, column] = np.where(np.isnan(values), params[:, column], values)
