"""The start of a ready curve alone: the best of a small grid, with linear parameters solved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from jaxreg.engine.arrays import fetch_writable
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.run import map_batched
from jaxreg.models.ready.grids import replace_infeasible
from jaxreg.models.ready.shapes import Shape
from jaxreg.numerics.small_systems import solve_positive_definite

type _Params = dict[str, Array]

# The allowance for noise in a sum of products of neighbours, in its standard deviations.
_NOISE_Z = 3


def search_grid(
    shape: Shape,
    fixed: Mapping[str, float],
    limits: Mapping[str, tuple[float, float]],
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[dict[str, np.ndarray], Bool[np.ndarray, " datasets"]]:
    """Return each data set's candidate of least weighted RSS, and whether it needs a search."""
    assert shape.propose_grid is not None
    candidates = shape.propose_grid(x, y, weights)
    for name in limits.keys() & candidates.keys():
        candidates[name] = replace_infeasible(candidates[name], *limits[name])
    candidates |= {name: np.full((1, 1), float(value)) for name, value in fixed.items()}
    candidate_count = max(values.shape[1] for values in candidates.values())
    candidates = {
        name: np.broadcast_to(values, (len(y), candidate_count))
        for name, values in candidates.items()
    }
    rows = pad_rows(x, None), pad_rows(y), pad_rows(weights)
    memory_bytes = 8 * candidate_count * rows[1].shape[1]
    cost = ElementCost(memory_bytes, mode="quick compilation")
    if len(y) > 1:
        cost = ElementCost.from_vector_work(memory_bytes)
    operand = {name: np.array([pair]) for name, pair in limits.items()}, rows
    outputs = map_batched(_CandidateKernel(shape.f), ElementBatch(operand, candidates, cost))
    params, rss, total, smooth = jax.tree.map(fetch_writable, outputs)
    used_count = (weights > 0).sum(axis=-1)
    # No other peak can explain more than one that explains most of what is not noise.
    is_ordered = (np.diff(x) >= 0).all(axis=-1) | (np.diff(x) <= 0).all(axis=-1)
    signal = np.where(is_ordered, smooth + _NOISE_Z * rss / np.sqrt(used_count), total)
    needs_search = shape.is_peak & (2 * (total - rss) < np.minimum(signal, total))
    if shape.min_grid_gain:
        needs_search |= (total - rss) * used_count < shape.min_grid_gain * rss
    return params, needs_search


@dataclass(frozen=True)
class _CandidateKernel:
    """Returns the best candidate, its RSS, and the sums of products of y at lags 0 and 1."""

    f: Callable[..., Array]

    def __call__(
        self, operand: tuple[_Params, tuple[Array, Array, Array]], candidates: _Params
    ) -> tuple[_Params, Array, Array, Array]:
        limits, (x, y, weights) = operand
        rss, values = jax.vmap(
            lambda params: _evaluate_candidate(self.f, limits, params, x, y, jnp.sqrt(weights))
        )(candidates)
        centered = jnp.sqrt(weights) * (y - (weights * y).sum() / weights.sum())
        best = {name: value[rss.argmin()] for name, value in values.items()}
        return best, rss.min(), (centered**2).sum(), (centered[1:] * centered[:-1]).sum()


def _evaluate_candidate(
    f: Callable[..., Array],
    limits: _Params,
    nonlinear_params: _Params,
    x: Array,
    y: Array,
    sqrt_weights: Array,
) -> tuple[Array, _Params]:
    """Return the RSS and all the parameters, with the linear ones from least squares."""
    argument_names = f.__code__.co_varnames[1 : f.__code__.co_argcount]
    linear_names = [name for name in argument_names if name not in nonlinear_params]
    zeros = dict.fromkeys(linear_names, 0.0)
    baseline = f(x, **nonlinear_params, **zeros)
    residuals = (y - baseline) * sqrt_weights
    values = {}
    if linear_names:
        columns = [
            (f(x, **nonlinear_params, **zeros | {name: 1.0}) - baseline) * sqrt_weights
            for name in linear_names
        ]
        gram = jnp.array([[(a * b).sum() for b in (*columns, residuals)] for a in columns])
        unbounded = zip(
            linear_names, solve_positive_definite(gram[:, :-1], gram[:, -1:])[:, 0], strict=True
        )
        solution = [jnp.clip(value, *limits.get(name, (None, None))) for name, value in unbounded]
        residuals -= sum(value * column for value, column in zip(solution, columns, strict=True))
        values = dict(zip(linear_names, solution, strict=True))
    return jnp.nan_to_num((residuals**2).sum(), nan=jnp.inf), nonlinear_params | values
