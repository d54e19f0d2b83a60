"""The marginal effects of a model whose predictor is linear in the state.

The predictor is a sum of *features* of a row times *coefficients*. The features' slopes and their
values at each level are found once. A draw then costs one pass over the rows for all the slopes,
and one for each level; or with the identity link, none.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxreg.draws.quantities import AffineQuantity, States, evaluate_where_stored
from jaxreg.engine.arrays import AnyArray, DeviceArray, run_where_stored, slice_last_axis
from jaxreg.families.links import Link
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import apply_matrices, get_namespace, make_slices, select_datasets

# A block of this many values stays in a CPU's cache.
_HOST_BLOCK_VALUES = 2**16
_DEVICE_BLOCK_VALUES = 2**24
_MIN_BLOCK_ROWS = 128


class EffectRows(NamedTuple):
    """The arrays that have an entry for each row."""

    features: Float[np.ndarray, "datasets q n"]
    moments: Float[np.ndarray, "datasets moments n"]
    """The rows' weights, and then those times each feature's slope that is not constant."""
    levels: tuple[Float[np.ndarray, "datasets levels j n"], ...]
    """For each category, the features that still vary among the rows at each level."""


class SlopeTerms(NamedTuple):
    """Each term is a coefficient times the sum of a moment times the link's derivative."""

    matrix: Float[np.ndarray, "k terms"]
    feature_indices: Int[np.ndarray, " terms"]
    moment_indices: Int[np.ndarray, " terms"]


class CategoryTerms(NamedTuple):
    """How the features change with the level of one category."""

    matrix: Float[np.ndarray, "k levels"]
    feature_indices: Int[np.ndarray, " changed"]
    constants: Float[np.ndarray, "datasets levels changed"]
    """Those features where they are the same in every row, and otherwise 0."""
    varying_indices: Int[np.ndarray, "levels j"]


