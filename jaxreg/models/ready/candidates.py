"""Candidates for the parameters of a block of data sets: improving them, and ranking them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.means.traced import TracedCurve
from jaxreg.models.ready.local_search import LocalSearches, run_local_searches
from jaxreg.models.ready.matched_filter import find_peaks
from jaxreg.models.ready.rows import SortedRows
from jaxreg.models.ready.space import SearchSpace, SearchTerm
from jaxreg.numerics.stacks import divide, select_datasets

DEGENERACY_PENALTY = 20
"""In noise variances. A term at a limit, such as a spike on one row, must gain this to win."""
MIXED_SIGN_PENALTY = 6
"""The same for a mixture of peaks and dips, by which noise imitates a faint peak."""

_MAX_VARIANCE_INFLATION = 1e9
# Beside a faint peak, steps converge slowly. Toward a limit, this measure does not decrease.
_MAX_REMAINING_STEP = 1e-2
# The best peak in noise explains about 2 log(n) variances, and seldom this many more.
_NOISE_GAIN_MARGIN = 4
# Of the variances that the weakest fitted peak explains.
_NEGLIGIBLE_GAIN_FRACTION = 0.01
# Relative to the sum of squares of y. Smaller sums of squares are rounding error.
_MIN_RELATIVE_RSS = 1e-24
# A peak's limits during the search: in least spacings, and in ranges of x.
_MIN_PEAK_WIDTH = 0.1
_MAX_PEAK_WIDTH = 2
_MAX_CENTER_DISTANCE = 0.5
# In median spacings.
_MIN_RESOLVED_WIDTH = 0.5
# A rate's limits: in e-foldings over the range of x, and over its first step.
_MAX_GROWTH = 100
_MAX_FIRST_DECAY = 10


class Candidates(NamedTuple):
    """Any number of parameter vectors for each data set."""

    datasets: Int[np.ndarray, " m"]
    params: Float[np.ndarray, "m p"]
    is_enabled: Bool[np.ndarray, "m terms"]

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Join `blocks`."""
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def select_rows(self, rows: np.ndarray) -> "Candidates":
        """Return the candidates at `rows`, which are indices or a mask."""
        return Candidates(*(values[rows] for values in self))


class Solutions(NamedTuple):
    """Candidates after some steps of least squares."""

    datasets: Int[np.ndarray, " m"]
    params: Float[np.ndarray, "m p"]
    is_enabled: Bool[np.ndarray, "m terms"]
    rss: Float[np.ndarray, " m"]
    deviance: Float[np.ndarray, " m"]
    """n log(RSS), whose differences are in noise variances."""
    degenerate_count: Int[np.ndarray, " m"]
    """How many enabled terms the data do not determine; at least 1 short of a minimum."""
    has_mixed_signs: Bool[np.ndarray, " m"]
    """Whether the search chose both a peak and a dip."""
    z: Float[np.ndarray, "m p"]
    """The magnitude of each parameter over its standard error."""
    residuals: Float[np.ndarray, "m n"]

    @property
    def is_regular(self) -> Bool[np.ndarray, " m"]:
        """Whether it is a minimum at which the data determine every enabled parameter."""
        return self.degenerate_count == 0

    @property
    def trial_score(self) -> Float[np.ndarray, " m"]:
        """The criterion by which unfinished searches are compared."""
        return self.deviance + np.where(self.has_mixed_signs, MIXED_SIGN_PENALTY, 0)

    @property
    def score(self) -> Float[np.ndarray, " m"]:
        """The criterion by which finished searches are compared."""
        return self.trial_score + DEGENERACY_PENALTY * self.degenerate_count

    def select_rows(self, rows: np.ndarray) -> "Solutions":
        """Return the solutions at `rows`, which are indices or a mask."""
        return Solutions(*(values[rows] for values in self))

    def replace_rows(self, rows: np.ndarray, new: Self) -> "Solutions":
        """Return a copy that has the solutions `new` at `rows`."""
        result = Solutions(*(values.copy() for values in self))
        for output, values in zip(result, new, strict=True):
            output[rows] = values
        return result

    def select_best(self, criterion: np.ndarray, count: int = 1) -> "Solutions":
        """Return each data set's `count` solutions of least `criterion`, in order of data set."""
        order = np.lexsort((criterion, self.datasets))
        datasets = self.datasets[order]
        ranks = np.arange(len(order)) - np.searchsorted(datasets, datasets)
        return self.select_rows(order[ranks < count])

    def repeat_candidates(self, count: int = 1) -> Candidates:
        """Return `count` consecutive copies of each solution."""
        fields = self.datasets, self.params, self.is_enabled
        return Candidates(*(values.repeat(count, axis=0) for values in fields))


