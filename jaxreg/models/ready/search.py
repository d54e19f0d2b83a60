"""The global least-squares search behind the start of a ready or a composite curve.

Terms are added one at a time, each where the residuals call for it. If the result may not be the
optimum, each term in turn is then removed and added again in many ways. Every decision for a data
set depends on its own rows alone.
"""

from itertools import combinations, product

import numpy as np

from jaxreg.models.ready.candidates import DEGENERACY_PENALTY, Candidates, SearchBlock, Solutions
from jaxreg.models.ready.moves import (
    are_interchangeable,
    make_initial_candidates,
    permute_peaks,
    propose_insertions,
    propose_splits,
    propose_spreads,
)
from jaxreg.models.ready.space import SearchTerm

_INSERTION_COUNT = 5
_SURVIVOR_COUNT = 8
_FINALIST_COUNT = 2
_TRIAL_STEPS = 6
_FINAL_STEPS = 60
_PRODUCT_STEPS = 4
_MAX_PASSES = 4
_MAX_ROTATED_PEAKS = 5
_MIN_DISTANCE_RATIO = 3
# In noise variances.
_MIN_IMPROVEMENT = 1e-3
# An unfinished search that trails the best by fewer noise variances may still overtake it.
_ALTERNATIVE_MARGIN = 4
# Alone, a candidate is dropped if it explains less than this fraction of what the best does.
_MIN_GAIN_FRACTION = 0.6
# A solution is conclusive only if each peak's height is this many standard errors from 0.
_MIN_CONCLUSIVE_Z = 15
_MAX_PEAK_COVERAGE = 0.6


def search_block(block: SearchBlock) -> Solutions:
    """Return the best solution that is found for each data set."""
    space = block.space
    datasets = np.arange(block.dataset_count)
    if len(space.terms) == 1:
        return _Search(block, np.zeros(len(space.names), bool)).search_single_term()
    has_user_start = ~np.isnan(block.user_starts[0]) & space.is_nonlinear
    search = _Search(block, has_user_start)
    solutions = search.improve_solutions(search.add_terms(datasets))
    is_ready = np.array([term.shape is not None for term in space.terms])[space.term_indices]
    if (has_user_start & ~is_ready).any():
        # A user's term may be a rough baseline, which must move before the peaks can be found.
        has_user_start &= is_ready
        search = _Search(block, has_user_start)
        other = search.improve_solutions(search.add_terms(datasets))
        solutions = _merge_improvements(solutions, other)[0]
    if len(space.unsigned_height_columns) < 2:
        return solutions
    return _search_signed_peaks(block, solutions, has_user_start)


def _search_signed_peaks(
    block: SearchBlock, solutions: Solutions, is_held: np.ndarray
) -> Solutions:
    """Search again with only peaks, and with only dips, where `solutions` are doubtful.

    Peaks and dips that cancel one another make local minima from which no single move escapes.
    """
    heights = block.space.unsigned_height_columns

    def find_suspect(current: Solutions) -> np.ndarray:
        is_suspect = current.has_mixed_signs | ~current.is_regular
        # Faint dips that leave no baseline may be the gaps between peaks.
        is_faint = (current.z[:, heights] < _MIN_CONCLUSIVE_Z).any(axis=-1)
        is_suspect |= is_faint & (block.compute_peak_coverage(current) > _MAX_PEAK_COVERAGE)
        return is_suspect | ~block.has_negligible_misfit(current)

    datasets = np.flatnonzero(find_suspect(solutions))
    if not datasets.size:
        return solutions
    blocks = [block.restrict_signs(sign) for sign in (1, -1)]
    inserted = [_Search(signed, is_held).add_terms(datasets) for signed in blocks]
    likelier_index = inserted[0].deviance > inserted[1].deviance
    for is_likelier, index in product((True, False), range(2)):
        mask = (likelier_index == index) == is_likelier
        mask &= find_suspect(solutions.select_rows(datasets))
        if mask.any():
            search = _Search(blocks[index], is_held)
            signed = search.improve_solutions(inserted[index].select_rows(mask)).repeat_candidates()
            released = block.minimize_rss(signed, _FINAL_STEPS, np.zeros_like(is_held))
            solutions = _merge_improvements(solutions, released)[0]
    return solutions


