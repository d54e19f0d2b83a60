"""Relabelling the interchangeable terms of any curve, such as two peaks, to match its start."""

import math
from itertools import combinations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.stacks import compute_norm, make_slices, select_datasets
from jaxreg.solvers.iterative.problem import IterativeProblem

type _Exchange = Int[np.ndarray, "2 term_size"]
"""The indices of the corresponding parameters of two terms."""

_MAX_TERM_SIZE = 5
# The number of candidate exchanges grows as the cube of this.
_MAX_PARAM_COUNT = 48
_MAX_PROBE_ROWS = 256
_SYMMETRY_TOLERANCE = 1e-11


@np.errstate(all="ignore")
def order_like_terms(
    curve: TracedCurve,
    problem: IterativeProblem,
    params: Float[np.ndarray, "datasets p"],
    is_linear: Bool[np.ndarray, " p"],
) -> Float[np.ndarray, "datasets p"]:
    """Return equivalent `params`, whose interchangeable terms are ordered as in `problem.start`.

    Each nonlinear parameter counts by its effect on the curve, so a peak's center dominates.
    """
    exchanges = _find_symmetries(curve, select_datasets(problem, [0]), params[0])
    if not exchanges:
        return params
    jacobian = curve.evaluate_stack(
        problem.x, params[:, None], problem.fixed[0], differentiates=True
    )
    effects = np.where(is_linear, 0, compute_norm(jacobian[:, 0]) ** 2)
    # As in a bubble sort, one pass for each term is enough.
    for exchange in exchanges * (1 + math.isqrt(2 * len(exchanges))):
        permutation = _build_permutation(exchange, len(is_linear))
        exchanged = params[:, permutation]
        gaps = (params - exchanged) * (problem.start - problem.start[:, permutation])
        is_reversed = np.vecdot(effects, gaps) < 0
        is_reversed &= ((problem.lower <= exchanged) & (exchanged <= problem.upper)).all(axis=-1)
        params = np.where(is_reversed[:, None], exchanged, params)
        effects = np.where(is_reversed[:, None], effects[:, permutation], effects)
    return params


def _find_symmetries(
    curve: TracedCurve, problem: IterativeProblem, params: Float[np.ndarray, " p"]
) -> list[_Exchange]:
    """Return the exchanges that leave the curve of one data set unchanged, near `params`."""
    if not 1 < len(params) <= _MAX_PARAM_COUNT:
        return []
    # With a fixed seed, this makes equal values distinct, and gives a height of 0 an effect.
    factors = np.random.default_rng(0).uniform(0.99, 1, len(params))
    point = factors * np.where(params == 0, 1e-3, params)
    x = problem.x
    if curve.is_pointwise:
        x = x[..., :: -(-x.shape[-1] // _MAX_PROBE_ROWS)]
    exchanges = _list_exchanges(len(params))
    points = point[[_build_permutation(exchange, len(params)) for exchange in exchanges]]
    is_symmetric = ((problem.lower <= points) & (points <= problem.upper)).all(axis=-1)
    indices = np.flatnonzero(is_symmetric)
    for block in make_slices(len(indices), x.shape[-1]):
        trials = np.vstack([point, points[indices[block]]])
        expected, *curves = curve.evaluate_stack(x, trials[None], problem.fixed[0])[0]
        tolerance = _SYMMETRY_TOLERANCE * np.abs(expected).max()
        is_symmetric[indices[block]] = (np.abs(curves - expected) <= tolerance).all(axis=-1)
    return [exchanges[index] for index in np.flatnonzero(is_symmetric)]


def _list_exchanges(param_count: int) -> list[_Exchange]:
    """List pairs of terms that are contiguous, as in (a1, k1, a2, k2), or else interleaved."""
    exchanges = []
    for first, second in combinations(range(param_count), 2):
        for size in range(1, _MAX_TERM_SIZE + 1):
            strides = [1] if size <= second - first else []
            strides += range(second - first + 1, param_count // 2 + 1) if size > 1 else []
            exchanges += [
                np.array([[first], [second]]) + stride * np.arange(size)
                for stride in strides
                if second + stride * (size - 1) < param_count
            ]
    return exchanges


def _build_permutation(exchange: _Exchange, param_count: int) -> Int[np.ndarray, " p"]:
    permutation = np.arange(param_count)
    permutation[exchange] = exchange[::-1]
    return permutation