@dataclass(frozen=True, eq=False)
class LinearEffects:
    """Marginal effects, as a `Quantity`."""

    coefficients: AffineQuantity
    link: Link
    rows: EffectRows
    slopes: SlopeTerms
    categories: tuple[CategoryTerms, ...]

    def simplify(self) -> "Self | AffineQuantity":
        """Return the same effects as a linear function of the state, if they are one."""
        if not self.link.is_identity:
            return self
        coefficients = self.coefficients
        matrix = self._differentiate(np.zeros((1, self.rows.features.shape[1], 1)))[:, 0]
        base = (matrix @ coefficients.base[..., None])[..., 0]
        return AffineQuantity(base, matrix @ coefficients.matrix, coefficients.state_slice)

    def evaluate(self, states: States) -> np.ndarray:
        return self.evaluate_on_device(states)

    def evaluate_on_device(self, states: AnyArray) -> np.ndarray:
        budget = _DEVICE_BLOCK_VALUES if isinstance(states, DeviceArray) else _HOST_BLOCK_VALUES
        blocks = [np.empty((len(states), len(self.slopes.matrix), 0))]
        with limit_blas_threads():
            for draws in self._split_draws(states.shape, budget):
                beta = evaluate_where_stored(self.coefficients, slice_last_axis(states, draws))
                add_rows = partial(_sum_effects, beta, self.slopes, self.categories, link=self.link)
                row_blocks = self._iterate_rows(beta.shape, budget)
                blocks.append(np.asarray(sum(np.asarray(add_rows(rows)) for rows in row_blocks)))
        return np.concatenate(blocks, axis=-1)

    def compute_gradients(self, states: States) -> np.ndarray:
        to_state = self.coefficients.compute_gradients(states)[:, 0]
        blocks = [
            self._differentiate(self.coefficients.evaluate(states[..., draws]))
            for draws in self._split_draws(states.shape, _HOST_BLOCK_VALUES)
        ]
        return apply_matrices(to_state.mT, np.concatenate(blocks, axis=1))

    def compute_row_gradients(self, states: States) -> Float[np.ndarray, "datasets k n"]:
        """Return the derivatives in a shift of each row's predictor, at the first of `states`."""
        link = self.link
        rows = self.rows
        slopes = self.slopes
        beta = self.coefficients.evaluate(states[..., :1])
        predictor = beta.mT @ rows.features
        terms = beta[:, slopes.feature_indices] * rows.moments[:, slopes.moment_indices]
        gradients = slopes.matrix @ terms * link.compute_mean_curvature(predictor)
        for category, varying in zip(self.categories, rows.levels, strict=True):
            predictors = _predict_levels(beta, predictor, rows.features, category, varying)[:, :, 0]
            derivatives = link.compute_mean_derivative(predictors) * rows.moments[:, :1]
            gradients += category.matrix @ derivatives
        return gradients

    def select_datasets(self, datasets: slice) -> Self:
        return replace(
            self,
            coefficients=self.coefficients.select_datasets(datasets),
            rows=select_datasets(self.rows, datasets),
            categories=tuple(
                terms._replace(constants=select_datasets(terms.constants, datasets))
                for terms in self.categories
            ),
        )

    @property
    def _max_level_count(self) -> int:
        return max((levels.shape[1] for levels in self.rows.levels), default=1)

    def _split_draws(self, shape: tuple[int, ...], budget: int) -> list[slice]:
        row_count = min(self.rows.features.shape[-1], _MIN_BLOCK_ROWS)
        return make_slices(shape[-1], shape[0] * row_count * self._max_level_count, budget)

    def _iterate_rows(self, shape: tuple[int, ...], budget: int) -> Iterator[EffectRows]:
        row_count = max(budget // (shape[0] * shape[-1] * self._max_level_count), _MIN_BLOCK_ROWS)
        for rows in make_slices(self.rows.features.shape[-1], 1, row_count):
            yield jax.tree.map(itemgetter((..., rows)), self.rows)

    @np.errstate(invalid="ignore", over="ignore")
    def _differentiate(
        self, beta: Float[np.ndarray, "datasets q draws"]
    ) -> Float[np.ndarray, "datasets draws k q"]:
        """Return the gradients in the coefficients."""
        blocks = (
            self._differentiate_block(beta, rows)
            for rows in self._iterate_rows(beta.shape, _HOST_BLOCK_VALUES)
        )
        return np.asarray(sum(blocks))

    def _differentiate_block(self, beta: np.ndarray, rows: EffectRows) -> np.ndarray:
        link = self.link
        slopes = self.slopes
        features = rows.features.mT[:, None]
        predictor = beta.mT @ rows.features
        moments = _apply_to_all(link.compute_mean_derivative, predictor) @ rows.moments.mT
        curvatures = _apply_to_all(link.compute_mean_curvature, predictor)
        terms = ((rows.moments[:, None] * curvatures[:, :, None]) @ features)[
            :, :, slopes.moment_indices
        ]
        terms = terms * beta[:, slopes.feature_indices].mT[..., None]
        term_indices = np.arange(len(slopes.feature_indices))
        terms[..., term_indices, slopes.feature_indices] += moments[..., slopes.moment_indices]
        gradients = slopes.matrix @ terms
        for category, varying in zip(self.categories, rows.levels, strict=True):
            predictors = _predict_levels(beta, predictor, rows.features, category, varying)
            weights = _apply_to_all(link.compute_mean_derivative, predictors).swapaxes(1, 2)
            weights = weights * rows.moments[:, None, :1]
            means = weights @ features
            totals = weights.sum(axis=-1, keepdims=True)
            means[..., category.feature_indices] = totals * category.constants[:, None]
            for j, indices in enumerate(category.varying_indices.T):
                sums = np.vecdot(weights, varying[:, None, :, j])
                means[..., np.arange(len(indices)), indices] += sums
            gradients += category.matrix @ means
        return gradients


def _apply_to_all(
    function: Callable[[np.ndarray], np.ndarray | float], values: np.ndarray
) -> np.ndarray:
    result = function(values)
    return np.full(values.shape, result) if isinstance(result, float) else result


def _predict_levels(
    beta: Float[np.ndarray, "datasets q draws"],
    predictor: Float[np.ndarray, "datasets draws m"],
    features: Float[np.ndarray, "datasets q m"],
    category: CategoryTerms,
    varying: Float[np.ndarray, "datasets levels j m"],
) -> Float[np.ndarray, "datasets levels draws m"]:
    changed = beta[:, category.feature_indices]
    remainder = predictor - changed.mT @ features[:, category.feature_indices]
    predictors = remainder[:, None] + (category.constants @ changed)[..., None]
    if varying.shape[2]:
        predictors += beta[:, category.varying_indices].mT @ varying
    return predictors


@run_where_stored
def _sum_effects(
    beta: Float[np.ndarray, "datasets q draws"],
    slopes: SlopeTerms,
    categories: tuple[CategoryTerms, ...],
    rows: EffectRows,
    *,
    link: Link,
) -> Float[np.ndarray, "datasets k draws"]:
    """Return the part of each effect that comes from `rows`."""
    is_on_host = get_namespace(beta) is np
    compute_mean: Any = link.compute_mean if is_on_host else link.compute_device_mean
    predictor: Any = beta.mT @ rows.features
    if is_on_host:
        derivatives: Any = link.compute_mean_derivative(predictor)
    else:
        derivatives = link.differentiate_device_mean(predictor)[1]
    moments = rows.moments @ derivatives.mT
    effects = slopes.matrix @ (beta[:, slopes.feature_indices] * moments[:, slopes.moment_indices])
    for category, varying in zip(categories, rows.levels, strict=True):
        predictors: Any = _predict_levels(beta, predictor, rows.features, category, varying)
        means = compute_mean(predictors)
        effects += category.matrix @ (means @ rows.moments[:, None, 0, :, None])[..., 0]
    return effects