def _merge_improvements(solutions: Solutions, new: Solutions) -> tuple[Solutions, np.ndarray]:
    """Take those of `new` that are better. Also return the indices in `solutions` that changed."""
    rows = np.searchsorted(solutions.datasets, new.datasets)
    is_better = new.score < solutions.score[rows] - _MIN_IMPROVEMENT
    return solutions.replace_rows(rows[is_better], new.select_rows(is_better)), rows[is_better]


class _Search:
    def __init__(self, block: SearchBlock, is_held: np.ndarray) -> None:
        """`is_held` flags the user's starts that stay as they are until every term is inserted."""
        self._block = block
        self._space = block.space
        self._is_held = is_held
        # A peak whose parameters follow those of another comes after it.
        self._terms = sorted(
            (term for term in block.space.terms if term.shape is not None),
            key=lambda term: (
                term.is_peak and not term.is_anchored,
                bool(term.nonlinear_names),
                sum(name in block.space.function.ties for name in term.term.names),
            ),
        )

    def improve_solutions(self, solutions: Solutions) -> Solutions:
        """Continue from the result of `add_terms`."""
        if self._is_held.any():
            # A free term may hold an anchored one's peak, and only free terms are replaced below.
            solutions = self._assign_anchored_peaks(self._release_starts(solutions))
        free_terms = [term for term in self._terms if not term.is_anchored]
        rows = np.arange(len(solutions.rss))
        for _ in range(_MAX_PASSES):
            current = self._replace_terms(solutions.select_rows(rows), free_terms)
            current, spread_rows = self._spread_peaks(current)
            current, exchanged_rows = self._exchange_peaks(current)
            solutions = solutions.replace_rows(rows, current)
            rows = rows[np.union1d(spread_rows, exchanged_rows)]
            if not rows.size:
                break
        return self._sort_peaks(self._assign_anchored_peaks(solutions))

    def search_single_term(self) -> Solutions:
        """Return the best solutions for a curve of one term."""
        (term,) = self._terms
        solutions = self._solve_linear(make_initial_candidates(self._block))
        count = 1 if term.is_anchored else _SURVIVOR_COUNT
        inserted = self._solve_linear(propose_insertions(self._block, solutions, term, count))
        inserted = inserted.select_best(inserted.deviance, _SURVIVOR_COUNT)
        _, y, weights = self._block.data
        mean = np.vecdot(weights, y) / weights.sum(axis=-1)
        total = np.vecdot(weights, (y - mean[:, None]) ** 2)[inserted.datasets]
        best = inserted.rss[np.searchsorted(inserted.datasets, inserted.datasets)]
        margin = DEGENERACY_PENALTY * best / self._block.used_count[inserted.datasets]
        is_pruned = inserted.rss - best > margin + (1 - _MIN_GAIN_FRACTION) * np.abs(total - best)
        return self._select_optimum(inserted.select_rows(~is_pruned).repeat_candidates())

    def add_terms(self, datasets: np.ndarray) -> Solutions:
        """Add each term in turn at its one best candidate."""
        solutions = self._solve_linear(make_initial_candidates(self._block).select_rows(datasets))
        has_peaks = any(term.is_peak for term in self._terms)
        if not all(term.shape for term in self._space.terms):
            solutions = self._minimize(solutions.repeat_candidates(), _FINAL_STEPS)
        for term in self._terms:
            inserted = self._solve_linear(propose_insertions(self._block, solutions, term, 1))
            solutions = inserted.select_best(inserted.deviance)
            # A baseline or an anchored peak would be distorted by the peaks that are yet to come.
            if term is self._terms[-1]:
                solutions = self._minimize(solutions.repeat_candidates(), _FINAL_STEPS)
            elif term.is_movable or (term.nonlinear_names and not has_peaks):
                solutions = self._minimize(solutions.repeat_candidates(), _TRIAL_STEPS)
        return solutions

    def _release_starts(self, solutions: Solutions) -> Solutions:
        """Free the held values. Where that leaves a misfit, first improve the rest about them."""
        is_held = np.zeros_like(self._is_held)
        released = self._block.minimize_rss(solutions.repeat_candidates(), _FINAL_STEPS, is_held)
        rows = np.flatnonzero(~(released.is_regular & self._block.has_negligible_misfit(released)))
        if rows.size:
            improved = self._replace_terms(solutions.select_rows(rows), self._terms)
            improved = self._block.minimize_rss(improved.repeat_candidates(), _FINAL_STEPS, is_held)
            released = _merge_improvements(released, improved)[0]
        self._is_held = is_held
        return released

    def _replace_terms(self, solutions: Solutions, terms: list[SearchTerm]) -> Solutions:
        """Replace each of `terms` in turn, until none improves or the solution is conclusive."""
        terms = [term for term in terms if term.nonlinear_names]
        remaining = np.where(self._find_conclusive(solutions), 0, len(terms))
        for term in terms * _MAX_PASSES:
            if not remaining.any():
                break
            replaced = self._replace_term(solutions.select_rows(remaining > 0), term)
            solutions, improved = _merge_improvements(solutions, replaced)
            remaining = np.maximum(remaining - 1, 0)
            if improved.size:
                is_conclusive = self._find_conclusive(solutions.select_rows(improved))
                remaining[improved] = np.where(is_conclusive, 0, len(terms))
        return solutions

    def _replace_term(self, solutions: Solutions, term: SearchTerm) -> Solutions:
        reduced = solutions.repeat_candidates()
        reduced.is_enabled[:, term.position] = False
        # Without a baseline, the peaks would move to imitate it.
        solutions = self._minimize(reduced, 2 * _TRIAL_STEPS if term.is_peak else 0)
        inserted = self._solve_linear(
            propose_insertions(self._block, solutions, term, _INSERTION_COUNT)
        )
        blocks = [inserted.select_best(inserted.deviance, _SURVIVOR_COUNT).repeat_candidates()]
        if term.is_movable:
            blocks += propose_splits(self._block, solutions, term)
        return self._select_optimum(Candidates.concatenate(blocks))

    def _spread_peaks(self, solutions: Solutions) -> tuple[Solutions, np.ndarray]:
        """Place all the peaks anew, where one may have absorbed several, or two may cancel."""
        movable = [term for term in self._terms if term.is_movable]
        current = solutions.select_rows(~self._find_conclusive(solutions))
        if len(movable) < 2 or not current.datasets.size:
            return solutions, np.zeros(0, int)
        baseline = current.repeat_candidates()
        baseline.is_enabled[:, [term.position for term in movable]] = False
        signal = self._minimize(baseline, 0).residuals - current.residuals
        signal *= np.sign(np.vecdot(signal, self._block.get_weights(current.datasets)))[:, None]
        # The baseline itself is wrong if dips have taken the gaps between peaks.
        detrended = self._solve_linear(baseline).residuals - current.residuals
        blocks = [
            candidates
            for values in (signal, detrended, -detrended)
            for candidates in propose_spreads(self._block, current, movable, values)
        ]
        inserted = self._solve_linear(Candidates.concatenate(blocks))
        return _merge_improvements(solutions, self._select_optimum(inserted.repeat_candidates()))

    def _exchange_peaks(self, solutions: Solutions) -> tuple[Solutions, np.ndarray]:
        """Try unlike peaks at one another's positions, two or three at a time."""
        movable = [term for term in self._terms if term.is_movable]
        cycles = [
            terms
            for size in ((2, 3) if len(movable) <= _MAX_ROTATED_PEAKS else (2,))
            for terms in combinations(movable, size)
            if not any(are_interchangeable(self._block, *pair) for pair in combinations(terms, 2))
        ]
        if not cycles:
            return solutions, np.zeros(0, int)
        blocks = [
            permute_peaks(
                self._block, solutions, terms, np.roll(np.arange(len(terms)), shift)[None]
            )
            for terms in cycles
            for shift in range(1, len(terms))
        ]
        return _merge_improvements(solutions, self._select_optimum(Candidates.concatenate(blocks)))

    def _assign_anchored_peaks(self, solutions: Solutions) -> Solutions:
        """Exchange two peaks wherever that brings their centers nearer to the user's starts."""
        peaks = [term for term in self._space.terms if term.is_peak and "center" in term.columns]
        for pair in combinations(peaks, 2):
            columns = [term.columns["center"] for term in pair]
            user_starts = self._block.user_starts[solutions.datasets][:, columns]
            centers = solutions.params[:, columns]
            distance, exchanged_distance = (
                np.nansum((values - user_starts) ** 2, axis=-1)
                for values in (centers, centers[:, ::-1])
            )
            rows = np.flatnonzero(exchanged_distance < distance)
            if not rows.size:
                continue
            current = solutions.select_rows(rows)
            candidates = permute_peaks(self._block, current, pair, np.array([[1, 0]]))
            exchanged = self._minimize(candidates, _FINAL_STEPS)
            # A worse fit is accepted only for a term that has clearly taken another's peak.
            is_accepted = exchanged.deviance < current.deviance + _MIN_IMPROVEMENT
            is_accepted |= distance[rows] > _MIN_DISTANCE_RATIO**2 * exchanged_distance[rows]
            solutions = solutions.replace_rows(
                rows[is_accepted], exchanged.select_rows(is_accepted)
            )
        return solutions

    def _sort_peaks(self, solutions: Solutions) -> Solutions:
        """Order the centers of like peaks as the terms are ordered, where that fits as well."""
        movable = [term for term in self._space.terms if term.is_movable]
        for shape in dict.fromkeys(term.shape for term in movable):
            terms = [term for term in movable if term.shape is shape]
            centers = solutions.params[:, [term.columns["center"] for term in terms]]
            rows = np.flatnonzero((np.diff(centers) < 0).any(axis=-1))
            if not rows.size:
                continue
            current = solutions.select_rows(rows)
            order = np.argsort(centers[rows], axis=-1)
            ordered = self._minimize(
                permute_peaks(self._block, current, terms, order), _TRIAL_STEPS
            )
            is_as_good = ordered.deviance < current.deviance + _MIN_IMPROVEMENT
            solutions = solutions.replace_rows(rows[is_as_good], ordered.select_rows(is_as_good))
        return solutions

    def _find_conclusive(self, solutions: Solutions) -> np.ndarray:
        """Flag the solutions whose every peak is certain, and whose misfit is negligible."""
        heights = self._space.list_peak_columns("height")
        is_conclusive = solutions.is_regular & (solutions.z[:, heights] > _MIN_CONCLUSIVE_Z).all(-1)
        if not heights or any(term.nonlinear_names and not term.is_peak for term in self._terms):
            return np.zeros_like(is_conclusive)
        return is_conclusive & self._block.has_negligible_misfit(solutions)

    def _select_optimum(self, candidates: Candidates) -> Solutions:
        """Take a few steps from every candidate, finish the leaders, and return the best."""
        trials = self._minimize(candidates, _TRIAL_STEPS)
        leaders = trials.select_best(trials.trial_score, _FINALIST_COUNT)
        finalists = self._minimize(leaders.repeat_candidates(), _FINAL_STEPS)
        best = finalists.select_best(finalists.score)
        rows = np.searchsorted(best.datasets, trials.datasets)
        last_leaders = leaders.select_best(-leaders.trial_score)
        is_alternative = trials.trial_score > last_leaders.trial_score[rows]
        margins = np.where(trials.is_regular, -_MIN_IMPROVEMENT, _ALTERNATIVE_MARGIN)
        is_alternative &= trials.trial_score < best.score[rows] + margins
        if not is_alternative.any():
            return best
        alternatives = self._minimize(
            trials.select_rows(is_alternative).repeat_candidates(), _FINAL_STEPS
        )
        return _merge_improvements(best, alternatives.select_best(alternatives.score))[0]

    def _solve_linear(self, candidates: Candidates) -> Solutions:
        """Fit the linear parameters: in one step, unless they multiply one another."""
        has_product = any(term.is_factor for term in self._space.terms)
        max_steps = _PRODUCT_STEPS if has_product else 1
        return self._block.minimize_rss(candidates, max_steps, self._space.is_nonlinear, 1e-8)

    def _minimize(self, candidates: Candidates, max_steps: int) -> Solutions:
        return self._block.minimize_rss(candidates, max_steps, self._is_held)
