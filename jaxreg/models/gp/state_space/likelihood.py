"""The functions of `exact`, by the Kalman filter, for padded rows that are sorted by the input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.groups import map_as_batch
from jaxreg.models.gp import exact
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.rows import (
    EPSILON,
    EXTRA_NOISE_INDEX,
    NOISE_INDEX,
    GPRows,
    LossEvaluation,
    RowPrecisions,
    compute_concentrated_loss,
    fit_mean,
)
from jaxreg.models.gp.state_space.blocks import add_terms
from jaxreg.models.gp.state_space.kalman import (
    AdjointStep,
    FilterStep,
    RowSystem,
    differentiate_system,
)
from jaxreg.models.gp.state_space.model import StateSpaceModel
from jaxreg.models.gp.state_space.scans import LaneLayout, LaneRows, Scanner, propagate_inputs

_WORK_PER_CUBED_STATE = 25
_WORK_PER_ROW = 2000

compute_jitter = exact.compute_jitter


class SmoothedStates[A: (np.ndarray, Array)](NamedTuple):
    """What predictions need at each sorted row. The columns are the basis, then the residuals."""

    reduction: Float[A, "n state state"]
    """The identity less the state's covariance, given this row and the earlier ones."""
    means: Float[A, "n state columns"]
    gain: Float[A, "n state"]
    curvature: Float[A, "n state state"]
    """The Hessian of the loss of this row and the later ones, in the state's predicted mean."""
    scores: Float[A, "n state columns"]
    coefficients: Float[A, " q"]
    information: Float[A, "q q"]


def estimate_memory(covariance: CovarianceFunction, rows: GPRows[np.ndarray]) -> int:
    """Return the bytes needed to evaluate one likelihood with its gradient."""
    size = StateSpaceModel.from_covariance(covariance).state_size
    _, q, n = rows.basis.shape
    return 8 * n * (size * (size + q + 1) + 2 * q + 12)


def estimate_work(covariance: CovarianceFunction, rows: GPRows[np.ndarray]) -> int:
    """Return the cost of one likelihood with its gradient, in the units of `exact`."""
    size = StateSpaceModel.from_covariance(covariance).state_size
    return rows.y.shape[-1] * (_WORK_PER_CUBED_STATE * size**3 + _WORK_PER_ROW)


def _add_stack_axis[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


def _make_scanner(covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]) -> Scanner:
    """Return the scanner of the basis and y, for stacks `theta` and `rows`."""
    model = StateSpaceModel.from_covariance(covariance)
    layout = LaneLayout.from_shape(len(theta), rows.y.shape[1], model.state_size)
    noise = jax.vmap(partial(exact.compute_noise_variances, model.compute_variances))(theta, rows)
    x = layout.split_rows(rows.x[:, model.column])
    lane_rows = LaneRows(
        x=x,
        gaps=layout.compute_gaps(x),
        relative_variance=layout.split_rows(rows.relative_variance),
        noise=layout.split_rows(noise),
        columns=list(map(layout.split_rows, [*rows.basis.swapaxes(0, 1), rows.y])),
    )
    return Scanner(model, layout, list(layout.expand_datasets(theta)), lane_rows)


