"""The collapsed variational bound of Titsias (2009), computed over blocks of rows.

With L Lᵀ the covariance of the m inducing points, V = L⁻¹ K(inducing, x) and P the noise
precisions, the rows have covariance VᵀV + P⁻¹, and the bound has a penalty of ½ tr P (K - VᵀV).
One pass over the rows gives the bound and a second its gradient, so V is never stored in full.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.engine.devices import DeviceGroup
from jaxreg.models.gp import exact
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.rows import (
    EPSILON,
    PEAK_MATRIX_COUNT,
    GPRows,
    LossEvaluation,
    PosteriorFactors,
    RowPrecisions,
    compute_cholesky,
    compute_concentrated_loss,
    compute_cross_covariance,
    compute_floored_variances,
    fit_mean,
    whiten_columns,
)
from jaxreg.tuning import get_tuning

INDUCING_JITTER = 1e-10
"""The fraction of their mean that is added to the inducing variances. The bound stays valid."""
_NOISE_JITTER = 1e-8

estimate_work = exact.estimate_work


def compute_jitter(row_count: np.ndarray) -> np.ndarray:
    """Return the smallest ratio of noise to kernel variance that the blockwise sums resolve."""
    return np.full(row_count.shape, _NOISE_JITTER)


def estimate_memory(covariance: CovarianceFunction, rows: GPRows[np.ndarray]) -> int:
    """Return the bytes needed to evaluate one bound with its gradient."""
    assert rows.inducing is not None
    n = rows.y.shape[-1]
    m = rows.inducing.shape[-1]
    block_size = min(n, DeviceGroup.get_local().tuning.gp_sparse_rows)
    return 8 * (PEAK_MATRIX_COUNT * m * (m + block_size) + 8 * n)


def _get_inducing(rows: GPRows[Array]) -> tuple[Array, Array]:
    """Return the inducing points of the padded `rows`, and the mask of those that are used."""
    assert rows.inducing is not None and rows.inducing_used is not None
    return rows.inducing, rows.inducing_used


def _scan_blocks[Carry, Output](
    step: Callable[[Carry, GPRows[Array]], tuple[Carry, Output]],
    initial: Carry,
    rows: GPRows[Array],
) -> tuple[Carry, Output]:
    """Scan `step` over blocks of `rows`, and concatenate its outputs along the row axis."""
    n = len(rows.y)
    block_count = -(-n // get_tuning().gp_sparse_rows)
    block_size = -(-n // block_count)
    padded_length = block_count * block_size

    def split_blocks(values: Array, mode: str = "constant") -> Array:
        padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padded_length - n)], mode)
        return jnp.moveaxis(padded.reshape(*values.shape[:-1], block_count, block_size), -2, 0)

    def join_blocks(values: Array) -> Array:
        return jnp.moveaxis(values, 0, -2).reshape(*values.shape[1:-1], padded_length)[..., :n]

    def run_step(carry: Carry, block: GPRows[Array]) -> tuple[Carry, Output]:
        return step(carry, block._replace(inducing=rows.inducing, inducing_used=rows.inducing_used))

    row_blocks = rows.map_arrays(split_blocks)._replace(x=split_blocks(rows.x, "edge"))
    carry, outputs = lax.scan(run_step, initial, row_blocks)
    return carry, jax.tree.map(join_blocks, outputs)


def _compute_inducing_covariance(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> Float[Array, "m m"]:
    """Return the inducing points' covariance with jitter. An unused point is independent."""
    points, used = _get_inducing(rows)
    is_used_pair = used[:, None] & used[None]
    matrix = jnp.where(is_used_pair, compute_cross_covariance(covariance, theta, points, points), 0)
    return matrix + jnp.diag(jnp.where(used, INDUCING_JITTER * jnp.trace(matrix) / used.sum(), 1))


def _evaluate_block(
    covariance: CovarianceFunction, theta: Array, block: GPRows[Array]
) -> tuple[Array, Array, Array]:
    """Return K(inducing, x), the prior variances and the noise variances of `block`."""
    points, used = _get_inducing(block)
    prior_variances = covariance(theta, block.x, block.x)
    cross_covariance = compute_cross_covariance(covariance, theta, points, block.x)
    cross_covariance = jnp.where(used[:, None], cross_covariance, 0)
    noise = compute_floored_variances(theta, block, _NOISE_JITTER * prior_variances)
    return cross_covariance, prior_variances, noise


