"""Short least-squares searches from many candidates, each with its own bounds and enabled terms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.run import iterate_batched, map_batched
from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.levenberg import (
    LMSettings,
    LMState,
    Objective,
    QuadraticModel,
    advance_search,
    is_search_finished,
    make_initial_state,
)
from jaxreg.numerics.small_systems import solve_positive_definite

# At this tolerance the sum of squares is within 10⁻⁷ of its minimum.
_TOLERANCE = 3e-4
_STEPS_PER_ROUND = 4
_MIN_DAMPING = 1e-13
_SINGLE_GROUP_COUNT = 16

type _Rows = tuple[Array, Array, Array]
"""x, y and the square roots of the weights."""
type _State = tuple[LMState, Array]
"""The search, and its limit on the number of steps."""


class LocalSearches(NamedTuple):
    """The inputs, as stacks over searches. A parameter whose bounds are equal is held."""

    start: Float[Any, "m p"]
    lower: Float[Any, "m p"]
    upper: Float[Any, "m p"]
    fixed: Float[Any, "m k"]
    max_steps: Float[Any, " m"]
    damping: Float[Any, " m"]


class LocalOptima(NamedTuple):
    """Where the searches ended."""

    params: Float[Any, "m p"]
    rss: Float[Any, " m"]
    remaining_step: Float[Any, " m"]
    """The norm of the residuals that a Gauss-Newton step would remove, over that of them all."""
    variance_inflation: Float[Any, "m p"]
    """Each parameter's variance, over what it would be if the others were known."""
    column_norms: Float[Any, "m p"]
    residuals: Float[Any, "m n"]
    """y less the curve, without weights."""


def run_local_searches(
    curve: TracedCurve,
    rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    datasets: np.ndarray,
    searches: LocalSearches,
    is_stack: bool,
) -> LocalOptima:
    """Run each of `searches` on its entry of `datasets`. `rows` are stacks of x, y and weights."""
    x, y, weights = rows
    row_count = y.shape[-1]
    if curve.allows_padding:
        x, y, weights = pad_rows(x, None), pad_rows(y), pad_rows(weights)
    memory_bytes = 8 * y.shape[-1] * (searches.start.shape[-1] + 4)
    cost = ElementCost.from_vector_work(memory_bytes)
    run_batch = iterate_batched
    if not is_stack:
        # Searches that run one at a time need no compaction, which is a third of the code.
        run_batch = map_batched
        group_count = min(cost.group_count, _SINGLE_GROUP_COUNT)
        cost = ElementCost(memory_bytes, 1, group_count, "quick compilation")
    solver = _LocalSolver(curve, curve.has_singular_derivatives and bool((x == 0).any()))
    batch = ElementBatch((x[:, None], y, np.sqrt(weights)), searches, cost, datasets)
    optima = fetch_arrays(run_batch(solver, batch))
    return optima._replace(residuals=optima.residuals[:, :row_count])


@dataclass(frozen=True)
class _LocalSolver:
    curve: TracedCurve
    repairs_jacobian: bool

    def __call__(self, rows: _Rows, search: LocalSearches) -> LocalOptima:
        state, max_steps = self.initialize(rows, search)
        objective = self._build_objective(rows, search)
        state = advance_search(objective, _make_settings(max_steps), state)
        return self.finalize(rows, search, (state, max_steps))

    def initialize(self, rows: _Rows, search: LocalSearches) -> _State:
        self.curve.check_unchanged()
        settings = _make_settings(search.max_steps, search.damping)
        state = make_initial_state(self._build_objective(rows, search), search.start, settings)
        return state, search.max_steps

    def advance(self, rows: _Rows, search: LocalSearches, state: _State) -> _State:
        objective = self._build_objective(rows, search)
        settings = _make_settings(search.max_steps)
        return advance_search(objective, settings, state[0], _STEPS_PER_ROUND), state[1]

    def is_done(self, state: _State) -> Array:
        return is_search_finished(state[0], _make_settings(state[1]))

    def finalize(self, rows: _Rows, search: LocalSearches, state: _State) -> LocalOptima:
        x, y, _ = rows
        point = state[0].point
        norms = point.column_norms
        factors = jnp.where(point.is_free & (norms > 0), 1 / norms, 0)
        matrix = point.gram[:-1, :-1] * jnp.outer(factors, factors)
        matrix += jnp.diag(jnp.where(factors > 0, _MIN_DAMPING, 1))
        inflation = jnp.diagonal(solve_positive_definite(matrix, jnp.eye(len(norms))))
        residuals = y - self.curve.compute_predictor(x, point.params, search.fixed)
        remaining_step = (point.reducible_norm - point.residual_roundoff) / point.tolerance_scale
        return LocalOptima(point.params, point.loss, remaining_step, inflation, norms, residuals)

    def _build_objective(self, rows: _Rows, search: LocalSearches) -> Objective:
        x, y, sqrt_weights = rows

        def build_model(params: Array, use_qr: bool) -> QuadraticModel:
            values, jacobian = self.curve.compute_jacobian(
                x, params, search.fixed, self.repairs_jacobian
            )
            gram = compute_gram(jnp.vstack([jacobian, values - y]) * sqrt_weights[None])
            return QuadraticModel(
                gram, None, jnp.linalg.norm(y * sqrt_weights), jnp.sqrt(gram[-1, -1])
            )

        return Objective(build_model, None, search.lower, search.upper)


def _make_settings(max_steps: Any, damping: Any = 0.0) -> LMSettings:
    # These are traced, so that one kernel serves short and long searches.
    return LMSettings(False, _TOLERANCE, max_steps, damping)