def make_gram_function(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> Callable[[Array], Array]:
    """Return the map from columns ``(k, n)`` to their products under the inverse covariance."""

    def compute_grams(theta: Array, rows: GPRows[Array]) -> Array:
        return _make_scanner(covariance, theta, rows).run_filter().gram

    return lambda columns: map_as_batch(compute_grams)(
        theta, rows._replace(basis=columns[:-1], y=columns[-1])
    )


def evaluate_loss(
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    rescale: Array,
    gradient: bool,
) -> LossEvaluation[Array]:
    """Return the negative log marginal likelihood at the optimal mean.

    If `rescale` is true, the loss is also minimized over a common scale of all sds. Under
    `jax.vmap`, the data sets become lanes of one scan.
    """
    evaluate_stack = partial(_evaluate_stack, covariance, gradient)
    return map_as_batch(evaluate_stack)(theta, rows, jnp.asarray(rescale))


def _evaluate_stack(
    covariance: CovarianceFunction,
    gradient: bool,
    theta: Array,
    rows: GPRows[Array],
    rescale: Array,
) -> LossEvaluation[Array]:
    scanner = _make_scanner(covariance, theta, rows)
    layout = scanner.layout
    filtered = scanner.run_filter()
    coefficients, information = jax.vmap(fit_mean)(filtered.gram)
    residual_weights = jnp.concatenate([-coefficients, jnp.ones((len(theta), 1))], axis=1)
    chi2 = jnp.maximum((filtered.gram[:, -1] * residual_weights).sum(axis=1), 0)
    n_used = rows.used.sum(axis=1)
    loss, scale = compute_concentrated_loss(filtered.log_determinant, chi2, n_used, rescale)
    evaluation = LossEvaluation(loss, scale, coefficients, information)
    if not gradient:
        return evaluation
    add_row = partial(
        _add_row_terms, scanner, layout.expand_datasets(jnp.asarray(compute_jitter(n_used)))
    )
    zeros = [jnp.zeros_like(scanner.theta[0])] * (len(scanner.theta) + 2)
    weights = (residual_weights / scale[:, None])[..., None]
    sums, alpha = scanner.run_adjoint(filtered, weights, add_row, zeros)
    totals = layout.sum_lanes(jnp.stack(sums))
    return evaluation._replace(
        gradient=totals[:, :-2],
        alpha=layout.merge_rows(alpha) / scale[:, None],
        df=totals[:, -2],
        roundoff=EPSILON * totals[:, -1],
    )


def _add_row_terms(
    scanner: Scanner,
    jitter: Array,
    sums: list[Array],
    row: LaneRows,
    step: FilterStep,
    adjoint: AdjointStep,
) -> tuple[list[Array], Array]:
    """Add one row to the `sums` of the gradient, the df and the roundoff. Also return its alpha."""

    def build_terms(theta: list[Array]) -> tuple[RowSystem, Array, Array]:
        system = scanner._replace(theta=theta).build_system(row)
        nominal = theta[NOISE_INDEX] ** 2 * row.relative_variance + theta[EXTRA_NOISE_INDEX] ** 2
        return system, nominal, add_terms([loading**2 for loading in system.loadings])

    (_, nominal, prior_variance), pull_back = jax.vjp(build_terms, scanner.theta)
    is_used = row.relative_variance > 0
    precision = jnp.where(is_used, adjoint.precision_diagonal, 0)
    alpha = adjoint.alpha[0]
    # The noise is the hypotenuse of its nominal value and its floor.
    noise_gradient = (precision - alpha**2) / 2
    noise_precision = 1 / row.noise
    cotangents = (
        differentiate_system(scanner.model, step, adjoint),
        noise_gradient * (nominal * noise_precision),
        noise_gradient * (jitter**2 * prior_variance * noise_precision),
    )
    terms = [
        *pull_back(jax.lax.optimization_barrier(cotangents))[0],
        jnp.where(is_used, 1 - row.noise * precision, 0),
        (prior_variance + row.noise) * (precision + alpha**2),
    ]
    return list(map(jnp.add, sums, terms)), alpha


def _smooth_rows[Output](
    scanner: Scanner, make_output: Callable[[FilterStep, AdjointStep], Output]
) -> tuple[Output, Array, Array]:
    """Return one data set's outputs for the basis and residuals, and the result of `fit_mean`."""
    filtered = scanner.run_filter()
    coefficients, information = fit_mean(filtered.gram[0])
    weights = jnp.eye(len(coefficients) + 1).at[:-1, -1].set(-coefficients)
    _, outputs = scanner.run_adjoint(
        filtered,
        weights[None],
        lambda _, row, step, adjoint: (None, make_output(step, adjoint)),
        None,
    )
    outputs = jax.tree.map(lambda values: scanner.layout.merge_rows(values)[0], outputs)
    return outputs, coefficients, information


def compute_factors(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> SmoothedStates[Array]:
    """Condition the process on `rows`, and return what prediction uses."""
    outputs, coefficients, information = _smooth_rows(
        _make_scanner(covariance, *_add_stack_axis((theta, rows))),
        lambda step, adjoint: (*step.moments, step.gain, *adjoint.inclusive),
    )
    reduction, means, gain, curvature, scores = (jnp.moveaxis(array, -1, 0) for array in outputs)
    return SmoothedStates(reduction, means, gain, curvature, scores, coefficients, information)


def _restore_order(rows: GPRows[Array], values: Array) -> Array:
    """Return `values` of the sorted rows, with the last axis in the rows' original order."""
    return jnp.zeros_like(values).at[..., rows.order].set(values, unique_indices=True)


def compute_precisions(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> RowPrecisions[Array]:
    """Return the terms of the inverse covariance that closed-form leave-one-out uses."""
    scanner = _make_scanner(covariance, *_add_stack_axis((theta, rows)))
    (diagonal, products), _, information = _smooth_rows(
        scanner, lambda _, adjoint: (adjoint.precision_diagonal, adjoint.alpha)
    )
    noise = scanner.layout.merge_rows(scanner.rows.noise)[0]
    diagonal, products, noise = map(partial(_restore_order, rows), (diagonal, products, noise))
    return RowPrecisions(
        diagonal=diagonal,
        alpha=products[-1],
        basis=products[:-1],
        information=information,
        noise=noise,
        unexplained=jnp.zeros_like(noise),
    )


def transform_normals(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array], standard_normals: Array
) -> Array:
    """Transform `standard_normals` of shape ``(draws, n)`` into responses with a mean of 0.

    Both are in the rows' original order. The map is the Cholesky factor of the sorted rows.
    """
    stack = _add_stack_axis((theta, rows._replace(basis=rows.basis[:0])))
    scanner = _make_scanner(covariance, *stack)
    layout = scanner.layout
    filtered = scanner.run_filter()
    precision = filtered.precision[:, None]
    innovations = layout.split_rows(standard_normals[None, :, rows.order]) / jnp.sqrt(precision)
    inputs = filtered.gain[:, :, None] * innovations[:, None]
    systems = jax.vmap(scanner.build_system)(scanner.rows)
    y = propagate_inputs(scanner.model, layout, systems, inputs)
    y += scanner.rows.noise[:, None] * precision * innovations
    return _restore_order(rows, jnp.where(rows.used[None], layout.merge_rows(y)[0], 0))