class _BoundTerms(NamedTuple):
    """The results of the first pass over the rows."""

    factor: Float[Array, "m m"]
    """L."""
    inverse_factor: Float[Array, "m m"]
    data_precision: Float[Array, "m m"]
    """V P Vᵀ."""
    inner_factor: Float[Array, "m m"]
    """The Cholesky factor of I + V P Vᵀ."""
    posterior_means: Float[Array, "m q+1"]
    """The whitened inducing values' posterior mean, for each basis column and the residuals."""
    coefficients: Float[Array, " q"]
    information: Float[Array, "q q"]
    gram: Float[Array, "q+1 q+1"]
    chi2: Array
    log_determinant: Array
    trace: Array
    """tr P K."""


def _compute_bound_terms(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> _BoundTerms:
    factor = compute_cholesky(_compute_inducing_covariance(covariance, theta, rows))
    q = len(rows.basis)
    m = len(factor)
    inverse_factor = whiten_columns(factor, jnp.eye(m))

    def add_block(sums: tuple[Array, ...], block: GPRows[Array]) -> tuple[tuple[Array, ...], None]:
        cross_covariance, prior_variances, noise = _evaluate_block(covariance, theta, block)
        sqrt_precision = (jnp.where(block.used, 1.0, 0.0) / jnp.sqrt(noise))[None]
        # Whitening comes before the product, which would square the condition number.
        whitened = inverse_factor @ (cross_covariance * sqrt_precision)
        right_sides = jnp.concatenate([block.basis, block.y[None]]) * sqrt_precision
        block_sums = (
            whitened @ whitened.T,
            whitened @ right_sides.T,
            right_sides @ right_sides.T,
            jnp.log(noise).sum(),
            (prior_variances * sqrt_precision[0] ** 2).sum(),
        )
        return tuple(map(jnp.add, sums, block_sums)), None

    zeros = tuple(map(jnp.zeros, [(m, m), (m, q + 1), (q + 1, q + 1), (), ()]))
    (data_precision, projected, gram, log_noise, trace), _ = _scan_blocks(add_block, zeros, rows)
    inner_factor = compute_cholesky(jnp.eye(m) + data_precision)
    projected = whiten_columns(inner_factor, projected)
    gram -= projected.T @ projected
    coefficients, information = fit_mean(gram)
    means = whiten_columns(inner_factor, projected, transpose=True)
    return _BoundTerms(
        factor=factor,
        inverse_factor=inverse_factor,
        data_precision=data_precision,
        inner_factor=inner_factor,
        posterior_means=means.at[:, -1].add(-means[:, :-1] @ coefficients),
        coefficients=coefficients,
        information=information,
        gram=gram,
        chi2=jnp.maximum(gram[-1, -1] - gram[-1, :-1] @ coefficients, 0),
        log_determinant=log_noise + 2 * jnp.log(jnp.diagonal(inner_factor)).sum(),
        trace=trace,
    )


def make_gram_function(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> Callable[[Array], Array]:
    """Return the map from columns ``(k, n)`` to their products under the inverse covariance."""
    return lambda columns: (
        _compute_bound_terms(
            covariance, theta, rows._replace(basis=columns[:-1], y=columns[-1])
        ).gram
    )


def evaluate_loss(
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    rescale: Array,
    gradient: bool,
) -> LossEvaluation[Array]:
    """Return the negative of the bound at the optimal mean.

    If `rescale` is true, the loss is also minimized over a common scale of all sds.
    """
    terms = _compute_bound_terms(covariance, theta, rows)
    loss, scale = compute_concentrated_loss(
        terms.log_determinant, terms.chi2, rows.used.sum(), rescale
    )
    loss += (terms.trace - jnp.trace(terms.data_precision)) / 2
    evaluation = LossEvaluation(loss, scale, terms.coefficients, terms.information)
    if not gradient:
        return evaluation
    inverse_factor = terms.inverse_factor
    whitened_precision = whiten_columns(terms.inner_factor, terms.data_precision)
    # (I + V P Vᵀ)⁻¹ V P Vᵀ, whose trace is the effective degrees of freedom.
    smoother = whiten_columns(terms.inner_factor, whitened_precision, transpose=True)
    variance_reduction = inverse_factor.T @ smoother @ inverse_factor
    weights = terms.posterior_means[:, -1] @ inverse_factor / scale

    def add_block(total: Array, block: GPRows[Array]) -> tuple[Array, Array]:
        (cross_covariance, prior_variances, noise), block_vjp = jax.vjp(
            lambda theta: _evaluate_block(covariance, theta, block), theta
        )
        precision = jnp.where(block.used, 1.0, 0.0) / noise
        product = variance_reduction @ cross_covariance
        residuals = (block.y - terms.coefficients @ block.basis) / scale
        alpha = precision * (residuals - weights @ cross_covariance)
        posterior_variances = prior_variances - (cross_covariance * product).sum(axis=0)
        adjoints = (
            -product * precision[None] - weights[:, None] * alpha[None],
            precision / 2,
            (precision - alpha**2 - precision**2 * posterior_variances) / 2,
        )
        return total + block_vjp(adjoints)[0], alpha / scale

    adjoint_factor = whitened_precision @ inverse_factor
    adjoint = (adjoint_factor.T @ adjoint_factor + weights[:, None] * weights[None]) / 2
    _, inducing_vjp = jax.vjp(
        lambda theta: _compute_inducing_covariance(covariance, theta, rows), theta
    )
    theta_gradient, alpha = _scan_blocks(add_block, inducing_vjp(adjoint)[0], rows)
    roundoff = 100 * EPSILON * terms.trace
    return evaluation._replace(
        gradient=theta_gradient, alpha=alpha, df=jnp.trace(smoother), roundoff=roundoff
    )


def compute_factors(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> PosteriorFactors[Array]:
    """Condition the process on `rows`, and return the factors that prediction uses."""
    terms = _compute_bound_terms(covariance, theta, rows)
    weights = whiten_columns(terms.factor, terms.posterior_means[:, -1:], transpose=True)[:, 0]
    points, used = _get_inducing(rows)
    return PosteriorFactors(
        support=points,
        used=used,
        upper_factor=terms.factor.T,
        inner_factor=terms.inner_factor,
        weights=weights,
        basis=terms.posterior_means[:, :-1],
        coefficients=terms.coefficients,
        information=terms.information,
    )


def compute_precisions(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> RowPrecisions[Array]:
    """Return the terms of the inverse covariance that closed-form leave-one-out uses."""
    terms = _compute_bound_terms(covariance, theta, rows)

    def compute_block(carry: None, block: GPRows[Array]) -> tuple[None, tuple[Array, ...]]:
        cross_covariance, prior_variances, noise = _evaluate_block(covariance, theta, block)
        whitened = terms.inverse_factor @ cross_covariance
        residuals = block.y - terms.coefficients @ block.basis
        right_sides = jnp.concatenate([block.basis, residuals[None]])
        right_sides -= terms.posterior_means.T @ whitened
        leverage = (whiten_columns(terms.inner_factor, whitened) ** 2).sum(axis=0) / noise
        diagonal = (1 - leverage) / noise
        unexplained = jnp.maximum(prior_variances - (whitened**2).sum(axis=0), 0)
        return None, (diagonal, right_sides / noise[None], noise, unexplained)

    diagonal, products, noise, unexplained = _scan_blocks(compute_block, None, rows)[1]
    return RowPrecisions(
        diagonal=diagonal,
        alpha=products[-1],
        basis=products[:-1],
        information=terms.information,
        noise=noise,
        unexplained=unexplained,
    )


def transform_normals(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array], standard_normals: Array
) -> Array:
    """Transform `standard_normals` of shape ``(draws, n + m)`` into responses with a mean of 0."""
    n = len(rows.y)
    factor = compute_cholesky(_compute_inducing_covariance(covariance, theta, rows))
    weights = whiten_columns(factor, standard_normals[:, n:].T, transpose=True)

    def compute_block(carry: None, block: GPRows[Array]) -> tuple[None, tuple[Array, Array]]:
        cross_covariance, _, noise = _evaluate_block(covariance, theta, block)
        return None, (weights.T @ cross_covariance, noise)

    curves, noise = _scan_blocks(compute_block, None, rows)[1]
    return curves + jnp.sqrt(noise)[None] * standard_normals[:, :n]