class SearchBlock:
    """Some data sets, with the limits of their parameters during the search."""

    def __init__(
        self,
        space: SearchSpace,
        curve: TracedCurve,
        data: tuple[np.ndarray, np.ndarray, np.ndarray],
        user_starts: Mapping[str, np.ndarray],
    ) -> None:
        """`data` are stacks of x, y and weights. `user_starts` holds a stack for each name."""
        x, y, weights = data
        self.space = space
        self._curve = curve
        self._user_starts_by_name = user_starts
        self.data = data
        self.rows = SortedRows.from_data(x, weights)
        self.dataset_count = len(y)
        self.used_count = np.broadcast_to(self.rows.used_count[:, 0], len(y))
        self.user_starts = np.full((len(y), len(space.names)), np.nan)
        """The user's starts, and NaN elsewhere."""
        for name, values in user_starts.items():
            self.user_starts[:, space.names.index(name)] = values
        self.origins = np.zeros((len(y), len(space.terms)))
        self.lower, self.upper = np.repeat(space.bounds[:, None], len(y), axis=1)
        self._min_rss = np.maximum(_MIN_RELATIVE_RSS * np.vecdot(weights * y, y), 1e-300)
        for term in space.terms:
            if term.shape is not None:
                self._limit_term(term)
            if term.is_shifted:
                # A polynomial is best conditioned about the middle, and a decay at its beginning.
                ends = self.rows.x[:, [0, 0 if term.nonlinear_names else -1]]
                self.origins[:, term.position] = ends.mean(axis=-1) - term.term.origin

    def get_weights(self, datasets: np.ndarray) -> Float[np.ndarray, "datasets n"]:
        """Return the weights of these `datasets`, in the order of the user's rows."""
        return select_datasets(self.data[2], datasets)

    def restrict_signs(self, sign: int) -> "SearchBlock":
        """Return the block in which each height of unknown sign has this `sign`."""
        space = self.space
        limits = dict(space.limits)
        for column in space.unsigned_height_columns:
            lower, upper = space.bounds[:, column]
            limits[space.names[column]] = (0, upper) if sign > 0 else (lower, 0)
        return SearchBlock(
            replace(space, limits=limits), self._curve, self.data, self._user_starts_by_name
        )

    def has_negligible_misfit(self, solutions: Solutions) -> Bool[np.ndarray, " m"]:
        """Flag the `solutions` whose residuals have no peak that could replace a fitted one."""
        rows = select_datasets(self.rows, solutions.datasets)
        gain = find_peaks(rows, rows.sort_values(solutions.residuals), 1, False).gain[:, 0]
        used_count = self.used_count[solutions.datasets]
        max_gain = 2 * np.log(used_count) + _NOISE_GAIN_MARGIN
        if heights := self.space.list_peak_columns("height"):
            max_gain += _NEGLIGIBLE_GAIN_FRACTION * solutions.z[:, heights].min(axis=-1) ** 2
        return gain * used_count < max_gain * solutions.rss

    def compute_peak_coverage(self, solutions: Solutions) -> Float[np.ndarray, " m"]:
        """Return the sum of the peaks' free full widths at half maximum, over the range of x."""
        half_width = sum(
            solutions.params[:, term.columns["width"]] * term.shape.half_width_ratio
            for term in self.space.terms
            if term.shape is not None and term.is_peak and "width" in term.columns
        )
        return 2 * half_width / select_datasets(self.rows.span, solutions.datasets)[:, 0]

    def minimize_rss(
        self,
        candidates: Candidates,
        max_steps: int,
        is_held: Bool[np.ndarray, " p"],
        damping: float = 1e-2,
    ) -> Solutions:
        """Take up to `max_steps` Levenberg-Marquardt steps from each of `candidates`."""
        space = self.space
        datasets = candidates.datasets
        count = len(datasets)
        lower = self.lower[datasets]
        upper = self.upper[datasets]
        start = np.clip(candidates.params, lower, upper)
        fixed = np.column_stack(
            [
                np.tile(space.fixed_values, (count, 1)),
                candidates.is_enabled,
                self.origins[datasets][:, [term.is_shifted for term in space.terms]],
            ]
        )
        searches = LocalSearches(
            start,
            np.where(is_held, start, lower),
            np.where(is_held, start, upper),
            self._curve.append_handles(fixed),
            np.full(count, float(max_steps)),
            np.full(count, damping),
        )
        optima = run_local_searches(self._curve, self.data, datasets, searches, space.is_stack)
        rss = np.maximum(
            np.where(np.isnan(optima.rss), np.inf, optima.rss), self._min_rss[datasets]
        )
        used_count = self.used_count[datasets]
        is_degenerate = (optima.params <= lower) & (lower > space.bounds[0])
        is_degenerate |= (optima.params >= upper) & (upper < space.bounds[1])
        is_degenerate |= ~(np.abs(optima.variance_inflation) < _MAX_VARIANCE_INFLATION)
        is_degenerate |= (optima.column_norms == 0) | self._find_spikes(datasets, optima.params)
        is_degenerate &= candidates.is_enabled[:, space.term_indices] & ~is_held
        is_in_term = space.term_indices[:, None] == np.arange(len(space.terms))
        degenerate_count = (is_degenerate @ is_in_term).sum(axis=-1)
        heights = (optima.params * candidates.is_enabled[:, space.term_indices])[
            :, space.unsigned_height_columns
        ]
        variance = (rss / used_count)[:, None] * np.abs(optima.variance_inflation)
        return Solutions(
            datasets,
            optima.params,
            candidates.is_enabled,
            rss,
            used_count * np.log(rss),
            np.maximum(degenerate_count, ~(optima.remaining_step <= _MAX_REMAINING_STEP)),
            (heights > 0).any(axis=-1) & (heights < 0).any(axis=-1),
            divide(np.abs(optima.params) * optima.column_norms, np.sqrt(variance)),
            np.where(np.isfinite(optima.residuals), optima.residuals, 0),
        )

    def restore_params(self, params: Float[np.ndarray, "datasets p"]) -> dict[str, np.ndarray]:
        """Return the composite's own parameters, by name."""
        params = params.copy()
        for term in self.space.terms:
            if term.is_shifted:
                assert term.shape is not None and term.shape.restore_origin is not None
                values = {name: params[:, column] for name, column in term.columns.items()}
                values |= {name: np.array([value]) for name, value in term.fixed.items()}
                restored = term.shape.restore_origin(values, self.origins[:, term.position])
                columns = [term.columns[name] for name in restored]
                params[:, columns] = np.column_stack(list(restored.values()))
        return dict(zip(self.space.names, params.T, strict=True))

    def _limit_term(self, term: SearchTerm) -> None:
        """Keep a term from vanishing or becoming a baseline, unless the user started it there."""
        rows = self.rows
        rates = (-_MAX_GROWTH / rows.span, _MAX_FIRST_DECAY / rows.first_step)
        limits = dict.fromkeys(("rate", "rate1", "rate2"), rates)
        if term.is_peak:
            margin = _MAX_CENTER_DISTANCE * rows.span
            limits["center"] = (rows.x[:, :1] - margin, rows.x[:, -1:] + margin)
            limits["width"] = (_MIN_PEAK_WIDTH * rows.min_spacing, _MAX_PEAK_WIDTH * rows.span)
        for name in limits.keys() & term.columns.keys():
            column = term.columns[name]
            lower, upper = np.clip(limits[name], *self.space.bounds[:, column])[..., 0]
            self.lower[:, column] = np.fmin(lower, self.user_starts[:, column])
            self.upper[:, column] = np.fmax(upper, self.user_starts[:, column])

    def _find_spikes(self, datasets: np.ndarray, params: np.ndarray) -> Bool[np.ndarray, "m p"]:
        """Flag the widths of the peaks that are narrower than the typical spacing of x."""
        is_width = np.isin(np.arange(params.shape[1]), self.space.list_peak_columns("width"))
        spacing = select_datasets(self.rows.spacing, datasets)
        return is_width & (params < _MIN_RESOLVED_WIDTH * spacing)
